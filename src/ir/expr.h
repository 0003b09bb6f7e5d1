/* Expressions: one interned, simplified language for dims, host scalars, indices and kernel bodies.
 *
 * Equal expressions of one pool are the same pointer. An expression is
 *   - a *host* expression if it holds only constants and symbols; a *dim* if that is of class PC_INT;
 *   - part of a kernel if it holds loop variables, tensor elements, reductions or an accumulator.
 *
 * Evaluation is eager and total: both arms of a select are computed, division by zero gives 0, and
 * an access that may be out of bounds carries a guard. Sums and products of integers are kept as
 * polynomials in one order, and divisions are simplified with each node's bounds. Floating-point
 * operations are never reordered. A division by a dim is simplified as if that dim were not 0, since
 * a domain that it belongs to is then empty. Every constructor may raise. */
#ifndef PC_IR_EXPR_H
#define PC_IR_EXPR_H

#include "base/text.h"
#include "ir/dtype.h"

/* Engine files store these numbers: append, never renumber. */
typedef enum pc_op {
    /* Leaves. */
    PC_CONST = 0,  /* value */
    PC_SYMBOL = 1, /* value.i: its index in the plan */
    PC_VAR = 2,    /* value.i: its id; args: its extent, a dim. Runs from 0 to extent - 1 */
    PC_ACC = 3,    /* what a matmul, conv or attention step has computed at this point */

    /* Tensor elements; value.i is the tensor's id. 0 where the guard is false. */
    PC_READ = 4, /* args: guard, then an index for each axis. Only before flattening */
    PC_LOAD = 5, /* args: guard, offset in elements. Only after flattening */

    /* args: guard, index, size; value.i: the node to blame. The index, clamped to [0, size - 1]
     * (0 if size is 0). Where the guard holds and it was outside, the run reports an error. */
    PC_CHECKED = 6,
    /* args: a PC_VAR, body; value.i: PC_ADD, PC_MUL, PC_MINIMUM, PC_MAXIMUM, PC_AND or PC_OR. */
    PC_REDUCE = 7,
    PC_SELECT = 8, /* args: condition, then, else */

    /* One argument. */
    PC_CAST = 9,    /* to the node's class. To PC_INT truncates and saturates, NaN to 0; to PC_BOOL is != 0 */
    PC_NARROW = 10, /* value.i: a dtype. The value as it would read after a store in that type */
    PC_BITS = 11,   /* value.i: a dtype. The bits of that store, zero-extended, as PC_INT */
    PC_UNBITS = 12, /* value.i: a dtype. The inverse of PC_BITS */
    PC_BUCKET = 13, /* a dim rounded up to 0, 1, 2, 3, 4, 6, 8, 12, 16, 24...; host only */
    PC_NOT = 14,    /* PC_BOOL */
    PC_NEG = 15,    /* floats; for integers the constructors multiply by -1 */
    PC_ABS = 16,    /* floats and integers */
    PC_FLOOR = 17,  /* floats, as are all down to PC_ATANH */
    PC_CEIL = 18,
    PC_RINT = 19, /* to nearest even */
    PC_SQRT = 20,
    PC_EXP = 21,
    PC_LOG = 22,
    PC_LOG1P = 23,
    PC_EXPM1 = 24,
    PC_ERF = 25,
    PC_TANH = 26,
    PC_SIN = 27,
    PC_COS = 28,
    PC_TAN = 29,
    PC_ASIN = 30,
    PC_ACOS = 31,
    PC_ATAN = 32,
    PC_SINH = 33,
    PC_COSH = 34,
    PC_ASINH = 35,
    PC_ACOSH = 36,
    PC_ATANH = 37,

    /* Two arguments of one class. */
    PC_ADD = 48,
    PC_SUB = 49, /* floats; for integers the constructors add the negation */
    PC_MUL = 50,
    PC_DIV = 51,     /* integers round down */
    PC_MOD = 52,     /* integers: the sign of the divisor. Floats: fmod */
    PC_MINIMUM = 53, /* NaN if either is */
    PC_MAXIMUM = 54,
    PC_POW = 55, /* floats; integers by repeated product, a negative exponent as 1 / x^n truncated */
    PC_EQ = 56,  /* the three comparisons give PC_BOOL */
    PC_LT = 57,
    PC_LE = 58,  /* floats; for integers the constructors use PC_LT */
    PC_AND = 59, /* logical for PC_BOOL, bitwise for PC_INT */
    PC_OR = 60,
    PC_XOR = 61,
    PC_SHL = 62, /* PC_INT; a count outside 0..63 gives 0 */
    PC_SHR = 63, /* likewise; shifts zeros in */
    PC_UDIV = 64 /* PC_INT, both read as unsigned */
} pc_op;

enum { PC_OP_COUNT = PC_UDIV + 1 };

/* What an expression holds anywhere inside it. */
enum {
    PC_HAS_SYMBOL = 1,
    PC_HAS_TENSOR = 2,
    PC_HAS_ACC = 4,
    PC_HAS_REDUCE = 8,
    PC_HAS_CHECK = 16,
};

/* The greatest size of an axis, the greatest product of an input's sizes that are not 0, and the greatest depth of an
 * expression. */
#define PC_MAX_DIM ((int64_t)1 << 40)
#define PC_MAX_ELEMENTS ((int64_t)1 << 48)
#define PC_MAX_DEPTH 1000

/* Ids below PC_STEP_VARS are a step's own variables; reductions bind the rest. */
#define PC_STEP_VARS 16
#define PC_VAR_BIT(id) ((uint64_t)1 << (id))

typedef struct pc_pool pc_pool;
typedef const struct pc_expr_node *pc_expr;
typedef PC_VEC(pc_expr) pc_exprs;

struct pc_expr_node {
    pc_pool *pool;
    pc_op op;
    pc_class type;
    int id;    /* dense in the pool, and above the ids of its arguments */
    int count; /* of args */
    int depth; /* of the longest path to a leaf */
    uint8_t flags;
    bool is_size;    /* an integer made of sizes and indices, which never overflows; see pc_wrapping */
    bool is_exact;   /* it has a symbol outside any bucket, and so can change inside one */
    uint8_t nesting; /* of reductions */
    float scale;     /* an integer's magnitude is at most this times those symbols of `axes` that are not 0 */
    uint32_t axes;   /* a bit for each such symbol, by its index */
    uint64_t vars;   /* a bit for each free variable */
    uint64_t order;  /* a hash of its structure without tensor ids, which orders operands */
    int64_t lo, hi;  /* bounds for PC_BOOL and PC_INT; INT64_MIN and INT64_MAX stand for none */
    pc_scalar value;
    pc_expr args[];
};

pc_pool *pc_pool_create(pc_arena *arena);
pc_arena *pc_pool_arena(const pc_pool *pool);

/* ---- Constructors ---- */

pc_expr pc_const(pc_pool *pool, pc_class type, pc_scalar value);
pc_expr pc_int(pc_pool *pool, int64_t value);
pc_expr pc_bool(pc_pool *pool, bool value);
pc_expr pc_number(pc_pool *pool, pc_class type, double value);
pc_expr pc_like(pc_expr model, double value); /* a constant of the model's class */
pc_expr pc_symbol(pc_pool *pool, int index, pc_class type, int64_t lo, int64_t hi);
pc_expr pc_var(int id, pc_expr extent); /* the constant 0 if the extent is 1 */
pc_expr pc_acc(pc_pool *pool, pc_class type);

pc_expr pc_unary(pc_op op, pc_expr x);
pc_expr pc_binary(pc_op op, pc_expr a, pc_expr b);
pc_expr pc_select(pc_expr condition, pc_expr then, pc_expr otherwise);
pc_expr pc_cast(pc_class type, pc_expr x);
/* These three take or give the class of `dtype`. */
pc_expr pc_narrow(precast_dtype dtype, pc_expr x);
pc_expr pc_bits(precast_dtype dtype, pc_expr x);
pc_expr pc_unbits(precast_dtype dtype, pc_expr bits);
pc_expr pc_checked(pc_expr guard, pc_expr index, pc_expr size, int node);

/* A reduction is `k = pc_reduce_var(extent)`, a body that uses k, and `pc_reduce(op, k, body)`. Each
 * variable serves one reduction; they nest. Over no elements the result is the operation's identity. */
pc_expr pc_reduce_var(pc_expr extent);
pc_expr pc_reduce(pc_op op, pc_expr var, pc_expr body);
pc_scalar pc_reduce_identity(pc_op op, pc_class type);

/* Any node, simplified: `type` and `value` are those of the node to make. */
pc_expr pc_make(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count);
/* Any node exactly as given, for reading stored expressions. `lo` and `hi` count only for a symbol.
 * Raises PRECAST_DAMAGED if the node is not well formed. */
pc_expr pc_make_exact(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, int64_t lo, int64_t hi,
                      const pc_expr *args, int count);

pc_expr pc_add(pc_expr a, pc_expr b);
pc_expr pc_sub(pc_expr a, pc_expr b);
pc_expr pc_mul(pc_expr a, pc_expr b);
pc_expr pc_div(pc_expr a, pc_expr b);
pc_expr pc_mod(pc_expr a, pc_expr b);
pc_expr pc_min(pc_expr a, pc_expr b);
pc_expr pc_max(pc_expr a, pc_expr b);
pc_expr pc_eq(pc_expr a, pc_expr b);
pc_expr pc_ne(pc_expr a, pc_expr b);
pc_expr pc_lt(pc_expr a, pc_expr b);
pc_expr pc_le(pc_expr a, pc_expr b);
pc_expr pc_and(pc_expr a, pc_expr b);
pc_expr pc_or(pc_expr a, pc_expr b);
pc_expr pc_not(pc_expr x);
pc_expr pc_neg(pc_expr x);
/* For integers. */
pc_expr pc_addi(pc_expr a, int64_t b);
pc_expr pc_muli(pc_expr a, int64_t b);
pc_expr pc_divi(pc_expr a, int64_t b);
pc_expr pc_modi(pc_expr a, int64_t b);
pc_expr pc_ceil_div(pc_expr a, pc_expr b); /* b > 0 */
pc_expr pc_ceil_divi(pc_expr a, int64_t b);
pc_expr pc_round_up(pc_expr a, int64_t multiple);
pc_expr pc_within(pc_expr index, pc_expr size); /* 0 <= index < size */

/* A dim's value for a whole bucket: c * BUCKET(p) for the dim c * p, with c as large as can be.
 * Never below the dim, and pc_capacity(c * d) is c * pc_capacity(d). */
pc_expr pc_capacity(pc_expr dim);
int64_t pc_bucket(int64_t size);

/* ---- Integers that may wrap ---- */

/* For each sum, product and quotient that a model asks for: the same value, but never taken for a size while it might
 * overflow. It is `x` itself once that is known to be small, and for any class but PC_INT. */
pc_expr pc_wrapping(pc_expr x);
pc_expr pc_unwrapped(pc_expr x); /* takes off the outermost pc_wrapping, if it is one */
/* The condition under which a polynomial can do without pc_wrapping. */
pc_expr pc_stays_small(pc_expr x);
/* Tells pc_wrapping that these are the dims of one input, so that their product is small. */
void pc_note_input_axes(pc_pool *pool, const pc_expr *dims, int rank);

/* ---- Questions ---- */

static inline bool pc_is_const(pc_expr x) {
    return x->op == PC_CONST;
}

/* Whether a PC_BOOL or PC_INT expression is this constant. */
static inline bool pc_is_int(pc_expr x, int64_t value) {
    return x->op == PC_CONST && x->type <= PC_INT && x->value.i == value;
}

static inline bool pc_is_host(pc_expr x) {
    return !x->vars && !(x->flags & ~PC_HAS_SYMBOL);
}

static inline bool pc_uses_var(pc_expr x, int id) {
    return (x->vars & PC_VAR_BIT(id)) != 0;
}

/* Splits an integer expression into `stride * var + rest`, neither of which uses the variable. False
 * if it has no such form. The stride is 0 where the variable is absent. */
bool pc_linear(pc_expr x, int var_id, pc_expr *stride, pc_expr *rest);
/* A number that divides an integer expression for all values: the greatest that its form shows; 0 for 0. */
int64_t pc_divisor(pc_expr x);
/* `a / b` if b divides a as polynomials, otherwise NULL. */
pc_expr pc_divide_exactly(pc_expr a, pc_expr b);

/* ---- Walking and rewriting ---- */

/* Calls `visit` once for each distinct node under the roots, arguments first. It may make expressions. */
void pc_visit(const pc_expr *roots, int count, void (*visit)(void *user, pc_expr x), void *user);

/* Rebuilds `x` from the leaves up. `rule` sees each distinct node once its arguments are rebuilt, and
 * returns it or a replacement of its class, which is not rewritten again. A subtree that has none of
 * `flags` and none of `vars` is left alone. Reduction variables are renamed so that none is captured. */
pc_expr pc_rewrite(pc_expr x, unsigned flags, uint64_t vars, pc_expr (*rule)(void *user, pc_expr x), void *user);

/* Replaces each variable with an id below `count` by values[id], all at once; NULL leaves one alone. */
pc_expr pc_substitute(pc_expr x, const pc_expr *values, int count);
pc_expr pc_substitute_var(pc_expr x, int id, pc_expr value);
/* Replaces each occurrence of `from`. */
pc_expr pc_replace(pc_expr x, pc_expr from, pc_expr to);
/* Adds `guard` to every tensor access and index check, so that `x` is safe to compute where the guard
 * is false. Its value there is unspecified. */
pc_expr pc_under_guard(pc_expr x, pc_expr guard);

/* ---- Evaluation: never raises ---- */

/* The meaning of every operation from PC_SELECT on. `x` gives the operation and the classes. */
pc_scalar pc_apply(pc_expr x, const pc_scalar *args);
/* A host expression's value, with symbols[i] for symbol i. */
pc_scalar pc_evaluate(pc_expr x, const pc_scalar *symbols);

/* ---- Text ---- */

const char *pc_op_name(pc_op op);
/* Symbols print as `symbol_names[i]`, or as s0, s1... if that is NULL; tensors as t0, t1... */
void pc_print_expr(pc_text *text, pc_expr x, const char *const *symbol_names);

#endif
