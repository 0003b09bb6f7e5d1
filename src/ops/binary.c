/* Operators that join the elements of tensors that broadcast together. */
#include "ops/common.h"

#include "ops/lowering.h"

typedef struct operands {
    pc_shape shape;
    precast_dtype dtype;
    pc_expr a, b;
} operands;

static pc_expr element(pc_lower *l, const pc_tensor *x, const pc_shape *shape) {
    pc_index index = pc_vars(shape);
    return pc_read_broadcast(l, x, shape, index.at);
}

static operands read_pair(pc_lower *l, const pc_tensor *a, const pc_tensor *b) {
    operands x = {.shape = pc_broadcast(l, &a->shape, &b->shape), .dtype = a->dtype};
    x.a = element(l, a, &x.shape);
    x.b = element(l, b, &x.shape);
    return x;
}

/* The first input, and a second of its type. */
static operands pair_with(pc_lower *l, const pc_tensor *a) {
    return read_pair(l, a, pc_input_like(l, 1, a));
}

static void give(pc_lower *l, const operands *x, pc_expr value) {
    pc_output(l, 0, pc_emit_map(l, value->type == PC_BOOL ? PRECAST_BOOL : x->dtype, &x->shape, value));
}

/* ---- Arithmetic ---- */

static pc_expr quotient(const operands *x) {
    if (x->dtype == PRECAST_UINT64)
        return pc_binary(PC_UDIV, x->a, x->b);
    return pc_is_float(x->dtype) ? pc_div(x->a, x->b) : pc_truncated_div(x->a, x->b);
}

/* A named weight may come to hold one. */
static bool may_hold_zero(pc_lower *l, const pc_tensor *constant) {
    if (constant->weight)
        return true;
    for (int64_t i = pc_shape_elements(l->pool, &constant->shape)->value.i; i-- > 0;)
        if (!pc_load_scalar(constant->dtype, constant->data, i).i)
            return true;
    return false;
}

/* Gives a quotient or a remainder, and fails the run where an integer divisor is 0. The host checks the divisors
 * that it knows, so that arithmetic on shapes stays there. */
static void give_division(pc_lower *l, const operands *x, pc_expr value) {
    const pc_tensor *divisors = pc_input(l, 1);
    bool constant = divisors->storage == PC_CONSTANT;
    if (pc_is_float(x->dtype) || (constant && !may_hold_zero(l, divisors))) {
        give(l, x, value);
        return;
    }
    const pc_expr *known = constant ? NULL : pc_origin_of(l->state, divisors)->elements;
    pc_expr zero = pc_int(l->pool, 0), empty = pc_eq(pc_shape_elements(l->pool, &x->shape), zero);
    for (int64_t i = 0; known && i < pc_shape_elements(l->pool, &divisors->shape)->value.i; i++)
        pc_require_that(l, pc_or(empty, pc_ne(known[i], zero)), "an integer is divided by 0");
    /* A factor of 1, or an index that is out of range. */
    pc_expr factor = pc_select(pc_eq(x->b, zero), pc_like(zero, -1), pc_like(zero, 1));
    factor = pc_checked(pc_bool(l->pool, true), factor, pc_like(zero, 2), l->node_index);
    give(l, x, known ? value : pc_mul(value, factor));
}

static void lower_arithmetic(pc_lower *l) {
    operands x = pair_with(l, pc_number_input(l, 0));
    pc_op op = (pc_op)l->variant;
    if (op == PC_DIV)
        give_division(l, &x, pc_wrapping(quotient(&x)));
    else
        give(l, &x, pc_wrapping(pc_make(l->pool, op, x.a->type, (pc_scalar){0}, (pc_expr[]){x.a, x.b}, 2)));
}

/* The remainder with the divisor's sign, from fmod's. */
static pc_expr floored_remainder(pc_expr a, pc_expr b) {
    pc_expr rest = pc_mod(a, b), zero = pc_like(a, 0);
    pc_expr opposed = pc_binary(PC_XOR, pc_lt(rest, zero), pc_lt(b, zero));
    pc_expr signed_zero = pc_select(pc_lt(b, zero), pc_like(a, -0.0), zero);
    return pc_select(pc_eq(rest, zero), signed_zero, pc_select(opposed, pc_add(rest, b), rest));
}

static void lower_mod(pc_lower *l) {
    operands x = pair_with(l, pc_number_input(l, 0));
    bool truncates = pc_attr_int(l, "fmod", 0) != 0;
    if (pc_is_float(x.dtype))
        give(l, &x, truncates ? pc_mod(x.a, x.b) : floored_remainder(x.a, x.b));
    else if (truncates || x.dtype == PRECAST_UINT64)
        give_division(l, &x, pc_sub(x.a, pc_mul(quotient(&x), x.b)));
    else
        give_division(l, &x, pc_mod(x.a, x.b));
}

static void lower_pow(pc_lower *l) {
    pc_tensor *exponent = pc_number_input(l, 1);
    operands x = read_pair(l, pc_number_input(l, 0), exponent);
    if (!pc_is_float(x.dtype) && !pc_is_float(exponent->dtype)) {
        give(l, &x, pc_is_int(x.b, 2) ? pc_wrapping(pc_mul(x.a, x.a)) : pc_binary(PC_POW, x.a, x.b));
        return;
    }
    precast_dtype inner = pc_is_float(x.dtype) ? x.dtype : PRECAST_FLOAT64;
    pc_expr a = pc_convert(x.a, x.dtype, inner), b = pc_convert(x.b, exponent->dtype, inner);
    give(l, &x, pc_convert(pc_is_const(b) ? pc_power(a, b->value.f) : pc_binary(PC_POW, a, b), inner, x.dtype));
}

/* The variant joins the inputs; PC_DIV stands for their mean. */
static void lower_variadic(pc_lower *l) {
    pc_op op = l->variant == PC_DIV ? PC_ADD : (pc_op)l->variant;
    pc_tensor *first = pc_number_input(l, 0);
    int count = pc_input_count(l);
    operands x = {.shape = first->shape, .dtype = first->dtype};
    for (int i = 1; i < count; i++)
        x.shape = pc_broadcast(l, &x.shape, &pc_input_like(l, i, first)->shape);
    precast_dtype order = op == PC_ADD ? PRECAST_INT64 : x.dtype;
    pc_expr value = pc_ordered(order, element(l, first, &x.shape));
    for (int i = 1; i < count; i++) {
        if (i % (PC_MAX_SOURCES - 1) == 0) {
            precast_dtype wide = pc_is_half(x.dtype) ? PRECAST_FLOAT32 : x.dtype;
            pc_tensor *so_far = pc_emit_map(l, wide, &x.shape, pc_ordered(order, value));
            value = pc_ordered(order, element(l, so_far, &x.shape));
        }
        value = pc_binary(op, value, pc_ordered(order, element(l, pc_input(l, i), &x.shape)));
        value = op == PC_ADD ? pc_wrapping(value) : value;
    }
    give(l, &x, l->variant == PC_DIV ? pc_div(value, pc_like(value, count)) : pc_ordered(order, value));
}

/* ---- Comparisons and bits ---- */

static void lower_equal(pc_lower *l) {
    operands x = pair_with(l, pc_numeric_input(l, 0));
    give(l, &x, x.dtype == PRECAST_BOOL ? pc_not(pc_binary(PC_XOR, x.a, x.b)) : pc_eq(x.a, x.b));
}

enum { SWAPPED = 1, OR_EQUAL = 2 };

static void lower_compare(pc_lower *l) {
    operands x = pair_with(l, pc_number_input(l, 0));
    pc_expr low = pc_ordered(x.dtype, l->variant & SWAPPED ? x.b : x.a);
    pc_expr high = pc_ordered(x.dtype, l->variant & SWAPPED ? x.a : x.b);
    give(l, &x, l->variant & OR_EQUAL ? pc_le(low, high) : pc_lt(low, high));
}

static void lower_logical(pc_lower *l) {
    operands x = pair_with(l, pc_input_of_type(l, 0, PRECAST_BOOL));
    give(l, &x, pc_binary((pc_op)l->variant, x.a, x.b));
}

static void lower_bitwise(pc_lower *l) {
    operands x = pair_with(l, pc_integer_input(l, 0));
    give(l, &x, pc_binary((pc_op)l->variant, x.a, x.b));
}

static void lower_bit_shift(pc_lower *l) {
    operands x = pair_with(l, pc_integer_input(l, 0));
    if (!pc_attr(l, "direction", PC_ATTRIBUTE_STRINGS))
        pc_invalid(l, "the attribute 'direction' is missing");
    if (PC_CHOICE(l, "direction", "LEFT", "RIGHT") == 0) {
        give(l, &x, pc_binary(PC_SHL, x.a, x.b));
        return;
    }
    /* Shifting the complement of a negative number brings in copies of its sign. */
    pc_expr zero = pc_int(l->pool, 0);
    pc_expr sign = pc_is_unsigned(x.dtype) ? zero : pc_select(pc_lt(x.a, zero), pc_int(l->pool, -1), zero);
    give(l, &x, pc_binary(PC_XOR, pc_binary(PC_SHR, pc_binary(PC_XOR, x.a, sign), x.b), sign));
}

static void lower_where(pc_lower *l) {
    pc_tensor *condition = pc_input_of_type(l, 0, PRECAST_BOOL), *a = pc_numeric_input(l, 1),
              *b = pc_input_like(l, 2, a);
    pc_shape shape = pc_broadcast(l, &a->shape, &b->shape);
    shape = pc_broadcast(l, &shape, &condition->shape);
    pc_expr test = element(l, condition, &shape), then = element(l, a, &shape), otherwise = element(l, b, &shape);
    pc_output(l, 0, pc_emit_map(l, a->dtype, &shape, pc_select(test, then, otherwise)));
}

const pc_operator pc_binary_operators[] = {
    {"Add", lower_arithmetic, PC_ADD},
    {"And", lower_logical, PC_AND},
    {"BitShift", lower_bit_shift},
    {"BitwiseAnd", lower_bitwise, PC_AND},
    {"BitwiseOr", lower_bitwise, PC_OR},
    {"BitwiseXor", lower_bitwise, PC_XOR},
    {"Div", lower_arithmetic, PC_DIV},
    {"Equal", lower_equal},
    {"Greater", lower_compare, SWAPPED},
    {"GreaterOrEqual", lower_compare, SWAPPED | OR_EQUAL},
    {"Less", lower_compare},
    {"LessOrEqual", lower_compare, OR_EQUAL},
    {"Max", lower_variadic, PC_MAXIMUM},
    {"Mean", lower_variadic, PC_DIV},
    {"Min", lower_variadic, PC_MINIMUM},
    {"Mod", lower_mod},
    {"Mul", lower_arithmetic, PC_MUL},
    {"Or", lower_logical, PC_OR},
    {"Pow", lower_pow},
    {"Sub", lower_arithmetic, PC_SUB},
    {"Sum", lower_variadic, PC_ADD},
    {"Where", lower_where},
    {"Xor", lower_logical, PC_XOR},
    {"BiasAdd", lower_variadic, PC_ADD, PC_MICROSOFT},
    {0},
};
