/* Rewrites that make new weights: scales folded in, and sibling products merged. */
#include "build/passes/maps.h"

enum { MAX_SIBLINGS = 8, COLUMN_ALIGNMENT = 8 };

static void store_with_bias(pc_pass *pass, pc_step *step, pc_expr bias, pc_steps *steps) {
    pc_expr value = pc_acc(pass->pool, PC_F32);
    if (bias != pc_like(bias, 0))
        value = pc_add(value, pc_materialize(pass, steps, PRECAST_FLOAT32, bias, &PC_SHAPE(pc_column_var(step))));
    step->stores.items[0].value = value;
}

/* ---- Scales ---- */

static void scale_weights(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    const pc_tensor *weights = pc_weights_of(pass, step);
    pc_expr scale, shift;
    /* A factor common to all columns costs one multiplication, and could take weights out of a 16-bit range. */
    if (!weights || !pc_split_affine(pass, step->stores.items[0].value, &scale, &shift) || !scale->vars)
        return;
    if (step->kind == PC_STEP_MATMUL) {
        step->matmul.b = pc_materialize(pass, before, weights->dtype, pc_mul(step->matmul.b, scale),
                                        &PC_SHAPE(pc_depth_var(step), pc_column_var(step)));
    } else {
        pc_index at = pc_index_of_domain(&weights->shape);
        pc_expr value = pc_mul(pc_element(pass, weights, at.at), pc_substitute_var(scale, PC_VAR_COLUMN, at.at[0]));
        step->inputs.items[1] = pc_new_map(pass, before, weights->dtype, &weights->shape, value);
    }
    store_with_bias(pass, step, shift, before);
}

/* Batch norm, for one, becomes part of the weights and a bias. */
void pc_scale_weights(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, scale_weights);
}

/* ---- Siblings ---- */

typedef struct sibling {
    pc_step *step;
    pc_expr scale, shift;
} sibling;

typedef struct family {
    sibling members[MAX_SIBLINGS];
    int count;
} family;

static bool can_merge(pc_pass *pass, pc_step *step, sibling *s) {
    if (step->kind != PC_STEP_MATMUL || !pc_weights_of(pass, step) || !pc_stores_in_order(pass, step) ||
        pc_is_fixed(pass, step))
        return false;
    const pc_store *store = &step->stores.items[0];
    const pc_shape *shape = &store->tensor->shape;
    pc_expr columns = step->domain.dims[PC_VAR_COLUMN];
    s->step = step;
    return pc_is_const(columns) && columns->value.i > 0 && columns->value.i % COLUMN_ALIGNMENT == 0 && shape->rank &&
           shape->dims[shape->rank - 1] == columns && !pc_must_stay(pass, store->tensor) &&
           pc_split_affine(pass, store->value, &s->scale, &s->shift);
}

static pc_hash family_key(const pc_pass *pass, const pc_step *step) {
    const pc_tensor *output = step->stores.items[0].tensor;
    pc_hash key = {0};
    pc_hash_add_int(&key, step->matmul.a->id);
    pc_hash_add_int(&key, step->matmul.depth->id);
    pc_hash_add_int(&key, step->domain.dims[PC_VAR_BATCH]->id);
    pc_hash_add_int(&key, output->dtype);
    pc_hash_add_int(&key, pc_step_matches(pass, step, &pass->options->exclude_ops) != NULL);
    pc_hash_add_int(&key, pc_step_matches(pass, step, &pass->options->keep_fp32) != NULL);
    for (int axis = 0; axis + 1 < output->shape.rank; axis++)
        pc_hash_add_int(&key, output->shape.dims[axis]->id);
    return key;
}

/* `parts`, each over its own sibling's columns, side by side along `column`. */
static pc_expr side_by_side(const family *f, const pc_expr *parts, pc_expr column) {
    pc_expr joined = NULL;
    int64_t start = 0;
    for (int i = 0; i < f->count; i++) {
        pc_expr columns = f->members[i].step->domain.dims[PC_VAR_COLUMN], local = pc_addi(column, -start);
        pc_expr part = pc_under_guard(pc_substitute_var(parts[i], PC_VAR_COLUMN, local), pc_within(local, columns));
        joined = joined ? pc_select(pc_lt(local, pc_like(local, 0)), joined, part) : part;
        start += columns->value.i;
    }
    return joined;
}

static void merge_family(pc_pass *pass, const family *f, pc_steps *steps) {
    const pc_step *first = f->members[0].step;
    pc_expr weights[MAX_SIBLINGS], scales[MAX_SIBLINGS], shifts[MAX_SIBLINGS];
    int64_t columns = 0;
    pc_step *step = pc_step_clone(pass->plan, first);
    for (int i = 0; i < f->count; i++) {
        weights[i] = f->members[i].step->matmul.b;
        scales[i] = f->members[i].scale;
        shifts[i] = f->members[i].shift;
        columns += f->members[i].step->domain.dims[PC_VAR_COLUMN]->value.i;
        pc_add_nodes(pass, step, f->members[i].step);
    }
    step->domain.dims[PC_VAR_COLUMN] = pc_int(pass->pool, columns);
    pc_expr column = pc_column_var(step), scale = side_by_side(f, scales, column);
    step->matmul.b = pc_materialize(pass, steps, pc_tensor_of(pass->plan, weights[0])->dtype,
                                    side_by_side(f, weights, column), &PC_SHAPE(pc_depth_var(step), column));
    store_with_bias(pass, step, side_by_side(f, shifts, column), steps);
    pc_store *store = &step->stores.items[0];
    if (scale != pc_like(scale, 1)) {
        pc_expr acc = pc_acc(pass->pool, PC_F32),
                factor = pc_materialize(pass, steps, PRECAST_FLOAT32, scale, &PC_SHAPE(column));
        store->value = pc_replace(store->value, acc, pc_mul(acc, factor));
    }
    pc_shape shape = store->tensor->shape;
    int last = shape.rank - 1;
    shape.dims[last] = step->domain.dims[PC_VAR_COLUMN];
    store->tensor = pc_plan_tensor(pass->plan, store->tensor->dtype, &shape);
    pc_index index = pc_reshape_index(pass->pool, &step->domain, pc_index_of_domain(&step->domain).at, &shape);
    for (int axis = 0; axis < shape.rank; axis++)
        store->index[axis] = index.at[axis];
    PC_PUSH(pass->arena, *steps, step);

    int64_t start = 0;
    for (int i = 0; i < f->count; i++) {
        pc_step *member = f->members[i].step;
        pc_tensor *part = member->stores.items[0].tensor;
        pc_index at = pc_index_of_domain(&part->shape);
        at.at[last] = pc_addi(at.at[last], start);
        pc_add_map(pass, steps, part, pc_element(pass, store->tensor, at.at));
        start += part->shape.dims[last]->value.i;
        member->stores.count = 0;
    }
}

static void merge_in_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    family **starting = PC_ARRAY(pass->arena, family *, block->steps.count);
    pc_table families = {.arena = pass->arena};
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        sibling s;
        if (pc_is_fixed(pass, step)) {
            /* A later sibling's weights must be ready where the first one stands. */
            PC_PUSH(pass->arena, steps, step);
            block->steps.items[i] = NULL;
        } else if (can_merge(pass, step, &s)) {
            pc_hash key = family_key(pass, step);
            family *f = pc_table_get(&families, &key, sizeof key);
            if (!f || f->count == MAX_SIBLINGS) {
                f = starting[i] = PC_NEW(pass->arena, family);
                pc_table_put(&families, &key, sizeof key, f);
            }
            f->members[f->count++] = s;
        }
    }
    for (int i = 0; i < block->steps.count; i++) {
        if (starting[i] && starting[i]->count > 1)
            merge_family(pass, starting[i], &steps);
        PC_PUSH(pass->arena, steps, block->steps.items[i]);
    }
    pc_set_steps(pass, block, &steps);
}

/* Products of one input with several weights become one product; their outputs become its slices. */
void pc_merge_matmuls(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, merge_in_block, NULL);
}
