/* A swap. All that can fail is done beside the weights in use; only then does it close the gate and copy. */
#include <string.h>

#include "run/segment/layout.h"
#include "weights/evaluate.h"
#include "weights/holdings.h"

/* A kernel of the CPU's that was made from the new values. After the swap it holds the old one's memory. */
typedef struct new_kernel {
    pc_weight_reader *reader;
    const pc_cpu_kernel *kernel;
    pc_arena arena;
} new_kernel;

typedef struct swap {
    pc_arena *arena;
    pc_holdings *holdings;
    const pc_preparation *preparation;
    pc_runner *runner;
    pc_device *device;
    const precast_weights *weights;

    pc_given given;
    pc_hash *hashes; /* by source, of those given on the host */
    void **rooms;    /* by source: where its copy is to be kept */
    pc_evaluation *evaluation;
    new_kernel *kernels;
    int kernel_count;
} swap;

static bool is_on_host(const precast_tensor *tensor) {
    return tensor && tensor->device == PRECAST_HOST;
}

/* ---- The sources ---- */

static void start_evaluation(swap *s) {
    pc_holdings *h = s->holdings;
    pc_evaluation *e = s->evaluation = pc_evaluation_create(s->arena, s->preparation, s->runner->eval.threads);
    if (s->device && !h->stream)
        pc_check(s->device->create_stream(s->device, &h->stream));
    e->device = s->device;
    e->stream = h->stream;
    e->kernels = s->runner->kernels;
    for (int i = 0; i < s->preparation->weights.count; i++) {
        const pc_holding *holding = &h->weights[i];
        e->values[i] =
            (pc_weight_value){holding->host ? holding->host : holding->kept, holding->device,
                              .read_on_host = holding->host != NULL, .read_on_device = holding->device != NULL};
    }
}

static void hash_given(void *user, int64_t index, int worker) {
    (void)worker;
    const swap *s = user;
    if (is_on_host(s->given.tensors[index]))
        s->hashes[index] = pc_hash_bytes(s->given.tensors[index]->data, s->preparation->weights.items[index]->size);
}

/* Weights that a file repeats are left alone, and so stay shared with other engines. Gives whether any is new. */
static bool take_given(swap *s) {
    pc_evaluation *e = s->evaluation;
    s->hashes = PC_ARRAY(s->arena, pc_hash, s->preparation->source_count);
    pc_parallel_for(e->threads, s->preparation->source_count, hash_given, s);
    pc_weights fixed = {0};
    bool any = false;
    for (int i = 0; i < s->preparation->source_count; i++) {
        pc_weight *weight = s->preparation->weights.items[i];
        const precast_tensor *given = s->given.tensors[i];
        const pc_holding *holding = &s->holdings->weights[i];
        pc_weight_value *value = &e->values[i];
        if (!given)
            continue;
        value->host = is_on_host(given) ? given->data : NULL;
        value->device = is_on_host(given) ? NULL : given->data;
        bool hashed = is_on_host(given) || weight->source->must_stay;
        if (hashed && !is_on_host(given))
            s->hashes[i] = pc_hash_bytes(pc_value_on_host(e, weight), weight->size);
        value->is_new = weight->size && !(hashed && holding->hashed && pc_hash_equal(s->hashes[i], holding->hash));
        any |= value->is_new;
        if (value->is_new && weight->source->must_stay)
            PC_PUSH(s->arena, fixed, weight);
    }
    if (fixed.count)
        pc_fail(PRECAST_UNSUPPORTED, "the new values of %s need a new build: the engine has the old ones built in",
                pc_name_weights(s->arena, &fixed));
    if (s->given.others_differ)
        pc_fail(PRECAST_UNSUPPORTED, "%s needs a new build: the values of its Constant nodes differ", s->weights->path);
    return any;
}

static void find_missing(swap *s, const pc_weights *missing) {
    pc_origin_model origin = pc_find_origin(s->arena, s->holdings);
    pc_weights lacking = {0};
    for (int i = 0; i < missing->count; i++) {
        const void *bytes = pc_origin_bytes(s->holdings, &origin, missing->items[i]);
        s->evaluation->values[missing->items[i]->index].host = bytes;
        if (!bytes)
            PC_PUSH(s->arena, lacking, missing->items[i]);
    }
    if (lacking.count)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "the new weights are folded with others, which must be given too, since %s: %s", origin.problem,
                pc_name_weights(s->arena, &lacking));
}

/* A later swap may fold another weight with this one, and a build or a capture needs them all. */
static bool is_to_be_kept(const swap *s, int source) {
    const pc_weight_value *value = &s->evaluation->values[source];
    return value->is_new && !value->read_on_host && !value->read_on_device;
}

static size_t room_for(const swap *s, int source) {
    if (!is_to_be_kept(s, source) || s->holdings->weights[source].kept)
        return 0;
    return (s->preparation->weights.items[source]->size + PC_ARENA_ALIGNMENT - 1) / PC_ARENA_ALIGNMENT *
           PC_ARENA_ALIGNMENT;
}

static void make_room_to_keep(swap *s) {
    size_t size = 0;
    bool from_device = false;
    for (int i = 0; i < s->preparation->source_count; i++) {
        size += room_for(s, i);
        from_device |= room_for(s, i) && !is_on_host(s->given.tensors[i]);
    }
    char *next = size ? pc_room_to_keep(s->holdings, size, from_device) : NULL;
    for (int i = 0; i < s->preparation->source_count; i++) {
        s->rooms[i] = room_for(s, i) ? next : s->holdings->weights[i].kept;
        next = room_for(s, i) ? next + room_for(s, i) : next;
    }
}

/* ---- The CPU's kernels, which pack their weights ---- */

static void point_tensors(const swap *s, bool at_new) {
    for (int i = 0; i < s->runner->program->plans.count; i++) {
        const pc_tensors *tensors = &s->runner->routines[i].plan->tensors;
        for (int id = 0; id < tensors->count; id++) {
            const pc_weight *weight = tensors->items[id] ? tensors->items[id]->weight : NULL;
            const pc_weight_value *value = weight ? &s->evaluation->values[weight->index] : NULL;
            if (value && value->is_new && value->read_on_host)
                tensors->items[id]->data = at_new ? value->own_host : s->holdings->weights[weight->index].host;
        }
    }
}

static void free_kernels(void *user) {
    const swap *s = user;
    point_tensors(s, false);
    for (int i = 0; i < s->kernel_count; i++)
        pc_arena_free(&s->kernels[i].arena);
}

/* No run looks at a tensor's `data`, so it may name the new values meanwhile. */
static void prepare_kernels(swap *s) {
    s->kernels = PC_ARRAY(s->arena, new_kernel, s->runner->weight_readers.count);
    pc_defer(s->arena, free_kernels, s);
    point_tensors(s, true);
    for (int i = 0; i < s->runner->weight_readers.count; i++) {
        pc_weight_reader *reader = s->runner->weight_readers.items[i];
        bool reached = false;
        for (int j = 0; j < reader->weights.count; j++)
            reached |= s->evaluation->values[reader->weights.items[j]].is_new;
        if (!reached)
            continue;
        new_kernel *made = &s->kernels[s->kernel_count++];
        made->reader = reader;
        made->kernel = pc_prepare_apart(&made->arena, reader->plan, reader->task->step, true);
    }
}

/* ---- Making it so ---- */

static void end_overwrite(void *residence) {
    pc_end_overwrite(residence);
}

static void copy_shared_pages(const swap *s) {
    pc_residence *residence = s->runner->residence;
    if (!residence)
        return;
    pc_defer(s->arena, end_overwrite, residence);
    for (int i = 0; i < s->preparation->weights.count; i++)
        if (s->evaluation->values[i].is_new && s->holdings->weights[i].device)
            pc_will_overwrite(residence, s->holdings->weights[i].device, s->preparation->weights.items[i]->size);
    pc_check(pc_annotate(pc_copy_shared_pages(residence, s->holdings->stream), "the copy of the new weights"));
}

/* A copy within a device fails only with the device, and then so does every run. */
static pc_status commit_on_device(const swap *s) {
    pc_stream *stream = s->holdings->stream;
    if (!s->runner->residence)
        return NULL;
    PC_TRY(pc_take_copied_pages(s->runner->residence));
    for (int i = 0; i < s->preparation->weights.count; i++) {
        const pc_weight_value *value = &s->evaluation->values[i];
        if (value->is_new && value->read_on_device)
            PC_TRY(s->device->copy(s->device, stream, PC_WITHIN_DEVICE, s->holdings->weights[i].device,
                                   value->own_device, s->preparation->weights.items[i]->size));
    }
    return s->device->wait(s->device, stream);
}

/* What it replaces goes to the swap, which frees it. */
static void commit_on_host(const swap *s) {
    for (int i = 0; i < s->preparation->weights.count; i++) {
        pc_weight_value *value = &s->evaluation->values[i];
        pc_holding *holding = &s->holdings->weights[i];
        holding->swapped |= value->is_new;
        if (!value->is_new || !value->read_on_host)
            continue;
        void *old = holding->owned;
        holding->host = holding->owned = value->own_host;
        value->own_host = old;
    }
    for (int i = 0; i < s->runner->program->plans.count; i++) {
        const pc_routine *routine = &s->runner->routines[i];
        for (int id = 0; id < routine->plan->tensors.count; id++) {
            const pc_tensor *tensor = routine->plan->tensors.items[id];
            if (tensor && tensor->weight && tensor->place == PC_ON_HOST)
                routine->constants[id] = (void *)tensor->data;
        }
    }
    for (int i = 0; i < s->kernel_count; i++) {
        new_kernel *made = &s->kernels[i];
        pc_arena old = made->reader->arena;
        made->reader->arena = made->arena;
        made->reader->task->cpu = made->kernel;
        made->arena = old;
    }
    s->holdings->privacy = pc_join_privacy(s->holdings->privacy, s->given.privacy);
    /* What overflowed was the old weights' doing. */
    atomic_store(s->runner->widened, false);
    s->runner->gate->version++;
    atomic_fetch_add(&s->runner->stats->weight_swaps, 1);
}

static pc_status keep_sources(const swap *s) {
    pc_status status = NULL;
    for (int i = 0; i < s->preparation->source_count; i++) {
        pc_holding *holding = &s->holdings->weights[i];
        const precast_tensor *given = s->given.tensors[i];
        size_t size = s->preparation->weights.items[i]->size;
        if (!s->evaluation->values[i].is_new)
            continue;
        holding->hashed = is_on_host(given);
        holding->hash = s->hashes[i];
        if (!is_to_be_kept(s, i))
            continue;
        holding->kept = s->rooms[i];
        if (is_on_host(given))
            memcpy(holding->kept, given->data, size);
        else if (!status)
            status = s->device->copy(s->device, s->holdings->stream, PC_TO_HOST, holding->kept, given->data, size);
    }
    return status || !s->device ? status : s->device->wait(s->device, s->holdings->stream);
}

static pc_status commit(const swap *s) {
    pc_holdings *h = s->holdings;
    pc_gate *gate = s->runner->gate;
    /* A save or a build may hold `changing` for long, and runs must not wait for that. A run may need it too. */
    pc_status status;
    for (;;) {
        pc_latch_take(&h->changing);
        pc_latch_free(&h->changing);
        status = pc_close_gate(gate, s->device, h->stream);
        if (pc_latch_try(&h->changing))
            break;
        precast_status_free(status);
        pc_open_gate(gate);
    }
    if (!status)
        status = commit_on_device(s);
    if (status) {
        pc_open_gate(gate);
    } else {
        pc_hold_forks(true);
        commit_on_host(s);
        pc_open_gate(gate);
        status = keep_sources(s);
        pc_hold_forks(false);
    }
    pc_latch_free(&h->changing);
    return status;
}

static void run_swap(pc_arena *arena, void *user) {
    swap *s = user;
    pc_holdings *h = s->holdings;
    s->arena = arena;
    s->given = pc_read_given(arena, s->runner->program, pc_manifest_of(arena, h), s->weights,
                             s->device ? s->device->ordinal : PRECAST_HOST);
    if (!s->preparation)
        return;
    pc_hold_latch(arena, &h->swapping);
    start_evaluation(s);
    if (!take_given(s))
        return;
    pc_weights missing = pc_trace_changes(s->evaluation);
    if (missing.count)
        find_missing(s, &missing);
    pc_evaluate_changes(s->evaluation);
    prepare_kernels(s);
    s->rooms = PC_ARRAY(arena, void *, s->preparation->source_count);
    copy_shared_pages(s);
    make_room_to_keep(s);
    pc_check(commit(s));
}

pc_status pc_swap_weights(pc_holdings *h, const precast_weights *weights) {
    if (pc_is_past_gate(h->runner->gate))
        return pc_error(PRECAST_INVALID_ARGUMENT,
                        "a hook or a custom operator cannot swap the weights of its own engine");
    swap s = {.holdings = h,
              .preparation = h->preparation,
              .runner = h->runner,
              .device = h->runner->device,
              .weights = weights};
    return pc_with_arena(run_swap, &s);
}
