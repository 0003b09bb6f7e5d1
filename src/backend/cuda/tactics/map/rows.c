/* Maps whose reductions a team of threads shares: norms, softmax, sums and global pooling.
 *
 * A row that fits the team's registers is unrolled. Its passes then name the same loads, which code.h
 * makes once. A longer row is a loop for each pass, which finds the row in the cache. A thread past the
 * end of a row repeats the last vector and drops the result, so that no load needs a guard. */
#include "backend/cuda/tactics/map/map.h"

#define WARP 32
#define BLOCK_OF_SMALL_TEAMS 128
#define MOST_HELD 32 /* elements of a row in one thread's registers */
#define MOST_JOINED 16

typedef struct team {
    pc_function *code;
    pc_writer *w;
    pc_expr member;
    int members;
    bool in_vectors;
    int held; /* as in pc_team_shape */
    int joined_bytes;
} team;

static pc_map map_of_reduction(const pc_reduction *r) {
    pc_pool *pool = r->body->pool;
    pc_map map = {.pool = pool, .axes = r->axes};
    PC_PUSH(pc_pool_arena(pool), map.stores,
            (pc_store){.value = r->body, .offset = pc_int(pool, 0), .guard = pc_bool(pool, true)});
    return map;
}

static int innermost_width(const pc_writer *w, const pc_map *map) {
    if (!map->axes.count)
        return 1;
    pc_expr var = map->axes.vars[map->axes.count - 1];
    return pc_width_dividing(pc_natural_width(w, map, var), pc_extent(var));
}

/* ---- A team's work ---- */

/* How a team covers some axes. */
typedef struct sweep {
    const pc_map_axes *axes;
    int width;
    pc_expr vectors, trips;
    bool unrolled;
} sweep;

static sweep plan_sweep(const team *t, const pc_map *map) {
    sweep s = {.axes = &map->axes, .width = t->in_vectors ? innermost_width(t->w, map) : 1};
    s.vectors = pc_divi(pc_map_axes_size(map->pool, s.axes), s.width);
    s.trips = pc_ceil_divi(s.vectors, t->members);
    const int held = t->held ? t->held : PC_MIN(MOST_HELD / s.width, t->in_vectors ? 8 : 4);
    s.unrolled = pc_is_const(s.trips) && s.trips->value.i <= held;
    return s;
}

/* The thread's first point on a trip, and whether that is its own. */
static pc_point point_on_trip(const team *t, const sweep *s, pc_expr trip, pc_expr *inside) {
    pc_expr position = pc_add(pc_muli(trip, t->members), t->member);
    *inside = pc_lt(position, s->vectors);
    pc_expr last = pc_max(pc_addi(s->vectors, -1), pc_int(trip->pool, 0));
    return (pc_point){s->axes, pc_is_int(*inside, 1) ? position : pc_min(position, last), s->width, 0};
}

/* Joins in a tree, which is shorter than a chain. */
static pc_expr join_lanes(const pc_reduction *r, pc_point point, int lanes) {
    if (lanes == 1)
        return pc_at_point(&point, r->body);
    pc_expr low = join_lanes(r, point, lanes / 2);
    point.lane += lanes / 2;
    pc_expr high = join_lanes(r, point, lanes / 2);
    /* Lanes that lie past the end together need one choice between them. */
    if (low->op == PC_SELECT && high->op == PC_SELECT && low->args[0] == high->args[0] && pc_is_const(low->args[2]) &&
        pc_is_const(high->args[2]))
        return pc_select(low->args[0], pc_binary(r->op, low->args[1], high->args[1]),
                         pc_binary(r->op, low->args[2], high->args[2]));
    return pc_binary(r->op, low, high);
}

static pc_expr share_on_trip(const team *t, const pc_reduction *r, const sweep *s, pc_expr trip, pc_expr identity) {
    pc_expr inside;
    pc_point point = point_on_trip(t, s, trip, &inside);
    return pc_select(inside, join_lanes(r, point, s->width), identity);
}

/* One thread's share of a reduction. */
static pc_expr share_of(const team *t, pc_expr x) {
    pc_reduction r = pc_open_reduction(x);
    pc_map map = map_of_reduction(&r);
    sweep s = plan_sweep(t, &map);
    pc_expr identity = pc_const(x->pool, x->type, pc_reduce_identity(r.op, x->type));
    if (!s.unrolled) {
        pc_expr trip = pc_var(PC_VAR_FOURTH, s.trips), counter = pc_reduce_var(s.trips);
        pc_expr body = share_on_trip(t, &r, &s, trip, identity);
        return pc_reduce(r.op, counter, pc_substitute_var(body, PC_VAR_FOURTH, counter));
    }
    pc_expr share = identity;
    for (int64_t trip = 0; trip < s.trips->value.i; trip++) {
        pc_expr part = share_on_trip(t, &r, &s, pc_int(x->pool, trip), identity);
        share = trip ? pc_binary(r.op, share, part) : part;
    }
    return share;
}

static bool holds_any(pc_expr x, pc_exprs nodes) {
    pc_exprs inside = pc_collect((pc_exprs){.items = &x, .count = 1}, PC_REDUCE);
    for (int i = 0; i < inside.count; i++)
        for (int j = 0; j < nodes.count; j++)
            if (inside.items[i] == nodes.items[j])
                return true;
    return false;
}

/* Shares the innermost reductions that one exchange can finish; false if none is left. */
static bool share_next(team *t, pc_map *map, uint64_t own_vars) {
    pc_exprs all = pc_collect(pc_map_roots(map), PC_REDUCE), shareable = {0};
    pc_expr chosen[MOST_JOINED], values[MOST_JOINED];
    int count = 0;
    for (int i = 0; i < all.count && count < MOST_JOINED; i++) {
        pc_expr x = all.items[i];
        if ((x->vars & own_vars) || !pc_is_shareable(x))
            continue;
        if ((!count || (x->value.i == chosen[0]->value.i && x->type == chosen[0]->type)) && !holds_any(x, shareable))
            chosen[count++] = x;
        PC_PUSH(t->w->arena, shareable, x);
    }
    if (!count)
        return false;
    for (int i = 0; i < count; i++)
        values[i] = share_of(t, chosen[i]);
    pc_function_join(t->code, (pc_op)chosen[0]->value.i, values, count);
    for (int i = 0; i < count; i++)
        pc_map_replace(map, chosen[i], values[i]);
    t->joined_bytes = PC_MAX(t->joined_bytes, count * (chosen[0]->type == PC_F32 ? 4 : 8));
    return true;
}

static void add_trip_stores(const team *t, const pc_map *map, const sweep *s, pc_expr trip, pc_stores *stores) {
    pc_expr inside;
    pc_point point = point_on_trip(t, s, trip, &inside);
    for (int i = 0; i < map->stores.count; i++) {
        for (point.lane = 0; point.lane < s->width; point.lane++) {
            pc_store store = pc_store_rewritten(&map->stores.items[i], pc_at_point, &point);
            store.guard = pc_and(store.guard, inside);
            PC_PUSH(t->w->arena, *stores, store);
        }
    }
}

static int write_work(pc_function *code, pc_writer *w, pc_map map, pc_team_shape shape, bool in_vectors) {
    team t = {code, w, pc_var(PC_VAR_INNER, pc_int(w->pool, shape.members)), shape.members, in_vectors, shape.held};
    while (share_next(&t, &map, pc_map_axes_vars(&map.axes)))
        continue;
    pc_merge_map_axes(&map, &map.axes);

    sweep s = plan_sweep(&t, &map);
    pc_expr trip = pc_var(PC_VAR_FOURTH, s.trips);
    pc_stores stores = {0};
    for (int64_t i = 0; i < (s.unrolled ? s.trips->value.i : 1); i++)
        add_trip_stores(&t, &map, &s, s.unrolled ? pc_int(w->pool, i) : trip, &stores);
    pc_function_expect(code, NULL, 0, stores.items, stores.count);
    pc_function_fetch(code, true, NULL);
    pc_function_line(code, "wait();");
    pc_function_fetch(code, false, NULL);
    if (!s.unrolled) {
        pc_function_open_loop(code, trip);
        pc_function_expect(code, NULL, 0, stores.items, stores.count);
        pc_function_fetch(code, false, NULL);
    }
    pc_function_store(code, stores.items, stores.count);
    if (!s.unrolled)
        pc_function_close_loop(code);
    return t.joined_bytes;
}

int pc_write_team_work(pc_function *code, pc_writer *w, pc_map map, int members, bool in_vectors) {
    return write_work(code, w, map, (pc_team_shape){members, 1}, in_vectors);
}

/* ---- The kernel ---- */

bool pc_find_rows(const pc_writer *w, const pc_map *map, pc_row_layout *layout) {
    pc_exprs all = pc_collect(pc_map_roots(map), PC_REDUCE);
    pc_expr widest = NULL; /* the reduction that most points share */
    for (int i = 0; i < all.count; i++)
        if (pc_is_shareable(all.items[i]) &&
            (!widest || __builtin_popcountll(all.items[i]->vars) < __builtin_popcountll(widest->vars)))
            widest = all.items[i];
    if (!widest)
        return false;
    pc_reduction r = pc_open_reduction(widest);
    pc_map inside = map_of_reduction(&r);
    pc_map_axes rows = pc_map_axes_among(&map->axes, widest->vars, true),
                rest = pc_map_axes_among(&map->axes, widest->vars, false);
    pc_exprs inner_loads = pc_collect(pc_map_roots(&inside), PC_LOAD), loads = {0};
    for (int i = 0; i < inner_loads.count; i++)
        if (inner_loads.items[i]->args[1]->vars >> PC_STEP_VARS)
            PC_PUSH(w->arena, loads, inner_loads.items[i]);
    /* The rows' axes join the vote last, and so win a tie: a window over neighbours is a column too. */
    pc_map_axes both = {1, {r.axes.vars[r.axes.count - 1]}};
    for (int i = 0; i < rows.count; i++)
        both.vars[both.count++] = rows.vars[i];
    pc_expr contiguous = pc_contiguous_axis(&both, loads);
    bool columns = contiguous && contiguous != both.vars[0] && pc_extent(contiguous)->hi >= 4;
    *layout = (pc_row_layout){
        .row_vars = widest->vars,
        .columns = columns,
        .column_axis = columns ? contiguous : NULL,
        .rows = pc_map_axes_size(map->pool, &rows),
        .length = pc_max(pc_map_axes_size(map->pool, &r.axes), pc_map_axes_size(map->pool, &rest)),
        .run = r.axes.count > 1 && !columns ? pc_extent(r.axes.vars[r.axes.count - 1]) : NULL,
        .width = columns ? pc_width_dividing(pc_natural_width(w, &inside, contiguous), pc_extent(contiguous))
                         : innermost_width(w, &inside)};
    return true;
}

static int power_of_two_from(int64_t least, int most) {
    int power = 1;
    while (power < least && power < most)
        power *= 2;
    return power;
}

/* Teams side by side in the columns layout: enough to fill a few sectors with each load. */
static int teams_abreast(const pc_row_layout *layout) {
    return layout->width >= 4 ? 8 : 16;
}

static int column_shapes(const pc_row_layout *layout, pc_team_shape shapes[3]) {
    int abreast = teams_abreast(layout), members = power_of_two_from(layout->length->hi / 4, 256 / abreast);
    shapes[0] = (pc_team_shape){PC_MAX(members, WARP / abreast), layout->width};
    shapes[1] = (pc_team_shape){(layout->width >= 4 ? 512 : 1024) / abreast, layout->width};
    return layout->length->hi > 16 * (int64_t)members ? 2 : 1;
}

int pc_team_shapes(const pc_row_layout *layout, pc_team_shape shapes[3]) {
    if (layout->columns)
        return column_shapes(layout, shapes);
    int count = 0;
    if (!pc_is_const(layout->length)) {
        if (layout->length->hi > 256)
            shapes[count++] = (pc_team_shape){256, 1};
        shapes[count++] = (pc_team_shape){WARP, 1};
        return count;
    }
    int64_t vectors = layout->length->value.i / layout->width, held = PC_MIN(MOST_HELD / layout->width, 8);
    int fewest = PC_MAX(power_of_two_from((vectors + held - 1) / held, 1024), power_of_two_from(vectors, WARP));
    int most = (int)PC_MIN((vectors + WARP - 1) / WARP * WARP, 512);
    shapes[count++] = (pc_team_shape){fewest, 1};
    /* With few rows the time is one row's, which more threads shorten. */
    if (most > PC_MAX(fewest, WARP) && layout->rows->lo < 4096)
        shapes[count++] = (pc_team_shape){most, 1};
    /* With many, rows that are taken together share their weights and their barriers. */
    if (vectors <= most && layout->width >= 4 && layout->rows->hi >= 1024)
        shapes[count++] = (pc_team_shape){vectors > WARP ? most : fewest, 4};
    return count;
}

/* The stores of the team PC_VAR_OUTER, for each of its rows. */
static pc_map team_map(const pc_map *original, const pc_row_layout *layout, int rows_each, pc_expr teams) {
    pc_map map = *original;
    pc_map_axes rows = pc_map_axes_among(&map.axes, layout->row_vars, true);
    pc_make_innermost(&rows, layout->column_axis);
    pc_merge_map_axes(&map, &rows);
    pc_map result = {.pool = map.pool, .axes = pc_map_axes_among(&map.axes, layout->row_vars, false)};
    pc_expr zero = pc_int(map.pool, 0), active = pc_lt(zero, pc_var(PC_VAR_THIRD, pc_int(map.pool, 2)));
    pc_expr own = pc_var(PC_VAR_OUTER, teams), last = pc_max(pc_addi(layout->rows, -1), zero);
    for (int lane = 0; lane < rows_each; lane++) {
        pc_expr row = pc_addi(pc_muli(own, rows_each), lane);
        bool may_overrun = !layout->columns && lane > 0;
        pc_point point = layout->columns ? (pc_point){&rows, own, rows_each, lane}
                                         : (pc_point){&rows, may_overrun ? pc_min(row, last) : row, 1, 0};
        for (int i = 0; i < map.stores.count; i++) {
            pc_store store = pc_store_rewritten(&map.stores.items[i], pc_at_point, &point);
            store.guard = pc_and(store.guard, may_overrun ? pc_and(active, pc_lt(row, layout->rows)) : active);
            PC_PUSH(pc_pool_arena(map.pool), result.stores, store);
        }
    }
    return result;
}

/* Each team reads the row's constants again, from L1, which has about four times the bandwidth of memory. */
static pc_expr cost_in_bytes(const pc_writer *w, const pc_map *map, const pc_row_layout *layout, pc_expr teams) {
    pc_exprs loads = pc_collect(pc_map_roots(map), PC_LOAD);
    double repeated = 0;
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->vars && !(loads.items[i]->vars & layout->row_vars))
            repeated += (double)precast_dtype_size(pc_writer_tensor(w, loads.items[i])->dtype);
    pc_expr bytes = pc_map_bytes(w, map);
    /* Short runs of a long row waste most of the lines that they touch. */
    if (layout->run && layout->length->hi > 1024)
        bytes = pc_mul(bytes, pc_like(bytes, 1 + 32.0 / (double)PC_MAX(layout->run->hi, 1)));
    return pc_add(bytes, pc_mul(pc_cast(PC_F64, pc_mul(teams, layout->length)), pc_like(bytes, repeated / 4)));
}

int pc_write_row_work(pc_writer *w, const pc_map *map, const pc_row_layout *layout, pc_team_shape shape) {
    pc_expr teams = pc_ceil_divi(layout->rows, shape.rows);
    pc_function *code = pc_function_create(w);
    pc_function_bind(code, PC_VAR_OUTER, "row");
    pc_function_bind(code, PC_VAR_INNER, "member");
    pc_function_bind(code, PC_VAR_THIRD, "active");
    int joined = write_work(code, w, team_map(map, layout, shape.rows, teams), shape, !layout->columns);
    pc_print(&w->functions, "\n    template <typename Team, typename Wait>");
    pc_function_end_function(code, "void work(index_t row, int member, bool active, Team &team, Wait wait)");
    pc_write_dim(w, "rows", teams);
    return joined;
}

void pc_launch_rows(pc_map_tactic *t, const pc_map *map, const pc_row_layout *layout, pc_team_shape shape) {
    pc_writer *w = pc_map_writer(t, map);
    int members = shape.members;
    int per_block = layout->columns ? teams_abreast(layout) : members <= WARP ? BLOCK_OF_SMALL_TEAMS / members : 1;
    int stride = layout->columns ? per_block : 1, threads = members * per_block;
    pc_expr teams = pc_ceil_divi(layout->rows, shape.rows);
    int joined = pc_write_row_work(w, map, layout, shape);
    int exchange_bytes = members * stride > WARP ? joined * stride * (threads / WARP) : 0;
    pc_write_define(w, "MEMBERS", members);
    pc_write_define(w, "TEAMS", per_block);
    pc_write_define(w, "STRIDE", stride);
    pc_write_define(w, "EXCHANGE_BYTES", exchange_bytes);
    pc_launch *launch = pc_writer_finish(w, t->tactic, "rows.cu", threads, 0);
    launch->grid[0] = pc_ceil_divi(pc_capacity(layout->rows), (int64_t)per_block * shape.rows);
    launch->shared_bytes = 2 * exchange_bytes;
    /* Only the larger teams of the columns layout can need this much, and never alone in an offer. */
    if (launch->shared_bytes > t->offer->target->shared_bytes)
        t->tactic->guard = pc_bool(map->pool, false);

    int passes = 1 + pc_collect(pc_map_roots(map), PC_REDUCE).count;
    pc_expr trips = pc_ceil_divi(layout->length, (int64_t)members * (layout->columns ? 1 : layout->width));
    /* Blocks start at a limited rate, so a small one costs as much as one of 256 threads. */
    pc_expr slots = pc_muli(pc_ceil_divi(teams, per_block), PC_MAX(threads, 256));
    pc_expr serial = pc_muli(trips, (int64_t)passes * (layout->columns ? 2 : shape.rows + 1));
    /* One multiprocessor can draw about three times its share of the bandwidth. */
    pc_expr bytes = cost_in_bytes(w, map, layout, teams), one = pc_like(bytes, 1);
    pc_expr blocks = pc_max(pc_cast(PC_F64, pc_ceil_divi(teams, per_block)), one);
    bytes = pc_mul(bytes, pc_max(pc_div(pc_like(one, t->offer->target->multiprocessors / 3.0), blocks), one));
    pc_add_cost(t->offer, t->tactic, bytes, slots, pc_divi(serial, 3));
}
