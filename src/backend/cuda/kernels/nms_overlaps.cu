// For each box, a bit for each earlier box that it overlaps: masks[group][word][box]. A block takes THREADS boxes
// against THREADS others.
#include "nms.cuh"

__device__ __forceinline__ void run(const Step &s) {
    let_next_start();
    float4 *others = (float4 *)shared_memory();
    const index_t group = blockIdx.x, first_other = blockIdx.z * THREADS, box = blockIdx.y * THREADS + threadIdx.x;
    wait_for_previous();
    if (group >= s.groups || blockIdx.z > blockIdx.y)
        return;
    const index_t count = boxes_in(s, group);
    if (blockIdx.y * THREADS >= count)
        return;
    const float4 *boxes = (const float4 *)s.boxes + group * s.length;
    others[threadIdx.x] = boxes[minimum<index_t>(first_other + threadIdx.x, count - 1)];
    const float4 own = boxes[minimum(box, count - 1)];
    const float threshold = *s.threshold;
    __syncthreads();
    u32 *masks = (u32 *)s.scratch + group * ceil_div<index_t>(s.length, WARP) * s.length;
    for (int at = 0; at < THREADS && first_other + at <= box && box < count; at += WARP)
        masks[(first_other + at) / WARP * s.length + box] =
            overlap_word(own, others + at, (int)minimum<index_t>(box - first_other - at, WARP), threshold);
}
