// Flash attention. A block takes QUERIES queries of one head, 16 to a warp, and passes over the keys that they need, a
// tile at a time, with a running softmax.
//
// Defines, besides those of attention_products.cuh and attention_mask.cuh: STAGES of keys and values in flight;
// Q_VECTORS, K_VECTORS and V_VECTORS; STORE_WIDTH, the channels that s.store takes; BIAS_EARLY if s.bias reads nothing
// that a kernel writes.
#include "attention_products.cuh"
#include "attention_queries.cuh"

// The last keys that matter in a tile may fit a cheaper product.
constexpr int FEW_KEYS = MASK == BIAS_BY_KEY || KEYS > 64 ? 32 : 16;
// The biases of this many keys are kept in shared memory.
constexpr int BIAS_WINDOW = 1024;

struct Shared {
    alignas(1024) unsigned char q[QueryTile::BYTES];
    unsigned char k[STAGES][KeyTile::BYTES], v[STAGES][ValueTile::BYTES];
    u64 arrivals[8]; // a barrier for each stage, if MAPPED
#if MASK == BIAS_BY_KEY
    KeyBiases<BIAS_WINDOW> biases;
    Cell cells[BIAS_WINDOW / WARP]; // of each 32 keys
#endif
};

constexpr int THREADS = 2 * QUERIES;
// Cells and the window of biases need aligned tiles. A cache may hold anything before its range, so there they start
// with the range.
typedef KeyWalk<QUERIES, KEYS, GUARDED ? 1 : KEYS> Walk;

struct Block {
    const Step &s;
    Shared &shared;
    index_t batch, head, query, end, channel; // its queries stop before `end`
    const Element *k, *v;
    index_t window = -BIAS_WINDOW; // the first key whose bias is kept
    float floor = -infinity();     // a bias that every query has seen

    float sums[CHANNELS / 2] = {};
    Softmax softmax;

    // Under a causal mask the last queries have the most keys, so they go first.
    INLINE Block(const Step &s) : s(s), shared(*(Shared *)shared_memory()) {
        constexpr u32 slices = ceil_div<int>(Step::channels, CHANNELS);
        const u32 tiles = maximum<index_t>(count_query_tiles(s), 1), heads = maximum<index_t>(s.heads, 1),
                  tile = blockIdx.x / slices % tiles;
        const QueryTileRange queries = find_query_tile(s, RANGED || SURVEYED ? tiles - 1 - tile : tile);
        channel = blockIdx.x % slices * CHANNELS;
        query = queries.first;
        end = queries.end;
        head = blockIdx.x / slices / tiles % heads;
        batch = blockIdx.x / slices / tiles / heads;
        softmax.restart();
    }

    INLINE index_t query_of(int half) const {
        return query + threadIdx.x / WARP * 16 + half * 8 + threadIdx.x % WARP / 4;
    }

    INLINE Place place_of(int half) const {
        return {batch, head, minimum<index_t>(query_of(half), end - 1)};
    }

#if MAPPED
    INLINE u32 barrier(int stage) const {
        return shared_address(shared.arrivals + stage);
    }

    INLINE void prepare() const {
        if (threadIdx.x)
            return;
        prefetch_tensor_map(s.q_map);
        prefetch_tensor_map(s.k_map);
        prefetch_tensor_map(s.v_map);
        for (int stage = 0; stage < STAGES; stage++)
            barrier_init(barrier(stage), 1);
        barrier_init_fence();
    }

    INLINE void load_tile(int stage, const Walk &walk, bool with_queries = false) const {
        if (threadIdx.x >= WARP || !walk.has_tile() || !elect_one())
            return;
        barrier_arrive_expecting(barrier(stage), KeyTile::BYTES + ValueTile::BYTES + with_queries * QueryTile::BYTES);
        if (with_queries)
            QueryTile{shared.q}.fetch(s, s.q_map, barrier(stage), first_query(), s.q_row_stride, end - query);
        KeyTile{shared.k[stage]}.fetch(s, s.k_map, barrier(stage), k + walk.key * s.k_row_stride, s.k_row_stride,
                                       walk.count());
        ValueTile{shared.v[stage]}.fetch(s, s.v_map, barrier(stage), v + walk.key * s.v_row_stride, s.v_row_stride,
                                         walk.count(), channel);
    }

    // Refills the stage that was read last, and waits for this one.
    INLINE void take_tile(int stage, u32 number, Walk &ahead) const {
        __syncthreads();
        if (number)
            load_next(stage ? stage - 1 : STAGES - 1, ahead);
        barrier_wait(barrier(stage), number / STAGES % 2);
    }
#else
    INLINE void prepare() const {}

    INLINE void load_tile(int stage, const Walk &walk, bool with_queries = false) const {
        if (walk.has_tile()) {
            if (with_queries)
                QueryTile{shared.q}.load<Q_VECTORS, THREADS>(first_query(), s.q_row_stride, s.q_stride, end - query,
                                                             s.features);
            const KeyTile keys = {shared.k[stage]};
            const ValueTile values = {shared.v[stage]};
            const Element *slice = v + channel * s.v_stride;
            const index_t count = walk.count(), width = s.channels - channel;
            if constexpr (PAGED) {
                const auto row = [&](int i) -> i64 {
                    return cache_row(s, query, walk.key + minimum<index_t>(i, count - 1));
                };
                keys.gather<K_VECTORS, THREADS>([&](int i) { return k + row(i) * s.k_row_stride; }, s.k_stride, count,
                                                s.features);
                values.gather<V_VECTORS, THREADS>([&](int i) { return slice + row(i) * s.v_row_stride; }, s.v_stride,
                                                  count, width);
            } else {
                keys.load<K_VECTORS, THREADS>(k + walk.key * s.k_row_stride, s.k_row_stride, s.k_stride, count,
                                              s.features);
                values.load<V_VECTORS, THREADS>(slice + walk.key * s.v_row_stride, s.v_row_stride, s.v_stride, count,
                                                width);
            }
        }
        copy_commit();
    }

    // Waits for this stage, and refills the one that was read last.
    INLINE void take_tile(int stage, u32 number, Walk &ahead) const {
        if (number)
            copy_wait<STAGES - 2>();
        else
            copy_wait<STAGES - 1>();
        publish_tiles();
        __syncthreads();
        if (number)
            load_next(stage ? stage - 1 : STAGES - 1, ahead);
    }
#endif

    INLINE const Element *first_query() const {
        return s.q + (s.q_start(batch, head) + query * s.q_row_stride);
    }

    INLINE void load_next(int stage, Walk &ahead, bool with_queries = false) const {
        load_tile(stage, ahead, with_queries);
        ahead.advance();
    }

#if MASK == BIAS_BY_KEY
    INLINE void load_biases(index_t first) {
        window = first;
        const int count = minimum<index_t>(s.keys - first, BIAS_WINDOW);
#pragma unroll 2
        for (int i = threadIdx.x / WARP * WARP; i < count; i += THREADS)
            shared.cells[i / WARP] = shared.biases.fill<WARP>(s, batch, head, i, first + i, s.keys - first - i);
    }

    // How many of a tile's first `count` keys may have any weight, and whether any of those has a bias.
    INLINE int count_needed(const Walk &walk, int count, bool &biased) {
        const Cell *cells = shared.cells + (u32)(walk.key - window) / WARP;
        int needed = 0;
        bool clear = true;
        biased = false;
#pragma unroll
        for (int i = 0; i < KEYS; i += WARP) {
            const Cell cell = cells[i / WARP];
            clear &= cell.is_clear();
            if (i < count && !vanishes(cell.ceiling, floor, sure_bound())) {
                needed = minimum(count, i + WARP);
                biased = !clear;
                floor = RANGED && walk.is_cut() ? floor : maximum(floor, cell.ceiling);
            }
        }
        return needed;
    }
#endif

    // Takes in the first `needed` keys of a tile, which are at most COUNT.
    template <int COUNT> INLINE void attend(int stage, const Walk &walk, int needed, bool biased) {
        float scores[COUNT / 2];
        multiply_keys(scores, QueryTile{shared.q}, threadIdx.x / WARP * 16, KeyTile{shared.k[stage]});
#if MASK == BIAS_BY_KEY
        if (biased)
            add_biases(scores, shared.biases, walk.key - window);
#elif MASK != NO_BIAS
        if (biased)
            apply_score(scores, s, {place_of(0), place_of(1)}, walk.key);
#endif
        if (needed < COUNT || (RANGED && walk.is_cut())) {
            KeyRange ranges[] = {keys_of(s, batch, head, query_of(0)), keys_of(s, batch, head, query_of(1))};
            ranges[0].end = minimum(ranges[0].end, walk.key + needed);
            ranges[1].end = minimum(ranges[1].end, walk.key + needed);
            cut_scores(scores, ranges, walk.key);
        }
        const auto weight = softmax.weigher<!is_half<Element>>(scores, biased ? 1 : scale());
        softmax.rescale(sums);
        multiply_values<COUNT / 2>(sums, weight, ValueTile{shared.v[stage]});
    }

    INLINE void attend_all() {
        k = s.k + s.k_start(batch, head);
        v = s.v + s.v_start(batch, head);
        Walk walk(s, batch, head, query, end), ahead = walk;
#pragma unroll(MAPPED ? STAGES : 1)
        for (int stage = 0; stage < STAGES; stage++)
            load_next(stage, ahead, stage == 0);
        int stage = 0;
#pragma unroll 1
        for (u32 number = 0; walk.has_tile(); walk.advance(), number++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
#if MASK == BIAS_BY_KEY
            if (walk.key >= window + BIAS_WINDOW) {
                __syncthreads();
                load_biases(walk.key);
            }
#endif
            // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
            if (WARPGROUPS)
                stage = __shfl_sync(ALL_LANES, stage, 0);
            take_tile(stage, number, ahead);
            int needed = minimum<index_t>(walk.count(), KEYS);
            bool biased = walk.is_biased();
#if MASK == BIAS_BY_KEY
            needed = count_needed(walk, needed, biased);
#endif
            if (needed > FEW_KEYS || (needed && FEW_KEYS == KEYS))
                attend<KEYS>(stage, walk, needed, biased);
            else if (needed)
                attend<FEW_KEYS>(stage, walk, needed, biased);
        }
        if (!MAPPED)
            copy_wait<0>();
    }

    INLINE void store(int half) const {
        store_row<STORE_WIDTH>(
            sums, half, normaliser<Element>(s, place_of(half), softmax.tops[half], warp_sum<4>(softmax.totals[half])),
            query_of(half) < end, [&](int column, const float(&values)[STORE_WIDTH]) {
                if (Step::channels % CHANNELS == 0 || channel + column < s.channels)
                    s.store(batch, head, query_of(half), channel + column, values);
            });
    }
};

INLINE void run(const Step &s) {
    if (PAGED)
        wait_for_previous();
    Block block(s);
    const bool has_work = block.batch < s.batches && block.head < s.heads && block.query < block.end;
    block.prepare();
#if MASK == BIAS_BY_KEY && BIAS_EARLY
    if (has_work)
        block.load_biases(0);
#endif
    wait_for_previous();
    let_next_start();
    if (!has_work)
        return;
    block.attend_all();
    block.store(0);
    block.store(1);
}
