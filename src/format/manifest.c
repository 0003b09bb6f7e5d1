#include "format/manifest.h"

#include <string.h>

#include "format/file.h"
#include "format/names.h"
#include "ir/preparation.h"
#include "ranges/range_text.h"

/* The build system generates it (cmake/digest.cmake). */
extern const char pc_source_digest[];

/* ---- Keys ---- */

static json_t *hash_json(pc_arena *arena, pc_hash hash) {
    return pc_json_text(arena, pc_hash_hex(hash).digits);
}

/* Options at their defaults are left out, so that a release with a new option keeps the old keys. The
 * target stands for `device` and `target`. */
static json_t *build_options(pc_arena *arena, const precast_options *options) {
    json_t *object = pc_json(arena, "{}");
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *info = precast_option(i);
        if (info->kind != PRECAST_OPTION_BUILD || strcmp(info->name, "device") == 0 ||
            strcmp(info->name, "target") == 0)
            continue;
        const char *value = pc_option_canonical(arena, options, i);
        if (strcmp(value, info->default_value) != 0)
            pc_json_set(object, info->name, pc_json_text(arena, value));
    }
    return object;
}

json_t *pc_key_of_model(pc_arena *arena, const pc_model *model, const precast_options *options) {
    pc_hash graph;
    pc_hash weights;
    pc_model_hash(arena, model, &graph, &weights);
    json_t *key = pc_json(arena, "{sOsOsO}", "graph", hash_json(arena, graph), "weights", hash_json(arena, weights),
                          "options", build_options(arena, options));
    /* Names decide nothing unless an option picks by name. */
    if (options->exclude_ops.count || options->split_ops.count || options->keep_fp32.count || options->visible.count ||
        options->no_tf32.count) {
        pc_names names = pc_names_of(arena, model->graph);
        pc_json_set(key, "names", hash_json(arena, pc_names_hash(&names)));
    }
    return key;
}

void pc_key_set_target(pc_arena *arena, json_t *key, const char *target) {
    static const char *const parts[] = {"graph", "weights", "names", "target"};
    pc_json_set(key, "target", pc_json_text(arena, target));
    pc_hash digest = {0};
    for (int i = 0; i < PC_COUNT(parts); i++)
        pc_hash_add_text(&digest, pc_json_string(key, parts[i]));
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(json_object_get(key, "options"), name, value) {
        pc_hash_add_text(&digest, name);
        pc_hash_add_text(&digest, json_string_value(value));
    }
    pc_json_set(key, "digest", hash_json(arena, digest));
}

static bool differs(const json_t *a, const json_t *b, const char *member) {
    return strcmp(pc_json_string(a, member), pc_json_string(b, member)) != 0;
}

static void add_difference(pc_arena *arena, json_t *differences, const char *field, const char *detail) {
    pc_json_append(differences, pc_json(arena, "{sssO}", "field", field, "detail", pc_json_text(arena, detail)));
}

static const char *option_value(pc_arena *arena, const json_t *options, const precast_option_info *info) {
    const char *value =
        json_object_get(options, info->name) ? pc_json_string(options, info->name) : info->default_value;
    return *value ? pc_format(arena, "'%s'", value) : "unset";
}

/* A generator's key is that of its rewritten graph, which follows these options. */
static bool is_rewritten_otherwise(const json_t *here, const json_t *there) {
    return differs(here, there, "context_length") ||
           (json_object_get(here, "context_length") && differs(here, there, "precision"));
}

int pc_key_compare(pc_arena *arena, const json_t *wanted, const json_t *entry, json_t *differences) {
    enum { OTHER_GRAPH = 1000, OTHER_WEIGHTS = 100 };
    const json_t *here = json_object_get(wanted, "options");
    const json_t *there = json_object_get(entry, "options");
    int distance = 0;
    if (differs(wanted, entry, "graph") &&
        (differs(wanted, entry, "weights") || !is_rewritten_otherwise(here, there))) {
        add_difference(arena, differences, "graph", "the graph differs");
        distance += OTHER_GRAPH;
    }
    if (differs(wanted, entry, "weights")) {
        add_difference(arena, differences, "weights", "the weights differ");
        distance += OTHER_WEIGHTS;
    }
    if (differs(wanted, entry, "target"))
        add_difference(arena, differences, "architecture",
                       pc_format(arena, "the architecture is %s there and %s here", pc_json_string(entry, "target"),
                                 pc_json_string(wanted, "target")));
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *info = precast_option(i);
        if (differs(here, there, info->name))
            add_difference(arena, differences, info->name,
                           pc_format(arena, "the option %s is %s there and %s here", info->name,
                                     option_value(arena, there, info), option_value(arena, here, info)));
    }
    if (!json_array_size(differences) && differs(wanted, entry, "names"))
        add_difference(arena, differences, "names", "the names of nodes differ, and an option picks nodes by name");
    if (!json_array_size(differences) && differs(wanted, entry, "digest"))
        add_difference(arena, differences, "options", "it was built with an option that this release lacks");
    return distance + (int)json_array_size(differences);
}

/* ---- Manifests ---- */

static json_t *ports_json(pc_arena *arena, const pc_ports *ports) {
    json_t *list = pc_json(arena, "[]");
    for (int i = 0; i < ports->count; i++) {
        const precast_port *port = &ports->items[i];
        json_t *shape = port->rank < 0 ? json_null() : pc_json(arena, "[]");
        for (int axis = 0; axis < port->rank; axis++)
            pc_json_append(shape, port->shape[axis] < 0 ? pc_json_text(arena, port->axis_names[axis])
                                                        : pc_json(arena, "I", (json_int_t)port->shape[axis]));
        pc_json_append(list, pc_json(arena, "{sOsOsO}", "name", pc_json_text(arena, port->name), "type",
                                     pc_json_text(arena, port->type), "shape", shape));
    }
    return list;
}

typedef struct survey {
    pc_arena *arena;
    const precast_options *options;
    const pc_plan *plan;
    bool first_plan;
    int device_steps;
    json_t *untuned;               /* names of steps of the first plan */
    json_t *libraries, *operators; /* objects, as sets */
} survey;

static void survey_tactics(survey *s, const pc_step *step) {
    bool tuned = false;
    for (int i = 0; i < step->tactics.count; i++) {
        const pc_tactic *tactic = step->tactics.items[i];
        tuned |= tactic->tuned;
        for (int j = 0; j < tactic->launches.count; j++)
            if (tactic->launches.items[j].library)
                pc_json_set(s->libraries, tactic->launches.items[j].library, json_null());
    }
    if (!s->first_plan || !step->tactics.count)
        return;
    s->device_steps++;
    /* A map has little to choose from, and what it has is not worth a mention. */
    bool has_choices = step->kind == PC_STEP_MATMUL || step->kind == PC_STEP_CONV || step->kind == PC_STEP_ATTENTION;
    if (has_choices && !tuned) {
        const char *node = step->nodes.count ? s->plan->nodes.items[step->nodes.items[0]].name : "";
        pc_json_append(s->untuned,
                       pc_json_text(s->arena, pc_format(s->arena, "%s %s", pc_step_kind_name(step->kind), node)));
    }
}

static void survey_block(survey *s, const pc_block *block) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        survey_tactics(s, step);
        const precast_custom_op *op = step->kind == PC_STEP_CUSTOM
                                          ? pc_options_find_op(s->options, step->custom.domain, step->custom.name)
                                          : NULL;
        if (op)
            pc_json_set(s->operators,
                        json_string_value(pc_json_text(s->arena, pc_format(s->arena, "%s::%s", op->domain, op->name))),
                        pc_json_text(s->arena, op->version));
        pc_block *nested[2];
        for (int j = 0, count = pc_step_blocks(step, nested); j < count; j++)
            survey_block(s, nested[j]);
    }
}

static json_t *keys_of(pc_arena *arena, json_t *object) {
    json_t *list = pc_json(arena, "[]");
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        pc_json_append(list, pc_json_text(arena, json_object_iter_key(at)));
    return list;
}

json_t *pc_manifest_create(pc_arena *arena, const pc_program *program, const precast_options *options, json_t *key,
                           const pc_ranges *ranges, bool timed) {
    survey s = {arena, options, .untuned = pc_json(arena, "[]"), .libraries = pc_json(arena, "{}"),
                .operators = pc_json(arena, "{}")};
    for (int i = 0; i < program->plans.count; i++) {
        s.plan = program->plans.items[i];
        s.first_plan = i == 0;
        survey_block(&s, &s.plan->main);
    }
    json_t *manifest = pc_json(arena, "{sssi}", "format", "precast-engine", "version", PC_ENGINE_FORMAT);
    pc_json_set(manifest, "builder",
                pc_json(arena, "{sssssi}", "version", PRECAST_VERSION, "sources", pc_source_digest, "revision",
                        PC_PLAN_REVISION));
    pc_json_set(manifest, "target", pc_json_text(arena, program->target));
    pc_json_set(manifest, "ptx", json_boolean(program->ptx));
    pc_json_set(manifest, "key", key);
    pc_json_set(manifest, "graph_name", pc_json_text(arena, program->metadata.graph_name));
    pc_json_set(manifest, "inputs", ports_json(arena, &program->inputs));
    pc_json_set(manifest, "outputs", ports_json(arena, &program->outputs));
    pc_json_set(manifest, "independent_rows", json_boolean(program->independent_rows));
    pc_json_set(manifest, "custom_ops", s.operators);
    pc_json_set(manifest, "libraries", keys_of(arena, s.libraries));
    pc_json_set(manifest, "weights",
                pc_json(arena, "i", program->preparation ? program->preparation->source_count : 0));
    pc_json_set(manifest, "kernels", pc_json(arena, "i", program->kernels.count));
    pc_json_set(manifest, "gpu_steps", pc_json(arena, "i", s.device_steps));
    pc_json_set(manifest, "tuning_seconds", pc_json(arena, "f", s.device_steps ? options->tuning_seconds : 0));
    pc_json_set(manifest, "tuned", json_boolean(timed || !json_array_size(s.untuned)));
    pc_json_set(manifest, "untuned_steps", s.untuned);
    pc_json_set(manifest, "ranges", ranges ? pc_ranges_to_json(arena, ranges) : json_null());
    return manifest;
}

pc_ranges *pc_manifest_ranges(pc_arena *arena, const json_t *manifest) {
    const json_t *ranges = json_object_get(manifest, "ranges");
    return json_is_object(ranges) ? pc_ranges_from_json(arena, ranges) : NULL;
}

bool pc_manifest_is_tuned(const json_t *manifest) {
    return json_is_true(json_object_get(manifest, "tuned"));
}

int pc_manifest_compare_release(const json_t *manifest) {
    return strverscmp(pc_json_string(json_object_get(manifest, "builder"), "version"), PRECAST_VERSION);
}

bool pc_manifest_is_current(const json_t *manifest) {
    int order = pc_manifest_compare_release(manifest);
    const char *sources = pc_json_string(json_object_get(manifest, "builder"), "sources");
    return order > 0 || (order == 0 && strcmp(sources, pc_source_digest) == 0);
}
