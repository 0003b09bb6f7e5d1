// The sums of each line and of its squares, for a norm that stream.cu has absorbed. The tensor cores make both: eight
// lines times themselves have the squares on their diagonal, and ones times the lines are the sums.
#pragma once

#include "statistics.cuh"

struct Moments {
    float values[Sums::HELD][4];

    // The warps that hold the same lines share them out.
    static INLINE bool is_own(int i) {
        return threadIdx.x / WARP % WARPS_ACROSS == i % WARPS_ACROSS;
    }

    INLINE void add(const Chunk (&lines)[Sums::HELD]) {
        const u32 ones = twice<Element>(1);
#pragma unroll
        for (int i = 0; i < Sums::HELD; i++) {
#pragma unroll
            for (int word = 0; word < 4 && is_own(i); word += 2) {
                const u32 first = lines[i].words[word], second = lines[i].words[word + 1];
                const u32 a[4] = {first, ones, second, ones};
                mma<Element>(values[i], a, first, second);
            }
        }
    }

    // Calls put(line, sum, squares) in the lanes that are on the diagonal.
    template <typename F> INLINE void publish(const Lane &lane, F put) const {
#pragma unroll
        for (int i = 0; i < Sums::HELD; i++) {
            const float *v = values[i];
            if (is_own(i) && lane.t == lane.g / 2 && lane.g < LINES)
                put(8 * i + lane.g, lane.g % 2 ? v[3] : v[2], lane.g % 2 ? v[1] : v[0]);
        }
    }
};
