/* A loop of kernels whose condition follows from its data works that out in a kernel too. The host then fetches one
 * bool and nothing else, which lets a run leave the loop to the device (run/trips.c).
 *
 * Exporters write `and`, `or` and `break` as Ifs that give single values. Those become selections. */
#include "build/passes/loop.h"

typedef struct rewriter {
    pc_pass *pass;
    pc_steps fetches, steps;
} rewriter;

static pc_expr with_reads(const rewriter *r, pc_expr x) {
    for (int i = 0; i < r->fetches.count; i++) {
        const pc_step *fetch = r->fetches.items[i];
        for (int j = 0; j < fetch->symbols.count; j++)
            x = pc_replace(x, fetch->symbols.items[j],
                           pc_element_at(r->pass, fetch->inputs.items[j], fetch->fetch.offsets.items[j]));
    }
    return x;
}

/* ---- Which bodies allow it ---- */

static bool needs_a_fetch(const rewriter *r, pc_step *step) {
    const pc_ints used = pc_symbols_used(r->pass, step);
    for (int i = 0; i < used.count; i++) {
        const pc_expr symbol = r->pass->plan->symbols.items[used.items[i]].expr;
        if (with_reads(r, symbol) != symbol)
            return true;
    }
    return false;
}

static bool is_single(const pc_pass *pass, const pc_tensor *tensor) {
    return tensor->storage != PC_BOXED && pc_is_int(pc_shape_elements(pass->pool, &tensor->shape), 1);
}

/* Where a step is: in the body itself, in a branch that the host can pick, or in one that the data picks. */
typedef enum site { IN_BODY, UNDER_SIZES, UNDER_DATA } site;

/* Both branches will be launched, so they may have no kernels but maps of single values. */
static bool may_stay(const rewriter *r, pc_step *step, site where) {
    const pc_store *store = pc_plain_store(step);
    const bool fits = step->kind == PC_STEP_REQUIRE ? where != UNDER_DATA
                      : where == IN_BODY            ? pc_is_kernel(step)
                                                    : store && is_single(r->pass, store->tensor);
    return fits && !needs_a_fetch(r, step);
}

/* Whether it needs what it fetches only for Ifs of single values. Gathers the fetches. */
static bool survey(rewriter *r, const pc_block *block, site where) {
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        if (step->kind == PC_STEP_FETCH) {
            PC_PUSH(r->pass->arena, r->fetches, step);
        } else if (step->kind == PC_STEP_IF) {
            for (int j = 0; j < step->outputs.count; j++)
                if (!is_single(r->pass, step->outputs.items[j]))
                    return false;
            const bool by_sizes = where != UNDER_DATA && pc_is_host(with_reads(r, step->branch.condition));
            const site inner = by_sizes ? UNDER_SIZES : UNDER_DATA;
            if (!survey(r, &step->branch.then, inner) || !survey(r, &step->branch.otherwise, inner))
                return false;
        } else if (!may_stay(r, step, where)) {
            return false;
        }
    }
    return true;
}

/* ---- Rewriting ---- */

static void take_steps(rewriter *r, const pc_block *block, pc_expr reached);

static void take_if(rewriter *r, const pc_step *step, pc_expr reached) {
    const pc_if *branch = &step->branch;
    const pc_expr condition = pc_under_guard(with_reads(r, branch->condition), reached);
    take_steps(r, &branch->then, pc_and(reached, condition));
    take_steps(r, &branch->otherwise, pc_and(reached, pc_not(condition)));
    for (int i = 0; i < step->outputs.count; i++) {
        const pc_expr value = pc_select(condition, pc_element_at(r->pass, branch->then.results.items[i], 0),
                                        pc_element_at(r->pass, branch->otherwise.results.items[i], 0));
        pc_add_nodes(r->pass, pc_add_map(r->pass, &r->steps, step->outputs.items[i], value), step);
    }
}

/* A branch that is not `reached` reads nothing, and none of its checks can fail. */
static void take_steps(rewriter *r, const pc_block *block, pc_expr reached) {
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        if (step->kind == PC_STEP_IF) {
            take_if(r, step, reached);
        } else if (step->kind != PC_STEP_FETCH) {
            if (step->kind == PC_STEP_REQUIRE)
                step->require.condition = pc_or(pc_not(reached), step->require.condition);
            else if (!pc_is_int(reached, true))
                pc_plain_store(step)->value = pc_under_guard(pc_plain_store(step)->value, reached);
            PC_PUSH(r->pass->arena, r->steps, step);
        }
    }
}

static void compute_condition(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    pc_loop *loop = &step->loop;
    rewriter r = {.pass = pass};
    if (step->kind != PC_STEP_LOOP || !survey(&r, &loop->body, IN_BODY))
        return;
    const pc_expr again = with_reads(&r, loop->again);
    if (pc_is_host(again))
        return;
    take_steps(&r, &loop->body, pc_bool(pass->pool, true));
    pc_plan *plan = pass->plan;
    pc_tensor *condition = pc_plan_tensor(plan, PRECAST_BOOL, &(pc_shape){0});
    pc_add_nodes(pass, pc_add_map(pass, &r.steps, condition, again), step);
    pc_step *fetch = pc_step_create(plan, PC_STEP_FETCH);
    loop->again = pc_plan_symbol(plan, "a loop's condition", PC_BOOL, false, true);
    PC_PUSH(plan->arena, fetch->inputs, condition);
    PC_PUSH(plan->arena, fetch->fetch.offsets, 0);
    PC_PUSH(plan->arena, fetch->symbols, loop->again);
    pc_add_nodes(pass, fetch, step);
    PC_PUSH(pass->arena, r.steps, fetch);
    pc_set_steps(pass, &loop->body, &r.steps);
}

void pc_compute_conditions(pc_pass *pass) {
    if (pass->setup->has_device)
        pc_each_step(pass, compute_condition, NULL);
}
