/* An ONNX file, through the build to requests on the CPU. */
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

#include "fuzz.h"
#include "ir/dtype.h"
#include "ir/value.h"
#include "onnx/onnx.h"

#define MOST_INPUT_BYTES 65536

static _Atomic(precast_context *) running;

static void cancel(int number) {
    (void)number;
    precast_cancel(running); // NOLINT(bugprone-signal-handler): it only sets an atomic flag
}

/* A Loop may rightly never end. libFuzzer has taken SIGALRM. */
static bool run_briefly(precast_context *context) {
    sigaction(SIGVTALRM, &(struct sigaction){.sa_handler = cancel, .sa_flags = SA_RESTART}, NULL);
    running = context;
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 100000}, {0, 100000}}, NULL);
    bool done = fuzz_accept(precast_run(context));
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL);
    running = NULL;
    return done;
}

static precast_value *make_input(const precast_port *port, int64_t open_size) {
    precast_tensor tensor = {port->dtype, PRECAST_HOST, port->rank < 0 ? 2 : port->rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = port->rank < 0 || port->shape[axis] < 0 ? open_size : port->shape[axis];
    size_t bytes = 0;
    precast_value *value = NULL, *sequence = NULL;
    if (!fuzz_accept(pc_tensor_bytes(&tensor, &bytes)) || bytes > MOST_INPUT_BYTES ||
        !fuzz_accept(precast_value_create_tensor(&tensor, &value)))
        return NULL;
    for (int64_t i = 0; port->dtype != PRECAST_STRING && i < pc_tensor_elements(&tensor); i++) {
        pc_scalar element = {.i = (i + open_size) % 3 - (open_size == 1)};
        if (pc_is_float(port->dtype))
            element.f = (double)element.i * 0.75;
        pc_store_scalar(port->dtype, value->tensor.data, i, element);
    }
    if (port->kind != PRECAST_SEQUENCE)
        return value;
    fuzz_require(precast_value_create_sequence((precast_value *[]){value, value}, 2, &sequence));
    precast_value_release(value);
    return sequence;
}

/* Copying a tensor reads all of it. */
static void read_output(precast_context *context, size_t index) {
    precast_value *value = NULL, *copy = NULL;
    if (fuzz_accept(precast_take_output(context, index, &value)) && precast_value_tensor(value))
        fuzz_require(precast_value_create_tensor(precast_value_tensor(value), &copy));
    precast_value_release(copy);
    precast_value_release(value);
}

static void run_request(const precast_engine *engine, precast_context *context, int64_t open_size) {
    for (size_t i = 0; i < precast_engine_input_count(engine); i++) {
        precast_value *value = make_input(precast_engine_input(engine, i), open_size);
        fuzz_accept(precast_set_input_value(context, i, value));
        precast_value_release(value);
    }
    if (run_briefly(context))
        for (size_t i = 0; i < precast_engine_output_count(engine); i++)
            read_output(context, i);
}

static bool is_dynamic(const precast_engine *engine) {
    for (size_t i = 0; i < precast_engine_input_count(engine); i++) {
        const precast_port *port = precast_engine_input(engine, i);
        for (int axis = 0; axis < port->rank; axis++)
            if (port->shape[axis] < 0)
                return true;
    }
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int64_t open_sizes[] = {6, 1, 0};
    precast_options *options = fuzz_options();
    if (size % 4 == 0)
        fuzz_require(precast_options_set(options, "precision", "fp16"));
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    if (fuzz_accept(precast_engine_open_memory(data, size, options, &engine)) &&
        fuzz_accept(precast_context_create(engine, &context)))
        for (int i = 0; i < (is_dynamic(engine) ? PC_COUNT(open_sizes) : 1); i++)
            run_request(engine, context, open_sizes[i]);
    precast_context_free(context);
    precast_engine_free(engine);
    precast_options_free(options);
    return 0;
}

/* ---- Mutation. Changing bytes mostly breaks the wire format, so most changes are made to the graph. ---- */

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);

typedef struct mutation {
    uint8_t *data;
    size_t size, capacity;
    unsigned seed;
    pc_arena *arena;
} mutation;

static int below(mutation *m, int64_t limit) {
    return (int)(rand_r(&m->seed) % limit); // NOLINT(cert-msc30-c, cert-msc50-cpp)
}

static int64_t awkward_number(mutation *m) {
    static const int64_t large[] = {INT32_MAX, INT32_MIN, (int64_t)1 << 32, (int64_t)1 << 40, INT64_MAX, INT64_MIN};
    return below(m, 3) ? below(m, 12) - 4 : large[below(m, PC_COUNT(large))];
}

static double awkward_float(mutation *m) {
    static const double special[] = {NAN, INFINITY, -INFINITY, 1e-30, 0.5};
    return below(m, 2) ? (double)awkward_number(m) : special[below(m, PC_COUNT(special))];
}

static void change_attribute(mutation *m, pc_attribute *attribute) {
    if (!attribute->count)
        return;
    if (attribute->is_list && !below(m, 5))
        attribute->count--;
    else if (attribute->kind == PC_ATTRIBUTE_INTS)
        ((int64_t *)attribute->ints)[below(m, attribute->count)] = awkward_number(m);
    else if (attribute->kind == PC_ATTRIBUTE_FLOATS)
        ((float *)attribute->floats)[below(m, attribute->count)] = (float)awkward_float(m);
}

static void change_node(mutation *m, const pc_graph *graph) {
    pc_node *node = graph->nodes.items[below(m, graph->nodes.count)];
    const pc_node *other = graph->nodes.items[below(m, graph->nodes.count)];
    int kind = below(m, 8);
    if (kind == 0)
        node->opset = 7 + below(m, 18);
    else if (kind == 1 && node->inputs.count && other->inputs.count)
        node->inputs.items[below(m, node->inputs.count)] = other->inputs.items[below(m, other->inputs.count)];
    else if (kind == 2 && node->inputs.count)
        node->inputs.items[below(m, node->inputs.count)] = "";
    else if (node->attributes.count)
        change_attribute(m, &node->attributes.items[below(m, node->attributes.count)]);
}

static void change_constant(mutation *m, precast_tensor *tensor) {
    int64_t count = pc_tensor_elements(tensor);
    if (!count || tensor->dtype == PRECAST_STRING)
        return;
    pc_scalar value = {.i = awkward_number(m)};
    if (pc_is_float(tensor->dtype))
        value.f = awkward_float(m);
    tensor->data = pc_copy(m->arena, tensor->data, (size_t)count * precast_dtype_size(tensor->dtype));
    pc_store_scalar(tensor->dtype, tensor->data, below(m, count), value);
    if (tensor->rank && !below(m, 6))
        tensor->shape[below(m, tensor->rank)]--;
}

static void change_input(mutation *m, precast_port *port) {
    int kind = below(m, 6);
    if (kind == 0)
        port->dtype = (precast_dtype)(1 + below(m, PRECAST_UINT64));
    else if (kind == 1)
        port->rank = below(m, 6);
    else if (port->rank > 0)
        port->shape[below(m, port->rank)] = kind == 2 ? -1 : awkward_number(m);
}

static void change_graph(pc_arena *arena, void *user) {
    mutation *m = user;
    m->arena = arena;
    pc_model *model = pc_onnx_import(arena, (pc_bytes){m->data, m->size}, NULL);
    pc_graph *graph = model->graph;
    for (int changes = 1 + below(m, 3); changes > 0; changes--) {
        int kind = below(m, 3);
        if (kind == 0 && graph->initializers.count)
            change_constant(m, &graph->initializers.items[below(m, graph->initializers.count)].tensor);
        else if (kind == 1 && graph->inputs.count)
            change_input(m, &graph->inputs.items[below(m, graph->inputs.count)]);
        else if (graph->nodes.count)
            change_node(m, graph);
    }
    pc_bytes changed = pc_onnx_export(arena, model);
    if (changed.size > m->capacity)
        pc_fail(PRECAST_LIMIT, "the model has grown too large");
    memcpy(m->data, changed.data, changed.size);
    m->size = changed.size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    mutation m = {data, size, capacity, seed};
    if (below(&m, 4) && fuzz_accept(pc_with_arena(change_graph, &m)))
        return m.size;
    return LLVMFuzzerMutate(data, size, capacity);
}
