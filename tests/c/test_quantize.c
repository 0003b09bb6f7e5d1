/* precast_quantize from C: its arguments, and that no failure touches the output. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fault.h"
#include "base/json.h"
#include "quantize/quantize.h"
#include "sieve_model.h"

typedef struct fixture {
    pc_arena arena;
    char folder[32];
    const char *model;
    precast_options *options;
    precast_tensors *sample;
    precast_quantize_setup setup;
} fixture;

static const pc_bytes precious = {(const uint8_t *)"precious", 8};

static void add_input(fixture *f, const char *name, precast_tensor tensor) {
    precast_value *value = NULL;
    assert_null(precast_value_create_tensor(&tensor, &value));
    assert_null(precast_tensors_add(f->sample, name, value));
    precast_value_release(value);
}

static int set_up(void **state) {
    static fixture f;
    static sieve_request request;
    f = (fixture){.folder = "/tmp/precast-test-XXXXXX"};
    assert_non_null(mkdtemp(f.folder));
    f.model = pc_format(&f.arena, "%s/model.onnx", f.folder);
    f.setup = (precast_quantize_setup){sizeof f.setup, PRECAST_INT8, pc_format(&f.arena, "%s/out.onnx", f.folder), 1,
                                       (const precast_tensors *const *)&f.sample};
    pc_bytes model = sieve_model(&f.arena);
    assert_null(pc_write_file(f.model, &model, 1, 0644, false));
    assert_null(pc_write_file(f.setup.output, &precious, 1, 0644, false));
    assert_null(precast_options_create(&f.options));
    assert_null(precast_options_set(f.options, "threads", "1"));
    assert_null(precast_tensors_create(&f.sample));
    sieve_make(&request, 20, &(uint64_t){5});
    add_input(&f, "x", (precast_tensor){PRECAST_FLOAT32, PRECAST_HOST, 2, {request.rows, SIEVE_WIDTH}, request.x});
    add_input(&f, "keep", (precast_tensor){PRECAST_BOOL, PRECAST_HOST, 1, {request.rows}, request.keep});
    *state = &f;
    return 0;
}

/* Fails if a temporary file is left. */
static int tear_down(void **state) {
    fixture *f = *state;
    int failed = unlink(f->model) || unlink(f->setup.output) || rmdir(f->folder);
    precast_tensors_free(f->sample);
    precast_options_free(f->options);
    pc_arena_free(&f->arena);
    return failed;
}

static void expect_failure(const fixture *f, pc_status status, precast_code code) {
    assert_int_equal(precast_status_code(status), code);
    precast_status_free(status);
    pc_arena arena = {0};
    pc_bytes found = pc_map_file(&arena, f->setup.output);
    assert_int_equal(found.size, precious.size);
    assert_memory_equal(found.data, precious.data, precious.size);
    pc_arena_free(&arena);
}

static void the_report_describes_a_model_that_opens(void **state) {
    fixture *f = *state;
    char *text;
    assert_null(precast_quantize(f->model, NULL, &f->setup, &text));
    const json_t *report = pc_json_parse(&f->arena, (pc_bytes){(const uint8_t *)text, strlen(text)}, PRECAST_INTERNAL);
    precast_free(text);
    assert_int_equal(json_integer_value(json_object_get(report, "narrowed")), 2);
    assert_int_equal(json_integer_value(json_object_get(report, "bytes")),
                     pc_map_file(&f->arena, f->setup.output).size);
    double error = json_real_value(json_object_get(report, "error"));
    assert_true(error > 0 && error < 0.03);
    precast_engine *engine = NULL;
    assert_null(sieve_open(pc_map_file(&f->arena, f->setup.output), "cpu", NULL, &engine));
    precast_engine_free(engine);
}

static void wrong_arguments_are_refused(void **state) {
    fixture *f = *state;
    precast_quantize_setup wrong[] = {f->setup, f->setup, f->setup, f->setup, f->setup, f->setup};
    wrong[0].to = PRECAST_INT16;
    wrong[1].output = NULL;
    wrong[2].samples = NULL;
    wrong[3].samples = (const precast_tensors *[]){NULL};
    wrong[4].max_error = -1;
    wrong[5].size = 0;
    char *text;
    for (int i = 0; i < PC_COUNT(wrong); i++)
        expect_failure(f, precast_quantize(f->model, NULL, &wrong[i], &text), PRECAST_INVALID_ARGUMENT);
    expect_failure(f, precast_quantize(f->model, NULL, NULL, &text), PRECAST_INVALID_ARGUMENT);
}

static void sweep(fixture *f, pc_fault_kind kind, precast_code code) {
    for (int64_t n = 1;; n += 1 + n / 32) {
        char *text = NULL;
        pc_fault_arm(kind, n);
        pc_status status = precast_quantize(f->model, f->options, &f->setup, &text);
        bool struck = !pc_fault_pending(kind);
        pc_fault_arm(kind, 0);
        if (status)
            expect_failure(f, status, code);
        precast_free(text);
        assert_null(pc_write_file(f->setup.output, &precious, 1, 0644, false));
        if (!struck) {
            assert_true(n > 1 && !status);
            return;
        }
    }
}

static void a_failure_at_any_point_leaves_the_output(void **state) {
    sweep(*state, PC_FAULT_ALLOCATION, PRECAST_OUT_OF_MEMORY);
    sweep(*state, PC_FAULT_WRITE, PRECAST_IO);
}

enum { LENGTH = 512 };

static pc_status write_two_files(fixture *f, float value, double largest) {
    pc_model *model = pc_onnx_import(&f->arena, sieve_model(&f->arena), NULL);
    precast_tensor weights = pc_blank_tensor(&f->arena, PRECAST_FLOAT32, 1, (int64_t[]){LENGTH});
    ((float *)weights.data)[LENGTH - 1] = value;
    model->graph->initializers.items[0].tensor = weights;
    pc_output_file output = {&f->arena, &f->setup, f->model};
    pc_lay_out_output(&output, model, largest);
    return pc_write_output(&output);
}

static void expect_files(fixture *f, float value, int count) {
    const pc_model *model = pc_onnx_import(&f->arena, pc_map_file(&f->arena, f->setup.output), f->setup.output);
    assert_true(pc_load_scalar(PRECAST_FLOAT32, model->graph->initializers.items[0].tensor.data, LENGTH - 1).f ==
                value);
    DIR *folder = pc_open_folder(&f->arena, f->folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        count -= strstr(entry->d_name, "out.onnx") != NULL;
    assert_int_equal(count, 0);
}

static void a_model_and_its_data_are_replaced_together(void **state) {
    fixture *f = *state;
    assert_null(write_two_files(f, 1, 0));
    for (int value = 2; value <= 3; value++) {
        int n = 0;
        for (pc_status status; pc_fault_arm(PC_FAULT_WRITE, ++n), (status = write_two_files(f, (float)value, 0));) {
            precast_status_free(status);
            expect_files(f, (float)value - 1, 2);
        }
        pc_fault_arm(PC_FAULT_WRITE, 0);
        assert_true(n > 2);
        expect_files(f, (float)value, 2);
    }
    assert_null(write_two_files(f, 4, 1e9));
    expect_files(f, 4, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_report_describes_a_model_that_opens, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_model_and_its_data_are_replaced_together, set_up, tear_down),
        cmocka_unit_test_setup_teardown(wrong_arguments_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_failure_at_any_point_leaves_the_output, set_up, tear_down)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
