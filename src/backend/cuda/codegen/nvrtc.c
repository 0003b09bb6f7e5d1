/* Kernels from source to machine code. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>

#include "backend/backend.h"
#include "backend/compiler.h"
#include "backend/cuda/codegen/sources.h"
#include "backend/cuda/driver/driver.h"

#define NVRTC_FUNCTIONS(X)                                                                                             \
    X(nvrtcVersion)                                                                                                    \
    X(nvrtcGetNumSupportedArchs)                                                                                       \
    X(nvrtcGetSupportedArchs)                                                                                          \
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
    int release;      /* 13000 for 13.0 */
    int architectures[64], architecture_count;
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
    if (!complete || nvrtc.nvrtcVersion(&major, &minor) != NVRTC_SUCCESS ||
        nvrtc.nvrtcGetNumSupportedArchs(&nvrtc.architecture_count) != NVRTC_SUCCESS ||
        nvrtc.architecture_count > PC_COUNT(nvrtc.architectures) ||
        nvrtc.nvrtcGetSupportedArchs(nvrtc.architectures) != NVRTC_SUCCESS)
        return;
    nvrtc.release = 1000 * major + 10 * minor;
    (void)snprintf(nvrtc.version, sizeof nvrtc.version, "%d.%d", major, minor);
    nvrtc.has_minimal = major > 12 || minor >= 4;
}

static const char *package_for(int driver_version) {
    return driver_version / 1000 == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc";
}

pc_status pc_compiler_version(const char **version) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    if (!nvrtc.version[0])
        return pc_error(PRECAST_NO_DEVICE,
                        "building for a GPU needs NVRTC (libnvrtc.so.13 or .12), which was not "
                        "found: install the CUDA toolkit, or run `pip install %s`",
                        package_for(pc_gpu_driver_version()));
    *version = nvrtc.version;
    return NULL;
}

pc_status pc_code_form_for(const pc_target *target, pc_code_form *form) {
    const char *version;
    PC_TRY(pc_compiler_version(&version));
    if (target->hopper && nvrtc.release < PC_OLDEST_NVRTC_FOR_HOPPER)
        return pc_error(PRECAST_NO_DEVICE, "NVRTC %s is too old for %s, which needs %d.%d: run `pip install -U %s`",
                        version, target->name, PC_CUDA_RELEASE_OF(PC_OLDEST_NVRTC_FOR_HOPPER),
                        package_for(pc_gpu_driver_version()));
    int nearest = 0;
    for (int i = 0; i < nvrtc.architecture_count; i++)
        if (nvrtc.architectures[i] <= target->architecture)
            nearest = PC_MAX(nearest, nvrtc.architectures[i]);
    if (!nearest)
        return pc_error(PRECAST_NO_DEVICE, "NVRTC %s no longer compiles for %s", version, target->name);
    *form = (pc_code_form){nvrtc.release, nearest, target->ptx || nearest / 10 != target->architecture / 10};
    return NULL;
}

/* Within a major release of CUDA, a driver loads a later compiler's machine code, but not its PTX. */
pc_status pc_check_driver_loads(const pc_code_form *form, int driver_version) {
    if (form->ptx ? form->compiler_version <= driver_version : form->compiler_version / 1000 <= driver_version / 1000)
        return NULL;
    char pin[32] = "";
    if (form->ptx)
        (void)snprintf(pin, sizeof pin, "==%d.%d.*", PC_CUDA_RELEASE_OF(driver_version));
    return pc_error(PRECAST_NO_DEVICE,
                    "NVIDIA's driver is for CUDA %d.%d, and cannot load %s from NVRTC %d.%d: run `pip install '%s%s'`, "
                    "or update the driver",
                    PC_CUDA_RELEASE_OF(driver_version), form->ptx ? "PTX" : "code",
                    PC_CUDA_RELEASE_OF(form->compiler_version), package_for(driver_version), pin);
}

static pc_status check(nvrtcResult result) {
    if (result == NVRTC_SUCCESS)
        return NULL;
    if (result == NVRTC_ERROR_OUT_OF_MEMORY)
        return pc_out_of_memory();
    return pc_error(PRECAST_INTERNAL, "NVRTC %s failed with %s", nvrtc.version, nvrtc.nvrtcGetErrorString(result));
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

static pc_status compile(nvrtcProgram program, const pc_target *target, const pc_code_form *form, atomic_bool *stop) {
    if (nvrtc.set_flow_callback)
        PC_TRY(check(nvrtc.set_flow_callback(program, must_stop, stop)));
    char architecture[64];
    (void)snprintf(architecture, sizeof architecture, "--gpu-architecture=%s_%d%s", form->ptx ? "compute" : "sm",
                   form->architecture, target->hopper ? "a" : "");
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
    pc_code_form form = {0};
    nvrtcProgram program;
    PC_TRY(pc_code_form_for(target, &form));
    PC_TRY(create_program(kernel, &program));
    pc_status status = compile(program, target, &form, stop);
    if (!status)
        status = take_image(program, form.ptx, image, size);
    status = pc_first_error(status, check(nvrtc.nvrtcDestroyProgram(&program)));
    return pc_annotate(status, "compiling %s for %s", kernel->name, target->name);
}
