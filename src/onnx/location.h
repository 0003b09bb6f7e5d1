/* Finding the file that a tensor's external data names. A model may come from anyone, so it reaches only its own. */
#ifndef PC_ONNX_LOCATION_H
#define PC_ONNX_LOCATION_H

#include "base/memory.h"

/* The real path of `location`, for the model at `model`. Raises if there is no such file or it is not the model's. */
const char *pc_locate_external(pc_arena *arena, const char *model, const char *tensor, const char *location);

#endif
