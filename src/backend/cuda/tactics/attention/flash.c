/* The tactics of kernels/attention.cu. */
#include "backend/cuda/tactics/attention/attention.h"

/* As in the kernel. */
enum { BARRIER_BYTES = 64, BIAS_WINDOW = 1024 };

typedef struct tiling {
    bool warpgroups;
    int queries, keys, stages;
    bool mapped;
    int channels;
} tiling;

static int shared_bytes(const pc_flash *f, tiling t) {
    int k = pc_padded_row(f, f->features), v = pc_padded_row(f, t.channels);
    int biases =
        f->mask.kind == PC_BIAS_BY_KEY ? BIAS_WINDOW * (pc_is_const(f->mask.slope) ? 4 : 8) + BIAS_WINDOW / 4 + 8 : 0;
    return t.queries * k + t.stages * t.keys * (k + v) + BARRIER_BYTES + biases;
}

static int blocks_per_multiprocessor(const pc_flash *f, tiling t) {
    int registers =
        48 + t.channels / 2 + 3 * t.keys / 4 + (f->mask.kind >= PC_BIAS_BY_PAIR || f->element_bytes == 4 ? 40 : 0);
    int by_memory = pc_blocks_that_fit(f->offer->target, shared_bytes(f, t));
    int blocks = PC_MIN(65536 / (2 * t.queries * registers), by_memory);
    return PC_MAX(PC_MIN(blocks, 1024 / (2 * t.queries)), 1);
}

/* In microseconds, for 64 queries: a key's exponentials, and its products for each channel of keys and values. */
static const double KEY = 0.002, KEY_CHANNEL = 2e-5;
/* What a block waits for: its queries and results, and each tile's loads and barriers. */
static const double BLOCK_LATENCY = 0.8, TILE_LATENCY = 0.2, START = 1.2;
/* Of the lesser of latency and throughput, this much shows. */
static const double UNHIDDEN_SHARE = 0.3;
/* The general tactic loses a tie, and any tactic here loses to a decoding kernel. */
static const double WIDE_INDICES = 0.5, WHILE_DECODING = 1e3;

/* How many times as long as KEY and KEY_CHANNEL say. */
static double slowdown_of(const pc_flash *f, tiling t) {
    /* By how tiles are loaded and multiplied. Plain float32 takes three TF32 products. */
    static const double MAPPED_WGMMA = 1.1, WGMMA = 1.4, MMA = 2, TF32 = 5, FLOAT32 = 12;
    /* A large tile leaves room for fewer blocks, loads of single elements block, and a bias may be one for each score.
     */
    static const double LARGE_TILE = 1.25, ELEMENT_LOADS = 3, BIAS_BY_PAIR = 1.5;
    double in_16_bits = t.mapped ? MAPPED_WGMMA : t.warpgroups ? WGMMA : MMA;
    double slowdown = f->element_bytes == 2 ? in_16_bits : f->offer->tf32 ? TF32 : FLOAT32;
    slowdown *= t.queries > 128 || t.queries * t.keys > 8192 ? LARGE_TILE : 1;
    double loads = f->q.vectors && f->k.vectors && f->v.vectors ? 1 : ELEMENT_LOADS;
    return slowdown * (loads * (f->mask.kind >= PC_BIAS_BY_PAIR ? BIAS_BY_PAIR : 1));
}

/* A lone block is bound by the latency of each tile, and many by the multiprocessors' throughput. */
static pc_expr estimate(const pc_flash *f, tiling t, pc_expr blocks) {
    double per_key = slowdown_of(f, t) * (KEY + KEY_CHANNEL * (f->features + t.channels));
    pc_expr in_range = pc_share_in_range(f, t.queries + t.keys);
    pc_expr tiles = pc_ceil_divi(pc_likely_keys(f), t.keys);
    pc_expr keys = pc_min(pc_muli(tiles, t.keys), pc_addi(pc_likely_keys(f), t.keys / 2));
    pc_expr share = pc_ceil_divi(blocks, f->offer->target->multiprocessors);
    pc_expr waves = pc_ceil_divi(share, blocks_per_multiprocessor(f, t));
    pc_expr latency = pc_add(pc_real(waves, BLOCK_LATENCY), pc_add(pc_real(pc_mul(waves, tiles), TILE_LATENCY),
                                                                   pc_real(pc_mul(waves, keys), per_key)));
    pc_expr throughput = pc_real(pc_mul(share, keys), per_key * PC_MAX(t.queries, 48) / 64);
    throughput = pc_mul(throughput, in_range);
    return pc_add(pc_add(pc_max(latency, throughput), pc_real(pc_min(latency, throughput), UNHIDDEN_SHARE)),
                  pc_like(latency, START));
}

static bool offer_tiling(const pc_flash *f, tiling t, int channels, bool wide) {
    t.channels = channels;
    if (shared_bytes(f, t) > f->offer->target->shared_bytes)
        return false;
    const pc_step *step = f->step;
    const pc_attention *a = &step->attention;
    const pc_expr *dims = step->domain.dims;
    pc_tactic *tactic =
        pc_new_tactic(f->offer, "attention.%s.%dx%ds%d%s", t.warpgroups ? "wgmma" : "mma", t.queries, t.keys, t.stages,
                      wide       ? ".wide"
                      : t.mapped ? ".mapped"
                                 : "");
    if (!wide)
        tactic->guard = pc_and(pc_flash_fits_32_bits(f), pc_not(pc_is_decoding(f)));
    int longest_short_run = a->page ? pc_launch_short_runs(f, tactic) : 0;
    pc_survey survey = pc_launch_survey(f, tactic, wide);
    pc_writer *w = pc_writer_create(f->offer, wide);
    pc_write_define(w, "WARPGROUPS", t.warpgroups);
    pc_write_define(w, "MAPPED", t.mapped);
    pc_write_define(w, "STAGES", t.stages);
    pc_write_define(w, "BIAS_EARLY", pc_has_early_biases(f));
    pc_write_dim(w, "longest_short_run", pc_int(w->pool, longest_short_run));
    pc_write_tiles(f, w, t.queries, t.keys, t.channels);
    if (t.mapped)
        pc_write_maps(f, w, tactic, t.queries, t.keys);
    pc_write_score(f, w);
    pc_write_survey(&survey, w);

    pc_launch *launch = pc_writer_finish(w, tactic, "attention.cu", 2 * t.queries, blocks_per_multiprocessor(f, t));
    pc_expr blocks =
        pc_mul(pc_mul(dims[PC_VAR_BATCH], dims[PC_VAR_HEAD]),
               pc_mul(pc_ceil_divi(dims[PC_VAR_QUERY], t.queries), pc_ceil_divi(dims[PC_VAR_CHANNEL], t.channels)));
    /* Each long run may end in a tile that is not full. */
    pc_expr ragged = a->page
                         ? pc_min(pc_capacity(a->runs), pc_divi(pc_capacity(dims[PC_VAR_QUERY]), longest_short_run + 1))
                         : pc_int(blocks->pool, 0);
    pc_expr lines = pc_mul(dims[PC_VAR_HEAD], pc_ceil_divi(dims[PC_VAR_CHANNEL], t.channels));
    launch->grid[0] = pc_add(pc_capacity(blocks), pc_mul(ragged, pc_capacity(lines)));
    launch->shared_bytes = shared_bytes(f, t);
    tactic->estimate = pc_add(estimate(f, t, blocks), pc_number(blocks->pool, PC_F64, wide ? WIDE_INDICES : 0));
    tactic->estimate = pc_add(tactic->estimate, pc_real(pc_is_decoding(f), WHILE_DECODING));
    if (survey.runs)
        tactic->estimate = pc_add(tactic->estimate, survey.microseconds);
    return true;
}

void pc_offer_attention(pc_offer *offer) {
    static const tiling hopper[] = {{true, 64, 64, 2, true},  {true, 64, 64, 3, true}, {true, 64, 128, 2, true},
                                    {true, 128, 64, 3, true}, {true, 64, 64, 2},       {true, 64, 128, 2},
                                    {true, 128, 64, 3}};
    static const tiling portable[] = {{false, 64, 64, 2}, {false, 128, 64, 3}, {false, 32, 128, 2}, {false, 64, 32, 2}};
    static const tiling general[] = {{false, 64, 32, 2}, {false, 16, 32, 2}};
    pc_flash f;
    if (!pc_read_flash(offer, &f))
        return;
    offer->idles_in_trials = pc_idles_in_trials(&f);
    pc_offer_grouped(&f);
    pc_offer_pipelined(&f);
    pc_offer_resident(&f);
    bool paged = offer->step->attention.page != NULL;
    /* Long float32 keys leave some cards room for only a narrow slice of the values. */
    tiling least = general[PC_COUNT(general) - 1];
    least.channels = pc_tile_channels(f.v.width);
    while (least.channels > 16 && shared_bytes(&f, least) > offer->target->shared_bytes)
        least.channels = pc_tile_channels(least.channels / 2);
    int channels = least.channels;
    bool half = f.element_bytes == 2, light = channels <= 64 && f.mask.kind <= PC_BIAS_BY_KEY;
    for (int i = 0; i < PC_COUNT(hopper) && half && offer->target->hopper && !paged; i++)
        if ((light || hopper[i].keys == 64) && (!hopper[i].mapped || pc_has_mappable_rows(&f)))
            offer_tiling(&f, hopper[i], channels, false);
    for (int i = 0; i < PC_COUNT(portable); i++)
        if (portable[i].keys <= (half && light ? 128 : 64))
            offer_tiling(&f, portable[i], channels, false);
    for (int i = 0; i < PC_COUNT(general) && !paged; i++)
        if (offer_tiling(&f, general[i], channels, true))
            return;
}
