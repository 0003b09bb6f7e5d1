/* Defines `product_loops`. The including file defines VECTOR_FLOATS, the width of a register;
 * PANEL_VECTORS, so that a patch's sums nearly fill the registers; and VECTOR_FUSED(a, b, c). */
#ifndef PC_BACKEND_CPU_LOOPS_PRODUCTS_H
#define PC_BACKEND_CPU_LOOPS_PRODUCTS_H

#include "backend/cpu/loops_math.h"

typedef float floats __attribute__((vector_size(VECTOR_FLOATS * sizeof(float))));
typedef float stored_floats __attribute__((vector_size(sizeof(floats)), aligned(1), may_alias));
typedef float stored_float __attribute__((aligned(1), may_alias));

enum { PANEL = PANEL_VECTORS * VECTOR_FLOATS };

INLINE floats load_floats(const float *from) {
    return *(const stored_floats *)from;
}

INLINE void store_floats(float *to, floats x) {
    *(stored_floats *)to = x;
}

INLINE floats broadcast(float x) {
    return x - (floats){0};
}

INLINE void patch_step(int rows, floats sums[][PANEL_VECTORS], const float *left, const float *right) {
    floats columns[PANEL_VECTORS];
#pragma GCC unroll 4
    for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)
        columns[v] = load_floats(right + v * VECTOR_FLOATS);
#pragma GCC unroll 6
    for (ptrdiff_t r = 0; r < rows; r++) {
        floats factor = broadcast(left[r * PC_LEFT_PITCH]);
#pragma GCC unroll 4
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = VECTOR_FUSED(factor, columns[v], sums[r][v]);
    }
}

/* With `rows` a constant the loops unroll, and the sums stay in registers. */
INLINE void patch(int rows, const pc_patch *job) {
    floats sums[PC_PATCH_ROWS][PANEL_VECTORS];
    float *out = job->sums;
    int64_t out_pitch = job->sums_pitch, pitch = job->right_pitch;
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = job->accumulate ? load_floats(out + r * out_pitch + v * VECTOR_FLOATS) : (floats){0};

    const float *left = job->left, *right = job->right, *end = left + job->depth;
    const char *ahead = job->ahead;
    for (; end - left >= 4; left += 4, right += 4 * pitch, ahead += (ptrdiff_t)4 * PANEL) {
#pragma GCC unroll 4
        for (int line = 0; line < 4 * PANEL; line += 64)
            __builtin_prefetch(ahead + line, 0, 2);
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++)
            patch_step(rows, sums, left + k, right + k * pitch);
    }
    for (; left < end; left++, right += pitch)
        patch_step(rows, sums, left, right);

#pragma GCC unroll 6
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (ptrdiff_t v = 0; v < PANEL_VECTORS; v++)
            store_floats(out + r * out_pitch + v * VECTOR_FLOATS, sums[r][v]);
}

#define PATCH(rows)                                                                                                    \
    static void patch_##rows(const pc_patch *job) {                                                                    \
        patch(rows, job);                                                                                              \
    }

PATCH(1)
PATCH(2)
PATCH(3)
PATCH(4)
PATCH(5)
PATCH(6)

INLINE float sum_lanes(floats x) {
#pragma GCC unroll 4
    for (int half = VECTOR_FLOATS / 2; half > 0; half /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < half; i++)
            x[i] += x[i + half];
    return x[0];
}

INLINE void dot_group(int rows, int depth, const float *x, const float *matrix, int64_t pitch, float *sums) {
    floats parts[4] = {{0}};
    int k = 0;
    for (; k + VECTOR_FLOATS <= depth; k += VECTOR_FLOATS)
#pragma GCC unroll 4
        for (int r = 0; r < rows; r++)
            parts[r] = VECTOR_FUSED(load_floats(x + k), load_floats(matrix + r * pitch + k), parts[r]);
#pragma GCC unroll 4
    for (int r = 0; r < rows; r++) {
        float sum = sum_lanes(parts[r]);
        for (int rest = k; rest < depth; rest++)
            sum = FUSED(x[rest], ((const stored_float *)matrix)[r * pitch + rest], sum);
        sums[r] += sum;
    }
}

static void dots(int count, int depth, const float *x, const float *matrix, int64_t pitch, float *sums) {
    int j = 0;
    for (; j + 4 <= count; j += 4)
        dot_group(4, depth, x, matrix + j * pitch, pitch, sums + j);
    for (; j < count; j++)
        dot_group(1, depth, x, matrix + j * pitch, pitch, sums + j);
}

INLINE void depthwise_group(int vectors, ptrdiff_t first, int taps, const float *const *pixels,
                            const float *const *weights, float *sums, bool accumulate) {
    floats parts[4];
#pragma GCC unroll 4
    for (ptrdiff_t v = 0; v < vectors; v++)
        parts[v] = accumulate ? load_floats(sums + first + v * VECTOR_FLOATS) : (floats){0};
    for (int t = 0; t < taps; t++)
#pragma GCC unroll 4
        for (ptrdiff_t v = 0; v < vectors; v++) {
            ptrdiff_t c = first + v * VECTOR_FLOATS;
            parts[v] = VECTOR_FUSED(load_floats(pixels[t] + c), load_floats(weights[t] + c), parts[v]);
        }
#pragma GCC unroll 4
    for (ptrdiff_t v = 0; v < vectors; v++)
        store_floats(sums + first + v * VECTOR_FLOATS, parts[v]);
}

static void depthwise(int channels, int taps, const float *const *pixels, const float *const *weights, float *sums,
                      bool accumulate) {
    int c = 0;
    for (; c + 4 * VECTOR_FLOATS <= channels; c += 4 * VECTOR_FLOATS)
        depthwise_group(4, c, taps, pixels, weights, sums, accumulate);
    for (; c + VECTOR_FLOATS <= channels; c += VECTOR_FLOATS)
        depthwise_group(1, c, taps, pixels, weights, sums, accumulate);
    for (; c < channels; c++) {
        float sum = accumulate ? sums[c] : 0;
        for (int t = 0; t < taps; t++)
            sum = FUSED(((const stored_float *)pixels[t])[c], weights[t][c], sum);
        sums[c] = sum;
    }
}

static void exponentiate(int count, float *x, float shift) {
    const float least = -87.0F;
    for (int i = 0; i < count; i++) {
        int32_t power;
        float exponent = x[i] - shift;
        float fraction = exp_parts(least > exponent ? least : exponent, &power);
        float result = fraction * power_of_two(power);
        x[i] = exponent < least ? 0 : result;
    }
}

static void scale(int count, float *x, float factor) {
    for (int i = 0; i < count; i++)
        x[i] *= factor;
}

static const pc_product_loops product_loops = {
    .panel = PANEL,
    .patch = {NULL, patch_1, patch_2, patch_3, patch_4, patch_5, patch_6},
    .dots = dots,
    .depthwise = depthwise,
    .exponentiate = exponentiate,
    .scale = scale,
};

#endif
