/* Normalisations. Each is one map, and takes its variance from centred values. */
#include "ops/common.h"

/* The statistics of a norm over the masked axes, as seen from `index`. Without `centred` the mean is 0. */
typedef struct statistics {
    pc_expr mean, variance;
} statistics;

static statistics moments_of(pc_lower *l, const pc_tensor *x, unsigned mask, pc_index index, bool centred) {
    pc_class type = pc_class_of(x->dtype);
    pc_expr count = pc_cast(type, pc_masked_product(l, &x->shape, mask));
    statistics moments = {.mean = pc_number(l->pool, type, 0)};
    if (centred) {
        pc_expr k = pc_sweep(l, &x->shape, mask, &index);
        moments.mean = pc_div(pc_reduce(PC_ADD, k, pc_at(l, x, index)), count);
    }
    pc_expr k = pc_sweep(l, &x->shape, mask, &index);
    pc_expr deviation = centred ? pc_sub(pc_at(l, x, index), moments.mean) : pc_at(l, x, index);
    moments.variance = pc_div(pc_reduce(PC_ADD, k, pc_mul(deviation, deviation)), count);
    return moments;
}

static pc_expr inverse_deviation(pc_expr variance, double epsilon) {
    return pc_power(pc_shifted(variance, epsilon), -0.5);
}

static pc_expr normalised(pc_expr x, statistics moments, double epsilon) {
    return pc_mul(pc_sub(x, moments.mean), inverse_deviation(moments.variance, epsilon));
}

static double epsilon_of(pc_lower *l) {
    return pc_attr_float(l, "epsilon", 1e-5F);
}

/* ---- Over the last axes ---- */

/* Over the axes from `axis` on; RMS norm without `centred`. `bias` may be NULL. */
static pc_tensor *emit_layer_norm(pc_lower *l, pc_tensor *x, int axis, const pc_tensor *scale, const pc_tensor *bias,
                                  double epsilon, bool centred) {
    pc_index index = pc_vars(&x->shape);
    statistics moments = moments_of(l, x, pc_axis_range(axis, x->shape.rank).mask, index, centred);
    pc_expr y = centred ? pc_sub(pc_at(l, x, index), moments.mean) : pc_at(l, x, index);
    y = pc_mul(y, inverse_deviation(moments.variance, epsilon));
    y = pc_mul(y, pc_stretched(l, y->type, scale, &x->shape, index));
    if (bias)
        y = pc_add(y, pc_stretched(l, y->type, bias, &x->shape, index));
    precast_dtype dtype = centred ? x->dtype : scale->dtype;
    return pc_emit_map(l, dtype, &x->shape, pc_cast(pc_class_of(dtype), y));
}

/* The optional outputs that hold a layer norm's statistics; an index of -1 stands for none. */
static void give_statistics(pc_lower *l, pc_tensor *x, int axis, double epsilon, bool centred, int mean, int inverse) {
    bool wants_mean = mean >= 0 && pc_wants_output(l, mean);
    if (!wants_mean && !pc_wants_output(l, inverse))
        return;
    precast_dtype dtype = pc_attr_dtype(l, "stash_type", PRECAST_FLOAT32);
    pc_shape shape = x->shape;
    for (int i = axis; i < shape.rank; i++)
        shape.dims[i] = pc_int(l->pool, 1);
    statistics moments = moments_of(l, x, pc_axis_range(axis, shape.rank).mask, pc_vars(&shape), centred);
    pc_class type = pc_class_of(dtype);
    if (wants_mean)
        pc_output(l, mean, pc_emit_map(l, dtype, &shape, pc_cast(type, moments.mean)));
    pc_output(l, inverse, pc_emit_map(l, dtype, &shape, pc_cast(type, inverse_deviation(moments.variance, epsilon))));
}

/* The variant says whether the mean is taken out. */
static void lower_layer_norm(pc_lower *l) {
    bool centred = l->variant != 0;
    pc_tensor *x = pc_float_input(l, 0), *scale = pc_float_input(l, 1);
    int axis = pc_axis(l, pc_attr_int(l, "axis", -1), x->shape.rank);
    pc_output(l, 0, emit_layer_norm(l, x, axis, scale, pc_optional_numeric(l, 2), epsilon_of(l), centred));
    give_statistics(l, x, axis, epsilon_of(l), centred, centred ? 1 : -1, centred ? 2 : 1);
}

static void lower_skip_layer_norm(pc_lower *l) {
    bool centred = l->variant != 0;
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 1, PRECAST_MAX_RANK, "the input");
    pc_tensor *beta = centred ? pc_optional_numeric(l, 3) : NULL, *bias = pc_optional_numeric(l, centred ? 4 : 3);
    pc_index index = pc_vars(&x->shape);
    pc_expr value = pc_at(l, x, index);
    if (bias)
        value = pc_add(value, pc_stretched(l, value->type, bias, &x->shape, index));
    value = pc_add(value, pc_stretched(l, value->type, pc_float_input(l, 1), &x->shape, index));
    pc_tensor *sum = pc_emit_map(l, x->dtype, &x->shape, value);
    int axis = x->shape.rank - 1;
    double epsilon = pc_attr_float(l, "epsilon", 1e-12F);
    pc_output(l, 0, emit_layer_norm(l, sum, axis, pc_input_like(l, 2, x), beta, epsilon, centred));
    give_statistics(l, sum, axis, epsilon, centred, 1, 2);
    pc_output(l, 3, sum);
}

static pc_expr embedding(pc_lower *l, int input, pc_expr id, const pc_shape *shape) {
    pc_tensor *table = pc_with_rank(l, pc_input_like(l, input, pc_input(l, 2)), 2, 2, "an embedding table");
    pc_require_equal(l, table->shape.dims[1], shape->dims[2], "the widths of the embeddings");
    return pc_at(
        l, table,
        PC_INDEX(pc_position(l, id, table->shape.dims[0], &pc_input(l, 0)->shape, false), pc_vars(shape).at[2]));
}

static void lower_embed_layer_norm(pc_lower *l) {
    pc_tensor *ids = pc_with_rank(l, pc_integer_input(l, 0), 2, 2, "the ids");
    pc_tensor *words = pc_with_rank(l, pc_float_input(l, 2), 2, 2, "an embedding table");
    pc_shape shape = PC_SHAPE(ids->shape.dims[0], ids->shape.dims[1], words->shape.dims[1]);
    pc_index index = pc_vars(&shape);
    pc_expr place =
        pc_optional_input(l, 8) ? pc_stretched(l, PC_INT, pc_integer_input(l, 8), &ids->shape, index) : index.at[1];
    pc_expr value = embedding(l, 2, pc_at(l, ids, index), &shape);
    value = pc_add(value, embedding(l, 3, place, &shape));
    if (pc_optional_input(l, 1)) {
        pc_tensor *segments = pc_with_shape(l, pc_integer_input(l, 1), ids->shape, "the segment ids");
        value = pc_add(value, embedding(l, 4, pc_at(l, segments, index), &shape));
    }
    pc_tensor *sum = pc_emit_map(l, words->dtype, &shape, value), *scale = pc_float_input(l, 5);
    pc_output(l, 0, emit_layer_norm(l, sum, 2, scale, pc_float_input(l, 6), pc_attr_float(l, "epsilon", 1e-12F), true));
    pc_output(l, 2, sum);

    pc_expr length = pc_int(l->pool, 0);
    if (pc_optional_input(l, 7)) {
        pc_tensor *mask = pc_with_shape(l, pc_integer_input(l, 7), ids->shape, "the mask");
        pc_expr k = pc_sweep(l, &ids->shape, 1U << 1, &index);
        length = pc_reduce(PC_ADD, k, pc_cast(PC_INT, pc_eq(pc_at(l, mask, index), pc_int(l->pool, 1))));
    }
    pc_output(l, 1, pc_emit_map(l, PRECAST_INT32, &PC_SHAPE(shape.dims[0]), length));
}

/* ---- By channel ---- */

static pc_tensor *channels_input(pc_lower *l) {
    return pc_with_rank(l, pc_float_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
}

/* An element of an input that has one for each of `count` channels, in the class of input 0. */
static pc_expr channel_value(pc_lower *l, int input, pc_expr count, pc_expr channel) {
    pc_tensor *values = pc_with_shape(l, pc_float_input(l, input), PC_SHAPE(count), "a parameter of the norm");
    return pc_cast(pc_class_of(pc_input(l, 0)->dtype), pc_at(l, values, PC_INDEX(channel)));
}

static pc_expr scale_and_shift(pc_lower *l, pc_expr x, pc_expr count, pc_expr channel) {
    pc_expr scaled = pc_mul(x, channel_value(l, 1, count, channel));
    return pc_add(scaled, channel_value(l, 2, count, channel));
}

static void give_running(pc_lower *l, int output, pc_expr count, pc_expr current) {
    pc_shape shape = PC_SHAPE(count);
    double momentum = pc_attr_float(l, "momentum", 0.9F);
    pc_expr old = channel_value(l, output + 2, count, pc_vars(&shape).at[0]);
    precast_dtype dtype = pc_input(l, output + 2)->dtype;
    pc_expr value = pc_add(pc_scaled(old, momentum), pc_scaled(current, 1 - momentum));
    pc_output(l, output, pc_emit_map(l, dtype, &shape, pc_cast(pc_class_of(dtype), value)));
}

static void train_batch_norm(pc_lower *l, pc_tensor *x) {
    unsigned mask = pc_axis_range(0, x->shape.rank).mask & ~2U;
    pc_expr count = x->shape.dims[1];
    pc_shape shape = PC_SHAPE(count);
    pc_index index = pc_vars(&x->shape);
    statistics batch = moments_of(l, x, mask, PC_INDEX(NULL, pc_vars(&shape).at[0]), true);
    pc_tensor *mean = pc_emit_map(l, pc_wide_dtype(x->dtype), &shape, batch.mean);
    pc_tensor *variance = pc_emit_map(l, mean->dtype, &shape, batch.variance);
    statistics here = {pc_at(l, mean, PC_INDEX(index.at[1])), pc_at(l, variance, PC_INDEX(index.at[1]))};
    pc_expr y = scale_and_shift(l, normalised(pc_at(l, x, index), here, epsilon_of(l)), count, index.at[1]);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, y));
    give_running(l, 1, count, pc_at(l, mean, pc_vars(&shape)));
    give_running(l, 2, count, pc_at(l, variance, pc_vars(&shape)));
    pc_output(l, 3, mean);
    pc_output(l, 4, variance);
}

static void lower_batch_norm(pc_lower *l) {
    if (l->opset < 14 ? pc_wants_output(l, 1) : pc_attr_int(l, "training_mode", 0) != 0) {
        train_batch_norm(l, channels_input(l));
        return;
    }
    /* One factor and one term for each channel, which fold into a convolution before. */
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 1, PRECAST_MAX_RANK, "the input");
    pc_shape shape = PC_SHAPE(pc_int(l->pool, 1));
    if (x->shape.rank > 1) {
        shape.rank = 0;
        pc_push_dims(l, &shape, &x->shape, 1, pc_attr_int(l, "spatial", 1) ? 2 : x->shape.rank);
    }
    pc_class type = pc_class_of(x->dtype);
    pc_index channel = pc_vars(&shape);
    pc_expr given[5];
    for (int i = 1; i < 5; i++)
        given[i] =
            pc_cast(type, pc_at(l, pc_with_shape(l, pc_float_input(l, i), shape, "a parameter of the norm"), channel));
    pc_expr factor = pc_div(given[1], pc_unary(PC_SQRT, pc_shifted(given[4], epsilon_of(l))));
    pc_tensor *factors = pc_emit_map(l, pc_wide_dtype(x->dtype), &shape, factor);
    pc_tensor *terms = pc_emit_map(l, factors->dtype, &shape, pc_sub(given[2], pc_mul(given[3], factor)));
    pc_index index = pc_vars(&x->shape);
    for (int axis = 1; axis < x->shape.rank; axis++)
        channel.at[axis - 1] = index.at[axis];
    pc_expr y = pc_add(pc_mul(pc_at(l, x, index), pc_at(l, factors, channel)), pc_at(l, terms, channel));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, y));
}

static void lower_instance_norm(pc_lower *l) {
    pc_tensor *x = channels_input(l);
    pc_index index = pc_vars(&x->shape);
    statistics moments = moments_of(l, x, pc_axis_range(2, x->shape.rank).mask, index, true);
    pc_expr y = normalised(pc_at(l, x, index), moments, epsilon_of(l));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, scale_and_shift(l, y, x->shape.dims[1], index.at[1])));
}

/* Inputs 1 and 2 scale and shift each channel, or with `by_group` each group. */
static pc_tensor *emit_group_norm(pc_lower *l, pc_tensor *x, int64_t group_count, bool by_group) {
    pc_expr groups = pc_int(l->pool, group_count), channels = x->shape.dims[1];
    pc_expr width = pc_split_dim(l, channels, groups, "the number of channels");
    pc_shape shape = PC_SHAPE(x->shape.dims[0], groups, width, pc_shape_product(l->pool, &x->shape, 2, x->shape.rank));
    pc_tensor *grouped = pc_emit_reshape(l, x, &shape);
    pc_index index = pc_vars(&shape);
    statistics moments = moments_of(l, grouped, pc_axis_range(2, 4).mask, index, true);
    pc_expr y = normalised(pc_at(l, grouped, index), moments, epsilon_of(l));
    if (by_group)
        y = scale_and_shift(l, y, groups, index.at[1]);
    else
        y = scale_and_shift(l, y, channels, pc_add(pc_mul(index.at[1], width), index.at[2]));
    return pc_emit_reshape(l, pc_emit_map(l, x->dtype, &shape, y), &x->shape);
}

static void lower_group_norm(pc_lower *l) {
    pc_output(l, 0, emit_group_norm(l, channels_input(l), pc_attr_count(l, "num_groups", 0), l->opset < 21));
}

/* An image with its channels on `axis`, plus input 3, which is like it or has one value for each image and channel,
 * plus the bias in input 4. */
static pc_tensor *with_skip(pc_lower *l, pc_tensor *x, int axis) {
    pc_tensor *skip = pc_input_like(l, 3, x);
    pc_index index = pc_vars(&x->shape);
    pc_expr value = pc_at(l, x, index), channels = x->shape.dims[axis];
    if (skip->shape.rank == 2)
        value = pc_add(value, pc_stretched(l, value->type, skip, &PC_SHAPE(x->shape.dims[0], channels),
                                           PC_INDEX(index.at[0], index.at[axis])));
    else
        value = pc_add(value, pc_stretched(l, value->type, pc_with_rank(l, skip, 4, 4, "the skip"), &x->shape, index));
    if (pc_optional_input(l, 4))
        value = pc_add(value, channel_value(l, 4, channels, index.at[axis]));
    return pc_emit_map(l, x->dtype, &x->shape, value);
}

/* The variant says whether it has a skip. */
static void lower_microsoft_group_norm(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 4, 4, "the input");
    int axis = pc_attr_int(l, "channels_last", 1) ? 3 : 1;
    int64_t activation = pc_attr_int(l, "activation", 0);
    if (activation != 0 && activation != 1)
        pc_invalid(l, "'activation' must be 0 for none or 1 for SiLU");
    if (l->variant) {
        x = with_skip(l, x, axis);
        pc_output(l, 1, x);
    }
    pc_tensor *y =
        pc_move_axis(l, emit_group_norm(l, pc_move_axis(l, x, axis, 1), pc_attr_count(l, "groups", 0), false), 1, axis);
    if (activation)
        y = pc_emit_map(l, y->dtype, &y->shape, pc_activate(l, "Swish", pc_at(l, y, pc_vars(&y->shape)), 1, 0));
    pc_output(l, 0, y);
}

static void lower_lrn(pc_lower *l) {
    pc_tensor *x = channels_input(l);
    int64_t size = pc_attr_count(l, "size", 0);
    pc_index index = pc_vars(&x->shape), near = index;
    pc_expr k = pc_reduce_var(pc_int(l->pool, size));
    near.at[1] = pc_addi(pc_add(index.at[1], k), -((size - 1) / 2));
    pc_expr sum = pc_reduce(PC_ADD, k, pc_power(pc_at_if(l, x, near, pc_within(near.at[1], x->shape.dims[1])), 2));
    pc_expr base =
        pc_shifted(pc_scaled(sum, pc_attr_float(l, "alpha", 1e-4F) / (double)size), pc_attr_float(l, "bias", 1));
    pc_expr y = pc_div(pc_at(l, x, index), pc_power(base, pc_attr_float(l, "beta", 0.75F)));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, y));
}

/* ---- Over any axes ---- */

/* Before opset 9 it was an experiment, with two switches in place of the axes. */
static void lower_mean_variance_norm(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    pc_axes axes;
    if (pc_attr_int(l, "across_channels", 0))
        axes = pc_axis_range(0, x->shape.rank);
    else if (!pc_given_axes(l, -1, x->shape.rank, &axes))
        axes = pc_make_axes(l, (const int64_t[]){0, 2, 3}, 3, x->shape.rank);
    if (axes.count == 0)
        axes = pc_axis_range(0, x->shape.rank);
    pc_index index = pc_vars(&x->shape);
    statistics moments = moments_of(l, x, axes.mask, index, true);
    pc_expr deviation = pc_shifted(pc_unary(PC_SQRT, moments.variance), pc_attr_float(l, "epsilon", 1e-9F));
    pc_expr y = pc_sub(pc_at(l, x, index), moments.mean);
    pc_output(l, 0,
              pc_emit_map(l, x->dtype, &x->shape, pc_attr_int(l, "normalize_variance", 1) ? pc_div(y, deviation) : y));
}

static void lower_lp_norm(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    int axis = pc_axis(l, pc_attr_int(l, "axis", -1), x->shape.rank);
    int64_t p = pc_attr_count(l, "p", 2);
    if (p > 2)
        pc_invalid(l, "'p' must be 1 or 2");
    pc_index index = pc_vars(&x->shape), other = index;
    pc_expr k = pc_sweep(l, &x->shape, 1U << axis, &other), term = pc_at(l, x, other);
    pc_expr norm = pc_power(pc_reduce(PC_ADD, k, p == 1 ? pc_unary(PC_ABS, term) : pc_mul(term, term)), 1 / (double)p);
    pc_expr zero = pc_like(norm, 0);
    pc_expr y = pc_select(pc_eq(norm, zero), zero, pc_div(pc_at(l, x, index), norm));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, y));
}

const pc_operator pc_norm_operators[] = {
    {"BatchNormalization", lower_batch_norm},
    {"GroupNormalization", lower_group_norm},
    {"InstanceNormalization", lower_instance_norm},
    {"LRN", lower_lrn},
    {"LayerNormalization", lower_layer_norm, true},
    {"LpNormalization", lower_lp_norm},
    {"MeanVarianceNormalization", lower_mean_variance_norm},
    {"RMSNormalization", lower_layer_norm, false},
    {"SimplifiedLayerNormalization", lower_layer_norm, false, NULL, "ONNX Runtime puts it in this domain."},
    {"EmbedLayerNormalization", lower_embed_layer_norm, 0, PC_MICROSOFT},
    {"GroupNorm", lower_microsoft_group_norm, false, PC_MICROSOFT},
    {"SimplifiedLayerNormalization", lower_layer_norm, false, PC_MICROSOFT},
    {"SkipGroupNorm", lower_microsoft_group_norm, true, PC_MICROSOFT},
    {"SkipLayerNormalization", lower_skip_layer_norm, true, PC_MICROSOFT},
    {"SkipSimplifiedLayerNormalization", lower_skip_layer_norm, false, PC_MICROSOFT},
    {0},
};
