/* Maps with a thread for each point or vector of points: directly, or through a transposed tile. */
#include "backend/cuda/tactics/map/map.h"

#define THREADS 256
#define TILE 64
#define STACK 4

pc_map pc_in_store_order(const pc_map *original) {
    pc_map map = *original;
    pc_expr along = NULL;
    for (int i = 0; i < map.axes.count && map.stores.count; i++)
        if (pc_motion_along(map.stores.items[0].offset, map.axes.vars[i]) == PC_NEARBY)
            along = map.axes.vars[i];
    pc_make_innermost(&map.axes, along);
    pc_merge_map_axes(&map, &map.axes);
    return map;
}

/* Whether the load is of a small table whose elements each serve several lanes, as a group's statistics do. */
static bool is_shared_by_lanes(const pc_map *map, pc_expr load, pc_expr var, int width) {
    const int id = pc_var_id(var);
    pc_expr span = pc_sub(pc_substitute_var(load->args[1], id, pc_int(map->pool, width)),
                          pc_substitute_var(load->args[1], id, pc_int(map->pool, 0)));
    return pc_map_axes_vars(&map->axes) & ~load->vars && span->lo >= 0 && span->hi <= width / 2;
}

/* A load that stays scalar is made once for each lane, so a few of them call for fewer lanes. */
int pc_points_width(const pc_writer *w, const pc_map *map, pc_expr var, bool with_tail) {
    pc_expr extent = pc_extent(var);
    pc_exprs loads = pc_collect(pc_map_roots(map), PC_LOAD);
    int width = pc_natural_width(w, map, var), scalar_loads = 0, costly = 0;
    if (!with_tail)
        width = pc_width_dividing(width, extent);
    for (int i = 0; i < loads.count; i++) {
        const bool scalar = !pc_moves_in_vectors(loads.items[i]->args[1], var, width);
        scalar_loads += scalar;
        costly += scalar && !is_shared_by_lanes(map, loads.items[i], var, width);
    }
    /* A thread that takes all of a short axis has constants for whatever is computed from it. */
    bool gathers =
        scalar_loads > 0 && extent->hi <= 32 / loads.count && !pc_collect(pc_map_roots(map), PC_REDUCE).count;
    bool ragged = extent->hi <= 8 && scalar_loads <= 4 && loads.count <= 8;
    if (pc_is_const(extent) && map->axes.count > 1 && (gathers || ragged))
        return (int)PC_MAX(extent->value.i, 1);
    return costly == 0 ? width : costly <= 2 ? PC_MIN(width, 4) : 1;
}

/* A thread that runs along memory by itself wastes most of each sector that it loads. */
pc_expr pc_bytes_in_order(const pc_writer *w, const pc_map *map) {
    pc_expr bytes = pc_map_bytes(w, map);
    pc_exprs loads = pc_collect(pc_map_roots(map), PC_LOAD);
    int last = map->axes.count - 1;
    pc_expr contiguous = loads.count && last >= 0 ? pc_contiguous_axis(&map->axes, loads) : NULL;
    /* Where a thread takes all of the last axis, its neighbours lie along the one before. */
    if (last > 0 && contiguous == map->axes.vars[last - 1] &&
        pc_is_int(pc_extent(map->axes.vars[last]), pc_points_width(w, map, map->axes.vars[last], false)))
        return bytes;
    bool scattered = loads.count && last >= 0 && contiguous != map->axes.vars[last];
    return scattered ? pc_mul(bytes, pc_like(bytes, 3)) : bytes;
}

/* How many loads a thread makes one after another. */
static pc_expr serial_trips(const pc_map *map) {
    pc_exprs reductions = pc_collect(pc_map_roots(map), PC_REDUCE);
    pc_expr trips = pc_int(map->pool, PC_MAX(pc_collect(pc_map_roots(map), PC_LOAD).count, 1));
    for (int i = 0; i < reductions.count; i++) {
        pc_reduction r = pc_open_reduction(reductions.items[i]);
        trips = pc_add(trips, pc_map_axes_size(map->pool, &r.axes));
    }
    return trips;
}

/* The stores with `outer` as the one variable PC_VAR_OUTER. */
static pc_stores with_flat_outer(const pc_map *map, const pc_map_axes *outer) {
    pc_point point = {outer, pc_var(PC_VAR_OUTER, pc_map_axes_size(map->pool, outer)), 1, 0};
    pc_stores stores = {0};
    for (int i = 0; i < map->stores.count; i++)
        PC_PUSH(pc_pool_arena(map->pool), stores, pc_store_rewritten(&map->stores.items[i], pc_at_point, &point));
    return stores;
}

/* Adds `name(position)`, which divides a position below `count` by `divisor`. */
static void write_quotient(pc_writer *w, const char *name, pc_expr count, pc_expr divisor) {
    pc_signature signature = {.name = name, .vars = {PC_VAR_OUTER}, .var_count = 1};
    pc_write_index(w, &signature, pc_div(pc_var(PC_VAR_OUTER, count), divisor));
}

bool pc_is_light(const pc_map *map) {
    pc_exprs roots = pc_map_roots(map);
    return pc_collect(roots, PC_LOAD).count <= 4 && !pc_collect(roots, PC_REDUCE).count;
}

/* The map is in the order of its stores, and moves `bytes`. */
static void launch_vectors(pc_map_tactic *t, pc_writer *w, pc_map map, int width, pc_expr bytes) {
    pc_pool *pool = map.pool;
    pc_expr inner = map.axes.count ? map.axes.vars[map.axes.count - 1] : NULL;
    pc_map_axes outer = pc_map_axes_among(&map.axes, inner ? inner->vars : 0, false);
    pc_expr length = inner ? pc_extent(inner) : pc_int(pool, 1), points = pc_map_axes_size(pool, &map.axes);
    bool tail = pc_divisor(length) % width != 0;
    int unroll = width == 1 && pc_is_light(&map) && !t->wide && points->hi > 1 << 16 ? 4 : 1;
    pc_expr row_vectors = pc_divi(length, width), vectors = pc_mul(pc_map_axes_size(pool, &outer), row_vectors);

    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "WIDTH", width);
    pc_write_define(w, "UNROLL", unroll);
    pc_write_define(w, "HAS_TAIL", tail);
    pc_write_dim(w, "vectors", vectors);
    pc_write_dim(w, "row_vectors", outer.count ? row_vectors : pc_int(pool, 0));
    write_quotient(w, "row_of", outer.count ? vectors : pc_int(pool, 1), row_vectors);
    pc_stores stores = with_flat_outer(&map, &outer);
    int along = inner ? pc_var_id(inner) : PC_VAR_INNER;
    pc_write_stores(w, &(pc_signature){"point", {PC_VAR_OUTER, along}, 2, along, width}, stores.items, stores.count,
                    false);
    if (tail) {
        pc_write_dim(w, "length", length);
        pc_write_stores(w, &(pc_signature){"single", {along}, 1}, stores.items, stores.count, false);
    }
    pc_launch *launch = pc_writer_finish(w, t->tactic, "points.cu", THREADS, 0);
    launch->grid[0] = pc_ceil_divi(pc_capacity(points), (int64_t)THREADS * width * unroll);
    pc_add_cost(t->offer, t->tactic, bytes, vectors, serial_trips(&map));
}

void pc_launch_points(pc_map_tactic *t, const pc_map *original) {
    pc_map map = pc_in_store_order(original);
    pc_writer *w = pc_map_writer(t, &map);
    pc_expr inner = map.axes.count && !t->wide ? map.axes.vars[map.axes.count - 1] : NULL;
    bool with_tail = inner && map.axes.count == 1 && pc_is_light(&map) && pc_extent(inner)->hi > 4096;
    const int width = inner ? pc_points_width(w, &map, inner, with_tail) : 1;
    /* A thread that stores several vectors writes half of a sector at a time. */
    static const double HALF_SECTORS = 1.5;
    const pc_expr bytes = pc_bytes_in_order(w, &map);
    launch_vectors(t, w, map, width, width > 8 ? pc_mul(bytes, pc_like(bytes, HALF_SECTORS)) : bytes);
}

void pc_launch_single_points(pc_map_tactic *t, const pc_map *map) {
    pc_writer *w = pc_map_writer(t, map);
    launch_vectors(t, w, *map, 1, pc_map_bytes(w, map));
}

/* ---- Stacks of vectors ---- */

static int stacked_width(const pc_writer *w, const pc_map *map) {
    pc_expr inner = map->axes.vars[map->axes.count - 1];
    return pc_width_dividing(pc_natural_width(w, map, inner), pc_extent(inner));
}

bool pc_suits_stacked_points(const pc_writer *w, const pc_map *original) {
    pc_map map = pc_in_store_order(original);
    if (map.axes.count < 2 || pc_collect(pc_map_roots(&map), PC_REDUCE).count)
        return false;
    pc_expr inner = map.axes.vars[map.axes.count - 1], down = map.axes.vars[map.axes.count - 2];
    pc_exprs loads = pc_collect(pc_map_roots(&map), PC_LOAD);
    int width = stacked_width(w, &map), own = 0, shared_bytes = 0;
    for (int i = 0; i < loads.count; i++) {
        pc_expr load = loads.items[i];
        if (load->vars & down->vars &&
            (load->flags & PC_HAS_CHECK || !pc_moves_in_vectors(load->args[1], inner, width)))
            return false;
        if (load->vars & down->vars)
            own++;
        else if (load->vars & inner->vars)
            shared_bytes += (int)precast_dtype_size(pc_writer_tensor(w, load)->dtype);
    }
    return width >= 4 && own <= 2 && shared_bytes >= 8 && loads.count <= 8 && pc_extent(down)->hi >= 16 * STACK;
}

/* Past the end of the axis a thread makes its last vector again. */
void pc_launch_stacked_points(pc_map_tactic *t, const pc_map *original) {
    pc_map whole = pc_in_store_order(original), map = {.pool = whole.pool, .axes = whole.axes};
    pc_writer *w = pc_map_writer(t, &whole);
    pc_expr down = whole.axes.vars[whole.axes.count - 2], last = pc_addi(pc_extent(down), -1);
    pc_expr stack = map.axes.vars[map.axes.count - 2] = pc_var(pc_var_id(down), pc_ceil_divi(pc_extent(down), STACK));
    for (int level = 0; level < STACK; level++) {
        pc_expr values[PC_STEP_VARS] = {0}, row = pc_addi(pc_muli(stack, STACK), level);
        values[pc_var_id(down)] = pc_min(row, pc_max(last, pc_int(map.pool, 0)));
        for (int i = 0; i < whole.stores.count; i++)
            PC_PUSH(w->arena, map.stores, pc_store_substituted(&whole.stores.items[i], values, PC_STEP_VARS));
    }
    launch_vectors(t, w, map, stacked_width(w, &whole), pc_bytes_in_order(w, &whole));
}

/* ---- Transposes ---- */

typedef struct transposition {
    pc_map map;
    pc_expr part;
    pc_expr read_axis, write_axis;
} transposition;

static bool fills_a_tile_side(pc_expr var) {
    return pc_extent(var)->hi >= TILE / 4;
}

static transposition find_between_axes(const pc_map *map) {
    transposition found = {.map = *map};
    if (map->axes.count < 2 || !map->stores.count)
        return found;
    found.write_axis = map->axes.vars[map->axes.count - 1];
    pc_exprs loads = pc_collect(pc_map_roots(map), PC_LOAD), scattered = {0};
    bool any_nearby = false;
    for (int i = 0; i < loads.count; i++) {
        pc_motion motion = pc_motion_along(loads.items[i]->args[1], found.write_axis);
        any_nearby |= motion == PC_NEARBY && loads.items[i]->vars != found.write_axis->vars;
        if (motion == PC_SCATTERED)
            PC_PUSH(pc_pool_arena(map->pool), scattered, loads.items[i]);
    }
    found.read_axis = pc_contiguous_axis(&map->axes, scattered);
    if (!found.read_axis || !fills_a_tile_side(found.read_axis) || !fills_a_tile_side(found.write_axis))
        return found;
    if (!any_nearby && map->stores.count == 1)
        found.part = map->stores.items[0].value;
    for (int i = 0; i < scattered.count && !found.part; i++) {
        pc_expr load = scattered.items[i];
        if (!(load->vars >> PC_STEP_VARS) && pc_motion_along(load->args[1], found.read_axis) == PC_NEARBY)
            found.part = load;
    }
    return found;
}

/* A Flatten of a channels-last tensor has both axes in one. */
static transposition find_transposition(const pc_map *original) {
    pc_map map = pc_in_store_order(original);
    transposition found = find_between_axes(&map);
    return found.part || !pc_split_innermost(&map) ? found : find_between_axes(&map);
}

pc_expr pc_transposed_part(const pc_map *map) {
    return find_transposition(map).part;
}

void pc_launch_transpose(pc_map_tactic *t, const pc_map *original) {
    transposition found = find_transposition(original);
    pc_map map = found.map;
    pc_pool *pool = map.pool;
    pc_writer *w = pc_map_writer(t, &map);
    pc_expr bytes = pc_map_bytes(w, &map);
    pc_expr read_size = pc_extent(found.read_axis), write_size = pc_extent(found.write_axis);
    int read_width = pc_width_dividing(pc_natural_width(w, &map, found.read_axis), read_size);
    int write_width = pc_width_dividing(pc_natural_width(w, &map, found.write_axis), write_size);
    int read_id = pc_var_id(found.read_axis), write_id = pc_var_id(found.write_axis);
    pc_map_axes outer = pc_map_axes_among(&map.axes, found.read_axis->vars | found.write_axis->vars, false);
    pc_expr planes = pc_map_axes_size(pool, &outer);
    pc_expr read_tiles = pc_ceil_divi(read_size, TILE), write_tiles = pc_ceil_divi(write_size, TILE);
    pc_expr tiles = pc_mul(planes, pc_mul(read_tiles, write_tiles));
    bool light = found.part->depth < 16 && !(found.part->flags & PC_HAS_REDUCE);

    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "TILE", TILE);
    pc_write_define(w, "READ_WIDTH", read_width);
    pc_write_define(w, "WRITE_WIDTH", write_width);
    pc_write_define(w, "READ_UNROLL", light ? TILE * TILE / THREADS / read_width : 1);
    pc_print(&w->definitions, "typedef %s Value;\n", pc_class_type(found.part->type));
    pc_write_dim(w, "read_size", read_size);
    pc_write_dim(w, "write_size", write_size);
    pc_write_dim(w, "tiles", tiles);
    write_quotient(w, "strip_of", tiles, write_tiles);
    write_quotient(w, "plane_of", pc_mul(planes, read_tiles), read_tiles);
    pc_point plane = {&outer, pc_var(PC_VAR_OUTER, planes), 1, 0};
    pc_write_values(w, &(pc_signature){"read", {PC_VAR_OUTER, write_id, read_id}, 3, read_id, read_width},
                    pc_at_point(&plane, found.part), false);
    pc_map_replace(&map, found.part, pc_acc(pool, found.part->type));
    pc_stores stores = with_flat_outer(&map, &outer);
    pc_write_stores(w, &(pc_signature){"write", {PC_VAR_OUTER, read_id, write_id}, 3, write_id, write_width},
                    stores.items, stores.count, true);

    pc_launch *launch = pc_writer_finish(w, t->tactic, "transpose.cu", THREADS, 0);
    launch->grid[0] = pc_capacity(tiles);
    launch->shared_bytes = TILE * (TILE + 1) * (found.part->type == PC_INT || found.part->type == PC_F64 ? 8 : 4);
    /* A tile that is mostly outside the map takes nearly as long as a full one. */
    static const double LEAST_OF_A_TILE = 0.6;
    const double side = (double)PC_MIN(PC_MIN(read_size->hi, write_size->hi), TILE);
    /* Where each element takes divisions to find, those set the pace. */
    static const double UNRAVELLING = 3;
    pc_expr stride, rest;
    const bool unravels =
        read_width == 1 && found.part->op == PC_LOAD && !pc_linear(found.part->args[1], write_id, &stride, &rest);
    bytes = pc_mul(bytes, pc_like(bytes, PC_MAX(LEAST_OF_A_TILE * TILE / side, unravels ? UNRAVELLING : 1)));
    pc_add_cost(t->offer, t->tactic, bytes, pc_muli(tiles, THREADS), pc_muli(serial_trips(&found.map), 4));
}
