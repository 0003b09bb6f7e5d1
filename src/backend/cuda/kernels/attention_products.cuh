// Attention's tiles in shared memory, and its two products on the tensor cores.
//
// Defines: Element; WARPGROUPS if the products use wgmma; MAPPED if the copy engine loads; EXACT if floats must keep
// more than TF32's bits; QUERIES and KEYS, a tile's rows; FEATURES and CHANNELS, its widths, padded with zeros.
#pragma once

#if WARPGROUPS
#define USES_WGMMA(N) (N <= 32 || N == KEYS || N == CHANNELS)
#include "rows_map.cuh"
#endif
#include "attention_softmax.cuh"
#include "mma.cuh"
#include "swizzle.cuh"

constexpr int PER_CHUNK = 16 / sizeof(Element);
// One instruction takes 32 bytes of depth.
constexpr int FEATURE_STEPS = FEATURES * sizeof(Element) / 32;

// ROWS x COLUMNS elements, as panels of 128 bytes a row.
template <int ROWS, int COLUMNS> struct Tile {
    static constexpr int CHUNKS = COLUMNS / PER_CHUNK, PANEL_BYTES = ROWS * ROW_BYTES;
    static constexpr int BYTES = ceil_div(CHUNKS, 8) * PANEL_BYTES;
    unsigned char *start;

    INLINE unsigned char *chunk(int row, int index) const {
        return start + index / 8 * PANEL_BYTES + swizzled(row, index % 8);
    }

    // Of a chunk `down` rows below `row`. Kept apart, a constant costs no instruction.
    INLINE u32 address(int row, int index, int down = 0) const {
        return shared_address(start) + index / 8 * PANEL_BYTES + swizzled(row + down % 8, index % 8) +
               down / 8 * 8 * ROW_BYTES;
    }

#if MAPPED
    // One thread has the copy engine bring `rows` rows, from their column `column` on.
    INLINE void fetch(const Step &s, const TensorMap *map, u32 barrier, const Element *from, index_t row_stride,
                      index_t rows, int column = 0) const {
        RowsMap<ROWS, BYTES / PANEL_BYTES>{map, s.origin, row_stride}.load(address(0, 0), PANEL_BYTES, barrier, from,
                                                                           rows, column);
    }
#endif

    // THREADS threads start to copy `rows` x `width` elements, and make the rest zero: what lies beyond may be NaN.
    // `find(row, down, offset)` gives the element so far into the row `down` below `row`. All the threads call it
    // together, for absent rows too.
    template <bool VECTORS, int THREADS, typename Find>
    INLINE void copy_in(Find find, index_t stride, index_t rows, int width) const {
        const int thread = threadIdx.x % THREADS;
        if constexpr (VECTORS) {
#pragma unroll
            for (int first = 0; first < ROWS * CHUNKS; first += THREADS) {
                const bool regular = THREADS % CHUNKS == 0;
                const int place = regular ? thread : first + thread, down = regular ? first / CHUNKS : 0;
                const int row = place / CHUNKS, index = place % CHUNKS;
                const Element *from = find(row, down, index * PER_CHUNK);
                if (first + THREADS <= ROWS * CHUNKS || row + down < ROWS)
                    copy_async(address(row, index, down), from, down < rows - row && index * PER_CHUNK < width);
            }
        } else {
            for (int at = thread; at < ROWS * COLUMNS; at += THREADS) {
                const int row = stride == 1 ? at / COLUMNS : at % ROWS, column = stride == 1 ? at % COLUMNS : at / ROWS;
                const Element *from = find(row, 0, column * stride);
                ((Element *)chunk(row, column / PER_CHUNK))[column % PER_CHUNK] =
                    row < rows && column < width ? *from : Element{};
            }
        }
    }

    // The same for rows that are evenly spaced.
    template <bool VECTORS, int THREADS>
    INLINE void load(const Element *from, index_t row_stride, index_t stride, index_t rows, int width) const {
        const auto find = [&](int row, int down, index_t offset) {
            return (const Element *)((u64)(from + (row * row_stride + offset)) +
                                     (i64)down * row_stride * sizeof(Element));
        };
        copy_in<VECTORS, THREADS>(find, stride, rows, width);
    }

    // And for rows that start at `start_of(row)`.
    template <bool VECTORS, int THREADS, typename Start>
    INLINE void gather(Start start_of, index_t stride, index_t rows, int width) const {
        const auto find = [&](int row, int down, index_t offset) { return start_of(row + down) + offset; };
        copy_in<VECTORS, THREADS>(find, stride, rows, width);
    }
};

typedef Tile<QUERIES, FEATURES> QueryTile;
typedef Tile<KEYS, FEATURES> KeyTile;
typedef Tile<KEYS, CHANNELS> ValueTile;

#if WARPGROUPS

// Follows the arrival of a thread's copies, before the block synchronises.
INLINE void publish_tiles() {
    async_proxy_fence();
}

// scores = q * k, for the tile's first 2 * COUNT keys. The warp's queries start at `row`.
template <int COUNT> INLINE void multiply_keys(float (&scores)[COUNT], QueryTile q, int row, KeyTile k) {
    const u64 a = tile_descriptor(q.address(QUERIES > 64 ? row / 64 * 64 : 0, 0)), b = tile_descriptor(k.address(0, 0));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < FEATURE_STEPS; step++)
        wgmma<Element>(scores, a + (step / 4 * q.PANEL_BYTES + step % 4 * 32) / 16,
                       b + (step / 4 * k.PANEL_BYTES + step % 4 * 32) / 16, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_settle(scores);
}

// sums += weights * v, where `weigh(i)` gives the i-th of a lane's COUNT weights.
template <int COUNT, typename Weigh>
INLINE void multiply_values(float (&sums)[CHANNELS / 2], Weigh weigh, ValueTile v) {
    const u64 b = tile_descriptor(v.address(0, 0), v.PANEL_BYTES);
    u32 a[COUNT / 8][4];
#pragma unroll
    for (int step = 0; step < COUNT / 8; step++)
        pack_weights<Element>(a[step], weigh, step);
    wgmma_settle(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < COUNT / 8; step++)
        wgmma<Element, true>(sums, a[step], b + step * ROW_BYTES, true);
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_settle(sums);
}

#else

INLINE void publish_tiles() {}

// What rounding to TF32 took from a float; 0 if it is not finite.
INLINE u32 remainder_of(u32 bits, u32 rounded) {
    const float rest = __uint_as_float(bits) - __uint_as_float(rounded);
    return rest == rest ? __float_as_uint(rest) : 0;
}

// mma(), on operands as they are stored. Three TF32 products make one of nearly float's precision.
template <typename T> INLINE void multiply(float *d, const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (is_half<T>) {
        mma<T>(d, a, b0, b1);
    } else {
        const u32 high[] = {round_to_tf32(a[0]), round_to_tf32(a[1]), round_to_tf32(a[2]), round_to_tf32(a[3])};
        const u32 high0 = round_to_tf32(b0), high1 = round_to_tf32(b1);
        if constexpr (EXACT) {
            const u32 low[] = {remainder_of(a[0], high[0]), remainder_of(a[1], high[1]), remainder_of(a[2], high[2]),
                               remainder_of(a[3], high[3])};
            mma<T>(d, low, high0, high1);
            mma<T>(d, high, remainder_of(b0, high0), remainder_of(b1, high1));
        }
        mma<T>(d, high, high0, high1);
    }
}

template <int COUNT> INLINE void multiply_keys(float (&scores)[COUNT], QueryTile q, int row, KeyTile k) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        scores[i] = 0;
#pragma unroll(is_half <Element> &&FEATURE_STEPS <= 8 ? FEATURE_STEPS : 1)
    for (int step = 0; step < FEATURE_STEPS; step++) {
        u32 a[4], b[4];
        load_matrices(a, q.address(row + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int i = 0; i < COUNT; i += 8) {
            load_matrices(b, k.address(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2, 2 * i));
            multiply<Element>(scores + i, a, b[0], b[1]);
            multiply<Element>(scores + i + 4, a, b[2], b[3]);
        }
    }
}

template <int COUNT, typename Weigh, typename T = Element>
INLINE void multiply_values(float (&sums)[CHANNELS / 2], Weigh weigh, ValueTile v) {
    const int lane = threadIdx.x % WARP;
    if constexpr (is_half<T>) {
#pragma unroll
        for (int step = 0; step < COUNT / 8; step++) {
            u32 a[4], b[4];
            pack_weights<T>(a, weigh, step);
#pragma unroll
            for (int i = 0; i < CHANNELS / 2; i += 8) {
                load_matrices_transposed(b, v.address(lane % 16, i / 4 + lane / 16, 16 * step));
                multiply<T>(sums + i, a, b[0], b[1]);
                multiply<T>(sums + i + 4, a, b[2], b[3]);
            }
        }
    } else {
        // A lane holds the weights of keys 2t and 2t + 1 where TF32 wants t and t + 4, so it takes those rows of v.
#pragma unroll
        for (int step = 0; step < COUNT / 4; step++) {
            const float w[] = {weigh(4 * step), weigh(4 * step + 1), weigh(4 * step + 2), weigh(4 * step + 3)};
            const u32 a[] = {__float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]),
                             __float_as_uint(w[3])};
            const int key = 8 * step + lane % 4 * 2;
#pragma unroll
            for (int i = 0; i < CHANNELS / 2; i += 4) {
                const int index = i / 2 + lane / 16, word = lane / 4 % 4;
                multiply<T>(sums + i, a, ((const u32 *)v.chunk(key, index))[word],
                            ((const u32 *)v.chunk(key + 1, index))[word]);
            }
        }
    }
}

#endif
