/* Copies between strided arrays. Elements are 1, 2, 4 or 8 bytes and need no alignment; strides and
 * offsets count elements. */
#ifndef PC_BACKEND_CPU_STRIDED_H
#define PC_BACKEND_CPU_STRIDED_H

#include <stddef.h>
#include <stdint.h>

typedef struct pc_strides {
    int64_t row, column;
} pc_strides;

void pc_copy_line(size_t size, int count, void *to, int64_t to_stride, const void *from, int64_t from_stride);
void pc_copy_matrix(size_t size, int rows, int columns, void *to, pc_strides to_strides, const void *from,
                    pc_strides from_strides);

/* Between `dense` and the elements of `tensor` at base + offsets[i], in order. */
void pc_copy_from_offsets(size_t size, int count, void *dense, const void *tensor, int64_t base,
                          const int64_t *offsets);
void pc_copy_to_offsets(size_t size, int count, const void *dense, void *tensor, int64_t base, const int64_t *offsets);

/* Offsets wrap, as in expressions: the parts of one may overflow where the whole does not. */
static inline int64_t pc_advance(int64_t offset, int64_t steps, int64_t stride) {
    return (int64_t)((uint64_t)offset + (uint64_t)steps * (uint64_t)stride);
}

#endif
