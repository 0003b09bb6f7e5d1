/* Steps that other code carries out: late nodes, and custom operators. */
#include "run/context.h"

static pc_status write_outputs(precast_context *context, const pc_step *step, pc_datum *datums) {
    for (int i = 0; i < step->outputs.count; i++)
        if (step->outputs.items[i])
            PC_TRY(pc_blame(context, step,
                            pc_datum_write(context, step, step->outputs.items[i], &datums[step->inputs.count + i])));
    for (int i = 0; i < step->inputs.count + step->outputs.count; i++)
        pc_datum_release(&datums[i]);
    return NULL;
}

static pc_status notice_cancel(void *user, const pc_node *node, const char *name, precast_value *value) {
    (void)node, (void)name, (void)value;
    return pc_check_cancelled(user);
}

/* Leaves the outputs after the inputs in `operand_values`. `copied` is the bytes of the inputs' copies. */
static pc_status evaluate(precast_context *context, const pc_stage *stage, size_t copied) {
    precast_value **inputs = context->operand_values, **outputs = inputs + stage->tasks->step->inputs.count;
    pc_eval_setup setup = context->runner->eval;
    setup.seed = (int64_t)((uint64_t)context->seed + context->late_calls * (PC_RUN_NUMBER_MASK + 1));
    PC_TRY(pc_memory_late_budget(context->memory, &setup.budget));
    if (!pc_budget_take(setup.budget, copied))
        return pc_out_of_memory();
    pc_status status = pc_eval_model(stage->tasks->model, &setup, inputs, outputs, notice_cancel, context);
    pc_budget_give(setup.budget, copied);
    return status;
}

pc_status pc_run_late(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    pc_datum *datums = &context->frame->datums[stage->first_datum];
    size_t copied = 0;
    for (int i = 0; i < step->inputs.count; i++) {
        datums[i] = pc_datum_read(context, step->inputs.items[i]);
        /* The limit leaves out the weights. */
        copied += datums[i].value || step->inputs.items[i]->storage == PC_CONSTANT ? 0 : pc_datum_bytes(&datums[i]);
        PC_TRY(pc_datum_box(context, &datums[i]));
        context->operand_values[i] = datums[i].value;
    }
    context->late_calls++;
    pc_status status = evaluate(context, stage, copied);
    bool shares_limit = !context->device && context->runner->options->memory_limit;
    if (precast_status_code(status) == PRECAST_OUT_OF_MEMORY && shares_limit) {
        precast_status_free(status);
        pc_memory_trim(context->memory);
        status = evaluate(context, stage, copied);
    }
    PC_TRY(pc_memory_explain_late(context->memory, status));
    for (int i = step->inputs.count; i < step->inputs.count + step->outputs.count; i++)
        datums[i] = pc_datum_of_value(context->operand_values[i]);
    return write_outputs(context, step, datums);
}

/* ---- Custom operators ---- */

typedef struct custom_call {
    const precast_custom_op *op;
    precast_call call;
} custom_call;

static pc_status launch_custom(void *user) {
    const custom_call *c = user;
    return c->op->launch(c->op->user, &c->call);
}

static pc_status gather_inputs(precast_context *context, const pc_step *step, pc_place place, pc_datum *datums) {
    for (int i = 0; i < step->inputs.count; i++) {
        datums[i] = (pc_datum){.tensor = {.device = PRECAST_HOST}};
        if (!step->inputs.items[i])
            continue;
        datums[i] = pc_datum_read(context, step->inputs.items[i]);
        if (pc_datum_is_numeric(&datums[i]))
            PC_TRY(pc_datum_move(context, &datums[i], place));
        else if (place == PC_ON_DEVICE || datums[i].tensor.dtype != PRECAST_STRING || datums[i].value->count)
            return pc_error(PRECAST_UNSUPPORTED, "input %d of a custom operator must be a tensor", i);
    }
    return NULL;
}

static pc_status make_outputs(precast_context *context, const custom_call *c, pc_place place, pc_datum *datums) {
    precast_tensor *tensors = context->operand_tensors;
    size_t inputs = c->call.input_count, count = inputs + c->call.output_count;
    for (size_t i = 0; i < count; i++) {
        tensors[i] = i < inputs ? datums[i].tensor : (precast_tensor){.device = PRECAST_HOST};
        tensors[i].data = NULL;
    }
    PC_TRY(c->op->shape(c->op->user, &c->call));
    for (size_t i = inputs; i < count; i++) {
        datums[i].tensor = tensors[i];
        if (tensors[i].dtype == PRECAST_STRING)
            return pc_error(PRECAST_UNSUPPORTED, "a custom operator cannot give strings");
        PC_TRY(pc_annotate(pc_datum_allocate(context, &datums[i], (pc_heap)place), "output %zu", i - inputs));
    }
    for (size_t i = 0; i < count; i++)
        tensors[i] = datums[i].tensor;
    return NULL;
}

static pc_status call_custom(precast_context *context, const pc_task *task, pc_datum *datums) {
    const pc_step *step = task->step;
    const pc_plan *plan = context->frame->routine->plan;
    pc_device *device = context->device;
    bool launches = step->place == PC_ON_DEVICE && task->custom->launch && device->call;
    if (!launches && !task->custom->compute)
        return pc_error(PRECAST_UNSUPPORTED, "the custom operator has no function for the host");
    pc_place place = launches ? PC_ON_DEVICE : PC_ON_HOST;
    custom_call c = {task->custom,
                     {.size = sizeof(precast_call),
                      .node = step->nodes.count ? plan->nodes.items[step->nodes.items[0]].name : "",
                      .attributes = step->custom.attributes,
                      .inputs = context->operand_tensors,
                      .input_count = (size_t)step->inputs.count,
                      .outputs = context->operand_tensors + step->inputs.count,
                      .output_count = (size_t)step->outputs.count}};
    PC_TRY(gather_inputs(context, step, place, datums));
    PC_TRY(make_outputs(context, &c, place, datums));
    if (!launches)
        return c.op->compute(c.op->user, &c.call);
    c.call.stream = context->stream;
    context->pending |= !context->in_capture;
    return device->call(device, launch_custom, &c);
}

pc_status pc_run_custom(precast_context *context, const pc_stage *stage) {
    pc_datum *datums = &context->frame->datums[stage->first_datum];
    PC_TRY(pc_blame(context, stage->tasks->step, call_custom(context, stage->tasks, datums)));
    return write_outputs(context, stage->tasks->step, datums);
}
