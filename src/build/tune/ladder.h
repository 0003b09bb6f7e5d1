/* The sizes at which tactics are compared. */
#ifndef PC_BUILD_TUNE_LADDER_H
#define PC_BUILD_TUNE_LADDER_H

#include "ranges/ranges.h"

/* A value for every symbol of a plan. */
typedef struct pc_sample_point {
    pc_scalar *symbols;
    double weight; /* how much its speed matters: 0 outside the user's ranges */
    bool hinted;   /* the user's ranges name it */
    bool coarse;   /* one of a sparser grid */
    bool decodes;  /* a usual batch with one new token each, in a generator or a model that keeps a cache, with no hints
                    */
} pc_sample_point;

typedef PC_VEC(pc_sample_point) pc_ladder;

/* The points that the ranges name, or else those of a generator, then a fixed grid of batch sizes by lengths. Raises.
 */
pc_ladder pc_make_ladder(const pc_plan *plan, const pc_ranges *ranges, bool generates);

/* Two dims, both functions of buckets, that place a request on a step's ladder. */
typedef struct pc_step_size {
    pc_expr length; /* the extent that most shapes its kernel: rows, queries, or a reduction's */
    pc_expr work;   /* the product of the other extents that vary */
} pc_step_size;

pc_step_size pc_size_of_step(const pc_plan *plan, const pc_step *step);

/* Whether the step has work at these sizes. */
bool pc_step_has_work(const pc_step *step, const pc_scalar *symbols);
/* Whether it stays inside its tensors there, whatever they hold. A point need not be a valid request. */
bool pc_step_is_safe(const pc_plan *plan, const pc_step *step, const pc_scalar *symbols);

#endif
