/* Running: a program loaded on its device. run/context.h has the contexts that run requests on one. */
#ifndef PC_RUN_RUN_H
#define PC_RUN_RUN_H

#include "backend/backend.h"
#include "base/threads.h"
#include "engine/options.h"
#include "engine/program.h"

/* Immutable, and shared by an engine's contexts. */
typedef struct pc_runner pc_runner;

/* A size or count of one request. */
typedef struct pc_count_seen {
    const char *name; /* of the symbol that a step defined */
    int64_t value;
} pc_count_seen;

/* What a request held, for those who record traffic. All of it is valid only during the call. */
typedef struct pc_request {
    /* One for each input. The type is PRECAST_UNDEFINED for one that is absent or no tensor. */
    const precast_tensor *inputs;
    bool same_shapes; /* as this context's previous request */
    /* After the run: for each input, its elements on the host if the run read sizes from it, else NULL. */
    const void *const *shape_values;
    /* After the run: the last value of each data-dependent count. */
    const pc_count_seen *counts;
    int count_count;
} pc_request;

/* All that it points to must outlive the runner. */
typedef struct pc_runner_setup {
    pc_program *program; /* loading adds expressions to its plans, and uses their arenas */
    const precast_options *options;
    pc_device *device;   /* NULL for a program for the CPU */
    pc_threads *threads; /* may be NULL */
    pc_stats *stats;
    /* Each may be NULL, and is called on the thread of a request. `admit` comes once the inputs are known
     * to fit the model, and may refuse them. `observe` comes after a run that succeeded. */
    pc_status (*admit)(void *user, const pc_request *request);
    void (*observe)(void *user, const pc_request *request);
    void *user;
} pc_runner_setup;

/* Uploads the weights, loads the kernels, plans library calls, prepares the CPU's kernels and compiles
 * the host's arithmetic. */
PC_MUST_USE pc_status pc_runner_create(const pc_runner_setup *setup, pc_runner **runner);
/* After its last context. Accepts NULL. */
void pc_runner_free(pc_runner *runner);

#endif
