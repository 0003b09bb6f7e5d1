/* The request that `reduce` starts from. It follows the rules of `precast run`, which docs/cli.md gives. */
#include <string.h>

#include "base/log.h"
#include "debug/reduce.h"
#include "ranges/range_text.h"

#define SEEDED_AXIS 32 /* of a dynamic axis with no size given, but for the first */

/* A tensor with no name of its own goes to the first input that has not been given one. */
static int place_of(const pc_ports *ports, const bool *given, const char *name) {
    for (int i = 0; i < ports->count; i++)
        if (!strcmp(ports->items[i].name, name))
            return i;
    if (*name && !pc_matches("arr_*", name))
        pc_fail(PRECAST_INVALID_ARGUMENT, "the model has no input '%s'", name);
    for (int i = 0; i < ports->count; i++)
        if (!given[i])
            return i;
    pc_fail(PRECAST_INVALID_ARGUMENT, "more tensors are given than the model has inputs");
}

static precast_value *value_for(pc_arena *arena, const precast_port *port, const precast_tensor *tensor,
                                int log_level) {
    if (tensor->dtype == port->dtype || port->dtype == PRECAST_UNDEFINED)
        return pc_make_value(arena, tensor);
    const char *from = precast_dtype_name(tensor->dtype), *to = precast_dtype_name(port->dtype);
    precast_value *value;
    pc_check(pc_annotate(precast_value_convert(tensor, port->dtype, &value), "input '%s' takes %s and was given %s",
                         port->name, to, from));
    pc_log(log_level, PRECAST_LOG_WARNING, "input '%s' is converted from %s to %s", port->name, from, to);
    return pc_hold_value(arena, value);
}

static void bind_given(pc_arena *arena, const pc_case *whole, const precast_reduce_setup *setup, int log_level) {
    const pc_ports *ports = &whole->model->graph->inputs;
    bool *given = PC_ARRAY(arena, bool, ports->count);
    for (size_t i = 0; i < setup->input_count; i++) {
        int place = place_of(ports, given, setup->input_names[i]);
        if (given[place])
            pc_fail(PRECAST_INVALID_ARGUMENT, "input '%s' is given twice", ports->items[place].name);
        if (ports->items[place].kind == PRECAST_SEQUENCE)
            pc_fail(PRECAST_INVALID_ARGUMENT, "input '%s' is a sequence, so reduce a capture of the request",
                    ports->items[place].name);
        given[place] = true;
        whole->inputs[place] = value_for(arena, &ports->items[place], &setup->inputs[i], log_level);
    }
}

/* `shapes` has the rank 0 for an input whose shape is not yet known. */
static int64_t guess_size(const pc_ports *ports, const precast_tensor *shapes, const precast_port *port, int axis) {
    const char *name = port->axis_names[axis];
    if (port->shape[axis] >= 0)
        return port->shape[axis];
    for (int i = 0; name && i < ports->count; i++)
        for (int other = 0; other < PC_MIN(ports->items[i].rank, shapes[i].rank); other++)
            if (ports->items[i].axis_names[other] && !strcmp(ports->items[i].axis_names[other], name))
                return shapes[i].shape[other];
    return axis ? SEEDED_AXIS : 1;
}

static void seed_missing(pc_arena *arena, const pc_case *whole, const char *text) {
    const pc_ports *ports = &whole->model->graph->inputs;
    const pc_ranges *typed = text ? pc_ranges_from_shapes(arena, text, ports) : NULL;
    precast_tensor *shapes = PC_ARRAY(arena, precast_tensor, ports->count);
    for (int i = 0; i < ports->count; i++) {
        const pc_tensor_range *range = pc_ranges_tensor(typed, ports->items[i].name);
        if (whole->inputs[i] && whole->inputs[i]->kind == PRECAST_TENSOR) {
            shapes[i] = whole->inputs[i]->tensor;
        } else if (range) {
            shapes[i].rank = range->shape.opt.count;
            memcpy(shapes[i].shape, range->shape.opt.items, sizeof shapes[i].shape);
        }
    }
    for (int i = 0; i < ports->count; i++) {
        const precast_port *port = &ports->items[i];
        bool wanted = !port->optional || pc_ranges_tensor(typed, port->name);
        if (whole->inputs[i] || !wanted || port->dtype == PRECAST_UNDEFINED)
            continue;
        for (precast_tensor *own = &shapes[i]; own->rank < port->rank; own->rank++)
            own->shape[own->rank] = guess_size(ports, shapes, port, own->rank);
        shapes[i].dtype = port->dtype;
        precast_value *value = whole->inputs[i] = pc_seed_like_run(arena, shapes[i], port->name, i);
        if (port->kind == PRECAST_SEQUENCE) {
            pc_check(precast_value_create_sequence(&value, 1, &whole->inputs[i]));
            pc_hold_value(arena, whole->inputs[i]);
        }
    }
}

void pc_complete_case(pc_arena *arena, const pc_case *whole, const precast_reduce_setup *setup, int log_level) {
    bind_given(arena, whole, setup, log_level);
    seed_missing(arena, whole, setup->shapes);
}
