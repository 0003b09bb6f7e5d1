#include "debug/recording.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/onnx.h"

#define MAX_SEEDED_WEIGHT_BYTES ((size_t)64 << 30)

/* ---- Folders ---- */

static int compare_numbers(const void *a, const void *b) {
    long long x = *(const long long *)a, y = *(const long long *)b;
    return (x > y) - (x < y);
}

/* The numbers of the entries that are named prefix, digits, suffix. */
static pc_record_numbers list_numbers(pc_arena *arena, const char *path, const char *prefix, const char *suffix) {
    DIR *folder = pc_open_folder(arena, path);
    if (!folder)
        pc_fail(PRECAST_IO, "cannot open %s: %s", path, strerror(errno));
    pc_record_numbers numbers = {0};
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char *end;
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0)
            continue;
        long long number = strtoll(entry->d_name + strlen(prefix), &end, 10);
        if (number > 0 && (*suffix || number <= INT_MAX) && !strcmp(end, suffix))
            PC_PUSH(arena, numbers, number);
    }
    if (numbers.count)
        qsort(numbers.items, (size_t)numbers.count, sizeof(long long), compare_numbers);
    return numbers;
}

const char *pc_open_capture(pc_arena *arena, const char *folder, pc_record_numbers *engines) {
    char resolved[PATH_MAX];
    *engines = list_numbers(arena, folder, "engine-", "");
    if (!engines->count || !realpath(folder, resolved))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s is not a capture: it holds no engine", folder);
    return pc_format(arena, "%s", resolved);
}

/* A replay has nothing to compare with any other, and would seem to agree. */
static void check_state(const json_t *record, const char *path) {
    bool failed = pc_record_has_state(record, "failed") &&
                  json_integer_value(json_object_get(json_object_get(record, "error"), "code"));
    if (!failed && !pc_record_has_state(record, "started") && !pc_record_has_state(record, "done"))
        pc_fail(PRECAST_DAMAGED, "%s is damaged: its state is not started, done, or failed with an error", path);
}

pc_recorded_engine pc_read_engine(pc_arena *arena, const char *root, int number) {
    pc_recorded_engine engine = {number, root, pc_format(arena, "%s/" PC_ENGINE_FOLDER, root, number)};
    const char *path = pc_format(arena, "%s/" PC_ENGINE_RECORD, engine.folder);
    engine.record = pc_read_record(arena, root, path);
    json_int_t version = json_integer_value(json_object_get(engine.record, "version"));
    if (strcmp(pc_json_string(engine.record, "format"), PC_CAPTURE_FORMAT) != 0 || version < 1)
        pc_fail(PRECAST_DAMAGED, "%s is not the record of an engine", path);
    if (version > PC_CAPTURE_VERSION)
        pc_fail(PRECAST_UNSUPPORTED, "%s has format version %lld, from Precast %.20s; this release reads up to %d",
                path, (long long)version, pc_json_string(engine.record, "precast"), PC_CAPTURE_VERSION);
    check_state(engine.record, path);
    engine.requests = list_numbers(arena, engine.folder, "request-", ".json");
    return engine;
}

json_t *pc_read_request(pc_arena *arena, const pc_recorded_engine *engine, long long number) {
    const char *path = pc_format(arena, "%s/" PC_REQUEST_RECORD, engine->folder, number);
    json_t *record = pc_read_record(arena, engine->root, path);
    check_state(record, path);
    return record;
}

bool pc_record_has_state(const json_t *record, const char *state) {
    return !strcmp(pc_json_string(record, "state"), state);
}

bool pc_record_omits(const json_t *record, const char *what) {
    const json_t *omitted = json_object_get(record, "omitted");
    for (size_t i = 0; i < json_array_size(omitted); i++)
        if (json_is_string(json_array_get(omitted, i)) && !strcmp(json_string_value(json_array_get(omitted, i)), what))
            return true;
    return false;
}

/* ---- Models ---- */

typedef struct weight_reader {
    pc_blobs blobs;
    size_t seeded_bytes;
} weight_reader;

static pc_bytes read_weight(void *user, const char *location, const precast_tensor *tensor, size_t size) {
    weight_reader *reader = user;
    if (strcmp(location, PC_OMITTED_WEIGHT) != 0)
        return pc_read_named_blob(&reader->blobs, location, size);
    if (size > MAX_SEEDED_WEIGHT_BYTES - reader->seeded_bytes)
        pc_fail(PRECAST_LIMIT, "the weights that the capture leaves out are above the limit of 64 GiB");
    reader->seeded_bytes += size;
    return (pc_bytes){pc_seed_weight(reader->blobs.arena, *tensor, reader->seeded_bytes)->tensor.data, size};
}

static bool has_form(const pc_recorded_engine *engine, const char *form) {
    return !strcmp(pc_json_string(json_object_get(engine->record, "model"), "form"), form);
}

bool pc_recorded_as_engine(const pc_recorded_engine *engine) {
    return has_form(engine, "engine");
}

pc_bytes pc_recorded_model(pc_arena *arena, const pc_recorded_engine *engine) {
    const json_t *reference = json_object_get(engine->record, "model");
    if (!reference)
        pc_fail(PRECAST_IO, "it holds no model%s",
                pc_record_omits(engine->record, "weights") ? ", since an engine file cannot be had without its weights"
                                                           : ", since the file could not be read");
    weight_reader reader = {{arena, engine->root, engine->root}};
    pc_bytes bytes = pc_read_blob(&reader.blobs, reference);
    if (!has_form(engine, "graph"))
        return bytes;
    return pc_onnx_export(arena, pc_onnx_import_from(arena, bytes, &(pc_tensor_store){NULL, read_weight, &reader}));
}

/* ---- Options ---- */

/* A capture may come from a stranger: it never chooses a file to load or write. */
static bool is_replayed(const precast_option_info *info) {
    static const char *const names[] = {"min_shapes", "opt_shapes", "max_shapes",   "tuning_seconds",
                                        "graphs",     "max_graphs", "memory_limit", "out_of_range"};
    for (int i = 0; i < PC_COUNT(names); i++)
        if (!strcmp(info->name, names[i]))
            return true;
    return info->kind == PRECAST_OPTION_BUILD && strcmp(info->name, "plugins") != 0 &&
           strcmp(info->name, "device") != 0;
}

static void apply_recorded(pc_arena *arena, precast_options *options, const pc_recorded_engine *engine) {
    const json_t *recorded = json_object_get(engine->record, "options");
    bool moved = precast_options_get(options, "device") != NULL;
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *info = precast_option(i);
        bool names_gpu = !strcmp(info->name, "target") || !strcmp(info->name, "ptx");
        if (is_replayed(info) && !options->texts[i] && !(moved && names_gpu))
            pc_check(pc_annotate(precast_options_set(options, info->name, pc_json_string(recorded, info->name)), "%s",
                                 engine->folder));
    }
    /* An engine from a GPU takes whichever is here, or else the CPU. */
    const json_t *manifest = json_object_get(engine->record, "manifest");
    const char *target = manifest ? pc_json_string(manifest, "target") : pc_json_string(recorded, "device");
    if (!moved && (!strcmp(target, "cpu") || !strcmp(target, "mirror")))
        pc_check(precast_options_set(options, "device", target));

    const json_t *ranges = json_object_get(engine->record, "ranges");
    if (ranges && !options->ranges) {
        pc_read_blob(&(pc_blobs){arena, engine->root, engine->root}, ranges);
        pc_check(
            precast_options_set(options, "ranges", pc_blob_path(arena, engine->root, pc_json_string(ranges, "blob"))));
    }
    options->recorded = manifest;
}

precast_options *pc_recorded_options(pc_arena *arena, const pc_recorded_engine *engine, const precast_options *given) {
    precast_options *options = pc_options_clone(arena, given);
    pc_check(precast_options_set(options, "capture", ""));
    pc_check(precast_options_set(options, "record_ranges", ""));
    if (options->cache_mode == PC_CACHE_FROZEN)
        pc_check(precast_options_set(options, "cache_mode", "off"));
    options->skip_engine_cache = true;
    if (engine)
        apply_recorded(arena, options, engine);
    return options;
}

precast_value *pc_recorded_value(pc_arena *arena, const pc_recorded_engine *engine, const json_t *list,
                                 const char *name, bool *seeded) {
    const char *stored = json_string_value(pc_json_text(arena, name));
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!strcmp(pc_json_string(json_array_get(list, i), "name"), stored))
            return pc_read_value(&(pc_blobs){arena, engine->folder, engine->root}, json_array_get(list, i), seeded);
    return NULL;
}
