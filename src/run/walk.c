/* Running a body stage by stage, with its ifs. */
#include "run/loop.h"

static pc_datum *datums_of(const precast_context *context, const pc_stage *stage) {
    return &context->frame->datums[stage->first_datum];
}

static pc_status run_copy(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    pc_datum *datum = datums_of(context, stage);
    *datum = pc_datum_read(context, step->inputs.items[0]);
    return pc_datum_write(context, step, step->outputs.items[0], datum);
}

/* ---- If ---- */

const pc_body *pc_taken_branch(const precast_context *context, const pc_stage *stage) {
    const pc_frame *frame = context->frame;
    (void)pc_formulas_update(&stage->formulas, frame->symbols, frame->registers);
    return stage->bodies[frame->registers[stage->tasks->condition].i ? 0 : 1];
}

static pc_status run_if(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    const pc_body *body = pc_taken_branch(context, stage);
    PC_TRY(pc_run_body(context, body));
    pc_datum *results = datums_of(context, stage);
    for (int i = 0; i < step->outputs.count; i++)
        results[i] = pc_datum_read(context, body->block->results.items[i]);
    pc_release_tensors(context->frame, &body->releases);
    return pc_datums_write(context, step, &step->outputs, results);
}

/* ---- Bodies ---- */

static pc_status run_directed(precast_context *context, const pc_stage *stage) {
    switch (stage->kind) {
    case PC_STEP_REQUIRE:
        return pc_run_requirements(context, stage);
    case PC_STEP_FETCH:
        return pc_run_fetches(context, stage);
    case PC_STEP_COPY:
        return run_copy(context, stage);
    case PC_STEP_IF:
        return run_if(context, stage);
    case PC_STEP_LOOP:
        return pc_run_loop(context, stage);
    case PC_STEP_LATE:
        return pc_run_late(context, stage);
    default:
        return pc_run_custom(context, stage);
    }
}

static pc_status run_timed(precast_context *context, const pc_stage *stage) {
    if (!context->profiler || stage->bodies[0] || stage->kind == PC_STEP_REQUIRE)
        return run_directed(context, stage);
    double start = pc_seconds();
    PC_TRY(run_directed(context, stage));
    PC_TRY(pc_context_wait(context));
    pc_profile_stage(context, stage, 1e6 * (pc_seconds() - start));
    return NULL;
}

static pc_status run_stage(precast_context *context, const pc_stage *stage) {
    if (stage->kind == PC_STEP_MAP)
        return pc_run_segment(context, stage);
    if (stage->kind == PC_STEP_FETCH && context->rehearsing) {
        pc_rehearse_condition(context, stage->tasks->step);
        return NULL;
    }
    if (context->hooked)
        PC_TRY(pc_show_stage(context, stage, PRECAST_HOOK_INPUT));
    PC_TRY(run_timed(context, stage));
    return context->hooked ? pc_show_stage(context, stage, PRECAST_HOOK_OUTPUT) : NULL;
}

pc_status pc_run_body(precast_context *context, const pc_body *body) {
    for (int i = 0; i < body->stages.count; i++) {
        const pc_stage *stage = &body->stages.items[i];
        if (!context->rehearsing)
            PC_TRY(pc_check_cancelled(context));
        PC_TRY(run_stage(context, stage));
        pc_release_tensors(context->frame, &stage->releases);
    }
    return NULL;
}
