/* Non-maximum suppression. */
#include "backend/cuda/map.h"

#define OVERLAP_THREADS 128
#define MOST_MASKED_BOXES 32768
#define MOST_MASK_BYTES (128 << 20)

static pc_writer *start(pc_offer *offer, bool masks, int threads, pc_arg scratch) {
    static const char *const inputs[] = {"boxes", "counts", "most", "threshold"};
    const pc_step *step = offer->step;
    const pc_shape *shape = &step->inputs.items[0]->shape;
    pc_writer *w = pc_writer_create(offer, !masks);
    pc_write_define(w, "THREADS", threads);
    pc_write_define(w, "MASKS", masks);
    pc_write_define(w, "MOST_BOXES", MOST_MASKED_BOXES);
    pc_write_dim(w, "groups", shape->dims[0]);
    pc_write_dim(w, "length", shape->dims[1]);
    for (int i = 0; i < PC_COUNT(inputs); i++)
        pc_write_pointer(w, inputs[i], step->inputs.items[i]);
    pc_write_pointer(w, "output", step->outputs.items[0]);
    pc_write_arg(w, "void *", "scratch", scratch);
    return w;
}

static void launch_decisions(pc_offer *offer, pc_tactic *tactic, bool masks, pc_arg scratch, pc_expr groups) {
    int threads = masks ? 1024 : 256;
    pc_launch *launch = pc_writer_finish(start(offer, masks, threads, scratch), tactic, "nms.cu", threads, 0);
    launch->grid[0] = groups;
    launch->shared_bytes = 512 + (masks ? MOST_MASKED_BOXES / 8 : threads * 16);
}

/* The whole GPU finds the overlaps, which takes memory for the square of the boxes. */
static void offer_masks(pc_offer *offer, pc_expr groups, pc_expr room) {
    pc_pool *pool = offer->plan->pool;
    pc_expr bounded = pc_min(room, pc_int(pool, MOST_MASKED_BOXES));
    pc_expr bytes = pc_muli(pc_mul(pc_mul(groups, bounded), pc_ceil_divi(bounded, 32)), 4);
    pc_tactic *tactic = pc_new_tactic(offer, "nms.masks");
    tactic->guard = pc_and(pc_le(room, bounded), pc_le(bytes, pc_int(pool, MOST_MASK_BYTES)));
    pc_arg masks = pc_reserve(tactic, bytes);
    pc_launch *launch =
        pc_writer_finish(start(offer, true, OVERLAP_THREADS, masks), tactic, "nms_overlaps.cu", OVERLAP_THREADS, 0);
    launch->grid[0] = groups;
    launch->grid[1] = launch->grid[2] = pc_ceil_divi(bounded, OVERLAP_THREADS);
    launch->shared_bytes = OVERLAP_THREADS * 16;
    launch_decisions(offer, tactic, true, masks, groups);
    pc_add_cost(offer, tactic, bytes, pc_muli(groups, 1024), pc_divi(room, 16));
}

void pc_offer_nms(pc_offer *offer) {
    const pc_shape *shape = &offer->step->inputs.items[0]->shape;
    pc_expr groups = pc_capacity(shape->dims[0]), room = pc_capacity(shape->dims[1]);
    offer_masks(offer, groups, room);
    if (pc_is_int(offer->tactics.items[offer->tactics.count - 1]->guard, 1))
        return;
    pc_tactic *tactic = pc_new_tactic(offer, "nms.direct");
    pc_expr bytes = pc_muli(pc_mul(groups, room), 16);
    launch_decisions(offer, tactic, false, pc_reserve(tactic, bytes), groups);
    pc_add_cost(offer, tactic, bytes, pc_muli(groups, 1024), pc_mul(room, pc_addi(pc_divi(room, 512), 1)));
}
