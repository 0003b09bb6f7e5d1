// Attention for a few queries over long keys, at the speed of memory. The heads that share keys, and a few tokens, are
// the 16 rows of one tile: a *line*. The keys of all lines are cut into *units*, and each block takes an equal share of
// those, so work follows the true lengths whatever they are. Each warp streams KEYS keys of a unit through shared
// memory of its own. Where blocks share a line, the last to finish merges their parts.
//
// Defines, besides those of attention_products.cuh and attention_mask.cuh: STAGES of keys in flight; GROUP,
// the heads that share keys; RUNS, the most that a row of the grid takes; K_VECTORS and V_VECTORS;
// STORE_WIDTH; RANGES_EARLY if runs, ranges and pages read nothing that a kernel writes. s.stage_query computes
// QUERY_WIDTH features into that place of shared memory. With APPENDS, s.append stores as many of a query's own key and
// value in the cache, at s.own_key.
#include "attention_products.cuh"
#include "prefix.cuh"
#include "tickets.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, UNIT = WARPS * KEYS, ROWS = QUERIES;
constexpr int HEADS = GROUP < ROWS ? GROUP : ROWS, TOKENS = ROWS / HEADS; // of a line
constexpr int SPLITS = ceil_div(GROUP, HEADS), SLICES = ceil_div<int>(Step::channels, CHANNELS);
// Whether a warp's keys may lie in several pages.
#if PAGED
constexpr bool CROSSES_PAGES = WINDOWED || PAGE_SIZE % KEYS;
#else
constexpr bool CROSSES_PAGES = false;
#endif

// The queries of one sequence, and the keys that any of them sees.
struct Run {
    index_t first_unit, query, queries;
    KeyRange keys;
    index_t own_key; // of the first query

    // Queries that see no key still have results. One more unit comes first, and stands for the cost of starting a
    // line.
    INLINE index_t units_per_line() const {
        return maximum<index_t>(ceil_div<index_t>(keys.end - keys.first, UNIT), 1) + 1;
    }
};

// A block's units. All blocks have `each`, but for the last.
struct Share {
    index_t each, begin, end;
};

// A place among the units. A whole warp moves it.
struct Cursor {
    index_t unit, line_start, line_end;  // in units
    index_t batch, head, query, channel; // where the line starts
    index_t first_block, last_block;     // that share it
    int heads, tokens;
    KeyRange keys;
    const Run *run;

    INLINE void seek(const Step &s, const Share &share, index_t to);

    INLINE void advance(const Step &s, const Share &share) {
        if (++unit == line_end && unit < share.end)
            seek(s, share, unit);
    }

    INLINE index_t first_key(int warp) const {
        return keys.first + (unit - line_start) * UNIT + warp * KEYS;
    }

    // Rows that the line lacks repeat one that it has.
    INLINE bool has_row(int row) const {
        return row % HEADS < heads && row / HEADS < tokens;
    }

    INLINE Place place(int row) const {
        return {batch, head + minimum(row % HEADS, heads - 1), query + minimum(row / HEADS, tokens - 1)};
    }
};

// What the softmax has come to for WIDTH channels of one row.
struct Part {
    float top, total, sums[STORE_WIDTH];

    template <int COUNT> INLINE void add(const Part (&others)[COUNT]) {
        const float own_top = top;
#pragma unroll
        for (int n = 0; n < COUNT; n++)
            top = maximum(top, others[n].top);
        const float shift = top == -infinity() ? 0 : top, own = fast_exp(own_top - shift);
        total *= own;
#pragma unroll
        for (int i = 0; i < STORE_WIDTH; i++)
            sums[i] *= own;
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            const float theirs = fast_exp(others[n].top - shift);
            total = fmaf(theirs, others[n].total, total);
#pragma unroll
            for (int i = 0; i < STORE_WIDTH; i++)
                sums[i] = fmaf(theirs, others[n].sums[i], sums[i]);
        }
    }
};

// The same for a whole line. Rows are padded so that a warp's writes spread over the banks.
struct Summary {
    struct alignas(16) Row {
        float sums[CHANNELS], top, total, padding[6];
    } rows[ROWS];

    INLINE Part get(int row, int column) const {
        Part part = {rows[row].top, rows[row].total};
        const auto sums = load_vector<STORE_WIDTH>(rows[row].sums + column);
#pragma unroll
        for (int i = 0; i < STORE_WIDTH; i++)
            part.sums[i] = sums[i];
        return part;
    }

    INLINE void put(int row, int column, const Part &part) {
        store_vector(rows[row].sums + column, pack<float, STORE_WIDTH>(part.sums));
        if (column == 0) {
            rows[row].top = part.top;
            rows[row].total = part.total;
        }
    }
};

// A warp leaves its summary of a line in the stage that it has just read.
union alignas(1024) Stage {
    struct {
        unsigned char k[KeyTile::BYTES], v[ValueTile::BYTES];
    };
    Summary summary;
};

struct Shared {
    Stage stages[STAGES][WARPS];
    unsigned char q[QueryTile::BYTES];
    Run runs[RUNS + 1]; // the last only ends the units
    index_t slots[WARPS];
    Cursor shared_lines[2]; // the one that starts before the block's share, and the one that starts in it
    bool arrived_last[2];
};

INLINE Shared &shared() {
    return *(Shared *)shared_memory();
}

// The shuffle shows the compiler that a warp takes its branches as one.
INLINE int own_warp() {
    return __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
}

// ---- The units ----

INLINE index_t lines_per_token(const Step &s) {
    return s.heads / GROUP * SPLITS * SLICES;
}

INLINE index_t own_key(const Step &s, index_t batch, index_t query) {
#if APPENDS
    return s.own_key(batch, query);
#else
    return 0;
#endif
}

// Without pages each row of the batch is a run. A guess reads no tensor.
template <bool GUESS> INLINE Run read_run(const Step &s, index_t number) {
#if PAGED
    if (number >= s.runs)
        return {};
    const index_t query = s.run_start(number), queries = s.run_start(number + 1) - query;
    if (queries <= 0 || queries > s.longest_run)
        return {};
    return {0,
            query,
            queries,
            {keys_of(s, 0, 0, query).first, keys_of(s, 0, 0, query + queries - 1).end},
            own_key(s, 0, query)};
#else
    if (number >= s.batches)
        return {};
    if (GUESS)
        return {0, 0, s.queries, {0, s.keys}};
    Run run = {0, 0, s.queries, {s.keys, 0}, own_key(s, number, 0)};
#pragma unroll 1
    for (index_t query = 0; query < (RANGED ? s.queries : 1); query++) {
        const KeyRange own = keys_of(s, number, 0, query);
        run.keys = {minimum(run.keys.first, own.first), maximum(run.keys.end, own.end)};
    }
    return run;
#endif
}

// Fills the table of runs, and gives the number of units.
template <bool GUESS> INLINE index_t list_runs(const Step &s) {
    constexpr int EACH = RUNS / THREADS;
    Run runs[EACH];
    index_t units = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        runs[i] = read_run<GUESS>(s, blockIdx.y * RUNS + threadIdx.x * EACH + i);
        runs[i].first_unit = units;
        units += ceil_div<index_t>(runs[i].queries, TOKENS) * lines_per_token(s) * runs[i].units_per_line();
    }
    const Prefix<index_t> prefix = block_prefix<Add, WARPS, index_t>(units, 0, shared().slots);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        runs[i].first_unit += prefix.before;
        shared().runs[threadIdx.x * EACH + i] = runs[i];
    }
    shared().runs[RUNS].first_unit = prefix.total;
    __syncthreads();
    return prefix.total;
}

INLINE void Cursor::seek(const Step &s, const Share &share, index_t to) {
    int number = -1;
#pragma unroll
    for (int i = 0; i < RUNS; i += WARP)
        number += __popc(__ballot_sync(ALL_LANES, shared().runs[i + threadIdx.x % WARP].first_unit <= to));
    run = shared().runs + number;
    const index_t line = (to - run->first_unit) / run->units_per_line(), kind = line % lines_per_token(s);
    const int split = kind / SLICES % SPLITS;
    line_start = run->first_unit + line * run->units_per_line() + 1;
    line_end = line_start + run->units_per_line() - 1;
    first_block = (Unsigned<sizeof to>)line_start / share.each;
    last_block = (Unsigned<sizeof to>)(line_end - 1) / share.each;
    unit = maximum(to, line_start);
    batch = PAGED ? 0 : blockIdx.y * RUNS + number;
    head = kind / SLICES / SPLITS * GROUP + split * HEADS;
    query = run->query + line / lines_per_token(s) * TOKENS;
    channel = kind % SLICES * CHANNELS;
    heads = minimum(HEADS, GROUP - split * HEADS);
    tokens = minimum<index_t>(TOKENS, run->query + run->queries - query);
    keys = run->keys;
}

// ---- One block's share ----

struct Block : Share {
    const Step &s;
    const int warp = own_warp(), lane = threadIdx.x % WARP;
    float sums[CHANNELS / 2];
    Softmax softmax;
    KeyRange ranges[2], common; // of the lane's rows, and of both
    index_t next_rows = 0;

    INLINE Block(const Step &s) : s(s) {}

#if APPENDS
    // A warp appends the new keys among those that it is about to load, so it waits for no other. Where lines share a
    // run, each stores the same numbers. The first and the last tile also take those that no query sees.
    INLINE void append(const Cursor &at, index_t first) const {
        constexpr int VECTORS = Step::features / QUERY_WIDTH;
        const Run &run = *at.run;
        const index_t from = first == at.keys.first ? 0 : maximum<index_t>(first - run.own_key, 0);
        const index_t to = first + KEYS >= at.keys.end ? run.queries : minimum(first + KEYS - run.own_key, run.queries);
#pragma unroll 1
        for (index_t i = from * VECTORS + lane; i < to * VECTORS; i += WARP)
            s.append(at.batch, at.head / GROUP, run.query + i / VECTORS, i % VECTORS * QUERY_WIDTH);
        __syncwarp();
    }
#endif

    // In the cache. The lanes look up the pages of 32 units at a time.
    INLINE index_t first_row(const Cursor &at) {
        const int place = (u32)(at.unit - maximum(begin, at.line_start)) % WARP;
        if (place == 0)
            next_rows = cache_row(s, at.query, minimum<index_t>(at.first_key(warp) + lane * UNIT, at.keys.end - 1));
        return __shfl_sync(ALL_LANES, next_rows, place);
    }

    INLINE void load_keys(const Cursor &at, int stage) {
        const index_t first = at.first_key(warp), count = at.keys.end - first;
#if APPENDS
        if (at.unit < end && (count > 0 || first == at.keys.first))
            append(at, first);
#endif
        if (at.unit < end && count > 0) {
            const Element *k = s.k + s.k_start(at.batch, at.head);
            const Element *v = s.v + (s.v_start(at.batch, at.head) + at.channel * s.v_stride);
            const KeyTile keys = {shared().stages[stage][warp].k};
            const ValueTile values = {shared().stages[stage][warp].v};
            const index_t width = s.channels - at.channel;
            if constexpr (CROSSES_PAGES) {
                const index_t own = cache_row(s, at.query, first + minimum<index_t>(lane % KEYS, count - 1));
                const auto row = [&](int i) -> i64 { return __shfl_sync(ALL_LANES, own, i); };
                keys.gather<K_VECTORS, WARP>([&](int i) { return k + row(i) * s.k_row_stride; }, s.k_stride, count,
                                             s.features);
                values.gather<V_VECTORS, WARP>([&](int i) { return v + row(i) * s.v_row_stride; }, s.v_stride, count,
                                               width);
            } else {
                const i64 row = PAGED ? first_row(at) : first;
                keys.load<K_VECTORS, WARP>(k + row * s.k_row_stride, s.k_row_stride, s.k_stride, count, s.features);
                values.load<V_VECTORS, WARP>(v + row * s.v_row_stride, s.v_row_stride, s.v_stride, count, width);
            }
        }
        copy_commit();
    }

    // The queries do not take the asynchronous way, where they would queue behind the next keys. The warp that appends
    // gets the last rows, which a line mostly lacks.
    INLINE void start_line(const Cursor &at) {
        const u32 appending = APPENDS ? (u32)(at.run->own_key - at.keys.first) / KEYS : WARPS - 1;
        const int thread = (threadIdx.x - (appending + 1) * WARP) % THREADS;
#pragma unroll 1
        for (int i = thread * QUERY_WIDTH; i < ROWS * FEATURES; i += THREADS * QUERY_WIDTH) {
            const int row = i / FEATURES, column = i % FEATURES;
            const Place place = at.place(row);
            Element *to = (Element *)QueryTile{shared().q}.chunk(row, column / PER_CHUNK) + column % PER_CHUNK;
            if (column < s.features && at.has_row(row))
                s.stage_query(place.batch, place.head, place.query, column,
                              (to - (Element *)shared_memory()) / QUERY_WIDTH);
            else
                store_vector(to, Vector<Element, QUERY_WIDTH>{});
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            ranges[half] = keys_of(s, at.batch, 0, at.place(8 * half + lane / 4).query);
            ranges[half].end = minimum(ranges[half].end, at.keys.end);
        }
        common = {maximum(ranges[0].first, ranges[1].first), minimum(ranges[0].end, ranges[1].end)};
        softmax.restart();
#pragma unroll
        for (int i = 0; i < CHANNELS / 2; i++)
            sums[i] = 0;
        __syncthreads();
    }

    INLINE void attend(const Cursor &at, Stage &stage) {
        const index_t first = at.first_key(warp);
        float scores[KEYS / 2];
        multiply_keys(scores, QueryTile{shared().q}, 0, KeyTile{stage.k});
#if MASK != NO_BIAS
        apply_score(scores, s, {at.place(lane / 4), at.place(8 + lane / 4)}, first);
#endif
        if (first + KEYS > common.end || (WINDOWED && first < common.first))
            cut_scores(scores, ranges, first);
        const auto weight = softmax.weigher<!is_half<Element>>(scores, MASK == NO_BIAS ? scale() : 1);
        softmax.rescale(sums);
        multiply_values<KEYS / 2>(sums, weight, ValueTile{stage.v});
    }

    INLINE void summarise(Summary &summary) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Summary::Row &row = summary.rows[8 * half + lane / 4];
            row.top = softmax.tops[half];
            row.total = warp_sum<4>(softmax.totals[half]);
#pragma unroll
            for (int i = 2 * half; i < CHANNELS / 2; i += 4)
                store_vector(row.sums + column_of(i), pack<float, 2>(sums + i));
        }
    }

    // Calls `visit(row, column)` for each piece of the line's results, with the block's threads in turn.
    template <typename Visit> INLINE void each_piece(const Cursor &at, Visit visit) const {
#pragma unroll 1
        for (int i = threadIdx.x * STORE_WIDTH; i < at.tokens * HEADS * CHANNELS; i += THREADS * STORE_WIDTH)
            if (at.has_row(i / CHANNELS) && at.channel + i % CHANNELS < s.channels)
                visit(i / CHANNELS, i % CHANNELS);
    }

    INLINE void store(const Cursor &at, int row, int column, Part part) const {
        const Place place = at.place(row);
        const float factor = normaliser<Element>(s, place, part.top, part.total);
#pragma unroll
        for (int i = 0; i < STORE_WIDTH; i++)
            part.sums[i] = normalised(part.sums[i], factor);
        s.store(place.batch, place.head, place.query, at.channel + column, part.sums);
    }

    static INLINE Summary &summary_of(const Step &s, index_t block, bool starts_line) {
        return ((Summary *)s.summaries)[2 * (blockIdx.y * gridDim.x + block) + starts_line];
    }

    INLINE void finish_line(const Cursor &at, Stage (&stages)[WARPS]) const {
        __syncwarp();
        summarise(stages[warp].summary);
        __syncthreads();
        const index_t first = at.first_block, last = at.last_block;
        each_piece(at, [&](int row, int column) {
            Part part = stages[0].summary.get(row, column), others[WARPS - 1];
#pragma unroll
            for (int i = 1; i < WARPS; i++)
                others[i - 1] = stages[i].summary.get(row, column);
            part.add(others);
            if (first == last)
                store(at, row, column, part);
            else
                summary_of(s, blockIdx.x, blockIdx.x == first).put(row, column, part);
        });
        if (first < last && threadIdx.x == 0)
            shared().shared_lines[blockIdx.x == first] = at;
        __syncthreads();
    }

    INLINE void merge_line(const Cursor &at) const {
        each_piece(at, [&](int row, int column) {
            constexpr int AT_ONCE = 11;
            Part all = summary_of(s, at.first_block, true).get(row, column);
#pragma unroll 1
            for (index_t block = at.first_block + 1; block <= at.last_block; block += AT_ONCE) {
                const Summary *summaries = &summary_of(s, block, false);
                Part parts[AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    parts[i] = i <= at.last_block - block ? summaries[2 * i].get(row, column) : Part{-infinity()};
                all.add(parts);
            }
            store(at, row, column, all);
        });
    }

    // A ticket's fence would wait for the keys in flight, so both shared lines are left to the end. One thread's ticket
    // orders the accesses of all, since the block meets before and after it.
    INLINE void merge_shared_lines() const {
        if (warp < 2 && lane == 0) {
            const Cursor &at = shared().shared_lines[warp];
            const index_t first = at.first_block, last = at.last_block;
            shared().arrived_last[warp] =
                first < last && draw_ticket(s.arrivals + blockIdx.y * gridDim.x + first, last - first) == last - first;
        }
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            if (shared().arrived_last[i])
                merge_line(Cursor(shared().shared_lines[i]));
    }

    // Finds the block's share, and its first unit. False if it has none.
    template <bool GUESS> INLINE bool take_share(Cursor &at) {
        const index_t units = list_runs<GUESS>(s);
        each = ceil_div<index_t>(units, gridDim.x);
        // A merge costs about as much as a few units. So short lines of one length stay whole, even with half the
        // blocks.
        constexpr int SHORT_LINE = 12;
        const index_t line = shared().runs[0].units_per_line();
        if (line > each && line <= minimum<index_t>(2 * each + 1, SHORT_LINE) && units % line == 0)
            each = line;
        begin = blockIdx.x * each;
        end = minimum(units, begin + each);
        if (begin < end)
            at.seek(s, *this, begin);
        return begin < end && at.unit < end;
    }

    // The cache may not be read while the kernel before still appends to it, but it may come into the L2 cache.
    INLINE void prefetch(Cursor at) const {
        constexpr int LINE = 128 / sizeof(Element);
#pragma unroll 1
        for (int i = 0; i < STAGES && at.unit < end; i++, at.advance(s, *this)) {
            const index_t key = at.first_key(warp) + lane % KEYS;
            if (key >= at.keys.end)
                continue;
            const i64 row = cache_row(s, at.query, key);
            for (int column = lane / KEYS * LINE; column < s.features; column += WARP / KEYS * LINE)
                prefetch_l2(s.k + (s.k_start(at.batch, at.head) + row * s.k_row_stride + column));
            for (int column = lane / KEYS * LINE; column < s.channels; column += WARP / KEYS * LINE)
                prefetch_l2(s.v + (s.v_start(at.batch, at.head) + row * s.v_row_stride + column));
        }
    }

    INLINE void run() {
        constexpr bool PREFETCHES = K_VECTORS && V_VECTORS;
        Cursor at;
        bool has_work = false;
        if (RANGES_EARLY || (PREFETCHES && !PAGED && !WINDOWED))
            has_work = take_share<!RANGES_EARLY>(at);
        if (PREFETCHES && has_work)
            prefetch(at);
        wait_for_previous();
        if (!(RANGES_EARLY ? has_work : take_share<false>(at)))
            return;
        if (threadIdx.x < 2)
            shared().shared_lines[threadIdx.x] = {};
        Cursor ahead = at;
#pragma unroll 1
        for (int stage = 0; stage < STAGES - 1; stage++, ahead.advance(s, *this))
            load_keys(ahead, stage);
#pragma unroll 1
        for (int stage = 0; at.unit < end; at.advance(s, *this), stage = stage + 1 == STAGES ? 0 : stage + 1) {
            load_keys(ahead, stage ? stage - 1 : STAGES - 1);
            ahead.advance(s, *this);
            if (at.unit == begin || at.unit == at.line_start)
                start_line(at);
            copy_wait<STAGES - 1>();
            __syncwarp();
            if (at.first_key(warp) < at.keys.end)
                attend(at, shared().stages[stage][warp]);
            if (at.unit + 1 == at.line_end || at.unit + 1 == end)
                finish_line(at, shared().stages[stage]);
            __syncwarp();
        }
        merge_shared_lines();
    }
};

INLINE void run(const Step &s) {
    let_next_start();
    Block(s).run();
}
