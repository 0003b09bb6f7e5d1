/* An engine's record: its source and options before the build, and what came of it after. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "capture/omit.h"
#include "capture/recorder.h"
#include "format/file.h"
#include "onnx/onnx.h"

#define LEAST_BLOB_BYTES 1024 /* smaller weights stay in the graph */

/* ---- Models ---- */

typedef struct model_writer {
    pc_blobs blobs;
    const pc_capture_source *source;
    pc_bytes bytes;
    const pc_model *model;
} model_writer;

static const char *store_weight(void *user, const precast_tensor *tensor, pc_bytes stored) {
    const model_writer *w = user;
    (void)tensor;
    return stored.size < LEAST_BLOB_BYTES ? NULL : pc_json_string(pc_write_blob(&w->blobs, stored), "blob");
}

static void import_alone(void *user) {
    model_writer *w = user;
    pc_onnx_import(w->blobs.arena, w->bytes, NULL);
}

static void import_in_folder(void *user) {
    model_writer *w = user;
    w->model = pc_onnx_import(w->blobs.arena, w->bytes, w->source->path);
}

static void map_source(void *user) {
    model_writer *w = user;
    w->bytes = pc_map_file(w->blobs.arena, w->source->path);
}

/* The open reports a source that is at fault; lack of memory stops the capture. */
static bool succeeds(void (*body)(void *user), void *user) {
    pc_status status = pc_catch(body, user);
    if (precast_status_code(status) == PRECAST_OUT_OF_MEMORY)
        pc_raise(status);
    precast_status_free(status);
    return !status;
}

static void save(pc_arena *scratch, const pc_recorder *recorder) {
    pc_write_record(scratch, pc_format(scratch, "%s/" PC_ENGINE_RECORD, recorder->folder), recorder->record);
}

static void set_model(model_writer *w, pc_recorder *recorder, const char *form, pc_bytes bytes) {
    json_t *reference = pc_write_blob(&w->blobs, bytes);
    pc_json_set(reference, "form", pc_json_text(w->blobs.arena, form));
    pc_json_set(recorder->record, "model", reference);
}

/* The file goes in as it is before it is parsed, so that a crash in the parser is captured too. It is
 * replaced if it needs other files. */
static void record_model(pc_arena *scratch, pc_recorder *recorder, const pc_capture_source *source) {
    model_writer w = {{scratch, recorder->root}, source, source->bytes, source->model};
    if (!w.model && (source->path ? !succeeds(map_source, &w) : !w.bytes.data))
        return;
    if (!w.model && !recorder->omit_weights) {
        bool is_engine = pc_is_engine_file(w.bytes);
        set_model(&w, recorder, is_engine ? "engine" : "onnx", w.bytes);
        save(scratch, recorder);
        if (is_engine || !source->path || succeeds(import_alone, &w))
            return;
    }
    if (!w.model && !succeeds(import_in_folder, &w))
        return;
    if (recorder->omit_weights) {
        json_t *kept = pc_json(scratch, "[]");
        set_model(&w, recorder, "graph", pc_export_without_weights(scratch, w.model, kept));
        pc_json_set(recorder->record, "kept", kept);
        return;
    }
    set_model(&w, recorder, "graph", pc_onnx_export_to(scratch, w.model, &(pc_tensor_store){store_weight, NULL, &w}));
}

/* ---- Options and outcomes ---- */

static json_t *options_json(pc_arena *arena, const precast_options *options) {
    json_t *json = pc_json(arena, "{}");
    for (size_t i = 0; precast_option(i); i++)
        if (options->texts[i])
            pc_json_set(json, precast_option(i)->name, pc_json_text(arena, options->texts[i]));
    return json;
}

static json_t *custom_ops_json(pc_arena *arena, const precast_options *options) {
    json_t *list = pc_json(arena, "[]");
    for (int i = 0; i < options->custom_ops.count; i++) {
        const precast_custom_op *op = &options->custom_ops.items[i];
        pc_json_append(list, pc_json(arena, "{sOsOsO}", "domain", pc_json_text(arena, op->domain), "name",
                                     pc_json_text(arena, op->name), "version", pc_json_text(arena, op->version)));
    }
    return list;
}

void pc_record_source(pc_arena *scratch, pc_recorder *recorder, const precast_options *options,
                      const pc_capture_source *source) {
    json_t *omitted = pc_json(scratch, "[]");
    if (recorder->omit_weights)
        pc_json_append(omitted, pc_json_text(scratch, "weights"));
    if (recorder->omit_inputs)
        pc_json_append(omitted, pc_json_text(scratch, "inputs"));
    json_t *record = recorder->record =
        pc_json(&recorder->arena, "{sssisss{sisO}sOsssssOsOsO}", "format", PC_CAPTURE_FORMAT, "version",
                PC_CAPTURE_VERSION, "precast", PRECAST_VERSION, "process", "id", (int)recorder->process, "program",
                pc_json_text(scratch, program_invocation_short_name), "source", pc_json_text(scratch, source->path),
                "action", source->build_only ? "build" : "open", "state", "started", "options",
                options_json(scratch, options), "custom_ops", custom_ops_json(scratch, options), "omitted", omitted);

    model_writer ranges = {{scratch, recorder->root}, &(pc_capture_source){.path = options->ranges}};
    if (options->ranges && succeeds(map_source, &ranges))
        pc_json_set(record, "ranges", pc_write_blob(&ranges.blobs, ranges.bytes));
    record_model(scratch, recorder, source);
    save(scratch, recorder);
}

void pc_record_outcome(pc_arena *arena, json_t *record, const precast_status *status) {
    pc_json_set(record, "state", pc_json_text(arena, status ? "failed" : "done"));
    if (status)
        pc_json_set(record, "error",
                    pc_json(arena, "{sisO}", "code", (int)precast_status_code(status), "message",
                            pc_json_text(arena, precast_status_message(status))));
}

static void count_tactics(pc_arena *arena, json_t *counts, const pc_block *block) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        for (int j = 0; j < step->tactics.count; j++) {
            const char *name = json_string_value(pc_json_text(arena, step->tactics.items[j]->name));
            pc_json_set(counts, name, pc_json(arena, "I", json_integer_value(json_object_get(counts, name)) + 1));
        }
        pc_block *nested[2];
        for (int j = pc_step_blocks(step, nested) - 1; j >= 0; j--)
            count_tactics(arena, counts, nested[j]);
    }
}

json_t *pc_tactics_json(pc_arena *arena, const pc_program *program) {
    json_t *counts = pc_json(arena, "{}");
    for (int i = 0; i < program->plans.count; i++)
        count_tactics(arena, counts, &program->plans.items[i]->main);
    return counts;
}

void pc_record_result(pc_arena *scratch, pc_recorder *recorder, const pc_capture_result *result,
                      const precast_status *status) {
    json_t *record = recorder->record;
    const pc_device *device = result->device;
    pc_record_outcome(scratch, record, status);
    if (device)
        pc_json_set(record, "gpu",
                    pc_json(scratch, "{sOsOsi}", "name", pc_json_text(scratch, device->name), "target",
                            pc_json_text(scratch, device->target), "driver", device->driver_version));
    if (result->program)
        pc_json_set(record, "tactics", pc_tactics_json(scratch, result->program));
    if (result->file.size && json_object_get(record, "model") && !recorder->omit_weights)
        pc_json_set(record, "engine_hash",
                    pc_json_text(scratch, pc_hash_hex(pc_hash_bytes(result->file.data, result->file.size)).digits));
    if (result->manifest)
        pc_json_set(record, "manifest",
                    pc_json_parse(scratch, (pc_bytes){(const uint8_t *)result->manifest, strlen(result->manifest)},
                                  PRECAST_INTERNAL));
    save(scratch, recorder);
}
