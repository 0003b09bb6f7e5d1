/* Loading a segment: its tensors' lifetimes, its code, its slots and the key of its graphs. */
#include "base/log.h"
#include "run/load/runner.h"

typedef struct segment_loader {
    pc_loader *loader;
    pc_arena *arena;
    pc_plan *plan;
    pc_stage *stage;
    pc_segment *segment;
    pc_formula_writer writer;
    pc_table writers; /* by the ids of tensors: the task */
    pc_table keyed;   /* by the ids of expressions */
} segment_loader;

/* ---- The key ---- */

/* A function of buckets is keyed by the buckets, of which a segment has few; anything else by itself. */
static void add_to_key(segment_loader *s, pc_expr x) {
    if (!(x->flags & PC_HAS_SYMBOL) || pc_table_get(&s->keyed, &x->id, sizeof x->id))
        return;
    pc_table_put(&s->keyed, &x->id, sizeof x->id, x);
    if (x->op == PC_BUCKET || x->is_exact) {
        PC_PUSH(s->arena, s->segment->key, pc_formulas_add(&s->writer, x));
        return;
    }
    for (int i = 0; i < x->count; i++)
        add_to_key(s, x->args[i]);
}

typedef struct guarded {
    segment_loader *loader;
    pc_expr guard;
} guarded;

/* A tactic's exact sizes count only where it may run, so that they do not split other buckets. */
static void add_under_guard(void *user, pc_expr x) {
    const guarded *g = user;
    add_to_key(g->loader, x->is_exact ? pc_select(g->guard, x, pc_like(x, 0)) : x);
}

static void add_tactic_to_key(segment_loader *s, const pc_tactic *tactic) {
    add_to_key(s, tactic->guard);
    pc_visit_fixed_values(tactic, add_under_guard, &(guarded){s, tactic->guard});
}

/* ---- Tensors ---- */

static void touch(segment_loader *s, const pc_tensor *tensor, int position) {
    if (tensor->place != s->segment->place || tensor->storage == PC_BOXED)
        pc_fail(PRECAST_INTERNAL, "a kernel uses tensor %d, which is not in its place", tensor->id);
    PC_PUSH(s->arena, s->stage->tasks[position].touched, tensor->id);
}

static void add_product(segment_loader *s, const pc_tensor *tensor, int position) {
    pc_segment *segment = s->segment;
    pc_task *task = &s->stage->tasks[position];
    pc_table_put(&s->writers, &tensor->id, sizeof tensor->id, task);
    pc_expr elements = pc_shape_elements(s->plan->pool, &tensor->shape);
    if (tensor->storage == PC_LOCAL) {
        elements = pc_capacity(elements);
        add_to_key(s, elements);
    }
    pc_written product = {.id = tensor->id,
                          .elements = pc_formulas_add_size(&s->writer, elements),
                          .element_bytes = (int)precast_dtype_size(tensor->dtype),
                          .first = position,
                          .last = position,
                          .output = s->loader->outputs[tensor->id]};
    if (tensor->storage == PC_LOCAL) {
        s->loader->locals[tensor->id] = segment->locals.count;
        PC_PUSH(s->arena, task->locals, segment->locals.count);
        PC_PUSH(s->arena, segment->locals, product);
    } else {
        PC_PUSH(s->arena, segment->lasting, product);
    }
}

/* The task waits for all that have used the tensor so far, since it changes what they see. */
static void add_part(segment_loader *s, const pc_tensor *tensor, int position) {
    pc_task *tasks = s->stage->tasks, *task = &tasks[position];
    for (int earlier = position - 1, first = 0; !first; earlier--) {
        for (int i = 0; i < tasks[earlier].touched.count; i++)
            if (tasks[earlier].touched.items[i] == tensor->id)
                PC_PUSH(s->arena, task->needs, earlier);
        first = pc_table_get(&s->writers, &tensor->id, sizeof tensor->id) == &tasks[earlier];
    }
    pc_table_put(&s->writers, &tensor->id, sizeof tensor->id, task);
    int local = s->loader->locals[tensor->id];
    if (local >= 0) {
        PC_PUSH(s->arena, task->locals, local);
        s->segment->locals.items[local].last = position;
    }
}

static void add_read(segment_loader *s, const pc_tensor *tensor, int position) {
    pc_task *task = &s->stage->tasks[position];
    const pc_task *writer = pc_table_get(&s->writers, &tensor->id, sizeof tensor->id);
    if (writer && writer != task)
        PC_PUSH(s->arena, task->needs, (int)(writer - s->stage->tasks));
    if (tensor->storage != PC_LOCAL)
        return;
    if (!writer)
        pc_fail(PRECAST_INTERNAL, "a kernel reads tensor %d, which is local to another segment", tensor->id);
    int local = s->loader->locals[tensor->id];
    PC_PUSH(s->arena, task->locals, local);
    s->segment->locals.items[local].last = position;
}

static void find_lifetimes(segment_loader *s) {
    for (int position = 0; position < s->stage->task_count; position++) {
        const pc_tensors *reads = pc_task_reads(s->loader, &s->stage->tasks[position]);
        const pc_tensors *writes = pc_task_writes(s->loader, &s->stage->tasks[position]);
        for (int i = 0; i < writes->count; i++) {
            touch(s, writes->items[i], position);
            bool is_begun = pc_table_get(&s->writers, &writes->items[i]->id, sizeof(int)) != NULL;
            (is_begun ? add_part : add_product)(s, writes->items[i], position);
        }
        for (int i = 0; i < reads->count; i++) {
            touch(s, reads->items[i], position);
            add_read(s, reads->items[i], position);
        }
    }
}

/* Whether the longest chain of tasks leaves out more than an eighth of them. */
static bool has_branches(const segment_loader *s) {
    int count = s->stage->task_count, longest = 0;
    int *chains = PC_ARRAY(s->loader->scratch, int, count);
    for (int position = 0; position < count; position++) {
        const pc_ints *needs = &s->stage->tasks[position].needs;
        for (int i = 0; i < needs->count; i++)
            chains[position] = PC_MAX(chains[position], chains[needs->items[i]]);
        chains[position]++;
        longest = PC_MAX(longest, chains[position]);
    }
    return count - longest > count / 8;
}

/* ---- Extents ---- */

static void check_extent(segment_loader *s, pc_expr extent) {
    if (pc_is_host(extent) && extent->hi == INT64_MAX)
        pc_formulas_add_size(&s->writer, extent);
}

static void check_variable(void *user, pc_expr x) {
    if (x->op == PC_VAR)
        check_extent(user, x->args[0]);
}

static void check_variables_in(void *user, pc_expr *slot) {
    if ((*slot)->flags & PC_HAS_SYMBOL)
        pc_visit(slot, 1, check_variable, user);
}

/* All that is left of the size of a tensor that was fused away is the extents of its reader's loops. */
static void check_extents(segment_loader *s) {
    for (int position = 0; position < s->stage->task_count; position++) {
        const pc_step *step = s->stage->tasks[position].step;
        for (int axis = 0; axis < step->domain.rank; axis++)
            check_extent(s, step->domain.dims[axis]);
        pc_step_exprs((pc_step *)step, check_variables_in, s);
    }
}

/* ---- Tactics ---- */

/* NULL for a library call that cannot be made here. */
static const pc_executable *load_code(segment_loader *s, const pc_launch *launch) {
    pc_runner *runner = s->loader->runner;
    pc_device *device = runner->device;
    if (!launch->kernel) {
        PC_PUSH(s->arena, runner->library_calls, NULL);
        pc_executable **call = &runner->library_calls.items[runner->library_calls.count - 1];
        pc_check(device->plan_library(device, launch, call));
        return *call;
    }
    pc_executable **kernel = &runner->kernels[launch->kernel->index];
    if (!*kernel)
        pc_check(device->load_kernel(device, launch->kernel, kernel));
    return *kernel;
}

/* Whether a tactic would leave unwritten a tensor that is to stay visible. */
static bool hides_pinned(const segment_loader *s, const pc_tactic *tactic, int position) {
    for (int absorbed = position - tactic->absorbs; absorbed < position; absorbed++) {
        const pc_tensors *writes = pc_task_writes(s->loader, &s->stage->tasks[absorbed]);
        for (int i = 0; i < writes->count; i++) {
            int local = s->loader->locals[writes->items[i]->id];
            if (writes->items[i]->pinned && local >= 0 && s->segment->locals.items[local].last <= position)
                return true;
        }
    }
    return false;
}

static void add_choice(segment_loader *s, const pc_tactic *tactic, int position) {
    if (tactic->absorbs < 0 || tactic->absorbs > position)
        pc_fail(PRECAST_INTERNAL, "the tactic %s absorbs steps of another segment", tactic->name);
    if (hides_pinned(s, tactic, position))
        return;
    pc_choice choice = {tactic, PC_ARRAY(s->arena, const pc_executable *, tactic->launches.count)};
    for (int i = 0; i < tactic->launches.count; i++) {
        choice.code[i] = load_code(s, &tactic->launches.items[i]);
        if (!choice.code[i]) {
            pc_log(s->loader->runner->options->log_level, PRECAST_LOG_VERBOSE,
                   "the tactic %s is not available here; its step uses the next", tactic->name);
            return;
        }
    }
    PC_PUSH(s->arena, s->stage->tasks[position].choices, choice);
    pc_slots_add(&s->segment->slots, tactic);
    add_tactic_to_key(s, tactic);
}

static void load_tactics(segment_loader *s) {
    pc_segment *segment = s->segment;
    for (int position = 0; position < s->stage->task_count; position++) {
        const pc_step *step = s->stage->tasks[position].step;
        segment->direct |= step->direct;
        for (int i = 0; i < step->tactics.count; i++)
            add_choice(s, step->tactics.items[i], position);
        int maps = 0;
        for (int i = 0; i < step->tactics.count; i++)
            maps = PC_MAX(maps, pc_tactic_maps(step->tactics.items[i], NULL));
        segment->most_maps += maps;
    }
    for (int i = 0; i < segment->slots.list.count; i++) {
        const pc_slot *slot = &segment->slots.list.items[i];
        PC_PUSH(s->arena, segment->sources,
                slot->tensor ? ~slot->tensor->id : pc_formulas_add(&s->writer, slot->value));
    }
    pc_runner *runner = s->loader->runner;
    segment->first_slot = runner->slot_count;
    runner->slot_count += pc_first_map_slot(&segment->slots) + segment->most_maps * PC_MAP_SLOTS;
}

void pc_load_segment(pc_loader *loader, pc_stage *stage) {
    pc_runner *runner = loader->runner;
    pc_segment *segment = PC_NEW(&runner->arena, pc_segment);
    stage->segment = segment;
    segment->index = runner->segment_count++;
    segment->place = stage->tasks->step->place;
    if (segment->place == PC_ON_DEVICE && !runner->device)
        pc_fail(PRECAST_DAMAGED, "a plan for the CPU has a step on a device");
    segment->launches = segment->place == PC_ON_DEVICE && !runner->device->host_view;
    segment->slots.positions.arena = &runner->arena;
    segment_loader s = {
        .loader = loader,
        .arena = &runner->arena,
        .plan = loader->routine->plan,
        .stage = stage,
        .segment = segment,
        .writer = pc_formulas_begin(&runner->arena, loader->scratch, &loader->routine->registers, &stage->formulas),
        .writers = {.arena = loader->scratch},
        .keyed = {.arena = loader->scratch}};
    find_lifetimes(&s);
    check_extents(&s);
    if (segment->launches) {
        load_tactics(&s);
        segment->branches = runner->options->branches > 1 && !segment->direct && has_branches(&s);
        return;
    }
    for (int i = 0; i < stage->task_count; i++)
        pc_load_cpu_task(loader, &stage->tasks[i]);
}
