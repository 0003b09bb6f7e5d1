/* precast ranges */
#include <limits.h>
#include <stdio.h>

#include "cli.h"

enum { SHOW, MERGE, CONVERT };

static precast_ranges *gather(const cli_arguments *arguments) {
    const char *min = precast_options_get(arguments->options, "min_shapes");
    const char *opt = precast_options_get(arguments->options, "opt_shapes");
    const char *max = precast_options_get(arguments->options, "max_shapes");
    if (arguments->operand_count < 2 && !min && !opt && !max)
        cli_fail(CLI_USAGE, "give range files, or --min-shapes, --opt-shapes or --max-shapes");
    precast_ranges *ranges;
    cli_check(precast_ranges_create(&ranges));
    for (int i = 1; i < arguments->operand_count; i++)
        cli_check(precast_ranges_add_file(ranges, arguments->operands[i]));
    if (min || opt || max)
        cli_check(precast_ranges_add_shapes(ranges, min, opt, max));
    return ranges;
}

static precast_ranges_format choose_format(const cli_arguments *arguments, int action) {
    static const char *const names[] = {
        [PRECAST_RANGES_JSON] = "json",       [PRECAST_RANGES_PADDLE] = "paddle",
        [PRECAST_RANGES_TRTEXEC] = "trtexec", [PRECAST_RANGES_ONNXRUNTIME] = "onnxruntime",
        [PRECAST_RANGES_TABLE] = "table",     NULL};
    const char *name = cli_flag_value(arguments, "to", 0), *output = cli_flag_value(arguments, "output", 0);
    if (name)
        return (precast_ranges_format)cli_choose("the format", name, names);
    if (output && cli_ends_with(output, ".pbtxt"))
        return PRECAST_RANGES_PADDLE;
    return action == SHOW && !arguments->json ? PRECAST_RANGES_TABLE : PRECAST_RANGES_JSON;
}

static void print_ranges(const cli_arguments *arguments, const precast_ranges *ranges, precast_ranges_format format) {
    char *text;
    cli_check(precast_ranges_print(ranges, format, &text));
    if (arguments->json && format != PRECAST_RANGES_JSON && format != PRECAST_RANGES_ONNXRUNTIME)
        cli_report(arguments, cli_json("{s:o}", "text", cli_json_name(text)));
    else
        cli_print_safely(text);
    precast_free(text);
}

static int work_on_ranges(const cli_arguments *arguments) {
    static const char *const actions[] = {[SHOW] = "show", [MERGE] = "merge", [CONVERT] = "convert", NULL};
    precast_ranges_format format = choose_format(arguments, cli_choose("the action", arguments->operands[0], actions));
    precast_ranges *ranges = gather(arguments);
    const char *output = cli_flag_value(arguments, "output", 0);
    if (output) {
        cli_check(precast_ranges_save(ranges, format, output));
        cli_report(arguments, cli_json("{s:o}", "output", cli_json_name(output)));
    } else {
        print_ranges(arguments, ranges, format);
    }
    precast_ranges_free(ranges);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    {"to", "FORMAT", "The format to write: json, paddle, trtexec, onnxruntime or table."},
    {"output", "FILE", "Writes a file and not standard output. A name that ends in .pbtxt means Paddle's format.", 'o'},
    {0},
};

const cli_command cli_ranges = {
    "ranges",
    "ACTION [FILE...]",
    "Shows, merges and converts shape ranges.",
    1,
    INT_MAX,
    flags,
    work_on_ranges,
    "  show FILE...                  A table with histograms.\n"
    "  merge FILE...                 One range file that covers them all.\n"
    "  convert FILE --to FORMAT      The same ranges for another tool.\n\n"
    "A FILE is Precast's, Paddle's, or shape text. --min-shapes, --opt-shapes and --max-shapes add to the files."};
