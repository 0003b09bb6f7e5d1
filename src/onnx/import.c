/* From the bytes of a ModelProto to a graph. A model's own function is inlined by reading its nodes
 * again at each call, with names and attributes taken from the caller. */
#include "onnx/onnx.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "onnx/maps.h"
#include "onnx/schema.h"
#include "onnx/tensor.h"

#define NEWEST_OPSET 29
#define MAX_REREAD_BYTES ((size_t)64 << 20) /* of functions that are called more than once */

typedef struct function {
    pc_bytes message;
    pc_table opsets;
    bool called, active;
    int64_t least_nodes; /* that a call adds; 0 until it is counted */
} function;

/* Where nodes are being read: in the model, or in one call of a function. */
typedef struct context {
    const pc_table *opsets; /* domain -> int */
    const pc_node *caller;  /* NULL in the model; it has the function's default attributes too */
    pc_table names;         /* the function's inputs and outputs -> the caller's */
    int call;
} context;

typedef struct importer {
    pc_arena *arena;
    pc_tensor_reader tensors;
    pc_table opsets, functions;
    int nodes, calls, depth;
    int64_t ir_version;
    size_t reread_bytes;
} importer;

/* The last field of this number, as text. */
static const char *find_text(pc_arena *arena, pc_bytes message, uint32_t number) {
    pc_field found = {0};
    for (pc_field field; pc_wire_next(&message, &field);)
        if (field.number == number)
            found = field;
    return found.number ? pc_field_text(arena, &found) : "";
}

/* Empty if there is no such field. */
static pc_bytes find_message(pc_bytes message, uint32_t number) {
    pc_bytes found = {0};
    for (pc_field field; pc_wire_next(&message, &field);)
        if (field.number == number)
            found = pc_field_bytes(&field);
    return found;
}

static const char *find_domain(pc_arena *arena, pc_bytes message, uint32_t number) {
    const char *domain = find_text(arena, message, number);
    return strcmp(domain, "ai.onnx") != 0 ? domain : "";
}

static void read_opset(pc_arena *arena, pc_table *opsets, pc_bytes message) {
    const char *domain = find_domain(arena, message, OPSET_DOMAIN);
    int64_t version = 1;
    for (pc_field field; pc_wire_next(&message, &field);)
        if (field.number == OPSET_VERSION)
            version = pc_field_int(&field);
    if (version < 0 || version > INT_MAX)
        pc_fail(PRECAST_INVALID_MODEL, "the model imports the impossible opset %" PRId64, version);
    if (!*domain && version > NEWEST_OPSET)
        pc_fail(PRECAST_UNSUPPORTED, "the model uses opset %" PRId64 ", and the newest that Precast knows is %d",
                version, NEWEST_OPSET);
    pc_table_put_text(opsets, domain, pc_copy(arena, &(int){(int)version}, sizeof(int)));
}

static const char *value_name(importer *im, const context *in, const char *name) {
    if (!in->caller || !*name)
        return name;
    const char *actual = pc_table_get_text(&in->names, name);
    return actual ? actual : pc_format(im->arena, "%s@%d", name, in->call);
}

static void descend(importer *im) {
    if (++im->depth > PC_MAX_NESTING)
        pc_fail(PRECAST_LIMIT, "graphs and functions nest deeper than the limit of %d", PC_MAX_NESTING);
}

/* ---- Attributes ---- */

static pc_graph *read_graph(importer *im, const context *in, pc_bytes message, bool nested);

/* The field that holds an attribute's value, or 0. Old files do not state the kind. */
static uint32_t value_field(pc_bytes message) {
    static const uint32_t fields[] = {[KIND_FLOAT] = ATTRIBUTE_FLOAT,
                                      [KIND_INT] = ATTRIBUTE_INT,
                                      [KIND_STRING] = ATTRIBUTE_STRING,
                                      [KIND_TENSOR] = ATTRIBUTE_TENSOR,
                                      [KIND_GRAPH] = ATTRIBUTE_GRAPH,
                                      [KIND_FLOATS] = ATTRIBUTE_FLOATS,
                                      [KIND_INTS] = ATTRIBUTE_INTS,
                                      [KIND_STRINGS] = ATTRIBUTE_STRINGS,
                                      [KIND_SPARSE_TENSOR] = ATTRIBUTE_SPARSE_TENSOR,
                                      [KIND_TYPE] = ATTRIBUTE_TYPE};
    uint32_t present = 0;
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == ATTRIBUTE_KIND && pc_field_int(&field))
            return field.value < (uint64_t)PC_COUNT(fields) ? fields[field.value] : 0;
        if (field.number >= ATTRIBUTE_FLOAT && field.number <= ATTRIBUTE_STRINGS)
            present = field.number;
    }
    return present;
}

/* A single value that is absent is zero, as in protobuf. */
static int attribute_count(const pc_attribute *attribute, int64_t found) {
    if (found > (attribute->is_list ? INT_MAX : 1))
        pc_fail(PRECAST_INVALID_MODEL, "the attribute '%s' has too many values", attribute->name);
    return attribute->is_list ? (int)found : 1;
}

static const void *read_numbers(pc_arena *arena, pc_attribute *attribute, pc_repeated values, size_t size) {
    attribute->count = attribute_count(attribute, pc_repeated_count(values));
    char *data = pc_alloc(arena, (size_t)attribute->count, size), *next = data;
    for (uint64_t value; pc_repeated_next(&values, &value); next += size)
        memcpy(next, &value, size);
    return data;
}

static pc_attribute read_value(importer *im, const context *in, const char *name, pc_bytes message) {
    pc_arena *arena = im->arena;
    uint32_t number = value_field(message);
    pc_attribute out = {.name = name, .count = 1, .is_list = number >= ATTRIBUTE_FLOATS && number <= ATTRIBUTE_STRINGS};
    if (number == ATTRIBUTE_INT || number == ATTRIBUTE_INTS) {
        out.kind = PC_ATTRIBUTE_INTS;
        out.ints = read_numbers(arena, &out, (pc_repeated){message, number, PC_WIRE_VARINT}, sizeof(int64_t));
    } else if (number == ATTRIBUTE_FLOAT || number == ATTRIBUTE_FLOATS) {
        out.kind = PC_ATTRIBUTE_FLOATS;
        out.floats = read_numbers(arena, &out, (pc_repeated){message, number, PC_WIRE_FIXED32}, sizeof(float));
    } else if (number == ATTRIBUTE_STRING || number == ATTRIBUTE_STRINGS) {
        int64_t found;
        precast_string *strings = pc_read_strings(arena, message, number, &found);
        if (!found)
            strings->data = "";
        out.kind = PC_ATTRIBUTE_STRINGS;
        out.strings = strings;
        out.count = attribute_count(&out, found);
    } else if (number == ATTRIBUTE_TENSOR || number == ATTRIBUTE_SPARSE_TENSOR) {
        pc_bytes stored = find_message(message, number);
        pc_initializer read =
            (number == ATTRIBUTE_TENSOR ? pc_read_tensor : pc_read_sparse_tensor)(&im->tensors, stored);
        if (!read.tensor.data)
            pc_fail(PRECAST_INVALID_ARGUMENT, "'%s' is an attribute, and only initializers can be replaced", read.name);
        out.kind = PC_ATTRIBUTE_TENSOR;
        out.tensor = pc_copy(arena, &read.tensor, sizeof read.tensor);
    } else if (number == ATTRIBUTE_GRAPH) {
        out.kind = PC_ATTRIBUTE_GRAPH;
        out.graph = read_graph(im, in, find_message(message, number), true);
    } else if (number == ATTRIBUTE_TYPE) {
        precast_port type = pc_read_type(arena, name, find_message(message, number));
        out.kind = PC_ATTRIBUTE_TYPE;
        out.type = pc_copy(arena, &type, sizeof type);
    } else {
        pc_fail(PRECAST_UNSUPPORTED, "the attribute '%s' has no value of a kind that Precast reads", name);
    }
    return out;
}

/* The first attribute of a name counts, which is how a call overrides a function's defaults. */
static void add_attribute(importer *im, const context *in, pc_node *node, pc_bytes message) {
    const char *name = find_text(im->arena, message, ATTRIBUTE_NAME);
    const char *reference = find_text(im->arena, message, ATTRIBUTE_REFERENCE);
    if (pc_find_attribute(node, name))
        return;
    if (node->attributes.count == PC_MAX_ATTRIBUTES)
        pc_fail(PRECAST_LIMIT, "node '%s' has more attributes than the limit of %d", node->name, PC_MAX_ATTRIBUTES);
    if (!*reference) {
        PC_PUSH(im->arena, node->attributes, read_value(im, in, name, message));
        return;
    }
    if (!in->caller)
        pc_fail(PRECAST_INVALID_MODEL, "node '%s' refers to the attribute '%s' outside a function", node->name,
                reference);
    const pc_attribute *given = pc_find_attribute(in->caller, reference);
    if (given) {
        PC_PUSH(im->arena, node->attributes, *given);
        node->attributes.items[node->attributes.count - 1].name = name;
    }
}

/* ---- Nodes and functions ---- */

static const char *function_key(pc_arena *arena, const char *domain, const char *name, const char *overload) {
    return pc_format(arena, "%s\n%s\n%s", domain, name, overload);
}

static void declare_function(importer *im, pc_bytes message) {
    pc_arena *arena = im->arena;
    function *declared = PC_NEW(arena, function);
    *declared = (function){.message = message, .opsets.arena = arena};
    const char *key =
        function_key(arena, find_domain(arena, message, FUNCTION_DOMAIN), find_text(arena, message, FUNCTION_NAME),
                     find_text(arena, message, FUNCTION_OVERLOAD));
    for (pc_field field; pc_wire_next(&message, &field);)
        if (field.number == FUNCTION_OPSET)
            read_opset(arena, &declared->opsets, pc_field_bytes(&field));
    pc_table_put_text(&im->functions, key, declared);
}

static function *callee_of(importer *im, pc_bytes node) {
    if (!im->functions.count)
        return NULL;
    pc_arena *arena = im->arena;
    return pc_table_get_text(&im->functions,
                             function_key(arena, find_domain(arena, node, NODE_DOMAIN),
                                          find_text(arena, node, NODE_OP_TYPE), find_text(arena, node, NODE_OVERLOAD)));
}

/* Counted before a call is inlined, so that functions that double each other are refused at once. */
static int64_t least_nodes(importer *im, function *callee, int depth) {
    if (!callee || callee->least_nodes || depth > PC_MAX_NESTING)
        return callee ? callee->least_nodes : 1;
    int64_t count = callee->least_nodes = 1;
    pc_bytes rest = callee->message;
    for (pc_field field; count <= PC_MAX_NODES && pc_wire_next(&rest, &field);)
        if (field.number == FUNCTION_NODE)
            count += least_nodes(im, callee_of(im, pc_field_bytes(&field)), depth + 1);
    return callee->least_nodes = count;
}

static int opset_of(const importer *im, const context *in, const char *domain) {
    const int *version = pc_table_get_text(in->opsets, domain);
    if (!version)
        version = pc_table_get_text(&im->opsets, domain);
    if (!version && !*domain)
        pc_fail(PRECAST_INVALID_MODEL, "the model does not say which opset it uses; it may be cut short");
    return version ? *version : 1;
}

/* A function's output that is also an input or another output needs a node to give it a second name. */
static void bind_output(importer *im, context *call, pc_graph *graph, const char *formal, const char *actual) {
    const char *bound = pc_table_get_text(&call->names, formal);
    if (!bound) {
        pc_table_put_text(&call->names, formal, actual);
        return;
    }
    pc_node *copy = PC_NEW(im->arena, pc_node);
    *copy = (pc_node){.name = actual, .op_type = "Identity", .domain = "", .opset = opset_of(im, call, "")};
    PC_PUSH(im->arena, copy->inputs, bound);
    PC_PUSH(im->arena, copy->outputs, actual);
    PC_PUSH(im->arena, graph->nodes, copy);
}

static void bind_call(importer *im, context *call, pc_graph *graph, pc_bytes message) {
    const pc_node *caller = call->caller;
    int64_t input_count, output_count;
    const precast_string *inputs = pc_read_strings(im->arena, message, FUNCTION_INPUT, &input_count);
    const precast_string *outputs = pc_read_strings(im->arena, message, FUNCTION_OUTPUT, &output_count);
    if (caller->inputs.count > input_count || caller->outputs.count > output_count)
        pc_fail(PRECAST_INVALID_MODEL, "node '%s' has more inputs or outputs than the function %s", caller->name,
                caller->op_type);
    for (int i = 0; i < input_count; i++)
        pc_table_put_text(&call->names, inputs[i].data, i < caller->inputs.count ? caller->inputs.items[i] : "");
    for (int i = 0; i < caller->outputs.count; i++)
        if (*caller->outputs.items[i])
            bind_output(im, call, graph, outputs[i].data, caller->outputs.items[i]);
}

static void read_node(importer *im, const context *in, pc_graph *graph, pc_bytes message);

static void inline_call(importer *im, function *callee, pc_node *caller, pc_graph *graph) {
    if (callee->active)
        pc_fail(PRECAST_INVALID_MODEL, "the function %s calls itself", caller->op_type);
    im->reread_bytes += callee->called ? callee->message.size : 0;
    if (im->reread_bytes > MAX_REREAD_BYTES)
        pc_fail(PRECAST_LIMIT, "inlining the model's functions adds more than the limit of 64 MiB");
    descend(im);
    callee->called = callee->active = true;

    context call = {.opsets = &callee->opsets, .caller = caller, .names.arena = im->arena, .call = ++im->calls};
    bind_call(im, &call, graph, callee->message);
    pc_bytes rest = callee->message;
    for (pc_field field; pc_wire_next(&rest, &field);)
        if (field.number == FUNCTION_DEFAULT)
            add_attribute(im, &call, caller, pc_field_bytes(&field));
    rest = callee->message;
    for (pc_field field; pc_wire_next(&rest, &field);)
        if (field.number == FUNCTION_NODE)
            read_node(im, &call, graph, pc_field_bytes(&field));
    callee->active = false;
    im->depth--;
}

/* A Constant's value is a tensor however it was spelled: a weight like any other, to hash as one and to leave out of a
 * capture. */
static void make_value_a_tensor(pc_arena *arena, pc_node *node) {
    pc_attribute *value = node->attributes.items;
    if (*node->domain || strcmp(node->op_type, "Constant") != 0 || node->attributes.count != 1 ||
        (strncmp(value->name, "value", 5) != 0 && strcmp(value->name, "sparse_value") != 0))
        return;
    precast_tensor tensor = {.device = PRECAST_HOST, .rank = value->is_list, .shape = {value->count}};
    if (value->kind == PC_ATTRIBUTE_INTS)
        tensor.dtype = PRECAST_INT64, tensor.data = (void *)value->ints;
    else if (value->kind == PC_ATTRIBUTE_FLOATS)
        tensor.dtype = PRECAST_FLOAT32, tensor.data = (void *)value->floats;
    else if (value->kind == PC_ATTRIBUTE_STRINGS)
        tensor.dtype = PRECAST_STRING, tensor.data = (void *)value->strings;
    else if (value->kind == PC_ATTRIBUTE_TENSOR)
        tensor = *value->tensor;
    else
        return;
    *value = (pc_attribute){
        .name = "value", .kind = PC_ATTRIBUTE_TENSOR, .count = 1, .tensor = pc_copy(arena, &tensor, sizeof tensor)};
}

static void read_node(importer *im, const context *in, pc_graph *graph, pc_bytes message) {
    pc_arena *arena = im->arena;
    function *callee = callee_of(im, message);
    if (im->nodes + least_nodes(im, callee, 0) > PC_MAX_NODES)
        pc_fail(PRECAST_LIMIT, "the model has more nodes than the limit of %d", PC_MAX_NODES);
    pc_node *node = PC_NEW(arena, pc_node);
    node->op_type = find_text(arena, message, NODE_OP_TYPE);
    node->domain = find_domain(arena, message, NODE_DOMAIN);
    node->opset = opset_of(im, in, node->domain);
    node->name = find_text(arena, message, NODE_NAME);
    if (!*node->name)
        node->name = pc_format(arena, "%s_%d", node->op_type, im->nodes);
    if (in->caller)
        node->name = pc_format(arena, "%.200s/%s", in->caller->name, node->name);
    im->nodes++;

    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == NODE_INPUT)
            PC_PUSH(arena, node->inputs, value_name(im, in, pc_field_text(arena, &field)));
        else if (field.number == NODE_OUTPUT)
            PC_PUSH(arena, node->outputs, value_name(im, in, pc_field_text(arena, &field)));
        else if (field.number == NODE_ATTRIBUTE)
            add_attribute(im, in, node, pc_field_bytes(&field));
    }
    make_value_a_tensor(arena, node);
    if (callee)
        inline_call(im, callee, node, graph);
    else
        PC_PUSH(arena, graph->nodes, node);
}

/* ---- Graphs and the model ---- */

static precast_port read_port(importer *im, const context *in, pc_bytes message) {
    const char *name = value_name(im, in, find_text(im->arena, message, PORT_NAME));
    if (!*name)
        pc_fail(PRECAST_INVALID_MODEL, "an input or output of a graph has no name");
    return pc_read_type(im->arena, name, find_message(message, PORT_TYPE));
}

/* Older files list every weight among the inputs. From IR version 4 on, a request may replace one that is. */
static void drop_initialized_inputs(pc_arena *arena, pc_graph *graph, bool are_defaults) {
    pc_table initialized = {.arena = arena};
    for (int i = 0; i < graph->initializers.count; i++)
        pc_table_put_text(&initialized, graph->initializers.items[i].name, &graph->initializers.items[i]);
    int kept = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        pc_initializer *initializer = pc_table_get_text(&initialized, graph->inputs.items[i].name);
        if (!initializer)
            graph->inputs.items[kept++] = graph->inputs.items[i];
        else if (are_defaults)
            initializer->input = pc_copy(arena, &graph->inputs.items[i], sizeof(precast_port));
    }
    graph->inputs.count = kept;
}

static pc_graph *read_graph(importer *im, const context *in, pc_bytes message, bool nested) {
    pc_arena *arena = im->arena;
    pc_graph *graph = PC_NEW(arena, pc_graph);
    graph->name = find_text(arena, message, GRAPH_NAME);
    descend(im);
    for (pc_field field; pc_wire_next(&message, &field);) {
        if (field.number == GRAPH_NODE) {
            read_node(im, in, graph, pc_field_bytes(&field));
        } else if (field.number == GRAPH_INPUT) {
            PC_PUSH(arena, graph->inputs, read_port(im, in, pc_field_bytes(&field)));
        } else if (field.number == GRAPH_OUTPUT) {
            PC_PUSH(arena, graph->outputs, read_port(im, in, pc_field_bytes(&field)));
        } else if (field.number == GRAPH_INITIALIZER || field.number == GRAPH_SPARSE_INITIALIZER) {
            pc_initializer read = (field.number == GRAPH_INITIALIZER ? pc_read_tensor : pc_read_sparse_tensor)(
                &im->tensors, pc_field_bytes(&field));
            read.name = value_name(im, in, read.name);
            PC_PUSH(arena, graph->initializers, read);
        }
    }
    im->depth--;
    drop_initialized_inputs(arena, graph, !nested && im->ir_version >= 4);
    pc_graph_sort(arena, graph, nested);
    return graph;
}

static bool starts_with(pc_bytes bytes, const char *prefix) {
    return bytes.size >= strlen(prefix) && !memcmp(bytes.data, prefix, strlen(prefix));
}

/* Names what people most often give in place of a model. */
static void check_format(pc_bytes bytes) {
    static const struct {
        const char *prefix, *what;
    } formats[] = {
        {"version https://git-lfs", "a Git LFS pointer; fetch the model with `git lfs pull`"},
        {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"},
        {"\x1f\x8b", "compressed with gzip"},
        {"<", "HTML or XML, perhaps from a failed download"},
    };
    if (!bytes.size)
        pc_fail(PRECAST_INVALID_MODEL, "not an ONNX model: the file is empty");
    for (int i = 0; i < PC_COUNT(formats); i++)
        if (starts_with(bytes, formats[i].prefix))
            pc_fail(PRECAST_INVALID_MODEL, "not an ONNX model: the file is %s", formats[i].what);
    /* Protobuf writers go by field number, so a model starts with its IR version. */
    if (bytes.data[0] != (MODEL_IR_VERSION << 3 | PC_WIRE_VARINT))
        pc_fail(PRECAST_INVALID_MODEL, "not an ONNX model: the file does not start with an IR version");
}

typedef struct import_call {
    importer importer;
    pc_bytes bytes;
    pc_model *model;
} import_call;

static void read_model(void *user) {
    import_call *call = user;
    importer *im = &call->importer;
    pc_metadata *metadata = &call->model->metadata;
    pc_bytes bytes = call->bytes, rest = bytes;
    check_format(bytes);
    for (pc_field field; pc_wire_next(&rest, &field);) {
        if (field.number == MODEL_OPSET)
            read_opset(im->arena, &im->opsets, pc_field_bytes(&field));
        else if (field.number == MODEL_FUNCTION)
            declare_function(im, pc_field_bytes(&field));
        else if (field.number == MODEL_IR_VERSION)
            im->ir_version = pc_field_int(&field);
        else if (field.number == MODEL_VERSION)
            metadata->version = pc_field_int(&field);
        else if (field.number == MODEL_PROPERTY)
            PC_PUSH(im->arena, metadata->properties, pc_read_entry(im->arena, pc_field_bytes(&field)));
    }
    pc_bytes graph = find_message(bytes, MODEL_GRAPH);
    if (!graph.size)
        pc_fail(PRECAST_INVALID_MODEL, "the file holds no graph: it is cut short, or is not an ONNX model");
    call->model->graph = read_graph(im, &(context){.opsets = &im->opsets}, graph, false);
    pc_resolve_maps(im->arena, call->model->graph);
    metadata->producer = find_text(im->arena, bytes, MODEL_PRODUCER);
    metadata->domain = find_text(im->arena, bytes, MODEL_DOMAIN);
    metadata->description = find_text(im->arena, bytes, MODEL_DOC);
    metadata->graph_name = call->model->graph->name;
    metadata->graph_description = find_text(im->arena, graph, GRAPH_DOC);
}

static pc_model *import(pc_arena *arena, pc_bytes bytes, const char *path, const pc_tensor_store *store,
                        const pc_supplies *supplies) {
    import_call call = {.bytes = bytes, .model = PC_NEW(arena, pc_model)};
    call.importer = (importer){
        .arena = arena,
        .tensors = {.arena = arena, .path = path, .store = store, .supplies = supplies, .files.arena = arena},
        .opsets.arena = arena,
        .functions.arena = arena};
    pc_status status = pc_catch(read_model, &call);
    pc_check(path ? pc_annotate(status, "%s", path) : status);
    call.model->privacy = call.importer.tensors.privacy;
    pc_privacy_add(&call.model->privacy, path);
    return call.model;
}

pc_model *pc_onnx_import(pc_arena *arena, pc_bytes bytes, const char *path) {
    return import(arena, bytes, path, NULL, NULL);
}

pc_model *pc_onnx_import_with(pc_arena *arena, pc_bytes bytes, const char *path, const pc_supplies *supplies) {
    return import(arena, bytes, path, NULL, supplies);
}

pc_model *pc_onnx_import_from(pc_arena *arena, pc_bytes bytes, const pc_tensor_store *store) {
    return import(arena, bytes, NULL, store, NULL);
}
