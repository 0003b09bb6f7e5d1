/* Checks requests against an engine's ranges, and hands them to its collector. */
#include <string.h>

#include "ir/value.h"
#include "options/options.h"
#include "ranges/collector.h"

typedef struct watched_input {
    int index;
    pc_span shape, values;
} watched_input;

struct pc_monitor {
    const pc_ports *inputs;
    PC_VEC(watched_input) watched;
    bool refuse;
    pc_stats *stats;
    pc_collector *collector; /* may be NULL */
};

pc_monitor *pc_monitor_create(pc_arena *arena, const pc_program *program, const pc_ranges *ranges,
                              const precast_options *options, pc_stats *stats) {
    pc_monitor monitor = {.inputs = &program->inputs, .refuse = options->refuse_out_of_range, .stats = stats};
    for (int i = 0; i < program->inputs.count; i++) {
        const pc_tensor_range *range = pc_ranges_tensor(ranges, program->inputs.items[i].name);
        if (range)
            PC_PUSH(arena, monitor.watched, (watched_input){i, range->shape, range->values});
    }
    if (options->record_ranges)
        monitor.collector = pc_collector_create(arena, program, options->record_ranges, options->log_level);
    return monitor.watched.count || monitor.collector ? pc_copy(arena, &monitor, sizeof monitor) : NULL;
}

static pc_status outside(pc_monitor *monitor, const char *name, const char *what, const pc_numbers *given,
                         const pc_span *span) {
    atomic_fetch_add_explicit(&monitor->stats->runs_out_of_range, 1, memory_order_relaxed);
    if (!monitor->refuse)
        return NULL;
    return pc_error(
        PRECAST_OUT_OF_RANGE, "input '%s' has the %s %s, outside its range of %s to %s (out_of_range=refuse)", name,
        what, pc_format_shape(given->count, given->items).text, pc_format_shape(span->min.count, span->min.items).text,
        pc_format_shape(span->max.count, span->max.items).text);
}

pc_status pc_monitor_admit(pc_monitor *monitor, const precast_tensor *inputs) {
    for (int i = 0; monitor && i < monitor->watched.count; i++) {
        const watched_input *watched = &monitor->watched.items[i];
        const precast_port *port = &monitor->inputs->items[watched->index];
        const precast_tensor *input = &inputs[watched->index];
        if (input->dtype == PRECAST_UNDEFINED)
            continue;
        pc_numbers numbers;
        numbers.count = input->rank;
        memcpy(numbers.items, input->shape, sizeof numbers.items);
        if (watched->shape.known && !pc_span_holds(&watched->shape, &numbers))
            return outside(monitor, port->name, "shape", &numbers, &watched->shape);
        if (!watched->values.known)
            continue;
        numbers = pc_shape_input_values(port, input);
        if (numbers.count && !pc_span_holds(&watched->values, &numbers))
            return outside(monitor, port->name, "values", &numbers, &watched->values);
    }
    return NULL;
}

void pc_monitor_record(pc_monitor *monitor, const precast_tensor *inputs, const pc_plan *plan,
                       const pc_scalar *symbols) {
    if (monitor && monitor->collector)
        pc_collector_add(monitor->collector, inputs, plan, symbols);
}
