#include "cache/store.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cache/cache.h"

/* ---- Kernels: a file is a checksum of its key and image, and then the image ---- */

struct pc_kernel_store {
    pc_cache *cache;
};

enum { KEY_DIGITS = sizeof(pc_hash_text) - 1 };

pc_kernel_store *pc_kernel_store_open(pc_arena *arena, pc_cache *cache) {
    return cache->root ? pc_copy(arena, &(pc_kernel_store){cache}, sizeof(pc_kernel_store)) : NULL;
}

static pc_hash kernel_checksum(const char *name, pc_bytes image) {
    pc_hash checksum = pc_hash_bytes(name, strnlen(name, KEY_DIGITS));
    pc_hash_add(&checksum, image.data, image.size);
    return checksum;
}

pc_bytes pc_kernel_file_image(pc_bytes file, const char *name) {
    if (file.size <= sizeof(pc_hash))
        return (pc_bytes){0};
    pc_bytes image = {file.data + sizeof(pc_hash), file.size - sizeof(pc_hash)};
    pc_hash checksum = kernel_checksum(name, image);
    return memcmp(&checksum, file.data, sizeof checksum) == 0 ? image : (pc_bytes){0};
}

static bool kernel_path(const pc_kernel_store *store, pc_hash key, char path[PATH_MAX]) {
    return store && snprintf(path, PATH_MAX, "%s/" PC_CACHE_KERNELS "/%s.kernel", store->cache->root,
                             pc_hash_hex(key).digits) < PATH_MAX;
}

typedef struct kernel_reading {
    const char *path;
    void *image;
    size_t size;
} kernel_reading;

static void read_kernel(pc_arena *arena, void *user) {
    kernel_reading *job = user;
    pc_bytes image = pc_kernel_file_image(pc_map_file(arena, job->path), strrchr(job->path, '/') + 1);
    /* PTX is used as a string. */
    job->image = image.size ? pc_calloc(image.size + 1, 1) : NULL;
    job->size = image.size;
    if (job->image)
        memcpy(job->image, image.data, image.size);
}

bool pc_kernel_store_get(pc_kernel_store *store, pc_hash key, void **image, size_t *size) {
    char path[PATH_MAX];
    if (!kernel_path(store, key, path) || !pc_cache_trusts(store->cache, path))
        return false;
    kernel_reading job = {path};
    precast_status_free(pc_with_arena(read_kernel, &job));
    if (!job.image)
        return false;
    pc_cache_touch(store->cache, path);
    *image = job.image;
    *size = job.size;
    return true;
}

void pc_kernel_store_put(pc_kernel_store *store, pc_hash key, pc_bytes image) {
    char path[PATH_MAX];
    if (!kernel_path(store, key, path) || !store->cache->writable)
        return;
    pc_hash checksum = kernel_checksum(pc_hash_hex(key).digits, image);
    pc_bytes pieces[] = {{(const uint8_t *)&checksum, sizeof checksum}, image};
    pc_cache_complain(store->cache, pc_write_file(path, pieces, PC_COUNT(pieces), 0644, false));
}

/* ---- Files of timings ---- */

#define TIMINGS_FORMAT "precast-timings"
enum { TIMINGS_VERSION = 1 };

static const char *timings_folder(const pc_cache *cache) {
    return cache->options->timing_dir ? cache->options->timing_dir : cache->root;
}

const char *pc_timings_path(pc_arena *arena, const pc_cache *cache) {
    return timings_folder(cache) ? pc_format(arena, "%s/timings.json", timings_folder(cache)) : NULL;
}

static json_t *no_timings(pc_arena *arena) {
    return pc_json(arena, "{sssis[]}", "format", TIMINGS_FORMAT, "version", TIMINGS_VERSION, "gpus");
}

typedef struct timings_reading {
    pc_arena *arena;
    const char *path;
    json_t *timings;
} timings_reading;

static void read_timings(void *user) {
    timings_reading *job = user;
    json_t *timings = pc_json_parse(job->arena, pc_map_file(job->arena, job->path), PRECAST_DAMAGED);
    if (strcmp(pc_json_string(timings, "format"), TIMINGS_FORMAT) != 0)
        pc_fail(PRECAST_DAMAGED, "it is not a file of timings");
    json_int_t version = json_integer_value(pc_json_need(timings, "version", JSON_INTEGER, PRECAST_DAMAGED));
    if (version > TIMINGS_VERSION)
        pc_fail(PRECAST_UNSUPPORTED, "it has version %lld, and Precast " PRECAST_VERSION " reads version %d: upgrade",
                version, TIMINGS_VERSION);
    const json_t *gpus = pc_json_need(timings, "gpus", JSON_ARRAY, PRECAST_DAMAGED);
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        pc_json_need(json_array_get(gpus, i), "name", JSON_STRING, PRECAST_DAMAGED);
        pc_json_need(json_array_get(gpus, i), "target", JSON_STRING, PRECAST_DAMAGED);
        pc_json_need(json_array_get(gpus, i), "nanoseconds", JSON_OBJECT, PRECAST_DAMAGED);
    }
    job->timings = timings;
}

static pc_status try_to_read(pc_arena *arena, const char *path, json_t **timings) {
    timings_reading job = {arena, path, no_timings(arena)};
    pc_status status = path && access(path, F_OK) == 0 ? pc_catch(read_timings, &job) : NULL;
    *timings = job.timings;
    return pc_annotate(status, "%s", path ? path : "");
}

json_t *pc_timings_read(pc_arena *arena, const char *path) {
    json_t *timings = NULL;
    pc_check(try_to_read(arena, path, &timings));
    return timings;
}

void pc_card_to_json(pc_arena *arena, const pc_card *card, json_t *object) {
    if (!card->multiprocessors)
        return;
    pc_json_set(object, "multiprocessors", pc_json(arena, "i", card->multiprocessors));
    pc_json_set(object, "cache_bytes", pc_json(arena, "I", (json_int_t)card->cache_bytes));
}

static pc_card card_of(const json_t *object) {
    enum { MOST_MULTIPROCESSORS = 1 << 16 };
    json_int_t count = json_integer_value(json_object_get(object, "multiprocessors"));
    if (count < 1 || count > MOST_MULTIPROCESSORS)
        return (pc_card){0};
    return (pc_card){(int)count, json_integer_value(json_object_get(object, "cache_bytes"))};
}

/* The times of one GPU by key, added if there are none yet. */
static json_t *times_of(pc_arena *arena, json_t *timings, const char *name, const char *target, pc_card card) {
    json_t *gpus = json_object_get(timings, "gpus"), *gpu = NULL;
    for (size_t i = 0; i < json_array_size(gpus) && !gpu; i++) {
        json_t *each = json_array_get(gpus, i);
        if (strcmp(pc_json_string(each, "name"), name) == 0 && strcmp(pc_json_string(each, "target"), target) == 0)
            gpu = each;
    }
    if (!gpu) {
        gpu = pc_json(arena, "{sOsOs{}}", "name", pc_json_text(arena, name), "target", pc_json_text(arena, target),
                      "nanoseconds");
        pc_json_append(gpus, gpu);
    }
    pc_card_to_json(arena, &card, gpu);
    return json_object_get(gpu, "nanoseconds");
}

typedef struct timings_merging {
    const pc_cache *cache;
    const json_t *timings;
    int64_t added;
} timings_merging;

/* A time that is there stays, so that builds go on giving the same bytes. */
static int64_t add_missing(json_t *times, json_t *others) {
    int64_t added = 0;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(others, key, value) {
        if (json_is_integer(value) && !json_is_integer(json_object_get(times, key))) {
            pc_json_set(times, key, value);
            added++;
        }
    }
    return added;
}

static void merge_timings(pc_arena *arena, void *user) {
    timings_merging *job = user;
    const pc_cache *cache = job->cache;
    if (cache->options->cache_mode == PC_CACHE_FROZEN || (!cache->options->timing_dir && !cache->writable))
        pc_fail(PRECAST_IO, "%s", cache->problem);
    const char *path = pc_timings_path(arena, cache);
    pc_check(pc_make_folders(timings_folder(cache), 0755));
    pc_lock(arena, &(pc_lock_request){.path = pc_format(arena, "%s.lock", path), .temporary = true});
    json_t *timings = NULL;
    pc_status status = try_to_read(arena, path, &timings);
    if (status && precast_status_code(status) != PRECAST_DAMAGED)
        pc_raise(status);
    precast_status_free(status);
    const json_t *gpus = json_object_get(job->timings, "gpus");
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        const json_t *gpu = json_array_get(gpus, i);
        json_t *times =
            times_of(arena, timings, pc_json_string(gpu, "name"), pc_json_string(gpu, "target"), card_of(gpu));
        job->added += add_missing(times, json_object_get(gpu, "nanoseconds"));
    }
    pc_bytes text = pc_json_print(arena, timings);
    if (job->added)
        pc_check(pc_write_file(path, &text, 1, 0644, false));
}

int64_t pc_timings_merge(const pc_cache *cache, const json_t *timings) {
    timings_merging job = {cache, timings};
    pc_check(pc_with_arena(merge_timings, &job));
    return job.added;
}

/* ---- The timings of one GPU ---- */

struct pc_timings {
    pc_arena *arena;
    pc_cache *cache;
    json_t *known;       /* times by key */
    json_t *recorded;    /* those of a build that is being replayed, which come first; may be NULL */
    json_t *consulted;   /* those that this build has used */
    json_t *fresh;       /* a file's worth of new ones */
    json_t *fresh_times; /* in it; NULL if nothing can be timed */
};

static json_t *fullest_of_target(pc_arena *arena, const json_t *timings, const char *target, pc_card *card) {
    json_t *best = pc_json(arena, "{}");
    const json_t *gpus = json_object_get(timings, "gpus");
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        json_t *times = json_object_get(json_array_get(gpus, i), "nanoseconds");
        if (strcmp(pc_json_string(json_array_get(gpus, i), "target"), target) == 0 &&
            json_object_size(times) > json_object_size(best)) {
            best = times;
            *card = card_of(json_array_get(gpus, i));
        }
    }
    return best;
}

pc_timings *pc_timings_open(pc_arena *arena, pc_cache *cache, const char *target, const char *gpu, pc_card *card) {
    int log_level = cache->options->log_level;
    json_t *all = NULL;
    pc_status status = try_to_read(arena, pc_timings_path(arena, cache), &all);
    if (status)
        pc_log(log_level, PRECAST_LOG_WARNING, "the stored timings are not used: %s", pc_keep_message(arena, status));
    pc_timings *timings = PC_NEW(arena, pc_timings);
    *timings = (pc_timings){arena, cache, .consulted = pc_json(arena, "{}"), .fresh = no_timings(arena)};
    timings->known = gpu ? times_of(arena, all, gpu, target, *card) : fullest_of_target(arena, all, target, card);
    timings->fresh_times = gpu ? times_of(arena, timings->fresh, gpu, target, *card) : NULL;
    const json_t *recorded = cache->options->recorded;
    if (recorded && strcmp(pc_json_string(recorded, "target"), target) == 0) {
        timings->recorded = json_object_get(recorded, "timings");
        *card = card_of(recorded);
    }
    size_t total = 0;
    const json_t *gpus = json_object_get(all, "gpus");
    for (size_t i = 0; i < json_array_size(gpus); i++)
        total += json_object_size(json_object_get(json_array_get(gpus, i), "nanoseconds"));
    pc_log(log_level, PRECAST_LOG_VERBOSE, "cache: %zu timings for %s, and %zu for other GPUs",
           json_object_size(timings->known), gpu ? gpu : target, total - json_object_size(timings->known));
    return timings;
}

bool pc_timings_get(pc_timings *timings, pc_hash key, int64_t *nanoseconds) {
    if (!timings)
        return false;
    pc_hash_text name = pc_hash_hex(key);
    json_t *value = json_object_get(timings->recorded, name.digits);
    value = value ? value : json_object_get(timings->known, name.digits);
    if (!json_is_integer(value))
        return false;
    pc_json_set(timings->consulted, name.digits, value);
    *nanoseconds = json_integer_value(value);
    return true;
}

void pc_timings_put(pc_timings *timings, pc_hash key, int64_t nanoseconds) {
    if (!timings)
        return;
    json_t *value = pc_json(timings->arena, "I", (json_int_t)nanoseconds);
    pc_json_set(timings->known, pc_hash_hex(key).digits, value);
    pc_json_set(timings->consulted, pc_hash_hex(key).digits, value);
    if (timings->fresh_times)
        pc_json_set(timings->fresh_times, pc_hash_hex(key).digits, value);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

json_t *pc_timings_consulted(pc_arena *arena, const pc_timings *timings) {
    json_t *sorted = pc_json(arena, "{}");
    json_t *consulted = timings ? timings->consulted : sorted;
    const char **keys = PC_ARRAY(arena, const char *, json_object_size(consulted));
    size_t count = 0;
    for (void *at = json_object_iter(consulted); at; at = json_object_iter_next(consulted, at))
        keys[count++] = json_object_iter_key(at);
    qsort((void *)keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        pc_json_set(sorted, keys[i], json_object_get(consulted, keys[i]));
    return sorted;
}

void pc_timings_flush(pc_timings *timings) {
    if (!timings || !json_object_size(timings->fresh_times) || !timings_folder(timings->cache))
        return;
    pc_status status = pc_with_arena(merge_timings, &(timings_merging){timings->cache, timings->fresh});
    if (!status)
        json_object_clear(timings->fresh_times);
    pc_cache_complain(timings->cache, status);
}
