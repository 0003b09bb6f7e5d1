#include "onnx/location.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_LINKS 40 /* as in Linux */

/* The real folder of a path, then that of each link's target in turn. */
typedef struct trail {
    int count;
    const char *folders[MAX_LINKS + 1];
} trail;

static const char *folder_of(pc_arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? pc_copy_text(arena, path, slash == path ? 1 : (size_t)(slash - path)) : ".";
}

/* NULL, with errno set, if the path leads nowhere. */
static const char *resolve(pc_arena *arena, const char *path) {
    char resolved[PATH_MAX];
    return realpath(path, resolved) ? pc_copy_text(arena, resolved, strlen(resolved)) : NULL;
}

static trail follow(pc_arena *arena, const char *path) {
    trail found = {0};
    for (const char *folder; found.count <= MAX_LINKS && (folder = resolve(arena, folder_of(arena, path)));) {
        found.folders[found.count++] = folder;
        char target[PATH_MAX];
        ssize_t length = readlink(path, target, sizeof target);
        if (length <= 0)
            break;
        path = pc_copy_text(arena, target, (size_t)length);
        if (*path != '/')
            path = pc_format(arena, "%s/%s", folder, path);
    }
    return found;
}

static bool is_inside(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (path[length] == '/' || length == 1);
}

/* In a Hugging Face cache, CACHE/REPOSITORY/blobs/NAME may link to CACHE/blobs/XX/HASH, where XX starts the hash. */
static bool is_shared_blob(pc_arena *arena, const char *file, const char *blobs) {
    const char *hash = strrchr(file, '/') + 1, *cache = folder_of(arena, folder_of(arena, blobs));
    const char *store = resolve(arena, pc_format(arena, "%s/blobs", cache));
    return store && !strcmp(strrchr(blobs, '/'), "/blobs") && !hash[strspn(hash, "0123456789abcdef")] &&
           !strcmp(file, pc_format(arena, "%s/%.2s/%s", store, hash, hash));
}

static bool belongs(pc_arena *arena, const trail *model, const char *path, const char *file) {
    for (int i = 0; i < model->count; i++)
        if (is_inside(file, model->folders[i]))
            return true;
    trail data = follow(arena, path);
    for (int i = 0; i < model->count && data.count > 1; i++)
        if (!strcmp(model->folders[i], data.folders[data.count - 2]))
            return is_shared_blob(arena, file, model->folders[i]);
    return false;
}

const char *pc_locate_external(pc_arena *arena, const char *model, const char *tensor, const char *location) {
    if (!*location || *location == '/')
        pc_fail(PRECAST_INVALID_MODEL, "the external data of tensor '%s' needs a relative path, not '%s'", tensor,
                location);
    trail folders = follow(arena, model);
    int cause = ENOENT;
    for (int i = 0; i < folders.count; i++) {
        const char *path = pc_format(arena, "%s/%s", folders.folders[i], location), *file = resolve(arena, path);
        if (file && belongs(arena, &folders, path, file))
            return file;
        if (file)
            pc_fail(PRECAST_INVALID_MODEL, "the external data of tensor '%s', '%s', is outside the model's folder",
                    tensor, location);
        cause = i ? cause : errno;
    }
    pc_fail(PRECAST_IO, "cannot open '%s/%s', the external data of tensor '%s': %s", folder_of(arena, model), location,
            tensor, strerror(cause));
}
