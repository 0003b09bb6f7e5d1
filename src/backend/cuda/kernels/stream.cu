// At most LINES rows times weights that stream through a ring of STAGES buffers, as they are stored. The ring is full
// before the previous kernel ends. A block takes BLOCK_COLUMNS columns. Its warps each take TILES tiles of 16 of them,
// and UNITS units of each stage's depth; the SPLIT blocks of a cluster share out the stages.
//
// The weights are the first operand of the tensor cores and the lines the second, which so need only come in eights.
// Lane 4 * g + t holds chunk t of a unit, of line g and of columns g and g + 8. That is not the order of depth in a
// fragment, but it is the same disorder on both sides, which a sum does not notice.
//
// The generated `stage` computes into shared memory, PITCH apart, the lines (STAGES_LINES) or NUMBERS for the epilogue.
// With two PARTS, each result needs the sums of two columns, COLUMNS apart.
#include "team.cuh"
#include "weights.cuh"
#if SPLIT > 1
#define USES_WGMMA(N) false
#include "hopper.cuh"
#endif

constexpr int THREADS = WARPS * WARP, WARPS_ACROSS = BLOCK_COLUMNS / (16 * TILES);
constexpr int WARPS_DEEP = WARPS / WARPS_ACROSS, RESULT_COLUMNS = BLOCK_COLUMNS / PARTS;
constexpr int UNIT = 4 * CHUNK, WARP_DEPTH = UNITS * UNIT, STAGE_DEPTH = WARPS_DEEP * WARP_DEPTH;
constexpr int TURNS = ceil_div(DEPTH / SPLIT, STAGE_DEPTH);

// A stage has a row for each column, then for each line. Their padding keeps a unit's rows in different banks.
constexpr int WEIGHT_BYTES = STAGE_DEPTH * CODE_BITS / 8,
              WEIGHT_PITCH = WEIGHT_BYTES + ceil_div(CHUNK_CODE_BYTES, 4) * 16;
constexpr int LINE_BYTES = STAGE_DEPTH * sizeof(Element), LINE_PITCH = LINE_BYTES + 64;
constexpr int STAGE_BYTES = BLOCK_COLUMNS * WEIGHT_PITCH + (STAGES_LINES ? 0 : LINES * LINE_PITCH);

// The block's columns and its part of the depth.
struct Share {
    int rank, first_column, first_depth;

    INLINE Share()
        : rank(blockIdx.x % SPLIT), first_column(blockIdx.x / SPLIT * RESULT_COLUMNS),
          first_depth(rank * (DEPTH / SPLIT)) {}

    INLINE int column(int position) const {
        const int column = first_column + position % RESULT_COLUMNS;
        return (COLUMNS % RESULT_COLUMNS ? minimum(column, COLUMNS - 1) : column) + position / RESULT_COLUMNS * COLUMNS;
    }

    INLINE int depth(int turn) const {
        return first_depth + turn * STAGE_DEPTH;
    }
};

INLINE bool is_inside(int depth) {
    return DEPTH % STAGE_DEPTH == 0 || depth < DEPTH;
}

INLINE u8 *stage_of(int turn) {
    return shared_memory() + turn % STAGES * STAGE_BYTES;
}

// ---- Loading ----

// Calls copy(row, byte) for this thread's share of the 16-byte pieces of ROWS rows.
template <int ROWS, int BYTES, typename F> INLINE void share_out(F copy) {
    constexpr int ACROSS = BYTES / 16;
#pragma unroll
    for (int first = 0; first < ROWS * ACROSS; first += THREADS) {
        const int row = first / ACROSS + threadIdx.x / ACROSS, byte = (first % ACROSS + threadIdx.x % ACROSS) * 16;
        if (first + THREADS <= ROWS * ACROSS || row < ROWS)
            copy(row, byte);
    }
}

INLINE const u8 *weights_at(const Step &s, int column, int depth) {
    return (const u8 *)(s.weights + s.first_weight(column)) + (u32)depth * CODE_BITS / 8;
}

INLINE void load_weights(const Step &s, const Share &share, int turn) {
    const u32 to = shared_address(stage_of(turn));
    share_out<BLOCK_COLUMNS, WEIGHT_BYTES>([&](int row, int byte) {
        if (is_inside(share.depth(turn) + byte * 8 / CODE_BITS))
            copy_async(to + row * WEIGHT_PITCH + byte, weights_at(s, share.column(row), share.depth(turn)) + byte,
                       true);
    });
}

// The lines past the last stay as they are, and only reach results that are dropped.
INLINE void load_lines(const Step &s, const Share &share, int turn) {
#if !STAGES_LINES
    const u32 to = shared_address(stage_of(turn)) + BLOCK_COLUMNS * WEIGHT_PITCH;
    share_out<LINES, LINE_BYTES>([&](int line, int byte) {
        const int depth = share.depth(turn) + byte / sizeof(Element);
        if (line < s.lines && is_inside(depth))
            copy_async(to + line * LINE_PITCH + byte, s.a + s.line_offset(line) + depth, true);
    });
#endif
}

// While a block waits for its turn, the next PREFETCHED stages and its scales come as far as the L2 cache.
INLINE void prefetch_own_weights(const Step &s, const Share &share) {
    constexpr int DEPTH_AHEAD =
        STAGES + PREFETCHED < TURNS ? PREFETCHED * STAGE_DEPTH : DEPTH / SPLIT - STAGES * STAGE_DEPTH;
    if (PREFETCHED && threadIdx.x < BLOCK_COLUMNS)
        prefetch_l2_range(weights_at(s, share.column(threadIdx.x), share.depth(STAGES)), DEPTH_AHEAD * CODE_BITS / 8);
    if (threadIdx.x == THREADS - 1 && s.scales_share)
        prefetch_l2_range(s.scales + blockIdx.x * s.scales_share, s.scales_share);
}

// Once its own are under way, a block keeps memory busy with the next product's.
INLINE void prefetch_next_weights(const Step &s) {
    if (threadIdx.x % WARP == 0 && s.next_share)
        prefetch_l2_range(s.next_weights + (blockIdx.x * WARPS + threadIdx.x / WARP) * s.next_share, s.next_share);
}

// ---- Multiplying ----

// A lane has COLUMNS_EACH columns, 8 apart, and meets GROUPS groups of each in a stage.
constexpr int COLUMNS_EACH = 2 * TILES, GROUPS = ceil_div(WARP_DEPTH, GROUP);
// With few lines it takes fewer instructions to scale a group's sums than its weights.
constexpr bool SCALES_SUMS = SCALED && WIDENS_IN_PAIRS && GROUP >= UNIT && (LINES <= 16 || !EXACT_SCALES);

typedef Factors<GROUPS, Step> LaneFactors[COLUMNS_EACH];

struct Lane {
    int g, t, column, deep; // `column` is its first, in the block

    INLINE Lane()
        : g(threadIdx.x % WARP / 4), t(threadIdx.x % 4), column(threadIdx.x / WARP % WARPS_ACROSS * 16 * TILES + g),
          deep(threadIdx.x / WARP / WARPS_ACROSS) {}

    INLINE void fetch(const Step &s, const Share &share, int turn, LaneFactors &factors) const {
        const u32 depth = minimum(share.depth(turn) + deep * WARP_DEPTH, DEPTH - WARP_DEPTH);
#pragma unroll
        for (int i = 0; i < COLUMNS_EACH; i++)
            factors[i].fetch(s, share.column(column + 8 * i), depth / GROUP);
    }

    // What belongs to the group of this lane's chunk in a unit.
    INLINE float of_group(const float (&numbers)[GROUPS], int unit) const {
        static_assert(2 * GROUP >= UNIT, "a unit has at most two groups");
        return GROUP < UNIT && t >= 2 ? numbers[(2 * unit + 1) % GROUPS] : numbers[unit * UNIT / GROUP];
    }
};

#if TENSOR_CORES
// Fragments of 16 columns by 8 lines.
struct Sums {
    static constexpr int HELD = ceil_div(LINES, 8);
    float values[TILES][HELD][4];

    static INLINE int line(const Lane &lane, int i) {
        return 8 * i + (LINES < 8 ? minimum(lane.g, LINES - 1) : lane.g);
    }

    INLINE void add(int tile, const Chunk &upper, const Chunk &lower, const Chunk (&lines)[HELD]) {
#pragma unroll
        for (int word = 0; word < 4; word += 2) {
            const u32 a[4] = {upper.words[word], lower.words[word], upper.words[word + 1], lower.words[word + 1]};
#pragma unroll
            for (int i = 0; i < HELD; i++)
                mma<Element>(values[tile][i], a, lines[i].words[word], lines[i].words[word + 1]);
        }
    }

    INLINE void add_scaled(int column, const Sums &part, float scale) {
#pragma unroll
        for (int i = 0; i < 2 * HELD && i < LINES; i++) {
            const int at = column % 2 * 2 + i % 2;
            values[column / 2][i / 2][at] =
                fmaf(part.values[column / 2][i / 2][at], scale, values[column / 2][i / 2][at]);
        }
    }

    // Calls put(line, i, sum) for the lane's sums of its i-th column.
    template <typename F> INLINE void publish(const Lane &lane, F put) const {
#pragma unroll
        for (int n = 0; n < COLUMNS_EACH * 2 * HELD; n++) {
            const int column = n % COLUMNS_EACH, i = n / COLUMNS_EACH, line = i / 2 * 8 + 2 * lane.t + i % 2;
            if (LINES >= 8 || line < LINES)
                put(line, column, values[column / 2][i / 2][column % 2 * 2 + i % 2]);
        }
    }
};
#else
// In float32 a lane multiplies its own chunks with every line.
struct Sums {
    static constexpr int HELD = LINES;
    float values[COLUMNS_EACH][LINES];

    static INLINE int line(const Lane &, int i) {
        return i;
    }

    INLINE void add(int tile, const Chunk &upper, const Chunk &lower, const Chunk (&lines)[HELD]) {
#pragma unroll
        for (int n = 0; n < 4 * LINES; n++) {
            const float x = __uint_as_float(lines[n / 4].words[n % 4]);
            values[2 * tile][n / 4] += __uint_as_float(upper.words[n % 4]) * x;
            values[2 * tile + 1][n / 4] += __uint_as_float(lower.words[n % 4]) * x;
        }
    }

    template <typename F> INLINE void publish(const Lane &lane, F put) const {
#pragma unroll
        for (int n = 0; n < COLUMNS_EACH * LINES; n++) {
            const float sum = warp_sum<4>(values[n / LINES][n % LINES]);
            if (lane.t == 0)
                put(n % LINES, n / LINES, sum);
        }
    }
};
#endif

// Adds the products of the warp's units in one stage. `lines` is where the stage's first line starts.
template <int LINES_APART, typename S>
INLINE void multiply(const Step &s, const Lane &lane, const u8 *stage, const u8 *lines, const LaneFactors &factors,
                     S &sums) {
    constexpr int UNITS_IN_GROUP = ceil_div(GROUP, UNIT);
    const int first_chunk = lane.deep * UNITS * 4 + lane.t;
    float scales[COLUMNS_EACH][GROUPS], zeros[COLUMNS_EACH][GROUPS];
#pragma unroll
    for (int i = 0; i < COLUMNS_EACH; i++)
        factors[i].get(s, scales[i], zeros[i]);

    S part;
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
        const int chunk = first_chunk + 4 * unit;
        Chunk held[S::HELD], weights[COLUMNS_EACH];
#pragma unroll
        for (int i = 0; i < S::HELD; i++) {
            held[i] = load_vector<4>((const u32 *)(lines + S::line(lane, i) * LINES_APART + chunk * 16));
            held[i] = INTERLEAVED ? interleave(held[i]) : held[i];
        }
#pragma unroll
        for (int i = 0; i < COLUMNS_EACH; i++) {
            const u8 *at = stage + (lane.column + 8 * i) * WEIGHT_PITCH + chunk * CHUNK_CODE_BYTES;
            const Codes codes = codes_of(load_vector<CHUNK_CODE_BYTES>(at).words, 0);
            if constexpr (SCALES_SUMS)
                weights[i] = centre(codes, lane.of_group(zeros[i], unit));
            else
                weights[i] = widen_codes(codes, lane.of_group(scales[i], unit), lane.of_group(zeros[i], unit));
        }
        if (unit % UNITS_IN_GROUP == 0)
            part = {};
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            (SCALES_SUMS ? part : sums).add(tile, weights[2 * tile], weights[2 * tile + 1], held);
        if constexpr (SCALES_SUMS) {
#pragma unroll
            for (int i = 0; (unit + 1) % UNITS_IN_GROUP == 0 && i < COLUMNS_EACH; i++)
                sums.add_scaled(i, part, lane.of_group(scales[i], unit));
        }
    }
}

#include "stream_results.cuh"

INLINE void run(const Step &s) {
    let_next_start();
    const Share share;
    const Lane lane;
    LaneFactors factors, next_factors;
    lane.fetch(s, share, 0, next_factors);
#pragma unroll
    for (int turn = 0; turn < STAGES; turn++) {
        load_weights(s, share, turn);
        if (STAGES_LINES)
            copy_commit();
    }
    prefetch_own_weights(s, share);
    if (STAGES == TURNS)
        prefetch_next_weights(s);
    Results results(s, share);

    const auto wait_and_load = [&] {
        wait_for_previous();
#pragma unroll
        for (int turn = 0; !STAGES_LINES && turn < STAGES; turn++) {
            load_lines(s, share, turn);
            copy_commit();
        }
        results.fetch_late(s);
    };
#if STAGES_LINES || NUMBERS
    Team<THREADS, 1, EXCHANGE_BYTES> team = {shared_memory() + EXCHANGE};
    s.stage(staged(), threadIdx.x, blockIdx.x == 0, team, wait_and_load);
#else
    wait_and_load();
#endif

    // Each turn but the first refills the buffer that the last one has read.
    Sums sums = {};
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++) {
#pragma unroll
        for (int i = 0; i < COLUMNS_EACH; i++)
            factors[i] = next_factors[i];
        if (TURNS > 1)
            lane.fetch(s, share, turn + 1, next_factors);
        turn ? copy_wait<STAGES - 1 - (STAGES > 1)>() : copy_wait<STAGES - 1>();
        __syncthreads();
        if (turn) {
            const int filling = turn - 1 + STAGES;
            if (STAGES < TURNS && filling < TURNS) {
                load_weights(s, share, filling);
                load_lines(s, share, filling);
                if (filling == TURNS - 1)
                    prefetch_next_weights(s);
            }
            copy_commit();
        }
        if (!is_inside(share.depth(turn) + lane.deep * WARP_DEPTH))
            continue;
#if STAGES_LINES
        const u8 *lines = (const u8 *)(staged() + share.depth(turn));
        multiply<PITCH * sizeof(Element)>(s, lane, stage_of(turn), lines, factors, sums);
#else
        multiply<LINE_PITCH>(s, lane, stage_of(turn), stage_of(turn) + BLOCK_COLUMNS * WEIGHT_PITCH, factors, sums);
#endif
    }
    results.finish(s, share, lane, sums);
}
