/* A Concat that stays in memory is written in parts, by the steps that make its pieces. */
#include "build/passes/spatial.h"

enum {
    MAX_STORES = 4,
    MAX_PIECES = 8, /* each has its own offset, and so makers that were alike need a kernel each */
};

/* A range of the Concat's axis. */
typedef struct piece {
    int64_t start;
    pc_shape shape;
    pc_expr value;     /* over the variables of that shape */
    pc_tensor *source; /* if its writer can store the piece; otherwise NULL */
} piece;

typedef PC_VEC(piece) pieces;

/* The axis that the value's outermost choice is about, or -1. */
static int chosen_axis(const pc_step *map, pc_expr value) {
    const uint64_t vars = value->op == PC_SELECT ? value->args[0]->vars : 0;
    const int axis = vars && !(vars & (vars - 1)) ? __builtin_ctzll(vars) : -1;
    return axis >= 0 && axis < map->domain.rank && pc_is_const(map->domain.dims[axis]) ? axis : -1;
}

/* The first position after `start` at which a comparison with the axis's variable changes. */
static int64_t next_cut(pc_exprs comparisons, pc_expr var, int64_t start) {
    int64_t cut = var->args[0]->value.i;
    for (int i = 0; i < comparisons.count; i++) {
        pc_expr left = comparisons.items[i]->args[0], right = comparisons.items[i]->args[1];
        const int64_t at = left == var && pc_is_const(right)   ? right->value.i
                           : right == var && pc_is_const(left) ? left->value.i + 1
                                                               : 0;
        cut = at > start ? PC_MIN(cut, at) : cut;
    }
    return cut;
}

/* The tensor of which the piece is a copy, if a step of the same segment can store it once more. */
static pc_tensor *source_of(pc_pass *pass, const pc_step *map, const piece *p) {
    pc_tensor *source = p->value->op == PC_READ ? pc_tensor_of(pass->plan, p->value) : NULL;
    const pc_step *writer = source ? pc_usage_of(pass, source)->writer : NULL;
    if (!writer || writer->kind > PC_STEP_CONV || writer->segment != map->segment || source->in_parts ||
        writer->stores.count >= MAX_STORES || source->dtype != map->stores.items[0].tensor->dtype)
        return NULL;
    const bool whole =
        pc_is_int(p->value->args[0], true) &&
        pc_shape_elements(pass->pool, &source->shape) == pc_shape_elements(pass->pool, &p->shape) &&
        pc_offset_of(pass, p->value) == pc_ravel(pass->pool, &p->shape, pc_index_of_domain(&p->shape).at);
    return whole ? source : NULL;
}

static pieces cut_up(pc_pass *pass, const pc_step *map, int axis) {
    const pc_expr value = map->stores.items[0].value, var = pc_var(axis, map->domain.dims[axis]);
    const pc_exprs comparisons = pc_find_all(pass, value, PC_LT);
    pieces all = {0};
    for (int64_t start = 0, end; start < map->domain.dims[axis]->value.i && all.count <= MAX_PIECES; start = end) {
        end = next_cut(comparisons, var, start);
        piece p = {start, map->domain};
        p.shape.dims[axis] = pc_int(pass->pool, end - start);
        p.value = pc_substitute_var(value, axis, pc_addi(pc_var(axis, p.shape.dims[axis]), start));
        p.source = source_of(pass, map, &p);
        PC_PUSH(pass->arena, all, p);
    }
    return all;
}

/* A source that others read too is stored twice. */
static void store_piece(pc_pass *pass, const pc_step *map, int axis, const piece *p) {
    pc_step *writer = pc_usage_of(pass, p->source)->writer;
    const pc_store *own = writer->stores.items;
    while (own->tensor != p->source)
        own++;
    pc_store part = *own;
    pc_index at = pc_reshape_index(pass->pool, &p->source->shape, own->index, &p->shape);
    at.at[axis] = pc_addi(at.at[axis], p->start);
    for (int i = 0; i < p->shape.rank; i++)
        part.index[i] = at.at[i];
    part.tensor = map->stores.items[0].tensor;
    PC_PUSH(pass->plan->arena, writer->stores, part);
    pc_add_nodes(pass, writer, map);
}

/* A piece that starts or ends inside a vector would cost its writer narrow stores. */
static bool is_aligned(const pc_pass *pass, const pc_step *map, int axis, const piece *p) {
    const pc_expr inner = pc_shape_product(pass->pool, &map->domain, axis + 1, map->domain.rank);
    const int64_t size = pc_divisor(inner) * (int64_t)precast_dtype_size(map->stores.items[0].tensor->dtype);
    return p->start * size % 16 == 0 && map->domain.dims[axis]->value.i * size % 16 == 0;
}

static void write_in_parts(pc_pass *pass, pc_step *map, pc_steps *before, pc_steps *after) {
    (void)before;
    (void)after;
    pc_store *store = pc_plain_store(map);
    const int axis = store ? chosen_axis(map, store->value) : -1;
    if (axis < 0 || map->place != PC_ON_DEVICE || store->tensor->in_parts || store->tensor->pinned)
        return;
    const pieces all = cut_up(pass, map, axis);
    const piece *rest = NULL; /* that the map goes on computing */
    for (int i = 0; i < all.count; i++) {
        if (!is_aligned(pass, map, axis, &all.items[i]) || (rest && !all.items[i].source))
            return;
        rest = all.items[i].source ? rest : &all.items[i];
    }
    if (all.count < 2 || all.count > MAX_PIECES)
        return;
    for (int i = 0; i < all.count; i++)
        if (all.items[i].source)
            store_piece(pass, map, axis, &all.items[i]);
    store->tensor->in_parts = true;
    map->stores.count = rest != NULL;
    if (rest) {
        map->domain = rest->shape;
        store->index[axis] = pc_addi(pc_var(axis, rest->shape.dims[axis]), rest->start);
        store->value = rest->value;
    }
}

static void drop_unread_stores(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    int kept = 0;
    for (int i = 0; step->stores.count > 1 && i < step->stores.count; i++) {
        const pc_tensor *tensor = step->stores.items[i].tensor;
        if (tensor->in_parts || pc_usage_of(pass, tensor)->readers.count || pc_must_stay(pass, tensor))
            step->stores.items[kept++] = step->stores.items[i];
    }
    step->stores.count = kept ? kept : step->stores.count;
}

void pc_store_in_parts(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, write_in_parts);
    pc_index_usage(pass);
    pc_each_step(pass, drop_unread_stores, NULL);
}
