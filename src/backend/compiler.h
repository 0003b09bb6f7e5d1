/* The building half of a GPU back end: tactics for steps, and machine code for their kernels. It needs
 * no GPU. backend/backend.h is the running half. */
#ifndef PC_BACKEND_COMPILER_H
#define PC_BACKEND_COMPILER_H

#include <stdatomic.h>

#include "ir/tactic.h"

/* What code for an architecture may count on. */
typedef struct pc_target {
    const char *name;    /* "sm_90a" */
    int architecture;    /* 90 */
    int shared_bytes;    /* the most for one block */
    int multiprocessors; /* of the card at hand, or a typical one: for estimates and grids, never for correctness */
    bool hopper;         /* has wgmma */
    bool dependent_launch;
    bool ptx; /* the images are PTX, for the driver to translate */
} pc_target;

/* The multiprocessors that clusters of this many blocks can fill, with a block on each. */
int pc_cluster_room(const pc_target *target, int cluster);

/* The system keeps so much shared memory for each block. */
enum { PC_RESERVED_SHARED_BYTES = 1024 };
/* How many blocks with this much shared memory have room on a multiprocessor. */
int pc_blocks_that_fit(const pc_target *target, int shared_bytes);

/* Fails, with the list, for a name that is unknown. A later architecture that it lacks gets what all of the recent
 * ones have, and borrows `name`. */
PC_MUST_USE pc_status pc_target_find(const char *name, bool ptx, pc_target *target);

/* One step's place in its plan, and where its tactics go. */
typedef struct pc_offer {
    pc_plan *plan;
    const pc_target *target;
    const pc_block *block;
    int position; /* of the step in the block */
    const pc_step *step;
    const int *readers; /* by tensor id: how many steps and block results use it */
    pc_table *kernels;  /* pc_kernel by key, shared by the whole build */
    bool tf32;          /* whether the step's float32 products may round to TF32 */
    bool tf32_before;   /* the same of the step before it */
    /* If not NULL, the families that have many tactics write only those so named, and add the other names to
     * `left_out`. The general one is always written. */
    const pc_strings *wanted;
    pc_hash left_out;
    pc_tactics tactics;
    /* NULL, or a condition on the sizes: a trial, whose integers are all 1, would leave most of the work undone. */
    pc_expr idles_in_trials;
    pc_arena *scratch; /* for what no tactic keeps, such as the parts of a source; pc_offer_tactics sets it */
} pc_offer;

/* Fills `offer->tactics` for a flattened kernel step, the general one last; raises. Writes source but
 * compiles nothing. */
void pc_offer_tactics(pc_offer *offer);

/* The same for a step of the weights' preparation: one tactic, whose kernel all such steps share, or none if the step
 * is left to the CPU. It needs only the offer's plan, target, step and kernels. */
void pc_offer_interpreted(pc_offer *offer);

/* Compiles a kernel's source. Any thread may call it. `*image` is the caller's, for pc_free. Once
 * another thread sets `*stop`, it may end early with PRECAST_CANCELLED. */
PC_MUST_USE pc_status pc_compile_kernel(const pc_target *target, const pc_kernel *kernel, atomic_bool *stop,
                                        void **image, size_t *size);
/* The compiler's version, such as "13.0", or a status that says how to get one. */
PC_MUST_USE pc_status pc_compiler_version(const char **version);

/* The form that the compiler gives to a target's kernels: machine code for the nearest architecture of the same family
 * that it knows, and otherwise PTX for the latest before the target. */
typedef struct pc_code_form {
    int compiler_version; /* 13000 for 13.0 */
    int architecture;
    bool ptx;
} pc_code_form;

PC_MUST_USE pc_status pc_code_form_for(const pc_target *target, pc_code_form *form);
/* Fails with PRECAST_NO_DEVICE, and says what to install, if a driver of this version cannot load such code. */
PC_MUST_USE pc_status pc_check_driver_loads(const pc_code_form *form, int driver_version);

#endif
