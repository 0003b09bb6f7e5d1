#include "ops/window.h"

pc_window pc_window_of(pc_lower *l, int rank, const pc_expr *kernel) {
    pc_window window = {.rank = rank};
    if (*pc_attr_string(l, "auto_pad", ""))
        window.auto_pad = (pc_auto_pad)PC_CHOICE(l, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER");
    int64_t pads[2 * PC_MAX_SPATIAL], sizes[PC_MAX_SPATIAL];
    bool has_sizes = pc_attr(l, "kernel_shape", PC_ATTRIBUTE_INTS) != NULL;
    if (!kernel && !has_sizes)
        pc_invalid(l, "the attribute 'kernel_shape' is missing");
    pc_attr_sizes(l, "kernel_shape", rank, 1, sizes);
    pc_attr_sizes(l, "strides", rank, 1, window.strides);
    pc_attr_sizes(l, "dilations", rank, 1, window.dilations);
    pc_attr_sizes(l, "pads", 2 * rank, 0, pads);
    bool padded = window.auto_pad == PC_PAD_GIVEN;
    for (int axis = 0; axis < rank; axis++) {
        pc_expr size = pc_int(l->pool, sizes[axis]);
        if (kernel)
            size = has_sizes ? pc_require_equal(l, size, kernel[axis], "the kernel's sizes") : kernel[axis];
        pc_require_that(l, pc_within(pc_addi(size, -1), pc_int(l->pool, PC_MAX_COUNT)), "the kernel has a size of {}",
                        size);
        window.kernel[axis] = size;
        window.before[axis] = pc_int(l->pool, padded ? pads[axis] : 0);
        window.after[axis] = pc_int(l->pool, padded ? pads[rank + axis] : 0);
    }
    return window;
}

pc_expr pc_window_span(const pc_window *window, int axis) {
    return pc_addi(pc_muli(pc_addi(window->kernel[axis], -1), window->dilations[axis]), 1);
}

pc_expr pc_window_tap(const pc_window *window, int axis, pc_expr stop, pc_expr tap) {
    pc_expr start = pc_sub(pc_muli(stop, window->strides[axis]), window->before[axis]);
    return pc_add(start, pc_muli(tap, window->dilations[axis]));
}

pc_expr pc_move_to_tap(const pc_window *window, const pc_shape *image, pc_index tap, pc_index *index) {
    pc_expr inside = pc_bool(image->dims[0]->pool, true);
    for (int axis = 2; axis < image->rank; axis++) {
        index->at[axis] = pc_window_tap(window, axis - 2, index->at[axis], tap.at[axis]);
        inside = pc_and(inside, pc_within(index->at[axis], image->dims[axis]));
    }
    return inside;
}

static void pad_to_keep_size(pc_lower *l, pc_window *window, int axis, pc_expr size) {
    int64_t stride = window->strides[axis];
    window->output[axis] = pc_ceil_divi(size, stride);
    pc_expr reach = pc_add(pc_muli(pc_addi(window->output[axis], -1), stride), pc_window_span(window, axis));
    pc_expr total = pc_max(pc_sub(reach, size), pc_int(l->pool, 0));
    window->before[axis] = window->auto_pad == PC_PAD_SAME_UPPER ? pc_divi(total, 2) : pc_ceil_divi(total, 2);
    window->after[axis] = pc_sub(total, window->before[axis]);
}

void pc_slide(pc_lower *l, pc_window *window, const pc_expr *sizes, bool round_up) {
    for (int axis = 0; axis < window->rank; axis++) {
        if (window->auto_pad >= PC_PAD_SAME_UPPER) {
            pad_to_keep_size(l, window, axis, sizes[axis]);
            continue;
        }
        int64_t stride = window->strides[axis];
        pc_expr filled = pc_add(sizes[axis], window->before[axis]);
        pc_expr room = pc_sub(pc_add(filled, window->after[axis]), pc_window_span(window, axis));
        pc_expr stops = pc_addi(round_up ? pc_ceil_divi(room, stride) : pc_divi(room, stride), 1);
        /* Rounding up adds no stop that would start past the image. */
        if (round_up)
            stops = pc_sub(stops, pc_cast(PC_INT, pc_le(filled, pc_muli(pc_addi(stops, -1), stride))));
        window->output[axis] = pc_as_dim(l, stops, "the size left after sliding the kernel");
    }
}

pc_shape pc_image_shape(pc_expr images, pc_expr channels, int rank, const pc_expr *sizes) {
    pc_shape shape = PC_SHAPE(images, channels);
    for (int axis = 0; axis < rank; axis++)
        shape.dims[shape.rank++] = sizes[axis];
    return shape;
}
