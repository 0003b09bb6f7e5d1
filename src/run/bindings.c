/* What the caller gives and gets: checks of inputs, the choice of a plan, and outputs to keep. */
#include <inttypes.h>
#include <string.h>

#include "run/context.h"

static const precast_port *input_port(const precast_context *context, int index) {
    return &context->runner->program->inputs.items[index];
}

static pc_status check_device(const precast_context *context, const char *role, const char *name, int32_t device) {
    if (device == PRECAST_HOST || (context->device && device == context->device->ordinal))
        return NULL;
    if (!context->device)
        return pc_error(PRECAST_INVALID_ARGUMENT, "%s '%s' is on GPU %d, but the engine runs on the CPU", role, name,
                        device);
    return pc_error(PRECAST_INVALID_ARGUMENT, "%s '%s' is on GPU %d, but the engine runs on GPU %d", role, name, device,
                    context->device->ordinal);
}

/* ---- Inputs ---- */

static void unbind_input(precast_context *context, int index) {
    precast_value_release(context->inputs[index].value);
    pc_datum_release(&context->inputs[index].staged);
    context->inputs[index] = (pc_input){0};
    context->given[index] = (precast_tensor){.device = PRECAST_HOST};
    context->shapes_changed = context->addresses_changed = true;
}

static bool same_form(const precast_tensor *a, const precast_tensor *b) {
    if (a->dtype != b->dtype || a->rank != b->rank || a->device != b->device)
        return false;
    for (int i = 0; i < a->rank; i++)
        if (a->shape[i] != b->shape[i])
            return false;
    return true;
}

static pc_status check_rank(const precast_port *port, const precast_tensor *tensor, int rank) {
    if (tensor->rank == rank)
        return NULL;
    return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' has the shape %s, of rank %d, but the model takes rank %d",
                    port->name, pc_format_shape(tensor->rank, tensor->shape).text, tensor->rank, rank);
}

static pc_status size_error(const precast_port *port, const precast_tensor *tensor, int axis, int64_t size) {
    return pc_error(PRECAST_INVALID_ARGUMENT,
                    "input '%s' has the shape %s, but its axis %d must have the size %" PRId64, port->name,
                    pc_format_shape(tensor->rank, tensor->shape).text, axis, size);
}

/* No plan has a shape for a boxed input, so the model's own is checked. */
static pc_status check_boxed_shape(const precast_port *port, const precast_tensor *tensor) {
    if (port->rank >= 0)
        PC_TRY(check_rank(port, tensor, port->rank));
    for (int axis = 0; axis < port->rank; axis++)
        if (port->shape[axis] >= 0 && tensor->shape[axis] != port->shape[axis])
            return size_error(port, tensor, axis, port->shape[axis]);
    return NULL;
}

/* Plans count on this, and memory alone does not see to it where the input is empty. */
static pc_status check_extent(const precast_port *port, const precast_tensor *tensor) {
    int64_t product = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        product *= PC_MAX(tensor->shape[axis], 1);
    if (product <= PC_MAX_ELEMENTS)
        return NULL;
    return pc_error(PRECAST_LIMIT,
                    "input '%s' has the shape %s, whose sizes other than 0 multiply past the limit of 2^48", port->name,
                    pc_format_shape(tensor->rank, tensor->shape).text);
}

static pc_status check_form(const precast_context *context, int index, const precast_tensor *tensor, size_t *bytes) {
    const precast_port *port = input_port(context, index);
    if (port->kind != PRECAST_TENSOR)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' is a tensor, but the model takes %s", port->name,
                        port->type);
    pc_status status = pc_tensor_bytes(tensor, bytes);
    if (status)
        return pc_annotate(status, "input '%s'", port->name);
    PC_TRY(check_extent(port, tensor));
    if (tensor->dtype != port->dtype && port->dtype != PRECAST_UNDEFINED)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' has the type %s, but the model takes %s", port->name,
                        precast_dtype_name(tensor->dtype), precast_dtype_name(port->dtype));
    if (tensor->dtype == PRECAST_STRING && tensor->device != PRECAST_HOST)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' holds strings, which must be on the host", port->name);
    if (context->frames->routine->inputs[index].tensor->storage == PC_BOXED)
        PC_TRY(check_boxed_shape(port, tensor));
    return check_device(context, "input", port->name, tensor->device);
}

/* `value` may be NULL; otherwise it owns the tensor. */
static pc_status bind_tensor(precast_context *context, int index, const precast_tensor *tensor, precast_value *value) {
    pc_input *input = &context->inputs[index];
    precast_tensor *given = &context->given[index];
    if (given->dtype == PRECAST_UNDEFINED || !same_form(given, tensor)) {
        PC_TRY(check_form(context, index, tensor, &input->bytes));
        *given = *tensor;
        context->shapes_changed = context->addresses_changed = true;
    }
    if (!tensor->data && input->bytes)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' has elements but no data",
                        input_port(context, index)->name);
    context->addresses_changed |= given->data != tensor->data;
    given->data = tensor->data;
    input->bound = true;
    if (value != input->value) {
        precast_value_release(input->value);
        input->value = precast_value_retain(value);
    }
    return NULL;
}

pc_status pc_bind_input(precast_context *context, int index, const precast_tensor *tensor) {
    pc_status status = tensor ? bind_tensor(context, index, tensor, NULL) : NULL;
    if (status || !tensor)
        unbind_input(context, index);
    return status;
}

static pc_status check_kind(const precast_port *port, const precast_value *value) {
    if (value->kind == PRECAST_NONE && !port->optional)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' is not optional", port->name);
    if (value->kind == PRECAST_SEQUENCE && port->kind != PRECAST_SEQUENCE)
        return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' is a sequence, but the model takes %s", port->name,
                        port->type);
    for (size_t i = 0; i < value->count; i++) {
        precast_dtype dtype = value->items[i]->tensor.dtype;
        if (value->items[i]->kind == PRECAST_TENSOR && port->dtype != PRECAST_UNDEFINED && dtype != port->dtype)
            return pc_error(PRECAST_INVALID_ARGUMENT, "item %zu of input '%s' has the type %s, but the model takes %s",
                            i, port->name, precast_dtype_name(dtype), port->type);
    }
    return NULL;
}

pc_status pc_bind_input_value(precast_context *context, int index, precast_value *value) {
    if (value && value->kind == PRECAST_TENSOR) {
        pc_status status = bind_tensor(context, index, &value->tensor, value);
        if (status)
            unbind_input(context, index);
        return status;
    }
    pc_status status = value ? check_kind(input_port(context, index), value) : NULL;
    precast_value *kept = status ? NULL : precast_value_retain(value);
    unbind_input(context, index);
    context->inputs[index] = (pc_input){.bound = kept != NULL, .value = kept};
    return status;
}

/* ---- Choosing a plan ---- */

static pc_status check_present(const precast_context *context, const precast_tensor *inputs) {
    const pc_plan *plan = context->frames[context->runner->program->plans.count - 1].routine->plan;
    for (int i = 0; i < context->input_count; i++) {
        const pc_tensor *tensor = plan->inputs.items[i];
        const precast_port *port = input_port(context, i);
        if (tensor->storage == PC_BOXED)
            continue;
        if (inputs[i].dtype == PRECAST_UNDEFINED)
            return pc_error(PRECAST_INVALID_ARGUMENT, "input '%s' is missing", port->name);
        PC_TRY(check_rank(port, &inputs[i], tensor->shape.rank));
    }
    return NULL;
}

/* Why a plan does not serve a request. */
typedef struct misfit {
    int input, axis; /* the input is -1 if the plan's assumption fails */
    int64_t least, most;
} misfit;

static bool serves(pc_frame *frame, const precast_tensor *inputs, misfit *why) {
    const pc_routine *routine = frame->routine;
    const pc_plan *plan = routine->plan;
    for (int i = 0; i < routine->axes.count; i++) {
        const pc_symbol_info *symbol = &plan->symbols.items[routine->axes.items[i]];
        int64_t size = inputs[symbol->input].shape[symbol->axis];
        if (size < symbol->expr->lo || size > symbol->expr->hi) {
            *why = (misfit){symbol->input, symbol->axis, symbol->expr->lo, symbol->expr->hi};
            return false;
        }
        frame->symbols[routine->axes.items[i]].i = size;
    }
    (void)pc_formulas_update(&routine->entry, frame->symbols, frame->registers);
    for (int i = 0; i < plan->inputs.count; i++) {
        const pc_edge *edge = &routine->inputs[i];
        int rank = edge->tensor->storage == PC_BOXED ? 0 : edge->tensor->shape.rank;
        for (int axis = 0; axis < rank; axis++) {
            int64_t size = frame->registers[edge->dims[axis]].i;
            if (inputs[i].shape[axis] != size) {
                *why = (misfit){i, axis, size, size};
                return false;
            }
        }
    }
    why->input = -1;
    return frame->registers[routine->assumption].i;
}

static pc_status misfit_error(const precast_context *context, const precast_tensor *inputs, misfit why) {
    if (why.input < 0)
        return pc_error(PRECAST_INTERNAL, "no plan of the engine serves these shapes");
    const precast_port *port = input_port(context, why.input);
    const precast_tensor *input = &inputs[why.input];
    if (why.least == why.most)
        return size_error(port, input, why.axis, why.least);
    return pc_error(PRECAST_LIMIT, "input '%s' has the shape %s, but its axis %d must be from %" PRId64 " to %" PRId64,
                    port->name, pc_format_shape(input->rank, input->shape).text, why.axis, why.least, why.most);
}

pc_status pc_choose_frame(precast_context *context, const precast_tensor *inputs, pc_frame **frame) {
    PC_TRY(check_present(context, inputs));
    misfit why = {.input = -1};
    const pc_runner *runner = context->runner;
    bool wide = pc_needs_wide_plan(context);
    for (int i = 0; i < runner->program->plans.count; i++)
        if (context->frames[i].routine->plan->wide == wide && serves(&context->frames[i], inputs, &why)) {
            *frame = &context->frames[i];
            return NULL;
        }
    return misfit_error(context, inputs, why);
}

/* ---- Outputs ---- */

pc_status pc_bind_output(precast_context *context, int index, void *data, size_t capacity, int32_t device) {
    PC_TRY(check_device(context, "output", context->runner->program->outputs.items[index].name, device));
    pc_output *output = &context->outputs[index];
    context->addresses_changed |= output->data != data || output->capacity != capacity;
    output->data = data;
    output->capacity = capacity;
    output->place = device == PRECAST_HOST ? PC_ON_HOST : PC_ON_DEVICE;
    return NULL;
}

/* Sorts by insertion from the last order, which callers who rotate their buffers mostly keep. */
static void sort_spans(precast_context *context) {
    pc_input_span *spans = context->spans;
    for (int i = 0; i < context->input_count; i++) {
        int input = spans[i].input, j = i;
        uintptr_t start = (uintptr_t)context->given[input].data;
        for (; j > 0 && spans[j - 1].start > start; j--)
            spans[j] = spans[j - 1];
        spans[j] = (pc_input_span){.input = input, .start = start};
    }
    uintptr_t reach = 0;
    for (int i = 0; i < context->input_count; i++) {
        size_t bytes = context->inputs[spans[i].input].bytes;
        reach = bytes ? PC_MAX(reach, spans[i].start + bytes) : reach;
        spans[i].reach = reach;
    }
}

static bool overlaps_input(const precast_context *context, const pc_output *output) {
    uintptr_t start = (uintptr_t)output->data;
    uintptr_t end = output->capacity > UINTPTR_MAX - start ? UINTPTR_MAX : start + output->capacity;
    int before = 0; /* how many spans start before the end */
    for (int count = context->input_count; count > 0;) {
        int half = count / 2;
        bool below = context->spans[before + half].start < end;
        before += below ? count - half : 0;
        count = half;
    }
    return before && context->spans[before - 1].reach > start;
}

/* Whether the output is bound onto the input that it updates, and kernels may use that memory for both. */
static bool lies_in_input(const precast_context *context, int index, int input) {
    const pc_output *output = &context->outputs[index];
    const precast_tensor *given = &context->given[input];
    const pc_routine *routine = context->frame->routine;
    uintptr_t start = (uintptr_t)given->data, end = start + context->inputs[input].bytes;
    pc_place place = routine->outputs[index].tensor->place;
    if (output->data != given->data || start % 16 || output->capacity < end - start || output->place != place ||
        pc_place_of(given) != place || routine->inputs[input].tensor->place != place)
        return false;
    for (int i = 0; i < context->input_count; i++) {
        uintptr_t other = (uintptr_t)context->given[i].data;
        if (i != input && context->inputs[i].bytes && other < end && other + context->inputs[i].bytes > start)
            return false;
    }
    return true;
}

/* All or none, since the plan has one symbol for them. */
static void find_updates_in_place(precast_context *context) {
    const pc_routine *routine = context->frame->routine;
    const int *inputs = routine->updated.items;
    bool all = routine->apart >= 0;
    for (int i = 0; all && i < context->output_count; i++)
        all = inputs[i] < 0 || lies_in_input(context, i, inputs[i]);
    for (int i = 0; i < context->output_count; i++)
        context->outputs[i].in_place = all && inputs[i] >= 0 ? context->inputs[inputs[i]].bytes : 0;
    if (routine->apart >= 0)
        context->frame->symbols[routine->apart].i = !all;
}

void pc_find_overlaps(precast_context *context) {
    bool sorted = false;
    context->any_overlap = false;
    for (int i = 0; i < context->output_count; i++) {
        pc_output *output = &context->outputs[i];
        if (output->data && !sorted) {
            sort_spans(context);
            sorted = true;
        }
        output->overlaps_input = output->data && overlaps_input(context, output);
        context->any_overlap |= output->overlaps_input;
    }
    find_updates_in_place(context);
}

static pc_status make_value(precast_context *context, pc_datum *result) {
    pc_buffer *buffer = result->buffer;
    if (!buffer)
        return pc_value_wrap(&result->tensor, NULL, NULL, &result->value);
    /* Pinned memory is scarce and slow to get, so it stays with the context. */
    if (buffer->heap == PC_HEAP_PINNED) {
        PC_TRY(pc_context_wait(context));
        return precast_value_create_tensor(&result->tensor, &result->value);
    }
    if (buffer->references > 1)
        return pc_error(PRECAST_UNSUPPORTED, "an output of a captured run cannot be taken: bind it, or use its view");
    result->buffer = NULL;
    pc_status status = pc_buffer_lend(buffer, &result->tensor, &result->value);
    context->has_results = !status;
    return status;
}

pc_status pc_take_output(precast_context *context, int index, precast_value **value) {
    pc_datum *result = &context->outputs[index].result;
    if (!result->value)
        PC_TRY(make_value(context, result));
    *value = precast_value_retain(result->value);
    return NULL;
}
