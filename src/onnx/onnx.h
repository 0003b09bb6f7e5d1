/* ONNX files in and out. Both directions raise. */
#ifndef PC_ONNX_ONNX_H
#define PC_ONNX_ONNX_H

#include "base/file.h"
#include "ir/graph.h"

/* `bytes` must outlive the model. `path` is the file that they came from, for messages and external
 * data, or NULL. */
pc_model *pc_onnx_import(pc_arena *arena, pc_bytes bytes, const char *path);
/* What the caller has in place of external files. */
typedef struct pc_supplies {
    pc_table tensors; /* by name: those that it is about to replace, whose `data` may then be NULL */
    pc_table files;   /* by pc_plain_location: pc_bytes */
} pc_supplies;

pc_model *pc_onnx_import_with(pc_arena *arena, pc_bytes bytes, const char *path, const pc_supplies *supplies);
/* Without a leading "./". */
const char *pc_plain_location(const char *location);

/* One self-contained file. */
pc_bytes pc_onnx_export(pc_arena *arena, const pc_model *model);
/* A TensorProto. */
pc_bytes pc_onnx_export_tensor(pc_arena *arena, const char *name, const precast_tensor *tensor);

/* Keeps tensors outside a model's bytes, as external data whose locations need not be files. */
typedef struct pc_tensor_store {
    /* Takes the bytes that a file would hold, and gives their location; NULL to keep them in the model. */
    const char *(*put)(void *user, const precast_tensor *tensor, pc_bytes stored);
    /* `tensor` has its type and shape, and `size` is what they need. */
    pc_bytes (*get)(void *user, const char *location, const precast_tensor *tensor, size_t size);
    void *user;
    bool in_one_file; /* what `put` takes lies end to end, so the model gives each tensor's offset and length */
} pc_tensor_store;

pc_model *pc_onnx_import_from(pc_arena *arena, pc_bytes bytes, const pc_tensor_store *store);
pc_bytes pc_onnx_export_to(pc_arena *arena, const pc_model *model, const pc_tensor_store *store);

#endif
