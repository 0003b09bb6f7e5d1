// Rows of 16-bit elements, brought by the copy engine from any address.
//
// An ordinary tensor map holds its tensor's address and sizes, and a graph holds the map. This one holds only a row's
// width and stride, so it serves the caller's tensors, pages, and lengths that only the device knows. Its axes are:
//
//   columns   as many as a row has, so that the rest of a panel is zero
//   rows      as many as a box has. A box that starts n rows into this axis ends with n rows of zeros,
//             and one that starts n rows before it begins with them
//   low, high steps of 2^4 and 2^34 bytes from the map's origin. Addresses wrap, so these reach any multiple of 16
#pragma once

#include "hopper.cuh"

template <int ROWS, int PANELS> struct RowsMap {
    const TensorMap *map;
    const void *origin;
    index_t row_stride;

    // One thread asks for `count` rows from `first` on, and zeros up to ROWS. Panels of 64 columns are `panel_bytes`
    // apart in shared memory. All ROWS count on the barrier. With `count` at least ROWS, the first `skipped` may be
    // zeros instead.
    template <typename T>
    INLINE void load(u32 to, u32 panel_bytes, u32 barrier, const T *first, index_t count, int column = 0,
                     index_t skipped = 0) const {
        const int missing = skipped > 0 ? -skipped : ROWS - maximum<index_t>(minimum<index_t>(count, ROWS), 0);
        const u64 distance = (u64)first - (u64)origin - (u64)(missing * (int)(row_stride * sizeof(T)));
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            tensor_load(to + panel * panel_bytes, map, barrier, column + panel * ROW_BYTES / (int)sizeof(T), missing,
                        (int)(distance >> 4 & 0x3fffffff), (int)(distance >> 34), 0);
    }
};
