/* Finding NVIDIA's libraries, which may come from a toolkit or from Python's packages. */
#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "backend/backend.h"
#include "backend/cuda/driver/driver.h"

typedef struct library_file {
    const char *name;
    const char *package;   /* its folder under `nvidia` */
    const char *companion; /* a pattern for a library beside it that it opens by name alone */
} library_file;

/* By library, the preferred file first. */
static const library_file files[][2] = {
    [PC_NVRTC] = {{"libnvrtc.so.13", "cu13", "libnvrtc-builtins.so.13.*"},
                  {"libnvrtc.so.12", "cuda_nvrtc", "libnvrtc-builtins.so.12.*"}},
    [PC_CUBLASLT] = {{"libcublasLt.so.13", "cu13"}, {"libcublasLt.so.12", "cublas"}},
    [PC_CUDNN] = {{"libcudnn.so.9", "cudnn"}},
};

static void *open_path(const char *path) {
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static void *open_first_match(const char *folder, const char *pattern) {
    char path[PATH_MAX];
    glob_t found;
    if (snprintf(path, sizeof path, "%s/%s", folder, pattern) >= (int)sizeof path || glob(path, 0, NULL, &found))
        return NULL;
    void *handle = NULL;
    for (size_t i = 0; i < found.gl_pathc && !handle; i++)
        handle = open_path(found.gl_pathv[i]);
    globfree(&found);
    return handle;
}

/* `folder` may hold wildcards, and is the rest of a path after `root`. */
static void *open_under(const char *root, const char *folder, const library_file *file) {
    char path[PATH_MAX];
    if (!root || !*root || snprintf(path, sizeof path, "%s/%s", root, folder) >= (int)sizeof path)
        return NULL;
    void *handle = open_first_match(path, file->name);
    if (handle && file->companion)
        (void)open_first_match(path, file->companion);
    return handle;
}

/* `packages` leads from `root` to a folder of Python's packages. */
static void *open_in_packages(const char *root, const char *packages, const library_file *file) {
    char folder[128];
    (void)snprintf(folder, sizeof folder, "%s/nvidia/%s/lib", packages, file->package);
    return open_under(root, folder, file);
}

/* Not a folder such as /tmp, in which anyone could plant a library. */
static bool is_trusted(const char *folder) {
    struct stat info;
    return !stat(folder, &info) && !(info.st_mode & S_IWOTH);
}

/* A wheel puts this library a few folders below the packages, and an environment's programs lie beside
 * its `lib`. A checkout may keep an environment beside its build folder. */
static void *open_near(const char *path, const library_file *file) {
    static const char *const layouts[] = {".", "lib/python3*/site-packages", ".venv/lib/python3*/site-packages"};
    char folder[PATH_MAX];
    if (!path || !realpath(path, folder))
        return NULL;
    void *handle = NULL;
    for (int level = 0; level < 4 && !handle; level++) {
        char *slash = strrchr(folder, '/');
        if (!slash || slash == folder)
            break;
        *slash = '\0';
        if (!is_trusted(folder))
            break;
        for (int i = 0; i < PC_COUNT(layouts) && !handle; i++)
            handle = open_in_packages(folder, layouts[i], file);
    }
    return handle;
}

static void *open_in_python(const library_file *file) {
    Dl_info self = {0};
    void *handle = dladdr(files, &self) ? open_near(self.dli_fname, file) : NULL;
    if (!handle)
        handle = open_in_packages(secure_getenv("VIRTUAL_ENV"), "lib/python3*/site-packages", file);
    if (!handle)
        handle = open_in_packages(secure_getenv("CONDA_PREFIX"), "lib/python3*/site-packages", file);
    if (!handle)
        handle = open_near("/proc/self/exe", file);
    if (!handle)
        handle = open_in_packages(secure_getenv("HOME"), ".local/lib/python3*/site-packages", file);
    return handle ? handle : open_in_packages("/usr/local", "lib/python3*/*-packages", file);
}

static void *search(const library_file *file) {
    void *handle = open_path(file->name);
    if (!handle)
        handle = open_under(secure_getenv("CUDA_HOME"), "lib*", file);
    if (!handle)
        handle = open_in_python(file);
    return handle ? handle : open_under("/usr/local/cuda", "lib64", file);
}

static void *find(const library_file choices[2]) {
    void *handle = NULL;
    for (int i = 0; i < 2 && choices[i].name && !handle; i++)
        handle = dlopen(choices[i].name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    for (int i = 0; i < 2 && choices[i].name && !handle; i++)
        handle = search(&choices[i]);
    return handle;
}

void *pc_nvidia_open(pc_nvidia_library library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *handles[PC_COUNT(files)];
    static bool searched[PC_COUNT(files)];
    (void)pthread_mutex_lock(&lock);
    if (!searched[library])
        handles[library] = find(files[library]);
    searched[library] = true;
    void *handle = handles[library];
    (void)pthread_mutex_unlock(&lock);
    return handle;
}

bool pc_gpu_has_product_library(void) {
    return pc_nvidia_open(PC_CUBLASLT);
}

bool pc_gpu_has_convolution_library(void) {
    return pc_nvidia_open(PC_CUDNN);
}
