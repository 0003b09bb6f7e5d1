#include "backend/cpu/operand.h"

#include "backend/cpu/kernel.h"

/* Whether `evaluate` can compute `x` in the given number of steps. */
static bool is_simple(pc_expr x, int *budget) {
    if (--*budget < 0 || (x->flags & ~PC_HAS_SYMBOL))
        return false;
    if (!x->vars || x->op == PC_VAR)
        return true;
    for (int i = 0; i < x->count; i++)
        if (!is_simple(x->args[i], budget))
            return false;
    return true;
}

static pc_scalar evaluate(pc_expr x, const pc_scalar *symbols, const int64_t *vars) {
    if (!x->vars)
        return pc_evaluate(x, symbols);
    if (x->op == PC_VAR)
        return (pc_scalar){.i = vars[x->value.i]};
    pc_scalar args[3] = {{0}};
    for (int i = 0; i < x->count; i++)
        args[i] = evaluate(x->args[i], symbols, vars);
    return pc_apply(x, args);
}

bool pc_find_strides(const pc_tensor *tensor, pc_expr offset, int row_var, int column_var, pc_cpu_operand *operand) {
    operand->tensor = tensor;
    pc_expr rest;
    int budget = 1000;
    return pc_linear(offset, row_var, &operand->row_stride, &rest) &&
           pc_linear(rest, column_var, &operand->column_stride, &operand->base) && pc_is_host(operand->row_stride) &&
           pc_is_host(operand->column_stride) && is_simple(operand->base, &budget);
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
    int64_t offset = evaluate(operand->base, call->symbols, vars).i * (int64_t)precast_dtype_size(dtype);
    return (pc_matrix){offset ? data + offset : data,
                       dtype,
                       {pc_cpu_dim(call, operand->row_stride), pc_cpu_dim(call, operand->column_stride)}};
}
