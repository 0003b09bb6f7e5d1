/* Fails the n-th allocation, write and device call of a build and of a run, for every n. Each must give
 * an error or the right answer, leave nothing behind, and let the next attempt work. This file counts
 * the device's resources; the host's are left to the leak sanitizer. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/driver/driver.h"
#include "base/fault.h"
#include "sieve_model.h"

/* ---- Counting what the device holds ---- */

static pc_device real;
static int held;

static pc_status count(pc_status status) {
    held += !status;
    return status;
}

static pc_status counted_allocate(pc_device *device, pc_memory_kind kind, size_t size, void **address) {
    return count(real.allocate(device, kind, size, address));
}

static void counted_release(pc_device *device, pc_memory_kind kind, void *address) {
    held -= address != NULL;
    real.release(device, kind, address);
}

static pc_status counted_map(pc_device *device, void *address, size_t size) {
    return count(real.map(device, address, size));
}

static void counted_unmap(pc_device *device, void *address, size_t size) {
    held--;
    real.unmap(device, address, size);
}

static pc_status counted_create_stream(pc_device *device, pc_stream **stream) {
    return count(real.create_stream(device, stream));
}

static void counted_destroy_stream(pc_device *device, pc_stream *stream) {
    held -= stream != NULL;
    real.destroy_stream(device, stream);
}

static pc_status counted_create_event(pc_device *device, bool timed, pc_event **event) {
    return count(real.create_event(device, timed, event));
}

static void counted_destroy_event(pc_device *device, pc_event *event) {
    held -= event != NULL;
    real.destroy_event(device, event);
}

static pc_status counted_load_kernel(pc_device *device, const pc_kernel *kernel, pc_executable **code) {
    return count(real.load_kernel(device, kernel, code));
}

static void counted_unload(pc_device *device, pc_executable *code) {
    held -= code != NULL;
    real.unload(device, code);
}

static pc_status counted_record(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                                pc_recording **recording) {
    return count(real.record(device, stream, body, user, recording));
}

static pc_status counted_record_loop(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                                     const pc_loop_setup *setup, pc_recording **recording) {
    return count(real.record_loop(device, stream, body, user, setup, recording));
}

static void counted_destroy_recording(pc_device *device, pc_recording *recording) {
    held -= recording != NULL;
    real.destroy_recording(device, recording);
}

static void start_counting(pc_device *device) {
    real = *device;
    held = 0;
    device->allocate = counted_allocate;
    device->release = counted_release;
    device->map = counted_map;
    device->unmap = counted_unmap;
    device->create_stream = counted_create_stream;
    device->destroy_stream = counted_destroy_stream;
    device->create_event = counted_create_event;
    device->destroy_event = counted_destroy_event;
    device->load_kernel = counted_load_kernel;
    device->unload = counted_unload;
    device->record = counted_record;
    device->record_loop = counted_record_loop;
    device->destroy_recording = counted_destroy_recording;
}

/* ---- The cache's folder ---- */

static int remove_any(const char *path, const struct stat *info, int type, struct FTW *where) {
    (void)info, (void)type;
    return where->level ? remove(path) : 0;
}

static bool ends_with(const char *path, const char *end) {
    return strlen(path) >= strlen(end) && !strcmp(path + strlen(path) - strlen(end), end);
}

static int remove_engine(const char *path, const struct stat *info, int type, struct FTW *where) {
    (void)info, (void)where;
    return type == FTW_F && ends_with(path, ".precast") ? remove(path) : 0;
}

static int find_partial(const char *path, const struct stat *info, int type, struct FTW *where) {
    (void)info, (void)type, (void)where;
    return ends_with(path, ".tmp");
}

static void walk(const char *folder, int (*visit)(const char *, const struct stat *, int, struct FTW *)) {
    assert_int_equal(nftw(folder, visit, 8, FTW_DEPTH | FTW_PHYS), 0);
}

/* ---- The sweeps ---- */

typedef struct fixture {
    const char *device_name;
    pc_device *device;
    pc_arena arena;
    pc_bytes model;
    char cache[32];
    sieve_request small, large;
} fixture;

static int set_up(void **state) {
    fixture *f = calloc(1, sizeof *f);
    if (!f)
        return 1;
    *f = (fixture){.device_name = *state, .cache = "/tmp/precast-sweep-XXXXXX"};
    *state = f;
    f->model = sieve_model(&f->arena);
    uint64_t seed = 5;
    sieve_make(&f->small, 9, &seed);
    sieve_make(&f->large, 70, &seed);
    if (!strcmp(f->device_name, "mirror"))
        f->device = pc_mirror_open();
    else if (!strcmp(f->device_name, "cuda") && sieve_has_gpu() && pc_gpu_open(0, &f->device))
        return 1;
    if (f->device)
        start_counting(f->device);
    return !mkdtemp(f->cache);
}

static int tear_down(void **state) {
    fixture *f = *state;
    if (f->device)
        *f->device = real;
    walk(f->cache, remove_any);
    int failed = remove(f->cache);
    pc_arena_free(&f->arena);
    free(f);
    return failed;
}

static void expect_success(pc_status status, int64_t n) {
    if (status)
        fail_msg("after fault %lld: %s", (long long)n, precast_status_message(status));
}

/* Returns whether the fault struck. */
static bool end_attempt(pc_fault_kind kind, int64_t n, pc_status status) {
    bool struck = !pc_fault_pending(kind);
    pc_fault_arm(kind, 0);
    precast_code expected = kind == PC_FAULT_WRITE ? PRECAST_IO : PRECAST_OUT_OF_MEMORY;
    if (!struck || (status && precast_status_code(status) != expected))
        expect_success(status, n);
    precast_status_free(status);
    return struck;
}

static pc_status open_and_run(fixture *f) {
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    pc_status status = sieve_open(f->model, f->device_name, f->cache, &engine);
    if (!status)
        status = precast_context_create(engine, &context);
    if (!status)
        status = sieve_run(context, &f->small);
    precast_context_free(context);
    precast_engine_free(engine);
    return status;
}

/* Compiled kernels stay in the cache between attempts, or the sweep would take minutes. */
static void sweep_build(fixture *f, pc_fault_kind kind) {
    expect_success(open_and_run(f), 0);
    int64_t n = 0;
    for (bool struck = true; struck;) {
        walk(f->cache, remove_engine);
        pc_fault_arm(kind, ++n);
        struck = end_attempt(kind, n, open_and_run(f));
        walk(f->cache, find_partial);
        expect_success(open_and_run(f), n);
        assert_int_equal(held, 0);
    }
    assert_true(n > 1);
}

static pc_status run_both(precast_context *context, fixture *f) {
    PC_TRY(sieve_run(context, &f->small));
    return sieve_run(context, &f->large);
}

/* The next attempt is on the very context that failed. */
static void sweep_run(fixture *f, pc_fault_kind kind) {
    precast_engine *engine = NULL;
    expect_success(sieve_open(f->model, f->device_name, f->cache, &engine), 0);
    int64_t n = 0;
    for (bool struck = true; struck;) {
        precast_context *context = NULL;
        expect_success(precast_context_create(engine, &context), n);
        pc_fault_arm(kind, ++n);
        struck = end_attempt(kind, n, run_both(context, f));
        expect_success(run_both(context, f), n);
        precast_context_free(context);
        assert_int_equal(precast_engine_counter(engine, "working_bytes"), 0);
    }
    assert_true(n > 1);
    precast_engine_free(engine);
    assert_int_equal(held, 0);
}

static void a_repeat_allocates_nothing(fixture *f) {
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    expect_success(sieve_open(f->model, f->device_name, f->cache, &engine), 0);
    expect_success(precast_context_create(engine, &context), 0);
    expect_success(run_both(context, f), 0);
    int before = held;
    pc_fault_arm(PC_FAULT_ALLOCATION, 1);
    expect_success(precast_run(context), 0);
    assert_true(pc_fault_pending(PC_FAULT_ALLOCATION));
    pc_fault_arm(PC_FAULT_ALLOCATION, 0);
    assert_int_equal(held, before);
    precast_context_free(context);
    precast_engine_free(engine);
}

static void sweep(void **state) {
    fixture *f = *state;
    if (!f->device && strcmp(f->device_name, "cpu") != 0)
        skip();
    a_repeat_allocates_nothing(f);
    sweep_run(f, PC_FAULT_ALLOCATION);
    sweep_build(f, PC_FAULT_ALLOCATION);
    sweep_build(f, PC_FAULT_WRITE);
    if (f->device) {
        sweep_run(f, PC_FAULT_DEVICE);
        sweep_build(f, PC_FAULT_DEVICE);
    }
}

/* The sieve, whose result a loop then negates 40 times. Only the device knows that count. */
static pc_bytes looping_model(pc_arena *arena) {
    static float trips = 40, one = 1, zero = 0;
    static bool yes = true;
    pc_graph graph = sieve_graph(arena), body = {.name = "body"};
    graph.nodes.items[graph.nodes.count - 1]->outputs.items[0] = "sieved";
    PC_PUSH(arena, graph.initializers, (pc_initializer){"trips", {PRECAST_FLOAT32, PRECAST_HOST, .data = &trips}});
    PC_PUSH(arena, graph.initializers, (pc_initializer){"one", {PRECAST_FLOAT32, PRECAST_HOST, .data = &one}});
    PC_PUSH(arena, graph.initializers, (pc_initializer){"zero", {PRECAST_FLOAT32, PRECAST_HOST, .data = &zero}});
    PC_PUSH(arena, graph.initializers, (pc_initializer){"yes", {PRECAST_BOOL, PRECAST_HOST, .data = &yes}});
    static const char *const inputs[] = {"i", "go", "left", "value"}, *const outputs[] = {"again", "less", "negated"};
    for (int i = 0; i < PC_COUNT(inputs); i++)
        PC_PUSH(arena, body.inputs, (precast_port){inputs[i], "", .rank = -1});
    for (int i = 0; i < PC_COUNT(outputs); i++)
        PC_PUSH(arena, body.outputs, (precast_port){outputs[i], "", .rank = -1});
    sieve_node(arena, &body, "Sub", "left", "one", "less");
    sieve_node(arena, &body, "Greater", "less", "zero", "again");
    sieve_node(arena, &body, "Neg", "value", NULL, "negated");
    pc_node *loop = sieve_node(arena, &graph, "Loop", "", "yes", "rest");
    PC_PUSH(arena, loop->inputs, "trips");
    PC_PUSH(arena, loop->inputs, "sieved");
    PC_PUSH(arena, loop->outputs, "y");
    PC_PUSH(arena, loop->attributes, (pc_attribute){"body", PC_ATTRIBUTE_GRAPH, .count = 1, .graph = &body});
    return sieve_export(arena, graph);
}

static void a_loop_on_the_device_recovers(void **state) {
    fixture *f = *state;
    if (!f->device)
        skip();
    f->model = looping_model(&f->arena);
    a_repeat_allocates_nothing(f);
    sweep_run(f, PC_FAULT_ALLOCATION);
    sweep_run(f, PC_FAULT_DEVICE);
}

/* Every trial makes the same calls, so a fault is armed for the first alone, and the build ends after it. */
typedef struct first_trial {
    pc_fault_kind kind;
    int64_t n;
    bool began, ended;
} first_trial;

static bool stop_after_first_trial(void *user, const char *stage, int64_t done, int64_t total) {
    (void)total;
    first_trial *trial = user;
    if (!strcmp(stage, "timing") && done == 0) {
        trial->began = true;
        pc_fault_arm(trial->kind, trial->n);
    }
    trial->ended |= !strcmp(stage, "timing") && done > 0;
    return !trial->ended;
}

static pc_status time_one_trial(fixture *f, precast_options *options, first_trial trial) {
    char timings[64];
    (void)snprintf(timings, sizeof timings, "%s/v1/timings.json", f->cache);
    (void)remove(timings);
    precast_options_set_progress(options, stop_after_first_trial, &trial);
    precast_engine *engine = NULL;
    pc_status status = precast_engine_open_memory(f->model.data, f->model.size, options, &engine);
    precast_options_set_progress(options, NULL, NULL);
    assert_true(trial.began);
    assert_null(engine);
    if (precast_status_code(status) != PRECAST_CANCELLED)
        return status;
    precast_status_free(status);
    return NULL;
}

static void tune_and_run(fixture *f, const precast_options *options) {
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    expect_success(precast_engine_open_memory(f->model.data, f->model.size, options, &engine), 0);
    assert_true(precast_engine_counter(engine, "tactics_timed") > 0);
    expect_success(precast_context_create(engine, &context), 0);
    expect_success(run_both(context, f), 0);
    precast_context_free(context);
    precast_engine_free(engine);
    walk(f->cache, remove_engine);
}

static void tuning_recovers(void **state) {
    static const pc_fault_kind kinds[] = {PC_FAULT_DEVICE, PC_FAULT_ALLOCATION};
    fixture *f = *state;
    if (!f->device)
        skip();
    f->device->memory_bytes = (size_t)1 << 30; /* the timer fills a share of it in each attempt */
    precast_options *options = NULL;
    expect_success(sieve_options("cuda", f->cache, &options), 0);
    expect_success(precast_options_set(options, "precision", "fp16"), 0);
    expect_success(precast_options_set(options, "tuning_seconds", "4"), 0);
    tune_and_run(f, options); /* which leaves every kernel in the cache */
    for (int i = 0; i < PC_COUNT(kinds); i++) {
        int64_t n = 0;
        for (bool struck = true; struck;) {
            n++;
            struck = end_attempt(kinds[i], n, time_one_trial(f, options, (first_trial){kinds[i], n}));
            assert_int_equal(held, 0);
            walk(f->cache, find_partial);
            expect_success(time_one_trial(f, options, (first_trial){kinds[i], 0}), n);
        }
        assert_true(n > 1);
    }
    tune_and_run(f, options);
    precast_options_free(options);
}

typedef struct job {
    pc_device *device;
    pc_stream *stream;
    void *block;
} job;

static pc_status write_seven(void *user) {
    const job *j = user;
    return j->device->write_block(j->device, j->stream, j->block, &(pc_scalar){.i = 7}, 1);
}

/* The faults strike the helper thread too. */
static void a_graph_recorded_ahead_recovers(void **state) {
    pc_device *device = ((fixture *)*state)->device;
    if (!device)
        skip();
    job j = {.device = device};
    expect_success(real.create_stream(device, &j.stream), 0);
    expect_success(real.allocate(device, PC_MEMORY_PINNED, sizeof(pc_scalar), &j.block), 0);
    int64_t n = 0;
    for (bool struck = true; struck;) {
        pc_recording *recording = NULL;
        *(int64_t *)j.block = 0;
        pc_fault_arm(PC_FAULT_DEVICE, ++n);
        pc_status status = real.record_ahead(device, j.stream, write_seven, &j, &recording);
        struck = end_attempt(PC_FAULT_DEVICE, n, status ? status : real.replay(device, j.stream, recording));
        if (!recording)
            expect_success(real.record_ahead(device, j.stream, write_seven, &j, &recording), n);
        expect_success(real.replay(device, j.stream, recording), n);
        expect_success(real.wait(device, j.stream), n);
        assert_int_equal(*(int64_t *)j.block, 7);
        real.destroy_recording(device, recording);
    }
    real.release(device, PC_MEMORY_PINNED, j.block);
    real.destroy_stream(device, j.stream);
}

static CUresult illegal_address(CUstream stream) {
    (void)stream;
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}

static void expect_fault(pc_status status) {
    assert_int_equal(precast_status_code(status), PRECAST_DEVICE_FAULT);
    assert_non_null(strstr(precast_status_message(status), "has faulted"));
    precast_status_free(status);
}

/* The GPU is lost to the process afterwards, so this comes last. */
static void after_a_device_fault_every_call_says_so(void **state) {
    fixture *f = *state;
    if (!f->device)
        skip();
    precast_engine *engine = NULL, *other_engine = NULL;
    precast_context *context = NULL, *other = NULL;
    expect_success(sieve_open(f->model, "cuda", f->cache, &engine), 0);
    expect_success(precast_context_create(engine, &context), 0);
    pc_driver_table working = pc_driver;
    pc_driver.cuStreamSynchronize = illegal_address;
    expect_fault(sieve_run(context, &f->small));
    pc_driver = working;
    expect_fault(sieve_run(context, &f->small));
    expect_fault(precast_context_create(engine, &other));
    expect_fault(sieve_open(f->model, "cuda", f->cache, &other_engine));
    precast_context_free(context);
    precast_engine_free(engine);
}

/* An argument is a pattern that picks tests. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        {"sweep_on_the_cpu", sweep, set_up, tear_down, "cpu"},
        {"sweep_on_the_mirror", sweep, set_up, tear_down, "mirror"},
        {"sweep_on_a_gpu", sweep, set_up, tear_down, "cuda"},
        cmocka_unit_test_prestate_setup_teardown(a_loop_on_the_device_recovers, set_up, tear_down, "cuda"),
        cmocka_unit_test_prestate_setup_teardown(tuning_recovers, set_up, tear_down, "cuda"),
        cmocka_unit_test_prestate_setup_teardown(a_graph_recorded_ahead_recovers, set_up, tear_down, "cuda"),
        cmocka_unit_test_prestate_setup_teardown(after_a_device_fault_every_call_says_so, set_up, tear_down, "cuda"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
