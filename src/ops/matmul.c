/* Products of matrices. */
#include "ops/common.h"

#include <math.h>
#include <string.h>

static pc_tensor *without_axis(pc_lower *l, pc_tensor *x, int axis) {
    pc_shape shape = {0};
    pc_push_dims(l, &shape, &x->shape, 0, axis);
    pc_push_dims(l, &shape, &x->shape, axis + 1, x->shape.rank);
    return pc_emit_reshape(l, x, &shape);
}

pc_tensor *pc_emit_product(pc_lower *l, precast_dtype dtype, pc_tensor *a, pc_tensor *b) {
    bool row = pc_with_rank(l, a, 1, PRECAST_MAX_RANK, "the first factor")->shape.rank == 1;
    bool column = pc_with_rank(l, b, 1, PRECAST_MAX_RANK, "the second factor")->shape.rank == 1;
    if (row)
        a = pc_emit_unsqueeze(l, a, 0);
    if (column)
        b = pc_emit_unsqueeze(l, b, 1);
    pc_tensor *y = pc_emit_matmul(l, dtype, a, b);
    if (row)
        y = without_axis(l, y, y->shape.rank - 2);
    return column ? without_axis(l, y, y->shape.rank - 1) : y;
}

static void lower_matmul(pc_lower *l) {
    pc_tensor *a = pc_number_input(l, 0);
    pc_output(l, 0, pc_emit_product(l, a->dtype, a, pc_input_like(l, 1, a)));
}

static pc_tensor *transposed_if(pc_lower *l, pc_tensor *x, const char *attribute) {
    int rank = x->shape.rank;
    return rank >= 2 && pc_attr_int(l, attribute, 0) ? pc_emit_swap(l, x, rank - 2, rank - 1) : x;
}

/* Integers stay exact under a whole factor. */
static pc_expr times(pc_expr x, float factor) {
    bool whole = factor == truncf(factor) && fabsf(factor) <= (float)PC_MAX_COUNT;
    x = x->type == PC_INT && !whole ? pc_cast(PC_F64, x) : x;
    return factor == 1 ? x : pc_wrapping(pc_scaled(x, factor));
}

static void lower_gemm(pc_lower *l) {
    pc_tensor *a = pc_number_input(l, 0), *b = pc_with_rank(l, pc_input_like(l, 1, a), 2, 2, "the second factor");
    a = transposed_if(l, a, "transA");
    pc_tensor *y = pc_emit_product(l, a->dtype, a, transposed_if(l, b, "transB"));
    pc_index index = pc_vars(&y->shape);
    pc_expr product = pc_at(l, y, index), value = times(product, pc_attr_float(l, "alpha", 1));
    float beta = pc_attr_float(l, "beta", 1);
    if (pc_optional_input(l, 2) && beta != 0) {
        pc_expr term = times(pc_stretched(l, product->type, pc_input_like(l, 2, a), &y->shape, index), beta);
        pc_class type = PC_MAX(value->type, term->type);
        value = pc_wrapping(pc_add(pc_cast(type, value), pc_cast(type, term)));
    }
    const char *activation = pc_attr_string(l, "activation", NULL);
    if (activation && product->type != PC_INT) {
        const char *second = strcmp(activation, "Selu") == 0 ? "activation_gamma" : "activation_beta";
        value =
            pc_activate(l, activation, value, pc_attr_float(l, "activation_alpha", NAN), pc_attr_float(l, second, NAN));
    }
    pc_output(l, 0, value == product ? y : pc_emit_map(l, y->dtype, &y->shape, pc_cast(product->type, value)));
}

/* Moves the first axis to just before the last. */
static pc_tensor *rotated_if(pc_lower *l, pc_tensor *x, const char *attribute) {
    if (!pc_attr_int(l, attribute, 0))
        return x;
    int rank = pc_with_rank(l, x, 3, PRECAST_MAX_RANK, "a factor with transposed batches")->shape.rank;
    return pc_move_axis(l, x, 0, rank - 2);
}

static void lower_fused_matmul(pc_lower *l) {
    pc_tensor *a = pc_float_input(l, 0), *b = pc_input_like(l, 1, a);
    a = transposed_if(l, rotated_if(l, a, "transBatchA"), "transA");
    b = transposed_if(l, rotated_if(l, b, "transBatchB"), "transB");
    pc_tensor *y = pc_emit_product(l, a->dtype, a, b);
    pc_expr value = pc_scaled(pc_at(l, y, pc_vars(&y->shape)), pc_attr_float(l, "alpha", 1));
    pc_output(l, 0, pc_emit_map(l, y->dtype, &y->shape, value));
}

static void lower_matmul_with_gelu(pc_lower *l) {
    pc_tensor *a = pc_float_input(l, 0);
    pc_tensor *inputs[2] = {pc_emit_product(l, a->dtype, a, pc_input_like(l, 1, a)), pc_optional_input(l, 2)};
    pc_lower_as(l, PC_MICROSOFT, "FastGelu", l->opset, inputs, PC_COUNT(inputs));
}

static void lower_grouped_matmul(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_number_input(l, 0), 2, 2, "the input");
    pc_tensor *w = transposed_if(l, pc_with_rank(l, pc_input_like(l, 1, x), 3, 3, "the weights"), "transB");
    pc_tensor *choices = pc_with_rank(l, pc_integer_input(l, 2), 2, 2, "the group indices");
    pc_expr rows = pc_require_equal(l, x->shape.dims[0], choices->shape.dims[0], "the numbers of rows");
    pc_shape shape = PC_SHAPE(rows, choices->shape.dims[1], w->shape.dims[2]);
    pc_index i = pc_vars(&shape);
    pc_expr group = pc_position(l, pc_at(l, choices, i), w->shape.dims[0], &choices->shape, false);
    pc_expr k = pc_reduce_var(pc_require_equal(l, x->shape.dims[1], w->shape.dims[1], "the inner sizes"));
    pc_expr value =
        pc_reduce(PC_ADD, k, pc_mul(pc_at(l, x, PC_INDEX(i.at[0], k)), pc_at(l, w, PC_INDEX(group, k, i.at[2]))));
    if (pc_optional_input(l, 3)) {
        pc_tensor *bias =
            pc_with_shape(l, pc_input_like(l, 3, x), PC_SHAPE(w->shape.dims[0], shape.dims[2]), "the bias");
        value = pc_add(value, pc_at(l, bias, PC_INDEX(group, i.at[2])));
    }
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_wrapping(value)));
}

/* The differences are taken first, so that near points lose no digits. */
static void lower_distances(pc_lower *l) {
    const pc_tensor *a = pc_with_rank(l, pc_float_input(l, 0), 2, 2, "the first input");
    const pc_tensor *b = pc_with_rank(l, pc_input_like(l, 1, a), 2, 2, "the second input");
    const pc_shape shape = PC_SHAPE(a->shape.dims[0], b->shape.dims[0]);
    const pc_index i = pc_vars(&shape);
    const pc_expr k = pc_reduce_var(pc_require_equal(l, a->shape.dims[1], b->shape.dims[1], "the widths"));
    const pc_expr difference = pc_sub(pc_at(l, a, PC_INDEX(i.at[0], k)), pc_at(l, b, PC_INDEX(i.at[1], k)));
    const pc_expr sum = pc_reduce(PC_ADD, k, pc_mul(difference, difference));
    const bool root = PC_CHOICE(l, "metric", "sqeuclidean", "euclidean") == 1;
    pc_output(l, 0, pc_emit_map(l, a->dtype, &shape, root ? pc_unary(PC_SQRT, sum) : sum));
}

/* ---- Determinants and inverses ---- */

/* The size of a candidate for the pivot of a column; -1 for the rows that are done. */
static pc_expr pivot_size(pc_lower *l, const pc_tensor *m, pc_expr matrix, pc_expr row, pc_expr column) {
    pc_expr size = pc_unary(PC_ABS, pc_at(l, m, PC_INDEX(matrix, row, column)));
    return pc_select(pc_lt(row, column), pc_like(size, -1), size);
}

/* The row of each matrix's pivot. */
static pc_expr emit_pivot_row(pc_lower *l, const pc_tensor *m, pc_expr column) {
    pc_index i = pc_vars(&m->shape);
    pc_expr k = pc_reduce_var(m->shape.dims[1]);
    pc_expr largest = pc_reduce(PC_MAXIMUM, k, pivot_size(l, m, i.at[0], k, column));
    k = pc_reduce_var(m->shape.dims[1]);
    pc_expr best = pc_reduce(PC_MAXIMUM, k, pc_select(pc_eq(pivot_size(l, m, i.at[0], k, column), largest), k, column));
    return pc_at(l, pc_emit_map(l, PRECAST_INT64, &PC_SHAPE(m->shape.dims[0]), best), i);
}

/* One column of Gaussian elimination. The state is [matrices, n, n] and the product of the pivots so far. */
static void eliminate_column(pc_lower *l, void *user, pc_expr column, pc_tensor **state, pc_tensor **stacked) {
    (void)user;
    (void)stacked;
    pc_tensor *m = state[0], *product = state[1];
    pc_index i = pc_vars(&m->shape);
    pc_expr best = emit_pivot_row(l, m, column);
    pc_expr pivot = pc_at(l, m, PC_INDEX(i.at[0], best, column)), zero = pc_like(pivot, 0);
    pc_expr row = pc_select(pc_eq(i.at[1], best), column, i.at[1]);
    pc_expr factor = pc_select(pc_eq(pivot, zero), zero, pc_div(pc_at(l, m, PC_INDEX(i.at[0], row, column)), pivot));
    pc_expr removed = pc_mul(factor, pc_at(l, m, PC_INDEX(i.at[0], best, i.at[2])));
    state[0] = pc_emit_map(l, m->dtype, &m->shape, pc_sub(pc_at(l, m, PC_INDEX(i.at[0], row, i.at[2])), removed));
    pc_expr signed_pivot = pc_select(pc_eq(best, column), pivot, pc_neg(pivot));
    state[1] = pc_emit_map(l, m->dtype, &product->shape, pc_mul(pc_at(l, product, i), signed_pivot));
}

/* The input as float64 [matrices, n, n]. */
static pc_tensor *square_matrices(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 2, PRECAST_MAX_RANK, "the input");
    const int rows = x->shape.rank - 2;
    const pc_expr n = pc_require_equal(l, x->shape.dims[rows], x->shape.dims[rows + 1], "the sides of the matrix");
    const pc_shape shape = PC_SHAPE(pc_shape_product(l->pool, &x->shape, 0, rows), n, n);
    return pc_emit_reshape(l, pc_emit_cast(l, x, PRECAST_FLOAT64), &shape);
}

static void lower_det(pc_lower *l) {
    pc_tensor *state[2] = {square_matrices(l)};
    pc_shape shape = pc_input(l, 0)->shape;
    shape.rank -= 2;
    state[1] = pc_emit_fill(l, PRECAST_FLOAT64, PC_SHAPE(state[0]->shape.dims[0]), 1);
    pc_emit_loop(l, state[0]->shape.dims[1], state, 2, NULL, 0, eliminate_column, NULL);
    pc_output(l, 0, pc_emit_reshape(l, pc_emit_cast(l, state[1], pc_input(l, 0)->dtype), &shape));
}

/* One column of Gauss and Jordan's elimination, on matrices with the identity beside them. */
static void clear_column(pc_lower *l, void *user, pc_expr column, pc_tensor **state, pc_tensor **stacked) {
    (void)user;
    (void)stacked;
    const pc_tensor *m = state[0];
    const pc_index i = pc_vars(&m->shape);
    const pc_expr best = emit_pivot_row(l, m, column), row = pc_select(pc_eq(i.at[1], best), column, i.at[1]);
    const pc_expr unit =
        pc_div(pc_at(l, m, PC_INDEX(i.at[0], best, i.at[2])), pc_at(l, m, PC_INDEX(i.at[0], best, column)));
    const pc_expr removed = pc_mul(unit, pc_at(l, m, PC_INDEX(i.at[0], row, column)));
    const pc_expr rest = pc_sub(pc_at(l, m, PC_INDEX(i.at[0], row, i.at[2])), removed);
    state[0] = pc_emit_map(l, m->dtype, &m->shape, pc_select(pc_eq(i.at[1], column), unit, rest));
}

static void lower_inverse(pc_lower *l) {
    pc_tensor *m = square_matrices(l);
    const pc_tensor *x = pc_input(l, 0);
    const pc_expr n = m->shape.dims[1];
    const pc_index i = pc_vars(&m->shape);
    pc_tensor *identity = pc_emit_map(l, m->dtype, &m->shape, pc_cast(PC_F64, pc_eq(i.at[1], i.at[2])));
    m = pc_emit_concat(l, (pc_tensor *[]){m, identity}, 2, 2);
    pc_emit_loop(l, n, &m, 1, NULL, 0, clear_column, NULL);
    pc_output(l, 0, pc_emit_reshape(l, pc_emit_cast(l, pc_emit_slice(l, m, 2, n, n), x->dtype), &x->shape));
}

const pc_operator pc_matmul_operators[] = {
    {"Det", lower_det},
    {"Gemm", lower_gemm},
    {"GroupedMatMul", lower_grouped_matmul, 0, NULL, "Does not use tensor cores."},
    {"MatMul", lower_matmul},
    {"CDist", lower_distances, 0, PC_MICROSOFT},
    {"Inverse", lower_inverse, 0, PC_MICROSOFT},
    {"FusedGemm", lower_gemm, 0, PC_MICROSOFT},
    {"FusedMatMul", lower_fused_matmul, 0, PC_MICROSOFT},
    {"GemmFastGelu", lower_matmul_with_gelu, 0, PC_MICROSOFT},
    {0},
};
