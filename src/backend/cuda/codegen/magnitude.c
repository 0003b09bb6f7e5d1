/* Which integers a kernel holds in 32 bits.
 *
 * Every integer has 64 bits in principle. Where its bounds do not show that 32 will do, but only because dims have
 * no small bounds, a narrow kernel assumes so, and its tactic's guard checks that. To keep the guard short, the size
 * of each such integer is bounded by a polynomial in host values, and all of those by one. */
#include "backend/cuda/codegen/code.h"

#include <math.h>

#define MOST_TERMS 12

/* The sum of coefficient * product, where each product is a host PC_F64 expression that is not negative. */
typedef struct pc_magnitude {
    int count;
    pc_expr products[MOST_TERMS];
    double coefficients[MOST_TERMS];
} pc_magnitude;

static bool bounded(pc_expr x) {
    return x->lo > INT32_MIN && x->hi < INT32_MAX;
}

static const pc_magnitude *one_term(pc_writer *w, pc_expr product, double coefficient) {
    return pc_copy(w->arena, &(pc_magnitude){1, {product}, {coefficient}}, sizeof(pc_magnitude));
}

static const pc_magnitude *number(pc_writer *w, double value) {
    return one_term(w, pc_number(w->pool, PC_F64, 1), value);
}

/* Adds a term, or with `maximum` raises the like term to it. False if there is no room. */
static bool put_term(pc_magnitude *m, pc_expr product, double coefficient, bool maximum) {
    int i = 0;
    while (i < m->count && m->products[i] != product)
        i++;
    if (i == MOST_TERMS)
        return false;
    m->count = PC_MAX(m->count, i + 1);
    m->products[i] = product;
    m->coefficients[i] = maximum ? fmax(m->coefficients[i], coefficient) : m->coefficients[i] + coefficient;
    return true;
}

/* A bound on the PC_ADD, PC_MUL or PC_MAXIMUM of two. NULL, here and below, stands for none. */
static const pc_magnitude *join(pc_writer *w, pc_op op, const pc_magnitude *a, const pc_magnitude *b) {
    if (!a || !b)
        return NULL;
    pc_magnitude m = op == PC_MUL ? (pc_magnitude){0} : *a;
    bool room = true;
    for (int j = 0; j < b->count; j++) {
        if (op != PC_MUL)
            room &= put_term(&m, b->products[j], b->coefficients[j], op == PC_MAXIMUM);
        for (int i = 0; op == PC_MUL && i < a->count; i++)
            room &=
                put_term(&m, pc_mul(a->products[i], b->products[j]), a->coefficients[i] * b->coefficients[j], false);
    }
    return room ? pc_copy(w->arena, &m, sizeof m) : NULL;
}

static const pc_magnitude *magnitude(pc_writer *w, pc_expr x);

static const pc_magnitude *of_last_two(pc_writer *w, pc_op op, pc_expr x) {
    const pc_magnitude *first = magnitude(w, x->args[x->count - 2]);
    return join(w, op, first, magnitude(w, x->args[x->count - 1]));
}

static const pc_magnitude *of_quotient(pc_writer *w, pc_expr x) {
    const pc_magnitude *dividend = magnitude(w, x->args[0]);
    if (x->args[1]->lo < 2)
        return dividend;
    return join(w, PC_ADD, join(w, PC_MUL, dividend, number(w, 1 / (double)x->args[1]->lo)), number(w, 1));
}

static pc_expr negated(pc_expr x) {
    return pc_neg(pc_max(x, pc_int(x->pool, -INT64_MAX)));
}

/* Guards are over capacities, so that each holds for a whole bucket or not at all. */
static const pc_magnitude *of_host(pc_writer *w, pc_expr x) {
    return one_term(w, pc_cast(PC_F64, pc_unary(PC_BUCKET, x->lo >= 0 ? x : pc_max(x, negated(x)))), 1);
}

static const pc_magnitude *derive(pc_writer *w, pc_expr x) {
    if (pc_is_const(x) || (bounded(x) && (!(x->flags & PC_HAS_SYMBOL) || x->op == PC_LOAD)))
        return number(w, fmax(-(double)x->lo, (double)x->hi));
    bool opens =
        x->op == PC_ADD || x->op == PC_MUL || x->op == PC_MAXIMUM || (x->op == PC_DIV && pc_is_const(x->args[1]));
    if (pc_is_host(x) && !opens)
        return of_host(w, x);
    switch (x->op) {
    case PC_VAR:
    case PC_ABS:
        return magnitude(w, x->args[0]);
    case PC_MOD:
    case PC_CHECKED:
        return magnitude(w, x->args[x->count - 1]);
    case PC_DIV:
        return of_quotient(w, x);
    case PC_ADD:
    case PC_MUL:
        return of_last_two(w, x->op, x);
    case PC_MINIMUM:
    case PC_MAXIMUM:
    case PC_SELECT:
        return of_last_two(w, PC_MAXIMUM, x);
    default:
        return bounded(x) ? number(w, fmax(-(double)x->lo, (double)x->hi)) : NULL;
    }
}

static const pc_magnitude *magnitude(pc_writer *w, pc_expr x) {
    const pc_magnitude **known = pc_table_get(&w->magnitudes, &x->id, sizeof x->id);
    if (!known) {
        known = PC_NEW(w->arena, const pc_magnitude *);
        *known = derive(w, x);
        pc_table_put(&w->magnitudes, &x->id, sizeof x->id, known);
    }
    return *known;
}

/* Whether some request could meet the bound: a hash, say, would not. */
static bool is_plausible(const pc_magnitude *m) {
    for (int i = 0; i < m->count; i++)
        if (m->coefficients[i] > (pc_is_const(m->products[i]) ? 0x1p30 : 0x1p24))
            return false;
    return true;
}

bool pc_held_in_32_bits(pc_writer *w, pc_expr x) {
    if (bounded(x))
        return true;
    if (w->wide)
        return false;
    if (x->op == PC_VAR && x->value.i < PC_STEP_VARS)
        return true;
    const pc_magnitude *own = magnitude(w, x);
    const pc_magnitude *all = w->largest ? join(w, PC_MAXIMUM, w->largest, own) : own;
    if (!all || !is_plausible(own))
        return false;
    w->largest = all;
    return true;
}

void pc_assume_not_negative(pc_writer *w, pc_expr host) {
    if (host->lo < 0)
        w->assumed = pc_and(w->assumed, pc_lt(pc_unary(PC_BUCKET, negated(host)), pc_int(w->pool, 1)));
}

pc_expr pc_assumptions(const pc_writer *w) {
    pc_expr sum = pc_number(w->pool, PC_F64, 0);
    double limit = INT32_MAX;
    for (int i = 0; w->largest && i < w->largest->count; i++) {
        pc_expr product = w->largest->products[i];
        if (pc_is_const(product))
            limit -= w->largest->coefficients[i];
        else
            sum = pc_add(sum, pc_mul(product, pc_like(sum, w->largest->coefficients[i])));
    }
    return pc_and(w->assumed, pc_lt(sum, pc_like(sum, limit)));
}
