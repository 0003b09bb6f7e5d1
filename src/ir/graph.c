#include "ir/graph.h"

#include <string.h>

#include "ir/dtype.h"

#include "ir/value.h"

const pc_attribute *pc_find_attribute(const pc_node *node, const char *name) {
    for (int i = 0; i < node->attributes.count; i++)
        if (!strcmp(node->attributes.items[i].name, name))
            return &node->attributes.items[i];
    return NULL;
}

pc_strings pc_node_reads(pc_arena *arena, const pc_node *node) {
    pc_strings reads = {0};
    for (int i = 0; i < node->inputs.count; i++)
        if (*node->inputs.items[i])
            PC_PUSH(arena, reads, node->inputs.items[i]);
    for (int i = 0; i < node->attributes.count; i++) {
        const pc_graph *graph = node->attributes.items[i].graph;
        for (int j = 0; graph && j < graph->captures.count; j++)
            PC_PUSH(arena, reads, graph->captures.items[j]);
    }
    return reads;
}

int pc_count_nodes(const pc_graph *graph) {
    int count = graph->nodes.count;
    for (int i = 0; i < graph->nodes.count; i++)
        for (int j = 0; j < graph->nodes.items[i]->attributes.count; j++)
            if (graph->nodes.items[i]->attributes.items[j].graph)
                count += pc_count_nodes(graph->nodes.items[i]->attributes.items[j].graph);
    return count;
}

precast_port pc_make_port(pc_arena *arena, const char *name, precast_kind kind, precast_dtype dtype, int rank) {
    precast_port port = {.name = name, .kind = kind, .dtype = dtype, .rank = rank};
    port.type = pc_format(arena, kind == PRECAST_SEQUENCE ? "seq(tensor(%s))" : "tensor(%s)", pc_onnx_type_name(dtype));
    for (int axis = 0; axis < rank; axis++)
        port.shape[axis] = -1;
    return port;
}

/* ---- Sorting ---- */

typedef struct sort_entry {
    pc_node *node;
    pc_strings reads;
    int next_read;
    enum { UNSEEN, OPEN, PLACED } state;
} sort_entry;

typedef struct sorter {
    pc_arena *arena;
    pc_graph *graph;
    bool nested;
    pc_table definitions; /* name -> sort_entry */
    sort_entry given;     /* defines the inputs, initializers and captures */
    PC_VEC(sort_entry *) stack;
} sorter;

static void define(sorter *s, const char *name, sort_entry *entry) {
    if (pc_table_get_text(&s->definitions, name))
        pc_fail(PRECAST_INVALID_MODEL, "the value '%s' is defined twice", name);
    pc_table_put_text(&s->definitions, name, entry);
}

static sort_entry *definition(sorter *s, const char *name, const pc_node *reader) {
    sort_entry *entry = pc_table_get_text(&s->definitions, name);
    if (entry)
        return entry;
    if (!s->nested && reader)
        pc_fail(PRECAST_INVALID_MODEL, "node '%s' (%s) reads '%s', which nothing defines", reader->name,
                reader->op_type, name);
    if (!s->nested)
        pc_fail(PRECAST_INVALID_MODEL, "nothing defines the output '%s'", name);
    define(s, name, &s->given);
    PC_PUSH(s->arena, s->graph->captures, name);
    return &s->given;
}

/* Depth first, so that nodes that are in order stay so. */
static void place(sorter *s, sort_entry *root) {
    root->state = OPEN;
    PC_PUSH(s->arena, s->stack, root);
    while (s->stack.count) {
        sort_entry *top = s->stack.items[s->stack.count - 1];
        if (top->next_read == top->reads.count) {
            top->state = PLACED;
            s->graph->nodes.items[s->graph->nodes.count++] = top->node;
            s->stack.count--;
            continue;
        }
        sort_entry *source = definition(s, top->reads.items[top->next_read++], top->node);
        if (source->state == OPEN)
            pc_fail(PRECAST_INVALID_MODEL, "the graph has a cycle through node '%s' (%s)", source->node->name,
                    source->node->op_type);
        if (source->state == UNSEEN) {
            source->state = OPEN;
            PC_PUSH(s->arena, s->stack, source);
        }
    }
}

void pc_graph_sort(pc_arena *arena, pc_graph *graph, bool nested) {
    sorter s = {.arena = arena, .graph = graph, .nested = nested, .definitions.arena = arena, .given.state = PLACED};
    graph->captures = (pc_strings){0};
    for (int i = 0; i < graph->inputs.count; i++)
        define(&s, graph->inputs.items[i].name, &s.given);
    for (int i = 0; i < graph->initializers.count; i++)
        define(&s, graph->initializers.items[i].name, &s.given);

    int count = graph->nodes.count;
    sort_entry *entries = PC_ARRAY(arena, sort_entry, count);
    for (int i = 0; i < count; i++) {
        pc_node *node = graph->nodes.items[i];
        entries[i] = (sort_entry){.node = node, .reads = pc_node_reads(arena, node)};
        for (int j = 0; j < node->outputs.count; j++)
            if (*node->outputs.items[j])
                define(&s, node->outputs.items[j], &entries[i]);
    }
    graph->nodes.count = 0;
    for (int i = 0; i < count; i++)
        if (entries[i].state == UNSEEN)
            place(&s, &entries[i]);
    for (int i = 0; i < graph->outputs.count; i++)
        definition(&s, graph->outputs.items[i].name, NULL);
}

/* ---- Hashing ---- */

/* Values are numbered as they are first read, so neither their names nor the order of initializers counts. */
typedef struct hashed_value {
    int64_t number;
    const precast_tensor *unread; /* an initializer that is not hashed yet */
} hashed_value;

typedef struct hash_scope {
    pc_table values;
    const struct hash_scope *parent;
} hash_scope;

typedef struct hasher {
    pc_arena *arena;
    pc_hash *structure, *weights;
    int64_t numbered;
} hasher;

static void hash_strings(pc_hash *hash, const precast_string *strings, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        pc_hash_add(hash, strings[i].data, strings[i].size);
}

static void hash_tensor(hasher *h, const precast_tensor *tensor) {
    pc_hash_add_int(h->structure, tensor->dtype);
    pc_hash_add(h->structure, tensor->shape, (size_t)tensor->rank * sizeof(int64_t));
    int64_t count = pc_tensor_elements(tensor);
    if (!h->weights)
        return;
    if (tensor->dtype == PRECAST_STRING)
        hash_strings(h->weights, tensor->data, count);
    else
        pc_hash_add(h->weights, tensor->data, (size_t)count * precast_dtype_size(tensor->dtype));
}

static void hash_port(hasher *h, const precast_port *port) {
    pc_hash_add_text(h->structure, port->type);
    pc_hash_add_int(h->structure, port->rank);
    for (int axis = 0; axis < port->rank; axis++) {
        pc_hash_add_int(h->structure, port->shape[axis]);
        pc_hash_add_text(h->structure, port->axis_names[axis]);
    }
}

static void hash_definition(hasher *h, hash_scope *scope, const char *name, const precast_tensor *initializer) {
    hashed_value *value = PC_NEW(h->arena, hashed_value);
    *value = (hashed_value){.number = initializer ? 0 : ++h->numbered, .unread = initializer};
    pc_table_put_text(&scope->values, name, value);
}

static void hash_read(hasher *h, const hash_scope *scope, const char *name) {
    hashed_value *value = NULL;
    for (; *name && scope && !value; scope = scope->parent)
        value = pc_table_get_text(&scope->values, name);
    if (value && value->unread) {
        hash_tensor(h, value->unread);
        *value = (hashed_value){.number = ++h->numbered};
    }
    pc_hash_add_int(h->structure, value ? value->number : 0);
}

static void hash_graph(hasher *h, const pc_graph *graph, const hash_scope *parent);

static void hash_attribute(hasher *h, const pc_attribute *attribute, const hash_scope *scope) {
    size_t count = (size_t)attribute->count;
    pc_hash_add_text(h->structure, attribute->name);
    pc_hash_add_int(h->structure, attribute->kind * 2 + attribute->is_list);
    pc_hash_add_int(h->structure, attribute->count);
    switch (attribute->kind) {
    case PC_ATTRIBUTE_INTS:
        pc_hash_add(h->structure, attribute->ints, count * sizeof(int64_t));
        break;
    case PC_ATTRIBUTE_FLOATS:
        pc_hash_add(h->structure, attribute->floats, count * sizeof(float));
        break;
    case PC_ATTRIBUTE_STRINGS:
        hash_strings(h->structure, attribute->strings, attribute->count);
        break;
    case PC_ATTRIBUTE_TENSOR:
        hash_tensor(h, attribute->tensor);
        break;
    case PC_ATTRIBUTE_GRAPH:
        hash_graph(h, attribute->graph, scope);
        break;
    case PC_ATTRIBUTE_TYPE:
        hash_port(h, attribute->type);
        break;
    }
}

/* The attribute that follows `previous` in the order of names; ONNX gives their order no meaning. */
static const pc_attribute *next_attribute(const pc_node *node, const pc_attribute *previous) {
    const pc_attribute *next = NULL;
    for (int i = 0; i < node->attributes.count; i++) {
        const pc_attribute *attribute = &node->attributes.items[i];
        if ((!previous || strcmp(attribute->name, previous->name) > 0) &&
            (!next || strcmp(attribute->name, next->name) < 0))
            next = attribute;
    }
    return next;
}

static void hash_node(hasher *h, const pc_node *node, hash_scope *scope) {
    pc_hash_add_text(h->structure, node->op_type);
    pc_hash_add_text(h->structure, node->domain);
    int64_t counts[] = {node->opset, node->inputs.count, node->attributes.count, node->outputs.count};
    pc_hash_add(h->structure, counts, sizeof counts);
    for (int i = 0; i < node->inputs.count; i++)
        hash_read(h, scope, node->inputs.items[i]);
    for (const pc_attribute *next = next_attribute(node, NULL); next; next = next_attribute(node, next))
        hash_attribute(h, next, scope);
    for (int i = 0; i < node->outputs.count; i++) {
        pc_hash_add_int(h->structure, *node->outputs.items[i] != 0);
        hash_definition(h, scope, node->outputs.items[i], NULL);
    }
}

static void hash_graph(hasher *h, const pc_graph *graph, const hash_scope *parent) {
    hash_scope scope = {.values.arena = h->arena, .parent = parent};
    int64_t counts[] = {graph->inputs.count, graph->nodes.count, graph->outputs.count};
    pc_hash_add(h->structure, counts, sizeof counts);
    for (int i = 0; i < graph->inputs.count; i++) {
        const precast_port *port = &graph->inputs.items[i];
        pc_hash_add_text(h->structure, parent ? NULL : port->name);
        hash_port(h, port);
        hash_definition(h, &scope, port->name, NULL);
    }
    for (int i = 0; i < graph->initializers.count; i++)
        hash_definition(h, &scope, graph->initializers.items[i].name, &graph->initializers.items[i].tensor);
    for (int i = 0; i < graph->nodes.count; i++)
        hash_node(h, graph->nodes.items[i], &scope);
    for (int i = 0; i < graph->outputs.count; i++) {
        const precast_port *port = &graph->outputs.items[i];
        pc_hash_add_text(h->structure, parent ? NULL : port->name);
        hash_port(h, port);
        hash_read(h, &scope, port->name);
    }
}

void pc_model_hash(pc_arena *arena, const pc_model *model, pc_hash *structure, pc_hash *weights) {
    *structure = (pc_hash){0};
    if (weights)
        *weights = *structure;
    hash_graph(&(hasher){.arena = arena, .structure = structure, .weights = weights}, model->graph, NULL);
}
