/* Operators that read shapes, change them without moving elements, or make a tensor from one. */
#include "ops/common.h"

static int clamp_axis(int64_t axis, int rank) {
    if (axis < 0)
        return axis < -rank ? 0 : (int)axis + rank;
    return axis > rank ? rank : (int)axis;
}

static void lower_shape(pc_lower *l) {
    const pc_shape *shape = &pc_input(l, 0)->shape;
    int start = clamp_axis(pc_attr_int(l, "start", 0), shape->rank);
    int end = clamp_axis(pc_attr_int(l, "end", shape->rank), shape->rank);
    pc_shape list = PC_SHAPE(pc_int(l->pool, PC_MAX(end - start, 0)));
    pc_output(l, 0, pc_from_host_values(l, PRECAST_INT64, &list, shape->dims + start));
}

static void lower_size(pc_lower *l) {
    pc_expr size = pc_shape_elements(l->pool, &pc_input(l, 0)->shape);
    pc_output(l, 0, pc_from_host_values(l, PRECAST_INT64, &(pc_shape){0}, &size));
}

/* ---- Reshaping ---- */

/* A requested size with Reshape's rule for 0 applied. `copied` is what a 0 stands for, or NULL for itself. */
static pc_expr requested_size(pc_lower *l, pc_expr size, pc_expr copied) {
    pc_expr zero = pc_int(l->pool, 0);
    if (size->lo > 0 || size == copied || (size->lo == 0 && (!copied || pc_empty_with(l, copied, size))))
        return size;
    if (!pc_is_const(size) && pc_assume(l, pc_lt(zero, size)))
        return pc_as_dim(l, size, "a size in the shape");
    return copied ? pc_select(pc_eq(size, zero), copied, size) : size;
}

/* Replaces the -1 among the dims, wherever a request may put it. */
static void infer_size(pc_lower *l, pc_shape *shape, pc_expr total) {
    pc_expr one = pc_int(l->pool, 1), known = one, open_count = pc_int(l->pool, 0);
    pc_expr is_open[PRECAST_MAX_RANK];
    for (int axis = 0; axis < shape->rank; axis++) {
        is_open[axis] = pc_eq(shape->dims[axis], pc_int(l->pool, -1));
        shape->dims[axis] = pc_as_dim(l, pc_select(is_open[axis], one, shape->dims[axis]), "a size in the shape");
        known = pc_mul(known, shape->dims[axis]);
        open_count = pc_add(open_count, pc_cast(PC_INT, is_open[axis]));
    }
    pc_require_that(l, pc_le(open_count, one), "the shape holds -1 more than once");
    pc_expr rest = pc_is_int(known, 0) ? NULL : pc_divide_exactly(total, known);
    if (!rest)
        rest = pc_div(total, known);
    for (int axis = 0; axis < shape->rank; axis++)
        shape->dims[axis] = pc_select(is_open[axis], rest, shape->dims[axis]);
}

static void lower_reshape(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    pc_exprs sizes = pc_host_values(l, pc_integer_input(l, 1));
    bool copies = !pc_attr_int(l, "allowzero", 0);
    pc_shape shape = {0};
    for (int axis = 0; axis < sizes.count; axis++) {
        pc_expr copied = copies && axis < x->shape.rank ? x->shape.dims[axis] : NULL;
        pc_push_dim(l, &shape, requested_size(l, sizes.items[axis], copied));
    }
    pc_expr total = pc_shape_elements(l->pool, &x->shape);
    infer_size(l, &shape, total);
    pc_expr wanted = pc_shape_elements(l->pool, &shape);
    pc_require_that(l, pc_eq(total, wanted), "the input has {} elements, but the new shape has {}", total, wanted);
    pc_output(l, 0, pc_emit_reshape(l, x, &shape));
}

static void lower_flatten(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    int rank = x->shape.rank;
    int64_t given = pc_attr_int(l, "axis", 1);
    int axis = given == rank ? rank : pc_axis(l, given, rank);
    pc_shape shape =
        PC_SHAPE(pc_shape_product(l->pool, &x->shape, 0, axis), pc_shape_product(l->pool, &x->shape, axis, rank));
    pc_output(l, 0, pc_emit_reshape(l, x, &shape));
}

static void lower_squeeze(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    pc_expr one = pc_int(l->pool, 1);
    pc_axes axes;
    if (!pc_given_axes(l, 1, x->shape.rank, &axes) || axes.count == 0)
        for (int axis = 0; axis < x->shape.rank; axis++) {
            pc_expr single = pc_eq(x->shape.dims[axis], one);
            if (!pc_is_const(single))
                pc_too_early(l, "with no axes given, its rank depends on a dynamic size");
            axes.mask |= (unsigned)single->value.i << axis;
        }
    pc_shape shape = {0};
    for (int axis = 0; axis < x->shape.rank; axis++) {
        pc_expr dim = x->shape.dims[axis];
        if (pc_has_axis(axes.mask, axis))
            pc_require_that(l, pc_eq(dim, one), "axis {} has size {} and cannot be squeezed", pc_int(l->pool, axis),
                            dim);
        else
            pc_push_dim(l, &shape, dim);
    }
    pc_index to = pc_vars(&shape), from = {0};
    for (int axis = 0, next = 0; axis < x->shape.rank; axis++)
        from.at[axis] = pc_has_axis(axes.mask, axis) ? pc_int(l->pool, 0) : to.at[next++];
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_at(l, x, from)));
}

static void lower_unsqueeze(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    const pc_attribute *given = pc_attr(l, "axes", PC_ATTRIBUTE_INTS);
    int count = given ? given->count : 0;
    const int64_t *values = given ? given->ints : pc_static_values(l, pc_integer_input(l, 1), &count);
    pc_shape shape = x->shape;
    for (int i = 0; i < count; i++)
        pc_push_dim(l, &shape, pc_int(l->pool, 1));
    pc_axes axes = pc_make_axes(l, values, count, shape.rank);
    for (int axis = 0, next = 0; axis < shape.rank; axis++)
        shape.dims[axis] = pc_has_axis(axes.mask, axis) ? pc_int(l->pool, 1) : x->shape.dims[next++];
    pc_index to = pc_vars(&shape), from = {0};
    for (int axis = 0, next = 0; axis < shape.rank; axis++)
        if (!pc_has_axis(axes.mask, axis))
            from.at[next++] = to.at[axis];
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_at(l, x, from)));
}

/* ---- New tensors ---- */

static void lower_constant_of_shape(pc_lower *l) {
    pc_shape shape = pc_shape_from(l, pc_integer_input(l, 0));
    const pc_attribute *given = pc_attr(l, "value", PC_ATTRIBUTE_TENSOR);
    if (!given) {
        pc_output(l, 0, pc_emit_fill(l, PRECAST_FLOAT32, shape, 0));
        return;
    }
    const precast_tensor *value = given->tensor;
    for (int axis = 0; axis < value->rank; axis++)
        if (value->shape[axis] != 1)
            pc_invalid(l, "'value' must have one element");
    if (value->dtype == PRECAST_STRING)
        pc_invalid(l, "'value' must be numeric");
    pc_expr fill = pc_const(l->pool, pc_class_of(value->dtype), pc_load_scalar(value->dtype, value->data, 0));
    pc_output(l, 0, pc_emit_map(l, value->dtype, &shape, fill));
}

/* The span of long steps may not fit int64, and nor may that span and one more step. */
static pc_expr count_steps(pc_lower *l, pc_expr start, pc_expr limit, pc_expr delta) {
    pc_expr span = pc_sub(limit, start), zero = pc_like(delta, 0);
    const bool single_steps = pc_is_int(pc_unary(PC_ABS, delta), 1);
    if (single_steps && !span->is_size && span->lo == INT64_MIN && span != limit)
        pc_require_that(l, pc_eq(pc_lt(limit, start), pc_lt(span, zero)), "its ends, {} and {}, are too far apart",
                        start, limit);
    if ((span->is_size && delta->is_size) || single_steps)
        return delta->lo > 0 ? pc_ceil_div(span, delta) : pc_neg(pc_div(pc_neg(span), delta));
    pc_expr up = pc_lt(zero, delta), distance = pc_select(up, span, pc_neg(span));
    pc_expr count = pc_addi(pc_binary(PC_UDIV, pc_addi(distance, -1), pc_unary(PC_ABS, delta)), 1);
    return pc_select(pc_select(up, pc_lt(start, limit), pc_lt(limit, start)), count, zero);
}

static void lower_range(pc_lower *l) {
    pc_tensor *first = pc_number_input(l, 0);
    pc_expr start = pc_host_value(l, first);
    pc_expr limit = pc_host_value(l, pc_input_like(l, 1, first));
    pc_expr delta = pc_host_value(l, pc_input_like(l, 2, first));
    pc_require_that(l, pc_ne(delta, pc_like(delta, 0)), "delta is 0");
    pc_expr count;
    if (start->type != PC_INT) {
        pc_expr span = pc_cast(PC_F64, pc_sub(limit, start));
        count = pc_cast(PC_INT, pc_unary(PC_CEIL, pc_div(span, pc_cast(PC_F64, delta))));
    } else {
        count = count_steps(l, start, limit, delta);
    }
    pc_shape shape = PC_SHAPE(pc_as_dim(l, pc_max(count, pc_int(l->pool, 0)), "the length of the range"));
    pc_expr value = pc_add(start, pc_mul(pc_cast(start->type, pc_vars(&shape).at[0]), delta));
    bool between_sizes = start->is_size && limit->is_size;
    pc_output(l, 0, pc_emit_map(l, first->dtype, &shape, between_sizes ? value : pc_wrapping(value)));
}

static void lower_eye_like(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_numeric_input(l, 0), 2, 2, "the input");
    precast_dtype dtype = pc_attr_dtype(l, "dtype", x->dtype);
    pc_index i = pc_vars(&x->shape);
    pc_expr diagonal = pc_eq(pc_sub(i.at[1], i.at[0]), pc_int(l->pool, pc_attr_int(l, "k", 0)));
    pc_output(l, 0, pc_emit_map(l, dtype, &x->shape, pc_cast(pc_class_of(dtype), diagonal)));
}

const pc_operator pc_shape_operators[] = {
    {"ConstantOfShape", lower_constant_of_shape},
    {"EyeLike", lower_eye_like},
    {"Flatten", lower_flatten},
    {"Range", lower_range},
    {"Reshape", lower_reshape},
    {"Shape", lower_shape},
    {"Size", lower_size},
    {"Squeeze", lower_squeeze, 0, NULL, "Late if the axes depend on a request, or are omitted for a dynamic shape."},
    {"Unsqueeze", lower_unsqueeze, 0, NULL, PC_LATE_AXES},
    {0},
};
