/* What a pass learns from the values of weights. A swap may bring other values (ir/preparation.h).
 *
 * The expressions here have no free variable and no symbol, may hold reductions, and read only tensors that are
 * fixed as of pc_index_usage, folded or not. The plan's steps stay as they are. */
#ifndef PC_BUILD_PASSES_CONCLUDE_H
#define PC_BUILD_PASSES_CONCLUDE_H

#include "build/passes/pass.h"

/* Whether `condition` holds. If it does, the pass may rely on that, and a swap that breaks it is refused with `claim`,
 * such as "the magnitudes fit float16". If not, the pass must do what is right for any values. */
bool pc_conclude(pc_pass *pass, pc_expr condition, const char *claim);
/* The value of `x`, on which nothing may rely until it is concluded. */
pc_scalar pc_measure(pc_pass *pass, pc_expr x);

/* The condition that `test` gives true for each element of a tensor. */
pc_expr pc_all(pc_pass *pass, const pc_tensor *tensor, pc_expr (*test)(void *user, pc_expr element), void *user);

#endif
