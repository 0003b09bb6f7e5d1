/* The public functions of an engine that is open. */
#include "api/engine.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "build/independent_rows.h"
#include "capture/capture.h"
#include "ranges/range_text.h"
#include "resolve/resolve.h"
#include "run/run.h"
#include "tensorio/seed.h"
#include "weights/holdings.h"

const char *precast_version(void) {
    return PRECAST_VERSION;
}

precast_engine *pc_engine_retain(precast_engine *engine) {
    atomic_fetch_add(&engine->references, 1);
    return engine;
}

void precast_engine_free(precast_engine *engine) {
    if (!engine || atomic_fetch_sub(&engine->references, 1) != 1)
        return;
    pc_capture_free(engine->capture);
    pc_holdings_free(engine->holdings);
    pc_runner_free(engine->runner);
    pc_arena_free(&engine->arena);
    pc_threads_free(engine->threads);
    precast_options_free(engine->options);
    pc_free(engine);
}

size_t precast_engine_input_count(const precast_engine *engine) {
    return (size_t)engine->program->inputs.count;
}

size_t precast_engine_output_count(const precast_engine *engine) {
    return (size_t)engine->program->outputs.count;
}

const precast_port *precast_engine_input(const precast_engine *engine, size_t index) {
    return index < precast_engine_input_count(engine) ? &engine->program->inputs.items[index] : NULL;
}

const precast_port *precast_engine_output(const precast_engine *engine, size_t index) {
    return index < precast_engine_output_count(engine) ? &engine->program->outputs.items[index] : NULL;
}

int32_t precast_engine_device(const precast_engine *engine) {
    return engine->device ? engine->device->ordinal : PRECAST_HOST;
}

const char *precast_engine_manifest(const precast_engine *engine) {
    return engine->manifest;
}

precast_status *precast_can_batch(const precast_engine *engine, const precast_tensor *inputs, bool *can) {
    return pc_can_batch(engine->program, inputs, can);
}

/* ---- Counters ---- */

#define COUNTER(name)                                                                                                  \
    { #name, offsetof(pc_stats, name) }

/* clang-format off */
static const struct counter {
    const char *name;
    size_t offset;
} counters[] = {
    COUNTER(builds), COUNTER(cache_hits), COUNTER(cache_misses), COUNTER(kernels_compiled), COUNTER(tactics_timed),
    COUNTER(runs), COUNTER(runs_out_of_range), COUNTER(wide_runs), COUNTER(graph_captures), COUNTER(graph_replays),
    COUNTER(graph_evictions), COUNTER(launches_direct), COUNTER(launches_replayed), COUNTER(host_waits),
    COUNTER(weight_swaps), COUNTER(weight_bytes), COUNTER(working_bytes), COUNTER(live_graphs),
};
/* clang-format on */

_Static_assert(PC_COUNT(counters) == sizeof(pc_stats) / sizeof(atomic_llong), "every counter has a name");

const char *precast_counter_name(size_t index) {
    return index < (size_t)PC_COUNT(counters) ? counters[index].name : NULL;
}

int64_t precast_engine_counter(const precast_engine *engine, const char *name) {
    for (int i = 0; name && i < PC_COUNT(counters); i++)
        if (strcmp(counters[i].name, name) == 0)
            return atomic_load((const atomic_llong *)((const char *)&engine->stats + counters[i].offset));
    return -1;
}

/* ---- The rest ---- */

typedef struct query {
    const precast_engine *engine;
    const char *text;
    char **json;
    precast_tensor *inputs;
} query;

static void describe(pc_arena *arena, void *user) {
    const query *job = user;
    const pc_metadata *metadata = &job->engine->program->metadata;
    json_t *properties = pc_json(arena, "{}");
    for (int i = 0; i < metadata->properties.count; i++)
        pc_json_set(properties, json_string_value(pc_json_text(arena, metadata->properties.items[i].key)),
                    pc_json_text(arena, metadata->properties.items[i].value));
    json_t *object = pc_json(arena, "{sIsO}", "version", (json_int_t)metadata->version, "properties", properties);
    pc_json_set(object, "producer", pc_json_text(arena, metadata->producer));
    pc_json_set(object, "domain", pc_json_text(arena, metadata->domain));
    pc_json_set(object, "description", pc_json_text(arena, metadata->description));
    pc_json_set(object, "graph_name", pc_json_text(arena, metadata->graph_name));
    pc_json_set(object, "graph_description", pc_json_text(arena, metadata->graph_description));
    *job->json = pc_json_export(arena, object);
}

precast_status *precast_engine_metadata(const precast_engine *engine, char **json) {
    *json = NULL;
    return pc_with_arena(describe, &(query){engine, .json = json});
}

/* Touching a page past the end of a mapped file kills the process, but the kernel's own read of it only fails. */
static bool is_cut_short(pc_bytes file) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        pc_fail(PRECAST_IO, "cannot check the engine's file: no descriptor is free");
    bool cut = write(ends[1], file.data + file.size - 1, 1) != 1;
    close(ends[0]);
    close(ends[1]);
    return cut;
}

/* A named file may have been overwritten in place since it was loaded. */
static void check_file(pc_arena *arena, void *user) {
    const precast_engine *engine = ((const query *)user)->engine;
    if (is_cut_short(engine->file))
        pc_fail(PRECAST_DAMAGED, "it is cut short");
    pc_engine_file_verify(arena, engine->file, engine->threads);
    pc_bytes manifest = pc_json_print(arena, pc_engine_file_manifest(arena, engine->file));
    if (strcmp((const char *)manifest.data, engine->manifest) != 0)
        pc_fail(PRECAST_DAMAGED, "it holds another engine now");
}

static void save(pc_arena *arena, void *user) {
    const query *job = user;
    if (!job->text)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    pc_check_engine_name(job->text);
    pc_check(pc_annotate(pc_with_arena(check_file, user), "the file that the engine was loaded from"));
    pc_holdings *holdings = job->engine->holdings;
    pc_hold_latch(arena, &holdings->changing);
    pc_pieces file = pc_present_file(arena, holdings);
    pc_check(pc_write_private_file(job->text, file.list.items, file.list.count, 0644, true, holdings->privacy));
}

precast_status *precast_engine_save(const precast_engine *engine, const char *path) {
    return pc_with_arena(save, &(query){engine, path});
}

static void parse_shapes(pc_arena *arena, void *user) {
    const query *job = user;
    const pc_ports *ports = &job->engine->program->inputs;
    const pc_ranges *ranges = pc_ranges_from_shapes(arena, job->text, ports);
    for (int i = 0; i < ports->count; i++) {
        const pc_tensor_range *range = pc_ranges_tensor(ranges, ports->items[i].name);
        if (!range)
            continue;
        job->inputs[i].dtype = ports->items[i].dtype;
        job->inputs[i].rank = range->shape.opt.count;
        memcpy(job->inputs[i].shape, range->shape.opt.items, sizeof job->inputs[i].shape);
    }
}

precast_status *precast_parse_shapes(const precast_engine *engine, const char *text, precast_tensor *inputs) {
    return pc_with_arena(parse_shapes, &(query){engine, text, .inputs = inputs});
}

typedef struct seeding {
    const pc_program *program;
    const precast_tensor *shapes;
    uint64_t seed;
    precast_value **inputs;
} seeding;

static void seed_inputs(pc_arena *arena, void *user) {
    const seeding *job = user;
    const pc_ports *ports = &job->program->inputs;
    size_t size = (size_t)ports->count * sizeof(void *);
    precast_value **made = (precast_value **)pc_copy(arena, (const void *)job->inputs, size);
    pc_seed_inputs(arena, ports, job->program->plans.items[job->program->plans.count - 1], job->shapes, job->seed,
                   made);
    for (int i = 0; i < ports->count; i++)
        if (made[i] && !job->inputs[i])
            job->inputs[i] = precast_value_retain(made[i]);
}

precast_status *precast_seed_inputs(const precast_engine *engine, const precast_tensor *shapes, uint64_t seed,
                                    precast_value **inputs) {
    return pc_with_arena(seed_inputs, &(seeding){engine->program, shapes, seed, inputs});
}
