/* Questions about the values of weights. A true answer binds later swaps, as in conclude.h. Unless said, `step` is one
 * for which pc_weights_of gives a tensor. */
#ifndef PC_BUILD_PASSES_WEIGHT_RANGE_H
#define PC_BUILD_PASSES_WEIGHT_RANGE_H

#include "build/passes/maps.h"

/* Whether a fixed tensor neither overflows float16 nor sinks among its subnormal numbers. */
bool pc_fits_float16(pc_pass *pass, const pc_tensor *tensor);
/* The same for a fixed operand of any product, in which each column or row of the result counts by itself. */
bool pc_operand_fits_float16(pc_pass *pass, pc_step *step, int position);
/* Whether all are that small. It binds nothing. */
bool pc_has_tiny_weights(pc_pass *pass, const pc_step *step);
/* Brings each column that does not fit into float16's range by a power of two, which the store takes back. */
void pc_rescale_weights(pc_pass *pass, pc_step *step, pc_steps *steps);
/* The powers of two by which a matmul's new weights, over its depth and columns, must be divided to fit; or NULL. */
pc_expr pc_powers_to_fit(pc_pass *pass, const pc_step *step, pc_expr weights, pc_steps *steps);
/* Multiplies the weights by a factor that is fixed along the columns. */
void pc_scale_columns(pc_pass *pass, pc_step *step, pc_expr scale, pc_steps *steps);

/* Whether the product rounds about as much as a rewrite of its weights or its bias would. One that is exact can take a
 * large offset out of its input, and must then stay as it is. */
bool pc_rounds_anyway(pc_pass *pass, const pc_step *step);
/* Whether pc_scale_columns would keep the weights inside their type's range. */
bool pc_scaled_weights_fit(pc_pass *pass, const pc_step *step, pc_expr scale);
/* Whether one matrix can stand for the first matmul's weights, with `scale` along its columns, times `second`, which is
 * over the depth and `columns`. If so, the two products turn an infinite input into NaN in each column. */
bool pc_may_compose(pc_pass *pass, const pc_step *first, pc_expr scale, pc_expr second, pc_expr columns);

#endif
