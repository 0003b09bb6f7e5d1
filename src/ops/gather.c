/* Operators that read or write where a tensor of indices says. */
#include "ops/common.h"

#include <inttypes.h>

static pc_tensor *data_input(pc_lower *l) {
    return pc_with_rank(l, pc_input(l, 0), 1, PRECAST_MAX_RANK, "the data");
}

static pc_index index_from(pc_index index, int first, int count) {
    pc_index part = {0};
    for (int i = 0; i < count; i++)
        part.at[i] = index.at[first + i];
    return part;
}

pc_tensor *pc_emit_gather(pc_lower *l, pc_tensor *x, int axis, pc_tensor *indices) {
    int added = indices->shape.rank;
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &x->shape, 0, axis);
    pc_push_dims(l, &shape, &indices->shape, 0, added);
    pc_push_dims(l, &shape, &x->shape, axis + 1, x->shape.rank);
    pc_index to = pc_vars(&shape), from = to;
    from.at[axis] =
        pc_position(l, pc_at(l, indices, index_from(to, axis, added)), x->shape.dims[axis], &indices->shape, true);
    for (int i = axis + 1; i < x->shape.rank; i++)
        from.at[i] = to.at[i + added - 1];
    return pc_emit_map(l, x->dtype, &shape, pc_at(l, x, from));
}

static void lower_gather(pc_lower *l) {
    pc_tensor *x = data_input(l), *indices = pc_integer_input(l, 1);
    pc_output(l, 0, pc_emit_gather(l, x, pc_axis(l, pc_attr_int(l, "axis", 0), x->shape.rank), indices));
}

/* The place in `x` for each point of the indices' own shape. */
static pc_index element_places(pc_lower *l, const pc_tensor *x, pc_tensor *indices) {
    int rank = x->shape.rank, axis = pc_axis(l, pc_attr_int(l, "axis", 0), rank);
    const pc_shape *shape = &pc_with_rank(l, indices, rank, rank, "the indices")->shape;
    for (int other = 0; other < rank; other++)
        if (other != axis)
            pc_require_that(l, pc_le(shape->dims[other], x->shape.dims[other]),
                            "axis {} of the indices has size {}, more than the data's {}", pc_int(l->pool, other),
                            shape->dims[other], x->shape.dims[other]);
    pc_index place = pc_vars(shape);
    place.at[axis] = pc_position(l, pc_at(l, indices, place), x->shape.dims[axis], shape, true);
    return place;
}

static void lower_gather_elements(pc_lower *l) {
    pc_tensor *x = data_input(l), *indices = pc_integer_input(l, 1);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &indices->shape, pc_at(l, x, element_places(l, x, indices))));
}

/* The shape of the slices that tuples of indices select, and the place in `x` for each point of it. */
static pc_index tuple_places(pc_lower *l, const pc_tensor *x, pc_tensor *indices, int64_t batch_axes, pc_shape *shape) {
    int outer = pc_with_rank(l, indices, 1, PRECAST_MAX_RANK, "the indices")->shape.rank - 1;
    int64_t length = pc_static_dim(l, indices->shape.dims[outer]);
    if (batch_axes < 0 || batch_axes > outer || batch_axes + length > x->shape.rank)
        pc_invalid(l, "%" PRId64 " batch axes and tuples of %" PRId64 " do not fit data of rank %d", batch_axes, length,
                   x->shape.rank);
    int first = (int)batch_axes, rest = first + (int)length;
    *shape = (pc_shape){0};
    pc_push_dims(l, shape, &indices->shape, 0, outer);
    pc_push_dims(l, shape, &x->shape, rest, x->shape.rank);
    for (int axis = 0; axis < first; axis++)
        shape->dims[axis] = pc_require_equal(l, shape->dims[axis], x->shape.dims[axis], "the batch sizes");
    pc_index point = pc_vars(shape), place = point, tuple = point;
    for (int axis = first; axis < rest; axis++) {
        tuple.at[outer] = pc_int(l->pool, axis - first);
        place.at[axis] = pc_position(l, pc_at(l, indices, tuple), x->shape.dims[axis], &indices->shape, true);
    }
    for (int axis = rest; axis < x->shape.rank; axis++)
        place.at[axis] = point.at[outer + axis - rest];
    return place;
}

static void lower_gather_nd(pc_lower *l) {
    pc_tensor *x = data_input(l);
    pc_shape shape;
    pc_index place = tuple_places(l, x, pc_integer_input(l, 1), pc_attr_int(l, "batch_dims", 0), &shape);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_at(l, x, place)));
}

/* ---- Scatters ---- */

static pc_tensor *scatter_mean(pc_lower *l, pc_tensor *x, const pc_shape *domain, pc_index place, pc_expr update) {
    pc_expr always = pc_bool(l->pool, true);
    pc_tensor *sums =
        pc_emit_scatter(l, pc_emit_cast(l, x, pc_wide_dtype(x->dtype)), PC_ADD, domain, place.at, update, always);
    pc_tensor *counts = pc_emit_scatter(l, pc_emit_fill(l, PRECAST_INT64, x->shape, 1), PC_ADD, domain, place.at,
                                        pc_int(l->pool, 1), always);
    pc_index index = pc_vars(&x->shape);
    pc_expr sum = pc_at(l, sums, index), count = pc_cast(sum->type, pc_at(l, counts, index));
    return pc_emit_map(l, x->dtype, &x->shape, pc_binary(x->dtype == PRECAST_UINT64 ? PC_UDIV : PC_DIV, sum, count));
}

static void scatter(pc_lower *l, pc_tensor *x, const pc_shape *domain, pc_index place) {
    static const pc_op combines[] = {PC_CONST, PC_ADD, PC_MUL, PC_MAXIMUM, PC_MINIMUM, PC_DIV};
    pc_op combine = combines[PC_CHOICE(l, "reduction", "none", "add", "mul", "max", "min", "mean")];
    pc_expr update = pc_at(l, pc_with_shape(l, pc_input_like(l, 2, x), *domain, "the updates"), pc_vars(domain));
    pc_expr always = pc_bool(l->pool, true);
    if (x->dtype == PRECAST_BOOL && combine != PC_CONST) {
        if (combine == PC_DIV)
            pc_invalid(l, "bool has no mean");
        combine = combine == PC_ADD || combine == PC_MAXIMUM ? PC_MAXIMUM : PC_MINIMUM;
        pc_tensor *numbers = pc_emit_cast(l, x, PRECAST_UINT8);
        numbers = pc_emit_scatter(l, numbers, combine, domain, place.at, pc_cast(PC_INT, update), always);
        pc_output(l, 0, pc_emit_cast(l, numbers, PRECAST_BOOL));
    } else if (combine == PC_DIV) {
        pc_output(l, 0, scatter_mean(l, x, domain, place, update));
    } else if (x->dtype == PRECAST_UINT64 && (combine == PC_MAXIMUM || combine == PC_MINIMUM)) {
        pc_index index = pc_vars(&x->shape);
        pc_tensor *keys = pc_emit_map(l, PRECAST_INT64, &x->shape, pc_ordered(x->dtype, pc_at(l, x, index)));
        keys = pc_emit_scatter(l, keys, combine, domain, place.at, pc_ordered(x->dtype, update), always);
        pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_ordered(x->dtype, pc_at(l, keys, index))));
    } else {
        pc_output(l, 0, pc_emit_scatter(l, x, combine, domain, place.at, update, always));
    }
}

static void lower_scatter_elements(pc_lower *l) {
    pc_tensor *x = data_input(l), *indices = pc_integer_input(l, 1);
    scatter(l, x, &indices->shape, element_places(l, x, indices));
}

static void lower_scatter_nd(pc_lower *l) {
    pc_tensor *x = data_input(l);
    pc_shape domain;
    pc_index place = tuple_places(l, x, pc_integer_input(l, 1), 0, &domain);
    scatter(l, x, &domain, place);
}

static void lower_tensor_scatter(pc_lower *l) {
    pc_tensor *cache = pc_with_rank(l, pc_input(l, 0), 2, PRECAST_MAX_RANK, "the cache");
    int rank = cache->shape.rank, axis = pc_axis(l, pc_attr_int(l, "axis", -2), rank);
    if (axis == 0)
        pc_invalid(l, "the sequence axis cannot be the batch axis");
    pc_tensor *update = pc_with_rank(l, pc_input_like(l, 1, cache), rank, rank, "the update");
    pc_shape domain = cache->shape;
    domain.dims[axis] = update->shape.dims[axis];
    pc_index place = pc_vars(&domain);
    pc_expr value = pc_at(l, pc_with_shape(l, update, domain, "the update"), place);
    pc_expr size = cache->shape.dims[axis], at = place.at[axis];
    pc_require_that(l, pc_le(domain.dims[axis], size), "an update of {} does not fit a cache of {}", domain.dims[axis],
                    size);
    if (pc_optional_input(l, 2)) {
        pc_tensor *starts = pc_with_shape(l, pc_integer_input(l, 2), PC_SHAPE(domain.dims[0]), "the write indices");
        at = pc_add(at, pc_at(l, starts, place));
    }
    bool circular = PC_CHOICE(l, "mode", "linear", "circular") == 1;
    place.at[axis] =
        circular ? pc_mod(at, size) : pc_position(l, at, size, &PC_SHAPE(domain.dims[0], domain.dims[axis]), false);
    /* An index that fails the run leaves the cache alone. */
    pc_expr inside = circular ? pc_bool(l->pool, true) : pc_eq(place.at[axis], at);
    pc_output(l, 0, pc_emit_update(l, cache, &domain, place.at, value, inside));
}

/* ---- Others ---- */

static void lower_one_hot(pc_lower *l) {
    pc_tensor *indices = pc_numeric_input(l, 0);
    pc_tensor *values = pc_with_shape(l, pc_numeric_input(l, 2), PC_SHAPE(pc_int(l->pool, 2)), "the values");
    pc_expr depth = pc_as_dim(l, pc_cast(PC_INT, pc_host_value(l, pc_numeric_input(l, 1))), "the depth");
    int rank = indices->shape.rank, axis = pc_axis(l, pc_attr_int(l, "axis", -1), rank + 1);
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &indices->shape, 0, axis);
    pc_push_dim(l, &shape, depth);
    pc_push_dims(l, &shape, &indices->shape, axis, rank);
    pc_index to = pc_vars(&shape), from = to;
    for (int i = axis; i < rank; i++)
        from.at[i] = to.at[i + 1];
    pc_expr zero = pc_int(l->pool, 0), hot = pc_cast(PC_INT, pc_at(l, indices, from));
    if (l->opset >= 11 && !pc_is_unsigned(indices->dtype))
        hot = pc_select(pc_lt(hot, zero), pc_add(hot, depth), hot);
    pc_expr off = pc_at(l, values, PC_INDEX(zero)), on = pc_at(l, values, PC_INDEX(pc_int(l->pool, 1)));
    pc_output(l, 0, pc_emit_map(l, values->dtype, &shape, pc_select(pc_eq(hot, to.at[axis]), on, off)));
}

static void lower_reverse_sequence(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
    int64_t batch = pc_attr_int(l, "batch_axis", 1), time = pc_attr_int(l, "time_axis", 0);
    if ((batch != 0 && batch != 1) || time != 1 - batch)
        pc_invalid(l, "the batch and time axes must be 0 and 1, in either order");
    pc_tensor *lengths = pc_with_shape(l, pc_integer_input(l, 1), PC_SHAPE(x->shape.dims[batch]), "the lengths");
    pc_index index = pc_vars(&x->shape);
    pc_expr length = pc_at(l, lengths, PC_INDEX(index.at[batch])), at = index.at[time];
    length = pc_position(l, length, pc_addi(x->shape.dims[time], 1), &lengths->shape, false);
    index.at[time] = pc_select(pc_lt(at, length), pc_addi(pc_sub(length, at), -1), at);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_at(l, x, index)));
}

const pc_operator pc_gather_operators[] = {
    {"Gather", lower_gather},
    {"GatherElements", lower_gather_elements},
    {"GatherND", lower_gather_nd, 0, NULL, "Late if the length of the index tuples is dynamic."},
    {"OneHot", lower_one_hot},
    {"ReverseSequence", lower_reverse_sequence},
    {"Scatter", lower_scatter_elements},
    {"ScatterElements", lower_scatter_elements},
    {"ScatterND", lower_scatter_nd, 0, NULL, "Late if the length of the index tuples is dynamic."},
    {"TensorScatter", lower_tensor_scatter},
    {0},
};
