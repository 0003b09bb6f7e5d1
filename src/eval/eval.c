/* Plain evaluation. Each node is lowered with constants for inputs and folded, in an arena of its own.
 * If and Loop are run here, so that memory does not grow with the iterations. */
#include "eval/eval.h"

#include <string.h>

#include "eval/setup.h"
#include "ir/value.h"

typedef struct evaluator {
    pc_lowering_setup setup;
    pc_eval_watch_fn *watch;
    void *user;
    pc_budget *budget; /* for the tensors that are made, and the arenas of lowered nodes and of loops */
} evaluator;

/* Holds one reference, until it is replaced or its arena is freed. */
typedef struct slot {
    precast_value *value;
    int last_reader; /* the node after which the value can go */
} slot;

typedef struct environment {
    pc_table slots;
    const pc_graph *graph;
    const struct environment *parent;
    int64_t iteration; /* of the parent's node that holds this graph */
    int position;      /* of the node that is being evaluated */
} environment;

static void clear_slot(void *resource) {
    slot *s = resource;
    precast_value_release(s->value);
    s->value = NULL;
}

static slot *new_slot(pc_arena *arena) {
    slot *s = PC_NEW(arena, slot);
    pc_defer(arena, clear_slot, s);
    return s;
}

static void fill_slot(slot *s, precast_value *value) {
    precast_value_retain(value);
    clear_slot(s);
    s->value = value;
}

static slot *define(environment *env, const char *name) {
    slot *s = new_slot(env->slots.arena);
    pc_table_put_text(&env->slots, name, s);
    return s;
}

static precast_value *value_of(const environment *env, const char *name) {
    for (; env; env = env->parent) {
        const slot *s = pc_table_get_text(&env->slots, name);
        if (s && s->value)
            return s->value;
    }
    pc_fail(PRECAST_INVALID_MODEL, "nothing defines '%s'", name);
}

/* ---- Tensors that count against the budget ---- */

typedef struct charge {
    pc_budget *budget;
    size_t bytes;
    precast_value *elements;
} charge;

static void settle(void *owner) {
    charge *c = owner;
    precast_value_release(c->elements);
    pc_budget_give(c->budget, c->bytes);
    pc_free(c);
}

static size_t bytes_of_copy(const precast_tensor *tensor) {
    size_t count = (size_t)pc_tensor_elements(tensor);
    size_t bytes = sizeof(precast_value) + count * precast_dtype_size(tensor->dtype);
    for (size_t i = 0; tensor->dtype == PRECAST_STRING && i < count; i++)
        bytes += ((const precast_string *)tensor->data)[i].size;
    return bytes;
}

static pc_status copy_tensor(pc_budget *budget, const precast_tensor *tensor, precast_value **value) {
    if (!budget)
        return precast_value_create_tensor(tensor, value);
    charge *c = pc_calloc(1, sizeof *c);
    size_t bytes = bytes_of_copy(tensor);
    if (!c || !pc_budget_take(budget, bytes)) {
        pc_free(c);
        return pc_out_of_memory();
    }
    *c = (charge){budget, bytes};
    pc_status status = precast_value_create_tensor(tensor, &c->elements);
    if (!status)
        return pc_value_wrap(&c->elements->tensor, settle, c, value);
    settle(c);
    return status;
}

/* Fills a slot with a copy of the tensor. */
static precast_value *make_tensor(pc_budget *budget, slot *s, const precast_tensor *tensor) {
    clear_slot(s);
    pc_check(copy_tensor(budget, tensor, &s->value));
    return s->value;
}

/* One node's evaluation. */
typedef struct node_run {
    const evaluator *evaluator;
    const environment *env;
    const pc_node *node;
} node_run;

static void set_output(const node_run *run, int index, precast_value *value) {
    if (index < run->node->outputs.count && *run->node->outputs.items[index])
        fill_slot(pc_table_get_text(&run->env->slots, run->node->outputs.items[index]), value);
}

/* ---- Nodes that are lowered ---- */

typedef struct translation {
    pc_lower l;
    pc_table sources; /* pc_tensor * -> the value that it borrows from */
} translation;

static pc_tensor *to_tensor(translation *t, precast_value *value) {
    if (value->kind != PRECAST_TENSOR)
        pc_fail(PRECAST_UNSUPPORTED, "a sequence may hold only tensors");
    pc_tensor *tensor = pc_borrow_tensor(t->l.plan, &value->tensor);
    pc_table_put(&t->sources, &tensor, sizeof tensor, value);
    return tensor;
}

static const pc_item *to_item(translation *t, precast_value *value) {
    if (value->kind == PRECAST_NONE)
        return pc_none_item();
    if (value->kind == PRECAST_TENSOR)
        return pc_tensor_item(t->l.arena, to_tensor(t, value));
    pc_tensors elements = {0};
    for (size_t i = 0; i < value->count; i++)
        PC_PUSH(t->l.arena, elements, to_tensor(t, value->items[i]));
    return pc_sequence_item(t->l.arena, value->tensor.dtype, elements);
}

/* The results of these two last as long as the node's arena. */
static precast_value *from_tensor(translation *t, pc_tensor *tensor) {
    precast_value *source = pc_table_get(&t->sources, &tensor, sizeof tensor);
    if (source && source->release) /* otherwise it only borrows its memory */
        return source;
    precast_tensor view = {tensor->dtype, PRECAST_HOST, tensor->shape.rank,
                           .data = (void *)pc_constant_data(&t->l, tensor)};
    if (!view.data)
        pc_fail(PRECAST_INTERNAL, "an output of constant inputs is not a constant");
    for (int axis = 0; axis < view.rank; axis++)
        view.shape[axis] = tensor->shape.dims[axis]->value.i;
    return make_tensor(t->l.arena->budget, new_slot(t->l.arena), &view);
}

static precast_value *from_item(translation *t, const pc_item *item) {
    if (item->kind == PC_ITEM_TENSOR)
        return from_tensor(t, item->tensor);
    slot *made = new_slot(t->l.arena);
    if (item->kind == PC_ITEM_NONE) {
        pc_check(precast_value_create_none(&made->value));
        return made->value;
    }
    precast_value **items = PC_ARRAY(t->l.arena, precast_value *, item->elements.count);
    for (int i = 0; i < item->elements.count; i++)
        items[i] = from_tensor(t, item->elements.items[i]);
    pc_check(precast_value_create_sequence(items, (size_t)item->elements.count, &made->value));
    made->value->tensor.dtype = item->dtype;
    return made->value;
}

static pc_expr occasion_of(pc_pool *pool, const environment *env) {
    if (!env->parent)
        return pc_int(pool, 0);
    return pc_inner_occasion(occasion_of(pool, env->parent), env->parent->position, pc_int(pool, env->iteration));
}

static void run_lowered(pc_arena *arena, void *user) {
    const node_run *run = user;
    const pc_node *node = run->node;
    arena->budget = run->evaluator->budget;
    pc_lowering *state = pc_lowering_create(arena, &run->evaluator->setup, run->env->graph);
    state->walk->next = run->env->position;
    state->walk->occasion = occasion_of(state->plan->pool, run->env);
    translation t = {.l = pc_lower_outside(state), .sources.arena = arena};
    pc_strings reads = pc_node_reads(arena, node);
    for (int i = 0; i < reads.count; i++)
        pc_bind(state->walk, reads.items[i], to_item(&t, value_of(run->env, reads.items[i])));
    pc_lower_next(state);
    for (int i = 0; i < node->outputs.count; i++)
        if (*node->outputs.items[i])
            set_output(run, i, from_item(&t, pc_lookup(state->walk, node->outputs.items[i])));
}

/* ---- Sequences that a loop grows and reads ---- */

/* Lowering a node walks all of a sequence. These common cases take constant time, and leave the rest, and every error,
 * to the lowering. Returns whether it has run the node. */
static bool run_on_sequence(pc_arena *arena, const node_run *run) {
    const pc_node *node = run->node;
    bool inserts = !strcmp(node->op_type, "SequenceInsert"), picks = !strcmp(node->op_type, "SequenceAt");
    bool counts = !strcmp(node->op_type, "SequenceLength"), passes = !strcmp(node->op_type, "Identity");
    int place = inserts ? 2 : 1, least = counts || passes ? 1 : 2;
    if (*node->domain || !(inserts || picks || counts || passes) || node->inputs.count < least ||
        !*node->inputs.items[0] || !*node->inputs.items[least - 1])
        return false;
    precast_value *sequence = value_of(run->env, node->inputs.items[0]);
    int64_t count = (int64_t)sequence->count, position = count;
    if (sequence->kind != PRECAST_SEQUENCE)
        return false;
    if (place < node->inputs.count && *node->inputs.items[place]) {
        const precast_value *given = value_of(run->env, node->inputs.items[place]);
        precast_dtype dtype = given->tensor.dtype;
        if (given->kind != PRECAST_TENSOR || given->tensor.rank || (dtype != PRECAST_INT64 && dtype != PRECAST_INT32))
            return false;
        position = pc_load_scalar(dtype, given->tensor.data, 0).i;
    }
    pc_budget *budget = run->evaluator->budget;
    slot *result = new_slot(arena);
    if (passes) {
        fill_slot(result, sequence);
    } else if (counts) {
        make_tensor(budget, result, &(precast_tensor){PRECAST_INT64, PRECAST_HOST, .data = &count});
    } else if (picks) {
        if (position < -count || position >= count)
            return false;
        fill_slot(result, sequence->items[position < 0 ? position + count : position]);
    } else {
        precast_value *item = value_of(run->env, node->inputs.items[1]);
        if (position != count || !count || count >= PC_MAX_NODES || item->kind != PRECAST_TENSOR ||
            item->tensor.dtype != sequence->tensor.dtype)
            return false;
        item = item->release ? item : make_tensor(budget, new_slot(arena), &item->tensor);
        pc_check(pc_value_append(sequence, item, &result->value));
    }
    set_output(run, 0, result->value);
    return true;
}

static void run_plain(pc_arena *arena, void *user) {
    if (!run_on_sequence(arena, user))
        run_lowered(arena, user);
}

/* ---- If and Loop ---- */

typedef struct graph_run {
    const evaluator *evaluator;
    const environment *parent;
    const pc_graph *graph;
    precast_value *const *inputs;
    slot *const *outputs;
    int64_t iteration;
} graph_run;

static void run_graph(pc_arena *arena, void *user);

static slot **new_slots(pc_arena *arena, int count) {
    slot **slots = PC_ARRAY(arena, slot *, count);
    for (int i = 0; i < count; i++)
        slots[i] = new_slot(arena);
    return slots;
}

static int64_t scalar_of(const precast_value *value, precast_dtype dtype, const char *what) {
    if (value->kind != PRECAST_TENSOR || value->tensor.dtype != dtype || pc_tensor_elements(&value->tensor) != 1)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s must be one %s", what, precast_dtype_name(dtype));
    return pc_load_scalar(dtype, value->tensor.data, 0).i;
}

static int64_t scalar_input(const node_run *run, int index, precast_dtype dtype, const char *what, int64_t fallback) {
    const pc_strings *inputs = &run->node->inputs;
    bool given = index < inputs->count && *inputs->items[index];
    return given ? scalar_of(value_of(run->env, inputs->items[index]), dtype, what) : fallback;
}

static const pc_graph *graph_attribute(const pc_node *node, const char *name, int inputs, int least_outputs) {
    const pc_attribute *attribute = pc_find_attribute(node, name);
    if (!attribute || !attribute->graph || attribute->graph->inputs.count != inputs ||
        attribute->graph->outputs.count < least_outputs)
        pc_fail(PRECAST_INVALID_MODEL, "'%s' must be a graph with %d inputs and %d outputs", name, inputs,
                least_outputs);
    return attribute->graph;
}

static void run_if(pc_arena *arena, void *user) {
    const node_run *run = user;
    int64_t condition = scalar_input(run, 0, PRECAST_BOOL, "the condition", -1);
    if (condition < 0)
        pc_fail(PRECAST_INVALID_MODEL, "the condition is missing");
    const pc_graph *graph =
        graph_attribute(run->node, condition ? "then_branch" : "else_branch", 0, run->node->outputs.count);
    slot **outputs = new_slots(arena, graph->outputs.count);
    run_graph(arena, &(graph_run){run->evaluator, run->env, graph, NULL, outputs});
    for (int i = 0; i < graph->outputs.count; i++)
        set_output(run, i, outputs[i]->value);
}

/* One output's values from all iterations, end to end. */
typedef struct stack {
    precast_tensor tensor;
    pc_text bytes;
} stack;

/* With no iteration, only the body's declaration can give the type and shape. */
static stack empty_stack(pc_arena *arena, const precast_port *port) {
    stack s = {.tensor = {port->dtype ? port->dtype : PRECAST_FLOAT32, PRECAST_HOST, 1}, .bytes.arena = arena};
    for (int axis = 0; axis < PC_MIN(port->rank, PRECAST_MAX_RANK - 1); axis++)
        s.tensor.shape[s.tensor.rank++] = PC_MAX(port->shape[axis], 0);
    return s;
}

static void push(stack *s, precast_value *value) {
    const precast_tensor *slice = &value->tensor;
    if (value->kind != PRECAST_TENSOR || slice->rank == PRECAST_MAX_RANK)
        pc_fail(PRECAST_INVALID_MODEL, "only tensors of fewer than %d axes can be stacked", PRECAST_MAX_RANK);
    size_t shape_bytes = (size_t)slice->rank * sizeof(int64_t);
    if (!s->tensor.shape[0]) {
        s->tensor = (precast_tensor){slice->dtype, PRECAST_HOST, slice->rank + 1};
        memcpy(s->tensor.shape + 1, slice->shape, shape_bytes);
    }
    if (slice->dtype != s->tensor.dtype || slice->rank + 1 != s->tensor.rank ||
        memcmp(slice->shape, s->tensor.shape + 1, shape_bytes) != 0)
        pc_fail(PRECAST_INVALID_ARGUMENT, "a stacked output changes shape between iterations, from %s to %s",
                pc_format_shape(s->tensor.rank - 1, s->tensor.shape + 1).text,
                pc_format_shape(slice->rank, slice->shape).text);
    s->tensor.shape[0]++;
    if (pc_tensor_elements(slice))
        pc_append(&s->bytes, slice->data, (size_t)pc_tensor_elements(slice) * precast_dtype_size(slice->dtype));
    if (slice->dtype == PRECAST_STRING)
        fill_slot(new_slot(s->bytes.arena), value); /* which owns the characters */
}

static void run_loop(pc_arena *arena, void *user) {
    const node_run *run = user;
    const pc_node *node = run->node;
    pc_budget *budget = arena->budget = run->evaluator->budget;
    int carried = PC_MAX(node->inputs.count, 2) - 2;
    const pc_graph *body = graph_attribute(node, "body", carried + 2, 1 + PC_MAX(carried, node->outputs.count));
    int64_t limit = scalar_input(run, 0, PRECAST_INT64, "the trip count", INT64_MAX);
    uint8_t again = (uint8_t)scalar_input(run, 1, PRECAST_BOOL, "the condition", true);

    slot **outputs = new_slots(arena, body->outputs.count), **scalars = new_slots(arena, 2);
    stack *stacks = PC_ARRAY(arena, stack, body->outputs.count);
    for (int i = 0; i < carried; i++)
        fill_slot(outputs[1 + i], value_of(run->env, node->inputs.items[2 + i]));
    for (int i = 1 + carried; i < body->outputs.count; i++)
        stacks[i] = empty_stack(arena, &body->outputs.items[i]);

    precast_value **inputs = PC_ARRAY(arena, precast_value *, body->inputs.count);
    for (int64_t iteration = 0; again && iteration < limit; iteration++) {
        inputs[0] = make_tensor(budget, scalars[0], &(precast_tensor){PRECAST_INT64, PRECAST_HOST, .data = &iteration});
        inputs[1] = make_tensor(budget, scalars[1], &(precast_tensor){PRECAST_BOOL, PRECAST_HOST, .data = &again});
        for (int i = 0; i < carried; i++)
            inputs[2 + i] = outputs[1 + i]->value;
        if (run->evaluator->watch) /* so that even a body with no nodes can be cancelled */
            pc_check(run->evaluator->watch(run->evaluator->user, node, body->inputs.items[0].name, inputs[0]));
        pc_check(pc_with_arena(run_graph, &(graph_run){run->evaluator, run->env, body, inputs, outputs, iteration}));
        again = (uint8_t)scalar_of(outputs[0]->value, PRECAST_BOOL, "the condition");
        for (int i = 1 + carried; i < body->outputs.count; i++)
            push(&stacks[i], outputs[i]->value);
    }
    for (int i = 1; i < body->outputs.count; i++) {
        stacks[i].tensor.data = stacks[i].bytes.data;
        set_output(run, i - 1, i <= carried ? outputs[i]->value : make_tensor(budget, outputs[i], &stacks[i].tensor));
    }
}

/* ---- Graphs ---- */

static void run_node(const evaluator *ev, const environment *env, const pc_node *node) {
    node_run run = {ev, env, node};
    bool is_if = !strcmp(node->op_type, "If"), is_loop = !strcmp(node->op_type, "Loop");
    if (*node->domain || !(is_if || is_loop))
        pc_check(pc_with_arena(run_plain, &run));
    else
        pc_check(
            pc_annotate(pc_with_arena(is_if ? run_if : run_loop, &run), "node '%s' (%s)", node->name, node->op_type));
    for (int i = 0; ev->watch && i < node->outputs.count; i++)
        if (*node->outputs.items[i])
            pc_check(ev->watch(ev->user, node, node->outputs.items[i], value_of(env, node->outputs.items[i])));
}

static void note_reader(const environment *env, const char *name, int position) {
    slot *s = pc_table_get_text(&env->slots, name);
    if (s)
        s->last_reader = position;
}

static void release_after(const environment *env, const pc_strings *names, int position) {
    for (int i = 0; i < names->count; i++) {
        slot *s = pc_table_get_text(&env->slots, names->items[i]);
        if (s && s->last_reader <= position)
            clear_slot(s);
    }
}

static void run_graph(pc_arena *arena, void *user) {
    const graph_run *run = user;
    const pc_graph *graph = run->graph;
    environment env = {.slots.arena = arena, .graph = graph, .parent = run->parent, .iteration = run->iteration};
    for (int i = 0; i < graph->inputs.count; i++)
        fill_slot(define(&env, graph->inputs.items[i].name), run->inputs[i]);
    for (int i = 0; i < graph->initializers.count; i++) {
        const pc_initializer *initializer = &graph->initializers.items[i];
        pc_check(pc_value_wrap(&initializer->tensor, NULL, NULL, &define(&env, initializer->name)->value));
    }
    pc_strings *reads = PC_ARRAY(arena, pc_strings, graph->nodes.count);
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_node *node = graph->nodes.items[i];
        reads[i] = pc_node_reads(arena, node);
        for (int j = 0; j < reads[i].count; j++)
            note_reader(&env, reads[i].items[j], i);
        for (int j = 0; j < node->outputs.count; j++)
            define(&env, node->outputs.items[j]);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        note_reader(&env, graph->outputs.items[i].name, graph->nodes.count);

    for (int i = 0; i < graph->nodes.count; i++) {
        env.position = i;
        run_node(run->evaluator, &env, graph->nodes.items[i]);
        release_after(&env, &reads[i], i);
        release_after(&env, &graph->nodes.items[i]->outputs, i);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        fill_slot(run->outputs[i], value_of(&env, graph->outputs.items[i].name));
}

typedef struct model_run {
    graph_run graph;
    precast_value **outputs;
} model_run;

static void run_model(pc_arena *arena, void *user) {
    model_run *run = user;
    int count = run->graph.graph->outputs.count;
    slot **results = new_slots(arena, count);
    run->graph.outputs = results;
    run_graph(arena, &run->graph);
    for (int i = 0; i < count; i++) {
        const precast_value *value = results[i]->value;
        if (value->kind == PRECAST_TENSOR && !value->release) {
            precast_tensor borrowed = value->tensor;
            results[i] = new_slot(arena);
            make_tensor(run->graph.evaluator->budget, results[i], &borrowed);
        }
    }
    for (int i = 0; i < count; i++)
        run->outputs[i] = precast_value_retain(results[i]->value);
}

pc_status pc_eval_model(const pc_model *model, const pc_eval_setup *setup, precast_value *const *inputs,
                        precast_value **outputs, pc_eval_watch_fn *watch, void *user) {
    evaluator ev = {pc_lowering_setup_for(setup), watch, user, setup->budget};
    ev.setup.evaluating = true;
    ev.setup.seed = setup->seed;
    return pc_with_arena(run_model, &(model_run){{&ev, NULL, model->graph, inputs}, outputs});
}
