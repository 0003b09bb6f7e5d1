/* Doing the work of the maps just before a step inside its kernel, which saves their launches. */
#ifndef PC_BACKEND_CUDA_TACTICS_ABSORB_H
#define PC_BACKEND_CUDA_TACTICS_ABSORB_H

#include "backend/cuda/tactics/map/map.h"

/* The step this many places before the offer's, if that is a map of the same segment which stores each element of
 * its outputs at one point of its domain; otherwise NULL. */
const pc_step *pc_absorbable(const pc_offer *offer, int distance);
/* The axes of such a map in the order of a store's elements. */
pc_map_axes pc_map_axes_of_store(pc_pool *pool, const pc_step *map, const pc_store *store);
/* The store that writes a tensor, or NULL. */
const pc_store *pc_store_to(const pc_step *step, const pc_tensor *tensor);

/* `x` with its loads of what the last `count` steps write replaced by the values that they store. */
pc_expr pc_inline_absorbed(const pc_offer *offer, int count, pc_expr x);
/* Whether a tactic that absorbs `count` steps must still write this output of theirs. */
bool pc_is_still_needed(const pc_offer *offer, int count, const pc_tensor *tensor);
/* pc_fits_32_bits for the offer's step and those `count` steps. */
pc_expr pc_all_fit_32_bits(pc_offer *offer, int count);

#endif
