// kernels/hopper_stores.cuh in plain C++. The copy engine stores at once.
#pragma once

#include "hopper.cuh"

inline void store_matrices(u32 address, const u32 (&words)[4]) {
    const auto rows = exchange(address);
    for (int i = 0; i < 4; i++)
        *(u32 *)emulator_shared_pointer(rows[8 * i + emulator_lane() / 4] + emulator_lane() % 4 * 4, 4) = words[i];
    __syncwarp();
}

inline void tensor_store(const TensorMap *opaque, u32 from, int x, int y, int z, int w, int v) {
    const emulator_tensor_map &map = checked_map(opaque, 5, false, from, x);
    if (map.element_bytes != 2 || map.box[2] * map.box[3] * map.box[4] != 1)
        emulator_fail("stores are emulated for rows of 16-bit elements only");
    if ((u64)z >= map.sizes[2] || (u64)w >= map.sizes[3] || (u64)v >= map.sizes[4])
        return;
    u8 *corner = map.base + (y * map.strides[1] + z * map.strides[2] + w * map.strides[3] + v * map.strides[4]);
    for (int row = 0; row < map.box[1] && (u64)(y + row) < map.sizes[1]; row++)
        for (int i = 0; i < map.box[0] && (u64)(x + i) < map.sizes[0]; i++)
            ((u16 *)(corner + row * map.strides[1]))[x + i] =
                *(const u16 *)swizzled_pointer(from + 2 * (row * map.box[0] + i), map.swizzle_bytes, 2);
}

inline void tensor_store_commit() {}

inline void tensor_store_wait() {}
