// Flash attention on sm_90a. A block stays on its multiprocessor and takes tiles of QUERIES queries until none is left.
// One warp decides which tiles of keys they need, and has the copy engine bring them. CONSUMERS warpgroups have 64
// queries each. A consumer weighs the scores of one tile while the tensor cores add the values of the tile before, and
// the consumers take turns to start their products. The stream of tiles runs on from one tile of queries to the next.
//
// Defines, besides those of attention_mask.cuh: Element; CONSUMERS; KEYS; FEATURES and CHANNELS, a tile's widths,
// padded with zeros; STAGES of keys and of values, and QUERY_STAGES; PRODUCER_REGISTERS and CONSUMER_REGISTERS; TURNS;
// UNEVEN if tiles of queries differ in their work; SCORE_WIDTH and STORE_WIDTH, for s.score and s.store;
// BOX, the keys of one copy; with pages, RUNS, the most that there may be, and RANGES_EARLY if they are settled.
#define USES_WGMMA(N) (N == KEYS || N == CHANNELS)
#include "attention_softmax.cuh"
#include "prefix.cuh"
#include "rows_map.cuh"

constexpr int GROUP = 4 * WARP;
constexpr int FEATURE_PANELS = ceil_div(FEATURES, 64), CHANNEL_PANELS = ceil_div(CHANNELS, 64);
constexpr int QUERY_PANEL = QUERIES * ROW_BYTES, KEY_PANEL = KEYS * ROW_BYTES;
constexpr int SLICES = ceil_div<int>(Step::channels, CHANNELS);

// A tile of queries, and the slice of the channels that it makes.
struct Task {
    int batch, head, query, end, channel; // its queries stop before `end`
};

// What the producer tells the consumers of a tile of keys.
struct alignas(16) Note {
    enum { FIRST = 1, END = 2, CUT = 4, BIASED = 8 }; // END is no tile, and counts as the FIRST of no task
    Task task;
    int key, flags;
#if MASK == BIAS_BY_KEY
    KeyBiases<KEYS> biases;
#endif
};

// The consumers read a note until the tile after it, and the producer writes one before it has a stage.
constexpr int NOTES = 8;
static_assert(STAGES + 3 <= NOTES, "a note would be overwritten");

template <int COUNT, int BYTES> struct Buffers { alignas(1024) unsigned char data[COUNT][BYTES]; };

template <int COUNT> struct Barriers { u64 full[COUNT], empty[COUNT]; };

struct Shared {
    Buffers<QUERY_STAGES, FEATURE_PANELS * QUERY_PANEL> q;
    Buffers<STAGES, FEATURE_PANELS * KEY_PANEL> k;
    Buffers<STAGES, CHANNEL_PANELS * KEY_PANEL> v;
    Barriers<QUERY_STAGES> q_barriers;
    Barriers<STAGES> k_barriers, v_barriers;
    u64 turns[CONSUMERS];
    Note notes[NOTES];
#if PAGED
    int run_ends[RUNS]; // in tiles of queries
#endif
};

INLINE Shared &shared() {
    return *(Shared *)shared_memory();
}

// A position in a ring of buffers that the producer fills and the consumers release.
template <int COUNT, int BYTES> struct Stream {
    const u32 buffers, barriers;
    u32 index = 0, lap = 0;

    INLINE Stream(Buffers<COUNT, BYTES> &buffers, Barriers<COUNT> &barriers)
        : buffers(shared_address(&buffers)), barriers(shared_address(&barriers)) {}

    INLINE u32 data() const {
        return buffers + index * BYTES;
    }
    INLINE u32 full() const {
        return barriers + 8 * index;
    }
    INLINE u32 empty() const {
        return full() + 8 * COUNT;
    }
    INLINE void advance() {
        lap ^= index == COUNT - 1;
        index = index == COUNT - 1 ? 0 : index + 1;
    }

    INLINE void set_up() {
        for (int i = 0; i < COUNT; i++, advance()) {
            barrier_init(full(), 1);
            barrier_init(empty(), 4 * CONSUMERS);
        }
    }
    // The producer's warp waits for room, and one lane calls `load(to, barrier)`.
    template <typename Load> INLINE void fill(Load load) {
        barrier_wait(empty(), lap ^ 1);
        if (elect_one()) {
            barrier_arrive_expecting(full(), BYTES);
            load(data(), full());
        }
        advance();
    }
    INLINE void wait() const {
        barrier_wait(full(), lap);
    }
    INLINE void release() {
        if (threadIdx.x % WARP == 0)
            barrier_arrive(empty());
        advance();
    }
};

struct Streams {
    Stream<QUERY_STAGES, FEATURE_PANELS * QUERY_PANEL> q{shared().q, shared().q_barriers};
    Stream<STAGES, FEATURE_PANELS * KEY_PANEL> k{shared().k, shared().k_barriers};
    Stream<STAGES, CHANNEL_PANELS * KEY_PANEL> v{shared().v, shared().v_barriers};
    u32 tiles = 0; // so far

    INLINE Note &note(int back = 0) const {
        return shared().notes[(tiles - back) % NOTES];
    }
};

// ---- The order of work ----

// Heads go in sections whose keys and values stay in the L2 cache. Within one the last queries go first, since under a
// causal mask they have the most keys. The last batch goes first too: the kernel before wrote it last.
// With pages, runs of up to s.longest_short_run queries are left to attention_grouped.cu. A whole warp schedules.
struct Schedule {
    u32 lines, query_tiles, count;

    INLINE Schedule(const Step &s)
        : lines(s.batches * s.heads * SLICES), query_tiles(count_query_tiles(s)), count(lines * query_tiles) {}

#if PAGED
    static INLINE u32 count_query_tiles(const Step &s) {
        const int lane = threadIdx.x % WARP;
        int ends[RUNS / WARP], tiles = 0;
#pragma unroll
        for (int i = 0; i < RUNS / WARP; i++) {
            const int run = lane * (RUNS / WARP) + i;
            const int queries = run < s.runs ? s.run_start(run + 1) - s.run_start(run) : 0;
            ends[i] = tiles += queries > s.longest_short_run ? ceil_div(queries, QUERIES) : 0;
        }
        const int through = warp_prefix<Add>(tiles);
#pragma unroll
        for (int i = 0; i < RUNS / WARP; i++)
            shared().run_ends[lane * (RUNS / WARP) + i] = through - tiles + ends[i];
        __syncwarp();
        return __shfl_sync(ALL_LANES, through, WARP - 1);
    }

    static INLINE void find_queries(const Step &s, int tile, Task &task) {
        int run = 0;
#pragma unroll
        for (int i = 0; i < RUNS; i += WARP)
            run += __popc(__ballot_sync(ALL_LANES, shared().run_ends[i + threadIdx.x % WARP] <= tile));
        task.query = s.run_start(run) + (tile - (run ? shared().run_ends[run - 1] : 0)) * QUERIES;
        task.end = s.run_start(run + 1);
    }
#else
    static INLINE u32 count_query_tiles(const Step &s) {
        return ceil_div<u32>(s.queries, QUERIES);
    }

    static INLINE void find_queries(const Step &s, int tile, Task &task) {
        task.query = tile * QUERIES;
        task.end = s.queries;
    }
#endif

    INLINE Task task(const Step &s, u32 number) const {
        const u32 section = UNEVEN ? s.section : 1, back = count - 1 - number;
        const u32 first = back / (section * query_tiles) * section, place = back - first * query_tiles;
        const u32 width = UNEVEN ? minimum(section, lines - first) : 1, line = first + place % width;
        const u32 heads = maximum<index_t>(s.heads, 1);
        Task task = {(int)(line / SLICES / heads), (int)(line / SLICES % heads), 0, 0, (int)(line % SLICES * CHANNELS)};
        find_queries(s, place / width, task);
        return task;
    }

    // Each task draws one ticket, so the counter comes back to 0. The answer is lane 0's.
    INLINE u32 after(const Step &s, u32 number) const {
        if (!UNEVEN || count <= gridDim.x)
            return number + gridDim.x;
        return threadIdx.x % WARP ? 0 : gridDim.x + atomicInc(s.tickets, count - 1);
    }
};

// ---- The producer ----

struct Producer : Streams {
    // Cells and pages need aligned tiles, and so does a score that takes keys in pairs.
    typedef KeyWalk<QUERIES, KEYS, PAGED ? BOX : SURVEYED ? (KEYS < CELL ? KEYS : CELL) : SCORE_WIDTH> Walk;
    const Step &s;

    INLINE Producer(const Step &s) : s(s) {}

    INLINE void load_queries(const Task &task) {
        const Element *first = s.q + (s.q_start(task.batch, task.head) + task.query * s.q_row_stride);
        q.fill([&](u32 to, u32 barrier) {
            RowsMap<QUERIES, FEATURE_PANELS>{s.q_map, s.origin, s.q_row_stride}.load(to, QUERY_PANEL, barrier, first,
                                                                                     task.end - task.query);
        });
    }

    // A tile comes in boxes of BOX keys, none of which crosses a page. Lane i finds the cache's row for box i.
    INLINE index_t find_boxes(const Task &task, index_t key, const KeyRange &present) const {
        const index_t own = key + threadIdx.x % (KEYS / BOX) * BOX;
        return own < present.end ? cache_row(s, task.query, own) : 0;
    }

    template <int PANELS, typename Ring>
    INLINE void load_tile(Ring &ring, RowsMap<BOX, PANELS> map, const Element *start, index_t key,
                          const KeyRange &present, index_t boxes, int column = 0) const {
        index_t rows[KEYS / BOX];
#pragma unroll
        for (int i = 0; i < KEYS / BOX; i++)
            rows[i] = PAGED ? __shfl_sync(ALL_LANES, boxes, i) : key;
        ring.fill([&](u32 to, u32 barrier) {
#pragma unroll
            for (int i = 0; i < KEYS / BOX; i++)
                map.load(to + i * BOX * ROW_BYTES, KEY_PANEL, barrier, start + (i64)rows[i] * map.row_stride,
                         present.end - key - i * BOX, column, PAGED && !i ? present.first - key : 0);
        });
    }

    INLINE void announce(const Task &task, index_t key, int flags) {
        if (threadIdx.x % WARP == 0) {
            note().task = task;
            note().key = key;
            note().flags = flags;
        }
        __syncwarp();
        tiles++;
    }

    // With one stage for queries, the consumers release it only once they see the next task's first tile.
    INLINE void send(const Task &task, index_t key, const KeyRange &present, int flags) {
        const index_t boxes = PAGED ? find_boxes(task, key, present) : 0;
        announce(task, key, flags);
        load_tile<FEATURE_PANELS>(k, {s.k_map, s.origin, s.k_row_stride}, s.k + s.k_start(task.batch, task.head), key,
                                  present, boxes);
        if (QUERY_STAGES == 1 && flags & Note::FIRST)
            load_queries(task);
        load_tile<CHANNEL_PANELS>(v, {s.v_map, s.origin, s.v_row_stride}, s.v + s.v_start(task.batch, task.head), key,
                                  present, boxes, task.channel);
    }

    INLINE void serve(const Task &task) {
        if (QUERY_STAGES > 1)
            load_queries(task);
        int first = Note::FIRST;
        float floor = -infinity(); // a bias that every query has seen
        Walk walk(s, task.batch, task.head, task.query, task.end);
        // A box can have zeros before its keys or after them, but not both.
        if (PAGED && walk.has_tile() && walk.count() < BOX)
            walk.key = walk.reach.any.first;
#pragma unroll 1
        for (; walk.has_tile(); walk.advance()) {
            bool biased = walk.is_biased();
#if MASK == BIAS_BY_KEY
            const Cell cell =
                biased ? note().biases.fill<KEYS>(s, task.batch, task.head, 0, walk.key, walk.count()) : Cell{0, true};
            if (vanishes(cell.ceiling, floor, sure_bound()))
                continue;
            floor = RANGED && walk.is_cut() ? floor : maximum(floor, cell.ceiling);
            biased = !cell.clear;
#endif
            send(task, walk.key, walk.reach.any, first | walk.is_cut() * Note::CUT | biased * Note::BIASED);
            first = 0;
        }
        // Queries that see no key still have results.
        if (first)
            send(task, s.keys, {}, first | Note::CUT);
    }

    INLINE void run() {
        if (PAGED && !RANGES_EARLY)
            wait_for_previous();
        const Schedule schedule(s);
#pragma unroll 1
        for (u32 number = blockIdx.x; number < schedule.count;) {
            const Task task = schedule.task(s, number);
            wait_for_previous();
            const u32 next = schedule.after(s, number);
            serve(task);
            number = __shfl_sync(ALL_LANES, next, 0);
        }
        announce({}, 0, Note::FIRST | Note::END);
        barrier_wait(k.empty(), k.lap ^ 1);
        if (elect_one())
            barrier_arrive(k.full());
    }
};

// ---- The consumers ----

struct Consumer : Streams {
    const Step &s;
    const int number;
    float scores[KEYS / 2], sums[CHANNELS / 2] = {};
    u32 weights[KEYS / 16][4] = {}; // of the tile before
    Softmax softmax = {};

    INLINE Consumer(const Step &s, int number) : s(s), number(number) {}

    INLINE index_t query_of(const Task &task, int half) const {
        return task.query + threadIdx.x / WARP * 16 + half * 8 + threadIdx.x % WARP / 4;
    }

    INLINE Place place_of(const Task &task, int half) const {
        return {task.batch, task.head, minimum<index_t>(query_of(task, half), end_of(task) - 1)};
    }

    INLINE index_t end_of(const Task &task) const {
        return PAGED ? task.end : s.queries;
    }

    INLINE void wait_for_turn() const {
        if (TURNS)
            barrier_wait(shared_address(shared().turns + number), tiles % 2 ^ (number == 0));
    }

    INLINE void pass_turn() const {
        if (TURNS && threadIdx.x % WARP == 0)
            barrier_arrive(shared_address(shared().turns + (number == CONSUMERS - 1 ? 0 : number + 1)));
    }

    INLINE void start_scores() {
        const u64 a = tile_descriptor(q.data() + number * 64 * ROW_BYTES), b = tile_descriptor(k.data());
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < FEATURES / 16; step++)
            wgmma<Element>(scores, a + (step / 4 * QUERY_PANEL + step % 4 * 32) / 16,
                           b + (step / 4 * KEY_PANEL + step % 4 * 32) / 16, step > 0);
        wgmma_commit();
    }

    INLINE void start_sums(bool accumulate) {
        const u64 b = tile_descriptor(v.data(), KEY_PANEL);
        wgmma_settle(sums);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            wgmma<Element, true>(sums, weights[step], b + step * ROW_BYTES, accumulate || step);
        wgmma_commit();
    }

    INLINE void weigh(int flags) {
        const bool biased = MASK != NO_BIAS && flags & Note::BIASED;
#if MASK == BIAS_BY_KEY
        if (biased)
            add_biases(scores, note().biases, 0);
#elif MASK != NO_BIAS
        if (biased)
            apply_score(scores, s, {place_of(note().task, 0), place_of(note().task, 1)}, note().key);
#endif
        if (flags & Note::CUT) {
            const Task task = note().task;
            cut_scores(scores,
                       {keys_of(s, task.batch, task.head, query_of(task, 0)),
                        keys_of(s, task.batch, task.head, query_of(task, 1))},
                       note().key);
        }
        softmax.weigh(scores, biased ? 1 : scale());
    }

    INLINE void store(const Task task, const Softmax &finished) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Place row = place_of(task, half);
            const float factor = normaliser<Element>(s, row, finished.tops[half], warp_sum<4>(finished.totals[half]));
            store_row<STORE_WIDTH>(sums, half, factor, query_of(task, half) < end_of(task),
                                   [&](int column, const float(&values)[STORE_WIDTH]) {
                                       const index_t channel = (SLICES > 1 ? task.channel : 0) + column;
                                       if (Step::channels % CHANNELS == 0 || channel < s.channels)
                                           s.store(row.batch, row.head, row.query, channel, values);
                                   });
        }
    }

    // The compiler keeps wgmma asynchronous only if every trip starts both products. So the first trip adds values that
    // do not exist, and the last makes such scores. Nothing reads either.
    INLINE void run() {
        wait_for_previous();
        let_next_start();
        bool accumulate = false;
#pragma unroll 1
        for (;; tiles++) {
            k.wait();
            // The shuffle shows the compiler that the warp takes its branches as one.
            const int flags = __shfl_sync(ALL_LANES, note().flags, 0);
            const bool first = flags & Note::FIRST, end = flags & Note::END;
            if (first && tiles)
                q.release();
            if (first && !end)
                q.wait();
            if (tiles)
                v.wait();

            wait_for_turn();
            start_scores();
            start_sums(accumulate);
            pass_turn();

            wgmma_wait<1>();
            wgmma_settle(scores);
            k.release();
            const Softmax before = softmax;
            if (first)
                softmax.restart();
            if (!end)
                weigh(flags);

            wgmma_settle(scores);
            wgmma_wait<0>();
            wgmma_settle(sums);
            if (tiles)
                v.release();
#pragma unroll
            for (int step = 0; step < KEYS / 16; step++)
                pack_weights<Element>(
                    weights[step], [&](int i) { return scores[i]; }, step);
            if (!first)
                softmax.rescale(sums);
            else if (tiles)
                store(note(1).task, before);
            if (end)
                return;
            accumulate = !first;
        }
    }
};

INLINE void set_up(const Step &s) {
    prefetch_tensor_map(s.q_map);
    prefetch_tensor_map(s.k_map);
    prefetch_tensor_map(s.v_map);
    Streams streams;
    streams.q.set_up();
    streams.k.set_up();
    streams.v.set_up();
    for (int i = 0; i < CONSUMERS; i++)
        barrier_init(shared_address(shared().turns + i), 4);
    barrier_init_fence();
}

INLINE void run(const Step &s) {
    if (!PAGED && blockIdx.x >= Schedule(s).count)
        return wait_for_previous();
    if (threadIdx.x == 0)
        set_up(s);
    __syncthreads();
    // The shuffle shows the compiler that a warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
    if (warp >= 4 * CONSUMERS) {
        if constexpr (PRODUCER_REGISTERS)
            lower_registers<PRODUCER_REGISTERS>();
        if (warp == 4 * CONSUMERS)
            Producer(s).run();
    } else {
        if constexpr (PRODUCER_REGISTERS)
            raise_registers<CONSUMER_REGISTERS>();
        Consumer(s, warp / 4).run();
    }
}
