/* From indices to offsets, and from products, convolutions and attention to plain maps. */
#include <math.h>

#include "ir/plan.h"
#include "ir/pool.h"

static pc_expr flatten_read(void *user, pc_expr x) {
    pc_plan *plan = user;
    if (x->op != PC_READ)
        return x;
    const pc_tensor *tensor = pc_tensor_of(plan, x);
    return pc_load(plan, tensor, pc_ravel(plan->pool, &tensor->shape, x->args + 1), x->args[0]);
}

static void flatten_slot(void *user, pc_expr *slot) {
    *slot = pc_rewrite(*slot, PC_HAS_TENSOR, 0, flatten_read, user);
}

/* An operand stays a tensor element even where it is a known constant. */
static void flatten_operand(const pc_plan *plan, pc_expr *operand) {
    pc_expr x = *operand;
    if (!x || x->op != PC_READ)
        return;
    pc_expr args[] = {x->args[0], pc_ravel(plan->pool, &pc_tensor_of(plan, x)->shape, x->args + 1)};
    *operand = pc_make_access(PC_LOAD, x->type, (int)x->value.i, args, 2, x->lo, x->hi);
}

void pc_step_flatten(pc_plan *plan, pc_step *step) {
    if (step->kind == PC_STEP_MATMUL) {
        flatten_operand(plan, &step->matmul.a);
        flatten_operand(plan, &step->matmul.b);
        flatten_operand(plan, &step->matmul.scale);
        flatten_operand(plan, &step->matmul.zero);
    }
    if (step->kind == PC_STEP_ATTENTION) {
        flatten_operand(plan, &step->attention.q);
        flatten_operand(plan, &step->attention.k);
        flatten_operand(plan, &step->attention.v);
    }
    for (int i = 0; i < step->stores.count; i++) {
        pc_store *store = &step->stores.items[i];
        if (!store->offset)
            store->offset = pc_ravel(plan->pool, &store->tensor->shape, store->index);
    }
    pc_step_exprs(step, flatten_slot, plan);
}

/* ---- Definitions ---- */

static pc_expr reduce_over(pc_op op, int id, pc_expr extent, pc_expr body) {
    pc_expr var = pc_reduce_var(extent);
    return pc_reduce(op, var, pc_substitute_var(body, id, var));
}

static pc_expr define_weight(const pc_matmul *matmul) {
    pc_expr weight = matmul->b;
    if (!matmul->code)
        return weight;
    if (matmul->code == PRECAST_UINT4) {
        pc_expr first_bit = pc_muli(pc_modi(pc_var(PC_VAR_DEPTH, matmul->depth), 2), 4);
        weight = pc_and(pc_binary(PC_SHR, weight, first_bit), pc_like(weight, 15));
    }
    weight = pc_cast(PC_F32, weight);
    if (matmul->zero)
        weight = pc_sub(weight, pc_cast(PC_F32, matmul->zero));
    return matmul->scale ? pc_mul(weight, matmul->scale) : weight;
}

static pc_expr define_conv(pc_plan *plan, const pc_step *step) {
    pc_pool *pool = plan->pool;
    const pc_conv *conv = &step->conv;
    const pc_tensor *x = step->inputs.items[0], *w = step->inputs.items[1];
    int last = conv->rank + 1;
    pc_shape pixels = {.rank = last, .dims = {x->shape.dims[0]}};
    for (int i = 0; i < conv->rank; i++)
        pixels.dims[i + 1] = conv->output[i];

    pc_expr at[PRECAST_MAX_RANK], tap[PRECAST_MAX_RANK], inside = pc_bool(pool, true);
    pc_unravel(&pixels, pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]), at);
    tap[0] = pc_var(PC_VAR_COLUMN, step->domain.dims[PC_VAR_COLUMN]);
    for (int i = 1; i <= last; i++)
        tap[i] = pc_reduce_var(w->shape.dims[i]);
    for (int i = 1; i < last; i++) {
        pc_expr start = pc_sub(pc_muli(at[i], conv->strides[i - 1]), conv->pads[i - 1]);
        at[i] = pc_add(start, pc_muli(tap[i], conv->dilations[i - 1]));
        inside = pc_and(inside, pc_within(at[i], x->shape.dims[i]));
    }
    pc_expr group = conv->groups == 1 ? pc_int(pool, 0) : pc_div(tap[0], pc_divi(w->shape.dims[0], conv->groups));
    at[last] = pc_add(pc_mul(group, w->shape.dims[last]), tap[last]);

    pc_expr sum = pc_mul(pc_load(plan, x, pc_ravel(pool, &x->shape, at), inside),
                         pc_load(plan, w, pc_ravel(pool, &w->shape, tap), pc_bool(pool, true)));
    for (int i = last; i >= 1; i--)
        sum = pc_reduce(PC_ADD, tap[i], sum);
    return sum;
}

/* An operand over a sequence's keys, which is read only where `seen` holds. */
static pc_expr cached(const pc_attention *attention, pc_expr operand, pc_expr seen) {
    pc_expr key = pc_var(PC_VAR_KEY, attention->keys);
    if (attention->page) {
        pc_expr page = pc_substitute_var(attention->page, PC_VAR_PAGE, pc_divi(key, attention->page_size));
        pc_expr row = pc_add(pc_muli(page, attention->page_size), pc_modi(key, attention->page_size));
        operand = pc_substitute_var(operand, PC_VAR_KEY, row);
    }
    return pc_under_guard(operand, seen);
}

static pc_expr define_attention(const pc_attention *attention) {
    pc_pool *pool = attention->q->pool;
    pc_expr key = pc_var(PC_VAR_KEY, attention->keys);
    pc_expr first = attention->first_key ? pc_max(attention->first_key, pc_int(pool, 0)) : pc_int(pool, 0);
    pc_expr end = attention->end_key ? pc_min(attention->end_key, attention->keys) : attention->keys;
    pc_expr seen = pc_and(pc_le(first, key), attention->end_key ? pc_lt(key, end) : pc_bool(pool, true));
    pc_expr term = pc_mul(attention->q, cached(attention, attention->k, seen));
    pc_expr dot = reduce_over(PC_ADD, PC_VAR_FEATURE, attention->features, term);
    pc_expr score =
        pc_select(seen, pc_replace(attention->score, pc_acc(pool, dot->type), dot), pc_like(dot, -INFINITY));
    pc_expr top = reduce_over(PC_MAXIMUM, PC_VAR_KEY, attention->keys, score);
    top = attention->sink ? pc_max(top, attention->sink) : top;
    pc_expr weight = pc_unary(PC_EXP, pc_sub(score, top));
    pc_expr total = reduce_over(PC_ADD, PC_VAR_KEY, attention->keys, weight);
    total = attention->sink ? pc_add(total, pc_unary(PC_EXP, pc_sub(attention->sink, top))) : total;
    term = pc_mul(weight, cached(attention, attention->v, seen));
    pc_expr mean = pc_div(reduce_over(PC_ADD, PC_VAR_KEY, attention->keys, term), total);
    pc_expr empty = attention->zero_empty_rows ? pc_eq(top, pc_like(top, -INFINITY)) : pc_le(end, first);
    return pc_select(attention->zero_nan_rows ? pc_or(empty, pc_ne(total, total)) : empty, pc_like(mean, 0), mean);
}

static pc_expr replace_acc(void *user, pc_expr x) {
    return x->op == PC_ACC ? pc_cast(x->type, *(pc_expr *)user) : x;
}

static void replace_acc_in(void *user, pc_expr *slot) {
    *slot = pc_rewrite(*slot, PC_HAS_ACC, 0, replace_acc, user);
}

pc_step *pc_step_as_map(pc_plan *plan, const pc_step *step) {
    pc_expr acc;
    if (step->kind == PC_STEP_MATMUL)
        acc =
            reduce_over(PC_ADD, PC_VAR_DEPTH, step->matmul.depth, pc_mul(step->matmul.a, define_weight(&step->matmul)));
    else
        acc = step->kind == PC_STEP_CONV ? define_conv(plan, step) : define_attention(&step->attention);
    pc_step *map = pc_step_clone(plan, step);
    map->kind = PC_STEP_MAP;
    map->inputs.count = 0;
    pc_step_exprs(map, replace_acc_in, &acc);
    return map;
}
