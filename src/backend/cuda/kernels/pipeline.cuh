// A ring of buffers in shared memory between producers and consumers (sm_90a). Each side walks it with a Stage of its
// own. A buffer has two barriers: `full` ends a phase when its data has come, and `empty` when it has been read.
#pragma once

#include "hopper.cuh"

constexpr int STAGE_BARRIER_BYTES = 16;

// The COUNT buffers of BYTES each start at the offset DATA of shared memory, and their barriers at BARRIERS.
template <int COUNT, int BYTES, int DATA, int BARRIERS> struct RingStage {
    int index;
    u32 lap; // its parity

    INLINE u8 *data() const {
        return shared_memory() + DATA + index * BYTES;
    }
    INLINE u32 address() const {
        return shared_address(data());
    }
    INLINE u64 descriptor() const {
        return tile_descriptor(shared_address(shared_memory()) + DATA) + index * (BYTES / 16);
    }
    INLINE u32 full() const {
        return shared_address(shared_memory()) + BARRIERS + STAGE_BARRIER_BYTES * index;
    }
    INLINE u32 empty() const {
        return full() + 8;
    }

    INLINE void set_up(int fillers, int readers) const {
        barrier_init(full(), fillers);
        barrier_init(empty(), readers);
    }

    // For the producer. In the first lap every buffer is empty.
    INLINE void wait_until_empty() const {
        barrier_wait(empty(), lap ^ 1);
    }
    // Until the consumers have released all that it has filled.
    INLINE void wait_until_drained() {
#pragma unroll 1
        for (int i = 0; i < COUNT; i++, advance())
            wait_until_empty();
    }
    INLINE void expect(int bytes) const {
        barrier_arrive_expecting(full(), bytes);
    }

    // For a consumer, whose warps each count as one reader.
    INLINE void wait_until_full() const {
        barrier_wait(full(), lap);
    }
    INLINE void release() const {
        if (threadIdx.x % WARP == 0)
            barrier_arrive(empty());
    }
    // Where the first BLOCKS of the cluster all write to this buffer.
    template <int BLOCKS> INLINE void release_in_cluster() const {
        if (threadIdx.x % WARP < BLOCKS)
            cluster_barrier_arrive(cluster_address(empty(), threadIdx.x % WARP));
    }

    INLINE void advance() {
        if (++index == COUNT) {
            index = 0;
            lap ^= 1;
        }
    }
    INLINE void skip(u32 count) {
        lap ^= (index + count) / COUNT % 2;
        index = (index + count) % COUNT;
    }
};
