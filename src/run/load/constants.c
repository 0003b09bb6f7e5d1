/* Loading a program's constants, and the CPU's kernels that read named weights. */
#include <stdlib.h>

#include "ir/preparation.h"
#include "run/load/runner.h"
#include "run/segment/layout.h"

/* A tensor whose bytes go to the device. */
typedef struct upload {
    const pc_tensor *tensor;
    size_t size;
    void **address; /* where its routine keeps the result */
} upload;

typedef PC_VEC(upload) uploads;

static size_t constant_bytes(const pc_tensor *tensor) {
    size_t size = precast_dtype_size(tensor->dtype);
    for (int i = 0; i < tensor->shape.rank; i++)
        size *= (size_t)tensor->shape.dims[i]->value.i;
    return size;
}

static uploads list_constants(pc_runner *runner, pc_arena *scratch) {
    uploads list = {0};
    for (int p = 0; p < runner->program->plans.count; p++) {
        pc_routine *routine = &runner->routines[p];
        const pc_tensors *tensors = &routine->plan->tensors;
        routine->constants = PC_ARRAY(&runner->arena, void *, tensors->count);
        for (int i = 0; i < tensors->count; i++) {
            const pc_tensor *tensor = tensors->items[i];
            if (!tensor || tensor->storage != PC_CONSTANT || !pc_glance(tensor))
                continue;
            if (tensor->place == PC_ON_HOST)
                routine->constants[i] = (void *)tensor->data;
            else
                PC_PUSH(scratch, list, (upload){tensor, constant_bytes(tensor), &routine->constants[i]});
        }
    }
    return list;
}

static int weight_number(const upload *item) {
    return item->tensor->weight ? item->tensor->weight->index : -1;
}

/* In the file's order, which is that of their use: a layer's weights then lie on few pages. */
static int compare_uploads(const void *left, const void *right) {
    const upload *a = left, *b = right;
    if (pc_glance(a->tensor) != pc_glance(b->tensor))
        return (uintptr_t)pc_glance(a->tensor) < (uintptr_t)pc_glance(b->tensor) ? -1 : 1;
    if (weight_number(a) != weight_number(b))
        return weight_number(a) - weight_number(b);
    return (a->size < b->size) - (a->size > b->size);
}

/* Weights that only happen to be equal stay apart, since a swap may change one of them. */
static bool repeats(const uploads *list, int i) {
    return i && pc_glance(list->items[i].tensor) == pc_glance(list->items[i - 1].tensor) &&
           list->items[i].tensor->weight == list->items[i - 1].tensor->weight;
}

static pc_resident resident_for(const pc_runner *runner, const upload *item, const pc_resident *before) {
    pc_resident resident = {{pc_glance(item->tensor), item->size}};
    if (runner->device->page_bytes)
        resident.hash =
            item->tensor->weight ? item->tensor->weight->hash : pc_hash_bytes(item->tensor->data, item->size);
    size_t padded =
        before ? (before->bytes.size + PC_ARENA_ALIGNMENT - 1) / PC_ARENA_ALIGNMENT * PC_ARENA_ALIGNMENT : 0;
    resident.adjoins = before && runner->program->weights.size && resident.bytes.data == before->bytes.data + padded;
    return resident;
}

void pc_load_constants(pc_runner *runner, pc_arena *scratch) {
    uploads list = list_constants(runner, scratch);
    if (!runner->device)
        runner->weight_bytes = runner->program->weights.size;
    if (!list.count)
        return;
    qsort(list.items, (size_t)list.count, sizeof *list.items, compare_uploads);
    pc_resident *residents = PC_ARRAY(scratch, pc_resident, list.count);
    int count = 0;
    for (int i = 0; i < list.count; i++) {
        if (!repeats(&list, i)) {
            residents[count] = resident_for(runner, &list.items[i], count ? &residents[count - 1] : NULL);
            count++;
        }
    }
    pc_check(
        pc_annotate(pc_residence_create(runner->device, residents, count, &runner->weight_bytes, &runner->residence),
                    "uploading the weights"));
    for (int i = 0, next = -1; i < list.count; i++) {
        next += !repeats(&list, i);
        *list.items[i].address = residents[next].address;
    }
}

/* ---- The CPU's kernels ---- */

const pc_cpu_kernel *pc_prepare_apart(pc_arena *arena, const pc_plan *plan, const pc_step *step, bool reused) {
    pc_plan *own = pc_copy(arena, plan, sizeof *plan);
    own->arena = arena;
    return pc_cpu_prepare(own, step, reused);
}

static void free_reader(void *reader) {
    pc_arena_free(&((pc_weight_reader *)reader)->arena);
}

void pc_load_cpu_task(pc_loader *loader, pc_task *task) {
    pc_runner *runner = loader->runner;
    pc_plan *plan = loader->routine->plan;
    const pc_tensors *reads = pc_task_reads(loader, task);
    pc_ints weights = {0};
    for (int i = 0; i < reads->count; i++)
        if (reads->items[i]->weight)
            PC_PUSH(&runner->arena, weights, reads->items[i]->weight->index);
    if (!weights.count) {
        task->cpu = pc_cpu_prepare(plan, task->step, true);
        return;
    }
    pc_weight_reader *reader = pc_copy(&runner->arena, &(pc_weight_reader){task, plan, weights}, sizeof *reader);
    pc_defer(&runner->arena, free_reader, reader);
    PC_PUSH(&runner->arena, runner->weight_readers, reader);
    task->cpu = pc_prepare_apart(&reader->arena, plan, task->step, true);
}
