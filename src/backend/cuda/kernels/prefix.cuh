// Running totals over the threads of a block.
#pragma once

#include "prelude.cuh"

// The total of the lanes up to and including this one.
template <typename Operation, typename T> INLINE T warp_prefix(T value) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        value = lane >= distance ? Operation::join(earlier, value) : value;
    }
    return value;
}

template <typename T> struct Prefix {
    T before, total; // of the threads before this one, and of all
};

// Every thread calls it. `slots` is shared memory for a value of each warp, and is free again on return.
template <typename Operation, int WARPS, typename T> INLINE Prefix<T> block_prefix(T value, T identity, T *slots) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    value = warp_prefix<Operation>(value);
    if (lane == WARP - 1)
        slots[warp] = value;
    const T in_warp = __shfl_up_sync(ALL_LANES, value, 1);
    __syncthreads();
    Prefix<T> prefix = {identity, identity};
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
        prefix.before = other == warp ? prefix.total : prefix.before;
        prefix.total = Operation::join(prefix.total, slots[other]);
    }
    __syncthreads();
    prefix.before = lane ? Operation::join(prefix.before, in_warp) : prefix.before;
    return prefix;
}
