/* What the two rounds of timing share: measure.c times each tactic alone, and neighbours.c the best among others. */
#ifndef PC_BUILD_TUNE_MEASURE_H
#define PC_BUILD_TUNE_MEASURE_H

#include "build/tune/timer.h"
#include "build/tune/tune.h"

typedef struct pc_measurement pc_measurement;

/* A trial, and the member that each of its tactics is of. */
typedef struct pc_stretch {
    pc_trial trial;
    const pc_member *members[PC_MOST_IN_A_TRIAL];
    int judged; /* the one that the log names */
} pc_stretch;

/* Whether made-up data keeps a member, and so many before it, inside their tensors. */
bool pc_is_safe_to_time(const pc_member *member, int absorbs, const pc_scalar *symbols);
/* The microseconds of rivals, from the store or from the device; 0 where neither has them. */
void pc_time_stretches(pc_measurement *m, const pc_stretch *stretches, int count, double *times);

/* Finds the `crowding` of each contest's closest rivals. */
void pc_time_among_neighbours(const pc_tuner *t, pc_measurement *m);

#endif
