/* Reading the safetensors format. It raises. */
#ifndef PC_TENSORIO_SAFETENSORS_H
#define PC_TENSORIO_SAFETENSORS_H

#include "base/file.h"
#include "ir/graph.h"

typedef PC_VEC(pc_initializer) pc_safetensors;

/* Whether it starts as such a file does. No ONNX model does. */
bool pc_is_safetensors(pc_bytes file);
/* The elements lie in `file`, perhaps unaligned. */
pc_safetensors pc_safetensors_read(pc_arena *arena, pc_bytes file);

#endif
