/* Several contexts of one engine at work together, as in a server. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

/* The first records the graphs, and the second is the first to replay them. */
#define WARM_UP_RUNS 2

typedef struct caller {
    precast_context *context;
    pthread_t thread;
    pthread_barrier_t *start;
    size_t runs, done;
    double seconds, began, ended;
    precast_status *status;
} caller;

void cli_keep_outputs_on_device(const precast_engine *engine, precast_context *context) {
    for (size_t i = 0; precast_device_of(engine) && i < precast_engine_output_count(engine); i++) {
        const precast_port *port = precast_engine_output(engine, i);
        if (port->kind == PRECAST_TENSOR && port->dtype != PRECAST_STRING && !port->optional)
            cli_check(precast_set_output(context, i, NULL, 0, precast_engine_device(engine)));
    }
}

static precast_context *warm_context(const cli_session *session) {
    precast_context *context;
    cli_check(precast_context_create(session->engine, &context));
    for (size_t i = 0; i < precast_engine_input_count(session->engine); i++)
        cli_check(precast_set_input_value(context, i, session->inputs[i]));
    cli_keep_outputs_on_device(session->engine, context);
    for (int i = 0; i < WARM_UP_RUNS; i++)
        cli_check(precast_run(context));
    cli_check_interrupt();
    return context;
}

static void *call(void *user) {
    caller *c = user;
    pthread_barrier_wait(c->start);
    c->began = cli_seconds();
    do {
        c->status = precast_run(c->context);
        c->done++;
        c->ended = cli_seconds();
    } while (!c->status && !cli_is_interrupted() && (c->runs ? c->done < c->runs : c->ended - c->began < c->seconds));
    return NULL;
}

double cli_throughput(const cli_session *session, int contexts, size_t runs, double seconds) {
    caller *callers = cli_allocate((size_t)contexts, sizeof *callers);
    pthread_barrier_t start;
    int error = pthread_barrier_init(&start, NULL, (unsigned)contexts);
    for (int i = 0; i < contexts && !error; i++) {
        callers[i] = (caller){warm_context(session), .start = &start, .runs = runs, .seconds = seconds};
        error = pthread_create(&callers[i].thread, NULL, call, &callers[i]);
    }
    if (error)
        cli_fail(CLI_FAILED, "cannot start %d threads: %s", contexts, strerror(error));
    for (int i = 0; i < contexts; i++)
        pthread_join(callers[i].thread, NULL);
    double began = callers[0].began, ended = began, done = 0;
    for (const caller *c = callers; c < callers + contexts; c++) {
        cli_check(c->status);
        began = c->began < began ? c->began : began;
        ended = c->ended > ended ? c->ended : ended;
        done += (double)c->done;
        precast_context_free(c->context);
    }
    cli_check_interrupt();
    pthread_barrier_destroy(&start);
    free(callers);
    return done / (ended - began);
}
