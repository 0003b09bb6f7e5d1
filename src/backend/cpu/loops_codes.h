/* The loops of `product_loops` for quantised operands. loops_products.h includes this. */
#ifndef PC_BACKEND_CPU_LOOPS_CODES_H
#define PC_BACKEND_CPU_LOOPS_CODES_H

typedef int32_t words __attribute__((vector_size(sizeof(floats))));

static uint32_t flip_codes(int count, uint8_t *codes, uint8_t bits) {
    uint32_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += codes[i] ^= bits;
    return sum;
}

static void total_codes(int count, int64_t *restrict totals, float *restrict sums, const uint32_t *restrict column_sums,
                        uint32_t factor, uint32_t term) {
    for (int i = 0; totals && i < count; i++)
        totals[i] = (int32_t)(bits_of(sums[i]) + factor * column_sums[i] + term);
    for (int i = 0; !totals && i < count; i++)
        sums[i] = (float)(int32_t)(bits_of(sums[i]) + factor * column_sums[i] + term);
}

static void widen_nibbles(int bytes, float *restrict out, const uint8_t *restrict codes) {
    for (ptrdiff_t i = 0; i < bytes; i++) {
        int32_t pair = codes[i];
        out[2 * i] = (float)(pair & 15);
        out[2 * i + 1] = (float)(pair >> 4);
    }
}

static void scale_blocks(int count, float *x, int64_t done, int64_t block, const float *scales, const float *zeros) {
    for (int k = 0; k < count; k += VECTOR_FLOATS, done += VECTOR_FLOATS) {
        if (done == block) {
            done = 0;
            scales++;
            zeros++;
        }
        store_floats(x + k, (load_floats(x + k) - *zeros) * *scales);
    }
}

static void zeros_to_shifts(int count, float *restrict x, const float *restrict scales) {
    for (int i = 0; i < count; i++)
        x[i] *= -scales[i];
}

INLINE floats scaled_codes(floats codes, float scale, float shift) {
#if VECTOR_FLOATS == 8 /* whose VECTOR_FUSED would copy the shift for each use */
    return _mm256_fmadd_ps(codes, broadcast(scale), broadcast(shift));
#else
    return VECTOR_FUSED(codes, broadcast(scale), broadcast(shift));
#endif
}

/* The weights in the low and the high halves of a vector's worth of bytes. */
INLINE void widen_pairs(const uint8_t *codes, float scale, float shift, floats *low, floats *high) {
#if VECTOR_FLOATS == 16
    /* A register holds all sixteen weights of a block, and a permutation looks only at four bits of its index. */
    __m512 levels = scaled_codes((floats){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, scale, shift);
    __m512i pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)codes));
    *low = _mm512_permutexvar_ps(pairs, levels);
    *high = _mm512_permutexvar_ps(_mm512_srli_epi32(pairs, 4), levels);
#else
#if VECTOR_FLOATS == 8
    words pairs = (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)codes));
#else
    words pairs = {codes[0], codes[1], codes[2], codes[3]};
#endif
    *low = scaled_codes(__builtin_convertvector(pairs & 15, floats), scale, shift);
    *high = scaled_codes(__builtin_convertvector(pairs >> 4, floats), scale, shift);
#endif
}

/* Each sum takes its terms in one order, whatever the group's size. */
INLINE void nibble_group(int rows, int columns, const pc_nibble_dots *job, ptrdiff_t row, ptrdiff_t column) {
    floats sums[4][4] = {{{0}}};
    const float *left = job->left + row * job->depth, *end = left + job->depth;
    const uint8_t *codes = job->codes + column * job->code_pitch + job->first / 2;
    int64_t block = column * job->blocks + job->first / job->block, rest = job->block - job->first % job->block;
    for (; left < end; left += (ptrdiff_t)2 * VECTOR_FLOATS, codes += VECTOR_FLOATS) {
#pragma GCC unroll 4
        for (int c = 0; c < columns; c++) {
            floats low, high;
            int64_t at = block + c * job->blocks;
            __builtin_prefetch(codes + (c + 8) * job->code_pitch);
            widen_pairs(codes + c * job->code_pitch, job->scales[at], job->shifts[at], &low, &high);
#pragma GCC unroll 4
            for (ptrdiff_t r = 0; r < rows; r++) {
                sums[r][c] = VECTOR_FUSED(load_floats(left + r * job->depth), low, sums[r][c]);
                sums[r][c] = VECTOR_FUSED(load_floats(left + r * job->depth + VECTOR_FLOATS), high, sums[r][c]);
            }
        }
        rest -= (int64_t)2 * VECTOR_FLOATS;
        block += !rest;
        rest = rest ? rest : job->block;
    }
#pragma GCC unroll 4
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (int c = 0; c < columns; c++)
            job->sums[(row + r) * job->sums_pitch + column + c] += sum_lanes(sums[r][c]);
}

INLINE void nibble_columns(int columns, const pc_nibble_dots *job, ptrdiff_t column) {
    enum { ROWS = PANEL_VECTORS }; /* so that the sums stay in registers */
    int row = 0;
    for (; row + ROWS <= job->rows; row += ROWS)
        nibble_group(ROWS, columns, job, row, column);
    for (; row < job->rows; row++)
        nibble_group(1, columns, job, row, column);
}

static void nibble_dots(const pc_nibble_dots *given) {
    const pc_nibble_dots job = *given; /* which the stores then cannot change */
    int column = 0;
    for (; column + 4 <= job.columns; column += 4)
        nibble_columns(4, &job, column);
    for (; column < job.columns; column++)
        nibble_columns(1, &job, column);
}

#endif
