/* precast quantize */
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

static void print_report(const json_t *report) {
    const json_t *wide = json_object_get(report, "wide"), *error = json_object_get(report, "error");
    printf("wrote ");
    cli_print_safely(cli_member(report, "output"));
    printf(", %.1f MiB: %" JSON_INTEGER_FORMAT " nodes in %s, %zu left wide\n",
           json_number_value(json_object_get(report, "bytes")) / (1 << 20),
           json_integer_value(json_object_get(report, "narrowed")), cli_member(report, "type"), json_array_size(wide));
    for (size_t i = 0; i < json_array_size(wide); i++) {
        const json_t *node = json_array_get(wide, i);
        printf("  ");
        cli_print_safely(cli_member(node, "name"));
        printf(" (%s): %s\n", cli_member(node, "op_type"), cli_member(node, "reason"));
    }
    if (json_is_number(error))
        printf("the greatest relative error on the samples is %.3g\n", json_number_value(error));
    else if (!json_integer_value(json_object_get(report, "samples")))
        printf("the error is not known; --samples would measure it\n");
}

static const char *required(const cli_arguments *arguments, const char *name, const char *form) {
    const char *value = cli_flag_value(arguments, name, 0);
    if (!value)
        cli_fail(CLI_USAGE, "--%s %s is needed", name, form);
    return value;
}

static int quantize(const cli_arguments *arguments) {
    static const char *const names[] = {"fp16", "int8", "fp8", "int4", NULL};
    static const precast_dtype types[] = {PRECAST_FLOAT16, PRECAST_INT8, PRECAST_FLOAT8_E4M3FN, PRECAST_INT4};
    precast_quantize_setup setup = {sizeof setup};
    setup.to = types[cli_choose("the type", required(arguments, "to", "fp16|int8|fp8|int4"), names)];
    setup.output = required(arguments, "output", "FILE.onnx");
    setup.table = cli_flag_value(arguments, "table", 0);
    setup.max_error = cli_flag_number(arguments, "max-error", 0, 0);
    if (cli_flag_value(arguments, "max-error", 0) && setup.max_error == 0)
        cli_fail(CLI_FAILED, "a budget of 0 cannot be met: every rounding has an error");

    precast_tensors **samples = (precast_tensors **)cli_allocate((size_t)arguments->given_count, sizeof(void *));
    const char **paths = (const char **)cli_allocate((size_t)arguments->given_count, sizeof(void *));
    for (const char *path; (path = cli_flag_value(arguments, "samples", (int)setup.sample_count));) {
        cli_check(precast_tensors_create(&samples[setup.sample_count]));
        cli_check(precast_tensors_add_file(samples[setup.sample_count], path));
        paths[setup.sample_count++] = path;
    }
    setup.samples = (const precast_tensors *const *)samples;
    setup.sample_names = paths;
    char *text;
    cli_check(precast_quantize(arguments->operands[0], arguments->options, &setup, &text));
    cli_clear_progress();
    json_t *report = cli_take_json(text);
    (arguments->json ? cli_print_json : print_report)(report);
    json_decref(report);
    for (size_t i = 0; i < setup.sample_count; i++)
        precast_tensors_free(samples[i]);
    free((void *)samples);
    free((void *)paths);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    {"to", "fp16|int8|fp8|int4", "The type: of all that can take it, of products' two operands, or of their weights."},
    {"samples", "FILE...", "Real requests, each an .npz file, or an .npy or .pb file for a model with one input.", 0,
     true},
    {"table", "FILE", "Takes the activations' ranges from TensorRT's or ONNX Runtime's calibration table."},
    {"max-error", "E", "Leaves nodes wide until no output's relative error on a sample is above this."},
    {"output", "FILE.onnx", "The model to write.", 'o'},
    {0},
};

const cli_command cli_quantize = {
    "quantize",
    "MODEL",
    "Writes an ONNX model in a narrower type.",
    1,
    1,
    flags,
    quantize,
    "int8 and fp8 need --samples or --table. The samples run on the CPU unless --device names a GPU."};
