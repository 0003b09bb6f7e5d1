/* The first k of each row in order: a heap picks them if they are few, and a merge sort orders them. */
#include <math.h>
#include <string.h>

#include "backend/cpu/kernel.h"

#define CHUNK 256
#define SIGN ((uint64_t)1 << 63)

typedef struct ranked {
    uint64_t key;
    int64_t position;
} ranked;

typedef struct sort_run {
    const pc_isa *isa;
    precast_dtype dtype;
    bool descending;
    const char *input;
    int64_t *output;
    int64_t length, k;
    int64_t kept; /* how many of a row are held at once */
} sort_run;

static bool precedes(ranked a, ranked b) {
    return a.key < b.key || (a.key == b.key && a.position < b.position);
}

/* A number that orders as the value does. */
static uint64_t key_of(precast_dtype dtype, pc_class type, pc_scalar value) {
    if (type <= PC_INT)
        return (uint64_t)value.i ^ (dtype == PRECAST_UINT64 ? 0 : SIGN);
    if (isnan(value.f))
        return UINT64_MAX;
    if (value.f == 0)
        return SIGN;
    uint64_t bits = (uint64_t)value.i;
    return bits & SIGN ? ~bits : bits | SIGN;
}

/* The heap's root is the last in order. */
static void sift_down(ranked *heap, int64_t size, int64_t at, ranked item) {
    for (int64_t child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && precedes(heap[child], heap[child + 1]);
        if (!precedes(item, heap[child]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

static void offer(const sort_run *run, ranked *items, ranked item) {
    if (item.position < run->kept) {
        items[item.position] = item;
        return;
    }
    if (item.position == run->kept)
        for (int64_t at = run->kept / 2 - 1; at >= 0; at--)
            sift_down(items, run->kept, at, items[at]);
    if (precedes(item, items[0]))
        sift_down(items, run->kept, 0, item);
}

static void pick(const sort_run *run, int64_t row, ranked *items) {
    pc_class type = pc_class_of(run->dtype);
    size_t size = precast_dtype_size(run->dtype);
    int64_t values[CHUNK];
    for (int64_t first = 0; first < run->length; first += CHUNK) {
        int count = (int)PC_MIN(CHUNK, run->length - first);
        pc_decode(run->isa, run->dtype, count, values, run->input + (size_t)(row * run->length + first) * size);
        for (int i = 0; i < count; i++) {
            uint64_t key = key_of(run->dtype, type, pc_vector_get(type, values, i));
            offer(run, items, (ranked){run->descending ? ~key : key, first + i});
        }
    }
}

/* Returns whichever array ends up with the result. */
static const ranked *merge_sort(ranked *items, ranked *spare, int64_t count) {
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width) {
            int64_t middle = PC_MIN(start + width, count), end = PC_MIN(middle + width, count);
            for (int64_t a = start, b = middle, out = start; out < end; out++)
                spare[out] = b == end || (a < middle && precedes(items[a], items[b])) ? items[a++] : items[b++];
        }
        ranked *merged = spare;
        spare = items;
        items = merged;
    }
    return items;
}

static void sort_rows(const void *user, void *memory, int64_t from, int64_t to) {
    const sort_run *run = user;
    ranked *items = memory;
    for (int64_t row = from; row < to; row++) {
        pick(run, row, items);
        const ranked *sorted = merge_sort(items, items + run->kept, run->kept);
        for (int64_t i = 0; i < run->k; i++)
            memcpy(run->output + row * run->k + i, &sorted[i].position, sizeof(int64_t));
    }
}

pc_status pc_run_sort(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    const pc_tensor *input = kernel->step->inputs.items[0], *output = kernel->step->outputs.items[0];
    int64_t rows = pc_cpu_dim(call, input->shape.dims[0]);
    sort_run run = {kernel->isa,
                    input->dtype,
                    kernel->step->sort.descending,
                    call->tensors[input->id],
                    call->tensors[output->id],
                    pc_cpu_dim(call, input->shape.dims[1]),
                    pc_cpu_dim(call, output->shape.dims[1])};
    if (run.k > run.length)
        return pc_error(PRECAST_INVALID_ARGUMENT, "cannot take the first %lld of %lld values", (long long)run.k,
                        (long long)run.length);
    if (run.k <= 0)
        return NULL;
    run.kept = run.k < run.length / 2 ? run.k : run.length;
    pc_cpu_work work = {.count = rows,
                        .operations = 40.0 * (double)rows * (double)run.length,
                        .memory = 2 * (size_t)run.kept * sizeof(ranked),
                        .run = sort_rows,
                        .user = &run};
    return pc_cpu_share(call, &work);
}
