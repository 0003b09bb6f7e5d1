/* A kernel that slides over the spatial axes of [images, channels, spatial...]. */
#ifndef PC_OPS_WINDOW_H
#define PC_OPS_WINDOW_H

#include "ops/common.h"

enum { PC_MAX_SPATIAL = PRECAST_MAX_RANK - 2 };

typedef enum pc_auto_pad { PC_PAD_GIVEN, PC_PAD_VALID, PC_PAD_SAME_UPPER, PC_PAD_SAME_LOWER } pc_auto_pad;

typedef struct pc_window {
    int rank;
    pc_auto_pad auto_pad;
    int64_t strides[PC_MAX_SPATIAL], dilations[PC_MAX_SPATIAL];
    pc_expr kernel[PC_MAX_SPATIAL], before[PC_MAX_SPATIAL], after[PC_MAX_SPATIAL];
    pc_expr output[PC_MAX_SPATIAL]; /* how many places it stops at */
} pc_window;

/* From the node's attributes, with `kernel_shape` if `kernel` is NULL. Leaves `output` unset. */
pc_window pc_window_of(pc_lower *l, int rank, const pc_expr *kernel);
/* Sets `output`, and the pads where they are automatic, for an image of these sizes. */
void pc_slide(pc_lower *l, pc_window *window, const pc_expr *sizes, bool round_up);
/* From the kernel's first tap to its last, inclusive. */
pc_expr pc_window_span(const pc_window *window, int axis);
/* The position in the image of one tap at one stop. */
pc_expr pc_window_tap(const pc_window *window, int axis, pc_expr stop, pc_expr tap);
/* Moves the spatial axes of `index` from a stop to where a tap of it lands. Returns whether that is inside the image.
 */
pc_expr pc_move_to_tap(const pc_window *window, const pc_shape *image, pc_index tap, pc_index *index);
/* [images, channels, sizes...] */
pc_shape pc_image_shape(pc_expr images, pc_expr channels, int rank, const pc_expr *sizes);
/* The convolution that the node's attributes describe. */
pc_tensor *pc_emit_unbiased_conv(pc_lower *l, pc_tensor *x, pc_tensor *w);

#endif
