/* A rig for tests of the CPU's kernels: seeded tensors, and a plain evaluator to compare with. */
#ifndef TESTS_CPU_RIG_H
#define TESTS_CPU_RIG_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/cpu/kernel.h"

enum { RIG_TENSORS = 32, RIG_SYMBOLS = 16 };

typedef struct rig {
    pc_arena arena;
    pc_plan *plan;
    pc_pool *pool;
    uint64_t random;
    void *data[RIG_TENSORS]; /* each in an allocation of its exact size, for the sanitizers */
    int64_t elements[RIG_TENSORS];
    pc_scalar symbols[RIG_SYMBOLS];
    int64_t vars[64];
    int32_t fault;
} rig;

static inline void rig_open(rig *r, uint64_t seed) {
    *r = (rig){.random = seed * 0x9e3779b97f4a7c15 + 1};
    r->plan = pc_plan_create(&r->arena);
    r->pool = r->plan->pool;
}

static inline void rig_close(rig *r) {
    for (int i = 0; i < RIG_TENSORS; i++)
        free(r->data[i]);
    pc_arena_free(&r->arena);
}

static inline int rig_below(rig *r, int64_t limit) {
    r->random = r->random * 6364136223846793005 + 1442695040888963407;
    return (int)((r->random >> 33) % (uint64_t)limit);
}

#define RIG_PICK(r, array) ((array)[rig_below(r, PC_COUNT(array))])

/* A dim of this size that only a run knows. */
static inline pc_expr rig_symbol(rig *r, int64_t size) {
    pc_expr symbol = pc_plan_symbol(r->plan, "n", PC_INT, 0, PC_MAX_DIM);
    r->symbols[symbol->value.i].i = size;
    return symbol;
}

static inline pc_expr rig_dim(rig *r, int64_t size) {
    return rig_below(r, 3) ? pc_int(r->pool, size) : rig_symbol(r, size);
}

/* Filled with small multiples of a quarter, whose sums are exact in any order. */
static inline pc_tensor *rig_tensor(rig *r, precast_dtype dtype, pc_shape shape) {
    pc_tensor *tensor = pc_plan_tensor(r->plan, dtype, &shape);
    int64_t count = r->elements[tensor->id] = pc_evaluate(pc_shape_elements(r->pool, &shape), r->symbols).i;
    r->data[tensor->id] = malloc(PC_MAX(1, (size_t)count * precast_dtype_size(dtype)));
    for (int64_t i = 0; i < count; i++) {
        int n = rig_below(r, 17) - (pc_is_unsigned(dtype) ? 0 : 8);
        pc_scalar value = {.i = dtype == PRECAST_BOOL ? n & 1 : n};
        if (pc_is_float(dtype))
            value.f = n / 4.0;
        pc_store_scalar(dtype, r->data[tensor->id], i, value);
    }
    return tensor;
}

static inline void rig_make_constant(rig *r, pc_tensor *tensor) {
    if (pc_shape_is_static(&tensor->shape)) {
        tensor->storage = PC_CONSTANT;
        tensor->data = r->data[tensor->id];
    }
}

/* Adds a store of `value` over the whole domain, to a new tensor. */
static inline pc_tensor *rig_store(rig *r, pc_step *step, precast_dtype dtype, pc_expr value) {
    pc_expr index[PRECAST_MAX_RANK];
    pc_domain_vars(&step->domain, index);
    pc_tensor *tensor = rig_tensor(r, dtype, step->domain);
    pc_step_store(r->plan, step, tensor, index, pc_cast(pc_class_of(dtype), value));
    return tensor;
}

static inline pc_scalar rig_join(rig *r, pc_op op, pc_class type, pc_scalar a, pc_scalar b) {
    pc_expr operands[] = {pc_acc(r->pool, type), pc_acc(r->pool, type)};
    return pc_apply(pc_make_exact(r->pool, op, type, (pc_scalar){0}, 0, 0, operands, 2), (pc_scalar[]){a, b});
}

static inline pc_scalar rig_evaluate(rig *r, pc_expr x) {
    if (pc_is_host(x))
        return pc_evaluate(x, r->symbols);
    if (x->op == PC_VAR)
        return (pc_scalar){.i = r->vars[x->value.i]};
    if (x->op == PC_REDUCE) {
        int64_t *var = &r->vars[x->args[0]->value.i], outer = *var;
        int64_t extent = rig_evaluate(r, x->args[0]->args[0]).i;
        pc_scalar total = pc_reduce_identity((pc_op)x->value.i, x->type);
        for (*var = 0; *var < extent; ++*var)
            total = rig_join(r, (pc_op)x->value.i, x->type, total, rig_evaluate(r, x->args[1]));
        *var = outer;
        return total;
    }
    pc_scalar args[3] = {{0}};
    for (int i = 0; i < x->count; i++)
        args[i] = rig_evaluate(r, x->args[i]);
    if (x->op == PC_LOAD) {
        if (!args[0].i)
            return (pc_scalar){0};
        assert_in_range(args[1].i, 0, r->elements[x->value.i] - 1);
        return pc_load_scalar(pc_tensor_of(r->plan, x)->dtype, r->data[x->value.i], args[1].i);
    }
    if (x->op != PC_CHECKED)
        return pc_apply(x, args);
    if (args[0].i && (args[1].i < 0 || args[1].i >= args[2].i))
        r->fault = (int32_t)x->value.i + 1;
    return (pc_scalar){.i = PC_MAX(0, PC_MIN(args[1].i, args[2].i - 1))};
}

/* Makes a flattened map's or scatter's stores, one point at a time. */
static inline void rig_evaluate_step(rig *r, const pc_step *step) {
    int64_t points = pc_evaluate(pc_shape_elements(r->pool, &step->domain), r->symbols).i;
    for (int64_t point = 0; point < points; point++) {
        int64_t rest = point;
        for (int axis = step->domain.rank - 1; axis >= 0; axis--) {
            int64_t extent = pc_evaluate(step->domain.dims[axis], r->symbols).i;
            r->vars[axis] = rest % extent;
            rest /= extent;
        }
        for (int i = 0; i < step->stores.count; i++) {
            const pc_store *store = &step->stores.items[i];
            void *data = r->data[store->tensor->id];
            pc_scalar value = rig_evaluate(r, store->value);
            int64_t offset = rig_evaluate(r, store->offset).i;
            if (!rig_evaluate(r, store->guard).i)
                continue;
            if (step->kind == PC_STEP_SCATTER && step->scatter.combine != PC_CONST)
                value = rig_join(r, step->scatter.combine, store->value->type,
                                 pc_load_scalar(store->tensor->dtype, data, offset), value);
            pc_store_scalar(store->tensor->dtype, data, offset, value);
        }
    }
}

/* Returns the fault. */
static inline int32_t rig_run(rig *r, const pc_cpu_kernel *kernel, pc_threads *threads) {
    pc_cpu_scratch scratch = {0};
    int32_t fault = 0;
    assert_null(pc_cpu_run(kernel, &(pc_cpu_call){r->data, r->symbols, threads, &scratch, &fault}));
    pc_cpu_scratch_free(&scratch);
    return fault;
}

static inline size_t rig_bytes(const rig *r, const pc_tensor *tensor) {
    return (size_t)r->elements[tensor->id] * precast_dtype_size(tensor->dtype);
}

static inline void *rig_snapshot(rig *r, const pc_tensor *tensor) {
    return pc_copy(&r->arena, r->data[tensor->id], rig_bytes(r, tensor));
}

/* The tolerance is relative to the greater of 1 and the expected value. */
static inline void rig_compare(rig *r, const pc_step *step, const pc_tensor *tensor, const void *expected,
                               double tolerance, const char *label) {
    for (int64_t i = 0; i < r->elements[tensor->id]; i++) {
        pc_scalar want = pc_load_scalar(tensor->dtype, expected, i);
        pc_scalar got = pc_load_scalar(tensor->dtype, r->data[tensor->id], i);
        bool is_float = pc_is_float(tensor->dtype);
        if (is_float ? got.f == want.f || (isnan(got.f) && isnan(want.f)) ||
                           (isfinite(want.f) && fabs(got.f - want.f) <= tolerance * fmax(1, fabs(want.f)))
                     : got.i == want.i)
            continue;
        pc_text text = {.arena = &r->arena};
        pc_print_step(&text, r->plan, step, 0);
        fail_msg("%s: element %lld of t%d is %.9g, not %.9g\n%s", label, (long long)i, tensor->id,
                 is_float ? got.f : (double)got.i, is_float ? want.f : (double)want.i, pc_text_string(&text));
    }
}

/* Runs a step with each instruction set, and once with oneDNN allowed. What its stores' tensors hold now is the right
 * answer, and `before` what they held at first. Threads must not change a bit. */
static inline void rig_check_kernels(rig *r, const pc_step *step, void *const *before, bool reused, double tolerance) {
    void *expected[4], *alone[4];
    for (int i = 0; i < step->stores.count; i++)
        expected[i] = rig_snapshot(r, step->stores.items[i].tensor);
    pc_threads *threads;
    assert_null(pc_threads_create(3, &threads));
    for (int index = -1; pc_usable_isa(PC_MAX(index, 0)); index++) {
        pc_cpu_setup setup = {pc_usable_isa(PC_MAX(index, 0)), reused, index < 0};
        const pc_cpu_kernel *kernel = pc_cpu_prepare_for(&setup, r->plan, step);
        for (int threaded = 0; threaded < 2; threaded++) {
            for (int i = 0; i < step->stores.count; i++) {
                const pc_tensor *tensor = step->stores.items[i].tensor;
                memcpy(r->data[tensor->id], before[i], rig_bytes(r, tensor));
            }
            assert_int_equal(rig_run(r, kernel, threaded ? threads : NULL), r->fault);
            for (int i = 0; i < step->stores.count; i++) {
                const pc_tensor *tensor = step->stores.items[i].tensor;
                rig_compare(r, step, tensor, threaded ? alone[i] : expected[i], threaded ? 0 : tolerance,
                            setup.may_use_library ? "with oneDNN" : setup.isa->name);
                alone[i] = rig_snapshot(r, tensor);
            }
        }
    }
    pc_threads_free(threads);
}

#endif
