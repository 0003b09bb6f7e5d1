/* From a lowered plan to one that a back end can take. */
#ifndef PC_BUILD_PASSES_H
#define PC_BUILD_PASSES_H

#include "base/hash.h"
#include "base/threads.h"
#include "ir/plan.h"
#include "options/options.h"

typedef struct pc_pass_setup {
    const precast_options *options;
    bool has_device; /* the plan is for a GPU or the mirror, not for the CPU alone */
    bool has_fp8;    /* the device multiplies 8-bit floats */
    bool has_wgmma;
    bool is_first; /* of the model's plans */
    bool is_part;  /* of a framework's larger model, whose other nodes the options may name */
    pc_threads *threads;
    /* The constants that earlier plans of the model have folded. It starts empty, and the plans that used it
     * stay alive as long as it does. May be NULL. */
    pc_table *folded;
    /* Called after each pass, for dumps, progress and cancelling; may raise. May be NULL. */
    void (*after_pass)(void *user, const char *name, const pc_plan *plan);
    void *user;
} pc_pass_setup;

/* Runs the passes; raises. Afterwards every step is flattened, placed and in a segment, every tensor
 * has its storage and place, and constants are folded. */
void pc_optimize(pc_plan *plan, const pc_pass_setup *setup);

/* The names of the passes that `disable_passes` can switch off, in order; NULL past the end. */
const char *pc_pass_name(int index);

#endif
