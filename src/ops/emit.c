/* The primitives, as steps at the end of the current block. */
#include "ops/lowering.h"

/* ---- Tensors, symbols and steps ---- */

pc_origin *pc_origin_of(pc_lowering *state, const pc_tensor *tensor) {
    while (state->origins.count <= tensor->id)
        PC_PUSH(state->plan->arena, state->origins, PC_NEW(state->plan->arena, pc_origin));
    return state->origins.items[tensor->id];
}

pc_tensor *pc_new_tensor(pc_lower *l, precast_dtype dtype, const pc_shape *shape) {
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        pc_expr dim = shape->dims[axis];
        if (dim->hi < 0)
            pc_invalid(l, "axis %d of a result has a negative size", axis);
        if (dim->lo > PC_MAX_DIM || __builtin_mul_overflow(elements, PC_MAX(dim->lo, 1), &elements) ||
            elements > PC_MAX_ELEMENTS)
            pc_fail(PRECAST_LIMIT, "a result passes the limit of 2^40 along an axis or of 2^48 elements");
    }
    pc_tensor *tensor = pc_plan_tensor(l->plan, dtype, shape);
    pc_origin_of(l->state, tensor)->scope = l->state->scope;
    return tensor;
}

pc_expr pc_new_symbol(pc_lower *l, pc_scope *scope, pc_class type, int64_t lo, int64_t hi) {
    pc_lowering *state = l->state;
    pc_expr symbol = pc_plan_symbol(l->plan, l->node ? l->node->name : "", type, lo, hi);
    while (state->symbol_scopes.count < l->plan->symbols.count)
        PC_PUSH(l->arena, state->symbol_scopes, scope);
    return symbol;
}

pc_expr pc_bound_dim(pc_lower *l, pc_step *step) {
    pc_expr dim = pc_new_symbol(l, l->state->scope, PC_INT, 0, PC_MAX_DIM);
    PC_PUSH(l->arena, step->symbols, dim);
    return dim;
}

pc_tensor *pc_bound_tensor(pc_lower *l, pc_step *step, precast_dtype dtype, int rank) {
    pc_shape shape = {.rank = rank};
    for (int axis = 0; axis < rank; axis++)
        shape.dims[axis] = pc_bound_dim(l, step);
    return pc_new_tensor(l, dtype, &shape);
}

typedef struct scope_check {
    const pc_lowering *state;
    bool outside;
} scope_check;

static void check_symbol(void *user, pc_expr x) {
    scope_check *check = user;
    if (x->op == PC_SYMBOL)
        check->outside |= check->state->symbol_scopes.items[x->value.i]->depth > check->state->scope->depth;
}

bool pc_is_in_scope(const pc_lowering *state, pc_expr x) {
    scope_check check = {.state = state};
    pc_visit(&x, 1, check_symbol, &check);
    return !check.outside;
}

pc_step *pc_new_step(pc_lower *l, pc_step_kind kind) {
    pc_step *step = pc_step_create(l->plan, kind);
    if (l->node_index >= 0)
        PC_PUSH(l->arena, step->nodes, l->node_index);
    return step;
}

static void gather_flags(void *user, pc_expr *slot) {
    *(unsigned *)user |= (*slot)->flags;
}

static bool is_foldable(pc_lower *l, pc_step *step, const pc_tensors *writes) {
    if (!pc_is_kernel(step))
        return false;
    unsigned flags = 0;
    pc_step_exprs(step, gather_flags, &flags);
    if (flags & PC_HAS_SYMBOL)
        return false;
    for (int i = 0; i < writes->count; i++)
        if (!pc_shape_is_static(&writes->items[i]->shape))
            return false;
    pc_tensors reads = pc_step_reads(l->arena, l->plan, step);
    for (int i = 0; i < reads.count; i++)
        if (reads.items[i]->storage != PC_CONSTANT && !pc_origin_of(l->state, reads.items[i])->foldable)
            return false;
    return true;
}

void pc_add_step(pc_lower *l, pc_step *step) {
    pc_tensors writes = pc_step_writes(l->arena, step);
    bool foldable = is_foldable(l, step, &writes);
    for (int i = 0; i < writes.count; i++) {
        pc_origin *origin = pc_origin_of(l->state, writes.items[i]);
        origin->step = step;
        origin->foldable = foldable;
    }
    PC_PUSH(l->arena, l->state->scope->block->steps, step);
}

/* A step that names its tensors by position. */
static pc_step *positional_step(pc_lower *l, pc_step_kind kind, pc_tensor *input, precast_dtype dtype,
                                const pc_shape *shape) {
    pc_step *step = pc_new_step(l, kind);
    PC_PUSH(l->arena, step->inputs, input);
    PC_PUSH(l->arena, step->outputs, pc_new_tensor(l, dtype, shape));
    return step;
}

/* ---- Maps ---- */

pc_tensor *pc_emit_map(pc_lower *l, precast_dtype dtype, const pc_shape *shape, pc_expr value) {
    if (value->type != pc_class_of(dtype))
        pc_invalid(l, "its inputs' types do not go together to give %s", precast_dtype_name(dtype));
    pc_tensor *tensor = pc_new_tensor(l, dtype, shape);
    pc_step *step = pc_new_step(l, PC_STEP_MAP);
    pc_expr index[PRECAST_MAX_RANK];
    step->domain = *shape;
    pc_domain_vars(shape, index);
    pc_step_store(l->plan, step, tensor, index, value);
    if (!pc_precompute(l, step))
        pc_add_step(l, step);
    return tensor;
}

static pc_shape sub_shape(const pc_shape *shape, int from, int to) {
    pc_shape part = {.rank = to - from};
    for (int axis = from; axis < to; axis++)
        part.dims[axis - from] = shape->dims[axis];
    return part;
}

/* The ends of the shortest runs of axes, from these starts, that hold equally many elements. */
static void match_axes(pc_pool *pool, const pc_shape *a, const pc_shape *b, int *a_end, int *b_end) {
    int a_start = *a_end, b_start = *b_end;
    for (*a_end = a_start + 1; *a_end < a->rank; ++*a_end)
        for (*b_end = b_start + 1; *b_end < b->rank; ++*b_end)
            if (pc_shape_product(pool, a, a_start, *a_end) == pc_shape_product(pool, b, b_start, *b_end))
                return;
    *a_end = a->rank;
    *b_end = b->rank;
}

pc_tensor *pc_emit_reshape(pc_lower *l, pc_tensor *x, const pc_shape *shape) {
    if (pc_shape_equal(&x->shape, shape))
        return x;
    pc_expr vars[PRECAST_MAX_RANK + 1], index[PRECAST_MAX_RANK + 1];
    pc_domain_vars(shape, vars);
    /* Run by run, so that axes that the reshape leaves alone need no division. */
    for (int from = 0, to = 0; from < x->shape.rank;) {
        int from_start = from, to_start = to;
        match_axes(l->pool, &x->shape, shape, &from, &to);
        pc_shape source = sub_shape(&x->shape, from_start, from), target = sub_shape(shape, to_start, to);
        pc_unravel(&source, pc_ravel(l->pool, &target, vars + to_start), index + from_start);
    }
    return pc_emit_map(l, x->dtype, shape, pc_read(l->plan, x, index));
}

pc_tensor *pc_emit_transpose(pc_lower *l, pc_tensor *x, const int *permutation) {
    pc_shape shape = {.rank = x->shape.rank};
    pc_expr index[PRECAST_MAX_RANK];
    bool moves = false;
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.dims[axis] = x->shape.dims[permutation[axis]];
        index[permutation[axis]] = pc_var(axis, shape.dims[axis]);
        moves |= permutation[axis] != axis;
    }
    return moves ? pc_emit_map(l, x->dtype, &shape, pc_read(l->plan, x, index)) : x;
}

pc_tensor *pc_move_axis(pc_lower *l, pc_tensor *x, int from, int to) {
    int permutation[PRECAST_MAX_RANK];
    for (int axis = 0, source = 0; axis < x->shape.rank; axis++) {
        source += source == from;
        permutation[axis] = axis == to ? from : source++;
    }
    return pc_emit_transpose(l, x, permutation);
}

/* ---- Products ---- */

static void store_accumulator(pc_lower *l, pc_step *step, precast_dtype operands, pc_tensor *y, const pc_expr *index) {
    pc_step_store(l->plan, step, y, index, pc_cast(pc_class_of(y->dtype), pc_acc(l->pool, pc_class_of(operands))));
    pc_add_step(l, step);
}

static pc_expr matrix_element(pc_lower *l, const pc_tensor *x, const pc_shape *batch, const pc_expr *batch_index,
                              pc_expr row, pc_expr column) {
    pc_shape shape = *batch;
    pc_expr index[PRECAST_MAX_RANK];
    for (int axis = 0; axis < batch->rank; axis++)
        index[axis] = batch_index[axis];
    index[shape.rank] = row;
    index[shape.rank + 1] = column;
    shape.dims[shape.rank++] = x->shape.dims[x->shape.rank - 2];
    shape.dims[shape.rank++] = x->shape.dims[x->shape.rank - 1];
    /* An operand stays a tensor element even where it is a known constant. */
    pc_tensor opaque = *x;
    opaque.storage = PC_LOCAL;
    return pc_read_broadcast(l, &opaque, &shape, index);
}

/* Whether rows that run through all these axes are still equally far apart. */
static bool rows_fold(pc_lower *l, const pc_shape *rows) {
    pc_expr index[PRECAST_MAX_RANK], row = pc_var(PC_VAR_ROW, pc_shape_elements(l->pool, rows));
    pc_unravel(rows, row, index);
    return pc_ravel(l->pool, rows, index) == row;
}

pc_tensor *pc_emit_matmul(pc_lower *l, precast_dtype dtype, pc_tensor *a, pc_tensor *b) {
    int a_rank = a->shape.rank, b_rank = b->shape.rank;
    pc_expr depth = pc_require_equal(l, a->shape.dims[a_rank - 1], b->shape.dims[b_rank - 2], "the inner sizes");
    pc_shape a_batch = sub_shape(&a->shape, 0, a_rank - 2), b_batch = sub_shape(&b->shape, 0, b_rank - 2);
    pc_shape batch = pc_broadcast(l, &a_batch, &b_batch), rows = batch;
    rows.dims[rows.rank++] = a->shape.dims[a_rank - 2];
    pc_shape shape = rows;
    pc_expr columns = shape.dims[shape.rank++] = b->shape.dims[b_rank - 1];
    pc_tensor *y = pc_new_tensor(l, dtype, &shape);

    pc_step *step = pc_new_step(l, PC_STEP_MATMUL);
    pc_expr index[PRECAST_MAX_RANK];
    if (pc_is_int(pc_shape_elements(l->pool, &b_batch), 1) && rows_fold(l, &rows)) {
        step->domain = PC_SHAPE(pc_int(l->pool, 1), pc_shape_elements(l->pool, &rows), columns);
        pc_unravel(&rows, pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]), index);
    } else {
        step->domain = PC_SHAPE(pc_shape_elements(l->pool, &batch), rows.dims[batch.rank], columns);
        pc_unravel(&batch, pc_var(PC_VAR_BATCH, step->domain.dims[PC_VAR_BATCH]), index);
        index[batch.rank] = pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]);
    }
    index[rows.rank] = pc_var(PC_VAR_COLUMN, columns);
    pc_expr k = pc_var(PC_VAR_DEPTH, depth);
    step->matmul = (pc_matmul){.a = matrix_element(l, a, &batch, index, index[batch.rank], k),
                               .b = matrix_element(l, b, &batch, index, k, index[rows.rank]),
                               .depth = depth};
    store_accumulator(l, step, a->dtype, y, index);
    return y;
}

pc_tensor *pc_emit_exact_matmul(pc_lower *l, pc_tensor *a, pc_tensor *b) {
    pc_tensor *y = pc_emit_matmul(l, PRECAST_FLOAT32, a, b);
    pc_origin_of(l->state, y)->step->matmul.exact = true;
    return y;
}

pc_tensor *pc_emit_conv(pc_lower *l, precast_dtype dtype, pc_tensor *x, pc_tensor *w, const pc_conv *conv) {
    int last = conv->rank + 1;
    pc_step *step = pc_new_step(l, PC_STEP_CONV);
    step->conv = *conv;
    PC_PUSH(l->arena, step->inputs, pc_move_axis(l, x, 1, last));
    PC_PUSH(l->arena, step->inputs, pc_move_axis(l, w, 1, last));

    pc_shape pixels = {.rank = last, .dims = {x->shape.dims[0]}};
    for (int axis = 0; axis < conv->rank; axis++)
        pixels.dims[1 + axis] = conv->output[axis];
    pc_shape shape = pixels;
    pc_expr channels = shape.dims[shape.rank++] = w->shape.dims[0], index[PRECAST_MAX_RANK];
    pc_tensor *y = pc_new_tensor(l, dtype, &shape);
    step->domain = PC_SHAPE(pc_int(l->pool, 1), pc_shape_elements(l->pool, &pixels), channels);
    pc_unravel(&pixels, pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]), index);
    index[last] = pc_var(PC_VAR_COLUMN, channels);
    store_accumulator(l, step, x->dtype, y, index);
    return pc_move_axis(l, y, last, 1);
}

/* ---- The rest ---- */

pc_tensor *pc_emit_scatter(pc_lower *l, pc_tensor *base, pc_op combine, const pc_shape *domain, const pc_expr *index,
                           pc_expr value, pc_expr guard) {
    pc_step *step = positional_step(l, PC_STEP_SCATTER, base, base->dtype, &base->shape);
    step->scatter.combine = combine;
    step->domain = *domain;
    pc_step_store(l->plan, step, step->outputs.items[0], index, value);
    step->stores.items[0].guard = guard;
    pc_add_step(l, step);
    return step->outputs.items[0];
}

pc_tensor *pc_emit_update(pc_lower *l, pc_tensor *base, const pc_shape *domain, const pc_expr *index, pc_expr value,
                          pc_expr guard) {
    pc_tensor *updated = pc_emit_scatter(l, base, PC_CONST, domain, index, value, guard);
    pc_origin_of(l->state, updated)->step->scatter.distinct = true;
    return updated;
}

pc_tensor *pc_emit_scan(pc_lower *l, pc_tensor *x, int axis, pc_op combine) {
    pc_shape shape = PC_SHAPE(pc_shape_product(l->pool, &x->shape, 0, axis), x->shape.dims[axis],
                              pc_shape_product(l->pool, &x->shape, axis + 1, x->shape.rank));
    pc_step *step = positional_step(l, PC_STEP_SCAN, pc_emit_reshape(l, x, &shape), x->dtype, &shape);
    step->scan.combine = combine;
    pc_add_step(l, step);
    return pc_emit_reshape(l, step->outputs.items[0], &x->shape);
}

pc_tensor *pc_emit_sort(pc_lower *l, pc_tensor *x, int axis, pc_expr k, bool descending) {
    int last = x->shape.rank - 1;
    pc_tensor *moved = pc_move_axis(l, x, axis, last);
    pc_shape shape = moved->shape;
    pc_expr rows = pc_shape_product(l->pool, &shape, 0, last);
    pc_tensor *matrix = pc_emit_reshape(l, moved, &PC_SHAPE(rows, shape.dims[last]));
    pc_step *step = positional_step(l, PC_STEP_SORT, matrix, PRECAST_INT64, &PC_SHAPE(rows, k));
    step->sort.descending = descending;
    pc_add_step(l, step);
    shape.dims[last] = k;
    return pc_move_axis(l, pc_emit_reshape(l, step->outputs.items[0], &shape), last, axis);
}

pc_tensor *pc_emit_compact(pc_lower *l, pc_tensor *mask) {
    pc_shape flat = PC_SHAPE(pc_shape_elements(l->pool, &mask->shape));
    if (pc_is_int(flat.dims[0], 0))
        return pc_constant(l, PRECAST_INT64, &flat, NULL);
    pc_step *step = positional_step(l, PC_STEP_COMPACT, pc_emit_reshape(l, mask, &flat), PRECAST_INT64, &flat);
    PC_PUSH(l->arena, step->outputs, pc_new_tensor(l, PRECAST_INT64, &PC_SHAPE(pc_int(l->pool, 1))));
    pc_add_step(l, step);
    pc_expr count = pc_host_count(l, step->outputs.items[1], flat.dims[0]->hi), index = pc_var(0, count);
    return pc_emit_map(l, PRECAST_INT64, &PC_SHAPE(count), pc_read(l->plan, step->outputs.items[0], &index));
}

pc_tensor *pc_emit_nms(pc_lower *l, pc_tensor *boxes, pc_tensor *counts, pc_tensor *most, pc_tensor *overlap,
                       pc_tensor *labels) {
    pc_shape shape = sub_shape(&boxes->shape, 0, 2);
    pc_step *step = positional_step(l, PC_STEP_NMS, boxes, PRECAST_BOOL, &shape);
    PC_PUSH(l->arena, step->inputs, counts);
    PC_PUSH(l->arena, step->inputs, most);
    PC_PUSH(l->arena, step->inputs, overlap);
    if (labels)
        PC_PUSH(l->arena, step->inputs, labels);
    pc_add_step(l, step);
    return step->outputs.items[0];
}
