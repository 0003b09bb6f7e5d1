/* What builds of all models share: compiled kernels and the timings of tactics.
 *
 * Every function accepts a NULL store, which holds nothing and keeps nothing. None fails: a damaged
 * entry is absent, and a store that cannot be written warns once. */
#ifndef PC_CACHE_STORE_H
#define PC_CACHE_STORE_H

#include "base/hash.h"
#include "base/json.h"

struct pc_cache;

/* Any thread may get and put. A key covers all that decides the image, the compiler's version too. */
typedef struct pc_kernel_store pc_kernel_store;

/* Lives in the arena; NULL if there is no cache. */
pc_kernel_store *pc_kernel_store_open(pc_arena *arena, struct pc_cache *cache);
/* The image in the bytes of a kernel's file, whose name starts with the key; empty if they are damaged. */
pc_bytes pc_kernel_file_image(pc_bytes file, const char *name);
/* On a hit `*image` is the caller's, for pc_free. */
bool pc_kernel_store_get(pc_kernel_store *store, pc_hash key, void **image, size_t *size);
void pc_kernel_store_put(pc_kernel_store *store, pc_hash key, pc_bytes image);

/* The timings of one model of GPU: the one at hand or, in a build for a target that is not here, the
 * one of that architecture with the most timings. For the building thread alone. Times are whole
 * nanoseconds, so that a stored one decides exactly as it did when it was measured. */
typedef struct pc_timings pc_timings;

/* The sizes of a card that decide which tactics are tried, and how. Each is 0 if it is not known. */
typedef struct pc_card {
    int multiprocessors;
    int64_t cache_bytes;
} pc_card;

/* Lives in the arena; raises for lack of memory. `gpu` is NULL for a target that is not here. Then, and in a replay,
 * `*card` becomes that of the GPU on which the timings were taken. */
pc_timings *pc_timings_open(pc_arena *arena, struct pc_cache *cache, const char *target, const char *gpu,
                            pc_card *card);
/* Sets the members of a GPU's entry in a file of timings, or of a manifest. */
void pc_card_to_json(pc_arena *arena, const pc_card *card, json_t *object);
/* These two may raise for lack of memory. */
bool pc_timings_get(pc_timings *timings, pc_hash key, int64_t *nanoseconds);
void pc_timings_put(pc_timings *timings, pc_hash key, int64_t nanoseconds);
/* Those that were got or put, as an object that is sorted by key. */
json_t *pc_timings_consulted(pc_arena *arena, const pc_timings *timings);
/* Merges new timings into the cache's file. Whoever opened the store does so after a build, also a
 * failed or cancelled one; a long build does so now and then, so that a kill loses little. */
void pc_timings_flush(pc_timings *timings);

/* ---- Whole files of timings. These raise ---- */

/* The cache's file, or NULL. */
const char *pc_timings_path(pc_arena *arena, const struct pc_cache *cache);
/* With a NULL path, or none there, it holds no timings. */
json_t *pc_timings_read(pc_arena *arena, const char *path);
/* Adds to the cache's file those that it lacks, and returns how many. */
int64_t pc_timings_merge(const struct pc_cache *cache, const json_t *timings);

#endif
