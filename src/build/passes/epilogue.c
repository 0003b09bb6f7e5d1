/* Moves elementwise work into the matmul, conv or attention step that it follows.
 *
 * From the step's output a *region* grows, one map at a time, through any reshape or transpose. It can
 * end wherever all that flows out of it passes through one tensor. The step then stores that tensor's
 * values in its own order, and the tensor becomes a view of them. */
#include "build/passes/codes.h"

enum { MAX_MEMBERS = 48, MAX_STORES = 4 };

/* A tensor of the region. */
typedef struct member {
    pc_step *map; /* NULL for the step's own output */
    pc_tensor *tensor;
    pc_index index; /* its element at the step's point... */
    pc_expr value;  /* ...and that element's value */
    pc_index back;  /* over the map's variables: the matching element of the step's own output */
    int waiting;    /* readers outside the region */
} member;

typedef struct region {
    pc_pass *pass;
    pc_step *step;
    member members[MAX_MEMBERS];
    int count;
    bool elsewhere; /* a member is read at another point than the step's */
} region;

static member *member_read_by(region *r, pc_expr read) {
    for (int i = 0; read->op == PC_READ && i < r->count; i++)
        if (r->members[i].tensor->id == read->value.i)
            return &r->members[i];
    return NULL;
}

static pc_expr take_value(void *user, pc_expr x) {
    region *r = user;
    const member *m = member_read_by(r, x);
    if (!m)
        return x;
    r->elsewhere |= !pc_is_int(x->args[0], true) ||
                    pc_offset_of(r->pass, x) != pc_ravel(r->pass->pool, &m->tensor->shape, m->index.at);
    return pc_as_stored(r->pass, m->tensor, m->value);
}

static member *add_member(region *r, pc_tensor *tensor) {
    member *m = &r->members[r->count++];
    *m = (member){.tensor = tensor};
    m->waiting = pc_usage_of(r->pass, tensor)->readers.count + pc_must_stay(r->pass, tensor);
    return m;
}

static void start_region(region *r, const pc_store *store) {
    member *m = add_member(r, store->tensor);
    for (int axis = 0; axis < store->tensor->shape.rank; axis++)
        m->index.at[axis] = store->index[axis];
    m->value = store->value;
    m->back = pc_index_of_domain(&store->tensor->shape);
}

static bool absorb(region *r, pc_step *map) {
    pc_pass *pass = r->pass;
    const pc_store *store = pc_plain_store(map);
    if (!store || store->value->flags & PC_HAS_REDUCE || r->count == MAX_MEMBERS || !pc_may_fuse(pass, r->step, map))
        return false;
    pc_exprs reads = pc_find_all(pass, store->value, PC_READ);
    int first = 0;
    while (first < reads.count && !member_read_by(r, reads.items[first]))
        first++;
    if (first == reads.count)
        return false;
    pc_expr read = reads.items[first];
    const member *source = member_read_by(r, read);
    pc_index point;
    if (!pc_invert(pass, &map->domain, read, source->index.at, &point))
        return false;
    pc_expr value = pc_substitute(store->value, point.at, map->domain.rank);
    value = pc_rewrite(value, PC_HAS_TENSOR, 0, take_value, r);
    if (r->elsewhere)
        return false;

    pc_tensors tensors = pc_step_reads(pass->arena, pass->plan, map);
    for (int i = 0; i < tensors.count; i++)
        for (int j = 0; j < r->count; j++)
            r->members[j].waiting -= r->members[j].tensor == tensors.items[i];
    member *m = add_member(r, store->tensor);
    m->map = map;
    m->index = point;
    m->value = value;
    for (int axis = 0; axis < PRECAST_MAX_RANK && source->back.at[axis]; axis++)
        m->back.at[axis] = pc_substitute(source->back.at[axis], read->args + 1, read->count - 1);
    return true;
}

static int position_of(pc_pass *pass, const pc_step *step) {
    return pc_usage_of(pass, step->stores.items[0].tensor)->position;
}

/* The region's earliest reader; NULL if one of them is no plain map. */
static pc_step *next_reader(const region *r) {
    int last = pc_usage_of(r->pass, r->members[r->count - 1].tensor)->position;
    pc_step *next = NULL;
    for (int i = 0; i < r->count; i++) {
        const pc_steps *readers = &pc_usage_of(r->pass, r->members[i].tensor)->readers;
        if (pc_must_stay(r->pass, r->members[i].tensor) || readers->count > MAX_MEMBERS)
            return NULL;
        for (int j = 0; j < readers->count; j++) {
            if (!pc_plain_store(readers->items[j]))
                return NULL;
            int position = position_of(r->pass, readers->items[j]);
            if (position > last && (!next || position < position_of(r->pass, next)))
                next = readers->items[j];
        }
    }
    return next;
}

static bool can_end(const region *r) {
    for (int i = 0; i + 1 < r->count; i++)
        if (r->members[i].waiting)
            return false;
    /* Widening codes, and a view that changes nothing, are better left to their readers. */
    const member *last = &r->members[r->count - 1];
    if (pc_dequantizes_for_maps(r->pass, last->map))
        return false;
    return !pc_is_view(last->map) ||
           pc_tensor_of(r->pass->plan, last->map->stores.items[0].value)->dtype != last->tensor->dtype;
}

static bool is_identity(const member *m, const pc_tensor *output) {
    if (!pc_shape_equal(&m->tensor->shape, &output->shape))
        return false;
    for (int axis = 0; axis < output->shape.rank; axis++)
        if (m->back.at[axis] != pc_var(axis, output->shape.dims[axis]))
            return false;
    return true;
}

/* Puts the step, and any view, in `steps`. */
static void commit(region *r, int end, pc_steps *steps) {
    pc_pass *pass = r->pass;
    const member *last = &r->members[end];
    pc_store *store = &r->step->stores.items[0];
    PC_PUSH(pass->arena, *steps, r->step);
    store->value = last->value;
    if (is_identity(last, store->tensor)) {
        store->tensor = last->tensor;
    } else {
        store->tensor = pc_plan_tensor(pass->plan, last->tensor->dtype, &store->tensor->shape);
        pc_add_map(pass, steps, last->tensor, pc_element(pass, store->tensor, last->back.at));
    }
    for (int i = 1; i <= end; i++) {
        pc_add_nodes(pass, r->step, r->members[i].map);
        r->members[i].map->stores.count = 0;
    }
}

/* Whether the step can still be merged with its siblings, or take a scale into its weights. */
static bool suits_siblings(const region *r, pc_expr value) {
    pc_expr scale, shift;
    return pc_has_coded_weights(r->pass, r->step) ? pc_is_columnwise(r->pass, value)
                                                  : pc_split_affine(r->pass, value, &scale, &shift);
}

/* The index of the last member at which the region can end; 0 if there is none. */
static int grow(region *r, bool affine_only) {
    int end = 0;
    start_region(r, &r->step->stores.items[0]);
    for (pc_step *map = next_reader(r); map && absorb(r, map); map = next_reader(r)) {
        if (affine_only && !suits_siblings(r, r->members[r->count - 1].value))
            break;
        if (can_end(r))
            end = r->count - 1;
    }
    return end;
}

/* Backwards, so that the later of two producers takes their sum. The step moves to its last map's place. */
static void fuse_block(pc_pass *pass, pc_block *block, void *user) {
    const bool *affine_only = user;
    pc_steps *placed = PC_ARRAY(pass->arena, pc_steps, block->steps.count), steps = {0};
    region *r = PC_NEW(pass->arena, region);
    for (int i = block->steps.count - 1; i >= 0; i--) {
        pc_step *step = block->steps.items[i];
        if (!pc_is_product(step) || step->stores.count != 1 || (*affine_only && step->kind == PC_STEP_ATTENTION))
            continue;
        r->pass = pass;
        r->step = step;
        r->count = 0;
        r->elsewhere = false;
        int end = grow(r, *affine_only);
        if (end) {
            commit(r, end, &placed[pc_usage_of(pass, r->members[end].tensor)->position]);
            block->steps.items[i] = NULL;
        }
    }
    for (int i = 0; i < block->steps.count; i++) {
        PC_PUSH(pass->arena, steps, block->steps.items[i]);
        for (int j = 0; j < placed[i].count; j++)
            PC_PUSH(pass->arena, steps, placed[i].items[j]);
    }
    pc_set_steps(pass, block, &steps);
}

void pc_fuse_affine(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, fuse_block, &(bool){true});
}

void pc_fuse_epilogues(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_block(pass, fuse_block, &(bool){false});
}

/* ---- Further stores ---- */

static bool is_ready_at(pc_pass *pass, const pc_tensor *tensor, const pc_block *block, int position) {
    const pc_usage *usage = pc_usage_of(pass, tensor);
    return usage->block != block || usage->position < position;
}

/* The product in this block that is the last to write something that the map reads, or NULL. */
static pc_step *last_producer(pc_pass *pass, const pc_block *block, const pc_step *map, int *position) {
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, map);
    pc_step *last = NULL;
    *position = 0;
    for (int i = 0; i < reads.count; i++) {
        const pc_usage *usage = pc_usage_of(pass, reads.items[i]);
        if (!is_ready_at(pass, reads.items[i], block, *position)) {
            last = usage->writer;
            *position = usage->position;
        }
    }
    return last && pc_is_product(last) && last->stores.count < MAX_STORES ? last : NULL;
}

static void add_stores_in_block(pc_pass *pass, pc_block *block, void *user) {
    region *r = user;
    pc_steps steps = {0};
    for (int i = 0, host_step = -1; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        PC_PUSH(pass->arena, steps, step);
        host_step = pc_is_kernel(step) ? host_step : i;
        int position;
        r->step = pc_plain_store(step) ? last_producer(pass, block, step, &position) : NULL;
        if (!r->step || (position < host_step && pc_symbols_used(pass, step).count))
            continue;
        r->count = 0;
        r->elsewhere = false;
        for (int j = 0; j < r->step->stores.count; j++)
            start_region(r, &r->step->stores.items[j]);
        if (!absorb(r, step))
            continue;
        const member *m = &r->members[r->count - 1];
        pc_step_store(pass->plan, r->step, m->tensor, m->index.at, m->value);
        pc_add_nodes(pass, r->step, step);
        pc_usage_of(pass, m->tensor)->writer = r->step;
        pc_usage_of(pass, m->tensor)->position = position;
        step->stores.count = 0;
    }
    pc_set_steps(pass, block, &steps);
}

/* An elementwise map that stays in memory, beside its source or in another order, becomes one more store
 * of the product that it follows. */
void pc_add_stores(pc_pass *pass) {
    pc_index_usage(pass);
    region *r = PC_NEW(pass->arena, region);
    r->pass = pass;
    pc_each_block(pass, add_stores_in_block, r);
}
