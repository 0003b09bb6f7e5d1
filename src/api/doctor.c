/* What this machine has of all that Precast can use. */
#include "backend/backend.h"
#include "backend/compiler.h"
#include "backend/cpu/cpu.h"
#include "cache/cache.h"

typedef struct examination {
    const precast_options *options;
    char **json;
    pc_arena *arena;
    json_t *checks;
} examination;

/* With `advice` NULL the thing was found. */
static void report(const examination *e, const char *name, const char *detail, const char *advice) {
    json_t *check =
        pc_json(e->arena, "{sssbsO}", "name", name, "found", !advice, "detail", pc_json_text(e->arena, detail));
    if (advice)
        pc_json_set(check, "advice", pc_json_text(e->arena, advice));
    pc_json_append(e->checks, check);
}

/* How the compiler at hand serves a GPU. Says nothing if it makes the GPU's own machine code. */
static void check_code(const examination *e, const char *name, const pc_device *gpu, const pc_target *target) {
    const char *version = NULL, *check = pc_format(e->arena, "%s code", name);
    pc_code_form form = {0};
    pc_status status = pc_compiler_version(&version);
    precast_status_free(status);
    if (status)
        return;
    status = pc_code_form_for(target, &form);
    status = status ? status : pc_check_driver_loads(&form, gpu->driver_version);
    if (status)
        report(e, check, "no engine can be built for it here", pc_keep_message(e->arena, status));
    else if (form.architecture != gpu->architecture)
        report(e, check,
               pc_format(e->arena, "NVRTC %s predates %s, which runs %s for sm_%d", version, gpu->target,
                         form.ptx ? "PTX" : "machine code", form.architecture),
               NULL);
}

static void check_gpu(const examination *e, int ordinal) {
    const char *name = pc_format(e->arena, "cuda:%d", ordinal);
    pc_device *gpu = NULL;
    pc_target target;
    pc_status status = pc_gpu_open(ordinal, &gpu);
    if (status) {
        const char *advice = precast_status_code(status) == PRECAST_NO_DEVICE
                                 ? "models run on the CPU, or on another GPU with device=cuda:N"
                                 : "see whether nvidia-smi shows it as free to use";
        report(e, name, pc_keep_message(e->arena, status), advice);
        return;
    }
    status = pc_target_find(gpu->target, false, &target);
    report(e, name,
           pc_format(e->arena, "%s, %s, %d multiprocessors, %.1f GiB, driver for CUDA %d.%d", gpu->name, gpu->target,
                     gpu->multiprocessors, (double)gpu->memory_bytes / (1 << 30),
                     PC_CUDA_RELEASE_OF(gpu->driver_version)),
           status ? pc_keep_message(e->arena, status) : NULL);
    if (!status)
        check_code(e, name, gpu, &target);
}

static void check_gpus(const examination *e) {
    int count = 0;
    pc_status status = pc_gpu_count(&count);
    if (status || !count)
        report(e, "GPU", status ? pc_keep_message(e->arena, status) : "the driver sees no GPU",
               "install NVIDIA's driver, and start a container with --gpus all; until then models run on the CPU");
    for (int i = 0; !status && i < count; i++)
        check_gpu(e, i);
}

static void check_library(const examination *e, const char *name, int version, const char *work, const char *package) {
    int driver = pc_gpu_driver_version();
    const char *advice = pc_format(e->arena, "optional: pip install %s, or set CUDA_HOME", package);
    if (!version)
        report(e, name, "not found", advice);
    else if (driver && version / 1000 > driver / 1000)
        report(e, name,
               pc_format(e->arena, "not used: it is for CUDA %d, and the driver for CUDA %d.%d", version / 1000,
                         PC_CUDA_RELEASE_OF(driver)),
               advice);
    else
        report(e, name, pc_format(e->arena, "its %s are timed against Precast's own", work), NULL);
}

static void check_libraries(const examination *e) {
    const char *version = NULL;
    pc_status status = pc_compiler_version(&version);
    report(e, "NVRTC", status ? pc_keep_message(e->arena, status) : version,
           status ? "only a build for a GPU needs it; CUDA_HOME may name a toolkit" : NULL);
    bool older = pc_gpu_driver_version() / 1000 == 12;
    check_library(e, "cuBLASLt", pc_gpu_product_library_version(), "products",
                  older ? "nvidia-cublas-cu12" : "nvidia-cublas");
    check_library(e, "cuDNN", pc_gpu_convolution_library_version(), "convolutions",
                  older ? "nvidia-cudnn-cu12" : "nvidia-cudnn-cu13");
}

static void check_cpu(const examination *e) {
    report(e, "CPU", pc_format(e->arena, "%d cores, %s", pc_core_count(), pc_cpu_instruction_set()), NULL);
    const char *version = pc_cpu_library_version();
    report(e, "oneDNN", version ? version : "not found",
           version ? NULL : "optional, for faster products and convolutions on the CPU: apt install libdnnl-dev");
}

static void check_cache(const examination *e) {
    precast_options *options = pc_options_clone(e->arena, e->options);
    const pc_cache *cache = pc_cache_open(e->arena, options, false);
    if (!cache->root) {
        report(e, "cache", cache->problem, "without a cache, every start builds again");
        return;
    }
    int engines = pc_cache_list(e->arena, cache, PC_CACHE_ENGINES, "*.precast").count;
    report(e, "cache",
           pc_format(e->arena, "%s, %d engine%s%s%s", cache->root, engines, engines == 1 ? "" : "s",
                     cache->problem ? "; " : "", cache->problem ? cache->problem : ""),
           NULL);
}

static void examine(pc_arena *arena, void *user) {
    examination *e = user;
    e->arena = arena;
    e->checks = pc_json(arena, "[]");
    check_gpus(e);
    check_libraries(e);
    check_cpu(e);
    check_cache(e);
    *e->json = pc_json_export(arena, pc_json(arena, "{sssO}", "version", PRECAST_VERSION, "checks", e->checks));
}

precast_status *precast_doctor(const precast_options *options, char **json) {
    *json = NULL;
    return pc_with_arena(examine, &(examination){options, json});
}
