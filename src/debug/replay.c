/* Rebuilds a capture's engines, runs their requests and compares. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/engine.h"
#include "debug/recording.h"
#include "debug/tools.h"
#include "run/context.h"

typedef struct replayer {
    const char *root;
    const precast_options *given;
    const precast_replay_setup *setup;
    bool agrees, whole;
    int results;
} replayer;

/* The replay of one engine. */
typedef struct engine_replay {
    replayer *replayer;
    pc_arena *arena;
    int number;
    json_t *report;
    pc_recorded_engine recorded;
    precast_options *options;
    precast_engine *engine;
    precast_context *context;
    bool exact;        /* the outputs' bits must be the same */
    long long request; /* the one in progress */
} engine_replay;

#define NOTE(e, ...) pc_note((e)->arena, (e)->replayer->setup->note, (e)->replayer->setup->user, __VA_ARGS__)

static void set_result(engine_replay *e, json_t *report, bool agrees, const char *result) {
    pc_json_set(report, "agrees", json_boolean(agrees));
    pc_json_set(report, "result", pc_json_text(e->arena, result));
    e->replayer->agrees &= agrees;
    e->replayer->results++;
    NOTE(e, "    %s%s", agrees ? "" : "DIFFERS: ", result);
}

/* Failures that came from the application or the machine, not from the model and the request. */
static bool is_circumstantial(json_int_t code) {
    return code == PRECAST_CANCELLED || code == PRECAST_CALLBACK || code == PRECAST_BUFFER_TOO_SMALL ||
           code == PRECAST_CACHE_MISS || code == PRECAST_IO || code == PRECAST_NO_DEVICE;
}

/* Consumes `status`. False if both the capture and the replay succeeded, which leaves results to compare. */
static bool compare_outcomes(engine_replay *e, json_t *report, const json_t *record, pc_status status) {
    const json_t *error = json_object_get(record, "error");
    json_int_t then = json_integer_value(json_object_get(error, "code")), now = precast_status_code(status);
    const char *message = status ? pc_take_message(e->arena, status) : NULL,
               *recorded = pc_json_string(error, "message");
    pc_arena *arena = e->arena;
    if (pc_record_has_state(record, "started"))
        set_result(e, report, !status,
                   status ? pc_format(arena, "the capture ends here, and the replay fails: %s", message)
                          : "the capture ends here, and the replay gets through it");
    else if (status && then == now)
        set_result(e, report, true, pc_format(arena, "fails as recorded: %s", message));
    else if (status)
        set_result(e, report, false,
                   then ? pc_format(arena, "fails with \"%s\", and failed with \"%s\"", message, recorded)
                        : pc_format(arena, "fails, and did not then: %s", message));
    else if (then)
        set_result(e, report, is_circumstantial(then), pc_format(arena, "succeeds, and failed then: %s", recorded));
    return status || !pc_record_has_state(record, "done");
}

/* ---- Requests ---- */

static double tolerance_for(const engine_replay *e, const precast_value *value) {
    if (e->replayer->setup->tolerance > 0)
        return e->replayer->setup->tolerance;
    const json_t *record = e->recorded.record;
    const precast_options *then = pc_recorded_options(e->arena, &e->recorded, NULL);
    bool on_gpu = !strncmp(pc_json_string(json_object_get(record, "manifest"), "target"), "sm_", 3);
    double recorded = pc_usual_tolerance(then->precision, on_gpu, value->tensor.dtype);
    double now =
        pc_usual_tolerance(e->options->precision, precast_engine_device(e->engine) != PRECAST_HOST, PRECAST_FLOAT32);
    return PC_MAX(recorded, now);
}

static void compare_outputs(engine_replay *e, json_t *report, const json_t *request, bool stand_ins) {
    pc_arena *arena = e->arena;
    bool same_bits = true;
    double worst = 0;
    for (size_t i = 0; i < precast_engine_output_count(e->engine) && !stand_ins; i++) {
        const char *name = precast_engine_output(e->engine, i)->name;
        precast_value *expected =
            pc_recorded_value(arena, &e->recorded, json_object_get(request, "outputs"), name, &stand_ins);
        if (!expected)
            pc_fail(PRECAST_DAMAGED, "request %lld lacks the output '%s'", e->request, name);
        if (stand_ins)
            break;
        pc_comparison comparison = pc_compare_values(arena, pc_peek_output(arena, e->context, (int)i), expected);
        const char *departure = pc_describe_departure(arena, &comparison, tolerance_for(e, expected));
        if (!departure && e->exact && !comparison.same_bits)
            departure = pc_format(arena, "has other bits from the same engine, with a relative error of %.3g",
                                  comparison.error);
        if (departure) {
            set_result(e, report, false, pc_format(arena, "output '%s' %s", name, departure));
            return;
        }
        same_bits &= comparison.same_bits;
        worst = PC_MAX(worst, comparison.error);
    }
    pc_json_set(report, "same_bits", json_boolean(same_bits && !stand_ins));
    set_result(e, report, true,
               stand_ins   ? "runs; the capture leaves out what a comparison needs"
               : same_bits ? "the same bits"
                           : pc_format(arena, "within tolerance, with a relative error of %.3g", worst));
}

static void replay_request(pc_arena *arena, void *user) {
    engine_replay own = *(engine_replay *)user, *e = &own;
    e->arena = arena;
    const json_t *request = pc_read_request(arena, &e->recorded, e->request);
    bool stand_ins = pc_record_omits(e->recorded.record, "weights");
    pc_status status = NULL;
    for (size_t i = 0; i < precast_engine_input_count(e->engine) && !status; i++) {
        const char *name = precast_engine_input(e->engine, i)->name;
        status = precast_set_input_value(
            e->context, i,
            pc_recorded_value(arena, &e->recorded, json_object_get(request, "inputs"), name, &stand_ins));
    }
    pc_check(status);
    json_t *report = pc_json(arena, "{sI}", "number", (json_int_t)e->request);
    pc_json_append(json_object_get(e->report, "requests"), report);
    NOTE(e, "  request %lld", e->request);
    pc_set_next_seed(e->context, json_integer_value(json_object_get(request, "seed")));
    if (!compare_outcomes(e, report, request, precast_run(e->context)))
        compare_outputs(e, report, request, stand_ins);
}

/* ---- Engines ---- */

static void list_kept_constants(engine_replay *e) {
    json_t *kept = json_object_get(e->recorded.record, "kept");
    pc_text names = {.arena = e->arena};
    for (size_t i = 0; i < json_array_size(kept); i++)
        if (json_is_string(json_array_get(kept, i)))
            pc_print(&names, "%s%s", i ? ", " : "", json_string_value(json_array_get(kept, i)));
    if (json_is_array(kept))
        pc_json_set(e->report, "kept", kept);
    if (names.length && e->replayer->setup->list)
        NOTE(e, "  its weights are left out, but for these constants: %s", pc_text_string(&names));
}

static void describe(engine_replay *e) {
    pc_arena *arena = e->arena;
    const json_t *record = e->recorded.record, *ops = json_object_get(record, "custom_ops");
    const char *source = pc_json_string(record, "source"),
               *gpu = pc_json_string(json_object_get(record, "gpu"), "name");
    const char *target = pc_json_string(json_object_get(record, "manifest"), "target");
    NOTE(e, "engine %d: %s, %s%s%s, %d request%s", e->number, *source ? source : "from memory",
         pc_record_has_state(record, "done")     ? "for "
         : pc_record_has_state(record, "failed") ? "failed"
                                                 : "unfinished",
         *gpu ? gpu : target, pc_recorded_as_engine(&e->recorded) ? ", as an engine file" : "",
         e->recorded.requests.count, e->recorded.requests.count == 1 ? "" : "s");
    json_t *missing = pc_json(arena, "[]");
    for (size_t i = 0; i < json_array_size(ops); i++) {
        const json_t *op = json_array_get(ops, i);
        const char *domain = pc_json_string(op, "domain"), *name = pc_json_string(op, "name");
        if (pc_options_find_op(e->options, domain, name))
            continue;
        pc_json_append(missing, pc_json_text(arena, pc_format(arena, "%s::%s", domain, name)));
        NOTE(e, "  it had the custom operator %s::%s, version '%s', which the plugins option must supply", domain, name,
             pc_json_string(op, "version"));
    }
    pc_json_set(e->report, "source", pc_json_text(arena, *source ? source : NULL));
    pc_json_set(e->report, "state", pc_json_text(arena, pc_json_string(record, "state")));
    pc_json_set(e->report, "target", pc_json_text(arena, target));
    pc_json_set(e->report, "recorded_requests", pc_json(arena, "i", e->recorded.requests.count));
    pc_json_set(e->report, "missing_operators", missing);
    list_kept_constants(e);
}

static void add_difference(engine_replay *e, const char *what, const char *then, const char *now) {
    if (!strcmp(then, now))
        return;
    const char *line = pc_format(e->arena, "%s was '%s' and is '%s'", what, then, now);
    pc_json_append(json_object_get(e->report, "differences"), pc_json_text(e->arena, line));
    NOTE(e, "    %s", line);
}

static void list_differences(engine_replay *e, const json_t *now) {
    const json_t *record = e->recorded.record, *then = json_object_get(record, "manifest");
    const precast_device *device = precast_device_of(e->engine);
    add_difference(e, "the target", pc_json_string(then, "target"), pc_json_string(now, "target"));
    if (device && json_object_get(record, "gpu"))
        add_difference(e, "the GPU", pc_json_string(json_object_get(record, "gpu"), "name"),
                       precast_device_name(device));
    add_difference(e, "Precast's version", pc_json_string(record, "precast"), PRECAST_VERSION);
    add_difference(e, "the digest of Precast's sources", pc_json_string(json_object_get(then, "builder"), "sources"),
                   pc_json_string(json_object_get(now, "builder"), "sources"));
    const json_t *old = json_object_get(json_object_get(then, "key"), "options");
    const json_t *new = json_object_get(json_object_get(now, "key"), "options");
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *info = precast_option(i);
        add_difference(e, pc_format(e->arena, "the option %s", info->name),
                       json_object_get(old, info->name) ? pc_json_string(old, info->name) : info->default_value,
                       json_object_get(new, info->name) ? pc_json_string(new, info->name) : info->default_value);
    }
}

/* The cache may have given the application an engine that was built from a copy of its model, with other
 * names or metadata. That is the same code all the same. */
static bool is_same_build(const json_t *then, const json_t *now) {
    static const char *const members[] = {"key", "builder", "ranges", "tuning_seconds", "timings"};
    for (int i = 0; i < PC_COUNT(members); i++)
        if (!json_equal(json_object_get(then, members[i]), json_object_get(now, members[i])))
            return false;
    return true;
}

static void compare_engines(engine_replay *e, pc_bytes file) {
    const char *recorded = pc_json_string(e->recorded.record, "engine_hash"),
               *text = precast_engine_manifest(e->engine);
    const json_t *then = json_object_get(e->recorded.record, "manifest");
    const json_t *now = pc_json_parse(e->arena, (pc_bytes){(const uint8_t *)text, strlen(text)}, PRECAST_INTERNAL);
    bool same = !strcmp(recorded, pc_hash_hex(pc_hash_bytes(file.data, file.size)).digits);
    bool alike = same || is_same_build(then, now);
    list_differences(e, now);
    /* On a CPU the last bits depend on its instruction set and on oneDNN. */
    e->exact = alike && !json_array_size(json_object_get(e->report, "differences")) &&
               !strncmp(pc_json_string(then, "target"), "sm_", 3);
    pc_json_set(e->report, "same_bytes", json_boolean(same));
    set_result(e, e->report, true,
               same        ? "the same bytes"
               : alike     ? "the same build in other bytes, as when the cache served it from a copy with other names"
               : *recorded ? "other bytes"
                           : "built");
}

static void close_descriptor(void *descriptor) {
    close(*(int *)descriptor);
}

/* A build for a GPU that is not here cannot be loaded, and takes only a path. */
static pc_status build_only(engine_replay *e, pc_bytes model) {
    int *descriptor = PC_NEW(e->arena, int);
    *descriptor = memfd_create("model", MFD_CLOEXEC);
    if (*descriptor < 0)
        return pc_error(PRECAST_IO, "cannot make a file in memory for the model");
    pc_defer(e->arena, close_descriptor, descriptor);
    const char *path = pc_format(e->arena, "/proc/self/fd/%d", *descriptor);
    PC_TRY(pc_write_all(*descriptor, model.data, model.size, path));
    return precast_build(path, e->options, e->replayer->setup->output);
}

static void rebuild(engine_replay *e) {
    const precast_replay_setup *setup = e->replayer->setup;
    bool is_engine = pc_recorded_as_engine(&e->recorded);
    if (is_engine && !setup->trust)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "engine %d was captured as an engine file, which holds machine code; "
                "replay it with --trust if you trust its author",
                e->number);
    pc_bytes model = pc_recorded_model(e->arena, &e->recorded);
    NOTE(e, "  %s", is_engine ? "load" : "build");
    pc_status status;
    if (!strcmp(pc_json_string(e->recorded.record, "action"), "build"))
        status = build_only(e, model);
    else
        status = (is_engine ? precast_engine_load_memory : precast_engine_open_memory)(model.data, model.size,
                                                                                       e->options, &e->engine);
    pc_hold_engine(e->arena, e->engine);
    if (compare_outcomes(e, e->report, e->recorded.record, status))
        return;
    if (e->engine)
        compare_engines(e, e->engine->file);
    else
        set_result(e, e->report, true, "built");
}

static void replay_whole_parts(void *user) {
    engine_replay *e = user;
    e->recorded = pc_read_engine(e->arena, e->replayer->root, e->number);
    e->options = pc_recorded_options(e->arena, &e->recorded, e->replayer->given);
    describe(e);
    if (e->replayer->setup->list)
        return;
    rebuild(e);
    if (!e->engine)
        return;
    e->context = pc_make_context(e->arena, e->engine);
    for (int i = 0; i < e->recorded.requests.count; i++) {
        e->request = e->recorded.requests.items[i];
        pc_check(pc_with_arena(replay_request, e));
    }
}

static void replay_engine(pc_arena *arena, void *user) {
    engine_replay *e = user;
    e->arena = arena;
    pc_status status = pc_catch(replay_whole_parts, e);
    if (precast_status_code(status) == PRECAST_IO) {
        const char *message = pc_take_message(arena, status);
        pc_json_set(e->report, "cut_short", pc_json_text(arena, message));
        NOTE(e, "engine %d is cut short: %s", e->number, message);
        e->replayer->whole = false;
    } else {
        pc_check(status);
    }
    if (e->engine && e->replayer->setup->output) {
        pc_bytes file = e->engine->file;
        pc_privacy privacy = {0};
        pc_privacy_add(&privacy, pc_format(arena, "%s/blobs", e->replayer->root));
        pc_check(pc_write_private_file(e->replayer->setup->output, &file, 1, 0644, true, privacy));
    }
}

json_t *pc_replay(pc_arena *arena, const char *folder, const precast_options *options,
                  const precast_replay_setup *setup) {
    pc_record_numbers numbers;
    replayer r = {pc_open_capture(arena, folder, &numbers), options, setup, true, true};
    if (setup->output && !setup->engine && numbers.count > 1)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s holds %d engines; choose the one to write", folder, numbers.count);
    json_t *engines = pc_json(arena, "[]");
    for (int i = 0; i < numbers.count; i++) {
        engine_replay e = {&r, .number = (int)numbers.items[i]};
        if (setup->engine && setup->engine != e.number)
            continue;
        e.report = pc_json(arena, "{sis[]s[]}", "number", e.number, "differences", "requests");
        pc_json_append(engines, e.report);
        pc_check(pc_with_arena(replay_engine, &e));
    }
    if (!json_array_size(engines))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s has no engine %d", folder, setup->engine);
    if (!setup->list && !r.results)
        pc_fail(PRECAST_IO, "nothing in %s can be replayed: %s", folder,
                pc_json_string(json_array_get(engines, 0), "cut_short"));
    return pc_json(arena, "{sbsbsO}", "agrees", r.agrees, "whole", r.whole, "engines", engines);
}
