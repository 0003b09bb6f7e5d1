/* Paddle's shape_range_info.pbtxt: protobuf text with one block for each tensor. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ranges/range_text.h"

enum { FIELDS = 6, FIRST_VALUE_FIELD = 3 };
static const char *const field_names[FIELDS] = {"min_shape", "opt_shape", "max_shape",
                                                "min_value", "opt_value", "max_value"};

typedef struct reader {
    pc_arena *arena;
    const char *origin, *at;
    int line;
} reader;

_Noreturn static void expected(const reader *r, const char *what) {
    if (!*r->at)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s:%d: expected %s, but the file ends", r->origin, r->line, what);
    pc_fail(PRECAST_INVALID_ARGUMENT, "%s:%d: expected %s at '%.*s'", r->origin, r->line, what,
            (int)PC_MIN(strcspn(r->at, "\n"), 40), r->at);
}

static void skip_space(reader *r) {
    for (; isspace((unsigned char)*r->at); r->at++)
        r->line += *r->at == '\n';
}

static bool accept(reader *r, const char *characters) {
    skip_space(r);
    bool found = *r->at && strchr(characters, *r->at);
    r->at += found;
    return found;
}

static bool accept_word(reader *r, const char *word) {
    skip_space(r);
    size_t length = strlen(word);
    if (strncmp(r->at, word, length) != 0 || isalnum((unsigned char)r->at[length]) || r->at[length] == '_')
        return false;
    r->at += length;
    accept(r, ":");
    return true;
}

/* After a backslash. Protobuf writes each byte outside ASCII in octal. */
static char read_escape(reader *r) {
    static const char letters[] = "nrt";
    int code = 0;
    int digits = 0;
    for (; digits < 3 && *r->at >= '0' && *r->at <= '7'; digits++)
        code = code * 8 + (*r->at++ - '0');
    if (digits)
        return (char)code;
    if (!*r->at)
        expected(r, "the end of the name");
    const char *letter = strchr(letters, *r->at++);
    return (char)(letter ? "\n\r\t"[letter - letters] : r->at[-1]);
}

static const char *read_name(reader *r) {
    if (!accept(r, "\"'"))
        expected(r, "a name in quotes");
    char quote = r->at[-1];
    pc_text name = {.arena = r->arena};
    while (*r->at != quote) {
        if (!*r->at || *r->at == '\n')
            expected(r, "the end of the name");
        char character = *r->at++;
        if (character == '\\')
            character = read_escape(r);
        pc_append(&name, &character, 1);
    }
    r->at++;
    return pc_text_string(&name);
}

static void read_number(reader *r, pc_numbers *numbers, bool is_size) {
    skip_space(r);
    char *end = NULL;
    errno = 0;
    long long number = strtoll(r->at, &end, 10);
    if (end == r->at || errno || isalpha((unsigned char)*end) || *end == '.')
        expected(r, "a whole number");
    if (is_size && (number < 0 || number > PC_MAX_DIM))
        expected(r, "a size from 0 to 2^40");
    if (numbers->count == PRECAST_MAX_RANK)
        expected(r, "no more than 12 numbers in a field");
    numbers->items[numbers->count++] = number;
    r->at = end;
}

static void read_numbers(reader *r, pc_numbers *numbers, bool is_size) {
    if (!accept(r, "[")) {
        read_number(r, numbers, is_size);
        return;
    }
    while (!accept(r, "]")) {
        read_number(r, numbers, is_size);
        accept(r, ",");
    }
}

static pc_span make_span(const pc_numbers fields[3], const pc_tensor_range *range, const char *what) {
    const pc_numbers *given[3];
    for (int i = 0; i < 3; i++)
        given[i] = fields[i].count ? &fields[i] : NULL;
    return pc_make_span(given, range->place, range->name, what);
}

static pc_tensor_range read_block(reader *r) {
    pc_tensor_range range = {.place = pc_format(r->arena, "%s:%d", r->origin, r->line)};
    pc_numbers fields[FIELDS] = {0};
    if (!accept(r, "{<"))
        expected(r, "'{'");
    for (; !accept(r, "}>"); accept(r, ",;")) {
        int field = 0;
        while (field < FIELDS && !accept_word(r, field_names[field]))
            field++;
        if (field < FIELDS)
            read_numbers(r, &fields[field], field < FIRST_VALUE_FIELD);
        else if (accept_word(r, "name"))
            range.name = read_name(r);
        else
            expected(r, "name, min_shape, opt_shape, max_shape, min_value, opt_value, max_value or '}'");
    }
    if (!range.name || !*range.name)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: the block has no name", range.place);
    range.shape = make_span(fields, &range, "shape");
    range.values = make_span(fields + FIRST_VALUE_FIELD, &range, "value");
    return range;
}

pc_ranges *pc_parse_paddle(pc_arena *arena, const char *text, const char *origin) {
    reader r = {arena, origin, text, 1};
    pc_ranges *ranges = PC_NEW(arena, pc_ranges);
    for (; accept_word(&r, "shape_range_info"); accept(&r, ",;")) {
        pc_tensor_range range = read_block(&r);
        pc_ranges_add_tensor(arena, ranges, &range);
    }
    if (*r.at)
        expected(&r, "shape_range_info");
    return ranges;
}

/* ---- Writing, as Paddle does: sorted by name, with max before opt ---- */

static void print_name(pc_text *text, const char *name) {
    pc_print(text, "  name: \"");
    for (const unsigned char *at = (const unsigned char *)name; *at; at++) {
        if (*at < ' ' || *at > '~')
            pc_print(text, "\\%03o", *at);
        else
            pc_print(text, "%s%c", strchr("\"'\\", *at) ? "\\" : "", *at);
    }
    pc_print(text, "\"\n");
}

static void print_field(pc_text *text, const char *name, const pc_numbers *numbers) {
    if (!numbers->count)
        pc_print(text, "  %s: 1\n", name);
    for (int i = 0; i < numbers->count; i++)
        pc_print(text, "  %s: %lld\n", name, (long long)numbers->items[i]);
}

static void print_span(pc_text *text, const char *const names[3], const pc_span *span) {
    if (!span->known)
        return;
    print_field(text, names[0], &span->min);
    print_field(text, names[2], &span->max);
    print_field(text, names[1], &span->opt);
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const pc_tensor_range *const *)a)->name, (*(const pc_tensor_range *const *)b)->name);
}

void pc_print_paddle(pc_text *text, const pc_ranges *ranges) {
    const pc_tensor_range **sorted = PC_ARRAY(text->arena, const pc_tensor_range *, ranges->tensors.count);
    for (int i = 0; i < ranges->tensors.count; i++)
        sorted[i] = &ranges->tensors.items[i];
    qsort(sorted, (size_t)ranges->tensors.count, sizeof *sorted, compare_names);
    for (int i = 0; i < ranges->tensors.count; i++) {
        pc_print(text, "shape_range_info {\n");
        print_name(text, sorted[i]->name);
        print_span(text, field_names, &sorted[i]->shape);
        print_span(text, field_names + FIRST_VALUE_FIELD, &sorted[i]->values);
        pc_print(text, "}\n");
    }
}
