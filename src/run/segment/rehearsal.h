/* Writing down the iterations of a loop as an itinerary, which the device then follows by itself. */
#ifndef PC_RUN_SEGMENT_REHEARSAL_H
#define PC_RUN_SEGMENT_REHEARSAL_H

#include "run/segment/segment.h"

/* Sets `rehearsing`. Each iteration that the context then runs whole is a trip, once it is kept. */
PC_MUST_USE pc_status pc_rehearsal_begin(precast_context *context, bool has_stacks);
void pc_rehearsal_keep_trip(precast_context *context);
void pc_rehearsal_end(precast_context *context);

/* Runs the trips, of which there must be one, and waits. Gives how many the loop has made, and its last condition. */
PC_MUST_USE pc_status pc_rehearsal_perform(precast_context *context, int *trips, bool *again);

#endif
