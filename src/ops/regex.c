/* Regular expressions for RegexFullMatch and Tokenizer, in RE2's syntax. PCRE2 parses and matches them, with its
 * automaton, which never backtracks. This file only respells what the two read differently, and refuses what RE2 lacks,
 * such as lookaheads, since the automaton would take more than linear time for those. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "ops/strings.h"

enum { MAX_REPEATS = 1000, MAX_GROUP_NESTING = 64, FIRST_WORKSPACE = 1024, MAX_WORKSPACE = 1 << 20 };

struct pc_regex {
    pc_lower *l;
    pcre2_code *code;
    pcre2_match_data *found;
    int *workspace; /* for the automaton's states */
    size_t room;
};

/* ---- From RE2's spelling to PCRE2's ---- */

/* The length of the escape at `at`. */
static size_t escape_length(pc_lower *l, const char *at) {
    if (!at[1])
        pc_invalid(l, "the pattern ends inside an escape");
    if (at[1] == 'Q')
        return strstr(at, "\\E") ? (size_t)(strstr(at, "\\E") - at) + 2 : strlen(at);
    if (strchr("xpP", at[1]) && at[2] == '{')
        return strcspn(at, "}") + (strchr(at, '}') != NULL);
    if (at[1] == 'x' && !(isxdigit((unsigned char)at[2]) && isxdigit((unsigned char)at[3])))
        pc_invalid(l, "the pattern has a malformed \\x escape");
    if (isalnum((unsigned char)at[1]) && !strchr("0afnrtvxpPdDsSwWbBAz", at[1]))
        pc_unsupported(l, "the escape \\%c is not supported in a pattern", at[1]);
    return at[1] == 'x' ? 4 : at[1] == '0' ? 1 + strspn(at + 1, "01234567") : strnlen(at, strchr("pP", at[1]) ? 3 : 2);
}

/* In RE2 \v is the vertical tab alone, and that is no space. */
static const char *copy_escape(pc_lower *l, pc_text *out, const char *at, bool in_class) {
    size_t length = escape_length(l, at);
    const char *members = at[1] == 'v'   ? "\\x0b-\\x0b"
                          : at[1] == 's' ? "\\t\\n\\f\\r - "
                          : at[1] == 'S' ? "\\x00-\\x08\\x0b\\x0e-\\x1f!-\\x{10ffff}"
                                         : NULL;
    if (members)
        pc_print(out, in_class ? "%s" : "[%s]", in_class && at[1] == 'v' ? "\\x0b" : members);
    else
        pc_append(out, at, length);
    return at + length;
}

static const char *copy_class(pc_lower *l, pc_text *out, const char *at) {
    const char *first = at + 1 + (at[1] == '^');
    pc_append(out, at, (size_t)(first - at));
    for (at = first; *at && (*at != ']' || at == first);) {
        const char *named = strncmp(at, "[:", 2) ? NULL : strstr(at, ":]");
        size_t length = named ? (size_t)(named - at) + 2 : 1;
        if (*at != '\\')
            pc_append(out, at, length);
        at = *at == '\\' ? copy_escape(l, out, at, true) : at + length;
    }
    pc_append(out, at, *at != 0);
    return at + (*at != 0);
}

static const char *copy_group_start(pc_lower *l, pc_text *out, const char *at) {
    size_t length = 1;
    if (!strncmp(at, "(?P<", 4) || (!strncmp(at, "(?<", 3) && !strchr("=!*", at[3])))
        length = strcspn(at, ">");
    else if (at[1] == '?' && strchr(":)", at[2 + strspn(at + 2, "imsU-")]))
        length = 2;
    else if (at[1] == '?' || at[1] == '*')
        pc_unsupported(l, "a pattern's groups may only have a name, or set the flags i, m, s and U");
    pc_append(out, at, length);
    return at + length;
}

/* The length of the repeat at `at`; 0 if there is none. Braces that hold no count are ordinary characters. */
static size_t repeat_length(const char *at) {
    static const char digits[] = "0123456789";
    if (*at != '{')
        return *at && strchr("*+?", *at);
    const char *most = at + 1 + strspn(at + 1, digits), *end = most + (*most == ',');
    end += strspn(end, digits);
    if (most == at + 1 || *end != '}')
        return 0;
    if (strtoul(at + 1, NULL, 10) > MAX_REPEATS || (*most == ',' && strtoul(most + 1, NULL, 10) > MAX_REPEATS))
        pc_fail(PRECAST_LIMIT, "the pattern repeats more often than the limit of %d", MAX_REPEATS);
    return (size_t)(end - at) + 1;
}

static const char *copy_item(pc_lower *l, pc_text *out, const char *at) {
    uint32_t code;
    if (*at == '\\')
        return copy_escape(l, out, at, false);
    if (*at == '[' || *at == '(')
        return (*at == '[' ? copy_class : copy_group_start)(l, out, at);
    if (*at == '$') { /* PCRE2's own also matches before a last line break; under PCRE2_NOTEOL, only with the flag m */
        pc_print(out, "(?:$|\\z)");
        return at + 1;
    }
    size_t length = pc_read_code_point(at, strnlen(at, 4), &code);
    pc_print(out, "%s%.*s", *at == '{' && !repeat_length(at) ? "\\" : "", (int)length, at);
    return at + length;
}

static const char *respell(pc_lower *l, const char *at) {
    pc_text out = {.arena = l->arena}, item = {.arena = l->arena};
    while (*at) {
        bool is_character = !strchr("()|*+?", *at) && strncmp(at, "\\Q", 2) != 0;
        item.length = 0;
        at = copy_item(l, &item, at);
        size_t repeat = repeat_length(at);
        if (repeat && at[repeat] == '+')
            pc_invalid(l, "the pattern repeats a repeat");
        /* For a character that repeats without end, the automaton keeps a state for each count so far, and so takes
         * quadratic time. For a group it keeps one. */
        bool is_endless = *at == '+' || (repeat > 2 && at[repeat - 2] == ',');
        pc_print(&out, is_endless && is_character ? "(?:%s)%.*s" : "%s%.*s", item.data, (int)repeat, at);
        at += repeat;
    }
    return pc_text_string(&out);
}

/* ---- Compiling and matching ---- */

_Noreturn static void refuse(pc_lower *l, int error) {
    PCRE2_UCHAR cause[256];
    pcre2_get_error_message(error, cause, sizeof cause);
    if (error == PCRE2_ERROR_HEAP_FAILED || error == PCRE2_ERROR_NOMEMORY)
        pc_raise(pc_out_of_memory());
    if (error == PCRE2_ERROR_PARENTHESES_NEST_TOO_DEEP)
        pc_fail(PRECAST_LIMIT, "the pattern nests deeper than the limit of %d", MAX_GROUP_NESTING);
    if (error == PCRE2_ERROR_PATTERN_TOO_LARGE || error == PCRE2_ERROR_DFA_WSSIZE)
        pc_fail(PRECAST_LIMIT, "the pattern expands past the limit of 64 KiB");
    pc_invalid(l, "the pattern is malformed: %s", (const char *)cause);
}

static void free_regex(void *resource) {
    pc_regex *regex = resource;
    pcre2_match_data_free(regex->found);
    pcre2_code_free(regex->code);
}

/* Text that is not UTF-8 would be an error to PCRE2. Here a stray byte is the replacement character. */
static pc_text as_unicode(pc_arena *arena, precast_string string, const char *for_zero) {
    pc_text text = {.arena = arena};
    while (string.size) {
        uint32_t code = pc_next_code_point(&string);
        if (code || !for_zero)
            pc_append_code_point(&text, code);
        else
            pc_print(&text, "%s", for_zero);
    }
    return text;
}

pc_regex *pc_regex_compile(pc_lower *l, precast_string pattern) {
    pc_text given = as_unicode(l->arena, pattern, "\\x00");
    const char *spelled = respell(l, pc_text_string(&given));
    pc_regex *regex = PC_NEW(l->arena, pc_regex);
    *regex = (pc_regex){l, .workspace = PC_ARRAY(l->arena, int, FIRST_WORKSPACE), .room = FIRST_WORKSPACE};
    pc_defer(l->arena, free_regex, regex);
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context)
        pc_raise(pc_out_of_memory());
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    pcre2_set_parens_nest_limit(context, MAX_GROUP_NESTING + 2); /* respelling adds some */
    int error = PCRE2_ERROR_NOMEMORY;
    PCRE2_SIZE offset;
    uint32_t options = PCRE2_UTF | PCRE2_ANCHORED | PCRE2_ALT_CIRCUMFLEX | PCRE2_DUPNAMES | PCRE2_NO_AUTO_POSSESS |
                       PCRE2_NO_START_OPTIMIZE;
    regex->code = pcre2_compile((PCRE2_SPTR)spelled, PCRE2_ZERO_TERMINATED, options, &error, &offset, context);
    pcre2_compile_context_free(context);
    if (!regex->code)
        refuse(l, error);
    regex->found = pcre2_match_data_create(1, NULL);
    if (!regex->found)
        pc_raise(pc_out_of_memory());
    return regex;
}

precast_string pc_as_unicode(pc_arena *arena, precast_string string) {
    pc_text text = as_unicode(arena, string, NULL);
    return (precast_string){pc_text_string(&text), text.length};
}

bool pc_regex_matches_at(pc_regex *regex, precast_string text, size_t start, size_t *end) {
    for (;;) {
        /* The first match that it gives is the longest. */
        int result =
            pcre2_dfa_match(regex->code, (PCRE2_SPTR)text.data, text.size, start, PCRE2_NO_UTF_CHECK | PCRE2_NOTEOL,
                            regex->found, NULL, regex->workspace, regex->room);
        *end = result >= 0 ? pcre2_get_ovector_pointer(regex->found)[1] : start;
        if (result >= 0 || result == PCRE2_ERROR_NOMATCH)
            return result >= 0;
        if (result != PCRE2_ERROR_DFA_WSSIZE || regex->room >= MAX_WORKSPACE)
            refuse(regex->l, result);
        regex->room *= 4;
        regex->workspace = PC_ARRAY(regex->l->arena, int, regex->room);
    }
}

bool pc_regex_matches(pc_regex *regex, precast_string string) {
    precast_string text = pc_as_unicode(regex->l->arena, string);
    size_t end;
    return pc_regex_matches_at(regex, text, 0, &end) && end == text.size;
}
