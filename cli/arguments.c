/* Parsing the command line. Flags that are not the command's own are the library's options. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli.h"

enum { LONGEST_WORD = 64 };

int cli_choose(const char *what, const char *word, const char *const *choices) {
    size_t count = 0;
    for (; choices[count]; count++)
        if (strcmp(word, choices[count]) == 0)
            return (int)count;
    const char *meant = precast_suggest(word, choices, count);
    if (meant)
        cli_fail(CLI_USAGE, "%s '%s' is unknown; did you mean '%s'?", what, word, meant);
    char list[512] = "";
    for (size_t i = 0, length = 0; choices[i] && length < sizeof list; i++)
        length += (size_t)snprintf(list + length, sizeof list - length, "%s%s", i ? ", " : "", choices[i]);
    cli_fail(CLI_USAGE, "%s '%s' is not one of %s", what, word, list);
}

/* ---- Flags ---- */

typedef struct parser {
    cli_arguments *out;
    char **words, **end;
    const char *word;        /* the flag as typed */
    char name[LONGEST_WORD]; /* with underscores, as the library spells options */
    const char *attached;    /* what follows its "=", or NULL */
} parser;

static bool same_name(const char *a, const char *b) {
    for (; *a && *b; a++, b++)
        if (*a != *b && !(strchr("-_", *a) && strchr("-_", *b)))
            return false;
    return *a == *b;
}

static const char *take_value(parser *p, const char *form) {
    if (p->attached)
        return p->attached;
    if (p->words == p->end || strncmp(*p->words, "--", 2) == 0)
        cli_fail(CLI_USAGE, "%s needs a value: %s", p->word, form);
    return *p->words++;
}

/* "--ptx" alone switches it on, and "--graphs off" is as good as "--graphs=off". */
static const char *take_switch(parser *p) {
    static const char *const states[] = {"on", "off", "true", "false", "1", "0", "yes", "no"};
    for (size_t i = 0; i < CLI_COUNT(states) && !p->attached && p->words < p->end; i++)
        if (strcasecmp(*p->words, states[i]) == 0)
            return *p->words++;
    return p->attached ? p->attached : "on";
}

static void check_usage(precast_status *status) {
    if (status && precast_status_code(status) == PRECAST_INVALID_ARGUMENT)
        cli_fail(CLI_USAGE, "%s", precast_status_message(status));
    cli_check(status);
}

static bool parse_own_flag(parser *p) {
    cli_arguments *out = p->out;
    bool is_short = p->word[1] != '-';
    const cli_flag *flag = out->command->flags;
    while (flag && flag->name &&
           !(is_short ? flag->letter == p->name[0] && !p->name[1] : same_name(flag->name, p->name)))
        flag++;
    if (!flag || !flag->name)
        return false;
    if (!flag->repeats && cli_flag_value(out, flag->name, 0))
        cli_fail(CLI_USAGE, "--%s is given twice", flag->name);
    if (!flag->value && p->attached)
        cli_fail(CLI_USAGE, "--%s takes no value", flag->name);
    out->given[out->given_count++] = (cli_given){flag->name, flag->value ? take_value(p, flag->value) : ""};
    while (flag->value && cli_ends_with(flag->value, "...") && p->words < p->end && **p->words != '-')
        out->given[out->given_count++] = (cli_given){flag->name, *p->words++};
    return true;
}

/* Lists add up when their flag is repeated; any other option takes its last value. */
static bool is_list(const precast_option_info *option) {
    return strcmp(option->values, "PATTERNS") == 0 || strcmp(option->values, "FILES") == 0;
}

static bool parse_option(parser *p, char **values) {
    for (size_t i = 0; precast_option(i); i++) {
        const precast_option_info *option = precast_option(i);
        if (strcmp(option->name, p->name) != 0)
            continue;
        const char *value = option->is_switch ? take_switch(p) : take_value(p, option->values);
        char *earlier = values[i];
        values[i] = earlier && is_list(option) ? cli_format("%s,%s", earlier, value) : cli_format("%s", value);
        free(earlier);
        return true;
    }
    return false;
}

static const char *suggest_flag(const parser *p) {
    const cli_flag *flags = p->out->command->flags;
    size_t own = 0, options = 0;
    while (flags && flags[own].name)
        own++;
    while (precast_option(options))
        options++;
    const char **names = (const char **)cli_allocate(own + options + 1, sizeof *names);
    for (size_t i = 0; i < own + options; i++)
        names[i] = i < own ? flags[i].name : precast_option(i - own)->name;
    names[own + options] = "json";
    const char *meant = precast_suggest(p->name, names, own + options + 1);
    free((void *)names);
    return meant;
}

_Noreturn static void refuse_flag(const parser *p) {
    cli_refuse_trtexec(p->words - 1, (size_t)(p->end - p->words) + 1);
    const char *meant = suggest_flag(p);
    int length = (int)strcspn(p->word, "=");
    if (!meant)
        cli_fail(CLI_USAGE, "%.*s is not a flag of 'precast %s'; --help lists them", length, p->word,
                 p->out->command->name);
    char spelled[LONGEST_WORD];
    snprintf(spelled, sizeof spelled, "%s", meant);
    cli_replace(spelled, '_', '-');
    cli_fail(CLI_USAGE, "%.*s is not a flag; did you mean --%s?", length, p->word, spelled);
}

static void parse_flag(parser *p, char **values) {
    const char *name = p->word + (p->word[1] == '-' ? 2 : 1);
    size_t length = strcspn(name, "=");
    p->attached = name[length] ? name + length + 1 : NULL;
    snprintf(p->name, sizeof p->name, "%.*s", (int)length, name);
    cli_replace(p->name, '-', '_');
    if (strcmp(p->word, "--json") == 0)
        p->out->json = true;
    else if (strcmp(p->word, "--help") == 0 || strcmp(p->word, "-h") == 0)
        p->out->help = true;
    else if (!parse_own_flag(p) && !parse_option(p, values))
        refuse_flag(p);
}

static void check_operands(const cli_arguments *arguments) {
    const cli_command *command = arguments->command;
    if (arguments->operand_count < command->least)
        cli_fail(CLI_USAGE, "usage: precast %s %s [FLAGS]", command->name, command->operands);
    if (arguments->operand_count > command->most)
        cli_fail(CLI_USAGE, "'%s' is one argument too many; usage: precast %s %s [FLAGS]",
                 arguments->operands[command->most], command->name, command->operands);
}

cli_arguments cli_parse(const cli_command *command, int count, char **words) {
    cli_arguments out = {command, (const char **)cli_allocate((size_t)count + 1, sizeof(char *)),
                         .given = cli_allocate((size_t)count, sizeof(cli_given))};
    for (int i = 0; i < count; i++)
        if (strcmp(words[i], "--json") == 0)
            cli_report_errors_as_json();
    size_t option_count = 0;
    while (precast_option(option_count))
        option_count++;
    char **values = (char **)cli_allocate(option_count, sizeof(char *));

    parser p = {&out, words, words + count};
    for (bool plain = command->unparsed; p.words < p.end;) {
        p.word = *p.words++;
        if (plain || p.word[0] != '-' || !p.word[1])
            out.operands[out.operand_count++] = p.word;
        else if (strcmp(p.word, "--") == 0)
            plain = true;
        else
            parse_flag(&p, values);
    }
    if (!out.help) {
        check_operands(&out);
        check_usage(precast_options_create(&out.options));
    }
    for (size_t i = 0; i < option_count; i++) {
        if (values[i] && !out.help)
            check_usage(precast_options_set(out.options, precast_option(i)->name, values[i]));
        free(values[i]);
    }
    free((void *)values);
    return out;
}

void cli_arguments_free(cli_arguments *arguments) {
    precast_options_free(arguments->options);
    free(arguments->given);
    free((void *)arguments->operands);
}

const char *cli_flag_value(const cli_arguments *arguments, const char *name, int index) {
    for (int i = 0; i < arguments->given_count; i++)
        if (strcmp(arguments->given[i].name, name) == 0 && index-- == 0)
            return arguments->given[i].value;
    return NULL;
}

double cli_flag_number(const cli_arguments *arguments, const char *name, double minimum, double fallback) {
    const double most = 1e15;
    const char *text = cli_flag_value(arguments, name, 0);
    if (!text)
        return fallback;
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !(number >= minimum && number <= most))
        cli_fail(CLI_USAGE, "--%s needs a number from %g up, not '%s'", name, minimum, text);
    return number;
}

int64_t cli_flag_whole(const cli_arguments *arguments, const char *name, int minimum) {
    double number = cli_flag_number(arguments, name, minimum, 0);
    if (number != floor(number))
        cli_fail(CLI_USAGE, "--%s needs a whole number, not '%s'", name, cli_flag_value(arguments, name, 0));
    return (int64_t)number;
}

int cli_flag_ordinal(const cli_arguments *arguments, const char *name) {
    int64_t number = cli_flag_whole(arguments, name, 1);
    if (number > INT_MAX)
        cli_fail(CLI_USAGE, "--%s needs a number up to %d", name, INT_MAX);
    return (int)number;
}
