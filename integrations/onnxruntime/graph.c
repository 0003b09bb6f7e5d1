/* ONNX Runtime's graphs as Precast's. */
#include <string.h>

#include "provider.h"

/* ---- Lists ---- */

static OrtStatus *make_room(pool *memory, value_list *list) {
    return pool_allocate(memory, list->count, sizeof(void *), (void *)&list->items);
}

OrtStatus *list_node_inputs(pool *memory, const OrtNode *node, value_list *list) {
    TRY(ort->Node_GetNumInputs(node, &list->count));
    TRY(make_room(memory, list));
    return ort->Node_GetInputs(node, list->items, list->count);
}

OrtStatus *list_node_outputs(pool *memory, const OrtNode *node, value_list *list) {
    TRY(ort->Node_GetNumOutputs(node, &list->count));
    TRY(make_room(memory, list));
    return ort->Node_GetOutputs(node, list->items, list->count);
}

OrtStatus *list_graph_inputs(pool *memory, const OrtGraph *graph, value_list *list) {
    TRY(ort->Graph_GetNumInputs(graph, &list->count));
    TRY(make_room(memory, list));
    return ort->Graph_GetInputs(graph, list->items, list->count);
}

static OrtStatus *list_graph_outputs(pool *memory, const OrtGraph *graph, value_list *list) {
    TRY(ort->Graph_GetNumOutputs(graph, &list->count));
    TRY(make_room(memory, list));
    return ort->Graph_GetOutputs(graph, list->items, list->count);
}

OrtStatus *list_initializers(pool *memory, const OrtGraph *graph, value_list *list) {
    TRY(ort->Graph_GetNumInitializers(graph, &list->count));
    TRY(make_room(memory, list));
    return ort->Graph_GetInitializers(graph, list->items, list->count);
}

OrtStatus *list_nodes(pool *memory, const OrtGraph *graph, node_list *list) {
    TRY(ort->Graph_GetNumNodes(graph, &list->count));
    TRY(pool_allocate(memory, list->count, sizeof(void *), (void *)&list->items));
    return ort->Graph_GetNodes(graph, list->items, list->count);
}

static OrtStatus *list_names(pool *memory, value_list values, const char *const **names, size_t *count) {
    const char **list;
    TRY(pool_allocate(memory, values.count, sizeof(void *), (void *)&list));
    for (size_t i = 0; i < values.count; i++)
        if (values.items[i])
            TRY(ort->GetValueInfoName(values.items[i], &list[i]));
    *names = list;
    *count = values.count;
    return NULL;
}

/* ---- Attributes ---- */

static OrtStatus *read_bytes(pool *memory, const OrtOpAttr *source, OrtOpAttrType type, char **bytes, size_t *size) {
    *size = 0;
    /* With no room, the call fails and gives the size. */
    ort->ReleaseStatus(ort->ReadOpAttr(source, type, NULL, 0, size));
    TRY(pool_allocate(memory, *size + 1, 1, (void *)bytes));
    return *size ? ort->ReadOpAttr(source, type, *bytes, *size, size) : NULL;
}

/* Each string of a list is terminated, and a single one is not. */
static OrtStatus *split_strings(pool *memory, const char *bytes, size_t size, precast_attribute *attribute) {
    precast_string *strings;
    attribute->count = !attribute->is_list;
    for (size_t i = 0; attribute->is_list && i < size; i++)
        attribute->count += !bytes[i];
    TRY(pool_allocate(memory, attribute->count, sizeof *strings, (void *)&strings));
    for (size_t i = 0; i < attribute->count; i++) {
        strings[i] = (precast_string){bytes, attribute->is_list ? strlen(bytes) : size};
        bytes += strings[i].size + 1;
    }
    attribute->values = strings;
    return NULL;
}

static OrtStatus *keep_tensor(pool *memory, const OrtValue *value, precast_tensor *tensor) {
    const void *own;
    size_t size;
    TRY(read_tensor(memory, value, tensor));
    TRY(ort->GetTensorData(value, &own));
    if (!own || tensor->data != own)
        return NULL;
    TRY(ort->GetTensorSizeInBytes(value, &size));
    TRY(pool_allocate(memory, size, 1, (void *)&tensor->data));
    memcpy(tensor->data, own, size);
    return NULL;
}

static OrtStatus *read_tensor_attribute(pool *memory, const OrtOpAttr *source, precast_attribute *attribute) {
    precast_tensor *tensor;
    OrtValue *value;
    TRY(pool_allocate(memory, 1, sizeof *tensor, (void *)&tensor));
    TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(source, &value));
    OrtStatus *status = keep_tensor(memory, value, tensor);
    ort->ReleaseValue(value);
    attribute->kind = PRECAST_ATTRIBUTE_TENSOR;
    attribute->values = tensor;
    return status;
}

/* Leaves `values` NULL for a graph, and for a kind that ONNX Runtime cannot give, such as a type. */
static OrtStatus *read_attribute(pool *memory, const OrtOpAttr *source, precast_attribute *attribute) {
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
    ort->ReleaseStatus(ort->OpAttr_GetType(source, &type));
    TRY(ort->OpAttr_GetName(source, &attribute->name));
    if (type == ORT_OP_ATTR_UNDEFINED || type == ORT_OP_ATTR_GRAPH)
        return NULL;
    if (type == ORT_OP_ATTR_TENSOR)
        return read_tensor_attribute(memory, source, attribute);
    char *bytes;
    size_t size;
    TRY(read_bytes(memory, source, type, &bytes, &size));
    attribute->is_list = type == ORT_OP_ATTR_INTS || type == ORT_OP_ATTR_FLOATS || type == ORT_OP_ATTR_STRINGS;
    if (type == ORT_OP_ATTR_STRING || type == ORT_OP_ATTR_STRINGS) {
        attribute->kind = PRECAST_ATTRIBUTE_STRING;
        return split_strings(memory, bytes, size, attribute);
    }
    bool whole = type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS;
    attribute->kind = whole ? PRECAST_ATTRIBUTE_INT : PRECAST_ATTRIBUTE_FLOAT;
    attribute->count = size / (whole ? sizeof(int64_t) : sizeof(float));
    attribute->values = bytes;
    return NULL;
}

static OrtStatus *add_nested_graphs(pool *memory, const OrtNode *source, precast_graph *parent,
                                    precast_attribute *attributes, size_t *attribute_count) {
    size_t count;
    const OrtGraph **graphs;
    const char **names;
    TRY(ort->Node_GetNumSubgraphs(source, &count));
    TRY(pool_allocate(memory, count, sizeof(void *), (void *)&graphs));
    TRY(pool_allocate(memory, count, sizeof(void *), (void *)&names));
    TRY(ort->Node_GetSubgraphs(source, graphs, count, names));
    for (size_t i = 0; i < count; i++) {
        precast_graph *nested;
        TRY(from_precast(precast_graph_create_nested(parent, &nested)));
        TRY(copy_graph(memory, graphs[i], nested));
        attributes[(*attribute_count)++] = (precast_attribute){names[i], PRECAST_ATTRIBUTE_GRAPH, .values = nested};
    }
    return NULL;
}

static OrtStatus *read_attributes(pool *memory, const OrtNode *source, precast_graph *graph, precast_node *node) {
    size_t count;
    const OrtOpAttr **sources;
    precast_attribute *attributes;
    TRY(ort->Node_GetNumAttributes(source, &count));
    TRY(pool_allocate(memory, count, sizeof(void *), (void *)&sources));
    TRY(pool_allocate(memory, count, sizeof *attributes, (void *)&attributes));
    TRY(ort->Node_GetAttributes(source, sources, count));
    for (size_t i = 0; i < count; i++) {
        TRY(read_attribute(memory, sources[i], &attributes[node->attribute_count]));
        node->attribute_count += attributes[node->attribute_count].values != NULL;
    }
    node->attributes = attributes;
    return add_nested_graphs(memory, source, graph, attributes, &node->attribute_count);
}

/* ---- Nodes and graphs ---- */

static OrtStatus *copy_node(pool *memory, const OrtNode *source, precast_graph *graph) {
    precast_node node = {.size = sizeof node};
    value_list inputs, outputs;
    int version;
    TRY(ort->Node_GetName(source, &node.name));
    TRY(ort->Node_GetDomain(source, &node.domain));
    TRY(ort->Node_GetOperatorType(source, &node.op_type));
    TRY(ort->Node_GetSinceVersion(source, &version));
    node.opset = version > 0 ? version : 1;
    TRY(list_node_inputs(memory, source, &inputs));
    TRY(list_node_outputs(memory, source, &outputs));
    TRY(list_names(memory, inputs, &node.inputs, &node.input_count));
    TRY(list_names(memory, outputs, &node.outputs, &node.output_count));
    TRY(read_attributes(memory, source, graph, &node));
    return from_precast(precast_graph_add_node(graph, &node));
}

static OrtStatus *copy_initializer(pool *memory, const OrtValueInfo *info, precast_graph *graph, bool defaults,
                                   bool borrow) {
    bool is_constant;
    const char *name;
    const OrtValue *value;
    precast_tensor tensor;
    TRY(ort->ValueInfo_IsConstantInitializer(info, &is_constant));
    if (!is_constant && !defaults)
        return NULL;
    TRY(ort->GetValueInfoName(info, &name));
    TRY(ort->ValueInfo_GetInitializerValue(info, &value));
    TRY(read_tensor(memory, value, &tensor));
    return from_precast(precast_graph_add_constant(graph, name, &tensor, borrow));
}

OrtStatus *copy_body(pool *memory, const OrtGraph *source, precast_graph *graph, bool defaults) {
    const OrtNode *parent;
    value_list initializers;
    node_list nodes;
    TRY(ort->Graph_GetParentNode(source, &parent));
    TRY(list_initializers(memory, source, &initializers));
    for (size_t i = 0; i < initializers.count; i++)
        TRY(copy_initializer(memory, initializers.items[i], graph, defaults, !parent));
    TRY(list_nodes(memory, source, &nodes));
    for (size_t i = 0; i < nodes.count; i++)
        TRY(copy_node(memory, nodes.items[i], graph));
    return NULL;
}

typedef precast_status *port_fn(precast_graph *graph, const precast_port *port);

/* ONNX Runtime makes up names for the axes inside a model, and they must not reach the cache's key. */
static OrtStatus *copy_ports(value_list values, precast_graph *graph, port_fn *add) {
    for (size_t i = 0; i < values.count; i++) {
        precast_port port;
        bool is_constant = false;
        if (values.items[i] && add == precast_graph_add_input)
            TRY(ort->ValueInfo_IsConstantInitializer(values.items[i], &is_constant));
        if (!values.items[i] || is_constant)
            continue;
        TRY(read_port(values.items[i], &port));
        memset((void *)port.axis_names, 0, sizeof port.axis_names);
        TRY(from_precast(add(graph, &port)));
    }
    return NULL;
}

OrtStatus *copy_graph(pool *memory, const OrtGraph *source, precast_graph *graph) {
    value_list values;
    node_list nodes;
    TRY(list_graph_inputs(memory, source, &values));
    TRY(copy_ports(values, graph, precast_graph_add_input));
    TRY(list_graph_outputs(memory, source, &values));
    TRY(copy_ports(values, graph, precast_graph_add_output));
    TRY(list_nodes(memory, source, &nodes));
    for (size_t i = 0; i < nodes.count; i++) {
        TRY(list_node_outputs(memory, nodes.items[i], &values));
        TRY(copy_ports(values, graph, precast_graph_describe));
    }
    return copy_body(memory, source, graph, false);
}
