/* One descriptor for each kind of step. Cloning, walking, hashing, printing and the engine file's records are
 * loops over its fields. */
#ifndef PC_IR_KINDS_H
#define PC_IR_KINDS_H

#include "ir/plan.h"

typedef enum pc_field_type {
    PC_FIELD_NONE, /* ends a list of fields */

    /* Each is a pc_expr. */
    PC_FIELD_EXPR,
    PC_FIELD_OPTIONAL,  /* or NULL */
    PC_FIELD_OPERAND,   /* one element of a tensor */
    PC_FIELD_DIM,       /* a host integer */
    PC_FIELD_CONDITION, /* a host truth value */
    PC_FIELD_SYMBOL,    /* one that the step defines, and so no rewrite may replace */

    PC_FIELD_FLAG,    /* bool */
    PC_FIELD_NUMBER,  /* int64_t */
    PC_FIELD_AXES,    /* int, 1 to PC_MAX_SPATIAL_AXES: how often the `per_axis` fields after it repeat */
    PC_FIELD_DTYPE,   /* precast_dtype, or none */
    PC_FIELD_OP,      /* pc_op */
    PC_FIELD_CODE,    /* precast_code */
    PC_FIELD_TEXT,    /* const char * */
    PC_FIELD_BYTES,   /* pc_bytes */
    PC_FIELD_OFFSETS, /* pc_ints, none negative */
    PC_FIELD_VALUES,  /* pc_exprs, of the host */
    PC_FIELD_BOUND,   /* pc_tensors that the step sets for its own blocks */
    PC_FIELD_BLOCK    /* pc_block */
} pc_field_type;

typedef struct pc_field {
    pc_field_type type;
    const char *name;
    size_t offset; /* in a pc_step */
    bool per_axis; /* an array; neighbouring ones are visited axis by axis */
    bool optional; /* an expression that may be NULL */
} pc_field;

/* A count of inputs or outputs, or a rank, that a kind leaves open. */
enum { PC_ANY = -1, PC_MAX_FIELDS = 24 };

typedef struct pc_kind {
    const char *name;
    /* In the order of the engine file's record: append, with zero meaning "as before". */
    pc_field fields[PC_MAX_FIELDS];

    int inputs, outputs, domain_rank, input_rank; /* the last is that of inputs[0] */
    bool (*is_consistent)(const pc_step *step);   /* whatever else it needs; may be NULL */

    bool may_omit_operands; /* an input or an output may be NULL */
    bool keeps_rows;        /* it treats each index of its tensors' first axis apart from the others */
    bool gives_positions;   /* outputs[0] holds positions along the last axis of inputs[0] */
    bool needs_exact_input; /* a small error in an input can change the result wholly */
} pc_kind;

/* NULL for a number that no kind has. */
const pc_kind *pc_kind_by_number(int number);
const pc_kind *pc_kind_of(const pc_step *step);

/* Calls `visit` with each field of the step's kind and its address, in the record's order. It may change them. */
void pc_step_fields(pc_step *step, void (*visit)(void *user, const pc_field *field, void *value), void *user);

/* Whether a flattened step has the parts that ir/plan.h gives its kind. */
bool pc_step_is_complete(const pc_step *step);

#endif
