/* A loop whose condition is on the device, and whose body is one graph, makes many trips without the host.
 *
 * The host *rehearses* the iterations to come, as if the condition held: it gives them their buffers and sizes as
 * ever, but only writes down each one's parameter block and copies. The device follows that itinerary until the
 * condition fails, and the host goes back to its own state after that trip. Whatever fails in a rehearsal just ends it:
 * if the loop comes so far, the host runs that iteration in earnest. */
#include <string.h>

#include "run/loop.h"
#include "run/segment/rehearsal.h"

enum { FIRST_TRIPS = 32, MOST_TRIPS = 1024 };
static const double LONGEST_SECONDS = 0.05; /* between chances to cancel */

static bool may_leave_to_device(const pc_loop_run *run) {
    const precast_context *context = run->context;
    const precast_options *options = context->runner->options;
    return run->stage->trip && options->graphs && options->max_graphs > 0 && !context->hooked && !context->profiler &&
           !context->loops_refused;
}

/* Rehearsing a trip that never comes costs the host a little, so itineraries grow with the loop. */
static int choose_length(const pc_loop_run *run, double trip_seconds) {
    const int64_t wanted = PC_MIN(PC_MAX(3 * PC_MIN(run->done, MOST_TRIPS), FIRST_TRIPS), MOST_TRIPS);
    const int64_t in_time = trip_seconds > 0 ? (int64_t)(LONGEST_SECONDS / trip_seconds) + 1 : wanted;
    return (int)PC_MIN(PC_MIN(wanted, in_time), run->limit - run->done);
}

/* The loop's outputs before the first trip and after each. They hold no references: a later trip may reuse a buffer,
 * but if the device makes that trip, nothing goes back to before it. */
typedef struct history {
    pc_datum *datums;
    int width, trips;
} history;

static pc_status make_room(precast_context *context, history *h, int trips) {
    const size_t count = (size_t)(trips + 1) * (size_t)PC_MAX(h->width, 1);
    if (count > context->history_count) {
        pc_free(context->history);
        context->history = pc_calloc(count, sizeof(pc_datum));
        context->history_count = context->history ? count : 0;
    }
    h->datums = context->history;
    return h->datums ? NULL : pc_out_of_memory();
}

void pc_drop_trips(precast_context *context) {
    pc_drop_rehearsal(context);
    pc_free(context->history);
    context->history = NULL;
    context->history_count = 0;
}

static void note_state(const pc_loop_run *run, const history *h) {
    memcpy(h->datums + (size_t)h->trips * (size_t)h->width, run->datums, (size_t)h->width * sizeof(pc_datum));
}

static void return_to(const pc_loop_run *run, const history *h, int trips) {
    const pc_datum *state = h->datums + (size_t)trips * (size_t)h->width;
    const pc_body *body = run->stage->bodies[0];
    for (int i = 0; i < h->width; i++) {
        pc_buffer_reclaim(state[i].buffer);
        pc_datum_release(&run->datums[i]);
        run->datums[i] = state[i];
    }
    /* What an unfinished iteration holds. */
    pc_datum_release(&run->datums[h->width]);
    for (int i = 0; i < body->stages.count; i++)
        pc_release_tensors(run->context->frame, &body->stages.items[i].releases);
    pc_release_tensors(run->context->frame, &body->releases);
}

static pc_status rehearse(pc_loop_run run, history *h, int length) {
    PC_TRY(pc_rehearsal_begin(run.context, run.stage->tasks->step->loop.parameters.count < h->width));
    pc_status failure = NULL;
    while (h->trips < length && !(failure = pc_iterate(&run, length - h->trips - 1))) {
        pc_rehearsal_keep_trip(run.context);
        h->trips++;
        note_state(&run, h);
    }
    precast_status_free(failure);
    pc_rehearsal_end(run.context);
    return NULL;
}

pc_status pc_run_trips(pc_loop_run *run) {
    if (!may_leave_to_device(run))
        return NULL;
    precast_context *context = run->context;
    const pc_step *step = run->stage->tasks->step;
    double *trip_seconds = &context->segments[run->stage->trip->segment->index].trip_seconds;
    const int length = choose_length(run, *trip_seconds);
    history h = {.width = step->outputs.count};
    PC_TRY(make_room(context, &h, length));
    note_state(run, &h);
    pc_status status = rehearse(*run, &h, length);
    const double start = pc_seconds();
    int trips = 0;
    if (!status && h.trips)
        status = pc_rehearsal_perform(context, &trips, &run->again);
    if (trips)
        *trip_seconds = (pc_seconds() - start) / trips;
    return_to(run, &h, trips);
    run->done += trips;
    return status;
}
