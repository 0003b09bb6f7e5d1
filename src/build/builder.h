/* What the stages of one build share. All of these raise. */
#ifndef PC_BUILD_BUILDER_H
#define PC_BUILD_BUILDER_H

#include "base/threads.h"
#include "build/compile.h"

typedef struct pc_builder {
    pc_arena *arena;
    const pc_build_setup *setup;
    const precast_options *options;
    pc_threads *threads;
    pc_target target;
    pc_compiler *compiler; /* NULL unless the target is a GPU */
    pc_table kernels;      /* every kernel that was offered, by key */
    pc_table wanted;       /* those that a tactic in use launches, by key */
    pc_table crowding;     /* by the key of a trial: as in pc_candidate, from the plan that was timed */
    struct pc_preparation *preparation;
    int dumps;
} pc_builder;

/* Tells the user how far the build is, and raises if it is to stop. */
void pc_check_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total);
/* Waits until the tactic's kernels have their images. */
void pc_finish_compiling(const pc_builder *b, const pc_tactic *tactic);

/* Give each kernel step on the device its tactics. The first half sets the compiler to work, and the
 * second times its kernels. A plan that is not `hot` serves the requests that a faster plan turns
 * down: it is not timed, and makes do with few kernels of its own. */
struct pc_tuner *pc_start_tuning(pc_builder *b, pc_plan *plan, bool hot);
void pc_finish_tuning(struct pc_tuner *tuner);

/* The same for the preparation: the first sets the compiler to work, and the second follows the last fold. */
void pc_start_preparation(pc_builder *b, const pc_program *program);
void pc_finish_preparation(pc_builder *b, pc_program *program);

#endif
