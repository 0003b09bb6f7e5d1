/* Interpolation along the innermost axis is done once for each row of the small image.
 *
 * As one map, a bilinear Resize gathers four single elements for each result. Apart, only the first step gathers, and
 * the second mixes whole rows of what that made. */
#include "build/passes/spatial.h"

typedef struct separation {
    pc_pass *pass;
    pc_step *step;
    pc_steps *before;
    int inner;
    pc_exprs values; /* of the maps that have been made */
    pc_tensors tensors;
} separation;

/* Those whose place along the innermost axis is computed. */
static pc_exprs gathers_in(const separation *s, pc_expr x) {
    pc_exprs reads = pc_find_all(s->pass, x, PC_READ), gathers = {0};
    for (int i = 0; i < reads.count; i++) {
        pc_expr read = reads.items[i], offset = pc_offset_of(s->pass, read), stride;
        if (pc_is_int(read->args[0], true) && !(offset->flags & PC_HAS_TENSOR) && pc_uses_var(offset, s->inner) &&
            !pc_linear(offset, s->inner, &stride, NULL))
            PC_PUSH(s->pass->arena, gathers, read);
    }
    return gathers;
}

static pc_tensor *tensor_of_rows(separation *s, const pc_shape *shape, pc_expr value) {
    for (int i = 0; i < s->values.count; i++)
        if (s->values.items[i] == value && pc_shape_equal(&s->tensors.items[i]->shape, shape))
            return s->tensors.items[i];
    pc_tensor *tensor = pc_plan_tensor(s->pass->plan, PRECAST_FLOAT32, shape);
    pc_add_nodes(s->pass, pc_add_map(s->pass, s->before, tensor, value), s->step);
    PC_PUSH(s->pass->arena, s->values, value);
    PC_PUSH(s->pass->arena, s->tensors, tensor);
    return tensor;
}

/* A read that stands for the sum, if that needs of the other resized axes only which row of the source it is in. */
static pc_expr read_of_rows(separation *s, pc_expr sum) {
    const pc_exprs gathers = gathers_in(s, sum);
    if (gathers.count < 2)
        return NULL;
    const pc_expr read = gathers.items[0];
    const pc_shape *source = &pc_tensor_of(s->pass->plan, read)->shape;
    pc_shape shape = s->step->domain;
    pc_index at = pc_index_of_domain(&shape);
    pc_expr value = sum, rest = sum;
    uint64_t resized = 0;
    for (int i = 0; i < source->rank; i++) {
        const pc_expr row = read->args[1 + i];
        if (row->op == PC_VAR || __builtin_popcountll(row->vars) != 1 || pc_uses_var(row, s->inner))
            continue;
        if (resized & row->vars)
            return NULL;
        const int axis = __builtin_ctzll(row->vars);
        resized |= row->vars;
        shape.dims[axis] = source->dims[i];
        at.at[axis] = row;
        value = pc_replace(value, row, pc_var(axis, source->dims[i]));
        rest = pc_replace(rest, row, pc_int(s->pass->pool, 0));
    }
    if (rest->vars & resized || 2 * pc_typical_elements(&shape) > pc_typical_elements(&s->step->domain))
        return NULL;
    return pc_element(s->pass, tensor_of_rows(s, &shape, value), at.at);
}

static void separate(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    enum { FEWEST_ELEMENTS = 1 << 18 }; /* that repay a launch */
    (void)after;
    pc_store *store = pc_plain_store(step);
    separation s = {pass, step, before, step->domain.rank - 1};
    if (!store || s.inner < 1 || store->value->flags & (PC_HAS_REDUCE | PC_HAS_CHECK) || pc_is_fixed(pass, step) ||
        pc_shape_elements(pass->pool, &step->domain)->hi < FEWEST_ELEMENTS || gathers_in(&s, store->value).count < 4)
        return;
    const pc_exprs sums = pc_find_all(pass, store->value, PC_ADD);
    for (int i = sums.count - 1; i >= 0; i--) {
        const pc_expr sum = sums.items[i];
        if (sum->type != PC_F32 || pc_replace(store->value, sum, pc_acc(pass->pool, PC_F32)) == store->value)
            continue;
        const pc_expr read = read_of_rows(&s, sum);
        store->value = read ? pc_replace(store->value, sum, read) : store->value;
    }
}

void pc_separate_resampling(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_edit_steps(pass, separate);
}
