/* Decision trees. The kernel waits on loads, so 64-bit indices serve every size. */
#include "backend/cuda/tactics/map/map.h"

enum { THREADS = 128, TYPICAL_DEPTH = 12, NODE_BYTES = 16 };

void pc_offer_trees(pc_offer *offer) {
    static const char *const inputs[] = {"keys", "nodes", "roots"};
    const pc_step *step = offer->step;
    pc_tensor *keys = step->inputs.items[0], *leaves = step->outputs.items[0];
    pc_expr rows = leaves->shape.dims[0], trees = leaves->shape.dims[1], walks = pc_mul(rows, trees);
    pc_tactic *tactic = pc_new_tactic(offer, "trees.walk");
    pc_writer *w = pc_writer_create(offer, true);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_type(w, "Element", keys->dtype);
    pc_write_dim(w, "rows", rows);
    pc_write_dim(w, "trees", trees);
    pc_write_dim(w, "columns", keys->shape.dims[1]);
    for (int i = 0; i < PC_COUNT(inputs); i++)
        pc_write_pointer(w, inputs[i], step->inputs.items[i]);
    pc_write_pointer(w, "leaves", leaves);
    pc_writer_finish(w, tactic, "trees.cu", THREADS, 0)->grid[0] = pc_ceil_divi(pc_capacity(walks), THREADS);
    pc_add_cost(offer, tactic, pc_muli(walks, NODE_BYTES), walks, pc_int(w->pool, 2 * (int64_t)TYPICAL_DEPTH));
}
