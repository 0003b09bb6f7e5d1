#include "build/tune/timer.h"

#include <math.h>

enum { SAMPLES = 3, MOST_RIVALS = 16, ALIGNMENT = 1024, PATTERN_BYTES = 1 << 20, MOST_LAUNCHES = 8 };

/* Scratch memory that is handed out from its start for each race of rivals. */
typedef struct region {
    char *base;
    size_t size, used;
} region;

/* Where a trial has a tensor. Rivals that use a tensor alike share it. */
typedef struct placement {
    const pc_tensor *tensor;
    bool is_written;
    size_t stride; /* between the copies that successive repeats use; 0 if they share one */
    char *address;
} placement;

typedef PC_VEC(placement) placements;

/* What a rival needs of the device: a graph, and the events around each replay. */
typedef struct lane {
    pc_recording *recording;
    pc_event *events[2 * SAMPLES];
} lane;

struct pc_timer {
    pc_arena *arena;
    pc_device *device;
    const pc_plan *plan;
    pc_stream *stream;
    lane lanes[MOST_RIVALS];
    placements placed;
    region reads;  /* random floats, which nothing overwrites */
    region writes; /* outputs, integers, the block, the workspace and counters */
    void **addresses;
    pc_table loaded; /* pc_executable by kernel key */
    PC_VEC(pc_executable *) codes;
};

static int64_t bytes_of(const pc_plan *plan, const pc_tensor *tensor, const pc_scalar *symbols) {
    int64_t elements = pc_evaluate(pc_capacity(pc_shape_elements(plan->pool, &tensor->shape)), symbols).i;
    return PC_MIN(PC_MAX(elements, 0), PC_MAX_DIM) * (int64_t)precast_dtype_size(tensor->dtype);
}

static void add_value(pc_hash *key, pc_expr x, const pc_scalar *symbols) {
    pc_hash_add_int(key, x ? pc_evaluate(x, symbols).i : 0);
}

static void add_launches(pc_hash *key, const pc_plan *plan, const pc_tactic *tactic, const pc_scalar *symbols) {
    for (int i = 0; i < tactic->launches.count; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        if (launch->kernel)
            pc_hash_add(key, &launch->kernel->key, sizeof(pc_hash));
        else
            pc_hash_add(key, launch->call.data, launch->call.size);
        for (int axis = 0; axis < 3; axis++)
            add_value(key, launch->grid[axis], symbols);
        for (int j = 0; j < launch->args.count; j++) {
            const pc_arg *arg = &launch->args.items[j];
            add_value(key, arg->value, symbols);
            pc_hash_add_int(key, arg->tensor ? bytes_of(plan, arg->tensor, symbols) : 0);
        }
    }
}

pc_hash pc_trial_key(const pc_plan *plan, const pc_trial *trial) {
    pc_hash key = {0};
    pc_hash_add_int(&key, 2 * trial->repeats + trial->cold);
    for (int i = 0; i < trial->count; i++)
        add_launches(&key, plan, trial->tactics[i], trial->symbols);
    return key;
}

/* ---- Setting up ---- */

static void destroy_recordings(pc_timer *t) {
    for (lane *l = t->lanes; l < t->lanes + MOST_RIVALS; l++) {
        if (l->recording)
            t->device->destroy_recording(t->device, l->recording);
        l->recording = NULL;
    }
}

static void free_timer(void *resource) {
    pc_timer *t = resource;
    pc_device *device = t->device;
    if (t->stream)
        precast_status_free(device->wait(device, t->stream));
    destroy_recordings(t);
    for (int i = 0; i < t->codes.count; i++)
        if (t->codes.items[i])
            device->unload(device, t->codes.items[i]);
    for (const lane *l = t->lanes; l < t->lanes + MOST_RIVALS; l++)
        for (int i = 0; i < PC_COUNT(l->events) && l->events[i]; i++)
            device->destroy_event(device, l->events[i]);
    device->release(device, PC_MEMORY_DEVICE, t->reads.base);
    device->release(device, PC_MEMORY_DEVICE, t->writes.base);
    if (t->stream)
        device->destroy_stream(device, t->stream);
}

/* Takes less when memory is short; large trials are then left to their estimates. */
static void allocate_region(pc_timer *t, region *r) {
    for (r->size = PC_MIN(t->device->memory_bytes / 16, (size_t)1 << 30);; r->size /= 2) {
        void *base = NULL;
        pc_status status = t->device->allocate(t->device, PC_MEMORY_DEVICE, r->size, &base);
        r->base = base;
        if (precast_status_code(status) != PRECAST_OUT_OF_MEMORY || r->size <= (size_t)32 * PATTERN_BYTES) {
            pc_check(status);
            return;
        }
        precast_status_free(status);
    }
}

static void repeat_pattern(const pc_timer *t, char *address, size_t size, const void *pattern, size_t pattern_size) {
    size_t filled = PC_MIN(size, pattern_size);
    pc_check(t->device->copy(t->device, t->stream, PC_TO_DEVICE, address, pattern, filled));
    for (; filled < size; filled *= 2)
        pc_check(t->device->copy(t->device, t->stream, PC_WITHIN_DEVICE, address + filled, address,
                                 PC_MIN(filled, size - filled)));
}

/* Each 16 bits are a float16 of about 0.1, and so the bytes are ordinary numbers in the other floating
 * types too. Zeros would run faster than real data. */
static void fill_with_floats(pc_timer *t, const region *r) {
    uint16_t *pattern = PC_ARRAY(t->arena, uint16_t, PATTERN_BYTES / 2);
    uint32_t state = 1;
    for (int i = 0; i < PATTERN_BYTES / 2; i++) {
        state = state * 1664525 + 1013904223;
        pattern[i] = (uint16_t)(0x2800 | ((state >> 16) & 0x87ff));
    }
    repeat_pattern(t, r->base, r->size, pattern, PATTERN_BYTES);
}

pc_timer *pc_timer_create(pc_arena *arena, pc_device *device, const pc_plan *plan) {
    pc_timer *t = PC_NEW(arena, pc_timer);
    *t = (pc_timer){.arena = arena, .device = device, .plan = plan, .loaded.arena = arena};
    pc_defer(arena, free_timer, t);
    t->addresses = PC_ARRAY(arena, void *, plan->tensors.count);
    pc_check(device->create_stream(device, &t->stream));
    allocate_region(t, &t->reads);
    allocate_region(t, &t->writes);
    fill_with_floats(t, &t->reads);
    return t;
}

/* ---- One trial ---- */

/* One of a trial's tactics, made ready. */
typedef struct entrant {
    const pc_tactic *tactic;
    const pc_executable *codes[MOST_LAUNCHES];
    pc_slots slots;
    pc_binding binding;
} entrant;

typedef struct trial_run {
    pc_timer *timer;
    const pc_trial *trial;
    placements placements;
    entrant entrants[PC_MOST_IN_A_TRIAL];
    bool fits, declined;
} trial_run;

static size_t padded(int64_t bytes) {
    return ((size_t)bytes + ALIGNMENT) / ALIGNMENT * ALIGNMENT;
}

static char *take(trial_run *run, region *r, int64_t bytes) {
    run->fits &= bytes >= 0 && padded(bytes) <= r->size - r->used;
    if (!run->fits)
        return r->base;
    r->used += padded(bytes);
    return r->base + r->used - padded(bytes);
}

/* Integers are 1: a mask then hides nothing. */
static void fill_with_ones(const pc_timer *t, char *address, precast_dtype dtype, int64_t bytes) {
    uint8_t ones[4096];
    for (size_t i = 0; i < sizeof ones / precast_dtype_size(dtype); i++)
        pc_store_scalar(dtype, ones, (int64_t)i, (pc_scalar){.i = 1});
    repeat_pattern(t, address, (size_t)bytes, ones, sizeof ones);
}

/* Bytes are mostly quantised operands. Wider integers may be counts or lengths. */
static bool may_be_random(precast_dtype dtype) {
    return pc_is_float(dtype) || dtype == PRECAST_INT8 || dtype == PRECAST_UINT8;
}

static bool is_among(const pc_tensor *tensor, pc_tensors list) {
    for (int i = 0; i < list.count; i++)
        if (list.items[i] == tensor)
            return true;
    return false;
}

static char *address_for(trial_run *run, placement where, int64_t bytes) {
    pc_timer *t = run->timer;
    for (const placement *known = t->placed.items; known < t->placed.items + t->placed.count; known++)
        if (known->tensor == where.tensor && known->is_written == where.is_written && known->stride == where.stride)
            return known->address;
    if (where.is_written || !may_be_random(where.tensor->dtype)) {
        where.address = take(run, &t->writes, bytes);
        if (run->fits && !where.is_written && bytes)
            fill_with_ones(t, where.address, where.tensor->dtype, bytes);
    } else {
        where.address = take(run, &t->reads, bytes + (int64_t)where.stride * (run->trial->repeats - 1));
    }
    PC_PUSH(t->arena, t->placed, where);
    return where.address;
}

/* In a model each weight comes from memory once. So where a trial's own are cold, those that it prefetches are not. */
static void place(trial_run *run, const pc_tensor *tensor, const pc_trial_tensors *tensors) {
    pc_timer *t = run->timer;
    for (int i = 0; i < run->placements.count; i++)
        if (run->placements.items[i].tensor == tensor)
            return;
    const bool is_cold = run->trial->cold && tensor->storage == PC_CONSTANT && may_be_random(tensor->dtype) &&
                         is_among(tensor, tensors->read);
    const int64_t bytes = bytes_of(t->plan, tensor, run->trial->symbols);
    placement where = {tensor, is_among(tensor, tensors->written), is_cold ? padded(bytes) : 0};
    t->addresses[tensor->id] = where.address = address_for(run, where, bytes);
    PC_PUSH(t->arena, run->placements, where);
}

static const pc_executable *code_for(pc_timer *t, const pc_launch *launch) {
    const pc_kernel *kernel = launch->kernel;
    const pc_executable *known = kernel ? pc_table_get(&t->loaded, &kernel->key, sizeof kernel->key) : NULL;
    if (known)
        return known;
    PC_PUSH(t->arena, t->codes, NULL);
    pc_executable **code = &t->codes.items[t->codes.count - 1];
    pc_check(kernel ? t->device->load_kernel(t->device, kernel, code)
                    : t->device->plan_library(t->device, launch, code));
    if (kernel)
        pc_table_put(&t->loaded, &kernel->key, sizeof kernel->key, *code);
    return *code;
}

static void bind(trial_run *run, entrant *e, const pc_trial_tensors *tensors) {
    pc_timer *t = run->timer;
    const pc_tactic *tactic = e->tactic;
    const pc_scalar *symbols = run->trial->symbols;
    run->declined |= tactic->launches.count > MOST_LAUNCHES;
    for (int i = 0; i < tactic->launches.count && run->fits && !run->declined; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        for (int j = 0; j < launch->args.count; j++)
            if (launch->args.items[j].tensor)
                place(run, launch->args.items[j].tensor, tensors);
        e->codes[i] = code_for(t, launch);
        run->declined |= !e->codes[i];
    }
    pc_slots_add(&e->slots, tactic);
    int64_t counter_bytes = 4 * pc_tactic_counters(tactic, symbols);
    const pc_arg **maps = PC_ARRAY(t->arena, const pc_arg *, pc_tactic_maps(tactic, NULL));
    const int map_count = pc_tactic_maps(tactic, maps), first_map = pc_first_map_slot(&e->slots);
    const int slot_count = first_map + map_count * PC_MAP_SLOTS;
    e->binding = (pc_binding){.tensors = t->addresses, .symbols = symbols, .slots = &e->slots, .maps = maps};
    e->binding.block = take(run, &t->writes, 8 * (int64_t)slot_count);
    e->binding.workspace = take(run, &t->writes, pc_tactic_workspace(tactic, symbols));
    e->binding.counters = take(run, &t->writes, counter_bytes);
    e->binding.fault = (int32_t *)take(run, &t->writes, 2 * sizeof(int32_t));
    if (!run->fits || run->declined)
        return;
    pc_scalar *values = PC_ARRAY(t->arena, pc_scalar, slot_count);
    pc_slots_fill(&e->binding, values);
    for (int i = 0; i < map_count; i++)
        pc_check(t->device->encode_map(t->device, maps[i], t->addresses[maps[i]->tensor->id], symbols,
                                       &values[first_map + i * PC_MAP_SLOTS]));
    if (slot_count)
        pc_check(t->device->write_block(t->device, t->stream, e->binding.block, values, slot_count));
    if (counter_bytes)
        pc_check(t->device->zero(t->device, t->stream, e->binding.counters, (size_t)counter_bytes));
}

static pc_status launch_entrant(const pc_timer *t, const entrant *e, bool *after_kernel) {
    for (int i = 0; i < e->tactic->launches.count; i++) {
        const pc_launch *launch = &e->tactic->launches.items[i];
        if (pc_launch_is_empty(launch, e->binding.symbols))
            continue;
        PC_TRY(t->device->launch(t->device, t->stream, launch, e->codes[i], &e->binding, *after_kernel));
        *after_kernel = launch->kernel != NULL;
    }
    return NULL;
}

static pc_status launch_repeats(void *user) {
    const trial_run *run = user;
    pc_timer *t = run->timer;
    bool after_kernel = false;
    for (int repeat = 0; repeat < run->trial->repeats; repeat++) {
        for (int i = 0; i < run->placements.count; i++) {
            const placement *where = &run->placements.items[i];
            t->addresses[where->tensor->id] = where->address + (size_t)repeat * where->stride;
        }
        for (int i = 0; i < run->trial->count; i++)
            PC_TRY(launch_entrant(t, &run->entrants[i], &after_kernel));
    }
    return NULL;
}

/* ---- A race ---- */

static void warm_up(trial_run *run, lane *l) {
    pc_timer *t = run->timer;
    for (int i = 0; i < PC_COUNT(l->events); i++)
        if (!l->events[i])
            pc_check(t->device->create_event(t->device, true, &l->events[i]));
    pc_check(t->device->record(t->device, t->stream, launch_repeats, run, &l->recording));
    pc_check(t->device->replay(t->device, t->stream, l->recording));
}

/* The fill keeps the device busy while the host enqueues the graph, and, if it is long enough, empties the cache. */
static void take_sample(const pc_timer *t, const lane *l, int sample, bool cold) {
    pc_device *device = t->device;
    const size_t spare = t->writes.size - t->writes.used;
    const size_t fill = PC_MIN(spare, cold ? 3 * device->cache_bytes / 2 : device->cache_bytes / 4);
    if (fill)
        pc_check(device->zero(device, t->stream, t->writes.base + t->writes.used, fill));
    pc_check(device->mark(device, t->stream, l->events[2 * sample]));
    pc_check(device->replay(device, t->stream, l->recording));
    pc_check(device->mark(device, t->stream, l->events[2 * sample + 1]));
}

/* Not the least, which would favour whoever ran just before the clock fell. */
static double median_time(const pc_timer *t, const lane *l) {
    double times[SAMPLES];
    _Static_assert(SAMPLES == 3, "this is the median of three");
    for (int i = 0; i < SAMPLES; i++)
        pc_check(t->device->elapsed(t->device, l->events[2 * i], l->events[2 * i + 1], &times[i]));
    return fmax(fmin(times[0], times[1]), fmin(fmax(times[0], times[1]), times[2]));
}

static void race(pc_timer *t, pc_rival *rivals, trial_run *runs, int count) {
    for (int i = 0; i < count; i++)
        if (!runs[i].declined)
            warm_up(&runs[i], &t->lanes[i]);
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int turn = 0; turn < count; turn++) {
            /* Each round starts elsewhere, so that a drift reaches all alike. */
            const int i = (turn + sample * count / SAMPLES) % count;
            if (!runs[i].declined)
                take_sample(t, &t->lanes[i], sample, rivals[i].trial.cold);
        }
    }
    pc_check(t->device->wait(t->device, t->stream));
    for (int i = 0; i < count; i++)
        if (!runs[i].declined)
            rivals[i].nanoseconds = (int64_t)(1e3 * median_time(t, &t->lanes[i]) / rivals[i].trial.repeats);
    destroy_recordings(t);
}

/* False if they do not all fit the memory. */
static bool line_up(pc_timer *t, pc_rival *rivals, trial_run *runs, int count) {
    t->reads.used = t->writes.used = 0;
    t->placed.count = 0;
    for (int i = 0; i < count; i++) {
        const pc_trial *trial = &rivals[i].trial;
        rivals[i].nanoseconds = PC_UNTIMED;
        runs[i] = (trial_run){.timer = t, .trial = trial, .fits = true};
        for (int j = 0; j < trial->count; j++) {
            runs[i].entrants[j] = (entrant){trial->tactics[j], .slots.positions.arena = t->arena};
            bind(&runs[i], &runs[i].entrants[j], &rivals[i].tensors);
        }
        if (!runs[i].fits)
            return false;
    }
    return true;
}

void pc_time_rivals(pc_timer *timer, pc_rival *rivals, int count) {
    trial_run runs[MOST_RIVALS];
    if (count <= MOST_RIVALS && line_up(timer, rivals, runs, count)) {
        race(timer, rivals, runs, count);
    } else if (count > 1) {
        pc_time_rivals(timer, rivals, count / 2);
        pc_time_rivals(timer, rivals + count / 2, count - count / 2);
    } else if (rivals->trial.cold && rivals->trial.repeats > 1) {
        rivals->trial.repeats /= 2;
        pc_time_rivals(timer, rivals, 1);
    }
}
