// Makes a product's stores from the sums that a library has left in `s.sums`, WIDTH columns to a thread.
// With CHECKS_SUMS the library has narrowed them itself, so an infinite one counts as an overflow.
#include "formulas.cuh"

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
#if CHECKS_SUMS
    bool infinite = false;
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        infinite |= fabsf(sums[i]) == infinity();
    if (infinite)
        report_overflow(s.flags, s.blame);
#endif
    s.store(0, piece / PIECES, piece % PIECES * WIDTH, sums);
}
