// Flash attention. A block takes QUERIES queries of one head, 16 to a warp, and passes over the keys a tile at a time
// with a running softmax. A lane has two rows of scores, 8 apart, and two adjacent keys of every 8.
//
// Nearly every score is `scale * product + bias`. The bias then starts the accumulators of the product, so masking
// costs no arithmetic, and tiles that it hides altogether are skipped.
//
// Defines, besides those of attention_products.cuh: MASK, one of the kinds below; SCALE_BITS, a positive float;
// STAGES of keys and values in flight; Q_VECTORS, K_VECTORS and V_VECTORS; WIDTH, the channels that s.store takes;
// ZERO_EMPTY_ROWS; BIAS_EARLY if s.bias reads nothing that a kernel writes; BIAS_REPLACES if a bias that hides a key
// stands in place of the product, as with a Where.
#include "attention_products.cuh"

#define NO_BIAS 0
#define BIAS_BY_KEY 1  // s.bias(batch, head, key)
#define BIAS_BY_PAIR 2 // s.bias(batch, head, query, key)
#define ANY_SCORE 3    // s.score(batch, head, query, key, product)

// Below this a score weighs exactly nothing beside any score above it.
constexpr float HIDDEN = -1e29f;
// A score above this may come from a key that is garbage.
constexpr float ABSURD = 1e20f;
// The last keys that matter in a tile may fit a cheaper product.
constexpr int FEW_KEYS = MASK == BIAS_BY_KEY || KEYS > 64 ? 32 : 16;
// The biases of this many keys are kept in shared memory, with a byte of flags for each 32.
constexpr int BIAS_WINDOW = 1024 / KEYS * KEYS;
// A row's top moves only for a score that would otherwise weigh more than 2 to this power.
constexpr float HEADROOM = 6;
constexpr int VISIBLE = 1, BIASED = 2;

struct Shared {
    alignas(1024) unsigned char q[QueryTile::BYTES];
    unsigned char k[STAGES][KeyTile::BYTES], v[STAGES][ValueTile::BYTES];
    u64 arrivals[8]; // a barrier for each stage, if MAPPED
    float biases[BIAS_WINDOW];
    u8 flags[BIAS_WINDOW / 32];
};

INLINE float scale() {
    return __uint_as_float(SCALE_BITS);
}

// A bias in the product's units. One that is finite stays so: a row that it hides wholly is then uniform, not NaN.
INLINE float unscaled(float bias) {
    return bias == -infinity() ? bias : maximum(bias * (1.0f / scale()), -1e37f);
}

struct Block {
    const Step &s;
    Shared &shared;
    index_t batch, head, query, channel;
#if !MAPPED
    const Element *k, *v;
#endif

    float sums[CHANNELS / 2] = {};
    float tops[2] = {-infinity(), -infinity()}; // near each row's greatest score, unscaled
    float totals[2] = {};                       // of this lane's weights

    INLINE Block(const Step &s) : s(s), shared(*(Shared *)shared_memory()) {
        constexpr u32 slices = ceil_div<int>(Step::channels, CHANNELS);
        const u32 query_tiles = maximum<index_t>(ceil_div<index_t>(s.queries, QUERIES), 1),
                  heads = maximum<index_t>(s.heads, 1);
        channel = blockIdx.x % slices * CHANNELS;
        query = (index_t)(blockIdx.x / slices % query_tiles) * QUERIES;
        head = blockIdx.x / slices / query_tiles % heads;
        batch = blockIdx.x / slices / query_tiles / heads;
    }

    INLINE index_t query_of(int half) const {
        return query + threadIdx.x / WARP * 16 + half * 8 + threadIdx.x % WARP / 4;
    }

    // The key of a lane's i-th score, within its tile.
    static INLINE int key_of(int i) {
        return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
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

    INLINE void start_loads() const {
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++)
            load_keys(stage, stage * KEYS, stage == 0);
    }

    INLINE void load_keys(int stage, index_t first, bool with_queries = false) const {
        if (threadIdx.x >= WARP || first >= s.keys || !elect_one())
            return;
        barrier_arrive_expecting(barrier(stage), KeyTile::BYTES + ValueTile::BYTES + with_queries * QueryTile::BYTES);
        if (with_queries)
            QueryTile{shared.q}.fetch(s.q_map, barrier(stage), s.q_column(batch, head), s.q_row(batch, head) + query);
        KeyTile{shared.k[stage]}.fetch(s.k_map, barrier(stage), s.k_column(batch, head), s.k_row(batch, head) + first);
        ValueTile{shared.v[stage]}.fetch(s.v_map, barrier(stage), s.v_column(batch, head) + channel,
                                         s.v_row(batch, head) + first);
    }

    // Refills the stage that was read last, and waits for this one. The rows after the last key are another
    // sequence's, or garbage.
    INLINE void take_tile(int stage, index_t first) const {
        __syncthreads();
        if (first)
            load_keys(stage ? stage - 1 : STAGES - 1, first + (STAGES - 1) * KEYS);
        barrier_wait(barrier(stage), (u32)first / (STAGES * KEYS) % 2);
        if (s.keys - first < KEYS) {
            KeyTile{shared.k[stage]}.clear_rows(s.keys - first, KEYS);
            ValueTile{shared.v[stage]}.clear_rows(s.keys - first, KEYS);
            publish_tiles();
            __syncthreads();
        }
    }
#else
    INLINE void prepare() const {}

    INLINE void start_loads() {
        QueryTile{shared.q}.load<Q_VECTORS>(s.q + (s.q_start(batch, head) + query * s.q_row_stride), s.q_row_stride,
                                            s.q_stride, s.queries - query, s.features);
        k = s.k + s.k_start(batch, head);
        v = s.v + (s.v_start(batch, head) + channel * s.v_stride);
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++)
            load_keys(stage, stage * KEYS);
    }

    INLINE void load_keys(int stage, index_t first) {
        if (first < s.keys) {
            KeyTile{shared.k[stage]}.load<K_VECTORS>(k + first * s.k_row_stride, s.k_row_stride, s.k_stride,
                                                     s.keys - first, s.features);
            ValueTile{shared.v[stage]}.load<V_VECTORS>(v + first * s.v_row_stride, s.v_row_stride, s.v_stride,
                                                       s.keys - first, s.channels - channel);
        }
        copy_commit();
    }

    // Waits for this stage, and refills the one that was read last.
    INLINE void take_tile(int stage, index_t first) {
        if (first)
            copy_wait<STAGES - 2>();
        else
            copy_wait<STAGES - 1>();
        publish_tiles();
        __syncthreads();
        if (first)
            load_keys(stage ? stage - 1 : STAGES - 1, first + (STAGES - 1) * KEYS);
    }
#endif

#if MASK == BIAS_BY_KEY
    INLINE void load_biases(index_t first) {
        const int count = minimum<index_t>(ceil_div<index_t>(s.keys - first, KEYS) * KEYS, BIAS_WINDOW);
#pragma unroll 2
        for (int i = threadIdx.x; i < count; i += THREADS) {
            float bias[1];
            s.bias(batch, head, minimum<index_t>(first + i, s.keys - 1), bias);
            const float value = shared.biases[i] = first + i < s.keys ? unscaled(bias[0]) : -infinity();
            const u32 visible = __ballot_sync(ALL_LANES, !(value < HIDDEN)),
                      biased = __ballot_sync(ALL_LANES, value != 0);
            shared.flags[i / 32] = (visible ? VISIBLE : 0) | (biased ? BIASED : 0);
        }
    }
#endif

    // The bias of a lane's i-th score, unscaled.
    INLINE float bias_of(int i, index_t first) const {
#if MASK == BIAS_BY_KEY
        return shared.biases[(u32)(first % BIAS_WINDOW) + key_of(i)];
#else
        const int left = minimum<index_t>(s.keys - first, KEYS);
        float bias[1] = {};
#if MASK == BIAS_BY_PAIR
        s.bias(batch, head, minimum<index_t>(query_of(i / 2 % 2), s.queries - 1), first + minimum(key_of(i), left - 1),
               bias);
#endif
        return key_of(i) < left ? unscaled(bias[0]) : -infinity();
#endif
    }

    // Sets the scores to their biases. False if the tile can be skipped.
    template <int COUNT> INLINE bool start_scores(float (&scores)[COUNT], index_t first) const {
        bool matters = !(tops[0] > HIDDEN / 8 && tops[1] > HIDDEN / 8);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scores[i] = bias_of(i, first);
            matters |= !(scores[i] < HIDDEN);
        }
        return MASK != BIAS_BY_PAIR || __syncthreads_or(matters);
    }

    // Takes the products out of the hidden scores again, since a NaN or an infinity outweighs any bias. This is rare,
    // and unrolled it would take registers from the usual case.
    template <int COUNT> INLINE void restore_hidden(float (&scores)[COUNT], index_t first) const {
#pragma unroll 1
        for (int i = 0; i < COUNT; i++) {
            const float bias = bias_of(i, first);
#pragma unroll
            for (int j = 0; j < COUNT; j++)
                scores[j] = j == i && bias < HIDDEN ? bias : scores[j];
        }
    }

    template <int COUNT> INLINE void finish_scores(float (&scores)[COUNT], index_t first) const {
#if MASK == ANY_SCORE
        const int left = minimum<index_t>(s.keys - first, KEYS);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float product[1] = {scores[i]}, score[1];
            s.score(batch, head, minimum<index_t>(query_of(i / 2 % 2), s.queries - 1),
                    first + minimum(key_of(i), left - 1), product, score);
            scores[i] = key_of(i) < left ? score[0] : -infinity();
        }
#endif
    }

    // Of a lane's scores in each of its rows; NaN if any is.
    template <int COUNT> static INLINE void find_greatest(const float (&scores)[COUNT], float (&greatest)[2]) {
        float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < COUNT; i++)
            peaks[i % 4] = maximum(peaks[i % 4], scores[i]);
        greatest[0] = maximum(peaks[0], peaks[1]);
        greatest[1] = maximum(peaks[2], peaks[3]);
    }

    // Moves the tops that the scores have outgrown, and rescales what was summed against the old ones.
    INLINE void raise_tops(const float (&greatest)[2]) {
        const float to_log2 = scale() * LOG2E, room = HEADROOM / to_log2;
        if (!__any_sync(ALL_LANES, greatest[0] - tops[0] > room || greatest[1] - tops[1] > room))
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float top = warp_max<4>(greatest[half]);
            const bool outgrown = top - tops[half] > room;
            const float rescale = outgrown ? fast_exp2((tops[half] - top) * to_log2) : 1;
            tops[half] = outgrown ? top : tops[half];
            totals[half] *= rescale;
#pragma unroll
            for (int i = 2 * half; i < CHANNELS / 2; i += 4) {
                sums[i] *= rescale;
                sums[i + 1] *= rescale;
            }
        }
    }

    // Turns scores into weights against each row's top, and adds the values so weighted.
    template <int COUNT> INLINE void add_values(float (&scores)[COUNT], ValueTile values, bool biased) {
        const float to_log2 = scale() * LOG2E;
        float shifts[2] = {tops[0] == -infinity() ? 0 : tops[0], tops[1] == -infinity() ? 0 : tops[1]};
        // One multiply-add does it, unless the top may be so large that its product's rounding would show.
        if (biased) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                scores[i] -= shifts[i / 2 % 2];
            shifts[0] = shifts[1] = 0;
        }
        float parts[4] = {totals[0], 0, totals[1], 0};
        const auto weigh = [&](int i) {
            const float weight = fast_exp2(fmaf(scores[i], to_log2, -shifts[i / 2 % 2] * to_log2));
            parts[i % 4] += weight;
            return weight;
        };
        multiply_values<COUNT>(sums, weigh, values);
        totals[0] = parts[0] + parts[1];
        totals[1] = parts[2] + parts[3];
    }

    // Takes in the first COUNT keys of a tile.
    template <int COUNT> INLINE void attend(int stage, index_t first, bool biased) {
        float scores[COUNT / 2], greatest[2];
        const bool started = biased && MASK != ANY_SCORE;
        if (started && !start_scores(scores, first))
            return;
        multiply_keys(scores, QueryTile{shared.q}, KeyTile{shared.k[stage]}, started);
        finish_scores(scores, first);
        find_greatest(scores, greatest);
        if constexpr (BIAS_REPLACES) {
            if (started && __any_sync(ALL_LANES, !(maximum(greatest[0], greatest[1]) < ABSURD))) {
                restore_hidden(scores, first);
                find_greatest(scores, greatest);
            }
        }
        raise_tops(greatest);
        add_values(scores, ValueTile{shared.v[stage]}, biased || !is_half<Element>);
    }

    INLINE void attend_all() {
        bool any_visible = false;
        int stage = 0;
#pragma unroll 1
        for (index_t first = 0; first < s.keys; first += KEYS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
#if MASK == BIAS_BY_KEY
            if (first % BIAS_WINDOW == 0 && (first || !BIAS_EARLY)) {
                __syncthreads();
                load_biases(first);
            }
#endif
            // The shuffle lets the compiler keep wgmma's descriptors in uniform registers.
            if (WARPGROUPS)
                stage = __shfl_sync(ALL_LANES, stage, 0);
            take_tile(stage, first);
            int needed = minimum<index_t>(s.keys - first, KEYS);
            int flags[2] = {needed < FEW_KEYS ? BIASED : 0, needed < KEYS ? BIASED : 0}; // of a few keys, and of all
            if (MASK == BIAS_BY_KEY) {
                const u8 *tile = shared.flags + (u32)(first % BIAS_WINDOW) / 32;
                int visible = 0;
                flags[0] = tile[0];
#pragma unroll
                for (int i = 0; i < KEYS / 32; i++) {
                    flags[1] |= tile[i];
                    visible = tile[i] & VISIBLE ? 32 * (i + 1) : visible;
                }
                any_visible |= visible;
                needed = any_visible ? minimum(needed, visible) : needed;
            }
            if (needed > FEW_KEYS || (needed && FEW_KEYS == KEYS))
                attend<KEYS>(stage, first, MASK >= BIAS_BY_PAIR || flags[1] & BIASED);
            else if (needed)
                attend<FEW_KEYS>(stage, first, MASK >= BIAS_BY_PAIR || flags[0] & BIASED);
        }
        if (!MAPPED)
            copy_wait<0>();
    }

    // For a width of 4, neighbouring lanes trade pairs, so that a row's 4 lanes store 16 channels in a run.
    INLINE void store_row(int half) const {
        const float total = warp_sum<4>(totals[half]);
        const bool empty = ZERO_EMPTY_ROWS ? total == 0 : s.keys == 0;
        const float inverse = empty ? 0 : is_half<Element> ? fast_reciprocal(total) : 1 / total;
        const int t = threadIdx.x % 4;
#pragma unroll
        for (int piece = 0; piece < CHANNELS / 4 / WIDTH; piece++) {
            float values[WIDTH];
            index_t at = channel;
            if constexpr (WIDTH == 4) {
                const float *left = sums + 8 * piece + 2 * half, *right = left + 4;
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const float traded = __shfl_xor_sync(ALL_LANES, t % 2 ? left[i] : right[i], 1);
                    values[i % WIDTH] = (t % 2 ? traded : left[i]) * inverse;
                    values[(i + 2) % WIDTH] = (t % 2 ? right[i] : traded) * inverse;
                }
                at += 16 * piece + t % 2 * 8 + t / 2 * 4;
            } else {
                values[0] = sums[piece / 2 * 4 + 2 * half + piece % 2] * inverse;
                at += piece / 2 * 8 + 2 * t + piece % 2;
            }
            if (query_of(half) < s.queries && (Step::channels % CHANNELS == 0 || at < s.channels))
                s.store(batch, head, query_of(half), at, values);
        }
    }
};

INLINE void run(const Step &s) {
    Block block(s);
    const bool has_work = block.batch < s.batches && block.head < s.heads && block.query < s.queries;
    block.prepare();
#if MASK == BIAS_BY_KEY && BIAS_EARLY
    if (has_work)
        block.load_biases(0);
#endif
    wait_for_previous();
    let_next_start();
    if (!has_work)
        return;
    block.start_loads();
    block.attend_all();
    block.store_row(0);
    block.store_row(1);
}
