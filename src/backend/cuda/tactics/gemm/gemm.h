/* What the parts of the GEMM family share. docs/gemm.md describes the kernels. Everything here may raise. */
#ifndef PC_BACKEND_CUDA_TACTICS_GEMM_GEMM_H
#define PC_BACKEND_CUDA_TACTICS_GEMM_GEMM_H

#include "backend/cuda/codegen/writer.h"

/* A tile holds this much of each line's depth. */
enum { PC_GEMM_ROW_BYTES = 128 };

/* As in kernels/gemm_gather.cuh. */
typedef enum pc_tile_loader {
    PC_ELEMENTS_ALONG_DEPTH,
    PC_ELEMENTS_ACROSS_DEPTH,
    PC_VECTORS_ALONG_DEPTH,
    PC_VECTORS_ACROSS_DEPTH,
    PC_TENSOR_MAP
} pc_tile_loader;

/* Element (line, k) is at start + line * line_stride + k * depth_stride. The lines of the first operand are the
 * rows, those of the second the columns. A convolution's image has no strides here. */
typedef struct pc_gemm_operand {
    pc_tensor *tensor;
    pc_expr start; /* may use the batch variable */
    pc_expr lines, line_stride, depth_stride;
} pc_gemm_operand;

typedef struct pc_conv_axis {
    pc_expr size, output, kernel, pad;
    int64_t stride, dilation;
} pc_conv_axis;

/* A matmul or conv step as a batch of matrix products. A convolution's groups are the batch. */
typedef struct pc_gemm {
    pc_offer *offer;
    pc_pool *pool;
    precast_dtype dtype;
    int element_bytes;
    pc_expr batches, rows, columns, depth;
    pc_gemm_operand a, b;
    const pc_store *stores;
    int store_count;
    pc_table *epilogues; /* writers that hold only the stores, which many tactics have in common */

    int rank;                       /* spatial axes; 0 for a matmul */
    pc_conv_axis axes[3];           /* innermost first; those past the rank have the size 1 */
    pc_expr channels, pixel_stride; /* of the image: in a group, and in all */
    bool depthwise;                 /* each group has one channel, and the groups stay columns */

    /* For each output element. */
    double epilogue_instructions;
    int stored_bytes;
    int fetched_bytes; /* by loads that depend on the row and the column */
    int fetched_row_bytes, fetched_column_bytes;
} pc_gemm;

/* How a kernel cuts up the product and reads its operands. */
typedef struct pc_tiling {
    int rows, columns, stages;
    int width;       /* adjacent columns that a lane stores */
    int fetch_ahead; /* see Epilogue in kernels/gemm_tiles.cuh */
    pc_tile_loader a, b;
    const pc_step *statistics; /* absorbed; may be NULL */
} pc_tiling;

/* False if the offer's step is no product that the family takes. */
bool pc_read_product(pc_offer *offer, pc_gemm *product);

/* The loader that suits the operand at any size. */
pc_tile_loader pc_element_loader(const pc_gemm_operand *operand);
/* The fastest loader by threads that may suit the operand. Narrows `*guard` to the sizes that it suits. */
pc_tile_loader pc_gather_loader(const pc_gemm *product, const pc_gemm_operand *operand, pc_expr *guard);
/* The greatest useful width, for warps with this many columns, that divides the product's. */
int pc_store_width(const pc_gemm *product, int warp_columns);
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

/* The step before the product, if it makes one or two numbers from each row of the first operand; otherwise NULL. */
const pc_step *pc_find_statistics(const pc_gemm *product);
/* The members that Moments in kernels/gemm_hopper.cu needs. The epilogue is then given the numbers. */
void pc_write_statistics(pc_writer *w, const pc_gemm *product, const pc_step *step, pc_signature *epilogue);

/* How many tiles there are, at the true sizes or at their capacities. */
pc_expr pc_count_tiles(const pc_gemm *product, int rows, int columns, bool at_capacity);
/* The microseconds that device memory needs for the product, as PC_F64. */
pc_expr pc_memory_time(const pc_gemm *product);
/* x * factor + term, as PC_F64. */
pc_expr pc_affine(pc_expr x, double factor, double term);

void pc_offer_gemm_hopper(const pc_gemm *product);
void pc_offer_depthwise(const pc_gemm *product);

#endif
