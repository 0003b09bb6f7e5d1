// Several maps, each on a range of the threads. The generated `pieces` finds a thread's map, and waits.

INLINE void run(const Step &s) {
    let_next_start();
    s.pieces((index_t)blockIdx.x * THREADS + (index_t)threadIdx.x);
}
