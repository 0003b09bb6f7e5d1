/* Keeps an engine's runs and a swap of its weights apart. A run that passes costs two stores to its own context. */
#ifndef PC_RUN_GATE_H
#define PC_RUN_GATE_H

#include "backend/backend.h"
#include "base/latch.h"

/* A context's place at the gate. */
typedef struct pc_seat {
    struct pc_gate *gate;
    struct pc_seat *next, **link;
    pc_latch inside;
    pc_event *enqueued;    /* follows the last work that the context did not wait for; NULL before any */
    struct pc_seat *outer; /* that of the run whose hook or operator started this one */
    int64_t version;       /* of the weights whose addresses its frames hold; -1 for none */
} pc_seat;

typedef struct pc_gate {
    pc_latch closed;
    pc_seat *seats;
    int64_t version; /* of the weights; it changes only while the gate is closed */
} pc_gate;

void pc_seat_add(pc_gate *gate, pc_seat *seat);
/* Accepts one that was never added. */
void pc_seat_remove(pc_seat *seat, pc_device *device);

/* Around whatever reads the weights. `pc_leave_gate` consumes the status of that work, and gives it back. */
void pc_enter_gate(precast_context *context);
PC_MUST_USE pc_status pc_leave_gate(precast_context *context, pc_status status);

/* Whether this thread is in a run of the gate's engine. */
bool pc_is_past_gate(const pc_gate *gate);
/* Holds back new runs and waits for those in flight, also on the device, where `stream` serves for that. The gate is
 * closed afterwards, whatever the status. */
PC_MUST_USE pc_status pc_close_gate(pc_gate *gate, pc_device *device, pc_stream *stream);
void pc_open_gate(pc_gate *gate);
/* Around a change of the weights on the host, of which the child of a fork must not see half. */
void pc_hold_forks(bool held);

#endif
