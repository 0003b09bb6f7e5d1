/* precast explain */
#include <string.h>

#include "cli.h"

/* NULL unless the model is an engine file. */
static json_t *inspect(const cli_arguments *arguments) {
    char *text;
    precast_status *status = precast_inspect(arguments->operands[0], arguments->options, &text);
    json_t *manifest = status ? NULL : cli_take_json(text);
    precast_status_free(status);
    return manifest;
}

/* A request that nobody asked for may not suit the model, and the page is of use without its times. */
static char *profile_request(cli_session *session, const cli_arguments *arguments, bool asked) {
    char *profile = NULL;
    cli_bind_inputs(session, arguments, cli_flag_value(arguments, "shapes", 0));
    precast_status *status = precast_profile(session->context, &profile);
    if (!status || asked) {
        cli_check(status);
        return profile;
    }
    cli_notice("no times are shown, since a seeded request failed; give --input or --shapes: %s",
               precast_status_message(status));
    precast_status_free(status);
    return NULL;
}

static char *describe(const cli_arguments *arguments, precast_explain_format format) {
    bool asked = cli_flag_value(arguments, "input", 0) || cli_flag_value(arguments, "shapes", 0);
    bool timed = asked || format == PRECAST_EXPLAIN_HTML;
    json_t *manifest = inspect(arguments);
    bool from_file = manifest && !(timed && json_is_true(json_object_get(manifest, "loads")));
    json_decref(manifest);
    char *text;
    if (from_file) {
        cli_check(precast_explain_file(arguments->operands[0], arguments->options, format, &text));
        return text;
    }
    cli_session session = cli_open(arguments);
    char *profile = timed ? profile_request(&session, arguments, asked) : NULL;
    cli_check(precast_explain(session.engine, profile, format, &text));
    precast_free(profile);
    cli_close(&session);
    return text;
}

static int explain(const cli_arguments *arguments) {
    bool html = cli_flag_value(arguments, "html", 0) != NULL;
    if (html && arguments->json)
        cli_fail(CLI_USAGE, "give --html or --json, not both");
    char *text = describe(arguments, html              ? PRECAST_EXPLAIN_HTML
                                     : arguments->json ? PRECAST_EXPLAIN_JSON
                                                       : PRECAST_EXPLAIN_TEXT);
    if (cli_flag_value(arguments, "output", 0))
        cli_write_file(cli_flag_value(arguments, "output", 0), text, strlen(text));
    else
        cli_print_safely(text);
    precast_free(text);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    {"html", NULL, "Gives one self-contained page, with each step's time for one request."},
    {"output", "FILE", "Writes a file and not standard output.", 'o'},
    CLI_INPUT_FLAG,
    {"shapes", "SHAPES", "Times the steps on seeded inputs of these shapes."},
    CLI_SEED_FLAG,
    {0},
};

const cli_command cli_explain = {"explain", "MODEL", "Shows placements, fusions, segments, tactics and memory.", 1, 1,
                                 flags,     explain};
