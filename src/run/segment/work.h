/* How much a kernel step has to do at the sizes of a run. */
#ifndef PC_RUN_SEGMENT_WORK_H
#define PC_RUN_SEGMENT_WORK_H

#include "run/context.h"

typedef struct pc_work {
    double flops; /* of its products */
    double bytes; /* of its tensors */
    bool half;    /* it has tensors of 16-bit floats */
    bool codes;   /* it multiplies 8-bit codes */
} pc_work;

void pc_add_work(pc_work *work, const pc_frame *frame, const pc_task *task);
/* The microseconds that it takes at the device's peak rates; 0 if those are not known. */
double pc_floor_time(const pc_work *work, const pc_device *device);

#endif
