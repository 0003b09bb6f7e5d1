/* An engine's identity: the cache key, and the manifest that says what an engine file holds and how it
 * was built. docs/formats.md specifies both. */
#ifndef PC_FORMAT_MANIFEST_H
#define PC_FORMAT_MANIFEST_H

#include "base/json.h"
#include "ranges/ranges.h"

/* Rises when a fault is mended that can give wrong results, and that engines which were built before keep. */
enum { PC_PLAN_REVISION = 1 };

/* The model's part of a key: {"graph", "weights", "options"}. It reads every weight byte. */
json_t *pc_key_of_model(pc_arena *arena, const pc_model *model, const precast_options *options);
/* Completes a key with "target" and "digest". */
void pc_key_set_target(pc_arena *arena, json_t *key, const char *target);

/* How the key of an entry differs from the wanted one: a list of {"field", "detail"}. Returns a measure
 * of the distance, which is 0 for equal keys. */
int pc_key_compare(pc_arena *arena, const json_t *wanted, const json_t *entry, json_t *differences);

/* `timed` says that the build could time its tactics. `ranges` may be NULL. */
json_t *pc_manifest_create(pc_arena *arena, const pc_program *program, const precast_options *options, json_t *key,
                           const pc_ranges *ranges, bool timed);
/* The ranges that the engine was built for, or NULL. */
pc_ranges *pc_manifest_ranges(pc_arena *arena, const json_t *manifest);
bool pc_manifest_is_tuned(const json_t *manifest);
/* Below, at or above 0 as the engine's builder is an earlier, this or a later release. */
int pc_manifest_compare_release(const json_t *manifest);
/* Whether it was built by this very library, or by a later release. */
bool pc_manifest_is_current(const json_t *manifest);

#endif
