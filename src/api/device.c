/* Device memory and streams for clients. */
#include <stdlib.h>
#include <string.h>

#include "api/engine.h"
#include "backend/backend.h"
#include "ir/value.h"

/* The public handle is the back end's device under another name. */
static pc_device *inner(const precast_device *device) {
    return (pc_device *)device;
}

precast_status *precast_device_open(const char *name, precast_device **device) {
    *device = NULL;
    if (!strcmp(name, "mirror")) {
        *device = (precast_device *)pc_mirror_open();
        return NULL;
    }
    char *end = NULL;
    bool numbered = !strncmp(name, "cuda:", 5) && name[5] >= '0' && name[5] <= '9';
    long ordinal = numbered ? strtol(name + 5, &end, 10) : 0;
    if (numbered ? *end || ordinal > INT32_MAX : strcmp(name, "cuda") != 0)
        return pc_error(PRECAST_INVALID_ARGUMENT, "'%s' is no device; one is named cuda or cuda:N", name);
    pc_device *gpu = NULL;
    PC_TRY(pc_gpu_open((int)ordinal, &gpu));
    *device = (precast_device *)gpu;
    return NULL;
}

precast_device *precast_device_of(const precast_engine *engine) {
    return (precast_device *)engine->device;
}

int32_t precast_device_ordinal(const precast_device *device) {
    return inner(device)->ordinal;
}

const char *precast_device_name(const precast_device *device) {
    return inner(device)->name;
}

static pc_status check_side(const pc_device *device, int32_t side) {
    if (side == PRECAST_HOST || side == device->ordinal)
        return NULL;
    return pc_error(PRECAST_INVALID_ARGUMENT, "GPU %d cannot copy the memory of GPU %d", device->ordinal, side);
}

precast_status *precast_device_copy(precast_device *device, void *to, int32_t to_device, const void *from,
                                    int32_t from_device, size_t size, void *stream) {
    pc_device *copier = inner(device);
    PC_TRY(check_side(copier, to_device));
    PC_TRY(check_side(copier, from_device));
    if (!size)
        return NULL;
    if (to_device == PRECAST_HOST && from_device == PRECAST_HOST) {
        memmove(to, from, size);
        return NULL;
    }
    pc_direction direction = pc_direction_of(to_device == PRECAST_HOST, from_device == PRECAST_HOST);
    PC_TRY(copier->copy(copier, stream, direction, to, from, size));
    return stream ? NULL : copier->wait(copier, NULL);
}

typedef struct allocation {
    pc_device *device;
    void *address;
} allocation;

static void free_allocation(void *owner) {
    allocation *held = owner;
    held->device->release(held->device, PC_MEMORY_DEVICE, held->address);
    pc_free(held);
}

static pc_status fill(precast_device *device, allocation *held, const precast_tensor *tensor, size_t bytes) {
    pc_device *owner = held->device;
    PC_TRY(owner->allocate(owner, PC_MEMORY_DEVICE, bytes, &held->address));
    if (tensor->data || !bytes)
        return precast_device_copy(device, held->address, owner->ordinal, tensor->data, tensor->device, bytes, NULL);
    PC_TRY(owner->zero(owner, NULL, held->address, bytes));
    return owner->wait(owner, NULL);
}

precast_status *precast_device_create_tensor(precast_device *device, const precast_tensor *tensor,
                                             precast_value **value) {
    *value = NULL;
    size_t bytes = 0;
    PC_TRY(pc_tensor_bytes(tensor, &bytes));
    if (tensor->dtype == PRECAST_STRING)
        return pc_error(PRECAST_INVALID_ARGUMENT, "strings must be on the host");
    allocation *held = pc_malloc(sizeof *held);
    if (!held)
        return pc_out_of_memory();
    *held = (allocation){inner(device), NULL};
    pc_status status = fill(device, held, tensor, bytes);
    if (status) {
        free_allocation(held);
        return status;
    }
    precast_tensor made = *tensor;
    made.device = held->device->ordinal;
    made.data = held->address;
    return pc_value_wrap(&made, free_allocation, held, value);
}

precast_status *precast_stream_create(precast_device *device, void **stream) {
    pc_stream *made = NULL;
    pc_status status = inner(device)->create_stream(inner(device), &made);
    *stream = made;
    return status;
}

void precast_stream_free(precast_device *device, void *stream) {
    if (stream)
        inner(device)->destroy_stream(inner(device), stream);
}

precast_status *precast_stream_wait(precast_device *device, void *stream) {
    return inner(device)->wait(inner(device), stream);
}

precast_status *precast_device_wait(precast_device *device) {
    return inner(device)->wait_for_all ? inner(device)->wait_for_all(inner(device)) : NULL;
}
