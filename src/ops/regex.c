/* Regular expressions for RegexFullMatch, as a Thompson automaton. The C library's regcomp has another
 * syntax, and a hostile pattern can make it take exponential time and memory. */
#include <string.h>

#include "base/utf8.h"
#include "ops/strings.h"

#define MAX_INSTRUCTIONS 20000
#define MAX_REPEATS 1000
#define MAX_GROUP_NESTING 64
#define NONE UINT32_MAX /* before and after the text */

typedef struct range {
    uint32_t first, last;
} range;

typedef PC_VEC(range) ranges;

/* Targets are relative, so that a piece of code can be moved and repeated. */
typedef struct instruction {
    enum { TAKE, FORK, JUMP, AT_START, AT_END, AT_BOUNDARY } kind;
    int target;   /* of FORK, which also goes on to the next instruction, and of JUMP */
    bool negated; /* for TAKE and AT_BOUNDARY */
    ranges set;
} instruction;

typedef PC_VEC(instruction) code;

struct pc_regex {
    code code;
    int *states, *pending;
    int64_t *seen_at; /* the step at which each instruction was last reached */
    int64_t step;
};

typedef struct parser {
    pc_lower *l;
    precast_string rest;
    bool any_case, dot_takes_newline;
    int depth;
} parser;

static const range digits[] = {{'0', '9'}}, spaces[] = {{'\t', '\n'}, {'\f', '\r'}, {' ', ' '}};
static const range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};

static bool holds(const range *set, int count, uint32_t c) {
    for (int i = 0; i < count; i++)
        if (c >= set[i].first && c <= set[i].last)
            return true;
    return false;
}

static bool peek(const parser *p, const char *text) {
    return p->rest.size >= strlen(text) && !memcmp(p->rest.data, text, strlen(text));
}

static bool consume(parser *p, const char *text) {
    if (!peek(p, text))
        return false;
    p->rest.data += strlen(text);
    p->rest.size -= strlen(text);
    return true;
}

static uint32_t next(parser *p) {
    if (!p->rest.size)
        pc_invalid(p->l, "the pattern ends inside a group, a class or an escape");
    return pc_next_code_point(&p->rest);
}

static void emit(parser *p, code *out, instruction added) {
    if (out->count == MAX_INSTRUCTIONS)
        pc_fail(PRECAST_LIMIT, "the pattern expands past the limit of %d steps", MAX_INSTRUCTIONS);
    PC_PUSH(p->l->arena, *out, added);
}

static void append(parser *p, code *out, code piece) {
    for (int i = 0; i < piece.count; i++)
        emit(p, out, piece.items[i]);
}

/* ---- Characters and classes ---- */

static void add_range(parser *p, ranges *set, uint32_t first, uint32_t last) {
    PC_PUSH(p->l->arena, *set, (range){first, last});
    for (uint32_t c = PC_MAX(first, 'A'); p->any_case && c <= PC_MIN(last, 'z'); c++)
        if (c <= 'Z' || c >= 'a')
            PC_PUSH(p->l->arena, *set, (range){c ^ 0x20, c ^ 0x20});
}

/* \d, \s, \w and their opposites. */
static bool parse_named_class(parser *p, ranges *set) {
    static const struct {
        const char *name, *opposite;
        const range *set;
        int count;
    } classes[] = {{"\\d", "\\D", digits, PC_COUNT(digits)},
                   {"\\s", "\\S", spaces, PC_COUNT(spaces)},
                   {"\\w", "\\W", word, PC_COUNT(word)}};
    if (peek(p, "[:"))
        pc_unsupported(p->l, "classes such as [:alpha:] are not supported in a pattern");
    for (int i = 0; i < PC_COUNT(classes); i++) {
        const range *own = classes[i].set;
        int count = classes[i].count;
        if (consume(p, classes[i].name)) {
            for (int j = 0; j < count; j++)
                PC_PUSH(p->l->arena, *set, own[j]);
            return true;
        }
        if (consume(p, classes[i].opposite)) {
            for (int j = 0; j <= count; j++)
                PC_PUSH(p->l->arena, *set,
                        (range){j ? own[j - 1].last + 1 : 0, j < count ? own[j].first - 1 : PC_LAST_CODE_POINT});
            return true;
        }
    }
    return false;
}

static uint32_t parse_hexadecimal(parser *p) {
    bool braced = consume(p, "{");
    uint32_t value = 0;
    for (int i = 0; braced ? !consume(p, "}") : i < 2; i++) {
        uint32_t c = next(p), letter = (c | 0x20) - 'a';
        if ((letter > 5 && !holds(digits, 1, c)) || i == 6)
            pc_invalid(p->l, "the pattern has a malformed \\x escape");
        value = value * 16 + (letter > 5 ? c - '0' : letter + 10);
    }
    return value;
}

static uint32_t parse_character(parser *p) {
    static const char letters[] = "afnrtv", controls[] = "\a\f\n\r\t\v";
    if (!consume(p, "\\"))
        return next(p);
    if (consume(p, "x"))
        return parse_hexadecimal(p);
    uint32_t c = next(p);
    if (c == '_' || !holds(word, PC_COUNT(word), c))
        return c;
    const char *letter = strchr(letters, (int)c);
    if (!letter)
        pc_unsupported(p->l, "the escape \\%c is not supported in a pattern", (int)c);
    return (uint32_t)controls[letter - letters];
}

static instruction parse_class(parser *p) {
    instruction take = {TAKE, .negated = consume(p, "^")};
    do {
        if (parse_named_class(p, &take.set))
            continue;
        uint32_t first = parse_character(p), last = !peek(p, "-]") && consume(p, "-") ? parse_character(p) : first;
        if (last < first)
            pc_invalid(p->l, "the pattern has a range that runs backwards");
        add_range(p, &take.set, first, last);
    } while (!consume(p, "]"));
    return take;
}

static instruction parse_single(parser *p) {
    instruction take = {TAKE};
    if (consume(p, "^") || consume(p, "\\A"))
        return (instruction){AT_START};
    if (consume(p, "$") || consume(p, "\\z"))
        return (instruction){AT_END};
    if (consume(p, "\\b"))
        return (instruction){AT_BOUNDARY};
    if (consume(p, "\\B"))
        return (instruction){AT_BOUNDARY, .negated = true};
    if (consume(p, "["))
        return parse_class(p);
    if (peek(p, "*") || peek(p, "+") || peek(p, "?"))
        pc_invalid(p->l, "the pattern repeats nothing");
    if (consume(p, ".")) {
        take.negated = true;
        if (!p->dot_takes_newline)
            add_range(p, &take.set, '\n', '\n');
    } else if (!parse_named_class(p, &take.set)) {
        uint32_t c = parse_character(p);
        add_range(p, &take.set, c, c);
    }
    return take;
}

/* ---- Structure ---- */

static code parse_alternatives(parser *p);

static code parse_group(parser *p) {
    parser outer = *p;
    if (++p->depth > MAX_GROUP_NESTING)
        pc_fail(PRECAST_LIMIT, "the pattern nests deeper than the limit of %d", MAX_GROUP_NESTING);
    if (consume(p, "?P<")) {
        while (next(p) != '>')
            continue;
    } else if (consume(p, "?")) {
        for (uint32_t flag = next(p); flag != ':'; flag = next(p)) {
            if (flag == ')') { /* the flags last to the end of the group around */
                p->depth--;
                return (code){0};
            }
            if (flag != 'i' && flag != 's')
                pc_unsupported(p->l, "a pattern's groups may set only the flags i and s");
            *(flag == 'i' ? &p->any_case : &p->dot_takes_newline) = true;
        }
    }
    code inside = parse_alternatives(p);
    next(p);
    outer.rest = p->rest;
    *p = outer;
    return inside;
}

/* -1 if there are no digits. */
static int parse_count(parser *p) {
    int count = -1;
    while (p->rest.size && holds(digits, 1, (unsigned char)*p->rest.data)) {
        count = PC_MAX(count, 0) * 10 + (int)(next(p) - '0');
        if (count > MAX_REPEATS)
            pc_fail(PRECAST_LIMIT, "the pattern repeats more often than the limit of %d", MAX_REPEATS);
    }
    return count;
}

/* `most` is -1 for no limit. Braces that hold no count are ordinary characters. */
static bool parse_repeat(parser *p, int *least, int *most) {
    precast_string start = p->rest;
    *least = peek(p, "+");
    *most = peek(p, "?") ? 1 : -1;
    if (consume(p, "*") || consume(p, "+") || consume(p, "?"))
        return true;
    if (!consume(p, "{"))
        return false;
    *least = parse_count(p);
    *most = consume(p, ",") ? parse_count(p) : *least;
    if (*least >= 0 && consume(p, "}"))
        return true;
    p->rest = start;
    return false;
}

static void parse_term(parser *p, code *out) {
    code atom = {0};
    if (consume(p, "("))
        atom = parse_group(p);
    else
        emit(p, &atom, parse_single(p));
    int least, most;
    if (parse_repeat(p, &least, &most))
        consume(p, "?"); /* a full match does not depend on greed */
    else
        least = most = 1;
    if (most >= 0 && most < least)
        pc_invalid(p->l, "the pattern has a count that runs backwards");
    for (int i = 0; i < least; i++)
        append(p, out, atom);
    for (int i = least; i < (most < 0 ? least + 1 : most); i++) {
        emit(p, out, (instruction){FORK, atom.count + 1 + (most < 0)});
        append(p, out, atom);
    }
    if (most < 0)
        emit(p, out, (instruction){JUMP, -atom.count - 1});
}

static code parse_alternatives(parser *p) {
    code out = {0};
    pc_ints exits = {0};
    for (bool more = true; more;) {
        code choice = {0};
        while (p->rest.size && !peek(p, "|") && !peek(p, ")"))
            parse_term(p, &choice);
        more = consume(p, "|");
        if (more)
            emit(p, &out, (instruction){FORK, choice.count + 2});
        append(p, &out, choice);
        if (more) {
            PC_PUSH(p->l->arena, exits, out.count);
            emit(p, &out, (instruction){JUMP});
        }
    }
    for (int i = 0; i < exits.count; i++)
        out.items[exits.items[i]].target = out.count - exits.items[i];
    return out;
}

pc_regex *pc_regex_compile(pc_lower *l, precast_string pattern) {
    parser p = {.l = l, .rest = pattern};
    pc_regex *regex = PC_NEW(l->arena, pc_regex);
    regex->code = parse_alternatives(&p);
    if (p.rest.size)
        pc_invalid(l, "the pattern has a ')' that closes nothing");
    int count = regex->code.count + 1;
    regex->states = PC_ARRAY(l->arena, int, count);
    regex->pending = PC_ARRAY(l->arena, int, count);
    regex->seen_at = PC_ARRAY(l->arena, int64_t, count);
    return regex;
}

/* ---- Matching ---- */

static bool passes(const instruction *test, uint32_t before, uint32_t after) {
    if (test->kind == AT_BOUNDARY)
        return (holds(word, PC_COUNT(word), before) != holds(word, PC_COUNT(word), after)) != test->negated;
    return test->kind == FORK || (test->kind == AT_START && before == NONE) || (test->kind == AT_END && after == NONE);
}

static void reach(pc_regex *regex, int state, int *pending_count) {
    if (regex->seen_at[state] != regex->step)
        regex->pending[(*pending_count)++] = state;
    regex->seen_at[state] = regex->step;
}

/* Replaces `count` states by those that they lead to by taking `after`, and returns how many. */
static int advance(pc_regex *regex, int count, uint32_t before, uint32_t after) {
    int pending = 0, taken = 0;
    regex->step++;
    for (int i = 0; i < count; i++)
        reach(regex, regex->states[i], &pending);
    while (pending) {
        int state = regex->pending[--pending];
        if (state == regex->code.count)
            continue;
        const instruction *at = &regex->code.items[state];
        if (at->kind == TAKE && holds(at->set.items, at->set.count, after) != at->negated)
            regex->states[taken++] = state + 1;
        if (at->kind == FORK || at->kind == JUMP)
            reach(regex, state + at->target, &pending);
        if (passes(at, before, after))
            reach(regex, state + 1, &pending);
    }
    return taken;
}

bool pc_regex_matches(pc_regex *regex, precast_string text) {
    int count = 1;
    regex->states[0] = 0;
    uint32_t before = NONE;
    while (text.size) {
        uint32_t after = pc_next_code_point(&text);
        count = advance(regex, count, before, after);
        before = after;
    }
    advance(regex, count, before, NONE);
    return regex->seen_at[regex->code.count] == regex->step;
}
