// The least score that top-k and top-p keep. A cluster of s.cluster blocks takes a row and finds it digit by digit from
// histograms, with no sort. Those hold integers, so the order of the atomic additions changes nothing.
#include "prefix.cuh"
#if CLUSTERS
#define USES_WGMMA(N) false
#include "hopper.cuh"
#endif

constexpr int DIGIT = 10; // a thread has each bin
static_assert(THREADS == 1 << DIGIT);
// The leading bits of a float32 in which scores can differ.
constexpr int BITS = sizeof(Element) == 2 ? 2 * DIGIT : 32;
constexpr float WHOLE = 0x1p31f; // the weight of all that top-k keeps

struct Shared {
    u32 bins[THREADS][COPIES]; // most scores fall in a few bins, so the lanes of a warp spread over copies of each
    u32 slots[THREADS / WARP];
    u32 digit, still_wanted;
#if CLUSTERS
    // Exchanges take the two in turn. A block can be only one ahead of another, since it needs the other's numbers.
    alignas(16) u32 inboxes[2][8][THREADS];
    u64 barriers[2];
#endif
};

// The blocks that share a row. All of their threads make the same calls.
struct Cluster {
    Shared &shared;
    const int size, rank = blockIdx.x & (size - 1);
    u32 exchanges = 0;

    INLINE Cluster(const Step &s) : shared(*(Shared *)shared_memory()), size(CLUSTERS ? s.cluster : 1) {
#if CLUSTERS
        if (size == 1)
            return;
        if (threadIdx.x < 2) {
            barrier_init(shared_address(shared.barriers + threadIdx.x), 1);
            barrier_init_fence();
        }
        __syncthreads();
        cluster_arrive();
        cluster_wait();
#endif
    }

    // Joins this thread's value with those of its namesakes in the other blocks, in the order of their ranks.
    template <typename Operation, typename T> INLINE T join(T value) {
#if CLUSTERS
        if (size == 1)
            return value;
        const u32 turn = exchanges % 2, parity = exchanges / 2 % 2, barrier = shared_address(shared.barriers + turn);
        exchanges++;
        if (threadIdx.x == 0)
            barrier_arrive_expecting(barrier, size * THREADS * sizeof(T));
        T four[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            four[i] = __shfl_sync(ALL_LANES, value, threadIdx.x % WARP / 4 * 4 + i);
        const u32 place = shared_address(shared.inboxes[turn][rank] + threadIdx.x / 4 * 4);
        for (int receiver = threadIdx.x % 4; receiver < size; receiver += 4)
            cluster_send(cluster_address(place, receiver), four, cluster_address(barrier, receiver));
        barrier_wait(barrier, parity);
        value = reinterpret<T>(shared.inboxes[turn][0][threadIdx.x]);
        for (int sender = 1; sender < size; sender++)
            value = Operation::join(value, reinterpret<T>(shared.inboxes[turn][sender][threadIdx.x]));
#endif
        return value;
    }
};

// An integer that rises as the score falls. Applied to its own result, it gives the score's bits back.
INLINE u32 flipped(u32 bits) {
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

template <typename Visit>
INLINE void for_each_vector(const Cluster &cluster, const Element *row, int length, Visit visit) {
#pragma unroll 4
    for (int first = (cluster.rank * THREADS + threadIdx.x) * WIDTH; first < length;
         first += cluster.size * THREADS * WIDTH)
        visit(load_vector<WIDTH>(row + first));
}

template <typename Visit>
INLINE void for_each_score(const Cluster &cluster, const Element *row, int length, Visit visit) {
    for_each_vector(cluster, row, length, [&](const Vector<Element, WIDTH> &scores) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            visit(scores[i] + 0.0f); // -0 ties with 0
    });
}

// Going down from the greatest score, the one at which the weights come to `share` of their total, or to `wanted`.
template <typename Weigh>
INLINE float score_at(Cluster &cluster, const Element *row, int length, float share, u32 wanted, Weigh weigh) {
    Shared &shared = cluster.shared;
    u32 found = 0;
    for (int known = 0; known < BITS; known += DIGIT) {
        const auto own_copy = [&](int i) -> u32 & { return shared.bins[threadIdx.x][(threadIdx.x / 2 + i) % COPIES]; };
        for (int i = 0; i < COPIES; i++)
            own_copy(i) = 0;
        if (threadIdx.x == 0)
            shared.digit = shared.still_wanted = 0;
        __syncthreads();
        for_each_score(cluster, row, length, [&](float score) {
            const u32 key = flipped(__float_as_uint(score));
            if (((key ^ found) & ~(~0u >> known)) == 0)
                atomicAdd(&shared.bins[key << known >> (32 - DIGIT)][threadIdx.x % COPIES], weigh(score));
        });
        __syncthreads();
        u32 own = 0;
        for (int i = 0; i < COPIES; i++)
            own += own_copy(i);
        own = cluster.join<Add>(own);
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

template <typename Operation> INLINE float over_row(Cluster &cluster, float value, float identity) {
    float *slots = (float *)cluster.shared.slots;
    return cluster.join<Operation>(block_prefix<Operation, THREADS / WARP, float>(value, identity, slots).total);
}

INLINE float nucleus(Cluster &cluster, const Element *row, int length, float temperature, float top_p, float least) {
    const float sharpness = 1 / temperature;
    float top = fmaxf(least, -0x1.fffffep127f), total = 0; // a thread's own so far, and then the row's
    const auto weight = [&](float score) { return score >= least ? fast_exp((score - top) * sharpness) : 0.0f; };
    const auto raise_top = [&](float higher) {
        total *= fast_exp((top - higher) * sharpness);
        top = higher;
    };
    for_each_vector(cluster, row, length, [&](const Vector<Element, WIDTH> &scores) {
        float higher = top;
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            higher = fmaxf(higher, scores[i]);
        raise_top(higher);
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            total += weight(scores[i]);
    });
    raise_top(over_row<Maximum>(cluster, top, least));
    const float scale = WHOLE / over_row<Add>(cluster, total, 0);
    return score_at(cluster, row, length, top_p, 0, [&](float score) { return (u32)(weight(score) * scale + 0.5f); });
}

INLINE void run(const Step &s) {
    let_next_start();
    Cluster cluster(s);
    const index_t number = blockIdx.x / cluster.size;
    wait_for_previous();
    if (number >= s.rows)
        return;
    const Element *row = s.scores + number * s.length;
    const f32 *settings = s.settings + 3 * number;
    const float temperature = widen(settings[0]), top_k = widen(settings[1]), top_p = widen(settings[2]);
    float least = -__uint_as_float(0x7f800000);
    if (temperature > 0 && top_k >= 1 && top_k < s.length)
        least = score_at(cluster, row, s.length, 0, (u32)top_k, [](float) { return 1u; });
    if (temperature > 0 && top_p < 1)
        least = fmaxf(least, nucleus(cluster, row, s.length, temperature, top_p, least));
    if (threadIdx.x == 0 && cluster.rank == 0)
        s.cutoffs[number] = narrow<f32>(least);
}
