/* Heap memory, arenas and growing arrays. All of the library's allocations pass through here. */
#ifndef PC_BASE_MEMORY_H
#define PC_BASE_MEMORY_H

#include "base/budget.h"

/* These return NULL on failure, and a valid pointer for a size of 0. */
void *pc_malloc(size_t size);
void *pc_calloc(size_t count, size_t size);
void *pc_malloc_aligned(size_t size); /* to 64 bytes */
/* The same on large pages, which spare memory that streams through the cache most of its TLB misses. */
void *pc_malloc_streamed(size_t size);
char *pc_strdup(const char *text);
void pc_free(void *memory);

/* Memory that is freed all at once. A zeroed arena is empty and ready. One thread uses it at a time. */
typedef struct pc_arena {
    struct pc_chunk *chunks;
    struct pc_cleanup *cleanups;
    char *next, *end;
    pc_budget *budget; /* if it is set, the arena's further memory counts against it */
    size_t taken;      /* from the budget */
} pc_arena;

/* Runs the cleanups, last first, and frees the memory. The arena can be used again. */
void pc_arena_free(pc_arena *arena);

/* Zeroed memory, aligned to 16 bytes, or to 64 from 4 KiB on. Raises on failure, as do the others. */
void *pc_alloc(pc_arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *pc_copy(pc_arena *arena, const void *data, size_t size) __attribute__((returns_nonnull));
char *pc_copy_text(pc_arena *arena, const char *text, size_t length) __attribute__((returns_nonnull));
char *pc_format(pc_arena *arena, const char *format, ...) PC_PRINTF(2, 3) __attribute__((returns_nonnull));
/* Ties a resource to the arena. If that fails, `cleanup` runs before the raise. */
void pc_defer(pc_arena *arena, void (*cleanup)(void *resource), void *resource);

/* Ties a status, which may be NULL, to the arena, and gives its message. */
const char *pc_take_message(pc_arena *arena, pc_status status);
/* The same for a failure that is to be reported and outlived. Lack of memory is no such failure, and is raised. */
const char *pc_keep_message(pc_arena *arena, pc_status status);

/* Calls `body` with an arena that is freed afterwards, and returns what it raises. */
PC_MUST_USE pc_status pc_with_arena(void (*body)(pc_arena *arena, void *user), void *user);

#define PC_NEW(arena, type) ((type *)pc_alloc(arena, 1, sizeof(type)))
#define PC_ARRAY(arena, type, count) ((type *)pc_alloc(arena, (size_t)(count), sizeof(type)))

/* A growing array in an arena; zeroed, it is empty. Growth moves the items. */
#define PC_VEC(type)                                                                                                   \
    struct {                                                                                                           \
        type *items;                                                                                                   \
        int count, capacity;                                                                                           \
    }

/* Evaluates `value` before it touches the array, so `value` may itself push to it. */
#define PC_PUSH(arena, vec, ...)                                                                                       \
    do {                                                                                                               \
        __typeof__(*(vec).items) pc_pushed = __VA_ARGS__;                                                              \
        (vec).items = pc_grow(arena, (vec).items, (vec).count, &(vec).capacity, sizeof pc_pushed);                     \
        (vec).items[(vec).count++] = pc_pushed;                                                                        \
    } while (0)

/* Makes room for one more item. */
void *pc_grow(pc_arena *arena, void *items, int count, int *capacity, size_t size) __attribute__((returns_nonnull));

#endif
