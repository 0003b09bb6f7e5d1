#include "base/json.h"

#include <string.h>

#include "base/utf8.h"

static void release(void *value) {
    json_decref(value);
}

static json_t *hold(pc_arena *arena, json_t *value) {
    if (!value)
        pc_raise(pc_out_of_memory());
    pc_defer(arena, release, value);
    return value;
}

json_t *pc_json(pc_arena *arena, const char *format, ...) {
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    json_t *value = json_vpack_ex(&error, 0, format, arguments);
    va_end(arguments);
    if (!value && json_error_code(&error) != json_error_out_of_memory)
        pc_fail(PRECAST_INTERNAL, "cannot make the JSON value %s: %s", format, error.text);
    return hold(arena, value);
}

json_t *pc_json_text(pc_arena *arena, const char *text) {
    if (!text)
        return json_null();
    json_t *value = json_string(text);
    if (value)
        return hold(arena, value);
    pc_text mended = {.arena = arena};
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t code;
        text += pc_read_code_point(text, (size_t)(end - text), &code);
        pc_append_code_point(&mended, code);
    }
    return hold(arena, json_string(pc_text_string(&mended)));
}

json_t *pc_json_integers(pc_arena *arena, const int64_t *numbers, int count) {
    json_t *array = hold(arena, json_array());
    for (int i = 0; i < count; i++)
        if (json_array_append_new(array, json_integer(numbers[i])))
            pc_raise(pc_out_of_memory());
    return array;
}

void pc_json_set(json_t *object, const char *key, json_t *value) {
    if (json_object_set(object, key, value))
        pc_raise(pc_out_of_memory());
}

void pc_json_append(json_t *array, json_t *value) {
    if (json_array_append(array, value))
        pc_raise(pc_out_of_memory());
}

json_t *pc_json_need(const json_t *object, const char *key, json_type type, precast_code code) {
    static const char *const kinds[] = {[JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list",
                                        [JSON_STRING] = "a string",  [JSON_INTEGER] = "a whole number",
                                        [JSON_REAL] = "a fraction",  [JSON_TRUE] = "true",
                                        [JSON_FALSE] = "false",      [JSON_NULL] = "null"};
    json_t *member = json_object_get(object, key);
    if (!member)
        pc_fail(code, "\"%s\" is missing", key);
    if (json_typeof(member) != type)
        pc_fail(code, "\"%s\" is %s, not %s", key, kinds[json_typeof(member)], kinds[type]);
    return member;
}

const char *pc_json_string(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

json_t *pc_json_parse(pc_arena *arena, pc_bytes text, precast_code code) {
    json_error_t error;
    json_t *value = json_loadb(text.size ? (const char *)text.data : "", text.size, JSON_REJECT_DUPLICATES, &error);
    if (!value && json_error_code(&error) != json_error_out_of_memory)
        pc_fail(code, "line %d, column %d: %s", error.line, error.column, error.text);
    return hold(arena, value);
}

/* ---- Printing ---- */

static void print_flat(pc_text *text, const json_t *value) {
    size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(15);
    char small[256];
    size_t size = json_dumpb(value, small, sizeof small, flags);
    char *buffer = size <= sizeof small ? small : pc_alloc(text->arena, size, 1);
    if (!size || (buffer != small && json_dumpb(value, buffer, size, flags) != size))
        pc_raise(pc_out_of_memory());
    pc_append(text, buffer, size);
}

static bool is_flat(const json_t *value) {
    if (json_is_object(value))
        return json_object_size(value) == 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_object(json_array_get(value, i)) || json_is_array(json_array_get(value, i)))
            return false;
    return true;
}

static void print_value(pc_text *text, const json_t *value, int indent) {
    if (is_flat(value)) {
        print_flat(text, value);
        return;
    }
    const char *separator = "";
    const char *key = NULL;
    json_t *member = NULL;
    pc_print(text, json_is_object(value) ? "{" : "[");
    json_object_foreach((json_t *)value, key, member) {
        pc_print(text, "%s\n%*s", separator, indent + 2, "");
        print_flat(text, pc_json_text(text->arena, key));
        pc_print(text, ": ");
        print_value(text, member, indent + 2);
        separator = ",";
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        pc_print(text, "%s\n%*s", i ? "," : "", indent + 2, "");
        print_value(text, json_array_get(value, i), indent + 2);
    }
    pc_print(text, "\n%*s%c", indent, "", json_is_object(value) ? '}' : ']');
}

pc_bytes pc_json_print(pc_arena *arena, const json_t *value) {
    pc_text text = {.arena = arena};
    print_value(&text, value, 0);
    pc_print(&text, "\n");
    return (pc_bytes){(const uint8_t *)text.data, text.length};
}

char *pc_json_export(pc_arena *arena, const json_t *value) {
    char *text = pc_strdup((const char *)pc_json_print(arena, value).data);
    if (!text)
        pc_raise(pc_out_of_memory());
    return text;
}
