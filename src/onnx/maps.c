#include "onnx/maps.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_SPARSE_KEYS = 1 << 20 };

static bool is_ml(const pc_node *node, const char *op_type) {
    return node && !strcmp(node->op_type, op_type) && !strcmp(node->domain, "ai.onnx.ml") && node->inputs.count;
}

static const pc_attribute *list_of(const pc_node *node, const char *name, pc_attribute_kind kind) {
    const pc_attribute *list = pc_find_attribute(node, name);
    return list && list->kind == kind && list->count ? list : NULL;
}

static void make_matrix(pc_arena *arena, precast_port *port, precast_dtype dtype, const char *key_type,
                        const char **keys, int count) {
    *port = pc_make_port(arena, port->name, PRECAST_TENSOR, dtype, 2);
    port->type = pc_format(arena, "map(%s,%s)", key_type, port->type);
    port->shape[1] = count ? count : -1;
    port->keys = keys, port->key_count = count;
}

static void with_listed_keys(pc_arena *arena, precast_port *port, precast_dtype dtype, const pc_node *node,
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
    make_matrix(arena, port, dtype, strings ? "string" : "int64", keys, list->count);
}

/* A sparse CastMap's keys are its columns' numbers. A dense one takes any keys. */
static void with_cast_keys(pc_arena *arena, precast_port *port, const pc_node *node) {
    const pc_attribute *form = list_of(node, "map_form", PC_ATTRIBUTE_STRINGS);
    const pc_attribute *width = list_of(node, "max_map", PC_ATTRIBUTE_INTS);
    bool sparse = form && !strcmp(form->strings[0].data, "SPARSE");
    int64_t count = !sparse ? 0 : width ? width->ints[0] : 1;
    if (sparse && (count < 1 || count > MAX_SPARSE_KEYS))
        pc_fail(count < 1 ? PRECAST_INVALID_MODEL : PRECAST_LIMIT,
                "node '%s' (CastMap): 'max_map' must be from 1 to %d", node->name, MAX_SPARSE_KEYS);
    const char **keys = PC_ARRAY(arena, const char *, count);
    for (int i = 0; i < count; i++)
        keys[i] = pc_format(arena, "%d", i);
    make_matrix(arena, port, port->dtype, "int64", keys, (int)count);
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
            with_listed_keys(arena, port, PRECAST_FLOAT32, source, "classlabels_strings", "classlabels_int64s");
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
        bool plain = port->kind == PRECAST_TENSOR && !port->optional && port->dtype != PRECAST_STRING;
        if (plain && is_ml(reader, "DictVectorizer"))
            with_listed_keys(arena, port, port->dtype, reader, "string_vocabulary", "int64_vocabulary");
        else if (plain && is_ml(reader, "CastMap"))
            with_cast_keys(arena, port, reader);
        else
            port->dtype = PRECAST_UNDEFINED;
    }
}

void pc_resolve_maps(pc_arena *arena, pc_graph *graph) {
    resolve_inputs(arena, graph);
    resolve_outputs(arena, graph);
}

bool pc_is_matrix_of_maps(const precast_port *port) {
    return port->key_count || (port->rank == 2 && port->dtype != PRECAST_UNDEFINED && !strncmp(port->type, "map(", 4));
}

precast_dtype pc_key_dtype(const precast_port *port) {
    return strstr(port->type, "map(string") ? PRECAST_STRING : PRECAST_INT64;
}
