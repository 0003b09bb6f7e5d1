/* Modules: a kernel's source is compiled by clang++, with the twins in place of the PTX wrappers, into a
 * shared library that is kept under PRECAST_EMULATOR_CACHE. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "backend/backend.h"
#include "emulator.h"

struct CUmod_st {
    struct CUfunc_st functions[8];
    int count;
    char *image; /* NULL for the library's own PTX */
    size_t image_size;
};

static const char *next(const char *text) {
    return text + strlen(text) + 1;
}

/* ---- kernels/block.ptx and trip.ptx ---- */

static void write_block(void **arguments) {
    unsigned count = *(unsigned *)arguments[1];
    if (!emulator_current->index)
        memcpy(*(void **)arguments[0], arguments[2], count * sizeof(uint64_t));
}

static void relay(void **arguments) {
    const size_t piece =
        (size_t)emulator_current->block.x * emulator_current->block_size.x + emulator_current->thread.x;
    if (piece < *(unsigned *)arguments[2])
        memcpy(*(char **)arguments[0] + 16 * piece, *(char **)arguments[1] + 16 * piece, 16);
}

/* The copies have no order, so they go backwards, and before the condition is read. */
static void end_trip(void **arguments) {
    if (emulator_current->index || emulator_current->block.x)
        return;
    pc_itinerary *itinerary = *(pc_itinerary **)arguments[0];
    const pc_trip *trip = itinerary->trip;
    for (int64_t i = trip->copy_count; i-- > 0;)
        memcpy(trip->copies[i].to, trip->copies[i].from, trip->copies[i].size);
    itinerary->trip = trip->next;
    if (*trip->condition && trip->next)
        return;
    *itinerary->last = (pc_last_trip){(int32_t)trip->number, *trip->condition};
    **(unsigned **)arguments[1] = 0;
}

static bool find_built_in(CUfunction function) {
    static const struct {
        const char *name;
        entry_fn *entry;
        unsigned sizes[4];
    } kernels[] = {{"precast_write_block_32", write_block, {8, 4, 32 * 8}},
                   {"precast_write_block_480", write_block, {8, 4, 480 * 8}},
                   {"precast_relay", relay, {8, 8, 4}},
                   {"precast_end_trip", end_trip, {8, 8}}};
    for (int i = 0; i < PC_COUNT(kernels); i++) {
        if (strcmp(function->name, kernels[i].name) != 0)
            continue;
        function->entry = kernels[i].entry;
        function->sizes = kernels[i].sizes;
    }
    return function->entry != NULL;
}

/* ---- Compiling ---- */

static uint64_t hash_file(const char *path, uint64_t hash) {
    static char text[1 << 17];
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? 0 : read(file, text, sizeof text);
    if (file >= 0)
        close(file);
    return XXH3_64bits_withSeed(text, size > 0 ? (size_t)size : 0, hash);
}

static const char *twin_path(char path[PATH_MAX], const char *name) {
    (void)snprintf(path, PATH_MAX, "%s/twins/%s", EMULATOR_SOURCE, name);
    return path;
}

static uint64_t hash_inputs(const struct CUfunc_st *function) {
    char path[PATH_MAX];
    uint64_t hash = XXH3_64bits(function->image, function->image_size);
    hash = hash_file(EMULATOR_SOURCE "/machine.h", hash_file(EMULATOR_SOURCE "/device.h", hash));
    for (const char *name = next(next(next(function->image))); *name; name = next(next(name)))
        hash = hash_file(twin_path(path, name), hash);
    return hash;
}

static void write_source(const char *folder, const char *name, const char *text, const char *entry) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.2000s/%s", folder, name);
    FILE *file = fopen(path, "we");
    if (!file)
        return;
    (void)fputs(text, file);
    if (entry)
        (void)fprintf(file, "\nEMULATOR_ENTRY(%s)\n", entry);
    (void)fclose(file);
}

/* The sources stay in their folder, for whoever debugs the kernel. */
static bool build_library(const struct CUfunc_st *function, const char *stem, const char *library) {
    char folder[2048], source[PATH_MAX], output[PATH_MAX], twin[PATH_MAX], target[64];
    (void)snprintf(folder, sizeof folder, "%.2000s.%d", stem, (int)getpid());
    (void)snprintf(source, sizeof source, "%s/kernel.cpp", folder);
    (void)snprintf(output, sizeof output, "%s/kernel.so", folder);
    const char *arch = next(function->image), *text = next(arch);
    (void)snprintf(target, sizeof target, "-D__CUDA_ARCH__=%ld0", strtol(arch, NULL, 10));
    mkdir(folder, 0700);
    write_source(folder, "kernel.cpp", text, function->name);
    for (const char *name = next(text); *name; name = next(next(name)))
        if (access(twin_path(twin, name), R_OK))
            write_source(folder, name, next(name), NULL);

    char built_ins[] = EMULATOR_SOURCE "/device.h", twins[] = EMULATOR_SOURCE "/twins";
    // clang-format off
    char *const command[] = {
        "clang++", "-std=c++17", "-O1", "-w", "-fPIC", "-shared", "-nostdlib", "-march=native", "-fno-exceptions",
        "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-unroll-loops", "-Wno-c++11-narrowing",
        "-fsanitize=alignment", "-fsanitize-trap=alignment", "-Wl,-Bsymbolic", target, "-include", built_ins,
        "-I", twins, "-I", folder, source, "-o", output, NULL};
    // clang-format on
    pid_t child;
    int status = 0;
    return !posix_spawnp(&child, command[0], NULL, NULL, command, environ) &&
           TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && !status && !rename(output, library);
}

static bool load_library(CUfunction function) {
    const char *cache = getenv("PRECAST_EMULATOR_CACHE");
    cache = cache ? cache : EMULATOR_BINARY "/kernels";
    mkdir(cache, 0700);
    char stem[2048], library[PATH_MAX];
    (void)snprintf(stem, sizeof stem, "%s/%016llx", cache, (unsigned long long)hash_inputs(function));
    (void)snprintf(library, sizeof library, "%s.so", stem);
    if (access(library, R_OK) && !build_library(function, stem, library))
        return false;
    /* The kernel's library finds the machine's functions, and the maths library, through this one. */
    void *handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL) ? dlopen(library, RTLD_NOW) : NULL;
    if (!handle) {
        (void)fprintf(stderr, "emulator: %s\n", dlerror());
        return false;
    }
    function->sizes = *(const unsigned **)dlsym(handle, "emulator_sizes");
    function->entry = (entry_fn *)dlsym(handle, "emulator_entry");
    return true;
}

bool compile_function(CUfunction function) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    bool ready = function->entry || load_library(function);
    pthread_mutex_unlock(&lock);
    return ready;
}

/* ---- The driver's calls ---- */

/* Machine code runs within its family of architectures, and PTX on any later one. */
static bool runs_here(const void *image) {
    long target = strtol(next(image), NULL, 10);
    bool is_ptx = strstr(next(image), "ptx") != NULL;
    return target <= architecture() && (is_ptx || target / 10 == architecture() / 10);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    bool emulated = !strncmp(image, IMAGE_MARK, sizeof IMAGE_MARK);
    if (emulated ? !runs_here(image) : !strstr(image, ".entry precast_") || architecture() < 80)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = calloc(1, sizeof **module);
    if (emulated) {
        const char *end = image;
        while (*end)
            end = next(end);
        (*module)->image_size = (size_t)(end + 1 - (const char *)image);
        (*module)->image = memcpy(malloc((*module)->image_size), image, (*module)->image_size);
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
    free(hmod->image);
    free(hmod);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    if (hmod->count == 8)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *hfunc = &hmod->functions[hmod->count++];
    **hfunc = (struct CUfunc_st){.image = hmod->image, .image_size = hmod->image_size, .shared_limit = 48 << 10};
    (void)snprintf((*hfunc)->name, sizeof(*hfunc)->name, "%s", name);
    bool found = hmod->image ? strstr(next(next(hmod->image)), name) != NULL : find_built_in(*hfunc);
    return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc) {
    *pi = attrib == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? hfunc->shared_limit
          : attrib == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK       ? 1024
          : attrib == CU_FUNC_ATTRIBUTE_PTX_VERSION && hfunc->image ? (int)strtol(next(hfunc->image), NULL, 10)
                                                                    : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return CUDA_SUCCESS;
    hfunc->shared_limit = value;
    return value <= shared_limit() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
