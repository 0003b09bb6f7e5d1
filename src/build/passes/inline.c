/* Fusion by substitution: a map's value replaces the reads of its tensor.
 *
 * Each block is taken backwards. So when a map's turn comes, its readers are *roots*, steps that will
 * stay, and their expressions show exactly how often each of its elements would be computed. */
#include "build/passes/codes.h"

enum {
    MAX_NODES = 500,        /* in a root, past which only views join it */
    MAX_VIEW_NODES = 20000, /* a Concat may have many inputs */
    MAX_WORK = 1000000,     /* nodes walked for one root, which keeps the pass linear */
    MAX_DEPTH = 160,
    MAX_NESTING = 8,      /* of reductions */
    CHEAP_COST = 12,      /* of a map that may be computed again and again */
    REPEATED_BUDGET = 48, /* for all such maps in one root */
    WAITING_COST = 6,     /* of a load that another one waits for */
    SLOW_COST = 16,       /* of a transcendental function */
    TINY_ELEMENTS = 64,   /* a launch costs more than any arithmetic on so few */
    WINDOW_TAPS = 8,
    LAUNCH_COST = 40000000, /* a GPU does so many operations in the time of one more kernel */
    MAX_ROW = 16384,        /* one block of threads takes a row */
};

typedef struct root {
    pc_step *step;
    const pc_block *block;
    bool fixed;
    bool guarded; /* it has been offered a map for a guarded read */
    int repeated_cost;
    int nodes, work; /* at its last survey, and in all of them */
} root;

typedef PC_VEC(root *) roots;

typedef struct tensor_facts {
    roots readers;
    double row; /* if it holds a statistic of each row of some tensor, that row's length; otherwise 0 */
    /* If it applies statistics to their rows, as a spelled-out norm does: the variables of those rows. */
    bool normalises;
    uint64_t rows;
    bool ends_norm; /* it is a norm's result, or all that is made from one, so that the norm's step could store it */
} tensor_facts;

typedef struct inliner {
    pc_pass *pass;
    bool constants_only;
    tensor_facts *facts; /* by tensor id */
    pc_ints marks;       /* by expression id: the last scope that reached it */
    int scope;
    roots all;
} inliner;

/* ---- Measuring expressions ---- */

typedef struct access {
    pc_expr read;
    double count; /* how often it is made */
    bool reduced; /* inside a reduction */
} access;

typedef struct survey {
    inliner *inliner;
    const pc_tensor *target; /* whose reads to list; may be NULL */
    PC_VEC(access) accesses;
    pc_exprs reductions, reads;
    double extents[64]; /* by variable id */
    int nodes, depth, nesting, cost;
    bool slow;
    bool has_rows;
    uint64_t rows; /* the free variables of the outermost reductions */
} survey;

static bool first_visit(inliner *in, pc_expr x) {
    while (in->marks.count <= x->id)
        PC_PUSH(in->pass->arena, in->marks, 0);
    bool first = in->marks.items[x->id] != in->scope;
    in->marks.items[x->id] = in->scope;
    return first;
}

static bool is_slow(pc_expr x) {
    return (x->op >= PC_EXP && x->op <= PC_ATANH) || x->op == PC_POW || (x->op == PC_MOD && x->type != PC_INT);
}

/* Walks what is computed `count` times, and leaves reductions for later. Indices cost nothing: a read
 * of the stored tensor would need its own. */
static void walk_scope(survey *s, pc_expr x, double count, bool reduced, bool in_index) {
    x = pc_unwrapped(x); /* which is no operation */
    if (pc_is_host(x) || !first_visit(s->inliner, x))
        return;
    pc_arena *arena = s->inliner->pass->arena;
    s->nodes++;
    if (x->op == PC_REDUCE) {
        for (int i = 0; i < s->reductions.count; i++)
            if (s->reductions.items[i] == x)
                return;
        PC_PUSH(arena, s->reductions, x);
        s->has_rows |= !reduced;
        s->rows |= reduced ? 0 : x->vars;
        return;
    }
    if (x->op == PC_READ) {
        PC_PUSH(arena, s->reads, x);
        s->cost += in_index ? WAITING_COST : 0;
        if (s->target && x->value.i == s->target->id)
            PC_PUSH(arena, s->accesses, (access){x, count, reduced});
    }
    s->slow |= is_slow(x);
    if (is_slow(x))
        s->cost += SLOW_COST;
    else if (x->op >= PC_CHECKED && (!in_index || x->flags & PC_HAS_TENSOR))
        s->cost += x->op == PC_DIV || x->op == PC_SQRT ? 4 : 1;
    for (int i = 0; i < x->count; i++)
        walk_scope(s, x->args[i], count, reduced, in_index || x->op == PC_READ);
}

static double count_over(const survey *s, uint64_t vars) {
    double count = 1;
    for (int id = 0; id < 64; id++)
        count *= vars & PC_VAR_BIT(id) ? s->extents[id] : 1;
    return count;
}

static survey survey_step(inliner *in, pc_step *step, const pc_tensor *target) {
    survey s = {.inliner = in, .target = target};
    for (int id = 0; id < 64; id++)
        s.extents[id] = id < step->domain.rank ? pc_typical(step->domain.dims[id]) : 1;
    double points = pc_typical_elements(&step->domain);
    in->scope++;
    if (step->kind == PC_STEP_ATTENTION) {
        double scores = points / PC_MAX(s.extents[PC_VAR_CHANNEL], 1) * pc_typical(step->attention.keys);
        walk_scope(&s, step->attention.score, scores, false, false);
        s.depth = step->attention.score->depth;
        const pc_attention *a = &step->attention;
        pc_expr per_row[] = {a->first_key, a->end_key, a->sink, a->page, a->run_start};
        for (int i = 0; i < PC_COUNT(per_row); i++)
            if (per_row[i])
                walk_scope(&s, per_row[i], points, false, false);
    }
    for (int i = 0; i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        walk_scope(&s, store->value, points, false, false);
        walk_scope(&s, store->guard, points, false, false);
        for (int axis = 0; axis < store->tensor->shape.rank; axis++)
            walk_scope(&s, store->index[axis], points, false, true);
        s.depth = PC_MAX(s.depth, store->value->depth);
        s.nesting = PC_MAX(s.nesting, store->value->nesting);
    }
    for (int i = 0; i < s.reductions.count; i++) {
        pc_expr reduction = s.reductions.items[i], var = reduction->args[0];
        s.extents[var->value.i] = pc_typical(var->args[0]);
        in->scope++;
        walk_scope(&s, reduction->args[1], count_over(&s, reduction->vars | var->vars), true, false);
    }
    return s;
}

/* ---- The cost model ---- */

/* A map whose turn it is. */
typedef struct candidate {
    pc_step *step;
    const pc_block *block;
    const pc_store *store;
    survey body;
    double elements, row;
    bool view, fixed, tiny;
    bool irregular; /* it gathers, pads or joins */
    bool ends_norm;
    bool light; /* computing it again reads no more memory than reading it would, and little else */
} candidate;

static candidate consider(inliner *in, pc_step *step, const pc_block *block, const pc_store *store) {
    candidate c = {.step = step,
                   .block = block,
                   .store = store,
                   .body = survey_step(in, step, NULL),
                   .elements = pc_typical_elements(&step->domain),
                   .row = in->facts[store->tensor->id].row,
                   .view = pc_is_view(step),
                   .fixed = pc_usage_of(in->pass, store->tensor)->fixed};
    const tensor_facts *facts = &in->facts[store->tensor->id];
    c.ends_norm = facts->ends_norm;
    if (facts->normalises && !c.body.has_rows) {
        /* It goes only where its statistics can follow. */
        c.body.has_rows = true;
        c.body.rows = facts->rows;
    }
    c.tiny = pc_shape_is_static(&step->domain) && c.elements <= TINY_ELEMENTS;
    int streams = 0;
    for (int i = 0; i < c.body.reads.count; i++) {
        pc_expr read = c.body.reads.items[i];
        c.irregular |= read->flags & PC_HAS_CHECK || !pc_is_int(read->args[0], true);
        streams += 2 * pc_typical_elements(&pc_tensor_of(in->pass->plan, read)->shape) > c.elements;
    }
    c.light = !c.body.has_rows && c.body.cost <= CHEAP_COST && (streams <= 1 || c.tiny);
    return c;
}

/* Folding a weight's view costs nothing in a run; folding a fill or a broadcast would waste memory. */
static bool is_better_folded(const inliner *in, const candidate *c) {
    if (!c->body.reads.count)
        return !c->light;
    if (pc_widens_codes(in->pass, c->step))
        return false;
    const pc_tensor *source = pc_tensor_of(in->pass->plan, c->body.reads.items[0]);
    double source_elements = pc_typical_elements(&source->shape);
    for (int i = 1; i < c->body.reads.count; i++)
        source_elements += pc_typical_elements(&pc_tensor_of(in->pass->plan, c->body.reads.items[i])->shape);
    return c->view ? c->elements <= source_elements : pc_worth_folding(c->elements, source_elements);
}

/* A guarded read of a norm, as in a rotation of its halves, would put the guard into the reductions too. If only the
 * place inside a row can be out of range, this gives a read that wraps around there and needs no guard; otherwise NULL.
 */
static pc_expr wrapped_in_row(const inliner *in, const candidate *c, pc_expr read) {
    if (pc_is_int(read->args[0], true))
        return read;
    if (!c->body.has_rows)
        return NULL;
    const pc_shape *shape = &c->store->tensor->shape;
    pc_index at;
    for (int axis = 0; axis < shape->rank; axis++) {
        pc_expr index = read->args[axis + 1], size = shape->dims[axis];
        if (index->flags & PC_HAS_TENSOR)
            return NULL;
        const bool inside = pc_is_int(index, 0) ? size->lo > 0 : index->op == PC_VAR && index->args[0] == size;
        if (!inside && (c->body.rows & PC_VAR_BIT(axis) || !pc_is_const(size) || size->lo < 1))
            return NULL;
        at.at[axis] = inside ? index : pc_mod(index, size);
    }
    return pc_read(in->pass->plan, c->store->tensor, at.at);
}

/* Whether the root would compute each of the map's reductions or statistics once, in its own rows. */
static bool shares_rows(const candidate *c, const root *r, const survey *use) {
    if (r->step->kind != PC_STEP_MAP)
        return false;
    uint64_t own = c->body.has_rows ? c->body.rows : ~(uint64_t)0, rows = 0;
    pc_expr first = use->accesses.items[0].read;
    for (int i = 0; i < use->accesses.count; i++) {
        pc_expr read = use->accesses.items[i].read;
        if (!wrapped_in_row(use->inliner, c, read))
            return false;
        for (int axis = 0; axis + 1 < read->count; axis++) {
            if (!(own & PC_VAR_BIT(axis)))
                continue;
            if (read->args[axis + 1] != first->args[axis + 1] || read->args[axis + 1]->flags & PC_HAS_TENSOR)
                return false;
            rows |= read->args[axis + 1]->vars;
        }
    }
    double row_count = count_over(use, rows), length = pc_typical_elements(&r->step->domain) / PC_MAX(row_count, 1);
    if (rows >= PC_VAR_BIT(PC_STEP_VARS) || (use->has_rows && use->rows != rows) ||
        row_count > count_over(&c->body, own))
        return false;
    if (length <= 1)
        return true;
    /* The root's elements would lose their parallelism if the rows were few and long. */
    bool bounded = rows || pc_shape_is_static(&r->step->domain);
    return bounded && length <= MAX_ROW && length <= 4 * PC_MAX(c->row, c->elements / count_over(&c->body, own)) + 32;
}

/* Whether the root, as the sole reader, would compute each element about once. */
static bool is_computed_once(const candidate *c, const root *r, const survey *use) {
    uint64_t domain_vars = pc_domain_mask(&r->step->domain);
    double computed = 0, loaded = 0;
    bool reduced = false;
    for (int i = 0; i < use->accesses.count; i++) {
        const access *a = &use->accesses.items[i];
        /* A part of a Concat or a Pad is computed everywhere, but loads only where its guard holds. */
        bool part = !a->reduced && !pc_is_int(a->read->args[0], true) && a->read->vars == domain_vars;
        computed += a->count;
        loaded += part ? PC_MIN(a->count, c->elements) : a->count;
        reduced |= a->reduced;
    }
    if (c->body.slow)
        return loaded <= (reduced ? 3 : 1.25) * c->elements && computed <= 4 * c->elements;
    return loaded <= 3 * c->elements;
}

/* A window over shuffled pixels would redo the shuffle's divisions at each tap. Samples at places that a tensor gives
 * are no window: they may be few. */
static bool is_shuffle_under_window(inliner *in, const candidate *c, const survey *use) {
    double count = 0;
    for (int i = 0; i < use->accesses.count; i++) {
        const access *a = &use->accesses.items[i];
        count += a->reduced && !(pc_offset_of(in->pass, a->read)->flags & PC_HAS_TENSOR) ? a->count : 0;
    }
    return count > WINDOW_TAPS * c->elements &&
           pc_find_all(in->pass, pc_offset_of(in->pass, c->store->value), PC_DIV).count;
}

/* Whether computing a light map many times over costs the root less than a launch would. */
static bool can_repeat(const candidate *c, const root *r, const survey *use) {
    double count = 0;
    for (int i = 0; i < use->accesses.count; i++)
        count += use->accesses.items[i].count;
    if (r->repeated_cost + c->body.cost * use->accesses.count > REPEATED_BUDGET)
        return false;
    /* Attention skips blocks of keys by their mask, which it sees best at its source. */
    if (r->step->kind == PC_STEP_ATTENTION || count <= 4 * c->elements)
        return true;
    /* A window would repeat a norm's weights at each tap, and save no launch. */
    for (int i = 0; c->ends_norm && i < use->accesses.count; i++)
        if (use->accesses.items[i].reduced)
            return false;
    pc_expr value = c->store->value;
    bool whole_rows = value->op == PC_READ && !(value->args[value->count - 1]->flags & ~PC_HAS_SYMBOL);
    return (whole_rows || !(value->flags & PC_HAS_CHECK)) && count * c->body.cost <= LAUNCH_COST;
}

/* A gather along an axis that the map ignores, as a fill does, must still report a bad index. */
static bool loses_check(const candidate *c, const survey *use) {
    for (int i = 0; i < use->accesses.count; i++) {
        pc_expr read = use->accesses.items[i].read;
        for (int axis = 0; axis + 1 < read->count; axis++)
            if (read->args[axis + 1]->flags & PC_HAS_CHECK && !pc_uses_var(c->store->value, axis))
                return true;
    }
    return false;
}

static int add_sources(pc_table *seen, pc_exprs reads) {
    for (int i = 0; i < reads.count; i++)
        pc_table_put(seen, &reads.items[i]->value.i, sizeof(int64_t), reads.items[i]);
    return (int)seen->count;
}

/* The candidate's sources would take the place of its tensor. */
static bool has_too_many_sources(const inliner *in, const candidate *c, const survey *use) {
    if (use->reads.count + c->body.reads.count <= PC_MAX_SOURCES)
        return false;
    pc_table seen = {.arena = in->pass->arena};
    int before = add_sources(&seen, use->reads);
    return add_sources(&seen, c->body.reads) - 1 > PC_MAX(before, PC_MAX_SOURCES);
}

typedef enum verdict { REFUSED, ONCE, REPEATED } verdict;

static verdict judge(inliner *in, const candidate *c, root *r, bool sole) {
    if (pc_needs_in_memory(r->step, c->store->tensor) || !pc_may_fuse(in->pass, c->step, r->step))
        return REFUSED;
    if (c->fixed && !r->fixed && (in->constants_only || is_better_folded(in, c)))
        return REFUSED;
    if (r->nodes > (c->view ? MAX_VIEW_NODES : MAX_NODES) || r->work > MAX_WORK)
        return REFUSED;
    survey use = survey_step(in, r->step, c->store->tensor);
    r->nodes = use.nodes;
    r->work += use.nodes;
    if (!use.accesses.count)
        return ONCE; /* an earlier substitution simplified the reads away */
    for (int i = 0; i < use.accesses.count; i++)
        r->guarded |= !c->view && !pc_is_int(use.accesses.items[i].read->args[0], true);
    if (loses_check(c, &use) || has_too_many_sources(in, c, &use))
        return REFUSED;
    int nodes = use.nodes + use.accesses.count * c->body.nodes;
    if (use.depth + c->body.depth > MAX_DEPTH || (c->body.nesting && use.nesting + c->body.nesting > MAX_NESTING) ||
        nodes > (c->view ? MAX_VIEW_NODES : MAX_NODES))
        return REFUSED;
    if (c->view)
        return is_shuffle_under_window(in, c, &use) ? REFUSED : ONCE;
    bool here = r->block == c->block;
    if (c->body.has_rows)
        return sole && here && shares_rows(c, r, &use) && (c->row || is_computed_once(c, r, &use)) ? ONCE : REFUSED;
    /* An epilogue has too few threads to compute every source of a choice among slow ones. */
    const bool in_epilogue = r->step->kind == PC_STEP_MATMUL || r->step->kind == PC_STEP_CONV;
    if (in_epilogue && c->irregular && c->body.slow)
        return REFUSED;
    if (sole && here && (is_computed_once(c, r, &use) || (c->row && shares_rows(c, r, &use))))
        return ONCE;
    /* An epilogue loads its residual fastest from one dense tensor. */
    if (in_epilogue && c->irregular)
        return REFUSED;
    return c->light && can_repeat(c, r, &use) ? REPEATED : REFUSED;
}

/* ---- Substituting ---- */

static void note_reads(inliner *in, root *r, const pc_tensors *reads) {
    for (int i = 0; i < reads->count; i++) {
        roots *readers = &in->facts[reads->items[i]->id].readers;
        /* Repeats are taken out when the tensor's turn comes. */
        PC_PUSH(in->pass->arena, *readers, r);
    }
}

static roots distinct_readers(inliner *in, const pc_tensor *tensor) {
    const roots *noted = &in->facts[tensor->id].readers;
    if (noted->count < 2)
        return *noted;
    roots distinct = {0};
    pc_table seen = {.arena = in->pass->arena};
    for (int i = 0; i < noted->count; i++) {
        uintptr_t key = (uintptr_t)noted->items[i];
        if (!pc_table_get(&seen, &key, sizeof key)) {
            pc_table_put(&seen, &key, sizeof key, noted->items[i]);
            PC_PUSH(in->pass->arena, distinct, noted->items[i]);
        }
    }
    return distinct;
}

typedef struct wrapping {
    const inliner *inliner;
    const candidate *candidate;
} wrapping;

static pc_expr wrap_read(void *user, pc_expr x) {
    const wrapping *w = user;
    if (x->op != PC_READ || x->value.i != w->candidate->store->tensor->id)
        return x;
    return pc_select(x->args[0], wrapped_in_row(w->inliner, w->candidate, x), pc_like(x, 0));
}

static void substitute(inliner *in, const candidate *c, root *r, verdict v) {
    pc_pass *pass = in->pass;
    if (c->body.has_rows && !c->view)
        pc_rewrite_step(r->step, PC_HAS_TENSOR, wrap_read, &(wrapping){in, c});
    pc_expand_in_step(pass, c->store, r->step);
    r->repeated_cost += v == REPEATED ? c->body.cost : 0;
    pc_tensors reads = pc_step_reads(pass->arena, pass->plan, c->step);
    note_reads(in, r, &reads);
    for (int i = 0; i < c->step->nodes.count; i++)
        PC_PUSH(pass->plan->arena, r->step->nodes, c->step->nodes.items[i]);
}

/* Returns whether the step is gone. */
static bool try_inlining(inliner *in, pc_step *step, const pc_block *block) {
    const pc_store *store = pc_plain_store(step);
    if (!store || store->tensor->pinned || (in->constants_only && !pc_usage_of(in->pass, store->tensor)->fixed))
        return false;
    candidate c = consider(in, step, block, store);
    roots readers = distinct_readers(in, store->tensor);
    bool stays = pc_must_stay(in->pass, store->tensor);
    if (stays && !c.view)
        return false;
    verdict *verdicts = PC_ARRAY(in->pass->arena, verdict, readers.count);
    for (int i = 0; i < readers.count; i++) {
        verdicts[i] = judge(in, &c, readers.items[i], readers.count == 1);
        stays |= verdicts[i] == REFUSED;
    }
    if (stays && !c.view)
        return false;
    for (int i = 0; i < readers.count; i++)
        if (verdicts[i] != REFUSED)
            substitute(in, &c, readers.items[i], verdicts[i]);
    return !stays;
}

static void inline_block(inliner *in, pc_block *block) {
    pc_pass *pass = in->pass;
    pc_steps kept = {.items = PC_ARRAY(pass->arena, pc_step *, block->steps.count), .count = block->steps.count};
    for (int i = block->steps.count - 1; i >= 0; i--) {
        pc_step *step = block->steps.items[i];
        if (try_inlining(in, step, block))
            continue;
        kept.items[i] = step;
        root *r = PC_NEW(pass->arena, root);
        *r = (root){.step = step, .block = block, .fixed = pc_is_fixed(pass, step)};
        PC_PUSH(pass->arena, in->all, r);
        pc_block *nested[2];
        int count = pc_step_blocks(step, nested);
        for (int j = 0; j < count; j++)
            inline_block(in, nested[j]);
        pc_tensors reads = count ? step->inputs : pc_step_reads(pass->arena, pass->plan, step);
        note_reads(in, r, &reads);
    }
    pc_set_steps(pass, block, &kept);
}

static bool reads_own_point(const pc_step *step, pc_expr read) {
    bool own = read->count == step->domain.rank + 1;
    for (int axis = 0; own && axis < step->domain.rank; axis++)
        own = read->args[axis + 1] == step->stores.items[0].index[axis];
    return own;
}

static void find_norm(inliner *in, const pc_step *step, const survey *body) {
    tensor_facts *facts = &in->facts[step->stores.items[0].tensor->id];
    for (int i = 0; i < body->reads.count && !facts->normalises; i++) {
        pc_expr read = body->reads.items[i];
        const tensor_facts *source = &in->facts[read->value.i];
        const pc_usage *usage = pc_usage_of(in->pass, pc_tensor_of(in->pass->plan, read));
        if (usage->readers.count > 1 || usage->fixed)
            continue;
        bool spreads = source->row > 1 && source->row <= MAX_ROW && read->vars != pc_domain_mask(&step->domain) &&
                       (read->vars || pc_shape_is_static(&step->domain));
        facts->normalises = spreads || (source->normalises && reads_own_point(step, read));
        facts->rows = spreads ? read->vars : source->rows;
    }
}

/* As statistics.c makes them. */
static bool is_parted_statistics(const pc_step *step) {
    return step && pc_has_reductions(step) && !pc_plain_store(step);
}

/* A statistic is a reduction, or arithmetic on statistics: the inverse deviation of a spelled-out norm. */
static void find_statistic(pc_pass *pass, pc_step *step, void *user) {
    inliner *in = user;
    const pc_store *store = pc_plain_store(step);
    if (!store)
        return;
    survey body = survey_step(in, step, NULL);
    double elements = pc_typical_elements(&step->domain), row = 0;
    tensor_facts *facts = &in->facts[store->tensor->id];
    facts->ends_norm = body.has_rows && count_over(&body, body.rows) < elements;
    if (facts->ends_norm)
        return;
    for (int i = 0; i < body.reads.count; i++) {
        const pc_tensor *source = pc_tensor_of(pass->plan, body.reads.items[i]);
        double ratio = pc_typical_elements(&source->shape) / PC_MAX(elements, 1);
        const pc_usage *usage = pc_usage_of(pass, source);
        facts->ends_norm |= ratio == 1 ? in->facts[source->id].ends_norm && usage->readers.count == 1
                                       : ratio < 1 && is_parted_statistics(usage->writer);
        row = PC_MAX(row, body.has_rows ? ratio : ratio == 1 ? in->facts[source->id].row : 0);
    }
    facts->row = row;
    if (!row)
        find_norm(in, step, &body);
}

/* ---- The pass ---- */

static void finish_root(pc_pass *pass, const root *r) {
    pc_sort_nodes(&r->step->nodes);
    for (int i = 0; i < r->step->stores.count; i++) {
        pc_store *store = &r->step->stores.items[i];
        store->value = pc_read_constants(pass, store->value);
        if (r->guarded)
            store->value = pc_drop_made_selections(pass, store->value, 4 * MAX_NODES);
    }
}

static void run(pc_pass *pass, bool constants_only) {
    pc_index_usage(pass);
    inliner in = {.pass = pass,
                  .constants_only = constants_only,
                  .facts = PC_ARRAY(pass->arena, tensor_facts, pass->plan->tensors.count)};
    if (!constants_only)
        pc_each_step(pass, find_statistic, &in);
    inline_block(&in, &pass->plan->main);
    for (int i = 0; i < in.all.count; i++)
        finish_root(pass, in.all.items[i]);
}

void pc_inline_maps(pc_pass *pass) {
    run(pass, false);
}

void pc_inline_constants(pc_pass *pass) {
    run(pass, true);
}
