#include "generate/stepper.h"

#include <string.h>
#include <unistd.h>

#include "build/generator_model.h"
#include "generate/edits.h"
#include "run/context.h"

enum {
    ALIGNMENT = 256,
    FEWEST_EDITS = 256,
    PLACE_BYTES = sizeof *(pc_edits){0}.places,
    NUMBER_BYTES = sizeof *(pc_edits){0}.numbers,
    GPU_SEQUENCES = 256,
    GPU_TOKENS = 2048,
    CPU_SEQUENCES = 64,
    CPU_TOKENS = 256, /* a decoding sequence waits for the whole step */
};
/* Of a GPU's free memory, for the cache; the rest is for the steps' own tensors and for other engines. */
static const double CACHE_SHARE = 0.75;
/* The host's memory is touched only as it fills. */
static const double HOST_CACHE_SHARE = 0.25, MOST_HOST_CACHE = 4e9;
/* So that a cache, rounded up to its bucket, can be indexed with 32 bits. */
static const int64_t MOST_CACHE_ELEMENTS = 1400000000;

/* Memory on the host with a twin where the engine runs. */
typedef struct twin {
    char *host[2]; /* by slot */
    char *device;
} twin;

struct pc_stepper {
    precast_context *context;
    pc_device *device; /* NULL on the CPU */
    int32_t ordinal;
    bool runs_ahead;
    pc_stream *side_stream; /* for the host to wait on an event */
    pc_event *ends[2];
    pc_stepper_sizes sizes;

    /* The tables of a step, and then its results, at fixed offsets. The pages come last, so that a step uploads only
     * as many as it has. */
    twin inputs, outputs;
    size_t input_offsets[PC_IN_CACHES], output_offsets[PC_OUT_LIMITS + 1];
    int page_entries;

    twin edits; /* the places, then the numbers */
    size_t edit_room;
    int32_t *marks;
    void **caches;
    size_t cache_count;
};

/* ---- Memory ---- */

static pc_status allocate(const pc_stepper *s, pc_memory_kind kind, size_t size, void *address) {
    if (s->device)
        return s->device->allocate(s->device, kind, size, address);
    *(void **)address = pc_malloc_aligned(size);
    return *(void **)address ? NULL : pc_out_of_memory();
}

static void release(const pc_stepper *s, pc_memory_kind kind, void *address) {
    if (s->device)
        s->device->release(s->device, kind, address);
    else
        pc_free(address);
}

static pc_status allocate_twin(const pc_stepper *s, twin *t, size_t size) {
    for (int slot = 0; slot < 2; slot++) {
        PC_TRY(allocate(s, PC_MEMORY_PINNED, size, &t->host[slot]));
        memset(t->host[slot], 0, size);
    }
    return allocate(s, PC_MEMORY_DEVICE, size, &t->device);
}

static void release_twin(const pc_stepper *s, twin *t) {
    for (int slot = 0; slot < 2; slot++)
        release(s, PC_MEMORY_PINNED, t->host[slot]);
    release(s, PC_MEMORY_DEVICE, t->device);
    *t = (twin){0};
}

static pc_status copy(const pc_stepper *s, pc_direction direction, void *to, const void *from, size_t size) {
    if (s->device)
        return size ? s->device->copy(s->device, s->context->stream, direction, to, from, size) : NULL;
    memcpy(to, from, size);
    return NULL;
}

/* For what each step copies. The tables have room to round the size up. */
static pc_status relay(const pc_stepper *s, pc_direction direction, void *to, const void *from, size_t size) {
    return s->runs_ahead ? s->device->relay(s->device, s->context->stream, to, from, size)
                         : copy(s, direction, to, from, size);
}

static void destroy(void *user) {
    pc_stepper *s = user;
    if (s->context)
        pc_abandon_steps(s);
    for (int slot = 0; slot < 2; slot++)
        if (s->ends[slot])
            s->device->destroy_event(s->device, s->ends[slot]);
    if (s->side_stream)
        s->device->destroy_stream(s->device, s->side_stream);
    release_twin(s, &s->inputs);
    release_twin(s, &s->outputs);
    release_twin(s, &s->edits);
    for (size_t i = 0; i < s->cache_count; i++)
        release(s, PC_MEMORY_DEVICE, s->caches[i]);
    precast_context_free(s->context);
}

/* ---- Inputs ---- */

static void *table(const pc_stepper *s, int slot, pc_generator_input input) {
    return s->inputs.host[slot] + s->input_offsets[input];
}

/* The sizes that change from step to step. */
typedef struct step_shape {
    int tokens, rows, edits;
    bool draws, scores;
} step_shape;

static int64_t first_size(const pc_stepper *s, const step_shape *shape, pc_generator_input input) {
    switch (input) {
    case PC_IN_PAGES:
        return s->page_entries;
    case PC_IN_STARTS:
        return s->sizes.most_sequences + 1;
    case PC_IN_PREVIOUS:
        return s->sizes.most_sequences;
    case PC_IN_ROWS:
        return shape->rows;
    case PC_IN_EDITED:
    case PC_IN_EDITS:
        return shape->edits;
    case PC_IN_SETTINGS:
    case PC_IN_SEEDS:
        return shape->draws ? shape->rows : 0;
    case PC_IN_SCORED:
        return shape->scores ? shape->rows : 0;
    default:
        return shape->tokens;
    }
}

static precast_tensor describe(const pc_stepper *s, const step_shape *shape, pc_generator_input input) {
    const precast_port *port = precast_engine_input(s->context->engine, input);
    precast_tensor tensor = {port->dtype, s->ordinal, port->rank, {first_size(s, shape, input), port->shape[1]}};
    if (input == PC_IN_EDITED || input == PC_IN_EDITS)
        tensor.data =
            shape->edits ? s->edits.device + (input == PC_IN_EDITS ? PLACE_BYTES * (size_t)shape->edits : 0) : NULL;
    else if (s->inputs.device)
        tensor.data = s->inputs.device + s->input_offsets[input];
    return tensor;
}

static pc_status bind(const pc_stepper *s, const step_shape *shape) {
    for (pc_generator_input input = 0; input < PC_IN_CACHES; input++) {
        precast_tensor tensor = describe(s, shape, input);
        PC_TRY(precast_set_input(s->context, input, &tensor));
    }
    return NULL;
}

/* On a GPU the rows follow from the tokens, so that a bucket of tokens has one graph. */
static int rows_for(const pc_stepper *s, int tokens, int wanted) {
    return s->runs_ahead ? PC_MIN(tokens, s->sizes.most_sequences) : wanted;
}

/* Gives how many entries of the pages it has filled. */
static int write_runs(const pc_stepper *s, int slot, const pc_batch *batch) {
    int32_t *tokens = table(s, slot, PC_IN_TOKENS), *positions = table(s, slot, PC_IN_POSITIONS);
    int32_t *first_pages = table(s, slot, PC_IN_FIRST_PAGES), *pages = table(s, slot, PC_IN_PAGES);
    int32_t *starts = table(s, slot, PC_IN_STARTS);
    int at = 0, entries = 0;
    for (int i = 0; i < batch->run_count; i++) {
        const pc_token_run *run = &batch->runs[i];
        const pc_sequence *sequence = run->sequence;
        starts[i] = at;
        for (int position = run->first; position < run->first + run->count; position++, at++) {
            tokens[at] = position < sequence->length ? sequence->tokens[position] : -1 - run->previous_row;
            positions[at] = position;
            first_pages[at] = entries;
        }
        memcpy(pages + entries, sequence->pages, (size_t)sequence->page_count * sizeof *pages);
        entries += sequence->page_count;
    }
    for (int i = batch->run_count; i <= s->sizes.most_sequences; i++)
        starts[i] = at;
    return entries;
}

static void write_rows(const pc_stepper *s, int slot, const pc_batch *batch, step_shape *shape) {
    const int32_t *starts = table(s, slot, PC_IN_STARTS);
    int32_t *rows = table(s, slot, PC_IN_ROWS);
    float(*settings)[3] = table(s, slot, PC_IN_SETTINGS);
    uint64_t *seeds = table(s, slot, PC_IN_SEEDS);
    memset(rows, 0, (size_t)shape->rows * sizeof *rows);
    memset(settings, 0, (size_t)shape->rows * sizeof *settings);
    for (int row = 0; row < batch->rows; row++) {
        const pc_token_run *run = &batch->runs[batch->sampled[row]];
        const precast_request *r = &run->sequence->request;
        rows[row] = starts[batch->sampled[row]] + run->count - 1;
        memcpy(settings[row], (float[]){r->temperature, (float)r->top_k, r->top_p}, sizeof *settings);
        /* A draw depends on the seed and the position alone, whatever shares the step. */
        seeds[row] = pc_hash_bytes((uint64_t[]){r->seed, (uint64_t)(run->first + run->count)}, 2 * sizeof *seeds).low;
        shape->draws |= r->temperature > 0;
        shape->scores |= r->logprobs;
    }
}

/* Their count grows in few steps, since each has graphs of its own. */
static pc_status upload_edits(pc_stepper *s, int slot, const pc_batch *batch, step_shape *shape) {
    size_t most = 0, room = FEWEST_EDITS;
    for (int row = 0; row < batch->rows; row++)
        most += pc_most_edits(batch->runs[batch->sampled[row]].sequence, s->sizes.limits.vocabulary);
    if (!most)
        return NULL;
    while (room < most)
        room *= 8;
    if (room > s->edit_room) {
        if (s->runs_ahead) /* the step before may be reading them */
            PC_TRY(s->device->wait(s->device, s->context->stream));
        release_twin(s, &s->edits);
        s->edit_room = 0;
        PC_TRY(allocate_twin(s, &s->edits, (PLACE_BYTES + NUMBER_BYTES) * room));
        s->edit_room = room;
    }
    char *host = s->edits.host[slot];
    pc_edits edits = {memset(host, -1, PLACE_BYTES * room), (void *)(host + PLACE_BYTES * room)};
    for (int row = 0; row < batch->rows; row++)
        pc_add_edits(&edits, &batch->runs[batch->sampled[row]], row, s->marks);
    shape->edits = (int)room;
    return copy(s, PC_TO_DEVICE, s->edits.device, host, PLACE_BYTES * room + NUMBER_BYTES * (size_t)edits.count);
}

/* ---- Steps ---- */

pc_status pc_start_step(pc_stepper *s, int slot, const pc_batch *batch, bool *may_look_ahead) {
    step_shape shape = {batch->tokens, rows_for(s, batch->tokens, batch->rows)};
    size_t bytes = s->input_offsets[PC_IN_PAGES] + (size_t)write_runs(s, slot, batch) * sizeof(int32_t);
    write_rows(s, slot, batch, &shape);
    PC_TRY(upload_edits(s, slot, batch, &shape));
    PC_TRY(relay(s, PC_TO_DEVICE, s->inputs.device, s->inputs.host[slot], bytes));
    PC_TRY(bind(s, &shape));
    PC_TRY(precast_enqueue(s->context));
    PC_TRY(relay(s, PC_TO_HOST, table(s, !slot, PC_IN_PREVIOUS), s->outputs.device,
                 (size_t)batch->rows * sizeof(int32_t)));
    if (shape.scores)
        PC_TRY(copy(s, PC_TO_HOST, s->outputs.host[slot], s->outputs.device, s->output_offsets[PC_OUT_LIMITS]));
    *may_look_ahead = s->runs_ahead;
    for (int row = 0; row < batch->rows; row++)
        *may_look_ahead &= !pc_edits_need_last_token(batch->runs[batch->sampled[row]].sequence);
    return s->runs_ahead ? s->device->mark(s->device, s->context->stream, s->ends[slot]) : NULL;
}

static bool has_raised_a_flag(const precast_context *context) {
    const volatile int32_t *flags = context->fault;
    return flags[PC_INDEX_FLAG] || flags[PC_OVERFLOW_FLAG];
}

pc_status pc_collect_step(pc_stepper *s, int slot, pc_step_results *results) {
    if (s->runs_ahead) {
        PC_TRY(s->device->follow(s->device, s->side_stream, s->ends[slot]));
        PC_TRY(s->device->wait(s->device, s->side_stream));
    }
    if (!s->runs_ahead || has_raised_a_flag(s->context))
        PC_TRY(precast_wait(s->context));
    const char *outputs = s->outputs.host[slot];
    *results = (pc_step_results){table(s, !slot, PC_IN_PREVIOUS),
                                 (const int32_t *)(outputs + s->output_offsets[PC_OUT_BEST_TOKENS]),
                                 (const float *)(outputs + s->output_offsets[PC_OUT_LOG_PROBABILITIES]),
                                 (const float *)(outputs + s->output_offsets[PC_OUT_BEST_LOG_PROBABILITIES])};
    return NULL;
}

void pc_abandon_steps(pc_stepper *s) {
    precast_status_free(precast_wait(s->context));
    if (s->device)
        precast_status_free(s->device->wait(s->device, s->context->stream));
}

/* ---- Starting ---- */

static size_t aligned(size_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static void make_tables(pc_stepper *s) {
    step_shape largest = {s->sizes.most_tokens, s->sizes.most_sequences, 0, true, true};
    size_t bytes = 0;
    for (int i = 1; i <= PC_IN_CACHES; i++) {
        pc_generator_input input = (PC_IN_PAGES + i) % PC_IN_CACHES;
        precast_tensor tensor = describe(s, &largest, input);
        size_t size = 0;
        pc_check(pc_tensor_bytes(&tensor, &size));
        s->input_offsets[input] = bytes;
        bytes += aligned(size);
    }
    pc_check(allocate_twin(s, &s->inputs, bytes));
    for (int i = 0; i < PC_OUT_LIMITS; i++)
        s->output_offsets[i + 1] = s->output_offsets[i] + aligned(sizeof(float) * (size_t)s->sizes.most_sequences *
                                                                  (i < PC_OUT_BEST_TOKENS ? 1 : (size_t)s->sizes.best));
    pc_check(allocate_twin(s, &s->outputs, s->output_offsets[PC_OUT_LIMITS]));
    for (int i = 0; i <= PC_OUT_LIMITS; i++)
        pc_check(precast_set_output(s->context, (size_t)i, s->outputs.device + s->output_offsets[i % PC_OUT_LIMITS],
                                    i < PC_OUT_LIMITS ? s->output_offsets[i + 1] - s->output_offsets[i] : 0,
                                    s->ordinal));
}

static int64_t page_elements(const precast_port *cache) {
    return cache->shape[1] * PC_PAGE_TOKENS * cache->shape[3];
}

/* As many as memory allows, up to what the sequences can use. */
static int64_t choose_page_count(const pc_stepper *s, int64_t wanted_tokens) {
    int64_t page_bytes = 0, most = s->page_entries;
    for (size_t i = 0; i < s->cache_count; i++) {
        const precast_port *cache = precast_engine_output(s->context->engine, PC_OUT_CACHES + i);
        page_bytes += page_elements(cache) * (int64_t)precast_dtype_size(cache->dtype);
        most = PC_MIN(most, MOST_CACHE_ELEMENTS / page_elements(cache));
    }
    if (wanted_tokens)
        return PC_MIN(pc_pages_for(wanted_tokens), INT32_MAX / PC_PAGE_TOKENS);
    double room =
        PC_MIN(HOST_CACHE_SHARE * (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE), MOST_HOST_CACHE);
    if (s->runs_ahead) {
        size_t free_bytes = 0;
        pc_check(s->device->free_memory(s->device, &free_bytes));
        room = CACHE_SHARE * (double)free_bytes;
    }
    return PC_MAX(PC_MIN((int64_t)(room / (double)page_bytes), most), 1);
}

static void make_caches(pc_stepper *s, int64_t pages) {
    s->sizes.pages = (int32_t)pages;
    s->sizes.limits.context = (int)PC_MIN(s->sizes.limits.context, pages * PC_PAGE_TOKENS);
    for (size_t i = 0; i < s->cache_count; i++) {
        const precast_port *port = precast_engine_output(s->context->engine, PC_OUT_CACHES + i);
        size_t bytes = (size_t)(pages * page_elements(port)) * precast_dtype_size(port->dtype);
        pc_check(pc_annotate(allocate(s, PC_MEMORY_DEVICE, bytes, &s->caches[i]), "a cache of %lld tokens",
                             (long long)pages * PC_PAGE_TOKENS));
        precast_tensor cache = {
            port->dtype, s->ordinal, 4, {pages, port->shape[1], PC_PAGE_TOKENS, port->shape[3]}, s->caches[i]};
        pc_check(precast_set_input(s->context, PC_IN_CACHES + i, &cache));
        pc_check(precast_set_output(s->context, PC_OUT_CACHES + i, cache.data, bytes, s->ordinal));
    }
}

/* The largest first, so that the arena is mapped once. */
static void record_graphs(pc_stepper *s) {
    for (int tokens = s->sizes.most_tokens; tokens > 0; tokens--) {
        if (tokens != pc_bucket(tokens) && tokens != s->sizes.most_tokens)
            continue;
        for (int draws = 0; draws < 2; draws++) {
            pc_check(bind(s, &(step_shape){tokens, rows_for(s, tokens, 0), .draws = draws}));
            pc_check(precast_prepare(s->context, s->context->given));
        }
    }
}

static pc_stepper_sizes sizes_of(const pc_stepper *s, const precast_engine *engine,
                                 const precast_generator_setup *setup) {
    const precast_port *limits = precast_engine_output(engine, PC_OUT_LIMITS);
    if (!limits || strcmp(limits->name, PC_LIMITS_NAME) != 0 || limits->rank != 3 || limits->shape[1] <= 0 ||
        limits->shape[2] <= 0)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "the engine is not a generator's: open its model with the option context_length");
    if (setup->max_sequences < 0 || setup->max_sequences > INT16_MAX || setup->max_step_tokens < 0 ||
        setup->max_step_tokens > 1 << 20 || setup->cache_tokens < 0)
        pc_fail(PRECAST_INVALID_ARGUMENT, "max_sequences must be from 0 to 32767, max_step_tokens from 0 to 1048576, "
                                          "and cache_tokens 0 or more");
    pc_stepper_sizes sizes = {
        {(int)limits->shape[1], (int)limits->shape[2]}, setup->max_sequences, setup->max_step_tokens};
    sizes.most_tokens = sizes.most_tokens ? sizes.most_tokens : s->runs_ahead ? GPU_TOKENS : CPU_TOKENS;
    sizes.most_sequences = sizes.most_sequences ? sizes.most_sequences : s->runs_ahead ? GPU_SEQUENCES : CPU_SEQUENCES;
    sizes.most_sequences = PC_MIN(sizes.most_sequences, sizes.most_tokens);
    _Static_assert(PC_BEST_TOKENS >= PRECAST_MAX_TOP_LOGPROBS, "the plan gives all that a request may ask for");
    sizes.best = PC_MIN(sizes.limits.vocabulary, PC_BEST_TOKENS);
    return sizes;
}

pc_stepper *pc_stepper_create(pc_arena *arena, precast_engine *engine, const precast_generator_setup *setup,
                              pc_stepper_sizes *sizes) {
    pc_stepper *s = PC_NEW(arena, pc_stepper);
    pc_defer(arena, destroy, s);
    pc_check(precast_context_create(engine, &s->context));
    s->device = s->context->device;
    s->ordinal = precast_engine_device(engine);
    s->runs_ahead = s->device && !s->device->host_view;
    /* Work of ours follows each run in the stream, so the context must never repeat one by itself. */
    precast_context_stream(s->context);
    s->sizes = sizes_of(s, engine, setup);
    int64_t entries = s->sizes.most_sequences * pc_pages_for(s->sizes.limits.context);
    if (entries > INT32_MAX / 4)
        pc_fail(PRECAST_LIMIT, "max_sequences times the context is too large");
    s->page_entries = (int)entries;
    s->marks = PC_ARRAY(arena, int32_t, s->sizes.limits.vocabulary);
    s->caches = PC_ARRAY(arena, void *, precast_engine_output_count(engine) - PC_OUT_CACHES);
    s->cache_count = precast_engine_output_count(engine) - PC_OUT_CACHES;
    make_tables(s);
    make_caches(s, choose_page_count(s, setup->cache_tokens));
    if (s->runs_ahead) {
        pc_check(s->device->create_stream(s->device, &s->side_stream));
        for (int slot = 0; slot < 2; slot++)
            pc_check(s->device->create_event(s->device, false, &s->ends[slot]));
        record_graphs(s);
    }
    *sizes = s->sizes;
    return s;
}
