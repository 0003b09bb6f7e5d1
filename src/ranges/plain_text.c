/* Undoes what editors, shells and other systems do to a file of text. */
#include <ctype.h>
#include <iconv.h>
#include <string.h>

#include "ranges/range_text.h"

_Noreturn static void refuse_at(const char *text, size_t length, const char *cause) {
    int line = 1;
    for (size_t i = 0; i < length; i++)
        line += text[i] == '\n';
    pc_fail(PRECAST_INVALID_ARGUMENT, "line %d %s", line, cause);
}

static const char *as_utf8(pc_arena *arena, pc_bytes bytes) {
    bool utf16 = bytes.size >= 2 && (!memcmp(bytes.data, "\xff\xfe", 2) || !memcmp(bytes.data, "\xfe\xff", 2));
    size_t left = bytes.size, room = 2 * bytes.size;
    char *text = pc_alloc(arena, room + 1, 1), *from = (char *)bytes.data, *to = text;
    iconv_t decoder = iconv_open("UTF-8", utf16 ? "UTF-16" : "UTF-8");
    if ((intptr_t)decoder == -1)
        pc_fail(PRECAST_UNSUPPORTED, "this system's iconv cannot read %s", utf16 ? "UTF-16" : "UTF-8");
    if (left)
        iconv(decoder, &from, &left, &to, &room);
    iconv_close(decoder);
    if (memchr(text, 0, (size_t)(to - text)))
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "it has zero bytes, so it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8");
    if (left)
        refuse_at(text, (size_t)(to - text), utf16 ? "is not valid UTF-16" : "is not UTF-8; save the text as UTF-8");
    return text;
}

/* Read as they stand, these would become part of a name. */
static void check_pasted(const pc_text *before, const char *at) {
    static const char *const curly[] = {"\u2018", "\u2019", "\u201c", "\u201d"};
    for (int i = 0; i < PC_COUNT(curly); i++)
        if (!strncmp(at, curly[i], strlen(curly[i])))
            refuse_at(before->data, before->length, "has a curly quote; write ' or \" in its place");
    bool word_starts = !before->length || isspace((unsigned char)before->data[before->length - 1]);
    if (word_starts && (!strncmp(at, "\u2013", strlen("\u2013")) || !strncmp(at, "\u2014", strlen("\u2014"))))
        refuse_at(before->data, before->length, "has a long dash; write -- in its place");
    if (!strncmp(at, "```", 3))
        refuse_at(before->data, before->length, "has a Markdown fence, ```; remove it");
}

/* What editors and other systems put in place of plain characters, and the plain ones. */
static const char *const spellings[][2] = {{"\r\n", "\n"},  {"\r", "\n"},    {"\xef\xbb\xbf", ""}, {"\u200b", ""},
                                           {"\x1a", ""},    {"\u00a0", " "}, {"\t", " "},          {"\uff0c", ","},
                                           {"\uff1a", ":"}, {"\u3000", " "}};
enum { LINE_SPELLINGS = 2 };

/* The length of the comment or continuation mark at `at`, which follows `before`. */
static size_t ignorable(const char *at, char before) {
    bool word_starts = before == ' ' || before == '\n' || before == ',';
    bool comment =
        (*at == '#' && (word_starts || isdigit((unsigned char)before))) || (strncmp(at, "//", 2) == 0 && word_starts);
    if (comment)
        return strcspn(at, "\r\n");
    if (!strchr("\\^`", *at)) /* the marks of sh, cmd and PowerShell */
        return 0;
    return strspn(at + 1 + strspn(at + 1, " \t"), "\r\n") > 0;
}

const char *pc_plain_text(pc_arena *arena, pc_bytes bytes) {
    pc_text text = {.arena = arena};
    bool quoted = false;
    for (const char *at = as_utf8(arena, bytes); *at;) {
        size_t skipped = quoted ? 0 : ignorable(at, (char)(text.length ? text.data[text.length - 1] : '\n'));
        if (skipped) {
            at += skipped;
            continue;
        }
        if (!quoted)
            check_pasted(&text, at);
        int spelling = 0;
        int last = quoted ? LINE_SPELLINGS : PC_COUNT(spellings);
        while (spelling < last && strncmp(at, spellings[spelling][0], strlen(spellings[spelling][0])) != 0)
            spelling++;
        if (spelling < last) {
            pc_print(&text, "%s", spellings[spelling][1]);
            at += strlen(spellings[spelling][0]);
            quoted = false;
            continue;
        }
        size_t length = quoted && at[0] == '\\' && (at[1] == '"' || at[1] == '\\') ? 2 : 1;
        quoted = *at != '\n' && quoted != (*at == '"');
        pc_append(&text, at, length);
        at += length;
    }
    return pc_text_string(&text);
}
