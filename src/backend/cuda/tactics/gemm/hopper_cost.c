/* What a configuration of kernels/gemm_hopper.cu should cost. Times are microseconds on an H100 or an H200, and
 * `bench/products.py tactics` prints how far the estimates are from the timings. */
#include "backend/cuda/tactics/gemm/hopper.h"

#include <math.h>

/* ---- A step: 128 bytes of the depth of one tile ---- */

/* A multiprocessor takes in about 128 bytes a nanosecond from the L2 cache. Threads that gather are a fifth slower
 * than the copy engine. A line that a pair shares costs each of them two thirds. */
static const double MAPPED_LINE = 1e-3, GATHERED_LINE = 1.2e-3, SHARED_LINE_FACTOR = 0.67;
/* The producer's four warps need about 150 instructions for a line of weights that they widen, and cannot begin the
 * next step before its codes have come from the L2 cache. */
static const double WIDENED_LINE = 3.1e-3, WIDENED_STEP_LATENCY = 0.35;
/* For each result. The tensor cores take 1/32 of a cycle, and the clock falls once all of them are busy for long. */
static const double PRODUCT_IN_BURSTS = 1.7e-5, PRODUCT_SUSTAINED = 1.93e-5;
/* Each block of a pair also waits for the other's consumers. */
static const double PAIRING = 1.01;
/* Loads and products compete for shared memory, so the shorter is not hidden altogether. */
static const double UNHIDDEN_SHARE = 0.04;
/* Where taps slide, shared memory sets the pace: for each line that is written or read. Every 64 rows read the weights.
 */
static const double SHARED_MEMORY_LINE = 5.1e-4;
/* With only two buffers, the loads that slide are not hidden. */
static const double TWO_BUFFERS = 1.3;
/* Four dependent wgmma instructions and a barrier. */
static const double SHORTEST_STEP = 0.085;
/* For each row of a consumer that sums it for a norm. */
static const double STATISTICS_ROW = 1.6e-3;
/* The tensor cores idle while a consumer adds up promoted sums, unless another keeps them busy. */
static const double PROMOTION_ALONE = 1.6, PROMOTION_TOGETHER = 1.1;

static double step_time(const pc_hopper_product *h, const pc_hopper_configuration *c, const pc_tiling *tiling) {
    const double short_copies = (pc_copying_cost(&h->product, &h->product.a) - 1) * c->rows +
                                (pc_copying_cost(&h->product, &h->product.b) - 1) * c->columns;
    const double lines = pc_step_lines(h, c) + short_copies - (c->paired ? 1 - SHARED_LINE_FACTOR : 0) * c->columns;
    double loads = lines * (pc_gathers(tiling) ? GATHERED_LINE : MAPPED_LINE);
    if (tiling->b == PC_WIDENING)
        loads = PC_MAX(c->columns * WIDENED_LINE, WIDENED_STEP_LATENCY);
    const double each = c->schedule == PC_SINGLE ? PRODUCT_IN_BURSTS : PRODUCT_SUSTAINED;
    double products = PC_MAX(c->rows, 64) * pc_wgmma_columns(c, tiling) * each * (c->paired ? PAIRING : 1);
    if (h->taps > 1) {
        const double depth = h->taps * pc_slices(h) / 4.0, read = depth * PC_MAX(c->rows, 64) / 64 * (64 + c->columns);
        products = PC_MAX(depth * products, (read + lines) * SHARED_MEMORY_LINE);
    }
    if (h->taps > 1 && tiling->stages < 3 && h->steps->hi > 4 * c->split)
        products *= TWO_BUFFERS;
    if (pc_promotes_sums(h, c))
        products *= c->schedule == PC_TOGETHER ? PROMOTION_TOGETHER : PROMOTION_ALONE;
    const double step = PC_MAX(loads, products) + UNHIDDEN_SHARE * PC_MIN(loads, products);
    const bool lanes_sum_rows = tiling->statistics && !pc_lines_of_ones(c, tiling);
    return PC_MAX(step, SHORTEST_STEP) + (lanes_sum_rows ? STATISTICS_ROW * pc_consumer_rows(c) : 0);
}

/* ---- The epilogue of one tile ---- */

/* For each result. A store with its address, and each byte that is fetched, count as so many instructions. */
static const double INSTRUCTION = 2.7e-6, STORE_INSTRUCTIONS = 16, FETCHED_BYTE_INSTRUCTIONS = 3;
/* A cluster's sums: the latency of their way between blocks, and each that a warpgroup sends. */
static const double EXCHANGE_LATENCY = 0.45, EXCHANGED_SUM = 1.1e-4;
/* From a row's sums to its statistics. */
static const double STATISTICS_LATENCY = 0.15;

static double epilogue_time(const pc_gemm *product, const pc_hopper_configuration *c, const pc_tiling *tiling) {
    const double sums = c->rows * c->columns, results = sums / product->parts / c->split;
    const double instructions = product->epilogue_instructions + STORE_INSTRUCTIONS / tiling->width +
                                FETCHED_BYTE_INSTRUCTIONS * product->fetched_bytes;
    const double exchange = c->split > 1 ? EXCHANGE_LATENCY + EXCHANGED_SUM * sums / pc_consumers(c) : 0;
    return results * instructions * INSTRUCTION + exchange + (tiling->statistics ? STATISTICS_LATENCY : 0);
}

/* ---- The tail ---- */

/* Adding up one share of a tile takes as long as this many steps. */
static const double SHARE_STEPS = 4;

pc_hopper_tail pc_find_tail(const pc_hopper_product *h, const pc_hopper_configuration *c) {
    pc_pool *pool = h->product.pool;
    const int room = h->product.offer->target->multiprocessors / pc_cluster_blocks(c);
    const pc_expr one = pc_int(pool, 1), most = pc_int(pool, (int64_t)sqrt((double)h->steps->value.i / SHARE_STEPS));
    const pc_expr left = pc_modi(pc_count_jobs(&h->product, c, false), room);
    const pc_expr shares = pc_max(pc_min(pc_div(pc_int(pool, room), pc_max(left, one)), most), one);
    return (pc_hopper_tail){pc_select(pc_lt(one, shares), left, pc_int(pool, 0)), shares};
}

/* In rounds. It is more than the adding up, since a round that leaves most multiprocessors idle is a quick one. */
static const double SHARING = 0.4;

/* What sharing changes, in rounds. With no other round, nothing hides the adding up. */
static pc_expr tail_rounds(const pc_hopper_product *h, const pc_hopper_configuration *c, pc_expr rounds) {
    const pc_hopper_tail tail = pc_find_tail(h, c);
    const pc_expr one = pc_like(rounds, 1), shares = pc_cast(PC_F64, tail.shares);
    const pc_expr shared = pc_cast(PC_F64, pc_min(tail.tiles, pc_like(tail.tiles, 1)));
    const pc_expr adding = pc_affine(shares, SHARE_STEPS / (double)h->steps->value.i, SHARING);
    return pc_add(pc_mul(shared, pc_sub(pc_div(one, shares), one)),
                  pc_select(pc_lt(one, rounds), pc_like(one, SHARING), adding));
}

/* ---- The kernel ---- */

/* Blocks that share a multiprocessor get in each other's way. Those that must wait for room start with nothing in
 * flight: each further wave costs so many main loops more, and a block's start. */
static const double CROWDING = 1.04, LATER_WAVE_LOOPS = 1.3, LATER_WAVE_START = 0.05;
/* A cluster starts only when there is room for all of its blocks at once. */
static const double LATER_CLUSTER_START = 2;
/* A consumer that takes turns finishes its tile alone. Nothing hides the waits of the last, which costs so many more.
 */
static const double LONE_EPILOGUE = 1.5, LAST_EPILOGUE = 1.4;
/* With more sums than this, an epilogue of more instructions than that has too few registers, and holds up the turns.
 */
static const double MOST_UNCRAMPED_SUMS = 128 * 128, MOST_UNCRAMPED_INSTRUCTIONS = 8, CRAMPING = 1.17;
/* A large tile leaves few registers, and each load that could not be fetched ahead is waited for. */
static const double FETCH_LATENCY = 0.3;

static double fetching_time(const pc_gemm *product, const pc_hopper_configuration *c, const pc_tiling *tiling) {
    const int pieces =
        (tiling->two_passes ? 2 : 1) * c->columns / product->parts / (4 * tiling->width * tiling->traders);
    const bool fetches = c->split == 1 && product->fetched_bytes + product->fetched_column_bytes;
    const int waits = fetches ? (pieces - 1) / tiling->fetch_ahead : 0;
    return FETCH_LATENCY * waits;
}

static pc_expr compute_time(const pc_hopper_product *h, const pc_hopper_configuration *c, const pc_tiling *tiling) {
    const pc_gemm *product = &h->product;
    const int usable = pc_cluster_room(product->offer->target, pc_cluster_blocks(c));
    const pc_expr clusters = pc_count_jobs(product, c, false);
    const pc_expr blocks = pc_muli(clusters, pc_cluster_blocks(c));
    pc_expr rounds = pc_cast(PC_F64, pc_ceil_divi(blocks, usable));
    if (c->tail)
        rounds = pc_add(rounds, tail_rounds(h, c, rounds));
    const pc_expr loop = pc_affine(pc_ceil_divi(h->steps, c->split), step_time(h, c, tiling), 0);
    const pc_expr epilogue = pc_like(loop, epilogue_time(product, c, tiling));
    const double restart = c->split > 1 ? LATER_CLUSTER_START : 0;
    if (c->schedule == PC_TOGETHER) {
        const pc_expr tile = pc_affine(pc_add(loop, epilogue), 1, fetching_time(product, c, tiling) + restart);
        return pc_affine(pc_mul(rounds, tile), 1, -restart);
    }
    if (c->schedule == PC_ALTERNATE) {
        /* Each consumer has two turns' time for its main loop and its epilogue. */
        const pc_expr tile = pc_add(loop, pc_affine(epilogue, LONE_EPILOGUE, fetching_time(product, c, tiling)));
        const pc_expr last = pc_add(tile, pc_affine(epilogue, LAST_EPILOGUE, 0));
        const pc_expr time = pc_add(pc_mul(pc_affine(rounds, 1, -1), pc_max(loop, pc_affine(tile, 0.5, 0))), last);
        const bool cramped = c->rows * c->columns > MOST_UNCRAMPED_SUMS &&
                             product->epilogue_instructions / product->parts > MOST_UNCRAMPED_INSTRUCTIONS;
        return cramped ? pc_affine(time, CRAMPING, 0) : time;
    }
    const pc_expr overlapped = pc_add(pc_mul(rounds, pc_max(loop, epilogue)), pc_min(loop, epilogue));
    const pc_expr later_waves = pc_affine(pc_ceil_divi(blocks, (int64_t)usable * c->blocks), 1, -1);
    return pc_add(pc_affine(overlapped, CROWDING, 0),
                  pc_mul(later_waves, pc_affine(loop, LATER_WAVE_LOOPS, LATER_WAVE_START + restart)));
}

/* All multiprocessors together get no more than this from the L2 cache, which is what holds back narrow tiles. */
static const double CACHE_BYTES = 13e6;

/* The same for the pixels of windows, and for any lines that the copy engine must fill up with zeros. */
static const double WINDOW_BYTES = 7e6;

static pc_expr cache_time(const pc_hopper_product *h, const pc_hopper_configuration *c) {
    const pc_gemm *product = &h->product;
    const double weights =
        h->taps * c->columns * pc_weight_bytes(product) / product->element_bytes / (c->paired ? 2 : 1);
    const pc_expr steps = pc_mul(pc_count_tiles(product, c->rows, c->columns, false), h->steps);
    const double rows = pc_first_lines(h, c->rows), slow = !h->windows ? 0 : pc_slices(h) < 4 ? rows + weights : rows;
    return pc_affine(steps, PC_MAX((rows + weights) / CACHE_BYTES, slow / WINDOW_BYTES) * PC_GEMM_ROW_BYTES, 0);
}

/* Of a product's bytes this share misses the L2 cache, or is not loaded before the wait. */
static const double UNCACHED_SHARE = 0.62;
/* Of the lesser of the two times, this much shows. */
static const double UNOVERLAPPED_SHARE = 0.63;
/* From the previous kernel's end to the first product. A large block cannot set up beside it, and a pair must meet. */
static const double START = 1.06, LARGE_BLOCK_START = 0.1, PAIR_START = 0.3;

/* However little it does, a block that makes one tile lives so long, and those that find no room wait for its end. */
static const double SHORTEST_BLOCK = 1.05;

static pc_expr turnover_time(const pc_hopper_product *h, const pc_hopper_configuration *c) {
    const pc_expr blocks = pc_muli(pc_count_tiles(&h->product, c->rows, c->columns, false), c->split);
    const pc_expr waves = pc_ceil_divi(blocks, (int64_t)h->product.offer->target->multiprocessors * c->blocks);
    return pc_affine(waves, SHORTEST_BLOCK, 0);
}

pc_expr pc_hopper_estimate(const pc_hopper_product *h, const pc_hopper_configuration *c, const pc_tiling *tiling) {
    const pc_expr compute = pc_max(compute_time(h, c, tiling), cache_time(h, c));
    const pc_expr memory = pc_affine(pc_memory_time(&h->product), UNCACHED_SHARE, 0);
    const double start = START + (c->schedule == PC_SINGLE ? 0 : LARGE_BLOCK_START) + (c->paired ? PAIR_START : 0);
    const pc_expr time = pc_add(pc_max(compute, memory), pc_affine(pc_min(compute, memory), UNOVERLAPPED_SHARE, start));
    return c->schedule == PC_SINGLE ? pc_max(time, turnover_time(h, c)) : time;
}
