/* The archives that NumPy's .npz files are, in memory, through libzip. Both directions raise. */
#ifndef PC_TENSORIO_ZIP_H
#define PC_TENSORIO_ZIP_H

#include "base/file.h"
#include "base/text.h"

typedef struct pc_zip_member {
    const char *name;
    pc_bytes contents;
} pc_zip_member;

typedef PC_VEC(pc_zip_member) pc_zip_members;

bool pc_is_zip(pc_bytes file);
/* Checks each member's checksum. */
pc_zip_members pc_zip_read(pc_arena *arena, pc_bytes file);
pc_bytes pc_zip_write(pc_arena *arena, const pc_zip_members *members);

#endif
