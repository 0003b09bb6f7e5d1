/* The simplifier: the forms that fusion relies on, and random expressions against plain evaluation. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "ir/plan.h"

static pc_arena arena;
static pc_plan *plan;
static pc_pool *pool;
static pc_expr batch, length;

static int set_up(void **state) {
    (void)state;
    plan = pc_plan_create(&arena);
    pool = plan->pool;
    batch = pc_plan_symbol(plan, "batch", PC_INT, 0, PC_MAX_DIM);
    length = pc_plan_symbol(plan, "length", PC_INT, 0, PC_MAX_DIM);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    pc_arena_free(&arena);
    return 0;
}

static const char *show(pc_expr x) {
    pc_text text = {.arena = &arena};
    pc_print_expr(&text, x, NULL);
    return text.data;
}

static void expect_same(pc_expr actual, pc_expr expected) {
    if (actual != expected)
        fail_msg("got %s, not %s", show(actual), show(expected));
}

static pc_expr n(int64_t value) {
    return pc_int(pool, value);
}

static void reshapes_cancel(void **state) {
    (void)state;
    pc_shape shapes[] = {PC_SHAPE(batch, length, n(12), n(64)), PC_SHAPE(batch, n(3), pc_addi(length, 1), n(64)),
                         PC_SHAPE(batch, n(7), n(1), n(7)),
                         PC_SHAPE(batch, pc_ceil_divi(length, 2), pc_divi(length, 3), n(8))};
    for (int i = 0; i < PC_COUNT(shapes); i++) {
        pc_expr index[4], back[4], flat = pc_var(0, pc_shape_elements(pool, &shapes[i]));
        pc_domain_vars(&shapes[i], index);
        pc_unravel(&shapes[i], pc_ravel(pool, &shapes[i], index), back);
        for (int axis = 0; axis < 4; axis++)
            expect_same(back[axis], index[axis]);
        pc_unravel(&shapes[i], flat, index);
        expect_same(pc_ravel(pool, &shapes[i], index), flat);
    }
}

static void bounds_settle_clamps(void **state) {
    (void)state;
    pc_expr row = pc_var(0, pc_mul(batch, length)), capped = pc_min(length, n(512));
    expect_same(pc_within(pc_div(row, length), batch), pc_bool(pool, true));
    expect_same(pc_min(length, n(INT64_MAX)), length);
    expect_same(pc_min(capped, length), capped);
    expect_same(pc_lt(pc_var(0, capped), length), pc_bool(pool, true));
    expect_same(pc_le(pc_divi(length, 2), length), pc_bool(pool, true));
    expect_same(pc_select(pc_eq(length, n(1)), n(1), length), length);
}

static void lanes_of_a_vector_share_their_terms(void **state) {
    (void)state;
    pc_expr v = pc_var(0, length), lane = pc_addi(pc_muli(v, 8), 3);
    expect_same(pc_divi(lane, 64), pc_divi(v, 8));
    expect_same(pc_modi(lane, 64), pc_addi(pc_muli(pc_modi(v, 8), 8), 3));
    expect_same(pc_lt(lane, n(32)), pc_lt(v, n(4)));
    expect_same(pc_lt(lane, pc_muli(batch, 8)), pc_lt(v, batch));
}

static void capacities_scale(void **state) {
    (void)state;
    const int64_t sizes[] = {0, 1, 3, 4, 5, 7, 9, 13, 128, 129, 193},
                  buckets[] = {0, 1, 3, 4, 6, 8, 12, 16, 128, 192, 256};
    for (int i = 0; i < PC_COUNT(sizes); i++)
        assert_int_equal(pc_bucket(sizes[i]), buckets[i]);
    pc_expr rows = pc_muli(batch, 197);
    expect_same(pc_capacity(pc_muli(rows, 768)), pc_muli(pc_capacity(rows), 768));
}

static pc_expr row_sum(const pc_tensor *x, pc_expr row) {
    pc_expr k = pc_reduce_var(length);
    return pc_reduce(PC_ADD, k, pc_read(plan, x, (pc_expr[]){row, k}));
}

static void substitution_captures_no_variable(void **state) {
    (void)state;
    pc_tensor *x = pc_plan_tensor(plan, PRECAST_FLOAT32, &PC_SHAPE(length, length));
    pc_expr inner = row_sum(x, pc_var(0, length));
    expect_same(row_sum(x, pc_var(0, length)), inner);
    pc_expr k = pc_reduce_var(length), total = pc_reduce(PC_ADD, k, pc_substitute_var(inner, 0, k));
    pc_expr read = total->args[1]->args[1];
    assert_true(pc_is_int(read->args[0], true) && !total->vars);
    expect_same(read->args[1], total->args[0]);
    expect_same(read->args[2], total->args[1]->args[0]);
    assert_ptr_not_equal(read->args[1], read->args[2]);
}

static void small_floats_round_to_even(void **state) {
    (void)state;
    const struct {
        precast_dtype dtype;
        double value;
        uint64_t bits;
    } cases[] = {
        {PRECAST_FLOAT16, 1, 0x3c00},       {PRECAST_FLOAT16, 65519, 0x7bff},     {PRECAST_FLOAT16, 65520, 0x7c00},
        {PRECAST_FLOAT16, 0x1p-24, 1},      {PRECAST_FLOAT16, 0x1p-25, 0},        {PRECAST_FLOAT16, 2049, 0x6800},
        {PRECAST_BFLOAT16, -2, 0xc000},     {PRECAST_FLOAT8_E4M3FN, 448, 0x7e},   {PRECAST_FLOAT8_E4M3FN, 480, 0x7f},
        {PRECAST_FLOAT8_E4M3FNUZ, -0.0, 0}, {PRECAST_FLOAT8_E5M2FNUZ, NAN, 0x80}, {PRECAST_FLOAT4_E2M1, 100, 7}};
    for (int i = 0; i < PC_COUNT(cases); i++)
        assert_int_equal(pc_scalar_to_bits(cases[i].dtype, (pc_scalar){.f = cases[i].value}), cases[i].bits);
    for (uint64_t bits = 0; bits <= 0x7c00; bits++)
        assert_int_equal(pc_scalar_to_bits(PRECAST_FLOAT16, pc_scalar_from_bits(PRECAST_FLOAT16, bits)), bits);
}

/* ---- Random expressions ---- */

enum { POINTS = 12, LEAVES = 6 };

/* An expression with its values, computed without the simplifier, at some points. */
typedef struct sample {
    pc_expr x;
    int64_t values[POINTS];
} sample;

static uint64_t seed;
static sample leaves[LEAVES];

static int64_t draw(int64_t count) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(seed >> 33) % count;
}

static int64_t value_at(pc_expr x, int point) {
    for (int i = 0; i < LEAVES; i++)
        if (leaves[i].x == x)
            return leaves[i].values[point];
    if (pc_is_const(x))
        return x->value.i;
    pc_scalar args[3];
    for (int i = 0; i < x->count; i++)
        args[i].i = value_at(x->args[i], point);
    return pc_apply(x, args).i;
}

static sample constant(int64_t value) {
    sample s = {n(value)};
    for (int i = 0; i < POINTS; i++)
        s.values[i] = value;
    return s;
}

static sample combine(pc_op op, sample a, sample b) {
    bool compares = op == PC_LT || op == PC_EQ;
    pc_expr plain =
        pc_make_exact(pool, op, compares ? PC_BOOL : PC_INT, (pc_scalar){0}, 0, 0, (pc_expr[]){a.x, b.x}, 2);
    sample s = {pc_cast(PC_INT, pc_binary(op, a.x, b.x))};
    for (int i = 0; i < POINTS; i++) {
        s.values[i] = pc_apply(plain, (pc_scalar[]){{.i = a.values[i]}, {.i = b.values[i]}}).i;
        if (value_at(s.x, i) != s.values[i] || s.values[i] < s.x->lo || s.values[i] > s.x->hi)
            fail_msg("%s became %s", show(plain), show(s.x));
    }
    return s;
}

static sample random_divisor(void) {
    sample scale = constant(1 + draw(8));
    return draw(2) ? scale : combine(PC_MUL, scale, combine(PC_ADD, leaves[draw(2)], constant(draw(2))));
}

static sample random_sample(int depth) {
    static const pc_op ops[] = {PC_ADD, PC_ADD,     PC_ADD,     PC_SUB, PC_MUL, PC_DIV,
                                PC_MOD, PC_MINIMUM, PC_MAXIMUM, PC_LT,  PC_EQ};
    if (!depth || !draw(6))
        return draw(4) ? leaves[draw(LEAVES)] : constant(draw(17) - 4);
    pc_op op = ops[draw(PC_COUNT(ops))];
    sample a = random_sample(depth - 1);
    return combine(
        op, a, op == PC_DIV || op == PC_MOD || (op == PC_MUL && draw(4)) ? random_divisor() : random_sample(depth - 1));
}

static void simplifying_keeps_values(void **state) {
    (void)state;
    leaves[0].x = batch;
    leaves[1].x = length;
    leaves[2].x = pc_var(0, length);
    leaves[3].x = pc_var(1, pc_mul(batch, length));
    leaves[4].x = pc_var(2, n(4));
    leaves[5].x = pc_plan_symbol(plan, "data", PC_INT, INT64_MIN, INT64_MAX);
    for (int round = 0; round < 20000; round++) {
        for (int i = 0; i < POINTS; i++) {
            int64_t b = leaves[0].values[i] = 1 + draw(5), l = leaves[1].values[i] = 1 + draw(20);
            leaves[2].values[i] = draw(l);
            leaves[3].values[i] = draw(b * l);
            leaves[4].values[i] = draw(4);
            leaves[5].values[i] = draw(2) ? draw(9) - 4 : (int64_t)seed;
        }
        random_sample(5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(reshapes_cancel),
                                       cmocka_unit_test(bounds_settle_clamps),
                                       cmocka_unit_test(lanes_of_a_vector_share_their_terms),
                                       cmocka_unit_test(capacities_scale),
                                       cmocka_unit_test(substitution_captures_no_variable),
                                       cmocka_unit_test(small_floats_round_to_even),
                                       cmocka_unit_test(simplifying_keeps_values)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
