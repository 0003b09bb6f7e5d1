/* What the values of a product's weights allow: whether they fit float16, and whether they may be rewritten. */
#include "build/passes/weight_range.h"

#include <math.h>

#include "build/passes/conclude.h"

/* Fixed operand elements, as lines that each make one column or one row of the result. */
typedef struct lines {
    pc_expr element; /* over these two variables, of which one that has the extent 1 is the constant 0 */
    int line_var;
    pc_expr count, depth;
} lines;

static lines weights_of(const pc_pass *pass, const pc_step *step) {
    pc_expr columns = step->domain.dims[PC_VAR_COLUMN];
    if (step->kind == PC_STEP_MATMUL)
        return (lines){step->matmul.b, PC_VAR_COLUMN, columns, step->matmul.depth};
    const pc_tensor *weights = step->inputs.items[1];
    pc_shape matrix =
        PC_SHAPE(weights->shape.dims[0], pc_shape_product(pass->pool, &weights->shape, 1, weights->shape.rank));
    pc_expr at[] = {pc_var(PC_VAR_COLUMN, matrix.dims[0]), pc_var(PC_VAR_DEPTH, matrix.dims[1])};
    pc_expr element = pc_element(pass, weights, pc_reshape_index(pass->pool, &matrix, at, &weights->shape).at);
    return (lines){element, PC_VAR_COLUMN, matrix.dims[0], matrix.dims[1]};
}

/* Along the tensor's last axis. */
static lines rows_of(const pc_pass *pass, const pc_tensor *tensor) {
    const pc_shape *shape = &tensor->shape;
    int last = PC_MAX(shape->rank - 1, 0);
    pc_shape matrix =
        PC_SHAPE(pc_shape_product(pass->pool, shape, 0, last), pc_shape_product(pass->pool, shape, last, shape->rank));
    pc_expr at[] = {pc_var(PC_VAR_ROW, matrix.dims[0]), pc_var(PC_VAR_DEPTH, matrix.dims[1])};
    pc_expr element = pc_element(pass, tensor, pc_reshape_index(pass->pool, &matrix, at, shape).at);
    return (lines){element, PC_VAR_ROW, matrix.dims[0], matrix.dims[1]};
}

static bool is_static(const lines *w) {
    return pc_is_const(w->count) && pc_is_const(w->depth) && !(w->element->flags & PC_HAS_SYMBOL) &&
           !pc_uses_var(w->element, PC_VAR_BATCH);
}

static pc_expr over_depth(const lines *w, pc_op op, pc_expr term) {
    pc_expr k = pc_reduce_var(w->depth);
    return pc_reduce(op, k, pc_substitute_var(term, PC_VAR_DEPTH, k));
}

static pc_expr over_lines(const lines *w, pc_op op, pc_expr term) {
    pc_expr line = pc_reduce_var(w->count);
    return pc_reduce(op, line, pc_substitute_var(term, w->line_var, line));
}

/* The largest finite magnitude in a line. */
static pc_expr peak_of(const lines *w) {
    pc_expr size = pc_unary(PC_ABS, w->element);
    return over_depth(w, PC_MAXIMUM, pc_select(pc_lt(size, pc_like(size, INFINITY)), size, pc_like(size, 0)));
}

static pc_expr is_between(pc_expr x, double least, double most) {
    return pc_and(pc_le(pc_like(x, least), x), pc_le(x, pc_like(x, most)));
}

/* ---- Fitting float16 ---- */

static const char FIT_CLAIM[] = "the magnitudes fit float16";

static pc_expr fits_float16(pc_expr peak) {
    return pc_or(pc_le(peak, pc_like(peak, 0)), is_between(peak, PC_LEAST_PEAK, PC_HALF_MAX));
}

bool pc_fits_float16(pc_pass *pass, const pc_tensor *tensor) {
    lines rows = rows_of(pass, tensor);
    return is_static(&rows) &&
           pc_conclude(pass, fits_float16(over_lines(&rows, PC_MAXIMUM, peak_of(&rows))), FIT_CLAIM);
}

bool pc_operand_fits_float16(pc_pass *pass, pc_step *step, int position) {
    pc_tensor *tensors[3];
    pc_operand_tensors(pass, step, tensors);
    lines w = rows_of(pass, tensors[position]);
    if (position == 1 && step->kind != PC_STEP_ATTENTION)
        w = weights_of(pass, step);
    else if (step->kind == PC_STEP_MATMUL)
        w = (lines){step->matmul.a, PC_VAR_ROW, step->domain.dims[PC_VAR_ROW], step->matmul.depth};
    if (!is_static(&w))
        return pc_fits_float16(pass, tensors[position]);
    return pc_conclude(pass, over_lines(&w, PC_AND, fits_float16(peak_of(&w))), FIT_CLAIM);
}

bool pc_has_tiny_weights(pc_pass *pass, const pc_step *step) {
    lines w = weights_of(pass, step);
    return pc_measure(pass, over_lines(&w, PC_MAXIMUM, peak_of(&w))).f < PC_LEAST_PEAK;
}

/* The power of two below a float32, among those that have a normal inverse. */
static pc_expr power_below(pc_expr x) {
    enum { EXPONENT_BITS = 0x7f800000 };
    pc_expr power = pc_unbits(PRECAST_FLOAT32, pc_and(pc_bits(PRECAST_FLOAT32, x), pc_int(x->pool, EXPONENT_BITS)));
    return pc_min(pc_max(power, pc_like(power, 0x1p-126)), pc_like(power, 0x1p126));
}

/* The weights that each input meets, in a sample of the columns. */
static lines inputs_of(const lines *w) {
    enum { SAMPLED_COLUMNS = 64 };
    pc_expr sample = pc_min(w->count, pc_like(w->count, SAMPLED_COLUMNS));
    pc_expr values[] = {NULL, NULL, pc_var(PC_VAR_DEPTH, sample), pc_var(PC_VAR_ROW, w->depth)};
    return (lines){pc_substitute(w->element, values, PC_COUNT(values)), PC_VAR_ROW, w->depth, sample};
}

/* A norm's tiny gain often stands where the input is huge, so the weights of each input must fit, unless the model's
 * own are no larger. To leave those room, a column's largest goes near the top of the range. */
pc_expr pc_powers_to_fit(pc_pass *pass, const pc_step *step, pc_expr weights, pc_steps *steps) {
    const double lifted_peak = 0x1p12;
    const lines old = weights_of(pass, step), w = {weights, old.line_var, old.count, old.depth};
    const lines old_inputs = inputs_of(&old), inputs = inputs_of(&w);
    const pc_expr peak = peak_of(&w), of_input = peak_of(&inputs), zero = pc_like(peak, 0);
    const pc_expr least = pc_min(peak_of(&old_inputs), pc_like(peak, PC_LEAST_PEAK));
    const pc_expr none_sinks = over_lines(&inputs, PC_AND, pc_or(pc_le(least, of_input), pc_le(of_input, zero)));
    /* Centring may double a weight. */
    const pc_expr none_overflows = over_lines(&w, PC_AND, pc_le(peak, pc_like(peak, PC_HALF_MAX / 2)));
    if (pc_conclude(pass, pc_and(none_sinks, none_overflows), FIT_CLAIM))
        return NULL;
    pc_expr power = power_below(pc_div(peak, pc_like(peak, lifted_peak)));
    return pc_materialize(pass, steps, PRECAST_FLOAT32, power, &PC_SHAPE(pc_column_var(step)));
}

void pc_rescale_weights(pc_pass *pass, pc_step *step, pc_steps *steps) {
    lines w = weights_of(pass, step);
    pc_expr peak = peak_of(&w), acc = pc_acc(pass->pool, PC_F32);
    pc_expr power = pc_select(is_between(peak, PC_LEAST_PEAK, PC_HALF_MAX), pc_like(peak, 1), power_below(peak));
    pc_expr factor = pc_materialize(pass, steps, PRECAST_FLOAT32, power, &PC_SHAPE(pc_column_var(step)));
    pc_scale_columns(pass, step, pc_div(pc_like(factor, 1), factor), steps);
    step->stores.items[0].value = pc_replace(step->stores.items[0].value, acc, pc_mul(acc, factor));
}

void pc_scale_columns(pc_pass *pass, pc_step *step, pc_expr scale, pc_steps *steps) {
    const pc_tensor *weights = pc_weights_of(pass, step);
    if (step->kind == PC_STEP_MATMUL) {
        step->matmul.b = pc_materialize(pass, steps, weights->dtype, pc_mul(step->matmul.b, scale),
                                        &PC_SHAPE(pc_depth_var(step), pc_column_var(step)));
        return;
    }
    pc_index at = pc_index_of_domain(&weights->shape);
    pc_expr value = pc_mul(pc_element(pass, weights, at.at), pc_substitute_var(scale, PC_VAR_COLUMN, at.at[0]));
    step->inputs.items[1] = pc_new_map(pass, steps, weights->dtype, &weights->shape, value);
}

/* ---- Rewriting ---- */

/* With so few significant bits in each weight, as in an identity or a difference, a column's products are exact. */
static pc_expr is_coarse(const lines *w) {
    enum { FINE_BITS = (1 << 20) - 1 };
    pc_expr bits = pc_bits(PRECAST_FLOAT32, w->element), peak = peak_of(w);
    pc_expr fine = over_depth(w, PC_MAXIMUM, pc_and(bits, pc_like(bits, FINE_BITS)));
    /* A dead column's weights are coarse only for being subnormal. */
    return pc_and(pc_eq(fine, pc_like(fine, 0)), pc_le(pc_like(peak, PC_LEAST_PEAK), peak));
}

bool pc_rounds_anyway(pc_pass *pass, const pc_step *step) {
    lines w = weights_of(pass, step);
    return is_static(&w) && pc_conclude(pass, over_lines(&w, PC_AND, pc_not(is_coarse(&w))),
                                        "no output's weights are all round numbers, as those of an identity are");
}

/* The least that the largest of some new weights of this type may be. */
static double least_peak(precast_dtype dtype) {
    return dtype == PRECAST_FLOAT16 ? PC_LEAST_PEAK : 0x1p-100;
}

bool pc_scaled_weights_fit(pc_pass *pass, const pc_step *step, pc_expr scale) {
    const precast_dtype dtype = pc_weights_of(pass, step)->dtype;
    lines w = weights_of(pass, step);
    pc_expr peak = peak_of(&w), scaled = pc_mul(peak, pc_unary(PC_ABS, scale)),
            least = pc_like(peak, least_peak(dtype));
    pc_expr sinks = pc_and(pc_lt(scaled, least), pc_and(pc_le(least, peak), pc_ne(scale, pc_like(scale, 0))));
    pc_expr fits = pc_and(pc_le(scaled, pc_like(peak, pc_dtype_highest(dtype).f)), pc_not(sinks));
    return is_static(&w) && pc_conclude(pass, over_lines(&w, PC_AND, fits), "the scaled weights fit their type");
}

bool pc_may_compose(pc_pass *pass, const pc_step *first, pc_expr scale, pc_expr second, pc_expr columns) {
    enum { SAMPLED_TERMS = 64 };
    const precast_dtype dtype = pc_weights_of(pass, first)->dtype;
    pc_expr middle = first->domain.dims[PC_VAR_COLUMN], inputs = first->matmul.depth;
    pc_expr values[] = {NULL, NULL, pc_var(PC_VAR_DEPTH, middle), pc_var(PC_VAR_ROW, inputs)};
    lines left = {pc_substitute(pc_mul(first->matmul.b, scale), values, PC_COUNT(values)), PC_VAR_ROW, inputs, middle};
    lines right = {second, PC_VAR_COLUMN, columns, middle};

    pc_expr largest =
        pc_mul(over_lines(&left, PC_MAXIMUM, peak_of(&left)), over_lines(&right, PC_MAXIMUM, peak_of(&right)));
    pc_expr fits = is_between(largest, least_peak(dtype), pc_dtype_highest(dtype).f / (double)middle->value.i);
    /* Where some of the terms have each sign, so have all. */
    lines some = {.depth = pc_min(middle, pc_like(middle, SAMPLED_TERMS))};
    pc_expr term = pc_mul(left.element, right.element), zero = pc_like(term, 0);
    pc_expr mixed =
        pc_and(pc_le(over_depth(&some, PC_MINIMUM, term), zero), pc_le(zero, over_depth(&some, PC_MAXIMUM, term)));
    mixed = over_lines(&left, PC_AND, over_lines(&right, PC_AND, mixed));
    return pc_rounds_anyway(pass, first) &&
           pc_conclude(pass, pc_and(pc_or(fits, pc_eq(largest, zero)), mixed),
                       "two layers that are composed have weights of mixed signs and ordinary sizes");
}
