/* Makes updates in place. A scatter that writes no element twice becomes a map into the buffer that already holds its
 * base. Where the base is an input and the result an output, that buffer can be the caller's own. */
#include "build/passes/maps.h"

/* The steps that write one tensor in turn. */
typedef struct update {
    pc_step *first, *second;
} update;

static bool reads(pc_pass *pass, pc_step *step, const pc_tensor *tensor) {
    pc_exprs exprs = pc_exprs_of(pass, step);
    for (int i = 0; i < exprs.count; i++) {
        pc_exprs found = pc_find_all(pass, exprs.items[i], PC_READ);
        for (int j = 0; j < found.count; j++)
            if (found.items[j]->value.i == tensor->id)
                return true;
    }
    return false;
}

/* Whether each point reads no more of the base than the element that it writes. */
static bool reads_own_elements(pc_pass *pass, pc_step *scatter) {
    const pc_store *store = scatter->stores.items;
    pc_expr own = pc_access(pass, scatter->inputs.items[0], store->index, store->guard);
    pc_step *rest = pc_step_clone(pass->plan, scatter);
    rest->stores.items[0].value = pc_replace(store->value, own, pc_like(own, 0));
    return !reads(pass, rest, scatter->inputs.items[0]);
}

/* ---- The base ---- */

/* Has the base's writer store the result instead, if nothing needs the base after the scatter. */
static pc_step *take_over_base(pc_pass *pass, const pc_step *scatter) {
    const pc_tensor *base = scatter->inputs.items[0];
    pc_tensor *result = scatter->outputs.items[0];
    const pc_usage *usage = pc_usage_of(pass, base);
    pc_step *writer = usage->writer;
    if (!writer || !(writer->kind == PC_STEP_MAP || pc_is_product(writer)) || writer->segment != scatter->segment ||
        pc_must_stay(pass, base) || base->in_parts || usage->readers.items[usage->readers.count - 1] != scatter)
        return NULL;
    for (int i = 0; i < writer->stores.count; i++)
        if (writer->stores.items[i].tensor == base)
            writer->stores.items[i].tensor = result;
    for (int i = 0; i < usage->readers.count - 1; i++)
        pc_redirect_reads(pass, usage->readers.items[i], base, result);
    return writer;
}

static pc_step *copy_base(pc_pass *pass, pc_step *scatter, pc_steps *steps) {
    pc_tensor *result = scatter->outputs.items[0];
    pc_expr old = pc_element(pass, scatter->inputs.items[0], pc_index_of_domain(&result->shape).at);
    pc_step *copy = pc_add_map(pass, steps, result, old);
    pc_add_nodes(pass, copy, scatter);
    copy->label = "move";
    copy->place = scatter->place;
    copy->segment = scatter->segment;
    copy->direct = scatter->direct;
    copy->split_reason = scatter->split_reason;
    scatter->split_reason = NULL;
    return copy;
}

/* ---- The caller's buffer ---- */

static bool is_output(const pc_plan *plan, const pc_tensor *tensor) {
    for (int i = 0; i < plan->main.results.count; i++)
        if (plan->main.results.items[i] == tensor)
            return true;
    return false;
}

/* The input of which the step makes the scatter's base, element for element, if nothing else needs it; or NULL. */
static pc_tensor *updated_input(pc_pass *pass, const pc_step *step, const pc_step *scatter) {
    const pc_store *store = pc_plain_store(step);
    pc_expr read = store ? store->value : NULL;
    if (!read || read->op != PC_READ || !is_output(pass->plan, store->tensor))
        return NULL;
    pc_tensor *input = pc_tensor_of(pass->plan, read);
    const pc_usage *usage = pc_usage_of(pass, input);
    bool exact = pc_is_int(read->args[0], true) && pc_shape_equal(&input->shape, &step->domain);
    if (input->storage != PC_INPUT || input->dtype != store->tensor->dtype || input->shape.rank != step->domain.rank ||
        usage->result || usage->readers.count != 1 || !(exact || scatter->scatter.spare_is_unspecified))
        return NULL;
    for (int axis = 0; axis < step->domain.rank; axis++)
        if (read->args[axis + 1] != store->index[axis])
            return NULL;
    return input;
}

static pc_expr apart_symbol(pc_plan *plan) {
    for (int i = 0; i < plan->symbols.count; i++)
        if (plan->symbols.items[i].is_apart)
            return plan->symbols.items[i].expr;
    pc_expr symbol = pc_plan_symbol(plan, "apart", PC_INT, 0, 1);
    plan->symbols.items[symbol->value.i].is_apart = true;
    return symbol;
}

/* Empties the copy's domain for a run in which the result already lies in the input's memory. */
static void skip_when_in_place(pc_pass *pass, pc_step *copy, pc_tensor *input) {
    pc_tensor *result = copy->stores.items[0].tensor;
    pc_expr grows = pc_ne(pc_shape_elements(pass->pool, &input->shape), pc_shape_elements(pass->pool, &result->shape));
    pc_expr needed = pc_max(apart_symbol(pass->plan), pc_cast(PC_INT, grows));
    pc_expr extent = pc_mul(copy->domain.dims[0], needed);
    if (!pc_is_int(copy->domain.dims[0], 1))
        pc_substitute_step(copy, (pc_expr[]){pc_var(0, extent)}, 1);
    copy->domain.dims[0] = extent;
    result->updates = input;
}

/* ---- The pass ---- */

static bool is_own_map(const pc_step *step) {
    return step->kind == PC_STEP_MAP && step->stores.count == 1 && !pc_has_reductions(step);
}

static void move_store(pc_pass *pass, pc_step *to, pc_step *from) {
    PC_PUSH(pass->plan->arena, to->stores, from->stores.items[0]);
    pc_add_nodes(pass, to, from);
    from->stores.count = 0;
}

/* Keys and values share their two launches. */
static void join_twins(pc_pass *pass, const pc_steps *steps, const update *a, const update *b) {
    pc_step *const *last = steps->items + steps->count;
    if (steps->count < 4 || last[-4] != a->first || last[-3] != a->second || last[-2] != b->first ||
        a->first->segment != b->second->segment)
        return;
    pc_step *pairs[2][2] = {{a->first, b->first}, {a->second, b->second}};
    for (int i = 0; i < 2; i++)
        if (!is_own_map(pairs[i][0]) || !is_own_map(pairs[i][1]) ||
            !pc_shape_equal(&pairs[i][0]->domain, &pairs[i][1]->domain) ||
            reads(pass, pairs[i][1], a->second->stores.items[0].tensor))
            return;
    move_store(pass, a->first, b->first);
    move_store(pass, a->second, b->second);
}

/* A run that overflows is made again, which is harmless only if it writes the same elements. */
static bool follows_floats(pc_pass *pass, const bool *from_floats, const pc_store *store) {
    for (int axis = -1; axis < store->tensor->shape.rank; axis++) {
        pc_exprs found = pc_find_all(pass, axis < 0 ? store->guard : store->index[axis], PC_READ);
        for (int i = 0; i < found.count; i++)
            if (found.items[i]->type >= PC_F32 || from_floats[found.items[i]->value.i])
                return true;
    }
    return false;
}

static void trace_floats(pc_pass *pass, pc_step *step, void *user) {
    bool *from_floats = user, found = false;
    pc_tensors sources = pc_step_reads(pass->arena, pass->plan, step), results = pc_step_writes(pass->arena, step);
    for (int i = 0; i < sources.count; i++)
        found |= from_floats[sources.items[i]->id] ||
                 (pc_is_float(sources.items[i]->dtype) && pc_usage_of(pass, sources.items[i])->writer);
    for (int i = 0; i < results.count; i++)
        from_floats[results.items[i]->id] = found;
}

static void update_block(pc_pass *pass, pc_block *block, void *from_floats) {
    pc_steps steps = {0};
    update previous = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        if (step->kind != PC_STEP_SCATTER || !step->scatter.distinct || !step->outputs.items[0]->shape.rank ||
            !reads_own_elements(pass, step)) {
            PC_PUSH(pass->arena, steps, step);
            continue;
        }
        update made = {take_over_base(pass, step), step};
        made.first = made.first ? made.first : copy_base(pass, step, &steps);
        pc_tensor *input = updated_input(pass, made.first, step);
        if (input && !reads(pass, step, step->inputs.items[0]) &&
            !follows_floats(pass, from_floats, step->stores.items))
            skip_when_in_place(pass, made.first, input);
        pc_redirect_reads(pass, step, step->inputs.items[0], step->outputs.items[0]);
        step->outputs.items[0]->in_parts = true;
        step->kind = PC_STEP_MAP;
        step->inputs.count = step->outputs.count = 0;
        PC_PUSH(pass->arena, steps, step);
        join_twins(pass, &steps, &previous, &made);
        previous = made;
    }
    pc_set_steps(pass, block, &steps);
}

void pc_update_in_place(pc_pass *pass) {
    pc_index_usage(pass);
    bool *from_floats = PC_ARRAY(pass->arena, bool, pass->plan->tensors.count);
    pc_each_step(pass, trace_floats, from_floats);
    pc_each_block(pass, update_block, from_floats);
}
