#include "engine/pieces.h"

#include <string.h>
#include <sys/mman.h>

#include "base/fault.h"

void pc_pieces_add(pc_arena *arena, pc_pieces *pieces, pc_bytes bytes) {
    if (bytes.size)
        PC_PUSH(arena, pieces->list, bytes);
    pieces->size += bytes.size;
}

void pc_pieces_align(pc_arena *arena, pc_pieces *pieces, size_t alignment) {
    static const uint8_t zeros[4096];
    pc_pieces_add(arena, pieces, (pc_bytes){zeros, (alignment - pieces->size % alignment) % alignment});
}

static void unmap(void *resource) {
    const pc_bytes *mapping = resource;
    munmap((void *)mapping->data, mapping->size);
}

pc_bytes pc_pieces_gather(pc_arena *arena, const pc_pieces *pieces) {
    pc_bytes *mapping = PC_NEW(arena, pc_bytes);
    size_t size = PC_MAX(pieces->size, 1);
    uint8_t *memory = pc_fault_strikes(PC_FAULT_ALLOCATION)
                          ? MAP_FAILED
                          : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        pc_raise(pc_out_of_memory());
    madvise(memory, size, MADV_HUGEPAGE);
    *mapping = (pc_bytes){memory, size};
    pc_defer(arena, unmap, mapping);
    for (int i = 0; i < pieces->list.count; i++) {
        memcpy(memory, pieces->list.items[i].data, pieces->list.items[i].size);
        memory += pieces->list.items[i].size;
    }
    return (pc_bytes){mapping->data, pieces->size};
}
