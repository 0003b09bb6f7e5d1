/* The small maps before attention over a cache: the norms and rotation of queries and keys, and the appending of keys
 * and values. A decoding step's kernel takes them in. Otherwise those that do not depend on one another share a launch
 * of kernels/pieces.cu. */
#include "backend/cuda/tactics/absorb.h"
#include "backend/cuda/tactics/attention/attention.h"

enum { THREADS = 128, MAX_MAPS = 8 };

static bool have_one_in_common(pc_tensors a, pc_tensors b) {
    for (int i = 0; i < a.count; i++)
        for (int j = 0; j < b.count; j++)
            if (a.items[i] == b.items[j])
                return true;
    return false;
}

static bool must_follow(const pc_plan *plan, const pc_step *later, const pc_step *earlier) {
    pc_arena *arena = plan->arena;
    pc_tensors first = pc_step_writes(arena, earlier), second = pc_step_writes(arena, later);
    return have_one_in_common(first, second) || have_one_in_common(first, pc_step_reads(arena, plan, later)) ||
           have_one_in_common(second, pc_step_reads(arena, plan, earlier));
}

static const pc_step *step_at(const pc_offer *offer, int distance) {
    int position = offer->position + distance;
    const pc_step *step =
        position >= 0 && position < offer->block->steps.count ? offer->block->steps.items[position] : NULL;
    return step && step->segment == offer->step->segment && step->place == offer->step->place ? step : NULL;
}

/* A thread of a piece does any reduction by itself, which suits the norm of one head at most. */
static bool is_light(const pc_offer *offer, const pc_step *step) {
    if (!step || step->kind != PC_STEP_MAP)
        return false;
    pc_map map = pc_map_of(offer->plan->pool, step);
    pc_exprs reductions = pc_collect(pc_map_roots(&map), PC_REDUCE);
    for (int i = 0; i < reductions.count; i++)
        if (reductions.items[i]->nesting > 1 || pc_extent(reductions.items[i]->args[0])->hi > 256)
            return false;
    return true;
}

static void launch_maps(pc_offer *offer, pc_tactic *tactic, const pc_map *maps, int count) {
    pc_writer *w = pc_writer_create(offer, false);
    pc_expr bytes = pc_int(w->pool, 0);
    int trips = 2;
    for (int i = 0; i < count; i++) {
        bytes = pc_add(bytes, pc_cast(PC_INT, pc_map_bytes(w, &maps[i])));
        trips = pc_collect(pc_map_roots(&maps[i]), PC_REDUCE).count ? 6 : trips;
    }
    pc_write_define(w, "THREADS", THREADS);
    pc_expr threads = pc_write_pieces(w, maps, count);
    pc_writer_finish(w, tactic, "pieces.cu", THREADS, 0)->grid[0] = pc_ceil_divi(threads, THREADS);
    pc_add_cost(offer, tactic, bytes, threads, pc_int(w->pool, trips));
}

/* ---- In one launch ---- */

/* Each map goes as late as it can. So the copies of caches, which are mostly empty, have a launch to themselves. */
void pc_offer_together(pc_offer *offer) {
    const pc_step *next = step_at(offer, 1), *steps[MAX_MAPS];
    if (!next || next->kind != PC_STEP_ATTENTION || !next->attention.end_key)
        return;
    int count = 0, launches = 0, earliness[MAX_MAPS] = {0};
    for (; count < MAX_MAPS && is_light(offer, steps[count] = step_at(offer, -count)); count++) {
        for (int later = 0; later < count; later++)
            if (must_follow(offer->plan, steps[later], steps[count]))
                earliness[count] = PC_MAX(earliness[count], earliness[later] + 1);
        launches = PC_MAX(launches, earliness[count] + 1);
    }
    if (launches == count)
        return;
    pc_tactic *tactic = pc_new_tactic(offer, "map.together");
    tactic->absorbs = count - 1;
    tactic->guard = pc_all_fit_32_bits(offer, count - 1);
    while (launches--) {
        pc_map maps[MAX_MAPS];
        int taken = 0;
        for (int i = 0; i < count; i++)
            if (earliness[i] == launches)
                maps[taken++] = pc_map_of(offer->plan->pool, steps[i]);
        launch_maps(offer, tactic, maps, taken);
    }
}

/* ---- In the kernel of a decoding step ---- */

static bool has_cache(const pc_flash *f, pc_tensors tensors) {
    pc_tensor *caches[] = {f->k.tensor, f->v.tensor};
    return have_one_in_common(tensors, (pc_tensors){.items = caches, .count = 2});
}

/* The batch, the heads that have keys, the queries and the channels. */
static pc_shape new_rows(const pc_flash *f) {
    pc_shape shape = f->step->domain;
    shape.dims[PC_VAR_HEAD] = pc_divi(shape.dims[PC_VAR_HEAD], f->step->attention.group);
    return shape;
}

/* Whether a store over the new rows writes each query's last key or value. */
static bool writes_own_rows(const pc_flash *f, const pc_store *store) {
    const pc_attention *a = &f->step->attention;
    const pc_rows *rows = store->tensor == f->k.tensor ? &f->k : &f->v;
    pc_shape shape = new_rows(f);
    pc_expr head = pc_muli(pc_var(PC_VAR_HEAD, shape.dims[PC_VAR_HEAD]), a->group);
    pc_expr column = pc_mul(pc_var(PC_VAR_CHANNEL, shape.dims[PC_VAR_CHANNEL]), rows->stride);
    pc_expr row = pc_sub(store->offset, pc_add(pc_substitute_var(rows->start, PC_VAR_HEAD, head), column));
    if (a->page)
        return a->new_rows_are_private && !(row->vars & ~PC_VAR_BIT(PC_VAR_QUERY));
    return row == pc_mul(pc_addi(a->end_key, -1), rows->row_stride);
}

/* Adds the stores of a map that only fills caches, if it appends the queries' own rows. */
static bool take_append(const pc_flash *f, const pc_step *map, pc_stores *stores) {
    pc_shape shape = new_rows(f);
    pc_map_axes axes = pc_map_of(f->offer->plan->pool, map).axes;
    pc_expr vars[PC_STEP_VARS] = {0};
    int matched = 0;
    for (int id = 0; id < shape.rank; id++) {
        if (pc_is_int(shape.dims[id], 1))
            continue;
        if (matched == axes.count || pc_extent(axes.vars[matched]) != shape.dims[id])
            return false;
        vars[pc_var_id(axes.vars[matched++])] = pc_var(id, shape.dims[id]);
    }
    if (matched < axes.count || f->k.width != f->v.width || !f->step->attention.end_key)
        return false;
    pc_stores all = *stores;
    for (int i = 0; i < map->stores.count; i++) {
        PC_PUSH(f->offer->scratch, all, pc_store_substituted(&map->stores.items[i], vars, PC_STEP_VARS));
        if (!writes_own_rows(f, &all.items[all.count - 1]))
            return false;
    }
    *stores = all;
    return true;
}

static bool only_fills_caches(const pc_flash *f, const pc_step *map) {
    for (int i = 0; i < map->stores.count; i++)
        if (map->stores.items[i].tensor != f->k.tensor && map->stores.items[i].tensor != f->v.tensor)
            return false;
    return true;
}

/* Whether only the queries and the appends need the map that is `distance` steps before. */
static bool can_inline(const pc_flash *f, int distance, const pc_step *copy) {
    const pc_offer *offer = f->offer;
    const pc_step *map = pc_absorbable(offer, distance);
    if (!map)
        return false;
    pc_step rest = *f->step;
    rest.attention.q = rest.attention.k;
    for (int i = 0; i < map->stores.count; i++)
        if (pc_is_still_needed(offer, distance, map->stores.items[i].tensor))
            return false;
    return !must_follow(offer->plan, &rest, map) && !(copy && must_follow(offer->plan, copy, map));
}

pc_appends pc_find_appends(const pc_flash *f) {
    pc_offer *offer = f->offer;
    pc_appends found = {0};
    const pc_step *map, *copy = NULL;
    for (int distance = 1; distance <= MAX_MAPS && is_light(offer, map = step_at(offer, -distance)); distance++) {
        if (has_cache(f, pc_step_reads(offer->scratch, offer->plan, map)))
            break;
        if (copy || !only_fills_caches(f, map)) {
            if (!can_inline(f, distance, copy))
                break;
        } else if (!take_append(f, map, &found.stores)) {
            copy = map;
            continue;
        }
        found.absorbs = distance;
        found.copy = copy;
    }
    return found;
}

void pc_absorb_appends(const pc_flash *f, const pc_appends *appends, pc_tactic *tactic) {
    tactic->absorbs = appends->absorbs;
    tactic->guard = pc_and(tactic->guard, pc_all_fit_32_bits(f->offer, appends->absorbs));
    if (appends->copy)
        launch_maps(f->offer, tactic, (pc_map[]){pc_map_of(f->offer->plan->pool, appends->copy)}, 1);
}

typedef struct absorbed {
    const pc_offer *offer;
    int count;
} absorbed;

static pc_expr inlined(void *user, pc_expr x) {
    const absorbed *maps = user;
    return pc_inline_absorbed(maps->offer, maps->count, x);
}

/* The queries are stored as their tensor would be, with its check for overflow. */
static void write_queries(const pc_flash *f, pc_writer *w, absorbed *maps) {
    int width = pc_width_dividing(16 / f->element_bytes, f->step->attention.features);
    pc_expr place = pc_var(PC_VAR_KEY, pc_int(w->pool, 1 << 16)),
            feature = pc_var(PC_VAR_FEATURE, f->step->attention.features);
    pc_store store = {.tensor = pc_scratch_tensor(w->arena, 0, f->q.tensor->dtype),
                      .offset = pc_add(pc_muli(place, width), pc_modi(feature, width)),
                      .value = inlined(maps, f->step->attention.q),
                      .guard = pc_bool(w->pool, true)};
    store.tensor->overflow_blame = store.value == f->step->attention.q ? 0 : f->q.tensor->overflow_blame;
    pc_writer_lend(w, store.tensor, "((Element *)shared_memory())");
    pc_write_define(w, "QUERY_WIDTH", width);
    pc_signature signature = {
        "stage_query", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_FEATURE, PC_VAR_KEY}, 5, PC_VAR_FEATURE, width};
    pc_write_stores(w, &signature, &store, 1, false);
}

void pc_write_appends(const pc_flash *f, pc_writer *w, const pc_appends *appends) {
    absorbed maps = {f->offer, appends->absorbs};
    write_queries(f, w, &maps);
    int width = appends->stores.count ? pc_width_dividing(16 / f->element_bytes, f->step->attention.features) : 0;
    pc_write_define(w, "APPENDS", width > 0);
    if (!width)
        return;
    pc_stores stores = {0};
    for (int i = 0; i < appends->stores.count; i++)
        PC_PUSH(w->arena, stores, pc_store_rewritten(&appends->stores.items[i], inlined, &maps));
    pc_signature signature = {
        "append", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_CHANNEL}, 4, PC_VAR_CHANNEL, width};
    pc_write_stores(w, &signature, stores.items, stores.count, false);
    pc_write_index(w, &(pc_signature){"own_key", {PC_VAR_BATCH, PC_VAR_QUERY}, 2},
                   pc_addi(f->step->attention.end_key, -1));
}
