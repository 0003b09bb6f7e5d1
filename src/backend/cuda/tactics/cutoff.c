/* The tactic of kernels/cutoff.cu. */
#include "backend/cuda/tactics/map/map.h"

enum { THREADS = 1024, COPIES = 16, MOST_WIDTH = 8 };

void pc_offer_cutoff(pc_offer *offer) {
    const pc_step *step = offer->step;
    pc_tensor *scores = step->inputs.items[0];
    pc_expr rows = step->outputs.items[0]->shape.dims[0], length = scores->shape.dims[1];
    pc_tactic *tactic = pc_new_tactic(offer, "cutoff.radix");
    pc_writer *w = pc_writer_create(offer, true);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "COPIES", COPIES);
    pc_write_define(w, "WIDTH",
                    pc_width_dividing(PC_MIN(MOST_WIDTH, 16 / (int)precast_dtype_size(scores->dtype)), length));
    pc_write_type(w, "Element", scores->dtype);
    pc_write_dim(w, "rows", rows);
    pc_write_dim(w, "length", length);
    pc_write_pointer(w, "scores", scores);
    pc_write_pointer(w, "settings", step->inputs.items[1]);
    pc_write_pointer(w, "cutoffs", step->outputs.items[0]);
    pc_launch *launch = pc_writer_finish(w, tactic, "cutoff.cu", THREADS, 1);
    launch->grid[0] = pc_capacity(rows);
    launch->shared_bytes = 4 * (THREADS * COPIES + THREADS / 32 + 2);
}
