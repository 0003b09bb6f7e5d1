/* The algebra of dims and indices: sums, products, divisions and comparisons of integers. */
#include "ir/polynomial.h"

static const pc_term ONE = {.coefficient = 1}, MINUS_ONE = {.coefficient = -1};

static bool is_division(pc_expr x) {
    return x->op == PC_DIV || x->op == PC_MOD;
}

static int count_divisions(const pc_polynomial *p) {
    int count = 0;
    for (int i = 0; i < p->count; i++)
        for (int j = 0; j < p->terms[i].count; j++)
            count += is_division(p->terms[i].factors[j]);
    return count;
}

/* Replaces one factor of one term by `value`. */
static void replace_factor(pc_polynomial *p, int term, int factor, pc_expr value) {
    pc_term old = p->terms[term], cofactor = pc_term_without(&old, factor);
    pc_polynomial other;
    pc_poly_clear(&other, p->pool);
    pc_poly_add_term(&other, &old);
    pc_poly_add_scaled(p, &other, &MINUS_ONE);
    pc_poly_of(&other, value);
    pc_poly_add_scaled(p, &other, &cofactor);
}

/* Finds an x % c that cancels with an x / c * c, as when a reshape is undone. */
static bool recombine(pc_polynomial *p) {
    int divisions = count_divisions(p);
    for (int i = 0; i < p->count && divisions > 1; i++) {
        for (int j = 0; j < p->terms[i].count; j++) {
            pc_expr rest = p->terms[i].factors[j];
            if (rest->op != PC_MOD || !rest->args[1]->is_size || rest->args[1]->lo < 0)
                continue;
            pc_expr whole = pc_mul(pc_div(rest->args[0], rest->args[1]), rest->args[1]);
            pc_polynomial difference, part, candidate = *p;
            pc_poly_of(&difference, rest->args[0]);
            pc_poly_of(&part, whole);
            pc_poly_add_scaled(&difference, &part, &MINUS_ONE);
            pc_term cofactor = pc_term_without(&p->terms[i], j);
            replace_factor(&candidate, i, j, pc_int(p->pool, 0));
            pc_poly_add_scaled(&candidate, &difference, &cofactor);
            if (!candidate.overflowed && count_divisions(&candidate) < divisions) {
                *p = candidate;
                return true;
            }
        }
    }
    return false;
}

pc_expr pc_integer_add(pc_expr a, pc_expr b) {
    if (pc_is_int(a, 0) || pc_is_int(b, 0))
        return pc_is_int(a, 0) ? b : a;
    pc_polynomial sum, addend;
    pc_poly_of(&sum, a);
    pc_poly_of(&addend, b);
    bool may_cancel = count_divisions(&sum) && count_divisions(&addend);
    pc_poly_add_scaled(&sum, &addend, &ONE);
    if (sum.overflowed)
        return pc_node_of(PC_ADD, PC_INT, a, b);
    while (may_cancel)
        may_cancel = recombine(&sum);
    return pc_poly_expr(&sum);
}

pc_expr pc_integer_mul(pc_expr a, pc_expr b) {
    if (pc_is_int(a, 1) || pc_is_int(b, 1))
        return pc_is_int(a, 1) ? b : a;
    pc_polynomial left, right, product;
    pc_poly_of(&left, a);
    pc_poly_of(&right, b);
    pc_poly_clear(&product, a->pool);
    for (int i = 0; i < right.count; i++)
        pc_poly_add_scaled(&product, &left, &right.terms[i]);
    return product.overflowed ? pc_node_of(PC_MUL, PC_INT, a, b) : pc_poly_expr(&product);
}

/* ---- Proofs ---- */

static pc_expr extreme(pc_expr x, bool greatest, int depth);

static pc_expr constant_bound(pc_expr x, bool greatest) {
    int64_t bound = greatest ? x->hi : x->lo;
    return bound >= -PC_MAX_DIM && bound <= PC_MAX_DIM ? pc_int(x->pool, bound) : NULL;
}

static pc_expr extreme_of_factor(pc_expr x, bool greatest, int depth) {
    if (pc_is_host(x))
        return x;
    pc_expr last = x->count ? x->args[x->count - 1] : x;
    if (!greatest || !pc_is_host(last) || !last->is_size)
        return constant_bound(x, greatest);
    if (x->op == PC_VAR || x->op == PC_CHECKED || (x->op == PC_MOD && last->lo >= 0))
        return pc_addi(last, -1);
    if (x->op == PC_MINIMUM)
        return last;
    pc_expr top = x->op == PC_DIV && last->lo >= 0 ? extreme(x->args[0], true, depth - 1) : NULL;
    if (!top)
        return constant_bound(x, true);
    pc_expr multiple = pc_divide_exactly(pc_addi(top, 1), last);
    return multiple ? pc_addi(multiple, -1) : pc_div(top, last);
}

/* A host expression that bounds `x` wherever its variables have values, or NULL. */
static pc_expr extreme(pc_expr x, bool greatest, int depth) {
    if (pc_is_host(x))
        return x;
    if (!depth || !pc_never_wraps(x))
        return NULL;
    pc_polynomial p;
    pc_poly_of(&p, x);
    pc_expr sum = pc_int(x->pool, 0);
    for (int i = 0; i < p.count; i++) {
        const pc_term *term = &p.terms[i];
        pc_expr product = pc_int(x->pool, term->coefficient);
        for (int j = 0; j < term->count; j++) {
            pc_expr factor = term->factors[j];
            pc_expr bound = extreme_of_factor(factor, greatest == (term->coefficient > 0), depth);
            if (!bound || (term->count > 1 && factor->lo < 0))
                return NULL;
            product = pc_mul(product, bound);
        }
        sum = pc_add(sum, product);
    }
    return sum;
}

static bool host_is_nonnegative(pc_expr x, int depth);

/* Tries the sum with a term k * f, where f is a minimum, maximum or quotient, replaced by a bound. */
static bool holds_with_factor_bounded(pc_expr sum, int64_t k, pc_expr f, int depth) {
    if (f->op != PC_DIV && f->op != PC_MINIMUM && f->op != PC_MAXIMUM)
        return false;
    pc_expr rest = pc_sub(sum, pc_muli(f, k)), a = f->args[0], b = f->args[1];
    if (f->op == PC_DIV) {
        if (!pc_is_const(b) || b->lo < 1 || !b->is_size)
            return false;
        /* b * sum > -b is enough, since the sum is an integer. */
        pc_expr scaled = pc_add(pc_mul(rest, b), pc_muli(k < 0 ? a : pc_addi(a, 1 - b->lo), k));
        return host_is_nonnegative(pc_addi(scaled, b->lo - 1), depth);
    }
    bool first = host_is_nonnegative(pc_add(rest, pc_muli(a, k)), depth);
    bool one_suffices = (f->op == PC_MINIMUM) == (k < 0);
    return first == one_suffices ? first : host_is_nonnegative(pc_add(rest, pc_muli(b, k)), depth);
}

static bool host_is_nonnegative(pc_expr x, int depth) {
    if (!pc_never_wraps(x))
        return false;
    if (x->lo >= 0 || x->hi < 0 || !depth)
        return x->lo >= 0;
    pc_polynomial p;
    pc_poly_of(&p, x);
    for (int i = 0, tried = 0; i < p.count && tried < 2; i++) {
        const pc_term *term = &p.terms[i];
        if (term->count != 1 || term->factors[0]->op == PC_SYMBOL)
            continue;
        tried++;
        if (holds_with_factor_bounded(x, term->coefficient, term->factors[0], depth - 1))
            return true;
    }
    return false;
}

bool pc_proves_le(pc_expr a, pc_expr b) {
    if (a == b || a->hi <= b->lo)
        return true;
    if (a->lo > b->hi || !pc_never_wraps(a) || !pc_never_wraps(b))
        return false;
    pc_expr slack = pc_sub(b, a);
    if (pc_never_wraps(slack) && slack->lo >= 0)
        return true;
    pc_expr least = slack->flags & PC_HAS_SYMBOL ? extreme(slack, false, 4) : NULL;
    return least && host_is_nonnegative(least, 2);
}

static bool proves_within(pc_expr x, pc_expr size) {
    return pc_proves_le(pc_int(x->pool, 0), x) && pc_proves_le(pc_addi(x, 1), size);
}

/* ---- Division ---- */

/* x = quotient * divisor + rest, for the multiples that x's form shows. */
static void split(pc_expr x, pc_expr divisor, pc_expr *quotient, pc_expr *rest) {
    pc_polynomial r, d, q;
    pc_poly_of(&r, x);
    pc_poly_of(&d, divisor);
    int terms = r.count;
    pc_poly_divide(&r, &d, &q);
    if (pc_is_const(divisor) && r.count && !r.terms[r.count - 1].count) {
        int64_t constant = r.terms[r.count - 1].coefficient, size = divisor->value.i;
        int64_t times = constant / size - (constant % size < 0);
        pc_poly_add_term(&q, &(pc_term){.coefficient = times});
        pc_poly_add_term(&r, &(pc_term){.coefficient = -times * size});
    }
    bool helps = !r.overflowed && !q.overflowed && (d.count == 1 || r.count < terms);
    *quotient = helps ? pc_poly_expr(&q) : pc_int(x->pool, 0);
    *rest = helps ? pc_poly_expr(&r) : x;
    if (!pc_never_wraps(*rest) || (d.count > 1 && pc_outgrows(*rest, x))) {
        *quotient = pc_int(x->pool, 0);
        *rest = x;
    }
}

/* x = unit * high + low, where the unit divides the divisor and 0 <= low < unit. */
typedef struct digits {
    pc_expr unit, high, low;
    pc_expr base; /* divisor / unit */
} digits;

static bool find_digits(pc_expr x, pc_expr divisor, digits *found) {
    pc_polynomial p;
    pc_poly_of(&p, divisor);
    pc_term content = pc_poly_content(&p);
    pc_poly_of(&p, x);
    for (int i = 0; i < p.count; i++) {
        pc_term common = pc_term_gcd(&p.terms[i], &content);
        pc_expr unit = pc_term_expr(x->pool, &common);
        if (unit->hi <= 1 || unit->lo < 0 || unit == divisor || !p.terms[i].count)
            continue;
        *found = (digits){.unit = unit, .base = pc_divide_exactly(divisor, unit)};
        split(x, unit, &found->high, &found->low);
        if (found->base && proves_within(found->low, unit))
            return true;
    }
    return false;
}

static bool can_simplify_division(pc_expr x, pc_expr divisor) {
    return pc_never_wraps(x) && divisor->is_size && divisor->lo >= 0;
}

/* A quotient, perhaps plus a constant, divided again. */
static pc_expr merge_quotients(pc_expr x, pc_expr divisor) {
    bool shifted = x->op == PC_ADD && pc_is_const(x->args[1]);
    pc_expr inner = shifted ? x->args[0] : x;
    if (inner->op != PC_DIV || !can_simplify_division(inner->args[0], inner->args[1]) ||
        !pc_product_fits(inner->args[1], divisor, inner->args[0]) ||
        (shifted && (!inner->args[1]->lo || !pc_product_fits(inner->args[1], x->args[1], inner->args[0]))))
        return NULL;
    pc_expr top = shifted ? pc_add(inner->args[0], pc_mul(x->args[1], inner->args[1])) : inner->args[0];
    return pc_div(top, pc_mul(inner->args[1], divisor));
}

static pc_expr divide_rest(pc_expr x, pc_expr divisor) {
    if (proves_within(x, divisor))
        return pc_int(x->pool, 0);
    if (pc_is_const(x) && pc_is_const(divisor))
        return pc_div(x, divisor);
    digits parts;
    if (find_digits(x, divisor, &parts))
        return pc_div(parts.high, parts.base);
    pc_expr base = x->op == PC_MOD && x->args[1]->lo >= 0 ? pc_divide_exactly(x->args[1], divisor) : NULL;
    if (base && x->args[1]->is_size)
        return pc_mod(pc_div(x->args[0], divisor), base);
    pc_expr merged = merge_quotients(x, divisor);
    return merged ? merged : pc_node_of(PC_DIV, PC_INT, x, divisor);
}

pc_expr pc_integer_div(pc_expr a, pc_expr b) {
    if (pc_is_int(b, 0) || pc_is_int(b, 1))
        return pc_mul(a, b);
    if (!can_simplify_division(a, b))
        return pc_node_of(PC_DIV, PC_INT, a, b);
    pc_expr quotient, rest;
    split(a, b, &quotient, &rest);
    return pc_is_int(rest, 0) ? quotient : pc_add(quotient, divide_rest(rest, b));
}

pc_expr pc_integer_mod(pc_expr a, pc_expr b) {
    if (pc_is_int(b, 0) || pc_is_int(b, 1))
        return pc_int(a->pool, 0);
    if (!can_simplify_division(a, b))
        return pc_node_of(PC_MOD, PC_INT, a, b);
    if (proves_within(a, b))
        return a;
    pc_expr quotient, rest;
    split(a, b, &quotient, &rest);
    if (pc_is_int(rest, 0) || proves_within(rest, b))
        return rest;
    if (rest->op == PC_MOD && can_simplify_division(rest->args[0], rest->args[1]) &&
        pc_divide_exactly(rest->args[1], b))
        return pc_mod(rest->args[0], b);
    digits parts;
    if (find_digits(rest, b, &parts))
        return pc_add(pc_mul(pc_mod(parts.high, parts.base), parts.unit), parts.low);
    return pc_node_of(PC_MOD, PC_INT, rest, b);
}

pc_expr pc_divide_exactly(pc_expr a, pc_expr b) {
    pc_polynomial rest, divisor, quotient;
    pc_poly_of(&rest, a);
    pc_poly_of(&divisor, b);
    pc_poly_divide(&rest, &divisor, &quotient);
    return rest.count || rest.overflowed || !divisor.count ? NULL : pc_poly_expr(&quotient);
}

/* ---- Comparison ---- */

/* Compares with common terms and factors taken out, and each term on the side where it is positive. */
static pc_expr compare_difference(pc_op op, pc_expr difference) {
    pc_polynomial p, sides[2];
    pc_poly_of(&p, difference);
    int64_t constant = p.count && !p.terms[p.count - 1].count ? p.terms[--p.count].coefficient : 0;
    int64_t unit = PC_MAX(pc_poly_content(&p).coefficient, 1);
    if (op == PC_EQ && constant % unit)
        return pc_bool(p.pool, false);
    constant = constant / unit + (constant % unit > 0);
    int64_t sign = op == PC_EQ && p.count && p.terms[0].coefficient > 0 ? -1 : 1;
    pc_poly_clear(&sides[0], p.pool);
    pc_poly_clear(&sides[1], p.pool);
    for (int i = 0; i < p.count; i++) {
        pc_term term = p.terms[i];
        term.coefficient = term.coefficient / unit * sign;
        bool right = term.coefficient > 0;
        term.coefficient = right ? term.coefficient : -term.coefficient;
        pc_poly_add_term(&sides[right], &term);
    }
    bool right = sides[0].count > 0;
    pc_poly_add_term(&sides[right], &(pc_term){.coefficient = right ? constant * sign : -constant * sign});
    pc_expr a = pc_poly_expr(&sides[0]), b = pc_poly_expr(&sides[1]);
    return pc_never_wraps(a) && pc_never_wraps(b) ? pc_node_of(op, PC_BOOL, a, b) : NULL;
}

pc_expr pc_integer_compare(pc_op op, pc_expr a, pc_expr b) {
    pc_pool *pool = a->pool;
    if (a == b || a->lo > b->hi || a->hi < b->lo)
        return pc_bool(pool, op == PC_EQ ? a == b : a->hi < b->lo);
    if (op == PC_LT && pc_proves_le(b, a))
        return pc_bool(pool, false);
    pc_expr difference = pc_never_wraps(a) && pc_never_wraps(b) ? pc_sub(b, a) : NULL;
    if (!difference || !pc_never_wraps(difference))
        return pc_node_of(op, PC_BOOL, a, b);
    if (pc_proves_le(pc_int(pool, 1), difference))
        return pc_bool(pool, op == PC_LT);
    if (op == PC_EQ && (pc_is_int(difference, 0) || pc_proves_le(difference, pc_int(pool, -1))))
        return pc_bool(pool, pc_is_int(difference, 0));
    pc_expr compared = compare_difference(op, difference);
    return compared ? compared : pc_node_of(op, PC_BOOL, a, b);
}

/* ---- Questions ---- */

bool pc_linear(pc_expr x, int var_id, pc_expr *stride, pc_expr *rest) {
    pc_polynomial p, along, others;
    pc_poly_of(&p, x);
    pc_poly_clear(&along, x->pool);
    pc_poly_clear(&others, x->pool);
    for (int i = 0; i < p.count; i++) {
        const pc_term *term = &p.terms[i];
        int at = -1;
        for (int j = 0; j < term->count; j++) {
            if (!pc_uses_var(term->factors[j], var_id))
                continue;
            if (at >= 0 || term->factors[j]->op != PC_VAR)
                return false;
            at = j;
        }
        pc_term part = at < 0 ? *term : pc_term_without(term, at);
        pc_poly_add_term(at < 0 ? &others : &along, &part);
    }
    if (stride)
        *stride = pc_poly_expr(&along);
    if (rest)
        *rest = pc_poly_expr(&others);
    return true;
}

static int64_t divisor_within(pc_expr x, int depth) {
    if (pc_is_const(x))
        return pc_gcd(x->value.i, 0);
    bool joins = x->op == PC_ADD || x->op == PC_MUL || x->op == PC_MOD || x->op == PC_MINIMUM || x->op == PC_MAXIMUM ||
                 x->op == PC_SELECT;
    if (!joins || !depth)
        return 1;
    int64_t b = divisor_within(x->args[x->count - 1], depth - 1), product;
    if (b == 1 && x->op != PC_MUL)
        return 1;
    int64_t a = divisor_within(x->args[x->count - 2], x->op == PC_ADD ? depth : depth - 1);
    if (x->op != PC_MUL)
        return pc_gcd(a, b);
    return __builtin_mul_overflow(a, b, &product) ? PC_MAX(a, b) : product;
}

int64_t pc_divisor(pc_expr x) {
    return divisor_within(x, 12);
}

int64_t pc_bucket(int64_t size) {
    if (size <= 4)
        return PC_MAX(size, 0);
    if (size > INT64_MAX / 2)
        return INT64_MAX;
    int64_t step = (int64_t)1 << (62 - __builtin_clzll((uint64_t)size - 1));
    return (size + step - 1) / step * step;
}

pc_expr pc_capacity(pc_expr dim) {
    if (pc_is_const(dim))
        return dim;
    pc_polynomial p;
    pc_poly_of(&p, dim);
    int64_t content = PC_MAX(pc_poly_content(&p).coefficient, 1);
    for (int i = 0; i < p.count; i++)
        p.terms[i].coefficient /= content;
    return pc_muli(pc_unary(PC_BUCKET, pc_poly_expr(&p)), content);
}
