// Instructions of sm_90a: barriers in memory, the copy engine, clusters and warpgroup products.
//
// Defines: USES_WGMMA(N), whether the kernel has products of N columns, and EIGHT_BITS if they are of 8-bit types. Each
// form is slow to parse.
#pragma once

#include "mma.cuh"
#include "swizzle.cuh"

// ---- Barriers in shared memory, 8 bytes each ----

// A phase ends when `arrivals` have come, and all the bytes that they announced.
INLINE void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Follows barrier_init, before the block or the cluster synchronises.
INLINE void barrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_arrive_expecting(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier copy_async calls have finished.
INLINE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity. The first has parity 0; on a new barrier, 1 passes at once.
INLINE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{\n.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// ---- Warps ----

// True in one lane of the warp, all of which calls it. Unlike a test of the lane, it lets the compiler keep
// what follows in uniform registers, where the copy engine wants its operands.
INLINE bool elect_one() {
    u32 elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
    return elected;
}

// A whole warpgroup gives registers back to its block, or takes them.
template <int COUNT> INLINE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Clusters ----

// Every thread of the cluster calls both in turn. They order nothing but what barrier_init_fence covers.
INLINE void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

INLINE void cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of block `rank`, for the two functions that follow.
INLINE u32 cluster_address(u32 address, u32 rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

INLINE void cluster_barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Sends four words, whose 16 bytes count on a barrier of the receiving block.
template <typename T> INLINE void cluster_send(u32 to, const T *values, u32 barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(to), "r"(reinterpret<u32>(values[0])), "r"(reinterpret<u32>(values[1])),
                   "r"(reinterpret<u32>(values[2])), "r"(reinterpret<u32>(values[3])), "r"(barrier)
                 : "memory");
}

// ---- The copy engine. Coordinates start with the innermost; a whole box's bytes count on the barrier ----

// Orders ordinary accesses to shared memory with those of wgmma and the copy engine.
INLINE void async_proxy_fence() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void prefetch_tensor_map(const TensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// A map in the parameter block changes from run to run, and the copy engine may still have the old one.
INLINE void acquire_tensor_map(const TensorMap *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

#define TENSOR_LOAD(RANK, MODE)                                                                                        \
    "cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE ".mbarrier::complete_tx::bytes"

INLINE void tensor_load(u32 to, const TensorMap *map, u32 barrier, int x, int y) {
    asm volatile(TENSOR_LOAD("2d", "") " [%0], [%1, {%3, %4}], [%2];"
                 :
                 : "r"(to), "l"(map), "r"(barrier), "r"(x), "r"(y)
                 : "memory");
}

INLINE void tensor_load(u32 to, const TensorMap *map, u32 barrier, int x, int y, int z, int w, int v) {
    asm volatile(TENSOR_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 :
                 : "r"(to), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
                 : "memory");
}

// Writes the box, and counts its bytes, at the same addresses in each block of the cluster with a bit in `blocks`.
INLINE void tensor_multicast(u32 to, const TensorMap *map, u32 barrier, u16 blocks, int x, int y, int z, int w, int v) {
    asm volatile(TENSOR_LOAD("5d", "") ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;"
                 :
                 : "r"(to), "l"(map), "r"(barrier), "h"(blocks), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
                 : "memory");
}

// Brings a box into the L2 cache.
INLINE void tensor_prefetch(const TensorMap *map, int x, int y, int z, int w, int v) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
                 :
                 : "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
                 : "memory");
}

// A row for each of the map's pixels: the windows from the one whose corner is (x, y) on, each read at (dx, dy).
INLINE void tensor_load_windows(u32 to, const TensorMap *map, u32 barrier, int channel, int x, int y, int image, u16 dx,
                                u16 dy) {
    asm volatile(TENSOR_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :
                 : "r"(to), "l"(map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
                 : "memory");
}

INLINE void tensor_load_windows(u32 to, const TensorMap *map, u32 barrier, int channel, int x, int y, int z, int image,
                                u16 dx, u16 dy, u16 dz) {
    asm volatile(TENSOR_LOAD("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                 :
                 : "r"(to), "l"(map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(image), "h"(dx), "h"(dy),
                   "h"(dz)
                 : "memory");
}

// ---- Warpgroup products: wgmma_fence, some products, wgmma_commit, and later wgmma_wait and wgmma_settle ----

INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving other uses of an accumulator across this point.
template <int COUNT> INLINE void wgmma_settle(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(d[i])::"memory");
}

template <int COUNT> INLINE void wgmma_settle(int (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(d[i])::"memory");
}

// wgmma<T, TRANSPOSED>(d, a, b, accumulate) starts d = a * b, or d += a * b, for 64 rows, N columns and 32 bytes
// of depth. T is f16, bf16 or float (as TF32). `d` is float[N / 2]: warp w has the rows from 16w on, as N / 8
// accumulators of mma(). `b` is a tile_descriptor, TRANSPOSED (16-bit types only) if its rows run across the depth.
// `a` is a tile_descriptor too, or each warp's fragment as for mma().
//
// wgmma_8_bits<A, B>(d, a, b, accumulate) takes two descriptors, of i8 or u8, or of f8e4m3fn or f8e5m2. A sum of fp8
// products keeps only about 14 bits.

// An asm statement must spell out each register, so each width needs its own text.
// clang-format off
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256 NAMES_192 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_16(C, d) C((d)[0]), C((d)[1]), C((d)[2]), C((d)[3]), C((d)[4]), C((d)[5]), C((d)[6]), C((d)[7])
#define BIND_32(C, d) BIND_16(C, d), BIND_16(C, d + 8)
#define BIND_48(C, d) BIND_32(C, d), BIND_16(C, d + 16)
#define BIND_64(C, d) BIND_32(C, d), BIND_32(C, d + 16)
#define BIND_80(C, d) BIND_64(C, d), BIND_16(C, d + 32)
#define BIND_96(C, d) BIND_64(C, d), BIND_32(C, d + 32)
#define BIND_112(C, d) BIND_96(C, d), BIND_16(C, d + 48)
#define BIND_128(C, d) BIND_64(C, d), BIND_64(C, d + 32)
#define BIND_144(C, d) BIND_128(C, d), BIND_16(C, d + 64)
#define BIND_160(C, d) BIND_128(C, d), BIND_32(C, d + 64)
#define BIND_176(C, d) BIND_160(C, d), BIND_16(C, d + 80)
#define BIND_192(C, d) BIND_128(C, d), BIND_64(C, d + 64)
#define BIND_256(C, d) BIND_128(C, d), BIND_128(C, d + 64)

#if EIGHT_BITS
#define WGMMA(N, TYPES, SUM, A, B, ACCUMULATE, SIGNS)                                                                  \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32" TYPES " {" NAMES_##N "}, " A ", " B ", p" SIGNS ";\n}"   \
                 : BIND_##N(SUM, d) : "l"(b), "r"((int)accumulate), "l"(a))

// Each operand is of the type T, which PTX calls ONE, or else of the type OTHER.
#define WGMMA_OF_TWO(N, RESULT, T, ONE, OTHER, ...)                                                                    \
    if constexpr (is_same<A, T> && is_same<B, T>)                                                                      \
        WGMMA(N, RESULT ONE ONE, __VA_ARGS__);                                                                         \
    else if constexpr (is_same<A, T>)                                                                                  \
        WGMMA(N, RESULT ONE OTHER, __VA_ARGS__);                                                                       \
    else if constexpr (is_same<B, T>)                                                                                  \
        WGMMA(N, RESULT OTHER ONE, __VA_ARGS__);                                                                       \
    else                                                                                                               \
        WGMMA(N, RESULT OTHER OTHER, __VA_ARGS__)

#define DEFINE_WGMMA(N, SECOND, ACCUMULATE, FIRST, ...)                                                                \
    template <typename A, typename B> INLINE void wgmma_8_bits(int (&d)[N / 2], u64 a, u64 b, bool accumulate) {       \
        WGMMA_OF_TWO(N, ".s32", i8, ".s8", ".u8", "+r", FIRST, SECOND, ACCUMULATE, "");                                \
    }                                                                                                                  \
    template <typename A, typename B> INLINE void wgmma_8_bits(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {     \
        WGMMA_OF_TWO(N, ".f32", f8e4m3fn, ".e4m3", ".e5m2", "+f", FIRST, SECOND, ACCUMULATE, ", 1, 1");                \
    }
#else
#define WGMMA(N, TYPES, A, B, ACCUMULATE, TRANSPOSE, ...)                                                              \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" NAMES_##N "}, " A ", " B ", p, 1, 1" TRANSPOSE      \
                 ";\n}" : BIND_##N("+f", d) : "l"(b), "r"((int)accumulate), "n"((int)TRANSPOSED), __VA_ARGS__)

#define WGMMA_BY_TYPE(N, A, B, ACCUMULATE, TRANSPOSE, ...)                                                             \
    if constexpr (sizeof(T) == 4)                                                                                      \
        WGMMA(N, "k8.f32.tf32.tf32", A, B, ACCUMULATE, "", __VA_ARGS__);                                               \
    else if constexpr (is_same<T, bf16>)                                                                               \
        WGMMA(N, "k16.f32.bf16.bf16", A, B, ACCUMULATE, TRANSPOSE, __VA_ARGS__);                                       \
    else                                                                                                               \
        WGMMA(N, "k16.f32.f16.f16", A, B, ACCUMULATE, TRANSPOSE, __VA_ARGS__)

// The further arguments name the operands that follow the accumulators.
#define DEFINE_WGMMA(N, B, ACCUMULATE, TRANSPOSE, A0, A123)                                                            \
    template <typename T, bool TRANSPOSED = false>                                                                     \
    INLINE void wgmma(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {                                              \
        WGMMA_BY_TYPE(N, A0, B, ACCUMULATE, ", 0, " TRANSPOSE, "l"(a));                                                \
    }                                                                                                                  \
    template <typename T, bool TRANSPOSED = false>                                                                     \
    INLINE void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {                                  \
        WGMMA_BY_TYPE(N, "{" A0 ", " A123 "}", B, ACCUMULATE, ", " TRANSPOSE,                                          \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                     \
    }
#endif

#if USES_WGMMA(16)
DEFINE_WGMMA(16, "%8", "%9", "%10", "%11", "%12, %13, %14")
#endif
#if USES_WGMMA(32)
DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20, %21, %22")
#endif
#if USES_WGMMA(48)
DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28, %29, %30")
#endif
#if USES_WGMMA(64)
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36, %37, %38")
#endif
#if USES_WGMMA(80)
DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44, %45, %46")
#endif
#if USES_WGMMA(96)
DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52, %53, %54")
#endif
#if USES_WGMMA(112)
DEFINE_WGMMA(112, "%56", "%57", "%58", "%59", "%60, %61, %62")
#endif
#if USES_WGMMA(128)
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68, %69, %70")
#endif
#if USES_WGMMA(144)
DEFINE_WGMMA(144, "%72", "%73", "%74", "%75", "%76, %77, %78")
#endif
#if USES_WGMMA(160)
DEFINE_WGMMA(160, "%80", "%81", "%82", "%83", "%84, %85, %86")
#endif
#if USES_WGMMA(176)
DEFINE_WGMMA(176, "%88", "%89", "%90", "%91", "%92, %93, %94")
#endif
#if USES_WGMMA(192)
DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100, %101, %102")
#endif
#if USES_WGMMA(256)
DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132, %133, %134")
#endif
// clang-format on
