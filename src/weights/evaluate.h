/* Runs the part of a preparation that new sources reach. It touches nothing that a run reads. All of it raises. */
#ifndef PC_WEIGHTS_EVALUATE_H
#define PC_WEIGHTS_EVALUATE_H

#include "backend/backend.h"
#include "base/threads.h"
#include "ir/preparation.h"

/* One weight, in one evaluation. */
typedef struct pc_weight_value {
    /* Where its value is, if anywhere. The caller sets these for new sources, and for whatever else it has. */
    const void *host;
    void *device;
    bool is_new;
    bool read_on_host, read_on_device; /* by runs */

    /* For a new one that runs read there, the evaluation leaves a copy of its own in these. */
    void *own_host; /* whoever takes it, for pc_free, sets it to NULL */
    void *own_device;

    bool needed;
    int last_use;  /* the position of the last step that reads or writes it */
    size_t offset; /* 1 + its place in the device's scratch memory; 0 for none */
} pc_weight_value;

typedef struct pc_evaluation {
    pc_arena *arena; /* its memory, on the device too, lasts as long */
    const pc_preparation *preparation;
    pc_threads *threads;
    pc_weight_value *values; /* by the index of a weight */

    /* Without a device, the CPU runs every step. */
    pc_device *device;
    pc_stream *stream;
    pc_executable **kernels; /* by index; those that are missing are loaded into it */

    PC_VEC(struct pc_due_step) due;
} pc_evaluation;

/* Starts with no values. */
pc_evaluation *pc_evaluation_create(pc_arena *arena, const pc_preparation *preparation, pc_threads *threads);
/* Finds the steps to run. Gives the sources that they read and that have no value, for the caller to find. */
pc_weights pc_trace_changes(pc_evaluation *e);
/* Runs them and waits. Raises PRECAST_UNSUPPORTED if the new values break a conclusion of the build. */
void pc_evaluate_changes(pc_evaluation *e);
/* The value on the host, aligned to its type. */
const void *pc_value_on_host(pc_evaluation *e, const pc_weight *weight);

#endif
