/* Maps that are bound by arithmetic, most of it the same along a row. A warp takes a strip of a row in a loop, before
 * which code.h puts all that the points share. */
#include "backend/cuda/tactics/map/map.h"

enum { WARP = 32, THREADS = 128, MOST_TRIPS = 16 };
/* A thread must have this many operations to share, among the points of a row that is at least this long. */
enum { LEAST_SHARED = 48, SHORTEST_ROW = 4 * WARP };

/* The operations of one point. */
typedef struct census {
    uint64_t along;
    int shared, own;
} census;

static void count_operation(void *user, pc_expr x) {
    census *c = user;
    if (!pc_is_host(x))
        (*(x->vars & c->along ? &c->own : &c->shared))++;
}

static census take_census(const pc_map *map, pc_expr along) {
    census c = {along->vars};
    pc_exprs roots = pc_map_roots(map);
    pc_visit(roots.items, roots.count, count_operation, &c);
    return c;
}

/* Vectors of points share that work already. */
bool pc_suits_strips(const pc_writer *w, const pc_map *original) {
    pc_map map = pc_in_store_order(original);
    if (!map.axes.count || pc_collect(pc_map_roots(&map), PC_REDUCE).count)
        return false;
    pc_expr along = map.axes.vars[map.axes.count - 1];
    census c = take_census(&map, along);
    return pc_extent(along)->hi >= SHORTEST_ROW && c.shared >= LEAST_SHARED && 2 * c.shared >= c.own &&
           pc_points_width(w, &map, along, false) == 1;
}

/* ---- Points that are only filled ---- */

/* Peels selects with one constant arm off a value. Gives the condition for anything but that constant, `*fill`. */
static pc_expr find_fill(pc_expr value, pc_expr *fill) {
    pc_expr needed = pc_bool(value->pool, true);
    *fill = NULL;
    while (value->op == PC_SELECT) {
        bool fills_then = pc_is_const(value->args[1]);
        pc_expr constant = value->args[fills_then ? 1 : 2];
        if (!pc_is_const(constant) || (*fill && constant != *fill))
            break;
        *fill = constant;
        needed = pc_and(needed, fills_then ? pc_not(value->args[0]) : value->args[0]);
        value = value->args[fills_then ? 2 : 1];
    }
    return needed;
}

static bool implies(pc_expr guard, pc_expr condition) {
    if (guard == condition)
        return true;
    if (condition->op == PC_AND)
        return implies(guard, condition->args[0]) && implies(guard, condition->args[1]);
    return guard->op == PC_AND && (implies(guard->args[0], condition) || implies(guard->args[1], condition));
}

/* Ends the trip early for such a point. An index that is checked there too must still be. */
static void write_shortcut(pc_function *code, pc_store store) {
    pc_exprs checks = pc_collect((pc_exprs){.items = &store.value, .count = 1}, PC_CHECKED);
    pc_expr needed = find_fill(store.value, &store.value);
    if (!store.value)
        return;
    for (int i = 0; i < checks.count; i++)
        if (!implies(checks.items[i]->args[0], needed))
            pc_function_value(code, checks.items[i]);
    store.guard = pc_and(store.guard, pc_not(needed));
    pc_function_store(code, &store, 1);
    pc_function_line(code, "if (!%s) continue;", pc_function_value(code, needed));
}

/* ---- The kernel ---- */

typedef struct placement {
    int along;
    pc_expr column;
    pc_point strip;
} placement;

static pc_expr placed(void *user, pc_expr x) {
    placement *p = user;
    return pc_at_point(&p->strip, pc_substitute_var(x, p->along, p->column));
}

void pc_launch_strips(pc_map_tactic *t, const pc_map *original) {
    pc_map map = pc_in_store_order(original);
    pc_pool *pool = map.pool;
    pc_writer *w = pc_map_writer(t, &map);
    pc_expr along = map.axes.vars[map.axes.count - 1], length = pc_extent(along);
    int64_t trips = PC_MIN((length->hi + WARP - 1) / WARP, MOST_TRIPS);
    pc_expr trip = pc_var(PC_VAR_FOURTH, pc_int(pool, trips)), lane = pc_var(PC_VAR_INNER, pc_int(pool, WARP));
    pc_expr part = pc_var(PC_VAR_THIRD, pc_ceil_divi(length, trips * WARP));
    pc_map_axes axes = pc_map_axes_among(&map.axes, along->vars, false);
    if (part->op == PC_VAR)
        axes.vars[axes.count++] = part;
    pc_expr strips = pc_map_axes_size(pool, &axes);
    placement p = {pc_var_id(along),
                   pc_add(pc_muli(pc_add(pc_muli(part, trips), trip), WARP), lane),
                   {&axes, pc_var(PC_VAR_OUTER, strips), 1, 0}};
    pc_stores stores = {0};
    for (int i = 0; i < map.stores.count; i++)
        PC_PUSH(w->arena, stores, pc_store_rewritten(&map.stores.items[i], placed, &p));

    pc_function *code = pc_function_create(w);
    pc_function_bind(code, PC_VAR_OUTER, "strip");
    pc_function_bind(code, PC_VAR_INNER, "lane");
    pc_function_expect(code, NULL, 0, stores.items, stores.count);
    pc_function_open_loop(code, trip);
    pc_function_expect(code, NULL, 0, stores.items, stores.count);
    pc_function_line(code, "if (!%s) break;", pc_function_value(code, pc_lt(placed(&p, along), length)));
    if (stores.count == 1)
        write_shortcut(code, stores.items[0]);
    pc_function_store(code, stores.items, stores.count);
    pc_function_close_loop(code);
    pc_function_end_function(code, "void work(index_t strip, int lane)");

    pc_write_define(w, "THREADS", THREADS);
    pc_write_dim(w, "strips", strips);
    pc_writer_finish(w, t->tactic, "strips.cu", THREADS, 0)->grid[0] =
        pc_ceil_divi(pc_capacity(strips), THREADS / WARP);

    /* A thread for each point counts as a trip for each load; this does a share of that work at each of its points. */
    census c = take_census(&map, along);
    pc_expr points = pc_min(pc_ceil_divi(length, WARP), pc_int(pool, trips));
    pc_expr work = pc_muli(pc_addi(pc_muli(points, c.own), c.shared), pc_collect(pc_map_roots(&map), PC_LOAD).count);
    pc_add_cost(t->offer, t->tactic, pc_bytes_in_order(w, &map), pc_muli(strips, WARP),
                pc_ceil_divi(work, c.shared + c.own));
}
