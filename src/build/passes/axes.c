/* Spares a flattened map divisions: joins neighbouring axes wherever no index then needs one, and on a device cuts a
 * reduction's variable into the digits that its indices take from it. */
#include "build/passes/maps.h"

enum { MAX_NESTING = 8 }; /* of reductions */

static void count_division(void *user, pc_expr x) {
    *(int *)user += (x->op == PC_DIV || x->op == PC_MOD) && x->type == PC_INT && x->vars;
}

static int divisions_in(pc_pass *pass, pc_step *step) {
    pc_exprs exprs = pc_exprs_of(pass, step);
    int count = 0;
    pc_visit(exprs.items, exprs.count, count_division, &count);
    return count;
}

/* The step with `axis` and the next as one, in `joined`, whose stores are its own. */
static void join_axes(const pc_step *step, int axis, pc_step *joined) {
    const pc_shape *domain = &step->domain;
    joined->domain.rank = domain->rank - 1;
    for (int i = 0; i < joined->domain.rank; i++)
        joined->domain.dims[i] =
            i == axis ? pc_mul(domain->dims[i], domain->dims[i + 1]) : domain->dims[i + (i > axis)];
    pc_index at = pc_index_of_domain(&joined->domain), values = {0};
    for (int i = 0; i < domain->rank; i++)
        values.at[i] = at.at[i - (i > axis)];
    pc_unravel(&PC_SHAPE(domain->dims[axis], domain->dims[axis + 1]), at.at[axis], values.at + axis);
    pc_substitute_step(joined, values.at, domain->rank);
}

/* A divisor of the reduction's length by which its body divides its variable, or NULL. */
static pc_expr digit_base(pc_pass *pass, pc_expr reduction) {
    pc_expr var = reduction->args[0];
    pc_exprs quotients = pc_find_all(pass, reduction->args[1], PC_DIV);
    for (int i = 0; i < quotients.count; i++) {
        pc_expr base = quotients.items[i]->args[1];
        if (quotients.items[i]->args[0] == var && pc_is_host(base) && base->lo >= 0 && base != var->args[0] &&
            pc_divide_exactly(var->args[0], base))
            return base;
    }
    return NULL;
}

static pc_expr cut_reduction(void *pass, pc_expr x) {
    pc_expr base = x->op == PC_REDUCE && x->nesting < MAX_NESTING ? digit_base(pass, x) : NULL;
    if (!base)
        return x;
    pc_op op = (pc_op)x->value.i;
    pc_expr high = pc_reduce_var(pc_divide_exactly(x->args[0]->args[0], base)), low = pc_reduce_var(base);
    pc_expr body = pc_substitute_var(x->args[1], (int)x->args[0]->value.i, pc_add(pc_mul(high, base), low));
    return cut_reduction(pass, pc_reduce(op, high, cut_reduction(pass, pc_reduce(op, low, body))));
}

static void collapse(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind != PC_STEP_MAP)
        return;
    if (step->place == PC_ON_DEVICE)
        pc_rewrite_step(step, PC_HAS_REDUCE, cut_reduction, pass);
    for (int axis = step->domain.rank - 2; axis >= 0; axis--) {
        uint64_t rows = pc_row_vars(pass, step);
        bool unit = pc_is_int(step->domain.dims[axis], 1) || pc_is_int(step->domain.dims[axis + 1], 1);
        if (!unit && !(rows & PC_VAR_BIT(axis)) != !(rows & PC_VAR_BIT(axis + 1)))
            continue;
        pc_step joined = *step;
        joined.stores.items = pc_copy(pass->arena, step->stores.items, (size_t)step->stores.count * sizeof(pc_store));
        join_axes(step, axis, &joined);
        if (!unit && divisions_in(pass, &joined) > divisions_in(pass, step))
            continue;
        step->domain = joined.domain;
        for (int i = 0; i < step->stores.count; i++)
            step->stores.items[i] = joined.stores.items[i];
    }
}

void pc_collapse_axes(pc_pass *pass) {
    pc_each_step(pass, collapse, NULL);
}
