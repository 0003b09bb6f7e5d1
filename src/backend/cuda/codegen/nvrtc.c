/* Kernels from source to machine code. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "backend/compiler.h"
#include "backend/cuda/codegen/sources.h"
#include "backend/cuda/driver/driver.h"

#define NVRTC_FUNCTIONS(X)                                                                                             \
    X(nvrtcVersion)                                                                                                    \
    X(nvrtcGetErrorString)                                                                                             \
    X(nvrtcCreateProgram)                                                                                              \
    X(nvrtcCompileProgram)                                                                                             \
    X(nvrtcDestroyProgram)                                                                                             \
    X(nvrtcGetCUBINSize)                                                                                               \
    X(nvrtcGetCUBIN)                                                                                                   \
    X(nvrtcGetPTXSize)                                                                                                 \
    X(nvrtcGetPTX)                                                                                                     \
    X(nvrtcGetProgramLogSize)                                                                                          \
    X(nvrtcGetProgramLog)

static struct {
#define MEMBER(function) __typeof__(function) *(function);
    NVRTC_FUNCTIONS(MEMBER)
#undef MEMBER
    /* NULL in an NVRTC that cannot be interrupted. */
    nvrtcResult (*set_flow_callback)(nvrtcProgram program, int (*callback)(void *user, void *reserved), void *user);
    char version[32]; /* empty if it could not be opened */
    bool has_minimal; /* the option that leaves out the runtime's declarations, which are slow to parse */
} nvrtc;

static void open_once(void) {
    void *library = pc_nvidia_open(PC_NVRTC);
    if (!library)
        return;
    bool complete = true;
#define LOOK_UP(function)                                                                                              \
    *(void **)&nvrtc.function = dlsym(library, #function);                                                             \
    complete = complete && nvrtc.function;
    NVRTC_FUNCTIONS(LOOK_UP)
#undef LOOK_UP
    *(void **)&nvrtc.set_flow_callback = dlsym(library, "nvrtcSetFlowCallback");
    int major, minor;
    if (!complete || nvrtc.nvrtcVersion(&major, &minor) != NVRTC_SUCCESS)
        return;
    (void)snprintf(nvrtc.version, sizeof nvrtc.version, "%d.%d", major, minor);
    nvrtc.has_minimal = major > 12 || minor >= 4;
}

pc_status pc_compiler_version(const char **version) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    if (!nvrtc.version[0])
        return pc_error(PRECAST_NO_DEVICE, "building for a GPU needs NVRTC (libnvrtc.so.13 or .12), which was not "
                                           "found: install the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc`");
    *version = nvrtc.version;
    return NULL;
}

static pc_status check(nvrtcResult result) {
    if (result == NVRTC_SUCCESS)
        return NULL;
    if (result == NVRTC_ERROR_OUT_OF_MEMORY)
        return pc_out_of_memory();
    /* The only option that can be wrong is an architecture newer than the compiler. */
    precast_code code = result == NVRTC_ERROR_INVALID_OPTION ? PRECAST_UNSUPPORTED : PRECAST_INTERNAL;
    return pc_error(code, "NVRTC %s failed with %s", nvrtc.version, nvrtc.nvrtcGetErrorString(result));
}

static pc_status create_program(const pc_kernel *kernel, nvrtcProgram *program) {
    const char *names[PC_MOST_SOURCE_FILES], *texts[PC_MOST_SOURCE_FILES];
    int count = 0;
    for (; count < PC_MOST_SOURCE_FILES && pc_source_files[count].name; count++) {
        names[count] = pc_source_files[count].name;
        texts[count] = pc_source_files[count].text;
    }
    return check(nvrtc.nvrtcCreateProgram(program, kernel->source, "step.cu", count, texts, names));
}

/* Consumes `failure`, and gives it with the start of the compiler's messages. */
static pc_status with_log(nvrtcProgram program, pc_status failure) {
    size_t size = 0;
    char *log = nvrtc.nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS ? pc_calloc(size + 1, 1) : NULL;
    pc_status status = failure;
    if (log && nvrtc.nvrtcGetProgramLog(program, log) == NVRTC_SUCCESS && log[0]) {
        status = pc_error(precast_status_code(failure), "%s:\n%.3000s", precast_status_message(failure), log);
        precast_status_free(failure);
    }
    pc_free(log);
    return status;
}

static int must_stop(void *stop, void *reserved) {
    (void)reserved;
    return atomic_load((atomic_bool *)stop);
}

static pc_status compile(nvrtcProgram program, const pc_target *target, atomic_bool *stop) {
    if (nvrtc.set_flow_callback)
        PC_TRY(check(nvrtc.set_flow_callback(program, must_stop, stop)));
    char architecture[64];
    (void)snprintf(architecture, sizeof architecture, "--gpu-architecture=%s%s", target->ptx ? "compute" : "sm",
                   strchr(target->name, '_'));
    const char *options[] = {architecture, "--std=c++17", "--disable-warnings", "--minimal"};
    nvrtcResult result = nvrtc.nvrtcCompileProgram(program, PC_COUNT(options) - !nvrtc.has_minimal, options);
    if (result != NVRTC_SUCCESS && atomic_load(stop))
        return pc_error(PRECAST_CANCELLED, "it was stopped");
    pc_status status = check(result);
    return status ? with_log(program, status) : NULL;
}

static pc_status take_image(nvrtcProgram program, bool ptx, void **image, size_t *size) {
    PC_TRY(check(ptx ? nvrtc.nvrtcGetPTXSize(program, size) : nvrtc.nvrtcGetCUBINSize(program, size)));
    char *bytes = pc_malloc(*size);
    if (!bytes)
        return pc_out_of_memory();
    pc_status status = check(ptx ? nvrtc.nvrtcGetPTX(program, bytes) : nvrtc.nvrtcGetCUBIN(program, bytes));
    if (status)
        pc_free(bytes);
    else
        *image = bytes;
    return status;
}

pc_status pc_compile_kernel(const pc_target *target, const pc_kernel *kernel, atomic_bool *stop, void **image,
                            size_t *size) {
    const char *version;
    nvrtcProgram program;
    PC_TRY(pc_compiler_version(&version));
    PC_TRY(create_program(kernel, &program));
    pc_status status = compile(program, target, stop);
    if (!status)
        status = take_image(program, target->ptx, image, size);
    status = pc_first_error(status, check(nvrtc.nvrtcDestroyProgram(&program)));
    return pc_annotate(status, "compiling %s for %s", kernel->name, target->name);
}
