// A recurrent layer. A cluster of CLUSTER blocks takes one direction of 8 * TILES rows through all their steps.
//
// A warp owns PASSES octets of hidden units, with all their gates: lane 4 * g + t has unit g of the rows 2t and 2t + 1.
// A unit's weights are cut into chunks of 64 bytes. The first HELD stay in registers, the next CACHED in shared memory,
// and any others are read again in each step. After each step a warp sends its part of the state to every block.
//
// Blocks wait only for others of their cluster, which the hardware runs together or not at all, so nothing else on the
// GPU can bring them to a deadlock.
#if CLUSTER > 1
#define USES_WGMMA(N) 0
#include "hopper.cuh"
#else
#include "mma.cuh"
#endif

enum Cell { TANH, RELU, GRU, GRU_RESET_FIRST, LSTM }; // as pc_cell

typedef Vector<Element, 16 / sizeof(Element)> Piece;
constexpr int PIECE = 16 / sizeof(Element), CHUNKS = Step::depth / (4 * PIECE), UNITS = 8 * PASSES * WARPS;
constexpr bool TF32 = TENSOR_CORES && sizeof(Element) == 4;

// Two values for each lane, as above.
typedef float Values[TILES][2];

// ---- The state that is multiplied ----

// The eight rows of each piece lie together, rotated so that the lanes that read a chunk use different banks.
INLINE int place_of(int piece, int row) {
    return piece * 8 + (row + 2 * piece) % 8;
}

// Two copies take turns. A warp that has received a whole state knows that every other has finished with the last.
struct Exchange {
    static constexpr int OCTET = 8 / PIECE * 8, TILE = CLUSTER * UNITS / 8 * OCTET, COPY = TILES * TILE; // pieces
    static constexpr int PIECES = 8 + 2 * COPY + WARPS * OCTET; // after 128 bytes for the barriers
    Piece *memory = (Piece *)shared_memory();
    u32 turn = 0; // states received

    INLINE Piece *copy(u32 number) const {
        return memory + 8 + number % 2 * COPY;
    }

#if CLUSTER > 1
    INLINE u32 barrier(u32 number) const {
        return shared_address(memory) + number % 2 * 8;
    }

    INLINE void start() const {
        for (int i = 0; i < 2 && threadIdx.x == 0; i++) {
            barrier_init(barrier(i), 1);
            barrier_arrive_expecting(barrier(i), 16 * COPY);
        }
        barrier_init_fence();
        cluster_arrive();
        cluster_wait();
    }
#else
    INLINE void start() const {}
#endif

    // The warp's values of one octet of the next state.
    INLINE void send(int octet, const Values &values) const {
        const int lane = threadIdx.x % WARP, unit = lane / 4, piece = octet * 8 / PIECE + unit / PIECE;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            Piece *target = copy(turn) + tile * TILE + octet * OCTET;
            Piece *own = CLUSTER > 1 ? memory + 8 + 2 * COPY + threadIdx.x / WARP * OCTET : target;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float value =
                    TF32 ? __uint_as_float(round_to_tf32(__float_as_uint(values[tile][i]))) : values[tile][i];
                ((Element *)(own + place_of(piece, lane % 4 * 2 + i) % OCTET))[unit % PIECE] = narrow<Element>(value);
            }
#if CLUSTER > 1
            __syncwarp();
            const Vector<float, 4> bits = load_vector<4>((const float *)(own + lane % OCTET));
            const float words[] = {bits[0], bits[1], bits[2], bits[3]};
            __syncwarp();
#pragma unroll
            for (int first = 0; first < CLUSTER; first += WARP / OCTET) {
                const int rank = first + lane / OCTET;
                cluster_send(cluster_address(shared_address(target + lane % OCTET), rank), words,
                             cluster_address(barrier(turn), rank));
            }
#endif
        }
    }

    INLINE const Piece *receive() {
#if CLUSTER > 1
        barrier_wait(barrier(turn), turn / 2 % 2);
        if (threadIdx.x == 0)
            barrier_arrive_expecting(barrier(turn), 16 * COPY);
#else
        __syncthreads();
#endif
        return copy(turn++);
    }
};

// ---- Products ----

// The products of COUNT gates. Both operands give a lane the same piece of a chunk, so the order inside it is free.
template <int COUNT> struct Sums {
#if TENSOR_CORES
    // Two gates are the rows of one product. Each half of a piece has its own sums, to halve the chain of products.
    float halves[TILES][(COUNT + 1) / 2][2][4] = {};

    INLINE void add(const Piece (&weights)[COUNT], const Piece *state, int chunk) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const Piece h = state[tile * Exchange::TILE + chunk * WARP + place_of(lane % 4, lane / 4)];
#pragma unroll
            for (int i = 0; i < (COUNT + 1) / 2 * 2; i++) {
                const int gate = i / 2 * 2, word = i % 2 * 2;
                const Piece &upper = weights[gate], &lower = weights[(gate + 1) % COUNT];
                const u32 kept = gate + 1 < COUNT ? ~0u : 0;
                const u32 a[] = {upper.words[word], lower.words[word] & kept, upper.words[word + 1],
                                 lower.words[word + 1] & kept};
                mma<Element>(halves[tile][i / 2][i % 2], a, h.words[word], h.words[word + 1]);
            }
        }
    }

    INLINE float total(int gate, int tile, int row) const {
        return halves[tile][gate / 2][0][gate % 2 * 2 + row] + halves[tile][gate / 2][1][gate % 2 * 2 + row];
    }
#else
    float shares[TILES][COUNT][8] = {}; // of every row, over the lane's pieces

    INLINE void add(const Piece (&weights)[COUNT], const Piece *state, int chunk) {
#pragma unroll
        for (int n = 0; n < TILES * 8; n++) {
            const Piece h = state[n / 8 * Exchange::TILE + chunk * WARP + place_of(threadIdx.x % 4, n % 8)];
#pragma unroll
            for (int i = 0; i < COUNT * PIECE; i++) {
                float &share = shares[n / 8][i / PIECE][n % 8];
                share = fmaf(weights[i / PIECE][i % PIECE], h[i % PIECE], share);
            }
        }
    }

    INLINE float total(int gate, int tile, int row) const {
        float own = 0;
#pragma unroll
        for (int t = 0; t < 4; t++) {
            const float sum = warp_sum<4>(shares[tile][gate][2 * t + row]);
            own = threadIdx.x % 4 == t ? sum : own;
        }
        return own;
    }
#endif

    template <typename PieceOfGate> INLINE void add_chunk(const Piece *state, int chunk, PieceOfGate piece_of_gate) {
        Piece weights[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            weights[i] = piece_of_gate(i);
        add(weights, state, chunk);
    }
};

// A lane's weights for one unit.
struct Weights {
    const Element *line;
    Piece *cached;
    Piece held[HELD ? HELD : 1][GATES];

    INLINE Piece load(int chunk, int gate) const {
        Piece piece = load_vector<PIECE>(line + gate * Step::hidden * Step::depth + chunk * 4 * PIECE);
#pragma unroll
        for (int i = 0; i < 4 && TF32; i++)
            piece.words[i] = round_to_tf32(piece.words[i]);
        return piece;
    }

    INLINE void fill(const Step &s, int unit, int pass) {
        line = s.weights + (blockIdx.y * GATES * s.hidden + unit) * s.depth + threadIdx.x % 4 * PIECE;
        cached = (Piece *)shared_memory() + Exchange::PIECES + pass * CACHED * GATES * WARPS * WARP + threadIdx.x;
#pragma unroll
        for (int i = 0; i < HELD * GATES; i++)
            held[i / GATES][i % GATES] = load(i / GATES, i % GATES);
#pragma unroll 4
        for (int i = 0; i < CACHED * GATES; i++)
            cached[i * WARPS * WARP] = load(HELD + i / GATES, i % GATES);
    }

    template <int FIRST, int COUNT> INLINE Sums<COUNT> times(const Piece *state) const {
        Sums<COUNT> sums;
#pragma unroll
        for (int chunk = 0; chunk < HELD; chunk++)
            sums.add_chunk(state, chunk, [&](int i) { return held[chunk][FIRST + i]; });
        constexpr int UNROLLED = TENSOR_CORES ? 16 : 1, IN_FLIGHT = TENSOR_CORES ? 4 : 1;
#pragma unroll UNROLLED
        for (int n = 0; n < CACHED; n++)
            sums.add_chunk(state, HELD + n, [&](int i) { return cached[(n * GATES + FIRST + i) * WARPS * WARP]; });
#pragma unroll IN_FLIGHT
        for (int chunk = HELD + CACHED; chunk < CHUNKS; chunk++)
            sums.add_chunk(state, chunk, [&](int i) { return load(chunk, FIRST + i); });
        return sums;
    }
};

// ---- Cells ----

INLINE float sigmoid(float x) {
    return TENSOR_CORES ? fast_reciprocal(1.0f + fast_exp(-x)) : 1.0f / (1.0f + expf(-x));
}

// Good to about 1e-7 of 1, where the instruction for it has 11 bits.
INLINE float hyperbolic_tangent(float x) {
    return TENSOR_CORES ? 1.0f - 2.0f * fast_reciprocal(1.0f + fast_exp2(2.0f * LOG2E * x)) : tanhf(x);
}

// One of a lane's rows. Those past the batch repeat the last, and store nothing.
struct Row {
    index_t number, length;
    bool exists;

    // Where it is in an iteration, among all steps, rows and directions. Past its length it gives zeros there.
    INLINE index_t position(const Step &s, index_t iteration) const {
        const bool backwards = (REVERSE || blockIdx.y) && iteration < length;
        return ((backwards ? length - 1 - iteration : iteration) * s.batch + number) * s.directions + blockIdx.y;
    }
};

typedef Row Rows[TILES][2];

#define FOR_EACH_VALUE(tile, i)                                                                                        \
    _Pragma("unroll") for (int tile = 0; tile < TILES; tile++) _Pragma("unroll") for (int i = 0; i < 2; i++)

// A lane's part of an octet. A unit past the last repeats it, and sends zeros.
struct Octet {
    int number, unit;
    bool exists;
    float bias;
    Weights weights;
    Values h, c; // a GRU that resets first keeps its update gate in c
    Values inputs[GATES], next_inputs[GATES];

    INLINE index_t state_offset(const Step &s, int which, const Row &row) const {
        return ((which * s.directions + blockIdx.y) * s.batch + row.number) * s.hidden + unit;
    }

    INLINE void fetch(const Step &s, const Rows &rows, index_t iteration) {
        FOR_EACH_VALUE(tile, i) {
            const float *sums = s.sums + rows[tile][i].position(s, iteration) * (GATES * s.hidden) + unit;
#pragma unroll
            for (int gate = 0; gate < GATES; gate++)
                next_inputs[gate][tile][i] = sums[gate * s.hidden];
        }
    }

    INLINE void take_inputs() {
#pragma unroll
        for (int gate = 0; gate < GATES; gate++)
            FOR_EACH_VALUE(tile, i) inputs[gate][tile][i] = next_inputs[gate][tile][i];
    }

    INLINE void send(const Exchange &exchange, const Values &values) const {
        Values sent;
        FOR_EACH_VALUE(tile, i) sent[tile][i] = exists ? values[tile][i] : 0.0f;
        exchange.send(number, sent);
    }

    INLINE void send_reset_state(const Exchange &exchange, const Piece *state) {
        const Sums<2> sums = weights.times<0, 2>(state);
        Values reset;
        FOR_EACH_VALUE(tile, i) {
            c[tile][i] = sigmoid(inputs[0][tile][i] + sums.total(0, tile, i));
            reset[tile][i] = sigmoid(inputs[1 % GATES][tile][i] + sums.total(1, tile, i)) * h[tile][i];
        }
        send(exchange, reset);
    }

    INLINE void advance(const Rows &rows, index_t iteration, const Piece *state) {
        constexpr int FIRST = CELL == GRU_RESET_FIRST ? 2 : 0;
        const Sums<GATES - FIRST> sums = weights.times<FIRST, GATES - FIRST>(state);
        FOR_EACH_VALUE(tile, i) {
            const auto gate = [&](int which) { return inputs[which][tile][i] + sums.total(which - FIRST, tile, i); };
            float next_h, next_c = c[tile][i];
            if constexpr (CELL == LSTM) {
                next_c = sigmoid(gate(2)) * next_c + sigmoid(gate(0)) * hyperbolic_tangent(gate(3));
                next_h = sigmoid(gate(1)) * hyperbolic_tangent(next_c);
            } else if constexpr (CELL == GRU) {
                const float update = sigmoid(gate(0)), memory = sigmoid(gate(1)) * (sums.total(2, tile, i) + bias);
                next_h =
                    (1.0f - update) * hyperbolic_tangent(inputs[2 % GATES][tile][i] + memory) + update * h[tile][i];
            } else if constexpr (CELL == GRU_RESET_FIRST) {
                next_h = (1.0f - next_c) * hyperbolic_tangent(gate(2)) + next_c * h[tile][i];
            } else {
                next_h = CELL == RELU ? maximum(gate(0), 0.0f) : hyperbolic_tangent(gate(0));
            }
            if (!LENGTHS || iteration < rows[tile][i].length)
                h[tile][i] = next_h, c[tile][i] = next_c;
        }
    }
};

#define FOR_EACH_OCTET(octet) _Pragma("unroll") for (Octet & octet : octets)

INLINE void find_rows(const Step &s, index_t first, Rows &rows) {
    FOR_EACH_VALUE(tile, i) {
        const index_t row = first + tile * 8 + threadIdx.x % 4 * 2 + i;
        rows[tile][i] = {minimum<index_t>(row, s.batch - 1), s.steps, row < s.batch};
#if LENGTHS
        rows[tile][i].length = minimum<index_t>(maximum<index_t>(s.lengths[rows[tile][i].number], 0), s.steps);
#endif
    }
}

INLINE void run(const Step &s) {
    const index_t first_row = (index_t)(blockIdx.x / CLUSTER) * 8 * TILES;
    if (!CONSTANT_WEIGHTS || first_row >= s.batch)
        wait_for_previous();
    if (first_row >= s.batch)
        return;
    Octet octets[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        Octet &octet = octets[pass];
        octet.number = (blockIdx.x % CLUSTER * PASSES + pass) * WARPS + threadIdx.x / WARP;
        const int unit = octet.number * 8 + threadIdx.x % WARP / 4;
        octet.exists = unit < s.hidden;
        octet.unit = minimum<int>(unit, s.hidden - 1);
        octet.weights.fill(s, octet.unit, pass);
    }
    Exchange exchange;
    exchange.start();
    wait_for_previous();
    Rows rows;
    find_rows(s, first_row, rows);
    FOR_EACH_OCTET(octet) {
        octet.bias = s.biases[blockIdx.y * s.hidden + octet.unit];
        FOR_EACH_VALUE(tile, i) {
            octet.h[tile][i] = s.first[octet.state_offset(s, 0, rows[tile][i])];
            octet.c[tile][i] = CELL == LSTM ? s.first[octet.state_offset(s, 1, rows[tile][i])] : 0.0f;
        }
        if (s.steps > 0) {
            octet.fetch(s, rows, 0);
            octet.send(exchange, octet.h);
        }
    }

    // A block ends only when all that was sent to it has arrived, since the last step sends nothing.
    for (index_t iteration = 0; iteration < s.steps; iteration++) {
        const bool more = iteration + 1 < s.steps;
        FOR_EACH_OCTET(octet) {
            octet.take_inputs();
            octet.fetch(s, rows, iteration + more);
        }
        const Piece *state = exchange.receive();
        if constexpr (CELL == GRU_RESET_FIRST) {
            FOR_EACH_OCTET(octet) octet.send_reset_state(exchange, state);
            state = exchange.receive();
        }
        FOR_EACH_OCTET(octet) {
            octet.advance(rows, iteration, state);
            if (more)
                octet.send(exchange, octet.h);
        }
        FOR_EACH_OCTET(octet) FOR_EACH_VALUE(tile, i) {
            const Row &row = rows[tile][i];
            if (octet.exists && row.exists)
                s.history[row.position(s, iteration) * s.hidden + octet.unit] =
                    iteration < row.length ? octet.h[tile][i] : 0.0f;
        }
    }
    let_next_start();
    FOR_EACH_OCTET(octet) FOR_EACH_VALUE(tile, i) {
        if (octet.exists && rows[tile][i].exists)
            s.last[octet.state_offset(s, 0, rows[tile][i])] = octet.h[tile][i];
        if (octet.exists && rows[tile][i].exists && CELL == LSTM)
            s.last[octet.state_offset(s, 1, rows[tile][i])] = octet.c[tile][i];
    }
}
