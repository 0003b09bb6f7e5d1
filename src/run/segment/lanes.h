/* Independent kernels side by side: a segment's tasks dealt to lanes, each of which runs in order.
 *
 * The segment's own order is always one of those that a schedule allows, so its tasks can also be
 * launched one by one on the same offsets. */
#ifndef PC_RUN_SEGMENT_LANES_H
#define PC_RUN_SEGMENT_LANES_H

#include "run/segment/layout.h"

#define PC_LANES 4

/* A task, by its position. */
typedef struct pc_job {
    /* Given. */
    bool absent;      /* absorbed by a later one, which then needs all that this does */
    double work;      /* microseconds of the whole device */
    const int *needs; /* the earlier tasks whose results it reads */
    int need_count;

    int lane;
    int waits[PC_LANES]; /* the task of each other lane that it must wait for, or -1 */
    bool awaited;

    double finish;      /* estimated */
    int seen[PC_LANES]; /* the last task of each lane that ends before it starts, or itself; -1 for none */
    int joined;         /* outside lane 0: the first task of lane 0 that comes after it, or the count */
} pc_job;

/* Deals the jobs to at most `lanes` lanes. False if that would gain too little. */
bool pc_deal_jobs(pc_job *jobs, int count, int lanes);

/* A block of memory, by the jobs that use it: `pc_lifetime lifetime = {0};`, then each job in order. */
typedef struct pc_lifetime {
    unsigned lanes;       /* a bit for each */
    int first, last;      /* positions */
    int earliest, latest; /* moments of lane 0 between which every use falls */
} pc_lifetime;

void pc_add_use(pc_lifetime *lifetime, const pc_job *jobs, int position);
/* As pc_lay_out, with the lifetimes of the extents taken from `lifetimes`. */
PC_MUST_USE pc_status pc_lay_out_lanes(pc_extent *extents, const pc_lifetime *lifetimes, int count, size_t *total);

#endif
