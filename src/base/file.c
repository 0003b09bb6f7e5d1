#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fault.h"

static pc_status io_error(const char *action, const char *path, int cause) {
    char buffer[128];
    return pc_error(cause == ENOMEM ? PRECAST_OUT_OF_MEMORY : PRECAST_IO, "cannot %s %s: %s", action, path,
                    strerror_r(cause, buffer, sizeof buffer));
}

static void unmap(void *resource) {
    const pc_bytes *mapping = resource;
    munmap((void *)mapping->data, mapping->size);
}

static pc_status map_descriptor(int descriptor, const char *path, pc_bytes *mapping) {
    struct stat info;
    if (fstat(descriptor, &info))
        return io_error("read", path, errno);
    if (!S_ISREG(info.st_mode))
        return pc_error(PRECAST_IO, "cannot read %s: it is %s", path,
                        S_ISDIR(info.st_mode) ? "a folder" : "not a regular file");
    if (!info.st_size)
        return NULL;
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return io_error("map", path, errno);
    *mapping = (pc_bytes){data, (size_t)info.st_size};
    return NULL;
}

pc_bytes pc_map_file(pc_arena *arena, const char *path) {
    pc_bytes *mapping = PC_NEW(arena, pc_bytes);
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        pc_raise(io_error("open", path, errno));
    pc_status status = map_descriptor(descriptor, path, mapping);
    close(descriptor);
    pc_check(status);
    if (!mapping->size)
        return (pc_bytes){(const uint8_t *)"", 0};
    pc_defer(arena, unmap, mapping);
    return *mapping;
}

void *pc_map_memory(pc_arena *arena, size_t size, bool shared) {
    pc_bytes *mapping = PC_NEW(arena, pc_bytes);
    mapping->size = PC_MAX(size, 1);
    int flags = MAP_ANONYMOUS | (shared ? MAP_SHARED : MAP_PRIVATE);
    void *memory = pc_fault_strikes(PC_FAULT_ALLOCATION)
                       ? MAP_FAILED
                       : mmap(NULL, mapping->size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED)
        pc_raise(pc_out_of_memory());
    mapping->data = memory;
    pc_defer(arena, unmap, mapping);
    return memory;
}

static void close_folder(void *folder) {
    closedir(folder);
}

DIR *pc_open_folder(pc_arena *arena, const char *path) {
    DIR *folder = opendir(path);
    if (folder)
        pc_defer(arena, close_folder, folder);
    return folder;
}

static bool is_folder(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

pc_status pc_make_folders(const char *path, unsigned mode) {
    char prefix[PATH_MAX];
    size_t length = strlen(path);
    if (!length || length >= sizeof prefix)
        return io_error("create the folder", path, length ? ENAMETOOLONG : ENOENT);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        memcpy(prefix, path, end);
        prefix[end] = '\0';
        if (!mkdir(prefix, mode))
            continue;
        int cause = errno;
        if (!is_folder(prefix))
            return io_error("create the folder", prefix, cause == EEXIST ? ENOTDIR : cause);
    }
    return NULL;
}

pc_status pc_write_all(int descriptor, const void *bytes, size_t size, const char *path) {
    if (pc_fault_strikes(PC_FAULT_WRITE))
        return io_error("write", path, ENOSPC);
    for (size_t done = 0; done < size;) {
        ssize_t written = write(descriptor, (const char *)bytes + done, size - done);
        if (written < 0 && errno != EINTR)
            return io_error("write", path, errno);
        done += written > 0 ? (size_t)written : 0;
    }
    return NULL;
}

void pc_privacy_add(pc_privacy *privacy, const char *path) {
    struct stat info;
    if (!path || stat(path, &info) || info.st_mode & S_IROTH)
        return;
    bool shared = info.st_mode & S_IRGRP && (!privacy->denied || privacy->group == info.st_gid);
    privacy->denied |= shared ? S_IRWXO : S_IRWXO | S_IRWXG;
    privacy->group = info.st_gid;
}

/* ---- Temporary files: PATH.PROCESS.SERIAL.tmp, locked for as long as its writer lives ---- */

static bool is_temporary_of(const char *name, const char *base) {
    size_t length = strlen(base);
    if (strncmp(name, base, length) != 0)
        return false;
    name += length;
    for (int part = 0; part < 2; part++) {
        size_t digits = *name == '.' ? strspn(name + 1, "0123456789") : 0;
        if (!digits)
            return false;
        name += 1 + digits;
    }
    return !strcmp(name, ".tmp");
}

static void remove_abandoned(const char *path) {
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/'), *base = slash ? slash + 1 : path;
    (void)snprintf(folder, sizeof folder, "%.*s.", (int)(base - path), path);
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *item; (item = readdir(listing));) {
        int descriptor = is_temporary_of(item->d_name, base)
                             ? openat(dirfd(listing), item->d_name, O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)
                             : -1;
        if (descriptor < 0)
            continue;
        if (!flock(descriptor, LOCK_EX | LOCK_NB))
            (void)unlinkat(dirfd(listing), item->d_name, 0);
        close(descriptor);
    }
    closedir(listing);
}

/* Process ids repeat across containers that share a folder, so a name may be taken. */
static int create_temporary(const char *path, unsigned mode, char name[PATH_MAX]) {
    static atomic_uint serial;
    for (;;) {
        if (snprintf(name, PATH_MAX, "%s.%d.%u.tmp", path, (int)getpid(), atomic_fetch_add(&serial, 1)) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return -1;
        }
        int descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (descriptor < 0 && errno != EEXIST)
            return -1;
        if (descriptor < 0)
            continue;
        /* Another writer may have taken it for abandoned before the lock. */
        struct stat info;
        if (flock(descriptor, LOCK_EX) || fstat(descriptor, &info) || info.st_nlink)
            return descriptor;
        close(descriptor);
    }
}

/* Gives the file to the group that may read its source, or else to no group. */
static int restrict_group(int descriptor, pc_privacy privacy) {
    struct stat info;
    if (privacy.denied != S_IRWXO || !fchown(descriptor, (uid_t)-1, privacy.group))
        return 0;
    return fstat(descriptor, &info) || fchmod(descriptor, info.st_mode & S_IRWXU);
}

static pc_status write_pieces(int descriptor, const pc_bytes *pieces, int count, const char *path) {
    for (int i = 0; i < count; i++)
        PC_TRY(pc_write_all(descriptor, pieces[i].data, pieces[i].size, path));
    return NULL;
}

static pc_status close_written(int descriptor, pc_status status, const char *path) {
    return close(descriptor) && !status ? io_error("write", path, errno) : status;
}

pc_status pc_write_private_file(const char *path, const pc_bytes *pieces, int count, unsigned mode, bool named,
                                pc_privacy privacy) {
    char resolved[PATH_MAX], temporary[PATH_MAX];
    const char *target = named && realpath(path, resolved) ? resolved : path;
    /* A rename would replace a device, a pipe or a link that leads to no name, instead of writing to it. */
    struct stat info;
    if (!(named ? lstat : stat)(target, &info) && !S_ISREG(info.st_mode)) {
        int descriptor = open(target, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode & ~privacy.denied);
        return descriptor < 0 ? io_error("write", path, errno)
                              : close_written(descriptor, write_pieces(descriptor, pieces, count, path), path);
    }
    if (named)
        remove_abandoned(target);
    pc_privacy_add(&privacy, target);
    int descriptor = create_temporary(target, mode & ~privacy.denied, temporary);
    if (descriptor < 0)
        return io_error("write", path, errno);
    /* Closing may be what reports an error, so a second descriptor keeps the lock until the rename. */
    int lock = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    pc_status status = lock < 0 || restrict_group(descriptor, privacy) ? io_error("write", path, errno)
                                                                       : write_pieces(descriptor, pieces, count, path);
    if (!status && named && fsync(descriptor))
        status = io_error("write", path, errno);
    status = close_written(descriptor, status, path);
    if (!status && rename(temporary, target))
        status = io_error("write", path, errno);
    if (status)
        unlink(temporary);
    if (lock >= 0)
        close(lock);
    return status;
}
