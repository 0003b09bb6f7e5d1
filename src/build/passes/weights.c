/* The layout of a product's weights. */
#include "build/passes/maps.h"

static void lay_out(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (step->kind != PC_STEP_MATMUL || pc_has_packed_weights(step) || pc_is_fixed(pass, step))
        return;
    pc_expr b = step->matmul.b;
    const pc_tensor *weights = pc_tensor_of(pass->plan, b);
    pc_index at = pc_index_of_domain(&step->domain);
    pc_shape axes = PC_SHAPE(at.at[PC_VAR_COLUMN], pc_depth_var(step));
    if (pc_uses_var(b, PC_VAR_BATCH))
        axes = PC_SHAPE(at.at[PC_VAR_BATCH], at.at[PC_VAR_COLUMN], pc_depth_var(step));
    bool aligned;
    if (pc_usage_of(pass, weights)->fixed && !(b->flags & PC_HAS_SYMBOL) &&
        !pc_runs_along(pass, b, PC_VAR_DEPTH, &aligned))
        step->matmul.b = pc_materialize(pass, before, weights->dtype, b, &axes);
}

/* A device's kernels want each column's weights together. The CPU packs its own. */
void pc_lay_out_weights(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_edit_steps(pass, lay_out);
}
