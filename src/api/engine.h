/* An engine, as the public functions see it. Immutable once it is open, but for its counters. */
#ifndef PC_API_ENGINE_H
#define PC_API_ENGINE_H

#include "base/threads.h"
#include "options/options.h"
#include "ranges/ranges.h"

struct precast_engine {
    atomic_int references;    /* the caller's, and one for each context */
    pc_arena arena;           /* holds the program and the file's bytes */
    precast_options *options; /* its own copy, with the run options in force */
    pc_bytes file;            /* the engine file that it was loaded from */
    const char *manifest;     /* that file's */
    pc_privacy privacy;       /* of the files that it came from */
    pc_program *program;
    pc_threads *threads;
    pc_stats stats;
    pc_monitor *monitor;      /* NULL with no ranges to check or record */
    struct pc_device *device; /* NULL on the CPU */
    struct pc_capture *capture;
    struct pc_runner *runner; /* the program, ready to run */
};

/* precast_engine_free gives the reference back. */
precast_engine *pc_engine_retain(precast_engine *engine);

/* As precast_engine_open, for a model that is already imported. The engine keeps nothing of it. */
PC_MUST_USE pc_status pc_engine_open_model(const pc_model *model, const precast_options *options,
                                           precast_engine **engine);

#endif
