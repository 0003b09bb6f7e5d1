// Matrix products and convolutions for every architecture: a block makes one tile, through a ring of STAGES
// buffers, with mma.sync or, without TENSOR_CORES, in plain float32. Its warps are laid out WARPS_M x WARPS_N.
#include "gemm_gather.cuh"

constexpr int THREADS = WARPS_M * WARPS_N * WARP;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, SLABS = WARP_M / 16;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;

typedef Fragments<SLABS, 16, WARP_N> Sums;

// 16 lines from `first` on, and the `slice`th 32 bytes of their depth, as mma() takes its first operand.
template <int LOADER> INLINE void load_fragment(u32 (&out)[4], u32 tile, int first, int slice) {
    const int lane = threadIdx.x % WARP, half = lane / 8 % 2, deep = lane / 16;
    if constexpr (LOADER == VECTORS_ACROSS_DEPTH) {
        const u32 panel = tile + first / 64 * PANEL_BYTES;
        load_matrices_transposed(out, panel + swizzled(slice * 16 + deep * 8 + lane % 8, first % 64 / 8 + half));
    } else {
        load_matrices(out, tile + first * ROW_BYTES + swizzled(lane % 16, slice * 2 + deep));
    }
    if constexpr (is_same<Element, float>) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = round_to_tf32(out[i]);
    }
}

// A sum of fp8 products keeps few bits, so each starts afresh and is added in float32.
INLINE void add_product(Sum *sums, const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (is_fp8<Element>) {
        Sum part[4] = {};
        mma<Element, Weight>(part, a, b0, b1);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += part[i];
    } else {
        mma<Element, Weight>(sums, a, b0, b1);
    }
}

#if TENSOR_CORES
INLINE void multiply(Sums &sums, const u8 *stage, int row, int column) {
#pragma unroll
    for (int slice = 0; slice < ROW_BYTES / 32; slice++) {
        u32 a[SLABS][4];
#pragma unroll
        for (int m = 0; m < SLABS; m++)
            load_fragment<A_LOADER>(a[m], shared_address(stage), row + m * 16, slice);
#pragma unroll
        for (int n = 0; n < WARP_N; n += 16) {
            u32 b[4];
            load_fragment<B_LOADER>(b, shared_address(stage) + A_BYTES, column + n, slice);
#pragma unroll
            for (int m = 0; m < SLABS; m++) {
                add_product(&sums.values[m][n / 2], a[m], b[0], b[2]);
                add_product(&sums.values[m][n / 2 + 4], a[m], b[1], b[3]);
            }
        }
    }
}
#else
// Leaves the sums where the tensor cores would.
INLINE void multiply(Sums &sums, const u8 *stage, int row, int column) {
#pragma unroll 2
    for (int chunk = 0; chunk < ROW_BYTES / 16; chunk++) {
        Vector<float, 4> a[Sums::LINES];
#pragma unroll
        for (int line = 0; line < Sums::LINES; line++)
            a[line] = load_vector<4>((const float *)(stage + swizzled(row + Sums::row(line), chunk)));
#pragma unroll
        for (int n = 0; n < WARP_N / 4; n++) {
            const int position = column + n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
            const Vector<float, 4> b = load_vector<4>((const float *)(stage + A_BYTES + swizzled(position, chunk)));
#pragma unroll
            for (int line = 0; line < Sums::LINES; line++) {
                float &sum = sums.values[line / 2][n / 2 * 4 + line % 2 * 2 + n % 2];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sum = fmaf(a[line][i], b[i], sum);
            }
        }
    }
}
#endif

INLINE void run(const Step &s) {
    const Tiling<TILE_M> tiling(s);
    wait_for_previous();
    let_next_start();
    if (blockIdx.x >= tiling.count)
        return;

    const Tile tile = tiling.at(s, blockIdx.x);
    const int warp = threadIdx.x / WARP, row = warp / WARPS_N * WARP_M, column = warp % WARPS_N * WARP_N;
    const auto a = gather_a<THREADS>(s, tile, threadIdx.x);
    auto b = gather_b<THREADS, false>(s, tile, threadIdx.x);
    b.start(0);
    const index_t steps = ceil_div<index_t>(s.depth, TILE_K);
    Sums sums = {};

    // Each turn fills the buffer that the last one has read. The first STAGES - 1 turns only fill.
    int filling = 0;
#pragma unroll 1
    for (index_t turn = 0; turn < steps + STAGES - 1; turn++) {
        if (turn >= STAGES - 1) {
            copy_wait<STAGES - 2>();
            __syncthreads();
        }
        if (turn < steps) {
            a.load(shared_memory() + filling * STAGE_BYTES, turn * TILE_K);
            b.load(shared_memory() + filling * STAGE_BYTES + A_BYTES, turn * TILE_K, (turn + 1) * TILE_K);
        }
        copy_commit();
        filling = filling + 1 < STAGES ? filling + 1 : 0;
        if (turn >= STAGES - 1)
            multiply(sums, shared_memory() + filling * STAGE_BYTES, row, column);
    }

    Epilogue<Sums> epilogue({tile.batch, tile.row + row, tile.column + column});
    epilogue.start<ALL_LOADS>(s);
    epilogue.finish(s, sums);
}
