#include "base/memory.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fault.h"
#include "base/text.h"

#if defined(__SANITIZE_ADDRESS__)
#define POISONS 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define POISONS 1
#endif
#endif

/* Under AddressSanitizer the free part of a chunk, and a gap after each allocation, are poisoned. */
#ifdef POISONS
#include <sanitizer/asan_interface.h>
enum { GAP = 16 };
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
enum { GAP = 0 };
#endif

enum { FIRST_CHUNK = 8 << 10, LATER_CHUNK = 64 << 10, OWN_CHUNK_FROM = 4 << 10, LINE = 64 };

/* Anything larger is a damaged size, on which a sanitizer's allocator would abort. */
static const size_t LARGEST_ALLOCATION = (size_t)1 << 39;

static bool refused(size_t size) {
    return size > LARGEST_ALLOCATION || pc_fault_strikes(PC_FAULT_ALLOCATION);
}

void *pc_malloc(size_t size) {
    return refused(size) ? NULL : malloc(size ? size : 1);
}

void *pc_calloc(size_t count, size_t size) {
    size_t total;
    if (__builtin_mul_overflow(count, size, &total) || refused(total))
        return NULL;
    return calloc(total ? total : 1, 1);
}

void *pc_malloc_aligned(size_t size) {
    void *memory = NULL;
    return refused(size) || posix_memalign(&memory, LINE, size ? size : 1) ? NULL : memory;
}

void *pc_malloc_streamed(size_t size) {
    const size_t page = (size_t)2 << 20;
    void *memory = NULL;
    if (size < page)
        return pc_malloc_aligned(size);
    if (refused(size) || posix_memalign(&memory, page, size))
        return NULL;
    madvise(memory, size / page * page, MADV_HUGEPAGE);
    return memory;
}

char *pc_strdup(const char *text) {
    size_t size = strlen(text) + 1;
    char *copy = pc_malloc(size);
    return copy ? memcpy(copy, text, size) : NULL;
}

void pc_free(void *memory) {
    free(memory);
}

void precast_free(void *text) {
    pc_free(text);
}

/* ---- Arenas ---- */

struct pc_chunk {
    struct pc_chunk *next;
};

struct pc_cleanup {
    struct pc_cleanup *next;
    void (*run)(void *resource);
    void *resource;
};

void pc_arena_free(pc_arena *arena) {
    /* The arena itself may live in one of its chunks. */
    pc_arena old = *arena;
    *arena = (pc_arena){0};
    for (struct pc_cleanup *cleanup = old.cleanups; cleanup; cleanup = cleanup->next)
        cleanup->run(cleanup->resource);
    while (old.chunks) {
        struct pc_chunk *chunk = old.chunks;
        old.chunks = chunk->next;
        pc_free(chunk);
    }
    pc_budget_give(old.budget, old.taken);
}

static char *add_chunk(pc_arena *arena, size_t size) {
    if (!pc_budget_take(arena->budget, size))
        return NULL;
    arena->taken += arena->budget ? size : 0;
    struct pc_chunk *chunk = size > LARGEST_ALLOCATION ? NULL : pc_calloc(1, sizeof *chunk + LINE + size);
    if (!chunk)
        return NULL;
    chunk->next = arena->chunks;
    arena->chunks = chunk;
    char *start = (char *)(chunk + 1);
    return start + (-(uintptr_t)start & (LINE - 1));
}

static void *try_alloc(pc_arena *arena, size_t size) {
    if (size >= OWN_CHUNK_FROM)
        return add_chunk(arena, size);
    size_t padded = (PC_MAX(size, 1) + GAP + 15) & ~(size_t)15;
    if (!arena->next || padded > (size_t)(arena->end - arena->next)) {
        size_t chunk_size = arena->next ? LATER_CHUNK : FIRST_CHUNK;
        char *start = add_chunk(arena, chunk_size);
        if (!start)
            return NULL;
        ASAN_POISON_MEMORY_REGION(start, chunk_size);
        arena->next = start;
        arena->end = start + chunk_size;
    }
    void *memory = arena->next;
    arena->next += padded;
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    return memory;
}

void *pc_alloc(pc_arena *arena, size_t count, size_t size) {
    size_t total;
    void *memory = __builtin_mul_overflow(count, size, &total) ? NULL : try_alloc(arena, total);
    if (!memory)
        pc_raise(pc_out_of_memory());
    return memory;
}

void *pc_copy(pc_arena *arena, const void *data, size_t size) {
    void *copy = pc_alloc(arena, size, 1);
    return size ? memcpy(copy, data, size) : copy;
}

char *pc_copy_text(pc_arena *arena, const char *text, size_t length) {
    char *copy = pc_alloc(arena, length + 1, 1);
    return length ? memcpy(copy, text, length) : copy;
}

char *pc_format(pc_arena *arena, const char *format, ...) {
    pc_text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    pc_vprint(&text, format, arguments);
    va_end(arguments);
    return text.data;
}

void pc_defer(pc_arena *arena, void (*cleanup)(void *resource), void *resource) {
    struct pc_cleanup *entry = try_alloc(arena, sizeof *entry);
    if (!entry) {
        cleanup(resource);
        pc_raise(pc_out_of_memory());
    }
    *entry = (struct pc_cleanup){arena->cleanups, cleanup, resource};
    arena->cleanups = entry;
}

static void free_status(void *status) {
    precast_status_free(status);
}

const char *pc_take_message(pc_arena *arena, pc_status status) {
    pc_defer(arena, free_status, status);
    return precast_status_message(status);
}

const char *pc_keep_message(pc_arena *arena, pc_status status) {
    if (precast_status_code(status) == PRECAST_OUT_OF_MEMORY)
        pc_raise(status);
    return pc_take_message(arena, status);
}

typedef struct scoped_call {
    pc_arena arena;
    void (*body)(pc_arena *arena, void *user);
    void *user;
} scoped_call;

static void call_scoped(void *user) {
    scoped_call *call = user;
    call->body(&call->arena, call->user);
}

pc_status pc_with_arena(void (*body)(pc_arena *arena, void *user), void *user) {
    scoped_call call = {.body = body, .user = user};
    pc_status status = pc_catch(call_scoped, &call);
    pc_arena_free(&call.arena);
    return status;
}

void *pc_grow(pc_arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        pc_raise(pc_out_of_memory());
    int larger = PC_MAX(2 * count, 4);
    void *moved = pc_alloc(arena, (size_t)larger, size);
    if (count)
        memcpy(moved, items, (size_t)count * size);
    *capacity = larger;
    return moved;
}
