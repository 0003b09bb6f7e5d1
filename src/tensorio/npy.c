#include "tensorio/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "base/utf8.h"
#include "ir/dtype.h"
#include "ir/value.h"

static const char magic[] = "\x93NUMPY";
#define MAGIC_SIZE (sizeof magic - 1)

static char kind_of(precast_dtype dtype) {
    const precast_dtype_info *info = precast_describe_dtype(dtype);
    return (char)(info ? info->numpy_kind : 0);
}

static precast_dtype type_of(char kind, size_t size) {
    if (kind == 'U' || kind == 'S')
        return PRECAST_STRING;
    if (kind == 'V' && size == 2) /* raw bytes: how NumPy saves the bfloat16 of the ml_dtypes package */
        return PRECAST_BFLOAT16;
    for (precast_dtype dtype = 0; kind && (int)dtype < PC_DTYPE_COUNT; dtype++)
        if (kind_of(dtype) == kind && precast_dtype_size(dtype) == size)
            return dtype;
    return PRECAST_UNDEFINED;
}

bool pc_is_npy(pc_bytes file) {
    return file.size >= MAGIC_SIZE && memcmp(file.data, magic, MAGIC_SIZE) == 0;
}

/* ---- The header: a Python dictionary ---- */

typedef struct header {
    precast_tensor tensor;
    char kind;
    size_t item_size;
    bool big_endian, column_major;
} header;

_Noreturn static void malformed(void) {
    pc_fail(PRECAST_INVALID_ARGUMENT, "the array's header is malformed");
}

static void skip_space(const char **text) {
    *text += strspn(*text, " \t\r\n");
}

static bool skip(const char **text, const char *word) {
    skip_space(text);
    bool found = strncmp(*text, word, strlen(word)) == 0;
    *text += found ? strlen(word) : 0;
    return found;
}

static void expect(const char **text, const char *word) {
    if (!skip(text, word))
        malformed();
}

static const char *read_quoted(pc_arena *arena, const char **text) {
    if (!skip(text, "'"))
        expect(text, "\"");
    const char *start = *text, *end = strchr(start, start[-1]);
    if (!end)
        malformed();
    *text = end + 1;
    return pc_copy_text(arena, start, (size_t)(end - start));
}

static int64_t read_number(const char **text) {
    skip_space(text);
    if (!isdigit((unsigned char)**text))
        malformed();
    int64_t number = 0;
    for (; isdigit((unsigned char)**text); ++*text) {
        if (number > INT64_MAX / 100)
            malformed();
        number = number * 10 + (**text - '0');
    }
    return number;
}

static void read_type(pc_arena *arena, const char **text, header *found) {
    if (skip(text, "["))
        pc_fail(PRECAST_UNSUPPORTED, "the array is structured; save each field as an array of its own");
    const char *name = read_quoted(arena, text), *rest = name + (*name && strchr("<>|=", *name));
    found->big_endian = *name == '>';
    found->kind = *rest;
    if (found->kind == 'O')
        pc_fail(
            PRECAST_UNSUPPORTED,
            "the array holds pickled Python objects, which are never loaded; save it with a numeric or string type");
    rest += *rest != 0;
    found->item_size = isdigit((unsigned char)*rest) ? (size_t)read_number(&rest) * (found->kind == 'U' ? 4 : 1) : 0;
    found->tensor.dtype = type_of(found->kind, found->item_size);
    if (found->tensor.dtype == PRECAST_UNDEFINED || *rest || !found->item_size)
        pc_fail(PRECAST_UNSUPPORTED, "the array's type '%.20s' is not one that a model takes", name);
}

static void read_shape(const char **text, precast_tensor *tensor) {
    expect(text, "(");
    for (tensor->rank = 0; !skip(text, ")"); skip(text, ",")) {
        if (tensor->rank == PRECAST_MAX_RANK)
            pc_fail(PRECAST_LIMIT, "the array has more than %d axes", PRECAST_MAX_RANK);
        tensor->shape[tensor->rank++] = read_number(text);
        skip(text, "L"); /* as Python 2 wrote it */
    }
}

static header read_header(pc_arena *arena, const char *text) {
    header found = {{.device = PRECAST_HOST, .rank = -1}};
    expect(&text, "{");
    for (; !skip(&text, "}"); skip(&text, ",")) {
        const char *key = read_quoted(arena, &text);
        expect(&text, ":");
        if (strcmp(key, "descr") == 0)
            read_type(arena, &text, &found);
        else if (strcmp(key, "shape") == 0)
            read_shape(&text, &found.tensor);
        else if (strcmp(key, "fortran_order") != 0)
            malformed();
        else if (skip(&text, "True"))
            found.column_major = true;
        else
            expect(&text, "False");
    }
    if (!found.item_size || found.tensor.rank < 0)
        malformed();
    return found;
}

/* ---- The elements ---- */

static const uint8_t *to_row_major(pc_arena *arena, const header *found, const uint8_t *data, size_t count) {
    const precast_tensor *tensor = &found->tensor;
    size_t strides[PRECAST_MAX_RANK], stride = found->item_size, offset = 0;
    for (int axis = 0; axis < tensor->rank; stride *= (size_t)tensor->shape[axis++])
        strides[axis] = stride;
    int64_t index[PRECAST_MAX_RANK] = {0};
    uint8_t *out = pc_alloc(arena, count, found->item_size);
    for (size_t i = 0; i < count; i++) {
        memcpy(out + i * found->item_size, data + offset, found->item_size);
        for (int axis = tensor->rank - 1; axis >= 0; axis--) {
            offset += strides[axis];
            if (++index[axis] < tensor->shape[axis])
                break;
            offset -= strides[axis] * (size_t)index[axis];
            index[axis] = 0;
        }
    }
    return out;
}

static const uint8_t *swap_bytes(pc_arena *arena, const uint8_t *data, size_t size, size_t word) {
    uint8_t *out = pc_alloc(arena, size, 1);
    for (size_t i = 0; i < size; i++)
        out[i] = data[i ^ (word - 1)];
    return out;
}

/* Items are bytes or UTF-32, padded with zeros. */
static precast_string *read_strings(pc_arena *arena, const header *found, const uint8_t *data, size_t count) {
    precast_string *strings = PC_ARRAY(arena, precast_string, count);
    for (size_t i = 0; i < count; i++, data += found->item_size) {
        size_t used = found->item_size;
        while (used && !data[used - 1])
            used--;
        strings[i] = (precast_string){(const char *)data, used};
        if (found->kind == 'S')
            continue;
        pc_text text = {.arena = arena};
        for (size_t at = 0; at < used; at += 4) {
            uint32_t code;
            memcpy(&code, data + at, sizeof code);
            if (code > PC_LAST_CODE_POINT)
                pc_fail(PRECAST_INVALID_ARGUMENT, "the array holds text that is not Unicode");
            pc_append_code_point(&text, code);
        }
        strings[i] = (precast_string){pc_text_string(&text), text.length};
    }
    return strings;
}

precast_tensor pc_npy_read(pc_arena *arena, pc_bytes file) {
    if (!pc_is_npy(file))
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is not a NumPy array");
    size_t version = file.size > MAGIC_SIZE ? file.data[MAGIC_SIZE] : 1;
    if (version < 1 || version > 3)
        pc_fail(PRECAST_UNSUPPORTED, "the array is in version %zu of NumPy's format; 1 to 3 are known", version);
    size_t start = MAGIC_SIZE + (version == 1 ? 4 : 6), length = 0;
    if (file.size >= start)
        memcpy(&length, file.data + MAGIC_SIZE + 2, version == 1 ? 2 : 4);
    if (file.size < start + length)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the array is cut short in its header");
    header found = read_header(arena, pc_copy_text(arena, (const char *)file.data + start, length));

    size_t unused, present = file.size - start - length;
    pc_check(pc_tensor_bytes(&found.tensor, &unused));
    size_t count = (size_t)pc_tensor_elements(&found.tensor);
    if (count > present / found.item_size)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the array is cut short: it has %zu of the %zu elements of the shape %s",
                present / found.item_size, count, pc_format_shape(found.tensor.rank, found.tensor.shape).text);
    const uint8_t *data = file.data + start + length;
    if (found.column_major)
        data = to_row_major(arena, &found, data, count);
    if (found.big_endian && found.kind != 'S')
        data = swap_bytes(arena, data, count * found.item_size, found.kind == 'U' ? 4 : found.item_size);
    found.tensor.data =
        found.tensor.dtype == PRECAST_STRING ? (void *)read_strings(arena, &found, data, count) : (void *)data;
    return found.tensor;
}

/* ---- Writing ---- */

static void write_header(pc_text *out, char kind, size_t size, const precast_tensor *tensor) {
    pc_text text = {.arena = out->arena};
    pc_print(&text, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': (", kind, size);
    for (int axis = 0; axis < tensor->rank; axis++)
        pc_print(&text, "%" PRId64 ", ", tensor->shape[axis]);
    pc_print(&text, ")}");
    /* The elements start at a multiple of 64 bytes. */
    pc_print(&text, "%*s\n", (int)(63 - (MAGIC_SIZE + 4 + text.length) % 64), "");
    pc_append(out, magic, MAGIC_SIZE);
    pc_append(out, (uint8_t[]){1, 0, (uint8_t)text.length, (uint8_t)(text.length >> 8)}, 4);
    pc_append(out, text.data, text.length);
}

/* Returns how many code points the text has, and stores them if `points` is set. */
static size_t decode_utf8(precast_string text, uint32_t *points) {
    size_t count = 0;
    for (size_t at = 0; at < text.size; count++) {
        uint32_t code;
        at += pc_read_code_point(text.data + at, text.size - at, &code);
        if (points)
            points[count] = code;
    }
    return count;
}

static void write_strings(pc_text *out, const precast_tensor *tensor, size_t count) {
    const precast_string *strings = tensor->data;
    size_t longest = 1;
    for (size_t i = 0; i < count; i++) {
        size_t length = decode_utf8(strings[i], NULL);
        longest = PC_MAX(longest, length);
    }
    write_header(out, 'U', longest, tensor);
    uint32_t *points = PC_ARRAY(out->arena, uint32_t, longest);
    for (size_t i = 0; i < count; i++) {
        memset(points, 0, longest * sizeof *points);
        decode_utf8(strings[i], points);
        pc_append(out, points, longest * sizeof *points);
    }
}

static void write_numbers(pc_text *out, const precast_tensor *tensor, size_t count) {
    precast_dtype dtype = tensor->dtype;
    void *data = tensor->data;
    if (!kind_of(dtype)) {
        dtype = pc_is_float(dtype) ? PRECAST_FLOAT32 : pc_is_unsigned(dtype) ? PRECAST_UINT8 : PRECAST_INT8;
        data = pc_alloc(out->arena, count, precast_dtype_size(dtype));
        for (int64_t i = 0; i < (int64_t)count; i++)
            pc_store_scalar(dtype, data, i, pc_load_scalar(tensor->dtype, tensor->data, i));
    }
    write_header(out, kind_of(dtype), precast_dtype_size(dtype), tensor);
    pc_append(out, data, count * precast_dtype_size(dtype));
}

pc_bytes pc_npy_write(pc_arena *arena, const precast_tensor *tensor) {
    pc_text out = {.arena = arena};
    if (tensor->dtype == PRECAST_STRING)
        write_strings(&out, tensor, (size_t)pc_tensor_elements(tensor));
    else
        write_numbers(&out, tensor, (size_t)pc_tensor_elements(tensor));
    return (pc_bytes){(const uint8_t *)out.data, out.length};
}
