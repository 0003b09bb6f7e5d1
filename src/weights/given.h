/* New weights as a caller gives them, matched to a preparation's sources. All of it raises. */
#ifndef PC_WEIGHTS_GIVEN_H
#define PC_WEIGHTS_GIVEN_H

#include "base/json.h"
#include "ir/program.h"
#include "ir/sources.h"

typedef struct pc_given {
    const precast_tensor **tensors; /* by source; NULL where none is given */
    /* If they come from an ONNX file. */
    pc_model *model;
    bool others_differ; /* it has other values for constants that have no name */
    pc_privacy privacy; /* of the files that they come from */
} pc_given;

/* Checks names, types and shapes. `manifest` is the program's. `device` is the ordinal on which tensors may lie, or
 * PRECAST_HOST. */
pc_given pc_read_given(pc_arena *arena, const pc_program *program, const json_t *manifest,
                       const precast_weights *weights, int32_t device);

/* Who may read neither. */
pc_privacy pc_join_privacy(pc_privacy a, pc_privacy b);

/* By source: its initializer in a model of the program's graph. NULL if the model has another graph. */
pc_initializer **pc_match_initializers(pc_arena *arena, const pc_program *program, const json_t *manifest,
                                       const pc_model *model);

#endif
