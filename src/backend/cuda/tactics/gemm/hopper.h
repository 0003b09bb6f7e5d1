/* What the parts of the tactics for kernels/gemm_hopper.cu share. */
#ifndef PC_BACKEND_CUDA_TACTICS_GEMM_HOPPER_H
#define PC_BACKEND_CUDA_TACTICS_GEMM_HOPPER_H

#include "backend/cuda/tactics/gemm/gemm.h"

/* An operand as the copy engine can see it: lines of constant length at a constant stride. */
typedef struct pc_matrix_map {
    bool possible;
    int64_t offset, stride; /* in elements */
    pc_expr first_line;     /* of the batch */
    pc_expr lines;
} pc_matrix_map;

/* What all configurations of one product share. */
typedef struct pc_hopper_product {
    pc_gemm product; /* with the kernel's rows folded, if the windows are mapped so */
    pc_expr guard;
    pc_matrix_map a, b;
    bool windows;  /* the image goes by an im2col map */
    pc_expr steps; /* along the depth, those of the side included */
    const struct pc_hopper_product *side;
    int upper[3]; /* how far past the image's last pixel a window's corner may lie */
    int taps,
        reach; /* that each step takes, and the rows more than a tile's that they read: 1 and 0 unless they slide */
} pc_hopper_product;

typedef enum pc_warp_schedule {
    PC_SINGLE,    /* one consumer and one tile for each block; several blocks share a multiprocessor */
    PC_TOGETHER,  /* two or three consumers share each tile; unless that is split, a block stays in place */
    PC_ALTERNATE, /* a block stays, and its two consumers take turns */
} pc_warp_schedule;

typedef struct pc_hopper_configuration {
    int rows, columns;
    pc_warp_schedule schedule;
    int blocks; /* on one multiprocessor */
    int split;
    bool paired;
    bool tail; /* see pc_hopper_tail */
} pc_hopper_configuration;

static inline int pc_consumers(const pc_hopper_configuration *c) {
    return c->schedule == PC_SINGLE ? 1 : c->schedule == PC_TOGETHER && c->rows % 192 == 0 ? 3 : 2;
}

/* wgmma takes 64 rows of even a lower tile. */
static inline int pc_consumer_rows(const pc_hopper_configuration *c) {
    return PC_MAX(c->schedule == PC_TOGETHER ? c->rows / pc_consumers(c) : c->rows, 64);
}

static inline int pc_cluster_blocks(const pc_hopper_configuration *c) {
    return c->paired ? 2 : c->split;
}

/* What clusters take one at a time: tiles, or pairs of them. */
static inline pc_expr pc_count_jobs(const pc_gemm *product, const pc_hopper_configuration *c, bool at_capacity) {
    return pc_count_tiles(product, c->paired ? 2 * c->rows : c->rows, c->columns, at_capacity);
}

/* The lines of both operands in a step's buffer. */
static inline int pc_first_lines(const pc_hopper_product *h, int rows) {
    return rows + (h->reach + 7) / 8 * 8;
}

static inline int pc_step_lines(const pc_hopper_product *h, const pc_hopper_configuration *c) {
    return pc_first_lines(h, c->rows) + h->taps * c->columns;
}

/* The quarters of a step's depth that hold anything. */
static inline int pc_slices(const pc_hopper_product *h) {
    return h->taps > 1 ? (int)PC_MIN((h->product.channels->value.i * h->product.element_bytes + 31) / 32, 4) : 4;
}

static inline bool pc_gathers(const pc_tiling *tiling) {
    return tiling->a != PC_TENSOR_MAP || tiling->b != PC_TENSOR_MAP;
}

/* A tile so small that the tensor cores can sum its rows for a norm, as kernels/gemm_moments.cuh says, has this many
 * lines of ones; any other has none. */
static inline int pc_lines_of_ones(const pc_hopper_configuration *c, const pc_tiling *tiling) {
    return tiling->statistics && c->schedule == PC_SINGLE && c->rows <= 64 && c->rows + c->columns <= 160 ? 16 : 0;
}

static inline int pc_wgmma_columns(const pc_hopper_configuration *c, const pc_tiling *tiling) {
    return c->columns + (pc_lines_of_ones(c, tiling) ? c->rows + pc_lines_of_ones(c, tiling) : 0);
}

/* Whether fp8 sums move to float32 after each step. */
bool pc_promotes_sums(const pc_hopper_product *h, const pc_hopper_configuration *c);

/* Sets all but the product, and narrows the guard. */
void pc_map_operands(pc_hopper_product *h);
/* Has a convolution's image go by a map. False if it cannot. */
bool pc_map_windows(pc_hopper_product *h);
/* The most that a window's corner may lie off the image. */
int64_t pc_farthest_corner(const pc_gemm *product);
/* The same convolution with a row of its kernel in each step. False if it cannot have that. */
bool pc_slide_taps(const pc_hopper_product *plain, pc_hopper_product *h);
/* Whether the map of the second operand can bring every column in runs of so many lines. */
bool pc_maps_whole_runs(const pc_hopper_product *h, int run);
/* The members for kernels/gemm_mapped.cuh. One copy brings `box_columns` lines of the second operand. */
void pc_write_tensor_maps(pc_writer *w, const pc_hopper_product *h, const pc_tiling *tiling, int box_columns);

/* The tiles that whole rounds of the blocks leave over, and how many blocks share the depth of each: at least 1. */
typedef struct pc_hopper_tail {
    pc_expr tiles, shares;
} pc_hopper_tail;

pc_hopper_tail pc_find_tail(const pc_hopper_product *h, const pc_hopper_configuration *c);

/* In microseconds, as PC_F64. */
pc_expr pc_hopper_estimate(const pc_hopper_product *h, const pc_hopper_configuration *c, const pc_tiling *tiling);

#endif
