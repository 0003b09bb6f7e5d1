// Rows of 16-bit elements, moved by the copy engine at any address.
//
// An ordinary tensor map holds its tensor's address and sizes, and a graph holds the map. This one holds only a row's
// width and stride, so it serves the caller's tensors, pages, and lengths that only the device knows. Its axes are:
//
//   columns   as many as a row has, so that the rest of a panel is zero
//   rows      as many as a box has. A box that starts n rows into this axis ends with n rows of zeros,
//             and one that starts n rows before it begins with them
//   low, high steps of 2^4 and 2^34 bytes from the map's origin. Addresses wrap, so these reach any multiple of 16
#pragma once

#include "hopper_stores.cuh"

// One thread calls each function, for `count` rows from `first` on, of which it takes at most ROWS. Panels of 64
// columns are `panel_bytes` apart in shared memory.
template <int ROWS, int PANELS> struct RowsMap {
    const TensorMap *map;
    const void *origin;
    index_t row_stride;

    // The rest of the ROWS become zeros, and all count on the barrier. With `count` at least ROWS, the first `skipped`
    // may become zeros instead.
    template <typename T>
    INLINE void load(u32 to, u32 panel_bytes, u32 barrier, const T *first, index_t count, int column = 0,
                     index_t skipped = 0) const {
        each_panel(first, skipped > 0 ? -skipped : missing(count), column,
                   [&](int panel, int x, int y, int low, int high) {
                       tensor_load(to + panel * panel_bytes, map, barrier, x, y, low, high, 0);
                   });
    }

    template <typename T> INLINE void prefetch(const T *first, index_t count, int column = 0) const {
        each_panel(first, missing(count), column,
                   [&](int, int x, int y, int low, int high) { tensor_prefetch(map, x, y, low, high, 0); });
    }

    template <typename T> INLINE void store(u32 from, u32 panel_bytes, T *first, index_t count, int column) const {
        each_panel(first, missing(count), column, [&](int panel, int x, int y, int low, int high) {
            tensor_store(map, from + panel * panel_bytes, x, y, low, high, 0);
        });
        tensor_store_commit();
    }

    static INLINE int missing(index_t count) {
        return ROWS - maximum<index_t>(minimum<index_t>(count, ROWS), 0);
    }

    // Calls `visit(panel, coordinates...)` for boxes that have `first` at the map's row `row`.
    template <typename T, typename Visit>
    INLINE void each_panel(const T *first, int row, int column, Visit visit) const {
        const u64 distance = (u64)first - (u64)origin - (u64)(row * (int)(row_stride * sizeof(T)));
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            visit(panel, column + panel * ROW_BYTES / (int)sizeof(T), row, (int)(distance >> 4 & 0x3fffffff),
                  (int)(distance >> 34));
    }
};
