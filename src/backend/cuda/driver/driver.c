#include "backend/cuda/driver/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "backend/backend.h"

#define OLDEST_DRIVER 12000

pc_driver_table pc_driver;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static char failure[256]; /* empty if the driver is open */
static atomic_bool forked;

static void after_fork(void) {
    atomic_store(&forked, true);
}

/* Returns the first symbol that the library lacks, or NULL. */
static const char *fill_table(void *library) {
    static const struct {
        const char *symbol;
        void *member;
        bool needed;
    } entries[] = {
#define NEEDED(function, symbol) {symbol, (void *)&pc_driver.function, true},
#define LATER(function, symbol) {symbol, (void *)&pc_driver.function, false},
        PC_DRIVER_FUNCTIONS(NEEDED) PC_LATER_DRIVER_FUNCTIONS(LATER)
#undef NEEDED
#undef LATER
    };
    for (int i = 0; i < PC_COUNT(entries); i++) {
        void *function = dlsym(library, entries[i].symbol);
        if (!function && entries[i].needed)
            return entries[i].symbol;
        memcpy(entries[i].member, (const void *)&function, sizeof function);
    }
    return NULL;
}

static void explain_start(CUresult result) {
    const char *name = "an unknown error";
    (void)pc_driver.cuGetErrorName(result, &name);
    if (result == CUDA_ERROR_NO_DEVICE)
        (void)snprintf(failure, sizeof failure, "NVIDIA's driver finds no GPU");
    else if (result == CUDA_ERROR_NOT_INITIALIZED)
        (void)snprintf(failure, sizeof failure,
                       "NVIDIA's driver did not start (%s), as in the child of a fork whose parent used the GPU", name);
    else
        (void)snprintf(failure, sizeof failure, "NVIDIA's driver did not start (%s)", name);
}

static void open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        (void)snprintf(failure, sizeof failure, "NVIDIA's driver (libcuda.so.1) is not installed");
        return;
    }
    const char *missing = fill_table(library);
    if (missing) {
        (void)snprintf(failure, sizeof failure, "NVIDIA's driver lacks %s; one for CUDA 12 or later is needed",
                       missing);
        return;
    }
    int version = 0;
    CUresult result = pc_driver.cuInit(0);
    if (result == CUDA_SUCCESS)
        result = pc_driver.cuDriverGetVersion(&version);
    if (result != CUDA_SUCCESS)
        explain_start(result);
    else if (version < OLDEST_DRIVER)
        (void)snprintf(failure, sizeof failure, "NVIDIA's driver is for CUDA %d.%d; one for CUDA 12 or later is needed",
                       PC_CUDA_RELEASE_OF(version));
    else if (pthread_atfork(NULL, NULL, after_fork))
        (void)snprintf(failure, sizeof failure, "out of memory while opening NVIDIA's driver");
}

/* The driver tells this without being started, so the process may still fork. */
int pc_gpu_driver_version(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    __typeof__(cuDriverGetVersion) *get = NULL;
    *(void **)&get = library ? dlsym(library, "cuDriverGetVersion") : NULL;
    int version = 0;
    return get && get(&version) == CUDA_SUCCESS ? version : 0;
}

bool pc_driver_forked(void) {
    return atomic_load_explicit(&forked, memory_order_relaxed);
}

pc_status pc_driver_open(void) {
    if (pc_driver_forked())
        return pc_error(PRECAST_NO_DEVICE, "the GPU cannot be used after a fork of a process that had used it; fork "
                                           "before the first engine is opened, or spawn a new process");
    (void)pthread_once(&once, open_driver);
    return failure[0] ? pc_error(PRECAST_NO_DEVICE, "%s", failure) : NULL;
}
