/* Linear quantisation, and products of quantised tensors. */
#include "ops/quantize.h"

#include "ops/window.h"

/* The element of a scale or zero point that goes with `index` of `x`: one for all, along an axis, or by block. */
static pc_expr parameter(pc_lower *l, pc_tensor *values, const pc_tensor *x, pc_index index) {
    bool blocked = pc_attr_int(l, "block_size", 0) != 0;
    int64_t given = pc_attr_int(l, "axis", 1);
    if (pc_is_int(pc_shape_elements(l->pool, &values->shape), 1) || (given == 1 && x->shape.rank <= 1))
        return pc_only(l, values);
    int axis = pc_axis(l, given, x->shape.rank);
    if (!blocked)
        return pc_stretched(l, pc_class_of(values->dtype), values, &PC_SHAPE(x->shape.dims[axis]),
                            PC_INDEX(index.at[axis]));
    int64_t block = pc_attr_count(l, "block_size", 0);
    pc_shape shape = x->shape;
    shape.dims[axis] = pc_ceil_divi(shape.dims[axis], block);
    index.at[axis] = pc_divi(index.at[axis], block);
    return pc_at(l, pc_with_shape(l, values, shape, "a scale or zero point"), index);
}

/* Rounds, adds the zero point and saturates. */
static pc_expr to_code(pc_lower *l, pc_expr scaled, pc_expr zero_point, precast_dtype dtype) {
    pc_expr code = pc_add(pc_to_index(pc_unary(PC_RINT, scaled)), zero_point);
    return pc_clamp(code, pc_bottom(l, dtype), pc_top(l, dtype));
}

static void lower_quantize(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0), *scale = pc_numeric_input(l, 1), *zero = pc_optional_numeric(l, 2);
    precast_dtype dtype = zero ? zero->dtype : pc_attr_dtype(l, "output_dtype", PRECAST_UINT8);
    precast_dtype precision = pc_attr_dtype(l, "precision", scale->dtype);
    if (dtype == PRECAST_BOOL || pc_dtype_bits(dtype) > 32)
        pc_invalid(l, "%s is not a quantised type", precast_dtype_name(dtype));
    if (!pc_is_float(precision) || pc_dtype_bits(precision) < 16)
        precision = PRECAST_FLOAT32;
    pc_class type = pc_class_of(precision);
    pc_index index = pc_vars(&x->shape);
    pc_expr value = pc_div(pc_cast(type, pc_at(l, x, index)), pc_cast(type, parameter(l, scale, x, index)));
    value = pc_narrow(precision, value);
    if (pc_is_integer(dtype)) {
        value = to_code(l, value, zero ? parameter(l, zero, x, index) : pc_int(l->pool, 0), dtype);
    } else {
        value = pc_cast(PC_F32, value);
        if (zero)
            value = pc_add(value, parameter(l, zero, x, index));
        double most = pc_dtype_highest(dtype).f;
        if (pc_attr_int(l, "saturate", 1))
            value = pc_clamp(value, pc_like(value, -most), pc_like(value, most));
        value = pc_narrow(dtype, value);
    }
    pc_output(l, 0, pc_emit_map(l, dtype, &x->shape, value));
}

static void lower_dequantize(pc_lower *l) {
    pc_tensor *x = pc_numeric_input(l, 0), *scale = pc_float_input(l, 1);
    precast_dtype dtype =
        pc_attr_dtype(l, "output_dtype", pc_dtype_bits(scale->dtype) < 16 ? PRECAST_FLOAT32 : scale->dtype);
    if (x->dtype == PRECAST_BOOL || !pc_is_float(dtype))
        pc_invalid(l, "%s cannot be dequantised to %s", precast_dtype_name(x->dtype), precast_dtype_name(dtype));
    pc_index index = pc_vars(&x->shape);
    pc_expr value = pc_at(l, x, index);
    if (pc_optional_input(l, 2))
        value = pc_sub(value, parameter(l, pc_input_like(l, 2, x), x, index));
    pc_class type = pc_class_of(dtype);
    value = pc_mul(pc_cast(type, value), pc_cast(type, parameter(l, scale, x, index)));
    pc_output(l, 0, pc_emit_map(l, dtype, &x->shape, value));
}

static pc_quantized quantize_dynamically(pc_lower *l, pc_tensor *x) {
    pc_shape scalar = {0};
    pc_expr ends[2], zero = pc_number(l->pool, PC_F32, 0);
    for (int i = 0; i < 2; i++) {
        pc_op op = i ? PC_MAXIMUM : PC_MINIMUM;
        pc_index index = {0};
        pc_expr k = pc_sweep(l, &x->shape, ~0U, &index);
        ends[i] = pc_binary(op, pc_reduce(op, k, pc_cast(PC_F32, pc_at(l, x, index))), zero);
    }
    pc_expr range = pc_sub(ends[1], ends[0]);
    pc_expr step = pc_select(pc_eq(range, zero), pc_like(zero, 1), pc_div(range, pc_like(zero, UINT8_MAX)));
    pc_quantized q = {.scale = pc_emit_map(l, PRECAST_FLOAT32, &scalar, step)};
    pc_expr lowest = pc_div(pc_neg(ends[0]), pc_only(l, q.scale));
    q.zero_point = pc_emit_map(l, PRECAST_UINT8, &scalar, to_code(l, lowest, pc_int(l->pool, 0), PRECAST_UINT8));
    pc_expr scaled = pc_div(pc_cast(PC_F32, pc_at(l, x, pc_vars(&x->shape))), pc_only(l, q.scale));
    q.codes = pc_emit_map(l, PRECAST_UINT8, &x->shape, to_code(l, scaled, pc_only(l, q.zero_point), PRECAST_UINT8));
    return q;
}

static void lower_dynamic_quantize(pc_lower *l) {
    pc_quantized q = quantize_dynamically(l, pc_float_input(l, 0));
    pc_output(l, 0, q.codes);
    pc_output(l, 1, q.scale);
    pc_output(l, 2, q.zero_point);
}

/* ---- Exact products of 8-bit codes ---- */

/* Codes less their zero points are at most 255 in size, which every floating type of a product holds exactly,
 * and float32 holds any sum of this many of their products. So integer products run on the float kernels,
 * a stretch of the depth at a time, and only the stretches are added as integers. */
enum { EXACT_DEPTH = 256 };

/* [..., rows, columns] as [..., stretches, rows, columns], with `axis` cut into stretches and filled with zeros. */
static pc_tensor *in_stretches(pc_lower *l, const pc_tensor *x, int axis, pc_expr count, pc_expr length) {
    int first = x->shape.rank - 2;
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &x->shape, 0, first);
    pc_push_dim(l, &shape, count);
    pc_push_dims(l, &shape, &x->shape, first, first + 2);
    shape.dims[axis + 1] = length;
    pc_index to = pc_vars(&shape), from = to;
    from.at[first] = to.at[first + 1];
    from.at[first + 1] = to.at[first + 2];
    from.at[axis] = pc_add(pc_mul(to.at[first], length), from.at[axis]);
    return pc_emit_map(l, x->dtype, &shape, pc_at_if(l, x, from, pc_lt(from.at[axis], x->shape.dims[axis])));
}

/* The int32 product of two stacks of matrices of centred codes. */
static pc_tensor *emit_exact_product(pc_lower *l, pc_tensor *a, pc_tensor *b) {
    pc_expr depth =
        pc_require_equal(l, a->shape.dims[a->shape.rank - 1], b->shape.dims[b->shape.rank - 2], "the inner sizes");
    if (depth->hi <= EXACT_DEPTH)
        return pc_emit_matmul(l, PRECAST_INT32, a, b);
    pc_expr count = pc_ceil_divi(depth, EXACT_DEPTH);
    pc_expr length = pc_is_const(depth) ? pc_ceil_div(depth, count) : pc_int(l->pool, EXACT_DEPTH);
    a = in_stretches(l, a, a->shape.rank - 1, count, length);
    pc_tensor *parts = pc_emit_matmul(l, PRECAST_INT32, a, in_stretches(l, b, b->shape.rank - 2, count, length));
    int first = parts->shape.rank - 3;
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &parts->shape, 0, first);
    pc_push_dims(l, &shape, &parts->shape, first + 1, first + 3);
    pc_index to = pc_vars(&shape), from = to;
    from.at[first] = pc_reduce_var(count);
    from.at[first + 1] = to.at[first];
    from.at[first + 2] = to.at[first + 1];
    return pc_emit_map(l, PRECAST_INT32, &shape, pc_reduce(PC_ADD, from.at[first], pc_at(l, parts, from)));
}

/* An element of a scale or zero point: a vector runs along `axis`, and anything else broadcasts. */
static pc_expr along(pc_lower *l, const pc_tensor *values, const pc_shape *shape, int axis) {
    pc_class type = pc_is_float(values->dtype) ? PC_F32 : PC_INT;
    pc_index index = pc_vars(shape);
    if (values->shape.rank != 1)
        return pc_stretched(l, type, values, shape, index);
    if (axis < 0)
        return pc_cast(type, pc_only(l, values));
    return pc_stretched(l, type, values, &PC_SHAPE(shape->dims[axis]), PC_INDEX(index.at[axis]));
}

pc_quantized pc_quantized_input(pc_lower *l, int codes, int scale, int zero_point) {
    pc_quantized q = {.codes = pc_integer_input(l, codes)};
    if (pc_dtype_bits(q.codes->dtype) > 8)
        pc_unsupported(l, "input %d is %s, but must have 8 bits", codes, precast_dtype_name(q.codes->dtype));
    q.scale = scale >= 0 ? pc_float_input(l, scale) : NULL;
    q.zero_point = pc_optional_input(l, zero_point) ? pc_input_like(l, zero_point, q.codes) : NULL;
    return q;
}

static pc_tensor *centred(pc_lower *l, const pc_quantized *q, int axis) {
    const pc_shape *shape = &q->codes->shape;
    pc_expr value = pc_at(l, q->codes, pc_vars(shape));
    if (q->zero_point)
        value = pc_sub(value, along(l, q->zero_point, shape, axis));
    return pc_emit_map(l, PRECAST_FLOAT32, shape, pc_cast(PC_F32, value));
}

pc_tensor *pc_emit_dequantized(pc_lower *l, const pc_quantized *q, int axis) {
    const pc_shape *shape = &q->codes->shape;
    pc_expr value = pc_at(l, centred(l, q, axis), pc_vars(shape));
    value = pc_mul(value, along(l, q->scale, shape, axis));
    return pc_emit_map(l, q->scale->dtype, shape, pc_cast(pc_class_of(q->scale->dtype), value));
}

pc_tensor *pc_emit_quantized(pc_lower *l, const pc_tensor *x, int scale, precast_dtype dtype) {
    pc_expr step = pc_cast(PC_F32, pc_only(l, pc_float_input(l, scale)));
    pc_expr zero_point =
        pc_optional_input(l, scale + 1) ? pc_only(l, pc_integer_input(l, scale + 1)) : pc_int(l->pool, 0);
    pc_expr scaled = pc_div(pc_cast(PC_F32, pc_at(l, x, pc_vars(&x->shape))), step);
    return pc_emit_map(l, dtype, &x->shape, to_code(l, scaled, zero_point, dtype));
}

static pc_tensor *emit_integer_matmul(pc_lower *l, const pc_quantized *a, const pc_quantized *b) {
    int left = pc_with_rank(l, a->codes, 1, PRECAST_MAX_RANK, "the first factor")->shape.rank;
    int right = pc_with_rank(l, b->codes, 1, PRECAST_MAX_RANK, "the second factor")->shape.rank;
    pc_tensor *x = centred(l, a, left - 2), *y = centred(l, b, right == 1 ? -1 : right - 1);
    if (left > 1 && right > 1)
        return emit_exact_product(l, x, y);
    x = pc_emit_cast(l, x, PRECAST_INT32);
    return pc_emit_product(l, PRECAST_INT32, x, pc_emit_cast(l, y, PRECAST_INT32));
}

/* The product of the two scales at each element of the product of the codes. */
static pc_expr product_scale(pc_lower *l, const pc_quantized *a, const pc_quantized *b, const pc_shape *shape) {
    pc_expr rows = along(l, a->scale, shape, shape->rank - 2);
    return pc_mul(rows, along(l, b->scale, shape, shape->rank - 1));
}

static void give_requantized(pc_lower *l, const pc_shape *shape, pc_expr sum, pc_expr scale, int axis) {
    pc_tensor *zero_point = pc_integer_input(l, 7);
    pc_expr scaled = pc_mul(pc_cast(PC_F32, sum), pc_div(scale, along(l, pc_float_input(l, 6), shape, axis)));
    pc_expr code = to_code(l, scaled, along(l, zero_point, shape, axis), zero_point->dtype);
    pc_output(l, 0, pc_emit_map(l, zero_point->dtype, shape, code));
}

static void lower_matmul_integer(pc_lower *l) {
    pc_quantized a = pc_quantized_input(l, 0, -1, 2), b = pc_quantized_input(l, 1, -1, 3);
    pc_output(l, 0, emit_integer_matmul(l, &a, &b));
}

static void lower_qlinear_matmul(pc_lower *l) {
    pc_quantized a = pc_quantized_input(l, 0, 1, 2), b = pc_quantized_input(l, 3, 4, 5);
    pc_tensor *y = emit_integer_matmul(l, &a, &b);
    pc_expr scale = product_scale(l, &a, &b, &y->shape);
    give_requantized(l, &y->shape, pc_at(l, y, pc_vars(&y->shape)), scale, y->shape.rank - 2);
}

static void give_float_product(pc_lower *l, const pc_quantized *a, const pc_quantized *b, int bias) {
    pc_tensor *y = emit_integer_matmul(l, a, b);
    pc_expr value = pc_mul(pc_cast(PC_F32, pc_at(l, y, pc_vars(&y->shape))), product_scale(l, a, b, &y->shape));
    if (pc_optional_input(l, bias))
        value = pc_add(value, along(l, pc_float_input(l, bias), &y->shape, y->shape.rank - 1));
    pc_output(l, 0, pc_emit_map(l, b->scale->dtype, &y->shape, pc_cast(pc_class_of(b->scale->dtype), value)));
}

static void lower_dynamic_quantize_matmul(pc_lower *l) {
    pc_quantized a = quantize_dynamically(l, pc_float_input(l, 0)), b = pc_quantized_input(l, 1, 2, 3);
    give_float_product(l, &a, &b, 4);
}

static void lower_matmul_integer_to_float(pc_lower *l) {
    pc_quantized a = pc_quantized_input(l, 0, 2, 4), b = pc_quantized_input(l, 1, 3, 5);
    give_float_product(l, &a, &b, 6);
}

/* The bias is in the units of the product of the codes. Without a scale for it, the result is floating. */
static void lower_quantized_gemm(pc_lower *l) {
    enum { BIAS = 6, RESULT_SCALE = 7 };
    pc_quantized a = pc_quantized_input(l, 0, 1, 2), b = pc_quantized_input(l, 3, 4, 5);
    a.codes = pc_emit_swap(l, pc_with_rank(l, a.codes, 2, 2, "the first factor"), 0, pc_attr_int(l, "transA", 0) != 0);
    b.codes = pc_emit_swap(l, pc_with_rank(l, b.codes, 2, 2, "the second factor"), 0, pc_attr_int(l, "transB", 0) != 0);
    pc_tensor *y = emit_integer_matmul(l, &a, &b);
    pc_index index = pc_vars(&y->shape);
    pc_expr sum = pc_at(l, y, index);
    if (pc_optional_input(l, BIAS))
        sum = pc_add(sum, pc_stretched(l, PC_INT, pc_integer_input(l, BIAS), &y->shape, index));
    pc_expr scale = pc_scaled(product_scale(l, &a, &b, &y->shape), pc_attr_float(l, "alpha", 1));
    y = pc_emit_map(l, PRECAST_FLOAT32, &y->shape, pc_mul(pc_cast(PC_F32, sum), scale));
    pc_output(l, 0, pc_optional_input(l, RESULT_SCALE) ? pc_emit_quantized(l, y, RESULT_SCALE, a.codes->dtype) : y);
}

/* ---- Convolutions ---- */

static pc_tensor *emit_integer_conv(pc_lower *l, const pc_quantized *image, const pc_quantized *filters) {
    int rank = pc_with_rank(l, image->codes, 3, PRECAST_MAX_RANK, "the input")->shape.rank;
    pc_with_rank(l, filters->codes, rank, rank, "the weights");
    pc_tensor *x = centred(l, image, -1), *w = centred(l, filters, 0);
    pc_window window = pc_window_of(l, rank - 2, w->shape.dims + 2);
    pc_slide(l, &window, x->shape.dims + 2, false);
    pc_expr groups = pc_int(l->pool, pc_attr_count(l, "group", 1)),
            depth = pc_shape_product(l->pool, &w->shape, 1, rank);
    pc_require_equal(l, x->shape.dims[1], pc_mul(groups, w->shape.dims[1]), "the numbers of input channels");
    pc_shape result = pc_image_shape(x->shape.dims[0], w->shape.dims[0], window.rank, window.output);
    pc_shape patches = PC_SHAPE(x->shape.dims[0], groups, depth, pc_shape_product(l->pool, &result, 2, rank));

    pc_index i = pc_vars(&patches), tap = {0}, from = {0};
    pc_unravel(&w->shape, i.at[2], tap.at);
    pc_unravel(&result, i.at[3], from.at);
    from.at[0] = i.at[0];
    from.at[1] = pc_add(pc_mul(i.at[1], w->shape.dims[1]), tap.at[1]);
    pc_expr inside = pc_move_to_tap(&window, &x->shape, tap, &from);
    pc_tensor *columns = pc_emit_map(l, x->dtype, &patches, pc_at_if(l, x, from, inside));
    pc_shape rows = PC_SHAPE(groups, pc_split_dim(l, w->shape.dims[0], groups, "the number of filters"), depth);
    return pc_emit_reshape(l, emit_exact_product(l, pc_emit_reshape(l, w, &rows), columns), &result);
}

static void lower_conv_integer(pc_lower *l) {
    pc_quantized x = pc_quantized_input(l, 0, -1, 2), w = pc_quantized_input(l, 1, -1, 3);
    pc_output(l, 0, emit_integer_conv(l, &x, &w));
}

static void lower_qlinear_conv(pc_lower *l) {
    pc_quantized x = pc_quantized_input(l, 0, 1, 2), w = pc_quantized_input(l, 3, 4, 5);
    pc_tensor *y = emit_integer_conv(l, &x, &w);
    pc_expr sum = pc_at(l, y, pc_vars(&y->shape)), scale = along(l, x.scale, &y->shape, -1);
    if (pc_optional_input(l, 8))
        sum = pc_add(sum, along(l, pc_integer_input(l, 8), &y->shape, 1));
    give_requantized(l, &y->shape, sum, pc_mul(scale, along(l, w.scale, &y->shape, 1)), -1);
}

const pc_operator pc_quantize_operators[] = {
    {"ConvInteger", lower_conv_integer},
    {"DequantizeLinear", lower_dequantize},
    {"DynamicQuantizeLinear", lower_dynamic_quantize},
    {"MatMulInteger", lower_matmul_integer},
    {"QLinearConv", lower_qlinear_conv},
    {"QLinearMatMul", lower_qlinear_matmul, 0, NULL, "Integer types only."},
    {"QuantizeLinear", lower_quantize},
    {"DequantizeLinear", lower_dequantize, 0, PC_MICROSOFT},
    {"DynamicQuantizeMatMul", lower_dynamic_quantize_matmul, 0, PC_MICROSOFT},
    {"MatMulIntegerToFloat", lower_matmul_integer_to_float, 0, PC_MICROSOFT},
    {"QGemm", lower_quantized_gemm, 0, PC_MICROSOFT},
    {"QuantizeLinear", lower_quantize, 0, PC_MICROSOFT},
    {0},
};
