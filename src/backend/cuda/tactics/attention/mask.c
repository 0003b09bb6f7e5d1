/* Reads an attention step's score as a range of keys and a bias. */
#include <float.h>
#include <math.h>

#include "backend/cuda/tactics/attention/attention.h"
#include "ir/key_range.h"

enum { MAX_DEPTH = 12, MAX_VALUES = 16 };

static bool is_rounding(pc_expr x) {
    return x->op == PC_NARROW && pc_is_half((precast_dtype)x->value.i);
}

/* ---- The bias ---- */

/* scale * ACC + bias, without ACC where `kept` is false. */
typedef struct affine {
    double scale;
    pc_expr bias, kept;
} affine;

static bool find_affine(pc_expr x, affine *form, int depth) {
    bool is_acc = x->op == PC_ACC;
    *form = (affine){is_acc, is_acc ? pc_like(x, 0) : x, pc_bool(x->pool, is_acc)};
    if (is_acc || !(x->flags & PC_HAS_ACC))
        return true;
    affine a, b;
    if (!depth || x->type != PC_F32 || !find_affine(x->args[x->count - 1], &b, depth - 1))
        return false;
    if (is_rounding(x)) {
        *form = b;
        return true;
    }
    if (x->count < 2 || !find_affine(x->args[x->count - 2], &a, depth - 1) || (a.scale != 0 && b.scale != 0))
        return false;
    if (x->op == PC_ADD || x->op == PC_SUB)
        *form = (affine){x->op == PC_ADD ? a.scale + b.scale : a.scale - b.scale, pc_binary(x->op, a.bias, b.bias),
                         pc_or(a.kept, b.kept)};
    else if ((x->op == PC_MUL || x->op == PC_DIV) && pc_is_const(x->args[1]))
        *form = (affine){x->op == PC_MUL ? a.scale * b.bias->value.f : a.scale / b.bias->value.f,
                         pc_binary(x->op, a.bias, b.bias), a.kept};
    else if (x->op == PC_SELECT && !(x->args[0]->flags & PC_HAS_ACC))
        *form =
            (affine){a.scale + b.scale, pc_select(x->args[0], a.bias, b.bias), pc_select(x->args[0], a.kept, b.kept)};
    else
        return false;
    return form->scale != 0;
}

pc_mask pc_read_mask(const pc_attention *attention) {
    pc_expr zero = pc_int(attention->keys->pool, 0), keys = attention->keys;
    pc_key_range range = {attention->first_key ? pc_max(attention->first_key, zero) : zero,
                          attention->end_key ? pc_min(attention->end_key, keys) : keys};
    pc_mask mask = {.has_keys = pc_lt(range.first, range.end), .kind = PC_ANY_SCORE, .scale = 1};
    mask.score = pc_take_key_range(&range, attention->score);
    mask.first = pc_min(range.first, keys);
    mask.end = pc_max(range.end, zero);
    affine form;
    if (!find_affine(mask.score, &form, MAX_DEPTH) || !(form.scale > 1e-6 && form.scale < 1e6))
        return mask;
    mask.scale = form.scale;
    mask.bias = form.bias;
    mask.slope = pc_cast(PC_F32, form.kept);
    bool plain = pc_is_const(form.bias) && form.bias->value.f == 0 && pc_is_const(form.kept);
    bool by_query = pc_uses_var(form.bias, PC_VAR_QUERY) || pc_uses_var(form.kept, PC_VAR_QUERY);
    mask.kind = plain ? PC_NO_BIAS : by_query ? PC_BIAS_BY_PAIR : PC_BIAS_BY_KEY;
    return mask;
}

/* ---- Questions ---- */

bool pc_is_ranged(const pc_flash *f) {
    return !pc_is_int(f->mask.first, 0) || f->mask.end != f->step->attention.keys;
}

pc_expr pc_likely_keys(const pc_flash *f) {
    const pc_attention *a = &f->step->attention;
    return a->page ? pc_min(a->keys, pc_int(a->keys->pool, 1024)) : a->keys;
}

static pc_expr as_in_trials(void *user, pc_expr x) {
    (void)user;
    if (x->op == PC_VAR)
        return pc_addi(pc_extent(x), -1);
    return x->op == PC_LOAD ? pc_like(x, 1) : x;
}

/* It goes by the last query. Tables of ones give pages no query at all. */
pc_expr pc_idles_in_trials(const pc_flash *f) {
    const pc_attention *a = &f->step->attention;
    pc_expr seen = pc_sub(f->mask.end, f->mask.first);
    if (a->page || !(seen->flags & PC_HAS_TENSOR))
        return pc_bool(seen->pool, a->page != NULL);
    seen = pc_rewrite(seen, PC_HAS_TENSOR, PC_VAR_BIT(PC_STEP_VARS) - 1, as_in_trials, NULL);
    const pc_expr usual = pc_min(f->step->domain.dims[PC_VAR_QUERY], a->keys);
    return pc_is_host(seen) ? pc_lt(pc_muli(seen, 2), usual) : pc_bool(seen->pool, true);
}

/* It goes by the tile in the middle. */
pc_expr pc_share_in_range(const pc_flash *f, int tile_queries) {
    pc_expr queries = f->step->domain.dims[PC_VAR_QUERY], keys = f->step->attention.keys, one = pc_int(keys->pool, 1);
    pc_expr middle = pc_divi(queries, 2);
    pc_expr first = pc_substitute_var(f->mask.first, PC_VAR_QUERY, middle);
    pc_expr end = pc_substitute_var(f->mask.end, PC_VAR_QUERY, middle);
    pc_expr seen = pc_sub(pc_is_host(end) ? end : keys, pc_is_host(first) ? first : pc_int(keys->pool, 0));
    seen = pc_min(pc_addi(pc_max(seen, one), tile_queries / 2), keys);
    return pc_div(pc_real(seen, 1), pc_real(pc_max(keys, one), 1));
}

typedef struct values {
    int count;
    double items[MAX_VALUES];
} values;

/* Adds all that `x` may be. False if that is not a few numbers. */
static bool list_values(pc_expr x, values *list, int depth) {
    if (!depth || list->count + 2 > MAX_VALUES)
        return false;
    if (pc_is_const(x)) {
        list->items[list->count++] = x->value.f;
        return true;
    }
    if (x->op == PC_CAST && x->args[0]->type == PC_BOOL)
        return list_values(pc_like(x, 0), list, depth) && list_values(pc_like(x, 1), list, depth);
    if (x->op == PC_SELECT)
        return list_values(x->args[1], list, depth - 1) && list_values(x->args[2], list, depth - 1);
    values a = {0}, b = {x->count == 1};
    if ((!is_rounding(x) && x->op != PC_ADD && x->op != PC_SUB && x->op != PC_MUL) ||
        !list_values(x->args[0], &a, depth - 1) || (x->count == 2 && !list_values(x->args[1], &b, depth - 1)) ||
        list->count + a.count * b.count > MAX_VALUES)
        return false;
    for (int i = 0; i < a.count * b.count; i++)
        list->items[list->count++] =
            pc_apply(x, (pc_scalar[]){{.f = a.items[i / b.count]}, {.f = b.items[i % b.count]}}).f;
    return true;
}

bool pc_may_differ_by(const pc_mask *mask, double least, double most) {
    values list = {0};
    if (!list_values(mask->bias, &list, MAX_DEPTH))
        return true;
    for (int i = 0; i < list.count * list.count; i++) {
        double gap = fmin(list.items[i / list.count] - list.items[i % list.count], 1e300);
        if (gap > least && gap < most && list.items[i / list.count] != -INFINITY)
            return true;
    }
    return false;
}

double pc_sure_bound(const pc_flash *f) {
    const double greatest_half = 65504;
    return f->mask.scale *
           (f->q.tensor->dtype == PRECAST_FLOAT16 ? 1.01 * f->features * greatest_half * greatest_half : FLT_MAX);
}

static bool is_early(const pc_plan *plan, pc_expr x) {
    pc_exprs loads = pc_collect((pc_exprs){.items = &x, .count = 1}, PC_LOAD);
    for (int i = 0; i < loads.count; i++)
        if (!pc_is_settled(pc_tensor_of(plan, loads.items[i])))
            return false;
    return !(x->flags & PC_HAS_CHECK);
}

bool pc_has_early_ranges(const pc_flash *f) {
    const pc_attention *a = &f->step->attention;
    const pc_plan *plan = f->offer->plan;
    return is_early(plan, f->mask.first) && is_early(plan, f->mask.end) &&
           (!a->page || (is_early(plan, a->page) && is_early(plan, a->run_start)));
}

bool pc_has_early_biases(const pc_flash *f) {
    return f->mask.kind == PC_BIAS_BY_KEY && is_early(f->offer->plan, pc_add(f->mask.bias, f->mask.slope));
}

/* ---- Writing ---- */

static void write_float(pc_writer *w, const char *name, double value) {
    pc_write_define(w, name, (int64_t)pc_scalar_to_bits(PRECAST_FLOAT32, (pc_scalar){.f = value}));
}

static void write_cache(const pc_flash *f, pc_writer *w) {
    const pc_attention *a = &f->step->attention;
    pc_write_define(w, "SINK", a->sink != NULL);
    pc_write_define(w, "PAGED", a->page != NULL);
    if (a->sink)
        pc_write_values(w, &(pc_signature){"sink", {PC_VAR_HEAD}, 1}, a->sink, false);
    if (!a->page)
        return;
    pc_expr start = pc_min(pc_max(a->run_start, pc_int(w->pool, 0)), f->step->domain.dims[PC_VAR_QUERY]);
    pc_write_define(w, "PAGE_SIZE", a->page_size);
    pc_write_dim(w, "runs", a->runs);
    pc_write_index(w, &(pc_signature){"run_start", {PC_VAR_RUN}, 1}, start);
    pc_write_index(w, &(pc_signature){"page", {PC_VAR_QUERY, PC_VAR_PAGE}, 2}, a->page);
}

void pc_write_mask(const pc_flash *f, pc_writer *w) {
    const pc_mask *mask = &f->mask;
    pc_write_define(w, "MASK", mask->kind);
    write_float(w, "SCALE_BITS", mask->scale);
    write_float(w, "SURE_BOUND_BITS", pc_sure_bound(f));
    pc_write_define(w, "BIAS_REPLACES", mask->slope && !pc_is_const(mask->slope));
    pc_write_define(w, "ZERO_EMPTY_ROWS", f->step->attention.zero_empty_rows);
    pc_write_define(w, "ZERO_NAN_ROWS", f->step->attention.zero_nan_rows);
    pc_write_define(w, "RANGED", pc_is_ranged(f));
    pc_write_define(w, "WINDOWED", !pc_is_int(mask->first, 0));
    pc_write_define(w, "GUARDED", f->step->attention.first_key != NULL);
    pc_write_index(w, &(pc_signature){"has_keys", {PC_VAR_BATCH, PC_VAR_QUERY}, 2}, pc_cast(PC_INT, mask->has_keys));
    write_cache(f, w);
    if (!pc_is_ranged(f))
        return;
    pc_signature signature = {"first_key", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY}, 3};
    pc_write_index(w, &signature, mask->first);
    signature.name = "end_key";
    pc_write_index(w, &signature, mask->end);
}

void pc_write_biases(const pc_flash *f, pc_writer *w, pc_signature signature) {
    signature.name = "bias";
    pc_write_values(w, &signature, f->mask.bias, false);
    signature.name = "slope";
    pc_write_values(w, &signature, f->mask.slope, false);
}

void pc_write_score(const pc_flash *f, pc_writer *w) {
    int width = f->score_width;
    pc_write_mask(f, w);
    pc_write_define(w, "SCORE_WIDTH", width);
    /* A window's tiles may start anywhere. */
    bool aligned = width > 1 && pc_is_int(f->mask.first, 0);
    pc_write_define(w, "KEY_RUN", aligned ? pc_width_dividing(64, f->step->attention.keys) : 1);
    if (f->mask.kind == PC_BIAS_BY_KEY)
        pc_write_biases(f, w, (pc_signature){NULL, {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_KEY}, 3, PC_VAR_KEY, 1});
    else if (f->mask.kind != PC_NO_BIAS)
        pc_write_values(
            w, &(pc_signature){"score", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_KEY}, 4, PC_VAR_KEY, width},
            pc_with_cheap_rounding(f->mask.score), true);
}
