#include "ir/key_range.h"

#include <math.h>

#include "ir/pool.h"

enum { MAX_DEPTH = 12 };

static bool is_minus_infinity(pc_expr x) {
    return pc_is_const(x) && x->value.f == -INFINITY;
}

/* Narrows the range to where `margin` is positive, if it grows or falls by one with each key. */
static bool narrow_by(pc_key_range *range, pc_expr margin) {
    pc_expr stride, rest;
    if (margin->flags & (PC_HAS_ACC | PC_HAS_REDUCE | PC_HAS_CHECK) || !pc_linear(margin, PC_VAR_KEY, &stride, &rest) ||
        pc_uses_var(rest, PC_VAR_HEAD))
        return false;
    if (pc_is_int(stride, 1))
        range->first = pc_max(range->first, pc_addi(pc_neg(rest), 1));
    else if (pc_is_int(stride, -1))
        range->end = pc_min(range->end, rest);
    else
        return false;
    return true;
}

/* The same for a < b. */
static bool narrow_to_less(pc_key_range *range, pc_expr a, pc_expr b) {
    if (a->op != PC_ABS)
        return narrow_by(range, pc_sub(b, a));
    pc_key_range both = *range;
    if (!narrow_by(&both, pc_sub(b, a->args[0])) || !narrow_by(&both, pc_add(b, a->args[0])))
        return false;
    *range = both;
    return true;
}

/* A bound from a tensor may be the greatest integer, which stands for none, and nothing can be added to that. */
static pc_expr within_reach(pc_expr side) {
    const int64_t far = (int64_t)1 << 60;
    if (pc_never_wraps(side) || pc_uses_var(side, PC_VAR_KEY))
        return side;
    return pc_min(pc_max(side, pc_int(side->pool, -far)), pc_int(side->pool, far));
}

/* Moves into the range what it can of `condition == wanted`, and returns the rest. */
static pc_expr take_condition(pc_key_range *range, pc_expr condition, bool wanted) {
    const pc_expr *args = condition->args;
    if (condition->op == PC_NOT)
        return take_condition(range, args[0], !wanted);
    if (condition->op == (wanted ? PC_AND : PC_OR)) {
        pc_expr left = take_condition(range, args[0], wanted);
        return pc_and(left, take_condition(range, args[1], wanted));
    }
    /* Trilu's ones and zeros, compared with a constant. */
    if (condition->op == PC_EQ && args[0]->op == PC_SELECT && pc_is_const(args[1])) {
        pc_expr then = pc_eq(args[0]->args[1], args[1]), otherwise = pc_eq(args[0]->args[2], args[1]);
        if (pc_is_const(then) && pc_is_const(otherwise) && then != otherwise)
            return take_condition(range, args[0]->args[0], pc_is_int(then, wanted));
    }
    if (condition->op == PC_LT && args[0]->type == PC_INT) {
        pc_expr low = within_reach(args[0]), high = within_reach(args[1]);
        if (wanted ? narrow_to_less(range, low, high) : narrow_to_less(range, high, pc_addi(low, 1)))
            return pc_bool(condition->pool, true);
    }
    return wanted ? condition : pc_not(condition);
}

/* `x` within the range, which it narrows by the conditions under which x is -inf. */
static pc_expr take_range(pc_key_range *range, pc_expr x, int depth) {
    if (!depth || x->type != PC_F32)
        return x;
    if (x->op == PC_NARROW && pc_is_half((precast_dtype)x->value.i))
        return pc_narrow((precast_dtype)x->value.i, take_range(range, x->args[0], depth - 1));
    if (x->op == PC_ADD) {
        pc_expr left = take_range(range, x->args[0], depth - 1);
        return pc_add(left, take_range(range, x->args[1], depth - 1));
    }
    if ((x->op == PC_MUL || x->op == PC_DIV) && pc_is_const(x->args[1]) && x->args[1]->value.f > 0 &&
        isfinite(x->args[1]->value.f))
        return pc_binary(x->op, take_range(range, x->args[0], depth - 1), x->args[1]);
    if (x->op != PC_SELECT || !(is_minus_infinity(x->args[1]) || is_minus_infinity(x->args[2])))
        return x;
    bool wanted = is_minus_infinity(x->args[2]);
    pc_expr rest = take_condition(range, x->args[0], wanted);
    return pc_select(rest, take_range(range, x->args[wanted ? 1 : 2], depth - 1), pc_like(x, -INFINITY));
}

pc_expr pc_take_key_range(pc_key_range *range, pc_expr score) {
    return take_range(range, score, MAX_DEPTH);
}
