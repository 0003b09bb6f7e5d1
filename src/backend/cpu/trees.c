/* Walks down decision trees. Each load waits for the one before, and each turn is a coin's toss. So several walks go
 * side by side, with no branch but the loop's. */
#include <string.h>

#include "backend/cpu/kernel.h"

/* An item is a block of rows and trees, taken a tree at a time so that its nodes stay in the cache. */
enum { WALKS = 8, BLOCK_ROWS = 256, BLOCK_TREES = 32 };
enum { TYPICAL_OPERATIONS = 200 }; /* that could be done in the time of one walk */
enum { COLUMN, BOUND, NEXT, NODE_FIELDS = 4 };

typedef struct trees_run {
    const char *keys, *nodes, *roots;
    int32_t *leaves;
    int64_t rows, columns, trees;
} trees_run;

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t element(const char *data, int64_t index, bool wide) {
    int64_t large;
    int32_t small;
    if (wide)
        memcpy(&large, data + index * 8, sizeof large);
    else
        memcpy(&small, data + index * 4, sizeof small);
    return wide ? large : small;
}

/* A walk that has ended keeps reading node 0, and stays where it is. */
INLINE void descend(const trees_run *run, const char *const keys[WALKS], int64_t at[WALKS], bool wide) {
    for (int64_t all = 0; all >= 0;) {
        all = -1;
#pragma GCC unroll 8
        for (int i = 0; i < WALKS; i++) {
            int64_t ended = at[i] >> 63, node = (at[i] & ~ended) * NODE_FIELDS;
            int64_t key = element(keys[i], element(run->nodes, node + COLUMN, wide), wide);
            int64_t next = element(run->nodes, node + NEXT + (key > element(run->nodes, node + BOUND, wide)), wide);
            at[i] = (at[i] & ended) | (next & ~ended);
            all &= at[i];
        }
    }
}

INLINE void walk_blocks(const trees_run *run, int64_t from, int64_t to, bool wide) {
    int64_t row_blocks = pc_pieces(run->rows, BLOCK_ROWS);
    for (int64_t item = from; item < to; item++) {
        int64_t first_row = item % row_blocks * BLOCK_ROWS, end_row = PC_MIN(first_row + BLOCK_ROWS, run->rows);
        int64_t tree = item / row_blocks * BLOCK_TREES, end_tree = PC_MIN(tree + BLOCK_TREES, run->trees);
        for (int64_t row = first_row; tree < end_tree;) {
            const char *keys[WALKS];
            int64_t at[WALKS], places[WALKS];
            int count = 0;
            for (int i = 0; i < WALKS; i++) {
                bool is_real = tree < end_tree;
                keys[i] = run->keys + row * run->columns * (wide ? 8 : 4);
                at[i] = is_real ? element(run->roots, tree, wide) : -1;
                places[i] = row * run->trees + tree;
                count += is_real;
                if (++row == end_row)
                    row = first_row, tree++;
            }
            descend(run, keys, at, wide);
            for (int i = 0; i < count; i++)
                run->leaves[places[i]] = (int32_t)~at[i];
        }
    }
}

static void walk_narrow(const void *user, void *memory, int64_t from, int64_t to) {
    (void)memory;
    walk_blocks(user, from, to, false);
}

static void walk_wide(const void *user, void *memory, int64_t from, int64_t to) {
    (void)memory;
    walk_blocks(user, from, to, true);
}

pc_status pc_run_trees(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    pc_tensor *const *inputs = kernel->step->inputs.items;
    const pc_tensor *leaves = kernel->step->outputs.items[0];
    trees_run run = {call->tensors[inputs[0]->id],
                     call->tensors[inputs[1]->id],
                     call->tensors[inputs[2]->id],
                     call->tensors[leaves->id],
                     pc_cpu_dim(call, leaves->shape.dims[0]),
                     pc_cpu_dim(call, inputs[0]->shape.dims[1]),
                     pc_cpu_dim(call, leaves->shape.dims[1])};
    pc_cpu_work work = {.count = pc_pieces(run.rows, BLOCK_ROWS) * pc_pieces(run.trees, BLOCK_TREES),
                        .operations = TYPICAL_OPERATIONS * (double)run.rows * (double)run.trees,
                        .run = inputs[0]->dtype == PRECAST_INT64 ? walk_wide : walk_narrow,
                        .user = &run};
    return pc_cpu_share(call, &work);
}
