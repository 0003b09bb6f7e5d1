#include "backend/cpu/strided.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Calls an inline function with the element size as a constant, which makes each memcpy one move. */
#define FOR_SIZE(function, size, ...)                                                                                  \
    ((size) == 4   ? function(4, __VA_ARGS__)                                                                          \
     : (size) == 2 ? function(2, __VA_ARGS__)                                                                          \
     : (size) == 8 ? function(8, __VA_ARGS__)                                                                          \
                   : function(1, __VA_ARGS__))

static inline void copy_each(int64_t size, int count, char *to, int64_t to_stride, const char *from,
                             int64_t from_stride) {
    for (int i = 0; i < count; i++)
        memmove(to + i * to_stride * size, from + i * from_stride * size, (size_t)size);
}

void pc_copy_line(size_t size, int count, void *to, int64_t to_stride, const void *from, int64_t from_stride) {
    if (to_stride == 1 && from_stride == 1)
        memmove(to, from, (size_t)count * size);
    else
        FOR_SIZE(copy_each, size, count, to, to_stride, from, from_stride);
}

/* Transposes four by four elements of four bytes. The pitches are in bytes. */
static inline void transpose_four(char *to, int64_t to_pitch, const char *from, int64_t from_pitch) {
#ifdef __SSE2__
    __m128i lines[4];
    for (int i = 0; i < 4; i++)
        lines[i] = _mm_loadu_si128((const void *)(from + i * from_pitch));
    __m128i low01 = _mm_unpacklo_epi32(lines[0], lines[1]), low23 = _mm_unpacklo_epi32(lines[2], lines[3]);
    __m128i high01 = _mm_unpackhi_epi32(lines[0], lines[1]), high23 = _mm_unpackhi_epi32(lines[2], lines[3]);
    _mm_storeu_si128((void *)to, _mm_unpacklo_epi64(low01, low23));
    _mm_storeu_si128((void *)(to + to_pitch), _mm_unpackhi_epi64(low01, low23));
    _mm_storeu_si128((void *)(to + 2 * to_pitch), _mm_unpacklo_epi64(high01, high23));
    _mm_storeu_si128((void *)(to + 3 * to_pitch), _mm_unpackhi_epi64(high01, high23));
#else
    for (int64_t i = 0; i < 4; i++)
        copy_each(4, 4, to + i * 4, to_pitch / 4, from + i * from_pitch, 1);
#endif
}

/* For a source whose columns are contiguous. Returns how many columns it has done. */
static int transpose_words(int rows, int columns, char *to, int64_t to_stride, const char *from, int64_t from_stride) {
    int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
        char *target = to + column * 4;
        const char *source = from + column * from_stride * 4;
        int64_t row = 0;
        for (; row + 4 <= rows; row += 4)
            transpose_four(target + row * to_stride * 4, to_stride * 4, source + row * 4, from_stride * 4);
        for (; row < rows; row++)
            copy_each(4, 4, target + row * to_stride * 4, 1, source + row * 4, from_stride);
    }
    return (int)column;
}

void pc_copy_matrix(size_t size, int rows, int columns, void *to, pc_strides to_strides, const void *from,
                    pc_strides from_strides) {
    int64_t bytes = (int64_t)size;
    char *target = to;
    const char *source = from;
    bool dense_rows = to_strides.column == 1 && from_strides.column == 1;
    if (dense_rows && to_strides.row == columns && from_strides.row == columns) {
        memmove(to, from, (size_t)rows * (size_t)columns * size);
        return;
    }
    /* Follow the source where it is contiguous, and the longer side where the other is tiny. Stores
     * that may overlap keep their order. */
    bool distinct = to_strides.column == 1 && to_strides.row >= columns;
    bool transposed = from_strides.row == 1 && llabs(from_strides.column) > 1 && rows >= 4;
    if (distinct && (transposed || (columns < 4 && rows > 8))) {
        int done = 0;
        if (transposed && size == 4)
            done = transpose_words(rows, columns, target, to_strides.row, source, from_strides.column);
        for (int column = done; column < columns; column++)
            pc_copy_line(size, rows, target + column * bytes, to_strides.row,
                         source + column * from_strides.column * bytes, from_strides.row);
        return;
    }
    for (int row = 0; row < rows; row++)
        pc_copy_line(size, columns, target + row * to_strides.row * bytes, to_strides.column,
                     source + row * from_strides.row * bytes, from_strides.column);
}

static inline void gather(int64_t size, int count, char *dense, const char *tensor, int64_t base,
                          const int64_t *offsets) {
    for (int i = 0; i < count; i++)
        memcpy(dense + i * size, tensor + pc_advance(base, 1, offsets[i]) * size, (size_t)size);
}

static inline void scatter(int64_t size, int count, const char *dense, char *tensor, int64_t base,
                           const int64_t *offsets) {
    for (int i = 0; i < count; i++)
        memmove(tensor + pc_advance(base, 1, offsets[i]) * size, dense + i * size, (size_t)size);
}

void pc_copy_from_offsets(size_t size, int count, void *dense, const void *tensor, int64_t base,
                          const int64_t *offsets) {
    FOR_SIZE(gather, size, count, dense, tensor, base, offsets);
}

void pc_copy_to_offsets(size_t size, int count, const void *dense, void *tensor, int64_t base, const int64_t *offsets) {
    FOR_SIZE(scatter, size, count, dense, tensor, base, offsets);
}
