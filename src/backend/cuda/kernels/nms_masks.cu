// Decides from the masks of nms_overlaps.cu, with a block for each tile. All blocks read their masks at once, and only
// the answers pass from one to the next.
//
// They pass on a group's board, which starts as zeros: a count of the tiles that blocks have taken, then each word of
// answers with POSTED above it. A block waits only for tiles that were taken before its own, so it cannot wait for
// ever.
#include "nms.cuh"

constexpr u64 POSTED = 1ull << 32;

struct Shared {
    u32 earlier[2][WARPS]; // successive tiles take turns, so that one barrier each is enough
    Rounds rounds;
    int tile;
};

// A box's overlaps with the first `count` words of a tile.
INLINE void load_words(const Step &s, const u32 *masks, int tile, int count, u32 (&words)[WARPS]) {
    masks += tile * WARPS * s.length;
#pragma unroll
    for (int word = 0; word < WARPS; word++, masks += s.length)
        words[word] = word < count ? *masks : 0;
}

INLINE const u32 *await_answers(Shared &shared, const volatile u64 *posts, int tile) {
    if (threadIdx.x < WARPS) {
        u64 post = 0;
        while (post < POSTED)
            post = posts[tile * WARPS + threadIdx.x];
        shared.earlier[tile % 2][threadIdx.x] = (u32)post;
    }
    __syncthreads();
    return shared.earlier[tile % 2];
}

// Once `most` are kept a tile posts nothing, and no later one asks.
INLINE bool decide(const Step &s, Shared &shared, index_t group, volatile u64 *posts) {
    const int tile = shared.tile;
    const index_t count = boxes_in(s, group), box = tile * THREADS + threadIdx.x;
    if (tile * THREADS >= count)
        return false;
    const u32 *masks = s.masks + (group * ceil_div<index_t>(s.length, WARP) * s.length + box);
    i64 room = *s.most;
    bool alive = box < count;
    u32 own[WARPS];
    load_words(s, masks, tile, alive ? threadIdx.x / WARP + 1 : 0, own);
    for (int earlier = 0; earlier < tile && room > 0; earlier++) {
        u32 words[WARPS], suppressors = 0;
        load_words(s, masks, earlier, alive ? WARPS : 0, words);
        const u32 *answers = await_answers(shared, posts, earlier);
#pragma unroll
        for (int word = 0; word < WARPS; word++)
            suppressors |= words[word] & answers[word];
        alive &= !suppressors;
        room -= kept_in(answers);
    }
    if (room <= 0)
        return false;
    const u32 *answers = settle(shared.rounds, alive, own);
    if (threadIdx.x < WARPS)
        posts[tile * WARPS + threadIdx.x] = POSTED | answers[threadIdx.x];
    return kept_before(answers) < room && is_kept(answers);
}

INLINE void run(const Step &s) {
    let_next_start();
    Shared &shared = *(Shared *)shared_memory();
    const index_t group = blockIdx.x;
    wait_for_previous();
    if (group >= s.groups)
        return;
    u64 *board = s.boards + group * s.board_size;
    if (threadIdx.x == 0)
        shared.tile = (int)atomicAdd(board, 1ull);
    __syncthreads();
    const bool keep = decide(s, shared, group, board + 1);
    const index_t box = shared.tile * THREADS + threadIdx.x;
    if (box < s.length)
        s.output[group * s.length + box] = narrow<boolean>(keep);
}
