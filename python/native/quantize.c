/* The quantiser. */
#include "native.h"

/* From a list of (name, value). Whatever happens, `*tensors` is the caller's to free. */
static bool make_sample(PyObject *pairs, precast_tensors **tensors) {
    if (!pairs || !succeeded(precast_tensors_create(tensors)))
        return false;
    for (Py_ssize_t i = 0; i < PyList_Size(pairs); i++) {
        const char *name = NULL;
        value_object *given = NULL;
        precast_value *copy = NULL;
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "sO!", &name, value_type, &given))
            return false;
        const precast_tensor *tensor = given->value ? precast_value_tensor(given->value) : &given->tensor;
        bool added = succeeded(precast_value_create_tensor(tensor, &copy)) &&
                     succeeded(precast_tensors_add(*tensors, name, copy));
        precast_value_release(copy);
        if (!added)
            return false;
    }
    return !PyErr_Occurred();
}

/* The table is empty for none. */
PyObject *quantize_model(PyObject *module, PyObject *args) {
    (void)module;
    precast_quantize_setup setup = {sizeof setup};
    const char *path = NULL;
    PyObject *list = NULL;
    options_object *options = NULL;
    if (!PyArg_ParseTuple(args, "yyiO!ydO!", &path, &setup.output, &setup.to, &PyList_Type, &list, &setup.table,
                          &setup.max_error, options_type, &options))
        return NULL;
    setup.table = *setup.table ? setup.table : NULL;
    setup.sample_count = (size_t)PyList_Size(list);
    precast_tensors **samples = (precast_tensors **)PyMem_Calloc(setup.sample_count + 1, sizeof(void *));
    if (!samples)
        return PyErr_NoMemory();
    setup.samples = (const precast_tensors *const *)samples;
    bool ready = true;
    for (size_t i = 0; ready && i < setup.sample_count; i++)
        ready = make_sample(PyList_GetItem(list, (Py_ssize_t)i), &samples[i]);
    PyObject *report = NULL;
    if (ready) {
        char *json = NULL;
        PyThreadState *thread = PyEval_SaveThread();
        precast_status *status = precast_quantize(path, options->options, &setup, &json);
        PyEval_RestoreThread(thread);
        report = text_or_raise(status, json);
    }
    for (size_t i = 0; i < setup.sample_count; i++)
        precast_tensors_free(samples[i]);
    PyMem_Free((void *)samples);
    return report;
}
