/* Named weights: in options, and in an open engine. */
#include "native.h"

/* The value is kept, since the library borrows its memory. */
PyObject *options_add_weight(PyObject *object, PyObject *args) {
    options_object *self = (options_object *)object;
    const char *name = NULL;
    value_object *value = NULL;
    int required = 0;
    if (!PyArg_ParseTuple(args, "yO!p", &name, value_type, &value, &required) ||
        PyList_Append(self->head.kept, (PyObject *)value))
        return NULL;
    return none_or_raise(precast_options_add_weight(self->options, name, &value->tensor, required));
}

PyObject *options_add_file(PyObject *object, PyObject *args) {
    options_object *self = (options_object *)object;
    const char *location = NULL;
    value_object *value = NULL;
    size_t size = 0;
    if (!PyArg_ParseTuple(args, "yO!", &location, value_type, &value) || !tensor_bytes(&value->tensor, &size) ||
        PyList_Append(self->head.kept, (PyObject *)value))
        return NULL;
    return none_or_raise(precast_options_add_file(self->options, location, value->tensor.data, size));
}

PyObject *engine_weights(PyObject *self, PyObject *unused) {
    (void)unused;
    const precast_engine *engine = ((engine_object *)self)->engine;
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < precast_engine_weight_count(engine); i++) {
        const precast_weight_info *info = precast_engine_weight(engine, i);
        PyObject *row = Py_BuildValue("NsNiNN", to_str(info->name), precast_describe_dtype(info->form.dtype)->onnx_name,
                                      to_shape(info->form.rank, info->form.shape), (int)info->form.dtype,
                                      PyBool_FromLong(info->is_built_in), PyBool_FromLong(info->is_default));
        if (!row || PyList_Append(list, row))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

bool read_weights(PyObject *given, precast_weights *weights) {
    PyObject *pairs = NULL;
    *weights = (precast_weights){sizeof *weights};
    if (!PyArg_ParseTuple(given, "yO!", &weights->path, &PyTuple_Type, &pairs))
        return false;
    weights->path = *weights->path ? weights->path : NULL;
    weights->count = (size_t)PyTuple_Size(pairs);
    precast_named_tensor *tensors = PyMem_Calloc(weights->count, sizeof *tensors);
    weights->tensors = tensors;
    if (!tensors)
        return PyErr_NoMemory();
    for (size_t i = 0; i < weights->count; i++) {
        value_object *value = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, (Py_ssize_t)i), "yO!", &tensors[i].name, value_type, &value))
            return false;
        tensors[i].tensor = value->tensor;
    }
    return true;
}

PyObject *engine_lend_model(PyObject *object, PyObject *bytes) {
    engine_object *self = (engine_object *)object;
    char *data = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) || PyList_Append(self->head.kept, bytes))
        return NULL;
    precast_engine_lend_model(self->engine, data, (size_t)size);
    Py_RETURN_NONE;
}

PyObject *engine_update_weights(PyObject *self, PyObject *args) {
    precast_weights weights;
    PyObject *result = NULL;
    if (read_weights(args, &weights)) {
        PyThreadState *thread = PyEval_SaveThread();
        precast_status *status = precast_engine_update_weights(((engine_object *)self)->engine, &weights);
        PyEval_RestoreThread(thread);
        result = none_or_raise(status);
    }
    PyMem_Free((void *)weights.tensors);
    return result;
}

PyObject *engine_rebuild(PyObject *self, PyObject *args) {
    PyObject *given = NULL;
    options_object *options = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &given, options_type, &options))
        return NULL;
    precast_weights weights;
    engine_object *rebuilt =
        read_weights(given, &weights) ? keeper_new(engine_type, Py_NewRef(options->head.kept)) : NULL;
    if (rebuilt) {
        PyThreadState *thread = PyEval_SaveThread();
        precast_status *status =
            precast_engine_rebuild(((engine_object *)self)->engine, &weights, options->options, &rebuilt->engine);
        PyEval_RestoreThread(thread);
        if (!succeeded(status))
            Py_CLEAR(rebuilt);
    }
    PyMem_Free((void *)weights.tensors);
    return (PyObject *)rebuilt;
}
