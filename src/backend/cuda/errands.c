#include "backend/cuda/errands.h"

#include <stdlib.h>

#include "backend/cuda/driver.h"
#include "base/threads.h"

typedef struct helper {
    pthread_t thread;
    bool started;
    pc_errand *first, *last; /* that wait their turn */
} helper;

/* The lock guards all of these, and each errand's `failure` and `done`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static helper helpers[PC_MOST_GPUS];
static bool exiting;

static void *run_errands(void *user) {
    helper *self = user;
    (void)pthread_mutex_lock(&lock);
    while (self->first || !exiting) {
        pc_errand *errand = self->first;
        if (!errand) {
            (void)pthread_cond_wait(&posted, &lock);
            continue;
        }
        self->first = errand->next;
        (void)pthread_mutex_unlock(&lock);
        pc_status failure = errand->work(errand->user);
        (void)pthread_mutex_lock(&lock);
        errand->failure = failure;
        errand->done = true;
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
        self->started = pc_start_thread(&self->thread, run_errands, self);
    return self->started;
}

bool pc_errand_start(pc_errand *errand, int ordinal, pc_status (*work)(void *user), void *user) {
    helper *self = &helpers[ordinal];
    (void)pthread_mutex_lock(&lock);
    bool taken = is_at_hand(self);
    if (taken) {
        *errand = (pc_errand){.work = work, .user = user};
        *(self->first ? &self->last->next : &self->first) = errand;
        self->last = errand;
    }
    (void)pthread_mutex_unlock(&lock);
    (void)pthread_cond_broadcast(&posted);
    return taken;
}

pc_status pc_errand_finish(pc_errand *errand) {
    if (!errand->work || pc_driver_forked())
        return NULL;
    (void)pthread_mutex_lock(&lock);
    while (!errand->done)
        (void)pthread_cond_wait(&finished, &lock);
    (void)pthread_mutex_unlock(&lock);
    errand->work = NULL;
    return errand->failure;
}
