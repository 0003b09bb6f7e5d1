/* A segment as it runs, for segment.c and for the profiler that runs it again in parts. */
#ifndef PC_RUN_SEGMENT_H
#define PC_RUN_SEGMENT_H

#include "run/context.h"

typedef struct pc_pass {
    precast_context *context;
    const pc_stage *stage;
    pc_variant *variant;
    char *arena;
} pc_pass;

/* Records the launches of the segment's first `count` tasks. */
PC_MUST_USE pc_status pc_record_tasks(const pc_pass *pass, int count, pc_recording **recording);
/* Runs one task on the CPU. The segment must have started. */
PC_MUST_USE pc_status pc_compute_task(const pc_pass *pass, int position);

/* Times a segment that has just run. */
PC_MUST_USE pc_status pc_profile_segment(const pc_pass *pass);

#endif
