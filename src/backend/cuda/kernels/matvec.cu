// At most LINES rows times weights whose columns run along the depth. A block takes TILES tiles of 8 columns, and its
// warps share out the depth: ROUNDS times STEPS steps of 64 bytes each. Lane 4 * g + t holds 16 bytes of column g, and
// the same 16 bytes of line g. That is not the order of depth in a tensor-core fragment, but it is the same disorder on
// both sides, which a sum does not notice.
//
// The generated `stage` computes into shared memory, PITCH apart, the lines (STAGES_LINES) or NUMBERS for the epilogue.
#include "mma.cuh"
#include "team.cuh"

constexpr int WIDTH = 16 / sizeof(Element), STEP = 4 * WIDTH, THREADS = WARPS * WARP, BLOCK_COLUMNS = TILES * 8;
constexpr int RESULTS = LINES * BLOCK_COLUMNS, RESULTS_EACH = ceil_div(RESULTS, THREADS);
constexpr bool ON_TENSOR_CORES = is_half<Element>;
constexpr int HELD_LINES = ON_TENSOR_CORES ? 1 : LINES;

typedef Vector<Element, WIDTH> Piece;

// Where a thread's piece of a step starts.
INLINE int depth_of(int round, int step) {
    return ((round * STEPS + step) * WARPS + threadIdx.x / WARP) * STEP + threadIdx.x % 4 * WIDTH;
}

INLINE bool is_inside(int depth) {
    return DEPTH == ROUNDS * STEPS * WARPS * STEP || depth < DEPTH;
}

INLINE void load_weights(const Step &s, int round, Piece (&weights)[TILES][STEPS]) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const int column = blockIdx.x * BLOCK_COLUMNS + tile * 8 + threadIdx.x % WARP / 4;
        const Element *first = s.weights + s.first_weight(minimum<int>(column, COLUMNS - 1));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int depth = depth_of(round, step);
            weights[tile][step] = is_inside(depth) ? reinterpret<Piece>(load_streaming(first + depth)) : Piece{};
        }
    }
}

// On tensor cores a piece of weights is a whole fragment, whose upper rows are its even words and whose lower rows are
// its odd ones. It meets each half of a line in turn, and the matching rows of each result count. Without them,
// sums[tile] is the thread's part of its column for each line.
template <typename T>
INLINE void accumulate(const T *const (&lines)[HELD_LINES], int round, const Piece (&weights)[TILES][STEPS],
                       float (&sums)[TILES][2][4]) {
    Piece pieces[STEPS][HELD_LINES];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < HELD_LINES; i++)
            pieces[step][i] =
                is_inside(depth_of(round, step)) ? load_vector<WIDTH>(lines[i] + depth_of(round, step)) : Piece{};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Piece &weight = weights[tile][step];
                if constexpr (is_half<T>) {
                    mma<T>(sums[tile][half], weight.words, pieces[step][0].words[half],
                           pieces[step][0].words[half + 2]);
                } else {
#pragma unroll
                    for (int line = 0; line < LINES; line++)
#pragma unroll
                        for (int i = 2 * half; i < 2 * half + 2; i++)
                            sums[tile][half][line] += pieces[step][line][i] * weight[i];
                }
            }
        }
    }
}

// Puts the warp's sums in its own part of `partial`, which is [warp][line][column].
INLINE void publish(const float (&sums)[TILES][2][4], float *partial) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    float *own = partial + threadIdx.x / WARP * RESULTS;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        if constexpr (ON_TENSOR_CORES) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (i < LINES && 2 * t + i < LINES)
                    own[(2 * t + i) * BLOCK_COLUMNS + tile * 8 + g] = sums[tile][0][i] + sums[tile][1][2 + i];
        } else {
#pragma unroll
            for (int line = 0; line < HELD_LINES; line++) {
                const float sum = warp_sum<4>(sums[tile][0][line] + sums[tile][1][line]);
                if (t == 0)
                    own[line * BLOCK_COLUMNS + tile * 8 + g] = sum;
            }
        }
    }
}

INLINE void prefetch_next_weights(const Step &s) {
    if (threadIdx.x % WARP == 0 && s.next_share)
        prefetch_l2_range(s.next_weights + (blockIdx.x * WARPS + threadIdx.x / WARP) * s.next_share, s.next_share);
}

// One of the block's results, and what its epilogue loads.
struct Result {
    int number;
    index_t line, column;
    bool real;
    Step::store_inputs inputs;
};

INLINE void run(const Step &s) {
    let_next_start();
    float *partial = (float *)shared_memory();
#if STAGES_LINES || NUMBERS
    unsigned char *exchange = (unsigned char *)(partial + WARPS * RESULTS);
    Staged *staged = (Staged *)(exchange + 2 * EXCHANGE_BYTES);
#endif
    Piece weights[TILES][STEPS];
    load_weights(s, 0, weights);
    prefetch_next_weights(s);

    Result results[RESULTS_EACH];
#pragma unroll
    for (int i = 0; i < RESULTS_EACH; i++) {
        Result &r = results[i];
        r.number = i * THREADS + threadIdx.x;
        r.line = r.number / BLOCK_COLUMNS;
        r.column = blockIdx.x * BLOCK_COLUMNS + r.number % BLOCK_COLUMNS;
        r.real = r.line < s.lines && r.column < COLUMNS;
        if (r.real)
            s.store_fetch_early(r.line, r.column, r.inputs);
    }
    const auto wait_and_fetch = [&] {
        wait_for_previous();
#pragma unroll
        for (int i = 0; i < RESULTS_EACH; i++)
            if (results[i].real)
                s.store_fetch_late(results[i].line, results[i].column, results[i].inputs);
    };

    const Element *lines[HELD_LINES];
#pragma unroll
    for (int i = 0; i < HELD_LINES; i++) {
        const int line = ON_TENSOR_CORES ? threadIdx.x % WARP / 4 : i;
#if STAGES_LINES
        lines[i] = staged + minimum<int>(line, LINES - 1) * PITCH;
#else
        lines[i] = s.a + s.line_offset(minimum<index_t>(line, s.lines - 1));
#endif
    }
#if STAGES_LINES || NUMBERS
    Team<THREADS, 1, EXCHANGE_BYTES> team = {exchange};
    s.stage(staged, threadIdx.x, blockIdx.x == 0, team, wait_and_fetch);
    if (STAGES_LINES)
        __syncthreads();
#else
    wait_and_fetch();
#endif

    float sums[TILES][2][4] = {};
    accumulate(lines, 0, weights, sums);
    for (int round = 1; round < ROUNDS; round++) {
        load_weights(s, round, weights);
        accumulate(lines, round, weights, sums);
    }
    publish(sums, partial);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RESULTS_EACH; i++) {
        const Result &r = results[i];
        if (!r.real)
            continue;
        float total[1] = {partial[r.number]};
#pragma unroll
        for (int warp = 1; warp < WARPS; warp++)
            total[0] += partial[warp * RESULTS + r.number];
#if NUMBERS == 2
        s.store_finish(r.line, r.column, r.inputs, total, staged[r.line * PITCH], staged[r.line * PITCH + 1]);
#elif NUMBERS == 1
        s.store_finish(r.line, r.column, r.inputs, total, staged[r.line * PITCH]);
#else
        s.store_finish(r.line, r.column, r.inputs, total);
#endif
    }
}
