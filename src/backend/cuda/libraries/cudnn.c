/* Convolutions through cuDNN's graph API. A method is an engine's number with its knobs. */
#include "backend/cuda/libraries/adapter.h"

#if __has_include(<cudnn_graph.h>)
#include <cudnn_graph.h>
#include <pthread.h>
#include <string.h>

#define FUNCTIONS(X)                                                                                                   \
    X(cudnnCreate)                                                                                                     \
    X(cudnnGetVersion)                                                                                                 \
    X(cudnnSetStream)                                                                                                  \
    X(cudnnBackendCreateDescriptor)                                                                                    \
    X(cudnnBackendDestroyDescriptor)                                                                                   \
    X(cudnnBackendSetAttribute)                                                                                        \
    X(cudnnBackendGetAttribute)                                                                                        \
    X(cudnnBackendFinalize)                                                                                            \
    X(cudnnBackendExecute)

#define MEMBER(function) __typeof__(function) *(function);
#define NAME(function) #function,

static struct { FUNCTIONS(MEMBER) } dnn;

/* A handle holds the stream, so only one thread may use the library at a time. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

enum { MOST_DESCRIPTORS = 128, CONSIDERED = 24, MOST_KNOBS = 14 };

typedef cudnnBackendDescriptor_t descriptor;

/* Descriptors that are freed together. After a failure nothing more is done. */
typedef struct scope {
    cudnnHandle_t handle;
    descriptor made[MOST_DESCRIPTORS], plan;
    int count, status;
} scope;

/* What pc_library_recipe's method holds. */
typedef struct method {
    int32_t engine, knob_count;
    struct {
        int16_t type, value;
    } knobs[MOST_KNOBS];
} method;

_Static_assert(sizeof(method) == sizeof(((pc_library_recipe *)0)->method), "a method must fit");

static cudnnHandle_t handle_for(int ordinal) {
    static const char *const names[] = {FUNCTIONS(NAME)};
    static cudnnHandle_t handles[PC_MOST_GPUS];
    static bool tried[PC_MOST_GPUS], loaded;
    if (!tried[ordinal]) {
        tried[ordinal] = true;
        loaded = loaded || pc_load_functions(PC_CUDNN, names, (void **)&dnn, PC_COUNT(names));
        if (!loaded || dnn.cudnnCreate(&handles[ordinal]))
            handles[ordinal] = NULL;
    }
    return handles[ordinal];
}

/* ---- Descriptors ---- */

static descriptor create(scope *s, cudnnBackendDescriptorType_t type) {
    if (!s->status)
        s->status = s->count == MOST_DESCRIPTORS ? CUDNN_STATUS_NOT_SUPPORTED
                                                 : dnn.cudnnBackendCreateDescriptor(type, &s->made[s->count]);
    return s->status ? NULL : s->made[s->count++];
}

static void set(scope *s, descriptor d, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                int64_t count, const void *values) {
    if (!s->status)
        s->status = dnn.cudnnBackendSetAttribute(d, name, type, count, values);
}

static void set_int(scope *s, descriptor d, cudnnBackendAttributeName_t name, int64_t value) {
    set(s, d, name, CUDNN_TYPE_INT64, 1, &value);
}

static void attach(scope *s, descriptor d, cudnnBackendAttributeName_t name, descriptor part) {
    set(s, d, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &part);
}

static int64_t get(scope *s, descriptor d, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                   int64_t room, void *values) {
    int64_t count = 0;
    if (!s->status)
        s->status = dnn.cudnnBackendGetAttribute(d, name, type, room, &count, values);
    return s->status ? 0 : count;
}

static descriptor finish(scope *s, descriptor d) {
    if (!s->status)
        s->status = dnn.cudnnBackendFinalize(d);
    return d;
}

static void close_scope(scope *s) {
    while (s->count)
        dnn.cudnnBackendDestroyDescriptor(s->made[--s->count]);
}

/* ---- The problem ---- */

/* cuDNN has no convolution of one axis: it gets a first axis of size 1. */
static int padded_axes(int64_t rank, const int64_t *values, int64_t filler, int64_t *padded) {
    int added = rank == 1;
    padded[0] = filler;
    memcpy(padded + added, values, (size_t)rank * sizeof *values);
    return (int)rank + added;
}

static descriptor describe_tensor(scope *s, const pc_library_problem *p, int64_t id, int64_t outer, int64_t channels,
                                  const int64_t *sizes) {
    int64_t dims[5] = {outer, channels}, strides[5] = {0, 1};
    int rank = 2 + padded_axes(p->rank, sizes, 1, dims + 2);
    strides[0] = channels;
    for (int i = rank - 1; i >= 2; i--) {
        strides[i] = strides[0];
        strides[0] *= dims[i];
    }
    cudnnDataType_t type = p->operand_type == PRECAST_FLOAT16    ? CUDNN_DATA_HALF
                           : p->operand_type == PRECAST_BFLOAT16 ? CUDNN_DATA_BFLOAT16
                                                                 : CUDNN_DATA_FLOAT;
    descriptor d = create(s, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set(s, d, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
    set(s, d, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, dims);
    set(s, d, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, strides);
    set_int(s, d, CUDNN_ATTR_TENSOR_UNIQUE_ID, id + 1);
    set_int(s, d, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 32);
    return finish(s, d);
}

static descriptor describe_window(scope *s, const pc_library_problem *p) {
    const cudnnDataType_t sums = CUDNN_DATA_FLOAT;
    const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
    int64_t values[3];
    descriptor d = create(s, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    int rank = padded_axes(p->rank, p->pads, 0, values);
    set(s, d, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &sums);
    set(s, d, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode);
    set_int(s, d, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, rank);
    set(s, d, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, rank, values);
    set(s, d, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, rank, values);
    padded_axes(p->rank, p->dilations, 1, values);
    set(s, d, CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, rank, values);
    padded_axes(p->rank, p->strides, 1, values);
    set(s, d, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, rank, values);
    return finish(s, d);
}

static descriptor describe_graph(scope *s, int ordinal, const pc_library_problem *p) {
    const float alpha = 1, beta = 0;
    s->handle = handle_for(ordinal);
    s->status = s->handle && p->rank >= 1 && p->rank <= 3 && p->groups > 0 ? 0 : CUDNN_STATUS_NOT_SUPPORTED;
    if (s->status)
        return NULL;
    descriptor conv = create(s, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    attach(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
           describe_tensor(s, p, PC_ARG_A, p->images, p->channels, p->sizes));
    attach(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
           describe_tensor(s, p, PC_ARG_B, p->columns, p->channels / p->groups, p->kernel));
    attach(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
           describe_tensor(s, p, PC_ARG_RESULT, p->images, p->columns, p->outputs));
    attach(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, describe_window(s, p));
    set(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1, &alpha);
    set(s, conv, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 1, &beta);
    descriptor graph = create(s, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    attach(s, graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, finish(s, conv));
    set(s, graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &s->handle);
    return finish(s, graph);
}

/* ---- Engines ---- */

/* An engine must not compile, vary from run to run, or round more than the plan allows. */
static bool is_acceptable(scope *s, descriptor engine, const pc_library_problem *p) {
    cudnnBackendNumericalNote_t numerics[32];
    cudnnBackendBehaviorNote_t behaviours[32];
    bool exact = p->operand_type == PRECAST_FLOAT32 && !p->tf32, fine = true;
    for (int64_t i = get(s, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, 32, behaviours); i--;)
        fine &= behaviours[i] != CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    for (int64_t i = get(s, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, 32, numerics); i--;)
        fine &= numerics[i] == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
                (numerics[i] == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !exact);
    return fine && !s->status;
}

static bool read_method(descriptor config, const pc_library_problem *p, method *m) {
    scope s = {0};
    descriptor engine = create(&s, CUDNN_BACKEND_ENGINE_DESCRIPTOR), knobs[MOST_KNOBS + 1];
    for (int i = 0; i <= MOST_KNOBS; i++)
        knobs[i] = create(&s, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    int64_t index = 0, value = 0;
    get(&s, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    get(&s, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &index);
    int64_t count =
        get(&s, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR, MOST_KNOBS + 1, knobs);
    *m = (method){(int32_t)index, (int32_t)count};
    bool fits = count <= MOST_KNOBS && is_acceptable(&s, engine, p);
    for (int i = 0; i < count && fits; i++) {
        cudnnBackendKnobType_t type = 0;
        get(&s, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
        get(&s, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &value);
        m->knobs[i].type = (int16_t)type;
        m->knobs[i].value = (int16_t)value;
        fits = !s.status && value == m->knobs[i].value;
    }
    close_scope(&s);
    return fits;
}

/* Sets `s->plan` and returns the workspace that it needs. */
static int64_t plan_method(scope *s, descriptor graph, const method *m) {
    descriptor engine = create(s, CUDNN_BACKEND_ENGINE_DESCRIPTOR), knobs[MOST_KNOBS];
    attach(s, engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph);
    set_int(s, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, m->engine);
    descriptor config = create(s, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    attach(s, config, CUDNN_ATTR_ENGINECFG_ENGINE, finish(s, engine));
    int count = PC_MIN(m->knob_count, MOST_KNOBS);
    for (int i = 0; i < count; i++) {
        cudnnBackendKnobType_t type = (cudnnBackendKnobType_t)m->knobs[i].type;
        knobs[i] = create(s, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
        set(s, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
        set_int(s, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, m->knobs[i].value);
        finish(s, knobs[i]);
    }
    if (count > 0)
        set(s, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR, count, knobs);
    s->plan = create(s, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    set(s, s->plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &s->handle);
    attach(s, s->plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, finish(s, config));
    int64_t workspace = 0;
    get(s, finish(s, s->plan), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace);
    return workspace;
}

/* ---- The adapter ---- */

static int find(int ordinal, const pc_library_problem *problem, pc_library_recipe *recipes) {
    const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
    scope s = {0};
    pthread_mutex_lock(&lock);
    descriptor graph = describe_graph(&s, ordinal, problem), configs[CONSIDERED];
    descriptor heuristic = create(&s, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    attach(&s, heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    set(&s, heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    for (int i = 0; i < CONSIDERED; i++)
        configs[i] = create(&s, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t offered = get(&s, finish(&s, heuristic), CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                          CONSIDERED, configs);
    int count = 0;
    for (int i = 0; i < PC_MIN(offered, CONSIDERED) && count < PC_MOST_RECIPES - 1; i++) {
        method m;
        if (!read_method(configs[i], problem, &m))
            continue;
        scope trial = {.handle = s.handle};
        recipes[count] = (pc_library_recipe){*problem, (int64_t)dnn.cudnnGetVersion(), plan_method(&trial, graph, &m)};
        memcpy(recipes[count].method, &m, sizeof m);
        count += !trial.status && recipes[count].workspace <= PC_LIBRARY_WORKSPACE;
        close_scope(&trial);
    }
    close_scope(&s);
    pthread_mutex_unlock(&lock);
    return count;
}

static void free_plan(void *plan) {
    pthread_mutex_lock(&lock);
    close_scope(plan);
    pthread_mutex_unlock(&lock);
    pc_free(plan);
}

static void *make_plan(int ordinal, const pc_library_recipe *recipe) {
    scope *s = pc_calloc(1, sizeof *s);
    if (!s)
        return NULL;
    method m;
    memcpy(&m, recipe->method, sizeof m);
    pthread_mutex_lock(&lock);
    descriptor graph = describe_graph(s, ordinal, &recipe->problem);
    bool usable = !s->status && recipe->version == (int64_t)dnn.cudnnGetVersion() &&
                  plan_method(s, graph, &m) <= recipe->workspace && !s->status;
    pthread_mutex_unlock(&lock);
    if (!usable)
        free_plan(s);
    return usable ? s : NULL;
}

static int run(void *plan, void *const *args, CUstream stream) {
    static const int64_t ids[] = {PC_ARG_A + 1, PC_ARG_B + 1, PC_ARG_RESULT + 1};
    const scope *planned = plan;
    scope s = {0};
    pthread_mutex_lock(&lock);
    descriptor pack = create(&s, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    set(&s, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, PC_COUNT(ids), ids);
    set(&s, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, PC_COUNT(ids), args);
    set(&s, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &args[PC_ARG_WORKSPACE]);
    finish(&s, pack);
    if (!s.status)
        s.status = dnn.cudnnSetStream(planned->handle, stream);
    if (!s.status)
        s.status = dnn.cudnnBackendExecute(planned->handle, planned->plan, pack);
    close_scope(&s);
    pthread_mutex_unlock(&lock);
    return s.status;
}

const pc_adapter pc_cudnn = {"cudnn", find, make_plan, run, free_plan};
#else
const pc_adapter pc_cudnn = {"cudnn"};
#endif
