// A block decides a group's tiles in turn. It computes the overlaps itself, and lists the boxes that it keeps.
#include "nms.cuh"

struct Shared {
    float4 tile[THREADS];
    Rounds rounds;
};

INLINE void find_overlaps(const float4 *tile, bool alive, float threshold, u32 (&words)[WARPS]) {
#pragma unroll 1
    for (int word = 0; word <= threadIdx.x / WARP; word++) {
        const u32 bits =
            alive ? overlap_word(tile[threadIdx.x], tile + word * WARP, threadIdx.x - word * WARP, threshold) : 0;
#pragma unroll
        for (int i = 0; i < WARPS; i++)
            words[i] = i == word ? bits : words[i];
    }
}

INLINE void run(const Step &s) {
    let_next_start();
    Shared &shared = *(Shared *)shared_memory();
    const index_t group = blockIdx.x;
    wait_for_previous();
    if (group >= s.groups)
        return;
    const index_t count = boxes_in(s, group);
    const i64 most = *s.most;
    const float threshold = *s.threshold;
    const float4 *boxes = (const float4 *)s.boxes + group * s.length;
    float4 *list = s.lists + group * s.length;
    i32 *list_labels = s.list_labels + group * s.length;
    boolean *output = s.output + group * s.length;
    i64 kept = 0;
    index_t box = threadIdx.x;
    for (; box - threadIdx.x < count && kept < most; box += THREADS) {
        const float4 own = shared.tile[threadIdx.x] = boxes[minimum(box, count - 1)];
        __syncthreads();
        const i32 label = label_of(s, group * s.length + minimum(box, count - 1));
        bool alive = box < count;
        for (i64 i = 0; i < kept && alive; i++)
            alive = !overlaps(list[i], own, threshold) || (LABELLED && list_labels[i] != label);
        u32 words[WARPS] = {};
        find_overlaps(shared.tile, alive, threshold, words);
#pragma unroll
        for (int i = 0; i < WARPS; i++)
            words[i] = with_label(s, words[i], group * s.length + box - threadIdx.x + i * WARP, label);
        const u32 *answers = settle(shared.rounds, alive, words);
        const i64 rank = kept + kept_before(answers);
        if (box < s.length)
            output[box] = narrow<boolean>(is_kept(answers) && rank < most);
        if (is_kept(answers))
            list[rank] = own;
        if (LABELLED && is_kept(answers))
            list_labels[rank] = label;
        kept += kept_in(answers);
        __syncthreads();
    }
    for (; box < s.length; box += THREADS)
        output[box] = narrow<boolean>(false);
}
