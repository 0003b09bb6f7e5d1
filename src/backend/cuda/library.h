/* The adapters of NVIDIA's libraries. The device's context is current during each call. */
#ifndef PC_BACKEND_CUDA_LIBRARY_H
#define PC_BACKEND_CUDA_LIBRARY_H

#include "backend/backend.h"
#include "backend/cuda/driver.h"

typedef struct pc_library_call pc_library_call;

/* `*call` is NULL where the library is missing or cannot make the call. */
PC_MUST_USE pc_status pc_library_plan(pc_device *device, const pc_launch *launch, pc_library_call **call);
/* `args` has one value for each of the launch's. Any thread may call it, also in a stream capture. */
PC_MUST_USE pc_status pc_library_run(const pc_library_call *call, const pc_scalar *args, CUstream stream);
void pc_library_free(pc_library_call *call);

#endif
