/* Smaller cases: some of a model's nodes, or shorter axes. */
#include <stdlib.h>
#include <string.h>

#include "debug/reduce.h"

#define MOST_SHAPE_ELEMENTS 32

/* A value of the whole graph. */
typedef struct source {
    const char *name;
    int producer;                 /* a node's position, or -1 */
    int input;                    /* its position among the graph's inputs, or -1 */
    const precast_tensor *tensor; /* an initializer's or the reference's; may be NULL */
    const precast_port *output;   /* if it is one of the graph's */
    bool is_constant;             /* no input of the graph affects it */
    pc_ints readers;
} source;

struct pc_cutter {
    pc_arena *arena;
    const pc_case *whole;
    pc_table sources;
    pc_strings *reads; /* by node */
};

static source *find(const pc_cutter *c, const char *name) {
    return pc_table_get_text(&c->sources, name);
}

static void add_source(pc_cutter *c, source added) {
    pc_table_put_text(&c->sources, added.name, pc_copy(c->arena, &added, sizeof added));
}

pc_cutter *pc_cutter_create(pc_arena *arena, const pc_case *whole, pc_table values) {
    const pc_graph *graph = whole->model->graph;
    pc_cutter *c = PC_NEW(arena, pc_cutter);
    *c = (pc_cutter){arena, whole, {.arena = arena}, PC_ARRAY(arena, pc_strings, graph->nodes.count)};
    for (int i = 0; i < graph->inputs.count; i++)
        add_source(c, (source){graph->inputs.items[i].name, -1, i});
    for (int i = 0; i < graph->initializers.count; i++) {
        const pc_initializer *initializer = &graph->initializers.items[i];
        add_source(c, (source){initializer->name, -1, -1, &initializer->tensor, .is_constant = true});
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_strings *outputs = &graph->nodes.items[i]->outputs;
        bool is_constant = true;
        c->reads[i] = pc_node_reads(arena, graph->nodes.items[i]);
        for (int j = 0; j < c->reads[i].count; j++) {
            source *read = find(c, c->reads[i].items[j]);
            PC_PUSH(arena, read->readers, i);
            is_constant &= read->is_constant;
        }
        for (int j = 0; j < outputs->count; j++)
            if (*outputs->items[j])
                add_source(c, (source){outputs->items[j], i, -1, pc_table_get_text(&values, outputs->items[j]),
                                       .is_constant = is_constant});
    }
    for (int i = 0; i < graph->outputs.count; i++)
        find(c, graph->outputs.items[i].name)->output = &graph->outputs.items[i];
    return c;
}

pc_ints pc_cuttable_nodes(const pc_cutter *c) {
    const pc_graph *graph = c->whole->model->graph;
    pc_ints nodes = {0};
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_node *node = graph->nodes.items[i];
        const source *made = node->outputs.count ? find(c, node->outputs.items[0]) : NULL;
        if (strcmp(node->op_type, "Constant") != 0 || !made || !made->tensor)
            PC_PUSH(c->arena, nodes, i);
    }
    return nodes;
}

/* ---- Choosing nodes ---- */

static bool is_shape_like(const precast_tensor *tensor) {
    return tensor && pc_is_integer(tensor->dtype) && precast_dtype_size(tensor->dtype) >= 4 && tensor->rank <= 1 &&
           pc_tensor_elements(tensor) <= MOST_SHAPE_ELEMENTS;
}

static void enqueue(const pc_cutter *c, pc_ints *order, bool *waiting, int node) {
    if (node >= 0 && waiting[node]) {
        waiting[node] = false;
        PC_PUSH(c->arena, *order, node);
    }
}

pc_ints pc_nearest_first(const pc_cutter *c, pc_ints nodes) {
    bool *waiting = PC_ARRAY(c->arena, bool, c->whole->model->graph->nodes.count);
    for (int i = 0; i < nodes.count; i++)
        waiting[nodes.items[i]] = true;
    pc_ints order = {0};
    for (int next = 0, rest = nodes.count - 1; next < nodes.count; next++) {
        while (next == order.count)
            enqueue(c, &order, waiting, nodes.items[rest--]);
        const pc_strings *reads = &c->reads[order.items[next]];
        /* Siblings count as neighbours, since passes merge them. Constants and shapes join nodes that have
         * nothing to do with each other. */
        for (int i = 0; i < reads->count; i++) {
            const source *read = find(c, reads->items[i]);
            if (read->is_constant || is_shape_like(read->tensor))
                continue;
            enqueue(c, &order, waiting, read->producer);
            for (int j = 0; j < read->readers.count; j++)
                enqueue(c, &order, waiting, read->readers.items[j]);
        }
    }
    return order;
}

pc_ints pc_downstream_first(const pc_cutter *c, pc_ints nodes) {
    pc_ints all = pc_cuttable_nodes(c), order = {0};
    bool *waiting = PC_ARRAY(c->arena, bool, c->whole->model->graph->nodes.count);
    memset(waiting, true, (size_t)c->whole->model->graph->nodes.count);
    for (int i = 0; i < nodes.count; i++)
        enqueue(c, &order, waiting, nodes.items[i]);
    for (int i = 0; i < all.count; i++) {
        const pc_strings *reads = &c->reads[all.items[i]];
        for (int j = 0; j < reads->count; j++) {
            const source *read = find(c, reads->items[j]);
            if (read->producer >= 0 && !waiting[read->producer] && !read->is_constant && !is_shape_like(read->tensor))
                enqueue(c, &order, waiting, all.items[i]);
        }
    }
    for (int i = all.count - 1; i >= 0; i--)
        enqueue(c, &order, waiting, all.items[i]);
    return order;
}

/* ---- Cutting ---- */

typedef struct cut {
    const pc_cutter *cutter;
    bool *kept; /* by node */
    pc_graph *graph;
    PC_VEC(precast_value *) inputs;
    pc_table given;
} cut;

/* An axis stays dynamic if it has the size of one that was, so that the cut takes the same paths. */
static precast_port port_like_inputs(const pc_cutter *c, const source *value) {
    const precast_tensor *tensor = value->tensor;
    const pc_ports *inputs = &c->whole->model->graph->inputs;
    precast_port port = pc_make_port(c->arena, value->name, PRECAST_TENSOR, tensor->dtype, tensor->rank);
    memcpy(port.shape, tensor->shape, sizeof port.shape);
    for (int i = 0; i < inputs->count; i++) {
        const precast_value *given = c->whole->inputs[i];
        for (int own = 0; given && own < PC_MIN(inputs->items[i].rank, given->tensor.rank); own++) {
            int64_t size = given->tensor.shape[own];
            for (int axis = 0; inputs->items[i].shape[own] < 0 && size > 1 && axis < port.rank; axis++) {
                if (port.shape[axis] == size) {
                    port.shape[axis] = -1;
                    port.axis_names[axis] = inputs->items[i].axis_names[own];
                }
            }
        }
    }
    return port;
}

static void supply(cut *k, const source *value) {
    const pc_cutter *c = k->cutter;
    if ((value->producer >= 0 && k->kept[value->producer]) || pc_table_get_text(&k->given, value->name))
        return;
    pc_table_put_text(&k->given, value->name, value);
    if (value->input >= 0) {
        PC_PUSH(c->arena, k->graph->inputs, c->whole->model->graph->inputs.items[value->input]);
        PC_PUSH(c->arena, k->inputs, c->whole->inputs[value->input]);
    } else if (value->is_constant || is_shape_like(value->tensor)) {
        PC_PUSH(c->arena, k->graph->initializers, (pc_initializer){value->name, *value->tensor});
    } else {
        precast_value *frozen;
        PC_PUSH(c->arena, k->graph->inputs, port_like_inputs(c, value));
        pc_check(pc_value_wrap(value->tensor, NULL, NULL, &frozen));
        PC_PUSH(c->arena, k->inputs, pc_hold_value(c->arena, frozen));
    }
}

/* Only what no kept node takes further becomes an output, since an output may not be fused away. */
static void expose(cut *k, const source *value) {
    bool read_inside = false;
    for (int i = 0; i < value->readers.count; i++) {
        const char *reader = k->cutter->whole->model->graph->nodes.items[value->readers.items[i]]->op_type;
        read_inside |= k->kept[value->readers.items[i]] && strcmp(reader, "Shape") != 0 && strcmp(reader, "Size") != 0;
    }
    if (read_inside && !value->output)
        return;
    const precast_tensor *tensor = value->tensor;
    precast_port port = pc_make_port(k->cutter->arena, value->name, PRECAST_TENSOR,
                                     tensor ? tensor->dtype : PRECAST_UNDEFINED, tensor ? tensor->rank : -1);
    PC_PUSH(k->cutter->arena, k->graph->outputs, !tensor && value->output ? *value->output : port);
}

pc_case pc_cut(const pc_cutter *c, pc_ints nodes) {
    const pc_graph *whole = c->whole->model->graph;
    cut k = {c, PC_ARRAY(c->arena, bool, whole->nodes.count), PC_NEW(c->arena, pc_graph), .given.arena = c->arena};
    for (int i = 0; i < nodes.count; i++)
        k.kept[nodes.items[i]] = true;
    /* A value that the reference could not give brings its node along. */
    for (int i = whole->nodes.count - 1; i >= 0; i--) {
        for (int j = 0; k.kept[i] && j < c->reads[i].count; j++) {
            const source *read = find(c, c->reads[i].items[j]);
            if (read->producer >= 0 && !read->tensor)
                k.kept[read->producer] = true;
        }
    }
    for (int i = 0; i < whole->nodes.count; i++) {
        pc_node *node = whole->nodes.items[i];
        if (!k.kept[i])
            continue;
        PC_PUSH(c->arena, k.graph->nodes, node);
        for (int j = 0; j < c->reads[i].count; j++)
            supply(&k, find(c, c->reads[i].items[j]));
        for (int j = 0; j < node->outputs.count; j++)
            if (*node->outputs.items[j])
                expose(&k, find(c, node->outputs.items[j]));
    }
    k.graph->name = "reduced";
    pc_model model = {k.graph, {.producer = "precast reduce"}};
    return (pc_case){pc_copy(c->arena, &model, sizeof model), k.inputs.items};
}

/* ---- Shrinking ---- */

static int compare_descending(const void *a, const void *b) {
    return *(const int *)b - *(const int *)a;
}

pc_ints pc_input_sizes(pc_arena *arena, const pc_case *from) {
    pc_ints sizes = {0};
    for (int i = 0; i < from->model->graph->inputs.count; i++) {
        for (int axis = 0; from->inputs[i] && axis < from->inputs[i]->tensor.rank; axis++) {
            int64_t size = from->inputs[i]->tensor.shape[axis];
            bool listed = size <= 1 || size > INT32_MAX;
            for (int j = 0; j < sizes.count; j++)
                listed |= sizes.items[j] == size;
            if (!listed)
                PC_PUSH(arena, sizes, (int)size);
        }
    }
    if (sizes.count)
        qsort(sizes.items, (size_t)sizes.count, sizeof(int), compare_descending);
    return sizes;
}

static void shrink_axes(int64_t *shape, int rank, int from, int to) {
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = shape[axis] == from ? to : shape[axis];
}

static precast_tensor shrink_tensor(pc_arena *arena, const precast_tensor *tensor, int from, int to) {
    precast_tensor part = *tensor;
    shrink_axes(part.shape, part.rank, from, to);
    size_t count = (size_t)pc_tensor_elements(&part), size = precast_dtype_size(part.dtype);
    if (count == (size_t)pc_tensor_elements(tensor))
        return part;
    part.data = pc_alloc(arena, count, size);
    for (size_t i = 0; i < count; i++) {
        size_t rest = i, offset = 0, stride = 1;
        for (int axis = part.rank - 1; axis >= 0; axis--) {
            offset += rest % (size_t)part.shape[axis] * stride;
            rest /= (size_t)part.shape[axis];
            stride *= (size_t)tensor->shape[axis];
        }
        memcpy((char *)part.data + i * size, (const char *)tensor->data + offset * size, size);
    }
    return part;
}

pc_case pc_shrink(pc_arena *arena, const pc_case *original, int from, int to) {
    const pc_graph *old = original->model->graph;
    pc_model *model = pc_copy(arena, original->model, sizeof *model);
    pc_graph *graph = model->graph = PC_NEW(arena, pc_graph);
    *graph = (pc_graph){.name = old->name, .outputs = old->outputs, .nodes = {old->nodes.items, old->nodes.count}};
    pc_case shrunk = {model, PC_ARRAY(arena, precast_value *, old->inputs.count)};
    for (int i = 0; i < old->inputs.count; i++) {
        precast_value *value = shrunk.inputs[i] = original->inputs[i];
        PC_PUSH(arena, graph->inputs, old->inputs.items[i]);
        if (!value || value->kind != PRECAST_TENSOR)
            continue;
        precast_tensor part = shrink_tensor(arena, &value->tensor, from, to);
        shrink_axes(graph->inputs.items[i].shape, graph->inputs.items[i].rank, from, to);
        shrunk.inputs[i] = pc_make_value(arena, &part);
    }
    for (int i = 0; i < old->initializers.count; i++) {
        pc_initializer initializer = old->initializers.items[i];
        if (pc_is_float(initializer.tensor.dtype))
            initializer.tensor = shrink_tensor(arena, &initializer.tensor, from, to);
        PC_PUSH(arena, graph->initializers, initializer);
    }
    return shrunk;
}
