/* Turns weights into codes: 8 bits with a scale for each column, or 4 with a scale and a zero point for each block. */
#include <float.h>
#include <math.h>

#include "backend/cpu/isa.h"
#include "ir/value.h"
#include "quantize/quantize.h"

enum { STRIP = 16 }; /* the columns of one task: a cache line of each row where the columns come last */

float *pc_site_weights(pc_arena *arena, const pc_site *site) {
    const precast_tensor *source = site->source;
    int64_t count = pc_tensor_elements(source);
    float *weights = PC_ARRAY(arena, float, count);
    if (!site->transposed) {
        pc_read_floats(source, 0, count, weights);
        return weights;
    }
    int64_t rows = source->shape[0], length = source->shape[1];
    float *lines = PC_ARRAY(arena, float, STRIP *length);
    for (int64_t first = 0; first < rows; first += STRIP) {
        int64_t some = PC_MIN(STRIP, rows - first);
        pc_read_floats(source, first * length, some * length, lines);
        for (int64_t i = 0; i < length; i++)
            for (int64_t row = 0; row < some; row++)
                weights[i * rows + first + row] = lines[row * length + i];
    }
    return weights;
}

float pc_stored_scale(precast_dtype dtype, float scale) {
    uint64_t bits = pc_scalar_to_bits(dtype, (pc_scalar){.f = fmaxf(scale, FLT_MIN)});
    double stored = pc_scalar_from_bits(dtype, bits).f;
    return (float)(stored < scale || stored == 0 ? pc_scalar_from_bits(dtype, bits + 1).f : stored);
}

typedef struct encoding {
    pc_quantizer *q;
    pc_site *site;
    float *weights;
} encoding;

/* ---- Eight bits ---- */

/* The channel of the input that a column's weights of `channel` meet. */
static int64_t input_channel(const pc_site *site, int64_t column, int64_t channel) {
    int64_t groups = site->group->channel_count / site->channels;
    return groups == 1 ? channel : column / PC_MAX(site->columns / groups, 1) % groups * site->channels + channel;
}

/* Rounding errors add up to a shift of the result wherever the input's mean is not 0. So a weight that lies almost half
 * way between two codes takes the one that cancels the shift so far. */
static float round_against(float exact, double mean, double *shift) {
    float code = rintf(exact), other = code + (exact > code ? 1.0F : -1.0F);
    if (fabsf(exact - code) > 0.4F && fabsf(other) <= INT8_MAX &&
        fabs(*shift + mean * (other - exact)) < fabs(*shift + mean * (code - exact)))
        code = other;
    *shift += mean * (code - exact);
    return code;
}

/* Rounds one channel's taps, which are in units of the scale. Neighbouring pixels are much alike, so a tap's error is
 * mostly cancelled by passing it on to the taps beside and below it. */
static void round_taps(const pc_site *site, float *taps, double mean, double *shift) {
    const float likeness = 0.8F;
    int64_t width = site->taps > 1 ? site->source->shape[site->source->rank - 1] : 1;
    for (int64_t t = 0; t < site->taps; t++) {
        float exact = fminf(fmaxf(taps[t], -INT8_MAX), INT8_MAX);
        taps[t] = round_against(exact, mean, shift);
        bool beside = (t + 1) % width != 0, below = t + width < site->taps;
        float share = likeness * (exact - taps[t]), corner = beside && below ? -likeness * share : 0;
        if (beside)
            taps[t + 1] += share;
        if (below)
            taps[t + width] += share;
        if (beside && below)
            taps[t + width + 1] += corner;
        *shift += mean * (share * (float)(beside + below) + corner);
    }
}

/* Leaves the codes in `weights`, as floats. */
static void encode_columns(void *user, int64_t strip, int worker) {
    (void)worker;
    const encoding *job = user;
    const pc_site *site = job->site;
    const pc_group *g = site->group;
    int64_t first = strip * STRIP, count = PC_MIN(STRIP, site->columns - first);
    bool whole = site->codes.dtype == PRECAST_INT8;
    float scales[STRIP] = {0}, most = whole ? INT8_MAX : (float)pc_dtype_highest(site->codes.dtype).f;
    double shifts[STRIP] = {0};
    for (int64_t channel = 0; channel < site->channels; channel++)
        for (int64_t i = 0; i < count; i++) {
            float *taps = job->weights + pc_weight_offset(site, first + i, channel);
            float factor = g->factors ? g->factors[input_channel(site, first + i, channel)] : 1;
            for (int64_t t = 0; t < site->taps; t++) {
                taps[t] *= factor;
                scales[i] = PC_MAX(scales[i], fabsf(taps[t]));
            }
        }
    for (int64_t i = 0; i < count; i++) {
        scales[i] = pc_stored_scale(g->dtype, scales[i] > 0 ? scales[i] / most : 1);
        pc_store_scalar(g->dtype, site->scales.data, first + i, (pc_scalar){.f = scales[i]});
    }
    for (int64_t channel = 0; channel < site->channels; channel++)
        for (int64_t i = 0; i < count; i++) {
            float *taps = job->weights + pc_weight_offset(site, first + i, channel);
            int64_t c = input_channel(site, first + i, channel);
            double mean = g->channels ? g->channels[c].sum / (g->factors ? g->factors[c] : 1) : 0;
            for (int64_t t = 0; t < site->taps; t++)
                taps[t] /= scales[i];
            if (whole)
                round_taps(site, taps, mean, &shifts[i]);
        }
}

static void encode_bytes(encoding *job) {
    enum { PIECE = 1 << 20 };
    pc_site *site = job->site;
    site->scales = pc_blank_tensor(job->q->arena, site->group->dtype, 1, &site->columns);
    site->zeros = pc_blank_tensor(job->q->arena, site->codes.dtype, 1, &site->columns);
    pc_parallel_for(job->q->threads, (site->columns + STRIP - 1) / STRIP, encode_columns, job);
    const pc_element_loops *loops = pc_usable_isa(0)->elements;
    pc_unary_loop *store = (pc_is_float(site->codes.dtype) ? loops->encode : loops->saturate)[site->codes.dtype];
    for (int64_t done = 0, count = pc_tensor_elements(&site->codes); done < count; done += PIECE)
        store((int)PC_MIN(PIECE, count - done), (char *)site->codes.data + done, job->weights + done);
}

/* ---- Four bits ---- */

typedef struct grid {
    float scale, zero;
} grid;

/* Less the zero point. Adding and taking away 1.5 * 2^23 rounds, in a form that compilers vectorise. */
static inline float nearest_level(float weight, grid g) {
    float level = weight / g.scale + 0x1.8p23F - 0x1.8p23F;
    return PC_MIN(PC_MAX(level, -g.zero), 15 - g.zero);
}

static float block_error(const float *weights, const float *importance, grid g) {
    enum { LANES = 8 };
    float sums[LANES] = {0}, total = 0;
    for (int first = 0; first < PC_INT4_BLOCK; first += LANES)
        for (int i = 0; i < LANES; i++) {
            float error = nearest_level(weights[first + i], g) * g.scale - weights[first + i];
            sums[i] += importance[first + i] * error * error;
        }
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total;
}

/* The grid from the least weight to the greatest is seldom the best, since the zero point must be whole. */
static grid choose_grid(const float *weights, const float *importance) {
    static const float stretches[] = {1, 1.04F, 0.98F, 0.96F, 0.94F, 0.92F, 0.9F, 0.87F};
    float lowest = 0, highest = 0, least = INFINITY;
    for (int i = 0; i < PC_INT4_BLOCK; i++) {
        lowest = PC_MIN(lowest, weights[i]);
        highest = PC_MAX(highest, weights[i]);
    }
    grid best = {1, 8};
    for (int i = 0; highest - lowest > 16 * FLT_MIN && i < PC_COUNT(stretches); i++) {
        grid g = {(highest - lowest) / 15 * stretches[i]};
        g.zero = fminf(fmaxf(rintf(7.5F - (lowest + highest) / 2 / g.scale), 0), 15);
        float error = block_error(weights, importance, g);
        if (error < least) {
            least = error;
            best = g;
        }
    }
    return best;
}

static void encode_blocks(void *user, int64_t block, int worker) {
    (void)worker;
    const encoding *job = user;
    const pc_site *site = job->site;
    const pc_group *g = site->group;
    int64_t first = block * PC_INT4_BLOCK, blocks = site->channels / PC_INT4_BLOCK;
    float powers[PC_INT4_BLOCK], usual = 0;
    for (int i = 0; i < PC_INT4_BLOCK; i++) {
        powers[i] = g->channels ? (float)(g->channels[first + i].squares / g->rows) : 1;
        usual += powers[i] / PC_INT4_BLOCK;
    }
    for (int64_t column = 0; column < site->columns; column++) {
        float weights[PC_INT4_BLOCK], importance[PC_INT4_BLOCK], size = 0;
        for (int i = 0; i < PC_INT4_BLOCK; i++) {
            weights[i] = job->weights[pc_weight_offset(site, column, first + i)];
            size += fabsf(weights[i]) / PC_INT4_BLOCK;
        }
        /* A model leans on its large weights more than the squared error says. */
        for (int i = 0; i < PC_INT4_BLOCK; i++)
            importance[i] = (powers[i] + usual / 16 + FLT_MIN) * (size + fabsf(weights[i]));
        grid chosen = choose_grid(weights, importance);
        chosen.scale = pc_stored_scale(g->dtype, chosen.scale);
        int64_t at = site->columns_last ? block * site->columns + column : column * blocks + block;
        pc_store_scalar(g->dtype, site->scales.data, at, (pc_scalar){.f = chosen.scale});
        ((uint8_t *)site->zeros.data)[at] = (uint8_t)chosen.zero;
        for (int i = 0; i < PC_INT4_BLOCK; i++)
            ((uint8_t *)site->codes.data)[pc_weight_offset(site, column, first + i)] =
                (uint8_t)(nearest_level(weights[i], chosen) + chosen.zero);
    }
}

static void encode_nibbles(encoding *job) {
    pc_site *site = job->site;
    int64_t shape[2] = {site->codes.shape[0], site->codes.shape[1]};
    shape[!site->columns_last] /= PC_INT4_BLOCK;
    site->scales = pc_blank_tensor(job->q->arena, site->group->dtype, 2, shape);
    site->zeros = pc_blank_tensor(job->q->arena, PRECAST_UINT4, 2, shape);
    pc_parallel_for(job->q->threads, site->channels / PC_INT4_BLOCK, encode_blocks, job);
}

/* ---- Each site ---- */

static void encode(pc_arena *arena, void *user) {
    encoding *job = user;
    pc_site *site = job->site;
    const precast_tensor *source = site->source;
    job->weights = pc_site_weights(arena, site);
    for (int64_t i = 0, count = pc_tensor_elements(source); i < count; i++)
        if (!isfinite(job->weights[i])) {
            site->group->reason = "its weights are not all finite";
            return;
        }
    precast_dtype dtype = job->q->to == PRECAST_INT4 ? PRECAST_UINT4 : job->q->to;
    site->codes = pc_blank_tensor(job->q->arena, dtype, source->rank,
                                  site->transposed ? (int64_t[]){source->shape[1], source->shape[0]} : source->shape);
    (dtype == PRECAST_UINT4 ? encode_nibbles : encode_bytes)(job);
}

void pc_encode_weights(pc_quantizer *q) {
    for (int i = 0; i < q->groups.count; i++) {
        const pc_group *group = q->groups.items[i];
        pc_quantize_progress(q, "encoding weights", i, q->groups.count);
        for (int j = 0; j < group->sites.count && !group->reason; j++)
            pc_check(pc_with_arena(encode, &(encoding){q, group->sites.items[j]}));
    }
}
