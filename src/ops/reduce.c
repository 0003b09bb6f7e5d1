/* Reductions, softmax and running totals. */
#include "ops/common.h"

#include <math.h>

typedef enum reduction { SUM, MEAN, PRODUCT, MINIMUM, MAXIMUM, L1, L2, SUM_SQUARE, LOG_SUM, LOG_SUM_EXP } reduction;

/* The elements of `x` that differ from `index` only on the masked axes. */
typedef struct group {
    pc_lower *l;
    const pc_tensor *x;
    unsigned mask;
    pc_index index;
} group;

/* Starts a reduction over the group: its variable, and the element there. */
static pc_expr member(const group *g, pc_expr *var) {
    pc_index index = g->index;
    *var = pc_sweep(g->l, &g->x->shape, g->mask, &index);
    return pc_at(g->l, g->x, index);
}

static pc_expr as_float(const group *g, pc_expr x) {
    return x->type >= PC_F32 ? x : pc_convert(x, g->x->dtype, PRECAST_FLOAT64);
}

static pc_expr extreme(const group *g, pc_op op) {
    precast_dtype dtype = g->x->dtype;
    pc_expr k, x = member(g, &k);
    if (x->type == PC_BOOL)
        return pc_reduce(op == PC_MAXIMUM ? PC_OR : PC_AND, k, x);
    pc_expr best = pc_reduce(op, k, pc_ordered(dtype, x));
    /* Over no elements the result is the end of the dtype's range, not of the class's. */
    if (x->type == PC_INT && dtype != PRECAST_INT64 && dtype != PRECAST_UINT64)
        best = pc_binary(op, best, op == PC_MAXIMUM ? pc_bottom(g->l, dtype) : pc_top(g->l, dtype));
    return pc_ordered(dtype, best);
}

static pc_expr sum_of_exponentials(const group *g, pc_expr shift) {
    pc_expr k, x = as_float(g, member(g, &k));
    return pc_reduce(PC_ADD, k, pc_unary(PC_EXP, pc_sub(x, shift)));
}

static pc_expr finite_or_zero(pc_expr x) {
    return pc_select(pc_lt(pc_unary(PC_ABS, x), pc_like(x, INFINITY)), x, pc_like(x, 0));
}

static pc_expr reduce_group(const group *g, reduction kind) {
    if (kind == MINIMUM || kind == MAXIMUM)
        return extreme(g, kind == MINIMUM ? PC_MINIMUM : PC_MAXIMUM);
    if (g->x->dtype == PRECAST_BOOL)
        pc_invalid(g->l, "input 0 is bool, but must hold numbers");
    if (kind == LOG_SUM_EXP) {
        pc_expr shift = finite_or_zero(as_float(g, extreme(g, PC_MAXIMUM)));
        return pc_add(pc_unary(PC_LOG, sum_of_exponentials(g, shift)), shift);
    }
    pc_expr k, x = member(g, &k);
    if (kind == PRODUCT)
        return pc_wrapping(pc_reduce(PC_MUL, k, x));
    if (kind == L2 || kind == LOG_SUM)
        x = as_float(g, x);
    if (kind == L2 || kind == SUM_SQUARE)
        x = pc_mul(x, x);
    if (kind == L1 && !pc_is_unsigned(g->x->dtype))
        x = pc_unary(PC_ABS, x);
    pc_expr sum = pc_wrapping(pc_reduce(PC_ADD, k, x));
    if (kind == L2 || kind == LOG_SUM)
        return pc_unary(kind == L2 ? PC_SQRT : PC_LOG, sum);
    if (kind != MEAN)
        return sum;
    pc_expr count = pc_masked_product(g->l, &g->x->shape, g->mask);
    if (sum->type != PC_INT)
        return pc_div(sum, pc_cast(sum->type, count));
    return g->x->dtype == PRECAST_UINT64 ? pc_binary(PC_UDIV, sum, count) : pc_truncated_div(sum, count);
}

/* The result's shape, and the group behind each of its elements. */
static group groups_of(pc_lower *l, const pc_tensor *x, unsigned mask, bool keep, pc_shape *shape) {
    *shape = (pc_shape){0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (keep || !pc_has_axis(mask, axis))
            pc_push_dim(l, shape, pc_has_axis(mask, axis) ? pc_int(l->pool, 1) : x->shape.dims[axis]);
    pc_index to = pc_vars(shape);
    group g = {l, x, mask};
    for (int axis = 0, next = 0; axis < x->shape.rank; axis++)
        if (keep || !pc_has_axis(mask, axis))
            g.index.at[axis] = to.at[next++];
    return g;
}

static void reduce(pc_lower *l, const pc_tensor *x, unsigned mask, bool keep) {
    pc_shape shape;
    group g = groups_of(l, x, mask, keep, &shape);
    pc_expr value = pc_cast(pc_class_of(x->dtype), reduce_group(&g, (reduction)l->variant));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, value));
}

static void lower_reduce(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    pc_axes axes;
    if ((!pc_given_axes(l, 1, x->shape.rank, &axes) || axes.count == 0) && !pc_attr_int(l, "noop_with_empty_axes", 0))
        axes = pc_axis_range(0, x->shape.rank);
    reduce(l, x, axes.mask, pc_attr_int(l, "keepdims", 1) != 0);
}

static void lower_global_pool(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
    reduce(l, x, pc_axis_range(2, x->shape.rank).mask, true);
}

static void lower_global_lp_pool(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
    double p = (double)pc_attr_count(l, "p", 2);
    pc_shape shape;
    group g = groups_of(l, x, pc_axis_range(2, x->shape.rank).mask, true, &shape);
    pc_expr k, term = pc_power(pc_unary(PC_ABS, member(&g, &k)), p);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_power(pc_reduce(PC_ADD, k, term), 1 / p)));
}

/* ---- Positions of extremes ---- */

/* The first or last position in the group of its extreme, which is a NaN if there is one. */
static pc_expr position_of(const group *g, pc_op op, bool last) {
    precast_dtype dtype = g->x->dtype;
    pc_expr best = pc_ordered(dtype, extreme(g, op));
    pc_expr k, x = pc_ordered(dtype, member(g, &k));
    pc_expr found = pc_or(pc_eq(x, best), pc_is_nan(x));
    if (last)
        return pc_reduce(PC_MAXIMUM, k, pc_select(found, k, pc_like(k, 0)));
    return pc_reduce(PC_MINIMUM, k, pc_select(found, k, pc_addi(pc_masked_product(g->l, &g->x->shape, g->mask), -1)));
}

static void lower_arg_extreme(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    if (x->dtype == PRECAST_BOOL)
        x = pc_emit_cast(l, x, PRECAST_UINT8);
    int axis = pc_axis(l, pc_attr_int(l, "axis", 0), x->shape.rank);
    pc_shape shape;
    group g = groups_of(l, x, 1U << axis, pc_attr_int(l, "keepdims", 1) != 0, &shape);
    pc_expr zero = pc_int(l->pool, 0);
    pc_require_that(l, pc_or(pc_lt(zero, x->shape.dims[axis]), pc_eq(pc_shape_elements(l->pool, &shape), zero)),
                    "axis {} is empty, so it has no extreme", pc_int(l->pool, axis));
    pc_expr position = position_of(&g, (pc_op)l->variant, pc_attr_int(l, "select_last_index", 0) != 0);
    pc_output(l, 0, pc_emit_map(l, PRECAST_INT64, &shape, position));
}

/* ---- Softmax ---- */

/* Before opset 13 the axis starts a run that reaches the last one. */
static pc_axes softmax_axes(pc_lower *l, const pc_tensor *x) {
    int axis = pc_axis(l, pc_attr_int(l, "axis", l->opset < 13 ? 1 : -1), x->shape.rank);
    return pc_axis_range(axis, l->opset < 13 ? x->shape.rank : axis + 1);
}

/* The peak's own term, 1, stays out of the sum, so that a class that is nearly certain keeps its tiny loss. */
static pc_expr log_sum_below(const group *g, pc_expr peak) {
    pc_expr k, gap = pc_sub(member(g, &k), peak), zero = pc_like(peak, 0);
    pc_expr others = pc_reduce(PC_ADD, k, pc_select(pc_eq(gap, zero), zero, pc_unary(PC_EXP, gap)));
    gap = pc_sub(member(g, &k), peak);
    pc_expr peaks = pc_reduce(PC_ADD, k, pc_cast(peak->type, pc_eq(gap, zero)));
    return pc_unary(PC_LOG1P, pc_add(others, pc_shifted(peaks, -1)));
}

pc_tensor *pc_emit_softmax(pc_lower *l, pc_tensor *x, unsigned mask, bool logarithm) {
    group g = {l, x, mask, pc_vars(&x->shape)};
    pc_expr peak = extreme(&g, PC_MAXIMUM), shifted = pc_sub(pc_at(l, x, g.index), peak);
    pc_expr value = logarithm ? pc_sub(shifted, log_sum_below(&g, peak))
                              : pc_div(pc_unary(PC_EXP, shifted), sum_of_exponentials(&g, peak));
    return pc_emit_map(l, x->dtype, &x->shape, value);
}

static void lower_softmax(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    pc_output(l, 0, pc_emit_softmax(l, x, softmax_axes(l, x).mask, l->variant != 0));
}

static void lower_hardmax(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    pc_axes axes = softmax_axes(l, x);
    group g = {l, x, axes.mask, pc_vars(&x->shape)};
    pc_shape swept = {0};
    pc_push_dims(l, &swept, &x->shape, axes.items[0], axes.items[0] + axes.count);
    pc_expr here = pc_ravel(l->pool, &swept, g.index.at + axes.items[0]);
    pc_expr hot = pc_eq(here, position_of(&g, PC_MAXIMUM, false));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_cast(pc_class_of(x->dtype), hot)));
}

/* ---- Running totals ---- */

/* Each element from `distance` places earlier on the axis, or `fill` where there is none. */
static pc_expr earlier(pc_lower *l, const pc_tensor *x, int axis, pc_expr distance, double fill) {
    pc_index index = pc_vars(&x->shape);
    pc_expr exists = pc_le(distance, index.at[axis]);
    index.at[axis] = pc_sub(index.at[axis], distance);
    pc_expr value = pc_at_if(l, x, index, exists);
    return pc_select(exists, value, pc_like(value, fill));
}

static void lower_cumulative(pc_lower *l) {
    pc_tensor *x = pc_number_input(l, 0);
    pc_axes axes;
    if (!pc_given_axes(l, 1, x->shape.rank, &axes) || axes.count != 1)
        pc_invalid(l, "there must be one axis");
    int axis = axes.items[0];
    pc_op combine = (pc_op)l->variant;
    bool reverse = pc_attr_int(l, "reverse", 0) != 0;
    if (reverse)
        x = pc_emit_flip(l, x, axis);
    x = pc_emit_scan(l, x, axis, combine);
    if (pc_attr_int(l, "exclusive", 0))
        x = pc_emit_map(l, x->dtype, &x->shape, earlier(l, x, axis, pc_int(l->pool, 1), combine == PC_MUL));
    pc_output(l, 0, reverse ? pc_emit_flip(l, x, axis) : x);
}

/* After round r each element holds the total of the 2^(r + 1) that end at it. */
static void double_log_sums(pc_lower *l, void *user, pc_expr round, pc_tensor **state, pc_tensor **stacked) {
    (void)stacked;
    pc_tensor *x = state[0];
    pc_expr a = pc_at(l, x, pc_vars(&x->shape));
    pc_expr b = earlier(l, x, *(int *)user, pc_binary(PC_SHL, pc_int(l->pool, 1), round), -INFINITY);
    pc_expr high = pc_max(a, b), gap = pc_sub(pc_min(a, b), high);
    pc_expr total = pc_select(pc_is_nan(gap), high, pc_add(high, pc_unary(PC_LOG1P, pc_unary(PC_EXP, gap))));
    state[0] = pc_emit_map(l, x->dtype, &x->shape, total);
}

static void lower_log_cum_sum_exp(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0), *totals = pc_emit_cast(l, x, pc_wide_dtype(x->dtype));
    int axis = pc_axis(l, pc_attr_int(l, "axis", 0), x->shape.rank);
    pc_expr rounds = pc_int(l->pool, 0);
    for (int64_t reach = 1; reach < PC_MAX_DIM; reach *= 2)
        rounds = pc_add(rounds, pc_cast(PC_INT, pc_lt(pc_int(l->pool, reach), x->shape.dims[axis])));
    pc_emit_loop(l, rounds, &totals, 1, NULL, 0, double_log_sums, &axis);
    pc_output(l, 0, pc_emit_cast(l, totals, x->dtype));
}

const pc_operator pc_reduce_operators[] = {
    {"ArgMax", lower_arg_extreme, PC_MAXIMUM},
    {"ArgMin", lower_arg_extreme, PC_MINIMUM},
    {"CumProd", lower_cumulative, PC_MUL, NULL, PC_LATE_AXES},
    {"CumSum", lower_cumulative, PC_ADD, NULL, PC_LATE_AXES},
    {"GlobalAveragePool", lower_global_pool, MEAN},
    {"GlobalLpPool", lower_global_lp_pool},
    {"GlobalMaxPool", lower_global_pool, MAXIMUM},
    {"Hardmax", lower_hardmax},
    {"LogCumSumExp", lower_log_cum_sum_exp},
    {"LogSoftmax", lower_softmax, true},
    {"ReduceL1", lower_reduce, L1, NULL, PC_LATE_AXES},
    {"ReduceL2", lower_reduce, L2, NULL, PC_LATE_AXES},
    {"ReduceLogSum", lower_reduce, LOG_SUM, NULL, PC_LATE_AXES},
    {"ReduceLogSumExp", lower_reduce, LOG_SUM_EXP, NULL, PC_LATE_AXES},
    {"ReduceMax", lower_reduce, MAXIMUM, NULL, PC_LATE_AXES},
    {"ReduceMean", lower_reduce, MEAN, NULL, PC_LATE_AXES},
    {"ReduceMin", lower_reduce, MINIMUM, NULL, PC_LATE_AXES},
    {"ReduceProd", lower_reduce, PRODUCT, NULL, PC_LATE_AXES},
    {"ReduceSum", lower_reduce, SUM, NULL, PC_LATE_AXES},
    {"ReduceSumSquare", lower_reduce, SUM_SQUARE, NULL, PC_LATE_AXES},
    {"Softmax", lower_softmax, false},
    {0},
};
