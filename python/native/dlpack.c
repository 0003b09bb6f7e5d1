/* Tensors to and from other frameworks, with no copy. */
#include "native.h"

#include <dlpack/dlpack.h>

static int32_t code_of(precast_dtype dtype) {
    const precast_dtype_info *info = precast_describe_dtype(dtype);
    return info ? info->dlpack_code : -1;
}

/* DLPack 1's DLManagedTensorVersioned, which those headers lack too. */
typedef struct versioned_tensor {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct versioned_tensor *self);
    uint64_t flags;
    DLTensor tensor;
} versioned_tensor;

enum { READ_ONLY = 1 };

#define PLAIN "dltensor"
#define VERSIONED "dltensor_versioned"

static void delete_managed(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (!name)
        return;
    void *pointer = PyCapsule_GetPointer(capsule, name);
    DLManagedTensor *plain = strcmp(name, PLAIN) == 0 ? pointer : NULL;
    versioned_tensor *versioned = strcmp(name, VERSIONED) == 0 ? pointer : NULL;
    if (plain && plain->deleter)
        plain->deleter(plain);
    if (versioned && versioned->deleter)
        versioned->deleter(versioned);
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

PyObject *value_from_dlpack(PyObject *module, PyObject *capsule) {
    (void)module;
    const versioned_tensor *versioned =
        PyCapsule_IsValid(capsule, VERSIONED) ? PyCapsule_GetPointer(capsule, VERSIONED) : NULL;
    const char *name = versioned ? VERSIONED : PLAIN;
    void *managed = PyCapsule_GetPointer(capsule, name);
    if (!managed)
        return NULL;
    precast_tensor tensor = {0};
    const char *problem = !versioned              ? describe(&((DLManagedTensor *)managed)->dl_tensor, &tensor)
                          : versioned->major == 1 ? describe(&versioned->tensor, &tensor)
                                                  : "the tensor is in a later version of DLPack than 1";
    if (problem)
        return none_or_raise(precast_status_create(PRECAST_INVALID_ARGUMENT, problem));
    PyObject *owner = PyCapsule_New(managed, name, delete_managed);
    if (!owner)
        return NULL;
    PyCapsule_SetName(capsule, versioned ? "used_" VERSIONED : "used_" PLAIN);
    PyObject *value = value_view(&tensor, owner);
    if (value)
        ((value_object *)value)->read_only = versioned && versioned->flags & READ_ONLY;
    Py_DECREF(owner);
    return value;
}

/* ---- Out ---- */

typedef struct exported_tensor {
    union {
        DLManagedTensor plain;
        versioned_tensor versioned;
    };
    PyObject *value;
    int64_t shape[PRECAST_MAX_RANK], strides[PRECAST_MAX_RANK];
} exported_tensor;

/* A consumer may call this from any thread, and after the interpreter has gone. */
static void release_exported(exported_tensor *exported) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(exported->value);
        PyGILState_Release(state);
    }
    free(exported);
}

static void release_plain(DLManagedTensor *managed) {
    release_exported(managed->manager_ctx);
}

static void release_versioned(versioned_tensor *managed) {
    release_exported(managed->manager);
}

/* A consumer renames the capsule, which then deletes nothing. */
PyObject *value_to_dlpack(PyObject *self, PyObject *versioned) {
    bool is_versioned = versioned == Py_True, read_only = ((value_object *)self)->read_only;
    if (read_only && !is_versioned)
        return PyErr_Format(PyExc_BufferError, "the value is read-only, which DLPack can say only from version 1");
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
    exported->value = Py_NewRef(self);
    if (is_versioned)
        exported->versioned = (versioned_tensor){1, 0, exported, release_versioned, read_only ? READ_ONLY : 0, view};
    else
        exported->plain = (DLManagedTensor){view, exported, release_plain};
    PyObject *capsule = PyCapsule_New(exported, is_versioned ? VERSIONED : PLAIN, delete_managed);
    if (!capsule)
        release_exported(exported);
    return capsule;
}
