#include "base/text.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

/* Makes room for `size` more bytes and the terminator. */
static void reserve(pc_text *text, size_t size) {
    size_t needed = text->length + size + 1;
    if (needed <= text->capacity)
        return;
    size_t capacity = PC_MAX(needed, 2 * text->capacity);
    char *moved = pc_alloc(text->arena, capacity, 1);
    if (text->length)
        memcpy(moved, text->data, text->length);
    text->data = moved;
    text->capacity = capacity;
}

void pc_vprint(pc_text *text, const char *format, va_list arguments) {
    char line[256]; /* most fit, and are then formatted only once */
    va_list measured;
    va_copy(measured, arguments);
    int length = vsnprintf(line, sizeof line, format, measured);
    va_end(measured);
    if (length < 0)
        pc_raise(pc_out_of_memory());
    if ((size_t)length < sizeof line) {
        pc_append(text, line, (size_t)length);
        return;
    }
    reserve(text, (size_t)length);
    (void)vsnprintf(text->data + text->length, (size_t)length + 1, format, arguments);
    text->length += (size_t)length;
}

void pc_print(pc_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pc_vprint(text, format, arguments);
    va_end(arguments);
}

void pc_append(pc_text *text, const void *bytes, size_t size) {
    reserve(text, size);
    if (size)
        memcpy(text->data + text->length, bytes, size);
    text->length += size;
    text->data[text->length] = '\0';
}

const char *pc_text_string(const pc_text *text) {
    return text->data ? text->data : "";
}

bool pc_matches(const char *pattern, const char *name) {
    const char *after_star = NULL, *resume = NULL;
    while (*name) {
        if (*pattern == '*') {
            after_star = ++pattern;
            resume = name;
        } else if (*pattern == '?' || *pattern == *name) {
            pattern++;
            name++;
        } else if (after_star) {
            pattern = after_star;
            name = ++resume;
        } else {
            return false;
        }
    }
    return pattern[strspn(pattern, "*")] == '\0';
}

bool pc_matches_any(const pc_strings *patterns, const char *name) {
    for (int i = 0; name && i < patterns->count; i++)
        if (pc_matches(patterns->items[i], name))
            return true;
    return false;
}

enum { LONGEST_WORD = 127 };

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Edits from one word to the other, where swapping two neighbours is one edit and case is none. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int rows[3][LONGEST_WORD + 1] = {{0}};
    for (int j = 0; j <= b_length; j++)
        rows[0][j] = j;
    for (int i = 1; i <= a_length; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            int best = PC_MIN(PC_MIN(above[j], row[j - 1]) + 1, above[j - 1] + !same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                best = PC_MIN(best, two_above[j - 2] + 1);
            row[j] = best;
        }
    }
    return rows[a_length % 3][b_length];
}

const char *pc_suggest(const char *word, const char *const *candidates, int count) {
    int length = (int)strnlen(word, LONGEST_WORD);
    int allowed = PC_MAX(length / 3, 1 + (length > 3));
    const char *best = NULL;
    int best_distance = allowed + 1;
    for (int i = 0; i < count; i++) {
        int distance = edit_distance(word, length, candidates[i], (int)strnlen(candidates[i], LONGEST_WORD));
        if (length >= 3 && strcasestr(candidates[i], word))
            distance = PC_MIN(distance, allowed);
        if (distance < best_distance) {
            best = candidates[i];
            best_distance = distance;
        }
    }
    return best;
}

const char *precast_suggest(const char *word, const char *const *candidates, size_t count) {
    return pc_suggest(word, candidates, (int)count);
}
