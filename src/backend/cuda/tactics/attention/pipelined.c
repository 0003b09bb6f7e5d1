/* The tactics of kernels/attention_hopper.cu. */
#include "backend/cuda/tactics/attention/attention.h"

/* As in the kernel. */
enum { GROUP = 128, NOTES = 8, NOTE_BYTES = 64, BARRIER_BYTES = 256, CELL = 64, MAX_STAGES = 4 };
/* The keys and values of a section of the heads should stay in the L2 cache, while as many queries and results pass. */
enum { SECTION_BYTES = 4 << 20, FINAL_SECTION_BYTES = 16 << 20 };

typedef struct tiling {
    int consumers, keys;
    int channels, stages, query_stages;
    pc_score_terms terms;
} tiling;

static int shared_bytes(const pc_flash *f, tiling t) {
    int by_key = f->mask.kind == PC_BIAS_BY_KEY ? (pc_is_const(f->mask.slope) ? 1 : 2) : t.terms.key != NULL;
    int pairs = t.terms.pair ? 64 * t.consumers * 2 : 0, row = pc_padded_row(f, f->features);
    return t.query_stages * 64 * t.consumers * row + t.stages * t.keys * (row + pc_padded_row(f, t.channels) + pairs) +
           BARRIER_BYTES + NOTES * (NOTE_BYTES + (by_key ? 4 * t.keys * by_key + 16 : 0));
}

/* The most keys that one copy brings. It stays in a page. */
static int box_keys(const pc_flash *f, tiling t) {
    int keys = t.keys;
    while (f->step->attention.page && f->step->attention.page_size % keys)
        keys /= keys % 2 ? keys : 2;
    return keys;
}

static int producer_registers(tiling t) {
    return t.consumers == 1 ? 0 : t.consumers == 2 ? 56 : 32;
}

static int consumer_registers(tiling t) {
    return t.consumers == 1 ? 248 : t.consumers == 2 ? 224 : 160;
}

/* Gives the tiling the widest slice of the channels, and then the most stages, that it has room for. */
static bool complete(const pc_flash *f, tiling *t) {
    static const int widths[] = {16, 32, 48, 64, 96, 128, 160, 192, 256};
    for (int slices = 1; slices <= 4; slices *= 2) {
        int width = 0;
        while (width < PC_COUNT(widths) - 1 && widths[width] * slices < f->v.width)
            width++;
        t->channels = widths[width];
        if (t->channels / 2 + t->keys * 3 / 4 + 32 > consumer_registers(*t))
            continue;
        for (t->query_stages = 2; t->query_stages; t->query_stages--)
            for (t->stages = MAX_STAGES; t->stages >= 2; t->stages--)
                if (shared_bytes(f, *t) <= f->offer->target->shared_bytes)
                    return slices == 1 || t->channels >= 128;
    }
    return false;
}

static pc_arg heads_within(const pc_flash *f, int64_t bytes) {
    const pc_attention *a = &f->step->attention;
    pc_expr one = pc_like(a->keys, 1);
    pc_expr head_bytes = pc_muli(pc_max(pc_capacity(a->keys), one), 2 * (f->k.width + f->v.width));
    pc_expr heads = pc_muli(pc_max(pc_div(pc_int(one->pool, bytes), head_bytes), one), a->group);
    return (pc_arg){.kind = PC_ARG_VALUE, .value = pc_min(heads, pc_like(one, 1024))};
}

static void write_schedule(const pc_flash *f, pc_writer *w, bool uneven) {
    pc_write_define(w, "UNEVEN", uneven);
    pc_write_arg(w, "u32", "section", heads_within(f, SECTION_BYTES));
    pc_write_arg(w, "u32", "final_section", heads_within(f, FINAL_SECTION_BYTES));
    pc_write_arg(w, "u32 *", "tickets", (pc_arg){.kind = PC_ARG_COUNTERS, .value = pc_int(w->pool, 1)});
}

/* In microseconds, for 64 x 64 scores: the products for each channel, which narrow instructions make less well, and the
 * exponentials, with a factor for a bias on each score. */
static const double CHANNEL = 0.001, NARROW_CHANNEL = 0.0012, WEIGHING = 0.17, BIAS_BY_PAIR = 1.6;
/* The share of the lesser of those that shows. The more consumers take turns, the more of it they hide. */
static const double ONE_EXPOSED = 0.9, TWO_EXPOSED = 0.5, THREE_EXPOSED = 0.27;
/* A tile's barriers; a task's queries and results; and the launch, which with pages follows one for the short runs. */
static const double TILE_LATENCY = 0.04, TASK_LATENCY = 1.2, START = 2.3, START_WITH_PAGES = 6.3;

/* A tile of 64 x 64 scores takes the longer of its products and its exponentials, and part of the other. */
static pc_expr estimate(const pc_flash *f, tiling t, pc_expr tasks) {
    double products = (f->features + t.channels) * (t.keys < 128 ? NARROW_CHANNEL : CHANNEL);
    double weighing = WEIGHING * (f->mask.kind >= PC_BIAS_BY_PAIR ? BIAS_BY_PAIR : 1);
    double exposed = t.consumers == 1 ? ONE_EXPOSED : t.consumers == 2 ? TWO_EXPOSED : THREE_EXPOSED;
    double per_tile = (PC_MAX(products, weighing) + exposed * PC_MIN(products, weighing)) * t.consumers * t.keys / 64;
    const pc_attention *a = &f->step->attention;
    pc_expr keys = pc_likely_keys(f);
    pc_expr tiles = pc_mul(pc_real(pc_ceil_divi(keys, t.keys), per_tile + TILE_LATENCY),
                           pc_share_in_range(f, 64 * t.consumers + t.keys));
    pc_expr waves = pc_real(pc_ceil_divi(tasks, f->offer->target->multiprocessors), 1);
    return pc_add(pc_mul(waves, pc_add(tiles, pc_like(tiles, TASK_LATENCY))),
                  pc_like(tiles, a->page ? START_WITH_PAGES : START));
}

static void offer_tiling(const pc_flash *f, tiling t) {
    const pc_expr *dims = f->step->domain.dims;
    pc_tactic *tactic = pc_new_tactic(f->offer, "attention.pipelined.%dx%d", 64 * t.consumers, t.keys);
    const pc_attention *a = &f->step->attention;
    tactic->guard = pc_and(pc_flash_fits_32_bits(f), pc_not(pc_is_decoding(f)));
    int longest_short_run = a->page ? pc_launch_short_runs(f, tactic) : 0;
    pc_survey survey = t.keys > CELL && t.keys % CELL ? (pc_survey){0} : pc_launch_survey(f, tactic, false);

    pc_writer *w = pc_writer_create(f->offer, false);
    pc_write_define(w, "CONSUMERS", t.consumers);
    pc_write_define(w, "STAGES", t.stages);
    pc_write_define(w, "QUERY_STAGES", t.query_stages);
    pc_write_define(w, "PRODUCER_REGISTERS", producer_registers(t));
    pc_write_define(w, "CONSUMER_REGISTERS", consumer_registers(t));
    pc_write_define(w, "BOX", box_keys(f, t));
    pc_write_define(w, "RANGES_EARLY", pc_has_early_ranges(f));
    pc_write_dim(w, "longest_short_run", pc_int(w->pool, longest_short_run));
    pc_write_tiles(f, w, 64 * t.consumers, t.keys, t.channels);
    pc_write_maps(f, w, tactic, 64 * t.consumers, box_keys(f, t));
    bool has_room = t.query_stages > 1 && pc_padded_row(f, t.channels) <= pc_padded_row(f, f->features);
    /* A box is a whole panel, which a slice must not leave. */
    has_room &= t.channels >= f->v.width || t.channels % 64 == 0;
    pc_write_define(w, "MAPPED_RESULTS", has_room && pc_write_mapped_results(f, w, 16));
    pc_write_score_terms(f, w, &t.terms, 64 * t.consumers);
    pc_write_survey(&survey, w);
    write_schedule(f, w, pc_is_ranged(f) || survey.runs);

    int threads = GROUP * t.consumers + (producer_registers(t) ? GROUP : 32);
    pc_launch *launch = pc_writer_finish(w, tactic, "attention_hopper.cu", threads, 1);
    pc_expr tasks =
        pc_mul(pc_mul(dims[PC_VAR_BATCH], dims[PC_VAR_HEAD]), pc_mul(pc_ceil_divi(dims[PC_VAR_QUERY], 64 * t.consumers),
                                                                     pc_ceil_divi(dims[PC_VAR_CHANNEL], t.channels)));
    launch->grid[0] = pc_min(pc_capacity(a->page ? pc_mul(tasks, a->runs) : tasks),
                             pc_int(tasks->pool, f->offer->target->multiprocessors));
    launch->shared_bytes = shared_bytes(f, t);
    tactic->estimate = estimate(f, t, tasks);
    if (survey.runs)
        tactic->estimate = pc_add(tactic->estimate, survey.microseconds);
}

void pc_offer_pipelined(const pc_flash *f) {
    static const tiling tilings[] = {{2, 128}, {3, 128}, {2, 64}, {3, 64}, {1, 64}, {1, 32}};
    if (!pc_has_mappable_rows(f))
        return;
    for (int i = 0; i < PC_COUNT(tilings); i++) {
        tiling t = tilings[i];
        t.terms = pc_find_score_terms(f);
        if (t.terms.pair && (t.keys % 64 || !complete(f, &t)))
            t.terms = (pc_score_terms){0};
        if ((t.keys > 32 || f->features > 256) && box_keys(f, t) % 16 == 0 && complete(f, &t))
            offer_tiling(f, t);
    }
}
