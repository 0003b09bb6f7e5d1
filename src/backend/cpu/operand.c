#include "backend/cpu/operand.h"

#include "backend/cpu/kernel.h"

enum { MOST_SCALAR_STEPS = 1000 };

/* Whether pc_scalar_at can compute `x` in the given number of steps. */
static bool is_simple(pc_expr x, unsigned flags, int *budget) {
    if (--*budget < 0 || (x->flags & ~flags))
        return false;
    if (pc_is_host(x) || x->op == PC_VAR)
        return true;
    for (int i = 0; i < x->count; i++)
        if (!is_simple(x->args[i], flags, budget))
            return false;
    return true;
}

bool pc_is_cheap_scalar(pc_expr x) {
    return is_simple(x, PC_HAS_SYMBOL | PC_HAS_TENSOR | PC_HAS_CHECK, &(int){MOST_SCALAR_STEPS});
}

pc_scalar pc_scalar_at(const pc_plan *plan, pc_expr x, const pc_cpu_call *call, const int64_t *vars) {
    if (pc_is_host(x))
        return pc_evaluate(x, call->symbols);
    if (x->op == PC_VAR)
        return (pc_scalar){.i = vars[x->value.i]};
    pc_scalar args[3] = {{0}};
    for (int i = 0; i < x->count; i++)
        args[i] = pc_scalar_at(plan, x->args[i], call, vars);
    if (x->op == PC_LOAD)
        return args[0].i ? pc_load_scalar(pc_tensor_of(plan, x)->dtype, call->tensors[x->value.i], args[1].i)
                         : (pc_scalar){0};
    if (x->op != PC_CHECKED)
        return pc_apply(x, args);
    if (call->fault && args[0].i && (args[1].i < 0 || args[1].i >= args[2].i))
        __atomic_store_n(call->fault, (int32_t)x->value.i + 1, __ATOMIC_RELAXED);
    return (pc_scalar){.i = PC_MAX(PC_MIN(args[1].i, args[2].i - 1), 0)};
}

bool pc_find_strides(const pc_tensor *tensor, pc_expr offset, int row_var, int column_var, pc_cpu_operand *operand) {
    operand->tensor = tensor;
    pc_expr rest;
    return pc_linear(offset, row_var, &operand->row_stride, &rest) &&
           pc_linear(rest, column_var, &operand->column_stride, &operand->base) && pc_is_host(operand->row_stride) &&
           pc_is_host(operand->column_stride) && is_simple(operand->base, PC_HAS_SYMBOL, &(int){MOST_SCALAR_STEPS});
}

bool pc_find_operand(const pc_isa *isa, const pc_plan *plan, pc_expr element, int row_var, int column_var,
                     pc_cpu_operand *operand) {
    return element->op == PC_LOAD && pc_is_int(element->args[0], 1) &&
           pc_can_widen(isa, pc_tensor_of(plan, element)->dtype) &&
           pc_find_strides(pc_tensor_of(plan, element), element->args[1], row_var, column_var, operand);
}

pc_matrix pc_operand_matrix(const pc_cpu_operand *operand, const pc_cpu_call *call, const int64_t *vars) {
    precast_dtype dtype = operand->tensor->dtype;
    const char *data = call->tensors[operand->tensor->id];
    int64_t offset = pc_scalar_at(NULL, operand->base, call, vars).i * (int64_t)precast_dtype_size(dtype);
    return (pc_matrix){offset ? data + offset : data,
                       dtype,
                       {pc_cpu_dim(call, operand->row_stride), pc_cpu_dim(call, operand->column_stride)}};
}
