#include "base/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

typedef struct sink {
    precast_log_fn *log;
    void *user;
} sink;

static pthread_mutex_t sink_lock = PTHREAD_MUTEX_INITIALIZER;
static sink current_sink;
static atomic_int default_threshold = PRECAST_LOG_WARNING;

void precast_set_log(precast_log_fn *log, void *user) {
    pthread_mutex_lock(&sink_lock);
    current_sink = (sink){log, user};
    pthread_mutex_unlock(&sink_lock);
}

void precast_set_log_level(precast_log_level level) {
    atomic_store(&default_threshold, (int)level);
}

bool pc_log_enabled(int threshold, precast_log_level level) {
    return (int)level >= (threshold == PC_LOG_DEFAULT ? atomic_load(&default_threshold) : threshold);
}

void pc_log(int threshold, precast_log_level level, const char *format, ...) {
    static const char *const labels[] = {"verbose", "info", "warning", "error"};
    if (!pc_log_enabled(threshold, level) || level >= PRECAST_LOG_OFF)
        return;
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&sink_lock);
    sink to = current_sink;
    pthread_mutex_unlock(&sink_lock);
    if (to.log)
        to.log(to.user, level, message);
    else
        (void)fprintf(stderr, "precast: %s: %s\n", labels[level], message);
}
