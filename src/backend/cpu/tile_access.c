/* The loads and stores of tile programs: as few and as long copies as the offsets and guard allow. */
#include <string.h>

#include "backend/cpu/strided.h"
#include "backend/cpu/tile_code.h"

/* One axis of an access: element i is at offsets[i], or without those at i * stride. */
typedef struct axis {
    int count;
    int64_t stride;
    const int64_t *offsets;
} axis;

typedef struct transfer {
    const pc_isa *isa;
    const pc_instruction *instruction;
    char *tensor, *tile;
    int64_t size; /* of an element of the tensor */
    int64_t base;
    axis rows, lanes;
    int offsets_pitch; /* of the lanes' offsets; 0 if all rows share them */
    const uint8_t *guard;
    int guard_pitch;
    bool guard_by_lane;
} transfer;

static void read_axis(const pc_machine *machine, int index, int count, int64_t first, axis *along, int64_t *base) {
    const int64_t *part = index == PC_NO_REGISTER ? NULL : machine->values[index];
    const bool strided = part && machine->program->registers[index].form == PC_SINGLE;
    *along = (axis){count, strided ? *part : 0, strided ? NULL : part};
    *base = pc_advance(*base, first, along->stride);
}

/* Offsets that were computed one by one often turn out evenly spaced. */
static void find_stride(axis *along, int64_t *base) {
    const int64_t *offsets = along->offsets;
    if (!offsets)
        return;
    int64_t stride = along->count > 1 ? pc_advance(offsets[1], -1, offsets[0]) : 0;
    for (int i = 2; i < along->count; i++)
        if (offsets[i] != pc_advance(offsets[i - 1], 1, stride))
            return;
    *base = pc_advance(*base, 1, offsets[0]);
    *along = (axis){along->count, stride};
}

static void read_guard(const pc_machine *machine, int index, transfer *job) {
    if (index == PC_NO_REGISTER)
        return;
    pc_form form = machine->program->registers[index].form;
    int lanes = pc_form_lanes(machine, form);
    if (!memchr(machine->values[index], 0, (size_t)pc_form_rows(machine, form) * (size_t)lanes))
        return;
    job->guard = machine->values[index];
    job->guard_pitch = form & PC_ROWS ? lanes : 0;
    job->guard_by_lane = lanes > 1;
}

/* Fills the caller's struct: for a small tile, returning a copy costs more than the transfer. */
static void describe(const pc_machine *machine, const pc_instruction *instruction, const void *tile, int size,
                     transfer *job) {
    const int *in = instruction->in;
    *job = (transfer){machine->program->isa, instruction, machine->call->tensors[instruction->tensor],
                      (char *)tile,          size,        *(const int64_t *)machine->values[in[PC_IN_BASE]]};
    pc_form form = instruction->form;
    read_axis(machine, in[PC_IN_ROW], pc_form_rows(machine, form), machine->first_row, &job->rows, &job->base);
    read_axis(machine, in[PC_IN_LANE], pc_form_lanes(machine, form), machine->first_lane, &job->lanes, &job->base);
    if (machine->program->registers[in[PC_IN_LANE]].form == PC_WHOLE && job->rows.count > 1)
        job->offsets_pitch = job->lanes.count;
    read_guard(machine, in[PC_IN_GUARD], job);
    if (form == PC_ROWS) { /* a column moves as one row */
        job->lanes = job->rows;
        job->rows = (axis){1};
        job->guard_by_lane = job->guard_pitch != 0;
    }
    find_stride(&job->rows, &job->base);
    if (!job->offsets_pitch)
        find_stride(&job->lanes, &job->base);
    /* The stride of a lone element is arbitrary; these make it dense. */
    if (job->lanes.count == 1)
        job->lanes.stride = 1;
    if (job->rows.count == 1)
        job->rows.stride = job->lanes.count;
}

static bool is_plain(const transfer *job) {
    return !job->guard && !job->rows.offsets && !job->lanes.offsets;
}

static int64_t offset_of(const axis *along, int64_t base, int index) {
    return along->offsets ? pc_advance(base, 1, along->offsets[index]) : pc_advance(base, index, along->stride);
}

/* Joins values, in their class, into consecutive elements. */
static void combine(const transfer *job, char *elements, const char *values, int count) {
    enum { CHUNK = 64 };
    int64_t old[CHUNK];
    precast_dtype dtype = job->instruction->dtype;
    int64_t value_size = (int64_t)pc_class_size(pc_class_of(dtype));
    for (int done = 0; done < count; done += CHUNK) {
        int now = PC_MIN(CHUNK, count - done);
        pc_decode(job->isa, dtype, now, old, elements + done * job->size);
        job->instruction->unary(now, old, values + done * value_size);
        pc_encode(job->isa, dtype, now, elements + done * job->size, old);
    }
}

static void combine_run(const transfer *job, int64_t first, int64_t base, const axis *run) {
    int64_t value_size = (int64_t)pc_class_size(pc_class_of(job->instruction->dtype));
    int step = !run->offsets && run->stride == 1 ? run->count : 1;
    for (int i = 0; i < run->count; i += step)
        combine(job, job->tensor + offset_of(run, base, i) * job->size, job->tile + (first + i) * value_size, step);
}

/* Moves lanes [from, to) of a row, for all of which the guard holds. */
static void move_run(const transfer *job, int row, int from, int to) {
    int64_t first = (int64_t)row * job->lanes.count + from, base = offset_of(&job->rows, job->base, row);
    axis run = {to - from, to - from > 1 ? job->lanes.stride : 1};
    if (job->lanes.offsets) {
        run.offsets = job->lanes.offsets + (int64_t)row * job->offsets_pitch + from;
        find_stride(&run, &base);
    } else {
        base = offset_of(&job->lanes, base, from);
    }
    size_t size = (size_t)job->size;
    bool loading = job->instruction->code == PC_DO_LOAD;
    if (job->instruction->unary)
        combine_run(job, first, base, &run);
    else if (run.offsets && loading)
        pc_copy_from_offsets(size, run.count, job->tile + first * job->size, job->tensor, base, run.offsets);
    else if (run.offsets)
        pc_copy_to_offsets(size, run.count, job->tile + first * job->size, job->tensor, base, run.offsets);
    else if (loading)
        pc_copy_line(size, run.count, job->tile + first * job->size, 1, job->tensor + base * job->size, run.stride);
    else
        pc_copy_line(size, run.count, job->tensor + base * job->size, run.stride, job->tile + first * job->size, 1);
}

static void move_row(const transfer *job, int row) {
    int lanes = job->lanes.count;
    const uint8_t *guard = job->guard ? job->guard + (int64_t)row * job->guard_pitch : NULL;
    if (!guard || !job->guard_by_lane) {
        if (!guard || *guard)
            move_run(job, row, 0, lanes);
        return;
    }
    const uint8_t *end = guard + lanes, *from = memchr(guard, 1, (size_t)lanes);
    while (from) {
        const uint8_t *to = memchr(from, 0, (size_t)(end - from));
        move_run(job, row, (int)(from - guard), to ? (int)(to - guard) : lanes);
        from = to ? memchr(to, 1, (size_t)(end - to)) : NULL;
    }
}

const void *pc_run_load(const pc_machine *machine, const pc_instruction *load, void *out) {
    transfer job;
    describe(machine, load, out, machine->program->registers[load->out].size, &job);
    int rows = job.rows.count, lanes = job.lanes.count;
    if (is_plain(&job)) {
        const char *first = job.tensor + job.base * job.size;
        if (job.lanes.stride == 1 && job.rows.stride == lanes && !((uintptr_t)first & (uintptr_t)(job.size - 1)))
            return first;
        pc_copy_matrix((size_t)job.size, rows, lanes, out, (pc_strides){lanes, 1}, first,
                       (pc_strides){job.rows.stride, job.lanes.stride});
        return out;
    }
    if (job.guard)
        memset(out, 0, (size_t)(job.size * rows * lanes));
    for (int row = 0; row < rows; row++)
        move_row(&job, row);
    return out;
}

void pc_run_store(const pc_machine *machine, const pc_instruction *store) {
    transfer job;
    describe(machine, store, machine->values[store->in[PC_IN_VALUE]], (int)precast_dtype_size(store->dtype), &job);
    if (is_plain(&job) && !store->unary) {
        pc_copy_matrix((size_t)job.size, job.rows.count, job.lanes.count, job.tensor + job.base * job.size,
                       (pc_strides){job.rows.stride, job.lanes.stride}, job.tile, (pc_strides){job.lanes.count, 1});
        return;
    }
    for (int row = 0; row < job.rows.count; row++)
        move_row(&job, row);
}
