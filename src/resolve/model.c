#include "resolve/model.h"

#include <string.h>

#include "base/log.h"
#include "ir/sources.h"
#include "ir/value.h"
#include "onnx/onnx.h"

void pc_check_replacement(const char *name, const precast_tensor *form, const precast_tensor *given) {
    if (given->dtype != form->dtype)
        pc_fail(PRECAST_INVALID_ARGUMENT, "weight '%s' has the type %s, but the model's is %s", name,
                precast_dtype_name(given->dtype), precast_dtype_name(form->dtype));
    if (given->rank != form->rank || memcmp(given->shape, form->shape, (size_t)form->rank * sizeof(int64_t)) != 0)
        pc_fail(PRECAST_INVALID_ARGUMENT, "weight '%s' has the shape %s, but the model's is %s", name,
                pc_format_shape(PC_MAX(0, PC_MIN(given->rank, PRECAST_MAX_RANK)), given->shape).text,
                pc_format_shape(form->rank, form->shape).text);
    if (!given->data && pc_tensor_elements(form))
        pc_fail(PRECAST_INVALID_ARGUMENT, "weight '%s' has no data", name);
}

/* One set of options may serve several models, so a weight that this one lacks need not be an error. */
static void report_unknown(pc_arena *arena, const pc_named *named, const pc_option_weight *given, int log_level) {
    const char **names = PC_ARRAY(arena, const char *, named->list.count);
    for (int i = 0; i < named->list.count; i++)
        names[i] = named->list.items[i]->name;
    const char *guess = pc_suggest(given->name, names, named->list.count);
    const char *message = pc_format(arena, "the model has no weight '%s'%s", given->name,
                                    guess ? pc_format(arena, "; did you mean '%s'?", guess) : "");
    if (given->required)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s", message);
    pc_log(log_level, PRECAST_LOG_WARNING, "a weight of the options is not used: %s", message);
}

static void take_weights(pc_arena *arena, pc_model *model, const precast_options *options) {
    pc_named named = pc_named_initializers(arena, model->graph);
    for (int i = 0; i < options->given_weights.count; i++) {
        const pc_option_weight *given = &options->given_weights.items[i];
        pc_initializer *initializer = pc_table_get_text(&named.by_name, given->name);
        if (!initializer) {
            report_unknown(arena, &named, given, options->log_level);
            continue;
        }
        pc_check_replacement(given->name, &initializer->tensor, &given->tensor);
        initializer->tensor.data = given->tensor.data;
    }
}

static precast_port port_for(pc_arena *arena, const pc_initializer *initializer) {
    const precast_tensor *tensor = &initializer->tensor;
    if (initializer->input && initializer->input->rank >= 0)
        return *initializer->input;
    precast_port port = pc_make_port(arena, initializer->name, PRECAST_TENSOR, tensor->dtype, tensor->rank);
    if (!initializer->input)
        memcpy(port.shape, tensor->shape, (size_t)tensor->rank * sizeof(int64_t));
    return port;
}

void pc_make_weight_inputs(pc_arena *arena, pc_model *model, const precast_options *options) {
    pc_graph *graph = model->graph;
    int kept = 0;
    for (int i = 0; i < graph->initializers.count; i++) {
        const pc_initializer *initializer = &graph->initializers.items[i];
        if (pc_matches_any(&options->weight_inputs, initializer->name))
            PC_PUSH(arena, graph->inputs, port_for(arena, initializer));
        else
            graph->initializers.items[kept++] = *initializer;
    }
    graph->initializers.count = kept;
}

static pc_model *copy_of(pc_arena *arena, const pc_model *original) {
    pc_model *model = pc_copy(arena, original, sizeof *original);
    pc_graph *graph = model->graph = pc_copy(arena, original->graph, sizeof *graph);
    graph->initializers.items =
        pc_copy(arena, graph->initializers.items, (size_t)graph->initializers.count * sizeof(pc_initializer));
    /* An array that is full moves at its next push. */
    graph->inputs.capacity = graph->inputs.count;
    return model;
}

static pc_model *import(pc_arena *arena, const pc_source *source, const precast_options *options) {
    pc_supplies supplies = {{.arena = arena}, {.arena = arena}};
    for (int i = 0; i < options->given_weights.count; i++)
        pc_table_put_text(&supplies.tensors, options->given_weights.items[i].name, &options->given_weights.items[i]);
    for (int i = 0; i < options->given_files.count; i++)
        pc_table_put_text(&supplies.files, pc_plain_location(options->given_files.items[i].location),
                          &options->given_files.items[i].bytes);
    return pc_onnx_import_with(arena, source->bytes, source->path, &supplies);
}

pc_model *pc_read_model(pc_arena *arena, const pc_source *source, const precast_options *options) {
    pc_model *model = source->model ? copy_of(arena, source->model) : import(arena, source, options);
    if (options->given_weights.count && !source->has_weights)
        take_weights(arena, model, options);
    pc_make_weight_inputs(arena, model, options);
    return model;
}
