/* The mirror: a device for tests, whose memory is the host's under addresses that the host cannot use.
 * So a copy that a run leaves out is a crash, here as on a GPU. */
#include <string.h>

#include "backend/backend.h"
#include "base/fault.h"

#define DEVICE_BIT ((uintptr_t)1 << 54)

static pc_status may_fail(void) {
    return pc_fault_strikes(PC_FAULT_DEVICE) ? pc_error(PRECAST_OUT_OF_MEMORY, "the mirror was made to fail") : NULL;
}

static void *host_view(void *address) {
    return (void *)((uintptr_t)address & ~DEVICE_BIT); // NOLINT(performance-no-int-to-ptr)
}

static pc_status allocate(pc_device *device, pc_memory_kind kind, size_t size, void **address) {
    (void)device;
    PC_TRY(may_fail());
    char *memory = pc_malloc_aligned(size);
    if (!memory)
        return pc_error(PRECAST_OUT_OF_MEMORY, "out of memory: the mirror has no room for %zu bytes", size);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    *address = kind == PC_MEMORY_DEVICE ? (void *)((uintptr_t)memory | DEVICE_BIT) : memory;
    return NULL;
}

static void release(pc_device *device, pc_memory_kind kind, void *address) {
    (void)device;
    pc_free(kind == PC_MEMORY_DEVICE ? host_view(address) : address);
}

/* Work happens at once, so a stream is only a handle. */
static pc_status create_stream(pc_device *device, pc_stream **stream) {
    PC_TRY(may_fail());
    *stream = (pc_stream *)device;
    return NULL;
}

static void destroy_stream(pc_device *device, pc_stream *stream) {
    (void)device, (void)stream;
}

static pc_status copy(pc_device *device, pc_stream *stream, pc_direction direction, void *to, const void *from,
                      size_t size) {
    (void)device, (void)stream;
    PC_TRY(may_fail());
    memmove(direction == PC_TO_HOST ? to : host_view(to), direction == PC_TO_DEVICE ? from : host_view((void *)from),
            size);
    return NULL;
}

static pc_status zero(pc_device *device, pc_stream *stream, void *address, size_t size) {
    (void)device, (void)stream;
    PC_TRY(may_fail());
    memset(host_view(address), 0, size);
    return NULL;
}

static pc_status wait_for(pc_device *device, pc_stream *stream) {
    (void)device, (void)stream;
    return may_fail();
}

static pc_status is_recording(pc_device *device, pc_stream *stream, bool *recording) {
    (void)device, (void)stream;
    *recording = false;
    return NULL;
}

pc_device *pc_mirror_open(void) {
    static pc_device mirror = {.name = "mirror",
                               .target = "mirror",
                               .allocate = allocate,
                               .release = release,
                               .create_stream = create_stream,
                               .destroy_stream = destroy_stream,
                               .copy = copy,
                               .zero = zero,
                               .wait = wait_for,
                               .is_recording = is_recording,
                               .host_view = host_view};
    return &mirror;
}
