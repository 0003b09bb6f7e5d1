/* A context's working memory: buffers for tensors that outlive a segment, and the arenas for the rest. */
#ifndef PC_RUN_MEMORY_H
#define PC_RUN_MEMORY_H

#include "backend/backend.h"
#include "ir/program.h"

/* The first two are the values of pc_place. */
typedef enum pc_heap { PC_HEAP_HOST = PC_ON_HOST, PC_HEAP_DEVICE = PC_ON_DEVICE, PC_HEAP_PINNED, PC_HEAPS } pc_heap;

typedef struct pc_memory pc_memory;

typedef struct pc_buffer {
    void *data;
    size_t size;
    int references; /* of its context alone */
    pc_heap heap;
    int size_class;
    uint64_t serial;
    struct pc_buffer *next;
    pc_memory *memory;
} pc_buffer;

/* `limit` bounds the bytes on the engine's device, or on the host if `device` is NULL; 0 is no limit. */
PC_MUST_USE pc_status pc_memory_create(pc_device *device, size_t limit, pc_stats *stats, pc_memory **memory);
/* Every buffer must have been released or lent. Accepts NULL. */
void pc_memory_free(pc_memory *memory);

/* The same sequence of these two calls gives the same addresses, and allocates only the first time.
 * Device buffers are reused at once, so all work on them must be in one stream. NULL may be released. */
PC_MUST_USE pc_status pc_buffer_acquire(pc_memory *memory, pc_heap heap, size_t size, pc_buffer **buffer);
void pc_buffer_recycle(pc_buffer *buffer);

static inline void pc_buffer_release(pc_buffer *buffer) {
    if (buffer && !--buffer->references)
        pc_buffer_recycle(buffer);
}

/* Takes a reference to a buffer that may have been released, but whose memory has not been trimmed since. */
void pc_buffer_reclaim(pc_buffer *buffer);

/* Turns the only reference to a buffer into a value, which any thread may release at any time. On
 * failure the buffer is released. */
PC_MUST_USE pc_status pc_buffer_lend(pc_buffer *buffer, const precast_tensor *tensor, precast_value **value);
/* At the start of a run: takes back the buffers whose loans have ended, and stops counting earlier late results. */
void pc_memory_collect(pc_memory *memory);
/* What is left of the limit for the run's next late step; NULL if there is no limit. */
PC_MUST_USE pc_status pc_memory_late_budget(pc_memory *memory, pc_budget **budget);
/* Consumes a late step's failure, and names the limit if that was the cause. */
PC_MUST_USE pc_status pc_memory_explain_late(const pc_memory *memory, pc_status failure);

/* Makes a place's arena at least `size` bytes long, and loses its contents. On a device that maps pages
 * its address never changes. */
PC_MUST_USE pc_status pc_memory_arena(pc_memory *memory, pc_place place, size_t size, char **base);

/* Keeps a buffer, and the device's arena, as they are until the end: someone else's graph uses them. */
void pc_buffer_pin(pc_buffer *buffer);
void pc_memory_pin_arena(pc_memory *memory);

/* Frees the idle buffers and the arenas. The device's work on them must have ended. */
void pc_memory_trim(pc_memory *memory);

#endif
