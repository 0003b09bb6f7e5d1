/* A node's inputs, outputs and attributes, and its ways to fail. */
#include <inttypes.h>

#include "ops/lowering.h"

void pc_invalid(pc_lower *l, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    /* When evaluating, what looks like a constant of the model may have come from the request. */
    precast_code code = l->state->setup.evaluating ? PRECAST_INVALID_ARGUMENT : PRECAST_INVALID_MODEL;
    pc_status status = pc_verror(code, format, arguments);
    va_end(arguments);
    pc_raise(status);
}

void pc_unsupported(pc_lower *l, const char *format, ...) {
    (void)l;
    va_list arguments;
    va_start(arguments, format);
    pc_status status = pc_verror(PRECAST_UNSUPPORTED, format, arguments);
    va_end(arguments);
    pc_raise(status);
}

void pc_too_early(pc_lower *l, const char *reason) {
    if (!l->state->setup.evaluating)
        l->state->late_reason = reason;
    pc_fail(PRECAST_UNSUPPORTED, "%s", reason);
}

/* ---- Items ---- */

const pc_item *pc_tensor_item(pc_arena *arena, pc_tensor *tensor) {
    pc_item item = {.kind = PC_ITEM_TENSOR, .tensor = tensor, .dtype = tensor->dtype, .rank = tensor->shape.rank};
    return pc_copy(arena, &item, sizeof item);
}

const pc_item *pc_sequence_item(pc_arena *arena, precast_dtype dtype, pc_tensors elements) {
    pc_item item = {.kind = PC_ITEM_SEQUENCE, .elements = elements, .dtype = dtype, .rank = -1, .sequence = true};
    for (int i = 0; i < elements.count; i++) {
        int rank = elements.items[i]->shape.rank;
        item.rank = i == 0 || item.rank == rank ? rank : -1;
        item.dtype = elements.items[i]->dtype;
    }
    return pc_copy(arena, &item, sizeof item);
}

const pc_item *pc_none_item(void) {
    static const pc_item none = {.kind = PC_ITEM_NONE, .rank = -1};
    return &none;
}

static pc_tensor *constant_of(pc_plan *plan, precast_dtype dtype, const pc_shape *shape, const void *data) {
    if (dtype != PRECAST_STRING)
        return pc_plan_constant(plan, dtype, shape, data);
    pc_tensor strings = {.id = -1, .dtype = dtype, .shape = *shape, .storage = PC_CONSTANT, .data = data};
    return pc_copy(plan->arena, &strings, sizeof strings);
}

pc_tensor *pc_borrow_tensor(pc_plan *plan, const precast_tensor *tensor) {
    pc_shape shape = pc_static_shape(plan->pool, tensor->rank, tensor->shape);
    return constant_of(plan, tensor->dtype, &shape, tensor->data ? tensor->data : pc_alloc(plan->arena, 1, 1));
}

pc_tensor *pc_constant(pc_lower *l, precast_dtype dtype, const pc_shape *shape, const void *data) {
    size_t size = (size_t)pc_shape_elements(l->pool, shape)->value.i * precast_dtype_size(dtype);
    return constant_of(l->plan, dtype, shape, size ? pc_copy(l->arena, data, size) : pc_alloc(l->arena, 1, 1));
}

/* ---- Inputs and outputs ---- */

int pc_input_count(const pc_lower *l) {
    return l->node->inputs.count;
}

int pc_output_count(const pc_lower *l) {
    return l->node->outputs.count;
}

const pc_item *pc_input_item(pc_lower *l, int index) {
    if (index >= pc_input_count(l) || !l->inputs[index])
        pc_invalid(l, "input %d is missing", index);
    return l->inputs[index];
}

pc_tensor *pc_input(pc_lower *l, int index) {
    const pc_item *item = pc_input_item(l, index);
    if (item->kind == PC_ITEM_BOXED)
        pc_too_early(l, "only a run knows the structure of an input");
    if (item->kind != PC_ITEM_TENSOR)
        pc_invalid(l, "input %d, '%s', must be a tensor, not %s", index, l->node->inputs.items[index],
                   item->kind == PC_ITEM_NONE ? "an empty optional" : "a sequence");
    return item->tensor;
}

pc_tensor *pc_optional_input(pc_lower *l, int index) {
    return index < pc_input_count(l) && l->inputs[index] ? pc_input(l, index) : NULL;
}

bool pc_wants_output(const pc_lower *l, int index) {
    return index < pc_output_count(l) && *l->node->outputs.items[index];
}

void pc_output_item(pc_lower *l, int index, const pc_item *item) {
    if (pc_wants_output(l, index))
        l->outputs[index] = item;
}

void pc_output(pc_lower *l, int index, pc_tensor *tensor) {
    if (pc_wants_output(l, index))
        l->outputs[index] = pc_tensor_item(l->arena, pc_with_shallow_dims(l, tensor));
}

/* ---- Attributes ---- */

const pc_attribute *pc_attr(pc_lower *l, const char *name, pc_attribute_kind kind) {
    static const char *const kinds[] = {"integers", "floats", "strings", "a tensor", "a graph", "a type"};
    const pc_attribute *attribute = pc_find_attribute(l->node, name);
    if (attribute && attribute->kind != kind)
        pc_invalid(l, "the attribute '%s' must hold %s, not %s", name, kinds[kind], kinds[attribute->kind]);
    return attribute;
}

static const pc_attribute *single(pc_lower *l, const char *name, pc_attribute_kind kind) {
    const pc_attribute *attribute = pc_attr(l, name, kind);
    if (attribute && attribute->count != 1)
        pc_invalid(l, "the attribute '%s' must hold one value, not %d", name, attribute->count);
    return attribute;
}

int64_t pc_attr_int(pc_lower *l, const char *name, int64_t fallback) {
    const pc_attribute *attribute = single(l, name, PC_ATTRIBUTE_INTS);
    return attribute ? attribute->ints[0] : fallback;
}

float pc_attr_float(pc_lower *l, const char *name, float fallback) {
    const pc_attribute *attribute = single(l, name, PC_ATTRIBUTE_FLOATS);
    return attribute ? attribute->floats[0] : fallback;
}

const char *pc_attr_string(pc_lower *l, const char *name, const char *fallback) {
    const pc_attribute *attribute = single(l, name, PC_ATTRIBUTE_STRINGS);
    return attribute ? attribute->strings[0].data : fallback;
}

const pc_graph *pc_attr_graph(pc_lower *l, const char *name, int input_count) {
    const pc_attribute *attribute = pc_attr(l, name, PC_ATTRIBUTE_GRAPH);
    if (!attribute)
        pc_invalid(l, "the attribute '%s' is missing", name);
    if (attribute->graph->inputs.count != input_count)
        pc_invalid(l, "the graph '%s' has %d inputs and needs %d", name, attribute->graph->inputs.count, input_count);
    return attribute->graph;
}

int pc_axis(pc_lower *l, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank)
        pc_invalid(l, "axis %" PRId64 " is out of range for rank %d", axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

precast_dtype pc_dtype_numbered(int64_t number) {
    bool known = number > 0 && number < INT8_MAX && precast_dtype_size((precast_dtype)number);
    return known ? (precast_dtype)number : PRECAST_UNDEFINED;
}
