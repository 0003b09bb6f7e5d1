#include "weights/given.h"

#include <fnmatch.h>
#include <string.h>

#include "build/generator_model.h"
#include "format/file.h"
#include "format/names.h"
#include "ir/value.h"
#include "onnx/onnx.h"
#include "resolve/model.h"
#include "tensorio/safetensors.h"

/* Those that decide which graph a build sees. An engine file need not be opened with them. */
static const precast_options *options_of_build(pc_arena *arena, const json_t *manifest) {
    const json_t *built = json_object_get(json_object_get(manifest, "key"), "options");
    precast_options *options = pc_options_clone(arena, NULL);
    options->log_level = PRECAST_LOG_OFF;
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *info = precast_option(i);
        const char *value = json_string_value(json_object_get(built, info->name));
        if (strstr(" weight_inputs context_length precision ", pc_format(arena, " %s ", info->name)))
            pc_check(precast_options_set(options, info->name, value ? value : info->default_value));
    }
    return options;
}

/* The two share their initializers. */
static const pc_model *as_built(pc_arena *arena, const json_t *manifest, const pc_model *model) {
    const precast_options *options = options_of_build(arena, manifest);
    return options->context_length ? pc_generator_model(arena, model, options) : model;
}

pc_initializer **pc_match_initializers(pc_arena *arena, const pc_program *program, const json_t *manifest,
                                       const pc_model *model) {
    model = as_built(arena, manifest, model);
    pc_hash graph;
    pc_model_hash(arena, model, &graph, NULL);
    if (strcmp(pc_hash_hex(graph).digits, pc_json_string(json_object_get(manifest, "key"), "graph")) != 0)
        return NULL;
    const pc_preparation *p = program->preparation;
    pc_names names = pc_names_of(arena, model->graph);
    pc_named named = pc_named_initializers(arena, model->graph);
    pc_initializer **found = PC_ARRAY(arena, pc_initializer *, p ? p->source_count : 0);
    for (int i = 0; p && i < p->source_count; i++) {
        found[i] = pc_table_get_text(&named.by_name, pc_name_in(p->weights.items[i]->source, &names.values));
        if (!found[i])
            return NULL;
    }
    return found;
}

pc_privacy pc_join_privacy(pc_privacy a, pc_privacy b) {
    if (!a.denied || !b.denied)
        return a.denied ? a : b;
    return a.group == b.group ? (pc_privacy){a.denied | b.denied, a.group} : PC_OWNER_ONLY;
}

typedef struct reading {
    pc_arena *arena;
    const pc_program *program;
    const json_t *manifest;
    const char *path;
    int32_t device;
    pc_table sources; /* by name; an unread initializer has the preparation */
    pc_given given;
} reading;

static _Noreturn void refuse_name(const reading *r, const char *name) {
    const pc_preparation *p = r->program->preparation;
    const char **names = PC_ARRAY(r->arena, const char *, p->source_count);
    for (int i = 0; i < p->source_count; i++)
        names[i] = p->weights.items[i]->source->name;
    const char *guess = pc_suggest(name, names, p->source_count);
    if (guess)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the model has no weight '%s'; did you mean '%s'?", name, guess);
    pc_fail(PRECAST_INVALID_ARGUMENT, "the model has no weight '%s'; its weights are %s", name,
            pc_name_weights(r->arena, &(pc_weights){p->weights.items, p->source_count}));
}

static void add(reading *r, const char *name, const precast_tensor *tensor) {
    const pc_weight *weight = name ? pc_table_get_text(&r->sources, name) : NULL;
    if (!weight)
        refuse_name(r, name ? name : "");
    if ((const void *)weight == r->program->preparation)
        return;
    pc_check_replacement(name, &weight->source->form, tensor);
    if (tensor->device != PRECAST_HOST && tensor->device != r->device)
        pc_fail(PRECAST_INVALID_ARGUMENT, "weight '%s' is on GPU %d, where the engine does not run", name,
                tensor->device);
    r->given.tensors[weight->index] = tensor;
}

typedef struct file_reading {
    reading *r;
    pc_bytes file;
} file_reading;

static void read_safetensors(void *user) {
    const file_reading *job = user;
    pc_safetensors tensors = pc_safetensors_read(job->r->arena, job->file);
    for (int i = 0; i < tensors.count; i++)
        add(job->r, tensors.items[i].name, &tensors.items[i].tensor);
}

static void read_model(reading *r, pc_bytes file) {
    const pc_preparation *p = r->program->preparation;
    pc_model *model = r->given.model = pc_onnx_import(r->arena, file, r->path);
    pc_make_weight_inputs(r->arena, model, options_of_build(r->arena, r->manifest));
    pc_initializer **found = pc_match_initializers(r->arena, r->program, r->manifest, model);
    if (!found)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "%s has another graph than the engine: its operators, or the types or shapes of its weights, differ",
                r->path);
    for (int i = 0; i < p->source_count; i++)
        r->given.tensors[i] = &found[i]->tensor;
    const pc_graph *graph = as_built(r->arena, r->manifest, model)->graph;
    pc_named named = pc_named_initializers(r->arena, graph);
    r->given.others_differ = !pc_hash_equal(pc_hash_unnamed(graph, &named), p->rest);
}

static void read_file(reading *r) {
    pc_bytes file = pc_map_file(r->arena, r->path);
    if (pc_is_engine_file(file))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s is an engine file, where an ONNX or safetensors file is needed", r->path);
    if (pc_is_safetensors(file) || fnmatch("*.safetensors", r->path, FNM_CASEFOLD) == 0)
        pc_check(pc_annotate(pc_catch(read_safetensors, &(file_reading){r, file}), "%s", r->path));
    else
        read_model(r, file);
    r->given.privacy = r->given.model ? r->given.model->privacy : (pc_privacy){0};
    pc_privacy_add(&r->given.privacy, r->path);
}

pc_given pc_read_given(pc_arena *arena, const pc_program *program, const json_t *manifest,
                       const precast_weights *weights, int32_t device) {
    const pc_preparation *p = program->preparation;
    if (!p && !weights->path && !weights->count)
        return (pc_given){0};
    if (!p)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the engine has no names to swap: %s",
                json_object_get(manifest, "weights") ? "its model has no initializers"
                                                     : "an earlier Precast built it, so build it again");
    reading r = {arena,
                 program,
                 manifest,
                 weights->path,
                 device,
                 {.arena = arena},
                 {PC_ARRAY(arena, const precast_tensor *, p->source_count)}};
    for (int i = 0; i < p->unread.count; i++)
        pc_table_put_text(&r.sources, p->unread.items[i], p);
    for (int i = 0; i < p->source_count; i++)
        pc_table_put_text(&r.sources, p->weights.items[i]->source->name, p->weights.items[i]);
    if (weights->path)
        read_file(&r);
    for (size_t i = 0; i < weights->count; i++)
        add(&r, weights->tensors[i].name, &weights->tensors[i].tensor);
    return r.given;
}
