/* The host's scalars: fetching them from tensors, and what a plan requires of them. */
#include <inttypes.h>
#include <string.h>

#include "run/context.h"

/* ---- Fetches ---- */

static const char *element_address(const pc_frame *frame, const pc_step *step, int i) {
    const pc_tensor *tensor = step->inputs.items[i];
    return (const char *)frame->addresses[tensor->id] +
           (size_t)step->fetch.offsets.items[i] * precast_dtype_size(tensor->dtype);
}

/* How many of a step's values from `first` on lie side by side in one tensor. */
static int run_length(const pc_step *step, int first) {
    int length = 1;
    while (first + length < step->symbols.count && step->inputs.items[first + length] == step->inputs.items[first] &&
           step->fetch.offsets.items[first + length] == step->fetch.offsets.items[first] + length)
        length++;
    return length;
}

static pc_status define(precast_context *context, const pc_step *step, int i, pc_scalar value) {
    pc_expr symbol = step->symbols.items[i];
    if (symbol->type == PC_INT && (value.i < symbol->lo || value.i > symbol->hi))
        return pc_blame(context, step,
                        pc_error(PRECAST_OUT_OF_RANGE, "the value %" PRId64 " is outside %" PRId64 " to %" PRId64,
                                 value.i, symbol->lo, symbol->hi));
    context->frame->symbols[symbol->value.i] = value;
    return NULL;
}

/* Each run of values on the device lands in the mailbox, from the slot of its first value. */
static pc_status request_values(precast_context *context, const pc_stage *stage, bool *requested) {
    for (int t = 0, slot = 1; t < stage->task_count; t++) {
        const pc_step *step = stage->tasks[t].step;
        for (int i = 0, length = 0; i < step->symbols.count; i += length, slot += length) {
            const pc_tensor *tensor = step->inputs.items[i];
            length = run_length(step, i);
            if (tensor->place == PC_ON_HOST)
                continue;
            *requested = true;
            PC_TRY(pc_transfer(context, &context->mailbox[slot], PC_ON_HOST, element_address(context->frame, step, i),
                               PC_ON_DEVICE, (size_t)length * precast_dtype_size(tensor->dtype)));
        }
    }
    return NULL;
}

pc_status pc_run_fetches(precast_context *context, const pc_stage *stage) {
    bool requested = false;
    PC_TRY(request_values(context, stage, &requested));
    if (requested)
        PC_TRY(pc_context_wait(context));
    for (int t = 0, slot = 1; t < stage->task_count; t++) {
        const pc_step *step = stage->tasks[t].step;
        for (int i = 0, length = 0; i < step->symbols.count; i += length, slot += length) {
            const pc_tensor *tensor = step->inputs.items[i];
            const void *values = tensor->place == PC_ON_HOST ? (const void *)element_address(context->frame, step, i)
                                                             : &context->mailbox[slot];
            length = run_length(step, i);
            for (int j = 0; j < length; j++)
                PC_TRY(define(context, step, i + j, pc_load_scalar(tensor->dtype, values, j)));
        }
    }
    return NULL;
}

/* ---- Requirements ---- */

#define MOST_NAMED 8      /* inputs in one message */
#define MOST_VISITED 4096 /* nodes of a condition, which may share them many times over */

typedef struct complaint {
    const precast_context *context;
    const pc_require *require;
    int inputs[MOST_NAMED];
    int input_count, visited;
} complaint;

/* Not pc_visit, which uses the plan's pool: other threads share that. */
static void find_inputs(complaint *c, pc_expr x) {
    if (++c->visited > MOST_VISITED)
        return;
    for (int i = 0; i < x->count; i++)
        find_inputs(c, x->args[i]);
    int input = x->op == PC_SYMBOL ? c->context->frame->routine->plan->symbols.items[x->value.i].input : -1;
    for (int i = 0; i < c->input_count; i++)
        if (c->inputs[i] == input)
            return;
    if (input >= 0 && c->input_count < MOST_NAMED)
        c->inputs[c->input_count++] = input;
}

static void print_message(pc_text *text, const pc_frame *frame, const pc_require *require) {
    const char *rest = require->message;
    for (int i = 0; i < require->values.count; i++) {
        const char *gap = strstr(rest, "{}");
        if (!gap)
            break;
        pc_expr value = require->values.items[i];
        pc_append(text, rest, (size_t)(gap - rest));
        if (value->type <= PC_INT)
            pc_print(text, "%" PRId64, pc_value_of(frame, value).i);
        else
            pc_print(text, "%g", pc_value_of(frame, value).f);
        rest = gap + 2;
    }
    pc_print(text, "%s", rest);
}

static void raise_complaint(pc_arena *arena, void *user) {
    complaint *c = user;
    const pc_frame *frame = c->context->frame;
    pc_text text = {.arena = arena};
    print_message(&text, frame, c->require);
    find_inputs(c, c->require->condition);
    for (int i = 0; i < c->input_count; i++) {
        const pc_edge *edge = &frame->routine->inputs[c->inputs[i]];
        int64_t shape[PRECAST_MAX_RANK];
        for (int axis = 0; axis < edge->tensor->shape.rank; axis++)
            shape[axis] = frame->registers[edge->dims[axis]].i;
        pc_print(&text, "%s input '%s' has the shape %s", i ? "," : ";",
                 c->context->runner->program->inputs.items[c->inputs[i]].name,
                 pc_format_shape(edge->tensor->shape.rank, shape).text);
    }
    pc_fail(c->require->code, "%s", pc_text_string(&text));
}

pc_status pc_run_requirements(precast_context *context, const pc_stage *stage) {
    const pc_frame *frame = context->frame;
    if (pc_formulas_update(&stage->formulas, frame->symbols, frame->registers) == PC_UNCHANGED)
        return NULL;
    for (int i = 0; i < stage->task_count; i++) {
        const pc_task *task = &stage->tasks[i];
        if (frame->registers[task->condition].i)
            continue;
        /* The same sizes must fail again. */
        frame->registers[stage->formulas.valid].i = false;
        complaint c = {.context = context, .require = &task->step->require};
        return pc_blame(context, task->step, pc_with_arena(raise_complaint, &c));
    }
    return NULL;
}
