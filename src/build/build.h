/* From a model to a program: lower, optimise, choose tactics, compile. */
#ifndef PC_BUILD_BUILD_H
#define PC_BUILD_BUILD_H

#include "backend/backend.h"
#include "cache/store.h"
#include "ir/program.h"
#include "options/options.h"
#include "ranges/ranges.h"

typedef struct pc_build_setup {
    const precast_options *options;
    const char *target;      /* "cpu", "mirror" or an architecture */
    pc_device *device;       /* a GPU of that architecture to time tactics on, or NULL */
    const pc_ranges *ranges; /* these three may be NULL */
    pc_kernel_store *kernels;
    pc_timings *timings;
    pc_card card;
    pc_stats *stats; /* gains `kernels_compiled` and `tactics_timed` */
} pc_build_setup;

/* Raises. The program lives in `arena` and borrows from the model. */
pc_program *pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup);

#endif
