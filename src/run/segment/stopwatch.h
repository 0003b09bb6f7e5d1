/* Timing the steps of a segment on a GPU. */
#ifndef PC_RUN_SEGMENT_STOPWATCH_H
#define PC_RUN_SEGMENT_STOPWATCH_H

#include "run/segment/segment.h"

/* Runs the segment many times. Sets the microseconds of each task that launches something, by position. */
PC_MUST_USE pc_status pc_time_tasks(const pc_segment_run *run, double *times);

#endif
