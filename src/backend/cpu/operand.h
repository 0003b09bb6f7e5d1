/* The operands of matmul and attention steps, as strided matrices. */
#ifndef PC_BACKEND_CPU_OPERAND_H
#define PC_BACKEND_CPU_OPERAND_H

#include "backend/cpu/cpu.h"
#include "backend/cpu/multiply.h"

typedef struct pc_cpu_operand {
    const pc_tensor *tensor;
    pc_expr base; /* may use the batch and head variables */
    pc_expr row_stride, column_stride;
} pc_cpu_operand;

/* False if the offset has no such form. Raises. */
bool pc_find_strides(const pc_tensor *tensor, pc_expr offset, int row_var, int column_var, pc_cpu_operand *operand);
/* The same for a tensor element. It is false too for a type that pc_multiply cannot read. */
bool pc_find_operand(const pc_isa *isa, const pc_plan *plan, pc_expr element, int row_var, int column_var,
                     pc_cpu_operand *operand);

/* One value of an expression that is cheap enough, with `vars` by id. Only loads need the plan. */
bool pc_is_cheap_scalar(pc_expr x);
pc_scalar pc_scalar_at(const pc_plan *plan, pc_expr x, const pc_cpu_call *call, const int64_t *vars);

/* `vars` holds the values of the batch and head variables, by id. */
pc_matrix pc_operand_matrix(const pc_cpu_operand *operand, const pc_cpu_call *call, const int64_t *vars);

#endif
