/* Attention steps: a block of queries meets the keys a block at a time, with a running softmax, so
 * that the scores never leave the cache. */
#include <math.h>
#include <string.h>

#include "backend/cpu/kernel.h"
#include "backend/cpu/operand.h"
#include "backend/cpu/tile.h"

#define BLOCK_KEYS PC_PASS_DEPTH

typedef struct attention_kernel {
    pc_cpu_kernel base;
    pc_cpu_operand q, k, v; /* k as [features, keys] */
    const pc_tile_program *score, *stores;
} attention_kernel;

typedef struct attention_run {
    const attention_kernel *kernel;
    const pc_cpu_call *call;
    int64_t heads, queries, keys, features;
    int channels, pitch; /* of the weighted values */
    int block_rows;
    int64_t blocks; /* of one head */
} attention_run;

/* The two machines follow this, and the weighted values follow them. */
typedef struct thread_memory {
    pc_multiply_memory multiply;
    float scores[PC_BLOCK_ROWS * BLOCK_KEYS];
    float peaks[PC_BLOCK_ROWS], totals[PC_BLOCK_ROWS];
} thread_memory;

typedef struct query_block {
    const attention_run *run;
    const pc_isa *isa;
    thread_memory *memory;
    float *values;
    int64_t position[4]; /* batch, head, first query, and first key or channel */
    int rows;
    pc_matrix q, k, v;
} query_block;

static void *score_machine(thread_memory *memory) {
    return memory + 1;
}

static void *store_machine(const attention_kernel *kernel, thread_memory *memory) {
    return (char *)score_machine(memory) + pc_machine_size(kernel->score);
}

static void start_thread(const void *user, void *memory) {
    const attention_run *run = user;
    pc_machine_start(score_machine(memory), run->kernel->score, run->call, PC_TILE);
    pc_machine_start(store_machine(run->kernel, memory), run->kernel->stores, run->call, PC_TILE);
}

/* Turns one row's scores into weights relative to its greatest score so far, and rescales what the
 * earlier keys gave. */
static void weigh(const query_block *block, ptrdiff_t row, float *scores, int count) {
    const pc_isa *isa = block->isa;
    float *peak = &block->memory->peaks[row], *total = &block->memory->totals[row], before = *peak;
    isa->elements->fold[PC_F32][PC_MAXIMUM].all(count, peak, scores);
    if (*peak != before && before != -INFINITY) {
        float factor = expf(before - *peak);
        *total *= factor;
        isa->products->scale(block->run->channels, block->values + row * block->run->pitch, factor);
    }
    isa->products->exponentiate(count, scores, *peak == -INFINITY ? 0 : *peak);
    isa->elements->fold[PC_F32][PC_ADD].all(count, total, scores);
}

static void attend(query_block *block, int64_t first_key, int count) {
    const attention_run *run = block->run;
    thread_memory *memory = block->memory;
    pc_multiplication product = {.isa = block->isa,
                                 .rows = block->rows,
                                 .columns = count,
                                 .depth = run->features,
                                 .read_left = pc_read_left_matrix,
                                 .left = &block->q,
                                 .right = block->k,
                                 .first_column = first_key,
                                 .thin = pc_is_thin(run->queries),
                                 .sums = memory->scores,
                                 .pitch = pc_packed_elements(block->isa, 1, count)};
    pc_multiply(&product, &memory->multiply);
    block->position[3] = first_key;
    pc_machine_run_block(score_machine(memory), block->position,
                         &(pc_sums){memory->scores, PC_F32, product.pitch, block->rows, count});
    for (int row = 0; row < block->rows; row++)
        weigh(block, row, memory->scores + row * product.pitch, count);

    pc_matrix weights = {(const char *)memory->scores, PRECAST_FLOAT32, {product.pitch, 1}};
    product.columns = run->channels;
    product.depth = count;
    product.left = &weights;
    product.right = pc_matrix_from(block->v, first_key, 0);
    product.first_column = 0;
    product.sums = block->values;
    product.pitch = run->pitch;
    product.accumulate = first_key > 0;
    pc_multiply(&product, &memory->multiply);
}

static void normalise(const query_block *block) {
    const attention_run *run = block->run;
    bool zero_empty_rows = run->kernel->base.step->attention.zero_empty_rows || !run->keys;
    for (ptrdiff_t row = 0; row < block->rows; row++) {
        float *values = block->values + row * run->pitch;
        bool empty = block->memory->peaks[row] == -INFINITY;
        if (empty && zero_empty_rows)
            memset(values, 0, (size_t)run->channels * sizeof *values);
        else
            block->isa->products->scale(run->channels, values, empty ? NAN : 1 / block->memory->totals[row]);
    }
}

static void run_block(const attention_run *run, thread_memory *memory, int64_t item) {
    const attention_kernel *kernel = run->kernel;
    void *machine = store_machine(kernel, memory);
    int64_t head = item / run->blocks, first_query = item % run->blocks * run->block_rows;
    query_block block = {run,
                         kernel->base.isa,
                         memory,
                         (float *)((char *)machine + pc_machine_size(kernel->stores)),
                         {head / run->heads, head % run->heads, first_query},
                         (int)PC_MIN(run->block_rows, run->queries - first_query)};
    block.q = pc_matrix_from(pc_operand_matrix(&kernel->q, run->call, block.position), first_query, 0);
    block.k = pc_operand_matrix(&kernel->k, run->call, block.position);
    block.v = pc_operand_matrix(&kernel->v, run->call, block.position);
    for (int row = 0; row < block.rows; row++) {
        memory->peaks[row] = -INFINITY;
        memory->totals[row] = 0;
    }
    for (int64_t key = 0; key < run->keys; key += BLOCK_KEYS)
        attend(&block, key, (int)PC_MIN(BLOCK_KEYS, run->keys - key));
    normalise(&block);
    block.position[3] = 0;
    pc_machine_run_block(machine, block.position,
                         &(pc_sums){block.values, PC_F32, run->pitch, block.rows, run->channels});
}

static void run_blocks(const void *user, void *memory, int64_t from, int64_t to) {
    for (int64_t item = from; item < to; item++)
        run_block(user, memory, item);
}

static pc_status run_attention(const pc_cpu_kernel *base, const pc_cpu_call *call) {
    const attention_kernel *kernel = (const attention_kernel *)base;
    const pc_expr *dims = base->step->domain.dims;
    attention_run run = {kernel,
                         call,
                         pc_cpu_dim(call, dims[PC_VAR_HEAD]),
                         pc_cpu_dim(call, dims[PC_VAR_QUERY]),
                         pc_cpu_dim(call, base->step->attention.keys),
                         pc_cpu_dim(call, base->step->attention.features),
                         (int)dims[PC_VAR_CHANNEL]->value.i};
    int64_t heads = pc_cpu_dim(call, dims[PC_VAR_BATCH]) * run.heads;
    if (heads <= 0 || run.queries <= 0 || run.channels <= 0)
        return NULL;
    run.pitch = (int)pc_packed_elements(base->isa, 1, run.channels);
    double operations = (double)heads * (double)PC_MAX(run.queries, 8) * (double)run.keys *
                        ((double)(run.features + run.channels) / 4 + 16);

    int64_t for_threads = pc_pieces(pc_cpu_useful_threads(call, operations), heads);
    int64_t pieces = PC_MAX(pc_pieces(run.queries, PC_BLOCK_ROWS), for_threads);
    run.block_rows = (int)(pc_pieces(pc_pieces(run.queries, pieces), PC_PATCH_ROWS) * PC_PATCH_ROWS);
    run.blocks = pc_pieces(run.queries, run.block_rows);

    size_t memory = sizeof(thread_memory) + pc_machine_size(kernel->score) + pc_machine_size(kernel->stores) +
                    (size_t)run.pitch * PC_BLOCK_ROWS * sizeof(float);
    return pc_cpu_share(call, &(pc_cpu_work){heads * run.blocks, operations, memory, start_thread, run_blocks, &run});
}

pc_cpu_kernel *pc_prepare_attention(const pc_isa *isa, pc_plan *plan, const pc_step *step) {
    const pc_attention *attention = &step->attention;
    pc_expr channels = step->domain.dims[PC_VAR_CHANNEL];
    pc_cpu_operand q, k, v;
    if (attention->q->type != PC_F32 || attention->score->type != PC_F32 || !pc_is_const(channels) ||
        channels->value.i > PC_TILE || !pc_find_operand(isa, plan, attention->q, PC_VAR_QUERY, PC_VAR_FEATURE, &q) ||
        !pc_find_operand(isa, plan, attention->k, PC_VAR_FEATURE, PC_VAR_KEY, &k) ||
        !pc_find_operand(isa, plan, attention->v, PC_VAR_KEY, PC_VAR_CHANNEL, &v) ||
        (q.base->vars | k.base->vars | v.base->vars) >= PC_VAR_BIT(PC_VAR_QUERY))
        return NULL;
    attention_kernel *kernel = PC_NEW(plan->arena, attention_kernel);
    *kernel = (attention_kernel){{run_attention, isa, pc_step_clone(plan, step)}, q, k, v};

    pc_tile_source source = {
        {{PC_VAR_BATCH, PC_SINGLE}, {PC_VAR_HEAD, PC_SINGLE}, {PC_VAR_QUERY, PC_ROWS}, {PC_VAR_KEY, PC_LANES}},
        4,
        .new_acc = attention->score};
    kernel->score = pc_tile_compile(plan, isa, &source);
    source.levels[3].var = PC_VAR_CHANNEL;
    source.new_acc = NULL;
    source.stores = step->stores.items;
    source.store_count = step->stores.count;
    kernel->stores = pc_tile_compile(plan, isa, &source);
    return &kernel->base;
}
