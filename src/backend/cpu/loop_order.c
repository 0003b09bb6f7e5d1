#include "backend/cpu/loop_order.h"

#include "base/hash.h"

/* A load or store, and the reduction that loops over it, if any. */
typedef struct site {
    pc_expr offset, reduction;
    bool is_store;
} site;

typedef struct survey {
    pc_arena *arena;
    pc_step *step;
    pc_exprs roots, reductions;
    PC_VEC(site) sites;
    pc_expr reduction; /* the one whose body is being visited */
    pc_loop_order order;
} survey;

static void find_roots(survey *s) {
    s->roots.count = 0;
    for (int i = 0; i < s->step->stores.count; i++) {
        const pc_store *store = &s->step->stores.items[i];
        PC_PUSH(s->arena, s->roots, store->offset);
        PC_PUSH(s->arena, s->roots, store->value);
        PC_PUSH(s->arena, s->roots, store->guard);
    }
}

/* ---- Merging axes ---- */

typedef struct merger {
    int outer, inner;
    pc_expr inner_extent;
    pc_table cleared; /* nodes already found to be fine */
} merger;

/* Whether `x` sees the two variables only as outer * inner_extent + inner. */
static bool sees_one_axis(merger *m, pc_expr x) {
    if (!pc_uses_var(x, m->outer) && !pc_uses_var(x, m->inner))
        return true;
    if (pc_table_get(&m->cleared, &x->id, sizeof x->id))
        return true;
    pc_expr outer_stride, inner_stride, rest;
    if (x->type == PC_INT && pc_linear(x, m->outer, &outer_stride, &rest) &&
        pc_linear(rest, m->inner, &inner_stride, &rest))
        return outer_stride == pc_mul(inner_stride, m->inner_extent);
    for (int i = 0; i < x->count; i++)
        if (!sees_one_axis(m, x->args[i]))
            return false;
    pc_table_put(&m->cleared, &x->id, sizeof x->id, x);
    return x->op != PC_VAR;
}

static void try_merge(survey *s, int outer, int inner) {
    pc_expr *dims = s->step->domain.dims;
    merger m = {outer, inner, dims[inner], {.arena = s->arena}};
    for (int i = 0; i < s->roots.count; i++)
        if (!sees_one_axis(&m, s->roots.items[i]))
            return;
    dims[inner] = pc_mul(dims[outer], dims[inner]);
    dims[outer] = pc_int(dims[outer]->pool, 1);
    pc_expr values[PRECAST_MAX_RANK] = {0};
    values[outer] = pc_var(outer, dims[outer]);
    values[inner] = pc_var(inner, dims[inner]);
    for (int i = 0; i < s->step->stores.count; i++) {
        pc_store *store = &s->step->stores.items[i];
        store->offset = pc_substitute(store->offset, values, inner + 1);
        store->value = pc_substitute(store->value, values, inner + 1);
        store->guard = pc_substitute(store->guard, values, inner + 1);
    }
    find_roots(s);
}

static bool is_loop(const survey *s, int var) {
    return !pc_is_int(s->step->domain.dims[var], 1);
}

static void merge_axes(survey *s) {
    int previous = PC_NO_VAR;
    for (int var = 0; var < s->step->domain.rank; var++) {
        if (!is_loop(s, var))
            continue;
        if (previous != PC_NO_VAR)
            try_merge(s, previous, var);
        previous = var;
    }
}

/* ---- What each choice of lanes costs ---- */

static void find_site(void *user, pc_expr x) {
    survey *s = user;
    if (x->op == PC_REDUCE && !s->reduction)
        PC_PUSH(s->arena, s->reductions, x);
    if (x->op != PC_LOAD)
        return;
    uint64_t bound = x->vars >> PC_STEP_VARS;
    if (s->reduction ? pc_uses_var(x, (int)s->reduction->args[0]->value.i) : !bound)
        PC_PUSH(s->arena, s->sites, (site){x->args[1], s->reduction});
}

static void find_sites(survey *s) {
    pc_visit(s->roots.items, s->roots.count, find_site, s);
    for (int i = 0; i < s->reductions.count; i++) {
        s->reduction = s->reductions.items[i];
        pc_visit(&s->reduction->args[1], 1, find_site, s);
    }
    for (int i = 0; i < s->step->stores.count; i++)
        PC_PUSH(s->arena, s->sites, (site){s->step->stores.items[i].offset, NULL, true});
}

static double likely_size(pc_expr extent) {
    return pc_is_const(extent) ? (double)PC_MAX(extent->value.i, 1) : 64;
}

static bool is_contiguous(pc_expr offset, int var) {
    pc_expr stride, rest;
    return pc_linear(offset, var, &stride, &rest) && pc_is_int(stride, 1);
}

/* Cycles an element, roughly, when the innermost loop over a site is this variable's. */
static double element_cost(const site *at, int var, pc_expr extent) {
    pc_expr stride, rest;
    double per_row = 12 / likely_size(extent);
    if (!pc_linear(at->offset, var, &stride, &rest))
        return 2 + per_row;
    if (pc_is_int(stride, 0) || pc_is_int(stride, 1))
        return 0.25 + per_row;
    return (at->is_store ? 2 : 1.5) + per_row;
}

static double elements_of(const survey *s, const site *at) {
    uint64_t vars = at->reduction ? at->reduction->vars : at->offset->vars;
    double elements = at->reduction ? likely_size(at->reduction->args[0]->args[0]) : 1;
    for (int var = 0; var < s->step->domain.rank; var++)
        if (vars & PC_VAR_BIT(var))
            elements *= likely_size(s->step->domain.dims[var]);
    return elements;
}

/* With no lane variable the rows stand in for it, outside reductions. */
static double cost_of_lanes(const survey *s, int lane, int last) {
    double cost = 0;
    for (int i = 0; i < s->sites.count; i++) {
        const site *at = &s->sites.items[i];
        int var = lane == PC_NO_VAR ? last : lane;
        pc_expr extent = s->step->domain.dims[var];
        if (at->reduction && (lane == PC_NO_VAR || !pc_uses_var(at->reduction, lane))) {
            var = (int)at->reduction->args[0]->value.i;
            extent = at->reduction->args[0]->args[0];
        }
        cost += elements_of(s, at) * element_cost(at, var, extent);
    }
    return cost;
}

static int last_loop(const survey *s, int except) {
    for (int var = s->step->domain.rank - 1; var >= 0; var--)
        if (var != except && is_loop(s, var))
            return var;
    return PC_NO_VAR;
}

static int choose_lanes(const survey *s) {
    int last = last_loop(s, PC_NO_VAR), best = last;
    if (last == PC_NO_VAR)
        return last;
    double least = cost_of_lanes(s, last, last);
    for (int var = last - 1; var >= (s->reductions.count ? PC_NO_VAR : 0); var--) {
        if (var != PC_NO_VAR && !is_loop(s, var))
            continue;
        /* Leaving the order of memory costs more than the model sees. */
        double cost = 1.25 * cost_of_lanes(s, var, last);
        if (cost < least) {
            least = cost;
            best = var;
        }
    }
    return best;
}

/* The variable along which the largest site that is scattered along the lanes is contiguous. */
static int transposed_var(const survey *s, int lane) {
    int best = PC_NO_VAR;
    double most = 0;
    for (int i = 0; i < s->sites.count && lane != PC_NO_VAR; i++) {
        const site *at = &s->sites.items[i];
        if (!pc_uses_var(at->offset, lane) || is_contiguous(at->offset, lane) || elements_of(s, at) <= most)
            continue;
        for (int var = 0; var < s->step->domain.rank; var++)
            if (var != lane && is_loop(s, var) && is_contiguous(at->offset, var)) {
                best = var;
                most = elements_of(s, at);
            }
    }
    return best;
}

static int choose_rows(const survey *s, int lane) {
    const pc_expr *dims = s->step->domain.dims;
    int best = PC_NO_VAR;
    for (int var = s->step->domain.rank - 1; var >= 0; var--) {
        if (var == lane || !is_loop(s, var))
            continue;
        if (best == PC_NO_VAR || likely_size(dims[var]) > likely_size(dims[best]))
            best = var;
        if (likely_size(dims[best]) >= 8)
            break;
    }
    return best;
}

/* ---- The order of loops ---- */

static int reductions_using(const survey *s, int var) {
    int count = 0;
    for (int i = 0; i < s->reductions.count && var != PC_NO_VAR; i++)
        count += pc_uses_var(s->reductions.items[i], var);
    return count;
}

/* Loops that a reduction does not depend on go inside it, so that it is computed once. */
static void add_level(survey *s, pc_level level) {
    pc_loop_order *order = &s->order;
    int at = order->level_count++;
    int uses = s->step->kind == PC_STEP_MAP ? reductions_using(s, level.var) : 0;
    for (; at > 0 && reductions_using(s, order->levels[at - 1].var) < uses; at--)
        order->levels[at] = order->levels[at - 1];
    order->levels[at] = level;
}

static void order_loops(pc_arena *arena, void *user) {
    survey *s = user;
    s->arena = arena;
    find_roots(s);
    merge_axes(s);
    int lane = last_loop(s, PC_NO_VAR), row = last_loop(s, lane);
    if (s->step->kind == PC_STEP_MAP) {
        find_sites(s);
        lane = choose_lanes(s);
        row = transposed_var(s, lane);
        s->order.transposes = row != PC_NO_VAR;
        if (row == PC_NO_VAR)
            row = choose_rows(s, lane);
    }
    for (int var = 0; var < s->step->domain.rank; var++)
        if (var != row && var != lane && is_loop(s, var))
            add_level(s, (pc_level){var, PC_SINGLE});
    add_level(s, (pc_level){row, PC_ROWS});
    add_level(s, (pc_level){lane, PC_LANES});
}

pc_loop_order pc_order_loops(pc_step *step) {
    survey s = {.step = step};
    pc_check(pc_with_arena(order_loops, &s));
    return s.order;
}
