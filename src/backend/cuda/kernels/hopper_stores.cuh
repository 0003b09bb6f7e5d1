// Instructions of sm_90a that take a tile from the accumulators through shared memory to the copy engine.
#pragma once

#include "hopper.cuh"

// The reverse of load_matrices.
INLINE void store_matrices(u32 address, const u32 (&words)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Starts to copy a box out of shared memory. What lies outside the map is left out.
INLINE void tensor_store(const TensorMap *map, u32 from, int x, int y, int z, int w, int v) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
                 :
                 : "l"(map), "r"(from), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
                 : "memory");
}

INLINE void tensor_store_commit() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's committed stores have read their boxes.
INLINE void tensor_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
