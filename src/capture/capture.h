/* Recording builds and runs. Nothing here fails: a capture that cannot be written warns once and stops.
 * Every function accepts a NULL pc_capture, which records nothing. */
#ifndef PC_CAPTURE_CAPTURE_H
#define PC_CAPTURE_CAPTURE_H

#include "backend/backend.h"
#include "engine/options.h"
#include "engine/program.h"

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
void pc_capture_free(pc_capture *capture);

/* pc_run_request, recorded if a capture is on. Any thread may call it. */
PC_MUST_USE pc_status pc_capture_run(pc_capture *capture, precast_context *context, bool wait);

/* The capture of the whole process. NULL stops it. */
PC_MUST_USE pc_status pc_capture_set_session(const precast_options *options);

#endif
