/* Operators that work on each element of one tensor. */
#include "ops/common.h"

#include <math.h>

static pc_expr element(pc_lower *l, const pc_tensor *x) {
    return pc_at(l, x, pc_vars(&x->shape));
}

static pc_expr float_element(pc_lower *l) {
    return element(l, pc_float_input(l, 0));
}

static pc_expr number_element(pc_lower *l) {
    return element(l, pc_number_input(l, 0));
}

static void give_as(pc_lower *l, precast_dtype dtype, pc_expr value) {
    pc_output(l, 0, pc_emit_map(l, dtype, &pc_input(l, 0)->shape, pc_cast(pc_class_of(dtype), value)));
}

static void give(pc_lower *l, pc_expr value) {
    give_as(l, pc_input(l, 0)->dtype, value);
}

/* ---- Arithmetic ---- */

static void lower_function(pc_lower *l) {
    give(l, pc_unary((pc_op)l->variant, float_element(l)));
}

static void lower_erf(pc_lower *l) {
    pc_expr x = number_element(l);
    give(l, pc_unary(PC_ERF, x->type == PC_INT ? pc_cast(PC_F64, x) : x));
}

static void lower_abs(pc_lower *l) {
    pc_expr x = number_element(l);
    give(l, pc_is_unsigned(pc_input(l, 0)->dtype) ? x : pc_unary(PC_ABS, x));
}

static void lower_neg(pc_lower *l) {
    give(l, pc_neg(number_element(l)));
}

static void lower_reciprocal(pc_lower *l) {
    give(l, pc_power(float_element(l), -1));
}

static void lower_sign(pc_lower *l) {
    pc_expr x = number_element(l), zero = pc_like(x, 0);
    pc_expr below = pc_like(x, pc_is_unsigned(pc_input(l, 0)->dtype) ? 1 : -1);
    give(l, pc_select(pc_lt(zero, x), pc_like(x, 1), pc_select(pc_lt(x, zero), below, x)));
}

static void lower_not(pc_lower *l) {
    give(l, pc_not(element(l, pc_input_of_type(l, 0, PRECAST_BOOL))));
}

static void lower_bitwise_not(pc_lower *l) {
    give(l, pc_binary(PC_XOR, element(l, pc_integer_input(l, 0)), pc_int(l->pool, -1)));
}

static void lower_is_nan(pc_lower *l) {
    give_as(l, PRECAST_BOOL, pc_is_nan(float_element(l)));
}

static void lower_is_inf(pc_lower *l) {
    pc_expr x = float_element(l), found = pc_bool(l->pool, false);
    if (pc_attr_int(l, "detect_negative", 1))
        found = pc_or(found, pc_eq(x, pc_like(x, -INFINITY)));
    if (pc_attr_int(l, "detect_positive", 1))
        found = pc_or(found, pc_eq(x, pc_like(x, INFINITY)));
    give_as(l, PRECAST_BOOL, found);
}

static pc_expr clip_by(pc_lower *l, pc_expr x, pc_op op, const char *name, int input) {
    pc_tensor *data = pc_input(l, 0);
    if (pc_optional_input(l, input))
        return pc_binary(op, x, pc_ordered(data->dtype, pc_only(l, pc_input_like(l, input, data))));
    if (pc_is_float(data->dtype) && pc_attr(l, name, PC_ATTRIBUTE_FLOATS))
        return pc_binary(op, x, pc_like(x, pc_attr_float(l, name, 0)));
    return x;
}

static void lower_clip(pc_lower *l) {
    precast_dtype dtype = pc_input(l, 0)->dtype;
    pc_expr x = clip_by(l, pc_ordered(dtype, number_element(l)), PC_MAXIMUM, "min", 1);
    give(l, pc_ordered(dtype, clip_by(l, x, PC_MINIMUM, "max", 2)));
}

/* ---- Activations ---- */

static void lower_activation(pc_lower *l) {
    pc_expr x = float_element(l);
    give(l, pc_activate(l, l->node->op_type, x, pc_attr_float(l, "alpha", NAN), pc_attr_float(l, "beta", NAN)));
}

static void lower_relu(pc_lower *l) {
    pc_expr x = number_element(l);
    give(l, pc_is_unsigned(pc_input(l, 0)->dtype) ? x : pc_max(x, pc_like(x, 0)));
}

static void lower_selu(pc_lower *l) {
    give(l, pc_activate(l, "Selu", float_element(l), pc_attr_float(l, "alpha", NAN), pc_attr_float(l, "gamma", NAN)));
}

static void lower_prelu(pc_lower *l) {
    pc_tensor *data = pc_input(l, 0);
    pc_expr x = number_element(l);
    pc_expr slope = pc_stretched(l, x->type, pc_input_like(l, 1, data), &data->shape, pc_vars(&data->shape));
    give(l, pc_is_unsigned(data->dtype) ? x : pc_select(pc_lt(x, pc_like(x, 0)), pc_wrapping(pc_mul(x, slope)), x));
}

static void lower_shrink(pc_lower *l) {
    pc_expr x = number_element(l);
    if (x->type == PC_INT)
        x = pc_convert(x, pc_input(l, 0)->dtype, PRECAST_FLOAT64);
    double bias = pc_attr_float(l, "bias", 0), limit = pc_attr_float(l, "lambd", 0.5F);
    pc_expr upper = pc_select(pc_lt(pc_like(x, limit), x), pc_shifted(x, -bias), pc_like(x, 0));
    give(l, pc_select(pc_lt(x, pc_like(x, -limit)), pc_shifted(x, bias), upper));
}

static bool approximates(pc_lower *l) {
    return PC_CHOICE(l, "approximate", "none", "tanh") == 1;
}

static void lower_gelu(pc_lower *l) {
    give(l, pc_gelu(float_element(l), approximates(l)));
}

/* The variant says whether it is the tanh form. */
static void lower_biased_gelu(pc_lower *l) {
    pc_tensor *data = pc_float_input(l, 0), *bias = pc_optional_numeric(l, 1);
    pc_expr x = element(l, data);
    if (bias)
        x = pc_add(x, pc_stretched(l, x->type, bias, &data->shape, pc_vars(&data->shape)));
    give(l, pc_gelu(x, l->variant != 0));
}

static void lower_quick_gelu(pc_lower *l) {
    give(l, pc_activate(l, "Swish", float_element(l), pc_attr_float(l, "alpha", 1.702F), NAN));
}

static void give_gated(pc_lower *l, pc_expr gate) {
    pc_tensor *a = pc_input(l, 0), *b = pc_with_shape(l, pc_input_like(l, 1, a), a->shape, "the value");
    give(l, pc_mul(gate, pc_at(l, b, pc_vars(&a->shape))));
}

static void lower_geglu(pc_lower *l) {
    give_gated(l, pc_gelu(float_element(l), approximates(l)));
}

static void lower_swiglu(pc_lower *l) {
    give_gated(l, pc_activate(l, "Swish", float_element(l), pc_attr_float(l, "alpha", 1), NAN));
}

static void lower_bias_split_gelu(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 3, 3, "the input");
    pc_tensor *bias = pc_with_shape(l, pc_input_like(l, 1, x), PC_SHAPE(x->shape.dims[2]), "the bias");
    pc_shape shape = x->shape;
    shape.dims[2] = pc_split_dim(l, shape.dims[2], pc_int(l->pool, 2), "the hidden size");
    pc_index left = pc_vars(&shape), right = left;
    right.at[2] = pc_add(left.at[2], shape.dims[2]);
    pc_expr value = pc_add(pc_at(l, x, left), pc_at(l, bias, PC_INDEX(left.at[2])));
    pc_expr gate = pc_add(pc_at(l, x, right), pc_at(l, bias, PC_INDEX(right.at[2])));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_mul(value, pc_gelu(gate, false))));
}

/* ---- Casts ---- */

/* Rounds by hand to a power of two, which a store in float8_e8m0 then keeps as it is. */
static pc_expr to_power_of_two(pc_lower *l, pc_expr x, bool saturate) {
    static const int64_t fraction = (1 << 23) - 1, carries[] = {fraction, 0, 1 << 22};
    const double least = ldexp(1, -127), most = ldexp(1, 127);
    int64_t carry = carries[PC_CHOICE(l, "round_mode", "up", "down", "nearest")];
    pc_expr size = pc_unary(PC_ABS, x), inside = pc_clamp(size, pc_like(x, least), pc_like(x, most));
    /* The least value is a subnormal float32, so the small half of the range is rounded at twice its size. */
    pc_expr scale = pc_select(pc_lt(inside, pc_like(x, 1)), pc_like(x, 2), pc_like(x, 1));
    pc_expr bits = pc_addi(pc_bits(PRECAST_FLOAT32, pc_mul(inside, scale)), carry);
    pc_expr rounded = pc_div(pc_unbits(PRECAST_FLOAT32, pc_and(bits, pc_int(l->pool, ~fraction))), scale);
    pc_expr valid = saturate ? pc_not(pc_is_nan(x)) : pc_eq(size, inside);
    return pc_select(valid, rounded, pc_like(x, NAN));
}

static void cast_to(pc_lower *l, precast_dtype dtype) {
    pc_tensor *x = pc_numeric_input(l, 0);
    if (pc_is_float(x->dtype) && pc_is_integer(dtype) && pc_dtype_bits(dtype) < 8) {
        /* ONNX leaves a float that is out of range undefined. Its reference gives 0. */
        pc_expr whole = pc_cast(PC_INT, element(l, x));
        give_as(l, dtype, pc_select(pc_eq(pc_narrow(dtype, whole), whole), whole, pc_like(whole, 0)));
        return;
    }
    /* Fusion skips the rounding of a 16-bit store, so a cast rounds for itself. Either type holds 8-bit values. */
    if (pc_is_half(dtype) && x->dtype != dtype && pc_dtype_bits(x->dtype) > 8) {
        give_as(l, dtype, pc_narrow(dtype, pc_convert(element(l, x), x->dtype, dtype)));
        return;
    }
    if (x->dtype == dtype || !pc_is_float(dtype) || pc_dtype_bits(dtype) > 8) {
        pc_output(l, 0, pc_emit_cast(l, x, dtype));
        return;
    }
    pc_expr value = pc_convert(element(l, x), x->dtype, dtype);
    bool saturate = pc_attr_int(l, "saturate", 1) != 0;
    double most = pc_dtype_highest(dtype).f;
    if (dtype == PRECAST_FLOAT8_E8M0)
        value = to_power_of_two(l, value, saturate);
    else if (saturate)
        value = pc_clamp(value, pc_like(value, -most), pc_like(value, most));
    give_as(l, dtype, pc_narrow(dtype, value));
}

static void lower_cast(pc_lower *l) {
    cast_to(l, pc_attr_dtype(l, "to", PRECAST_UNDEFINED));
}

static void lower_cast_like(pc_lower *l) {
    cast_to(l, pc_numeric_input(l, 1)->dtype);
}

static void lower_bit_cast(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0);
    precast_dtype dtype = pc_attr_dtype(l, "to", PRECAST_UNDEFINED);
    if (pc_dtype_bits(dtype) != pc_dtype_bits(x->dtype))
        pc_invalid(l, "%s and %s differ in width", precast_dtype_name(x->dtype), precast_dtype_name(dtype));
    give_as(l, dtype, pc_unbits(dtype, pc_bits(x->dtype, element(l, x))));
}

const pc_operator pc_unary_operators[] = {
    {"Abs", lower_abs},
    {"Acos", lower_function, PC_ACOS},
    {"Acosh", lower_function, PC_ACOSH},
    {"Asin", lower_function, PC_ASIN},
    {"Asinh", lower_function, PC_ASINH},
    {"Atan", lower_function, PC_ATAN},
    {"Atanh", lower_function, PC_ATANH},
    {"BitCast", lower_bit_cast},
    {"BitwiseNot", lower_bitwise_not},
    {"Cast", lower_cast},
    {"CastLike", lower_cast_like},
    {"Ceil", lower_function, PC_CEIL},
    {"Affine", lower_activation},
    {"Celu", lower_activation},
    {"ScaledTanh", lower_activation},
    {"Clip", lower_clip},
    {"Cos", lower_function, PC_COS},
    {"Cosh", lower_function, PC_COSH},
    {"Elu", lower_activation},
    {"Erf", lower_erf},
    {"Exp", lower_function, PC_EXP},
    {"Expm1", lower_function, PC_EXPM1},
    {"Floor", lower_function, PC_FLOOR},
    {"GeGLU", lower_geglu},
    {"Gelu", lower_gelu},
    {"HardSigmoid", lower_activation},
    {"HardSwish", lower_activation},
    {"IsInf", lower_is_inf},
    {"IsNaN", lower_is_nan},
    {"LeakyRelu", lower_activation},
    {"Log", lower_function, PC_LOG},
    {"Log1p", lower_function, PC_LOG1P},
    {"Mish", lower_activation},
    {"Neg", lower_neg},
    {"Not", lower_not},
    {"PRelu", lower_prelu},
    {"Reciprocal", lower_reciprocal},
    {"Relu", lower_relu},
    {"Round", lower_function, PC_RINT},
    {"Selu", lower_selu},
    {"Shrink", lower_shrink},
    {"Sigmoid", lower_activation},
    {"Sign", lower_sign},
    {"Sin", lower_function, PC_SIN},
    {"Sinh", lower_function, PC_SINH},
    {"Softplus", lower_activation},
    {"Softsign", lower_activation},
    {"Sqrt", lower_function, PC_SQRT},
    {"SwiGLU", lower_swiglu},
    {"Swish", lower_activation},
    {"Tan", lower_function, PC_TAN},
    {"Tanh", lower_function, PC_TANH},
    {"ThresholdedRelu", lower_activation},
    {"BiasGelu", lower_biased_gelu, false, PC_MICROSOFT},
    {"BiasSplitGelu", lower_bias_split_gelu, 0, PC_MICROSOFT},
    {"FastGelu", lower_biased_gelu, true, PC_MICROSOFT},
    {"Gelu", lower_gelu, 0, PC_MICROSOFT},
    {"QuickGelu", lower_quick_gelu, 0, PC_MICROSOFT},
    {0},
};
