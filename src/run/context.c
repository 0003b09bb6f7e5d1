/* A context's life, and its dealings with the device. */
#include "run/context.h"

#include <string.h>

static void make_frame(precast_context *context, pc_frame *frame, const pc_routine *routine) {
    pc_arena *arena = &context->arena;
    size_t tensors = (size_t)routine->plan->tensors.count;
    frame->symbols = PC_ARRAY(arena, pc_scalar, routine->plan->symbols.count);
    frame->registers = pc_copy(arena, routine->registers.items, (size_t)routine->registers.count * sizeof(pc_scalar));
    /* A swap may be under way, so the addresses of named weights wait for the gate. */
    frame->addresses = PC_ARRAY(arena, void *, tensors);
    for (size_t id = 0; id < tensors; id++)
        if (routine->plan->tensors.items[id] && !routine->plan->tensors.items[id]->weight)
            frame->addresses[id] = routine->constants[id];
    if (context->device && context->device->host_view)
        frame->views = PC_ARRAY(arena, void *, tensors);
    frame->buffers = PC_ARRAY(arena, pc_buffer *, tensors);
    frame->offers = PC_ARRAY(arena, size_t, tensors);
    frame->values = PC_ARRAY(arena, precast_value *, tensors);
    frame->datums = PC_ARRAY(arena, pc_datum, routine->datum_count);
    frame->routine = routine;
}

static void make_arrays(void *user) {
    precast_context *context = user;
    const pc_runner *runner = context->runner;
    const pc_program *program = runner->program;
    pc_arena *arena = &context->arena;
    context->given = PC_ARRAY(arena, precast_tensor, program->inputs.count);
    context->inputs = PC_ARRAY(arena, pc_input, program->inputs.count);
    context->spans = PC_ARRAY(arena, pc_input_span, program->inputs.count);
    context->input_count = program->inputs.count;
    for (int i = 0; i < context->input_count; i++)
        context->spans[i].input = i;
    context->outputs = PC_ARRAY(arena, pc_output, program->outputs.count);
    context->output_count = program->outputs.count;
    context->shadow = PC_ARRAY(arena, pc_scalar, runner->slot_count);
    context->segments = PC_ARRAY(arena, pc_segment_state, runner->segment_count);
    context->operand_tensors = PC_ARRAY(arena, precast_tensor, runner->most_operands);
    context->operand_values = PC_ARRAY(arena, precast_value *, runner->most_operands);
    context->frames = PC_ARRAY(arena, pc_frame, program->plans.count);
    for (int i = 0; i < program->plans.count; i++)
        make_frame(context, &context->frames[i], &runner->routines[i]);
}

static pc_status set_up_device(precast_context *context) {
    const pc_runner *runner = context->runner;
    pc_device *device = context->device;
    PC_TRY(device->create_stream(device, &context->own_stream));
    context->stream = context->own_stream;
    void *memory = NULL;
    PC_TRY(device->allocate(device, PC_MEMORY_PINNED, (size_t)(1 + runner->most_fetched) * sizeof(pc_scalar), &memory));
    context->mailbox = memory;
    context->fault = memory;
    memset(context->fault, 0, PC_FLAGS * sizeof *context->fault);
    PC_TRY(device->allocate(device, PC_MEMORY_DEVICE, (size_t)(1 + runner->slot_count) * sizeof(pc_scalar), &memory));
    context->block = memory;
    return NULL;
}

static pc_status set_up(precast_context *context) {
    const pc_runner *runner = context->runner;
    pc_seat_add(runner->gate, &context->seat);
    PC_TRY(pc_catch(make_arrays, context));
    PC_TRY(pc_memory_create(runner->device, (size_t)runner->options->memory_limit, runner->stats, &context->memory));
    return context->device ? set_up_device(context) : NULL;
}

pc_status pc_context_create(const pc_runner *runner, precast_context **context) {
    *context = NULL;
    precast_context *made = pc_calloc(1, sizeof *made);
    if (!made)
        return pc_out_of_memory();
    made->runner = runner;
    made->device = runner->device;
    made->shapes_changed = true;
    atomic_init(&made->cancelled, false);
    pc_status status = set_up(made);
    if (status)
        pc_context_free(made);
    else
        *context = made;
    return status;
}

/* Leaves the fault flag for a call that can report it. */
static pc_status drain(precast_context *context) {
    if (!context->pending)
        return NULL;
    PC_TRY(context->device->wait(context->device, context->stream));
    context->pending = false;
    pc_count(&context->runner->stats->host_waits, 1);
    return NULL;
}

void pc_context_free(precast_context *context) {
    precast_status_free(drain(context));
    pc_seat_remove(&context->seat, context->device);
    pc_release_results(context);
    pc_release_staged_inputs(context);
    for (int i = 0; i < context->input_count; i++)
        precast_value_release(context->inputs[i].value);
    pc_drop_variants(context);
    pc_drop_counters(context);
    pc_drop_redraws(context);
    pc_drop_trips(context);
    pc_memory_free(context->memory);
    pc_device *device = context->device;
    if (context->own_stream) {
        device->release(device, PC_MEMORY_DEVICE, context->block);
        device->release(device, PC_MEMORY_PINNED, context->mailbox);
        device->destroy_stream(device, context->own_stream);
        for (int i = 0; i < PC_COUNT(context->side_streams) && context->side_streams[i]; i++)
            device->destroy_stream(device, context->side_streams[i]);
    }
    pc_cpu_scratch_free(&context->scratch);
    for (int i = 0; i < PC_COUNT(context->hooks); i++)
        pc_arena_free(&context->hooks[i].arena);
    pc_arena_free(&context->arena);
    pc_free(context);
}

pc_status pc_context_set_stream(precast_context *context, pc_stream *stream) {
    if (!context->device)
        return stream ? pc_error(PRECAST_INVALID_ARGUMENT, "an engine for the CPU has no stream") : NULL;
    if (!stream)
        stream = context->own_stream;
    if (stream != context->stream)
        PC_TRY(drain(context));
    context->stream_is_known |= stream != context->stream && context->unwaited_runs;
    context->stream = stream;
    return NULL;
}

pc_status pc_context_wait(precast_context *context) {
    if (!context->device)
        return NULL;
    if (context->in_capture)
        return pc_error(PRECAST_UNSUPPORTED, "the run must wait for the GPU, which it cannot do in a stream capture");
    PC_TRY(drain(context));
    int32_t index = context->fault[PC_INDEX_FLAG], overflow = context->fault[PC_OVERFLOW_FLAG];
    int runs = context->unwaited_runs;
    context->unwaited_runs = 0;
    if (!index && !overflow)
        return NULL;
    memset(context->fault, 0, PC_FLAGS * sizeof *context->fault);
    /* An overflow may be what has led to the index. */
    return overflow ? pc_report_overflow(context, overflow, runs) : pc_index_error(context, index);
}

pc_status pc_context_trim(precast_context *context) {
    PC_TRY(drain(context));
    pc_release_results(context);
    pc_release_staged_inputs(context);
    pc_drop_variants(context);
    pc_drop_trips(context);
    if (!context->ever_captured)
        pc_drop_counters(context);
    pc_memory_trim(context->memory);
    pc_cpu_scratch_free(&context->scratch);
    return NULL;
}

pc_status pc_check_cancelled(precast_context *context) {
    if (atomic_load_explicit(&context->cancelled, memory_order_relaxed))
        return pc_error(PRECAST_CANCELLED, "the run was cancelled");
    if (!context->heartbeat)
        return NULL;
    const double period = 0.1;
    double now = pc_seconds(), due = context->next_heartbeat;
    if (now < due)
        return NULL;
    context->next_heartbeat = now + period;
    return due ? context->heartbeat(context->heartbeat_user) : NULL;
}

/* ---- Memory ---- */

/* Consumes a failure to get memory, and returns NULL if another attempt may do better. */
static pc_status make_room(precast_context *context, pc_status failure) {
    if (precast_status_code(failure) != PRECAST_OUT_OF_MEMORY || context->in_capture || context->rehearsing)
        return failure;
    precast_status_free(failure);
    PC_TRY(drain(context));
    pc_memory_trim(context->memory);
    return NULL;
}

pc_status pc_acquire(precast_context *context, pc_heap heap, size_t size, pc_buffer **buffer) {
    pc_status status = pc_buffer_acquire(context->memory, heap, size, buffer);
    if (status) {
        PC_TRY(make_room(context, status));
        return pc_buffer_acquire(context->memory, heap, size, buffer);
    }
    if (context->in_capture)
        pc_buffer_pin(*buffer);
    return NULL;
}

pc_status pc_acquire_arena(precast_context *context, pc_place place, size_t size, char **base) {
    pc_status status = pc_memory_arena(context->memory, place, size, base);
    if (!status)
        return NULL;
    PC_TRY(make_room(context, status));
    return pc_memory_arena(context->memory, place, size, base);
}

pc_status pc_transfer(precast_context *context, void *to, pc_place to_place, const void *from, pc_place from_place,
                      size_t size) {
    if (!size)
        return NULL;
    if (context->rehearsing)
        return pc_cannot_rehearse();
    if (to_place == PC_ON_HOST && from_place == PC_ON_HOST) {
        memmove(to, from, size);
        return NULL;
    }
    pc_direction direction = pc_direction_of(to_place == PC_ON_HOST, from_place == PC_ON_HOST);
    context->pending |= !context->in_capture;
    return context->device->copy(context->device, context->stream, direction, to, from, size);
}

/* ---- Messages ---- */

pc_status pc_blame_node(const pc_plan *plan, int node, pc_status status) {
    if (!status || node < 0 || node >= plan->nodes.count)
        return status;
    const pc_node_info *info = &plan->nodes.items[node];
    return pc_annotate(status, "node '%s' (%s)", info->name, info->op_type);
}

pc_status pc_blame(const precast_context *context, const pc_step *step, pc_status status) {
    if (!status || !step->nodes.count)
        return status;
    return pc_blame_node(context->frame->routine->plan, step->nodes.items[step->nodes.count - 1], status);
}

pc_status pc_index_error(const precast_context *context, int32_t fault) {
    const pc_plan *plan = (context->frame ? context->frame : context->frames)->routine->plan;
    return pc_blame_node(plan, fault - 1, pc_error(PRECAST_OUT_OF_RANGE, "%s", pc_check_failure(plan, fault - 1)));
}
