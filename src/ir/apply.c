/* The meaning of each operation, which constant folding uses and every back end follows. */
#include <math.h>

#include "ir/arithmetic.h"
#include "ir/expr.h"

static pc_scalar cast(pc_class to, pc_class from, pc_scalar x) {
    if (to == PC_BOOL)
        return (pc_scalar){.i = from >= PC_F32 ? x.f != 0 : x.i != 0};
    if (to == PC_INT)
        return (pc_scalar){.i = from >= PC_F32 ? pc_truncate(x.f) : x.i};
    if (to == PC_F32)
        return (pc_scalar){.f = from >= PC_F32 ? (float)x.f : (float)x.i};
    return (pc_scalar){.f = from >= PC_F32 ? x.f : (double)x.i};
}

static int64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0)
        return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
    uint64_t result = 1;
    for (uint64_t square = (uint64_t)base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1)
            result *= square;
    return (int64_t)result;
}

static int64_t apply_integer(pc_op op, int64_t a, int64_t b) {
    uint64_t x = (uint64_t)a, y = (uint64_t)b;
    switch (op) {
    case PC_BUCKET:
        return pc_bucket(a);
    case PC_NOT:
        return !a;
    case PC_ABS:
        return (int64_t)(a < 0 ? -x : x);
    case PC_ADD:
        return (int64_t)(x + y);
    case PC_SUB:
        return (int64_t)(x - y);
    case PC_MUL:
        return (int64_t)(x * y);
    case PC_DIV:
        return pc_floor_divide(a, b);
    case PC_MOD:
        return pc_floor_remainder(a, b);
    case PC_MINIMUM:
        return PC_MIN(a, b);
    case PC_MAXIMUM:
        return PC_MAX(a, b);
    case PC_POW:
        return integer_power(a, b);
    case PC_EQ:
        return a == b;
    case PC_LT:
        return a < b;
    case PC_LE:
        return a <= b;
    case PC_AND:
        return a & b;
    case PC_OR:
        return a | b;
    case PC_XOR:
        return a ^ b;
    case PC_SHL:
        return y < 64 ? (int64_t)(x << y) : 0;
    case PC_SHR:
        return y < 64 ? (int64_t)(x >> y) : 0;
    case PC_UDIV:
        return y ? (int64_t)(x / y) : 0;
    default:
        return 0;
    }
}

/* In double for both classes: rounding that to float gives float's own sum, product and quotient. */
static double apply_float(pc_op op, double a, double b) {
    static double (*const functions[])(double) = {
        [PC_ABS] = fabs,  [PC_FLOOR] = floor, [PC_CEIL] = ceil,   [PC_RINT] = rint,  [PC_SQRT] = sqrt, [PC_EXP] = exp,
        [PC_LOG] = log,   [PC_LOG1P] = log1p, [PC_EXPM1] = expm1, [PC_ERF] = erf,    [PC_TANH] = tanh, [PC_SIN] = sin,
        [PC_COS] = cos,   [PC_TAN] = tan,     [PC_ASIN] = asin,   [PC_ACOS] = acos,  [PC_ATAN] = atan, [PC_SINH] = sinh,
        [PC_COSH] = cosh, [PC_ASINH] = asinh, [PC_ACOSH] = acosh, [PC_ATANH] = atanh};
    switch (op) {
    case PC_NEG:
        return -a;
    case PC_ADD:
        return a + b;
    case PC_SUB:
        return a - b;
    case PC_MUL:
        return a * b;
    case PC_DIV:
        return a / b;
    case PC_MOD:
        return fmod(a, b);
    case PC_MINIMUM:
        return a < b || isnan(a) ? a : b;
    case PC_MAXIMUM:
        return a > b || isnan(a) ? a : b;
    case PC_POW:
        return pow(a, b);
    default:
        return op >= PC_ABS && op <= PC_ATANH ? functions[op](a) : NAN;
    }
}

pc_scalar pc_apply(pc_expr x, const pc_scalar *args) {
    precast_dtype dtype = (precast_dtype)x->value.i;
    pc_class from = x->args[0]->type;
    pc_scalar a = args[0], b = args[x->count - 1];
    switch (x->op) {
    case PC_SELECT:
        return a.i ? args[1] : b;
    case PC_CAST:
        return cast(x->type, from, a);
    case PC_NARROW:
        return pc_scalar_from_bits(dtype, pc_scalar_to_bits(dtype, a));
    case PC_BITS:
        return (pc_scalar){.i = (int64_t)pc_scalar_to_bits(dtype, a)};
    case PC_UNBITS:
        return pc_scalar_from_bits(dtype, (uint64_t)a.i);
    default:
        break;
    }
    if (from <= PC_INT)
        return (pc_scalar){.i = apply_integer(x->op, a.i, b.i)};
    if (x->type == PC_BOOL)
        return (pc_scalar){.i = x->op == PC_EQ ? a.f == b.f : x->op == PC_LT ? a.f < b.f : a.f <= b.f};
    return cast(x->type, PC_F64, (pc_scalar){.f = apply_float(x->op, a.f, b.f)});
}

/* Expressions share subexpressions, which a plain recursion would compute exponentially often. */
enum { CACHED = 512 };

typedef struct evaluation {
    const pc_scalar *symbols;
    uint64_t filled[CACHED / 64];
    pc_expr nodes[CACHED];
    pc_scalar values[CACHED];
} evaluation;

static pc_scalar evaluate(evaluation *e, pc_expr x) {
    if (x->op < PC_SELECT)
        return x->op == PC_SYMBOL ? e->symbols[x->value.i] : x->op == PC_CONST ? x->value : (pc_scalar){0};
    int slot = x->id % CACHED;
    uint64_t bit = (uint64_t)1 << slot % 64;
    if ((e->filled[slot / 64] & bit) && e->nodes[slot] == x)
        return e->values[slot];
    pc_scalar args[3] = {{0}};
    for (int i = 0; i < x->count; i++)
        args[i] = evaluate(e, x->args[i]);
    e->filled[slot / 64] |= bit;
    e->nodes[slot] = x;
    return e->values[slot] = pc_apply(x, args);
}

pc_scalar pc_evaluate(pc_expr x, const pc_scalar *symbols) {
    evaluation e;
    e.symbols = symbols;
    for (int i = 0; i < PC_COUNT(e.filled); i++)
        e.filled[i] = 0;
    return evaluate(&e, x);
}
