// The STATISTICS of a norm that a product has absorbed. A part of gemm_hopper.cu.
#pragma once

#include "statistics.cuh"

// The sums of each row of the first operand and of its squares, which the lanes add up while they wait for wgmma.
// mma.sync would need fewer instructions, but between wgmma calls it measured twice as slow.
struct Moments {
    float sums[Sums::LINES], squares[Sums::LINES];

    INLINE void add(const Stage &stage, int warp_row) {
#pragma unroll
        for (int i = 0; i < 2 * Sums::LINES; i++) {
            const u32 place = swizzled(warp_row + Sums::row(i / 2), threadIdx.x % 4 * 2 + i % 2);
            const Vector<Element, CHUNK> chunk = load_vector<CHUNK>((const Element *)(stage.data() + place));
            float sum = chunk[0], square = chunk[0] * chunk[0];
#pragma unroll
            for (int e = 1; e < CHUNK; e++) {
                sum += chunk[e];
                square = fmaf(chunk[e], chunk[e], square);
            }
            sums[i / 2] += sum;
            squares[i / 2] += square;
        }
    }

    INLINE void finish(const Step &s, Finisher &finisher, bool stores) const {
#pragma unroll
        for (int line = 0; line < Sums::LINES; line++)
            find_statistics(s, finisher.corner.row + Sums::row(line), warp_sum<4>(sums[line]),
                            warp_sum<4>(squares[line]), stores && threadIdx.x % 4 == 0, finisher.statistics[line]);
    }
};
