/* Shape text, such as "ids:1x128,mask:1x128", as people type and save it. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "ir/value.h"
#include "ranges/range_text.h"

enum { MIN, OPT, MAX, BOUNDS };
static const char *const bound_names[BOUNDS] = {"min", "opt", "max"};

static bool starts_with(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

/* ---- Lists of shapes ---- */

typedef struct typed_shape {
    const char *name, *place;
    pc_numbers sizes;
} typed_shape;

typedef PC_VEC(typed_shape) typed_shapes;

typedef struct shape_reader {
    pc_arena *arena;
    const char *origin;
    int line; /* at `counted`; 0 for text that is no file */
    const char *counted;
} shape_reader;

static const char *place_at(shape_reader *reader, const char *at) {
    if (!reader->line)
        return reader->origin;
    for (; reader->counted < at; reader->counted++)
        reader->line += *reader->counted == '\n';
    return pc_format(reader->arena, "%s:%d", reader->origin, reader->line);
}

static const char *skip(const char *at, const char *end, const char *characters) {
    while (at < end && strchr(characters, *at))
        at++;
    return at;
}

static bool ends_item(const char *at, const char *end) {
    return at >= end || strchr(",;\n", *at);
}

/* What follows the sign between two sizes, or NULL if there is none. */
static const char *skip_times(const char *at, const char *end, bool bracketed) {
    const char *spaces = bracketed ? " \n" : " ";
    at = skip(at, end, spaces);
    if (end - at >= 2 && starts_with(at, "\u00d7"))
        at += 2;
    else if (at < end && (strchr("xX*", *at) || (bracketed && *at == ',')))
        at++;
    else
        return NULL;
    at = skip(at, end, spaces);
    return at < end && isdigit((unsigned char)*at) ? at : NULL;
}

/* Returns what follows the sizes. Too many, or too large a one, is left for the caller to see. */
static const char *scan_sizes(const char *at, const char *end, pc_numbers *sizes) {
    *sizes = (pc_numbers){0};
    at = skip(at, end, " '\"");
    if (end - at >= 6 && starts_with(at, "scalar"))
        return at + 6;
    bool bracketed = at < end && strchr("[(", *at);
    const char *next = bracketed ? skip(at + 1, end, " \n") : at;
    for (at = next; next && next < end && isdigit((unsigned char)*next); next = skip_times(at, end, bracketed)) {
        int64_t size = 0;
        for (at = next; at < end && isdigit((unsigned char)*at); at++)
            size = PC_MIN(size * 10 + (*at - '0'), PC_MAX_DIM + 1);
        if (sizes->count < PRECAST_MAX_RANK)
            sizes->items[sizes->count] = size;
        sizes->count = PC_MIN(sizes->count + 1, PRECAST_MAX_RANK + 1);
    }
    if (!bracketed)
        return at;
    at = skip(at, end, " ,\n");
    return at < end && strchr("])", *at) ? at + 1 : NULL;
}

/* Whether sizes that end at `at` end an item. Another may follow after only a space. */
static bool completes_item(const char *at, const char *end, bool has_sizes) {
    const char *after = skip(at, end, " '\"");
    if (ends_item(after, end))
        return true;
    const char *colon = after;
    while (!ends_item(colon, end) && *colon != ':')
        colon++;
    return has_sizes && memchr(at, ' ', (size_t)(after - at)) && colon > after && !ends_item(colon, end);
}

_Noreturn static void refuse_item(const char *place, const char *start, const char *end) {
    const char *stop = start;
    while (!ends_item(stop, end) && stop - start < 200)
        stop++;
    int length = (int)(stop - start);
    const char *advice = "write NAME:SIZES, such as x:1x3x224x224";
    if (isdigit((unsigned char)*start) && !memchr(start, ':', (size_t)length))
        advice = "put x between sizes, and commas between inputs";
    else if (memchr(start, '?', (size_t)length) || memmem(start, (size_t)length, "-1", 2))
        advice = "every size must be a number, 0 or more";
    pc_fail(PRECAST_INVALID_ARGUMENT, "%s: cannot read '%.*s': %s", place, length, start, advice);
}

static void check_sizes(const typed_shape *shape) {
    if (shape->sizes.count > PRECAST_MAX_RANK)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: '%s' has more than %d axes", shape->place, shape->name,
                PRECAST_MAX_RANK);
    for (int i = 0; i < shape->sizes.count; i++)
        if (shape->sizes.items[i] > PC_MAX_DIM)
            pc_fail(PRECAST_INVALID_ARGUMENT, "%s: axis %d of '%s' is larger than 2^40", shape->place, i, shape->name);
}

/* A name may hold colons, so the one that counts is the first that whole sizes follow. Its quotes may be escaped, as
 * trtexec asks of a shell's user. */
static const char *scan_item(shape_reader *reader, const char *start, const char *end, typed_shapes *shapes) {
    typed_shape shape = {.place = place_at(reader, start)};
    const char *name = skip(start, end, " '\"\\");
    const char *colon = name;
    const char *closing = name > start && name[-1] == '\'' ? memchr(name, '\'', (size_t)(end - name)) : NULL;
    if (closing && closing + 1 < end && closing[1] == ':' && !memchr(name, '\n', (size_t)(closing - name)))
        colon = closing;
    for (; !ends_item(colon, end); colon++) {
        const char *after = *colon == ':' ? scan_sizes(colon + 1, end, &shape.sizes) : NULL;
        if (!after || !completes_item(after, end, after > skip(colon + 1, end, " '\"")))
            continue;
        while (colon > name && strchr(" '\"\\", colon[-1]))
            colon--;
        if (colon == name)
            break;
        shape.name = pc_copy_text(reader->arena, name, (size_t)(colon - name));
        check_sizes(&shape);
        PC_PUSH(reader->arena, *shapes, shape);
        return after + (after < end && strchr("'\"", *after));
    }
    refuse_item(shape.place, name, end);
}

static void scan_shapes(shape_reader *reader, const char *at, const char *end, typed_shapes *shapes) {
    for (;;) {
        at = skip(at, end, " ,;\n");
        const char *content = skip(at, end, " '\"");
        if (content >= end)
            return;
        at = ends_item(content, end) ? content : scan_item(reader, at, end, shapes);
    }
}

/* ---- Ranges from three lists ---- */

const char *pc_format_sizes(pc_arena *arena, const pc_numbers *sizes) {
    pc_text text = {.arena = arena};
    for (int i = 0; i < sizes->count; i++)
        pc_print(&text, "%s%lld", i ? "x" : "", (long long)sizes->items[i]);
    return sizes->count ? text.data : "scalar";
}

static void check_order(const pc_numbers *const given[3], int low, int high, const char *place, const char *name,
                        const char *what) {
    const pc_numbers *a = given[low];
    const pc_numbers *b = given[high];
    if (!a || !b)
        return;
    pc_shape_text first = pc_format_shape(a->count, a->items);
    pc_shape_text second = pc_format_shape(b->count, b->items);
    if (a->count != b->count)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: the %s %s of '%s' is %s and its %s is %s: their lengths differ", place,
                bound_names[low], what, name, first.text, bound_names[high], second.text);
    for (int i = 0; i < a->count; i++)
        if (a->items[i] > b->items[i])
            pc_fail(PRECAST_INVALID_ARGUMENT, "%s: the %s %s of '%s', %s, is above its %s, %s, at position %d", place,
                    bound_names[low], what, name, first.text, bound_names[high], second.text, i);
}

static const pc_numbers *first_given(const pc_numbers *a, const pc_numbers *b, const pc_numbers *c) {
    if (a)
        return a;
    return b ? b : c;
}

pc_span pc_make_span(const pc_numbers *const given[3], const char *place, const char *name, const char *what) {
    if (!given[MIN] && !given[OPT] && !given[MAX])
        return (pc_span){0};
    check_order(given, MIN, MAX, place, name, what);
    check_order(given, MIN, OPT, place, name, what);
    check_order(given, OPT, MAX, place, name, what);
    return (pc_span){true, *first_given(given[MIN], given[OPT], given[MAX]),
                     *first_given(given[OPT], given[MAX], given[MIN]),
                     *first_given(given[MAX], given[OPT], given[MIN])};
}

/* The k-th occurrence of a name in each list belongs to profile k. */
typedef struct profile_entry {
    const typed_shape *first;
    const pc_numbers *given[BOUNDS];
    int profile;
} profile_entry;

typedef struct occurrences {
    PC_VEC(profile_entry *) profiles;
    int used[BOUNDS];
} occurrences;

static pc_ranges *combine(pc_arena *arena, const typed_shapes lists[BOUNDS]) {
    pc_table by_name = {.arena = arena};
    PC_VEC(profile_entry *) entries = {0};
    for (int bound = 0; bound < BOUNDS; bound++) {
        for (int i = 0; i < lists[bound].count; i++) {
            const typed_shape *shape = &lists[bound].items[i];
            occurrences *seen = pc_table_get_text(&by_name, shape->name);
            if (!seen)
                pc_table_put_text(&by_name, shape->name, seen = PC_NEW(arena, occurrences));
            int profile = seen->used[bound]++;
            if (profile == seen->profiles.count) {
                profile_entry entry = {.first = shape, .profile = profile};
                PC_PUSH(arena, seen->profiles, pc_copy(arena, &entry, sizeof entry));
                PC_PUSH(arena, entries, seen->profiles.items[profile]);
            }
            seen->profiles.items[profile]->given[bound] = &shape->sizes;
        }
    }
    pc_ranges *ranges = PC_NEW(arena, pc_ranges);
    for (int i = 0; i < entries.count; i++) {
        const profile_entry *entry = entries.items[i];
        pc_tensor_range range = {.name = entry->first->name, .place = entry->first->place, .repeated = entry->profile};
        range.shape = pc_make_span(entry->given, range.place, range.name, "shape");
        pc_ranges_add_tensor(arena, ranges, &range);
        while (ranges->requests.count <= entry->profile)
            PC_PUSH(arena, ranges->requests, (pc_request){.seen = 1});
        PC_PUSH(arena, ranges->requests.items[entry->profile].inputs, (pc_request_input){range.name, range.shape.opt});
    }
    /* One profile says no more than its opt does. */
    if (ranges->requests.count == 1)
        ranges->requests.count = 0;
    return ranges;
}

typedef struct typed_text {
    pc_arena *arena;
    const char *text;
} typed_text;

static void make_plain(void *user) {
    typed_text *typed = user;
    typed->text = pc_plain_text(typed->arena, (pc_bytes){(const uint8_t *)typed->text, strlen(typed->text)});
}

pc_ranges *pc_parse_shape_texts(pc_arena *arena, const char *const texts[3], const char *const origins[3]) {
    typed_shapes lists[BOUNDS] = {0};
    for (int bound = 0; bound < BOUNDS; bound++) {
        if (!texts[bound])
            continue;
        typed_text typed = {arena, texts[bound]};
        pc_check(pc_annotate(pc_catch(make_plain, &typed), "%s", origins[bound]));
        const char *text = typed.text;
        scan_shapes(&(shape_reader){arena, origins[bound]}, text, text + strlen(text), &lists[bound]);
    }
    return combine(arena, lists);
}

/* ---- Command lines and options ---- */

/* Reads a key such as --minShapes or trt_profile_min_shapes at the start of a word. Returns what follows. */
static const char *scan_key(const char *text, const char *at, int *bound) {
    if (at > text && !strchr(" \n,;'\"{(", at[-1]))
        return NULL;
    bool flag = *at == '-';
    at += strspn(at, "-");
    at += starts_with(at, "trt_profile_") ? strlen("trt_profile_") : 0;
    *bound = MIN;
    while (*bound < BOUNDS && !starts_with(at, bound_names[*bound]))
        ++*bound;
    if (*bound < BOUNDS)
        at += 3 + (at[3] == '_' || at[3] == '-');
    else if (flag)
        *bound = OPT;
    if (*bound == BOUNDS || !starts_with(at, "shape"))
        return NULL;
    at += strlen("shape");
    /* The plural may be forgotten, but in max_shape:4 that is the name of an input. */
    if (starts_with(at, "s"))
        at++;
    else if (!flag && at[strspn(at, " ")] != '=')
        return NULL;
    if (!*at || !strchr("'\" =:", *at))
        return NULL;
    at += *at == '\'' || *at == '"';
    at += strspn(at, " =:");
    return at + (*at == '{'); /* a mapping from names to sizes, which ends at its brace */
}

/* A value ends at its closing quote, or else at the next key or flag. */
static const char *end_of_value(const char *text, const char *value) {
    const char *closing = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    if (closing && closing[1 + strspn(closing + 1, " ")] != ':')
        return closing + 1;
    const char *at = value;
    for (int bound = 0; *at && *at != '}' && !scan_key(text, at, &bound); at++)
        if (strchr(" \n", *at) && starts_with(at + 1, "--"))
            break;
    return at;
}

/* Adds the flag that starts at `at`, if one does, without its value. */
static void note_flag(pc_text *flags, const char *text, const char *at) {
    if (!starts_with(at, "--") || !isalpha((unsigned char)at[2]) || (at > text && !strchr(" \n'\"", at[-1])))
        return;
    pc_print(flags, "%s%.*s", flags->length ? ", " : "", (int)strcspn(at, " \n='\""), at);
}

pc_ranges *pc_parse_shape_file(pc_arena *arena, const char *text, const char *origin) {
    shape_reader reader = {arena, origin, 1, text};
    typed_shapes lists[BOUNDS] = {0};
    pc_text unused = {.arena = arena};
    bool keyed = false;
    for (const char *at = text; *at;) {
        int bound = 0;
        const char *value = scan_key(text, at, &bound);
        if (!value)
            note_flag(&unused, text, at);
        at = value ? end_of_value(text, value) : at + 1;
        if (value)
            scan_shapes(&reader, value, at, &lists[bound]);
        keyed |= value != NULL;
    }
    if (!keyed && unused.length)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "%s: the command line has no --shapes, --minShapes, --optShapes or --maxShapes, only %s", origin,
                unused.data);
    if (!keyed)
        scan_shapes(&reader, text, text + strlen(text), &lists[OPT]);
    pc_ranges *ranges = combine(arena, lists);
    ranges->unused_flags = unused.data;
    return ranges;
}
