/* A capture under failing writes and allocations, for each one in turn. */
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/fault.h"
#include "base/status.h"

#define REQUESTS 4

static void succeeds(precast_status *status) {
    if (status)
        fail_msg("%s", precast_status_message(status));
}

static precast_graph *make_graph(void) {
    precast_graph *graph;
    const char *x = "x", *y = "y";
    succeeds(precast_graph_create(&graph));
    succeeds(precast_graph_add_input(graph, &(precast_port){x, .dtype = PRECAST_FLOAT32, .rank = 1, .shape = {-1}}));
    succeeds(precast_graph_add_output(graph, &(precast_port){y}));
    succeeds(precast_graph_add_node(graph, &(precast_node){sizeof(precast_node), NULL, NULL, "Neg", 21, &x, 1, &y, 1}));
    return graph;
}

static pc_status serve(precast_context *context) {
    for (int i = 1; i <= REQUESTS; i++) {
        float x = (float)i;
        precast_tensor y;
        PC_TRY(precast_set_input(context, 0, &(precast_tensor){PRECAST_FLOAT32, PRECAST_HOST, 1, {1}, &x}));
        PC_TRY(precast_run(context));
        PC_TRY(precast_get_output(context, 0, &y));
        assert_true(*(float *)y.data == -x);
    }
    return NULL;
}

static pc_status run_application(precast_graph *graph, const precast_options *options) {
    precast_engine *engine;
    precast_context *context;
    PC_TRY(precast_engine_open_graph(graph, options, &engine));
    pc_status status = precast_context_create(engine, &context);
    if (!status)
        status = serve(context);
    precast_context_free(context);
    precast_engine_free(engine);
    return status;
}

static void count_warning(void *user, precast_log_level level, const char *message) {
    *(int *)user += level == PRECAST_LOG_WARNING && strstr(message, "capture");
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

/* What was written either agrees or is too little to replay. It is never damaged. */
static void check_replay(const char *folder, const precast_options *options, bool whole) {
    char *json = NULL;
    /* An engine whose recorder could not be made joins at its first run, as an engine file. */
    precast_replay_setup setup = {.size = sizeof setup, .trust = true};
    pc_status status = precast_replay(folder, options, &setup, &json);
    const char *message = status ? precast_status_message(status) : "";
    if (whole || (!strstr(message, "can be replayed") && !strstr(message, "is not a capture")))
        succeeds(status);
    assert_true(status || !strstr(json, "\"agrees\": false"));
    precast_status_free(status);
    precast_free(json);
}

static void sweep(pc_fault_kind kind) {
    precast_options *options;
    succeeds(precast_options_create(&options));
    succeeds(precast_options_set(options, "device", "cpu"));
    succeeds(precast_options_set(options, "threads", "1"));
    succeeds(precast_options_set(options, "cache_mode", "off"));
    succeeds(precast_options_set(options, "capture_requests", "1"));
    int stopped = 0;
    for (int64_t n = 1, struck = true; struck; n++) {
        char folder[] = "/tmp/precast-capture-XXXXXX";
        int warnings = 0;
        precast_graph *graph = make_graph();
        assert_non_null(mkdtemp(folder));
        succeeds(precast_options_set(options, "capture", folder));
        precast_set_log(count_warning, &warnings);

        pc_fault_arm(kind, n);
        pc_status status = run_application(graph, options);
        struck = !pc_fault_pending(kind);
        pc_fault_arm(kind, 0);

        precast_set_log(NULL, NULL);
        assert_in_range(warnings, kind == PC_FAULT_WRITE && struck, struck);
        if (kind == PC_FAULT_WRITE || warnings || !struck)
            succeeds(status);
        if (!status)
            check_replay(folder, options, !struck);
        stopped += warnings;
        precast_status_free(status);
        precast_graph_free(graph);
        assert_int_equal(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    }
    assert_true(stopped > REQUESTS);
    precast_options_free(options);
}

static void a_failed_write_warns_once_and_spares_the_application(void **state) {
    (void)state;
    sweep(PC_FAULT_WRITE);
}

static void so_does_a_failed_allocation(void **state) {
    (void)state;
    sweep(PC_FAULT_ALLOCATION);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_write_warns_once_and_spares_the_application),
        cmocka_unit_test(so_does_a_failed_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
