/* Orders each block so that the host acts at few points, and cuts it into segments.
 *
 * Steps fall into *phases*: odd ones for whatever the host must direct or compute between launches,
 * even ones for kernels. Host steps take the earliest phase that they can, which batches them.
 * A kernel stays near its place in the model unless a host step needs it sooner. */
#include <stdlib.h>

#include "build/passes/pass.h"

typedef struct task {
    pc_step *step;
    const pc_block *block;
    int position;
    PC_VEC(struct task *) needs;
    bool host;
    int phase, latest;
    int round; /* within a host phase: how many fetches come before it, itself included */
} task;

/* Requirements such as N == k and k == 1000 *tie* their symbols into a group. A step may rely on what follows from
 * them while it uses only some of the symbols, as one that reads 1000 of N elements does. */
typedef struct symbol_use {
    task *last;                /* what defines it, or the last requirement on it that ties nothing */
    struct symbol_use *parent; /* NULL for the symbol that stands for its group */
    task *tie;                 /* the group's last, which needs those before it */
} symbol_use;

typedef struct scheduler {
    task **by_tensor; /* its writer */
    symbol_use *by_symbol;
} scheduler;

static symbol_use *group_of(symbol_use *symbol) {
    for (; symbol->parent; symbol = symbol->parent)
        if (symbol->parent->parent)
            symbol->parent = symbol->parent->parent;
    return symbol;
}

/* A requirement that holds whenever its newest symbol is 0 says nothing of the older ones. Only steps that use that
 * symbol wait for it, so the counts of independent selections from one tensor can be fetched together. */
static void note_requirement(pc_pass *pass, const scheduler *s, task *t, const pc_ints *symbols) {
    int newest = 0;
    for (int i = 0; i < symbols->count; i++)
        newest = PC_MAX(newest, symbols->items[i]);
    const pc_expr symbol = pass->plan->symbols.items[newest].expr;
    if (pc_is_int(pc_replace(t->step->require.condition, symbol, pc_like(symbol, 0)), true)) {
        s->by_symbol[newest].last = t;
        return;
    }
    symbol_use *joined = group_of(&s->by_symbol[newest]);
    joined->tie = t;
    for (int i = 0; i < symbols->count; i++) {
        symbol_use *group = group_of(&s->by_symbol[symbols->items[i]]);
        group->parent = group == joined ? NULL : joined;
    }
}

static void need(pc_pass *pass, task *t, task *other) {
    if (other && other != t && other->block == t->block)
        PC_PUSH(pass->arena, t->needs, other);
}

static void link_task(pc_pass *pass, const scheduler *s, task *t) {
    pc_step *step = t->step;
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step), writes = pc_step_writes(pass->arena, step);
    pc_ints symbols = pc_symbols_used(pass, step);
    for (int i = 0; i < reads.count; i++)
        need(pass, t, s->by_tensor[reads.items[i]->id]);
    for (int i = 0; i < symbols.count; i++) {
        need(pass, t, s->by_symbol[symbols.items[i]].last);
        need(pass, t, group_of(&s->by_symbol[symbols.items[i]])->tie);
    }
    if (step->kind == PC_STEP_REQUIRE && symbols.count)
        note_requirement(pass, s, t, &symbols);
    for (int i = 0; i < writes.count; i++)
        s->by_tensor[writes.items[i]->id] = t;
    for (int i = 0; i < step->symbols.count; i++)
        s->by_symbol[step->symbols.items[i]->value.i].last = t;
}

static void take_earliest_phase(task *t) {
    t->phase = t->host ? 1 : 2;
    for (int i = 0; i < t->needs.count; i++)
        t->phase = PC_MAX(t->phase, t->needs.items[i]->phase + (t->needs.items[i]->host != t->host));
    for (int i = 0; t->host && i < t->needs.count; i++)
        if (t->needs.items[i]->phase == t->phase)
            t->round = PC_MAX(t->round, t->needs.items[i]->round);
    t->round += t->step->kind == PC_STEP_FETCH;
}

static void delay_kernels(task *tasks, int count) {
    for (int i = 0, after_host = 2; i < count; i++) {
        if (tasks[i].host)
            after_host = PC_MAX(after_host, tasks[i].phase + 1);
        tasks[i].latest = tasks[i].host ? tasks[i].phase : after_host;
    }
    for (int i = count - 1; i >= 0; i--) {
        task *t = &tasks[i];
        t->phase = PC_MAX(t->phase, t->latest);
        for (int j = 0; j < t->needs.count; j++) {
            task *needed = t->needs.items[j];
            if (!needed->host)
                needed->latest = PC_MIN(needed->latest, t->phase - t->host);
        }
    }
}

static int compare_tasks(const void *first, const void *second) {
    const task *a = first, *b = second;
    bool a_fetches = a->step->kind == PC_STEP_FETCH, b_fetches = b->step->kind == PC_STEP_FETCH;
    if (a->phase != b->phase)
        return a->phase - b->phase;
    if (a->round != b->round)
        return a->round - b->round;
    return a_fetches != b_fetches ? b_fetches - a_fetches : a->position - b->position;
}

static void merge_fetch(pc_pass *pass, pc_step *into, const pc_step *fetch) {
    pc_arena *arena = pass->plan->arena;
    for (int i = 0; i < fetch->symbols.count; i++) {
        PC_PUSH(arena, into->symbols, fetch->symbols.items[i]);
        PC_PUSH(arena, into->inputs, fetch->inputs.items[i]);
        PC_PUSH(arena, into->fetch.offsets, fetch->fetch.offsets.items[i]);
    }
    pc_add_nodes(pass, into, fetch);
}

static void schedule_block(pc_pass *pass, pc_block *block, void *user) {
    int count = block->steps.count;
    task *tasks = PC_ARRAY(pass->arena, task, count);
    for (int i = 0; i < count; i++) {
        pc_step *step = block->steps.items[i];
        bool host = !pc_is_kernel(step) || (pass->setup->has_device && step->place == PC_ON_HOST);
        tasks[i] = (task){.step = step, .block = block, .position = i, .host = host};
        link_task(pass, user, &tasks[i]);
        take_earliest_phase(&tasks[i]);
    }
    delay_kernels(tasks, count);

    task *sorted = pc_copy(pass->arena, tasks, (size_t)count * sizeof *tasks);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_tasks);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        const task *t = &sorted[i];
        if (i && t->step->kind == PC_STEP_FETCH && t[-1].step->kind == PC_STEP_FETCH && t[-1].phase == t->phase &&
            t[-1].round == t->round)
            merge_fetch(pass, block->steps.items[kept - 1], t->step);
        else
            block->steps.items[kept++] = t->step;
    }
    block->steps.count = kept;
}

void pc_schedule(pc_pass *pass) {
    scheduler s = {.by_tensor = PC_ARRAY(pass->arena, task *, pass->plan->tensors.count),
                   .by_symbol = PC_ARRAY(pass->arena, symbol_use, pass->plan->symbols.count)};
    pc_each_block(pass, schedule_block, &s);
}

/* ---- Segments ---- */

static const char *host_action(const pc_step *step) {
    switch (step->kind) {
    case PC_STEP_FETCH:
        return "the host reads a size or a condition";
    case PC_STEP_REQUIRE:
        return "the host checks sizes";
    case PC_STEP_COPY:
        return "a copy between host and device";
    case PC_STEP_IF:
        return "the host picks a branch";
    case PC_STEP_LOOP:
        return "the host runs a loop";
    case PC_STEP_LATE:
        return "the host evaluates a late node";
    default:
        return "a custom operator";
    }
}

static const char *describe_action(pc_pass *pass, const pc_step *step, const char *prefix) {
    if (!step->nodes.count)
        return pc_format(pass->plan->arena, "%s%s", prefix, host_action(step));
    const pc_node_info *node = &pass->plan->nodes.items[step->nodes.items[0]];
    return pc_format(pass->plan->arena, "%s%s, for %s '%s'", prefix, host_action(step), node->op_type, node->name);
}

/* Why `step` cannot share a segment with `previous`, or NULL if it can. `cause` is the most telling
 * host step since the last kernel. */
static const char *split_reason(pc_pass *pass, const pc_step *previous, const pc_step *cause, const pc_step *step) {
    if (!pc_is_kernel(step))
        return describe_action(pass, step, "");
    if (step->direct && !(previous && previous->direct && previous->place == step->place))
        return pc_format(pass->plan->arena, "split_ops has '%s'",
                         pc_step_matches(pass, step, &pass->options->split_ops));
    if (!previous)
        return "the start of its block";
    if (!pc_is_kernel(previous))
        return describe_action(pass, cause, "after ");
    if (previous->place != step->place)
        return step->place == PC_ON_HOST ? "the CPU takes over" : "the device takes over";
    return previous->direct != step->direct ? "after a step in split_ops" : NULL;
}

static void cut_block(pc_pass *pass, pc_block *block, void *user) {
    int *segments = user;
    const pc_step *previous = NULL, *cause = NULL;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        step->direct = pc_step_matches(pass, step, &pass->options->split_ops) != NULL;
        step->split_reason = split_reason(pass, previous, cause, step);
        step->segment = step->split_reason ? (*segments)++ : *segments - 1;
        if (pc_is_kernel(step))
            cause = NULL;
        else if (!cause || step->kind != PC_STEP_REQUIRE)
            cause = step;
        previous = step;
    }
}

void pc_cut_segments(pc_pass *pass) {
    pc_each_block(pass, cut_block, &(int){0});
}
