#include "ir/preparation.h"

#include "ir/kinds.h"

pc_preparation *pc_preparation_create(pc_arena *arena) {
    pc_preparation *p = PC_NEW(arena, pc_preparation);
    *p = (pc_preparation){pc_plan_create(arena), .sources.arena = arena, .hidden.arena = arena, .tensors.arena = arena,
                          .steps.arena = arena};
    PC_PUSH(arena, p->plan->nodes, (pc_node_info){"weights", "preparation"});
    return p;
}

static size_t bytes_of(pc_plan *plan, const pc_tensor *tensor) {
    return (size_t)pc_shape_elements(plan->pool, &tensor->shape)->value.i * precast_dtype_size(tensor->dtype);
}

/* ---- Constants ---- */

void pc_hold_weight(pc_tensor *tensor, pc_weight *weight) {
    tensor->storage = PC_CONSTANT;
    tensor->data = NULL;
    tensor->weight = weight;
}

pc_tensor *pc_plan_alias(pc_plan *plan, const pc_tensor *constant) {
    pc_tensor *alias = pc_plan_constant(plan, constant->dtype, &constant->shape, constant->data);
    alias->weight = constant->weight;
    return alias;
}

void pc_align_constant(pc_plan *plan, pc_tensor *constant) {
    const void **data = constant->weight ? &constant->weight->data : &constant->data;
    if ((uintptr_t)*data % precast_dtype_size(constant->dtype))
        *data = pc_copy(plan->arena, *data, bytes_of(plan, constant));
}

static pc_weights sources_of(pc_arena *arena, const pc_weight *weight) {
    pc_weights pending = {0}, sources = {0};
    pc_table seen = {.arena = arena};
    PC_PUSH(arena, pending, (pc_weight *)weight);
    for (int i = 0; i < pending.count; i++) {
        pc_weight *next = pending.items[i];
        if (next->source) {
            PC_PUSH(arena, sources, next);
            continue;
        }
        pc_tensors reads = pc_step_reads(arena, next->preparation->plan, next->maker);
        for (int j = 0; j < reads.count; j++) {
            pc_weight *read = reads.items[j]->weight;
            if (read && !pc_table_get(&seen, &read->index, sizeof read->index)) {
                pc_table_put(&seen, &read->index, sizeof read->index, read);
                PC_PUSH(arena, pending, read);
            }
        }
    }
    return sources;
}

static void pin_sources(pc_arena *scratch, void *weight) {
    pc_weights sources = sources_of(scratch, weight);
    for (int i = 0; i < sources.count; i++)
        sources.items[i]->source->must_stay = true;
}

const void *pc_glance(const pc_tensor *constant) {
    return constant->weight ? constant->weight->data : constant->data;
}

const void *pc_peek(const pc_tensor *constant) {
    if (constant->weight)
        pc_check(pc_with_arena(pin_sources, constant->weight));
    return pc_glance(constant);
}

const char *pc_name_weights(pc_arena *arena, const pc_weights *sources) {
    enum { NAMED = 12 };
    pc_text text = {.arena = arena};
    for (int i = 0; i < PC_MIN(sources->count, NAMED); i++)
        pc_print(&text, "%s'%s'", i ? ", " : "", sources->items[i]->source->name);
    if (sources->count > NAMED)
        pc_print(&text, " and %d more", sources->count - NAMED);
    return pc_text_string(&text);
}

const char *pc_name_sources(pc_arena *arena, const pc_weight *weight) {
    pc_weights sources = sources_of(arena, weight);
    return pc_name_weights(arena, &sources);
}

/* ---- Copying a step ---- */

typedef struct copier {
    pc_preparation *to;
    pc_plan *from;
    const pc_step *step;
    pc_step *copy;
    pc_table exprs; /* by the id of the original */
    pc_hash key;    /* of the copy */
} copier;

static void hash_form(pc_hash *hash, const pc_tensor *tensor) {
    pc_hash_add_int(hash, tensor->dtype);
    pc_hash_add_int(hash, tensor->shape.rank);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        pc_hash_add_int(hash, tensor->shape.dims[axis]->value.i);
}

static pc_tensor *new_tensor_like(pc_plan *plan, const pc_tensor *tensor) {
    pc_shape shape = {.rank = tensor->shape.rank};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = pc_int(plan->pool, tensor->shape.dims[axis]->value.i);
    return pc_plan_tensor(plan, tensor->dtype, &shape);
}

static pc_tensor *copy_read(copier *c, const pc_tensor *tensor) {
    pc_hash key = tensor->weight ? (pc_hash){(uint64_t)tensor->weight->index}
                                 : pc_hash_bytes(tensor->data, bytes_of(c->from, tensor));
    hash_form(&key, tensor);
    pc_tensor *copy = pc_table_get(&c->to->tensors, &key, sizeof key);
    if (!copy) {
        copy = new_tensor_like(c->to->plan, tensor);
        copy->storage = tensor->weight ? PC_LOCAL : PC_CONSTANT;
        copy->weight = tensor->weight;
        copy->data = tensor->data;
        pc_table_put(&c->to->tensors, &key, sizeof key, copy);
    }
    return copy;
}

static pc_expr copy_of(const copier *c, pc_expr x) {
    return pc_table_get(&c->exprs, &x->id, sizeof x->id);
}

static void copy_node(void *user, pc_expr x) {
    copier *c = user;
    pc_expr args[3];
    pc_scalar value = x->value;
    for (int i = 0; i < x->count; i++)
        args[i] = copy_of(c, x->args[i]);
    if (x->op == PC_LOAD)
        value.i = copy_read(c, pc_tensor_of(c->from, x))->id;
    if (x->op == PC_CHECKED)
        value.i = 0;
    pc_expr copy = pc_make_exact(c->to->plan->pool, x->op, x->type, value, x->lo, x->hi, args, x->count);
    pc_table_put(&c->exprs, &x->id, sizeof x->id, copy);
}

static void copy_slot(void *user, pc_expr *slot) {
    copier *c = user;
    pc_visit(slot, 1, copy_node, c);
    *slot = copy_of(c, *slot);
    pc_hash_add_int(&c->key, (*slot)->id);
}

static void hash_field(void *key, const pc_field *field, void *value) {
    if (field->type == PC_FIELD_NUMBER)
        pc_hash_add_int(key, *(int64_t *)value);
    else if (field->type == PC_FIELD_FLAG)
        pc_hash_add_int(key, *(bool *)value);
    else if (field->type == PC_FIELD_OP)
        pc_hash_add_int(key, *(pc_op *)value);
}

static void replace_written(pc_step *step, const pc_tensor *from, pc_tensor *to) {
    for (int i = 0; i < step->stores.count; i++)
        if (step->stores.items[i].tensor == from)
            step->stores.items[i].tensor = to;
    for (int i = 0; i < step->outputs.count; i++)
        if (step->outputs.items[i] == from)
            step->outputs.items[i] = to;
}

static void add_step(pc_preparation *p, pc_step *step, const pc_tensors *writes) {
    pc_arena *arena = p->plan->arena;
    for (int i = 0; i < writes->count; i++) {
        pc_tensor *tensor = new_tensor_like(p->plan, writes->items[i]);
        pc_weight weight = {p, p->weights.count, bytes_of(p->plan, tensor), .maker = step};
        tensor->weight = pc_copy(arena, &weight, sizeof weight);
        PC_PUSH(arena, p->weights, tensor->weight);
        replace_written(step, writes->items[i], tensor);
    }
    PC_PUSH(arena, p->plan->main.steps, step);
}

static void copy_step(pc_arena *scratch, void *user) {
    copier *c = user;
    c->exprs.arena = scratch;
    pc_step *copy = pc_step_clone(c->to->plan, c->step);
    copy->nodes.count = copy->tactics.count = 0;
    pc_hash_add_int(&c->key, copy->kind);
    pc_step_exprs(copy, copy_slot, c);
    pc_step_fields(copy, hash_field, &c->key);
    for (int i = 0; i < copy->inputs.count; i++) {
        copy->inputs.items[i] = copy_read(c, copy->inputs.items[i]);
        pc_hash_add_int(&c->key, copy->inputs.items[i]->id);
    }
    pc_tensors writes = pc_step_writes(scratch, c->step);
    for (int i = 0; i < writes.count; i++)
        hash_form(&c->key, writes.items[i]);
    c->copy = pc_table_get(&c->to->steps, &c->key, sizeof c->key);
    if (c->copy)
        return;
    add_step(c->to, copy, &writes);
    pc_table_put(&c->to->steps, &c->key, sizeof c->key, copy);
    c->copy = copy;
}

pc_step *pc_prepare_step(pc_plan *plan, const pc_step *step) {
    copier c = {.from = plan, .step = step};
    pc_tensors reads = pc_step_reads(plan->arena, plan, step);
    for (int i = 0; i < reads.count; i++)
        c.to = reads.items[i]->weight ? reads.items[i]->weight->preparation : c.to;
    if (c.to)
        pc_check(pc_with_arena(copy_step, &c));
    return c.copy;
}
