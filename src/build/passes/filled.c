/* Attention over a static cache, whose filled part only a mask tells. One step finds where that part ends, for all the
 * layers that share the mask, and their work then follows that and not the cache's room. */
#include <math.h>

#include "build/passes/maps.h"
#include "ir/key_range.h"

enum {
    MAX_DEPTH = 12,
    FEW_KEYS = 256 /* up to here, the search costs more than it can save */
};

/* A key with such a bias gets the weight 0 beside any key with a greater one. */
static const double HIDDEN = -1e30;

/* What the mask adds to the score, or puts in its place. */
static pc_expr bias_of(pc_expr x, int depth) {
    if (!(x->flags & PC_HAS_ACC))
        return x;
    const pc_expr *args = x->args;
    if (depth && x->op == PC_NARROW && pc_is_half((precast_dtype)x->value.i))
        return bias_of(args[0], depth - 1);
    if (depth && (x->op == PC_ADD || x->op == PC_SUB))
        return pc_binary(x->op, bias_of(args[0], depth - 1), bias_of(args[1], depth - 1));
    if (depth && (x->op == PC_MUL || x->op == PC_DIV) && pc_is_const(args[1]))
        return pc_binary(x->op, bias_of(args[0], depth - 1), args[1]);
    if (depth && x->op == PC_SELECT && !(args[0]->flags & PC_HAS_ACC))
        return pc_select(args[0], bias_of(args[1], depth - 1), bias_of(args[2], depth - 1));
    return pc_like(x, 0);
}

/* 1 + the last key whose bias is above `floor`, or is NaN; 0 if there is none. */
static pc_expr end_above(const pc_attention *a, pc_expr bias, double floor) {
    pc_expr key = pc_reduce_var(a->keys);
    pc_expr hidden = pc_le(pc_substitute_var(bias, PC_VAR_KEY, key), pc_like(bias, floor));
    return pc_reduce(PC_MAXIMUM, key, pc_select(hidden, pc_like(key, 0), pc_addi(key, 1)));
}

static bool reads_scattered_keys(pc_pass *pass, const pc_attention *a) {
    const pc_step *writer = pc_usage_of(pass, pc_tensor_of(pass->plan, a->k))->writer;
    return writer && writer->kind == PC_STEP_SCATTER && a->keys->hi > FEW_KEYS;
}

/* A mask that compares positions with a length says it already. */
static bool states_its_end(const pc_attention *a) {
    pc_key_range range = {pc_like(a->keys, 0), a->keys};
    pc_take_key_range(&range, a->score);
    return a->first_key || a->end_key || a->page || range.end->flags & PC_HAS_TENSOR;
}

static void find_end(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    pc_attention *a = &step->attention;
    if (step->kind != PC_STEP_ATTENTION || !reads_scattered_keys(pass, a) || states_its_end(a))
        return;
    pc_expr bias = bias_of(a->score, MAX_DEPTH);
    if (!pc_uses_var(bias, PC_VAR_KEY) || pc_uses_var(bias, PC_VAR_HEAD) || !(bias->flags & PC_HAS_TENSOR) ||
        bias->flags & (PC_HAS_REDUCE | PC_HAS_CHECK))
        return;
    /* A row that a finite mask hides wholly still averages its values. One that -inf hides keeps a key, so that it is
     * NaN or 0 as it was. */
    pc_expr seen = end_above(a, bias, HIDDEN), one = pc_like(seen, 1);
    pc_expr end = pc_select(pc_lt(seen, one), pc_max(end_above(a, bias, -INFINITY), one), seen);
    pc_index at = pc_index_of_domain(&step->domain);
    pc_expr batch = pc_uses_var(end, PC_VAR_BATCH) ? at.at[PC_VAR_BATCH] : pc_like(one, 0);
    int first = before->count;
    if (pc_uses_var(end, PC_VAR_QUERY)) {
        /* One end serves a sequence's queries, since kernels take several at once. */
        pc_expr query = pc_reduce_var(step->domain.dims[PC_VAR_QUERY]);
        end = pc_materialize(pass, before, PRECAST_INT32, end, &PC_SHAPE(batch, at.at[PC_VAR_QUERY]));
        end = pc_reduce(PC_MAXIMUM, query, pc_substitute_var(end, PC_VAR_QUERY, query));
    }
    a->end_key = pc_materialize(pass, before, PRECAST_INT32, end, &PC_SHAPE(batch));
    for (int i = first; i < before->count; i++)
        pc_add_nodes(pass, before->items[i], step);
}

void pc_find_filled_keys(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, find_end);
}
