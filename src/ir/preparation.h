/* The preparation: how an engine's constants follow from the model's named weights, so that they can be made again
 * from new ones. It is every step that was folded and that a named weight reaches, whichever pass made the step.
 *
 * During a build such a constant has a `weight` and no `data`. So nothing can depend on its values by accident: a pass
 * states what it relies on (build/passes/conclude.h), or takes the bytes with pc_peek. Everything here may raise. */
#ifndef PC_IR_PREPARATION_H
#define PC_IR_PREPARATION_H

#include "ir/graph.h"
#include "ir/plan.h"

/* An initializer of the model. */
typedef struct pc_source_info {
    const char *name;
    precast_tensor form; /* its type and shape */
    pc_hash hash;        /* of its bytes */
    int position;        /* 1 + where a node first reads it, among the model's values (pc_names); 0 for an output */
    bool must_stay;      /* the plans depend on its very values */
    bool is_default;     /* the model also lists it as an input */
} pc_source_info;

/* Bytes that follow from named weights. Tensors of any plan and any shape may stand for them. */
typedef struct pc_weight {
    struct pc_preparation *preparation;
    int index; /* in the preparation */
    size_t size;
    pc_source_info *source; /* one of these two is set */
    pc_step *maker;
    const char *claim; /* on a bool tensor that must be true throughout: what that says */
    /* NULL in a loaded program unless the file holds it, as it does for those that a run reads. */
    const void *data;
    pc_hash hash; /* of `data`, in a loaded program */
} pc_weight;

typedef PC_VEC(pc_weight *) pc_weights;

typedef struct pc_preparation {
    /* Flattened kernel steps of static sizes, each after those that it reads. Every tensor is a plain constant or
     * has a `weight`. */
    pc_plan *plan;
    pc_weights weights; /* the sources come first */
    int source_count;
    pc_strings unread; /* the initializers that the model has no use for */
    pc_hash rest;      /* of its constants that have no name to give them by */

    /* Only in a build. */
    pc_table sources, hidden; /* by the address of an initializer */
    pc_table tensors, steps;
} pc_preparation;

pc_preparation *pc_preparation_create(pc_arena *arena);
/* Makes a constant stand for a weight, and hides its data. */
void pc_hold_weight(pc_tensor *tensor, pc_weight *weight);
/* A second tensor over a constant's bytes. */
pc_tensor *pc_plan_alias(pc_plan *plan, const pc_tensor *constant);

/* A constant's bytes, which may be unaligned. The weights that it follows from must then stay as they are. */
const void *pc_peek(const pc_tensor *constant);
/* The same with no such record: for a choice that is right for any values. */
const void *pc_glance(const pc_tensor *constant);
/* Moves the bytes if they are not aligned to their type. */
void pc_align_constant(pc_plan *plan, pc_tensor *constant);

/* The preparation's copy of a flattened step whose reads are constants; NULL if no named weight reaches it. Equal
 * steps, from any plan, have one copy. The tensors that it writes have weights, with no data until it is folded. */
pc_step *pc_prepare_step(pc_plan *plan, const pc_step *step);

/* The names of the sources that a weight follows from, quoted, for a message. */
const char *pc_name_sources(pc_arena *arena, const pc_weight *weight);
/* The same for any list. A long one is cut short. */
const char *pc_name_weights(pc_arena *arena, const pc_weights *sources);

#endif
