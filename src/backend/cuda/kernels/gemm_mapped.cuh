// Loaders by which the copy engine fills an operand's tile. A part of gemm_hopper.cu.
#pragma once

// The corner of the window of a tile's first row.
struct Corner {
    int x, y, z, image;

    INLINE Corner(u32 row, const int (&outputs)[3], const int (&strides)[3], const int (&pads)[3]) {
        const u32 line = row / outputs[0], plane = line / outputs[1];
        x = row % outputs[0] * strides[0] - pads[0];
        y = line % outputs[1] * strides[1] - pads[1];
        z = plane % outputs[2] * strides[2] - pads[2];
        image = plane / outputs[2];
    }

    template <int AXES>
    INLINE void load(const Stage &stage, const TensorMap *map, int channel, int dx, int dy, int dz) const {
        if constexpr (AXES == 2)
            tensor_load_windows(stage.address(), map, stage.full(), channel, x, y, image, dx, dy);
        else
            tensor_load_windows(stage.address(), map, stage.full(), channel, x, y, z, image, dx, dy, dz);
    }
};

#if A_MAPPED_WINDOWS
// That is the number of the map's spatial axes. Each step is TAPS taps of the kernel and up to TILE_K of its channels.
INLINE int steps_per_tap(const Step &s) {
    return ceil_div<int>(s.channels, TILE_K);
}

INLINE int depth_at(const Step &s, u32 step) {
    return step / steps_per_tap(s) * TAPS * s.channels + step % steps_per_tap(s) * TILE_K;
}

INLINE int depth_of_tap(const Step &s) {
    return s.channels;
}

struct OwnA {
    int channel;
    Corner corner;

    INLINE OwnA(const Step &s, const Tile &tile, int)
        : channel(s.a_start(tile.batch)), corner(tile.row, {s.output0, s.output1, s.output2},
                                                 {s.stride0, s.stride1, s.stride2}, {s.pad0, s.pad1, s.pad2}) {}

    INLINE void load(const Step &s, const Stage &stage, u32 step) const {
        const u32 tap = step / steps_per_tap(s), row = tap / s.kernel0;
        corner.load<A_MAPPED_WINDOWS>(
            stage, s.a_map, channel + step % steps_per_tap(s) * TILE_K, tap % s.kernel0 * s.dilation0,
            (A_MAPPED_WINDOWS == 2 ? row : row % s.kernel1) * s.dilation1, row / s.kernel1 * s.dilation2);
    }
};
#else
INLINE int depth_at(const Step &, int step) {
    return step * TILE_K;
}

INLINE int depth_of_tap(const Step &) {
    return 0;
}

struct OwnA {
    int line;

    template <typename S> INLINE OwnA(const S &s, const Tile &tile, int) : line(s.a_start(tile.batch) + tile.row) {}

    template <typename S> INLINE void load(const S &s, const Stage &stage, int step) const {
        tensor_load(stage.address(), s.a_map, stage.full(), step * TILE_K, line);
    }
};
#endif

// Where a step's weights lie.
struct Slice {
    const TensorMap *map;
    int depth;
};

#if SIDE_STEPS
// So many steps at the end of the depth belong to a second product, which has one tap and maps of its own.
constexpr int OWN_STEPS = Step::steps - SIDE_STEPS;

struct MappedA : OwnA {
#if SIDE_WINDOWS
    Corner side;

    INLINE MappedA(const Step &s, const Tile &tile, int rank)
        : OwnA(s, tile, rank), side(tile.row, {s.side_output0, s.side_output1, s.side_output2},
                                    {s.side_stride0, s.side_stride1, s.side_stride2}, {0, 0, 0}) {}

    INLINE void load_side(const Step &s, const Stage &stage, int depth) const {
        side.load<SIDE_WINDOWS>(stage, s.side_a_map, depth, 0, 0, 0);
    }
#else
    int row;

    INLINE MappedA(const Step &s, const Tile &tile, int rank) : OwnA(s, tile, rank), row(tile.row) {}

    INLINE void load_side(const Step &s, const Stage &stage, int depth) const {
        tensor_load(stage.address(), s.side_a_map, stage.full(), depth, row);
    }
#endif

    INLINE void load(const Step &s, const Stage &stage, int step) const {
        step < OWN_STEPS ? OwnA::load(s, stage, step) : load_side(s, stage, (step - OWN_STEPS) * TILE_K);
    }
};

INLINE Slice slice_at(const Step &s, int step) {
    return step < OWN_STEPS ? Slice{s.b_map, depth_at(s, step)} : Slice{s.side_b_map, (step - OWN_STEPS) * TILE_K};
}
#else
typedef OwnA MappedA;

template <typename S> INLINE Slice slice_at(const S &s, int step) {
    return {s.b_map, depth_at(s, step)};
}
#endif

// The map's axes are the depth, then the digits of a column in the order that shuffles them. With nothing to
// shuffle there is one digit, and it is the last axis too. A tile comes in BOXES: one for each of its PARTS, or several
// that the blocks of a pair take in turns, each loading its own for both.
struct MappedB {
    static constexpr int UNIT = RUN > 2 ? 4 * RUN : 1, OWN_BOXES = ceil_div(BOXES, PAIR), BOX_BYTES = TAP_BYTES / BOXES;
    int first, line, apart;

    template <typename S>
    INLINE MappedB(const S &s, const Tile &tile, int rank)
        : first(PAIRED ? rank : 0), apart((PARTS > 1 ? s.columns : TILE_N / BOXES) / UNIT) {
        line = (s.b_start(tile.batch) + tile.column) / UNIT + first * apart;
    }

    template <typename S> INLINE void load(const S &s, const Stage &stage, int step) const {
        const u32 to = stage.address() + A_BYTES + first * BOX_BYTES;
        const Slice slice = slice_at(s, step);
#pragma unroll
        for (int i = 0; i < TAPS * OWN_BOXES; i++) {
            const int tap = i / OWN_BOXES, box = i % OWN_BOXES * PAIR, depth = slice.depth + tap * depth_of_tap(s);
            const u32 place = to + tap * TAP_BYTES + box * BOX_BYTES;
            if constexpr (!PAIRED)
                tensor_load(place, slice.map, stage.full(), depth, 0, 0, 0, line + box * apart);
            else if (BOXES % PAIR == 0 || first + box < BOXES)
                tensor_multicast(place, slice.map, stage.full(), 3, depth, 0, 0, 0, line + box * apart);
        }
    }

    template <typename S> INLINE void prefetch(const S &s, int step) const {
        const Slice slice = slice_at(s, step);
#pragma unroll
        for (int i = 0; i < TAPS * OWN_BOXES; i++)
            tensor_prefetch(slice.map, slice.depth + i / OWN_BOXES * depth_of_tap(s), 0, 0, 0,
                            line + i % OWN_BOXES * PAIR * apart);
    }
};

// A bound map is in the parameter block.
INLINE void prepare_map(const TensorMap *map, bool bound) {
    bound ? acquire_tensor_map(map) : prefetch_tensor_map(map);
}

template <typename S> INLINE void prepare_tensor_maps(const S &s) {
    if constexpr (A_MAPPED)
        prepare_map(s.a_map, A_BOUND);
    if constexpr (B_MAPPED)
        prepare_map(s.b_map, B_BOUND);
#if SIDE_STEPS
    prepare_map(s.side_a_map, SIDE_A_BOUND);
    prepare_map(s.side_b_map, SIDE_B_BOUND);
#endif
}
