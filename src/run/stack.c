/* The outputs on which a loop stacks its iterations' results. */
#include <string.h>

#include "run/loop.h"

/* The bytes that a stack takes for iterations that are sure to come, and for those that may. */
#define MOST_AHEAD ((size_t)256 << 20)
#define MOST_GUESSED ((size_t)1 << 20)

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
    const size_t most = context->rehearsing ? MOST_GUESSED : MOST_AHEAD;
    const size_t ahead = size ? PC_MIN((size_t)expected, most / size) * size : 0;
    pc_buffer *old = stack->buffer, *larger = NULL;
    PC_TRY(pc_acquire(context, (pc_heap)place, used + size + PC_MAX(used, ahead), &larger));
    pc_status status = pc_transfer(context, larger->data, place, stack->tensor.data, place, used);
    pc_buffer_release(old);
    stack->buffer = larger;
    stack->tensor.data = larger->data;
    stack->tensor.device = pc_ordinal_of(context, place);
    return status;
}

pc_status pc_stack_push(precast_context *context, pc_datum *stack, pc_place place, const pc_datum *item,
                        int64_t expected) {
    PC_TRY(stack->buffer ? check_stackable(stack, item) : start_stack(stack, item));
    size_t size = pc_datum_bytes(item);
    PC_TRY(make_room(context, stack, place, size, expected));
    char *top = (char *)stack->tensor.data + pc_datum_bytes(stack);
    stack->tensor.shape[0]++;
    if (item->tensor.data == top)
        return NULL;
    if (context->rehearsing)
        return pc_rehearse_copy(context, top, item->tensor.data, size);
    pc_place from = pc_place_of(&item->tensor);
    PC_TRY(pc_transfer(context, top, place, item->tensor.data, from, size));
    return from == PC_ON_DEVICE && place == PC_ON_HOST ? pc_context_wait(context) : NULL;
}

void pc_stack_offer_top(pc_frame *frame, const pc_datum *stack, const pc_tensor *result) {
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

pc_status pc_stack_empty(precast_context *context, const pc_step *loop, const pc_tensor *output, pc_datum *stack) {
    pc_frame *frame = context->frame;
    stack->tensor = (precast_tensor){.dtype = output->dtype, .rank = 1};
    if (output->storage != PC_BOXED) {
        stack->tensor.rank = output->shape.rank;
        for (int axis = 1; axis < output->shape.rank; axis++) {
            pc_expr dim = output->shape.dims[axis];
            bool bound = dim->op == PC_SYMBOL && frame->routine->definers[dim->value.i] == loop;
            stack->tensor.shape[axis] = bound ? 0 : pc_value_of(frame, dim).i;
        }
    }
    return pc_datum_allocate(context, stack, (pc_heap)output->place);
}
