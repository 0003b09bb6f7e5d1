#include "ranges/ranges.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "ir/value.h"

enum { MOST_REQUESTS = 256 };

/* Counts come from files, so their sums saturate. */
static int64_t sum(int64_t a, int64_t b) {
    return a > INT64_MAX - b ? INT64_MAX : a + b;
}

static bool numbers_equal(const pc_numbers *a, const pc_numbers *b) {
    return a->count == b->count && memcmp(a->items, b->items, (size_t)a->count * sizeof a->items[0]) == 0;
}

bool pc_span_holds(const pc_span *span, const pc_numbers *numbers) {
    if (numbers->count != span->min.count)
        return false;
    for (int i = 0; i < numbers->count; i++)
        if (numbers->items[i] < span->min.items[i] || numbers->items[i] > span->max.items[i])
            return false;
    return true;
}

static int64_t bucket_of(int64_t size) {
    return pc_bucket(PC_MIN(PC_MAX(size, 0), PC_MAX_DIM));
}

void pc_histogram_add(pc_arena *arena, pc_histogram *histogram, int64_t size, int64_t seen) {
    int64_t up_to = bucket_of(size);
    int at = 0;
    while (at < histogram->count && histogram->items[at].up_to < up_to)
        at++;
    if (at == histogram->count || histogram->items[at].up_to != up_to) {
        PC_PUSH(arena, *histogram, (pc_bin){0});
        memmove(&histogram->items[at + 1], &histogram->items[at], (size_t)(histogram->count - 1 - at) * sizeof(pc_bin));
        histogram->items[at] = (pc_bin){up_to, 0};
    }
    histogram->items[at].seen = sum(histogram->items[at].seen, seen);
}

static void add_bins(pc_arena *arena, pc_histogram *histogram, const pc_histogram *other) {
    for (int i = 0; i < other->count; i++)
        pc_histogram_add(arena, histogram, other->items[i].up_to, other->items[i].seen);
}

static int64_t seen_near(const pc_histogram *histogram, int64_t size) {
    for (int i = 0; i < histogram->count; i++)
        if (histogram->items[i].up_to == bucket_of(size))
            return histogram->items[i].seen;
    return 0;
}

/* ---- Adding ---- */

/* JSON has one character for every byte that is not UTF-8, so names that differ only in such bytes are one name. */
static pc_hash identity_of(const char *name) {
    pc_hash identity = {0};
    for (const char *end = name + strlen(name); name < end;) {
        uint32_t code;
        name += pc_read_code_point(name, (size_t)(end - name), &code);
        pc_hash_add_int(&identity, code);
    }
    return identity;
}

static int position(const pc_table *index, const char *name) {
    pc_hash identity = identity_of(name);
    const int *found = pc_table_get(index, &identity, sizeof identity);
    return found ? *found : -1;
}

static void set_position(pc_arena *arena, pc_table *index, const char *name, int at) {
    pc_hash identity = identity_of(name);
    index->arena = arena;
    pc_table_put(index, &identity, sizeof identity, pc_copy(arena, &at, sizeof at));
}

pc_tensor_range *pc_ranges_tensor(const pc_ranges *ranges, const char *name) {
    int at = ranges ? position(&ranges->tensor_index, name) : -1;
    return at < 0 ? NULL : &ranges->tensors.items[at];
}

static pc_count_range *find_count(const pc_ranges *ranges, const char *name) {
    int at = ranges ? position(&ranges->count_index, name) : -1;
    return at < 0 ? NULL : &ranges->counts.items[at];
}

/* False if the lengths differ. */
static bool widen(pc_span *span, const pc_span *other) {
    if (!span->known)
        *span = *other;
    if (!other->known || span->min.count != other->min.count)
        return !other->known;
    for (int i = 0; i < span->min.count; i++) {
        span->min.items[i] = PC_MIN(span->min.items[i], other->min.items[i]);
        span->max.items[i] = PC_MAX(span->max.items[i], other->max.items[i]);
    }
    return true;
}

static bool is_one_element(const pc_span *span) {
    return span->known && span->min.count == 1 && span->min.items[0] == 1 && span->max.items[0] == 1;
}

pc_tensor_range *pc_ranges_add_tensor(pc_arena *arena, pc_ranges *ranges, const pc_tensor_range *tensor) {
    pc_tensor_range *range = pc_ranges_tensor(ranges, tensor->name);
    if (!range) {
        PC_PUSH(arena, ranges->tensors, (pc_tensor_range){.name = tensor->name, .place = tensor->place});
        set_position(arena, &ranges->tensor_index, tensor->name, ranges->tensors.count - 1);
        range = &ranges->tensors.items[ranges->tensors.count - 1];
    }
    /* Paddle writes a scalar as [1]. */
    bool scalars = range->shape.known && tensor->shape.known && range->shape.min.count + tensor->shape.min.count == 1 &&
                   (is_one_element(&range->shape) || is_one_element(&tensor->shape));
    if (scalars) {
        range->shape = (pc_span){.known = true};
    } else if (!widen(&range->shape, &tensor->shape)) {
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s%s'%s' has the shape %s here, but rank %d before",
                tensor->place ? tensor->place : "", tensor->place ? ": " : "", tensor->name,
                pc_format_shape(tensor->shape.opt.count, tensor->shape.opt.items).text, range->shape.min.count);
    }
    /* Lists of values of another length say nothing about these. */
    widen(&range->values, &tensor->values);
    for (int axis = 0; axis < range->shape.min.count; axis++)
        add_bins(arena, &range->axes[axis], &tensor->axes[axis]);
    range->repeated |= tensor->repeated;
    return range;
}

void pc_ranges_add_count(pc_arena *arena, pc_ranges *ranges, const pc_count_range *count) {
    pc_count_range *range = find_count(ranges, count->name);
    if (!range) {
        PC_PUSH(arena, ranges->counts, (pc_count_range){count->name, count->min, count->opt, count->max});
        set_position(arena, &ranges->count_index, count->name, ranges->counts.count - 1);
        range = &ranges->counts.items[ranges->counts.count - 1];
    }
    range->min = PC_MIN(range->min, count->min);
    range->max = PC_MAX(range->max, count->max);
    add_bins(arena, &range->histogram, &count->histogram);
    int64_t most = 0;
    for (int i = 0; i < range->histogram.count; i++) {
        pc_bin bin = range->histogram.items[i];
        if (bin.seen >= most)
            range->opt = PC_MIN(PC_MAX(bin.up_to, range->min), range->max);
        most = PC_MAX(most, bin.seen);
    }
}

/* ---- Requests ---- */

typedef struct ranked_request {
    pc_request request;
    double typical; /* how busy its buckets are, which ranks requests that are equally frequent */
    pc_hash identity;
} ranked_request;

static void hash_numbers(pc_hash *hash, const pc_numbers *numbers) {
    pc_hash_add(hash, numbers->items, (size_t)numbers->count * sizeof numbers->items[0]);
}

static ranked_request rank_request(const pc_ranges *ranges, const pc_request *request) {
    ranked_request ranked = {*request};
    for (int i = 0; i < request->inputs.count; i++) {
        const pc_request_input *input = &request->inputs.items[i];
        pc_hash own = identity_of(input->name);
        hash_numbers(&own, &input->shape);
        hash_numbers(&own, &input->values);
        /* A sum, since a tool may have sorted the names in a file. */
        ranked.identity.low += own.low;
        ranked.identity.high += own.high;
        const pc_tensor_range *range = pc_ranges_tensor(ranges, input->name);
        for (int axis = 0; range && axis < input->shape.count; axis++)
            ranked.typical += (double)seen_near(&range->axes[axis], input->shape.items[axis]);
    }
    return ranked;
}

static int compare_requests(const void *first, const void *second) {
    const ranked_request *a = first;
    const ranked_request *b = second;
    if (a->request.seen != b->request.seen)
        return a->request.seen > b->request.seen ? -1 : 1;
    if (a->typical != b->typical)
        return a->typical > b->typical ? -1 : 1;
    return memcmp(&a->identity, &b->identity, sizeof a->identity);
}

static void merge_requests(pc_arena *arena, pc_ranges *ranges, const pc_ranges *other) {
    int total = ranges->requests.count + other->requests.count;
    ranked_request *all = PC_ARRAY(arena, ranked_request, total);
    pc_table known = {.arena = arena};
    int count = 0;
    for (int i = 0; i < total; i++) {
        int own = ranges->requests.count;
        all[count] = rank_request(ranges, i < own ? &ranges->requests.items[i] : &other->requests.items[i - own]);
        ranked_request *same = pc_table_get(&known, &all[count].identity, sizeof(pc_hash));
        if (same) {
            same->request.seen = sum(same->request.seen, all[count].request.seen);
        } else {
            pc_table_put(&known, &all[count].identity, sizeof(pc_hash), &all[count]);
            count++;
        }
    }
    qsort(all, (size_t)count, sizeof *all, compare_requests);
    ranges->requests.count = 0;
    for (int i = 0; i < PC_MIN(count, MOST_REQUESTS); i++)
        PC_PUSH(arena, ranges->requests, all[i].request);
}

/* Backwards, so that each tensor ends with its shape in the most frequent request that has it. */
static void choose_opts(pc_ranges *ranges) {
    for (int i = ranges->requests.count - 1; i >= 0; i--) {
        const pc_request *request = &ranges->requests.items[i];
        for (int j = 0; j < request->inputs.count; j++) {
            const pc_request_input *input = &request->inputs.items[j];
            pc_tensor_range *range = pc_ranges_tensor(ranges, input->name);
            if (range && range->shape.known && pc_span_holds(&range->shape, &input->shape))
                range->shape.opt = input->shape;
            if (range && range->values.known && pc_span_holds(&range->values, &input->values))
                range->values.opt = input->values;
        }
    }
}

void pc_ranges_merge(pc_arena *arena, pc_ranges *ranges, const pc_ranges *other) {
    ranges->runs = sum(ranges->runs, other->runs);
    for (int i = 0; i < other->tensors.count; i++)
        pc_ranges_add_tensor(arena, ranges, &other->tensors.items[i]);
    for (int i = 0; i < other->counts.count; i++)
        pc_ranges_add_count(arena, ranges, &other->counts.items[i]);
    merge_requests(arena, ranges, other);
    if (ranges->runs)
        choose_opts(ranges);
}

static bool span_covers(const pc_span *outer, const pc_span *inner, bool typed) {
    return !inner->known || (outer->known && pc_span_holds(outer, &inner->min) && pc_span_holds(outer, &inner->max) &&
                             (!typed || numbers_equal(&outer->opt, &inner->opt)));
}

bool pc_ranges_cover(const pc_ranges *outer, const pc_ranges *inner) {
    for (int i = 0; inner && i < inner->tensors.count; i++) {
        const pc_tensor_range *wanted = &inner->tensors.items[i];
        const pc_tensor_range *held = pc_ranges_tensor(outer, wanted->name);
        if (!held || !span_covers(&held->shape, &wanted->shape, !inner->runs) ||
            !span_covers(&held->values, &wanted->values, !inner->runs))
            return false;
    }
    return true;
}

/* ---- For a build ---- */

/* Where the ranges hold a symbol: at an axis of an input, at one of its values, or as a count. */
typedef struct symbol_source {
    const pc_tensor_range *tensor;
    bool is_value;
    int at;
    pc_count_range range;
} symbol_source;

static bool find_in_input(const pc_ranges *ranges, const pc_tensor *input, bool is_value, int at,
                          symbol_source *source) {
    const pc_tensor_range *tensor = input->name ? pc_ranges_tensor(ranges, input->name) : NULL;
    if (!tensor)
        return false;
    const pc_span *span = is_value ? &tensor->values : &tensor->shape;
    if (!span->known || at >= span->min.count)
        return false;
    *source = (symbol_source){
        tensor, is_value, at, {tensor->name, span->min.items[at], span->opt.items[at], span->max.items[at]}};
    return true;
}

static bool find_in_values(const pc_ranges *ranges, const pc_plan *plan, pc_expr symbol, symbol_source *source) {
    for (int i = 0; i < plan->main.steps.count; i++) {
        const pc_step *step = plan->main.steps.items[i];
        for (int j = 0; step->kind == PC_STEP_FETCH && j < step->symbols.count; j++)
            if (step->symbols.items[j] == symbol && step->inputs.items[j]->storage == PC_INPUT)
                return find_in_input(ranges, step->inputs.items[j], true, step->fetch.offsets.items[j], source);
    }
    return false;
}

static bool find_source(const pc_ranges *ranges, const pc_plan *plan, int symbol, symbol_source *source) {
    const pc_symbol_info *info = &plan->symbols.items[symbol];
    if (!ranges || info->expr->type != PC_INT)
        return false;
    if (info->input >= 0)
        return find_in_input(ranges, plan->inputs.items[info->input], false, info->axis, source);
    if (find_in_values(ranges, plan, info->expr, source))
        return true;
    const pc_count_range *count = info->name ? find_count(ranges, info->name) : NULL;
    if (count)
        *source = (symbol_source){.range = *count};
    return count != NULL;
}

bool pc_ranges_of_symbol(const pc_ranges *ranges, const pc_plan *plan, int symbol, pc_count_range *range) {
    symbol_source source;
    if (!find_source(ranges, plan, symbol, &source))
        return false;
    *range = source.range;
    return true;
}

typedef struct sampler {
    pc_arena *arena;
    int count; /* of symbols */
    symbol_source *sources;
    bool *known;
    pc_range_points points;
} sampler;

typedef enum corner { AT_MIN, AT_OPT, AT_MAX } corner;

static pc_scalar *at_corner(const sampler *s, corner where) {
    pc_scalar *symbols = PC_ARRAY(s->arena, pc_scalar, s->count);
    for (int i = 0; i < s->count; i++) {
        const pc_count_range *range = &s->sources[i].range;
        symbols[i].i = (int64_t[]){range->min, range->opt, range->max}[where];
    }
    return symbols;
}

static pc_scalar *at_request(const sampler *s, const pc_request *request) {
    pc_scalar *symbols = at_corner(s, AT_OPT);
    for (int i = 0; i < s->count; i++) {
        const symbol_source *source = &s->sources[i];
        for (int j = 0; source->tensor && j < request->inputs.count; j++) {
            const pc_request_input *input = &request->inputs.items[j];
            const pc_numbers *numbers = source->is_value ? &input->values : &input->shape;
            if (source->at < numbers->count && strcmp(input->name, source->tensor->name) == 0)
                symbols[i].i = numbers->items[source->at];
        }
    }
    return symbols;
}

/* A point that is already there, or with `coarse` one in the same buckets, takes the weight. */
static void add_point(sampler *s, pc_scalar *symbols, double weight, bool coarse) {
    for (int i = 0; i < s->points.count; i++) {
        const pc_scalar *other = s->points.items[i].symbols;
        int same = 0;
        while (same < s->count &&
               (other[same].i == symbols[same].i || (coarse && bucket_of(other[same].i) == bucket_of(symbols[same].i))))
            same++;
        if (same == s->count) {
            s->points.items[i].weight += weight;
            return;
        }
    }
    PC_PUSH(s->arena, s->points, (pc_range_point){weight, symbols, s->known});
}

static void sort_points(pc_range_points *points) {
    for (int i = 1; i < points->count; i++) {
        pc_range_point moving = points->items[i];
        int at = i;
        for (; at > 0 && points->items[at - 1].weight < moving.weight; at--)
            points->items[at] = points->items[at - 1];
        points->items[at] = moving;
    }
}

static void normalize_weights(pc_range_points *points) {
    double total = 0;
    for (int i = 0; i < points->count; i++)
        total += points->items[i].weight;
    for (int i = 0; i < points->count; i++)
        points->items[i].weight /= total;
}

pc_range_points pc_ranges_points(pc_arena *arena, const pc_ranges *ranges, const pc_plan *plan, int limit) {
    sampler s = {arena, plan->symbols.count, PC_ARRAY(arena, symbol_source, plan->symbols.count),
                 PC_ARRAY(arena, bool, plan->symbols.count)};
    bool any = false;
    for (int i = 0; i < s.count; i++) {
        s.known[i] = find_source(ranges, plan, i, &s.sources[i]);
        any |= s.known[i];
    }
    if (!any || limit < 1)
        return s.points;
    int room = PC_MAX(limit - 2, 1);
    for (int i = 0; i < ranges->requests.count; i++) {
        const pc_request *request = &ranges->requests.items[i];
        add_point(&s, at_request(&s, request), (double)PC_MAX(request->seen, 1), ranges->requests.count > room);
    }
    if (!s.points.count)
        add_point(&s, at_corner(&s, AT_OPT), 1, false);
    sort_points(&s.points);
    s.points.count = PC_MIN(s.points.count, room);
    double light = s.points.items[s.points.count - 1].weight / 4;
    add_point(&s, at_corner(&s, AT_MAX), light, false);
    add_point(&s, at_corner(&s, AT_MIN), light / 2, false);
    sort_points(&s.points);
    s.points.count = PC_MIN(s.points.count, limit);
    normalize_weights(&s.points);
    return s.points;
}
