/* Errors, in two forms.
 *
 * Code that runs requests or holds resources returns a pc_status and passes it up with PC_TRY.
 * Code that builds (import, lowering, passes, code generation) keeps all it owns in an arena and
 * *raises*: control goes to the nearest pc_catch of the thread, and freeing the arena cleans up.
 * A function that returns a pc_status never raises. One that takes an arena or makes expressions may. */
#ifndef PC_BASE_STATUS_H
#define PC_BASE_STATUS_H

#include <stdarg.h>

#include "precast.h"

typedef precast_status *pc_status;

#define PC_MUST_USE __attribute__((warn_unused_result))
#define PC_PRINTF(format_index, first) __attribute__((format(printf, format_index, first)))
#define PC_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PC_MAX(a, b) ((a) > (b) ? (a) : (b))

#define PC_TRY(call)                                                                                                   \
    do {                                                                                                               \
        pc_status pc_tried = (call);                                                                                   \
        if (pc_tried)                                                                                                  \
            return pc_tried;                                                                                           \
    } while (0)

PC_MUST_USE pc_status pc_error(precast_code code, const char *format, ...) PC_PRINTF(2, 3)
    __attribute__((returns_nonnull));
PC_MUST_USE pc_status pc_verror(precast_code code, const char *format, va_list arguments) PC_PRINTF(2, 0)
    __attribute__((returns_nonnull));
/* Allocates nothing. */
PC_MUST_USE pc_status pc_out_of_memory(void) __attribute__((returns_nonnull));
/* Consumes `status` and gives one that reads "context: message". NULL stays NULL. */
PC_MUST_USE pc_status pc_annotate(pc_status status, const char *format, ...) PC_PRINTF(2, 3);
/* The first of two statuses that is a failure; frees the other. */
PC_MUST_USE pc_status pc_first_error(pc_status first, pc_status second);

/* Calls `body` and returns what it raises, or NULL. */
PC_MUST_USE pc_status pc_catch(void (*body)(void *user), void *user);
_Noreturn void pc_raise(pc_status status);
_Noreturn void pc_fail(precast_code code, const char *format, ...) PC_PRINTF(2, 3);

static inline void pc_check(pc_status status) {
    if (status)
        pc_raise(status);
}

#endif
