/* Shapes for the inputs that nobody gave one. */
#ifndef PC_TENSORIO_SIZES_H
#define PC_TENSORIO_SIZES_H

#include "ir/graph.h"
#include "ir/plan.h"

/* Gives a shape to each `wanted` input whose rank in `shapes` is -1; raises. `plan` may be NULL. */
void pc_guess_shapes(pc_arena *arena, const pc_ports *ports, const pc_plan *plan, const bool *wanted,
                     precast_tensor *shapes);

#endif
