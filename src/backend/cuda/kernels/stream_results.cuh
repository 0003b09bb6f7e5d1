// How stream.cu adds up its warps' sums, and those of a cluster's blocks, and stores the results. Sums are added in the
// order of the warps and of the ranks, so results never vary.
#pragma once

// A piece is WIDTH neighbouring results of one line. Piece p belongs to the block whose rank is p % SPLIT.
constexpr int PIECES_ACROSS = RESULT_COLUMNS / WIDTH, PIECES = LINES * PIECES_ACROSS, PIECE_SUMS = PARTS * WIDTH;
constexpr int OWN_PIECES = ceil_div(PIECES, SPLIT), PIECES_EACH = ceil_div(OWN_PIECES, THREADS);

// The warps' sums lie as [warp][line][column], and the cluster's as [sender][part][piece]. A line's moments
// follow its last column, and in the cluster all the sums, as [sender][line].
constexpr int SUMS_PITCH = BLOCK_COLUMNS + 4;
static_assert(RING_BYTES >= STAGES * STAGE_BYTES && RING_BYTES >= WARPS_DEEP * LINES * SUMS_PITCH * 4, "it has room");

// Adds up COUNT vectors, APART floats from one to the next.
template <int COUNT, int APART, int LENGTH = WIDTH> INLINE void add_up(const float *first, float *total) {
#pragma unroll
    for (int n = 0; n < COUNT; n++) {
        const Vector<float, LENGTH> term = load_vector<LENGTH>(first + n * APART);
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            total[i] = n ? total[i] + term[i] : term[i];
    }
}

// This block's sums for one part of a piece.
INLINE void block_sums(int piece, int part, float *total) {
    const int place = piece / PIECES_ACROSS * SUMS_PITCH + part * RESULT_COLUMNS + piece % PIECES_ACROSS * WIDTH;
    add_up<WARPS_DEEP, LINES * SUMS_PITCH>((const float *)shared_memory() + place, total);
}

INLINE void block_moments(int line, float *total) {
    add_up<WARPS_DEEP, LINES * SUMS_PITCH, 2>((const float *)shared_memory() + line * SUMS_PITCH + BLOCK_COLUMNS,
                                              total);
}

#if SPLIT > 1
struct Cluster {
    static_assert(WIDTH == 4 && PIECES % SPLIT == 0, "each block gets as many vectors");

    static INLINE u32 barrier() {
        return shared_address(shared_memory()) + INBOX + INBOX_BYTES;
    }

    static INLINE float *inbox(int sender, int part, int piece) {
        return (float *)(shared_memory() + INBOX) + ((sender * PARTS + part) * OWN_PIECES + piece / SPLIT) * WIDTH;
    }

    static INLINE float *moments_inbox(int sender, int line) {
        return inbox(SPLIT, 0, 0) + (sender * LINES + line) * 4;
    }

    static INLINE void send(const float *values, const float *place, int receiver) {
        cluster_send(cluster_address(shared_address(place), receiver), values, cluster_address(barrier(), receiver));
    }

    static INLINE void set_up() {
        if (threadIdx.x == 0) {
            barrier_init(barrier(), 1);
            barrier_arrive_expecting(barrier(), INBOX_BYTES);
            barrier_init_fence();
        }
        __syncwarp();
        cluster_arrive();
    }

    static INLINE void exchange(int rank) {
        cluster_wait();
#pragma unroll
        for (int first = 0; first < PARTS * PIECES; first += THREADS) {
            const int n = first + threadIdx.x, piece = n % PIECES, part = n / PIECES;
            if (part >= PARTS)
                break;
            float sums[WIDTH];
            block_sums(piece, part, sums);
            send(sums, inbox(rank, part, piece), piece % SPLIT);
        }
        static_assert(LINES * SPLIT <= THREADS, "a thread sends the moments of one line to one block");
        if (STATISTICS && threadIdx.x < LINES * SPLIT) {
            float moments[4] = {};
            block_moments(threadIdx.x % LINES, moments);
            send(moments, moments_inbox(rank, threadIdx.x % LINES), threadIdx.x / LINES);
        }
        barrier_wait(barrier(), 0);
    }

    static INLINE void sums(int piece, int part, float *total) {
        add_up<SPLIT, OWN_PIECES * PIECE_SUMS>(inbox(0, part, piece), total);
    }

    static INLINE void moments(int line, float *total) {
        add_up<SPLIT, LINES * 4, 2>(moments_inbox(0, line), total);
    }
};
#else
struct Cluster {
    static INLINE void set_up() {}
    static INLINE void exchange(int) {}
    static INLINE void sums(int piece, int part, float *total) {
        block_sums(piece, part, total);
    }
    static INLINE void moments(int line, float *total) {
        block_moments(line, total);
    }
};
#endif

// A thread's pieces, and what their epilogues load.
struct Results {
    struct Piece {
        int number;
        index_t line, column;
        bool real;
        Step::store_inputs inputs;
    } pieces[PIECES_EACH];

    INLINE Results(const Step &s, const Share &share) {
        Cluster::set_up();
#pragma unroll
        for (int i = 0; i < PIECES_EACH; i++) {
            Piece &p = pieces[i];
            p.number = (i * THREADS + threadIdx.x) * SPLIT + share.rank;
            p.line = p.number / PIECES_ACROSS;
            p.column = share.first_column + p.number % PIECES_ACROSS * WIDTH;
            p.real = p.line < s.lines && p.column < COLUMNS;
            if (p.real)
                s.store_fetch_early(p.line, p.column, p.inputs);
        }
    }

    INLINE void fetch_late(const Step &s) {
#pragma unroll
        for (int i = 0; i < PIECES_EACH; i++)
            if (pieces[i].real)
                s.store_fetch_late(pieces[i].line, pieces[i].column, pieces[i].inputs);
    }

    static INLINE void store(const Step &s, const Piece &p, const float (&total)[PIECE_SUMS]) {
#if STATISTICS
        float moments[2], numbers[2];
        Cluster::moments(p.line, moments);
        find_statistics(s, p.line, moments[0], moments[1], p.column == 0, numbers);
#elif NUMBERS
        const float *numbers = staged() + p.line * PITCH;
#endif
#if NUMBERS + STATISTICS == 2
        s.store_finish(p.line, p.column, p.inputs, total, numbers[0], numbers[1]);
#elif NUMBERS + STATISTICS == 1
        s.store_finish(p.line, p.column, p.inputs, total, numbers[0]);
#else
        s.store_finish(p.line, p.column, p.inputs, total);
#endif
    }

    INLINE void finish(const Step &s, const Share &share, const Lane &lane, const Sums &sums,
                       const Moments &moments) const {
        float *own = (float *)shared_memory() + lane.deep * LINES * SUMS_PITCH;
        __syncthreads();
        sums.publish(lane,
                     [&](int line, int column, float sum) { own[line * SUMS_PITCH + lane.column + 8 * column] = sum; });
        moments.publish(lane, [&](int line, float sum, float squares) {
            own[line * SUMS_PITCH + BLOCK_COLUMNS] = sum;
            own[line * SUMS_PITCH + BLOCK_COLUMNS + 1] = squares;
        });
        __syncthreads();
        Cluster::exchange(share.rank);
#pragma unroll
        for (int i = 0; i < PIECES_EACH; i++) {
            if (!pieces[i].real)
                continue;
            float total[PIECE_SUMS];
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                Cluster::sums(pieces[i].number, part, total + part * WIDTH);
            store(s, pieces[i], total);
        }
    }
};
