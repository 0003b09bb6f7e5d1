/* A thread for each GPU that makes slow calls to the driver, one after another, while requests go on.
 *
 * It starts on first use and stays until the process exits: with a new thread for each, a graph takes
 * 1.4 times as long to make ready. */
#ifndef PC_BACKEND_CUDA_DRIVER_WORKER_H
#define PC_BACKEND_CUDA_DRIVER_WORKER_H

#include "base/status.h"

typedef struct pc_driver_job {
    struct pc_driver_job *next;
    pc_status (*work)(void *user);
    void *user;
    pc_status failure;
    bool done;
} pc_driver_job;

/* False if no thread can be had. Otherwise the job belongs to the thread until pc_driver_job_finish. */
bool pc_driver_job_start(pc_driver_job *job, int ordinal, pc_status (*work)(void *user), void *user);

/* Waits for a job and gives its status. One that is zeroed or already finished gives NULL at once. */
PC_MUST_USE pc_status pc_driver_job_finish(pc_driver_job *job);

#endif
