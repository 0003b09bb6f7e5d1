/* Runs a generator's steps on its engine, and owns the cache. On a GPU two steps can be under way, in the slots 0 and 1
 * by turns: a step's choices reach the next one's inputs in stream order, without the host. */
#ifndef PC_GENERATE_STEPPER_H
#define PC_GENERATE_STEPPER_H

#include "generate/scheduler.h"

typedef struct pc_stepper pc_stepper;

typedef struct pc_stepper_sizes {
    pc_request_limits limits;
    int most_sequences, most_tokens; /* in a step */
    int32_t pages;
    int best; /* tokens with a log probability, for each row */
} pc_stepper_sizes;

/* Raises. It lives in the arena, and has recorded the graphs of greedy and of sampled steps. */
pc_stepper *pc_stepper_create(pc_arena *arena, precast_engine *engine, const precast_generator_setup *setup,
                              pc_stepper_sizes *sizes);

/* `*may_look_ahead` says whether the next step may start before this one is collected. */
PC_MUST_USE pc_status pc_start_step(pc_stepper *stepper, int slot, const pc_batch *batch, bool *may_look_ahead);

/* By row. They last until the slot is next used. */
typedef struct pc_step_results {
    const int32_t *choices, *best_tokens;
    const float *log_probabilities, *best_log_probabilities;
} pc_step_results;

/* Waits for the slot's step. A failure may also be that of the step after it. */
PC_MUST_USE pc_status pc_collect_step(pc_stepper *stepper, int slot, pc_step_results *results);
/* Waits for all steps, whatever comes of them. */
void pc_abandon_steps(pc_stepper *stepper);

#endif
