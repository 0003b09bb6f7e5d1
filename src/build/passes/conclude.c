#include "build/passes/conclude.h"

#include <string.h>

#include "backend/cpu/cpu.h"
#include "build/passes/maps.h"
#include "ir/preparation.h"

enum {
    ROW_TERMS = 2048,   /* a long reduction is cut into rows of this length, which run side by side */
    EXPANDED_DEPTH = 48 /* a tensor whose definition is deeper is stored */
};

typedef struct inquiry {
    pc_pass *pass;
    pc_table stores; /* by tensor id: its definition over constants alone */
} inquiry;

/* A new constant of `value`, which is over the variables of `shape`. */
static pc_tensor *fold_map(pc_pass *pass, precast_dtype dtype, const pc_shape *shape, pc_expr value) {
    pc_steps steps = {0};
    pc_tensor *tensor = pc_new_map(pass, &steps, dtype, shape, value);
    pc_fold_step(pass->plan, steps.items[0], pass->setup->threads);
    return tensor;
}

static precast_dtype dtype_for(pc_expr x) {
    static const precast_dtype dtypes[] = {PRECAST_BOOL, PRECAST_INT64, PRECAST_FLOAT32, PRECAST_FLOAT64};
    return dtypes[x->type];
}

/* ---- Tensors that are not folded yet ---- */

static pc_expr over_constants(void *user, pc_expr x);
static const pc_store *definition_of(inquiry *q, pc_tensor *tensor);

static pc_tensor *as_constant(inquiry *q, pc_tensor *tensor) {
    if (!tensor || tensor->storage == PC_CONSTANT)
        return tensor;
    return fold_map(q->pass, tensor->dtype, &tensor->shape, definition_of(q, tensor)->value);
}

static pc_expr read_constant(void *user, pc_expr x) {
    inquiry *q = user;
    return x->op == PC_READ
               ? pc_access(q->pass, as_constant(q, pc_tensor_of(q->pass->plan, x)), x->args + 1, x->args[0])
               : x;
}

/* Folds a copy of the tensor's writer, and gives the copy's tensor. */
static pc_tensor *fold_copy(inquiry *q, const pc_tensor *tensor, const pc_step *writer) {
    pc_plan *plan = q->pass->plan;
    pc_step *step = pc_step_clone(plan, writer);
    pc_rewrite_step(step, PC_HAS_TENSOR, step->kind == PC_STEP_MAP ? over_constants : read_constant, q);
    for (int i = 0; i < step->inputs.count; i++)
        step->inputs.items[i] = as_constant(q, step->inputs.items[i]);
    pc_tensor *wanted = NULL;
    pc_tensors writes = pc_step_writes(q->pass->arena, writer);
    for (int i = 0; i < writes.count; i++) {
        pc_tensor *copy = pc_plan_tensor(plan, writes.items[i]->dtype, &writes.items[i]->shape);
        for (int j = 0; j < step->stores.count; j++)
            step->stores.items[j].tensor =
                step->stores.items[j].tensor == writes.items[i] ? copy : step->stores.items[j].tensor;
        for (int j = 0; j < step->outputs.count; j++)
            step->outputs.items[j] = step->outputs.items[j] == writes.items[i] ? copy : step->outputs.items[j];
        wanted = writes.items[i] == tensor ? copy : wanted;
    }
    pc_fold_step(plan, step, q->pass->setup->threads);
    return wanted;
}

/* Elementwise work is seen through, so that asking about a scaled or transposed weight stores nothing. */
static const pc_store *definition_of(inquiry *q, pc_tensor *tensor) {
    pc_pass *pass = q->pass;
    pc_store *store = pc_table_get(&q->stores, &tensor->id, sizeof tensor->id);
    if (store)
        return store;
    const pc_usage *usage = pc_usage_of(pass, tensor);
    if (!usage->fixed || !usage->writer)
        pc_fail(PRECAST_INTERNAL, "a pass asks about the values of a tensor that only a run has");
    const pc_store *plain = pc_has_reductions(usage->writer) ? NULL : pc_plain_store(usage->writer);
    pc_expr value = plain ? pc_rewrite(plain->value, PC_HAS_TENSOR, 0, over_constants, q) : NULL;
    if (!value || value->depth > EXPANDED_DEPTH)
        value = pc_element(pass, fold_copy(q, tensor, usage->writer), pc_index_of_domain(&tensor->shape).at);
    store = pc_copy(pass->arena, &(pc_store){.tensor = tensor, .value = value}, sizeof *store);
    pc_table_put(&q->stores, &tensor->id, sizeof tensor->id, store);
    return store;
}

static pc_expr over_constants(void *user, pc_expr x) {
    inquiry *q = user;
    pc_tensor *tensor = x->op == PC_READ ? pc_tensor_of(q->pass->plan, x) : NULL;
    return tensor && tensor->storage != PC_CONSTANT ? pc_expand(q->pass, definition_of(q, tensor), x) : x;
}

/* ---- Reductions over a whole tensor ---- */

/* One result is one thread's work, so the terms of such a reduction are first reduced to a tensor of rows. */
static pc_expr spread_reduction(void *user, pc_expr x) {
    pc_pass *pass = user;
    if (x->op != PC_REDUCE || x->vars)
        return x;
    pc_op op = (pc_op)x->value.i;
    pc_expr var = x->args[0], body = x->args[1], rows = var->args[0];
    if (body->flags & PC_HAS_REDUCE) {
        body = pc_substitute_var(body, (int)var->value.i, pc_var(0, rows));
    } else if (rows->value.i > ROW_TERMS) {
        rows = pc_ceil_divi(rows, ROW_TERMS);
        pc_expr k = pc_reduce_var(pc_int(pass->pool, ROW_TERMS)), at = pc_add(pc_muli(pc_var(0, rows), ROW_TERMS), k);
        pc_expr inside = pc_lt(at, var->args[0]);
        pc_expr term = pc_substitute_var(body, (int)var->value.i, pc_select(inside, at, pc_like(at, 0)));
        body =
            pc_reduce(op, k, pc_select(inside, term, pc_const(pass->pool, x->type, pc_reduce_identity(op, x->type))));
    } else {
        return x;
    }
    pc_tensor *partial = fold_map(pass, dtype_for(x), &PC_SHAPE(rows), body);
    pc_expr row = pc_reduce_var(rows);
    return pc_reduce(op, row, pc_element(pass, partial, &row));
}

static pc_tensor *evaluate(pc_pass *pass, pc_expr x) {
    inquiry q = {pass, {.arena = pass->arena}};
    x = pc_rewrite(x, PC_HAS_TENSOR, 0, over_constants, &q);
    x = pc_rewrite(x, PC_HAS_REDUCE, 0, spread_reduction, pass);
    return fold_map(pass, dtype_for(x), &(pc_shape){0}, x);
}

pc_scalar pc_measure(pc_pass *pass, pc_expr x) {
    const pc_tensor *result = evaluate(pass, x);
    return pc_load_scalar(result->dtype, pc_glance(result), 0);
}

bool pc_conclude(pc_pass *pass, pc_expr condition, const char *claim) {
    const pc_tensor *result = evaluate(pass, condition);
    bool holds = pc_load_scalar(result->dtype, pc_glance(result), 0).i;
    if (holds && result->weight)
        result->weight->claim = pc_copy_text(pass->plan->arena, claim, strlen(claim));
    return holds;
}

pc_expr pc_all(pc_pass *pass, const pc_tensor *tensor, pc_expr (*test)(void *user, pc_expr element), void *user) {
    pc_expr offset = pc_reduce_var(pc_shape_elements(pass->pool, &tensor->shape)), index[PRECAST_MAX_RANK];
    pc_unravel(&tensor->shape, offset, index);
    return pc_reduce(PC_AND, offset, test(user, pc_element(pass, tensor, index)));
}
