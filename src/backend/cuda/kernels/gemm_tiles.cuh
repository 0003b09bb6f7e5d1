// What the GEMM kernels share: the order of tiles, and the epilogue, which works straight from the accumulators.
//
// Defines: TILE_M, TILE_N; PANEL, the column tiles that are finished before the next ones start; WIDTH, the columns
// that s.store handles at once; WHOLE_TILES if the tiles fill the columns; TRADERS, see Fragments; FETCH_AHEAD and
// PASSES, see Epilogue. PARTS is 2 where each result needs two sums, as a gate and what it gates do: a tile's second
// half then has the partners of its first. With TALLY_TERMS, s.store hands back so many values of each result, for
// gemm_tally.cuh.
#pragma once

#include "operands.cuh"
#include "swizzle.cuh"

constexpr int TILE_K = ROW_BYTES / sizeof(Element), TILE_COLUMNS = TILE_N / PARTS;
constexpr int PIECE_SUMS = PARTS * WIDTH;

typedef SumOf<Element> Sum;

struct Tile {
    index_t batch, row, column;
};

template <int HEIGHT> struct Tiling {
    index_t down, across, count;

    INLINE Tiling(const Step &s)
        : down(ceil_div<index_t>(s.rows, HEIGHT)), across(ceil_div<index_t>(s.columns, TILE_COLUMNS)),
          count(s.batches * down * across) {}

    // Tiles that run together share rows, and a panel of the second operand that stays in the L2 cache.
    INLINE Tile at(const Step &s, index_t number) const {
        typedef Unsigned<sizeof(index_t)> Count;
        Count rest = s.backwards ? count - 1 - number : number, batch = 0, first = 0, width = across;
        if (s.batches > 1) {
            batch = rest / (Count)(down * across);
            rest %= (Count)(down * across);
        }
        if (across > PANEL) {
            first = rest / (Count)(down * PANEL) * PANEL;
            rest -= first * down;
            width = minimum<Count>(PANEL, across - first);
        }
        return {(index_t)batch, (index_t)(rest / width * HEIGHT), (index_t)((first + rest % width) * TILE_COLUMNS)};
    }
};

// The tensor cores give each lane 2 adjacent columns of every 8. The loaders shuffle the second operand's columns
// so that those become RUN adjacent columns of every 4 * RUN, and the epilogue needs no exchange between lanes.
constexpr int RUN = WIDTH < 2 ? 2 : WIDTH;

// The column that belongs at a position of the tile.
INLINE int shuffled_column(int position) {
    const int within = position % (4 * RUN);
    return position - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

// A warp's accumulators: SLABS of 16 rows, PITCH rows apart, and COLUMNS wide. A lane has LINES rows in them, and
// PIECES pieces of WIDTH columns in each row.
//
// A warp's store then covers four pieces in each of eight rows, and where those are short or unaligned, only parts of
// sectors. So the lanes of TRADERS rows may trade: each gives up that many pieces of its row, for one in each of
// theirs.
template <int SLABS, int PITCH, int COLUMNS> struct Fragments {
    static constexpr int LINES = 2 * SLABS * TRADERS, PIECES = COLUMNS / 4 / PIECE_SUMS / TRADERS;
    static constexpr int HEIGHT = SLABS * PITCH;
    Sum values[SLABS][COLUMNS / 2];

    static INLINE int row(int line) {
        const int own = line / TRADERS, group = threadIdx.x % WARP / 4;
        return own / 2 * PITCH + own % 2 * 8 + group - group % TRADERS + line % TRADERS;
    }

    static INLINE int column(int piece) {
        const u32 own = piece * TRADERS + threadIdx.x / 4 % TRADERS;
        return own * WIDTH / RUN * 4 * RUN + threadIdx.x % 4 * RUN + own * WIDTH % RUN;
    }

    // Where in its slab a piece's sum i is.
    static INLINE int place(int line, int piece, int i) {
        const int n = ((i / WIDTH * PIECES + piece) * TRADERS + line % TRADERS) * WIDTH + i % WIDTH;
        return n / 2 * 4 + line / TRADERS % 2 * 2 + n % 2;
    }

    INLINE void get(int line, int piece, Sum (&out)[PIECE_SUMS]) const {
#pragma unroll
        for (int i = 0; i < PIECE_SUMS; i++)
            out[i] = values[line / TRADERS / 2][place(line, piece, i)];
    }

    // A transposition among the traders, one bit of their number at a time. It must come before `get`.
    template <int FIRST_LINES, int BIT = 1> INLINE void trade(int piece) {
        if constexpr (BIT < TRADERS) {
            const bool upper = threadIdx.x / 4 & BIT;
#pragma unroll
            for (int i = 0; i < FIRST_LINES / 2 * PIECE_SUMS; i++) {
                const int pair = i / PIECE_SUMS, line = pair + pair / BIT * BIT;
                Sum &low = values[line / TRADERS / 2][place(line, piece, i % PIECE_SUMS)];
                Sum &high = values[line / TRADERS / 2][place(line + BIT, piece, i % PIECE_SUMS)];
                const Sum taken = __shfl_xor_sync(ALL_LANES, upper ? +low : +high, 4 * BIT);
                low = upper ? taken : +low;
                high = upper ? +high : taken;
            }
            trade<FIRST_LINES, 2 * BIT>(piece);
        }
    }

    INLINE void move_lower_half_up() {
#pragma unroll
        for (int i = 0; i < SLABS / 2 * (COLUMNS / 2); i++)
            values[i / (COLUMNS / 2)][i % (COLUMNS / 2)] = values[SLABS / 2 + i / (COLUMNS / 2)][i % (COLUMNS / 2)];
    }

    INLINE void add(const Fragments &other) {
#pragma unroll
        for (int i = 0; i < SLABS * COLUMNS / 2; i++)
            values[i / (COLUMNS / 2)][i % (COLUMNS / 2)] += other.values[i / (COLUMNS / 2)][i % (COLUMNS / 2)];
    }
};

// Loads from constants come EARLY, since they need not wait for the previous kernel.
enum Loads { EARLY = 1, LATE = 2, ALL_LOADS = 3 };

// Outside the domain a fetch reads the nearest piece inside: with no branch around them, equal loads merge.
template <Loads LOADS>
INLINE void fetch_piece(const Step &s, index_t batch, index_t row, index_t column, Step::store_inputs &inputs) {
    row = minimum<index_t>(row, s.rows - 1);
    column = WHOLE_TILES ? column : minimum<index_t>(column, s.columns - WIDTH);
    if constexpr (LOADS & EARLY)
        s.store_fetch_early(batch, row, column, inputs);
    if constexpr (LOADS & LATE)
        s.store_fetch_late(batch, row, column, inputs);
}

// Whether the piece lies in the domain, and so was stored.
template <typename... Extras>
INLINE bool finish_piece(const Step &s, index_t batch, index_t row, index_t column, const Step::store_inputs &inputs,
                         const Sum (&sums)[PIECE_SUMS], Extras &...extras) {
    ClassOf<Element> totals[PIECE_SUMS];
#pragma unroll
    for (int i = 0; i < PIECE_SUMS; i++)
        totals[i] = sums[i];
    if (row >= s.rows || (!WHOLE_TILES && column >= s.columns))
        return false;
    s.store_finish(batch, row, column, inputs, totals, extras...);
    return true;
}

// What a reduction of the results adds to the epilogue: around each pass, and after a warp's last tile.
struct NoTally {
    INLINE void start_rows() {}
    INLINE void finish_rows(const Step &, const Tile &) const {}
    INLINE void finish(const Step &) const {}
};

// Keeps the loads of FETCH_AHEAD columns of pieces in flight, the first of them during the main loop. With two PASSES,
// the same code finishes each half of the rows: spelled out for all, it would not fit the instruction cache.
// If CONSTANTS_AHEAD is not 0, the EARLY loads have that distance of their own, and each pass starts them anew: carried
// from one to the next, every row would hold its own copy.
template <typename Sums> struct Epilogue {
    static_assert(PASSES == 1 || !STATISTICS, "only the sums move between passes");
    static_assert(PASSES == 1 || Sums::HEIGHT % 128 == 0, "a pass takes whole slabs");
    static constexpr int LINES = Sums::LINES / PASSES, PIECES = Sums::PIECES;
    static constexpr int AHEAD = FETCH_AHEAD < PIECES ? FETCH_AHEAD : PIECES;
    static constexpr int EARLY_AHEAD = CONSTANTS_AHEAD ? CONSTANTS_AHEAD : AHEAD;
    static constexpr bool PASS_STARTS_EARLY_LOADS = CONSTANTS_AHEAD && PASSES > 1;
    Tile corner;
    Step::store_inputs inputs[PIECES][LINES];
    float statistics[LINES][2]; // of each row, for a kernel that has STATISTICS

    INLINE Epilogue(const Tile &warp_corner) : corner(warp_corner) {}

    template <Loads LOADS> INLINE void fetch(const Step &s, index_t first_row, int piece) {
#pragma unroll
        for (int line = 0; line < LINES; line++)
            fetch_piece<LOADS>(s, corner.batch, first_row + Sums::row(line), corner.column + Sums::column(piece),
                               inputs[piece][line]);
    }

    template <Loads LOADS> INLINE void fetch_first(const Step &s) {
#pragma unroll
        for (int piece = 0; piece < (LOADS == EARLY ? EARLY_AHEAD : AHEAD) && piece < PIECES; piece++)
            fetch<LOADS>(s, corner.row, piece);
    }

    template <Loads LOADS> INLINE void start(const Step &s) {
        if constexpr (LOADS & EARLY && !PASS_STARTS_EARLY_LOADS)
            fetch_first<EARLY>(s);
        if constexpr (LOADS & LATE)
            fetch_first<LATE>(s);
    }

    // Past the last piece come those of the next pass.
    template <Loads LOADS> INLINE void fetch_next(const Step &s, int piece, bool another_pass) {
        if (piece < PIECES)
            fetch<LOADS>(s, corner.row, piece);
        else if (another_pass)
            fetch<LOADS>(s, corner.row + Sums::HEIGHT / 2, piece - PIECES);
    }

    template <typename Tally> INLINE void store(const Step &s, const Sums &sums, int piece, Tally &tally) const {
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            const index_t row = corner.row + Sums::row(line), column = corner.column + Sums::column(piece);
            Sum values[PIECE_SUMS];
            sums.get(line, piece, values);
#if STATISTICS == 2
            finish_piece(s, corner.batch, row, column, inputs[piece][line], values, statistics[line][0],
                         statistics[line][1]);
#elif STATISTICS == 1
            finish_piece(s, corner.batch, row, column, inputs[piece][line], values, statistics[line][0]);
#elif TALLY_TERMS
            float terms[TALLY_TERMS][WIDTH];
            if (finish_piece(s, corner.batch, row, column, inputs[piece][line], values, terms))
                tally.add(line, piece, terms);
#else
            finish_piece(s, corner.batch, row, column, inputs[piece][line], values);
#endif
        }
    }

    template <typename Tally = NoTally> INLINE void finish(const Step &s, Sums &sums, Tally &&tally = {}) {
#pragma unroll 1
        for (int left = PASSES - 1;; left--) {
            if constexpr (PASS_STARTS_EARLY_LOADS)
                fetch_first<EARLY>(s);
            tally.start_rows();
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++) {
                sums.template trade<LINES>(piece);
                store(s, sums, piece, tally);
                fetch_next<EARLY>(s, piece + EARLY_AHEAD, left && !PASS_STARTS_EARLY_LOADS);
                fetch_next<LATE>(s, piece + AHEAD, left);
            }
            tally.finish_rows(s, corner);
            if (!left)
                return;
            corner.row += Sums::HEIGHT / 2;
            sums.move_lower_half_up();
        }
    }
};
