/* The parts of `reduce`: cases that are cut from a model, and trials of them. All of these raise. */
#ifndef PC_DEBUG_REDUCE_H
#define PC_DEBUG_REDUCE_H

#include "debug/tools.h"
#include "ir/plan.h"

typedef struct pc_case {
    const pc_model *model;
    precast_value **inputs; /* by input of the graph; NULL for one that is not bound */
} pc_case;

/* ---- inputs.c ---- */

/* Binds the setup's inputs, in place of any that the case has, and seeds those that are still missing. */
void pc_complete_case(pc_arena *arena, const pc_case *whole, const precast_reduce_setup *setup, int log_level);

/* ---- trial.c ---- */

typedef enum pc_failure {
    PC_NO_FAILURE,
    PC_BUILD_ERROR,
    PC_RUN_ERROR,
    PC_CRASH,
    PC_HANG,
    PC_NOT_FINITE,
    PC_MISMATCH,
    PC_JUDGED /* the caller's own judge says that it fails */
} pc_failure;

typedef struct pc_outcome {
    pc_failure failure;
    int detail; /* an error's code, or a crash's signal */
    char message[1024];
    char tactics[4096]; /* the names of those in the engine, each ending in a line break */
} pc_outcome;

typedef struct pc_trials {
    const precast_options *options;
    const precast_reduce_setup *setup;
    int64_t seed; /* of every run */
    int count;
} pc_trials;

/* Builds, runs and compares in a child process. `option` may be NULL. */
pc_outcome pc_run_trial(pc_trials *trials, const pc_case *source, const char *option, const char *value);
bool pc_fails_alike(const pc_outcome *a, const pc_outcome *b);
/* The case as the public callbacks take it. */
precast_case pc_publish_case(pc_arena *arena, const pc_case *source);
/* Evaluates a case in a child process: from names to the precast_tensor of each number tensor that the
 * graph's own nodes make, as far as the evaluation gets. */
pc_table pc_reference_values(pc_arena *arena, const pc_trials *trials, const pc_case *whole);

/* ---- cut.c ---- */

typedef struct pc_cutter pc_cutter;

pc_cutter *pc_cutter_create(pc_arena *arena, const pc_case *whole, pc_table values);
/* The positions of the nodes that a cut may keep or drop, in order. Constants come as they are needed. */
pc_ints pc_cuttable_nodes(const pc_cutter *cutter);
/* The same nodes, those nearest in the graph to the last of them first. */
pc_ints pc_nearest_first(const pc_cutter *cutter, pc_ints nodes);
/* These nodes, then those that follow from them in the graph's order, then all the others from the last. */
pc_ints pc_downstream_first(const pc_cutter *cutter, pc_ints nodes);
/* A model of these nodes. What they take from the others is frozen to its reference value. */
pc_case pc_cut(const pc_cutter *cutter, pc_ints nodes);
/* The sizes above 1 among the inputs' axes, the largest first. */
pc_ints pc_input_sizes(pc_arena *arena, const pc_case *from);
/* The case with every axis of size `from`, in its inputs and floating weights, cut to its first `to`. */
pc_case pc_shrink(pc_arena *arena, const pc_case *original, int from, int to);

#endif
