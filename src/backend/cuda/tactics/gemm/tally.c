/* Lets a map absorb the product before it, where it reduces that product's results: to each row's statistics for a
 * norm, or to their range. The epilogue reduces parts of them from its registers, and the map is left with joining the
 * parts, so the results are not read again. */
#include "backend/cuda/tactics/absorb.h"
#include "backend/cuda/tactics/gemm/gemm.h"

/* For each result: to unpack it, to take the pivot off and to add it twice; to unpack it and add its square; or for
 * each term. */
static const double MOMENT_INSTRUCTIONS = 4.5, SQUARE_INSTRUCTIONS = 2, TERM_INSTRUCTIONS = 1;

typedef struct reader {
    const pc_gemm *product;
    const pc_store *store;
    pc_tally *tally;
    bool understood;
} reader;

static pc_expr element_at(const reader *r, pc_expr offset) {
    return pc_load(r->product->offer->plan, r->store->tensor, offset, pc_bool(offset->pool, true));
}

/* ---- Reading the map ---- */

/* A sum of squares about anything but the mean may be infinite where the spread is NaN. */
static bool is_variance(const pc_map *map) {
    const pc_exprs sums = pc_collect(pc_map_roots(map), PC_REDUCE);
    for (int i = 0; i < sums.count; i++)
        if (sums.items[i]->args[1]->op != PC_LOAD && !(sums.items[i]->args[1]->flags & PC_HAS_REDUCE))
            return false;
    return sums.count > 1;
}

static bool read_moments(reader *r) {
    const pc_gemm *product = r->product;
    pc_tally *tally = r->tally;
    pc_map *map = &tally->rest;
    if (map->axes.count != 1 || pc_extent(map->axes.vars[0]) != product->rows || !pc_is_const(product->columns))
        return false;
    tally->centred = is_variance(map);
    pc_moments moments = {product->offer->plan, r->store->tensor, pc_mul(map->axes.vars[0], product->columns),
                          product->columns};
    *(tally->centred ? &moments.sum : &moments.squares) = tally->totals[0];
    moments.spread = tally->centred ? tally->totals[1] : NULL;
    for (int i = 0; i < map->stores.count; i++) {
        pc_expr *value = &map->stores.items[i].value;
        if (!(*value = pc_from_moments(&moments, *value)))
            return false;
    }
    tally->by_rows = true;
    tally->terms[tally->term_count++] = r->store->value;
    return true;
}

/* Whether the term rounds as its element does, so that rounding the greatest is enough. */
static bool commutes_with_rounding(pc_expr term, pc_expr element) {
    while (term->op == PC_NEG || term->op == PC_ABS)
        term = term->args[0];
    return term == element;
}

/* Every extreme becomes the greatest of some floats. */
static pc_expr replace_extreme(void *user, pc_expr x) {
    reader *r = user;
    pc_tally *tally = r->tally;
    if (x->op != PC_REDUCE)
        return x;
    const pc_op op = (pc_op)x->value.i;
    const bool least = op == PC_MINIMUM || (op == PC_AND && x->type == PC_BOOL);
    const bool greatest = op == PC_MAXIMUM || (op == PC_OR && x->type == PC_BOOL);
    const pc_expr k = x->args[0], body = x->args[1], element = element_at(r, k);
    const bool fits_float = x->type == PC_F32 || (x->type <= PC_INT && body->lo > -(1 << 24) && body->hi < 1 << 24);
    const pc_expr bare = pc_replace(body, element, tally->totals[0]);
    r->understood &= (least || greatest) && fits_float && !bare->vars && !(bare->flags & PC_HAS_TENSOR) &&
                     !(body->flags & PC_HAS_ACC) && pc_extent(k) == pc_mul(r->product->rows, r->product->columns);
    if (!r->understood)
        return x;

    const precast_dtype dtype = r->store->tensor->dtype;
    const bool rounds_last = commutes_with_rounding(body, element);
    const pc_expr value = rounds_last ? r->store->value : pc_narrow(dtype, r->store->value);
    pc_expr term = pc_cast(PC_F32, pc_replace(body, element, value));
    term = least ? pc_neg(term) : term;
    int at = 0;
    while (at < tally->term_count && tally->terms[at] != term)
        at++;
    if (at == PC_COUNT(tally->terms)) {
        r->understood = false;
        return x;
    }
    tally->terms[at] = term;
    tally->term_count = PC_MAX(tally->term_count, at + 1);
    const pc_expr total = least ? pc_neg(tally->totals[at]) : tally->totals[at];
    return rounds_last ? pc_narrow(dtype, total) : pc_cast(x->type, total);
}

static bool read_extremes(reader *r) {
    pc_map *map = &r->tally->rest;
    for (int i = 0; i < map->stores.count; i++)
        map->stores.items[i].value = pc_rewrite(map->stores.items[i].value, PC_HAS_REDUCE, 0, replace_extreme, r);
    return r->understood && r->tally->term_count;
}

/* The store that fills a tensor of floats in order, which the map reduces; or NULL. */
static const pc_store *find_source(const pc_gemm *product, const pc_map *map) {
    const pc_exprs loads = pc_collect(pc_collect(pc_map_roots(map), PC_REDUCE), PC_LOAD);
    const pc_expr place =
        pc_add(pc_mul(pc_var(PC_VAR_ROW, product->rows), product->columns), pc_var(PC_VAR_COLUMN, product->columns));
    for (int i = 0; loads.count && i < product->store_count; i++) {
        const pc_store *store = &product->stores[i];
        if (store->tensor->id == loads.items[0]->value.i && store->offset == place && pc_is_int(store->guard, 1) &&
            (pc_is_half(store->tensor->dtype) || store->tensor->dtype == PRECAST_FLOAT32))
            return store;
    }
    return NULL;
}

bool pc_read_tallying_product(pc_offer *offer, pc_gemm *product) {
    pc_pool *pool = offer->plan->pool;
    if (!pc_absorbable(offer, 0) || !pc_read_step_before(offer, product) || product->depthwise ||
        !pc_is_int(product->batches, 1))
        return false;
    pc_tally *tally = PC_NEW(offer->scratch, pc_tally);
    *tally = (pc_tally){.offer = offer, .rest = pc_map_of(pool, offer->step)};
    for (int i = 0; i < PC_COUNT(tally->totals); i++)
        tally->totals[i] = pc_make(pool, PC_ACC, PC_F32, (pc_scalar){.i = i + 1}, NULL, 0);
    pc_merge_map_axes(&tally->rest, &tally->rest.axes);
    reader r = {product, find_source(product, &tally->rest), tally, true};
    if (!r.store || !(tally->rest.axes.count ? read_moments(&r) : read_extremes(&r)))
        return false;
    const pc_expr results = pc_capacity(pc_mul(product->rows, product->columns));
    tally->guard = pc_and(pc_all_fit_32_bits(offer, 0), pc_lt(pc_int(pool, 0), results));
    tally->source = r.store->tensor;
    product->tally = tally;
    product->epilogue_instructions += tally->centred   ? MOMENT_INSTRUCTIONS
                                      : tally->by_rows ? SQUARE_INSTRUCTIONS
                                                       : TERM_INSTRUCTIONS * tally->term_count;
    return true;
}

/* ---- The two launches ---- */

static int64_t tiles_across(const pc_gemm *product, int columns) {
    return (product->columns->value.i + columns - 1) / columns;
}

pc_map_tactic pc_write_tally(pc_writer *w, const pc_gemm *product, pc_tactic *tactic, int columns, int most_warps) {
    const pc_tally *tally = product->tally;
    const pc_expr stride = pc_capacity(product->rows);
    const pc_expr room =
        tally->by_rows ? pc_muli(stride, tiles_across(product, columns)) : pc_int(product->pool, most_warps);
    pc_map_tactic t = {.offer = tally->offer, .tactic = tactic};
    for (int i = 0; i < (tally->centred ? 2 : tally->term_count); i++)
        pc_write_arg(w, "float *", pc_format(w->arena, "parts%d", i),
                     pc_add_staged_tensor(&t, PRECAST_FLOAT32, room).address);
    pc_write_define(w, "TALLY_TERMS", tally->term_count);
    pc_write_define(w, "TALLIES_ROWS", tally->by_rows);
    pc_write_define(w, "TALLIES_SQUARES", tally->by_rows && !tally->centred);
    if (tally->by_rows) {
        pc_write_type(w, "Tallied", tally->source->dtype);
        pc_write_arg(w, "index_t", "part_stride", (pc_arg){.kind = PC_ARG_VALUE, .value = stride});
    }
    return t;
}

static pc_expr part_at(const pc_map_tactic *t, int which, pc_expr offset) {
    return pc_load(t->offer->plan, t->stages.items[which].tensor, offset, pc_bool(offset->pool, true));
}

/* The parts are few, and spelled out their loads are all in flight together. */
static void join_moments(const pc_map_tactic *t, const pc_gemm *product, int columns, pc_expr totals[2]) {
    const pc_expr row = product->tally->rest.axes.vars[0], zero = pc_number(product->pool, PC_F32, 0);
    totals[0] = totals[1] = zero;
    for (int total = 0; total < t->stages.count; total++) {
        for (int64_t part = 0; part < tiles_across(product, columns); part++) {
            const pc_expr offset = pc_add(pc_muli(pc_capacity(product->rows), part), row),
                          first = part_at(t, 0, offset);
            const pc_expr count = pc_like(zero, (double)PC_MIN(product->columns->value.i - part * columns, columns));
            const pc_expr apart = pc_sub(first, pc_div(totals[0], pc_cast(PC_F32, product->columns)));
            const pc_expr share =
                total ? pc_add(part_at(t, 1, offset), pc_mul(count, pc_mul(apart, apart))) : pc_mul(count, first);
            totals[total] = pc_add(totals[total], product->tally->centred ? share : first);
        }
    }
}

void pc_join_tally(pc_map_tactic *t, const pc_gemm *product, int columns, pc_expr warps) {
    const pc_tally *tally = product->tally;
    pc_map map = tally->rest;
    pc_expr totals[2];
    if (tally->by_rows)
        join_moments(t, product, columns, totals);
    for (int i = 0; i < t->stages.count; i++) {
        const pc_expr part = pc_reduce_var(warps);
        pc_map_replace(&map, tally->totals[i],
                       tally->by_rows ? totals[i] : pc_reduce(PC_MAXIMUM, part, part_at(t, i, part)));
    }
    (tally->by_rows ? pc_launch_single_points : pc_launch_best)(t, &map);
}
