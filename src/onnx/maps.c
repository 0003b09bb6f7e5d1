#include "onnx/maps.h"

#include <inttypes.h>
#include <string.h>

static bool is_ml(const pc_node *node, const char *op_type) {
    return node && !strcmp(node->op_type, op_type) && !strcmp(node->domain, "ai.onnx.ml") && node->inputs.count;
}

static const pc_attribute *list_of(const pc_node *node, const char *name, pc_attribute_kind kind) {
    const pc_attribute *list = pc_find_attribute(node, name);
    return list && list->kind == kind && list->count ? list : NULL;
}

static void make_matrix(pc_arena *arena, precast_port *port, precast_dtype dtype, const pc_node *node,
                        const char *strings_name, const char *numbers_name) {
    const pc_attribute *strings = list_of(node, strings_name, PC_ATTRIBUTE_STRINGS);
    const pc_attribute *list = strings ? strings : list_of(node, numbers_name, PC_ATTRIBUTE_INTS);
    if (!list)
        pc_fail(PRECAST_INVALID_MODEL, "node '%s' (%s): it has no keys", node->name, node->op_type);
    const char **keys = PC_ARRAY(arena, const char *, list->count);
    for (int i = 0; i < list->count; i++) {
        keys[i] = strings ? strings->strings[i].data : pc_format(arena, "%" PRId64, list->ints[i]);
        if (strings && strlen(keys[i]) != strings->strings[i].size)
            pc_fail(PRECAST_UNSUPPORTED, "node '%s' (%s): a key holds a zero byte", node->name, node->op_type);
    }
    *port = pc_make_port(arena, port->name, PRECAST_TENSOR, dtype, 2);
    port->type = pc_format(arena, "map(%s,%s)", strings ? "string" : "int64", port->type);
    port->shape[1] = port->key_count = list->count;
    port->keys = keys;
}

static void resolve_outputs(pc_arena *arena, pc_graph *graph) {
    pc_table sources = {.arena = arena}; /* a value -> the ZipMap that writes it */
    for (int i = 0; i < graph->nodes.count; i++)
        if (is_ml(graph->nodes.items[i], "ZipMap") && graph->nodes.items[i]->outputs.count)
            pc_table_put_text(&sources, graph->nodes.items[i]->outputs.items[0], graph->nodes.items[i]);
    for (int i = 0; sources.count && i < graph->outputs.count; i++) {
        precast_port *port = &graph->outputs.items[i];
        const pc_node *source = pc_table_get_text(&sources, port->name);
        if (source) {
            make_matrix(arena, port, PRECAST_FLOAT32, source, "classlabels_strings", "classlabels_int64s");
            port->type = pc_format(arena, "seq(%s)", port->type);
        }
    }
}

static bool is_map(const precast_port *port) {
    return strstr(port->type, "map(") != NULL;
}

static void resolve_inputs(pc_arena *arena, pc_graph *graph) {
    pc_table readers = {.arena = arena}; /* a map -> its one reader; `shared` where it has more, or leaves the graph */
    pc_node unread = {.op_type = ""}, shared = unread;
    for (int i = 0; i < graph->inputs.count; i++)
        if (is_map(&graph->inputs.items[i]))
            pc_table_put_text(&readers, graph->inputs.items[i].name, &unread);
    if (!readers.count)
        return;
    for (int i = 0; i < graph->nodes.count; i++) {
        pc_strings reads = pc_node_reads(arena, graph->nodes.items[i]);
        for (int j = 0; j < reads.count; j++) {
            const pc_node *earlier = pc_table_get_text(&readers, reads.items[j]);
            if (earlier)
                pc_table_put_text(&readers, reads.items[j], earlier == &unread ? graph->nodes.items[i] : &shared);
        }
    }
    for (int i = 0; i < graph->outputs.count; i++)
        pc_table_put_text(&readers, graph->outputs.items[i].name, &shared);
    for (int i = 0; i < graph->inputs.count; i++) {
        precast_port *port = &graph->inputs.items[i];
        const pc_node *reader = pc_table_get_text(&readers, port->name);
        if (!is_map(port))
            continue;
        if (is_ml(reader, "DictVectorizer") && port->kind == PRECAST_TENSOR && !port->optional)
            make_matrix(arena, port, port->dtype, reader, "string_vocabulary", "int64_vocabulary");
        else
            port->dtype = PRECAST_UNDEFINED;
    }
}

void pc_resolve_maps(pc_arena *arena, pc_graph *graph) {
    resolve_inputs(arena, graph);
    resolve_outputs(arena, graph);
}

precast_dtype pc_key_dtype(const precast_port *port) {
    return strstr(port->type, "map(string") ? PRECAST_STRING : PRECAST_INT64;
}
