/* Jansson for code that raises: an arena holds a reference to every value that is made here. */
#ifndef PC_BASE_JSON_H
#define PC_BASE_JSON_H

#include <jansson.h>

#include "base/file.h"

/* As json_pack. Use "O" for values, and for any string that may not be UTF-8. */
json_t *pc_json(pc_arena *arena, const char *format, ...);
/* A string in which bytes that are not UTF-8 are replaced; null for NULL. */
json_t *pc_json_text(pc_arena *arena, const char *text);
json_t *pc_json_integers(pc_arena *arena, const int64_t *numbers, int count);

void pc_json_set(json_t *object, const char *key, json_t *value);
void pc_json_append(json_t *array, json_t *value);

/* A member that must be there with this type; otherwise raises `code`. */
json_t *pc_json_need(const json_t *object, const char *key, json_type type, precast_code code);
/* A string member, or "". */
const char *pc_json_string(const json_t *object, const char *key);

/* Raises `code`, with the line and column. */
json_t *pc_json_parse(pc_arena *arena, pc_bytes text, precast_code code);
/* Indented, with each list of numbers on one line, and ending in a line break. Also terminated. */
pc_bytes pc_json_print(pc_arena *arena, const json_t *value);
/* The same as a string for precast_free. */
char *pc_json_export(pc_arena *arena, const json_t *value);

#endif
