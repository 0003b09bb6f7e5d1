/* Gives a GPU's convolutions rows and columns that suit its tensor cores, by multiplying other weights.
 *
 * Two of the rewrites make a *block* of neighbouring output pixels the columns of one row. They come late, since
 * the stores then have guards, for the blocks that hang over the image's edge. */
#include <string.h>

#include "build/passes/spatial.h"

enum {
    MAX_UPSAMPLING = 4,
    GROUP_CHANNELS = 64, /* one line of a tile, in 16 bits */
    NARROW_COLUMNS = 32,
    WIDENED_COLUMNS = 64,
    MAX_WIDENING = 8,
    STORED_RUN = 32,           /* columns that an epilogue needs for its widest stores */
    PRODUCTS_AN_ELEMENT = 128, /* that tensor cores make in the time that it takes to move */
    FEWEST_PACKED_PIXELS = 512,
};

static int64_t weight_size(const pc_step *step, int axis) {
    return step->inputs.items[1]->shape.dims[axis]->value.i;
}

/* ---- Blocks of pixels ---- */

/* Along each axis, place `a` of block `j` is the output pixel `j * size + a - shift`. */
typedef struct blocking {
    pc_shape block; /* the sizes, then the output channels */
    int64_t shifts[PC_MAX_SPATIAL_AXES];
} blocking;

static blocking single_pixels(const pc_pass *pass, const pc_step *step) {
    blocking b = {.block.rank = step->conv.rank + 1};
    for (int axis = 0; axis < step->conv.rank; axis++)
        b.block.dims[axis] = pc_int(pass->pool, 1);
    b.block.dims[step->conv.rank] = step->domain.dims[PC_VAR_COLUMN];
    return b;
}

/* Rewrites the domain, the output's sizes and the stores. */
static void store_blocks(pc_pass *pass, pc_step *step, const blocking *b) {
    pc_conv *conv = &step->conv;
    pc_shape pixels = {.rank = conv->rank + 1, .dims = {step->inputs.items[0]->shape.dims[0]}}, blocks = pixels;
    for (int axis = 0; axis < conv->rank; axis++) {
        pixels.dims[axis + 1] = conv->output[axis];
        blocks.dims[axis + 1] = conv->output[axis] =
            pc_ceil_div(pc_addi(conv->output[axis], b->shifts[axis]), b->block.dims[axis]);
    }
    pc_shape domain = PC_SHAPE(pc_int(pass->pool, 1), pc_shape_elements(pass->pool, &blocks),
                               pc_shape_elements(pass->pool, &b->block));
    pc_index point = pc_index_of_domain(&domain), pixel = {0}, place = {0};
    pc_unravel(&blocks, point.at[PC_VAR_ROW], pixel.at);
    pc_unravel(&b->block, point.at[PC_VAR_COLUMN], place.at);
    pc_expr inside = pc_bool(pass->pool, true);
    for (int axis = 0; axis < conv->rank; axis++) {
        pc_expr *at = &pixel.at[axis + 1];
        *at = pc_addi(pc_add(pc_mul(*at, b->block.dims[axis]), place.at[axis]), -b->shifts[axis]);
        inside = pc_and(inside, pc_within(*at, pixels.dims[axis + 1]));
    }
    pc_expr values[] = {NULL, pc_ravel(pass->pool, &pixels, pixel.at), place.at[conv->rank]};
    for (int i = 0; i < step->stores.count; i++) {
        pc_store *store = &step->stores.items[i];
        const pc_shape *shape = &store->tensor->shape;
        /* Through the offset, in which a row's digits have cancelled. */
        pc_expr offset = pc_substitute(pc_ravel(pass->pool, shape, store->index), values, PC_COUNT(values));
        pc_unravel(shape, offset, store->index);
        store->value = pc_substitute_if(store->value, values, PC_COUNT(values), inside);
        store->guard = pc_and(inside, pc_substitute(store->guard, values, PC_COUNT(values)));
    }
    step->domain = domain;
}

/* The shape of the weights for blocks, with this many taps along each axis. */
static pc_shape blocked_weights(const pc_pass *pass, const pc_step *step, const blocking *b, const int64_t *taps) {
    pc_shape shape = step->inputs.items[1]->shape;
    shape.dims[0] = pc_shape_elements(pass->pool, &b->block);
    for (int axis = 0; axis < step->conv.rank; axis++)
        shape.dims[axis + 1] = pc_int(pass->pool, taps[axis]);
    return shape;
}

/* ---- After a nearest upsampling ---- */

/* The greatest factor by which the map repeats its elements along an axis. Makes `*value` that of one of each. */
static int64_t find_repeats(pc_expr *value, int axis, pc_expr extent) {
    for (int64_t factor = MAX_UPSAMPLING; factor > 1; factor--) {
        if (pc_divisor(extent) % factor)
            continue;
        pc_expr first = pc_muli(pc_var(axis, pc_divi(extent, factor)), factor);
        pc_expr once = pc_substitute_var(*value, axis, first);
        int64_t same = 1;
        while (same < factor && pc_substitute_var(*value, axis, pc_addi(first, same)) == once)
            same++;
        if (same == factor) {
            *value = once;
            return factor;
        }
    }
    return 1;
}

/* A tensor like `model` with this shape and value: one that exists, if that would only be copied. */
static pc_tensor *tensor_for(pc_pass *pass, const pc_step *model, const pc_shape *shape, pc_expr value,
                             pc_steps *steps) {
    const pc_tensor *like = model->stores.items[0].tensor;
    pc_tensor *source = value->op == PC_READ ? pc_tensor_of(pass->plan, value) : NULL;
    if (source && source->dtype == like->dtype && pc_shape_equal(&source->shape, shape) &&
        value == pc_element(pass, source, pc_index_of_domain(shape).at))
        return source;
    pc_tensor *tensor = pc_plan_tensor(pass->plan, like->dtype, shape);
    tensor->model_dtype = like->model_dtype;
    pc_add_nodes(pass, pc_add_map(pass, steps, tensor, value), model);
    return tensor;
}

/* Each new tap is the sum of those that fall on one pixel of the small image. */
static pc_tensor *summed_taps(pc_pass *pass, const pc_step *step, const blocking *b, const int64_t *taps,
                              pc_steps *steps) {
    const pc_tensor *weights = step->inputs.items[1];
    const int rank = step->conv.rank;
    pc_shape shape = blocked_weights(pass, step, b, taps);
    pc_index at = pc_index_of_domain(&shape), place = {0}, from = at;
    pc_unravel(&b->block, at.at[0], place.at);
    from.at[0] = place.at[rank];
    const int64_t terms = pc_shape_product(pass->pool, &b->block, 0, rank)->value.i;
    pc_expr sum = NULL;
    for (int64_t term = 0; term < terms; term++) {
        pc_index within = {0};
        pc_unravel(&b->block, pc_muli(b->block.dims[rank], term), within.at);
        pc_expr inside = pc_bool(pass->pool, true);
        for (int axis = 0; axis < rank; axis++) {
            pc_expr *tap = &from.at[axis + 1];
            *tap = pc_sub(pc_add(pc_mul(at.at[axis + 1], b->block.dims[axis]), within.at[axis]), place.at[axis]);
            inside = pc_and(inside, pc_within(*tap, weights->shape.dims[axis + 1]));
        }
        pc_expr weight = pc_read_if(pass->plan, weights, from.at, inside);
        sum = sum ? pc_add(sum, weight) : weight;
    }
    return pc_new_map(pass, steps, weights->dtype, &shape, sum);
}

/* A 3x3 window over doubled pixels sees only 2x2 of them, so it takes 4/9 of the products. */
static bool fold_upsampling(pc_pass *pass, pc_step *step, pc_steps *steps) {
    pc_conv *conv = &step->conv;
    const pc_usage *image = pc_usage_of(pass, step->inputs.items[0]);
    const pc_store *store = pc_plain_store(image->writer);
    if (!store || image->readers.count != 1 || pc_must_stay(pass, store->tensor) ||
        !pc_may_fuse(pass, image->writer, step))
        return false;
    blocking b = single_pixels(pass, step);
    pc_shape small = store->tensor->shape;
    pc_expr value = store->value;
    int64_t taps[PC_MAX_SPATIAL_AXES], before = 1, after = 1;
    for (int axis = 0; axis < conv->rank; axis++) {
        if (conv->strides[axis] != 1 || conv->dilations[axis] != 1 || !pc_is_const(conv->pads[axis]) ||
            conv->pads[axis]->lo < 0)
            return false;
        const int64_t factor = find_repeats(&value, axis + 1, small.dims[axis + 1]), pad = conv->pads[axis]->value.i;
        small.dims[axis + 1] = pc_divi(small.dims[axis + 1], factor);
        b.block.dims[axis] = pc_int(pass->pool, factor);
        b.shifts[axis] = (factor - pad % factor) % factor;
        taps[axis] = (factor + weight_size(step, axis + 1) - 2) / factor + 1;
        before *= weight_size(step, axis + 1);
        after *= taps[axis];
    }
    if (after >= before)
        return false;
    pc_add_nodes(pass, step, image->writer);
    step->inputs.items[0] = tensor_for(pass, image->writer, &small, value, steps);
    step->inputs.items[1] = summed_taps(pass, step, &b, taps, steps);
    for (int axis = 0; axis < conv->rank; axis++)
        conv->pads[axis] = pc_ceil_div(conv->pads[axis], b.block.dims[axis]);
    store_blocks(pass, step, &b);
    return true;
}

/* ---- With few output channels ---- */

/* Such a product is bound by loading each window. Neighbours' windows overlap, so one wider window serves several. */
static void widen(pc_pass *pass, pc_step *step, pc_steps *steps) {
    pc_conv *conv = &step->conv;
    const pc_tensor *weights = step->inputs.items[1];
    const int last = conv->rank - 1;
    const int64_t columns = weight_size(step, 0), kernel = weight_size(step, conv->rank);
    int64_t pixels = 1;
    while (pixels < MAX_WIDENING && 2 * pixels * columns <= WIDENED_COLUMNS && 16 * pixels <= conv->output[last]->hi)
        pixels *= 2;
    if (columns > NARROW_COLUMNS || pixels == 1 || kernel == 1 || conv->strides[last] != 1 ||
        conv->dilations[last] != 1)
        return;
    blocking b = single_pixels(pass, step);
    b.block.dims[last] = pc_int(pass->pool, pixels);
    int64_t taps[PC_MAX_SPATIAL_AXES];
    for (int axis = 0; axis < conv->rank; axis++)
        taps[axis] = weight_size(step, axis + 1) + (axis == last ? pixels - 1 : 0);
    pc_shape shape = blocked_weights(pass, step, &b, taps);
    pc_index at = pc_index_of_domain(&shape);
    at.at[last + 1] = pc_sub(at.at[last + 1], pc_divi(at.at[0], columns));
    at.at[0] = pc_modi(at.at[0], columns);
    pc_expr weight = pc_read_if(pass->plan, weights, at.at, pc_within(at.at[last + 1], weights->shape.dims[last + 1]));
    step->inputs.items[1] = pc_new_map(pass, steps, weights->dtype, &shape, weight);
    conv->strides[last] = pixels;
    store_blocks(pass, step, &b);
}

/* ---- With small groups ---- */

/* Several groups become one, whose weights are 0 off the diagonal, so that a tile's lines are full. */
static void join_groups(pc_pass *pass, pc_step *step, pc_steps *steps) {
    const pc_tensor *weights = step->inputs.items[1];
    const int last = step->conv.rank + 1;
    const int64_t channels = weight_size(step, last), columns = weight_size(step, 0) / step->conv.groups;
    int64_t joined = 1;
    for (int64_t count = 2; count * PC_MAX(channels, columns) <= GROUP_CHANNELS; count++)
        if (step->conv.groups % count == 0 && (count * channels % 8 == 0 || joined * channels % 8))
            joined = count;
    if (channels == 1 || joined == 1)
        return;
    pc_shape shape = weights->shape;
    shape.dims[last] = pc_muli(shape.dims[last], joined);
    pc_index at = pc_index_of_domain(&shape);
    pc_expr own = pc_eq(pc_divi(at.at[last], channels), pc_modi(pc_divi(at.at[0], columns), joined));
    at.at[last] = pc_modi(at.at[last], channels);
    step->inputs.items[1] =
        pc_new_map(pass, steps, weights->dtype, &shape, pc_read_if(pass->plan, weights, at.at, own));
    step->conv.groups /= joined;
}

/* ---- Pointwise, between few channels ---- */

/* The fewest pixels whose channels fill a tile's lines, and whose outputs come in whole runs; or 1 if their zeros would
 * take longer to multiply than the pixels take to move. */
static int64_t pixels_to_pack(int64_t pixels_divisor, int64_t depth, int64_t columns) {
    int64_t pixels = 1;
    while (pixels * columns % STORED_RUN || pixels * depth < GROUP_CHANNELS / 2 || pixels * columns < GROUP_CHANNELS)
        pixels *= 2;
    const bool pays = pixels * depth * columns <= PRODUCTS_AN_ELEMENT * (depth + columns);
    return pays && pixels <= MAX_WIDENING && pixels_divisor % pixels == 0 ? pixels : 1;
}

/* Several pixels of one image become a row, and the weights a diagonal of blocks. */
static void pack_pixels(pc_pass *pass, pc_step *step, pc_steps *steps) {
    const pc_tensor *image = pc_tensor_of(pass->plan, step->matmul.a), *weights = pc_weights_of(pass, step);
    const pc_expr depth = step->matmul.depth, columns = step->domain.dims[PC_VAR_COLUMN];
    pc_index at = pc_index_of_domain(&step->domain);
    if (!weights || weights->dtype != image->dtype || !(pc_is_half(image->dtype) || pass->plan->tf32) ||
        image->shape.rank < 3 || !pc_is_int(step->domain.dims[PC_VAR_BATCH], 1) || !pc_is_const(depth) ||
        !pc_is_const(columns) || !depth->lo || !columns->lo ||
        pc_offset_of(pass, step->matmul.a) != pc_add(pc_mul(at.at[PC_VAR_ROW], depth), pc_depth_var(step)))
        return;
    const pc_expr in_image = pc_shape_product(pass->pool, &image->shape, 1, image->shape.rank - 1);
    const int64_t pixels = pixels_to_pack(pc_divisor(in_image), depth->value.i, columns->value.i);
    if (pixels == 1 || in_image->hi < FEWEST_PACKED_PIXELS || pc_divisor(step->domain.dims[PC_VAR_ROW]) % pixels)
        return;
    step->domain.dims[PC_VAR_ROW] = pc_divi(step->domain.dims[PC_VAR_ROW], pixels);
    step->domain.dims[PC_VAR_COLUMN] = pc_muli(columns, pixels);
    step->matmul.depth = pc_muli(depth, pixels);
    const pc_expr row = pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]), column = pc_column_var(step);
    const pc_expr k = pc_depth_var(step), pixel = pc_div(column, columns);
    pc_substitute_step(
        step, (pc_expr[]){NULL, pc_add(pc_muli(row, pixels), pixel), pc_mod(column, columns), pc_mod(k, depth)},
        PC_VAR_DEPTH + 1);
    pc_unravel(&image->shape, pc_add(pc_mul(row, step->matmul.depth), k), at.at);
    step->matmul.a = pc_element(pass, image, at.at);
    step->matmul.b =
        pc_materialize(pass, steps, weights->dtype, pc_under_guard(step->matmul.b, pc_eq(pc_div(k, depth), pixel)),
                       &PC_SHAPE(column, k));
}

/* ---- The pass ---- */

static void retile(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    const bool pointwise = step->kind == PC_STEP_MATMUL && step->label && !strcmp(step->label, "conv");
    if (!(pointwise || step->kind == PC_STEP_CONV) || pc_is_fixed(pass, step) ||
        pc_step_matches(pass, step, &pass->options->exclude_ops))
        return;
    if (pointwise) {
        pack_pixels(pass, step, before);
        return;
    }
    const pc_tensor *weights = step->inputs.items[1];
    const bool tensor_cores = pc_is_half(weights->dtype) || (weights->dtype == PRECAST_FLOAT32 && pass->plan->tf32);
    if (!pc_usage_of(pass, weights)->fixed || !(tensor_cores || weights->dtype == PRECAST_FLOAT32) ||
        pc_typical_elements(&weights->shape) == 0)
        return;
    if (step->conv.groups > 1) {
        if (tensor_cores)
            join_groups(pass, step, before);
    } else if (!fold_upsampling(pass, step, before) && tensor_cores) {
        widen(pass, step, before);
    }
}

void pc_retile_convs(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_edit_steps(pass, retile);
}
