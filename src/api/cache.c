/* The public functions that look after the cache. */
#include "cache/cache.h"

#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "cache/store.h"

typedef struct task {
    json_t *(*work)(pc_arena *arena, pc_cache *cache, const struct task *job);
    const precast_options *options;
    const char *path;
    bool repair, creates;
    char **json;
} task;

static void perform(pc_arena *arena, void *user) {
    const task *job = user;
    precast_options *options = pc_options_clone(arena, job->options);
    pc_cache *cache = pc_cache_open(arena, options, job->creates);
    if (!cache->root)
        pc_fail(PRECAST_IO, "there is no cache: %s", cache->problem);
    json_t *report = job->work(arena, cache, job);
    pc_json_set(report, "folder", pc_json_text(arena, cache->root));
    pc_json_set(report, "writable", json_boolean(cache->writable));
    *job->json = pc_json_export(arena, report);
}

static pc_status run_task(task job) {
    *job.json = NULL;
    return pc_with_arena(perform, &job);
}

static void need_writable(const pc_cache *cache) {
    if (!cache->writable)
        pc_fail(PRECAST_IO, "the cache cannot be changed: %s", cache->problem);
}

/* ---- Listing ---- */

static json_t *entry_json(pc_arena *arena, const pc_cache_entry *entry) {
    static const char *const members[] = {"graph_name", "target", "tuned", "builder", "key", "inputs"};
    json_t *object = pc_json(arena, "{sOsIsI}", "path", pc_json_text(arena, entry->file.path), "bytes",
                             (json_int_t)entry->file.size, "last_used", (json_int_t)entry->file.used.tv_sec);
    if (!entry->manifest) {
        pc_json_set(object, "problem", pc_json_text(arena, entry->problem));
        return object;
    }
    for (int i = 0; i < PC_COUNT(members); i++)
        if (json_object_get(entry->manifest, members[i]))
            pc_json_set(object, members[i], json_object_get(entry->manifest, members[i]));
    pc_json_set(object, "has_ranges", json_boolean(entry->ranges));
    return object;
}

static json_t *count_timings(pc_arena *arena, const json_t *timings) {
    json_t *list = pc_json(arena, "[]");
    const json_t *gpus = json_object_get(timings, "gpus");
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        const json_t *gpu = json_array_get(gpus, i);
        pc_json_append(list, pc_json(arena, "{sssssI}", "gpu", pc_json_string(gpu, "name"), "target",
                                     pc_json_string(gpu, "target"), "count",
                                     (json_int_t)json_object_size(json_object_get(gpu, "nanoseconds"))));
    }
    return list;
}

typedef struct check {
    pc_arena *arena;
    const pc_cache_file *file;
    pc_threads *threads;
    json_t *timings;
} check;

static void read_timings(void *user) {
    check *job = user;
    job->timings = pc_timings_read(job->arena, job->file->path);
}

/* Also adds their bytes to `total`. */
static json_t *count_files(pc_arena *arena, pc_cache_files files, json_int_t *total) {
    json_int_t bytes = 0;
    for (int i = 0; i < files.count; i++)
        bytes += files.items[i].size;
    *total += bytes;
    return pc_json(arena, "{sisI}", "count", files.count, "bytes", bytes);
}

static json_t *list(pc_arena *arena, pc_cache *cache, const task *job) {
    (void)job;
    json_t *engines = pc_json(arena, "[]");
    json_int_t bytes = 0;
    pc_cache_entries entries = pc_cache_find(arena, cache, NULL);
    for (int i = 0; i < entries.count; i++) {
        pc_json_append(engines, entry_json(arena, &entries.items[i]));
        bytes += entries.items[i].file.size;
    }
    json_t *kernels = count_files(arena, pc_cache_list(arena, cache, PC_CACHE_KERNELS, "*.kernel"), &bytes);
    json_t *graphs = count_files(arena, pc_cache_list(arena, cache, PC_CACHE_GRAPHS, "*.graph"), &bytes);
    check timings = {arena, &(pc_cache_file){.path = pc_timings_path(arena, cache)}};
    pc_status status = pc_catch(read_timings, &timings);
    const char *problem = status ? pc_keep_message(arena, status) : NULL;
    json_t *report = pc_json(arena, "{sOsOsOsOsIsI}", "engines", engines, "kernels", kernels, "torch_graphs", graphs,
                             "timings", count_timings(arena, timings.timings), "bytes", bytes, "limit",
                             (json_int_t)cache->options->cache_limit);
    if (problem)
        pc_json_set(report, "timings_problem", pc_json_text(arena, problem));
    return report;
}

precast_status *precast_cache_list(const precast_options *options, char **json) {
    return run_task((task){list, options, .json = json});
}

/* ---- Verifying ---- */

static void check_engine(pc_arena *arena, void *user) {
    const check *job = user;
    pc_bytes file = pc_map_file(arena, job->file->path);
    pc_engine_file_verify(arena, file, job->threads);
    pc_engine_file_read(arena, arena, file, false);
}

static void check_kernel(pc_arena *arena, void *user) {
    const check *job = user;
    if (!pc_kernel_file_image(pc_map_file(arena, job->file->path), job->file->name).size)
        pc_fail(PRECAST_DAMAGED, "it does not match its checksum");
}

/* Its name is KEY-CRC.graph. The checksum is one that Python's own library has, since the backend writes it. */
static void check_graph(pc_arena *arena, void *user) {
    const pc_cache_file *file = ((const check *)user)->file;
    pc_bytes bytes = pc_map_file(arena, file->path);
    int key_length = (int)strcspn(file->name, "-");
    uLong checksum = crc32_z(crc32_z(0, (const Bytef *)file->name, (size_t)key_length), bytes.data, bytes.size);
    if (strcmp(file->name, pc_format(arena, "%.*s-%08lx.graph", key_length, file->name, checksum)) != 0)
        pc_fail(PRECAST_DAMAGED, "it does not match its checksum");
}

/* Only damage is repaired: a file that this release or user cannot read may be good. */
static void note(pc_arena *arena, json_t *problems, const char *path, pc_status status, bool repair) {
    if (!status)
        return;
    bool damaged = precast_status_code(status) == PRECAST_DAMAGED;
    const char *problem = pc_keep_message(arena, status);
    pc_json_append(problems, pc_json(arena, "{sOsOsb}", "path", pc_json_text(arena, path), "problem",
                                     pc_json_text(arena, problem), "removed", damaged && repair && unlink(path) == 0));
}

static void free_threads(void *threads) {
    pc_threads_free(threads);
}

static json_t *verify(pc_arena *arena, pc_cache *cache, const task *job) {
    if (job->repair)
        need_writable(cache);
    check checking = {arena};
    pc_check(pc_threads_create(cache->options->threads, &checking.threads));
    pc_defer(arena, free_threads, checking.threads);
    json_t *problems = pc_json(arena, "[]");
    pc_cache_entries entries = pc_cache_find(arena, cache, NULL);
    for (int i = 0; i < entries.count; i++) {
        const pc_cache_entry *entry = &entries.items[i];
        checking.file = &entry->file;
        note(arena, problems, entry->file.path,
             entry->manifest ? pc_with_arena(check_engine, &checking) : pc_error(entry->code, "%s", entry->problem),
             job->repair);
    }
    pc_cache_files kernels = pc_cache_list(arena, cache, PC_CACHE_KERNELS, "*.kernel");
    for (int i = 0; i < kernels.count; i++) {
        checking.file = &kernels.items[i];
        note(arena, problems, checking.file->path, pc_with_arena(check_kernel, &checking), job->repair);
    }
    pc_cache_files graphs = pc_cache_list(arena, cache, PC_CACHE_GRAPHS, "*.graph");
    for (int i = 0; i < graphs.count; i++) {
        checking.file = &graphs.items[i];
        note(arena, problems, checking.file->path, pc_with_arena(check_graph, &checking), job->repair);
    }
    checking.file = &(pc_cache_file){.path = pc_timings_path(arena, cache)};
    note(arena, problems, checking.file->path, pc_catch(read_timings, &checking), job->repair);
    return pc_json(arena, "{sisisisisO}", "damaged", (int)json_array_size(problems), "engines", entries.count,
                   "kernels", kernels.count, "torch_graphs", graphs.count, "problems", problems);
}

precast_status *precast_cache_verify(const precast_options *options, bool repair, char **json) {
    return run_task((task){verify, options, .repair = repair, .json = json});
}

/* ---- Pruning, and timings between machines ---- */

static json_t *prune(pc_arena *arena, pc_cache *cache, const task *job) {
    (void)job;
    need_writable(cache);
    pc_pruning pruning = pc_cache_prune(arena, cache, NULL);
    return pc_json(arena, "{sisIsI}", "removed", pruning.removed, "freed", (json_int_t)pruning.freed, "bytes",
                   (json_int_t)pruning.left);
}

precast_status *precast_cache_prune(const precast_options *options, char **json) {
    return run_task((task){prune, options, .json = json});
}

static json_t *export_timings(pc_arena *arena, pc_cache *cache, const task *job) {
    const json_t *timings = pc_timings_read(arena, pc_timings_path(arena, cache));
    pc_bytes text = pc_json_print(arena, timings);
    pc_check(pc_write_file(job->path, &text, 1, 0644, true));
    return pc_json(arena, "{sO}", "timings", count_timings(arena, timings));
}

precast_status *precast_timings_export(const precast_options *options, const char *path, char **json) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    return run_task((task){export_timings, options, path, .json = json});
}

static json_t *merge_timings(pc_arena *arena, pc_cache *cache, const task *job) {
    /* Unlike the cache's own file, this one must be there. */
    pc_map_file(arena, job->path);
    json_int_t added = pc_timings_merge(cache, pc_timings_read(arena, job->path));
    return pc_json(arena, "{sIsO}", "added", added, "timings",
                   count_timings(arena, pc_timings_read(arena, pc_timings_path(arena, cache))));
}

precast_status *precast_timings_merge(const precast_options *options, const char *path, char **json) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    return run_task((task){merge_timings, options, path, .creates = true, .json = json});
}
