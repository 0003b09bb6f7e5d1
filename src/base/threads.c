#include "base/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"

/* How long a thread polls before it sleeps: longer than the gap between two steps of one request. */
static const double SPIN_SECONDS = 200e-6;

typedef struct worker {
    pc_threads *pool;
    pthread_t thread;
    int index;
} worker;

/* A job is *open* while `joined` is not negative. Workers join an open job by counting themselves
 * in, and the caller closes it once they have all left, so it never waits for one that is asleep. */
struct pc_threads {
    int count, started;
    unsigned forks; /* the value of `fork_count` when the workers started */
    atomic_bool busy, stopping;
    atomic_int generation; /* a futex that changes for each job */
    atomic_int sleepers;
    atomic_int joined; /* a futex */
    atomic_bool caller_sleeps;
    atomic_llong next_task;
    int64_t task_count;
    pc_task_fn *task;
    void *user;
    worker workers[];
};

enum { CLOSED = -1 };

static atomic_uint fork_count;

static void count_fork(void) {
    atomic_fetch_add(&fork_count, 1);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

int pc_core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? (int)PC_MAX(sysconf(_SC_NPROCESSORS_ONLN), 1)
                                                      : CPU_COUNT(&cores);
}

double pc_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool pc_start_thread(pthread_t *thread, void *(*body)(void *user), void *user) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    bool started = pthread_create(thread, NULL, body, user) == 0;
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return started;
}

/* Polls for a while; false if `word` still holds `value`. Yields, since the thread that is to change
 * it may be waiting for this core. */
static bool poll_for_change(atomic_int *word, int value) {
    double deadline = pc_seconds() + SPIN_SECONDS;
    do {
        for (int i = 0; i < 2000; i++)
            if (atomic_load_explicit(word, memory_order_acquire) != value)
                return true;
        sched_yield();
    } while (pc_seconds() < deadline);
    return false;
}

static void sleep_while(atomic_int *word, int value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void wake_all(atomic_int *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void take_tasks(pc_threads *pool, int index) {
    for (int64_t task; (task = atomic_fetch_add(&pool->next_task, 1)) < pool->task_count;)
        pool->task(pool->user, task, index);
}

static bool join_job(pc_threads *pool) {
    int joined = atomic_load(&pool->joined);
    while (joined != CLOSED)
        if (atomic_compare_exchange_weak(&pool->joined, &joined, joined + 1))
            return true;
    return false;
}

static void *work(void *argument) {
    const worker *self = argument;
    pc_threads *pool = self->pool;
    for (;;) {
        int generation = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping))
            return NULL;
        if (join_job(pool)) {
            take_tasks(pool, self->index);
            if (atomic_fetch_sub(&pool->joined, 1) == 1 && atomic_load(&pool->caller_sleeps))
                wake_all(&pool->joined);
        }
        if (!poll_for_change(&pool->generation, generation)) {
            atomic_fetch_add(&pool->sleepers, 1);
            sleep_while(&pool->generation, generation);
            atomic_fetch_sub(&pool->sleepers, 1);
        }
    }
}

/* Threads do not survive a fork. If one cannot start, the others do its share. */
static void start_workers(pc_threads *pool) {
    unsigned forks = atomic_load(&fork_count);
    if (pool->started && pool->forks == forks)
        return;
    pool->forks = forks;
    pool->started = 0;
    atomic_store(&pool->sleepers, 0);
    for (; pool->started < pool->count - 1; pool->started++) {
        worker *next = &pool->workers[pool->started];
        *next = (worker){.pool = pool, .index = pool->started + 1};
        if (!pc_start_thread(&next->thread, work, next))
            break;
    }
}

static void announce(pc_threads *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers))
        wake_all(&pool->generation);
}

static void close_job(pc_threads *pool) {
    for (int joined = 0; !atomic_compare_exchange_strong(&pool->joined, &joined, CLOSED); joined = 0) {
        if (poll_for_change(&pool->joined, joined))
            continue;
        atomic_store(&pool->caller_sleeps, true);
        sleep_while(&pool->joined, joined);
        atomic_store(&pool->caller_sleeps, false);
    }
}

pc_status pc_threads_create(int count, pc_threads **threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    count = count > 0 ? count : pc_core_count();
    *threads = pc_calloc(1, sizeof **threads + (size_t)count * sizeof(worker));
    if (!*threads)
        return pc_out_of_memory();
    (*threads)->count = count;
    atomic_store(&(*threads)->joined, CLOSED);
    return NULL;
}

void pc_threads_free(pc_threads *threads) {
    if (threads && threads->started && threads->forks == atomic_load(&fork_count)) {
        atomic_store(&threads->stopping, true);
        announce(threads);
        for (int i = 0; i < threads->started; i++)
            pthread_join(threads->workers[i].thread, NULL);
    }
    pc_free(threads);
}

int pc_threads_count(const pc_threads *threads) {
    return threads ? threads->count : 1;
}

void pc_parallel_for(pc_threads *threads, int64_t count, pc_task_fn *task, void *user) {
    if (count < 2 || pc_threads_count(threads) == 1 || atomic_exchange(&threads->busy, true)) {
        for (int64_t i = 0; i < count; i++)
            task(user, i, 0);
        return;
    }
    start_workers(threads);
    threads->task = task;
    threads->user = user;
    threads->task_count = count;
    atomic_store(&threads->next_task, 0);
    atomic_store(&threads->joined, 0);
    announce(threads);
    take_tasks(threads, 0);
    close_job(threads);
    atomic_store(&threads->busy, false);
}
