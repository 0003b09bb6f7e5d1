/* Options, with the callbacks of a build and of custom operators. */
#include "native.h"

/* It is there even with no callback, so that Ctrl-C cancels a build. */
static bool call_progress(void *callback, const char *stage, int64_t done, int64_t total) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyErr_CheckSignals() == 0 ? Py_NewRef(Py_None) : NULL;
    if (result && callback) {
        Py_DECREF(result);
        result = PyObject_CallFunction(callback, "sLL", stage, (long long)done, (long long)total);
    }
    bool go_on = result && result != Py_False;
    if (!result)
        precast_status_free(status_of_exception());
    Py_XDECREF(result);
    PyGILState_Release(state);
    return go_on;
}

PyObject *options_create(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *callbacks = PyList_New(0);
    options_object *self = callbacks ? keeper_new(options_type, callbacks) : NULL;
    if (!self || !succeeded(precast_options_create(&self->options))) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    precast_options_set_progress(self->options, call_progress, NULL);
    return (PyObject *)self;
}

/* The value may be a path, so it is encoded as one. */
static PyObject *set(PyObject *object, PyObject *args) {
    const char *name = NULL;
    PyObject *value = NULL;
    if (!PyArg_ParseTuple(args, "sO&", &name, PyUnicode_FSConverter, &value))
        return NULL;
    precast_status *status =
        precast_options_set_provider(((options_object *)object)->options, name, PyBytes_AsString(value));
    Py_DECREF(value);
    return none_or_raise(status);
}

static PyObject *get(PyObject *object, PyObject *args) {
    const char *name = NULL;
    return PyArg_ParseTuple(args, "s", &name) ? to_str(precast_options_get(((options_object *)object)->options, name))
                                              : NULL;
}

static PyObject *list_cache(PyObject *object, PyObject *unused) {
    (void)unused;
    char *json = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    precast_status *status = precast_cache_list(((options_object *)object)->options, &json);
    PyEval_RestoreThread(thread);
    return text_or_raise(status, json);
}

static PyObject *set_progress(PyObject *object, PyObject *callback) {
    options_object *self = (options_object *)object;
    if (PyList_Append(self->head.kept, callback))
        return NULL;
    precast_options_set_progress(self->options, call_progress, callback);
    Py_RETURN_NONE;
}

/* ---- Custom operators: `user` is an object with the methods that these call ---- */

static PyObject *views(const precast_tensor *tensors, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = tensors[i].dtype == PRECAST_UNDEFINED ? Py_NewRef(Py_None) : value_view(&tensors[i], NULL);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item))
            Py_CLEAR(list);
    }
    return list;
}

/* From a list of (dtype, shape). */
static bool set_outputs(const precast_call *call, PyObject *list) {
    for (size_t i = 0; i < call->output_count; i++) {
        precast_tensor *output = &call->outputs[i];
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i);
        if (!item || !PyArg_ParseTuple(item, "iO&", &output->dtype, convert_shape, output))
            return false;
    }
    return true;
}

static precast_status *call_shape(void *user, const precast_call *call) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(user, "shape", "NNn", to_str(call->attributes),
                                           views(call->inputs, call->input_count), (Py_ssize_t)call->output_count);
    precast_status *status = result && set_outputs(call, result) ? NULL : status_of_exception();
    Py_XDECREF(result);
    PyGILState_Release(state);
    return status;
}

static precast_status *call_on_tensors(void *user, const char *method, const precast_call *call) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallMethod(user, method, "NNNN", to_str(call->attributes), views(call->inputs, call->input_count),
                            views(call->outputs, call->output_count), PyLong_FromVoidPtr(call->stream));
    precast_status *status = result ? NULL : status_of_exception();
    Py_XDECREF(result);
    PyGILState_Release(state);
    return status;
}

static precast_status *call_compute(void *user, const precast_call *call) {
    return call_on_tensors(user, "compute", call);
}

static precast_status *call_launch(void *user, const precast_call *call) {
    return call_on_tensors(user, "launch", call);
}

static PyObject *add_op(PyObject *object, PyObject *args) {
    options_object *self = (options_object *)object;
    precast_custom_op op = {sizeof op, .shape = call_shape};
    int computes = 0;
    int launches = 0;
    int capturable = 0;
    if (!PyArg_ParseTuple(args, "sssOppp", &op.domain, &op.name, &op.version, &op.user, &computes, &launches,
                          &capturable) ||
        PyList_Append(self->head.kept, op.user))
        return NULL;
    op.compute = computes ? call_compute : NULL;
    op.launch = launches ? call_launch : NULL;
    op.capturable = capturable;
    return none_or_raise(precast_options_add_op(self->options, &op));
}

static void dealloc(PyObject *object) {
    PyObject_GC_UnTrack(object);
    precast_options_free(((options_object *)object)->options);
    keeper_free(object);
}

static PyMethodDef methods[] = {
    {"set", set, METH_VARARGS},
    {"get", get, METH_VARARGS},
    {"list_cache", list_cache, METH_NOARGS},
    {"set_progress", set_progress, METH_O},
    {"add_weight", options_add_weight, METH_VARARGS},
    {"add_file", options_add_file, METH_VARARGS},
    {"add_op", add_op, METH_VARARGS},
    {NULL},
};

const keeper_class options_class = {"precast._native.Options", sizeof(options_object), dealloc, methods};
