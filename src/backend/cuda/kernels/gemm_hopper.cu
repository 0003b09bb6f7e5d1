// Matrix products and convolutions on sm_90a. A producer fills a ring of STAGES buffers, by the copy engine or by
// gathering, while CONSUMERS warpgroups multiply with wgmma. With one consumer, or a split, a block makes one tile;
// otherwise it takes tiles until none is left.
//
//   ALTERNATE   each consumer makes whole tiles, so that one's epilogue hides behind the other's products;
//               otherwise they share each tile's rows
//   PAIRED      a cluster of two blocks makes tiles that lie one above the other, and each block loads half of
//               the second operand for both
//   SPLIT       a cluster of this many blocks shares the depth of one tile
//   EARLY_STEPS the second operand is constant, and this many buffers get it while the previous kernel still runs
//   UNROLLED    the steps along the depth that are spelled out
//   STATISTICS  it also makes this many numbers from each row of the first operand, such as a norm needs
#define USES_WGMMA(N) (N == TILE_N)
#include "gemm_gather.cuh"
#include "hopper.cuh"

constexpr int GROUP = 4 * WARP;
constexpr int SHARERS = ALTERNATE ? 1 : CONSUMERS; // consumers that read each buffer
constexpr int GROUP_M = TILE_M / SHARERS, SLABS = ceil_div(GROUP_M, 64);
// wgmma always takes 64 rows. In a lower tile the last warps multiply whatever follows it, and store nothing.
constexpr int WARPS = 4 * SHARERS, LIVE_WARPS = GROUP_M < 64 ? GROUP_M / 16 : WARPS;
constexpr bool ONE_TILE = CONSUMERS == 1 || SPLIT > 1;
constexpr int PAIR = PAIRED ? 2 : 1, CLUSTER = PAIR * SPLIT;
constexpr int A_BYTES = TILE_M * ROW_BYTES, B_BYTES = TILE_N * ROW_BYTES, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr bool A_MAPPED = A_LOADER == TENSOR_MAP, B_MAPPED = B_LOADER == TENSOR_MAP;
constexpr bool GATHERS = !A_MAPPED || !B_MAPPED;
constexpr int MAPPED_BYTES = A_MAPPED * A_BYTES + B_MAPPED * B_BYTES;

typedef Fragments<SLABS, 64, TILE_N> Sums;

// A split tile's sums are dealt out to the cluster's blocks in parcels, each one piece from every lane of a warp.
constexpr int PARCELS = LIVE_WARPS * Sums::LINES * Sums::PIECES, PARCEL_BYTES = WARP * WIDTH * 4;
constexpr int SLOTS = ceil_div(PARCELS, SPLIT), INBOX_BYTES = SPLIT > 1 ? SLOTS *SPLIT *PARCEL_BYTES : 0;

// ---- Shared memory: the ring, the inbox, then the barriers ----

INLINE u32 inbox() {
    return shared_address(shared_memory()) + STAGES * STAGE_BYTES;
}

INLINE u32 inbox_barrier() {
    return inbox() + INBOX_BYTES;
}

INLINE u32 turn_barrier(int consumer) {
    return inbox_barrier() + 8 + 8 * consumer;
}

// A position in the ring, and the parity of its lap.
struct Stage {
    int index;
    u32 lap;

    INLINE u8 *data() const {
        return shared_memory() + index * STAGE_BYTES;
    }
    INLINE u32 full() const {
        return turn_barrier(2) + 16 * index;
    }
    INLINE u32 empty() const {
        return full() + 8;
    }
    INLINE void advance() {
        if (++index == STAGES) {
            index = 0;
            lap ^= 1;
        }
    }
    INLINE void skip(u32 count) {
        lap ^= (index + count) / STAGES % 2;
        index = (index + count) % STAGES;
    }
};

// This block's share: the tiles first, first + stride..., and `steps` steps of each one's depth from `begin` on.
struct Work {
    Tiling<PAIR * TILE_M> tiling;
    int rank, first, stride, begin, steps;

    INLINE Work(const Step &s)
        : tiling(s), rank(blockIdx.x % CLUSTER), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
          begin(SPLIT > 1 ? s.steps * rank / SPLIT : 0),
          steps(s.steps % SPLIT ? s.steps * (rank + 1) / SPLIT - begin : s.steps / SPLIT) {}

    INLINE Tile tile(const Step &s, int number) const {
        Tile tile = tiling.at(s, number);
        tile.row += PAIRED ? rank * TILE_M : 0;
        return tile;
    }
};

INLINE void set_up_barriers(const Work &work) {
    if (threadIdx.x < STAGES) {
        const Stage stage = {(int)threadIdx.x, 0};
        barrier_init(stage.full(), (MAPPED_BYTES ? 1 : 0) + (GATHERS ? GROUP : 0));
        barrier_init(stage.empty(), WARPS * PAIR);
        if (ALTERNATE && threadIdx.x < CONSUMERS)
            barrier_init(turn_barrier(threadIdx.x), 4);
        if (SPLIT > 1 && threadIdx.x == 0) {
            barrier_init(inbox_barrier(), 1 + WARPS * WARP);
            barrier_arrive_expecting(inbox_barrier(),
                                     ceil_div(PARCELS - work.rank, SPLIT) * (SPLIT - 1) * PARCEL_BYTES);
        }
        barrier_init_fence();
    }
    __syncthreads();
    if constexpr (CLUSTER > 1) {
        cluster_arrive();
        cluster_wait();
    }
}

// ---- The producer ----

#if A_MAPPED_WINDOWS
// Each step is one tap of the kernel and up to TILE_K of its channels.
INLINE int steps_per_tap(const Step &s) {
    return ceil_div<int>(s.channels, TILE_K);
}

INLINE int depth_at(const Step &s, u32 step) {
    return step / steps_per_tap(s) * s.channels + step % steps_per_tap(s) * TILE_K;
}

struct MappedA {
    int channel, x, y, image;

    INLINE MappedA(const Step &s, const Tile &tile, int)
        : channel(s.a_start(tile.batch)), x((u32)tile.row % s.output0 * s.stride0 - s.pad0),
          y((u32)tile.row / s.output0 % s.output1 * s.stride1 - s.pad1), image((u32)tile.row / s.output0 / s.output1) {}

    INLINE void load(const Step &s, const Stage &stage, u32 step) const {
        const u32 tap = step / steps_per_tap(s);
        tensor_load_windows(shared_address(stage.data()), s.a_map, stage.full(),
                            channel + step % steps_per_tap(s) * TILE_K, x, y, image, tap % s.kernel0 * s.dilation0,
                            tap / s.kernel0 * s.dilation1);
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
        tensor_load(shared_address(stage.data()), s.a_map, stage.full(), step * TILE_K, line);
    }
};
#endif

// The map's axes are the depth, then the digits of a column in the order that shuffles them. With nothing to
// shuffle there is one digit, and it is the last axis too.
struct MappedB {
    static constexpr int UNIT = RUN > 2 ? 4 * RUN : 1;
    int rank, line;

    template <typename S>
    INLINE MappedB(const S &s, const Tile &tile, int block)
        : rank(PAIRED ? block : 0), line((s.b_start(tile.batch) + tile.column + rank * TILE_N / 2) / UNIT) {}

    template <typename S> INLINE void load(const S &s, const Stage &stage, int step) const {
        const u32 to = shared_address(stage.data()) + A_BYTES + rank * B_BYTES / 2;
        if constexpr (PAIRED)
            tensor_multicast(to, s.b_map, stage.full(), 3, depth_at(s, step), 0, 0, 0, line);
        else
            tensor_load(to, s.b_map, stage.full(), depth_at(s, step), 0, 0, 0, line);
    }

    template <typename S> INLINE void prefetch(const S &s, int step) const {
        tensor_prefetch(s.b_map, depth_at(s, step), 0, 0, 0, line);
    }
};

// Fills the ring with the first tile's weights, and asks for the rest of them to come into the L2 cache.
template <typename S> INLINE void load_weights_early(const S &s, const Work &work, int count) {
    const Tile tile = work.tile(s, work.first);
    const MappedB b(s, tile, work.rank);
    for (Stage stage = {}; stage.index < count; stage.index++) {
        barrier_arrive_expecting(stage.full(), MAPPED_BYTES);
        b.load(s, stage, work.begin + stage.index);
    }
    if (tile.row == 0 && work.tiling.count <= work.stride) {
#pragma unroll 1
        for (int step = count; step < work.steps; step++)
            b.prefetch(s, work.begin + step);
    }
}

// The next product cannot start beside a large block, and would then wait for its weights to come from memory.
INLINE void prefetch_next_weights(const Step &s, const Work &work) {
    constexpr u32 GRAIN = 4096;
    const u32 blocks = minimum<u32>(gridDim.x, work.tiling.count * CLUSTER);
#pragma unroll 1
    for (u32 at = blockIdx.x * GRAIN; at + GRAIN <= s.next_bytes; at += blocks * GRAIN)
        prefetch_l2_range(s.next_weights + at, GRAIN);
}

template <typename S> INLINE auto loader_a(const S &s, const Tile &tile, int rank) {
    if constexpr (A_MAPPED)
        return MappedA(s, tile, rank);
    else
        return gather_a<GROUP>(s, tile, threadIdx.x % GROUP);
}

template <typename S> INLINE auto loader_b(const S &s, const Tile &tile, int rank) {
    if constexpr (B_MAPPED)
        return MappedB(s, tile, rank);
    else
        return gather_b<GROUP>(s, tile, threadIdx.x % GROUP);
}

// The leader drives the copy engine. With nothing to gather it is alone here.
template <typename S> INLINE void produce(const S &s, const Work &work, bool leader) {
    int early = 0;
    if constexpr (EARLY_STEPS) {
        early = minimum(EARLY_STEPS, work.steps);
        if (leader)
            load_weights_early(s, work, early);
    }
    Stage stage = {};
    int number = work.first;
    do {
        const Tile tile = work.tile(s, number);
        const auto a = loader_a(s, tile, work.rank);
        const auto b = loader_b(s, tile, work.rank);
        if (number == work.first)
            wait_for_previous();
#pragma unroll(GATHERS ? 1 : UNROLLED)
        for (int i = 0; i < work.steps; i++, early--, stage.advance()) {
            const int step = work.begin + i;
            if (early <= 0) {
                if (!ONE_TILE || i >= STAGES)
                    barrier_wait(stage.empty(), stage.lap ^ 1);
                if (MAPPED_BYTES && leader)
                    barrier_arrive_expecting(stage.full(), MAPPED_BYTES);
                if constexpr (!B_MAPPED)
                    b.load(stage.data() + A_BYTES, depth_at(s, step));
                else if (leader)
                    b.load(s, stage, step);
            }
            if constexpr (!A_MAPPED)
                a.load(stage.data(), step * TILE_K);
            else if (leader)
                a.load(s, stage, step);
            if constexpr (GATHERS)
                barrier_arrive_after_copies(stage.full());
        }
        number += work.stride;
    } while (!ONE_TILE && number < work.tiling.count);
    if (leader)
        prefetch_next_weights(s, work);
    if constexpr (GATHERS) {
        copy_commit();
        copy_wait<0>();
    }
}

// ---- The consumers ----

INLINE void release(const Stage &stage) {
    const u32 lane = threadIdx.x % WARP;
    if (PAIRED && lane < 2)
        cluster_barrier_arrive(cluster_address(stage.empty(), lane));
    if (!PAIRED && lane == 0)
        barrier_arrive(stage.empty());
}

// Starts the products of one buffer.
INLINE void multiply(Sums &sums, const Stage &stage, int row, bool accumulate) {
    barrier_wait(stage.full(), stage.lap);
    if constexpr (GATHERS)
        async_proxy_fence();
    const u64 buffer = tile_descriptor(shared_address(shared_memory())) + stage.index * (STAGE_BYTES / 16);
    const u64 a = buffer + row * (ROW_BYTES / 16), b = buffer + A_BYTES / 16;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < ROW_BYTES / 32; slice++) {
#pragma unroll
        for (int m = 0; m < SLABS; m++)
            wgmma<Element>(sums.values[m], a + (m * 64 * ROW_BYTES + slice * 32) / 16, b + slice * 32 / 16,
                           accumulate || slice);
    }
    wgmma_commit();
}

#if SPLIT > 1
// Each block adds up its parcels in the order of the ranks, whichever came first, so results never vary.
struct Finisher {
    static_assert(SLABS == 1 && !ALTERNATE, "each warp has 16 rows of the tile");
    static constexpr int TURNS = ceil_div(SLOTS, WARPS);
    int rank, warp;
    index_t batch, rows[TURNS], columns[TURNS];
    Step::store_inputs inputs[TURNS];

    static INLINE u32 place(int slot, int sender, int quarter) {
        return (slot * SPLIT + sender) * PARCEL_BYTES + (quarter * WARP + threadIdx.x % WARP) * 16;
    }

    static INLINE float *own(u32 place) {
        return (float *)(shared_memory() + STAGES * STAGE_BYTES + place);
    }

    INLINE Finisher(const Step &, const Tile &tile, int)
        : rank(blockIdx.x % SPLIT), warp(threadIdx.x / WARP), batch(tile.batch) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const u32 parcel = minimum((turn * WARPS + warp) * SPLIT + rank, PARCELS - 1);
            rows[turn] = tile.row + parcel % LIVE_WARPS * 16 + Sums::row(parcel / LIVE_WARPS % Sums::LINES);
            columns[turn] = tile.column + Sums::column(parcel / LIVE_WARPS / Sums::LINES);
        }
    }

    template <Loads LOADS> INLINE void start(const Step &s) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            fetch_piece<LOADS>(s, batch, rows[turn], columns[turn], inputs[turn]);
    }

    // The way between blocks is narrow, so a block's own parcels stay off it.
    INLINE void send(const Sums &sums) const {
#pragma unroll
        for (int i = 0; i < PARCELS / LIVE_WARPS; i++) {
            const u32 parcel = i * LIVE_WARPS + warp, box = cluster_address(inbox(), parcel % SPLIT);
            float values[WIDTH];
            sums.get(i % Sums::LINES, i / Sums::LINES, values);
#pragma unroll
            for (int quarter = 0; quarter < WIDTH / 4; quarter++) {
                const u32 to = place(parcel / SPLIT, rank, quarter);
                if (parcel % SPLIT == rank)
                    store_vector(own(to), pack<float, 4>(values + 4 * quarter));
                else
                    cluster_send(box + to, values + 4 * quarter, box + INBOX_BYTES);
            }
        }
    }

    INLINE void finish(const Step &s, const Sums &sums) {
        if (warp < LIVE_WARPS)
            send(sums);
        barrier_arrive(inbox_barrier());
        barrier_wait(inbox_barrier(), 0);
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int slot = turn * WARPS + warp;
            if (slot * SPLIT + rank >= PARCELS)
                break;
            float total[WIDTH] = {};
#pragma unroll
            for (int sender = 0; sender < SPLIT; sender++) {
#pragma unroll
                for (int quarter = 0; quarter < WIDTH / 4; quarter++) {
                    const Vector<float, 4> part = load_vector<4>(own(place(slot, sender, quarter)));
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        total[4 * quarter + i] += part[i];
                }
            }
            finish_piece(s, batch, rows[turn], columns[turn], inputs[turn], total);
        }
    }
};
#else
struct Finisher : Epilogue<Sums> {
    INLINE Finisher(const Step &s, const Tile &tile, int warp_row)
        : Epilogue<Sums>(
              {tile.batch, LIVE_WARPS == WARPS || warp_row < TILE_M ? tile.row + warp_row : s.rows, tile.column}) {}
};
#endif

#if STATISTICS
// The sums of each row of the first operand and of its squares, which the lanes add up while they wait for wgmma.
// mma.sync would need fewer instructions, but between wgmma calls it measured twice as slow.
struct Moments {
    float sums[Sums::LINES], squares[Sums::LINES];

    INLINE void add(const Stage &stage, int warp_row) {
#pragma unroll
        for (int i = 0; i < 2 * Sums::LINES; i++) {
            const u32 place = swizzled(warp_row + Sums::row(i / 2), threadIdx.x % 4 * 2 + i % 2);
            const Vector<Element, CHUNK> chunk = load_vector<CHUNK>((const Element *)(stage.data() + place));
            float sum = chunk[0], square = chunk[0] * chunk[0];
#pragma unroll
            for (int e = 1; e < CHUNK; e++) {
                sum += chunk[e];
                square = fmaf(chunk[e], chunk[e], square);
            }
            sums[i / 2] += sum;
            squares[i / 2] += square;
        }
    }

    INLINE void finish(const Step &s, Finisher &finisher, bool stores) const {
#pragma unroll
        for (int line = 0; line < Sums::LINES; line++) {
            const index_t row = finisher.corner.row + Sums::row(line);
            s.find_statistics(warp_sum<4>(sums[line]), warp_sum<4>(squares[line]), finisher.statistics[line]);
            if (stores && threadIdx.x % 4 == 0 && row < s.rows) {
                s.statistic0[row] = finisher.statistics[line][0];
#if STATISTICS == 2
                s.statistic1[row] = finisher.statistics[line][1];
#endif
            }
        }
    }
};
#else
struct Moments {
    INLINE void add(const Stage &, int) {}
    INLINE void finish(const Step &, Finisher &, bool) const {}
};
#endif

INLINE void consume(const Step &s, const Work &work, int consumer) {
    constexpr int TEAMS = CONSUMERS / SHARERS;
    const int team = ALTERNATE ? consumer : 0, row = SHARERS > 1 ? consumer * GROUP_M : 0;
    const int warp_row = row + threadIdx.x % GROUP / WARP * 16, first = work.first + team * work.stride;
    Stage stage = {};
    stage.skip(team * work.steps);
    u32 turn = team == 0;

    for (int number = first; number < work.tiling.count; number += TEAMS * work.stride) {
        const Tile tile = work.tile(s, number);
        Finisher finisher(s, tile, warp_row);
        finisher.start<EARLY>(s);
        if (number == first) {
            wait_for_previous();
            let_next_start();
        }
        finisher.start<LATE>(s);
        if constexpr (ALTERNATE) {
            barrier_wait(turn_barrier(team), turn);
            turn ^= 1;
        }

        Sums sums;
        Moments moments = {};
        Stage previous = stage;
#pragma unroll UNROLLED
        for (int step = 0; step < work.steps; step++, stage.advance()) {
            multiply(sums, stage, row, step > 0);
            moments.add(stage, warp_row);
            if (step > 0 && (!ONE_TILE || step + STAGES <= work.steps)) {
                wgmma_wait<1>();
                release(previous);
            }
            previous = stage;
        }
        if constexpr (ALTERNATE) {
            if (threadIdx.x % WARP == 0)
                barrier_arrive(turn_barrier(team ^ 1));
            stage.skip(work.steps);
        }
        moments.finish(s, finisher, tile.column == 0);
        wgmma_wait<0>();
#pragma unroll
        for (int m = 0; m < SLABS; m++)
            wgmma_settle(sums.values[m]);
        if constexpr (!ONE_TILE)
            release(previous);
        finisher.finish(s, sums);
        if constexpr (ONE_TILE)
            break;
    }
}

template <typename S> INLINE void prefetch_tensor_maps(const S &s) {
    if constexpr (A_MAPPED)
        prefetch_tensor_map(s.a_map);
    if constexpr (B_MAPPED)
        prefetch_tensor_map(s.b_map);
}

INLINE void run(const Step &s) {
    if (threadIdx.x == CONSUMERS * GROUP)
        prefetch_tensor_maps(s);
    const Work work(s);
    set_up_barriers(work);
    if (work.first >= work.tiling.count) {
        wait_for_previous();
        return;
    }
    // The shuffle shows the compiler that a warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
    if (warp >= 4 * CONSUMERS) {
        if constexpr (PRODUCER_REGISTERS)
            lower_registers<PRODUCER_REGISTERS>();
        if constexpr (GATHERS)
            produce(s, work, threadIdx.x % GROUP == 0);
        else if (warp == 4 * CONSUMERS && elect_one())
            produce(s, work, true);
    } else {
        if constexpr (PRODUCER_REGISTERS)
            raise_registers<(504 - PRODUCER_REGISTERS) / 2>();
        consume(s, work, warp / 4);
    }
    // Neither of a pair may leave while the other can still signal it.
    if constexpr (PAIRED) {
        __syncwarp();
        cluster_arrive();
        cluster_wait();
    }
}
