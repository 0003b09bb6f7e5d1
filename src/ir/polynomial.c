#include "ir/polynomial.h"

#include <string.h>

int64_t pc_gcd(int64_t a, int64_t b) {
    uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
    while (y) {
        uint64_t rest = x % y;
        x = y;
        y = rest;
    }
    return (int64_t)(x > INT64_MAX ? x / 2 : x);
}

/* ---- Terms ---- */

static bool multiply_by_factor(pc_term *term, pc_expr factor) {
    if (term->count == PC_MAX_FACTORS)
        return false;
    int i = term->count++;
    for (; i > 0 && pc_compare_exprs(term->factors[i - 1], factor) > 0; i--)
        term->factors[i] = term->factors[i - 1];
    term->factors[i] = factor;
    return true;
}

static bool multiply_by_expr(pc_term *term, pc_expr x) {
    if (x->op == PC_MUL)
        return multiply_by_expr(term, x->args[1]) && multiply_by_expr(term, x->args[0]);
    if (!pc_is_const(x))
        return multiply_by_factor(term, x);
    return !__builtin_mul_overflow(term->coefficient, x->value.i, &term->coefficient);
}

pc_term pc_term_without(const pc_term *term, int factor) {
    pc_term result = *term;
    result.count--;
    for (int i = factor; i < result.count; i++)
        result.factors[i] = result.factors[i + 1];
    return result;
}

static bool remove_factor(pc_term *term, pc_expr factor) {
    for (int i = 0; i < term->count; i++) {
        if (term->factors[i] == factor) {
            *term = pc_term_without(term, i);
            return true;
        }
    }
    return false;
}

static bool divide_term(pc_term *term, const pc_term *divisor) {
    if (term->coefficient == INT64_MIN || term->coefficient % divisor->coefficient)
        return false;
    term->coefficient /= divisor->coefficient;
    for (int i = 0; i < divisor->count; i++)
        if (!remove_factor(term, divisor->factors[i]))
            return false;
    return true;
}

pc_term pc_term_gcd(const pc_term *a, const pc_term *b) {
    pc_term common = {.coefficient = pc_gcd(a->coefficient, b->coefficient)}, rest = *b;
    for (int i = 0; i < a->count; i++)
        if (remove_factor(&rest, a->factors[i]))
            common.factors[common.count++] = a->factors[i];
    return common;
}

/* By the innermost factor, so that partial sums can be hoisted out of loops. The constant is last. */
static int compare_terms(const pc_term *a, const pc_term *b) {
    if (!a->count || !b->count)
        return b->count - a->count;
    for (int i = a->count - 1, j = b->count - 1; i >= 0 && j >= 0; i--, j--)
        if (a->factors[i] != b->factors[j])
            return pc_compare_exprs(a->factors[i], b->factors[j]);
    return b->count - a->count;
}

/* The coefficient joins the host factors, so that a stride is one subexpression. */
pc_expr pc_term_expr(pc_pool *pool, const pc_term *term) {
    pc_expr product = NULL;
    bool scaled = term->coefficient == 1;
    for (int i = 0; i < term->count; i++) {
        pc_expr factor = term->factors[i];
        if (product && !scaled && !pc_is_host(factor) && pc_is_host(product)) {
            product = pc_node_of(PC_MUL, PC_INT, product, pc_int(pool, term->coefficient));
            scaled = true;
        }
        product = product ? pc_node_of(PC_MUL, PC_INT, product, factor) : factor;
    }
    if (!product)
        return pc_int(pool, term->coefficient);
    return scaled ? product : pc_node_of(PC_MUL, PC_INT, product, pc_int(pool, term->coefficient));
}

/* ---- Polynomials ---- */

void pc_poly_clear(pc_polynomial *p, pc_pool *pool) {
    p->pool = pool;
    p->count = 0;
    p->overflowed = false;
}

void pc_poly_add_term(pc_polynomial *p, const pc_term *term) {
    if (!term->coefficient)
        return;
    int at = 0, order = 1;
    while (at < p->count && (order = compare_terms(&p->terms[at], term)) < 0)
        at++;
    pc_term *slot = p->terms + at;
    if (at < p->count && order == 0) {
        p->overflowed |= __builtin_add_overflow(slot->coefficient, term->coefficient, &slot->coefficient);
        if (!slot->coefficient)
            memmove(slot, slot + 1, (size_t)(--p->count - at) * sizeof *slot);
    } else if (p->count == PC_MAX_TERMS) {
        p->overflowed = true;
    } else {
        memmove(slot + 1, slot, (size_t)(p->count++ - at) * sizeof *slot);
        *slot = *term;
    }
}

void pc_poly_add_scaled(pc_polynomial *p, const pc_polynomial *q, const pc_term *scale) {
    p->overflowed |= q->overflowed;
    for (int i = 0; i < q->count && !p->overflowed; i++) {
        pc_term term = q->terms[i];
        p->overflowed |= __builtin_mul_overflow(term.coefficient, scale->coefficient, &term.coefficient);
        for (int j = 0; j < scale->count; j++)
            p->overflowed |= !multiply_by_factor(&term, scale->factors[j]);
        pc_poly_add_term(p, &term);
    }
}

void pc_poly_of(pc_polynomial *p, pc_expr x) {
    pc_poly_clear(p, x->pool);
    for (pc_expr rest = x; rest && !p->overflowed; rest = rest->op == PC_ADD ? rest->args[0] : NULL) {
        pc_term term = {.coefficient = 1};
        p->overflowed = !multiply_by_expr(&term, rest->op == PC_ADD ? rest->args[1] : rest);
        pc_poly_add_term(p, &term);
    }
    if (p->overflowed) {
        pc_poly_clear(p, x->pool);
        pc_poly_add_term(p, &(pc_term){1, 1, {x}});
    }
}

pc_expr pc_poly_expr(const pc_polynomial *p) {
    pc_expr sum = NULL;
    for (int i = 0; i < p->count; i++) {
        pc_expr term = pc_term_expr(p->pool, &p->terms[i]);
        if (!sum || pc_is_int(sum, 0))
            sum = term;
        else if (!pc_is_int(term, 0))
            sum = pc_node_of(PC_ADD, PC_INT, sum, term);
    }
    return sum ? sum : pc_int(p->pool, 0);
}

pc_term pc_poly_content(const pc_polynomial *p) {
    pc_term content = p->count ? p->terms[0] : (pc_term){0};
    for (int i = 0; i < p->count; i++)
        content = pc_term_gcd(&content, &p->terms[i]);
    return content;
}

void pc_poly_divide(pc_polynomial *rest, const pc_polynomial *divisor, pc_polynomial *quotient) {
    pc_poly_clear(quotient, rest->pool);
    if (!divisor->count)
        return;
    const pc_term *leading = divisor->terms;
    for (int i = 1; i < divisor->count; i++)
        if (divisor->terms[i].count > leading->count)
            leading = &divisor->terms[i];
    int rounds = 4 * PC_MAX_TERMS;
    for (int i = 0; i < rest->count && rounds && !rest->overflowed; i++) {
        pc_term multiple = rest->terms[i];
        if (!divide_term(&multiple, leading))
            continue;
        pc_poly_add_term(quotient, &multiple);
        multiple.coefficient = -multiple.coefficient;
        pc_poly_add_scaled(rest, divisor, &multiple);
        rounds--;
        i = -1;
    }
    rest->overflowed |= quotient->overflowed;
}
