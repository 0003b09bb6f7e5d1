#include "backend/cpu/product.h"

#include <sys/mman.h>

/* ---- Integers ---- */

static float greatest_magnitude(const pc_isa *isa, precast_dtype dtype, const char *data, int64_t count) {
    float values[PC_TILE], least = 0, most = 0;
    for (int64_t first = 0; first < count; first += PC_TILE) {
        int now = (int)PC_MIN(PC_TILE, count - first);
        pc_widen(isa, dtype, now, values, data + (size_t)first * precast_dtype_size(dtype));
        isa->elements->fold[PC_F32][PC_MINIMUM].all(now, &least, values);
        isa->elements->fold[PC_F32][PC_MAXIMUM].all(now, &most, values);
    }
    return PC_MAX(-least, most);
}

static float bound_of(const pc_isa *isa, const pc_cpu_call *call, const pc_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        count *= pc_cpu_dim(call, tensor->shape.dims[axis]);
    return greatest_magnitude(isa, tensor->dtype, call->tensors[tensor->id], count);
}

/* Quantised operands pass: 255 * 255 * PC_PASS_DEPTH is just below 2^24. */
static bool passes_are_exact(const pc_product *product) {
    const pc_product_kernel *kernel = product->kernel;
    const pc_isa *isa = kernel->base.isa;
    double left = bound_of(isa, product->call, kernel->left);
    double right = kernel->right_bound >= 0 ? kernel->right_bound : bound_of(isa, product->call, kernel->right);
    return left * right * (double)PC_MIN(product->depth, PC_PASS_DEPTH) < 0x1p24;
}

/* ---- Preparing ---- */

static void free_packed(void *resource) {
    pc_free(atomic_load((_Atomic(void *) *)resource));
}

void pc_product_init(pc_product_kernel *kernel, pc_plan *plan, const pc_tensor *left, const pc_tensor *right,
                     bool packs) {
    const pc_isa *isa = kernel->base.isa;
    const pc_step *step = kernel->base.step;
    pc_tile_source source = {{{PC_VAR_BATCH, PC_SINGLE}, {PC_VAR_ROW, PC_ROWS}, {PC_VAR_COLUMN, PC_LANES}},
                             3,
                             step->stores.items,
                             step->stores.count};
    kernel->stores = pc_tile_compile(plan, isa, &source);
    kernel->left = left;
    kernel->right = right;
    if (packs) {
        kernel->packed = pc_alloc(plan->arena, 1, sizeof *kernel->packed);
        pc_defer(plan->arena, free_packed, (void *)kernel->packed);
    }
    if (pc_class_of(left->dtype) != PC_INT)
        return;
    kernel->exact = pc_prepare_map(isa, plan, pc_step_as_map(plan, step));
    kernel->right_bound = -1;
    if (packs && right->data)
        kernel->right_bound =
            greatest_magnitude(isa, right->dtype, right->data, pc_shape_elements(plan->pool, &right->shape)->value.i);
}

/* ---- Packing ---- */

typedef struct product_run {
    const pc_product *product;
    const pc_isa *isa;
    char *packed;
    size_t packed_size; /* of one batch */
    int block_rows, block_columns;
    int64_t row_blocks, column_blocks;
} product_run;

static void pack_panels(const void *user, void *memory, int64_t from, int64_t to) {
    (void)memory;
    const product_run *run = user;
    const pc_product *product = run->product;
    int64_t panels = pc_pieces(product->columns, run->isa->products->panel);
    for (int64_t item = from; item < to; item++)
        pc_pack_panel(run->isa, product->right(product, item / panels), product->depth, product->columns, item % panels,
                      run->packed + (size_t)(item / panels) * run->packed_size);
}

/* Weights stream through the cache once a request, and large pages spare them most TLB misses. */
static void ask_for_large_pages(char *memory, size_t size) {
    const size_t page = (size_t)2 << 20;
    size_t skipped = -(uintptr_t)memory % page;
    if (size >= skipped + page)
        madvise(memory + skipped, (size - skipped) / page * page, MADV_HUGEPAGE);
}

/* Callers that race each pack a copy and one of them keeps it: no lock can be left held by a fork. */
static pc_status find_packed(product_run *run) {
    const pc_product *product = run->product;
    int64_t copies = product->grouped ? product->batches : 1;
    run->packed_size = (size_t)pc_packed_elements(run->isa, product->depth, product->columns) *
                       precast_dtype_size(product->kernel->right->dtype);
    run->packed = atomic_load(product->kernel->packed);
    if (run->packed)
        return NULL;
    size_t size = run->packed_size * (size_t)copies;
    run->packed = pc_malloc_aligned(size);
    if (!run->packed)
        return pc_out_of_memory();
    ask_for_large_pages(run->packed, size);
    pc_cpu_work work = {.count = copies * pc_pieces(product->columns, run->isa->products->panel),
                        .operations = (double)size,
                        .run = pack_panels,
                        .user = run};
    pc_status status = pc_cpu_share(product->call, &work);
    void *winner = NULL;
    if (status || !atomic_compare_exchange_strong(product->kernel->packed, &winner, run->packed)) {
        pc_free(run->packed);
        run->packed = winner;
    }
    return status;
}

/* ---- Running ---- */

/* The machine for the stores follows this, and for integers the totals follow that. */
typedef struct thread_memory {
    pc_multiply_memory multiply;
    float sums[PC_BLOCK_ROWS * PC_BLOCK_COLUMNS];
} thread_memory;

static void start_thread(const void *user, void *memory) {
    const pc_product *product = ((const product_run *)user)->product;
    pc_machine_start((thread_memory *)memory + 1, product->kernel->stores, product->call, PC_TILE);
}

static void run_block(const product_run *run, thread_memory *memory, int64_t item) {
    const pc_product *product = run->product;
    void *machine = memory + 1;
    int64_t first_column = item % run->column_blocks * run->block_columns;
    int64_t first_row = item / run->column_blocks % run->row_blocks * run->block_rows;
    pc_product_block block = {item / run->column_blocks / run->row_blocks, first_row, .memory = &memory->multiply};
    pc_multiplication *job = &block.multiplication;
    *job = (pc_multiplication){.isa = run->isa,
                               .rows = (int)PC_MIN(run->block_rows, product->rows - first_row),
                               .columns = (int)PC_MIN(run->block_columns, product->columns - first_column),
                               .depth = product->depth,
                               .right = product->right(product, block.batch),
                               .first_column = first_column,
                               .thin = pc_is_thin(product->rows),
                               .sums = memory->sums};
    job->pitch = pc_packed_elements(run->isa, 1, job->columns);
    if (run->packed) {
        job->right.data = run->packed + (product->grouped ? (size_t)block.batch * run->packed_size : 0);
        job->packed_columns = product->columns;
    }
    pc_sums sums = {job->sums, PC_F32, job->pitch, job->rows, job->columns};
    if (product->kernel->exact) {
        sums.data = job->totals = (int64_t *)((char *)machine + pc_machine_size(product->kernel->stores));
        sums.type = PC_INT;
    }
    product->compute(product, &block);

    int64_t position[] = {block.batch, first_row, first_column};
    if (product->grouped) {
        position[PC_VAR_COLUMN] += block.batch * product->columns;
        position[PC_VAR_BATCH] = 0;
    }
    pc_machine_run_block(machine, position, &sums);
}

static void run_blocks(const void *user, void *memory, int64_t from, int64_t to) {
    for (int64_t item = from; item < to; item++)
        run_block(user, memory, item);
}

static int even_share(int64_t size, int64_t pieces, int unit) {
    return (int)(pc_pieces(pc_pieces(size, pieces), unit) * unit);
}

static void cut(product_run *run, int64_t row_pieces, int64_t column_pieces) {
    run->block_rows = even_share(run->product->rows, row_pieces, PC_PATCH_ROWS);
    run->block_columns = even_share(run->product->columns, column_pieces, run->isa->products->panel);
    run->row_blocks = pc_pieces(run->product->rows, run->block_rows);
    run->column_blocks = pc_pieces(run->product->columns, run->block_columns);
}

/* The time of the busiest thread. Besides its products, a block copies its rows of the left operand
 * and fetches its columns of the right, each at the cost of a few rows or columns more. */
static double estimate(const product_run *run, int threads) {
    int64_t blocks = run->product->batches * run->row_blocks * run->column_blocks;
    return (double)pc_pieces(blocks, threads) * (run->block_rows + 4) * (run->block_columns + 6);
}

/* A sum runs through the depth in order however the result is cut, so the cut may follow the threads. */
static void choose_blocks(product_run *run, int threads) {
    int64_t fewest_rows = pc_pieces(run->product->rows, PC_BLOCK_ROWS);
    int64_t fewest_columns = pc_pieces(run->product->columns, PC_BLOCK_COLUMNS);
    cut(run, fewest_rows, fewest_columns);
    product_run trial = *run;
    for (int more_rows = 0; more_rows < PC_MIN(threads, 16); more_rows++)
        for (int more_columns = 0; more_columns < PC_MIN(threads, 16); more_columns++) {
            cut(&trial, fewest_rows + more_rows, fewest_columns + more_columns);
            if (estimate(&trial, threads) < estimate(run, threads))
                *run = trial;
        }
}

pc_status pc_product_run(const pc_product *product) {
    const pc_product_kernel *kernel = product->kernel;
    if (product->batches <= 0 || product->rows <= 0 || product->columns <= 0)
        return NULL;
    if (kernel->exact && !passes_are_exact(product))
        return pc_cpu_run(kernel->exact, product->call);
    product_run run = {product, kernel->base.isa};
    if (kernel->packed && product->depth)
        PC_TRY(find_packed(&run));

    /* Products run several times faster than interpreted operations, unless they wait for weights. */
    double operations = (double)product->batches * (double)PC_MAX(product->rows, 8) * (double)product->columns *
                        ((double)product->depth / 4 + 8);
    choose_blocks(&run, pc_cpu_useful_threads(product->call, operations));
    size_t totals = kernel->exact ? sizeof(int64_t[PC_BLOCK_ROWS][PC_BLOCK_COLUMNS]) : 0;
    pc_cpu_work work = {product->batches * run.row_blocks * run.column_blocks,
                        operations,
                        sizeof(thread_memory) + pc_machine_size(kernel->stores) + totals,
                        start_thread,
                        run_blocks,
                        &run};
    return pc_cpu_share(product->call, &work);
}
