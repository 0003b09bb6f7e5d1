#include "backend/cpu/cpu.h"
#include "eval/eval.h"

static size_t bytes_of(pc_plan *plan, const pc_tensor *tensor) {
    return (size_t)pc_shape_elements(plan->pool, &tensor->shape)->value.i * precast_dtype_size(tensor->dtype);
}

void pc_fold_step(pc_plan *plan, const pc_step *step, pc_threads *threads) {
    pc_arena *arena = plan->arena;
    pc_tensors reads = pc_step_reads(arena, plan, step), writes = pc_step_writes(arena, step);
    for (int i = 0; i < reads.count; i++) {
        pc_tensor *tensor = reads.items[i];
        if ((uintptr_t)tensor->data % precast_dtype_size(tensor->dtype))
            tensor->data = pc_copy(arena, tensor->data, bytes_of(plan, tensor));
    }
    void **results = PC_ARRAY(arena, void *, writes.count);
    for (int i = 0; i < writes.count; i++)
        results[i] = pc_alloc(arena, bytes_of(plan, writes.items[i]), 1);
    pc_step *flat = pc_step_clone(plan, step);
    pc_step_flatten(plan, flat);
    const pc_cpu_kernel *kernel = pc_cpu_prepare(plan, flat, false);

    /* Not zeroed, so that a fold costs no more in a large plan. */
    void **addresses = pc_malloc((size_t)plan->tensors.count * sizeof(void *));
    if (!addresses)
        pc_raise(pc_out_of_memory());
    for (int i = 0; i < reads.count; i++)
        addresses[reads.items[i]->id] = (void *)reads.items[i]->data;
    for (int i = 0; i < writes.count; i++)
        addresses[writes.items[i]->id] = results[i];
    pc_cpu_scratch scratch = {0};
    int32_t fault = 0;
    pc_status status = pc_cpu_run(
        kernel, &(pc_cpu_call){.tensors = addresses, .threads = threads, .scratch = &scratch, .fault = &fault});
    pc_cpu_scratch_free(&scratch);
    pc_free(addresses);
    pc_check(status);
    if (fault)
        pc_fail(PRECAST_OUT_OF_RANGE, "node '%s' (%s): %s", plan->nodes.items[fault - 1].name,
                plan->nodes.items[fault - 1].op_type, pc_check_failure(plan, fault - 1));
    for (int i = 0; i < writes.count; i++) {
        writes.items[i]->storage = PC_CONSTANT;
        writes.items[i]->data = results[i];
    }
}
