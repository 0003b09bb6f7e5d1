/* Timing a request step by step. */
#include "base/json.h"
#include "run/segment/stopwatch.h"
#include "run/segment/work.h"

#define CPU_SAMPLES 3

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
    double arena_bytes, live_bytes; /* the most of any segment */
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

static pc_status time_on_cpu(const pc_segment_run *run) {
    for (int sample = 0; sample < CPU_SAMPLES; sample++)
        for (int position = 0; position < run->stage->task_count; position++) {
            entry *found = entry_of(run->context, &run->stage->tasks[position]);
            double start = pc_seconds();
            PC_TRY(pc_compute_task(run, position));
            double time = 1e6 * (pc_seconds() - start);
            found->once = sample ? PC_MIN(found->once, time) : time;
        }
    return NULL;
}

static pc_status time_on_gpu(const pc_segment_run *run) {
    precast_context *context = run->context;
    for (int position = 0; position < run->stage->task_count; position++) {
        const pc_choice *choice = run->variant->decisions[position].choice;
        if (!choice)
            continue;
        entry *found = entry_of(context, &run->stage->tasks[position]);
        found->tactic = choice->tactic;
        found->launches = pc_tactic_launches(choice->tactic, context->frame->symbols);
    }
    if (!run->variant->launch_count)
        return NULL;
    double *times = pc_calloc((size_t)run->stage->task_count, sizeof *times);
    if (!times)
        return pc_out_of_memory();
    pc_status status = pc_time_tasks(run, times);
    for (int position = 0; position < run->stage->task_count; position++)
        context->profiler->entries[run->stage->tasks[position].index].once = times[position];
    pc_free(times);
    return status;
}

/* ---- Memory ---- */

/* The most that a segment's tensors, at their true sizes, and its workspace need at one time. */
static double live_peak(const pc_segment_run *run) {
    const pc_frame *frame = run->context->frame;
    const pc_segment *segment = run->stage->segment;
    double live = 0, ending = 0, peak = 0;
    for (int position = 0; position < run->stage->task_count; position++) {
        const pc_ints *locals = &run->stage->tasks[position].locals;
        for (int i = 0; i < locals->count; i++) {
            const pc_written *local = &segment->locals.items[locals->items[i]];
            pc_datum datum = pc_datum_read(run->context, frame->routine->plan->tensors.items[local->id]);
            live += local->first == position ? (double)pc_datum_bytes(&datum) : 0;
            ending += local->last == position ? (double)pc_datum_bytes(&datum) : 0;
        }
        const pc_choice *choice = run->variant->decisions[position].choice;
        if (segment->launches && !choice)
            continue;
        peak = PC_MAX(peak, live + (choice ? (double)pc_tactic_workspace(choice->tactic, frame->symbols) : 0));
        live -= ending;
        ending = 0;
    }
    return peak;
}

pc_status pc_profile_segment(const pc_segment_run *run) {
    precast_context *context = run->context;
    const pc_stage *stage = run->stage;
    entry *entries = &context->profiler->entries[stage->tasks->index];
    /* A loop's later iterations are taken to cost what its first did. */
    bool first = !entries[stage->task_count - 1].calls;
    if (first)
        PC_TRY(stage->segment->launches ? time_on_gpu(run) : time_on_cpu(run));
    pc_profiler *profiler = context->profiler;
    double live = live_peak(run);
    profiler->live_bytes = PC_MAX(profiler->live_bytes, live);
    profiler->arena_bytes = PC_MAX(profiler->arena_bytes, (double)run->variant->arena_bytes);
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

/* A run that was repeated has left times of both plans, and the wide one's tasks are the last. */
static bool is_of_plan_in_use(const precast_context *context, int task) {
    const pc_routine *routine = context->frame->routine;
    return !routine->plan->wide || !routine->main.stages.count || task >= routine->main.stages.items[0].tasks->index;
}

static void report(pc_arena *arena, const pc_profiler *profiler) {
    const precast_context *context = profiler->context;
    json_t *steps = pc_json(arena, "[]");
    double total = 0;
    for (int i = 0; i < profiler->count; i++) {
        const entry *found = &profiler->entries[profiler->order[i]];
        if (!is_of_plan_in_use(context, profiler->order[i]))
            continue;
        pc_json_append(steps, describe(arena, context, found));
        total += found->total;
    }
    json_t *device = pc_json_text(arena, context->device ? context->device->name : "cpu");
    *profiler->json = pc_json_export(arena, pc_json(arena, "{s:O, s:i, s:f, s:I, s:I, s:O}", "device", device, "plan",
                                                    (int)(context->frame - context->frames), "microseconds", total,
                                                    "arena_bytes", (json_int_t)profiler->arena_bytes, "live_bytes",
                                                    (json_int_t)profiler->live_bytes, "steps", steps));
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
    return pc_with_arena(profile, &profiler);
}
