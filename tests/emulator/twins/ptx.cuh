// kernels/ptx.cuh in plain C++.
#pragma once

inline void wait_for_previous() {
    emulator_wait_for_previous();
}

inline void let_next_start() {}

inline unsigned char *shared_memory() {
    return emulator_shared_memory();
}

template <typename T> inline T *as_global(T *pointer) {
    return pointer;
}

inline uint4 load_streaming(const void *address) {
    if ((unsigned long long)address % 16)
        __builtin_trap();
    return *(const uint4 *)address;
}

template <int N> inline void store_whole(void *address, const unsigned (&words)[N]) {
    if ((unsigned long long)address % sizeof words)
        __builtin_trap();
    __builtin_memcpy(address, words, sizeof words);
}

inline void prefetch_l2(const void *) {}

inline void prefetch_l2_range(const void *address, unsigned bytes) {
    if ((unsigned long long)address % 16 || bytes % 16)
        __builtin_trap();
}

inline float f16_to_float(unsigned short bits) {
    const unsigned sign = (bits & 0x8000u) << 16, shifted = (bits & 0x7fffu) << 13;
    const bool special = (bits & 0x7c00) == 0x7c00;
    const unsigned magnitude = special ? shifted | 0x7f800000u : __float_as_uint(__uint_as_float(shifted) * 0x1p112f);
    return __uint_as_float(sign | magnitude);
}

inline float2 f16_pair_to_floats(unsigned bits) {
    return make_float2(f16_to_float((unsigned short)bits), f16_to_float((unsigned short)(bits >> 16)));
}

inline unsigned short float_to_f16(float value) {
    const unsigned sign = __float_as_uint(value) >> 16 & 0x8000, wide = __float_as_uint(value) & 0x7fffffffu;
    if (wide > 0x7f800000u)
        return 0x7fff;
    if (wide >= 0x477ff000u)
        return (unsigned short)(sign | 0x7c00);
    // Floats from 0.5 up have the spacing of subnormal halves, so the sum does the rounding.
    if (wide < 0x38800000u)
        return (unsigned short)(sign | (__float_as_uint(__uint_as_float(wide) + 0.5f) - 0x3f000000u));
    return (unsigned short)(sign | (wide - 0x38000000u + 0xfff + (wide >> 13 & 1)) >> 13);
}

inline unsigned short float_to_bf16(float value) {
    const unsigned wide = __float_as_uint(value);
    return (unsigned short)(value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16);
}

inline unsigned floats_to_f16_pair(float low, float high) {
    return float_to_f16(low) | (unsigned)float_to_f16(high) << 16;
}

inline unsigned floats_to_bf16_pair(float low, float high) {
    return float_to_bf16(low) | (unsigned)float_to_bf16(high) << 16;
}

inline float rounding_step(unsigned short rounded, float value) {
    const bool away = __builtin_fabsf(f16_to_float(rounded)) > __builtin_fabsf(value);
    return __builtin_fabsf(f16_to_float(rounded) - f16_to_float((unsigned short)(rounded - away)));
}

inline unsigned largest_rounding_step(unsigned largest, unsigned rounded, float low, float high) {
    const float2 before = f16_pair_to_floats(largest);
    return floats_to_f16_pair(__builtin_fmaxf(before.x, rounding_step((unsigned short)rounded, low)),
                              __builtin_fmaxf(before.y, rounding_step((unsigned short)(rounded >> 16), high)));
}

template <bool SIGNED> inline unsigned floats_to_int8_pair(float low, float high, unsigned above) {
    const auto code = [](float x) {
        return x != x ? 0 : (int)fminf(fmaxf(rintf(x), SIGNED ? -128 : 0), SIGNED ? 127 : 255) & 0xff;
    };
    return above << 16 | code(high) << 8 | code(low);
}

inline float minimum(float a, float b) {
    return a < b || a != a || (a == b && __builtin_signbit(a)) ? a : b;
}

inline float maximum(float a, float b) {
    return a > b || a != a || (a == b && __builtin_signbit(b)) ? a : b;
}

template <typename T> inline T unfused_product(T a, T b) {
    volatile T product = a * b;
    return product;
}

inline float flush_subnormal(float x) {
    return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0.0f, x) : x;
}

inline float fast_exp2(float x) {
    return flush_subnormal(__builtin_exp2f(x));
}

inline float fast_reciprocal(float x) {
    return flush_subnormal(1.0f / flush_subnormal(x));
}

inline float fast_rsqrt(float x) {
    return 1.0f / __builtin_sqrtf(flush_subnormal(x));
}

inline float fast_sqrt(float x) {
    return __builtin_sqrtf(flush_subnormal(x));
}

inline float fast_tanh(float x) {
    return __builtin_tanhf(x);
}
