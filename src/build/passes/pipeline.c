/* The order of the passes. */
#include <string.h>

#include "build/passes/pass.h"

typedef struct stage {
    const char *name;
    void (*run)(pc_pass *pass);
    bool optional;
} stage;

static void pin_visible(pc_pass *pass) {
    for (int i = 0; i < pass->plan->tensors.count; i++) {
        pc_tensor *tensor = pass->plan->tensors.items[i];
        tensor->pinned |= tensor->name && pc_matches_any(&pass->options->visible, tensor->name);
    }
}

static const stage stages[] = {
    {"pin", pin_visible},
    {"dead", pc_remove_dead},
    {"fold", pc_fold_constants},
    {"place", pc_place_steps},
    {"islands", pc_prune_islands, true},
    {"copies", pc_insert_copies},
    {"schedule", pc_schedule, true},
    {"segments", pc_cut_segments},
    {"finish", pc_finish_plan},
};

typedef struct job {
    pc_plan *plan;
    const pc_pass_setup *setup;
    const stage *stage;
} job;

static void run_stage(pc_arena *arena, void *user) {
    const job *j = user;
    j->stage->run(&(pc_pass){
        .plan = j->plan, .pool = j->plan->pool, .arena = arena, .setup = j->setup, .options = j->setup->options});
}

void pc_optimize(pc_plan *plan, const pc_pass_setup *setup) {
    plan->tf32 = setup->has_device && setup->options->precision != PC_FP32;
    for (int i = 0; i < PC_COUNT(stages); i++) {
        if (stages[i].optional && pc_matches_any(&setup->options->disable_passes, stages[i].name))
            continue;
        pc_check(pc_with_arena(run_stage, &(job){plan, setup, &stages[i]}));
        if (setup->after_pass)
            setup->after_pass(setup->user, stages[i].name, plan);
    }
}

static bool is_first_of_its_name(int position) {
    for (int i = 0; i < position; i++)
        if (!strcmp(stages[i].name, stages[position].name))
            return false;
    return true;
}

const char *pc_pass_name(int index) {
    for (int i = 0; i < PC_COUNT(stages); i++)
        if (stages[i].optional && is_first_of_its_name(i) && index-- == 0)
            return stages[i].name;
    return NULL;
}
