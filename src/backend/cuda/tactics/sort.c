/* Sort and top-k: blocks sort short runs, and each later launch merges many runs into one. */
#include "backend/cuda/tactics/sort.h"

#include "backend/cuda/tactics/map/map.h"

#define LONGEST_FIRST_RUN 1024
#define FAN_IN 64
#define MERGE_THREADS 256
#define MERGED_IN_A_BLOCK 32

typedef struct sorter {
    pc_offer *offer;
    pc_tactic *tactic;
    const pc_sort_job *job;
    bool wide, long_entries;
    pc_expr room; /* the capacity of a row */
} sorter;

static int entry_bytes(const sorter *s) {
    return s->long_entries ? 16 : 8;
}

/* Starts a launch that makes runs of `run` entries. It is the last if one of them can hold a row. */
static pc_writer *start_pass(const sorter *s, int64_t run, pc_arg runs) {
    pc_writer *w = pc_writer_create(s->offer, s->wide);
    pc_write_define(w, "LONG_ENTRIES", s->long_entries);
    pc_write_dim(w, "rows", s->job->rows);
    pc_write_dim(w, "length", s->job->length);
    pc_write_dim(w, "kept", s->job->kept);
    pc_write_arg(w, "bool", "last",
                 (pc_arg){.kind = PC_ARG_VALUE, .value = pc_le(s->room, pc_int(s->room->pool, run))});
    pc_write_arg(w, "void *", "output", runs);
    pc_write_arg(w, "i64 *", "positions", s->job->positions);
    return w;
}

static void launch_first_runs(const sorter *s, int run, pc_arg runs) {
    const pc_sort_job *job = s->job;
    pc_writer *w = start_pass(s, run, runs);
    pc_write_define(w, "RUN", run);
    pc_write_define(w, "DESCENDING", job->descending);
    pc_write_type(w, "Element", job->dtype);
    pc_write_arg(w, "const Element *", "values", job->values);
    pc_launch *launch = pc_writer_finish(w, s->tactic, "sort_runs.cu", run / 2, 0);
    pc_expr blocks = pc_mul(pc_capacity(job->rows), pc_ceil_divi(s->room, run));
    launch->grid[0] = blocks;
    launch->shared_bytes = run * entry_bytes(s);
    pc_add_cost(s->offer, s->tactic, pc_muli(blocks, (int64_t)run * 12), pc_muli(blocks, run / 2), pc_int(w->pool, 40));
}

static void launch_merge(const sorter *s, int64_t run, pc_arg from, pc_arg to) {
    pc_pool *pool = s->room->pool;
    pc_writer *w = start_pass(s, run * FAN_IN, to);
    pc_write_define(w, "FAN_IN", FAN_IN);
    pc_write_define(w, "THREADS", MERGE_THREADS);
    pc_write_arg(w, "index_t", "run", (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(pool, run)});
    pc_write_arg(w, "const void *", "input", from);
    pc_launch *launch = pc_writer_finish(w, s->tactic, "sort_merge.cu", MERGE_THREADS, 0);
    pc_expr pieces = pc_ceil_divi(pc_min(pc_capacity(s->job->kept), pc_int(pool, run)), MERGED_IN_A_BLOCK);
    pc_expr blocks = pc_mul(pc_mul(pc_capacity(s->job->rows), pc_ceil_divi(s->room, run)), pieces);
    launch->grid[0] = pc_select(pc_lt(pc_int(pool, run), s->room), blocks, pc_int(pool, 0));
    launch->shared_bytes = MERGE_THREADS * 8;
    pc_add_cost(s->offer, s->tactic, pc_int(pool, 0), pc_muli(launch->grid[0], MERGE_THREADS), pc_int(pool, 40));
}

void pc_launch_sort(pc_offer *offer, pc_tactic *tactic, bool wide, const pc_sort_job *job) {
    sorter s = {offer, tactic, job, wide, wide || pc_dtype_bits(job->dtype) > 32, pc_capacity(job->length)};
    pc_pool *pool = offer->plan->pool;
    int run = 64;
    while (run < LONGEST_FIRST_RUN && run < s.room->hi)
        run *= 2;
    pc_expr bytes = pc_muli(pc_mul(pc_capacity(job->rows), s.room), entry_bytes(&s)), none = pc_int(pool, 0);
    pc_arg buffers[2];
    for (int i = 0; i < 2; i++)
        buffers[i] = pc_reserve(tactic, pc_select(pc_lt(pc_int(pool, i ? run * FAN_IN : run), s.room), bytes, none));
    launch_first_runs(&s, run, buffers[0]);
    int64_t longest = PC_MIN(s.room->hi, wide ? PC_MAX_DIM : INT32_MAX), length = run;
    for (int pass = 0; length < longest; pass++, length *= FAN_IN)
        launch_merge(&s, length, buffers[pass % 2], buffers[(pass + 1) % 2]);
}

static void add_sort(pc_offer *offer, const pc_step *step, pc_expr guard, bool wide) {
    pc_tensor *values = step->inputs.items[0], *positions = step->outputs.items[0];
    pc_tactic *tactic = pc_new_tactic(offer, "sort.merge%s", wide ? ".wide" : "");
    tactic->guard = guard;
    pc_launch_sort(offer, tactic, wide,
                   &(pc_sort_job){values->dtype, step->sort.descending, values->shape.dims[0], values->shape.dims[1],
                                  positions->shape.dims[1], pc_tensor_arg(values), pc_tensor_arg(positions)});
}

void pc_offer_sort(pc_offer *offer) {
    pc_offer_in_both_widths(offer, offer->step, add_sort);
}
