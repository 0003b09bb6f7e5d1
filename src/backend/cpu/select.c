/* Steps that choose elements: compaction and non-maximum suppression. */
#include <string.h>

#include "backend/cpu/kernel.h"

static void *input_data(const pc_cpu_kernel *kernel, const pc_cpu_call *call, int index) {
    return call->tensors[kernel->step->inputs.items[index]->id];
}

static void *output_data(const pc_cpu_kernel *kernel, const pc_cpu_call *call, int index) {
    return call->tensors[kernel->step->outputs.items[index]->id];
}

pc_status pc_run_compact(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    int64_t length = pc_cpu_dim(call, kernel->step->inputs.items[0]->shape.dims[0]), count = 0;
    const uint8_t *chosen = input_data(kernel, call, 0);
    int64_t *positions = output_data(kernel, call, 0);
    for (int64_t i = 0; i < length; i++) {
        memcpy(positions + count, &i, sizeof i);
        count += chosen[i] != 0;
    }
    /* A defined tail keeps folded constants, and so engine files, reproducible. */
    if (count < length)
        memset(positions + count, 0, (size_t)(length - count) * sizeof *positions);
    memcpy(output_data(kernel, call, 1), &count, sizeof count);
    return NULL;
}

typedef struct box {
    float low_y, low_x, high_y, high_x;
} box;

typedef struct nms_run {
    const char *boxes;
    const void *counts;
    uint8_t *kept;
    int64_t length, most;
    float threshold;
    const void *labels; /* may be NULL */
} nms_run;

typedef struct candidate {
    box box;
    int64_t label;
} candidate;

static float area_of(box b) {
    return (b.high_y - b.low_y) * (b.high_x - b.low_x);
}

static bool suppresses(box a, box b, float threshold) {
    float height = PC_MIN(a.high_y, b.high_y) - PC_MAX(a.low_y, b.low_y);
    float width = PC_MIN(a.high_x, b.high_x) - PC_MAX(a.low_x, b.low_x);
    if (!(height > 0 && width > 0))
        return false;
    float shared = height * width;
    return shared / (area_of(a) + area_of(b) - shared) > threshold;
}

static void suppress_groups(const void *user, void *memory, int64_t from, int64_t to) {
    const nms_run *run = user;
    candidate *winners = memory;
    for (int64_t group = from; group < to; group++) {
        uint8_t *kept = run->kept + group * run->length;
        memset(kept, 0, (size_t)run->length);
        int64_t asked = pc_load_scalar(PRECAST_INT64, run->counts, group).i;
        int64_t candidates = PC_MIN(asked, run->length), count = 0;
        for (int64_t i = 0; i < candidates && count < run->most; i++) {
            int64_t at = group * run->length + i;
            candidate next = {.label = run->labels ? pc_load_scalar(PRECAST_INT32, run->labels, at).i : 0};
            memcpy(&next.box, run->boxes + (size_t)at * sizeof(box), sizeof(box));
            int64_t rival = 0;
            while (rival < count &&
                   (winners[rival].label != next.label || !suppresses(winners[rival].box, next.box, run->threshold)))
                rival++;
            if (rival == count) {
                winners[count++] = next;
                kept[i] = 1;
            }
        }
    }
}

pc_status pc_run_nms(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    const pc_shape *shape = &kernel->step->inputs.items[0]->shape;
    int64_t groups = pc_cpu_dim(call, shape->dims[0]);
    nms_run run = {input_data(kernel, call, 0),
                   input_data(kernel, call, 1),
                   output_data(kernel, call, 0),
                   pc_cpu_dim(call, shape->dims[1]),
                   pc_load_scalar(PRECAST_INT64, input_data(kernel, call, 2), 0).i,
                   (float)pc_load_scalar(PRECAST_FLOAT32, input_data(kernel, call, 3), 0).f,
                   kernel->step->inputs.count > 4 ? input_data(kernel, call, 4) : NULL};
    if (!run.length)
        return NULL;
    pc_cpu_work work = {.count = groups,
                        .operations = (double)groups * (double)run.length * (double)run.length,
                        .memory = (size_t)run.length * sizeof(candidate),
                        .run = suppress_groups,
                        .user = &run};
    return pc_cpu_share(call, &work);
}
