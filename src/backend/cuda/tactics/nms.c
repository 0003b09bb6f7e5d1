/* Non-maximum suppression. */
#include "backend/cuda/tactics/map/map.h"

enum { OVERLAP_THREADS = 128, MASKS_THREADS = 512, DIRECT_THREADS = 256 };
enum { MOST_MASKED_BOXES = 32768, MOST_MASK_BYTES = 128 << 20 };
enum { BOX_BYTES = 16, ANSWER_BYTES = 512 }; /* the second is room for a block's rounds, in shared memory */

static pc_writer *start(pc_offer *offer, bool wide, int threads) {
    static const char *const inputs[] = {"boxes", "counts", "most", "threshold", "labels"};
    const pc_step *step = offer->step;
    const pc_shape *shape = &step->inputs.items[0]->shape;
    pc_writer *w = pc_writer_create(offer, wide);
    pc_write_define(w, "THREADS", threads);
    pc_write_define(w, "LABELLED", step->inputs.count == PC_COUNT(inputs));
    pc_write_dim(w, "groups", shape->dims[0]);
    pc_write_dim(w, "length", shape->dims[1]);
    for (int i = 0; i < step->inputs.count; i++)
        pc_write_pointer(w, inputs[i], step->inputs.items[i]);
    pc_write_pointer(w, "output", step->outputs.items[0]);
    return w;
}

typedef struct masked {
    pc_tactic *tactic;
    pc_expr groups, room;
    pc_expr board_size; /* in words of 8 bytes */
    pc_arg masks, boards;
} masked;

static pc_launch *launch_masked(pc_offer *offer, const masked *m, const char *body, int threads) {
    pc_writer *w = start(offer, false, threads);
    pc_write_arg(w, "u32 *", "masks", m->masks);
    pc_write_arg(w, "u64 *", "boards", m->boards);
    pc_write_arg(w, "index_t", "board_size", (pc_arg){.kind = PC_ARG_VALUE, .value = m->board_size});
    pc_launch *launch = pc_writer_finish(w, m->tactic, body, threads, 0);
    launch->grid[0] = m->groups;
    launch->grid[1] = pc_ceil_divi(m->room, threads);
    return launch;
}

/* The whole GPU finds the overlaps, which takes memory for the square of the boxes. */
static const pc_tactic *offer_masks(pc_offer *offer, pc_expr groups, pc_expr room) {
    pc_pool *pool = offer->plan->pool;
    masked m = {pc_new_tactic(offer, "nms.masks"), groups, pc_min(room, pc_int(pool, MOST_MASKED_BOXES))};
    pc_expr bytes = pc_muli(pc_mul(pc_mul(groups, m.room), pc_ceil_divi(m.room, 32)), 4);
    m.tactic->guard = pc_and(pc_le(room, m.room), pc_le(bytes, pc_int(pool, MOST_MASK_BYTES)));
    m.board_size = pc_addi(pc_muli(pc_ceil_divi(m.room, MASKS_THREADS), MASKS_THREADS / 32), 1);
    m.masks = pc_reserve(m.tactic, bytes);
    m.boards = pc_reserve(m.tactic, pc_muli(pc_mul(groups, m.board_size), 8));
    pc_launch *overlaps = launch_masked(offer, &m, "nms_overlaps.cu", OVERLAP_THREADS);
    overlaps->grid[2] = overlaps->grid[1];
    overlaps->shared_bytes = OVERLAP_THREADS * BOX_BYTES;
    launch_masked(offer, &m, "nms_masks.cu", MASKS_THREADS)->shared_bytes = ANSWER_BYTES;
    pc_add_cost(offer, m.tactic, bytes, pc_muli(groups, 1024), pc_divi(room, 16));
    return m.tactic;
}

static void offer_direct(pc_offer *offer, pc_expr groups, pc_expr room) {
    pc_tactic *tactic = pc_new_tactic(offer, "nms.direct");
    pc_expr bytes = pc_muli(pc_mul(groups, room), BOX_BYTES);
    pc_writer *w = start(offer, true, DIRECT_THREADS);
    pc_write_arg(w, "float4 *", "lists", pc_reserve(tactic, bytes));
    pc_write_arg(w, "i32 *", "list_labels", pc_reserve(tactic, pc_muli(pc_mul(groups, room), 4)));
    pc_launch *launch = pc_writer_finish(w, tactic, "nms_direct.cu", DIRECT_THREADS, 0);
    launch->grid[0] = groups;
    launch->shared_bytes = DIRECT_THREADS * BOX_BYTES + ANSWER_BYTES;
    pc_add_cost(offer, tactic, bytes, pc_muli(groups, 1024), pc_mul(room, pc_addi(pc_divi(room, 512), 1)));
}

void pc_offer_nms(pc_offer *offer) {
    const pc_shape *shape = &offer->step->inputs.items[0]->shape;
    pc_expr groups = pc_capacity(shape->dims[0]), room = pc_capacity(shape->dims[1]);
    if (!pc_is_int(offer_masks(offer, groups, room)->guard, 1))
        offer_direct(offer, groups, room);
}
