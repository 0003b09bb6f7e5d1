/* Opening a GPU, and what surrounds each call of the driver. */
#include "backend/cuda/driver/gpu.h"

#include <pthread.h>
#include <stdio.h>

#include "base/fault.h"

/* ---- Calls ---- */

static const char *name_of(CUresult result) {
    const char *name = NULL;
    return pc_driver.cuGetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "an unknown error";
}

/* After one of these the context is lost until the process ends. */
static bool is_fatal(CUresult result) {
    /* CUDA 12's first headers lack these. */
    enum { CONTAINED = 226, TENSOR_MEMORY_LEAK = 721 };
    switch ((int)result) {
    case CONTAINED:
    case TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
        return true;
    default:
        return false;
    }
}

static pc_status fault_error(const pc_gpu *gpu, CUresult fault) {
    return pc_error(PRECAST_DEVICE_FAULT, "GPU %d has faulted (%s), and this process cannot use it again",
                    gpu->device.ordinal, name_of(fault));
}

static pc_status status_of(pc_gpu *gpu, const char *function, CUresult result) {
    if (result == CUDA_SUCCESS)
        return NULL;
    if (is_fatal(result)) {
        atomic_store(&gpu->fault, (int)result);
        return fault_error(gpu, result);
    }
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return pc_error(PRECAST_OUT_OF_MEMORY, "out of memory on GPU %d, in %s", gpu->device.ordinal, function);
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_INVALID_IMAGE:
        return pc_error(PRECAST_UNSUPPORTED,
                        "the driver of GPU %d, which is for CUDA %d.%d, cannot load the engine's code (%s); update the "
                        "driver, or build the engine on this machine",
                        gpu->device.ordinal, PC_CUDA_RELEASE_OF(gpu->device.driver_version), name_of(result));
    default:
        return pc_error(PRECAST_INTERNAL, "%s failed on GPU %d with %s", function, gpu->device.ordinal,
                        name_of(result));
    }
}

pc_status pc_gpu_enter(pc_gpu *gpu, pc_visit_state *state) {
    *state = (pc_visit_state){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    if (pc_driver_forked())
        return pc_driver_open();
    int fault = atomic_load_explicit(&gpu->fault, memory_order_relaxed);
    if (fault)
        return fault_error(gpu, (CUresult)fault);
    CUcontext current = NULL;
    PC_TRY(status_of(gpu, "cuCtxGetCurrent", pc_driver.cuCtxGetCurrent(&current)));
    state->pushed = current != gpu->context;
    if (state->pushed)
        PC_TRY(status_of(gpu, "cuCtxPushCurrent", pc_driver.cuCtxPushCurrent(gpu->context)));
    (void)pc_driver.cuThreadExchangeStreamCaptureMode(&state->mode);
    return NULL;
}

void pc_gpu_leave(pc_visit_state *state) {
    (void)pc_driver.cuThreadExchangeStreamCaptureMode(&state->mode);
    CUcontext popped = NULL;
    if (state->pushed)
        (void)pc_driver.cuCtxPopCurrent(&popped);
}

pc_status pc_gpu_before(pc_gpu *gpu, pc_visit_state *state, const char *function) {
    PC_TRY(pc_gpu_enter(gpu, state));
    return pc_fault_strikes(PC_FAULT_DEVICE) ? pc_gpu_after(gpu, state, function, CUDA_ERROR_OUT_OF_MEMORY) : NULL;
}

pc_status pc_gpu_after(pc_gpu *gpu, pc_visit_state *state, const char *function, CUresult result) {
    pc_gpu_leave(state);
    return status_of(gpu, function, result);
}

/* ---- Opening ---- */

/* Dense fp16 operations of one multiprocessor in one cycle, with fp32 sums. */
static double operations_per_cycle(int architecture) {
    switch (architecture) {
    case 80:
    case 87:
        return 2048;
    case 90:
        return 4096;
    case 100:
    case 103:
    case 110:
        return 8192;
    default:
        return 1024;
    }
}

static pc_status describe(pc_gpu *gpu, CUdevice handle) {
    pc_device *device = &gpu->device;
    int major = 0, minor = 0, cache_bytes = 0, kilohertz = 0, memory_kilohertz = 0, bus_bits = 0, maps_pages = 0;
    const struct {
        int *value;
        CUdevice_attribute attribute;
    } wanted[] = {
        {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&device->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&device->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
        {&cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
        {&kilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE},
        {&memory_kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE},
        {&bus_bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH},
        {&maps_pages, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
    };
    for (int i = 0; i < PC_COUNT(wanted); i++)
        PC_TRY(PC_CUDA(device, cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute, handle));
    PC_TRY(PC_CUDA(device, cuDeviceGetName, device->name, (int)sizeof device->name, handle));
    PC_TRY(PC_CUDA(device, cuDeviceTotalMem, &device->memory_bytes, handle));
    PC_TRY(PC_CUDA(device, cuDriverGetVersion, &device->driver_version));
    device->architecture = 10 * major + minor;
    (void)snprintf(device->target, sizeof device->target, "sm_%d%s", device->architecture,
                   device->architecture == 90 ? "a" : "");
    device->cache_bytes = (size_t)cache_bytes;
    device->bytes_per_second = 2e3 * memory_kilohertz * bus_bits / 8;
    device->half_flops = 1e3 * kilohertz * device->multiprocessors * operations_per_cycle(device->architecture);
    if (device->architecture < 80)
        return pc_error(PRECAST_NO_DEVICE, "GPU %d, %s, is sm_%d, and Precast needs sm_80 (Ampere) or later",
                        device->ordinal, device->name, device->architecture);
    if (!maps_pages)
        return pc_error(PRECAST_NO_DEVICE, "%s cannot map pages of memory, which Precast needs", device->name);
    CUmemAllocationProp pages = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal}};
    return PC_CUDA(device, cuMemGetAllocationGranularity, &device->page_bytes, &pages,
                   CU_MEM_ALLOC_GRANULARITY_MINIMUM);
}

static pc_status open_gpu(pc_gpu *gpu, int ordinal) {
    gpu->device.ordinal = ordinal;
    CUdevice handle = 0;
    PC_TRY(status_of(gpu, "cuDeviceGet", pc_driver.cuDeviceGet(&handle, ordinal)));
    if (!gpu->context)
        PC_TRY(status_of(gpu, "cuDevicePrimaryCtxRetain", pc_driver.cuDevicePrimaryCtxRetain(&gpu->context, handle)));
    PC_TRY(describe(gpu, handle));
    pc_gpu_add_memory(&gpu->device);
    pc_gpu_add_streams(&gpu->device);
    pc_gpu_add_graphs(&gpu->device);
    pc_gpu_add_launches(&gpu->device);
    if (!gpu->uploads)
        PC_TRY(PC_CUDA(&gpu->device, cuStreamCreate, &gpu->uploads, CU_STREAM_NON_BLOCKING));
    return pc_gpu_load_helpers(gpu);
}

pc_status pc_gpu_count(int *count) {
    *count = 0;
    PC_TRY(pc_driver_open());
    CUresult result = pc_driver.cuDeviceGetCount(count);
    if (result != CUDA_SUCCESS)
        return pc_error(PRECAST_NO_DEVICE, "NVIDIA's driver cannot count the GPUs (%s)", name_of(result));
    *count = PC_MIN(*count, PC_MOST_GPUS);
    return *count ? NULL : pc_error(PRECAST_NO_DEVICE, "NVIDIA's driver finds no GPU");
}

pc_status pc_gpu_open(int ordinal, pc_device **device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pc_gpu gpus[PC_MOST_GPUS];
    static bool is_open[PC_MOST_GPUS];
    *device = NULL;
    int count = 0;
    PC_TRY(pc_gpu_count(&count));
    if (ordinal < 0 || ordinal >= count)
        return pc_error(PRECAST_NO_DEVICE, "there is no GPU %d: this machine has %d", ordinal, count);
    pc_gpu *gpu = &gpus[ordinal];
    (void)pthread_mutex_lock(&lock);
    pc_status status = is_open[ordinal] ? NULL : open_gpu(gpu, ordinal);
    is_open[ordinal] = !status;
    (void)pthread_mutex_unlock(&lock);
    PC_TRY(status);
    int fault = atomic_load(&gpu->fault);
    if (fault)
        return fault_error(gpu, (CUresult)fault);
    *device = &gpu->device;
    return NULL;
}
