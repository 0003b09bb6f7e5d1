/* Attention over a cache in pages: ONNX Runtime's operator, and those that build/generator_model.c writes. */
#include "ops/cached_attention.h"
#include "ops/lowering.h"
#include "ops/paging.h"

enum { KEY_CACHE = 3 }; /* the input; that of the values follows */

/* ---- Pages ---- */

/* The page with this number in a token's sequence, as the table has it. */
static pc_expr page_of(pc_plan *plan, const pc_paging *paging, pc_expr token, pc_expr number) {
    const pc_shape *table = &paging->pages->shape;
    pc_expr entry = pc_add(pc_read(plan, paging->first_pages, &token), number), index[PRECAST_MAX_RANK];
    pc_unravel(table, pc_clamp(entry, pc_int(plan->pool, 0), pc_addi(pc_shape_elements(plan->pool, table), -1)), index);
    return pc_read(plan, paging->pages, index);
}

static pc_expr page_inside(pc_plan *plan, const pc_paging *p, const pc_tensor *cache, pc_expr token, pc_expr number) {
    return pc_clamp(page_of(plan, p, token, number), pc_int(plan->pool, 0), pc_addi(cache->shape.dims[0], -1));
}

static pc_expr rows_of(const pc_paging *p, const pc_tensor *cache) {
    return cache->shape.dims[p->heads_first ? 2 : 1];
}

/* Also orders a cache's sizes. */
static pc_index place_in_cache(const pc_paging *p, pc_expr page, pc_expr row, pc_expr head, pc_expr column) {
    return p->heads_first ? PC_INDEX(page, head, row, column) : PC_INDEX(page, row, head, column);
}

/* An attention step wants a head's rows evenly spaced. So where heads come first, each head's part of a page counts as
 * a page, and a head starts at its part of the first. */
void pc_attend_over_pages(pc_plan *plan, pc_step *step, pc_expr shared_head, const pc_tensor *keys,
                          const pc_tensor *values, const pc_paging *paging) {
    pc_attention *a = &step->attention;
    pc_index at = pc_vars(&step->domain);
    pc_expr rows = rows_of(paging, keys), zero = pc_int(plan->pool, 0);
    pc_expr parts = paging->heads_first ? keys->shape.dims[1] : pc_int(plan->pool, 1);
    pc_expr pages = pc_max(pc_addi(pc_mul(pc_addi(keys->shape.dims[0], -1), parts), 1), zero);
    pc_expr slot = pc_var(PC_VAR_KEY, pc_mul(pages, rows)), part = pc_div(slot, rows), head = shared_head;
    if (paging->heads_first) {
        part = pc_add(part, shared_head);
        head = pc_sub(part, pc_mul(pc_div(part, parts), parts)); /* a remainder that cancels in the offset */
    }
    pc_index row = place_in_cache(paging, pc_div(part, parts), pc_mod(slot, rows), head, at.at[PC_VAR_CHANNEL]);
    a->v = pc_operand_at(plan, values, row);
    row.at[3] = pc_var(PC_VAR_FEATURE, a->features);
    a->k = pc_operand_at(plan, keys, row);
    a->page_size = rows->value.i;
    a->new_rows_are_private = paging->is_private;
    pc_expr number = pc_var(PC_VAR_PAGE, pc_ceil_div(paging->context, rows));
    a->page = pc_mul(page_inside(plan, paging, keys, at.at[PC_VAR_QUERY], number), parts);
    a->runs = pc_addi(paging->starts->shape.dims[0], -1);
    a->run_start = pc_read(plan, paging->starts, (pc_expr[]){pc_var(PC_VAR_RUN, paging->starts->shape.dims[0])});
}

/* Where a float32 model has a float16 cache, a value that does not fit must not pass unseen. */
static void check_narrowing(pc_lower *l, pc_tensor *tensor, precast_dtype source) {
    if (tensor->dtype == PRECAST_FLOAT16 && source != PRECAST_FLOAT16)
        tensor->overflow_blame = 1 + l->node_index;
}

/* Gives the cache at `input` with the rows of `fresh`, [1, heads, tokens, width], in it. */
static pc_tensor *emit_paged_append(pc_lower *l, int input, const pc_tensor *fresh, const pc_paging *p) {
    pc_tensor *past = pc_with_rank(l, pc_float_input(l, input), 4, 4, "the cache");
    const pc_expr *dims = fresh->shape.dims;
    pc_expr rows = rows_of(p, past), slots = pc_mul(past->shape.dims[0], rows), zero = pc_int(l->pool, 0);
    const pc_index sizes = place_in_cache(p, past->shape.dims[0], rows, dims[1], dims[3]);
    pc_shape shape = PC_SHAPE(sizes.at[0], sizes.at[1], sizes.at[2], sizes.at[3]);
    pc_with_shape(l, past, shape, "the cache");
    if (pc_static_dim(l, rows) < 1 || pc_class_of(past->dtype) != pc_class_of(fresh->dtype))
        pc_invalid(l, "the cache's pages are empty, or its type does not suit the query's");
    pc_expr room = pc_min(shape.dims[0], pc_shape_elements(l->pool, &p->pages->shape));
    pc_require_that(l, pc_or(pc_eq(dims[2], zero), pc_lt(zero, room)), "there are tokens, but no pages");

    pc_index i = pc_vars(&fresh->shape);
    pc_expr position = pc_at(l, p->positions, PC_INDEX(i.at[2]));
    pc_expr page = page_of(l->plan, p, i.at[2], pc_div(position, rows));
    pc_expr slot =
        p->slots ? pc_at(l, p->slots, PC_INDEX(i.at[2])) : pc_add(pc_mul(page, rows), pc_mod(position, rows));
    pc_tensor *copy = pc_emit_map(l, past->dtype, &shape, pc_at(l, past, pc_vars(&shape)));
    pc_tensor *cache =
        pc_emit_append(l, copy, fresh, place_in_cache(p, pc_div(slot, rows), pc_mod(slot, rows), i.at[1], i.at[3]),
                       pc_and(pc_within(slot, slots), pc_within(position, p->context)));
    check_narrowing(l, cache, fresh->dtype);
    return cache;
}

/* The key of a bias that is padded on the left to the whole context. */
static void add_padded_bias(pc_lower *l, pc_attending *a, const pc_paging *p, int input) {
    pc_scores *s = &a->scores;
    pc_expr last = pc_addi(p->context, -1), padding = pc_sub(last, pc_at(l, p->positions, PC_INDEX(a->query)));
    s->shape = PC_SHAPE(s->shape.dims[2], s->shape.dims[1], s->shape.dims[0], p->context);
    s->index =
        PC_INDEX(a->query, s->index.at[1], a->batch, pc_clamp(pc_add(s->index.at[3], padding), pc_like(last, 0), last));
    pc_bias_scores(l, s, input);
}

/* The inputs 0 to 2 are [tokens, hidden] or [tokens, 1, hidden], and so is the result. `bias` is an input, or -1. */
static void lower_paged(pc_lower *l, const pc_input_places *places, const pc_paging *p, int bias) {
    pc_tensor *query = pc_float_input(l, 0), *parts[3] = {0};
    pc_expr tokens = query->shape.dims[0], one = pc_int(l->pool, 1);
    for (int i = 0; i < (pc_optional_input(l, 1) ? 3 : 1); i++) {
        pc_tensor *x = pc_with_rank(l, pc_input_like(l, i, query), 2, 3, "a key or value");
        pc_require_equal(l, x->shape.dims[0], tokens, "the numbers of tokens");
        pc_require_equal(l, pc_shape_product(l->pool, &x->shape, 1, x->shape.rank - 1), one, "a middle axis and 1");
        parts[i] = pc_emit_reshape(l, x, &PC_SHAPE(one, tokens, x->shape.dims[x->shape.rank - 1]));
    }
    pc_heads h = pc_grouped_heads(l, parts[0], parts[1], parts[2]);
    pc_norm_and_rotate(l, &h, places, pc_at(l, p->positions, PC_INDEX(pc_var(1, tokens))));
    pc_tensor *keys = emit_paged_append(l, KEY_CACHE, h.k, p), *values = emit_paged_append(l, KEY_CACHE + 1, h.v, p);
    pc_with_shape(l, values, keys->shape, "the cache of values");
    if (values->dtype != keys->dtype)
        pc_invalid(l, "the caches' types differ");
    pc_output(l, 1, keys);
    pc_output(l, 2, values);

    h.q = pc_emit_map(l, keys->dtype, &h.q->shape, pc_at(l, h.q, pc_vars(&h.q->shape)));
    check_narrowing(l, h.q, query->dtype);
    pc_attending a = pc_start_attention(l, &h, places, p->context);
    pc_attend_over_pages(l->plan, a.step, a.shared_head, keys, values, p);
    pc_look_back_from(l, &a, pc_at(l, p->positions, PC_INDEX(a.query)));
    if (bias >= 0)
        add_padded_bias(l, &a, p, bias);
    pc_shape shape = query->shape;
    shape.dims[shape.rank - 1] = pc_mul(h.q->shape.dims[1], h.q->shape.dims[3]);
    pc_output(l, 0, pc_finish_attention(l, &a, query->dtype, &shape));
}

/* ---- PagedAttention ---- */

/* Ascending from 0 to `tokens`, whatever the caller gave. */
static pc_tensor *emit_starts(pc_lower *l, const pc_tensor *given, pc_expr tokens) {
    pc_expr count = given->shape.dims[0], run = pc_var(0, count), other = pc_reduce_var(count), zero = pc_like(run, 0);
    pc_expr earlier = pc_at_if(l, given, PC_INDEX(other), pc_and(pc_lt(zero, other), pc_le(other, run)));
    pc_expr start = pc_min(pc_reduce(PC_MAXIMUM, other, earlier), tokens);
    return pc_emit_map(l, PRECAST_INT64, &given->shape, pc_select(pc_eq(run, pc_addi(count, -1)), tokens, start));
}

/* Fails the run where a token's position has no room, or a page that it reads is not in the cache. */
static pc_expr checked_position(pc_lower *l, const pc_paging *p, pc_expr position, const pc_tensor *cache) {
    const pc_shape *tokens = &p->first_pages->shape;
    pc_expr rows = cache->shape.dims[1], number = pc_reduce_var(p->pages->shape.dims[1]);
    int64_t window = pc_attr_int(l, "local_window_size", -1);
    pc_expr is_read = pc_le(pc_mul(number, rows), position);
    if (window > 0 && window < PC_MAX_DIM)
        is_read = pc_and(is_read, pc_lt(pc_addi(position, 1 - window), pc_mul(pc_addi(number, 1), rows)));
    pc_expr is_there = pc_within(page_of(l->plan, p, pc_vars(tokens).at[0], number), cache->shape.dims[0]);
    pc_expr usable =
        pc_and(pc_reduce(PC_AND, number, pc_or(pc_not(is_read), is_there)), pc_within(position, p->context));
    pc_expr none = pc_int(l->pool, -1),
            checked = pc_position(l, pc_select(usable, position, none), p->context, tokens, false);
    return pc_select(usable, checked, pc_sub(none, checked));
}

static void lower_paged_attention(pc_lower *l) {
    enum { STARTS = 5, PAST_LENGTHS, TABLE, SLOTS = 10, SCALES = 14 };
    pc_refuse_inputs(l, SCALES, SCALES + 1, "a quantised cache");
    pc_refuse_attribute(l, "rotary_offset");
    if (PC_CHOICE(l, "kv_cache_layout", "SEPARATE", "LATENT") || !pc_attr_int(l, "is_causal", 1))
        pc_unsupported(l, "a latent cache, and attention that is not causal, are not supported");
    pc_shape tokens = PC_SHAPE(pc_with_rank(l, pc_float_input(l, 0), 2, 2, "the query")->shape.dims[0]);
    pc_tensor *cache = pc_with_rank(l, pc_float_input(l, KEY_CACHE), 4, 4, "the cache");
    pc_paging p = {.pages = pc_with_rank(l, pc_integer_input(l, TABLE), 2, 2, "the block table")};
    pc_expr runs = p.pages->shape.dims[0], width = p.pages->shape.dims[1], zero = pc_int(l->pool, 0);
    pc_require_that(l, pc_or(pc_eq(tokens.dims[0], zero), pc_lt(zero, runs)), "there are tokens, but no sequences");
    pc_tensor *lengths = pc_with_shape(l, pc_integer_input(l, PAST_LENGTHS), PC_SHAPE(runs), "the past lengths");
    pc_tensor *starts =
        pc_with_shape(l, pc_integer_input(l, STARTS), PC_SHAPE(pc_addi(runs, 1)), "the running lengths");
    p.starts = emit_starts(l, starts, tokens.dims[0]);
    p.context = pc_mul(width, cache->shape.dims[1]);
    if (pc_optional_input(l, SLOTS))
        p.slots = pc_with_shape(l, pc_integer_input(l, SLOTS), tokens, "the slots");

    pc_index token = pc_vars(&tokens);
    pc_expr other = pc_reduce_var(runs);
    pc_expr has_ended = pc_le(pc_at(l, p.starts, PC_INDEX(pc_addi(other, 1))), token.at[0]);
    pc_tensor *owners = pc_emit_map(l, PRECAST_INT64, &tokens, pc_reduce(PC_ADD, other, pc_cast(PC_INT, has_ended)));
    pc_index run = PC_INDEX(pc_clamp(pc_at(l, owners, token), zero, pc_addi(runs, -1)));
    p.first_pages = pc_emit_map(l, PRECAST_INT64, &tokens, pc_mul(run.at[0], width));
    pc_expr position = pc_add(pc_at(l, lengths, run), pc_sub(token.at[0], pc_at(l, p.starts, run)));
    p.positions = pc_emit_map(l, PRECAST_INT64, &tokens, checked_position(l, &p, position, cache));
    lower_paged(l, &(pc_input_places){.cosines = 8, .sink = 11, .gains = 12}, &p, -1);
}

/* ---- A generator's operators ---- */

/* They trust their tables to be in order, but stay inside their tensors whatever those hold. */
static pc_paging generator_paging(pc_lower *l, int first_input) {
    pc_shape tokens = PC_SHAPE(pc_with_rank(l, pc_float_input(l, 0), 2, 4, "the first input")->shape.dims[0]);
    pc_paging p = {.positions = pc_with_shape(l, pc_integer_input(l, first_input), tokens, "the positions")};
    p.first_pages = pc_with_shape(l, pc_integer_input(l, first_input + 1), tokens, "the first pages");
    p.pages = pc_integer_input(l, first_input + 2);
    p.starts = pc_with_rank(l, pc_integer_input(l, first_input + 3), 1, 1, "the starts");
    p.context = pc_int(l->pool, pc_attr_count(l, "context_length", 0));
    p.is_private = p.heads_first = true;
    pc_require_that(l, pc_lt(pc_int(l->pool, 0), p.starts->shape.dims[0]), "the starts are empty");
    return p;
}

/* GroupQueryAttention's inputs, and then the four tables. */
static void lower_generator_attention(pc_lower *l) {
    enum { BIAS = 10, TABLES = 16 };
    pc_paging p = generator_paging(l, TABLES);
    lower_paged(l, &pc_group_query_places, &p, BIAS);
}

/* Stands for the Concat of a past and new rows, [tokens, heads, 1, width]: each token is a row of a batch, and its
 * sequence is padded on the left to the whole context. The pass `pages` keeps that tensor from being made. Rows that
 * are [tokens, 1, hidden] give [tokens, context, hidden]. */
static void lower_generator_concat(pc_lower *l) {
    pc_tensor *given = pc_with_rank(l, pc_float_input(l, 0), 3, 4, "the new rows");
    pc_tensor *rows = given->shape.rank == 3 ? pc_split_heads(l, given, pc_head_count(l, "heads")) : given;
    pc_paging p = generator_paging(l, 2);
    pc_require_equal(l, rows->shape.dims[2], pc_int(l->pool, 1), "the new positions of a token and 1");
    pc_tensor *cache = emit_paged_append(l, 1, pc_emit_swap(l, rows, 0, 2), &p);
    pc_shape shape = rows->shape;
    shape.dims[2] = p.context;
    pc_index i = pc_vars(&shape);
    pc_expr key = pc_add(pc_sub(i.at[2], pc_addi(p.context, -1)), pc_at(l, p.positions, i)), size = rows_of(&p, cache);
    pc_index row = place_in_cache(&p, page_inside(l->plan, &p, cache, i.at[0], pc_div(key, size)), pc_mod(key, size),
                                  i.at[1], i.at[3]);
    pc_tensor *joined = pc_emit_map(l, rows->dtype, &shape, pc_at_if(l, cache, row, pc_le(pc_int(l->pool, 0), key)));
    pc_output(l, 0, given->shape.rank == 3 ? pc_merge_heads(l, joined) : joined);
    pc_output(l, 1, cache);
}

const pc_operator pc_paged_attention_operators[] = {
    {"PagedAttention", lower_paged_attention, 0, PC_MICROSOFT, "Causal only; no quantised or latent cache."},
    {"GeneratorAttention", lower_generator_attention, 0, PC_OWN_DOMAIN, PC_GENERATOR_NOTE},
    {"GeneratorConcat", lower_generator_concat, 0, PC_OWN_DOMAIN, PC_GENERATOR_NOTE},
    {0},
};
