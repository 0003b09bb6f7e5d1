/* Matmul steps. */
#include "backend/cpu/onednn.h"
#include "backend/cpu/operand.h"
#include "backend/cpu/product.h"

typedef struct matmul_kernel {
    pc_product_kernel product;
    pc_cpu_operand a, b;
    bool has_library;
} matmul_kernel;

static pc_matrix right_matrix(const pc_product *product, int64_t batch) {
    return pc_operand_matrix(&((const matmul_kernel *)product->kernel)->b, product->call, &batch);
}

static void compute_block(const pc_product *product, pc_product_block *block) {
    const matmul_kernel *kernel = (const matmul_kernel *)product->kernel;
    pc_matrix left = pc_operand_matrix(&kernel->a, product->call, &block->batch);
    if (product->depth)
        left = pc_matrix_from(left, block->first_row, 0);
    pc_multiplication job = block->multiplication;
    if (product->by_library && pc_onednn_multiply(job.rows, job.columns, job.depth, left,
                                                  pc_matrix_from(job.right, 0, job.first_column), job.sums, job.pitch))
        return;
    if (job.depth <= PC_PASS_DEPTH && job.first_column + job.columns == product->columns)
        pc_wish_for(job.wishes, left, job.rows, 0, PC_MIN(job.rows, product->rows - block->first_row - job.rows),
                    job.depth);
    job.read_left = pc_read_left_matrix;
    job.copy_left = pc_copy_left_matrix;
    job.left = &left;
    pc_product_multiply(product, &job, block->memory);
}

/* Fewer columns than this waste most of a panel. */
#define NARROW 5

/* oneDNN was measured to be faster for narrow results, and for one row times a matrix that cannot be
 * packed ahead. A small product does not repay its call. */
static bool library_is_faster(const pc_product *product) {
    bool suits = product->columns < NARROW || (product->rows == 1 && !product->kernel->packed);
    return suits && (double)product->rows * (double)product->columns * (double)product->depth >= 16384;
}

static bool may_suit_library(const matmul_kernel *kernel) {
    const pc_expr *dims = kernel->product.base.step->domain.dims;
    return kernel->a.tensor->dtype == PRECAST_FLOAT32 && kernel->b.tensor->dtype == PRECAST_FLOAT32 &&
           (dims[PC_VAR_COLUMN]->lo < NARROW || (dims[PC_VAR_ROW]->lo <= 1 && !kernel->product.packed));
}

pc_product pc_matmul_product(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    const pc_expr *dims = kernel->step->domain.dims;
    return (pc_product){.kernel = (const pc_product_kernel *)kernel,
                        .call = call,
                        .batches = pc_cpu_dim(call, dims[PC_VAR_BATCH]),
                        .rows = pc_cpu_dim(call, dims[PC_VAR_ROW]),
                        .columns = pc_cpu_dim(call, dims[PC_VAR_COLUMN]),
                        .depth = pc_cpu_dim(call, kernel->step->matmul.depth)};
}

static pc_status run_matmul(const pc_cpu_kernel *base, const pc_cpu_call *call) {
    pc_product product = pc_matmul_product(base, call);
    product.right = right_matrix;
    product.compute = compute_block;
    product.by_library = ((const matmul_kernel *)base)->has_library && library_is_faster(&product);
    return pc_product_run(&product);
}

static bool is_fixed(const pc_cpu_operand *b, const pc_step *step) {
    return b->tensor->storage == PC_CONSTANT && pc_is_const(b->base) && pc_is_const(b->row_stride) &&
           pc_is_const(b->column_stride) && pc_is_const(step->matmul.depth) &&
           pc_is_const(step->domain.dims[PC_VAR_COLUMN]);
}

pc_cpu_kernel *pc_prepare_matmul(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step) {
    const pc_isa *isa = setup->isa;
    pc_cpu_operand a, b;
    if (pc_has_packed_weights(step))
        return pc_prepare_packed(isa, plan, step);
    if (!pc_find_operand(isa, plan, step->matmul.a, PC_VAR_ROW, PC_VAR_DEPTH, &a) ||
        !pc_find_operand(isa, plan, step->matmul.b, PC_VAR_DEPTH, PC_VAR_COLUMN, &b) ||
        ((a.base->vars | b.base->vars) & ~PC_VAR_BIT(PC_VAR_BATCH)))
        return NULL;
    matmul_kernel *kernel = PC_NEW(plan->arena, matmul_kernel);
    *kernel = (matmul_kernel){{{run_matmul, isa, pc_step_clone(plan, step)}}, a, b};
    pc_product_init(&kernel->product, plan, a.tensor, b.tensor, setup->reused && is_fixed(&b, step));
    kernel->has_library = setup->may_use_library && may_suit_library(kernel) && pc_onednn_version();
    return &kernel->product.base;
}
