#include "backend/cuda/library.h"

pc_status pc_library_plan(pc_device *device, const pc_launch *launch, pc_library_call **call) {
    (void)device, (void)launch;
    *call = NULL;
    return NULL;
}

pc_status pc_library_run(const pc_library_call *call, const pc_scalar *args, CUstream stream) {
    (void)call, (void)args, (void)stream;
    return pc_error(PRECAST_INTERNAL, "no library call was planned");
}

void pc_library_free(pc_library_call *call) {
    pc_free(call);
}
