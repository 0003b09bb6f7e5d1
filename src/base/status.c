#include "base/status.h"

#include <setjmp.h>
#include <stdio.h>

#include "base/memory.h"

struct precast_status {
    precast_code code;
    const char *message; /* follows the struct in the same allocation */
};

static precast_status out_of_memory = {PRECAST_OUT_OF_MEMORY, "out of host memory"};

pc_status pc_out_of_memory(void) {
    return &out_of_memory;
}

pc_status pc_verror(precast_code code, const char *format, va_list arguments) {
    va_list measured;
    va_copy(measured, arguments);
    int length = vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    pc_status status = length < 0 ? NULL : pc_malloc(sizeof *status + (size_t)length + 1);
    if (!status)
        return &out_of_memory;
    char *message = (char *)(status + 1);
    (void)vsnprintf(message, (size_t)length + 1, format, arguments);
    *status = (precast_status){code, message};
    return status;
}

pc_status pc_error(precast_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pc_status status = pc_verror(code, format, arguments);
    va_end(arguments);
    return status;
}

pc_status pc_annotate(pc_status status, const char *format, ...) {
    if (!status || status == &out_of_memory)
        return status;
    va_list arguments;
    va_start(arguments, format);
    pc_status context = pc_verror(status->code, format, arguments);
    va_end(arguments);
    if (context == &out_of_memory)
        return status;
    pc_status joined = pc_error(status->code, "%s: %s", context->message, status->message);
    precast_status_free(context);
    if (joined == &out_of_memory)
        return status;
    precast_status_free(status);
    return joined;
}

pc_status pc_first_error(pc_status first, pc_status second) {
    if (!first)
        return second;
    precast_status_free(second);
    return first;
}

precast_status *precast_status_create(precast_code code, const char *message) {
    return pc_error(code == PRECAST_OK ? PRECAST_CALLBACK : code, "%s", message ? message : "");
}

precast_code precast_status_code(const precast_status *status) {
    return status ? status->code : PRECAST_OK;
}

const char *precast_status_message(const precast_status *status) {
    return status ? status->message : "";
}

void precast_status_free(precast_status *status) {
    if (status != &out_of_memory)
        pc_free(status);
}

/* ---- Raising ---- */

static _Thread_local jmp_buf *innermost_catch;
static _Thread_local pc_status raised;

pc_status pc_catch(void (*body)(void *user), void *user) {
    jmp_buf here;
    jmp_buf *volatile outer = innermost_catch;
    if (setjmp(here)) {
        innermost_catch = outer;
        return raised;
    }
    innermost_catch = &here;
    body(user);
    innermost_catch = outer;
    return NULL;
}

void pc_raise(pc_status status) {
    raised = status;
    longjmp(*innermost_catch, 1);
}

void pc_fail(precast_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pc_status status = pc_verror(code, format, arguments);
    va_end(arguments);
    pc_raise(status);
}
