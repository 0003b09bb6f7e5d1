/* Turns scatters into maps, which fuse and can change their layout and precision; a chain of them writes its tensor
 * once. One into a regular slice becomes a choice by position. One of whole rows becomes a scatter of row numbers and a
 * gather. Where that updates a model's state, the numbers instead pick the writes that count, so that it can be done
 * in place. */
#include "build/passes/maps.h"

enum { MIN_ROW = 32 }; /* elements */

static void become_map(pc_pass *pass, pc_step *step, pc_expr value) {
    pc_tensor *tensor = step->stores.items[0].tensor;
    step->kind = PC_STEP_MAP;
    step->domain = tensor->shape;
    step->inputs.count = step->outputs.count = step->stores.count = 0;
    pc_step_store(pass->plan, step, tensor, pc_index_of_domain(&tensor->shape).at, value);
}

/* ---- Regular slices, as in x[:, 1::2] = y ---- */

typedef struct slice {
    pc_index point;  /* of the scatter's domain, over the variables of its tensor */
    pc_expr written; /* whether there is such a point */
    pc_expr fits;    /* a host condition that stands for the checks of the indices */
    uint64_t found;  /* the variables that `point` has */
} slice;

/* False unless the index is a host value, or steps from one along a variable of its own. */
static bool add_axis(const pc_step *step, pc_expr index, pc_expr at, slice *s) {
    pc_expr size = index->op == PC_CHECKED && pc_is_int(index->args[0], true) ? index->args[2] : NULL;
    pc_expr first = size ? index->args[1] : index, last = first, stride = NULL;
    const int id = first->vars ? __builtin_ctzll(first->vars) : -1;
    if (id >= 0 &&
        (s->found & PC_VAR_BIT(id) || !pc_linear(first, id, &stride, &first) || !pc_is_const(stride) || stride->lo < 1))
        return false;
    if (!pc_is_host(first))
        return false;
    if (stride) {
        const pc_expr count = step->domain.dims[id], distance = pc_sub(at, first);
        last = pc_add(first, pc_mul(pc_addi(count, -1), stride));
        s->found |= PC_VAR_BIT(id);
        s->point.at[id] = pc_div(distance, stride);
        s->written = pc_and(s->written, pc_within(distance, pc_mul(count, stride)));
        s->written = pc_and(s->written, pc_eq(pc_mod(distance, stride), pc_like(at, 0)));
    } else {
        s->written = pc_and(s->written, pc_eq(at, first));
    }
    if (size)
        s->fits = pc_and(s->fits, pc_and(pc_le(pc_like(first, 0), first), pc_lt(last, size)));
    return true;
}

static bool find_slice(pc_pass *pass, const pc_step *step, slice *s) {
    const pc_store *store = &step->stores.items[0];
    const pc_index at = pc_index_of_domain(&store->tensor->shape);
    *s = (slice){.written = pc_bool(pass->pool, true), .fits = pc_bool(pass->pool, true)};
    for (int axis = 0; axis < store->tensor->shape.rank; axis++)
        if (!add_axis(step, store->index[axis], at.at[axis], s))
            return false;
    s->fits = pc_or(s->fits, pc_eq(pc_shape_elements(pass->pool, &step->domain), pc_int(pass->pool, 0)));
    return s->found == pc_domain_mask(&step->domain) && pc_is_int(store->guard, true);
}

static bool follows_from_inputs(pc_pass *pass, pc_expr x) {
    const pc_exprs symbols = pc_find_all(pass, x, PC_SYMBOL);
    for (int i = 0; i < symbols.count; i++)
        if (pass->plan->symbols.items[symbols.items[i]->value.i].input < 0)
            return false;
    return true;
}

static bool assign_slice(pc_pass *pass, pc_step *step, pc_steps *before) {
    slice s;
    /* The host checks sizes before a run starts. A check of any other symbol would split a graph or a loop. */
    if (!find_slice(pass, step, &s) || !follows_from_inputs(pass, s.fits) || pc_is_int(s.fits, false))
        return false;
    if (!pc_is_int(s.fits, true)) {
        pc_step *check = pc_step_create(pass->plan, PC_STEP_REQUIRE);
        check->require = (pc_require){s.fits, PRECAST_OUT_OF_RANGE, "an index is out of range"};
        pc_add_nodes(pass, check, step);
        PC_PUSH(pass->arena, *before, check);
    }
    const pc_store *store = &step->stores.items[0];
    const pc_expr old = pc_element(pass, step->inputs.items[0], pc_index_of_domain(&store->tensor->shape).at);
    pc_expr value = pc_substitute_if(store->value, s.point.at, step->domain.rank, s.written);
    if (step->scatter.combine != PC_CONST)
        value = pc_wrapping(pc_binary(step->scatter.combine, old, value));
    become_map(pass, step, pc_select(s.written, value, old));
    return true;
}

/* ---- Whole rows ---- */

typedef struct split {
    uint64_t carried; /* the variables that run along a row */
    pc_shape sources; /* the extents of the others, whose ids follow */
    int source_vars[PRECAST_MAX_RANK];
    pc_shape targets; /* the tensor's axes across rows, whose numbers follow */
    int target_axes[PRECAST_MAX_RANK];
} split;

static bool split_axes(const pc_step *step, split *s) {
    const pc_store *store = &step->stores.items[0];
    const pc_shape *shape = &store->tensor->shape;
    uint64_t choosing = store->guard->vars;
    double row = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        pc_expr index = store->index[axis];
        if (index->op == PC_VAR && index->args[0] == shape->dims[axis] && !(s->carried & index->vars)) {
            s->carried |= index->vars;
            row *= pc_typical(shape->dims[axis]);
        } else {
            choosing |= index->vars;
            s->target_axes[s->targets.rank] = axis;
            s->targets.dims[s->targets.rank++] = shape->dims[axis];
        }
    }
    for (int id = 0; id < step->domain.rank; id++) {
        if (!(s->carried & PC_VAR_BIT(id))) {
            s->source_vars[s->sources.rank] = id;
            s->sources.dims[s->sources.rank++] = step->domain.dims[id];
        }
    }
    return step->scatter.combine == PC_CONST && !(choosing & s->carried) && row >= MIN_ROW &&
           !(store->value->flags & PC_HAS_CHECK);
}

/* For each row of the tensor, 1 + the number of the last source that goes there; 0 for none. */
static pc_tensor *scatter_numbers(pc_pass *pass, const pc_step *step, const split *s, pc_steps *steps) {
    pc_step *numbers = pc_step_clone(pass->plan, step);
    pc_store *store = &numbers->stores.items[0];
    numbers->inputs.items[0] = pc_new_map(pass, steps, PRECAST_INT64, &s->targets, pc_int(pass->pool, 0));
    store->tensor = numbers->outputs.items[0] = pc_plan_tensor(pass->plan, PRECAST_INT64, &s->targets);
    numbers->domain = s->sources;
    pc_index at = pc_index_of_domain(&s->sources), values = {0};
    for (int i = 0; i < s->sources.rank; i++)
        values.at[s->source_vars[i]] = at.at[i];
    for (int i = 0; i < s->targets.rank; i++)
        store->index[i] = pc_substitute(store->index[s->target_axes[i]], values.at, step->domain.rank);
    store->guard = pc_substitute(store->guard, values.at, step->domain.rank);
    store->value = pc_addi(pc_ravel(pass->pool, &s->sources, at.at), 1);
    PC_PUSH(pass->arena, *steps, numbers);
    return store->tensor;
}

/* Whether it makes an output from an input that nothing else reads. */
static bool updates_state(pc_pass *pass, const pc_step *step) {
    const pc_tensor *base = step->inputs.items[0];
    return base->storage == PC_INPUT && pc_usage_of(pass, base)->readers.count == 1 &&
           pc_usage_of(pass, step->outputs.items[0])->result;
}

/* Whether an element's index tells the point that writes it, as when a cache gains one token. */
static bool writes_each_once(const pc_step *step) {
    const pc_store *store = &step->stores.items[0];
    uint64_t told = 0;
    for (int axis = 0; axis < store->tensor->shape.rank; axis++)
        told |= store->index[axis]->op == PC_VAR ? store->index[axis]->vars : 0;
    return !(pc_domain_mask(&step->domain) & ~told);
}

static void keep_last_writes(pc_pass *pass, pc_step *step, const split *s, const pc_tensor *numbers) {
    pc_store *store = &step->stores.items[0];
    pc_index at = pc_index_of_domain(&step->domain), row = {0}, source = {0};
    for (int i = 0; i < s->targets.rank; i++)
        row.at[i] = store->index[s->target_axes[i]];
    for (int i = 0; i < s->sources.rank; i++)
        source.at[i] = at.at[s->source_vars[i]];
    pc_expr last = pc_access(pass, numbers, row.at, store->guard);
    store->guard = pc_eq(last, pc_addi(pc_ravel(pass->pool, &s->sources, source.at), 1));
    step->scatter.distinct = true;
}

static void invert(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    split s = {0};
    if (step->kind != PC_STEP_SCATTER)
        return;
    /* An index that is the same for a whole row may be spelled as a filled tensor. */
    for (int axis = 0; axis < step->stores.items[0].tensor->shape.rank; axis++)
        step->stores.items[0].index[axis] = pc_read_constants(pass, step->stores.items[0].index[axis]);
    step->scatter.distinct |= step->scatter.combine == PC_CONST && updates_state(pass, step) && writes_each_once(step);
    if (step->scatter.distinct || (!updates_state(pass, step) && assign_slice(pass, step, before)) ||
        !split_axes(step, &s))
        return;
    pc_tensor *numbers = scatter_numbers(pass, step, &s, before);
    if (updates_state(pass, step)) {
        keep_last_writes(pass, step, &s, numbers);
        return;
    }
    pc_store *store = &step->stores.items[0];
    const pc_shape *shape = &store->tensor->shape;
    pc_index at = pc_index_of_domain(shape), row = {0}, source = {0}, values = {0};
    for (int i = 0; i < s.targets.rank; i++)
        row.at[i] = at.at[s.target_axes[i]];
    pc_expr number = pc_element(pass, numbers, row.at), written = pc_lt(pc_int(pass->pool, 0), number);
    pc_unravel(&s.sources, pc_addi(number, -1), source.at);
    for (int i = 0; i < s.sources.rank; i++)
        values.at[s.source_vars[i]] = source.at[i];
    for (int axis = 0; axis < shape->rank; axis++)
        if (store->index[axis]->vars & s.carried)
            values.at[store->index[axis]->value.i] = at.at[axis];

    pc_expr value = pc_substitute_if(store->value, values.at, step->domain.rank, written);
    pc_expr old = pc_read_if(pass->plan, step->inputs.items[0], at.at, pc_not(written));
    become_map(pass, step, pc_select(written, value, old));
}

void pc_invert_scatters(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, invert);
}
