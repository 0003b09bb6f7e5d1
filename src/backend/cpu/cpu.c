#include "backend/cpu/kernel.h"
#include "backend/cpu/onednn.h"

/* Fewer operations than this do not repay waking a thread. */
#define TASK_OPERATIONS 100000.0
/* More tasks than threads even out a thread that is held up. */
#define TASKS_PER_THREAD 4

static pc_cpu_kernel *plain_kernel(const pc_isa *isa, pc_plan *plan, const pc_step *step,
                                   pc_status (*run)(const pc_cpu_kernel *kernel, const pc_cpu_call *call)) {
    pc_cpu_kernel *kernel = PC_NEW(plan->arena, pc_cpu_kernel);
    *kernel = (pc_cpu_kernel){run, isa, pc_step_clone(plan, step)};
    return kernel;
}

static pc_cpu_kernel *or_as_map(pc_cpu_kernel *kernel, const pc_isa *isa, pc_plan *plan, const pc_step *step) {
    return kernel ? kernel : pc_prepare_map(isa, plan, pc_step_as_map(plan, step));
}

pc_cpu_kernel *pc_cpu_prepare_for(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step) {
    const pc_isa *isa = setup->isa;
    switch (step->kind) {
    case PC_STEP_MAP:
    case PC_STEP_SCATTER:
        return pc_prepare_map(isa, plan, step);
    case PC_STEP_MATMUL:
        return or_as_map(pc_prepare_matmul(setup, plan, step), isa, plan, step);
    case PC_STEP_CONV:
        return or_as_map(pc_prepare_conv(setup, plan, step), isa, plan, step);
    case PC_STEP_ATTENTION:
        return or_as_map(pc_prepare_attention(isa, plan, step), isa, plan, step);
    case PC_STEP_RECURRENT:
        return pc_prepare_recurrent(setup, plan, step);
    case PC_STEP_SCAN:
        return plain_kernel(isa, plan, step, pc_run_scan);
    case PC_STEP_SORT:
        return plain_kernel(isa, plan, step, pc_run_sort);
    case PC_STEP_COMPACT:
        return plain_kernel(isa, plan, step, pc_run_compact);
    case PC_STEP_CUTOFF:
        return plain_kernel(isa, plan, step, pc_run_cutoff);
    case PC_STEP_NMS:
        return plain_kernel(isa, plan, step, pc_run_nms);
    case PC_STEP_TREES:
        return plain_kernel(isa, plan, step, pc_run_trees);
    default:
        pc_fail(PRECAST_INTERNAL, "a %s step is not a kernel", pc_step_kind_name(step->kind));
    }
}

pc_cpu_kernel *pc_cpu_prepare(pc_plan *plan, const pc_step *step, bool reused) {
    /* A step that runs once is a folded constant, whose bits must not depend on what is installed. */
    return pc_cpu_prepare_for(&(pc_cpu_setup){pc_usable_isa(0), reused, reused}, plan, step);
}

pc_status pc_cpu_run(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    return kernel->run(kernel, call);
}

void pc_cpu_scratch_free(pc_cpu_scratch *scratch) {
    pc_free(scratch->memory);
    *scratch = (pc_cpu_scratch){0};
}

const char *pc_cpu_instruction_set(void) {
    return pc_usable_isa(0)->name;
}

const char *pc_cpu_library_version(void) {
    return pc_onednn_version();
}

int pc_cpu_useful_threads(const pc_cpu_call *call, double operations) {
    return (int)PC_MAX(1, PC_MIN(operations / TASK_OPERATIONS, pc_threads_count(call->threads)));
}

static pc_status reserve(pc_cpu_scratch *scratch, size_t size) {
    if (size <= scratch->size)
        return NULL;
    pc_cpu_scratch_free(scratch);
    scratch->memory = pc_malloc_aligned(size);
    if (!scratch->memory)
        return pc_out_of_memory();
    scratch->size = size;
    return NULL;
}

/* Each thread's memory follows a cache line whose first byte says whether it has been prepared. */
#define FLAG_SIZE 64

typedef struct sharing {
    const pc_cpu_work *work;
    char *memory;
    size_t pitch;
    int64_t tasks;
} sharing;

static void run_task(void *user, int64_t task, int worker) {
    const sharing *shared = user;
    const pc_cpu_work *work = shared->work;
    char *started = shared->memory + (size_t)worker * shared->pitch;
    if (!*started && work->start)
        work->start(work->user, started + FLAG_SIZE);
    *started = 1;
    int64_t each = work->count / shared->tasks, extra = work->count % shared->tasks;
    int64_t from = task * each + PC_MIN(task, extra);
    work->run(work->user, started + FLAG_SIZE, from, from + each + (task < extra));
}

pc_status pc_cpu_share(const pc_cpu_call *call, const pc_cpu_work *work) {
    if (work->count <= 0)
        return NULL;
    int workers = pc_threads_count(call->threads);
    int64_t most = workers == 1 ? 1 : PC_MIN(work->count, (int64_t)workers * TASKS_PER_THREAD);
    double worthwhile = work->operations / TASK_OPERATIONS;
    sharing shared = {.work = work, .pitch = FLAG_SIZE + pc_cache_lines(work->memory)};
    shared.tasks = worthwhile >= (double)most ? most : PC_MAX(1, (int64_t)worthwhile);
    if (shared.tasks == 1)
        workers = 1;
    PC_TRY(reserve(call->scratch, shared.pitch * (size_t)workers));
    shared.memory = call->scratch->memory;
    for (int worker = 0; worker < workers; worker++)
        shared.memory[(size_t)worker * shared.pitch] = 0;
    if (shared.tasks == 1)
        run_task(&shared, 0, 0);
    else
        pc_parallel_for(call->threads, shared.tasks, run_task, &shared);
    return NULL;
}
