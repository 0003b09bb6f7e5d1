/* A file in the making. These raise. */
#ifndef PC_FORMAT_PIECES_H
#define PC_FORMAT_PIECES_H

#include "base/file.h"

/* Bytes that are not gathered in one place, so that weights are never copied. */
typedef struct pc_pieces {
    PC_VEC(pc_bytes) list;
    size_t size;
} pc_pieces;

/* Borrows the bytes. */
void pc_pieces_add(pc_arena *arena, pc_pieces *pieces, pc_bytes bytes);
/* Adds zeros up to a multiple of `alignment`, which is at most 4096. */
void pc_pieces_align(pc_arena *arena, pc_pieces *pieces, size_t alignment);
/* Gathers pieces into page-aligned memory that lasts as long as the arena. */
pc_bytes pc_pieces_gather(pc_arena *arena, const pc_pieces *pieces);

#endif
