/* The running half of a device back end: memory, streams, launches and graphs. backend/compiler.h is
 * the building half.
 *
 * A device is opened once in a process and never closed. Any thread may call its functions, which
 * leave that thread's own state in the driver as they found it. After the device has faulted, or in
 * the child of a fork, each of them says so, and those that return nothing do nothing. */
#ifndef PC_BACKEND_BACKEND_H
#define PC_BACKEND_BACKEND_H

#include "ir/tactic.h"

typedef struct pc_device pc_device;
typedef struct pc_stream pc_stream; /* the driver's own handle, so that a caller's stream is one too */
typedef struct pc_event pc_event;
typedef struct pc_pages pc_pages;           /* memory with no address yet */
typedef struct pc_recording pc_recording;   /* a graph, ready to replay */
typedef struct pc_executable pc_executable; /* a loaded kernel, or a planned library call */

typedef enum pc_memory_kind {
    PC_MEMORY_DEVICE,
    PC_MEMORY_PINNED /* on the host; kernels reach it at the same address, and copies do not wait for it */
} pc_memory_kind;

typedef enum pc_direction { PC_TO_DEVICE, PC_TO_HOST, PC_WITHIN_DEVICE } pc_direction;

/* Of a copy with at least one side on the device. */
static inline pc_direction pc_direction_of(bool to_host, bool from_host) {
    if (to_host)
        return PC_TO_HOST;
    return from_host ? PC_TO_DEVICE : PC_WITHIN_DEVICE;
}

/* ---- The parameter block ---- */

/* One 8-byte slot: the address of `tensor`, or else the host expression `value`. */
typedef struct pc_slot {
    const pc_tensor *tensor;
    pc_expr value;
} pc_slot;

/* The layout of a block: `pc_slots slots = {.positions = {.arena = arena}};`. */
typedef struct pc_slots {
    PC_VEC(pc_slot) list;
    pc_table positions;
} pc_slots;

/* Adds the slots that a tactic uses and the layout lacks; raises. */
void pc_slots_add(pc_slots *slots, const pc_tactic *tactic);

/* The tensor maps of the tactics in use follow the slots, aligned to their own size. */
enum { PC_MAP_SLOTS = 16 };

static inline int pc_first_map_slot(const pc_slots *slots) {
    return (slots->list.count + PC_MAP_SLOTS - 1) / PC_MAP_SLOTS * PC_MAP_SLOTS;
}

/* Counts a tactic's PC_ARG_TENSOR_MAP_SLOT arguments, and lists them unless `maps` is NULL. */
int pc_tactic_maps(const pc_tactic *tactic, const pc_arg **maps);

/* ---- Launches ---- */

/* A kernel's parameters take at most this. Each is 8 bytes, but a tensor map, which is aligned to 64. */
enum { PC_MOST_PARAMETER_BYTES = 4096, PC_TENSOR_MAP_BYTES = 128 };

/* What a launch's arguments stand for. Addresses are the device's. */
typedef struct pc_binding {
    void *const *tensors; /* by tensor id */
    const pc_scalar *symbols;
    const pc_slots *slots;
    const pc_arg *const *maps; /* in their order in the block */
    void *block;               /* 8 bytes for each slot */
    void *workspace;           /* the tactic's `workspace` bytes */
    void *counters;            /* pc_tactic_counters words, all zero */
    int32_t *fault;
} pc_binding;

/* What the block must hold for a binding: one value for each slot. */
void pc_slots_fill(const pc_binding *binding, pc_scalar *values);
/* How many 32-bit counters a tactic needs. All of its PC_ARG_COUNTERS arguments are the same words. */
int64_t pc_tactic_counters(const pc_tactic *tactic, const pc_scalar *symbols);
/* The bytes of its workspace, and the number of its launches that are not empty. */
int64_t pc_tactic_workspace(const pc_tactic *tactic, const pc_scalar *symbols);
int pc_tactic_launches(const pc_tactic *tactic, const pc_scalar *symbols);
/* Visits the sizes that a graph of the tactic fixes: its workspace, grids and arguments outside the block. */
void pc_visit_fixed_values(const pc_tactic *tactic, void (*visit)(void *user, pc_expr x), void *user);
/* The 8 bytes of an argument; for a tensor map, the address at which it is based. */
pc_scalar pc_resolve_arg(const pc_arg *arg, const pc_binding *binding);
/* Whether a grid has no blocks. */
bool pc_launch_is_empty(const pc_launch *launch, const pc_scalar *symbols);

/* ---- Loops that a device runs by itself ---- */

/* kernels/trip.ptx reads these. They lie in the device's memory, and their addresses are the device's. */
typedef struct pc_trip_copy {
    void *to;
    const void *from;
    uint64_t size;
} pc_trip_copy;

/* What follows one run of a loop's body: its copies, in no order, and then the next trip if the condition holds. */
typedef struct pc_trip {
    const bool *condition;
    const struct pc_trip *next; /* may be NULL */
    int64_t number, copy_count;
    pc_trip_copy copies[];
} pc_trip;

typedef struct pc_last_trip {
    int32_t number, condition;
} pc_last_trip;

typedef struct pc_itinerary {
    const pc_trip *trip; /* the one under way */
    pc_last_trip *last;  /* pinned; set when the loop ends */
    uint64_t ticket;     /* 0 */
} pc_itinerary;

typedef struct pc_loop_setup {
    pc_itinerary *itinerary;
    bool copies_tensors; /* and not only a parameter block */
} pc_loop_setup;

/* ---- Devices ---- */

/* For "%d.%d", from a version such as 12040. */
#define PC_CUDA_RELEASE_OF(version) (version) / 1000, (version) % 1000 / 10

struct pc_device {
    int ordinal;
    char name[96];   /* "NVIDIA H100 80GB HBM3" */
    char target[16]; /* "sm_90a", or "mirror" */
    int architecture, multiprocessors;
    int shared_bytes;   /* the most for one block */
    int driver_version; /* 13000 for CUDA 13.0 */
    size_t memory_bytes, cache_bytes;
    size_t page_bytes;                   /* of `map`; 0 if the device cannot reserve addresses */
    double bytes_per_second, half_flops; /* peaks, the second for dense fp16 products: for floors */

    /* Memory, on a GPU aligned to 256 bytes. `release` accepts NULL. Work that uses the memory must have ended. */
    pc_status (*allocate)(pc_device *device, pc_memory_kind kind, size_t size, void **address);
    void (*release)(pc_device *device, pc_memory_kind kind, void *address);
    pc_status (*free_memory)(pc_device *device, size_t *bytes); /* NULL on the mirror */
    /* A range of addresses with nothing behind it, and pages for a part of it. Sizes are multiples of
     * `page_bytes`. `unmap` undoes exactly one `map`. */
    pc_status (*reserve)(pc_device *device, size_t size, void **address);
    void (*unreserve)(pc_device *device, void *address, size_t size);
    pc_status (*map)(pc_device *device, void *address, size_t size);
    void (*unmap)(pc_device *device, void *address, size_t size);
    /* The same in parts, for pages that lie behind several addresses. They last until they are released and unmapped
     * everywhere. `open_pages` makes neighbouring mappings usable. */
    pc_status (*create_pages)(pc_device *device, size_t size, pc_pages **pages);
    void (*release_pages)(pc_device *device, pc_pages *pages);
    pc_status (*map_pages)(pc_device *device, void *address, size_t size, pc_pages *pages);
    pc_status (*open_pages)(pc_device *device, void *address, size_t size);

    /* Streams. Host memory that is not pinned has been read, or written, when `copy` returns. */
    pc_status (*create_stream)(pc_device *device, pc_stream **stream);
    void (*destroy_stream)(pc_device *device, pc_stream *stream);
    pc_status (*copy)(pc_device *device, pc_stream *stream, pc_direction direction, void *to, const void *from,
                      size_t size);
    pc_status (*zero)(pc_device *device, pc_stream *stream, void *address, size_t size);
    pc_status (*wait)(pc_device *device, pc_stream *stream);
    pc_status (*wait_for_all)(pc_device *device); /* NULL on the mirror */
    /* Whether someone is recording the stream. */
    pc_status (*is_recording)(pc_device *device, pc_stream *stream, bool *recording);

    /* Set only for a device whose steps run on the CPU: where the host finds the device's memory. Such a
     * device has none of the functions below. */
    void *(*host_view)(void *address);

    /* Events. `follow` makes a stream's later work wait for one; `elapsed` needs both to have happened. */
    pc_status (*create_event)(pc_device *device, bool timed, pc_event **event);
    void (*destroy_event)(pc_device *device, pc_event *event);
    pc_status (*mark)(pc_device *device, pc_stream *stream, pc_event *event);
    pc_status (*follow)(pc_device *device, pc_stream *stream, pc_event *event);
    pc_status (*elapsed)(pc_device *device, pc_event *start, pc_event *end, double *microseconds);

    /* Code. `plan_library` gives NULL where the library is missing or cannot make the call. */
    pc_status (*load_kernel)(pc_device *device, const pc_kernel *kernel, pc_executable **code);
    pc_status (*plan_library)(pc_device *device, const pc_launch *launch, pc_executable **code);
    void (*unload)(pc_device *device, pc_executable *code);

    /* Enqueues a launch, or nothing if it is empty. `after_kernel` says that the stream's last work is a
     * kernel from this function, and lets a dependent launch overlap it. So the first launch after
     * `write_block` passes false, and the block is whole before any kernel starts. */
    pc_status (*launch)(pc_device *device, pc_stream *stream, const pc_launch *launch, const pc_executable *code,
                        const pc_binding *binding, bool after_kernel);
    /* Writes `count` slots in stream order. The values travel with the call, also into a recording. */
    pc_status (*write_block)(pc_device *device, pc_stream *stream, void *block, const pc_scalar *values, int count);
    /* A small copy between pinned memory and the device's, by a kernel: between other kernels, that spares the stream
     * its turns with the copy engine. Both sides are aligned to 16 bytes, and so many are copied at a time. */
    pc_status (*relay)(pc_device *device, pc_stream *stream, void *to, const void *from, size_t size);
    /* Fills the PC_MAP_SLOTS values of a PC_ARG_TENSOR_MAP_SLOT argument, whose tensor is at `address`. */
    pc_status (*encode_map)(pc_device *device, const pc_arg *arg, void *address, const pc_scalar *symbols,
                            pc_scalar *values);
    /* Calls foreign code, with the device current for the thread. */
    pc_status (*call)(pc_device *device, pc_status (*body)(void *user), void *user);
    /* Has a thread of the driver's call `body` in stream order, also at each replay. It must not use the device. */
    pc_status (*call_in_order)(pc_device *device, pc_stream *stream, void (*body)(void *user), void *user);

    /* Graphs. `record` calls `body`, whose work on the stream is recorded and does not run. */
    pc_status (*record)(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                        pc_recording **recording);
    /* The same, but it leaves the slow half to another thread. The first `replay` waits for that, and
     * reports its failure. */
    pc_status (*record_ahead)(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                              pc_recording **recording);
    /* The same as `record`, but a replay runs the work once for each trip of an itinerary. `prepare_loops` comes first,
     * and says whether the driver can do that. */
    bool (*prepare_loops)(pc_device *device);
    pc_status (*record_loop)(pc_device *device, pc_stream *stream, pc_status (*body)(void *user), void *user,
                             const pc_loop_setup *setup, pc_recording **recording);
    pc_status (*replay)(pc_device *device, pc_stream *stream, pc_recording *recording);
    void (*destroy_recording)(pc_device *device, pc_recording *recording);
};

/* Both fail with PRECAST_NO_DEVICE, and say what is missing, if there is no driver or no such GPU.
 * Counting creates nothing on a GPU. */
PC_MUST_USE pc_status pc_gpu_count(int *count);
PC_MUST_USE pc_status pc_gpu_open(int ordinal, pc_device **device);

/* For `doctor`: the CUDA version that the driver is for, and those that the vendor's libraries of products and of
 * convolutions were built for; each is 0 if there is none. A library that is newer than the driver is not used. */
int pc_gpu_driver_version(void);
int pc_gpu_product_library_version(void);
int pc_gpu_convolution_library_version(void);

/* For tests: a second CPU, whose memory the host cannot reach but by copies. Its ordinal is 0. */
pc_device *pc_mirror_open(void);

#endif
