/* ONNX Runtime's tables of functions, errors, the log and memory. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "provider.h"

#define MESSAGE_BYTES 4096

const OrtApi *ort;
const OrtEpApi *ort_ep;

OrtStatus *failure(OrtErrorCode code, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(code, message);
}

/* Not ORT_EP_FAIL: Python would answer that by running the model on the CPU from then on. */
OrtStatus *from_precast(precast_status *status) {
    if (!status)
        return NULL;
    precast_code code = precast_status_code(status);
    bool of_request = code == PRECAST_INVALID_ARGUMENT || code == PRECAST_OUT_OF_RANGE;
    OrtStatus *converted =
        failure(of_request ? ORT_INVALID_ARGUMENT : ORT_FAIL, "Precast: %s", precast_status_message(status));
    precast_status_free(status);
    return converted;
}

void log_info(const OrtLogger *logger, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    ort->ReleaseStatus(ort->Logger_LogMessage(logger, ORT_LOGGING_LEVEL_INFO, message, PROVIDER_NAME, 0, "Precast"));
}

typedef struct pool_block {
    struct pool_block *next;
    max_align_t data[];
} pool_block;

OrtStatus *pool_allocate(pool *memory, size_t count, size_t size, void *result) {
    pool_block *block = count < SIZE_MAX / 2 / size ? calloc(1, sizeof *block + count * size) : NULL;
    if (!block)
        return failure(ORT_FAIL, "Precast: out of host memory");
    block->next = memory->blocks;
    memory->blocks = block;
    void *data = block->data;
    memcpy(result, (const void *)&data, sizeof data);
    return NULL;
}

OrtStatus *pool_format(pool *memory, const char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    TRY(pool_allocate(memory, size, 1, (void *)text));
    va_start(arguments, format);
    (void)vsnprintf((char *)*text, size, format, arguments);
    va_end(arguments);
    return NULL;
}

void pool_free(pool *memory) {
    while (memory->blocks) {
        pool_block *block = memory->blocks;
        memory->blocks = block->next;
        free(block);
    }
}
