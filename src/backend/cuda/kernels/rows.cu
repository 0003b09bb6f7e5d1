// A map with a team of MEMBERS threads for each row, and TEAMS teams in a block. The generated `work` waits for the
// previous kernel once it has fetched its constants. A team past the end repeats the last row and stores nothing.
#include "team.cuh"

INLINE void run(const Step &s) {
    let_next_start();
    const int thread = threadIdx.x;
    const int member = STRIDE == 1 ? thread % MEMBERS : thread / STRIDE;
    const index_t first = (index_t)blockIdx.x * TEAMS;
    const index_t row = first + (STRIDE == 1 ? thread / MEMBERS : thread % STRIDE);
    if (first >= s.rows) {
        wait_for_previous();
        return;
    }
    Team<MEMBERS, STRIDE, EXCHANGE_BYTES> team = {shared_memory()};
    s.work(minimum<index_t>(row, s.rows - 1), member, row < s.rows, team, [] { wait_for_previous(); });
}
