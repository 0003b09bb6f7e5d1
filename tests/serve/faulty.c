/* A plugin whose one operator copies its input. It reports a device fault if the first element is negative, and
 * otherwise takes that many milliseconds. */
#include <string.h>
#include <unistd.h>

#include "precast.h"

static precast_status *shape(void *user, const precast_call *call) {
    (void)user;
    call->outputs[0] = call->inputs[0];
    return NULL;
}

static precast_status *compute(void *user, const precast_call *call) {
    (void)user;
    const float *x = call->inputs[0].data;
    if (x[0] < 0)
        return precast_status_create(PRECAST_DEVICE_FAULT, "a planted fault");
    usleep((unsigned)(1000 * x[0]));
    memcpy(call->outputs[0].data, x, sizeof *x);
    return NULL;
}

PRECAST_API precast_plugin_fn precast_plugin_ops;

const precast_custom_op *precast_plugin_ops(size_t *count) {
    static const precast_custom_op op = {sizeof op, "test", "Faulty", "1", shape, compute};
    *count = 1;
    return &op;
}
