// The tiles of QUERIES queries in one row of the batch. With pages a tile stays in its run, and runs of up to
// s.longest_short_run queries are left to attention_grouped.cu.
#pragma once

#include "prefix.cuh"

// From `first` on, and not as far as `end`. Past the last tile `end` is 0, and `first` is how many tiles there are.
struct QueryTileRange {
    index_t first, end;
};

// A whole warp calls these.
INLINE QueryTileRange find_query_tile(const Step &s, index_t number) {
#if PAGED
    index_t before = 0;
#pragma unroll 1
    for (index_t base = 0; base < s.runs; base += WARP) {
        const index_t run = minimum<index_t>(base + threadIdx.x % WARP, s.runs);
        const index_t first = s.run_start(run), end = s.run_start(minimum<index_t>(run + 1, s.runs));
        const index_t tiles = end - first > s.longest_short_run ? ceil_div<index_t>(end - first, QUERIES) : 0;
        const index_t through = before + warp_prefix<Add>(tiles);
        if (const int found = __ffs(__ballot_sync(ALL_LANES, through > number)))
            return {__shfl_sync(ALL_LANES, first + (number - (through - tiles)) * QUERIES, found - 1),
                    __shfl_sync(ALL_LANES, end, found - 1)};
        before = __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    return {before, 0};
#else
    return {number * QUERIES, s.queries};
#endif
}

INLINE index_t count_query_tiles(const Step &s) {
    return PAGED ? find_query_tile(s, 1 << 30).first : ceil_div<index_t>(s.queries, QUERIES);
}
