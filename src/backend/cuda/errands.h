/* A thread for each GPU that makes slow calls to the driver, one after another, while requests go on.
 *
 * It starts on first use and stays until the process exits: with a new thread for each, a graph takes
 * 1.4 times as long to make ready. */
#ifndef PC_BACKEND_CUDA_ERRANDS_H
#define PC_BACKEND_CUDA_ERRANDS_H

#include "base/status.h"

typedef struct pc_errand {
    struct pc_errand *next;
    pc_status (*work)(void *user);
    void *user;
    pc_status failure;
    bool done;
} pc_errand;

/* False if no thread can be had. Otherwise the errand belongs to the thread until pc_errand_finish. */
bool pc_errand_start(pc_errand *errand, int ordinal, pc_status (*work)(void *user), void *user);

/* Waits for an errand and gives its status. One that is zeroed or already finished gives NULL at once. */
PC_MUST_USE pc_status pc_errand_finish(pc_errand *errand);

#endif
