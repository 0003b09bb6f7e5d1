// Makes a product's stores from the sums that a library has left in `s.sums`, WIDTH columns to a thread.
#include "prelude.cuh"

INLINE void run(const Step &s) {
    constexpr u32 PIECES = Step::columns / WIDTH;
    const u32 piece = blockIdx.x * blockDim.x + threadIdx.x;
    wait_for_previous();
    let_next_start();
    if (piece / PIECES >= (u32)s.rows)
        return;
    const auto stored = load_vector<WIDTH>(s.sums + piece * WIDTH);
    float sums[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        sums[i] = stored[i];
    s.store(0, piece / PIECES, piece % PIECES * WIDTH, sums);
}
