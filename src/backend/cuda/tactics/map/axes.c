/* The geometry of a map: its axes, and how its accesses move along them. */
#include "backend/cuda/tactics/map/map.h"

/* Below this a reduction is done faster by one thread than by several. */
#define SHORTEST_SHARED 4

static pc_expr load_in(pc_expr arm) {
    pc_expr x = arm->op == PC_NEG ? arm->args[0] : arm;
    return x->op == PC_LOAD ? x : NULL;
}

static pc_expr pairing_rule(void *user, pc_expr x) {
    (void)user;
    pc_expr a = x->op == PC_SELECT ? load_in(x->args[1]) : NULL, b = a ? load_in(x->args[2]) : NULL;
    if (!b || a->value.i != b->value.i || pc_is_host(x->args[0]))
        return x;
    pc_expr condition = x->args[0], apart = pc_sub(a->args[1], b->args[1]);
    pc_expr guard = pc_replace(a->args[0], condition, pc_bool(x->pool, true));
    if (!pc_is_const(apart) || guard != pc_replace(b->args[0], condition, pc_bool(x->pool, false)))
        return x;
    pc_expr args[] = {guard, pc_add(b->args[1], pc_select(condition, apart, pc_int(x->pool, 0)))};
    pc_expr load = pc_make(x->pool, PC_LOAD, a->type, a->value, args, 2);
    return pc_select(condition, x->args[1] == a ? load : pc_neg(load), x->args[2] == b ? load : pc_neg(load));
}

pc_expr pc_pair_loads(void *unused, pc_expr x) {
    return pc_rewrite(x, PC_HAS_TENSOR, 0, pairing_rule, unused);
}

pc_map pc_map_of(pc_pool *pool, const pc_step *step) {
    pc_map map = {.pool = pool};
    for (int i = 0; i < step->stores.count; i++) {
        pc_store store = pc_store_rewritten(&step->stores.items[i], pc_pair_loads, NULL);
        store.value = pc_stores_inexact_codes(&store) ? pc_with_cheap_rounding(store.value) : store.value;
        PC_PUSH(pc_pool_arena(pool), map.stores, store);
    }
    for (int i = 0; i < step->domain.rank; i++) {
        pc_expr var = pc_var(i, step->domain.dims[i]);
        if (var->op == PC_VAR)
            map.axes.vars[map.axes.count++] = var;
    }
    return map;
}

pc_exprs pc_map_roots(const pc_map *map) {
    pc_exprs roots = {0};
    for (int i = 0; i < map->stores.count; i++) {
        PC_PUSH(pc_pool_arena(map->pool), roots, map->stores.items[i].guard);
        PC_PUSH(pc_pool_arena(map->pool), roots, map->stores.items[i].offset);
        PC_PUSH(pc_pool_arena(map->pool), roots, map->stores.items[i].value);
    }
    return roots;
}

/* Copies of a map share its stores, so new ones take their place. */
static void set_roots(pc_map *map, pc_exprs roots) {
    pc_stores stores = {0};
    for (int i = 0; i < map->stores.count; i++) {
        const pc_expr *root = &roots.items[(size_t)i * 3];
        PC_PUSH(
            pc_pool_arena(map->pool), stores,
            (pc_store){.tensor = map->stores.items[i].tensor, .guard = root[0], .offset = root[1], .value = root[2]});
    }
    map->stores = stores;
}

void pc_map_replace(pc_map *map, pc_expr from, pc_expr to) {
    pc_exprs roots = pc_map_roots(map);
    for (int i = 0; i < roots.count; i++)
        roots.items[i] = pc_replace(roots.items[i], from, to);
    set_roots(map, roots);
}

typedef struct collection {
    pc_op op;
    pc_exprs found;
} collection;

static void collect_node(void *user, pc_expr x) {
    collection *c = user;
    if (x->op == c->op)
        PC_PUSH(pc_pool_arena(x->pool), c->found, x);
}

pc_exprs pc_collect(pc_exprs roots, pc_op op) {
    collection c = {.op = op};
    if (roots.count)
        pc_visit(roots.items, roots.count, collect_node, &c);
    return c.found;
}

/* ---- Axes ---- */

pc_expr pc_map_axes_size(pc_pool *pool, const pc_map_axes *axes) {
    pc_expr size = pc_int(pool, 1);
    for (int i = 0; i < axes->count; i++)
        size = pc_mul(size, pc_extent(axes->vars[i]));
    return size;
}

uint64_t pc_map_axes_vars(const pc_map_axes *axes) {
    uint64_t vars = 0;
    for (int i = 0; i < axes->count; i++)
        vars |= axes->vars[i]->vars;
    return vars;
}

int pc_free_var_id(const pc_map_axes *axes) {
    return __builtin_ctzll(~pc_map_axes_vars(axes));
}

pc_map_axes pc_map_axes_among(const pc_map_axes *axes, uint64_t vars, bool among) {
    pc_map_axes part = {0};
    for (int i = 0; i < axes->count; i++)
        if (((axes->vars[i]->vars & vars) != 0) == among)
            part.vars[part.count++] = axes->vars[i];
    return part;
}

void pc_make_innermost(pc_map_axes *axes, pc_expr var) {
    if (!var)
        return;
    *axes = pc_map_axes_among(axes, var->vars, false);
    axes->vars[axes->count++] = var;
}

/* The joined axis takes the inner one's id. The proof is that splitting it again gives the roots back. */
static pc_expr try_merge(pc_expr outer, pc_expr inner, pc_exprs roots) {
    pc_pool *pool = outer->pool;
    pc_expr joined = pc_var(pc_var_id(inner), pc_mul(pc_extent(outer), pc_extent(inner)));
    pc_expr split = pc_add(pc_mul(outer, pc_extent(inner)), inner);
    pc_expr *merged = PC_ARRAY(pc_pool_arena(pool), pc_expr, roots.count);
    for (int i = 0; i < roots.count; i++) {
        pc_expr first_row = pc_substitute_var(roots.items[i], pc_var_id(outer), pc_int(pool, 0));
        merged[i] = pc_substitute_var(first_row, pc_var_id(inner), joined);
        if (joined->op != PC_VAR || pc_substitute_var(merged[i], pc_var_id(inner), split) != roots.items[i])
            return NULL;
    }
    for (int i = 0; i < roots.count; i++)
        roots.items[i] = merged[i];
    return joined;
}

/* Rewrites the roots. */
static void merge_axes(pc_map_axes *axes, pc_exprs roots) {
    for (int i = axes->count - 1; i > 0; i--) {
        pc_expr outer = axes->vars[i - 1], joined = try_merge(outer, axes->vars[i], roots);
        if (joined && joined->op == PC_VAR) {
            axes->vars[i] = joined;
            *axes = pc_map_axes_among(axes, outer->vars, false);
        }
    }
}

void pc_merge_map_axes(pc_map *map, pc_map_axes *axes) {
    pc_exprs roots = pc_map_roots(map);
    merge_axes(axes, roots);
    set_roots(map, roots);
}

bool pc_split_innermost(pc_map *map) {
    if (!map->axes.count || map->axes.count >= PRECAST_MAX_RANK)
        return false;
    pc_expr whole = map->axes.vars[map->axes.count - 1];
    pc_exprs roots = pc_map_roots(map), quotients = pc_collect(roots, PC_DIV);
    int64_t length = 1;
    for (int i = 0; i < quotients.count; i++) {
        pc_expr divisor = quotients.items[i]->args[1];
        if (quotients.items[i]->args[0] == whole && pc_is_const(divisor) && divisor->value.i > length &&
            pc_divisor(pc_extent(whole)) % divisor->value.i == 0)
            length = divisor->value.i;
    }
    pc_expr outer = pc_var(pc_free_var_id(&map->axes), pc_divi(pc_extent(whole), length));
    if (length == 1 || outer->op != PC_VAR)
        return false;
    pc_expr inner = pc_var(pc_var_id(whole), pc_int(map->pool, length));
    for (int i = 0; i < roots.count; i++)
        roots.items[i] = pc_substitute_var(roots.items[i], pc_var_id(whole), pc_add(pc_muli(outer, length), inner));
    set_roots(map, roots);
    map->axes.vars[map->axes.count - 1] = outer;
    map->axes.vars[map->axes.count++] = inner;
    return true;
}

pc_expr pc_at_point(void *point, pc_expr x) {
    const pc_point *p = point;
    pc_expr rest = p->position;
    for (int i = p->axes->count - 1; i >= 0; i--) {
        pc_expr var = p->axes->vars[i];
        bool innermost = i == p->axes->count - 1;
        pc_expr extent = innermost ? pc_divi(pc_extent(var), p->width) : pc_extent(var);
        pc_expr index = i ? pc_mod(rest, extent) : rest;
        x = pc_substitute_var(x, pc_var_id(var), innermost ? pc_addi(pc_muli(index, p->width), p->lane) : index);
        rest = i ? pc_div(rest, extent) : rest;
    }
    return x;
}

/* ---- Accesses ---- */

static pc_expr distance(pc_expr offset, pc_expr var, pc_expr from, int steps) {
    int id = pc_var_id(var);
    return pc_sub(pc_substitute_var(offset, id, pc_addi(from, steps)), pc_substitute_var(offset, id, from));
}

pc_motion pc_motion_along(pc_expr offset, pc_expr var) {
    if (!pc_uses_var(offset, pc_var_id(var)))
        return PC_STILL;
    pc_expr step = distance(offset, var, pc_int(var->pool, 0), 1);
    return step->lo >= -2 && step->hi <= 2 ? PC_NEARBY : PC_SCATTERED;
}

pc_expr pc_contiguous_axis(const pc_map_axes *axes, pc_exprs loads) {
    pc_expr best = NULL;
    int most = 1;
    for (int axis = 0; axis < axes->count; axis++) {
        int votes = 0;
        /* A load that uses more variables is likely to be of more data. */
        for (int i = 0; i < loads.count; i++)
            if (pc_motion_along(loads.items[i]->args[1], axes->vars[axis]) == PC_NEARBY)
                votes += __builtin_popcountll(loads.items[i]->vars);
        if (votes >= most) {
            best = axes->vars[axis];
            most = votes;
        }
    }
    return best;
}

static int widen_for(int width, const pc_tensor *tensor, pc_expr offset, pc_expr var) {
    int fitting = PC_MIN(16 / (int)precast_dtype_size(tensor->dtype), 8);
    return pc_motion_along(offset, var) == PC_NEARBY ? PC_MAX(width, fitting) : width;
}

int pc_natural_width(const pc_writer *w, const pc_map *map, pc_expr var) {
    pc_exprs loads = pc_collect(pc_map_roots(map), PC_LOAD);
    int width = 1;
    for (int i = 0; i < loads.count; i++)
        width = widen_for(width, pc_writer_tensor(w, loads.items[i]), loads.items[i]->args[1], var);
    for (int i = 0; i < map->stores.count; i++)
        if (map->stores.items[i].tensor)
            width = widen_for(width, map->stores.items[i].tensor, map->stores.items[i].offset, var);
    return width;
}

int pc_width_dividing(int width, pc_expr extent) {
    while (pc_divisor(extent) % width)
        width /= 2;
    return width;
}

bool pc_moves_in_vectors(pc_expr offset, pc_expr var, int width) {
    pc_expr first = pc_muli(pc_var(pc_var_id(var), pc_ceil_divi(pc_extent(var), width)), width);
    pc_expr span = distance(offset, var, first, width - 1);
    return pc_is_int(span, 0) ||
           (pc_is_int(span, width - 1) && pc_divisor(pc_substitute_var(offset, pc_var_id(var), first)) % width == 0);
}

/* ---- Reductions ---- */

static bool continues(pc_expr x, pc_op op, const pc_map_axes *axes) {
    if (x->op != PC_REDUCE || x->value.i != op || axes->count == PC_STEP_VARS)
        return false;
    return axes->count == 0 || pc_uses_var(x, pc_var_id(axes->vars[axes->count - 1]));
}

static pc_reduction peel(pc_expr x) {
    pc_reduction r = {.op = (pc_op)x->value.i, .body = x};
    for (; continues(r.body, r.op, &r.axes); r.body = r.body->args[1])
        r.axes.vars[r.axes.count++] = r.body->args[0];
    return r;
}

pc_reduction pc_open_reduction(pc_expr x) {
    pc_reduction r = peel(x);
    pc_exprs body = {.items = &r.body, .count = 1};
    pc_make_innermost(&r.axes, pc_contiguous_axis(&r.axes, pc_collect(body, PC_LOAD)));
    merge_axes(&r.axes, body);
    return r;
}

bool pc_is_shareable(pc_expr x) {
    if (x->op != PC_REDUCE || x->vars >> PC_STEP_VARS)
        return false;
    pc_reduction r = peel(x);
    return pc_map_axes_size(x->pool, &r.axes)->hi >= SHORTEST_SHARED;
}
