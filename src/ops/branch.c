/* If. Both branches are planned; where their results differ in rank, the nodes that follow are planned
 * inside each branch until the ranks agree again. */
#include "ops/lowering.h"

#define MAX_TAKEN_NODES 64
#define MAX_TAKING_DEPTH 8 /* each level doubles the nodes that it takes */

typedef struct branch {
    pc_lower *l;
    const pc_graph *graph;
    pc_expr condition; /* under which it runs */
    pc_scope *scope;
    pc_walk *walk;       /* goes on through the If's own graph */
    const char *failure; /* why it cannot run, if so */
} branch;

static void lower_own_graph(void *user) {
    branch *b = user;
    pc_lower *l = b->l;
    l->state->scope = b->scope;
    pc_note_fact(l->state, b->condition);
    const pc_item **results = pc_lower_inner(l, b->graph, NULL, NULL);
    for (int i = 0; i < pc_output_count(l); i++)
        if (pc_wants_output(l, i))
            pc_bind(b->walk, l->node->outputs.items[i], results[i]);
}

static void lower_following_node(void *user) {
    branch *b = user;
    b->l->state->scope = b->scope;
    b->l->state->walk = b->walk;
    pc_lower_next(b->l->state);
}

static void advance(branch *b, void (*work)(void *user)) {
    pc_status status = pc_try_lowering(b->l->state, work, b);
    if (!status || !pc_is_runtime_failure(status)) {
        pc_check(status);
        return;
    }
    b->failure = pc_take_message(b->l->arena, status);
}

/* ---- Which values leave the branches ---- */

static const pc_table *last_readers(pc_lower *l, const pc_graph *graph) {
    pc_table *table = pc_table_get(&l->state->last_readers, &graph, sizeof graph);
    if (table)
        return table;
    table = PC_NEW(l->arena, pc_table);
    table->arena = l->arena;
    int *positions = PC_ARRAY(l->arena, int, graph->nodes.count + 1);
    for (int i = 0; i <= graph->nodes.count; i++)
        positions[i] = i;
    for (int i = 0; i < graph->nodes.count; i++) {
        pc_strings reads = pc_node_reads(l->arena, graph->nodes.items[i]);
        for (int j = 0; j < reads.count; j++)
            pc_table_put_text(table, reads.items[j], &positions[i]);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        pc_table_put_text(table, graph->outputs.items[i].name, &positions[graph->nodes.count]);
    pc_table_put(&l->state->last_readers, &graph, sizeof graph, table);
    return table;
}

/* The names that the If and the nodes before `end` define and that something reads later. */
static pc_strings live_names(pc_lower *l, int end) {
    const pc_walk *walk = l->state->walk;
    const pc_table *readers = last_readers(l, walk->graph);
    pc_strings names = {0};
    for (int i = walk->next - 1; i < end; i++) {
        const pc_strings *outputs = &walk->graph->nodes.items[i]->outputs;
        for (int j = 0; j < outputs->count; j++) {
            const int *reader = pc_table_get_text(readers, outputs->items[j]);
            if (reader && *reader >= end)
                PC_PUSH(l->arena, names, outputs->items[j]);
        }
    }
    return names;
}

static bool tensors_agree(const pc_tensor *a, const pc_tensor *b) {
    return a == b || (a->dtype == b->dtype && a->dtype != PRECAST_STRING && a->shape.rank == b->shape.rank);
}

/* Whether one planned value can stand for either. */
static bool items_agree(const pc_item *a, const pc_item *b) {
    if (a == b)
        return true;
    if (a->kind != b->kind || a->kind == PC_ITEM_BOXED || a->elements.count != b->elements.count)
        return false;
    for (int i = 0; i < a->elements.count; i++)
        if (!tensors_agree(a->elements.items[i], b->elements.items[i]))
            return false;
    return a->kind != PC_ITEM_TENSOR || tensors_agree(a->tensor, b->tensor);
}

static bool should_take_more(pc_lower *l, const branch sides[2]) {
    const pc_walk *walk = l->state->walk;
    int end = sides[0].walk->next;
    if (end == walk->graph->nodes.count || end - walk->next >= MAX_TAKEN_NODES ||
        l->state->scope->depth >= MAX_TAKING_DEPTH || !pc_can_afford_more(l->state))
        return false;
    pc_strings names = live_names(l, end);
    for (int i = 0; i < names.count; i++) {
        const pc_item *a = pc_lookup(sides[0].walk, names.items[i]), *b = pc_lookup(sides[1].walk, names.items[i]);
        if (a->kind != PC_ITEM_BOXED && b->kind != PC_ITEM_BOXED && !items_agree(a, b))
            return true;
    }
    return false;
}

/* ---- Joining the branches ---- */

static void add_result(pc_lower *l, pc_step *step, const branch sides[2], pc_tensor *const results[2],
                       pc_tensor *output) {
    for (int side = 0; side < 2; side++)
        PC_PUSH(l->arena, sides[side].scope->block->results, results[side]);
    PC_PUSH(l->arena, step->outputs, output);
}

static pc_tensor *join_tensors(pc_lower *l, pc_step *step, const branch sides[2], pc_tensor *a, pc_tensor *b) {
    if (a == b)
        return a;
    pc_shape shape = a->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.dims[axis] != b->shape.dims[axis] || !pc_is_in_scope(l->state, shape.dims[axis]))
            shape.dims[axis] = pc_bound_dim(l, step);
    pc_tensor *output = pc_new_tensor(l, a->dtype, &shape);
    add_result(l, step, sides, (pc_tensor *[]){a, b}, output);
    return output;
}

static const pc_item *join_boxed(pc_lower *l, pc_step *step, const branch sides[2], const pc_item *const items[2]) {
    pc_scope *outer = l->state->scope;
    pc_tensor *results[2];
    for (int side = 0; side < 2; side++) {
        l->state->scope = sides[side].scope;
        results[side] = pc_box(l, items[side]);
    }
    l->state->scope = outer;
    const pc_item *a = items[0], *b = items[1];
    const pc_item *output = pc_boxed_item(l, (pc_item){.dtype = a->dtype == b->dtype ? a->dtype : PRECAST_UNDEFINED,
                                                       .rank = a->rank == b->rank ? a->rank : -1,
                                                       .sequence = a->sequence || b->sequence});
    add_result(l, step, sides, results, output->tensor);
    return output;
}

static const pc_item *join(pc_lower *l, pc_step *step, const branch sides[2], const char *name) {
    const pc_item *a = pc_lookup(sides[0].walk, name), *b = pc_lookup(sides[1].walk, name);
    if (!items_agree(a, b))
        return join_boxed(l, step, sides, (const pc_item *[]){a, b});
    if (a == b)
        return a;
    if (a->kind == PC_ITEM_TENSOR)
        return pc_tensor_item(l->arena, join_tensors(l, step, sides, a->tensor, b->tensor));
    pc_tensors elements = {0};
    for (int i = 0; i < a->elements.count; i++)
        PC_PUSH(l->arena, elements, join_tensors(l, step, sides, a->elements.items[i], b->elements.items[i]));
    return pc_sequence_item(l->arena, a->dtype, elements);
}

/* With one branch bound to fail, the other runs in the If's place. */
static void keep_only(pc_lower *l, branch *survivor, const branch *failed) {
    pc_scope *outer = l->state->scope;
    if (survivor->failure)
        pc_invalid(l, "neither branch can run: %s; %s", failed->failure, survivor->failure);
    pc_step *step = pc_new_step(l, PC_STEP_REQUIRE);
    step->require = (pc_require){survivor->condition, PRECAST_INVALID_ARGUMENT, failed->failure};
    pc_add_step(l, step);
    pc_note_fact(l->state, survivor->condition);
    const pc_block *block = survivor->scope->block;
    for (int i = 0; i < block->steps.count; i++)
        PC_PUSH(l->arena, outer->block->steps, block->steps.items[i]);
    pc_merge_scope(l->state, survivor->scope);
}

static void lower_both(pc_lower *l, const pc_graph *const graphs[2], pc_expr condition) {
    pc_walk *walk = l->state->walk;
    branch sides[2];
    for (int side = 0; side < 2; side++) {
        sides[side] = (branch){l, graphs[side], side ? pc_not(condition) : condition, pc_scope_create(l->state),
                               pc_walk_create(l->state, walk->graph)};
        sides[side].walk->next = walk->next;
        advance(&sides[side], lower_own_graph);
    }
    while (!sides[0].failure && !sides[1].failure &&
           (sides[0].walk->next != sides[1].walk->next || should_take_more(l, sides)))
        advance(&sides[sides[1].walk->next < sides[0].walk->next], lower_following_node);

    branch *kept = &sides[sides[0].failure != NULL];
    pc_strings names = live_names(l, kept->walk->next);
    if (sides[0].failure || sides[1].failure) {
        keep_only(l, kept, &sides[!sides[0].failure]);
        for (int i = 0; i < names.count; i++)
            pc_bind(walk, names.items[i], pc_lookup(kept->walk, names.items[i]));
    } else {
        pc_step *step = pc_new_step(l, PC_STEP_IF);
        for (int i = 0; i < names.count; i++)
            pc_bind(walk, names.items[i], join(l, step, sides, names.items[i]));
        step->branch = (pc_if){condition, *sides[0].scope->block, *sides[1].scope->block};
        pc_add_step(l, step);
    }
    walk->next = kept->walk->next;
    l->outputs = NULL;
}

void pc_lower_if(pc_lower *l) {
    const pc_graph *graphs[2] = {pc_attr_graph(l, "then_branch", 0), pc_attr_graph(l, "else_branch", 0)};
    if (graphs[0]->outputs.count < pc_output_count(l) || graphs[1]->outputs.count < pc_output_count(l))
        pc_invalid(l, "each branch must have %d outputs", pc_output_count(l));
    pc_expr condition = pc_condition_of(l, pc_input_item(l, 0));
    bool always = pc_is_known(l->state, condition);
    if (!always && !pc_is_known(l->state, pc_not(condition))) {
        lower_both(l, graphs, condition);
        return;
    }
    const pc_item **results = pc_lower_inner(l, graphs[!always], NULL, NULL);
    for (int i = 0; i < pc_output_count(l); i++)
        pc_output_item(l, i, results[i]);
}
