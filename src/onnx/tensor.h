/* Reading TensorProto, SparseTensorProto and TypeProto. */
#ifndef PC_ONNX_TENSOR_H
#define PC_ONNX_TENSOR_H

#include "onnx/onnx.h"
#include "onnx/wire.h"

typedef struct pc_tensor_reader {
    pc_arena *arena;
    const char *path;             /* of the model; may be NULL */
    pc_table files;               /* external data: resolved path -> pc_bytes */
    pc_privacy privacy;           /* of those files */
    size_t added_bytes;           /* of sparse tensors made dense */
    const pc_tensor_store *store; /* in place of files; may be NULL */
    const pc_supplies *supplies;  /* may be NULL */
} pc_tensor_reader;

pc_initializer pc_read_tensor(pc_tensor_reader *reader, pc_bytes message);
pc_initializer pc_read_sparse_tensor(pc_tensor_reader *reader, pc_bytes message);
precast_port pc_read_type(pc_arena *arena, const char *name, pc_bytes message);
/* A StringStringEntryProto. */
pc_property pc_read_entry(pc_arena *arena, pc_bytes message);
/* Terminated copies of every field of this number. */
precast_string *pc_read_strings(pc_arena *arena, pc_bytes message, uint32_t number, int64_t *count);

#endif
