// Leaves in `owners`, which starts as zeros, 1 + the last writer of each slice.

INLINE void run(const Step &s) {
    let_next_start();
    const index_t writer = (index_t)blockIdx.x * THREADS + threadIdx.x;
    wait_for_previous();
    if (writer >= s.writers)
        return;
    const index_t slice = s.target(writer);
    if (slice < s.slices)
        atomicMax(s.owners + slice, (Unsigned<sizeof(index_t)>)writer + 1);
}
