/* Writes the source of one kernel, and its launch.
 *
 * A kernel is a body in kernels/, written by hand, and a `struct Step` that is generated for it:
 *
 *     #include "formulas.cuh"                 // and through it prelude.cuh
 *     #define TILE_M 128                      // pc_write_define
 *     typedef int index_t;                    // or long long
 *     struct Step { ... };                    // the members declared through this file
 *     #include "gemm.cu"                      // defines: INLINE void run(const Step &s)
 *     extern "C" __global__ void name(...) { Step s; ...; run(s); }
 *
 * Whatever a member needs (addresses, dims, the fault flag) becomes an argument by itself, so steps
 * that differ only in their tensors share a kernel. No text from a model reaches the source. Filling
 * `s` reads only the parameter block; the body calls wait_for_previous() before anything else that an
 * earlier kernel wrote. Everything here may raise. */
#ifndef PC_BACKEND_CUDA_CODEGEN_WRITER_H
#define PC_BACKEND_CUDA_CODEGEN_WRITER_H

#include "backend/compiler.h"

typedef struct pc_writer pc_writer;

/* Whether the offer asks for this tactic. A family with many asks before it writes each. */
bool pc_is_wanted(pc_offer *offer, const char *name);
/* Adds a tactic to the offer, with a true guard and no launch yet. */
pc_tactic *pc_new_tactic(pc_offer *offer, const char *format, ...) PC_PRINTF(2, 3);
/* Whether every tensor and domain of the step, at its capacity, can be indexed with 32 bits. */
pc_expr pc_fits_32_bits(pc_offer *offer, const pc_step *step);

/* Calls `add` for tactics with 32-bit indices, which take `guard`; then, unless the last of those is general,
 * for wide ones. */
void pc_offer_in_both_widths(pc_offer *offer, const pc_step *step,
                             void (*add)(pc_offer *offer, const pc_step *step, pc_expr guard, bool wide));
/* Adds `bytes` to the tactic's workspace, and gives the argument that points to them. */
pc_arg pc_reserve(pc_tactic *tactic, pc_expr bytes);
/* The argument that points to a tensor. */
pc_arg pc_tensor_arg(pc_tensor *tensor);

/* Whether a tensor lies at one address in every run of a graph. */
static inline bool pc_has_fixed_address(const pc_tensor *tensor) {
    return tensor->storage == PC_CONSTANT || tensor->storage == PC_LOCAL;
}

/* Whether no kernel writes the tensor, so that it may be read before the wait. */
static inline bool pc_is_settled(const pc_tensor *tensor) {
    return tensor->storage == PC_CONSTANT || tensor->storage == PC_INPUT;
}

/* The constant weights of the first product among the `reach` steps after the offer's, or NULL. `*bytes` is as much of
 * them as is sure to stay in the L2 cache until that step. */
pc_tensor *pc_next_weights(const pc_offer *offer, int reach, int64_t *bytes);

/* Starts a kernel. Without `wide`, index_t has 32 bits and the tactic's guard must hold pc_fits_32_bits,
 * to which pc_writer_finish adds whatever else the generated code takes to fit. */
pc_writer *pc_writer_create(pc_offer *offer, bool wide);
/* Starts a kernel with all that another holds, to which nothing more may be added. */
pc_writer *pc_writer_copy(const pc_writer *original);

void pc_write_define(pc_writer *w, const char *name, int64_t value);
/* `typedef f16 name;`. prelude.cuh has a storage type for each dtype. */
void pc_write_type(pc_writer *w, const char *name, precast_dtype dtype);
/* `index_t s.name`: a dim's true value, static constexpr where it is a constant. */
void pc_write_dim(pc_writer *w, const char *name, pc_expr dim);
/* The same, but never constexpr in a wide kernel, so that more steps share that. */
void pc_write_size(pc_writer *w, const char *name, pc_expr size);
/* `T *s.name`: a tensor's first element. */
void pc_write_pointer(pc_writer *w, const char *name, pc_tensor *tensor);
/* `type s.name`: any other argument, such as the workspace or counters. For a tensor map the type is
 * `const TensorMap *`. */
void pc_write_arg(pc_writer *w, const char *type, const char *name, pc_arg arg);

/* The signature of a generated function: an index_t parameter for each variable id, in this order.
 * With a width above 1 it handles that many consecutive values of the variable `along`, from a
 * multiple of the width, all of which the caller knows to be inside the domain. Accesses that are
 * provably contiguous and aligned become vector accesses; the others are made one by one. */
typedef struct pc_signature {
    const char *name;
    int vars[PC_STEP_VARS];
    int var_count;
    int along, width;
    /* Subexpressions that the caller computes: each becomes a parameter of its class, after `acc`. */
    pc_expr given[2];
    int given_count;
    /* Floats that pc_write_stores also hands back, in a last parameter `float (&out)[result_count][width]`. */
    pc_expr results[2];
    int result_count;
} pc_signature;

/* In what follows C is the class's type: bool, long long, float or double. `acc` is a parameter only
 * where the expressions hold PC_ACC or `with_acc` is set. Reductions become serial loops. */

/* `index_t s.name(vars...)`, for an offset. */
void pc_write_index(pc_writer *w, const pc_signature *signature, pc_expr index);

/* `void s.name(vars..., [const C (&acc)[width],] C (&out)[width])`. */
void pc_write_values(pc_writer *w, const pc_signature *signature, pc_expr value, bool with_acc);
/* `void s.name(vars..., [const C (&acc)[width]])`, which makes the stores. */
void pc_write_stores(pc_writer *w, const pc_signature *signature, const pc_store *stores, int count, bool with_acc);

/* Both of those also come in two halves, so that a kernel can have its loads in flight early:
 *
 *     Step::name_inputs in = s.name_fetch(vars...);    // every load that does not depend on `acc`
 *     s.name_finish(vars..., in, the remaining parameters);
 *
 * The first half splits again, around the wait for the previous kernel:
 *
 *     s.name_fetch_early(vars..., in);                 // from constants and inputs
 *     s.name_fetch_late(vars..., in);
 */

/* Ends the kernel, whose `body` is a file in kernels/, and adds its launch to the tactic. The caller
 * sets the grid, which starts as 1 x 1 x 1, the shared bytes and any cluster. The launch is dependent
 * if the target allows. `blocks_per_multiprocessor` bounds its registers; 0 leaves them free. The
 * pointer is valid until the tactic's next launch is added. */
pc_launch *pc_writer_finish(pc_writer *w, pc_tactic *tactic, const char *body, int threads,
                            int blocks_per_multiprocessor);

/* The size of cluster, up to `most`, at which each of `count` has room on the card. */
pc_expr pc_cluster_size(const pc_target *target, pc_expr count, pc_expr most);
/* Gives the tactic's last launch clusters of a size from pc_cluster_size, in a grid of grids[log2(size)] blocks. A
 * launch's cluster is a constant, so it is repeated for each size, and all but one of them are empty. */
enum { PC_CLUSTER_SIZES = 4, PC_LARGEST_CLUSTER = 1 << (PC_CLUSTER_SIZES - 1) };
void pc_launch_in_clusters(pc_offer *offer, pc_tactic *tactic, pc_expr size, const pc_expr grids[PC_CLUSTER_SIZES]);

/* The families. Each adds the tactics that it has for the offer's step, perhaps none. The map family
 * ends every list that has no general tactic yet. */
void pc_offer_gemm(pc_offer *offer);             /* matmul and conv */
void pc_offer_matvec(pc_offer *offer);           /* matmul with few rows */
void pc_offer_gated_product(pc_offer *offer);    /* a map, with the matmul before it */
void pc_offer_tallying_product(pc_offer *offer); /* a reduction, with the product before it */
void pc_offer_attention(pc_offer *offer);        /* flash attention */
void pc_offer_decode(pc_offer *offer);           /* attention with few queries */
/* `step` is the offer's, or its definition as a map. With `general_only` it adds just one tactic. */
void pc_offer_map(pc_offer *offer, const pc_step *step, bool general_only);
void pc_offer_scatter(pc_offer *offer);
void pc_offer_scan(pc_offer *offer);
void pc_offer_sort(pc_offer *offer);
void pc_offer_compact(pc_offer *offer);
void pc_offer_cutoff(pc_offer *offer);
void pc_offer_nms(pc_offer *offer);
void pc_offer_trees(pc_offer *offer);

#endif
