/* Where integers may wrap.
 *
 * Sizes and indices are simplified as if they never overflowed, which holds for those of tensors. A model's own
 * arithmetic makes expressions of the same form, of any magnitude. So each of its results is hidden from the
 * simplifier, under a PC_NARROW to int64, until it is known to be small. */
#include <math.h>

#include "ir/pool.h"

/* Leaves room for the differences that comparisons take. */
static const double SMALL = 0x1p61;

static double greatest(pc_expr x) {
    return fmax(-(double)x->lo, (double)x->hi);
}

/* ---- Scales ---- */

static void set_scale(struct pc_expr_node *node, pc_expr a, pc_expr b, float scale) {
    node->axes = a->axes | b->axes;
    node->scale = scale;
}

static float product_scale(pc_expr a, pc_expr b) {
    return a->axes & b->axes ? INFINITY : a->scale * b->scale;
}

static void derive_scale(struct pc_expr_node *node) {
    const pc_expr a = node->args[PC_MAX(node->count - 2, 0)], b = node->args[node->count - 1];
    switch (node->op) {
    case PC_VAR:
    case PC_CHECKED:
    case PC_MOD:
    case PC_ABS:
        set_scale(node, b, b, b->scale);
        break;
    case PC_DIV:
        set_scale(node, a, a, b->lo > 1 ? a->scale / (float)b->lo + 1 : a->scale);
        break;
    case PC_ADD:
        set_scale(node, a, b, a->scale + b->scale);
        break;
    case PC_MUL:
        set_scale(node, a, b, product_scale(a, b));
        break;
    case PC_MINIMUM:
    case PC_MAXIMUM:
    case PC_SELECT:
        set_scale(node, a, b, fmaxf(a->scale, b->scale));
        break;
    default:
        break;
    }
}

static uint32_t axis_bit(pc_expr x) {
    return x->op == PC_SYMBOL && x->lo >= 0 && x->value.i < 32 ? (uint32_t)1 << x->value.i : 0;
}

void pc_scale_node(struct pc_expr_node *node) {
    node->axes = axis_bit(node);
    node->scale = node->axes ? 1 : INFINITY;
    if (node->count)
        derive_scale(node);
    if (greatest(node) < SMALL && greatest(node) <= node->scale) {
        node->axes = 0;
        node->scale = fmaxf((float)greatest(node), 1);
    }
}

/* ---- A model's arithmetic ---- */

void pc_note_input_axes(pc_pool *pool, const pc_expr *dims, int rank) {
    uint32_t axes = 0;
    for (int axis = 0; axis < rank; axis++)
        axes |= axis_bit(dims[axis]);
    if (axes & (axes - 1))
        PC_PUSH(pool->arena, pool->input_axes, axes);
}

static double magnitude(pc_expr x) {
    if (greatest(x) < SMALL)
        return greatest(x);
    if (x->op == PC_ADD)
        return magnitude(x->args[0]) + magnitude(x->args[1]);
    for (int i = 0; i < x->pool->input_axes.count; i++)
        if (!(x->axes & ~x->pool->input_axes.items[i]))
            return x->scale * (double)PC_MAX_ELEMENTS;
    return INFINITY;
}

pc_expr pc_wrapping(pc_expr x) {
    if (x->type != PC_INT || pc_is_const(x) || pc_unwrapped(x) != x || magnitude(x) < SMALL)
        return x;
    return pc_intern(x->pool, PC_NARROW, PC_INT, (pc_scalar){.i = PRECAST_INT64}, &x, 1);
}

pc_expr pc_unwrapped(pc_expr x) {
    return x->op == PC_NARROW && x->value.i == PRECAST_INT64 ? x->args[0] : x;
}

static pc_expr sum_of_magnitudes(pc_expr x) {
    if (x->op != PC_ADD && x->op != PC_MUL)
        return pc_unary(PC_ABS, pc_cast(PC_F64, x));
    const pc_expr first = sum_of_magnitudes(x->args[0]);
    return pc_binary(x->op, first, x->args[1] == x->args[0] ? first : sum_of_magnitudes(x->args[1]));
}

pc_expr pc_stays_small(pc_expr x) {
    return pc_lt(sum_of_magnitudes(x), pc_number(x->pool, PC_F64, SMALL));
}

/* ---- What the simplifier makes of it ---- */

/* A term with a greater scale is in view only if it is part of an index. */
static bool has_term_above(pc_expr x, uint32_t axes, float scale) {
    const double most = SMALL / (double)PC_MAX_ELEMENTS;
    if (greatest(x) < SMALL)
        return false;
    if (x->op == PC_ADD)
        return has_term_above(x->args[0], axes, scale) || has_term_above(x->args[1], axes, scale);
    return (x->scale > most && !pc_is_host(x)) || (!(axes & ~x->axes) && scale <= most);
}

bool pc_product_fits(pc_expr a, pc_expr b, pc_expr size) {
    return greatest(a) * greatest(b) < SMALL || has_term_above(size, a->axes | b->axes, product_scale(a, b));
}

bool pc_outgrows(pc_expr x, pc_expr size) {
    return greatest(x) >= SMALL && (x->axes & ~size->axes || x->scale > size->scale);
}
