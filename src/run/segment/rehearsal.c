#include "run/segment/rehearsal.h"

#include <string.h>

#include "base/log.h"

#define ITINERARY_BYTES ((size_t)256 << 10)

/* The itinerary is followed by each trip's parameter block, and then the trip. Offsets into it are never 0. */
typedef struct pc_rehearsal {
    char *draft, *copy; /* pinned, and on the device */
    size_t used, kept;
    size_t trip, previous; /* the one being written, and the last that was kept */
    int count;             /* of those that were kept */
    pc_segment_run run;    /* as in all trips */
    int slots;
    bool has_stacks;
    pc_buffer *condition; /* held to the end of its trip, so that no stack takes its place */
} pc_rehearsal;

/* The head of the draft. */
typedef struct head {
    pc_itinerary itinerary;
    pc_last_trip last;
} head;

/* Nobody reads it, so it is the one status that allocates nothing. */
pc_status pc_cannot_rehearse(void) {
    return pc_out_of_memory();
}

void pc_drop_rehearsal(precast_context *context) {
    pc_rehearsal *r = context->rehearsal;
    if (!r)
        return;
    context->device->release(context->device, PC_MEMORY_PINNED, r->draft);
    context->device->release(context->device, PC_MEMORY_DEVICE, r->copy);
    pc_free(r);
    context->rehearsal = NULL;
}

static pc_status create(precast_context *context) {
    pc_device *device = context->device;
    pc_rehearsal *r = context->rehearsal = pc_calloc(1, sizeof *r);
    if (!r)
        return pc_out_of_memory();
    void *draft = NULL, *copy = NULL;
    pc_status status = device->allocate(device, PC_MEMORY_PINNED, ITINERARY_BYTES, &draft);
    if (!status)
        status = device->allocate(device, PC_MEMORY_DEVICE, ITINERARY_BYTES, &copy);
    *r = (pc_rehearsal){.draft = draft, .copy = copy};
    if (status)
        pc_drop_rehearsal(context);
    return status;
}

pc_status pc_rehearsal_begin(precast_context *context, bool has_stacks) {
    if (!context->rehearsal)
        PC_TRY(create(context));
    pc_rehearsal *r = context->rehearsal;
    *r = (pc_rehearsal){.draft = r->draft, .copy = r->copy, .used = sizeof(head), .has_stacks = has_stacks};
    context->rehearsing = true;
    return NULL;
}

/* ---- One trip ---- */

static pc_trip *trip_at(const pc_rehearsal *r, size_t offset) {
    return (pc_trip *)(r->draft + offset);
}

static pc_status append(pc_rehearsal *r, const void *data, size_t size) {
    if (size > ITINERARY_BYTES - r->used)
        return pc_cannot_rehearse();
    memcpy(r->draft + r->used, data, size);
    r->used += size;
    return NULL;
}

pc_status pc_rehearse_copy(precast_context *context, void *to, const void *from, size_t size) {
    pc_rehearsal *r = context->rehearsal;
    PC_TRY(append(r, &(pc_trip_copy){to, from, size}, sizeof(pc_trip_copy)));
    trip_at(r, r->trip)->copy_count++;
    return NULL;
}

static pc_scalar *block_of(const pc_segment_run *run) {
    return run->context->block + run->stage->segment->first_slot;
}

bool pc_can_rehearse(const pc_segment_run *run) {
    const pc_rehearsal *r = run->context->rehearsal;
    return !r->count || run->variant == r->run.variant;
}

static pc_status record(const pc_segment_run *run) {
    precast_context *context = run->context;
    const pc_rehearsal *r = context->rehearsal;
    pc_recording *recording = NULL;
    pc_status status = pc_record_loop(run, &(pc_loop_setup){(pc_itinerary *)r->copy, r->has_stacks}, &recording);
    if (status) {
        context->loops_refused = precast_status_code(status) != PRECAST_OUT_OF_MEMORY;
        pc_log(context->runner->options->log_level, PRECAST_LOG_INFO,
               "the host directs a loop that the driver would not record: %s", precast_status_message(status));
        return status;
    }
    pc_keep_recording(context, &run->variant->loop, recording);
    return NULL;
}

/* The trip before writes this one's block, as the last of its copies. */
pc_status pc_rehearse_segment(const pc_segment_run *run, const pc_scalar *values, int count) {
    pc_rehearsal *r = run->context->rehearsal;
    const size_t bytes = (size_t)count * sizeof *values;
    r->run = *run;
    r->slots = count;
    if (!run->variant->loop)
        PC_TRY(record(run));
    if (r->count)
        PC_TRY(append(r, &(pc_trip_copy){block_of(run), r->copy + r->used + sizeof(pc_trip_copy), bytes},
                      sizeof(pc_trip_copy)));
    PC_TRY(append(r, values, bytes));
    r->trip = r->used;
    return append(r, &(pc_trip){.number = r->count}, sizeof(pc_trip));
}

void pc_rehearse_condition(precast_context *context, const pc_step *fetch) {
    pc_rehearsal *r = context->rehearsal;
    const pc_datum condition = pc_datum_read(context, fetch->inputs.items[0]);
    r->condition = condition.buffer;
    trip_at(r, r->trip)->condition = (const bool *)condition.tensor.data + fetch->fetch.offsets.items[0];
    context->frame->symbols[fetch->symbols.items[0]->value.i].i = true;
}

static void release_condition(pc_rehearsal *r) {
    pc_buffer_release(r->condition);
    r->condition = NULL;
}

void pc_rehearsal_keep_trip(precast_context *context) {
    pc_rehearsal *r = context->rehearsal;
    head *start = (head *)r->draft;
    const pc_trip *on_device = (const pc_trip *)(r->copy + r->trip);
    release_condition(r);
    if (r->count++) {
        trip_at(r, r->previous)->next = on_device;
        trip_at(r, r->previous)->copy_count++;
    } else {
        *start = (head){{.trip = on_device, .last = &start->last}};
    }
    r->previous = r->trip;
    r->kept = r->used;
}

void pc_rehearsal_end(precast_context *context) {
    pc_rehearsal *r = context->rehearsal;
    release_condition(r);
    if (r->run.stage)
        context->segments[r->run.stage->segment->index].block_written = false;
    context->rehearsing = false;
}

/* ---- On the device ---- */

pc_status pc_rehearsal_perform(precast_context *context, int *trips, bool *again) {
    const pc_rehearsal *r = context->rehearsal;
    const pc_variant *variant = r->run.variant;
    const head *start = (const head *)r->draft;
    pc_device *device = context->device;
    PC_TRY(pc_transfer(context, r->copy, PC_ON_DEVICE, r->draft, PC_ON_HOST, r->kept));
    PC_TRY(device->write_block(device, context->stream, block_of(&r->run), (const pc_scalar *)(start + 1), r->slots));
    PC_TRY(device->replay(device, context->stream, variant->loop));
    PC_TRY(pc_context_wait(context));
    *trips = start->last.number + 1;
    *again = start->last.condition;
    pc_count(&context->runner->stats->graph_replays, 1);
    pc_count(&context->runner->stats->launches_replayed, (long long)*trips * variant->launch_count);
    return NULL;
}
