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

#include "base/threads.h"
#include "sieve_model.h"

#define THREADS 8
#define USUAL_REQUESTS 2000
/* Sizes that first occur late still add a graph or a buffer. A leak of 100 bytes a request passes this
 * only in a short soak. */
#define SLACK_BYTES (8 << 20)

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

static int64_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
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
    double start = pc_seconds();
    send_from_all(clients, requests / 10);
    int64_t heap = heap_bytes(), working = precast_engine_counter(engine, "working_bytes");
    send_from_all(clients, requests - requests / 10);
    int64_t heap_growth = heap_bytes() - heap,
            working_growth = precast_engine_counter(engine, "working_bytes") - working;
    print_message("%s: %lld requests in %.1f s; after the first tenth the heap grew by %lld bytes and working memory "
                  "by %lld\n",
                  device, (long long)precast_engine_counter(engine, "runs"), pc_seconds() - start,
                  (long long)heap_growth, (long long)working_growth);
    assert_true(heap_growth < SLACK_BYTES);
    assert_true(working_growth < SLACK_BYTES / THREADS);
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
