/* Random numbers inside a caller's graph. Its replays never reach the context, so the graph itself calls back to the
 * host for a new seed, and copies the slots that follow from it into the block. */
#include <string.h>

#include "run/segment/segment.h"

/* One segment's part of a captured run. It lies in pinned memory, and lasts as long as the context. */
typedef struct pc_redraw {
    struct pc_redraw *next; /* of its context */
    const pc_runner *runner;
    const pc_slots *slots;
    const struct pc_redraw *first; /* of its run; that one draws the seed for all */
    int seed_symbol;
    bool replayed; /* the first replay keeps the seed of the capture */
    pc_scalar *symbols;
    pc_scalar values[]; /* by slot, and then `symbols` */
} pc_redraw;

static void fill_slots(void *user) {
    pc_redraw *redraw = user;
    pc_scalar *seed = &redraw->symbols[redraw->seed_symbol];
    if (redraw != redraw->first)
        *seed = redraw->first->symbols[redraw->seed_symbol];
    else if (redraw->replayed)
        seed->i = pc_draw_seed(redraw->runner);
    redraw->replayed = true;
    for (int i = 0; i < redraw->slots->list.count; i++)
        if (!redraw->slots->list.items[i].tensor)
            redraw->values[i] = pc_evaluate(redraw->slots->list.items[i].value, redraw->symbols);
}

static bool reads_symbol(const pc_formulas *formulas, int symbol) {
    for (int i = 0; i < formulas->inputs.count; i++)
        if (formulas->inputs.items[i].symbol == symbol)
            return true;
    return false;
}

pc_status pc_capture_redraw(const pc_segment_run *run) {
    precast_context *context = run->context;
    const pc_routine *routine = context->frame->routine;
    const pc_segment *segment = run->stage->segment;
    if (!reads_symbol(&run->stage->formulas, routine->seed))
        return NULL;
    const size_t slot_bytes = (size_t)segment->slots.list.count * sizeof(pc_scalar);
    const size_t symbol_bytes = (size_t)routine->plan->symbols.count * sizeof(pc_scalar);
    pc_device *device = context->device;
    void *memory = NULL;
    PC_TRY(device->allocate(device, PC_MEMORY_PINNED, sizeof(pc_redraw) + slot_bytes + symbol_bytes, &memory));
    pc_redraw *redraw = memory;
    if (!context->first_redraw)
        context->first_redraw = redraw;
    *redraw = (pc_redraw){.next = context->redraws,
                          .runner = context->runner,
                          .slots = &segment->slots,
                          .first = context->first_redraw,
                          .seed_symbol = routine->seed,
                          .symbols = redraw->values + segment->slots.list.count};
    memcpy(redraw->values, context->shadow + segment->first_slot, slot_bytes);
    memcpy(redraw->symbols, context->frame->symbols, symbol_bytes);
    context->redraws = redraw;
    PC_TRY(device->call_in_order(device, context->stream, fill_slots, redraw));
    return device->copy(device, context->stream, PC_TO_DEVICE, context->block + segment->first_slot, redraw->values,
                        slot_bytes);
}

void pc_drop_redraws(precast_context *context) {
    while (context->redraws) {
        pc_redraw *redraw = context->redraws;
        context->redraws = redraw->next;
        context->device->release(context->device, PC_MEMORY_PINNED, redraw);
    }
}
