#include "run/gate.h"

#include "run/context.h"

static pthread_mutex_t seats_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local pc_seat *innermost;

static void lock_seats(void) {
    pthread_mutex_lock(&seats_lock);
}

static void unlock_seats(void) {
    pthread_mutex_unlock(&seats_lock);
}

static void register_fork_handlers(void) {
    pthread_atfork(lock_seats, unlock_seats, unlock_seats);
}

static void watch_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handlers);
}

/* ---- Contexts ---- */

void pc_seat_add(pc_gate *gate, pc_seat *seat) {
    watch_forks();
    lock_seats();
    *seat = (pc_seat){gate, gate->seats, &gate->seats, .version = -1};
    if (seat->next)
        seat->next->link = &seat->next;
    gate->seats = seat;
    unlock_seats();
}

void pc_seat_remove(pc_seat *seat, pc_device *device) {
    if (!seat->gate)
        return;
    lock_seats();
    *seat->link = seat->next;
    if (seat->next)
        seat->next->link = seat->link;
    unlock_seats();
    if (seat->enqueued)
        device->destroy_event(device, seat->enqueued);
}

bool pc_is_past_gate(const pc_gate *gate) {
    for (const pc_seat *seat = innermost; seat; seat = seat->outer)
        if (seat->gate == gate)
            return true;
    return false;
}

/* A swap gives weights on the host new memory. */
static void update_addresses(precast_context *context) {
    const pc_runner *runner = context->runner;
    for (int i = 0; i < runner->program->plans.count; i++) {
        const pc_tensors *tensors = &runner->routines[i].plan->tensors;
        for (int id = 0; id < tensors->count; id++)
            if (tensors->items[id] && tensors->items[id]->weight)
                context->frames[i].addresses[id] = runner->routines[i].constants[id];
    }
    context->seat.version = context->seat.gate->version;
}

void pc_enter_gate(precast_context *context) {
    pc_seat *seat = &context->seat;
    for (;;) {
        pc_latch_take(&seat->inside);
        /* A swap that waits for the run around this one cannot have begun. */
        if (!pc_latch_is_taken(&seat->gate->closed) || pc_is_past_gate(seat->gate))
            break;
        pc_latch_free(&seat->inside);
        while (pc_latch_is_taken(&seat->gate->closed))
            pc_doze();
    }
    seat->outer = innermost;
    innermost = seat;
    if (seat->version != seat->gate->version)
        update_addresses(context);
}

/* The swap cannot wait for the stream itself, which its owner may be recording by then. */
static pc_status mark_enqueued(precast_context *context) {
    pc_device *device = context->device;
    bool recording = false;
    if (context->stream != context->own_stream)
        PC_TRY(device->is_recording(device, context->stream, &recording));
    if (recording)
        return NULL;
    if (!context->seat.enqueued)
        PC_TRY(device->create_event(device, false, &context->seat.enqueued));
    return device->mark(device, context->stream, context->seat.enqueued);
}

pc_status pc_leave_gate(precast_context *context, pc_status status) {
    if (context->pending && context->device->mark && context->runner->program->preparation)
        status = pc_first_error(status, mark_enqueued(context));
    innermost = context->seat.outer;
    pc_latch_free(&context->seat.inside);
    return status;
}

/* ---- Swaps ---- */

static bool is_empty(const pc_gate *gate) {
    bool empty = true;
    lock_seats();
    for (const pc_seat *seat = gate->seats; seat && empty; seat = seat->next)
        empty = !pc_latch_is_taken(&seat->inside);
    unlock_seats();
    return empty;
}

pc_status pc_close_gate(pc_gate *gate, pc_device *device, pc_stream *stream) {
    pc_latch_take(&gate->closed);
    while (!is_empty(gate))
        pc_doze();
    pc_status status = NULL;
    lock_seats();
    for (const pc_seat *seat = gate->seats; seat && !status; seat = seat->next)
        status = seat->enqueued ? device->follow(device, stream, seat->enqueued) : NULL;
    unlock_seats();
    return status || !device ? status : device->wait(device, stream);
}

void pc_open_gate(pc_gate *gate) {
    pc_latch_free(&gate->closed);
}

void pc_hold_forks(bool held) {
    watch_forks();
    (held ? lock_seats : unlock_seats)();
}
