/* precast replay */
#include <stdio.h>

#include "cli.h"

static int replay(const cli_arguments *arguments) {
    precast_replay_setup setup = {.size = sizeof setup,
                                  .engine = cli_flag_ordinal(arguments, "engine"),
                                  .list = cli_flag_value(arguments, "list", 0) != NULL,
                                  .trust = cli_flag_value(arguments, "trust", 0) != NULL,
                                  .tolerance = cli_flag_number(arguments, "tolerance", 0, 0),
                                  .output = cli_flag_value(arguments, "output", 0),
                                  .note = arguments->json ? NULL : cli_print_note};
    char *json;
    cli_check(precast_replay(arguments->operands[0], arguments->options, &setup, &json));
    json_t *report = cli_take_json(json);
    bool agrees = json_is_true(json_object_get(report, "agrees"));
    if (arguments->json)
        cli_print_json(report);
    else if (!setup.list)
        printf("The replay %s the capture%s.\n", agrees ? "agrees with" : "differs from",
               json_is_true(json_object_get(report, "whole")) ? "" : ", which is cut short");
    json_decref(report);
    return agrees ? CLI_DONE : CLI_FAILED;
}

static const cli_flag flags[] = {
    {"list", NULL, "Lists the engines and runs nothing."},
    {"engine", "N", "Replays this engine alone."},
    {"output", "FILE", "Writes the rebuilt engine file.", 'o'},
    CLI_TOLERANCE_FLAG,
    {"trust", NULL, "Loads captured engine files, which hold machine code."},
    {0},
};

const cli_command cli_replay = {
    "replay", "CAPTURE_DIR", "Rebuilds a capture's engines, runs its requests and compares.", 1, 1,
    flags,    replay,        "An option that is given here replaces the recorded one."};
