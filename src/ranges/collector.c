#include "ranges/collector.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/lock.h"
#include "base/log.h"
#include "base/threads.h"
#include "ranges/range_text.h"

/* Writing takes no more than this share of one core. */
static const double WRITING_SHARE = 0.01;

/* A key is a row of numbers. A request's is REQUEST and then, for each input, ABSENT or its shape and its
 * values, each as a count and that many numbers. A count's is the plan, the symbol and the value. */
enum { REQUEST = -1, ABSENT = -1, COUNT_KEY = 3, KEY_PER_INPUT = 2 + PRECAST_MAX_RANK + PC_RANGE_VALUES };

typedef struct tally_entry {
    const int64_t *key;
    int64_t seen;
} tally_entry;

/* What has been seen since the last write. */
typedef struct tally {
    pc_arena arena;
    pc_table by_key;
    PC_VEC(tally_entry *) entries;
} tally;

/* The symbols that every run of a plan defines. */
typedef struct plan_symbols {
    pc_ints counted;
    pc_expr (*elements)[PC_RANGE_VALUES]; /* by input: those that are its elements, or NULL */
} plan_symbols;

struct pc_collector {
    const pc_program *program;
    const char *path;
    precast_ranges_format format;
    int log_level;
    plan_symbols *symbols; /* by plan */
    pc_collector *next;

    pthread_mutex_t writing; /* taken before `mutex` */
    bool warned;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    tally *pending; /* NULL if there is nothing to write */
    int64_t *key;
    bool has_thread, stopping;
    pthread_t thread;
};

/* An input so named is an inner tensor of a larger model, numbered within one of its parts. The parts share a
 * file, in which the name would stand for several tensors. */
static const char INNER_PREFIX[] = "precast/";

static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static pc_collector *registry;

/* How many values of an input are recorded. */
static int value_count(const precast_port *port, const precast_tensor *input) {
    int64_t count = input->rank ? input->shape[0] : 1;
    bool integers = input->dtype == PRECAST_INT32 || input->dtype == PRECAST_INT64;
    bool fixed_size = port->rank == 0 || (port->rank == 1 && port->shape[0] >= 0);
    return integers && fixed_size && input->rank <= 1 && count <= PC_RANGE_VALUES ? (int)count : 0;
}

pc_numbers pc_shape_input_values(const precast_port *port, const precast_tensor *input) {
    pc_numbers values = {0};
    int count = input->device == PRECAST_HOST && input->data ? value_count(port, input) : 0;
    for (; values.count < count; values.count++)
        values.items[values.count] = pc_load_scalar(input->dtype, input->data, values.count).i;
    return values;
}

static void free_tally(tally *t) {
    if (t)
        pc_arena_free(&t->arena);
    pc_free(t);
}

/* ---- Writing ---- */

static const int64_t *unpack(const int64_t *key, pc_numbers *numbers) {
    numbers->count = (int)*key++;
    memcpy(numbers->items, key, (size_t)numbers->count * sizeof *key);
    return key + numbers->count;
}

static void add_request(pc_arena *arena, const pc_ports *inputs, pc_ranges *ranges, const tally_entry *entry) {
    pc_request request = {.seen = entry->seen};
    const int64_t *key = entry->key + 1;
    for (int i = 0; i < inputs->count; i++) {
        if (*key == ABSENT) {
            key++;
            continue;
        }
        pc_request_input input = {inputs->items[i].name};
        key = unpack(unpack(key, &input.shape), &input.values);
        if (!strncmp(input.name, INNER_PREFIX, strlen(INNER_PREFIX)))
            continue;
        PC_PUSH(arena, request.inputs, input);
        pc_tensor_range seen = {input.name,
                                {true, input.shape, input.shape, input.shape},
                                {input.values.count > 0, input.values, input.values, input.values}};
        pc_tensor_range *range = pc_ranges_add_tensor(arena, ranges, &seen);
        for (int axis = 0; axis < input.shape.count; axis++)
            pc_histogram_add(arena, &range->axes[axis], input.shape.items[axis], entry->seen);
    }
    PC_PUSH(arena, ranges->requests, request);
    ranges->runs += entry->seen;
}

static void add_count(pc_arena *arena, const pc_program *program, pc_ranges *ranges, const tally_entry *entry) {
    const char *name = program->plans.items[entry->key[0]]->symbols.items[entry->key[1]].name;
    int64_t value = entry->key[2];
    pc_count_range count = {name, value, value, value, {&(pc_bin){value, entry->seen}, 1, 1}};
    pc_ranges_add_count(arena, ranges, &count);
}

typedef struct writing {
    const pc_collector *collector;
    const tally *tally; /* may be NULL */
} writing;

static void merge_into_file(pc_arena *arena, void *user) {
    const pc_collector *collector = ((writing *)user)->collector;
    const tally *t = ((writing *)user)->tally;
    pc_ranges fresh = {0};
    for (int i = 0; t && i < t->entries.count; i++) {
        if (t->entries.items[i]->key[0] == REQUEST)
            add_request(arena, &collector->program->inputs, &fresh, t->entries.items[i]);
        else
            add_count(arena, collector->program, &fresh, t->entries.items[i]);
    }
    pc_lock(arena, &(pc_lock_request){.path = collector->path});
    pc_ranges *ranges = pc_ranges_read(arena, collector->path);
    pc_ranges_merge(arena, ranges, &fresh);
    pc_bytes text = pc_ranges_print(arena, ranges, collector->format);
    pc_check(pc_write_file(collector->path, &text, 1, 0644, true));
}

static void flush(pc_collector *collector) {
    pthread_mutex_lock(&collector->writing);
    pthread_mutex_lock(&collector->mutex);
    tally *t = collector->pending;
    collector->pending = NULL;
    pthread_mutex_unlock(&collector->mutex);
    pc_status status = t ? pc_with_arena(merge_into_file, &(writing){collector, t}) : NULL;
    bool warn = status && !collector->warned;
    collector->warned |= warn;
    free_tally(t);
    pthread_mutex_unlock(&collector->writing);
    if (warn)
        pc_log(collector->log_level, PRECAST_LOG_WARNING, "record_ranges: %s", precast_status_message(status));
    precast_status_free(status);
}

static void *write_while_running(void *user) {
    pc_collector *collector = user;
    pthread_mutex_lock(&collector->mutex);
    while (!collector->stopping) {
        if (!collector->pending) {
            pthread_cond_wait(&collector->changed, &collector->mutex);
            continue;
        }
        pthread_mutex_unlock(&collector->mutex);
        double start = pc_seconds();
        flush(collector);
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += 1 + (time_t)PC_MIN((pc_seconds() - start) / WRITING_SHARE, 9);
        pthread_mutex_lock(&collector->mutex);
        while (!collector->stopping && pthread_cond_timedwait(&collector->changed, &collector->mutex, &until) == 0) {
        }
    }
    pthread_mutex_unlock(&collector->mutex);
    return NULL;
}

/* ---- Counting ---- */

static void count_key(tally *t, const int64_t *key, size_t length) {
    tally_entry *entry = pc_table_get(&t->by_key, key, length * sizeof *key);
    if (!entry) {
        entry = PC_NEW(&t->arena, tally_entry);
        entry->key = pc_copy(&t->arena, key, length * sizeof *key);
        PC_PUSH(&t->arena, t->entries, entry);
        entry->seen = 1;
        pc_table_put(&t->by_key, key, length * sizeof *key, entry);
    } else {
        entry->seen++;
    }
}

static int64_t *pack(int64_t *key, int count, const int64_t *numbers) {
    *key++ = count;
    for (int i = 0; i < count; i++)
        *key++ = numbers[i];
    return key;
}

typedef struct observation {
    pc_collector *collector;
    const precast_tensor *inputs;
    const pc_plan *plan;
    const pc_scalar *symbols;
} observation;

/* Those of an input on the device are known if the run has fetched them all. */
static pc_numbers values_of(const observation *run, const plan_symbols *symbols, int index) {
    const precast_port *port = &run->collector->program->inputs.items[index];
    const precast_tensor *input = &run->inputs[index];
    if (input->device == PRECAST_HOST)
        return pc_shape_input_values(port, input);
    pc_numbers values = {value_count(port, input)};
    for (int i = 0; i < values.count; i++) {
        if (!symbols->elements[index][i])
            return (pc_numbers){0};
        values.items[i] = run->symbols[symbols->elements[index][i]->value.i].i;
    }
    return values;
}

static void count_run(void *user) {
    const observation *run = user;
    pc_collector *collector = run->collector;
    const pc_program *program = collector->program;
    int plan = 0;
    while (plan < program->plans.count - 1 && program->plans.items[plan] != run->plan)
        plan++;
    const plan_symbols *symbols = &collector->symbols[plan];
    int64_t *end = collector->key;
    *end++ = REQUEST;
    for (int i = 0; i < program->inputs.count; i++) {
        const precast_tensor *input = &run->inputs[i];
        if (input->dtype == PRECAST_UNDEFINED || program->inputs.items[i].rank < 0) {
            *end++ = ABSENT;
            continue;
        }
        pc_numbers values = values_of(run, symbols, i);
        end = pack(pack(end, input->rank, input->shape), values.count, values.items);
    }
    count_key(collector->pending, collector->key, (size_t)(end - collector->key));
    for (int i = 0; i < symbols->counted.count; i++) {
        int symbol = symbols->counted.items[i];
        count_key(collector->pending, (int64_t[]){plan, symbol, run->symbols[symbol].i}, COUNT_KEY);
    }
}

/* Short of memory, a run goes unrecorded. */
void pc_collector_add(pc_collector *collector, const precast_tensor *inputs, const pc_plan *plan,
                      const pc_scalar *symbols) {
    pthread_mutex_lock(&collector->mutex);
    if (!collector->pending) {
        collector->pending = pc_calloc(1, sizeof(tally));
        pthread_cond_signal(&collector->changed);
    }
    if (collector->pending) {
        collector->pending->by_key.arena = &collector->pending->arena;
        precast_status_free(pc_catch(count_run, &(observation){collector, inputs, plan, symbols}));
    }
    /* If the thread cannot start, the next run tries again, and the end writes what there is. */
    if (!collector->has_thread)
        collector->has_thread = pc_start_thread(&collector->thread, write_while_running, collector);
    pthread_mutex_unlock(&collector->mutex);
}

/* ---- Forks and exits ---- */

static void before_fork(void) {
    pthread_mutex_lock(&registry_mutex);
    for (pc_collector *collector = registry; collector; collector = collector->next) {
        pthread_mutex_lock(&collector->writing);
        pthread_mutex_lock(&collector->mutex);
    }
}

static void after_fork(void) {
    for (pc_collector *collector = registry; collector; collector = collector->next) {
        pthread_mutex_unlock(&collector->mutex);
        pthread_mutex_unlock(&collector->writing);
    }
    pthread_mutex_unlock(&registry_mutex);
}

/* The parent writes what was pending, and keeps its thread. */
static void after_fork_in_child(void) {
    for (pc_collector *collector = registry; collector; collector = collector->next) {
        free_tally(collector->pending);
        collector->pending = NULL;
        collector->has_thread = false;
        pthread_cond_init(&collector->changed, NULL);
    }
    after_fork();
}

static void flush_all(void) {
    pthread_mutex_lock(&registry_mutex);
    for (pc_collector *collector = registry; collector; collector = collector->next)
        flush(collector);
    pthread_mutex_unlock(&registry_mutex);
}

static void watch_process(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
    (void)atexit(flush_all);
}

/* ---- Life ---- */

static void destroy(void *resource) {
    pc_collector *collector = resource;
    pthread_mutex_lock(&collector->mutex);
    collector->stopping = true;
    pthread_cond_signal(&collector->changed);
    pthread_mutex_unlock(&collector->mutex);
    if (collector->has_thread)
        pthread_join(collector->thread, NULL);
    flush(collector);
    pthread_mutex_lock(&registry_mutex);
    pc_collector **link = &registry;
    while (*link != collector)
        link = &(*link)->next;
    *link = collector->next;
    pthread_mutex_unlock(&registry_mutex);
    pthread_cond_destroy(&collector->changed);
}

static void note_element(plan_symbols *found, const pc_plan *plan, const pc_step *fetch, int position) {
    int offset = fetch->fetch.offsets.items[position];
    for (int input = 0; input < plan->inputs.count && offset < PC_RANGE_VALUES; input++)
        if (plan->inputs.items[input] == fetch->inputs.items[position])
            found->elements[input][offset] = fetch->symbols.items[position];
}

static plan_symbols find_symbols(pc_arena *arena, const pc_plan *plan) {
    plan_symbols found = {.elements = pc_alloc(arena, (size_t)plan->inputs.count, sizeof *found.elements)};
    for (int i = 0; i < plan->main.steps.count; i++) {
        const pc_step *step = plan->main.steps.items[i];
        for (int j = 0; j < step->symbols.count; j++) {
            if (step->symbols.items[j]->type != PC_INT)
                continue;
            PC_PUSH(arena, found.counted, (int)step->symbols.items[j]->value.i);
            if (step->kind == PC_STEP_FETCH)
                note_element(&found, plan, step, j);
        }
    }
    return found;
}

/* The process may change its folder later. */
static const char *resolve(pc_arena *arena, const char *path) {
    char *resolved = realpath(path, NULL);
    if (!resolved)
        return pc_format(arena, "%s", path);
    pc_defer(arena, free, resolved);
    return resolved;
}

pc_collector *pc_collector_create(pc_arena *arena, const pc_program *program, const char *path, int log_level) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pc_collector *collector = PC_NEW(arena, pc_collector);
    *collector = (pc_collector){.program = program,
                                .path = resolve(arena, path),
                                .format = pc_matches("*.pbtxt", path) ? PRECAST_RANGES_PADDLE : PRECAST_RANGES_JSON,
                                .log_level = log_level,
                                .symbols = PC_ARRAY(arena, plan_symbols, program->plans.count),
                                .key = PC_ARRAY(arena, int64_t, 1 + (size_t)program->inputs.count * KEY_PER_INPUT),
                                .writing = PTHREAD_MUTEX_INITIALIZER,
                                .mutex = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < program->plans.count; i++)
        collector->symbols[i] = find_symbols(arena, program->plans.items[i]);
    pc_check(pc_annotate(pc_with_arena(merge_into_file, &(writing){collector}), "record_ranges"));
    collector->path = resolve(arena, path);

    pthread_once(&once, watch_process);
    pthread_mutex_lock(&registry_mutex);
    collector->next = registry;
    registry = collector;
    pthread_mutex_unlock(&registry_mutex);
    pc_defer(arena, destroy, collector);
    return collector;
}
