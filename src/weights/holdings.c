#include "weights/holdings.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

typedef struct pc_kept_block {
    void *memory;
    bool pinned;
} kept_block;

/* The mirror's kernels are the CPU's, which look at a constant on the host as they are prepared. */
static void find_places(pc_holdings *h, const pc_routine *routine) {
    const pc_device *device = h->runner->device;
    for (int id = 0; id < routine->plan->tensors.count; id++) {
        const pc_tensor *tensor = routine->plan->tensors.items[id];
        if (!tensor || !tensor->weight)
            continue;
        pc_holding *holding = &h->weights[tensor->weight->index];
        if (tensor->place == PC_ON_DEVICE)
            holding->device = routine->constants[id];
        if (tensor->place == PC_ON_HOST || device->host_view)
            holding->host = tensor->data;
    }
}

static void set_up(void *user) {
    pc_holdings *h = user;
    const char *path = h->model_path;
    /* A link stays one: a model's external data is found beside it. */
    char folder[PATH_MAX];
    if (path)
        h->model_path = *path != '/' && realpath(".", folder) ? pc_format(&h->arena, "%s/%s", folder, path)
                                                              : pc_format(&h->arena, "%s", path);
    const pc_preparation *p = h->preparation = h->runner->program->preparation;
    if (!p)
        return;
    h->weights = PC_ARRAY(&h->arena, pc_holding, p->weights.count);
    for (int i = 0; i < p->source_count; i++)
        h->weights[i] = (pc_holding){.hashed = true, .hash = p->weights.items[i]->source->hash};
    for (int i = 0; i < h->runner->program->plans.count; i++)
        find_places(h, &h->runner->routines[i]);
}

pc_status pc_holdings_create(const pc_holdings *setup, pc_holdings **holdings) {
    pc_holdings *h = *holdings = pc_calloc(1, sizeof *h);
    if (!h)
        return pc_out_of_memory();
    memcpy(h, setup, sizeof *h);
    return pc_catch(set_up, h);
}

void pc_holdings_free(pc_holdings *h) {
    if (!h)
        return;
    pc_device *device = h->runner->device;
    for (int i = 0; h->weights && i < h->preparation->weights.count; i++)
        pc_free(h->weights[i].owned);
    for (int i = 0; i < h->kept.count; i++) {
        if (h->kept.items[i].pinned)
            device->release(device, PC_MEMORY_PINNED, h->kept.items[i].memory);
        else
            pc_free(h->kept.items[i].memory);
    }
    if (h->stream)
        device->destroy_stream(device, h->stream);
    pc_arena_free(&h->arena);
    pc_free(h);
}

static void free_latch(void *latch) {
    pc_latch_free(latch);
}

void pc_hold_latch(pc_arena *arena, pc_latch *latch) {
    pc_latch_take(latch);
    pc_defer(arena, free_latch, (void *)latch);
}

const json_t *pc_manifest_of(pc_arena *arena, const pc_holdings *h) {
    return pc_json_parse(arena, (pc_bytes){(const uint8_t *)h->manifest, strlen(h->manifest)}, PRECAST_INTERNAL);
}

const void *pc_held_bytes(pc_arena *arena, const pc_holdings *h, const pc_weight *weight) {
    const pc_holding *holding = &h->weights[weight->index];
    if (holding->host || !holding->device)
        return holding->host ? holding->host : holding->kept;
    pc_device *device = h->runner->device;
    void *copy = pc_alloc(arena, weight->size, 1);
    pc_stream *stream = NULL;
    pc_check(device->create_stream(device, &stream));
    pc_status status = device->copy(device, stream, PC_TO_HOST, copy, holding->device, weight->size);
    status = pc_first_error(status, device->wait(device, stream));
    device->destroy_stream(device, stream);
    pc_check(status);
    return copy;
}

void *pc_room_to_keep(pc_holdings *h, size_t size, bool pinned) {
    pc_device *device = h->runner->device;
    h->kept.items = pc_grow(&h->arena, h->kept.items, h->kept.count, &h->kept.capacity, sizeof(kept_block));
    void *memory = pinned ? NULL : pc_malloc_aligned(size);
    pc_status status = pinned   ? device->allocate(device, PC_MEMORY_PINNED, size, &memory)
                       : memory ? NULL
                                : pc_out_of_memory();
    pc_check(pc_annotate(status, "the copy of the new weights"));
    h->kept.items[h->kept.count++] = (kept_block){memory, pinned};
    return memory;
}
