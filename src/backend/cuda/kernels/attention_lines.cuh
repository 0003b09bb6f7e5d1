// How attention_grouped.cu shares out its work. The heads that share keys, and a few tokens, are the 16 rows of one
// tile: a *line*. The keys of all lines are cut into *units*, which the blocks share out, so that work follows the
// true lengths whatever they are.
//
// Defines: GROUP, the heads that share keys; RUNS, the most that a row of the grid takes; MULTIPROCESSORS. s.cluster
// blocks are a cluster.
#pragma once

#include "attention_mask.cuh"
#include "prefix.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, UNIT = WARPS * KEYS, ROWS = QUERIES;
constexpr int HEADS = GROUP < ROWS ? GROUP : ROWS, TOKENS = ROWS / HEADS; // of a line
constexpr int SPLITS = ceil_div(GROUP, HEADS), SLICES = ceil_div<int>(Step::channels, CHANNELS);

// The queries of one sequence, and the keys that any of them sees.
struct Run {
    index_t first_unit, query, queries;
    KeyRange keys;
    index_t own_key; // of the first query

    // Queries that see no key still have results.
    INLINE index_t units_per_line() const {
        return maximum<index_t>(ceil_div<index_t>(keys.end - keys.first, UNIT), 1);
    }
};

// In shared memory.
struct RunTable {
    Run runs[RUNS];
    index_t slots[WARPS];
};

// A block's units. Empty ones come before each line. If the lines are kept apart, those pad it to whole blocks, so that
// no block has two. Otherwise there is one, which stands for the cost of starting a line.
struct Share {
    const Run *runs;
    index_t each, begin, end;
    index_t apart; // the units from one line to the next; 0 if lines are not kept apart

    INLINE index_t spacing(const Run &run) const {
        return apart ? apart : run.units_per_line() + 1;
    }
};

// A place among the units. A whole warp moves it.
struct Cursor {
    index_t unit, line_start, line_end;  // in units
    index_t batch, head, query, channel; // where the line starts
    index_t first_block, last_block;     // that share it
    int heads, tokens;
    KeyRange keys;
    const Run *run;

    INLINE void seek(const Step &s, const Share &share, index_t to);

    INLINE void advance(const Step &s, const Share &share) {
        if (++unit == line_end && unit < share.end)
            seek(s, share, unit);
    }

    INLINE index_t first_key(int warp) const {
        return keys.first + (unit - line_start) * UNIT + warp * KEYS;
    }

    // Rows that the line lacks repeat one that it has.
    INLINE bool has_row(int row) const {
        return row % HEADS < heads && row / HEADS < tokens;
    }

    INLINE Place place(int row) const {
        return {batch, head + minimum(row % HEADS, heads - 1), query + minimum(row / HEADS, tokens - 1)};
    }
};

INLINE index_t lines_per_token(const Step &s) {
    return s.heads / GROUP * SPLITS * SLICES;
}

INLINE index_t own_key(const Step &s, index_t batch, index_t query) {
#if APPENDS
    return s.own_key(batch, query);
#else
    return 0;
#endif
}

// Without pages each row of the batch is a run. A guess reads no tensor.
template <bool GUESS> INLINE Run read_run(const Step &s, index_t number) {
#if PAGED
    if (number >= s.runs)
        return {};
    const index_t query = s.run_start(number), queries = s.run_start(number + 1) - query;
    if (queries <= 0 || queries > s.longest_run)
        return {};
    return {0,
            query,
            queries,
            {keys_of(s, 0, 0, query).first, keys_of(s, 0, 0, query + queries - 1).end},
            own_key(s, 0, query)};
#else
    if (number >= s.batches)
        return {};
    if (GUESS)
        return {0, 0, s.queries, {0, s.keys}};
    Run run = {0, 0, s.queries, {s.keys, 0}, own_key(s, number, 0)};
#pragma unroll 1
    for (index_t query = 0; query < (RANGED ? s.queries : 1); query++) {
        const KeyRange own = keys_of(s, number, 0, query);
        run.keys = {minimum(run.keys.first, own.first), maximum(run.keys.end, own.end)};
    }
    return run;
#endif
}

// Gives each line blocks of its own, unless that leaves memory idle for longer than it saves. A block for each
// multiprocessor can start beside the kernel before, and a second one only after it.
INLINE void keep_lines_apart(const Step &s, Share &share, index_t lines, index_t units, index_t longest) {
    // In the time of a unit: a merge within a cluster, one through memory, and all that mixed shares add.
    constexpr int EXCHANGE = 1, MERGE = 4, MIXING = 6;
    if (!lines || lines > gridDim.x / s.cluster)
        return;
    const index_t early = minimum<u32>(gridDim.x, MULTIPROCESSORS);
    const index_t blocks = s.cluster > 1 ? s.cluster : maximum<index_t>(early / lines, 1);
    index_t each = ceil_div(longest, blocks);
    each = longest <= each + (s.cluster > 1 ? EXCHANGE : MERGE) ? longest : each;
    // Two blocks on each multiprocessor stream an eighth faster than one.
    const index_t mixed = units / MULTIPROCESSORS - units / (8 * MULTIPROCESSORS) + MIXING;
    const int blocks_together = lines > early ? 2 : 1; // on a multiprocessor, whose speed they share
    if (each * blocks_together > mixed)
        return;
    share.each = each;
    share.apart = each * blocks;
}

// Fills the table. The whole block calls it.
template <bool GUESS> INLINE Share find_share(const Step &s, RunTable &table) {
    constexpr int EACH = RUNS / THREADS;
    Run runs[EACH];
    index_t lines[EACH], own_lines = 0, own_units = 0, own_longest = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        runs[i] = read_run<GUESS>(s, blockIdx.y * RUNS + threadIdx.x * EACH + i);
        lines[i] = ceil_div<index_t>(runs[i].queries, TOKENS) * lines_per_token(s);
        own_lines += lines[i];
        own_units += lines[i] * (runs[i].units_per_line() + 1);
        own_longest = maximum(own_longest, runs[i].units_per_line());
    }
    const auto all_lines = block_prefix<Add, WARPS, index_t>(own_lines, 0, table.slots);
    const auto units = block_prefix<Add, WARPS, index_t>(own_units, 0, table.slots);
    const auto longest = block_prefix<Maximum, WARPS, index_t>(own_longest, 0, table.slots);
    Share share = {table.runs, ceil_div<index_t>(units.total, gridDim.x)};
    keep_lines_apart(s, share, all_lines.total, units.total, longest.total);

    index_t first_unit = share.apart ? all_lines.before * share.apart : units.before;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        runs[i].first_unit = first_unit;
        table.runs[threadIdx.x * EACH + i] = runs[i];
        first_unit += lines[i] * share.spacing(runs[i]);
    }
    __syncthreads();
    share.begin = blockIdx.x * share.each;
    share.end = minimum(share.apart ? all_lines.total * share.apart : units.total, share.begin + share.each);
    return share;
}

INLINE void Cursor::seek(const Step &s, const Share &share, index_t to) {
    int number = -1;
#pragma unroll
    for (int i = 0; i < RUNS; i += WARP)
        number += __popc(__ballot_sync(ALL_LANES, share.runs[i + threadIdx.x % WARP].first_unit <= to));
    run = share.runs + number;
    const index_t line = (to - run->first_unit) / share.spacing(*run), kind = line % lines_per_token(s);
    const int split = kind / SLICES % SPLITS;
    line_end = run->first_unit + (line + 1) * share.spacing(*run);
    line_start = line_end - run->units_per_line();
    first_block = (Unsigned<sizeof to>)line_start / share.each;
    last_block = (Unsigned<sizeof to>)(line_end - 1) / share.each;
    unit = maximum(to, line_start);
    batch = PAGED ? 0 : blockIdx.y * RUNS + number;
    head = kind / SLICES / SPLITS * GROUP + split * HEADS;
    query = run->query + line / lines_per_token(s) * TOKENS;
    channel = kind % SLICES * CHANNELS;
    heads = minimum(HEADS, GROUP - split * HEADS);
    tokens = minimum<index_t>(TOKENS, run->query + run->queries - query);
    keys = run->keys;
}
