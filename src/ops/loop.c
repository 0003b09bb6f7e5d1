/* Loop, Scan and pc_emit_loop. */
#include <math.h>
#include <string.h>

#include "ops/common.h"
#include "ops/lowering.h"

#define MAX_UNROLLED_ITERATIONS 128
#define MAX_CONDITION_DEPTH 16
#define MAX_ITERATIONS ((int64_t)1 << 44) /* no run gets that far, so a counter with small steps never wraps */

/* ---- Planning a loop ---- */

typedef struct loop_plan loop_plan;

struct loop_plan {
    pc_lower *l;
    pc_expr limit, enter;
    pc_tensor **state, **stacked; /* the inputs, and at the end the outputs */
    int state_count, stacked_count;
    /* As pc_body_fn, but `state` may change shape. Returns whether to go on. */
    pc_expr (*body)(const loop_plan *loop, pc_expr iteration, pc_tensor **state, pc_tensor **stacked);
    pc_body_fn *plain_body;
    void *user;
    uint32_t *varying; /* for each of `state`, a bit for each axis that changes size */
    /* For each of `state`, or NULL: the constant that an iteration adds to it. With 0 it may be any tensor. */
    pc_expr *increments;
    bool ragged; /* only a run knows the sizes of what it stacks */
};

static pc_shape state_shape(const loop_plan *loop, pc_step *step, int index) {
    pc_shape shape = loop->state[index]->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (loop->varying[index] >> axis & 1)
            shape.dims[axis] = pc_bound_dim(loop->l, step);
    return shape;
}

/* Notes the axes that an iteration resizes. If none is new, returns the result in the parameter's dims. */
static pc_tensor *carry(const loop_plan *loop, int index, const pc_tensor *parameter, pc_tensor *result) {
    pc_lower *l = loop->l;
    if (result->dtype != parameter->dtype || result->shape.rank != parameter->shape.rank)
        pc_too_early(l, "a value that it carries changes type or rank");
    pc_shape shape = result->shape;
    uint32_t before = loop->varying[index];
    for (int axis = 0; axis < shape.rank; axis++) {
        pc_expr dim = parameter->shape.dims[axis];
        if (pc_simplest(l->state, dim) == pc_simplest(l->state, shape.dims[axis]))
            shape.dims[axis] = dim;
        else
            loop->varying[index] |= 1U << axis;
    }
    return loop->varying[index] == before ? pc_emit_reshape(l, result, &shape) : NULL;
}

/* The value of an integer that the host knows without a fetch, or NULL. */
static pc_expr known_integer(pc_lower *l, const pc_tensor *tensor) {
    if (!pc_is_integer(tensor->dtype) || !pc_is_int(pc_shape_elements(l->pool, &tensor->shape), 1))
        return NULL;
    const pc_expr *elements = pc_origin_of(l->state, tensor)->elements;
    return tensor->storage == PC_CONSTANT ? pc_only(l, tensor) : elements ? elements[0] : NULL;
}

/* TensorFlow's loops carry their weights and their counters. Returns whether it has found any more of those. */
static bool find_increments(const loop_plan *loop, const pc_step *step) {
    pc_lower *l = loop->l;
    bool found = false;
    for (int i = 0; i < loop->state_count && pc_can_afford_more(l->state); i++) {
        const pc_tensor *parameter = step->loop.parameters.items[i], *result = step->loop.body.results.items[i];
        const pc_step *writer = pc_origin_of(l->state, result)->step;
        const pc_expr start = known_integer(l, loop->state[i]);
        pc_expr increment = result == parameter ? pc_int(l->pool, 0) : NULL;
        if (start && pc_is_host(start) && writer && writer->kind == PC_STEP_MAP)
            increment = pc_sub(pc_unwrapped(writer->stores.items[0].value), pc_only(l, parameter));
        if (!loop->increments[i] && increment && pc_is_const(increment)) {
            loop->increments[i] = increment;
            found = true;
        }
    }
    return found;
}

static bool is_invariant(const loop_plan *loop, int index) {
    return loop->increments[index] && pc_is_int(loop->increments[index], 0);
}

/* What the body takes for a value that it carries. */
static pc_tensor *argument(const loop_plan *loop, const pc_step *step, int index) {
    pc_tensor *first = loop->state[index];
    if (!loop->increments[index])
        return step->loop.parameters.items[index];
    if (is_invariant(loop, index))
        return first;
    const pc_expr value =
        pc_wrapping(pc_add(known_integer(loop->l, first), pc_mul(step->loop.iteration, loop->increments[index])));
    return pc_from_host_values(loop->l, first->dtype, &first->shape, &value);
}

/* NULL if the body turned out to resize more axes than was thought. */
static pc_step *plan_body(const loop_plan *loop) {
    pc_lower *l = loop->l;
    pc_scope *outer = l->state->scope, *scope = l->state->scope = pc_scope_create(l->state);
    pc_step *step = pc_new_step(l, PC_STEP_LOOP);
    step->loop = (pc_loop){.limit = loop->limit, .enter = loop->enter};
    step->loop.iteration = pc_new_symbol(l, scope, PC_INT, 0, PC_MIN(PC_MAX(loop->limit->hi, 2), MAX_ITERATIONS) - 1);
    PC_PUSH(l->arena, step->symbols, step->loop.iteration);

    pc_tensor **results = PC_ARRAY(l->arena, pc_tensor *, loop->state_count + loop->stacked_count);
    for (int i = 0; i < loop->state_count; i++) {
        pc_shape shape = state_shape(loop, step, i);
        PC_PUSH(l->arena, step->inputs, loop->state[i]);
        PC_PUSH(l->arena, step->loop.parameters, pc_new_tensor(l, loop->state[i]->dtype, &shape));
        results[i] = argument(loop, step, i);
    }
    step->loop.again = loop->body(loop, step->loop.iteration, results, results + loop->state_count);
    bool settled = true;
    for (int i = 0; i < loop->state_count + loop->stacked_count; i++) {
        pc_tensor *result =
            i < loop->state_count ? carry(loop, i, step->loop.parameters.items[i], results[i]) : results[i];
        PC_PUSH(l->arena, scope->block->results, result);
        settled &= result != NULL;
    }
    step->loop.body = *scope->block;
    l->state->scope = outer;
    return settled ? step : NULL;
}

/* ---- Conditions that only count ---- */

typedef struct counting {
    pc_expr iteration;
    pc_expr exact; /* a condition under which the integers that `as_integer` gave are what the model compares */
} counting;

static pc_expr at_start(const counting *c, pc_expr x) {
    return pc_replace(x, c->iteration, pc_like(c->iteration, 0));
}

/* A counter that starts small, takes small steps and stops at a small bound is changed by no cast. */
static pc_expr stays_small(counting *c, pc_expr x) {
    enum { SMALL = 1 << 22, SMALL_STEP = 64 };
    const pc_expr first = at_start(c, x), step = pc_sub(pc_replace(x, c->iteration, pc_like(x, 1)), first);
    c->exact = pc_and(c->exact, pc_within(pc_addi(first, SMALL), pc_like(x, 2 * SMALL)));
    c->exact = pc_and(c->exact, pc_within(pc_addi(step, SMALL_STEP), pc_like(x, 2 * SMALL_STEP + 1)));
    return x;
}

static pc_expr without_narrowing(void *user, pc_expr x) {
    return x->op == PC_NARROW && x->value.i == PRECAST_INT32 ? stays_small(user, x->args[0]) : x;
}

/* One side of a comparison, without its casts to int32 and to floats. NULL if it is no integer. */
static pc_expr as_integer(counting *c, pc_expr x) {
    if (x->type != PC_INT) {
        x = pc_is_const(x) && x->value.f == floor(x->value.f) ? pc_cast(PC_INT, x) : x->op == PC_CAST ? x->args[0] : x;
        if (x->type != PC_INT)
            return NULL;
    }
    return pc_rewrite(x, PC_HAS_SYMBOL, 0, without_narrowing, c);
}

/* Moves a counter's comparison with a bound from the condition to the limit. Returns the rest of the condition. */
static pc_expr count_iterations(pc_lower *l, pc_loop *loop, pc_expr again) {
    if (again->op == PC_AND && again->depth < MAX_CONDITION_DEPTH) {
        const pc_expr first = count_iterations(l, loop, again->args[0]);
        return pc_and(first, count_iterations(l, loop, again->args[1]));
    }
    const pc_expr less = again->op == PC_NOT ? again->args[0] : again;
    if ((less->op != PC_LT && less->op != PC_LE) || loop->iteration->op != PC_SYMBOL)
        return again;
    counting c = {loop->iteration, pc_bool(l->pool, true)};
    const pc_expr low = as_integer(&c, less->args[0]), high = as_integer(&c, less->args[1]);
    if (!low || !high || (at_start(&c, low) != low && at_start(&c, high) != high))
        return again;
    if (low != less->args[0] || high != less->args[1]) {
        stays_small(&c, low);
        stays_small(&c, high);
    }
    /* It goes on while this is above 0. */
    pc_expr room = pc_addi(pc_sub(high, low), less->op == PC_LE);
    room = less == again ? room : pc_addi(pc_neg(room), 1);
    const pc_expr first = at_start(&c, room);
    const pc_expr fall = pc_sub(first, pc_replace(room, c.iteration, pc_like(room, 1)));
    if (!pc_is_const(fall) || fall->lo < 1 || room != pc_sub(first, pc_mul(fall, c.iteration)) ||
        first->hi > 2 * PC_MAX_DIM || first->lo < -2 * PC_MAX_DIM || !pc_is_in_scope(l->state, first) ||
        !pc_assume(l, c.exact))
        return again;
    loop->limit = pc_min(loop->limit, pc_addi(pc_max(pc_ceil_div(first, fall), pc_like(first, 0)), 1));
    return pc_bool(l->pool, true);
}

/* ---- The loop's step ---- */

static pc_shape with_first_axis(pc_expr size, const pc_shape *rest) {
    if (rest->rank == PRECAST_MAX_RANK)
        pc_fail(PRECAST_LIMIT, "a stacked output has more axes than the limit of %d", PRECAST_MAX_RANK);
    pc_shape shape = {.rank = rest->rank + 1, .dims = {size}};
    memcpy(shape.dims + 1, rest->dims, (size_t)rest->rank * sizeof(pc_expr));
    return shape;
}

static void plan_loop(void *user) {
    loop_plan *loop = user;
    pc_lower *l = loop->l;
    loop->varying = PC_ARRAY(l->arena, uint32_t, loop->state_count);
    loop->increments = PC_ARRAY(l->arena, pc_expr, loop->state_count);
    pc_step *step = NULL;
    while (!step || find_increments(loop, step))
        step = plan_body(loop);
    step->loop.again = count_iterations(l, &step->loop, step->loop.again);

    for (int i = 0; i < loop->state_count; i++) {
        pc_shape shape = state_shape(loop, step, i);
        PC_PUSH(l->arena, step->outputs, pc_new_tensor(l, loop->state[i]->dtype, &shape));
        loop->state[i] = is_invariant(loop, i) ? loop->state[i] : step->outputs.items[i];
    }
    const pc_expr limit = step->loop.limit;
    bool counted = pc_is_int(loop->enter, 1) && pc_is_int(step->loop.again, 1) && limit->hi <= PC_MAX_DIM;
    pc_expr count = counted || !loop->stacked_count ? pc_max(limit, pc_int(l->pool, 0)) : pc_bound_dim(l, step);
    for (int i = 0; i < loop->stacked_count; i++) {
        const pc_tensor *result = step->loop.body.results.items[loop->state_count + i];
        pc_shape shape = with_first_axis(count, &result->shape);
        for (int axis = 1; axis < shape.rank; axis++)
            if (!pc_is_in_scope(l->state, shape.dims[axis])) {
                shape.dims[axis] = pc_bound_dim(l, step);
                loop->ragged = true;
            }
        loop->stacked[i] = pc_new_tensor(l, result->dtype, &shape);
        PC_PUSH(l->arena, step->outputs, loop->stacked[i]);
    }
    pc_add_step(l, step);
}

/* ---- pc_emit_loop ---- */

static pc_expr call_plain_body(const loop_plan *loop, pc_expr iteration, pc_tensor **state, pc_tensor **stacked) {
    loop->plain_body(loop->l, loop->user, iteration, state, stacked);
    return pc_bool(loop->l->pool, true);
}

static void unroll_loop(const loop_plan *loop) {
    pc_lower *l = loop->l;
    pc_tensors *slices = PC_ARRAY(l->arena, pc_tensors, loop->stacked_count);
    for (int64_t i = 0; i < loop->limit->value.i; i++) {
        loop->plain_body(l, loop->user, pc_int(l->pool, i), loop->state, loop->stacked);
        for (int j = 0; j < loop->stacked_count; j++)
            PC_PUSH(l->arena, slices[j], loop->stacked[j]);
    }
    for (int j = 0; j < loop->stacked_count; j++)
        loop->stacked[j] = pc_emit_join(l, slices[j], 0, true);
}

/* With no iteration to evaluate, planning still gives the stacked outputs their types and shapes. */
static void skip_loop(loop_plan *loop) {
    pc_lower *l = loop->l;
    loop->state = pc_copy(l->arena, loop->state, (size_t)loop->state_count * sizeof(pc_tensor *));
    plan_loop(loop);
    for (int i = 0; i < loop->stacked_count; i++) {
        pc_shape shape = loop->stacked[i]->shape;
        for (int axis = 0; axis < shape.rank; axis++)
            if (!pc_is_const(shape.dims[axis]))
                shape.dims[axis] = pc_int(l->pool, 0);
        loop->stacked[i] = pc_constant(l, loop->stacked[i]->dtype, &shape, NULL);
    }
}

void pc_emit_loop(pc_lower *l, pc_expr count, pc_tensor **state, int state_count, pc_tensor **stacked,
                  int stacked_count, pc_body_fn *body, void *user) {
    loop_plan loop = {l,           count,         pc_bool(l->pool, true), state, stacked,
                      state_count, stacked_count, call_plain_body,        body,  user};
    if (pc_is_int(count, 1) || (l->state->setup.evaluating && count->lo > 0 && pc_is_const(count)))
        unroll_loop(&loop);
    else if (l->state->setup.evaluating && pc_is_const(count))
        skip_loop(&loop);
    else
        plan_loop(&loop);
}

/* ---- Loop ---- */

static bool is_plannable(const pc_item *item) {
    return item->kind == PC_ITEM_TENSOR && item->dtype != PRECAST_STRING;
}

static pc_tensor *planned(pc_lower *l, const pc_item *item) {
    if (!is_plannable(item))
        pc_too_early(l, "its body takes or gives a value that has no planned shape");
    return item->tensor;
}

static const pc_item *scalar_item(pc_lower *l, precast_dtype dtype, pc_expr value) {
    return pc_tensor_item(l->arena, pc_from_host_values(l, dtype, &(pc_shape){0}, &value));
}

/* Returns the body's outputs: the condition, the carried values, the values to stack. */
static const pc_item **lower_iteration(pc_lower *l, const pc_graph *body, pc_expr iteration, const pc_item **carried) {
    const pc_item **inputs = PC_ARRAY(l->arena, const pc_item *, body->inputs.count);
    inputs[0] = scalar_item(l, PRECAST_INT64, iteration);
    inputs[1] = scalar_item(l, PRECAST_BOOL, pc_bool(l->pool, true));
    memcpy(inputs + 2, carried, (size_t)(body->inputs.count - 2) * sizeof(pc_item *));
    return pc_lower_inner(l, body, inputs, iteration);
}

typedef struct loop_node {
    const pc_graph *body;
    int carried_count;
    /* For each carried value: the node that joins it, if it is a list that is stacked instead; otherwise NULL. */
    const pc_node **joins;
} loop_node;

/* The lists come first among what is stacked. */
static pc_expr loop_body(const loop_plan *loop, pc_expr iteration, pc_tensor **state, pc_tensor **stacked) {
    pc_lower *l = loop->l;
    const loop_node *node = loop->user;
    const pc_item **carried = PC_ARRAY(l->arena, const pc_item *, node->carried_count);
    for (int i = 0, next = 0; i < node->carried_count; i++)
        carried[i] = node->joins[i] ? pc_sequence_item(l->arena, PRECAST_UNDEFINED, (pc_tensors){0})
                                    : pc_tensor_item(l->arena, state[next++]);
    const pc_item **outputs = lower_iteration(l, node->body, iteration, carried);
    for (int i = 0; i + 1 < node->body->outputs.count; i++) {
        const pc_item *item = outputs[1 + i];
        if (i < node->carried_count && !node->joins[i])
            *state++ = planned(l, item);
        else if (i < node->carried_count && item->kind == PC_ITEM_SEQUENCE && item->dtype != PRECAST_STRING)
            *stacked++ = item->elements.items[0];
        else
            *stacked++ = planned(l, item);
    }
    return pc_condition_of(l, outputs[0]);
}

/* A loop over sequences is planned if its iterations can be written out. */
static void write_out_loop(void *user) {
    const loop_plan *loop = user;
    const loop_node *node = loop->user;
    pc_lower *l = loop->l;
    const pc_item **carried = l->inputs + 2;
    pc_tensors *slices = PC_ARRAY(l->arena, pc_tensors, loop->stacked_count);
    pc_expr again = loop->enter;
    for (int64_t i = 0;; i++) {
        again = pc_and(again, pc_lt(pc_int(l->pool, i), loop->limit));
        if (pc_is_int(again, 0))
            break;
        if (!pc_is_int(again, 1) || !pc_can_afford_more(l->state) ||
            (i == MAX_UNROLLED_ITERATIONS && !l->state->setup.evaluating))
            pc_too_early(l, "it carries a value that has no planned shape");
        const pc_item **outputs = lower_iteration(l, node->body, pc_int(l->pool, i), carried);
        again = pc_condition_of(l, outputs[0]);
        carried = outputs + 1;
        for (int j = 0; j < loop->stacked_count; j++)
            PC_PUSH(l->arena, slices[j], planned(l, carried[loop->state_count + j]));
    }
    for (int i = 0; i < loop->state_count; i++)
        pc_output_item(l, i, carried[i]);
    for (int j = 0; j < loop->stacked_count; j++) {
        if (!slices[j].count)
            pc_too_early(l, "it stacks the results of no iteration");
        pc_output(l, loop->state_count + j, pc_emit_join(l, slices[j], 0, true));
    }
}

/* Plans the loop with its tensors as the state, and with its lists stacked. */
static void plan_loop_node(loop_plan *loop) {
    pc_lower *l = loop->l;
    const loop_node *node = loop->user;
    pc_tensors state = {0};
    for (int i = 0; i < node->carried_count; i++)
        if (!node->joins[i])
            PC_PUSH(l->arena, state, l->inputs[2 + i]->tensor);
    loop->state = state.items;
    loop->state_count = state.count;
    loop->stacked_count = node->body->outputs.count - 1 - state.count;
    loop->stacked = PC_ARRAY(l->arena, pc_tensor *, loop->stacked_count);
    pc_status status = pc_try_lowering(l->state, plan_loop, loop);
    if (status && pc_is_runtime_failure(status) && !(pc_is_int(loop->enter, 1) && loop->limit->lo > 0)) {
        precast_status_free(status);
        pc_too_early(l, "its body fails if it runs");
    }
    pc_check(status);
    if (loop->ragged && state.count < node->carried_count)
        pc_too_early(l, "it makes a list of tensors whose sizes may differ");
    for (int i = 0; i + 1 < node->body->outputs.count; i++) {
        pc_tensor *y = i < node->carried_count && !node->joins[i] ? *loop->state++ : *loop->stacked++;
        if (i < node->carried_count && node->joins[i])
            y = pc_emit_joined_list(l, node->joins[i], l->inputs[2 + i]->elements, y);
        pc_output(l, i, y);
    }
}

void pc_lower_loop(pc_lower *l) {
    if (pc_input_count(l) < 2)
        pc_invalid(l, "it needs a trip count and a condition, even if they are omitted");
    loop_node node = {pc_attr_graph(l, "body", pc_input_count(l)), pc_input_count(l) - 2};
    loop_plan loop = {.l = l, .state_count = node.carried_count, .body = loop_body, .user = &node};
    loop.stacked_count = node.body->outputs.count - 1 - loop.state_count;
    if (loop.stacked_count < 0)
        pc_invalid(l, "its body must give the condition and %d carried values", loop.state_count);
    pc_tensor *limit = pc_optional_input(l, 0);
    if (limit && !pc_is_integer(limit->dtype))
        pc_invalid(l, "the trip count must be an integer, not %s", precast_dtype_name(limit->dtype));
    loop.limit = limit ? pc_host_value(l, limit) : pc_int(l->pool, INT64_MAX);
    loop.enter = l->inputs[1] ? pc_condition_of(l, l->inputs[1]) : pc_bool(l->pool, true);

    node.joins = PC_ARRAY(l->arena, const pc_node *, node.carried_count);
    bool plannable = !l->state->setup.evaluating, has_lists = false;
    for (int i = 0; i < node.carried_count && plannable; i++) {
        node.joins[i] = pc_input_item(l, 2 + i)->kind == PC_ITEM_SEQUENCE ? pc_join_of_list(l, node.body, i) : NULL;
        plannable = node.joins[i] || is_plannable(l->inputs[2 + i]);
        has_lists |= node.joins[i] != NULL;
    }
    if (has_lists || !plannable) {
        pc_status status = pc_try_lowering(l->state, write_out_loop, &loop);
        if (!status || !plannable || !l->state->late_reason) {
            pc_check(status);
            return;
        }
        precast_status_free(status);
        l->state->late_reason = NULL;
    }
    plan_loop_node(&loop);
}

/* ---- Scan ---- */

typedef struct scan_plan {
    const pc_graph *body;
    int state_count, input_count, output_count;
    pc_tensor **inputs; /* each with the scanned axis first, in the order of the iterations */
    pc_expr row;        /* of the batch, in opset 8 */
} scan_plan;

static int64_t listed(pc_lower *l, const char *name, int index, int count) {
    const pc_attribute *list = pc_attr(l, name, PC_ATTRIBUTE_INTS);
    if (list && list->count != count)
        pc_invalid(l, "'%s' has %d values and needs %d", name, list->count, count);
    return list ? list->ints[index] : 0;
}

static void scan_body(pc_lower *l, void *user, pc_expr iteration, pc_tensor **state, pc_tensor **stacked) {
    const scan_plan *scan = user;
    const pc_item **inputs = PC_ARRAY(l->arena, const pc_item *, scan->body->inputs.count);
    for (int i = 0; i < scan->state_count; i++)
        inputs[i] = pc_tensor_item(l->arena, state[i]);
    for (int i = 0; i < scan->input_count; i++)
        inputs[scan->state_count + i] = pc_tensor_item(l->arena, pc_emit_slice_at(l, scan->inputs[i], 0, iteration));
    pc_expr earlier = scan->row ? pc_mul(scan->row, scan->inputs[0]->shape.dims[0]) : pc_int(l->pool, 0);
    const pc_item **outputs = pc_lower_inner(l, scan->body, inputs, pc_add(earlier, iteration));
    for (int i = 0; i < scan->state_count; i++)
        state[i] = planned(l, outputs[i]);
    for (int i = 0; i < scan->output_count; i++)
        stacked[i] = planned(l, outputs[scan->state_count + i]);
}

/* `outputs` gets the last state and then the stacked values. */
static void emit_scan(pc_lower *l, scan_plan scan, pc_tensor *const *inputs, pc_tensor **outputs) {
    const char *directions = l->opset < 9 ? "directions" : "scan_input_directions";
    scan.inputs = PC_ARRAY(l->arena, pc_tensor *, scan.input_count);
    pc_expr length = NULL;
    for (int i = 0; i < scan.input_count; i++) {
        pc_tensor *x = inputs[scan.state_count + i];
        x = pc_move_axis(l, x, pc_axis(l, listed(l, "scan_input_axes", i, scan.input_count), x->shape.rank), 0);
        scan.inputs[i] = listed(l, directions, i, scan.input_count) ? pc_emit_flip(l, x, 0) : x;
        length =
            pc_require_equal(l, i ? length : x->shape.dims[0], x->shape.dims[0], "the lengths of the scanned inputs");
    }
    memcpy(outputs, inputs, (size_t)scan.state_count * sizeof(pc_tensor *));
    pc_tensor **stacked = outputs + scan.state_count;
    pc_emit_loop(l, length, outputs, scan.state_count, stacked, scan.output_count, scan_body, &scan);
    for (int i = 0; i < scan.output_count; i++) {
        pc_tensor *y =
            listed(l, "scan_output_directions", i, scan.output_count) ? pc_emit_flip(l, stacked[i], 0) : stacked[i];
        stacked[i] =
            pc_move_axis(l, y, 0, pc_axis(l, listed(l, "scan_output_axes", i, scan.output_count), y->shape.rank));
    }
}

/* In opset 8 every input and output has a batch axis in front. */
static void batch_body(pc_lower *l, void *user, pc_expr iteration, pc_tensor **state, pc_tensor **stacked) {
    (void)state;
    scan_plan scan = *(const scan_plan *)user;
    pc_tensor **inputs = PC_ARRAY(l->arena, pc_tensor *, scan.body->inputs.count);
    for (int i = 0; i < scan.body->inputs.count; i++)
        inputs[i] = pc_emit_slice_at(l, scan.inputs[i], 0, iteration);
    scan.row = iteration;
    emit_scan(l, scan, inputs, stacked);
}

void pc_lower_scan(pc_lower *l) {
    int first = l->opset < 9, count = pc_input_count(l) - first;
    int64_t scanned = pc_attr_int(l, "num_scan_inputs", 0);
    if (scanned < 1 || scanned > count)
        pc_invalid(l, "'num_scan_inputs' must be between 1 and %d", count);
    if (first && l->inputs[0])
        pc_unsupported(l, "'sequence_lens' ended with opset 8 and is not supported");
    scan_plan scan = {.body = pc_attr_graph(l, "body", count), .input_count = (int)scanned};
    scan.state_count = count - scan.input_count;
    scan.output_count = scan.body->outputs.count - scan.state_count;
    if (scan.output_count < 0)
        pc_invalid(l, "its body must give %d state values", scan.state_count);

    scan.inputs = PC_ARRAY(l->arena, pc_tensor *, count);
    pc_tensor **outputs = PC_ARRAY(l->arena, pc_tensor *, scan.body->outputs.count);
    pc_expr batch = NULL;
    for (int i = 0; i < count; i++) {
        pc_tensor *x = scan.inputs[i] = planned(l, pc_input_item(l, first + i));
        pc_expr size = first ? x->shape.dims[pc_axis(l, 0, x->shape.rank)] : NULL;
        batch = batch ? pc_require_equal(l, batch, size, "the batch sizes") : size;
    }
    if (first)
        pc_emit_loop(l, batch, outputs, 0, outputs, scan.body->outputs.count, batch_body, &scan);
    else
        emit_scan(l, scan, scan.inputs, outputs);
    for (int i = 0; i < scan.body->outputs.count; i++)
        pc_output(l, i, outputs[i]);
}
