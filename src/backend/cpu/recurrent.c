/* Recurrent steps. An item is a block of hidden units, for a block of rows in one direction; all items finish a step
 * before any starts the next. */
#include <string.h>

#include "backend/cpu/product.h"

enum { MOST_GATES = 4, UNITS = 2 * PC_WIDEST_PANEL, ROWS = 48 };

typedef struct recurrent_kernel {
    pc_cpu_kernel base;
    pc_packed_slot *packed; /* each direction's gates in turn; NULL if the weights may change */
} recurrent_kernel;

typedef struct layer {
    const pc_isa *isa;
    const pc_step *step;
    int64_t steps, batch, directions, hidden;
    int gates;
    const float *sums, *biases;
    const int64_t *lengths;
    pc_matrix weights;
    char *packed;
    float *history, *h, *c; /* the last states; a GRU that resets first keeps its update gate in c */

    int64_t iteration;
    bool resetting;          /* the first half of a step of such a GRU */
    const float *multiplied; /* the state that the weights are applied to */
    float *next;             /* where the one after goes */
} layer;

typedef struct layer_memory {
    pc_multiply_memory multiply;
    float products[MOST_GATES][ROWS * UNITS], gates[MOST_GATES][UNITS], scratch[UNITS];
} layer_memory;

/* ---- Weights ---- */

static size_t packed_gate_size(const layer *l) {
    return (size_t)pc_packed_elements(l->isa, l->hidden, l->hidden) * precast_dtype_size(l->weights.dtype);
}

/* Gates are counted through both directions. */
static pc_matrix gate_weights(const layer *l, int64_t gate) {
    return pc_matrix_from(l->weights, 0, gate * l->hidden);
}

static void pack_gates(const void *user, void *memory, int64_t from, int64_t to) {
    (void)memory;
    const layer *l = user;
    const int panel = l->isa->products->panel;
    for (int64_t gate = from; gate < to; gate++)
        for (int64_t unit = 0; unit < l->hidden; unit += panel)
            pc_pack_panel(l->isa, pc_matrix_from(gate_weights(l, gate), 0, unit), (int)PC_MIN(panel, l->hidden - unit),
                          l->hidden, l->hidden, unit, l->packed + (size_t)gate * packed_gate_size(l));
}

/* ---- Cells ---- */

static void apply_tanh(const layer *l, layer_memory *m, int count, float *x) {
    memcpy(m->scratch, x, (size_t)count * sizeof *x);
    l->isa->elements->unary[PC_F32][PC_TANH](count, x, m->scratch);
}

static void apply_sigmoid(const layer *l, layer_memory *m, int count, float *x) {
    for (int i = 0; i < count; i++)
        m->scratch[i] = -x[i];
    l->isa->elements->unary[PC_F32][PC_EXP](count, x, m->scratch);
    for (int i = 0; i < count; i++)
        x[i] = 1 / (1 + x[i]);
}

/* Some units of one row. */
typedef struct cell {
    int count;
    const float *inputs, *biases; /* the inputs' gates are `hidden` apart */
    const float *candidate;       /* the state's product for a GRU's third gate */
    float *h, *c, *next;
} cell;

static void step_lstm(const layer *l, layer_memory *m, const cell *x) {
    float *in = m->gates[0], *out = m->gates[1], *forget = m->gates[2], *candidate = m->gates[3];
    for (int gate = 0; gate < 3; gate++)
        apply_sigmoid(l, m, x->count, m->gates[gate]);
    apply_tanh(l, m, x->count, candidate);
    for (int i = 0; i < x->count; i++)
        candidate[i] = x->c[i] = forget[i] * x->c[i] + in[i] * candidate[i];
    apply_tanh(l, m, x->count, candidate);
    for (int i = 0; i < x->count; i++)
        x->h[i] = out[i] * candidate[i];
}

static void step_gru(const layer *l, layer_memory *m, const cell *x) {
    const bool reset_first = l->step->recurrent.cell == PC_CELL_GRU_RESET_FIRST;
    float *update = m->gates[0], *reset = m->gates[1], *candidate = m->gates[2];
    for (int gate = 0; gate < 2 && (l->resetting || !reset_first); gate++)
        apply_sigmoid(l, m, x->count, m->gates[gate]);
    for (int i = 0; i < x->count && l->resetting; i++) {
        x->c[i] = update[i];
        x->next[i] = reset[i] * x->h[i];
    }
    if (l->resetting)
        return;
    for (int i = 0; i < x->count && !reset_first; i++)
        candidate[i] = x->inputs[2 * l->hidden + i] + reset[i] * (x->candidate[i] + x->biases[i]);
    apply_tanh(l, m, x->count, candidate);
    update = reset_first ? x->c : update;
    for (int i = 0; i < x->count; i++)
        x->h[i] = (1 - update[i]) * candidate[i] + update[i] * x->h[i];
}

static void step_cell(const layer *l, layer_memory *m, const cell *x) {
    if (l->gates == 4) {
        step_lstm(l, m, x);
    } else if (l->gates == 3) {
        step_gru(l, m, x);
    } else if (l->step->recurrent.cell == PC_CELL_TANH) {
        l->isa->elements->unary[PC_F32][PC_TANH](x->count, x->h, m->gates[0]);
    } else {
        for (int i = 0; i < x->count; i++)
            x->h[i] = m->gates[0][i] < 0 ? 0 : m->gates[0][i];
    }
}

/* ---- Steps ---- */

typedef struct item {
    int64_t direction, row, unit;
    int rows, units, first_gate, end_gate;
} item;

static void multiply(const layer *l, layer_memory *m, const item *it) {
    const pc_matrix state = {(const char *)l->multiplied, PRECAST_FLOAT32, {l->hidden, 1}};
    const pc_matrix left = pc_matrix_from(state, it->direction * l->batch + it->row, 0);
    for (int gate = it->first_gate; gate < it->end_gate; gate++) {
        const int64_t number = it->direction * l->gates + gate;
        pc_multiplication job = {.isa = l->isa,
                                 .rows = it->rows,
                                 .columns = it->units,
                                 .depth = l->hidden,
                                 .read_left = pc_read_left_matrix,
                                 .left = &left,
                                 .right = gate_weights(l, number),
                                 .first_column = it->unit,
                                 .packed_columns = l->packed ? l->hidden : 0,
                                 .thin = pc_is_thin(l->batch),
                                 .sums = m->products[gate],
                                 .pitch = UNITS};
        if (l->packed)
            job.right.data = l->packed + (size_t)number * packed_gate_size(l);
        pc_multiply(&job, &m->multiply);
    }
}

static void advance_row(const layer *l, layer_memory *m, const item *it, int number) {
    const int64_t row = it->row + number, length = l->lengths ? PC_MIN(l->lengths[row], l->steps) : l->steps;
    const bool running = l->iteration < length, backwards = running && (l->step->recurrent.reverse || it->direction);
    const int64_t time = backwards ? length - 1 - l->iteration : l->iteration;
    const int64_t position = (time * l->batch + row) * l->directions + it->direction;
    const int64_t state = (it->direction * l->batch + row) * l->hidden + it->unit;
    const size_t size = (size_t)it->units * sizeof(float);
    const cell x = {it->units,
                    l->sums + position * l->gates * l->hidden + it->unit,
                    l->biases + it->direction * l->hidden + it->unit,
                    m->products[2] + (size_t)number * UNITS,
                    l->h + state,
                    l->c + state,
                    l->next + state};
    for (int gate = it->first_gate; gate < it->end_gate; gate++)
        for (int i = 0; i < it->units; i++)
            m->gates[gate][i] = x.inputs[gate * l->hidden + i] + m->products[gate][number * UNITS + i];
    if (running)
        step_cell(l, m, &x);
    if (l->resetting)
        return;
    memcpy(x.next, x.h, size);
    float *output = l->history + position * l->hidden + it->unit;
    if (running)
        memcpy(output, x.h, size);
    else
        memset(output, 0, size);
}

static void advance_items(const void *user, void *memory, int64_t from, int64_t to) {
    const layer *l = user;
    const int64_t across = pc_pieces(l->hidden, UNITS), down = pc_pieces(l->batch, ROWS);
    for (int64_t i = from; i < to; i++) {
        item it = {i / across / down, i / across % down * ROWS, i % across * UNITS};
        it.rows = (int)PC_MIN(ROWS, l->batch - it.row);
        it.units = (int)PC_MIN(UNITS, l->hidden - it.unit);
        it.first_gate = l->step->recurrent.cell == PC_CELL_GRU_RESET_FIRST && !l->resetting ? 2 : 0;
        it.end_gate = l->resetting ? 2 : l->gates;
        multiply(l, memory, &it);
        for (int row = 0; row < it.rows; row++)
            advance_row(l, memory, &it, row);
    }
}

/* `copies` has room for three states. */
static pc_status run_steps(layer *l, const pc_cpu_call *call, float *copies) {
    const int64_t elements = l->directions * l->batch * l->hidden;
    const bool halves = l->step->recurrent.cell == PC_CELL_GRU_RESET_FIRST;
    const pc_cpu_work work = {.count = l->directions * pc_pieces(l->batch, ROWS) * pc_pieces(l->hidden, UNITS),
                              .operations = (double)(l->directions * PC_MAX(l->batch, 4) * l->gates) *
                                            (double)(l->hidden * l->hidden) / 8,
                              .memory = sizeof(layer_memory),
                              .run = advance_items,
                              .user = l};
    memcpy(copies, l->h, (size_t)elements * sizeof *copies);
    l->c = l->gates == 4 ? l->h + elements : copies + 2 * elements;
    for (int64_t turn = 0; turn < l->steps << halves; turn++) {
        l->iteration = turn >> halves;
        l->resetting = halves && turn % 2 == 0;
        l->multiplied = copies + turn % 2 * elements;
        l->next = copies + (1 - turn % 2) * elements;
        PC_TRY(pc_cpu_share(call, &work));
    }
    return NULL;
}

static pc_status run_layer(const pc_cpu_kernel *base, const pc_cpu_call *call) {
    const pc_step *step = base->step;
    pc_tensor *const *inputs = step->inputs.items;
    const pc_tensor *weights = inputs[PC_RECURRENT_WEIGHTS];
    const pc_expr *dims = step->outputs.items[0]->shape.dims;
    layer l = {base->isa,
               step,
               pc_cpu_dim(call, dims[0]),
               pc_cpu_dim(call, dims[1]),
               dims[2]->value.i,
               dims[3]->value.i,
               .gates = pc_gates_of(step),
               .sums = call->tensors[inputs[PC_RECURRENT_SUMS]->id],
               .biases = call->tensors[inputs[PC_RECURRENT_BIASES]->id],
               .weights = {call->tensors[weights->id], weights->dtype, {1, weights->shape.dims[2]->value.i}},
               .history = call->tensors[step->outputs.items[0]->id],
               .h = call->tensors[step->outputs.items[1]->id]};
    if (!l.batch)
        return NULL;
    if (step->inputs.count > PC_RECURRENT_LENGTHS)
        l.lengths = call->tensors[inputs[PC_RECURRENT_LENGTHS]->id];
    pc_packed_slot *slot = ((const recurrent_kernel *)base)->packed;
    const int64_t gates = l.directions * l.gates;
    const pc_cpu_work packing = {
        .count = gates, .operations = (double)(gates * l.hidden * l.hidden), .run = pack_gates, .user = &l};
    if (slot)
        PC_TRY(pc_pack_once(slot, (size_t)gates * packed_gate_size(&l), call, &packing, &l.packed));

    const size_t size = (size_t)(l.directions * l.batch * l.hidden) * sizeof(float);
    memmove(l.h, call->tensors[inputs[PC_RECURRENT_STATES]->id], l.gates == 4 ? 2 * size : size);
    float *copies = pc_calloc(3, size);
    pc_status status = copies ? run_steps(&l, call, copies) : pc_out_of_memory();
    pc_free(copies);
    return status;
}

pc_cpu_kernel *pc_prepare_recurrent(const pc_cpu_setup *setup, pc_plan *plan, const pc_step *step) {
    recurrent_kernel *kernel = PC_NEW(plan->arena, recurrent_kernel);
    kernel->base = (pc_cpu_kernel){run_layer, setup->isa, pc_step_clone(plan, step)};
    if (step->inputs.items[PC_RECURRENT_WEIGHTS]->storage == PC_CONSTANT)
        kernel->packed = pc_packed_slot_create(plan->arena);
    return &kernel->base;
}
