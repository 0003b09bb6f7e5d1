// rows.cu for a few long rows. A cluster of CLUSTER blocks takes TEAMS rows, and each team has members in every block.
//
// Where a row is short runs of RUN vectors, as a group of a channels-last image is, the teams' runs lie side by side.
// So neighbouring threads make up DEPTH lines of RUN members of each team in turn, and load whole sectors.
#if CLUSTER > 1
#define USES_WGMMA(N) 0
#include "hopper.cuh"
#endif

constexpr int OWN = DEPTH * RUN, PITCH = OWN | 1; // a team's members in one block

struct ClusterTeam {
    // Two inboxes take turns. A block can send for the turn after next only when every other has read this one's.
    struct Memory {
        u64 barriers[2];
        Vector<float, 4> inboxes[2][CLUSTER][JOINED * TEAMS];
        float shares[JOINED * TEAMS][PITCH];
    } & memory;
    int team, member; // in the block
    int turn = 0;

#if CLUSTER > 1
    INLINE u32 barrier(int number) const {
        return shared_address(&memory.barriers[number % 2]);
    }

    INLINE void start() const {
        for (int i = 0; i < 2 && threadIdx.x == 0; i++)
            barrier_init(barrier(i), 1);
        barrier_init_fence();
        cluster_arrive();
        cluster_wait();
    }

    // A lane for each block.
    INLINE void send(int slot, float total) const {
        const u32 rank = threadIdx.x % WARP, to = shared_address(&memory.inboxes[turn % 2][blockIdx.x % CLUSTER][slot]);
        const float words[4] = {total};
        if (rank < CLUSTER)
            cluster_send(cluster_address(to, rank), words, cluster_address(barrier(turn), rank));
    }

    INLINE void receive(int slots) const {
        if (threadIdx.x == 0)
            barrier_arrive_expecting(barrier(turn), 16 * CLUSTER * slots);
        barrier_wait(barrier(turn), turn / 2 % 2);
    }
#else
    INLINE void start() const {}

    INLINE void send(int slot, float total) const {
        if (threadIdx.x % WARP == 0)
            memory.inboxes[turn % 2][0][slot].words[0] = __float_as_uint(total);
    }

    INLINE void receive(int) const {
        __syncthreads();
    }
#endif

    // As in team.cuh. A warp joins the block's shares of one value, and sends that to all blocks.
    template <typename Operation, int N> INLINE void reduce(float (&values)[N]) {
#pragma unroll
        for (int i = 0; i < N; i++)
            memory.shares[i * TEAMS + team][member] = values[i];
        __syncthreads();
        const int lane = threadIdx.x % WARP;
        for (int slot = threadIdx.x / WARP; slot < N * TEAMS; slot += TEAMS * OWN / WARP) {
            float total = memory.shares[slot][lane];
#pragma unroll
            for (int first = WARP; first < OWN; first += WARP)
                if (first + WARP <= OWN || first + lane < OWN)
                    total = Operation::join(total, memory.shares[slot][first + lane]);
            send(slot, warp_reduce<Operation>(total));
        }
        receive(N * TEAMS);
#pragma unroll
        for (int i = 0; i < N; i++) {
            values[i] = memory.inboxes[turn % 2][0][i * TEAMS + team][0];
#pragma unroll
            for (int rank = 1; rank < CLUSTER; rank++)
                values[i] = Operation::join(values[i], memory.inboxes[turn % 2][rank][i * TEAMS + team][0]);
        }
        turn++;
    }
};

INLINE void run(const Step &s) {
    static_assert(OWN >= WARP && TEAMS * OWN % WARP == 0, "a block is whole warps, and a team at least one");
    let_next_start();
    const int team = threadIdx.x / RUN % TEAMS, member = threadIdx.x / (RUN * TEAMS) * RUN + threadIdx.x % RUN;
    const index_t first = (index_t)(blockIdx.x / CLUSTER) * TEAMS, row = first + team;
    if (first >= s.rows) {
        wait_for_previous();
        return;
    }
    ClusterTeam cluster = {*(ClusterTeam::Memory *)shared_memory(), team, member};
    cluster.start();
    s.work(minimum<index_t>(row, s.rows - 1), blockIdx.x % CLUSTER * OWN + member, row < s.rows, cluster,
           [] { wait_for_previous(); });
}
