/* 3x3 convolutions by Winograd's F(2x2, 3x3): each *square* of 2x2 outputs takes 16 products a channel
 * where the plain sum takes 36. The inputs and weights are transformed into 16 *planes*, each plane is
 * a matrix product, and the results are transformed back. The transforms only add and halve, so the
 * rounding error is about that of the plain sum. But they subtract an infinity from itself, so an output that is not
 * finite is summed again in the plain way. */
#include <math.h>
#include <string.h>

#include "backend/cpu/conv.h"

#define PLANES 16
#define BLOCK_SQUARES 60
/* With fewer channels the transforms cost more than they save. */
#define FEWEST_CHANNELS 24

/* Weights from a file may lie at any address. */
typedef float stored_float __attribute__((aligned(1), may_alias));

/* Round weights, as in an identity or a difference, give exact products. The transforms would round those at the size
 * of the largest input near by. A dead filter has nothing to lose. */
static bool is_exact_filter(const stored_float *taps, int64_t count) {
    enum { FINE_BITS = (1 << 20) - 1 };
    bool alive = false;
    for (int64_t i = 0; i < count; i++) {
        if (pc_scalar_to_bits(PRECAST_FLOAT32, (pc_scalar){.f = taps[i]}) & FINE_BITS)
            return false;
        alive |= isnormal(taps[i]);
    }
    return alive;
}

static bool has_exact_filter(const pc_tensor *weights) {
    const int64_t count = 9 * weights->shape.dims[3]->lo;
    for (int64_t output = 0; weights->data && output < weights->shape.dims[0]->lo; output++)
        if (is_exact_filter((const stored_float *)weights->data + output * count, count))
            return true;
    return false;
}

bool pc_winograd_applies(const pc_step *step) {
    const pc_conv *conv = &step->conv;
    const pc_tensor *weights = step->inputs.items[1];
    if (conv->rank != 2 || conv->groups != 1 || weights->dtype != PRECAST_FLOAT32)
        return false;
    const pc_expr *dims = weights->shape.dims;
    for (int axis = 0; axis < 2; axis++)
        if (!pc_is_int(dims[axis + 1], 3) || conv->strides[axis] != 1 || conv->dilations[axis] != 1)
            return false;
    return dims[0]->lo >= FEWEST_CHANNELS && dims[3]->lo >= FEWEST_CHANNELS && !has_exact_filter(weights);
}

/* A small image wastes much of its edge squares, and then waits for the larger weights. */
bool pc_winograd_pays(const pc_conv_run *run) {
    return run->output[PC_Y] >= 2 && run->output[PC_X] >= 2 && run->output[PC_Y] * run->output[PC_X] >= 36;
}

typedef struct winograd_run {
    const pc_conv_run *conv;
    const pc_isa *isa;
    char *packed;          /* one right operand, in which the planes lie side by side */
    int64_t plane_columns; /* the outputs, in whole panels */
    int64_t down, across, squares;
    pc_cut cut; /* its rows are squares */
} winograd_run;

/* ---- Weights ---- */

static void transform_taps(const float *taps, ptrdiff_t stride, float *out, ptrdiff_t out_stride) {
    float first = taps[0], middle = taps[stride], last = taps[2 * stride];
    out[0] = first;
    out[out_stride] = (first + last + middle) / 2;
    out[2 * out_stride] = (first + last - middle) / 2;
    out[3 * out_stride] = last;
}

/* From one output's [3][3][channels] to [planes][channels], with `pitch` between planes. */
static void transform_weights(const float *taps, ptrdiff_t channels, float *planes, ptrdiff_t pitch) {
    for (ptrdiff_t c = 0; c < channels; c++) {
        float half[4][3];
        for (ptrdiff_t x = 0; x < 3; x++)
            transform_taps(taps + x * channels + c, 3 * channels, &half[0][x], 3);
        for (ptrdiff_t y = 0; y < 4; y++)
            transform_taps(half[y], 1, planes + 4 * y * pitch + c, pitch);
    }
}

/* The memory holds one output's taps, then [outputs of a panel][planes][channels]. */
static void pack_panels(const void *user, void *memory, int64_t from, int64_t to) {
    const winograd_run *run = user;
    int64_t channels = run->conv->channels, width = run->isa->products->panel;
    size_t taps_size = (size_t)(9 * channels) * sizeof(float);
    float *taps = memory, *planes = taps + 9 * channels;
    for (int64_t panel = from; panel < to; panel++) {
        int64_t present = PC_MIN(width, run->conv->product.columns - panel * width);
        for (int64_t i = 0; i < present; i++) {
            memcpy(taps, run->conv->weights + (size_t)(panel * width + i) * taps_size, taps_size);
            transform_weights(taps, channels, planes + i * PLANES * channels, channels);
        }
        for (int64_t plane = 0; plane < PLANES; plane++) {
            pc_matrix part = {(const char *)(planes + plane * channels), PRECAST_FLOAT32, {1, PLANES * channels}};
            pc_pack_panel(run->isa, part, (int)present, channels, PLANES * run->plane_columns,
                          plane * run->plane_columns + panel * width, run->packed);
        }
    }
}

static pc_status find_weights(winograd_run *run) {
    const pc_product *product = &run->conv->product;
    int64_t channels = run->conv->channels, width = run->isa->products->panel;
    size_t size = (size_t)(PLANES * run->plane_columns * channels) * sizeof(float);
    pc_cpu_work work = {.count = run->plane_columns / width,
                        .operations = (double)size,
                        .memory = (size_t)((9 + PLANES * width) * channels) * sizeof(float),
                        .run = pack_panels,
                        .user = run};
    return pc_pack_once(((const pc_conv_kernel *)product->kernel)->winograd, size, product->call, &work, &run->packed);
}

/* ---- Blocks ---- */

#define INPUT_PLANE ((ptrdiff_t)BLOCK_SQUARES * PC_LEFT_PITCH)

/* The machine for the stores follows this. */
typedef struct thread_memory {
    float inputs[PLANES * INPUT_PLANE];
    float sums[PLANES * (BLOCK_SQUARES * PC_BLOCK_COLUMNS + 16)];
    float lines[2][2 * BLOCK_SQUARES * PC_BLOCK_COLUMNS];
    float zeros[PC_PASS_DEPTH];
} thread_memory;

typedef struct square {
    int64_t image, y, x; /* of its first output */
} square;

static square square_at(const winograd_run *run, int64_t index) {
    return (square){index / run->across / run->down, index / run->across % run->down * 2, index % run->across * 2};
}

static void start_thread(const void *user, void *memory) {
    const pc_product *product = &((const winograd_run *)user)->conv->product;
    thread_memory *own = memory;
    memset(own->zeros, 0, sizeof own->zeros);
    pc_machine_start(own + 1, product->kernel->stores, product->call, PC_TILE);
}

static void transform_inputs(const winograd_run *run, thread_memory *memory, int64_t first_square, int squares,
                             int64_t first_channel) {
    const pc_conv_run *conv = run->conv;
    int channels = (int)PC_MIN(PC_PASS_DEPTH, conv->channels - first_channel);
    for (ptrdiff_t i = 0; i < squares; i++) {
        square at = square_at(run, first_square + i);
        const float *pixels[PLANES];
        for (int p = 0; p < PLANES; p++) {
            int64_t y = at.y - conv->pads[PC_Y] + p / 4, x = at.x - conv->pads[PC_X] + p % 4;
            pixels[p] = memory->zeros;
            if ((uint64_t)y < (uint64_t)conv->input[PC_Y] && (uint64_t)x < (uint64_t)conv->input[PC_X])
                pixels[p] = (const float *)conv->image + first_channel +
                            ((at.image * conv->input[PC_Y] + y) * conv->input[PC_X] + x) * conv->channels;
        }
        run->isa->products->winograd_input(channels, pixels, memory->inputs + i * PC_LEFT_PITCH, INPUT_PLANE);
    }
}

/* The padding keeps the planes in different cache sets. */
static int64_t sums_plane(const pc_multiplication *job) {
    return job->rows * job->pitch + 16;
}

static void multiply_planes(const winograd_run *run, thread_memory *memory, const pc_multiplication *job,
                            int64_t first_channel) {
    pc_multiplication plane = *job;
    plane.accumulate = first_channel > 0;
    for (ptrdiff_t p = 0; p < PLANES; p++) {
        const char *following = pc_packed_panel(&plane, first_channel, p + 1 < PLANES ? run->plane_columns : 0);
        pc_multiply_pass(&plane, first_channel, memory->inputs + p * INPUT_PLANE, NULL, following);
        plane.first_column += run->plane_columns;
        plane.sums += sums_plane(job);
    }
}

/* The output at a pixel, by the plain sum. Its parts let the compiler use vectors. */
static float plain_sum(const pc_conv_run *conv, square at, int64_t column) {
    enum { PARTS = 16 };
    float parts[PARTS] = {0}, sum = 0;
    int64_t channels = conv->channels, whole = channels / PARTS * PARTS;
    for (int tap = 0; tap < 9; tap++) {
        int64_t y = at.y - conv->pads[PC_Y] + tap / 3, x = at.x - conv->pads[PC_X] + tap % 3;
        if ((uint64_t)y >= (uint64_t)conv->input[PC_Y] || (uint64_t)x >= (uint64_t)conv->input[PC_X])
            continue;
        const float *pixel =
            (const float *)conv->image + ((at.image * conv->input[PC_Y] + y) * conv->input[PC_X] + x) * channels;
        const stored_float *weights = (const stored_float *)conv->weights + (column * 9 + tap) * channels;
        for (int64_t c = 0; c < whole; c += PARTS)
            for (int i = 0; i < PARTS; i++)
                parts[i] += pixel[c + i] * weights[c + i];
        for (int64_t c = whole; c < channels; c++)
            sum += pixel[c] * weights[c];
    }
    for (int i = 0; i < PARTS; i++)
        sum += parts[i];
    return sum;
}

static bool are_finite(const float *values, int count) {
    int others = 0;
    for (int i = 0; i < count; i++)
        others |= !(fabsf(values[i]) < INFINITY);
    return !others;
}

static void mend_pixel(const pc_conv_run *conv, const pc_multiplication *job, square at, float *outputs) {
    if (are_finite(outputs, job->columns))
        return;
    for (int i = 0; i < job->columns; i++)
        outputs[i] = isfinite(outputs[i]) ? outputs[i] : plain_sum(conv, at, job->first_column + i);
}

/* Finishes the squares from `first` on that lie side by side, and returns how many they are. */
static int store_line(const winograd_run *run, thread_memory *memory, const pc_multiplication *job, square at,
                      int first) {
    const int64_t *output = run->conv->output;
    int count = (int)PC_MIN(job->rows - first, run->across - at.x / 2);
    for (int64_t i = 0; i < count; i++)
        run->isa->products->winograd_output((int)job->pitch, job->sums + (first + i) * job->pitch, sums_plane(job),
                                            memory->lines[0] + 2 * i * job->pitch,
                                            memory->lines[1] + 2 * i * job->pitch);
    for (int line = 0; line < 2 && at.y + line < output[PC_Y]; line++) {
        int64_t position[] = {0, (at.image * output[PC_Y] + at.y + line) * output[PC_X] + at.x, job->first_column};
        int pixels = (int)PC_MIN(2 * (int64_t)count, output[PC_X] - at.x);
        for (int64_t i = 0; i < pixels; i++)
            mend_pixel(run->conv, job, (square){at.image, at.y + line, at.x + i}, memory->lines[line] + i * job->pitch);
        pc_machine_run_block((pc_machine *)(memory + 1), position,
                             &(pc_sums){memory->lines[line], PC_F32, job->pitch, pixels, job->columns});
    }
    return count;
}

static void run_block(const winograd_run *run, thread_memory *memory, int64_t item) {
    int64_t first_square = item / run->cut.column_blocks * run->cut.rows;
    pc_multiplication job = {.isa = run->isa,
                             .rows = (int)PC_MIN(run->cut.rows, run->squares - first_square),
                             .depth = run->conv->channels,
                             .right = {run->packed, PRECAST_FLOAT32},
                             .first_column = item % run->cut.column_blocks * run->cut.columns,
                             .packed_columns = PLANES * run->plane_columns,
                             .sums = memory->sums};
    job.columns = (int)PC_MIN(run->cut.columns, run->conv->product.columns - job.first_column);
    job.pitch = pc_packed_elements(run->isa, 1, job.columns);
    for (int64_t channel = 0; channel < job.depth; channel += PC_PASS_DEPTH) {
        transform_inputs(run, memory, first_square, job.rows, channel);
        multiply_planes(run, memory, &job, channel);
    }
    for (int done = 0; done < job.rows;)
        done += store_line(run, memory, &job, square_at(run, first_square + done), done);
}

static void run_blocks(const void *user, void *memory, int64_t from, int64_t to) {
    for (int64_t item = from; item < to; item++)
        run_block(user, memory, item);
}

pc_status pc_winograd_run(const pc_conv_run *conv) {
    const pc_product *product = &conv->product;
    winograd_run run = {conv, product->kernel->base.isa};
    run.plane_columns = pc_packed_elements(run.isa, 1, product->columns);
    run.down = pc_pieces(conv->output[PC_Y], 2);
    run.across = pc_pieces(conv->output[PC_X], 2);
    run.squares = conv->images * run.down * run.across;
    if (!run.squares)
        return NULL;
    PC_TRY(find_weights(&run));

    double operations = pc_product_operations(product) / 2;
    run.cut = pc_choose_cut(run.isa, 1, run.squares, product->columns, BLOCK_SQUARES,
                            pc_cpu_useful_threads(product->call, operations));
    pc_cpu_work work = {run.cut.row_blocks * run.cut.column_blocks,
                        operations,
                        sizeof(thread_memory) + pc_machine_size(product->kernel->stores),
                        start_thread,
                        run_blocks,
                        &run};
    return pc_cpu_share(product->call, &work);
}
