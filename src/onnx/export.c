#include "onnx/onnx.h"

#include <string.h>

#include "ir/dtype.h"
#include "ir/value.h"
#include "onnx/maps.h"
#include "onnx/schema.h"
#include "onnx/wire.h"

typedef struct opset {
    const char *domain;
    int version;
} opset;

typedef struct exporter {
    pc_text out;
    const pc_tensor_store *store; /* may be NULL */
    PC_VEC(opset) opsets;         /* ONNX's own is the first */
    size_t offset;                /* of the next tensor in a store that is one file */
} exporter;

/* A numeric tensor's elements as a file holds them. */
static pc_bytes stored_bytes(pc_arena *arena, const precast_tensor *tensor) {
    size_t count = (size_t)pc_tensor_elements(tensor), bits = (size_t)pc_dtype_bits(tensor->dtype);
    if (tensor->dtype == PRECAST_BOOL || bits >= 8)
        return (pc_bytes){tensor->data, count * precast_dtype_size(tensor->dtype)};
    size_t size = (count * bits + 7) / 8;
    uint8_t *packed = pc_alloc(arena, size, 1);
    for (size_t i = 0; i < count; i++)
        packed[i * bits / 8] |= (uint8_t)((((const uint8_t *)tensor->data)[i] & ((1U << bits) - 1)) << (i * bits % 8));
    return (pc_bytes){packed, size};
}

static void write_entry(pc_text *out, uint32_t number, const char *key, const char *value) {
    size_t entry = pc_begin_message(out, number);
    pc_write_text(out, ENTRY_KEY, key);
    pc_write_text(out, ENTRY_VALUE, value);
    pc_end_message(out, entry);
}

static void write_numbers(exporter *ex, const precast_tensor *tensor) {
    pc_text *out = &ex->out;
    pc_bytes stored = stored_bytes(out->arena, tensor);
    const char *location = ex->store ? ex->store->put(ex->store->user, tensor, stored) : NULL;
    if (!location) {
        pc_write_bytes(out, TENSOR_RAW, stored.data, stored.size);
        return;
    }
    write_entry(out, TENSOR_EXTERNAL, "location", location);
    if (ex->store->in_one_file) {
        write_entry(out, TENSOR_EXTERNAL, "offset", pc_format(out->arena, "%zu", ex->offset));
        write_entry(out, TENSOR_EXTERNAL, "length", pc_format(out->arena, "%zu", stored.size));
        ex->offset += stored.size;
    }
    pc_write_int(out, TENSOR_LOCATION, 1);
}

static void write_tensor_fields(exporter *ex, const char *name, const precast_tensor *tensor) {
    pc_text *out = &ex->out;
    for (int axis = 0; axis < tensor->rank; axis++)
        pc_write_int(out, TENSOR_DIMS, tensor->shape[axis]);
    pc_write_int(out, TENSOR_DTYPE, tensor->dtype);
    pc_write_text(out, TENSOR_NAME, name);
    if (tensor->dtype == PRECAST_STRING) {
        const precast_string *strings = tensor->data;
        for (int64_t i = 0; i < pc_tensor_elements(tensor); i++)
            pc_write_bytes(out, TENSOR_STRINGS, strings[i].data, strings[i].size);
    } else {
        write_numbers(ex, tensor);
    }
}

static void write_tensor(exporter *ex, uint32_t number, const char *name, const precast_tensor *tensor) {
    size_t start = pc_begin_message(&ex->out, number);
    write_tensor_fields(ex, name, tensor);
    pc_end_message(&ex->out, start);
}

pc_bytes pc_onnx_export_tensor(pc_arena *arena, const char *name, const precast_tensor *tensor) {
    exporter ex = {.out.arena = arena};
    write_tensor_fields(&ex, name, tensor);
    return (pc_bytes){(const uint8_t *)ex.out.data, ex.out.length};
}

static void write_shape(pc_text *out, const precast_port *port) {
    size_t shape = pc_begin_message(out, TYPE_SHAPE);
    for (int axis = 0; axis < port->rank; axis++) {
        size_t dim = pc_begin_message(out, SHAPE_DIM);
        if (port->shape[axis] >= 0)
            pc_write_int(out, DIM_SIZE, port->shape[axis]);
        else if (port->axis_names[axis])
            pc_write_text(out, DIM_NAME, port->axis_names[axis]);
        pc_end_message(out, dim);
    }
    pc_end_message(out, shape);
}

/* `layer` is TYPE_OPTIONAL, TYPE_SEQUENCE or TYPE_TENSOR: the outermost that is still to write. */
static void write_type(pc_text *out, uint32_t number, const precast_port *port, uint32_t layer) {
    if (layer == TYPE_OPTIONAL && !port->optional)
        layer = TYPE_SEQUENCE;
    if (layer == TYPE_SEQUENCE && port->kind != PRECAST_SEQUENCE)
        layer = TYPE_TENSOR;
    size_t type = pc_begin_message(out, number), content = pc_begin_message(out, layer);
    if (layer != TYPE_TENSOR) {
        write_type(out, TYPE_ELEMENT, port, layer == TYPE_OPTIONAL ? TYPE_SEQUENCE : TYPE_TENSOR);
    } else {
        pc_write_int(out, TYPE_ELEMENT, port->dtype);
        if (port->rank >= 0)
            write_shape(out, port);
    }
    pc_end_message(out, content);
    pc_end_message(out, type);
}

static void write_map_type(pc_text *out, uint32_t number, const precast_port *port, bool in_sequence) {
    size_t type = pc_begin_message(out, number),
           content = pc_begin_message(out, in_sequence ? TYPE_SEQUENCE : TYPE_MAP);
    if (in_sequence) {
        write_map_type(out, TYPE_ELEMENT, port, false);
    } else {
        pc_write_int(out, TYPE_KEY, pc_key_dtype(port));
        write_type(out, TYPE_VALUE, &(precast_port){.dtype = port->dtype, .rank = -1}, TYPE_TENSOR);
    }
    pc_end_message(out, content);
    pc_end_message(out, type);
}

static void write_ports(pc_text *out, uint32_t number, const pc_ports *ports) {
    for (int i = 0; i < ports->count; i++) {
        const precast_port *port = &ports->items[i];
        size_t start = pc_begin_message(out, number);
        pc_write_text(out, PORT_NAME, port->name);
        if (pc_is_matrix_of_maps(port))
            write_map_type(out, PORT_TYPE, port, !strncmp(port->type, "seq(", 4));
        else if (port->dtype != PRECAST_UNDEFINED || port->kind == PRECAST_SEQUENCE || port->optional)
            write_type(out, PORT_TYPE, port, TYPE_OPTIONAL);
        pc_end_message(out, start);
    }
}

static void write_graph(exporter *ex, uint32_t number, const pc_graph *graph, const char *description);

/* Returns the value for ATTRIBUTE_KIND. */
static int write_value(exporter *ex, const pc_attribute *attribute) {
    pc_text *out = &ex->out;
    bool list = attribute->is_list;
    switch (attribute->kind) {
    case PC_ATTRIBUTE_INTS:
        for (int i = 0; i < attribute->count; i++)
            pc_write_int(out, list ? ATTRIBUTE_INTS : ATTRIBUTE_INT, attribute->ints[i]);
        return list ? KIND_INTS : KIND_INT;
    case PC_ATTRIBUTE_FLOATS:
        for (int i = 0; i < attribute->count; i++)
            pc_write_float(out, list ? ATTRIBUTE_FLOATS : ATTRIBUTE_FLOAT, attribute->floats[i]);
        return list ? KIND_FLOATS : KIND_FLOAT;
    case PC_ATTRIBUTE_STRINGS:
        for (int i = 0; i < attribute->count; i++)
            pc_write_bytes(out, list ? ATTRIBUTE_STRINGS : ATTRIBUTE_STRING, attribute->strings[i].data,
                           attribute->strings[i].size);
        return list ? KIND_STRINGS : KIND_STRING;
    case PC_ATTRIBUTE_TENSOR:
        write_tensor(ex, ATTRIBUTE_TENSOR, "", attribute->tensor);
        return KIND_TENSOR;
    case PC_ATTRIBUTE_GRAPH:
        write_graph(ex, ATTRIBUTE_GRAPH, attribute->graph, NULL);
        return KIND_GRAPH;
    default:
        write_type(out, ATTRIBUTE_TYPE, attribute->type, TYPE_OPTIONAL);
        return KIND_TYPE;
    }
}

/* ONNX lets a function's opset differ from the model's only where its operators mean the same. */
static void use_opset(exporter *ex, const char *domain, int version) {
    for (int i = 0; i < ex->opsets.count; i++) {
        opset *used = &ex->opsets.items[i];
        if (!strcmp(used->domain, domain)) {
            used->version = PC_MAX(used->version, version);
            return;
        }
    }
    PC_PUSH(ex->out.arena, ex->opsets, (opset){domain, version});
}

static void write_node(exporter *ex, const pc_node *node) {
    pc_text *out = &ex->out;
    size_t start = pc_begin_message(out, GRAPH_NODE);
    for (int i = 0; i < node->inputs.count; i++)
        pc_write_text(out, NODE_INPUT, node->inputs.items[i]);
    for (int i = 0; i < node->outputs.count; i++)
        pc_write_text(out, NODE_OUTPUT, node->outputs.items[i]);
    pc_write_text(out, NODE_NAME, node->name);
    pc_write_text(out, NODE_OP_TYPE, node->op_type);
    for (int i = 0; i < node->attributes.count; i++) {
        size_t attribute = pc_begin_message(out, NODE_ATTRIBUTE);
        pc_write_text(out, ATTRIBUTE_NAME, node->attributes.items[i].name);
        pc_write_int(out, ATTRIBUTE_KIND, write_value(ex, &node->attributes.items[i]));
        pc_end_message(out, attribute);
    }
    if (*node->domain)
        pc_write_text(out, NODE_DOMAIN, node->domain);
    pc_end_message(out, start);
    use_opset(ex, node->domain, node->opset);
}

static void write_optional_text(pc_text *out, uint32_t number, const char *text) {
    if (text && *text)
        pc_write_text(out, number, text);
}

static void write_graph(exporter *ex, uint32_t number, const pc_graph *graph, const char *description) {
    pc_text *out = &ex->out;
    size_t start = pc_begin_message(out, number);
    for (int i = 0; i < graph->nodes.count; i++)
        write_node(ex, graph->nodes.items[i]);
    pc_write_text(out, GRAPH_NAME, graph->name && *graph->name ? graph->name : "graph");
    for (int i = 0; i < graph->initializers.count; i++)
        write_tensor(ex, GRAPH_INITIALIZER, graph->initializers.items[i].name, &graph->initializers.items[i].tensor);
    write_optional_text(out, GRAPH_DOC, description);
    write_ports(out, GRAPH_INPUT, &graph->inputs);
    write_ports(out, GRAPH_OUTPUT, &graph->outputs);
    pc_end_message(out, start);
}

/* The IR version that came with an opset, so that older readers accept the file. */
static int ir_version(int onnx_opset) {
    static const int last_opsets[] = {[8] = 18, [9] = 20, [10] = 22, [11] = 23, [12] = 24, [13] = 27};
    int version = 8;
    while (version < PC_COUNT(last_opsets) && onnx_opset > last_opsets[version])
        version++;
    return version;
}

pc_bytes pc_onnx_export_to(pc_arena *arena, const pc_model *model, const pc_tensor_store *store) {
    const pc_metadata *metadata = &model->metadata;
    exporter ex = {.out.arena = arena, .store = store};
    pc_text *out = &ex.out;
    use_opset(&ex, "", 1);
    pc_write_int(out, MODEL_IR_VERSION, 0); /* one byte, set below */
    size_t version_at = out->length - 1;
    write_optional_text(out, MODEL_PRODUCER, metadata->producer);
    write_optional_text(out, MODEL_DOMAIN, metadata->domain);
    pc_write_int(out, MODEL_VERSION, metadata->version);
    write_optional_text(out, MODEL_DOC, metadata->description);
    write_graph(&ex, MODEL_GRAPH, model->graph, metadata->graph_description);
    for (int i = 0; i < ex.opsets.count; i++) {
        size_t start = pc_begin_message(out, MODEL_OPSET);
        pc_write_text(out, OPSET_DOMAIN, ex.opsets.items[i].domain);
        pc_write_int(out, OPSET_VERSION, ex.opsets.items[i].version);
        pc_end_message(out, start);
    }
    for (int i = 0; i < metadata->properties.count; i++)
        write_entry(out, MODEL_PROPERTY, metadata->properties.items[i].key, metadata->properties.items[i].value);
    out->data[version_at] = (char)ir_version(ex.opsets.items[0].version);
    return (pc_bytes){(const uint8_t *)out->data, out->length};
}

pc_bytes pc_onnx_export(pc_arena *arena, const pc_model *model) {
    return pc_onnx_export_to(arena, model, NULL);
}
