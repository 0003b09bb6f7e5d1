// What CUDA C++ has built in, for kernels that are compiled as plain C++. Each CUDA thread is a fiber.
#pragma once

#include "machine.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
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
    emulator_barrier(0, 0, true, 0);
}

inline int __syncthreads_count(int vote) {
    return emulator_barrier(0, 0, true, vote != 0);
}

inline int __syncthreads_or(int vote) {
    return __syncthreads_count(vote) > 0;
}

inline int __syncthreads_and(int vote) {
    return __syncthreads_count(!vote) == 0;
}

inline void __syncwarp(unsigned lanes = ~0u) {
    emulator_warp_sync(lanes);
}

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

inline void __nanosleep(unsigned) {
    emulator_yield();
}

inline void __trap() {
    emulator_fail("trap");
}

template <typename T> inline T __shfl_sync(unsigned lanes, T value, int from, int width = 32) {
    return exchange(value, lanes)[(emulator_lane() & -width) | (from & (width - 1))];
}

template <typename T> inline T __shfl_xor_sync(unsigned lanes, T value, int flip, int = 32) {
    return exchange(value, lanes)[emulator_lane() ^ flip];
}

template <typename T> inline T __shfl_up_sync(unsigned lanes, T value, unsigned by, int width = 32) {
    return exchange(value, lanes)[emulator_lane() - (emulator_lane() % width >= (int)by ? by : 0)];
}

template <typename T> inline T __shfl_down_sync(unsigned lanes, T value, unsigned by, int width = 32) {
    return exchange(value, lanes)[emulator_lane() + (emulator_lane() % width + (int)by < width ? by : 0)];
}

template <typename T> inline unsigned __match_any_sync(unsigned lanes, T value) {
    const auto all = exchange(value, lanes);
    unsigned equal = 0;
    for (int lane = 0; lane < 32; lane++)
        equal |= (unsigned)(all[lane] == value) << lane;
    return equal & lanes;
}

inline unsigned __ballot_sync(unsigned lanes, int vote) {
    const unsigned same = __match_any_sync(lanes, vote != 0);
    return vote ? same : lanes & ~same;
}

inline int __any_sync(unsigned lanes, int vote) {
    return __ballot_sync(lanes, vote) != 0;
}

inline int __all_sync(unsigned lanes, int vote) {
    return __ballot_sync(lanes, vote) == lanes;
}

#define DEFINE_JOIN(atomic, reduction, joined)                                                                         \
    template <typename T, typename U> inline T atomic(T *address, U value) {                                           \
        const T a = *address, b = (T)value;                                                                            \
        *address = joined;                                                                                             \
        return a;                                                                                                      \
    }                                                                                                                  \
    template <typename T> inline T reduction(unsigned lanes, T value) {                                                \
        const auto all = exchange(value, lanes);                                                                       \
        for (int lane = 0; lane < 32; lane++)                                                                          \
            if (lane != emulator_lane() && lanes >> lane & 1)                                                          \
                atomic(&value, all[lane]);                                                                             \
        return value;                                                                                                  \
    }

DEFINE_JOIN(atomicAdd, __reduce_add_sync, a + b)
DEFINE_JOIN(atomicMin, __reduce_min_sync, a < b ? a : b)
DEFINE_JOIN(atomicMax, __reduce_max_sync, a > b ? a : b)
DEFINE_JOIN(atomicAnd, __reduce_and_sync, a &b)
DEFINE_JOIN(atomicOr, __reduce_or_sync, a | b)

template <typename T, typename U> inline T atomicExch(T *address, U value) {
    const T old = *address;
    *address = (T)value;
    return old;
}

template <typename T> inline T atomicCAS(T *address, T expected, T value) {
    return atomicExch(address, *address == expected ? value : *address);
}

inline unsigned atomicInc(unsigned *address, unsigned last) {
    return atomicExch(address, *address >= last ? 0 : *address + 1);
}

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
DEFINE_VECTORS(int, int)
DEFINE_VECTORS(uint, unsigned)

#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __ldg(address) (*(address))
#define __ldcg(address) (*(address))
#define __ldcs(address) (*(address))
#define __stcg(address, value) (*(address) = (value))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __brev __builtin_bitreverse32

inline int __clz(int x) {
    return x ? __builtin_clz((unsigned)x) : 32;
}

inline int __clzll(long long x) {
    return x ? __builtin_clzll((unsigned long long)x) : 64;
}

inline unsigned __umulhi(unsigned a, unsigned b) {
    return (unsigned)((unsigned long long)a * b >> 32);
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned long long)((unsigned __int128)a * b >> 64);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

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
// clang-format on

#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __fdividef(a, b) ((float)(a) / (float)(b))
#define __fadd_rn(a, b) ((float)(a) + (float)(b))
#define __fsub_rn(a, b) ((float)(a) - (float)(b))
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __fdiv_rn __fdividef
#define __frcp_rn(x) (1.0f / (x))
#define rsqrtf(x) (1.0f / sqrtf(x))

                    template <typename A, typename B>
                    inline auto min(A a, B b) {
    return a < b ? a : b;
}

template <typename A, typename B> inline auto max(A a, B b) {
    return a > b ? a : b;
}

inline long long __double2ll_rz(double x) {
    return x != x ? 1ull << 63 : x >= 0x1p63 ? ~0ull >> 1 : x <= -0x1p63 ? 1ull << 63 : (long long)x;
}

#define __float2ll_rz __double2ll_rz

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
