/* A GPU's graphs. Making one ready to replay takes longer than launching its kernels directly, so a
 * thread of its own can do that while requests go on. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "backend/cuda/gpu.h"

struct pc_recording {
    pc_device *device;
    CUgraph graph; /* until it is ready */
    CUgraphExec ready;
    bool handed_over; /* a helper thread has it until it posts `finished` */
    sem_t finished;
    pc_status failure; /* the helper's */
};

/* The capture ends whatever `body` does, so that the stream stays usable. */
static pc_status capture(pc_device *device, CUstream stream, pc_status (*body)(void *user), void *user,
                         CUgraph *graph) {
    pc_visit_state state;
    PC_TRY(pc_gpu_enter(pc_gpu_of(device), &state));
    pc_status status = PC_CUDA(device, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    if (status) {
        pc_gpu_leave(&state);
        return status;
    }
    status = body(user);
    CUresult ended = pc_driver.cuStreamEndCapture(stream, graph);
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

/* ---- Helper threads ---- */

static atomic_int helpers; /* that are at work */

/* The driver shuts down at exit, and no helper may be inside it then. */
static void wait_for_helpers(void) {
    while (atomic_load(&helpers) && !pc_driver_forked())
        (void)sched_yield();
}

static void wait_at_exit(void) {
    (void)atexit(wait_for_helpers);
}

/* Uploads it too, which its first replay would otherwise do. */
static pc_status make_ready(pc_recording *recording) {
    pc_device *device = recording->device;
    PC_TRY(instantiate(recording));
    PC_TRY(PC_CUDA(device, cuGraphUpload, recording->ready, pc_gpu_of(device)->uploads));
    return PC_CUDA(device, cuStreamSynchronize, pc_gpu_of(device)->uploads);
}

static void *help(void *user) {
    pc_recording *recording = user;
    recording->failure = make_ready(recording);
    (void)sem_post(&recording->finished);
    atomic_fetch_sub(&helpers, 1);
    return NULL;
}

/* False if no thread can be had. */
static bool hand_over(pc_recording *recording) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, wait_at_exit);
    if (sem_init(&recording->finished, 0, 0))
        return false;
    atomic_fetch_add(&helpers, 1);
    pthread_t thread;
    recording->handed_over = !pthread_create(&thread, NULL, help, recording);
    if (recording->handed_over) {
        (void)pthread_detach(thread);
    } else {
        atomic_fetch_sub(&helpers, 1);
        (void)sem_destroy(&recording->finished);
    }
    return recording->handed_over;
}

/* The child of a fork has no helper to wait for. */
static pc_status take_back(pc_recording *recording) {
    if (!recording->handed_over || pc_driver_forked())
        return NULL;
    while (sem_wait(&recording->finished))
        continue;
    (void)sem_destroy(&recording->finished);
    recording->handed_over = false;
    pc_status failure = recording->failure;
    recording->failure = NULL;
    return failure;
}

/* ---- The device's functions ---- */

static void destroy_recording(pc_device *device, pc_recording *recording) {
    if (!recording)
        return;
    precast_status_free(take_back(recording));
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
    if (!status && !(ahead && hand_over(made)))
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
    PC_TRY(take_back(recording));
    /* A helper's failure has been reported, and this is the next attempt. */
    if (!recording->ready)
        PC_TRY(instantiate(recording));
    return PC_CUDA(device, cuGraphLaunch, recording->ready, (CUstream)stream);
}

void pc_gpu_add_graphs(pc_device *device) {
    device->record = record;
    device->record_ahead = record_ahead;
    device->replay = replay;
    device->destroy_recording = destroy_recording;
}
