/* Runs, at build time, the steps that read only constants. */
#include "build/passes/codes.h"
#include "eval/eval.h"

enum {
    SMALL_ELEMENTS = 4096,
    /* Larger constants are told apart by their address, which the plans of one model have in common. */
    HASHED_BYTES = 1 << 16,
    LEAST_ROOM = 128 << 20,
    ROOM_FOR_EACH_BYTE = 32,
};

static size_t bytes_of(const pc_tensor *tensor) {
    return (size_t)pc_typical_elements(&tensor->shape) * precast_dtype_size(tensor->dtype);
}

/* ---- Recognising a fold that another plan has made ---- */

typedef struct fingerprint {
    pc_pass *pass;
    pc_hash hash;
    pc_table numbers; /* of the nodes seen, from 1, by id */
} fingerprint;

static void hash_shape(pc_hash *hash, const pc_tensor *tensor) {
    pc_hash_add_int(hash, tensor->dtype);
    pc_hash_add_int(hash, tensor->shape.rank);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        pc_hash_add_int(hash, tensor->shape.dims[axis]->value.i);
}

static int64_t number_of(const fingerprint *f, pc_expr x) {
    return *(const int64_t *)pc_table_get(&f->numbers, &x->id, sizeof x->id);
}

static void hash_node(void *user, pc_expr x) {
    fingerprint *f = user;
    pc_hash_add_int(&f->hash, (int64_t)x->op << 8 | x->type);
    if (x->op == PC_READ) {
        const pc_tensor *tensor = pc_tensor_of(f->pass->plan, x);
        hash_shape(&f->hash, tensor);
        if (bytes_of(tensor) <= HASHED_BYTES)
            pc_hash_add(&f->hash, tensor->data, bytes_of(tensor));
        else
            pc_hash_add_int(&f->hash, (intptr_t)tensor->data);
    } else {
        pc_hash_add_int(&f->hash, x->value.i);
    }
    for (int i = 0; i < x->count; i++)
        pc_hash_add_int(&f->hash, number_of(f, x->args[i]));
    int64_t number = (int64_t)f->numbers.count;
    pc_table_put(&f->numbers, &x->id, sizeof x->id, pc_copy(f->pass->arena, &number, sizeof number));
}

/* Of a map with one store. */
static pc_hash fingerprint_of(pc_pass *pass, pc_step *step) {
    fingerprint f = {.pass = pass, .numbers = {.arena = pass->arena}};
    pc_exprs roots = pc_exprs_of(pass, step);
    pc_visit(roots.items, roots.count, hash_node, &f);
    for (int i = 0; i < roots.count; i++)
        pc_hash_add_int(&f.hash, number_of(&f, roots.items[i]));
    hash_shape(&f.hash, step->stores.items[0].tensor);
    return f.hash;
}

/* ---- Folding ---- */

static void make_constant(pc_tensor *tensor, const void *data) {
    tensor->storage = PC_CONSTANT;
    tensor->data = data;
}

/* The constant whose bytes a map with one store would only repeat, or NULL. */
static const pc_tensor *copied_constant(pc_pass *pass, const pc_step *step) {
    const pc_store *store = &step->stores.items[0];
    if (store->value->op != PC_READ || !pc_is_int(store->value->args[0], true) || !pc_is_int(store->guard, true))
        return NULL;
    const pc_tensor *source = pc_tensor_of(pass->plan, store->value);
    bool same = source->dtype == store->tensor->dtype && bytes_of(source) == bytes_of(store->tensor) &&
                pc_ravel(pass->pool, &source->shape, store->value->args + 1) ==
                    pc_ravel(pass->pool, &store->tensor->shape, store->index);
    return same ? source : NULL;
}

/* Each weight may be widened, scaled, transposed and packed, and every one of those copies is kept. */
double pc_room_to_fold(const pc_plan *plan) {
    double bytes = 0;
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i]->storage == PC_CONSTANT)
            bytes += (double)bytes_of(plan->tensors.items[i]);
    return LEAST_ROOM + ROOM_FOR_EACH_BYTE * bytes;
}

static void compute(pc_pass *pass, const pc_step *step) {
    pc_fold_step(pass->plan, step, pass->setup->threads);
    pc_tensors writes = pc_step_writes(pass->arena, step);
    for (int i = 0; i < writes.count; i++)
        *pass->room_to_fold -= (double)bytes_of(writes.items[i]);
}

static bool reads_weight(pc_pass *pass, const pc_step *step) {
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
    for (int i = 0; i < reads.count; i++)
        if (reads.items[i]->weight)
            return true;
    return false;
}

static void fold(pc_pass *pass, pc_step *step) {
    if (step->kind != PC_STEP_MAP || step->stores.count != 1) {
        compute(pass, step);
        return;
    }
    pc_tensor *tensor = step->stores.items[0].tensor;
    const pc_tensor *source = copied_constant(pass, step);
    if (source) {
        make_constant(tensor, source->data);
        tensor->weight = source->weight;
        return;
    }
    /* The preparation recognises its own steps. */
    pc_table *folded = bytes_of(tensor) > HASHED_BYTES && !reads_weight(pass, step) ? pass->setup->folded : NULL;
    pc_hash key = folded ? fingerprint_of(pass, step) : (pc_hash){0};
    const void *known = folded ? pc_table_get(folded, &key, sizeof key) : NULL;
    if (known) {
        make_constant(tensor, known);
        return;
    }
    compute(pass, step);
    if (folded)
        pc_table_put(folded, &key, sizeof key, tensor->data);
}

static bool can_fold(pc_pass *pass, pc_step *step, bool small) {
    if (!pc_is_kernel(step))
        return false;
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step), writes = pc_step_writes(pass->arena, step);
    double source_elements = 0, elements = 0, bytes = 0;
    for (int i = 0; i < reads.count; i++) {
        if (reads.items[i]->storage != PC_CONSTANT)
            return false;
        source_elements += pc_typical_elements(&reads.items[i]->shape);
    }
    for (int i = 0; i < writes.count; i++) {
        if (writes.items[i]->pinned)
            return false;
        elements += pc_typical_elements(&writes.items[i]->shape);
        bytes += pc_typical_elements(&writes.items[i]->shape) * (double)precast_dtype_size(writes.items[i]->dtype);
    }
    if ((small || elements > SMALL_ELEMENTS) && pc_widens_codes(pass, step))
        return false;
    /* An early fold must not hide that a tensor is a fill, a range or a broadcast. */
    bool fits = small ? elements <= PC_MIN(SMALL_ELEMENTS, PC_MAX(source_elements, 1))
                      : pc_worth_folding(elements, source_elements);
    return fits && bytes <= *pass->room_to_fold && !pc_symbols_used(pass, step).count &&
           pc_step_terms(step) <= PC_MAX_FOLDED_OPERATIONS;
}

typedef struct attempt {
    pc_pass *pass;
    pc_step *step;
} attempt;

static void attempt_fold(void *user) {
    const attempt *a = user;
    fold(a->pass, a->step);
}

/* An index out of range is left for a run to report: it may lie in a branch that no run takes. */
static bool try_fold(pc_pass *pass, pc_step *step) {
    pc_status status = pc_catch(attempt_fold, &(attempt){pass, step});
    if (status && precast_status_code(status) != PRECAST_OUT_OF_RANGE)
        pc_raise(status);
    bool folded = !status;
    precast_status_free(status);
    return folded;
}

static void fold_block(pc_pass *pass, pc_block *block, void *user) {
    const bool *small = user;
    int kept = 0;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        for (int j = 0; j < step->stores.count; j++)
            step->stores.items[j].value = pc_read_constants(pass, step->stores.items[j].value);
        if (!can_fold(pass, step, *small) || !try_fold(pass, step))
            block->steps.items[kept++] = step;
    }
    block->steps.count = kept;
}

void pc_fold_small_constants(pc_pass *pass) {
    pc_each_block(pass, fold_block, &(bool){true});
}

void pc_fold_constants(pc_pass *pass) {
    pc_each_block(pass, fold_block, &(bool){false});
}
