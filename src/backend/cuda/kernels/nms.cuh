// A box is kept if no kept box before it overlaps it. A block decides a tile of THREADS boxes, a thread for each.
// Boxes are (low y, low x, high y, high x).
#pragma once

constexpr int WARPS = THREADS / WARP;

INLINE index_t boxes_in(const Step &s, index_t group) {
    return (index_t)maximum<i64>(minimum<i64>(s.counts[group], s.length), 0);
}

// Only boxes of one label suppress each other. `at` counts boxes over all groups.
INLINE i32 label_of(const Step &s, index_t at) {
#if LABELLED
    return s.labels[at];
#else
    return 0;
#endif
}

// Keeps the bits of `word` for those of the 32 boxes from `first` that have the label.
INLINE u32 with_label(const Step &s, u32 word, index_t first, i32 label) {
    for (u32 rest = LABELLED ? word : 0; rest; rest &= rest - 1) {
        const int i = __ffs(rest) - 1;
        word &= ~((u32)(label_of(s, first + i) != label) << i);
    }
    return word;
}

// ---- Overlaps ----

INLINE float area_of(float4 box) {
    return unfused_product(box.z - box.x, box.w - box.y);
}

INLINE bool overlaps(float4 a, float4 b, float threshold) {
    const float height = fminf(a.z, b.z) - fmaxf(a.x, b.x), width = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    if (!(height > 0 && width > 0))
        return false;
    const float common = unfused_product(height, width);
    return common / (area_of(a) + area_of(b) - common) > threshold;
}

// A bit for each of the first `count` of 32 boxes that `box` overlaps. Few even touch it, so that is asked first.
INLINE u32 overlap_word(float4 box, const float4 *others, int count, float threshold) {
    u32 touching = 0, word = 0;
#pragma unroll
    for (int i = 0; i < WARP; i++) {
        const float4 other = others[i];
        if ((other.x < box.z) & (box.x < other.z) & (other.y < box.w) & (box.y < other.w))
            touching |= 1u << i;
    }
    for (touching &= count < WARP ? (1u << count) - 1 : ~0u; touching; touching &= touching - 1) {
        const int i = __ffs(touching) - 1;
        word |= (u32)overlaps(others[i], box, threshold) << i;
    }
    return word;
}

// ---- Deciding a tile ----

struct Rounds {
    u32 guesses[2][WARPS];
    int changed[3]; // a round sets one, reads it after its barrier, and clears the next
};

// Gives the tile's kept boxes, a word for each warp. A box is `alive` if earlier tiles spare it, and `words` are its
// overlaps in its own. All threads apply the rule to the last round's answers until nothing changes: a round settles
// at least one more link of the longest chain of overlaps, and real chains are short.
INLINE const u32 *settle(Rounds &rounds, bool alive, const u32 (&words)[WARPS]) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 guess = __ballot_sync(ALL_LANES, alive);
    if (lane == 0)
        rounds.guesses[0][warp] = guess;
    if (threadIdx.x == 0)
        rounds.changed[0] = 0;
    __syncthreads();
    for (int round = 0;; round++) {
        u32 suppressors = 0;
#pragma unroll
        for (int word = 0; word < WARPS; word++)
            suppressors |= words[word] & rounds.guesses[round % 2][word];
        const u32 next = __ballot_sync(ALL_LANES, alive && !suppressors);
        if (lane == 0)
            rounds.guesses[(round + 1) % 2][warp] = next;
        if (lane == 0 && next != guess)
            atomicOr(&rounds.changed[round % 3], 1);
        if (threadIdx.x == 0)
            rounds.changed[(round + 1) % 3] = 0;
        guess = next;
        __syncthreads();
        if (!rounds.changed[round % 3])
            return rounds.guesses[(round + 1) % 2];
    }
}

INLINE bool is_kept(const u32 *answers) {
    return answers[threadIdx.x / WARP] >> threadIdx.x % WARP & 1;
}

// The boxes that a tile keeps before this thread's own. Like the next, it is called by whole warps.
INLINE int kept_before(const u32 *answers) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    return warp_reduce<Add>(lane < warp ? __popc(answers[lane]) : 0) + __popc(answers[warp] & ((1u << lane) - 1));
}

INLINE int kept_in(const u32 *answers) {
    return warp_reduce<Add, WARPS>(__popc(answers[threadIdx.x % WARPS]));
}
