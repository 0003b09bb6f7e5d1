/* Hooks: which tensors each step can show, and showing them. */
#include <string.h>

#include "run/context.h"

/* ---- At load ---- */

typedef struct tap_finder {
    pc_loader *loader;
    const struct tap_finder *outer; /* that of the body around this one, or NULL */
    pc_table tensors;               /* by name; those whose mark is the task's index belong to the task at hand */
    pc_table found;                 /* by node, point and position: a node's work may be spread over several steps */
} tap_finder;

static void enter_tensors(tap_finder *finder, const pc_task *task, const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        if (tensor && tensor->name) {
            pc_table_put_text(&finder->tensors, tensor->name, tensor);
            finder->loader->marks[tensor->id] = ~task->index;
        }
    }
}

/* A body's steps may do work of the nodes around it, the Loop's own included, which show their tensors there. */
static bool is_found(const tap_finder *finder, const int *key, size_t size) {
    for (; finder; finder = finder->outer)
        if (pc_table_get(&finder->found, key, size))
            return true;
    return false;
}

static void add_taps(tap_finder *finder, pc_task *task, int node, precast_hook_point point, const pc_strings *names) {
    pc_loader *loader = finder->loader;
    for (int i = 0; i < names->count; i++) {
        const pc_tensor *tensor = pc_table_get_text(&finder->tensors, names->items[i]);
        int key[] = {node, (int)point, i};
        if (!tensor || loader->marks[tensor->id] != ~task->index || is_found(finder, key, sizeof key))
            continue;
        if (tensor->in_parts && task->index < loader->writers[tensor->id])
            continue;
        pc_table_put(&finder->found, key, sizeof key, tensor);
        PC_PUSH(&loader->runner->arena, task->taps, (pc_tap){point, node, tensor, loader->locals[tensor->id]});
    }
}

static void find_taps(tap_finder *finder, pc_task *task) {
    const pc_step *step = task->step;
    const pc_plan *plan = finder->loader->routine->plan;
    enter_tensors(finder, task, pc_task_reads(finder->loader, task));
    if (pc_is_kernel(step))
        enter_tensors(finder, task, pc_task_writes(finder->loader, task));
    for (int i = 0; i < step->nodes.count; i++) {
        int node = step->nodes.items[i];
        add_taps(finder, task, node, PRECAST_HOOK_INPUT, &plan->nodes.items[node].inputs);
        if (pc_is_kernel(step))
            add_taps(finder, task, node, PRECAST_HOOK_OUTPUT, &plan->nodes.items[node].outputs);
    }
    if (pc_is_kernel(step))
        return;
    /* The host shows a step's inputs before it runs, when its outputs do not exist. */
    enter_tensors(finder, task, pc_task_writes(finder->loader, task));
    for (int i = 0; i < step->nodes.count; i++)
        add_taps(finder, task, step->nodes.items[i], PRECAST_HOOK_OUTPUT,
                 &plan->nodes.items[step->nodes.items[i]].outputs);
}

static void find_in_body(pc_loader *loader, const tap_finder *outer, const pc_body *body) {
    tap_finder finder = {loader, outer, {.arena = loader->scratch}, {.arena = loader->scratch}};
    for (int s = 0; s < body->stages.count; s++)
        for (int i = 0; i < body->stages.items[s].task_count; i++)
            find_taps(&finder, &body->stages.items[s].tasks[i]);
    for (int s = 0; s < body->stages.count; s++) {
        const pc_stage *stage = &body->stages.items[s];
        for (int i = 0; i < PC_COUNT(stage->bodies) && stage->bodies[i]; i++)
            find_in_body(loader, &finder, stage->bodies[i]);
    }
}

void pc_load_taps(pc_loader *loader) {
    find_in_body(loader, NULL, &loader->routine->main);
}

/* ---- Setting one ---- */

typedef struct name_list {
    const pc_runner *runner;
    pc_hook *hook;
    const char *const *names;
    size_t count;
} name_list;

static void list_visible(pc_arena *arena, const pc_body *body, pc_table *table, pc_strings *names) {
    for (int s = 0; s < body->stages.count; s++) {
        const pc_stage *stage = &body->stages.items[s];
        for (int i = 0; i < PC_COUNT(stage->bodies) && stage->bodies[i]; i++)
            list_visible(arena, stage->bodies[i], table, names);
        for (int t = 0; t < stage->task_count; t++)
            for (int i = 0; i < stage->tasks[t].taps.count; i++) {
                const char *name = stage->tasks[t].taps.items[i].tensor->name;
                pc_table_put_text(table, name, name);
                PC_PUSH(arena, *names, name);
            }
    }
}

static bool is_in_model(const pc_plan *plan, const char *name) {
    for (int i = 0; i < plan->nodes.count; i++)
        for (int j = 0; j < plan->nodes.items[i].outputs.count; j++)
            if (!strcmp(plan->nodes.items[i].outputs.items[j], name))
                return true;
    return false;
}

static void copy_names(pc_arena *scratch, void *user) {
    const name_list *list = user;
    const pc_runner *runner = list->runner;
    pc_table visible = {.arena = scratch};
    pc_strings candidates = {0};
    for (int i = 0; i < runner->program->plans.count; i++)
        list_visible(scratch, &runner->routines[i].main, &visible, &candidates);
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->names[i];
        if (pc_table_get_text(&visible, name)) {
            pc_table_put_text(&list->hook->names, name, list->hook);
            continue;
        }
        bool known = is_in_model(runner->routines[0].plan, name);
        if (known && pc_matches_any(&runner->options->visible, name))
            pc_fail(PRECAST_INVALID_ARGUMENT, "no step of the engine computes the tensor '%s', so no hook can see it",
                    name);
        if (known)
            pc_fail(PRECAST_INVALID_ARGUMENT,
                    "the engine has fused the tensor '%s' away; name it in the visible option", name);
        const char *meant = pc_suggest(name, candidates.items, candidates.count);
        if (meant)
            pc_fail(PRECAST_INVALID_ARGUMENT, "the engine shows no tensor '%s'; did you mean '%s'?", name, meant);
        pc_fail(PRECAST_INVALID_ARGUMENT, "the engine shows no tensor '%s'", name);
    }
}

pc_status pc_set_hook(precast_context *context, precast_hook_point point, precast_hook_fn *hook, void *user,
                      const char *const *names, size_t name_count) {
    pc_hook made = {.call = hook, .user = user, .names = {.arena = &made.arena}};
    name_list list = {context->runner, &made, names, name_count};
    pc_status status = hook && name_count ? pc_with_arena(copy_names, &list) : NULL;
    pc_hook *kept = &context->hooks[point];
    pc_arena_free(status ? &made.arena : &kept->arena);
    PC_TRY(status);
    *kept = made;
    kept->names.arena = &kept->arena;
    context->hooked = context->hooks[PRECAST_HOOK_INPUT].call || context->hooks[PRECAST_HOOK_OUTPUT].call;
    return NULL;
}

/* ---- In a run ---- */

static bool is_wanted(const precast_context *context, const pc_tap *tap) {
    const pc_hook *hook = &context->hooks[tap->point];
    return hook->call && (!hook->names.count || pc_table_get_text(&hook->names, tap->tensor->name));
}

bool pc_is_watched(const precast_context *context, const pc_stage *stage) {
    for (int t = 0; t < stage->task_count; t++)
        for (int i = 0; i < stage->tasks[t].taps.count; i++)
            if (is_wanted(context, &stage->tasks[t].taps.items[i]))
                return true;
    return false;
}

/* The copies are not the context's buffers: getting one of those may give back the arena. */
static pc_status copy_to_host(precast_context *context, const precast_tensor *tensor, precast_value **copy) {
    precast_tensor blank = *tensor;
    blank.device = PRECAST_HOST;
    blank.data = NULL;
    PC_TRY(precast_value_create_tensor(&blank, copy));
    size_t bytes = (size_t)pc_tensor_elements(tensor) * precast_dtype_size(tensor->dtype);
    PC_TRY(pc_transfer(context, (*copy)->tensor.data, PC_ON_HOST, tensor->data, pc_place_of(tensor), bytes));
    return pc_place_of(tensor) == PC_ON_DEVICE ? pc_context_wait(context) : NULL;
}

static pc_status widen(precast_value **value, precast_dtype dtype) {
    const precast_tensor *narrow = &(*value)->tensor;
    if (dtype == narrow->dtype || !pc_is_float(dtype) || !pc_is_float(narrow->dtype))
        return NULL;
    precast_tensor blank = *narrow;
    blank.dtype = dtype;
    blank.data = NULL;
    precast_value *wide = NULL;
    PC_TRY(precast_value_create_tensor(&blank, &wide));
    for (int64_t i = pc_tensor_elements(narrow); i-- > 0;)
        pc_store_scalar(dtype, wide->tensor.data, i, pc_load_scalar(narrow->dtype, narrow->data, i));
    precast_value_release(*value);
    *value = wide;
    return NULL;
}

static pc_status show_datum(precast_context *context, const pc_tap *tap, const pc_datum *datum, precast_value **copy) {
    if (datum->value && datum->value->kind != PRECAST_TENSOR)
        return NULL;
    if (datum->tensor.dtype == PRECAST_STRING)
        PC_TRY(precast_value_create_tensor(&datum->tensor, copy));
    else
        PC_TRY(copy_to_host(context, &datum->tensor, copy));
    PC_TRY(widen(copy, tap->tensor->model_dtype));
    const pc_plan *plan = context->frame->routine->plan;
    const pc_node_info *node = &plan->nodes.items[tap->node];
    const pc_hook *hook = &context->hooks[tap->point];
    pc_status status = hook->call(hook->user, node->name, node->op_type, tap->tensor->name, &(*copy)->tensor);
    return pc_blame_node(plan, tap->node, pc_annotate(status, "the hook on '%s'", tap->tensor->name));
}

static pc_status show(precast_context *context, const pc_tap *tap) {
    if (!is_wanted(context, tap))
        return NULL;
    pc_datum datum = pc_datum_read(context, tap->tensor);
    precast_value *copy = NULL;
    pc_status status = show_datum(context, tap, &datum, &copy);
    precast_value_release(copy);
    pc_datum_release(&datum);
    return status;
}

pc_status pc_show_tasks(precast_context *context, const pc_stage *stage, int first, int last) {
    for (int t = first; t <= last; t++)
        for (int i = 0; i < stage->tasks[t].taps.count; i++) {
            const pc_tap *tap = &stage->tasks[t].taps.items[i];
            const pc_written *local = tap->local < 0 ? NULL : &stage->segment->locals.items[tap->local];
            bool never_written = local && local->first >= first && local->first < last && local->last <= last;
            if (!never_written)
                PC_TRY(show(context, tap));
        }
    return NULL;
}

pc_status pc_show_stage(precast_context *context, const pc_stage *stage, precast_hook_point point) {
    for (int t = 0; t < stage->task_count; t++)
        for (int i = 0; i < stage->tasks[t].taps.count; i++)
            if (stage->tasks[t].taps.items[i].point == point)
                PC_TRY(show(context, &stage->tasks[t].taps.items[i]));
    return NULL;
}
