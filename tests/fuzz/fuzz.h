/* What the fuzz targets share. Besides a sanitizer's report, an internal error is a finding. */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn static inline void fuzz_report(const char *what, const char *detail) {
    fprintf(stderr, "finding: %s: %s\n", what, detail);
    abort();
}

/* Frees the status, and says whether it was success. */
static inline bool fuzz_accept(pc_status status) {
    if (!status)
        return true;
    if (precast_status_code(status) == PRECAST_INTERNAL || !*precast_status_message(status))
        fuzz_report("an internal error", precast_status_message(status));
    precast_status_free(status);
    return false;
}

/* For work that can fail only for want of memory. */
static inline void fuzz_require(pc_status status) {
    if (status && precast_status_code(status) != PRECAST_OUT_OF_MEMORY)
        fuzz_report("a failure that cannot be", precast_status_message(status));
    precast_status_free(status);
}

/* Calls `body` with the input as a pc_bytes. */
static inline void fuzz_try(void (*body)(pc_arena *arena, void *bytes), const uint8_t *data, size_t size) {
    precast_set_log_level(PRECAST_LOG_OFF);
    fuzz_accept(pc_with_arena(body, &(pc_bytes){data, size}));
}

/* Options for a small, quiet run on the CPU. */
static inline precast_options *fuzz_options(void) {
    static const char *const settings[][2] = {
        {"device", "cpu"}, {"cache_mode", "off"}, {"threads", "1"}, {"memory_limit", "16M"}, {"log_level", "off"}};
    precast_set_log_level(PRECAST_LOG_OFF);
    precast_options *options = NULL;
    fuzz_require(precast_options_create(&options));
    for (int i = 0; i < PC_COUNT(settings); i++)
        fuzz_require(precast_options_set(options, settings[i][0], settings[i][1]));
    return options;
}

#endif
