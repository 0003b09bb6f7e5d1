// The layout of operand tiles in shared memory, which the copy engine, ldmatrix and wgmma all understand.
//
// A tile starts at a multiple of 1024 bytes and has rows of 128 bytes. Within row r, the 16-byte chunk c
// lies at position c ^ (r % 8), so that a column of chunks covers every bank.
#pragma once

#include "prelude.cuh"

constexpr int ROW_BYTES = 128;

// The byte offset of a chunk in its tile.
INLINE u32 swizzled(u32 row, u32 chunk) {
    return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4);
}

// Describes a tile to wgmma. Adding n / 16 to a descriptor moves its start by n bytes.
//
// If the rows run along the depth, the next instruction starts 32 bytes further on. If they run across it (a
// transposed operand), it starts 16 rows further on, and `panel_bytes` parts the tiles of 64 columns each.
INLINE u64 tile_descriptor(u32 address, u32 panel_bytes = 16) {
    constexpr u64 swizzle_128 = 1ull << 62, eight_rows = (8ull * ROW_BYTES / 16) << 32;
    return swizzle_128 | eight_rows | (panel_bytes / 16 << 16) | ((address & 0x3ffff) / 16);
}
