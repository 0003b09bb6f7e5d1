/* A segment as it runs, for the files that launch, record and profile it. */
#ifndef PC_RUN_SEGMENT_SEGMENT_H
#define PC_RUN_SEGMENT_SEGMENT_H

#include "run/context.h"

typedef struct pc_segment_run {
    precast_context *context;
    const pc_stage *stage;
    pc_variant *variant;
    char *arena;
} pc_segment_run;

void pc_place_locals(const pc_segment_run *run);
/* `after_kernel` is as for the device's `launch`, and is kept up to date. */
PC_MUST_USE pc_status pc_launch_task(const pc_segment_run *run, int position, pc_stream *stream, bool *after_kernel);
/* Records the launches of some tasks, one after another. */
PC_MUST_USE pc_status pc_record_chain(const pc_segment_run *run, int first, int count, pc_recording **recording);
/* Records the launches of the segment's first `count` tasks; with `ahead`, for a later run. */
PC_MUST_USE pc_status pc_record_tasks(const pc_segment_run *run, int count, bool ahead, pc_recording **recording);
/* Records all of its launches as the body of a loop; see the device's `record_loop`. */
PC_MUST_USE pc_status pc_record_loop(const pc_segment_run *run, const pc_loop_setup *setup, pc_recording **recording);
/* Runs one task on the CPU. The segment must have started. */
PC_MUST_USE pc_status pc_compute_task(const pc_segment_run *run, int position);
/* Has a caller's graph, whose capture has just written the block, draw new random numbers at each replay. */
PC_MUST_USE pc_status pc_capture_redraw(const pc_segment_run *run);

/* In a rehearsal: whether the segment runs as in the trips before, and a new trip with these values in its block. */
bool pc_can_rehearse(const pc_segment_run *run);
PC_MUST_USE pc_status pc_rehearse_segment(const pc_segment_run *run, const pc_scalar *values, int count);

/* Times a segment that has just run. */
PC_MUST_USE pc_status pc_profile_segment(const pc_segment_run *run);

#endif
