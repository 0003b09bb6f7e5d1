#include "base/utf8.h"

static bool is_character(uint32_t code) {
    return code <= PC_LAST_CODE_POINT && (code < 0xd800 || code > 0xdfff);
}

static size_t encoded_length(uint32_t code) {
    return (size_t)1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
}

void pc_append_code_point(pc_text *text, uint32_t code) {
    static const uint8_t leads[] = {[1] = 0, [2] = 0xc0, [3] = 0xe0, [4] = 0xf0};
    code = is_character(code) ? code : PC_REPLACEMENT_CHARACTER;
    size_t length = encoded_length(code);
    uint8_t bytes[4];
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        bytes[i] = (uint8_t)(0x80 | (code & 0x3f));
    bytes[0] = (uint8_t)(leads[length] | code);
    pc_append(text, bytes, length);
}

size_t pc_read_code_point(const char *bytes, size_t size, uint32_t *code) {
    uint8_t lead = (uint8_t)bytes[0];
    *code = lead < 0x80 ? lead : PC_REPLACEMENT_CHARACTER;
    if (lead < 0xc0 || lead >= 0xf8)
        return 1;
    size_t length = (size_t)2 + (lead >= 0xe0) + (lead >= 0xf0);
    uint32_t found = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if (i == size || ((uint8_t)bytes[i] & 0xc0) != 0x80)
            return 1;
        found = found << 6 | ((uint8_t)bytes[i] & 0x3fU);
    }
    if (!is_character(found) || encoded_length(found) != length)
        return 1;
    *code = found;
    return length;
}
