/* precast build */
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

/* What a person wants to know of a new engine file. */
static void print_engine(const char *path, const json_t *manifest) {
    printf("wrote ");
    cli_print_safely(path);
    printf(" for %s, with %" JSON_INTEGER_FORMAT " GPU kernels\n", cli_member(manifest, "target"),
           json_integer_value(json_object_get(manifest, "kernels")));
    const json_t *untuned = json_object_get(manifest, "untuned_steps");
    if (json_array_size(untuned))
        printf("these %zu steps have estimated tactics, not timed ones:\n", json_array_size(untuned));
    for (size_t i = 0; i < json_array_size(untuned); i++) {
        printf("  ");
        cli_print_safely(json_string_value(json_array_get(untuned, i)));
        printf("\n");
    }
}

static int build(const cli_arguments *arguments) {
    const char *model = arguments->operands[0], *output = cli_flag_value(arguments, "output", 0);
    double start = cli_seconds();
    cli_check(precast_build(model, arguments->options, output));
    double seconds = cli_seconds() - start;
    cli_clear_progress();

    char *text;
    json_t *manifest = json_null();
    if (output) {
        cli_check(precast_inspect(output, arguments->options, &text));
        manifest = cli_take_json(text);
    }
    json_t *report = cli_json("{s:o, s:f, s:o}", "output", output ? cli_json_name(output) : json_null(), "seconds",
                              seconds, "manifest", manifest);
    if (arguments->json)
        cli_print_json(report);
    else if (output)
        print_engine(output, manifest);
    else
        printf("the engine is in the cache, after %.1f s\n", seconds);
    json_decref(report);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    {"output", "FILE.precast", "The engine file to write; without it the engine goes into the cache.", 'o'},
    {0},
};

const cli_command cli_build = {"build", "MODEL", "Builds an engine, into a file or the cache.", 1, 1, flags, build};
