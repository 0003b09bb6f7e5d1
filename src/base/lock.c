#include "base/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef struct held_lock {
    int descriptor;
    const char *removed; /* the path, if the file goes with the lock */
} held_lock;

typedef enum outcome { TAKEN, BUSY, FAILED } outcome;

/* The explicit unlock also covers a copy of the descriptor in a child that was forked meanwhile. */
static void release(void *resource) {
    const held_lock *lock = resource;
    if (lock->removed)
        unlink(lock->removed);
    flock(lock->descriptor, LOCK_UN);
    close(lock->descriptor);
}

/* The last holder may have removed or replaced the file, and a lock on the old one guards nothing. */
static bool is_current(int descriptor, const char *path) {
    struct stat held;
    struct stat named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_dev == named.st_dev &&
           held.st_ino == named.st_ino;
}

static outcome attempt(const char *path, held_lock *lock) {
    lock->descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (lock->descriptor < 0)
        return FAILED;
    bool busy = flock(lock->descriptor, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR);
    if (!busy && is_current(lock->descriptor, path))
        return TAKEN;
    close(lock->descriptor);
    return BUSY;
}

static held_lock *new_lock(pc_arena *arena, const char *path, bool temporary) {
    held_lock *lock = PC_NEW(arena, held_lock);
    lock->removed = temporary ? pc_format(arena, "%s", path) : NULL;
    return lock;
}

void pc_lock(pc_arena *arena, const pc_lock_request *request) {
    held_lock *lock = new_lock(arena, request->path, request->temporary);
    for (long pause = 1000000;; pause = PC_MIN(2 * pause, 32000000)) {
        outcome result = attempt(request->path, lock);
        if (result == TAKEN)
            break;
        if (result == FAILED) {
            char buffer[128];
            pc_fail(PRECAST_IO, "cannot write %s: %s", request->path, strerror_r(errno, buffer, sizeof buffer));
        }
        if (request->waiting)
            request->waiting(request->user);
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
    }
    pc_defer(arena, release, lock);
}

bool pc_try_lock(pc_arena *arena, const char *path) {
    held_lock *lock = new_lock(arena, path, true);
    if (attempt(path, lock) != TAKEN)
        return false;
    pc_defer(arena, release, lock);
    return true;
}
