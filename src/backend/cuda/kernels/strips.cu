// A map with a warp for each strip of a row.

INLINE void run(const Step &s) {
    let_next_start();
    const index_t strip = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    wait_for_previous();
    if (strip < s.strips)
        s.work(strip, threadIdx.x % WARP);
}
