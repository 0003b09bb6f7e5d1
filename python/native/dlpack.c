/* Tensors to and from other frameworks, with no copy. */
#include "native.h"

#include <dlpack/dlpack.h>

static int32_t code_of(precast_dtype dtype) {
    const precast_dtype_info *info = precast_describe_dtype(dtype);
    return info ? info->dlpack_code : -1;
}

/* ---- In ---- */

static bool is_dense(const DLTensor *from) {
    bool dense = true;
    int64_t stride = 1;
    for (int i = from->ndim - 1; from->strides && i >= 0; i--) {
        if (from->shape[i] == 0)
            return true;
        dense = dense && (from->shape[i] == 1 || from->strides[i] == stride);
        stride *= from->shape[i];
    }
    return dense;
}

/* NULL, or why Precast cannot use the tensor. */
static const char *describe(const DLTensor *from, precast_tensor *tensor) {
    for (precast_dtype dtype = 0; (int32_t)dtype < precast_dtype_limit(); dtype++)
        if (code_of(dtype) == from->dtype.code && 8 * precast_dtype_size(dtype) == from->dtype.bits)
            tensor->dtype = dtype;
    DLDeviceType where = from->device.device_type;
    bool on_gpu = where == kDLCUDA || where == kDLCUDAManaged;
    if (tensor->dtype == PRECAST_UNDEFINED || from->dtype.lanes != 1)
        return "the tensor has a type that Precast lacks";
    if (!on_gpu && where != kDLCPU && where != kDLCUDAHost)
        return "the tensor is neither on the CPU nor on a CUDA device";
    if (from->ndim > PRECAST_MAX_RANK)
        return TOO_MANY_AXES;
    if (!is_dense(from))
        return "the tensor is not contiguous; make a contiguous copy";
    tensor->device = on_gpu ? from->device.device_id : PRECAST_HOST;
    tensor->rank = from->ndim;
    for (int i = 0; i < from->ndim; i++)
        tensor->shape[i] = from->shape[i];
    tensor->data = from->data ? (char *)from->data + from->byte_offset : NULL;
    return NULL;
}

static void delete_managed(PyObject *capsule) {
    DLManagedTensor *managed = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    if (managed->deleter)
        managed->deleter(managed);
}

PyObject *value_from_dlpack(PyObject *module, PyObject *capsule) {
    (void)module;
    DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
    if (!managed)
        return NULL;
    precast_tensor tensor = {0};
    const char *problem = describe(&managed->dl_tensor, &tensor);
    if (problem)
        return none_or_raise(precast_status_create(PRECAST_INVALID_ARGUMENT, problem));
    PyObject *owner = PyCapsule_New(managed, NULL, delete_managed);
    if (!owner)
        return NULL;
    PyCapsule_SetName(capsule, "used_dltensor");
    PyObject *value = value_view(&tensor, owner);
    Py_DECREF(owner);
    return value;
}

/* ---- Out ---- */

typedef struct exported_tensor {
    DLManagedTensor managed;
    int64_t shape[PRECAST_MAX_RANK], strides[PRECAST_MAX_RANK];
} exported_tensor;

/* A consumer may call this from any thread, and after the interpreter has gone. */
static void release_exported(DLManagedTensor *managed) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->manager_ctx);
        PyGILState_Release(state);
    }
    free(managed);
}

static void delete_if_unused(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_managed(capsule);
}

PyObject *value_to_dlpack(PyObject *self, PyObject *unused) {
    (void)unused;
    const precast_tensor *tensor = &((value_object *)self)->tensor;
    if (code_of(tensor->dtype) < 0)
        return PyErr_Format(PyExc_BufferError, "DLPack cannot hold a value of the type %s",
                            precast_dtype_name(tensor->dtype));
    exported_tensor *exported = calloc(1, sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; stride *= tensor->shape[i--]) {
        exported->shape[i] = tensor->shape[i];
        exported->strides[i] = stride;
    }
    bool on_host = tensor->device == PRECAST_HOST;
    DLTensor view = {.data = tensor->data,
                     .device = {on_host ? kDLCPU : kDLCUDA, on_host ? 0 : tensor->device},
                     .ndim = tensor->rank,
                     .dtype = {(uint8_t)code_of(tensor->dtype), (uint8_t)(8 * precast_dtype_size(tensor->dtype)), 1},
                     .shape = exported->shape,
                     .strides = exported->strides};
    exported->managed = (DLManagedTensor){view, Py_NewRef(self), release_exported};
    PyObject *capsule = PyCapsule_New(exported, "dltensor", delete_if_unused);
    if (!capsule)
        release_exported(&exported->managed);
    return capsule;
}
