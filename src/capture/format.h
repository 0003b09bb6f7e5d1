/* A capture's files, which docs/capture-format.md specifies. These functions raise. What is cut short or
 * missing raises PRECAST_IO, and what is altered PRECAST_DAMAGED. */
#ifndef PC_CAPTURE_FORMAT_H
#define PC_CAPTURE_FORMAT_H

#include "base/json.h"
#include "capture/values.h"

#define PC_CAPTURE_FORMAT "precast-capture"
#define PC_CAPTURE_VERSION 1
#define PC_ENGINE_FOLDER "engine-%04d"
#define PC_ENGINE_RECORD "engine.json"
#define PC_REQUEST_RECORD "request-%06lld.json"
#define PC_OMITTED_WEIGHT "omitted"
#define PC_PRIVATE_FOLDER 0700

/* A folder whose `blobs` hold bytes under the name of their hash. */
typedef struct pc_blobs {
    pc_arena *arena;
    const char *folder;
    const char *root; /* for reading: the capture's resolved path, which no link may leave */
    /* For writing: called before a blob is looked for. May be NULL. */
    void (*claim)(void *user, pc_hash hash, size_t size);
    void *user;
} pc_blobs;

const char *pc_blob_path(pc_arena *arena, const char *folder, const char *name);
/* Gives {"blob", "bytes"}. */
json_t *pc_write_blob(const pc_blobs *blobs, pc_bytes bytes);
pc_bytes pc_read_blob(const pc_blobs *blobs, const json_t *reference);
pc_bytes pc_read_named_blob(const pc_blobs *blobs, const char *name, size_t size);

void pc_write_record(pc_arena *arena, const char *path, const json_t *record);
json_t *pc_read_record(pc_arena *arena, const char *root, const char *path);

/* With `with_data` false it gives only the structure, types and shapes. */
json_t *pc_write_value(const pc_blobs *blobs, const precast_value *value, bool with_data);
/* Where elements were left out it seeds them, and sets `*seeded`. */
precast_value *pc_read_value(const pc_blobs *blobs, const json_t *json, bool *seeded);
/* The bytes that a value's blobs take. */
size_t pc_value_bytes(const precast_value *value);

#endif
