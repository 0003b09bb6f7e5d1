/* Interning of expressions, and their leaves. */
#include "ir/pool.h"

#include <string.h>

pc_pool *pc_pool_create(pc_arena *arena) {
    pc_pool *pool = PC_NEW(arena, pc_pool);
    pool->arena = arena;
    return pool;
}

pc_arena *pc_pool_arena(const pc_pool *pool) {
    return pool->arena;
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

static uint64_t identity_hash(pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    uint64_t hash = mix(mix(1, (uint64_t)op << 8 | type), (uint64_t)value.i);
    for (int i = 0; i < count; i++)
        hash = mix(hash, (uint64_t)args[i]->id);
    return hash;
}

static void enlarge(pc_pool *pool) {
    size_t capacity = PC_MAX(4 * pool->capacity, 256);
    pc_expr *slots = PC_ARRAY(pool->arena, pc_expr, capacity);
    for (size_t i = 0; i < pool->capacity; i++) {
        pc_expr x = pool->slots[i];
        if (!x)
            continue;
        size_t slot = identity_hash(x->op, x->type, x->value, x->args, x->count);
        while (slots[slot & (capacity - 1)])
            slot++;
        slots[slot & (capacity - 1)] = x;
    }
    pool->slots = slots;
    pool->capacity = capacity;
}

static bool has_given_bounds(pc_op op) {
    return op == PC_SYMBOL || op == PC_READ || op == PC_LOAD;
}

static unsigned own_flags(pc_op op) {
    switch (op) {
    case PC_SYMBOL:
        return PC_HAS_SYMBOL;
    case PC_READ:
    case PC_LOAD:
        return PC_HAS_TENSOR;
    case PC_ACC:
        return PC_HAS_ACC;
    case PC_REDUCE:
        return PC_HAS_REDUCE;
    case PC_CHECKED:
        return PC_HAS_CHECK;
    default:
        return 0;
    }
}

/* What an argument adds to the order of a kernel's expression. Sizes and the starts of slices stay out, so that steps
 * which differ only in those are spelled alike, and share a kernel. */
static uint64_t order_within(const struct pc_expr_node *node, pc_expr arg) {
    const int64_t least_start = 16;
    if (node->op == PC_VAR)
        return 0;
    if (node->op == PC_LOAD && arg->op == PC_ADD && pc_is_const(arg->args[1]) && arg->args[1]->lo >= least_start)
        return arg->args[0]->order;
    return pc_is_host(arg) && !pc_is_const(arg) && !pc_is_host(node) ? 0 : arg->order;
}

static void summarise(struct pc_expr_node *node) {
    node->flags = (uint8_t)own_flags(node->op);
    node->is_exact = node->op == PC_SYMBOL;
    bool names_instance = node->flags & (PC_HAS_TENSOR | PC_HAS_CHECK);
    node->order = mix(mix(2, (uint64_t)node->op << 8 | node->type), names_instance ? 0 : (uint64_t)node->value.i);
    for (int i = 0; i < node->count; i++) {
        pc_expr arg = node->args[i];
        node->flags |= arg->flags;
        node->is_exact |= arg->is_exact && node->op != PC_BUCKET;
        node->vars |= arg->vars;
        node->depth = PC_MAX(node->depth, arg->depth + 1);
        node->nesting = PC_MAX(node->nesting, arg->nesting);
    }
    if (node->op == PC_VAR)
        node->vars |= PC_VAR_BIT(node->value.i);
    for (int i = 0; i < node->count; i++)
        node->order = mix(node->order, order_within(node, node->args[i]));
    node->order = pc_unwrapped(node)->order;
    if (node->op == PC_REDUCE) {
        node->vars &= ~PC_VAR_BIT(node->args[0]->value.i);
        node->nesting++;
    }
    if (node->depth > PC_MAX_DEPTH || node->nesting > PC_VAR_IDS - PC_FIRST_CLOSED_VAR)
        pc_fail(PRECAST_LIMIT, "an expression is nested more than %d deep", PC_MAX_DEPTH);
    pc_bound_node(node);
    if (node->type == PC_INT)
        pc_scale_node(node);
}

pc_expr pc_intern_bounded(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count,
                          int64_t lo, int64_t hi) {
    if (type != PC_INT) {
        lo = type == PC_BOOL ? 0 : INT64_MIN;
        hi = type == PC_BOOL ? 1 : INT64_MAX;
    }
    if (2 * (size_t)pool->size >= pool->capacity)
        enlarge(pool);
    size_t args_size = (size_t)count * sizeof(pc_expr);
    size_t slot = identity_hash(op, type, value, args, count);
    for (pc_expr x; (x = pool->slots[slot & (pool->capacity - 1)]); slot++)
        if (x->op == op && x->type == type && x->value.i == value.i && x->count == count &&
            (!count || !memcmp(x->args, args, args_size)) && (!has_given_bounds(op) || (x->lo == lo && x->hi == hi)))
            return x;

    struct pc_expr_node *node = pc_alloc(pool->arena, 1, sizeof *node + args_size);
    *node = (struct pc_expr_node){
        .pool = pool, .op = op, .type = type, .id = pool->size, .count = count, .lo = lo, .hi = hi, .value = value};
    for (int i = 0; i < count; i++)
        node->args[i] = args[i];
    summarise(node);
    pool->size++;
    return pool->slots[slot & (pool->capacity - 1)] = node;
}

pc_expr pc_intern(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    return pc_intern_bounded(pool, op, type, value, args, count, INT64_MIN, INT64_MAX);
}

pc_expr pc_node_of(pc_op op, pc_class type, pc_expr a, pc_expr b) {
    pc_expr x = pc_intern(a->pool, op, type, (pc_scalar){0}, (pc_expr[]){a, b}, b ? 2 : 1);
    bool pinned = x->lo == x->hi && !(x->flags & PC_HAS_CHECK);
    return pinned ? pc_const(x->pool, type, (pc_scalar){.i = x->lo}) : x;
}

int pc_compare_exprs(pc_expr a, pc_expr b) {
    if (pc_is_const(a) != pc_is_const(b))
        return pc_is_const(a) ? 1 : -1;
    if (a->vars != b->vars)
        return a->vars < b->vars ? -1 : 1;
    if (pc_is_host(a) != pc_is_host(b))
        return pc_is_host(a) ? -1 : 1;
    if (a->order != b->order)
        return a->order < b->order ? -1 : 1;
    return a->id - b->id;
}

/* ---- Leaves ---- */

pc_expr pc_const(pc_pool *pool, pc_class type, pc_scalar value) {
    if (type == PC_BOOL)
        value.i = value.i != 0;
    if (type == PC_F32)
        value.f = (float)value.f;
    return pc_intern(pool, PC_CONST, type, value, NULL, 0);
}

pc_expr pc_int(pc_pool *pool, int64_t value) {
    return pc_const(pool, PC_INT, (pc_scalar){.i = value});
}

pc_expr pc_bool(pc_pool *pool, bool value) {
    return pc_const(pool, PC_BOOL, (pc_scalar){.i = value});
}

pc_expr pc_number(pc_pool *pool, pc_class type, double value) {
    if (type >= PC_F32)
        return pc_const(pool, type, (pc_scalar){.f = value});
    return pc_cast(type, pc_const(pool, PC_F64, (pc_scalar){.f = value}));
}

pc_expr pc_like(pc_expr model, double value) {
    return pc_number(model->pool, model->type, value);
}

pc_expr pc_symbol(pc_pool *pool, int index, pc_class type, int64_t lo, int64_t hi) {
    return pc_intern_bounded(pool, PC_SYMBOL, type, (pc_scalar){.i = index}, NULL, 0, lo, hi);
}

pc_expr pc_var(int id, pc_expr extent) {
    if (pc_is_int(extent, 1))
        return pc_int(extent->pool, 0);
    return pc_intern(extent->pool, PC_VAR, PC_INT, (pc_scalar){.i = id}, &extent, 1);
}

pc_expr pc_acc(pc_pool *pool, pc_class type) {
    return pc_intern(pool, PC_ACC, type, (pc_scalar){0}, NULL, 0);
}

/* ---- Stored expressions ---- */

static bool all_of_class(const pc_expr *args, int count, pc_class type) {
    for (int i = 0; i < count; i++)
        if (args[i]->type != type)
            return false;
    return true;
}

static bool is_numeric_dtype(int64_t code, pc_class type) {
    precast_dtype dtype = code > 0 && code < 256 ? (precast_dtype)code : PRECAST_UNDEFINED;
    return precast_dtype_size(dtype) && dtype != PRECAST_STRING && pc_class_of(dtype) == type;
}

static bool binary_is_well_formed(pc_op op, pc_class type, pc_class operands) {
    if (op == PC_EQ || op == PC_LT || op == PC_LE)
        return type == PC_BOOL;
    if (op >= PC_SHL)
        return type == operands && type == PC_INT;
    return type == operands && (op >= PC_AND ? type <= PC_INT : type != PC_BOOL);
}

static bool reduction_is_well_formed(int64_t op, pc_class type) {
    if (op == PC_AND || op == PC_OR)
        return type <= PC_INT;
    return type != PC_BOOL && (op == PC_ADD || op == PC_MUL || op == PC_MINIMUM || op == PC_MAXIMUM);
}

bool pc_well_formed(pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count) {
    bool is_id = value.i >= 0 && value.i < INT32_MAX;
    if ((unsigned)type > PC_F64)
        return false;
    switch (op) {
    case PC_CONST:
        return !count && (type != PC_BOOL || (uint64_t)value.i <= 1);
    case PC_ACC:
    case PC_SYMBOL:
        return !count && is_id;
    case PC_VAR:
        return count == 1 && is_id && value.i < PC_VAR_IDS && type == PC_INT && args[0]->type == PC_INT &&
               pc_is_host(args[0]);
    case PC_READ:
    case PC_LOAD:
    case PC_CHECKED:
        return count >= 1 && count <= PC_MAX_ARGS && is_id && args[0]->type == PC_BOOL &&
               all_of_class(args + 1, count - 1, PC_INT) && (op != PC_LOAD || count == 2) &&
               (op != PC_CHECKED || (count == 3 && type == PC_INT));
    case PC_REDUCE:
        return count == 2 && args[0]->op == PC_VAR && args[1]->type == type && reduction_is_well_formed(value.i, type);
    case PC_SELECT:
        return count == 3 && args[0]->type == PC_BOOL && all_of_class(args + 1, 2, type);
    case PC_CAST:
        return count == 1;
    case PC_NARROW:
        return count == 1 && args[0]->type == type && is_numeric_dtype(value.i, type);
    case PC_BITS:
        return count == 1 && type == PC_INT && is_numeric_dtype(value.i, args[0]->type);
    case PC_UNBITS:
        return count == 1 && args[0]->type == PC_INT && is_numeric_dtype(value.i, type);
    case PC_BUCKET:
    case PC_NOT:
        return count == 1 && args[0]->type == type && type == (op == PC_NOT ? PC_BOOL : PC_INT);
    default:
        if (op >= PC_NEG && op <= PC_ATANH)
            return count == 1 && args[0]->type == type && type >= (op == PC_ABS ? PC_INT : PC_F32);
        return op >= PC_ADD && op <= PC_UDIV && count == 2 && args[0]->type == args[1]->type &&
               binary_is_well_formed(op, type, args[0]->type);
    }
}

pc_expr pc_make_exact(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, int64_t lo, int64_t hi,
                      const pc_expr *args, int count) {
    if (!pc_well_formed(op, type, value, args, count) || (op == PC_SYMBOL && lo > hi))
        pc_fail(PRECAST_DAMAGED, "a stored expression is not well formed (operation %d)", (int)op);
    if (op == PC_SYMBOL)
        return pc_intern_bounded(pool, op, type, value, args, count, lo, hi);
    return pc_intern(pool, op, type, value, args, count);
}
