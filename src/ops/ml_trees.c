/* The tree ensembles of ai.onnx.ml: reading their attributes, and what follows the trees. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/forest.h"

typedef enum aggregate { AVERAGE, SUM, MIN, MAX } aggregate; /* TreeEnsemble's numbers */

/* A list of `count` integers; NULL if that is 0. */
static const int64_t *integers(pc_lower *l, const char *name, int64_t count) {
    pc_ml_numbers(l, name, count);
    return count ? pc_attr(l, name, PC_ATTRIBUTE_INTS)->ints : NULL;
}

static const int64_t *nan_answers(pc_lower *l, int64_t count) {
    static const char name[] = "nodes_missing_value_tracks_true";
    return PC_ML_LIST(l, name) ? integers(l, name, count) : PC_ARRAY(l->arena, int64_t, count);
}

static const double *as_doubles(pc_lower *l, const pc_tensor *list) {
    double *numbers = PC_ARRAY(l->arena, double, pc_ml_length(list));
    for (int64_t i = 0; i < pc_ml_length(list); i++)
        numbers[i] = pc_ml_number(list, i);
    return numbers;
}

/* [rows, targets] of `dtype`. `base` has a value to add for each target, or is NULL. */
static pc_tensor *emit_scores(pc_lower *l, pc_forest *forest, aggregate how, const pc_tensor *base,
                              precast_dtype dtype) {
    forest->combine = how == MIN ? PC_MINIMUM : how == MAX ? PC_MAXIMUM : PC_ADD;
    pc_tensor *totals = pc_emit_forest(l, forest, pc_ml_rows(l));
    pc_index i = pc_vars(&totals->shape);
    pc_expr score = pc_at(l, totals, i);
    if (how == AVERAGE)
        score = pc_div(score, pc_like(score, forest->roots.count));
    if (base)
        score = pc_add(score, pc_ml_at(l, PC_F64, base, i.at[1]));
    return pc_emit_map(l, dtype, &totals->shape, pc_cast(pc_class_of(dtype), score));
}

/* ---- The classifier and the regressor, which list splits and leaves together, by tree and id ---- */

typedef struct node_id {
    int64_t tree, node;
} node_id;

static pc_branch branch_at(pc_lower *l, const pc_table *branches, node_id id) {
    const pc_branch *found = pc_table_get(branches, &id, sizeof id);
    if (!found)
        pc_invalid(l, "tree %" PRId64 " has no node %" PRId64, id.tree, id.node);
    return *found;
}

static pc_split_test test_named(pc_lower *l, const char *mode) {
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                        "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
    for (int i = 0; i < PC_COUNT(names); i++)
        if (!strcmp(mode, names[i]))
            return (pc_split_test)i;
    pc_invalid(l, "a node has the unknown mode '%.40s'", mode);
}

/* `role` starts the names of the leaves' attributes. */
static void read_weights(pc_lower *l, pc_forest *forest, const pc_table *branches, const char *role) {
    const pc_tensor *weights = pc_ml_numbers(l, pc_format(l->arena, "%s_weights", role), PC_ANY_LENGTH);
    int64_t count = pc_ml_length(weights);
    const int64_t *trees = integers(l, pc_format(l->arena, "%s_treeids", role), count);
    const int64_t *nodes = integers(l, pc_format(l->arena, "%s_nodeids", role), count);
    const int64_t *targets = integers(l, pc_format(l->arena, "%s_ids", role), count);
    for (int64_t i = 0; i < count; i++) {
        pc_branch leaf = branch_at(l, branches, (node_id){trees[i], nodes[i]});
        /* The trees that skl2onnx adds to name a row's leaf repeat each weight, and count on its being taken once. */
        bool repeated = forest->targets == 1 && i && trees[i] == trees[i - 1] && nodes[i] == nodes[i - 1] &&
                        pc_ml_number(weights, i) == pc_ml_number(weights, i - 1);
        if (leaf < 0 && !repeated) /* some exporters give splits weights too */
            PC_PUSH(l->arena, forest->weights, (pc_leaf_weight){~leaf, targets[i], pc_ml_number(weights, i)});
    }
}

static pc_forest read_listed_trees(pc_lower *l, const char *role, int64_t targets) {
    const pc_attribute *modes = pc_attr(l, "nodes_modes", PC_ATTRIBUTE_STRINGS);
    if (!modes || !modes->count)
        pc_invalid(l, "the attribute 'nodes_modes' is missing");
    int count = modes->count, splits = 0;
    const int64_t *trees = integers(l, "nodes_treeids", count), *nodes = integers(l, "nodes_nodeids", count);
    pc_forest forest = {.targets = targets};
    pc_table branches = {.arena = l->arena}, started = {.arena = l->arena};
    pc_branch *own = PC_ARRAY(l->arena, pc_branch, count);
    for (int i = 0; i < count; i++) {
        node_id id = {trees[i], nodes[i]};
        if (pc_table_get(&branches, &id, sizeof id))
            pc_invalid(l, "tree %" PRId64 " has two nodes %" PRId64, id.tree, id.node);
        own[i] = strcmp(modes->strings[i].data, "LEAF") ? splits++ : ~forest.leaves++;
        pc_table_put(&branches, &id, sizeof id, &own[i]);
        if (!pc_table_get(&started, &id.tree, sizeof id.tree)) { /* a tree's first node is its root */
            pc_table_put(&started, &id.tree, sizeof id.tree, &own[i]);
            PC_PUSH(l->arena, forest.roots, own[i]);
        }
    }
    const int64_t *features = integers(l, "nodes_featureids", count), *nans = nan_answers(l, count);
    const int64_t *passed = integers(l, "nodes_truenodeids", count), *failed = integers(l, "nodes_falsenodeids", count);
    const double *values = as_doubles(l, pc_ml_numbers(l, "nodes_values", count));
    for (int i = 0; i < count; i++)
        if (own[i] >= 0)
            PC_PUSH(l->arena, forest.splits,
                    (pc_split){test_named(l, modes->strings[i].data), features[i], &values[i], 1, nans[i] != 0,
                               branch_at(l, &branches, (node_id){trees[i], passed[i]}),
                               branch_at(l, &branches, (node_id){trees[i], failed[i]})});
    read_weights(l, &forest, &branches, role);
    return forest;
}

static int64_t count_base_values(pc_lower *l) {
    return pc_ml_length(PC_ML_LIST(l, "base_values", "base_values_as_tensor"));
}

static void lower_regressor(pc_lower *l) {
    static const aggregate aggregates[] = {SUM, AVERAGE, MIN, MAX};
    aggregate how = aggregates[PC_CHOICE(l, "aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")];
    pc_forest forest = read_listed_trees(l, "target", pc_attr_count(l, "n_targets", 1));
    const pc_tensor *base = count_base_values(l) ? pc_ml_numbers(l, "base_values", forest.targets) : NULL;
    pc_output(l, 0, pc_ml_transform(l, emit_scores(l, &forest, how, base, PRECAST_FLOAT32)));
}

/* Of two classes, exporters score only the second, though they call it class 0. */
static bool scores_one_class(const pc_forest *forest) {
    for (int i = 0; i < forest->weights.count; i++)
        if (forest->weights.items[i].target != 0)
            return false;
    return forest->targets == 2;
}

static bool has_negative_weight(const pc_forest *forest) {
    for (int i = 0; i < forest->weights.count; i++)
        if (forest->weights.items[i].weight < 0)
            return true;
    return false;
}

static void lower_classifier(pc_lower *l) {
    pc_forest forest = read_listed_trees(l, "class", pc_ml_length(pc_ml_labels(l)));
    bool halved = scores_one_class(&forest);
    int64_t given = count_base_values(l);
    const pc_tensor *base = given ? pc_ml_numbers(l, "base_values", halved && given == 1 ? 1 : forest.targets) : NULL;
    forest.targets -= halved;
    pc_tensor *scores = emit_scores(l, &forest, SUM, base, PRECAST_FLOAT32);
    if (halved) /* the score is a probability, or else a margin */
        scores = pc_ml_both_classes(l, scores, pc_ml_is_untransformed(l) && !has_negative_weight(&forest));
    pc_ml_classify(l, pc_ml_best(l, scores), scores);
}

/* ---- TreeEnsemble, which lists them apart, by position ---- */

static pc_branch branch_to(pc_lower *l, int64_t position, bool is_leaf) {
    if (position < 0)
        pc_invalid(l, "a branch leads to position %" PRId64, position);
    return is_leaf ? ~position : position;
}

static void read_splits(pc_lower *l, pc_forest *forest) {
    const pc_tensor *modes = pc_ml_numbers(l, "nodes_modes", PC_ANY_LENGTH);
    int64_t count = pc_ml_length(modes), listed = pc_ml_length(PC_ML_LIST(l, "membership_values")), used = 0;
    const double *values = as_doubles(l, pc_ml_numbers(l, "nodes_splits", count));
    const double *members = as_doubles(l, pc_ml_numbers(l, "membership_values", listed));
    const int64_t *features = integers(l, "nodes_featureids", count), *nans = nan_answers(l, count);
    const int64_t *passed = integers(l, "nodes_truenodeids", count), *failed = integers(l, "nodes_falsenodeids", count);
    const int64_t *pass_ends = integers(l, "nodes_trueleafs", count),
                  *fail_ends = integers(l, "nodes_falseleafs", count);
    for (int64_t i = 0; i < count; i++) {
        double mode = pc_ml_number(modes, i);
        if (!(mode >= PC_AT_MOST && mode <= PC_MEMBER))
            pc_invalid(l, "a node has the unknown mode %g", mode);
        pc_split split = {(pc_split_test)mode,
                          features[i],
                          &values[i],
                          1,
                          nans[i] != 0,
                          branch_to(l, passed[i], pass_ends[i]),
                          branch_to(l, failed[i], fail_ends[i])};
        if (split.test == PC_MEMBER) { /* a NaN ends each set */
            if (used >= listed)
                pc_invalid(l, "'membership_values' has too few sets");
            split.values = &members[used];
            for (split.value_count = 0; used < listed && !isnan(members[used++]);)
                split.value_count++;
        }
        PC_PUSH(l->arena, forest->splits, split);
    }
}

static void lower_ensemble(pc_lower *l) {
    precast_dtype dtype = pc_float_input(l, 0)->dtype;
    const pc_tensor *weights = pc_ml_numbers(l, "leaf_weights", PC_ANY_LENGTH);
    pc_forest forest = {.leaves = pc_ml_length(weights), .targets = pc_attr_count(l, "n_targets", 1)};
    const int64_t *targets = integers(l, "leaf_targetids", forest.leaves);
    for (int64_t i = 0; i < forest.leaves; i++)
        PC_PUSH(l->arena, forest.weights, (pc_leaf_weight){i, targets[i], pc_ml_number(weights, i)});
    read_splits(l, &forest);
    int64_t trees = pc_ml_length(pc_ml_numbers(l, "tree_roots", PC_ANY_LENGTH));
    const int64_t *roots = integers(l, "tree_roots", trees);
    for (int64_t i = 0; i < trees; i++)
        PC_PUSH(l->arena, forest.roots, branch_to(l, roots[i], false));
    int64_t how = pc_attr_int(l, "aggregate_function", SUM);
    if (how < AVERAGE || how > MAX)
        pc_invalid(l, "aggregate_function is %" PRId64 ", and must be 0 to 3", how);
    pc_tensor *scores = emit_scores(l, &forest, (aggregate)how, NULL, pc_wide_dtype(dtype));
    pc_output(l, 0, pc_emit_cast(l, pc_ml_transform(l, scores), dtype));
}

const pc_operator pc_tree_operators[] = {
    {"TreeEnsemble", lower_ensemble, 0, PC_ML},
    {"TreeEnsembleClassifier", lower_classifier, 0, PC_ML},
    {"TreeEnsembleRegressor", lower_regressor, 0, PC_ML},
    {0},
};
