/* Calls into cuBLASLt and cuDNN. The device is current around each of these. */
#ifndef PC_BACKEND_CUDA_LIBRARIES_LIBRARY_H
#define PC_BACKEND_CUDA_LIBRARIES_LIBRARY_H

#include "backend/backend.h"
#include "backend/cuda/driver/driver.h"

typedef struct pc_library_call pc_library_call;

/* `*call` is NULL if the library is missing, has another version than the build's, or declines. */
PC_MUST_USE pc_status pc_library_plan(pc_device *device, const pc_launch *launch, pc_library_call **call);
/* `args` has the address that each of the launch's arguments stands for. Any thread may call it. */
PC_MUST_USE pc_status pc_library_run(const pc_library_call *call, const pc_scalar *args, CUstream stream);
void pc_library_free(pc_library_call *call);

#endif
