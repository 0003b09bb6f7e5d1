/* Times requests through the C API, for timing.py. */
#include <time.h>

#include "precast.h"

/* `outputs`, if set, has a buffer for each output. Otherwise the context provides the memory. */
typedef struct request {
    const precast_tensor *inputs;
    void *const *outputs;
    const size_t *capacities;
} request;

PRECAST_API precast_status *time_requests(precast_engine *engine, precast_context *context, const request *requests,
                                          size_t count, size_t runs, double *microseconds);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e6 * (double)time.tv_sec + 1e-3 * (double)time.tv_nsec;
}

static precast_status *bind(const precast_engine *engine, precast_context *context, const request *next) {
    precast_status *status = NULL;
    for (size_t i = 0, count = precast_engine_input_count(engine); i < count && !status; i++)
        status = precast_set_input(context, i, &next->inputs[i]);
    for (size_t i = 0, count = precast_engine_output_count(engine); i < count && next->outputs && !status; i++)
        status = precast_set_output(context, i, next->outputs[i], next->capacities[i], precast_engine_device(engine));
    return status;
}

/* Runs the requests in turn, `runs` in all. A lone request is bound once; others within their time. */
precast_status *time_requests(precast_engine *engine, precast_context *context, const request *requests, size_t count,
                              size_t runs, double *microseconds) {
    precast_status *status = bind(engine, context, requests);
    for (size_t i = 0; i < runs && !status; i++) {
        double start = now();
        if (count > 1)
            status = bind(engine, context, &requests[i % count]);
        if (!status)
            status = precast_run(context);
        microseconds[i] = now() - start;
    }
    return status;
}
