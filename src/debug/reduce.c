/* The search for the smallest case that fails, and for the pass, tactic or precision that is to blame. */
#include "debug/reduce.h"

#include <string.h>
#include <sys/stat.h>

#include "build/passes.h"
#include "debug/recording.h"
#include "format/file.h"
#include "onnx/onnx.h"

#define MAX_PRUNING_TRIALS 200
#define MAX_SIZE_TRIALS 6
#define MAX_TACTIC_TRIALS 12

typedef struct reducer {
    pc_arena *arena;
    precast_options *options;
    pc_trials trials;
    pc_case whole, smallest;
    pc_outcome target, latest; /* the failure of each of those */
    pc_cutter *cutter;
    pc_ints nodes; /* those of `smallest` */
    pc_ints order; /* what the search at hand counts */
    pc_strings passes;
    json_t *report;
} reducer;

#define NOTE(r, ...) pc_note((r)->arena, (r)->trials.setup->note, (r)->trials.setup->user, __VA_ARGS__)

/* ---- The case to start from ---- */

static bool find_request(reducer *r, const pc_recorded_engine *engine, bool failed_only, json_t **request) {
    int wanted = r->trials.setup->request;
    for (int i = 0; i < engine->requests.count; i++) {
        if (wanted && engine->requests.items[i] != wanted)
            continue;
        *request = pc_read_request(r->arena, engine, engine->requests.items[i]);
        if (!failed_only || !pc_record_has_state(*request, "done"))
            return true;
    }
    *request = NULL;
    return !wanted && (!failed_only || !pc_record_has_state(engine->record, "done"));
}

static pc_recorded_engine choose_engine(reducer *r, const char *folder, json_t **request) {
    pc_record_numbers numbers;
    const char *root = pc_open_capture(r->arena, folder, &numbers);
    for (int failed_only = 1; failed_only >= 0; failed_only--) {
        for (int i = 0; i < numbers.count; i++) {
            if (r->trials.setup->engine && numbers.items[i] != r->trials.setup->engine)
                continue;
            pc_recorded_engine engine = pc_read_engine(r->arena, root, (int)numbers.items[i]);
            if (find_request(r, &engine, failed_only, request))
                return engine;
        }
    }
    pc_fail(PRECAST_INVALID_ARGUMENT, "%s has no such engine or request", folder);
}

static void import_whole(reducer *r, pc_bytes bytes, const char *path) {
    if (pc_is_engine_file(bytes))
        pc_fail(PRECAST_INVALID_ARGUMENT, "an engine file cannot be reduced; it takes the ONNX model");
    r->whole.model = pc_onnx_import(r->arena, bytes, path);
    r->whole.inputs = PC_ARRAY(r->arena, precast_value *, r->whole.model->graph->inputs.count);
}

static void load_capture(reducer *r, const char *folder, const precast_options *given) {
    json_t *request = NULL;
    pc_recorded_engine engine = choose_engine(r, folder, &request);
    r->options = pc_recorded_options(r->arena, &engine, given);
    import_whole(r, pc_recorded_model(r->arena, &engine), NULL);
    const pc_ports *ports = &r->whole.model->graph->inputs;
    r->trials.seed = json_integer_value(json_object_get(request, "seed"));
    bool seeded = false;
    for (int i = 0; i < ports->count; i++)
        r->whole.inputs[i] =
            pc_recorded_value(r->arena, &engine, json_object_get(request, "inputs"), ports->items[i].name, &seeded);
}

static void load(reducer *r, const char *path, const precast_options *given) {
    struct stat info;
    if (!stat(path, &info) && S_ISDIR(info.st_mode)) {
        load_capture(r, path, given);
    } else {
        r->options = pc_recorded_options(r->arena, NULL, given);
        import_whole(r, pc_map_file(r->arena, path), path);
    }
    pc_complete_case(r->arena, &r->whole, r->trials.setup, r->options->log_level);
    r->trials.options = r->options;
}

/* Ranges name the inputs of the whole model. */
static void forget_ranges(precast_options *options) {
    static const char *const names[] = {"min_shapes", "opt_shapes", "max_shapes", "ranges", "out_of_range"};
    for (int i = 0; i < PC_COUNT(names); i++)
        pc_check(precast_options_set(options, names[i], ""));
    options->recorded = NULL;
}

/* ---- Searching ---- */

static pc_outcome run_trial(reducer *r, const pc_case *trial, const char *option, const char *value, const char *what) {
    pc_outcome outcome = pc_run_trial(&r->trials, trial, option, value);
    const char *verdict = !outcome.failure                       ? "passes"
                          : pc_fails_alike(&outcome, &r->target) ? "fails"
                                                                 : "fails in another way";
    NOTE(r, "trial %d: %s: %s", r->trials.count, what, verdict);
    return outcome;
}

/* A case that fails alike becomes the smallest. */
static bool adopt(reducer *r, pc_case trial, const char *what) {
    pc_outcome outcome = run_trial(r, &trial, NULL, NULL, what);
    if (!pc_fails_alike(&outcome, &r->target))
        return false;
    r->smallest = trial;
    r->latest = outcome;
    return true;
}

static bool adopt_nodes(reducer *r, pc_ints nodes) {
    if (!adopt(r, pc_cut(r->cutter, nodes), pc_format(r->arena, "%d node%s", nodes.count, nodes.count > 1 ? "s" : "")))
        return false;
    r->nodes = nodes;
    return true;
}

static bool first_nodes_fail(reducer *r, int count) {
    return adopt_nodes(r, (pc_ints){r->order.items, count, count});
}

/* The least count in (low, high] that satisfies `test`, given that `high` does. */
static int bisect(reducer *r, bool (*test)(reducer *r, int count), int low, int high) {
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        *(test(r, middle) ? &high : &low) = middle;
    }
    return high;
}

/* The same where the answer is likely to be near `low`. */
static int gallop(reducer *r, bool (*test)(reducer *r, int count), int low, int high) {
    int start = low;
    for (int stride = 1; start + stride < high; stride *= 2) {
        if (test(r, start + stride))
            return bisect(r, test, low, start + stride);
        low = start + stride;
    }
    return bisect(r, test, low, high);
}

/* Drops ever smaller runs of nodes. The first and the last are known to be needed. */
static void prune(reducer *r) {
    int budget = r->trials.count + MAX_PRUNING_TRIALS;
    for (int run = r->nodes.count - 2; run > 0; run /= 2) {
        for (int start = 1; start + run < r->nodes.count && r->trials.count < budget;) {
            pc_ints rest = {0};
            for (int i = 0; i < r->nodes.count; i++)
                if (i < start || i >= start + run)
                    PC_PUSH(r->arena, rest, r->nodes.items[i]);
            start += adopt_nodes(r, rest) ? 0 : run;
        }
    }
}

/* The end goes first: a fault shows in every later node that gets its wrong values. */
static void cut_nodes(reducer *r) {
    r->cutter = pc_cutter_create(r->arena, &r->whole, pc_reference_values(r->arena, &r->trials, &r->whole));
    r->nodes = r->order = pc_cuttable_nodes(r->cutter);
    bisect(r, first_nodes_fail, 0, r->order.count);
    r->nodes = r->order = pc_nearest_first(r->cutter, r->nodes);
    gallop(r, first_nodes_fail, 0, r->order.count);
    prune(r);
    if (r->smallest.model == r->whole.model && r->nodes.count)
        adopt_nodes(r, r->nodes);
}

static void cut_sizes(reducer *r) {
    pc_ints sizes = pc_input_sizes(r->arena, &r->smallest);
    int budget = r->trials.count + MAX_SIZE_TRIALS;
    /* Every size gets its chance at 1 before any gets one at more. */
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < sizes.count && r->trials.count < budget; i++) {
            int from = sizes.items[i], to = (int[]){1, 8, from / 2}[round];
            if (to < from && (round < 2 || (to > 1 && to != 8)) &&
                adopt(r, pc_shrink(r->arena, &r->smallest, from, to),
                      pc_format(r->arena, "axes of %d cut to %d", from, to)))
                sizes.items[i] = 1;
        }
    }
}

/* ---- Blaming ---- */

/* The option's patterns so far, and more. */
static const char *with_patterns(reducer *r, const char *option, const char *const *patterns, int count) {
    const char *before = precast_options_get(r->options, option);
    pc_text text = {.arena = r->arena};
    pc_print(&text, "%s", before ? before : "");
    for (int i = 0; i < count; i++) {
        pc_print(&text, "%s", text.length ? "," : "");
        for (const char *c = patterns[i]; *c; c++)
            pc_append(&text, *c == ',' || *c == '*' ? "?" : c, 1);
    }
    return pc_text_string(&text);
}

static bool cures(reducer *r, const pc_case *trial, const char *option, const char *value) {
    const char *what = pc_format(r->arena, "%s=%.80s%s", option, value, strlen(value) > 80 ? "..." : "");
    return run_trial(r, trial, option, value, what).failure == PC_NO_FAILURE;
}

static bool cured_without(reducer *r, const char *option, const char *const *names, int count) {
    return cures(r, &r->smallest, option, with_patterns(r, option, names, count));
}

static bool last_passes_cure(reducer *r, int count) {
    return cured_without(r, "disable_passes", r->passes.items + r->passes.count - count, count);
}

/* Passes go off from the last, since an earlier one may only prepare the ground for the one at fault. */
static bool blame_pass(reducer *r) {
    for (int i = 0; pc_pass_name(i); i++)
        PC_PUSH(r->arena, r->passes, pc_pass_name(i));
    if (!r->passes.count || !last_passes_cure(r, r->passes.count))
        return false;
    int count = bisect(r, last_passes_cure, 0, r->passes.count);
    const char *const *culprit = &r->passes.items[r->passes.count - count];
    if (count > 1 && !cured_without(r, "disable_passes", culprit, 1))
        return false;
    pc_json_set(r->report, "pass", pc_json_text(r->arena, *culprit));
    return true;
}

static void blame_tactic(reducer *r) {
    const char *rest = r->latest.tactics;
    for (int i = 0; i < MAX_TACTIC_TRIALS && *rest; i++) {
        const char *name = pc_copy_text(r->arena, rest, strcspn(rest, "\n"));
        rest += strlen(name) + 1;
        if (cured_without(r, "disable_tactics", &name, 1)) {
            pc_json_set(r->report, "tactic", pc_json_text(r->arena, name));
            return;
        }
    }
}

static const char *first_nodes_as_patterns(reducer *r, int count) {
    const char **names = PC_ARRAY(r->arena, const char *, count);
    for (int i = 0; i < count; i++)
        names[i] = r->whole.model->graph->nodes.items[r->order.items[i]]->name;
    return with_patterns(r, "keep_fp32", names, count);
}

static bool first_nodes_cure(reducer *r, int count) {
    return cures(r, &r->whole, "keep_fp32", first_nodes_as_patterns(r, count));
}

/* Values that are too large stay so until something scales them, so the nodes to keep are those that
 * were found and the first few that follow from them. */
static bool blame_precision(reducer *r) {
    if ((r->options->precision != PC_FP16 && r->options->precision != PC_BF16) ||
        !cures(r, &r->smallest, "precision", "fp32"))
        return false;
    r->order = pc_downstream_first(r->cutter, r->nodes);
    int count = gallop(r, first_nodes_cure, r->nodes.count - 1, r->order.count + 1);
    if (count <= r->order.count)
        pc_json_set(r->report, "keep_fp32", pc_json_text(r->arena, first_nodes_as_patterns(r, count)));
    return count <= r->order.count;
}

static json_t *nodes_json(pc_arena *arena, const pc_graph *graph) {
    json_t *nodes = pc_json(arena, "[]");
    for (int i = 0; i < graph->nodes.count; i++)
        pc_json_append(nodes, pc_json(arena, "{sOsO}", "name", pc_json_text(arena, graph->nodes.items[i]->name),
                                      "op_type", pc_json_text(arena, graph->nodes.items[i]->op_type)));
    return nodes;
}

static void keep_smallest(pc_arena *arena, void *user) {
    const reducer *r = user;
    precast_case smallest = pc_publish_case(arena, &r->smallest);
    pc_check(r->trials.setup->keep(r->trials.setup->user, &smallest));
}

json_t *pc_reduce_failure(pc_arena *arena, const char *path, const precast_options *options,
                          const precast_reduce_setup *setup) {
    static const char *const failures[] = {"none", "build error", "run error", "crash",
                                           "hang", "not finite",  "mismatch",  "check"};
    reducer r = {arena, .trials.setup = setup};
    load(&r, path, options);
    forget_ranges(r.options);
    r.smallest = r.whole;
    r.latest = r.target = pc_run_trial(&r.trials, &r.whole, NULL, NULL);
    if (!r.target.failure)
        pc_fail(PRECAST_INVALID_ARGUMENT, "there is nothing to reduce: %s",
                setup->judge ? "the check does not fail" : "the model builds, runs and agrees with the reference");
    NOTE(&r, "trial 1: the whole model: %s: %s", failures[r.target.failure], r.target.message);
    cut_nodes(&r);
    cut_sizes(&r);
    pc_check(pc_with_arena(keep_smallest, &r));

    r.report = pc_json(arena, "{sssOsOsnsnsn}", "failure", failures[r.target.failure], "message",
                       pc_json_text(arena, r.latest.message), "nodes", nodes_json(arena, r.smallest.model->graph),
                       "pass", "tactic", "keep_fp32");
    bool of_values = r.target.failure >= PC_NOT_FINITE;
    /* An overflow needs no other cause; an error that precision explains may still be a pass's. */
    if (!(of_values && blame_precision(&r) && r.target.failure == PC_NOT_FINITE) && !blame_pass(&r))
        blame_tactic(&r);
    pc_json_set(r.report, "trials", pc_json(arena, "i", r.trials.count));
    return r.report;
}
