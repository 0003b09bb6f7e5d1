/* Sorting, as launches that any tactic can add. */
#ifndef PC_BACKEND_CUDA_TACTICS_SORT_H
#define PC_BACKEND_CUDA_TACTICS_SORT_H

#include "backend/cuda/codegen/writer.h"

/* As a sort step: from `values`, [rows, length], the int64 `positions`, [rows, kept]. */
typedef struct pc_sort_job {
    precast_dtype dtype;
    bool descending;
    pc_expr rows, length, kept;
    pc_arg values, positions;
} pc_sort_job;

void pc_launch_sort(pc_offer *offer, pc_tactic *tactic, bool wide, const pc_sort_job *job);

#endif
