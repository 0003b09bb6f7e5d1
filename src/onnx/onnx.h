/* ONNX files in and out. Both directions raise. */
#ifndef PC_ONNX_ONNX_H
#define PC_ONNX_ONNX_H

#include "base/file.h"
#include "ir/graph.h"

/* `bytes` must outlive the model. `path` is the file that they came from, for messages and external
 * data, or NULL. */
pc_model *pc_onnx_import(pc_arena *arena, pc_bytes bytes, const char *path);
/* One self-contained file. */
pc_bytes pc_onnx_export(pc_arena *arena, const pc_model *model);

#endif
