/* Shortens what follows a product of codes. Its multipliers are so fast that the stores' arithmetic sets the pace, and
 * a file spells that as a chain: a zero point's term, two scales, a bias, a ReLU, the next scale. Here each sum in it
 * gets one factor for each term and one shift, which are worked out once for each column. */
#include <math.h>

#include "build/passes/codes.h"
#include "build/passes/conclude.h"

typedef struct rescaler {
    pc_pass *pass;
    pc_step *step;
    pc_steps *before;
    /* Whether every store rounds to 16 bits or fewer. Sums may cancel, so they are regrouped only ahead of such a
     * rounding. */
    bool coarse;
    pc_table uses, rebuilt; /* by a node's id */
} rescaler;

typedef struct sum {
    pc_exprs terms;
    pc_expr shift; /* fixed for each column; may be NULL */
} sum;

static pc_expr rebuild(rescaler *r, pc_expr x, bool coarse);

static void count_use(rescaler *r, pc_expr x) {
    int *uses = pc_table_get(&r->uses, &x->id, sizeof x->id);
    if (!uses)
        pc_table_put(&r->uses, &x->id, sizeof x->id, uses = PC_NEW(r->pass->arena, int));
    if ((*uses)++)
        return;
    for (int i = 0; i < x->count; i++)
        count_use(r, x->args[i]);
}

static bool is_shared(const rescaler *r, pc_expr x) {
    return *(const int *)pc_table_get(&r->uses, &x->id, sizeof x->id) > 1;
}

static bool is_fixed(const rescaler *r, pc_expr x) {
    return pc_is_fixed_along(r->pass, x, PC_VAR_COLUMN);
}

static pc_expr by_column(const rescaler *r, pc_expr x) {
    if (!x->vars || x->op == PC_READ)
        return x;
    return pc_materialize(r->pass, r->before, PRECAST_FLOAT32, x, &PC_SHAPE(pc_column_var(r->step)));
}

/* Such a factor passes through a ReLU, and makes no NaN of a sum's terms. */
static bool is_plain(const rescaler *r, pc_expr factor) {
    pc_expr plain = pc_and(pc_lt(pc_like(factor, 0x1p-40), factor), pc_lt(factor, pc_like(factor, 0x1p40)));
    if (pc_is_const(plain))
        return plain->value.i;
    pc_expr column = pc_reduce_var(r->step->domain.dims[PC_VAR_COLUMN]);
    return pc_conclude(r->pass, pc_reduce(PC_AND, column, pc_substitute_var(plain, PC_VAR_COLUMN, column)),
                       "the scales are positive, and neither tiny nor huge");
}

static void add_to(pc_expr *total, pc_expr term) {
    *total = *total ? pc_add(*total, term) : term;
}

/* With the shift first, each term is one fused multiply-add. */
static pc_expr total_of(const rescaler *r, sum s) {
    pc_expr total = s.shift ? by_column(r, s.shift) : NULL;
    for (int i = 0; i < s.terms.count; i++)
        add_to(&total, s.terms.items[i]);
    return total;
}

/* The fixed term of float(int32(ACC + term)), or NULL. */
static pc_expr term_beside_acc(const rescaler *r, pc_expr x) {
    if (x->op != PC_CAST || x->args[0]->op != PC_NARROW || x->args[0]->value.i != PRECAST_INT32 ||
        !(x->flags & PC_HAS_ACC))
        return NULL;
    pc_expr term = pc_sub(x->args[0]->args[0], pc_acc(x->pool, PC_INT));
    return term->op == PC_READ && is_fixed(r, term) && pc_depth_of(r->step)->hi <= PC_LONGEST_SUM ? term : NULL;
}

/* Adds factor * x. With `whole` it is the node that is being rebuilt, and the factor is 1. */
static void gather(rescaler *r, pc_expr x, pc_expr factor, bool coarse, bool whole, sum *s) {
    if (is_fixed(r, x)) {
        add_to(&s->shift, pc_mul(x, factor));
        return;
    }
    bool opens = whole || !(is_shared(r, x) || pc_find_rounding(x, &(pc_rounding){0}));
    int side = x->count == 2 && is_fixed(r, x->args[0]); /* the one that varies, if the other is fixed */
    pc_expr term = opens && coarse ? term_beside_acc(r, x) : NULL;
    if (term) {
        pc_expr acc = pc_cast(PC_F32, pc_narrow(PRECAST_INT32, pc_acc(x->pool, PC_INT)));
        PC_PUSH(r->pass->arena, s->terms, pc_mul(acc, by_column(r, factor)));
        add_to(&s->shift, pc_mul(pc_cast(PC_F32, term), factor));
    } else if (opens && x->op == PC_MUL && is_fixed(r, x->args[1 - side])) {
        gather(r, x->args[side], pc_mul(factor, x->args[1 - side]), coarse, false, s);
    } else if (opens && x->op == PC_DIV && is_fixed(r, x->args[1]) && is_plain(r, x->args[1])) {
        gather(r, x->args[0], pc_div(factor, x->args[1]), coarse, false, s);
    } else if (opens && coarse && x->op == PC_ADD && is_plain(r, factor)) {
        gather(r, x->args[0], factor, coarse, false, s);
        gather(r, x->args[1], factor, coarse, false, s);
    } else if (opens && coarse && x->op == PC_SUB && is_fixed(r, x->args[1]) && is_plain(r, factor)) {
        gather(r, x->args[0], factor, coarse, false, s);
        add_to(&s->shift, pc_neg(pc_mul(x->args[1], factor)));
    } else if (opens && (x->op == PC_MAXIMUM || x->op == PC_MINIMUM) && pc_is_const(x->args[1]) &&
               (pc_is_const(factor) || x->args[1]->value.f == 0) && is_plain(r, factor)) {
        sum inside = {0};
        gather(r, x->args[0], factor, coarse, false, &inside);
        pc_expr bound = pc_is_const(factor) ? pc_mul(x->args[1], factor) : x->args[1];
        PC_PUSH(r->pass->arena, s->terms, pc_binary(x->op, total_of(r, inside), bound));
    } else if (whole) {
        pc_expr args[3];
        bool rounds = x->op == PC_NARROW && pc_dtype_bits((precast_dtype)x->value.i) <= 16;
        for (int i = 0; i < x->count; i++)
            args[i] = rebuild(r, x->args[i], coarse || rounds);
        PC_PUSH(r->pass->arena, s->terms, pc_make(x->pool, x->op, x->type, x->value, args, x->count));
    } else {
        PC_PUSH(r->pass->arena, s->terms, pc_mul(rebuild(r, x, coarse), by_column(r, factor)));
    }
}

static pc_expr rebuild_anew(rescaler *r, pc_expr x, bool coarse) {
    pc_rounding rounding;
    if (pc_find_rounding(x, &rounding)) {
        pc_expr y = rebuild(r, rounding.scaled, true);
        /* Saturation does a ReLU's work where 0 is the least code. */
        bool saturates = y->op == PC_MAXIMUM && pc_is_const(y->args[1]) && pc_is_const(rounding.zero) &&
                         y->args[1]->value.f + rounding.zero->value.f <= rounding.lowest;
        rounding.scaled = saturates ? y->args[0] : y;
        return pc_rounding_expr(&rounding);
    }
    if (x->type == PC_F32) {
        sum s = {0};
        gather(r, x, pc_like(x, 1), coarse, true, &s);
        return total_of(r, s);
    }
    if (x->op != PC_CAST && x->op != PC_NARROW)
        return x;
    pc_expr inside = rebuild(r, x->args[0], coarse);
    return pc_make(x->pool, x->op, x->type, x->value, &inside, 1);
}

static pc_expr rebuild(rescaler *r, pc_expr x, bool coarse) {
    if (!(x->flags & PC_HAS_ACC) || !x->count || x->op == PC_READ || x->op == PC_REDUCE)
        return x;
    pc_expr known = pc_table_get(&r->rebuilt, &x->id, sizeof x->id);
    if (!known) {
        known = rebuild_anew(r, x, is_shared(r, x) ? r->coarse : coarse);
        pc_table_put(&r->rebuilt, &x->id, sizeof x->id, (void *)known);
    }
    return known;
}

static void rescale(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (!pc_multiplies_codes(pass, step) || !pc_is_const(step->domain.dims[PC_VAR_COLUMN]))
        return;
    rescaler r = {pass, step, before, true, {.arena = pass->arena}, {.arena = pass->arena}};
    for (int i = 0; i < step->stores.count; i++) {
        r.coarse &= pc_dtype_bits(step->stores.items[i].tensor->dtype) <= 16;
        count_use(&r, step->stores.items[i].value);
    }
    for (int i = 0; i < step->stores.count; i++)
        step->stores.items[i].value = rebuild(&r, step->stores.items[i].value, r.coarse);
}

void pc_rescale_sums(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, rescale);
}
