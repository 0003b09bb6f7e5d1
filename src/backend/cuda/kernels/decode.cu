// Attention with a block for each query of each head, and for each of `parts` shares of its keys. LANES threads hold a
// key. WARPS warps take the old keys, TRIPS at a time for each thread, the first of them loaded before the wait; one
// more warp takes the new keys. Blocks after those do the absorbed maps' stores.

constexpr int ALL_WARPS = WARPS + HAS_NEW, THREADS = ALL_WARPS * WARP, KEYS_IN_WARP = WARP / LANES;
constexpr int KEY_VECTORS = ceil_div(FEATURES, (LANES * WIDTH)), VALUE_VECTORS = ceil_div(CHANNELS, (LANES * WIDTH));

struct Place {
    index_t batch, head, query;
};

// Where the thread's i-th vector of a key or a value starts. Past the end it repeats the last.
template <int LENGTH> INLINE bool has_vector(int i) {
    return LENGTH % (LANES * WIDTH) == 0 || (i * LANES + threadIdx.x % LANES) * WIDTH < LENGTH;
}

template <int LENGTH> INLINE int vector_start(int i) {
    return has_vector<LENGTH>(i) ? (i * LANES + threadIdx.x % LANES) * WIDTH : LENGTH - WIDTH;
}

// The generated functions for old keys, or for new ones, under one set of names.
#define DEFINE_KEYS(Keys, kind)                                                                                        \
    struct Keys {                                                                                                      \
        typedef Step::kind##_key_inputs key_inputs;                                                                    \
        typedef Step::kind##_value_inputs value_inputs;                                                                \
        typedef Step::kind##_score_inputs score_inputs;                                                                \
        template <bool EARLY, typename... A> static INLINE void fetch_key(const Step &s, A &&...a) {                   \
            EARLY ? s.kind##_key_fetch_early(a...) : s.kind##_key_fetch_late(a...);                                    \
        }                                                                                                              \
        template <bool EARLY, typename... A> static INLINE void fetch_value(const Step &s, A &&...a) {                 \
            EARLY ? s.kind##_value_fetch_early(a...) : s.kind##_value_fetch_late(a...);                                \
        }                                                                                                              \
        template <bool EARLY, typename... A> static INLINE void fetch_score(const Step &s, A &&...a) {                 \
            EARLY ? s.kind##_score_fetch_early(a...) : s.kind##_score_fetch_late(a...);                                \
        }                                                                                                              \
        template <typename... A> static INLINE void key(const Step &s, A &&...a) {                                     \
            s.kind##_key_finish(a...);                                                                                 \
        }                                                                                                              \
        template <typename... A> static INLINE void value(const Step &s, A &&...a) {                                   \
            s.kind##_value_finish(a...);                                                                               \
        }                                                                                                              \
        template <typename... A> static INLINE void score(const Step &s, A &&...a) {                                   \
            s.kind##_score_finish(a...);                                                                               \
        }                                                                                                              \
    }

DEFINE_KEYS(OldKeys, old);
#if HAS_NEW
DEFINE_KEYS(NewKeys, new);
#endif

// Softmax so far: the weights are exp(score - peak), `total` is their sum, and `sums` are the values weighted by them.
struct Summary {
    float peak, total, sums[VALUE_VECTORS][WIDTH];
};

// Where all scores are -inf, all weights are 0.
INLINE float weight_of(float score, float peak) {
    return fast_exp(score - (peak == -infinity() ? 0 : peak));
}

// The loads for COUNT keys of a thread, `spacing` apart. One past the end repeats the last, and gets no weight.
template <typename Keys, int COUNT> struct Batch {
    index_t numbers[COUNT];
    bool real[COUNT];
    typename Keys::key_inputs keys[COUNT][KEY_VECTORS];
    typename Keys::value_inputs values[COUNT][VALUE_VECTORS];
    typename Keys::score_inputs scores[COUNT];

    INLINE void fetch_early(const Step &s, Place at, index_t first, int spacing, index_t end) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            real[i] = first + i * spacing < end;
            numbers[i] = minimum<index_t>(first + i * spacing, end - 1);
        }
        fetch<true>(s, at);
    }

    template <bool EARLY> INLINE void fetch(const Step &s, Place at) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
#pragma unroll
            for (int j = 0; j < KEY_VECTORS; j++)
                Keys::template fetch_key<EARLY>(s, at.batch, at.head, numbers[i], vector_start<FEATURES>(j),
                                                keys[i][j]);
#pragma unroll
            for (int j = 0; j < VALUE_VECTORS; j++)
                Keys::template fetch_value<EARLY>(s, at.batch, at.head, numbers[i], vector_start<CHANNELS>(j),
                                                  values[i][j]);
            Keys::template fetch_score<EARLY>(s, at.batch, at.head, numbers[i], at.query, scores[i]);
        }
    }

    INLINE float score_of(const Step &s, Place at, int i, const float (&query)[KEY_VECTORS][WIDTH]) const {
        float dot[1] = {0}, score[1];
#pragma unroll
        for (int j = 0; j < KEY_VECTORS; j++) {
            float key[WIDTH], part = 0;
            Keys::key(s, at.batch, at.head, numbers[i], vector_start<FEATURES>(j), keys[i][j], key);
#pragma unroll
            for (int lane = 0; lane < WIDTH; lane++)
                part = lane ? part + key[lane] * query[j][lane] : key[0] * query[j][0];
            part = has_vector<FEATURES>(j) ? part : 0;
            dot[0] = j ? dot[0] + part : part;
        }
        dot[0] = warp_sum<LANES>(dot[0]);
        Keys::score(s, at.batch, at.head, numbers[i], at.query, scores[i], dot, score);
        return real[i] ? score[0] : -infinity();
    }

    // The whole warp keeps one peak.
    template <bool FIRST>
    INLINE void add_to(Summary &summary, const Step &s, Place at, const float (&query)[KEY_VECTORS][WIDTH]) const {
        float own[COUNT], peak = summary.peak;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            own[i] = score_of(s, at, i, query);
            peak = fmaxf(peak, own[i]);
        }
        peak = warp_reduce<Maximum, WARP, LANES>(peak);
        const float fading = FIRST ? 0 : weight_of(summary.peak, peak);
        summary.peak = peak;
        summary.total *= fading;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float weight = weight_of(own[i], peak);
            summary.total += weight;
#pragma unroll
            for (int j = 0; j < VALUE_VECTORS; j++) {
                float value[WIDTH];
                Keys::value(s, at.batch, at.head, numbers[i], vector_start<CHANNELS>(j), values[i][j], value);
#pragma unroll
                for (int lane = 0; lane < WIDTH; lane++)
                    summary.sums[j][lane] =
                        (i ? summary.sums[j][lane] : summary.sums[j][lane] * fading) + weight * value[lane];
            }
        }
    }
};

// Waits for the previous kernel, and sums up the keys from `start` to `end`: a warp's worth at each `spacing`.
template <typename Keys, int COUNT>
INLINE Summary attend(const Step &s, Place at, index_t start, int spacing, index_t end) {
    Summary summary = {-infinity()};
    if (start >= end) {
        wait_for_previous();
        return summary;
    }
    const int own = threadIdx.x % WARP / LANES;
    Batch<Keys, COUNT> batch;
    Step::query_inputs inputs[KEY_VECTORS];
    float query[KEY_VECTORS][WIDTH];
    batch.fetch_early(s, at, start + own, spacing, end);
#pragma unroll
    for (int j = 0; j < KEY_VECTORS; j++)
        s.query_fetch_early(at.batch, at.head, at.query, vector_start<FEATURES>(j), inputs[j]);
    wait_for_previous();
#pragma unroll
    for (int j = 0; j < KEY_VECTORS; j++)
        s.query_fetch_late(at.batch, at.head, at.query, vector_start<FEATURES>(j), inputs[j]);
    batch.template fetch<false>(s, at);
#pragma unroll
    for (int j = 0; j < KEY_VECTORS; j++)
        s.query_finish(at.batch, at.head, at.query, vector_start<FEATURES>(j), inputs[j], query[j]);
    batch.template add_to<true>(summary, s, at, query);
    for (start += COUNT * spacing; start < end; start += COUNT * spacing) {
        batch.fetch_early(s, at, start + own, spacing, end);
        batch.template fetch<false>(s, at);
        batch.template add_to<false>(summary, s, at, query);
    }
    return summary;
}

// In memory a summary is its peak, its total and a sum for each channel.
constexpr int SUMMARY_FLOATS = 2 + CHANNELS;

INLINE void publish(const Summary &summary, float *to) {
    const float total = warp_reduce<Add, WARP, LANES>(summary.total);
    if (threadIdx.x % WARP == 0) {
        to[0] = summary.peak;
        to[1] = total;
    }
#pragma unroll
    for (int j = 0; j < VALUE_VECTORS; j++) {
        float sums[WIDTH];
#pragma unroll
        for (int lane = 0; lane < WIDTH; lane++)
            sums[lane] = warp_reduce<Add, WARP, LANES>(summary.sums[j][lane]);
#pragma unroll
        for (int lane = 0; lane < WIDTH; lane++)
            if (threadIdx.x % WARP < LANES && has_vector<CHANNELS>(j))
                to[2 + vector_start<CHANNELS>(j) + lane] = sums[lane];
    }
}

struct Merged {
    float peak, total, sum;
};

template <typename Float> INLINE Merged merge(const Float *summaries, int count, int channel) {
    Merged merged = {-infinity(), 0, 0};
#pragma unroll ALL_WARPS
    for (int i = 0; i < count; i++)
        merged.peak = fmaxf(merged.peak, summaries[i * SUMMARY_FLOATS]);
#pragma unroll ALL_WARPS
    for (int i = 0; i < count; i++) {
        const float weight = weight_of(summaries[i * SUMMARY_FLOATS], merged.peak);
        merged.total += weight * summaries[i * SUMMARY_FLOATS + 1];
        merged.sum += weight * summaries[i * SUMMARY_FLOATS + 2 + channel];
    }
    return merged;
}

// Leaves this block's result in the workspace. The last block of a line to do so gets that of all, and true.
INLINE bool merge_parts(const Step &s, index_t line, int part, Merged &merged, u32 *ticket) {
    float *summaries = s.summaries + line * s.parts * SUMMARY_FLOATS, *own = summaries + part * SUMMARY_FLOATS;
    if (threadIdx.x == 0) {
        own[0] = merged.peak;
        own[1] = merged.total;
    }
    if (threadIdx.x < CHANNELS)
        own[2 + threadIdx.x] = merged.sum;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)
        *ticket = atomicInc(s.arrivals + line, s.parts - 1);
    __syncthreads();
    if (*ticket != s.parts - 1)
        return false;
    __threadfence();
    if (threadIdx.x < CHANNELS)
        merged = merge((const volatile float *)summaries, s.parts, threadIdx.x);
    return true;
}

INLINE void run(const Step &s) {
    let_next_start();
    if (blockIdx.x >= s.attending_blocks)
        return s.pieces((blockIdx.x - s.attending_blocks) * THREADS + threadIdx.x);
    const index_t line = blockIdx.x / s.parts;
    if (line >= s.lines)
        return wait_for_previous();
    const int part = blockIdx.x % s.parts, channel = threadIdx.x;
    // The shuffle shows the compiler that a warp takes its branches as one.
    const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
    const Place at = {line / s.queries / s.heads, line / s.queries % s.heads, line % s.queries};
    float *summaries = (float *)shared_memory();

    Step::store_inputs inputs;
    if (channel < CHANNELS)
        s.store_fetch_early(at.batch, at.head, at.query, channel, inputs);
    Summary summary;
    if (warp < WARPS)
        summary = attend<OldKeys, TRIPS>(s, at, (part * WARPS + warp) * KEYS_IN_WARP, s.parts * WARPS * KEYS_IN_WARP,
                                         s.old_count);
#if HAS_NEW
    else
        summary = attend<NewKeys, 1>(s, at, part * KEYS_IN_WARP, s.parts * KEYS_IN_WARP, s.new_count);
#endif
    if (channel < CHANNELS)
        s.store_fetch_late(at.batch, at.head, at.query, channel, inputs);
    publish(summary, summaries + warp * SUMMARY_FLOATS);
    __syncthreads();

    Merged merged;
    if (channel < CHANNELS)
        merged = merge(summaries, ALL_WARPS, channel);
    if (s.parts > 1 && !merge_parts(s, line, part, merged, (u32 *)(summaries + ALL_WARPS * SUMMARY_FLOATS)))
        return;
    if (channel < CHANNELS) {
        const bool empty =
            merged.total == 0 ? ZERO_EMPTY_ROWS || s.no_keys : ZERO_NAN_ROWS && merged.total != merged.total;
        const float result[1] = {empty ? 0 : merged.sum * fast_reciprocal(merged.total)};
        s.store_finish(at.batch, at.head, at.query, channel, inputs, result);
    }
}
