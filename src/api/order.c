#include "api/order.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "build/build.h"
#include "engine/names.h"
#include "engine/range_text.h"
#include "engine/rows.h"
#include "onnx/onnx.h"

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

void pc_unpack(pc_arena *home, pc_arena *scratch, pc_delivery *delivery, pc_threads *threads, bool copy_host_weights) {
    delivery->manifest = pc_engine_file_manifest(scratch, delivery->file);
    pc_engine_file_verify(scratch, delivery->file, threads);
    delivery->program = pc_engine_file_read(home, scratch, delivery->file, copy_host_weights);
}

/* ---- Preparing ---- */

static void read_model(void *user) {
    pc_order *order = user;
    const pc_source *source = &order->source;
    order->model = source->model ? source->model : pc_onnx_import(order->arena, source->bytes, source->path);
    order->key = pc_key_of_model(order->arena, order->model, order->options);
}

typedef struct preparation {
    pc_order *order;
    pc_status model_status, device_status;
} preparation;

/* A GPU's context and the hash of a large model each take some tenths of a second. */
static void prepare_part(void *user, int64_t part, int worker) {
    (void)worker;
    preparation *job = user;
    pc_order *order = job->order;
    if (part == 0)
        job->model_status = pc_catch(read_model, order);
    else
        job->device_status = pc_choose_destination(order->options, order->must_run, &order->destination);
}

static const pc_ranges *wanted_ranges(const pc_order *order) {
    const precast_options *options = order->options;
    pc_table inner = {.arena = order->arena};
    if (options->min_shapes || options->opt_shapes || options->max_shapes || options->ranges) {
        pc_strings values = pc_names_of(order->arena, order->model->graph).values;
        for (int i = 0; i < values.count; i++)
            pc_table_put_text(&inner, values.items[i], values.items[i]);
        for (int i = 0; i < order->model->outer_names.count; i++)
            pc_table_put_text(&inner, order->model->outer_names.items[i], order->model);
    }
    return pc_ranges_from_options(order->arena, options, &order->model->graph->inputs, &inner);
}

void pc_order_prepare(pc_order *order, bool create_cache) {
    const precast_options *options = order->options;
    if (!order->source.model && pc_is_engine_file(order->source.bytes))
        pc_fail(PRECAST_INVALID_MODEL, "%s an engine file, where an ONNX model is needed",
                order->source.path ? pc_format(order->arena, "%s is", order->source.path) : "the bytes are");
    preparation job = {order};
    pc_parallel_for(options->device == PC_DEVICE_CPU ? NULL : order->threads, 2, prepare_part, &job);
    pc_check(pc_first_error(job.model_status, job.device_status));
    pc_key_set_target(order->arena, order->key, order->destination.target);
    order->ranges = wanted_ranges(order);
    order->cache = pc_cache_open(order->arena, options, create_cache);
}

static const char *model_name(const pc_order *order) {
    return order->source.path ? order->source.path : "the model";
}

/* ---- Building ---- */

typedef struct building {
    const pc_order *order;
    pc_build_setup setup;
    pc_program *program;
} building;

static void build_program(void *user) {
    building *job = user;
    job->program = pc_build(job->order->arena, job->order->model, &job->setup);
}

pc_pieces pc_order_build(const pc_order *order, json_t **manifest) {
    pc_arena *arena = order->arena;
    const pc_destination *to = &order->destination;
    building job = {order,
                    {.options = order->options, .target = to->target, .ranges = order->ranges, .stats = order->stats}};
    if (pc_is_gpu_target(to->target)) {
        bool own = to->device && (to->can_time || strcmp(to->device->target, to->target) == 0);
        job.setup.device = own ? to->device : NULL;
        job.setup.kernels = pc_kernel_store_open(arena, order->cache);
        job.setup.timings = pc_timings_open(arena, order->cache, to->target, own ? to->device->name : NULL);
    }
    if (order->options->recorded)
        job.setup.ranges = pc_manifest_ranges(arena, order->options->recorded);
    double start = pc_seconds();
    pc_status status = pc_catch(build_program, &job);
    pc_timings_flush(job.setup.timings);
    pc_check(status);
    atomic_fetch_add(&order->stats->builds, 1);
    job.program->names = pc_names_of(arena, order->model->graph);
    job.program->independent_rows = pc_rows_are_independent(job.program->plans.items[0]);
    *manifest = pc_manifest_create(arena, job.program, order->options, order->key, job.setup.ranges, to->can_time);
    pc_json_set(*manifest, "timings", pc_timings_consulted(arena, job.setup.timings));
    pc_pieces file = pc_engine_file_write(arena, job.program, *manifest, order->threads);
    pc_log(order->options->log_level, PRECAST_LOG_INFO, "built %s for %s in %.2f s", model_name(order), to->target,
           pc_seconds() - start);
    return file;
}

/* ---- Looking in the cache ---- */

typedef struct attempt {
    const pc_order *order;
    pc_arena *home;
    const char *path;
    pc_delivery delivery;
} attempt;

static void load_path(void *user) {
    attempt *job = user;
    job->delivery = (pc_delivery){pc_map_file(job->home, job->path), true};
    pc_unpack(job->home, job->order->arena, &job->delivery, job->order->threads, false);
}

/* A failure is noted in the entry, and leaves `home` empty. */
static bool try_entry(attempt *job, pc_cache_entry *entry) {
    job->path = entry->file.path;
    pc_status status = entry->manifest ? pc_catch(load_path, job) : NULL;
    if (status) {
        pc_arena_free(job->home);
        entry->manifest = NULL;
        entry->code = precast_status_code(status);
        entry->problem = pc_keep_message(job->order->arena, status);
    }
    return entry->manifest != NULL;
}

typedef struct search {
    pc_cache_entries entries;
    const pc_cache_entry *hit;
} search;

/* With `any`, an entry will do that a new build would better. */
static search look_up(attempt *job, bool any) {
    const pc_order *order = job->order;
    pc_cache_query query = {order->key, order->ranges, order->destination.can_time};
    search result = {pc_cache_find(order->arena, order->cache, &query)};
    for (int i = 0; i < result.entries.count && !result.hit; i++) {
        pc_cache_entry *entry = &result.entries.items[i];
        if ((any || !entry->shortfall) && try_entry(job, entry))
            result.hit = entry;
    }
    return result;
}

/* Why the best entry under the key did not serve, or how the nearest under another differs. */
static json_t *explain(const pc_order *order, const search *failed, precast_code *code) {
    pc_arena *arena = order->arena;
    *code = PRECAST_CACHE_MISS;
    if (!failed->entries.count)
        return pc_cache_explain_miss(arena, order->cache, order->key);
    const pc_cache_entry *best = &failed->entries.items[0];
    bool damaged = !best->manifest && best->code == PRECAST_DAMAGED;
    *code = damaged ? PRECAST_DAMAGED : PRECAST_CACHE_MISS;
    const char *reason =
        pc_format(arena, "the entry %s %s: %s", best->file.path, damaged ? "is damaged" : "will not do",
                  best->manifest ? best->shortfall : best->problem);
    return pc_json(arena, "{sOsOs[]}", "reason", pc_json_text(arena, reason), "nearest",
                   pc_json_text(arena, best->file.path), "differences");
}

static void report_damage(const pc_order *order, const search *done) {
    for (int i = 0; i < done->entries.count; i++) {
        const pc_cache_entry *entry = &done->entries.items[i];
        if (entry->manifest || entry->code != PRECAST_DAMAGED)
            continue;
        pc_log(order->options->log_level, PRECAST_LOG_WARNING, "cache: the entry %s is damaged%s: %s", entry->file.path,
               done->hit ? "" : ", so the engine is built again", entry->problem);
        if (order->cache->writable)
            unlink(entry->file.path);
    }
}

static pc_delivery take_hit(const attempt *job, const pc_cache_entry *hit) {
    const pc_order *order = job->order;
    atomic_fetch_add(&order->stats->cache_hits, 1);
    pc_cache_touch(order->cache, hit->file.path);
    pc_log(order->options->log_level, PRECAST_LOG_VERBOSE, "cache: hit for %s: %s%s%s", model_name(order),
           hit->file.path, hit->shortfall ? ", though " : "", hit->shortfall ? hit->shortfall : "");
    return job->delivery;
}

static void note_miss(const pc_order *order, const search *failed) {
    const precast_options *options = order->options;
    bool frozen = options->cache_mode == PC_CACHE_FROZEN;
    atomic_fetch_add(&order->stats->cache_misses, 1);
    if (frozen || pc_log_enabled(options->log_level, PRECAST_LOG_VERBOSE)) {
        precast_code code = PRECAST_OK;
        const char *reason = pc_json_string(explain(order, failed, &code), "reason");
        if (frozen)
            pc_fail(code, "%s is not in the frozen cache: %s", model_name(order), reason);
        pc_log(options->log_level, PRECAST_LOG_VERBOSE, "cache: miss for %s: %s", model_name(order), reason);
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
    const pc_order *order = job->attempt.order;
    pc_cache_lock(job->lock_arena, order->cache, order->key,
                  (pc_lock_request){.waiting = wait_for_builder, .user = (void *)order->options});
    job->locked = true;
}

/* Loads from the new entry, so that all processes share one copy of its pages. */
static void keep(void *user) {
    fulfilment *job = user;
    const pc_order *order = job->attempt.order;
    job->attempt.path = pc_cache_add(order->arena, order->cache, job->manifest, &job->file);
    load_path(&job->attempt);
}

/* A cache that fails to take an engine costs a warning. */
static bool do_for_cache(fulfilment *job, void (*action)(void *user)) {
    pc_status status = pc_catch(action, job);
    if (!status)
        return true;
    if (job->must_keep || precast_status_code(status) != PRECAST_IO)
        pc_raise(status);
    pc_cache_complain(job->attempt.order->cache, status);
    pc_arena_free(job->attempt.home);
    return false;
}

static pc_delivery deliver_from_memory(const pc_order *order, pc_arena *home, const pc_pieces *file) {
    pc_delivery delivery = {pc_pieces_gather(home, file)};
    pc_unpack(home, order->arena, &delivery, order->threads, false);
    return delivery;
}

static void build_and_deliver(void *user) {
    fulfilment *job = user;
    const pc_order *order = job->attempt.order;
    if (!order->cache->writable && job->must_keep)
        pc_fail(PRECAST_IO, "the cache cannot be filled: %s", order->cache->problem);
    if (!order->cache->writable && order->options->cache_mode != PC_CACHE_OFF)
        pc_cache_complain(order->cache, pc_error(PRECAST_IO, "%s", order->cache->problem));
    job->file = pc_order_build(order, &job->manifest);
    if (!job->locked || !do_for_cache(job, keep))
        job->attempt.delivery = deliver_from_memory(order, job->attempt.home, &job->file);
}

/* Where a better engine cannot be built, as on a server with no compiler, the one at hand serves. */
static void build_or_settle(fulfilment *job, const search *failed) {
    const pc_order *order = job->attempt.order;
    pc_status status = pc_catch(build_and_deliver, job);
    if (!status)
        return;
    if (precast_status_code(status) != PRECAST_NO_DEVICE || job->must_keep || !failed->entries.count)
        pc_raise(status);
    const char *problem = pc_keep_message(order->arena, status);
    pc_arena_free(job->attempt.home);
    search again = look_up(&job->attempt, true);
    if (!again.hit)
        pc_fail(PRECAST_NO_DEVICE, "%s", problem);
    pc_log(order->options->log_level, PRECAST_LOG_WARNING, "cache: using %s, since a better engine cannot be built: %s",
           again.hit->file.path, problem);
    take_hit(&job->attempt, again.hit);
}

static void fulfil(pc_arena *lock_arena, void *user) {
    fulfilment *job = user;
    const pc_order *order = job->attempt.order;
    job->lock_arena = lock_arena;
    /* A dump is made by a build. */
    bool wants_build = order->options->dump && order->options->cache_mode != PC_CACHE_FROZEN;
    search found = wants_build ? (search){0} : look_up(&job->attempt, !order->cache->writable);
    if (!found.hit && order->cache->writable && do_for_cache(job, take_lock) && !wants_build)
        found = look_up(&job->attempt, false);
    if (!found.hit && order->options->cache_mode != PC_CACHE_OFF)
        note_miss(order, &found);
    report_damage(order, &found);
    if (found.hit)
        take_hit(&job->attempt, found.hit);
    else
        build_or_settle(job, &found);
}

pc_delivery pc_order_fulfil(const pc_order *order, pc_arena *home, bool must_keep) {
    fulfilment job = {{order, home}, must_keep};
    if (order->options->skip_engine_cache) {
        job.file = pc_order_build(order, &job.manifest);
        return deliver_from_memory(order, home, &job.file);
    }
    pc_check(pc_with_arena(fulfil, &job));
    return job.attempt.delivery;
}

typedef struct forecasting {
    const pc_order *order;
    json_t *result;
} forecasting;

static void forecast(pc_arena *home, void *user) {
    forecasting *job = user;
    const pc_order *order = job->order;
    pc_arena *arena = order->arena;
    search found = look_up(&(attempt){order, home}, true);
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
        job->result = explain(order, &found, &code);
    }
    pc_json_set(job->result, "hit", json_boolean(found.hit));
    pc_json_set(job->result, "would_build", json_boolean(!found.hit || found.hit->shortfall));
    pc_json_set(job->result, "key", order->key);
}

json_t *pc_order_forecast(const pc_order *order) {
    forecasting job = {order};
    pc_check(pc_with_arena(forecast, &job));
    return job.result;
}
