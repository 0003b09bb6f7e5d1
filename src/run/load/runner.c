/* Loading a program: its weights and its routines. */
#include "run/load/runner.h"

#include <stdlib.h>

#include "run/segment/layout.h"

/* Bytes of the program that go to the device. */
typedef struct upload {
    const char *data;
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
            if (!tensor || tensor->storage != PC_CONSTANT || !tensor->data)
                continue;
            if (tensor->place == PC_ON_HOST)
                routine->constants[i] = (void *)tensor->data;
            else
                PC_PUSH(scratch, list, (upload){tensor->data, constant_bytes(tensor), &routine->constants[i]});
        }
    }
    return list;
}

static int by_address_then_largest(const void *left, const void *right) {
    const upload *a = left, *b = right;
    if (a->data != b->data)
        return (uintptr_t)a->data < (uintptr_t)b->data ? -1 : 1;
    return (a->size < b->size) - (a->size > b->size);
}

static size_t padded(size_t size) {
    return (size + PC_ARENA_ALIGNMENT - 1) / PC_ARENA_ALIGNMENT * PC_ARENA_ALIGNMENT;
}

static bool repeats(const uploads *list, int i) {
    return i && list->items[i].data == list->items[i - 1].data;
}

/* Constants that lie side by side in the engine file go in one copy. */
static pc_status copy_constants(const pc_runner *runner, const uploads *list, pc_stream *stream) {
    pc_device *device = runner->device;
    for (int first = 0, next = 0; first < list->count; first = next) {
        const upload *start = &list->items[first];
        size_t size = start->size;
        for (next = first + 1; next < list->count; next++) {
            const upload *item = &list->items[next];
            if (repeats(list, next))
                continue;
            if (!runner->program->weights.size || item->data != start->data + padded(size))
                break;
            size = padded(size) + item->size;
        }
        if (size)
            PC_TRY(device->copy(device, stream, PC_TO_DEVICE, *start->address, start->data, size));
    }
    return device->wait(device, stream);
}

static void upload_weights(pc_runner *runner, pc_arena *scratch) {
    uploads list = list_constants(runner, scratch);
    pc_device *device = runner->device;
    if (!list.count)
        return;
    qsort(list.items, (size_t)list.count, sizeof *list.items, by_address_then_largest);
    size_t total = 0;
    for (int i = 0; i < list.count; i++)
        total += repeats(&list, i) ? 0 : padded(list.items[i].size);
    pc_check(pc_annotate(device->allocate(device, PC_MEMORY_DEVICE, total + PC_ARENA_ALIGNMENT, &runner->weights),
                         "uploading the weights"));
    runner->weight_bytes = total;
    char *next = runner->weights;
    for (int i = 0; i < list.count; i++) {
        *list.items[i].address = repeats(&list, i) ? *list.items[i - 1].address : next;
        next += repeats(&list, i) ? 0 : padded(list.items[i].size);
    }
    pc_stream *stream = NULL;
    pc_check(device->create_stream(device, &stream));
    pc_status status = copy_constants(runner, &list, stream);
    device->destroy_stream(device, stream);
    pc_check(status);
}

static void load(pc_arena *scratch, void *user) {
    pc_runner *runner = user;
    const pc_program *program = runner->program;
    if (!program->plans.count)
        pc_fail(PRECAST_DAMAGED, "the engine has no plan");
    runner->seeds_drawn = PC_NEW(&runner->arena, atomic_llong);
    runner->widened = PC_NEW(&runner->arena, atomic_bool);
    runner->has_wide_plan = program->plans.items[program->plans.count - 1]->wide;
    runner->kernels = PC_ARRAY(&runner->arena, pc_executable *, program->kernels.count);
    runner->routines = PC_ARRAY(&runner->arena, pc_routine, program->plans.count);
    for (int i = 0; i < program->plans.count; i++) {
        runner->routines[i].plan = program->plans.items[i];
        pc_load_routine(runner, &runner->routines[i], scratch);
    }
    upload_weights(runner, scratch);
    if (!runner->device)
        runner->weight_bytes = program->weights.size;
}

static void unload(pc_runner *runner) {
    pc_device *device = runner->device;
    for (int i = 0; i < runner->library_calls.count; i++)
        if (runner->library_calls.items[i])
            device->unload(device, runner->library_calls.items[i]);
    for (int i = 0; runner->kernels && i < runner->program->kernels.count; i++)
        if (runner->kernels[i])
            device->unload(device, runner->kernels[i]);
    if (runner->weights)
        device->release(device, PC_MEMORY_DEVICE, runner->weights);
    pc_arena_free(&runner->arena);
    pc_free(runner);
}

pc_status pc_runner_create(const pc_runner_setup *setup, pc_runner **runner) {
    *runner = NULL;
    pc_runner *made = pc_malloc(sizeof *made);
    if (!made)
        return pc_out_of_memory();
    const precast_options *options = setup->options;
    *made = (pc_runner){.program = setup->program,
                        .options = options,
                        .device = setup->device,
                        .stats = setup->stats,
                        .monitor = setup->monitor,
                        .eval = {options->custom_ops.items, options->custom_ops.count, setup->threads}};
    pc_status status = pc_with_arena(load, made);
    if (status) {
        unload(made);
        return status;
    }
    atomic_fetch_add(&made->stats->weight_bytes, (long long)made->weight_bytes);
    *runner = made;
    return NULL;
}

void pc_runner_free(pc_runner *runner) {
    if (runner) {
        atomic_fetch_sub(&runner->stats->weight_bytes, (long long)runner->weight_bytes);
        unload(runner);
    }
}
