/* Joins neighbouring axes of a flattened map wherever no index then needs a division. */
#include "build/passes/maps.h"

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

static void collapse(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind != PC_STEP_MAP)
        return;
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
