/* The public functions that build a graph node by node. */
#include <string.h>

#include "api/engine.h"
#include "build/claim.h"
#include "ir/plan.h"
#include "ir/value.h"

struct precast_graph {
    precast_graph *root; /* owns the arena */
    pc_arena arena;
    int depth, nodes;
    bool is_attached;
    pc_graph graph;
    PC_VEC(pc_node *) added;
    pc_table described;
    pc_strings described_names;
    const char **reasons; /* as of the last partition, by added node */
    int reason_count;
};

/* One call's arguments. */
typedef struct request {
    precast_graph *graph;
    const void *given;
    const char *name;
    bool borrow;
    void *result;
} request;

static pc_status call(void (*body)(void *user), request r) {
    if (!r.graph || !r.given)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the graph, or what is given with it, is NULL");
    if (r.graph->is_attached)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the graph is already part of a node");
    return pc_catch(body, &r);
}

static const char *copy_name(pc_arena *arena, const char *name, const char *what) {
    if (what && (!name || !*name))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s has no name", what);
    return pc_format(arena, "%s", name ? name : "");
}

/* ---- Graphs ---- */

precast_status *precast_graph_create(precast_graph **graph) {
    *graph = pc_calloc(1, sizeof **graph);
    if (!*graph)
        return pc_out_of_memory();
    (*graph)->root = *graph;
    (*graph)->described.arena = &(*graph)->arena;
    return NULL;
}

static void create_nested(void *user) {
    const request *r = user;
    precast_graph *root = r->graph->root, *nested = PC_NEW(&root->arena, precast_graph);
    if (r->graph->depth + 1 == PC_MAX_NESTING)
        pc_fail(PRECAST_LIMIT, "graphs nest deeper than the limit of %d", PC_MAX_NESTING);
    *nested = (precast_graph){.root = root, .depth = r->graph->depth + 1, .described.arena = &root->arena};
    *(precast_graph **)r->result = nested;
}

precast_status *precast_graph_create_nested(precast_graph *parent, precast_graph **graph) {
    return call(create_nested, (request){parent, (void *)graph, .result = (void *)graph});
}

void precast_graph_free(precast_graph *graph) {
    if (!graph || graph->root != graph)
        return;
    pc_arena_free(&graph->arena);
    pc_free(graph);
}

/* ---- Values ---- */

static precast_port copy_port(const request *r) {
    pc_arena *arena = &r->graph->root->arena;
    const precast_port *given = r->given;
    const char *name = copy_name(arena, given->name, "a port");
    if (given->dtype != PRECAST_UNDEFINED && !precast_dtype_size(given->dtype))
        pc_fail(PRECAST_INVALID_ARGUMENT, "'%s' has the unknown element type %d", name, (int)given->dtype);
    if (given->rank > PRECAST_MAX_RANK)
        pc_fail(PRECAST_LIMIT, "'%s' has more axes than the limit of %d", name, PRECAST_MAX_RANK);
    precast_port port = pc_make_port(arena, name, given->kind == PRECAST_SEQUENCE ? PRECAST_SEQUENCE : PRECAST_TENSOR,
                                     given->dtype, PC_MAX(given->rank, -1));
    port.optional = given->optional;
    if (port.optional)
        port.type = pc_format(arena, "optional(%s)", port.type);
    for (int axis = 0; axis < port.rank; axis++) {
        if (given->shape[axis] > PC_MAX_DIM)
            pc_fail(PRECAST_LIMIT, "'%s' has an axis above the limit of 2^40", name);
        port.shape[axis] = PC_MAX(given->shape[axis], -1);
        if (port.shape[axis] < 0 && given->axis_names[axis] && *given->axis_names[axis])
            port.axis_names[axis] = copy_name(arena, given->axis_names[axis], NULL);
    }
    return port;
}

static void add_input(void *user) {
    const request *r = user;
    PC_PUSH(&r->graph->root->arena, r->graph->graph.inputs, copy_port(r));
}

static void add_output(void *user) {
    const request *r = user;
    precast_port port = copy_port(r);
    port.rank = port.dtype == PRECAST_UNDEFINED ? -1 : port.rank;
    PC_PUSH(&r->graph->root->arena, r->graph->graph.outputs, port);
}

static void describe(void *user) {
    const request *r = user;
    pc_arena *arena = &r->graph->root->arena;
    precast_port port = copy_port(r);
    PC_PUSH(arena, r->graph->described_names, port.name);
    pc_table_put_text(&r->graph->described, port.name, pc_copy(arena, &port, sizeof port));
}

precast_status *precast_graph_add_input(precast_graph *graph, const precast_port *port) {
    return call(add_input, (request){graph, port});
}

precast_status *precast_graph_add_output(precast_graph *graph, const precast_port *port) {
    return call(add_output, (request){graph, port});
}

precast_status *precast_graph_describe(precast_graph *graph, const precast_port *port) {
    return call(describe, (request){graph, port});
}

static precast_string *copy_strings(pc_arena *arena, const precast_string *strings, size_t count) {
    precast_string *copies = PC_ARRAY(arena, precast_string, count);
    for (size_t i = 0; i < count; i++)
        copies[i] = (precast_string){pc_copy_text(arena, strings[i].size ? strings[i].data : "", strings[i].size),
                                     strings[i].size};
    return copies;
}

static precast_tensor copy_tensor(pc_arena *arena, const char *name, precast_tensor tensor, bool borrow) {
    size_t bytes;
    pc_check(pc_annotate(pc_tensor_bytes(&tensor, &bytes), "'%s'", name));
    if (tensor.device != PRECAST_HOST || (bytes && !tensor.data))
        pc_fail(PRECAST_INVALID_ARGUMENT, "'%s' must have its elements on the host", name);
    if (!bytes)
        tensor.data = pc_alloc(arena, 1, 1);
    else if (!borrow && tensor.dtype == PRECAST_STRING)
        tensor.data = copy_strings(arena, tensor.data, bytes / sizeof(precast_string));
    else if (!borrow)
        tensor.data = pc_copy(arena, tensor.data, bytes);
    return tensor;
}

static void add_constant(void *user) {
    const request *r = user;
    pc_arena *arena = &r->graph->root->arena;
    const char *name = copy_name(arena, r->name, "a constant");
    PC_PUSH(arena, r->graph->graph.initializers,
            (pc_initializer){name, copy_tensor(arena, name, *(const precast_tensor *)r->given, r->borrow)});
}

precast_status *precast_graph_add_constant(precast_graph *graph, const char *name, const precast_tensor *tensor,
                                           bool borrow) {
    return call(add_constant, (request){graph, tensor, name, borrow});
}

/* ---- Nodes ---- */

/* From the order in which the nodes were added, which a sort that fails cannot disturb. */
static void sort(precast_graph *graph) {
    pc_arena *arena = &graph->root->arena;
    graph->graph.nodes.count = 0;
    for (int i = 0; i < graph->added.count; i++)
        PC_PUSH(arena, graph->graph.nodes, graph->added.items[i]);
    pc_graph_sort(arena, &graph->graph, graph->depth > 0);
}

static const pc_graph *attach(const precast_graph *parent, const char *name, precast_graph *nested) {
    if (nested->root != parent->root || nested->depth != parent->depth + 1 || nested->is_attached)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the attribute '%s' needs a graph of its own that is nested in this one",
                name);
    sort(nested);
    nested->is_attached = true;
    return &nested->graph;
}

static pc_attribute copy_attribute(precast_graph *graph, const precast_attribute *given) {
    pc_arena *arena = &graph->root->arena;
    pc_attribute out = {.name = copy_name(arena, given->name, "an attribute"), .is_list = given->is_list};
    size_t count = given->is_list ? given->count : 1;
    if (count > INT32_MAX || (count && !given->values) || (unsigned)given->kind > PRECAST_ATTRIBUTE_GRAPH ||
        (given->is_list && given->kind >= PRECAST_ATTRIBUTE_TENSOR))
        pc_fail(PRECAST_INVALID_ARGUMENT, "the attribute '%s' has no valid kind or values", out.name);
    const void *values = count ? given->values : "";
    out.count = (int)count;
    if (given->kind == PRECAST_ATTRIBUTE_INT) {
        out.kind = PC_ATTRIBUTE_INTS;
        out.ints = pc_copy(arena, values, count * sizeof(int64_t));
    } else if (given->kind == PRECAST_ATTRIBUTE_FLOAT) {
        out.kind = PC_ATTRIBUTE_FLOATS;
        out.floats = pc_copy(arena, values, count * sizeof(float));
    } else if (given->kind == PRECAST_ATTRIBUTE_STRING) {
        out.kind = PC_ATTRIBUTE_STRINGS;
        out.strings = copy_strings(arena, values, count);
    } else if (given->kind == PRECAST_ATTRIBUTE_TENSOR) {
        precast_tensor tensor = copy_tensor(arena, out.name, *(const precast_tensor *)given->values, false);
        out.kind = PC_ATTRIBUTE_TENSOR;
        out.tensor = pc_copy(arena, &tensor, sizeof tensor);
    } else {
        out.kind = PC_ATTRIBUTE_GRAPH;
        out.graph = attach(graph, out.name, (precast_graph *)given->values);
    }
    return out;
}

static pc_strings copy_names(pc_arena *arena, const char *const *names, size_t count) {
    pc_strings copies = {0};
    for (size_t i = 0; i < count; i++)
        PC_PUSH(arena, copies, copy_name(arena, names[i], NULL));
    return copies;
}

static void add_node(void *user) {
    const request *r = user;
    const precast_node *given = r->given;
    precast_graph *root = r->graph->root;
    pc_arena *arena = &root->arena;
    if (given->size < offsetof(precast_node, attribute_count) + sizeof given->attribute_count)
        pc_fail(PRECAST_INVALID_ARGUMENT, "a node's `size` must be sizeof(precast_node)");
    if ((given->input_count && !given->inputs) || (given->output_count && !given->outputs) ||
        (given->attribute_count && !given->attributes) || given->opset < 1)
        pc_fail(PRECAST_INVALID_ARGUMENT, "a node lacks its inputs, outputs, attributes or opset");
    if (root->nodes == PC_MAX_NODES || given->attribute_count > PC_MAX_ATTRIBUTES)
        pc_fail(PRECAST_LIMIT, "the graph passes the limit of %d nodes, or of %d attributes on one", PC_MAX_NODES,
                PC_MAX_ATTRIBUTES);
    pc_node *node = PC_NEW(arena, pc_node);
    node->op_type = copy_name(arena, given->op_type, "a node's operator");
    node->name = given->name && *given->name ? copy_name(arena, given->name, NULL)
                                             : pc_format(arena, "%s_%d", node->op_type, root->nodes);
    node->domain = given->domain && strcmp(given->domain, "ai.onnx") != 0 ? copy_name(arena, given->domain, NULL) : "";
    node->opset = given->opset;
    node->inputs = copy_names(arena, given->inputs, given->input_count);
    node->outputs = copy_names(arena, given->outputs, given->output_count);
    for (size_t i = 0; i < given->attribute_count; i++)
        PC_PUSH(arena, node->attributes, copy_attribute(r->graph, &given->attributes[i]));
    PC_PUSH(arena, r->graph->added, node);
    root->nodes++;
}

precast_status *precast_graph_add_node(precast_graph *graph, const precast_node *node) {
    return call(add_node, (request){graph, node});
}

/* ---- Using a graph ---- */

static void finish(void *user) {
    precast_graph *graph = ((request *)user)->graph;
    if (graph->depth)
        pc_fail(PRECAST_INVALID_ARGUMENT, "a nested graph cannot be used by itself");
    sort(graph);
}

static void partition(pc_arena *scratch, void *user) {
    const request *r = user;
    precast_graph *graph = r->graph;
    const pc_claim *claims = pc_claim_nodes(scratch, &graph->graph, &graph->described, r->given);
    pc_table by_node = {.arena = scratch};
    for (int i = 0; i < graph->added.count; i++)
        pc_table_put(&by_node, (const void *)&graph->graph.nodes.items[i], sizeof(pc_node *), &claims[i]);
    graph->reasons = PC_ARRAY(&graph->arena, const char *, graph->added.count);
    graph->reason_count = graph->added.count;
    for (int i = 0; i < graph->added.count; i++) {
        const pc_claim *claim = pc_table_get(&by_node, (const void *)&graph->added.items[i], sizeof(pc_node *));
        ((int32_t *)r->result)[i] = claim->part;
        graph->reasons[i] = claim->reason ? copy_name(&graph->arena, claim->reason, NULL) : NULL;
    }
}

precast_status *precast_graph_partition(precast_graph *graph, const precast_options *options, int32_t *parts) {
    precast_options *own;
    PC_TRY(call(finish, (request){graph, parts}));
    PC_TRY(precast_options_copy(options, &own));
    pc_status status = pc_with_arena(partition, &(request){graph, own, .result = parts});
    precast_options_free(own);
    return status;
}

const char *precast_graph_reason(const precast_graph *graph, size_t node) {
    return graph && node < (size_t)graph->reason_count ? graph->reasons[node] : NULL;
}

precast_status *precast_engine_open_graph(precast_graph *graph, const precast_options *options,
                                          precast_engine **engine) {
    PC_TRY(call(finish, (request){graph, (void *)engine}));
    pc_model model = {&graph->graph, {"", "", "", "", ""}, graph->described_names};
    return pc_engine_open_model(&model, options, engine);
}
