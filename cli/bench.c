/* precast bench */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

/* Without --runs a case takes about --seconds, but has no fewer and no more runs than these. */
#define FEWEST_RUNS 3
#define MOST_RUNS 1000000

/* So that a timed request copies nothing. Strings and sequences only exist on the host. */
static void move_to_device(cli_session *session) {
    precast_device *device = precast_device_of(session->engine);
    for (size_t i = 0; device && i < precast_engine_input_count(session->engine); i++) {
        const precast_tensor *tensor = session->inputs[i] ? precast_value_tensor(session->inputs[i]) : NULL;
        if (!tensor || tensor->dtype == PRECAST_STRING)
            continue;
        precast_value *moved;
        cli_check(precast_device_create_tensor(device, tensor, &moved));
        cli_check(precast_set_input_value(session->context, i, moved));
        precast_value_release(session->inputs[i]);
        session->inputs[i] = moved;
    }
    cli_keep_outputs_on_device(session->engine, session->context);
}

/* In microseconds. */
static double time_request(const cli_session *session) {
    double start = cli_seconds();
    cli_check(precast_run(session->context));
    double seconds = cli_seconds() - start;
    cli_check_interrupt();
    return 1e6 * seconds;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(const double *sorted, size_t count, double fraction) {
    double position = fraction * (double)(count - 1);
    size_t below = (size_t)position;
    return below + 1 < count ? sorted[below] + (position - (double)below) * (sorted[below + 1] - sorted[below])
                             : sorted[below];
}

/* With `runs` 0 it takes about `budget` microseconds. */
static json_t *measure(const cli_session *session, size_t runs, double budget) {
    size_t count = 0;
    double first = time_request(session), spent = 0;
    /* Clocks rise, and caches fill. */
    for (size_t i = 0; runs ? i <= runs / 10 : spent <= budget / 10; i++)
        spent += time_request(session);

    double *times = cli_allocate(runs ? runs : MOST_RUNS, sizeof *times);
    for (spent = 0; runs ? count < runs : count < FEWEST_RUNS || (spent < budget && count < MOST_RUNS); count++)
        spent += times[count] = time_request(session);
    qsort(times, count, sizeof *times, compare_times);
    char *shapes = cli_input_shapes(session);
    json_t *result =
        cli_json("{s:o, s:I, s:f, s:f, s:f, s:f, s:f, s:f}", "inputs", cli_json_name(shapes), "runs", (json_int_t)count,
                 "median", quantile(times, count, 0.5), "mean", spent / (double)count, "min", times[0], "p90",
                 quantile(times, count, 0.9), "p99", quantile(times, count, 0.99), "first", first);
    free(shapes);
    free(times);
    return result;
}

/* ---- Profiles ---- */

static double number_of(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static const char *kind_of(const json_t *step) {
    return cli_member(step, *cli_member(step, "label") ? "label" : "kind");
}

static double time_above_floor(const json_t *step) {
    return number_of(step, "microseconds") - number_of(step, "floor_microseconds");
}

static int compare_steps(const void *a, const void *b) {
    double first = time_above_floor(*(json_t *const *)a), second = time_above_floor(*(json_t *const *)b);
    return (first < second) - (first > second);
}

/* The steps that have the most to gain come first. */
static void print_profile(const json_t *result) {
    const json_t *profile = json_object_get(result, "profile"), *steps = json_object_get(profile, "steps");
    json_t *rows = cli_json("[]");
    json_t **ranked = (json_t **)cli_allocate(json_array_size(steps) + 1, sizeof *ranked);
    for (size_t i = 0; i < json_array_size(steps); i++)
        ranked[i] = json_array_get(steps, i);
    qsort((void *)ranked, json_array_size(steps), sizeof *ranked, compare_steps);
    for (size_t i = 0; i < json_array_size(steps); i++) {
        json_t *step = ranked[i];
        double time = number_of(step, "microseconds"), all = number_of(profile, "microseconds");
        json_t *row = cli_json("{s:f, s:f}", "microseconds", time, "%", all > 0 ? 100 * time / all : 0.0);
        if (json_is_number(json_object_get(step, "floor_microseconds"))) {
            json_object_set(row, "floor", json_object_get(step, "floor_microseconds"));
            json_object_set_new(row, "above", json_real(time_above_floor(step)));
        }
        json_object_set_new(row, "step", json_string(kind_of(step)));
        if (*cli_member(step, "tactic"))
            json_object_set(row, "tactic", json_object_get(step, "tactic"));
        json_object_set(row, "node", json_object_get(step, "node"));
        json_array_append_new(rows, row);
    }
    free((void *)ranked);
    printf("\n");
    cli_print_safely(cli_member(result, "inputs"));
    printf(": %zu steps, %.1f microseconds\n", json_array_size(steps), number_of(profile, "microseconds"));
    if (json_array_size(rows))
        cli_print_text(rows);
    json_decref(rows);
}

static json_t *trace_name(const char *what, int process, int thread, const char *name) {
    return cli_json("{s:s, s:s, s:i, s:i, s:{s:s}}", "ph", "M", "name", what, "pid", process, "tid", thread, "args",
                    "name", name);
}

/* Steps are timed one at a time, so the trace lays them end to end. Each case is a process of its own. */
static void trace_case(json_t *events, int process, const json_t *result) {
    enum { HOST = 1, DEVICE = 2 };
    const json_t *profile = json_object_get(result, "profile"), *steps = json_object_get(profile, "steps");
    json_array_append_new(events, trace_name("process_name", process, 0, cli_member(result, "inputs")));
    json_array_append_new(events, trace_name("thread_name", process, HOST, "host"));
    json_array_append_new(events, trace_name("thread_name", process, DEVICE, cli_member(profile, "device")));
    double clock = 0;
    for (size_t i = 0; i < json_array_size(steps); i++) {
        json_t *step = json_array_get(steps, i);
        int thread = strcmp(cli_member(step, "place"), "device") == 0 ? DEVICE : HOST;
        /* Whole nanoseconds, which is what a viewer keeps, so that neighbours do not overlap. */
        double time = (double)(int64_t)(1000 * number_of(step, "microseconds")) / 1000;
        json_array_append_new(events, cli_json("{s:s, s:s, s:s, s:i, s:i, s:f, s:f, s:O}", "ph", "X", "name",
                                               kind_of(step), "cat", cli_member(step, "kind"), "pid", process, "tid",
                                               thread, "ts", clock, "dur", time, "args", step));
        clock += time;
    }
}

static void write_trace(const char *path, const json_t *results) {
    json_t *events = cli_json("[]"), *trace = cli_json("{s:o}", "traceEvents", events);
    for (size_t i = 0; i < json_array_size(results); i++)
        trace_case(events, (int)i + 1, json_array_get(results, i));
    char *text = json_dumps(trace, JSON_COMPACT | JSON_REAL_PRECISION(12));
    if (!text)
        cli_fail(CLI_FAILED, "out of memory");
    cli_write_file(path, text, strlen(text));
    free(text);
    json_decref(trace);
}

/* ---- The command ---- */

static void print_results(const cli_session *session, const json_t *results) {
    printf("On %s, loaded in %.2f s. Microseconds for one request, waited for:\n", cli_device_name(session),
           session->load_seconds);
    json_t *rows = json_deep_copy(results);
    for (size_t i = 0; i < json_array_size(rows); i++)
        json_object_del(json_array_get(rows, i), "profile");
    cli_print_text(rows);
    json_decref(rows);
    for (size_t i = 0; i < json_array_size(results); i++)
        if (json_object_get(json_array_get(results, i), "profile"))
            print_profile(json_array_get(results, i));
}

static int bench(const cli_arguments *arguments) {
    const char *trace = cli_flag_value(arguments, "trace", 0);
    size_t runs = (size_t)cli_flag_whole(arguments, "runs", 1);
    double budget = 1e6 * cli_flag_number(arguments, "seconds", 0, 2);
    int contexts = cli_flag_ordinal(arguments, "contexts");
    cli_session session = cli_open(arguments);
    json_t *results = cli_json("[]");
    for (int i = 0; !i || cli_flag_value(arguments, "shapes", i); i++) {
        cli_bind_inputs(&session, arguments, cli_flag_value(arguments, "shapes", i));
        move_to_device(&session);
        json_t *result = measure(&session, runs, budget);
        if (contexts)
            json_object_set_new(result, "per_second",
                                json_real(cli_throughput(&session, contexts, runs, budget / 1e6)));
        if (trace || cli_flag_value(arguments, "profile", 0)) {
            char *profile;
            cli_check(precast_profile(session.context, &profile));
            json_object_set_new(result, "profile", cli_take_json(profile));
        }
        json_array_append_new(results, result);
    }
    if (trace)
        write_trace(trace, results);
    json_t *report =
        cli_json("{s:s, s:f, s:s, s:o, s:o}", "device", cli_device_name(&session), "load_seconds", session.load_seconds,
                 "unit", "microseconds", "cases", results, "counters", cli_counters(session.engine));
    if (contexts)
        json_object_set_new(report, "contexts", json_integer(contexts));
    if (arguments->json)
        cli_print_json(report);
    else
        print_results(&session, results);
    json_decref(report);
    cli_close(&session);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    CLI_INPUT_FLAG,
    {"shapes", "SHAPES", "Makes seeded inputs of these shapes. Each use is one more case.", 0, true},
    CLI_SEED_FLAG,
    {"seconds", "S", "How long to time each case; 2 by default."},
    {"runs", "N", "Times exactly this many requests instead."},
    {"contexts", "N", "Also measures requests a second, from N contexts at once, each on a thread of its own."},
    {"profile", NULL, "Also ranks the steps by their time, on a GPU by that above their floor."},
    {"trace", "FILE.json", "Writes the profile as a trace that Perfetto opens."},
    {0},
};

const cli_command cli_bench = {"bench", "MODEL", "Times requests, with their tensors on the device.", 1, 1,
                               flags,   bench};
