/* Scalar formulas that several operators use. */
#include "ops/common.h"

#include <math.h>
#include <strings.h>

static const double two_to_the_63 = 9223372036854775808.0;

pc_expr pc_convert(pc_expr x, precast_dtype from, precast_dtype to) {
    pc_class type = pc_class_of(to);
    if (from == PRECAST_UINT64 && pc_is_float(to)) {
        /* Halving keeps the lowest bit, so that the one rounding is right. */
        pc_expr one = pc_like(x, 1), half = pc_or(pc_binary(PC_SHR, x, one), pc_and(x, one));
        return pc_select(pc_lt(x, pc_like(x, 0)), pc_scaled(pc_cast(type, half), 2), pc_cast(type, x));
    }
    if (to == PRECAST_UINT64 && pc_is_float(from)) {
        pc_expr high = pc_ordered(to, pc_cast(type, pc_shifted(x, -two_to_the_63)));
        return pc_select(pc_le(pc_like(x, two_to_the_63), x), high, pc_cast(type, x));
    }
    return pc_cast(type, x);
}

pc_expr pc_ordered(precast_dtype dtype, pc_expr x) {
    return dtype == PRECAST_UINT64 ? pc_binary(PC_XOR, x, pc_int(x->pool, INT64_MIN)) : x;
}

pc_expr pc_bottom(pc_lower *l, precast_dtype dtype) {
    pc_class type = pc_class_of(dtype);
    if (type == PC_INT)
        return pc_const(l->pool, type, pc_dtype_lowest(dtype));
    return pc_number(l->pool, type, type == PC_BOOL ? 0 : -INFINITY);
}

pc_expr pc_top(pc_lower *l, precast_dtype dtype) {
    pc_class type = pc_class_of(dtype);
    if (type == PC_INT)
        return pc_const(l->pool, type, pc_dtype_highest(dtype));
    return pc_number(l->pool, type, type == PC_BOOL ? 1 : INFINITY);
}

precast_dtype pc_wide_dtype(precast_dtype dtype) {
    if (pc_is_float(dtype))
        return dtype == PRECAST_FLOAT64 ? dtype : PRECAST_FLOAT32;
    return dtype == PRECAST_UINT64 ? dtype : PRECAST_INT64;
}

pc_expr pc_truncated_div(pc_expr a, pc_expr b) {
    pc_expr zero = pc_like(a, 0), quotient = pc_div(a, b);
    pc_expr negative = pc_select(pc_lt(b, zero), pc_lt(zero, a), pc_lt(a, zero));
    pc_expr inexact = pc_and(pc_ne(b, zero), pc_ne(pc_mod(a, b), zero));
    return pc_select(pc_and(negative, inexact), pc_addi(quotient, 1), quotient);
}

pc_expr pc_clamp(pc_expr x, pc_expr low, pc_expr high) {
    return pc_min(pc_max(x, low), high);
}

pc_expr pc_to_index(pc_expr x) {
    return pc_clamp(pc_cast(PC_INT, x), pc_int(x->pool, -PC_MAX_COUNT), pc_int(x->pool, PC_MAX_COUNT));
}

pc_expr pc_is_nan(pc_expr x) {
    return x->type >= PC_F32 ? pc_ne(x, x) : pc_bool(x->pool, false);
}

pc_expr pc_scaled(pc_expr x, double factor) {
    return factor == 1 ? x : pc_mul(x, pc_like(x, factor));
}

pc_expr pc_shifted(pc_expr x, double term) {
    return term == 0 ? x : pc_add(x, pc_like(x, term));
}

pc_expr pc_power(pc_expr x, double exponent) {
    if (exponent == 1)
        return x;
    if (exponent == 2)
        return pc_mul(x, x);
    if (exponent == 3)
        return pc_mul(pc_mul(x, x), x);
    if (exponent == 4)
        return pc_power(pc_mul(x, x), 2);
    if (exponent == 0.5)
        return pc_unary(PC_SQRT, x);
    if (exponent == -0.5 || exponent == -1 || exponent == -2)
        return pc_div(pc_like(x, 1), pc_power(x, -exponent));
    return pc_binary(PC_POW, x, pc_like(x, exponent));
}

pc_expr pc_cubic_weight(pc_expr distance, double a) {
    pc_expr d = distance;
    pc_expr near = pc_shifted(pc_mul(pc_shifted(pc_scaled(d, a + 2), -(a + 3)), pc_mul(d, d)), 1);
    pc_expr far = pc_scaled(pc_shifted(pc_mul(pc_shifted(pc_mul(pc_shifted(d, -5), d), 8), d), -4), a);
    return pc_select(pc_le(d, pc_like(d, 1)), near, pc_select(pc_lt(d, pc_like(d, 2)), far, pc_like(d, 0)));
}

pc_expr pc_sigmoid(pc_expr x) {
    return pc_div(pc_like(x, 1), pc_shifted(pc_unary(PC_EXP, pc_neg(x)), 1));
}

pc_expr pc_softplus(pc_expr x) {
    pc_expr tail = pc_unary(PC_LOG1P, pc_unary(PC_EXP, pc_neg(pc_unary(PC_ABS, x))));
    return pc_add(pc_max(x, pc_like(x, 0)), tail);
}

pc_expr pc_gelu(pc_expr x, bool by_tanh) {
    /* (1 + tanh u) / 2 is the sigmoid of 2u, which keeps its digits far below 0. */
    if (by_tanh)
        return pc_mul(x, pc_sigmoid(pc_scaled(pc_add(x, pc_scaled(pc_power(x, 3), 0.044715)), sqrt(8 / M_PI))));
    return pc_mul(pc_scaled(x, 0.5), pc_shifted(pc_unary(PC_ERF, pc_scaled(x, M_SQRT1_2)), 1));
}

/* ---- Activations by name ---- */

typedef enum activation_kind {
    AFFINE,
    CELU,
    ELU,
    HARD_SIGMOID,
    HARD_SWISH,
    LEAKY_RELU,
    MISH,
    RELU,
    SCALED_TANH,
    SELU,
    SIGMOID,
    SOFTPLUS,
    SOFTSIGN,
    SWISH,
    TANH,
    THRESHOLDED_RELU
} activation_kind;

static const struct {
    const char *name;
    int parameters;
    float alpha, beta;
} activations[] = {
    [AFFINE] = {"Affine", 2, 1, 0},
    [CELU] = {"Celu", 1, 1},
    [ELU] = {"Elu", 1, 1},
    [HARD_SIGMOID] = {"HardSigmoid", 2, 0.2F, 0.5F},
    [HARD_SWISH] = {"HardSwish"},
    [LEAKY_RELU] = {"LeakyRelu", 1, 0.01F},
    [MISH] = {"Mish"},
    [RELU] = {"Relu"},
    [SCALED_TANH] = {"ScaledTanh", 2, 1, 1},
    [SELU] = {"Selu", 2, 1.67326319F, 1.05070102F},
    [SIGMOID] = {"Sigmoid"},
    [SOFTPLUS] = {"Softplus"},
    [SOFTSIGN] = {"Softsign"},
    [SWISH] = {"Swish", 1, 1},
    [TANH] = {"Tanh"},
    [THRESHOLDED_RELU] = {"ThresholdedRelu", 1, 1},
};

static activation_kind find_activation(pc_lower *l, const char *name) {
    for (int kind = 0; kind < PC_COUNT(activations); kind++)
        if (strcasecmp(name, activations[kind].name) == 0)
            return (activation_kind)kind;
    pc_invalid(l, "'%s' is not an activation", name);
}

int pc_activation_parameters(pc_lower *l, const char *name) {
    return activations[find_activation(l, name)].parameters;
}

static pc_expr hard_sigmoid(pc_expr x, double slope, double offset) {
    return pc_clamp(pc_shifted(pc_scaled(x, slope), offset), pc_like(x, 0), pc_like(x, 1));
}

pc_expr pc_activate(pc_lower *l, const char *name, pc_expr x, float alpha, float beta) {
    activation_kind kind = find_activation(l, name);
    alpha = isnan(alpha) ? activations[kind].alpha : alpha;
    beta = isnan(beta) ? activations[kind].beta : beta;
    pc_expr zero = pc_like(x, 0);
    switch (kind) {
    case AFFINE:
        return pc_shifted(pc_scaled(x, alpha), beta);
    case CELU:
        return pc_select(pc_lt(x, zero), pc_scaled(pc_unary(PC_EXPM1, pc_div(x, pc_like(x, alpha))), alpha), x);
    case ELU:
        return pc_select(pc_lt(x, zero), pc_scaled(pc_unary(PC_EXPM1, x), alpha), x);
    case HARD_SIGMOID:
        return hard_sigmoid(x, alpha, beta);
    case HARD_SWISH:
        return pc_mul(x, hard_sigmoid(x, 1.0 / 6, 0.5));
    case LEAKY_RELU:
        return pc_select(pc_lt(x, zero), pc_scaled(x, alpha), x);
    case MISH:
        return pc_mul(x, pc_unary(PC_TANH, pc_softplus(x)));
    case RELU:
        return pc_max(x, zero);
    case SCALED_TANH:
        return pc_scaled(pc_unary(PC_TANH, pc_scaled(x, beta)), alpha);
    case SELU:
        return pc_scaled(pc_activate(l, "Elu", x, alpha, NAN), beta);
    case SIGMOID:
        return pc_sigmoid(x);
    case SOFTPLUS:
        return pc_softplus(x);
    case SOFTSIGN:
        return pc_div(x, pc_shifted(pc_unary(PC_ABS, x), 1));
    case SWISH:
        return pc_mul(x, pc_sigmoid(pc_scaled(x, alpha)));
    case TANH:
        return pc_unary(PC_TANH, x);
    case THRESHOLDED_RELU:
        break;
    }
    return pc_select(pc_lt(pc_like(x, alpha), x), x, zero);
}
