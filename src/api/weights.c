/* The public functions of named weights. */
#include <string.h>

#include "api/engine.h"
#include "capture/capture.h"
#include "weights/holdings.h"

/* ---- In options ---- */

typedef struct addition {
    precast_options *options;
    pc_option_weight weight;
    pc_option_file file;
} addition;

static void add(void *user) {
    addition *job = user;
    pc_arena *arena = &job->options->arena;
    if (job->weight.name) {
        job->weight.name = pc_format(arena, "%s", job->weight.name);
        PC_PUSH(arena, job->options->given_weights, job->weight);
    } else {
        job->file.location = pc_format(arena, "%s", job->file.location);
        PC_PUSH(arena, job->options->given_files, job->file);
    }
}

precast_status *precast_options_add_weight(precast_options *options, const char *name, const precast_tensor *tensor,
                                           bool required) {
    if (!options || !name || !tensor || tensor->device != PRECAST_HOST || tensor->dtype == PRECAST_STRING)
        return pc_error(PRECAST_INVALID_ARGUMENT, "a weight in the options needs a name, and numbers on the host");
    return pc_catch(add, &(addition){options, {name, *tensor, required}});
}

precast_status *precast_options_add_file(precast_options *options, const char *location, const void *bytes,
                                         size_t size) {
    if (!options || !location || (size && !bytes))
        return pc_error(PRECAST_INVALID_ARGUMENT, "a file in the options needs a location and its bytes");
    return pc_catch(add, &(addition){options, .file = {location, {bytes, size}}});
}

/* ---- In an engine ---- */

typedef struct present_source {
    pc_arena *arena;
    pc_holdings *holdings;
    pc_capture_source source;
} present_source;

static void find_present_model(void *user) {
    present_source *job = user;
    job->source.model = pc_model_with_weights(job->arena, job->holdings, &(precast_weights){0}).model;
}

pc_capture_source pc_present_source(pc_arena *arena, void *engine) {
    present_source job = {arena, ((precast_engine *)engine)->holdings};
    pc_hold_latch(arena, &job.holdings->changing);
    pc_status status = pc_catch(find_present_model, &job);
    if (status) {
        pc_keep_message(arena, status);
        pc_pieces file = pc_present_file(arena, job.holdings);
        job.source.bytes = pc_pieces_gather(arena, &file);
    }
    return job.source;
}

void pc_describe_weights(precast_engine *engine) {
    const pc_preparation *p = engine->program->preparation;
    engine->weight_infos = PC_ARRAY(&engine->arena, precast_weight_info, p ? p->source_count : 0);
    for (int i = 0; p && i < p->source_count; i++) {
        const pc_source_info *source = p->weights.items[i]->source;
        engine->weight_infos[i] =
            (precast_weight_info){source->name, source->form, source->must_stay, source->is_default};
    }
}

size_t precast_engine_weight_count(const precast_engine *engine) {
    return engine->program->preparation ? (size_t)engine->program->preparation->source_count : 0;
}

const precast_weight_info *precast_engine_weight(const precast_engine *engine, size_t index) {
    return index < precast_engine_weight_count(engine) ? &engine->weight_infos[index] : NULL;
}

/* A caller built against an older or a newer header gives a struct of another size. */
static pc_status read_weights(const precast_engine *engine, const precast_weights *given, precast_weights *weights) {
    *weights = (precast_weights){0};
    if (!engine)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the engine is NULL");
    if (given && given->size < offsetof(precast_weights, count) + sizeof weights->count)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the weights' `size` must be sizeof(precast_weights)");
    if (given)
        memcpy(weights, given, PC_MIN(given->size, sizeof *weights));
    if (weights->count && !weights->tensors)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the list of tensors is NULL");
    return NULL;
}

precast_status *precast_engine_update_weights(precast_engine *engine, const precast_weights *weights) {
    precast_weights own;
    PC_TRY(read_weights(engine, weights, &own));
    return pc_swap_weights(engine->holdings, &own);
}

void precast_engine_lend_model(precast_engine *engine, const void *bytes, size_t size) {
    engine->holdings->model_bytes = (pc_bytes){bytes, bytes ? size : 0};
}

typedef struct rebuilding {
    precast_engine *engine;
    precast_weights weights;
    const precast_options *options;
    precast_engine *rebuilt;
} rebuilding;

static void rebuild(pc_arena *arena, void *user) {
    rebuilding *job = user;
    pc_hold_latch(arena, &job->engine->holdings->changing);
    pc_present_model present = pc_model_with_weights(arena, job->engine->holdings, &job->weights);
    precast_options *options = pc_options_clone(arena, job->options ? job->options : job->engine->options);
    pc_check(precast_options_set(options, "weights", ""));
    pc_check(pc_engine_open_present(present.model, present.path, options, &job->rebuilt));
    job->rebuilt->holdings->model_bytes = job->engine->holdings->model_bytes;
    pc_keep_replaced(arena, job->rebuilt->holdings, &present);
}

precast_status *precast_engine_rebuild(precast_engine *engine, const precast_weights *weights,
                                       const precast_options *options, precast_engine **rebuilt) {
    *rebuilt = NULL;
    rebuilding job = {engine, .options = options};
    PC_TRY(read_weights(engine, weights, &job.weights));
    pc_status status = pc_with_arena(rebuild, &job);
    if (status)
        precast_engine_free(job.rebuilt);
    else
        *rebuilt = job.rebuilt;
    return status;
}
