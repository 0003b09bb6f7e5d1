#include "run/memory.h"

#include "ir/value.h"

#define SMALLEST_BUFFER 512
#define SIZE_CLASSES 128  /* two for each power of two */
#define LONGEST_SEARCH 64 /* in a list of idle buffers */
#define MOST_RETURNED 256 /* idle buffers of one class beyond which a returned one is freed */
#define MOST_PIECES 128   /* mapped parts of an arena */

typedef struct idle_list {
    pc_buffer *first; /* oldest first */
    int count;
} idle_list;

typedef struct region {
    char *base;
    size_t size, reserved;
    size_t pieces[MOST_PIECES];
    int piece_count;
    bool pinned;
} region;

struct pc_memory {
    pc_device *device;
    pc_stats *stats;
    size_t limit, used;
    pc_budget *late; /* what this run's late steps hold; NULL before the first, and with no limit */
    uint64_t serial;
    idle_list idle[PC_HEAPS][SIZE_CLASSES];
    pc_buffer *pinned;
    region arenas[2]; /* by place */

    /* What other threads touch, even after the context is gone. */
    atomic_int references;         /* the context's, and one for each lent buffer */
    _Atomic(pc_buffer *) returned; /* a stack; `&closed` once the context is gone */
};

static pc_buffer closed;

/* ---- Accounting ---- */

static bool counts(const pc_memory *memory, pc_heap heap) {
    return heap == (memory->device ? PC_HEAP_DEVICE : PC_HEAP_HOST);
}

static void account(pc_memory *memory, pc_heap heap, int64_t change) {
    if (counts(memory, heap)) {
        memory->used += (size_t)change;
        atomic_fetch_add_explicit(&memory->stats->working_bytes, change, memory_order_relaxed);
    }
}

/* Late steps work on the host, so on the CPU they share the limit with the rest. */
static size_t in_use(const pc_memory *memory) {
    return memory->used + (memory->device ? 0 : pc_budget_held(memory->late));
}

static bool fits(const pc_memory *memory, pc_heap heap, size_t size) {
    return !memory->limit || !counts(memory, heap) || in_use(memory) + size <= memory->limit;
}

static pc_status check_limit(const pc_memory *memory, pc_heap heap, size_t size) {
    if (fits(memory, heap, size))
        return NULL;
    return pc_error(PRECAST_OUT_OF_MEMORY,
                    "the request needs at least %zu bytes of working memory, and memory_limit is %zu",
                    in_use(memory) + size, memory->limit);
}

pc_status pc_memory_late_budget(pc_memory *memory, pc_budget **budget) {
    if (memory->limit && !memory->late)
        PC_TRY(pc_budget_open(0, &memory->late));
    if (memory->late)
        pc_budget_set_limit(memory->late, memory->limit - (memory->device ? 0 : PC_MIN(memory->used, memory->limit)));
    *budget = memory->late;
    return NULL;
}

pc_status pc_memory_explain_late(const pc_memory *memory, pc_status failure) {
    size_t wanted = pc_budget_wanted(memory->late);
    if (!wanted || precast_status_code(failure) != PRECAST_OUT_OF_MEMORY)
        return failure;
    precast_status_free(failure);
    return pc_error(PRECAST_OUT_OF_MEMORY, "late nodes need at least %zu bytes on the host, and memory_limit is %zu",
                    wanted + (memory->device ? 0 : memory->used), memory->limit);
}

static pc_memory_kind kind_of(pc_heap heap) {
    return heap == PC_HEAP_PINNED ? PC_MEMORY_PINNED : PC_MEMORY_DEVICE;
}

static pc_status allocate(pc_memory *memory, pc_heap heap, size_t size, void **data) {
    PC_TRY(check_limit(memory, heap, size));
    if (heap != PC_HEAP_HOST) {
        PC_TRY(memory->device->allocate(memory->device, kind_of(heap), size, data));
    } else {
        *data = pc_malloc_aligned(size);
        if (!*data)
            return pc_error(PRECAST_OUT_OF_MEMORY, "out of memory: the host has no room for %zu bytes", size);
    }
    account(memory, heap, (int64_t)size);
    return NULL;
}

static void free_data(pc_device *device, pc_heap heap, void *data) {
    if (heap == PC_HEAP_HOST)
        pc_free(data);
    else
        device->release(device, kind_of(heap), data);
}

static void free_buffer(pc_buffer *buffer) {
    free_data(buffer->memory->device, buffer->heap, buffer->data);
    pc_free(buffer);
}

static void free_buffers(pc_buffer *buffer) {
    while (buffer) {
        pc_buffer *next = buffer->next;
        account(buffer->memory, buffer->heap, -(int64_t)buffer->size);
        free_buffer(buffer);
        buffer = next;
    }
}

/* ---- Buffers ---- */

/* Classes hold 3 and 4 times a power of two. */
static int size_class(size_t size, size_t *rounded) {
    size_t below = PC_MAX(size, SMALLEST_BUFFER) - 1;
    int shift = 62 - __builtin_clzll(below);
    *rounded = ((below >> shift) + 1) << shift;
    return 2 * shift + (int)(below >> shift & 1);
}

pc_status pc_buffer_acquire(pc_memory *memory, pc_heap heap, size_t size, pc_buffer **buffer) {
    if (size > SIZE_MAX / 4)
        return pc_error(PRECAST_OUT_OF_MEMORY, "the request needs more memory than any machine has");
    size_t rounded = 0;
    int index = size_class(size, &rounded);
    idle_list *list = &memory->idle[heap][index];
    pc_buffer *found = list->first;
    if (found) {
        list->first = found->next;
        list->count--;
    } else {
        found = pc_malloc(sizeof *found);
        if (!found)
            return pc_out_of_memory();
        *found = (pc_buffer){
            .size = rounded, .heap = heap, .size_class = index, .serial = memory->serial++, .memory = memory};
        pc_status status = allocate(memory, heap, rounded, &found->data);
        if (status) {
            pc_free(found);
            return status;
        }
    }
    found->references = 1;
    *buffer = found;
    return NULL;
}

void pc_buffer_recycle(pc_buffer *buffer) {
    idle_list *list = &buffer->memory->idle[buffer->heap][buffer->size_class];
    pc_buffer **link = &list->first;
    for (int i = 0; i < LONGEST_SEARCH && *link && (*link)->serial < buffer->serial; i++)
        link = &(*link)->next;
    buffer->next = *link;
    *link = buffer;
    list->count++;
}

void pc_buffer_reclaim(pc_buffer *buffer) {
    if (!buffer || buffer->references++)
        return;
    idle_list *list = &buffer->memory->idle[buffer->heap][buffer->size_class];
    pc_buffer **link = &list->first;
    while (*link != buffer)
        link = &(*link)->next;
    *link = buffer->next;
    list->count--;
}

void pc_buffer_pin(pc_buffer *buffer) {
    buffer->references++;
    buffer->next = buffer->memory->pinned;
    buffer->memory->pinned = buffer;
}

/* ---- Loans ---- */

static void release_memory(pc_memory *memory) {
    if (atomic_fetch_sub(&memory->references, 1) == 1)
        pc_free(memory);
}

static void end_loan(void *owner) {
    pc_buffer *buffer = owner;
    pc_memory *memory = buffer->memory;
    pc_buffer *top = atomic_load(&memory->returned);
    do
        buffer->next = top;
    while (top != &closed && !atomic_compare_exchange_weak(&memory->returned, &top, buffer));
    if (top == &closed)
        free_buffer(buffer);
    release_memory(memory);
}

pc_status pc_buffer_lend(pc_buffer *buffer, const precast_tensor *tensor, precast_value **value) {
    atomic_fetch_add(&buffer->memory->references, 1);
    account(buffer->memory, buffer->heap, -(int64_t)buffer->size);
    return pc_value_wrap(tensor, end_loan, buffer, value);
}

static void take_back(pc_memory *memory, pc_buffer *buffer) {
    while (buffer) {
        pc_buffer *next = buffer->next;
        if (memory->idle[buffer->heap][buffer->size_class].count < MOST_RETURNED &&
            fits(memory, buffer->heap, buffer->size)) {
            account(memory, buffer->heap, (int64_t)buffer->size);
            pc_buffer_recycle(buffer);
        } else {
            free_buffer(buffer);
        }
        buffer = next;
    }
}

static void collect_returned(pc_memory *memory) {
    if (atomic_load_explicit(&memory->returned, memory_order_relaxed))
        take_back(memory, atomic_exchange(&memory->returned, NULL));
}

void pc_memory_collect(pc_memory *memory) {
    collect_returned(memory);
    pc_budget_close(memory->late);
    memory->late = NULL;
}

/* ---- Arenas ---- */

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

static void empty_arena(pc_memory *memory, pc_place place) {
    region *arena = &memory->arenas[place];
    account(memory, (pc_heap)place, -(int64_t)arena->size);
    while (arena->piece_count) {
        size_t piece = arena->pieces[--arena->piece_count];
        arena->size -= piece;
        memory->device->unmap(memory->device, arena->base + arena->size, piece);
    }
    if (!arena->reserved && arena->base) {
        free_data(memory->device, (pc_heap)place, arena->base);
        arena->base = NULL;
    }
    arena->size = 0;
}

static pc_status map_more(pc_memory *memory, size_t size) {
    pc_device *device = memory->device;
    region *arena = &memory->arenas[PC_ON_DEVICE];
    if (!arena->reserved) {
        size_t range = round_up(device->memory_bytes, device->page_bytes);
        void *base = NULL;
        PC_TRY(device->reserve(device, range, &base));
        arena->base = base;
        arena->reserved = range;
    }
    if (size <= arena->size)
        return NULL;
    size_t piece = round_up(size - arena->size, device->page_bytes);
    PC_TRY(check_limit(memory, PC_HEAP_DEVICE, piece));
    if (size > arena->reserved || arena->piece_count == MOST_PIECES)
        return pc_error(PRECAST_OUT_OF_MEMORY, "out of memory: the request needs %zu bytes, and the GPU has %zu", size,
                        device->memory_bytes);
    /* Growing by at least an eighth keeps the pieces few. */
    size_t generous = PC_MIN(round_up(arena->size / 8, device->page_bytes), arena->reserved - arena->size);
    if (generous > piece && fits(memory, PC_HEAP_DEVICE, generous))
        piece = generous;
    PC_TRY(device->map(device, arena->base + arena->size, piece));
    arena->pieces[arena->piece_count++] = piece;
    arena->size += piece;
    account(memory, PC_HEAP_DEVICE, (int64_t)piece);
    return NULL;
}

static pc_status grow_arena(pc_memory *memory, pc_place place, size_t size) {
    if (place == PC_ON_DEVICE && memory->device->page_bytes)
        return map_more(memory, size);
    empty_arena(memory, place);
    size = PC_MAX(size, SMALLEST_BUFFER);
    void *base = NULL;
    PC_TRY(allocate(memory, (pc_heap)place, size, &base));
    memory->arenas[place].base = base;
    memory->arenas[place].size = size;
    return NULL;
}

pc_status pc_memory_arena(pc_memory *memory, pc_place place, size_t size, char **base) {
    const region *arena = &memory->arenas[place];
    if (size > arena->size || !arena->base)
        PC_TRY(grow_arena(memory, place, size));
    *base = arena->base;
    return NULL;
}

void pc_memory_pin_arena(pc_memory *memory) {
    memory->arenas[PC_ON_DEVICE].pinned = true;
}

/* ---- The whole ---- */

pc_status pc_memory_create(pc_device *device, size_t limit, pc_stats *stats, pc_memory **memory) {
    *memory = pc_calloc(1, sizeof **memory);
    if (!*memory)
        return pc_out_of_memory();
    (*memory)->device = device;
    (*memory)->limit = limit;
    (*memory)->stats = stats;
    atomic_init(&(*memory)->references, 1);
    atomic_init(&(*memory)->returned, NULL);
    return NULL;
}

static void free_idle(pc_memory *memory) {
    for (int heap = 0; heap < PC_HEAPS; heap++)
        for (int i = 0; i < SIZE_CLASSES; i++) {
            free_buffers(memory->idle[heap][i].first);
            memory->idle[heap][i] = (idle_list){0};
        }
}

void pc_memory_trim(pc_memory *memory) {
    collect_returned(memory);
    free_idle(memory);
    empty_arena(memory, PC_ON_HOST);
    if (!memory->arenas[PC_ON_DEVICE].pinned)
        empty_arena(memory, PC_ON_DEVICE);
}

void pc_memory_free(pc_memory *memory) {
    if (!memory)
        return;
    take_back(memory, atomic_exchange(&memory->returned, &closed));
    free_idle(memory);
    free_buffers(memory->pinned);
    pc_budget_close(memory->late);
    empty_arena(memory, PC_ON_HOST);
    empty_arena(memory, PC_ON_DEVICE);
    const region *arena = &memory->arenas[PC_ON_DEVICE];
    if (arena->reserved)
        memory->device->unreserve(memory->device, arena->base, arena->reserved);
    release_memory(memory);
}
