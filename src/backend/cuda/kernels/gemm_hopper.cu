// Matrix products and convolutions on sm_90a. A producer fills a ring of STAGES buffers, by the copy engine or by
// gathering, while CONSUMERS warpgroups multiply with wgmma. With one consumer, or a split, a block makes one tile;
// otherwise it takes tiles until none is left.
//
//   ALTERNATE   each consumer makes whole tiles, so that one's epilogue hides behind the other's products;
//               otherwise they share each tile's rows
//   PAIRED      a cluster of two blocks makes tiles that lie one above the other, and each block loads its share of
//               the second operand for both
//   SPLIT       a cluster of this many blocks shares the depth of one tile
//   TAIL        several blocks share the depth of each tile that a last round would leave over
//   TAPS        each step takes this many taps of a convolution, whose rows lie up to REACH further on in one buffer
//   SLICES      of 32 bytes, that a step multiplies
//   EARLY_STEPS the second operand is constant, and this many buffers get it while the previous kernel still runs
//   KEEPS_WEIGHTS  each buffer would get the same part of the second operand in every lap, so it gets it once
//   UNROLLED    the steps along the depth that are spelled out
//   STATISTICS  it also makes this many numbers from each row of the first operand, such as a norm needs
//   ONES        the tensor cores sum the rows for those, by so many lines of ones; WGMMA_N is then more than TILE_N
//   PROMOTED    for fp8: after each step the short sums of the tensor cores move to float32
#define USES_WGMMA(N) (N == WGMMA_N)
#include "gemm_gather.cuh"
#include "pipeline.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr int SHARERS = ALTERNATE ? 1 : CONSUMERS; // consumers that read each buffer
constexpr int GROUP_M = TILE_M / SHARERS, SLABS = ceil_div(GROUP_M, 64);
// wgmma always takes 64 rows. In a lower tile the last warps multiply whatever follows it, and store nothing.
constexpr int WARPS = 4 * SHARERS, LIVE_WARPS = GROUP_M < 64 ? GROUP_M / 16 : WARPS;
constexpr bool ONE_TILE = CONSUMERS == 1 || SPLIT > 1;
constexpr int PAIR = PAIRED ? 2 : 1, CLUSTER = PAIR * SPLIT;
static_assert(!PAIRED || !ONE_TILE, "a pair releases every buffer that it reads");
constexpr int A_BYTES = (TILE_M + ceil_div(REACH, 8) * 8) * ROW_BYTES, TAP_BYTES = TILE_N * ROW_BYTES;
constexpr int B_BYTES = TAPS * TAP_BYTES, STAGE_BYTES = A_BYTES + B_BYTES + ONES * ROW_BYTES;
constexpr int TAP_ROWS = REACH / (TAPS > 1 ? TAPS - 1 : 1);
constexpr bool A_MAPPED = A_LOADER == TENSOR_MAP, B_MAPPED = B_LOADER == TENSOR_MAP;
constexpr bool GATHERS = !A_MAPPED || !B_MAPPED, COPIES = !A_MAPPED || B_LOADER == VECTORS_ALONG_DEPTH;
constexpr int MAPPED_BYTES = A_MAPPED * A_BYTES + B_MAPPED * B_BYTES;

typedef Fragments<SLABS, 64, TILE_N> Sums;
typedef Fragments<SLABS, 64, WGMMA_N> Products;

// A split tile's sums are dealt out to the cluster's blocks in parcels, each one piece from every lane of a warp.
constexpr int PARCELS = LIVE_WARPS * Sums::LINES * Sums::PIECES, PARCEL_BYTES = WARP * PIECE_SUMS * 4;
constexpr int SLOTS = ceil_div(PARCELS, SPLIT), INBOX_BYTES = SPLIT > 1 ? SLOTS *SPLIT *PARCEL_BYTES : 0;

// ---- Shared memory: the ring, the inbox, then the barriers ----

constexpr int INBOX = STAGES * STAGE_BYTES, BARRIERS = INBOX + INBOX_BYTES;

INLINE u32 inbox_barrier() {
    return shared_address(shared_memory()) + BARRIERS;
}

INLINE u32 turn_barrier(int consumer) {
    return inbox_barrier() + 8 + 8 * consumer;
}

typedef RingStage<STAGES, STAGE_BYTES, 0, BARRIERS + 3 * 8> Stage;

// This block's share: the jobs first, first + stride... below `count`. A job is a tile, but with TAIL the first
// s.tail_tiles are s.tail_shares jobs each. The first job takes `steps` steps of the depth from `begin` on, and any
// other all of them.
struct Work {
    Tiling<PAIR * TILE_M> tiling;
    int rank, first, stride, count, begin, steps;

    INLINE Work(const Step &s)
        : tiling(s), rank(blockIdx.x % CLUSTER), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
          count(tiling.count), begin(SPLIT > 1 ? s.steps * rank / SPLIT : 0),
          steps(s.steps % SPLIT ? s.steps * (rank + 1) / SPLIT - begin : s.steps / SPLIT) {
#if TAIL
        count += s.tail_tiles * (s.tail_shares - 1);
        if (is_share(s, first)) {
            const u32 share = (u32)first % s.tail_shares;
            begin = s.steps * share / s.tail_shares;
            steps = s.steps * (share + 1) / s.tail_shares - begin;
        }
#endif
    }

#if TAIL
    static INLINE bool is_share(const Step &s, int job) {
        return job < s.tail_tiles * s.tail_shares;
    }
#endif

    INLINE int begin_of(int job) const {
        return !TAIL || job == first ? begin : 0;
    }

    INLINE int steps_of(const Step &s, int job) const {
        return !TAIL || job == first ? steps : s.steps;
    }

    INLINE Tile tile(const Step &s, int job) const {
#if TAIL
        job = is_share(s, job) ? (u32)job / s.tail_shares : job - (count - tiling.count);
#endif
        Tile tile = tiling.at(s, job);
        tile.row += PAIRED ? rank * TILE_M : 0;
        return tile;
    }
};

INLINE void set_up_barriers(const Work &work) {
    if (threadIdx.x < STAGES) {
        Stage{(int)threadIdx.x, 0}.set_up((MAPPED_BYTES > 0) + (COPIES + WIDENED) * WARPGROUP, WARPS * PAIR);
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

#include "gemm_mapped.cuh"

// Fills the ring with the first tile's weights, and asks for the rest of them to come into the L2 cache if they fit.
template <typename S> INLINE void load_weights_early(const S &s, const Work &work, int count) {
    const Tile tile = work.tile(s, work.first);
    const MappedB b(s, tile, work.rank);
    for (Stage stage = {}; stage.index < count; stage.index++) {
        stage.expect(MAPPED_BYTES);
        b.load(s, stage, work.begin + stage.index);
    }
    if (PREFETCHES_OWN && tile.row == 0 && work.tiling.count <= work.stride) {
#pragma unroll 1
        for (int step = count; step < work.steps; step++)
            b.prefetch(s, work.begin + step);
    }
}

// The next product cannot start beside a large block, and would then wait for its weights to come from memory.
INLINE void prefetch_next_weights(const Step &s, const Work &work) {
    constexpr u32 GRAIN = 4096;
    const u32 blocks = minimum<u32>(gridDim.x, work.count * CLUSTER);
#pragma unroll 1
    for (u32 at = blockIdx.x * GRAIN; at + GRAIN <= s.next_bytes; at += blocks * GRAIN)
        prefetch_l2_range(s.next_weights + at, GRAIN);
}

template <typename S> INLINE auto loader_a(const S &s, const Tile &tile, int rank) {
    if constexpr (A_MAPPED)
        return MappedA(s, tile, rank);
    else
        return gather_a<WARPGROUP>(s, tile, threadIdx.x % WARPGROUP);
}

template <typename S> INLINE auto loader_b(const S &s, const Tile &tile, int rank) {
    if constexpr (B_MAPPED)
        return MappedB(s, tile, rank);
    else
        return gather_b<WARPGROUP, is_same<Element, float>>(s, tile, threadIdx.x % WARPGROUP);
}

// Each gathering thread arrives once for its asynchronous copies, and once for its own stores.
INLINE void hand_over(const Stage &stage) {
    if constexpr (COPIES)
        barrier_arrive_after_copies(stage.full());
    if constexpr (WIDENED) {
        async_proxy_fence();
        barrier_arrive(stage.full());
    }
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
    bool kept = false;
    do {
        const Tile tile = work.tile(s, number);
        const auto a = loader_a(s, tile, work.rank);
        auto b = loader_b(s, tile, work.rank);
        if (number == work.first)
            wait_for_previous();
        if constexpr (!B_MAPPED)
            if (!kept)
                b.start(depth_at(s, work.begin_of(number)));
#pragma unroll(GATHERS ? 1 : UNROLLED)
        for (int i = 0; i < work.steps_of(s, number); i++, early--, stage.advance()) {
            const int step = work.begin_of(number) + i;
            if (early <= 0) {
                if (!ONE_TILE || i >= STAGES)
                    stage.wait_until_empty();
                if (MAPPED_BYTES && leader)
                    stage.expect(kept ? A_MAPPED * A_BYTES : MAPPED_BYTES);
                if constexpr (B_MAPPED)
                    if (leader && !kept)
                        b.load(s, stage, step);
            }
            if constexpr (!A_MAPPED)
                a.load(stage.data(), step * TILE_K);
            else if (leader)
                a.load(s, stage, step);
            if constexpr (!B_MAPPED)
                if (!kept)
                    b.load(stage.data() + A_BYTES, depth_at(s, step), depth_at(s, step + 1));
            hand_over(stage);
        }
        number += work.stride;
        kept |= KEEPS_WEIGHTS && stage.lap;
    } while (!ONE_TILE && number < work.count);
    if (leader)
        prefetch_next_weights(s, work);
    // A signal to a block that has left is a fault, and the cluster's own barrier could overtake the other's last ones.
    if constexpr (PAIRED)
        stage.wait_until_drained();
    if constexpr (COPIES) {
        copy_commit();
        copy_wait<0>();
    }
}

// ---- The consumers ----

#if SPLIT > 1
#include "gemm_split.cuh"
#else
struct Finisher : Epilogue<Sums> {
    INLINE Finisher(const Step &s, const Tile &tile, int warp_row)
        : Epilogue<Sums>(
              {tile.batch, LIVE_WARPS == WARPS || warp_row < TILE_M ? tile.row + warp_row : s.rows, tile.column}) {}
};
#endif

// What a norm's statistics add to the work: before the first step, at each, during the last and after it.
struct NoMoments {
    static INLINE void set_up() {}
    INLINE void add(const Stage &, int) {}
    INLINE void finish(const Step &, Finisher &, bool) const {}
    static INLINE Products &separate(const Step &, Products &products, Finisher &, bool) {
        return products;
    }
};

#if STATISTICS
#include "gemm_moments.cuh"
#else
typedef NoMoments Moments;
#endif

#if TAIL
#include "gemm_tail.cuh"
#endif

#if TALLY_TERMS
#include "gemm_tally.cuh"
#else
typedef NoTally Tally;
#endif

// A warpgroup's way through the ring.
struct Consumer {
    const Work &work;
    int row, warp_row; // of the warpgroup and of the warp, in the tile
    Stage stage;

    INLINE void start_products(Products &sums, bool accumulate) const {
        stage.wait_until_full();
        if constexpr (COPIES)
            async_proxy_fence();
        const u64 a = stage.descriptor() + row * (ROW_BYTES / 16), b = stage.descriptor() + (ONES ? 0 : A_BYTES / 16);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < TAPS * SLICES; i++) {
            const int tap = i / SLICES, slice = i % SLICES, shift = tap * TAP_ROWS;
            const u64 weights = b + (tap * TAP_BYTES + slice * 32) / 16;
#pragma unroll
            for (int m = 0; m < SLABS; m++) {
                const u64 slab = a + ((m * 64 + shift) * ROW_BYTES + slice * 32) / 16;
#if EIGHT_BITS
                wgmma_8_bits<Element, Weight>(sums.values[m], slab, weights, accumulate || i);
#else
                wgmma<Element>(sums.values[m], slab, weights, accumulate || i);
#endif
            }
        }
        wgmma_commit();
    }

    INLINE bool is_filled_again(int step) const {
        return !ONE_TILE || step + STAGES < work.steps;
    }

    static INLINE void release(const Stage &read) {
        PAIRED ? read.release_in_cluster<PAIR>() : read.release();
    }

    // Sums the steps [begin, end), and calls `meanwhile` when the last of them is under way.
    template <typename F> INLINE void sum_steps(Products &sums, Moments &moments, int begin, int end, F meanwhile) {
        Stage previous = stage;
#pragma unroll UNROLLED
        for (int step = begin; step < end; step++, stage.advance()) {
            start_products(sums, step > begin);
            moments.add(stage, warp_row);
            if (step > begin && is_filled_again(step - 1)) {
                wgmma_wait<1>();
                release(previous);
            }
            previous = stage;
        }
        meanwhile();
        wgmma_wait<0>();
#pragma unroll
        for (int m = 0; m < SLABS; m++)
            wgmma_settle(sums.values[m]);
        if (is_filled_again(end - 1))
            release(previous);
    }

    template <typename F> INLINE void sum_tile(Products &sums, Moments &moments, int steps, F meanwhile) {
#if PROMOTED
        sums = {};
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            Products part;
            sum_steps(part, moments, step, step + 1, [&] {
                if (step + 1 == steps)
                    meanwhile();
            });
            sums.add(part);
        }
#else
        sum_steps(sums, moments, 0, steps, meanwhile);
#endif
    }
};

INLINE void consume(const Step &s, const Work &work, int warpgroup) {
    constexpr int TEAMS = CONSUMERS / SHARERS;
    const int team = ALTERNATE ? warpgroup : 0, row = SHARERS > 1 ? warpgroup * GROUP_M : 0;
    const int first = work.first + team * work.stride;
    Consumer consumer = {work, row, row + (int)threadIdx.x % WARPGROUP / WARP * 16, {}};
    consumer.stage.skip(team * work.steps);
    u32 turn = team == 0;
    Tally tally;

    for (int number = first; number < work.count; number += TEAMS * work.stride) {
        const Tile tile = work.tile(s, number);
        Finisher finisher(s, tile, consumer.warp_row);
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

        Products products;
        Moments moments = {};
        consumer.sum_tile(products, moments, work.steps_of(s, number), [&] {
            if (ALTERNATE && threadIdx.x % WARP == 0)
                barrier_arrive(turn_barrier(team ^ 1));
            moments.finish(s, finisher, tile.column == 0);
        });
        if constexpr (ALTERNATE)
            consumer.stage.skip(s.steps);
        auto &&sums = moments.separate(s, products, finisher, tile.column == 0);
#if TAIL
        if (work.is_share(s, number)) {
            if (!join_shares(s, work, sums))
                continue;
            finisher.start<ALL_LOADS>(s); // again, so that joining has the registers meanwhile
        }
#endif
        finisher.finish(s, sums, tally);
        if constexpr (ONE_TILE)
            break;
    }
    tally.finish(s);
}

INLINE void run(const Step &s) {
    if (threadIdx.x == CONSUMERS * WARPGROUP)
        prepare_tensor_maps(s);
    const Work work(s);
    Moments::set_up();
    set_up_barriers(work);
    if (work.first >= work.count) {
        wait_for_previous();
        return;
    }
    // The shuffle shows the compiler that a warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
    if (warp >= 4 * CONSUMERS) {
        if constexpr (PRODUCER_REGISTERS)
            lower_registers<PRODUCER_REGISTERS>();
        if constexpr (GATHERS)
            produce(s, work, threadIdx.x % WARPGROUP == 0);
        else if (warp == 4 * CONSUMERS && elect_one())
            produce(s, work, true);
    } else {
        if constexpr (PRODUCER_REGISTERS)
            raise_registers<CONSUMER_REGISTERS>();
        consume(s, work, warp / 4);
    }
}
