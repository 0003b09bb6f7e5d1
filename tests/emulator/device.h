// The built-ins of CUDA C++ that the kernels use, for compiling them as plain C++. Each CUDA thread is a fiber.
#pragma once

#include "machine.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx (emulator_current->thread)
#define blockIdx (emulator_current->block)
#define blockDim (emulator_current->block_size)
#define gridDim (emulator_current->grid_size)

// ---- For the twins of the PTX wrappers ----

inline unsigned char *emulator_shared_memory() {
    return emulator_current->shared;
}

// A 32-bit shared address is 1024 plus an offset; above bit 24 it holds 1 plus a rank, if it is another block's.
inline unsigned long __cvta_generic_to_shared(const void *pointer) {
    return (unsigned long)((const unsigned char *)pointer - emulator_current->shared) + 1024;
}

inline unsigned emulator_cluster_address(unsigned address, unsigned rank) {
    return (address & 0xffffff) | (rank + 1) << 24;
}

inline unsigned char *emulator_shared_pointer(unsigned address, unsigned bytes = 1) {
    const long offset = (long)(address & 0xffffff) - 1024;
    if (offset < 0 || offset + bytes > emulator_current->shared_bytes)
        emulator_fail("an address is outside the shared memory");
    const long blocks = address >> 24 ? (long)(address >> 24) - 1 - emulator_current->rank : 0;
    return emulator_current->shared + blocks * EMULATOR_SHARED_BYTES + offset;
}

template <typename T> struct Exchanged {
    const unsigned char *slots;
    const T &operator[](int thread) const {
        return *(const T *)(slots + thread * EMULATOR_SLOT_BYTES);
    }
};

// What each thread of the warp, or with THREADS 128 of the warpgroup, gave.
template <int THREADS = 32, typename T> inline Exchanged<T> exchange(const T &mine, unsigned lanes = ~0u) {
    static_assert(sizeof(T) <= EMULATOR_SLOT_BYTES, "too large for a slot");
    return {emulator_exchange(THREADS, lanes, &mine, sizeof(T))};
}

inline int emulator_lane() {
    return emulator_current->index % 32;
}

// ---- Barriers and warps ----

inline void __syncthreads() {
    emulator_barrier(0);
}

inline int __syncthreads_or(int vote) {
    return emulator_barrier(vote != 0) > 0;
}

inline void __syncwarp(unsigned lanes = ~0u) {
    emulator_warp_sync(lanes);
}

inline void __threadfence() {}

template <typename T> inline T __shfl_sync(unsigned lanes, T value, int from, int width = 32) {
    return exchange(value, lanes)[(emulator_lane() & -width) | (from & (width - 1))];
}

template <typename T> inline T __shfl_xor_sync(unsigned lanes, T value, int flip, int = 32) {
    return exchange(value, lanes)[emulator_lane() ^ flip];
}

template <typename T> inline T __shfl_up_sync(unsigned lanes, T value, unsigned by, int width = 32) {
    return exchange(value, lanes)[emulator_lane() - (emulator_lane() % width >= (int)by ? by : 0)];
}

inline unsigned __ballot_sync(unsigned lanes, int vote) {
    const auto votes = exchange(vote, lanes);
    unsigned ayes = 0;
    for (int lane = 0; lane < 32; lane++)
        ayes |= (unsigned)(votes[lane] != 0) << lane;
    return ayes & lanes;
}

inline int __any_sync(unsigned lanes, int vote) {
    return __ballot_sync(lanes, vote) != 0;
}

// ---- Atomics: only one thread runs at a time ----

#define DEFINE_ATOMIC(name, joined)                                                                                    \
    template <typename T, typename U> inline T name(T *address, U value) {                                             \
        const T a = *address, b = (T)value;                                                                            \
        *address = joined;                                                                                             \
        return a;                                                                                                      \
    }

DEFINE_ATOMIC(atomicAdd, a + b)
DEFINE_ATOMIC(atomicMax, a > b ? a : b)
DEFINE_ATOMIC(atomicOr, a | b)
DEFINE_ATOMIC(atomicInc, a >= b ? 0 : a + 1)

// ---- Types and bits ----

#define DEFINE_VECTORS(name, T)                                                                                        \
    struct alignas(2 * sizeof(T)) name##2 {                                                                            \
        T x, y;                                                                                                        \
    };                                                                                                                 \
    struct alignas(16) name##4 {                                                                                       \
        T x, y, z, w;                                                                                                  \
    };                                                                                                                 \
    inline name##2 make_##name##2(T x, T y) {                                                                          \
        return {x, y};                                                                                                 \
    }                                                                                                                  \
    inline name##4 make_##name##4(T x, T y, T z, T w) {                                                                \
        return {x, y, z, w};                                                                                           \
    }

DEFINE_VECTORS(float, float)
DEFINE_VECTORS(uint, unsigned)

#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

// ---- Maths ----

#define DECLARE_1(name)                                                                                                \
    extern "C" float name##f(float);                                                                                   \
    extern "C" double name(double);
#define DECLARE_2(name)                                                                                                \
    extern "C" float name##f(float, float);                                                                            \
    extern "C" double name(double, double);

// clang-format off
DECLARE_1(fabs) DECLARE_1(floor) DECLARE_1(ceil) DECLARE_1(rint) DECLARE_1(trunc) DECLARE_1(sqrt) DECLARE_1(exp)
DECLARE_1(exp2) DECLARE_1(expm1) DECLARE_1(log) DECLARE_1(log2) DECLARE_1(log1p) DECLARE_1(erf) DECLARE_1(sin)
DECLARE_1(cos) DECLARE_1(tan) DECLARE_1(asin) DECLARE_1(acos) DECLARE_1(atan) DECLARE_1(sinh) DECLARE_1(cosh)
DECLARE_1(tanh) DECLARE_1(asinh) DECLARE_1(acosh) DECLARE_1(atanh)
DECLARE_2(fmod) DECLARE_2(pow) DECLARE_2(fmin) DECLARE_2(fmax) DECLARE_2(copysign)

#define fmaf __builtin_fmaf

inline long long __double2ll_rz(double x) {
    return x != x ? 1ull << 63 : x >= 0x1p63 ? ~0ull >> 1 : x <= -0x1p63 ? 1ull << 63 : (long long)x;
}

#define __float2ll_rz __double2ll_rz
// clang-format on

// ---- The entry point, which the driver instantiates after the kernel's source ----

template <typename Kernel> struct Entry;
template <typename... Parameters> struct Entry<void(Parameters...)> {
    static constexpr unsigned sizes[] = {sizeof(Parameters)..., 0};

    template <typename, int... I> struct Caller {
        static void call(void (*kernel)(Parameters...), void **arguments) {
            kernel(*(Parameters *)arguments[I]...);
        }
    };

    static void call(void (*kernel)(Parameters...), void **arguments) {
        __make_integer_seq<Caller, int, sizeof...(Parameters)>::call(kernel, arguments);
    }
};

#define EMULATOR_ENTRY(kernel)                                                                                         \
    extern "C" {                                                                                                       \
    const unsigned *emulator_sizes = Entry<decltype(kernel)>::sizes;                                                   \
    void emulator_entry(void **arguments) {                                                                            \
        Entry<decltype(kernel)>::call(kernel, arguments);                                                              \
    }                                                                                                                  \
    }
