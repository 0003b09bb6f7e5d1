/* Operators in the domain "faulty". Each copies its float32 input, unless it fails as its name says. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "precast.h"

static precast_status *same_shape(void *user, const precast_call *call) {
    (void)user;
    call->outputs[0].dtype = call->inputs[0].dtype;
    call->outputs[0].rank = call->inputs[0].rank;
    memcpy(call->outputs[0].shape, call->inputs[0].shape, sizeof call->inputs[0].shape);
    return NULL;
}

static precast_status *die_in_build(void *user, const precast_call *call) {
    raise(SIGKILL);
    return same_shape(user, call);
}

/* Copies, and says whether any element is above 100. */
static bool copy(const precast_call *call) {
    int64_t count = 1;
    bool large = false;
    for (int axis = 0; axis < call->inputs[0].rank; axis++)
        count *= call->inputs[0].shape[axis];
    for (int64_t i = 0; i < count; i++) {
        float element = ((const float *)call->inputs[0].data)[i];
        ((float *)call->outputs[0].data)[i] = element;
        large |= element > 100;
    }
    return large;
}

static precast_status *crash_if_large(void *user, const precast_call *call) {
    (void)user;
    if (copy(call))
        raise(SIGABRT);
    return NULL;
}

static precast_status *hang_if_large(void *user, const precast_call *call) {
    (void)user;
    while (copy(call))
        pause();
    return NULL;
}

PRECAST_API precast_plugin_fn precast_plugin_ops;

const precast_custom_op *precast_plugin_ops(size_t *count) {
    static const precast_custom_op ops[] = {
        {sizeof ops[0], "faulty", "DieInBuild", "1", die_in_build, crash_if_large},
        {sizeof ops[0], "faulty", "CrashIfLarge", "1", same_shape, crash_if_large},
        {sizeof ops[0], "faulty", "HangIfLarge", "1", same_shape, hang_if_large},
    };
    *count = sizeof ops / sizeof ops[0];
    return ops;
}
