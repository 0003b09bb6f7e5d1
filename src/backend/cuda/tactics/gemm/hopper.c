/* The tactics of kernels/gemm_hopper.cu: its configurations, and how each shares out registers and shared memory. */
#include "backend/cuda/tactics/gemm/hopper.h"

typedef pc_hopper_configuration configuration;

// clang-format off
static const configuration configurations[] = {
    {32, 16, PC_SINGLE, 2, 1}, {32, 32, PC_SINGLE, 2, 1}, {32, 64, PC_SINGLE, 2, 1}, {32, 128, PC_SINGLE, 2, 1},
    {64, 16, PC_SINGLE, 2, 1}, {64, 32, PC_SINGLE, 2, 1}, {64, 48, PC_SINGLE, 2, 1}, {64, 64, PC_SINGLE, 2, 1},
    {64, 96, PC_SINGLE, 2, 1}, {64, 128, PC_SINGLE, 2, 1}, {64, 128, PC_SINGLE, 3, 1},
    {128, 64, PC_SINGLE, 2, 1}, {128, 96, PC_SINGLE, 2, 1},
    {32, 32, PC_SINGLE, 2, 2}, {32, 64, PC_SINGLE, 2, 2}, {64, 32, PC_SINGLE, 2, 2}, {64, 64, PC_SINGLE, 2, 2},
    {64, 96, PC_SINGLE, 2, 3}, {64, 96, PC_SINGLE, 2, 4}, {64, 96, PC_SINGLE, 2, 5}, {64, 128, PC_SINGLE, 2, 4},
    {32, 32, PC_SINGLE, 2, 4}, {32, 64, PC_SINGLE, 2, 4}, {64, 32, PC_SINGLE, 2, 4}, {64, 64, PC_SINGLE, 2, 4},
    {32, 32, PC_SINGLE, 2, 8}, {64, 32, PC_SINGLE, 2, 8},
    {128, 64, PC_TOGETHER, 1, 1}, {128, 96, PC_TOGETHER, 1, 1}, {128, 128, PC_TOGETHER, 1, 1},
    {128, 160, PC_TOGETHER, 1, 1}, {128, 192, PC_TOGETHER, 1, 1}, {128, 256, PC_TOGETHER, 1, 1},
    {256, 128, PC_TOGETHER, 1, 1},
    {128, 128, PC_TOGETHER, 1, 1, true}, {128, 192, PC_TOGETHER, 1, 1, true}, {128, 256, PC_TOGETHER, 1, 1, true},
    {256, 96, PC_TOGETHER, 1, 1},
    {128, 64, PC_TOGETHER, 1, 2}, {128, 96, PC_TOGETHER, 1, 2}, {128, 128, PC_TOGETHER, 1, 2},
    {128, 96, PC_TOGETHER, 1, 3}, {128, 64, PC_TOGETHER, 1, 4},
    {128, 64, PC_ALTERNATE, 1, 1}, {128, 96, PC_ALTERNATE, 1, 1}, {128, 128, PC_ALTERNATE, 1, 1},
    {128, 160, PC_ALTERNATE, 1, 1}, {128, 192, PC_ALTERNATE, 1, 1}, {256, 64, PC_ALTERNATE, 1, 1},
    {256, 16, PC_ALTERNATE, 1, 1}, {256, 32, PC_ALTERNATE, 1, 1}, {128, 32, PC_ALTERNATE, 1, 1},
    {128, 128, PC_ALTERNATE, 1, 1, true}, {128, 192, PC_ALTERNATE, 1, 1, true},
    {64, 256, PC_ALTERNATE, 1, 1, true},
    {128, 128, PC_ALTERNATE, 1, 1, .tail = true},
    {128, 96, PC_ALTERNATE, 1, 1, true}, {128, 160, PC_ALTERNATE, 1, 1, true},
    {128, 160, PC_TOGETHER, 1, 1, true}, {256, 160, PC_TOGETHER, 1, 1}, {256, 160, PC_TOGETHER, 1, 1, true},
    {192, 64, PC_TOGETHER, 1, 1}, {192, 96, PC_TOGETHER, 1, 1}, {192, 128, PC_TOGETHER, 1, 1},
    {192, 160, PC_TOGETHER, 1, 1}, {192, 192, PC_TOGETHER, 1, 1},
    {192, 128, PC_TOGETHER, 1, 1, true}, {192, 160, PC_TOGETHER, 1, 1, true}, {192, 192, PC_TOGETHER, 1, 1, true},
    {128, 160, PC_TOGETHER, 1, 2}, {128, 128, PC_TOGETHER, 1, 3}, {128, 160, PC_TOGETHER, 1, 3},
    {192, 96, PC_TOGETHER, 1, 2},
};
// clang-format on

enum { WARPGROUP = 128, MOST_STAGES = 16 };
/* Steps. Adding up the shares of a shorter tile takes longer than sharing it saves. */
enum { SHORTEST_TAIL = 32 };

static bool makes_one_tile(const configuration *c) {
    return c->schedule == PC_SINGLE || c->split > 1;
}

/* The tensor cores keep about 14 bits of an fp8 sum, and 1024 terms of one sign lose 1.5%. Promoting takes twice the
 * registers, so it is left out where that is below the rounding of the results, which are in fp8 themselves. */
bool pc_promotes_sums(const pc_hopper_product *h, const pc_hopper_configuration *c) {
    const pc_gemm *product = &h->product;
    int64_t most_steps = 1024 / PC_GEMM_ROW_BYTES;
    for (int i = 0; i < product->store_count; i++) {
        const precast_dtype stored = product->stores[i].tensor->dtype;
        most_steps = pc_is_code(stored) && pc_is_float(stored) ? most_steps : 1;
    }
    return product->element_bytes == 1 && pc_is_float(product->dtype) && h->steps->hi > most_steps * c->split;
}

/* ---- Registers ---- */

/* A thread of a warpgroup, and one of each of the others, have 512 in all. Registers come in eights. */
enum { REGISTERS = 512 };
/* A consumer needs so many beside its sums and what its epilogue fetches. More sums than those leave it cramped. */
enum { WORKING_REGISTERS = 32, MOST_SUMS_AT_EASE = 96 };
enum { MOST_FETCHED_REGISTERS = 72, BEARABLE_SHORTFALL = 16 };

/* What each thread of a large block starts with. */
static int equal_share(const configuration *c) {
    return REGISTERS / (pc_consumers(c) + 1) / 8 * 8;
}

static int sums(const configuration *c) {
    return pc_consumer_rows(c) * c->columns / WARPGROUP;
}

static int sum_registers(const pc_hopper_product *h, const configuration *c) {
    return pc_promotes_sums(h, c) ? 2 * sums(c) : sums(c);
}

/* The rows that a lane finishes in one pass. */
static int lane_lines(const configuration *c, const pc_tiling *tiling) {
    return pc_consumer_rows(c) / (tiling->two_passes ? 64 : 32) * tiling->traders;
}

static int lane_pieces(const pc_gemm *product, const configuration *c, const pc_tiling *tiling) {
    return c->columns / product->parts / (4 * tiling->width * tiling->traders);
}

/* Whether a consumer would have to wait for a residual that it had no room to fetch during the main loop. */
static bool lacks_room_to_fetch(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const int fetched = pc_fetch_registers(&h->product, tiling->width, lane_lines(c, tiling));
    return !makes_one_tile(c) && h->product.fetched_bytes &&
           sum_registers(h, c) + WORKING_REGISTERS + fetched * lane_pieces(&h->product, c, tiling) > equal_share(c);
}

/* What the producer keeps where it gives registers to the consumers, and otherwise 0. */
static int producer_registers(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const bool has_room = sum_registers(h, c) + MOST_FETCHED_REGISTERS <= equal_share(c);
    if (pc_consumers(c) == 1 || (has_room && !lacks_room_to_fetch(h, c, tiling)))
        return 0;
    return tiling->b == PC_WIDENING ? 104 : pc_gathers(tiling) ? 72 : pc_consumers(c) == 2 ? 40 : 32;
}

/* A producer that only drives the copy engine is one warp. */
static int threads(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    return WARPGROUP * pc_consumers(c) + (pc_gathers(tiling) || producer_registers(h, c, tiling) ? WARPGROUP : 32);
}

static int consumer_registers(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const int producer = producer_registers(h, c, tiling);
    const int warpgroups = (c->blocks * threads(h, c, tiling) + WARPGROUP - 1) / WARPGROUP;
    return (producer ? (warpgroups * equal_share(c) - producer) / pc_consumers(c) : REGISTERS / warpgroups) / 8 * 8;
}

static int spare_registers(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const int ones = (pc_wgmma_columns(c, tiling) - c->columns) / 2;
    return consumer_registers(h, c, tiling) - sum_registers(h, c) - ones - WORKING_REGISTERS;
}

/* ---- Shared memory ---- */

static int shared_bytes(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling, int stages) {
    enum { STAGE_BARRIER_BYTES = 16, OTHER_BARRIER_BYTES = 24 };
    const int parcel_bytes = 32 * h->product.parts * tiling->width * 4,
              parcels = c->rows * c->columns * 4 / parcel_bytes;
    const int inbox = c->split > 1 ? (parcels + c->split - 1) / c->split * c->split * parcel_bytes : 0;
    /* wgmma reads 64 rows of even a lower tile. */
    const int overhang = PC_MAX(64 - c->rows - c->columns, 0) * PC_GEMM_ROW_BYTES;
    const int stage = (pc_step_lines(h, c) + pc_lines_of_ones(c, tiling)) * PC_GEMM_ROW_BYTES + STAGE_BARRIER_BYTES;
    return stages * stage + inbox + OTHER_BARRIER_BYTES + overhang;
}

static int shared_budget(const pc_hopper_product *h, const configuration *c) {
    enum { KIB = 1024, RESERVED = PC_RESERVED_SHARED_BYTES };
    const int share = (h->product.offer->target->shared_bytes + RESERVED) / c->blocks - RESERVED;
    if (c->schedule == PC_SINGLE || !h->product.fetched_bytes || h->taps > 1 || h->steps->hi > 16)
        return share;
    /* After a short loop the epilogue's loads count. They need room in the L1 cache, which is what shared memory leaves
     * when it has taken the next of 132, 164, 196 and 228 KiB. */
    const int carved = h->steps->hi <= 4 && sums(c) <= 128 && c->columns <= 128 ? 132
                       : c->rows * c->columns <= 128 * 192                      ? 164
                                                                                : 196;
    return PC_MIN(share, carved * KIB - RESERVED);
}

static int choose_stages(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    int stages = MOST_STAGES;
    if (makes_one_tile(c) && h->steps->hi < (int64_t)stages * c->split)
        stages = (int)(h->steps->hi + c->split - 1) / c->split;
    while (stages && shared_bytes(h, c, tiling, stages) > shared_budget(h, c))
        stages--;
    return stages;
}

/* Where a block's tiles all have the same columns, and a lap of the ring is a whole number of tiles, each buffer would
 * get the same weights again. So they stay. */
static void keep_weights(const pc_hopper_product *h, const configuration *c, pc_tiling *tiling) {
    enum { FEWEST_STAGES = 4 };
    const pc_gemm *product = &h->product;
    if (makes_one_tile(c) || c->paired || c->tail || h->taps > 1 || !pc_is_int(product->batches, 1) ||
        !pc_is_const(product->columns) || !pc_is_const(h->steps))
        return;
    const int64_t across = pc_ceil_divi(product->columns, c->columns / product->parts)->value.i;
    const int stages = (int)(tiling->stages / h->steps->value.i * h->steps->value.i);
    if (stages < FEWEST_STAGES || product->offer->target->multiprocessors % across ||
        across > pc_panel_tiles(product, c->columns))
        return;
    tiling->stages = stages;
    tiling->keeps_weights = true;
}

/* ---- Which configurations serve ---- */

/* A pair loads halves, unless those would part the columns that the widest stores need shuffled together. */
static int box_columns(const pc_gemm *product, const configuration *c) {
    enum { SHUFFLED = 32 };
    if (c->paired && product->parts == 1 && c->columns % (2 * SHUFFLED) == SHUFFLED)
        return SHUFFLED;
    return c->paired || product->parts > 1 ? c->columns / 2 : c->columns;
}

/* A map shuffles whole runs of four lanes' columns. */
static int mapped_width(const pc_hopper_product *h, int width) {
    while (h->b.possible && width > 2 && !pc_maps_whole_runs(h, 4 * width))
        width /= 2;
    return width;
}

/* The instruction cache holds 2048 instructions, and the main loop and the producer need some of them. */
static bool needs_two_passes(const pc_gemm *product, const configuration *c) {
    enum { MOST_INSTRUCTIONS = 1300 };
    return pc_consumer_rows(c) > 64 && sums(c) > MOST_SUMS_AT_EASE &&
           sums(c) * product->epilogue_instructions / product->parts > MOST_INSTRUCTIONS;
}

/* What differs from row to row comes from memory, and what belongs to a column from a cache. So where the registers do
 * not hold all of both, the first has them. */
static void choose_fetches(const pc_hopper_product *h, const configuration *c, pc_tiling *tiling) {
    const pc_gemm *product = &h->product;
    const int lines = lane_lines(c, tiling), spare = spare_registers(h, c, tiling);
    tiling->fetch_ahead = pc_fetch_ahead(product, tiling->width, lines, PC_MIN(spare, MOST_FETCHED_REGISTERS));
    if (makes_one_tile(c) || !product->fetched_bytes)
        return;
    const int of_columns = (tiling->width * product->fetched_column_bytes + 3) / 4;
    const int of_elements = lines * ((tiling->width * product->fetched_bytes + 3) / 4);
    const int room = spare - (tiling->two_passes ? 2 : 1) * lines * ((product->fetched_row_bytes + 3) / 4);
    tiling->fetch_ahead = PC_MIN(PC_MAX((room - of_columns) / of_elements, 1), lane_pieces(product, c, tiling));
    if (of_columns)
        tiling->constants_ahead = PC_MAX((room - tiling->fetch_ahead * of_elements) / of_columns, 1);
}

static pc_tiling choose_tiling(const pc_hopper_product *h, const configuration *c, const pc_step *statistics) {
    const pc_tile_loader gathered = pc_widens_weights(&h->product) ? PC_WIDENING : PC_VECTORS_ALONG_DEPTH;
    pc_tiling tiling = {.rows = c->rows,
                        .columns = c->columns,
                        .width = mapped_width(h, pc_store_width(&h->product, box_columns(&h->product, c))),
                        .traders = 1,
                        .two_passes = needs_two_passes(&h->product, c),
                        .statistics = statistics,
                        .a = h->windows || h->a.possible ? PC_TENSOR_MAP : PC_VECTORS_ALONG_DEPTH,
                        .b = h->b.possible ? PC_TENSOR_MAP : gathered};
    /* Trading gives a lane more rows, and each that slides takes a division to find. */
    if (c->rows >= 64 && c->split == 1 && !statistics && !h->product.tally && h->taps == 1)
        tiling.traders = pc_traders(&h->product, tiling.width, lane_pieces(&h->product, c, &tiling));
    choose_fetches(h, c, &tiling);
    tiling.stages = choose_stages(h, c, &tiling);
    keep_weights(h, c, &tiling);
    return tiling;
}

/* Where blocks make one tile each, the results are so few that a launch costs as much as reading them. */
static bool can_tally(const pc_gemm *product, const configuration *c, const pc_tiling *tiling) {
    enum { MOST_PARTS = 32 };
    return !makes_one_tile(c) &&
           (!product->tally->by_rows || (product->columns->hi % (4 * tiling->width) == 0 && tiling->width > 1 &&
                                         product->columns->hi <= MOST_PARTS * c->columns));
}

static bool can_serve(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    /* wgmma truncates float32 operands. The copy engine rounds them first, and so does the loader that widens. */
    if (h->product.dtype == PRECAST_FLOAT32 && (tiling->a != PC_TENSOR_MAP || tiling->b == PC_VECTORS_ALONG_DEPTH))
        return false;
    if (tiling->statistics && (c->split > 1 || sums(c) > MOST_SUMS_AT_EASE))
        return false;
    if (c->tail && (tiling->statistics || h->taps > 1 || !pc_is_const(h->steps) || h->steps->lo < SHORTEST_TAIL))
        return false;
    if (h->product.tally && !can_tally(&h->product, c, tiling))
        return false;
    if (c->split > 1 && (tiling->width < 4 || h->steps->lo < 2 * c->split))
        return false;
    if (h->taps > 1)
        return c->rows >= 64 && tiling->stages >= (makes_one_tile(c) ? PC_MIN(h->steps->hi, 2) : 3);
    return !c->paired || !pc_gathers(tiling);
}

/* Whether another configuration is sure to be better, mostly because this one would spill. */
static bool is_outdone(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const int spare = spare_registers(h, c, tiling);
    const int fetched = pc_fetch_registers(&h->product, tiling->width, lane_lines(c, tiling));
    if (spare < 0 || (sum_registers(h, c) > MOST_SUMS_AT_EASE && fetched > spare + BEARABLE_SHORTFALL))
        return true;
    if (pc_gathers(tiling) && (c->blocks > 2 || spare < BEARABLE_SHORTFALL))
        return true;
    if (c->schedule != PC_SINGLE && c->columns < 64 && (h->product.columns->hi > 48 || pc_gathers(tiling)))
        return true;
    if (tiling->width == 1 && sums(c) > 64)
        return true;
    return c->columns > 16 && h->product.columns->hi <= c->columns / h->product.parts / 2;
}

/* ---- Tactics ---- */

static const char *name_of(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    static const char *const schedules[] = {
        [PC_SINGLE] = "", [PC_TOGETHER] = ".together", [PC_ALTERNATE] = ".alternate"};
    pc_text name = {.arena = h->product.offer->scratch};
    pc_print(&name, "gemm.wgmma.%dx%d%s", c->rows, c->columns, c->blocks > 2 ? ".shallow" : schedules[c->schedule]);
    if (c->split > 1)
        pc_print(&name, ".split%d", c->split);
    const char *const suffixes[] = {
        c->paired ? ".paired" : "",           c->tail ? ".tail" : "",   tiling->statistics ? ".norm" : "",
        h->product.parts > 1 ? ".gated" : "", h->side ? ".joined" : "", h->product.tally ? ".tally" : "",
        h->taps > 1 ? ".sliding" : "",
    };
    for (int i = 0; i < PC_COUNT(suffixes); i++)
        pc_print(&name, "%s", suffixes[i]);
    return name.data;
}

/* A block that fills its multiprocessor starts late, and more weights would only delay its first rows. */
static int early_steps(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    if (!h->b.possible || !pc_is_settled(h->product.b.tensor))
        return 0;
    return c->schedule == PC_SINGLE ? tiling->stages : PC_MIN(tiling->stages, 2);
}

/* A small tile's step is so short that the loop around it counts. */
static int unrolled_steps(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    enum { MOST = 18 };
    if (c->schedule != PC_SINGLE || c->rows * c->columns > 64 * 64 ||
        (tiling->statistics && !pc_lines_of_ones(c, tiling)) || pc_promotes_sums(h, c))
        return 1;
    return pc_is_const(h->steps) && h->steps->value.i <= MOST * c->split && h->steps->value.i % c->split == 0 ? MOST
                                                                                                              : 1;
}

static void write_prefetches(pc_writer *w, const pc_gemm *product) {
    enum { REACH = 3 };
    int64_t bytes;
    pc_tensor *next = pc_weights_to_prefetch(product, REACH, &bytes);
    pc_write_define(w, "PREFETCHES_OWN", pc_weights_fit_cache(product));
    pc_write_arg(w, "const u8 *", "next_weights", (pc_arg){.kind = PC_ARG_ADDRESS, .tensor = next});
    pc_write_arg(w, "u32", "next_bytes", (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(product->pool, bytes)});
}

/* In the grid, or those of them that have work at the true sizes. */
static pc_expr count_blocks(const pc_hopper_product *h, const configuration *c, bool at_capacity) {
    const pc_gemm *product = &h->product;
    const int cluster = pc_cluster_blocks(c);
    const pc_expr room = pc_int(product->pool, product->offer->target->multiprocessors / cluster);
    pc_expr jobs = pc_count_jobs(product, c, at_capacity);
    if (c->tail) {
        const pc_hopper_tail tail = pc_find_tail(h, c);
        jobs = at_capacity ? room : pc_add(jobs, pc_mul(tail.tiles, pc_addi(tail.shares, -1)));
    }
    return pc_muli(makes_one_tile(c) ? jobs : pc_min(jobs, room), cluster);
}

static void write_tail(pc_writer *w, const pc_hopper_product *h, const configuration *c, pc_tactic *tactic) {
    pc_pool *pool = h->product.pool;
    const int64_t blocks = h->product.offer->target->multiprocessors;
    const pc_hopper_tail tail = pc_find_tail(h, c);
    pc_write_dim(w, "tail_tiles", tail.tiles);
    pc_write_dim(w, "tail_shares", tail.shares);
    pc_write_arg(w, "u8 *", "tail_sums", pc_reserve(tactic, pc_int(pool, blocks * c->rows * c->columns * 4)));
    pc_write_arg(w, "u32 *", "tail_tickets",
                 (pc_arg){.kind = PC_ARG_COUNTERS, .value = pc_int(pool, blocks * 4 * pc_consumers(c))});
}

static void write_tactic(const pc_hopper_product *h, const configuration *c, const pc_tiling *tiling) {
    const pc_gemm *product = &h->product;
    const pc_tally *tally = product->tally;
    pc_offer *offer = tally ? tally->offer : product->offer;
    const char *name = name_of(h, c, tiling);
    if (!pc_is_wanted(offer, name))
        return;
    pc_writer *w = pc_start_product(product, tiling, false);
    pc_write_define(w, "CONSUMERS", pc_consumers(c));
    pc_write_define(w, "ALTERNATE", c->schedule == PC_ALTERNATE);
    pc_write_define(w, "PAIRED", c->paired);
    pc_write_define(w, "SPLIT", c->split);
    pc_write_define(w, "TAIL", c->tail);
    pc_write_define(w, "EIGHT_BITS", product->element_bytes == 1);
    pc_write_define(w, "PROMOTED", pc_promotes_sums(h, c));
    pc_write_define(w, "PRODUCER_REGISTERS", producer_registers(h, c, tiling));
    pc_write_define(w, "CONSUMER_REGISTERS", consumer_registers(h, c, tiling));
    pc_write_define(w, "EARLY_STEPS", early_steps(h, c, tiling));
    pc_write_define(w, "KEEPS_WEIGHTS", tiling->keeps_weights);
    pc_write_define(w, "UNROLLED", unrolled_steps(h, c, tiling));
    pc_write_define(w, "ONES", pc_lines_of_ones(c, tiling));
    pc_write_define(w, "WGMMA_N", pc_wgmma_columns(c, tiling));
    write_prefetches(w, product);
    pc_write_dim(w, "steps", h->steps);
    pc_write_tensor_maps(w, h, tiling, box_columns(product, c));

    pc_tactic *tactic = pc_new_tactic(offer, "%s", name);
    tactic->absorbs = product->absorbs + (tiling->statistics || tally);
    tactic->guard = h->guard;
    tactic->estimate = pc_hopper_estimate(h, c, tiling);
    if (c->tail)
        write_tail(w, h, c, tactic);
    const int warps = 4 * pc_consumers(c);
    pc_map_tactic joining = {0};
    if (tally)
        joining = pc_write_tally(w, product, tactic, c->columns, product->offer->target->multiprocessors * warps);
    pc_launch *launch = pc_writer_finish(w, tactic, "gemm_hopper.cu", threads(h, c, tiling), c->blocks);
    launch->grid[0] = count_blocks(h, c, true);
    launch->cluster[0] = pc_cluster_blocks(c);
    launch->shared_bytes = shared_bytes(h, c, tiling, tiling->stages);
    if (tally)
        pc_join_tally(&joining, product, c->columns, pc_muli(count_blocks(h, c, false), warps));
}

static void offer_configuration(const pc_hopper_product *h, const configuration *c, const pc_step *statistics) {
    const pc_tiling tiling = choose_tiling(h, c, statistics);
    if (can_serve(h, c, &tiling) && !is_outdone(h, c, &tiling))
        write_tactic(h, c, &tiling);
}

/* The producer finds its operands before it waits for the previous kernel, so no tensor may say where they are. */
static bool is_loadable(const pc_gemm *product, const pc_gemm_operand *operand, pc_expr *guard) {
    const pc_tile_loader loader = pc_gather_loader(product, operand, guard);
    return !(operand->start->flags & PC_HAS_TENSOR) && (loader == PC_VECTORS_ALONG_DEPTH || loader == PC_WIDENING);
}

static bool read_operands(const pc_gemm *product, pc_hopper_product *h) {
    const pc_expr has_depth = pc_lt(pc_int(product->pool, 0), product->depth);
    *h = (pc_hopper_product){.product = *product, .guard = pc_and(pc_product_fits_32_bits(product, 0), has_depth)};
    if (!is_loadable(product, &product->a, &h->guard) || !is_loadable(product, &product->b, &h->guard) ||
        pc_is_int(h->guard, 0))
        return false;
    pc_map_operands(h);
    return true;
}

static bool is_all_mapped(const pc_hopper_product *h) {
    return (h->windows || h->a.possible) && h->b.possible;
}

/* Only the copy engine changes operands on its way through the depth. */
static bool add_side(pc_hopper_product *h, pc_hopper_product *side) {
    if (!read_operands(h->product.side, side) || !is_all_mapped(h) || !is_all_mapped(side))
        return false;
    h->side = side;
    h->guard = pc_and(h->guard, side->guard);
    h->steps = pc_add(h->steps, side->steps);
    return true;
}

static void offer_configurations(const pc_hopper_product *h) {
    const pc_step *statistics = h->product.tally || h->side ? NULL : pc_find_statistics(&h->product);
    for (int i = 0; i < PC_COUNT(configurations); i++) {
        offer_configuration(h, &configurations[i], NULL);
        if (statistics)
            offer_configuration(h, &configurations[i], statistics);
    }
}

void pc_offer_gemm_hopper(const pc_gemm *product) {
    pc_hopper_product h, side, sliding;
    if (!read_operands(product, &h) || (product->side && !add_side(&h, &side)))
        return;
    if (product->tally)
        h.guard = pc_and(h.guard, product->tally->guard);
    offer_configurations(&h);
    if (pc_slide_taps(&h, &sliding))
        offer_configurations(&sliding);
}
