/* The linker puts these in place of the pass "epilogues" and of the build. Wherever the pass has fused
 * a node of the seventh layer into a product, erf changes its sign. A tactic that `prefer_tactics` names launches
 * nothing. */
#include <string.h>

#include "build/build.h"
#include "build/passes/pass.h"

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
void __real_pc_fuse_epilogues(pc_pass *pass);
void __wrap_pc_fuse_epilogues(pc_pass *pass);
pc_program *__real_pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup);
pc_program *__wrap_pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup);

static pc_expr negate_erf(void *user, pc_expr x) {
    (void)user;
    return x->op == PC_ERF ? pc_neg(x) : x;
}

static void spoil(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind != PC_STEP_MATMUL || !strstr(pass->plan->nodes.items[step->nodes.items[0]].name, "layer.6/"))
        return;
    for (int i = 0; i < step->stores.count; i++)
        step->stores.items[i].value = pc_rewrite(step->stores.items[i].value, PC_HAS_ACC, 0, negate_erf, NULL);
}

void __wrap_pc_fuse_epilogues(pc_pass *pass) {
    __real_pc_fuse_epilogues(pass);
    pc_each_step(pass, spoil, NULL);
}

pc_program *__wrap_pc_build(pc_arena *arena, const pc_model *model, const pc_build_setup *setup) {
    pc_program *program = __real_pc_build(arena, model, setup);
    const pc_plan *plan = program->plans.items[0];
    for (int i = 0; i < plan->main.steps.count; i++) {
        const pc_step *step = plan->main.steps.items[i];
        for (int j = 0; j < step->tactics.count; j++)
            if (pc_matches_any(&setup->options->prefer_tactics, step->tactics.items[j]->name))
                step->tactics.items[j]->launches.items[0].grid[0] = pc_int(plan->pool, 0);
    }
    return program;
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
