/* Every kind of test becomes "key <= bound" on integers, so that the step's kernels have one case. A feature's *key*
 * is an integer that orders as the feature does. NaN has the greatest key; a feature whose NaNs must go the other way
 * at some split gets a second column of keys, in which NaN has the least. */
#include "ops/forest.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_TREE_DEPTH = 2000 };

typedef struct visit {
    enum { UNSEEN, OPEN, DONE } state;
    pc_branch lowered;
    int64_t target; /* covers those of its leaves */
} visit;

typedef struct column {
    int64_t feature, nan_key;
} column;

typedef struct node {
    int64_t column, bound, next[2];
} node;

typedef struct compiler {
    pc_lower *l;
    const pc_forest *forest;
    precast_dtype real; /* float32 or float64: what features are compared in */
    int64_t top;        /* the greatest key */
    visit *visits;      /* by split */
    PC_VEC(node) nodes;
    PC_VEC(column) columns;
    pc_table column_numbers;
    int64_t features;     /* that the input must have */
    int64_t *leaf_target; /* by leaf: its only target, NO_TARGET or SEVERAL */
    int64_t tree_target;  /* the same for the tree at hand */
} compiler;

enum { NO_TARGET = -1, SEVERAL = -2 };

static int64_t join_targets(int64_t a, int64_t b) {
    return a == NO_TARGET || a == b ? b : b == NO_TARGET ? a : SEVERAL;
}

/* ---- Keys ---- */

/* A float's bits hold its sign and magnitude, so both zeros get the key 0. */
static int64_t key_of(const compiler *c, double value) {
    uint64_t bits = pc_scalar_to_bits(c->real, (pc_scalar){.f = value});
    int64_t magnitude = (int64_t)(bits & (uint64_t)c->top);
    return signbit(value) ? -magnitude : magnitude;
}

/* The greatest key whose number is at most `value`, or with `strictly` is below it. */
static int64_t key_under(const compiler *c, double value, bool strictly) {
    double rounded = c->real == PRECAST_FLOAT32 ? (float)value : value;
    return key_of(c, rounded) - (rounded > value || (strictly && rounded == value));
}

static pc_tensor *emit_keys(const compiler *c, pc_tensor *x) {
    pc_lower *l = c->l;
    pc_shape shape = PC_SHAPE(x->shape.dims[0], pc_int(l->pool, c->columns.count));
    const pc_tensor *columns =
        pc_plan_constant(l->plan, PRECAST_INT64, &PC_SHAPE(shape.dims[1], pc_int(l->pool, 2)), c->columns.items);
    pc_index i = pc_vars(&shape);
    pc_expr feature = pc_at(l, columns, PC_INDEX(i.at[1], pc_int(l->pool, 0)));
    pc_expr value = pc_convert(pc_at(l, x, PC_INDEX(i.at[0], feature)), x->dtype, c->real);
    pc_expr magnitude = pc_and(pc_bits(c->real, value), pc_int(l->pool, c->top));
    pc_expr key = pc_select(pc_lt(value, pc_like(value, 0)), pc_neg(magnitude), magnitude);
    key = pc_select(pc_is_nan(value), pc_at(l, columns, PC_INDEX(i.at[1], pc_int(l->pool, 1))), key);
    return pc_emit_map(l, c->real == PRECAST_FLOAT32 ? PRECAST_INT32 : PRECAST_INT64, &shape, key);
}

static int64_t column_for(compiler *c, column wanted) {
    const int64_t *number = pc_table_get(&c->column_numbers, &wanted, sizeof wanted);
    if (number)
        return *number;
    pc_table_put(&c->column_numbers, &wanted, sizeof wanted,
                 pc_copy(c->l->arena, &(int64_t){c->columns.count}, sizeof *number));
    PC_PUSH(c->l->arena, c->columns, wanted);
    c->features = PC_MAX(c->features, wanted.feature + 1);
    return c->columns.count - 1;
}

/* ---- Splits ---- */

/* A test, as the ascending bounds after which its answer changes. */
typedef struct stretches {
    int64_t *bounds;
    int count;
    bool first_passes;
} stretches;

static int compare_bounds(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* `bounds` has room for two for each value, and one more. */
static stretches stretches_of(const compiler *c, const pc_split *split, int64_t *bounds) {
    stretches s = {bounds, 0, split->test == PC_UNEQUAL};
    if (split->test < PC_EQUAL) {
        if (isnan(split->values[0]))
            return s;
        bounds[s.count++] = key_under(c, split->values[0], split->test == PC_BELOW || split->test == PC_AT_LEAST);
        s.first_passes = split->test == PC_AT_MOST || split->test == PC_BELOW;
        return s;
    }
    int64_t *keys = bounds + split->value_count; /* the upper half, which is read before it is written */
    int count = 0;
    for (int i = 0; i < split->value_count; i++)
        if (!isnan(split->values[i]) && key_under(c, split->values[i], true) != key_under(c, split->values[i], false))
            keys[count++] = key_of(c, split->values[i]);
    qsort(keys, (size_t)count, sizeof *keys, compare_bounds);
    for (int i = 0; i < count; i++) {
        int64_t key = keys[i];
        if (!s.count || bounds[s.count - 1] < key - 1) {
            bounds[s.count++] = key - 1;
            s.count++;
        }
        bounds[s.count - 1] = key;
    }
    return s;
}

/* A binary search among the stretches [from, to], of which the even ones lead to ends[0]. */
static pc_branch emit_search(compiler *c, int64_t in_column, const int64_t *bounds, int from, int to,
                             const pc_branch ends[2]) {
    if (from == to)
        return ends[from % 2];
    int middle = (from + to) / 2;
    node made = {in_column, bounds[middle]};
    made.next[0] = emit_search(c, in_column, bounds, from, middle, ends);
    made.next[1] = emit_search(c, in_column, bounds, middle + 1, to, ends);
    PC_PUSH(c->l->arena, c->nodes, made);
    return c->nodes.count - 1;
}

static pc_branch emit_split(compiler *c, const pc_split *split, pc_branch passed, pc_branch failed) {
    if (split->feature < 0 || split->feature >= PC_MAX_COUNT)
        pc_invalid(c->l, "a split tests feature %" PRId64, split->feature);
    int64_t few[3],
        *room = split->value_count > 1 ? PC_ARRAY(c->l->arena, int64_t, 2 * (size_t)split->value_count + 1) : few;
    stretches s = stretches_of(c, split, room);
    bool nan_passes = split->nan_passes || split->test == PC_UNEQUAL, last_passes = s.first_passes != s.count % 2;
    bool nan_is_least = nan_passes != last_passes && nan_passes == s.first_passes;
    if (nan_passes != last_passes && !nan_is_least)
        s.bounds[s.count++] = c->top - 1;
    int64_t in_column = column_for(c, (column){split->feature, nan_is_least ? -c->top : c->top});
    pc_branch ends[] = {s.first_passes ? passed : failed, s.first_passes ? failed : passed};
    return emit_search(c, in_column, s.bounds, 0, s.count, ends);
}

static pc_branch emit_branch(compiler *c, pc_branch branch, int depth) {
    if (branch >= c->forest->splits.count || ~branch >= c->forest->leaves)
        pc_invalid(c->l, "a branch leads to a node that it does not have");
    if (branch < 0) {
        c->tree_target = join_targets(c->tree_target, c->leaf_target[~branch]);
        return branch;
    }
    visit *v = &c->visits[branch];
    if (v->state == OPEN)
        pc_invalid(c->l, "a tree has a cycle");
    if (depth > MAX_TREE_DEPTH)
        pc_fail(PRECAST_LIMIT, "a tree is deeper than the limit of %d", MAX_TREE_DEPTH);
    if (v->state == DONE) {
        c->tree_target = join_targets(c->tree_target, v->target);
        return v->lowered;
    }
    const pc_split *split = &c->forest->splits.items[branch];
    v->state = OPEN;
    pc_branch passed = emit_branch(c, split->passed, depth + 1), failed = emit_branch(c, split->failed, depth + 1);
    *v = (visit){DONE, emit_split(c, split, passed, failed), c->tree_target};
    return v->lowered;
}

/* ---- The step, and its leaves ---- */

static pc_tensor *table_of(const compiler *c, const int64_t *numbers, pc_shape shape) {
    precast_dtype dtype = c->real == PRECAST_FLOAT32 ? PRECAST_INT32 : PRECAST_INT64;
    int64_t count = pc_shape_elements(c->l->pool, &shape)->value.i;
    void *data = pc_alloc(c->l->arena, (size_t)count + 1, precast_dtype_size(dtype));
    for (int64_t i = 0; i < count; i++)
        pc_store_scalar(dtype, data, i, (pc_scalar){.i = numbers[i]});
    return pc_plan_constant(c->l->plan, dtype, &shape, data);
}

/* int32 [rows, count]: the leaf that each row reaches from each root. */
static pc_tensor *emit_leaves(compiler *c, pc_tensor *x, const pc_branch *roots, int64_t count) {
    pc_lower *l = c->l;
    pc_shape shape = PC_SHAPE(x->shape.dims[0], pc_int(l->pool, count));
    pc_tensor *root_table = table_of(c, roots, PC_SHAPE(shape.dims[1]));
    if (!c->nodes.count) /* every root is a leaf */
        return pc_emit_map(l, PRECAST_INT32, &shape,
                           pc_addi(pc_neg(pc_at(l, root_table, PC_INDEX(pc_vars(&shape).at[1]))), -1));
    pc_require_that(l, pc_le(pc_int(l->pool, c->features), x->shape.dims[1]),
                    "the trees need {} features, but the input has {}", pc_int(l->pool, c->features), x->shape.dims[1]);
    pc_tensor *keys = emit_keys(c, x);
    pc_step *step = pc_new_step(l, PC_STEP_TREES);
    PC_PUSH(l->arena, step->inputs, keys);
    PC_PUSH(l->arena, step->inputs,
            table_of(c, &c->nodes.items->column, PC_SHAPE(pc_int(l->pool, c->nodes.count), pc_int(l->pool, 4))));
    PC_PUSH(l->arena, step->inputs, root_table);
    PC_PUSH(l->arena, step->outputs, pc_new_tensor(l, PRECAST_INT32, &shape));
    pc_add_step(l, step);
    return step->outputs.items[0];
}

/* [leaves + 1, width], where a width of 1 takes every target. The last leaf has no weight. */
static pc_tensor *weight_table(const compiler *c, int64_t width) {
    const pc_forest *f = c->forest;
    if ((f->leaves + 1) * width > PC_MAX_COUNT)
        pc_fail(PRECAST_LIMIT, "the trees' leaves times their targets pass the limit of 2^30");
    void *data = pc_alloc(c->l->arena, (size_t)((f->leaves + 1) * width), precast_dtype_size(c->real));
    for (int64_t i = 0; f->combine != PC_ADD && i < (f->leaves + 1) * width; i++)
        pc_store_scalar(c->real, data, i, pc_reduce_identity(f->combine, PC_F64));
    for (const pc_leaf_weight *w = f->weights.items; w < f->weights.items + f->weights.count; w++) {
        int64_t at = w->leaf * width + w->target % width;
        double old = pc_load_scalar(c->real, data, at).f;
        double joined =
            f->combine == PC_ADD ? old + w->weight : (f->combine == PC_MINIMUM ? fmin : fmax)(old, w->weight);
        pc_store_scalar(c->real, data, at, (pc_scalar){.f = joined});
    }
    pc_shape shape = pc_static_shape(c->l->pool, 2, (int64_t[]){f->leaves + 1, width});
    return pc_plan_constant(c->l->plan, c->real, &shape, data);
}

/* In a boosted model each tree serves one target. This gives the roots as [targets, *most], padded with the leaf that
 * has no weight, so that a target's sum reads only its own trees. NULL if a tree serves several. */
static pc_branch *group_by_target(const compiler *c, const pc_branch *roots, const int64_t *targets, int64_t *most) {
    const pc_forest *f = c->forest;
    int64_t *counts = PC_ARRAY(c->l->arena, int64_t, f->targets), longest = 1;
    for (int i = 0; i < f->roots.count; i++) {
        if (targets[i] == SEVERAL)
            return NULL;
        int64_t count = targets[i] == NO_TARGET ? 0 : ++counts[targets[i]];
        longest = PC_MAX(longest, count);
    }
    if (longest * f->targets > PC_MAX_COUNT)
        pc_fail(PRECAST_LIMIT, "the trees times their targets pass the limit of 2^30");
    pc_branch *grouped = PC_ARRAY(c->l->arena, pc_branch, longest * f->targets);
    for (int64_t i = 0; i < longest * f->targets; i++)
        grouped[i] = ~f->leaves;
    for (int i = f->roots.count - 1; i >= 0; i--)
        if (targets[i] != NO_TARGET)
            grouped[targets[i] * longest + --counts[targets[i]]] = roots[i];
    *most = longest;
    return grouped;
}

static int64_t *targets_of_leaves(pc_lower *l, const pc_forest *f) {
    int64_t *targets = PC_ARRAY(l->arena, int64_t, f->leaves);
    for (int64_t i = 0; i < f->leaves; i++)
        targets[i] = NO_TARGET;
    for (const pc_leaf_weight *w = f->weights.items; w < f->weights.items + f->weights.count; w++) {
        if (w->target < 0 || w->target >= f->targets)
            pc_invalid(l, "a leaf has a weight for target %" PRId64 ", of %" PRId64, w->target, f->targets);
        targets[w->leaf] = join_targets(targets[w->leaf], w->target);
    }
    return targets;
}

pc_tensor *pc_emit_forest(pc_lower *l, const pc_forest *forest, pc_tensor *x) {
    bool wide = x->dtype == PRECAST_FLOAT64;
    compiler c = {l,
                  forest,
                  wide ? PRECAST_FLOAT64 : PRECAST_FLOAT32,
                  wide ? INT64_MAX : INT32_MAX,
                  PC_ARRAY(l->arena, visit, forest->splits.count),
                  .column_numbers.arena = l->arena,
                  .leaf_target = targets_of_leaves(l, forest)};
    int64_t trees = forest->roots.count, *targets = PC_ARRAY(l->arena, int64_t, trees);
    pc_branch *roots = PC_ARRAY(l->arena, pc_branch, trees);
    for (int64_t i = 0; i < trees; i++) {
        c.tree_target = NO_TARGET;
        roots[i] = emit_branch(&c, forest->roots.items[i], 0);
        targets[i] = c.tree_target;
    }
    const pc_branch *grouped = group_by_target(&c, roots, targets, &trees);
    const pc_tensor *leaves = emit_leaves(&c, x, grouped ? grouped : roots, grouped ? trees * forest->targets : trees);
    const pc_tensor *weights = weight_table(&c, grouped ? 1 : forest->targets);

    pc_shape shape = PC_SHAPE(x->shape.dims[0], pc_int(l->pool, forest->targets));
    pc_index i = pc_vars(&shape);
    pc_expr k = pc_reduce_var(pc_int(l->pool, trees));
    pc_expr leaf = pc_at(l, leaves, PC_INDEX(i.at[0], grouped ? pc_add(pc_muli(i.at[1], trees), k) : k));
    pc_expr weight = pc_at(l, weights, PC_INDEX(leaf, grouped ? pc_int(l->pool, 0) : i.at[1]));
    pc_expr total = pc_reduce(forest->combine, k, pc_cast(PC_F64, weight));
    if (forest->combine != PC_ADD)
        total = pc_select(pc_eq(total, pc_const(l->pool, PC_F64, pc_reduce_identity(forest->combine, PC_F64))),
                          pc_like(total, 0), total);
    return pc_emit_map(l, PRECAST_FLOAT64, &shape, total);
}
