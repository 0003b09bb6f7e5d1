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
    const pc_plan *plan;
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
    int64_t firsts[PC_BLOCK_ROWS], ends[PC_BLOCK_ROWS]; /* of the keys that each row sees */
} thread_memory;

typedef struct query_block {
    const attention_run *run;
    const pc_isa *isa;
    thread_memory *memory;
    float *values;
    int64_t position[4]; /* batch, head, first query, and first key or channel */
    int rows;
    pc_matrix q, k, v;
    bool started; /* `values` holds sums */
} query_block;

/* A field of the step for one of the block's rows, and for a page or a run. */
static pc_scalar field_at(const query_block *block, pc_expr field, int row, int64_t number) {
    int64_t vars[PC_STEP_VARS] = {block->position[0], block->position[1],
                                  block->position[2] + row, [PC_VAR_PAGE] = number, [PC_VAR_RUN] = number};
    return pc_scalar_at(block->run->kernel->plan, field, block->run->call, vars);
}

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

static void hide_unseen_keys(const thread_memory *memory, int row, float *scores, int64_t first_key, int count) {
    for (int64_t i = 0; i < PC_MIN(memory->firsts[row] - first_key, count); i++)
        scores[i] = -INFINITY;
    for (int64_t i = PC_MAX(memory->ends[row] - first_key, 0); i < count; i++)
        scores[i] = -INFINITY;
}

/* A cache's rows lie too far apart for the processor to fetch them ahead by itself. */
static void fetch_rows(pc_matrix rows, int64_t count, int64_t width) {
    int64_t size = (int64_t)precast_dtype_size(rows.dtype);
    for (int64_t row = 0; rows.strides.column == 1 && rows.strides.row > width && row < count; row++)
        for (int64_t at = 0; at < width * size; at += 64)
            __builtin_prefetch(rows.data + row * rows.strides.row * size + at, 0, 2);
}

/* The keys' rows start at `first_slot` of the operands. */
static void attend(query_block *block, int64_t first_key, int64_t first_slot, int count) {
    const attention_run *run = block->run;
    thread_memory *memory = block->memory;
    pc_multiplication product = {.isa = block->isa,
                                 .rows = block->rows,
                                 .columns = count,
                                 .depth = run->features,
                                 .read_left = pc_read_left_matrix,
                                 .left = &block->q,
                                 .right = block->k,
                                 .first_column = first_slot,
                                 .thin =
                                     pc_is_thin(run->kernel->base.step->attention.page ? block->rows : run->queries),
                                 .sums = memory->scores,
                                 .pitch = pc_packed_elements(block->isa, 1, count)};
    if (product.thin) {
        pc_matrix k = pc_matrix_from(block->k, 0, first_slot);
        fetch_rows((pc_matrix){k.data, k.dtype, {k.strides.column, k.strides.row}}, count, run->features);
        fetch_rows(pc_matrix_from(block->v, first_slot, 0), count, run->channels);
    }
    pc_multiply(&product, &memory->multiply);
    block->position[3] = first_key;
    pc_machine_run_block(score_machine(memory), block->position,
                         &(pc_sums){memory->scores, PC_F32, product.pitch, block->rows, count});
    for (int row = 0; row < block->rows; row++) {
        hide_unseen_keys(memory, row, memory->scores + row * product.pitch, first_key, count);
        weigh(block, row, memory->scores + row * product.pitch, count);
    }

    pc_matrix weights = {(const char *)memory->scores, PRECAST_FLOAT32, {product.pitch, 1}};
    product.columns = run->channels;
    product.depth = count;
    product.left = &weights;
    product.right = pc_matrix_from(block->v, first_slot, 0);
    product.first_column = 0;
    product.sums = block->values;
    product.pitch = run->pitch;
    product.accumulate = block->started;
    pc_multiply(&product, &memory->multiply);
    block->started = true;
}

static void normalise(const query_block *block) {
    const attention_run *run = block->run;
    const pc_attention *attention = &run->kernel->base.step->attention;
    const thread_memory *memory = block->memory;
    for (int row = 0; row < block->rows; row++) {
        float *values = block->values + (ptrdiff_t)row * run->pitch, total = memory->totals[row];
        bool empty = memory->peaks[row] == -INFINITY;
        if (attention->sink)
            total += expf((float)field_at(block, attention->sink, row, 0).f - memory->peaks[row]);
        bool zero_if_empty = attention->zero_empty_rows || attention->sink || memory->firsts[row] >= memory->ends[row];
        if ((empty && zero_if_empty) || (attention->zero_nan_rows && isnan(total)))
            memset(values, 0, (size_t)run->channels * sizeof *values);
        else
            block->isa->products->scale(run->channels, values, empty ? NAN : 1 / total);
    }
}

/* Starts each row, and gives the keys that any of them sees. */
static void start_rows(const query_block *block, int64_t *first, int64_t *end) {
    const pc_attention *attention = &block->run->kernel->base.step->attention;
    thread_memory *memory = block->memory;
    int64_t keys = block->run->keys;
    *first = keys;
    *end = 0;
    for (int row = 0; row < block->rows; row++) {
        memory->peaks[row] = -INFINITY;
        memory->totals[row] = 0;
        int64_t from = attention->first_key ? field_at(block, attention->first_key, row, 0).i : 0;
        int64_t to = attention->end_key ? field_at(block, attention->end_key, row, 0).i : keys;
        memory->firsts[row] = PC_MIN(PC_MAX(from, 0), keys);
        memory->ends[row] = PC_MIN(PC_MAX(to, 0), keys);
        *first = PC_MIN(*first, memory->firsts[row]);
        *end = PC_MAX(*end, memory->ends[row]);
    }
}

static void attend_rows(query_block block) {
    const attention_run *run = block.run;
    const attention_kernel *kernel = run->kernel;
    const pc_attention *attention = &kernel->base.step->attention;
    block.q = pc_matrix_from(pc_operand_matrix(&kernel->q, run->call, block.position), block.position[2], 0);
    block.k = pc_operand_matrix(&kernel->k, run->call, block.position);
    block.v = pc_operand_matrix(&kernel->v, run->call, block.position);
    int64_t key, end, size = attention->page_size;
    start_rows(&block, &key, &end);
    for (int64_t count; key < end; key += count) {
        int64_t slot = attention->page ? field_at(&block, attention->page, 0, key / size).i * size + key % size : key;
        count = PC_MIN(PC_MIN(BLOCK_KEYS, end - key), attention->page ? size - key % size : BLOCK_KEYS);
        attend(&block, key, slot, (int)count);
    }
    normalise(&block);
    block.position[3] = 0;
    pc_machine_run_block(store_machine(kernel, block.memory), block.position,
                         &(pc_sums){block.values, PC_F32, run->pitch, block.rows, run->channels});
}

/* Queries of different runs have different pages, so they take turns. */
static void run_block(const attention_run *run, thread_memory *memory, int64_t item) {
    const attention_kernel *kernel = run->kernel;
    const pc_attention *attention = &kernel->base.step->attention;
    int64_t head = item / run->blocks, query = item % run->blocks * run->block_rows;
    int64_t end = PC_MIN(query + run->block_rows, run->queries);
    query_block block = {run,
                         kernel->base.isa,
                         memory,
                         (float *)((char *)store_machine(kernel, memory) + pc_machine_size(kernel->stores)),
                         {head / run->heads, head % run->heads}};
    int64_t runs = attention->page ? pc_cpu_dim(run->call, attention->runs) : 0;
    for (int64_t next = 1; query < end; next++) {
        int64_t stop = next < runs ? PC_MIN(field_at(&block, attention->run_start, 0, next).i, end) : end;
        if (stop <= query)
            continue;
        block.position[2] = query;
        block.rows = (int)(stop - query);
        attend_rows(block);
        query = stop;
    }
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
    pc_expr fields[] = {attention->first_key, attention->end_key, attention->sink, attention->page,
                        attention->run_start};
    for (int i = 0; i < PC_COUNT(fields); i++)
        if (fields[i] && !pc_is_cheap_scalar(fields[i]))
            return NULL;
    attention_kernel *kernel = PC_NEW(plan->arena, attention_kernel);
    *kernel = (attention_kernel){{run_attention, isa, pc_step_clone(plan, step)}, q, k, v, .plan = plan};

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
