/* Finding quantisation in expressions. Lowering spells it out in maps, and docs/quantisation.md says what the passes
 * make of those. */
#ifndef PC_BUILD_PASSES_CODES_H
#define PC_BUILD_PASSES_CODES_H

#include "build/passes/maps.h"

/* A value of the form (code - zero) * scale. */
typedef struct pc_coded {
    pc_expr code;        /* an element of a tensor, or some of its bits */
    precast_dtype dtype; /* of the code: at most 8 bits */
    pc_expr zero;        /* PC_INT unless it may be a fraction */
    pc_expr scale;       /* PC_F32 */
    pc_steps maps;       /* those that were seen through */
} pc_coded;

/* Whether `x` has that form, through the maps that make the tensors in it. `reader` would do their work. */
bool pc_find_coded(pc_pass *pass, const pc_step *reader, pc_expr x, pc_coded *coded);

/* A value of the form clamp(rint(scaled) + zero, lowest, highest), in floats, with the limits of a code. */
typedef struct pc_rounding {
    pc_expr scaled, zero;
    double lowest, highest;
} pc_rounding;

bool pc_find_rounding(pc_expr x, pc_rounding *rounding);
pc_expr pc_rounding_expr(const pc_rounding *rounding);
/* `x` from dequantise(quantise(x)); any other value as it is. */
pc_expr pc_without_pair(pc_expr x);
/* `x` with a constant in place of each rounding to codes, and of all that only they use. */
pc_expr pc_outside_roundings(pc_expr x);

static inline bool pc_is_byte_code(precast_dtype dtype) {
    return dtype != PRECAST_BOOL && pc_dtype_bits(dtype) == 8;
}

/* A matmul or conv step whose two operands are 8-bit codes. */
bool pc_multiplies_codes(const pc_pass *pass, const pc_step *step);
/* The number of terms in each of a matmul's or conv's sums. */
pc_expr pc_depth_of(const pc_step *step);
/* So many products of two codes are sure to fit 32 bits. */
enum { PC_LONGEST_SUM = 33025 };
/* A matmul whose second operand is one fixed matrix of codes, packed or not. */
bool pc_has_coded_weights(pc_pass *pass, const pc_step *step);
/* A map that turns a matrix of fixed codes into wider numbers. Folding it would undo what quantising saved. */
bool pc_widens_codes(pc_pass *pass, const pc_step *step);
/* A map that dequantises for other maps alone, which can each do that for themselves. */
bool pc_dequantizes_for_maps(pc_pass *pass, const pc_step *step);

/* The part of pc_type_operands for a product of two coded operands, over its variables or a conv's tensors' axes. */
void pc_multiply_codes(pc_pass *pass, pc_step *step, pc_coded *a, pc_coded *b, pc_steps *before);
/* Fixed `x`, which changes along the depth only every `block`, as an element of a new [columns, blocks] tensor. */
pc_expr pc_store_by_block(pc_pass *pass, pc_steps *steps, const pc_step *matmul, precast_dtype dtype, pc_expr x,
                          int64_t block);

/* Whether a store's value is cheap, and differs between columns only by ACC and by vectors. */
bool pc_is_columnwise(pc_pass *pass, pc_expr value);

/* ---- The passes ---- */

void pc_keep_codes(pc_pass *pass);
void pc_type_operands(pc_pass *pass);
void pc_simplify_roundings(pc_pass *pass);
void pc_rescale_sums(pc_pass *pass);

#endif
