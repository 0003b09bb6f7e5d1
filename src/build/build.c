#include "base/log.h"
#include "build/builder.h"
#include "build/passes.h"
#include "eval/eval.h"
#include "format/names.h"
#include "ir/sources.h"

#include <string.h>

void pc_check_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total) {
    if (b->options->progress && !b->options->progress(b->options->progress_user, stage, done, total))
        pc_fail(PRECAST_CANCELLED, "the build was cancelled");
}

void pc_finish_compiling(const pc_builder *b, const pc_tactic *tactic) {
    while (!pc_await_kernels(b->compiler, tactic)) {
        int done = 0, queued = 0;
        pc_compiler_progress(b->compiler, &done, &queued);
        pc_check_progress(b, "compiling", done, queued);
    }
}

/* The work on one plan. */
typedef struct plan_job {
    pc_builder *builder;
    const pc_model *model;
    bool optimistic, assumed, wide;
    pc_plan *plan;
    struct pc_tuner *tuner;
    int passes_done;
    double stage_start;
} plan_job;

static void end_stage(plan_job *job, const char *stage) {
    pc_builder *b = job->builder;
    const char *kind = job->wide ? "wide" : job->assumed ? "fast" : "general";
    double now = pc_seconds();
    pc_log(b->options->log_level, PRECAST_LOG_VERBOSE, "%s plan: %s took %.0f ms", kind, stage,
           1e3 * (now - job->stage_start));
    job->stage_start = now;
    if (!b->options->dump)
        return;
    pc_text text = {.arena = b->arena};
    pc_print_plan(&text, job->plan);
    pc_check(pc_make_folders(b->options->dump, 0777));
    const char *path = pc_format(b->arena, "%s/%02d-%s-%s.txt", b->options->dump, b->dumps++, kind, stage);
    pc_check(pc_write_file(path, &(pc_bytes){(const uint8_t *)text.data, text.length}, 1, 0666, false));
}

static void after_pass(void *user, const char *name, const pc_plan *plan) {
    plan_job *job = user;
    (void)plan;
    end_stage(job, name);
    int total = 0;
    while (pc_pass_name(total))
        total++;
    job->passes_done++;
    pc_check_progress(job->builder, "optimising", PC_MIN(job->passes_done, total), total);
}

static const int64_t *const *usual_shapes(const pc_builder *b, const pc_graph *graph) {
    if (!b->setup->ranges)
        return NULL;
    const int64_t **shapes = PC_ARRAY(b->arena, const int64_t *, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const pc_tensor_range *range = pc_ranges_tensor(b->setup->ranges, graph->inputs.items[i].name);
        if (range && range->shape.known && range->shape.opt.count == graph->inputs.items[i].rank)
            shapes[i] = range->shape.opt.items;
    }
    return shapes;
}

static void lower(void *user) {
    plan_job *job = user;
    const pc_builder *b = job->builder;
    pc_eval_setup setup = {b->options->custom_ops.items,
                           b->options->custom_ops.count,
                           b->threads,
                           .visible = &b->options->visible,
                           .preparation = b->preparation,
                           .lacks_clusters = b->compiler && b->target.architecture < 90,
                           .usual_shapes = usual_shapes(b, job->model->graph)};
    pc_check_progress(b, "lowering", 0, 1);
    job->stage_start = pc_seconds();
    job->plan = pc_lower_model(b->arena, job->model, &setup, job->optimistic, &job->assumed);
    job->plan->wide = job->wide;
    end_stage(job, "lower");
}

/* An assumption can contradict the model, which the general plan then serves alone. If the model
 * itself is at fault, that plan says so. */
static bool try_lower(plan_job *job) {
    pc_status status = pc_catch(lower, job);
    precast_code code = precast_status_code(status);
    if (code == PRECAST_OUT_OF_MEMORY || code == PRECAST_CANCELLED || code == PRECAST_IO)
        pc_raise(status);
    precast_status_free(status);
    return code == PRECAST_OK;
}

static bool is_for_gpu(const pc_build_setup *setup) {
    return strcmp(setup->target, "cpu") != 0 && strcmp(setup->target, "mirror") != 0;
}

static void optimize(plan_job *job, pc_program *program, pc_table *folded) {
    pc_builder *b = job->builder;
    pc_optimize(job->plan, &(pc_pass_setup){.options = b->options,
                                            .has_device = strcmp(b->setup->target, "cpu") != 0,
                                            .has_fp8 = b->compiler && b->target.architecture >= 89,
                                            .has_wgmma = b->compiler && b->target.hopper,
                                            .is_first = program->plans.count == 0,
                                            .is_part = job->model->outer_names.count > 0,
                                            .threads = b->threads,
                                            .folded = folded,
                                            .after_pass = after_pass,
                                            .user = job});
    if (b->compiler) {
        job->tuner = pc_start_tuning(b, job->plan, program->plans.count == 0);
        end_stage(job, "offers");
    }
    PC_PUSH(b->arena, program->plans, job->plan);
}

static void gather_kernels(const pc_builder *b, pc_table *seen, pc_kernels *list, const pc_block *block) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        for (int j = 0; j < step->tactics.count; j++) {
            pc_finish_compiling(b, step->tactics.items[j]);
            pc_list_kernels(seen, list, step->tactics.items[j]);
        }
        pc_block *blocks[2];
        for (int j = 0, count = pc_step_blocks(step, blocks); j < count; j++)
            gather_kernels(b, seen, list, blocks[j]);
    }
}

static void add_kernels(const pc_builder *b, pc_table *seen, pc_program *program, const pc_plan *plan) {
    pc_kernels kernels = {0};
    gather_kernels(b, seen, &kernels, &plan->main);
    for (int i = 0; i < kernels.count; i++) {
        kernels.items[i]->index = program->kernels.count;
        PC_PUSH(b->arena, program->kernels, kernels.items[i]);
    }
}

static void finish_kernels(plan_job *job, pc_table *seen, pc_program *program) {
    if (!job->tuner)
        return;
    job->stage_start = pc_seconds();
    pc_finish_tuning(job->tuner);
    end_stage(job, "tactics");
    add_kernels(job->builder, seen, program, job->plan);
    end_stage(job, "kernels");
}

typedef struct model_job {
    pc_builder builder;
    const pc_model *model;
    pc_program *program;
} model_job;

/* Exporters leave sizes open that every request shares, such as an embedding's width, and programs read them. */
static void settle_output_shapes(pc_arena *arena, pc_program *program, const pc_plan *plan) {
    precast_port *ports = pc_copy(arena, program->outputs.items, (size_t)program->outputs.count * sizeof *ports);
    program->outputs.items = ports;
    for (int i = 0; i < program->outputs.count; i++) {
        const pc_shape *shape = &plan->main.results.items[i]->shape;
        for (int axis = 0; ports[i].kind == PRECAST_TENSOR && ports[i].rank == shape->rank && axis < shape->rank;
             axis++)
            if (ports[i].shape[axis] < 0 && pc_is_const(shape->dims[axis])) {
                ports[i].shape[axis] = shape->dims[axis]->value.i;
                ports[i].axis_names[axis] = NULL;
            }
    }
}

static bool checks_for_overflow(const pc_plan *plan) {
    for (int i = 0; plan && i < plan->tensors.count; i++)
        if (plan->tensors.items[i]->overflow_blame)
            return true;
    return false;
}

/* The other plans are made while the fast plan's kernels compile. */
static void build_plans(void *user) {
    model_job *job = user;
    pc_builder *b = &job->builder;
    pc_table folded = {.arena = b->arena}, seen = {.arena = b->arena};
    plan_job fast = {.builder = b, .model = job->model, .optimistic = true};
    plan_job general = {.builder = b, .model = job->model};
    pc_names names = pc_names_of(b->arena, job->model->graph);
    job->program->preparation = b->preparation = pc_preparation_create(b->arena);
    pc_add_sources(b->preparation, job->model->graph, &names.values);
    bool lowered = try_lower(&fast);
    if (lowered)
        optimize(&fast, job->program, &folded);
    /* A generator's own steps keep to the assumptions. */
    if (!lowered || (fast.assumed && !b->options->context_length)) {
        lower(&general);
        optimize(&general, job->program, &folded);
    }
    settle_output_shapes(b->arena, job->program, general.plan ? general.plan : fast.plan);
    plan_job wide = {.builder = b, .model = job->model, .optimistic = !general.plan, .wide = true};
    if (checks_for_overflow(fast.plan) || checks_for_overflow(general.plan)) {
        lower(&wide);
        optimize(&wide, job->program, &folded);
    }
    pc_start_preparation(b, job->program);
    finish_kernels(&fast, &seen, job->program);
    finish_kernels(&general, &seen, job->program);
    finish_kernels(&wide, &seen, job->program);
    pc_finish_preparation(b, job->program);
    add_kernels(b, &seen, job->program, job->program->preparation->plan);
    if (!b->preparation->source_count && !b->preparation->unread.count)
        job->program->preparation = NULL;
}

pc_program *pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup) {
    model_job job = {{.arena = arena, .setup = setup, .options = setup->options}, model, PC_NEW(arena, pc_program)};
    pc_builder *b = &job.builder;
    b->kernels.arena = b->wanted.arena = b->crowding.arena = arena;
    if (is_for_gpu(setup)) {
        pc_check(pc_target_find(setup->target, b->options->ptx, &b->target));
        if (setup->card.multiprocessors)
            b->target.multiprocessors = setup->card.multiprocessors;
        b->compiler = pc_compiler_create(arena, setup, &b->target);
    }
    *job.program = (pc_program){.target = b->compiler ? b->target.name : setup->target,
                                .ptx = b->target.ptx,
                                .inputs = model->graph->inputs,
                                .outputs = model->graph->outputs,
                                .metadata = model->metadata};
    pc_check(pc_threads_create(0, &b->threads));
    pc_status status = pc_catch(build_plans, &job);
    pc_threads_free(b->threads);
    if (b->compiler)
        pc_compiler_stop(b->compiler);
    pc_check(status);
    return job.program;
}
