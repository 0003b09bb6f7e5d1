/* Puts each map just before its first reader, where that reader's tactic may absorb it. */
#include "build/passes/maps.h"

typedef struct ordering {
    pc_pass *pass;
    const pc_block *block;
    bool *waiting; /* by position */
    pc_steps steps;
} ordering;

static void add_waiting_inputs(ordering *o, const pc_tensors *tensors, pc_ints *positions) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_usage *usage = pc_usage_of(o->pass, tensors->items[i]);
        if (usage->block == o->block && o->waiting[usage->position]) {
            o->waiting[usage->position] = false;
            PC_PUSH(o->pass->arena, *positions, usage->position);
        }
    }
}

/* Emits the step at `position` after the waiting maps that it needs, which keep their order. */
static void emit(ordering *o, int position) {
    pc_pass *pass = o->pass;
    pc_ints positions = {0};
    PC_PUSH(pass->arena, positions, position);
    for (int i = 0; i < positions.count; i++) {
        pc_tensors reads = pc_step_reads(pass->arena, pass->plan, o->block->steps.items[positions.items[i]]);
        add_waiting_inputs(o, &reads, &positions);
    }
    pc_sort_nodes(&positions);
    for (int i = 0; i < positions.count; i++)
        PC_PUSH(pass->arena, o->steps, o->block->steps.items[positions.items[i]]);
}

static bool can_wait(pc_pass *pass, const pc_step *step) {
    for (int i = 0; step->kind == PC_STEP_MAP && i < step->stores.count; i++)
        if (pc_usage_of(pass, step->stores.items[i].tensor)->readers.count)
            return true;
    return false;
}

static void order_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    ordering o = {.pass = pass, .block = block, .waiting = PC_ARRAY(pass->arena, bool, block->steps.count)};
    for (int i = 0; i < block->steps.count; i++) {
        o.waiting[i] = can_wait(pass, block->steps.items[i]);
        if (!o.waiting[i])
            emit(&o, i);
    }
    pc_set_steps(pass, block, &o.steps);
}

void pc_order_maps(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, order_block, NULL);
}
