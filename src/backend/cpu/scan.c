/* Running sums and products. The running value keeps the precision of its class. */
#include "backend/cpu/kernel.h"

#define CHUNK 512

typedef struct scan_run {
    const pc_isa *isa;
    pc_op combine;
    precast_dtype from, to;
    const char *input;
    char *output;
    int64_t length, inner;
} scan_run;

typedef struct scan_memory {
    int64_t values[CHUNK], totals[CHUNK];
} scan_memory;

static void read_elements(const scan_run *run, int64_t offset, int count, void *values) {
    pc_decode(run->isa, run->from, count, values, run->input + (size_t)offset * precast_dtype_size(run->from));
}

static void write_elements(const scan_run *run, int64_t offset, int count, const void *values) {
    pc_encode(run->isa, run->to, count, run->output + (size_t)offset * precast_dtype_size(run->to), values);
}

/* For a scan along the last axis. */
static void scan_rows(const void *user, void *memory, int64_t from, int64_t to) {
    const scan_run *run = user;
    scan_memory *m = memory;
    pc_class type = pc_class_of(run->from);
    size_t size = pc_class_size(type);
    const pc_element_loops *loops = run->isa->elements;
    pc_unary_loop *join = loops->fold[type][run->combine].all;
    for (int64_t row = from; row < to; row++) {
        pc_scalar total[1];
        pc_vector_set(type, total, 0, pc_reduce_identity(run->combine, type));
        for (int64_t first = 0; first < run->length; first += CHUNK) {
            int count = (int)PC_MIN(CHUNK, run->length - first);
            read_elements(run, row * run->length + first, count, m->values);
            for (size_t i = 0; i < (size_t)count; i++) {
                join(1, total, (char *)m->values + i * size);
                loops->splat[type](1, (char *)m->totals + i * size, total);
            }
            write_elements(run, row * run->length + first, count, m->totals);
        }
    }
}

/* An item is a strip of up to CHUNK columns. */
static void scan_strips(const void *user, void *memory, int64_t from, int64_t to) {
    const scan_run *run = user;
    scan_memory *m = memory;
    pc_unary_loop *join = run->isa->elements->fold[pc_class_of(run->from)][run->combine].each;
    int64_t strips = pc_pieces(run->inner, CHUNK);
    for (int64_t item = from; item < to; item++) {
        int64_t column = item % strips * CHUNK, offset = item / strips * run->length * run->inner + column;
        int count = (int)PC_MIN(CHUNK, run->inner - column);
        for (int64_t i = 0; i < run->length; i++, offset += run->inner) {
            read_elements(run, offset, count, i ? m->values : m->totals);
            if (i)
                join(count, m->totals, m->values);
            write_elements(run, offset, count, m->totals);
        }
    }
}

pc_status pc_run_scan(const pc_cpu_kernel *kernel, const pc_cpu_call *call) {
    const pc_tensor *input = kernel->step->inputs.items[0], *output = kernel->step->outputs.items[0];
    int64_t outer = pc_cpu_dim(call, input->shape.dims[0]);
    scan_run run = {kernel->isa,
                    kernel->step->scan.combine,
                    input->dtype,
                    output->dtype,
                    call->tensors[input->id],
                    call->tensors[output->id],
                    pc_cpu_dim(call, input->shape.dims[1]),
                    pc_cpu_dim(call, input->shape.dims[2])};
    if (!run.length)
        return NULL;
    pc_cpu_work work = {.count = outer * pc_pieces(run.inner, CHUNK),
                        .operations = 4.0 * (double)outer * (double)run.length * (double)run.inner,
                        .memory = sizeof(scan_memory),
                        .run = run.inner == 1 ? scan_rows : scan_strips,
                        .user = &run};
    return pc_cpu_share(call, &work);
}
