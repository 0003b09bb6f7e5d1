/* Compiles kernels on threads of its own while the build goes on, through the store of compiled kernels.
 * Only the building thread calls these, and they raise. */
#ifndef PC_BUILD_COMPILE_H
#define PC_BUILD_COMPILE_H

#include "backend/compiler.h"
#include "build/build.h"

typedef struct pc_compiler pc_compiler;
typedef PC_VEC(pc_kernel *) pc_kernels;

pc_compiler *pc_compiler_create(pc_arena *arena, const pc_build_setup *setup, const pc_target *target);
/* Ends its threads, which must come before the arena is freed; never raises. The images stay. */
void pc_compiler_stop(pc_compiler *compiler);

/* Adds the tactic's kernels to the list, unless `seen` has their keys already. */
void pc_list_kernels(pc_table *seen, pc_kernels *list, const pc_tactic *tactic);

/* What no trial needs is compiled last, and so beside the trials. */
typedef enum pc_urgency { PC_IN_RESERVE, PC_IN_TURN, PC_AWAITED } pc_urgency;

/* Queues the tactic's kernels. Any that are in the queue already can only gain in urgency. */
void pc_start_compiling(pc_compiler *compiler, const pc_tactic *tactic, pc_urgency urgency);
/* Waits a moment for the tactic's kernels, which it queues if need be; true once they have their images. */
bool pc_await_kernels(pc_compiler *compiler, const pc_tactic *tactic);
void pc_compiler_progress(pc_compiler *compiler, int *done, int *queued);

#endif
