/* No pass can know how large a product's results are. So the tensors that precision=fp16 has narrowed are checked as
 * they are stored, and the *wide* plan, which a run falls back on, gives them float32 again. That happens once the
 * weights are folded, so both plans have the same ones. */
#include <string.h>

#include "build/passes/maps.h"

static bool is_narrowed(const pc_tensor *tensor) {
    return tensor->dtype == PRECAST_FLOAT16 && tensor->model_dtype == PRECAST_FLOAT32;
}

/* ---- Checks ---- */

static bool has_output(const pc_node_info *node, const char *name) {
    for (int i = 0; name && i < node->outputs.count; i++)
        if (!strcmp(node->outputs.items[i], name))
            return true;
    return false;
}

/* A node with which `keep_fp32` would spare the tensor: its own, or for a mere conversion its reader's. */
static int node_to_blame(pc_pass *pass, const pc_step *writer, const pc_tensor *tensor) {
    for (int i = 0; i < writer->nodes.count; i++)
        if (has_output(&pass->plan->nodes.items[writer->nodes.items[i]], tensor->name))
            return writer->nodes.items[i];
    const pc_steps *readers = &pc_usage_of(pass, tensor)->readers;
    const pc_step *step = writer;
    for (int i = 0; !step->nodes.count && i < readers->count; i++)
        step = readers->items[i];
    return step->nodes.count ? step->nodes.items[step->nodes.count - 1] : 0;
}

static void check_stores(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    for (int i = 0; i < step->stores.count; i++) {
        pc_tensor *tensor = step->stores.items[i].tensor;
        if (is_narrowed(tensor))
            tensor->overflow_blame = 1 + node_to_blame(pass, step, tensor);
    }
}

/* ---- The wide plan ---- */

/* Kernels take operands of one type, or float32 with 16-bit weights. */
static bool has_kernel(const pc_step *step, pc_tensor *const *operands, int count) {
    if (count == 2 && operands[0]->dtype == PRECAST_FLOAT32 && operands[1]->storage == PC_CONSTANT)
        return true;
    bool any_half = false, any_wide = false;
    for (int i = 0; i < count; i++) {
        any_half |= pc_is_half(operands[i]->dtype);
        any_wide |= operands[i]->dtype == PRECAST_FLOAT32;
    }
    return pc_has_packed_weights(step) || !(any_half && any_wide);
}

static void widen_step(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    pc_tensor *operands[3];
    int count = pc_operand_tensors(pass, step, operands);
    if (!has_kernel(step, operands, count))
        pc_convert_operands(pass, step, PRECAST_FLOAT32, before);
    for (int i = 0; i < step->stores.count; i++)
        if (is_narrowed(step->stores.items[i].tensor))
            step->stores.items[i].tensor->dtype = PRECAST_FLOAT32;
}

void pc_guard_overflow(pc_pass *pass) {
    if (pass->options->precision != PC_FP16 || !pass->options->overflow_check)
        return;
    pc_index_usage(pass);
    if (pass->plan->wide)
        pc_edit_steps(pass, widen_step);
    else
        pc_each_step(pass, check_stores, NULL);
}
