/* Offsets in an arena, from sizes and lifetimes. */
#ifndef PC_RUN_SEGMENT_LAYOUT_H
#define PC_RUN_SEGMENT_LAYOUT_H

#include "base/status.h"

#define PC_ARENA_ALIGNMENT 256

typedef struct pc_extent {
    int first, last; /* it is live from the one moment to the other, both included */
    size_t size;
    size_t offset; /* the result */
} pc_extent;

/* Places the extents so that no two that are live together overlap, and gives the bytes needed. */
PC_MUST_USE pc_status pc_lay_out(pc_extent *extents, int count, size_t *total);

#endif
