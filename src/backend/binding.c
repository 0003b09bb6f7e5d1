/* A launch's arguments, and the parameter block, for a binding. */
#include "backend/backend.h"

/* Tensors and expressions are numbered apart, and an absent value has a number of its own. */
static int64_t slot_key(const pc_arg *arg) {
    if (arg->kind == PC_ARG_ADDRESS_SLOT)
        return -2 - (int64_t)arg->tensor->id;
    return arg->value ? arg->value->id : -1;
}

static bool is_slot(const pc_arg *arg) {
    return arg->kind == PC_ARG_ADDRESS_SLOT || arg->kind == PC_ARG_VALUE_SLOT;
}

static void add_slot(pc_slots *slots, const pc_arg *arg) {
    int64_t key = slot_key(arg);
    if (pc_table_get(&slots->positions, &key, sizeof key))
        return;
    if (arg->kind == PC_ARG_ADDRESS_SLOT ? arg->tensor->storage == PC_LOCAL : !arg->value)
        pc_fail(PRECAST_INTERNAL, "a slot of the block must hold a value, or a tensor that is not local");
    pc_arena *arena = slots->positions.arena;
    pc_table_put(&slots->positions, &key, sizeof key, pc_copy(arena, &slots->list.count, sizeof slots->list.count));
    PC_PUSH(arena, slots->list,
            arg->kind == PC_ARG_ADDRESS_SLOT ? (pc_slot){.tensor = arg->tensor} : (pc_slot){.value = arg->value});
}

/* So a map changes only with its tensor's address or with a slot. */
static void add_sizes(pc_slots *slots, const pc_tensor_map *map) {
    for (int axis = 0; axis < map->rank; axis++) {
        if (!pc_is_const(map->sizes[axis]))
            add_slot(slots, &(pc_arg){.kind = PC_ARG_VALUE_SLOT, .value = map->sizes[axis]});
        if (axis && !pc_is_const(map->strides[axis]))
            add_slot(slots, &(pc_arg){.kind = PC_ARG_VALUE_SLOT, .value = map->strides[axis]});
    }
}

void pc_slots_add(pc_slots *slots, const pc_tactic *tactic) {
    for (int i = 0; i < tactic->launches.count; i++)
        for (int j = 0; j < tactic->launches.items[i].args.count; j++) {
            const pc_arg *arg = &tactic->launches.items[i].args.items[j];
            if (is_slot(arg))
                add_slot(slots, arg);
            else if (arg->kind == PC_ARG_TENSOR_MAP_SLOT)
                add_sizes(slots, arg->map);
        }
}

int pc_tactic_maps(const pc_tactic *tactic, const pc_arg **maps) {
    int count = 0;
    for (int i = 0; i < tactic->launches.count; i++)
        for (int j = 0; j < tactic->launches.items[i].args.count; j++) {
            const pc_arg *arg = &tactic->launches.items[i].args.items[j];
            if (arg->kind == PC_ARG_TENSOR_MAP_SLOT && maps)
                maps[count] = arg;
            count += arg->kind == PC_ARG_TENSOR_MAP_SLOT;
        }
    return count;
}

static pc_scalar evaluate(pc_expr x, const pc_scalar *symbols) {
    if (!x)
        return (pc_scalar){0};
    return pc_is_const(x) ? x->value : pc_evaluate(x, symbols);
}

static pc_scalar address(const void *base, int64_t offset) {
    return (pc_scalar){.i = (int64_t)(intptr_t)base + offset};
}

void pc_slots_fill(const pc_binding *binding, pc_scalar *values) {
    for (int i = 0; i < binding->slots->list.count; i++) {
        const pc_slot *slot = &binding->slots->list.items[i];
        values[i] =
            slot->tensor ? address(binding->tensors[slot->tensor->id], 0) : evaluate(slot->value, binding->symbols);
    }
}

int64_t pc_tactic_counters(const pc_tactic *tactic, const pc_scalar *symbols) {
    int64_t most = 0;
    for (int i = 0; i < tactic->launches.count; i++)
        for (int j = 0; j < tactic->launches.items[i].args.count; j++) {
            const pc_arg *arg = &tactic->launches.items[i].args.items[j];
            int64_t words = arg->kind == PC_ARG_COUNTERS ? evaluate(arg->value, symbols).i : 0;
            most = PC_MAX(most, words);
        }
    return most;
}

int64_t pc_tactic_workspace(const pc_tactic *tactic, const pc_scalar *symbols) {
    return evaluate(tactic->workspace, symbols).i;
}

int pc_tactic_launches(const pc_tactic *tactic, const pc_scalar *symbols) {
    int count = 0;
    for (int i = 0; i < tactic->launches.count; i++)
        count += !pc_launch_is_empty(&tactic->launches.items[i], symbols);
    return count;
}

static void visit_if_present(pc_expr x, void (*visit)(void *user, pc_expr x), void *user) {
    if (x)
        visit(user, x);
}

void pc_visit_fixed_values(const pc_tactic *tactic, void (*visit)(void *user, pc_expr x), void *user) {
    visit_if_present(tactic->workspace, visit, user);
    for (int i = 0; i < tactic->launches.count; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        for (int axis = 0; axis < 3; axis++)
            visit_if_present(launch->grid[axis], visit, user);
        for (int j = 0; j < launch->args.count; j++) {
            const pc_arg *arg = &launch->args.items[j];
            visit_if_present(is_slot(arg) ? NULL : arg->value, visit, user);
            for (int axis = 0; arg->kind == PC_ARG_TENSOR_MAP && axis < arg->map->rank; axis++) {
                visit_if_present(arg->map->sizes[axis], visit, user);
                visit_if_present(axis ? arg->map->strides[axis] : NULL, visit, user);
            }
        }
    }
}

static int64_t map_slot(const pc_arg *arg, const pc_binding *binding) {
    int64_t position = 0;
    while (binding->maps[position] != arg)
        position++;
    return pc_first_map_slot(binding->slots) + position * PC_MAP_SLOTS;
}

pc_scalar pc_resolve_arg(const pc_arg *arg, const pc_binding *binding) {
    if (is_slot(arg)) {
        int64_t key = slot_key(arg);
        const int *position = pc_table_get(&binding->slots->positions, &key, sizeof key);
        return address(binding->block, *position * (int64_t)sizeof(pc_scalar));
    }
    switch (arg->kind) {
    case PC_ARG_VALUE:
        return evaluate(arg->value, binding->symbols);
    case PC_ARG_TENSOR_MAP_SLOT:
        return address(binding->block, map_slot(arg, binding) * (int64_t)sizeof(pc_scalar));
    case PC_ARG_COUNTERS:
        return address(binding->counters, 0);
    case PC_ARG_FAULT:
        return address(binding->fault, 0);
    default:
        return address(arg->tensor ? binding->tensors[arg->tensor->id] : binding->workspace,
                       evaluate(arg->value, binding->symbols).i);
    }
}

bool pc_launch_is_empty(const pc_launch *launch, const pc_scalar *symbols) {
    for (int axis = 0; axis < 3; axis++)
        if (launch->grid[axis] && evaluate(launch->grid[axis], symbols).i <= 0)
            return true;
    return false;
}
