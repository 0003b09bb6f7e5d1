// Loaders by which ordinary threads fill an operand's tile. Both operands are seen as lines along the depth: the
// first has one for each row, the second for each column. Lines past the last repeat it, and their results are
// dropped; past the depth, both operands are zero.
//
// Defines: A_LOADER, B_LOADER; CONVOLUTION, the number of spatial axes, or 0 for a matrix product.
#pragma once

#include "gemm_tiles.cuh"
#include "mma.cuh"

// As in gemm.h.
enum Loader {
    ELEMENTS_ALONG_DEPTH,
    ELEMENTS_ACROSS_DEPTH,
    VECTORS_ALONG_DEPTH,
    VECTORS_ACROSS_DEPTH,
    TENSOR_MAP,
};

constexpr int CHUNK = 16 / sizeof(Element);
constexpr int PANEL_BYTES = TILE_K * ROW_BYTES;

// ---- Sources: an element is at data + line(i).offset + point(k).offset, if has() says that it exists ----

struct Matrix {
    const Element *data;
    index_t lines, depth, line_stride, depth_stride;

    struct Line {
        index_t offset;
    };
    struct Point {
        index_t offset;
        bool inside;
    };

    INLINE Line line(index_t i) const {
        return {i * line_stride};
    }
    INLINE Point point(index_t k) const {
        return {k < depth ? k * depth_stride : 0, k < depth};
    }
    INLINE bool has(const Line &, const Point &point) const {
        return point.inside;
    }
};

#if CONVOLUTION
struct Axis {
    index_t size, output, kernel, stride, dilation, pad;
};

// A line is the window of one output pixel, channels innermost. Axis 0 is the innermost spatial one.
struct Windows {
    const Element *data;
    index_t lines, depth, channels, pixel_stride;
    Axis axes[3];

    struct Line {
        index_t offset, at[CONVOLUTION];
    };
    struct Point {
        index_t offset, at[CONVOLUTION];
        bool inside;
    };
    typedef Unsigned<sizeof(index_t)> Count;

    INLINE Line line(Count pixel) const {
        Line line = {};
        index_t stride = pixel_stride;
#pragma unroll
        for (int i = 0; i < CONVOLUTION; i++) {
            line.at[i] = (index_t)(pixel % axes[i].output) * axes[i].stride - axes[i].pad;
            line.offset += line.at[i] * stride;
            pixel /= axes[i].output;
            stride *= axes[i].size;
        }
        line.offset += (index_t)pixel * stride;
        return line;
    }

    INLINE Point point(Count k) const {
        Point point = {(index_t)(k % channels), {}, k < (Count)depth};
        Count tap = k / channels;
        index_t stride = pixel_stride;
#pragma unroll
        for (int i = 0; i < CONVOLUTION; i++) {
            point.at[i] = (index_t)(tap % axes[i].kernel) * axes[i].dilation;
            point.offset += point.at[i] * stride;
            tap /= axes[i].kernel;
            stride *= axes[i].size;
        }
        return point;
    }

    INLINE bool has(const Line &line, const Point &point) const {
        bool inside = point.inside;
#pragma unroll
        for (int i = 0; i < CONVOLUTION; i++)
            inside &= (Count)(line.at[i] + point.at[i]) < (Count)axes[i].size;
        return inside;
    }
};
#endif

// ---- Loaders ----

// A tile of LINES lines, filled by THREADS threads. Vector loaders use copy_async; the others store at once.
template <int LOADER, int LINES, int THREADS, bool SHUFFLED, typename Source> struct Gather {
    static constexpr int STEP = THREADS / 8, COUNT = LINES / STEP;
    static_assert(LINES % STEP == 0, "every thread loads as many lines");
    Source source;
    int position, chunk;
    typename Source::Line lines[COUNT];

    INLINE Gather(const Source &from, index_t first, int thread) : source(from) {
        position = LOADER == ELEMENTS_ACROSS_DEPTH ? thread % STEP : thread / 8;
        chunk = LOADER == ELEMENTS_ACROSS_DEPTH ? thread / STEP : thread % 8;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int line = SHUFFLED ? shuffled_column(position + i * STEP) : position + i * STEP;
            lines[i] = source.line(minimum<index_t>(first + line, source.lines - 1));
        }
    }

    INLINE void load(u8 *tile, index_t k) const {
        if constexpr (LOADER == VECTORS_ALONG_DEPTH)
            load_vectors(shared_address(tile), k + chunk * CHUNK);
        else
            load_elements(tile, k + chunk * CHUNK);
    }

    INLINE void load_vectors(u32 tile, index_t k) const {
        const typename Source::Point point = source.point(k);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const bool inside = source.has(lines[i], point);
            copy_async(tile + swizzled(position, chunk) + i * STEP * ROW_BYTES,
                       source.data + (inside ? lines[i].offset + point.offset : 0), inside);
        }
    }

    INLINE void load_elements(u8 *tile, index_t k) const {
        typedef Unsigned<sizeof(Element)> Bits;
        constexpr int PER_WORD = CHUNK / 4;
        Vector<u32, 4> chunks[COUNT] = {};
#pragma unroll
        for (int e = 0; e < CHUNK; e++) {
            const typename Source::Point point = source.point(k + e);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const Bits *from = (const Bits *)source.data;
                const u32 bits = source.has(lines[i], point) ? from[lines[i].offset + point.offset] : 0;
                chunks[i].words[e / PER_WORD] |= bits << e % PER_WORD * 16;
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            store_vector((u32 *)(tile + swizzled(position + i * STEP, chunk)), chunks[i]);
    }
};

// For a 16-bit matrix whose lines are adjacent, the tile is transposed: panels of 64 lines, a row for each depth.
template <int LINES, int THREADS, bool SHUFFLED> struct Gather<VECTORS_ACROSS_DEPTH, LINES, THREADS, SHUFFLED, Matrix> {
    static constexpr int STEP = THREADS / 8, PANELS = LINES / 64;
    static_assert(LINES % 64 == 0 && (!SHUFFLED || RUN == 2), "a vector's lines stay together");
    Matrix source;
    int position, chunk;
    index_t offsets[PANELS];

    INLINE Gather(const Matrix &from, index_t first, int thread)
        : source(from), position(thread / 8), chunk(thread % 8) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            offsets[panel] = minimum<index_t>(first + panel * 64 + chunk * CHUNK, source.lines - CHUNK);
    }

    INLINE void load(u8 *tile, index_t k) const {
#pragma unroll
        for (int i = 0; i < TILE_K; i += STEP) {
            const Matrix::Point point = source.point(k + position + i);
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++)
                copy_async(shared_address(tile) + panel * PANEL_BYTES + swizzled(position + i, chunk),
                           source.data + offsets[panel] + point.offset, point.inside);
        }
    }
};

// A template, so that the members which it names need exist only where it is used.
template <int THREADS, typename S> INLINE auto gather_a(const S &s, const Tile &tile, int thread) {
    const Element *data = s.a + s.a_start(tile.batch);
#if CONVOLUTION
    const Windows source = {data,
                            s.rows,
                            s.depth,
                            s.channels,
                            s.pixel_stride,
                            {{s.size0, s.output0, s.kernel0, s.stride0, s.dilation0, s.pad0},
                             {s.size1, s.output1, s.kernel1, s.stride1, s.dilation1, s.pad1},
                             {s.size2, s.output2, s.kernel2, s.stride2, s.dilation2, s.pad2}}};
    return Gather<A_LOADER, TILE_M, THREADS, false, Windows>(source, tile.row, thread);
#else
    const Matrix source = {data, s.rows, s.depth, s.a_line_stride, s.a_depth_stride};
    return Gather<A_LOADER, TILE_M, THREADS, false, Matrix>(source, tile.row, thread);
#endif
}

template <int THREADS, typename S> INLINE auto gather_b(const S &s, const Tile &tile, int thread) {
    const Matrix source = {s.b + s.b_start(tile.batch), s.columns, s.depth, s.b_line_stride, s.b_depth_stride};
    return Gather<B_LOADER, TILE_N, THREADS, true, Matrix>(source, tile.column, thread);
}
