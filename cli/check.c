/* precast run --check */
#include <stdio.h>

#include "cli.h"

json_t *cli_run_checked(const cli_arguments *arguments, const cli_session *session) {
    char *json;
    cli_check(
        precast_check(session->context, arguments->operands[0], cli_flag_number(arguments, "tolerance", 0, 0), &json));
    return cli_take_json(json);
}

void cli_print_nodes(const json_t *nodes) {
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        printf("  ");
        cli_print_safely(cli_member(json_array_get(nodes, i), "name"));
        printf(" (");
        cli_print_safely(cli_member(json_array_get(nodes, i), "op_type"));
        printf(")\n");
    }
}

void cli_print_check(const json_t *check) {
    const json_t *step = json_object_get(check, "step"), *outputs = json_object_get(check, "outputs");
    if (json_is_true(json_object_get(check, "agrees"))) {
        double worst = 0;
        for (size_t i = 0; i < json_array_size(outputs); i++) {
            double error = json_number_value(json_object_get(json_array_get(outputs, i), "error"));
            worst = error > worst ? error : worst;
        }
        printf("check: agrees with the reference; the relative error is %.3g, within %.3g\n", worst,
               json_number_value(json_object_get(check, "tolerance")));
        return;
    }
    printf("check: the first step that is wrong is of the kind %s, and its result '", cli_member(step, "kind"));
    cli_print_safely(cli_member(step, "tensor"));
    printf("' %s", cli_member(step, "problem"));
    if (json_integer_value(json_object_get(step, "iteration")))
        printf(", in iteration %" JSON_INTEGER_FORMAT, json_integer_value(json_object_get(step, "iteration")));
    printf(". Its nodes:\n");
    cli_print_nodes(json_object_get(step, "nodes"));
}
