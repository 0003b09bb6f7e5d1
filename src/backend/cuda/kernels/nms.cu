// A block decides a group's boxes, a tile of THREADS at a time, a thread for each. A box is kept if no kept box before
// it overlaps it. Within a tile all threads apply that rule to the last round's answers until nothing changes: a round
// settles at least one more link of the longest chain of overlaps, and real chains are short.
//
// With MASKS the overlaps come from nms_overlaps.cu. Without, the block computes them, and lists the kept boxes in the
// workspace.
#include "nms.cuh"

constexpr int WARPS = THREADS / WARP;

struct Shared {
    u32 guesses[2][WARPS];
    int changed[3]; // a round sets one, reads it after its barrier, and clears the next
#if MASKS
    u32 kept[MOST_BOXES / WARP];
#else
    float4 tile[THREADS];
#endif
};

// Whether the box survives the earlier tiles; fills `words` with its overlaps in its own.
INLINE bool load_overlaps(const Step &s, Shared &shared, index_t start, index_t count, i64 kept, u32 (&words)[WARPS]) {
    const index_t group = blockIdx.x, box = start + threadIdx.x;
    const int warp = threadIdx.x / WARP;
    bool alive = box < count;
#if MASKS
    const u32 *masks = (const u32 *)s.scratch + group * ceil_div<index_t>(s.length, WARP) * s.length + box;
    u32 suppressors = 0;
    if (alive) {
#pragma unroll 16
        for (int word = 0; word < start / WARP; word++)
            suppressors |= masks[word * s.length] & shared.kept[word];
    }
    alive &= !suppressors;
#pragma unroll
    for (int word = 0; word < WARPS; word++)
        words[word] = alive && word <= warp ? masks[(start / WARP + word) * s.length] : 0;
#else
    const float4 own = ((const float4 *)s.boxes)[group * s.length + minimum(box, count - 1)];
    const float4 *list = (const float4 *)s.scratch + group * s.length;
    const float threshold = *s.threshold;
    shared.tile[threadIdx.x] = own;
    __syncthreads();
    for (i64 i = 0; i < kept && alive; i++)
        alive = !overlaps(list[i], own, threshold);
#pragma unroll 1
    for (int word = 0; word <= warp; word++) {
        const u32 bits = alive ? overlap_word(own, shared.tile + word * WARP, threadIdx.x - word * WARP, threshold) : 0;
#pragma unroll
        for (int i = 0; i < WARPS; i++)
            words[i] = i == word ? bits : word ? words[i] : 0;
    }
#endif
    return alive;
}

// Gives the tile's kept boxes, a word for each warp.
INLINE const u32 *settle(Shared &shared, bool alive, const u32 (&words)[WARPS]) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 guess = __ballot_sync(ALL_LANES, alive);
    if (lane == 0)
        shared.guesses[0][warp] = guess;
    if (threadIdx.x == 0)
        shared.changed[0] = 0;
    __syncthreads();
    for (int round = 0;; round++) {
        u32 suppressors = 0;
#pragma unroll
        for (int word = 0; word < WARPS; word++)
            suppressors |= words[word] & shared.guesses[round % 2][word];
        const u32 next = __ballot_sync(ALL_LANES, alive && !suppressors);
        if (lane == 0)
            shared.guesses[(round + 1) % 2][warp] = next;
        if (lane == 0 && next != guess)
            atomicOr(&shared.changed[round % 3], 1);
        if (threadIdx.x == 0)
            shared.changed[(round + 1) % 3] = 0;
        guess = next;
        __syncthreads();
        if (!shared.changed[round % 3])
            return shared.guesses[(round + 1) % 2];
    }
}

__device__ __forceinline__ void run(const Step &s) {
    let_next_start();
    Shared &shared = *(Shared *)shared_memory();
    const index_t group = blockIdx.x;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    wait_for_previous();
    if (group >= s.groups)
        return;
    const index_t count = boxes_in(s, group);
    const i64 most = *s.most;
    boolean *output = s.output + group * s.length;
    i64 kept = 0;
    index_t start = 0;
    for (; start < count && kept < most; start += THREADS) {
        u32 words[WARPS];
        const bool alive = load_overlaps(s, shared, start, count, kept, words);
        const u32 *answers = settle(shared, alive, words);
        const i64 rank = kept + warp_reduce<Add>(lane < warp ? __popc(answers[lane]) : 0) +
                         __popc(answers[warp] & ((1u << lane) - 1));
        const bool keep = answers[warp] >> lane & 1;
        if (start + threadIdx.x < s.length)
            output[start + threadIdx.x] = narrow<boolean>(keep && rank < most);
#if MASKS
        if (lane == 0)
            shared.kept[start / WARP + warp] = answers[warp];
#else
        if (keep)
            ((float4 *)s.scratch)[group * s.length + rank] = shared.tile[threadIdx.x];
#endif
        kept += warp_reduce<Add>(lane < WARPS ? __popc(answers[lane]) : 0);
        __syncthreads();
    }
    for (index_t box = start + threadIdx.x; box < s.length; box += THREADS)
        output[box] = narrow<boolean>(false);
}
