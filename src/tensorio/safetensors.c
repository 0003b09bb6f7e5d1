#include "tensorio/safetensors.h"

#include <string.h>

#include "base/json.h"
#include "ir/value.h"

enum { LENGTH_BYTES = 8 };

static const struct {
    const char *name;
    precast_dtype dtype;
} types[] = {
    {"F32", PRECAST_FLOAT32},
    {"F16", PRECAST_FLOAT16},
    {"BF16", PRECAST_BFLOAT16},
    {"F64", PRECAST_FLOAT64},
    {"I8", PRECAST_INT8},
    {"U8", PRECAST_UINT8},
    {"I16", PRECAST_INT16},
    {"U16", PRECAST_UINT16},
    {"I32", PRECAST_INT32},
    {"U32", PRECAST_UINT32},
    {"I64", PRECAST_INT64},
    {"U64", PRECAST_UINT64},
    {"BOOL", PRECAST_BOOL},
    {"F8_E4M3", PRECAST_FLOAT8_E4M3FN},
    {"F8_E5M2", PRECAST_FLOAT8_E5M2},
    {"F8_E8M0", PRECAST_FLOAT8_E8M0},
};

static uint64_t header_bytes(pc_bytes file) {
    uint64_t length;
    memcpy(&length, file.data, sizeof length);
    return length;
}

bool pc_is_safetensors(pc_bytes file) {
    return file.size > LENGTH_BYTES && file.data[LENGTH_BYTES] == '{' && header_bytes(file) <= UINT32_MAX;
}

static int64_t size_at(const json_t *list, size_t index, const char *name) {
    const json_t *number = json_array_get(list, index);
    if (!json_is_integer(number) || json_integer_value(number) < 0)
        pc_fail(PRECAST_INVALID_ARGUMENT, "tensor '%s' has a size or an offset that is no whole number", name);
    return json_integer_value(number);
}

static precast_tensor read_entry(const char *name, const json_t *entry, pc_bytes data) {
    const json_t *shape = json_object_get(entry, "shape"), *offsets = json_object_get(entry, "data_offsets");
    precast_tensor tensor = {.device = PRECAST_HOST};
    for (int i = 0; i < PC_COUNT(types); i++)
        tensor.dtype = strcmp(types[i].name, pc_json_string(entry, "dtype")) ? tensor.dtype : types[i].dtype;
    if (!tensor.dtype)
        pc_fail(PRECAST_INVALID_ARGUMENT, "tensor '%s' has the type '%s', which Precast does not read", name,
                pc_json_string(entry, "dtype"));
    if (!json_is_array(shape) || json_array_size(shape) > PRECAST_MAX_RANK)
        pc_fail(PRECAST_INVALID_ARGUMENT, "tensor '%s' has no shape of at most %d axes", name, PRECAST_MAX_RANK);
    for (; (size_t)tensor.rank < json_array_size(shape); tensor.rank++)
        tensor.shape[tensor.rank] = size_at(shape, (size_t)tensor.rank, name);
    size_t bytes = 0;
    pc_check(pc_annotate(pc_tensor_bytes(&tensor, &bytes), "tensor '%s'", name));
    size_t start = (size_t)size_at(offsets, 0, name), end = (size_t)size_at(offsets, 1, name);
    if (end < start || end - start != bytes)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the offsets of tensor '%s' do not span its %zu bytes", name, bytes);
    if (end > data.size)
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is cut short: tensor '%s' ends %zu bytes past its end", name,
                end - data.size);
    tensor.data = (void *)(data.data + start);
    return tensor;
}

pc_safetensors pc_safetensors_read(pc_arena *arena, pc_bytes file) {
    if (!pc_is_safetensors(file))
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is cut short, or does not start as a safetensors file does");
    size_t length = header_bytes(file);
    if (length > file.size - LENGTH_BYTES)
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is cut short, in its header");
    json_t *header = pc_json_parse(arena, (pc_bytes){file.data + LENGTH_BYTES, length}, PRECAST_INVALID_ARGUMENT);
    pc_bytes data = {file.data + LENGTH_BYTES + length, file.size - LENGTH_BYTES - length};
    pc_safetensors tensors = {0};
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") != 0)
            PC_PUSH(arena, tensors, (pc_initializer){name, read_entry(name, entry, data)});
    }
    return tensors;
}
