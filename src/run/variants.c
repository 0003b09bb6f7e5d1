/* A segment's variants: choosing tactics and offsets for a key, and keeping a bounded number of them. */
#include "run/work.h"

#define FEWEST_VARIANTS 1024 /* that a context may keep; they are small without their graphs */
#define FEWEST_COUNTERS 4096

/* ---- Making one ---- */

static pc_variant *allocate_variant(const pc_stage *stage) {
    const pc_segment *segment = stage->segment;
    size_t keys = (size_t)segment->key.count, locals = (size_t)segment->locals.count;
    pc_variant *variant = pc_calloc(1, sizeof *variant + keys * sizeof(int64_t) + locals * sizeof(size_t) +
                                           (size_t)stage->task_count * sizeof(pc_decision));
    if (variant) {
        variant->segment = segment;
        variant->key = (int64_t *)(variant + 1);
        variant->offsets = (size_t *)(variant->key + keys);
        variant->decisions = (pc_decision *)(variant->offsets + locals);
    }
    return variant;
}

static void free_variant(pc_variant *variant) {
    pc_free(variant->jobs);
    pc_free(variant);
}

static const pc_choice *first_that_holds(const pc_frame *frame, const pc_task *task) {
    for (int i = 0; i < task->choices.count; i++)
        if (pc_value_of(frame, task->choices.items[i].tactic->guard).i)
            return &task->choices.items[i];
    return NULL;
}

/* From the last task to the first, since a tactic decides for the tasks that it absorbs. */
static pc_status choose_tactics(precast_context *context, const pc_stage *stage, pc_variant *variant,
                                size_t *counters) {
    const pc_frame *frame = context->frame;
    for (int position = stage->task_count - 1; position >= 0; position--) {
        const pc_choice *choice = first_that_holds(frame, &stage->tasks[position]);
        if (!choice)
            return pc_blame(context, stage->tasks[position].step,
                            pc_error(PRECAST_LIMIT, "the engine has no kernel for tensors of this size"));
        const pc_tactic *tactic = choice->tactic;
        variant->decisions[position] = (pc_decision){.choice = choice, .counters = *counters};
        *counters += (size_t)(pc_tactic_counters(tactic, frame->symbols) + 63) / 64 * 64;
        for (int i = 0; i < tactic->launches.count; i++)
            variant->launch_count += !pc_launch_is_empty(&tactic->launches.items[i], frame->symbols);
        position -= tactic->absorbs;
    }
    return NULL;
}

/* The moment of an absorbed task is that of the task that absorbs it. */
static int moment_of(const pc_variant *variant, int position) {
    while (variant->segment->launches && !variant->decisions[position].choice)
        position++;
    return position;
}

static size_t bytes_of(int64_t elements, int element_bytes) {
    size_t bytes = 0;
    return __builtin_mul_overflow(PC_MAX(elements, 0), element_bytes, &bytes) ? SIZE_MAX : bytes;
}

/* The extents are the locals, and then each task's workspace. */
static void list_extents(const pc_frame *frame, const pc_stage *stage, const pc_variant *variant, pc_extent *extents) {
    const pc_segment *segment = stage->segment;
    for (int i = 0; i < segment->locals.count; i++) {
        const pc_product *local = &segment->locals.items[i];
        extents[i] = (pc_extent){moment_of(variant, local->first), moment_of(variant, local->last),
                                 bytes_of(frame->registers[local->elements].i, local->element_bytes)};
    }
    for (int position = 0; position < stage->task_count; position++) {
        const pc_choice *choice = variant->decisions[position].choice;
        pc_expr workspace = choice ? choice->tactic->workspace : NULL;
        extents[segment->locals.count + position] =
            (pc_extent){position, position, workspace ? bytes_of(pc_value_of(frame, workspace).i, 1) : 0};
    }
}

/* Leaves the variant a chain unless lanes promise a gain. */
static pc_status choose_lanes(const precast_context *context, const pc_stage *stage, pc_variant *variant) {
    pc_job *jobs = pc_calloc((size_t)stage->task_count, sizeof *jobs);
    if (!jobs)
        return pc_out_of_memory();
    pc_work work = {0};
    for (int position = 0; position < stage->task_count; position++) {
        const pc_task *task = &stage->tasks[position];
        pc_add_work(&work, context->frame, task);
        jobs[position] = (pc_job){.absent = !variant->decisions[position].choice,
                                  .work = pc_floor_time(&work, context->device),
                                  .needs = task->needs.items,
                                  .need_count = task->needs.count};
        if (!jobs[position].absent)
            work = (pc_work){0};
    }
    if (pc_deal_jobs(jobs, stage->task_count, context->runner->options->branches))
        variant->jobs = jobs;
    else
        pc_free(jobs);
    return NULL;
}

static pc_status lay_out_lanes(const pc_stage *stage, pc_variant *variant, pc_extent *extents, int count) {
    pc_usage *usages = pc_calloc((size_t)count, sizeof *usages);
    if (!usages)
        return pc_out_of_memory();
    for (int position = 0; position < stage->task_count; position++) {
        const pc_ints *locals = &stage->tasks[position].locals;
        for (int i = 0; i < locals->count; i++)
            pc_add_use(&usages[locals->items[i]], variant->jobs, position);
        pc_add_use(&usages[stage->segment->locals.count + position], variant->jobs, position);
    }
    pc_status status = pc_lay_out_lanes(extents, usages, count, &variant->arena_bytes);
    pc_free(usages);
    return status;
}

static pc_status choose_offsets(const pc_frame *frame, const pc_stage *stage, pc_variant *variant) {
    int locals = stage->segment->locals.count, count = locals + stage->task_count;
    pc_extent *extents = pc_calloc((size_t)count, sizeof *extents);
    if (!extents)
        return pc_out_of_memory();
    list_extents(frame, stage, variant, extents);
    pc_status status = variant->jobs ? lay_out_lanes(stage, variant, extents, count)
                                     : pc_lay_out(extents, count, &variant->arena_bytes);
    /* A clamped index into an empty tensor reads its first element. */
    if (locals)
        variant->arena_bytes = PC_MAX(variant->arena_bytes, PC_ARENA_ALIGNMENT);
    for (int i = 0; i < locals; i++)
        variant->offsets[i] = extents[i].offset;
    for (int position = 0; position < stage->task_count; position++)
        variant->decisions[position].workspace = extents[locals + position].offset;
    pc_free(extents);
    return status;
}

/* Zeroes them on the context's own stream, which the caller cannot be recording. */
static pc_status add_counters(precast_context *context, size_t words) {
    pc_variants *all = &context->variants;
    pc_device *device = context->device;
    if (all->generations == PC_COUNTER_GENERATIONS)
        return pc_out_of_memory();
    words = PC_MAX(PC_MAX(words, 2 * all->counter_words), FEWEST_COUNTERS);
    void *memory = NULL;
    PC_TRY(device->allocate(device, PC_MEMORY_DEVICE, words * sizeof(uint32_t), &memory));
    pc_status status = device->zero(device, context->own_stream, memory, words * sizeof(uint32_t));
    if (!status)
        status = device->wait(device, context->own_stream);
    if (status) {
        device->release(device, PC_MEMORY_DEVICE, memory);
        return status;
    }
    all->counters[all->generations++] = memory;
    all->counter_words = words;
    return NULL;
}

static pc_status fill_variant(precast_context *context, const pc_stage *stage, pc_variant *variant) {
    const pc_segment *segment = stage->segment;
    pc_variants *all = &context->variants;
    for (int i = 0; i < segment->key.count; i++)
        variant->key[i] = context->frame->registers[segment->key.items[i]].i;
    size_t counters = 0;
    if (segment->launches)
        PC_TRY(choose_tactics(context, stage, variant, &counters));
    if (segment->branches && context->runner->options->graphs)
        PC_TRY(choose_lanes(context, stage, variant));
    PC_TRY(choose_offsets(context->frame, stage, variant));
    if (counters > all->counter_words)
        PC_TRY(add_counters(context, counters));
    variant->counters = counters ? all->counters[all->generations - 1] : NULL;
    return NULL;
}

/* ---- Keeping them ---- */

static void drop_recording(precast_context *context, pc_variant *variant) {
    if (!variant->recording)
        return;
    context->device->destroy_recording(context->device, variant->recording);
    variant->recording = NULL;
    context->variants.recorded--;
    pc_count(&context->runner->stats->live_graphs, -1);
}

static void drop_variant(precast_context *context, pc_variant **link) {
    pc_variant *variant = *link;
    pc_segment_state *state = &context->segments[variant->segment->index];
    if (state->variant == variant)
        state->variant = NULL;
    drop_recording(context, variant);
    *link = variant->next;
    context->variants.count--;
    free_variant(variant);
}

static pc_variant **least_recently_used(pc_variants *all, bool recorded) {
    pc_variant **oldest = NULL;
    for (int i = 0; i < PC_VARIANT_BUCKETS; i++)
        for (pc_variant **link = &all->buckets[i]; *link; link = &(*link)->next)
            if ((!recorded || (*link)->recording) && (!oldest || (*link)->last_used < (*oldest)->last_used))
                oldest = link;
    return oldest;
}

static void evict(precast_context *context, bool only_recording) {
    pc_variant **oldest = least_recently_used(&context->variants, only_recording);
    if (!oldest)
        return;
    pc_count(&context->runner->stats->graph_evictions, (*oldest)->recording != NULL);
    if (only_recording)
        drop_recording(context, *oldest);
    else
        drop_variant(context, oldest);
}

void pc_keep_recording(precast_context *context, pc_variant *variant, pc_recording *recording) {
    if (context->variants.recorded >= context->runner->options->max_graphs)
        evict(context, true);
    variant->recording = recording;
    context->variants.recorded++;
    pc_count(&context->runner->stats->live_graphs, 1);
}

void pc_drop_variants(precast_context *context) {
    for (int i = 0; i < PC_VARIANT_BUCKETS; i++)
        while (context->variants.buckets[i])
            drop_variant(context, &context->variants.buckets[i]);
}

void pc_drop_counters(precast_context *context) {
    pc_variants *all = &context->variants;
    while (all->generations)
        context->device->release(context->device, PC_MEMORY_DEVICE, all->counters[--all->generations]);
    all->counter_words = 0;
}

/* ---- Finding one ---- */

static uint64_t hash_key(const pc_segment *segment, const pc_scalar *registers) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = (uint64_t)(segment->index + 1) * golden_ratio;
    for (int i = 0; i < segment->key.count; i++)
        hash = (hash + (uint64_t)registers[segment->key.items[i]].i) * golden_ratio;
    return hash >> 32;
}

static bool has_key(const pc_variant *variant, const pc_segment *segment, const pc_scalar *registers) {
    if (variant->segment != segment)
        return false;
    for (int i = 0; i < segment->key.count; i++)
        if (variant->key[i] != registers[segment->key.items[i]].i)
            return false;
    return true;
}

pc_status pc_find_variant(precast_context *context, const pc_stage *stage, pc_variant **variant) {
    const pc_scalar *registers = context->frame->registers;
    pc_variants *all = &context->variants;
    uint64_t hash = hash_key(stage->segment, registers);
    pc_variant **bucket = &all->buckets[hash % PC_VARIANT_BUCKETS];
    for (pc_variant *known = *bucket; known; known = known->next)
        if (known->hash == hash && has_key(known, stage->segment, registers)) {
            *variant = known;
            return NULL;
        }
    pc_variant *made = allocate_variant(stage);
    if (!made)
        return pc_out_of_memory();
    pc_status status = fill_variant(context, stage, made);
    if (status) {
        free_variant(made);
        return status;
    }
    if (all->count >= PC_MAX(context->runner->options->max_graphs, FEWEST_VARIANTS + context->runner->segment_count))
        evict(context, false);
    made->hash = hash;
    made->next = *bucket;
    *bucket = made;
    all->count++;
    *variant = made;
    return NULL;
}
