/* A model without its weights, for capture_omit=weights. */
#ifndef PC_CAPTURE_OMIT_H
#define PC_CAPTURE_OMIT_H

#include "base/json.h"
#include "ir/graph.h"

/* The model as ONNX, with stand-ins for all the constants that a build can do without; raises. Appends the names of
 * the others to the array `kept`. */
pc_bytes pc_export_without_weights(pc_arena *arena, const pc_model *model, json_t *kept);

#endif
