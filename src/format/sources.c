#include "format/sources.h"

#include <limits.h>

#include "ir/tactic.h"
#include "ir/value.h"

pc_weight *pc_weight_numbered(pc_preparation *p, int index) {
    pc_arena *arena = p->plan->arena;
    while (p->weights.count <= index)
        PC_PUSH(arena, p->weights, pc_copy(arena, &(pc_weight){p, p->weights.count}, sizeof(pc_weight)));
    return p->weights.items[index];
}

static void hash(pc_wire *wire, pc_hash *value) {
    pc_wire_u64(wire, &value->low);
    pc_wire_u64(wire, &value->high);
}

static void source(pc_wire *wire, pc_weight *weight) {
    pc_source_info *s = weight->source = wire->reading ? PC_NEW(wire->arena, pc_source_info) : weight->source;
    size_t record = pc_wire_begin(wire), size = 0;
    pc_wire_text(wire, &s->name);
    s->form.dtype = pc_wire_code(wire, (int)s->form.dtype, PC_DTYPE_COUNT - 1);
    s->form.device = PRECAST_HOST;
    pc_wire_bounded(wire, &s->form.rank, 0, PRECAST_MAX_RANK);
    for (int axis = 0; axis < s->form.rank; axis++)
        pc_wire_i64(wire, &s->form.shape[axis]);
    hash(wire, &s->hash);
    pc_wire_bounded(wire, &s->position, 0, INT_MAX);
    pc_wire_bool(wire, &s->must_stay);
    pc_wire_bool(wire, &s->is_default);
    pc_wire_end(wire, record);
    pc_status status = pc_tensor_bytes(&s->form, &size);
    precast_status_free(status);
    pc_wire_expect(!status && s->form.dtype != PRECAST_STRING && (!weight->size || weight->size == size),
                   "a named weight of an impossible type or size");
    weight->size = size;
}

/* Gives each weight its maker, and so checks that the steps can run in their order. */
static void find_makers(pc_arena *scratch, pc_preparation *p) {
    for (int i = 0; i < p->plan->main.steps.count; i++) {
        pc_step *step = p->plan->main.steps.items[i];
        const pc_tactic *tactic = step->tactics.count ? step->tactics.items[0] : NULL;
        pc_wire_expect(pc_is_kernel(step), "a preparation that needs the host");
        pc_wire_expect_known(!tactic || (tactic->launches.count == 1 && tactic->launches.items[0].kernel));
        pc_tensors reads = pc_step_reads(scratch, p->plan, step), writes = pc_step_writes(scratch, step);
        for (int j = 0; j < reads.count; j++) {
            const pc_weight *weight = reads.items[j]->weight;
            pc_wire_expect(weight ? weight->source || weight->maker : reads.items[j]->storage == PC_CONSTANT,
                           "a weight that is read before it is made");
        }
        for (int j = 0; j < writes.count; j++) {
            pc_weight *weight = writes.items[j]->weight;
            pc_wire_expect(weight && !weight->source && !weight->maker, "a weight that is made twice");
            weight->maker = step;
        }
    }
    for (int i = p->source_count; i < p->weights.count; i++)
        pc_wire_expect(p->weights.items[i]->maker != NULL, "a weight that nothing makes");
}

void pc_wire_weights(pc_wire *wire, pc_preparation *p) {
    pc_weights list = wire->reading ? (pc_weights){0} : p->weights;
    PC_WIRE_LIST(wire, list);
    pc_wire_bounded(wire, &p->source_count, 0, list.count);
    for (int i = 0; i < list.count; i++) {
        pc_weight *weight = pc_weight_numbered(p, i);
        size_t record = pc_wire_begin(wire);
        if (i < p->source_count)
            source(wire, weight);
        pc_wire_text_or_null(wire, &weight->claim);
        hash(wire, &weight->hash);
        pc_wire_end(wire, record);
    }
    PC_WIRE_LIST(wire, p->unread);
    for (int i = 0; i < p->unread.count; i++)
        pc_wire_text(wire, &p->unread.items[i]);
    hash(wire, &p->rest);
    if (wire->reading)
        find_makers(wire->scratch, p);
}
