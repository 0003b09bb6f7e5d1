/* Making a variant of a segment: its tactics, lanes, offsets and counters for the sizes as they stand. */
#include "run/segment/work.h"

#define FEWEST_COUNTERS 4096

/* ---- Tactics ---- */

static const pc_choice *first_that_holds(const pc_frame *frame, const pc_task *task) {
    for (int i = 0; i < task->choices.count; i++)
        if (pc_value_of(frame, task->choices.items[i].tactic->guard).i)
            return &task->choices.items[i];
    return NULL;
}

/* From the last task to the first, since a tactic decides for the tasks that it absorbs. */
static pc_status choose_tactics(precast_context *context, const pc_stage *stage, pc_variant *variant) {
    const pc_frame *frame = context->frame;
    for (int position = stage->task_count - 1; position >= 0; position--) {
        const pc_choice *choice = first_that_holds(frame, &stage->tasks[position]);
        if (!choice)
            return pc_blame(context, stage->tasks[position].step,
                            pc_error(PRECAST_LIMIT, "the engine has no kernel for tensors of this size"));
        const pc_tactic *tactic = choice->tactic;
        variant->decisions[position] = (pc_decision){.choice = choice, .counters = variant->counter_words};
        variant->counter_words += (size_t)(pc_tactic_counters(tactic, frame->symbols) + 63) / 64 * 64;
        variant->launch_count += pc_tactic_launches(tactic, frame->symbols);
        position -= tactic->absorbs;
    }
    for (int position = 0; position < stage->task_count; position++) {
        const pc_choice *choice = variant->decisions[position].choice;
        variant->map_count += choice ? pc_tactic_maps(choice->tactic, variant->maps + variant->map_count) : 0;
    }
    return NULL;
}

typedef struct signer {
    const pc_frame *frame;
    pc_hash hash;
} signer;

static void sign_value(void *user, pc_expr x) {
    signer *s = user;
    if (!pc_is_const(x))
        pc_hash_add_int(&s->hash, pc_value_of(s->frame, x).i);
}

static pc_hash signature_of(const pc_frame *frame, const pc_stage *stage, const pc_variant *variant) {
    signer s = {.frame = frame};
    for (int i = 0; i < stage->segment->locals.count; i++)
        pc_hash_add_int(&s.hash, frame->registers[stage->segment->locals.items[i].elements].i);
    for (int position = 0; position < stage->task_count; position++) {
        const pc_choice *choice = variant->decisions[position].choice;
        pc_hash_add_int(&s.hash, choice ? choice - stage->tasks[position].choices.items : -1);
        if (choice)
            pc_visit_fixed_values(choice->tactic, sign_value, &s);
    }
    return s.hash;
}

/* ---- Lanes and offsets ---- */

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
        const pc_written *local = &segment->locals.items[i];
        extents[i] = (pc_extent){moment_of(variant, local->first), moment_of(variant, local->last),
                                 bytes_of(frame->registers[local->elements].i, local->element_bytes)};
    }
    for (int position = 0; position < stage->task_count; position++) {
        const pc_choice *choice = variant->decisions[position].choice;
        int64_t workspace = choice ? pc_tactic_workspace(choice->tactic, frame->symbols) : 0;
        extents[segment->locals.count + position] = (pc_extent){position, position, bytes_of(workspace, 1)};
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
    pc_lifetime *lifetimes = pc_calloc((size_t)count, sizeof *lifetimes);
    if (!lifetimes)
        return pc_out_of_memory();
    for (int position = 0; position < stage->task_count; position++) {
        const pc_ints *locals = &stage->tasks[position].locals;
        for (int i = 0; i < locals->count; i++)
            pc_add_use(&lifetimes[locals->items[i]], variant->jobs, position);
        pc_add_use(&lifetimes[stage->segment->locals.count + position], variant->jobs, position);
    }
    pc_status status = pc_lay_out_lanes(extents, lifetimes, count, &variant->arena_bytes);
    pc_free(lifetimes);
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

/* ---- Counters ---- */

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

void pc_drop_counters(precast_context *context) {
    pc_variants *all = &context->variants;
    while (all->generations)
        context->device->release(context->device, PC_MEMORY_DEVICE, all->counters[--all->generations]);
    all->counter_words = 0;
}

/* ---- The whole ---- */

pc_status pc_variant_create(precast_context *context, const pc_stage *stage, pc_variant **variant) {
    const pc_segment *segment = stage->segment;
    size_t locals = (size_t)segment->locals.count, tasks = (size_t)stage->task_count, maps = (size_t)segment->most_maps;
    pc_variant *made =
        pc_calloc(1, sizeof *made + locals * sizeof(size_t) + tasks * sizeof(pc_decision) + 2 * maps * sizeof(void *));
    if (!made)
        return pc_out_of_memory();
    made->segment = segment;
    made->offsets = (size_t *)(made + 1);
    made->decisions = (pc_decision *)(made->offsets + locals);
    made->maps = (const pc_arg **)(made->decisions + tasks);
    made->mapped = (void **)(made->maps + maps);
    pc_status status = segment->launches ? choose_tactics(context, stage, made) : NULL;
    if (status) {
        pc_variant_free(made);
        return status;
    }
    made->signature = signature_of(context->frame, stage, made);
    *variant = made;
    return NULL;
}

pc_status pc_variant_complete(precast_context *context, const pc_stage *stage, pc_variant *variant) {
    const pc_variants *all = &context->variants;
    if (stage->segment->branches && context->runner->options->graphs)
        PC_TRY(choose_lanes(context, stage, variant));
    PC_TRY(choose_offsets(context->frame, stage, variant));
    if (variant->counter_words > all->counter_words)
        PC_TRY(add_counters(context, variant->counter_words));
    variant->counters = variant->counter_words ? all->counters[all->generations - 1] : NULL;
    return NULL;
}

void pc_variant_free(pc_variant *variant) {
    pc_free(variant->jobs);
    pc_free(variant);
}
