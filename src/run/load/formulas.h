/* Host expressions compiled to a flat program over registers, which runs only when a symbol changes. */
#ifndef PC_RUN_LOAD_FORMULAS_H
#define PC_RUN_LOAD_FORMULAS_H

#include "base/hash.h"
#include "ir/expr.h"

/* The first contents of a register file. Several programs share one, each with registers of its own. */
typedef PC_VEC(pc_scalar) pc_registers;

typedef struct pc_formula_input {
    int symbol, copy; /* the register that keeps the symbol's last value */
} pc_formula_input;

typedef struct pc_formulas {
    int valid; /* the register that says whether the others have been computed */
    PC_VEC(pc_formula_input) inputs;
    PC_VEC(struct pc_formula) code;
} pc_formulas;

typedef struct pc_formula_writer {
    pc_arena *arena;
    pc_formulas *formulas;
    pc_registers *registers;
    pc_table known; /* by expression */
} pc_formula_writer;

/* Starts a program, which lives in `arena`; the writer itself uses `scratch`. These three raise. */
pc_formula_writer pc_formulas_begin(pc_arena *arena, pc_arena *scratch, pc_registers *registers, pc_formulas *formulas);
/* The register that will hold a host expression's value. */
int pc_formulas_add(pc_formula_writer *writer, pc_expr x);
/* The same for a count of elements, whose sums and products must not overflow. */
int pc_formulas_add_size(pc_formula_writer *writer, pc_expr x);

typedef enum pc_update { PC_UNCHANGED, PC_CHANGED, PC_OVERFLOWED } pc_update;

pc_update pc_formulas_update(const pc_formulas *formulas, const pc_scalar *symbols, pc_scalar *registers);

#endif
