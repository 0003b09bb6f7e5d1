/* Keeps quantised activations as codes, and makes their roundings cheap. */
#include <float.h>
#include <math.h>

#include "build/passes/codes.h"

static bool stores_rounding(const pc_store *store, pc_rounding *rounding) {
    return store && pc_is_integer(store->tensor->dtype) && store->value->op == PC_CAST &&
           pc_find_rounding(store->value->args[0], rounding);
}

/* ---- Zero points of 0 ---- */

/* What follows a ReLU has the zero point -128 as int8, and 0 as uint8. Then a convolution's padding needs no care. */
static void change_sign(pc_pass *pass, pc_store *store, pc_steps *before) {
    pc_rounding r;
    if (!stores_rounding(store, &r) || !pc_is_byte_code(store->tensor->dtype) || pc_must_stay(pass, store->tensor))
        return;
    bool is_signed = store->tensor->dtype == PRECAST_INT8;
    int64_t shift = is_signed ? INT8_MIN : -INT8_MIN;
    if (r.zero != pc_like(r.zero, (double)shift) || r.lowest != (is_signed ? INT8_MIN : 0))
        return;
    r = (pc_rounding){r.scaled, pc_like(r.zero, 0), r.lowest - (double)shift, r.highest - (double)shift};
    const pc_tensor *codes = pc_new_map(pass, before, is_signed ? PRECAST_UINT8 : PRECAST_INT8, &store->tensor->shape,
                                        pc_cast(PC_INT, pc_rounding_expr(&r)));
    pc_add_nodes(pass, pc_usage_of(pass, codes)->writer, pc_usage_of(pass, store->tensor)->writer);
    store->value = pc_addi(pc_element(pass, codes, store->index), shift);
}

/* ---- Maxima of codes ---- */

/* Whether each reader of the tensor saturates it. They then cannot tell an empty window's -inf from the least code. */
static bool is_only_quantized(pc_pass *pass, const pc_tensor *tensor, const pc_coded *source) {
    const pc_steps *readers = &pc_usage_of(pass, tensor)->readers;
    for (int i = 0; i < readers->count; i++) {
        pc_rounding r;
        if (!stores_rounding(pc_plain_store(readers->items[i]), &r) || !pc_is_const(r.zero))
            return false;
        pc_expr scaled = r.scaled->op == PC_NARROW ? r.scaled->args[0] : r.scaled;
        double least = (double)(pc_dtype_lowest(source->dtype).i - source->zero->value.i);
        if (scaled->op != PC_DIV || scaled->args[0]->op != PC_READ || scaled->args[1] != source->scale ||
            least + r.zero->value.f > r.lowest)
            return false;
    }
    return !pc_must_stay(pass, tensor);
}

/* The same nest of maxima over `code`. */
static pc_expr maximum_of(pc_expr x, pc_expr code, pc_expr least) {
    if (x->op == PC_REDUCE)
        return pc_reduce(PC_MAXIMUM, x->args[0], maximum_of(x->args[1], code, least));
    return x->op == PC_SELECT ? pc_select(x->args[0], pc_under_guard(code, x->args[0]), least) : code;
}

static void pool_codes(pc_pass *pass, pc_step *step, pc_store *store, pc_steps *before) {
    pc_expr x = store->value;
    while (x->op == PC_REDUCE && x->value.i == PC_MAXIMUM)
        x = x->args[1];
    pc_expr read = x->op == PC_SELECT && x->args[2] == pc_like(x, -INFINITY) ? x->args[1] : x;
    if (x == store->value || read->op != PC_READ || (read != x && x->args[0] != read->args[0]) ||
        (read == x && !pc_is_int(read->args[0], true)))
        return;
    pc_coded c;
    if (!pc_find_coded(pass, step, pc_element(pass, pc_tensor_of(pass->plan, read), read->args + 1), &c) ||
        !pc_is_integer(c.dtype) || !pc_is_const(c.scale) || !(c.scale->value.f > 0) || c.zero->type != PC_INT ||
        !pc_is_const(c.zero) || !is_only_quantized(pass, store->tensor, &c))
        return;
    /* The CPU's integers have 64 bits, so floats are twice as fast there. */
    pc_expr code = pass->setup->has_device ? c.code : pc_cast(PC_F32, c.code);
    pc_expr least = pc_like(code, (double)pc_dtype_lowest(c.dtype).i), peak = maximum_of(store->value, code, least);
    if (peak->type == PC_F32)
        peak = pc_cast(PC_INT, pc_min(pc_max(peak, least), pc_like(code, (double)pc_dtype_highest(c.dtype).i)));
    const pc_tensor *peaks = pc_new_map(pass, before, c.dtype, &step->domain, peak);
    pc_add_nodes(pass, pc_usage_of(pass, peaks)->writer, step);
    peak = pc_cast(PC_F32, pc_element(pass, peaks, store->index));
    store->value = pc_mul(pc_sub(peak, pc_cast(PC_F32, c.zero)), c.scale);
}

static void keep_codes(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    pc_store *store = pc_plain_store(step);
    if (!store || pc_usage_of(pass, store->tensor)->fixed)
        return;
    if (store->value->type == PC_F32)
        pool_codes(pass, step, store, before);
    else
        change_sign(pass, store, before);
}

void pc_keep_codes(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, keep_codes);
}

/* ---- Roundings inside one step ---- */

/* Whether a float is a whole number by its form, and if so its bounds. They are small enough to be exact. */
static bool whole_range(pc_expr x, double *lowest, double *highest) {
    enum { SMALL = 1 << 10 };
    pc_rounding r;
    if (pc_find_rounding(x, &r)) {
        *lowest = r.lowest;
        *highest = r.highest;
    } else if (x->op == PC_CAST && x->args[0]->type == PC_INT) {
        *lowest = (double)x->args[0]->lo;
        *highest = (double)x->args[0]->hi;
    } else if ((x->op == PC_ADD || x->op == PC_SUB) && pc_is_const(x->args[1]) &&
               x->args[1]->value.f == rint(x->args[1]->value.f) && whole_range(x->args[0], lowest, highest)) {
        double term = x->op == PC_ADD ? x->args[1]->value.f : -x->args[1]->value.f;
        *lowest += term;
        *highest += term;
    } else {
        return false;
    }
    return *lowest >= -SMALL && *highest <= SMALL;
}

/* A whole number plus a constant, with the constant inside where that spares an operation. */
static pc_expr shift_whole(pc_expr x) {
    pc_expr whole = x->args[0];
    double term = x->op == PC_ADD ? x->args[1]->value.f : -x->args[1]->value.f;
    pc_rounding r;
    if (pc_find_rounding(whole, &r) && pc_is_const(r.zero))
        return pc_rounding_expr(
            &(pc_rounding){r.scaled, pc_like(x, r.zero->value.f + term), r.lowest + term, r.highest + term});
    if (whole->op == PC_ADD || whole->op == PC_SUB)
        return pc_add(whole->args[0],
                      pc_like(x, term + (whole->op == PC_ADD ? whole->args[1]->value.f : -whole->args[1]->value.f)));
    return x;
}

/* A code that is widened where it is made need not become an integer. */
static pc_expr widen_code(pc_expr x) {
    pc_expr code = x->args[0];
    double lowest, highest;
    if (code->op == PC_ADD && pc_is_const(code->args[1]) && code->lo >= INT16_MIN && code->hi <= INT16_MAX) {
        pc_expr first = pc_cast(PC_F32, code->args[0]);
        pc_expr sum = pc_add(first->op == PC_CAST ? widen_code(first) : first, pc_cast(PC_F32, code->args[1]));
        return sum->op == PC_ADD && whole_range(sum, &lowest, &highest) ? shift_whole(sum) : x;
    }
    bool fits = code->op == PC_NARROW && code->args[0]->op == PC_CAST && code->args[0]->args[0]->type == PC_F32 &&
                whole_range(code->args[0]->args[0], &lowest, &highest) && lowest >= (double)code->lo &&
                highest <= (double)code->hi;
    return fits ? code->args[0]->args[0] : x;
}

static bool is_narrowed(const pc_pass *pass, pc_expr x) {
    const pc_tensor *tensor = x->op == PC_READ ? pc_tensor_of(pass->plan, x) : NULL;
    return tensor && tensor->dtype == PRECAST_FLOAT16 && tensor->model_dtype == PRECAST_FLOAT32;
}

/* What a sum gives is inexact already, and so is a tensor that the precision has narrowed. Then a multiplication serves
 * as well as the division by a scale. */
static pc_expr without_division(const pc_pass *pass, pc_expr x) {
    if (x->op == PC_NARROW && pc_is_half((precast_dtype)x->value.i))
        return pc_narrow((precast_dtype)x->value.i, without_division(pass, x->args[0]));
    if ((x->op == PC_MINIMUM || x->op == PC_MAXIMUM) && pc_is_const(x->args[1]))
        return pc_binary(x->op, without_division(pass, x->args[0]), x->args[1]);
    if (x->op != PC_DIV || !(x->flags & (PC_HAS_ACC | PC_HAS_REDUCE) || is_narrowed(pass, x->args[0])))
        return x;
    /* Where a run's scale has no inverse, the greatest float saturates every float16 but 0, as the division does. */
    if (!pc_is_const(x->args[1])) {
        pc_expr inverse = pc_max(pc_div(pc_like(x, 1), x->args[1]), pc_like(x, -FLT_MAX));
        bool is_cheaper = is_narrowed(pass, x->args[0]) && !x->args[1]->vars;
        return is_cheaper ? pc_mul(x->args[0], pc_min(inverse, pc_like(x, FLT_MAX))) : x;
    }
    float inverse = 1 / (float)x->args[1]->value.f;
    return isnormal(inverse) ? pc_mul(x->args[0], pc_like(x, inverse)) : x;
}

/* `w` from rint(w * s / s), for a small whole number. A ReLU between the two scales goes inside w's own rounding. */
static pc_expr unscaled(pc_expr x) {
    pc_expr ratio = x->args[0];
    if (ratio->op != PC_DIV || !pc_is_const(ratio->args[1]))
        return x;
    pc_expr product = ratio->args[0], scale = ratio->args[1], zero = pc_like(x, 0);
    bool relu = product->op == PC_MAXIMUM && product->args[1] == zero;
    product = relu ? product->args[0] : product;
    double lowest, highest, size = relu ? scale->value.f : fabs(scale->value.f);
    if (product->op != PC_MUL || product->args[1] != scale || !whole_range(product->args[0], &lowest, &highest) ||
        !(size > 1e-30 && size < 1e30))
        return x;
    if (!relu || lowest >= 0)
        return product->args[0];
    pc_rounding r;
    if (!pc_find_rounding(product->args[0], &r) || !pc_is_const(r.zero) || highest < 0)
        return x;
    r.scaled = pc_max(r.scaled, pc_like(x, 0 - r.zero->value.f));
    return pc_rounding_expr(&r);
}

static pc_expr simplify(void *pass, pc_expr x) {
    double lowest, highest;
    if (x->type != PC_F32 || !x->count)
        return x;
    switch (x->op) {
    case PC_CAST:
        return x->args[0]->type == PC_INT ? widen_code(x) : x;
    case PC_ADD:
    case PC_SUB:
        return whole_range(x, &lowest, &highest) ? shift_whole(x) : x;
    case PC_RINT:
        return unscaled(x);
    case PC_MAXIMUM:
    case PC_MINIMUM:
        if (pc_is_const(x->args[1]) && whole_range(x->args[0], &lowest, &highest) &&
            (x->op == PC_MAXIMUM ? lowest >= x->args[1]->value.f : highest <= x->args[1]->value.f))
            return x->args[0];
        return x;
    case PC_NARROW:
        return pc_is_byte_code((precast_dtype)x->value.i)
                   ? pc_narrow((precast_dtype)x->value.i, without_division(pass, x->args[0]))
                   : x;
    default:
        return x;
    }
}

static pc_expr multiply_in_rounding(void *pass, pc_expr x) {
    pc_rounding r;
    if (!pc_find_rounding(x, &r))
        return x;
    r.scaled = without_division(pass, r.scaled);
    return pc_rounding_expr(&r);
}

static void simplify_step(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    pc_rewrite_step(step, PC_HAS_TENSOR | PC_HAS_ACC, simplify, pass);
    pc_rewrite_step(step, PC_HAS_TENSOR | PC_HAS_ACC, multiply_in_rounding, pass);
}

void pc_simplify_roundings(pc_pass *pass) {
    pc_each_step(pass, simplify_step, NULL);
}
