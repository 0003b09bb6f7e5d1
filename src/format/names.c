#include "format/names.h"

#include <string.h>

#include "ir/sources.h"

static void add_all(pc_arena *arena, pc_strings *list, const pc_strings *more) {
    for (int i = 0; i < more->count; i++)
        PC_PUSH(arena, *list, more->items[i]);
}

/* Nested graphs go by the name of their attribute, whose position in the file means nothing. */
static const pc_attribute *next_graph(const pc_node *node, const pc_attribute *previous) {
    const pc_attribute *next = NULL;
    for (int i = 0; i < node->attributes.count; i++) {
        const pc_attribute *attribute = &node->attributes.items[i];
        if (attribute->graph && (!previous || strcmp(attribute->name, previous->name) > 0) &&
            (!next || strcmp(attribute->name, next->name) < 0))
            next = attribute;
    }
    return next;
}

static void collect(pc_arena *arena, const pc_graph *graph, pc_names *names) {
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_node *node = graph->nodes.items[i];
        PC_PUSH(arena, names->nodes, node->name);
        add_all(arena, &names->values, &node->inputs);
        add_all(arena, &names->values, &node->outputs);
        for (const pc_attribute *nested = next_graph(node, NULL); nested; nested = next_graph(node, nested))
            collect(arena, nested->graph, names);
    }
}

pc_names pc_names_of(pc_arena *arena, const pc_graph *graph) {
    pc_names names = {0};
    collect(arena, graph, &names);
    return names;
}

pc_hash pc_names_hash(const pc_names *names) {
    pc_hash hash = {0};
    for (int i = 0; i < names->nodes.count; i++)
        pc_hash_add_text(&hash, names->nodes.items[i]);
    for (int i = 0; i < names->values.count; i++)
        pc_hash_add_text(&hash, names->values.items[i]);
    return hash;
}

static const char *copy_text(pc_arena *arena, const char *text) {
    return pc_copy_text(arena, text, strlen(text));
}

/* New names by old, for those that change. */
static pc_table changes(pc_arena *arena, pc_arena *scratch, const pc_strings *then, const pc_strings *now) {
    pc_table table = {.arena = scratch};
    for (int i = 0; then->count == now->count && i < then->count; i++)
        if (strcmp(then->items[i], now->items[i]) != 0 && !pc_table_get_text(&table, then->items[i]))
            pc_table_put_text(&table, then->items[i], copy_text(arena, now->items[i]));
    return table;
}

static void change(const pc_table *table, const char **name) {
    const char *changed = *name ? pc_table_get_text(table, *name) : NULL;
    *name = changed ? changed : *name;
}

static void rename_plan(pc_plan *plan, const pc_table *nodes, const pc_table *values) {
    for (int i = 0; i < plan->nodes.count; i++) {
        pc_node_info *node = &plan->nodes.items[i];
        change(nodes, &node->name);
        for (int j = 0; j < node->inputs.count; j++)
            change(values, &node->inputs.items[j]);
        for (int j = 0; j < node->outputs.count; j++)
            change(values, &node->outputs.items[j]);
    }
    for (int i = 0; i < plan->tensors.count; i++)
        change(values, &plan->tensors.items[i]->name);
}

static pc_metadata copy_metadata(pc_arena *arena, const pc_metadata *from) {
    pc_metadata copy = {copy_text(arena, from->producer),          copy_text(arena, from->domain),
                        copy_text(arena, from->description),       copy_text(arena, from->graph_name),
                        copy_text(arena, from->graph_description), from->version};
    for (int i = 0; i < from->properties.count; i++) {
        const pc_property *property = &from->properties.items[i];
        PC_PUSH(arena, copy.properties,
                (pc_property){copy_text(arena, property->key), copy_text(arena, property->value)});
    }
    return copy;
}

void pc_adopt_names(pc_arena *arena, pc_arena *scratch, pc_program *program, const pc_model *model) {
    program->metadata = copy_metadata(arena, &model->metadata);
    pc_names names = pc_names_of(scratch, model->graph);
    pc_table nodes = changes(arena, scratch, &program->names.nodes, &names.nodes);
    pc_table values = changes(arena, scratch, &program->names.values, &names.values);
    for (int i = 0; (nodes.count || values.count) && i < program->plans.count; i++)
        rename_plan(program->plans.items[i], &nodes, &values);
    if (program->preparation)
        pc_rename_sources(scratch, program->preparation, model->graph, &names.values);
}
