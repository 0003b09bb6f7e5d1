#include "capture/values.h"

#include <math.h>
#include <string.h>

#include "run/context.h"
#include "tensorio/seed.h"

/* A mask is hugely negative in float32, and as negative as it can be in a narrower type. */
#define MASK_WIDE (-1e9)
#define MASK_NARROW (-6e4)
/* The root mean square below which errors count as absolute. */
#define LEAST_SCALE 1e-5

/* ---- From a context ---- */

static size_t bytes_of(const precast_tensor *tensor) {
    return (size_t)pc_tensor_elements(tensor) * precast_dtype_size(tensor->dtype);
}

static precast_value *peek_tensor(pc_arena *arena, precast_context *context, const precast_tensor *tensor) {
    precast_value *value;
    if (tensor->device == PRECAST_HOST) {
        pc_check(pc_value_wrap(tensor, NULL, NULL, &value));
        return pc_hold_value(arena, value);
    }
    precast_tensor blank = *tensor;
    blank.device = PRECAST_HOST;
    blank.data = NULL;
    value = pc_make_value(arena, &blank);
    pc_device *device = context->device;
    if (bytes_of(tensor))
        pc_check(device->copy(device, context->stream, PC_TO_HOST, value->tensor.data, tensor->data, bytes_of(tensor)));
    pc_check(device->wait(device, context->stream));
    return value;
}

precast_value *pc_peek_input(pc_arena *arena, precast_context *context, int index) {
    if (!context->inputs[index].bound)
        return NULL;
    if (context->given[index].dtype == PRECAST_UNDEFINED)
        return pc_hold_value(arena, precast_value_retain(context->inputs[index].value));
    return peek_tensor(arena, context, &context->given[index]);
}

precast_value *pc_peek_output(pc_arena *arena, precast_context *context, int index) {
    const pc_datum *result = &context->outputs[index].result;
    if (result->value && result->value->kind != PRECAST_TENSOR)
        return pc_hold_value(arena, precast_value_retain(result->value));
    return peek_tensor(arena, context, &result->tensor);
}

/* ---- Stand-ins ---- */

precast_value *pc_seed_input(pc_arena *arena, precast_tensor tensor, uint64_t seed) {
    if (pc_is_float(tensor.dtype))
        return pc_seed_uniform(arena, tensor, seed, -1, 1);
    /* 1 is a valid size, index and mask. */
    return tensor.dtype == PRECAST_UINT8 ? pc_seed_uniform(arena, tensor, seed, 0, 256)
                                         : pc_seed_uniform(arena, tensor, seed, 1, 1);
}

precast_value *pc_seed_weight(pc_arena *arena, precast_tensor tensor, uint64_t seed) {
    if (!pc_is_float(tensor.dtype))
        return pc_seed_uniform(arena, tensor, seed, 0,
                               precast_dtype_size(tensor.dtype) == 1 && tensor.dtype != PRECAST_BOOL ? 128 : 2);
    if (tensor.rank < 2) /* it may be a variance */
        return pc_seed_uniform(arena, tensor, seed, 0.25, 1);
    int64_t inputs = tensor.rank == 2 ? PC_MAX(tensor.shape[0], tensor.shape[1])
                                      : pc_tensor_elements(&tensor) / PC_MAX(tensor.shape[0], 1);
    double bound = 1 / sqrt((double)PC_MAX(inputs, 1));
    return pc_seed_uniform(arena, tensor, seed, -bound, bound);
}

/* ---- Comparing ---- */

static void compare_floats(pc_comparison *result, const precast_tensor *tensor, const precast_tensor *expected) {
    double difference = 0, scale = 0, counted = 0;
    for (int64_t i = pc_tensor_elements(tensor) - 1; i >= 0; i--) {
        double x = pc_load_scalar(tensor->dtype, tensor->data, i).f;
        double y = pc_load_scalar(expected->dtype, expected->data, i).f;
        result->has_nan |= isnan(x);
        if (PC_MIN(x, y) < MASK_WIDE && x < MASK_NARROW && y < MASK_NARROW && (isinf(y) || y < MASK_WIDE))
            continue;
        if (!isfinite(x) || !isfinite(y)) {
            result->not_finite |= x != y && !(isnan(x) && isnan(y));
            continue;
        }
        difference += (x - y) * (x - y);
        scale += y * y;
        counted++;
    }
    if (difference > 0)
        result->error = PC_MAX(result->error, sqrt(difference / PC_MAX(scale, counted * LEAST_SCALE * LEAST_SCALE)));
}

static bool same_element(const precast_tensor *a, const precast_tensor *b, int64_t index) {
    if (a->dtype != PRECAST_STRING)
        return pc_load_scalar(a->dtype, a->data, index).i == pc_load_scalar(b->dtype, b->data, index).i;
    precast_string x = ((const precast_string *)a->data)[index], y = ((const precast_string *)b->data)[index];
    return x.size == y.size && (!x.size || !memcmp(x.data, y.data, x.size));
}

static void compare_tensors(pc_arena *arena, pc_comparison *result, const precast_tensor *tensor,
                            const precast_tensor *expected) {
    bool floats = pc_is_float(tensor->dtype) && pc_is_float(expected->dtype);
    if ((!floats && tensor->dtype != expected->dtype) || tensor->rank != expected->rank ||
        memcmp(tensor->shape, expected->shape, (size_t)tensor->rank * sizeof(int64_t)) != 0) {
        result->mismatch =
            pc_format(arena, "is %s %s, not %s %s", precast_dtype_name(tensor->dtype),
                      pc_format_shape(tensor->rank, tensor->shape).text, precast_dtype_name(expected->dtype),
                      pc_format_shape(expected->rank, expected->shape).text);
        return;
    }
    int64_t count = pc_tensor_elements(tensor), different = 0;
    if (floats) {
        result->same_bits &=
            tensor->dtype == expected->dtype && (!count || !memcmp(tensor->data, expected->data, bytes_of(tensor)));
        compare_floats(result, tensor, expected);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        different += !same_element(tensor, expected, i);
    result->same_bits &= !different;
    result->error = PC_MAX(result->error, (double)different / (double)PC_MAX(count, 1));
}

static void compare(pc_arena *arena, pc_comparison *result, const precast_value *value, const precast_value *expected) {
    if (value->kind != expected->kind)
        result->mismatch = "is another kind of value";
    else if (value->count != expected->count)
        result->mismatch = pc_format(arena, "has %zu items, not %zu", value->count, expected->count);
    else if (value->kind == PRECAST_TENSOR)
        compare_tensors(arena, result, &value->tensor, &expected->tensor);
    for (size_t i = 0; i < value->count && !result->mismatch; i++)
        compare(arena, result, value->items[i], expected->items[i]);
}

pc_comparison pc_compare_values(pc_arena *arena, const precast_value *value, const precast_value *expected) {
    pc_comparison result = {.same_bits = true};
    compare(arena, &result, value, expected);
    result.same_bits &= !result.mismatch;
    return result;
}

const char *pc_describe_departure(pc_arena *arena, const pc_comparison *comparison, double tolerance) {
    if (comparison->mismatch)
        return comparison->mismatch;
    if (comparison->not_finite)
        return "differs in being NaN or infinite";
    if (comparison->error > tolerance || isnan(comparison->error))
        return pc_format(arena, "has a relative error of %.3g, above %.3g", comparison->error, tolerance);
    return NULL;
}

precast_dtype pc_narrower_float(precast_dtype a, precast_dtype b) {
    if (a == PRECAST_BFLOAT16 || b == PRECAST_BFLOAT16)
        return PRECAST_BFLOAT16;
    return a == PRECAST_FLOAT16 || b == PRECAST_FLOAT16 ? PRECAST_FLOAT16 : PRECAST_FLOAT32;
}

double pc_usual_tolerance(pc_precision precision, bool on_gpu, precast_dtype narrowest) {
    if (precision == PC_BF16 || narrowest == PRECAST_BFLOAT16)
        return 1e-1;
    if (precision == PC_FP16 || narrowest == PRECAST_FLOAT16)
        return 2e-2;
    return precision == PC_TF32 && on_gpu ? 1e-2 : 1e-4;
}
