/* The `precast` command: what its subcommands share. A failure prints its message and ends the process. */
#ifndef CLI_H
#define CLI_H

#include <jansson.h>

#include "precast.h"

#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CLI_PRINTF(format_index, first) __attribute__((format(printf, format_index, first)))

enum { CLI_DONE = 0, CLI_FAILED = 1, CLI_USAGE = 2, CLI_NOT_CACHED = 3 };

/* ---- Commands and their arguments ---- */

typedef struct cli_flag {
    const char *name;  /* without the dashes; NULL ends a list */
    const char *value; /* a word for the usage text, or NULL if the flag takes no value; "..." ends that of a list */
    const char *help;
    char letter;  /* its short form, or 0 */
    bool repeats; /* it may be given several times */
} cli_flag;

typedef struct cli_arguments cli_arguments;

typedef struct cli_command {
    const char *name;
    const char *operands; /* for the usage text */
    const char *summary;
    int least, most;       /* operands */
    const cli_flag *flags; /* its own; every command also takes --json and the library's options */
    int (*run)(const cli_arguments *arguments);
    const char *details; /* more help; may be NULL */
    bool unparsed;       /* all that follows its name becomes operands */
} cli_command;

typedef struct cli_given {
    const char *name, *value;
} cli_given;

struct cli_arguments {
    const cli_command *command;
    const char **operands; /* ends in NULL */
    int operand_count;
    cli_given *given; /* the command's own flags */
    int given_count;
    precast_options *options;
    bool json, help;
};

extern const cli_command cli_run, cli_build, cli_bench, cli_explain, cli_ranges, cli_cache, cli_replay, cli_reduce,
    cli_quantize, cli_serve, cli_generate, cli_doctor;

/* `words` follows the command's name. */
cli_arguments cli_parse(const cli_command *command, int count, char **words);
void cli_arguments_free(cli_arguments *arguments);
/* The value of a flag's index-th use: "" if it takes none, and NULL if it was not given that often. */
const char *cli_flag_value(const cli_arguments *arguments, const char *name, int index);
double cli_flag_number(const cli_arguments *arguments, const char *name, double minimum, double fallback);
/* These give 0 for a flag that is not given. An ordinal counts from 1. */
int64_t cli_flag_whole(const cli_arguments *arguments, const char *name, int minimum);
int cli_flag_ordinal(const cli_arguments *arguments, const char *name);
/* The position of `word` among `choices`, which end in NULL. `what` names it in the error. */
int cli_choose(const char *what, const char *word, const char *const *choices);
/* If the first word is a flag of trtexec's, fails with what takes the place of each such word. */
void cli_refuse_trtexec(char *const *words, size_t count);

/* ---- JSON ---- */

/* A string in which bytes that are not UTF-8 are replaced; NULL if there is no memory. */
json_t *cli_json_text(const char *text, size_t size);
json_t *cli_json_name(const char *name);
void cli_print_json(const json_t *value);

/* ---- The terminal ---- */

/* Sets up the log, the progress bar and Ctrl-C. */
void cli_watch(precast_options *options);
/* The context whose run Ctrl-C cancels; may be NULL. */
void cli_watch_context(precast_context *context);
bool cli_is_interrupted(void);
/* Ends the process if Ctrl-C was pressed. */
void cli_check_interrupt(void);
void cli_clear_progress(void);
/* Prints a line of the library's progress, as a precast_note_fn. */
void cli_print_note(void *user, const char *line);
/* Prints text from a model or a file with its control characters replaced. */
void cli_print_safely(const char *text);
/* Makes failures print a JSON object on standard output too. */
void cli_report_errors_as_json(void);

_Noreturn void cli_fail(int exit_status, const char *format, ...) CLI_PRINTF(2, 3);
void cli_check(precast_status *status);
void cli_notice(const char *format, ...) CLI_PRINTF(1, 2);
double cli_seconds(void);

/* These fail if there is no memory. The first zeroes it. */
void *cli_allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *cli_format(const char *format, ...) CLI_PRINTF(1, 2) __attribute__((returns_nonnull));

/* ---- Reports ---- */

/* As json_pack; fails if that does. */
json_t *cli_json(const char *format, ...) __attribute__((returns_nonnull));
/* Parses what the library returned, and frees it. */
json_t *cli_take_json(char *text);
/* A string member, or "". */
const char *cli_member(const json_t *object, const char *key);

/* An object as lines of "key: value", and an array of objects as a table. */
void cli_print_text(const json_t *value);
/* One or the other, as --json says; consumes the value. */
void cli_report(const cli_arguments *arguments, json_t *value);
void cli_write_file(const char *path, const void *bytes, size_t size);
bool cli_ends_with(const char *text, const char *ending);
/* In place; gives `text`. */
char *cli_replace(char *text, char from, char to);

/* ---- Requests ---- */

#define CLI_INPUT_FLAG                                                                                                 \
    { "input", "[NAME=]FILE", "Inputs from an .npz file, or one input from an .npy or .pb file.", 'i', true }
#define CLI_SEED_FLAG                                                                                                  \
    { "seed", "N", "The seed for inputs that are not given; 0 by default." }

typedef struct cli_session {
    precast_engine *engine;
    precast_context *context;
    precast_value **inputs; /* one for each input of the engine; NULL where it has none */
    bool seeded;            /* some of them were made up */
    double load_seconds;
} cli_session;

/* Opens the model that the first operand names. */
cli_session cli_open(const cli_arguments *arguments);
/* Reads the --input files, makes seeded inputs as `shapes` says, which may be NULL, and binds them. */
void cli_bind_inputs(cli_session *session, const cli_arguments *arguments, const char *shapes);
void cli_close(cli_session *session);
/* What NAME=FILE means: the file's only tensor, or the one of that name. */
precast_value *cli_tensor_for(const precast_tensors *file, const char *name, const char *path);

/* "cpu", or the GPU's name. */
const char *cli_device_name(const cli_session *session);
int64_t cli_elements(const precast_tensor *tensor);
json_t *cli_shape_json(const precast_tensor *tensor);
/* The bound inputs as shape text, to free. */
char *cli_input_shapes(const cli_session *session);
json_t *cli_counters(const precast_engine *engine);

/* Has the context provide its outputs on the engine's device, but for those that only the host can hold. */
void cli_keep_outputs_on_device(const precast_engine *engine, precast_context *context);
/* Requests a second, when that many new contexts all run the session's inputs at once: `runs` times each, or with 0
 * for about `seconds`. */
double cli_throughput(const cli_session *session, int contexts, size_t runs, double seconds);

/* ---- Debugging ---- */

#define CLI_TOLERANCE_FLAG                                                                                             \
    { "tolerance", "ERROR", "The relative error that counts as equal; by default it suits the precision." }

/* Runs the bound request and compares it with the reference. */
json_t *cli_run_checked(const cli_arguments *arguments, const cli_session *session);
void cli_print_check(const json_t *check);
/* Prints a list of {"name", "op_type"}, one a line. */
void cli_print_nodes(const json_t *nodes);

#endif
