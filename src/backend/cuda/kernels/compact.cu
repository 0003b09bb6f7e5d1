// The positions of the true elements. They are cut into `parts`, at most one for each thread, and a block takes one.
// If there are several, a launch with `totalling` set first counts each.
#include "prefix.cuh"

constexpr int EACH = 16;

// A bit for each of the elements from `first`.
INLINE u32 load_flags(const Step &s, index_t first) {
    u32 flags = 0;
    if (first + EACH <= s.length) {
        const Vector<boolean, EACH> vector = load_vector<EACH>(s.input + first);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            flags |= (u32)vector[i] << i;
    } else {
        for (int i = 0; first + i < s.length; i++)
            flags |= (u32)widen(s.input[first + i]) << i;
    }
    return flags;
}

INLINE void run(const Step &s) {
    let_next_start();
    const index_t part = blockIdx.x, stretch = ceil_div(s.length, s.parts * THREADS * EACH) * THREADS * EACH;
    const index_t end = minimum((part + 1) * stretch, s.length);
    wait_for_previous();
    i64 *totals = (i64 *)s.totals, carried = 0;
    if (!s.totalling && part > 0)
        carried = block_prefix<Add, THREADS / WARP, i64>(threadIdx.x < part ? totals[threadIdx.x] : 0, 0,
                                                         (i64 *)shared_memory())
                      .total;

    for (index_t start = part * stretch; start < end; start += THREADS * EACH) {
        const index_t first = start + threadIdx.x * EACH;
        u32 flags = load_flags(s, first);
        const Prefix<int> prefix = block_prefix<Add, THREADS / WARP, int>(__popc(flags), 0, (int *)shared_memory());
        for (i64 at = carried + prefix.before; flags && !s.totalling; flags &= flags - 1)
            s.output[at++] = first + __ffs(flags) - 1;
        carried += prefix.total;
    }
    if (threadIdx.x == 0 && (s.totalling || part == s.parts - 1))
        *(s.totalling ? totals + part : s.count) = carried;
}
