/* What a build makes and an engine file holds. */
#ifndef PC_IR_PROGRAM_H
#define PC_IR_PROGRAM_H

#include <stdatomic.h>

#include "ir/graph.h"
#include "ir/tactic.h"

/* Those of a model's nodes, and of the values that they read and make, in an order that its key fixes. */
typedef struct pc_names {
    pc_strings nodes, values;
} pc_names;

typedef struct pc_program {
    const char *target; /* "cpu", "mirror" or an architecture */
    bool ptx;
    pc_ports inputs, outputs;
    pc_metadata metadata;
    PC_VEC(pc_plan *) plans;     /* flattened; a request takes the first that serves it */
    PC_VEC(pc_kernel *) kernels; /* those that the plans' tactics launch */
    /* Once loaded from a file, the `data` of every constant lies in `weights` at a multiple of 256
     * bytes, and constants with equal bytes, in any plan, share them. */
    pc_bytes weights;
    struct pc_preparation *preparation; /* ir/preparation.h; NULL if no weight has a name */

    /* Set after the build, by whoever writes the file. */
    pc_names names;
    bool independent_rows; /* build/independent_rows.h */
} pc_program;

/* An engine's counters, which its build and its contexts add to. */
typedef struct pc_stats {
    atomic_llong builds, cache_hits, cache_misses, kernels_compiled, tactics_timed;
    atomic_llong runs, runs_out_of_range, wide_runs, graph_captures, graph_replays, graph_evictions;
    atomic_llong launches_direct, launches_replayed, host_waits, weight_swaps;
    atomic_llong weight_bytes, working_bytes, live_graphs; /* now, on the engine's device */
} pc_stats;

#endif
