/* Times tactics on the device, as they would run inside a model: in a graph, overlapping each
 * other, on made-up data, and with their weights out of the cache if the model's do not fit. */
#ifndef PC_BUILD_TUNE_TIMER_H
#define PC_BUILD_TUNE_TIMER_H

#include "build/builder.h"

typedef struct pc_timer pc_timer;

enum { PC_MOST_IN_A_TRIAL = 10 };

typedef struct pc_trial {
    const pc_tactic *tactics[PC_MOST_IN_A_TRIAL]; /* one after another */
    int count;
    const pc_scalar *symbols;
    int repeats; /* the same for the trials that are to be compared */
    bool cold;
} pc_trial;

/* Its key in the store of timings. */
pc_hash pc_trial_key(const pc_plan *plan, const pc_trial *trial);

/* Raises. The device's memory is held until `arena` is freed. */
pc_timer *pc_timer_create(pc_arena *arena, pc_device *device, const pc_plan *plan);

/* Of the steps that a trial stands for. It may only prefetch any other constant. */
typedef struct pc_trial_tensors {
    pc_tensors read, written;
} pc_trial_tensors;

typedef struct pc_rival {
    pc_trial trial; /* its kernels are compiled */
    pc_trial_tensors tensors;
    /* The result, for one run of the tactics. It is PC_UNTIMED if the tensors are too large even for one repeat, or a
     * library declines. */
    int64_t nanoseconds;
} pc_rival;

/* Times trials of one size and as many repeats, in turns: under load a card's clock wanders by more than rivals differ.
 * Raises if the device fails. */
void pc_time_rivals(pc_timer *timer, pc_rival *rivals, int count);
#define PC_UNTIMED INT64_MAX

#endif
