// The operations of generated code that C++ has no operator for, with the results of pc_apply.
#pragma once

#include "prelude.cuh"

INLINE i64 wrapping_sum(i64 a, i64 b) {
    return Add::join(a, b);
}

INLINE i64 wrapping_product(i64 a, i64 b) {
    return Multiply::join(a, b);
}

template <typename T> INLINE T negated(T x) {
    return (T)(0 - (u64)x);
}

template <typename T> INLINE T floor_quotient(T a, T b) {
    if (b == 0 || b == -1)
        return b ? negated(a) : 0;
    const T quotient = a / b;
    return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

template <typename T> INLINE T floor_remainder(T a, T b) {
    return b ? (T)((u64)a - (u64)floor_quotient(a, b) * (u64)b) : 0;
}

// n / d for n, d >= 0, where `inverse` is (2^63 - 1) / d. It is the top of a product with 2^63 / d rounded up, which
// is off by less than n / 2^63 and so never reaches the next integer.
INLINE int quotient_by_inverse(int n, i64 inverse) {
    const u64 multiplier = (u64)inverse + 1, doubled = 2 * (u32)n;
    return (int)((doubled * (u32)(multiplier >> 32) + (doubled * (u32)multiplier >> 32)) >> 32);
}

INLINE i64 unsigned_quotient(i64 a, i64 b) {
    return b ? (i64)((u64)a / (u64)b) : 0;
}

INLINE i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0)
        return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    i64 power = 1;
    for (; exponent; exponent >>= 1, base = wrapping_product(base, base))
        power = exponent & 1 ? wrapping_product(power, base) : power;
    return power;
}

INLINE i64 shifted_left(i64 x, i64 count) {
    return (u64)count < 64 ? (i64)((u64)x << count) : 0;
}

INLINE i64 shifted_right(i64 x, i64 count) {
    return (u64)count < 64 ? (i64)((u64)x >> count) : 0;
}

// The conversions saturate.
INLINE i64 truncated(float x) {
    return x == x ? __float2ll_rz(x) : 0;
}

INLINE i64 truncated(double x) {
    return x == x ? __double2ll_rz(x) : 0;
}

template <typename T> INLINE i64 bits_of(ClassOf<T> value) {
    return (i64)reinterpret<Unsigned<sizeof(T)>>(narrow<T>(value));
}

template <typename T> INLINE ClassOf<T> from_bits(i64 bits) {
    return widen(reinterpret<T>((Unsigned<sizeof(T)>)bits));
}

// store_vector, for a tensor in the device's memory.
template <int N, typename T> INLINE void store_global(T *address, const Vector<T, N> &vector) {
    if constexpr (sizeof(T) <= 4 && (sizeof vector == 16 || sizeof vector == 8))
        store_whole(address, vector.words);
    else
        store_vector(address, vector);
}

// The flag is in host memory, where a plain store is all that every system allows.
template <typename T> INLINE T checked(bool guard, T index, T size, int *fault, int blame) {
    if (guard && (index < 0 || index >= size))
        *(volatile int *)fault = blame;
    return index < 0 || size <= 0 ? 0 : minimum(index, (T)(size - 1));
}

// The overflow flag follows that one.
INLINE void report_overflow(int *fault, int blame) {
    ((volatile int *)fault)[1] = blame;
}

// Follows a store to a tensor that precision=fp16 has narrowed, and reports a finite value that does not fit. It has no
// branch, which in an epilogue would cost more than its three instructions a pair.
template <int N> INLINE void check_overflow(const float *values, int *fault, int blame) {
    const Vector<f16, N> packed = pack<f16, N>(values);
    // Finite steps are at most 32. From a start at 2, only an infinite one sets the second bit of the exponent.
    constexpr u32 TWOS = 0x40004000, INFINITE = 0x20002000;
    u32 largest = TWOS;
#pragma unroll
    for (int i = 0; i < N; i += 2)
        largest = largest_rounding_step(largest, packed.words[i / 2], values[i], N > 1 ? values[i + 1] : 0.0f);
    if (largest & INFINITE)
        report_overflow(fault, blame);
}

// The codes of two floats, below the low half of `above`.
template <typename T> INLINE u32 saturated_pair(float low, float high, u32 above) {
    if constexpr (is_struct<T>) {
#if CONVERTS_TO_FP8
        return above << 16 | floats_to_fp8_pair<is_same<T, f8e4m3fn>>(low, high);
#else
        const float greatest = T{T::GREATEST}.widen();
        const auto code = [&](float x) -> u32 { return T::narrow(minimum(maximum(x, -greatest), greatest)).bits; };
        return above << 16 | code(high) << 8 | code(low);
#endif
    } else {
        return floats_to_int8_pair<is_same<T, i8>>(low, high, above);
    }
}

// Rounds floats to the nearest codes of i8, u8, f8e4m3fn or f8e5m2, and to the last where they lie beyond it.
template <typename T, int N> INLINE Vector<T, N> pack_saturated(const float *values) {
    Vector<T, N> packed;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        const u32 upper = N > 2 ? saturated_pair<T>(values[(i + 2) % N], values[(i + 3) % N], 0) : 0;
        packed.words[i / 4] = saturated_pair<T>(values[i], values[(i + 1) % N], upper);
    }
    return packed;
}
