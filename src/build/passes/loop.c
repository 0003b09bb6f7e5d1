/* Loops that only gather their iterations' results.
 *
 * A carried tensor to which each iteration appends becomes a stacked output, so that it is not copied
 * again and again. A loop that then carries nothing, and whose body is maps, is no loop at all: each map
 * gains an axis of iterations, and what the host fetched in each stays on the device. */
#include "build/passes/loop.h"

enum { MAX_INNER_ELEMENTS = 1 << 12 }; /* of a body's tensors that are not results, since all exist at once */

/* Symbols and what they stand for. */
typedef struct bindings {
    pc_exprs from, to;
} bindings;

static void bind(pc_pass *pass, bindings *b, pc_expr symbol, pc_expr value) {
    PC_PUSH(pass->arena, b->from, symbol);
    PC_PUSH(pass->arena, b->to, value);
}

static int position_in(const pc_exprs *list, pc_expr x) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i] == x)
            return i;
    return -1;
}

static pc_expr look_up(void *user, pc_expr x) {
    const bindings *b = user;
    int position = x->op == PC_SYMBOL ? position_in(&b->from, x) : -1;
    return position < 0 ? x : b->to.items[position];
}

static pc_expr bound(bindings *b, pc_expr x) {
    return pc_rewrite(x, PC_HAS_SYMBOL, 0, look_up, b);
}

static void apply_to_step(pc_pass *pass, pc_step *step, void *user) {
    (void)pass;
    const bindings *b = user;
    pc_rewrite_step(step, PC_HAS_SYMBOL, look_up, user);
    int kept = 0;
    for (int i = 0; i < step->symbols.count; i++)
        if (position_in(&b->from, step->symbols.items[i]) < 0)
            step->symbols.items[kept++] = step->symbols.items[i];
    step->symbols.count = kept;
}

/* Replaces the symbols throughout the plan; no step defines them any more. */
static void apply(pc_pass *pass, bindings *b) {
    for (int i = 0; i < pass->plan->tensors.count; i++) {
        pc_shape *shape = &pass->plan->tensors.items[i]->shape;
        for (int axis = 0; axis < shape->rank; axis++)
            shape->dims[axis] = bound(b, shape->dims[axis]);
    }
    pc_each_step(pass, apply_to_step, b);
}

static bool uses_any(pc_pass *pass, pc_expr x, const pc_exprs *symbols) {
    pc_exprs found = pc_find_all(pass, x, PC_SYMBOL);
    for (int i = 0; i < found.count; i++)
        if (position_in(symbols, found.items[i]) >= 0)
            return true;
    return false;
}

static bool shape_uses_any(pc_pass *pass, const pc_shape *shape, const pc_exprs *symbols) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (uses_any(pass, shape->dims[axis], symbols))
            return true;
    return false;
}

/* The symbols that may change from one iteration to the next. */
static pc_exprs varying_symbols(pc_pass *pass, const pc_step *loop) {
    pc_exprs symbols = {0};
    for (int i = -1; i < loop->loop.body.steps.count; i++) {
        const pc_step *step = i < 0 ? loop : loop->loop.body.steps.items[i];
        for (int j = 0; j < step->symbols.count; j++)
            PC_PUSH(pass->arena, symbols, step->symbols.items[j]);
    }
    return symbols;
}

pc_expr pc_element_at(pc_pass *pass, const pc_tensor *tensor, int64_t offset) {
    pc_index index = {0};
    pc_unravel(&tensor->shape, pc_int(pass->pool, offset), index.at);
    return pc_element(pass, tensor, index.at);
}

pc_shape pc_with_first_axis(pc_expr extent, const pc_shape *shape) {
    pc_shape longer = {.rank = shape->rank + 1, .dims = {extent}};
    for (int axis = 0; axis < shape->rank; axis++)
        longer.dims[axis + 1] = shape->dims[axis];
    return longer;
}

/* ---- Appending ---- */

/* The one axis along which a carried tensor changes its size, or -1. */
static int growing_axis(const pc_step *loop, const pc_tensor *parameter, const pc_tensor *result) {
    int found = -1;
    if (parameter->storage == PC_BOXED || result->shape.rank != parameter->shape.rank ||
        result->shape.rank == PRECAST_MAX_RANK)
        return -1;
    for (int axis = 0; axis < parameter->shape.rank; axis++) {
        if (parameter->shape.dims[axis] == result->shape.dims[axis])
            continue;
        if (found >= 0 || position_in(&loop->symbols, parameter->shape.dims[axis]) < 0)
            return -1;
        found = axis;
    }
    return found;
}

static bool is_result_times(const pc_block *body, const pc_tensor *tensor, int times) {
    for (int i = 0; i < body->results.count; i++)
        times -= body->results.items[i] == tensor;
    return times == 0;
}

/* What an iteration appends to carried tensor `slot`, over the result's variables but for `axis`, which
 * runs over `*length`. NULL if it does anything else with that tensor. */
static pc_expr appended_value(pc_pass *pass, const pc_step *loop, int slot, int axis, pc_expr *length) {
    const pc_block *body = &loop->loop.body;
    const pc_tensor *parameter = loop->loop.parameters.items[slot], *result = body->results.items[slot];
    const pc_usage *before = pc_usage_of(pass, parameter), *after = pc_usage_of(pass, result);
    const pc_store *store = pc_plain_store(after->writer);
    if (!store || after->block != body || after->readers.count || before->readers.count != 1 ||
        before->readers.items[0] != after->writer || pc_must_stay(pass, parameter) || result->pinned ||
        !is_result_times(body, result, 1))
        return NULL;
    pc_expr old = parameter->shape.dims[axis];
    *length = pc_sub(result->shape.dims[axis], old);
    if ((*length)->lo < 0 || pc_substitute_var(store->value, axis, pc_var(axis, old)) !=
                                 pc_element(pass, parameter, pc_index_of_domain(&parameter->shape).at))
        return NULL;
    pc_expr value = pc_substitute_var(store->value, axis, pc_add(old, pc_var(axis, *length)));
    pc_exprs reads = pc_find_all(pass, value, PC_READ);
    for (int i = 0; i < reads.count; i++)
        if (reads.items[i]->value.i == parameter->id)
            return NULL;
    return value;
}

/* `first`, then the stacked pieces one after another along `axis`. */
static pc_expr joined_value(pc_pass *pass, const pc_tensor *first, const pc_tensor *stacked, const pc_shape *shape,
                            int axis) {
    pc_index at = pc_index_of_domain(shape), piece = {0};
    pc_expr early = pc_lt(at.at[axis], first->shape.dims[axis]), length = stacked->shape.dims[axis + 1];
    pc_expr beyond = pc_sub(at.at[axis], first->shape.dims[axis]);
    piece.at[0] = pc_div(beyond, length);
    for (int i = 0; i < shape->rank; i++)
        piece.at[i + 1] = i == axis ? pc_mod(beyond, length) : at.at[i];
    return pc_select(early, pc_read_if(pass->plan, first, at.at, early),
                     pc_read_if(pass->plan, stacked, piece.at, pc_not(early)));
}

static void stack_appends(pc_pass *pass, pc_step *loop, int slot, bindings *b, pc_steps *after) {
    pc_block *body = &loop->loop.body;
    const pc_tensor *first = loop->inputs.items[slot], *parameter = loop->loop.parameters.items[slot];
    pc_tensor *result = body->results.items[slot], *output = loop->outputs.items[slot];
    int axis = growing_axis(loop, parameter, result);
    pc_expr length, value = axis < 0 ? NULL : appended_value(pass, loop, slot, axis, &length);
    pc_exprs varying = varying_symbols(pass, loop);
    if (!value || uses_any(pass, length, &varying) || first->storage == PC_BOXED || output->storage == PC_BOXED)
        return;

    pc_expr count = pc_plan_symbol(pass->plan, pass->plan->symbols.items[loop->loop.iteration->value.i].name, PC_INT, 0,
                                   PC_MAX_DIM);
    pc_shape piece = first->shape, whole = first->shape;
    piece.dims[axis] = length;
    whole.dims[axis] = pc_add(first->shape.dims[axis], pc_mul(count, length));
    for (int i = 0; i < piece.rank; i++) {
        pc_expr so_far = i == axis ? pc_add(first->shape.dims[i], pc_mul(loop->loop.iteration, length)) : piece.dims[i];
        if (position_in(&loop->symbols, parameter->shape.dims[i]) >= 0)
            bind(pass, b, parameter->shape.dims[i], so_far);
        if (position_in(&loop->symbols, output->shape.dims[i]) >= 0)
            bind(pass, b, output->shape.dims[i], whole.dims[i]);
    }
    pc_step *map = pc_usage_of(pass, result)->writer;
    map->domain = piece;
    map->stores.count = 0;
    pc_tensor *appended = pc_plan_tensor(pass->plan, result->dtype, &piece);
    pc_step_store(pass->plan, map, appended, pc_index_of_domain(&piece).at, value);

    pc_shape shape = pc_with_first_axis(count, &piece);
    pc_tensor *stacked = pc_plan_tensor(pass->plan, result->dtype, &shape);
    pc_drop_carried(loop, slot);
    PC_PUSH(pass->plan->arena, body->results, appended);
    PC_PUSH(pass->plan->arena, loop->outputs, stacked);
    PC_PUSH(pass->plan->arena, loop->symbols, count);
    output->shape = whole;
    pc_add_nodes(pass, pc_add_map(pass, after, output, joined_value(pass, first, stacked, &whole, axis)), loop);
}

static void stack_in_block(pc_pass *pass, pc_block *block, void *user) {
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        PC_PUSH(pass->arena, steps, step);
        for (int slot = step->kind == PC_STEP_LOOP ? step->inputs.count - 1 : -1; slot >= 0; slot--)
            stack_appends(pass, step, slot, user, &steps);
    }
    pc_set_steps(pass, block, &steps);
}

/* ---- All iterations at once ---- */

typedef struct widening {
    pc_pass *pass;
    pc_step *loop;
    pc_steps *steps;
    pc_expr count;       /* of the iterations */
    pc_tensors from, to; /* the body's tensors, and those with an axis of iterations */
    bindings fetched;    /* the symbols that vary, as elements for the iteration ITERATION_VAR */
    pc_steps checks;     /* requirements on those, not yet made */
} widening;

enum { ITERATION_VAR = PC_STEP_VARS - 1 };

static bool can_widen_step(pc_pass *pass, const pc_block *body, const pc_step *step, const pc_exprs *varying) {
    if (step->kind == PC_STEP_REQUIRE)
        return true;
    for (int i = 0; i < step->symbols.count; i++)
        if (step->kind != PC_STEP_FETCH || step->symbols.items[i]->type != PC_INT ||
            step->inputs.items[i]->storage == PC_BOXED || !pc_is_integer(step->inputs.items[i]->dtype))
            return false;
    const pc_store *store = pc_plain_store(step);
    if (!store)
        return step->kind == PC_STEP_FETCH;
    pc_exprs vars = pc_find_all(pass, store->value, PC_VAR);
    for (int i = 0; i < vars.count; i++)
        if (uses_any(pass, vars.items[i], varying))
            return false;
    return step->domain.rank < PRECAST_MAX_RANK && !shape_uses_any(pass, &step->domain, varying) &&
           !store->tensor->pinned &&
           (pc_typical_elements(&step->domain) <= MAX_INNER_ELEMENTS || !is_result_times(body, store->tensor, 0));
}

static bool can_widen(pc_pass *pass, const pc_step *loop) {
    if (loop->kind != PC_STEP_LOOP || loop->inputs.count || !pc_is_int(loop->loop.again, true) ||
        loop->loop.limit->hi > PC_MAX_DIM)
        return false;
    const pc_block *body = &loop->loop.body;
    pc_exprs varying = varying_symbols(pass, loop);
    for (int i = 0; i < body->steps.count; i++)
        if (!can_widen_step(pass, body, body->steps.items[i], &varying))
            return false;
    for (int i = 0; i < loop->outputs.count; i++) {
        const pc_tensor *output = loop->outputs.items[i], *result = body->results.items[i];
        if (output->storage == PC_BOXED || result->storage == PC_BOXED ||
            position_in(&loop->symbols, output->shape.dims[0]) < 0)
            return false;
        pc_shape stacked = pc_with_first_axis(output->shape.dims[0], &result->shape);
        if (!pc_shape_equal(&stacked, &output->shape))
            return false;
    }
    return true;
}

static pc_expr iteration_var(const widening *w) {
    return pc_var(ITERATION_VAR, pc_int(w->pass->pool, PC_MAX_DIM));
}

static pc_expr widen_part(void *user, pc_expr x) {
    widening *w = user;
    for (int i = 0; x->op == PC_READ && i < w->from.count; i++) {
        if (w->from.items[i]->id != x->value.i)
            continue;
        pc_index index = {{iteration_var(w)}};
        for (int axis = 1; axis < x->count; axis++)
            index.at[axis] = x->args[axis];
        return pc_access(w->pass, w->to.items[i], index.at, x->args[0]);
    }
    return look_up(&w->fetched, x);
}

/* An expression of the body for one iteration, with its variables moved up by `shift`. */
static pc_expr widened(widening *w, pc_expr x, pc_expr iteration, const pc_shape *domain, int shift) {
    pc_expr values[PC_STEP_VARS] = {[ITERATION_VAR] = iteration};
    for (int axis = 0; axis < domain->rank; axis++)
        values[axis] = pc_var(axis + shift, domain->dims[axis]);
    return pc_substitute(pc_rewrite(x, PC_HAS_SYMBOL | PC_HAS_TENSOR, 0, widen_part, w), values, PC_STEP_VARS);
}

static void fetch_symbol(pc_pass *pass, pc_step *fetch, pc_expr symbol, pc_tensor *tensor, int offset) {
    PC_PUSH(pass->plan->arena, fetch->symbols, symbol);
    PC_PUSH(pass->plan->arena, fetch->inputs, tensor);
    PC_PUSH(pass->plan->arena, fetch->fetch.offsets, offset);
}

/* The device finds how many iterations pass, and the host makes the requirements for the next, if there
 * is one. Later maps run over that number, so none runs unless it is safe. */
static void make_checks(widening *w) {
    pc_pass *pass = w->pass;
    const pc_shape scalar = {0};
    pc_expr holds = pc_bool(pass->pool, true);
    for (int i = 0; i < w->checks.count; i++)
        holds = pc_and(holds, w->checks.items[i]->require.condition);
    holds = widened(w, holds, iteration_var(w), &scalar, 0);
    pc_expr k = pc_reduce_var(w->count);
    pc_expr failing = pc_reduce(PC_MINIMUM, k, pc_select(pc_substitute_var(holds, ITERATION_VAR, k), w->count, k));
    pc_tensor *passing = pc_new_map(pass, w->steps, PRECAST_INT64, &scalar, pc_min(failing, w->count));

    pc_expr first = pc_element(pass, passing, NULL), slot = pc_var(0, pc_int(pass->pool, w->fetched.from.count));
    pc_expr values = pc_int(pass->pool, 0);
    for (int i = 0; i < w->fetched.from.count; i++) {
        pc_expr value = pc_under_guard(w->fetched.to.items[i], pc_lt(iteration_var(w), w->count));
        values = pc_select(pc_eq(slot, pc_int(pass->pool, i)), pc_substitute_var(value, ITERATION_VAR, first), values);
    }
    pc_tensor *failed =
        pc_new_map(pass, w->steps, PRECAST_INT64, &PC_SHAPE(pc_int(pass->pool, w->fetched.from.count)), values);

    pc_step *fetch = pc_step_create(pass->plan, PC_STEP_FETCH);
    pc_add_nodes(pass, fetch, w->loop);
    const char *name = pass->plan->symbols.items[w->loop->loop.iteration->value.i].name;
    bindings there = {0};
    for (int i = 0; i < w->fetched.from.count; i++) {
        bind(pass, &there, w->fetched.from.items[i], pc_plan_symbol(pass->plan, name, PC_INT, INT64_MIN, INT64_MAX));
        fetch_symbol(pass, fetch, there.to.items[i], failed, i);
    }
    pc_expr passed = pc_plan_symbol(pass->plan, name, PC_INT, 0, w->count->hi);
    fetch_symbol(pass, fetch, passed, passing, 0);
    PC_PUSH(pass->arena, *w->steps, fetch);
    for (int i = 0; i < w->checks.count; i++) {
        pc_step *check = w->checks.items[i];
        pc_rewrite_step(check, PC_HAS_SYMBOL, look_up, &there);
        check->require.condition = pc_or(pc_eq(passed, w->count), check->require.condition);
        PC_PUSH(pass->arena, *w->steps, check);
    }
    w->checks.count = 0;
    w->count = passed;
}

static void widen_map(widening *w, const pc_step *step) {
    if (w->checks.count)
        make_checks(w);
    pc_tensor *tensor = step->stores.items[0].tensor;
    pc_shape shape = pc_with_first_axis(w->count, &step->domain);
    pc_expr value = widened(w, step->stores.items[0].value, pc_var(0, w->count), &step->domain, 1);
    pc_tensor *wide = pc_plan_tensor(w->pass->plan, tensor->dtype, &shape);
    pc_add_nodes(w->pass, pc_add_map(w->pass, w->steps, wide, value), step);
    PC_PUSH(w->pass->arena, w->from, tensor);
    PC_PUSH(w->pass->arena, w->to, wide);
}

static void widen_fetch(widening *w, const pc_step *step) {
    for (int i = 0; i < step->symbols.count; i++) {
        const pc_expr element = pc_element_at(w->pass, step->inputs.items[i], step->fetch.offsets.items[i]);
        bind(w->pass, &w->fetched, step->symbols.items[i], widen_part(w, element));
    }
}

static bool any_varies(const widening *w, pc_step *step) {
    pc_exprs exprs = pc_exprs_of(w->pass, step);
    for (int i = 0; i < exprs.count; i++)
        if (uses_any(w->pass, exprs.items[i], &w->fetched.from))
            return true;
    return false;
}

static void widen(widening *w, bindings *counts) {
    pc_pass *pass = w->pass;
    const pc_loop *loop = &w->loop->loop;
    pc_expr zero = pc_int(pass->pool, 0);
    w->count = pc_select(loop->enter, pc_max(loop->limit, zero), zero);
    bind(pass, &w->fetched, loop->iteration, iteration_var(w));
    for (int i = 0; i < loop->body.steps.count; i++) {
        pc_step *step = loop->body.steps.items[i];
        if (step->kind == PC_STEP_MAP) {
            widen_map(w, step);
        } else if (step->kind == PC_STEP_FETCH) {
            widen_fetch(w, step);
        } else if (any_varies(w, step)) {
            PC_PUSH(pass->arena, w->checks, step);
        } else {
            step->require.condition = pc_or(pc_eq(w->count, zero), step->require.condition);
            PC_PUSH(pass->arena, *w->steps, step);
        }
    }
    if (w->checks.count)
        make_checks(w);
    for (int i = 0; i < w->loop->outputs.count; i++) {
        pc_tensor *output = w->loop->outputs.items[i];
        const pc_tensor *result = loop->body.results.items[i];
        bind(pass, counts, output->shape.dims[0], w->count);
        output->shape.dims[0] = w->count;
        pc_expr element = pc_element(pass, result, pc_index_of_domain(&result->shape).at);
        pc_step *view = pc_add_map(pass, w->steps, output, widened(w, element, pc_var(0, w->count), &result->shape, 1));
        pc_add_nodes(pass, view, w->loop);
    }
}

static void widen_in_block(pc_pass *pass, pc_block *block, void *user) {
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        if (can_widen(pass, block->steps.items[i]))
            widen(&(widening){.pass = pass, .loop = block->steps.items[i], .steps = &steps}, user);
        else
            PC_PUSH(pass->arena, steps, block->steps.items[i]);
    }
    pc_set_steps(pass, block, &steps);
}

/* A later loop's values may hold an earlier one's symbols. */
static void resolve(pc_pass *pass, bindings *b) {
    for (int i = 0; i < b->to.count; i++)
        b->to.items[i] = bound(b, b->to.items[i]);
    if (b->from.count)
        apply(pass, b);
}

void pc_define_symbols(pc_pass *pass, pc_exprs symbols, pc_exprs values) {
    resolve(pass, &(bindings){symbols, values});
}

void pc_rewrite_loops(pc_pass *pass) {
    bindings sizes = {0}, counts = {0};
    pc_index_usage(pass);
    pc_each_block(pass, stack_in_block, &sizes);
    resolve(pass, &sizes);
    pc_each_block(pass, widen_in_block, &counts);
    resolve(pass, &counts);
}
