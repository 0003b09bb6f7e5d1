/* oneDNN 2 or 3, opened on first need where it is installed.
 *
 * Every call runs on the calling thread alone, inside one of Precast's own tasks. So the `threads`
 * option holds, and no OpenMP pool exists that a fork could break. */
#ifndef PC_BACKEND_CPU_ONEDNN_H
#define PC_BACKEND_CPU_ONEDNN_H

#include "backend/cpu/multiply.h"
#include "base/memory.h"

/* NULL if there is none that can be used. The other functions need one. */
const char *pc_onednn_version(void);

/* sums = left * right, for float32. False if the library cannot take these strides, or fails. */
bool pc_onednn_multiply(int rows, int columns, int64_t depth, pc_matrix left, pc_matrix right, float *sums,
                        int64_t pitch);

/* A float32 convolution without padding, over one channels-last patch of a fixed size. */
typedef struct pc_onednn_shape {
    int64_t input[2], output[2], kernel[2], strides[2], dilations[2];
    int64_t groups, input_channels, output_channels;
} pc_onednn_shape;

typedef struct pc_onednn_conv pc_onednn_conv;

/* Raises. NULL if the library has no fast kernel for it. `weights` is laid out as in pc_conv. */
const pc_onednn_conv *pc_onednn_conv_create(pc_arena *arena, const pc_onednn_shape *shape, const void *weights);
size_t pc_onednn_conv_workspace(const pc_onednn_conv *conv);
/* Threads may share `conv`. False if the library fails, for want of memory. */
bool pc_onednn_conv_run(const pc_onednn_conv *conv, const float *input, float *output, void *workspace);

#endif
