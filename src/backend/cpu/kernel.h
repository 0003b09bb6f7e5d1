/* What the CPU's kernels share. Each kind's struct starts with a pc_cpu_kernel. */
#ifndef PC_BACKEND_CPU_KERNEL_H
#define PC_BACKEND_CPU_KERNEL_H

#include "backend/cpu/cpu.h"
#include "backend/cpu/isa.h"

struct pc_cpu_kernel {
    pc_status (*run)(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
    const pc_isa *isa;
    const pc_step *step;
};

typedef struct pc_cpu_setup {
    const pc_isa *isa; /* one that is usable here */
    bool reused;
    bool may_use_library;
} pc_cpu_setup;

/* pc_cpu_prepare, with its choices made by the caller. */
pc_cpu_kernel *pc_cpu_prepare_for(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step);

/* These raise. The first takes scatters too. */
pc_cpu_kernel *pc_prepare_map(const pc_isa *isa, pc_plan *plan, const pc_step *step);
pc_cpu_kernel *pc_prepare_recurrent(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step);
/* These give NULL for a step that must run as a map, such as one in float64. */
pc_cpu_kernel *pc_prepare_matmul(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step);
pc_cpu_kernel *pc_prepare_conv(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step);
pc_cpu_kernel *pc_prepare_attention(const pc_isa *isa, pc_plan *plan, const pc_step *step);

PC_MUST_USE pc_status pc_run_scan(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
PC_MUST_USE pc_status pc_run_sort(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
PC_MUST_USE pc_status pc_run_compact(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
PC_MUST_USE pc_status pc_run_cutoff(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
PC_MUST_USE pc_status pc_run_nms(const pc_cpu_kernel *kernel, const pc_cpu_call *call);
PC_MUST_USE pc_status pc_run_trees(const pc_cpu_kernel *kernel, const pc_cpu_call *call);

static inline int64_t pc_cpu_dim(const pc_cpu_call *call, pc_expr dim) {
    return pc_evaluate(dim, call->symbols).i;
}

static inline int64_t pc_pieces(int64_t size, int64_t piece) {
    return (size + piece - 1) / piece;
}

static inline size_t pc_cache_lines(size_t bytes) {
    return (bytes + 63) / 64 * 64;
}

/* Work of `count` like items, to be shared among a call's threads. */
typedef struct pc_cpu_work {
    int64_t count;
    double operations; /* roughly, in all; little work stays on the caller's thread */
    size_t memory;     /* bytes that each thread needs, aligned to 64 */
    /* Prepares a thread's memory before its first item. May be NULL. */
    void (*start)(const void *user, void *memory);
    /* Does items [from, to). */
    void (*run)(const void *user, void *memory, int64_t from, int64_t to);
    const void *user;
} pc_cpu_work;

/* How many of the call's threads this much work would use. */
int pc_cpu_useful_threads(const pc_cpu_call *call, double operations);
PC_MUST_USE pc_status pc_cpu_share(const pc_cpu_call *call, const pc_cpu_work *work);

#endif
