/* precast run */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

/* How many of an output's elements the report shows. */
#define SHOWN 8

/* A sequence's items become NAME.0, NAME.1 and so on; an empty optional adds nothing. */
static void add_value(precast_tensors *tensors, const char *name, precast_value *value) {
    if (precast_value_kind(value) == PRECAST_TENSOR)
        cli_check(precast_tensors_add(tensors, name, value));
    for (size_t i = 0; precast_value_kind(value) == PRECAST_SEQUENCE && i < precast_value_count(value); i++) {
        char *item_name = cli_format("%s.%zu", name, i);
        add_value(tensors, item_name, precast_value_item(value, i));
        free(item_name);
    }
}

/* ---- Files ---- */

static size_t find_output(const precast_engine *engine, const char *argument) {
    size_t count = precast_engine_output_count(engine);
    for (size_t i = 0; i < count; i++) {
        const char *name = precast_engine_output(engine, i)->name;
        if (strncmp(argument, name, strlen(name)) == 0 && argument[strlen(name)] == '=')
            return i;
    }
    return count;
}

/* `argument` is FILE, for all outputs, or NAME=FILE. */
static void save(const precast_engine *engine, precast_value *const *outputs, const char *argument) {
    size_t count = precast_engine_output_count(engine), chosen = find_output(engine, argument);
    size_t name_length = strcspn(argument, "=/");
    if (chosen == count && argument[name_length] == '=')
        cli_fail(CLI_USAGE, "the model has no output '%.*s'; for a file of that name, write ./%s", (int)name_length,
                 argument, argument);
    precast_tensors *tensors;
    cli_check(precast_tensors_create(&tensors));
    for (size_t i = 0; i < count; i++)
        if (chosen == count || chosen == i)
            add_value(tensors, precast_engine_output(engine, i)->name, outputs[i]);
    size_t skipped = chosen == count ? 0 : strlen(precast_engine_output(engine, chosen)->name) + 1;
    cli_check(precast_tensors_save(tensors, argument + skipped));
    precast_tensors_free(tensors);
}

/* ---- The report ---- */

/* JSON has no infinities and no NaN, so they are given as text. */
static json_t *number_json(double number, bool whole) {
    if (!isfinite(number))
        return json_string(isnan(number) ? "nan" : number > 0 ? "inf" : "-inf");
    return whole && fabs(number) < 0x1p53 ? json_integer((json_int_t)number) : json_real(number);
}

static void add_numbers(json_t *report, json_t *first, const precast_tensor *tensor) {
    precast_value *wide;
    cli_check(precast_value_convert(tensor, PRECAST_FLOAT64, &wide));
    const double *numbers = precast_value_tensor(wide)->data;
    bool whole = !strstr(precast_dtype_name(tensor->dtype), "float");
    double least = INFINITY, most = -INFINITY, sum = 0;
    int64_t count = cli_elements(tensor), finite = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i < SHOWN)
            json_array_append_new(first, tensor->dtype == PRECAST_INT64 ? json_integer(((int64_t *)tensor->data)[i])
                                                                        : number_json(numbers[i], whole));
        if (isfinite(numbers[i])) {
            least = fmin(least, numbers[i]);
            most = fmax(most, numbers[i]);
            sum += numbers[i];
            finite++;
        }
    }
    if (finite) {
        json_object_set_new(report, "min", number_json(least, whole));
        json_object_set_new(report, "max", number_json(most, whole));
        json_object_set_new(report, "mean", number_json(sum / (double)finite, false));
    }
    json_object_set_new(report, "not_finite", json_integer(count - finite));
    precast_value_release(wide);
}

static json_t *describe(const char *name, const precast_tensor *tensor) {
    json_t *first = cli_json("[]");
    json_t *report = cli_json("{s:o, s:s, s:o, s:o}", "name", cli_json_name(name), "dtype",
                              precast_dtype_name(tensor->dtype), "shape", cli_shape_json(tensor), "first", first);
    if (tensor->dtype != PRECAST_STRING) {
        add_numbers(report, first, tensor);
        return report;
    }
    const precast_string *strings = tensor->data;
    for (int64_t i = 0; i < SHOWN && i < cli_elements(tensor); i++)
        json_array_append_new(first, cli_json_text(strings[i].data, strings[i].size));
    return report;
}

static void print_element(const char *before, const json_t *element) {
    printf("%s", before);
    if (json_is_string(element))
        cli_print_safely(json_string_value(element));
    else if (json_is_integer(element))
        printf("%" JSON_INTEGER_FORMAT, json_integer_value(element));
    else
        printf("%.6g", json_real_value(element));
}

static void print_output(const json_t *output, const precast_tensor *tensor) {
    cli_print_safely(cli_member(output, "name"));
    printf(": %s [", cli_member(output, "dtype"));
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
    printf("]");
    if (json_object_get(output, "mean") && cli_elements(tensor) > SHOWN) {
        print_element("  min ", json_object_get(output, "min"));
        print_element("  max ", json_object_get(output, "max"));
        print_element("  mean ", json_object_get(output, "mean"));
    }
    if (json_integer_value(json_object_get(output, "not_finite")))
        print_element("  not finite ", json_object_get(output, "not_finite"));
    const json_t *first = json_object_get(output, "first");
    for (size_t i = 0; i < json_array_size(first); i++)
        print_element(i ? " " : "\n  ", json_array_get(first, i));
    printf(cli_elements(tensor) > SHOWN ? " ...\n" : "\n");
}

static void report(const cli_arguments *arguments, const cli_session *session, precast_value *const *outputs,
                   double seconds, json_t *check) {
    precast_tensors *tensors;
    cli_check(precast_tensors_create(&tensors));
    for (size_t i = 0; i < precast_engine_output_count(session->engine); i++)
        add_value(tensors, precast_engine_output(session->engine, i)->name, outputs[i]);
    char *shapes = cli_input_shapes(session);
    json_t *list = cli_json("[]");
    json_t *whole = cli_json("{s:s, s:o, s:b, s:f, s:f, s:o, s:o}", "device", cli_device_name(session), "inputs",
                             cli_json_name(shapes), "seeded", session->seeded, "load_seconds", session->load_seconds,
                             "run_seconds", seconds, "outputs", list, "counters", cli_counters(session->engine));
    for (size_t i = 0; i < precast_tensors_count(tensors); i++) {
        const precast_tensor *tensor = precast_value_tensor(precast_tensors_value(tensors, i));
        json_array_append_new(list, describe(precast_tensors_name(tensors, i), tensor));
        if (!arguments->json)
            print_output(json_array_get(list, i), tensor);
    }
    if (check)
        json_object_set(whole, "check", check);
    if (arguments->json)
        cli_print_json(whole);
    else if (check)
        cli_print_check(check);
    json_decref(whole);
    free(shapes);
    precast_tensors_free(tensors);
}

static int run(const cli_arguments *arguments) {
    if (cli_flag_value(arguments, "tolerance", 0) && !cli_flag_value(arguments, "check", 0))
        cli_fail(CLI_USAGE, "--tolerance is that of --check, which is not given");
    cli_session session = cli_open(arguments);
    cli_bind_inputs(&session, arguments, cli_flag_value(arguments, "shapes", 0));
    if (session.seeded && !arguments->json) {
        char *shapes = cli_input_shapes(&session);
        cli_notice("running on %s with seeded inputs, %s", cli_device_name(&session), shapes);
        free(shapes);
    }
    double start = cli_seconds();
    json_t *check = cli_flag_value(arguments, "check", 0) ? cli_run_checked(arguments, &session) : NULL;
    if (!check)
        cli_check(precast_run(session.context));
    double seconds = cli_seconds() - start;

    size_t count = precast_engine_output_count(session.engine);
    precast_value **outputs = (precast_value **)cli_allocate(count, sizeof(void *));
    for (size_t i = 0; i < count; i++)
        cli_check(precast_take_output(session.context, i, &outputs[i]));
    for (int i = 0; cli_flag_value(arguments, "output", i); i++)
        save(session.engine, outputs, cli_flag_value(arguments, "output", i));
    report(arguments, &session, outputs, seconds, check);
    for (size_t i = 0; i < count; i++)
        precast_value_release(outputs[i]);
    free((void *)outputs);
    cli_close(&session);
    bool differs = json_is_false(json_object_get(check, "agrees"));
    json_decref(check);
    return differs ? CLI_FAILED : CLI_DONE;
}

static const cli_flag flags[] = {
    CLI_INPUT_FLAG,
    {"shapes", "SHAPES", "Makes seeded inputs of these shapes, such as ids:2x16,mask:2x16."},
    CLI_SEED_FLAG,
    {"output", "[NAME=]FILE", "Writes the outputs to an .npz file, or one output to an .npy or .pb file.", 'o', true},
    {"check", NULL, "Compares with the unfused float32 model, and names the first step that departs from it."},
    CLI_TOLERANCE_FLAG,
    {0},
};

const cli_command cli_run = {"run", "MODEL", "Runs one request and shows its outputs.", 1, 1, flags, run};
