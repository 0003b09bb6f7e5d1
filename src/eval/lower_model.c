/* A model's plan: its inputs' dims, and the rounds in which an optimistic plan simplifies them. */
#include <stdlib.h>
#include <string.h>

#include "eval/setup.h"

#define MAX_ROUNDS 3

typedef struct model_lowering {
    pc_arena *arena;
    const pc_graph *graph;
    pc_lowering_setup setup;
    pc_lowering *state;
    bool shares_symbols;
} model_lowering;

static bool is_planned(const precast_port *port) {
    return port->kind == PRECAST_TENSOR && !port->optional && port->rank >= 0 && port->dtype != PRECAST_STRING;
}

static pc_expr input_symbol(pc_lower *l, const pc_graph *graph, int input, int axis) {
    pc_expr symbol = pc_new_symbol(l, l->state->scope, PC_INT, 0, PC_MAX_DIM);
    const char *name = pc_format(l->arena, "%s[%d]", graph->inputs.items[input].name, axis);
    l->plan->symbols.items[symbol->value.i] = (pc_symbol_info){symbol, name, input, axis};
    return symbol;
}

/* The names that say nothing of which axes are equal. */
static pc_table vague_names(pc_arena *arena, const pc_graph *graph) {
    pc_table vague = {.arena = arena};
    pc_table_put_text(&vague, "?", graph);
    for (int i = 0; i < graph->inputs.count; i++) {
        const char *const *names = graph->inputs.items[i].axis_names;
        for (int axis = 0; axis < graph->inputs.items[i].rank; axis++)
            for (int other = 0; other < axis; other++)
                if (names[axis] && names[other] && !strcmp(names[axis], names[other]))
                    pc_table_put_text(&vague, names[axis], graph);
    }
    return vague;
}

/* The size that an axis with a name such as "=128" is expected to have; otherwise NULL. */
static pc_expr expected_size(pc_pool *pool, const char *name) {
    size_t digits = name && *name == '=' ? strspn(name + 1, "0123456789") : 0;
    return digits && digits < 10 && !name[1 + digits] ? pc_int(pool, strtol(name + 1, NULL, 10)) : NULL;
}

static bool is_belied(const model_lowering *m, pc_expr dim, int input, int axis) {
    const int64_t usual = pc_usual_size(&m->setup, input, axis);
    const pc_expr guess = pc_usually(m->state, dim);
    return usual >= 0 && pc_is_const(guess) && guess->value.i != usual;
}

static void declared_shapes(model_lowering *m, pc_lower *l, pc_shape *shapes) {
    pc_table vague = vague_names(m->arena, m->graph), named = {.arena = m->arena};
    for (int i = 0; i < m->graph->inputs.count; i++) {
        const precast_port *port = &m->graph->inputs.items[i];
        shapes[i].rank = is_planned(port) ? port->rank : 0;
        for (int axis = 0; axis < shapes[i].rank; axis++) {
            const char *name = port->axis_names[axis];
            bool is_hint = m->setup.optimistic && name && !pc_table_get_text(&vague, name);
            pc_expr dim = is_hint ? pc_table_get_text(&named, name) : NULL;
            if (!dim && m->setup.optimistic)
                dim = expected_size(l->pool, name);
            if (dim && is_belied(m, dim, i, axis)) {
                dim = NULL;
                is_hint = false;
            }
            m->shares_symbols |= dim != NULL;
            if (!dim)
                dim = port->shape[axis] >= 0 ? pc_int(l->pool, port->shape[axis]) : input_symbol(l, m->graph, i, axis);
            if (is_hint)
                pc_table_put_text(&named, name, dim);
            shapes[i].dims[axis] = dim;
        }
    }
}

/* A polynomial of an earlier round, in this round's pool. */
static pc_expr translate(pc_pool *pool, pc_expr x, const pc_expr *symbols) {
    if (x->op == PC_SYMBOL)
        return symbols[x->value.i];
    if (x->op == PC_CONST)
        return pc_int(pool, x->value.i);
    pc_expr result = translate(pool, x->args[0], symbols);
    for (int i = 1; i < x->count; i++)
        result = pc_binary(x->op, result, translate(pool, x->args[i], symbols));
    return result;
}

static void learned_shapes(model_lowering *m, pc_lower *l, pc_lowering *earlier, pc_shape *shapes) {
    const pc_plan *plan = earlier->plan;
    pc_expr *symbols = PC_ARRAY(m->arena, pc_expr, plan->symbols.count);
    for (int i = 0; i < plan->symbols.count; i++) {
        const pc_symbol_info *info = &plan->symbols.items[i];
        if (info->input >= 0 && pc_apply_learned(earlier, info->expr) == info->expr)
            symbols[i] = input_symbol(l, m->graph, info->input, info->axis);
    }
    for (int i = 0; i < plan->inputs.count; i++) {
        shapes[i] = plan->inputs.items[i]->shape;
        for (int axis = 0; axis < shapes[i].rank; axis++)
            shapes[i].dims[axis] = translate(l->pool, pc_apply_learned(earlier, shapes[i].dims[axis]), symbols);
    }
    m->shares_symbols = true;
}

static const pc_item *input_item(pc_lower *l, const precast_port *port, const pc_shape *shape) {
    if (port->dtype == PRECAST_UNDEFINED)
        pc_fail(PRECAST_UNSUPPORTED, "the input '%s' has the type %s, which Precast does not support", port->name,
                port->type);
    if (!is_planned(port)) {
        bool sequence = port->kind == PRECAST_SEQUENCE; /* whose elements' declared shape binds nobody */
        return pc_boxed_item(l,
                             (pc_item){.dtype = port->dtype, .rank = sequence ? -1 : port->rank, .sequence = sequence});
    }
    pc_tensor *tensor = pc_new_tensor(l, port->dtype, shape);
    tensor->storage = PC_INPUT;
    pc_note_input_axes(l->pool, shape->dims, shape->rank);
    return pc_tensor_item(l->arena, tensor);
}

static pc_tensor *output_tensor(pc_lower *l, const precast_port *port, const pc_item *item) {
    if (item->kind != PC_ITEM_TENSOR || item->dtype == PRECAST_STRING)
        return pc_box(l, item);
    if (port->dtype != PRECAST_UNDEFINED && port->dtype != item->dtype)
        pc_fail(PRECAST_INVALID_MODEL, "the output '%s' is declared as %s, but its nodes give %s", port->name,
                precast_dtype_name(port->dtype), precast_dtype_name(item->dtype));
    return item->tensor;
}

static void lower_round(model_lowering *m, pc_lowering *earlier) {
    const pc_graph *graph = m->graph;
    m->state = pc_lowering_create(m->arena, &m->setup, graph);
    pc_lower l = pc_lower_outside(m->state);

    pc_shape *shapes = PC_ARRAY(m->arena, pc_shape, graph->inputs.count);
    if (earlier)
        learned_shapes(m, &l, earlier, shapes);
    else
        declared_shapes(m, &l, shapes);
    const pc_item **inputs = PC_ARRAY(m->arena, const pc_item *, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        inputs[i] = input_item(&l, &graph->inputs.items[i], &shapes[i]);
        PC_PUSH(m->arena, l.plan->inputs, inputs[i]->tensor);
    }
    const pc_item **outputs = pc_lower_graph(m->state, graph, inputs);
    for (int i = 0; i < graph->outputs.count; i++)
        PC_PUSH(m->arena, l.plan->main.results, output_tensor(&l, &graph->outputs.items[i], outputs[i]));
    pc_drop_folded_steps(&l.plan->main);
}

static void lower_rounds(void *user) {
    model_lowering *m = user;
    lower_round(m, NULL);
    for (int round = 1; round < MAX_ROUNDS && m->state->learned.count; round++)
        lower_round(m, m->state);
}

pc_plan *pc_lower_model(pc_arena *arena, const pc_model *model, const pc_eval_setup *setup, bool optimistic,
                        bool *assumed) {
    model_lowering m = {.arena = arena, .graph = model->graph, .setup = pc_lowering_setup_for(setup)};
    m.setup.optimistic = optimistic;
    pc_check_operators(arena, &m.setup, model->graph);
    pc_status status = pc_catch(lower_rounds, &m);
    if (status && optimistic && pc_is_runtime_failure(status)) {
        /* The guesses may contradict each other; the general plan says whether the model is at fault. */
        precast_status_free(status);
        return pc_lower_model(arena, model, setup, false, assumed);
    }
    pc_check(status);
    if (assumed)
        *assumed = m.shares_symbols || m.state->assumptions;
    return m.state->plan;
}
