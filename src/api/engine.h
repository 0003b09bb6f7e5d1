/* An engine, as the public functions see it. Immutable once it is open, but for its counters. */
#ifndef PC_API_ENGINE_H
#define PC_API_ENGINE_H

#include "engine/options.h"
#include "engine/ranges.h"

struct precast_engine {
    atomic_int references;    /* the caller's, and one for each context */
    pc_arena arena;           /* holds the program and the file's bytes */
    precast_options *options; /* its own copy, with the run options in force */
    pc_bytes file;            /* the engine file that it was loaded from */
    pc_program *program;
    pc_stats stats;
    pc_monitor *monitor;      /* NULL with no ranges to check or record */
    struct pc_device *device; /* NULL on the CPU */
    struct pc_runner *runner; /* the program, ready to run */
};

/* precast_engine_free gives the reference back. */
precast_engine *pc_engine_retain(precast_engine *engine);

#endif
