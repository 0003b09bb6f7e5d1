/* A loop of kernels whose condition follows from its data works that out in a kernel too. The host then fetches one
 * bool and nothing else, which lets a run leave the loop to the device (run/trips.c). */
#include "build/passes/loop.h"

static bool defines(const pc_step *step, const pc_ints *symbols) {
    for (int i = 0; i < step->symbols.count; i++)
        for (int j = 0; j < symbols->count; j++)
            if (step->symbols.items[i]->value.i == symbols->items[j])
                return true;
    return false;
}

/* Whether the body is kernels and checks, none of which needs what it fetches. */
static bool fetches_only_for_its_condition(pc_pass *pass, const pc_block *body) {
    pc_steps fetches = {0};
    for (int i = 0; i < body->steps.count; i++) {
        pc_step *step = body->steps.items[i];
        if (step->kind == PC_STEP_FETCH) {
            PC_PUSH(pass->arena, fetches, step);
            continue;
        }
        if (!pc_is_kernel(step) && step->kind != PC_STEP_REQUIRE)
            return false;
        const pc_ints used = pc_symbols_used(pass, step);
        for (int j = 0; j < fetches.count; j++)
            if (defines(fetches.items[j], &used))
                return false;
    }
    return true;
}

static pc_expr with_reads(pc_pass *pass, pc_expr x, const pc_step *fetch) {
    for (int i = 0; i < fetch->symbols.count; i++) {
        const pc_tensor *tensor = fetch->inputs.items[i];
        pc_index index = {0};
        pc_unravel(&tensor->shape, pc_int(pass->pool, fetch->fetch.offsets.items[i]), index.at);
        x = pc_replace(x, fetch->symbols.items[i], pc_element(pass, tensor, index.at));
    }
    return x;
}

static void compute_condition(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    pc_loop *loop = &step->loop;
    if (step->kind != PC_STEP_LOOP || !fetches_only_for_its_condition(pass, &loop->body))
        return;
    pc_steps steps = {0};
    pc_expr again = loop->again;
    for (int i = 0; i < loop->body.steps.count; i++) {
        pc_step *inner = loop->body.steps.items[i];
        if (inner->kind == PC_STEP_FETCH)
            again = with_reads(pass, again, inner);
        else
            PC_PUSH(pass->arena, steps, inner);
    }
    if (pc_is_host(again))
        return;
    pc_plan *plan = pass->plan;
    pc_tensor *condition = pc_plan_tensor(plan, PRECAST_BOOL, &(pc_shape){0});
    pc_add_nodes(pass, pc_add_map(pass, &steps, condition, again), step);
    pc_step *fetch = pc_step_create(plan, PC_STEP_FETCH);
    loop->again = pc_plan_symbol(plan, "a loop's condition", PC_BOOL, false, true);
    PC_PUSH(plan->arena, fetch->inputs, condition);
    PC_PUSH(plan->arena, fetch->fetch.offsets, 0);
    PC_PUSH(plan->arena, fetch->symbols, loop->again);
    pc_add_nodes(pass, fetch, step);
    PC_PUSH(pass->arena, steps, fetch);
    pc_set_steps(pass, &loop->body, &steps);
}

void pc_compute_conditions(pc_pass *pass) {
    if (pass->setup->has_device)
        pc_each_step(pass, compute_condition, NULL);
}
