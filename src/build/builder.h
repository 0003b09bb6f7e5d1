/* What the stages of one build share. All of these raise. */
#ifndef PC_BUILD_BUILDER_H
#define PC_BUILD_BUILDER_H

#include "backend/compiler.h"
#include "base/threads.h"
#include "build/build.h"

typedef struct pc_builder {
    pc_arena *arena;
    const pc_build_setup *setup;
    const precast_options *options;
    pc_threads *threads;
    pc_target target;
    pc_table kernels; /* every kernel that was offered, by key */
    pc_table wanted;  /* those that a tactic in use launches, by key */
    int dumps;
} pc_builder;

typedef PC_VEC(pc_kernel *) pc_kernels;

/* Tells the user how far the build is; false if it is to stop. Never raises. */
bool pc_report_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total);
/* The same, but raises if it is to stop. */
void pc_check_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total);

/* Adds the tactic's kernels to the list, unless `seen` has their keys already. */
void pc_list_kernels(pc_table *seen, pc_kernels *list, const pc_tactic *tactic);
/* Gives each kernel its image, from the store or, side by side, from the compiler. */
void pc_compile_kernels(pc_builder *b, pc_kernels kernels);

/* Gives each kernel step on the device its tactics. A plan that is not `hot` serves the requests that
 * a faster plan turns down: it is not timed, and makes do with few kernels of its own. */
void pc_choose_tactics(pc_builder *b, pc_plan *plan, bool hot);

#endif
