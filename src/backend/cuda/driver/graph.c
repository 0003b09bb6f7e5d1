/* A GPU's graphs. Making one ready to replay takes longer than launching its kernels directly, so another
 * thread can do that while requests go on. */
#include <pthread.h>

#include "backend/cuda/driver/gpu.h"
#include "backend/cuda/driver/worker.h"

struct pc_recording {
    pc_device *device;
    CUgraph graph; /* until it is ready */
    CUgraphExec ready;
    pc_driver_job job; /* that makes it ready */
};

/* A wait for a whole device would invalidate the captures of other threads. So those share this, and it takes it. */
static pthread_rwlock_t capturing = PTHREAD_RWLOCK_INITIALIZER;

/* The capture ends whatever `body` does, so that the stream stays usable. */
static pc_status capture(pc_device *device, CUstream stream, pc_status (*body)(void *user), void *user,
                         CUgraph *graph) {
    pc_visit_state state;
    PC_TRY(pc_gpu_enter(pc_gpu_of(device), &state));
    pthread_rwlock_rdlock(&capturing);
    pc_status status = PC_CUDA(device, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    if (status) {
        pthread_rwlock_unlock(&capturing);
        pc_gpu_leave(&state);
        return status;
    }
    status = body(user);
    CUresult ended = pc_driver.cuStreamEndCapture(stream, graph);
    pthread_rwlock_unlock(&capturing);
    return pc_first_error(status, pc_gpu_after(pc_gpu_of(device), &state, "cuStreamEndCapture", ended));
}

static pc_status instantiate(pc_recording *recording) {
    CUgraphExec ready = NULL;
    PC_TRY(PC_CUDA(recording->device, cuGraphInstantiateWithFlags, &ready, recording->graph, 0));
    recording->ready = ready;
    PC_CUDA_RELEASE(recording->device, cuGraphDestroy, recording->graph);
    recording->graph = NULL;
    return NULL;
}

/* Uploads it too, which its first replay would otherwise do. */
static pc_status make_ready(void *user) {
    pc_recording *recording = user;
    pc_device *device = recording->device;
    PC_TRY(instantiate(recording));
    PC_TRY(PC_CUDA(device, cuGraphUpload, recording->ready, pc_gpu_of(device)->uploads));
    return PC_CUDA(device, cuStreamSynchronize, pc_gpu_of(device)->uploads);
}

/* ---- The device's functions ---- */

static void destroy_recording(pc_device *device, pc_recording *recording) {
    if (!recording)
        return;
    precast_status_free(pc_driver_job_finish(&recording->job));
    if (recording->graph)
        PC_CUDA_RELEASE(device, cuGraphDestroy, recording->graph);
    if (recording->ready)
        PC_CUDA_RELEASE(device, cuGraphExecDestroy, recording->ready);
    pc_free(recording);
}

static pc_status make_recording(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                                bool ahead, pc_recording **recording) {
    *recording = NULL;
    pc_recording *made = pc_calloc(1, sizeof *made);
    if (!made)
        return pc_out_of_memory();
    made->device = device;
    pc_status status = capture(device, (CUstream)stream, body, user, &made->graph);
    if (!status && !(ahead && pc_driver_job_start(&made->job, device->ordinal, make_ready, made)))
        status = instantiate(made);
    if (status)
        destroy_recording(device, made);
    else
        *recording = made;
    return status;
}

static pc_status record(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                        pc_recording **recording) {
    return make_recording(device, stream, body, user, false, recording);
}

static pc_status record_ahead(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                              pc_recording **recording) {
    return make_recording(device, stream, body, user, true, recording);
}

static pc_status replay(pc_device *device, pc_stream *stream, pc_recording *recording) {
    PC_TRY(pc_driver_job_finish(&recording->job));
    /* A job's failure has been reported, and this is the next attempt. */
    if (!recording->ready)
        PC_TRY(instantiate(recording));
    return PC_CUDA(device, cuGraphLaunch, recording->ready, (CUstream)stream);
}

static pc_status wait_for_all(pc_device *device) {
    pc_visit_state state;
    PC_TRY(pc_gpu_before(pc_gpu_of(device), &state, "cuCtxSynchronize"));
    pthread_rwlock_wrlock(&capturing);
    CUresult result = pc_driver.cuCtxSynchronize();
    pthread_rwlock_unlock(&capturing);
    return pc_gpu_after(pc_gpu_of(device), &state, "cuCtxSynchronize", result);
}

void pc_gpu_add_graphs(pc_device *device) {
    device->wait_for_all = wait_for_all;
    device->record = record;
    device->record_ahead = record_ahead;
    device->replay = replay;
    device->destroy_recording = destroy_recording;
}
