/* precast doctor */
#include <stdio.h>

#include "cli.h"

static void print_check(const json_t *check) {
    printf("%-8s %-16s ", json_is_true(json_object_get(check, "found")) ? "found" : "missing",
           cli_member(check, "name"));
    cli_print_safely(cli_member(check, "detail"));
    printf("\n");
    if (*cli_member(check, "advice"))
        printf("%26s%s\n", "", cli_member(check, "advice"));
}

static int doctor(const cli_arguments *arguments) {
    char *text;
    cli_check(precast_doctor(arguments->options, &text));
    json_t *report = cli_take_json(text);
    if (arguments->json) {
        cli_print_json(report);
    } else {
        printf("Precast %s\n", cli_member(report, "version"));
        const json_t *checks = json_object_get(report, "checks");
        for (size_t i = 0; i < json_array_size(checks); i++)
            print_check(json_array_get(checks, i));
    }
    json_decref(report);
    return CLI_DONE;
}

const cli_command cli_doctor = {"doctor", "",    "Says what this machine has, and how to get what it lacks.", 0, 0,
                                NULL,     doctor};
