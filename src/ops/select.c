/* Operators that choose elements by their values, so that sizes may depend on the data. */
#include "ops/common.h"

#include <math.h>

static pc_tensor *emit_order(pc_lower *l, pc_tensor *x, int axis, pc_expr k, bool descending) {
    if (x->dtype == PRECAST_UINT64)
        x = pc_emit_map(l, PRECAST_INT64, &x->shape, pc_ordered(x->dtype, pc_at(l, x, pc_vars(&x->shape))));
    return pc_emit_sort(l, x, axis, k, descending);
}

/* The slices of `x` along an axis at positions that are known to be valid. */
static pc_tensor *emit_take(pc_lower *l, pc_tensor *x, int axis, const pc_tensor *positions) {
    pc_shape shape = x->shape;
    shape.dims[axis] = positions->shape.dims[0];
    pc_index index = pc_vars(&shape);
    index.at[axis] = pc_at(l, positions, PC_INDEX(index.at[axis]));
    return pc_emit_map(l, x->dtype, &shape, pc_at(l, x, index));
}

static pc_tensor *flattened(pc_lower *l, pc_tensor *x) {
    return pc_emit_reshape(l, x, &PC_SHAPE(pc_shape_elements(l->pool, &x->shape)));
}

static void lower_top_k(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    int axis = pc_axis(l, pc_attr_int(l, "axis", -1), x->shape.rank);
    pc_expr k = l->opset < 10 ? pc_int(l->pool, pc_attr_count(l, "k", 0)) : pc_host_value(l, pc_integer_input(l, 1));
    k = pc_as_dim(l, k, "K");
    pc_require_that(l, pc_le(k, x->shape.dims[axis]), "K is {}, but the axis has size {}", k, x->shape.dims[axis]);
    pc_tensor *positions = emit_order(l, x, axis, k, pc_attr_int(l, "largest", 1) != 0);
    pc_index index = pc_vars(&positions->shape);
    index.at[axis] = pc_at(l, positions, index);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &positions->shape, pc_at(l, x, index)));
    pc_output(l, 1, positions);
}

static void lower_non_zero(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0), *offsets = pc_emit_compact(l, pc_emit_cast(l, x, PRECAST_BOOL));
    pc_shape shape = PC_SHAPE(pc_int(l->pool, x->shape.rank), offsets->shape.dims[0]);
    pc_index index = pc_vars(&shape), place = PC_INDEX(pc_int(l->pool, 0));
    pc_unravel(&x->shape, pc_at(l, offsets, PC_INDEX(index.at[1])), place.at);
    pc_output(l, 0, pc_emit_map(l, PRECAST_INT64, &shape, pc_pick(index.at[0], place.at, PC_MAX(x->shape.rank, 1))));
}

/* Input 0 and the node's axis; with no axis, its elements in one row. */
static pc_tensor *input_along(pc_lower *l, pc_tensor *x, int *axis) {
    if (!pc_attr(l, "axis", PC_ATTRIBUTE_INTS))
        x = flattened(l, x);
    *axis = pc_axis(l, pc_attr_int(l, "axis", 0), x->shape.rank);
    return x;
}

static void lower_compress(pc_lower *l) {
    int axis;
    pc_tensor *x = input_along(l, pc_input(l, 0), &axis);
    pc_tensor *condition =
        pc_emit_cast(l, pc_with_rank(l, pc_numeric_input(l, 1), 1, 1, "the condition"), PRECAST_BOOL);
    condition =
        pc_emit_slice(l, condition, 0, pc_int(l->pool, 0), pc_min(condition->shape.dims[0], x->shape.dims[axis]));
    pc_output(l, 0, emit_take(l, x, axis, pc_emit_compact(l, condition)));
}

/* ---- Unique ---- */

/* One pass of a sort by all columns: a stable sort by one, from the last to the first. */
static void sort_by_column(pc_lower *l, void *user, pc_expr pass, pc_tensor **state, pc_tensor **stacked) {
    (void)stacked;
    const pc_tensor *rows = user;
    pc_tensor *order = state[0];
    pc_expr column = pc_sub(pc_addi(rows->shape.dims[1], -1), pass);
    pc_expr key = pc_at(l, rows, PC_INDEX(pc_at(l, order, pc_vars(&order->shape)), column));
    pc_tensor *keys = pc_emit_map(l, rows->dtype, &order->shape, key);
    state[0] = emit_take(l, order, 0, emit_order(l, keys, 0, order->shape.dims[0], false));
}

static pc_tensor *sorted_rows(pc_lower *l, pc_tensor *rows) {
    pc_shape shape = PC_SHAPE(rows->shape.dims[0]);
    if (pc_is_int(rows->shape.dims[1], 1))
        return emit_order(l, pc_emit_reshape(l, rows, &shape), 0, shape.dims[0], false);
    pc_tensor *order = pc_emit_map(l, PRECAST_INT64, &shape, pc_vars(&shape).at[0]);
    pc_emit_loop(l, rows->shape.dims[1], &order, 1, NULL, 0, sort_by_column, rows);
    return order;
}

/* Whether each row, in sorted order, differs from the one before. NaNs count as equal. */
static pc_tensor *emit_run_starts(pc_lower *l, const pc_tensor *rows, const pc_tensor *order) {
    pc_expr i = pc_vars(&order->shape).at[0], zero = pc_int(l->pool, 0), k = pc_reduce_var(rows->shape.dims[1]);
    pc_expr here = pc_at(l, rows, PC_INDEX(pc_at(l, order, PC_INDEX(i)), k));
    pc_expr before = pc_at(l, rows, PC_INDEX(pc_at(l, order, PC_INDEX(pc_max(pc_addi(i, -1), zero))), k));
    pc_expr same = pc_or(pc_eq(here, before), pc_and(pc_is_nan(here), pc_is_nan(before)));
    return pc_emit_map(l, PRECAST_BOOL, &order->shape, pc_or(pc_eq(i, zero), pc_reduce(PC_OR, k, pc_not(same))));
}

static pc_tensor *emit_run_lengths(pc_lower *l, const pc_tensor *starts, pc_expr total) {
    pc_index index = pc_vars(&starts->shape);
    pc_expr next = pc_addi(index.at[0], 1), more = pc_lt(next, starts->shape.dims[0]);
    pc_expr end = pc_select(more, pc_at_if(l, starts, PC_INDEX(next), more), total);
    return pc_emit_map(l, PRECAST_INT64, &starts->shape, pc_sub(end, pc_at(l, starts, index)));
}

static void lower_unique(pc_lower *l) {
    int axis;
    pc_tensor *x = input_along(l, pc_numeric_input(l, 0), &axis);
    pc_expr count = x->shape.dims[axis];
    pc_tensor *rows = pc_move_axis(l, x->dtype == PRECAST_BOOL ? pc_emit_cast(l, x, PRECAST_UINT8) : x, axis, 0);
    rows = pc_emit_reshape(l, rows, &PC_SHAPE(count, pc_shape_product(l->pool, &rows->shape, 1, rows->shape.rank)));

    pc_tensor *order = sorted_rows(l, rows), *is_start = emit_run_starts(l, rows, order);
    pc_tensor *starts = pc_emit_compact(l, is_start);
    pc_tensor *firsts = emit_take(l, order, 0, starts), *lengths = emit_run_lengths(l, starts, count);
    pc_index index = pc_vars(&order->shape);
    pc_expr run = pc_addi(pc_at(l, pc_emit_scan(l, pc_emit_cast(l, is_start, PRECAST_INT64), 0, PC_ADD), index), -1);
    if (!pc_attr_int(l, "sorted", 1)) {
        pc_tensor *by_appearance = pc_emit_sort(l, firsts, 0, starts->shape.dims[0], false);
        firsts = emit_take(l, firsts, 0, by_appearance);
        lengths = emit_take(l, lengths, 0, by_appearance);
        run = pc_at(l, pc_emit_sort(l, by_appearance, 0, starts->shape.dims[0], false), PC_INDEX(run));
    }
    pc_expr source = pc_at(l, order, index);
    pc_output(l, 0, emit_take(l, x, axis, firsts));
    pc_output(l, 1, firsts);
    pc_output(l, 2, pc_emit_scatter(l, order, PC_CONST, &order->shape, &source, run, pc_bool(l->pool, true)));
    pc_output(l, 3, lengths);
}

/* ---- Non-maximum suppression ---- */

/* An optional scalar input, in a class; 0 if it is omitted or empty. */
static pc_expr setting(pc_lower *l, int input, pc_class type, bool *given) {
    pc_tensor *x = pc_optional_numeric(l, input);
    *given = x && !pc_is_int(pc_shape_elements(l->pool, &x->shape), 0);
    return *given ? pc_cast(type, pc_only(l, x)) : pc_number(l->pool, type, 0);
}

/* [images * classes, boxes, 4]: the corners of each group's boxes, best first. */
static pc_tensor *emit_ranked_boxes(pc_lower *l, const pc_tensor *boxes, const pc_tensor *order, pc_expr classes) {
    pc_shape shape = PC_SHAPE(order->shape.dims[0], order->shape.dims[1], pc_int(l->pool, 4));
    pc_index i = pc_vars(&shape);
    pc_index from = PC_INDEX(pc_div(i.at[0], classes), pc_at(l, order, i), pc_modi(i.at[2], 2));
    pc_expr first = pc_cast(PC_F32, pc_at(l, boxes, from));
    from.at[2] = pc_addi(from.at[2], 2);
    pc_expr second = pc_cast(PC_F32, pc_at(l, boxes, from)), is_low = pc_lt(i.at[2], pc_int(l->pool, 2));
    pc_expr corner =
        pc_attr_int(l, "center_point_box", 0)
            ? pc_select(is_low, pc_sub(first, pc_scaled(second, 0.5)), pc_add(first, pc_scaled(second, 0.5)))
            : pc_select(is_low, pc_min(first, second), pc_max(first, second));
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, corner);
}

static void lower_nms(pc_lower *l) {
    pc_tensor *scores = pc_with_rank(l, pc_float_input(l, 1), 3, 3, "the scores");
    pc_expr classes = scores->shape.dims[1], count = scores->shape.dims[2];
    pc_tensor *boxes =
        pc_with_shape(l, pc_float_input(l, 0), PC_SHAPE(scores->shape.dims[0], count, pc_int(l->pool, 4)), "the boxes");
    bool given;
    pc_shape one = PC_SHAPE(pc_int(l->pool, 1));
    pc_tensor *most = pc_emit_map(l, PRECAST_INT64, &one, pc_max(setting(l, 2, PC_INT, &given), pc_int(l->pool, 0)));
    pc_tensor *overlap = pc_emit_map(l, PRECAST_FLOAT32, &one, setting(l, 3, PC_F32, &given));
    pc_expr threshold = setting(l, 4, pc_class_of(scores->dtype), &given);

    pc_shape grouped = PC_SHAPE(pc_mul(scores->shape.dims[0], classes), count);
    pc_index i = pc_vars(&grouped);
    scores = pc_emit_reshape(l, scores, &grouped);
    pc_expr taking_part = count;
    if (given) {
        pc_expr k = pc_reduce_var(count), score = pc_at(l, scores, i);
        taking_part = pc_reduce(PC_ADD, k, pc_cast(PC_INT, pc_lt(threshold, pc_at(l, scores, PC_INDEX(i.at[0], k)))));
        /* A NaN would sort first. */
        scores = pc_emit_map(l, scores->dtype, &grouped, pc_select(pc_is_nan(score), pc_like(score, -INFINITY), score));
    }
    pc_tensor *counts = pc_emit_map(l, PRECAST_INT64, &PC_SHAPE(grouped.dims[0]), taking_part);
    pc_tensor *order = pc_emit_sort(l, scores, 1, count, true);
    pc_tensor *kept =
        pc_emit_compact(l, pc_emit_nms(l, emit_ranked_boxes(l, boxes, order, classes), counts, most, overlap, NULL));

    pc_shape shape = PC_SHAPE(kept->shape.dims[0], pc_int(l->pool, 3));
    pc_index to = pc_vars(&shape), place = {0};
    pc_unravel(&grouped, pc_at(l, kept, to), place.at);
    pc_expr fields[] = {pc_div(place.at[0], classes), pc_mod(place.at[0], classes), pc_at(l, order, place)};
    pc_output(l, 0, pc_emit_map(l, PRECAST_INT64, &shape, pc_pick(to.at[1], fields, 3)));
}

const pc_operator pc_select_operators[] = {
    {"Compress", lower_compress}, {"NonMaxSuppression", lower_nms}, {"NonZero", lower_non_zero},
    {"TopK", lower_top_k},        {"Unique", lower_unique},         {0},
};
