/* The proof. A tensor is *batched* if one of its dims is batch * m and nothing else in its shape holds the
 * batch; the elements of row b then start `stride` apart. A step keeps rows apart if, at the points of its
 * domain that belong to row b, every access to a batched tensor is b strides past the same access at a batch
 * of 1, and nothing else depends on b or the batch. Accesses are in bounds at a batch of 1, so they stay in
 * row b. Whatever does not fit this form counts as dependent. */
#include "build/independent_rows.h"

#include "ir/kinds.h"

/* Two variables that no step uses: the row, and the position within it. */
enum { ROW_VAR = PC_STEP_VARS - 2, WITHIN_VAR = PC_STEP_VARS - 1 };

typedef struct proof {
    pc_plan *plan;
    pc_expr batch, one, row;
    pc_expr split[PRECAST_MAX_RANK]; /* what replaces the variables of the step at hand */
    bool has_row;                    /* that step's domain is batched */
    bool holds;
} proof;

static pc_expr at_batch(const proof *p, pc_expr x, pc_expr batch) {
    return pc_replace(x, p->batch, batch);
}

static bool is_free(const proof *p, pc_expr x) {
    return !pc_uses_var(x, ROW_VAR) && at_batch(p, x, p->one) == x;
}

/* The axis that holds the batch, or -1. */
static int batch_axis(proof *p, const pc_shape *shape) {
    int axis = -1;
    for (int i = 0; i < shape->rank; i++) {
        if (is_free(p, shape->dims[i]))
            continue;
        p->holds &= axis < 0 && pc_mul(p->batch, at_batch(p, shape->dims[i], p->one)) == shape->dims[i];
        axis = i;
    }
    return axis;
}

/* An offset into a tensor as it would be at a batch of 1. */
static pc_expr offset_in_row(proof *p, const pc_tensor *tensor, pc_expr offset) {
    int axis = batch_axis(p, &tensor->shape);
    if (axis < 0)
        return offset;
    pc_expr stride = at_batch(p, pc_shape_product(p->plan->pool, &tensor->shape, axis, tensor->shape.rank), p->one);
    pc_expr rest = pc_sub(offset, pc_mul(p->row, stride));
    pc_expr alone = at_batch(p, rest, p->one);
    /* Axes before the batch's move an access by whole batches of rows. */
    pc_expr outer = pc_sub(at_batch(p, rest, pc_int(p->plan->pool, 2)), alone);
    p->holds &= p->has_row && !pc_uses_var(rest, ROW_VAR) &&
                rest == pc_add(alone, pc_mul(pc_addi(p->batch, -1), outer)) &&
                (pc_is_int(outer, 0) || (axis > 0 && pc_divide_exactly(outer, stride)));
    return p->holds ? alone : offset;
}

static pc_expr load_in_row(void *user, pc_expr x) {
    proof *p = user;
    if (x->op != PC_LOAD)
        return x;
    const pc_tensor *tensor = pc_tensor_of(p->plan, x);
    return pc_load(p->plan, tensor, offset_in_row(p, tensor, x->args[1]), x->args[0]);
}

static pc_expr in_row(proof *p, pc_expr x) {
    return pc_rewrite(pc_substitute(x, p->split, PRECAST_MAX_RANK), PC_HAS_TENSOR, 0, load_in_row, p);
}

static void check_value(proof *p, pc_expr x) {
    bool same_in_every_row = is_free(p, in_row(p, x));
    p->holds &= same_in_every_row;
}

static void split_domain(proof *p, const pc_shape *domain) {
    int axis = batch_axis(p, domain);
    p->has_row = axis >= 0;
    for (int i = 0; i < PRECAST_MAX_RANK; i++)
        p->split[i] = NULL;
    if (axis >= 0) {
        pc_expr each = at_batch(p, domain->dims[axis], p->one);
        p->split[axis] = pc_add(pc_mul(p->row, each), pc_var(WITHIN_VAR, each));
    }
}

static void check_store(proof *p, const pc_store *store) {
    bool batched = batch_axis(p, &store->tensor->shape) >= 0;
    pc_expr offset = offset_in_row(p, store->tensor, in_row(p, store->offset));
    p->holds &= batched == p->has_row && is_free(p, offset);
    check_value(p, store->value);
    check_value(p, store->guard);
}

/* For the steps that work on each position of their tensors' first axis alone. */
static void check_leading(proof *p, const pc_tensors *tensors, int last_axis) {
    for (int i = 0; i < tensors->count; i++) {
        int axis = batch_axis(p, &tensors->items[i]->shape);
        p->holds &= axis <= last_axis;
    }
}

static void check_convolution(proof *p, const pc_step *step) {
    int images = batch_axis(p, &step->inputs.items[0]->shape);
    int weights = batch_axis(p, &step->inputs.items[1]->shape);
    p->holds &= images == (p->has_row ? 0 : -1) && weights < 0;
    for (int i = 0; i < step->conv.rank; i++) {
        check_value(p, step->conv.pads[i]);
        check_value(p, step->conv.output[i]);
    }
}

static void check_attention(proof *p, const pc_attention *attention) {
    pc_expr parts[] = {attention->q,        attention->k,         attention->v,       attention->score, attention->keys,
                       attention->features, attention->first_key, attention->end_key, attention->sink};
    for (int i = 0; i < PC_COUNT(parts); i++)
        if (parts[i])
            check_value(p, parts[i]);
    p->holds &= !attention->page;
}

/* A step that names its tensors by position may see the batch only if it keeps rows apart. */
static void check_positional(proof *p, const pc_step *step) {
    if (pc_kind_of(step)->keeps_rows) {
        check_leading(p, &step->inputs, 0);
        check_leading(p, &step->outputs, 0);
    } else if (pc_is_kernel(step) || step->kind == PC_STEP_FETCH) {
        check_leading(p, &step->inputs, -1);
    } else {
        p->holds = false;
    }
}

static void check_step(proof *p, const pc_step *step) {
    split_domain(p, &step->domain);
    for (int i = 0; i < step->stores.count; i++)
        check_store(p, &step->stores.items[i]);
    switch (step->kind) {
    case PC_STEP_MAP:
    case PC_STEP_COPY:
    case PC_STEP_SCATTER:
    case PC_STEP_REQUIRE:
        break;
    case PC_STEP_MATMUL:
        check_value(p, step->matmul.a);
        check_value(p, step->matmul.b);
        check_value(p, step->matmul.depth);
        break;
    case PC_STEP_CONV:
        check_convolution(p, step);
        break;
    case PC_STEP_ATTENTION:
        check_attention(p, &step->attention);
        break;
    default:
        check_positional(p, step);
    }
}

static bool all_lead_with_batch(proof *p, const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        if (tensor->storage == PC_BOXED || batch_axis(p, &tensor->shape) != 0 || tensor->shape.dims[0] != p->batch)
            return false;
    }
    return p->holds;
}

static void prove(void *user) {
    proof *p = user;
    p->one = pc_int(p->plan->pool, 1);
    p->row = pc_var(ROW_VAR, p->batch);
    p->holds = all_lead_with_batch(p, &p->plan->inputs) && all_lead_with_batch(p, &p->plan->main.results) &&
               is_free(p, p->plan->assumption);
    for (int i = 0; p->holds && i < p->plan->main.steps.count; i++)
        check_step(p, p->plan->main.steps.items[i]);
}

bool pc_rows_are_independent(pc_plan *plan) {
    const pc_shape *first = plan->inputs.count ? &plan->inputs.items[0]->shape : NULL;
    if (!first || !first->rank || first->dims[0]->op != PC_SYMBOL || first->dims[0]->lo > 1)
        return false;
    proof p = {plan, first->dims[0], .holds = true};
    pc_status status = pc_catch(prove, &p);
    if (status && precast_status_code(status) == PRECAST_OUT_OF_MEMORY)
        pc_raise(status);
    precast_status_free(status);
    return !status && p.holds;
}

static bool serves(const pc_plan *plan, const precast_tensor *inputs, pc_scalar *symbols) {
    for (int i = 0; i < plan->inputs.count; i++)
        if (inputs[i].rank != plan->inputs.items[i]->shape.rank)
            return false;
    for (int i = 0; i < plan->symbols.count; i++) {
        const pc_symbol_info *symbol = &plan->symbols.items[i];
        if (symbol->input < 0)
            continue;
        symbols[i].i = inputs[symbol->input].shape[symbol->axis];
        if (symbols[i].i < symbol->expr->lo || symbols[i].i > symbol->expr->hi)
            return false;
    }
    for (int i = 0; i < plan->inputs.count; i++)
        for (int axis = 0; axis < inputs[i].rank; axis++)
            if (pc_evaluate(plan->inputs.items[i]->shape.dims[axis], symbols).i != inputs[i].shape[axis])
                return false;
    return pc_evaluate(plan->assumption, symbols).i;
}

pc_status pc_can_batch(const pc_program *program, const precast_tensor *inputs, bool *can) {
    *can = false;
    if (!program->independent_rows)
        return NULL;
    const pc_plan *plan = program->plans.items[0];
    pc_scalar *symbols = pc_calloc((size_t)plan->symbols.count, sizeof *symbols);
    if (!symbols)
        return pc_out_of_memory();
    *can = serves(plan, inputs, symbols);
    pc_free(symbols);
    return NULL;
}
