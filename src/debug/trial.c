/* Trials run in child processes, so that a crash, a hang or a faulted GPU is an outcome like any other. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "capture/recorder.h"
#include "debug/reduce.h"
#include "onnx/onnx.h"
#include "run/context.h"

#define DEFAULT_SECONDS 600
#define RECORD_ALIGNMENT 16

/* ---- Children ---- */

/* Gives the signal that ended the child, 0 if it finished, and -1 if it ran out of time. */
static int run_in_child(const pc_trials *trials, void (*body)(pc_arena *arena, void *user), void *user) {
    pid_t child = fork();
    if (child < 0)
        pc_fail(PRECAST_OUT_OF_MEMORY, "cannot start a process for a trial: %s", strerror(errno));
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        precast_status_free(pc_with_arena(body, user));
        _exit(0);
    }
    double deadline = pc_seconds() + (trials->setup->seconds > 0 ? trials->setup->seconds : DEFAULT_SECONDS);
    int status = 0;
    while (!waitpid(child, &status, WNOHANG)) {
        if (pc_seconds() > deadline) {
            kill(child, SIGKILL);
            waitpid(child, &status, 0);
            return -1;
        }
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    /* A sanitizer turns a crash into an exit status. */
    return WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) ? SIGABRT : 0;
}

/* ---- Trials ---- */

typedef enum trial_stage { BUILDING, RUNNING, COMPARING } trial_stage;

/* What the child leaves for its parent. */
typedef struct trial_report {
    trial_stage stage;
    pc_outcome outcome;
} trial_report;

typedef struct trial {
    pc_trials *trials;
    const pc_case *source;
    const char *option, *value;
    trial_report *report;
} trial;

static bool failed(pc_outcome *outcome, pc_failure failure, pc_status status) {
    if (!status)
        return false;
    outcome->failure = failure;
    outcome->detail = (int)precast_status_code(status);
    snprintf(outcome->message, sizeof outcome->message, "%s", precast_status_message(status));
    precast_status_free(status);
    return true;
}

static void list_tactics(pc_arena *arena, pc_outcome *outcome, const pc_program *program) {
    json_t *tactics = pc_tactics_json(arena, program);
    size_t length = 0;
    for (void *at = json_object_iter(tactics); at; at = json_object_iter_next(tactics, at))
        if (strlen(json_object_iter_key(at)) + 2 <= sizeof outcome->tactics - length)
            length += (size_t)sprintf(outcome->tactics + length, "%s\n", json_object_iter_key(at));
}

static void try_in_child(pc_arena *arena, void *user) {
    const trial *t = user;
    pc_outcome *outcome = &t->report->outcome;
    precast_options *options = (precast_options *)t->trials->options; /* the child's own copy */
    precast_engine *engine;
    pc_bytes bytes = pc_onnx_export(arena, t->source->model);
    pc_check(precast_options_set(options, "log_level", "off"));
    if (t->option)
        pc_check(precast_options_set(options, t->option, t->value));
    if (failed(outcome, PC_BUILD_ERROR, precast_engine_open_memory(bytes.data, bytes.size, options, &engine)))
        return;
    precast_context *context = pc_make_context(arena, pc_hold_engine(arena, engine));
    list_tactics(arena, outcome, context->runner->program);

    t->report->stage = RUNNING;
    for (int i = 0; i < t->source->model->graph->inputs.count; i++)
        if (failed(outcome, PC_RUN_ERROR, precast_set_input_value(context, (size_t)i, t->source->inputs[i])))
            return;
    pc_set_next_seed(context, t->trials->seed);
    if (failed(outcome, PC_RUN_ERROR, precast_run(context)))
        return;

    t->report->stage = COMPARING;
    pc_model *model = pc_onnx_import(arena, bytes, NULL);
    pc_verdict verdict = pc_judge_outputs(arena, context, model, t->source->inputs, t->trials->setup->tolerance);
    if (verdict.problem) {
        outcome->failure = verdict.not_finite ? PC_NOT_FINITE : PC_MISMATCH;
        snprintf(outcome->message, sizeof outcome->message, "%s", verdict.problem);
    }
}

static void run_own_trial(pc_arena *arena, void *user) {
    trial t = *(trial *)user;
    pc_outcome *outcome = &t.report->outcome;
    t.report = pc_map_memory(arena, sizeof(trial_report), true);
    int ending = run_in_child(t.trials, try_in_child, &t);
    *outcome = t.report->outcome;
    if (!ending || t.report->stage == COMPARING)
        return;
    const char *stage = t.report->stage == BUILDING ? "the build" : "the run";
    outcome->failure = ending < 0 ? PC_HANG : PC_CRASH;
    outcome->detail = ending;
    if (ending < 0)
        snprintf(outcome->message, sizeof outcome->message, "%s does not end", stage);
    else
        snprintf(outcome->message, sizeof outcome->message, "%s dies of signal %d (%s)", stage, ending,
                 strsignal(ending));
}

precast_case pc_publish_case(pc_arena *arena, const pc_case *source) {
    const pc_ports *ports = &source->model->graph->inputs;
    const char **names = PC_ARRAY(arena, const char *, ports->count);
    precast_tensor *tensors = PC_ARRAY(arena, precast_tensor, ports->count);
    size_t count = 0;
    for (int i = 0; i < ports->count; i++) {
        if (source->inputs[i] && source->inputs[i]->kind == PRECAST_TENSOR) {
            names[count] = ports->items[i].name;
            tensors[count++] = source->inputs[i]->tensor;
        }
    }
    pc_bytes bytes = pc_onnx_export(arena, source->model);
    return (precast_case){sizeof(precast_case), bytes.data, bytes.size, count, names, tensors};
}

static void ask_judge(pc_arena *arena, void *user) {
    const trial *t = user;
    precast_case published = pc_publish_case(arena, t->source);
    published.option = t->option;
    published.value = t->value;
    bool fails = false;
    pc_check(t->trials->setup->judge(t->trials->setup->user, &published, &fails));
    if (fails)
        t->report->outcome = (pc_outcome){PC_JUDGED, .message = "the check fails"};
}

pc_outcome pc_run_trial(pc_trials *trials, const pc_case *source, const char *option, const char *value) {
    trial_report report = {0};
    trials->count++;
    pc_check(pc_with_arena(trials->setup->judge ? ask_judge : run_own_trial,
                           &(trial){trials, source, option, value, &report}));
    return report.outcome;
}

/* Sizes change as a case shrinks, so digits do not count. */
static bool read_alike(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "0123456789");
        b += strspn(b, "0123456789");
        if (*a != *b || !*a)
            return *a == *b;
    }
}

bool pc_fails_alike(const pc_outcome *a, const pc_outcome *b) {
    bool of_values = a->failure == PC_NOT_FINITE || a->failure == PC_MISMATCH;
    return a->failure == b->failure && (of_values || (a->detail == b->detail && read_alike(a->message, b->message)));
}

/* ---- Reference values ---- */

/* In the child's file, each of these is followed by the tensor's bytes. */
typedef struct value_header {
    _Alignas(RECORD_ALIGNMENT) const char *name; /* a child has its parent's addresses */
    precast_tensor tensor;
    size_t size; /* padded */
} value_header;

typedef struct reference_run {
    const pc_trials *trials;
    const pc_case *whole;
    pc_table own_nodes;
    int file;
} reference_run;

static pc_status save_value(void *user, const pc_node *node, const char *name, precast_value *value) {
    static const char padding[RECORD_ALIGNMENT];
    const reference_run *run = user;
    bool is_output = false;
    for (int i = 0; i < node->outputs.count; i++)
        is_output |= node->outputs.items[i] == name;
    if (!is_output || !pc_table_get(&run->own_nodes, &node, sizeof node) || value->kind != PRECAST_TENSOR ||
        value->tensor.dtype == PRECAST_STRING)
        return NULL;
    size_t size = pc_value_bytes(value), extra = -size % RECORD_ALIGNMENT;
    PC_TRY(
        pc_write_all(run->file, &(value_header){name, value->tensor, size + extra}, sizeof(value_header), "a value"));
    PC_TRY(pc_write_all(run->file, value->tensor.data, size, "a value"));
    return pc_write_all(run->file, padding, extra, "a value");
}

static void evaluate_in_child(pc_arena *arena, void *user) {
    reference_run *run = user;
    const pc_graph *graph = run->whole->model->graph;
    const precast_options *options = run->trials->options;
    pc_eval_setup setup = {options->custom_ops.items, options->custom_ops.count, .seed = run->trials->seed};
    pc_check(pc_threads_create(options->threads, &setup.threads));
    for (int i = 0; i < graph->inputs.count; i++)
        if (!run->whole->inputs[i])
            pc_check(precast_value_create_none(&run->whole->inputs[i]));
    pc_check(pc_eval_model(run->whole->model, &setup, run->whole->inputs,
                           PC_ARRAY(arena, precast_value *, graph->outputs.count), save_value, run));
}

static void close_file(void *file) {
    fclose(file);
}

pc_table pc_reference_values(pc_arena *arena, const pc_trials *trials, const pc_case *whole) {
    FILE *file = tmpfile();
    if (!file)
        pc_fail(PRECAST_IO, "cannot make a temporary file: %s", strerror(errno));
    pc_defer(arena, close_file, file);
    reference_run run = {trials, whole, {.arena = arena}, fileno(file)};
    const pc_graph *graph = whole->model->graph;
    for (int i = 0; i < graph->nodes.count; i++)
        pc_table_put(&run.own_nodes, &graph->nodes.items[i], sizeof(pc_node *), graph);
    run_in_child(trials, evaluate_in_child, &run);

    pc_table values = {.arena = arena};
    pc_bytes rest = pc_map_file(arena, pc_format(arena, "/proc/self/fd/%d", run.file));
    while (rest.size >= sizeof(value_header)) {
        const value_header *header = (const value_header *)rest.data;
        if (header->size > rest.size - sizeof *header)
            break;
        precast_tensor *tensor = pc_copy(arena, &header->tensor, sizeof *tensor);
        tensor->data = (void *)(header + 1);
        pc_table_put_text(&values, header->name, tensor);
        rest = (pc_bytes){rest.data + sizeof *header + header->size, rest.size - sizeof *header - header->size};
    }
    return values;
}
