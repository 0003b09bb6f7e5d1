/* The tactic of kernels/cutoff.cu. */
#include "backend/cuda/tactics/map/map.h"

enum { THREADS = 1024, COPIES = 16, MOST_WIDTH = 8 };

void pc_offer_cutoff(pc_offer *offer) {
    const pc_step *step = offer->step;
    pc_tensor *scores = step->inputs.items[0];
    pc_expr rows = step->outputs.items[0]->shape.dims[0], length = scores->shape.dims[1];
    pc_tactic *tactic = pc_new_tactic(offer, "cutoff.radix");
    /* Each block of a cluster needs enough of the row to pay for the exchanges. */
    const pc_expr most = offer->target->hopper ? pc_divi(length, (int64_t)THREADS * MOST_WIDTH) : pc_like(rows, 1);
    const pc_expr cluster = pc_cluster_size(offer->target, pc_capacity(rows), most);
    const bool clusters = !pc_is_int(cluster, 1);
    pc_writer *w = pc_writer_create(offer, true);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "COPIES", COPIES);
    pc_write_define(w, "CLUSTERS", clusters);
    pc_write_arg(w, "int", "cluster", (pc_arg){.kind = PC_ARG_VALUE, .value = cluster});
    pc_write_define(w, "WIDTH",
                    pc_width_dividing(PC_MIN(MOST_WIDTH, 16 / (int)precast_dtype_size(scores->dtype)), length));
    pc_write_type(w, "Element", scores->dtype);
    pc_write_dim(w, "rows", rows);
    pc_write_dim(w, "length", length);
    pc_write_pointer(w, "scores", scores);
    pc_write_pointer(w, "settings", step->inputs.items[1]);
    pc_write_pointer(w, "cutoffs", step->outputs.items[0]);
    pc_launch *launch = pc_writer_finish(w, tactic, "cutoff.cu", THREADS, 1);
    launch->shared_bytes =
        4 * (THREADS * COPIES + THREADS / 32 + 4 + clusters * (2 * PC_LARGEST_CLUSTER * THREADS + 4));
    pc_expr grids[PC_CLUSTER_SIZES];
    for (int i = 0; i < PC_CLUSTER_SIZES; i++)
        grids[i] = pc_muli(pc_capacity(rows), 1 << i);
    pc_launch_in_clusters(offer, tactic, cluster, grids);
}
