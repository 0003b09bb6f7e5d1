/* Recording builds and runs. Nothing here fails: a capture that cannot be written warns once and stops.
 * Every function accepts a NULL pc_capture, which records nothing. */
#ifndef PC_CAPTURE_CAPTURE_H
#define PC_CAPTURE_CAPTURE_H

#include "backend/backend.h"
#include "ir/program.h"
#include "options/options.h"

/* One engine's part in captures, present or future. */
typedef struct pc_capture pc_capture;

/* What an engine comes from: a model, or else the file at `path`, or else `bytes`. */
typedef struct pc_capture_source {
    const pc_model *model;
    const char *path;
    pc_bytes bytes;
    bool build_only; /* the engine will not be loaded */
} pc_capture_source;

/* What came of it. All of it must outlive the pc_capture, or be empty. */
typedef struct pc_capture_result {
    pc_bytes file;
    const char *manifest;
    const pc_device *device;
    const pc_program *program;
} pc_capture_result;

/* Before the source is read. `options` must outlive the result; `source` need not. */
pc_capture *pc_capture_begin(const precast_options *options, const pc_capture_source *source);
/* After the build or load, with its status. */
void pc_capture_end(pc_capture *capture, const pc_capture_result *result, const precast_status *status);
/* Once an engine's weights have been swapped, its requests go to a new record, whose source `present` gives. That
 * function may raise, and is called inside a run. */
void pc_capture_follow_weights(pc_capture *capture, pc_capture_source (*present)(pc_arena *arena, void *user),
                               void *user);
void pc_capture_free(pc_capture *capture);

/* An engine's own capture, and the process's. */
enum { PC_CAPTURES_AT_ONCE = 2 };

typedef struct pc_watched_run {
    struct pc_request_record *records[PC_CAPTURES_AT_ONCE];
} pc_watched_run;

/* Around a run, whose inputs and outputs they record if a capture is on. Any thread may call them. */
pc_watched_run pc_capture_before_run(pc_capture *capture, precast_context *context);
void pc_capture_after_run(const pc_watched_run *run, const precast_status *status);

/* The capture of the whole process. NULL stops it. */
PC_MUST_USE pc_status pc_capture_set_session(const precast_options *options);

#endif
