/* The keys that a mask leaves each query, where it compares their positions with bounds: causal masks, windows and
 * lengths. */
#ifndef PC_IR_KEY_RANGE_H
#define PC_IR_KEY_RANGE_H

#include "ir/plan.h"

/* From `first` to before `end`, both over an attention step's batch and query. */
typedef struct pc_key_range {
    pc_expr first, end;
} pc_key_range;

/* Narrows the range by the conditions under which the score is -inf, and gives the score within it. */
pc_expr pc_take_key_range(pc_key_range *range, pc_expr score);

#endif
