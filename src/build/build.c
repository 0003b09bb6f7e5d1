#include "base/log.h"
#include "build/builder.h"
#include "build/passes.h"
#include "eval/eval.h"

#include <string.h>

bool pc_report_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total) {
    return !b->options->progress || b->options->progress(b->options->progress_user, stage, done, total);
}

void pc_check_progress(const pc_builder *b, const char *stage, int64_t done, int64_t total) {
    if (!pc_report_progress(b, stage, done, total))
        pc_fail(PRECAST_CANCELLED, "the build was cancelled");
}

/* The work on one plan. */
typedef struct plan_job {
    pc_builder *builder;
    const pc_model *model;
    bool optimistic, assumed;
    pc_plan *plan;
    int passes_done;
    double stage_start;
} plan_job;

static void end_stage(plan_job *job, const char *stage) {
    pc_builder *b = job->builder;
    const char *kind = job->assumed ? "fast" : "general";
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

static void lower(void *user) {
    plan_job *job = user;
    const pc_builder *b = job->builder;
    pc_eval_setup setup = {b->options->custom_ops.items, b->options->custom_ops.count, b->threads};
    pc_check_progress(b, "lowering", 0, 1);
    job->stage_start = pc_seconds();
    job->plan = pc_lower_model(b->arena, job->model, &setup, job->optimistic, &job->assumed);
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

static void finish_plan(plan_job *job, pc_program *program, pc_table *folded) {
    pc_builder *b = job->builder;
    pc_optimize(job->plan, &(pc_pass_setup){.options = b->options,
                                            .has_device = strcmp(b->setup->target, "cpu") != 0,
                                            .threads = b->threads,
                                            .folded = folded,
                                            .after_pass = after_pass,
                                            .user = job});
    if (is_for_gpu(b->setup)) {
        pc_choose_tactics(b, job->plan, program->plans.count == 0);
        end_stage(job, "tactics");
    }
    PC_PUSH(b->arena, program->plans, job->plan);
}

static void list_block_kernels(pc_table *seen, pc_kernels *list, const pc_block *block) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        for (int j = 0; j < step->tactics.count; j++)
            pc_list_kernels(seen, list, step->tactics.items[j]);
        pc_block *blocks[2];
        for (int j = 0, count = pc_step_blocks(step, blocks); j < count; j++)
            list_block_kernels(seen, list, blocks[j]);
    }
}

static void gather_kernels(pc_builder *b, pc_program *program) {
    pc_table seen = {.arena = b->arena};
    pc_kernels kernels = {0};
    for (int i = 0; i < program->plans.count; i++)
        list_block_kernels(&seen, &kernels, &program->plans.items[i]->main);
    pc_compile_kernels(b, kernels);
    for (int i = 0; i < kernels.count; i++) {
        kernels.items[i]->index = i;
        PC_PUSH(b->arena, program->kernels, kernels.items[i]);
    }
}

static void free_threads(void *threads) {
    pc_threads_free(threads);
}

pc_program *pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup) {
    pc_builder b = {.arena = arena, .setup = setup, .options = setup->options};
    b.kernels.arena = b.wanted.arena = arena;
    pc_check(pc_threads_create(0, &b.threads));
    pc_defer(arena, free_threads, b.threads);
    if (is_for_gpu(setup))
        pc_check(pc_target_find(setup->target, b.options->ptx, &b.target));

    pc_program *program = PC_NEW(arena, pc_program);
    *program = (pc_program){.target = is_for_gpu(setup) ? b.target.name : setup->target,
                            .ptx = b.target.ptx,
                            .inputs = model->graph->inputs,
                            .outputs = model->graph->outputs,
                            .metadata = model->metadata};
    pc_table folded = {.arena = arena};
    plan_job fast = {.builder = &b, .model = model, .optimistic = true}, general = {.builder = &b, .model = model};
    bool lowered = try_lower(&fast);
    if (lowered)
        finish_plan(&fast, program, &folded);
    if (!lowered || fast.assumed) {
        lower(&general);
        finish_plan(&general, program, &folded);
    }
    gather_kernels(&b, program);
    return program;
}
