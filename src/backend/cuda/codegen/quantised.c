/* Cheap forms of the stores of 8-bit codes, which would otherwise take longer than the products that they follow. */
#include "backend/cuda/codegen/code.h"

/* 1.5 * 2^23. A float this large has no fraction, so adding it rounds. */
static const double ROUNDER = 0x1.8p23;
static const double LARGEST_CODE = 65535;

bool pc_is_code(precast_dtype dtype) {
    return dtype == PRECAST_INT8 || dtype == PRECAST_UINT8 || dtype == PRECAST_FLOAT8_E4M3FN ||
           dtype == PRECAST_FLOAT8_E5M2;
}

static void note_function(void *found, pc_expr x) {
    *(bool *)found |= x->op >= PC_EXP && x->op <= PC_ATANH;
}

/* No two implementations agree on its last bits, so nothing can depend on its ties. */
static bool is_inexact(pc_expr x) {
    bool found = x->flags & (PC_HAS_ACC | PC_HAS_REDUCE);
    if (!found)
        pc_visit(&x, 1, note_function, &found);
    return found;
}

bool pc_stores_inexact_codes(const pc_store *store) {
    return pc_is_code(store->tensor->dtype) && is_inexact(store->value);
}

bool pc_may_approximate(const pc_step *step) {
    for (int i = 0; i < step->stores.count; i++)
        if (!pc_is_half(step->stores.items[i].tensor->dtype) && !pc_stores_inexact_codes(&step->stores.items[i]))
            return false;
    return step->stores.count > 0;
}

bool pc_handles_codes(const pc_offer *offer) {
    const pc_tensors lists[] = {pc_step_reads(offer->scratch, offer->plan, offer->step),
                                pc_step_writes(offer->scratch, offer->step)};
    for (int list = 0; list < PC_COUNT(lists); list++)
        for (int i = 0; i < lists[list].count; i++)
            if (pc_is_code(lists[list].items[i]->dtype))
                return true;
    const pc_step *step = offer->step;
    return step->kind == PC_STEP_ATTENTION && pc_with_cheap_rounding(step->attention.score) != step->attention.score;
}

/* min(max(inner, low), high), with constant bounds. */
typedef struct clamp {
    pc_expr inner;
    double low, high;
} clamp;

static bool is_bounded_by(pc_op op, pc_expr x) {
    return x->op == op && x->type == PC_F32 && pc_is_const(x->args[1]);
}

static bool read_clamp(pc_expr x, clamp *c) {
    if (!is_bounded_by(PC_MINIMUM, x) || !is_bounded_by(PC_MAXIMUM, x->args[0]))
        return false;
    *c = (clamp){x->args[0]->args[0], x->args[0]->args[1]->value.f, x->args[1]->value.f};
    return true;
}

/* The PC_RINT of `rint(y)` or `rint(y) + zero`, where the zero is whole; otherwise NULL. */
static pc_expr rounding_in(pc_expr x, pc_expr *zero) {
    *zero = pc_like(x, 0);
    if (x->op != PC_ADD)
        return x->op == PC_RINT ? x : NULL;
    const int side = x->args[1]->op == PC_RINT;
    *zero = x->args[!side];
    const bool whole = pc_is_const(*zero) ? (*zero)->value.f == (int16_t)(int64_t)(*zero)->value.f
                                          : (*zero)->op == PC_CAST && (*zero)->args[0]->type == PC_INT;
    return whole && x->args[side]->op == PC_RINT ? x->args[side] : NULL;
}

/* Like any value inside a fused kernel, a 16-bit float stays unrounded. */
static pc_expr unrounded(pc_expr y) {
    return y->op == PC_NARROW && pc_is_half((precast_dtype)y->value.i) ? y->args[0] : y;
}

/* Whatever is too large for ROUNDER is clamped anyway. */
static pc_expr round_by_sums(void *unused, pc_expr x) {
    (void)unused;
    clamp c;
    if (x->op == PC_NARROW && pc_is_code((precast_dtype)x->value.i) && read_clamp(x->args[0], &c) && is_inexact(x))
        return pc_narrow((precast_dtype)x->value.i,
                         pc_min(pc_max(unrounded(c.inner), pc_like(x, c.low)), pc_like(x, c.high)));
    pc_expr zero, rounding = read_clamp(x, &c) ? rounding_in(c.inner, &zero) : NULL;
    if (!rounding || c.low < -LARGEST_CODE || c.high > LARGEST_CODE || !is_inexact(rounding))
        return x;
    const pc_expr y = unrounded(rounding->args[0]);
    const pc_expr whole = pc_sub(pc_add(y, pc_like(y, ROUNDER)), pc_sub(pc_like(y, ROUNDER), zero));
    return pc_min(pc_max(whole, pc_like(x, c.low)), pc_like(x, c.high));
}

pc_expr pc_with_cheap_rounding(pc_expr value) {
    return pc_rewrite(value, PC_HAS_ACC | PC_HAS_TENSOR, 0, round_by_sums, NULL);
}

/* y if `x` is round_by_sums' form of rint(y) + zero, with the zero 0; `x` for any other zero; NULL for any other form.
 */
static pc_expr without_rounding_sums(pc_expr x) {
    const pc_expr rounder = pc_like(x, ROUNDER);
    if (x->op != PC_SUB || x->args[0]->op != PC_ADD || x->args[0]->args[1] != rounder)
        return NULL;
    return x->args[1] == rounder ? x->args[0]->args[0] : x;
}

pc_expr pc_before_saturation(const pc_store *store) {
    const precast_dtype dtype = store->tensor->dtype;
    pc_expr value = store->value, zero;
    if (value->op == PC_NARROW && value->value.i == dtype)
        value = value->args[0];
    const bool integer = pc_is_integer(dtype);
    clamp c;
    if (!pc_is_code(dtype) || (integer && value->op != PC_CAST) || !read_clamp(integer ? value->args[0] : value, &c))
        return NULL;
    const double low = integer ? (double)pc_dtype_lowest(dtype).i : pc_dtype_lowest(dtype).f;
    const double high = integer ? (double)pc_dtype_highest(dtype).i : pc_dtype_highest(dtype).f;
    if (c.low != low || c.high != high)
        return NULL;
    /* The cast truncates and the instruction rounds, so they agree on whole numbers only. */
    return !integer || rounding_in(c.inner, &zero) ? c.inner : without_rounding_sums(c.inner);
}
