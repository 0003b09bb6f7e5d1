#include "capture/format.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define PRIVATE_FILE 0600
#define MAX_SEEDED_BYTES ((size_t)16 << 30)
#define MAX_VALUE_NESTING 4

/* ---- Files ---- */

static pc_bytes map_inside(pc_arena *arena, const char *root, const char *path) {
    char resolved[PATH_MAX];
    if (!realpath(path, resolved))
        pc_fail(PRECAST_IO, errno == ENOENT ? "%s is missing" : "%s cannot be reached", path);
    size_t length = strlen(root);
    if (strncmp(resolved, root, length) != 0 || resolved[length] != '/')
        pc_fail(PRECAST_DAMAGED, "%s leads outside the capture's folder", path);
    return pc_map_file(arena, resolved);
}

const char *pc_blob_path(pc_arena *arena, const char *folder, const char *name) {
    return pc_format(arena, "%s/blobs/%s", folder, name);
}

json_t *pc_write_blob(const pc_blobs *blobs, pc_bytes bytes) {
    pc_hash hash = pc_hash_bytes(bytes.data, bytes.size);
    if (blobs->claim)
        blobs->claim(blobs->user, hash, bytes.size);
    pc_hash_text name = pc_hash_hex(hash);
    const char *path = pc_blob_path(blobs->arena, blobs->folder, name.digits);
    struct stat info;
    if (stat(path, &info) || (size_t)info.st_size != bytes.size) {
        pc_check(pc_make_folders(pc_format(blobs->arena, "%s/blobs", blobs->folder), PC_PRIVATE_FOLDER));
        pc_check(pc_write_file(path, &bytes, 1, PRIVATE_FILE, false));
    }
    return pc_json(blobs->arena, "{sssI}", "blob", name.digits, "bytes", (json_int_t)bytes.size);
}

pc_bytes pc_read_named_blob(const pc_blobs *blobs, const char *name, size_t size) {
    if (strlen(name) != sizeof(pc_hash_text) - 1 || name[strspn(name, "0123456789abcdef")])
        pc_fail(PRECAST_DAMAGED, "'%.80s' is not the name of a blob, and may lead outside the capture's folder", name);
    const char *path = pc_blob_path(blobs->arena, blobs->folder, name);
    pc_bytes bytes = map_inside(blobs->arena, blobs->root, path);
    if (bytes.size < size)
        pc_fail(PRECAST_IO, "%s has %zu of its %zu bytes", path, bytes.size, size);
    if (bytes.size > size || strcmp(pc_hash_hex(pc_hash_bytes(bytes.data, bytes.size)).digits, name) != 0)
        pc_fail(PRECAST_DAMAGED, "%s is damaged: its content does not match its name", path);
    return bytes;
}

pc_bytes pc_read_blob(const pc_blobs *blobs, const json_t *reference) {
    json_int_t size = json_integer_value(pc_json_need(reference, "bytes", JSON_INTEGER, PRECAST_DAMAGED));
    if (size < 0)
        pc_fail(PRECAST_DAMAGED, "a blob has a negative size");
    return pc_read_named_blob(blobs, pc_json_string(reference, "blob"), (size_t)size);
}

void pc_write_record(pc_arena *arena, const char *path, const json_t *record) {
    pc_bytes text = pc_json_print(arena, record);
    pc_check(pc_write_file(path, &text, 1, PRIVATE_FILE, false));
}

typedef struct parsing {
    pc_arena *arena;
    pc_bytes text;
    json_t *record;
} parsing;

static void parse_record(void *user) {
    parsing *p = user;
    p->record = pc_json_parse(p->arena, p->text, PRECAST_DAMAGED);
}

json_t *pc_read_record(pc_arena *arena, const char *root, const char *path) {
    parsing p = {arena, map_inside(arena, root, path)};
    pc_status status = pc_catch(parse_record, &p);
    /* Only a record's last line starts with a brace that closes. */
    if (precast_status_code(status) == PRECAST_DAMAGED && !memmem(p.text.data, p.text.size, "\n}", 2)) {
        precast_status_free(status);
        pc_fail(PRECAST_IO, "%s ends too soon", path);
    }
    pc_check(pc_annotate(status, "%s is damaged", path));
    return p.record;
}

/* ---- Values ---- */

size_t pc_value_bytes(const precast_value *value) {
    size_t bytes = 0;
    for (size_t i = 0; i < value->count; i++)
        bytes += pc_value_bytes(value->items[i]);
    if (value->kind != PRECAST_TENSOR)
        return bytes;
    size_t count = (size_t)pc_tensor_elements(&value->tensor);
    if (value->tensor.dtype != PRECAST_STRING)
        return count * precast_dtype_size(value->tensor.dtype);
    for (size_t i = 0; i < count; i++)
        bytes += sizeof(uint64_t) + ((const precast_string *)value->tensor.data)[i].size;
    return bytes;
}

static pc_bytes join_strings(pc_arena *arena, const precast_tensor *tensor) {
    pc_text text = {.arena = arena};
    const precast_string *strings = tensor->data;
    for (int64_t i = 0; i < pc_tensor_elements(tensor); i++) {
        pc_append(&text, &(uint64_t){strings[i].size}, sizeof(uint64_t));
        pc_append(&text, strings[i].data, strings[i].size);
    }
    return (pc_bytes){(const uint8_t *)pc_text_string(&text), text.length};
}

json_t *pc_write_value(const pc_blobs *blobs, const precast_value *value, bool with_data) {
    pc_arena *arena = blobs->arena;
    const precast_tensor *tensor = &value->tensor;
    if (value->kind == PRECAST_NONE)
        return pc_json(arena, "{sb}", "none", true);
    if (value->kind == PRECAST_SEQUENCE) {
        json_t *items = pc_json(arena, "[]");
        for (size_t i = 0; i < value->count; i++)
            pc_json_append(items, pc_write_value(blobs, value->items[i], with_data));
        return pc_json(arena, "{sO}", "sequence", items);
    }
    json_t *json = pc_json(arena, "{sssO}", "type", precast_dtype_name(tensor->dtype), "shape",
                           pc_json_integers(arena, tensor->shape, tensor->rank));
    if (with_data && pc_tensor_elements(tensor))
        pc_json_set(json, "data",
                    pc_write_blob(blobs, tensor->dtype == PRECAST_STRING
                                             ? join_strings(arena, tensor)
                                             : (pc_bytes){tensor->data, pc_value_bytes(value)}));
    return json;
}

static precast_tensor read_layout(const json_t *json, size_t *bytes) {
    precast_tensor tensor = {.device = PRECAST_HOST};
    for (int dtype = 1; dtype < INT8_MAX; dtype++)
        if (precast_dtype_size((precast_dtype)dtype) &&
            !strcmp(precast_dtype_name((precast_dtype)dtype), pc_json_string(json, "type")))
            tensor.dtype = (precast_dtype)dtype;
    const json_t *shape = pc_json_need(json, "shape", JSON_ARRAY, PRECAST_DAMAGED);
    tensor.rank = (int32_t)PC_MIN(json_array_size(shape), (size_t)PRECAST_MAX_RANK + 1);
    for (int axis = 0; axis < PC_MIN(tensor.rank, PRECAST_MAX_RANK); axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);
        tensor.shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    pc_status status = pc_tensor_bytes(&tensor, bytes);
    if (status) {
        precast_status_free(status);
        pc_fail(PRECAST_DAMAGED, "a tensor has an unknown type or an impossible shape");
    }
    return tensor;
}

static precast_string *split_strings(pc_arena *arena, pc_bytes bytes, int64_t count) {
    PC_VEC(precast_string) strings = {0};
    for (uint64_t size; bytes.size >= sizeof size;) {
        memcpy(&size, bytes.data, sizeof size);
        if (size > bytes.size - sizeof size)
            break;
        PC_PUSH(arena, strings, (precast_string){(const char *)bytes.data + sizeof size, size});
        bytes = (pc_bytes){bytes.data + sizeof size + size, bytes.size - sizeof size - size};
    }
    if (bytes.size || strings.count != count)
        pc_fail(PRECAST_DAMAGED, "a blob of strings does not match its shape");
    return strings.items;
}

static precast_value *read_tensor(const pc_blobs *blobs, const json_t *json, bool *seeded) {
    size_t size;
    precast_tensor tensor = read_layout(json, &size);
    const json_t *data = json_object_get(json, "data");
    if (!data) {
        if (size > MAX_SEEDED_BYTES)
            pc_fail(PRECAST_LIMIT, "a tensor that the capture leaves out is above the limit of 16 GiB");
        *seeded |= size > 0;
        const char *name = pc_json_string(json, "name");
        return pc_seed_input(blobs->arena, tensor, pc_hash_bytes(name, strlen(name)).low);
    }
    pc_bytes bytes = pc_read_blob(blobs, data);
    if (tensor.dtype != PRECAST_STRING && bytes.size != size)
        pc_fail(PRECAST_DAMAGED, "a blob of %zu bytes stands for a tensor of %zu", bytes.size, size);
    tensor.data = tensor.dtype == PRECAST_STRING ? split_strings(blobs->arena, bytes, pc_tensor_elements(&tensor))
                                                 : (void *)bytes.data;
    return pc_make_value(blobs->arena, &tensor);
}

static precast_value *read_value(const pc_blobs *blobs, const json_t *json, bool *seeded, int depth) {
    precast_value *value;
    if (depth > MAX_VALUE_NESTING)
        pc_fail(PRECAST_DAMAGED, "a value nests too deeply");
    if (json_is_true(json_object_get(json, "none"))) {
        pc_check(precast_value_create_none(&value));
        return pc_hold_value(blobs->arena, value);
    }
    if (!json_object_get(json, "sequence"))
        return read_tensor(blobs, json, seeded);
    const json_t *sequence = pc_json_need(json, "sequence", JSON_ARRAY, PRECAST_DAMAGED);
    precast_value **items = PC_ARRAY(blobs->arena, precast_value *, json_array_size(sequence));
    for (size_t i = 0; i < json_array_size(sequence); i++)
        items[i] = read_value(blobs, json_array_get(sequence, i), seeded, depth + 1);
    pc_check(precast_value_create_sequence(items, json_array_size(sequence), &value));
    return pc_hold_value(blobs->arena, value);
}

precast_value *pc_read_value(const pc_blobs *blobs, const json_t *json, bool *seeded) {
    return read_value(blobs, json, seeded, 0);
}
