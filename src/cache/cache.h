/* The cache's folder: engines by key, and beside them the kernels and timings of cache/store.h.
 * docs/formats.md specifies the layout. A file appears by a rename and never changes, so a reader takes
 * no lock, and an engine that is mapped outlives its name. */
#ifndef PC_CACHE_CACHE_H
#define PC_CACHE_CACHE_H

#include <time.h>

#include "base/lock.h"
#include "format/file.h"
#include "format/manifest.h"

#define PC_CACHE_ENGINES "engines"
#define PC_CACHE_KERNELS "kernels"
#define PC_CACHE_GRAPHS "torch" /* the torch.compile backend writes these */

typedef struct pc_cache {
    const precast_options *options;
    const char *root;    /* NULL if there is no cache to use */
    const char *problem; /* why there is none, or why it cannot be written; otherwise NULL */
    bool writable;
    atomic_bool warned;
} pc_cache;

/* With `create` and cache_mode=read-write it makes the folders. It raises only for lack of memory. */
pc_cache *pc_cache_open(pc_arena *arena, const precast_options *options, bool create);
/* Consumes a failure to write, and warns of the first. Any thread may call it. */
void pc_cache_complain(pc_cache *cache, pc_status status);
/* Marks a file as used now, if the cache is writable. */
void pc_cache_touch(const pc_cache *cache, const char *path);
/* Whether a file or folder is one that only its owner and group can change, or the options allow more. */
bool pc_cache_trusts(const pc_cache *cache, const char *path);

/* ---- Files ---- */

typedef struct pc_cache_file {
    const char *name, *path;
    int64_t size;
    struct timespec used;
} pc_cache_file;

typedef PC_VEC(pc_cache_file) pc_cache_files;

/* Those in one of the cache's folders whose names match a pattern, most recently used first. */
pc_cache_files pc_cache_list(pc_arena *arena, const pc_cache *cache, const char *folder, const char *pattern);

typedef struct pc_pruning {
    int removed;
    int64_t freed, left; /* bytes */
} pc_pruning;

/* Removes what killed builds left, and the least recently used files past the limit. It spares `keep`,
 * which may be NULL. */
pc_pruning pc_cache_prune(pc_arena *arena, const pc_cache *cache, const char *keep);

/* ---- Engines ---- */

typedef struct pc_cache_entry {
    pc_cache_file file;
    json_t *manifest; /* NULL if it cannot be read */
    pc_ranges *ranges;
    precast_code code; /* why not */
    const char *problem;
    const char *shortfall; /* how a new build would be better; NULL if it would not */
    int merit;
} pc_cache_entry;

typedef PC_VEC(pc_cache_entry) pc_cache_entries;

/* What a caller is after. */
typedef struct pc_cache_query {
    const json_t *key;
    const pc_ranges *ranges; /* may be NULL */
    bool can_time;           /* a build here would time its tactics */
} pc_cache_query;

/* The entries under a key, the best first; with a NULL query all, the most recently used first. Only
 * their headers and manifests are checked. */
pc_cache_entries pc_cache_find(pc_arena *arena, const pc_cache *cache, const pc_cache_query *query);
/* Why there is no entry under a key: {"reason", "nearest", "differences"}. */
json_t *pc_cache_explain_miss(pc_arena *arena, const pc_cache *cache, const json_t *key);

/* Waits to be the only builder of a key, for the arena's life; raises. `request->path` is ignored. */
void pc_cache_lock(pc_arena *arena, const pc_cache *cache, const json_t *key, pc_lock_request request);
/* Under that lock: writes an entry, removes those that it outdoes, and keeps to the limit. Gives its
 * path; raises. */
const char *pc_cache_add(pc_arena *arena, const pc_cache *cache, const json_t *manifest, const pc_pieces *file,
                         pc_privacy privacy);

#endif
