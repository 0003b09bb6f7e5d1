/* The last word on precision=fp16, once the weights are folded. */
#ifndef PC_BUILD_PASSES_OVERFLOW_H
#define PC_BUILD_PASSES_OVERFLOW_H

#include "build/passes/pass.h"

/* Has each narrowed tensor checked as it is stored, or in the wide plan gives it float32 again. A tensor is narrowed
 * if it is float16 and its `model_dtype` is float32. */
void pc_guard_overflow(pc_pass *pass);

#endif
