/* Gives convolutions the forms that run fastest. The maps that this adds fuse with whatever makes the
 * input, which for an image is the transposition to channels-last. */
#include "build/passes/codes.h"

enum {
    FEW_CHANNELS = 8,
    SMALL_PATCH = 32,   /* elements: writing such patches out costs less than padding their channels */
    MOST_REPEATS = 4,   /* of one pixel, in the windows that are written out */
    ELEMENT_COST = 300, /* products that take as long as writing one more element out and reading it back */
    WIDEST_PIXEL = 64,  /* channels; a map gathers more at a fraction of the speed of memory */
    FEW_FILTERS = 128,  /* with fewer, loading the windows takes as long as multiplying by this many */
};

static int64_t round_up(int64_t size, int64_t multiple) {
    return (size + multiple - 1) / multiple * multiple;
}

static int64_t channels_of(const pc_step *step) {
    return step->inputs.items[1]->shape.dims[step->conv.rank + 1]->value.i;
}

/* The channels in 16 bytes, where floats may yet take 16 bits. */
static int64_t alignment_of(const pc_step *step) {
    return pc_is_byte_code(step->inputs.items[0]->dtype) ? 16 : 8;
}

static int64_t kernel_size(const pc_step *step, int axis) {
    return step->inputs.items[1]->shape.dims[axis + 1]->value.i;
}

static int64_t taps_of(const pc_step *step) {
    int64_t taps = 1;
    for (int axis = 0; axis < step->conv.rank; axis++)
        taps *= kernel_size(step, axis);
    return taps;
}

/* An element where `guard` holds and the index, past its first axis, is inside; 0 elsewhere. */
static pc_expr read_padded(pc_pass *pass, const pc_tensor *tensor, const pc_index *index, pc_expr guard) {
    for (int axis = 1; axis < tensor->shape.rank; axis++)
        guard = pc_and(guard, pc_within(index->at[axis], tensor->shape.dims[axis]));
    return pc_read_if(pass->plan, tensor, index->at, guard);
}

/* ---- As a matmul ---- */

static bool is_pointwise(const pc_step *step) {
    for (int axis = 0; axis < step->conv.rank; axis++)
        if (kernel_size(step, axis) != 1 || step->conv.strides[axis] != 1 || !pc_is_int(step->conv.pads[axis], 0) ||
            step->conv.output[axis] != step->inputs.items[0]->shape.dims[axis + 1])
            return false;
    return true;
}

static bool has_disjoint_patches(const pc_step *step) {
    for (int axis = 0; axis < step->conv.rank; axis++)
        if (step->conv.strides[axis] < kernel_size(step, axis))
            return false;
    return true;
}

static void become_matmul(pc_step *step, pc_expr a, pc_expr b, pc_expr depth) {
    step->kind = PC_STEP_MATMUL;
    step->label = "conv";
    step->inputs.count = 0;
    step->matmul = (pc_matmul){a, b, depth};
}

/* [images, output pixels..., depth] */
static pc_shape patches_shape(const pc_step *step, pc_expr depth) {
    pc_shape shape = {.rank = step->conv.rank + 2, .dims = {step->inputs.items[0]->shape.dims[0]}};
    for (int axis = 0; axis < step->conv.rank; axis++)
        shape.dims[axis + 1] = step->conv.output[axis];
    shape.dims[shape.rank - 1] = depth;
    return shape;
}

/* Element (outer, depth) of a tensor whose last axis is the depth. */
static pc_expr matrix_element(pc_pass *pass, const pc_tensor *tensor, int outer_var, pc_expr outer, pc_expr depth) {
    pc_expr index[] = {pc_var(outer_var, outer), pc_var(PC_VAR_DEPTH, depth)};
    return pc_element(pass, tensor, pc_reshape_index(pass->pool, &PC_SHAPE(outer, depth), index, &tensor->shape).at);
}

static bool multiply(pc_pass *pass, pc_step *step, const pc_tensor *patches, const pc_tensor *weights) {
    pc_expr depth = patches->shape.dims[patches->shape.rank - 1];
    pc_expr a = matrix_element(pass, patches, PC_VAR_ROW, step->domain.dims[PC_VAR_ROW], depth);
    pc_expr b = matrix_element(pass, weights, PC_VAR_COLUMN, step->domain.dims[PC_VAR_COLUMN], depth);
    if (!pc_fits_operand(pass, &(pc_operand_slot){NULL, PC_VAR_ROW, PC_VAR_DEPTH}, a))
        return false;
    become_matmul(step, a, b, depth);
    return true;
}

/* A patch's element `k` as (channel, taps...), which is the order of an image's own memory. */
static pc_index split_patch(pc_pass *pass, const pc_step *step, pc_expr k) {
    pc_shape patch = {.rank = step->conv.rank + 1, .dims = {pc_int(pass->pool, channels_of(step))}};
    for (int axis = 0; axis < step->conv.rank; axis++)
        patch.dims[axis + 1] = pc_int(pass->pool, kernel_size(step, axis));
    pc_index parts = {0};
    pc_unravel(&patch, k, parts.at);
    return parts;
}

static void multiply_patches(pc_pass *pass, pc_step *step, pc_steps *steps) {
    const pc_conv *conv = &step->conv;
    const pc_tensor *x = step->inputs.items[0], *w = step->inputs.items[1];
    int64_t size = taps_of(step) * channels_of(step);
    pc_expr depth = pc_int(pass->pool, round_up(size, alignment_of(step)));
    int last = conv->rank + 1;

    pc_shape shape = patches_shape(step, depth);
    pc_index at = pc_index_of_domain(&shape), parts = split_patch(pass, step, at.at[last]);
    pc_expr inside = pc_lt(at.at[last], pc_int(pass->pool, size));
    for (int axis = 0; axis < conv->rank; axis++) {
        pc_expr start = pc_sub(pc_muli(at.at[axis + 1], conv->strides[axis]), conv->pads[axis]);
        at.at[axis + 1] = pc_add(start, pc_muli(parts.at[axis + 1], conv->dilations[axis]));
    }
    at.at[last] = parts.at[0];
    pc_tensor *patches = pc_new_map(pass, steps, x->dtype, &shape, read_padded(pass, x, &at, inside));

    shape = PC_SHAPE(w->shape.dims[0], depth);
    at = split_patch(pass, step, pc_var(1, depth));
    at.at[last] = at.at[0];
    at.at[0] = pc_var(0, shape.dims[0]);
    inside = pc_lt(pc_var(1, depth), pc_int(pass->pool, size));
    multiply(pass, step, patches, pc_new_map(pass, steps, w->dtype, &shape, read_padded(pass, w, &at, inside)));
}

/* ---- With aligned channels ---- */

/* How the rows of a spatial axis move into the channels: a new row holds `rows` old ones, and the next starts `step`
 * further on. The kernel then has `taps` rows. None may be padded with zero weights, which would turn an infinity
 * beside the window into NaN, so two taps overlap instead. Integers have no such values, so their taps lie end to end,
 * `apart` new rows from each other. */
typedef struct packing {
    int64_t rows, step, taps, apart;
} packing;

/* Of the first two axes. */
typedef struct packings {
    packing axes[2];
    int count;
} packings;

static int64_t packed_channels(const pc_step *step, const packings *all) {
    int64_t channels = channels_of(step);
    for (int axis = 0; axis < all->count; axis++)
        channels *= all->axes[axis].rows;
    return round_up(channels, alignment_of(step));
}

/* For each pixel of the result, in products, if so many filters are multiplied. */
static double cost_of(const pc_step *step, const packings *all, int64_t filters) {
    double taps = 1, pixels = 1;
    for (int axis = 0; axis < step->conv.rank; axis++) {
        taps *= (double)(axis < all->count ? all->axes[axis].taps : kernel_size(step, axis));
        pixels *= (double)step->conv.strides[axis] / (double)(axis < all->count ? all->axes[axis].step : 1);
    }
    return (double)packed_channels(step, all) * (taps * (double)filters + ELEMENT_COST * pixels);
}

static int64_t filters_of(const pc_step *step) {
    return step->inputs.items[1]->shape.dims[0]->value.i;
}

static packing unpacked(const pc_step *step, int axis) {
    return (packing){1, 1, kernel_size(step, axis), step->conv.dilations[axis]};
}

static packing in_one_tap(const pc_step *step, int axis) {
    return (packing){kernel_size(step, axis), step->conv.strides[axis], 1, 1};
}

/* In two taps an axis repeats each pixel less: 7x7/2 over 3 channels becomes 2x7 over 15, and not 1x7 over 21. */
static packing in_few_taps(const pc_step *step, int axis, int64_t channels) {
    const int64_t stride = step->conv.strides[axis], size = kernel_size(step, axis);
    int64_t fitting = alignment_of(step) / channels / stride * stride;
    if (pc_is_integer(step->inputs.items[0]->dtype) && fitting && fitting < size)
        return (packing){fitting, stride, (size + fitting - 1) / fitting, fitting / stride};
    int64_t in_one = round_up(size * channels, alignment_of(step));
    int64_t in_two = round_up((size - stride) * channels, alignment_of(step));
    bool halves = !pc_is_byte_code(step->inputs.items[1]->dtype) && size >= 2 * stride && 3 * in_two <= 2 * in_one;
    return halves ? (packing){size - stride, stride, 2, 1} : in_one_tap(step, axis);
}

/* Few channels would be mostly padding, so the first axis moves into them. A video's first axis is often too short to
 * fill them, and the second then follows. */
static packings packings_for(const pc_step *step) {
    const packings none = {{unpacked(step, 0)}, 1}, whole = {{in_one_tap(step, 0)}, 1};
    const int64_t stride = step->conv.strides[0], size = kernel_size(step, 0), channels = channels_of(step);
    if (channels >= FEW_CHANNELS || step->conv.dilations[0] != 1)
        return none;
    const bool repeats_little = stride > 1 && size <= MOST_REPEATS * stride;
    const bool pays = cost_of(step, &whole, filters_of(step)) < cost_of(step, &none, filters_of(step));
    const packings first = repeats_little || pays ? (packings){{in_few_taps(step, 0, channels)}, 1} : none;
    if (step->conv.rank < 3 || step->conv.dilations[1] != 1 || step->conv.strides[1] == 1)
        return first;
    const packings both = {{in_one_tap(step, 0), in_few_taps(step, 1, size * channels)}, 2};
    const int64_t filters = PC_MAX(filters_of(step), FEW_FILTERS);
    const bool saves = cost_of(step, &both, filters) < cost_of(step, &first, filters);
    return saves && packed_channels(step, &both) <= WIDEST_PIXEL ? both : first;
}

/* The element of the tensor, packed to `shape`, with its channels padded. `shifts` is where the first pixel lies before
 * the tensor's own, and `*row` becomes the old row of the last packed axis. */
static pc_expr packed_element(pc_pass *pass, const pc_tensor *tensor, const pc_shape *shape, const packings *all,
                              const pc_expr *shifts, pc_expr *row) {
    const int last = shape->rank - 1;
    pc_index at = pc_index_of_domain(shape), parts = {0};
    pc_shape pixel = {.rank = all->count + 1};
    for (int axis = 0; axis < all->count; axis++)
        pixel.dims[axis] = pc_int(pass->pool, all->axes[axis].rows);
    pixel.dims[all->count] = tensor->shape.dims[last];
    const pc_expr inside = pc_lt(at.at[last], pc_shape_elements(pass->pool, &pixel));
    pc_unravel(&pixel, at.at[last], parts.at);
    for (int axis = 0; axis < all->count; axis++)
        at.at[axis + 1] = pc_add(pc_muli(at.at[axis + 1], all->axes[axis].step), parts.at[axis]);
    *row = at.at[all->count];
    at.at[last] = parts.at[all->count];
    for (int axis = 1; shifts && axis < last; axis++)
        at.at[axis] = pc_sub(at.at[axis], shifts[axis - 1]);
    return read_padded(pass, tensor, &at, inside);
}

/* Only the last packed axis has several taps. A row that two of them hold has half of its weight in each. */
static pc_tensor *pack_weights(pc_pass *pass, const pc_tensor *w, const pc_shape *shape, packings all,
                               pc_steps *steps) {
    packing *p = &all.axes[all.count - 1];
    p->step = pc_is_integer(w->dtype) ? p->rows : p->step;
    pc_expr row, weight = packed_element(pass, w, shape, &all, NULL, &row);
    if (p->rows > p->step && p->taps == 2) {
        pc_expr shared = pc_within(pc_addi(row, -p->step), pc_like(row, (double)(p->rows - p->step)));
        weight = pc_select(shared, pc_mul(weight, pc_like(weight, 0.5)), weight);
    }
    return pc_new_map(pass, steps, w->dtype, shape, weight);
}

/* The map also writes the zero border, so that each row of a window is one run of memory. */
static void align_channels(pc_pass *pass, pc_step *step, pc_steps *steps) {
    pc_conv *conv = &step->conv;
    const pc_tensor *x = step->inputs.items[0], *w = step->inputs.items[1];
    const packings all = packings_for(step);
    pc_shape x_shape = x->shape, w_shape = w->shape;
    for (int axis = 0; axis < conv->rank; axis++) {
        const packing p = axis < all.count ? all.axes[axis] : unpacked(step, axis);
        conv->strides[axis] /= p.step;
        conv->dilations[axis] = p.apart;
        w_shape.dims[axis + 1] = pc_int(pass->pool, p.taps);
        pc_expr span = pc_muli(pc_addi(conv->output[axis], -1), conv->strides[axis]);
        span = pc_addi(span, (p.taps - 1) * p.apart + 1);
        x_shape.dims[axis + 1] = pc_max(span, pc_int(pass->pool, 0));
    }
    x_shape.dims[conv->rank + 1] = w_shape.dims[conv->rank + 1] = pc_int(pass->pool, packed_channels(step, &all));
    pc_expr row, pixel = packed_element(pass, x, &x_shape, &all, conv->pads, &row);
    step->inputs.items[1] = pack_weights(pass, w, &w_shape, all, steps);
    step->inputs.items[0] = pc_new_map(pass, steps, x->dtype, &x_shape, pixel);
    for (int axis = 0; axis < conv->rank; axis++)
        conv->pads[axis] = pc_int(pass->pool, 0);
}

/* ---- With several filters for each channel ---- */

/* The CPU sums a depthwise convolution along its channels, but would run these groups one by one. */
static void repeat_channels(pc_pass *pass, pc_step *step, pc_steps *steps) {
    const pc_tensor *x = step->inputs.items[0], *w = step->inputs.items[1];
    const int last = step->conv.rank + 1;
    const pc_expr filters = w->shape.dims[0];
    if (!pc_is_float(x->dtype) || !pc_is_int(w->shape.dims[last], 1) || !pc_is_const(filters) ||
        filters->lo <= step->conv.groups || filters->lo > MOST_REPEATS * step->conv.groups)
        return;
    pc_shape shape = x->shape;
    shape.dims[last] = filters;
    pc_index at = pc_index_of_domain(&shape);
    at.at[last] = pc_divi(at.at[last], filters->lo / step->conv.groups);
    step->inputs.items[0] = pc_new_map(pass, steps, x->dtype, &shape, pc_element(pass, x, at.at));
    step->conv.groups = filters->lo;
}

static void rewrite(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (step->kind == PC_STEP_CONV && step->conv.groups > 1 && !pass->setup->has_device)
        repeat_channels(pass, step, before);
    if (step->kind != PC_STEP_CONV || step->conv.groups != 1)
        return;
    const pc_tensor *x = step->inputs.items[0], *w = step->inputs.items[1];
    if (!pc_shape_is_static(&w->shape) || x->shape.dims[step->conv.rank + 1] != w->shape.dims[step->conv.rank + 1] ||
        !channels_of(step) || !(pc_is_float(x->dtype) || pc_is_byte_code(x->dtype)))
        return;
    bool aligned = channels_of(step) % alignment_of(step) == 0, device = pass->setup->has_device;
    if (is_pointwise(step) && (aligned || !device || !pc_is_byte_code(x->dtype)) && multiply(pass, step, x, w))
        return;
    if (aligned)
        return;
    if (has_disjoint_patches(step) || (device && taps_of(step) * channels_of(step) <= SMALL_PATCH))
        multiply_patches(pass, step, before);
    else if (device)
        align_channels(pass, step, before);
}

void pc_rewrite_convs(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, rewrite);
}
