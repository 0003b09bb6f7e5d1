/* The parts of src/run that stand alone: the arena's layout, the host's formulas and the buffers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "run/load/formulas.h"
#include "run/memory.h"
#include "run/segment/lanes.h"

static uint64_t draw(uint64_t *state, uint64_t bound) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 33) % bound;
}

static void expect_code(pc_status status, precast_code code) {
    assert_non_null(status);
    assert_int_equal(precast_status_code(status), code);
    precast_status_free(status);
}

/* ---- Layout ---- */

static size_t live_peak(const pc_extent *extents, int count) {
    size_t peak = 0;
    for (int i = 0; i < count; i++) {
        size_t live = 0;
        for (int j = 0; j < count; j++)
            if (extents[j].first <= extents[i].first && extents[i].first <= extents[j].last)
                live += extents[j].size;
        peak = PC_MAX(peak, live);
    }
    return peak;
}

static void check_apart(const pc_extent *extents, int count, size_t total) {
    for (int i = 0; i < count; i++) {
        const pc_extent *a = &extents[i];
        assert_true(a->offset % PC_ARENA_ALIGNMENT == 0 && a->offset + a->size <= total);
        for (int j = 0; j < i; j++) {
            const pc_extent *b = &extents[j];
            bool together = a->first <= b->last && b->first <= a->last && a->size && b->size;
            assert_false(together && a->offset < b->offset + b->size && b->offset < a->offset + a->size);
        }
    }
}

static void live_extents_never_overlap(void **state) {
    (void)state;
    uint64_t seed = 1;
    pc_extent extents[120];
    for (int round = 0; round < 200; round++) {
        int count = (int)draw(&seed, PC_COUNT(extents) + 1);
        for (int i = 0; i < count; i++) {
            int first = (int)draw(&seed, 60);
            extents[i] =
                (pc_extent){first, first + (int)draw(&seed, round % 2 ? 4 : 60), draw(&seed, 8) * draw(&seed, 3000)};
        }
        size_t total = 0;
        assert_null(pc_lay_out(extents, count, &total));
        check_apart(extents, count, total);
    }
}

static void a_transformer_needs_no_more_than_its_peak(void **state) {
    (void)state;
    enum { LAYERS = 12, STEPS = 7, UNIT = 1 << 16 };
    static const int widths[STEPS] = {3, 1, 1, 1, 4, 1, 1}, lives[STEPS] = {1, 1, 1, 2, 1, 1, 3};
    pc_extent extents[LAYERS * STEPS];
    for (int i = 0; i < PC_COUNT(extents); i++)
        extents[i] = (pc_extent){i, i + lives[i % STEPS], (size_t)widths[i % STEPS] * UNIT};
    size_t total = 0;
    assert_null(pc_lay_out(extents, PC_COUNT(extents), &total));
    check_apart(extents, PC_COUNT(extents), total);
    assert_int_equal(total, live_peak(extents, PC_COUNT(extents)));
}

static void absurd_sizes_are_an_error(void **state) {
    (void)state;
    pc_extent extents[20];
    for (int i = 0; i < PC_COUNT(extents); i++)
        extents[i] = (pc_extent){0, 1, (size_t)1 << 60};
    size_t total = 0;
    expect_code(pc_lay_out(extents, PC_COUNT(extents), &total), PRECAST_OUT_OF_MEMORY);
}

/* ---- Lanes ---- */

enum { JOBS = 60 };

typedef struct job_graph {
    pc_job jobs[JOBS];
    int needs[JOBS][2];
    uint64_t before[JOBS]; /* a bit for each job that the schedule ends before it starts */
    uint64_t users[JOBS];  /* of the tensor that it writes */
} job_graph;

static int absorber(const job_graph *g, int position) {
    while (g->jobs[position].absent)
        position++;
    return position;
}

static void draw_jobs(job_graph *g, uint64_t *seed) {
    *g = (job_graph){0};
    for (int i = 0; i < JOBS; i++) {
        g->jobs[i] =
            (pc_job){.absent = i < JOBS - 1 && !draw(seed, 8), .work = (double)draw(seed, 9), .needs = g->needs[i]};
        for (int count = i ? (int)draw(seed, 3) : 0; count > 0; count--)
            g->needs[i][g->jobs[i].need_count++] = i - 1 - (int)draw(seed, (uint64_t)PC_MIN(i, 9));
    }
}

/* From the lanes and the waits alone, as a GPU would. */
static void order_jobs(job_graph *g) {
    int tails[PC_LANES] = {-1, -1, -1, -1};
    for (int i = 0; i < JOBS; i++) {
        const pc_job *job = &g->jobs[i];
        for (int lane = 0; !job->absent && lane < PC_LANES; lane++) {
            int earlier = lane == job->lane ? tails[lane] : job->waits[lane];
            if (earlier < 0)
                continue;
            assert_true(lane == job->lane || g->jobs[earlier].awaited);
            g->before[i] |= g->before[earlier] | (uint64_t)1 << earlier;
        }
        if (!job->absent)
            tails[job->lane] = i;
    }
}

static void lanes_keep_every_need_and_share_no_live_memory(void **state) {
    (void)state;
    uint64_t seed = 3;
    int shared = 0;
    for (int round = 0; round < 300; round++) {
        job_graph g;
        draw_jobs(&g, &seed);
        (void)pc_deal_jobs(g.jobs, JOBS, PC_LANES);
        order_jobs(&g);
        pc_lifetime lifetimes[JOBS] = {0};
        pc_extent extents[JOBS];
        for (int i = 0; i < JOBS; i++) {
            int runs = absorber(&g, i);
            extents[i] = (pc_extent){.size = 256 * (1 + draw(&seed, 4))};
            for (int n = -1; n < g.jobs[i].need_count; n++) {
                int tensor = n < 0 ? i : g.needs[i][n], writer = absorber(&g, tensor);
                assert_true(writer == runs || g.before[runs] >> writer & 1);
                pc_add_use(&lifetimes[tensor], g.jobs, i);
                g.users[tensor] |= (uint64_t)1 << runs;
            }
        }
        size_t total = 0;
        assert_null(pc_lay_out_lanes(extents, lifetimes, JOBS, &total));
        for (int i = 0; i < JOBS; i++)
            for (int j = 0; j < i; j++)
                if (extents[i].offset < extents[j].offset + extents[j].size &&
                    extents[j].offset < extents[i].offset + extents[i].size) {
                    assert_int_equal(g.users[j] & ~g.before[absorber(&g, i)], 0);
                    shared++;
                }
    }
    assert_true(shared > 1000);
}

static void only_independent_chains_go_side_by_side(void **state) {
    (void)state;
    for (int chains = 1; chains <= 2; chains++) {
        job_graph g = {0};
        for (int i = 0; i < JOBS; i++) {
            g.needs[i][0] = i - 1;
            g.jobs[i] = (pc_job){.work = 1, .needs = g.needs[i], .need_count = i % (JOBS / chains) != 0};
        }
        assert_int_equal(pc_deal_jobs(g.jobs, JOBS, PC_LANES), chains == 2);
        for (int i = 0; i < JOBS; i++)
            assert_int_equal(g.jobs[i].lane, i / (JOBS / chains));
    }
}

/* ---- Formulas ---- */

static pc_expr random_dim(pc_pool *pool, uint64_t *seed, int depth) {
    static const pc_op ops[] = {PC_ADD, PC_MUL, PC_DIV, PC_MOD, PC_MINIMUM, PC_MAXIMUM};
    if (!depth)
        return draw(seed, 3) ? pc_symbol(pool, (int)draw(seed, 3), PC_INT, 0, 1000)
                             : pc_int(pool, (int64_t)draw(seed, 9) - 2);
    pc_expr a = random_dim(pool, seed, depth - 1), b = random_dim(pool, seed, depth - 1);
    switch (draw(seed, 9)) {
    case 0:
        return pc_select(pc_or(pc_lt(a, b), pc_eq(a, pc_int(pool, 3))), a, pc_neg(b));
    case 1:
        return pc_cast(PC_INT, pc_mul(pc_cast(PC_F32, a), pc_number(pool, PC_F32, 0.75)));
    case 2:
        return pc_capacity(pc_max(a, pc_int(pool, 0)));
    default:
        return pc_binary(ops[draw(seed, PC_COUNT(ops))], a, b);
    }
}

static void formulas_agree_with_plain_evaluation(void **state) {
    (void)state;
    pc_arena arena = {0};
    pc_pool *pool = pc_pool_create(&arena);
    pc_registers registers = {0};
    pc_formulas formulas;
    pc_formula_writer writer = pc_formulas_begin(&arena, &arena, &registers, &formulas);
    uint64_t seed = 2;
    pc_expr dims[300];
    int results[PC_COUNT(dims)];
    for (int i = 0; i < PC_COUNT(dims); i++) {
        dims[i] = random_dim(pool, &seed, 3);
        results[i] = pc_formulas_add(&writer, dims[i]);
    }
    for (int round = 0; round < 20; round++) {
        pc_scalar symbols[] = {{.i = round}, {.i = (int64_t)draw(&seed, 5)}, {.i = (int64_t)draw(&seed, 50)}};
        assert_int_equal(pc_formulas_update(&formulas, symbols, registers.items), PC_CHANGED);
        assert_int_equal(pc_formulas_update(&formulas, symbols, registers.items), PC_UNCHANGED);
        for (int i = 0; i < PC_COUNT(dims); i++)
            assert_int_equal(registers.items[results[i]].i, pc_evaluate(dims[i], symbols).i);
    }
    pc_arena_free(&arena);
}

static void a_size_that_overflows_is_reported_each_time(void **state) {
    (void)state;
    pc_arena arena = {0};
    pc_pool *pool = pc_pool_create(&arena);
    pc_registers registers = {0};
    pc_formulas formulas;
    pc_formula_writer writer = pc_formulas_begin(&arena, &arena, &registers, &formulas);
    pc_expr n = pc_symbol(pool, 0, PC_INT, 0, PC_MAX_DIM);
    int result = pc_formulas_add_size(&writer, pc_capacity(pc_mul(n, n)));
    pc_scalar huge = {.i = (int64_t)1 << 32}, small = {.i = 5};
    assert_int_equal(pc_formulas_update(&formulas, &huge, registers.items), PC_OVERFLOWED);
    assert_int_equal(pc_formulas_update(&formulas, &huge, registers.items), PC_OVERFLOWED);
    assert_int_equal(pc_formulas_update(&formulas, &small, registers.items), PC_CHANGED);
    assert_int_equal(registers.items[result].i, 32);
    pc_arena_free(&arena);
}

/* ---- Buffers ---- */

static void a_repeat_gets_the_same_addresses(void **state) {
    (void)state;
    pc_stats stats = {0};
    pc_memory *memory = NULL;
    assert_null(pc_memory_create(NULL, 0, &stats, &memory));
    void *first[5] = {0};
    for (int round = 0; round < 3; round++) {
        pc_buffer *buffers[PC_COUNT(first)];
        for (int i = 0; i < PC_COUNT(first); i++) {
            assert_null(pc_buffer_acquire(memory, PC_HEAP_HOST, 1000, &buffers[i]));
            first[i] = round ? first[i] : buffers[i]->data;
            assert_ptr_equal(buffers[i]->data, first[i]);
        }
        for (int i = 0; i < PC_COUNT(first); i++)
            pc_buffer_release(buffers[(2 * i + round) % PC_COUNT(first)]);
    }
    assert_int_equal(stats.working_bytes, 5 * 1024);
    pc_memory_free(memory);
    assert_int_equal(stats.working_bytes, 0);
}

static void a_lent_buffer_comes_back_or_outlives_its_pool(void **state) {
    (void)state;
    pc_stats stats = {0};
    pc_memory *memory = NULL;
    assert_null(pc_memory_create(NULL, 1024, &stats, &memory));
    pc_buffer *buffer = NULL, *other = NULL;
    assert_null(pc_buffer_acquire(memory, PC_HEAP_HOST, 1000, &buffer));
    expect_code(pc_buffer_acquire(memory, PC_HEAP_HOST, 1, &other), PRECAST_OUT_OF_MEMORY);
    precast_tensor tensor = {PRECAST_UINT8, PRECAST_HOST, 1, {1000}, buffer->data};
    precast_value *value = NULL;
    assert_null(pc_buffer_lend(buffer, &tensor, &value));
    precast_value_release(value);
    pc_memory_collect(memory);
    assert_null(pc_buffer_acquire(memory, PC_HEAP_HOST, 1000, &other));
    assert_ptr_equal(other->data, tensor.data);

    memset(tensor.data, 7, 1000);
    assert_null(pc_buffer_lend(other, &tensor, &value));
    pc_memory_free(memory);
    assert_int_equal(((const char *)precast_value_tensor(value)->data)[999], 7);
    precast_value_release(value);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(live_extents_never_overlap),
        cmocka_unit_test(a_transformer_needs_no_more_than_its_peak),
        cmocka_unit_test(absurd_sizes_are_an_error),
        cmocka_unit_test(lanes_keep_every_need_and_share_no_live_memory),
        cmocka_unit_test(only_independent_chains_go_side_by_side),
        cmocka_unit_test(formulas_agree_with_plain_evaluation),
        cmocka_unit_test(a_size_that_overflows_is_reported_each_time),
        cmocka_unit_test(a_repeat_gets_the_same_addresses),
        cmocka_unit_test(a_lent_buffer_comes_back_or_outlives_its_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
