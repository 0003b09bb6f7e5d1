/* Inputs and outputs that are 8-bit codes with a scale and a zero point. */
#ifndef PC_OPS_QUANTIZE_H
#define PC_OPS_QUANTIZE_H

#include "ops/common.h"

typedef struct pc_quantized {
    pc_tensor *codes, *scale, *zero_point; /* the last may be NULL */
} pc_quantized;

/* From the inputs at these indices; `scale` is -1 for an operator that has none. */
pc_quantized pc_quantized_input(pc_lower *l, int codes, int scale, int zero_point);
/* In the scale's type. A scale or zero point that is a vector runs along `axis`, or has one element if that is -1. */
pc_tensor *pc_emit_dequantized(pc_lower *l, const pc_quantized *q, int axis);
/* The codes of `x` for the scalars at input `scale` and the next, which is the zero point and may be omitted. */
pc_tensor *pc_emit_quantized(pc_lower *l, const pc_tensor *x, int scale, precast_dtype dtype);

#endif
