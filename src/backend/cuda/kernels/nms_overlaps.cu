// For each box, a bit for each earlier box that it overlaps: masks[group][word][box]. A block takes THREADS boxes
// against THREADS others. A group's first block also clears its board for nms_masks.cu.
#include "nms.cuh"

INLINE void run(const Step &s) {
    let_next_start();
    float4 *others = (float4 *)shared_memory();
    const index_t group = blockIdx.x, first_other = blockIdx.z * THREADS, box = blockIdx.y * THREADS + threadIdx.x;
    wait_for_previous();
    if (group >= s.groups || blockIdx.z > blockIdx.y)
        return;
    for (index_t i = threadIdx.x; i < s.board_size && blockIdx.y == 0; i += THREADS)
        s.boards[group * s.board_size + i] = 0;
    const index_t count = boxes_in(s, group);
    if (blockIdx.y * THREADS >= count)
        return;
    const float4 *boxes = (const float4 *)s.boxes + group * s.length;
    others[threadIdx.x] = boxes[minimum<index_t>(first_other + threadIdx.x, count - 1)];
    const float4 own = boxes[minimum(box, count - 1)];
    const float threshold = *s.threshold;
    __syncthreads();
    u32 *masks = s.masks + group * ceil_div<index_t>(s.length, WARP) * s.length;
    const i32 label = label_of(s, group * s.length + minimum(box, count - 1));
    for (int at = 0; at < THREADS && first_other + at <= box && box < count; at += WARP) {
        const u32 word = overlap_word(own, others + at, (int)minimum<index_t>(box - first_other - at, WARP), threshold);
        masks[(first_other + at) / WARP * s.length + box] =
            with_label(s, word, group * s.length + first_other + at, label);
    }
}
