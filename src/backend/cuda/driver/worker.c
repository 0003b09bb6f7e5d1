#include "backend/cuda/driver/worker.h"

#include <stdlib.h>

#include "backend/cuda/driver/driver.h"
#include "base/threads.h"

typedef struct helper {
    pthread_t thread;
    bool started;
    pc_driver_job *first, *last; /* that wait their turn */
} helper;

/* The lock guards all of these, and each job's `failure` and `done`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static helper helpers[PC_MOST_GPUS];
static bool exiting;

static void *run_jobs(void *user) {
    helper *self = user;
    (void)pthread_mutex_lock(&lock);
    while (self->first || !exiting) {
        pc_driver_job *job = self->first;
        if (!job) {
            (void)pthread_cond_wait(&posted, &lock);
            continue;
        }
        self->first = job->next;
        (void)pthread_mutex_unlock(&lock);
        pc_status failure = job->work(job->user);
        (void)pthread_mutex_lock(&lock);
        job->failure = failure;
        job->done = true;
        (void)pthread_cond_broadcast(&finished);
    }
    (void)pthread_mutex_unlock(&lock);
    return NULL;
}

/* The driver shuts down at exit, and no helper may be inside it then. The child of a fork has none. */
static void stop_helpers(void) {
    if (pc_driver_forked())
        return;
    (void)pthread_mutex_lock(&lock);
    exiting = true;
    (void)pthread_cond_broadcast(&posted);
    (void)pthread_mutex_unlock(&lock);
    for (int i = 0; i < PC_MOST_GPUS; i++)
        if (helpers[i].started)
            (void)pthread_join(helpers[i].thread, NULL);
}

static bool is_at_hand(helper *self) {
    static bool stops_at_exit;
    if (exiting)
        return false;
    stops_at_exit = stops_at_exit || !atexit(stop_helpers);
    if (stops_at_exit && !self->started)
        self->started = pc_start_thread(&self->thread, run_jobs, self);
    return self->started;
}

bool pc_driver_job_start(pc_driver_job *job, int ordinal, pc_status (*work)(void *user), void *user) {
    helper *self = &helpers[ordinal];
    (void)pthread_mutex_lock(&lock);
    bool taken = is_at_hand(self);
    if (taken) {
        *job = (pc_driver_job){.work = work, .user = user};
        *(self->first ? &self->last->next : &self->first) = job;
        self->last = job;
    }
    (void)pthread_mutex_unlock(&lock);
    (void)pthread_cond_broadcast(&posted);
    return taken;
}

pc_status pc_driver_job_finish(pc_driver_job *job) {
    if (!job->work || pc_driver_forked())
        return NULL;
    (void)pthread_mutex_lock(&lock);
    while (!job->done)
        (void)pthread_cond_wait(&finished, &lock);
    (void)pthread_mutex_unlock(&lock);
    job->work = NULL;
    return job->failure;
}
