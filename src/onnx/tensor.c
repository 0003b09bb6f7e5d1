#include "onnx/tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ir/plan.h"
#include "ir/value.h"
#include "onnx/location.h"
#include "onnx/schema.h"

#define MAX_DENSE_BYTES ((size_t)512 << 20) /* of all sparse tensors together */
#define MAX_TYPE_NESTING 4

pc_property pc_read_entry(pc_arena *arena, pc_bytes message) {
    pc_property entry = {"", ""};
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == ENTRY_KEY)
            entry.key = pc_field_text(arena, &field);
        else if (field.number == ENTRY_VALUE)
            entry.value = pc_field_text(arena, &field);
    }
    return entry;
}

precast_string *pc_read_strings(pc_arena *arena, pc_bytes message, uint32_t number, int64_t *count) {
    PC_VEC(precast_string) strings = {0};
    for (pc_field field; pc_wire_next(&message, &field);)
        if (field.number == number)
            PC_PUSH(arena, strings, (precast_string){pc_field_text(arena, &field), field.bytes.size});
    *count = strings.count;
    return strings.count ? strings.items : PC_NEW(arena, precast_string);
}

static precast_dtype checked_dtype(int64_t number, const char *name) {
    precast_dtype dtype = number > 0 && number < INT8_MAX ? (precast_dtype)number : PRECAST_UNDEFINED;
    if (precast_dtype_size(dtype))
        return dtype;
    if (!strcmp(pc_onnx_type_name(dtype), "undefined"))
        pc_fail(PRECAST_INVALID_MODEL, "'%s' has the unknown element type %" PRId64, name, number);
    pc_fail(PRECAST_UNSUPPORTED, "'%s' has the type %s, which Precast does not support", name,
            pc_onnx_type_name(dtype));
}

static void add_axis(const char *name, int32_t *rank, int64_t *shape, int64_t size) {
    if (*rank == PRECAST_MAX_RANK)
        pc_fail(PRECAST_LIMIT, "'%s' has more axes than the limit of %d", name, PRECAST_MAX_RANK);
    if (size > PC_MAX_DIM)
        pc_fail(PRECAST_LIMIT, "'%s' has an axis of size %" PRId64 ", above the limit of 2^40", name, size);
    shape[(*rank)++] = size;
}

/* Sets the shape of a tensor whose type is known, and returns its size in memory. */
static size_t read_shape(pc_initializer *out, pc_bytes message, uint32_t number) {
    pc_repeated dims = {.message = message, .number = number, .type = PC_WIRE_VARINT};
    out->tensor.rank = 0;
    for (uint64_t size; pc_repeated_next(&dims, &size);)
        add_axis(out->name, &out->tensor.rank, out->tensor.shape, (int64_t)size);
    size_t bytes;
    pc_status status = pc_tensor_bytes(&out->tensor, &bytes);
    if (status) {
        precast_status_free(status);
        pc_fail(PRECAST_INVALID_MODEL, "tensor '%s' has the impossible shape %s", out->name,
                pc_format_shape(out->tensor.rank, out->tensor.shape).text);
    }
    return bytes;
}

/* ---- External data ---- */

static pc_bytes map_external(pc_tensor_reader *reader, const char *name, const char *location) {
    pc_arena *arena = reader->arena;
    if (!reader->path)
        pc_fail(PRECAST_INVALID_MODEL, "tensor '%s' is in the external file '%s'; open the model by its path", name,
                location);
    const char *file = pc_locate_external(arena, reader->path, name, location);
    pc_bytes *mapped = pc_table_get_text(&reader->files, file);
    if (!mapped) {
        mapped = PC_NEW(arena, pc_bytes);
        *mapped = pc_map_file(arena, file);
        pc_privacy_add(&reader->privacy, file);
        pc_table_put_text(&reader->files, file, mapped);
    }
    return *mapped;
}

static size_t parse_size(const char *name, pc_property entry) {
    char *end;
    errno = 0;
    long long value = strtoll(entry.value, &end, 10);
    if (errno || end == entry.value || *end || value < 0)
        pc_fail(PRECAST_INVALID_MODEL, "the external data of tensor '%s' has the %s '%s'", name, entry.key,
                entry.value);
    return (size_t)value;
}

const char *pc_plain_location(const char *location) {
    return location + (strncmp(location, "./", 2) ? 0 : 2);
}

static pc_bytes read_external(pc_tensor_reader *reader, const pc_initializer *out, pc_bytes message, size_t length) {
    const char *name = out->name, *location = "";
    size_t needed = length;
    size_t offset = 0;
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number != TENSOR_EXTERNAL)
            continue;
        pc_property entry = pc_read_entry(reader->arena, pc_field_bytes(&field));
        if (!strcmp(entry.key, "location"))
            location = entry.value;
        else if (!strcmp(entry.key, "offset"))
            offset = parse_size(name, entry);
        else if (!strcmp(entry.key, "length"))
            length = parse_size(name, entry);
    }
    if (reader->store)
        return reader->store->get(reader->store->user, location, &out->tensor, needed);
    const pc_bytes *given =
        reader->supplies ? pc_table_get_text(&reader->supplies->files, pc_plain_location(location)) : NULL;
    pc_bytes file = given ? *given : map_external(reader, name, location);
    if (offset > file.size || length > file.size - offset)
        pc_fail(PRECAST_INVALID_MODEL, "'%s' is cut short: it has %zu bytes, and tensor '%s' needs %zu from offset %zu",
                location, file.size, name, length, offset);
    return (pc_bytes){length ? file.data + offset : NULL, length};
}

/* ---- Elements ---- */

/* How many elements share a byte in a file. */
static size_t packing(precast_dtype dtype) {
    int bits = dtype == PRECAST_BOOL ? 8 : pc_dtype_bits(dtype);
    return bits < 8 ? (size_t)(8 / bits) : 1;
}

static _Noreturn void wrong_size(const pc_initializer *out, size_t found, size_t needed, const char *unit) {
    pc_fail(PRECAST_INVALID_MODEL, "tensor '%s', %s %s, needs %zu %s and has %zu", out->name,
            precast_dtype_name(out->tensor.dtype), pc_format_shape(out->tensor.rank, out->tensor.shape).text, needed,
            unit, found);
}

/* The typed fields as the bytes that raw data would hold. */
static pc_bytes read_typed(pc_arena *arena, const pc_initializer *out, pc_bytes message, size_t bytes) {
    pc_repeated values = {.message = message, .number = TENSOR_INT32S, .type = PC_WIRE_VARINT};
    precast_dtype dtype = out->tensor.dtype;
    if (dtype == PRECAST_FLOAT32)
        values.number = TENSOR_FLOATS, values.type = PC_WIRE_FIXED32;
    else if (dtype == PRECAST_FLOAT64)
        values.number = TENSOR_DOUBLES, values.type = PC_WIRE_FIXED64;
    else if (dtype == PRECAST_INT64)
        values.number = TENSOR_INT64S;
    else if (dtype == PRECAST_UINT32 || dtype == PRECAST_UINT64)
        values.number = TENSOR_UINT64S;

    size_t size = precast_dtype_size(dtype), found = (size_t)pc_repeated_count(values);
    if (found != bytes / size)
        wrong_size(out, found, bytes / size, "values");
    uint8_t *data = pc_alloc(arena, found, size), *next = data;
    for (uint64_t value; pc_repeated_next(&values, &value); next += size)
        memcpy(next, &value, size);
    return (pc_bytes){data, bytes};
}

static const void *unpack(pc_arena *arena, precast_dtype dtype, pc_bytes stored, size_t count) {
    size_t per_byte = packing(dtype), bits = 8 / per_byte;
    if (!count)
        return pc_alloc(arena, 1, 1);
    if (per_byte == 1 && dtype != PRECAST_BOOL)
        return stored.data;
    uint8_t *elements = pc_alloc(arena, count, 1);
    for (size_t i = 0; i < count; i++) {
        unsigned value = (unsigned)stored.data[i / per_byte] >> (i % per_byte * bits) & ((1U << bits) - 1);
        elements[i] = (uint8_t)(dtype == PRECAST_BOOL ? value != 0 : value);
    }
    return elements;
}

pc_initializer pc_read_tensor(pc_tensor_reader *reader, pc_bytes message) {
    pc_initializer out = {.name = "", .tensor.device = PRECAST_HOST};
    int64_t dtype = 0;
    bool external = false;
    pc_bytes stored = {0}, rest = message;
    for (pc_field field; pc_wire_next(&rest, &field);) {
        if (field.number == TENSOR_NAME)
            out.name = pc_field_text(reader->arena, &field);
        else if (field.number == TENSOR_DTYPE)
            dtype = pc_field_int(&field);
        else if (field.number == TENSOR_RAW)
            stored = pc_field_bytes(&field);
        else if (field.number == TENSOR_LOCATION)
            external = pc_field_int(&field) != 0;
    }
    out.tensor.dtype = checked_dtype(dtype, out.name);
    size_t bytes = read_shape(&out, message, TENSOR_DIMS), count = (size_t)pc_tensor_elements(&out.tensor);
    if (out.tensor.dtype == PRECAST_STRING) {
        int64_t found;
        out.tensor.data = pc_read_strings(reader->arena, message, TENSOR_STRINGS, &found);
        if ((size_t)found != count)
            wrong_size(&out, (size_t)found, count, "strings");
        return out;
    }

    if (external && reader->supplies && pc_table_get_text(&reader->supplies->tensors, out.name))
        return out;
    size_t per_byte = packing(out.tensor.dtype), needed = (bytes + per_byte - 1) / per_byte;
    if (external)
        stored = read_external(reader, &out, message, needed);
    else if (!stored.size)
        stored = read_typed(reader->arena, &out, message, needed);
    if (stored.size != needed)
        wrong_size(&out, stored.size, needed, "bytes");
    out.tensor.data = (void *)unpack(reader->arena, out.tensor.dtype, stored, count);
    return out;
}

/* The row-major offset of the i-th stored value. */
static int64_t sparse_offset(const pc_initializer *dense, const precast_tensor *indices, int64_t i) {
    int parts = indices->rank == 2 ? dense->tensor.rank : 1;
    int64_t offset = 0;
    for (int axis = 0; axis < parts; axis++) {
        int64_t size = indices->rank == 2 ? dense->tensor.shape[axis] : pc_tensor_elements(&dense->tensor);
        int64_t index = pc_load_scalar(PRECAST_INT64, indices->data, i * parts + axis).i;
        if (index < 0 || index >= size)
            pc_fail(PRECAST_INVALID_MODEL, "sparse tensor '%s' has the index %" PRId64 ", outside its shape",
                    dense->name, index);
        offset = offset * size + index;
    }
    return offset;
}

pc_initializer pc_read_sparse_tensor(pc_tensor_reader *reader, pc_bytes message) {
    pc_initializer values = {.name = ""};
    precast_tensor indices = {.dtype = PRECAST_INT64, .rank = 1};
    pc_bytes rest = message;
    for (pc_field field; pc_wire_next(&rest, &field);) {
        if (field.number == SPARSE_VALUES)
            values = pc_read_tensor(reader, pc_field_bytes(&field));
        else if (field.number == SPARSE_INDICES)
            indices = pc_read_tensor(reader, pc_field_bytes(&field)).tensor;
    }
    if (values.tensor.rank != 1 || !values.tensor.data || (!indices.data && indices.shape[0]))
        pc_fail(PRECAST_INVALID_MODEL, "sparse tensor '%s' needs a list of values", values.name);
    pc_initializer dense = values;
    size_t bytes = read_shape(&dense, message, SPARSE_DIMS), size = precast_dtype_size(dense.tensor.dtype);
    int64_t count = values.tensor.shape[0];
    bool fits = indices.rank == 1 || (indices.rank == 2 && indices.shape[1] == dense.tensor.rank);
    if (indices.dtype != PRECAST_INT64 || !fits || indices.shape[0] != count)
        pc_fail(PRECAST_INVALID_MODEL, "the indices of sparse tensor '%s' do not match its values", dense.name);
    if (bytes > MAX_DENSE_BYTES - reader->added_bytes)
        pc_fail(PRECAST_LIMIT, "sparse tensor '%s' takes the model past the limit of 512 MiB made dense", dense.name);
    reader->added_bytes += bytes;

    char *data = dense.tensor.data = pc_alloc(reader->arena, bytes, 1);
    for (int64_t i = 0; i < count; i++)
        memcpy(data + (size_t)sparse_offset(&dense, &indices, i) * size, (char *)values.tensor.data + (size_t)i * size,
               size);
    return dense;
}

/* ---- Types ---- */

static void read_dim(pc_arena *arena, precast_port *port, pc_bytes message) {
    int64_t size = -1;
    const char *name = "";
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == DIM_SIZE)
            size = pc_field_int(&field);
        else if (field.number == DIM_NAME)
            name = pc_field_text(arena, &field);
    }
    add_axis(port->name, &port->rank, port->shape, PC_MAX(size, -1));
    port->axis_names[port->rank - 1] = size < 0 && *name ? name : NULL;
}

static void read_tensor_type(pc_arena *arena, precast_port *port, pc_bytes message) {
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == TYPE_ELEMENT && pc_field_int(&field)) {
            port->dtype = checked_dtype(pc_field_int(&field), port->name);
        } else if (field.number == TYPE_SHAPE) {
            port->rank = 0;
            pc_bytes shape = pc_field_bytes(&field);
            for (pc_field dim; pc_wire_next(&shape, &dim);)
                if (dim.number == SHAPE_DIM)
                    read_dim(arena, port, pc_field_bytes(&dim));
        }
    }
    port->type = pc_format(arena, "tensor(%s)", pc_onnx_type_name(port->dtype));
}

static void read_type(pc_arena *arena, precast_port *port, pc_bytes message, int depth) {
    if (depth > MAX_TYPE_NESTING)
        pc_fail(PRECAST_LIMIT, "the type of '%s' nests deeper than the limit of %d", port->name, MAX_TYPE_NESTING);
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == TYPE_TENSOR || field.number == TYPE_SPARSE_TENSOR) {
            read_tensor_type(arena, port, pc_field_bytes(&field));
        } else if (field.number == TYPE_MAP) {
            pc_bytes map = pc_field_bytes(&field);
            precast_dtype key = PRECAST_UNDEFINED;
            for (pc_field inner; pc_wire_next(&map, &inner);) {
                if (inner.number == TYPE_KEY)
                    key = checked_dtype(pc_field_int(&inner), port->name);
                else if (inner.number == TYPE_VALUE)
                    read_type(arena, port, pc_field_bytes(&inner), depth + 1);
            }
            port->type = pc_format(arena, "map(%s,%s)", pc_onnx_type_name(key), port->type);
        } else if (field.number == TYPE_SEQUENCE || field.number == TYPE_OPTIONAL) {
            pc_bytes wrapper = pc_field_bytes(&field);
            for (pc_field inner; pc_wire_next(&wrapper, &inner);)
                if (inner.number == TYPE_ELEMENT)
                    read_type(arena, port, pc_field_bytes(&inner), depth + 1);
            port->type = pc_format(arena, field.number == TYPE_SEQUENCE ? "seq(%s)" : "optional(%s)", port->type);
            if (field.number == TYPE_SEQUENCE)
                port->kind = PRECAST_SEQUENCE;
            port->optional = field.number == TYPE_OPTIONAL;
            return;
        }
    }
}

precast_port pc_read_type(pc_arena *arena, const char *name, pc_bytes message) {
    precast_port port = {.name = name, .type = "tensor(undefined)", .rank = -1};
    read_type(arena, &port, message, 0);
    return port;
}
