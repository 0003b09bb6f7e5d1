/* How a map's domain is best walked. */
#ifndef PC_BACKEND_CPU_LOOP_ORDER_H
#define PC_BACKEND_CPU_LOOP_ORDER_H

#include "backend/cpu/tile.h"

typedef struct pc_loop_order {
    pc_level levels[PC_MAX_LEVELS];
    int level_count;
    bool transposes; /* some access is contiguous along the rows, so tiles should be square */
} pc_loop_order;

/* Merges neighbouring axes of the step's domain, in place, and orders the loops; raises. A scatter's
 * loops keep row-major order. */
pc_loop_order pc_order_loops(pc_step *step);

#endif
