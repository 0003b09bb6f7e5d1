#include "format/pieces.h"

#include <string.h>
#include <sys/mman.h>

void pc_pieces_add(pc_arena *arena, pc_pieces *pieces, pc_bytes bytes) {
    if (bytes.size)
        PC_PUSH(arena, pieces->list, bytes);
    pieces->size += bytes.size;
}

void pc_pieces_align(pc_arena *arena, pc_pieces *pieces, size_t alignment) {
    static const uint8_t zeros[4096];
    pc_pieces_add(arena, pieces, (pc_bytes){zeros, (alignment - pieces->size % alignment) % alignment});
}

pc_bytes pc_pieces_gather(pc_arena *arena, const pc_pieces *pieces) {
    uint8_t *memory = pc_map_memory(arena, pieces->size, false), *next = memory;
    madvise(memory, pieces->size, MADV_HUGEPAGE);
    for (int i = 0; i < pieces->list.count; i++) {
        memcpy(next, pieces->list.items[i].data, pieces->list.items[i].size);
        next += pieces->list.items[i].size;
    }
    return (pc_bytes){memory, pieces->size};
}
