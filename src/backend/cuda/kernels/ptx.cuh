// The inline PTX that every kernel may use. tests/emulator/twins/ptx.cuh has the same functions in plain C++.
#pragma once

// ---- Dependent launch ----

// Returns once the previous kernel has ended and its stores are visible.
__device__ __forceinline__ void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block of this one has called this or ended.
__device__ __forceinline__ void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory ----

__device__ __forceinline__ unsigned char *shared_memory() {
    extern __shared__ __align__(1024) unsigned char dynamic_shared[];
    return dynamic_shared;
}

// Tells the compiler that an address read from memory is global, which spares it generic accesses.
template <typename T> __device__ __forceinline__ T *as_global(T *pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// 16 bytes of a constant that is read once. The load is issued where it is written, and passes L1 by.
__device__ __forceinline__ uint4 load_streaming(const void *address) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

// Stores that stay whole. The compiler takes its own apart, and does not always join the words again.
__device__ __forceinline__ void store_whole(void *address, const unsigned (&words)[4]) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
                 : "memory");
}

__device__ __forceinline__ void store_whole(void *address, const unsigned (&words)[2]) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]) : "memory");
}

// The 128-byte line at `address`.
__device__ __forceinline__ void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread asks for a whole range; `address` and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_l2_range(const void *address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
    for (unsigned at = 0; at < bytes; at += 128)
        prefetch_l2((const char *)address + at);
#endif
}

// ---- 16-bit floats: conversions round to nearest even, and a pair has its first element in the low half ----

__device__ __forceinline__ float f16_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ float2 f16_pair_to_floats(unsigned bits) {
    float2 pair;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
}

__device__ __forceinline__ unsigned short float_to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ __forceinline__ unsigned short float_to_bf16(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ __forceinline__ unsigned floats_to_f16_pair(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}

__device__ __forceinline__ unsigned floats_to_bf16_pair(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
}

// In each half, the larger of `largest` and the distance from `rounded` to the float rounded towards 0. Only rounding
// to nearest overflows, so that distance is infinite for a finite float that does not fit. For an infinite float it is
// NaN, which does not count.
__device__ __forceinline__ unsigned largest_rounding_step(unsigned largest, unsigned rounded, float low, float high) {
    asm("{ .reg .b32 step; cvt.rz.f16x2.f32 step, %3, %2; sub.f16x2 step, %1, step; abs.f16x2 step, step;"
        " max.f16x2 %0, %0, step; }"
        : "+r"(largest)
        : "r"(rounded), "f"(low), "f"(high));
    return largest;
}

// ---- 8-bit codes: conversions round to nearest even and saturate, and the first element is in the low byte ----

// The two go below the low half of `above`. NaN gives 0.
template <bool SIGNED> __device__ __forceinline__ unsigned floats_to_int8_pair(float low, float high, unsigned above) {
    const int first = __float2int_rn(low), second = __float2int_rn(high);
    if constexpr (SIGNED)
        asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(above) : "r"(first), "r"(second));
    else
        asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(above) : "r"(first), "r"(second));
    return above;
}

#if __CUDA_ARCH__ >= 890
#define CONVERTS_TO_FP8 1
template <bool E4M3> __device__ __forceinline__ unsigned short floats_to_fp8_pair(float low, float high) {
    unsigned short bits;
    if constexpr (E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(low), "f"(high));
    return bits;
}
#endif

// ---- Maths ----

// These two give NaN if either argument is.
__device__ __forceinline__ float minimum(float a, float b) {
    float least;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
    return least;
}

__device__ __forceinline__ float maximum(float a, float b) {
    float greatest;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(greatest) : "f"(a), "f"(b));
    return greatest;
}

// Products that are rounded by themselves, never fused with a sum.
__device__ __forceinline__ float unfused_product(float a, float b) {
    return __fmul_rn(a, b);
}

__device__ __forceinline__ double unfused_product(double a, double b) {
    return __dmul_rn(a, b);
}

// One instruction each, good to about 2 ulp. Subnormal arguments and results count as zero.
__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Relative error at most 2^-11.
__device__ __forceinline__ float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
