/* A CUDA device, for the files that implement one. */
#ifndef PC_BACKEND_CUDA_DRIVER_GPU_H
#define PC_BACKEND_CUDA_DRIVER_GPU_H

#include <stdatomic.h>

#include "backend/backend.h"
#include "backend/cuda/driver/driver.h"

/* The sizes of the two kernels in kernels/block.ptx that write a block, in slots. */
#define PC_FEW_SLOTS 32
#define PC_MANY_SLOTS 480

typedef struct pc_gpu {
    pc_device device;  /* first, so that the one converts to the other */
    CUcontext context; /* the primary one, which the rest of the process shares */
    atomic_int fault;  /* the CUresult that broke the context, or 0 */
    CUfunction write_few, write_many, relay;
    CUfunction end_trip; /* NULL until an engine has a loop for it */
    CUstream uploads;    /* of graphs */
} pc_gpu;

static inline pc_gpu *pc_gpu_of(pc_device *device) {
    return (pc_gpu *)device;
}

static inline CUdeviceptr pc_device_pointer(const void *address) {
    return (CUdeviceptr)(uintptr_t)address;
}

static inline void *pc_address_of(CUdeviceptr pointer) {
    return (void *)(uintptr_t)pointer; // NOLINT(performance-no-int-to-ptr)
}

/* What a thread had before it entered the device. */
typedef struct pc_visit_state {
    bool pushed;
    CUstreamCaptureMode mode;
} pc_visit_state;

/* Makes the device's context current, and lets the thread allocate while another records a stream. */
PC_MUST_USE pc_status pc_gpu_enter(pc_gpu *gpu, pc_visit_state *state);
void pc_gpu_leave(pc_visit_state *state);

/* The two halves of PC_CUDA. The first is where an injected fault strikes. */
PC_MUST_USE pc_status pc_gpu_before(pc_gpu *gpu, pc_visit_state *state, const char *function);
PC_MUST_USE pc_status pc_gpu_after(pc_gpu *gpu, pc_visit_state *state, const char *function, CUresult result);

/* Calls one of the driver's functions on a device, and gives a status. */
#define PC_CUDA(device, function, ...)                                                                                 \
    __extension__({                                                                                                    \
        pc_visit_state pc_state;                                                                                       \
        pc_status pc_refusal = pc_gpu_before(pc_gpu_of(device), &pc_state, #function);                                 \
        pc_refusal ? pc_refusal                                                                                        \
                   : pc_gpu_after(pc_gpu_of(device), &pc_state, #function, pc_driver.function(__VA_ARGS__));           \
    })

/* The same for a call that gives something back, whose failure leaves nothing to do. */
#define PC_CUDA_RELEASE(device, function, ...)                                                                         \
    do {                                                                                                               \
        pc_visit_state pc_state;                                                                                       \
        pc_status pc_refusal = pc_gpu_enter(pc_gpu_of(device), &pc_state);                                             \
        precast_status_free(                                                                                           \
            pc_refusal ? pc_refusal                                                                                    \
                       : pc_gpu_after(pc_gpu_of(device), &pc_state, #function, pc_driver.function(__VA_ARGS__)));      \
    } while (0)

/* Each fills its share of the device's functions. */
void pc_gpu_add_memory(pc_device *device);
void pc_gpu_add_streams(pc_device *device);
void pc_gpu_add_graphs(pc_device *device);
void pc_gpu_add_launches(pc_device *device);

/* Loads kernels by their names from one of the PTX files in kernels/, for the life of the process. */
PC_MUST_USE pc_status pc_gpu_load_ptx(pc_gpu *gpu, const char *file_name, const char *const *names,
                                      CUfunction *const *functions, int count);
/* Loads those of kernels/block.ptx. */
PC_MUST_USE pc_status pc_gpu_load_helpers(pc_gpu *gpu);

#endif
