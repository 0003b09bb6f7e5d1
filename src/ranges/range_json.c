/* Precast's own range file. docs/formats.md specifies it. */
#include <math.h>
#include <string.h>

#include "ranges/range_text.h"

#define FORMAT_NAME "precast-ranges"
enum { FORMAT_VERSION = 1 };
static const precast_code BAD = PRECAST_INVALID_ARGUMENT;

/* ---- Writing ---- */

static json_t *numbers_json(pc_arena *arena, const pc_numbers *numbers) {
    return pc_json_integers(arena, numbers->items, numbers->count);
}

static void set_span(pc_arena *arena, json_t *object, const char *key, const pc_span *span) {
    if (span->known)
        pc_json_set(object, key,
                    pc_json(arena, "{sOsOsO}", "min", numbers_json(arena, &span->min), "opt",
                            numbers_json(arena, &span->opt), "max", numbers_json(arena, &span->max)));
}

static json_t *histogram_json(pc_arena *arena, const pc_histogram *histogram) {
    json_t *up_to = pc_json(arena, "[]");
    json_t *seen = pc_json(arena, "[]");
    for (int i = 0; i < histogram->count; i++) {
        pc_json_append(up_to, pc_json(arena, "I", (json_int_t)histogram->items[i].up_to));
        pc_json_append(seen, pc_json(arena, "I", (json_int_t)histogram->items[i].seen));
    }
    return pc_json(arena, "{sOsO}", "up_to", up_to, "seen", seen);
}

static json_t *tensor_json(pc_arena *arena, const pc_tensor_range *range) {
    json_t *object = pc_json(arena, "{sO}", "name", pc_json_text(arena, range->name));
    set_span(arena, object, "shape", &range->shape);
    set_span(arena, object, "values", &range->values);
    if (range->shape.min.count && range->axes[0].count) {
        json_t *histograms = pc_json(arena, "[]");
        for (int axis = 0; axis < range->shape.min.count; axis++)
            pc_json_append(histograms, histogram_json(arena, &range->axes[axis]));
        pc_json_set(object, "histograms", histograms);
    }
    return object;
}

static json_t *count_json(pc_arena *arena, const pc_count_range *count) {
    return pc_json(arena, "{sOsIsIsIsO}", "name", pc_json_text(arena, count->name), "min", (json_int_t)count->min,
                   "opt", (json_int_t)count->opt, "max", (json_int_t)count->max, "histogram",
                   histogram_json(arena, &count->histogram));
}

static json_t *request_json(pc_arena *arena, const pc_request *request) {
    json_t *shapes = pc_json(arena, "{}");
    json_t *values = pc_json(arena, "{}");
    for (int i = 0; i < request->inputs.count; i++) {
        const pc_request_input *input = &request->inputs.items[i];
        const char *name = json_string_value(pc_json_text(arena, input->name));
        pc_json_set(shapes, name, numbers_json(arena, &input->shape));
        if (input->values.count)
            pc_json_set(values, name, numbers_json(arena, &input->values));
    }
    json_t *object = pc_json(arena, "{sIsO}", "seen", (json_int_t)request->seen, "shapes", shapes);
    if (json_object_size(values))
        pc_json_set(object, "values", values);
    return object;
}

json_t *pc_ranges_to_json(pc_arena *arena, const pc_ranges *ranges) {
    json_t *tensors = pc_json(arena, "[]");
    json_t *counts = pc_json(arena, "[]");
    json_t *requests = pc_json(arena, "[]");
    for (int i = 0; i < ranges->tensors.count; i++)
        pc_json_append(tensors, tensor_json(arena, &ranges->tensors.items[i]));
    for (int i = 0; i < ranges->counts.count; i++)
        pc_json_append(counts, count_json(arena, &ranges->counts.items[i]));
    for (int i = 0; i < ranges->requests.count; i++)
        pc_json_append(requests, request_json(arena, &ranges->requests.items[i]));
    return pc_json(arena, "{sssisIsOsOsO}", "format", FORMAT_NAME, "version", FORMAT_VERSION, "runs",
                   (json_int_t)ranges->runs, "tensors", tensors, "counts", counts, "requests", requests);
}

/* ---- Reading. Members that this release does not know are ignored ---- */

static int64_t read_integer(const json_t *value, const char *place, int64_t low, int64_t high) {
    /* Some tools write 2 as 2.0. */
    double real = json_real_value(value);
    bool whole = json_is_real(value) && fabs(real) <= 0x1p53 && real == floor(real);
    if (!json_is_integer(value) && !whole)
        pc_fail(BAD, "%s: expected a whole number", place);
    int64_t number = whole ? (int64_t)real : json_integer_value(value);
    if (number < low || number > high)
        pc_fail(BAD, "%s: %lld is not from %lld to %lld", place, (long long)number, (long long)low, (long long)high);
    return number;
}

static pc_numbers read_numbers(const json_t *list, const char *place, bool are_sizes) {
    if (!json_is_array(list) || json_array_size(list) > PRECAST_MAX_RANK)
        pc_fail(BAD, "%s: expected a list of at most %d numbers", place, PRECAST_MAX_RANK);
    pc_numbers numbers = {(int)json_array_size(list)};
    for (int i = 0; i < numbers.count; i++)
        numbers.items[i] = read_integer(json_array_get(list, (size_t)i), place, are_sizes ? 0 : INT64_MIN,
                                        are_sizes ? PC_MAX_DIM : INT64_MAX);
    return numbers;
}

static pc_span read_span(pc_arena *arena, const json_t *tensor, const pc_tensor_range *range, bool are_sizes) {
    static const char *const keys[3] = {"min", "opt", "max"};
    const char *member = are_sizes ? "shape" : "values";
    const json_t *object = json_object_get(tensor, member);
    pc_numbers numbers[3];
    const pc_numbers *given[3] = {0};
    for (int i = 0; i < 3; i++) {
        const json_t *list = json_object_get(object, keys[i]);
        if (!list)
            continue;
        numbers[i] = read_numbers(list, pc_format(arena, "%s.%s.%s", range->place, member, keys[i]), are_sizes);
        given[i] = &numbers[i];
    }
    pc_span span = pc_make_span(given, range->place, range->name, are_sizes ? "shape" : "value");
    if (object && !span.known)
        pc_fail(BAD, "%s.%s: expected an object with min, opt and max", range->place, member);
    return span;
}

static pc_histogram read_histogram(pc_arena *arena, const json_t *object, const char *place) {
    pc_histogram histogram = {0};
    const json_t *up_to = json_object_get(object, "up_to");
    const json_t *seen = json_object_get(object, "seen");
    for (size_t i = 0; i < json_array_size(up_to); i++)
        pc_histogram_add(arena, &histogram, read_integer(json_array_get(up_to, i), place, 0, INT64_MAX),
                         read_integer(json_array_get(seen, i), place, 0, INT64_MAX));
    return histogram;
}

static const char *read_name(pc_arena *arena, const json_t *object, const char *place) {
    const char *name = json_string_value(json_object_get(object, "name"));
    if (!name)
        pc_fail(BAD, "%s: expected an object with a name", place);
    return pc_format(arena, "%s", name);
}

static void read_tensor(pc_arena *arena, pc_ranges *ranges, const json_t *object, const char *place) {
    pc_tensor_range range = {.name = read_name(arena, object, place), .place = place};
    if (!*range.name)
        pc_fail(BAD, "%s: the name is empty", place);
    range.shape = read_span(arena, object, &range, true);
    range.values = read_span(arena, object, &range, false);
    const json_t *histograms = json_object_get(object, "histograms");
    for (int axis = 0; axis < range.shape.min.count; axis++)
        range.axes[axis] = read_histogram(arena, json_array_get(histograms, (size_t)axis), place);
    pc_ranges_add_tensor(arena, ranges, &range);
}

static void read_count(pc_arena *arena, pc_ranges *ranges, const json_t *object, const char *place) {
    pc_count_range count = {.name = read_name(arena, object, place)};
    count.min = read_integer(json_object_get(object, "min"), place, INT64_MIN, INT64_MAX);
    count.max = read_integer(json_object_get(object, "max"), place, count.min, INT64_MAX);
    count.opt = read_integer(json_object_get(object, "opt"), place, count.min, count.max);
    count.histogram = read_histogram(arena, json_object_get(object, "histogram"), place);
    pc_ranges_add_count(arena, ranges, &count);
}

static void read_request(pc_arena *arena, pc_ranges *ranges, const json_t *object, const char *place) {
    pc_request request = {.seen = read_integer(json_object_get(object, "seen"), place, 1, INT64_MAX)};
    const char *name = NULL;
    json_t *shape = NULL;
    json_object_foreach(json_object_get(object, "shapes"), name, shape) {
        pc_request_input input = {pc_format(arena, "%s", name), read_numbers(shape, place, true)};
        const json_t *values = json_object_get(json_object_get(object, "values"), name);
        if (values)
            input.values = read_numbers(values, place, false);
        PC_PUSH(arena, request.inputs, input);
    }
    PC_PUSH(arena, ranges->requests, request);
}

typedef void item_reader(pc_arena *arena, pc_ranges *ranges, const json_t *object, const char *place);

static void read_list(pc_arena *arena, pc_ranges *ranges, const json_t *json, const char *key, item_reader *read) {
    const json_t *list = json_object_get(json, key) ? pc_json_need(json, key, JSON_ARRAY, BAD) : NULL;
    for (size_t i = 0; i < json_array_size(list); i++)
        read(arena, ranges, json_array_get(list, i), pc_format(arena, "%s[%zu]", key, i));
}

pc_ranges *pc_ranges_from_json(pc_arena *arena, const json_t *json) {
    if (strcmp(pc_json_string(json, "format"), FORMAT_NAME) != 0)
        pc_fail(BAD, "it is JSON, but its \"format\" is not \"" FORMAT_NAME "\"");
    int64_t version = read_integer(json_object_get(json, "version"), "version", 1, INT64_MAX);
    if (version > FORMAT_VERSION)
        pc_fail(PRECAST_UNSUPPORTED, "it has version %lld, and Precast " PRECAST_VERSION " reads version %d: upgrade",
                (long long)version, FORMAT_VERSION);
    pc_ranges *ranges = PC_NEW(arena, pc_ranges);
    if (json_object_get(json, "runs"))
        ranges->runs = read_integer(json_object_get(json, "runs"), "runs", 0, INT64_MAX);
    read_list(arena, ranges, json, "tensors", read_tensor);
    read_list(arena, ranges, json, "counts", read_count);
    read_list(arena, ranges, json, "requests", read_request);
    return ranges;
}
