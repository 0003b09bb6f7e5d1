/* Locks between processes. The kernel drops one when its holder dies, so no one waits on the dead. */
#ifndef PC_BASE_LOCK_H
#define PC_BASE_LOCK_H

#include "base/memory.h"

typedef struct pc_lock_request {
    const char *path; /* created if it is absent; the holder may replace it by a rename */
    bool temporary;   /* the file is only a lock, and goes with it */
    /* Called now and then while another holds the lock; may raise. May be NULL. */
    void (*waiting)(void *user);
    void *user;
} pc_lock_request;

/* Holds an exclusive lock for the arena's life. Raises PRECAST_IO if the file cannot be opened for
 * writing. On a file system without locks it goes on without one. */
void pc_lock(pc_arena *arena, const pc_lock_request *request);
/* The same for a temporary lock, but false at once if another holds it or it cannot be made. */
bool pc_try_lock(pc_arena *arena, const char *path);

#endif
