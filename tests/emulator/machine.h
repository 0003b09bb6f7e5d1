/* What the stand-in driver and the kernels that it runs have in common. C and C++ both read this. */
#ifndef PC_EMULATOR_MACHINE_H
#define PC_EMULATOR_MACHINE_H

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct emulator_index {
    unsigned x, y, z;
} emulator_index;

enum { EMULATOR_SLOT_BYTES = 128, EMULATOR_SHARED_BYTES = 256 << 10 };

typedef struct emulator_thread {
    emulator_index thread, block, block_size, grid_size;
    int index;             /* in its block */
    int rank;              /* of its block in the cluster */
    unsigned char *shared; /* block r of the cluster has its own at (r - rank) * EMULATOR_SHARED_BYTES from here */
    unsigned shared_bytes;
} emulator_thread;

/* The thread that is running. */
extern emulator_thread *emulator_current;

/* Lets other threads run; for loops that poll. */
void emulator_yield(void);
/* The wait for the previous kernel. */
void emulator_wait_for_previous(void);
/* Ends the launch with a device fault, and prints the message. */
__attribute__((noreturn)) void emulator_fail(const char *message);
/* Memory of the thread's own, zeroed at its first use. A kernel asks for one size only. */
void *emulator_thread_state(unsigned long size);

/* Barriers. Threads that have ended count as arrived. */
void emulator_warp_sync(unsigned lanes);
/* The block's. Returns the sum of the votes. */
int emulator_barrier(int vote);
void emulator_cluster_arrive(void);
void emulator_cluster_wait(void);
/* Counts a block's barriers in memory that another block has signalled, and that it has not waited for since. It may
 * not end with any, since such a signal may still be on its way. */
void emulator_count_signals(int rank, int change);

/* Each of a warp's `lanes`, or with `threads` 128 each thread of a warpgroup, gives up to
 * EMULATOR_SLOT_BYTES. Returns a slot for each thread of the group, valid until its next exchange. */
const unsigned char *emulator_exchange(int threads, unsigned lanes, const void *mine, unsigned long size);

/* The 128 bytes of a tensor map, which hold the arguments of the call that encoded it. */
typedef struct emulator_tensor_map {
    unsigned char *base;
    unsigned long long sizes[5], strides[5]; /* strides in bytes, that of axis 0 included */
    unsigned short box[5];                   /* for im2col, channels and pixels */
    short lower[3], upper[3];
    unsigned char steps[5], rank, element_bytes, swizzle_bytes, im2col, rounds_to_tf32;
} emulator_tensor_map;

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
#endif
