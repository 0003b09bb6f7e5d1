// Reduces a product's results as they are stored, to a few numbers for each part of them. The next launch joins the
// parts. A part of gemm_hopper.cu.
#pragma once

#if TALLIES_SQUARES
// A part is the stretch of a row in one tile, and its number is the sum of its squares.
struct Tally : NoTally {
    float squares[Finisher::LINES];

    INLINE void start_rows() {
        *this = {};
    }

    INLINE void add(int line, int, const float (&terms)[1][WIDTH]) {
        const Vector<Tallied, WIDTH> stored = pack<Tallied, WIDTH>(terms[0]);
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            squares[line] = fmaf(stored[i], stored[i], squares[line]);
    }

    INLINE void finish_rows(const Step &s, const Tile &corner) const {
#pragma unroll
        for (int line = 0; line < Finisher::LINES; line++) {
            const float total = warp_sum<4>(squares[line]);
            const index_t row = corner.row + Sums::row(line);
            if (row < s.rows && threadIdx.x % 4 == 0)
                s.parts0[(u32)corner.column / TILE_N * s.part_stride + row] = total;
        }
    }
};
#elif TALLIES_ROWS
// A part is the stretch of a row in one tile, and its numbers are its mean and the sum of the squares about that. A
// lane measures its elements from the first of them, so that little cancels however far from zero they are.
struct Tally : NoTally {
    static constexpr int LINES = Finisher::LINES;
    float pivots[LINES], sums[LINES], squares[LINES];

    INLINE void start_rows() {
        *this = {};
    }

    INLINE void add(int line, int piece, const float (&terms)[1][WIDTH]) {
        const Vector<Tallied, WIDTH> stored = pack<Tallied, WIDTH>(terms[0]);
        if (piece == 0 && fabsf(stored[0]) < infinity())
            pivots[line] = stored[0];
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            const float deviation = stored[i] - pivots[line];
            sums[line] += deviation;
            squares[line] = fmaf(deviation, deviation, squares[line]);
        }
    }

    // The four lanes that share a row have equally many of its elements.
    INLINE void finish_rows(const Step &s, const Tile &corner) const {
        constexpr int WHOLE = TILE_N / 4, LAST = Step::columns % TILE_N / 4;
        const bool whole = WHOLE_TILES || corner.column + TILE_N <= s.columns;
        const float count = whole ? WHOLE : LAST, share = whole ? 1.0f / WHOLE : 1.0f / (LAST ? LAST : 1);
        const index_t first = (u32)corner.column / TILE_N * s.part_stride;
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            const float offset = sums[line] * share, own_mean = pivots[line] + offset;
            const float mean = warp_sum<4>(own_mean) * 0.25f, apart = own_mean - mean;
            const float spread = warp_sum<4>(fmaf(count * apart, apart, fmaf(-offset, sums[line], squares[line])));
            const index_t row = corner.row + Sums::row(line);
            if (row < s.rows && threadIdx.x % 4 < 2)
                (threadIdx.x % 4 ? s.parts1 : s.parts0)[first + row] = threadIdx.x % 4 ? spread : mean;
        }
    }
};
#else
// A part is all that one warp stores, and its numbers are the greatest value of each term.
struct Tally : NoTally {
    float greatest[TALLY_TERMS];

    INLINE Tally() {
#pragma unroll
        for (int term = 0; term < TALLY_TERMS; term++)
            greatest[term] = -infinity();
    }

    INLINE void add(int, int, const float (&terms)[TALLY_TERMS][WIDTH]) {
#pragma unroll
        for (int i = 0; i < TALLY_TERMS * WIDTH; i++)
            greatest[i % TALLY_TERMS] = maximum(greatest[i % TALLY_TERMS], terms[i % TALLY_TERMS][i / TALLY_TERMS]);
    }

    // A warp that had no tile has not waited yet.
    INLINE void finish(const Step &s) const {
        const float first = warp_max(greatest[0]), last = warp_max(greatest[TALLY_TERMS - 1]);
        const u32 part = blockIdx.x * 4 * CONSUMERS + threadIdx.x / WARP;
        wait_for_previous();
        if (threadIdx.x % WARP == 0) {
            s.parts0[part] = first;
#if TALLY_TERMS == 2
            s.parts1[part] = last;
#endif
        }
    }
};
#endif
