/* Values on their way between tensors, places and boxes. */
#include <inttypes.h>

#include "run/context.h"

size_t pc_datum_bytes(const pc_datum *datum) {
    return (size_t)pc_tensor_elements(&datum->tensor) * precast_dtype_size(datum->tensor.dtype);
}

pc_datum pc_datum_of_value(precast_value *value) {
    return (pc_datum){.tensor = value->tensor, .value = value};
}

pc_datum pc_datum_read(const precast_context *context, const pc_tensor *tensor) {
    const pc_frame *frame = context->frame;
    if (tensor->storage == PC_BOXED)
        return pc_datum_of_value(precast_value_retain(frame->values[tensor->id]));
    pc_datum datum = {.tensor = {.dtype = tensor->dtype,
                                 .device = pc_ordinal_of(context, tensor->place),
                                 .rank = tensor->shape.rank,
                                 .data = frame->addresses[tensor->id]},
                      .buffer = frame->buffers[tensor->id]};
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        datum.tensor.shape[axis] = pc_value_of(frame, tensor->shape.dims[axis]).i;
    if (datum.buffer)
        datum.buffer->references++;
    return datum;
}

pc_status pc_datum_allocate(precast_context *context, pc_datum *datum, pc_heap heap) {
    size_t bytes = 0;
    PC_TRY(pc_tensor_bytes(&datum->tensor, &bytes));
    PC_TRY(pc_acquire(context, heap, bytes, &datum->buffer));
    datum->tensor.data = datum->buffer->data;
    datum->tensor.device = pc_ordinal_of(context, heap == PC_HEAP_DEVICE ? PC_ON_DEVICE : PC_ON_HOST);
    return NULL;
}

pc_status pc_datum_copy(precast_context *context, pc_datum *datum, pc_heap heap) {
    pc_datum copy = {.tensor = datum->tensor};
    PC_TRY(pc_datum_allocate(context, &copy, heap));
    pc_status status = pc_transfer(context, copy.tensor.data, pc_place_of(&copy.tensor), datum->tensor.data,
                                   pc_place_of(&datum->tensor), pc_datum_bytes(datum));
    pc_datum_release(datum);
    *datum = copy;
    return status;
}

pc_status pc_datum_move(precast_context *context, pc_datum *datum, pc_place place) {
    pc_place from = pc_place_of(&datum->tensor);
    if (from == place && datum->tensor.data && (uintptr_t)datum->tensor.data % 16 == 0)
        return NULL;
    PC_TRY(pc_datum_copy(context, datum, (pc_heap)place));
    return from == PC_ON_DEVICE && place == PC_ON_HOST && pc_datum_bytes(datum) ? pc_context_wait(context) : NULL;
}

pc_status pc_datum_box(precast_context *context, pc_datum *datum) {
    if (datum->value && pc_place_of(&datum->tensor) == PC_ON_HOST)
        return NULL;
    if (pc_place_of(&datum->tensor) == PC_ON_DEVICE)
        PC_TRY(pc_datum_move(context, datum, PC_ON_HOST));
    precast_value *value = NULL;
    PC_TRY(precast_value_create_tensor(&datum->tensor, &value));
    pc_datum_release(datum);
    *datum = pc_datum_of_value(value);
    return NULL;
}

static pc_status bind_shape(pc_frame *frame, const pc_step *step, const pc_tensor *tensor,
                            const precast_tensor *actual) {
    int rank = tensor->shape.rank;
    if (actual->dtype != tensor->dtype || actual->rank != rank)
        return pc_error(PRECAST_INVALID_ARGUMENT,
                        "it gave a %s tensor of the shape %s, where the plan has %s of rank %d",
                        precast_dtype_name(actual->dtype), pc_format_shape(actual->rank, actual->shape).text,
                        precast_dtype_name(tensor->dtype), rank);
    for (int axis = 0; axis < rank; axis++) {
        pc_expr dim = tensor->shape.dims[axis];
        if (dim->op == PC_SYMBOL && frame->routine->definers[dim->value.i] == step)
            frame->symbols[dim->value.i].i = PC_MAX(dim->lo, PC_MIN(actual->shape[axis], dim->hi));
    }
    for (int axis = 0; axis < rank; axis++) {
        int64_t planned = pc_value_of(frame, tensor->shape.dims[axis]).i;
        if (planned != actual->shape[axis])
            return pc_error(PRECAST_INVALID_ARGUMENT, "it gave the shape %s, whose axis %d must have the size %" PRId64,
                            pc_format_shape(rank, actual->shape).text, axis, planned);
    }
    return NULL;
}

pc_status pc_datum_write(precast_context *context, const pc_step *step, const pc_tensor *tensor, pc_datum *datum) {
    pc_frame *frame = context->frame;
    int id = tensor->id;
    if (tensor->storage == PC_BOXED) {
        PC_TRY(pc_datum_box(context, datum));
        precast_value_release(frame->values[id]);
        frame->values[id] = datum->value;
        datum->value = NULL;
        return NULL;
    }
    if (!pc_datum_is_numeric(datum))
        return pc_error(PRECAST_INVALID_ARGUMENT, "it gave no numeric tensor where the plan has one");
    PC_TRY(bind_shape(frame, step, tensor, &datum->tensor));
    /* A planned tensor holds a buffer or nothing, so a value's elements are copied. */
    if (datum->value)
        PC_TRY(pc_datum_copy(context, datum, (pc_heap)tensor->place));
    else
        PC_TRY(pc_datum_move(context, datum, tensor->place));
    pc_buffer_release(frame->buffers[id]);
    frame->buffers[id] = datum->buffer;
    frame->addresses[id] = datum->tensor.data;
    datum->buffer = NULL;
    return NULL;
}

pc_status pc_datums_write(precast_context *context, const pc_step *step, const pc_tensors *tensors, pc_datum *datums) {
    for (int i = 0; i < tensors->count; i++) {
        if (tensors->items[i])
            PC_TRY(pc_blame(context, step, pc_datum_write(context, step, tensors->items[i], &datums[i])));
        pc_datum_release(&datums[i]);
    }
    return NULL;
}
