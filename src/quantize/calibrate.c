/* Chooses the range of each activation's codes from the samples. A first run gives each channel's extent, and from
 * that the factors that move outliers into the weights. A second gives a histogram, and from that where to clip. Both
 * choices make the expected squared error of the products' results least. */
#include <math.h>
#include <string.h>

#include "ir/value.h"
#include "quantize/quantize.h"

enum { BINS = 2048, STEPS = 255, PIECE = 4096, TRIED_COLUMNS = 128 };
/* Factors are an operation more, so they must bring the expected error below this share. */
static const double WORTHWHILE = 0.9;
/* Other inputs will reach further than the samples do. So clipping counts for more than it did on them, and an 8-bit
 * float, which loses nothing by it, gets room to spare. */
static const double CLIPPING_WEIGHT = 8;
static const float FLOAT_HEADROOM = 2;

/* A channel that was quiet on the samples is taken to reach this share of the usual extent. Pixels are alike, so many
 * of them tell much, while a word that no sample had can wake any channel. For that reason only images are clipped. */
static double least_extent(const pc_group *g) {
    return fmin(1.6, g->channels_first ? 40 / sqrt(g->rows) : INFINITY);
}

/* The fewer rows a range was seen on, the more it is stretched. */
static float headroom(const pc_group *g) {
    return (float)(1 + 2 / cbrt(g->rows));
}

typedef struct watched {
    pc_group *group;
    double *importance;   /* by channel: what a unit of squared error there costs */
    double *bins;         /* over the group's range: the importance of the values in each, but for exact zeros */
    struct watched *next; /* of the same name */
} watched;

/* ---- Watching ---- */

typedef void run_fn(watched *w, int64_t channel, const float *values, int count);

static void widen_channel(watched *w, int64_t channel, const float *values, int count) {
    pc_channel c = w->group->channels[channel];
    for (int i = 0; i < count; i++) {
        c.lowest = values[i] < c.lowest ? values[i] : c.lowest;
        c.highest = values[i] > c.highest ? values[i] : c.highest;
        c.sum += values[i];
        c.squares += (double)values[i] * values[i];
    }
    w->group->channels[channel] = c;
}

static void count_values(watched *w, int64_t channel, const float *values, int count) {
    const pc_group *g = w->group;
    float factor = g->factors ? g->factors[channel] : 1, to_bin = BINS / (g->highest - g->lowest);
    double weight = w->importance[channel] * factor * factor;
    for (int i = 0; i < count; i++)
        if (values[i] != 0)
            w->bins[(int)fminf(fmaxf((values[i] / factor - g->lowest) * to_bin, 0), BINS - 1)] += weight;
}

/* Calls `visit` for each run of elements of one channel. */
static void each_run(watched *w, const precast_tensor *tensor, run_fn *visit) {
    const pc_group *g = w->group;
    int64_t count = pc_tensor_elements(tensor), channel = 0;
    int64_t inner = g->channels_first ? count / tensor->shape[0] / g->channel_count : 1, left = inner;
    for (int64_t first = 0; first < count; first += PIECE) {
        float values[PIECE];
        int size = (int)PC_MIN(PIECE, count - first);
        pc_read_floats(tensor, first, size, values);
        for (int done = 0, run; done < size; done += run) {
            run = (int)PC_MIN(left, size - done);
            visit(w, channel, values + done, run);
            left -= run;
            channel = left ? channel : channel + 1 == g->channel_count ? 0 : channel + 1;
            left = left ? left : inner;
        }
    }
}

static void watch(pc_quantizer *q, const char *name, const precast_tensor *tensor, void *by_name) {
    for (watched *w = pc_table_get_text(by_name, name); w; w = w->next) {
        pc_group *g = w->group;
        /* The branches of an If may use one name for different things. */
        if (g->reason || (w->bins && !g->channels_first) || tensor->dtype != g->dtype ||
            tensor->rank <= g->channels_first || !pc_tensor_elements(tensor) ||
            tensor->shape[g->channels_first ? 1 : tensor->rank - 1] != g->channel_count)
            continue;
        if (!g->channels)
            g->channels = PC_ARRAY(q->arena, pc_channel, g->channel_count);
        if (!w->bins)
            g->rows += (double)pc_tensor_elements(tensor) / (double)g->channel_count;
        each_run(w, tensor, w->bins ? count_values : widen_channel);
    }
}

/* ---- Moving outliers into the weights ---- */

typedef struct balance {
    pc_quantizer *q;
    watched *w;
    /* By channel: the greatest size of a weight, and their sum of squares. */
    float *largest;
    double *energy;
    /* Some of the columns: each one's greatest size by channel, and how many sums of a channel it stands for. */
    PC_VEC(float *) columns;
    PC_VEC(double) shares;
    double usual_energy;
} balance;

static void survey_weights(pc_arena *arena, balance *b, const pc_site *site) {
    const pc_group *g = site->group;
    const float *weights = pc_site_weights(arena, site);
    int64_t groups = g->channel_count / site->channels, stride = (site->columns + TRIED_COLUMNS - 1) / TRIED_COLUMNS;
    for (int64_t column = 0; column < site->columns; column++) {
        float *sizes = column % stride ? NULL : PC_ARRAY(arena, float, g->channel_count);
        int64_t first = column / PC_MAX(site->columns / groups, 1) % groups * site->channels;
        for (int64_t channel = 0; channel < site->channels; channel++) {
            const float *taps = weights + pc_weight_offset(site, column, channel);
            for (int64_t t = 0; t < site->taps; t++) {
                b->largest[first + channel] = fmaxf(b->largest[first + channel], fabsf(taps[t]));
                b->energy[first + channel] += (double)taps[t] * taps[t];
                if (sizes)
                    sizes[first + channel] = fmaxf(sizes[first + channel], fabsf(taps[t]));
            }
        }
        if (sizes) {
            PC_PUSH(arena, b->columns, sizes);
            PC_PUSH(arena, b->shares, (double)(stride * site->taps) / (double)groups);
        }
    }
}

static void set_range(pc_group *g, const float *factors) {
    g->lowest = g->highest = 0;
    for (int64_t c = 0; c < g->channel_count; c++) {
        g->lowest = fminf(g->lowest, g->channels[c].lowest / (factors ? factors[c] : 1));
        g->highest = fmaxf(g->highest, g->channels[c].highest / (factors ? factors[c] : 1));
    }
}

/* Of rounding both operands with nothing clipped, up to a constant factor. */
static double expected_error(const balance *b, const float *factors) {
    pc_group *g = b->w->group;
    set_range(g, factors);
    double step = (g->highest - g->lowest) / STEPS, gain = 0, power = 0, weight_steps = 0;
    for (int64_t c = 0; c < g->channel_count; c++) {
        gain += b->w->importance[c] * factors[c] * factors[c];
        power += g->channels[c].squares / g->rows / factors[c] / factors[c];
    }
    for (int i = 0; i < b->columns.count; i++) {
        double largest = 0;
        for (int64_t c = 0; c < g->channel_count; c++)
            largest = fmax(largest, b->columns.items[i][c] * factors[c]);
        weight_steps += b->shares.items[i] * pow(largest / INT8_MAX, 2);
    }
    return step * step * gain + weight_steps * power / b->usual_energy;
}

/* The mean of sizes, in which no outlier counts for more than a few of the others. */
static double usual_size(const float *sizes, int64_t count) {
    enum { ROUNDS = 4, OUTLIER = 4 };
    double usual = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double sum = 0;
        for (int64_t c = 0; c < count; c++)
            sum += fmin(sizes[c], OUTLIER * usual);
        usual = sum / (double)count;
    }
    return usual;
}

/* With a `strength` of 1 every channel of the input gets the same extent, and with 0 every channel of the weights. The
 * factors are powers of two where they must pass through 16 bits, which then hold them and their inverses exactly. */
static void make_factors(const balance *b, double strength, float *factors) {
    const pc_group *g = b->w->group;
    for (int64_t c = 0; c < g->channel_count; c++)
        factors[c] = fmaxf(-g->channels[c].lowest, g->channels[c].highest);
    double extents = usual_size(factors, g->channel_count), sizes = usual_size(b->largest, g->channel_count);
    for (int64_t c = 0; c < g->channel_count; c++) {
        double extent = fmax(factors[c] / extents, least_extent(g));
        double size = sizes > 0 ? fmax(b->largest[c] / sizes, least_extent(g)) : 1;
        double factor = pow(extent, strength) / pow(size, 1 - strength);
        factors[c] = (float)(g->dtype == PRECAST_FLOAT32 ? factor : exp2(rint(log2(factor))));
    }
}

static void balance_group(pc_arena *arena, void *user) {
    static const double strengths[] = {0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1};
    balance *b = user;
    pc_group *g = b->w->group;
    size_t count = (size_t)g->channel_count;
    b->largest = PC_ARRAY(arena, float, count);
    b->energy = PC_ARRAY(arena, double, count);
    for (int i = 0; i < g->sites.count; i++)
        survey_weights(arena, b, g->sites.items[i]);
    float *factors = PC_ARRAY(arena, float, count), *best = NULL;
    for (size_t c = 0; c < count; c++)
        b->usual_energy += b->energy[c] / (double)count;
    b->usual_energy = b->usual_energy > 0 ? b->usual_energy : 1;
    for (size_t c = 0; c < count; c++) {
        b->w->importance[c] = b->energy[c] / b->usual_energy + g->has_residual;
        factors[c] = 1;
    }
    double least = WORTHWHILE * expected_error(b, factors);
    for (int i = 0; i < PC_COUNT(strengths); i++) {
        make_factors(b, strengths[i], factors);
        double error = expected_error(b, factors);
        if (error < least) {
            least = error;
            best = pc_copy(arena, factors, count * sizeof *factors);
        }
    }
    g->factors = best ? pc_copy(b->q->arena, best, count * sizeof *best) : NULL;
    set_range(g, g->factors);
}

/* ---- Clipping ---- */

static double clipped_error(const watched *w, double lowest, double highest) {
    const pc_group *g = w->group;
    double error = 0, rounding = pow((highest - lowest) / STEPS, 2) / 12;
    for (int bin = 0; bin < BINS; bin++) {
        double value = g->lowest + (g->highest - g->lowest) * (bin + 0.5) / BINS;
        double beyond = PC_MAX(PC_MAX(lowest - value, value - highest), 0);
        error += w->bins[bin] * (rounding + CLIPPING_WEIGHT * beyond * beyond);
    }
    return error;
}

static void clip(const watched *w) {
    enum { TRIES = 32 };
    pc_group *g = w->group;
    double ends[2] = {g->lowest, g->highest}, whole[2] = {g->lowest, g->highest};
    double least = clipped_error(w, ends[0], ends[1]);
    for (int turn = 0; turn < 4; turn++)
        for (int kept = TRIES; kept >= TRIES / 4; kept--) {
            double trial[2] = {ends[0], ends[1]};
            trial[turn % 2] = whole[turn % 2] * kept / TRIES;
            double error = clipped_error(w, trial[0], trial[1]);
            if (error < least) {
                least = error;
                ends[turn % 2] = trial[turn % 2];
            }
        }
    g->lowest = (float)ends[0];
    g->highest = (float)ends[1];
}

/* ---- The whole ---- */

static void judge(const pc_quantizer *q, pc_group *g) {
    double squares = 0;
    for (int64_t c = 0; g->channels && c < g->channel_count; c++)
        squares += g->channels[c].squares;
    if (q->to == PRECAST_INT4) {
        g->channels = isfinite(squares) && squares > 0 ? g->channels : NULL;
        return;
    }
    if (!g->channels || !isfinite(squares) || squares == 0) {
        g->reason = !g->channels   ? "no sample reaches it"
                    : squares == 0 ? "its input is 0 on all the samples"
                                   : "its input is not finite on the samples";
        return;
    }
    set_range(g, NULL);
    g->cost = 0;
    for (int i = 0; i < g->sites.count; i++) {
        const pc_attribute *strides = pc_find_attribute(g->sites.items[i]->node, "strides");
        double operations = g->rows * (double)pc_tensor_elements(g->sites.items[i]->source);
        for (int axis = 0; strides && strides->ints && axis < strides->count; axis++)
            operations /= (double)PC_MAX(strides->ints[axis], 1);
        g->cost += operations;
    }
    if (q->to != PRECAST_INT8) {
        g->lowest *= FLOAT_HEADROOM;
        g->highest *= FLOAT_HEADROOM;
    }
}

void pc_calibrate(pc_quantizer *q) {
    pc_table by_name = {.arena = q->arena};
    pc_strings names = {0};
    PC_VEC(watched *) all = {0};
    for (int i = 0; i < q->groups.count; i++) {
        pc_group *g = q->groups.items[i];
        if (g->reason)
            continue;
        watched *w = pc_copy(q->arena, &(watched){g, .next = pc_table_get_text(&by_name, g->input)}, sizeof *w);
        pc_table_put_text(&by_name, g->input, w);
        PC_PUSH(q->arena, names, g->input);
        PC_PUSH(q->arena, all, w);
    }
    pc_watch_samples(q, "measuring channels", &names, watch, &by_name);
    for (int i = 0; i < all.count; i++)
        judge(q, all.items[i]->group);
    if (q->to != PRECAST_INT8)
        return;
    names.count = 0;
    for (int i = 0; i < all.count; i++) {
        watched *w = all.items[i];
        pc_quantize_progress(q, "moving outliers", i, all.count);
        w->importance = PC_ARRAY(q->arena, double, w->group->channel_count);
        w->bins = PC_ARRAY(q->arena, double, BINS);
        if (!w->group->reason)
            pc_check(pc_with_arena(balance_group, &(balance){q, w}));
        if (!w->group->reason && w->group->channels_first)
            PC_PUSH(q->arena, names, w->group->input);
    }
    if (names.count)
        pc_watch_samples(q, "measuring ranges", &names, watch, &by_name);
    for (int i = 0; i < all.count; i++) {
        pc_group *g = all.items[i]->group;
        if (g->reason)
            continue;
        if (g->channels_first)
            clip(all.items[i]);
        g->lowest *= headroom(g);
        g->highest *= headroom(g);
    }
}
