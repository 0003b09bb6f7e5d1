/* precast reduce */
#include <ctype.h>
#include <errno.h>
#include <regex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"

typedef struct reduction {
    const cli_arguments *arguments;
    const char *model_path;
    char *input_path;
    const char *command;
    regex_t pattern;
    bool has_pattern;
    double seconds;
} reduction;

/* ---- Files ---- */

static void write_case(const reduction *r, const precast_case *written, const char *model_path,
                       const char *input_path) {
    const char *source = r->arguments->operands[0];
    cli_check(precast_write_file(model_path, written->model, written->model_size, source));
    /* Some inputs hold what the weights computed, so they replace an empty file that is as private as the model. */
    cli_check(precast_write_file(input_path, NULL, 0, source));
    precast_tensors *tensors;
    cli_check(precast_tensors_create(&tensors));
    for (size_t i = 0; i < written->input_count; i++) {
        precast_value *value;
        cli_check(precast_value_create_tensor(&written->inputs[i], &value));
        cli_check(precast_tensors_add(tensors, written->input_names[i], value));
        precast_value_release(value);
    }
    cli_check(precast_tensors_save(tensors, input_path));
    precast_tensors_free(tensors);
}

static precast_status *keep(void *user, const precast_case *smallest) {
    const reduction *r = user;
    write_case(r, smallest, r->model_path, r->input_path);
    return NULL;
}

/* ---- The user's check ---- */

static void set_option_variable(const char *option, const char *value) {
    char *name = cli_format("PRECAST_%s", option);
    for (char *letter = name; *letter; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    setenv(name, value, 1);
    free(name);
}

/* Paths reach the shell as arguments, so no character in them means anything to it. */
static _Noreturn void start_command(const reduction *r, const precast_case *trial, char *const paths[2], int output) {
    for (size_t i = 0; precast_option(i); i++) {
        const char *value = precast_options_get(r->arguments->options, precast_option(i)->name);
        if (value)
            set_option_variable(precast_option(i)->name, value);
    }
    if (trial->option)
        set_option_variable(trial->option, trial->value);
    setpgid(0, 0);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execl("/bin/sh", "sh", "-c", r->command, "check", paths[0], paths[1], (char *)NULL);
    _exit(127);
}

/* The status as a shell reports it. The command has a process group of its own, which Ctrl-C does not reach. */
static int wait_for(const reduction *r, pid_t child) {
    int status = 0;
    for (double deadline = cli_seconds() + r->seconds; !waitpid(child, &status, WNOHANG); usleep(2000))
        if (cli_seconds() > deadline || cli_is_interrupted())
            kill(-child, SIGKILL);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

static bool has_failing_code(const reduction *r, int code) {
    bool any = false;
    for (int i = 0; cli_flag_value(r->arguments, "fail-code", i); i++, any = true)
        if (strtol(cli_flag_value(r->arguments, "fail-code", i), NULL, 10) == code)
            return true;
    return !any && (code || r->has_pattern);
}

static bool has_failing_line(const reduction *r, FILE *output) {
    char *line = NULL;
    size_t capacity = 0;
    bool found = !r->has_pattern;
    for (int failed = fseek(output, 0, SEEK_SET); !failed && !found && getline(&line, &capacity, output) >= 0;)
        found = !regexec(&r->pattern, line, 0, NULL, 0);
    free(line);
    return found;
}

static precast_status *judge(void *user, const precast_case *trial, bool *fails) {
    const reduction *r = user;
    const char *temporary = getenv("TMPDIR");
    char *folder = cli_format("%s/precast-trial-XXXXXX", temporary && *temporary ? temporary : "/tmp");
    FILE *output = tmpfile();
    if (!output || !mkdtemp(folder))
        cli_fail(CLI_FAILED, "cannot make temporary files for a trial: %s", strerror(errno));
    char *paths[] = {cli_format("%s/model.onnx", folder), cli_format("%s/input.npz", folder)};
    write_case(r, trial, paths[0], paths[1]);
    pid_t child = fork();
    if (child < 0)
        cli_fail(CLI_FAILED, "cannot start the check: %s", strerror(errno));
    if (!child)
        start_command(r, trial, paths, fileno(output));
    int code = wait_for(r, child);
    *fails = has_failing_code(r, code) && has_failing_line(r, output);
    fclose(output);
    for (size_t i = 0; i < CLI_COUNT(paths); i++) {
        unlink(paths[i]);
        free(paths[i]);
    }
    rmdir(folder);
    free(folder);
    if (code == 127 && !cli_flag_value(r->arguments, "fail-code", 0))
        cli_fail(CLI_USAGE, "the shell cannot find the command of --check");
    cli_check_interrupt();
    return NULL;
}

static void read_check_flags(reduction *r) {
    const char *pattern = cli_flag_value(r->arguments, "fail-regex", 0), *code;
    r->command = cli_flag_value(r->arguments, "check", 0);
    if (!r->command && (pattern || cli_flag_value(r->arguments, "fail-code", 0)))
        cli_fail(CLI_USAGE, "--fail-code and --fail-regex describe the command of --check, which is not given");
    for (int i = 0; (code = cli_flag_value(r->arguments, "fail-code", i)); i++)
        if (!*code || code[strspn(code, "0123456789")])
            cli_fail(CLI_USAGE, "--fail-code takes an exit status, not '%s'", code);
    r->has_pattern = pattern != NULL;
    if (pattern && regcomp(&r->pattern, pattern, REG_EXTENDED | REG_NOSUB | REG_NEWLINE))
        cli_fail(CLI_USAGE, "--fail-regex: '%s' is not an extended regular expression", pattern);
}

/* ---- The command ---- */

/* Each argument is FILE or NAME=FILE. */
static precast_tensors *read_inputs(const cli_arguments *arguments) {
    precast_tensors *inputs, *file;
    cli_check(precast_tensors_create(&inputs));
    const char *argument;
    for (int i = 0; (argument = cli_flag_value(arguments, "input", i)); i++) {
        const char *sign = access(argument, F_OK) == 0 ? NULL : strchr(argument, '=');
        char *name = sign ? cli_format("%.*s", (int)(sign - argument), argument) : NULL;
        cli_check(precast_tensors_create(&file));
        cli_check(precast_tensors_add_file(file, sign ? sign + 1 : argument));
        if (name)
            cli_check(precast_tensors_add(inputs, name, cli_tensor_for(file, name, sign + 1)));
        for (size_t j = 0; !name && j < precast_tensors_count(file); j++)
            cli_check(precast_tensors_add(inputs, precast_tensors_name(file, j), precast_tensors_value(file, j)));
        precast_tensors_free(file);
        free(name);
    }
    return inputs;
}

static void print_cure(const json_t *report, const char *member, const char *sentence, const char *flag) {
    if (!*cli_member(report, member))
        return;
    printf("%s: --%s '", sentence, flag);
    cli_print_safely(cli_member(report, member));
    printf("'\n");
}

static void print_report(const reduction *r, const json_t *report) {
    const json_t *nodes = json_object_get(report, "nodes");
    printf("%s and %s fail after %" JSON_INTEGER_FORMAT " trials (%s): ", r->model_path, r->input_path,
           json_integer_value(json_object_get(report, "trials")), cli_member(report, "failure"));
    cli_print_safely(cli_member(report, "message"));
    printf("\n%zu node%s:\n", json_array_size(nodes), json_array_size(nodes) == 1 ? "" : "s");
    cli_print_nodes(nodes);
    print_cure(report, "pass", "The fault goes away without one pass", "disable-passes");
    print_cure(report, "tactic", "The fault goes away without one tactic", "disable-tactics");
    print_cure(report, "keep_fp32", "The whole model is right with these nodes in fp32", "keep-fp32");
    if (!*cli_member(report, "pass") && !*cli_member(report, "tactic") && !*cli_member(report, "keep_fp32"))
        printf("No single pass or tactic that was tried is to blame.\n");
}

static json_t *shrink(reduction *r, const precast_tensors *inputs) {
    const cli_arguments *arguments = r->arguments;
    size_t count = precast_tensors_count(inputs);
    const char **names = (const char **)cli_allocate(count, sizeof(char *));
    precast_tensor *tensors = cli_allocate(count, sizeof *tensors);
    for (size_t i = 0; i < count; i++) {
        names[i] = precast_tensors_name(inputs, i);
        tensors[i] = *precast_value_tensor(precast_tensors_value(inputs, i));
    }
    precast_reduce_setup setup = {.size = sizeof setup,
                                  .engine = cli_flag_ordinal(arguments, "engine"),
                                  .request = cli_flag_ordinal(arguments, "request"),
                                  .input_count = count,
                                  .input_names = names,
                                  .inputs = tensors,
                                  .shapes = cli_flag_value(arguments, "shapes", 0),
                                  .tolerance = cli_flag_number(arguments, "tolerance", 0, 0),
                                  .seconds = r->seconds,
                                  .judge = r->command ? judge : NULL,
                                  .keep = keep,
                                  .note = arguments->json ? NULL : cli_print_note,
                                  .user = r};
    char *json;
    cli_check(precast_reduce(arguments->operands[0], arguments->options, &setup, &json));
    free((void *)names);
    free(tensors);
    return cli_take_json(json);
}

static int reduce(const cli_arguments *arguments) {
    reduction r = {arguments, cli_flag_value(arguments, "output", 0),
                   .seconds = cli_flag_number(arguments, "timeout", 0.001, 600)};
    if (!r.model_path || !cli_ends_with(r.model_path, ".onnx"))
        cli_fail(CLI_USAGE, "reduce needs --output FILE.onnx");
    r.input_path = cli_format("%.*s.npz", (int)(strlen(r.model_path) - strlen(".onnx")), r.model_path);
    read_check_flags(&r);
    precast_tensors *inputs = read_inputs(arguments);
    json_t *report = shrink(&r, inputs);
    json_object_set_new(report, "model", cli_json_name(r.model_path));
    json_object_set_new(report, "input", cli_json_name(r.input_path));
    if (arguments->json)
        cli_print_json(report);
    else
        print_report(&r, report);
    json_decref(report);
    precast_tensors_free(inputs);
    if (r.has_pattern)
        regfree(&r.pattern);
    free(r.input_path);
    return CLI_DONE;
}

static const cli_flag flags[] = {
    {"output", "FILE.onnx", "Writes the smallest model here, and its input beside it as FILE.npz.", 'o'},
    CLI_INPUT_FLAG,
    {"shapes", "SHAPES", "Makes seeded inputs of these shapes, such as ids:2x16,mask:2x16."},
    {"engine", "N", "The capture's engine; by default the first that failed."},
    {"request", "N", "The capture's request; by default the first that failed."},
    CLI_TOLERANCE_FLAG,
    {"timeout", "SECONDS", "After this long a trial counts as hung; 600 by default."},
    {"check", "COMMAND", "A shell command that judges each trial, with the model in \"$1\" and the input in \"$2\"."},
    {"fail-code", "N", "An exit status of that command that means the fault; by default any but 0.", 0, true},
    {"fail-regex", "PATTERN", "A line that the command prints when it meets the fault."},
    {0},
};

const cli_command cli_reduce = {"reduce",
                                "CAPTURE_DIR|MODEL",
                                "Shrinks a failure to the smallest model and input, and finds its cause.",
                                1,
                                1,
                                flags,
                                reduce};
