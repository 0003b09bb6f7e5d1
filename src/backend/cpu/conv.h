/* What the ways of running a conv step share. */
#ifndef PC_BACKEND_CPU_CONV_H
#define PC_BACKEND_CPU_CONV_H

#include "backend/cpu/onednn.h"
#include "backend/cpu/product.h"

/* Every convolution is treated as one over three axes; the first ones may have the size 1. */
enum { PC_Z, PC_Y, PC_X, PC_AXES };

typedef struct pc_conv_kernel {
    pc_product_kernel product;
    pc_packed_slot *winograd;      /* for the transformed weights; NULL if that method does not apply */
    const pc_onednn_conv *library; /* NULL unless oneDNN runs it */
    pc_onednn_shape patch;
} pc_conv_kernel;

/* One run's sizes. */
typedef struct pc_conv_run {
    pc_product product;
    const char *image, *weights;
    precast_dtype dtype;
    int64_t size; /* of an element */
    int64_t input[PC_AXES], output[PC_AXES], kernel[PC_AXES], strides[PC_AXES], dilations[PC_AXES], pads[PC_AXES];
    int64_t images, channels, group_channels; /* of the input */
} pc_conv_run;

/* Whether the step's form and weights allow Winograd's method, and whether it pays at this run's size. */
bool pc_winograd_applies(const pc_step *step);
bool pc_winograd_pays(const pc_conv_run *run);
PC_MUST_USE pc_status pc_winograd_run(const pc_conv_run *run);

/* Sets `library` and `patch` if oneDNN is there and is the faster. Raises. */
void pc_conv_library_prepare(pc_conv_kernel *kernel, pc_arena *arena);
PC_MUST_USE pc_status pc_conv_library_run(const pc_conv_run *run);

#endif
