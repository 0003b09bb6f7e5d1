/* Running totals: scans, and the compaction that counts true elements. Their kernels spend so little on indices
 * that 64 bits serve every size. */
#include "backend/cuda/tactics/map/map.h"

#define THREADS 256
#define SHORTEST_PART 4096

/* Into how many parts a line is cut, each for one block. */
static pc_expr count_parts(pc_expr length, pc_expr most) {
    return pc_max(pc_min(pc_ceil_divi(pc_capacity(length), SHORTEST_PART), most), pc_int(length->pool, 1));
}

/* Ends a kernel that runs twice over `lines`: for the totals of the parts, unless there is one, and for the result. */
static void launch_in_parts(pc_writer *w, pc_tactic *tactic, const char *body, pc_expr lines, pc_expr parts) {
    pc_pool *pool = w->pool;
    pc_expr blocks = pc_mul(pc_capacity(lines), parts), several = pc_lt(pc_int(pool, 1), parts);
    pc_expr totals = pc_select(several, blocks, pc_int(pool, 0));
    pc_write_define(w, "THREADS", THREADS);
    pc_write_dim(w, "parts", parts);
    pc_write_arg(w, "void *", "totals", pc_reserve(tactic, pc_muli(totals, 8)));
    pc_write_arg(w, "bool", "totalling", (pc_arg){.kind = PC_ARG_VALUE, .value = pc_bool(pool, true)});
    for (int pass = pc_is_int(several, 0); pass < 2; pass++) {
        pc_launch *launch = pc_writer_finish(w, tactic, body, THREADS, 0);
        launch->args.items[launch->args.count - 1].value = pc_bool(pool, pass == 0);
        launch->grid[0] = pass ? blocks : totals;
        launch->shared_bytes = THREADS / 32 * 8;
    }
}

static pc_writer *start_scan(pc_offer *offer, pc_expr lines) {
    const pc_step *step = offer->step;
    pc_tensor *input = step->inputs.items[0];
    pc_writer *w = pc_writer_create(offer, true);
    pc_write_type(w, "Element", input->dtype);
    pc_print(&w->definitions, "typedef %s Operation;\n", pc_joiner(step->scan.combine));
    pc_write_define(w, "IDENTITY", step->scan.combine == PC_MUL);
    pc_write_dim(w, "lines", lines);
    pc_write_dim(w, "length", input->shape.dims[1]);
    pc_write_dim(w, "inner", pc_max(input->shape.dims[2], pc_int(w->pool, 1)));
    pc_write_pointer(w, "input", input);
    pc_write_pointer(w, "output", step->outputs.items[0]);
    return w;
}

void pc_offer_scan(pc_offer *offer) {
    pc_pool *pool = offer->plan->pool;
    const pc_tensor *input = offer->step->inputs.items[0];
    pc_expr length = input->shape.dims[1], inner = input->shape.dims[2], lines = pc_mul(input->shape.dims[0], inner);
    pc_expr bytes = pc_muli(pc_mul(lines, length), 2 * (int64_t)precast_dtype_size(input->dtype));
    if (length->lo <= 32 || inner->hi > 1) {
        pc_tactic *tactic = pc_new_tactic(offer, "scan.serial");
        pc_writer *w = start_scan(offer, lines);
        pc_write_define(w, "THREADS", THREADS / 2);
        pc_writer_finish(w, tactic, "scan_serial.cu", THREADS / 2, 0)->grid[0] =
            pc_ceil_divi(pc_capacity(lines), THREADS / 2);
        pc_add_cost(offer, tactic, bytes, lines, length);
    }
    if (length->hi > 64 && inner->hi >= 16) {
        pc_tactic *tactic = pc_new_tactic(offer, "scan.columns");
        pc_writer *w = start_scan(offer, lines);
        pc_write_define(w, "THREADS", 2 * THREADS);
        pc_launch *launch = pc_writer_finish(w, tactic, "scan_columns.cu", 2 * THREADS, 0);
        launch->grid[0] = pc_ceil_divi(pc_capacity(lines), 32);
        launch->shared_bytes = 2 * 2 * THREADS * 8;
        pc_add_cost(offer, tactic, bytes, pc_muli(lines, 16), pc_muli(pc_ceil_divi(length, 256), 16));
    }
    if (length->hi > 32) {
        pc_tactic *tactic = pc_new_tactic(offer, "scan.blocks");
        pc_expr most = pc_min(pc_div(pc_int(pool, 1024), pc_capacity(lines)), pc_int(pool, THREADS));
        pc_expr parts = count_parts(length, most);
        launch_in_parts(start_scan(offer, lines), tactic, "scan.cu", lines, parts);
        pc_add_cost(offer, tactic, pc_mul(bytes, pc_min(inner, pc_int(pool, 8))),
                    pc_muli(pc_mul(lines, parts), THREADS),
                    pc_muli(pc_ceil_div(length, pc_muli(parts, (int64_t)4 * THREADS)), 12));
    }
}

void pc_offer_compact(pc_offer *offer) {
    const pc_step *step = offer->step;
    pc_pool *pool = offer->plan->pool;
    pc_expr length = step->inputs.items[0]->shape.dims[0], parts = count_parts(length, pc_int(pool, THREADS));
    pc_tactic *tactic = pc_new_tactic(offer, "compact.blocks");
    pc_writer *w = pc_writer_create(offer, true);
    pc_write_dim(w, "length", length);
    pc_write_pointer(w, "input", step->inputs.items[0]);
    pc_write_pointer(w, "output", step->outputs.items[0]);
    pc_write_pointer(w, "count", step->outputs.items[1]);
    launch_in_parts(w, tactic, "compact.cu", pc_int(pool, 1), parts);
    pc_add_cost(offer, tactic, pc_muli(length, 4), pc_muli(parts, THREADS), pc_int(pool, 30));
}
