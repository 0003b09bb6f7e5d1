/* The order of maps among the other steps, maps that share a kernel, and the axes that they loop over. */
#include "build/passes/maps.h"

enum { WINDOW = 6, MAX_STORES = 6 };

/* ---- Order ---- */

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

/* Puts each map just before its first reader, where that reader's tactic may absorb it. */
void pc_order_maps(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, order_block, NULL);
}

/* ---- Maps with one domain ---- */

static bool has_reductions(const pc_step *step) {
    for (int i = 0; i < step->stores.count; i++)
        if (step->stores.items[i].value->flags & PC_HAS_REDUCE)
            return true;
    return false;
}

static uint64_t rows_of(pc_pass *pass, const pc_step *step) {
    uint64_t rows = 0;
    for (int i = 0; i < step->stores.count; i++) {
        pc_exprs reductions = pc_find_all(pass, step->stores.items[i].value, PC_REDUCE);
        for (int j = 0; j < reductions.count; j++)
            rows |= reductions.items[j]->vars & (PC_VAR_BIT(PC_STEP_VARS) - 1);
    }
    return rows;
}

static bool is_own_point(const pc_step *step, const pc_tensor *tensor, const pc_expr *index, uint64_t axes) {
    if (!pc_shape_equal(&tensor->shape, &step->domain))
        return false;
    for (int axis = 0; axis < step->domain.rank; axis++)
        if (axes & PC_VAR_BIT(axis) && index[axis] != pc_var(axis, step->domain.dims[axis]))
            return false;
    return true;
}

/* `value`, of a later map, without reads of what `step` stores; NULL if that would repeat work. Only a
 * norm reads again: its row of the sum before it, whose terms are at hand. */
static pc_expr without_reads_of(pc_pass *pass, const pc_step *step, pc_expr value, uint64_t same_axes) {
    for (int i = 0; i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        pc_exprs reads = pc_find_all(pass, value, PC_READ);
        for (int j = 0; j < reads.count; j++) {
            if (reads.items[j]->value.i == store->tensor->id &&
                !(is_own_point(step, store->tensor, store->index, ~(uint64_t)0) &&
                  is_own_point(step, store->tensor, reads.items[j]->args + 1, same_axes)))
                return NULL;
        }
        value = pc_expand_all(pass, store, value);
    }
    return value;
}

static bool merge(pc_pass *pass, pc_step *into, pc_step *map, bool reads_it) {
    const pc_store *store = &map->stores.items[0];
    if (into->kind != PC_STEP_MAP || !into->stores.count || into->stores.count == MAX_STORES ||
        !pc_shape_equal(&into->domain, &map->domain) || !pc_may_fuse(pass, into, map))
        return false;
    if (pc_step_reads(pass->arena, pass->plan, into).count + pc_step_reads(pass->arena, pass->plan, map).count >
        PC_MAX_SOURCES)
        return false;
    bool first_reduces = has_reductions(into), second_reduces = has_reductions(map);
    if (first_reduces && second_reduces ? reads_it || rows_of(pass, into) != rows_of(pass, map)
                                        : first_reduces != second_reduces && !reads_it)
        return false;
    pc_expr value = without_reads_of(pass, into, store->value,
                                     second_reduces && !first_reduces ? rows_of(pass, map) : ~(uint64_t)0);
    if (!value)
        return false;
    pc_step_store(pass->plan, into, store->tensor, store->index, value);
    pc_add_nodes(pass, into, map);
    map->stores.count = 0;
    return true;
}

static void merge_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        PC_PUSH(pass->arena, steps, step);
        const pc_store *store = pc_plain_store(step);
        if (!store)
            continue;
        pc_usage *own = pc_usage_of(pass, store->tensor);
        pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
        int ready = -1;
        for (int j = 0; j < reads.count; j++)
            if (pc_usage_of(pass, reads.items[j])->block == block)
                ready = PC_MAX(ready, pc_usage_of(pass, reads.items[j])->position);
        for (int j = i - 1; j >= PC_MAX(PC_MAX(ready, 0), i - WINDOW) && block->steps.items[j]->kind == PC_STEP_MAP;
             j--) {
            if (merge(pass, block->steps.items[j], step, j == ready)) {
                own->position = j;
                break;
            }
        }
    }
    pc_set_steps(pass, block, &steps);
}

/* Neighbouring maps over one domain become one step with several stores. */
void pc_merge_maps(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, merge_block, NULL);
}

/* ---- Axes ---- */

static void count_division(void *user, pc_expr x) {
    *(int *)user += (x->op == PC_DIV || x->op == PC_MOD) && x->type == PC_INT && x->vars;
}

static int divisions_in(pc_pass *pass, pc_step *step) {
    pc_exprs exprs = pc_exprs_of(pass, step);
    int count = 0;
    pc_visit(exprs.items, exprs.count, count_division, &count);
    return count;
}

/* The step with `axis` and the next as one, in `joined`, whose stores are its own. */
static void join_axes(const pc_step *step, int axis, pc_step *joined) {
    const pc_shape *domain = &step->domain;
    joined->domain.rank = domain->rank - 1;
    for (int i = 0; i < joined->domain.rank; i++)
        joined->domain.dims[i] =
            i == axis ? pc_mul(domain->dims[i], domain->dims[i + 1]) : domain->dims[i + (i > axis)];
    pc_index at = pc_index_of_domain(&joined->domain), values = {0};
    for (int i = 0; i < domain->rank; i++)
        values.at[i] = at.at[i - (i > axis)];
    pc_unravel(&PC_SHAPE(domain->dims[axis], domain->dims[axis + 1]), at.at[axis], values.at + axis);
    pc_substitute_step(joined, values.at, domain->rank);
}

static void collapse(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind != PC_STEP_MAP)
        return;
    for (int axis = step->domain.rank - 2; axis >= 0; axis--) {
        uint64_t rows = rows_of(pass, step);
        bool unit = pc_is_int(step->domain.dims[axis], 1) || pc_is_int(step->domain.dims[axis + 1], 1);
        if (!unit && !(rows & PC_VAR_BIT(axis)) != !(rows & PC_VAR_BIT(axis + 1)))
            continue;
        pc_step joined = *step;
        joined.stores.items = pc_copy(pass->arena, step->stores.items, (size_t)step->stores.count * sizeof(pc_store));
        join_axes(step, axis, &joined);
        if (!unit && divisions_in(pass, &joined) > divisions_in(pass, step))
            continue;
        step->domain = joined.domain;
        for (int i = 0; i < step->stores.count; i++)
            step->stores.items[i] = joined.stores.items[i];
    }
}

/* Joins neighbouring axes of a flattened map wherever no index then needs a division. */
void pc_collapse_axes(pc_pass *pass) {
    pc_each_step(pass, collapse, NULL);
}

/* ---- Labels ---- */

static const char *label_of_map(pc_pass *pass, const pc_step *step) {
    pc_expr value = step->stores.items[step->stores.count - 1].value;
    if (!has_reductions(step))
        return step->stores.count == 1 && value->op == PC_READ ? "move" : "elementwise";
    int sums = 0, maxima = 0;
    pc_exprs reductions = pc_find_all(pass, value, PC_REDUCE);
    for (int i = 0; i < reductions.count; i++) {
        /* A reduction inside another counts once, with the outer one. */
        bool repeated = false;
        for (int j = 0; j < i; j++)
            repeated |= reductions.items[j]->order == reductions.items[i]->order;
        sums += !repeated && reductions.items[i]->value.i == PC_ADD;
        maxima += !repeated && reductions.items[i]->value.i == PC_MAXIMUM;
    }
    if (!(value->vars & ~rows_of(pass, step)))
        return "reduce";
    if (sums && maxima && pc_find_all(pass, value, PC_EXP).count)
        return "softmax";
    if (sums && pc_find_all(pass, value, PC_SQRT).count)
        return sums > 1 ? "layer_norm" : "rms_norm";
    return "rows";
}

static void label(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (!step->label && pc_is_kernel(step))
        step->label = step->kind == PC_STEP_MAP ? label_of_map(pass, step) : pc_step_kind_name(step->kind);
}

void pc_label_steps(pc_pass *pass) {
    pc_each_step(pass, label, NULL);
}
