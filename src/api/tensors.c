/* Lists of tensors, their files, and conversion between types. */
#include <string.h>
#include <strings.h>

#include "ir/dtype.h"
#include "ir/value.h"
#include "onnx/onnx.h"
#include "onnx/tensor.h"
#include "tensorio/npy.h"
#include "tensorio/zip.h"

typedef struct named_value {
    const char *name;
    precast_value *value;
} named_value;

struct precast_tensors {
    pc_arena arena;
    PC_VEC(named_value) list;
};

precast_status *precast_tensors_create(precast_tensors **tensors) {
    *tensors = pc_calloc(1, sizeof **tensors);
    return *tensors ? NULL : pc_out_of_memory();
}

static void shorten(precast_tensors *tensors, int count) {
    while (tensors->list.count > count)
        precast_value_release(tensors->list.items[--tensors->list.count].value);
}

void precast_tensors_free(precast_tensors *tensors) {
    if (!tensors)
        return;
    shorten(tensors, 0);
    pc_arena_free(&tensors->arena);
    pc_free(tensors);
}

size_t precast_tensors_count(const precast_tensors *tensors) {
    return (size_t)tensors->list.count;
}

const char *precast_tensors_name(const precast_tensors *tensors, size_t index) {
    return index < precast_tensors_count(tensors) ? tensors->list.items[index].name : NULL;
}

precast_value *precast_tensors_value(const precast_tensors *tensors, size_t index) {
    return index < precast_tensors_count(tensors) ? tensors->list.items[index].value : NULL;
}

typedef struct addition {
    precast_tensors *tensors;
    named_value item;
} addition;

static void add(void *user) {
    const addition *job = user;
    pc_arena *arena = &job->tensors->arena;
    const char *name = pc_copy_text(arena, job->item.name, strlen(job->item.name));
    PC_PUSH(arena, job->tensors->list, (named_value){name, job->item.value});
    precast_value_retain(job->item.value);
}

precast_status *precast_tensors_add(precast_tensors *tensors, const char *name, precast_value *value) {
    if (!name || !value || value->kind != PRECAST_TENSOR || value->tensor.device != PRECAST_HOST)
        return pc_error(PRECAST_INVALID_ARGUMENT, "a list of tensors takes a name and a tensor on the host");
    return pc_catch(add, &(addition){tensors, {name, value}});
}

/* ---- Reading ---- */

typedef struct reading {
    precast_tensors *tensors;
    const char *path;
    pc_bytes bytes;     /* of the file */
    pc_zip_member part; /* the array or message being read */
    bool is_npy;
} reading;

static void read_part(pc_arena *arena, void *user) {
    const reading *job = user;
    pc_initializer found = {job->part.name};
    if (job->is_npy)
        found.tensor = pc_npy_read(arena, job->part.contents);
    else
        found = pc_read_tensor(&(pc_tensor_reader){arena, job->path, {.arena = arena}}, job->part.contents);
    precast_value *value;
    found.tensor.device = PRECAST_HOST;
    pc_check(precast_value_create_tensor(&found.tensor, &value));
    pc_status status = precast_tensors_add(job->tensors, found.name, value);
    precast_value_release(value);
    pc_check(status);
}

static bool ends_with(const char *text, const char *ending) {
    size_t length = strlen(text);
    return length >= strlen(ending) && strcasecmp(text + length - strlen(ending), ending) == 0;
}

static bool starts_with(pc_bytes bytes, const char *start) {
    return bytes.size >= strlen(start) && memcmp(bytes.data, start, strlen(start)) == 0;
}

static void read_archive(pc_arena *arena, reading *job) {
    pc_zip_members members = pc_zip_read(arena, job->bytes);
    for (int i = 0; i < members.count; i++) {
        const char *name = members.items[i].name;
        /* Archiving tools add entries for folders, and macOS its own records. */
        if (ends_with(name, "/") || pc_matches("__MACOSX/*", name))
            continue;
        if (pc_matches("*/data.pkl", name))
            pc_fail(PRECAST_UNSUPPORTED, "it is a PyTorch file; save the tensors with numpy.savez");
        job->part = members.items[i];
        job->part.name = pc_copy_text(arena, name, strlen(name) - (ends_with(name, ".npy") ? 4 : 0));
        pc_check(pc_annotate(pc_with_arena(read_part, job), "'%s'", job->part.name));
    }
}

static void read_bytes(pc_arena *arena, void *user) {
    reading *job = user;
    job->part = (pc_zip_member){"", job->bytes};
    job->is_npy = pc_is_npy(job->bytes) || pc_is_zip(job->bytes);
    if (!job->bytes.size)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the file is empty");
    if (starts_with(job->bytes, "version https://git-lfs"))
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is a Git LFS pointer; fetch the file with 'git lfs pull'");
    if (job->bytes.size > 1 && job->bytes.data[0] == 0x80 && job->bytes.data[1] <= 5)
        pc_fail(PRECAST_UNSUPPORTED, "it is a Python pickle, which is never loaded; save it with numpy.save");
    if (pc_is_zip(job->bytes)) {
        read_archive(arena, job);
        return;
    }
    pc_status status = pc_with_arena(read_part, job);
    if (status && !job->is_npy && precast_status_code(status) == PRECAST_INVALID_MODEL) {
        pc_status cause = status;
        status = ends_with(job->path, ".pb")
                     ? pc_error(PRECAST_INVALID_ARGUMENT, "it is not an ONNX tensor: %s", precast_status_message(cause))
                     : pc_error(PRECAST_INVALID_ARGUMENT, "it is not a NumPy .npy or .npz file or an ONNX .pb tensor");
        precast_status_free(cause);
    }
    pc_check(status);
}

static void read_file(pc_arena *arena, void *user) {
    reading *job = user;
    job->bytes = pc_map_file(arena, job->path);
    pc_check(pc_annotate(pc_with_arena(read_bytes, job), "%s", job->path));
}

precast_status *precast_tensors_add_file(precast_tensors *tensors, const char *path) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    int before = tensors->list.count;
    pc_status status = pc_with_arena(read_file, &(reading){tensors, path});
    if (status)
        shorten(tensors, before);
    return status;
}

/* ---- Writing ---- */

typedef struct saving {
    const precast_tensors *tensors;
    const char *path;
} saving;

static pc_bytes make_archive(pc_arena *arena, const precast_tensors *tensors) {
    pc_zip_members members = {0};
    for (int i = 0; i < tensors->list.count; i++) {
        const named_value *item = &tensors->list.items[i];
        const char *name = *item->name ? pc_format(arena, "%s.npy", item->name) : pc_format(arena, "arr_%d.npy", i);
        PC_PUSH(arena, members, (pc_zip_member){name, pc_npy_write(arena, &item->value->tensor)});
    }
    return pc_zip_write(arena, &members);
}

static void save(pc_arena *arena, void *user) {
    const saving *job = user;
    const named_value *first = job->tensors->list.items;
    pc_bytes bytes;
    if (ends_with(job->path, ".npz"))
        bytes = make_archive(arena, job->tensors);
    else if (!ends_with(job->path, ".npy") && !ends_with(job->path, ".pb"))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: the name must end in .npz, .npy or .pb", job->path);
    else if (job->tensors->list.count != 1)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s can hold one tensor, not %d; an .npz file holds any number", job->path,
                job->tensors->list.count);
    else if (ends_with(job->path, ".npy"))
        bytes = pc_npy_write(arena, &first->value->tensor);
    else
        bytes = pc_onnx_export_tensor(arena, first->name, &first->value->tensor);
    pc_check(pc_write_file(job->path, &bytes, 1, 0666, true));
}

precast_status *precast_tensors_save(const precast_tensors *tensors, const char *path) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    return pc_with_arena(save, &(saving){tensors, path});
}

/* ---- Conversion ---- */

static long double number_at(precast_dtype dtype, const void *data, int64_t index) {
    pc_scalar element = pc_load_scalar(dtype, data, index);
    if (pc_is_float(dtype))
        return element.f;
    return dtype == PRECAST_UINT64 ? (long double)(uint64_t)element.i : (long double)element.i;
}

/* False if the type is for whole numbers and cannot hold this one. */
static bool store_number(precast_dtype dtype, void *data, int64_t index, long double number) {
    if (pc_is_float(dtype)) {
        pc_store_scalar(dtype, data, index, (pc_scalar){.f = (double)number});
        return true;
    }
    if (!(number >= -0x1p63L && number < 0x1p64L))
        return false;
    pc_store_scalar(dtype, data, index, (pc_scalar){.i = number < 0 ? (int64_t)number : (int64_t)(uint64_t)number});
    return number_at(dtype, data, index) == number;
}

precast_status *precast_value_convert(const precast_tensor *tensor, precast_dtype dtype, precast_value **value) {
    *value = NULL;
    size_t bytes;
    PC_TRY(pc_tensor_bytes(tensor, &bytes));
    if (tensor->dtype == PRECAST_STRING || dtype == PRECAST_STRING)
        return pc_error(PRECAST_INVALID_ARGUMENT, "%s cannot be converted to %s", precast_dtype_name(tensor->dtype),
                        precast_dtype_name(dtype));
    precast_tensor blank = *tensor;
    blank.dtype = dtype;
    blank.data = NULL;
    PC_TRY(precast_value_create_tensor(&blank, value));
    for (int64_t i = 0, count = tensor->data ? pc_tensor_elements(tensor) : 0; i < count; i++) {
        long double number = number_at(tensor->dtype, tensor->data, i);
        if (!store_number(dtype, (*value)->tensor.data, i, number)) {
            precast_value_release(*value);
            *value = NULL;
            return pc_error(PRECAST_INVALID_ARGUMENT, "element %lld is %.19Lg, which %s cannot hold", (long long)i,
                            number, precast_dtype_name(dtype));
        }
    }
    return NULL;
}

precast_status *precast_write_file(const char *path, const void *bytes, size_t size, const char *source) {
    if (!path || (size && !bytes))
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path or the bytes are NULL");
    pc_privacy privacy = {0};
    pc_privacy_add(&privacy, source);
    return pc_write_private_file(path, &(pc_bytes){bytes, size}, 1, 0666, true, privacy);
}
