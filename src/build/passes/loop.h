/* What the passes over loops share. */
#ifndef PC_BUILD_PASSES_LOOP_H
#define PC_BUILD_PASSES_LOOP_H

#include "build/passes/maps.h"

pc_shape pc_with_first_axis(pc_expr extent, const pc_shape *shape);
/* Replaces each of the symbols throughout the plan; no step defines them any more. */
void pc_define_symbols(pc_pass *pass, pc_exprs symbols, pc_exprs values);

void pc_compute_conditions(pc_pass *pass);
void pc_unroll_loops(pc_pass *pass);

#endif
