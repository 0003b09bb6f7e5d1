/* A request for a model's engine, and the way from it to the bytes of an engine file: out of the cache, or
 * through a build. Everything here raises. */
#ifndef PC_RESOLVE_RESOLVE_H
#define PC_RESOLVE_RESOLVE_H

#include "cache/cache.h"
#include "resolve/destination.h"

/* ONNX bytes, or else a model that is already imported. */
typedef struct pc_source {
    const char *path; /* of the bytes; may be NULL */
    pc_bytes bytes;
    const pc_model *model;
    bool has_weights; /* that model has those that the options give already */
} pc_source;

typedef struct pc_build_request {
    /* The caller's part. */
    pc_arena *arena; /* for the model and its build */
    const precast_options *options;
    pc_threads *threads;
    pc_stats *stats;
    pc_source source;
    bool must_run; /* on this machine */

    /* Set by pc_prepare_build_request. */
    const pc_model *model;
    pc_destination destination;
    json_t *key;
    const pc_ranges *ranges; /* those of the options, or NULL */
    pc_cache *cache;
} pc_build_request;

/* An engine file that has been checked and decoded. */
typedef struct pc_engine_image {
    pc_bytes file;
    bool mapped; /* from a file, so that its pages can be dropped */
    json_t *manifest;
    pc_program *program;
} pc_engine_image;

/* Maps a model's file, or an engine's. Refuses an engine under a model's name. */
pc_bytes pc_map_model_or_engine(pc_arena *arena, const char *path);
/* Raises if an engine may not have this name. */
void pc_check_engine_name(const char *path);

/* Checks and decodes `image->file`. The program goes in `home`, and the manifest in `scratch`. */
void pc_unpack(pc_arena *home, pc_arena *scratch, pc_engine_image *image, pc_threads *threads, bool copy_host_weights);

/* Imports the model and works out its key, while the GPU starts. `create_cache` is as for pc_cache_open. */
void pc_prepare_build_request(pc_build_request *request, bool create_cache);
/* Builds, with no look at the cache's engines. */
pc_pieces pc_build_afresh(const pc_build_request *request, json_t **manifest);
/* The engine from the cache, or from a build that then enters the cache. Its file and program are in `home`,
 * which must be empty. With `must_keep`, a cache that cannot take it is an error. */
pc_engine_image pc_resolve_engine(const pc_build_request *request, pc_arena *home, bool must_keep);
/* What pc_resolve_engine would find, as precast_cache_why gives it. */
json_t *pc_forecast_cache(const pc_build_request *request);

#endif
