/* Custom operators. A build asks the shape function for types and ranks; each run asks for the sizes. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ir/value.h"
#include "ops/lowering.h"

const precast_custom_op *pc_find_custom(const pc_lowering_setup *setup, const pc_node *node) {
    for (int i = setup->custom_op_count - 1; i >= 0; i--) {
        const precast_custom_op *op = &setup->custom_ops[i];
        if (!strcmp(op->name, node->op_type) && !strcmp(op->domain ? op->domain : "", node->domain))
            return op;
    }
    return NULL;
}

/* ---- Attributes as JSON ---- */

static void print_string(pc_text *json, const char *data, size_t size) {
    pc_print(json, "\"");
    for (size_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)data[i];
        if (c < ' ' || c == '"' || c == '\\')
            pc_print(json, "\\u%04x", c);
        else
            pc_append(json, &c, 1);
    }
    pc_print(json, "\"");
}

/* JSON has no infinity or NaN, so these are strings. */
static void print_float(pc_text *json, double value, int digits) {
    if (!isfinite(value)) {
        pc_print(json, isnan(value) ? "\"nan\"" : value < 0 ? "\"-inf\"" : "\"inf\"");
        return;
    }
    size_t start = json->length;
    pc_print(json, "%.*g", digits, value);
    char *comma = strchr(json->data + start, ','); /* as the application's locale may have it */
    if (comma)
        *comma = '.';
    else if (!strpbrk(json->data + start, ".e"))
        pc_print(json, ".0");
}

static void print_elements(pc_text *json, precast_dtype dtype, const void *data, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        pc_print(json, "%s", i ? "," : "");
        if (dtype == PRECAST_STRING)
            print_string(json, ((const precast_string *)data)[i].data, ((const precast_string *)data)[i].size);
        else if (pc_is_float(dtype))
            print_float(json, pc_load_scalar(dtype, data, i).f, dtype == PRECAST_FLOAT64 ? 17 : 9);
        else if (dtype == PRECAST_UINT64)
            pc_print(json, "%" PRIu64, (uint64_t)pc_load_scalar(dtype, data, i).i);
        else
            pc_print(json, "%" PRId64, pc_load_scalar(dtype, data, i).i);
    }
}

static void print_attribute(pc_lower *l, pc_text *json, const pc_attribute *attribute) {
    const precast_tensor *tensor = attribute->tensor;
    if (attribute->kind == PC_ATTRIBUTE_GRAPH)
        pc_unsupported(l, "a custom operator cannot take the graph '%s'", attribute->name);
    pc_print(json, "%s", attribute->is_list ? "[" : "");
    if (attribute->kind == PC_ATTRIBUTE_INTS) {
        print_elements(json, PRECAST_INT64, attribute->ints, attribute->count);
    } else if (attribute->kind == PC_ATTRIBUTE_FLOATS) {
        print_elements(json, PRECAST_FLOAT32, attribute->floats, attribute->count);
    } else if (attribute->kind == PC_ATTRIBUTE_STRINGS) {
        print_elements(json, PRECAST_STRING, attribute->strings, attribute->count);
    } else if (attribute->kind == PC_ATTRIBUTE_TYPE) {
        print_string(json, attribute->type->type, strlen(attribute->type->type));
    } else {
        pc_print(json, "{\"dtype\":\"%s\",\"shape\":%s,\"data\":[", precast_dtype_name(tensor->dtype),
                 pc_format_shape(tensor->rank, tensor->shape).text);
        print_elements(json, tensor->dtype, tensor->data, pc_tensor_elements(tensor));
        pc_print(json, "]}");
    }
    pc_print(json, "%s", attribute->is_list ? "]" : "");
}

static const char *attributes_json(pc_lower *l) {
    pc_text json = {.arena = l->arena};
    pc_print(&json, "{");
    for (int i = 0; i < l->node->attributes.count; i++) {
        const pc_attribute *attribute = &l->node->attributes.items[i];
        pc_print(&json, "%s", i ? "," : "");
        print_string(&json, attribute->name, strlen(attribute->name));
        pc_print(&json, ":");
        print_attribute(l, &json, attribute);
    }
    pc_print(&json, "}");
    return json.data;
}

/* ---- Calls ---- */

/* Gives the inputs the shapes that they have when every symbol is `trial`. */
static void set_trial_shapes(pc_lower *l, precast_tensor *inputs, int64_t trial) {
    pc_scalar *symbols = PC_ARRAY(l->arena, pc_scalar, l->plan->symbols.count);
    for (int i = 0; i < l->plan->symbols.count; i++) {
        pc_expr symbol = l->plan->symbols.items[i].expr;
        if (symbol->type <= PC_INT)
            symbols[i].i = PC_MIN(trial, symbol->hi);
        else
            symbols[i].f = 1;
    }
    for (int i = 0; i < pc_input_count(l); i++) {
        const pc_tensor *x = pc_optional_input(l, i);
        inputs[i] = (precast_tensor){x ? x->dtype : PRECAST_UNDEFINED, PRECAST_HOST, x ? x->shape.rank : 0};
        for (int axis = 0; x && axis < x->shape.rank; axis++)
            inputs[i].shape[axis] = PC_MAX(pc_evaluate(x->shape.dims[axis], symbols).i, 0);
    }
}

/* The shape function may refuse some sizes, so a few are tried. */
static void ask_for_shapes(pc_lower *l, const precast_custom_op *op, const precast_call *call, bool is_static) {
    static const int64_t trials[] = {64, 1, 3, 960};
    for (int i = 0;; i++) {
        set_trial_shapes(l, (precast_tensor *)call->inputs, trials[i]);
        for (size_t j = 0; j < call->output_count; j++)
            call->outputs[j] = (precast_tensor){.device = PRECAST_HOST};
        pc_status status = op->shape(op->user, call);
        if (!status)
            return;
        if (is_static)
            pc_raise(pc_annotate(status, "the shape function failed"));
        if (i + 1 == PC_COUNT(trials))
            pc_raise(pc_annotate(status, "the shape function failed with every dynamic size at 64, 1, 3 and 960"));
        precast_status_free(status);
    }
}

static size_t output_bytes(const precast_tensor *output, int index) {
    size_t bytes;
    pc_check(pc_annotate(pc_tensor_bytes(output, &bytes), "output %d from the shape function", index));
    if (output->dtype == PRECAST_STRING)
        pc_fail(PRECAST_UNSUPPORTED, "a custom operator cannot give strings");
    return bytes;
}

static void compute_now(pc_lower *l, const precast_custom_op *op, const precast_call *call) {
    if (!op->compute)
        pc_unsupported(l, "the custom operator has no `compute` function, which the host needs");
    for (int i = 0; i < pc_input_count(l); i++)
        if (l->inputs[i])
            ((precast_tensor *)call->inputs)[i].data = (void *)pc_constant_data(l, pc_input(l, i));
    for (int i = 0; i < pc_output_count(l); i++) {
        call->outputs[i].data = pc_alloc(l->arena, output_bytes(&call->outputs[i], i), 1);
        pc_output(l, i, pc_borrow_tensor(l->plan, &call->outputs[i]));
    }
    pc_check(op->compute(op->user, call));
}

void pc_lower_custom(pc_lower *l, const precast_custom_op *op) {
    precast_call call = {.size = sizeof call,
                         .node = l->node->name,
                         .attributes = attributes_json(l),
                         .inputs = PC_ARRAY(l->arena, precast_tensor, pc_input_count(l)),
                         .input_count = (size_t)pc_input_count(l),
                         .outputs = PC_ARRAY(l->arena, precast_tensor, pc_output_count(l)),
                         .output_count = (size_t)pc_output_count(l)};
    pc_step *step = pc_new_step(l, PC_STEP_CUSTOM);
    step->custom = (pc_custom){l->node->domain, l->node->op_type, call.attributes, op->capturable && op->launch};
    bool is_static = true;
    for (int i = 0; i < pc_input_count(l); i++) {
        pc_tensor *x = pc_optional_input(l, i);
        if (x && x->dtype == PRECAST_STRING && !l->state->setup.evaluating)
            pc_too_early(l, "it takes strings");
        is_static &= !x || pc_shape_is_static(&x->shape);
        PC_PUSH(l->arena, step->inputs, x);
    }
    ask_for_shapes(l, op, &call, is_static);
    if (l->state->setup.evaluating && is_static) {
        compute_now(l, op, &call);
        return;
    }
    for (int i = 0; i < pc_output_count(l); i++) {
        const precast_tensor *output = &call.outputs[i];
        output_bytes(output, i);
        pc_shape shape = pc_static_shape(l->pool, output->rank, output->shape);
        PC_PUSH(l->arena, step->outputs,
                is_static ? pc_new_tensor(l, output->dtype, &shape)
                          : pc_bound_tensor(l, step, output->dtype, output->rank));
        pc_output(l, i, step->outputs.items[i]);
    }
    pc_add_step(l, step);
}
