/* Values, and their exchange with NumPy. The stable ABI of 3.10 has no buffers, so arrays pass through
 * NumPy's array interface, in its C form. */
#include "native.h"

typedef struct array_interface {
    int two, rank;
    char kind;
    int item_size, flags;
    Py_intptr_t *shape, *strides;
    void *data;
    PyObject *description;
} array_interface;

enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, NOT_SWAPPED = 0x200, WRITEABLE = 0x400 };
enum { PLAIN = CONTIGUOUS | ALIGNED | NOT_SWAPPED };

PyObject *value_wrap(precast_value *value) {
    value_object *self = keeper_new(value_type, NULL);
    if (!self) {
        precast_value_release(value);
        return NULL;
    }
    self->value = value;
    const precast_tensor *tensor = precast_value_tensor(value);
    self->tensor = tensor ? *tensor : (precast_tensor){.device = PRECAST_HOST};
    return (PyObject *)self;
}

PyObject *value_view(const precast_tensor *tensor, PyObject *owner) {
    value_object *self = keeper_new(value_type, Py_XNewRef(owner));
    if (self)
        self->tensor = *tensor;
    return (PyObject *)self;
}

PyObject *value_copy(const precast_tensor *tensor) {
    precast_value *value = NULL;
    return succeeded(precast_value_create_tensor(tensor, &value)) ? value_wrap(value) : NULL;
}

value_object *as_value(PyObject *object) {
    if (Py_TYPE(object) == value_type)
        return (value_object *)object;
    PyErr_SetString(PyExc_TypeError, "expected a precast._native.Value");
    return NULL;
}

precast_tensor *tensors_of(PyObject *values, Py_ssize_t count) {
    precast_tensor *tensors = PyMem_Calloc((size_t)count, sizeof *tensors);
    if (!tensors)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && tensors; i++) {
        PyObject *item = PyList_GetItem(values, i);
        const value_object *value = item && item != Py_None ? as_value(item) : NULL;
        if (value) {
            tensors[i] = value->tensor;
        } else if (item != Py_None) {
            PyMem_Free(tensors);
            tensors = NULL;
        }
    }
    return tensors;
}

/* ---- Making values ---- */

/* A view of an array's memory as the given type, or None if it is not dense, aligned and in this
 * machine's byte order. */
PyObject *value_from_array(PyObject *module, PyObject *args) {
    (void)module;
    static PyObject *attribute;
    PyObject *array = NULL;
    int dtype = 0;
    attribute = attribute ? attribute : PyUnicode_InternFromString("__array_struct__");
    PyObject *capsule =
        attribute && PyArg_ParseTuple(args, "Oi", &array, &dtype) ? PyObject_GetAttr(array, attribute) : NULL;
    const array_interface *view = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    PyObject *result = NULL;
    if (view && view->rank > PRECAST_MAX_RANK) {
        succeeded(precast_status_create(PRECAST_LIMIT, TOO_MANY_AXES));
    } else if (view && ((view->flags & PLAIN) != PLAIN || (size_t)view->item_size != precast_dtype_size(dtype))) {
        result = Py_NewRef(Py_None);
    } else if (view) {
        precast_tensor tensor = {dtype, PRECAST_HOST, view->rank, .data = view->data};
        for (int i = 0; i < view->rank; i++)
            tensor.shape[i] = view->shape[i];
        result = value_view(&tensor, array);
        if (result)
            ((value_object *)result)->read_only = !(view->flags & WRITEABLE);
    }
    Py_XDECREF(capsule);
    return result;
}

PyObject *value_from_pointer(PyObject *module, PyObject *args) {
    (void)module;
    precast_tensor tensor = {0};
    PyObject *owner = NULL;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(args, "iO&O&i|O", &tensor.dtype, convert_shape, &tensor, convert_pointer, &tensor.data,
                          &tensor.device, &owner) ||
        !tensor_bytes(&tensor, &bytes))
        return NULL;
    return value_view(&tensor, owner);
}

/* From a shape and a list of bytes. */
PyObject *value_from_strings(PyObject *module, PyObject *args) {
    (void)module;
    precast_tensor tensor = {PRECAST_STRING, PRECAST_HOST};
    PyObject *list = NULL;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O&O!", convert_shape, &tensor, &PyList_Type, &list) || !tensor_bytes(&tensor, &bytes))
        return NULL;
    precast_string *strings = PyMem_Malloc(bytes);
    if (!strings)
        return PyErr_NoMemory();
    bool complete = true;
    for (size_t i = 0; complete && i < bytes / sizeof *strings; i++) {
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i);
        char *data = NULL;
        Py_ssize_t size = 0;
        complete = item && PyBytes_AsStringAndSize(item, &data, &size) == 0;
        strings[i] = (precast_string){data, (size_t)size};
    }
    tensor.data = strings;
    PyObject *result = complete ? value_copy(&tensor) : NULL;
    PyMem_Free(strings);
    return result;
}

/* A sequence outlives the call, so a view becomes a copy. */
static precast_value *own(PyObject *object) {
    const value_object *item = as_value(object);
    precast_value *value = NULL;
    if (item && item->value)
        return precast_value_retain(item->value);
    return item && succeeded(precast_value_create_tensor(&item->tensor, &value)) ? value : NULL;
}

/* A sequence from a list, or an empty optional from None. */
PyObject *value_from_items(PyObject *module, PyObject *items) {
    (void)module;
    precast_value *value = NULL;
    if (items == Py_None)
        return succeeded(precast_value_create_none(&value)) ? value_wrap(value) : NULL;
    Py_ssize_t count = PyList_Size(items);
    if (count < 0)
        return NULL;
    precast_value **owned = PyMem_Calloc((size_t)count, sizeof(precast_value *));
    if (!owned)
        return PyErr_NoMemory();
    Py_ssize_t made = 0;
    for (; made < count; made++) {
        owned[made] = own(PyList_GetItem(items, made));
        if (!owned[made])
            break;
    }
    bool complete = made == count && succeeded(precast_value_create_sequence(owned, (size_t)count, &value));
    while (made)
        precast_value_release(owned[--made]);
    PyMem_Free((void *)owned);
    return complete ? value_wrap(value) : NULL;
}

/* ---- Reading values ---- */

/* The types that NumPy lacks appear as unsigned integers of their size. */
static char kind_of(precast_dtype dtype) {
    const precast_dtype_info *info = precast_describe_dtype(dtype);
    return (char)(info && info->numpy_kind ? info->numpy_kind : 'u');
}

typedef struct exported_array {
    array_interface interface;
    Py_intptr_t shape[PRECAST_MAX_RANK];
} exported_array;

static void free_exported_array(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, NULL));
}

static PyObject *get_array_struct(PyObject *object, void *unused) {
    (void)unused;
    static max_align_t no_elements;
    const value_object *self = (value_object *)object;
    const precast_tensor *tensor = &self->tensor;
    if (tensor->device != PRECAST_HOST || tensor->dtype == PRECAST_STRING || tensor->dtype == PRECAST_UNDEFINED)
        return PyErr_Format(PyExc_TypeError, "only a numeric tensor on the host is an array");
    size_t bytes = 0;
    if (!tensor_bytes(tensor, &bytes))
        return NULL;
    if (bytes && !tensor->data)
        return PyErr_Format(PyExc_ValueError, "the tensor has no data");
    exported_array *exported = PyMem_Malloc(sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    exported->interface = (array_interface){2,
                                            tensor->rank,
                                            kind_of(tensor->dtype),
                                            (int)precast_dtype_size(tensor->dtype),
                                            PLAIN | (self->read_only ? 0 : WRITEABLE),
                                            exported->shape,
                                            .data = bytes ? tensor->data : &no_elements};
    for (int i = 0; i < tensor->rank; i++)
        exported->shape[i] = tensor->shape[i];
    PyObject *capsule = PyCapsule_New(exported, NULL, free_exported_array);
    if (!capsule)
        PyMem_Free(exported);
    return capsule;
}

static PyObject *get_kind(PyObject *object, void *unused) {
    (void)unused;
    const value_object *self = (value_object *)object;
    return PyLong_FromLong(self->value ? precast_value_kind(self->value) : PRECAST_TENSOR);
}

static PyObject *get_dtype(PyObject *object, void *unused) {
    (void)unused;
    return PyLong_FromLong(((value_object *)object)->tensor.dtype);
}

static PyObject *get_device(PyObject *object, void *unused) {
    (void)unused;
    return PyLong_FromLong(((value_object *)object)->tensor.device);
}

static PyObject *get_shape(PyObject *object, void *unused) {
    (void)unused;
    const precast_tensor *tensor = &((value_object *)object)->tensor;
    return to_shape(tensor->rank, tensor->shape);
}

static PyObject *get_pointer(PyObject *object, void *unused) {
    (void)unused;
    return PyLong_FromVoidPtr(((value_object *)object)->tensor.data);
}

static PyObject *get_bytes(PyObject *object, void *unused) {
    (void)unused;
    size_t bytes = 0;
    return tensor_bytes(&((value_object *)object)->tensor, &bytes) ? PyLong_FromSize_t(bytes) : NULL;
}

/* The values of a sequence, or the strings of a tensor. */
static PyObject *items(PyObject *object, PyObject *unused) {
    (void)unused;
    const value_object *self = (value_object *)object;
    bool of_strings = self->tensor.dtype == PRECAST_STRING;
    size_t count = self->value && !of_strings ? precast_value_count(self->value) : 0;
    if (of_strings && !tensor_bytes(&self->tensor, &count))
        return NULL;
    count /= of_strings ? sizeof(precast_string) : 1;
    const precast_string *strings = self->tensor.data;
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = of_strings ? PyUnicode_DecodeUTF8(strings[i].size ? strings[i].data : "",
                                                           (Py_ssize_t)strings[i].size, "surrogateescape")
                                    : value_wrap(precast_value_retain(precast_value_item(self->value, i)));
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item))
            Py_CLEAR(list);
    }
    return list;
}

static void dealloc(PyObject *object) {
    PyObject_GC_UnTrack(object);
    precast_value_release(((value_object *)object)->value);
    keeper_free(object);
}

static PyGetSetDef attributes[] = {
    {"__array_struct__", get_array_struct},
    {"kind", get_kind},
    {"dtype", get_dtype},
    {"device", get_device},
    {"shape", get_shape},
    {"pointer", get_pointer},
    {"nbytes", get_bytes},
    {NULL},
};

static PyMethodDef methods[] = {{"items", items, METH_NOARGS}, {"to_dlpack", value_to_dlpack, METH_O}, {NULL}};

const keeper_class value_class = {"precast._native.Value", sizeof(value_object), dealloc, methods, attributes};
