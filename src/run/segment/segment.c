/* Running a segment: on the CPU, by direct launches, or by replaying its graph. */
#include "run/segment/segment.h"

#include <string.h>

#include "base/log.h"

/* Launches from which a bucket's first run goes directly, while its graph is made ready. On an H200 a
 * direct launch takes 3.7 microseconds and a graph's node 7 to make ready, but a thread takes time too. */
#define LONG_GRAPH 16

/* ---- Memory ---- */

static bool takes_directly(const pc_output *output, pc_place place, size_t bytes) {
    if (output->in_place)
        return bytes == output->in_place;
    return output->data && output->place == place && bytes && bytes <= output->capacity && !output->overlaps_input &&
           (uintptr_t)output->data % 16 == 0;
}

static pc_status place_lasting(precast_context *context, const pc_segment *segment) {
    pc_frame *frame = context->frame;
    for (int i = 0; i < segment->lasting.count; i++) {
        const pc_written *product = &segment->lasting.items[i];
        size_t bytes = 0;
        if (__builtin_mul_overflow(frame->registers[product->elements].i, product->element_bytes, &bytes))
            return pc_error(PRECAST_LIMIT, "the request makes a tensor of more than 2^64 bytes");
        if (product->output >= 0 && takes_directly(&context->outputs[product->output], segment->place, bytes)) {
            frame->addresses[product->id] = context->outputs[product->output].data;
            continue;
        }
        if (frame->buffers[product->id] && frame->offers[product->id] == bytes)
            continue;
        pc_release_tensor(frame, product->id);
        PC_TRY(pc_acquire(context, (pc_heap)segment->place, bytes, &frame->buffers[product->id]));
        frame->addresses[product->id] = frame->buffers[product->id]->data;
    }
    return NULL;
}

void pc_place_locals(const pc_segment_run *run) {
    const pc_segment *segment = run->stage->segment;
    for (int i = 0; i < segment->locals.count; i++)
        run->context->frame->addresses[segment->locals.items[i].id] = run->arena + run->variant->offsets[i];
}

/* ---- On the CPU ---- */

pc_status pc_compute_task(const pc_segment_run *run, int position) {
    precast_context *context = run->context;
    const pc_frame *frame = context->frame;
    bool mirrored = run->stage->segment->place == PC_ON_DEVICE;
    int32_t own_flags[PC_FLAGS] = {0}, *flags = mirrored ? context->fault : own_flags;
    pc_cpu_call call = {.tensors = mirrored ? frame->views : frame->addresses,
                        .symbols = frame->symbols,
                        .threads = context->runner->eval.threads,
                        .scratch = &context->scratch,
                        .fault = &flags[PC_INDEX_FLAG],
                        .overflow = &flags[PC_OVERFLOW_FLAG],
                        .cancelled = &context->cancelled};
    const pc_task *task = &run->stage->tasks[position];
    for (int i = 0; mirrored && i < task->touched.count; i++) {
        int id = task->touched.items[i];
        frame->views[id] = context->device->host_view(frame->addresses[id]);
    }
    PC_TRY(pc_blame(context, task->step, pc_cpu_run(task->cpu, &call)));
    PC_TRY(pc_check_cancelled(context));
    if (own_flags[PC_OVERFLOW_FLAG])
        return pc_report_overflow(context, own_flags[PC_OVERFLOW_FLAG], 0);
    return own_flags[PC_INDEX_FLAG] ? pc_index_error(context, own_flags[PC_INDEX_FLAG]) : NULL;
}

static pc_status compute(const pc_segment_run *run) {
    precast_context *context = run->context;
    pc_place_locals(run);
    for (int position = 0; position < run->stage->task_count; position++) {
        PC_TRY(pc_compute_task(run, position));
        if (context->hooked)
            PC_TRY(pc_show_tasks(context, run->stage, position, position));
    }
    return NULL;
}

/* ---- On a GPU ---- */

static bool has_constant_sizes(const pc_tensor_map *map) {
    for (int axis = 0; axis < map->rank; axis++)
        if (!pc_is_const(map->sizes[axis]) || (axis && !pc_is_const(map->strides[axis])))
            return false;
    return true;
}

static bool maps_locals(const pc_variant *variant) {
    for (int i = 0; i < variant->map_count; i++)
        if (variant->maps[i]->tensor->storage == PC_LOCAL)
            return true;
    return false;
}

/* Encodes the tensor maps that may have changed, and raises `*count` to the slots up to the last one that has. Weights
 * that the caller binds stay where they are, so most runs encode few. A new variant has no addresses yet. */
static pc_status encode_maps(const pc_segment_run *run, int *count) {
    precast_context *context = run->context;
    pc_variant *variant = run->variant;
    const pc_segment *segment = variant->segment;
    pc_segment_state *state = &context->segments[segment->index];
    const bool known = state->mapper == variant && state->block_written;
    const bool same_slots = *count == 0;
    state->mapper = NULL;
    if (maps_locals(variant))
        pc_place_locals(run);
    for (int i = 0; i < variant->map_count; i++) {
        const pc_arg *arg = variant->maps[i];
        void *address = context->frame->addresses[arg->tensor->id];
        if (known && address == variant->mapped[i] && (same_slots || has_constant_sizes(arg->map)))
            continue;
        pc_scalar values[PC_MAP_SLOTS];
        PC_TRY(context->device->encode_map(context->device, arg, address, context->frame->symbols, values));
        variant->mapped[i] = address;
        const int slot = pc_first_map_slot(&segment->slots) + i * PC_MAP_SLOTS;
        pc_scalar *shadow = context->shadow + segment->first_slot + slot;
        if (!known || memcmp((const char *)shadow, (const char *)values, sizeof values) != 0)
            *count = slot + PC_MAP_SLOTS;
        memcpy(shadow, values, sizeof values);
    }
    state->mapper = variant;
    return NULL;
}

static int block_slots(const pc_variant *variant) {
    const pc_segment *segment = variant->segment;
    return variant->map_count ? pc_first_map_slot(&segment->slots) + variant->map_count * PC_MAP_SLOTS
                              : segment->sources.count;
}

static pc_status write_block(const pc_segment_run *run) {
    precast_context *context = run->context;
    const pc_segment *segment = run->variant->segment;
    const pc_frame *frame = context->frame;
    pc_scalar *shadow = context->shadow + segment->first_slot;
    int64_t difference = 0;
    for (int i = 0; i < segment->sources.count; i++) {
        int source = segment->sources.items[i];
        int64_t value = source < 0 ? (int64_t)(intptr_t)frame->addresses[~source] : frame->registers[source].i;
        difference |= value ^ shadow[i].i;
        shadow[i].i = value;
    }
    pc_segment_state *state = &context->segments[segment->index];
    int count = difference || !state->block_written ? segment->sources.count : 0;
    pc_status status = encode_maps(run, &count);
    /* A caller's graph writes the block whenever it is replayed, which the context never learns. */
    if (context->ever_captured)
        count = block_slots(run->variant);
    if (!status && context->rehearsing)
        status = pc_rehearse_segment(run, shadow, block_slots(run->variant));
    else if (!status && count)
        status = context->device->write_block(context->device, context->stream, context->block + segment->first_slot,
                                              shadow, count);
    state->block_written = !status;
    return status;
}

pc_status pc_launch_task(const pc_segment_run *run, int position, pc_stream *stream, bool *after_kernel) {
    precast_context *context = run->context;
    const pc_segment *segment = run->stage->segment;
    const pc_decision *decision = &run->variant->decisions[position];
    const pc_tactic *tactic = decision->choice->tactic;
    pc_binding binding = {.tensors = context->frame->addresses,
                          .symbols = context->frame->symbols,
                          .slots = &segment->slots,
                          .maps = run->variant->maps,
                          .block = context->block + segment->first_slot,
                          .workspace = run->arena + decision->workspace,
                          .counters = run->variant->counters ? run->variant->counters + decision->counters : NULL,
                          .fault = context->fault};
    for (int i = 0; i < tactic->launches.count; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        if (pc_launch_is_empty(launch, binding.symbols))
            continue;
        pc_status status = context->device->launch(context->device, stream, launch, decision->choice->code[i], &binding,
                                                   *after_kernel);
        if (status)
            return pc_blame(context, run->stage->tasks[position].step, pc_annotate(status, "%s", tactic->name));
        *after_kernel = launch->kernel != NULL;
    }
    return NULL;
}

static pc_status launch_directly(const pc_segment_run *run, bool watched) {
    precast_context *context = run->context;
    pc_place_locals(run);
    bool after_kernel = false;
    for (int position = 0; position < run->stage->task_count; position++) {
        const pc_choice *choice = run->variant->decisions[position].choice;
        if (!choice)
            continue;
        context->pending |= !context->in_capture;
        PC_TRY(pc_launch_task(run, position, context->stream, &after_kernel));
        if (watched) {
            PC_TRY(pc_show_tasks(context, run->stage, position - choice->tactic->absorbs, position));
            after_kernel = false;
        }
    }
    pc_count(&context->runner->stats->launches_direct, run->variant->launch_count);
    return NULL;
}

static pc_status record(const pc_segment_run *run, bool ahead) {
    const pc_runner *runner = run->context->runner;
    pc_recording *recording = NULL;
    PC_TRY(pc_record_tasks(run, run->stage->task_count, ahead, &recording));
    pc_keep_recording(run->context, &run->variant->recording, recording);
    pc_log(runner->options->log_level, PRECAST_LOG_VERBOSE,
           "captured a graph of %d launches%s for segment %d, with an arena of %zu bytes", run->variant->launch_count,
           run->variant->jobs ? " in branches" : "", run->stage->tasks->step->segment, run->variant->arena_bytes);
    return NULL;
}

static bool wants_graph(const pc_segment_run *run) {
    const precast_options *options = run->context->runner->options;
    return options->graphs && options->max_graphs > 0 && !run->stage->segment->direct && run->variant->launch_count;
}

static pc_status launch(const pc_segment_run *run) {
    precast_context *context = run->context;
    pc_variant *variant = run->variant;
    if (context->rehearsing)
        return write_block(run);
    bool watched = context->hooked && pc_is_watched(context, run->stage);
    context->pending |= !context->in_capture;
    if (variant->launch_count)
        PC_TRY(write_block(run));
    if (variant->launch_count && context->in_capture)
        PC_TRY(pc_capture_redraw(run));
    if (watched || context->in_capture || !wants_graph(run))
        return launch_directly(run, watched);
    if (!variant->recording && variant->launch_count >= LONG_GRAPH) {
        PC_TRY(launch_directly(run, false));
        return record(run, true);
    }
    if (!variant->recording)
        PC_TRY(record(run, false));
    PC_TRY(context->device->replay(context->device, context->stream, variant->recording));
    pc_count(&context->runner->stats->graph_replays, 1);
    pc_count(&context->runner->stats->launches_replayed, variant->launch_count);
    return NULL;
}

/* ---- Either ---- */

pc_status pc_run_segment(precast_context *context, const pc_stage *stage) {
    const pc_segment *segment = stage->segment;
    pc_segment_run run = {.context = context, .stage = stage};
    PC_TRY(pc_find_variant(context, stage, &run.variant));
    if (context->rehearsing && !pc_can_rehearse(&run))
        return pc_cannot_rehearse();
    PC_TRY(place_lasting(context, segment));
    PC_TRY(pc_acquire_arena(context, segment->place, run.variant->arena_bytes, &run.arena));
    PC_TRY(segment->launches ? launch(&run) : compute(&run));
    return context->profiler ? pc_profile_segment(&run) : NULL;
}

pc_status pc_prepare_segment(precast_context *context, const pc_stage *stage) {
    pc_segment_run run = {.context = context, .stage = stage};
    PC_TRY(pc_find_variant(context, stage, &run.variant));
    PC_TRY(pc_acquire_arena(context, stage->segment->place, run.variant->arena_bytes, &run.arena));
    return wants_graph(&run) && !run.variant->recording ? record(&run, false) : NULL;
}
