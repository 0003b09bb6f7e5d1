// Loaders by which the copy engine fills an operand's tile. A part of gemm_hopper.cu.
#pragma once

#if A_MAPPED_WINDOWS
// That is the number of the map's spatial axes. Each step is one tap of the kernel and up to TILE_K of its channels.
INLINE int steps_per_tap(const Step &s) {
    return ceil_div<int>(s.channels, TILE_K);
}

INLINE int depth_at(const Step &s, u32 step) {
    return step / steps_per_tap(s) * s.channels + step % steps_per_tap(s) * TILE_K;
}

struct MappedA {
    int channel, x, y, z, image; // of the tile's first window

    INLINE MappedA(const Step &s, const Tile &tile, int) : channel(s.a_start(tile.batch)) {
        const u32 line = (u32)tile.row / s.output0, plane = line / s.output1;
        x = (u32)tile.row % s.output0 * s.stride0 - s.pad0;
        y = line % s.output1 * s.stride1 - s.pad1;
        z = plane % s.output2 * s.stride2 - s.pad2;
        image = plane / s.output2;
    }

    INLINE void load(const Step &s, const Stage &stage, u32 step) const {
        const u32 tap = step / steps_per_tap(s), row = tap / s.kernel0;
        const int first = channel + step % steps_per_tap(s) * TILE_K, dx = tap % s.kernel0 * s.dilation0;
        if constexpr (A_MAPPED_WINDOWS == 2)
            tensor_load_windows(stage.address(), s.a_map, stage.full(), first, x, y, image, dx, row * s.dilation1);
        else
            tensor_load_windows(stage.address(), s.a_map, stage.full(), first, x, y, z, image, dx,
                                row % s.kernel1 * s.dilation1, row / s.kernel1 * s.dilation2);
    }
};
#else
INLINE int depth_at(const Step &, int step) {
    return step * TILE_K;
}

struct MappedA {
    int line;

    template <typename S> INLINE MappedA(const S &s, const Tile &tile, int) : line(s.a_start(tile.batch) + tile.row) {}

    template <typename S> INLINE void load(const S &s, const Stage &stage, int step) const {
        tensor_load(stage.address(), s.a_map, stage.full(), step * TILE_K, line);
    }
};
#endif

// The map's axes are the depth, then the digits of a column in the order that shuffles them. With nothing to
// shuffle there is one digit, and it is the last axis too. A box is half of the tile where that has two PARTS, or where
// each block of a pair loads one half for both.
struct MappedB {
    static constexpr int UNIT = RUN > 2 ? 4 * RUN : 1, BOXES = PAIRED ? 1 : PARTS;
    int half, line, apart;

    template <typename S>
    INLINE MappedB(const S &s, const Tile &tile, int rank)
        : half(PAIRED ? rank : 0), apart((PARTS > 1 ? s.columns : TILE_N / 2) / UNIT) {
        line = (s.b_start(tile.batch) + tile.column) / UNIT + half * apart;
    }

    template <typename S> INLINE void load(const S &s, const Stage &stage, int step) const {
        const u32 to = stage.address() + A_BYTES + half * B_BYTES / 2;
        if constexpr (PAIRED)
            tensor_multicast(to, s.b_map, stage.full(), 3, depth_at(s, step), 0, 0, 0, line);
#pragma unroll
        for (int box = 0; !PAIRED && box < BOXES; box++)
            tensor_load(to + box * B_BYTES / 2, s.b_map, stage.full(), depth_at(s, step), 0, 0, 0, line + box * apart);
    }

    template <typename S> INLINE void prefetch(const S &s, int step) const {
#pragma unroll
        for (int box = 0; box < BOXES; box++)
            tensor_prefetch(s.b_map, depth_at(s, step), 0, 0, 0, line + box * apart);
    }
};

// A_BOUND or B_BOUND is set where the map is in the parameter block.
template <typename S> INLINE void prepare_tensor_maps(const S &s) {
    if constexpr (A_MAPPED)
        A_BOUND ? acquire_tensor_map(s.a_map) : prefetch_tensor_map(s.a_map);
    if constexpr (B_MAPPED)
        B_BOUND ? acquire_tensor_map(s.b_map) : prefetch_tensor_map(s.b_map);
}
