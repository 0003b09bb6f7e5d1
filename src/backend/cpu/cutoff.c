/* Cutoff steps. A row's scores are put in a heap, and only as many are taken from it as its settings keep. */
#include <math.h>

#include "backend/cpu/kernel.h"

typedef struct cutoff_run {
    const pc_isa *isa;
    precast_dtype dtype;
    const char *scores;
    const float *settings;
    float *cutoffs;
    int length;
} cutoff_run;

static void sift_down(float *heap, int count, int at) {
    for (int child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (!(heap[child] > heap[at]))
            return;
        float parent = heap[at];
        heap[at] = heap[child];
        heap[child] = parent;
    }
}

/* The scores that have been taken gather at the end, the greatest last. */
typedef struct ranking {
    float *scores;
    int length, left;
} ranking;

static float ranked(ranking *r, int rank) {
    while (r->length - r->left <= rank) {
        float top = r->scores[0];
        r->scores[0] = r->scores[--r->left];
        r->scores[r->left] = top;
        sift_down(r->scores, r->left, 0);
    }
    return r->scores[r->length - 1 - rank];
}

static float cutoff_of(ranking r, float temperature, float top_k, float top_p) {
    for (int i = r.length / 2 - 1; i >= 0; i--)
        sift_down(r.scores, r.length, i);
    float least = top_k >= 1 && top_k < (float)r.length ? ranked(&r, (int)top_k - 1) : -INFINITY;
    if (!(top_p < 1))
        return least;
    float top = ranked(&r, 0), score = top;
    double total = 0, sum = 0;
    for (int i = 0; i < r.length; i++)
        total += r.scores[i] >= least ? expf((r.scores[i] - top) / temperature) : 0;
    for (int rank = 0; rank < r.length && sum < top_p * total; rank++) {
        score = ranked(&r, rank);
        sum += expf((score - top) / temperature);
    }
    return fmaxf(score, least);
}

static void cut_rows(const void *user, void *memory, int64_t from, int64_t to) {
    const cutoff_run *run = user;
    for (int64_t row = from; row < to; row++) {
        const float *settings = run->settings + 3 * row;
        run->cutoffs[row] = -INFINITY;
        if (!(settings[0] > 0) || !(settings[1] >= 1 || settings[2] < 1))
            continue;
        pc_decode(run->isa, run->dtype, run->length, memory,
                  run->scores + (size_t)(row * run->length) * precast_dtype_size(run->dtype));
        run->cutoffs[row] =
            cutoff_of((ranking){memory, run->length, run->length}, settings[0], settings[1], settings[2]);
    }
}

pc_status pc_run_cutoff(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    const pc_tensor *scores = kernel->step->inputs.items[0], *cutoffs = kernel->step->outputs.items[0];
    cutoff_run run = {kernel->isa,
                      scores->dtype,
                      call->tensors[scores->id],
                      call->tensors[kernel->step->inputs.items[1]->id],
                      call->tensors[cutoffs->id],
                      (int)pc_cpu_dim(call, scores->shape.dims[1])};
    int64_t rows = pc_cpu_dim(call, cutoffs->shape.dims[0]);
    return pc_cpu_share(call, &(pc_cpu_work){rows, 16.0 * (double)rows * run.length,
                                             pc_cache_lines((size_t)run.length * sizeof(float)), NULL, cut_rows, &run});
}
