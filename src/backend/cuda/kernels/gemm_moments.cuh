// The sums of each row of the first operand and of its squares, for a norm that the product has absorbed. A part of
// gemm_hopper.cu.
#pragma once

#include "statistics.cuh"

#if ONES
// A small tile leaves the tensor cores time to make them. A stage holds the rows, the columns and ONES lines of ones,
// and wgmma takes all three as its second operand. The rows times themselves have the squares on their diagonal.
struct Moments : NoMoments {
    static_assert(SLABS == 1 && CONSUMERS == 1, "one instruction multiplies all the rows");

    static INLINE void set_up() {
        const u32 pair = pack2<Element>(1, 1);
        for (int at = threadIdx.x * 16; at < ONES * ROW_BYTES; at += blockDim.x * 16) {
#pragma unroll
            for (Stage stage = {}; stage.index < STAGES; stage.index++)
                store_vector((u32 *)(stage.data() + A_BYTES + B_BYTES + at), Vector<u32, 4>{{pair, pair, pair, pair}});
        }
        async_proxy_fence();
    }

    static INLINE float diagonal(const Products &products, int line) {
        const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4;
        float held = 0;
#pragma unroll
        for (int owner = 0; owner < LIVE_WARPS; owner++) {
            const float *pair = products.values[0] + 8 * owner + 6 * line;
            held = warp != owner ? held : g % 2 ? pair[1] : pair[0];
        }
        return __shfl_sync(ALL_LANES, held, 4 * g + g / 2);
    }

    static INLINE Sums separate(const Step &s, const Products &products, Finisher &finisher, bool stores) {
        const float squares[2] = {diagonal(products, 0), diagonal(products, 1)};
#pragma unroll
        for (int line = 0; line < 2; line++)
            find_statistics(s, finisher.corner.row + Sums::row(line),
                            products.values[0][(TILE_M + TILE_N) / 2 + 2 * line], squares[line],
                            stores && threadIdx.x % 4 == 0, finisher.statistics[line]);
        Sums sums;
#pragma unroll
        for (int i = 0; i < TILE_N / 2; i++)
            sums.values[0][i] = products.values[0][TILE_M / 2 + i];
        return sums;
    }
};
#else
// The lanes add them up while they wait for wgmma. mma.sync would need fewer instructions, but between wgmma calls it
// measured twice as slow.
struct Moments : NoMoments {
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

    INLINE void finish(const Step &s, Finisher &finisher, bool stores) const {
#pragma unroll
        for (int line = 0; line < Sums::LINES; line++)
            find_statistics(s, finisher.corner.row + Sums::row(line), warp_sum<4>(sums[line]),
                            warp_sum<4>(squares[line]), stores && threadIdx.x % 4 == 0, finisher.statistics[line]);
    }
};
#endif
