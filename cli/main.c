/* The table of commands, and their help. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

static const cli_command *const commands[] = {
    &cli_run,   &cli_build,  &cli_bench,  &cli_explain,  &cli_quantize, &cli_ranges,
    &cli_cache, &cli_replay, &cli_reduce, &cli_generate, &cli_serve,    &cli_doctor,
};

enum { HELP_INDENT = 32, HELP_WIDTH = 100 };

/* Prints `label`, then `help` wrapped in a column of its own. */
static void print_entry(const char *label, const char *help) {
    int column = printf("  %s", label);
    for (; *help; help += strspn(help, " ")) {
        int length = (int)strcspn(help, " ");
        if (column + length >= HELP_WIDTH || (label && column >= HELP_INDENT - 1))
            column = printf("\n") - 1;
        column += printf("%*s%.*s", column < HELP_INDENT ? HELP_INDENT - column : 1, "", length, help);
        help += length;
        label = NULL;
    }
    printf("\n");
}

static void print_overview(void) {
    printf("Precast runs ONNX models on NVIDIA GPUs and on CPUs.\n\nusage: precast COMMAND [FLAGS]\n\n");
    for (size_t i = 0; i < CLI_COUNT(commands); i++) {
        char *label = cli_format("%s %s", commands[i]->name, commands[i]->operands);
        print_entry(label, commands[i]->summary);
        free(label);
    }
    printf("\nMODEL is an ONNX file or an engine file. 'precast COMMAND --help' lists a command's flags.\n"
           "Exit status: 0 done, 1 failed or results differ, 2 wrong usage, 3 not in a frozen cache.\n");
}

static void print_flag(const cli_flag *flag) {
    char letter[] = {'-', flag->letter, ',', ' ', 0};
    char *label = cli_format("%s--%s%s%s", flag->letter ? letter : "", flag->name, flag->value ? " " : "",
                             flag->value ? flag->value : "");
    print_entry(label, flag->help);
    free(label);
}

static void print_option(const precast_option_info *option) {
    char *name = cli_replace(cli_format("%s", option->name), '_', '-');
    char *help = *option->default_value ? cli_format("%s Default: %s.", option->help, option->default_value)
                                        : cli_format("%s", option->help);
    print_flag(&(cli_flag){name, option->values, help});
    free(help);
    free(name);
}

static void print_help(const cli_command *command) {
    static const char *const headings[] = {[PRECAST_OPTION_BUILD] = "Build options, which enter the cache key",
                                           [PRECAST_OPTION_HINT] = "Hints for tuning",
                                           [PRECAST_OPTION_RUN] = "Run options"};
    printf("usage: precast %s %s%s[FLAGS]\n\n%s\n\n", command->name, command->operands, *command->operands ? " " : "",
           command->summary);
    if (command->details)
        printf("%s\n\n", command->details);
    for (const cli_flag *flag = command->flags; flag && flag->name; flag++)
        print_flag(flag);
    print_flag(&(cli_flag){"json", NULL, "Prints the result as JSON."});
    for (size_t kind = 0; kind < CLI_COUNT(headings); kind++) {
        printf("\n%s:\n", headings[kind]);
        for (size_t i = 0; precast_option(i); i++)
            if (precast_option(i)->kind == kind)
                print_option(precast_option(i));
    }
    printf("\nEach option also has a variable, such as PRECAST_CACHE_DIR, which its flag overrides.\n");
}

static const cli_command *find_command(const char *name) {
    const char *names[CLI_COUNT(commands) + 1] = {0};
    for (size_t i = 0; i < CLI_COUNT(commands); i++)
        names[i] = commands[i]->name;
    return commands[cli_choose("the command", name, names)];
}

static bool is_either(const char *word, const char *one, const char *other) {
    return strcmp(word, one) == 0 || strcmp(word, other) == 0;
}

static int dispatch(int count, char **words) {
    if (!count)
        cli_fail(CLI_USAGE, "a command is needed; 'precast --help' lists them");
    if (is_either(words[0], "--version", "version")) {
        printf("precast %s\n", precast_version());
        return CLI_DONE;
    }
    if (is_either(words[0], "--help", "-h") || strcmp(words[0], "help") == 0) {
        if (count > 1)
            print_help(find_command(words[1]));
        else
            print_overview();
        return CLI_DONE;
    }
    cli_refuse_trtexec(words, (size_t)count);
    cli_arguments arguments = cli_parse(find_command(words[0]), count - 1, words + 1);
    int exit_status = CLI_DONE;
    if (arguments.help) {
        print_help(arguments.command);
    } else {
        cli_watch(arguments.options);
        exit_status = arguments.command->run(&arguments);
        cli_check_interrupt();
    }
    cli_arguments_free(&arguments);
    return exit_status;
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    int exit_status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_fail(CLI_FAILED, "cannot write to standard output");
    return exit_status;
}
