// A convolution, or a plain product, with few output channels. As an implicit product it would load each pixel once for
// every tap, and have too little arithmetic to hide that. Here a block keeps all of one group's weights in shared
// memory and takes tile after tile of outputs. It loads a tile's *halo*, the pixels that its windows cover, only once.
//
// A halo comes CHUNK pieces of 16 bytes at a time, and lies as a plane for each piece, so that eight neighbouring
// pixels are one matrix. A warp multiplies SLABS of 16 pixels by all the columns.
#include "mma.cuh"

constexpr int THREADS = WARPS * WARP, PIECE = 16 / sizeof(Element), CHUNKS = Step::channels / PIECE / CHUNK;
constexpr int HALO_X = (TILE_X - 1) * Step::stride0 + (Step::kernel0 - 1) * Step::dilation0 + 1;
constexpr int HALO_Y = (TILE_Y - 1) * Step::stride1 + (Step::kernel1 - 1) * Step::dilation1 + 1;
constexpr int HALO_Z = (TILE_Z - 1) * Step::stride2 + (Step::kernel2 - 1) * Step::dilation2 + 1;
constexpr int HALO = HALO_X * HALO_Y * HALO_Z, PLANE = HALO | 1, STAGE_BYTES = CHUNK * PLANE * 16;

// A product takes two pieces of one row of the kernel. The weights lie as [chunk][row][piece][column].
constexpr int ROWS = Step::kernel1 * Step::kernel2, ROW_PIECES = Step::kernel0 * CHUNK, PAIRS = (ROW_PIECES + 1) / 2;
constexpr int OCTETS = ceil_div<int>(Step::columns, 8), PIECE_BYTES = OCTETS * 8 * 16;
constexpr int WEIGHT_BYTES = CHUNKS * ROWS * 2 * PAIRS * PIECE_BYTES;

constexpr int SUMS_PITCH = (OCTETS | 1) * 8;
typedef float Sums[SLABS][OCTETS][4];

struct Tile {
    int image, x, y, z;
};

struct Tiles {
    u32 across, down, deep, count;

    INLINE Tiles(const Step &s)
        : across(ceil_div<int>(s.output0, TILE_X)), down(ceil_div<int>(s.output1, TILE_Y)),
          deep(ceil_div<int>(s.output2, TILE_Z)), count(s.images * across * down * deep) {}

    INLINE Tile at(u32 number) const {
        const u32 line = number / across, plane = line / down;
        return {(int)(plane / deep), (int)(number % across * TILE_X), (int)(line % down * TILE_Y),
                (int)(plane % deep * TILE_Z)};
    }
};

// ---- Loading ----

// The piece that makes a row's count even, and the columns past the last, are zeros.
INLINE void load_weights(const Step &s, int group) {
    const Element *weights = s.b + s.b_start(group);
    for (u32 i = threadIdx.x; i < WEIGHT_BYTES / 16; i += THREADS) {
        const u32 column = i % (OCTETS * 8), piece = i / (OCTETS * 8) % (2 * PAIRS),
                  line = i / (OCTETS * 8 * 2 * PAIRS);
        const u32 tap = line % ROWS * s.kernel0 + piece / CHUNK,
                  channel = (line / ROWS * CHUNK + piece % CHUNK) * PIECE;
        const bool exists = column < s.columns && piece < ROW_PIECES;
        copy_async(shared_address(shared_memory()) + 16 * i,
                   weights + (exists ? column * s.depth + tap * s.channels + channel : 0), exists);
    }
}

INLINE u32 stage_address(u32 turn) {
    return shared_address(shared_memory()) + WEIGHT_BYTES + turn % STAGES * STAGE_BYTES;
}

// Starts the copies of the block's chunk with this number, counted through all its tiles.
INLINE void load_halo(const Step &s, const Tiles &tiles, int group, u32 turn) {
    const u32 number = blockIdx.x / s.batches + turn / CHUNKS * (gridDim.x / s.batches);
    if (number < tiles.count) {
        const Tile tile = tiles.at(number);
        const Element *image = s.a + s.a_start(group) + turn % CHUNKS * CHUNK * PIECE;
        const int left = tile.x * s.stride0 - s.pad0, top = tile.y * s.stride1 - s.pad1,
                  front = tile.z * s.stride2 - s.pad2;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < HALO * CHUNK; i += THREADS) {
            const u32 pixel = i / CHUNK, x = left + pixel % HALO_X, y = top + pixel / HALO_X % HALO_Y;
            const u32 z = front + pixel / (HALO_X * HALO_Y);
            const bool inside = x < (u32)s.size0 && y < (u32)s.size1 && z < (u32)s.size2;
            const u32 offset =
                (((tile.image * s.size2 + z) * s.size1 + y) * s.size0 + x) * s.pixel_stride + i % CHUNK * PIECE;
            copy_async(stage_address(turn) + (i % CHUNK * PLANE + pixel) * 16, image + (inside ? offset : 0), inside);
        }
    }
    copy_commit();
}

// ---- Multiplying ----

// Where a pixel of one of the warp's slabs is in the tile.
INLINE Tile place_in_tile(int slab, u32 pixel) {
    const u32 n = (threadIdx.x / WARP * SLABS + slab) * 16 + pixel;
    return {0, (int)(n % TILE_X), (int)(n / TILE_X % TILE_Y), (int)(n / (TILE_X * TILE_Y))};
}

INLINE constexpr int piece_offset(int piece) {
    return (piece % CHUNK * PLANE + piece / CHUNK * Step::dilation0) * 16;
}

INLINE void load_rounded(u32 (&words)[4], u32 address) {
    load_matrices(words, address);
#pragma unroll
    for (int i = 0; i < 4 && sizeof(Element) == 4; i++)
        words[i] = round_to_tf32(words[i]);
}

// `halo` and `weights` are where the row of the kernel starts.
INLINE void multiply_pair(Sums &sums, u32 halo, u32 weights, int pair) {
    const u32 lane = threadIdx.x % WARP;
    const bool whole = 2 * pair + 1 < ROW_PIECES;
    const int first = piece_offset(2 * pair), apart = whole ? piece_offset(2 * pair + 1) - first : 0;
    u32 a[SLABS][4], b[4];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
        const Tile at = place_in_tile(slab, lane % 16);
        const int pixel = (at.z * Step::stride2 * HALO_Y + at.y * Step::stride1) * HALO_X + at.x * Step::stride0;
        load_rounded(a[slab], halo + (pixel * 16 + lane / 16 * apart) + first);
        if (!whole)
            a[slab][2] = a[slab][3] = 0;
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        const u32 column = lane % 8 + (octet + 1 < OCTETS ? lane / 16 * 8 : 0);
        if (octet % 2 == 0)
            load_rounded(b,
                         weights + (lane / 8 % 2 * PIECE_BYTES + column * 16) + 2 * pair * PIECE_BYTES + octet * 128);
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            mma<Element>(sums[slab][octet], a[slab], b[octet % 2 * 2], b[octet % 2 * 2 + 1]);
    }
}

INLINE void multiply_chunk(Sums &sums, u32 turn) {
    constexpr int UNROLLED = ROWS * PAIRS * SLABS * OCTETS <= 320 ? ROWS : 1;
    const u32 weights = shared_address(shared_memory()) + turn % CHUNKS * (WEIGHT_BYTES / CHUNKS);
#pragma unroll UNROLLED
    for (u32 row = 0; row < ROWS; row++) {
        const u32 line = row / Step::kernel1 * Step::dilation2 * HALO_Y + row % Step::kernel1 * Step::dilation1;
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++)
            multiply_pair(sums, stage_address(turn) + line * HALO_X * 16, weights + row * 2 * PAIRS * PIECE_BYTES,
                          pair);
    }
}

// ---- Storing ----

// The sums pass through shared memory, so that a warp stores whole pixels in order however many columns there are.
INLINE void store_slab(const Step &s, int group, const Tile &tile, int slab, const float (&sums)[OCTETS][4]) {
    constexpr int IN_PIXEL = Step::columns / WIDTH, TRIPS = ceil_div(16 * IN_PIXEL, WARP);
    const u32 lane = threadIdx.x % WARP;
    float *staged =
        (float *)(shared_memory() + WEIGHT_BYTES + STAGES * STAGE_BYTES) + threadIdx.x / WARP * 16 * SUMS_PITCH;
    int rows[TRIPS];
    bool inside[TRIPS];
    Step::store_inputs inputs[TRIPS];
#pragma unroll
    for (int trip = 0; trip < TRIPS; trip++) {
        const u32 i = trip * WARP + lane;
        const Tile at = place_in_tile(slab, i / IN_PIXEL);
        const int x = tile.x + at.x, y = tile.y + at.y, z = tile.z + at.z;
        inside[trip] = i < 16 * IN_PIXEL && x < s.output0 && y < s.output1 && z < s.output2;
        rows[trip] = inside[trip] ? ((tile.image * s.output2 + z) * s.output1 + y) * s.output0 + x : 0;
        inputs[trip] = s.store_fetch(group, rows[trip], i % IN_PIXEL * WIDTH);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++)
        store_vector(staged + (lane / 4 + i % 2 * 8) * SUMS_PITCH + i / 2 * 8 + lane % 4 * 2,
                     pack<float, 2>(sums[i / 2] + i % 2 * 2));
    __syncwarp();
#pragma unroll
    for (int trip = 0; trip < TRIPS; trip++) {
        const u32 i = trip * WARP + lane;
        if (!inside[trip])
            continue;
        const Vector<float, WIDTH> vector =
            load_vector<WIDTH>(staged + i / IN_PIXEL * SUMS_PITCH + i % IN_PIXEL * WIDTH);
        float values[WIDTH];
#pragma unroll
        for (int column = 0; column < WIDTH; column++)
            values[column] = vector[column];
        s.store_finish(group, rows[trip], i % IN_PIXEL * WIDTH, inputs[trip], values);
    }
}

INLINE void run(const Step &s) {
    const int group = blockIdx.x % s.batches;
    const Tiles tiles(s);
    if (!B_CONSTANT)
        wait_for_previous();
    load_weights(s, group);
    if (B_CONSTANT)
        wait_for_previous();
    let_next_start();
    u32 turn = 0;
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ahead++)
        load_halo(s, tiles, group, ahead);
    for (u32 number = blockIdx.x / s.batches; number < tiles.count; number += gridDim.x / s.batches) {
        Sums sums = {};
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; chunk++, turn++) {
            copy_wait<STAGES - 2>();
            __syncthreads();
            load_halo(s, tiles, group, turn + STAGES - 1);
            multiply_chunk(sums, turn);
        }
        const Tile tile = tiles.at(number);
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            store_slab(s, group, tile, slab, sums[slab]);
    }
    copy_wait<0>();
}
