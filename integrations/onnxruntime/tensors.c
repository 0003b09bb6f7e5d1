/* ONNX Runtime's tensors and types as Precast's. Both number element types as ONNX does. */
#include "provider.h"

/* ONNX Runtime packs types that are narrower than a byte, and Precast does not. 0 for the others. */
static unsigned packed_bits(precast_dtype dtype) {
    const precast_dtype_info *info = precast_describe_dtype(dtype);
    return info && info->bits < 8 ? (unsigned)info->bits : 0;
}

static OrtStatus *read_layout(const OrtTensorTypeAndShapeInfo *info, precast_tensor *tensor) {
    ONNXTensorElementDataType type;
    size_t rank;
    TRY(ort->GetTensorElementType(info, &type));
    TRY(ort->GetDimensionsCount(info, &rank));
    if (rank > PRECAST_MAX_RANK)
        return failure(ORT_INVALID_ARGUMENT, "Precast: a tensor has more axes than the limit of %d", PRECAST_MAX_RANK);
    *tensor = (precast_tensor){(precast_dtype)type, PRECAST_HOST, (int32_t)rank};
    return ort->GetDimensions(info, tensor->shape, rank);
}

OrtStatus *view_tensor(const OrtValue *value, precast_tensor *tensor) {
    OrtTensorTypeAndShapeInfo *info;
    TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = read_layout(info, tensor);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return status ? status : ort->GetTensorData(value, (const void **)&tensor->data);
}

static OrtStatus *read_strings(pool *memory, const OrtValue *value, size_t count, precast_tensor *tensor) {
    precast_string *strings;
    TRY(pool_allocate(memory, count, sizeof *strings, (void *)&strings));
    for (size_t i = 0; i < count; i++) {
        TRY(ort->GetStringTensorElementLength(value, i, &strings[i].size));
        TRY(pool_allocate(memory, strings[i].size, 1, (void *)&strings[i].data));
        TRY(ort->GetStringTensorElement(value, strings[i].size, i, (void *)strings[i].data));
    }
    tensor->data = strings;
    return NULL;
}

OrtStatus *read_tensor(pool *memory, const OrtValue *value, precast_tensor *tensor) {
    TRY(view_tensor(value, tensor));
    size_t count = 1, bits = packed_bits(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= (size_t)tensor->shape[axis];
    if (tensor->dtype == PRECAST_STRING)
        return read_strings(memory, value, count, tensor);
    if (!bits)
        return NULL;
    const uint8_t *packed = tensor->data;
    TRY(pool_allocate(memory, count, 1, (void *)&tensor->data));
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)tensor->data)[i] = (uint8_t)(packed[i * bits / 8] >> (i * bits % 8) & ((1U << bits) - 1));
    return NULL;
}

/* NULL for a value that is no tensor, or whose type ONNX Runtime does not know. */
static OrtStatus *find_layout(const OrtValueInfo *info, const OrtTensorTypeAndShapeInfo **layout) {
    const OrtTypeInfo *type = NULL;
    *layout = NULL;
    ort->ReleaseStatus(ort->GetValueInfoTypeInfo(info, &type));
    return type ? ort->CastTypeInfoToTensorInfo(type, layout) : NULL;
}

OrtStatus *read_port(const OrtValueInfo *info, precast_port *port) {
    const OrtTensorTypeAndShapeInfo *layout;
    ONNXTensorElementDataType type;
    size_t rank;
    *port = (precast_port){.rank = -1};
    TRY(ort->GetValueInfoName(info, &port->name));
    TRY(find_layout(info, &layout));
    if (!layout)
        return NULL;
    TRY(ort->GetTensorElementType(layout, &type));
    TRY(ort->GetDimensionsCount(layout, &rank));
    precast_dtype dtype = (precast_dtype)type;
    if (!precast_dtype_size(dtype) || dtype == PRECAST_STRING || packed_bits(dtype) || rank > PRECAST_MAX_RANK)
        return NULL;
    port->dtype = dtype;
    if (!ort->TensorTypeAndShape_HasShape(layout))
        return NULL;
    port->rank = (int32_t)rank;
    TRY(ort->GetDimensions(layout, port->shape, rank));
    return ort->GetSymbolicDimensions(layout, port->axis_names, rank);
}
