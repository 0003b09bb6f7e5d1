/* A part's initializers. ONNX Runtime shows a provider the file's values, and puts those of `add_initializer` in their
 * place only afterwards. So they also stay inputs of the fused node, and a run looks at what they have become. */
#include <string.h>

#include "provider.h"

/* ONNX Runtime moves the smallest initializers, so their addresses say nothing. */
enum { COMPARED_BYTES = 1024 };

static uint64_t digest(const unsigned char *bytes, size_t size) {
    uint64_t sum = size;
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (size - i >= sizeof word)
            memcpy(&word, bytes + i, sizeof word);
        else
            memcpy(&word, bytes + i, size - i);
        sum = (sum ^ word) * 0x9e3779b97f4a7c15U;
        sum ^= sum >> 32;
    }
    return sum;
}

OrtStatus *note_initializer(pool *memory, const OrtValueInfo *info, size_t position, initializer *noted) {
    const OrtValue *value;
    const char *name;
    bool is_constant;
    precast_tensor tensor;
    TRY(ort->GetValueInfoName(info, &name));
    TRY(ort->ValueInfo_IsConstantInitializer(info, &is_constant));
    TRY(ort->ValueInfo_GetInitializerValue(info, &value));
    TRY(view_tensor(value, &tensor));
    *noted = (initializer){.position = position, .is_default = !is_constant, .form = tensor};
    TRY(pool_format(memory, &noted->name, "%s", name));
    if (tensor.dtype == PRECAST_STRING)
        return NULL;
    TRY(ort->GetTensorSizeInBytes(value, &noted->size));
    if (noted->size <= COMPARED_BYTES) {
        TRY(pool_allocate(memory, noted->size, 1, (void *)&noted->copy));
        if (noted->size)
            memcpy(noted->copy, tensor.data, noted->size);
    } else if (noted->is_default) {
        noted->digest = digest(tensor.data, noted->size);
    }
    return NULL;
}

/* The address that the build saw may have been freed since, and taken by a request's own tensor. So it counts only
 * once it was found to hold the same bytes. */
OrtStatus *is_unchanged(initializer *noted, const OrtKernelContext *call, bool *unchanged) {
    const OrtValue *value;
    precast_tensor now;
    TRY(ort->KernelContext_GetInput(call, noted->position, &value));
    TRY(view_tensor(value, &now));
    const precast_tensor *then = &noted->form;
    *unchanged = now.rank == then->rank && !memcmp(now.shape, then->shape, (size_t)now.rank * sizeof(int64_t));
    if (!*unchanged || !noted->size)
        return NULL;
    if (noted->copy) {
        *unchanged = !memcmp(noted->copy, now.data, noted->size);
    } else if (now.data != then->data || !noted->is_default) {
        *unchanged = now.data == then->data;
    } else {
        if (atomic_load(&noted->trust) == UNTESTED)
            atomic_store(&noted->trust, digest(now.data, noted->size) == noted->digest ? TRUSTED : DISTRUSTED);
        *unchanged = atomic_load(&noted->trust) == TRUSTED;
    }
    return NULL;
}

OrtStatus *present_values(pool *memory, const initializer_list *list, const OrtKernelContext *call, bool with_defaults,
                          precast_weights *weights) {
    precast_named_tensor *tensors;
    TRY(pool_allocate(memory, list->count, sizeof *tensors, (void *)&tensors));
    *weights = (precast_weights){sizeof *weights, .tensors = tensors};
    for (size_t i = 0; i < list->count; i++) {
        const initializer *noted = &list->items[i];
        const OrtValue *value;
        if (noted->form.dtype == PRECAST_STRING || (noted->is_default && !with_defaults))
            continue;
        TRY(ort->KernelContext_GetInput(call, noted->position, &value));
        tensors[weights->count].name = noted->name;
        TRY(read_tensor(memory, value, &tensors[weights->count++].tensor));
    }
    return NULL;
}
