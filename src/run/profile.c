/* Timing a request step by step. */
#include <stdlib.h>

#include "engine/json.h"
#include "run/segment.h"
#include "run/work.h"

#define CPU_SAMPLES 3
#define MOST_SAMPLES 9
#define LONG_SEGMENT 1000.0 /* microseconds, from which three samples do */

typedef struct entry {
    const pc_task *task;
    const pc_tactic *tactic;
    int calls, launches;
    double once, total; /* microseconds */
    pc_work work;       /* of its first call */
} entry;

typedef struct pc_profiler {
    entry *entries; /* by task */
    int *order;     /* of first calls */
    int count;
    pc_event *marks[2 * MOST_SAMPLES];
    char **json;
    precast_context *context;
} pc_profiler;

static entry *entry_of(precast_context *context, const pc_task *task) {
    pc_profiler *profiler = context->profiler;
    entry *found = &profiler->entries[task->index];
    if (!found->task) {
        found->task = task;
        profiler->order[profiler->count++] = task->index;
    }
    return found;
}

void pc_profile_stage(precast_context *context, const pc_stage *stage, double microseconds) {
    entry *found = entry_of(context, stage->tasks);
    found->calls++;
    found->total += microseconds;
}

/* ---- Times ---- */

static pc_status time_on_cpu(const pc_pass *pass) {
    for (int sample = 0; sample < CPU_SAMPLES; sample++)
        for (int position = 0; position < pass->stage->task_count; position++) {
            entry *found = entry_of(pass->context, &pass->stage->tasks[position]);
            double start = pc_seconds();
            PC_TRY(pc_compute_task(pass, position));
            double time = 1e6 * (pc_seconds() - start);
            found->once = sample ? PC_MIN(found->once, time) : time;
        }
    return NULL;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Each sample follows a replay of the whole segment, which leaves the caches as a request finds them
 * and keeps the GPU busy while the host enqueues. */
static pc_status time_part(precast_context *context, pc_recording *whole, pc_recording *part, int samples,
                           double *median) {
    pc_device *device = context->device;
    pc_event **marks = context->profiler->marks;
    for (int i = 0; i < samples; i++) {
        PC_TRY(device->replay(device, context->stream, whole));
        PC_TRY(device->mark(device, context->stream, marks[i]));
        PC_TRY(device->replay(device, context->stream, part));
        PC_TRY(device->mark(device, context->stream, marks[MOST_SAMPLES + i]));
    }
    PC_TRY(device->wait(device, context->stream));
    double times[MOST_SAMPLES];
    for (int i = 0; i < samples; i++)
        PC_TRY(device->elapsed(device, marks[i], marks[MOST_SAMPLES + i], &times[i]));
    qsort(times, (size_t)samples, sizeof *times, compare_doubles);
    *median = times[samples / 2];
    return NULL;
}

static int count_launches(const pc_tactic *tactic, const pc_scalar *symbols) {
    int count = 0;
    for (int i = 0; i < tactic->launches.count; i++)
        count += !pc_launch_is_empty(&tactic->launches.items[i], symbols);
    return count;
}

/* Events between kernels would stop them from overlapping. So a step's time is the difference between
 * the graph that ends with it and the one that ends before it, and the times sum to the whole. */
static pc_status time_prefixes(const pc_pass *pass, pc_recording *whole) {
    precast_context *context = pass->context;
    double total = 0, before = 0;
    PC_TRY(time_part(context, whole, whole, 1, &total));
    for (int position = 0; position < pass->stage->task_count; position++) {
        const pc_choice *choice = pass->variant->decisions[position].choice;
        if (!choice)
            continue;
        entry *found = entry_of(context, &pass->stage->tasks[position]);
        found->tactic = choice->tactic;
        found->launches = count_launches(choice->tactic, context->frame->symbols);
        if (!found->launches)
            continue;
        PC_TRY(pc_check_cancelled(context));
        pc_recording *part = NULL;
        PC_TRY(pc_record_tasks(pass, position + 1, &part));
        double time = 0;
        pc_status status = time_part(context, whole, part, total < LONG_SEGMENT ? MOST_SAMPLES : 3, &time);
        context->device->destroy_recording(context->device, part);
        PC_TRY(status);
        found->once = PC_MAX(time - before, 0);
        before += found->once;
    }
    return NULL;
}

static pc_status time_on_gpu(const pc_pass *pass) {
    pc_device *device = pass->context->device;
    pc_event **marks = pass->context->profiler->marks;
    if (!pass->variant->launch_count)
        return NULL;
    for (int i = 0; i < 2 * MOST_SAMPLES; i++)
        if (!marks[i])
            PC_TRY(device->create_event(device, true, &marks[i]));
    pc_recording *whole = NULL;
    PC_TRY(pc_record_tasks(pass, pass->stage->task_count, &whole));
    pc_status status = time_prefixes(pass, whole);
    device->destroy_recording(device, whole);
    return status;
}

pc_status pc_profile_segment(const pc_pass *pass) {
    precast_context *context = pass->context;
    const pc_stage *stage = pass->stage;
    entry *entries = &context->profiler->entries[stage->tasks->index];
    /* A loop's later iterations are taken to cost what its first did. */
    bool first = !entries[stage->task_count - 1].calls;
    if (first)
        PC_TRY(stage->segment->launches ? time_on_gpu(pass) : time_on_cpu(pass));
    entry *owner = NULL;
    for (int position = stage->task_count - 1; position >= 0; position--) {
        if (entries[position].task) {
            owner = &entries[position];
            owner->calls++;
            owner->total += owner->once;
        }
        if (first && owner)
            pc_add_work(&owner->work, context->frame, &stage->tasks[position]);
    }
    return pc_context_wait(context);
}

/* ---- The report ---- */

static json_t *floor_of(pc_arena *arena, const precast_context *context, const entry *found) {
    return found->tactic ? pc_json(arena, "f", found->calls * pc_floor_time(&found->work, context->device))
                         : json_null();
}

static json_t *describe(pc_arena *arena, const precast_context *context, const entry *found) {
    const pc_plan *plan = context->frame->routine->plan;
    const pc_step *step = found->task->step;
    json_t *op_types = pc_json(arena, "[]");
    const char *node = NULL;
    for (int i = 0; i < step->nodes.count; i++) {
        node = plan->nodes.items[step->nodes.items[i]].name;
        pc_json_append(op_types, pc_json_text(arena, plan->nodes.items[step->nodes.items[i]].op_type));
    }
    return pc_json(arena, "{s:s, s:O, s:O, s:O, s:O, s:i, s:s, s:i, s:i, s:f, s:O, s:f, s:f}", "kind",
                   pc_step_kind_name(step->kind), "label", pc_json_text(arena, step->label), "tactic",
                   pc_json_text(arena, found->tactic ? found->tactic->name : NULL), "node", pc_json_text(arena, node),
                   "op_types", op_types, "segment", step->segment, "place",
                   step->place == PC_ON_DEVICE ? "device" : "host", "calls", found->calls, "launches",
                   found->launches * found->calls, "microseconds", found->total, "floor_microseconds",
                   floor_of(arena, context, found), "flops", found->work.flops * found->calls, "bytes",
                   found->work.bytes * found->calls);
}

static void report(pc_arena *arena, const pc_profiler *profiler) {
    const precast_context *context = profiler->context;
    json_t *steps = pc_json(arena, "[]");
    double total = 0;
    for (int i = 0; i < profiler->count; i++) {
        const entry *found = &profiler->entries[profiler->order[i]];
        pc_json_append(steps, describe(arena, context, found));
        total += found->total;
    }
    json_t *device = pc_json_text(arena, context->device ? context->device->name : "cpu");
    *profiler->json =
        pc_json_export(arena, pc_json(arena, "{s:O, s:i, s:f, s:O}", "device", device, "plan",
                                      (int)(context->frame - context->frames), "microseconds", total, "steps", steps));
}

static void profile(pc_arena *arena, void *user) {
    pc_profiler *profiler = user;
    precast_context *context = profiler->context;
    profiler->entries = PC_ARRAY(arena, entry, context->runner->task_count);
    profiler->order = PC_ARRAY(arena, int, context->runner->task_count);
    context->profiler = profiler;
    pc_status status = pc_run_request(context, true);
    context->profiler = NULL;
    pc_check(status);
    report(arena, profiler);
}

pc_status pc_profile_request(precast_context *context, char **json) {
    pc_profiler profiler = {.json = json, .context = context};
    pc_status status = pc_with_arena(profile, &profiler);
    for (int i = 0; i < PC_COUNT(profiler.marks) && profiler.marks[i]; i++)
        context->device->destroy_event(context->device, profiler.marks[i]);
    return status;
}
