/* All of the CUDA driver that Precast uses, behind one table, and the way to NVIDIA's other libraries. */
#ifndef PC_BACKEND_CUDA_DRIVER_DRIVER_H
#define PC_BACKEND_CUDA_DRIVER_DRIVER_H

#include <cuda.h>

#include "base/status.h"

/* Every ordinal of an open GPU is below this. */
#define PC_MOST_GPUS 64

/* Each function with the symbol that is looked up in libcuda.so.1. CUDA 12 and 13 have them all. */
#define PC_DRIVER_FUNCTIONS(X)                                                                                         \
    X(cuInit, "cuInit")                                                                                                \
    X(cuDriverGetVersion, "cuDriverGetVersion")                                                                        \
    X(cuGetErrorName, "cuGetErrorName")                                                                                \
    X(cuDeviceGetCount, "cuDeviceGetCount")                                                                            \
    X(cuDeviceGet, "cuDeviceGet")                                                                                      \
    X(cuDeviceGetName, "cuDeviceGetName")                                                                              \
    X(cuDeviceGetAttribute, "cuDeviceGetAttribute")                                                                    \
    X(cuDeviceTotalMem, "cuDeviceTotalMem_v2")                                                                         \
    X(cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain")                                                            \
    X(cuCtxGetCurrent, "cuCtxGetCurrent")                                                                              \
    X(cuCtxPushCurrent, "cuCtxPushCurrent_v2")                                                                         \
    X(cuCtxPopCurrent, "cuCtxPopCurrent_v2")                                                                           \
    X(cuCtxSynchronize, "cuCtxSynchronize")                                                                            \
    X(cuThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode")                                          \
    X(cuMemGetInfo, "cuMemGetInfo_v2")                                                                                 \
    X(cuMemAlloc, "cuMemAlloc_v2")                                                                                     \
    X(cuMemFree, "cuMemFree_v2")                                                                                       \
    X(cuMemHostAlloc, "cuMemHostAlloc")                                                                                \
    X(cuMemFreeHost, "cuMemFreeHost")                                                                                  \
    X(cuMemGetAllocationGranularity, "cuMemGetAllocationGranularity")                                                  \
    X(cuMemAddressReserve, "cuMemAddressReserve")                                                                      \
    X(cuMemAddressFree, "cuMemAddressFree")                                                                            \
    X(cuMemCreate, "cuMemCreate")                                                                                      \
    X(cuMemRelease, "cuMemRelease")                                                                                    \
    X(cuMemMap, "cuMemMap")                                                                                            \
    X(cuMemUnmap, "cuMemUnmap")                                                                                        \
    X(cuMemSetAccess, "cuMemSetAccess")                                                                                \
    X(cuMemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2")                                                                       \
    X(cuMemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2")                                                                       \
    X(cuMemcpyDtoDAsync, "cuMemcpyDtoDAsync_v2")                                                                       \
    X(cuMemsetD8Async, "cuMemsetD8Async")                                                                              \
    X(cuStreamCreate, "cuStreamCreate")                                                                                \
    X(cuStreamDestroy, "cuStreamDestroy_v2")                                                                           \
    X(cuStreamSynchronize, "cuStreamSynchronize")                                                                      \
    X(cuStreamWaitEvent, "cuStreamWaitEvent")                                                                          \
    X(cuStreamIsCapturing, "cuStreamIsCapturing")                                                                      \
    X(cuStreamBeginCapture, "cuStreamBeginCapture_v2")                                                                 \
    X(cuStreamEndCapture, "cuStreamEndCapture")                                                                        \
    X(cuEventCreate, "cuEventCreate")                                                                                  \
    X(cuEventDestroy, "cuEventDestroy_v2")                                                                             \
    X(cuEventRecord, "cuEventRecord")                                                                                  \
    X(cuEventElapsedTime, "cuEventElapsedTime")                                                                        \
    X(cuGraphInstantiateWithFlags, "cuGraphInstantiateWithFlags")                                                      \
    X(cuGraphDestroy, "cuGraphDestroy")                                                                                \
    X(cuGraphUpload, "cuGraphUpload")                                                                                  \
    X(cuGraphLaunch, "cuGraphLaunch")                                                                                  \
    X(cuGraphExecDestroy, "cuGraphExecDestroy")                                                                        \
    X(cuModuleLoadData, "cuModuleLoadData")                                                                            \
    X(cuModuleUnload, "cuModuleUnload")                                                                                \
    X(cuModuleGetFunction, "cuModuleGetFunction")                                                                      \
    X(cuFuncGetAttribute, "cuFuncGetAttribute")                                                                        \
    X(cuFuncSetAttribute, "cuFuncSetAttribute")                                                                        \
    X(cuLaunchKernelEx, "cuLaunchKernelEx")                                                                            \
    X(cuLaunchHostFunc, "cuLaunchHostFunc")                                                                            \
    X(cuTensorMapEncodeTiled, "cuTensorMapEncodeTiled")                                                                \
    X(cuTensorMapEncodeIm2col, "cuTensorMapEncodeIm2col")

/* For loops in graphs. Each is NULL with a driver that lacks it. */
#define PC_LATER_DRIVER_FUNCTIONS(X)                                                                                   \
    X(cuGraphCreate, "cuGraphCreate")                                                                                  \
    X(cuGraphConditionalHandleCreate, "cuGraphConditionalHandleCreate")                                                \
    X(cuGraphAddNode_v2, "cuGraphAddNode_v2")                                                                          \
    X(cuStreamBeginCaptureToGraph, "cuStreamBeginCaptureToGraph")

typedef struct pc_driver_table {
#define PC_DRIVER_MEMBER(function, symbol) __typeof__(function) *(function);
    PC_DRIVER_FUNCTIONS(PC_DRIVER_MEMBER)
    PC_LATER_DRIVER_FUNCTIONS(PC_DRIVER_MEMBER)
#undef PC_DRIVER_MEMBER
} pc_driver_table;

/* Filled once pc_driver_open has succeeded. */
extern pc_driver_table pc_driver;

/* Opens and initialises the driver on first need. Fails with PRECAST_NO_DEVICE. */
PC_MUST_USE pc_status pc_driver_open(void);
/* Whether this process is the child of a fork that came after the driver was opened. */
bool pc_driver_forked(void);

typedef enum pc_nvidia_library { PC_NVRTC, PC_CUBLASLT, PC_CUDNN } pc_nvidia_library;

/* A handle for dlsym that is never closed, or NULL. It takes a copy that the process has loaded, or else looks on the
 * loader's path, under CUDA_HOME and in the `nvidia` folders of Python's packages, for CUDA 13's library and then for
 * CUDA 12's. It passes over those that do not suit the driver. If no NVRTC suits, it gives the first that it found,
 * which can still build for other machines. Needs no driver. Any thread may call it. */
void *pc_nvidia_open(pc_nvidia_library library);

/* Keeps a loaded library from changing how the process handles signals. */
void pc_keep_signal_handlers(void *library);

/* The first NVRTC that has `st.async`, which the kernels for Hopper use. */
#define PC_OLDEST_NVRTC_FOR_HOPPER 12010

#endif
