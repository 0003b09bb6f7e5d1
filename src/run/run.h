/* Running: a program loaded on its device. run/context.h has the contexts that run requests on one. */
#ifndef PC_RUN_RUN_H
#define PC_RUN_RUN_H

#include "backend/backend.h"
#include "base/threads.h"
#include "options/options.h"
#include "ranges/ranges.h"

/* Immutable, and shared by an engine's contexts. */
typedef struct pc_runner pc_runner;

/* All that it points to must outlive the runner. */
typedef struct pc_runner_setup {
    pc_program *program; /* loading adds expressions to its plans, and uses their arenas */
    const precast_options *options;
    pc_device *device;   /* NULL for a program for the CPU */
    pc_threads *threads; /* may be NULL */
    pc_stats *stats;
    pc_monitor *monitor; /* may be NULL */
} pc_runner_setup;

/* Uploads the weights, loads the kernels, plans library calls, prepares the CPU's kernels and compiles
 * the host's arithmetic. */
PC_MUST_USE pc_status pc_runner_create(const pc_runner_setup *setup, pc_runner **runner);
/* After its last context. Accepts NULL. */
void pc_runner_free(pc_runner *runner);

#endif
