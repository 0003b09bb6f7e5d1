#include "base/latch.h"

#include <pthread.h>
#include <time.h>

/* A latch holds this while it is taken. The child of a fork has another number. */
static atomic_uint generation = 1;

static void start_generation(void) {
    atomic_fetch_add(&generation, 1);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, start_generation);
}

bool pc_latch_try(pc_latch *latch) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    unsigned now = atomic_load(&generation);
    return atomic_exchange(latch, now) != now;
}

void pc_latch_take(pc_latch *latch) {
    while (!pc_latch_try(latch))
        pc_doze();
}

void pc_latch_free(pc_latch *latch) {
    atomic_store_explicit(latch, 0, memory_order_release);
}

bool pc_latch_is_taken(const pc_latch *latch) {
    return atomic_load(latch) == atomic_load(&generation);
}

void pc_doze(void) {
    nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
}
