/* Compares an engine with its model, evaluated node by node in float32. */
#include <math.h>
#include <string.h>

#include "api/engine.h"
#include "debug/tools.h"
#include "format/file.h"
#include "resolve/model.h"
#include "run/context.h"
#include "weights/holdings.h"

/* ---- The float32 reference ---- */

typedef struct widening {
    pc_arena *arena;
    precast_dtype narrowest;
} widening;

static precast_tensor widen_tensor(widening *w, precast_tensor tensor) {
    if (!pc_is_half(tensor.dtype))
        return tensor;
    w->narrowest = pc_narrower_float(w->narrowest, tensor.dtype);
    int64_t count = pc_tensor_elements(&tensor);
    float *data = PC_ARRAY(w->arena, float, count);
    for (int64_t i = 0; i < count; i++)
        data[i] = (float)pc_load_scalar(tensor.dtype, tensor.data, i).f;
    tensor.dtype = PRECAST_FLOAT32;
    tensor.data = data;
    return tensor;
}

static precast_value *widen_value(widening *w, precast_value *value) {
    if (value && value->kind == PRECAST_TENSOR) {
        precast_tensor wide = widen_tensor(w, value->tensor);
        return wide.data == value->tensor.data ? value : pc_make_value(w->arena, &wide);
    }
    precast_value **items = PC_ARRAY(w->arena, precast_value *, value ? value->count : 0), *wide;
    for (size_t i = 0; value && i < value->count; i++)
        items[i] = widen_value(w, value->items[i]);
    pc_check(value && value->kind == PRECAST_SEQUENCE ? precast_value_create_sequence(items, value->count, &wide)
                                                      : precast_value_create_none(&wide));
    return pc_hold_value(w->arena, wide);
}

static bool names_half_type(const pc_attribute *attribute) {
    bool names_type =
        !strcmp(attribute->name, "to") || !strcmp(attribute->name, "dtype") || !strcmp(attribute->name, "output_dtype");
    return names_type && attribute->kind == PC_ATTRIBUTE_INTS && attribute->count == 1 &&
           (attribute->ints[0] == PRECAST_FLOAT16 || attribute->ints[0] == PRECAST_BFLOAT16);
}

static void widen_graph(widening *w, const pc_graph *graph) {
    static const int64_t float32 = PRECAST_FLOAT32;
    for (int i = 0; i < graph->initializers.count; i++)
        graph->initializers.items[i].tensor = widen_tensor(w, graph->initializers.items[i].tensor);
    for (int i = 0; i < graph->nodes.count; i++) {
        for (int j = 0; j < graph->nodes.items[i]->attributes.count; j++) {
            pc_attribute *attribute = &graph->nodes.items[i]->attributes.items[j];
            if (attribute->graph) {
                widen_graph(w, attribute->graph);
            } else if (attribute->tensor) {
                precast_tensor wide = widen_tensor(w, *attribute->tensor);
                attribute->tensor = pc_copy(w->arena, &wide, sizeof wide);
            } else if (names_half_type(attribute)) {
                w->narrowest = pc_narrower_float(w->narrowest, (precast_dtype)attribute->ints[0]);
                attribute->ints = &float32;
            }
        }
    }
}

/* ---- Comparing ---- */

/* A tensor that a step of the engine wrote. */
typedef struct observation {
    const char *name;
    precast_value *value;
    int iteration; /* how often the name was seen before */
    pc_comparison comparison;
    struct observation *next; /* of the same name */
} observation;

typedef struct observations {
    observation *unmatched, *last;
} observations;

typedef struct checker {
    pc_arena *arena;
    precast_context *context;
    double tolerance;
    PC_VEC(observation *) seen; /* in the order of the run */
    pc_table by_name;           /* of observations */
    json_t *outputs;
    /* The arguments of the callback in progress. */
    const char *name;
    const precast_tensor *tensor;
    const precast_value *reference;
} checker;

static void keep_observation(void *user) {
    checker *c = user;
    observation *seen = PC_NEW(c->arena, observation);
    *seen = (observation){pc_format(c->arena, "%s", c->name), pc_make_value(c->arena, c->tensor)};
    PC_PUSH(c->arena, c->seen, seen);
    observations *list = pc_table_get_text(&c->by_name, seen->name);
    if (!list) {
        pc_table_put_text(&c->by_name, seen->name,
                          pc_copy(c->arena, &(observations){seen, seen}, sizeof(observations)));
        return;
    }
    seen->iteration = list->last->iteration + 1;
    list->last = list->last->next = seen;
}

static precast_status *watch_engine(void *user, const char *node, const char *op_type, const char *name,
                                    const precast_tensor *tensor) {
    (void)node, (void)op_type;
    checker *c = user;
    c->name = name;
    c->tensor = tensor;
    return pc_catch(keep_observation, c);
}

static void match_observation(void *user) {
    checker *c = user;
    observations *list = pc_table_get_text(&c->by_name, c->name);
    if (!list || !list->unmatched)
        return;
    list->unmatched->comparison = pc_compare_values(c->arena, list->unmatched->value, c->reference);
    list->unmatched = list->unmatched->next;
}

static pc_status watch_reference(void *user, const pc_node *node, const char *name, precast_value *value) {
    (void)node;
    checker *c = user;
    c->name = name;
    c->reference = value;
    return pc_catch(match_observation, c);
}

static const char *problem_of(const checker *c, const pc_comparison *comparison) {
    const char *departure = pc_describe_departure(c->arena, comparison, c->tolerance);
    return !departure && comparison->has_nan ? "holds NaN, as the reference does" : departure;
}

static json_t *error_json(pc_arena *arena, const pc_comparison *comparison) {
    bool has_error = !comparison->mismatch && !comparison->not_finite && isfinite(comparison->error);
    return has_error ? pc_json(arena, "f", comparison->error) : json_null();
}

static pc_verdict judge(checker *c, pc_model *model, precast_value *const *inputs) {
    const pc_graph *graph = model->graph;
    const pc_runner *runner = c->context->runner;
    widening w = {c->arena, PRECAST_FLOAT32};
    widen_graph(&w, graph);
    precast_value **wide = PC_ARRAY(c->arena, precast_value *, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        wide[i] = widen_value(&w, inputs[i]);
    if (c->tolerance <= 0)
        c->tolerance =
            pc_usual_tolerance(runner->options->precision, runner->device && !runner->device->host_view, w.narrowest);

    precast_value **expected = PC_ARRAY(c->arena, precast_value *, graph->outputs.count), *sequence;
    pc_eval_setup setup = runner->eval;
    setup.seed = c->context->seed;
    pc_check(pc_annotate(pc_eval_model(model, &setup, wide, expected, watch_reference, c), "the reference"));
    pc_status status = precast_value_create_sequence(expected, (size_t)graph->outputs.count, &sequence);
    for (int i = 0; i < graph->outputs.count; i++)
        precast_value_release(expected[i]);
    pc_check(status);
    pc_hold_value(c->arena, sequence);

    pc_verdict verdict = {0};
    c->outputs = pc_json(c->arena, "[]");
    for (int i = 0; i < graph->outputs.count; i++) {
        const char *name = graph->outputs.items[i].name;
        pc_comparison comparison = pc_compare_values(c->arena, pc_peek_output(c->arena, c->context, i), expected[i]);
        const char *problem = problem_of(c, &comparison);
        pc_json_append(c->outputs,
                       pc_json(c->arena, "{sOsOsO}", "name", pc_json_text(c->arena, name), "error",
                               error_json(c->arena, &comparison), "problem", pc_json_text(c->arena, problem)));
        bool not_finite = comparison.not_finite || comparison.has_nan;
        if (problem && (!verdict.problem || (not_finite && !verdict.not_finite)))
            verdict = (pc_verdict){pc_format(c->arena, "'%s' %s", name, problem), not_finite};
    }
    return verdict;
}

pc_verdict pc_judge_outputs(pc_arena *arena, precast_context *context, pc_model *model, precast_value *const *inputs,
                            double tolerance) {
    return judge(&(checker){arena, context, tolerance, .by_name.arena = arena}, model, inputs);
}

/* ---- Blaming a step ---- */

typedef struct blame {
    const checker *checker;
    const pc_plan *plan;
    const pc_step **writers; /* by tensor */
    const pc_tensor *culprit;
} blame;

static void find_writers(blame *b, const pc_block *block, const char *name) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        pc_block *nested[2];
        for (int j = pc_step_blocks(step, nested) - 1; j >= 0; j--)
            find_writers(b, nested[j], name);
        pc_tensors writes = pc_step_writes(b->checker->arena, step);
        for (int j = 0; j < writes.count; j++) {
            b->writers[writes.items[j]->id] = step;
            if (!b->culprit && writes.items[j]->name && !strcmp(writes.items[j]->name, name))
                b->culprit = writes.items[j];
        }
    }
}

/* The nodes of the tensor's step, and of the steps before it whose results no hook could see. */
static json_t *nodes_behind(blame *b) {
    pc_arena *arena = b->checker->arena;
    bool *inside = PC_ARRAY(arena, bool, b->plan->nodes.count);
    PC_VEC(const pc_tensor *) pending = {0};
    PC_PUSH(arena, pending, b->culprit);
    while (pending.count) {
        const pc_tensor *tensor = pending.items[--pending.count];
        const pc_step *step = b->writers[tensor->id];
        b->writers[tensor->id] = NULL;
        for (int i = 0; step && i < step->nodes.count; i++)
            inside[step->nodes.items[i]] = true;
        pc_tensors reads = step ? pc_step_reads(arena, b->plan, step) : (pc_tensors){0};
        for (int i = 0; i < reads.count; i++)
            if (!reads.items[i]->name || !pc_table_get_text(&b->checker->by_name, reads.items[i]->name))
                PC_PUSH(arena, pending, reads.items[i]);
    }
    json_t *nodes = pc_json(arena, "[]");
    for (int i = 0; i < b->plan->nodes.count; i++)
        if (inside[i])
            pc_json_append(nodes, pc_json(arena, "{sOsO}", "name", pc_json_text(arena, b->plan->nodes.items[i].name),
                                          "op_type", pc_json_text(arena, b->plan->nodes.items[i].op_type)));
    return nodes;
}

static json_t *blame_step(const checker *c, const char *name, int iteration, const char *problem) {
    pc_arena *arena = c->arena;
    const pc_plan *plan = c->context->frame->routine->plan;
    blame b = {c, plan, PC_ARRAY(arena, const pc_step *, plan->tensors.count)};
    find_writers(&b, &plan->main, name);
    const pc_step *step = b.culprit ? b.writers[b.culprit->id] : NULL;
    const char *kind = !step ? "constant" : step->label ? step->label : pc_step_kind_name(step->kind);
    return pc_json(arena, "{sOsisOsOsO}", "tensor", pc_json_text(arena, name), "iteration", iteration, "problem",
                   pc_json_text(arena, problem), "kind", pc_json_text(arena, kind), "nodes",
                   step ? nodes_behind(&b) : pc_json(arena, "[]"));
}

static json_t *first_departure(const checker *c) {
    for (int i = 0; i < c->seen.count; i++) {
        const observation *seen = c->seen.items[i];
        const char *problem = problem_of(c, &seen->comparison);
        if (problem)
            return blame_step(c, seen->name, seen->iteration, problem);
    }
    for (size_t i = 0;; i++) {
        const json_t *output = json_array_get(c->outputs, i);
        if (*pc_json_string(output, "problem"))
            return blame_step(c, pc_json_string(output, "name"), 0, pc_json_string(output, "problem"));
    }
}

/* ---- The check ---- */

/* With the weights that the engine was given since. No swap can change them for as long as the arena lasts. */
static pc_model *import_for(pc_arena *arena, precast_engine *engine, const char *path) {
    const pc_program *program = engine->program;
    pc_bytes bytes = pc_map_file(arena, path);
    if (pc_is_engine_file(bytes))
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s is an engine file; a check needs the ONNX model", path);
    pc_model *model = pc_read_model(arena, &(pc_source){path, bytes}, engine->options);
    bool matches =
        model->graph->inputs.count == program->inputs.count && model->graph->outputs.count == program->outputs.count;
    for (int i = 0; matches && i < program->inputs.count; i++)
        matches = !strcmp(model->graph->inputs.items[i].name, program->inputs.items[i].name);
    if (!matches)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s does not have the engine's inputs and outputs", path);
    pc_hold_latch(arena, &engine->holdings->swapping);
    pc_apply_swaps(arena, engine->holdings, model);
    return model;
}

static pc_status run_watched(checker *c) {
    precast_context *context = c->context;
    pc_hook callers = context->hooks[PRECAST_HOOK_OUTPUT];
    bool hooked = context->hooked;
    context->hooks[PRECAST_HOOK_OUTPUT] = (pc_hook){.call = watch_engine, .user = c};
    context->hooked = true;
    pc_enter_gate(context);
    pc_status status = pc_leave_gate(context, pc_run_request(context, true));
    context->hooks[PRECAST_HOOK_OUTPUT] = callers;
    context->hooked = hooked;
    return status;
}

json_t *pc_check_request(pc_arena *arena, precast_context *context, const char *path, double tolerance) {
    pc_model *model = import_for(arena, context->engine, path);
    precast_value **inputs = PC_ARRAY(arena, precast_value *, context->input_count);
    for (int i = 0; i < context->input_count; i++) {
        inputs[i] = pc_peek_input(arena, context, i);
        if (inputs[i] && inputs[i]->kind == PRECAST_TENSOR) /* an output may overwrite it */
            inputs[i] = pc_make_value(arena, &inputs[i]->tensor);
    }
    checker c = {arena, context, tolerance, .by_name.arena = arena};
    pc_check(run_watched(&c));
    pc_verdict verdict = judge(&c, model, inputs);
    return pc_json(arena, "{sbsfsisOsO}", "agrees", !verdict.problem, "tolerance", c.tolerance, "steps", c.seen.count,
                   "outputs", c.outputs, "step", verdict.problem ? first_departure(&c) : json_null());
}
