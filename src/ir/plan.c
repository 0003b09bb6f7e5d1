/* Tensors, symbols, shapes and element access. */
#include "ir/plan.h"

#include <string.h>

#include "ir/pool.h"

pc_plan *pc_plan_create(pc_arena *arena) {
    pc_plan *plan = PC_NEW(arena, pc_plan);
    plan->arena = arena;
    plan->pool = pc_pool_create(arena);
    plan->assumption = pc_bool(plan->pool, true);
    return plan;
}

pc_tensor *pc_plan_tensor(pc_plan *plan, precast_dtype dtype, const pc_shape *shape) {
    pc_tensor *tensor = PC_NEW(plan->arena, pc_tensor);
    *tensor = (pc_tensor){.id = plan->tensors.count, .dtype = dtype, .model_dtype = dtype, .shape = *shape};
    PC_PUSH(plan->arena, plan->tensors, tensor);
    return tensor;
}

pc_tensor *pc_plan_constant(pc_plan *plan, precast_dtype dtype, const pc_shape *shape, const void *data) {
    pc_tensor *tensor = pc_plan_tensor(plan, dtype, shape);
    tensor->storage = PC_CONSTANT;
    tensor->data = data;
    return tensor;
}

pc_expr pc_plan_symbol(pc_plan *plan, const char *name, pc_class type, int64_t lo, int64_t hi) {
    pc_expr symbol = pc_symbol(plan->pool, plan->symbols.count, type, lo, hi);
    PC_PUSH(plan->arena, plan->symbols, {symbol, name, -1, -1});
    return symbol;
}

const char *pc_check_failure(const pc_plan *plan, int node) {
    const char *type = node >= 0 && node < plan->nodes.count ? plan->nodes.items[node].op_type : "";
    return !strcmp(type, "Div") || !strcmp(type, "Mod") ? "an integer is divided by 0" : "an index is out of range";
}

/* ---- Shapes and indices ---- */

pc_shape pc_static_shape(pc_pool *pool, int rank, const int64_t *sizes) {
    pc_shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = pc_int(pool, sizes[i]);
    return shape;
}

bool pc_shape_equal(const pc_shape *a, const pc_shape *b) {
    for (int i = 0; i < a->rank && a->rank == b->rank; i++)
        if (a->dims[i] != b->dims[i])
            return false;
    return a->rank == b->rank;
}

bool pc_shape_is_static(const pc_shape *shape) {
    for (int i = 0; i < shape->rank; i++)
        if (!pc_is_const(shape->dims[i]))
            return false;
    return true;
}

pc_expr pc_shape_product(pc_pool *pool, const pc_shape *shape, int from, int to) {
    pc_expr product = pc_int(pool, 1);
    for (int i = from; i < to; i++) {
        int64_t size;
        if (pc_is_const(product) && pc_is_const(shape->dims[i]) &&
            __builtin_mul_overflow(product->value.i, shape->dims[i]->value.i, &size))
            pc_fail(PRECAST_LIMIT, "a tensor has more elements than 64 bits can count");
        product = pc_mul(product, shape->dims[i]);
    }
    return product;
}

pc_expr pc_shape_elements(pc_pool *pool, const pc_shape *shape) {
    return pc_shape_product(pool, shape, 0, shape->rank);
}

pc_expr pc_ravel(pc_pool *pool, const pc_shape *shape, const pc_expr *index) {
    pc_expr offset = pc_int(pool, 0);
    for (int i = 0; i < shape->rank; i++)
        offset = pc_add(pc_mul(offset, shape->dims[i]), index[i]);
    return offset;
}

/* The offset is inside the shape, so the first axis that is not 1 needs no remainder. */
void pc_unravel(const pc_shape *shape, pc_expr offset, pc_expr *index) {
    int first = 0;
    while (first < shape->rank && pc_is_int(shape->dims[first], 1))
        index[first++] = pc_int(offset->pool, 0);
    for (int i = shape->rank - 1; i >= first; i--) {
        index[i] = i == first ? offset : pc_mod(offset, shape->dims[i]);
        if (i > first)
            offset = pc_div(offset, shape->dims[i]);
    }
}

void pc_domain_vars(const pc_shape *domain, pc_expr *index) {
    for (int i = 0; i < domain->rank; i++)
        index[i] = pc_var(i, domain->dims[i]);
}

/* ---- Elements ---- */

static pc_expr access(pc_op op, const pc_tensor *tensor, const pc_expr *args, int count) {
    precast_dtype dtype = tensor->dtype;
    bool bounded = pc_is_integer(dtype) && pc_dtype_bits(dtype) < 64;
    return pc_make_access(op, pc_class_of(dtype), tensor->id, args, count,
                          bounded ? pc_dtype_lowest(dtype).i : INT64_MIN,
                          bounded ? pc_dtype_highest(dtype).i : INT64_MAX);
}

/* NULL unless the tensor is a constant and the offset is a constant inside it. */
static pc_expr known_element(pc_pool *pool, const pc_tensor *tensor, pc_expr offset, pc_expr guard) {
    if (tensor->storage != PC_CONSTANT || !tensor->data || tensor->weight || tensor->dtype == PRECAST_STRING ||
        !pc_is_const(offset) || !pc_is_int(pc_within(offset, pc_shape_elements(pool, &tensor->shape)), true))
        return NULL;
    pc_expr value =
        pc_const(pool, pc_class_of(tensor->dtype), pc_load_scalar(tensor->dtype, tensor->data, offset->value.i));
    return pc_select(guard, value, pc_like(value, 0));
}

pc_expr pc_read_if(pc_plan *plan, const pc_tensor *tensor, const pc_expr *index, pc_expr guard) {
    pc_expr args[PC_MAX_ARGS] = {guard};
    bool fixed = tensor->storage == PC_CONSTANT;
    for (int i = 0; i < tensor->shape.rank; i++) {
        args[i + 1] = index[i];
        fixed &= pc_is_const(index[i]);
    }
    pc_expr known =
        fixed ? known_element(plan->pool, tensor, pc_ravel(plan->pool, &tensor->shape, index), guard) : NULL;
    return known ? known : access(PC_READ, tensor, args, tensor->shape.rank + 1);
}

pc_expr pc_read(pc_plan *plan, const pc_tensor *tensor, const pc_expr *index) {
    return pc_read_if(plan, tensor, index, pc_bool(plan->pool, true));
}

pc_expr pc_load(pc_plan *plan, const pc_tensor *tensor, pc_expr offset, pc_expr guard) {
    pc_expr known = known_element(plan->pool, tensor, offset, guard);
    return known ? known : access(PC_LOAD, tensor, (pc_expr[]){guard, offset}, 2);
}
