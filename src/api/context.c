/* The public functions of contexts: they check their arguments, and src/run does the work. */
#include "run/context.h"
#include "api/engine.h"
#include "capture/capture.h"

static pc_status check_idle(const precast_context *context) {
    if (!context)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the context is NULL");
    if (context->busy)
        return pc_error(PRECAST_INVALID_ARGUMENT,
                        "the context is in a run, so a hook or a custom operator cannot use it");
    return NULL;
}

static pc_status check_index(size_t index, int count, const char *role) {
    if (index < (size_t)count)
        return NULL;
    return pc_error(PRECAST_INVALID_ARGUMENT, "there is no %s %zu: the model has %d", role, index, count);
}

precast_status *precast_context_create(precast_engine *engine, precast_context **context) {
    *context = NULL;
    if (!engine)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the engine is NULL");
    PC_TRY(pc_context_create(engine->runner, context));
    (*context)->engine = pc_engine_retain(engine);
    return NULL;
}

void precast_context_free(precast_context *context) {
    if (!context)
        return;
    precast_engine *engine = context->engine;
    pc_context_free(context);
    precast_engine_free(engine);
}

precast_status *precast_context_set_stream(precast_context *context, void *stream) {
    PC_TRY(check_idle(context));
    return pc_context_set_stream(context, stream);
}

void *precast_context_stream(const precast_context *context) {
    ((precast_context *)context)->stream_is_known |= context->stream == context->own_stream;
    return context->stream;
}

precast_status *precast_set_input(precast_context *context, size_t index, const precast_tensor *tensor) {
    PC_TRY(check_idle(context));
    PC_TRY(check_index(index, context->input_count, "input"));
    return pc_bind_input(context, (int)index, tensor);
}

precast_status *precast_set_input_value(precast_context *context, size_t index, precast_value *value) {
    PC_TRY(check_idle(context));
    PC_TRY(check_index(index, context->input_count, "input"));
    return pc_bind_input_value(context, (int)index, value);
}

precast_status *precast_set_output(precast_context *context, size_t index, void *data, size_t capacity,
                                   int32_t device) {
    PC_TRY(check_idle(context));
    PC_TRY(check_index(index, context->output_count, "output"));
    return pc_bind_output(context, (int)index, data, capacity, device);
}

static pc_status run(precast_context *context, bool wait) {
    PC_TRY(check_idle(context));
    pc_enter_gate(context);
    context->next_heartbeat = 0;
    pc_watched_run watched = pc_capture_before_run(context->engine->capture, context);
    pc_status status = pc_run_request(context, wait);
    pc_capture_after_run(&watched, status);
    return pc_leave_gate(context, status);
}

precast_status *precast_run(precast_context *context) {
    return run(context, true);
}

precast_status *precast_enqueue(precast_context *context) {
    return run(context, false);
}

precast_status *precast_profile(precast_context *context, char **json) {
    *json = NULL;
    PC_TRY(check_idle(context));
    pc_enter_gate(context);
    return pc_leave_gate(context, pc_profile_request(context, json));
}

precast_status *precast_wait(precast_context *context) {
    PC_TRY(check_idle(context));
    /* It may repeat a run. */
    pc_enter_gate(context);
    return pc_leave_gate(context, pc_wait_for_requests(context));
}

precast_status *precast_poll(precast_context *context) {
    PC_TRY(check_idle(context));
    for (int i = 0; context->device && i < PC_FLAGS; i++)
        if (((volatile int32_t *)context->fault)[i])
            return precast_wait(context);
    return NULL;
}

void precast_cancel(precast_context *context) {
    if (context)
        atomic_store(&context->cancelled, true);
}

precast_status *precast_set_heartbeat(precast_context *context, precast_heartbeat_fn *heartbeat, void *user) {
    PC_TRY(check_idle(context));
    context->heartbeat = heartbeat;
    context->heartbeat_user = user;
    return NULL;
}

static pc_status check_result(const precast_context *context, size_t index) {
    PC_TRY(check_idle(context));
    PC_TRY(check_index(index, context->output_count, "output"));
    return context->has_results ? NULL
                                : pc_error(PRECAST_INVALID_ARGUMENT, "the context has no outputs until a run succeeds");
}

precast_status *precast_get_output(precast_context *context, size_t index, precast_tensor *tensor) {
    PC_TRY(check_result(context, index));
    const pc_datum *result = &context->outputs[index].result;
    if (result->value && result->value->kind != PRECAST_TENSOR)
        return pc_error(PRECAST_INVALID_ARGUMENT, "output '%s' is no tensor; use precast_take_output",
                        context->runner->program->outputs.items[index].name);
    *tensor = result->tensor;
    context->results_seen |= !context->outputs[index].data;
    return NULL;
}

precast_status *precast_take_output(precast_context *context, size_t index, precast_value **value) {
    *value = NULL;
    PC_TRY(check_result(context, index));
    context->results_seen |= !context->outputs[index].data;
    return pc_take_output(context, (int)index, value);
}

precast_status *precast_prepare(precast_context *context, const precast_tensor *inputs) {
    PC_TRY(check_idle(context));
    if (!inputs && context->input_count)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the list of inputs is NULL");
    pc_enter_gate(context);
    return pc_leave_gate(context, pc_prepare_request(context, inputs));
}

precast_status *precast_trim(precast_context *context) {
    PC_TRY(check_idle(context));
    return pc_context_trim(context);
}

precast_status *precast_set_hook(precast_context *context, precast_hook_point point, precast_hook_fn *hook, void *user,
                                 const char *const *names, size_t name_count) {
    PC_TRY(check_idle(context));
    if (point != PRECAST_HOOK_INPUT && point != PRECAST_HOOK_OUTPUT)
        return pc_error(PRECAST_INVALID_ARGUMENT, "%d is no hook point", (int)point);
    return pc_set_hook(context, point, hook, user, names, name_count);
}
