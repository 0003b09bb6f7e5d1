#include "build/claim.h"

#include "build/passes/pass.h"
#include "eval/setup.h"

typedef struct value {
    const char *name;
    const precast_port *port; /* NULL if the framework says nothing of it */
    int producer;             /* -1 for an input or an initializer */
    bool is_initializer, is_output;
    pc_ints readers;
} value;

typedef PC_VEC(value *) values;

typedef struct claimer {
    pc_arena *arena;
    const pc_graph *graph;
    const precast_options *options;
    pc_table by_name;
    values all;
    pc_lowering *state;
    int position; /* of the node that is being lowered */
    /* By node. */
    values *reads, *writes;
    pc_claim *claims;
    double *operations;
    bool *is_constant;
} claimer;

/* ---- Values ---- */

static value *add_value(claimer *c, value added) {
    value *kept = pc_copy(c->arena, &added, sizeof added);
    pc_table_put_text(&c->by_name, added.name, kept);
    PC_PUSH(c->arena, c->all, kept);
    return kept;
}

static void index_values(claimer *c, const pc_table *described) {
    const pc_graph *graph = c->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        add_value(c, (value){graph->inputs.items[i].name, &graph->inputs.items[i], -1});
    for (int i = 0; i < graph->initializers.count; i++)
        add_value(c, (value){graph->initializers.items[i].name, NULL, -1, true});
    for (int i = 0; i < graph->nodes.count; i++) {
        const pc_strings *outputs = &graph->nodes.items[i]->outputs;
        pc_strings reads = pc_node_reads(c->arena, graph->nodes.items[i]);
        c->is_constant[i] = true;
        for (int j = 0; j < reads.count; j++) {
            value *read = pc_table_get_text(&c->by_name, reads.items[j]);
            PC_PUSH(c->arena, read->readers, i);
            PC_PUSH(c->arena, c->reads[i], read);
            c->is_constant[i] &= read->is_initializer || (read->producer >= 0 && c->is_constant[read->producer]);
        }
        for (int j = 0; j < outputs->count; j++)
            if (*outputs->items[j])
                PC_PUSH(c->arena, c->writes[i],
                        add_value(c, (value){outputs->items[j], pc_table_get_text(described, outputs->items[j]), i}));
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        value *output = pc_table_get_text(&c->by_name, graph->outputs.items[i].name);
        output->is_output = true;
        output->port = output->port ? output->port : &graph->outputs.items[i];
    }
}

static bool can_leave(const value *v) {
    return v->port && v->port->kind == PRECAST_TENSOR && !v->port->optional && v->port->dtype != PRECAST_UNDEFINED;
}

static bool can_enter(const value *v) {
    return can_leave(v) && v->port->rank >= 0;
}

/* ---- Which nodes can be planned ---- */

/* The value as it would come from the framework, whose sizes bind only the model's inputs. */
static void bind_as_described(claimer *c, const value *v) {
    pc_lower l = pc_lower_outside(c->state);
    if (!can_enter(v) || v->port->dtype == PRECAST_STRING) {
        pc_bind(c->state->walk, v->name, pc_boxed_item(&l, (pc_item){.rank = -1}));
        return;
    }
    pc_shape shape = {.rank = v->port->rank};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = v->producer < 0 && v->port->shape[axis] >= 0
                               ? pc_int(l.pool, v->port->shape[axis])
                               : pc_new_symbol(&l, c->state->scope, PC_INT, 0, PC_MAX_DIM);
    pc_bind(c->state->walk, v->name, pc_tensor_item(c->arena, pc_new_tensor(&l, v->port->dtype, &shape)));
}

static const char *exclusion_of(const claimer *c, const pc_node *node) {
    const pc_strings *patterns = &c->options->exclude_ops;
    bool named = pc_matches_any(patterns, node->op_type) || pc_matches_any(patterns, node->name);
    return named ? "exclude_ops names it" : NULL;
}

static void lower_node(void *user) {
    claimer *c = user;
    pc_node *node = c->graph->nodes.items[c->position];
    pc_check_operators(c->arena, &c->state->setup, &(pc_graph){.nodes = {&node, 1}});
    int first = c->state->plan->tensors.count;
    pc_lower_next(c->state);
    /* Whatever followed would be evaluated node by node on the host, which the framework does faster. */
    for (int i = first; i < c->state->plan->tensors.count; i++)
        if (c->state->plan->tensors.items[i]->storage == PC_BOXED)
            pc_fail(PRECAST_UNSUPPORTED, "only a run knows the rank or the structure of its result");
}

static double operations_in(claimer *c, const pc_block *block, int first) {
    pc_pass pass = {c->state->plan, c->state->plan->pool, c->arena};
    double operations = 0;
    for (int i = first; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_block *nested[2];
        double repeats = step->kind == PC_STEP_LOOP ? pc_typical(step->loop.limit) : 1;
        for (int j = pc_step_blocks(step, nested) - 1; j >= 0; j--)
            operations += repeats * operations_in(c, nested[j], 0);
        operations += pc_is_kernel(step) ? pc_operations_of(&pass, step) : 0;
    }
    return operations;
}

/* NULL if the node can be planned. */
static const char *try_node(claimer *c) {
    pc_status status = pc_try_lowering(c->state, lower_node, c);
    if (!status || precast_status_code(status) == PRECAST_OUT_OF_MEMORY) {
        pc_check(status);
        return NULL;
    }
    return pc_take_message(c->arena, status);
}

static void try_nodes(claimer *c) {
    const pc_graph *graph = c->graph;
    pc_lowering_setup setup =
        pc_lowering_setup_for(&(pc_eval_setup){c->options->custom_ops.items, c->options->custom_ops.count});
    c->state = pc_lowering_create(c->arena, &setup, graph);
    pc_walk *walk = c->state->walk;
    const pc_block *main = &c->state->plan->main;
    for (int i = 0; i < graph->inputs.count; i++)
        bind_as_described(c, c->all.items[i]);
    for (int i = 0; i < graph->initializers.count; i++)
        pc_bind(walk, graph->initializers.items[i].name,
                pc_tensor_item(c->arena, pc_borrow_tensor(c->state->plan, &graph->initializers.items[i].tensor)));
    while (walk->next < graph->nodes.count) {
        int position = c->position = walk->next, first_step = main->steps.count;
        const char *reason = exclusion_of(c, graph->nodes.items[position]);
        c->claims[position].reason = reason ? reason : try_node(c);
        if (!c->claims[position].reason) {
            c->operations[position] = c->is_constant[position] ? 0 : operations_in(c, main, first_step);
            continue;
        }
        walk->next = position + 1;
        for (int i = 0; i < c->writes[position].count; i++)
            bind_as_described(c, c->writes[position].items[i]);
    }
    /* An If may have taken later nodes along. */
    for (int i = 0; i < graph->nodes.count; i++)
        if (!c->claims[i].reason)
            c->claims[i].reason = exclusion_of(c, graph->nodes.items[i]);
}

/* ---- Parts ---- */

static int part_of(const claimer *c, int node) {
    return node < 0 || c->claims[node].reason ? -1 : c->claims[node].part;
}

/* A node's part is the most times that a path to it has left Precast and come back. So no path leaves a
 * part and returns to it. Nodes that only prepare constants wait for their first reader. */
static void number_parts(claimer *c) {
    int count = c->graph->nodes.count;
    for (int i = 0; i < count; i++) {
        /* For a node of the framework's: the first part that may follow it. */
        int part = 0;
        for (int j = 0; j < c->reads[i].count; j++) {
            int producer = c->reads[i].items[j]->producer;
            if (producer >= 0)
                part = PC_MAX(part, c->claims[producer].part + (c->claims[i].reason && !c->claims[producer].reason));
        }
        c->claims[i].part = part;
    }
    for (int i = count - 1; i >= 0; i--) {
        int first = INT32_MAX;
        for (int j = 0; c->is_constant[i] && !c->claims[i].reason && j < c->writes[i].count; j++)
            for (int k = 0; k < c->writes[i].items[j]->readers.count; k++)
                first = PC_MIN(first, part_of(c, c->writes[i].items[j]->readers.items[k]));
        if (first >= 0 && first < INT32_MAX)
            c->claims[i].part = first;
    }
}

static bool enters(const claimer *c, const value *v, int node) {
    return !v->is_initializer && part_of(c, v->producer) != part_of(c, node);
}

static bool leaves(const claimer *c, const value *v) {
    bool outside = v->is_output;
    for (int i = 0; i < v->readers.count; i++)
        outside |= enters(c, v, v->readers.items[i]);
    return outside;
}

static bool decline_for_edges(claimer *c, int node) {
    pc_claim *claim = &c->claims[node];
    if (claim->reason)
        return false;
    for (int i = 0; i < c->reads[node].count; i++) {
        const value *v = c->reads[node].items[i];
        if (!can_enter(v) && enters(c, v, node))
            claim->reason = pc_format(c->arena, "'%s' is not a plain tensor of a known rank", v->name);
    }
    for (int i = 0; i < c->writes[node].count; i++) {
        const value *v = c->writes[node].items[i];
        if (!can_leave(v) && leaves(c, v))
            claim->reason = pc_format(c->arena, "'%s' is not a plain tensor", v->name);
    }
    return claim->reason != NULL;
}

/* Declining a node makes new edges, so this goes both ways until nothing changes. */
static bool mend_edges(claimer *c) {
    bool changed = false;
    for (int i = 0; i < c->graph->nodes.count; i++)
        changed |= decline_for_edges(c, i);
    for (int i = c->graph->nodes.count - 1; i >= 0; i--)
        changed |= decline_for_edges(c, i);
    return changed;
}

static double copy_cost_of(const claimer *c, const value *v) {
    pc_expr unknown = pc_symbol(c->state->plan->pool, c->state->plan->symbols.count, PC_INT, 0, PC_MAX_DIM);
    double elements = 1;
    for (int axis = 0; axis < v->port->rank; axis++)
        elements *= v->port->shape[axis] >= 0 ? (double)v->port->shape[axis] : pc_typical(unknown);
    return pc_copy_cost(elements);
}

static bool decline_islands(claimer *c) {
    int count = c->graph->nodes.count;
    double *gains = PC_ARRAY(c->arena, double, count);
    const value **last_entered = PC_ARRAY(c->arena, const value *, count);
    bool whole = true, changed = false;
    for (int i = 0; i < count; i++) {
        whole &= part_of(c, i) == 0;
        if (part_of(c, i) >= 0)
            gains[part_of(c, i)] += c->operations[i];
    }
    for (int i = 0; i < c->all.count && !whole; i++) {
        const value *v = c->all.items[i];
        if (part_of(c, v->producer) >= 0 && leaves(c, v))
            gains[part_of(c, v->producer)] -= copy_cost_of(c, v);
        for (int j = 0; j < v->readers.count; j++) {
            int part = part_of(c, v->readers.items[j]);
            if (part >= 0 && enters(c, v, v->readers.items[j]) && last_entered[part] != v) {
                last_entered[part] = v;
                gains[part] -= copy_cost_of(c, v);
            }
        }
    }
    for (int i = 0; i < count && !whole; i++) {
        if (part_of(c, i) >= 0 && gains[part_of(c, i)] <= 0) {
            c->claims[i].reason = "its part has too little arithmetic to repay its copies";
            changed = true;
        }
    }
    return changed;
}

/* A part whose nodes all moved on to their readers leaves a number unused. */
static void close_gaps(claimer *c) {
    int count = c->graph->nodes.count, *numbers = PC_ARRAY(c->arena, int, count);
    for (int i = 0; i < count; i++)
        if (part_of(c, i) >= 0)
            numbers[part_of(c, i)] = 1;
    for (int part = 1; part < count; part++)
        numbers[part] += numbers[part - 1];
    for (int i = 0; i < count; i++)
        c->claims[i].part = part_of(c, i) < 0 ? -1 : numbers[part_of(c, i)] - 1;
}

pc_claim *pc_claim_nodes(pc_arena *arena, const pc_graph *graph, const pc_table *described,
                         const precast_options *options) {
    int count = graph->nodes.count;
    claimer c = {.arena = arena,
                 .graph = graph,
                 .options = options,
                 .by_name.arena = arena,
                 .reads = PC_ARRAY(arena, values, count),
                 .writes = PC_ARRAY(arena, values, count),
                 .claims = PC_ARRAY(arena, pc_claim, count),
                 .operations = PC_ARRAY(arena, double, count),
                 .is_constant = PC_ARRAY(arena, bool, count)};
    index_values(&c, described);
    try_nodes(&c);
    do
        number_parts(&c);
    while (mend_edges(&c) || decline_islands(&c));
    close_gaps(&c);
    return c.claims;
}
