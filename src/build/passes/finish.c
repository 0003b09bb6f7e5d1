/* Leaves the plan as back ends take it: without unused tensors and symbols, flattened, and with a
 * storage class for every tensor. */
#include "build/passes/pass.h"

typedef struct numbering {
    pc_plan *plan;
    int *tensors, *symbols; /* by old number: first whether it is used, then its new number */
} numbering;

static void use_symbol(void *user, int index) {
    const numbering *n = user;
    n->symbols[index] = true;
}

static void use_tensors(numbering *n, const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        if (!tensor || n->tensors[tensor->id])
            continue;
        n->tensors[tensor->id] = true;
        for (int axis = 0; axis < tensor->shape.rank; axis++)
            pc_each_symbol(tensor->shape.dims[axis], use_symbol, n);
    }
}

static void use_step(pc_pass *pass, pc_step *step, void *user) {
    numbering *n = user;
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step), writes = pc_step_writes(pass->arena, step);
    use_tensors(n, &reads);
    use_tensors(n, &writes);
    pc_exprs exprs = pc_exprs_of(pass, step);
    for (int i = 0; i < exprs.count; i++)
        pc_each_symbol(exprs.items[i], use_symbol, n);
    for (int i = 0; i < step->symbols.count; i++)
        pc_each_symbol(step->symbols.items[i], use_symbol, n);
    if (step->kind == PC_STEP_LOOP) {
        use_tensors(n, &step->loop.parameters);
        pc_each_symbol(step->loop.iteration, use_symbol, n);
    }
}

static void use_results(pc_pass *pass, pc_block *block, void *user) {
    (void)pass;
    use_tensors(user, &block->results);
}

static pc_expr renumber(void *user, pc_expr x) {
    const numbering *n = user;
    if (x->op == PC_SYMBOL)
        return pc_symbol(x->pool, n->symbols[x->value.i], x->type, x->lo, x->hi);
    if (x->op != PC_LOAD)
        return x;
    pc_tensor opaque = *n->plan->tensors.items[n->tensors[x->value.i]];
    opaque.storage = PC_LOCAL; /* an operand stays a load even where its value is known */
    return pc_load(n->plan, &opaque, x->args[1], x->args[0]);
}

static pc_expr renumbered(numbering *n, pc_expr x) {
    return x ? pc_rewrite(x, PC_HAS_SYMBOL, 0, renumber, n) : NULL;
}

static void renumber_step(pc_pass *pass, pc_step *step, void *user) {
    (void)pass;
    pc_rewrite_step(step, PC_HAS_SYMBOL | PC_HAS_TENSOR, renumber, user);
    for (int i = 0; i < step->symbols.count; i++)
        step->symbols.items[i] = renumbered(user, step->symbols.items[i]);
    if (step->kind == PC_STEP_LOOP)
        step->loop.iteration = renumbered(user, step->loop.iteration);
}

static void drop_unused(pc_pass *pass) {
    pc_plan *plan = pass->plan;
    numbering n = {.plan = plan,
                   .tensors = PC_ARRAY(pass->arena, int, plan->tensors.count),
                   .symbols = PC_ARRAY(pass->arena, int, plan->symbols.count)};
    use_tensors(&n, &plan->inputs);
    pc_each_symbol(plan->assumption, use_symbol, &n);
    pc_each_step(pass, use_step, &n);
    pc_each_block(pass, use_results, &n);

    int kept = 0;
    for (int i = 0; i < plan->symbols.count; i++) {
        if (n.symbols[i] || plan->symbols.items[i].input >= 0) {
            n.symbols[i] = kept;
            plan->symbols.items[kept++] = plan->symbols.items[i];
        }
    }
    plan->symbols.count = kept;
    for (int i = 0; i < plan->symbols.count; i++)
        plan->symbols.items[i].expr = renumbered(&n, plan->symbols.items[i].expr);
    plan->assumption = renumbered(&n, plan->assumption);

    kept = 0;
    for (int i = 0; i < plan->tensors.count; i++) {
        pc_tensor *tensor = plan->tensors.items[i];
        if (!n.tensors[i])
            continue;
        n.tensors[i] = tensor->id = kept;
        plan->tensors.items[kept++] = tensor;
        for (int axis = 0; axis < tensor->shape.rank; axis++)
            tensor->shape.dims[axis] = renumbered(&n, tensor->shape.dims[axis]);
    }
    plan->tensors.count = kept;
    pc_each_step(pass, renumber_step, &n);
}

static void flatten(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    pc_step_flatten(pass->plan, step);
}

void pc_flatten_steps(pc_pass *pass) {
    pc_each_step(pass, flatten, NULL);
}

static bool stays_in_segment(const pc_usage *usage) {
    if (usage->result || !usage->writer || !pc_is_kernel(usage->writer))
        return false;
    for (int i = 0; i < usage->readers.count; i++)
        if (usage->readers.items[i]->segment != usage->writer->segment)
            return false;
    return true;
}

void pc_finish_plan(pc_pass *pass) {
    drop_unused(pass);
    pc_index_usage(pass);
    for (int i = 0; i < pass->plan->tensors.count; i++) {
        pc_tensor *tensor = pass->plan->tensors.items[i];
        if (tensor->storage == PC_LOCAL && !stays_in_segment(pc_usage_of(pass, tensor)))
            tensor->storage = PC_LASTING;
    }
}
