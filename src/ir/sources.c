#include "ir/sources.h"

#include <string.h>

#include "ir/value.h"

/* Up to this many integers may be sizes, axes or indices, which the lowering follows. */
enum { SHAPE_ELEMENTS = 32 };

static void each_graph(const pc_graph *graph, void (*visit)(void *user, const pc_graph *graph), void *user) {
    visit(user, graph);
    for (int i = 0; i < graph->nodes.count; i++)
        for (int j = 0; j < graph->nodes.items[i]->attributes.count; j++)
            if (graph->nodes.items[i]->attributes.items[j].graph)
                each_graph(graph->nodes.items[i]->attributes.items[j].graph, visit, user);
}

static size_t bytes_of(const precast_tensor *tensor) {
    return (size_t)pc_tensor_elements(tensor) * precast_dtype_size(tensor->dtype);
}

/* ---- Which have names ---- */

typedef struct census {
    pc_arena *arena;
    const pc_graph *main;
    pc_initializers all;
    pc_table shared; /* the names that several have */
    pc_table first;
} census;

static void list_initializers(void *user, const pc_graph *graph) {
    census *c = user;
    for (int i = 0; i < graph->initializers.count; i++) {
        pc_initializer *initializer = &graph->initializers.items[i];
        if (pc_table_get_text(&c->first, initializer->name)) {
            pc_table_put_text(&c->shared, initializer->name, initializer);
        } else if (initializer->tensor.dtype != PRECAST_STRING) {
            pc_table_put_text(&c->first, initializer->name, graph);
            PC_PUSH(c->arena, c->all, initializer);
        }
    }
}

pc_named pc_named_initializers(pc_arena *arena, const pc_graph *graph) {
    census c = {arena, graph, .shared.arena = arena, .first.arena = arena};
    each_graph(graph, list_initializers, &c);
    pc_named named = {.by_name.arena = arena};
    for (int i = 0; i < c.all.count; i++) {
        const char *name = c.all.items[i]->name;
        if (pc_table_get_text(&c.shared, name) && pc_table_get_text(&c.first, name) != graph)
            continue;
        PC_PUSH(arena, named.list, c.all.items[i]);
        pc_table_put_text(&named.by_name, name, c.all.items[i]);
    }
    return named;
}

typedef struct hashing {
    const pc_named *named;
    pc_hash hash;
} hashing;

static void hash_values(pc_hash *hash, const precast_tensor *tensor) {
    const precast_string *strings = tensor->data;
    if (tensor->dtype != PRECAST_STRING)
        pc_hash_add(hash, tensor->data, bytes_of(tensor));
    for (int64_t i = 0; tensor->dtype == PRECAST_STRING && i < pc_tensor_elements(tensor); i++)
        pc_hash_add(hash, strings[i].data, strings[i].size);
}

static void hash_unnamed(void *user, const pc_graph *graph) {
    hashing *h = user;
    for (int i = 0; i < graph->initializers.count; i++) {
        const pc_initializer *initializer = &graph->initializers.items[i];
        if (pc_table_get_text(&h->named->by_name, initializer->name) != initializer)
            hash_values(&h->hash, &initializer->tensor);
    }
    for (int i = 0; i < graph->nodes.count; i++)
        for (int j = 0; j < graph->nodes.items[i]->attributes.count; j++)
            if (graph->nodes.items[i]->attributes.items[j].kind == PC_ATTRIBUTE_TENSOR)
                hash_values(&h->hash, graph->nodes.items[i]->attributes.items[j].tensor);
}

pc_hash pc_hash_unnamed(const pc_graph *graph, const pc_named *named) {
    hashing h = {named};
    each_graph(graph, hash_unnamed, &h);
    return h.hash;
}

/* ---- Which are hidden from the build ---- */

/* The input at which a node takes a bias of int32, or -1. */
static int quantised_bias_of(const pc_node *node) {
    static const struct {
        const char *op_type;
        int input;
    } places[] = {{"DequantizeLinear", 0}, {"QGemm", 6}, {"QLinearConv", 8}};
    for (int i = 0; i < PC_COUNT(places); i++)
        if (!strcmp(node->op_type, places[i].op_type))
            return places[i].input;
    return -1;
}

/* A bias may look like a scalar, or a quantised one like a shape, and training changes it like any other. */
static void find_biases(void *user, const pc_graph *graph) {
    pc_table *biases = user, products = {.arena = biases->arena};
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_node *node = graph->nodes.items[i];
        const char *word = pc_format(biases->arena, " %s ", node->op_type);
        bool is_layer = strstr(" Conv ConvTranspose Gemm BatchNormalization InstanceNormalization PRelu ", word);
        bool follows_product = !strcmp(node->op_type, "Add") && node->inputs.count == 2 &&
                               (pc_table_get_text(&products, node->inputs.items[0]) ||
                                pc_table_get_text(&products, node->inputs.items[1]));
        for (int j = 0; j < node->inputs.count; j++)
            if (is_layer || follows_product || j == quantised_bias_of(node))
                pc_table_put_text(biases, node->inputs.items[j], node);
        if (!strcmp(node->op_type, "MatMul") && node->outputs.count)
            pc_table_put_text(&products, node->outputs.items[0], node);
    }
}

/* Scalars are written into kernels and patterns look for them, and a few integers are likely a shape. */
static bool must_be_seen(const pc_initializer *initializer, const pc_table *biases) {
    const precast_tensor *tensor = &initializer->tensor;
    int64_t count = pc_tensor_elements(tensor);
    bool may_be_bias = tensor->rank && (pc_is_float(tensor->dtype) || tensor->dtype == PRECAST_INT32);
    if (count && may_be_bias && pc_table_get_text(biases, initializer->name))
        return false;
    bool may_be_shape =
        tensor->dtype == PRECAST_INT64 || tensor->dtype == PRECAST_INT32 || tensor->dtype == PRECAST_BOOL;
    return count <= (may_be_shape ? SHAPE_ELEMENTS : 1);
}

/* ---- Sources ---- */

static pc_weight *source_of(const pc_preparation *p, const pc_initializer *initializer) {
    uintptr_t key = (uintptr_t)initializer;
    return p ? pc_table_get(&p->sources, &key, sizeof key) : NULL;
}

static void add_source(pc_preparation *p, const pc_initializer *initializer, int position, const pc_table *biases) {
    if (!initializer || source_of(p, initializer))
        return;
    pc_arena *arena = p->plan->arena;
    pc_source_info source = {initializer->name, initializer->tensor, .position = position,
                             .must_stay = must_be_seen(initializer, biases), .is_default = initializer->input != NULL};
    source.form.data = NULL;
    pc_weight *weight = PC_NEW(arena, pc_weight);
    *weight = (pc_weight){p, p->source_count++, bytes_of(&initializer->tensor), pc_copy(arena, &source, sizeof source),
                          .data = initializer->tensor.data};
    PC_PUSH(arena, p->weights, weight);
    uintptr_t key = (uintptr_t)initializer;
    pc_table_put(&p->sources, &key, sizeof key, weight);
    if (!source.must_stay)
        pc_table_put(&p->hidden, &key, sizeof key, weight);
}

void pc_add_sources(pc_preparation *p, const pc_graph *graph, const pc_strings *values) {
    pc_arena *arena = p->plan->arena;
    pc_named named = pc_named_initializers(arena, graph);
    pc_table biases = {.arena = arena};
    each_graph(graph, find_biases, &biases);
    for (int i = 0; i < values->count; i++)
        add_source(p, pc_table_get_text(&named.by_name, values->items[i]), i + 1, &biases);
    for (int i = 0; i < graph->outputs.count; i++)
        add_source(p, pc_table_get_text(&named.by_name, graph->outputs.items[i].name), 0, &biases);
    for (int i = 0; i < named.list.count; i++)
        if (!source_of(p, named.list.items[i]))
            PC_PUSH(arena, p->unread, named.list.items[i]->name);
    p->rest = pc_hash_unnamed(graph, &named);
}

const char *pc_name_in(const pc_source_info *source, const pc_strings *values) {
    return source->position && source->position <= values->count ? values->items[source->position - 1] : source->name;
}

void pc_rename_sources(pc_arena *scratch, pc_preparation *p, const pc_graph *graph, const pc_strings *values) {
    pc_arena *arena = p->plan->arena;
    pc_named named = pc_named_initializers(scratch, graph);
    pc_table read = {.arena = scratch};
    for (int i = 0; i < p->source_count; i++) {
        pc_source_info *source = p->weights.items[i]->source;
        const char *name = pc_name_in(source, values);
        const pc_initializer *initializer = pc_table_get_text(&named.by_name, name);
        source->name = strcmp(name, source->name) ? pc_format(arena, "%s", name) : source->name;
        source->is_default = initializer && initializer->input;
        pc_table_put_text(&read, name, source);
    }
    p->unread = (pc_strings){0};
    for (int i = 0; i < named.list.count; i++)
        if (!pc_table_get_text(&read, named.list.items[i]->name))
            PC_PUSH(arena, p->unread, pc_format(arena, "%s", named.list.items[i]->name));
}

void pc_hold_source(const pc_preparation *p, const pc_initializer *initializer, pc_tensor *constant) {
    uintptr_t key = (uintptr_t)initializer;
    pc_weight *weight = p ? pc_table_get(&p->hidden, &key, sizeof key) : NULL;
    if (weight)
        pc_hold_weight(constant, weight);
}

static void pin_initializers(void *preparation, const pc_graph *graph) {
    for (int i = 0; i < graph->initializers.count; i++) {
        const pc_weight *weight = source_of(preparation, &graph->initializers.items[i]);
        if (weight)
            weight->source->must_stay = true;
    }
}

void pc_pin_sources(const pc_preparation *preparation, const pc_graph *graph) {
    each_graph(graph, pin_initializers, (void *)preparation);
}
