// Tensor-core and copy instructions of sm_80 and later. Shared memory is reached by 32-bit addresses.
//
// In the fragments below, a lane is 4 * g + t. An accumulator of 16 x 8 holds, in this order, the elements
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
#pragma once

#include "operands.cuh"

INLINE u32 shared_address(const void *pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

// Starts a copy of 16 aligned bytes. Where `inside` is false it writes zeros and reads nothing.
INLINE void copy_async(u32 to, const void *from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

// Likewise from a long row, whose next bytes the L2 cache then fetches along with these.
INLINE void copy_async_along_row(u32 to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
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

// ---- Pairs of 16-bit floats ----

// Byte i of the result is the byte of `high:low` that hexadecimal digit i of `digits` numbers.
INLINE u32 pick_bytes(u32 low, u32 high, u32 digits) {
    return __byte_perm(low, high, digits);
}

// word & mask | bits, in one instruction.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

template <typename T> INLINE u32 pair_fma(u32 a, u32 b, u32 c) {
    if constexpr (is_same<T, f16>)
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

template <typename T> INLINE u32 fp8_pair_to_f16(u16 codes) {
    u32 pair = pick_bytes(codes, 0, 0x1404); // e5m2 is the upper byte of an f16
    if constexpr (is_same<T, f8e4m3fn>) {
#if __CUDA_ARCH__ >= 890
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
        // Moved down a bit, the magnitude is 256 times too small. Its last code, NaN, carries into the top bit.
        const u32 magnitude = pair >> 1 & 0x3f803f80, not_a_number = magnitude + 0x00800080 & 0x40004000;
        pair = pair_fma<f16>(pair & 0x80008000 | not_a_number | magnitude, 0x5c005c00, 0x80008000);
#endif
    }
    return pair;
}

// ---- Products ----

#define MMA(FORM, SUM)                                                                                                 \
    asm("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
        : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[0..3] += a * b, for 16 rows, 8 columns and 32 bytes of depth. The types are f16, bf16 or float (as TF32), or any
// two of i8 and u8, or any two of f8e4m3fn and f8e5m2.
// `a` holds bytes [4t, 4t + 4) of the rows g and g + 8, then bytes [16 + 4t, 20 + 4t) of the same rows.
// `b0` and `b1` hold those two ranges of column g.
template <typename A, typename B = A> INLINE void mma(SumOf<A> *d, const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (is_same<A, f16>) {
        MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else if constexpr (is_same<A, bf16>) {
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    } else if constexpr (is_same<A, float>) {
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    } else if constexpr (is_same<A, i8>) {
        if constexpr (is_same<B, i8>)
            MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
        else
            MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
    } else if constexpr (is_same<A, u8>) {
        if constexpr (is_same<B, i8>)
            MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
        else
            MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
#if __CUDA_ARCH__ >= 890 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1204
    } else if constexpr (is_same<A, f8e4m3fn> && is_same<B, f8e4m3fn>) {
        MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
#endif
    } else {
#pragma unroll
        for (int half = 0; half < 32; half += 16) {
            const u32 wide[4] = {fp8_pair_to_f16<A>(a[0] >> half), fp8_pair_to_f16<A>(a[1] >> half),
                                 fp8_pair_to_f16<A>(a[2] >> half), fp8_pair_to_f16<A>(a[3] >> half)};
            mma<choose<is_fp8<A>, f16, A>>(d, wide, fp8_pair_to_f16<B>(b0 >> half), fp8_pair_to_f16<B>(b1 >> half));
        }
    }
}
