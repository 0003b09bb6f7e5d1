/* Integer expressions as sums of products, the form in which they are simplified. */
#ifndef PC_IR_POLYNOMIAL_H
#define PC_IR_POLYNOMIAL_H

#include "ir/pool.h"

enum { PC_MAX_FACTORS = 7, PC_MAX_TERMS = 24 };

/* coefficient * factors, which are in order and are neither constants nor products. */
typedef struct pc_term {
    int64_t coefficient;
    int count;
    pc_expr factors[PC_MAX_FACTORS];
} pc_term;

/* Terms in order, none zero and no two with the same factors. Coefficients never wrap: a size that passes 64 bits must
 * keep the operations in which a run sees that. */
typedef struct pc_polynomial {
    pc_pool *pool;
    int count;
    bool overflowed; /* a coefficient, the terms or the factors did not fit, and it means nothing */
    pc_term terms[PC_MAX_TERMS];
} pc_polynomial;

void pc_poly_clear(pc_polynomial *p, pc_pool *pool);
/* An expression that does not fit becomes one factor. */
void pc_poly_of(pc_polynomial *p, pc_expr x);
pc_expr pc_poly_expr(const pc_polynomial *p);
pc_expr pc_term_expr(pc_pool *pool, const pc_term *term);

void pc_poly_add_term(pc_polynomial *p, const pc_term *term);
/* p += scale * q */
void pc_poly_add_scaled(pc_polynomial *p, const pc_polynomial *q, const pc_term *scale);
/* The term without one factor. */
pc_term pc_term_without(const pc_term *term, int factor);

/* The greatest term that divides both; its coefficient is positive. */
pc_term pc_term_gcd(const pc_term *a, const pc_term *b);
/* The same for all of p's terms; 0 if there are none. */
pc_term pc_poly_content(const pc_polynomial *p);
/* Moves multiples of `divisor` out of `rest`, so that old rest = quotient * divisor + rest. */
void pc_poly_divide(pc_polynomial *rest, const pc_polynomial *divisor, pc_polynomial *quotient);

int64_t pc_gcd(int64_t a, int64_t b);

#endif
