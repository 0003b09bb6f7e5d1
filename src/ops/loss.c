/* Losses for classification. */
#include "ops/common.h"

/* The loss and the weight at one index of the labels; both 0 for a label that is ignored. */
static void weigh(pc_lower *l, const pc_tensor *logs, const pc_tensor *labels, pc_index index, pc_expr *loss,
                  pc_expr *weight) {
    pc_expr label = pc_at(l, labels, index), counted = pc_bool(l->pool, true), classes = logs->shape.dims[1];
    if (pc_attr(l, "ignore_index", PC_ATTRIBUTE_INTS))
        counted = pc_ne(label, pc_int(l->pool, pc_attr_int(l, "ignore_index", 0)));
    label = pc_position(l, pc_select(counted, label, pc_int(l->pool, 0)), classes, &labels->shape, false);
    pc_index from = PC_INDEX(index.at[0], label);
    for (int axis = 1; axis < labels->shape.rank; axis++)
        from.at[axis + 1] = index.at[axis];
    pc_expr log = pc_at(l, logs, from), zero = pc_like(log, 0), factor = pc_like(log, 1);
    if (pc_optional_input(l, 2)) {
        pc_tensor *weights = pc_with_shape(l, pc_float_input(l, 2), PC_SHAPE(classes), "the weights");
        factor = pc_cast(log->type, pc_at(l, weights, PC_INDEX(label)));
    }
    *loss = pc_select(counted, pc_mul(pc_neg(log), factor), zero);
    *weight = pc_select(counted, factor, zero);
}

static pc_expr total(pc_lower *l, const pc_tensor *logs, const pc_tensor *labels, bool of_weights) {
    pc_index index = {0};
    pc_expr k = pc_sweep(l, &labels->shape, ~0U, &index), loss, weight;
    weigh(l, logs, labels, index, &loss, &weight);
    return pc_reduce(PC_ADD, k, of_weights ? weight : loss);
}

static void give_loss(pc_lower *l, const pc_tensor *logs) {
    enum { MEAN, SUM, NONE };
    pc_shape shape = PC_SHAPE(logs->shape.dims[0]);
    pc_push_dims(l, &shape, &logs->shape, 2, logs->shape.rank);
    pc_tensor *labels = pc_with_shape(l, pc_integer_input(l, 1), shape, "the labels");
    int reduction = PC_CHOICE(l, "reduction", "mean", "sum", "none");
    pc_expr loss, weight;
    if (reduction == NONE) {
        weigh(l, logs, labels, pc_vars(&shape), &loss, &weight);
    } else {
        shape.rank = 0;
        loss = total(l, logs, labels, false);
        if (reduction == MEAN)
            loss = pc_div(loss, total(l, logs, labels, true));
    }
    pc_output(l, 0, pc_emit_map(l, pc_input(l, 0)->dtype, &shape, loss));
}

static pc_tensor *scores_input(pc_lower *l) {
    return pc_with_rank(l, pc_float_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
}

static void lower_likelihood(pc_lower *l) {
    give_loss(l, scores_input(l));
}

static void lower_cross_entropy(pc_lower *l) {
    pc_tensor *x = scores_input(l);
    pc_tensor *logs = pc_emit_softmax(l, pc_emit_cast(l, x, pc_wide_dtype(x->dtype)), 1U << 1, true);
    give_loss(l, logs);
    pc_output(l, 1, pc_emit_cast(l, logs, x->dtype));
}

const pc_operator pc_loss_operators[] = {
    {"NegativeLogLikelihoodLoss", lower_likelihood},
    {"SoftmaxCrossEntropyLoss", lower_cross_entropy},
    {0},
};
