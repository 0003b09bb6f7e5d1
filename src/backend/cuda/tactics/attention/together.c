/* The small maps before attention over a cache, such as the rotation of the queries and the appending of keys and of
 * values. Those that do not depend on one another share a launch of kernels/pieces.cu. */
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
