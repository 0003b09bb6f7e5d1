// Tensor-core and copy instructions of sm_80 and later. Shared memory is reached by 32-bit addresses.
//
// In the fragments below, a lane is 4 * g + t. An accumulator of 16 x 8 holds, in this order, the elements
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
#pragma once

#include "prelude.cuh"

INLINE u32 shared_address(const void *pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

// Starts a copy of 16 aligned bytes. Where `inside` is false it writes zeros and reads nothing.
INLINE void copy_async(u32 to, const void *from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

// Closes a group of this thread's copies.
INLINE void copy_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's groups are unfinished.
template <int PENDING> INLINE void copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four matrices of 8 rows of 16 bytes. Lane 8 * i + r gives the address of row r of matrix i, and gets
// bytes [4t, 4t + 4) of its row g in out[i].
INLINE void load_matrices(u32 (&out)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
}

// Likewise, but out[i] holds the 16-bit elements g of rows 2t and 2t + 1.
INLINE void load_matrices_transposed(u32 (&out)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
}

// A float's bits, rounded to the nearest TF32. The tensor cores would truncate.
INLINE u32 round_to_tf32(u32 bits) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
    return rounded;
}

// d[0..3] += a * b, for 16 rows, 8 columns and 32 bytes of depth. T is f16, bf16 or float (as TF32).
// `a` holds bytes [4t, 4t + 4) of the rows g and g + 8, then bytes [16 + 4t, 20 + 4t) of the same rows.
// `b0` and `b1` hold those two ranges of column g.
template <typename T> __device__ void mma(float *d, const u32 (&a)[4], u32 b0, u32 b1);

#define DEFINE_MMA(T, SHAPE, TYPE)                                                                                     \
    template <> INLINE void mma<T>(float *d, const u32(&a)[4], u32 b0, u32 b1) {                                       \
        asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                                            \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                          \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                           \
    }

DEFINE_MMA(f16, "m16n8k16", "f16")
DEFINE_MMA(bf16, "m16n8k16", "bf16")
DEFINE_MMA(float, "m16n8k8", "tf32")
