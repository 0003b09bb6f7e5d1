/* The tactics of kernels/narrow.cu, which explains the words. */
#include <math.h>

#include "backend/cuda/tactics/gemm/gemm.h"
#include "backend/cuda/tactics/rates.h"

enum {
    MOST_COLUMNS = 64,
    MOST_POINTWISE = 128, /* columns, and depth */
    FEWEST_ROWS = 8192,
    MOST_SUMS = 80,      /* in a thread */
    MOST_TRIPS = 16,     /* of a warp that stores a slab */
    LONGEST_REACH = 128, /* of a window, or a stride, along one axis */
    MOST_SLIDING = 1500, /* products, in the unrolled code of a warp that slides */
    TYPICAL_SIZE = 200,
};

typedef struct team {
    int warps, slabs;
} team;

static const team teams[] = {{8, 8}, {4, 8}, {8, 4}, {8, 2}, {4, 4}, {4, 2}, {4, 1}};

typedef struct layout {
    team team;
    bool slides;
    int tile[3], halo; /* pixels */
    int chunk, stages, weight_bytes, shared_bytes;
    int blocks; /* on a multiprocessor */
} layout;

static int64_t reach_of(const pc_conv_axis *axis) {
    return (axis->kernel->value.i - 1) * axis->dilation + 1;
}

/* A matmul as a pointwise convolution along its rows. False if the kernel cannot take the product. */
static bool as_convolution(pc_gemm *p) {
    const int piece = 16 / p->element_bytes;
    if (!p->rank) {
        const pc_expr zero = pc_int(p->pool, 0), one = pc_int(p->pool, 1);
        if (!pc_is_int(p->batches, 1) || !pc_is_int(p->a.depth_stride, 1) || !pc_is_int(p->b.depth_stride, 1) ||
            p->b.line_stride != p->depth || p->depth->hi > MOST_POINTWISE || p->b.tensor->storage != PC_CONSTANT)
            return false;
        p->rank = 1;
        p->axes[0] = (pc_conv_axis){p->rows, p->rows, one, zero, 1, 1};
        p->axes[1] = p->axes[2] = (pc_conv_axis){one, one, one, zero, 1, 1};
        p->channels = p->depth;
        p->pixel_stride = p->a.line_stride;
    }
    if (!pc_is_const(p->depth) || !pc_is_const(p->columns) || !pc_is_const(p->batches) ||
        p->columns->hi > (p->depth == p->channels ? MOST_POINTWISE : MOST_COLUMNS) || p->depth->hi > 1 << 14)
        return false;
    for (int i = 0; i < 3; i++)
        if (p->axes[i].dilation > LONGEST_REACH || reach_of(&p->axes[i]) > LONGEST_REACH || p->axes[i].stride > 4)
            return false;
    const pc_expr aligned[] = {p->channels, p->pixel_stride, p->a.start, p->b.start};
    for (int i = 0; i < PC_COUNT(aligned); i++)
        if (pc_divisor(aligned[i]) % piece)
            return false;
    return 16 * p->columns->hi / pc_store_width(p, 32) <= 32 * MOST_TRIPS;
}

static int octets_of(const pc_gemm *p) {
    return (int)(p->columns->value.i + 7) / 8;
}

static bool can_slide(const pc_gemm *p, team t) {
    const pc_conv_axis *x = &p->axes[0], *y = &p->axes[1];
    const int64_t pairs = x->kernel->value.i * PC_MIN(p->channels->value.i * p->element_bytes / 16, 4) / 2 + 1;
    return y->kernel->value.i > 1 && y->stride == 1 && y->dilation == 1 && t.slabs > 1 && x->output->hi > 8 &&
           y->kernel->value.i * pairs * t.slabs * octets_of(p) <= MOST_SLIDING;
}

/* The shape with which the image takes the least loading and multiplying. */
static void choose_tile(const pc_gemm *p, layout *l) {
    const int pixels = l->team.warps * l->team.slabs * 16;
    double least = INFINITY;
    for (int x = pixels; x >= (l->slides ? 16 : 8); x /= 2) {
        for (int y = pixels / x; y >= (l->slides ? l->team.slabs : 1); y /= 2) {
            const int tile[] = {x, y, pixels / x / y};
            double tiles = 1, halo = 1;
            for (int i = 0; i < 3; i++) {
                const pc_expr size = p->axes[i].output;
                tiles *= pc_is_const(size) ? ceil((double)size->hi / tile[i]) : (double)TYPICAL_SIZE / tile[i] + 0.5;
                halo *= (double)((tile[i] - 1) * p->axes[i].stride + reach_of(&p->axes[i]));
            }
            if (tiles * (halo + 2 * pixels) >= least)
                continue;
            least = tiles * (halo + 2 * pixels);
            l->halo = (int)fmin(halo, 1 << 20);
            for (int i = 0; i < 3; i++)
                l->tile[i] = tile[i];
        }
    }
}

/* The products of 16 x 8 that one slab and one octet take. */
static int count_pairs(const pc_gemm *p, int chunk) {
    const int64_t pieces = p->depth->value.i * p->element_bytes / 16, in_row = p->axes[0].kernel->value.i * chunk;
    return (int)(pieces / in_row * ((in_row + 1) / 2));
}

/* It takes the largest chunk that fits, since small ones waste sectors and barriers. */
static bool lay_out(const pc_gemm *p, team t, layout *l) {
    *l = (layout){t, can_slide(p, t)};
    if (t.slabs > 4 && !l->slides)
        return false;
    choose_tile(p, l);
    const int pieces = (int)p->channels->value.i * p->element_bytes / 16, octets = octets_of(p);
    const int staged = t.warps * 16 * (octets | 1) * 8 * 4;
    const int sums = t.slabs * octets * 4, most_blocks = (sums > 32 || t.slabs > 4 ? 16 : 24) / t.warps;
    for (l->chunk = PC_MIN(pieces, p->depth == p->channels ? 16 : 4); l->chunk && sums <= MOST_SUMS; l->chunk--) {
        if (pieces % l->chunk || (l->chunk == 1 && pieces > 1 && pieces % 2 == 0))
            continue;
        const int stage_bytes = l->chunk * (l->halo | 1) * 16;
        l->weight_bytes = count_pairs(p, l->chunk) * 2 * octets * 8 * 16;
        l->stages = stage_bytes <= 8 << 10 ? 4 : stage_bytes <= 16 << 10 ? 3 : 2;
        l->shared_bytes = l->weight_bytes + l->stages * stage_bytes + staged;
        l->blocks = PC_MIN(pc_blocks_that_fit(p->offer->target, l->shared_bytes), most_blocks);
        if (l->blocks)
            return true;
    }
    return false;
}

static pc_expr count_tiles(const pc_gemm *p, const layout *l, pc_expr images) {
    for (int i = 0; i < 3; i++)
        images = pc_mul(images, pc_ceil_divi(p->axes[i].output, l->tile[i]));
    return images;
}

/* In cycles of a multiprocessor. A slab's product with eight columns competes with the loads of fragments from shared
 * memory: most of the longer shows, and some of the shorter. */
static const double PRODUCT = 1.7, FRAGMENT = 4, LONGER_SHARE = 0.85, SHORTER_SHARE = 0.2;
/* Loading 16 bytes of the image; and for eight columns of a slab, putting them in memory's order, and a store. */
static const double VECTOR_LOAD = 0.3, REORDERING = 8, STORE = 8;
/* So many warps' worth of time goes to waiting, which counts less the more of them there are. */
static const double IDLE_WARPS = 3;
/* A block loads its weights before all else. Of the lesser of arithmetic and memory, a share shows. */
static const double WEIGHT_BYTES_A_MICROSECOND = 1e5, START_MICROSECONDS = 3, UNHIDDEN_SHARE = 0.25;

static pc_expr estimate(const pc_gemm *p, const layout *l, pc_expr tiles) {
    const double octets = octets_of(p), slabs = l->team.warps * l->team.slabs, warps = l->team.warps * l->blocks;
    const double down = l->slides ? (double)p->axes[1].kernel->value.i : 1, each = l->team.slabs;
    const double products = PRODUCT * octets;
    const double fragments = FRAGMENT * ((each + down - 1) / down + ceil(octets / 2)) / each;
    const double of_a_pair = LONGER_SHARE * fmax(products, fragments) + SHORTER_SHARE * fmin(products, fragments);
    const double loads = VECTOR_LOAD * l->halo * (double)p->channels->value.i * p->element_bytes / 16;
    const double stores = slabs * octets * (REORDERING + p->epilogue_instructions + STORE / pc_store_width(p, 32));
    const double cycles = (slabs * count_pairs(p, l->chunk) * of_a_pair + loads + stores) * (1 + IDLE_WARPS / warps);
    const pc_expr rounds = pc_ceil_divi(pc_mul(tiles, p->batches), p->offer->target->multiprocessors);
    const pc_expr arithmetic =
        pc_affine(rounds, cycles / PC_CYCLES_A_MICROSECOND, l->weight_bytes / WEIGHT_BYTES_A_MICROSECOND);
    const pc_expr memory = pc_memory_time(p);
    return pc_add(pc_affine(pc_max(arithmetic, memory), 1, START_MICROSECONDS),
                  pc_affine(pc_min(arithmetic, memory), UNHIDDEN_SHARE, 0));
}

/* The pieces of a pixel that the first store puts between it and the next pixel. */
static int64_t run_of(const pc_gemm *p, int width) {
    const pc_expr offset = pc_substitute_var(p->stores[0].offset, PC_VAR_COLUMN, pc_int(p->pool, 0));
    const pc_expr pitch = pc_sub(pc_substitute_var(offset, PC_VAR_ROW, pc_int(p->pool, 1)),
                                 pc_substitute_var(offset, PC_VAR_ROW, pc_int(p->pool, 0)));
    const int64_t columns = p->columns->value.i;
    return (pc_is_const(pitch) && pitch->lo > 0 && columns % pitch->lo == 0 && pitch->lo % width == 0 ? pitch->lo
                                                                                                      : columns) /
           width;
}

static void offer_layout(const pc_gemm *p, const layout *l, pc_expr images) {
    pc_tactic *tactic = pc_new_tactic(p->offer, "gemm.narrow.%dx%d", l->team.warps, 16 * l->team.slabs);
    tactic->guard = pc_product_fits_32_bits(p, 0);
    pc_writer *w = pc_start_with_epilogue(p, pc_store_width(p, 32), NULL, false);
    pc_write_define(w, "WARPS", l->team.warps);
    pc_write_define(w, "SLABS", l->team.slabs);
    pc_write_define(w, "SLIDES", l->slides);
    pc_write_define(w, "TILE_X", l->tile[0]);
    pc_write_define(w, "TILE_Y", l->tile[1]);
    pc_write_define(w, "TILE_Z", l->tile[2]);
    pc_write_define(w, "RUN", run_of(p, pc_store_width(p, 32)));
    pc_write_define(w, "CHUNK", l->chunk);
    pc_write_define(w, "STAGES", l->stages);
    pc_write_define(w, "B_CONSTANT", p->b.tensor->storage == PC_CONSTANT);
    pc_write_product_sizes(w, p);
    pc_write_dim(w, "images", images);
    pc_write_pointer(w, "a", p->a.tensor);
    pc_write_pointer(w, "b", p->b.tensor);
    pc_write_start(w, "a_start", p->a.start);
    pc_write_start(w, "b_start", p->b.start);

    const pc_expr tiles = count_tiles(p, l, images);
    const int64_t groups = p->batches->value.i, resident = (int64_t)l->blocks * p->offer->target->multiprocessors;
    pc_launch *launch = pc_writer_finish(w, tactic, "narrow.cu", 32 * l->team.warps, l->blocks);
    launch->grid[0] = pc_muli(pc_min(pc_capacity(tiles), pc_int(p->pool, PC_MAX(resident / groups, 1))), groups);
    launch->shared_bytes = l->shared_bytes;
    tactic->estimate = estimate(p, l, tiles);
}

void pc_offer_narrow(const pc_gemm *product) {
    pc_gemm p = *product;
    if (!pc_is_plain(&p) || !pc_uses_tensor_cores(&p) || (!p.rank && p.rows->hi < FEWEST_ROWS) || !as_convolution(&p))
        return;
    const pc_expr images = product->rank ? p.a.tensor->shape.dims[0] : pc_int(p.pool, 1);
    layout l;
    for (int i = 0; i < PC_COUNT(teams); i++)
        if (lay_out(&p, teams[i], &l))
            offer_layout(&p, &l, images);
}
