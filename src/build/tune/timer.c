#include "build/tune/timer.h"

enum { SAMPLES = 3, ALIGNMENT = 1024, PATTERN_BYTES = 1 << 20, MOST_LAUNCHES = 8 };

/* Scratch memory that is handed out from its start for each trial. */
typedef struct region {
    char *base;
    size_t size, used;
} region;

struct pc_timer {
    pc_arena *arena;
    pc_device *device;
    const pc_plan *plan;
    pc_stream *stream;
    pc_event *events[2 * SAMPLES];
    region reads;  /* random floats, which nothing overwrites */
    region writes; /* outputs, integers, the block, the workspace and counters */
    void **addresses;
    pc_table loaded; /* pc_executable by kernel key */
    PC_VEC(pc_executable *) codes;
    pc_recording *recording;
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

static void free_timer(void *resource) {
    pc_timer *t = resource;
    pc_device *device = t->device;
    if (t->stream)
        precast_status_free(device->wait(device, t->stream));
    if (t->recording)
        device->destroy_recording(device, t->recording);
    for (int i = 0; i < t->codes.count; i++)
        if (t->codes.items[i])
            device->unload(device, t->codes.items[i]);
    for (int i = 0; i < PC_COUNT(t->events) && t->events[i]; i++)
        device->destroy_event(device, t->events[i]);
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
    for (int i = 0; i < PC_COUNT(t->events); i++)
        pc_check(device->create_event(device, true, &t->events[i]));
    allocate_region(t, &t->reads);
    allocate_region(t, &t->writes);
    fill_with_floats(t, &t->reads);
    return t;
}

/* ---- One trial ---- */

typedef struct placement {
    const pc_tensor *tensor;
    char *address;
    size_t stride; /* between the copies that successive repeats use; 0 if they share one */
} placement;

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
    PC_VEC(placement) placements;
    entrant entrants[PC_MOST_IN_A_TRIAL];
    bool fits;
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

/* In a model each weight comes from memory once. So where a trial's own are cold, those that it prefetches are not. */
static void place(trial_run *run, const pc_tensor *tensor, const pc_trial_tensors *tensors) {
    pc_timer *t = run->timer;
    for (int i = 0; i < run->placements.count; i++)
        if (run->placements.items[i].tensor == tensor)
            return;
    const bool is_written = is_among(tensor, tensors->written);
    const bool is_cold = run->trial->cold && tensor->storage == PC_CONSTANT && is_among(tensor, tensors->read);
    int64_t bytes = bytes_of(t->plan, tensor, run->trial->symbols);
    placement where = {.tensor = tensor};
    if (is_written || !may_be_random(tensor->dtype)) {
        where.address = take(run, &t->writes, bytes);
        if (run->fits && !is_written && bytes)
            fill_with_ones(t, where.address, tensor->dtype, bytes);
    } else {
        where.stride = is_cold ? padded(bytes) : 0;
        where.address = take(run, &t->reads, bytes + (int64_t)where.stride * (run->trial->repeats - 1));
    }
    t->addresses[tensor->id] = where.address;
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
    run->fits &= tactic->launches.count <= MOST_LAUNCHES;
    for (int i = 0; i < tactic->launches.count && run->fits; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        for (int j = 0; j < launch->args.count; j++)
            if (launch->args.items[j].tensor)
                place(run, launch->args.items[j].tensor, tensors);
        e->codes[i] = code_for(t, launch);
        run->fits &= e->codes[i] != NULL;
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
    if (!run->fits)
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

/* The fill before each sample keeps the device busy while the host enqueues the graph, and, if it is
 * long enough, empties the cache. */
static double least_time(trial_run *run) {
    pc_timer *t = run->timer;
    pc_device *device = t->device;
    size_t spare = t->writes.size - t->writes.used;
    size_t fill = PC_MIN(spare, run->trial->cold ? 3 * device->cache_bytes / 2 : device->cache_bytes / 4);
    pc_check(device->replay(device, t->stream, t->recording));
    for (int i = 0; i < SAMPLES; i++) {
        if (fill)
            pc_check(device->zero(device, t->stream, t->writes.base + t->writes.used, fill));
        pc_check(device->mark(device, t->stream, t->events[2 * i]));
        pc_check(device->replay(device, t->stream, t->recording));
        pc_check(device->mark(device, t->stream, t->events[2 * i + 1]));
    }
    pc_check(device->wait(device, t->stream));
    double least = 0;
    for (int i = 0; i < SAMPLES; i++) {
        double microseconds = 0;
        pc_check(device->elapsed(device, t->events[2 * i], t->events[2 * i + 1], &microseconds));
        least = i ? PC_MIN(least, microseconds) : microseconds;
    }
    return least;
}

int64_t pc_time_trial(pc_timer *timer, const pc_trial *trial, const pc_trial_tensors *tensors) {
    pc_device *device = timer->device;
    trial_run run = {.timer = timer, .trial = trial, .fits = true};
    timer->reads.used = timer->writes.used = 0;
    for (int i = 0; i < trial->count; i++) {
        run.entrants[i] = (entrant){trial->tactics[i], .slots.positions.arena = timer->arena};
        bind(&run, &run.entrants[i], tensors);
    }
    if (!run.fits) {
        pc_trial shorter = *trial;
        shorter.repeats /= 2;
        return trial->cold && shorter.repeats ? pc_time_trial(timer, &shorter, tensors) : PC_UNTIMED;
    }
    pc_check(device->record(device, timer->stream, launch_repeats, &run, &timer->recording));
    double microseconds = least_time(&run);
    device->destroy_recording(device, timer->recording);
    timer->recording = NULL;
    return (int64_t)(1e3 * microseconds / trial->repeats);
}
