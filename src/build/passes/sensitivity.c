/* Finds, backwards, the tensors whose readers would magnify the error of 16 bits. */
#include <math.h>

#include "build/passes/codes.h"
#include "build/passes/precision.h"

/* Beside this, float16's least step of 6e-8 is lost in the rounding. */
static const double SAFE_FLOOR = 0x1p-10;
enum { MAX_FLOOR_DEPTH = 8 };

typedef struct search {
    pc_pass *pass;
    /* By tensor id. An index, an angle, an ordering or an equality hangs on an *exact* tensor's last bits. A logarithm
     * or a division makes much of a *steep* one's values near 0, which only float16 loses. */
    bool *exact, *steep;
    pc_table seen; /* the nodes that mark_steep has been through */
} search;

/* ---- Exact tensors ---- */

static void mark_read_exact(void *user, pc_expr x) {
    const search *s = user;
    if (x->op == PC_READ)
        s->exact[x->value.i] = true;
}

static void mark_exact(search *s, pc_expr x) {
    if (x->flags & PC_HAS_TENSOR)
        pc_visit(&x, 1, mark_read_exact, s);
}

static bool needs_exact_arguments(pc_expr x) {
    if (x->op == PC_EQ)
        return x->args[0] != x->args[1] && !pc_is_const(x->args[0]) && !pc_is_const(x->args[1]);
    return (x->op == PC_CAST && x->type == PC_INT) || x->op == PC_BITS || x->op == PC_SIN || x->op == PC_COS ||
           x->op == PC_TAN || x->op == PC_FLOOR || x->op == PC_CEIL || x->op == PC_RINT || x->op == PC_MOD;
}

/* ---- Steep tensors ---- */

/* A number that a divisor stays above, if what an epsilon is added to is not negative; 0 where none shows. */
static double floor_of(const search *s, pc_expr x, int depth) {
    if (pc_is_const(x))
        return fmax(x->value.f, 0);
    if (!depth--)
        return 0;
    if (x->op == PC_ADD || x->op == PC_MAXIMUM)
        return fmax(floor_of(s, x->args[0], depth), floor_of(s, x->args[1], depth));
    if (x->op == PC_SQRT)
        return sqrt(floor_of(s, x->args[0], depth));
    const pc_step *writer = x->op == PC_READ ? pc_usage_of(s->pass, pc_tensor_of(s->pass->plan, x))->writer : NULL;
    return pc_plain_store(writer) ? floor_of(s, writer->stores.items[0].value, depth) : 0;
}

/* Marks the tensors that are small where `x` is. A reduction is ruled by its large terms, which keep their bits. */
static void mark_steep(search *s, pc_expr x) {
    if (!(x->flags & PC_HAS_TENSOR) || x->type != PC_F32 || pc_table_get(&s->seen, &x->id, sizeof x->id))
        return;
    pc_table_put(&s->seen, &x->id, sizeof x->id, x);
    if (x->op == PC_READ)
        s->steep[x->value.i] = true;
    if (x->op == PC_READ || x->op == PC_REDUCE || x->op == PC_EXP || x->op == PC_LOG)
        return;
    for (int i = 0; i < (x->op == PC_DIV ? 1 : x->count); i++)
        mark_steep(s, x->args[i]);
}

/* The argument near whose 0 `x` has a pole, or NULL. */
static pc_expr pole_of(pc_expr x) {
    if (x->op == PC_LOG || (x->op == PC_POW && !(pc_is_const(x->args[1]) && x->args[1]->value.f >= 0)))
        return x->args[0];
    return x->op == PC_DIV ? x->args[1] : NULL;
}

static void mark_pole(search *s, pc_expr x) {
    pc_expr pole = pole_of(x);
    if (!pole || !(pole->flags & (PC_HAS_TENSOR | PC_HAS_ACC)) || floor_of(s, pole, MAX_FLOOR_DEPTH) >= SAFE_FLOOR)
        return;
    mark_steep(s, pole);
    /* Where each element has a divisor of its own, a small one meets a small dividend. */
    if (x->op == PC_DIV && (pole->flags & PC_HAS_ACC || pole->vars == x->vars))
        mark_steep(s, x->args[0]);
}

/* ---- Steps ---- */

typedef struct sinks {
    pc_arena *arena;
    pc_exprs found;
} sinks;

static void find_sink(void *user, pc_expr x) {
    sinks *list = user;
    if (x->count && x->args[0]->type >= PC_F32 && (needs_exact_arguments(x) || pole_of(x)))
        PC_PUSH(list->arena, list->found, x);
}

static void mark_own_needs(search *s, pc_step *step) {
    pc_exprs exprs = pc_exprs_of(s->pass, step);
    sinks list = {.arena = s->pass->arena};
    /* Quantising loses more than 16 bits do. */
    for (int i = 0; i < exprs.count; i++)
        pc_visit(&(pc_expr){pc_outside_roundings(exprs.items[i])}, 1, find_sink, &list);
    for (int i = 0; i < list.found.count; i++) {
        if (needs_exact_arguments(list.found.items[i]))
            mark_exact(s, list.found.items[i]);
        else
            mark_pole(s, list.found.items[i]);
    }
    bool kept = pc_is_kept(s->pass, step);
    for (int i = 0; kept && i < exprs.count; i++)
        mark_exact(s, exprs.items[i]);
    for (int i = 0; kept && i < step->stores.count; i++)
        s->exact[step->stores.items[i].tensor->id] = true;
    for (int i = 0; (kept || pc_kind_of(step)->needs_exact_input) && i < step->inputs.count; i++)
        if (step->inputs.items[i])
            s->exact[step->inputs.items[i]->id] = true;
}

/* Needs pass from a map's tensor to those that it reads, and end at a product. */
static void pass_needs_on(search *s, const pc_step *step) {
    for (int i = 0; !pc_is_product(step) && i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        if (s->exact[store->tensor->id] && pc_is_float(store->tensor->dtype))
            mark_exact(s, store->value);
        if (s->steep[store->tensor->id])
            mark_steep(s, store->value);
    }
}

bool *pc_find_sensitive(pc_pass *pass, const pc_steps *steps) {
    int count = pass->plan->tensors.count;
    search s = {pass, PC_ARRAY(pass->arena, bool, count), PC_ARRAY(pass->arena, bool, count), {.arena = pass->arena}};
    for (int i = steps->count - 1; i >= 0; i--) {
        mark_own_needs(&s, steps->items[i]);
        pass_needs_on(&s, steps->items[i]);
    }
    for (int i = 0; pass->options->precision == PC_FP16 && i < count; i++)
        s.exact[i] |= s.steep[i];
    return s.exact;
}
