#include "ops/ml.h"

#include <inttypes.h>
#include <math.h>

#include "ir/value.h"

/* ---- Attributes and inputs ---- */

static precast_tensor as_vector(pc_lower *l, const pc_attribute *a) {
    precast_tensor vector = {.rank = 1, .shape = {a->count}};
    switch (a->kind) {
    case PC_ATTRIBUTE_INTS:
        vector.dtype = PRECAST_INT64, vector.data = (void *)a->ints;
        break;
    case PC_ATTRIBUTE_FLOATS:
        vector.dtype = PRECAST_FLOAT32, vector.data = (void *)a->floats;
        break;
    case PC_ATTRIBUTE_STRINGS:
        vector.dtype = PRECAST_STRING, vector.data = (void *)a->strings;
        break;
    case PC_ATTRIBUTE_TENSOR:
        vector.dtype = a->tensor->dtype, vector.data = a->tensor->data;
        vector.shape[0] = pc_tensor_elements(a->tensor);
        break;
    default:
        pc_invalid(l, "the attribute '%s' must hold numbers or strings", a->name);
    }
    return vector;
}

pc_tensor *pc_ml_list(pc_lower *l, const char *const *names) {
    for (; *names; names++) {
        const pc_attribute *attribute = pc_find_attribute(l->node, *names);
        precast_tensor vector = attribute ? as_vector(l, attribute) : (precast_tensor){0};
        if (vector.shape[0])
            return pc_borrow_tensor(l->plan, &vector);
    }
    return NULL;
}

int64_t pc_ml_length(const pc_tensor *list) {
    return list ? list->shape.dims[0]->value.i : 0;
}

pc_tensor *pc_ml_numbers(pc_lower *l, const char *name, int64_t length) {
    pc_tensor *list = PC_ML_LIST(l, name, pc_format(l->arena, "%s_as_tensor", name));
    if (list && list->dtype == PRECAST_STRING)
        pc_invalid(l, "the attribute '%s' must hold numbers", name);
    if (!list && length)
        pc_invalid(l, "the attribute '%s' is missing", name);
    if (length != PC_ANY_LENGTH && pc_ml_length(list) != length)
        pc_invalid(l, "the attribute '%s' has %" PRId64 " values and needs %" PRId64, name, pc_ml_length(list), length);
    return list;
}

double pc_ml_number(const pc_tensor *list, int64_t index) {
    pc_scalar value = pc_load_scalar(list->dtype, list->data, index);
    return pc_is_float(list->dtype) ? value.f : (double)value.i;
}

pc_expr pc_ml_at(pc_lower *l, pc_class type, const pc_tensor *list, pc_expr index) {
    return pc_cast(type, pc_at(l, list, PC_INDEX(index)));
}

pc_tensor *pc_ml_rows(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_number_input(l, 0), 1, 2, "the input");
    return x->shape.rank == 1 ? pc_emit_unsqueeze(l, x, 0) : x;
}

void pc_ml_output_taken(pc_lower *l, int index, pc_tensor *table, pc_tensor *offsets) {
    if (!pc_wants_output(l, index))
        return;
    if (table->dtype != PRECAST_STRING) {
        pc_expr element = pc_at_offset(l, table, pc_at(l, offsets, pc_vars(&offsets->shape)));
        pc_output(l, index, pc_emit_map(l, table->dtype, &offsets->shape, element));
        return;
    }
    const int64_t *known = pc_constant_data(l, offsets);
    if (!known) {
        pc_output_item(l, index, pc_emit_late_take(l, table, offsets));
        return;
    }
    int64_t count = pc_shape_elements(l->pool, &offsets->shape)->value.i;
    precast_string *strings = PC_ARRAY(l->arena, precast_string, count);
    for (int64_t i = 0; i < count; i++)
        strings[i] = ((const precast_string *)table->data)[known[i]];
    pc_output(l, index, pc_constant(l, PRECAST_STRING, &offsets->shape, strings));
}

/* ---- Scores ---- */

typedef enum transform { NONE, SOFTMAX, LOGISTIC, SOFTMAX_ZERO, PROBIT } transform;

static transform transform_of(pc_lower *l) {
    const pc_attribute *given = pc_find_attribute(l->node, "post_transform");
    if (!given || given->kind != PC_ATTRIBUTE_INTS)
        return (transform)PC_CHOICE(l, "post_transform", "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT");
    int64_t number = pc_attr_int(l, "post_transform", NONE);
    if (number < NONE || number > PROBIT)
        pc_invalid(l, "post_transform is %" PRId64 ", and must be 0 to 4", number);
    return (transform)number;
}

bool pc_ml_is_untransformed(pc_lower *l) {
    return transform_of(l) == NONE;
}

/* sqrt(2) erfinv(2p - 1), by Winitzki's approximation, which is how ONNX's reference defines it. */
static pc_expr probit(pc_expr p) {
    const double a = 0.147;
    pc_expr x = pc_shifted(pc_scaled(p, 2), -1), zero = pc_like(p, 0);
    pc_expr log = pc_unary(PC_LOG, pc_mul(pc_shifted(pc_neg(x), 1), pc_shifted(x, 1)));
    pc_expr v = pc_shifted(pc_scaled(log, 0.5), 2 / (M_PI * a));
    pc_expr root = pc_unary(PC_SQRT, pc_sub(pc_mul(v, v), pc_scaled(log, 1 / a)));
    pc_expr size = pc_scaled(pc_unary(PC_SQRT, pc_max(pc_sub(root, v), zero)), M_SQRT2);
    return pc_select(pc_lt(x, zero), pc_neg(size), size);
}

pc_tensor *pc_ml_transform(pc_lower *l, pc_tensor *scores) {
    const double least_score = 1e-7; /* SOFTMAX_ZERO leaves smaller ones out */
    pc_expr score = pc_at(l, scores, pc_vars(&scores->shape));
    switch (transform_of(l)) {
    case SOFTMAX:
        return pc_emit_softmax(l, scores, 1U << 1, false);
    case LOGISTIC:
        return pc_emit_map(l, scores->dtype, &scores->shape, pc_sigmoid(score));
    case SOFTMAX_ZERO:
        score =
            pc_select(pc_le(pc_unary(PC_ABS, score), pc_like(score, least_score)), pc_like(score, -INFINITY), score);
        return pc_emit_softmax(l, pc_emit_map(l, scores->dtype, &scores->shape, score), 1U << 1, false);
    case PROBIT:
        return pc_emit_map(l, scores->dtype, &scores->shape, probit(score));
    default:
        return scores;
    }
}

pc_tensor *pc_ml_best(pc_lower *l, const pc_tensor *scores) {
    pc_shape shape = PC_SHAPE(scores->shape.dims[0]);
    pc_expr row = pc_vars(&shape).at[0], columns = scores->shape.dims[1], last = pc_addi(columns, -1);
    pc_expr j = pc_reduce_var(columns), top = pc_reduce(PC_MAXIMUM, j, pc_at(l, scores, PC_INDEX(row, j)));
    pc_expr k = pc_reduce_var(columns), is_lower = pc_lt(pc_at(l, scores, PC_INDEX(row, k)), top);
    return pc_emit_map(l, PRECAST_INT64, &shape, pc_reduce(PC_MINIMUM, k, pc_select(is_lower, last, k)));
}

pc_tensor *pc_ml_both_classes(pc_lower *l, const pc_tensor *scores, double total) {
    pc_shape shape = PC_SHAPE(scores->shape.dims[0], pc_int(l->pool, 2));
    pc_index i = pc_vars(&shape);
    pc_expr second = pc_at(l, scores, PC_INDEX(i.at[0], pc_int(l->pool, 0)));
    pc_expr both[] = {pc_shifted(pc_neg(second), total), second};
    return pc_emit_map(l, scores->dtype, &shape, pc_pick(i.at[1], both, 2));
}

pc_tensor *pc_ml_labels(pc_lower *l) {
    pc_tensor *labels = PC_ML_LIST(l, "classlabels_strings", "classlabels_int64s", "classlabels_ints");
    if (!labels)
        pc_invalid(l, "it has no class labels");
    return labels;
}

void pc_ml_classify(pc_lower *l, pc_tensor *chosen, pc_tensor *scores) {
    pc_output(l, 1, pc_emit_cast(l, pc_ml_transform(l, scores), PRECAST_FLOAT32));
    pc_ml_output_taken(l, 0, pc_ml_labels(l), chosen);
}
