#include "run/load/formulas.h"

typedef struct pc_formula {
    pc_op op;     /* PC_CONST where only pc_apply knows how */
    bool checked; /* an overflow is an error */
    int result, args[3];
    pc_expr expr;
} pc_formula;

typedef struct known_expr {
    int result;
    int instruction; /* -1 for a leaf */
} known_expr;

static int new_register(pc_formula_writer *writer, pc_scalar value) {
    PC_PUSH(writer->arena, *writer->registers, value);
    return writer->registers->count - 1;
}

pc_formula_writer pc_formulas_begin(pc_arena *arena, pc_arena *scratch, pc_registers *registers,
                                    pc_formulas *formulas) {
    pc_formula_writer writer = {arena, formulas, registers, {.arena = scratch}};
    *formulas = (pc_formulas){.valid = new_register(&writer, (pc_scalar){0})};
    return writer;
}

static const known_expr *compile(pc_formula_writer *writer, pc_expr x) {
    known_expr *known = pc_table_get(&writer->known, &x->id, sizeof x->id);
    if (known)
        return known;
    if (!pc_is_host(x) || x->count > 3)
        pc_fail(PRECAST_INTERNAL, "the host is to compute an expression that holds more than sizes");
    pc_formulas *formulas = writer->formulas;
    known = PC_NEW(writer->known.arena, known_expr);
    *known = (known_expr){new_register(writer, pc_is_const(x) ? x->value : (pc_scalar){0}), -1};
    if (x->op == PC_SYMBOL) {
        PC_PUSH(writer->arena, formulas->inputs, (pc_formula_input){(int)x->value.i, known->result});
    } else if (x->op != PC_CONST) {
        bool integral = x->args[0]->type <= PC_INT;
        pc_formula instruction = {.op = integral ? x->op : PC_CONST, .result = known->result, .expr = x};
        for (int i = 0; i < x->count; i++)
            instruction.args[i] = compile(writer, x->args[i])->result;
        known->instruction = formulas->code.count;
        PC_PUSH(writer->arena, formulas->code, instruction);
    }
    pc_table_put(&writer->known, &x->id, sizeof x->id, known);
    return known;
}

int pc_formulas_add(pc_formula_writer *writer, pc_expr x) {
    return compile(writer, x)->result;
}

/* Stops at anything but a polynomial: under a minimum or a select, a sum may wrap and do no harm. */
static void check_polynomial(pc_formula_writer *writer, pc_expr x) {
    if (x->op != PC_ADD && x->op != PC_MUL && x->op != PC_BUCKET)
        return;
    pc_formula *instruction = &writer->formulas->code.items[compile(writer, x)->instruction];
    if (instruction->checked)
        return;
    instruction->checked = true;
    for (int i = 0; i < x->count; i++)
        check_polynomial(writer, x->args[i]);
}

int pc_formulas_add_size(pc_formula_writer *writer, pc_expr x) {
    int result = pc_formulas_add(writer, x);
    check_polynomial(writer, x);
    return result;
}

static pc_scalar apply(const pc_formula *instruction, const pc_scalar *registers) {
    const int *args = instruction->args;
    pc_scalar values[3] = {registers[args[0]], registers[args[1]], registers[args[2]]};
    return pc_apply(instruction->expr, values);
}

/* Returns whether a checked instruction overflowed. */
static bool execute(const pc_formula *instruction, pc_scalar *registers) {
    int64_t a = registers[instruction->args[0]].i, b = registers[instruction->args[1]].i;
    pc_scalar *result = &registers[instruction->result];
    switch (instruction->op) {
    case PC_ADD:
        return __builtin_add_overflow(a, b, &result->i) && instruction->checked;
    case PC_MUL:
        return __builtin_mul_overflow(a, b, &result->i) && instruction->checked;
    case PC_BUCKET:
        result->i = pc_bucket(a);
        return a > INT64_MAX / 2 && instruction->checked;
    case PC_MINIMUM:
        result->i = PC_MIN(a, b);
        break;
    case PC_MAXIMUM:
        result->i = PC_MAX(a, b);
        break;
    case PC_EQ:
        result->i = a == b;
        break;
    case PC_LT:
        result->i = a < b;
        break;
    case PC_AND:
        result->i = a & b;
        break;
    case PC_OR:
        result->i = a | b;
        break;
    case PC_SELECT:
        *result = registers[instruction->args[a ? 1 : 2]];
        break;
    default:
        *result = apply(instruction, registers);
    }
    return false;
}

pc_update pc_formulas_update(const pc_formulas *formulas, const pc_scalar *symbols, pc_scalar *registers) {
    int64_t difference = !registers[formulas->valid].i;
    for (int i = 0; i < formulas->inputs.count; i++) {
        pc_formula_input input = formulas->inputs.items[i];
        difference |= registers[input.copy].i ^ symbols[input.symbol].i;
        registers[input.copy] = symbols[input.symbol];
    }
    if (!difference)
        return PC_UNCHANGED;
    bool overflowed = false;
    for (int i = 0; i < formulas->code.count; i++)
        overflowed |= execute(&formulas->code.items[i], registers);
    registers[formulas->valid].i = !overflowed;
    return overflowed ? PC_OVERFLOWED : PC_CHANGED;
}
