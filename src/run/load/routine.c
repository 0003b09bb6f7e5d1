/* Loading a plan: its steps grouped into stages, and the last use of each tensor. */
#include "onnx/onnx.h"
#include "run/load/runner.h"

static void load_body(pc_loader *loader, pc_body *body, const pc_block *block, const pc_tensors *given);

static pc_formula_writer begin_formulas(pc_loader *loader, pc_formulas *formulas) {
    return pc_formulas_begin(&loader->runner->arena, loader->scratch, &loader->routine->registers, formulas);
}

static int count_steps(const pc_block *block) {
    int count = block->steps.count;
    for (int i = 0; i < block->steps.count; i++) {
        pc_block *inner[2];
        for (int j = pc_step_blocks(block->steps.items[i], inner); j-- > 0;)
            count += count_steps(inner[j]);
    }
    return count;
}

/* ---- Stages that the host directs ---- */

static void needs_host(pc_loader *loader, const pc_step *step) {
    if (!loader->routine->host_step)
        loader->routine->host_step = step;
}

static void reserve_datums(pc_loader *loader, pc_stage *stage, int count) {
    stage->first_datum = loader->routine->datum_count;
    loader->routine->datum_count += count;
}

static void load_requirements(pc_loader *loader, pc_stage *stage) {
    pc_formula_writer writer = begin_formulas(loader, &stage->formulas);
    for (int i = 0; i < stage->task_count; i++)
        stage->tasks[i].condition = pc_formulas_add(&writer, stage->tasks[i].step->require.condition);
}

static void load_fetches(pc_loader *loader, const pc_stage *stage) {
    int count = 0;
    for (int i = 0; i < stage->task_count; i++) {
        count += stage->tasks[i].step->symbols.count;
        needs_host(loader, stage->tasks[i].step);
    }
    loader->runner->most_fetched = PC_MAX(loader->runner->most_fetched, count);
}

static const precast_custom_op *find_custom_op(const pc_runner *runner, const pc_custom *custom) {
    const precast_custom_op *op = pc_options_find_op(runner->options, custom->domain, custom->name);
    if (op)
        return op;
    pc_fail(PRECAST_UNSUPPORTED, "the engine needs the custom operator '%s' of the domain '%s'; see the plugins option",
            custom->name, custom->domain);
}

static void load_foreign(pc_loader *loader, pc_stage *stage) {
    pc_runner *runner = loader->runner;
    pc_task *task = stage->tasks;
    const pc_step *step = task->step;
    int operands = step->inputs.count + step->outputs.count;
    runner->most_operands = PC_MAX(runner->most_operands, operands);
    reserve_datums(loader, stage, operands);
    if (step->kind == PC_STEP_CUSTOM) {
        task->custom = find_custom_op(runner, &step->custom);
    } else {
        runner->needs_seed = true;
        task->model = pc_onnx_import(&runner->arena, step->late.model, NULL);
        const pc_graph *graph = task->model->graph;
        if (graph->inputs.count != step->inputs.count || graph->outputs.count != step->outputs.count)
            pc_fail(PRECAST_DAMAGED, "a late step's graph has other inputs or outputs than the step");
    }
    if (step->kind == PC_STEP_LATE || step->place == PC_ON_HOST || !task->custom->capturable)
        needs_host(loader, step);
}

static pc_body *load_inner_body(pc_loader *loader, const pc_block *block, const pc_tensors *given) {
    pc_body *body = PC_NEW(&loader->runner->arena, pc_body);
    load_body(loader, body, block, given);
    return body;
}

static void load_if(pc_loader *loader, pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    const pc_tensors none = {0};
    pc_formula_writer writer = begin_formulas(loader, &stage->formulas);
    stage->tasks->condition = pc_formulas_add(&writer, step->branch.condition);
    reserve_datums(loader, stage, step->outputs.count);
    stage->bodies[0] = load_inner_body(loader, &step->branch.then, &none);
    stage->bodies[1] = load_inner_body(loader, &step->branch.otherwise, &none);
}

static bool is_planned_on_device(const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i] && (tensors->items[i]->storage == PC_BOXED || tensors->items[i]->place != PC_ON_DEVICE))
            return false;
    return true;
}

static bool fetches_condition(const pc_stage *stage, const pc_loop *loop) {
    const pc_step *step = stage->tasks->step;
    return stage->kind == PC_STEP_FETCH && stage->task_count == 1 && step->symbols.count == 1 &&
           step->symbols.items[0] == loop->again && step->inputs.items[0]->dtype == PRECAST_BOOL &&
           is_planned_on_device(&step->inputs);
}

/* The segment of a body that is checks, then one graph, then the fetch of its condition. */
static const pc_stage *find_trip(const pc_step *step, const pc_body *body) {
    const int checks = body->stages.count - 2;
    if (checks < 0 || !fetches_condition(&body->stages.items[checks + 1], &step->loop) ||
        !is_planned_on_device(&step->outputs) || !is_planned_on_device(&step->loop.parameters) ||
        !is_planned_on_device(&step->loop.body.results))
        return NULL;
    for (int i = 0; i < checks; i++)
        if (body->stages.items[i].kind != PC_STEP_REQUIRE)
            return NULL;
    const pc_stage *stage = &body->stages.items[checks];
    return stage->segment && stage->segment->launches && !stage->segment->direct ? stage : NULL;
}

static void load_loop(pc_loader *loader, pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    pc_device *device = loader->runner->device;
    reserve_datums(loader, stage, step->outputs.count + 1);
    stage->bodies[0] = load_inner_body(loader, &step->loop.body, &step->loop.parameters);
    const pc_stage *trip = find_trip(step, stage->bodies[0]);
    stage->trip = trip && device->prepare_loops(device) ? trip : NULL;
}

static void load_stage(pc_loader *loader, pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    switch (stage->kind) {
    case PC_STEP_REQUIRE:
        load_requirements(loader, stage);
        break;
    case PC_STEP_FETCH:
        load_fetches(loader, stage);
        break;
    case PC_STEP_COPY:
        reserve_datums(loader, stage, 1);
        needs_host(loader, step);
        break;
    case PC_STEP_IF:
        load_if(loader, stage);
        break;
    case PC_STEP_LOOP:
        load_loop(loader, stage);
        break;
    case PC_STEP_LATE:
    case PC_STEP_CUSTOM:
        load_foreign(loader, stage);
        break;
    default:
        pc_load_segment(loader, stage);
        if (step->place == PC_ON_HOST)
            needs_host(loader, step);
    }
}

/* ---- Bodies ---- */

static bool shares_stage(const pc_step *first, const pc_step *step) {
    if (pc_is_kernel(first))
        return pc_is_kernel(step) && step->segment == first->segment;
    return step->kind == first->kind && (step->kind == PC_STEP_FETCH || step->kind == PC_STEP_REQUIRE);
}

static pc_task *make_tasks(pc_loader *loader, const pc_block *block) {
    pc_routine *routine = loader->routine;
    pc_task *tasks = PC_ARRAY(&loader->runner->arena, pc_task, block->steps.count);
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        tasks[i].step = step;
        tasks[i].index = loader->runner->task_count++;
        int own = tasks[i].index - loader->first_task;
        loader->reads[own] = pc_step_reads(loader->scratch, routine->plan, step);
        loader->writes[own] = pc_step_writes(loader->scratch, step);
        for (int j = 0; j < loader->writes[own].count; j++)
            loader->writers[loader->writes[own].items[j]->id] = tasks[i].index;
        for (int j = 0; j < step->symbols.count; j++)
            routine->definers[step->symbols.items[j]->value.i] = step;
    }
    return tasks;
}

static void mark_all(pc_loader *loader, const pc_tensors *tensors, int mark) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i])
            loader->marks[tensors->items[i]->id] = mark;
}

/* The marks are the stages of the last uses. */
static void add_releases(pc_loader *loader, pc_body *body, const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        if (!tensor || loader->locals[tensor->id] >= 0)
            continue;
        int last = loader->marks[tensor->id];
        pc_ints *releases = last < body->stages.count ? &body->stages.items[last].releases : &body->releases;
        PC_PUSH(&loader->runner->arena, *releases, tensor->id);
    }
}

static void find_last_uses(pc_loader *loader, pc_body *body, const pc_tensors *given) {
    mark_all(loader, given, body->stages.count);
    for (int s = 0; s < body->stages.count; s++) {
        const pc_stage *stage = &body->stages.items[s];
        for (int i = 0; i < stage->task_count; i++) {
            mark_all(loader, pc_task_reads(loader, &stage->tasks[i]), s);
            mark_all(loader, pc_task_writes(loader, &stage->tasks[i]), s);
        }
    }
    mark_all(loader, &body->block->results, body->stages.count);
    add_releases(loader, body, given);
    for (int s = 0; s < body->stages.count; s++)
        for (int i = 0; i < body->stages.items[s].task_count; i++)
            add_releases(loader, body, pc_task_writes(loader, &body->stages.items[s].tasks[i]));
}

static void find_computed_results(pc_loader *loader, pc_body *body) {
    const pc_tensors *results = &body->block->results;
    mark_all(loader, results, false);
    for (int s = 0; s < body->stages.count; s++) {
        const pc_segment *segment = body->stages.items[s].segment;
        for (int i = 0; segment && i < segment->lasting.count; i++)
            loader->marks[segment->lasting.items[i].id] = true;
    }
    body->computed = PC_ARRAY(&loader->runner->arena, bool, results->count);
    for (int i = 0; i < results->count; i++)
        body->computed[i] = loader->marks[results->items[i]->id];
}

/* `given` are the tensors that the body gets at its start. */
static void load_body(pc_loader *loader, pc_body *body, const pc_block *block, const pc_tensors *given) {
    body->block = block;
    pc_task *tasks = make_tasks(loader, block);
    for (int first = 0, end = 0; first < block->steps.count; first = end) {
        const pc_step *step = tasks[first].step;
        for (end = first + 1; end < block->steps.count && shares_stage(step, tasks[end].step);)
            end++;
        pc_stage stage = {
            .kind = pc_is_kernel(step) ? PC_STEP_MAP : step->kind, .tasks = &tasks[first], .task_count = end - first};
        load_stage(loader, &stage);
        PC_PUSH(&loader->runner->arena, body->stages, stage);
    }
    find_last_uses(loader, body, given);
    find_computed_results(loader, body);
}

/* ---- Inputs and outputs ---- */

static pc_edge *load_edges(pc_loader *loader, pc_formula_writer *writer, const pc_tensors *tensors) {
    pc_edge *edges = PC_ARRAY(&loader->runner->arena, pc_edge, tensors->count);
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        edges[i].tensor = tensor;
        for (int axis = 0; tensor->storage != PC_BOXED && axis < tensor->shape.rank; axis++)
            edges[i].dims[axis] = pc_formulas_add(writer, tensor->shape.dims[axis]);
    }
    return edges;
}

static void load_entry_and_exit(pc_loader *loader) {
    pc_routine *routine = loader->routine;
    const pc_plan *plan = routine->plan;
    pc_formula_writer writer = begin_formulas(loader, &routine->entry);
    routine->inputs = load_edges(loader, &writer, &plan->inputs);
    routine->assumption = pc_formulas_add(&writer, plan->assumption ? plan->assumption : pc_bool(plan->pool, true));
    writer = begin_formulas(loader, &routine->exit);
    routine->outputs = load_edges(loader, &writer, &plan->main.results);
    routine->seed = -1;
    for (int i = 0; i < plan->symbols.count; i++) {
        if (plan->symbols.items[i].input >= 0)
            PC_PUSH(&loader->runner->arena, routine->axes, i);
        if (plan->symbols.items[i].is_seed)
            routine->seed = i;
    }
    loader->runner->needs_seed |= routine->seed >= 0;

    mark_all(loader, &plan->inputs, false);
    for (int i = 0; i < loader->runner->task_count - loader->first_task; i++)
        mark_all(loader, &loader->reads[i], true);
    mark_all(loader, &plan->main.results, true);
    for (int i = 0; i < plan->inputs.count; i++)
        routine->inputs[i].used = loader->marks[plan->inputs.items[i]->id];
}

static void load_updates(pc_loader *loader) {
    pc_routine *routine = loader->routine;
    const pc_plan *plan = routine->plan;
    routine->apart = -1;
    for (int i = 0; i < plan->symbols.count; i++)
        if (plan->symbols.items[i].is_apart)
            routine->apart = i;
    for (int i = 0; i < plan->inputs.count; i++)
        loader->marks[plan->inputs.items[i]->id] = i;
    for (int i = 0; i < plan->main.results.count; i++) {
        const pc_tensor *result = plan->main.results.items[i];
        int input = result->updates && loader->outputs[result->id] == i ? loader->marks[result->updates->id] : -1;
        if (input >= plan->inputs.count || (input >= 0 && plan->inputs.items[input] != result->updates))
            pc_fail(PRECAST_DAMAGED, "an output updates a tensor that is no input of its plan");
        PC_PUSH(&loader->runner->arena, routine->updated, input);
    }
}

static void check_places(const pc_runner *runner, const pc_plan *plan) {
    if (plan->inputs.count != runner->program->inputs.count ||
        plan->main.results.count != runner->program->outputs.count)
        pc_fail(PRECAST_DAMAGED, "a plan has other inputs or outputs than its engine");
    for (int i = 0; !runner->device && i < plan->tensors.count; i++)
        if (plan->tensors.items[i] && plan->tensors.items[i]->place == PC_ON_DEVICE)
            pc_fail(PRECAST_DAMAGED, "a plan for the CPU has a tensor on a device");
}

static int *filled(pc_arena *arena, int count, int value) {
    int *numbers = PC_ARRAY(arena, int, count);
    for (int i = 0; i < count; i++)
        numbers[i] = value;
    return numbers;
}

void pc_load_routine(pc_runner *runner, pc_routine *routine, pc_arena *scratch) {
    const pc_plan *plan = routine->plan;
    check_places(runner, plan);
    int steps = count_steps(&plan->main);
    pc_loader loader = {.runner = runner,
                        .routine = routine,
                        .scratch = scratch,
                        .reads = PC_ARRAY(scratch, pc_tensors, steps),
                        .writes = PC_ARRAY(scratch, pc_tensors, steps),
                        .first_task = runner->task_count,
                        .outputs = filled(scratch, plan->tensors.count, -1),
                        .writers = filled(scratch, plan->tensors.count, -1),
                        .marks = filled(scratch, plan->tensors.count, -1),
                        .locals = filled(scratch, plan->tensors.count, -1)};
    for (int i = plan->main.results.count; i-- > 0;)
        loader.outputs[plan->main.results.items[i]->id] = i;
    routine->definers = PC_ARRAY(&runner->arena, const pc_step *, plan->symbols.count);
    load_body(&loader, &routine->main, &plan->main, &plan->inputs);
    pc_load_taps(&loader);
    load_entry_and_exit(&loader);
    load_updates(&loader);
}
