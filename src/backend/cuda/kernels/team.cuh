// Threads that share reductions.
#pragma once

#include "prelude.cuh"

// SIZE threads, SPACING apart in the block; the threads between them are in other teams. A team that does not fit a
// warp spans the whole block, and exchanges values through twice BYTES of shared memory. The order of joining is fixed.
template <int SIZE, int SPACING, int BYTES> struct Team {
    unsigned char *exchange;
    int turn = 0; // the halves take turns, so that one barrier an exchange is enough

    // Replaces each value by its reduction over the team. Every thread of the warp, or block, calls it.
    template <typename Operation, typename T, int N> INLINE void reduce(T (&values)[N]) {
        constexpr int SPAN = SIZE * SPACING, SPANNED = SPAN / WARP;
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = warp_reduce<Operation, (SPAN < WARP ? SPAN : WARP), SPACING>(values[i]);
        if constexpr (SPANNED > 1) {
            T *slots = (T *)(exchange + turn * BYTES) + threadIdx.x % SPACING;
            turn ^= 1;
            const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
            for (int i = 0; i < N; i++)
                if (lane < SPACING)
                    slots[(i * SPANNED + warp) * SPACING] = values[i];
            __syncthreads();
            // Each thread joins the results of a few warps by itself; where there are many, lanes share them out.
            constexpr int GROUPS = SPANNED * N <= 8 || SPANNED & (SPANNED - 1) ? 1
                                   : SPANNED < WARP / SPACING                  ? SPANNED
                                                                               : WARP / SPACING;
            const int group = lane / SPACING % GROUPS;
#pragma unroll
            for (int i = 0; i < N; i++) {
                T total = slots[(i * SPANNED + group) * SPACING];
#pragma unroll
                for (int other = GROUPS; other < SPANNED; other += GROUPS)
                    total = Operation::join(total, slots[(i * SPANNED + other + group) * SPACING]);
                values[i] = warp_reduce<Operation, GROUPS * SPACING, SPACING>(total);
            }
        }
    }
};
