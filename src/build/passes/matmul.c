/* The shape of a matmul step, and what its operands read. */
#include "build/passes/codes.h"

enum { SHALLOW_DEPTH = 4 };

/* ---- Simpler forms ---- */

/* A product over two or three coordinates is no work for tensor cores. As a map it fuses, and keeps its
 * precision. */
static void unroll(pc_pass *pass, pc_step *step) {
    pc_store *store = &step->stores.items[0];
    pc_expr term = pc_mul(step->matmul.a, step->matmul.b), sum = pc_like(term, 0);
    for (int64_t k = 0; k < step->matmul.depth->value.i; k++) {
        pc_expr next = pc_substitute_var(term, PC_VAR_DEPTH, pc_int(pass->pool, k));
        sum = k ? pc_add(sum, next) : next;
    }
    pc_index at = pc_index_of_domain(&store->tensor->shape);
    pc_index point = pc_reshape_index(pass->pool, &store->tensor->shape, at.at, &step->domain);
    store->value = pc_substitute(pc_replace(store->value, pc_acc(pass->pool, sum->type), sum), point.at, 3);
    for (int axis = 0; axis < store->tensor->shape.rank; axis++)
        store->index[axis] = at.at[axis];
    step->kind = PC_STEP_MAP;
    step->domain = store->tensor->shape;
}

/* Batches that share their right operand are just more rows. */
static void stack_batches(pc_pass *pass, pc_step *step) {
    pc_expr batches = step->domain.dims[PC_VAR_BATCH], rows = step->domain.dims[PC_VAR_ROW];
    if (pc_is_int(batches, 1) || pc_uses_var(step->matmul.b, PC_VAR_BATCH))
        return;
    pc_expr row = pc_var(PC_VAR_ROW, pc_mul(batches, rows)), values[2];
    pc_unravel(&PC_SHAPE(batches, rows), row, values);
    pc_operand_slot operands[3];
    pc_operands(step, operands);
    if (!pc_fits_operand(pass, &operands[0], pc_substitute(step->matmul.a, values, 2)))
        return;
    pc_substitute_step(step, values, 2);
    step->domain.dims[PC_VAR_BATCH] = pc_int(pass->pool, 1);
    step->domain.dims[PC_VAR_ROW] = pc_mul(batches, rows);
}

static void simplify(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind != PC_STEP_MATMUL)
        return;
    if (pc_is_const(step->matmul.depth) && step->matmul.depth->value.i <= SHALLOW_DEPTH &&
        pc_stores_in_order(pass, step))
        unroll(pass, step);
    else
        stack_batches(pass, step);
}

void pc_simplify_matmuls(pc_pass *pass) {
    pc_each_step(pass, simplify, NULL);
}

/* ---- Views as strides ---- */

/* Whether a kernel reads `through` as fast as it would the copy. */
static bool is_as_fast(const pc_pass *pass, const pc_step *step, const pc_operand_slot *operand, pc_expr through) {
    /* A device cannot transpose 8-bit codes as it loads them. */
    bool either_way = step->kind == PC_STEP_MATMUL && !(pass->setup->has_device && pc_multiplies_codes(pass, step));
    bool aligned = false, copy_aligned = false;
    if (!pc_runs_along(pass, through, operand->inner, &aligned) &&
        !(either_way && pc_runs_along(pass, through, operand->outer, &aligned)))
        return false;
    if (!pc_runs_along(pass, *operand->read, operand->inner, &copy_aligned))
        pc_runs_along(pass, *operand->read, operand->outer, &copy_aligned);
    return aligned || !copy_aligned || !pass->setup->has_device;
}

static bool see_through_view(pc_pass *pass, pc_step *step, const pc_operand_slot *operand) {
    const pc_tensor *tensor = pc_tensor_of(pass->plan, *operand->read);
    const pc_step *view = pc_usage_of(pass, tensor)->writer;
    if (!pc_is_view(view) || tensor->pinned || !pc_may_fuse(pass, step, view))
        return false;
    pc_expr read = *operand->read,
            through = pc_substitute(view->stores.items[0].value, read->args + 1, read->count - 1);
    if (!pc_fits_operand(pass, operand, through) || pc_tensor_of(pass->plan, through)->dtype != tensor->dtype ||
        !is_as_fast(pass, step, operand, through))
        return false;
    *operand->read = through;
    pc_add_nodes(pass, step, view);
    return true;
}

static void stride_operands(pc_pass *pass, pc_step *step, void *user) {
    const bool *fixed_only = user;
    pc_operand_slot operands[3];
    int count = pc_operands(step, operands);
    for (int i = 0; i < count; i++) {
        bool more = !*fixed_only || pc_usage_of(pass, pc_tensor_of(pass->plan, *operands[i].read))->fixed;
        while (more)
            more = see_through_view(pass, step, &operands[i]);
    }
}

void pc_stride_operands(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_step(pass, stride_operands, &(bool){false});
}

/* Before precision is chosen, so that a weight which is also a table is converted once. */
void pc_stride_weights(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_step(pass, stride_operands, &(bool){true});
}
