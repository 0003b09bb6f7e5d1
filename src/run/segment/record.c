/* Recording a segment's launches as a graph: a chain, or lanes that wait for each other. */
#include "run/segment/segment.h"

typedef struct recorder {
    const pc_segment_run *run;
    pc_device *device;
    int first, count; /* the tasks to record; lanes start at 0 */
    pc_stream *streams[PC_LANES];
    bool after_kernel[PC_LANES];
    pc_event **events; /* by task, then one for the start and the ends of lanes */
} recorder;

static pc_status record_chain(void *user) {
    recorder *r = user;
    for (int position = r->first; position < r->first + r->count; position++)
        if (r->run->variant->decisions[position].choice)
            PC_TRY(pc_launch_task(r->run, position, r->streams[0], &r->after_kernel[0]));
    return NULL;
}

static pc_status record_job(recorder *r, int position) {
    const pc_job *job = &r->run->variant->jobs[position];
    pc_stream *stream = r->streams[job->lane];
    for (int other = 0; other < PC_LANES; other++)
        if (job->waits[other] >= 0) {
            PC_TRY(r->device->follow(r->device, stream, r->events[job->waits[other]]));
            r->after_kernel[job->lane] = false;
        }
    PC_TRY(pc_launch_task(r->run, position, stream, &r->after_kernel[job->lane]));
    return job->awaited ? r->device->mark(r->device, stream, r->events[position]) : NULL;
}

static pc_status record_lanes(void *user) {
    recorder *r = user;
    pc_device *device = r->device;
    pc_event *edge = r->events[r->count];
    PC_TRY(device->mark(device, r->streams[0], edge));
    for (int lane = 1; lane < PC_LANES; lane++)
        PC_TRY(device->follow(device, r->streams[lane], edge));
    for (int position = 0; position < r->count; position++)
        if (!r->run->variant->jobs[position].absent)
            PC_TRY(record_job(r, position));
    for (int lane = 1; lane < PC_LANES; lane++) {
        PC_TRY(device->mark(device, r->streams[lane], edge));
        PC_TRY(device->follow(device, r->streams[0], edge));
    }
    return NULL;
}

static pc_status equip(recorder *r) {
    r->events = (pc_event **)pc_calloc((size_t)r->count + 1, sizeof(pc_event *));
    if (!r->events)
        return pc_out_of_memory();
    pc_stream **kept = r->run->context->side_streams;
    for (int lane = 1; lane < PC_LANES; lane++) {
        if (!kept[lane - 1])
            PC_TRY(r->device->create_stream(r->device, &kept[lane - 1]));
        r->streams[lane] = kept[lane - 1];
    }
    for (int i = 0; i <= r->count; i++)
        if (i == r->count || r->run->variant->jobs[i].awaited)
            PC_TRY(r->device->create_event(r->device, false, &r->events[i]));
    return NULL;
}

pc_status pc_record_chain(const pc_segment_run *run, int first, int count, pc_recording **recording) {
    pc_device *device = run->context->device;
    recorder r = {.run = run, .device = device, .first = first, .count = count, .streams = {run->context->own_stream}};
    pc_place_locals(run);
    return device->record(device, r.streams[0], record_chain, &r, recording);
}

/* `setup` is NULL but for a loop. */
static pc_status record_tasks(const pc_segment_run *run, int count, bool ahead, const pc_loop_setup *setup,
                              pc_recording **recording) {
    pc_device *device = run->context->device;
    recorder r = {.run = run, .device = device, .count = count, .streams = {run->context->own_stream}};
    pc_status (*const body)(void *user) = run->variant->jobs ? record_lanes : record_chain;
    pc_place_locals(run);
    pc_status status = run->variant->jobs ? equip(&r) : NULL;
    if (!status && setup)
        status = device->record_loop(device, r.streams[0], body, &r, setup, recording);
    else if (!status)
        status = (ahead ? device->record_ahead : device->record)(device, r.streams[0], body, &r, recording);
    for (int i = 0; r.events && i <= count; i++)
        device->destroy_event(device, r.events[i]);
    pc_free((void *)r.events);
    return status;
}

pc_status pc_record_tasks(const pc_segment_run *run, int count, bool ahead, pc_recording **recording) {
    return record_tasks(run, count, ahead, NULL, recording);
}

pc_status pc_record_loop(const pc_segment_run *run, const pc_loop_setup *setup, pc_recording **recording) {
    return record_tasks(run, run->stage->task_count, false, setup, recording);
}
