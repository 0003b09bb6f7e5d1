/* Undoes what editors, shells and other systems do to a file of text. */
#include <ctype.h>
#include <string.h>

#include "base/utf8.h"
#include "ranges/range_text.h"

static pc_bytes from_utf16(pc_arena *arena, pc_bytes bytes, bool big_endian) {
    pc_text text = {.arena = arena};
    uint32_t high = 0;
    for (size_t i = 0; i + 1 < bytes.size; i += 2) {
        uint32_t unit = (uint32_t)bytes.data[i + !big_endian] << 8 | bytes.data[i + big_endian];
        bool is_high = (unit & 0xfc00) == 0xd800;
        if (!is_high)
            pc_append_code_point(&text, high ? 0x10000 + ((high & 0x3ff) << 10 | (unit & 0x3ff)) : unit);
        high = is_high ? unit : 0;
    }
    return (pc_bytes){(const uint8_t *)pc_text_string(&text), text.length};
}

static const char *as_utf8(pc_arena *arena, pc_bytes bytes) {
    if (bytes.size >= 2 && (memcmp(bytes.data, "\xff\xfe", 2) == 0 || !bytes.data[1]))
        bytes = from_utf16(arena, bytes, false);
    else if (bytes.size >= 2 && (memcmp(bytes.data, "\xfe\xff", 2) == 0 || !bytes.data[0]))
        bytes = from_utf16(arena, bytes, true);
    if (memchr(bytes.data, 0, bytes.size))
        pc_fail(PRECAST_INVALID_ARGUMENT, "it is not text");
    return pc_copy_text(arena, (const char *)bytes.data, bytes.size);
}

/* What editors and other systems put in place of plain characters, and the plain ones. */
static const char *const spellings[][2] = {{"\r\n", "\n"},  {"\r", "\n"},     {"\xef\xbb\xbf", ""}, {"\u200b", ""},
                                           {"\x1a", ""},    {"\u00a0", " "},  {"\t", " "},          {"\u2018", "'"},
                                           {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""},     {"\uff0c", ","},
                                           {"\uff1a", ":"}, {"\u3000", " "}};
enum { LINE_SPELLINGS = 2 };

/* The length of the comment, Markdown fence or continuation mark at `at`, which follows `before`. */
static size_t ignorable(const char *at, char before) {
    bool word_starts = before == ' ' || before == '\n' || before == ',';
    bool comment =
        (*at == '#' && (word_starts || isdigit((unsigned char)before))) || (strncmp(at, "//", 2) == 0 && word_starts);
    if (comment || (before == '\n' && strncmp(at, "```", 3) == 0))
        return strcspn(at, "\r\n");
    return (*at == '\\' || *at == '^') && (at[1] == '\r' || at[1] == '\n');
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
