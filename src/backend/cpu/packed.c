/* Matmul steps with packed weights, which are read where they lie and widened on the way to the multipliers. */
#include <string.h>

#include "backend/cpu/product.h"

enum {
    FEW_ROWS = 24, /* up to these, dot products beat transposing the weights into panels */
    LINES = 16,    /* columns that are widened at a time */
    /* The depth of one pass of dot products, and the scales or zero points that it can hold. */
    LONG_PASS = PC_BLOCK_ROWS * PC_PASS_DEPTH / FEW_ROWS / PC_PASS_DEPTH * PC_PASS_DEPTH,
    PARAMETERS = PC_PASS_DEPTH * PC_WIDEST_PANEL / 2
};

typedef struct packed_kernel {
    pc_product_kernel product;
    pc_cpu_operand a;
    const pc_tensor *scales, *zeros; /* may be NULL */
    float zero;                      /* without `zeros` */
    int64_t block, blocks;
    bool nibbles;
} packed_kernel;

/* Those of `count` blocks from the one at `offset`, as floats. */
static void read_parameters(const pc_product *product, const pc_tensor *tensor, float otherwise, int64_t offset,
                            int count, float *out) {
    const pc_isa *isa = product->kernel->base.isa;
    if (!tensor) {
        isa->elements->splat[PC_F32](count, out, &otherwise);
        return;
    }
    const char *data = product->call->tensors[tensor->id];
    pc_widen(isa, tensor->dtype, count, out, data + (size_t)offset * precast_dtype_size(tensor->dtype));
}

static pc_matrix codes_of(const pc_product *product, int64_t batch) {
    (void)batch;
    const packed_kernel *kernel = (const packed_kernel *)product->kernel;
    const pc_tensor *codes = kernel->product.right;
    return (pc_matrix){product->call->tensors[codes->id], codes->dtype, {1, product->depth >> kernel->nibbles}};
}

/* One column's weights at depths [first, first + count), which are a multiple of 16 and at most a pass. */
static void widen_line(const pc_product *product, int64_t column, int64_t first, int count, float *out) {
    const packed_kernel *kernel = (const packed_kernel *)product->kernel;
    const pc_isa *isa = kernel->product.base.isa;
    pc_matrix codes = pc_matrix_from(codes_of(product, 0), first >> kernel->nibbles, column);
    if (kernel->nibbles)
        isa->products->widen_nibbles(count / 2, out, (const uint8_t *)codes.data);
    else
        pc_widen(isa, codes.dtype, count, out, codes.data);
    if (!kernel->scales && !kernel->zeros && kernel->zero == 0)
        return;
    float scales[PC_PASS_DEPTH / 16 + 1], zeros[PC_COUNT(scales)];
    int64_t block = first / kernel->block;
    int blocks = (int)((first + count - 1) / kernel->block - block + 1);
    read_parameters(product, kernel->scales, 1, column * kernel->blocks + block, blocks, scales);
    read_parameters(product, kernel->zeros, kernel->zero, column * kernel->blocks + block, blocks, zeros);
    isa->products->scale_blocks(count, out, first % kernel->block, kernel->block, scales, zeros);
}

/* Any codes, any number of rows. */
static void multiply_lines(const pc_product *product, pc_product_block *block, pc_matrix left) {
    const pc_multiplication *job = &block->multiplication;
    pc_multiply_memory *memory = block->memory;
    int width = job->isa->products->panel;
    float lines[LINES][PC_LEFT_PITCH];
    for (int64_t first = 0; first < job->depth; first += PC_PASS_DEPTH) {
        int depth = (int)PC_MIN(PC_PASS_DEPTH, job->depth - first);
        pc_read_left_matrix(job->isa, &left, job->rows, first, depth, memory->left);
        for (int column = 0, count; column < job->columns; column += count) {
            int in_panel = column % width;
            count = PC_MIN(PC_MIN(LINES, width - in_panel), job->columns - column);
            for (int i = 0; i < count; i++)
                widen_line(product, job->first_column + column + i, first, depth, lines[i]);
            if (product->rows <= FEW_ROWS) {
                for (ptrdiff_t row = 0; row < job->rows; row++)
                    job->isa->products->dots(count, depth, memory->left + row * PC_LEFT_PITCH, lines[0], PC_LEFT_PITCH,
                                             job->sums + row * job->pitch + column);
                continue;
            }
            if (!in_panel && job->columns - column < width)
                memset(memory->right, 0, sizeof memory->right);
            pc_copy_matrix(sizeof(float), depth, count, memory->right + in_panel, (pc_strides){width, 1}, lines,
                           (pc_strides){1, PC_LEFT_PITCH});
            if (in_panel + count < width && column + count < job->columns)
                continue;
            pc_multiplication panel = {job->isa, job->rows, width, depth};
            panel.right = (pc_matrix){(const char *)memory->right, PRECAST_FLOAT32};
            panel.packed_columns = width;
            panel.sums = job->sums + column - in_panel;
            panel.pitch = job->pitch;
            panel.accumulate = true;
            pc_multiply_pass(&panel, 0, memory->left, NULL, panel.right.data);
        }
    }
}

/* The rows as pc_nibble_dots takes them. */
static void split_rows(const pc_multiplication *job, pc_matrix left, int64_t first, int depth, float *out) {
    int half = job->isa->products->nibble_step / 2;
    for (ptrdiff_t row = 0; row < job->rows; row++)
        for (int done = 0; done < depth; done += PC_PASS_DEPTH) {
            float line[PC_PASS_DEPTH], *to = out + row * depth + done;
            int count = PC_MIN(PC_PASS_DEPTH, depth - done);
            pc_widen_matrix(job->isa, pc_matrix_from(left, row, first + done), 1, count, line, 0);
            for (ptrdiff_t step = 0; step < count; step += 2 * (ptrdiff_t)half)
                for (ptrdiff_t i = 0; i < half; i++) {
                    to[step + i] = line[step + 2 * i];
                    to[step + half + i] = line[step + 2 * i + 1];
                }
        }
}

/* Few rows by 4-bit codes, which go from memory to the sums in registers. */
static void multiply_nibbles(const pc_product *product, pc_product_block *block, pc_matrix left) {
    const packed_kernel *kernel = (const packed_kernel *)product->kernel;
    const pc_multiplication *job = &block->multiplication;
    float *scales = block->memory->right, *shifts = scales + PARAMETERS;
    int at_once = (int)PC_MIN(PARAMETERS / kernel->blocks, 2 * LINES);
    int64_t pass = product->rows * job->depth <= (int64_t)FEW_ROWS * LONG_PASS ? job->depth : LONG_PASS;
    for (int64_t first = 0; first < job->depth; first += pass) {
        pc_nibble_dots dots = {.rows = job->rows,
                               .first = first,
                               .depth = (int)PC_MIN(pass, job->depth - first),
                               .left = block->memory->left,
                               .code_pitch = job->right.strides.column,
                               .block = kernel->block,
                               .blocks = kernel->blocks,
                               .scales = scales,
                               .shifts = shifts,
                               .sums_pitch = job->pitch};
        split_rows(job, left, first, dots.depth, block->memory->left);
        for (int column = 0; column < job->columns; column += dots.columns) {
            int64_t offset = (job->first_column + column) * kernel->blocks;
            dots.columns = PC_MIN(at_once, job->columns - column);
            int count = dots.columns * (int)kernel->blocks;
            read_parameters(product, kernel->scales, 1, offset, count, scales);
            read_parameters(product, kernel->zeros, kernel->zero, offset, count, shifts);
            job->isa->products->zeros_to_shifts(count, shifts, scales);
            dots.codes = (const uint8_t *)pc_matrix_from(job->right, 0, job->first_column + column).data;
            dots.sums = job->sums + column;
            job->isa->products->nibble_dots(&dots);
        }
    }
}

static void compute_block(const pc_product *product, pc_product_block *block) {
    const packed_kernel *kernel = (const packed_kernel *)product->kernel;
    const pc_multiplication *job = &block->multiplication;
    pc_matrix left = pc_matrix_from(pc_operand_matrix(&kernel->a, product->call, &block->batch), block->first_row, 0);
    memset(job->sums, 0, (size_t)(job->rows * job->pitch) * sizeof *job->sums);
    if (kernel->nibbles && product->rows <= FEW_ROWS && kernel->block % job->isa->products->nibble_step == 0 &&
        kernel->blocks <= PARAMETERS)
        multiply_nibbles(product, block, left);
    else
        multiply_lines(product, block, left);
}

static pc_status run_packed(const pc_cpu_kernel *base, const pc_cpu_call *call) {
    pc_product product = pc_matmul_product(base, call);
    product.right = codes_of;
    product.compute = compute_block;
    return pc_product_run(&product);
}

/* Whether a load is of element (column, depth / block) of a dense tensor that can be widened. */
static bool lies_by_block(const pc_isa *isa, const pc_plan *plan, const pc_step *step, pc_expr load, int64_t block) {
    pc_expr depth = step->matmul.depth, column = pc_var(PC_VAR_COLUMN, step->domain.dims[PC_VAR_COLUMN]);
    return load->op == PC_LOAD && pc_can_widen(isa, pc_tensor_of(plan, load)->dtype) &&
           load->args[1] ==
               pc_add(pc_mul(column, pc_ceil_divi(depth, block)), pc_divi(pc_var(PC_VAR_DEPTH, depth), block));
}

pc_cpu_kernel *pc_prepare_packed(const pc_isa *isa, pc_plan *plan, const pc_step *step) {
    const pc_matmul *m = &step->matmul;
    packed_kernel *kernel = PC_NEW(plan->arena, packed_kernel);
    bool has_zeros = m->zero && !pc_is_const(m->zero);
    kernel->nibbles = m->code == PRECAST_UINT4;
    if (!pc_find_operand(isa, plan, m->a, PC_VAR_ROW, PC_VAR_DEPTH, &kernel->a) ||
        kernel->a.base->vars & ~PC_VAR_BIT(PC_VAR_BATCH) || m->depth->value.i % (16 << kernel->nibbles) ||
        !lies_by_block(isa, plan, step, m->b, 1 << kernel->nibbles) ||
        (m->scale && !lies_by_block(isa, plan, step, m->scale, m->block)) ||
        (has_zeros && !lies_by_block(isa, plan, step, m->zero, m->block)) || !m->depth->value.i)
        return NULL;
    kernel->product.base = (pc_cpu_kernel){run_packed, isa, pc_step_clone(plan, step)};
    kernel->scales = m->scale ? pc_tensor_of(plan, m->scale) : NULL;
    kernel->zeros = has_zeros ? pc_tensor_of(plan, m->zero) : NULL;
    kernel->zero = m->zero && !has_zeros ? (float)m->zero->value.f : 0;
    kernel->block = m->block;
    kernel->blocks = pc_pieces(m->depth->value.i, m->block);
    pc_product_init(&kernel->product, plan, kernel->a.tensor, pc_tensor_of(plan, m->b), false);
    return &kernel->product.base;
}
