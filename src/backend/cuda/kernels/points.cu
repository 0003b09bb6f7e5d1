// A map with a thread for each vector of WIDTH points, UNROLL times over. Vectors are counted along rows of
// `row_vectors`. With HAS_TAIL there is one row, whose last few points the first threads take one each.

INLINE void run(const Step &s) {
    let_next_start();
    const index_t first = (index_t)blockIdx.x * (THREADS * UNROLL) + (index_t)threadIdx.x;
    index_t row[UNROLL], column[UNROLL];
    bool inside[UNROLL];
    Step::point_inputs in[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
        // A thread past the end loads the last vector again, which keeps branches from between the loads.
        inside[i] = first + i * THREADS < s.vectors;
        const index_t position = minimum<index_t>(first + i * THREADS, s.vectors - 1);
        row[i] = s.row_of(position);
        column[i] = (position - row[i] * s.row_vectors) * WIDTH;
        if (inside[0])
            s.point_fetch_early(row[i], column[i], in[i]);
    }
    wait_for_previous();
    if (inside[0]) {
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            s.point_fetch_late(row[i], column[i], in[i]);
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            if (inside[i])
                s.point_finish(row[i], column[i], in[i]);
    }
#if HAS_TAIL
    if (first < s.length - s.vectors * WIDTH)
        s.single(s.vectors * WIDTH + first);
#endif
}
