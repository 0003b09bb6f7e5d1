// Merges each FAN_IN sorted runs into one. An entry's new rank is the number of smaller entries in all of them, found
// by bisection. A block ranks a warp's width of neighbouring entries, whose searches take nearly the same path, and
// its warps share out the runs.
#include "sort.cuh"

constexpr int WARPS = THREADS / WARP, SEARCHES = FAN_IN / WARPS;

struct Group {
    const Ranked *entries;
    index_t length, run, kept;

    INLINE index_t count_in(int member) const {
        return (index_t)maximum<i64>(minimum<i64>(length - (i64)member * run, minimum(run, kept)), 0);
    }
};

// Whether `kept` entries are sure to come before `entry`: so they do if each full run has its share of them.
INLINE bool is_beyond_reach(const Group &group, Ranked entry) {
    const int full = (int)minimum<index_t>(group.length / group.run, FAN_IN);
    const index_t share = full ? ceil_div<index_t>(group.kept, full) : 0;
    if (!full || share > group.run)
        return false;
    bool beyond = true;
    for (int member = threadIdx.x % WARP; member < full; member += WARP)
        beyond &= group.entries[member * group.run + share - 1] < entry;
    return __ballot_sync(ALL_LANES, beyond) == ALL_LANES;
}

INLINE index_t count_smaller(const Group &group, Ranked entry, int warp) {
    index_t smaller[SEARCHES] = {}, counts[SEARCHES], total = 0, step = 1;
#pragma unroll
    for (int i = 0; i < SEARCHES; i++)
        counts[i] = group.count_in(i * WARPS + warp);
    while (step <= counts[0] / 2)
        step *= 2;
    for (; step; step /= 2) {
        Ranked probes[SEARCHES];
#pragma unroll
        for (int i = 0; i < SEARCHES; i++)
            probes[i] = smaller[i] + step <= counts[i]
                            ? group.entries[(i * WARPS + warp) * group.run + smaller[i] + step - 1]
                            : entry;
#pragma unroll
        for (int i = 0; i < SEARCHES; i++)
            smaller[i] += probes[i] < entry ? step : 0;
    }
#pragma unroll
    for (int i = 0; i < SEARCHES; i++)
        total += smaller[i];
    return total;
}

INLINE void run(const Step &s) {
    let_next_start();
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const index_t runs = maximum<index_t>(ceil_div<i64>(s.length, s.run), 1);
    const index_t pieces = maximum<index_t>(ceil_div<index_t>(minimum(s.run, s.kept), WARP), 1);
    const index_t own = blockIdx.x % runs, first = blockIdx.x / runs % pieces * WARP, row = blockIdx.x / runs / pieces;
    const index_t start = own / FAN_IN * FAN_IN * s.run;
    wait_for_previous();
    if (row >= s.rows)
        return;
    const Group group = {(const Ranked *)s.input + row * s.length + start, s.length - start, s.run, s.kept};
    const index_t count = group.count_in(own % FAN_IN);
    const Ranked *mine = group.entries + own % FAN_IN * s.run;
    if (first >= count || is_beyond_reach(group, mine[first]))
        return;

    const Ranked entry = mine[minimum<index_t>(first + lane, count - 1)];
    index_t *shares = (index_t *)shared_memory();
    shares[threadIdx.x] = count_smaller(group, entry, warp);
    __syncthreads();
    if (warp != 0 || first + lane >= count)
        return;
    index_t rank = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++)
        rank += shares[other * WARP + lane];
    if (rank < s.kept)
        put_entry(s, row, start, rank, entry);
}
