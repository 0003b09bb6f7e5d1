// kernels/hopper.cuh in plain C++. The copy engine works at once and wgmma as late as it may, so that a buffer which
// is released too early shows.
#pragma once

#include "mma.cuh"
#include "swizzle.cuh"

// ---- Barriers in shared memory ----

struct Barrier {
    int bytes : 30;
    u32 signalled : 1, signalled_parity : 1; // by another block, in a phase that its own has not yet waited for
    u32 arrivals : 15, pending : 15, parity : 1, uninitialised : 1;
};

inline Barrier &barrier_at(u32 address) {
    Barrier &barrier = *(Barrier *)emulator_shared_pointer(address, 8);
    if (address % 8 || barrier.uninitialised)
        emulator_fail("a barrier is misaligned or was never initialised");
    return barrier;
}

inline void update_barrier(u32 address, u32 arrivals, int bytes) {
    Barrier &barrier = barrier_at(address);
    if (arrivals > barrier.pending)
        emulator_fail("too many arrivals at a barrier");
    const int rank = (int)(address >> 24) - 1;
    if (rank >= 0 && rank != emulator_current->rank) {
        emulator_count_signals(rank, !barrier.signalled);
        barrier.signalled = true;
        barrier.signalled_parity = barrier.parity;
    }
    barrier.pending -= arrivals;
    barrier.bytes += bytes;
    if (!barrier.pending && !barrier.bytes) {
        barrier.pending = barrier.arrivals;
        barrier.parity ^= 1;
    }
}

inline void barrier_init(u32 barrier, int arrivals) {
    *(Barrier *)emulator_shared_pointer(barrier, 8) = {0, false, 0, (u32)arrivals, (u32)arrivals};
}

inline void barrier_init_fence() {}

inline void barrier_arrive(u32 barrier) {
    update_barrier(barrier, 1, 0);
}

inline void barrier_arrive_expecting(u32 barrier, int bytes) {
    update_barrier(barrier, 1, bytes);
}

inline void barrier_arrive_after_copies(u32 barrier) {
    in_flight().copies.finish_all_but(-1);
    barrier_arrive(barrier);
}

inline void barrier_wait(u32 address, u32 parity) {
    Barrier &barrier = barrier_at(address);
    while (barrier.parity == parity)
        emulator_yield();
    if (barrier.signalled && barrier.signalled_parity == parity) {
        barrier.signalled = false;
        emulator_count_signals(emulator_current->rank, -1);
    }
}

// ---- Warps ----

inline bool elect_one() {
    __syncwarp();
    return emulator_lane() == 0;
}

template <int COUNT> inline void lower_registers() {}

template <int COUNT> inline void raise_registers() {}

// ---- Clusters ----

inline void cluster_arrive() {
    emulator_cluster_arrive();
}

inline void cluster_wait() {
    emulator_cluster_wait();
}

inline u32 cluster_address(u32 address, u32 rank) {
    return emulator_cluster_address(address, rank);
}

inline void cluster_barrier_arrive(u32 barrier) {
    barrier_arrive(barrier);
}

template <typename T> inline void cluster_send(u32 to, const T *values, u32 barrier) {
    __builtin_memcpy(emulator_shared_pointer(to, 16), values, 16);
    update_barrier(barrier, 0, -16);
}

// ---- The copy engine ----

inline void async_proxy_fence() {}

inline void prefetch_tensor_map(const TensorMap *) {}

inline void acquire_tensor_map(const TensorMap *) {}

// Swizzling depends on the address alone: its bits from 7 on flip those from 4 on.
inline u8 *swizzled_pointer(u32 address, u32 swizzle_bytes, u32 bytes) {
    return emulator_shared_pointer(address ^ (swizzle_bytes ? address >> 3 & (swizzle_bytes - 16) : 0), bytes);
}

// Copies the box's innermost axis from `at` on, and returns its bytes.
inline u32 copy_box_row(u32 to, const emulator_tensor_map &map, const int (&at)[5]) {
    const u8 *from = map.base;
    bool inside = true;
    for (int axis = 1; axis < map.rank; axis++) {
        inside &= (u64)at[axis] < map.sizes[axis];
        from += at[axis] * map.strides[axis];
    }
    for (int i = 0; i < map.box[0]; i++) {
        u32 bits = 0;
        const bool exists = inside && (u64)(at[0] + i) < map.sizes[0];
        if (map.element_bytes == 1) {
            *swizzled_pointer(to + i, map.swizzle_bytes, 1) = exists ? from[at[0] + i] : 0;
            continue;
        }
        if (map.element_bytes == 2) {
            *(u16 *)swizzled_pointer(to + 2 * i, map.swizzle_bytes, 2) = exists ? ((const u16 *)from)[at[0] + i] : 0;
            continue;
        }
        if (exists)
            bits = ((const u32 *)from)[at[0] + i];
        *(u32 *)swizzled_pointer(to + 4 * i, map.swizzle_bytes, 4) = map.rounds_to_tf32 ? round_to_tf32(bits) : bits;
    }
    return map.box[0] * map.element_bytes;
}

inline const emulator_tensor_map &checked_map(const TensorMap *opaque, int rank, bool im2col, u32 to, int x) {
    const emulator_tensor_map &map = *(const emulator_tensor_map *)opaque;
    if (map.rank != rank || map.im2col != im2col || map.element_bytes > 4)
        emulator_fail("a tensor map does not suit its instruction");
    if (to % 128 || x * map.element_bytes % 16)
        emulator_fail("a box is misaligned");
    return map;
}

template <typename... Coordinates>
inline void tensor_load(u32 to, const TensorMap *opaque, u32 barrier, Coordinates... coordinates) {
    const int corner[5] = {(int)coordinates...};
    const emulator_tensor_map &map = checked_map(opaque, sizeof...(coordinates), false, to, corner[0]);
    int at[5] = {(int)coordinates...}, bytes = 0;
    for (int axis = 1; axis < map.rank;) {
        bytes += copy_box_row(to + bytes, map, at);
        for (axis = 1; axis < map.rank && (at[axis] += map.steps[axis]) >= corner[axis] + map.box[axis]; axis++)
            at[axis] = corner[axis];
    }
    update_barrier(barrier, 0, -bytes);
}

inline void tensor_multicast(u32 to, const TensorMap *map, u32 barrier, u16 blocks, int x, int y, int z, int w, int v) {
    for (u32 rank = 0; blocks >> rank; rank++) {
        if (blocks >> rank & 1)
            tensor_load(cluster_address(to, rank), map, cluster_address(barrier, rank), x, y, z, w, v);
    }
}

inline void tensor_prefetch(const TensorMap *map, int x, int, int, int, int) {
    checked_map(map, 5, false, 0, x);
}

// `first` is a channel, a corner and an image.
template <int AXES>
inline void load_windows(u32 to, const TensorMap *opaque, u32 barrier, const int (&first)[5], const u16 (&tap)[AXES]) {
    const emulator_tensor_map &map = checked_map(opaque, AXES + 2, true, to, first[0]);
    int at[5] = {first[0], first[1], first[2], first[3], first[4]}, bytes = 0;
    const auto is_past = [&](int axis) { return at[1 + axis] >= (int)map.sizes[1 + axis] + map.upper[axis]; };
    for (int axis = 0; axis < AXES; axis++)
        if (at[1 + axis] < map.lower[axis] || is_past(axis) || tap[axis] >> 16 / AXES)
            emulator_fail("the first window is outside the map's corners, or its tap out of range");
    for (int pixel = 0; pixel < map.box[1]; pixel++) {
        int from[5] = {at[0], at[1], at[2], at[3], at[4]}, axis;
        for (axis = 0; axis < AXES; axis++)
            from[1 + axis] += tap[axis];
        bytes += copy_box_row(to + bytes, map, from);
        for (axis = 0; axis < AXES && (at[1 + axis] += map.steps[1 + axis], is_past(axis)); axis++)
            at[1 + axis] = map.lower[axis];
        at[1 + AXES] += axis == AXES;
    }
    update_barrier(barrier, 0, -bytes);
}

inline void tensor_load_windows(u32 to, const TensorMap *map, u32 barrier, int channel, int x, int y, int image, u16 dx,
                                u16 dy) {
    load_windows(to, map, barrier, {channel, x, y, image}, {dx, dy});
}

inline void tensor_load_windows(u32 to, const TensorMap *map, u32 barrier, int channel, int x, int y, int z, int image,
                                u16 dx, u16 dy, u16 dz) {
    load_windows(to, map, barrier, {channel, x, y, z, image}, {dx, dy, dz});
}

// ---- Warpgroup products ----

inline void wgmma_fence() {}

inline void wgmma_commit() {
    in_flight().products.committed++;
}

template <int PENDING> inline void wgmma_wait() {
    in_flight().products.finish_all_but(PENDING);
    __syncwarp();
}

template <typename Sum, int COUNT> inline void wgmma_settle(Sum (&)[COUNT]) {}

// An operand in shared memory, whose bounds are checked once.
template <bool TRANSPOSED> struct Described {
    u32 start, leading, stride;
    const u8 *origin; // of shared addresses

    Described(u64 descriptor, u32 lines)
        : start((descriptor & 0x3fff) * 16), leading((descriptor >> 16 & 0x3fff) * 16),
          stride((descriptor >> 32 & 0x3fff) * 16), origin(emulator_shared_pointer(start) - start) {
        if (descriptor >> 62 != 1)
            emulator_fail("wgmma is emulated for the 128-byte swizzle only");
        emulator_shared_pointer(address(lines - 1, 15) | 127);
    }

    // Of the k-th pair of bytes, before swizzling.
    u32 address(u32 line, u32 k) const {
        return TRANSPOSED ? start + line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                          : start + line / 8 * stride + line % 8 * 128 + 2 * k;
    }

    // The 32 bytes of depth of one row or column.
    __attribute__((always_inline)) void read(u32 line, u32 (&words)[8]) const {
        constexpr u32 ADJACENT = TRANSPOSED ? 1 : 8;
#pragma unroll
        for (u32 k = 0; k < 16; k += ADJACENT) {
            const u32 at = address(line, k);
            __builtin_memcpy((u16 *)words + k, origin + (at ^ (at >> 3 & 112)), 2 * ADJACENT);
        }
    }
};

template <typename A, typename B, bool TRANSPOSED, int COUNT> inline void multiply_lane(const Product &started) {
    Product product = started;
    const int lane = emulator_lane(), row = emulator_current->index % 128 / 32 * 16 + lane / 4;
    if (product.a_descriptor) {
        const Described<false> a(product.a_descriptor, 64);
        a.read(row, product.a[0]);
        a.read(row + 8, product.a[1]);
    }
    const Described<TRANSPOSED> b(product.b_descriptor, 2 * COUNT);
    for (int n = 0; n < COUNT / 2; n++) {
        u32 column[8];
        b.read(n / 2 * 8 + lane % 4 * 2 + n % 2, column);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            SumOf<A> &sum = ((SumOf<A> *)product.d)[n / 2 * 4 + half * 2 + n % 2];
            sum = accumulated<A>(product.accumulate ? sum : 0, dot<A, B>(product.a[half], column));
        }
    }
}

template <typename T, bool TRANSPOSED = false, int COUNT>
inline void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
    in_flight().products.add({multiply_lane<T, T, TRANSPOSED, COUNT>, d, a, b, {}, accumulate});
}

template <typename A, typename B, int COUNT>
inline void wgmma_8_bits(SumOf<A> (&d)[COUNT], u64 a, u64 b, bool accumulate) {
    in_flight().products.add({multiply_lane<A, B, false, COUNT>, d, a, b, {}, accumulate});
}

template <typename T, bool TRANSPOSED = false, int COUNT>
inline void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
    Product product = {multiply_lane<T, T, TRANSPOSED, COUNT>, d, 0, b, {}, accumulate};
    collect_rows(exchange(Operands{{a[0], a[1], a[2], a[3]}}), product.a);
    in_flight().products.add(product);
}
