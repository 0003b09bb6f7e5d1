// The STATISTICS of a norm that a product has absorbed. A part of gemm_hopper.cu.
#pragma once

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

    // The sum of the squares about the mean. In a row far from zero the raw sums cancel, so it is read again.
    static INLINE float spread_of(const Step &s, index_t row, float sum, float squares) {
        const float mean = sum * (1.0f / s.depth);
        float spread = squares - sum * mean;
        if (__builtin_expect(!(spread >= squares * 0x1p-10f) && row < s.rows, false)) {
            const Element *elements = s.normed + s.normed_row(row);
            spread = 0;
#pragma unroll 1
            for (index_t k = 0; k < s.depth; k++) {
                const float deviation = widen(elements[k]) - mean;
                spread += deviation * deviation;
            }
        }
        return spread;
    }

    INLINE void finish(const Step &s, Finisher &finisher, bool stores) const {
#pragma unroll
        for (int line = 0; line < Sums::LINES; line++) {
            const index_t row = finisher.corner.row + Sums::row(line);
            const float sum = warp_sum<4>(sums[line]);
            s.find_statistics(sum, spread_of(s, row, sum, warp_sum<4>(squares[line])), finisher.statistics[line]);
            if (stores && threadIdx.x % 4 == 0 && row < s.rows) {
                s.statistic0[row] = finisher.statistics[line][0];
#if STATISTICS == 2
                s.statistic1[row] = finisher.statistics[line][1];
#endif
            }
        }
    }
};
