// The least score that top-k and top-p keep. A block takes a row and finds it digit by digit from histograms, with no
// sort. Those hold integers, so the order of the atomic additions changes nothing.
#include "prefix.cuh"

constexpr int DIGIT = 10; // a thread has each bin
static_assert(THREADS == 1 << DIGIT);
// The leading bits of a float32 in which scores can differ.
constexpr int BITS = sizeof(Element) == 2 ? 2 * DIGIT : 32;
constexpr float WHOLE = 0x1p31f; // the weight of all that top-k keeps

struct Shared {
    u32 bins[THREADS][COPIES]; // most scores fall in a few bins, so the lanes of a warp spread over copies of each
    u32 slots[THREADS / WARP];
    u32 digit, still_wanted;
};

// An integer that rises as the score falls. Applied to its own result, it gives the score's bits back.
INLINE u32 flipped(u32 bits) {
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

template <typename Visit> INLINE void for_each_score(const Element *row, int length, Visit visit) {
#pragma unroll 4
    for (int first = threadIdx.x * WIDTH; first < length; first += THREADS * WIDTH) {
        const Vector<Element, WIDTH> scores = load_vector<WIDTH>(row + first);
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            visit(scores[i] + 0.0f); // -0 ties with 0
    }
}

// Going down from the greatest score, the one at which the weights come to `share` of their total, or to `wanted`.
template <typename Weigh>
INLINE float score_at(Shared &shared, const Element *row, int length, float share, u32 wanted, Weigh weigh) {
    u32 found = 0;
    for (int known = 0; known < BITS; known += DIGIT) {
        const auto own_copy = [&](int i) -> u32 & { return shared.bins[threadIdx.x][(threadIdx.x / 2 + i) % COPIES]; };
        for (int i = 0; i < COPIES; i++)
            own_copy(i) = 0;
        if (threadIdx.x == 0)
            shared.digit = shared.still_wanted = 0;
        __syncthreads();
        for_each_score(row, length, [&](float score) {
            const u32 key = flipped(__float_as_uint(score));
            if (((key ^ found) & ~(~0u >> known)) == 0)
                atomicAdd(&shared.bins[key << known >> (32 - DIGIT)][threadIdx.x % COPIES], weigh(score));
        });
        __syncthreads();
        u32 own = 0;
        for (int i = 0; i < COPIES; i++)
            own += own_copy(i);
        const Prefix<u32> prefix = block_prefix<Add, THREADS / WARP, u32>(own, 0, shared.slots);
        wanted = wanted ? wanted : minimum(maximum((u32)(share * prefix.total), 1u), prefix.total);
        if (prefix.before < wanted && wanted - prefix.before <= own) {
            shared.digit = threadIdx.x;
            shared.still_wanted = wanted - prefix.before;
        }
        __syncthreads();
        found |= shared.digit << (32 - DIGIT) >> known;
        wanted = shared.still_wanted;
        __syncthreads();
    }
    return __uint_as_float(flipped(found) & ~0u << (32 - BITS));
}

template <typename Operation> INLINE float over_block(Shared &shared, float value, float identity) {
    return block_prefix<Operation, THREADS / WARP, float>(value, identity, (float *)shared.slots).total;
}

INLINE float nucleus(Shared &shared, const Element *row, int length, float temperature, float top_p, float least) {
    float top = least, total = 0;
    for_each_score(row, length, [&](float score) { top = fmaxf(top, score); });
    top = over_block<Maximum>(shared, top, least);
    const float sharpness = 1 / temperature;
    const auto weight = [&](float score) { return score >= least ? fast_exp((score - top) * sharpness) : 0.0f; };
    for_each_score(row, length, [&](float score) { total += weight(score); });
    const float scale = WHOLE / over_block<Add>(shared, total, 0);
    return score_at(shared, row, length, top_p, 0, [&](float score) { return (u32)(weight(score) * scale + 0.5f); });
}

INLINE void run(const Step &s) {
    let_next_start();
    wait_for_previous();
    if (blockIdx.x >= s.rows)
        return;
    Shared &shared = *(Shared *)shared_memory();
    const Element *row = s.scores + blockIdx.x * s.length;
    const f32 *settings = s.settings + 3 * blockIdx.x;
    const float temperature = widen(settings[0]), top_k = widen(settings[1]), top_p = widen(settings[2]);
    float least = -__uint_as_float(0x7f800000);
    if (temperature > 0 && top_k >= 1 && top_k < s.length)
        least = score_at(shared, row, s.length, 0, (u32)top_k, [](float) { return 1u; });
    if (temperature > 0 && top_p < 1)
        least = fmaxf(least, nucleus(shared, row, s.length, temperature, top_p, least));
    if (threadIdx.x == 0)
        s.cutoffs[blockIdx.x] = narrow<f32>(least);
}
