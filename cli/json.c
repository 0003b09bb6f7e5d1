/* The JSON that failures need too, so nothing here ends the process. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

json_t *cli_json_text(const char *text, size_t size) {
    json_t *value = json_stringn(size ? text : "", size);
    char *plain = value || !size ? NULL : malloc(size);
    if (!plain)
        return value;
    for (size_t i = 0; i < size; i++)
        plain[i] = (char)(text[i] & 0x80 ? '?' : text[i]);
    value = json_stringn(plain, size);
    free(plain);
    return value;
}

json_t *cli_json_name(const char *name) {
    return cli_json_text(name, strlen(name));
}

void cli_print_json(const json_t *value) {
    json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9) | JSON_INDENT(2));
    printf("\n");
}
