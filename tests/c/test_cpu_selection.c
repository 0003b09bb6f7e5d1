/* Scan, sort, compact and NMS steps on the CPU. */
#include "cpu_rig.h"

static pc_tensor *add(rig *r, pc_tensors *list, precast_dtype dtype, int rank, const int64_t *sizes) {
    PC_PUSH(&r->arena, *list, rig_tensor(r, dtype, pc_static_shape(r->pool, rank, sizes)));
    return list->items[list->count - 1];
}

static void run(rig *r, const pc_step *step) {
    rig_run(r, pc_cpu_prepare(r->plan, step, false), NULL);
}

static void check_scan(precast_dtype dtype, pc_op op, const int64_t *sizes) {
    rig r;
    rig_open(&r, 0);
    pc_step *step = pc_step_create(r.plan, PC_STEP_SCAN);
    step->scan.combine = op;
    const void *input = r.data[add(&r, &step->inputs, dtype, 3, sizes)->id];
    pc_tensor *output = add(&r, &step->outputs, dtype, 3, sizes);
    void *expected = rig_snapshot(&r, output);
    pc_class type = pc_class_of(dtype);
    for (int64_t line = 0; line < sizes[0] * sizes[2]; line++) {
        pc_scalar total = pc_reduce_identity(op, type);
        for (int64_t i = 0; i < sizes[1]; i++) {
            int64_t at = (line / sizes[2] * sizes[1] + i) * sizes[2] + line % sizes[2];
            total = rig_join(&r, op, type, total, pc_load_scalar(dtype, input, at));
            pc_store_scalar(dtype, expected, at, total);
        }
    }
    run(&r, step);
    rig_compare(&r, step, output, expected, 0, "scan");
    rig_close(&r);
}

static void scans_run_along_the_middle_axis(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{2, 1100, 1}, {2, 5, 600}, {3, 0, 2}, {2, 2, 0}};
    static const precast_dtype dtypes[] = {PRECAST_FLOAT16, PRECAST_FLOAT64, PRECAST_INT32};
    for (int s = 0; s < PC_COUNT(shapes); s++)
        for (int d = 0; d < PC_COUNT(dtypes); d++) {
            check_scan(dtypes[d], PC_ADD, shapes[s]);
            check_scan(dtypes[d], PC_MUL, shapes[s]);
        }
}

static void check_sort(precast_dtype dtype, const void *values, int64_t length, bool descending,
                       const int64_t *expected, int64_t k) {
    rig r;
    rig_open(&r, 0);
    pc_step *step = pc_step_create(r.plan, PC_STEP_SORT);
    step->sort.descending = descending;
    pc_tensor *input = add(&r, &step->inputs, dtype, 2, (int64_t[]){1, length});
    pc_tensor *output = add(&r, &step->outputs, PRECAST_INT64, 2, (int64_t[]){1, k});
    memcpy(r.data[input->id], values, rig_bytes(&r, input));
    run(&r, step);
    rig_compare(&r, step, output, expected, 0, "sort");
    rig_close(&r);
}

static void sorts_put_nan_last_and_ties_in_order(void **state) {
    (void)state;
    const float floats[] = {0.0F, NAN, -0.0F, -INFINITY, 2, -NAN, -3, INFINITY, 2};
    for (int k = 0; k <= 9; k++) {
        check_sort(PRECAST_FLOAT32, floats, 9, false, (int64_t[]){3, 6, 0, 2, 4, 8, 7, 1, 5}, k);
        check_sort(PRECAST_FLOAT32, floats, 9, true, (int64_t[]){1, 5, 7, 4, 8, 0, 2, 6, 3}, k);
    }
    const int64_t integers[] = {1, -1, INT64_MIN, 0};
    check_sort(PRECAST_INT64, integers, 4, false, (int64_t[]){2, 1, 3, 0}, 4);
    check_sort(PRECAST_UINT64, integers, 4, false, (int64_t[]){3, 0, 2, 1}, 4);

    static int32_t values[5000];
    static int64_t expected[5000];
    for (int i = 0; i < 5000; i++) {
        values[i] = i % 1000;
        expected[i] = 999 - i / 5 + i % 5 * 1000;
    }
    check_sort(PRECAST_INT32, values, 5000, true, expected, 341);
    check_sort(PRECAST_INT32, values, 5000, true, expected, 5000);
}

static void compaction_lists_the_true_positions(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 0);
    pc_step *step = pc_step_create(r.plan, PC_STEP_COMPACT);
    memcpy(r.data[add(&r, &step->inputs, PRECAST_BOOL, 1, (int64_t[]){6})->id], (uint8_t[]){0, 1, 1, 0, 1, 0}, 6);
    const int64_t *positions = r.data[add(&r, &step->outputs, PRECAST_INT64, 1, (int64_t[]){6})->id];
    const int64_t *count = r.data[add(&r, &step->outputs, PRECAST_INT64, 1, (int64_t[]){1})->id];
    run(&r, step);
    assert_int_equal(*count, 3);
    assert_memory_equal(positions, ((int64_t[]){1, 2, 4}), 3 * sizeof *positions);
    rig_close(&r);
}

static void suppression_keeps_the_best_of_overlapping_boxes(void **state) {
    (void)state;
    /* The second overlaps the first and the third; the fourth overlaps the first by just the threshold. */
    static const float boxes[6][4] = {{0, 0, 1, 4}, {0, 1, 1, 5}, {0, 2, 1, 6},
                                      {0, 0, 1, 2}, {5, 5, 5, 5}, {7, 7, 8, 8}};
    rig r;
    rig_open(&r, 0);
    pc_step *step = pc_step_create(r.plan, PC_STEP_NMS);
    char *groups = r.data[add(&r, &step->inputs, PRECAST_FLOAT32, 3, (int64_t[]){2, 6, 4})->id];
    memcpy(groups, boxes, sizeof boxes);
    memcpy(groups + sizeof boxes, boxes, sizeof boxes);
    memcpy(r.data[add(&r, &step->inputs, PRECAST_INT64, 1, (int64_t[]){2})->id], (int64_t[]){6, 3}, 16);
    *(int64_t *)r.data[add(&r, &step->inputs, PRECAST_INT64, 1, (int64_t[]){1})->id] = 4;
    *(float *)r.data[add(&r, &step->inputs, PRECAST_FLOAT32, 1, (int64_t[]){1})->id] = 0.5F;
    const uint8_t *kept = r.data[add(&r, &step->outputs, PRECAST_BOOL, 2, (int64_t[]){2, 6})->id];
    run(&r, step);
    assert_memory_equal(kept, ((uint8_t[]){1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 0, 0}), 12);
    rig_close(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scans_run_along_the_middle_axis),
        cmocka_unit_test(sorts_put_nan_last_and_ties_in_order),
        cmocka_unit_test(compaction_lists_the_true_positions),
        cmocka_unit_test(suppression_keeps_the_best_of_overlapping_boxes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
