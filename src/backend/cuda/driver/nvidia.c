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

typedef struct search {
    pc_nvidia_library library;
    const library_file *file;
    int driver_version; /* 0 if there is no driver */
    void *found;
    void *unsuited; /* the first that was passed over */
} search;

/* The CUDA version that a library was built for, such as 12040; 0 if it does not tell. */
static int version_of(pc_nvidia_library library, void *handle) {
    static const char *const names[] = {
        [PC_NVRTC] = "nvrtcVersion", [PC_CUBLASLT] = "cublasLtGetCudartVersion", [PC_CUDNN] = "cudnnGetCudartVersion"};
    union {
        void *address;
        int (*of_nvrtc)(int *major, int *minor);
        size_t (*of_others)(void);
    } get = {handle ? dlsym(handle, names[library]) : NULL};
    if (!get.address)
        return 0;
    if (library != PC_NVRTC)
        return (int)get.of_others();
    int major = 0, minor = 0;
    return get.of_nvrtc(&major, &minor) ? 0 : 1000 * major + 10 * minor;
}

/* A driver runs the machine code of its own major release of CUDA, and of earlier ones. */
static bool suits(const search *s, void *handle) {
    int version = version_of(s->library, handle);
    return (!s->driver_version || version / 1000 <= s->driver_version / 1000) &&
           (s->library != PC_NVRTC || version >= PC_OLDEST_NVRTC_FOR_HOPPER);
}

/* Returns whether the search keeps the library. */
static bool try_path(search *s, const char *path, int flags) {
    void *handle = s->found ? NULL : dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
    if (!handle)
        return false;
    void **place = suits(s, handle) ? &s->found : &s->unsuited;
    if (*place) {
        (void)dlclose(handle);
        return false;
    }
    *place = handle;
    return true;
}

static void open_companion(const search *s, const char *library) {
    char pattern[PATH_MAX];
    glob_t found;
    int folder = (int)(strrchr(library, '/') - library);
    if (snprintf(pattern, sizeof pattern, "%.*s/%s", folder, library, s->file->companion) >= (int)sizeof pattern ||
        glob(pattern, 0, NULL, &found))
        return;
    for (size_t i = 0; i < found.gl_pathc && !dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_LOCAL); i++)
        continue;
    globfree(&found);
}

/* `folder` may hold wildcards, and is the rest of a path after `root`. */
static void look_under(search *s, const char *root, const char *folder) {
    char pattern[PATH_MAX];
    glob_t found;
    if (s->found || !root || !*root ||
        snprintf(pattern, sizeof pattern, "%s/%s/%s", root, folder, s->file->name) >= (int)sizeof pattern ||
        glob(pattern, 0, NULL, &found))
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (try_path(s, found.gl_pathv[i], 0) && s->file->companion)
            open_companion(s, found.gl_pathv[i]);
    globfree(&found);
}

/* `packages` leads from `root` to a folder of Python's packages. */
static void look_in_packages(search *s, const char *root, const char *packages) {
    char folder[128];
    (void)snprintf(folder, sizeof folder, "%s/nvidia/%s/lib", packages, s->file->package);
    look_under(s, root, folder);
}

/* Not a folder such as /tmp, in which anyone could plant a library. */
static bool is_trusted(const char *folder) {
    struct stat info;
    return !stat(folder, &info) && !(info.st_mode & S_IWOTH);
}

/* A wheel puts this library a few folders below the packages, and an environment's programs lie beside
 * its `lib`. A checkout may keep an environment beside its build folder. */
static void look_near(search *s, const char *path) {
    static const char *const layouts[] = {".", "lib/python3*/site-packages", ".venv/lib/python3*/site-packages"};
    char folder[PATH_MAX];
    if (!path || !realpath(path, folder))
        return;
    for (int level = 0; level < 4; level++) {
        char *slash = strrchr(folder, '/');
        if (!slash || slash == folder)
            break;
        *slash = '\0';
        if (!is_trusted(folder))
            break;
        for (int i = 0; i < PC_COUNT(layouts); i++)
            look_in_packages(s, folder, layouts[i]);
    }
}

static void look_everywhere(search *s) {
    try_path(s, s->file->name, 0);
    look_under(s, secure_getenv("CUDA_HOME"), "lib*");
    Dl_info self = {0};
    if (dladdr(files, &self))
        look_near(s, self.dli_fname);
    look_in_packages(s, secure_getenv("VIRTUAL_ENV"), "lib/python3*/site-packages");
    look_in_packages(s, secure_getenv("CONDA_PREFIX"), "lib/python3*/site-packages");
    look_near(s, "/proc/self/exe");
    look_in_packages(s, secure_getenv("HOME"), ".local/lib/python3*/site-packages");
    look_in_packages(s, "/usr/local", "lib/python3*/*-packages");
    look_under(s, "/usr/local/cuda", "lib64");
}

static search find(pc_nvidia_library library) {
    search s = {library, .driver_version = pc_gpu_driver_version()};
    const library_file *end = files[library] + PC_COUNT(files[library]);
    for (s.file = files[library]; s.file < end && s.file->name; s.file++)
        try_path(&s, s.file->name, RTLD_NOLOAD);
    for (s.file = files[library]; s.file < end && s.file->name; s.file++)
        look_everywhere(&s);
    return s;
}

static const search *search_once(pc_nvidia_library library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static search searches[PC_COUNT(files)];
    (void)pthread_mutex_lock(&lock);
    if (!searches[library].file)
        searches[library] = find(library);
    (void)pthread_mutex_unlock(&lock);
    return &searches[library];
}

void *pc_nvidia_open(pc_nvidia_library library) {
    const search *s = search_once(library);
    return s->found || library != PC_NVRTC ? s->found : s->unsuited;
}

static int version_at_hand(pc_nvidia_library library) {
    const search *s = search_once(library);
    return version_of(library, s->found ? s->found : s->unsuited);
}

int pc_gpu_product_library_version(void) {
    return version_at_hand(PC_CUBLASLT);
}

int pc_gpu_convolution_library_version(void) {
    return version_at_hand(PC_CUDNN);
}
