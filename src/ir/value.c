#include "ir/value.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

pc_shape_text pc_format_shape(int rank, const int64_t *shape) {
    pc_shape_text result = {"["};
    size_t length = 1;
    for (int i = 0; i < PC_MIN(rank, PRECAST_MAX_RANK); i++)
        length +=
            (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, i ? "," : "", shape[i]);
    result.text[length] = ']';
    return result;
}

int64_t pc_tensor_elements(const precast_tensor *tensor) {
    uint64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count *= (uint64_t)tensor->shape[i];
    return (int64_t)count;
}

pc_status pc_tensor_bytes(const precast_tensor *tensor, size_t *bytes) {
    int64_t size = (int64_t)precast_dtype_size(tensor->dtype);
    if (!size)
        return pc_error(PRECAST_INVALID_ARGUMENT, "%d is not an element type that Precast has", (int)tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > PRECAST_MAX_RANK)
        return pc_error(tensor->rank < 0 ? PRECAST_INVALID_ARGUMENT : PRECAST_LIMIT, "the rank %d is outside 0 to %d",
                        tensor->rank, PRECAST_MAX_RANK);
    bool empty = false;
    for (int i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] < 0)
            return pc_error(PRECAST_INVALID_ARGUMENT, "the shape %s has a negative size",
                            pc_format_shape(tensor->rank, tensor->shape).text);
        empty |= !tensor->shape[i];
        if (__builtin_mul_overflow(size, PC_MAX(tensor->shape[i], 1), &size))
            return pc_error(PRECAST_LIMIT, "the shape %s is too large",
                            pc_format_shape(tensor->rank, tensor->shape).text);
    }
    *bytes = empty ? 0 : (size_t)size;
    return NULL;
}

static precast_value *new_value(precast_kind kind, size_t count) {
    bool too_many = count > SIZE_MAX / 2 / sizeof(precast_value *);
    precast_value *value = too_many ? NULL : pc_calloc(1, sizeof *value + count * sizeof(precast_value *));
    if (value) {
        atomic_init(&value->references, 1);
        value->kind = kind;
        value->tensor.device = PRECAST_HOST;
        value->items = (precast_value **)(value + 1);
        value->count = count;
    }
    return value;
}

pc_status pc_value_wrap(const precast_tensor *tensor, void (*release)(void *owner), void *owner,
                        precast_value **value) {
    *value = new_value(PRECAST_TENSOR, 0);
    if (!*value) {
        if (release)
            release(owner);
        return pc_out_of_memory();
    }
    (*value)->tensor = *tensor;
    (*value)->release = release;
    (*value)->owner = owner;
    return NULL;
}

/* The elements, followed by their text. */
static void *copy_strings(const precast_string *strings, size_t count) {
    size_t size = count * sizeof *strings;
    for (size_t i = 0; strings && i < count; i++)
        size += strings[i].size;
    precast_string *copies = pc_malloc(size);
    if (!copies)
        return NULL;
    char *text = (char *)(copies + count);
    for (size_t i = 0; i < count; i++) {
        copies[i] = (precast_string){text, strings ? strings[i].size : 0};
        if (copies[i].size)
            memcpy(text, strings[i].data, strings[i].size);
        text += copies[i].size;
    }
    return copies;
}

precast_status *precast_value_create_tensor(const precast_tensor *tensor, precast_value **value) {
    size_t bytes = 0;
    *value = NULL;
    PC_TRY(pc_tensor_bytes(tensor, &bytes));
    if (tensor->device != PRECAST_HOST)
        return pc_error(PRECAST_INVALID_ARGUMENT, "a value is made from a host tensor, not one on device %d",
                        tensor->device);
    precast_tensor copy = *tensor;
    if (tensor->dtype == PRECAST_STRING) {
        copy.data = copy_strings(tensor->data, bytes / sizeof(precast_string));
    } else {
        copy.data = tensor->data ? pc_malloc(bytes) : pc_calloc(bytes, 1);
        if (copy.data && tensor->data && bytes)
            memcpy(copy.data, tensor->data, bytes);
    }
    return copy.data ? pc_value_wrap(&copy, pc_free, copy.data, value) : pc_out_of_memory();
}

precast_status *precast_value_create_sequence(precast_value *const *items, size_t count, precast_value **value) {
    *value = NULL;
    for (size_t i = 0; i < count; i++)
        if (!items[i] || items[i]->tensor.device != PRECAST_HOST)
            return pc_error(PRECAST_INVALID_ARGUMENT, "item %zu of the sequence is not a host value", i);
    *value = new_value(PRECAST_SEQUENCE, count);
    if (!*value)
        return pc_out_of_memory();
    for (size_t i = 0; i < count; i++)
        (*value)->items[i] = precast_value_retain(items[i]);
    (*value)->tensor.dtype = count ? items[0]->tensor.dtype : PRECAST_UNDEFINED;
    return NULL;
}

/* Items of which several sequences each hold the first so many. */
typedef struct shared_items {
    atomic_int references;
    atomic_size_t count;
    size_t capacity;
    precast_value *items[];
} shared_items;

static void release_items(void *owner) {
    shared_items *shared = owner;
    if (atomic_fetch_sub(&shared->references, 1) > 1)
        return;
    for (size_t i = 0; i < shared->count; i++)
        precast_value_release(shared->items[i]);
    pc_free(shared);
}

/* A new reference to the sequence's items, with the place after them claimed; NULL for lack of memory. */
static shared_items *claim_next_place(const precast_value *sequence) {
    shared_items *shared = sequence->release == release_items ? sequence->owner : NULL;
    size_t count = sequence->count, expected = count;
    if (shared && count < shared->capacity && atomic_compare_exchange_strong(&shared->count, &expected, count + 1)) {
        atomic_fetch_add(&shared->references, 1);
        return shared;
    }
    shared = pc_calloc(1, sizeof *shared + 2 * (count + 1) * sizeof(precast_value *));
    if (!shared)
        return NULL;
    atomic_init(&shared->references, 1);
    atomic_init(&shared->count, count + 1);
    shared->capacity = 2 * (count + 1);
    for (size_t i = 0; i < count; i++)
        shared->items[i] = precast_value_retain(sequence->items[i]);
    return shared;
}

pc_status pc_value_append(precast_value *sequence, precast_value *item, precast_value **longer) {
    *longer = NULL;
    precast_value *made = new_value(PRECAST_SEQUENCE, 0);
    shared_items *shared = made ? claim_next_place(sequence) : NULL;
    if (!shared) {
        pc_free(made);
        return pc_out_of_memory();
    }
    shared->items[sequence->count] = precast_value_retain(item);
    made->tensor.dtype = item->tensor.dtype;
    made->items = shared->items;
    made->count = sequence->count + 1;
    made->release = release_items;
    made->owner = shared;
    *longer = made;
    return NULL;
}

precast_status *precast_value_create_none(precast_value **value) {
    *value = new_value(PRECAST_NONE, 0);
    return *value ? NULL : pc_out_of_memory();
}

precast_value *precast_value_retain(precast_value *value) {
    if (value)
        atomic_fetch_add(&value->references, 1);
    return value;
}

void precast_value_release(precast_value *value) {
    if (!value || atomic_fetch_sub(&value->references, 1) > 1)
        return;
    for (size_t i = 0; i < value->count && !value->release; i++)
        precast_value_release(value->items[i]);
    if (value->release)
        value->release(value->owner);
    pc_free(value);
}

precast_kind precast_value_kind(const precast_value *value) {
    return value->kind;
}

const precast_tensor *precast_value_tensor(const precast_value *value) {
    return value->kind == PRECAST_TENSOR ? &value->tensor : NULL;
}

size_t precast_value_count(const precast_value *value) {
    return value->count;
}

precast_value *precast_value_item(const precast_value *value, size_t index) {
    return index < value->count ? value->items[index] : NULL;
}

/* ---- Values that an arena holds ---- */

static void release_held(void *value) {
    precast_value_release(value);
}

precast_value *pc_hold_value(pc_arena *arena, precast_value *value) {
    pc_defer(arena, release_held, value);
    return value;
}

precast_value *pc_make_value(pc_arena *arena, const precast_tensor *tensor) {
    precast_value *value;
    pc_check(precast_value_create_tensor(tensor, &value));
    return pc_hold_value(arena, value);
}
