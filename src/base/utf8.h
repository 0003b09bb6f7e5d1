/* UTF-8, to and from code points. */
#ifndef PC_BASE_UTF8_H
#define PC_BASE_UTF8_H

#include "base/text.h"

#define PC_LAST_CODE_POINT 0x10ffffU
/* Stands for what is not Unicode. */
#define PC_REPLACEMENT_CHARACTER 0xfffdU

/* Appends the replacement character for a surrogate, or a number past the last code point. */
void pc_append_code_point(pc_text *text, uint32_t code);

/* Reads the character at the start of `size` bytes, which are at least one, and returns its length. A byte
 * that starts no well-formed character has the length 1 and reads as the replacement character. */
size_t pc_read_code_point(const char *bytes, size_t size, uint32_t *code);

#endif
