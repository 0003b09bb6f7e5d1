/* Folds a nearest upsampling into the convolution that reads it.
 *
 * A *block* of neighbouring output pixels becomes the columns of one row, with weights for each. The pass comes late,
 * since the stores then have guards, for the blocks that hang over the image's edge.
 *
 * A sum of taps makes an infinity of an infinite pixel, where taps of both signs make NaN. So only the convolutions
 * that infinities.c has marked are folded. They have one group. */
#include "build/passes/conclude.h"
#include "build/passes/precision.h"
#include "build/passes/spatial.h"

enum { MAX_UPSAMPLING = 4 };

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

/* A bias needs no guard, and without one a kernel loads it once for all rows. */
static pc_expr in_blocks(pc_pass *pass, pc_expr value, const pc_expr *values, pc_expr inside) {
    const pc_exprs reads = pc_find_all(pass, value, PC_READ);
    value = pc_substitute_if(value, values, PC_VAR_COLUMN + 1, inside);
    for (int i = 0; i < reads.count; i++)
        if (!pc_uses_var(reads.items[i], PC_VAR_ROW))
            value = pc_replace(value, pc_substitute_if(reads.items[i], values, PC_VAR_COLUMN + 1, inside),
                               pc_substitute(reads.items[i], values, PC_VAR_COLUMN + 1));
    return value;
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
    pixel.at[conv->rank + 1] = place.at[conv->rank];
    pc_expr values[] = {NULL, pc_ravel(pass->pool, &pixels, pixel.at), place.at[conv->rank]};
    for (int i = 0; i < step->stores.count; i++) {
        pc_store *store = &step->stores.items[i];
        const pc_shape *shape = &store->tensor->shape;
        /* Through the offset, in which a row's digits have cancelled. An image needs no digits taken apart again. */
        const pc_expr offset = pc_substitute(pc_ravel(pass->pool, shape, store->index), values, PC_COUNT(values));
        if (shape->rank == conv->rank + 2 && offset == pc_ravel(pass->pool, shape, pixel.at))
            for (int axis = 0; axis < shape->rank; axis++)
                store->index[axis] = pixel.at[axis];
        else
            pc_unravel(shape, offset, store->index);
        store->value = in_blocks(pass, store->value, values, inside);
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

static pc_expr is_small(void *terms, pc_expr weight) {
    return pc_lt(pc_unary(PC_ABS, weight), pc_like(weight, PC_HALF_MAX / *(const double *)terms));
}

/* A 3x3 window over doubled pixels sees only 2x2 of them, so it takes 4/9 of the products. */
static void fold_upsampling(pc_pass *pass, pc_step *step, pc_steps *steps) {
    pc_conv *conv = &step->conv;
    const pc_usage *image = pc_usage_of(pass, step->inputs.items[0]);
    const pc_store *store = pc_plain_store(image->writer);
    if (!store || image->readers.count != 1 || pc_must_stay(pass, store->tensor) ||
        !pc_may_fuse(pass, image->writer, step))
        return;
    blocking b = single_pixels(pass, step);
    pc_shape small = store->tensor->shape;
    pc_expr value = store->value;
    int64_t taps[PC_MAX_SPATIAL_AXES], before = 1, after = 1;
    for (int axis = 0; axis < conv->rank; axis++) {
        if (conv->strides[axis] != 1 || conv->dilations[axis] != 1 || !pc_is_const(conv->pads[axis]) ||
            conv->pads[axis]->lo < 0)
            return;
        const int64_t factor = find_repeats(&value, axis + 1, small.dims[axis + 1]), pad = conv->pads[axis]->value.i;
        /* Otherwise some of the new taps would be 0, and spread a NaN. */
        if ((weight_size(step, axis + 1) - 1) % factor)
            return;
        small.dims[axis + 1] = pc_divi(small.dims[axis + 1], factor);
        b.block.dims[axis] = pc_int(pass->pool, factor);
        b.shifts[axis] = (factor - pad % factor) % factor;
        taps[axis] = (factor + weight_size(step, axis + 1) - 2) / factor + 1;
        before *= weight_size(step, axis + 1);
        after *= taps[axis];
    }
    double terms = (double)pc_shape_product(pass->pool, &b.block, 0, conv->rank)->value.i;
    if (after >= before || !pc_conclude(pass, pc_all(pass, step->inputs.items[1], is_small, &terms),
                                        "sums of neighbouring taps fit float16"))
        return;
    pc_add_nodes(pass, step, image->writer);
    step->inputs.items[0] = tensor_for(pass, image->writer, &small, value, steps);
    step->inputs.items[1] = summed_taps(pass, step, &b, taps, steps);
    for (int axis = 0; axis < conv->rank; axis++)
        conv->pads[axis] = pc_ceil_div(conv->pads[axis], b.block.dims[axis]);
    store_blocks(pass, step, &b);
}

static void fold_in_step(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (step->kind != PC_STEP_CONV || !step->conv.hides_infinities || pc_is_fixed(pass, step))
        return;
    const pc_tensor *weights = step->inputs.items[1];
    if (pc_usage_of(pass, weights)->fixed && (pc_is_half(weights->dtype) || weights->dtype == PRECAST_FLOAT32) &&
        pc_typical_elements(&weights->shape) > 0)
        fold_upsampling(pass, step, before);
}

void pc_fold_upsampling(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_edit_steps(pass, fold_in_step);
}
