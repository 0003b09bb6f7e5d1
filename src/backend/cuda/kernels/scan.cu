// A running sum or product. Each line is cut into `parts`, at most one for each thread, and a block takes one. If there
// are several, a launch with `totalling` set first finds the total of each.
#include "prefix.cuh"

typedef ClassOf<Element> Value;
constexpr int EACH = 4;

INLINE void run(const Step &s) {
    let_next_start();
    Value *slots = (Value *)shared_memory();
    const Value identity = IDENTITY;
    const index_t line = blockIdx.x / s.parts, part = blockIdx.x % s.parts;
    const index_t stretch = ceil_div(s.length, s.parts), end = minimum((part + 1) * stretch, s.length);
    wait_for_previous();
    if (line >= s.lines)
        return;
    const index_t base = line / s.inner * s.length * s.inner + line % s.inner;
    Value *totals = (Value *)s.totals + line * s.parts, carried = identity;
    if (!s.totalling && part > 0)
        carried = block_prefix<Operation, THREADS / WARP>(threadIdx.x < part ? totals[threadIdx.x] : identity, identity,
                                                          slots)
                      .total;

    for (index_t start = part * stretch; start < end; start += THREADS * EACH) {
        const index_t first = start + threadIdx.x * EACH;
        Value running[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            running[i] = first + i < end ? widen(s.input[base + (first + i) * s.inner]) : identity;
#pragma unroll
        for (int i = 1; i < EACH; i++)
            running[i] = Operation::join(running[i - 1], running[i]);
        const Prefix<Value> prefix = block_prefix<Operation, THREADS / WARP>(running[EACH - 1], identity, slots);
        const Value before = Operation::join(carried, prefix.before);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (!s.totalling && first + i < end)
                s.output[base + (first + i) * s.inner] = narrow<Element>(Operation::join(before, running[i]));
        carried = Operation::join(carried, prefix.total);
    }
    if (s.totalling && threadIdx.x == 0)
        totals[part] = carried;
}
