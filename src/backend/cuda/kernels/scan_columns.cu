// A running sum or product of lines that lie side by side. A block takes WARP of them, and each of its warps a stretch.

constexpr int EACH = 16, WARPS = THREADS / WARP; // elements in a stretch

INLINE void run(const Step &s) {
    typedef ClassOf<Element> Value;
    let_next_start();
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const index_t own = (index_t)blockIdx.x * WARP + lane, line = minimum<index_t>(own, s.lines - 1);
    wait_for_previous();
    if (own - lane >= s.lines)
        return;
    const index_t base = line / s.inner * s.length * s.inner + line % s.inner;
    Value carried = IDENTITY;
    for (index_t start = 0, turn = 0; start < s.length; start += WARPS * EACH, turn ^= 1) {
        const index_t first = start + warp * EACH;
        Value values[EACH], *totals = (Value *)shared_memory() + turn * THREADS + lane;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            values[i] = widen(s.input[base + minimum<index_t>(first + i, s.length - 1) * s.inner]);
#pragma unroll
        for (int i = 1; i < EACH; i++)
            values[i] = Operation::join(values[i - 1], values[i]);
        totals[warp * WARP] = values[EACH - 1];
        __syncthreads();
        Value before = carried;
#pragma unroll
        for (int other = 0; other < WARPS; other++) {
            before = other == warp ? carried : before;
            carried = Operation::join(carried, totals[other * WARP]);
        }
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (first + i < s.length && own < s.lines)
                s.output[base + (first + i) * s.inner] = narrow<Element>(Operation::join(before, values[i]));
    }
}
