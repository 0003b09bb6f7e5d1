/* Results are JSON values, printed as they are or laid out for people. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

json_t *cli_json(const char *format, ...) {
    json_error_t error;
    va_list values;
    va_start(values, format);
    json_t *value = json_vpack_ex(&error, 0, format, values);
    va_end(values);
    if (!value)
        cli_fail(CLI_FAILED, "cannot make the report: %s", error.text);
    return value;
}

json_t *cli_take_json(char *text) {
    json_error_t error;
    json_t *value = json_loads(text, JSON_ALLOW_NUL, &error);
    precast_free(text);
    if (!value)
        cli_fail(CLI_FAILED, "cannot read the library's report: %s", error.text);
    return value;
}

const char *cli_member(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

void cli_write_file(const char *path, const void *bytes, size_t size) {
    cli_check(precast_write_file(path, bytes, size, NULL));
}

/* ---- For people ---- */

bool cli_ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}

char *cli_replace(char *text, char from, char to) {
    for (char *at = text; *at; at++)
        if (*at == from)
            *at = to;
    return text;
}

static char *format_size(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < CLI_COUNT(units); unit++)
        bytes /= 1024;
    return cli_format("%.*f %s", unit ? 1 : 0, bytes, units[unit]);
}

/* A value on one line, to free. */
static char *format_value(const char *key, const json_t *value) {
    if (!value || json_is_null(value))
        return cli_format("-");
    if (json_is_string(value))
        return cli_format("%s", json_string_value(value));
    if (json_is_boolean(value))
        return cli_format("%s", json_is_true(value) ? "yes" : "no");
    if (json_is_number(value) && (cli_ends_with(key, "bytes") || !strcmp(key, "limit") || !strcmp(key, "freed")))
        return format_size(json_number_value(value));
    if (json_is_integer(value))
        return cli_format("%" JSON_INTEGER_FORMAT, json_integer_value(value));
    if (json_is_real(value))
        return cli_format("%.*f", json_real_value(value) < 1 ? 3 : 1, json_real_value(value));

    char *text = NULL;
    void *member = json_object_iter((json_t *)value);
    for (size_t i = 0; member || i < json_array_size(value); i++) {
        const char *name = member ? json_object_iter_key(member) : "";
        char *earlier = text;
        char *item = format_value(name, member ? json_object_iter_value(member) : json_array_get(value, i));
        text = cli_format("%s%s%s%s%s", earlier ? earlier : "", earlier ? ", " : "", name, member ? "=" : "", item);
        free(item);
        free(earlier);
        member = member ? json_object_iter_next((json_t *)value, member) : NULL;
    }
    return text ? text : cli_format("none");
}

static void print_key(const char *key) {
    char *words = cli_replace(cli_format("%s", key), '_', ' ');
    cli_print_safely(words);
    free(words);
}

static int width_of(const char *text) {
    int width = 0;
    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

typedef struct column {
    const char *key;
    int width;
    bool numeric;
} column;

static void measure_column(const json_t *rows, column *c) {
    c->width = (int)strlen(c->key);
    for (size_t row = 0; row < json_array_size(rows); row++) {
        const json_t *value = json_object_get(json_array_get(rows, row), c->key);
        char *text = format_value(c->key, value);
        c->width = width_of(text) > c->width ? width_of(text) : c->width;
        c->numeric |= json_is_number(value);
        free(text);
    }
}

/* With `row` NULL, the headings. */
static void print_row(const column *columns, size_t count, const json_t *row, int indent) {
    int owed = indent;
    for (const column *c = columns; c < columns + count; c++) {
        char *text = row ? format_value(c->key, json_object_get(row, c->key)) : NULL;
        int spare = c->width - width_of(text ? text : c->key);
        printf("%*s", owed + (c->numeric ? spare : 0), "");
        if (text)
            cli_print_safely(text);
        else
            print_key(c->key);
        owed = 2 + (c->numeric ? 0 : spare);
        free(text);
    }
    printf("\n");
}

static void print_table(const json_t *rows, int indent) {
    json_t *keys = cli_json("{}");
    for (size_t row = 0; row < json_array_size(rows); row++)
        json_object_update_missing(keys, json_array_get(rows, row));
    size_t count = 0;
    column *columns = cli_allocate(json_object_size(keys), sizeof(column));
    for (void *member = json_object_iter(keys); member; member = json_object_iter_next(keys, member)) {
        columns[count].key = json_object_iter_key(member);
        measure_column(rows, &columns[count++]);
    }
    print_row(columns, count, NULL, indent);
    for (size_t row = 0; row < json_array_size(rows); row++)
        print_row(columns, count, json_array_get(rows, row), indent);
    free(columns);
    json_decref(keys);
}

static bool is_table(const json_t *value) {
    return json_is_object(json_array_get(value, 0));
}

static void print_members(json_t *object, int indent) {
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        printf("%*s", indent, "");
        print_key(key);
        printf(is_table(value) || json_object_size(value) ? ":\n" : ": ");
        if (is_table(value)) {
            print_table(value, indent + 2);
        } else if (json_object_size(value)) {
            print_members(value, indent + 2);
        } else {
            char *text = format_value(key, value);
            cli_print_safely(text);
            printf("\n");
            free(text);
        }
    }
}

void cli_print_text(const json_t *value) {
    if (is_table(value))
        print_table(value, 0);
    else
        print_members((json_t *)value, 0);
}

void cli_report(const cli_arguments *arguments, json_t *value) {
    if (arguments->json)
        cli_print_json(value);
    else
        cli_print_text(value);
    json_decref(value);
}
