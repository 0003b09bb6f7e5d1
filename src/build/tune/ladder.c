#include "build/tune/ladder.h"

#include "build/generator_model.h"

enum { MOST_HINTS = 48 };

/* Most steps see only the product of the two, and so are compared in each bucket of that. The first few
 * of each make the coarse grid. */
static const int64_t batches[] = {1, 4, 8, 32, 2, 16, 64, 3, 6, 12, 24, 48, 128, 256};
static const int64_t lengths[] = {128, 256, 512, 64, 32, 1, 2048, 16, 8, 4, 384, 192, 96, 1024, 768, 4096, 16384};
enum { COARSE_BATCHES = 4, COARSE_LENGTHS = 7 };

/* How common a size is beside a batch that is a power of two: a single request, any other batch, and, as a factor, a
 * size that the user's hints leave out. */
static const double WEIGHT_OF_ONE = 3, WEIGHT_OF_ODD = 0.5, WEIGHT_BESIDE_HINTS = 0.1;

static double weight_of(int64_t batch) {
    return batch == 1 ? WEIGHT_OF_ONE : batch & (batch - 1) ? WEIGHT_OF_ODD : 1;
}

/* New tokens, as many as an input brings, that attend to earlier ones too. */
static bool keeps_a_cache(const pc_plan *plan) {
    for (int i = 0; i < plan->main.steps.count; i++) {
        const pc_step *step = plan->main.steps.items[i];
        if (step->kind != PC_STEP_ATTENTION)
            continue;
        pc_expr queries = step->domain.dims[PC_VAR_QUERY], keys = step->attention.keys;
        if (queries->op == PC_SYMBOL && keys != queries && !pc_is_const(keys))
            return true;
    }
    return false;
}

static bool is_usual_in_decoding(int64_t batch) {
    return batch == 1 || batch == 8 || batch == 16 || batch == 32 || batch == 64;
}

static bool is_batch(const pc_symbol_info *symbol) {
    return symbol->input >= 0 && symbol->axis == 0;
}

static pc_scalar value_on_grid(const pc_symbol_info *symbol, int64_t batch, int64_t length) {
    pc_expr x = symbol->expr;
    if (x->type >= PC_F32)
        return (pc_scalar){.f = 1};
    int64_t value = is_batch(symbol) ? batch : length;
    return (pc_scalar){.i = PC_MIN(PC_MAX(value, x->lo), x->hi)};
}

static void add_hints(pc_ladder *ladder, const pc_plan *plan, const pc_ranges *ranges) {
    pc_range_points points = pc_ranges_points(plan->arena, ranges, plan, MOST_HINTS);
    for (int i = 0; i < points.count; i++) {
        pc_range_point point = points.items[i];
        for (int s = 0; s < plan->symbols.count; s++)
            if (!point.known[s])
                point.symbols[s] = value_on_grid(&plan->symbols.items[s], batches[0], lengths[0]);
        PC_PUSH(plan->arena, *ladder, {point.symbols, 1 + point.weight, true});
    }
}

/* Batches that decode, steps that a prompt has joined, and a chunk of a long one, of whose tokens few are sampled. Each
 * comes greedy, and with draws. */
static void add_generator_steps(pc_ladder *ladder, const pc_plan *plan) {
    static const int64_t tokens[] = {1, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048};
    const int64_t most_sequences = batches[PC_COUNT(batches) - 1];
    for (int i = 0; i < 2 * PC_COUNT(tokens); i++) {
        pc_scalar *values = PC_ARRAY(plan->arena, pc_scalar, plan->symbols.count);
        for (int s = 0; s < plan->symbols.count; s++) {
            const pc_symbol_info *symbol = &plan->symbols.items[s];
            int64_t size = symbol->input <= PC_IN_FIRST_PAGES ? tokens[i / 2] : PC_MIN(tokens[i / 2], most_sequences);
            const bool is_drawn = symbol->input == PC_IN_SETTINGS || symbol->input == PC_IN_SEEDS;
            values[s] = value_on_grid(symbol, is_drawn && i % 2 ? 0 : size, lengths[0]);
        }
        PC_PUSH(plan->arena, *ladder, {values, 1, true, .decodes = tokens[i / 2] <= 128});
    }
}

pc_ladder pc_make_ladder(const pc_plan *plan, const pc_ranges *ranges, bool generates) {
    pc_ladder ladder = {0};
    add_hints(&ladder, plan, ranges);
    if (generates && !ladder.count)
        add_generator_steps(&ladder, plan);
    double unhinted = ladder.count ? WEIGHT_BESIDE_HINTS : 1;
    const bool decodes = !ladder.count && keeps_a_cache(plan);
    int count = plan->symbols.count;
    pc_count_range *spans = PC_ARRAY(plan->arena, pc_count_range, count);
    for (int s = 0; s < count; s++)
        if (!pc_ranges_of_symbol(ranges, plan, s, &spans[s]))
            spans[s] = (pc_count_range){.min = 0, .max = PC_MAX_DIM};

    for (int b = 0; b < PC_COUNT(batches); b++) {
        for (int l = 0; l < PC_COUNT(lengths); l++) {
            pc_sample_point point = {.symbols = PC_ARRAY(plan->arena, pc_scalar, count),
                                     .weight = unhinted * weight_of(batches[b]),
                                     .coarse = b < COARSE_BATCHES && l < COARSE_LENGTHS,
                                     .decodes = decodes && lengths[l] == 1 && is_usual_in_decoding(batches[b])};
            for (int s = 0; s < count; s++) {
                const pc_symbol_info *symbol = &plan->symbols.items[s];
                int64_t value = (point.symbols[s] = value_on_grid(symbol, batches[b], lengths[l])).i;
                if (symbol->expr->type == PC_INT && (value < spans[s].min || value > pc_bucket(spans[s].max)))
                    point.weight = 0;
            }
            PC_PUSH(plan->arena, ladder, point);
            if (!count)
                return ladder;
        }
    }
    return ladder;
}

/* ---- Steps ---- */

static pc_expr varying(pc_expr extent) {
    return pc_is_const(extent) ? pc_int(extent->pool, 1) : pc_capacity(extent);
}

static void find_reduction(void *user, pc_expr x) {
    pc_expr *extent = user;
    if (x->op == PC_REDUCE && !pc_is_const(x->args[0]->args[0]))
        *extent = x->args[0]->args[0];
}

pc_step_size pc_size_of_step(const pc_plan *plan, const pc_step *step) {
    const pc_expr *dims = step->domain.dims;
    pc_expr one = pc_int(plan->pool, 1);
    if (step->kind == PC_STEP_MATMUL)
        return (pc_step_size){
            varying(dims[PC_VAR_ROW]),
            pc_mul(pc_mul(varying(dims[PC_VAR_BATCH]), varying(dims[PC_VAR_COLUMN])), varying(step->matmul.depth))};
    if (step->kind == PC_STEP_ATTENTION)
        return (pc_step_size){
            varying(dims[PC_VAR_QUERY]),
            pc_mul(varying(pc_mul(dims[PC_VAR_BATCH], dims[PC_VAR_HEAD])), varying(step->attention.keys))};
    if (!step->stores.count) {
        const pc_shape *shape = &step->inputs.items[0]->shape;
        pc_expr length = shape->dims[shape->rank > 1];
        return (pc_step_size){varying(length), shape->rank > 1 ? varying(shape->dims[0]) : one};
    }
    pc_expr reduced = one;
    for (int i = 0; i < step->stores.count; i++)
        pc_visit(&step->stores.items[i].value, 1, find_reduction, &reduced);
    pc_expr elements = varying(pc_shape_elements(plan->pool, &step->domain));
    return reduced == one ? (pc_step_size){elements, one} : (pc_step_size){varying(reduced), elements};
}

bool pc_step_has_work(const pc_step *step, const pc_scalar *symbols) {
    const pc_shape *shape = step->stores.count ? &step->domain : &step->inputs.items[0]->shape;
    double points = 1;
    for (int i = 0; i < shape->rank; i++) {
        int64_t extent = pc_evaluate(shape->dims[i], symbols).i;
        points *= (double)PC_MAX(extent, 0);
    }
    return points > 0 && points < (double)PC_MAX_DIM;
}

typedef struct safety {
    const pc_plan *plan;
    const pc_scalar *symbols;
    bool safe;
} safety;

static pc_expr bind_symbol(void *user, pc_expr x) {
    const safety *s = user;
    return x->op == PC_SYMBOL ? pc_const(x->pool, x->type, s->symbols[x->value.i]) : x;
}

/* A guard is trusted to keep an offset inside, unless the offset comes from unchecked data. */
static void check_access(safety *s, const pc_tensor *tensor, pc_expr offset, pc_expr guard) {
    pc_expr bound = pc_rewrite(offset, PC_HAS_SYMBOL, 0, bind_symbol, s);
    int64_t elements = pc_evaluate(pc_shape_elements(s->plan->pool, &tensor->shape), s->symbols).i;
    bool inside = bound->lo >= 0 && bound->hi < elements;
    s->safe &= inside || (!pc_is_const(guard) && !(offset->flags & PC_HAS_TENSOR));
}

static void check_load(void *user, pc_expr x) {
    safety *s = user;
    if (x->op == PC_LOAD && s->safe)
        check_access(s, pc_tensor_of(s->plan, x), x->args[1], x->args[0]);
}

static void check_loads(void *user, pc_expr *slot) {
    pc_visit(slot, 1, check_load, user);
}

bool pc_step_is_safe(const pc_plan *plan, const pc_step *step, const pc_scalar *symbols) {
    safety s = {plan, symbols, step->kind <= PC_STEP_ATTENTION};
    for (int i = 0; i < step->stores.count && s.safe; i++) {
        const pc_store *store = &step->stores.items[i];
        check_access(&s, store->tensor, store->offset, store->guard);
    }
    pc_step_exprs((pc_step *)step, check_loads, &s);
    return s.safe;
}
