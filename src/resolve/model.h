/* A model as its options make it: with the weights that they give, and those that they turn into inputs. All of it
 * raises. */
#ifndef PC_RESOLVE_MODEL_H
#define PC_RESOLVE_MODEL_H

#include "resolve/resolve.h"

/* A model that is already imported stays as it is, but for the initializers of its nested graphs. */
pc_model *pc_read_model(pc_arena *arena, const pc_source *source, const precast_options *options);
/* The part of that which `weight_inputs` asks for. */
void pc_make_weight_inputs(pc_arena *arena, pc_model *model, const precast_options *options);
/* Raises unless `given` has the type and shape of the weight that it is to replace. */
void pc_check_replacement(const char *name, const precast_tensor *form, const precast_tensor *given);

#endif
