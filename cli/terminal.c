/* Messages, failures, the progress bar and Ctrl-C. */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cli.h"

static atomic_bool interrupted, bar_shown;
static _Atomic(precast_context *) running;
static bool errors_as_json;

double cli_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void cli_clear_progress(void) {
    if (atomic_exchange(&bar_shown, false)) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
}

/* Names come from files, which must not be able to steer the terminal. */
static void write_safely(FILE *stream, const char *text) {
    for (; *text; text++)
        putc(((unsigned char)*text < ' ' && *text != '\n' && *text != '\t') || *text == 0x7f ? '?' : *text, stream);
}

void cli_print_safely(const char *text) {
    write_safely(stdout, text);
}

static void say(const char *kind, const char *message) {
    flockfile(stderr);
    cli_clear_progress();
    fprintf(stderr, "precast: %s", kind);
    write_safely(stderr, message);
    fputs("\n", stderr);
    funlockfile(stderr);
}

static void log_message(void *user, precast_log_level level, const char *message) {
    (void)user;
    say(level == PRECAST_LOG_ERROR ? "error: " : level == PRECAST_LOG_WARNING ? "warning: " : "", message);
}

/* Flushed, so that the last line says where a crash happened. */
void cli_print_note(void *user, const char *line) {
    (void)user;
    cli_clear_progress();
    cli_check_interrupt();
    printf("%s\n", line);
    fflush(stdout);
}

/* ---- Failures ---- */

void cli_report_errors_as_json(void) {
    errors_as_json = true;
}

_Noreturn static void fail(int exit_status, const char *message) {
    say("error: ", message);
    if (errors_as_json)
        cli_print_json(json_pack("{s:o, s:i}", "error", cli_json_name(message), "exit_status", exit_status));
    /* Whatever is open stays so: the process's end frees it. */
    fflush(stdout);
    _exit(exit_status);
}

static char *format_list(const char *format, va_list values) CLI_PRINTF(1, 0);

static char *format_list(const char *format, va_list values) {
    char *text;
    if (vasprintf(&text, format, values) < 0)
        fail(CLI_FAILED, "out of memory");
    return text;
}

char *cli_format(const char *format, ...) {
    va_list values;
    va_start(values, format);
    char *text = format_list(format, values);
    va_end(values);
    return text;
}

void cli_fail(int exit_status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    char *message = format_list(format, values);
    va_end(values);
    fail(exit_status, message);
}

void cli_notice(const char *format, ...) {
    va_list values;
    va_start(values, format);
    char *message = format_list(format, values);
    va_end(values);
    say("", message);
    free(message);
}

void cli_check(precast_status *status) {
    if (!status)
        return;
    cli_check_interrupt();
    fail(precast_status_code(status) == PRECAST_CACHE_MISS ? CLI_NOT_CACHED : CLI_FAILED,
         precast_status_message(status));
}

void *cli_allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        fail(CLI_FAILED, "out of memory");
    return memory;
}

/* ---- Progress and Ctrl-C ---- */

static bool show_progress(void *user, const char *stage, int64_t done, int64_t total) {
    (void)user;
    enum { WIDTH = 30 };
    static double next_time;
    double now = cli_seconds();
    if (now >= next_time && isatty(STDERR_FILENO)) {
        next_time = now + 0.05;
        char bar[WIDTH + 1] = "";
        memset(bar, '=', total > 0 && done >= 0 && done <= total ? (size_t)(WIDTH * done / total) : 0);
        fprintf(stderr, "\r[%-*s] %.24s %lld/%lld\033[K", WIDTH, bar, stage, (long long)done, (long long)total);
        fflush(stderr);
        bar_shown = true;
    }
    return !interrupted;
}

static void interrupt(int number) {
    (void)number;
    interrupted = true;
    precast_cancel(running); // NOLINT(bugprone-signal-handler): it only sets an atomic flag
}

void cli_watch(precast_options *options) {
    precast_set_log(log_message, NULL);
    precast_options_set_progress(options, show_progress, NULL);
    /* The first Ctrl-C stops the work cleanly, and a second ends the process at once. */
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART}, before;
    if (sigaction(SIGINT, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(SIGINT, &action, NULL);
}

void cli_watch_context(precast_context *context) {
    running = context;
}

bool cli_is_interrupted(void) {
    return interrupted;
}

/* Ending by the signal tells a calling shell script to stop as well. */
void cli_check_interrupt(void) {
    if (!interrupted)
        return;
    say("", "interrupted");
    fflush(stdout);
    raise(SIGINT);
    _exit(CLI_FAILED);
}
