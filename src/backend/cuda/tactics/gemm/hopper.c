/* The tactics of kernels/gemm_hopper.cu: its tensor maps, its configurations and what each should cost. */
#include "backend/cuda/tactics/gemm/gemm.h"

typedef enum schedule {
    SINGLE,    /* one consumer and one tile for each block; several blocks share a multiprocessor */
    TOGETHER,  /* two consumers share each tile; unless that is split, a block stays on its multiprocessor */
    ALTERNATE, /* a block stays, and its two consumers take turns */
} schedule;

typedef struct configuration {
    int rows, columns;
    schedule schedule;
    int blocks; /* on one multiprocessor */
    int split;
    bool paired;
} configuration;

// clang-format off
static const configuration configurations[] = {
    {32, 16, SINGLE, 2, 1}, {32, 32, SINGLE, 2, 1}, {32, 64, SINGLE, 2, 1},
    {64, 16, SINGLE, 2, 1}, {64, 32, SINGLE, 2, 1}, {64, 48, SINGLE, 2, 1}, {64, 64, SINGLE, 2, 1},
    {64, 96, SINGLE, 2, 1}, {64, 128, SINGLE, 2, 1}, {64, 128, SINGLE, 3, 1},
    {128, 64, SINGLE, 2, 1}, {128, 96, SINGLE, 2, 1},
    {32, 32, SINGLE, 2, 2}, {64, 32, SINGLE, 2, 2}, {64, 64, SINGLE, 2, 2}, {64, 96, SINGLE, 2, 3},
    {32, 32, SINGLE, 2, 4}, {64, 32, SINGLE, 2, 4}, {64, 64, SINGLE, 2, 4},
    {32, 32, SINGLE, 2, 8}, {64, 32, SINGLE, 2, 8},
    {128, 64, TOGETHER, 1, 1}, {128, 96, TOGETHER, 1, 1}, {128, 128, TOGETHER, 1, 1}, {128, 160, TOGETHER, 1, 1},
    {128, 192, TOGETHER, 1, 1}, {128, 256, TOGETHER, 1, 1},
    {128, 64, TOGETHER, 1, 2}, {128, 96, TOGETHER, 1, 2}, {128, 128, TOGETHER, 1, 2},
    {128, 96, TOGETHER, 1, 3}, {128, 64, TOGETHER, 1, 4},
    {128, 64, ALTERNATE, 1, 1}, {128, 96, ALTERNATE, 1, 1}, {128, 128, ALTERNATE, 1, 1}, {128, 160, ALTERNATE, 1, 1},
    {128, 192, ALTERNATE, 1, 1}, {128, 128, ALTERNATE, 1, 1, true}, {128, 192, ALTERNATE, 1, 1, true},
};
// clang-format on

/* An operand as the copy engine can see it: lines of constant length at a constant stride. */
typedef struct mapping {
    bool possible;
    int64_t offset, stride; /* in elements */
    pc_expr first_line;     /* of the batch */
    pc_expr lines;
} mapping;

/* What all configurations of one product share. */
typedef struct survey {
    pc_gemm product; /* with the kernel's rows folded, if the windows are mapped so */
    pc_expr guard;
    mapping a, b;
    bool windows; /* the image goes by an im2col map */
    pc_expr steps;
} survey;

static int tile_depth(const pc_gemm *product) {
    return PC_GEMM_ROW_BYTES / product->element_bytes;
}

/* ---- Tensor maps ---- */

static pc_expr room(const pc_gemm *product, const pc_tensor *tensor) {
    return pc_capacity(pc_shape_elements(product->pool, &tensor->shape));
}

static mapping map_matrix(const pc_gemm *product, const pc_gemm_operand *operand) {
    const pc_expr stride = pc_is_int(operand->lines, 1) ? product->depth : operand->line_stride;
    const pc_expr offset = pc_substitute_var(operand->start, PC_VAR_BATCH, pc_int(product->pool, 0));
    if (!pc_has_fixed_address(operand->tensor) || !pc_is_const(product->depth) || !pc_is_const(offset) ||
        !pc_is_const(stride) || stride->value.i <= 0)
        return (mapping){0};
    mapping map = {.offset = offset->value.i, .stride = stride->value.i};
    map.first_line = pc_divide_exactly(pc_sub(operand->start, offset), stride);
    map.possible = map.first_line && map.first_line->lo >= 0 && map.offset >= 0;
    const pc_expr past_first = pc_addi(room(product, operand->tensor), -map.offset - product->depth->value.i);
    map.lines = pc_addi(pc_divi(past_first, map.stride), 1);
    if (map.possible && pc_is_int(map.first_line, 0))
        map.lines = pc_min(map.lines, pc_capacity(operand->lines));
    map.lines = pc_max(map.lines, pc_int(product->pool, 1));
    return map;
}

/* How far the last window's corner lies past the image's last pixel. */
static int64_t upper_corner(const pc_conv_axis *axis) {
    return (axis->output->value.i - 1) * axis->stride - axis->pad->value.i - (axis->size->value.i - 1);
}

static bool axis_is_mappable(const pc_conv_axis *axis) {
    if (!pc_is_const(axis->size) || !pc_is_const(axis->output) || !pc_is_const(axis->kernel) || !pc_is_const(axis->pad))
        return false;
    return axis->size->value.i > 0 && axis->stride <= 8 && axis->dilation < 128 && axis->pad->value.i >= 0 &&
           axis->pad->value.i < 128 && (axis->kernel->value.i - 1) * axis->dilation < 128 &&
           upper_corner(axis) > -128 && upper_corner(axis) < 128;
}

/* Where no window leaves the image sideways, a row of the kernel is contiguous. Read as the channels of overlapping
 * pixels, it fills a tile's depth even if the channels alone do not. */
static void fold_kernel_rows(pc_gemm *product) {
    pc_conv_axis *x = &product->axes[0];
    if (!pc_is_int(product->batches, 1) || product->channels->value.i % tile_depth(product) == 0 || x->dilation != 1 ||
        !pc_is_int(x->pad, 0) || upper_corner(x) > 1 - x->kernel->value.i)
        return;
    product->channels = pc_mul(product->channels, x->kernel);
    x->size = pc_addi(x->size, 1 - x->kernel->value.i);
    x->kernel = pc_int(product->pool, 1);
}

static bool windows_are_mappable(const pc_gemm *product) {
    /* Channels past a group's last would be the next group's, not zeros. */
    return product->rank <= 2 && pc_has_fixed_address(product->a.tensor) && pc_is_const(product->channels) &&
           pc_is_const(product->pixel_stride) && axis_is_mappable(&product->axes[0]) &&
           axis_is_mappable(&product->axes[1]) &&
           (pc_is_int(product->batches, 1) || product->channels->value.i % tile_depth(product) == 0);
}

static pc_tensor_map *new_map(const pc_gemm *product, int rank) {
    pc_tensor_map *map = PC_NEW(product->offer->plan->arena, pc_tensor_map);
    *map = (pc_tensor_map){.dtype = product->dtype, .rank = rank, .swizzle = PC_GEMM_ROW_BYTES};
    map->sizes[0] = product->depth;
    map->strides[0] = pc_int(product->pool, product->element_bytes);
    map->box[0] = tile_depth(product);
    return map;
}

static void set_axis(pc_tensor_map *map, int axis, pc_expr size, int64_t stride, int box) {
    map->sizes[axis] = size;
    map->strides[axis] = pc_muli(map->strides[0], stride);
    map->box[axis] = box;
}

static void write_map(pc_writer *w, const char *name, const pc_gemm_operand *operand, const pc_tensor_map *map,
                      int64_t offset) {
    pc_write_arg(w, "const TensorMap *", name,
                 (pc_arg){PC_ARG_TENSOR_MAP, operand->tensor, pc_muli(map->strides[0], offset), map});
}

static void write_windows(pc_writer *w, const pc_gemm *product, int pixels) {
    const pc_conv_axis *x = &product->axes[0], *y = &product->axes[1];
    const int64_t pixel = product->pixel_stride->value.i;
    const int64_t line = pixel * product->a.tensor->shape.dims[product->rank]->value.i;
    const int64_t image = line * y->size->value.i;
    pc_tensor_map *map = new_map(product, 4);
    map->im2col = true;
    map->sizes[0] = pc_mul(product->batches, product->channels);
    set_axis(map, 1, x->size, pixel, pixels);
    set_axis(map, 2, y->size, line, 0);
    set_axis(map, 3, pc_max(pc_divi(room(product, product->a.tensor), image), pc_int(product->pool, 1)), image, 0);
    for (int i = 0; i < 2; i++) {
        map->steps[1 + i] = (int)product->axes[i].stride;
        map->lower[i] = (int)-product->axes[i].pad->value.i;
        map->upper[i] = (int)upper_corner(&product->axes[i]);
    }
    write_map(w, "a_map", &product->a, map, 0);
    pc_write_start(w, "a_start", product->a.start);
}

static void write_mapped_rows(pc_writer *w, const survey *s, int rows) {
    pc_tensor_map *map = new_map(&s->product, 2);
    set_axis(map, 1, s->a.lines, s->a.stride, rows);
    write_map(w, "a_map", &s->product.a, map, s->a.offset);
    pc_write_start(w, "a_start", s->a.first_line);
}

/* The order of the axes does what shuffled_column does in kernels/gemm_tiles.cuh. */
static void write_mapped_columns(pc_writer *w, const survey *s, int columns, int width) {
    pc_pool *pool = s->product.pool;
    const bool shuffled = width > 2;
    const int unit = shuffled ? 4 * width : 1;
    const int sizes[] = {2, 4, width / 2}, strides[] = {1, width, 2};
    pc_tensor_map *map = new_map(&s->product, 5);
    for (int i = 0; i < 3; i++) {
        const int size = shuffled ? sizes[i] : 1;
        set_axis(map, 1 + i, pc_int(pool, size), s->b.stride * (shuffled ? strides[i] : 1), size);
    }
    set_axis(map, 4, pc_max(pc_divi(s->b.lines, unit), pc_int(pool, 1)), s->b.stride * unit, columns / unit);
    write_map(w, "b_map", &s->product.b, map, s->b.offset);
    pc_write_start(w, "b_start", s->b.first_line);
}

/* ---- Resources ---- */

static int consumers(const configuration *c) {
    return c->schedule == SINGLE ? 1 : 2;
}

static bool makes_one_tile(const configuration *c) {
    return c->schedule == SINGLE || c->split > 1;
}

static int cluster(const configuration *c) {
    return c->paired ? 2 : c->split;
}

static int consumer_rows(const configuration *c) {
    return PC_MAX(c->schedule == TOGETHER ? c->rows / 2 : c->rows, 64);
}

static int accumulators(const configuration *c) {
    return consumer_rows(c) * c->columns / 128;
}

static bool gathers(const pc_tiling *tiling) {
    return tiling->a != PC_TENSOR_MAP || tiling->b != PC_TENSOR_MAP;
}

/* What the producer keeps where it gives registers to the consumers, and otherwise 0. */
static int producer_registers(const configuration *c, const pc_tiling *tiling) {
    if (consumers(c) == 1 || accumulators(c) <= 96)
        return 0;
    return gathers(tiling) ? 72 : 40;
}

static int threads(const configuration *c, const pc_tiling *tiling) {
    return 128 * consumers(c) + (gathers(tiling) || producer_registers(c, tiling) ? 128 : 32);
}

static int consumer_registers(const configuration *c, const pc_tiling *tiling) {
    if (producer_registers(c, tiling))
        return (504 - producer_registers(c, tiling)) / 2;
    const int warps_in_a_quarter = (c->blocks * threads(c, tiling) + 127) / 128;
    return 512 / warps_in_a_quarter / 8 * 8;
}

static int shared_bytes(const configuration *c, const pc_tiling *tiling, int stages) {
    const int parcel_bytes = 128 * tiling->width, parcels = c->rows * c->columns * 4 / parcel_bytes;
    const int inbox = c->split > 1 ? (parcels + c->split - 1) / c->split * c->split * parcel_bytes : 0;
    /* wgmma reads 64 rows of even a lower tile. */
    const int overhang = PC_MAX(64 - c->rows - c->columns, 0) * PC_GEMM_ROW_BYTES;
    return stages * ((c->rows + c->columns) * PC_GEMM_ROW_BYTES + 16) + inbox + 24 + overhang;
}

static int choose_stages(const survey *s, const configuration *c, const pc_tiling *tiling) {
    /* The system keeps 1 KiB of each block's share. */
    int budget = (s->product.offer->target->shared_bytes + 1024) / c->blocks - 1024;
    /* The epilogue's loads need room in the L1 cache, which is what shared memory leaves. */
    if (c->schedule != SINGLE && s->product.fetched_bytes && s->steps->hi <= 16)
        budget = PC_MIN(budget, (s->steps->hi <= 4 && c->columns <= 128 ? 131 : c->columns <= 192 ? 163 : 195) * 1024);
    int stages = 16;
    if (makes_one_tile(c) && s->steps->hi < (int64_t)stages * c->split)
        stages = (int)(s->steps->hi + c->split - 1) / c->split;
    while (shared_bytes(c, tiling, stages) > budget)
        stages--;
    return stages;
}

static int choose_width(const survey *s, const configuration *c) {
    int width = pc_store_width(&s->product, c->paired ? c->columns / 2 : c->columns);
    while (s->b.possible && width > 2 &&
           (pc_divisor(s->product.columns) % (4 * width) || pc_divisor(s->b.first_line) % (4 * width)))
        width /= 2;
    return width;
}

/* False if the configuration cannot serve, or another is sure to be better. */
static bool choose_tiling(const survey *s, const configuration *c, pc_tiling *tiling) {
    *tiling = (pc_tiling){.rows = c->rows,
                          .columns = c->columns,
                          .width = choose_width(s, c),
                          .a = s->windows || s->a.possible ? PC_TENSOR_MAP : PC_VECTORS_ALONG_DEPTH,
                          .b = s->b.possible ? PC_TENSOR_MAP : PC_VECTORS_ALONG_DEPTH};
    const int spare = consumer_registers(c, tiling) - accumulators(c) - 32;
    const int lines = consumer_rows(c) / 32;
    /* Such an epilogue would spill, and a smaller tile is then faster. */
    if (accumulators(c) > 96 && pc_fetch_registers(&s->product, tiling->width, lines) > spare + 16)
        return false;
    tiling->fetch_ahead = pc_fetch_ahead(&s->product, tiling->width, lines, PC_MIN(spare, 72));
    tiling->stages = choose_stages(s, c, tiling);
    if (c->split > 1 && (tiling->width < 4 || s->steps->lo < 2 * c->split))
        return false;
    if (((c->paired || c->blocks > 2 || spare < 16) && gathers(tiling)) || (tiling->width == 1 && accumulators(c) > 64))
        return false;
    /* wgmma truncates float32 operands, and only the copy engine rounds them first. */
    if (s->product.dtype == PRECAST_FLOAT32 && gathers(tiling))
        return false;
    return c->columns == 16 || s->product.columns->hi > c->columns / 2;
}

/* ---- Tactics ---- */

/* The constants of these three are microseconds, fitted to the tuner's timings of several models on an H100 and an
 * H200. */

/* A multiprocessor takes in about one line a nanosecond. */
static double step_time(const configuration *c, const pc_tiling *tiling) {
    const double loads = (c->rows + (c->paired ? 0.67 : 1) * c->columns) * (gathers(tiling) ? 1.2e-3 : 1e-3);
    const double products = PC_MAX(c->rows, 64) * c->columns * (c->schedule == SINGLE ? 1.7e-5 : 1.93e-5);
    const double step = PC_MAX(loads, products) + 0.04 * PC_MIN(loads, products);
    return PC_MAX(step, 0.085) + (tiling->statistics ? 1.6e-3 * consumer_rows(c) : 0);
}

static double epilogue_time(const pc_gemm *product, const configuration *c, const pc_tiling *tiling) {
    const double area = c->rows * c->columns;
    const double work = product->epilogue_instructions + 16.0 / tiling->width + 6 * product->fetched_bytes;
    return area / c->split * work * 2.7e-6 + (c->split > 1 ? 0.45 + 1.1e-4 * area / consumers(c) : 0);
}

static pc_expr estimate(const survey *s, const configuration *c, const pc_tiling *tiling) {
    const pc_gemm *product = &s->product;
    /* Large clusters do not pack into the groups of multiprocessors. */
    const int usable = product->offer->target->multiprocessors - (cluster(c) > 4 ? 20 : cluster(c) > 2 ? 12 : 0);
    const pc_expr tiles = pc_count_tiles(product, c->paired ? 2 * c->rows : c->rows, c->columns, false);
    const pc_expr blocks = pc_muli(tiles, cluster(c)), rounds = pc_cast(PC_F64, pc_ceil_divi(blocks, usable));
    const pc_expr loop = pc_affine(pc_ceil_divi(s->steps, c->split), step_time(c, tiling), 0);
    const pc_expr epilogue = pc_like(loop, epilogue_time(product, c, tiling));
    pc_expr time = c->schedule == TOGETHER ? pc_mul(rounds, pc_add(loop, epilogue))
                                           : pc_add(pc_mul(rounds, pc_max(loop, epilogue)), pc_min(loop, epilogue));
    if (c->schedule == SINGLE) {
        /* Blocks that must wait for room start with nothing in flight. */
        const pc_expr later_waves = pc_affine(pc_ceil_divi(blocks, (int64_t)usable * c->blocks), 1, -1);
        time = pc_add(pc_affine(time, 1.04, 0), pc_mul(later_waves, pc_affine(loop, 1.3, 0.05)));
    }
    const pc_expr memory = pc_affine(pc_memory_time(product), 0.62, 0);
    const double start = 1.06 + (c->schedule == SINGLE ? 0 : 0.1) + (c->paired ? 0.16 : 0);
    return pc_add(pc_max(time, memory), pc_affine(pc_min(time, memory), 0.63, start));
}

static const char *suffix(const pc_gemm *product, const configuration *c) {
    static const char *const schedules[] = {[SINGLE] = "", [TOGETHER] = ".together", [ALTERNATE] = ".alternate"};
    pc_arena *arena = product->offer->plan->arena;
    if (c->split > 1)
        return pc_format(arena, "%s.split%d", schedules[c->schedule], c->split);
    return pc_format(arena, "%s%s", schedules[c->schedule], c->paired ? ".paired" : c->blocks > 2 ? ".shallow" : "");
}

/* A block that fills its multiprocessor starts late, and more weights would only delay its first rows. */
static int early_steps(const survey *s, const configuration *c, const pc_tiling *tiling) {
    if (!s->b.possible || s->product.b.tensor->storage != PC_CONSTANT)
        return 0;
    return c->schedule == SINGLE ? tiling->stages : 2;
}

/* A small tile's step is so short that the loop around it counts. */
static int unrolled_steps(const survey *s, const configuration *c) {
    const bool is_short =
        pc_is_const(s->steps) && s->steps->value.i <= 18 * c->split && s->steps->value.i % c->split == 0;
    return c->schedule == SINGLE && c->rows * c->columns <= 64 * 64 && is_short ? 18 : 1;
}

static void write_next_weights(pc_writer *w, const pc_offer *offer) {
    enum { REACH = 3 };
    int64_t bytes;
    pc_tensor *next = pc_next_weights(offer, REACH, &bytes);
    pc_write_arg(w, "const u8 *", "next_weights", (pc_arg){.kind = PC_ARG_ADDRESS, .tensor = next});
    pc_write_arg(w, "u32", "next_bytes", (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(offer->plan->pool, bytes)});
}

static void write_tactic(const survey *s, const configuration *c, const pc_tiling *tiling) {
    const pc_gemm *product = &s->product;
    pc_writer *w = pc_start_product(product, tiling, false);
    pc_write_define(w, "CONSUMERS", consumers(c));
    pc_write_define(w, "ALTERNATE", c->schedule == ALTERNATE);
    pc_write_define(w, "PAIRED", c->paired);
    pc_write_define(w, "SPLIT", c->split);
    pc_write_define(w, "PRODUCER_REGISTERS", producer_registers(c, tiling));
    pc_write_define(w, "A_MAPPED_WINDOWS", s->windows);
    pc_write_define(w, "EARLY_STEPS", early_steps(s, c, tiling));
    pc_write_define(w, "UNROLLED", tiling->statistics ? 1 : unrolled_steps(s, c));
    write_next_weights(w, product->offer);
    pc_write_dim(w, "steps", s->steps);
    if (s->windows)
        write_windows(w, product, c->rows);
    if (s->a.possible)
        write_mapped_rows(w, s, c->rows);
    if (s->b.possible)
        write_mapped_columns(w, s, c->paired ? c->columns / 2 : c->columns, tiling->width);

    pc_tactic *tactic = pc_new_tactic(product->offer, "gemm.wgmma.%dx%d%s%s", c->rows, c->columns, suffix(product, c),
                                      tiling->statistics ? ".norm" : "");
    tactic->absorbs = tiling->statistics != NULL;
    tactic->guard = s->guard;
    tactic->estimate = estimate(s, c, tiling);
    pc_expr clusters = pc_count_tiles(product, c->paired ? 2 * c->rows : c->rows, c->columns, true);
    if (!makes_one_tile(c))
        clusters = pc_min(clusters, pc_int(product->pool, product->offer->target->multiprocessors / cluster(c)));
    pc_launch *launch = pc_writer_finish(w, tactic, "gemm_hopper.cu", threads(c, tiling), c->blocks);
    launch->grid[0] = pc_muli(clusters, cluster(c));
    launch->cluster[0] = cluster(c);
    launch->shared_bytes = shared_bytes(c, tiling, tiling->stages);
}

/* The producer finds its operands before it waits for the previous kernel, so no tensor may say where they are. */
static bool is_loadable(const pc_gemm *product, const pc_gemm_operand *operand, pc_expr *guard) {
    return !(operand->start->flags & PC_HAS_TENSOR) &&
           pc_gather_loader(product, operand, guard) == PC_VECTORS_ALONG_DEPTH;
}

static bool make_survey(const pc_gemm *product, survey *s) {
    *s = (survey){.product = *product, .steps = pc_ceil_divi(product->depth, tile_depth(product))};
    s->guard =
        pc_and(pc_fits_32_bits(product->offer, product->offer->step), pc_lt(pc_int(product->pool, 0), product->depth));
    if (!is_loadable(product, &product->a, &s->guard) || !is_loadable(product, &product->b, &s->guard))
        return false;
    s->b = map_matrix(product, &product->b);
    if (!product->rank)
        s->a = map_matrix(product, &product->a);
    s->windows = product->rank && windows_are_mappable(product);
    if (s->windows) {
        fold_kernel_rows(&s->product);
        const pc_expr taps = pc_mul(s->product.axes[0].kernel, s->product.axes[1].kernel);
        const pc_expr steps = pc_mul(taps, pc_ceil_divi(s->product.channels, tile_depth(product)));
        /* With few channels the copy engine would bring mostly zeros. */
        s->windows = 2 * steps->value.i <= 3 * s->steps->value.i;
        if (s->windows)
            s->steps = steps;
        else
            s->product = *product;
    }
    return !pc_is_int(s->guard, 0);
}

void pc_offer_gemm_hopper(const pc_gemm *product) {
    survey s;
    if (!make_survey(product, &s))
        return;
    const pc_step *statistics = pc_find_statistics(product);
    for (int i = 0; i < PC_COUNT(configurations); i++) {
        pc_tiling tiling;
        const configuration *c = &configurations[i];
        if (!choose_tiling(&s, c, &tiling))
            continue;
        write_tactic(&s, c, &tiling);
        tiling.statistics = statistics;
        if (statistics && c->split == 1 && accumulators(c) <= 96)
            write_tactic(&s, c, &tiling);
    }
}
