#include "build/compile.h"

#include <pthread.h>
#include <time.h>

#include "base/threads.h"

enum { MOST_WORKERS = 64, MOMENT_NANOSECONDS = 50000000 };

typedef struct job {
    struct job *newer;
    pc_kernel *kernel;
    void *image;
    size_t size;
    pc_status status;
    pc_urgency urgency;
    bool taken, done;
} job;

struct pc_compiler {
    pc_build_setup setup;
    pc_target target;
    const char *version;
    pc_table jobs; /* by the kernel's key */
    pthread_t workers[MOST_WORKERS];
    int worker_count;

    /* The lock covers what follows, and a job's `newer`, `urgency`, `taken` and `done`. */
    pthread_mutex_t lock;
    pthread_cond_t queued, finished;
    job *oldest, *newest;
    int queued_count, done_count;
    atomic_bool stopping; /* compiles in flight read it without the lock */
};

void pc_list_kernels(pc_table *seen, pc_kernels *list, const pc_tactic *tactic) {
    for (int i = 0; i < tactic->launches.count; i++) {
        pc_kernel *kernel = tactic->launches.items[i].kernel;
        if (!kernel || pc_table_get(seen, &kernel->key, sizeof kernel->key))
            continue;
        pc_table_put(seen, &kernel->key, sizeof kernel->key, kernel);
        PC_PUSH(seen->arena, *list, kernel);
    }
}

/* ---- Workers ---- */

static void do_job(pc_compiler *c, job *next) {
    pc_hash key = next->kernel->key;
    pc_hash_add_text(&key, c->version);
    if (pc_kernel_store_get(c->setup.kernels, key, &next->image, &next->size))
        return;
    next->status = pc_compile_kernel(&c->target, next->kernel, &c->stopping, &next->image, &next->size);
    if (next->status)
        return;
    pc_kernel_store_put(c->setup.kernels, key, (pc_bytes){next->image, next->size});
    c->setup.stats->kernels_compiled++;
}

/* The oldest of the most urgent, or NULL. */
static job *next_job(const pc_compiler *c) {
    job *best = NULL;
    for (job *next = c->oldest; next; next = next->newer)
        best = !next->taken && (!best || next->urgency > best->urgency) ? next : best;
    return best;
}

static void *work(void *user) {
    pc_compiler *c = user;
    pthread_mutex_lock(&c->lock);
    while (!c->stopping) {
        job *next = next_job(c);
        if (!next) {
            pthread_cond_wait(&c->queued, &c->lock);
            continue;
        }
        next->taken = true;
        pthread_mutex_unlock(&c->lock);
        do_job(c, next);
        pthread_mutex_lock(&c->lock);
        next->done = true;
        c->done_count++;
        pthread_cond_signal(&c->finished);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

void pc_compiler_stop(pc_compiler *compiler) {
    pthread_mutex_lock(&compiler->lock);
    compiler->stopping = true;
    pthread_cond_broadcast(&compiler->queued);
    pthread_mutex_unlock(&compiler->lock);
    while (compiler->worker_count)
        pthread_join(compiler->workers[--compiler->worker_count], NULL);
}

static void free_jobs(void *resource) {
    const pc_compiler *c = resource;
    for (const job *next = c->oldest; next; next = next->newer) {
        pc_free(next->image);
        precast_status_free(next->status);
    }
}

pc_compiler *pc_compiler_create(pc_arena *arena, const pc_build_setup *setup, const pc_target *target) {
    pc_compiler *c = PC_NEW(arena, pc_compiler);
    *c = (pc_compiler){.setup = *setup,
                       .target = *target,
                       .jobs.arena = arena,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .queued = PTHREAD_COND_INITIALIZER,
                       .finished = PTHREAD_COND_INITIALIZER};
    pc_defer(arena, free_jobs, c);
    return c;
}

/* ---- The building thread ---- */

static void open_compiler(pc_compiler *c) {
    pc_code_form form;
    pc_check(pc_code_form_for(&c->target, &form));
    if (c->setup.device)
        pc_check(pc_check_driver_loads(&form, c->setup.device->driver_version));
    pc_check(pc_compiler_version(&c->version));
}

static job *job_for(pc_compiler *c, pc_kernel *kernel, pc_urgency urgency) {
    job *next = pc_table_get(&c->jobs, &kernel->key, sizeof kernel->key);
    if (next) {
        pthread_mutex_lock(&c->lock);
        next->urgency = PC_MAX(next->urgency, urgency);
        pthread_mutex_unlock(&c->lock);
        return next;
    }
    if (!c->version)
        open_compiler(c);
    next = PC_NEW(c->jobs.arena, job);
    *next = (job){.kernel = kernel, .urgency = urgency};
    pc_table_put(&c->jobs, &kernel->key, sizeof kernel->key, next);

    pthread_mutex_lock(&c->lock);
    *(c->newest ? &c->newest->newer : &c->oldest) = next;
    c->newest = next;
    int unfinished = ++c->queued_count - c->done_count;
    pthread_cond_signal(&c->queued);
    pthread_mutex_unlock(&c->lock);

    if (c->worker_count < unfinished && c->worker_count < PC_MIN(pc_core_count(), MOST_WORKERS))
        c->worker_count += pc_start_thread(&c->workers[c->worker_count], work, c);
    if (!c->worker_count)
        pc_fail(PRECAST_OUT_OF_MEMORY, "cannot start a thread to compile kernels");
    return next;
}

void pc_start_compiling(pc_compiler *compiler, const pc_tactic *tactic, pc_urgency urgency) {
    for (int i = 0; i < tactic->launches.count; i++)
        if (tactic->launches.items[i].kernel)
            job_for(compiler, tactic->launches.items[i].kernel, urgency);
}

static bool await_job(pc_compiler *c, job *awaited) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += MOMENT_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    pthread_mutex_lock(&c->lock);
    for (int late = 0; !awaited->done && !late;)
        late = pthread_cond_timedwait(&c->finished, &c->lock, &deadline);
    bool done = awaited->done;
    pthread_mutex_unlock(&c->lock);
    if (!done)
        return false;
    pc_status status = awaited->status;
    awaited->status = NULL;
    pc_check(status);
    awaited->kernel->image = (pc_bytes){awaited->image, awaited->size};
    return true;
}

bool pc_await_kernels(pc_compiler *compiler, const pc_tactic *tactic) {
    for (int i = 0; i < tactic->launches.count; i++) {
        pc_kernel *kernel = tactic->launches.items[i].kernel;
        if (kernel && !kernel->image.data && !await_job(compiler, job_for(compiler, kernel, PC_AWAITED)))
            return false;
    }
    return true;
}

void pc_compiler_progress(pc_compiler *compiler, int *done, int *queued) {
    pthread_mutex_lock(&compiler->lock);
    *done = compiler->done_count;
    *queued = compiler->queued_count;
    pthread_mutex_unlock(&compiler->lock);
}
