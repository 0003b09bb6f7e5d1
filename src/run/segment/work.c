#include "run/segment/work.h"

#include <math.h>

static double size_of(const pc_frame *frame, pc_expr dim) {
    return (double)pc_value_of(frame, dim).i;
}

static double elements_of(const pc_frame *frame, const pc_shape *shape, int from) {
    double count = 1;
    for (int i = from; i < shape->rank; i++)
        count *= size_of(frame, shape->dims[i]);
    return count;
}

static double flops_of(const pc_frame *frame, const pc_step *step) {
    switch (step->kind) {
    case PC_STEP_MATMUL:
        return 2 * elements_of(frame, &step->domain, 0) * size_of(frame, step->matmul.depth);
    case PC_STEP_CONV:
        return 2 * elements_of(frame, &step->domain, 0) * elements_of(frame, &step->inputs.items[1]->shape, 1);
    case PC_STEP_ATTENTION: {
        const pc_expr *dims = step->domain.dims;
        double scores = size_of(frame, dims[0]) * size_of(frame, dims[1]) * size_of(frame, dims[2]) *
                        size_of(frame, step->attention.keys);
        return 2 * scores * (size_of(frame, step->attention.features) + size_of(frame, dims[3]));
    }
    case PC_STEP_RECURRENT:
        return 2 * elements_of(frame, &step->inputs.items[PC_RECURRENT_SUMS]->shape, 0) *
               size_of(frame, step->outputs.items[0]->shape.dims[3]);
    default:
        return 0;
    }
}

/* A step moves each of its tensors once, but a map reads no more of a table than it has points. */
void pc_add_work(pc_work *work, const pc_frame *frame, const pc_task *task) {
    const pc_step *step = task->step;
    work->flops += flops_of(frame, step);
    if (step->kind == PC_STEP_MATMUL || step->kind == PC_STEP_CONV) {
        const pc_plan *plan = frame->routine->plan;
        const pc_tensor *first =
            step->kind == PC_STEP_CONV ? step->inputs.items[0] : pc_tensor_of(plan, step->matmul.a);
        work->codes |= precast_dtype_size(first->dtype) == 1;
    }
    for (int i = 0; i < task->touched.count; i++) {
        const pc_tensor *tensor = frame->routine->plan->tensors.items[task->touched.items[i]];
        double elements = elements_of(frame, &tensor->shape, 0);
        if (tensor->storage == PC_CONSTANT && step->kind == PC_STEP_MAP)
            elements = fmin(elements, elements_of(frame, &step->domain, 0));
        work->bytes += elements * (double)precast_dtype_size(tensor->dtype);
        work->half |= pc_is_half(tensor->dtype);
    }
}

double pc_floor_time(const pc_work *work, const pc_device *device) {
    if (device->half_flops <= 0 || device->bytes_per_second <= 0)
        return 0;
    /* TF32 runs at half the rate of fp16, and codes at twice. */
    double computing = work->flops / device->half_flops * (work->codes ? 0.5 : work->half ? 1 : 2);
    return 1e6 * fmax(computing, work->bytes / device->bytes_per_second);
}
