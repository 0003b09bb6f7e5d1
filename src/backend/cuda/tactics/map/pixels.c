/* The tactic of kernels/pixels.cu. With a thread for each row alone, every store would write half of each sector. */
#include "backend/cuda/tactics/map/map.h"

enum { THREADS = 128, LONGEST_ROW = 64, MOST_SHARED_BYTES = 48 << 10 };

static int shared_bytes(const pc_map *map, int64_t length) {
    return THREADS * ((int)length * (map->stores.items[0].value->type == PC_F32 ? 4 : 8) + 16);
}

bool pc_suits_pixels(const pc_writer *w, const pc_map *original) {
    const pc_map map = pc_in_store_order(original);
    if (map.axes.count < 2 || map.stores.count != 1)
        return false;
    const pc_store *store = map.stores.items;
    const pc_expr inner = map.axes.vars[map.axes.count - 1], length = pc_extent(inner);
    const pc_exprs loads = pc_collect(pc_map_roots(&map), PC_LOAD);
    if (!pc_is_const(length) || length->hi > LONGEST_ROW || length->hi % 8 || store->value->type == PC_BOOL ||
        length->hi * (int64_t)precast_dtype_size(store->tensor->dtype) <= 16 ||
        shared_bytes(&map, length->hi) > MOST_SHARED_BYTES || store->value->flags & PC_HAS_REDUCE ||
        !pc_is_int(store->guard, 1) || !pc_moves_in_vectors(store->offset, inner, 8) ||
        loads.count * length->hi > 2 * (int64_t)LONGEST_ROW)
        return false;
    for (int i = 0; i < loads.count; i++)
        if (!pc_moves_in_vectors(loads.items[i]->args[1], inner, pc_natural_width(w, &map, inner)))
            return true;
    return false;
}

void pc_launch_pixels(pc_map_tactic *t, const pc_map *original) {
    const pc_map map = pc_in_store_order(original);
    pc_writer *w = pc_map_writer(t, &map);
    const pc_expr inner = map.axes.vars[map.axes.count - 1];
    const pc_map_axes outer = pc_map_axes_among(&map.axes, inner->vars, false);
    const pc_expr rows = pc_map_axes_size(map.pool, &outer);
    const int length = (int)pc_extent(inner)->hi, id = pc_var_id(inner), width = pc_natural_width(w, &map, inner);
    pc_store store =
        pc_store_rewritten(map.stores.items, pc_at_point, &(pc_point){&outer, pc_var(PC_VAR_OUTER, rows), 1});

    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "LENGTH", length);
    pc_write_define(w, "WIDTH", width);
    pc_print(&w->definitions, "typedef %s Value;\n", pc_class_type(store.value->type));
    pc_write_dim(w, "rows", rows);
    pc_write_values(w, &(pc_signature){"read", {PC_VAR_OUTER, id}, 2, id, length}, store.value, false);
    store.value = pc_acc(map.pool, store.value->type);
    pc_write_stores(w, &(pc_signature){"write", {PC_VAR_OUTER, id}, 2, id, width}, &store, 1, true);

    pc_launch *launch = pc_writer_finish(w, t->tactic, "pixels.cu", THREADS, 0);
    launch->grid[0] = pc_ceil_divi(pc_capacity(rows), THREADS);
    launch->shared_bytes = shared_bytes(&map, length);
    pc_add_cost(t->offer, t->tactic, pc_map_bytes(w, &map), rows, pc_int(map.pool, 2 + length / 4));
}
