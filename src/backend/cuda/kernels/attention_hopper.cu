// Flash attention on sm_90a. A block stays on its multiprocessor and takes tiles of QUERIES queries until none is left.
// One warp decides which tiles of keys they need, and has the copy engine bring them. CONSUMERS warpgroups have 64
// queries each, and take turns at the tensor cores: one adds a tile's values and makes the next tile's scores while the
// others weigh theirs. The stream of tiles runs on from one tile of queries to the next.
//
// Defines, besides those of attention_mask.cuh and attention_tasks.cuh: Element; CONSUMERS; QUERIES and KEYS, a tile's
// rows; FEATURES and CHANNELS, its widths, padded with zeros; BOX, the keys of one copy; STAGES of keys and of values,
// and QUERY_STAGES; PRODUCER_REGISTERS and CONSUMER_REGISTERS; UNEVEN if tiles of queries differ in their work;
// RANGES_EARLY if no kernel writes the runs of a step with pages.
#define USES_WGMMA(N) (N == KEYS || N == CHANNELS)
#include "attention_queries.cuh"
#include "attention_tasks.cuh"
#include "pipeline.cuh"

// Most cells of a surveyed mask of pairs have one bias, which spares the consumers its computation.
#define LEVELLED (SURVEYED && MASK == BIAS_BY_PAIR)
constexpr int CELLS = LEVELLED ? ceil_div(KEYS, CELL) : 1, CELL_SCORES = KEYS / 2 / CELLS;

// What the producer tells the consumers of a tile of keys.
struct alignas(16) Note {
    enum { FIRST = 1, END = 2, CUT = 4, BIASED = 8 }; // END is no tile, and counts as the FIRST of no task
    Task task;
    int key, flags;
#if LEVELLED
    float levels[CONSUMERS][CELLS];
#endif
#if MASK == BIAS_BY_KEY
    KeyBiases<KEYS> biases;
#elif KEY_TERM
    KeyTerms terms;
#endif
};

// The consumers read a note until the tile after it, and the producer writes one before it has a stage.
constexpr int NOTES = 8;
static_assert(STAGES + 3 <= NOTES, "a note would be overwritten");

// ---- Shared memory: the three rings, their barriers, and the rest ----

constexpr int Q_BYTES = FEATURE_PANELS * QUERY_PANEL, V_BYTES = CHANNEL_PANELS * KEY_PANEL;
// A stage of keys ends with their pairs.
constexpr int PAIRS = FEATURE_PANELS * KEY_PANEL, K_BYTES = PAIRS + PAIR_BYTES;
constexpr int K_DATA = QUERY_STAGES * Q_BYTES, V_DATA = K_DATA + STAGES * K_BYTES;
constexpr int Q_BARRIERS = V_DATA + STAGES * V_BYTES, K_BARRIERS = Q_BARRIERS + QUERY_STAGES * STAGE_BARRIER_BYTES;
constexpr int V_BARRIERS = K_BARRIERS + STAGES * STAGE_BARRIER_BYTES, REST = V_BARRIERS + STAGES * STAGE_BARRIER_BYTES;

typedef RingStage<QUERY_STAGES, Q_BYTES, 0, Q_BARRIERS> QueryStage;
typedef RingStage<STAGES, K_BYTES, K_DATA, K_BARRIERS> KeyStage;
typedef RingStage<STAGES, V_BYTES, V_DATA, V_BARRIERS> ValueStage;

struct Shared {
    u64 turns[CONSUMERS];
    Note notes[NOTES];
};

INLINE Shared &shared() {
    return *(Shared *)(shared_memory() + REST);
}

// Where the producer or a consumer has come to.
struct Streams {
    QueryStage q = {};
    KeyStage k = {};
    ValueStage v = {};
    u32 tiles = 0;

    INLINE Note &note(int back = 0) const {
        return shared().notes[(tiles - back) % NOTES];
    }
};

// ---- The order of work ----

// Heads go in sections whose keys and values stay in the L2 cache. Within one the last queries go first, since under a
// causal mask they have the most keys. The final section is the widest, so that its short tasks fill the gaps that the
// long ones leave. The last batch goes first: the kernel before wrote it last. A whole warp schedules.
struct Schedule {
    u32 lines, query_tiles, count;

    INLINE Schedule(const Step &s)
        : lines(s.batches * s.heads * SLICES), query_tiles(count_query_tiles(s)), count(lines * query_tiles) {}

    INLINE Task task(const Step &s, u32 number) const {
        const u32 back = count - 1 - number;
        const u32 skipped = UNEVEN && back >= s.final_section * query_tiles ? s.final_section : 0;
        const u32 section = !UNEVEN ? 1 : skipped ? s.section : s.final_section;
        const u32 first = skipped + (back - skipped * query_tiles) / (section * query_tiles) * section;
        const u32 place = back - first * query_tiles;
        const u32 width = UNEVEN ? minimum(section, lines - first) : 1, line = first + place % width;
        const u32 heads = maximum<index_t>(s.heads, 1);
        const QueryTileRange queries = find_query_tile(s, place / width);
        return {(int)(line / SLICES / heads), (int)(line / SLICES % heads), queries.first, queries.end,
                (int)(line % SLICES * CHANNELS)};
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
    typedef KeyWalk<QUERIES, KEYS,
                    PAGED       ? BOX
                    : SURVEYED  ? (KEYS < CELL ? KEYS : CELL)
                    : PAIR_TERM ? 8
                                : SCORE_WIDTH>
        Walk;
    const Step &s;

    INLINE Producer(const Step &s) : s(s) {}

    // Waits for room, and has one lane call `load(to, barrier)`.
    template <typename Stage, typename Load> static INLINE void fill(Stage &stage, int bytes, Load load) {
        stage.wait_until_empty();
        if (elect_one()) {
            stage.expect(bytes);
            load(stage.address(), stage.full());
        }
        stage.advance();
    }

    INLINE RowsMap<QUERIES, FEATURE_PANELS> query_map() const {
        return {s.q_map, s.origin, s.q_row_stride};
    }
    INLINE RowsMap<BOX, FEATURE_PANELS> key_map() const {
        return {s.k_map, s.origin, s.k_row_stride};
    }
    INLINE RowsMap<BOX, CHANNEL_PANELS> value_map() const {
        return {s.v_map, s.origin, s.v_row_stride};
    }

    INLINE void load_queries(const Task &task) {
        fill(q, Q_BYTES, [&](u32 to, u32 barrier) {
            query_map().load(to, QUERY_PANEL, barrier, task.first_query(s), task.end - task.query);
        });
    }

    // The rings are too short to hide the way from memory, so a task's first tiles come into the L2 cache during the
    // task before. Those of a head that run side by side share this out; otherwise the first to run does it.
    INLINE void prefetch(const Task &task) const {
        constexpr int MOST_TILES = 4;
        if (!elect_one())
            return;
        query_map().prefetch(task.first_query(s), task.end - task.query);
        if (PAGED || (UNEVEN && task.query + QUERIES < task.end))
            return;
        const index_t spacing = (UNEVEN ? 1 : ceil_div<index_t>(s.queries, QUERIES)) * KEYS;
        index_t key = UNEVEN ? 0 : task.query / QUERIES * KEYS;
#pragma unroll 1
        for (int i = 0; i < MOST_TILES && key < s.keys; i++, key += spacing) {
            key_map().prefetch(s.k + (s.k_start(task.batch, task.head) + key * s.k_row_stride), s.keys - key);
            value_map().prefetch(s.v + (s.v_start(task.batch, task.head) + key * s.v_row_stride), s.keys - key,
                                 task.channel);
        }
    }

    // A tile comes in boxes of BOX keys, none of which crosses a page. Lane i finds the cache's row for box i.
    INLINE index_t find_boxes(const Task &task, index_t key, const KeyRange &present) const {
        const index_t own = key + threadIdx.x % (KEYS / BOX) * BOX;
        return own < present.end ? cache_row(s, task.query, own) : 0;
    }

    template <int PANELS, typename Stage>
    INLINE void load_tile(Stage &stage, RowsMap<BOX, PANELS> map, const Element *start, index_t key,
                          const KeyRange &present, index_t boxes, int column = 0, int more_bytes = 0) const {
        index_t rows[KEYS / BOX];
#pragma unroll
        for (int i = 0; i < KEYS / BOX; i++)
            rows[i] = PAGED ? __shfl_sync(ALL_LANES, boxes, i) : key;
        fill(stage, PANELS * KEY_PANEL + more_bytes, [&](u32 to, u32 barrier) {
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

    // The consumers release a stage of queries only once they see the next task's first keys.
    INLINE void send(const Task &task, index_t key, const KeyRange &present, int flags) {
        const index_t boxes = PAGED ? find_boxes(task, key, present) : 0;
        const bool has_pairs = PAIR_TERM && flags & Note::BIASED;
        const KeyStage stage = k;
#if KEY_TERM
        if (flags & Note::BIASED)
            task.find_terms(s, key, note().terms);
#endif
        announce(task, key, flags);
        load_tile(k, key_map(), s.k + s.k_start(task.batch, task.head), key, present, boxes, 0, has_pairs * PAIR_BYTES);
#if PAIR_TERM
        if (has_pairs && elect_one())
            RowsMap<QUERIES, KEYS / 64>{s.pairs_map, s.origin, s.pairs_row_stride}.load(
                stage.address() + PAIRS, QUERY_PANEL, stage.full(),
                s.pairs + (s.pairs_start(task.batch, task.head) + task.query * s.pairs_row_stride),
                task.end - task.query, key);
#endif
        if (flags & Note::FIRST)
            load_queries(task);
        load_tile(v, value_map(), s.v + s.v_start(task.batch, task.head), key, present, boxes, task.channel);
    }

    // Calls `meanwhile()` once, when the first tile is on its way. Tasks that differ in their work wait with that until
    // near their end, so that a block with a long one does not keep the next from those that are free.
    template <typename Meanwhile> INLINE void serve(const Task &task, Meanwhile meanwhile) {
        int first = Note::FIRST;
        bool called = false;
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
                biased ? note().biases.fill<KEYS>(s, task.batch, task.head, 0, walk.key, walk.count()) : Cell{};
            if (vanishes(cell.ceiling, floor, sure_bound()))
                continue;
            floor = RANGED && walk.is_cut() ? floor : maximum(floor, cell.ceiling);
            biased = !cell.is_clear();
#endif
#if LEVELLED
            if (biased)
                walk.write_levels(note().levels);
#endif
            send(task, walk.key, walk.reach.any, first | walk.is_cut() * Note::CUT | biased * Note::BIASED);
            if (!called && (!UNEVEN || walk.ends_within(STAGES))) {
                meanwhile();
                called = true;
            }
            first = 0;
        }
        // Queries that see no key still have results.
        if (first)
            send(task, s.keys, {}, first | Note::CUT);
        if (!called)
            meanwhile();
    }

    INLINE void run() {
        if (PAGED && !RANGES_EARLY)
            wait_for_previous();
        const Schedule schedule(s);
        u32 number = blockIdx.x;
        Task next = number < schedule.count ? schedule.task(s, number) : Task{};
        wait_for_previous();
#pragma unroll 1
        while (number < schedule.count) {
            const Task task = next;
            serve(task, [&] {
                number = __shfl_sync(ALL_LANES, schedule.after(s, number), 0);
                if (number >= schedule.count)
                    return;
                next = schedule.task(s, number);
                prefetch(next);
            });
        }
        announce({}, 0, Note::FIRST | Note::END);
        k.wait_until_empty();
        if (elect_one())
            barrier_arrive(k.full());
    }
};

// ---- The consumers ----

// Short rings would not yet have the next tiles while the products run.
constexpr bool LOOKS_EARLY = STAGES > 2 && QUERY_STAGES > 1;

struct Consumer : Streams {
    const Step &s;
    const int number;
    u32 round = number == 0; // the parity of its next turn
    float scores[KEYS / 2], sums[CHANNELS / 2] = {};
    u32 weights[KEYS / 16][4];
    QueryStage finished = {}; // the next stage of queries to release
    int next_flags = 0;
    Softmax softmax = {};

    INLINE Consumer(const Step &s, int number) : s(s), number(number) {}

    INLINE void wait_for_turn() {
        if (CONSUMERS > 1)
            barrier_wait(shared_address(shared().turns + number), round);
        round ^= 1;
    }

    INLINE void pass_turn() const {
        if (CONSUMERS > 1 && threadIdx.x % WARP == 0)
            barrier_arrive(shared_address(shared().turns + (number == CONSUMERS - 1 ? 0 : number + 1)));
    }

    INLINE void start_next_scores() {
        start_scores(scores, q.descriptor() + number * (64 * ROW_BYTES / 16), k.descriptor());
    }

#if MASK >= BIAS_BY_PAIR
    // Turns one cell's products into scores.
    INLINE void apply_pairs(const Note &tile, int cell) {
        const KeyTerms *terms = nullptr;
#if KEY_TERM
        terms = &tile.terms;
#endif
        Task(tile.task).apply_pairs(s, scores, tile.key, k.address() + PAIRS, terms, cell * CELL_SCORES,
                                    (cell + 1) * CELL_SCORES);
    }
#endif

#if LEVELLED
    INLINE void apply_cells(const Note &tile) {
#pragma unroll
        for (int cell = 0; cell < CELLS; cell++) {
            const float level = __shfl_sync(ALL_LANES, tile.levels[number][cell], 0);
            if (level != level) {
                apply_pairs(tile, cell);
            } else {
#pragma unroll
                for (int i = cell * CELL_SCORES; i < (cell + 1) * CELL_SCORES; i++)
                    scores[i] = fmaf(scores[i], scale(), level);
            }
        }
    }
#endif

    // Turns products into scores, but for the factor that it gives.
    INLINE float finish_scores(int flags) {
        const bool biased = MASK != NO_BIAS && flags & Note::BIASED;
#if MASK == BIAS_BY_KEY
        if (biased)
            add_biases(scores, note().biases, 0);
#elif LEVELLED
        if (biased)
            apply_cells(note());
#elif MASK != NO_BIAS
        if (biased)
            apply_pairs(note(), 0);
#endif
        if (PAIR_TERM && biased) {
            __syncwarp();
            k.release();
        }
        if (flags & Note::FIRST)
            softmax.restart();
        if (flags & Note::CUT)
            Task(note().task).cut(s, scores, note().key);
        return biased ? 1 : scale();
    }

    INLINE void store(const Task task) const {
#if MAPPED_RESULTS
        const int row = __shfl_sync(ALL_LANES, warp_row(), 0);
        task.stage_results(s, softmax, sums, finished.address());
        if (elect_one())
            task.send_results<16>(s, finished.address(), row);
#else
        task.store_results(s, softmax, sums);
#endif
    }

    INLINE void release_queries() {
        if (MAPPED_RESULTS) {
            tensor_store_wait();
            __syncwarp();
        }
        finished.release();
        finished.advance();
    }

    // Waits for a tile's keys, and gives its flags.
    INLINE int take_keys(const KeyStage &stage, const Note &tile) const {
        stage.wait_until_full();
        // The shuffle shows the compiler that the warp takes its branches as one.
        return __shfl_sync(ALL_LANES, tile.flags, 0);
    }

    // Waits for what the next products need, but for new queries: this tile's values, and the next one's keys.
    INLINE void look_ahead() {
        KeyStage next = k;
        next.advance();
        next_flags = take_keys(next, note(-1));
        v.wait_until_full();
    }

    INLINE void take_queries(int flags) {
        if (!MAPPED_RESULTS)
            release_queries();
        q.advance();
        if (!(flags & Note::END))
            q.wait_until_full();
    }

    // Ends the products whose scores are those of a tile with these flags.
    INLINE void take_scores(int flags) {
        wgmma_wait<0>();
        wgmma_settle(scores);
        if (!PAIR_TERM || !(flags & Note::BIASED))
            k.release();
    }

    // Adds the values of the tile that has been weighed, and moves on to the scores of the next, which has these flags.
    // The compiler keeps wgmma asynchronous only if no product is under a condition. So the end has scores too, which
    // nothing reads.
    INLINE void multiply(bool accumulate, int flags) {
        if (QUERY_STAGES > 1 && flags & Note::FIRST)
            take_queries(flags);
        k.advance();
        tiles++;
        wait_for_turn();
        start_sums(sums, weights, tile_descriptor(v.address(), KEY_PANEL), accumulate);
        if (QUERY_STAGES == 1)
            pass_turn();
        // With one stage, new queries come only once the other consumers have had their turns.
        if (QUERY_STAGES == 1 && flags & Note::FIRST)
            take_queries(flags);
        start_next_scores();
        if (QUERY_STAGES > 1)
            pass_turn();

        const ValueStage added = v;
        v.advance();
        if (LOOKS_EARLY && !(flags & Note::END))
            look_ahead();
        wgmma_wait<1>();
        wgmma_settle(sums);
        added.release();
        if (flags & Note::FIRST)
            store(note(1).task);
        take_scores(flags);
    }

    // A warp's own chain of instructions sets the pace, and each barrier or branch on it costs as much as several
    // weights. So tiles with no flags have a loop to themselves, and with long rings it looks ahead while it waits for
    // the tensor cores anyway. False if it stops at a tile that is yet to be weighed.
    INLINE bool run_plain_tiles(bool &accumulate) {
#pragma unroll 1
        while (!next_flags) {
            multiply(accumulate, 0);
            accumulate = true;
            if (!softmax.try_to_weigh<Element>(weights, scores, scale()))
                return false;
            if (!LOOKS_EARLY)
                look_ahead();
        }
        return true;
    }

    INLINE void run() {
        wait_for_previous();
        let_next_start();
        int flags = take_keys(k, note());
        if (flags & Note::END)
            return;
        q.wait_until_full();
        wait_for_turn();
        start_next_scores();
        pass_turn();
        if (LOOKS_EARLY)
            look_ahead();
        take_scores(flags);
#pragma unroll 1
        while (!(flags & Note::END)) {
            bool accumulate = !(flags & Note::FIRST);
            softmax.weigh<Element>(weights, scores, finish_scores(flags), [&] {
                if (accumulate)
                    softmax.rescale(sums);
            });
            if (!LOOKS_EARLY)
                look_ahead();
            if (MAPPED_RESULTS && !accumulate && tiles)
                release_queries();
            flags = 0;
            if (MASK != ANY_SCORE && softmax.steady && !run_plain_tiles(accumulate))
                continue;
            flags = next_flags;
            multiply(accumulate, flags);
        }
        if (MAPPED_RESULTS)
            tensor_store_wait();
    }
};

template <typename Stage> INLINE void set_up_ring(int count) {
    for (Stage stage = {}; stage.index < count; stage.index++)
        stage.set_up(1, 4 * CONSUMERS);
}

INLINE void set_up(const Step &s) {
    prefetch_maps(s);
    set_up_ring<QueryStage>(QUERY_STAGES);
    set_up_ring<KeyStage>(STAGES);
    set_up_ring<ValueStage>(STAGES);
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
