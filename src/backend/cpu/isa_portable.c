/* The inner loops for any processor: NEON on aarch64, SSE2 on x86-64. */
#include "backend/cpu/isa.h"

#include <math.h>
#include <string.h>

#define VECTOR_FLOATS 4

#ifdef __aarch64__
#include <arm_neon.h>

#define PANEL_VECTORS 4
#define FUSED(a, b, c) __builtin_fmaf(a, b, c)
#define VECTOR_FUSED(a, b, c) vfmaq_f32(c, a, b)
#else
#define PANEL_VECTORS 2
#define FUSED(a, b, c) ((a) * (b) + (c))
#define VECTOR_FUSED FUSED
#endif

#include "backend/cpu/loops_elements.h"
#include "backend/cpu/loops_products.h"

const pc_isa pc_isa_portable = {"portable", &element_loops, &product_loops};
