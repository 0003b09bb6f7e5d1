#include "cache/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"

/* The layout's version. A release that changes the layout takes another folder, beside this one. */
#define LAYOUT "v1"

enum { KEY_DIGITS = 32, VARIANT_DIGITS = 16 };
/* A temporary file that no lock guards is taken for abandoned at this age. */
enum { ABANDONED_SECONDS = 600 };

/* ---- The folder ---- */

static const char *default_folder(pc_arena *arena) {
    const char *base = secure_getenv("XDG_CACHE_HOME");
    if (base && *base == '/')
        return pc_format(arena, "%s/precast", base);
    const char *home = secure_getenv("HOME");
    return home && *home == '/' && access(home, X_OK) == 0 ? pc_format(arena, "%s/.cache/precast", home) : NULL;
}

bool pc_cache_trusts(const pc_cache *cache, const char *path) {
    struct stat info;
    return cache->options->allow_shared_cache || stat(path, &info) != 0 || !(info.st_mode & S_IWOTH);
}

static const char *distrust(pc_arena *arena, const char *path) {
    return pc_format(arena,
                     "%s can be written by any user, and engines hold machine code; make it private, or set "
                     "allow_shared_cache=on",
                     path);
}

/* The mode counts too, so that a folder that was made read-only stays so for root. */
static bool is_read_only(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && (!(info.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) || access(path, W_OK) != 0);
}

/* `folders` runs from the outermost. NULL if the cache can be written. */
static const char *prepare_to_write(pc_arena *arena, const char *const *folders, int count, bool create) {
    int innermost = count - 1;
    while (innermost > 0 && access(folders[innermost], F_OK) != 0)
        innermost--;
    if (is_read_only(folders[0]) || is_read_only(folders[innermost]))
        return pc_format(arena, "%s is read-only", folders[0]);
    for (int i = 0; create && i < count; i++) {
        pc_status status = pc_make_folders(folders[i], 0755);
        if (status)
            return pc_keep_message(arena, status);
    }
    return NULL;
}

pc_cache *pc_cache_open(pc_arena *arena, const precast_options *options, bool create) {
    pc_cache *cache = PC_NEW(arena, pc_cache);
    cache->options = options;
    const char *top = options->cache_dir ? options->cache_dir : default_folder(arena);
    if (options->cache_mode == PC_CACHE_OFF || !top) {
        cache->problem = top ? "cache_mode is off" : "there is no home folder; set cache_dir";
        return cache;
    }
    const char *root = pc_format(arena, "%s/" LAYOUT, top);
    const char *folders[] = {top, root, pc_format(arena, "%s/" PC_CACHE_KERNELS, root),
                             pc_format(arena, "%s/" PC_CACHE_ENGINES, root)};
    for (int i = 0; i < PC_COUNT(folders) && !cache->problem; i++)
        cache->problem = pc_cache_trusts(cache, folders[i]) ? NULL : distrust(arena, folders[i]);
    if (cache->problem)
        return cache;
    cache->root = root;
    cache->problem = options->cache_mode == PC_CACHE_FROZEN
                         ? "cache_mode is frozen"
                         : prepare_to_write(arena, folders, PC_COUNT(folders), create);
    cache->writable = !cache->problem;
    return cache;
}

void pc_cache_complain(pc_cache *cache, pc_status status) {
    if (status && !atomic_exchange(&cache->warned, true))
        pc_log(cache->options->log_level, PRECAST_LOG_WARNING, "the build is not kept in the cache: %s",
               precast_status_message(status));
    precast_status_free(status);
}

void pc_cache_touch(const pc_cache *cache, const char *path) {
    if (cache->writable)
        utimensat(AT_FDCWD, path, NULL, 0);
}

/* ---- Files ---- */

static int compare_use(const void *first, const void *second) {
    const pc_cache_file *a = first;
    const pc_cache_file *b = second;
    if (a->used.tv_sec != b->used.tv_sec)
        return a->used.tv_sec > b->used.tv_sec ? -1 : 1;
    if (a->used.tv_nsec != b->used.tv_nsec)
        return a->used.tv_nsec > b->used.tv_nsec ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void add_files(pc_arena *arena, pc_cache_files *files, const pc_cache *cache, const char *folder,
                      const char *pattern) {
    const char *path = cache->root ? pc_format(arena, "%s/%s", cache->root, folder) : NULL;
    DIR *listing = path ? pc_open_folder(arena, path) : NULL;
    if (!listing)
        return;
    for (const struct dirent *item; (item = readdir(listing));) {
        struct stat info;
        if (pc_matches(pattern, item->d_name) && fstatat(dirfd(listing), item->d_name, &info, 0) == 0 &&
            S_ISREG(info.st_mode)) {
            const char *full = pc_format(arena, "%s/%s", path, item->d_name);
            PC_PUSH(arena, *files, (pc_cache_file){full + strlen(path) + 1, full, info.st_size, info.st_mtim});
        }
    }
    if (files->count)
        qsort(files->items, (size_t)files->count, sizeof *files->items, compare_use);
}

pc_cache_files pc_cache_list(pc_arena *arena, const pc_cache *cache, const char *folder, const char *pattern) {
    pc_cache_files files = {0};
    add_files(arena, &files, cache, folder, pattern);
    return files;
}

static const char *lock_path(pc_arena *arena, const pc_cache *cache, const char *digest) {
    return pc_format(arena, "%s/" PC_CACHE_ENGINES "/%.*s.lock", cache->root, KEY_DIGITS, digest);
}

static bool remove_file(const pc_cache_file *file, pc_pruning *pruning) {
    if (unlink(file->path) != 0)
        return false;
    pruning->removed++;
    pruning->freed += file->size;
    return true;
}

static void remove_temporaries(pc_arena *arena, const pc_cache *cache, const char *digest, pc_pruning *pruning) {
    pc_cache_files files =
        pc_cache_list(arena, cache, PC_CACHE_ENGINES, pc_format(arena, "%.*s-*.tmp", KEY_DIGITS, digest));
    for (int i = 0; i < files.count; i++)
        remove_file(&files.items[i], pruning);
}

typedef struct sweeping {
    const pc_cache *cache;
    const char *digest;
    pc_pruning *pruning;
} sweeping;

static void sweep_if_unlocked(pc_arena *arena, void *user) {
    const sweeping *job = user;
    if (pc_try_lock(arena, lock_path(arena, job->cache, job->digest)))
        remove_temporaries(arena, job->cache, job->digest, job->pruning);
}

static void remove_leftovers(pc_arena *arena, const pc_cache *cache, pc_pruning *pruning) {
    pc_cache_files guarded = pc_cache_list(arena, cache, PC_CACHE_ENGINES, "*.lock");
    add_files(arena, &guarded, cache, PC_CACHE_ENGINES, "*.tmp");
    for (int i = 0; i < guarded.count; i++)
        pc_check(pc_with_arena(sweep_if_unlocked, &(sweeping){cache, guarded.items[i].name, pruning}));
    pc_cache_files loose = pc_cache_list(arena, cache, PC_CACHE_KERNELS, "*.tmp");
    add_files(arena, &loose, cache, ".", "*.tmp");
    for (int i = 0; i < loose.count; i++)
        if (time(NULL) - loose.items[i].used.tv_sec > ABANDONED_SECONDS)
            remove_file(&loose.items[i], pruning);
}

pc_pruning pc_cache_prune(pc_arena *arena, const pc_cache *cache, const char *keep) {
    pc_pruning pruning = {0};
    remove_leftovers(arena, cache, &pruning);
    pc_cache_files files = pc_cache_list(arena, cache, PC_CACHE_ENGINES, "*.precast");
    add_files(arena, &files, cache, PC_CACHE_KERNELS, "*.kernel");
    add_files(arena, &files, cache, PC_CACHE_GRAPHS, "*.graph");
    for (int i = 0; i < files.count; i++)
        pruning.left += files.items[i].size;
    for (int i = files.count - 1; i >= 0 && pruning.left > cache->options->cache_limit; i--) {
        const pc_cache_file *file = &files.items[i];
        if ((keep && strcmp(file->path, keep) == 0) || !remove_file(file, &pruning))
            continue;
        pruning.left -= file->size;
        pc_log(cache->options->log_level, PRECAST_LOG_VERBOSE, "cache: evicted %s", file->path);
    }
    return pruning;
}

/* ---- Engines ---- */

typedef struct entry_reading {
    pc_arena *arena;
    const pc_cache *cache;
    pc_cache_entry *entry;
} entry_reading;

static void read_entry(void *user) {
    const entry_reading *job = user;
    const pc_cache_file *file = &job->entry->file;
    if (!pc_cache_trusts(job->cache, file->path))
        pc_fail(PRECAST_IO, "%s", distrust(job->arena, "it"));
    json_t *manifest = pc_engine_file_manifest(job->arena, pc_map_file(job->arena, file->path));
    const char *digest = pc_json_string(json_object_get(manifest, "key"), "digest");
    if (strlen(digest) != KEY_DIGITS || strncmp(digest, file->name, KEY_DIGITS) != 0)
        pc_fail(PRECAST_DAMAGED, "it holds the engine of another key");
    job->entry->ranges = pc_manifest_ranges(job->arena, manifest);
    job->entry->manifest = manifest;
}

/* Ranges matter most, then timings, then the builder. */
static void judge(pc_cache_entry *entry, const pc_cache_query *query) {
    bool covers = pc_ranges_cover(entry->ranges, query->ranges);
    bool tuned = pc_manifest_is_tuned(entry->manifest);
    bool current = pc_manifest_is_current(entry->manifest);
    if (!covers)
        entry->shortfall = "it was tuned for other shapes";
    else if (!tuned && query->can_time)
        entry->shortfall = "its tactics were not timed";
    else if (!current)
        entry->shortfall = "an earlier Precast built it";
    entry->merit = 1 + 16 * !entry->shortfall + 8 * covers + 4 * tuned + 2 * current;
}

/* Times of use are no part of it: the same folder gives the same choice. */
static int compare_merit(const void *first, const void *second) {
    const pc_cache_entry *a = first;
    const pc_cache_entry *b = second;
    int64_t runs_a = a->ranges ? a->ranges->runs : -1;
    int64_t runs_b = b->ranges ? b->ranges->runs : -1;
    if (a->merit != b->merit)
        return b->merit - a->merit;
    if (runs_a != runs_b)
        return runs_a > runs_b ? -1 : 1;
    return strcmp(a->file.name, b->file.name);
}

pc_cache_entries pc_cache_find(pc_arena *arena, const pc_cache *cache, const pc_cache_query *query) {
    const char *pattern = pc_format(arena, "%s*.precast", query ? pc_json_string(query->key, "digest") : "");
    pc_cache_files files = pc_cache_list(arena, cache, PC_CACHE_ENGINES, pattern);
    pc_cache_entries entries = {0};
    for (int i = 0; i < files.count; i++) {
        pc_cache_entry entry = {files.items[i]};
        pc_status status = pc_catch(read_entry, &(entry_reading){arena, cache, &entry});
        if (status) {
            entry.code = precast_status_code(status);
            entry.problem = pc_keep_message(arena, status);
        } else if (query) {
            judge(&entry, query);
        }
        PC_PUSH(arena, entries, entry);
    }
    if (query && entries.count)
        qsort(entries.items, (size_t)entries.count, sizeof *entries.items, compare_merit);
    return entries;
}

json_t *pc_cache_explain_miss(pc_arena *arena, const pc_cache *cache, const json_t *key) {
    pc_cache_entries entries = pc_cache_find(arena, cache, NULL);
    const pc_cache_entry *nearest = NULL;
    json_t *differences = pc_json(arena, "[]");
    int least = 0;
    for (int i = 0; i < entries.count; i++) {
        const pc_cache_entry *entry = &entries.items[i];
        json_t *found = pc_json(arena, "[]");
        int distance = entry->manifest ? pc_key_compare(arena, key, json_object_get(entry->manifest, "key"), found) : 0;
        if (distance && (!nearest || distance < least)) {
            nearest = entry;
            differences = found;
            least = distance;
        }
    }
    pc_text reason = {.arena = arena};
    if (!cache->root)
        pc_print(&reason, "%s", cache->problem);
    else if (nearest)
        pc_print(&reason, "against the nearest entry, %s", nearest->file.path);
    else if (access(cache->root, R_OK | X_OK) != 0 && errno == EACCES)
        pc_print(&reason, "this user cannot read %s", cache->root);
    else
        pc_print(&reason, "%s holds no engine", cache->root);
    for (size_t i = 0; i < json_array_size(differences); i++)
        pc_print(&reason, "%s %s", i ? ";" : ",", pc_json_string(json_array_get(differences, i), "detail"));
    return pc_json(arena, "{sOsOsO}", "reason", pc_json_text(arena, reason.data), "nearest",
                   pc_json_text(arena, nearest ? nearest->file.path : NULL), "differences", differences);
}

void pc_cache_lock(pc_arena *arena, const pc_cache *cache, const json_t *key, pc_lock_request request) {
    const char *digest = pc_json_string(key, "digest");
    request.path = lock_path(arena, cache, digest);
    request.temporary = true;
    pc_lock(arena, &request);
    remove_temporaries(arena, cache, digest, &(pc_pruning){0});
}

/* Another release's entries stay: it may be serving from this cache, frozen. */
static void remove_outdone(pc_arena *arena, const pc_cache *cache, const json_t *manifest, const char *path) {
    const pc_ranges *ranges = pc_manifest_ranges(arena, manifest);
    pc_cache_entries entries = pc_cache_find(arena, cache, &(pc_cache_query){json_object_get(manifest, "key")});
    for (int i = 0; i < entries.count; i++) {
        const pc_cache_entry *entry = &entries.items[i];
        if (entry->manifest && strcmp(entry->file.path, path) != 0 &&
            pc_manifest_compare_release(entry->manifest) == 0 && pc_ranges_cover(ranges, entry->ranges) &&
            (pc_manifest_is_tuned(manifest) || !pc_manifest_is_tuned(entry->manifest)))
            unlink(entry->file.path);
    }
}

/* The checksums make a wait for the disk needless: an entry that a power cut tears is built again. */
const char *pc_cache_add(pc_arena *arena, const pc_cache *cache, const json_t *manifest, const pc_pieces *file,
                         pc_privacy privacy) {
    pc_bytes text = pc_json_print(arena, manifest);
    const char *path = pc_format(arena, "%s/" PC_CACHE_ENGINES "/%s-%.*s.precast", cache->root,
                                 pc_json_string(json_object_get(manifest, "key"), "digest"), VARIANT_DIGITS,
                                 pc_hash_hex(pc_hash_bytes(text.data, text.size)).digits);
    pc_check(pc_write_private_file(path, file->list.items, file->list.count, 0644, false, privacy));
    pc_log(cache->options->log_level, PRECAST_LOG_VERBOSE, "cache: wrote %s, %zu bytes", path, file->size);
    remove_outdone(arena, cache, manifest, path);
    pc_cache_prune(arena, cache, path);
    return path;
}
