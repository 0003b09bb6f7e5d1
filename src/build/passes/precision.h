/* What the choice of types in precision.c rests on. */
#ifndef PC_BUILD_PASSES_PRECISION_H
#define PC_BUILD_PASSES_PRECISION_H

#include "build/passes/maps.h"

#define PC_HALF_MAX 65504.0

/* Whether `keep_fp32` names one of the step's nodes. */
static inline bool pc_is_kept(const pc_pass *pass, const pc_step *step) {
    return pc_step_matches(pass, step, &pass->options->keep_fp32) != NULL;
}

/* sensitivity.c. By tensor id, whether a reader would magnify what 16 bits lose of it. `steps` are all, in order. */
bool *pc_find_sensitive(pc_pass *pass, const pc_steps *steps);

/* How large a value may be, by its form. */
typedef enum pc_value_range {
    PC_ORDINARY,
    PC_COUNTING,    /* such as a position or a long sum: too large or too fine for float16, unlike what is made of it */
    PC_OUT_OF_RANGE /* as is what is made of it, until something normalises that */
} pc_value_range;

/* value_range.c. `is_out_of_range` answers for the tensors that the value reads. */
pc_value_range pc_classify_value(pc_pass *pass, pc_expr value,
                                 bool (*is_out_of_range)(void *user, const pc_tensor *tensor), void *user);

#endif
