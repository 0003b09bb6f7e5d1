/* The C++ for constants and single operations. kernels/formulas.cuh has the functions that it calls. */
#include "backend/cuda/codegen/code.h"

#include <inttypes.h>
#include <math.h>

/* Floats are written as their bits, which no locale can change. */
const char *pc_literal(pc_arena *arena, pc_class type, pc_scalar value) {
    switch (type) {
    case PC_BOOL:
        return value.i ? "true" : "false";
    case PC_INT:
        if (value.i == INT64_MIN)
            return "(-0x7fffffffffffffffll - 1)";
        const char *suffix = value.i > INT32_MIN && value.i <= INT32_MAX ? "" : "ll";
        return pc_format(arena, value.i < 0 ? "(%" PRId64 "%s)" : "%" PRId64 "%s", value.i, suffix);
    case PC_F32:
        return pc_format(arena, "__uint_as_float(0x%" PRIx64 "u)", pc_scalar_to_bits(PRECAST_FLOAT32, value));
    default:
        return pc_format(arena, "reinterpret<double>(0x%" PRIx64 "ull)", (uint64_t)value.i);
    }
}

const char *pc_joiner(pc_op op) {
    static const char *const names[] = {[PC_ADD] = "Add",         [PC_MUL] = "Multiply", [PC_MINIMUM] = "Minimum",
                                        [PC_MAXIMUM] = "Maximum", [PC_AND] = "And",      [PC_OR] = "Or"};
    return names[op];
}

/* A node whose formula is being written. */
typedef struct formula {
    pc_function *code;
    pc_writer *w;
    pc_expr x;
} formula;

static const char *arg(const formula *f, int i) {
    return pc_function_value(f->code, f->x->args[i]);
}

/* Arguments are named one after the other, since the order in which C evaluates them is open. */
static const char *call(const formula *f, const char *function) {
    pc_text text = {.arena = f->w->arena};
    pc_print(&text, "%s(", function);
    for (int i = 0; i < f->x->count; i++)
        pc_print(&text, "%s%s", i ? ", " : "", arg(f, i));
    pc_print(&text, ")");
    return text.data;
}

static const char *infix(const formula *f, const char *operation) {
    const char *first = arg(f, 0);
    return pc_format(f->w->arena, "%s %s %s", first, operation, arg(f, 1));
}

/* Calls a template for the type that holds the last two arguments. */
static const char *typed_call(const formula *f, const char *function) {
    const pc_expr *last = f->x->args + f->x->count - 2;
    bool small = pc_held_in_32_bits(f->w, last[0]) && pc_held_in_32_bits(f->w, last[1]);
    return pc_format(f->w->arena, "%s<%s>", function, small ? "int" : "i64");
}

/* ---- Integers ---- */

static const char *divide_by_constant(const formula *f, int64_t divisor) {
    pc_arena *arena = f->w->arena;
    bool quotient = f->x->op == PC_DIV, small = pc_held_in_32_bits(f->w, f->x->args[0]) && divisor <= INT32_MAX;
    if (!(divisor & (divisor - 1))) {
        const char *dividend = arg(f, 0);
        const int64_t operand = quotient ? __builtin_ctzll((uint64_t)divisor) : divisor - 1;
        return pc_format(arena, "(%s)%s %s %s", small ? "int" : "i64", dividend, quotient ? ">>" : "&",
                         pc_stand_in(f->w, divisor, operand));
    }
    /* The divisor stays in the text, where the compiler makes a product of it. */
    if (f->x->args[0]->lo < 0 || !small)
        return pc_format(arena, "%s<%s>(%s, %" PRId64 "ll)", quotient ? "floor_quotient" : "floor_remainder",
                         small ? "int" : "i64", arg(f, 0), divisor);
    return pc_format(arena, "(u32)%s %s %" PRId64 "u", arg(f, 0), quotient ? "/" : "%", divisor);
}

static const char *divide_by_host(const formula *f) {
    pc_writer *w = f->w;
    pc_expr dividend = f->x->args[0], divisor = f->x->args[1];
    if (dividend->lo < 0 || (divisor->lo < 0 && w->wide) || !pc_held_in_32_bits(w, dividend))
        return NULL;
    pc_assume_not_negative(w, divisor);
    const char *n = arg(f, 0), *inverse = pc_host_member(w, pc_div(pc_int(w->pool, INT64_MAX), divisor));
    const char *quotient = pc_format(w->arena, "quotient_by_inverse(%s, %s)", n, inverse);
    if (f->x->op == PC_DIV)
        return quotient;
    const char *d = pc_host_member(w, divisor);
    return pc_format(w->arena, "%s ? %s - %s * (int)%s : 0", d, n, quotient, d);
}

static const char *integer_division(const formula *f) {
    pc_expr divisor = f->x->args[1];
    const char *text = NULL;
    if (pc_is_const(divisor))
        text = divisor->value.i > 0 ? divide_by_constant(f, divisor->value.i) : NULL;
    else if (pc_is_host(divisor))
        text = divide_by_host(f);
    return text ? text : call(f, typed_call(f, f->x->op == PC_DIV ? "floor_quotient" : "floor_remainder"));
}

static const char *integer_formula(const formula *f) {
    switch (f->x->op) {
    case PC_ADD:
        return call(f, "wrapping_sum");
    case PC_MUL:
        return call(f, "wrapping_product");
    case PC_DIV:
    case PC_MOD:
        return integer_division(f);
    case PC_ABS:
        return pc_format(f->w->arena, "%s < 0 ? negated(%s) : %s", arg(f, 0), arg(f, 0), arg(f, 0));
    case PC_MINIMUM:
        return call(f, typed_call(f, "minimum"));
    case PC_MAXIMUM:
        return call(f, typed_call(f, "maximum"));
    case PC_POW:
        return call(f, "integer_power");
    case PC_SHL:
        return call(f, "shifted_left");
    case PC_SHR:
        return call(f, "shifted_right");
    case PC_UDIV:
        return call(f, "unsigned_quotient");
    default:
        return NULL;
    }
}

static const char *check_formula(const formula *f) {
    const char *guard = arg(f, 0), *index = arg(f, 1), *size = arg(f, 2);
    const char *fault = pc_fault_member(f->w), *blame = pc_blame_member(f->w, f->x->value.i);
    return pc_format(f->w->arena, "%s(%s, %s, %s, %s, %s)", typed_call(f, "checked"), guard, index, size, fault, blame);
}

/* ---- Floats ---- */

static const char *approximate_division(const formula *f) {
    pc_expr divisor = f->x->args[1];
    /* The hardware's reciprocal flushes at both ends of the range, which bfloat16 reaches. */
    if (divisor->op == PC_LOAD && pc_writer_tensor(f->w, divisor)->dtype == PRECAST_BFLOAT16)
        return NULL;
    const char *dividend = arg(f, 0);
    if (pc_is_const(divisor) && isnormal((float)(1 / divisor->value.f)))
        return pc_format(f->w->arena, "%s * %s", dividend,
                         pc_function_value(f->code, pc_like(divisor, 1 / divisor->value.f)));
    if (divisor->op == PC_SQRT && !pc_is_host(divisor))
        return pc_format(f->w->arena, "%s * fast_rsqrt(%s)", dividend, pc_function_value(f->code, divisor->args[0]));
    return pc_format(f->w->arena, "%s * fast_reciprocal(%s)", dividend, arg(f, 1));
}

static bool is_number(pc_expr x, double value) {
    return pc_is_const(x) && x->value.f == value;
}

/* The operand of `x` beside one that is `other`; NULL if `x` is no such `op`. */
static pc_expr operand_beside(pc_expr x, pc_op op, pc_expr other) {
    return x->op != op ? NULL : x->args[0] == other ? x->args[1] : x->args[1] == other ? x->args[0] : NULL;
}

/* k where `gate` is 1 + erf(k x), and otherwise 0. */
static double gelu_factor(pc_expr gate, pc_expr x) {
    const pc_expr erf = operand_beside(gate, PC_ADD, pc_like(gate, 1));
    if (!erf || erf->op != PC_ERF)
        return 0;
    const pc_expr scaled = erf->args[0], factor = operand_beside(scaled, PC_MUL, x);
    if (scaled->op == PC_DIV && scaled->args[0] == x && pc_is_const(scaled->args[1]))
        return 1 / scaled->args[1]->value.f;
    return factor && pc_is_const(factor) ? factor->value.f : 0;
}

/* Exporters multiply GELU's three factors in any order, and round its constant to the model's type. */
static const char *approximate_gelu(const formula *f) {
    for (int side = 0; side < 2; side++) {
        const pc_expr pair = f->x->args[side];
        if (pair->op != PC_MUL)
            continue;
        const pc_expr factors[] = {pair->args[0], pair->args[1], f->x->args[!side]};
        for (int order = 0; order < 6; order++) {
            const int half = order / 2, input = (half + 1 + order % 2) % 3;
            const double k = is_number(factors[half], 0.5) ? gelu_factor(factors[3 - half - input], factors[input]) : 0;
            if (k > 0.5 && k < 1)
                return pc_format(f->w->arena, "fast_gelu(%s, %s)", pc_function_value(f->code, factors[input]),
                                 pc_literal(f->w->arena, PC_F32, pc_like(f->x, k)->value));
        }
    }
    return NULL;
}

static const char *approximate_formula(const formula *f) {
    switch (f->x->op) {
    case PC_MUL:
        return approximate_gelu(f);
    case PC_DIV:
        return approximate_division(f);
    case PC_SQRT:
        return call(f, "fast_sqrt");
    case PC_EXP:
        return call(f, "fast_exp");
    case PC_ERF:
        return call(f, "fast_erf");
    case PC_TANH:
        return call(f, "fast_tanh");
    default:
        return NULL;
    }
}

static const char *float_formula(const formula *f, bool exact) {
    static const char *const library[] = {
        [PC_ABS] = "fabs",    [PC_FLOOR] = "floor", [PC_CEIL] = "ceil",   [PC_RINT] = "rint",   [PC_SQRT] = "sqrt",
        [PC_EXP] = "exp",     [PC_LOG] = "log",     [PC_LOG1P] = "log1p", [PC_EXPM1] = "expm1", [PC_ERF] = "erf",
        [PC_TANH] = "tanh",   [PC_SIN] = "sin",     [PC_COS] = "cos",     [PC_TAN] = "tan",     [PC_ASIN] = "asin",
        [PC_ACOS] = "acos",   [PC_ATAN] = "atan",   [PC_SINH] = "sinh",   [PC_COSH] = "cosh",   [PC_ASINH] = "asinh",
        [PC_ACOSH] = "acosh", [PC_ATANH] = "atanh", [PC_MOD] = "fmod",    [PC_POW] = "pow",
    };
    pc_expr x = f->x;
    const char *text = x->type == PC_F32 && f->w->approximate && !exact ? approximate_formula(f) : NULL;
    if (text)
        return text;
    if ((int)x->op < PC_COUNT(library) && library[x->op])
        return call(f, pc_format(f->w->arena, "%s%s", library[x->op], x->type == PC_F32 ? "f" : ""));
    return x->op == PC_MUL && exact ? call(f, "unfused_product") : NULL;
}

/* ---- Any class ---- */

static const char *cast_formula(const formula *f) {
    if (f->x->type == PC_BOOL)
        return pc_format(f->w->arena, "%s != 0", arg(f, 0));
    if (f->x->type == PC_INT && f->x->args[0]->type >= PC_F32)
        return call(f, "truncated");
    return pc_format(f->w->arena, "(%s)%s", pc_class_type(f->x->type), arg(f, 0));
}

static const char *common_formula(const formula *f) {
    static const char *const operators[] = {
        [PC_ADD] = "+", [PC_SUB] = "-", [PC_MUL] = "*", [PC_DIV] = "/", [PC_EQ] = "==",
        [PC_LT] = "<",  [PC_LE] = "<=", [PC_AND] = "&", [PC_OR] = "|",  [PC_XOR] = "^"};
    pc_arena *arena = f->w->arena;
    pc_expr x = f->x;
    switch (x->op) {
    case PC_CHECKED:
        return check_formula(f);
    case PC_SELECT: {
        const char *condition = arg(f, 0), *then = arg(f, 1);
        return pc_format(arena, "%s ? %s : %s", condition, then, arg(f, 2));
    }
    case PC_CAST:
        return cast_formula(f);
    case PC_NARROW:
        return pc_format(arena, "widen(narrow<%s>(%s))", pc_storage_type((precast_dtype)x->value.i), arg(f, 0));
    case PC_BITS:
        return call(f, pc_format(arena, "bits_of<%s>", pc_storage_type((precast_dtype)x->value.i)));
    case PC_UNBITS:
        return call(f, pc_format(arena, "from_bits<%s>", pc_storage_type((precast_dtype)x->value.i)));
    case PC_NOT:
        return call(f, "!");
    case PC_NEG:
        return call(f, "-");
    case PC_MINIMUM:
        return call(f, "minimum");
    case PC_MAXIMUM:
        return call(f, "maximum");
    default:
        if ((int)x->op < PC_COUNT(operators) && operators[x->op])
            return infix(f, operators[x->op]);
        pc_fail(PRECAST_INTERNAL, "a GPU kernel cannot compute %s", pc_op_name(x->op));
    }
}

const char *pc_formula(pc_function *code, pc_writer *w, pc_expr x, bool exact) {
    const formula f = {code, w, x};
    const char *text = x->type == PC_INT ? integer_formula(&f) : x->type == PC_BOOL ? NULL : float_formula(&f, exact);
    return text ? text : common_formula(&f);
}
