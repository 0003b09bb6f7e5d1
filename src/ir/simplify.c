/* The constructors of expressions, each of which simplifies what it makes. */
#include <math.h>

#include "ir/pool.h"

static void check_form(pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    if (!pc_well_formed(op, type, value, args, count))
        pc_fail(PRECAST_UNSUPPORTED, "the operation \"%s\" does not apply to operands of these types", pc_op_name(op));
}

/* The operation as it stands, or its value if all of its arguments are constants. */
static pc_expr fold(pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    pc_expr x = pc_intern(args[0]->pool, op, type, value, args, count);
    pc_scalar constants[3];
    for (int i = 0; i < count; i++) {
        if (!pc_is_const(args[i]))
            return x;
        constants[i] = args[i]->value;
    }
    return pc_const(x->pool, type, pc_apply(x, constants));
}

static bool is_number(pc_expr x, double value) {
    return pc_is_const(x) && x->type >= PC_F32 && x->value.f == value;
}

/* ---- One argument ---- */

pc_expr pc_unary(pc_op op, pc_expr x) {
    if (op == PC_NEG && x->type == PC_INT)
        return pc_muli(x, -1);
    if (op >= PC_FLOOR && op <= PC_RINT && x->type == PC_INT)
        return x;
    check_form(op, x->type, (pc_scalar){0}, &x, 1);
    if (x->op == op && (op == PC_NOT || op == PC_NEG))
        return x->args[0];
    if ((x->op == op && op == PC_BUCKET) || (op == PC_ABS && (x->op == op || x->lo >= 0)))
        return x;
    return fold(op, x->type, (pc_scalar){0}, &x, 1);
}

/* Whether a cast to `type` keeps every value that `x` can have. */
static bool casts_exactly(pc_expr x, pc_class type) {
    if (x->type != PC_INT || type == PC_BOOL)
        return x->type == PC_BOOL || (x->type == PC_F32 && type == PC_F64);
    int64_t limit = (int64_t)1 << (type == PC_F32 ? 24 : 53);
    return x->lo >= -limit && x->hi <= limit;
}

pc_expr pc_cast(pc_class type, pc_expr x) {
    if (x->type == type)
        return x;
    if (x->op == PC_CAST && casts_exactly(x->args[0], x->type))
        return pc_cast(type, x->args[0]);
    if (type == PC_BOOL && x->type == PC_INT && (x->lo > 0 || x->hi < 0))
        return pc_bool(x->pool, true);
    return fold(PC_CAST, type, (pc_scalar){0}, &x, 1);
}

pc_expr pc_narrow(precast_dtype dtype, pc_expr x) {
    pc_scalar code = {.i = dtype};
    x = pc_cast(pc_class_of(dtype), x);
    check_form(PC_NARROW, x->type, code, &x, 1);
    bool whole = x->type == PC_BOOL || pc_dtype_bits(dtype) == (x->type == PC_F32 ? 32 : 64);
    bool fits = x->type == PC_INT && x->lo >= pc_dtype_lowest(dtype).i && x->hi <= pc_dtype_highest(dtype).i;
    if (whole || fits || (x->op == PC_NARROW && x->value.i == dtype))
        return x;
    return fold(PC_NARROW, x->type, code, &x, 1);
}

pc_expr pc_bits(precast_dtype dtype, pc_expr x) {
    pc_scalar code = {.i = dtype};
    check_form(PC_BITS, PC_INT, code, &x, 1);
    return fold(PC_BITS, PC_INT, code, &x, 1);
}

pc_expr pc_unbits(precast_dtype dtype, pc_expr bits) {
    pc_scalar code = {.i = dtype};
    check_form(PC_UNBITS, pc_class_of(dtype), code, &bits, 1);
    if (bits->op == PC_BITS && bits->value.i == dtype && pc_dtype_bits(dtype) == 8)
        return pc_narrow(dtype, bits->args[0]);
    return fold(PC_UNBITS, pc_class_of(dtype), code, &bits, 1);
}

/* ---- Two arguments ---- */

/* Whether `part` is one of the operands of a short chain of `op`. */
static bool chain_holds(pc_expr chain, pc_op op, pc_expr part, int depth) {
    return chain == part ||
           (depth && chain->op == op &&
            (chain_holds(chain->args[0], op, part, depth - 1) || chain_holds(chain->args[1], op, part, depth - 1)));
}

/* A constant operand, if there is one, is `b`. */
static pc_expr simplify_logic(pc_op op, pc_expr a, pc_expr b) {
    if (op == PC_EQ || op == PC_XOR) {
        if (pc_is_const(b))
            return pc_is_int(b, op == PC_EQ) ? a : pc_not(a);
        return a == b ? pc_bool(a->pool, op == PC_EQ) : NULL;
    }
    if (pc_is_const(b))
        return pc_is_int(b, op == PC_AND) ? a : b;
    if (chain_holds(a, op, b, 4))
        return a;
    if (chain_holds(b, op, a, 4))
        return b;
    bool opposite = (a->op == PC_NOT && chain_holds(b, op, a->args[0], 4)) ||
                    (b->op == PC_NOT && chain_holds(a, op, b->args[0], 4));
    return opposite ? pc_bool(a->pool, op == PC_OR) : NULL;
}

static pc_expr simplify_integer(pc_op op, pc_expr a, pc_expr b) {
    switch (op) {
    case PC_ADD:
        return pc_integer_add(a, b);
    case PC_SUB:
        return pc_integer_add(a, pc_muli(b, -1));
    case PC_MUL:
        return pc_integer_mul(a, b);
    case PC_DIV:
        return pc_integer_div(a, b);
    case PC_MOD:
        return pc_integer_mod(a, b);
    case PC_EQ:
    case PC_LT:
        return pc_integer_compare(op, a, b);
    case PC_LE:
        return pc_not(pc_lt(b, a));
    case PC_MINIMUM:
    case PC_MAXIMUM:
        if (pc_proves_le(a, b))
            return op == PC_MINIMUM ? a : b;
        if (pc_proves_le(b, a))
            return op == PC_MINIMUM ? b : a;
        return NULL;
    case PC_UDIV:
        return a->lo >= 0 && b->lo >= 0 ? pc_div(a, b) : NULL;
    default:
        return NULL;
    }
}

static pc_expr simplify_float(pc_op op, pc_expr a, pc_expr b) {
    bool neutral = ((op == PC_ADD || op == PC_SUB) && is_number(b, 0)) ||
                   ((op == PC_MUL || op == PC_DIV || op == PC_POW) && is_number(b, 1)) ||
                   (op == PC_MINIMUM && (a == b || is_number(b, INFINITY))) ||
                   (op == PC_MAXIMUM && (a == b || is_number(b, -INFINITY)));
    return neutral ? a : NULL;
}

static bool commutes(pc_op op) {
    return op == PC_ADD || op == PC_MUL || op == PC_MINIMUM || op == PC_MAXIMUM || op == PC_EQ ||
           (op >= PC_AND && op <= PC_XOR);
}

/* Of two truth values, an order is logic. */
static pc_expr order_truths(pc_op op, pc_expr a, pc_expr b) {
    if (op == PC_LT || op == PC_LE)
        return pc_binary(op == PC_LT ? PC_AND : PC_OR, pc_not(a), b);
    return pc_binary(op == PC_MINIMUM ? PC_AND : PC_OR, a, b);
}

pc_expr pc_binary(pc_op op, pc_expr a, pc_expr b) {
    if (a->type == PC_BOOL && (op == PC_LT || op == PC_LE || op == PC_MINIMUM || op == PC_MAXIMUM))
        return order_truths(op, a, b);
    bool swap = commutes(op) && pc_compare_exprs(a, b) > 0;
    pc_expr args[] = {swap ? b : a, swap ? a : b};
    pc_class type = op >= PC_EQ && op <= PC_LE ? PC_BOOL : a->type;
    check_form(op, type, (pc_scalar){0}, args, 2);
    pc_expr simpler = NULL;
    if (!pc_is_const(a) || !pc_is_const(b))
        simpler = a->type == PC_BOOL  ? simplify_logic(op, args[0], args[1])
                  : a->type == PC_INT ? simplify_integer(op, args[0], args[1])
                                      : simplify_float(op, args[0], args[1]);
    return simpler ? simpler : fold(op, type, (pc_scalar){0}, args, 2);
}

/* ---- Three arguments ---- */

static bool is_access_or_zero(pc_expr access, pc_expr zero) {
    return (access->op == PC_READ || access->op == PC_LOAD) && pc_is_const(zero) && !zero->value.i;
}

pc_expr pc_select(pc_expr condition, pc_expr then, pc_expr otherwise) {
    pc_expr args[] = {condition, then, otherwise};
    check_form(PC_SELECT, then->type, (pc_scalar){0}, args, 3);
    if (pc_is_const(condition) || then == otherwise)
        return pc_is_int(condition, 0) ? otherwise : then;
    if (condition->op == PC_NOT)
        return pc_select(condition->args[0], otherwise, then);
    if (then->op == PC_SELECT && then->args[0] == condition)
        return pc_select(condition, then->args[1], otherwise);
    if (otherwise->op == PC_SELECT && otherwise->args[0] == condition)
        return pc_select(condition, then, otherwise->args[2]);
    if (then->type == PC_BOOL && pc_is_const(then))
        return then->value.i ? pc_or(condition, otherwise) : pc_and(pc_not(condition), otherwise);
    if (then->type == PC_BOOL && pc_is_const(otherwise))
        return otherwise->value.i ? pc_or(pc_not(condition), then) : pc_and(condition, then);
    if (then->type == PC_INT && condition->op == PC_EQ && condition->args[0]->type == PC_INT &&
        pc_eq(then, otherwise) == condition)
        return otherwise;
    if (is_access_or_zero(then, otherwise) && chain_holds(then->args[0], PC_AND, condition, 4))
        return then;
    if (is_access_or_zero(otherwise, then) && chain_holds(otherwise->args[0], PC_AND, pc_not(condition), 4))
        return otherwise;
    return pc_intern(then->pool, PC_SELECT, then->type, (pc_scalar){0}, args, 3);
}

pc_expr pc_checked(pc_expr guard, pc_expr index, pc_expr size, int node) {
    pc_expr args[] = {guard, index, size};
    check_form(PC_CHECKED, PC_INT, (pc_scalar){.i = node}, args, 3);
    if (pc_is_int(pc_within(index, size), true))
        return index;
    return pc_intern(index->pool, PC_CHECKED, PC_INT, (pc_scalar){.i = node}, args, 3);
}

pc_expr pc_make_access(pc_op op, pc_class type, int tensor, const pc_expr *args, int count, int64_t lo, int64_t hi) {
    check_form(op, type, (pc_scalar){.i = tensor}, args, count);
    if (pc_is_int(args[0], false))
        return pc_const(args[0]->pool, type, (pc_scalar){0});
    return pc_intern_bounded(args[0]->pool, op, type, (pc_scalar){.i = tensor}, args, count, lo, hi);
}

/* To the other constructors a constant 0 is no term at all. But adding it turns -0 into +0, whose reciprocal has the
 * other sign. A sum of products is not -0 to begin with. */
static pc_expr sum_as_written(pc_expr a, pc_expr b) {
    pc_expr zero = is_number(a, 0) ? a : b, other = zero == a ? b : a;
    bool counts = is_number(zero, 0) && !signbit(zero->value.f) && other->op != PC_ACC && other->type == zero->type;
    return counts ? fold(PC_ADD, zero->type, (pc_scalar){0}, (pc_expr[]){other, zero}, 2) : pc_add(a, b);
}

pc_expr pc_make(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    switch (op) {
    case PC_CONST:
        return pc_const(pool, type, value);
    case PC_SYMBOL:
    case PC_ACC:
        return pc_intern(pool, op, type, value, NULL, 0);
    case PC_VAR:
        return pc_var((int)value.i, args[0]);
    case PC_READ:
    case PC_LOAD:
        return pc_make_access(op, type, (int)value.i, args, count, INT64_MIN, INT64_MAX);
    case PC_CHECKED:
        return pc_checked(args[0], args[1], args[2], (int)value.i);
    case PC_REDUCE:
        return pc_reduce((pc_op)value.i, args[0], args[1]);
    case PC_SELECT:
        return pc_select(args[0], args[1], args[2]);
    case PC_CAST:
        return pc_cast(type, args[0]);
    case PC_NARROW:
        return value.i == PRECAST_INT64 ? pc_wrapping(args[0]) : pc_narrow((precast_dtype)value.i, args[0]);
    case PC_BITS:
        return pc_bits((precast_dtype)value.i, args[0]);
    case PC_UNBITS:
        return pc_unbits((precast_dtype)value.i, args[0]);
    case PC_ADD:
        return sum_as_written(args[0], args[1]);
    default:
        return count == 1 ? pc_unary(op, args[0]) : pc_binary(op, args[0], args[1]);
    }
}

/* ---- Short names ---- */

pc_expr pc_add(pc_expr a, pc_expr b) {
    return pc_binary(PC_ADD, a, b);
}

pc_expr pc_sub(pc_expr a, pc_expr b) {
    return pc_binary(PC_SUB, a, b);
}

pc_expr pc_mul(pc_expr a, pc_expr b) {
    return pc_binary(PC_MUL, a, b);
}

pc_expr pc_div(pc_expr a, pc_expr b) {
    return pc_binary(PC_DIV, a, b);
}

pc_expr pc_mod(pc_expr a, pc_expr b) {
    return pc_binary(PC_MOD, a, b);
}

pc_expr pc_min(pc_expr a, pc_expr b) {
    return pc_binary(PC_MINIMUM, a, b);
}

pc_expr pc_max(pc_expr a, pc_expr b) {
    return pc_binary(PC_MAXIMUM, a, b);
}

pc_expr pc_eq(pc_expr a, pc_expr b) {
    return pc_binary(PC_EQ, a, b);
}

pc_expr pc_lt(pc_expr a, pc_expr b) {
    return pc_binary(PC_LT, a, b);
}

pc_expr pc_le(pc_expr a, pc_expr b) {
    return pc_binary(PC_LE, a, b);
}

pc_expr pc_and(pc_expr a, pc_expr b) {
    return pc_binary(PC_AND, a, b);
}

pc_expr pc_or(pc_expr a, pc_expr b) {
    return pc_binary(PC_OR, a, b);
}

pc_expr pc_ne(pc_expr a, pc_expr b) {
    return pc_not(pc_eq(a, b));
}

pc_expr pc_not(pc_expr x) {
    return pc_unary(PC_NOT, x);
}

pc_expr pc_neg(pc_expr x) {
    return pc_unary(PC_NEG, x);
}

pc_expr pc_addi(pc_expr a, int64_t b) {
    return pc_add(a, pc_int(a->pool, b));
}

pc_expr pc_muli(pc_expr a, int64_t b) {
    return pc_mul(a, pc_int(a->pool, b));
}

pc_expr pc_divi(pc_expr a, int64_t b) {
    return pc_div(a, pc_int(a->pool, b));
}

pc_expr pc_modi(pc_expr a, int64_t b) {
    return pc_mod(a, pc_int(a->pool, b));
}

pc_expr pc_ceil_divi(pc_expr a, int64_t b) {
    return pc_ceil_div(a, pc_int(a->pool, b));
}

pc_expr pc_round_up(pc_expr a, int64_t multiple) {
    return pc_muli(pc_ceil_divi(a, multiple), multiple);
}

pc_expr pc_ceil_div(pc_expr a, pc_expr b) {
    return pc_div(pc_add(a, pc_addi(b, -1)), b);
}

pc_expr pc_within(pc_expr index, pc_expr size) {
    return pc_and(pc_le(pc_int(index->pool, 0), index), pc_lt(index, size));
}
