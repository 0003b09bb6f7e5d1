/* The tactics of kernels/attention_grouped.cu. */
#include "backend/cuda/tactics/attention/attention.h"

#include "backend/cuda/tactics/rates.h"

/* As in the kernel. */
enum { WARPS = 4, ROWS = 16, SUMMARY_PADDING = 8 };
/* Past this many queries of a sequence, flash attention is faster. */
enum { MAX_QUERIES = 32 };
/* With pages and more tokens than these, long runs are worth a second launch. */
enum { MAX_TOKENS = 128 };

typedef struct tiling {
    int keys, stages, blocks; /* keys for each warp; blocks for each multiprocessor */
    int channels;
    bool clusters;
    pc_appends appends;
} tiling;

static int runs_per_row(const pc_flash *f) {
    return f->step->attention.page ? 256 : 128;
}

static int summary_bytes(tiling t) {
    return ROWS * (t.channels + SUMMARY_PADDING) * (int)sizeof(float);
}

static int shared_bytes(const pc_flash *f, tiling t, bool wide) {
    enum { RUN_INDICES = 6, OTHER_INDICES = 48 };
    int k = pc_padded_row(f, f->features), v = pc_padded_row(f, t.channels);
    int stage = (PC_MAX(t.keys * (k + v), summary_bytes(t)) + 1023) / 1024 * 1024;
    int table = (wide ? 8 : 4) * (RUN_INDICES * runs_per_row(f) + OTHER_INDICES);
    return t.stages * WARPS * stage + ROWS * k + table + t.clusters * summary_bytes(t);
}

static pc_expr count_lines(const pc_flash *f, tiling t, pc_expr batches, pc_expr queries) {
    const pc_attention *a = &f->step->attention;
    int64_t heads = PC_MIN(a->group, ROWS),
            kinds = (a->group + heads - 1) / heads * ((f->v.width - 1) / t.channels + 1);
    pc_expr tiles = pc_ceil_divi(queries, ROWS / heads);
    tiles = a->page ? pc_min(pc_add(tiles, pc_capacity(a->runs)), queries) : pc_mul(batches, tiles);
    return pc_muli(pc_mul(tiles, pc_divi(f->step->domain.dims[PC_VAR_HEAD], a->group)), kinds);
}

/* A second block on a multiprocessor must wait for the kernel before to end, and keeps the next from starting. That
 * pays only with much work. */
static pc_expr count_blocks(const pc_flash *f, tiling t, pc_expr lines, pc_expr units, int cluster) {
    enum { FEW_UNITS = 20 };
    const int room = PC_MAX(pc_cluster_room(f->offer->target, cluster) / cluster, 1) * cluster;
    pc_expr is_little = pc_and(pc_le(lines, pc_like(lines, room)), pc_le(units, pc_like(units, FEW_UNITS * room)));
    pc_expr most = pc_select(is_little, pc_like(units, room), pc_like(units, t.blocks * room));
    return pc_min(pc_round_up(units, cluster), most);
}

/* Adds a launch for the runs of up to `longest_run` queries. */
static void launch_tiling(const pc_flash *original, pc_tactic *tactic, tiling t, pc_expr longest_run, bool wide) {
    pc_flash f = *original;
    t.clusters &= !wide;
    const pc_attention *a = &f.step->attention;
    const pc_expr *dims = f.step->domain.dims;
    /* Each score is used once, so there is nothing to gain from its form. */
    f.mask.kind = f.mask.kind == PC_NO_BIAS ? PC_NO_BIAS : PC_ANY_SCORE;
    /* Tiles start at any key. */
    f.score_width = 1;
    pc_expr lines = count_lines(&f, t, pc_capacity(dims[PC_VAR_BATCH]), pc_capacity(dims[PC_VAR_QUERY]));
    pc_expr units_per_line = pc_addi(pc_divi(pc_capacity(a->keys), (int64_t)WARPS * t.keys), 2);
    pc_expr units = pc_mul(lines, units_per_line);
    pc_expr cluster =
        t.clusters ? pc_cluster_size(f.offer->target, lines, pc_addi(units_per_line, -1)) : pc_like(lines, 1);
    pc_expr blocks = pc_min(pc_round_up(units, PC_LARGEST_CLUSTER),
                            pc_int(units->pool, (int64_t)t.blocks * f.offer->target->multiprocessors));
    pc_expr rows = pc_ceil_divi(pc_capacity(a->page ? a->runs : dims[PC_VAR_BATCH]), runs_per_row(&f));
    if (!wide)
        tactic->guard = pc_and(tactic->guard, pc_lt(units, pc_int(units->pool, 1 << 30)));

    pc_writer *w = pc_writer_create(f.offer, wide);
    pc_write_tiles(&f, w, ROWS, t.keys, t.channels);
    pc_write_define(w, "STAGES", t.stages);
    pc_write_define(w, "GROUP", a->group);
    pc_write_define(w, "RUNS", runs_per_row(&f));
    pc_write_define(w, "RANGES_EARLY", pc_has_early_ranges(&f));
    pc_write_define(w, "MULTIPROCESSORS", f.offer->target->multiprocessors);
    pc_write_define(w, "CLUSTERS", t.clusters);
    pc_write_arg(w, "index_t", "cluster", (pc_arg){.kind = PC_ARG_VALUE, .value = cluster});
    pc_write_score(&f, w);
    pc_write_appends(&f, w, &t.appends);
    pc_write_arg(w, "index_t", "longest_run", (pc_arg){.kind = PC_ARG_VALUE, .value = longest_run});
    pc_write_arg(w, "void *", "summaries",
                 pc_reserve(tactic, pc_muli(pc_mul(blocks, rows), 2 * (int64_t)summary_bytes(t))));
    pc_write_arg(w, "u32 *", "arrivals", (pc_arg){.kind = PC_ARG_COUNTERS, .value = pc_mul(blocks, rows)});
    pc_launch *launch = pc_writer_finish(w, tactic, "attention_grouped.cu", 32 * WARPS, t.blocks);
    launch->grid[1] = rows;
    launch->shared_bytes = shared_bytes(&f, t, wide);
    pc_expr grids[PC_CLUSTER_SIZES];
    for (int i = 0; i < PC_CLUSTER_SIZES; i++)
        grids[i] = count_blocks(&f, t, lines, units, 1 << i);
    pc_launch_in_clusters(f.offer, tactic, cluster, grids);
}

static bool fits(const pc_flash *f, tiling t, bool wide) {
    return t.blocks <= pc_blocks_that_fit(f->offer->target, shared_bytes(f, t, wide));
}

/* Tiles of about 8 KiB, in as many stages as two blocks have room for, and clusters if room is left for their inbox.
 * False if not even one block fits. */
static bool choose_tiling(const pc_flash *f, tiling *t) {
    t->channels = f->v.width > 128 && f->v.width <= 256 && f->element_bytes == 2 ? (int)(f->v.width + 15) / 16 * 16
                                                                                 : pc_tile_channels(f->v.width);
    t->keys = pc_padded_row(f, f->features) + pc_padded_row(f, t->channels) <= 256 ? 32 : 16;
    for (; t->blocks; t->blocks--) {
        for (t->stages = 3; t->stages >= 2; t->stages--) {
            if (!fits(f, *t, true))
                continue;
            t->clusters = f->offer->target->hopper && f->v.width % 4 == 0;
            t->clusters = t->clusters && fits(f, *t, false);
            return true;
        }
    }
    return false;
}

/* Memory sets the pace, unless elements are loaded singly. Starting and merging a line take as long as so many keys. */
static const double ELEMENT_LOADS = 6, START_MICROSECONDS = 3.5;
enum { KEYS_OF_A_LINE = 64 };
/* Enough to lose to any other tactic. */
static const double WIDE_INDICES = 1e3;

static pc_expr estimate(const pc_flash *f, tiling t) {
    const pc_expr *dims = f->step->domain.dims;
    pc_expr keys = pc_likely_keys(f);
    pc_expr lines = count_lines(f, t, dims[PC_VAR_BATCH], dims[PC_VAR_QUERY]);
    double slowdown = f->k.vectors && f->v.vectors ? 1 : ELEMENT_LOADS;
    double row = slowdown * f->element_bytes * (double)(f->k.width + t.channels) / PC_MEMORY_BYTES_A_MICROSECOND;
    pc_expr time = pc_real(pc_mul(lines, pc_addi(keys, KEYS_OF_A_LINE)), row);
    return pc_add(time, pc_like(time, START_MICROSECONDS));
}

static void offer_tiling(const pc_flash *f, tiling t, pc_expr guard, bool wide) {
    pc_tactic *tactic =
        pc_new_tactic(f->offer, "decode.grouped%s%s", t.appends.absorbs ? ".fused" : "", wide ? ".wide" : "");
    tactic->guard = wide ? guard : pc_and(guard, pc_flash_fits_32_bits(f));
    if (t.appends.absorbs)
        pc_absorb_appends(f, &t.appends, tactic);
    launch_tiling(f, tactic, t, pc_capacity(f->step->domain.dims[PC_VAR_QUERY]), wide);
    tactic->estimate = pc_add(estimate(f, t), pc_number(guard->pool, PC_F64, wide ? WIDE_INDICES : 0));
}

static pc_expr has_few_tokens(const pc_flash *f) {
    pc_expr queries = pc_capacity(f->step->domain.dims[PC_VAR_QUERY]);
    return pc_le(queries, pc_int(queries->pool, f->step->attention.page ? MAX_TOKENS : MAX_QUERIES));
}

pc_expr pc_is_decoding(const pc_flash *f) {
    bool follows_lengths = f->step->attention.end_key || f->mask.end->flags & PC_HAS_TENSOR;
    return pc_and(pc_bool(f->mask.end->pool, follows_lengths && choose_tiling(f, &(tiling){.blocks = 1})),
                  has_few_tokens(f));
}

void pc_offer_grouped(const pc_flash *f) {
    const pc_attention *a = &f->step->attention;
    pc_expr always = pc_bool(a->keys->pool, true), few = has_few_tokens(f);
    tiling t = {.blocks = 2};
    if ((pc_is_int(few, false) && !a->page) || !choose_tiling(f, &t))
        return;
    offer_tiling(f, t, few, false);
    if (a->page)
        offer_tiling(f, t, always, true);
    t.appends = pc_is_int(pc_is_decoding(f), false) ? t.appends : pc_find_appends(f);
    if (t.appends.absorbs)
        offer_tiling(f, t, few, false);
}

int pc_launch_short_runs(const pc_flash *f, pc_tactic *tactic) {
    tiling t = {.blocks = 2};
    int longest = 2 * ROWS / (int)PC_MIN(f->step->attention.group, ROWS);
    if (!choose_tiling(f, &t))
        return 0;
    launch_tiling(f, tactic, t, pc_int(f->step->attention.keys->pool, longest), false);
    return longest;
}
