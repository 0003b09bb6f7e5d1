/* Which captures an engine takes part in: that of its own option, and that of the process. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "capture/recorder.h"
#include "run/context.h"

enum { OWN, SESSION, ROLES = PC_CAPTURES_AT_ONCE };

struct pc_capture {
    const precast_options *options;
    pc_capture_result result;
    /* For a capture that starts late: the source's file, and its state when it was read. */
    char *path;
    struct stat file;

    pc_capture_source (*present)(pc_arena *arena, void *user);
    void *present_user;

    pthread_mutex_t lock;
    int64_t version; /* of the weights that the last run saw */
    pc_recorder *current[ROLES];
    pc_recorder *newest; /* of all; other threads may still be in a run with one that was replaced */

    pc_capture *next, **link; /* among those of the process, under the session's lock */
};

static struct {
    pthread_mutex_t lock;
    precast_options *options;
    atomic_int number; /* 0 while there is none */
    int started;
    pc_capture *captures;
} session = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void lock_session(void) {
    pthread_mutex_lock(&session.lock);
}

static void unlock_session(void) {
    pthread_mutex_unlock(&session.lock);
}

/* The threads that held these are gone. A child starts recorders of its own, so it takes none of their locks. */
static void reset_in_child(void) {
    for (pc_capture *capture = session.captures; capture; capture = capture->next)
        pthread_mutex_init(&capture->lock, NULL);
    unlock_session();
}

static void watch_forks(void) {
    pthread_atfork(lock_session, unlock_session, reset_in_child);
}

static void enlist(pc_capture *capture) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_session();
    capture->next = session.captures;
    capture->link = &session.captures;
    if (capture->next)
        capture->next->link = &capture->next;
    session.captures = capture;
    unlock_session();
}

static void delist(pc_capture *capture) {
    lock_session();
    *capture->link = capture->next;
    if (capture->next)
        capture->next->link = capture->link;
    unlock_session();
}

pc_status pc_capture_set_session(const precast_options *options) {
    precast_options *copy = NULL;
    if (options)
        PC_TRY(precast_options_copy(options, &copy));
    lock_session();
    precast_options_free(session.options);
    session.options = copy;
    atomic_store(&session.number, copy ? ++session.started : 0);
    unlock_session();
    return NULL;
}

/* ---- Recorders ---- */

void pc_recorder_try(pc_recorder *recorder, void (*work)(void *user), void *user) {
    pc_status status = atomic_load(&recorder->stopped) ? NULL : pc_catch(work, user);
    if (status && !atomic_exchange(&recorder->stopped, true))
        pc_log(recorder->log_level, PRECAST_LOG_WARNING, "the capture of this engine stops here: %s",
               precast_status_message(status));
    precast_status_free(status);
}

static bool omits(const precast_options *settings, const char *what) {
    return pc_matches_any(&settings->capture_omit, what);
}

typedef struct start {
    pc_capture *capture;
    pc_recorder *recorder;
    const precast_options *settings;
    const pc_capture_source *source; /* NULL for an engine that is already open */
} start;

static void take_settings(void *user) {
    pc_recorder *recorder = ((start *)user)->recorder;
    const precast_options *settings = ((start *)user)->settings;
    recorder->root = pc_format(&recorder->arena, "%s", settings->capture);
    recorder->omit_weights = omits(settings, "weights");
    recorder->omit_inputs = omits(settings, "inputs");
    recorder->first_requests = settings->capture_requests;
    recorder->limit = settings->capture_limit;
}

/* mkdir gives each number to one thread of one process. */
static void claim_folder(pc_arena *scratch, pc_recorder *recorder) {
    char resolved[PATH_MAX];
    pc_check(pc_make_folders(recorder->root, PC_PRIVATE_FOLDER));
    if (realpath(recorder->root, resolved)) /* the application may change its working folder */
        recorder->root = pc_format(&recorder->arena, "%s", resolved);
    for (int number = 1; !recorder->folder; number++) {
        const char *folder = pc_format(scratch, "%s/" PC_ENGINE_FOLDER, recorder->root, number);
        if (!mkdir(folder, PC_PRIVATE_FOLDER))
            recorder->folder = pc_format(&recorder->arena, "%s", folder);
        else if (errno != EEXIST)
            pc_fail(PRECAST_IO, "cannot create the folder %s: %s", folder, strerror(errno));
    }
}

/* The source's file if it is as it was, and otherwise the engine file, unless that was overwritten. */
static pc_capture_source late_source(const pc_capture *capture) {
    struct stat now;
    const struct stat *then = &capture->file;
    bool same_file =
        capture->path && !stat(capture->path, &now) && now.st_dev == then->st_dev && now.st_ino == then->st_ino;
    if (same_file && now.st_size == then->st_size && !memcmp(&now.st_mtim, &then->st_mtim, sizeof now.st_mtim))
        return (pc_capture_source){.path = capture->path};
    bool overwritten = same_file && (size_t)then->st_size == capture->result.file.size;
    return (pc_capture_source){.bytes = overwritten ? (pc_bytes){0} : capture->result.file};
}

static void write_start(pc_arena *scratch, void *user) {
    const start *job = user;
    const pc_capture *capture = job->capture;
    claim_folder(scratch, job->recorder);
    pc_capture_source source = job->source ? *job->source : late_source(capture);
    pc_capture_result result = capture->result;
    if (capture->version && !job->recorder->omit_weights) {
        source = capture->present(scratch, capture->present_user);
        result.file = (pc_bytes){0};
    }
    pc_record_source(scratch, job->recorder, capture->options, &source);
    if (!job->source)
        pc_record_result(scratch, job->recorder, &result, NULL);
}

static void start_in_arena(void *user) {
    pc_check(pc_with_arena(write_start, user));
}

/* NULL if there is no memory for one, or if the process's capture has just ended. */
static pc_recorder *start_recorder(pc_capture *capture, int role, const pc_capture_source *source) {
    pc_recorder *recorder = pc_calloc(1, sizeof *recorder);
    if (!recorder)
        return NULL;
    pthread_mutex_init(&recorder->lock, NULL);
    recorder->kept_blobs.arena = &recorder->arena;
    recorder->log_level = capture->options->log_level;
    recorder->process = getpid();
    recorder->version = capture->version;
    recorder->older = capture->newest;
    capture->newest = recorder;

    lock_session();
    start job = {capture, recorder, role == OWN ? capture->options : session.options, source};
    recorder->session = role == OWN ? 0 : atomic_load(&session.number);
    if (job.settings)
        pc_recorder_try(recorder, take_settings, &job);
    unlock_session();
    if (!job.settings)
        return NULL;
    const pc_recorder *own = capture->current[OWN];
    if (role == SESSION && own && recorder->root && !strcmp(capture->options->capture, recorder->root))
        atomic_store(&recorder->stopped, true); /* one folder needs the engine once */
    pc_recorder_try(recorder, start_in_arena, &job);
    return recorder;
}

/* The child of a fork records under a number of its own. */
static void update_recorders(pc_capture *capture, const pc_capture_source *source, int64_t version,
                             pc_recorder *recorders[ROLES]) {
    pthread_mutex_lock(&capture->lock);
    capture->version = version;
    for (int role = OWN; role < ROLES; role++) {
        int number = role == OWN ? 0 : atomic_load(&session.number);
        pc_recorder *recorder = capture->current[role];
        if (role == OWN ? !capture->options->capture : !number)
            recorder = NULL;
        else if (!recorder || recorder->session != number || recorder->process != getpid() ||
                 (recorder->version != version && !recorder->omit_weights))
            recorder = start_recorder(capture, role, source);
        recorders[role] = capture->current[role] = recorder;
    }
    pthread_mutex_unlock(&capture->lock);
}

/* ---- An engine's life ---- */

pc_capture *pc_capture_begin(const precast_options *options, const pc_capture_source *source) {
    pc_capture *capture = pc_calloc(1, sizeof *capture);
    if (!capture)
        return NULL;
    capture->options = options;
    pthread_mutex_init(&capture->lock, NULL);
    enlist(capture);
    char resolved[PATH_MAX];
    if (source->path && realpath(source->path, resolved) && !stat(resolved, &capture->file))
        capture->path = pc_strdup(*source->path == '/' ? source->path : resolved);
    pc_recorder *recorders[ROLES];
    update_recorders(capture, source, 0, recorders);
    return capture;
}

typedef struct ending {
    pc_recorder *recorder;
    const pc_capture_result *result;
    const precast_status *status;
} ending;

static void write_end(pc_arena *scratch, void *user) {
    const ending *job = user;
    pc_record_result(scratch, job->recorder, job->result, job->status);
}

static void end_in_arena(void *user) {
    pc_check(pc_with_arena(write_end, user));
}

void pc_capture_end(pc_capture *capture, const pc_capture_result *result, const precast_status *status) {
    if (!capture)
        return;
    capture->result = *result;
    for (int role = OWN; role < ROLES; role++)
        if (capture->current[role])
            pc_recorder_try(capture->current[role], end_in_arena, &(ending){capture->current[role], result, status});
}

void pc_capture_follow_weights(pc_capture *capture, pc_capture_source (*present)(pc_arena *arena, void *user),
                               void *user) {
    if (capture) {
        capture->present = present;
        capture->present_user = user;
    }
}

void pc_capture_free(pc_capture *capture) {
    if (!capture)
        return;
    delist(capture);
    while (capture->newest) {
        pc_recorder *recorder = capture->newest;
        capture->newest = recorder->older;
        pc_requests_free(recorder);
        pc_arena_free(&recorder->arena);
        pthread_mutex_destroy(&recorder->lock);
        pc_free(recorder);
    }
    pthread_mutex_destroy(&capture->lock);
    pc_free(capture->path);
    pc_free(capture);
}

/* A run that the caller records in a graph computes nothing, and must not be waited for. */
static bool is_in_callers_graph(precast_context *context) {
    bool recording = false;
    if (context->stream != context->own_stream)
        precast_status_free(context->device->is_recording(context->device, context->stream, &recording));
    return recording;
}

pc_watched_run pc_capture_before_run(pc_capture *capture, precast_context *context) {
    pc_watched_run run = {0};
    if (!capture || (!capture->options->capture && !atomic_load_explicit(&session.number, memory_order_relaxed)) ||
        is_in_callers_graph(context))
        return run;
    pc_recorder *recorders[ROLES];
    update_recorders(capture, NULL, context->seat.version, recorders);
    for (int role = OWN; role < ROLES; role++)
        run.records[role] = recorders[role] ? pc_request_begin(recorders[role], context) : NULL;
    return run;
}

void pc_capture_after_run(const pc_watched_run *run, const precast_status *status) {
    for (int role = OWN; role < ROLES; role++)
        pc_request_end(run->records[role], status);
}
