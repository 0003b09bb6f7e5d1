/* Tactics: how a device carries out a step, as data. The CPU back end needs none.
 *
 * A segment's graph is keyed by the values of the guards, grids, sizes and by-value arguments in it.
 * So these are host expressions over pc_capacity(dim), and the true dims go through the parameter
 * block. A PC_LOCAL tensor has room for pc_capacity(its elements). Every tensor's address is a
 * multiple of 16 bytes; those of constants, local tensors and the workspace are multiples of 256.
 * Engine files store the numbers of the enums here: append, never renumber. */
#ifndef PC_IR_TACTIC_H
#define PC_IR_TACTIC_H

#include "base/hash.h"
#include "ir/plan.h"

/* Shared by every launch whose source is the same. */
typedef struct pc_kernel {
    const char *name;   /* of its entry point */
    const char *source; /* only in a build */
    pc_hash key;        /* of the source, the headers that it includes and the target */
    pc_bytes image;     /* machine code, or PTX; empty until it is compiled */
    int index;          /* in the engine's list */
} pc_kernel;

/* A tensor map for the copy engine. Axes run from the innermost outwards, as in the driver's call.
 * Elements outside it read as zero. */
typedef struct pc_tensor_map {
    precast_dtype dtype;
    int rank;
    pc_expr sizes[5];
    pc_expr strides[5]; /* in bytes; [0] is unused */
    int box[5];         /* for im2col, [0] channels and [1] pixels */
    int steps[5];       /* element strides; 0 counts as 1 */
    int swizzle;        /* 0, 32, 64 or 128 bytes */
    bool im2col;
    int lower[3], upper[3]; /* im2col's corners */
} pc_tensor_map;

/* Each is one kernel parameter of 8 bytes, but for a tensor map's 128. */
typedef enum pc_arg_kind {
    PC_ARG_ADDRESS = 0,      /* of a PC_CONSTANT or PC_LOCAL `tensor`, or the workspace if NULL, plus `value` bytes */
    PC_ARG_ADDRESS_SLOT = 1, /* the address of a slot of the block that holds `tensor`'s address */
    PC_ARG_VALUE = 2,        /* `value`, as a pc_scalar */
    PC_ARG_VALUE_SLOT = 3,   /* the address of a slot of the block that holds `value`, as a pc_scalar */
    PC_ARG_TENSOR_MAP = 4,   /* `map`, based as for PC_ARG_ADDRESS */
    PC_ARG_COUNTERS = 5,     /* `value` 32-bit words of the step's own, zero at the launch; it leaves them zero */
    PC_ARG_FAULT = 6,        /* an int32, to set to 1 + the node whose index was out of range */
    /* The address in the block of `map`, over any `tensor`, plus `value` bytes. Its sizes may be true dims. */
    PC_ARG_TENSOR_MAP_SLOT = 7
} pc_arg_kind;

typedef struct pc_arg {
    pc_arg_kind kind;
    pc_tensor *tensor;
    pc_expr value; /* NULL counts as 0 */
    const pc_tensor_map *map;
} pc_arg;

typedef struct pc_launch {
    pc_kernel *kernel; /* NULL for a library call */
    pc_expr grid[3];   /* in blocks; with a 0 nothing is launched */
    int threads, shared_bytes;
    int cluster[3]; /* 0 counts as 1 */
    /* It may start before the previous kernel ends. Until its wait, which every block reaches, it
     * reads only constants, inputs and the block, and writes nothing. */
    bool dependent;
    PC_VEC(pc_arg) args;
    const char *library; /* which library, with `call` in a form of that library's adapter */
    pc_bytes call;
} pc_launch;

typedef struct pc_tactic {
    const char *name; /* family and configuration, such as "gemm.wgmma.128x256s4" */
    pc_expr guard;    /* true for the general tactic, which is a step's last */
    /* It also does the work of this many steps just before its own, in the same segment, which then
     * launch nothing. It writes all that they write, except tensors that only these steps read. */
    int absorbs;
    pc_expr workspace; /* bytes, for the length of the step; NULL counts as 0 */
    PC_VEC(pc_launch) launches;
    bool tuned; /* chosen by timing, not by estimate */

    /* Only in a build: a host PC_F64 expression over the true dims, a guess at its microseconds. It
     * picks what is worth compiling and timing, and decides where nothing can be timed. */
    pc_expr estimate;
} pc_tactic;

typedef PC_VEC(pc_tactic *) pc_tactics;

#endif
