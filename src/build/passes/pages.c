/* In a generator's model, attention that the exporter spelled out reads each sequence padded to the whole context. This
 * has it read the pages instead, with the tokens as its queries. Its score stays the model's own. */
#include "build/generator_model.h"
#include "build/passes/maps.h"
#include "ops/paging.h"

#include <string.h>

enum { MOST_EXPANSIONS = 128 };

static bool is_padded_history(const pc_pass *pass, const pc_step *step) {
    const pc_store *store = pc_plain_store(step);
    return store && store->value->op == PC_READ && !pc_is_int(store->value->args[0], true) && step->nodes.count &&
           !strcmp(pass->plan->nodes.items[step->nodes.items[0]].op_type, "GeneratorConcat");
}

/* The cache behind an operand that is history[batch, *head, key, inner], or NULL. */
static pc_tensor *cache_behind(pc_pass *pass, const pc_step *step, pc_expr read, pc_expr inner, pc_expr *head) {
    const pc_step *writer = pc_usage_of(pass, pc_tensor_of(pass->plan, read))->writer;
    while (pc_is_view(writer)) {
        read = pc_substitute(writer->stores.items[0].value, read->args + 1, read->count - 1);
        writer = pc_usage_of(pass, pc_tensor_of(pass->plan, read))->writer;
    }
    const pc_expr *at = read->args + 1;
    if (!is_padded_history(pass, writer) || !pc_is_int(read->args[0], true) ||
        at[0] != pc_var(PC_VAR_BATCH, step->domain.dims[PC_VAR_BATCH]) || at[1]->vars & ~PC_VAR_BIT(PC_VAR_HEAD) ||
        at[2] != pc_var(PC_VAR_KEY, writer->domain.dims[2]) || at[3] != inner)
        return NULL;
    *head = at[1];
    return pc_tensor_of(pass->plan, writer->stores.items[0].value);
}

/* The mask in terms of the positions, so that it need not be stored. */
static pc_expr without_maps(pc_pass *pass, pc_expr score) {
    for (int round = 0, found = true; found && round < MOST_EXPANSIONS; round++) {
        pc_exprs reads = pc_find_all(pass, score, PC_READ);
        found = false;
        for (int i = 0; i < reads.count && !found; i++) {
            const pc_step *writer = pc_usage_of(pass, pc_tensor_of(pass->plan, reads.items[i]))->writer;
            found = pc_plain_store(writer) && !pc_has_reductions(writer);
            score = found ? pc_expand_all(pass, writer->stores.items, score) : score;
        }
    }
    return pc_read_constants(pass, score);
}

/* Exporters write `mask[..., :length] = x` as a scatter, which here replaces all of the mask. */
static void map_whole_scatter(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    pc_store *store = step->stores.items;
    if (step->kind != PC_STEP_SCATTER || step->scatter.combine != PC_CONST ||
        !pc_shape_equal(&step->domain, &store->tensor->shape) || !pc_is_int(without_maps(pass, store->guard), true))
        return;
    pc_index at = pc_index_of_domain(&step->domain);
    for (int axis = 0; axis < step->domain.rank; axis++)
        if (without_maps(pass, store->index[axis]) != at.at[axis])
            return;
    pc_store old = *store;
    step->kind = PC_STEP_MAP;
    step->inputs.count = step->outputs.count = step->stores.count = 0;
    pc_step_store(pass->plan, step, old.tensor, at.at, old.value);
}

static void use_pages(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (step->kind != PC_STEP_ATTENTION || step->attention.page || !pc_is_int(step->domain.dims[PC_VAR_QUERY], 1))
        return;
    pc_attention *a = &step->attention;
    pc_index at = pc_index_of_domain(&step->domain);
    pc_expr feature = pc_var(PC_VAR_FEATURE, a->features), head = NULL, other_head = NULL;
    pc_tensor *keys = cache_behind(pass, step, a->k, feature, &head);
    pc_tensor *values = cache_behind(pass, step, a->v, at.at[PC_VAR_CHANNEL], &other_head);
    if (!keys || !values || head != other_head)
        return;
    pc_tensor *const *inputs = pass->plan->inputs.items;
    pc_paging paging = {
        inputs[PC_IN_POSITIONS], inputs[PC_IN_FIRST_PAGES], inputs[PC_IN_PAGES], inputs[PC_IN_STARTS], a->keys,
        .is_private = true,      .heads_first = true};
    pc_expr tokens = step->domain.dims[PC_VAR_BATCH], query = pc_var(PC_VAR_QUERY, tokens),
            zero = pc_int(pass->pool, 0);
    a->score = without_maps(pass, a->score);
    pc_substitute_step(step, &query, 1);
    step->domain.dims[PC_VAR_BATCH] = pc_int(pass->pool, 1);
    step->domain.dims[PC_VAR_QUERY] = tokens;

    pc_expr position = pc_element(pass, paging.positions, &query);
    pc_expr padding = pc_sub(pc_addi(a->keys, -1), position), padded = pc_add(pc_var(PC_VAR_KEY, a->keys), padding);
    a->score = pc_substitute_var(a->score, PC_VAR_KEY, padded);
    pc_exprs reads = pc_find_all(pass, a->score, PC_READ);
    for (int i = reads.count - 1; i >= 0; i--)
        if (pc_uses_var(reads.items[i], PC_VAR_KEY))
            a->score = pc_replace(a->score, reads.items[i],
                                  pc_access(pass, pc_tensor_of(pass->plan, reads.items[i]), reads.items[i]->args + 1,
                                            pc_and(reads.items[i]->args[0], pc_within(padded, a->keys))));
    a->first_key = a->first_key ? pc_sub(a->first_key, padding) : NULL;
    a->end_key = pc_sub(a->end_key ? pc_min(a->end_key, a->keys) : a->keys, padding);
    a->q = pc_materialize(pass, before, keys->dtype, a->q, &PC_SHAPE(zero, at.at[PC_VAR_HEAD], query, feature));
    pc_tensor_of(pass->plan, a->q)->overflow_blame = keys->overflow_blame;
    pc_attend_over_pages(pass->plan, step, head, keys, values, &paging);
}

static void refuse_history(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    const precast_options *options = pass->options;
    bool may_part = options->disable_passes.count || options->exclude_ops.count || options->visible.count;
    if (is_padded_history(pass, step))
        pc_fail(PRECAST_UNSUPPORTED,
                "the model cannot generate text: what node '%s' joins to its past does not go to attention alone, or "
                "that attention has a form that Precast does not know%s",
                pass->plan->nodes.items[step->nodes.items[0]].name,
                may_part ? ", or disable_passes, exclude_ops or visible keeps it from becoming one step" : "");
}

/* Only the counts of a step's tokens vary, so a reduction of no fixed length would run over several requests. Those of
 * integers are the exporters' own, for lengths and masks. */
static void refuse_mixing(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    for (int i = 0; step->kind == PC_STEP_MAP && step->nodes.count && i < step->stores.count; i++) {
        pc_exprs reductions = pc_find_all(pass, step->stores.items[i].value, PC_REDUCE);
        for (int j = 0; j < reductions.count; j++) {
            pc_expr reduction = reductions.items[j], extent = reduction->args[0]->args[0];
            if ((reduction->type == PC_F32 || reduction->type == PC_F64) && !pc_is_const(extent))
                pc_fail(PRECAST_UNSUPPORTED,
                        "the model cannot generate text: node '%s' reduces over the tokens of a batch, so one request "
                        "would change another's reply",
                        pass->plan->nodes.items[step->nodes.items[0]].name);
        }
    }
}

void pc_attend_to_pages(pc_pass *pass) {
    if (!pass->options->context_length)
        return;
    pc_index_usage(pass);
    pc_each_step(pass, map_whole_scatter, NULL);
    pc_edit_steps(pass, use_pages);
    pc_remove_dead(pass);
    pc_each_step(pass, refuse_history, NULL);
    pc_each_step(pass, refuse_mixing, NULL);
}
