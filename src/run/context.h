/* A context: one caller's bindings, stream, memory and graphs, and the state of the run in progress. */
#ifndef PC_RUN_CONTEXT_H
#define PC_RUN_CONTEXT_H

#include "ir/value.h"
#include "run/load/runner.h"
#include "run/memory.h"
#include "run/segment/lanes.h"

/* A tensor or other value in hand. It holds a reference to `buffer` or to `value`, or with neither it
 * is a view of a constant or of the caller's memory. Zeroed, it is nothing. */
typedef struct pc_datum {
    precast_tensor tensor;
    pc_buffer *buffer;
    precast_value *value;
} pc_datum;

/* A context's state for one routine. */
typedef struct pc_frame {
    const pc_routine *routine;
    pc_scalar *symbols, *registers;
    /* By tensor id. */
    void **addresses;
    void **views; /* the mirror's addresses as the CPU needs them */
    pc_buffer **buffers;
    size_t *offers;         /* the bytes of a place in a stack that a loop has set aside for it */
    precast_value **values; /* of boxed tensors */
    pc_datum *datums;
} pc_frame;

typedef struct pc_input {
    bool bound;
    size_t bytes;
    precast_value *value; /* if it was bound as one */
    pc_datum staged;      /* the last run's copy of it, if a wait may have to repeat that run */
} pc_input;

typedef struct pc_output {
    /* Where the caller wants it. */
    void *data;
    size_t capacity;
    pc_place place;
    bool overlaps_input;
    size_t in_place; /* the bytes of the input that it is bound onto, and may update; otherwise 0 */
    pc_datum result;
} pc_output;

/* The memory of an input. */
typedef struct pc_input_span {
    int input;
    uintptr_t start;
    uintptr_t reach; /* the highest end of this span and of those that start before it */
} pc_input_span;

/* How one task runs in a variant. */
typedef struct pc_decision {
    const pc_choice *choice; /* NULL if a later task absorbs it, and on the CPU */
    size_t workspace;        /* an offset in the arena */
    size_t counters;         /* an offset in words */
} pc_decision;

/* One way to run a segment: its tactics, offsets and graph. */
typedef struct pc_variant {
    const pc_segment *segment;
    pc_hash signature;       /* of all that its launches and offsets depend on */
    struct pc_variant *next; /* of its segment */
    int route_count;
    uint64_t last_used;
    size_t *offsets;        /* by local */
    pc_decision *decisions; /* by task */
    pc_job *jobs;           /* by task; NULL if its graph is a chain */
    size_t arena_bytes;
    size_t counter_words;
    uint32_t *counters;
    const pc_arg **maps; /* the tensor maps that it has in the block */
    void **mapped;       /* for each, where its tensor was when it was last encoded */
    int map_count, launch_count;
    pc_recording *recording;
    pc_recording *loop; /* its launches as the body of a loop that the device runs by itself */
} pc_variant;

typedef struct pc_segment_state {
    struct pc_route *route; /* that of the segment's registers as they stand, or NULL */
    pc_variant *variants;
    bool block_written;       /* the device's block holds what `shadow` does */
    const pc_variant *mapper; /* whose tensor maps `shadow` holds, or NULL */
    double trip_seconds;      /* as the body of a loop on the device, when it last was */
} pc_segment_state;

#define PC_ROUTE_CHAINS 256
#define PC_COUNTER_GENERATIONS 32

typedef struct pc_variants {
    struct pc_route *chains[PC_ROUTE_CHAINS];
    int route_count, recorded;
    uint64_t clock;
    /* Zeroed words for kernels to count in. Graphs keep their addresses, so growth adds a generation. */
    uint32_t *counters[PC_COUNTER_GENERATIONS];
    int generations;
    size_t counter_words; /* of the last */
} pc_variants;

typedef struct pc_hook {
    precast_hook_fn *call;
    void *user;
    pc_arena arena;
    pc_table names; /* empty for all */
} pc_hook;

/* What kernels set, to 1 + a node: an index was out of range; a value did not fit float16. */
enum { PC_INDEX_FLAG, PC_OVERFLOW_FLAG, PC_FLAGS };

struct precast_context {
    const pc_runner *runner;
    precast_engine *engine; /* for the API, which holds a reference to it */
    pc_device *device;
    pc_arena arena;
    pc_memory *memory;
    pc_seat seat;

    /* Bindings. */
    int input_count, output_count;
    precast_tensor *given; /* by input; of the type PRECAST_UNDEFINED unless it is a tensor */
    pc_input *inputs;
    pc_output *outputs;
    pc_input_span *spans; /* by start */
    bool shapes_changed, addresses_changed;
    bool any_overlap; /* of an output with an input */
    bool has_results;

    /* The device. */
    pc_stream *stream, *own_stream;
    pc_stream *side_streams[PC_LANES - 1]; /* for recording lanes; made on first need */
    pc_scalar *block, *shadow;             /* every segment's slots, on the device and as last written */
    pc_scalar *mailbox;                    /* pinned: the flags, then room for a stage's fetches */
    int32_t *fault;                        /* the flags */
    bool pending;                          /* the stream may have work of ours */
    bool in_capture;                       /* the caller is recording this run */
    bool ever_captured;
    struct pc_rehearsal *rehearsal; /* made on first need */
    pc_datum *history;              /* room for a loop's outputs after each trip of one */
    size_t history_count;
    bool rehearsing;    /* a loop's iterations are only being written down; see run/trips.c */
    bool loops_refused; /* the driver would not record one */

    /* The run. */
    pc_frame *frames; /* by plan */
    pc_frame *frame;  /* the one that serves the bound shapes */
    pc_segment_state *segments;
    pc_variants variants;
    pc_cpu_scratch scratch;
    precast_tensor *operand_tensors; /* for a custom step */
    precast_value **operand_values;  /* for a late step */
    int64_t seed;                    /* for random operators */
    uint64_t late_calls;             /* in this run; each has a seed of its own */
    bool seed_is_next;               /* it is for the run to come, not from the last */
    struct pc_redraw *redraws;       /* what the caller's graphs draw new seeds with */
    struct pc_redraw *first_redraw;  /* of the run that the caller is recording, or NULL */
    bool busy;
    atomic_bool cancelled;
    precast_heartbeat_fn *heartbeat; /* may be NULL */
    void *heartbeat_user;
    double next_heartbeat; /* in pc_seconds; 0 before the run's first look at the clock */

    /* What decides whether a run that has overflowed can be repeated. */
    const pc_frame *checked_frame; /* the last to run that is not the wide plan's */
    int unwaited_runs;             /* those that have been enqueued in full since the last wait */
    int overflow_age;              /* 1 + how many runs ago one may have overflowed; 0 if this call has found none */
    bool overwrote_input;          /* the run has changed an input, other than by an append that it can make again */
    bool results_seen;             /* the caller has the address of an output in the context's memory */
    bool stream_is_known;          /* the caller may have put work in the context's own stream */

    bool has_tiny_input; /* this run takes the wide plan for that */

    pc_hook hooks[2]; /* by point */
    bool hooked;
    struct pc_profiler *profiler; /* NULL unless this run is being profiled */
};

static inline void pc_count(atomic_llong *counter, long long amount) {
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static inline pc_place pc_place_of(const precast_tensor *tensor) {
    return tensor->device == PRECAST_HOST ? PC_ON_HOST : PC_ON_DEVICE;
}

static inline int32_t pc_ordinal_of(const precast_context *context, pc_place place) {
    return place == PC_ON_HOST ? PRECAST_HOST : context->device->ordinal;
}

/* ---- context.c: a context's life, and its device ---- */

PC_MUST_USE pc_status pc_context_create(const pc_runner *runner, precast_context **context);
void pc_context_free(precast_context *context);
PC_MUST_USE pc_status pc_context_set_stream(precast_context *context, pc_stream *stream);
PC_MUST_USE pc_status pc_context_trim(precast_context *context);
/* Waits for the context's work, and reports an overflow or an index that was out of range in it. */
PC_MUST_USE pc_status pc_context_wait(precast_context *context);
PC_MUST_USE pc_status pc_check_cancelled(precast_context *context);

/* Both give back idle memory and try again before they fail. That loses the arenas' contents. */
PC_MUST_USE pc_status pc_acquire(precast_context *context, pc_heap heap, size_t size, pc_buffer **buffer);
PC_MUST_USE pc_status pc_acquire_arena(precast_context *context, pc_place place, size_t size, char **base);
/* In stream order; it does not wait. */
PC_MUST_USE pc_status pc_transfer(precast_context *context, void *to, pc_place to_place, const void *from,
                                  pc_place from_place, size_t size);

/* Consumes `status` and names the node, or the step's last node, before it. */
PC_MUST_USE pc_status pc_blame_node(const pc_plan *plan, int node, pc_status status);
PC_MUST_USE pc_status pc_blame(const precast_context *context, const pc_step *step, pc_status status);
/* The error for a fault flag's value. */
PC_MUST_USE pc_status pc_index_error(const precast_context *context, int32_t fault);

/* ---- bindings.c: what the caller gives and gets ---- */

PC_MUST_USE pc_status pc_bind_input(precast_context *context, int index, const precast_tensor *tensor);
PC_MUST_USE pc_status pc_bind_input_value(precast_context *context, int index, precast_value *value);
PC_MUST_USE pc_status pc_bind_output(precast_context *context, int index, void *data, size_t capacity, int32_t device);
PC_MUST_USE pc_status pc_take_output(precast_context *context, int index, precast_value **value);
/* The frame that serves inputs of these shapes, with their symbols set. */
PC_MUST_USE pc_status pc_choose_frame(precast_context *context, const precast_tensor *inputs, pc_frame **frame);
/* Sets each output's `overlaps_input` and `in_place`, and the frame's symbol with `is_apart`. */
void pc_find_overlaps(precast_context *context);

/* ---- request.c: one run ---- */

PC_MUST_USE pc_status pc_run_request(precast_context *context, bool wait);
/* Runs the last request again on the wide plan, with the same random numbers. */
PC_MUST_USE pc_status pc_repeat_request(precast_context *context, bool wait);
PC_MUST_USE pc_status pc_prepare_request(precast_context *context, const precast_tensor *inputs);
void pc_release_results(precast_context *context);
void pc_release_staged_inputs(precast_context *context);
/* New bits above the number of the run. Any thread may call it. */
int64_t pc_draw_seed(const pc_runner *runner);
/* The seed of the next run's random operators, which is drawn unless it was set. */
int64_t pc_next_seed(precast_context *context);
void pc_set_next_seed(precast_context *context, int64_t seed);

/* ---- overflow.c: the way to the wide plan ---- */

/* Moves the engine to its wide plan, and gives the error for an overflow flag's value. The run in progress is 0 runs
 * ago. */
PC_MUST_USE pc_status pc_report_overflow(precast_context *context, int32_t flag, int runs_ago);
/* Moves the engine if the flag is already set, and leaves the error to the next wait. */
void pc_notice_overflow(precast_context *context);
/* Sets `has_tiny_input`, from the inputs that are on the host. */
void pc_notice_underflow(precast_context *context);
bool pc_needs_wide_plan(const precast_context *context);
/* Whether this call has found an overflow that only that run can have made, and the run has spoilt no input. */
bool pc_may_repeat(const precast_context *context, int runs_ago);
/* pc_context_wait between runs, which repeats the last one if it has overflowed and that is safe. */
PC_MUST_USE pc_status pc_wait_for_requests(precast_context *context);

/* ---- datum.c: values between tensors ---- */

/* A host expression, for steps that have no formulas. */
static inline pc_scalar pc_value_of(const pc_frame *frame, pc_expr x) {
    if (x->op == PC_CONST)
        return x->value;
    return x->op == PC_SYMBOL ? frame->symbols[x->value.i] : pc_evaluate(x, frame->symbols);
}

static inline void pc_datum_release(pc_datum *datum) {
    pc_buffer_release(datum->buffer);
    if (datum->value)
        precast_value_release(datum->value);
    datum->buffer = NULL;
    datum->value = NULL;
}

static inline bool pc_datum_is_numeric(const pc_datum *datum) {
    return (!datum->value || datum->value->kind == PRECAST_TENSOR) && datum->tensor.dtype != PRECAST_STRING;
}

size_t pc_datum_bytes(const pc_datum *datum);
/* Takes over the caller's reference. */
pc_datum pc_datum_of_value(precast_value *value);
/* A new reference to what a tensor holds now. */
pc_datum pc_datum_read(const precast_context *context, const pc_tensor *tensor);
/* Gives a datum whose type and shape are set a buffer. */
PC_MUST_USE pc_status pc_datum_allocate(precast_context *context, pc_datum *datum, pc_heap heap);
/* Replaces a tensor by a copy in a new buffer; it does not wait. */
PC_MUST_USE pc_status pc_datum_copy(precast_context *context, pc_datum *datum, pc_heap heap);
/* Brings a tensor to a place, aligned for kernels, and ready to read if that is the host. */
PC_MUST_USE pc_status pc_datum_move(precast_context *context, pc_datum *datum, pc_place place);
/* Makes it a host value that owns its memory. */
PC_MUST_USE pc_status pc_datum_box(precast_context *context, pc_datum *datum);
/* Makes a tensor hold the datum, which is left as nothing unless this fails. Sets the symbols of `step`
 * among the tensor's dims, and checks its other dims. */
PC_MUST_USE pc_status pc_datum_write(precast_context *context, const pc_step *step, const pc_tensor *tensor,
                                     pc_datum *datum);
/* The same for each of a step's tensors, of which any may be NULL. */
PC_MUST_USE pc_status pc_datums_write(precast_context *context, const pc_step *step, const pc_tensors *tensors,
                                      pc_datum *datums);

static inline void pc_release_tensor(pc_frame *frame, int id) {
    if (frame->buffers[id]) {
        pc_buffer_release(frame->buffers[id]);
        frame->buffers[id] = NULL;
    } else if (frame->values[id]) {
        precast_value_release(frame->values[id]);
        frame->values[id] = NULL;
    }
}

static inline void pc_release_tensors(pc_frame *frame, const pc_ints *ids) {
    for (int i = ids->count; i-- > 0;)
        pc_release_tensor(frame, ids->items[i]);
}

/* ---- Stages ---- */

/* walk.c */
PC_MUST_USE pc_status pc_run_body(precast_context *context, const pc_body *body);
const pc_body *pc_taken_branch(const precast_context *context, const pc_stage *stage);
/* scalars.c */
PC_MUST_USE pc_status pc_run_requirements(precast_context *context, const pc_stage *stage);
PC_MUST_USE pc_status pc_run_fetches(precast_context *context, const pc_stage *stage);
/* foreign.c */
PC_MUST_USE pc_status pc_run_late(precast_context *context, const pc_stage *stage);
PC_MUST_USE pc_status pc_run_custom(precast_context *context, const pc_stage *stage);
/* segment.c */
PC_MUST_USE pc_status pc_run_segment(precast_context *context, const pc_stage *stage);
/* Records the segment's graph for the symbols as they stand, and runs nothing. */
PC_MUST_USE pc_status pc_prepare_segment(precast_context *context, const pc_stage *stage);

/* variant.c. The segment's registers must be up to date. A new variant has its tactics and its signature;
 * completing it plans its lanes, offsets and counters. */
PC_MUST_USE pc_status pc_variant_create(precast_context *context, const pc_stage *stage, pc_variant **variant);
PC_MUST_USE pc_status pc_variant_complete(precast_context *context, const pc_stage *stage, pc_variant *variant);
void pc_variant_free(pc_variant *variant);
void pc_drop_counters(precast_context *context);

/* rehearsal.c: what stands in for the device's work while `rehearsing`. */
void pc_rehearse_condition(precast_context *context, const pc_step *fetch);
PC_MUST_USE pc_status pc_rehearse_copy(precast_context *context, void *to, const void *from, size_t size);
/* The failure that leaves an iteration to the host. */
PC_MUST_USE pc_status pc_cannot_rehearse(void);
void pc_drop_rehearsal(precast_context *context);

/* trips.c */
void pc_drop_trips(precast_context *context);

/* redraw.c */
void pc_drop_redraws(precast_context *context);

/* routes.c */
/* The variant for the symbols as they stand. */
PC_MUST_USE pc_status pc_find_variant(precast_context *context, const pc_stage *stage, pc_variant **variant);
/* Counts a new graph and puts it in its place in a variant. Drops the least recently used if there are too many. */
void pc_keep_recording(precast_context *context, pc_recording **place, pc_recording *recording);
/* The device's work must have ended. */
void pc_drop_variants(precast_context *context);

/* profile.c */
PC_MUST_USE pc_status pc_profile_request(precast_context *context, char **json);
void pc_profile_stage(precast_context *context, const pc_stage *stage, double microseconds);

/* hooks.c */
PC_MUST_USE pc_status pc_set_hook(precast_context *context, precast_hook_point point, precast_hook_fn *hook, void *user,
                                  const char *const *names, size_t name_count);
/* Whether a hook wants a tensor of the stage. */
bool pc_is_watched(const precast_context *context, const pc_stage *stage);
/* Shows the tensors of a segment's tasks from `first` to `last`, which have just run as one. */
PC_MUST_USE pc_status pc_show_tasks(precast_context *context, const pc_stage *stage, int first, int last);
/* Shows the inputs, or the outputs, of a stage that the host directs. */
PC_MUST_USE pc_status pc_show_stage(precast_context *context, const pc_stage *stage, precast_hook_point point);

#endif
