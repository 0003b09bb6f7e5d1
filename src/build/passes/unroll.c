/* A counted loop of kernels runs many iterations in each graph, so that the host is not what its kernels wait for.
 *
 * The loop becomes two. The first has a body of several iterations, and the second takes those that are left over.
 * This comes after fusion, so the copies of a step differ only in their tensors and share one kernel. */
#include "build/passes/loop.h"

enum { MOST_COPIES = 32, MOST_STEPS = 128 }; /* in the new body */

typedef struct unrolling {
    pc_pass *pass;
    pc_step *loop;
    int copies;
    pc_expr count;       /* of all iterations */
    pc_tensors from, to; /* the body's tensors, and what stands for them in the current copy */
} unrolling;

static bool binds(const pc_step *loop, pc_expr symbol) {
    for (int i = 0; i < loop->symbols.count; i++)
        if (loop->symbols.items[i] == symbol)
            return true;
    return false;
}

/* No run lasts for more iterations than a dim can count. */
static pc_expr count_of(const pc_step *loop) {
    pc_expr zero = pc_like(loop->loop.limit, 0);
    return pc_select(loop->loop.enter, pc_min(pc_max(loop->loop.limit, zero), pc_int(zero->pool, PC_MAX_DIM)), zero);
}

static bool keeps_its_shape(pc_pass *pass, const pc_step *loop, const pc_tensor *tensor) {
    for (int axis = 0; axis < tensor->shape.rank; axis++) {
        pc_exprs symbols = pc_find_all(pass, tensor->shape.dims[axis], PC_SYMBOL);
        for (int i = 0; i < symbols.count; i++)
            if (binds(loop, symbols.items[i]))
                return false;
    }
    return tensor->storage != PC_BOXED && !tensor->pinned && tensor->shape.rank + 2 <= PRECAST_MAX_RANK;
}

static bool can_unroll(pc_pass *pass, const pc_step *loop) {
    if (loop->kind != PC_STEP_LOOP || !pc_is_int(loop->loop.again, true) || !loop->loop.iteration ||
        loop->loop.iteration->op != PC_SYMBOL || count_of(loop)->hi < 2)
        return false;
    const pc_block *body = &loop->loop.body;
    for (int i = 0; i < body->steps.count; i++) {
        const pc_step *step = body->steps.items[i];
        const pc_tensors writes = pc_step_writes(pass->arena, step);
        if (pc_is_kernel(step) ? pc_step_matches(pass, step, &pass->options->exclude_ops) != NULL
                               : step->kind != PC_STEP_REQUIRE)
            return false;
        for (int j = 0; j < writes.count; j++)
            if (!keeps_its_shape(pass, loop, writes.items[j]))
                return false;
    }
    for (int i = 0; i < loop->outputs.count; i++) {
        const pc_tensor *result = body->results.items[i], *output = loop->outputs.items[i];
        if (!output || output->storage == PC_BOXED || !keeps_its_shape(pass, loop, result) ||
            (i < loop->inputs.count && (loop->inputs.items[i]->storage == PC_BOXED ||
                                        !keeps_its_shape(pass, loop, loop->loop.parameters.items[i]))))
            return false;
    }
    return body->steps.count > 0 && 2 * body->steps.count <= MOST_STEPS;
}

/* A short loop needs no second one, and nor does one whose count is a multiple of the copies. */
static int count_copies(const pc_step *loop, pc_expr count) {
    const int most = (int)PC_MIN(PC_MIN(MOST_STEPS / loop->loop.body.steps.count, MOST_COPIES), count->hi);
    for (int copies = most; pc_is_const(count) && 2 * copies > most; copies--)
        if (count->value.i % copies == 0)
            return copies;
    return PC_MAX(most / 2, 2); /* since half as many are left over on average */
}

/* ---- Copies ---- */

static pc_tensor *twin_of(pc_pass *pass, const pc_tensor *tensor) {
    pc_tensor *twin = pc_plan_tensor(pass->plan, tensor->dtype, &tensor->shape);
    twin->model_dtype = tensor->model_dtype;
    twin->overflow_blame = tensor->overflow_blame;
    twin->name = tensor->name;
    return twin;
}

static pc_tensor *in_copy(const unrolling *u, pc_tensor *tensor) {
    for (int i = 0; i < u->from.count; i++)
        if (u->from.items[i] == tensor)
            return u->to.items[i];
    return tensor;
}

static pc_tensor *define(unrolling *u, pc_tensor *tensor, pc_tensor *stand_in) {
    PC_PUSH(u->pass->arena, u->from, tensor);
    PC_PUSH(u->pass->arena, u->to, stand_in);
    return stand_in;
}

static pc_expr replace_symbol(void *user, pc_expr x) {
    const pc_expr *pair = user;
    return x == pair[0] ? pair[1] : x;
}

/* The bound never acts. It keeps the number whole, where a sum would put its constant into each kernel's source. */
static void set_iteration(const unrolling *u, pc_step *step, pc_expr number) {
    pc_expr last = pc_max(pc_addi(u->count, -1), pc_int(u->pass->pool, 0));
    pc_rewrite_step(step, PC_HAS_SYMBOL, replace_symbol, (pc_expr[]){u->loop->loop.iteration, pc_min(number, last)});
}

static pc_step *copy_step(unrolling *u, const pc_step *step, pc_expr number) {
    pc_pass *pass = u->pass;
    pc_step *copy = pc_step_clone(pass->plan, step);
    const pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
    for (int i = 0; i < reads.count; i++)
        if (in_copy(u, reads.items[i]) != reads.items[i])
            pc_redirect_reads(pass, copy, reads.items[i], in_copy(u, reads.items[i]));
    const pc_tensors writes = pc_step_writes(pass->arena, step);
    for (int i = 0; i < writes.count; i++)
        define(u, writes.items[i], twin_of(pass, writes.items[i]));
    for (int i = 0; i < copy->outputs.count; i++)
        copy->outputs.items[i] = in_copy(u, copy->outputs.items[i]);
    for (int i = 0; i < copy->stores.count; i++)
        copy->stores.items[i].tensor = in_copy(u, copy->stores.items[i].tensor);
    set_iteration(u, copy, number);
    return copy;
}

/* ---- Stacks ---- */

/* The element of whichever of `count` tensors the first index names, counting from `first`. */
static pc_expr stacked_element(pc_pass *pass, pc_tensor *const *tensors, int first, int count, const pc_index *at,
                               pc_expr guard) {
    if (count == 1)
        return pc_read_if(pass->plan, tensors[first], at->at + 1, guard);
    pc_expr early = pc_lt(at->at[0], pc_int(pass->pool, first + count / 2));
    return pc_select(
        early, stacked_element(pass, tensors, first, count / 2, at, pc_and(guard, early)),
        stacked_element(pass, tensors, first + count / 2, count - count / 2, at, pc_and(guard, pc_not(early))));
}

/* Has the long body stack its copies of a result, and gives the output that stacks those in turn. */
static pc_tensor *stack_copies(const unrolling *u, pc_step *rounds, const pc_tensors *copies, pc_steps *body) {
    pc_pass *pass = u->pass;
    const precast_dtype dtype = copies->items[0]->dtype;
    pc_shape shape = pc_with_first_axis(pc_int(pass->pool, u->copies), &copies->items[0]->shape);
    const pc_index at = pc_index_of_domain(&shape);
    pc_tensor *stack = pc_plan_tensor(pass->plan, dtype, &shape);
    pc_expr element = stacked_element(pass, copies->items, 0, u->copies, &at, pc_bool(pass->pool, true));
    pc_add_nodes(pass, pc_add_map(pass, body, stack, element), rounds);
    PC_PUSH(pass->plan->arena, rounds->loop.body.results, stack);
    shape = pc_with_first_axis(rounds->loop.limit, &shape);
    return pc_plan_tensor(pass->plan, dtype, &shape);
}

/* Writes the loop's own output from the stacks of the two loops. `rest` may be NULL. */
static void join_stacks(const unrolling *u, pc_tensor *output, const pc_tensor *rounds, const pc_tensor *rest,
                        pc_steps *steps) {
    pc_pass *pass = u->pass;
    pc_index at = pc_index_of_domain(&output->shape), round = PC_INDEX(pc_divi(at.at[0], u->copies));
    for (int axis = 0; axis < output->shape.rank; axis++)
        round.at[axis + 1] = axis ? at.at[axis] : pc_modi(at.at[0], u->copies);
    pc_expr done = pc_muli(rounds->shape.dims[0], u->copies);
    pc_expr early = rest ? pc_lt(at.at[0], done) : pc_bool(pass->pool, true);
    pc_expr value = pc_read_if(pass->plan, rounds, round.at, early);
    at.at[0] = pc_sub(at.at[0], done);
    if (rest)
        value = pc_select(early, value, pc_read_if(pass->plan, rest, at.at, pc_not(early)));
    pc_add_nodes(pass, pc_add_map(pass, steps, output, value), u->loop);
}

/* ---- The two loops ---- */

static pc_step *make_rounds(unrolling *u) {
    pc_pass *pass = u->pass;
    pc_plan *plan = pass->plan;
    const pc_step *loop = u->loop;
    const pc_block *body = &loop->loop.body;
    const int carried = loop->inputs.count;
    pc_step *rounds = pc_step_create(plan, PC_STEP_LOOP);
    pc_expr always = pc_bool(pass->pool, true);
    pc_expr round =
        pc_plan_symbol(plan, plan->symbols.items[loop->loop.iteration->value.i].name, PC_INT, 0, PC_MAX_DIM);
    rounds->loop = (pc_loop){pc_divi(u->count, u->copies), always, always, round};
    PC_PUSH(plan->arena, rounds->symbols, round);
    pc_add_nodes(pass, rounds, loop);

    pc_tensors *results = PC_ARRAY(pass->arena, pc_tensors, body->results.count);
    for (int i = 0; i < carried; i++) {
        PC_PUSH(plan->arena, rounds->inputs, loop->inputs.items[i]);
        PC_PUSH(plan->arena, rounds->loop.parameters, twin_of(pass, loop->loop.parameters.items[i]));
        PC_PUSH(pass->arena, results[i], rounds->loop.parameters.items[i]);
    }
    pc_steps steps = {0};
    for (int copy = 0; copy < u->copies; copy++) {
        u->from.count = u->to.count = 0;
        for (int i = 0; i < carried; i++)
            define(u, loop->loop.parameters.items[i], results[i].items[copy]);
        for (int i = 0; i < body->steps.count; i++)
            PC_PUSH(pass->arena, steps, copy_step(u, body->steps.items[i], pc_addi(pc_muli(round, u->copies), copy)));
        for (int i = 0; i < body->results.count; i++)
            PC_PUSH(pass->arena, results[i], in_copy(u, body->results.items[i]));
    }
    for (int i = 0; i < body->results.count; i++) {
        if (i < carried)
            PC_PUSH(plan->arena, rounds->loop.body.results, results[i].items[u->copies]);
        pc_tensor *output =
            i < carried ? twin_of(pass, loop->outputs.items[i]) : stack_copies(u, rounds, &results[i], &steps);
        PC_PUSH(plan->arena, rounds->outputs, output);
    }
    pc_set_steps(pass, &rounds->loop.body, &steps);
    return rounds;
}

/* The first dims of stacks that a loop used to bind, and the counts that they are. */
typedef struct known_counts {
    pc_exprs symbols, values;
} known_counts;

static void unroll(pc_pass *pass, pc_step *loop, known_counts *known, pc_steps *steps) {
    pc_expr zero = pc_int(pass->pool, 0), count = count_of(loop);
    unrolling u = {pass, loop, count_copies(loop, count), count};
    pc_step *rounds = make_rounds(&u);
    pc_expr left = pc_modi(count, u.copies);
    const int carried = loop->inputs.count;
    PC_PUSH(pass->arena, *steps, rounds);
    if (left != zero)
        PC_PUSH(pass->arena, *steps, loop);
    for (int i = 0; i < loop->loop.body.steps.count; i++)
        set_iteration(&u, loop->loop.body.steps.items[i], pc_add(pc_sub(count, left), loop->loop.iteration));
    loop->loop.limit = left;
    loop->loop.enter = pc_bool(pass->pool, true);
    for (int i = 0; i < carried; i++) {
        loop->inputs.items[i] = rounds->outputs.items[i];
        rounds->outputs.items[i]->name = NULL;
        if (left == zero)
            rounds->outputs.items[i] = loop->outputs.items[i];
    }
    for (int i = carried; i < loop->outputs.count; i++) {
        pc_tensor *output = loop->outputs.items[i];
        if (binds(loop, output->shape.dims[0])) {
            PC_PUSH(pass->arena, known->symbols, output->shape.dims[0]);
            PC_PUSH(pass->arena, known->values, count);
        }
        pc_shape shape = pc_with_first_axis(left, &loop->loop.body.results.items[i]->shape);
        loop->outputs.items[i] = pc_plan_tensor(pass->plan, output->dtype, &shape);
        join_stacks(&u, output, rounds->outputs.items[i], left != zero ? loop->outputs.items[i] : NULL, steps);
    }
}

static void unroll_in_block(pc_pass *pass, pc_block *block, known_counts *known) {
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_block *nested[2];
        for (int j = 0, count = pc_step_blocks(step, nested); j < count; j++)
            unroll_in_block(pass, nested[j], known);
        if (can_unroll(pass, step))
            unroll(pass, step, known, &steps);
        else
            PC_PUSH(pass->arena, steps, step);
    }
    pc_set_steps(pass, block, &steps);
}

void pc_unroll_loops(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    known_counts known = {0};
    unroll_in_block(pass, &pass->plan->main, &known);
    pc_define_symbols(pass, known.symbols, known.values);
}
