/* What matmul and conv steps share: cutting the result into blocks, sharing those among threads,
 * keeping packed weights, and running the stores on each block while it is in the cache. */
#ifndef PC_BACKEND_CPU_PRODUCT_H
#define PC_BACKEND_CPU_PRODUCT_H

#include <stdatomic.h>

#include "backend/cpu/kernel.h"
#include "backend/cpu/operand.h"
#include "backend/cpu/tile.h"

/* Holds weights in the order in which a kernel reads them. The first run packs them, so a plan that
 * never runs costs no memory. */
typedef _Atomic(void *) pc_packed_slot;

pc_packed_slot *pc_packed_slot_create(pc_arena *arena);
/* Sets `*packed` to what the slot holds. If that is nothing, `work` first fills `size` bytes there. */
PC_MUST_USE pc_status pc_pack_once(pc_packed_slot *slot, size_t size, const pc_cpu_call *call, const pc_cpu_work *work,
                                   char **packed);

/* How a result is cut into blocks. */
typedef struct pc_cut {
    int rows, columns; /* of a block */
    int64_t row_blocks, column_blocks;
} pc_cut;

pc_cut pc_choose_cut(const pc_isa *isa, int64_t batches, int64_t rows, int64_t columns, int most_rows, int threads);

typedef struct pc_product_kernel {
    pc_cpu_kernel base;
    const pc_tile_program *stores;
    pc_cpu_operand streams[3]; /* results and residuals that the stores touch in order, to prefetch */
    int stream_count;
    const pc_tensor *left, *right;
    pc_packed_slot *packed; /* for the right operand; NULL if it is not to be packed */
    /* For integers: the step as a map, for values too large to be exact as floats; and the greatest
     * magnitude in the right operand, or -1 if that is not constant. */
    const pc_cpu_kernel *exact;
    float right_bound;
    bool has_totals; /* its stores take the sums as integers */
    bool of_codes;   /* it runs as codes.h says, and needs neither of those */
} pc_product_kernel;

/* Raises. With `packs`, the right operand is the same matrix in every run. */
void pc_product_init(pc_product_kernel *kernel, pc_plan *plan, const pc_tensor *left, const pc_tensor *right,
                     bool packs);

typedef struct pc_product pc_product;

typedef struct pc_product_block {
    int64_t batch, first_row;
    pc_multiplication multiplication; /* all set but the left operand */
    pc_multiply_memory *memory;
} pc_product_block;

/* One run's sizes and operands. */
struct pc_product {
    const pc_product_kernel *kernel;
    const pc_cpu_call *call;
    int64_t batches, rows, columns, depth;
    bool grouped;    /* batches are the groups of a convolution: their columns lie side by side */
    bool by_library; /* nothing is packed, and the cut is fixed, since it may change the library's sums */
    pc_matrix (*right)(const pc_product *product, int64_t batch);
    void (*compute)(const pc_product *product, pc_product_block *block);
};

/* A matmul step's sizes. */
pc_product pc_matmul_product(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
/* pc_prepare_matmul, for packed weights. */
pc_cpu_kernel *pc_prepare_packed(const pc_isa *isa, pc_plan *plan, const pc_step *step);

/* Computes a block whose left operand `job` knows how to read. */
void pc_product_multiply(const pc_product *product, const pc_multiplication *job, pc_multiply_memory *memory);

/* For pc_cpu_work. */
double pc_product_operations(const pc_product *product);
PC_MUST_USE pc_status pc_product_run(const pc_product *product);

#endif
