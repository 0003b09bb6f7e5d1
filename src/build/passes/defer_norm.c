/* Takes layer norms and RMS norms out from between products.
 *
 * With y = (x - mean) * factor * scale + shift, the product y * W is factor * (x * V) + shift * W, where V is W with
 * its rows scaled and then, if there is a mean, its columns centred. So y need not exist: a small step finds each row's
 * mean and factor, products read x, and other readers work y out again. A GEMM kernel can absorb the small step. */
#include <math.h>

#include "build/passes/weight_range.h"

/* Weights times gains lie far nearer to float16's least numbers than to its greatest, so they are stored so much
 * larger. Nearly any model then fits as it is, and so do the weights that a swap brings. */
static const double HALF_LIFT = 512;

typedef struct norm {
    pc_store *store;
    int last;      /* the variable along a row */
    pc_expr width; /* of a row */
    pc_tensor *source;
    pc_expr mean, factor; /* of a row; an RMS norm has no mean */
    pc_expr scale, shift; /* of a column */
    pc_tensor *factors;
    bool has_adapter; /* which reads the output as ever */
} norm;

/* ---- Finding norms ---- */

/* The source may have the same rows in another shape. */
static pc_expr source_element(pc_pass *pass, const norm *n, const pc_expr *index) {
    return pc_element(pass, n->source,
                      pc_reshape_index(pass->pool, &n->store->tensor->shape, index, &n->source->shape).at);
}

/* The sum of a term of each element along a row. */
static pc_expr along_row(const norm *n, pc_expr term) {
    const pc_expr k = pc_reduce_var(n->width);
    return pc_reduce(PC_ADD, k, pc_substitute_var(term, n->last, k));
}

static bool match_source(pc_pass *pass, norm *n, pc_expr element, pc_expr mean) {
    n->source = pc_tensor_of(pass->plan, element);
    n->mean = mean;
    n->factor = n->scale = pc_like(element, 1);
    n->shift = pc_like(element, 0);
    const pc_shape *shape = &n->store->tensor->shape;
    const pc_index at = pc_index_of_domain(shape);
    /* By offsets and not by sizes, which a general plan cannot always prove equal across a Reshape. */
    return n->source->dtype == n->store->tensor->dtype && n->source->shape.rank &&
           n->source->shape.dims[n->source->shape.rank - 1] == n->width && element == source_element(pass, n, at.at) &&
           pc_offset_of(pass, element) == pc_ravel(pass->pool, shape, at.at) &&
           (!mean || mean == pc_div(along_row(n, element), pc_cast(PC_F32, n->width)));
}

static bool match(pc_pass *pass, norm *n, pc_expr x) {
    if (x->op == PC_NARROW && x->value.i == n->store->tensor->dtype) /* a norm in float32, cast back */
        return match(pass, n, x->args[0]);
    if (x->op == PC_READ)
        return match_source(pass, n, x, NULL);
    if (x->op == PC_SUB)
        return x->args[0]->op == PC_READ && match_source(pass, n, x->args[0], x->args[1]);
    if (x->op != PC_ADD && x->op != PC_MUL && x->op != PC_DIV)
        return false;
    const bool swapped =
        x->op != PC_DIV && (!pc_uses_var(x->args[0], n->last) || pc_is_fixed_along(pass, x->args[0], n->last));
    const pc_expr other = x->args[!swapped];
    if (!match(pass, n, x->args[swapped]))
        return false;
    const bool shifted = n->shift != pc_like(x, 0);
    if (pc_is_fixed_along(pass, other, n->last)) {
        if (x->op != PC_ADD)
            n->scale = pc_binary(x->op, n->scale, other);
        if (x->op == PC_ADD || shifted)
            n->shift = shifted ? pc_binary(x->op, n->shift, other) : other;
        return true;
    }
    n->factor = pc_binary(x->op, n->factor, other);
    return x->op != PC_ADD && !shifted && !pc_uses_var(other, n->last);
}

/* Whether the factor is worked out from the squares of the row, and nothing else of it. */
static bool is_rms(pc_pass *pass, const norm *n) {
    const pc_expr element = source_element(pass, n, pc_index_of_domain(&n->store->tensor->shape).at);
    const pc_expr rest = pc_replace(n->factor, along_row(n, pc_mul(element, element)), pc_acc(pass->pool, PC_F32));
    return rest != n->factor && !(rest->flags & PC_HAS_REDUCE);
}

static pc_expr step_var(const pc_step *step, int id) {
    return pc_var(id, id == PC_VAR_DEPTH ? step->matmul.depth : step->domain.dims[id]);
}

/* Whether the step multiplies whole rows of the norm's output by weights. Shared ones would be stored twice. */
static bool multiplies(pc_pass *pass, const norm *n, const pc_step *step) {
    if (step->kind != PC_STEP_MATMUL || pc_has_packed_weights(step) ||
        pc_tensor_of(pass->plan, step->matmul.a) != n->store->tensor || step->matmul.depth != n->width ||
        !pc_is_const(step->domain.dims[PC_VAR_COLUMN]))
        return false;
    const pc_expr a = step->matmul.a, b = step->matmul.b, depth = step_var(step, PC_VAR_DEPTH);
    for (int axis = 0; axis < n->last; axis++)
        if (pc_uses_var(a->args[1 + axis], PC_VAR_DEPTH))
            return false;
    const pc_usage *weights = pc_usage_of(pass, pc_tensor_of(pass->plan, b));
    return a->args[1 + n->last] == depth && weights->fixed && weights->readers.count == 1 &&
           !pc_uses_var(b, PC_VAR_BATCH) && !(b->flags & PC_HAS_SYMBOL);
}

/* Whether the step multiplies the norm's output by weights that a request gives. The engine that takes such an adapter
 * must fold as the one without it does, or the two would not share their weights. */
static bool is_adapter(pc_pass *pass, const norm *n, const pc_step *step) {
    if (step->kind != PC_STEP_MATMUL || pc_tensor_of(pass->plan, step->matmul.a) != n->store->tensor)
        return false;
    const pc_tensor *weights = pc_tensor_of(pass->plan, step->matmul.b);
    for (const pc_step *view; pc_is_view(view = pc_usage_of(pass, weights)->writer);)
        weights = pc_tensor_of(pass->plan, view->stores.items[0].value);
    return weights->storage == PC_INPUT;
}

static bool readers_allow(pc_pass *pass, norm *n, const pc_step *step) {
    const pc_tensor *output = n->store->tensor;
    const pc_steps readers = pc_usage_of(pass, output)->readers;
    bool any_product = false;
    for (int i = 0; i < readers.count; i++) {
        pc_step *reader = readers.items[i];
        if (is_adapter(pass, n, reader)) {
            n->has_adapter = true;
            continue;
        }
        const bool product = multiplies(pass, n, reader);
        const bool recomputes =
            (reader->kind == PC_STEP_MAP || pc_is_product(reader)) && !pc_needs_in_memory(reader, output);
        if (!(product || recomputes) || !pc_may_fuse(pass, step, reader))
            return false;
        any_product |= product;
    }
    return any_product;
}

static bool find_norm(pc_pass *pass, const pc_step *step, norm *n) {
    *n = (norm){.store = pc_plain_store(step), .last = step->domain.rank - 1};
    if (!n->store || n->last < 1 || !pc_is_half(n->store->tensor->dtype) || pc_must_stay(pass, n->store->tensor))
        return false;
    n->width = step->domain.dims[n->last];
    return pc_is_const(n->width) && n->width->value.i > 1 && match(pass, n, n->store->value) &&
           (n->mean || is_rms(pass, n)) && readers_allow(pass, n, step);
}

/* ---- Rewriting ---- */

static pc_expr row_read(const pc_pass *pass, const norm *n, const pc_tensor *tensor, const pc_expr *index) {
    pc_shape leading = n->store->tensor->shape;
    leading.rank = n->last;
    return pc_element(pass, tensor, (pc_expr[]){pc_ravel(pass->pool, &leading, index)});
}

/* A product of a constant row leaves a trace of rounding where the norm gives exact zeros, and the factor, which only
 * epsilon then limits, would magnify it. Unequal 16-bit values differ by 2^-11 of their size at least. */
static pc_expr factor_unless_constant(pc_pass *pass, const norm *n) {
    const pc_expr element = source_element(pass, n, pc_index_of_domain(&n->store->tensor->shape).at);
    const pc_expr deviation = pc_sub(element, n->mean), squares = along_row(n, pc_mul(deviation, deviation));
    if (pc_replace(n->factor, squares, pc_like(squares, 1)) == n->factor)
        return n->factor; /* finding them would take another pass over the row */
    const pc_expr least = pc_mul(pc_mul(n->mean, n->mean), pc_like(n->mean, 0x1p-24));
    return pc_select(pc_lt(squares, least), pc_like(n->factor, 0), n->factor);
}

/* Adds the step that finds each row's numbers, and leaves the norm as a map that reads them. */
static void split_off_statistics(pc_pass *pass, norm *n, const pc_step *step, pc_steps *steps) {
    pc_shape leading = step->domain;
    leading.rank = n->last;
    const pc_shape rows = PC_SHAPE(pc_shape_elements(pass->pool, &leading));
    pc_index row = pc_index_of_domain(&rows), at = pc_reshape_index(pass->pool, &rows, row.at, &leading);
    n->factors = pc_plan_tensor(pass->plan, PRECAST_FLOAT32, &rows);
    const pc_expr factor = n->mean ? factor_unless_constant(pass, n) : n->factor;
    pc_step *statistics = pc_add_map(pass, steps, n->factors, pc_substitute(factor, at.at, n->last));
    pc_add_nodes(pass, statistics, step);
    statistics->label = n->mean ? "layer_norm" : "rms_norm";
    pc_tensor *means = n->mean ? pc_plan_tensor(pass->plan, PRECAST_FLOAT32, &rows) : NULL;
    if (means)
        pc_step_store(pass->plan, statistics, means, row.at, pc_substitute(n->mean, at.at, n->last));

    at = pc_index_of_domain(&step->domain);
    pc_expr value = source_element(pass, n, at.at);
    if (means)
        value = pc_sub(value, row_read(pass, n, means, at.at));
    value = pc_mul(pc_mul(value, row_read(pass, n, n->factors, at.at)), n->scale);
    n->store->value = n->shift == pc_like(value, 0) ? value : pc_add(value, n->shift);
}

/* A reduction over the depth, as a table by column. */
static pc_expr by_column(pc_pass *pass, const pc_step *step, pc_op op, pc_expr terms, pc_steps *steps) {
    const pc_expr k = pc_reduce_var(step->matmul.depth);
    return pc_materialize(pass, steps, PRECAST_FLOAT32, pc_reduce(op, k, pc_substitute_var(terms, PC_VAR_DEPTH, k)),
                          &PC_SHAPE(step_var(step, PC_VAR_COLUMN)));
}

/* Takes each column's sum, or as much as `most`, out of those of its weights that are `chosen`, and rounds. */
static pc_expr share_out(pc_pass *pass, const pc_step *step, precast_dtype dtype, pc_expr weights, pc_expr chosen,
                         pc_expr most, pc_steps *steps) {
    const pc_expr sum = pc_min(pc_max(by_column(pass, step, PC_ADD, weights, steps), pc_neg(most)), most);
    const pc_expr share = pc_div(sum, by_column(pass, step, PC_ADD, pc_cast(PC_F32, chosen), steps));
    const pc_expr rest = pc_narrow(dtype, pc_sub(weights, pc_select(chosen, share, pc_like(share, 0))));
    return pc_materialize(pass, steps, dtype, rest,
                          &PC_SHAPE(step_var(step, PC_VAR_DEPTH), step_var(step, PC_VAR_COLUMN)));
}

/* Whether a row's gain is not far below the average. A tiny one often stands where the input is huge. */
static pc_expr has_usual_gain(pc_pass *pass, const pc_step *step, pc_expr gain, pc_steps *steps) {
    const pc_expr size = pc_unary(PC_ABS, gain), k = pc_reduce_var(step->matmul.depth);
    const pc_expr total = pc_materialize(
        pass, steps, PRECAST_FLOAT32, pc_reduce(PC_ADD, k, pc_substitute_var(size, PC_VAR_DEPTH, k)), &(pc_shape){0});
    return pc_le(pc_mul(total, pc_like(total, 0.125 / (double)step->matmul.depth->value.i)), size);
}

/* Weights whose columns sum to 0. Rounding spoils that, and what is left would be multiplied by each row's mean. So
 * the column's small weights, whose steps are fine, share out the remainder, and its very smallest takes what their
 * rounding leaves in turn, up to a step of a typical weight. Only `usual` rows take part. */
static pc_expr centred(pc_pass *pass, const pc_step *step, precast_dtype dtype, pc_expr weights, pc_expr usual,
                       pc_steps *steps) {
    const pc_shape vars = PC_SHAPE(step_var(step, PC_VAR_DEPTH), step_var(step, PC_VAR_COLUMN));
    const pc_expr count = pc_cast(PC_F32, step->matmul.depth);
    const pc_expr mean = pc_div(by_column(pass, step, PC_ADD, weights, steps), count);
    weights = pc_materialize(pass, steps, dtype, pc_narrow(dtype, pc_sub(weights, mean)), &vars);
    pc_expr size = pc_unary(PC_ABS, weights);
    const pc_expr typical = pc_div(by_column(pass, step, PC_ADD, size, steps), count);
    const pc_expr small = pc_and(usual, pc_lt(size, pc_mul(typical, pc_like(size, 0.125))));
    weights = share_out(pass, step, dtype, weights, small, pc_like(size, INFINITY), steps);

    size = pc_select(usual, pc_unary(PC_ABS, weights), pc_like(size, INFINITY));
    const pc_expr smallest = pc_le(size, by_column(pass, step, PC_MINIMUM, size, steps));
    const pc_expr one_step = pc_mul(typical, pc_like(size, dtype == PRECAST_FLOAT16 ? 0x1p-10 : 0x1p-7));
    return share_out(pass, step, dtype, weights, smallest, one_step, steps);
}

static void fold_into_product(pc_pass *pass, const norm *n, pc_step *step, pc_steps *steps) {
    const pc_expr depth = step_var(step, PC_VAR_DEPTH), weights = step->matmul.b, acc = pc_acc(pass->pool, PC_F32);
    const pc_index at = pc_index_of_read(step->matmul.a);
    const precast_dtype dtype = n->source->dtype;
    const pc_expr gain = pc_substitute_var(n->scale, n->last, depth);
    const double lift = dtype == PRECAST_FLOAT16 ? HALF_LIFT : 1;
    pc_expr scaled = pc_mul(weights, pc_mul(gain, pc_like(acc, lift)));
    pc_expr product = pc_mul(acc, pc_mul(row_read(pass, n, n->factors, at.at), pc_like(acc, 1 / lift)));
    const pc_expr powers = dtype == PRECAST_FLOAT16 ? pc_powers_to_fit(pass, step, scaled, steps) : NULL;
    if (powers) {
        scaled = pc_div(scaled, powers);
        product = pc_mul(product, powers);
    }
    step->matmul.a = source_element(pass, n, at.at);
    step->matmul.b = n->mean
                         ? centred(pass, step, dtype, scaled, has_usual_gain(pass, step, gain, steps), steps)
                         : pc_materialize(pass, steps, dtype, scaled, &PC_SHAPE(depth, step_var(step, PC_VAR_COLUMN)));
    if (n->shift != pc_like(acc, 0))
        product = pc_add(product, by_column(pass, step, PC_ADD,
                                            pc_mul(weights, pc_substitute_var(n->shift, n->last, depth)), steps));
    for (int i = 0; i < step->stores.count; i++) {
        pc_store *store = &step->stores.items[i];
        store->value = pc_replace(store->value, acc, product);
    }
}

typedef struct editor {
    pc_pass *pass;
    const norm *norm;
    pc_step *step;
    pc_steps *steps;
} editor;

/* The term of x that depends on the column alone, or NULL. `*rest` is the other, or NULL if there is none. */
static pc_expr split_bias(pc_pass *pass, pc_expr x, pc_expr *rest) {
    *rest = NULL;
    if (pc_is_fixed_along(pass, x, PC_VAR_COLUMN))
        return x;
    for (int side = 0; x->op == PC_ADD && side < 2; side++) {
        *rest = x->args[1 - side];
        if (pc_is_fixed_along(pass, x->args[side], PC_VAR_COLUMN))
            return x->args[side];
    }
    return NULL;
}

/* The norm's shift joins the product's bias, which saves an epilogue a load and its registers. */
static pc_expr join_biases(void *user, pc_expr x) {
    const editor *e = user;
    if (x->op != PC_ADD || x->type != PC_F32)
        return x;
    pc_expr left, right;
    const pc_expr first = split_bias(e->pass, x->args[0], &left), second = split_bias(e->pass, x->args[1], &right);
    if (!first || !second || !(left || right))
        return x;
    const pc_expr bias = pc_materialize(e->pass, e->steps, PRECAST_FLOAT32, pc_add(first, second),
                                        &PC_SHAPE(step_var(e->step, PC_VAR_COLUMN)));
    return pc_add(left && right ? pc_add(left, right) : left ? left : right, bias);
}

static void edit_reader(editor *e) {
    if (is_adapter(e->pass, e->norm, e->step))
        return;
    if (multiplies(e->pass, e->norm, e->step))
        fold_into_product(e->pass, e->norm, e->step, e->steps);
    pc_expand_in_step(e->pass, e->norm->store, e->step);
    if (e->step->kind == PC_STEP_MATMUL && pc_is_const(e->step->domain.dims[PC_VAR_COLUMN]))
        pc_rewrite_step(e->step, PC_HAS_TENSOR, join_biases, e);
}

static void defer_in_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    const int known = pass->plan->tensors.count;
    norm **deferred = PC_ARRAY(pass->arena, norm *, known);
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        const pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
        for (int j = 0; j < reads.count; j++)
            if (reads.items[j]->id < known && deferred[reads.items[j]->id])
                edit_reader(&(editor){pass, deferred[reads.items[j]->id], step, &steps});
        norm n;
        if (!pc_is_fixed(pass, step) && find_norm(pass, step, &n)) {
            if (n.has_adapter) {
                PC_PUSH(pass->arena, steps, step);
                n.store = pc_copy(pass->arena, n.store, sizeof *n.store);
            }
            split_off_statistics(pass, &n, step, &steps);
            deferred[n.store->tensor->id] = pc_copy(pass->arena, &n, sizeof n);
        } else {
            PC_PUSH(pass->arena, steps, step);
        }
    }
    pc_set_steps(pass, block, &steps);
}

void pc_defer_norms(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_each_block(pass, defer_in_block, NULL);
}
