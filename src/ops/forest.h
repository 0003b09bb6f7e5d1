/* Decision trees as the operators state them, and their lowering to a `trees` step and a sum over its leaves. */
#ifndef PC_OPS_FOREST_H
#define PC_OPS_FOREST_H

#include "ops/ml.h"

/* In the order of TreeEnsemble's numbers. */
typedef enum pc_split_test {
    PC_AT_MOST,
    PC_BELOW,
    PC_AT_LEAST,
    PC_ABOVE,
    PC_EQUAL,
    PC_UNEQUAL,
    PC_MEMBER
} pc_split_test;

/* Where a split or a tree leads: a split's index, or ~index of a leaf. */
typedef int64_t pc_branch;

typedef struct pc_split {
    pc_split_test test;
    int64_t feature;
    const double *values; /* one, but for PC_MEMBER */
    int value_count;
    bool nan_passes;
    pc_branch passed, failed;
} pc_split;

typedef struct pc_leaf_weight {
    int64_t leaf, target;
    double weight;
} pc_leaf_weight;

/* Its numbers come from a file, and are checked in lowering. */
typedef struct pc_forest {
    PC_VEC(pc_split) splits;
    PC_VEC(pc_branch) roots;
    PC_VEC(pc_leaf_weight) weights;
    int64_t leaves, targets;
    pc_op combine; /* PC_ADD, PC_MINIMUM or PC_MAXIMUM */
} pc_forest;

/* float64 [rows, targets]: the weights of the leaves that each row of `x` reaches, combined; 0 where there are none.
 * Sums in float64 do not depend on their order, so classes with equal votes tie as they should. */
pc_tensor *pc_emit_forest(pc_lower *l, const pc_forest *forest, pc_tensor *x);

#endif
