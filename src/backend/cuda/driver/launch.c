/* Loading kernels on a GPU, and launching them. */
#include <inttypes.h>
#include <string.h>

#include "backend/cuda/codegen/sources.h"
#include "backend/cuda/driver/gpu.h"
#include "backend/cuda/libraries/library.h"

#define MOST_ARGS (PC_MOST_PARAMETER_BYTES / 8)
#define MOST_MAPS (PC_MOST_PARAMETER_BYTES / PC_TENSOR_MAP_BYTES)

struct pc_executable {
    CUmodule module;
    CUfunction function;
    pc_library_call *call;
};

/* ---- Loading ---- */

static void unload(pc_device *device, pc_executable *code) {
    if (!code)
        return;
    pc_visit_state state;
    pc_status refusal = pc_gpu_enter(pc_gpu_of(device), &state);
    if (!refusal) {
        if (code->module)
            (void)pc_driver.cuModuleUnload(code->module);
        if (code->call)
            pc_library_free(code->call);
        pc_gpu_leave(&state);
    }
    precast_status_free(refusal);
    pc_free(code);
}

static pc_status load_image(pc_device *device, pc_bytes image, CUmodule *module) {
    if (image.size >= 4 && !memcmp(image.data, "\177ELF", 4))
        return PC_CUDA(device, cuModuleLoadData, module, image.data);
    /* PTX, which the driver reads up to a terminator. */
    char *text = pc_calloc(image.size + 1, 1);
    if (!text)
        return pc_out_of_memory();
    if (image.size)
        memcpy(text, image.data, image.size);
    pc_status status = PC_CUDA(device, cuModuleLoadData, module, text);
    pc_free(text);
    return status;
}

static pc_status fill_code(pc_device *device, const pc_kernel *kernel, pc_executable *code) {
    PC_TRY(load_image(device, kernel->image, &code->module));
    PC_TRY(PC_CUDA(device, cuModuleGetFunction, &code->function, code->module, kernel->name));
    int fixed = 0;
    PC_TRY(PC_CUDA(device, cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, code->function));
    return PC_CUDA(device, cuFuncSetAttribute, code->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   device->shared_bytes - fixed);
}

static pc_status load_kernel(pc_device *device, const pc_kernel *kernel, pc_executable **code) {
    *code = pc_calloc(1, sizeof **code);
    if (!*code)
        return pc_out_of_memory();
    pc_status status = fill_code(device, kernel, *code);
    if (status) {
        unload(device, *code);
        *code = NULL;
    }
    return pc_annotate(status, "loading the kernel %s", kernel->name);
}

static pc_status plan_library(pc_device *device, const pc_launch *launch, pc_executable **code) {
    *code = NULL;
    pc_executable *made = pc_calloc(1, sizeof *made);
    if (!made)
        return pc_out_of_memory();
    pc_visit_state state;
    pc_status status = pc_gpu_before(pc_gpu_of(device), &state, "a library");
    if (!status) {
        status = pc_library_plan(device, launch, &made->call);
        pc_gpu_leave(&state);
    }
    if (status || !made->call)
        pc_free(made);
    else
        *code = made;
    return status;
}

pc_status pc_gpu_load_ptx(pc_gpu *gpu, const char *file_name, const char *const *names, CUfunction *const *functions,
                          int count) {
    const pc_source_file *file = pc_source_files;
    while (file->name && strcmp(file->name, file_name) != 0)
        file++;
    if (!file->name)
        return pc_error(PRECAST_INTERNAL, "the library was built without %s", file_name);
    pc_device *device = &gpu->device;
    CUmodule module = NULL;
    PC_TRY(PC_CUDA(device, cuModuleLoadData, &module, file->text));
    pc_status status = NULL;
    for (int i = 0; i < count && !status; i++)
        status = PC_CUDA(device, cuModuleGetFunction, functions[i], module, names[i]);
    if (status)
        PC_CUDA_RELEASE(device, cuModuleUnload, module);
    return status;
}

pc_status pc_gpu_load_helpers(pc_gpu *gpu) {
    return pc_gpu_load_ptx(gpu, "block.ptx",
                           (const char *[]){"precast_write_block_32", "precast_write_block_480", "precast_relay"},
                           (CUfunction *[]){&gpu->write_few, &gpu->write_many, &gpu->relay}, 3);
}

/* ---- Tensor maps ---- */

static CUtensorMapDataType map_type(precast_dtype dtype) {
    switch (dtype) {
    case PRECAST_FLOAT16:
        return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case PRECAST_BFLOAT16:
        return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case PRECAST_FLOAT32: /* only tensor cores read these, and the copy rounds for them */
        return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    default:
        break;
    }
    size_t size = precast_dtype_size(dtype);
    return size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
           : size == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                       : CU_TENSOR_MAP_DATA_TYPE_UINT64;
}

static CUtensorMapSwizzle map_swizzle(int bytes) {
    return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
           : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
           : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                         : CU_TENSOR_MAP_SWIZZLE_NONE;
}

static pc_status encode_map(pc_device *device, const pc_tensor_map *map, pc_scalar base, const pc_scalar *symbols,
                            CUtensorMap *encoded) {
    cuuint64_t sizes[5] = {0}, strides[5] = {0};
    cuuint32_t box[5] = {0}, steps[5] = {0};
    for (int i = 0; i < map->rank; i++) {
        /* The driver takes no empty map. Nothing is copied through one. */
        int64_t size = pc_evaluate(map->sizes[i], symbols).i;
        sizes[i] = (cuuint64_t)PC_MAX(size, 1);
        strides[i] = i ? (cuuint64_t)pc_evaluate(map->strides[i], symbols).i : 0;
        box[i] = (cuuint32_t)map->box[i];
        steps[i] = (cuuint32_t)PC_MAX(map->steps[i], 1);
    }
    void *address = pc_address_of((CUdeviceptr)base.i);
    if (map->im2col)
        return PC_CUDA(device, cuTensorMapEncodeIm2col, encoded, map_type(map->dtype), (cuuint32_t)map->rank, address,
                       sizes, strides + 1, map->lower, map->upper, box[0], box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       map_swizzle(map->swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return PC_CUDA(device, cuTensorMapEncodeTiled, encoded, map_type(map->dtype), (cuuint32_t)map->rank, address, sizes,
                   strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, map_swizzle(map->swizzle),
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static pc_status encode_for_block(pc_device *device, const pc_arg *arg, void *address, const pc_scalar *symbols,
                                  pc_scalar *values) {
    _Static_assert(sizeof(CUtensorMap) == PC_MAP_SLOTS * sizeof *values, "a map fills its slots");
    CUtensorMap encoded = {0};
    /* An empty tensor may have no address, and then nothing is copied. */
    const pc_scalar base = {.i = (int64_t)(intptr_t)address + (arg->value ? pc_evaluate(arg->value, symbols).i : 0)};
    if (address)
        PC_TRY(encode_map(device, arg->map, base, symbols, &encoded));
    memcpy(values, &encoded, sizeof encoded);
    return NULL;
}

/* ---- Launching ---- */

typedef struct arguments {
    CUtensorMap maps[MOST_MAPS];
    pc_scalar values[MOST_ARGS];
    void *pointers[MOST_ARGS];
} arguments;

static pc_status resolve(pc_device *device, const pc_launch *launch, const pc_binding *binding, arguments *args) {
    for (int i = 0, maps = 0; i < launch->args.count; i++) {
        const pc_arg *arg = &launch->args.items[i];
        if (i == MOST_ARGS || maps == MOST_MAPS)
            return pc_error(PRECAST_LIMIT, "a kernel has more arguments than a launch can carry");
        args->values[i] = pc_resolve_arg(arg, binding);
        args->pointers[i] = &args->values[i];
        if (arg->kind == PC_ARG_TENSOR_MAP) {
            PC_TRY(encode_map(device, arg->map, args->values[i], binding->symbols, &args->maps[maps]));
            args->pointers[i] = &args->maps[maps++];
        }
    }
    return NULL;
}

static pc_status launch_kernel(pc_device *device, CUstream stream, const pc_launch *launch, const pc_executable *code,
                               const pc_scalar *symbols, void **pointers, bool overlap) {
    unsigned grid[3], cluster[3];
    for (int axis = 0; axis < 3; axis++) {
        int64_t blocks = launch->grid[axis] ? pc_evaluate(launch->grid[axis], symbols).i : 1;
        if (blocks > (axis ? UINT16_MAX : INT32_MAX))
            return pc_error(PRECAST_LIMIT, "a grid of %" PRId64 " blocks along axis %d is too large", blocks, axis);
        grid[axis] = (unsigned)blocks;
        cluster[axis] = (unsigned)PC_MAX(launch->cluster[axis], 1);
    }
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (overlap)
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value.programmaticStreamSerializationAllowed = 1};
    if (cluster[0] * cluster[1] * cluster[2] > 1)
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  .value.clusterDim = {cluster[0], cluster[1], cluster[2]}};
    CUlaunchConfig config = {.gridDimX = grid[0],
                             .gridDimY = grid[1],
                             .gridDimZ = grid[2],
                             .blockDimX = (unsigned)launch->threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)launch->shared_bytes,
                             .hStream = stream,
                             .attrs = attributes,
                             .numAttrs = count};
    return PC_CUDA(device, cuLaunchKernelEx, &config, code->function, pointers, NULL);
}

static pc_status launch_any(pc_device *device, pc_stream *stream, const pc_launch *launch, const pc_executable *code,
                            const pc_binding *binding, bool after_kernel) {
    if (pc_launch_is_empty(launch, binding->symbols))
        return NULL;
    arguments args;
    PC_TRY(resolve(device, launch, binding, &args));
    if (!code->call)
        return launch_kernel(device, (CUstream)stream, launch, code, binding->symbols, args.pointers,
                             launch->dependent && after_kernel);
    pc_visit_state state;
    PC_TRY(pc_gpu_before(pc_gpu_of(device), &state, "a library"));
    pc_status status = pc_library_run(code->call, args.values, (CUstream)stream);
    pc_gpu_leave(&state);
    return status;
}

static pc_status write_block(pc_device *device, pc_stream *stream, void *block, const pc_scalar *values, int count) {
    const pc_gpu *gpu = pc_gpu_of(device);
    for (int done = 0; done < count; done += PC_MANY_SLOTS) {
        unsigned part = (unsigned)PC_MIN(count - done, PC_MANY_SLOTS);
        bool few = part <= PC_FEW_SLOTS;
        pc_scalar carried[PC_MANY_SLOTS];
        memcpy(carried, values + done, part * sizeof *values);
        memset(carried + part, 0, ((few ? PC_FEW_SLOTS : PC_MANY_SLOTS) - part) * sizeof *values);
        void *to = (pc_scalar *)block + done;
        void *pointers[] = {(void *)&to, &part, carried};
        CUlaunchConfig config = {1, 1, 1, (part + 31) / 32 * 32, 1, 1, .hStream = (CUstream)stream};
        PC_TRY(PC_CUDA(device, cuLaunchKernelEx, &config, few ? gpu->write_few : gpu->write_many, pointers, NULL));
    }
    return NULL;
}

static pc_status relay(pc_device *device, pc_stream *stream, void *to, const void *from, size_t size) {
    enum { THREADS = 128 };
    unsigned pieces = (unsigned)((size + 15) / 16);
    void *pointers[] = {(void *)&to, (void *)&from, &pieces};
    CUlaunchConfig config = {(pieces + THREADS - 1) / THREADS, 1, 1, THREADS, 1, 1, .hStream = (CUstream)stream};
    return size ? PC_CUDA(device, cuLaunchKernelEx, &config, pc_gpu_of(device)->relay, pointers, NULL) : NULL;
}

void pc_gpu_add_launches(pc_device *device) {
    device->load_kernel = load_kernel;
    device->plan_library = plan_library;
    device->unload = unload;
    device->launch = launch_any;
    device->write_block = write_block;
    device->relay = relay;
    device->encode_map = encode_for_block;
}
