/* One engine's record in one capture. */
#ifndef PC_CAPTURE_RECORDER_H
#define PC_CAPTURE_RECORDER_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "capture/capture.h"
#include "capture/format.h"

typedef struct pc_recorder {
    /* Fixed once it has started. */
    const char *root, *folder;
    bool omit_weights, omit_inputs;
    int first_requests, log_level;
    int64_t limit;
    int session; /* the number of the process's capture that it serves; 0 for the engine's own */
    pid_t process;
    int64_t version; /* of the weights; 0 for those that the engine was opened with */
    struct pc_recorder *older;
    atomic_bool stopped;

    /* Under the lock once the engine runs. */
    pthread_mutex_t lock;
    pc_arena arena;
    json_t *record;
    long long requests;
    int kept_failures;
    int64_t kept_bytes;
    pc_table kept_blobs;
    struct pc_request_record *passing; /* those in progress, and the latest that ended */
} pc_recorder;

/* Calls `work` unless the recorder has stopped; if that raises, warns and stops it. */
void pc_recorder_try(pc_recorder *recorder, void (*work)(void *user), void *user);
/* Sets a record's "state", and its "error" from a failure. */
void pc_record_outcome(pc_arena *arena, json_t *record, const precast_status *status);

/* record_model.c. These raise. The first writes the record with the source's bytes. */
void pc_record_source(pc_arena *scratch, pc_recorder *recorder, const precast_options *options,
                      const pc_capture_source *source);
void pc_record_result(pc_arena *scratch, pc_recorder *recorder, const pc_capture_result *result,
                      const precast_status *status);
/* By the name of each tactic, how many steps may take it. */
json_t *pc_tactics_json(pc_arena *arena, const pc_program *program);

/* record_requests.c. `begin` gives NULL if the request is not recorded, which `end` accepts. */
typedef struct pc_request_record pc_request_record;
pc_request_record *pc_request_begin(pc_recorder *recorder, precast_context *context);
void pc_request_end(pc_request_record *request, const precast_status *status);
void pc_requests_free(pc_recorder *recorder);

#endif
