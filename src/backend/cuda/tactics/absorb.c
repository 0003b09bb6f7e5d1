#include "backend/cuda/tactics/absorb.h"

static const pc_step *step_before(const pc_offer *offer, int distance) {
    return offer->block->steps.items[offer->position - distance];
}

/* Orders the axes by their strides, and says whether the offset is then their row-major position. */
static bool order_by_stride(pc_pool *pool, const pc_step *map, const pc_store *store, pc_map_axes *ordered) {
    pc_map_axes left = pc_map_of(pool, map).axes;
    pc_expr size = pc_int(pool, 1), position = pc_int(pool, 0);
    ordered->count = left.count;
    while (left.count) {
        pc_expr next = NULL, stride;
        for (int i = 0; i < left.count; i++)
            if (pc_linear(store->offset, pc_var_id(left.vars[i]), &stride, NULL) && stride == size)
                next = left.vars[i];
        if (!next)
            return false;
        left = pc_map_axes_among(&left, next->vars, false);
        ordered->vars[left.count] = next;
        position = pc_add(position, pc_mul(next, size));
        size = pc_mul(size, pc_extent(next));
    }
    return position == store->offset && size == pc_shape_elements(pool, &store->tensor->shape);
}

const pc_step *pc_absorbable(const pc_offer *offer, int distance) {
    const pc_step *map = distance <= offer->position ? step_before(offer, distance) : NULL;
    if (!map || map->kind != PC_STEP_MAP || map->segment != offer->step->segment || map->place != offer->step->place)
        return NULL;
    for (int i = 0; i < map->stores.count; i++) {
        pc_map_axes axes;
        const pc_store *store = &map->stores.items[i];
        if (!pc_is_int(store->guard, 1) || !order_by_stride(offer->plan->pool, map, store, &axes))
            return NULL;
    }
    return map;
}

pc_map_axes pc_map_axes_of_store(pc_pool *pool, const pc_step *map, const pc_store *store) {
    pc_map_axes axes;
    order_by_stride(pool, map, store, &axes);
    return axes;
}

const pc_store *pc_store_to(const pc_step *step, const pc_tensor *tensor) {
    for (int i = 0; i < step->stores.count; i++)
        if (step->stores.items[i].tensor == tensor)
            return &step->stores.items[i];
    return NULL;
}

typedef struct inliner {
    const pc_plan *plan;
    const pc_step *map;
} inliner;

/* Like any value inside a fused kernel, a 16-bit float stays unrounded. */
static pc_expr inline_rule(void *user, pc_expr x) {
    const inliner *in = user;
    const pc_store *store = x->op == PC_LOAD ? pc_store_to(in->map, pc_tensor_of(in->plan, x)) : NULL;
    if (!store)
        return x;
    pc_map_axes axes = pc_map_axes_of_store(x->pool, in->map, store);
    pc_expr index[PC_STEP_VARS] = {0}, rest = x->args[1];
    for (int i = axes.count - 1; i >= 0; i--) {
        index[pc_var_id(axes.vars[i])] = i ? pc_mod(rest, pc_extent(axes.vars[i])) : rest;
        rest = pc_div(rest, pc_extent(axes.vars[i]));
    }
    pc_expr value = pc_under_guard(pc_substitute(store->value, index, PC_STEP_VARS), x->args[0]);
    if (!pc_is_half(store->tensor->dtype))
        value = pc_narrow(store->tensor->dtype, value);
    return pc_select(x->args[0], value, pc_like(x, 0));
}

pc_expr pc_inline_absorbed(const pc_offer *offer, int count, pc_expr x) {
    for (int distance = 1; distance <= count; distance++)
        x = pc_rewrite(x, PC_HAS_TENSOR, 0, inline_rule, &(inliner){offer->plan, step_before(offer, distance)});
    return x;
}

bool pc_is_still_needed(const pc_offer *offer, int count, const pc_tensor *tensor) {
    int readers = 0;
    for (int distance = 0; distance <= count; distance++) {
        pc_tensors reads = pc_step_reads(offer->plan->arena, offer->plan, step_before(offer, distance));
        for (int i = 0; i < reads.count; i++)
            readers += reads.items[i] == tensor;
    }
    return tensor->pinned || tensor->storage != PC_LOCAL || offer->readers[tensor->id] > readers;
}

pc_expr pc_all_fit_32_bits(pc_offer *offer, int count) {
    pc_expr fit = pc_fits_32_bits(offer, offer->step);
    for (int distance = 1; distance <= count; distance++)
        fit = pc_and(fit, pc_fits_32_bits(offer, step_before(offer, distance)));
    return fit;
}
