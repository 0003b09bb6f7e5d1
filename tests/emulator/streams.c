/* Streams, events and graphs. Work runs when it is enqueued, or is recorded for a graph. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "emulator.h"

enum { MOST_PARAMETERS = 512, MOST_PARAMETER_BYTES = 4096 };

/* A launch with a copy of its arguments, a copy, a fill, a call on the host, or a loop. */
typedef struct work {
    struct work *next;
    grid launch;
    void *to;
    const void *from;
    size_t size;
    int byte;
    CUhostFn function; /* is given `to` */
    CUgraph loop;      /* runs while its owner's condition holds */
    void *arguments[];
} work;

struct CUgraph_st {
    work *first, *last;
    _Atomic int references;
    bool invalid;
    unsigned condition, first_condition; /* its one handle is the address of the first */
    CUstream streams[64];                /* those that record into it */
    int stream_count;
};

struct CUstream_st {
    CUgraph recording;
};

struct CUevent_st {
    CUgraph recording;
    double milliseconds;
};

_Atomic CUresult sticky_error;
pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;

static CUgraph recording_of(CUstream stream) {
    return (uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD ? stream->recording : NULL;
}

static void perform(const work *item) {
    if (sticky_error)
        return;
    if (item->function)
        item->function(item->to);
    pthread_mutex_lock(&device_lock);
    if (item->launch.entry && !run_grid(&item->launch))
        sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (item->size && item->from)
        memmove(item->to, item->from, item->size);
    else if (item->size)
        memset(item->to, item->byte, item->size);
    pthread_mutex_unlock(&device_lock);
}

/* Like the real driver, it reports a kernel's fault at the next call. */
static CUresult enqueue(CUstream stream, work *item) {
    CUresult result = sticky_error;
    CUgraph graph = recording_of(stream);
    if (graph) {
        *(graph->last ? &graph->last->next : &graph->first) = item;
        graph->last = item;
    } else {
        perform(item);
        free(item);
    }
    return result;
}

static CUresult transfer(CUstream stream, void *to, const void *from, int byte, size_t size) {
    work *item = calloc(1, sizeof *item);
    *item = (work){.to = to, .from = from, .size = size, .byte = byte};
    return enqueue(stream, item);
}

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's device addresses are integers
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream) {
    return transfer(hStream, (void *)dstDevice, srcHost, 0, ByteCount);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
    return transfer(hStream, dstHost, (void *)srcDevice, 0, ByteCount);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
    return transfer(hStream, (void *)dstDevice, (void *)srcDevice, 0, ByteCount);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    return transfer(hStream, (void *)dstDevice, NULL, uc, N);
}
// NOLINTEND(performance-no-int-to-ptr)

/* ---- Launches ---- */

static bool is_valid(const grid *g, CUfunction function) {
    unsigned threads = g->threads.x * g->threads.y * g->threads.z, cluster = g->cluster.x * g->cluster.y * g->cluster.z;
    return threads >= 1 && threads <= 1024 && g->blocks.x && g->blocks.x <= INT32_MAX && g->blocks.y &&
           g->blocks.y <= 65535 && g->blocks.z && g->blocks.z <= 65535 && cluster >= 1 &&
           cluster <= (architecture() >= 90 ? 8 : 1) && g->blocks.x % g->cluster.x == 0 &&
           g->blocks.y % g->cluster.y == 0 && g->blocks.z % g->cluster.z == 0 &&
           g->shared_bytes <= (unsigned)function->shared_limit;
}

static size_t aligned(size_t offset, size_t size) {
    size_t alignment = size == sizeof(CUtensorMap) ? 64 : size < 8 ? size : 8;
    return (offset + alignment - 1) / alignment * alignment;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams, void **extra) {
    grid launch = {.name = f->name,
                   .blocks = {config->gridDimX, config->gridDimY, config->gridDimZ},
                   .threads = {config->blockDimX, config->blockDimY, config->blockDimZ},
                   .cluster = {1, 1, 1},
                   .shared_bytes = config->sharedMemBytes,
                   .waits = f->image != NULL};
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            launch.cluster = (emulator_index){value->clusterDim.x, value->clusterDim.y, value->clusterDim.z};
    }
    if (extra || !is_valid(&launch, f))
        return CUDA_ERROR_INVALID_VALUE;
    if (!compile_function(f))
        return CUDA_ERROR_INVALID_IMAGE;

    work *item = calloc(1, sizeof *item + MOST_PARAMETERS * sizeof(void *) + MOST_PARAMETER_BYTES + 64);
    char *values = (char *)(item->arguments + MOST_PARAMETERS);
    values += -(uintptr_t)values % 64;
    size_t offset = 0;
    for (int i = 0; f->sizes[i]; offset += f->sizes[i++]) {
        offset = aligned(offset, f->sizes[i]);
        if (i == MOST_PARAMETERS || offset + f->sizes[i] > MOST_PARAMETER_BYTES) {
            free(item);
            return CUDA_ERROR_INVALID_VALUE;
        }
        item->arguments[i] = memcpy(values + offset, kernelParams[i], f->sizes[i]);
    }
    item->launch = launch;
    item->launch.entry = f->entry;
    item->launch.arguments = item->arguments;
    return enqueue(config->hStream, item);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData) {
    work *item = calloc(1, sizeof *item);
    *item = (work){.to = userData, .function = fn};
    return enqueue(hStream, item);
}

/* ---- Streams and events ---- */

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    (void)Flags;
    *phStream = calloc(1, sizeof **phStream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
    free(hStream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
    CUgraph graph = recording_of(hStream);
    if (graph) {
        graph->invalid = true;
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    return sticky_error ? sticky_error : (CUresult)setting("PRECAST_EMULATOR_ERROR", CUDA_SUCCESS);
}

CUresult cuCtxSynchronize(void) {
    return sticky_error;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    (void)Flags;
    *phEvent = calloc(1, sizeof **phEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    free(hEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *hEvent = (struct CUevent_st){recording_of(hStream), 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec};
    return sticky_error;
}

#undef cuEventElapsedTime
__attribute__((visibility("default"))) CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = (float)(end->milliseconds - start->milliseconds);
    return sticky_error;
}

/* ---- Graphs ---- */

static CUresult join_recording(CUstream stream, CUgraph graph) {
    if ((uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD || stream->recording || graph->stream_count == 64)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    stream->recording = graph;
    graph->streams[graph->stream_count++] = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    (void)Flags;
    if (hEvent->recording == recording_of(hStream))
        return sticky_error;
    return hEvent->recording ? join_recording(hStream, hEvent->recording) : CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    CUgraph graph = recording_of(hStream);
    *captureStatus = !graph           ? CU_STREAM_CAPTURE_STATUS_NONE
                     : graph->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                      : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *phGraph, unsigned flags) {
    (void)flags;
    *phGraph = calloc(1, sizeof **phGraph);
    (*phGraph)->references = 1;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    (void)mode;
    CUgraph graph = NULL;
    cuGraphCreate(&graph, 0);
    CUresult result = join_recording(hStream, graph);
    if (result)
        free(graph);
    return result;
}

CUresult cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph, const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *dependencyData, size_t numDependencies,
                                     CUstreamCaptureMode mode) {
    (void)mode;
    return dependencies || dependencyData || numDependencies ? CUDA_ERROR_NOT_SUPPORTED
                                                             : join_recording(hStream, hGraph);
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *pHandle_out, CUgraph hGraph, CUcontext ctx,
                                        unsigned defaultLaunchValue, unsigned flags) {
    if (!ctx || flags != CU_GRAPH_COND_ASSIGN_DEFAULT || setting("PRECAST_EMULATOR_NO_LOOPS", 0))
        return CUDA_ERROR_NOT_SUPPORTED;
    hGraph->first_condition = defaultLaunchValue;
    *pHandle_out = (uintptr_t)&hGraph->condition;
    return CUDA_SUCCESS;
}

/* Only a loop, as a graph's one node. */
CUresult cuGraphAddNode_v2(CUgraphNode *phGraphNode, CUgraph hGraph, const CUgraphNode *dependencies,
                           const CUgraphEdgeData *dependencyData, size_t numDependencies,
                           CUgraphNodeParams *nodeParams) {
    CUDA_CONDITIONAL_NODE_PARAMS *params = &nodeParams->conditional;
    if (dependencies || dependencyData || numDependencies || hGraph->first ||
        nodeParams->type != CU_GRAPH_NODE_TYPE_CONDITIONAL || params->type != CU_GRAPH_COND_TYPE_WHILE ||
        params->handle != (uintptr_t)&hGraph->condition)
        return CUDA_ERROR_NOT_SUPPORTED;
    work *item = hGraph->first = hGraph->last = calloc(1, sizeof *item);
    params->phGraph_out = &item->loop;
    *phGraphNode = (CUgraphNode)item;
    return cuGraphCreate(&item->loop, 0);
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    CUgraph graph = recording_of(hStream);
    if (!graph)
        return CUDA_ERROR_ILLEGAL_STATE;
    for (int i = 0; i < graph->stream_count; i++)
        graph->streams[i]->recording = NULL;
    *phGraph = graph->invalid ? NULL : graph;
    if (!*phGraph)
        cuGraphDestroy(graph);
    return *phGraph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags) {
    (void)flags;
    hGraph->references++;
    *phGraphExec = (CUgraphExec)hGraph;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) {
    if (--hGraph->references)
        return CUDA_SUCCESS;
    while (hGraph->first) {
        work *item = hGraph->first;
        if (item->loop)
            cuGraphDestroy(item->loop);
        hGraph->first = item->next;
        free(item);
    }
    free(hGraph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
    return cuGraphDestroy((CUgraph)hGraphExec);
}

CUresult cuGraphUpload(CUgraphExec hGraphExec, CUstream hStream) {
    (void)hGraphExec;
    return recording_of(hStream) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : sticky_error;
}

static void perform_graph(CUgraph graph) {
    graph->condition = graph->first_condition;
    for (const work *item = graph->first; item; item = item->next) {
        perform(item);
        while (item->loop && graph->condition && !sticky_error)
            perform_graph(item->loop);
    }
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    CUresult result = recording_of(hStream) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : sticky_error;
    if (!result)
        perform_graph((CUgraph)hGraphExec);
    return result;
}
