#include "ir/kinds.h"

#include <stddef.h>

// clang-format off
#define FIELD(type, kind, member) {PC_FIELD_##type, #member, offsetof(pc_step, kind.member)}
#define PER_AXIS(type, kind, member) {PC_FIELD_##type, #member, offsetof(pc_step, kind.member), .per_axis = true}
// clang-format on

static bool matmul_is_consistent(const pc_step *step) {
    const pc_matmul *m = &step->matmul;
    if (!m->code)
        return !m->scale && !m->zero;
    return m->block > 0 && m->block % 16 == 0 && pc_is_const(m->depth) && m->a->type == PC_F32 &&
           (!m->scale || m->scale->op == PC_LOAD) && (!m->zero || m->zero->op == PC_LOAD || pc_is_const(m->zero));
}

static bool conv_is_consistent(const pc_step *step) {
    return step->conv.groups > 0 && step->inputs.items[0]->shape.rank == step->conv.rank + 2 &&
           step->inputs.items[1]->shape.rank == step->conv.rank + 2;
}

static bool attention_is_consistent(const pc_step *step) {
    const pc_attention *a = &step->attention;
    return !a->page || (a->page_size > 0 && a->runs && pc_is_host(a->runs) && a->run_start);
}

static bool scatter_is_consistent(const pc_step *step) {
    return step->stores.count == 1;
}

static bool sort_is_consistent(const pc_step *step) {
    return step->outputs.items[0]->shape.rank == 2;
}

static bool recurrent_is_consistent(const pc_step *step) {
    const pc_shape *history = &step->outputs.items[0]->shape;
    if (step->inputs.count < PC_RECURRENT_LENGTHS || step->inputs.count > PC_RECURRENT_LENGTHS + 1 ||
        step->recurrent.cell < 0 || step->recurrent.cell > PC_CELL_LSTM)
        return false;
    const pc_shape *weights = &step->inputs.items[PC_RECURRENT_WEIGHTS]->shape;
    return history->rank == 4 && pc_is_const(history->dims[2]) && pc_is_const(history->dims[3]) && weights->rank == 3 &&
           pc_shape_is_static(weights);
}

static bool nms_is_consistent(const pc_step *step) {
    return (step->inputs.count == 4 || step->inputs.count == 5) && step->inputs.items[0]->shape.rank == 3;
}

static bool trees_are_consistent(const pc_step *step) {
    return step->outputs.items[0]->shape.rank == 2;
}

static bool fetch_is_consistent(const pc_step *step) {
    return step->inputs.count == step->symbols.count && step->inputs.count == step->fetch.offsets.count;
}

static bool if_is_consistent(const pc_step *step) {
    return step->branch.then.results.count == step->outputs.count &&
           step->branch.otherwise.results.count == step->outputs.count;
}

static bool loop_is_consistent(const pc_step *step) {
    return step->loop.parameters.count == step->inputs.count && step->loop.body.results.count == step->outputs.count &&
           step->inputs.count <= step->outputs.count;
}

/* The counts of inputs and outputs, the domain's rank, and the first input's. */
#define TAKES(ins, outs, domain, input)                                                                                \
    .inputs = (ins), .outputs = (outs), .domain_rank = (domain), .input_rank = (input)
#define TAKES_ANYTHING TAKES(PC_ANY, PC_ANY, PC_ANY, PC_ANY)

// clang-format off
static const pc_kind kinds[] = {
    [PC_STEP_MAP] = {"map", TAKES_ANYTHING},
    [PC_STEP_MATMUL] = {
        "matmul",
        {FIELD(OPERAND, matmul, a), FIELD(OPERAND, matmul, b), FIELD(DIM, matmul, depth),
         FIELD(DTYPE, matmul, code), FIELD(NUMBER, matmul, block),
         FIELD(OPTIONAL, matmul, scale), FIELD(OPTIONAL, matmul, zero)},
        TAKES(PC_ANY, PC_ANY, 3, PC_ANY), matmul_is_consistent},
    [PC_STEP_CONV] = {
        "conv",
        {FIELD(AXES, conv, rank), FIELD(NUMBER, conv, groups),
         PER_AXIS(NUMBER, conv, strides), PER_AXIS(NUMBER, conv, dilations),
         PER_AXIS(DIM, conv, pads), PER_AXIS(DIM, conv, output)},
        TAKES(2, PC_ANY, 3, PC_ANY), conv_is_consistent},
    [PC_STEP_ATTENTION] = {
        "attention",
        {FIELD(OPERAND, attention, q), FIELD(OPERAND, attention, k), FIELD(OPERAND, attention, v),
         FIELD(EXPR, attention, score), FIELD(DIM, attention, keys), FIELD(DIM, attention, features),
         FIELD(NUMBER, attention, group), FIELD(FLAG, attention, zero_empty_rows),
         FIELD(OPTIONAL, attention, first_key), FIELD(OPTIONAL, attention, end_key), FIELD(OPTIONAL, attention, sink),
         FIELD(OPTIONAL, attention, page), FIELD(NUMBER, attention, page_size),
         FIELD(OPTIONAL, attention, runs), FIELD(OPTIONAL, attention, run_start), FIELD(FLAG, attention, zero_nan_rows)},
        TAKES(PC_ANY, PC_ANY, 4, PC_ANY), attention_is_consistent},
    [PC_STEP_SCATTER] = {
        "scatter", {FIELD(OP, scatter, combine)},
        TAKES(1, 1, PC_ANY, PC_ANY), scatter_is_consistent},
    [PC_STEP_SCAN] = {
        "scan", {FIELD(OP, scan, combine)},
        TAKES(1, 1, PC_ANY, 3), .keeps_rows = true},
    [PC_STEP_SORT] = {
        "sort", {FIELD(FLAG, sort, descending)},
        TAKES(1, 1, PC_ANY, 2), sort_is_consistent,
        .keeps_rows = true, .gives_positions = true, .needs_exact_input = true},
    [PC_STEP_COMPACT] = {"compact", TAKES(1, 2, PC_ANY, 1), .gives_positions = true},
    [PC_STEP_CUTOFF] = {"cutoff", TAKES(2, 1, PC_ANY, 2)},
    [PC_STEP_NMS] = {"nms", TAKES(PC_ANY, 1, PC_ANY, PC_ANY), nms_is_consistent, .needs_exact_input = true},
    [PC_STEP_TREES] = {"trees", TAKES(3, 1, PC_ANY, 2), trees_are_consistent, .keeps_rows = true},
    [PC_STEP_RECURRENT] = {
        "recurrent", {FIELD(NUMBER, recurrent, cell), FIELD(FLAG, recurrent, reverse)},
        TAKES(PC_ANY, 2, PC_ANY, PC_ANY), recurrent_is_consistent},

    [PC_STEP_FETCH] = {
        "fetch", {FIELD(OFFSETS, fetch, offsets)},
        TAKES_ANYTHING, fetch_is_consistent, .needs_exact_input = true},
    [PC_STEP_REQUIRE] = {
        "require",
        {FIELD(CONDITION, require, condition), FIELD(CODE, require, code), FIELD(TEXT, require, message),
         FIELD(VALUES, require, values)},
        TAKES_ANYTHING},
    [PC_STEP_COPY] = {"copy", TAKES(1, 1, PC_ANY, PC_ANY)},
    [PC_STEP_IF] = {
        "if",
        {FIELD(CONDITION, branch, condition), FIELD(BLOCK, branch, then), FIELD(BLOCK, branch, otherwise)},
        TAKES_ANYTHING, if_is_consistent},
    [PC_STEP_LOOP] = {
        "loop",
        {FIELD(DIM, loop, limit), FIELD(CONDITION, loop, enter), FIELD(CONDITION, loop, again),
         FIELD(SYMBOL, loop, iteration), FIELD(BOUND, loop, parameters), FIELD(BLOCK, loop, body)},
        TAKES_ANYTHING, loop_is_consistent},
    [PC_STEP_LATE] = {"late", {FIELD(BYTES, late, model)}, TAKES_ANYTHING},
    [PC_STEP_CUSTOM] = {
        "custom",
        {FIELD(TEXT, custom, domain), FIELD(TEXT, custom, name), FIELD(TEXT, custom, attributes),
         FIELD(FLAG, custom, capturable)},
        TAKES_ANYTHING, .may_omit_operands = true},
};
// clang-format on

const pc_kind *pc_kind_by_number(int number) {
    return number >= 0 && number < PC_COUNT(kinds) && kinds[number].name ? &kinds[number] : NULL;
}

const pc_kind *pc_kind_of(const pc_step *step) {
    return &kinds[step->kind];
}

const char *pc_step_kind_name(pc_step_kind kind) {
    return kinds[kind].name;
}

void pc_step_fields(pc_step *step, void (*visit)(void *user, const pc_field *field, void *value), void *user) {
    _Static_assert(sizeof(pc_expr) == sizeof(int64_t), "the elements of every per_axis field have one size");
    int axes = 0;
    for (const pc_field *field = pc_kind_of(step)->fields, *end; field->type; field = end) {
        for (end = field + 1; field->per_axis && end->per_axis;)
            end++;
        for (int axis = 0; axis < (field->per_axis ? axes : 1); axis++)
            for (const pc_field *each = field; each < end; each++)
                visit(user, each, (char *)step + each->offset + axis * sizeof(int64_t));
        if (field->type == PC_FIELD_AXES)
            axes = *(const int *)((const char *)step + field->offset);
    }
}

static bool suits(int wanted, int actual) {
    return wanted == PC_ANY || wanted == actual;
}

bool pc_step_is_complete(const pc_step *step) {
    const pc_kind *kind = pc_kind_of(step);
    return suits(kind->inputs, step->inputs.count) && suits(kind->outputs, step->outputs.count) &&
           suits(kind->domain_rank, step->domain.rank) &&
           (kind->input_rank == PC_ANY || kind->input_rank == step->inputs.items[0]->shape.rank) &&
           (!kind->is_consistent || kind->is_consistent(step));
}
