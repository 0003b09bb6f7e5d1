#include "resolve/resolve.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "backend/compiler.h"
#include "base/log.h"
#include "build/build.h"
#include "build/generator_model.h"
#include "build/independent_rows.h"
#include "format/names.h"
#include "ranges/range_text.h"
#include "resolve/model.h"

void pc_check_engine_name(const char *path) {
    if (fnmatch("*.onnx", path, FNM_CASEFOLD) == 0)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "%s: an engine file holds machine code, so it is refused under a model's name; end it in .precast",
                path);
}

pc_bytes pc_map_model_or_engine(pc_arena *arena, const char *path) {
    if (!path)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    pc_bytes bytes = pc_map_file(arena, path);
    if (pc_is_engine_file(bytes))
        pc_check_engine_name(path);
    else if (fnmatch("*.precast", path, FNM_CASEFOLD) == 0)
        pc_fail(PRECAST_DAMAGED, "%s: %s", path,
                bytes.size ? "it does not start as an engine file does" : "it is empty");
    return bytes;
}

void pc_unpack(pc_arena *home, pc_arena *scratch, pc_engine_image *image, pc_threads *threads, bool copy_host_weights) {
    image->manifest = pc_engine_file_manifest(scratch, image->file);
    pc_engine_file_verify(scratch, image->file, threads);
    image->program = pc_engine_file_read(home, scratch, image->file, copy_host_weights);
}

/* ---- Preparing ---- */

static void read_model(void *user) {
    pc_build_request *request = user;
    const pc_source *source = &request->source;
    request->model = pc_read_model(request->arena, source, request->options);
    if (request->options->context_length)
        request->model = pc_generator_model(request->arena, request->model, request->options);
    request->key = pc_key_of_model(request->arena, request->model, request->options);
}

typedef struct preparation {
    pc_build_request *request;
    pc_status model_status, device_status;
} preparation;

/* A GPU's context and the hash of a large model each take some tenths of a second. */
static void prepare_part(void *user, int64_t part, int worker) {
    (void)worker;
    preparation *job = user;
    pc_build_request *request = job->request;
    if (part == 0)
        job->model_status = pc_catch(read_model, request);
    else
        job->device_status = pc_choose_destination(request->options, request->must_run, &request->destination);
}

static const pc_ranges *wanted_ranges(const pc_build_request *request) {
    const precast_options *options = request->options;
    pc_table inner = {.arena = request->arena};
    if (options->min_shapes || options->opt_shapes || options->max_shapes || options->ranges) {
        pc_strings values = pc_names_of(request->arena, request->model->graph).values;
        for (int i = 0; i < values.count; i++)
            pc_table_put_text(&inner, values.items[i], values.items[i]);
        for (int i = 0; i < request->model->outer_names.count; i++)
            pc_table_put_text(&inner, request->model->outer_names.items[i], request->model);
    }
    return pc_ranges_from_options(request->arena, options, &request->model->graph->inputs, &inner);
}

void pc_prepare_build_request(pc_build_request *request, bool create_cache) {
    const precast_options *options = request->options;
    if (!request->source.model && pc_is_engine_file(request->source.bytes))
        pc_fail(PRECAST_INVALID_MODEL, "%s an engine file, where an ONNX model is needed",
                request->source.path ? pc_format(request->arena, "%s is", request->source.path) : "the bytes are");
    preparation job = {request};
    pc_parallel_for(options->device == PC_DEVICE_CPU ? NULL : request->threads, 2, prepare_part, &job);
    pc_check(pc_first_error(job.model_status, job.device_status));
    pc_key_set_target(request->arena, request->key, request->destination.target);
    request->ranges = wanted_ranges(request);
    request->cache = pc_cache_open(request->arena, options, create_cache);
}

static const char *model_name(const pc_build_request *request) {
    return request->source.path ? request->source.path : "the model";
}

/* ---- Building ---- */

typedef struct building {
    const pc_build_request *request;
    pc_build_setup setup;
    pc_program *program;
} building;

static void build_program(void *user) {
    building *job = user;
    job->program = pc_build(job->request->arena, job->request->model, &job->setup);
}

static void note_code_form(pc_arena *arena, const pc_program *program, json_t *manifest) {
    pc_target target;
    pc_code_form form;
    pc_check(pc_target_find(program->target, program->ptx, &target));
    pc_check(pc_code_form_for(&target, &form));
    pc_json_set(manifest, "code",
                pc_json(arena, "{sisisb}", "compiler", form.compiler_version, "architecture", form.architecture, "ptx",
                        form.ptx));
}

pc_pieces pc_build_afresh(const pc_build_request *request, json_t **manifest) {
    pc_arena *arena = request->arena;
    const pc_destination *to = &request->destination;
    building job = {
        request,
        {.options = request->options, .target = to->target, .ranges = request->ranges, .stats = request->stats}};
    if (pc_is_gpu_target(to->target)) {
        bool own = to->device && (to->can_time || strcmp(to->device->target, to->target) == 0);
        job.setup.device = own ? to->device : NULL;
        job.setup.kernels = pc_kernel_store_open(arena, request->cache);
        if (own)
            job.setup.card = (pc_card){to->device->multiprocessors, (int64_t)to->device->cache_bytes};
        job.setup.timings =
            pc_timings_open(arena, request->cache, to->target, own ? to->device->name : NULL, &job.setup.card);
    }
    if (request->options->recorded)
        job.setup.ranges = pc_manifest_ranges(arena, request->options->recorded);
    double start = pc_seconds();
    pc_status status = pc_catch(build_program, &job);
    pc_timings_flush(job.setup.timings);
    pc_check(status);
    atomic_fetch_add(&request->stats->builds, 1);
    job.program->names = pc_names_of(arena, request->model->graph);
    job.program->independent_rows = pc_rows_are_independent(job.program->plans.items[0]);
    *manifest = pc_manifest_create(arena, job.program, request->options, request->key, job.setup.ranges, to->can_time);
    pc_json_set(*manifest, "timings", pc_timings_consulted(arena, job.setup.timings));
    pc_card_to_json(arena, &job.setup.card, *manifest);
    if (job.program->kernels.count)
        note_code_form(arena, job.program, *manifest);
    pc_pieces file = pc_engine_file_write(arena, job.program, *manifest, request->threads);
    pc_log(request->options->log_level, PRECAST_LOG_INFO, "built %s for %s in %.2f s", model_name(request), to->target,
           pc_seconds() - start);
    return file;
}

/* ---- Looking in the cache ---- */

typedef struct attempt {
    const pc_build_request *request;
    pc_arena *home;
    const char *path;
    pc_engine_image image;
} attempt;

static void load_path(void *user) {
    attempt *job = user;
    job->image = (pc_engine_image){pc_map_file(job->home, job->path), true};
    pc_unpack(job->home, job->request->arena, &job->image, job->request->threads, false);
}

/* Machines with different drivers may share a cache. */
static pc_status check_loadable(const json_t *manifest, const pc_device *device) {
    const json_t *code = json_object_get(manifest, "code");
    pc_code_form form = {.compiler_version = (int)json_integer_value(json_object_get(code, "compiler")),
                         .ptx = json_is_true(json_object_get(code, "ptx"))};
    return code && device ? pc_check_driver_loads(&form, device->driver_version) : NULL;
}

/* A failure is noted in the entry, and leaves `home` empty. */
static bool try_entry(attempt *job, pc_cache_entry *entry) {
    job->path = entry->file.path;
    pc_status status = check_loadable(entry->manifest, job->request->destination.device);
    if (!status && entry->manifest)
        status = pc_catch(load_path, job);
    if (status) {
        pc_arena_free(job->home);
        entry->manifest = NULL;
        entry->code = precast_status_code(status);
        entry->problem = pc_keep_message(job->request->arena, status);
    }
    return entry->manifest != NULL;
}

typedef struct search {
    pc_cache_entries entries;
    const pc_cache_entry *hit;
} search;

/* With `any`, an entry will do that a new build would better. */
static search look_up(attempt *job, bool any) {
    const pc_build_request *request = job->request;
    pc_cache_query query = {request->key, request->ranges, request->destination.can_time};
    search result = {pc_cache_find(request->arena, request->cache, &query)};
    for (int i = 0; i < result.entries.count && !result.hit; i++) {
        pc_cache_entry *entry = &result.entries.items[i];
        if ((any || !entry->shortfall) && try_entry(job, entry))
            result.hit = entry;
    }
    return result;
}

/* Why the best entry under the key did not serve, or how the nearest under another differs. */
static json_t *explain(const pc_build_request *request, const search *failed, precast_code *code) {
    pc_arena *arena = request->arena;
    *code = PRECAST_CACHE_MISS;
    if (!failed->entries.count)
        return pc_cache_explain_miss(arena, request->cache, request->key);
    const pc_cache_entry *best = &failed->entries.items[0];
    bool damaged = !best->manifest && best->code == PRECAST_DAMAGED;
    *code = damaged ? PRECAST_DAMAGED : PRECAST_CACHE_MISS;
    const char *reason =
        pc_format(arena, "the entry %s %s: %s", best->file.path, damaged ? "is damaged" : "will not do",
                  best->manifest ? best->shortfall : best->problem);
    return pc_json(arena, "{sOsOs[]}", "reason", pc_json_text(arena, reason), "nearest",
                   pc_json_text(arena, best->file.path), "differences");
}

static void report_damage(const pc_build_request *request, const search *done) {
    for (int i = 0; i < done->entries.count; i++) {
        const pc_cache_entry *entry = &done->entries.items[i];
        if (entry->manifest || entry->code != PRECAST_DAMAGED)
            continue;
        pc_log(request->options->log_level, PRECAST_LOG_WARNING, "cache: the entry %s is damaged%s: %s",
               entry->file.path, done->hit ? "" : ", so the engine is built again", entry->problem);
        if (request->cache->writable)
            unlink(entry->file.path);
    }
}

static pc_engine_image take_hit(const attempt *job, const pc_cache_entry *hit) {
    const pc_build_request *request = job->request;
    atomic_fetch_add(&request->stats->cache_hits, 1);
    pc_cache_touch(request->cache, hit->file.path);
    pc_log(request->options->log_level, PRECAST_LOG_VERBOSE, "cache: hit for %s: %s%s%s", model_name(request),
           hit->file.path, hit->shortfall ? ", though " : "", hit->shortfall ? hit->shortfall : "");
    return job->image;
}

static void note_miss(const pc_build_request *request, const search *failed) {
    const precast_options *options = request->options;
    bool frozen = options->cache_mode == PC_CACHE_FROZEN;
    atomic_fetch_add(&request->stats->cache_misses, 1);
    if (frozen || pc_log_enabled(options->log_level, PRECAST_LOG_VERBOSE)) {
        precast_code code = PRECAST_OK;
        const char *reason = pc_json_string(explain(request, failed, &code), "reason");
        if (frozen)
            pc_fail(code, "%s is not in the frozen cache: %s", model_name(request), reason);
        pc_log(options->log_level, PRECAST_LOG_VERBOSE, "cache: miss for %s: %s", model_name(request), reason);
    }
}

/* ---- Fulfilling ---- */

typedef struct fulfilment {
    attempt attempt;
    bool must_keep;
    bool locked;
    pc_arena *lock_arena;
    pc_pieces file;
    json_t *manifest;
} fulfilment;

static void wait_for_builder(void *user) {
    const precast_options *options = user;
    if (options->progress && !options->progress(options->progress_user, "waiting for another build", 0, 1))
        pc_fail(PRECAST_CANCELLED, "the build was cancelled");
}

static void take_lock(void *user) {
    fulfilment *job = user;
    const pc_build_request *request = job->attempt.request;
    pc_cache_lock(job->lock_arena, request->cache, request->key,
                  (pc_lock_request){.waiting = wait_for_builder, .user = (void *)request->options});
    job->locked = true;
}

/* Loads from the new entry, so that all processes share one copy of its pages. */
static void keep(void *user) {
    fulfilment *job = user;
    const pc_build_request *request = job->attempt.request;
    /* A model from memory may never have been on a disk. It is shared only through a cache that was asked for. */
    bool is_secret = !request->source.path && !request->options->cache_dir;
    job->attempt.path = pc_cache_add(request->arena, request->cache, job->manifest, &job->file,
                                     is_secret ? PC_OWNER_ONLY : request->model->privacy);
    load_path(&job->attempt);
}

/* A cache that fails to take an engine costs a warning. */
static bool do_for_cache(fulfilment *job, void (*action)(void *user)) {
    pc_status status = pc_catch(action, job);
    if (!status)
        return true;
    if (job->must_keep || precast_status_code(status) != PRECAST_IO)
        pc_raise(status);
    pc_cache_complain(job->attempt.request->cache, status);
    pc_arena_free(job->attempt.home);
    return false;
}

static pc_engine_image deliver_from_memory(const pc_build_request *request, pc_arena *home, const pc_pieces *file) {
    pc_engine_image image = {pc_pieces_gather(home, file)};
    pc_unpack(home, request->arena, &image, request->threads, false);
    return image;
}

static void build_and_deliver(void *user) {
    fulfilment *job = user;
    const pc_build_request *request = job->attempt.request;
    if (!request->cache->writable && job->must_keep)
        pc_fail(PRECAST_IO, "the cache cannot be filled: %s", request->cache->problem);
    if (!request->cache->writable && request->options->cache_mode != PC_CACHE_OFF)
        pc_cache_complain(request->cache, pc_error(PRECAST_IO, "%s", request->cache->problem));
    job->file = pc_build_afresh(request, &job->manifest);
    if (!job->locked || !do_for_cache(job, keep))
        job->attempt.image = deliver_from_memory(request, job->attempt.home, &job->file);
}

/* Where a better engine cannot be built, as on a server with no compiler, the one at hand serves. */
static void build_or_settle(fulfilment *job, const search *failed) {
    const pc_build_request *request = job->attempt.request;
    pc_status status = pc_catch(build_and_deliver, job);
    if (!status)
        return;
    if (precast_status_code(status) != PRECAST_NO_DEVICE || job->must_keep || !failed->entries.count)
        pc_raise(status);
    const char *problem = pc_keep_message(request->arena, status);
    pc_arena_free(job->attempt.home);
    search again = look_up(&job->attempt, true);
    if (!again.hit)
        pc_fail(PRECAST_NO_DEVICE, "%s", problem);
    pc_log(request->options->log_level, PRECAST_LOG_WARNING,
           "cache: using %s, since a better engine cannot be built: %s", again.hit->file.path, problem);
    take_hit(&job->attempt, again.hit);
}

static void fulfil(pc_arena *lock_arena, void *user) {
    fulfilment *job = user;
    const pc_build_request *request = job->attempt.request;
    job->lock_arena = lock_arena;
    /* A dump is made by a build. */
    bool wants_build = request->options->dump && request->options->cache_mode != PC_CACHE_FROZEN;
    search found = wants_build ? (search){0} : look_up(&job->attempt, !request->cache->writable);
    if (!found.hit && request->cache->writable && do_for_cache(job, take_lock) && !wants_build)
        found = look_up(&job->attempt, false);
    if (!found.hit && request->options->cache_mode != PC_CACHE_OFF)
        note_miss(request, &found);
    report_damage(request, &found);
    if (found.hit)
        take_hit(&job->attempt, found.hit);
    else
        build_or_settle(job, &found);
}

pc_engine_image pc_resolve_engine(const pc_build_request *request, pc_arena *home, bool must_keep) {
    fulfilment job = {{request, home}, must_keep};
    if (request->options->skip_engine_cache) {
        job.file = pc_build_afresh(request, &job.manifest);
        return deliver_from_memory(request, home, &job.file);
    }
    pc_check(pc_with_arena(fulfil, &job));
    return job.attempt.image;
}

typedef struct forecasting {
    const pc_build_request *request;
    json_t *result;
} forecasting;

static void forecast(pc_arena *home, void *user) {
    forecasting *job = user;
    const pc_build_request *request = job->request;
    pc_arena *arena = request->arena;
    search found = look_up(&(attempt){request, home}, true);
    precast_code code = PRECAST_OK;
    if (found.hit) {
        const char *shortfall = found.hit->shortfall;
        const char *reason = shortfall
                                 ? pc_format(arena, "a frozen cache takes %s; otherwise it is built again, since %s",
                                             found.hit->file.path, shortfall)
                                 : pc_format(arena, "it is served by %s", found.hit->file.path);
        job->result = pc_json(arena, "{sOsOs[]}", "reason", pc_json_text(arena, reason), "nearest",
                              pc_json_text(arena, found.hit->file.path), "differences");
    } else {
        job->result = explain(request, &found, &code);
    }
    pc_json_set(job->result, "hit", json_boolean(found.hit));
    pc_json_set(job->result, "would_build", json_boolean(!found.hit || found.hit->shortfall));
    pc_json_set(job->result, "key", request->key);
}

json_t *pc_forecast_cache(const pc_build_request *request) {
    forecasting job = {request};
    pc_check(pc_with_arena(forecast, &job));
    return job.result;
}
