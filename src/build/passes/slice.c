/* Computes only the slice of a tensor that is read. Where a model keeps one token of its last layer, the
 * norms, products and attention that lead to it shrink to that token, step by step backwards. */
#include "build/passes/maps.h"

/* What the later steps read of a tensor. */
typedef struct demand {
    pc_expr at[PRECAST_MAX_RANK]; /* by axis: the constant index that all reads share, or NULL */
} demand;

typedef struct slicing {
    pc_pass *pass;
    demand **demands; /* by tensor id; NULL for one that is not read */
    const pc_tensor *whole;
    pc_tensor *slice;
} slicing;

/* With a NULL index, all of the tensor is needed. */
static void note_demand(slicing *s, const pc_tensor *tensor, const pc_expr *index) {
    bool first = !s->demands[tensor->id];
    if (first)
        s->demands[tensor->id] = PC_NEW(s->pass->arena, demand);
    pc_expr *at = s->demands[tensor->id]->at;
    for (int axis = 0; axis < tensor->shape.rank; axis++) {
        bool inside = index && pc_is_const(index[axis]) && index[axis]->value.i >= 0 &&
                      index[axis]->value.i < tensor->shape.dims[axis]->lo;
        at[axis] = inside && (first || at[axis] == index[axis]) ? index[axis] : NULL;
    }
}

static void note_read(void *user, pc_expr x) {
    slicing *s = user;
    if (x->op == PC_READ)
        note_demand(s, pc_tensor_of(s->pass->plan, x), x->args + 1);
}

/* The first axis longer than 1 of which only one index is read, or -1. */
static int sliced_axis(const slicing *s) {
    const demand *d = s->demands[s->whole->id];
    for (int axis = 0; d && !pc_must_stay(s->pass, s->whole) && axis < s->whole->shape.rank; axis++)
        if (d->at[axis] && !pc_is_int(s->whole->shape.dims[axis], 1))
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
    pc_operand_slot operands[3];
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

static void narrow(slicing *s, pc_step *step) {
    pc_pass *pass = s->pass;
    if (step->stores.count != 1 || step->kind == PC_STEP_SCATTER || step->stores.items[0].value->flags & PC_HAS_CHECK)
        return;
    pc_store *store = &step->stores.items[0];
    s->whole = store->tensor;
    int axis = sliced_axis(s);
    if (axis < 0 || !restrict_domain(pass, step, store->index[axis], s->demands[s->whole->id]->at[axis]))
        return;
    pc_shape shape = s->whole->shape;
    shape.dims[axis] = pc_int(pass->pool, 1);
    store->index[axis] = pc_int(pass->pool, 0);
    store->tensor = s->slice = pc_plan_tensor(pass->plan, s->whole->dtype, &shape);
    const pc_steps *readers = &pc_usage_of(pass, s->whole)->readers;
    for (int i = 0; i < readers->count; i++)
        pc_rewrite_step(readers->items[i], PC_HAS_TENSOR, read_slice, s);
}

static void narrow_block(slicing *s, pc_block *block) {
    for (int i = block->steps.count - 1; i >= 0; i--) {
        pc_step *step = block->steps.items[i];
        pc_block *nested[2];
        for (int j = 0, count = pc_step_blocks(step, nested); j < count; j++)
            narrow_block(s, nested[j]);
        narrow(s, step);
        pc_exprs exprs = pc_exprs_of(s->pass, step);
        pc_visit(exprs.items, exprs.count, note_read, s);
        for (int j = 0; j < step->inputs.count; j++)
            if (step->inputs.items[j])
                note_demand(s, step->inputs.items[j], NULL);
    }
}

void pc_narrow_to_slices(pc_pass *pass) {
    pc_index_usage(pass);
    narrow_block(&(slicing){.pass = pass, .demands = PC_ARRAY(pass->arena, demand *, pass->plan->tensors.count)},
                 &pass->plan->main);
}
