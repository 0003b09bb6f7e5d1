/* The order of the passes. */
#include <string.h>

#include "build/passes/codes.h"
#include "build/passes/loop.h"
#include "build/passes/pass.h"
#include "build/passes/pitch.h"
#include "build/passes/spatial.h"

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
    {"fold", pc_fold_small_constants},
    {"equalities", pc_round_equalities},
    {"common", pc_share_common, true},
    {"bounds", pc_bound_indices, true},
    /* These find their patterns while each operator is still a step of its own. */
    {"attention", pc_match_attention, true},
    {"pages", pc_attend_to_pages},
    {"borders", pc_fold_borders, true},
    {"dead", pc_remove_dead},
    {"upsampling", pc_find_hidden_infinities, true},
    {"matmuls", pc_simplify_matmuls, true},
    {"codes", pc_keep_codes, true},
    {"typed", pc_type_operands, true},
    {"dead", pc_remove_dead},
    {"common", pc_share_common, true},
    {"epilogues", pc_fuse_affine, true},
    {"roundings", pc_simplify_roundings, true},
    {"scales", pc_scale_weights, true},
    {"compose", pc_compose_matmuls, true},
    {"dead", pc_remove_dead},
    {"siblings", pc_merge_matmuls, true},
    {"contractions", pc_find_contractions, true},
    {"dead", pc_remove_dead},
    {"epilogues", pc_fuse_epilogues, true},
    {"convs", pc_rewrite_convs, true},
    {"dead", pc_remove_dead},
    {"inline", pc_inline_maps, true},
    /* These need to see through the maps, and make new ones. */
    {"scatters", pc_invert_scatters, true},
    {"loops", pc_rewrite_loops, true},
    {"dead", pc_remove_dead},
    {"conditions", pc_compute_conditions, true},
    {"slices", pc_narrow_to_slices, true},
    {"statistics", pc_separate_statistics, true},
    {"inline", pc_inline_maps, true},
    {"roundings", pc_simplify_roundings, true},
    {"common", pc_share_common, true},
    /* The tensors that are left are kept in memory: these decide how. */
    {"layout", pc_follow_layout, true},
    {"copies", pc_remove_copies, true},
    {"operands", pc_stride_weights, true},
    {"precision", pc_set_precision},
    {"operands", pc_stride_operands, true},
    {"dead", pc_remove_dead},
    {"filled", pc_find_filled_keys, true},
    {"stores", pc_add_stores, true},
    {"norms", pc_defer_norms, true},
    {"rescale", pc_rescale_sums, true},
    {"shuffles", pc_store_shuffled, true},
    {"upsampling", pc_fold_upsampling, true},
    {"separable", pc_separate_resampling, true},
    {"weights", pc_lay_out_weights, true},
    {"dead", pc_remove_dead},
    {"inline", pc_inline_constants, true},
    {"common", pc_share_common, true},
    {"fold", pc_fold_constants},
    {"overflow", pc_guard_overflow},
    {"order", pc_order_maps, true},
    {"merge", pc_merge_maps, true},
    {"roundings", pc_simplify_roundings, true},
    {"dead", pc_remove_dead},
    {"unroll", pc_unroll_loops, true},
    {"labels", pc_label_steps},
    {"patterns", pc_check_patterns},
    /* The steps are final: these decide where and when they run. */
    {"place", pc_place_steps},
    {"islands", pc_prune_islands, true},
    {"transfers", pc_insert_copies},
    {"schedule", pc_schedule, true},
    {"pitches", pc_align_pitches, true},
    {"segments", pc_cut_segments},
    {"updates", pc_update_in_place, true},
    {"concats", pc_store_in_parts, true},
    {"flatten", pc_flatten_steps},
    {"keys", pc_range_keys, true},
    {"axes", pc_collapse_axes, true},
    {"finish", pc_finish_plan},
};

typedef struct job {
    pc_plan *plan;
    const pc_pass_setup *setup;
    const stage *stage;
    double *room_to_fold;
} job;

static void run_stage(pc_arena *arena, void *user) {
    const job *j = user;
    j->stage->run(&(pc_pass){.plan = j->plan,
                             .pool = j->plan->pool,
                             .arena = arena,
                             .setup = j->setup,
                             .options = j->setup->options,
                             .room_to_fold = j->room_to_fold});
}

void pc_optimize(pc_plan *plan, const pc_pass_setup *setup) {
    plan->tf32 = setup->has_device && setup->options->precision != PC_FP32;
    double room_to_fold = pc_room_to_fold(plan);
    for (int i = 0; i < PC_COUNT(stages); i++) {
        if (stages[i].optional && pc_matches_any(&setup->options->disable_passes, stages[i].name))
            continue;
        pc_check(pc_with_arena(run_stage, &(job){plan, setup, &stages[i], &room_to_fold}));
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
