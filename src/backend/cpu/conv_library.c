/* Convolutions through oneDNN. Its kernels are made for one size, so the image is cut into patches of
 * one size, which are copied with their padding. A run then never waits for its compiler. */
#include <string.h>

#include "backend/cpu/conv.h"

/* A patch's input and output, in floats: about this many, and never more than the limit. */
#define PATCH_FLOATS 49152
#define PATCH_LIMIT (1 << 20)

/* Precast's products want whole panels of outputs and long runs of inputs. Where a group has only a few
 * of either, oneDNN's direct kernels were measured to be faster; elsewhere, and depthwise, they were not. */
static bool library_is_faster(int64_t groups, int64_t inputs, int64_t outputs) {
    bool depthwise = groups > 1 && inputs == 1 && outputs == 1;
    return !depthwise && (inputs < 8 || outputs < 16);
}

/* The size of equal pieces, of at most `most`, that cover `dim`. */
static int64_t piece_of(pc_expr dim, int64_t most, int64_t if_unknown) {
    if (!pc_is_const(dim))
        return PC_MIN(most, if_unknown);
    int64_t size = PC_MAX(dim->value.i, 1);
    return pc_pieces(size, pc_pieces(size, most));
}

static bool choose_patch(const pc_step *step, pc_onednn_shape *patch) {
    const pc_conv *conv = &step->conv;
    const pc_expr *weights = step->inputs.items[1]->shape.dims;
    *patch = (pc_onednn_shape){{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, conv->groups};
    patch->input_channels = weights[conv->rank + 1]->value.i * conv->groups;
    patch->output_channels = weights[0]->value.i;
    double pixels = (double)PATCH_FLOATS / (double)(patch->input_channels + patch->output_channels);
    double input_floats = (double)patch->input_channels;
    for (int given = conv->rank - 1, axis = 1; given >= 0; given--, axis--) {
        patch->kernel[axis] = weights[given + 1]->value.i;
        patch->strides[axis] = conv->strides[given];
        patch->dilations[axis] = conv->dilations[given];
        bool is_width = given == 1;
        int64_t most = (int64_t)PC_MIN(PC_MAX(pixels, 4), is_width ? 64 : 1024);
        patch->output[axis] = piece_of(conv->output[given], most, axis == 1 ? 32 * (3 - conv->rank) : 8);
        pixels /= (double)patch->output[axis];
        double span = (double)(patch->output[axis] - 1) * (double)conv->strides[given] +
                      (double)(patch->kernel[axis] - 1) * (double)conv->dilations[given] + 1;
        input_floats *= span;
        if (!(input_floats >= 1 && input_floats <= PATCH_LIMIT) || patch->kernel[axis] < 1)
            return false;
        patch->input[axis] = (int64_t)span;
    }
    return patch->output_channels > 0 && patch->output_channels <= PC_TILE;
}

void pc_conv_library_prepare(pc_conv_kernel *kernel, pc_arena *arena) {
    const pc_step *step = kernel->product.base.step;
    const pc_tensor *weights = step->inputs.items[1];
    pc_onednn_shape *patch = &kernel->patch;
    if (weights->dtype == PRECAST_FLOAT32 && weights->data && step->conv.rank <= 2 && choose_patch(step, patch) &&
        library_is_faster(patch->groups, patch->input_channels / patch->groups,
                          patch->output_channels / patch->groups) &&
        pc_onednn_version())
        kernel->library = pc_onednn_conv_create(arena, patch, weights->data);
}

/* A thread's memory holds the machine for the stores, then these three parts. */
typedef struct patch_run {
    const pc_conv_run *conv;
    const pc_conv_kernel *kernel;
    int64_t down, across; /* patches in one image */
    size_t input_offset, output_offset, workspace_offset;
    atomic_bool *failed;
} patch_run;

static void start_thread(const void *user, void *memory) {
    const patch_run *run = user;
    pc_machine_start(memory, run->kernel->product.stores, run->conv->product.call, PC_TILE);
}

static void copy_patch(const patch_run *run, int64_t image, int64_t top, int64_t left, float *out) {
    const pc_conv_run *conv = run->conv;
    const int64_t *size = run->kernel->patch.input;
    int64_t from = PC_MAX(left, 0), to = PC_MIN(left + size[1], conv->input[PC_X]);
    for (int64_t y = top; y < top + size[0]; y++, out += size[1] * conv->channels) {
        bool inside = y >= 0 && y < conv->input[PC_Y] && from < to;
        if (!inside || to - from < size[1])
            memset(out, 0, (size_t)(size[1] * conv->channels) * sizeof *out);
        if (inside)
            memcpy(out + (from - left) * conv->channels,
                   conv->image +
                       ((image * conv->input[PC_Y] + y) * conv->input[PC_X] + from) * conv->channels * conv->size,
                   (size_t)((to - from) * conv->channels) * sizeof *out);
    }
}

static void run_patch(const patch_run *run, char *memory, int64_t item) {
    const pc_conv_run *conv = run->conv;
    const pc_onednn_shape *patch = &run->kernel->patch;
    float *input = (float *)(memory + run->input_offset), *output = (float *)(memory + run->output_offset);
    int64_t image = item / run->across / run->down;
    int64_t top = item / run->across % run->down * patch->output[0], left = item % run->across * patch->output[1];
    copy_patch(run, image, top * conv->strides[PC_Y] - conv->pads[PC_Y], left * conv->strides[PC_X] - conv->pads[PC_X],
               input);
    if (!pc_onednn_conv_run(run->kernel->library, input, output, memory + run->workspace_offset)) {
        *run->failed = true;
        return;
    }
    pc_sums sums = {output, PC_F32, patch->output_channels, (int)PC_MIN(patch->output[1], conv->output[PC_X] - left),
                    (int)patch->output_channels};
    for (int64_t line = 0; line < PC_MIN(patch->output[0], conv->output[PC_Y] - top); line++) {
        int64_t first_row = (image * conv->output[PC_Y] + top + line) * conv->output[PC_X] + left;
        sums.data = output + line * patch->output[1] * sums.pitch;
        pc_machine_run_block((pc_machine *)memory, (int64_t[]){0, first_row, 0}, &sums);
    }
}

static void run_patches(const void *user, void *memory, int64_t from, int64_t to) {
    for (int64_t item = from; item < to; item++)
        run_patch(user, memory, item);
}

pc_status pc_conv_library_run(const pc_conv_run *conv) {
    const pc_conv_kernel *kernel = (const pc_conv_kernel *)conv->product.kernel;
    const pc_onednn_shape *patch = &kernel->patch;
    atomic_bool failed = false;
    patch_run run = {conv, kernel, pc_pieces(conv->output[PC_Y], patch->output[0]),
                     pc_pieces(conv->output[PC_X], patch->output[1]), .failed = &failed};
    size_t inputs = (size_t)(patch->input[0] * patch->input[1] * patch->input_channels);
    size_t outputs = (size_t)(patch->output[0] * patch->output[1] * patch->output_channels);
    run.input_offset = pc_machine_size(kernel->product.stores);
    run.output_offset = run.input_offset + pc_cache_lines(inputs * sizeof(float));
    run.workspace_offset = run.output_offset + pc_cache_lines(outputs * sizeof(float));
    pc_cpu_work work = {conv->images * run.down * run.across,
                        pc_product_operations(&conv->product),
                        run.workspace_offset + pc_onednn_conv_workspace(kernel->library),
                        start_thread,
                        run_patches,
                        &run};
    PC_TRY(pc_cpu_share(conv->product.call, &work));
    return failed ? pc_error(PRECAST_OUT_OF_MEMORY, "oneDNN could not run a convolution") : NULL;
}
