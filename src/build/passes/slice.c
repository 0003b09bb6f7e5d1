/* Computes only the slice of a tensor that is read. Where a model keeps one token of its last layer, the
 * norms, products and attention that lead to it shrink to that token, step by step backwards. */
#include "build/passes/maps.h"

typedef struct slicing {
    pc_pass *pass;
    const pc_tensor *whole;
    pc_tensor *slice;
    pc_expr at[PRECAST_MAX_RANK]; /* by axis: the host index that all reads share, or NULL */
    bool seen;
} slicing;

static void note_read(void *user, pc_expr x) {
    slicing *s = user;
    if (x->op != PC_READ || x->value.i != s->whole->id)
        return;
    for (int axis = 0; axis < s->whole->shape.rank; axis++) {
        pc_expr index = x->args[axis + 1];
        /* Nothing but the tensor's own dim may be needed to know that the slice exists. */
        bool inside = pc_is_const(index) && pc_is_int(pc_within(index, s->whole->shape.dims[axis]), true);
        s->at[axis] = inside && (!s->seen || s->at[axis] == index) ? index : NULL;
    }
    s->seen = true;
}

/* The first axis longer than 1 of which only one index is read, or -1. */
static int sliced_axis(slicing *s) {
    const pc_usage *usage = pc_usage_of(s->pass, s->whole);
    if (pc_must_stay(s->pass, s->whole))
        return -1;
    for (int i = 0; i < usage->readers.count; i++) {
        if (pc_names_input(usage->readers.items[i], s->whole))
            return -1;
        pc_exprs exprs = pc_exprs_of(s->pass, usage->readers.items[i]);
        pc_visit(exprs.items, exprs.count, note_read, s);
    }
    for (int axis = 0; axis < s->whole->shape.rank; axis++)
        if (s->at[axis] && !pc_is_int(s->whole->shape.dims[axis], 1))
            return axis;
    return -1;
}

/* Restricts the step to the points where `index`, which is a variable or its last digit, is `value`. */
static bool restrict_domain(pc_pass *pass, pc_step *step, pc_expr index, pc_expr value) {
    pc_expr var = index->op == PC_MOD ? index->args[0] : index;
    if (var->op != PC_VAR)
        return false;
    int id = (int)var->value.i;
    pc_expr period = index->op == PC_MOD ? index->args[1] : var->args[0];
    pc_expr extent = pc_divide_exactly(var->args[0], period);
    bool free_axis = step->kind == PC_STEP_MAP || (step->kind == PC_STEP_MATMUL && id == PC_VAR_ROW) ||
                     (step->kind == PC_STEP_ATTENTION && id == PC_VAR_QUERY);
    if (!free_axis || !extent)
        return false;
    pc_expr values[PC_STEP_VARS] = {0};
    values[id] = pc_add(pc_mul(pc_var(id, extent), period), value);
    pc_operand operands[3];
    for (int i = 0, count = pc_operands(step, operands); i < count; i++)
        if (!pc_fits_operand(pass, &operands[i], pc_substitute(*operands[i].read, values, PC_STEP_VARS)))
            return false;
    pc_substitute_step(step, values, PC_STEP_VARS);
    step->domain.dims[id] = extent;
    return true;
}

static pc_expr read_slice(void *user, pc_expr x) {
    const slicing *s = user;
    if (x->op != PC_READ || x->value.i != s->whole->id)
        return x;
    pc_index index = pc_index_of_read(x);
    for (int axis = 0; axis < s->whole->shape.rank; axis++)
        if (s->slice->shape.dims[axis] != s->whole->shape.dims[axis])
            index.at[axis] = pc_int(x->pool, 0);
    return pc_access(s->pass, s->slice, index.at, x->args[0]);
}

static void narrow(pc_pass *pass, pc_step *step) {
    if (step->stores.count != 1 || step->kind == PC_STEP_SCATTER || step->stores.items[0].value->flags & PC_HAS_CHECK)
        return;
    pc_store *store = &step->stores.items[0];
    slicing s = {.pass = pass, .whole = store->tensor};
    int axis = sliced_axis(&s);
    if (axis < 0 || !restrict_domain(pass, step, store->index[axis], s.at[axis]))
        return;
    pc_shape shape = s.whole->shape;
    shape.dims[axis] = pc_int(pass->pool, 1);
    store->index[axis] = pc_int(pass->pool, 0);
    store->tensor = s.slice = pc_plan_tensor(pass->plan, s.whole->dtype, &shape);
    const pc_steps *readers = &pc_usage_of(pass, s.whole)->readers;
    for (int i = 0; i < readers->count; i++)
        pc_rewrite_step(readers->items[i], PC_HAS_TENSOR, read_slice, &s);
}

static void narrow_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    for (int i = block->steps.count - 1; i >= 0; i--)
        narrow(pass, block->steps.items[i]);
}

void pc_narrow_to_slices(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, narrow_block, NULL);
}
