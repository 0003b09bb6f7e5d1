/* Ranges for people to read. */
#include <string.h>

#include "ir/value.h"
#include "ranges/range_text.h"

enum { BAR_WIDTH = 40, SHOWN_REQUESTS = 8 };

/* Names come from models, and must not drive a terminal. */
static void print_name(pc_text *text, const char *name) {
    for (const unsigned char *at = (const unsigned char *)name; *at; at++)
        pc_print(text, *at < ' ' || *at == 0x7f ? "\\x%02x" : "%c", *at);
}

static void print_histogram(pc_text *text, const pc_histogram *histogram) {
    int64_t most = 1;
    for (int i = 0; i < histogram->count; i++)
        most = PC_MAX(most, histogram->items[i].seen);
    for (int i = 0; i < histogram->count; i++) {
        pc_bin bin = histogram->items[i];
        pc_print(text, "    up to %-8lld %10lld ", (long long)bin.up_to, (long long)bin.seen);
        for (int column = 0; column < (double)BAR_WIDTH * (double)bin.seen / (double)most; column++)
            pc_print(text, "#");
        pc_print(text, "\n");
    }
}

static const char *format_values(pc_arena *arena, const pc_numbers *values) {
    return pc_format(arena, "%s", pc_format_shape(values->count, values->items).text);
}

static void print_span(pc_text *text, const char *label, const pc_span *span,
                       const char *(*format)(pc_arena *, const pc_numbers *)) {
    if (span->known)
        pc_print(text, "  %-7s min %s   opt %s   max %s\n", label, format(text->arena, &span->min),
                 format(text->arena, &span->opt), format(text->arena, &span->max));
}

static void print_tensor(pc_text *text, const pc_tensor_range *range) {
    print_name(text, range->name);
    pc_print(text, "\n");
    print_span(text, "shape", &range->shape, pc_format_sizes);
    print_span(text, "values", &range->values, format_values);
    for (int axis = 0; axis < range->shape.min.count; axis++) {
        if (range->axes[axis].count && range->shape.min.items[axis] < range->shape.max.items[axis]) {
            pc_print(text, "  axis %d\n", axis);
            print_histogram(text, &range->axes[axis]);
        }
    }
}

static void print_request(pc_text *text, const pc_request *request) {
    pc_print(text, "  %10lld  ", (long long)request->seen);
    for (int i = 0; i < request->inputs.count; i++) {
        const pc_request_input *input = &request->inputs.items[i];
        pc_print(text, "%s", i ? ", " : "");
        print_name(text, input->name);
        pc_print(text, ":%s", pc_format_sizes(text->arena, &input->shape));
        if (input->values.count)
            pc_print(text, "=%s", format_values(text->arena, &input->values));
    }
    pc_print(text, "\n");
}

void pc_print_range_table(pc_text *text, const pc_ranges *ranges) {
    if (ranges->runs)
        pc_print(text, "%lld runs recorded\n\n", (long long)ranges->runs);
    if (!ranges->tensors.count)
        pc_print(text, "no ranges\n");
    for (int i = 0; i < ranges->tensors.count; i++)
        print_tensor(text, &ranges->tensors.items[i]);
    for (int i = 0; i < ranges->counts.count; i++) {
        const pc_count_range *count = &ranges->counts.items[i];
        pc_print(text, "%s", i ? "" : "\nsizes that the data decides\n");
        pc_print(text, "  ");
        print_name(text, count->name);
        pc_print(text, "   min %lld   opt %lld   max %lld\n", (long long)count->min, (long long)count->opt,
                 (long long)count->max);
        if (count->min < count->max)
            print_histogram(text, &count->histogram);
    }
    if (ranges->requests.count)
        pc_print(text, "\n%s\n", ranges->runs ? "most frequent requests" : "profiles");
    for (int i = 0; i < PC_MIN(ranges->requests.count, SHOWN_REQUESTS); i++)
        print_request(text, &ranges->requests.items[i]);
}
