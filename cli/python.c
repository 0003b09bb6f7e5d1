/* precast serve and precast generate: they hand over to the Python package. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"

/* In a virtual environment the interpreter lies beside this program. */
static char *find_python(void) {
    const char *chosen = getenv("PRECAST_PYTHON");
    if (chosen && *chosen)
        return cli_format("%s", chosen);
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) > 0) {
        char *beside = cli_format("%s/python3", dirname(own));
        if (access(beside, X_OK) == 0)
            return beside;
        free(beside);
    }
    return cli_format("python3");
}

/* The module and the extra that it needs have the command's name. */
static int hand_over(const cli_arguments *arguments, const char *name) {
    const char **words = (const char **)cli_allocate((size_t)arguments->operand_count + 4, sizeof(char *));
    words[0] = find_python();
    words[1] = "-m";
    words[2] = cli_format("precast.%s", name);
    for (int i = 0; i < arguments->operand_count; i++)
        words[3 + i] = arguments->operands[i];
    execvp(words[0], (char *const *)words);
    cli_fail(CLI_FAILED, "cannot start %s: %s; this needs Python with precast[%s], which PRECAST_PYTHON may name",
             words[0], strerror(errno), name);
}

static int serve(const cli_arguments *arguments) {
    return hand_over(arguments, "serve");
}

static int generate(const cli_arguments *arguments) {
    return hand_over(arguments, "generate");
}

const cli_command cli_generate = {"generate",
                                  "MODEL",
                                  "Generates text from a language model.",
                                  0,
                                  INT_MAX,
                                  NULL,
                                  generate,
                                  "The Python package does the work; 'precast generate --help' lists its flags.",
                                  true};

const cli_command cli_serve = {"serve",
                               "MODEL",
                               "Serves a model over HTTP, on Ray Serve.",
                               0,
                               INT_MAX,
                               NULL,
                               serve,
                               "The Python package does the work; 'precast serve --help' lists its flags.",
                               true};
