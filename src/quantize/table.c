/* The calibration tables of other tools: TensorRT's cache, and ONNX Runtime's calibration.json and calibration.cache.
 */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quantize/quantize.h"
#include "ranges/range_text.h"

typedef struct range {
    float lowest, highest;
} range;

typedef struct table {
    pc_quantizer *q;
    const char *path;
    pc_table ranges; /* by a tensor's name */
} table;

static void add_range(table *t, const char *name, double lowest, double highest) {
    range given = {(float)lowest, (float)highest}, *earlier = pc_table_get_text(&t->ranges, name);
    if (earlier && (earlier->lowest != given.lowest || earlier->highest != given.highest))
        pc_fail(PRECAST_INVALID_ARGUMENT, "it gives '%s' two different ranges", name);
    pc_table_put_text(&t->ranges, name, pc_copy(t->q->arena, &given, sizeof given));
}

/* ---- JSON ---- */

/* A number, perhaps alone in a list, perhaps as the "data" of a NumPy array. */
static double number_in(const json_t *value, const char *name) {
    if (json_is_object(value))
        value = json_object_get(value, "data");
    while (json_array_size(value) == 1)
        value = json_array_get(value, 0);
    if (!json_is_number(value))
        pc_fail(PRECAST_INVALID_ARGUMENT, "the range of '%s' is not two numbers", name);
    return json_number_value(value);
}

/* Python writes these two words, which JSON lacks, for the range of an attention mask. Each becomes a number past
 * float32, which is an error only if that range is needed. */
static const char *with_numbers_for_words(pc_arena *arena, const char *text) {
    pc_text result = {.arena = arena};
    for (bool quoted = false; *text;) {
        size_t word = quoted ? 0 : !strncmp(text, "Infinity", 8) ? 8 : !strncmp(text, "NaN", 3) ? 3 : 0;
        size_t length = word ? word : quoted && text[0] == '\\' && text[1] ? 2 : 1;
        pc_append(&result, word ? "1e39" : text, word ? 4 : length);
        quoted ^= *text == '"';
        text += length;
    }
    return result.data;
}

static void read_json(table *t, const char *text) {
    json_t *root =
        pc_json_parse(t->q->arena, (pc_bytes){(const uint8_t *)text, strlen(text)}, PRECAST_INVALID_ARGUMENT);
    const char *name;
    json_t *entry;
    json_object_foreach(json_object_get(root, "CLS") ? json_object_get(root, "data") : root, name, entry) {
        bool listed = json_is_array(entry);
        add_range(t, name, number_in(listed ? json_array_get(entry, 0) : json_object_get(entry, "lowest"), name),
                  number_in(listed ? json_array_get(entry, 1) : json_object_get(entry, "highest"), name));
    }
}

/* ---- Lines ---- */

static char *trimmed(char *text) {
    text += strspn(text, " ");
    for (size_t length = strlen(text); length && text[length - 1] == ' ';)
        text[--length] = 0;
    return text;
}

/* TensorRT's "name: bits", for the float32 bits of the scale in hexadecimal; or ONNX Runtime's "name extent". */
static bool read_line(table *t, char *line, bool tensorrt) {
    char *mark = strrchr(line, tensorrt ? ':' : ' '), *end;
    if (!mark)
        return false;
    *mark = 0;
    char *name = trimmed(line), *number = trimmed(mark + 1);
    double extent;
    if (tensorrt) {
        float scale;
        uint32_t bits = (uint32_t)strtoul(number, &end, 16);
        memcpy(&scale, &bits, sizeof scale);
        extent = (double)scale * INT8_MAX;
        /* A scale of 0 or below 1e-29 has fewer digits, and so does one that is cut short. */
        if (strspn(number, "0123456789abcdefABCDEF") != 8 && strcmp(number, "0") != 0)
            return false;
    } else if (!strcmp(number, "inf") || !strcmp(number, "nan")) {
        extent = INFINITY;
        end = number + strlen(number);
    } else {
        json_t *value = json_loads(number, JSON_DECODE_ANY, NULL); /* which, unlike strtod, ignores the locale */
        extent = json_number_value(value);
        end = json_is_number(value) ? number + strlen(number) : number;
        json_decref(value);
    }
    if (!*name || end == number || *end || (!tensorrt && name[strlen(name) - 1] == ':'))
        return false;
    add_range(t, name, -extent, extent);
    return true;
}

static void read_lines(table *t, char *text) {
    bool tensorrt = false;
    for (int number = 1; text; number++) {
        char *line = trimmed(strsep(&text, "\n"));
        const char *whole = pc_format(t->q->arena, "%.80s", line);
        if (!strncmp(line, "TRT-", 4) && !strchr(line, ':'))
            tensorrt = true;
        else if (*line && !read_line(t, line, tensorrt))
            pc_fail(PRECAST_INVALID_ARGUMENT, "line %d is '%s', not %s", number, whole,
                    tensorrt ? "a tensor's name, a colon and eight hexadecimal digits"
                             : "TensorRT's header, which starts with TRT-, nor a tensor's name and a number");
    }
}

/* ---- Giving the ranges out ---- */

static void read_table(void *user) {
    table *t = user;
    pc_quantizer *q = t->q;
    char *text = pc_format(q->arena, "%s", pc_plain_text(q->arena, pc_map_file(q->arena, t->path)));
    if (text[strspn(text, " \n")] == '{')
        read_json(t, with_numbers_for_words(q->arena, text));
    else
        read_lines(t, text);
    if (!t->ranges.count)
        pc_fail(PRECAST_INVALID_ARGUMENT, "it holds no ranges");

    int needed = 0, missing = 0;
    const char *example = NULL;
    for (int i = 0; i < q->groups.count; i++) {
        pc_group *g = q->groups.items[i];
        const range *found = pc_table_get_text(&t->ranges, g->input);
        if (g->reason)
            continue;
        if (found && !(isfinite(found->lowest) && isfinite(found->highest) && found->lowest <= found->highest))
            pc_fail(PRECAST_INVALID_ARGUMENT, "the range of '%s' is from %g to %g", g->input, found->lowest,
                    found->highest);
        needed += !g->leader;
        missing += !g->leader && !found;
        example = example || found || g->leader ? example : g->input;
        g->lowest = found ? fminf(found->lowest, 0) : 0;
        g->highest = found ? fmaxf(found->highest, 0) : 0;
        if (g->lowest == g->highest)
            g->reason = found ? "the table's range for its input is empty" : "the table has no range for its input";
    }
    /* TensorRT leaves out the few tensors that it has fused away. */
    if (2 * missing >= needed && missing)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "it is for another model: it lacks %d of the %d tensors that this one needs, such as '%s'", missing,
                needed, example);
}

void pc_read_table(pc_quantizer *q, const char *path) {
    pc_check(pc_annotate(pc_catch(read_table, &(table){q, path, {.arena = q->arena}}), "the table %s", path));
}
