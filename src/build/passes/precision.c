/* Chooses the type in which each floating tensor is stored. Kernels compute in 32 bits whatever it is.
 *
 * Under reduced precision the operands of products, and the activations between them, take 16 bits.
 * A tensor keeps its type if it is *exact*, which is when an index, an angle, an ordering or an equality
 * hangs on it, or *wide*, when it may pass float16's range as squares, sums and masks do. */
#include <math.h>
#include <string.h>

#include "build/passes/maps.h"

enum {
    LARGE_TABLE = 1 << 16, /* elements */
    EXACT_COUNT = 2048,    /* float16 holds every integer up to this */
    SHORT_SUM = 16,
};
static const double HALF_MAX = 65504;

typedef struct facts {
    bool exact, wide;
    bool activation;    /* made by a product, or from one's output */
    bool operand;       /* of a product, perhaps through views */
    bool feeds_product; /* through any maps */
    bool scanned;       /* `wide` is known for this constant */
} facts;

typedef struct chooser {
    pc_pass *pass;
    precast_dtype dtype; /* for operands and activations */
    facts *facts;        /* by tensor id */
    pc_steps steps;      /* all, in order */
} chooser;

static facts *facts_of(const chooser *c, const pc_tensor *tensor) {
    return &c->facts[tensor->id];
}

static bool is_kept(const chooser *c, const pc_step *step) {
    return pc_step_matches(c->pass, step, &c->pass->options->keep_fp32) != NULL;
}

/* Returns how many. */
static int operand_tensors(const pc_pass *pass, pc_step *step, pc_tensor *tensors[3]) {
    pc_operand_slot operands[3];
    int count = pc_operands(step, operands);
    for (int i = 0; i < count; i++)
        tensors[i] = pc_tensor_of(pass->plan, *operands[i].read);
    for (; step->kind == PC_STEP_CONV && count < 2; count++)
        tensors[count] = step->inputs.items[count];
    return count;
}

/* ---- Exact tensors, found backwards ---- */

static void mark_read_exact(void *user, pc_expr x) {
    const chooser *c = user;
    if (x->op == PC_READ)
        c->facts[x->value.i].exact = true;
}

static void mark_exact(chooser *c, pc_expr x) {
    if (x->flags & PC_HAS_TENSOR)
        pc_visit(&x, 1, mark_read_exact, c);
}

static bool needs_exact_arguments(pc_expr x) {
    if (x->op == PC_EQ)
        return x->args[0] != x->args[1] && !pc_is_const(x->args[0]) && !pc_is_const(x->args[1]);
    return (x->op == PC_CAST && x->type == PC_INT) || x->op == PC_BITS || x->op == PC_SIN || x->op == PC_COS ||
           x->op == PC_TAN || x->op == PC_FLOOR || x->op == PC_CEIL || x->op == PC_RINT || x->op == PC_MOD;
}

typedef struct sink_search {
    pc_arena *arena;
    pc_exprs sinks;
} sink_search;

static void find_sink(void *user, pc_expr x) {
    sink_search *s = user;
    if (x->count && x->args[0]->type >= PC_F32 && needs_exact_arguments(x))
        PC_PUSH(s->arena, s->sinks, x);
}

static void find_exact(chooser *c, pc_step *step) {
    pc_pass *pass = c->pass;
    pc_exprs exprs = pc_exprs_of(pass, step);
    sink_search search = {.arena = pass->arena};
    if (exprs.count)
        pc_visit(exprs.items, exprs.count, find_sink, &search);
    for (int i = 0; i < search.sinks.count; i++)
        mark_exact(c, search.sinks.items[i]);
    bool kept = is_kept(c, step);
    for (int i = 0; i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        facts_of(c, store->tensor)->exact |= kept;
        if (facts_of(c, store->tensor)->exact && pc_is_float(store->tensor->dtype) && !pc_is_product(step))
            mark_exact(c, store->value);
    }
    for (int i = 0; kept && i < exprs.count; i++)
        mark_exact(c, exprs.items[i]);
    bool orders = pc_kind_of(step)->needs_exact_input;
    for (int i = 0; (kept || orders) && i < step->inputs.count; i++)
        if (step->inputs.items[i])
            facts_of(c, step->inputs.items[i])->exact = true;
}

static void find_operands(chooser *c, pc_step *step) {
    pc_tensor *tensors[3];
    int count = pc_is_fixed(c->pass, step) ? 0 : operand_tensors(c->pass, step, tensors);
    for (int i = 0; i < count; i++)
        facts_of(c, tensors[i])->operand = facts_of(c, tensors[i])->feeds_product = true;
    if (step->kind != PC_STEP_MAP || !facts_of(c, step->stores.items[0].tensor)->feeds_product)
        return;
    pc_tensors reads = pc_step_reads(c->pass->arena, c->pass->plan, step);
    for (int i = 0; i < reads.count; i++)
        facts_of(c, reads.items[i])->feeds_product = true;
    if (pc_is_view(step) && facts_of(c, step->stores.items[0].tensor)->operand)
        c->facts[step->stores.items[0].value->value.i].operand = true;
}

/* ---- Wide tensors and activations, found forwards ---- */

static bool is_out_of_range(double value) {
    return fabs(value) > HALF_MAX && !isinf(value);
}

static bool is_wide_tensor(const chooser *c, const pc_tensor *tensor) {
    facts *f = facts_of(c, tensor);
    if (tensor->storage == PC_CONSTANT && tensor->dtype == PRECAST_FLOAT32 && !f->scanned) {
        int64_t count = (int64_t)pc_typical_elements(&tensor->shape), found = 0;
        for (int64_t i = 0; i < count; i++) {
            float value;
            memcpy(&value, (const char *)tensor->data + i * (int64_t)sizeof value, sizeof value);
            found += fabsf(value) > (float)HALF_MAX && fabsf(value) != INFINITY;
        }
        f->wide = found > 0;
        f->scanned = true;
    }
    return f->wide;
}

/* How large a value may be. A count, such as a position, matters only while it stays one. */
typedef enum magnitude { ORDINARY, COUNT, HUGE_VALUE } magnitude;

typedef struct range_search {
    const chooser *chooser;
    pc_table magnitudes; /* by the id of a node; absent for ORDINARY */
} range_search;

static magnitude magnitude_of(const range_search *s, pc_expr x) {
    const magnitude *found = pc_table_get(&s->magnitudes, &x->id, sizeof x->id);
    return found ? *found : ORDINARY;
}

static bool is_bounded_function(pc_expr x) {
    return x->op == PC_SIN || x->op == PC_COS || x->op == PC_TANH || x->op == PC_ERF;
}

static bool is_capped(pc_expr x, double limit) {
    return x->op == PC_MINIMUM && pc_is_const(x->args[1]) && x->args[1]->value.f <= limit;
}

static magnitude estimate_binary(const range_search *s, pc_expr x) {
    pc_expr a = x->args[0], b = x->args[1];
    magnitude larger = PC_MAX(magnitude_of(s, a), magnitude_of(s, b));
    switch (x->op) {
    case PC_POW:
        return is_bounded_function(a) ? ORDINARY : HUGE_VALUE;
    case PC_MUL:
        if (a == b && !is_bounded_function(a))
            return HUGE_VALUE;
        return larger == COUNT && !pc_is_host(b) ? ORDINARY : larger;
    case PC_DIV: /* by anything but a constant, it normalises */
        return pc_is_host(b) ? magnitude_of(s, a) : ORDINARY;
    case PC_SUB: /* a coordinate's fraction, or the negative side of an ELU */
        return b->op == PC_FLOOR || b->op == PC_CAST || (a->op == PC_EXP && pc_is_const(b)) ? ORDINARY : larger;
    case PC_MINIMUM:
        return is_capped(x, HALF_MAX) && a->op == PC_MAXIMUM ? ORDINARY : larger;
    default:
        return x->op == PC_ADD || x->op == PC_MAXIMUM ? larger : ORDINARY;
    }
}

static magnitude estimate(const range_search *s, pc_expr x) {
    switch (x->op) {
    case PC_CONST:
        return is_out_of_range(x->value.f) ? HUGE_VALUE : ORDINARY;
    case PC_READ:
        return is_wide_tensor(s->chooser, pc_tensor_of(s->chooser->pass->plan, x)) ? HUGE_VALUE : ORDINARY;
    case PC_CAST:
        if (x->args[0]->type == PC_INT)
            return x->args[0]->lo < -EXACT_COUNT || x->args[0]->hi > EXACT_COUNT ? COUNT : ORDINARY;
        return magnitude_of(s, x->args[0]);
    case PC_EXP:
        return is_capped(x->args[0], log(HALF_MAX)) ? ORDINARY : HUGE_VALUE;
    case PC_SINH:
    case PC_COSH:
        return HUGE_VALUE;
    case PC_REDUCE:
        return magnitude_of(s, x->args[1]);
    case PC_SELECT:
        return PC_MAX(magnitude_of(s, x->args[1]), magnitude_of(s, x->args[2]));
    case PC_NEG:
    case PC_ABS:
        return magnitude_of(s, x->args[0]);
    default:
        return x->op >= PC_ADD ? estimate_binary(s, x) : ORDINARY;
    }
}

static void note_magnitude(void *user, pc_expr x) {
    static const magnitude magnitudes[] = {ORDINARY, COUNT, HUGE_VALUE};
    range_search *s = user;
    magnitude found = x->type >= PC_F32 ? estimate(s, x) : ORDINARY;
    if (found)
        pc_table_put(&s->magnitudes, &x->id, sizeof x->id, &magnitudes[found]);
}

static void judge_range(const chooser *c, pc_expr value, facts *f) {
    if (c->dtype != PRECAST_FLOAT16)
        return;
    range_search s = {.chooser = c, .magnitudes = {.arena = c->pass->arena}};
    pc_visit(&value, 1, note_magnitude, &s);
    magnitude found = magnitude_of(&s, value);
    bool sum = value->op == PC_REDUCE && (value->value.i == PC_ADD || value->value.i == PC_MUL);
    /* These keep their own type, but say nothing of what is made from them. */
    f->exact |= found == COUNT || (sum && pc_typical(value->args[0]->args[0]) > SHORT_SUM);
    f->wide = found == HUGE_VALUE;
}

static bool is_large_table(const chooser *c, const pc_tensor *tensor) {
    return tensor->storage == PC_CONSTANT && tensor->dtype == PRECAST_FLOAT32 && pc_is_half(c->dtype) &&
           tensor->shape.rank >= 2 && pc_typical_elements(&tensor->shape) >= LARGE_TABLE &&
           facts_of(c, tensor)->feeds_product && !facts_of(c, tensor)->exact && !is_wide_tensor(c, tensor);
}

static void find_activations(chooser *c, pc_step *step) {
    pc_tensors reads = pc_step_reads(c->pass->arena, c->pass->plan, step);
    for (int i = 0; i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        facts *f = facts_of(c, store->tensor);
        judge_range(c, store->value, f);
        f->activation = pc_is_product(step) && !pc_usage_of(c->pass, store->tensor)->fixed;
        /* A statistic is small beside its source, so it gains nothing by losing bits. */
        bool statistic = store->value->flags & PC_HAS_REDUCE;
        for (int j = 0; j < reads.count; j++) {
            double shrinkage =
                pc_typical_elements(&reads.items[j]->shape) / PC_MAX(pc_typical_elements(&step->domain), 1);
            f->activation |= facts_of(c, reads.items[j])->activation && !(statistic && shrinkage > 16);
        }
    }
}

/* ---- Changing types ---- */

static bool is_changeable(const chooser *c, const pc_tensor *tensor) {
    const pc_usage *usage = pc_usage_of(c->pass, tensor);
    if (!usage->writer || !(usage->writer->kind == PC_STEP_MAP || pc_is_product(usage->writer)) || usage->result)
        return false;
    for (int i = 0; i < usage->readers.count; i++)
        if (usage->readers.items[i]->kind != PC_STEP_CONV && pc_names_input(usage->readers.items[i], tensor))
            return false;
    return true;
}

static void retype_outputs(const chooser *c, pc_step *step) {
    for (int i = 0; i < step->stores.count; i++) {
        pc_tensor *tensor = step->stores.items[i].tensor;
        const facts *f = facts_of(c, tensor);
        if (!is_changeable(c, tensor))
            continue;
        if (pc_is_half(tensor->dtype) && (c->dtype == PRECAST_FLOAT32 || is_kept(c, step)))
            tensor->dtype = PRECAST_FLOAT32;
        else if (tensor->dtype == PRECAST_FLOAT32 && c->dtype && (f->operand || f->activation) && !f->exact && !f->wide)
            tensor->dtype = c->dtype;
    }
}

/* A single query reads each key once, so converting a 32-bit cache would cost more than it saves. */
static bool reads_wide_cache(const chooser *c, const pc_step *step) {
    if (step->kind != PC_STEP_ATTENTION || !pc_is_int(step->domain.dims[PC_VAR_QUERY], 1))
        return false;
    const pc_tensor *keys = pc_tensor_of(c->pass->plan, step->attention.k);
    const pc_step *view = pc_usage_of(c->pass, keys)->writer;
    if (pc_is_view(view))
        keys = pc_tensor_of(c->pass->plan, view->stores.items[0].value);
    return keys->dtype == PRECAST_FLOAT32 && (keys->storage == PC_INPUT || pc_usage_of(c->pass, keys)->result);
}

/* A cache that is updated in place is read as it is: converting it would touch all of its room. */
static bool reads_updated_cache(const chooser *c, const pc_step *step) {
    if (step->kind != PC_STEP_ATTENTION)
        return false;
    const pc_step *writer = pc_usage_of(c->pass, pc_tensor_of(c->pass->plan, step->attention.k))->writer;
    if (pc_is_view(writer))
        writer = pc_usage_of(c->pass, pc_tensor_of(c->pass->plan, writer->stores.items[0].value))->writer;
    return writer && writer->kind == PC_STEP_SCATTER && writer->scatter.distinct;
}

static precast_dtype operand_dtype(const chooser *c, pc_step *step) {
    pc_tensor *tensors[3];
    int count = operand_tensors(c->pass, step, tensors);
    precast_dtype stated = count ? tensors[0]->model_dtype : PRECAST_UNDEFINED;
    if ((stated != PRECAST_FLOAT32 && !pc_is_half(stated)) || reads_updated_cache(c, step))
        return stated;
    if (c->dtype == PRECAST_FLOAT32 || is_kept(c, step) || pc_is_fixed(c->pass, step) || reads_wide_cache(c, step))
        return PRECAST_FLOAT32;
    if (pc_is_half(stated) || !c->dtype)
        return stated;
    for (int i = 0; c->dtype == PRECAST_FLOAT16 && i < count; i++)
        if (is_wide_tensor(c, tensors[i]))
            return PRECAST_FLOAT32;
    return c->dtype;
}

/* Where a step is an operand's sole reader, it alone decides. */
static void retype_operands(const chooser *c, pc_step *step, precast_dtype dtype) {
    pc_tensor *tensors[3];
    int count = operand_tensors(c->pass, step, tensors);
    for (int i = 0; i < count; i++)
        if (pc_usage_of(c->pass, tensors[i])->readers.count == 1 && is_changeable(c, tensors[i]))
            tensors[i]->dtype = dtype;
}

static pc_tensor *converted(pc_pass *pass, const pc_tensor *tensor, precast_dtype dtype, pc_steps *steps) {
    return pc_new_map(pass, steps, dtype, &tensor->shape,
                      pc_element(pass, tensor, pc_index_of_domain(&tensor->shape).at));
}

static void convert_operands(chooser *c, pc_step *step, pc_steps *steps) {
    pc_pass *pass = c->pass;
    precast_dtype dtype = operand_dtype(c, step);
    retype_operands(c, step, dtype);
    pc_tensor *tensors[3];
    pc_operand_slot operands[3];
    int count = operand_tensors(pass, step, tensors);
    pc_operands(step, operands);
    for (int i = 0; i < count; i++) {
        if (tensors[i]->dtype == dtype)
            continue;
        pc_tensor *twin = converted(pass, tensors[i], dtype, steps);
        if (step->kind == PC_STEP_CONV)
            step->inputs.items[i] = twin;
        else
            *operands[i].read = pc_element(pass, twin, (*operands[i].read)->args + 1);
    }
}

static void convert_tables(chooser *c, pc_step *step, pc_steps *steps) {
    pc_pass *pass = c->pass;
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
    for (int i = 0; i < reads.count; i++)
        if (!pc_needs_in_memory(step, reads.items[i]) && is_large_table(c, reads.items[i]))
            pc_redirect_reads(pass, step, reads.items[i], converted(pass, reads.items[i], c->dtype, steps));
}

static void convert_block(pc_pass *pass, pc_block *block, void *user) {
    chooser *c = user;
    pc_steps steps = {0};
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        if (step->stores.count && !pc_is_fixed(pass, step))
            convert_tables(c, step, &steps);
        if (pc_is_product(step))
            convert_operands(c, step, &steps);
        PC_PUSH(pass->arena, steps, step);
    }
    pc_set_steps(pass, block, &steps);
}

static pc_expr rounded(const pc_plan *plan, pc_expr x) {
    bool narrow = x->op == PC_READ && pc_is_half(pc_tensor_of(plan, x)->dtype);
    return narrow ? pc_narrow(pc_tensor_of(plan, x)->dtype, x) : x;
}

static pc_expr round_equality(void *user, pc_expr x) {
    if (x->op != PC_EQ || x->args[0] == x->args[1])
        return x;
    return pc_eq(rounded(user, x->args[0]), rounded(user, x->args[1]));
}

static void round_equalities(pc_pass *pass, pc_step *step, void *user) {
    (void)user;
    if (step->kind == PC_STEP_MAP && !(step->stores.items[0].value->flags & PC_HAS_REDUCE))
        pc_rewrite_step(step, PC_HAS_TENSOR, round_equality, pass->plan);
}

/* Fusion skips the rounding of a 16-bit tensor. So that `x == MaxPool(x)` holds whether each side reads x
 * or computes it, an equality rounds for itself. */
void pc_round_equalities(pc_pass *pass) {
    if (pass->options->precision != PC_FP32)
        pc_each_step(pass, round_equalities, NULL);
}

static void collect(pc_pass *pass, pc_step *step, void *user) {
    chooser *c = user;
    PC_PUSH(pass->arena, c->steps, step);
}

void pc_set_precision(pc_pass *pass) {
    static const precast_dtype dtypes[] = {[PC_TF32] = PRECAST_UNDEFINED,
                                           [PC_FP32] = PRECAST_FLOAT32,
                                           [PC_FP16] = PRECAST_FLOAT16,
                                           [PC_BF16] = PRECAST_BFLOAT16};
    chooser c = {.pass = pass, .dtype = dtypes[pass->options->precision]};
    if (!c.dtype && !pass->options->keep_fp32.count)
        return;
    c.facts = PC_ARRAY(pass->arena, facts, pass->plan->tensors.count);
    pc_index_usage(pass);
    pc_each_step(pass, collect, &c);
    for (int i = c.steps.count - 1; i >= 0; i--) {
        find_exact(&c, c.steps.items[i]);
        find_operands(&c, c.steps.items[i]);
    }
    for (int i = 0; i < c.steps.count; i++) {
        find_activations(&c, c.steps.items[i]);
        retype_outputs(&c, c.steps.items[i]);
    }
    pc_each_block(pass, convert_block, &c);
}
