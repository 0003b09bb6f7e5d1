/* The request that `reduce` starts from. It follows the rules of `precast run`, which docs/cli.md gives. */
#include <string.h>

#include "base/log.h"
#include "debug/reduce.h"
#include "eval/eval.h"
#include "ranges/range_text.h"
#include "tensorio/seed.h"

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

typedef struct lowering {
    pc_arena *arena;
    const pc_model *model;
    const pc_plan *plan;
} lowering;

static void lower(void *user) {
    lowering *job = user;
    bool assumed;
    job->plan = pc_lower_model(job->arena, job->model, &(pc_eval_setup){0}, false, &assumed);
}

/* NULL if no size has to be guessed, or if the model does not lower without its custom operators: those run only in
 * trials. */
static const pc_plan *plan_for_sizes(pc_arena *arena, const pc_case *whole, const precast_tensor *shapes) {
    const pc_ports *ports = &whole->model->graph->inputs;
    bool guesses = false;
    for (int i = 0; i < ports->count; i++)
        for (int axis = 0; axis < ports->items[i].rank; axis++)
            guesses |= !whole->inputs[i] && shapes[i].rank < 0 && ports->items[i].shape[axis] < 0;
    lowering job = {arena, whole->model};
    precast_status_free(guesses ? pc_catch(lower, &job) : NULL);
    return job.plan;
}

static void seed_missing(pc_arena *arena, const pc_case *whole, const char *text) {
    const pc_ports *ports = &whole->model->graph->inputs;
    const pc_ranges *typed = text ? pc_ranges_from_shapes(arena, text, ports) : NULL;
    precast_tensor *shapes = PC_ARRAY(arena, precast_tensor, ports->count);
    for (int i = 0; i < ports->count; i++) {
        const pc_tensor_range *range = pc_ranges_tensor(typed, ports->items[i].name);
        shapes[i].rank = range ? range->shape.opt.count : -1;
        if (range)
            memcpy(shapes[i].shape, range->shape.opt.items, sizeof shapes[i].shape);
    }
    pc_seed_inputs(arena, ports, plan_for_sizes(arena, whole, shapes), shapes, 0, whole->inputs);
}

void pc_complete_case(pc_arena *arena, const pc_case *whole, const precast_reduce_setup *setup, int log_level) {
    bind_given(arena, whole, setup, log_level);
    seed_missing(arena, whole, setup->shapes);
}
