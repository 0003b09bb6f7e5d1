/* A GPU's streams and events. */
#include "backend/cuda/driver/gpu.h"

static pc_status create_stream(pc_device *device, pc_stream **stream) {
    CUstream made = NULL;
    PC_TRY(PC_CUDA(device, cuStreamCreate, &made, CU_STREAM_NON_BLOCKING));
    *stream = (pc_stream *)made;
    return NULL;
}

static void destroy_stream(pc_device *device, pc_stream *stream) {
    if (stream)
        PC_CUDA_RELEASE(device, cuStreamDestroy, (CUstream)stream);
}

static pc_status copy(pc_device *device, pc_stream *stream, pc_direction direction, void *to, const void *from,
                      size_t size) {
    switch (direction) {
    case PC_TO_DEVICE:
        return PC_CUDA(device, cuMemcpyHtoDAsync, pc_device_pointer(to), from, size, (CUstream)stream);
    case PC_TO_HOST:
        return PC_CUDA(device, cuMemcpyDtoHAsync, to, pc_device_pointer(from), size, (CUstream)stream);
    default:
        return PC_CUDA(device, cuMemcpyDtoDAsync, pc_device_pointer(to), pc_device_pointer(from), size,
                       (CUstream)stream);
    }
}

static pc_status zero(pc_device *device, pc_stream *stream, void *address, size_t size) {
    return PC_CUDA(device, cuMemsetD8Async, pc_device_pointer(address), 0, size, (CUstream)stream);
}

static pc_status wait_for(pc_device *device, pc_stream *stream) {
    return PC_CUDA(device, cuStreamSynchronize, (CUstream)stream);
}

static pc_status is_recording(pc_device *device, pc_stream *stream, bool *recording) {
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    PC_TRY(PC_CUDA(device, cuStreamIsCapturing, (CUstream)stream, &state));
    *recording = state != CU_STREAM_CAPTURE_STATUS_NONE;
    return NULL;
}

static pc_status call(pc_device *device, pc_status (*body)(void *user), void *user) {
    pc_visit_state state;
    PC_TRY(pc_gpu_enter(pc_gpu_of(device), &state));
    pc_status status = body(user);
    pc_gpu_leave(&state);
    return status;
}

static pc_status call_in_order(pc_device *device, pc_stream *stream, void (*body)(void *user), void *user) {
    return PC_CUDA(device, cuLaunchHostFunc, (CUstream)stream, body, user);
}

/* ---- Events ---- */

static pc_status create_event(pc_device *device, bool timed, pc_event **event) {
    CUevent made = NULL;
    PC_TRY(PC_CUDA(device, cuEventCreate, &made, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING));
    *event = (pc_event *)made;
    return NULL;
}

static void destroy_event(pc_device *device, pc_event *event) {
    if (event)
        PC_CUDA_RELEASE(device, cuEventDestroy, (CUevent)event);
}

static pc_status mark(pc_device *device, pc_stream *stream, pc_event *event) {
    return PC_CUDA(device, cuEventRecord, (CUevent)event, (CUstream)stream);
}

static pc_status follow(pc_device *device, pc_stream *stream, pc_event *event) {
    return PC_CUDA(device, cuStreamWaitEvent, (CUstream)stream, (CUevent)event, 0);
}

static pc_status elapsed(pc_device *device, pc_event *start, pc_event *end, double *microseconds) {
    float milliseconds = 0;
    PC_TRY(PC_CUDA(device, cuEventElapsedTime, &milliseconds, (CUevent)start, (CUevent)end));
    *microseconds = 1e3 * milliseconds;
    return NULL;
}

void pc_gpu_add_streams(pc_device *device) {
    device->create_stream = create_stream;
    device->destroy_stream = destroy_stream;
    device->copy = copy;
    device->zero = zero;
    device->wait = wait_for;
    device->is_recording = is_recording;
    device->create_event = create_event;
    device->destroy_event = destroy_event;
    device->mark = mark;
    device->follow = follow;
    device->elapsed = elapsed;
    device->call = call;
    device->call_in_order = call_in_order;
}
