/* Running a body stage by stage, with its ifs and loops. */
#include <string.h>

#include "run/context.h"

#define MOST_AHEAD ((size_t)256 << 20) /* bytes that a stack takes for iterations to come */

static pc_datum *datums_of(const precast_context *context, const pc_stage *stage) {
    return &context->frame->datums[stage->first_datum];
}

static pc_status write_all(precast_context *context, const pc_step *step, const pc_tensors *tensors, pc_datum *datums) {
    for (int i = 0; i < tensors->count; i++) {
        if (tensors->items[i])
            PC_TRY(pc_blame(context, step, pc_datum_write(context, step, tensors->items[i], &datums[i])));
        pc_datum_release(&datums[i]);
    }
    return NULL;
}

static pc_status run_copy(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    pc_datum *datum = datums_of(context, stage);
    *datum = pc_datum_read(context, step->inputs.items[0]);
    return pc_datum_write(context, step, step->outputs.items[0], datum);
}

/* ---- If ---- */

const pc_body *pc_taken_branch(const precast_context *context, const pc_stage *stage) {
    const pc_frame *frame = context->frame;
    (void)pc_formulas_update(&stage->formulas, frame->symbols, frame->registers);
    return stage->bodies[frame->registers[stage->tasks->condition].i ? 0 : 1];
}

static pc_status run_if(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    const pc_body *body = pc_taken_branch(context, stage);
    PC_TRY(pc_run_body(context, body));
    pc_datum *results = datums_of(context, stage);
    for (int i = 0; i < step->outputs.count; i++)
        results[i] = pc_datum_read(context, body->block->results.items[i]);
    pc_release_tensors(context->frame, &body->releases);
    return write_all(context, step, &step->outputs, results);
}

/* ---- Loop ---- */

static pc_status start_stack(pc_datum *stack, const pc_datum *item) {
    if (!pc_datum_is_numeric(item) || item->tensor.rank == PRECAST_MAX_RANK)
        return pc_error(PRECAST_UNSUPPORTED, "only numeric tensors of a rank below %d can be stacked",
                        PRECAST_MAX_RANK);
    stack->tensor = (precast_tensor){.dtype = item->tensor.dtype, .rank = item->tensor.rank + 1};
    memcpy(stack->tensor.shape + 1, item->tensor.shape, (size_t)item->tensor.rank * sizeof(int64_t));
    return NULL;
}

static pc_status check_stackable(const pc_datum *stack, const pc_datum *item) {
    const precast_tensor *all = &stack->tensor, *one = &item->tensor;
    if (pc_datum_is_numeric(item) && one->dtype == all->dtype && one->rank == all->rank - 1 &&
        !memcmp(one->shape, all->shape + 1, (size_t)one->rank * sizeof(int64_t)))
        return NULL;
    return pc_error(PRECAST_INVALID_ARGUMENT,
                    "one iteration gave the shape %s and a later one %s, so they do not stack",
                    pc_format_shape(all->rank - 1, all->shape + 1).text, pc_format_shape(one->rank, one->shape).text);
}

/* Makes room for an item of `size` bytes, and for as many of the `expected` further ones as is safe.
 * The room at least doubles, so each element moves at most twice on average. */
static pc_status make_room(precast_context *context, pc_datum *stack, pc_place place, size_t size, int64_t expected) {
    size_t used = pc_datum_bytes(stack);
    if (stack->buffer && used + size <= stack->buffer->size)
        return NULL;
    size_t ahead = size ? PC_MIN((size_t)expected, MOST_AHEAD / size) * size : 0;
    pc_buffer *old = stack->buffer, *larger = NULL;
    PC_TRY(pc_acquire(context, (pc_heap)place, used + size + PC_MAX(used, ahead), &larger));
    pc_status status = pc_transfer(context, larger->data, place, stack->tensor.data, place, used);
    pc_buffer_release(old);
    stack->buffer = larger;
    stack->tensor.data = larger->data;
    stack->tensor.device = pc_ordinal_of(context, place);
    return status;
}

static pc_status push(precast_context *context, pc_datum *stack, pc_place place, const pc_datum *item,
                      int64_t expected) {
    PC_TRY(stack->buffer ? check_stackable(stack, item) : start_stack(stack, item));
    size_t size = pc_datum_bytes(item);
    PC_TRY(make_room(context, stack, place, size, expected));
    char *top = (char *)stack->tensor.data + pc_datum_bytes(stack);
    stack->tensor.shape[0]++;
    if (item->tensor.data == top)
        return NULL;
    pc_place from = pc_place_of(&item->tensor);
    PC_TRY(pc_transfer(context, top, place, item->tensor.data, from, size));
    return from == PC_ON_DEVICE && place == PC_ON_HOST ? pc_context_wait(context) : NULL;
}

/* Lets the next iteration's kernel write its result straight onto the stack. */
static void offer_top(pc_frame *frame, const pc_datum *stack, const pc_tensor *result) {
    if (!stack->buffer || frame->buffers[result->id] || pc_place_of(&stack->tensor) != result->place)
        return;
    size_t used = pc_datum_bytes(stack), size = used / (size_t)stack->tensor.shape[0];
    if (!size || used % 16 || used + size > stack->buffer->size)
        return;
    stack->buffer->references++;
    frame->buffers[result->id] = stack->buffer;
    frame->addresses[result->id] = (char *)stack->tensor.data + used;
    frame->offers[result->id] = size;
}

/* What a stacked output is after no iteration. */
static pc_status empty_stack(precast_context *context, const pc_step *step, const pc_tensor *output, pc_datum *stack) {
    pc_frame *frame = context->frame;
    stack->tensor = (precast_tensor){.dtype = output->dtype, .rank = 1};
    if (output->storage != PC_BOXED) {
        stack->tensor.rank = output->shape.rank;
        for (int axis = 1; axis < output->shape.rank; axis++) {
            pc_expr dim = output->shape.dims[axis];
            bool bound = dim->op == PC_SYMBOL && frame->routine->definers[dim->value.i] == step;
            stack->tensor.shape[axis] = bound ? 0 : pc_value_of(frame, dim).i;
        }
    }
    return pc_datum_allocate(context, stack, (pc_heap)output->place);
}

/* The loop's datums are its outputs so far, and then one for a result on its way to a stack.
 * `expected` more iterations are sure to follow. */
static pc_status iterate(precast_context *context, const pc_stage *stage, int64_t expected, bool *again) {
    const pc_step *step = stage->tasks->step;
    const pc_loop *loop = &step->loop;
    pc_datum *datums = datums_of(context, stage), *item = &datums[step->outputs.count];
    PC_TRY(pc_check_cancelled(context));
    PC_TRY(write_all(context, step, &loop->parameters, datums));
    for (int i = loop->parameters.count; i < step->outputs.count; i++)
        if (stage->bodies[0]->computed[i])
            offer_top(context->frame, &datums[i], loop->body.results.items[i]);
    PC_TRY(pc_run_body(context, stage->bodies[0]));
    *again = pc_value_of(context->frame, loop->again).i;
    for (int i = 0; i < step->outputs.count; i++) {
        const pc_tensor *result = loop->body.results.items[i], *output = step->outputs.items[i];
        if (i < loop->parameters.count) {
            datums[i] = pc_datum_read(context, result);
        } else if (output) {
            *item = pc_datum_read(context, result);
            PC_TRY(pc_blame(context, step, push(context, &datums[i], output->place, item, expected)));
            pc_datum_release(item);
        }
    }
    pc_release_tensors(context->frame, &stage->bodies[0]->releases);
    return NULL;
}

static pc_status run_loop(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    const pc_loop *loop = &step->loop;
    pc_frame *frame = context->frame;
    pc_datum *datums = datums_of(context, stage);
    for (int i = 0; i < loop->parameters.count; i++)
        datums[i] = pc_datum_read(context, step->inputs.items[i]);
    int64_t limit = pc_value_of(frame, loop->limit).i, done = 0;
    for (bool again = pc_value_of(frame, loop->enter).i; again && done < limit; done++) {
        if (loop->iteration && loop->iteration->op == PC_SYMBOL)
            frame->symbols[loop->iteration->value.i].i = done;
        PC_TRY(iterate(context, stage, pc_is_int(loop->again, 1) ? limit - done - 1 : 0, &again));
    }
    for (int i = loop->parameters.count; !done && i < step->outputs.count; i++)
        if (step->outputs.items[i])
            PC_TRY(empty_stack(context, step, step->outputs.items[i], &datums[i]));
    return write_all(context, step, &step->outputs, datums);
}

/* ---- Bodies ---- */

static pc_status run_directed(precast_context *context, const pc_stage *stage) {
    switch (stage->kind) {
    case PC_STEP_REQUIRE:
        return pc_run_requirements(context, stage);
    case PC_STEP_FETCH:
        return pc_run_fetches(context, stage);
    case PC_STEP_COPY:
        return run_copy(context, stage);
    case PC_STEP_IF:
        return run_if(context, stage);
    case PC_STEP_LOOP:
        return run_loop(context, stage);
    case PC_STEP_LATE:
        return pc_run_late(context, stage);
    default:
        return pc_run_custom(context, stage);
    }
}

static pc_status run_timed(precast_context *context, const pc_stage *stage) {
    if (!context->profiler || stage->bodies[0] || stage->kind == PC_STEP_REQUIRE)
        return run_directed(context, stage);
    double start = pc_seconds();
    PC_TRY(run_directed(context, stage));
    PC_TRY(pc_context_wait(context));
    pc_profile_stage(context, stage, 1e6 * (pc_seconds() - start));
    return NULL;
}

static pc_status run_stage(precast_context *context, const pc_stage *stage) {
    if (stage->kind == PC_STEP_MAP)
        return pc_run_segment(context, stage);
    if (context->hooked)
        PC_TRY(pc_show_stage(context, stage, PRECAST_HOOK_INPUT));
    PC_TRY(run_timed(context, stage));
    return context->hooked ? pc_show_stage(context, stage, PRECAST_HOOK_OUTPUT) : NULL;
}

pc_status pc_run_body(precast_context *context, const pc_body *body) {
    for (int i = 0; i < body->stages.count; i++) {
        const pc_stage *stage = &body->stages.items[i];
        PC_TRY(pc_check_cancelled(context));
        PC_TRY(run_stage(context, stage));
        pc_release_tensors(context->frame, &stage->releases);
    }
    return NULL;
}
