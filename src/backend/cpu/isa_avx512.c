/* The inner loops for x86-64 with AVX-512. */
#include "backend/cpu/isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

// clang-format off
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,prefer-vector-width=512")
#endif
// clang-format on

#define VECTOR_FLOATS 16
#define PANEL_VECTORS 4
#define FUSED(a, b, c) __builtin_fmaf(a, b, c)
#define VECTOR_FUSED(a, b, c) _mm512_fmadd_ps(a, b, c)
#define HAS_F16C

#include "backend/cpu/loops_elements.h"
#include "backend/cpu/loops_products.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const pc_isa pc_isa_avx512 = {"AVX-512", &element_loops, &product_loops};
#endif
