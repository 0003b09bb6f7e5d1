#include "build/passes/pass.h"

#include <math.h>

/* ---- Walking ---- */

static void walk_blocks(pc_pass *pass, pc_block *block, void (*visit)(pc_pass *, pc_block *, void *), void *user) {
    visit(pass, block, user);
    for (int i = 0; i < block->steps.count; i++) {
        pc_block *nested[2];
        int count = pc_step_blocks(block->steps.items[i], nested);
        for (int j = 0; j < count; j++)
            walk_blocks(pass, nested[j], visit, user);
    }
}

void pc_each_block(pc_pass *pass, void (*visit)(pc_pass *pass, pc_block *block, void *user), void *user) {
    walk_blocks(pass, &pass->plan->main, visit, user);
}

static void walk_steps(pc_pass *pass, pc_block *block, void (*visit)(pc_pass *, pc_step *, void *), void *user) {
    for (int i = 0; i < block->steps.count; i++) {
        visit(pass, block->steps.items[i], user);
        pc_block *nested[2];
        int count = pc_step_blocks(block->steps.items[i], nested);
        for (int j = 0; j < count; j++)
            walk_steps(pass, nested[j], visit, user);
    }
}

void pc_each_step(pc_pass *pass, void (*visit)(pc_pass *pass, pc_step *step, void *user), void *user) {
    walk_steps(pass, &pass->plan->main, visit, user);
}

pc_usage *pc_usage_of(pc_pass *pass, const pc_tensor *tensor) {
    while (pass->usage.count <= tensor->id)
        PC_PUSH(pass->arena, pass->usage, NULL);
    if (!pass->usage.items[tensor->id])
        pass->usage.items[tensor->id] = PC_NEW(pass->arena, pc_usage);
    return pass->usage.items[tensor->id];
}

static void index_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step), writes = pc_step_writes(pass->arena, step);
        for (int j = 0; j < reads.count; j++) {
            pc_usage *usage = pc_usage_of(pass, reads.items[j]);
            PC_PUSH(pass->arena, usage->readers, step);
        }
        for (int j = 0; j < writes.count; j++) {
            pc_usage *usage = pc_usage_of(pass, writes.items[j]);
            usage->writer = step;
            usage->block = block;
        }
    }
    for (int i = 0; i < block->results.count; i++)
        pc_usage_of(pass, block->results.items[i])->result = true;
}

void pc_index_usage(pc_pass *pass) {
    pass->usage.count = 0;
    pc_each_block(pass, index_block, NULL);
}

bool pc_must_stay(pc_pass *pass, const pc_tensor *tensor) {
    return tensor->pinned || pc_usage_of(pass, tensor)->result;
}

typedef struct search {
    pc_arena *arena;
    pc_op op;
    pc_exprs found;
} search;

static void keep_if_sought(void *user, pc_expr x) {
    search *s = user;
    if (x->op == s->op)
        PC_PUSH(s->arena, s->found, x);
}

pc_exprs pc_find_all(pc_pass *pass, pc_expr x, pc_op op) {
    search s = {.arena = pass->arena, .op = op};
    pc_visit(&x, 1, keep_if_sought, &s);
    return s.found;
}

typedef struct slot_search {
    pc_arena *arena;
    const pc_step *step;
    pc_exprs found;
} slot_search;

static void keep_slot(void *user, pc_expr *slot) {
    slot_search *s = user;
    for (int i = 0; i < s->step->symbols.count; i++)
        if (slot == &s->step->symbols.items[i])
            return;
    if (*slot)
        PC_PUSH(s->arena, s->found, *slot);
}

pc_exprs pc_exprs_of(pc_pass *pass, pc_step *step) {
    slot_search s = {.arena = pass->arena, .step = step};
    pc_step_exprs(step, keep_slot, &s);
    return s.found;
}

static void add_dims(pc_pass *pass, const pc_tensors *tensors, pc_exprs *roots) {
    for (int i = 0; i < tensors->count; i++) {
        const pc_tensor *tensor = tensors->items[i];
        for (int axis = 0; tensor && tensor->storage != PC_BOXED && axis < tensor->shape.rank; axis++)
            if (!pc_is_const(tensor->shape.dims[axis]))
                PC_PUSH(pass->arena, *roots, tensor->shape.dims[axis]);
    }
}

static void add_roots(pc_pass *pass, pc_step *step, pc_exprs *roots) {
    pc_exprs own = pc_exprs_of(pass, step);
    for (int i = 0; i < own.count; i++)
        if (own.items[i]->flags & PC_HAS_SYMBOL)
            PC_PUSH(pass->arena, *roots, own.items[i]);
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step), writes = pc_step_writes(pass->arena, step);
    add_dims(pass, &reads, roots);
    add_dims(pass, &writes, roots);
    if (step->kind == PC_STEP_LOOP)
        add_dims(pass, &step->loop.parameters, roots);
    pc_block *nested[2];
    int count = pc_step_blocks(step, nested);
    for (int i = 0; i < count; i++)
        for (int j = 0; j < nested[i]->steps.count; j++)
            add_roots(pass, nested[i]->steps.items[j], roots);
}

pc_ints pc_symbols_used(pc_pass *pass, pc_step *step) {
    pc_exprs roots = {0};
    add_roots(pass, step, &roots);
    search s = {.arena = pass->arena, .op = PC_SYMBOL};
    if (roots.count)
        pc_visit(roots.items, roots.count, keep_if_sought, &s);
    pc_ints indices = {0};
    for (int i = 0; i < s.found.count; i++)
        PC_PUSH(pass->arena, indices, (int)s.found.items[i]->value.i);
    return indices;
}

typedef struct symbol_visitor {
    void (*visit)(void *user, int index);
    void *user;
} symbol_visitor;

static void visit_if_symbol(void *user, pc_expr x) {
    const symbol_visitor *visitor = user;
    if (x->op == PC_SYMBOL)
        visitor->visit(visitor->user, (int)x->value.i);
}

void pc_each_symbol(pc_expr x, void (*visit)(void *user, int index), void *user) {
    if (x && x->flags & PC_HAS_SYMBOL)
        pc_visit(&x, 1, visit_if_symbol, &(symbol_visitor){visit, user});
}

/* ---- Changing steps ---- */

typedef struct rewriting {
    unsigned flags;
    pc_expr (*rule)(void *user, pc_expr x);
    void *user;
} rewriting;

static void rewrite_slot(void *user, pc_expr *slot) {
    const rewriting *r = user;
    if (*slot && (*slot)->flags & r->flags)
        *slot = pc_rewrite(*slot, r->flags, 0, r->rule, r->user);
}

void pc_rewrite_step(pc_step *step, unsigned flags, pc_expr (*rule)(void *user, pc_expr x), void *user) {
    pc_step_exprs(step, rewrite_slot, &(rewriting){flags, rule, user});
}

typedef struct redirection {
    int from, to;
} redirection;

static pc_expr redirect_read(void *user, pc_expr x) {
    const redirection *r = user;
    if (x->op != PC_READ || x->value.i != r->from)
        return x;
    return pc_make(x->pool, PC_READ, x->type, (pc_scalar){.i = r->to}, x->args, x->count);
}

void pc_redirect_reads(pc_step *step, const pc_tensor *from, pc_tensor *to) {
    pc_rewrite_step(step, PC_HAS_TENSOR, redirect_read, &(redirection){from->id, to->id});
    for (int i = 0; i < step->inputs.count; i++)
        if (step->inputs.items[i] == from)
            step->inputs.items[i] = to;
}

void pc_add_nodes(pc_pass *pass, pc_step *step, const pc_step *other) {
    const pc_ints *a = &step->nodes, *b = &other->nodes;
    if (!b->count)
        return;
    pc_ints merged = {.capacity = a->count + b->count};
    merged.items = PC_ARRAY(pass->plan->arena, int, merged.capacity);
    for (int i = 0, j = 0; i < a->count || j < b->count;) {
        bool first = j == b->count || (i < a->count && a->items[i] <= b->items[j]);
        int node = first ? a->items[i++] : b->items[j++];
        if (!merged.count || merged.items[merged.count - 1] != node)
            merged.items[merged.count++] = node;
    }
    step->nodes = merged;
}

void pc_set_steps(pc_pass *pass, pc_block *block, const pc_steps *steps) {
    block->steps.count = 0;
    for (int i = 0; i < steps->count; i++)
        PC_PUSH(pass->plan->arena, block->steps, steps->items[i]);
}

/* ---- Questions ---- */

const char *pc_step_matches(const pc_pass *pass, const pc_step *step, const pc_strings *patterns) {
    for (int i = 0; i < patterns->count; i++) {
        const char *pattern = patterns->items[i];
        if (step->label && pc_matches(pattern, step->label))
            return pattern;
        for (int j = 0; j < step->nodes.count; j++) {
            const pc_node_info *node = &pass->plan->nodes.items[step->nodes.items[j]];
            if (pc_matches(pattern, node->op_type) || pc_matches(pattern, node->name))
                return pattern;
        }
    }
    return NULL;
}

enum { TYPICAL_SIZE = 64, TYPICAL_DEPTH = 8 };

static double typical(pc_expr x, int depth) {
    if (pc_is_const(x))
        return x->type == PC_INT ? (double)x->value.i : TYPICAL_SIZE;
    bool arithmetic = x->op == PC_ADD || x->op == PC_MUL || x->op == PC_DIV;
    if (!arithmetic || x->type != PC_INT || depth == TYPICAL_DEPTH)
        return fmin(fmax(TYPICAL_SIZE, (double)x->lo), (double)x->hi);
    double a = typical(x->args[0], depth + 1), b = typical(x->args[1], depth + 1);
    return x->op == PC_ADD ? a + b : x->op == PC_MUL ? a * b : a / fmax(b, 1);
}

double pc_typical(pc_expr dim) {
    return pc_is_const(dim) ? (double)dim->value.i : fmax(typical(dim, 0), 1);
}

double pc_typical_elements(const pc_shape *shape) {
    double elements = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        elements *= pc_typical(shape->dims[axis]);
    return elements;
}

bool pc_worth_folding(double elements, double source_elements) {
    /* Padding a weight's channels may multiply its size by 8, and unpacking one by as much. */
    return elements <= (1 << 20) || elements <= 8 * source_elements;
}
