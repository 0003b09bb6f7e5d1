/* Files: mapped reads, and writes that appear whole or not at all. Errors name the path and cause. */
#ifndef PC_BASE_FILE_H
#define PC_BASE_FILE_H

#include <dirent.h>

#include "base/memory.h"

typedef struct pc_bytes {
    const uint8_t *data;
    size_t size;
} pc_bytes;

/* Maps a regular file read-only for the arena's life. */
pc_bytes pc_map_file(pc_arena *arena, const char *path);
/* Zeroed pages for the arena's life. Those that are `shared` stay so with the child of a fork. */
void *pc_map_memory(pc_arena *arena, size_t size, bool shared);

/* Opens a folder for the arena's life. NULL, with errno set, if it cannot be read. */
DIR *pc_open_folder(pc_arena *arena, const char *path);
/* Creates a folder and its missing parents. */
PC_MUST_USE pc_status pc_make_folders(const char *path, unsigned mode);

/* Writes every byte to a descriptor. */
PC_MUST_USE pc_status pc_write_all(int descriptor, const void *bytes, size_t size, const char *path);

/* Who may not read a file, and so may not read what is made from it. Zeroed, it keeps nobody out. */
typedef struct pc_privacy {
    unsigned denied; /* bits of a mode */
    unsigned group;  /* the one that may read, where others may not */
} pc_privacy;

#define PC_OWNER_ONLY ((pc_privacy){.denied = 0077})

/* Adds what a file or a folder denies. `path` may be NULL or lead nowhere. */
void pc_privacy_add(pc_privacy *privacy, const char *path);

/* Writes the pieces to a temporary name beside `path`, ending in ".tmp", and renames it. A failure
 * leaves `path` as it was, and the new file is no more readable than one that it replaces. `named` is for a file that
 * the user asked for: a link is followed, the bytes reach the disk before the rename, and the temporary files of
 * writers that were killed are removed. */
PC_MUST_USE pc_status pc_write_private_file(const char *path, const pc_bytes *pieces, int count, unsigned mode,
                                            bool named, pc_privacy privacy);

static inline PC_MUST_USE pc_status pc_write_file(const char *path, const pc_bytes *pieces, int count, unsigned mode,
                                                  bool named) {
    return pc_write_private_file(path, pieces, count, mode, named, (pc_privacy){0});
}

#endif
