/* One fused node: its engine, and a context for each caller that is in it at once. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "provider.h"

#define IDENTITY_OPSET 1

typedef struct seat {
    precast_context *context;
    struct seat *next;
} seat;

typedef struct part {
    OrtNodeComputeInfo base;
    precast_engine *engine;
    pthread_mutex_t lock;
    seat *idle;
} part;

/* ---- The part's graph ----
 *
 * The names of a graph's inputs, outputs and axes enter the cache's key, and ONNX Runtime makes up many of
 * them. So all but the model's own inputs, which ranges name, are named by their position. */

typedef struct builder {
    pool memory;
    precast_graph *graph;
    const model_inputs *model;
    const char **axes; /* the names of axes, as they first appear */
    size_t axis_count;
} builder;

static OrtStatus *add_alias(builder *b, const char *name, const char *from, const char *to) {
    precast_node node = {sizeof node, name, NULL, "Identity", IDENTITY_OPSET, &from, 1, &to, 1};
    return from_precast(precast_graph_add_node(b->graph, &node));
}

static OrtStatus *number_axes(builder *b, precast_port *port) {
    for (int axis = 0; axis < port->rank; axis++) {
        const char **name = &port->axis_names[axis];
        if (!*name || !**name || !strcmp(*name, "?"))
            continue;
        size_t number = 0;
        while (number < b->axis_count && strcmp(b->axes[number], *name) != 0)
            number++;
        if (number == b->axis_count)
            b->axes[b->axis_count++] = *name;
        TRY(pool_format(&b->memory, name, "axis%zu", number));
    }
    return NULL;
}

/* Inside a model, ONNX Runtime's sizes may come from a stale value_info. They become expectations. */
static OrtStatus *doubt_sizes(builder *b, precast_port *port) {
    for (int axis = 0; axis < port->rank; axis++) {
        if (port->shape[axis] >= 0)
            TRY(pool_format(&b->memory, &port->axis_names[axis], "=%" PRId64, port->shape[axis]));
        port->shape[axis] = -1;
    }
    return NULL;
}

static OrtStatus *add_input(builder *b, size_t index, const OrtValueInfo *info) {
    precast_port port;
    TRY(read_port(info, &port));
    TRY(number_axes(b, &port));
    bool is_models = false;
    for (size_t i = 0; i < b->model->count; i++)
        is_models |= !strcmp(b->model->names[i], port.name);
    if (!is_models) {
        const char *inner = port.name;
        TRY(doubt_sizes(b, &port));
        TRY(pool_format(&b->memory, &port.name, "precast/input%zu", index));
        TRY(add_alias(b, port.name, port.name, inner));
    }
    return from_precast(precast_graph_add_input(b->graph, &port));
}

static OrtStatus *add_output(builder *b, size_t index, const OrtValueInfo *info) {
    precast_port known, port = {.rank = -1};
    TRY(read_port(info, &known));
    port.dtype = known.dtype;
    TRY(pool_format(&b->memory, &port.name, "precast/output%zu", index));
    TRY(add_alias(b, port.name, known.name, port.name));
    return from_precast(precast_graph_add_output(b->graph, &port));
}

static OrtStatus *build_graph(builder *b, const OrtGraph *source, const OrtNode *fused) {
    value_list inputs, outputs;
    TRY(from_precast(precast_graph_create(&b->graph)));
    TRY(list_node_inputs(&b->memory, fused, &inputs));
    TRY(list_node_outputs(&b->memory, fused, &outputs));
    TRY(pool_allocate(&b->memory, inputs.count * PRECAST_MAX_RANK, sizeof(void *), (void *)&b->axes));
    for (size_t i = 0; i < b->model->count; i++)
        TRY(from_precast(precast_graph_describe(b->graph, &(precast_port){b->model->names[i], .rank = -1})));
    for (size_t i = 0; i < inputs.count; i++)
        TRY(add_input(b, i, inputs.items[i]));
    TRY(copy_body(&b->memory, source, b->graph));
    for (size_t i = 0; i < outputs.count; i++)
        TRY(add_output(b, i, outputs.items[i]));
    return NULL;
}

static OrtStatus *open_engine(precast_graph *graph, const precast_options *options, precast_engine **engine) {
    precast_status *status = precast_engine_open_graph(graph, options, engine);
    const char *message = status ? precast_status_message(status) : "";
    if (precast_status_code(status) != PRECAST_CACHE_MISS ||
        (!strstr(message, "the graph differs") && !strstr(message, "the weights differ")))
        return from_precast(status);
    OrtStatus *explained =
        failure(ORT_FAIL,
                "Precast: %s. The likely cause is that ONNX Runtime rewrote the model in another way "
                "when the cache was filled: use the same graph_optimization_level and version",
                message);
    precast_status_free(status);
    return explained;
}

/* ---- Running ---- */

static OrtStatus *bind_inputs(const part *self, precast_context *context, const OrtKernelContext *call) {
    for (size_t i = 0; i < precast_engine_input_count(self->engine); i++) {
        const OrtValue *value;
        precast_tensor tensor;
        TRY(ort->KernelContext_GetInput(call, i, &value));
        TRY(view_tensor(value, &tensor));
        TRY(from_precast(precast_set_input(context, i, &tensor)));
    }
    return NULL;
}

/* Only the run knows the outputs' shapes, so ONNX Runtime's buffers cannot be bound before it. */
static OrtStatus *copy_outputs(const part *self, precast_context *context, OrtKernelContext *call) {
    for (size_t i = 0; i < precast_engine_output_count(self->engine); i++) {
        precast_tensor tensor;
        OrtValue *value;
        void *data;
        size_t size;
        TRY(from_precast(precast_get_output(context, i, &tensor)));
        TRY(ort->KernelContext_GetOutput(call, i, tensor.shape, (size_t)tensor.rank, &value));
        if (!value)
            return failure(ORT_FAIL, "Precast: ONNX Runtime has no tensor for output %zu", i);
        TRY(ort->GetTensorMutableData(value, &data));
        TRY(ort->GetTensorSizeInBytes(value, &size));
        if (size)
            memcpy(data, tensor.data, size);
    }
    return NULL;
}

static OrtStatus *run(const part *self, seat *own, OrtKernelContext *call) {
    if (!own->context)
        TRY(from_precast(precast_context_create(self->engine, &own->context)));
    TRY(bind_inputs(self, own->context, call));
    TRY(from_precast(precast_run(own->context)));
    return copy_outputs(self, own->context, call);
}

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *call) {
    (void)state;
    part *self = (part *)base;
    pthread_mutex_lock(&self->lock);
    seat *own = self->idle;
    if (own)
        self->idle = own->next;
    pthread_mutex_unlock(&self->lock);
    if (!own)
        own = calloc(1, sizeof *own);
    if (!own)
        return failure(ORT_FAIL, "Precast: out of host memory");
    OrtStatus *status = run(self, own, call);
    pthread_mutex_lock(&self->lock);
    own->next = self->idle;
    self->idle = own;
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* ---- A part's life. ONNX Runtime asks for a state of each kernel, and the part itself serves. ---- */

static OrtStatus *create_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context, void **state) {
    (void)context;
    *state = base;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) {
    (void)base;
    (void)state;
}

OrtStatus *part_create(const OrtGraph *source, const OrtNode *fused, const precast_options *options,
                       const model_inputs *inputs, OrtNodeComputeInfo **result) {
    part *self = calloc(1, sizeof *self);
    if (!self)
        return failure(ORT_FAIL, "Precast: out of host memory");
    self->base = (OrtNodeComputeInfo){PROVIDER_API_VERSION, create_state, compute, release_state};
    pthread_mutex_init(&self->lock, NULL);
    builder b = {.model = inputs};
    OrtStatus *status = build_graph(&b, source, fused);
    if (!status)
        status = open_engine(b.graph, options, &self->engine);
    precast_graph_free(b.graph);
    pool_free(&b.memory);
    if (status)
        part_free(&self->base);
    else
        *result = &self->base;
    return status;
}

void part_free(OrtNodeComputeInfo *base) {
    part *self = (part *)base;
    if (!self)
        return;
    while (self->idle) {
        seat *own = self->idle;
        self->idle = own->next;
        precast_context_free(own->context);
        free(own);
    }
    precast_engine_free(self->engine);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
