/* Building and matching text. */
#ifndef PC_BASE_TEXT_H
#define PC_BASE_TEXT_H

#include "base/memory.h"

/* A growing string or byte buffer in an arena: `pc_text text = {.arena = arena};`. */
typedef struct pc_text {
    pc_arena *arena;
    char *data; /* terminated; NULL while empty */
    size_t length, capacity;
} pc_text;

void pc_print(pc_text *text, const char *format, ...) PC_PRINTF(2, 3);
void pc_vprint(pc_text *text, const char *format, va_list arguments) PC_PRINTF(2, 0);
void pc_append(pc_text *text, const void *bytes, size_t size);
/* Never NULL. */
const char *pc_text_string(const pc_text *text);

typedef PC_VEC(const char *) pc_strings;

/* Whether `name` fits `pattern`, in which `*` is any run of characters and `?` any one. */
bool pc_matches(const char *pattern, const char *name);
bool pc_matches_any(const pc_strings *patterns, const char *name);
/* The candidate that `word` is probably a slip for, or NULL. */
const char *pc_suggest(const char *word, const char *const *candidates, int count);

#endif
