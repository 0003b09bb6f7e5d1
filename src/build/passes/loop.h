/* What the passes over loops share. */
#ifndef PC_BUILD_PASSES_LOOP_H
#define PC_BUILD_PASSES_LOOP_H

#include "build/passes/maps.h"

/* The element at a row-major offset, as a fetch names it. */
pc_expr pc_element_at(pc_pass *pass, const pc_tensor *tensor, int64_t offset);
pc_shape pc_with_first_axis(pc_expr extent, const pc_shape *shape);
/* Replaces each of the symbols throughout the plan; no step defines them any more. */
void pc_define_symbols(pc_pass *pass, pc_exprs symbols, pc_exprs values);

void pc_compute_conditions(pc_pass *pass);
void pc_unroll_loops(pc_pass *pass);

#endif
