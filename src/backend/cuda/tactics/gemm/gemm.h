/* What the parts of the GEMM family share. docs/gemm.md describes the kernels. Everything here may raise. */
#ifndef PC_BACKEND_CUDA_TACTICS_GEMM_GEMM_H
#define PC_BACKEND_CUDA_TACTICS_GEMM_GEMM_H

#include "backend/cuda/tactics/map/map.h"

/* A tile holds this much of each line's depth. */
enum { PC_GEMM_ROW_BYTES = 128 };

/* As in kernels/gemm_gather.cuh. */
typedef enum pc_tile_loader {
    PC_ELEMENTS_ALONG_DEPTH,
    PC_ELEMENTS_ACROSS_DEPTH,
    PC_VECTORS_ALONG_DEPTH,
    PC_VECTORS_ACROSS_DEPTH,
    PC_TENSOR_MAP,
    PC_WIDENING
} pc_tile_loader;

/* Element (line, k) is at start + line * line_stride + k * depth_stride. The lines of the first operand are the
 * rows, those of the second the columns. A convolution's image has no strides here. Of 4-bit codes, `start` and
 * `line_stride` count bytes. */
typedef struct pc_gemm_operand {
    pc_tensor *tensor;
    pc_expr start; /* may use the batch variable */
    pc_expr lines, line_stride, depth_stride;
} pc_gemm_operand;

typedef struct pc_conv_axis {
    pc_expr size, output, kernel, pad;
    int64_t stride, dilation;
} pc_conv_axis;

/* A map's reductions of a product's results, which the product's epilogue can begin. */
typedef struct pc_tally {
    pc_offer *offer; /* the map's */
    pc_expr guard;
    pc_tensor *source; /* which the product stores */
    bool by_rows;      /* each row's moments; otherwise the greatest value of each term in the whole result */
    bool centred;      /* the moments are its mean and spread, and not the sum of its squares */
    pc_expr terms[2];  /* floats, over the product's variables */
    int term_count;
    /* The map's stores, in which `totals` stand for the moments, or for the greatest values. */
    pc_map rest;
    pc_expr totals[2];
} pc_tally;

/* A matmul or conv step as a batch of matrix products. A convolution's groups are the batch. */
typedef struct pc_gemm {
    pc_offer *offer;
    pc_pool *pool;
    const pc_step *step;
    int absorbs;                /* 1 if the stores are those of the step after a product: a gating or another product */
    int parts;                  /* 2 for a gating: the partner of column c is line `columns + c` of the weights */
    const struct pc_gemm *side; /* NULL, or a product with one tap that adds to the same sums */
    precast_dtype dtype;        /* of the first operand */
    precast_dtype weight_dtype; /* in which the second is multiplied */
    precast_dtype code;         /* in which it is stored */
    int element_bytes;
    pc_expr batches, rows, columns, depth;
    pc_gemm_operand a, b;
    const pc_store *stores;
    int store_count;
    const pc_tally *tally; /* may be NULL */
    pc_table *epilogues;   /* writers that hold only the stores, which many tactics have in common */

    int rank;                       /* spatial axes; 0 for a matmul */
    pc_conv_axis axes[3];           /* innermost first; those past the rank have the size 1 */
    pc_expr channels, pixel_stride; /* of the image: in a group, and in all */
    bool depthwise;                 /* each group has one channel or a few, and the groups stay columns */

    /* For each output element. */
    double epilogue_instructions;
    int stored_bytes;
    int fetched_bytes; /* by loads that depend on the row and the column */
    int fetched_row_bytes, fetched_column_bytes;
} pc_gemm;

/* How a kernel cuts up the product and reads its operands. */
typedef struct pc_tiling {
    int rows, columns, stages;
    int width;           /* adjacent columns that a lane stores */
    int traders;         /* see Fragments in kernels/gemm_tiles.cuh */
    int fetch_ahead;     /* see Epilogue in kernels/gemm_tiles.cuh */
    int constants_ahead; /* likewise, or 0 for as many */
    bool two_passes;     /* likewise */
    bool keeps_weights;  /* see kernels/gemm_hopper.cu */
    pc_tile_loader a, b;
    const pc_step *statistics; /* absorbed; may be NULL */
} pc_tiling;

/* False if the offer's step is no product that the family takes. */
bool pc_read_product(pc_offer *offer, pc_gemm *product);
/* The same for the step before the offer's, if that is in its segment. The product gets an offer of its own. */
bool pc_read_step_before(const pc_offer *offer, pc_gemm *product);
/* The step before the offer's. False unless it is a product that only stores its floats in order, for the offer's step
 * alone. */
bool pc_read_product_before(pc_offer *offer, pc_gemm *product);
/* The offer's product and the one before it, as one with a `side`. False unless the stores need only their total. */
bool pc_read_joined_product(pc_offer *offer, pc_gemm *product);
/* The product before the offer's map, with the map's stores as its own. False unless each of those comes from two of
 * its results, half a row apart, and nothing else needs them. */
bool pc_read_gated_product(pc_offer *offer, pc_gemm *product);
/* Sets the figures for each output element from the stores. */
void pc_weigh_epilogue(pc_gemm *product);

static inline bool pc_widens_weights(const pc_gemm *product) {
    return product->code != product->weight_dtype;
}

/* Whether both operands are floats of one type, of 16 bits or 32. */
static inline bool pc_is_plain(const pc_gemm *product) {
    return product->code == product->dtype && product->element_bytes > 1;
}

static inline bool pc_uses_tensor_cores(const pc_gemm *product) {
    return product->element_bytes < 4 || product->offer->tf32;
}

/* pc_fits_32_bits for all the steps that the product stands for, and this many before them. */
pc_expr pc_product_fits_32_bits(const pc_gemm *product, int before);

/* The loader that suits the operand at any size. */
pc_tile_loader pc_element_loader(const pc_gemm_operand *operand);
/* The fastest loader by threads that may suit the operand. Narrows `*guard` to the sizes that it suits. */
pc_tile_loader pc_gather_loader(const pc_gemm *product, const pc_gemm_operand *operand, pc_expr *guard);
/* Of one copy by PC_VECTORS_ALONG_DEPTH: the most that the operand's alignment may allow, of 16, 8 and 4; or 0. */
int pc_vector_bytes(const pc_gemm *product, const pc_gemm_operand *operand);
/* The time that such copies take for a line, where that of the longest is 1. */
double pc_copying_cost(const pc_gemm *product, const pc_gemm_operand *operand);
/* The greatest useful width, for warps with this many columns, that divides the product's. */
int pc_store_width(const pc_gemm *product, int warp_columns);
/* How many rows' lanes should trade their sums before they store them, where each has so many pieces of a row. */
int pc_traders(const pc_gemm *product, int width, int pieces);
/* Column tiles whose lines of the second operand fit in a quarter of a large L2 cache. */
int64_t pc_panel_tiles(const pc_gemm *product, int tile_columns);
/* What the loads for one column of pieces take, where a lane has `lines` rows. */
int pc_fetch_registers(const pc_gemm *product, int width, int lines);
/* The fetch_ahead that fits into `registers`. */
int pc_fetch_ahead(const pc_gemm *product, int width, int lines, int registers);

/* The operands' type, and the members for the sizes and the axes. */
void pc_write_product_sizes(pc_writer *w, const pc_gemm *product);
/* Starts a kernel with `s.store(batch, row, column, sums)`. `statistics` is a step to absorb, or NULL. */
pc_writer *pc_start_with_epilogue(const pc_gemm *product, int width, const pc_step *statistics, bool wide);
/* Starts a kernel with all that gemm_tiles.cuh and gemm_gather.cuh need, but for operands that go by tensor map. */
pc_writer *pc_start_product(const pc_gemm *product, const pc_tiling *tiling, bool wide);
/* `s.name(batch)`. */
void pc_write_start(pc_writer *w, const char *name, pc_expr start);

/* ---- weights.c ---- */

/* The most neighbours along the depth, a power of two up to `most`, that always share their scale and zero. */
int pc_weight_group(const pc_gemm *product, int most);
/* The weights that a thread of the widening loader takes at a time. */
int pc_widening_group(const pc_gemm *product);
/* What kernels/weights.cuh needs. `s.scale` and `s.zero` give the numbers of `width` groups at a time. */
void pc_write_weights(pc_writer *w, const pc_gemm *product, int group, int width);
/* The bytes of one scale, and of one zero; 0 where there is none to load. */
int pc_scale_bytes(const pc_gemm *product);
int pc_zero_bytes(const pc_gemm *product);
/* For each weight, with its share of the scales. */
double pc_weight_bytes(const pc_gemm *product);

/* pc_next_weights, where fetching them ahead pays. */
pc_tensor *pc_weights_to_prefetch(const pc_gemm *product, int reach, int64_t *bytes);
/* Whether the weights stay in the L2 cache from when they are prefetched until they are read. */
bool pc_weights_fit_cache(const pc_gemm *product);

/* ---- statistics.c ---- */

/* A row of a tensor, with what stands for its sum and for its *spread*: the sum of the squares about its mean.
 * An RMS norm needs only the sum of its `squares`. Either that is NULL, or the other two are. */
typedef struct pc_moments {
    pc_plan *plan;
    const pc_tensor *tensor;
    pc_expr start, length, sum, spread, squares;
} pc_moments;

/* The value with those in place of its reductions; NULL if it needs more of the row. */
pc_expr pc_from_moments(const pc_moments *row, pc_expr value);
/* The step before the product, if it makes one or two numbers from each row of the first operand; otherwise NULL. */
const pc_step *pc_find_statistics(const pc_gemm *product);
/* The members that kernels/statistics.cuh needs. The epilogue is then given the numbers. */
void pc_write_statistics(pc_writer *w, const pc_gemm *product, const pc_step *step, pc_signature *epilogue);

/* ---- tally.c ---- */

/* The product before the offer's map, with that map as its tally. False if the map is none. */
bool pc_read_tallying_product(pc_offer *offer, pc_gemm *product);
/* Reserves room for the parts in a tactic that has no launch yet, and writes the members for kernels/gemm_tally.cuh.
 * The kernel's tiles have `columns`, and at most `most_warps` make them. */
pc_map_tactic pc_write_tally(pc_writer *w, const pc_gemm *product, pc_tactic *tactic, int columns, int most_warps);
/* Adds the launch that joins the parts and makes the map's stores, with its cost. `warps` of them had work. */
void pc_join_tally(pc_map_tactic *t, const pc_gemm *product, int columns, pc_expr warps);

/* ---- Sizes and times ---- */

/* How many tiles there are, at the true sizes or at their capacities. */
pc_expr pc_count_tiles(const pc_gemm *product, int rows, int columns, bool at_capacity);
/* The microseconds that device memory needs for the product, as PC_F64. */
pc_expr pc_memory_time(const pc_gemm *product);
/* x * factor + term, as PC_F64. */
pc_expr pc_affine(pc_expr x, double factor, double term);

/* ---- The kernels ---- */

void pc_offer_few_rows(const pc_gemm *product);
void pc_offer_gemm_hopper(const pc_gemm *product);
void pc_offer_narrow(const pc_gemm *product);
void pc_offer_depthwise(const pc_gemm *product);

#endif
