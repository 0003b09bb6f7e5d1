/* The order of a tensor's elements in memory, and copies that change nothing. */
#include "build/passes/maps.h"

enum { MIN_INNER_SIZE = 4 };

/* Has reads of one tensor read another: with axis `moved` last, or reshaped if that is negative. */
typedef struct relocation {
    pc_pass *pass;
    const pc_tensor *from, *to;
    int moved;
} relocation;

static void move_last(pc_expr *items, int count, int moved) {
    pc_expr item = items[moved];
    for (int i = moved; i + 1 < count; i++)
        items[i] = items[i + 1];
    items[count - 1] = item;
}

static pc_expr relocate(void *user, pc_expr x) {
    const relocation *r = user;
    if (x->op != PC_READ || x->value.i != r->from->id)
        return x;
    pc_index index = pc_index_of_read(x);
    if (r->moved >= 0)
        move_last(index.at, r->from->shape.rank, r->moved);
    else
        index = pc_reshape_index(r->pass->pool, &r->from->shape, index.at, &r->to->shape);
    return pc_access(r->pass, r->to, index.at, x->args[0]);
}

/* ---- Following the producer ---- */

/* Of the reads that use all of `vars`, that of the largest tensor which a run computes; or NULL. */
static pc_expr main_read(pc_pass *pass, pc_expr value, uint64_t vars) {
    pc_exprs reads = pc_find_all(pass, value, PC_READ);
    pc_expr best = NULL;
    double most = 0;
    for (int i = 0; i < reads.count; i++) {
        const pc_tensor *tensor = pc_tensor_of(pass->plan, reads.items[i]);
        double elements = pc_typical_elements(&tensor->shape);
        if (!pc_usage_of(pass, tensor)->fixed && !(vars & ~reads.items[i]->vars) && elements > most) {
            best = reads.items[i];
            most = elements;
        }
    }
    return best;
}

static int last_long_axis(const pc_shape *shape) {
    int axis = shape->rank - 1;
    while (axis >= 0 && pc_is_int(shape->dims[axis], 1))
        axis--;
    return axis;
}

/* The axis of the domain along which the read is contiguous, unless that is the last already; or -1. */
static int contiguous_axis(pc_pass *pass, const pc_shape *domain, pc_expr read) {
    int inner = last_long_axis(&pc_tensor_of(pass->plan, read)->shape), last = last_long_axis(domain);
    if (inner < 0 || last < 0 || pc_uses_var(read->args[inner + 1], last))
        return -1;
    for (int axis = last - 1; axis >= 0; axis--) {
        pc_expr stride, rest;
        if (pc_linear(read->args[inner + 1], axis, &stride, &rest) && pc_is_int(stride, 1))
            return pc_typical(domain->dims[axis]) >= MIN_INNER_SIZE ? axis : -1;
    }
    return -1;
}

static bool has_free_layout(pc_pass *pass, const pc_tensor *tensor) {
    const pc_usage *usage = pc_usage_of(pass, tensor);
    for (int i = 0; i < usage->readers.count; i++)
        if (pc_needs_in_memory(usage->readers.items[i], tensor))
            return false;
    return !usage->fixed && !pc_must_stay(pass, tensor);
}

/* The map gets a tensor of its new domain, and the readers follow. */
static void move_to_domain(pc_pass *pass, pc_step *step, int moved) {
    pc_store *store = step->stores.items;
    const pc_tensor *old = store->tensor;
    store->tensor = pc_plan_tensor(pass->plan, old->dtype, &step->domain);
    *pc_usage_of(pass, store->tensor) = *pc_usage_of(pass, old);
    relocation r = {pass, old, store->tensor, moved};
    const pc_steps *readers = &pc_usage_of(pass, r.from)->readers;
    for (int i = 0; i < readers->count; i++)
        pc_rewrite_step(readers->items[i], PC_HAS_TENSOR, relocate, &r);
}

/* A group norm's result has channels and pixels in one axis. It gets them apart again if its source has. */
static void unflatten(pc_pass *pass, pc_step *step) {
    pc_store *store = pc_plain_store(step);
    pc_expr read = store && !pc_has_reductions(step) && has_free_layout(pass, store->tensor)
                       ? main_read(pass, store->value, pc_domain_mask(&step->domain))
                       : NULL;
    const pc_tensor *source = read ? pc_tensor_of(pass->plan, read) : NULL;
    if (!source || source->shape.rank < 3 || pc_shape_equal(&source->shape, &step->domain) ||
        pc_shape_elements(pass->pool, &source->shape) != pc_shape_elements(pass->pool, &step->domain))
        return;
    const int rank = source->shape.rank;
    pc_shape shape = source->shape;
    for (int axis = 1; axis < rank; axis++)
        shape.dims[axis] = source->shape.dims[axis > 1 ? axis - 1 : rank - 1];
    pc_index at = pc_index_of_domain(&shape);
    const pc_index flat = pc_reshape_index(pass->pool, &shape, at.at, &step->domain);
    move_last(at.at, rank, 1);
    if (pc_shape_equal(&shape, &step->domain) ||
        pc_substitute(read, flat.at, step->domain.rank) != pc_element(pass, source, at.at))
        return;
    store->value = pc_substitute(store->value, flat.at, step->domain.rank);
    step->domain = shape;
    pc_domain_vars(&shape, store->index);
    move_to_domain(pass, step, -1);
}

static void follow(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    unflatten(pass, step);
    pc_store *store = pc_plain_store(step);
    pc_expr read = store && has_free_layout(pass, store->tensor)
                       ? main_read(pass, store->value, pc_domain_mask(&step->domain))
                       : NULL;
    int moved = read ? contiguous_axis(pass, &step->domain, read) : -1;
    if (moved < 0)
        return;
    int rank = step->domain.rank;
    pc_expr values[PRECAST_MAX_RANK];
    move_last(step->domain.dims, rank, moved);
    pc_domain_vars(&step->domain, store->index);
    for (int axis = 0; axis < rank; axis++)
        values[axis] = store->index[axis == moved ? rank - 1 : axis - (axis > moved)];
    store->value = pc_substitute(store->value, values, rank);
    move_to_domain(pass, step, moved);
}

/* A map stores its tensor with the innermost axis of its main input innermost. So what follows a
 * convolution stays channels-last, and the next one's transposition becomes a copy. */
void pc_follow_layout(pc_pass *pass) {
    pc_index_usage(pass);
    pc_each_step(pass, follow, NULL);
}

/* ---- Copies ---- */

/* The tensor whose bytes the step only repeats, or NULL. */
static pc_tensor *copied_tensor(pc_pass *pass, const pc_step *step) {
    if (!pc_is_view(step))
        return NULL;
    const pc_store *store = &step->stores.items[0];
    pc_tensor *source = pc_tensor_of(pass->plan, store->value);
    bool same = source->dtype == store->tensor->dtype && pc_is_int(store->value->args[0], true) &&
                pc_shape_elements(pass->pool, &source->shape) == pc_shape_elements(pass->pool, &step->domain) &&
                pc_offset_of(pass, store->value) == pc_ravel(pass->pool, &step->domain, store->index);
    return same ? source : NULL;
}

static bool can_read_instead(relocation *r, pc_step *reader) {
    if (pc_shape_equal(&r->from->shape, &r->to->shape))
        return true;
    pc_operand_slot operands[3];
    int count = pc_operands(reader, operands);
    for (int i = 0; i < count; i++)
        if (!pc_fits_operand(r->pass, &operands[i], relocate(r, *operands[i].read)))
            return false;
    return !pc_names_input(reader, r->from);
}

/* Makes every step but `copy` read `to` for `from`, if they all can. */
static bool replace_tensor(pc_pass *pass, const pc_step *copy, const pc_tensor *from, pc_tensor *to) {
    relocation r = {pass, from, to, -1};
    const pc_steps *readers = &pc_usage_of(pass, from)->readers;
    if (pc_must_stay(pass, from))
        return false;
    for (int i = 0; i < readers->count; i++)
        if (readers->items[i] != copy && !can_read_instead(&r, readers->items[i]))
            return false;
    for (int i = 0; i < readers->count; i++) {
        pc_step *reader = readers->items[i];
        if (reader == copy)
            continue;
        pc_rewrite_step(reader, PC_HAS_TENSOR, relocate, &r);
        for (int j = 0; j < reader->inputs.count; j++)
            reader->inputs.items[j] = reader->inputs.items[j] == from ? to : reader->inputs.items[j];
        PC_PUSH(pass->arena, pc_usage_of(pass, to)->readers, reader);
    }
    return true;
}

/* Has the source's writer store the copy's tensor instead. */
static bool write_directly(pc_pass *pass, const pc_step *copy, const pc_tensor *source) {
    pc_tensor *tensor = copy->stores.items[0].tensor;
    pc_usage *from = pc_usage_of(pass, source), *to = pc_usage_of(pass, tensor);
    pc_step *writer = from->writer;
    if (from->block != to->block || !(writer->kind == PC_STEP_MAP || pc_is_product(writer)) ||
        !pc_may_fuse(pass, writer, copy) || !replace_tensor(pass, copy, source, tensor))
        return false;
    for (int i = 0; i < writer->stores.count; i++) {
        pc_store *store = &writer->stores.items[i];
        if (store->tensor != source)
            continue;
        pc_index index = pc_reshape_index(pass->pool, &source->shape, store->index, &tensor->shape);
        for (int axis = 0; axis < tensor->shape.rank; axis++)
            store->index[axis] = index.at[axis];
        store->tensor = tensor;
    }
    pc_add_nodes(pass, writer, copy);
    to->writer = writer;
    return true;
}

static void remove_copy(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)before;
    (void)after;
    pc_tensor *source = copied_tensor(pass, step);
    bool excluded = pass->setup->has_device && pc_step_matches(pass, step, &pass->options->exclude_ops);
    if (source && !excluded &&
        (replace_tensor(pass, step, step->stores.items[0].tensor, source) || write_directly(pass, step, source)))
        step->stores.count = 0;
}

void pc_remove_copies(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, remove_copy);
}
