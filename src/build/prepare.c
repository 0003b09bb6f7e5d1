/* Cuts the preparation down to what the finished plans need, and gives its steps their tactics. */
#include "build/builder.h"
#include "ir/preparation.h"

typedef struct pruning {
    pc_arena *arena;
    pc_preparation *preparation;
    pc_table kept; /* steps, by address */
    pc_block block;
} pruning;

static bool is_kept(const pruning *p, const pc_step *step) {
    uintptr_t key = (uintptr_t)step;
    return !step || pc_table_get(&p->kept, &key, sizeof key);
}

/* Each step follows what it reads as closely as it can, so a swap holds few temporary tensors at a time. The order
 * then also owes nothing to the tactics that were tried. */
static void keep(pruning *p, const pc_tensor *tensor) {
    PC_VEC(pc_step *) pending = {0};
    if (tensor && tensor->weight)
        PC_PUSH(p->arena, pending, tensor->weight->maker);
    while (pending.count) {
        pc_step *step = pending.items[pending.count - 1];
        int waiting = pending.count;
        pc_tensors reads = is_kept(p, step) ? (pc_tensors){0} : pc_step_reads(p->arena, p->preparation->plan, step);
        for (int i = 0; i < reads.count; i++)
            if (reads.items[i]->weight && !is_kept(p, reads.items[i]->weight->maker))
                PC_PUSH(p->arena, pending, reads.items[i]->weight->maker);
        if (pending.count > waiting)
            continue;
        pending.count--;
        if (is_kept(p, step))
            continue;
        uintptr_t key = (uintptr_t)step;
        pc_table_put(&p->kept, &key, sizeof key, step);
        PC_PUSH(p->arena, p->block.steps, step);
    }
}

static void keep_for_block(pruning *p, const pc_plan *plan, const pc_block *block) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        pc_tensors reads = pc_step_reads(p->arena, plan, step);
        for (int j = 0; j < reads.count; j++)
            keep(p, reads.items[j]);
        for (int j = 0; j < step->tactics.count; j++)
            for (int k = 0; k < step->tactics.items[j]->launches.count; k++)
                for (int arg = 0; arg < step->tactics.items[j]->launches.items[k].args.count; arg++)
                    keep(p, step->tactics.items[j]->launches.items[k].args.items[arg].tensor);
        pc_block *nested[2];
        for (int j = 0, count = pc_step_blocks(step, nested); j < count; j++)
            keep_for_block(p, plan, nested[j]);
    }
    for (int i = 0; i < block->results.count; i++)
        keep(p, block->results.items[i]);
}

static void prune(pc_arena *arena, pc_program *program) {
    pc_preparation *preparation = program->preparation;
    pruning p = {arena, preparation, {.arena = arena}};
    for (int i = 0; i < program->plans.count; i++)
        keep_for_block(&p, program->plans.items[i], &program->plans.items[i]->main);
    for (int i = 0; i < preparation->weights.count; i++)
        if (preparation->weights.items[i]->claim)
            keep(&p, &(pc_tensor){.weight = preparation->weights.items[i]});
    preparation->plan->main = p.block;
    preparation->weights.count = preparation->source_count;
    for (int i = 0; i < p.block.steps.count; i++) {
        pc_tensors writes = pc_step_writes(arena, p.block.steps.items[i]);
        for (int j = 0; j < writes.count; j++) {
            writes.items[j]->weight->index = preparation->weights.count;
            PC_PUSH(arena, preparation->weights, writes.items[j]->weight);
        }
    }
}

static void hash_source(void *user, int64_t index, int worker) {
    (void)worker;
    const pc_weight *weight = ((pc_preparation *)user)->weights.items[index];
    weight->source->hash = pc_hash_bytes(weight->data, weight->size);
}

static void offer(pc_builder *b, pc_plan *plan, pc_step *step) {
    pc_offer made = {.plan = plan, .target = &b->target, .step = step, .kernels = &b->kernels};
    if (!step->tactics.count)
        pc_offer_interpreted(&made);
    if (!made.tactics.count)
        return;
    PC_PUSH(plan->arena, step->tactics, made.tactics.items[0]);
    pc_start_compiling(b->compiler, made.tactics.items[0], PC_IN_RESERVE);
}

void pc_start_preparation(pc_builder *b, const pc_program *program) {
    pc_plan *plan = program->preparation->plan;
    for (int i = 0; b->compiler && i < plan->main.steps.count; i++)
        offer(b, plan, plan->main.steps.items[i]);
}

void pc_finish_preparation(pc_builder *b, pc_program *program) {
    pc_preparation *preparation = program->preparation;
    prune(b->arena, program);
    pc_start_preparation(b, program);
    pc_parallel_for(b->threads, preparation->source_count, hash_source, preparation);
}
