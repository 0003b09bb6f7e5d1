/* Finds the convolutions after an upsampling for which no output can tell an infinite result from a NaN.
 *
 * Compare two runs in which some *pixels* of such a result are not finite, in all channels and each run in its own way,
 * and in which the rest of it is equal. The proof follows it through the steps as they were lowered, until all that
 * could differ is NaN in both. A norm does that, and so does a sum with what has passed a norm. */
#include "build/passes/spatial.h"

enum { MAX_PIXEL_DEPTH = 32, MAX_TERMS_TRIED = 1 << 13 };

/* What a value is in both runs, unless it is NaN. */
typedef enum outcome { ANYTHING, ZERO, INFINITE, PLUS_INFINITY, NOTHING_BUT_NAN } outcome;

/* A group norm spans pixels, so it is followed by *rows*: of a tensor that differs only where it is not finite, the
 * elements that one sum takes. A value with a role differs only if its row holds such an element. */
typedef enum role {
    NO_ROLE,
    MEAN,    /* the row's sum, times a number that is not negative */
    CENTRED, /* NaN if `element` is not finite */
    SPREAD   /* NaN if any element of the row is not finite */
} role;

/* What is known of a value, over the variables of its step. All zero for one that the convolution does not reach. */
typedef struct fact {
    pc_expr pixel, where; /* if `where` holds and the pixel of this number is not finite, the value has `outcome` */
    outcome outcome;
    enum { NOWHERE, AT_PIXEL, ANYWHERE } differs;
    role role;
    pc_expr element; /* a read in the row */
    uint64_t axes;   /* those along the row */
} fact;

typedef struct proof {
    pc_pass *pass;
    pc_table tensors, nodes; /* facts by id; a tensor's is over its writer's domain */
    fact acc;
    int unread; /* how many reads of differing tensors are still to come */
} proof;

static fact known(const pc_table *table, int id) {
    const fact *f = pc_table_get(table, &id, sizeof id);
    return f ? *f : (fact){0};
}

static void note(pc_table *table, int id, fact f) {
    if (f.differs == AT_PIXEL && f.outcome == NOTHING_BUT_NAN)
        f.differs = NOWHERE;
    pc_table_put(table, &id, sizeof id, pc_copy(table->arena, &f, sizeof f));
}

/* ---- Pixels ---- */

static bool covers(fact a, fact b) {
    return a.pixel && a.pixel == b.pixel && (a.where == b.where || pc_is_int(a.where, true));
}

static outcome outcome_at(fact a, fact place) {
    return covers(a, place) ? a.outcome : ANYTHING;
}

/* The fact of an unknown function of both. */
static fact joined(fact a, fact b) {
    const bool second = !a.differs != !b.differs ? b.differs
                        : a.differs              ? covers(b, a)
                                                 : !a.pixel || b.outcome > a.outcome;
    const fact lead = second ? b : a, other = second ? a : b;
    fact f = {lead.pixel, lead.where, .differs = lead.differs};
    if (other.differs == ANYWHERE || (other.differs && !covers(lead, other)))
        f.differs = ANYWHERE;
    return f;
}

/* The fact of a value that is `f`'s where a condition on indices holds, and unreached elsewhere. */
static fact guarded(fact f, pc_expr guard) {
    if (pc_is_int(guard, true))
        return f;
    return (fact){f.pixel, f.pixel ? pc_and(f.where, guard) : NULL, f.outcome, f.differs};
}

static fact summed(fact term, pc_expr var) {
    if (!term.pixel || term.pixel->vars & var->vars)
        return (fact){.differs = term.differs ? ANYWHERE : NOWHERE};
    fact f = {term.pixel, pc_bool(var->pool, true), .differs = term.differs};
    const int64_t terms = var->op == PC_VAR ? PC_MIN(var->args[0]->lo, MAX_TERMS_TRIED) : 1;
    for (int64_t k = 0; k < terms && term.outcome >= INFINITE && !f.outcome; k++)
        if (pc_is_int(var->vars ? pc_replace(term.where, var, pc_int(var->pool, k)) : term.where, true))
            f.outcome = term.outcome;
    return f;
}

static bool keeps_nan(pc_expr x) {
    if (x->op == PC_NARROW)
        return pc_is_half((precast_dtype)x->value.i) || x->value.i == PRECAST_FLOAT32;
    if (x->op == PC_POW)
        return x->type >= PC_F32 && pc_is_int(pc_eq(x->args[1], pc_like(x, 0)), false);
    return x->type >= PC_F32 && (x->op == PC_CAST || (x->op >= PC_NEG && x->op <= PC_MAXIMUM));
}

static outcome outcome_of(pc_op op, outcome a, outcome b) {
    const outcome most = a > b ? a : b;
    if (most == NOTHING_BUT_NAN || op == PC_CAST || op == PC_NARROW)
        return most;
    if (most < INFINITE)
        return ANYTHING;
    switch (op) {
    case PC_ADD:
    case PC_SUB:
    case PC_NEG:
        return INFINITE;
    case PC_ABS:
    case PC_SQRT:
        return PLUS_INFINITY;
    case PC_MAXIMUM:
        return most == PLUS_INFINITY ? most : ANYTHING;
    case PC_MUL:
        return a == ZERO || b == ZERO ? NOTHING_BUT_NAN : INFINITE;
    case PC_DIV:
        return b < INFINITE ? INFINITE : a < INFINITE ? ZERO : NOTHING_BUT_NAN;
    default:
        return ANYTHING;
    }
}

/* ---- Rows ---- */

static bool in_row(fact f, pc_expr read) {
    bool same = read->op == PC_READ && read->value.i == f.element->value.i && pc_is_int(read->args[0], true);
    for (int axis = 0; same && axis + 1 < read->count; axis++)
        same = f.axes & PC_VAR_BIT(axis) || read->args[axis + 1] == f.element->args[axis + 1];
    return same;
}

/* The axes that `var` takes an unguarded read through, from end to end and in order; otherwise 0. */
static uint64_t swept_axes(const proof *p, pc_expr read, pc_expr var) {
    pc_shape row = pc_tensor_of(p->pass->plan, read)->shape;
    pc_index index = {0};
    uint64_t axes = 0;
    for (int axis = 0; axis < row.rank; axis++)
        if (read->args[axis + 1]->vars & var->vars)
            axes |= PC_VAR_BIT(axis);
        else
            row.dims[axis] = pc_int(var->pool, 1);
    pc_unravel(&row, var, index.at);
    for (int axis = 0; axis < row.rank; axis++)
        if (axes & PC_VAR_BIT(axis) && read->args[axis + 1] != index.at[axis])
            return 0;
    return pc_is_int(read->args[0], true) && pc_shape_elements(var->pool, &row) == var->args[0] ? axes : 0;
}

static bool is_not_negative(pc_expr x) {
    return x->op == PC_CAST ? x->args[0]->type == PC_INT && x->args[0]->lo >= 0
                            : pc_is_int(pc_lt(pc_like(x, 0), x), true);
}

static fact with_role(fact f, role part, pc_expr element, uint64_t axes) {
    return (fact){f.pixel, f.where, f.outcome, part == SPREAD ? NOWHERE : f.differs, part, element, axes};
}

/* ---- Expressions ---- */

static fact of_sum(const proof *p, pc_expr var, pc_expr body) {
    const fact term = known(&p->nodes, body->id), f = summed(term, var);
    const bool starts = body->op == PC_READ && term.differs == AT_PIXEL && term.outcome >= INFINITE;
    const pc_expr element = starts ? body : term.role == CENTRED ? term.element : NULL;
    const uint64_t axes = element ? swept_axes(p, element, var) : 0;
    if (!axes || (!starts && axes != term.axes))
        return f;
    return with_role(f, starts ? MEAN : SPREAD, pc_replace(element, var, pc_like(var, 0)), axes);
}

/* `a` and `b` are the same for one argument. */
static fact of_operation(pc_expr x, fact a, fact b) {
    fact f = joined(a, b);
    if (!keeps_nan(x))
        return f;
    f.outcome = outcome_of(x->op, outcome_at(a, f), outcome_at(b, f));
    const bool first = a.role >= b.role;
    const fact lead = first ? a : b, other = first ? b : a;
    const pc_expr operand = x->args[first ? x->count - 1 : 0];
    /* An infinite element's mean has its sign, or is NaN. */
    if ((lead.role == SPREAD || (lead.role == MEAN && x->op == PC_SUB)) && other.differs == AT_PIXEL &&
        in_row(lead, operand))
        return with_role((fact){other.pixel, other.where, NOTHING_BUT_NAN, ANYWHERE},
                         lead.role == MEAN ? CENTRED : SPREAD, operand, lead.axes);
    bool stays = !other.differs || (lead.role && other.role && other.axes == lead.axes && in_row(lead, other.element));
    if (lead.role == MEAN && x->op != PC_CAST && x->op != PC_NARROW)
        stays &= (x->op == PC_MUL || (x->op == PC_DIV && first)) && is_not_negative(operand);
    return stays ? with_role(f, lead.role, lead.element, lead.axes) : f;
}

static fact of_selection(pc_expr condition, fact chooser, fact a, fact b) {
    if (!(condition->flags & ~PC_HAS_SYMBOL) && !b.pixel && !b.differs)
        return guarded(a, condition);
    if (!(condition->flags & ~PC_HAS_SYMBOL) && !a.pixel && !a.differs)
        return guarded(b, pc_not(condition));
    fact f = joined(joined(a, b), chooser);
    f.outcome = outcome_at(a, f) == outcome_at(b, f) ? outcome_at(a, f) : ANYTHING;
    return f;
}

static fact of_read(proof *p, pc_expr read) {
    const pc_tensor *tensor = pc_tensor_of(p->pass->plan, read);
    fact f = known(&p->tensors, tensor->id);
    bool lost = f.pixel && f.pixel->depth + f.where->depth > MAX_PIXEL_DEPTH;
    for (int i = 0; i < read->count; i++) {
        lost |= (read->args[i]->flags & ~PC_HAS_SYMBOL) != 0;
        if (known(&p->nodes, read->args[i]->id).differs)
            f.differs = ANYWHERE;
    }
    if (lost || (!f.pixel && !f.role))
        return (fact){.differs = f.differs ? ANYWHERE : NOWHERE};
    const pc_shape *domain = &pc_usage_of(p->pass, tensor)->writer->domain;
    const pc_index point = pc_reshape_index(read->pool, &tensor->shape, read->args + 1, domain);
    pc_expr *parts[] = {&f.pixel, &f.where, &f.element};
    for (int i = 0; i < PC_COUNT(parts); i++)
        *parts[i] = *parts[i] ? pc_substitute(*parts[i], point.at, domain->rank) : NULL;
    return guarded(f, read->args[0]);
}

static void follow_node(void *user, pc_expr x) {
    proof *p = user;
    if (!(x->flags & (PC_HAS_TENSOR | PC_HAS_ACC)))
        return;
    fact args[3] = {0}, f;
    for (int i = 0; i < x->count && i < PC_COUNT(args); i++)
        args[i] = known(&p->nodes, x->args[i]->id);
    if (x->op == PC_ACC)
        f = p->acc;
    else if (x->op == PC_READ)
        f = of_read(p, x);
    else if (x->op == PC_REDUCE && x->value.i == PC_ADD)
        f = of_sum(p, x->args[0], x->args[1]);
    else if (x->op == PC_SELECT)
        f = of_selection(x->args[0], args[0], args[1], args[2]);
    else if (x->op > PC_SELECT)
        f = of_operation(x, args[0], args[x->count - 1]);
    else
        f = (fact){.differs = args[0].differs || args[1].differs || args[2].differs ? ANYWHERE : NOWHERE};
    note(&p->nodes, x->id, f);
}

static fact of_value(proof *p, pc_expr x) {
    pc_visit(&x, 1, follow_node, p);
    return known(&p->nodes, x->id);
}

/* ---- Steps ---- */

/* One tap is enough to pass on a NaN. The others carry a difference to other pixels. */
static fact of_convolution(proof *p, const pc_step *step) {
    const pc_conv *conv = &step->conv;
    const pc_tensor *image = step->inputs.items[0], *weights = step->inputs.items[1];
    pc_shape pixels = {.rank = conv->rank + 1, .dims = {image->shape.dims[0]}};
    for (int axis = 0; axis < conv->rank; axis++)
        pixels.dims[axis + 1] = conv->output[axis];
    pc_index at = {0};
    pc_unravel(&pixels, pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]), at.at);
    pc_expr inside = pc_bool(p->pass->pool, true);
    bool has_one_tap = true;
    for (int axis = 0; axis < conv->rank; axis++) {
        const pc_expr size = weights->shape.dims[axis + 1], pad = conv->pads[axis];
        const pc_expr tap = pc_is_int(pad, 0) ? pc_divi(size, 2) : pc_divi(pad, conv->dilations[axis]);
        pc_expr *place = &at.at[axis + 1];
        *place = pc_add(pc_muli(*place, conv->strides[axis]), pc_sub(pc_muli(tap, conv->dilations[axis]), pad));
        inside = pc_and(inside, pc_and(pc_within(tap, size), pc_within(*place, image->shape.dims[axis + 1])));
        has_one_tap &= pc_is_int(size, 1) && pc_is_int(pad, 0);
    }
    if (known(&p->tensors, weights->id).differs || (known(&p->tensors, image->id).differs && !has_one_tap))
        return (fact){.differs = ANYWHERE};
    const pc_expr width = weights->shape.dims[conv->rank + 1], channel = pc_var(PC_VAR_DEPTH, width);
    const pc_expr group = pc_div(pc_column_var(step), pc_divi(step->domain.dims[PC_VAR_COLUMN], conv->groups));
    at.at[conv->rank + 1] = pc_add(pc_mul(group, width), channel);
    fact term = of_value(p, pc_access(p->pass, image, at.at, inside));
    term.outcome = outcome_of(PC_MUL, term.outcome, ANYTHING);
    return summed(term, channel);
}

/* The fact of what a step stores, if it reads a tensor that has one. */
static fact of_step(proof *p, const pc_step *step, bool reads_difference) {
    const bool is_matmul = step->kind == PC_STEP_MATMUL && !pc_has_packed_weights(step);
    if ((step->kind != PC_STEP_MAP && step->kind != PC_STEP_CONV && !is_matmul) || !pc_stores_in_order(p->pass, step))
        return (fact){.differs = reads_difference ? ANYWHERE : NOWHERE};
    if (is_matmul)
        p->acc = summed(of_value(p, pc_mul(step->matmul.a, step->matmul.b)), pc_depth_var(step));
    else if (step->kind == PC_STEP_CONV)
        p->acc = of_convolution(p, step);
    return of_value(p, pc_as_stored(p->pass, step->stores.items[0].tensor, step->stores.items[0].value));
}

/* Gives the fact to the step's tensor. False if a difference is then out of hand. */
static bool record(proof *p, const pc_step *step, fact f) {
    if (f.differs == ANYWHERE && !f.role)
        return false;
    if (!f.pixel && !f.role)
        return true;
    const pc_tensor *tensor = step->stores.items[0].tensor;
    note(&p->tensors, tensor->id, f);
    p->unread += f.differs ? pc_usage_of(p->pass, tensor)->readers.count : 0;
    return !f.differs || !pc_must_stay(p->pass, tensor);
}

static bool is_hidden(pc_pass *pass, const pc_block *block, int position) {
    const pc_step *step = block->steps.items[position];
    const pc_expr pixel = pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]);
    proof p = {pass, {.arena = pass->arena}, {.arena = pass->arena}};
    p.acc = (fact){pixel, pc_bool(pass->pool, true), INFINITE, AT_PIXEL};
    bool holds = record(&p, step, of_value(&p, step->stores.items[0].value));
    while (holds && p.unread && ++position < block->steps.count) {
        step = block->steps.items[position];
        const pc_tensors reads = pc_step_reads(pass->arena, pass->plan, step);
        int reached = 0, differing = 0;
        for (int i = 0; i < reads.count; i++) {
            const fact f = known(&p.tensors, reads.items[i]->id);
            reached += f.pixel || f.role;
            differing += f.differs != NOWHERE;
        }
        p.unread -= differing;
        holds = !reached || record(&p, step, of_step(&p, step, differing));
    }
    return holds && !p.unread;
}

/* Whether maps make the image of something smaller. That spares the other convolutions the proof. */
static bool is_enlarged(pc_pass *pass, const pc_tensor *image) {
    const double elements = pc_typical_elements(&image->shape);
    for (const pc_step *map; image && (map = pc_usage_of(pass, image)->writer) && map->kind == PC_STEP_MAP;) {
        const pc_tensors reads = pc_step_reads(pass->arena, pass->plan, map);
        image = NULL;
        for (int i = 0; i < reads.count; i++)
            if (pc_typical_elements(&reads.items[i]->shape) >= elements)
                image = reads.items[i];
    }
    return !image;
}

static void mark_block(pc_pass *pass, pc_block *block, void *user) {
    (void)user;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        if (step->kind == PC_STEP_CONV && step->conv.groups == 1 && pc_stores_in_order(pass, step))
            step->conv.hides_infinities = is_enlarged(pass, step->inputs.items[0]) && is_hidden(pass, block, i);
    }
}

void pc_find_hidden_infinities(pc_pass *pass) {
    if (!pass->setup->has_device)
        return;
    pc_index_usage(pass);
    pc_each_block(pass, mark_block, NULL);
}
