// A running sum or product with a thread for each line.

constexpr int EACH = 8; // loads in flight

INLINE void run(const Step &s) {
    let_next_start();
    const index_t line = (index_t)blockIdx.x * THREADS + threadIdx.x;
    wait_for_previous();
    if (line >= s.lines)
        return;
    const index_t base = line / s.inner * s.length * s.inner + line % s.inner;
    ClassOf<Element> running = IDENTITY;
    for (index_t first = 0; first < s.length; first += EACH) {
        Element elements[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            elements[i] = s.input[base + minimum<index_t>(first + i, s.length - 1) * s.inner];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            running = Operation::join(running, widen(elements[i]));
            if (first + i < s.length)
                s.output[base + (first + i) * s.inner] = narrow<Element>(running);
        }
    }
}
