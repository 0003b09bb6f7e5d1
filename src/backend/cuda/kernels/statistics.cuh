// The STATISTICS of a norm that a product has absorbed: one or two numbers for each row of the first operand, made from
// the sum of its elements and the sum of their squares.
#pragma once

#include "prelude.cuh"

// The sum of the squares about the mean. In a row far from zero the raw sums cancel, so it is read again. Tensor
// cores truncate each term, so the sums of a long row are the first to be too poor.
INLINE float spread_of(const Step &s, index_t row, float sum, float squares) {
    const float mean = sum * (1.0f / s.normed_depth);
    const float least_share = fminf(fmaxf(s.normed_depth * 0x1p-16f, 0x1p-10f), 0.25f);
    float spread = squares - sum * mean;
    if (__builtin_expect(!(spread >= squares * least_share) && row < s.normed_rows, false)) {
        const Element *elements = s.normed + s.normed_row(row);
        spread = 0;
#pragma unroll 1
        for (index_t k = 0; k < s.normed_depth; k++) {
            const float deviation = widen(elements[k]) - mean;
            spread += deviation * deviation;
        }
    }
    return spread;
}

// One of the threads that have a row `stores` its numbers for later steps.
INLINE void find_statistics(const Step &s, index_t row, float sum, float squares, bool stores, float (&numbers)[2]) {
    s.find_statistics(sum, spread_of(s, row, sum, squares), squares, numbers);
    if (stores && row < s.normed_rows) {
        s.statistic0[row] = numbers[0];
#if STATISTICS == 2
        s.statistic1[row] = numbers[1];
#endif
    }
}
