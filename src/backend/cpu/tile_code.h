/* The inside of tile programs and machines, shared by tile_*.c. */
#ifndef PC_BACKEND_CPU_TILE_CODE_H
#define PC_BACKEND_CPU_TILE_CODE_H

#include "backend/cpu/tile.h"

typedef enum pc_opcode {
    PC_DO_HOST,   /* `node` is a host expression */
    PC_DO_COUNT,  /* the positions of the rows or the lanes */
    PC_DO_EXPAND, /* in[0], repeated to a larger form */
    PC_DO_UNARY,
    PC_DO_BINARY, /* the only one whose operands may have other forms than its result */
    PC_DO_SELECT,
    PC_DO_APPLY, /* `node`, element by element through pc_apply */
    PC_DO_CHECK,
    PC_DO_DECODE,
    PC_DO_ENCODE,
    PC_DO_LOAD, /* these two move elements as they are stored */
    PC_DO_STORE,
    PC_DO_READ_ACC,
    PC_DO_WRITE_ACC,
    /* Sets `out` to the identity and loops over the next `length` instructions. in[0] is the extent,
     * and in[1] the counter, or PC_NO_REGISTER if the variable takes the lanes. A float32 sum that may
     * be long has in[2], a zeroed register in which it collects the sums of its blocks. */
    PC_DO_REDUCE,
    PC_DO_FOLD_EACH, /* either of these ends such a body: joins in[0] into `out`; in[1] keeps the loop's in[2] alive */
    PC_DO_FOLD_LANES,
} pc_opcode;

/* The operands of a load or store. Its offset is the sum of the base and of a part for the row and
 * for the lane. A part is a stride if its register is PC_SINGLE, and otherwise holds the offsets
 * themselves; those for the lanes may vary by row. All but the base and the value may be absent. */
enum { PC_IN_BASE, PC_IN_ROW, PC_IN_LANE, PC_IN_GUARD, PC_IN_VALUE, PC_IN_WIDE, PC_OPERANDS };

/* The fewest steps in a block of a sum. */
#define PC_SUM_BLOCK 128

/* Register 0 is never used, so that a zeroed operand is absent. */
#define PC_NO_REGISTER 0

typedef struct pc_instruction {
    pc_opcode code;
    pc_form form;
    int out, in[PC_OPERANDS];
    int length;
    int tensor;
    int overflow_blame; /* of a store's tensor; in[PC_IN_WIDE] then has the values before they were encoded */
    precast_dtype dtype;
    pc_expr node;
    union {
        pc_unary_loop *unary; /* also the splat of an expansion, a fold, and how a store combines */
        pc_binary_loop *binary;
        pc_select_loop *select;
    };
} pc_instruction;

typedef struct pc_register {
    pc_form form;
    int size;      /* of an element */
    size_t offset; /* of its own memory, in the machine's */
} pc_register;

struct pc_tile_program {
    const pc_isa *isa;
    const pc_instruction *code;
    const pc_register *registers;
    int register_count;
    int level_count;
    pc_form axes[PC_MAX_LEVELS];
    int counters[PC_MAX_LEVELS];   /* the register that holds a plain level's position */
    int starts[PC_MAX_LEVELS + 2]; /* of the code outside all loops, then of each level's, then the end */
    size_t memory_size;
};

struct pc_machine {
    const pc_tile_program *program;
    const pc_cpu_call *call;
    char *memory;
    int width;
    bool started;
    int64_t position[PC_MAX_LEVELS];
    int64_t first_row, first_lane;
    int rows, lanes;
    char *acc;
    int64_t acc_pitch;
    const void *values[]; /* where each register's elements are: in its own memory, or in a tensor */
};

static inline int pc_form_rows(const pc_machine *machine, pc_form form) {
    return form & PC_ROWS ? machine->rows : 1;
}

static inline int pc_form_lanes(const pc_machine *machine, pc_form form) {
    return form & PC_LANES ? machine->lanes : 1;
}

/* `out` is the result's own memory; the return value is where the elements are. */
const void *pc_run_load(const pc_machine *machine, const pc_instruction *load, void *out);
void pc_run_store(const pc_machine *machine, const pc_instruction *store);

#endif
