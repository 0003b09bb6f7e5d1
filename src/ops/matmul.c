/* Products of matrices. */
#include "ops/common.h"

#include <math.h>

static pc_tensor *without_axis(pc_lower *l, pc_tensor *x, int axis) {
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &x->shape, 0, axis);
    pc_push_dims(l, &shape, &x->shape, axis + 1, x->shape.rank);
    return pc_emit_reshape(l, x, &shape);
}

pc_tensor *pc_emit_product(pc_lower *l, precast_dtype dtype, pc_tensor *a, pc_tensor *b) {
    bool row = pc_with_rank(l, a, 1, PRECAST_MAX_RANK, "the first factor")->shape.rank == 1;
    bool column = pc_with_rank(l, b, 1, PRECAST_MAX_RANK, "the second factor")->shape.rank == 1;
    pc_expr one = pc_int(l->pool, 1);
    if (row)
        a = pc_emit_reshape(l, a, &PC_SHAPE(one, a->shape.dims[0]));
    if (column)
        b = pc_emit_reshape(l, b, &PC_SHAPE(b->shape.dims[0], one));
    pc_tensor *y = pc_emit_matmul(l, dtype, a, b);
    if (row)
        y = without_axis(l, y, y->shape.rank - 2);
    return column ? without_axis(l, y, y->shape.rank - 1) : y;
}

static pc_tensor *factor_input(pc_lower *l) {
    pc_tensor *a = pc_numeric_input(l, 0);
    if (a->dtype == PRECAST_BOOL)
        pc_invalid(l, "input 0 is bool, but must hold numbers");
    return a;
}

static void lower_matmul(pc_lower *l) {
    pc_tensor *a = factor_input(l);
    pc_output(l, 0, pc_emit_product(l, a->dtype, a, pc_input_like(l, 1, a)));
}

static pc_tensor *transposed_if(pc_lower *l, pc_tensor *x, const char *attribute) {
    int rank = x->shape.rank;
    return rank >= 2 && pc_attr_int(l, attribute, 0) ? pc_emit_swap(l, x, rank - 2, rank - 1) : x;
}

/* Integers stay exact under a whole factor. */
static pc_expr times(pc_expr x, float factor) {
    bool whole = factor == truncf(factor) && fabsf(factor) <= (float)PC_MAX_COUNT;
    return pc_scaled(x->type == PC_INT && !whole ? pc_cast(PC_F64, x) : x, factor);
}

static void lower_gemm(pc_lower *l) {
    pc_tensor *a = factor_input(l), *b = pc_with_rank(l, pc_input_like(l, 1, a), 2, 2, "the second factor");
    a = transposed_if(l, a, "transA");
    pc_tensor *y = pc_emit_product(l, a->dtype, a, transposed_if(l, b, "transB"));
    pc_index index = pc_vars(&y->shape);
    pc_expr product = pc_at(l, y, index), value = times(product, pc_attr_float(l, "alpha", 1));
    float beta = pc_attr_float(l, "beta", 1);
    if (pc_optional_input(l, 2) && beta != 0) {
        pc_expr term = times(pc_stretched(l, product->type, pc_input_like(l, 2, a), &y->shape, index), beta);
        pc_class type = PC_MAX(value->type, term->type);
        value = pc_add(pc_cast(type, value), pc_cast(type, term));
    }
    const char *activation = pc_attr_string(l, "activation", NULL);
    if (activation && product->type != PC_INT)
        value = pc_activate(l, activation, value, pc_attr_float(l, "activation_alpha", NAN),
                            pc_attr_float(l, "activation_beta", NAN));
    pc_output(l, 0, value == product ? y : pc_emit_map(l, y->dtype, &y->shape, pc_cast(product->type, value)));
}

/* Moves the first axis to just before the last. */
static pc_tensor *rotated_if(pc_lower *l, pc_tensor *x, const char *attribute) {
    if (!pc_attr_int(l, attribute, 0))
        return x;
    int rank = pc_with_rank(l, x, 3, PRECAST_MAX_RANK, "a factor with transposed batches")->shape.rank;
    pc_axes order = pc_axis_range(1, rank);
    order.items[rank - 2] = 0;
    order.items[rank - 1] = rank - 1;
    return pc_emit_transpose(l, x, order.items);
}

static void lower_fused_matmul(pc_lower *l) {
    pc_tensor *a = pc_float_input(l, 0), *b = pc_input_like(l, 1, a);
    a = transposed_if(l, rotated_if(l, a, "transBatchA"), "transA");
    b = transposed_if(l, rotated_if(l, b, "transBatchB"), "transB");
    pc_tensor *y = pc_emit_product(l, a->dtype, a, b);
    pc_expr value = pc_scaled(pc_at(l, y, pc_vars(&y->shape)), pc_attr_float(l, "alpha", 1));
    pc_output(l, 0, pc_emit_map(l, y->dtype, &y->shape, value));
}

const pc_operator pc_matmul_operators[] = {
    {"Gemm", lower_gemm},
    {"MatMul", lower_matmul},
    {"FusedGemm", lower_gemm, 0, PC_MICROSOFT},
    {"FusedMatMul", lower_fused_matmul, 0, PC_MICROSOFT},
    {0},
};
