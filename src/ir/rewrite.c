/* Walks over expressions, substitution, and the binding of reduction variables. */
#include <math.h>

#include "ir/pool.h"

/* What one walk has made of each node. Walks nest, so each borrows a memo from the pool. */
typedef struct memo_entry {
    pc_expr node, result;
    int64_t walk; /* an entry of an earlier walk counts as free */
} memo_entry;

typedef struct pc_memo {
    struct pc_memo *next;
    memo_entry *entries;
    size_t count, capacity;
    int64_t walk;
} memo;

static memo *borrow_memo(pc_pool *pool) {
    memo *m = pool->idle_memos ? pool->idle_memos : PC_NEW(pool->arena, memo);
    pool->idle_memos = m->next;
    m->count = 0;
    m->walk++;
    return m;
}

static void return_memo(pc_pool *pool, memo *m) {
    m->next = pool->idle_memos;
    pool->idle_memos = m;
}

static memo_entry *find(const memo *m, pc_expr node) {
    for (size_t i = (uint64_t)node->id * 0x9e3779b97f4a7c15u >> 32;; i++) {
        memo_entry *entry = &m->entries[i & (m->capacity - 1)];
        if (entry->walk != m->walk || entry->node == node)
            return entry;
    }
}

static pc_expr recall(const memo *m, pc_expr node) {
    const memo_entry *entry = m->count ? find(m, node) : NULL;
    return entry && entry->walk == m->walk ? entry->result : NULL;
}

static void remember(memo *m, pc_expr node, pc_expr result) {
    if (2 * m->count >= m->capacity) {
        memo larger = *m;
        larger.capacity = PC_MAX(4 * m->capacity, 64);
        larger.entries = PC_ARRAY(node->pool->arena, memo_entry, larger.capacity);
        for (size_t i = 0; i < m->capacity; i++)
            if (m->entries[i].walk == m->walk)
                *find(&larger, m->entries[i].node) = m->entries[i];
        *m = larger;
    }
    *find(m, node) = (memo_entry){node, result, m->walk};
    m->count++;
}

static void visit_node(memo *seen, pc_expr x, void (*visit)(void *user, pc_expr x), void *user) {
    if (recall(seen, x))
        return;
    remember(seen, x, x);
    for (int i = 0; i < x->count; i++)
        visit_node(seen, x->args[i], visit, user);
    visit(user, x);
}

void pc_visit(const pc_expr *roots, int count, void (*visit)(void *user, pc_expr x), void *user) {
    if (!count)
        return;
    pc_pool *pool = roots[0]->pool;
    memo *seen = borrow_memo(pool);
    for (int i = 0; i < count; i++)
        visit_node(seen, roots[i], visit, user);
    return_memo(pool, seen);
}

/* ---- Reductions ---- */

static pc_expr raw_var(int id, pc_expr extent) {
    return pc_intern(extent->pool, PC_VAR, PC_INT, (pc_scalar){.i = id}, &extent, 1);
}

/* If no id is free, the oldest was abandoned by a raise. */
pc_expr pc_reduce_var(pc_expr extent) {
    pc_pool *pool = extent->pool;
    int id = PC_FIRST_OPEN_VAR;
    for (int i = id; i < PC_FIRST_CLOSED_VAR; i++)
        if (pool->opened[i] < pool->opened[id])
            id = i;
    pool->opened[id] = ++pool->clock;
    return raw_var(id, extent);
}

static void release_var(pc_expr var) {
    if (var->value.i < PC_FIRST_CLOSED_VAR)
        var->pool->opened[var->value.i] = 0;
}

pc_scalar pc_reduce_identity(pc_op op, pc_class type) {
    if (type >= PC_F32)
        return (pc_scalar){.f = op == PC_MINIMUM ? INFINITY : op == PC_MAXIMUM ? -INFINITY : (double)(op == PC_MUL)};
    if (type == PC_BOOL)
        return (pc_scalar){.i = op == PC_AND || op == PC_MINIMUM || op == PC_MUL};
    return (pc_scalar){.i = op == PC_MINIMUM   ? INT64_MAX
                            : op == PC_MAXIMUM ? INT64_MIN
                            : op == PC_AND     ? -1
                                               : op == PC_MUL};
}

static pc_expr close_reduction(pc_op op, pc_expr var, pc_expr body) {
    pc_pool *pool = body->pool;
    if (var->op != PC_VAR) /* pc_var of an extent of 1 */
        return body;
    int old_id = (int)var->value.i;
    pc_expr extent = var->args[0];
    if (pc_is_int(extent, 0))
        return pc_const(pool, body->type, pc_reduce_identity(op, body->type));
    if (pc_is_int(extent, 1))
        return pc_substitute_var(body, old_id, pc_int(pool, 0));
    int id = PC_FIRST_CLOSED_VAR + body->nesting;
    while (id < PC_VAR_IDS && id != old_id && pc_uses_var(body, id))
        id++;
    if (id >= PC_VAR_IDS)
        pc_fail(PRECAST_LIMIT, "reductions are nested more than %d deep", PC_VAR_IDS - PC_FIRST_CLOSED_VAR);
    pc_expr closed = raw_var(id, extent);
    pc_expr args[] = {closed, closed == var ? body : pc_substitute_var(body, old_id, closed)};
    if (!pc_well_formed(PC_REDUCE, body->type, (pc_scalar){.i = op}, args, 2))
        pc_fail(PRECAST_UNSUPPORTED, "a reduction by \"%s\" does not apply to this type", pc_op_name(op));
    return pc_intern(pool, PC_REDUCE, body->type, (pc_scalar){.i = op}, args, 2);
}

pc_expr pc_reduce(pc_op op, pc_expr var, pc_expr body) {
    if (body->type == PC_BOOL && (op == PC_MINIMUM || op == PC_MAXIMUM))
        op = op == PC_MINIMUM ? PC_AND : PC_OR;
    pc_expr result = close_reduction(op, var, body);
    if (var->op == PC_VAR)
        release_var(var);
    return result;
}

/* ---- Rewriting ---- */

typedef struct rewriter {
    memo *done;
    unsigned flags;
    uint64_t vars;
    pc_expr (*rule)(void *user, pc_expr x);
    void *user;
} rewriter;

static pc_expr rewrite(const rewriter *r, pc_expr x);

/* The body is opened first, so that nothing which the rule brings in can capture its variable. */
static pc_expr rewrite_reduction(const rewriter *r, pc_expr x) {
    pc_expr old = x->args[0], var = pc_reduce_var(rewrite(r, old->args[0]));
    pc_expr body = pc_substitute_var(x->args[1], (int)old->value.i, var);
    remember(r->done, var, var);
    return pc_reduce((pc_op)x->value.i, var, rewrite(r, body));
}

static pc_expr rebuild(const rewriter *r, pc_expr x) {
    if (x->op == PC_REDUCE)
        return rewrite_reduction(r, x);
    pc_expr args[PC_MAX_ARGS];
    bool changed = false;
    for (int i = 0; i < x->count; i++) {
        args[i] = rewrite(r, x->args[i]);
        changed |= args[i] != x->args[i];
    }
    if (!changed)
        return x;
    if (x->op == PC_READ || x->op == PC_LOAD)
        return pc_make_access(x->op, x->type, (int)x->value.i, args, x->count, x->lo, x->hi);
    return pc_make(x->pool, x->op, x->type, x->value, args, x->count);
}

/* False where `x` has simplified to something else, whose parts have had their turn with the rule. */
static bool is_rebuilt_form(pc_expr x, pc_expr result) {
    return result->op == x->op && result->value.i == x->value.i;
}

static pc_expr rewrite(const rewriter *r, pc_expr x) {
    if (!(x->flags & r->flags) && !(x->vars & r->vars))
        return x;
    pc_expr result = recall(r->done, x);
    if (result)
        return result;
    result = rebuild(r, x);
    if (is_rebuilt_form(x, result))
        result = r->rule(r->user, result);
    remember(r->done, x, result);
    return result;
}

pc_expr pc_rewrite(pc_expr x, unsigned flags, uint64_t vars, pc_expr (*rule)(void *user, pc_expr x), void *user) {
    rewriter r = {borrow_memo(x->pool), flags, vars, rule, user};
    pc_expr result = rewrite(&r, x);
    return_memo(x->pool, r.done);
    return result;
}

typedef struct substitution {
    const pc_expr *values;
    int first, count;
} substitution;

static pc_expr substitute_rule(void *user, pc_expr x) {
    const substitution *s = user;
    int64_t at = x->op == PC_VAR ? x->value.i - s->first : -1;
    return at >= 0 && at < s->count && s->values[at] ? s->values[at] : x;
}

pc_expr pc_substitute(pc_expr x, const pc_expr *values, int count) {
    uint64_t vars = 0;
    for (int i = 0; i < count; i++)
        vars |= values[i] ? PC_VAR_BIT(i) : 0;
    return pc_rewrite(x, 0, vars, substitute_rule, &(substitution){values, 0, count});
}

pc_expr pc_substitute_var(pc_expr x, int id, pc_expr value) {
    return pc_rewrite(x, 0, PC_VAR_BIT(id), substitute_rule, &(substitution){&value, id, 1});
}

static pc_expr replace_rule(void *user, pc_expr x) {
    const pc_expr *pair = user;
    return x == pair[0] ? pair[1] : x;
}

pc_expr pc_replace(pc_expr x, pc_expr from, pc_expr to) {
    return x == from ? to : pc_rewrite(x, from->flags, from->vars, replace_rule, (pc_expr[]){from, to});
}

static pc_expr guard_rule(void *user, pc_expr x) {
    if (x->op != PC_READ && x->op != PC_LOAD && x->op != PC_CHECKED)
        return x;
    pc_expr args[PC_MAX_ARGS] = {pc_and(*(pc_expr *)user, x->args[0])};
    for (int i = 1; i < x->count; i++)
        args[i] = x->args[i];
    if (x->op == PC_CHECKED)
        return pc_checked(args[0], args[1], args[2], (int)x->value.i);
    return pc_make_access(x->op, x->type, (int)x->value.i, args, x->count, x->lo, x->hi);
}

pc_expr pc_under_guard(pc_expr x, pc_expr guard) {
    return pc_is_int(guard, true) ? x : pc_rewrite(x, PC_HAS_TENSOR | PC_HAS_CHECK, 0, guard_rule, &guard);
}
