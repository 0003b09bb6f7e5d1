// What every kernel starts from: storage types, vector accesses, arithmetic as ir/expr.h defines it, and warp
// reductions. NVRTC brings no headers.
#pragma once

#include "ptx.cuh"

#define INLINE __device__ __forceinline__

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2E = 1.4426950408889634f;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;

template <bool CONDITION, typename Then, typename Otherwise> struct Choice { typedef Then type; };
template <typename Then, typename Otherwise> struct Choice<false, Then, Otherwise> { typedef Otherwise type; };
template <bool CONDITION, typename Then, typename Otherwise>
using choose = typename Choice<CONDITION, Then, Otherwise>::type;

// The unsigned integer of a size.
template <int BYTES> using Unsigned = choose<BYTES == 1, u8, choose<BYTES == 2, u16, choose<BYTES == 4, u32, u64>>>;

template <typename To, typename From> INLINE To reinterpret(From from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

INLINE float infinity() {
    return __uint_as_float(0x7f800000u);
}

INLINE float not_a_number() {
    return __uint_as_float(0x7fc00000u);
}

// ---- Storage types ----
//
// widen(x) gives a stored element in its class: bool, i64, float or double. narrow<T>(value) is the way back. Types
// that C++ lacks are structs with a Class, a `bits` and those two conversions. Those below 8 bits take a byte each.

struct boolean {
    typedef bool Class;
    u8 bits;
    INLINE bool widen() const {
        return bits != 0;
    }
    static INLINE boolean narrow(bool value) {
        return {(u8)value};
    }
};

struct f16 {
    typedef float Class;
    u16 bits;
    INLINE float widen() const {
        return f16_to_float(bits);
    }
    static INLINE f16 narrow(float value) {
        return {float_to_f16(value)};
    }
};

struct bf16 {
    typedef float Class;
    u16 bits;
    INLINE float widen() const {
        return __uint_as_float((u32)bits << 16);
    }
    static INLINE bf16 narrow(float value) {
        return {float_to_bf16(value)};
    }
};

template <int BITS, bool SIGNED> struct SmallInteger {
    typedef i64 Class;
    u8 bits;
    INLINE i64 widen() const {
        const int value = bits & ((1 << BITS) - 1);
        return SIGNED && value >> (BITS - 1) ? value - (1 << BITS) : value;
    }
    static INLINE SmallInteger narrow(i64 value) {
        return {(u8)(value & ((1 << BITS) - 1))};
    }
};

typedef SmallInteger<4, true> i4;
typedef SmallInteger<4, false> u4;
typedef SmallInteger<2, true> i2;
typedef SmallInteger<2, false> u2;

// What a small float keeps in its last codes, or in place of negative zero.
enum class Specials { IEEE, NAN_ONLY, NAN_FOR_NEGATIVE_ZERO, NONE };

template <int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS> struct SmallFloat {
    typedef float Class;
    static constexpr u32 SIGN = 1u << (EXPONENT + MANTISSA);
    static constexpr u32 GREATEST = SPECIALS == Specials::IEEE       ? SIGN - 1 - (1 << MANTISSA)
                                    : SPECIALS == Specials::NAN_ONLY ? SIGN - 2
                                                                     : SIGN - 1;
    static constexpr int DROPPED = 23 - MANTISSA;
    static constexpr u32 REBIAS = (u32)(127 - BIAS) << 23;
    static constexpr float SUBNORMALS_IN_ONE = (float)(1 << (BIAS + MANTISSA - 1));
    u8 bits;

    INLINE float widen() const {
        const u32 magnitude = bits & (SIGN - 1);
        if (SPECIALS == Specials::NAN_FOR_NEGATIVE_ZERO && bits == SIGN)
            return not_a_number();
        float value = magnitude >> MANTISSA ? __uint_as_float((magnitude << DROPPED) + REBIAS)
                                            : (float)magnitude / SUBNORMALS_IN_ONE;
        if (magnitude > GREATEST)
            value = SPECIALS == Specials::IEEE && magnitude == GREATEST + 1 ? infinity() : not_a_number();
        return bits & SIGN ? -value : value;
    }

    static INLINE SmallFloat narrow(float value) {
        const u32 sign = __float_as_uint(value) >> 31 ? SIGN : 0, wide = __float_as_uint(value) & 0x7fffffffu;
        if (value != value)
            return {(u8)(SPECIALS == Specials::IEEE || SPECIALS == Specials::NAN_ONLY ? sign | (SIGN - 1) : SIGN)};
        const u32 normal = (wide - REBIAS + (1u << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1)) >> DROPPED;
        const u32 magnitude = wide >= REBIAS + (1u << 23) ? normal : (u32)rintf(fabsf(value) * SUBNORMALS_IN_ONE);
        if (SPECIALS == Specials::NAN_FOR_NEGATIVE_ZERO && (magnitude == 0 || magnitude > GREATEST))
            return {(u8)(magnitude ? SIGN : 0)};
        if (magnitude > GREATEST)
            return {(u8)(sign | (SPECIALS == Specials::NONE ? GREATEST : GREATEST + 1))};
        return {(u8)(sign | magnitude)};
    }
};

typedef SmallFloat<4, 3, 7, Specials::NAN_ONLY> f8e4m3fn;
typedef SmallFloat<4, 3, 8, Specials::NAN_FOR_NEGATIVE_ZERO> f8e4m3fnuz;
typedef SmallFloat<5, 2, 15, Specials::IEEE> f8e5m2;
typedef SmallFloat<5, 2, 16, Specials::NAN_FOR_NEGATIVE_ZERO> f8e5m2fnuz;
typedef SmallFloat<2, 1, 1, Specials::NONE> f4e2m1;

// Powers of two, and NaN.
struct f8e8m0 {
    typedef float Class;
    u8 bits;
    INLINE float widen() const {
        return bits == 0xff ? not_a_number() : __uint_as_float(bits ? (u32)bits << 23 : 1u << 22);
    }
    static INLINE f8e8m0 narrow(float value) {
        const u32 wide = __float_as_uint(value);
        return {(u8)(wide == 0 || wide >= 0x7f800000u ? 0xff : wide < 3u << 21 ? 0 : (wide + (1u << 22)) >> 23)};
    }
};

template <typename T> constexpr bool is_struct = __is_class(T);

template <typename T, bool STRUCT = is_struct<T>> struct Storage {
    typedef choose<is_same<T, f32> || is_same<T, f64>, T, i64> Class;
};
template <typename T> struct Storage<T, true> { typedef typename T::Class Class; };
template <typename T> using ClassOf = typename Storage<T>::Class;

template <typename T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;

template <typename T> INLINE ClassOf<T> widen(T stored) {
    if constexpr (is_struct<T>)
        return stored.widen();
    else
        return (ClassOf<T>)stored;
}

template <typename T> INLINE T narrow(ClassOf<T> value) {
    if constexpr (is_struct<T>)
        return T::narrow(value);
    else
        return (T)value;
}

// Two f16 or bf16 in a word, the first in the low half.
template <typename T> INLINE u32 pack2(float low, float high) {
    static_assert(is_half<T>, "pairs are of 16-bit floats");
    return is_same<T, f16> ? floats_to_f16_pair(low, high) : floats_to_bf16_pair(low, high);
}

template <typename T> INLINE float2 unpack2(u32 pair) {
    static_assert(is_half<T>, "pairs are of 16-bit floats");
    if constexpr (is_same<T, f16>)
        return f16_pair_to_floats(pair);
    else
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

// ---- Vectors ----

// N consecutive stored elements, packed in registers; N is a power of two. In memory it is aligned to its size, or to
// 16 bytes if that is less. `Vector<T, N> v = {}` is all zero bits.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    typedef Unsigned < sizeof(T) == 8 ? 8 : sizeof(T) * N<4 ? sizeof(T) * N : 4> Word;
    static constexpr int PER_WORD = sizeof(Word) / sizeof(T);
    Word words[N / PER_WORD];

    // Element i, in its class. For the words to stay in registers, i must be a constant.
    INLINE ClassOf<T> operator[](int i) const {
        const Word word = words[i / PER_WORD];
        if constexpr (is_half<T> && N > 1)
            return i % 2 ? unpack2<T>(word).y : unpack2<T>(word).x;
        else
            return widen(reinterpret<T>((Unsigned<sizeof(T)>)(word >> i % PER_WORD * 8 * sizeof(T))));
    }
};

template <int N, typename T> INLINE Vector<T, N> load_vector(const T *address) {
    return *(const Vector<T, N> *)address;
}

template <int N, typename T> INLINE void store_vector(T *address, const Vector<T, N> &vector) {
    *(Vector<T, N> *)address = vector;
}

// Narrows values[0] to values[N - 1].
template <typename T, int N> INLINE Vector<T, N> pack(const ClassOf<T> *values) {
    typedef Vector<T, N> Packed;
    Packed packed = {};
    if constexpr (is_half<T> && N > 1) {
#pragma unroll
        for (int i = 0; i < N; i += 2)
            packed.words[i / 2] = pack2<T>(values[i], values[i + 1]);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const typename Packed::Word bits = reinterpret<Unsigned<sizeof(T)>>(narrow<T>(values[i]));
            packed.words[i / Packed::PER_WORD] |= bits << i % Packed::PER_WORD * 8 * sizeof(T);
        }
    }
    return packed;
}

// ---- Arithmetic ----

// NaN if either is. ptx.cuh has the forms for float.
template <typename T> INLINE T minimum(T a, T b) {
    return a < b || a != a ? a : b;
}

template <typename T> INLINE T maximum(T a, T b) {
    return a > b || a != a ? a : b;
}

template <typename T> __device__ constexpr T ceil_div(T a, T b) {
    return (a + b - 1) / b;
}

// For results that are stored in 16 bits.
INLINE float fast_exp(float x) {
    return fast_exp2(x * LOG2E);
}

// log2(1 - erf(k |x|)) / |x| for a positive constant k, which folds into the coefficients of a minimax fit. The
// relative error is 3e-5 in erf, and 2e-4 in the tail itself, on which GELU of a negative number depends.
INLINE float erf_tail_slope(float x, float k) {
    const float a = fabsf(x), k2 = k * k;
    float slope = fmaf(-0.00235630313f * k * k2 * k2, a, 0.0271047901f * k2 * k2);
    slope = fmaf(slope, a, -0.145579333f * k * k2);
    slope = fmaf(slope, a, -0.919532822f * k2);
    return fmaf(slope, a, -1.62785485f * k);
}

INLINE float fast_erf(float x) {
    return copysignf(1.0f - fast_exp2(erf_tail_slope(x, 1) * fabsf(x)), x);
}

// x (1 + erf(k x)) / 2, in three quarters of the instructions that it would take through fast_erf.
INLINE float fast_gelu(float x, float k) {
    const float half_tail = fast_exp2(fmaf(erf_tail_slope(x, k), fabsf(x), -1.0f));
    return fmaf(fabsf(x), 0.5f - half_tail, 0.5f * x);
}

// ---- Reductions ----

struct Add {
    template <typename T> static INLINE T join(T a, T b) {
        if constexpr (is_same<T, i64>)
            return (i64)((u64)a + (u64)b);
        else
            return a + b;
    }
};

struct Multiply {
    template <typename T> static INLINE T join(T a, T b) {
        if constexpr (is_same<T, i64>)
            return (i64)((u64)a * (u64)b);
        else
            return a * b;
    }
};

struct Minimum {
    template <typename T> static INLINE T join(T a, T b) {
        return minimum(a, b);
    }
};

struct Maximum {
    template <typename T> static INLINE T join(T a, T b) {
        return maximum(a, b);
    }
};

struct And {
    template <typename T> static INLINE T join(T a, T b) {
        return a & b;
    }
};

struct Or {
    template <typename T> static INLINE T join(T a, T b) {
        return a | b;
    }
};

// Joins the lanes whose numbers differ only in the bits from STRIDE up to LANES, both powers of two: by default each
// aligned group of LANES. Every lane of the warp calls it, and gets its group's result.
template <typename Operation, int LANES = WARP, int STRIDE = 1, typename T> INLINE T warp_reduce(T value) {
    typedef choose<is_same<T, bool>, int, T> Shuffled;
#pragma unroll
    for (int distance = LANES / 2; distance >= STRIDE; distance /= 2)
        value = Operation::join(value, (T)__shfl_xor_sync(ALL_LANES, (Shuffled)value, distance));
    return value;
}

template <int LANES = WARP> INLINE float warp_sum(float value) {
    return warp_reduce<Add, LANES>(value);
}

template <int LANES = WARP> INLINE float warp_max(float value) {
    return warp_reduce<Maximum, LANES>(value);
}
