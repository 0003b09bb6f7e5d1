// Attention for a few queries over long keys, at the speed of memory. attention_lines.cuh gives each block its units.
// Each warp streams KEYS keys of a unit through shared memory of its own. Blocks that share a line merge their parts:
// within their cluster if they have one, and otherwise by the last to finish.
//
// Defines, besides those of the headers: STAGES of keys in flight; K_VECTORS and V_VECTORS; STORE_WIDTH; CLUSTERS if
// s.cluster may be above 1; RANGES_EARLY if runs, ranges and pages read nothing that a kernel writes. s.stage_query
// computes QUERY_WIDTH features into that place of shared memory. With APPENDS, s.append stores as many of a query's
// own key and value in the cache, at s.own_key.
#include "attention_lines.cuh"
#include "attention_products.cuh"
#include "tickets.cuh"
#if CLUSTERS
#define USES_WGMMA(N) false
#include "hopper.cuh"
#endif

// Whether a warp's keys may lie in several pages.
#if PAGED
constexpr bool CROSSES_PAGES = WINDOWED || PAGE_SIZE % KEYS;
#else
constexpr bool CROSSES_PAGES = false;
#endif

// What the softmax has come to for STORE_WIDTH channels of one row.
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
    RunTable table;
    Cursor shared_lines[2]; // the one that starts before the block's share, and the one that starts in it
    bool arrived_last[2];
#if CLUSTERS
    Summary inbox; // block r % s.cluster merges row r, whose parts lie in the order of their senders
    u64 inbox_barrier;
#endif
};

INLINE Shared &shared() {
    return *(Shared *)shared_memory();
}

// The shuffle shows the compiler that a warp takes its branches as one.
INLINE int own_warp() {
    return __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
}

// ---- Merging within a cluster ----

#if CLUSTERS
// Parts go straight to the shared memory of the block that merges them, with no fence and no ticket.
struct Cluster {
    static_assert(STORE_WIDTH == 4, "a piece is sent as 16 bytes");
    static constexpr int MOST_BLOCKS = 8;
    const int size, rank = blockIdx.x & (size - 1);

    INLINE Cluster(const Step &s) : size(s.cluster) {}

    static INLINE u32 barrier() {
        return shared_address(&shared().inbox_barrier);
    }

    INLINE void meet() const {
        if (size == 1)
            return;
        if (threadIdx.x == 0) {
            barrier_init(barrier(), 1);
            barrier_init_fence();
        }
        __syncthreads();
        cluster_arrive();
        cluster_wait();
    }

    INLINE bool merges(const Share &share, const Cursor &at) const {
        return size > 1 && share.apart && at.first_block < at.last_block;
    }

    // Every piece of the line's rows is sent, also those that have no result.
    INLINE void send(int row, int column, const Part &part) const {
        const int receiver = row & (size - 1);
        const Summary::Row &to = shared().inbox.rows[row - receiver + rank];
        const u32 bell = cluster_address(barrier(), receiver);
        cluster_send(cluster_address(shared_address(to.sums + column), receiver), part.sums, bell);
        const float heading[4] = {part.top, part.total};
        if (column == 0)
            cluster_send(cluster_address(shared_address(&to.top), receiver), heading, bell);
    }

    // Calls `store(row, column, part)` for each piece of this block's rows. The senders are the cluster's last blocks.
    template <typename Store> INLINE void receive(const Cursor &at, Store store) const {
        const int rows = (u32)(at.tokens * HEADS - rank + size - 1) >> (__ffs(size) - 1);
        const int senders = at.last_block - at.first_block + 1;
        if (!rows)
            return;
        if (threadIdx.x == 0)
            barrier_arrive_expecting(barrier(), rows * senders * (CHANNELS + 4) * sizeof(float));
        barrier_wait(barrier(), 0);
#pragma unroll 1
        for (int i = threadIdx.x * STORE_WIDTH; i < rows * CHANNELS; i += THREADS * STORE_WIDTH) {
            const int first = i / CHANNELS * size, last = first + size - 1, column = i % CHANNELS;
            Part all = shared().inbox.get(last, column), others[MOST_BLOCKS - 1];
#pragma unroll
            for (int n = 1; n < MOST_BLOCKS; n++)
                others[n - 1] = n < senders ? shared().inbox.get(last - n, column) : Part{-infinity()};
            all.add(others);
            store(first + rank, column, all);
        }
    }
};
#else
struct Cluster {
    INLINE Cluster(const Step &) {}
    INLINE void meet() const {}
    INLINE bool merges(const Share &, const Cursor &) const {
        return false;
    }
    INLINE void send(int, int, const Part &) const {}
    template <typename Store> INLINE void receive(const Cursor &, Store) const {}
};
#endif

// ---- One block's share ----

struct Block : Share {
    const Step &s;
    const Cluster cluster;
    const int warp = own_warp(), lane = threadIdx.x % WARP;
    float sums[CHANNELS / 2];
    Softmax softmax;
    KeyRange ranges[2], common; // of the lane's rows, and of both
    index_t next_rows = 0;

    INLINE Block(const Step &s) : s(s), cluster(s) {}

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

    // Calls `visit(row, column)` for each piece of the line's rows, with the block's threads in turn.
    template <typename Visit> INLINE void each_piece(const Cursor &at, Visit visit) const {
#pragma unroll 1
        for (int i = threadIdx.x * STORE_WIDTH; i < at.tokens * HEADS * CHANNELS; i += THREADS * STORE_WIDTH)
            visit(i / CHANNELS, i % CHANNELS);
    }

    INLINE void store(const Cursor &at, int row, int column, Part part) const {
        if (!at.has_row(row) || at.channel + column >= s.channels)
            return;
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
            else if (cluster.merges(*this, at))
                cluster.send(row, column, part);
            else
                summary_of(s, blockIdx.x, blockIdx.x == first).put(row, column, part);
        });
        if (first < last && threadIdx.x == 0)
            shared().shared_lines[blockIdx.x == first] = at;
        __syncthreads();
    }

    INLINE void merge_line(const Cursor &at) const {
        each_piece(at, [&](int row, int column) {
            constexpr int AT_ONCE = 15;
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

    // Finds the block's share, and its first unit. False if it has none, nor rows to merge.
    template <bool GUESS> INLINE bool take_share(Cursor &at) {
        (Share &)*this = find_share<GUESS>(s, shared().table);
        if (begin >= end)
            return false;
        at.seek(s, *this, begin);
        return at.unit < end || cluster.merges(*this, at);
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
        cluster.meet();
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
        if (cluster.merges(*this, at))
            cluster.receive(at, [&](int row, int column, const Part &part) { store(at, row, column, part); });
        else
            merge_shared_lines();
    }
};

INLINE void run(const Step &s) {
    let_next_start();
    Block(s).run();
}
