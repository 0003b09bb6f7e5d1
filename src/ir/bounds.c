/* Interval arithmetic: the bounds of an integer node from those of its arguments. */
#include "ir/pool.h"

typedef struct interval {
    int64_t lo, hi;
} interval;

static const interval ANY = {INT64_MIN, INT64_MAX};

/* Bounds are worked out in 128 bits. For a size, a missing bound stays missing whatever is added. */
__extension__ typedef __int128 wide;

static wide widen(int64_t bound, bool is_size) {
    bool missing = is_size && (bound == INT64_MIN || bound == INT64_MAX);
    return missing ? (wide)bound * 4 : bound;
}

static int64_t saturate(wide bound) {
    return bound < INT64_MIN ? INT64_MIN : bound > INT64_MAX ? INT64_MAX : (int64_t)bound;
}

/* Sizes do not overflow; anything else that can may wrap to any value. */
static interval fit(wide lo, wide hi, bool is_size) {
    if (is_size && lo < INT64_MAX && hi > INT64_MIN)
        return (interval){saturate(lo), saturate(hi)};
    return lo < INT64_MIN || hi > INT64_MAX ? ANY : (interval){(int64_t)lo, (int64_t)hi};
}

static interval product(pc_expr a, pc_expr b, bool is_size) {
    wide corners[] = {(wide)a->lo * b->lo, (wide)a->lo * b->hi, (wide)a->hi * b->lo, (wide)a->hi * b->hi};
    wide lo = corners[0], hi = corners[0];
    for (int i = 1; i < PC_COUNT(corners); i++) {
        lo = PC_MIN(lo, corners[i]);
        hi = PC_MAX(hi, corners[i]);
    }
    return fit(lo <= -INT64_MAX && is_size ? INT64_MIN : lo, hi, is_size);
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static interval quotient(pc_expr a, pc_expr b) {
    if (b->lo < 0 || b->hi == 0)
        return ANY;
    int64_t least = PC_MAX(b->lo, 1);
    interval result = {floor_quotient(a->lo, a->lo < 0 ? least : b->hi),
                       floor_quotient(a->hi, a->hi < 0 ? b->hi : least)};
    if (a->is_size && a->lo == INT64_MIN)
        result.lo = INT64_MIN;
    if (a->is_size && a->hi == INT64_MAX)
        result.hi = INT64_MAX;
    return b->lo ? result : (interval){PC_MIN(result.lo, 0), PC_MAX(result.hi, 0)};
}

static interval of_dtype(precast_dtype dtype) {
    return pc_dtype_bits(dtype) == 64 ? ANY : (interval){pc_dtype_lowest(dtype).i, pc_dtype_highest(dtype).i};
}

/* The least 2^n - 1 that is at least `value`. */
static int64_t all_ones(int64_t value) {
    return value ? (int64_t)(UINT64_MAX >> __builtin_clzll((uint64_t)value)) : 0;
}

static interval of_binary(pc_op op, pc_expr a, pc_expr b, bool is_size) {
    switch (op) {
    case PC_ADD:
        return fit(widen(a->lo, is_size) + widen(b->lo, is_size), widen(a->hi, is_size) + widen(b->hi, is_size),
                   is_size);
    case PC_MUL:
        return product(a, b, is_size);
    case PC_DIV:
        return quotient(a, b);
    case PC_MOD:
        if (b->lo < 0)
            return ANY;
        return (interval){0, PC_MIN(b->hi - (b->hi > 0 && b->hi < INT64_MAX), a->lo >= 0 ? a->hi : INT64_MAX)};
    case PC_MINIMUM:
        return (interval){PC_MIN(a->lo, b->lo), PC_MIN(a->hi, b->hi)};
    case PC_MAXIMUM:
        return (interval){PC_MAX(a->lo, b->lo), PC_MAX(a->hi, b->hi)};
    case PC_AND:
        if (a->lo < 0 && b->lo < 0)
            return ANY;
        return (interval){0, PC_MIN(a->lo >= 0 ? a->hi : INT64_MAX, b->lo >= 0 ? b->hi : INT64_MAX)};
    case PC_OR:
    case PC_XOR:
        return a->lo < 0 || b->lo < 0 ? ANY : (interval){0, all_ones(a->hi | b->hi)};
    case PC_SHR:
    case PC_UDIV:
        return a->lo < 0 ? ANY : (interval){0, a->hi};
    default:
        return ANY;
    }
}

static interval of_integer(pc_expr x) {
    const pc_expr *args = x->args;
    switch (x->op) {
    case PC_VAR:
    case PC_CHECKED: {
        int64_t size = args[x->count - 1]->hi;
        return (interval){0, size == INT64_MAX ? size : PC_MAX(size, 1) - 1};
    }
    case PC_SELECT:
        return (interval){PC_MIN(args[1]->lo, args[2]->lo), PC_MAX(args[1]->hi, args[2]->hi)};
    case PC_CAST:
        return args[0]->type == PC_BOOL ? (interval){0, 1} : ANY;
    case PC_NARROW:
    case PC_UNBITS:
        return of_dtype((precast_dtype)x->value.i);
    case PC_BITS: {
        int bits = pc_dtype_bits((precast_dtype)x->value.i);
        return bits == 64 ? ANY : (interval){0, ((int64_t)1 << bits) - 1};
    }
    case PC_BUCKET:
        return (interval){pc_bucket(args[0]->lo), pc_bucket(args[0]->hi)};
    case PC_ABS:
        return args[0]->lo == INT64_MIN ? ANY : (interval){0, PC_MAX(-args[0]->lo, args[0]->hi)};
    default:
        return x->op >= PC_ADD ? of_binary(x->op, args[0], args[1], x->is_size) : (interval){x->lo, x->hi};
    }
}

static bool combines_sizes(pc_expr x) {
    if (x->op == PC_VAR || x->op == PC_CHECKED || x->op == PC_BUCKET)
        return true;
    if (x->op == PC_SELECT)
        return x->args[1]->is_size && x->args[2]->is_size;
    return x->op >= PC_ADD && x->op <= PC_MAXIMUM && x->args[0]->is_size && x->args[1]->is_size;
}

void pc_bound_node(struct pc_expr_node *node) {
    if (node->op == PC_CONST && node->type <= PC_INT) {
        node->lo = node->hi = node->value.i;
    } else if (node->type == PC_INT) {
        node->is_size = combines_sizes(node);
        interval bounds = of_integer(node);
        node->lo = bounds.lo;
        node->hi = bounds.hi;
    }
    if (node->type == PC_INT && pc_is_host(node) && node->lo >= -PC_MAX_DIM && node->hi <= PC_MAX_DIM)
        node->is_size = true;
}
