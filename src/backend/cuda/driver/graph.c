/* A GPU's graphs. Making one ready to replay takes longer than launching its kernels directly, so another
 * thread can do that while requests go on. */
#include <pthread.h>
#include <string.h>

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

/* Into `*graph`, or a new graph if that is NULL. The capture ends whatever `body` does, so that the stream stays
 * usable. */
static pc_status capture(pc_device *device, CUstream stream, pc_status (*body)(void *user), void *user,
                         CUgraph *graph) {
    pc_visit_state state;
    PC_TRY(pc_gpu_enter(pc_gpu_of(device), &state));
    pthread_rwlock_rdlock(&capturing);
    const CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    pc_status status = *graph ? PC_CUDA(device, cuStreamBeginCaptureToGraph, stream, *graph, NULL, NULL, 0, mode)
                              : PC_CUDA(device, cuStreamBeginCapture, stream, mode);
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

/* ---- Loops ---- */

#define FIRST_DRIVER_WITH_LOOPS 12040

typedef struct loop_body {
    pc_device *device;
    CUstream stream;
    pc_status (*body)(void *user);
    void *user;
    pc_loop_setup setup;
    CUgraphConditionalHandle handle;
} loop_body;

static pc_status launch_trip(void *user) {
    loop_body *loop = user;
    PC_TRY(loop->body(loop->user));
    void *pointers[] = {(void *)&loop->setup.itinerary, &loop->handle};
    CUlaunchConfig config = {loop->setup.copies_tensors ? 64 : 1, 1, 1, 256, 1, 1, .hStream = loop->stream};
    return PC_CUDA(loop->device, cuLaunchKernelEx, &config, pc_gpu_of(loop->device)->end_trip, pointers, NULL);
}

/* One node, whose condition each replay sets and the last trip clears. */
static pc_status capture_loop(loop_body *loop, CUgraph *graph) {
    pc_device *device = loop->device;
    CUcontext context = pc_gpu_of(device)->context;
    PC_TRY(PC_CUDA(device, cuGraphCreate, graph, 0));
    PC_TRY(PC_CUDA(device, cuGraphConditionalHandleCreate, &loop->handle, *graph, context, 1,
                   CU_GRAPH_COND_ASSIGN_DEFAULT));
    CUgraphNodeParams params;
    memset(&params, 0, sizeof params); /* the driver checks the whole union */
    params.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    params.conditional = (CUDA_CONDITIONAL_NODE_PARAMS){
        .handle = loop->handle, .type = CU_GRAPH_COND_TYPE_WHILE, .size = 1, .ctx = context};
    CUgraphNode node = NULL;
    PC_TRY(PC_CUDA(device, cuGraphAddNode_v2, &node, *graph, NULL, NULL, 0, &params));
    CUgraph body = params.conditional.phGraph_out[0]; /* the node owns it */
    return capture(device, loop->stream, launch_trip, loop, &body);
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

static pc_status create_recording(pc_device *device, pc_recording **made) {
    *made = pc_calloc(1, sizeof **made);
    if (!*made)
        return pc_out_of_memory();
    (*made)->device = device;
    return NULL;
}

static pc_status hand_over(pc_recording *made, pc_status status, pc_recording **recording) {
    if (status)
        destroy_recording(made->device, made);
    else
        *recording = made;
    return status;
}

static pc_status make_recording(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                                bool ahead, pc_recording **recording) {
    pc_recording *made = *recording = NULL;
    PC_TRY(create_recording(device, &made));
    pc_status status = capture(device, (CUstream)stream, body, user, &made->graph);
    if (!status && !(ahead && pc_driver_job_start(&made->job, device->ordinal, make_ready, made)))
        status = instantiate(made);
    return hand_over(made, status, recording);
}

static pc_status record(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                        pc_recording **recording) {
    return make_recording(device, stream, body, user, false, recording);
}

static pc_status record_ahead(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                              pc_recording **recording) {
    return make_recording(device, stream, body, user, true, recording);
}

static bool prepare_loops(pc_device *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pc_gpu *gpu = pc_gpu_of(device);
    if (device->driver_version < FIRST_DRIVER_WITH_LOOPS || !pc_driver.cuStreamBeginCaptureToGraph)
        return false;
    pthread_mutex_lock(&lock);
    if (!gpu->end_trip)
        precast_status_free(pc_gpu_load_ptx(gpu, "trip.ptx", (const char *[]){"precast_end_trip"},
                                            (CUfunction *[]){&gpu->end_trip}, 1));
    const bool ready = gpu->end_trip != NULL;
    pthread_mutex_unlock(&lock);
    return ready;
}

static pc_status record_loop(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                             const pc_loop_setup *setup, pc_recording **recording) {
    loop_body loop = {device, (CUstream)stream, body, user, *setup};
    pc_recording *made = *recording = NULL;
    PC_TRY(create_recording(device, &made));
    pc_status status = capture_loop(&loop, &made->graph);
    return hand_over(made, status ? status : instantiate(made), recording);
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
    device->prepare_loops = prepare_loops;
    device->record_loop = record_loop;
    device->replay = replay;
    device->destroy_recording = destroy_recording;
}
