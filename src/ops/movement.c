/* Operators that move elements to places that follow from shapes alone. */
#include "ops/common.h"

#include <inttypes.h>

static void give(pc_lower *l, const pc_tensor *x, const pc_shape *shape, pc_index from) {
    pc_output(l, 0, pc_emit_map(l, x->dtype, shape, pc_at(l, x, from)));
}

static void lower_transpose(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    int rank = x->shape.rank;
    const pc_attribute *given = pc_attr(l, "perm", PC_ATTRIBUTE_INTS);
    if (given && given->count != rank)
        pc_invalid(l, "'perm' has %d values, but the input has rank %d", given->count, rank);
    pc_axes order = given ? pc_make_axes(l, given->ints, rank, rank) : (pc_axes){0};
    for (int axis = 0; !given && axis < rank; axis++)
        order.items[axis] = rank - 1 - axis;
    pc_output(l, 0, pc_emit_transpose(l, x, order.items));
}

static void lower_expand(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    pc_shape wanted = pc_shape_from(l, pc_integer_input(l, 1));
    pc_shape shape = pc_broadcast(l, &x->shape, &wanted);
    pc_index index = pc_vars(&shape);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_read_broadcast(l, x, &shape, index.at)));
}

static void lower_tile(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    pc_shape repeats = pc_shape_from(l, pc_integer_input(l, 1)), shape = x->shape;
    if (repeats.rank != shape.rank)
        pc_invalid(l, "there are %d repeats, but the input has rank %d", repeats.rank, shape.rank);
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = pc_mul(shape.dims[axis], repeats.dims[axis]);
    pc_index index = pc_vars(&shape);
    for (int axis = 0; axis < shape.rank; axis++)
        if (!pc_is_int(repeats.dims[axis], 1))
            index.at[axis] = pc_mod(index.at[axis], x->shape.dims[axis]);
    give(l, x, &shape, index);
}

/* ---- Joining and splitting ---- */

/* Halves the list, so that the depth of the expression stays small for any number of parts. */
static pc_expr read_parts(pc_lower *l, pc_tensor *const *parts, const pc_expr *starts, int count, int axis,
                          pc_index index, pc_expr guard) {
    if (count == 1) {
        index.at[axis] = pc_sub(index.at[axis], starts[0]);
        return pc_at_if(l, parts[0], index, guard);
    }
    int half = count / 2;
    pc_expr early = pc_lt(index.at[axis], starts[half]);
    pc_expr first = read_parts(l, parts, starts, half, axis, index, pc_and(guard, early));
    pc_expr second =
        read_parts(l, parts + half, starts + half, count - half, axis, index, pc_and(guard, pc_not(early)));
    return pc_select(early, first, second);
}

static pc_tensor *concat_in_groups(pc_lower *l, pc_tensor *const *parts, int count, int axis) {
    pc_tensors groups = {0};
    for (int i = 0; i < count; i += PC_MAX_SOURCES)
        PC_PUSH(l->arena, groups, pc_emit_concat(l, parts + i, PC_MIN(count - i, PC_MAX_SOURCES), axis));
    return pc_emit_concat(l, groups.items, groups.count, axis);
}

pc_tensor *pc_emit_concat(pc_lower *l, pc_tensor *const *parts, int count, int axis) {
    if (count > PC_MAX_SOURCES)
        return concat_in_groups(l, parts, count, axis);
    pc_tensors filled = {0};
    pc_exprs starts = {0};
    pc_expr length = pc_int(l->pool, 0);
    for (int i = 0; i < count; i++) {
        if (parts[i]->shape.rank != parts[0]->shape.rank)
            pc_invalid(l, "tensors of ranks %d and %d cannot be joined", parts[0]->shape.rank, parts[i]->shape.rank);
        if (pc_is_int(parts[i]->shape.dims[axis], 0))
            continue;
        PC_PUSH(l->arena, filled, parts[i]);
        PC_PUSH(l->arena, starts, length);
        length = pc_add(length, parts[i]->shape.dims[axis]);
    }
    if (filled.count <= 1)
        return filled.count ? filled.items[0] : parts[0];
    pc_shape shape = filled.items[0]->shape;
    for (int i = 1; i < filled.count; i++)
        for (int other = 0; other < shape.rank; other++)
            if (other != axis)
                shape.dims[other] = pc_require_equal(l, shape.dims[other], filled.items[i]->shape.dims[other],
                                                     "the sizes off the joined axis");
    shape.dims[axis] = length;
    pc_expr value =
        read_parts(l, filled.items, starts.items, filled.count, axis, pc_vars(&shape), pc_bool(l->pool, true));
    return pc_emit_map(l, parts[0]->dtype, &shape, value);
}

static void lower_concat(pc_lower *l) {
    pc_tensor *first = pc_input(l, 0);
    if (!pc_attr(l, "axis", PC_ATTRIBUTE_INTS))
        pc_invalid(l, "the attribute 'axis' is missing");
    int count = pc_input_count(l), axis = pc_axis(l, pc_attr_int(l, "axis", 0), first->shape.rank);
    pc_tensor **parts = PC_ARRAY(l->arena, pc_tensor *, count);
    for (int i = 0; i < count; i++)
        parts[i] = pc_input_like(l, i, first);
    pc_output(l, 0, pc_emit_concat(l, parts, count, axis));
}

static pc_exprs even_parts(pc_lower *l, pc_expr size, int count) {
    pc_exprs parts = {0};
    pc_expr each = pc_divide_exactly(size, pc_int(l->pool, count));
    if (!each && pc_attr(l, "num_outputs", PC_ATTRIBUTE_INTS))
        each = pc_ceil_divi(size, count);
    else if (!each)
        each = pc_split_dim(l, size, pc_int(l->pool, count), "the size to split");
    for (int i = 0; i < count - 1; i++)
        PC_PUSH(l->arena, parts, each);
    PC_PUSH(l->arena, parts,
            pc_attr(l, "num_outputs", PC_ATTRIBUTE_INTS) ? pc_sub(size, pc_muli(each, count - 1)) : each);
    return parts;
}

static void lower_split(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    int axis = pc_axis(l, pc_attr_int(l, "axis", 0), x->shape.rank), count = pc_output_count(l);
    if (count == 0 || pc_attr_int(l, "num_outputs", count) != count)
        pc_invalid(l, "'num_outputs' is %" PRId64 ", but there are %d outputs", pc_attr_int(l, "num_outputs", 1),
                   count);
    pc_expr size = x->shape.dims[axis], start = pc_int(l->pool, 0);
    pc_exprs parts;
    if (!pc_integer_list(l, "split", 1, &parts) || parts.count == 0)
        parts = even_parts(l, size, count);
    if (parts.count != count)
        pc_invalid(l, "there are %d sizes for %d outputs", parts.count, count);
    pc_expr total = start;
    for (int i = 0; i < count; i++) {
        parts.items[i] = pc_as_dim(l, parts.items[i], "the size of a part");
        total = pc_add(total, parts.items[i]);
    }
    pc_require_that(l, pc_eq(total, size), "the parts add up to {}, but the axis has size {}", total, size);
    for (int i = 0; i < count; i++) {
        if (pc_wants_output(l, i))
            pc_output(l, i, pc_emit_slice(l, x, axis, start, parts.items[i]));
        start = pc_add(start, parts.items[i]);
    }
}

/* ---- Slices ---- */

/* The lesser of two host integers, of which the first is expected. */
static pc_expr likely_min(pc_lower *l, pc_expr expected, pc_expr other) {
    pc_expr least = pc_min(expected, other);
    return least != expected && least != other && pc_assume(l, pc_le(expected, other)) ? expected : least;
}

static pc_expr likely_not_negative(pc_lower *l, pc_expr value) {
    pc_expr zero = pc_int(l->pool, 0);
    if (value->lo < 0 && value->hi >= 0 && pc_assume(l, pc_le(zero, value)))
        return pc_as_dim(l, value, "the length of a slice");
    return pc_max(value, zero);
}

/* A start or an end of a forward slice, in [0, size]. A small constant or a computed bound is expected to be
 * inside the axis and a huge constant to be past it; others, as in "the best 100", may fall either way. */
static pc_expr forward_bound(pc_lower *l, pc_expr bound, pc_expr size) {
    enum { SMALL = 4, HUGE_BOUND = 1 << 24 };
    pc_expr zero = pc_int(l->pool, 0);
    if (!pc_is_const(bound)) {
        if (bound->lo >= 0 || (bound->hi > 0 && pc_assume(l, pc_le(zero, bound))))
            return likely_min(l, bound, size);
        return pc_select(pc_lt(bound, zero), pc_max(pc_add(bound, size), zero), pc_min(bound, size));
    }
    int64_t value = bound->value.i;
    if (value >= PC_MAX_DIM || value <= -PC_MAX_DIM)
        return value > 0 ? size : zero;
    pc_expr distance = pc_int(l->pool, value < 0 ? -value : value), kept;
    if (distance->value.i <= SMALL)
        kept = likely_min(l, distance, size);
    else if (distance->value.i >= HUGE_BOUND)
        kept = likely_min(l, size, distance);
    else
        kept = pc_min(distance, size);
    return value < 0 ? pc_sub(size, kept) : kept;
}

/* A start or an end of a backward slice, in [least, size - 1]. */
static pc_expr backward_bound(pc_lower *l, pc_expr bound, pc_expr size, int least) {
    pc_expr last = pc_addi(size, -1);
    if (least < 0 && bound->hi < -PC_MAX_DIM)
        return pc_int(l->pool, least);
    if (pc_is_int(bound, -1) || bound->lo >= PC_MAX_DIM)
        return last;
    bound = pc_select(pc_lt(bound, pc_int(l->pool, 0)), pc_add(bound, size), bound);
    return pc_clamp(bound, pc_int(l->pool, least), last);
}

/* The slice's length; moves `start` to its first position. */
static pc_expr slice_length(pc_lower *l, pc_expr size, pc_expr *start, pc_expr end, int64_t step) {
    if (step > 0) {
        *start = forward_bound(l, *start, size);
        return pc_ceil_divi(likely_not_negative(l, pc_sub(forward_bound(l, end, size), *start)), step);
    }
    *start = backward_bound(l, *start, size, 0);
    /* Going backwards, ONNX makes these ends an empty slice. ONNX Runtime reads them as "no end", and models say it so.
     */
    pc_expr open = pc_or(pc_eq(end, pc_int(l->pool, INT64_MAX)), pc_eq(end, pc_int(l->pool, INT32_MAX)));
    end = pc_select(open, pc_int(l->pool, INT64_MIN), end);
    return pc_ceil_divi(likely_not_negative(l, pc_sub(*start, backward_bound(l, end, size, -1))), -step);
}

static void lower_slice(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    pc_axes axes;
    bool has_axes = pc_given_axes(l, 3, x->shape.rank, &axes);
    int step_count = 0;
    const int64_t *given = pc_optional_input(l, 4) ? pc_static_values(l, pc_integer_input(l, 4), &step_count) : NULL;
    pc_exprs starts, ends;
    if (!pc_integer_list(l, "starts", 1, &starts) || !pc_integer_list(l, "ends", 2, &ends))
        pc_invalid(l, "the starts or the ends are missing");
    if (!has_axes)
        axes = pc_axis_range(0, PC_MIN(starts.count, x->shape.rank));
    if (starts.count != axes.count || ends.count != axes.count || (given && step_count != axes.count))
        pc_invalid(l, "there must be a start, an end and a step for each of %d axes", axes.count);

    pc_shape shape = x->shape;
    int64_t steps[PRECAST_MAX_RANK];
    for (int i = 0; i < axes.count; i++) {
        steps[i] = given ? PC_MAX(PC_MIN(given[i], PC_MAX_DIM), -PC_MAX_DIM) : 1;
        if (steps[i] == 0)
            pc_invalid(l, "a step is 0");
        int axis = axes.items[i];
        shape.dims[axis] = slice_length(l, x->shape.dims[axis], &starts.items[i], ends.items[i], steps[i]);
    }
    pc_index index = pc_vars(&shape);
    for (int i = 0; i < axes.count; i++)
        index.at[axes.items[i]] = pc_add(starts.items[i], pc_muli(index.at[axes.items[i]], steps[i]));
    give(l, x, &shape, index);
}

/* ---- Padding ---- */

typedef enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } pad_mode;

/* Where a padded position reads. Negative pads crop first. */
static pc_expr padded_source(pc_lower *l, pad_mode mode, pc_expr at, pc_expr size, pc_expr before, pc_expr after) {
    pc_expr zero = pc_int(l->pool, 0), first = pc_max(pc_neg(before), zero);
    pc_expr length = pc_add(pc_sub(size, first), pc_min(after, zero)), last = pc_addi(length, -1);
    pc_require_that(l, pc_or(pc_lt(zero, length), pc_eq(pc_add(size, pc_add(before, after)), zero)),
                    "an empty axis can be padded only with a constant");
    at = pc_sub(at, first);
    if (mode == PAD_EDGE)
        return pc_add(first, pc_clamp(at, zero, last));
    if (mode == PAD_WRAP)
        return pc_add(first, pc_mod(at, length));
    pc_expr period = pc_max(pc_muli(last, 2), pc_int(l->pool, 1)), phase = pc_mod(at, period);
    return pc_add(first, pc_min(phase, pc_sub(period, phase)));
}

static pc_tensor *emit_pad(pc_lower *l, pc_tensor *x, const pc_axes *axes, const pc_expr *before, const pc_expr *after,
                           pad_mode mode, pc_expr fill) {
    pc_shape shape = x->shape;
    for (int i = 0; i < axes->count; i++) {
        pc_expr *dim = &shape.dims[axes->items[i]];
        *dim = pc_as_dim(l, pc_add(*dim, pc_add(before[i], after[i])), "a padded size");
    }
    pc_index index = pc_vars(&shape);
    pc_expr inside = pc_bool(l->pool, true);
    for (int i = 0; i < axes->count; i++) {
        pc_expr size = x->shape.dims[axes->items[i]], *at = &index.at[axes->items[i]];
        *at = pc_sub(*at, before[i]);
        if (before[i]->hi <= 0 && after[i]->hi <= 0)
            continue;
        if (mode == PAD_CONSTANT)
            inside = pc_and(inside, pc_within(*at, size));
        else
            *at = padded_source(l, mode, *at, size, before[i], after[i]);
    }
    return pc_emit_map(l, x->dtype, &shape, pc_select(inside, pc_at_if(l, x, index, inside), fill));
}

static void lower_pad(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0), *value = pc_optional_input(l, 2);
    pad_mode mode = (pad_mode)PC_CHOICE(l, "mode", "constant", "reflect", "edge", "wrap");
    pc_axes axes;
    if (!pc_given_axes(l, 3, x->shape.rank, &axes))
        axes = pc_axis_range(0, x->shape.rank);
    pc_exprs pads;
    if (!pc_integer_list(l, "pads", 1, &pads) || pads.count != 2 * axes.count)
        pc_invalid(l, "there are %d pads, but %d axes need %d", pads.count, axes.count, 2 * axes.count);
    if (axes.count == 0) {
        pc_output(l, 0, x);
        return;
    }
    pc_expr limit = pc_int(l->pool, PC_MAX_DIM);
    for (int i = 0; i < pads.count; i++)
        pc_require_that(l, pc_and(pc_le(pc_neg(limit), pads.items[i]), pc_le(pads.items[i], limit)),
                        "a pad of {} is too large", pads.items[i]);
    pc_expr fill = value && !pc_is_int(pc_shape_elements(l->pool, &value->shape), 0)
                       ? pc_only(l, pc_input_like(l, 2, x))
                       : pc_cast(pc_class_of(x->dtype), pc_number(l->pool, PC_F32, pc_attr_float(l, "value", 0)));
    pc_output(l, 0, emit_pad(l, x, &axes, pads.items, pads.items + axes.count, mode, fill));
}

static void lower_center_crop_pad(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    pc_axes axes;
    if (!pc_given_axes(l, -1, x->shape.rank, &axes))
        axes = pc_axis_range(0, x->shape.rank);
    pc_shape wanted = pc_shape_from(l, pc_integer_input(l, 1));
    if (wanted.rank != axes.count)
        pc_invalid(l, "there are %d sizes for %d axes", wanted.rank, axes.count);
    pc_expr before[PRECAST_MAX_RANK], after[PRECAST_MAX_RANK];
    for (int i = 0; i < axes.count; i++) {
        pc_expr growth = pc_sub(wanted.dims[i], x->shape.dims[axes.items[i]]);
        before[i] = pc_truncated_div(growth, pc_int(l->pool, 2));
        after[i] = pc_sub(growth, before[i]);
    }
    pc_output(l, 0, emit_pad(l, x, &axes, before, after, PAD_CONSTANT, pc_number(l->pool, pc_class_of(x->dtype), 0)));
}

static void lower_trilu(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_numeric_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
    pc_expr k = pc_optional_input(l, 1) ? pc_only(l, pc_integer_input(l, 1)) : pc_int(l->pool, 0);
    pc_index index = pc_vars(&x->shape);
    pc_expr diagonal = pc_sub(index.at[x->shape.rank - 1], index.at[x->shape.rank - 2]), value = pc_at(l, x, index);
    pc_expr kept = pc_attr_int(l, "upper", 1) ? pc_le(k, diagonal) : pc_le(diagonal, k);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_select(kept, value, pc_like(value, 0))));
}

/* ---- Blocks ---- */

/* The factors of the deep tensor's channel axis, and the place of the shallow tensor's channel among them. */
static pc_shape block_order(pc_lower *l, pc_expr channels, int64_t block, int *channel_place) {
    pc_expr area = pc_int(l->pool, block * block);
    *channel_place = PC_CHOICE(l, "mode", "DCR", "CRD") == 0 ? 1 : 0;
    return *channel_place ? PC_SHAPE(area, channels) : PC_SHAPE(channels, area);
}

static void lower_depth_to_space(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_input(l, 0), 4, 4, "the input");
    int64_t block = pc_attr_count(l, "blocksize", 0);
    const pc_expr *dims = x->shape.dims;
    pc_expr channels = pc_split_dim(l, dims[1], pc_int(l->pool, block * block), "the number of channels");
    pc_shape shape = PC_SHAPE(dims[0], channels, pc_muli(dims[2], block), pc_muli(dims[3], block));
    int place;
    pc_shape factors = block_order(l, channels, block, &place);
    pc_index i = pc_vars(&shape), parts = {0};
    parts.at[place] = i.at[1];
    parts.at[1 - place] = pc_add(pc_muli(pc_modi(i.at[2], block), block), pc_modi(i.at[3], block));
    pc_expr channel = pc_ravel(l->pool, &factors, parts.at);
    give(l, x, &shape, PC_INDEX(i.at[0], channel, pc_divi(i.at[2], block), pc_divi(i.at[3], block)));
}

static void lower_space_to_depth(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_input(l, 0), 4, 4, "the input");
    int64_t block = pc_attr_count(l, "blocksize", 0);
    const pc_expr *dims = x->shape.dims;
    pc_expr height = pc_split_dim(l, dims[2], pc_int(l->pool, block), "the height");
    pc_expr width = pc_split_dim(l, dims[3], pc_int(l->pool, block), "the width");
    pc_shape shape = PC_SHAPE(dims[0], pc_as_dim(l, pc_muli(dims[1], block * block), "the depth"), height, width);
    int place;
    pc_shape factors = block_order(l, dims[1], block, &place);
    pc_index i = pc_vars(&shape), parts = {0};
    pc_unravel(&factors, i.at[1], parts.at);
    pc_expr row = pc_add(pc_muli(i.at[2], block), pc_divi(parts.at[1 - place], block));
    pc_expr column = pc_add(pc_muli(i.at[3], block), pc_modi(parts.at[1 - place], block));
    give(l, x, &shape, PC_INDEX(i.at[0], parts.at[place], row, column));
}

const pc_operator pc_movement_operators[] = {
    {"CenterCropPad", lower_center_crop_pad},
    {"Concat", lower_concat},
    {"DepthToSpace", lower_depth_to_space},
    {"Expand", lower_expand},
    {"Pad", lower_pad, 0, NULL, PC_LATE_AXES},
    {"Slice", lower_slice, 0, NULL, "Late if the axes or the steps depend on a request."},
    {"SpaceToDepth", lower_space_to_depth},
    {"Split", lower_split},
    {"Tile", lower_tile},
    {"Transpose", lower_transpose},
    {"Trilu", lower_trilu},
    {0},
};
