/* Attention for a few queries, as in a decoder's step.
 *
 * It absorbs the maps before it: their values take the place of its operands, and extra blocks make the stores that
 * other steps need. Where that leaves keys as a choice between a cache and new rows, the two are separated, so that
 * the cache can be loaded before the previous kernel ends. */
#include "backend/cuda/tactics/absorb.h"
#include "backend/cuda/tactics/attention/attention.h"

#define WARP 32
#define WARPS 8
#define MOST_QUERIES 8
#define MOST_ABSORBED 6
#define MOST_PARTS 32
#define MOST_HELD 8 /* features, or channels, of one key in a thread */

typedef struct decode {
    pc_offer *offer;
    pc_pool *pool;
    int absorbs;
    pc_expr q, k, v, score;
    pc_stores stores;
    pc_expr old_keys; /* the keys from here on are new */
    int64_t features, channels;
    int width, lanes; /* a key is shared by `lanes` threads, in vectors of `width` */
} decode;

static bool is_read_by(const pc_offer *offer, const pc_step *reader, const pc_step *map) {
    pc_tensors reads = pc_step_reads(offer->plan->arena, offer->plan, reader);
    for (int i = 0; i < reads.count; i++)
        if (pc_store_to(map, reads.items[i]))
            return true;
    return false;
}

static void note_costly(void *user, pc_expr x) {
    *(bool *)user |= x->op == PC_REDUCE || x->op == PC_POW || (x->op >= PC_EXP && x->op <= PC_ATANH);
}

/* How many of the steps before are plain maps that lead to this one. */
static int count_absorbable(const pc_offer *offer) {
    int count = 0;
    for (const pc_step *map; count < MOST_ABSORBED && (map = pc_absorbable(offer, count + 1)); count++) {
        pc_map work = pc_map_of(offer->plan->pool, map);
        pc_exprs roots = pc_map_roots(&work);
        bool leads_here = false, costly = false;
        pc_visit(roots.items, roots.count, note_costly, &costly);
        for (int later = 0; later <= count; later++)
            leads_here |= is_read_by(offer, offer->block->steps.items[offer->position - later], map);
        if (!leads_here || costly || pc_collect(roots, PC_LOAD).count > 12)
            break;
    }
    return count;
}

static pc_expr inlined(void *user, pc_expr x) {
    const decode *d = user;
    return pc_pair_loads(NULL, pc_inline_absorbed(d->offer, d->absorbs, x));
}

/* Up to where the keys come from their first source. */
static pc_expr find_old_keys(const decode *d, pc_expr keys) {
    pc_expr k = d->k, key = pc_var(PC_VAR_KEY, keys);
    return key->op == PC_VAR ? pc_find_cuts((pc_exprs){.items = &k, .count = 1}, key).items[1] : keys;
}

static bool describe(pc_offer *offer, int absorbs, decode *d) {
    const pc_step *step = offer->step;
    const pc_attention *attention = &step->attention;
    *d = (decode){.offer = offer,
                  .pool = offer->plan->pool,
                  .absorbs = absorbs,
                  .features = attention->features->value.i,
                  .channels = step->domain.dims[PC_VAR_CHANNEL]->value.i};
    int64_t longest = PC_MAX(d->features, d->channels);
    if (attention->q->type != PC_F32 || attention->score->type != PC_F32 || !d->features || !d->channels ||
        longest > (int64_t)WARP * MOST_HELD || step->domain.dims[PC_VAR_QUERY]->lo > MOST_QUERIES)
        return false;
    d->width = pc_width_dividing(pc_width_dividing(MOST_HELD, attention->features), step->domain.dims[PC_VAR_CHANNEL]);
    for (d->lanes = 1; (int64_t)d->lanes * MOST_HELD < longest; d->lanes *= 2)
        continue;
    d->q = inlined(d, attention->q);
    d->k = inlined(d, attention->k);
    d->v = inlined(d, attention->v);
    d->score = inlined(d, attention->score);
    for (int i = 0; i < step->stores.count; i++)
        PC_PUSH(offer->plan->arena, d->stores, pc_store_rewritten(&step->stores.items[i], inlined, d));
    d->old_keys = find_old_keys(d, attention->keys);
    return true;
}

/* Writes what other steps need of the absorbed maps, and returns how many threads that takes. */
static pc_expr write_side_work(const decode *d, pc_writer *w) {
    pc_map maps[MOST_ABSORBED];
    int count = 0;
    for (int distance = d->absorbs; distance > 0; distance--) {
        const pc_step *step = pc_absorbable(d->offer, distance);
        pc_map map = {.pool = d->pool, .axes = pc_map_of(d->pool, step).axes};
        for (int i = 0; i < step->stores.count; i++)
            if (pc_is_still_needed(d->offer, d->absorbs, step->stores.items[i].tensor))
                PC_PUSH(w->arena, map.stores, pc_store_rewritten(&step->stores.items[i], inlined, (void *)d));
        if (map.stores.count)
            maps[count++] = map;
    }
    return pc_write_pieces(w, maps, count);
}

/* ---- Tactics ---- */

/* Adds `prefix_key`, `prefix_value` and `prefix_score` for `count` keys from `first`. */
static void write_keys(const decode *d, pc_writer *w, const char *prefix, pc_expr first, pc_expr count) {
    pc_expr key = pc_add(first, pc_var(PC_VAR_KEY, count));
    pc_signature signature = {.vars = {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_KEY}, .var_count = 4, .width = d->width};
    signature.name = pc_format(w->arena, "%s_key", prefix);
    signature.vars[3] = signature.along = PC_VAR_FEATURE;
    pc_write_values(w, &signature, pc_substitute_var(d->k, PC_VAR_KEY, key), false);
    signature.name = pc_format(w->arena, "%s_value", prefix);
    signature.vars[3] = signature.along = PC_VAR_CHANNEL;
    pc_write_values(w, &signature, pc_substitute_var(d->v, PC_VAR_KEY, key), false);
    signature = (pc_signature){
        pc_format(w->arena, "%s_score", prefix), {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_KEY, PC_VAR_QUERY}, 4};
    pc_write_values(w, &signature, pc_substitute_var(d->score, PC_VAR_KEY, key), true);
    pc_write_dim(w, pc_format(w->arena, "%s_count", prefix), count);
}

/* Merging costs about as much as a second round of loads, so only keys for more rounds than that are split. */
static pc_expr count_parts(const decode *d, pc_expr lines, int round) {
    pc_expr one = pc_int(d->pool, 1), rounds = pc_ceil_divi(pc_capacity(d->old_keys), round);
    pc_expr idle = pc_div(pc_int(d->pool, 2 * (int64_t)d->offer->target->multiprocessors), pc_capacity(lines));
    pc_expr parts = pc_max(pc_min(pc_min(rounds, idle), pc_int(d->pool, MOST_PARTS)), one);
    return pc_select(pc_lt(pc_int(d->pool, 2), rounds), parts, one);
}

static void add_tactic(const decode *d, int trips) {
    pc_offer *offer = d->offer;
    const pc_step *step = offer->step;
    const pc_expr *dims = step->domain.dims;
    pc_expr new_keys = pc_sub(step->attention.keys, d->old_keys);
    pc_expr lines = pc_mul(pc_mul(dims[PC_VAR_BATCH], dims[PC_VAR_HEAD]), dims[PC_VAR_QUERY]);
    bool has_new = !pc_is_int(new_keys, 0);
    int round = trips * WARPS * WARP / d->lanes, warps = WARPS + has_new;
    pc_expr parts = count_parts(d, lines, round), blocks = pc_mul(pc_capacity(lines), parts);

    pc_tactic *tactic = pc_new_tactic(offer, "decode.%s.%d", d->absorbs ? "fused" : "plain", trips);
    tactic->absorbs = d->absorbs;
    tactic->guard = pc_and(pc_le(pc_capacity(dims[PC_VAR_QUERY]), pc_int(d->pool, MOST_QUERIES)),
                           pc_all_fit_32_bits(offer, d->absorbs));
    pc_writer *w = pc_writer_create(offer, false);
    pc_write_define(w, "FEATURES", d->features);
    pc_write_define(w, "CHANNELS", d->channels);
    pc_write_define(w, "WIDTH", d->width);
    pc_write_define(w, "LANES", d->lanes);
    pc_write_define(w, "WARPS", WARPS);
    pc_write_define(w, "TRIPS", trips);
    pc_write_define(w, "HAS_NEW", has_new);
    pc_write_define(w, "ZERO_EMPTY_ROWS", step->attention.zero_empty_rows);
    pc_write_define(w, "ZERO_NAN_ROWS", step->attention.zero_nan_rows);
    pc_write_dim(w, "no_keys", pc_cast(PC_INT, pc_eq(step->attention.keys, pc_int(d->pool, 0))));
    pc_write_dim(w, "lines", lines);
    pc_write_dim(w, "heads", dims[PC_VAR_HEAD]);
    pc_write_dim(w, "queries", dims[PC_VAR_QUERY]);
    pc_write_arg(w, "int", "parts", (pc_arg){.kind = PC_ARG_VALUE, .value = parts});
    pc_write_arg(w, "u32", "attending_blocks", (pc_arg){.kind = PC_ARG_VALUE, .value = blocks});
    pc_expr split = pc_min(pc_addi(parts, -1), pc_int(d->pool, 1));
    pc_write_arg(w, "float *", "summaries", pc_reserve(tactic, pc_muli(pc_mul(split, blocks), 4 * (d->channels + 2))));
    pc_write_arg(w, "u32 *", "arrivals", (pc_arg){.kind = PC_ARG_COUNTERS, .value = pc_mul(split, pc_capacity(lines))});
    pc_write_values(
        w,
        &(pc_signature){
            "query", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_FEATURE}, 4, PC_VAR_FEATURE, d->width},
        d->q, false);
    write_keys(d, w, "old", pc_int(d->pool, 0), d->old_keys);
    if (has_new)
        write_keys(d, w, "new", d->old_keys, new_keys);
    pc_write_stores(w, &(pc_signature){"store", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_CHANNEL}, 4},
                    d->stores.items, d->stores.count, true);
    pc_expr side = write_side_work(d, w);

    pc_launch *launch = pc_writer_finish(w, tactic, "decode.cu", warps * WARP, 1);
    launch->grid[0] = pc_add(blocks, pc_ceil_divi(side, (int64_t)warps * WARP));
    launch->shared_bytes = (int)(4 * (warps * (d->channels + 2) + 1));
    pc_expr rounds = pc_ceil_div(d->old_keys, pc_muli(parts, round)), merge = pc_muli(split, 15);
    pc_expr bytes = pc_add(pc_muli(pc_mul(lines, step->attention.keys), d->features + d->channels), pc_muli(side, 64));
    pc_add_cost(offer, tactic, bytes, pc_muli(blocks, 512), pc_add(pc_muli(rounds, 3 + trips), merge));
}

void pc_offer_decode(pc_offer *offer) {
    const pc_attention *attention = &offer->step->attention;
    if (attention->first_key || attention->end_key || attention->sink || attention->page)
        return;
    pc_flash flash;
    if (pc_read_flash(offer, &flash) && !pc_is_int(pc_is_decoding(&flash), false))
        return;
    decode d;
    int absorbs = count_absorbable(offer);
    if (absorbs && describe(offer, absorbs, &d)) {
        add_tactic(&d, 4);
        if (d.old_keys->hi > 4 * WARPS * WARP / d.lanes)
            add_tactic(&d, 8);
    }
    if (describe(offer, 0, &d))
        add_tactic(&d, 4);
}
