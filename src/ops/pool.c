/* Pooling over a sliding window, and its inverse. */
#include "ops/window.h"

typedef struct pool {
    pc_tensor *x;
    pc_window window;
    pc_shape shape;
    bool may_overrun; /* a window may reach past the padding */
} pool;

/* One pass over a window: a variable for each axis, and the element that they reach. */
typedef struct taps {
    pc_expr vars[PC_MAX_SPATIAL];
    pc_index index;
    pc_expr inside, value;
} taps;

/* ONNX's formula rounds down, but its shape inference and ONNX Runtime round towards zero. So a kernel that is too long
 * for an axis by less than a stride still stops once. */
static void keep_one_stop(pc_lower *l, pool *p, int axis) {
    pc_window *w = &p->window;
    pc_expr size = p->x->shape.dims[2 + axis], zero = pc_int(l->pool, 0);
    pc_expr least = pc_sub(pc_window_span(w, axis), pc_add(w->before[axis], w->after[axis]));
    if (w->strides[axis] == 1 || least->hi <= 1 || pc_assume(l, pc_le(least, size)))
        return;
    pc_expr stops = pc_and(pc_lt(zero, size), pc_lt(pc_addi(least, -w->strides[axis]), size));
    w->output[axis] = pc_max(w->output[axis], pc_cast(PC_INT, stops));
    p->may_overrun = true;
}

static pool pool_of(pc_lower *l, pc_tensor *x) {
    pc_with_rank(l, x, 3, PRECAST_MAX_RANK, "the input");
    bool round_up = pc_attr_int(l, "ceil_mode", 0) != 0;
    pool p = {x, pc_window_of(l, x->shape.rank - 2, NULL), .may_overrun = round_up};
    pc_slide(l, &p.window, x->shape.dims + 2, round_up);
    for (int axis = 0; !round_up && p.window.auto_pad < PC_PAD_SAME_UPPER && axis < p.window.rank; axis++)
        keep_one_stop(l, &p, axis);
    p.shape = pc_image_shape(x->shape.dims[0], x->shape.dims[1], p.window.rank, p.window.output);
    return p;
}

static bool overhangs(const pool *p, int axis) {
    return p->may_overrun || !pc_is_int(p->window.before[axis], 0) || !pc_is_int(p->window.after[axis], 0);
}

static taps taps_of(pc_lower *l, const pool *p) {
    taps t = {.index = pc_vars(&p->shape), .inside = pc_bool(l->pool, true)};
    for (int axis = 0; axis < p->window.rank; axis++) {
        pc_expr *at = &t.index.at[2 + axis];
        t.vars[axis] = pc_reduce_var(p->window.kernel[axis]);
        *at = pc_window_tap(&p->window, axis, *at, t.vars[axis]);
        if (overhangs(p, axis))
            t.inside = pc_and(t.inside, pc_within(*at, p->x->shape.dims[2 + axis]));
    }
    t.value = pc_at_if(l, p->x, t.index, t.inside);
    return t;
}

static pc_expr over_window(const pool *p, const taps *t, pc_op op, pc_expr body) {
    for (int axis = p->window.rank - 1; axis >= 0; axis--)
        body = pc_reduce(op, t->vars[axis], body);
    return body;
}

/* The offset in the input of the first element that equals `peak`. */
static pc_expr offset_of_peak(pc_lower *l, const pool *p, pc_expr peak) {
    const pc_shape *shape = &p->x->shape;
    taps t = taps_of(l, p);
    pc_expr found = pc_and(t.inside, pc_or(pc_eq(t.value, peak), pc_is_nan(t.value)));
    pc_expr last = pc_addi(pc_shape_elements(l->pool, shape), -1);
    pc_expr offset = over_window(p, &t, PC_MINIMUM, pc_select(found, pc_ravel(l->pool, shape, t.index.at), last));
    if (!pc_attr_int(l, "storage_order", 0))
        return offset;
    pc_index place = {0}, reversed = pc_vars(&p->shape);
    pc_unravel(shape, offset, place.at);
    pc_shape columns = *shape;
    for (int axis = 2; axis < shape->rank; axis++) {
        columns.dims[axis] = shape->dims[shape->rank + 1 - axis];
        reversed.at[axis] = place.at[shape->rank + 1 - axis];
    }
    return pc_ravel(l->pool, &columns, reversed.at);
}

static void lower_max_pool(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    if (x->dtype == PRECAST_BOOL || x->dtype == PRECAST_UINT64)
        pc_invalid(l, "the input cannot be %s", precast_dtype_name(x->dtype));
    pool p = pool_of(l, x);
    taps t = taps_of(l, &p);
    pc_expr peak = over_window(&p, &t, PC_MAXIMUM, pc_select(t.inside, t.value, pc_bottom(l, x->dtype)));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &p.shape, peak));
    if (pc_wants_output(l, 1))
        pc_output(l, 1, pc_emit_map(l, PRECAST_INT64, &p.shape, offset_of_peak(l, &p, peak)));
}

/* How many taps of one axis an average counts. Those past the padding never count. */
static pc_expr counted_taps(pc_lower *l, const pool *p, int axis, bool with_padding) {
    const pc_window *w = &p->window;
    if (with_padding ? !p->may_overrun : !overhangs(p, axis))
        return w->kernel[axis];
    pc_expr zero = pc_int(l->pool, 0), start = pc_window_tap(w, axis, pc_vars(&p->shape).at[2 + axis], zero);
    pc_expr end = pc_add(p->x->shape.dims[2 + axis], with_padding ? w->after[axis] : zero);
    pc_expr first = with_padding ? zero : pc_max(pc_ceil_divi(pc_neg(start), w->dilations[axis]), zero);
    return pc_sub(pc_min(pc_ceil_divi(pc_sub(end, start), w->dilations[axis]), w->kernel[axis]), first);
}

static void lower_average_pool(pc_lower *l) {
    pool p = pool_of(l, pc_float_input(l, 0));
    taps t = taps_of(l, &p);
    pc_expr sum = over_window(&p, &t, PC_ADD, t.value), count = pc_int(l->pool, 1);
    for (int axis = 0; axis < p.window.rank; axis++)
        count = pc_mul(count, counted_taps(l, &p, axis, pc_attr_int(l, "count_include_pad", 0) != 0));
    pc_output(l, 0, pc_emit_map(l, p.x->dtype, &p.shape, pc_div(sum, pc_cast(sum->type, count))));
}

static void lower_lp_pool(pc_lower *l) {
    pool p = pool_of(l, pc_float_input(l, 0));
    double power = (double)pc_attr_count(l, "p", 2);
    taps t = taps_of(l, &p);
    pc_expr sum = over_window(&p, &t, PC_ADD, pc_power(pc_unary(PC_ABS, t.value), power));
    pc_output(l, 0, pc_emit_map(l, p.x->dtype, &p.shape, pc_power(sum, 1 / power)));
}

static void lower_max_unpool(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 3, PRECAST_MAX_RANK, "the input");
    pc_tensor *offsets = pc_with_shape(l, pc_integer_input(l, 1), x->shape, "the indices");
    pc_window w = pc_window_of(l, x->shape.rank - 2, NULL);
    pc_shape shape = x->shape;
    if (pc_optional_input(l, 2))
        shape = pc_shape_from(l, pc_integer_input(l, 2));
    else
        for (int axis = 0; axis < w.rank; axis++) {
            pc_expr last = pc_window_tap(&w, axis, pc_addi(x->shape.dims[2 + axis], -1), w.kernel[axis]);
            shape.dims[2 + axis] = pc_as_dim(l, pc_sub(last, w.after[axis]), "an unpooled size");
        }
    pc_index index = pc_vars(&x->shape), place = {0};
    pc_expr size = pc_shape_elements(l->pool, &shape);
    pc_unravel(&shape, pc_position(l, pc_at(l, offsets, index), size, &x->shape, false), place.at);
    pc_tensor *zeros = pc_emit_fill(l, x->dtype, shape, 0);
    pc_output(l, 0,
              pc_emit_scatter(l, zeros, PC_CONST, &x->shape, place.at, pc_at(l, x, index), pc_bool(l->pool, true)));
}

const pc_operator pc_pool_operators[] = {
    {"AveragePool", lower_average_pool},
    {"LpPool", lower_lp_pool},
    {"MaxPool", lower_max_pool},
    {"MaxUnpool", lower_max_unpool},
    {0},
};
