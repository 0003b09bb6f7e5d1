/* Eight threads send one engine requests of random shapes. Every answer must be right, and memory must
 * be flat after the first tenth. SOAK_REQUESTS sets their number, and SOAK_DEVICE picks one device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#include "sieve_model.h"

#define THREADS 8
#define USUAL_REQUESTS 4000
/* A rare size that first occurs late still adds a graph, and a buffer or two. */
#define SLACK_BYTES (512 << 10)
#define GRAPH_BYTES (128 << 10)

typedef struct client {
    pthread_t thread;
    precast_context *context;
    uint64_t seed;
    int requests;
    pc_status status;
    sieve_request request;
} client;

static void *send_requests(void *user) {
    client *c = user;
    for (int i = 0; i < c->requests && !c->status; i++) {
        int most = 1 + sieve_draw(&c->seed, SIEVE_MOST_ROWS);
        sieve_make(&c->request, sieve_draw(&c->seed, most + 1), &c->seed);
        c->status = sieve_run(c->context, &c->request);
    }
    return NULL;
}

static void send_from_all(client *clients, int requests) {
    for (int i = 0; i < THREADS; i++) {
        clients[i].requests = requests / THREADS;
        assert_int_equal(pthread_create(&clients[i].thread, NULL, send_requests, &clients[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_join(clients[i].thread, NULL), 0);
    for (int i = 0; i < THREADS; i++)
        if (clients[i].status)
            fail_msg("%s", precast_status_message(clients[i].status));
}

typedef struct usage {
    long long heap, working, graphs;
} usage;

static usage usage_of(const precast_engine *engine) {
    struct mallinfo2 heap = mallinfo2();
    return (usage){(long long)(heap.uordblks + heap.hblkhd), precast_engine_counter(engine, "working_bytes"),
                   precast_engine_counter(engine, "live_graphs")};
}

static void soak(void **state) {
    const char *device = *state, *only = getenv("SOAK_DEVICE"), *asked = getenv("SOAK_REQUESTS");
    if ((only && strcmp(only, device) != 0) || (!strcmp(device, "cuda") && !sieve_has_gpu()))
        skip();
    int requests = asked ? (int)strtol(asked, NULL, 10) : USUAL_REQUESTS;
    pc_arena arena = {0};
    precast_engine *engine = NULL;
    pc_status status = sieve_open(sieve_model(&arena), device, NULL, &engine);
    if (status)
        fail_msg("%s", precast_status_message(status));
    client *clients = PC_ARRAY(&arena, client, THREADS);
    for (int i = 0; i < THREADS; i++) {
        clients[i].seed = (uint64_t)i;
        assert_null(precast_context_create(engine, &clients[i].context));
    }
    usage first = {0};
    for (int tenth = 1; tenth <= 10; tenth++) {
        send_from_all(clients, requests / 10);
        usage now = usage_of(engine);
        if (asked)
            print_message("%lld requests: heap %lld, working memory %lld, graphs %lld\n",
                          (long long)precast_engine_counter(engine, "runs"), now.heap, now.working, now.graphs);
        first = tenth == 1 ? now : first;
        assert_true(now.heap - first.heap <= SLACK_BYTES + GRAPH_BYTES * (now.graphs - first.graphs));
        assert_true(now.working - first.working <= SLACK_BYTES);
    }
    for (int i = 0; i < THREADS; i++)
        precast_context_free(clients[i].context);
    assert_int_equal(precast_engine_counter(engine, "working_bytes"), 0);
    precast_engine_free(engine);
    pc_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"soak_on_the_cpu", soak, .initial_state = "cpu"},
        {"soak_on_the_mirror", soak, .initial_state = "mirror"},
        {"soak_on_a_gpu", soak, .initial_state = "cuda"},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
