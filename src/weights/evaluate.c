#include "weights/evaluate.h"

#include <string.h>

#include "run/load/runner.h"
#include "run/segment/layout.h"

typedef struct pc_due_step {
    const pc_step *step;
    pc_tensors reads, writes;
    const pc_launch *launch; /* NULL for the CPU */
} due_step;

static pc_weight_value *value_of(const pc_evaluation *e, const pc_weight *weight) {
    return &e->values[weight->index];
}

static size_t padded(size_t size) {
    return (size + PC_ARENA_ALIGNMENT - 1) / PC_ARENA_ALIGNMENT * PC_ARENA_ALIGNMENT;
}

static void free_values(void *user) {
    const pc_evaluation *e = user;
    for (int i = 0; i < e->preparation->weights.count; i++)
        pc_free(e->values[i].own_host);
}

pc_evaluation *pc_evaluation_create(pc_arena *arena, const pc_preparation *preparation, pc_threads *threads) {
    pc_evaluation *e = PC_NEW(arena, pc_evaluation);
    *e = (pc_evaluation){arena, preparation, threads, PC_ARRAY(arena, pc_weight_value, preparation->weights.count)};
    pc_defer(arena, free_values, e);
    return e;
}

/* ---- Which steps run ---- */

static bool has_value(const pc_weight_value *value) {
    return value->host || value->device;
}

static void pass_on_change(pc_evaluation *e, const due_step *step) {
    bool reached = false;
    for (int i = 0; i < step->reads.count; i++)
        reached |= step->reads.items[i]->weight && value_of(e, step->reads.items[i]->weight)->is_new;
    for (int i = 0; reached && i < step->writes.count; i++) {
        const pc_weight *weight = step->writes.items[i]->weight;
        pc_weight_value *value = value_of(e, weight);
        value->host = value->device = NULL;
        value->is_new = true;
        value->needed = value->read_on_host || value->read_on_device || weight->claim;
    }
}

static bool is_due(pc_evaluation *e, const due_step *step) {
    bool due = false;
    for (int i = 0; i < step->writes.count; i++) {
        const pc_weight_value *value = value_of(e, step->writes.items[i]->weight);
        due |= value->needed && !has_value(value);
    }
    for (int i = 0; due && i < step->reads.count; i++)
        if (step->reads.items[i]->weight)
            value_of(e, step->reads.items[i]->weight)->needed = true;
    return due;
}

pc_weights pc_trace_changes(pc_evaluation *e) {
    const pc_plan *plan = e->preparation->plan;
    int count = plan->main.steps.count;
    due_step *all = PC_ARRAY(e->arena, due_step, count);
    for (int i = 0; i < count; i++) {
        const pc_step *step = plan->main.steps.items[i];
        all[i] = (due_step){step, pc_step_reads(e->arena, plan, step), pc_step_writes(e->arena, step),
                            e->device && step->tactics.count ? step->tactics.items[0]->launches.items : NULL};
        pass_on_change(e, &all[i]);
    }
    for (int i = count; i-- > 0;)
        all[i].step = is_due(e, &all[i]) ? all[i].step : NULL;
    for (int i = 0; i < count; i++)
        if (all[i].step)
            PC_PUSH(e->arena, e->due, all[i]);
    pc_weights missing = {0};
    for (int i = 0; i < e->preparation->source_count; i++)
        if (e->values[i].needed && !has_value(&e->values[i]))
            PC_PUSH(e->arena, missing, e->preparation->weights.items[i]);
    return missing;
}

/* ---- The device's scratch memory ---- */

typedef struct span {
    size_t start, end;
    int last_use;
} span;

/* The results come first, then the constants of the steps, then what lives from one step to another. */
typedef struct scratch {
    pc_evaluation *e;
    size_t size;
    pc_text constants;
    size_t constants_start;
    size_t *constant_offsets; /* by tensor id: 1 + its place in `constants` */
    PC_VEC(span) live;        /* ascending */
    char *base;
} scratch;

static void note_uses(pc_evaluation *e, const pc_tensors *tensors, int position) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i]->weight)
            value_of(e, tensors->items[i]->weight)->last_use = position;
}

static void place_constant(scratch *s, const pc_tensor *tensor) {
    static const char zeros[PC_ARENA_ALIGNMENT];
    if (!tensor || tensor->weight || s->constant_offsets[tensor->id])
        return;
    size_t size = precast_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        size *= (size_t)tensor->shape.dims[axis]->value.i;
    s->constant_offsets[tensor->id] = 1 + s->constants.length;
    pc_append(&s->constants, tensor->data, size);
    pc_append(&s->constants, zeros, padded(size) - size);
}

/* In the first gap that fits. The steps run in one stream, so memory is free as soon as its last reader is enqueued. */
static void place_temporary(scratch *s, const pc_weight *weight, size_t start, int position) {
    pc_weight_value *value = value_of(s->e, weight);
    int kept = 0, slot = 0;
    for (int i = 0; i < s->live.count; i++)
        if (s->live.items[i].last_use >= position)
            s->live.items[kept++] = s->live.items[i];
    s->live.count = kept;
    for (; slot < kept && s->live.items[slot].start < start + weight->size; slot++)
        start = s->live.items[slot].end;
    span made = {start, start + padded(weight->size), value->last_use};
    PC_PUSH(s->e->arena, s->live, made);
    memmove(&s->live.items[slot + 1], &s->live.items[slot], (size_t)(kept - slot) * sizeof made);
    s->live.items[slot] = made;
    value->offset = 1 + start;
    s->size = PC_MAX(s->size, made.end);
}

static void plan_scratch(scratch *s) {
    pc_evaluation *e = s->e;
    for (int i = 0; i < e->preparation->weights.count; i++) {
        const pc_weight *weight = e->preparation->weights.items[i];
        if (e->values[i].is_new && (e->values[i].read_on_device || weight->claim)) {
            e->values[i].offset = 1 + s->size;
            s->size += padded(weight->size);
        }
    }
    for (int i = 0; i < e->due.count; i++)
        for (int j = 0; e->due.items[i].launch && j < e->due.items[i].launch->args.count; j++)
            place_constant(s, e->due.items[i].launch->args.items[j].tensor);
    s->constants_start = s->size;
    size_t start = s->size += s->constants.length;
    for (int i = 0; i < e->due.count; i++) {
        const due_step *step = &e->due.items[i];
        for (int j = 0; step->launch && j < step->reads.count + step->writes.count; j++) {
            bool is_read = j < step->reads.count;
            const pc_weight *weight =
                (is_read ? step->reads.items[j] : step->writes.items[j - step->reads.count])->weight;
            if (weight && !value_of(e, weight)->offset && !(is_read && value_of(e, weight)->device))
                place_temporary(s, weight, start, i);
        }
    }
}

static void release_scratch(void *user) {
    const scratch *s = user;
    precast_status_free(s->e->device->wait(s->e->device, s->e->stream));
    s->e->device->release(s->e->device, PC_MEMORY_DEVICE, s->base);
}

static void allocate_scratch(scratch *s) {
    pc_evaluation *e = s->e;
    plan_scratch(s);
    if (!s->size)
        return;
    pc_defer(e->arena, release_scratch, s);
    void *base = NULL;
    pc_check(
        pc_annotate(e->device->allocate(e->device, PC_MEMORY_DEVICE, s->size, &base), "the copy of the new weights"));
    s->base = base;
    if (s->constants.length)
        pc_check(e->device->copy(e->device, e->stream, PC_TO_DEVICE, s->base + s->constants_start, s->constants.data,
                                 s->constants.length));
}

/* ---- Moving values ---- */

/* The CPU's kernels may read a vector past the end. */
static void *new_host_memory(pc_weight_value *value, size_t size) {
    char *memory = pc_malloc_aligned(size + PC_ARENA_ALIGNMENT);
    if (!memory)
        pc_raise(pc_annotate(pc_out_of_memory(), "the copy of the new weights"));
    memset(memory + size, 0, PC_ARENA_ALIGNMENT);
    pc_free(value->own_host);
    return value->own_host = memory;
}

static const void *own_on_host(pc_evaluation *e, const pc_weight *weight) {
    pc_weight_value *value = value_of(e, weight);
    if (value->own_host)
        return value->own_host;
    void *memory = new_host_memory(value, weight->size);
    if (weight->size && value->host) {
        memcpy(memory, value->host, weight->size);
    } else if (weight->size) {
        pc_check(e->device->copy(e->device, e->stream, PC_TO_HOST, memory, value->device, weight->size));
        pc_check(e->device->wait(e->device, e->stream));
    }
    return memory;
}

const void *pc_value_on_host(pc_evaluation *e, const pc_weight *weight) {
    const void *host = value_of(e, weight)->host;
    size_t alignment = weight->source ? precast_dtype_size(weight->source->form.dtype) : 1;
    return host && (uintptr_t)host % alignment == 0 ? host : own_on_host(e, weight);
}

static void *own_on_device(scratch *s, const pc_weight *weight) {
    pc_evaluation *e = s->e;
    pc_weight_value *value = value_of(e, weight);
    if (!value->own_device) {
        value->own_device = s->base + value->offset - 1;
        pc_check(e->device->copy(e->device, e->stream, value->device ? PC_WITHIN_DEVICE : PC_TO_DEVICE,
                                 value->own_device, value->device ? value->device : value->host, weight->size));
    }
    return value->own_device;
}

/* ---- Steps ---- */

static void run_on_device(scratch *s, const due_step *step, void **addresses) {
    pc_evaluation *e = s->e;
    for (int i = 0; i < step->reads.count; i++) {
        const pc_weight *weight = step->reads.items[i]->weight;
        if (weight)
            addresses[step->reads.items[i]->id] =
                value_of(e, weight)->device ? value_of(e, weight)->device : own_on_device(s, weight);
    }
    for (int i = 0; i < step->writes.count; i++) {
        pc_weight_value *value = value_of(e, step->writes.items[i]->weight);
        addresses[step->writes.items[i]->id] = value->device = value->own_device = s->base + value->offset - 1;
    }
    for (int i = 0; i < step->launch->args.count; i++) {
        const pc_tensor *tensor = step->launch->args.items[i].tensor;
        if (tensor && !tensor->weight)
            addresses[tensor->id] = s->base + s->constants_start + s->constant_offsets[tensor->id] - 1;
    }
    pc_executable **code = &e->kernels[step->launch->kernel->index];
    if (!*code)
        pc_check(e->device->load_kernel(e->device, step->launch->kernel, code));
    pc_check(e->device->launch(e->device, e->stream, step->launch, *code, &(pc_binding){addresses}, false));
}

typedef struct host_call {
    pc_evaluation *e;
    const due_step *step;
    void **addresses;
} host_call;

static void run_on_host(pc_arena *arena, void *user) {
    const host_call *call = user;
    pc_evaluation *e = call->e;
    const due_step *step = call->step;
    for (int i = 0; i < step->reads.count; i++) {
        const pc_tensor *tensor = step->reads.items[i];
        call->addresses[tensor->id] = (void *)(tensor->weight ? pc_value_on_host(e, tensor->weight) : tensor->data);
    }
    for (int i = 0; i < step->writes.count; i++) {
        const pc_weight *weight = step->writes.items[i]->weight;
        pc_weight_value *value = value_of(e, weight);
        value->host = call->addresses[step->writes.items[i]->id] = new_host_memory(value, weight->size);
    }
    const pc_cpu_kernel *kernel = pc_prepare_apart(arena, e->preparation->plan, step->step, false);
    pc_cpu_scratch memory = {0};
    int32_t fault = 0;
    pc_status status = pc_cpu_run(
        kernel, &(pc_cpu_call){.tensors = call->addresses, .threads = e->threads, .scratch = &memory, .fault = &fault});
    pc_cpu_scratch_free(&memory);
    pc_check(status);
    if (fault)
        pc_fail(PRECAST_OUT_OF_RANGE, "with the new values of %s, an index is out of range",
                pc_name_sources(arena, step->writes.items[0]->weight));
}

/* Makes the copies that the caller wants of a new value, and frees any other on the host. */
static void retire(scratch *s, const pc_weight *weight) {
    pc_weight_value *value = value_of(s->e, weight);
    if (value->is_new && value->read_on_device)
        own_on_device(s, weight);
    if (value->is_new && value->read_on_host) {
        own_on_host(s->e, weight);
    } else if (!weight->claim) {
        value->host = value->host == value->own_host ? NULL : value->host;
        pc_free(value->own_host);
        value->own_host = NULL;
    }
}

static void retire_after(scratch *s, const pc_tensors *tensors, int position) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i]->weight && value_of(s->e, tensors->items[i]->weight)->last_use == position)
            retire(s, tensors->items[i]->weight);
}

static void check_claim(pc_evaluation *e, const pc_weight *weight) {
    if (memchr(pc_value_on_host(e, weight), 0, weight->size))
        pc_fail(PRECAST_UNSUPPORTED, "the new values of %s need a new build: the engine relies on this of them: %s",
                pc_name_sources(e->arena, weight), weight->claim);
}

void pc_evaluate_changes(pc_evaluation *e) {
    const pc_preparation *p = e->preparation;
    for (int i = 0; i < e->due.count; i++) {
        note_uses(e, &e->due.items[i].reads, i);
        note_uses(e, &e->due.items[i].writes, i);
    }
    scratch *s = PC_NEW(e->arena, scratch);
    *s = (scratch){e, .constants.arena = e->arena,
                   .constant_offsets = PC_ARRAY(e->arena, size_t, p->plan->tensors.count)};
    if (e->device)
        allocate_scratch(s);
    void **addresses = PC_ARRAY(e->arena, void *, p->plan->tensors.count);
    for (int i = 0; i < e->due.count; i++) {
        const due_step *step = &e->due.items[i];
        if (step->launch)
            run_on_device(s, step, addresses);
        else
            pc_check(pc_with_arena(run_on_host, &(host_call){e, step, addresses}));
        retire_after(s, &step->reads, i);
        retire_after(s, &step->writes, i);
    }
    for (int i = 0; i < p->source_count; i++)
        retire(s, p->weights.items[i]);
    for (int i = p->source_count; i < p->weights.count; i++)
        if (e->values[i].is_new && p->weights.items[i]->claim)
            check_claim(e, p->weights.items[i]);
    if (e->device)
        pc_check(e->device->wait(e->device, e->stream));
}
