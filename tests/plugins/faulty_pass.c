/* The linker puts this in place of the pass "epilogues". Wherever that has fused a node of the seventh layer
 * into a product, erf changes its sign. */
#include <string.h>

#include "build/passes/pass.h"

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
void __real_pc_fuse_epilogues(pc_pass *pass);
void __wrap_pc_fuse_epilogues(pc_pass *pass);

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
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
