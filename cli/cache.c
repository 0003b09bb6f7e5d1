/* precast cache */
#include <string.h>
#include <time.h>

#include "cli.h"

enum { LIST, VERIFY, WHY, PRUNE, EXPORT_TIMINGS, MERGE_TIMINGS };

static char *ask(const cli_arguments *arguments, int action) {
    const precast_options *options = arguments->options;
    const char *path = arguments->operands[1];
    char *text = NULL;
    switch (action) {
    case LIST:
        cli_check(precast_cache_list(options, &text));
        break;
    case VERIFY:
        cli_check(precast_cache_verify(options, cli_flag_value(arguments, "repair", 0) != NULL, &text));
        break;
    case WHY:
        cli_check(precast_cache_why(path, options, &text));
        break;
    case PRUNE:
        cli_check(precast_cache_prune(options, &text));
        break;
    case EXPORT_TIMINGS:
        cli_check(precast_timings_export(options, path, &text));
        break;
    default:
        cli_check(precast_timings_merge(options, path, &text));
    }
    return text;
}

/* What a person can take in of a listed engine, on one line. */
static json_t *brief_entry(const json_t *entry) {
    char date[32] = "";
    struct tm local;
    if (localtime_r(&(time_t){json_integer_value(json_object_get(entry, "last_used"))}, &local))
        strftime(date, sizeof date, "%Y-%m-%d %H:%M", &local);
    /* A damaged entry has only a problem, and "O*" leaves out what is NULL. */
    return cli_json(
        "{s:s, s:s, s:O, s:O*, s:O*, s:O*, s:O*, s:O*, s:O*}", "file", strrchr(cli_member(entry, "path"), '/') + 1,
        "last_used", date, "bytes", json_object_get(entry, "bytes"), "graph", json_object_get(entry, "graph_name"),
        "target", json_object_get(entry, "target"), "tuned", json_object_get(entry, "tuned"), "ranges",
        json_object_get(entry, "has_ranges"), "options", json_object_get(json_object_get(entry, "key"), "options"),
        "problem", json_object_get(entry, "problem"));
}

static int work_on_cache(const cli_arguments *arguments) {
    static const char *const actions[] = {"list", "verify", "why", "prune", "export-timings", "merge-timings", NULL};
    int action = cli_choose("the action", arguments->operands[0], actions);
    const char *operand = action == WHY ? " MODEL" : action >= EXPORT_TIMINGS ? " FILE" : "";
    if ((arguments->operand_count == 2) != (*operand != 0))
        cli_fail(CLI_USAGE, "usage: precast cache %s%s [FLAGS]", actions[action], operand);

    json_t *report = cli_take_json(ask(arguments, action));
    int exit_status = CLI_DONE;
    if (action == WHY && !json_is_true(json_object_get(report, "hit")))
        exit_status = CLI_NOT_CACHED;
    const json_t *problems = json_object_get(report, "problems");
    for (size_t i = 0; i < json_array_size(problems); i++)
        if (!json_is_true(json_object_get(json_array_get(problems, i), "removed")))
            exit_status = CLI_FAILED;
    json_t *engines = json_object_get(report, "engines");
    for (size_t i = 0; action == LIST && !arguments->json && i < json_array_size(engines); i++)
        json_array_set_new(engines, i, brief_entry(json_array_get(engines, i)));
    cli_report(arguments, report);
    return exit_status;
}

static const cli_flag flags[] = {
    {"repair", NULL, "With verify, removes what is damaged."},
    {0},
};

const cli_command cli_cache = {
    "cache",
    "ACTION [FILE]",
    "Lists, checks and prunes the cache, and says why it misses.",
    1,
    2,
    flags,
    work_on_cache,
    "  list                          The engines, most recently used first.\n"
    "  verify                        Checks every byte; exits with 1 if damage remains.\n"
    "  why MODEL                     Whether it would hit, or how the nearest entry differs; exits with 3 on a miss.\n"
    "  prune                         Removes the least recently used entries until --cache-limit holds.\n"
    "  export-timings FILE           Writes the timings of tactics, for another machine.\n"
    "  merge-timings FILE            Adds the timings of such a file."};
