/* Which nodes of a framework's graph Precast takes, and in which parts. */
#ifndef PC_BUILD_CLAIM_H
#define PC_BUILD_CLAIM_H

#include "ir/graph.h"
#include "options/options.h"

typedef struct pc_claim {
    int part;           /* -1 if the node is left to the framework */
    const char *reason; /* why it is */
} pc_claim;

/* One for each node, as precast_graph_partition describes; raises. `described` maps the names of values to
 * the precast_port that the framework gives them. */
pc_claim *pc_claim_nodes(pc_arena *arena, const pc_graph *graph, const pc_table *described,
                         const precast_options *options);

#endif
