/* A GPU's memory and streams. */
#include "native.h"

typedef struct device_object {
    keeper head;
    precast_device *device;
} device_object;

static precast_device *device_of(PyObject *object) {
    return ((device_object *)object)->device;
}

PyObject *device_wrap(precast_device *device) {
    if (!device)
        Py_RETURN_NONE;
    device_object *self = keeper_new(device_type, NULL);
    if (self)
        self->device = device;
    return (PyObject *)self;
}

PyObject *device_open(PyObject *module, PyObject *args) {
    (void)module;
    const char *name = NULL;
    precast_device *device = NULL;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_device_open(name, &device);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? device_wrap(device) : NULL;
}

static PyObject *create_tensor(PyObject *self, PyObject *argument) {
    const value_object *from = as_value(argument);
    precast_value *value = NULL;
    if (!from)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_device_create_tensor(device_of(self), &from->tensor, &value);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? value_wrap(value) : NULL;
}

static PyObject *copy(PyObject *self, PyObject *args) {
    value_object *to = NULL;
    value_object *from = NULL;
    void *stream = NULL;
    size_t size = 0;
    size_t room = 0;
    if (!PyArg_ParseTuple(args, "O!O!|O&", value_type, &to, value_type, &from, convert_pointer, &stream) ||
        !tensor_bytes(&from->tensor, &size) || !tensor_bytes(&to->tensor, &room))
        return NULL;
    if (size != room || to->read_only)
        return PyErr_Format(PyExc_ValueError, "cannot copy %zu bytes into %zu%s", size, room,
                            to->read_only ? " that are read-only" : "");
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_device_copy(device_of(self), to->tensor.data, to->tensor.device, from->tensor.data,
                                                 from->tensor.device, size, stream);
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

static PyObject *create_stream(PyObject *self, PyObject *unused) {
    (void)unused;
    void *stream = NULL;
    return succeeded(precast_stream_create(device_of(self), &stream)) ? PyLong_FromVoidPtr(stream) : NULL;
}

static PyObject *free_stream(PyObject *self, PyObject *argument) {
    void *stream = NULL;
    if (!convert_pointer(argument, &stream))
        return NULL;
    precast_stream_free(device_of(self), stream);
    Py_RETURN_NONE;
}

static PyObject *wait_for_stream(PyObject *self, PyObject *argument) {
    void *stream = NULL;
    if (!convert_pointer(argument, &stream))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_stream_wait(device_of(self), stream);
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

static PyObject *wait_for_all(PyObject *self, PyObject *unused) {
    (void)unused;
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_device_wait(device_of(self));
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

static PyObject *get_ordinal(PyObject *self, void *unused) {
    (void)unused;
    return PyLong_FromLong(precast_device_ordinal(device_of(self)));
}

static PyObject *get_name(PyObject *self, void *unused) {
    (void)unused;
    return to_str(precast_device_name(device_of(self)));
}

static PyGetSetDef attributes[] = {{"ordinal", get_ordinal}, {"name", get_name}, {NULL}};

static PyMethodDef methods[] = {
    {"create_tensor", create_tensor, METH_O},
    {"copy", copy, METH_VARARGS},
    {"create_stream", create_stream, METH_NOARGS},
    {"free_stream", free_stream, METH_O},
    {"wait", wait_for_stream, METH_O},
    {"wait_for_all", wait_for_all, METH_NOARGS},
    {NULL},
};

const keeper_class device_class = {"precast._native.Device", sizeof(device_object), keeper_free, methods, attributes};
