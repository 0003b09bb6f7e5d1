/* Computes once what several steps compute alike. Expressions are interned, so after earlier repeats
 * have been replaced, equal steps have the very same ones. */
#include "build/passes/maps.h"

enum { COMPARED_BYTES = 4096 };

typedef struct original {
    pc_step *step;
    bool in_scope;
} original;

typedef struct sharing {
    pc_pass *pass;
    pc_tensor **replacements; /* by tensor id */
    pc_table originals;
} sharing;

static void hash_tensor(pc_hash *hash, const pc_tensor *tensor) {
    pc_hash_add_int(hash, tensor->dtype);
    pc_hash_add_int(hash, tensor->shape.rank);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        pc_hash_add_int(hash, tensor->shape.dims[axis]->id);
}

static void share_constants(sharing *s) {
    const pc_tensors *tensors = &s->pass->plan->tensors;
    pc_table seen = {.arena = s->pass->arena};
    for (int i = 0; i < tensors->count; i++) {
        pc_tensor *tensor = tensors->items[i];
        if (tensor->storage != PC_CONSTANT || tensor->dtype == PRECAST_STRING || tensor->pinned)
            continue;
        size_t bytes = (size_t)pc_typical_elements(&tensor->shape) * precast_dtype_size(tensor->dtype);
        pc_hash key = {(uintptr_t)tensor->data, (uintptr_t)tensor->weight};
        if (bytes <= COMPARED_BYTES && !tensor->weight)
            key = pc_hash_bytes(tensor->data, bytes);
        hash_tensor(&key, tensor);
        s->replacements[i] = pc_table_get(&seen, &key, sizeof key);
        if (!s->replacements[i])
            pc_table_put(&seen, &key, sizeof key, tensor);
    }
}

static pc_expr replace_read(void *user, pc_expr x) {
    const sharing *s = user;
    if (x->op != PC_READ || !s->replacements[x->value.i])
        return x;
    return pc_access(s->pass, s->replacements[x->value.i], x->args + 1, x->args[0]);
}

static void replace_all(const sharing *s, pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i] && s->replacements[tensors->items[i]->id])
            tensors->items[i] = s->replacements[tensors->items[i]->id];
}

/* What kernel steps hold apart from expressions. */
static void hash_field(void *key, const pc_field *field, void *value) {
    if (field->type == PC_FIELD_NUMBER)
        pc_hash_add_int(key, *(int64_t *)value);
    else if (field->type == PC_FIELD_FLAG)
        pc_hash_add_int(key, *(bool *)value);
    else if (field->type == PC_FIELD_OPTIONAL)
        pc_hash_add_int(key, *(pc_expr *)value != NULL);
    else if (field->type == PC_FIELD_DTYPE)
        pc_hash_add_int(key, *(precast_dtype *)value);
    else if (field->type == PC_FIELD_OP)
        pc_hash_add_int(key, *(pc_op *)value);
}

static pc_hash key_of(pc_pass *pass, pc_step *step, const pc_tensors *writes) {
    pc_hash key = {0};
    pc_hash_add_int(&key, step->kind);
    pc_exprs exprs = pc_exprs_of(pass, step);
    for (int i = 0; i < exprs.count; i++)
        pc_hash_add_int(&key, exprs.items[i]->id);
    for (int i = 0; i < step->inputs.count; i++)
        pc_hash_add_int(&key, step->inputs.items[i]->id);
    for (int i = 0; i < writes->count; i++)
        hash_tensor(&key, writes->items[i]);
    pc_step_fields(step, hash_field, &key);
    return key;
}

static bool any_pinned(const pc_tensors *tensors) {
    for (int i = 0; i < tensors->count; i++)
        if (tensors->items[i]->pinned)
            return true;
    return false;
}

/* Hooks are shown a node's tensors by the node's own steps. */
static bool is_watched(pc_pass *pass, const pc_step *step, const pc_tensors *writes) {
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
    return any_pinned(&reads) || any_pinned(writes);
}

/* The record of an earlier step that makes this one needless, or NULL with a new record in `*made`. */
static const original *find_original(sharing *s, pc_step *step, original **made) {
    pc_pass *pass = s->pass;
    pc_tensors writes = pc_step_writes(pass->arena, step);
    pc_hash key = key_of(pass, step, &writes);
    const original *found = pc_table_get(&s->originals, &key, sizeof key);
    bool needed = !found || !found->in_scope || !pc_may_fuse(pass, step, found->step);
    if (needed || is_watched(pass, step, &writes)) {
        *made = pc_copy(pass->arena, &(original){step, true}, sizeof(original));
        pc_table_put(&s->originals, &key, sizeof key, *made);
        return NULL;
    }
    if (step->kind == PC_STEP_CONV)
        found->step->conv.hides_infinities &= step->conv.hides_infinities;
    pc_tensors earlier = pc_step_writes(pass->arena, found->step);
    for (int i = 0; i < writes.count; i++)
        s->replacements[writes.items[i]->id] = earlier.items[i];
    return found;
}

static void share_in_block(sharing *s, pc_block *block) {
    PC_VEC(original *) own = {0};
    int kept = 0;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_rewrite_step(step, PC_HAS_TENSOR, replace_read, s);
        replace_all(s, &step->inputs);
        pc_block *nested[2];
        int count = pc_step_blocks(step, nested);
        for (int j = 0; j < count; j++)
            share_in_block(s, nested[j]);
        original *made = NULL;
        if (pc_is_kernel(step) && find_original(s, step, &made))
            continue;
        if (made)
            PC_PUSH(s->pass->arena, own, made);
        block->steps.items[kept++] = step;
    }
    block->steps.count = kept;
    replace_all(s, &block->results);
    for (int i = 0; i < own.count; i++)
        own.items[i]->in_scope = false;
}

void pc_share_common(pc_pass *pass) {
    sharing s = {.pass = pass,
                 .replacements = PC_ARRAY(pass->arena, pc_tensor *, pass->plan->tensors.count),
                 .originals = {.arena = pass->arena}};
    share_constants(&s);
    share_in_block(&s, &pass->plan->main);
}
