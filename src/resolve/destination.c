#include "resolve/destination.h"

#include <stdatomic.h>
#include <string.h>

#include "backend/compiler.h"
#include "base/log.h"

bool pc_is_gpu_target(const char *target) {
    return strcmp(target, "cpu") != 0 && strcmp(target, "mirror") != 0;
}

/* Machine code runs on later minor versions of its architecture, and PTX on any later one. Code for a
 * name that ends in "a" runs on that architecture alone. */
static pc_status check_runs_on(const pc_target *target, const pc_device *gpu) {
    bool exclusive = target->name[strlen(target->name) - 1] == 'a';
    bool same_family = target->architecture / 10 == gpu->architecture / 10;
    bool runs = exclusive ? target->architecture == gpu->architecture
                          : target->architecture <= gpu->architecture && (same_family || target->ptx);
    if (!runs)
        return pc_error(PRECAST_NO_DEVICE, "the engine is for %s, and GPU %d, %s, is %s", target->name, gpu->ordinal,
                        gpu->name, gpu->target);
    if (gpu->shared_bytes < target->shared_bytes)
        return pc_error(PRECAST_NO_DEVICE, "the engine is for %s, which has more shared memory than GPU %d, %s (%s)",
                        target->name, gpu->ordinal, gpu->name, gpu->target);
    return NULL;
}

pc_status pc_device_for(const precast_options *options, const char *target, bool ptx, pc_device **device) {
    static const char *const asked[] = {
        [PC_DEVICE_CPU] = "cpu", [PC_DEVICE_CUDA] = "cuda", [PC_DEVICE_MIRROR] = "mirror"};
    *device = NULL;
    if (options->device != PC_DEVICE_AUTO &&
        strcmp(asked[options->device], pc_is_gpu_target(target) ? "cuda" : target) != 0)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the engine is for %s, but the option device is %s", target,
                        asked[options->device]);
    if (!pc_is_gpu_target(target)) {
        *device = strcmp(target, "mirror") == 0 ? pc_mirror_open() : NULL;
        return NULL;
    }
    pc_target wanted;
    pc_device *gpu = NULL;
    PC_TRY(pc_target_find(target, ptx, &wanted));
    PC_TRY(pc_annotate(pc_gpu_open(options->device_ordinal, &gpu), "the engine is for %s", wanted.name));
    PC_TRY(check_runs_on(&wanted, gpu));
    *device = gpu;
    return NULL;
}

static pc_status choose_named_target(const precast_options *options, bool must_run, pc_destination *destination) {
    if (!pc_is_gpu_target(options->target)) {
        destination->target = options->target;
        return pc_device_for(options, options->target, false, &destination->device);
    }
    pc_target target;
    PC_TRY(pc_annotate(pc_target_find(options->target, options->ptx, &target), "option target"));
    destination->target = target.name;
    pc_status status = pc_device_for(options, target.name, options->ptx, &destination->device);
    if (status && (must_run || precast_status_code(status) != PRECAST_NO_DEVICE))
        return status;
    precast_status_free(status);
    /* Times from a GPU of another architecture say nothing about the target. */
    destination->can_time = destination->device && destination->device->architecture == target.architecture;
    return NULL;
}

static pc_status choose_own_gpu(const precast_options *options, pc_destination *destination) {
    pc_device *gpu = NULL;
    pc_target target;
    PC_TRY(pc_gpu_open(options->device_ordinal, &gpu));
    pc_status unknown = pc_target_find(gpu->target, options->ptx, &target);
    if (unknown) {
        pc_status status =
            pc_error(PRECAST_NO_DEVICE, "GPU %d, %s: %s", gpu->ordinal, gpu->name, precast_status_message(unknown));
        precast_status_free(unknown);
        return status;
    }
    PC_TRY(check_runs_on(&target, gpu));
    *destination = (pc_destination){target.name, gpu, true};
    return NULL;
}

/* A GPU that was asked for by number is never replaced by the CPU. */
static pc_status choose_gpu_or_cpu(const precast_options *options, pc_destination *destination) {
    static atomic_bool told;
    pc_status status = choose_own_gpu(options, destination);
    if (!status || options->device == PC_DEVICE_CUDA || precast_status_code(status) != PRECAST_NO_DEVICE)
        return status;
    int count = 0;
    pc_status uncounted = pc_gpu_count(&count);
    precast_status_free(uncounted);
    if (options->device_ordinal && !uncounted && count)
        return status;
    if (pc_log_enabled(options->log_level, PRECAST_LOG_WARNING) && !atomic_exchange(&told, true))
        pc_log(options->log_level, PRECAST_LOG_WARNING, "running on the CPU: %s", precast_status_message(status));
    precast_status_free(status);
    return NULL;
}

pc_status pc_choose_destination(const precast_options *options, bool must_run, pc_destination *destination) {
    *destination = (pc_destination){.target = "cpu"};
    if (options->target)
        PC_TRY(choose_named_target(options, must_run, destination));
    else if (options->device == PC_DEVICE_MIRROR)
        *destination = (pc_destination){.target = "mirror", .device = pc_mirror_open()};
    else if (options->device != PC_DEVICE_CPU)
        PC_TRY(choose_gpu_or_cpu(options, destination));
    destination->can_time &= options->tuning_seconds > 0;
    return NULL;
}
