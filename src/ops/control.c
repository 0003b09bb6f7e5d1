/* Operators that name values or hold graphs. */
#include <string.h>

#include "ops/lowering.h"
#include "ops/table.h"

static void lower_constant(pc_lower *l) {
    if (l->node->attributes.count != 1 || (strncmp(l->node->attributes.items[0].name, "value", 5) != 0 &&
                                           strcmp(l->node->attributes.items[0].name, "sparse_value") != 0))
        pc_invalid(l, "it needs exactly one attribute, its value");
    const pc_attribute *value = &l->node->attributes.items[0];
    precast_tensor tensor = {.device = PRECAST_HOST, .rank = value->is_list, .shape = {value->count}};
    switch (value->kind) {
    case PC_ATTRIBUTE_TENSOR:
        tensor = *value->tensor;
        break;
    case PC_ATTRIBUTE_INTS:
        tensor.dtype = PRECAST_INT64;
        tensor.data = (void *)value->ints;
        break;
    case PC_ATTRIBUTE_FLOATS:
        tensor.dtype = PRECAST_FLOAT32;
        tensor.data = (void *)value->floats;
        break;
    case PC_ATTRIBUTE_STRINGS:
        tensor.dtype = PRECAST_STRING;
        tensor.data = (void *)value->strings;
        break;
    default:
        pc_invalid(l, "its value must be a tensor, numbers or strings");
    }
    pc_output(l, 0, pc_borrow_tensor(l->plan, &tensor));
}

static void lower_identity(pc_lower *l) {
    pc_output_item(l, 0, pc_input_item(l, 0));
}

const pc_operator pc_control_operators[] = {
    {"Constant", lower_constant},
    {"Identity", lower_identity},
    {"If", pc_lower_if},
    {"Loop", pc_lower_loop,
     .note = "late if it carries strings, a tensor that changes rank, or a sequence for a "
             "number of iterations that only a run knows"},
    {"Scan", pc_lower_scan, .note = "no `sequence_lens` (opset 8)"},
    {0},
};
