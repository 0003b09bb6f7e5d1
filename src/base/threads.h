/* A pool of worker threads, and the clock. */
#ifndef PC_BASE_THREADS_H
#define PC_BASE_THREADS_H

#include <pthread.h>

#include "base/status.h"

typedef struct pc_threads pc_threads;

/* The cores that this process may use. */
int pc_core_count(void);
/* A monotonic clock. */
double pc_seconds(void);

/* Starts a thread that takes none of the application's signals. False if it cannot. */
bool pc_start_thread(pthread_t *thread, void *(*body)(void *user), void *user);

/* `count` includes the caller; 0 means one a core. Workers start on first use, also after a fork. */
PC_MUST_USE pc_status pc_threads_create(int count, pc_threads **threads);
void pc_threads_free(pc_threads *threads);
int pc_threads_count(const pc_threads *threads);

/* `worker` is below pc_threads_count and unique among the tasks of one call that run at one time. */
typedef void pc_task_fn(void *user, int64_t task, int worker);

/* Runs tasks 0 to count - 1 and waits. If `threads` is NULL or busy, the caller runs them all.
 * A task must not raise. */
void pc_parallel_for(pc_threads *threads, int64_t count, pc_task_fn *task, void *user);

#endif
