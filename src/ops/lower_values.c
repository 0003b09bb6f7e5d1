/* Tensors whose elements the host knows: by folding constants, by following arithmetic on shapes, or by
 * fetching them in each run. */
#include <inttypes.h>

#include "ops/lowering.h"

#define MAX_FOLDED_ELEMENTS (1 << 26) /* in all, for the operators of one plan */
#define SMALL_ELEMENTS 32             /* tensors up to this size may be shapes */
#define MAX_HOST_ELEMENTS 4096        /* that one operator may ask for, unless they are constants */
#define MAX_UNROLLED_TERMS 256        /* of the reductions in one tensor */
#define MAX_HOST_DEPTH 48             /* of a host expression */
#define MAX_FOLLOWED_MAPS 64          /* in a chain */

/* -1 if it is not static. */
static int64_t static_size(pc_lower *l, const pc_tensor *tensor) {
    return pc_shape_is_static(&tensor->shape) ? pc_shape_elements(l->pool, &tensor->shape)->value.i : -1;
}

static bool is_small(pc_lower *l, const pc_tensor *tensor) {
    int64_t size = static_size(l, tensor);
    return size >= 0 && size <= SMALL_ELEMENTS;
}

static pc_expr constant_element(pc_pool *pool, const pc_tensor *tensor, int64_t offset) {
    return pc_const(pool, pc_class_of(tensor->dtype), pc_load_scalar(tensor->dtype, pc_peek(tensor), offset));
}

/* NULL unless all are constants. */
static void *store_constants(pc_lower *l, precast_dtype dtype, const pc_expr *elements, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (!pc_is_const(elements[i]))
            return NULL;
    void *data = pc_alloc(l->arena, (size_t)count, precast_dtype_size(dtype));
    for (int64_t i = 0; i < count; i++)
        pc_store_scalar(dtype, data, i, elements[i]->value);
    return data;
}

/* ---- Folding ---- */

static bool can_afford_to_fold(pc_lower *l, const pc_tensor *tensor, const pc_step *step) {
    pc_lowering *state = l->state;
    if (state->setup.evaluating)
        return true;
    double terms = state->folded_terms + pc_step_terms(step);
    if (static_size(l, tensor) > MAX_FOLDED_ELEMENTS - state->folded_elements || terms > PC_MAX_FOLDED_OPERATIONS)
        return false;
    state->folded_elements += static_size(l, tensor);
    state->folded_terms = terms;
    return true;
}

/* Past the limit, neither the tensor nor those that wait for it are tried again. */
static void fold(pc_lower *l, pc_tensor *root) {
    pc_tensors pending = {0};
    PC_PUSH(l->arena, pending, root);
    while (pending.count) {
        pc_tensor *tensor = pending.items[pending.count - 1];
        if (tensor->storage == PC_CONSTANT) {
            pending.count--;
            continue;
        }
        pc_origin *origin = pc_origin_of(l->state, tensor);
        const pc_step *step = origin->step;
        pc_tensors reads = pc_step_reads(l->arena, l->plan, step);
        int waiting = pending.count;
        for (int i = 0; i < reads.count && origin->foldable; i++) {
            if (reads.items[i]->storage != PC_CONSTANT) {
                origin->foldable = pc_origin_of(l->state, reads.items[i])->foldable;
                PC_PUSH(l->arena, pending, reads.items[i]);
            }
        }
        if (origin->foldable && pending.count == waiting)
            origin->foldable = can_afford_to_fold(l, tensor, step);
        if (!origin->foldable)
            pending.count = waiting - 1;
        else if (pending.count == waiting)
            l->state->setup.fold(l->plan, step, l->state->setup.threads);
    }
}

static bool try_to_fold(pc_lower *l, pc_tensor *tensor) {
    if (tensor->storage != PC_CONSTANT && pc_origin_of(l->state, tensor)->foldable)
        fold(l, tensor);
    return tensor->storage == PC_CONSTANT;
}

void pc_drop_folded_steps(pc_block *block) {
    int kept = 0;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_block *nested[2];
        for (int j = pc_step_blocks(step, nested) - 1; j >= 0; j--)
            pc_drop_folded_steps(nested[j]);
        if (!pc_is_kernel(step) ||
            (step->stores.count ? step->stores.items[0].tensor : step->outputs.items[0])->storage != PC_CONSTANT)
            block->steps.items[kept++] = step;
    }
    block->steps.count = kept;
}

/* ---- Following maps ---- */

typedef struct follower {
    pc_lower *l;
    int64_t terms; /* unrolled so far */
} follower;

static pc_expr resolve(follower *f, pc_expr x);

static pc_expr resolve_read(follower *f, pc_expr read) {
    const pc_tensor *tensor = pc_tensor_of(f->l->plan, read);
    pc_expr zero = pc_like(read, 0);
    int64_t offset = 0;
    for (int axis = 0; axis < tensor->shape.rank; axis++) {
        pc_expr index = read->args[1 + axis];
        int64_t size = tensor->shape.dims[axis]->value.i;
        if (!pc_is_const(index))
            return read;
        if (index->value.i < 0 || index->value.i >= size)
            return zero; /* so the guard is false */
        offset = offset * size + index->value.i;
    }
    pc_expr element = tensor->storage == PC_CONSTANT ? constant_element(f->l->pool, tensor, offset)
                                                     : pc_origin_of(f->l->state, tensor)->elements[offset];
    return pc_select(read->args[0], element, zero);
}

static pc_expr unroll(follower *f, pc_expr reduction) {
    pc_expr var = reduction->args[0], extent = var->args[0];
    pc_op op = (pc_op)reduction->value.i;
    if (!pc_is_const(extent) || extent->value.i > MAX_UNROLLED_TERMS - f->terms)
        return reduction;
    f->terms += extent->value.i;
    pc_expr total = pc_const(f->l->pool, reduction->type, pc_reduce_identity(op, reduction->type));
    for (int64_t i = 0; i < extent->value.i; i++) {
        pc_expr term = resolve(f, pc_substitute_var(reduction->args[1], (int)var->value.i, pc_int(f->l->pool, i)));
        total = i ? pc_binary(op, total, term) : term;
    }
    return total;
}

static pc_expr resolve_rule(void *user, pc_expr x) {
    if (x->op == PC_READ)
        return resolve_read(user, x);
    /* An inner reduction waits until the one around it has given its variable a value. */
    return x->op == PC_REDUCE && !x->vars ? unroll(user, x) : x;
}

static pc_expr resolve(follower *f, pc_expr x) {
    return pc_rewrite(x, PC_HAS_TENSOR | PC_HAS_REDUCE, 0, resolve_rule, f);
}

/* The elements of a static map all of whose reads have known elements, or NULL. */
static const pc_expr *follow(pc_lower *l, const pc_step *map) {
    const pc_store *store = &map->stores.items[0];
    int64_t count = static_size(l, store->tensor);
    pc_expr *elements = PC_ARRAY(l->arena, pc_expr, count), index[PRECAST_MAX_RANK];
    follower f = {.l = l};
    for (int64_t i = 0; i < count; i++) {
        pc_unravel(&map->domain, pc_int(l->pool, i), index);
        const pc_expr element = resolve(&f, pc_substitute(store->value, index, map->domain.rank));
        elements[i] = pc_narrow(store->tensor->dtype, pc_in_integers(l, element));
        if (!pc_is_host(elements[i]) || elements[i]->depth > MAX_HOST_DEPTH)
            return NULL;
    }
    return elements;
}

static bool has_elements(pc_lower *l, const pc_tensor *tensor) {
    return tensor->storage == PC_CONSTANT || pc_origin_of(l->state, tensor)->elements;
}

bool pc_precompute(pc_lower *l, const pc_step *map) {
    pc_tensor *tensor = map->stores.items[0].tensor;
    if (!is_small(l, tensor))
        return false;
    int64_t count = static_size(l, tensor);
    pc_tensors reads = count ? pc_step_reads(l->arena, l->plan, map) : (pc_tensors){0};
    for (int i = 0; i < reads.count; i++)
        if (!has_elements(l, reads.items[i]) || reads.items[i]->weight)
            return false;
    const pc_expr *elements = pc_origin_of(l->state, tensor)->elements = follow(l, map);
    tensor->data = elements ? store_constants(l, tensor->dtype, elements, count) : NULL;
    if (tensor->data)
        tensor->storage = PC_CONSTANT;
    return tensor->data != NULL;
}

/* ---- Fetching ---- */

/* The fetch goes to the block that made the tensor, so that a loop does not repeat it and its symbols
 * serve wherever the tensor does. Fetches with nothing between them share one wait. */
static pc_expr fetch(pc_lower *l, pc_tensor *tensor, int offset, int64_t lo, int64_t hi) {
    pc_scope *scope = pc_origin_of(l->state, tensor)->scope;
    pc_block *block = scope->block;
    if (!block->steps.count || block->steps.items[block->steps.count - 1]->kind != PC_STEP_FETCH)
        PC_PUSH(l->arena, block->steps, pc_new_step(l, PC_STEP_FETCH));
    pc_step *step = block->steps.items[block->steps.count - 1];
    pc_expr symbol = pc_new_symbol(l, scope, pc_class_of(tensor->dtype), lo, hi);
    if (tensor->name)
        l->plan->symbols.items[symbol->value.i].name = pc_format(l->arena, "%s{%d}", tensor->name, offset);
    PC_PUSH(l->arena, step->inputs, tensor);
    PC_PUSH(l->arena, step->fetch.offsets, offset);
    PC_PUSH(l->arena, step->symbols, symbol);
    return symbol;
}

static const pc_expr *fetch_all(pc_lower *l, pc_tensor *tensor) {
    bool bounded = !pc_is_float(tensor->dtype) && tensor->dtype != PRECAST_UINT64;
    int64_t lo = bounded ? pc_dtype_lowest(tensor->dtype).i : INT64_MIN;
    int64_t hi = bounded ? pc_dtype_highest(tensor->dtype).i : INT64_MAX;
    int count = (int)static_size(l, tensor);
    pc_expr *elements = PC_ARRAY(l->arena, pc_expr, count);
    for (int i = 0; i < count; i++)
        elements[i] = fetch(l, tensor, i, lo, hi);
    return elements;
}

pc_tensor *pc_with_shallow_dims(pc_lower *l, pc_tensor *tensor) {
    enum { DEEP = PC_MAX_DEPTH / 8 }; /* leaves room for products of dims, and for what kernels make of them */
    pc_shape shape = tensor->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        pc_expr dim = shape.dims[axis];
        if (dim->depth > DEEP)
            shape.dims[axis] = fetch(l, pc_emit_map(l, PRECAST_INT64, &(pc_shape){0}, dim), 0, PC_MAX(dim->lo, 0),
                                     PC_MIN(dim->hi, PC_MAX_DIM));
    }
    if (pc_shape_equal(&shape, &tensor->shape))
        return tensor;
    pc_expr index[PRECAST_MAX_RANK];
    pc_domain_vars(&shape, index);
    return pc_emit_map(l, tensor->dtype, &shape, pc_read(l->plan, tensor, index));
}

pc_expr pc_host_count(pc_lower *l, pc_tensor *count, int64_t most) {
    if (try_to_fold(l, count))
        return constant_element(l->pool, count, 0);
    return fetch(l, count, 0, 0, PC_MIN(most, PC_MAX_DIM));
}

/* Tries to make the elements of a static tensor known. It goes back through small integer tensors, so
 * that many sizes that derive from one, such as a box, cost one fetch. Floats stay on the device,
 * where the run may compute them in another precision. */
static bool find_elements(pc_lower *l, pc_tensor *tensor, bool may_fetch, int depth) {
    if (has_elements(l, tensor) || try_to_fold(l, tensor))
        return true;
    pc_origin *origin = pc_origin_of(l->state, tensor);
    bool followable = origin->step && origin->step->kind == PC_STEP_MAP && depth < MAX_FOLLOWED_MAPS;
    pc_tensors reads = followable ? pc_step_reads(l->arena, l->plan, origin->step) : (pc_tensors){0};
    for (int i = 0; i < reads.count && followable; i++) {
        pc_tensor *read = reads.items[i];
        followable = is_small(l, read) || try_to_fold(l, read);
    }
    for (int i = 0; i < reads.count && followable; i++)
        followable = find_elements(l, reads.items[i], may_fetch && !pc_is_float(reads.items[i]->dtype), depth + 1);
    if (followable)
        origin->elements = follow(l, origin->step);
    if (!origin->elements && may_fetch)
        origin->elements = fetch_all(l, tensor);
    return origin->elements != NULL;
}

/* ---- What operators ask ---- */

const void *pc_constant_data(pc_lower *l, pc_tensor *tensor) {
    int64_t count = static_size(l, tensor);
    if (count <= 0)
        return count ? NULL : pc_alloc(l->arena, 1, 1);
    if (tensor->dtype == PRECAST_STRING)
        return tensor->data;
    if (!try_to_fold(l, tensor)) {
        bool found = count <= MAX_HOST_ELEMENTS && find_elements(l, tensor, false, 0);
        return found ? store_constants(l, tensor->dtype, pc_origin_of(l->state, tensor)->elements, count) : NULL;
    }
    pc_align_constant(l->plan, tensor);
    return pc_peek(tensor);
}

static void find_data_symbol(void *user, pc_expr x) {
    *(bool *)user |= x->op == PC_SYMBOL && (x->type != PC_INT || x->lo != 0 || x->hi != PC_MAX_DIM);
}

/* Some exporters keep shapes in int32. Requiring that they fit keeps them plain polynomials. */
static pc_expr widen_rule(void *user, pc_expr x) {
    if (x->op != PC_NARROW || x->value.i != PRECAST_INT32)
        return x;
    pc_lower *l = user;
    pc_expr size = x->args[0];
    bool from_data = false;
    pc_visit(&size, 1, find_data_symbol, &from_data);
    if (from_data)
        return x;
    pc_expr fits = pc_and(pc_le(pc_int(l->pool, INT32_MIN), size), pc_le(size, pc_int(l->pool, INT32_MAX)));
    pc_require_that(l, fits, "the size {} does not fit the int32 in which the model holds it", size);
    return size;
}

/* The same for int64 that may wrap. */
static pc_expr unwrap_rule(void *user, pc_expr x) {
    const pc_expr size = pc_unwrapped(x);
    if (size != x && size->is_size && (size->op == PC_ADD || size->op == PC_MUL))
        pc_require_that(user, pc_stays_small(size), "a size comes from arithmetic that passes the limit of 2^61");
    return size;
}

/* What the model has brought back into range, as with a remainder, keeps its wrapping. */
static pc_expr as_polynomial(pc_lower *l, pc_expr value) {
    value = pc_rewrite(value, PC_HAS_SYMBOL, 0, widen_rule, l);
    return value->type != PC_INT || value->is_size ? value : pc_rewrite(value, PC_HAS_SYMBOL, 0, unwrap_rule, l);
}

pc_exprs pc_host_values(pc_lower *l, pc_tensor *tensor) {
    int64_t count = static_size(l, tensor);
    if (tensor->dtype == PRECAST_STRING)
        pc_invalid(l, "an input holds strings where numbers are needed");
    if (count < 0)
        pc_too_early(l, "only a run knows how many values an input holds");
    if (count > PC_MAX_NODES)
        pc_fail(PRECAST_LIMIT, "an input gives %" PRId64 " sizes or axes, above the limit of %d", count, PC_MAX_NODES);
    if (count > MAX_HOST_ELEMENTS && !try_to_fold(l, tensor))
        pc_too_early(l, "an input holds too many values to plan for");
    if (count)
        find_elements(l, tensor, true, 0);
    pc_exprs values = {0};
    for (int i = 0; i < count; i++) {
        pc_expr value = tensor->storage == PC_CONSTANT ? constant_element(l->pool, tensor, i)
                                                       : pc_origin_of(l->state, tensor)->elements[i];
        PC_PUSH(l->arena, values, as_polynomial(l, value));
    }
    return values;
}

pc_expr pc_host_value(pc_lower *l, pc_tensor *tensor) {
    pc_expr count = pc_shape_elements(l->pool, &tensor->shape);
    pc_require_that(l, pc_eq(count, pc_int(l->pool, 1)), "an input must hold one value, not {}", count);
    if (!pc_shape_is_static(&tensor->shape))
        tensor = pc_emit_reshape(l, tensor, &(pc_shape){0});
    return pc_host_values(l, tensor).items[0];
}

pc_expr pc_condition_of(pc_lower *l, const pc_item *item) {
    if (item->kind == PC_ITEM_BOXED)
        pc_too_early(l, "its condition has no planned shape");
    if (item->kind != PC_ITEM_TENSOR || item->dtype != PRECAST_BOOL)
        pc_invalid(l, "the condition must be a bool tensor");
    return pc_host_value(l, item->tensor);
}

int64_t *pc_static_values(pc_lower *l, pc_tensor *tensor, int *count) {
    if (!pc_is_integer(tensor->dtype) && tensor->dtype != PRECAST_BOOL)
        pc_invalid(l, "an input must hold integers, not %s", precast_dtype_name(tensor->dtype));
    const void *data = pc_constant_data(l, tensor);
    if (!data)
        pc_too_early(l, "only a run knows the values of an input that decides its structure");
    if (static_size(l, tensor) > INT32_MAX)
        pc_fail(PRECAST_LIMIT, "an input gives more than 2^31 sizes or axes");
    *count = (int)static_size(l, tensor);
    int64_t *values = PC_ARRAY(l->arena, int64_t, *count);
    for (int i = 0; i < *count; i++)
        values[i] = pc_load_scalar(tensor->dtype, data, i).i;
    return values;
}

int64_t pc_static_dim(pc_lower *l, pc_expr dim) {
    dim = pc_simplest(l->state, dim);
    if (!pc_is_const(dim))
        pc_too_early(l, "only a run knows a size that decides its structure");
    return dim->value.i;
}

/* A balanced choice among values[first, first + count). */
static pc_expr choose(pc_expr offset, const pc_expr *values, int64_t first, int64_t count) {
    if (count == 1)
        return values[first];
    int64_t half = count / 2;
    return pc_select(pc_lt(offset, pc_int(offset->pool, first + half)), choose(offset, values, first, half),
                     choose(offset, values, first + half, count - half));
}

pc_tensor *pc_from_host_values(pc_lower *l, precast_dtype dtype, const pc_shape *shape, const pc_expr *values) {
    int64_t count = pc_shape_elements(l->pool, shape)->value.i;
    const void *data = store_constants(l, dtype, values, count);
    if (data)
        return pc_plan_constant(l->plan, dtype, shape, data);
    pc_expr index[PRECAST_MAX_RANK];
    pc_domain_vars(shape, index);
    return pc_emit_map(l, dtype, shape, choose(pc_ravel(l->pool, shape, index), values, 0, count));
}
