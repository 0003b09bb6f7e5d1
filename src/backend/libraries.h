/* Tactics that call the GPU vendor's libraries. A call is planned for one size, on the device at hand,
 * so these are offered size by size and only where they can be timed. Both functions raise. */
#ifndef PC_BACKEND_LIBRARIES_H
#define PC_BACKEND_LIBRARIES_H

#include "backend/backend.h"
#include "backend/compiler.h"

/* One way in which a library makes a step's product in one bucket. */
typedef struct pc_library_choice pc_library_choice;
typedef PC_VEC(const pc_library_choice *) pc_library_choices;

/* The few that the library expects most of at these sizes; none if it is missing or the step unfit. */
pc_library_choices pc_find_library_choices(pc_offer *offer, pc_device *device, const pc_scalar *symbols);
/* The tactic, guarded by its bucket, for the same step or one like it; NULL if the choice does not suit. */
pc_tactic *pc_library_tactic(pc_offer *offer, const pc_library_choice *choice);

#endif
