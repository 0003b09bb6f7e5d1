/* Each sample follows a replay of the whole segment, which leaves the caches as a request finds them and keeps the GPU
 * busy while the host enqueues.
 *
 * Events between short kernels would stop them from overlapping. So a step's time is the difference between a graph
 * that ends with it and one that ends before it. In a short segment those are its prefixes, and the times sum to the
 * whole. In a long one they are *windows*, many of which are timed in one run. */
#include "run/segment/stopwatch.h"

#include <stdlib.h>

enum { SAMPLES = 9, WINDOW_SAMPLES = 5, WINDOW = 6 };

#define LONG_LAUNCH 40.0      /* microseconds on average, from which events between the steps cost little */
#define LONG_PREFIXES 20000.0 /* microseconds for as many runs as there are steps */

typedef struct stopwatch {
    const pc_segment_run *run;
    pc_arena *arena;
    pc_device *device;
    pc_stream *stream;
    double *times;
    pc_ints steps; /* the positions of the tasks that launch something */
    pc_recording *whole;
    PC_VEC(pc_recording *) graphs; /* that are being timed, each after the one that leads up to it, if any */
    PC_VEC(pc_event *) marks;
} stopwatch;

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *times, int count) {
    qsort(times, (size_t)count, sizeof *times, compare_doubles);
    return times[count / 2];
}

static void mark(stopwatch *w, int number) {
    if (number == w->marks.count) {
        PC_PUSH(w->arena, w->marks, NULL);
        pc_check(w->device->create_event(w->device, true, &w->marks.items[number]));
    }
    pc_check(w->device->mark(w->device, w->stream, w->marks.items[number]));
}

static double since_last_mark(const stopwatch *w, int number) {
    double time = 0;
    pc_check(w->device->elapsed(w->device, w->marks.items[number - 1], w->marks.items[number], &time));
    return time;
}

static void replay(const stopwatch *w, pc_recording *graph) {
    if (graph)
        pc_check(w->device->replay(w->device, w->stream, graph));
}

static pc_recording **add_graph(stopwatch *w) {
    PC_PUSH(w->arena, w->graphs, NULL);
    return &w->graphs.items[w->graphs.count - 1];
}

static void drop_graphs(stopwatch *w) {
    while (w->graphs.count)
        w->device->destroy_recording(w->device, w->graphs.items[--w->graphs.count]);
}

/* The time of the second of each two graphs. */
static double *time_graphs(stopwatch *w, int samples) {
    pc_check(pc_check_cancelled(w->run->context));
    const int count = w->graphs.count;
    for (int sample = 0; sample < samples; sample++) {
        replay(w, w->whole);
        for (int i = 0; i < count; i++) {
            replay(w, w->graphs.items[i]);
            mark(w, sample * count + i);
        }
    }
    pc_check(w->device->wait(w->device, w->stream));
    double *medians = PC_ARRAY(w->arena, double, count / 2), times[SAMPLES];
    for (int i = 1; i < count; i += 2) {
        for (int sample = 0; sample < samples; sample++)
            times[sample] = since_last_mark(w, sample * count + i);
        medians[i / 2] = median(times, samples);
    }
    drop_graphs(w);
    return medians;
}

static double time_prefix(stopwatch *w, int tasks) {
    add_graph(w);
    pc_check(pc_record_tasks(w->run, tasks, false, add_graph(w)));
    return *time_graphs(w, SAMPLES);
}

/* `*before` is the time of the graph without the step, and becomes that with it. */
static void note_step(const stopwatch *w, int step, double time, double *before) {
    w->times[w->steps.items[step]] = PC_MAX(time - *before, 0);
    *before = PC_MAX(time, *before);
}

static void time_by_prefixes(stopwatch *w) {
    double before = 0;
    for (int step = 0; step < w->steps.count; step++)
        note_step(w, step, time_prefix(w, w->steps.items[step] + 1), &before);
}

static void add_chain(stopwatch *w, int first, int end) {
    pc_recording **graph = add_graph(w);
    const int *at = w->steps.items;
    if (first < end)
        pc_check(pc_record_chain(w->run, at[first], at[end - 1] + 1 - at[first], graph));
}

/* Times the WINDOW steps after every other multiple of WINDOW. A window's first step bears the start of its graph. */
static void time_by_windows(stopwatch *w, int phase) {
    double *before = PC_ARRAY(w->arena, double, w->steps.count);
    for (int last = 0; last <= WINDOW && phase + last < w->steps.count; last++) {
        for (int first = phase, done = 0; first + last < w->steps.count; first += 2 * WINDOW) {
            add_chain(w, done, first);
            done = first + last + 1;
            add_chain(w, first, done);
        }
        const double *times = time_graphs(w, WINDOW_SAMPLES);
        for (int first = phase; first + last < w->steps.count; first += 2 * WINDOW, times++) {
            if (first && !last)
                before[first] = *times;
            else
                note_step(w, first + last, *times, &before[first]);
        }
    }
}

/* For long kernels differences would drown in the changes of the GPU's clock. */
static void time_by_events(stopwatch *w) {
    double *samples = PC_ARRAY(w->arena, double, w->steps.count *SAMPLES);
    for (int sample = 0; sample < SAMPLES; sample++) {
        replay(w, w->whole);
        mark(w, 0);
        for (int step = 0; step < w->steps.count; step++) {
            pc_check(pc_launch_task(w->run, w->steps.items[step], w->stream, &(bool){false}));
            mark(w, step + 1);
        }
        pc_check(w->device->wait(w->device, w->stream));
        for (int step = 0; step < w->steps.count; step++)
            samples[(size_t)step * SAMPLES + sample] = since_last_mark(w, step + 1);
    }
    for (int step = 0; step < w->steps.count; step++)
        w->times[w->steps.items[step]] = median(&samples[(size_t)step * SAMPLES], SAMPLES);
}

static void put_away(void *user) {
    stopwatch *w = user;
    drop_graphs(w);
    w->device->destroy_recording(w->device, w->whole);
    for (int i = 0; i < w->marks.count; i++)
        w->device->destroy_event(w->device, w->marks.items[i]);
}

static void time_steps(pc_arena *arena, void *user) {
    stopwatch *w = user;
    w->arena = arena;
    pc_defer(arena, put_away, w);
    const pc_segment_run *run = w->run;
    for (int position = 0; position < run->stage->task_count; position++) {
        const pc_choice *choice = run->variant->decisions[position].choice;
        if (choice && pc_tactic_launches(choice->tactic, run->context->frame->symbols))
            PC_PUSH(w->arena, w->steps, position);
    }
    pc_check(pc_record_tasks(run, run->stage->task_count, false, &w->whole));
    const double total = time_prefix(w, run->stage->task_count);
    if (total >= LONG_LAUNCH * run->variant->launch_count) {
        time_by_events(w);
    } else if (total * w->steps.count <= LONG_PREFIXES) {
        time_by_prefixes(w);
    } else {
        time_by_windows(w, 0);
        time_by_windows(w, WINDOW);
        replay(w, w->whole); /* the last window may have stopped between two writes to one result */
        pc_check(w->device->wait(w->device, w->stream));
    }
}

pc_status pc_time_tasks(const pc_segment_run *run, double *times) {
    return pc_with_arena(time_steps, &(stopwatch){run, NULL, run->context->device, run->context->stream, times});
}
