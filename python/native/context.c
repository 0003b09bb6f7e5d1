/* Contexts. */
#include "native.h"

/* `kept` is a list: the engine, the two hooks, and what is bound to each input and then each output. */
enum { FIRST_HOOK = 1, FIRST_INPUT = 3 };

typedef struct context_object {
    keeper head;
    precast_context *context;
    Py_ssize_t inputs, outputs;
    bool busy; /* guarded by the GIL */
} context_object;

/* Python runs its handlers of signals only when it is asked to, and Ctrl-C's raises. */
static precast_status *check_signals(void *unused) {
    (void)unused;
    PyGILState_STATE state = PyGILState_Ensure();
    precast_status *status = PyErr_CheckSignals() ? status_of_exception() : NULL;
    PyGILState_Release(state);
    return status;
}

PyObject *context_create(PyObject *engine, PyObject *unused) {
    (void)unused;
    precast_engine *handle = ((engine_object *)engine)->engine;
    Py_ssize_t inputs = (Py_ssize_t)precast_engine_input_count(handle);
    Py_ssize_t outputs = (Py_ssize_t)precast_engine_output_count(handle);
    PyObject *kept = PyList_New(FIRST_INPUT + inputs + outputs);
    for (Py_ssize_t i = 0; kept && i < FIRST_INPUT + inputs + outputs; i++)
        PyList_SetItem(kept, i, Py_NewRef(i ? Py_None : engine));
    context_object *self = kept ? keeper_new(context_type, kept) : NULL;
    if (!self || !succeeded(precast_context_create(handle, &self->context)) ||
        !succeeded(precast_set_heartbeat(self->context, check_signals, NULL))) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->inputs = inputs;
    self->outputs = outputs;
    return (PyObject *)self;
}

/* NULL, with an exception, while another thread or an outer call is running it. */
static context_object *idle(PyObject *object) {
    context_object *self = (context_object *)object;
    if (!self->busy)
        return self;
    succeeded(
        precast_status_create(PRECAST_INVALID_ARGUMENT, "the context is in a run; it serves one caller at a time"));
    return NULL;
}

static PyThreadState *enter(context_object *self) {
    self->busy = true;
    return PyEval_SaveThread();
}

static void leave(context_object *self, PyThreadState *thread) {
    PyEval_RestoreThread(thread);
    self->busy = false;
}

static void keep(context_object *self, Py_ssize_t slot, PyObject *object) {
    PyList_SetItem(self->head.kept, slot, Py_NewRef(object));
}

/* ---- Bindings ---- */

static bool bind_input(context_object *self, Py_ssize_t index, PyObject *object) {
    const value_object *value = object == Py_None ? NULL : as_value(object);
    if (!value && object != Py_None)
        return false;
    return succeeded(value && value->value
                         ? precast_set_input_value(self->context, (size_t)index, value->value)
                         : precast_set_input(self->context, (size_t)index, value ? &value->tensor : NULL));
}

static PyObject *set_input(PyObject *object, PyObject *args) {
    context_object *self = idle(object);
    Py_ssize_t index = 0;
    PyObject *value = NULL;
    if (!self || !PyArg_ParseTuple(args, "nO", &index, &value) || !bind_input(self, index, value))
        return NULL;
    keep(self, FIRST_INPUT + index, value);
    Py_RETURN_NONE;
}

/* To a value's memory, or to the context's own on a device. */
static PyObject *set_output(PyObject *object, PyObject *args) {
    context_object *self = idle(object);
    Py_ssize_t index = 0;
    PyObject *place = NULL;
    if (!self || !PyArg_ParseTuple(args, "nO", &index, &place))
        return NULL;
    precast_tensor tensor = {0};
    size_t capacity = 0;
    if (Py_TYPE(place) == value_type) {
        tensor = ((value_object *)place)->tensor;
        if (((value_object *)place)->read_only)
            return none_or_raise(precast_status_create(PRECAST_INVALID_ARGUMENT, "an output's memory is read-only"));
        tensor_bytes(&tensor, &capacity);
    } else {
        tensor.device = (int32_t)PyLong_AsLong(place);
    }
    if (PyErr_Occurred() ||
        !succeeded(precast_set_output(self->context, (size_t)index, tensor.data, capacity, tensor.device)))
        return NULL;
    keep(self, FIRST_INPUT + self->inputs + index, place);
    Py_RETURN_NONE;
}

static PyObject *set_stream(PyObject *object, PyObject *argument) {
    context_object *self = idle(object);
    void *stream = NULL;
    if (!self || !convert_pointer(argument, &stream))
        return NULL;
    PyThreadState *thread = enter(self);
    precast_status *status = precast_context_set_stream(self->context, stream);
    leave(self, thread);
    return none_or_raise(status);
}

static PyObject *get_stream(PyObject *object, PyObject *unused) {
    (void)unused;
    return PyLong_FromVoidPtr(precast_context_stream(((context_object *)object)->context));
}

/* ---- Running ---- */

static PyObject *call(PyObject *object, precast_status *(*function)(precast_context *)) {
    context_object *self = idle(object);
    if (!self)
        return NULL;
    PyThreadState *thread = enter(self);
    precast_status *status = function(self->context);
    leave(self, thread);
    return none_or_raise(status);
}

static PyObject *run(PyObject *object, PyObject *unused) {
    (void)unused;
    return call(object, precast_run);
}

static PyObject *enqueue(PyObject *object, PyObject *unused) {
    (void)unused;
    return call(object, precast_enqueue);
}

static PyObject *wait_for_runs(PyObject *object, PyObject *unused) {
    (void)unused;
    return call(object, precast_wait);
}

static PyObject *poll_runs(PyObject *object, PyObject *unused) {
    (void)unused;
    return call(object, precast_poll);
}

static PyObject *trim(PyObject *object, PyObject *unused) {
    (void)unused;
    return call(object, precast_trim);
}

static PyObject *cancel(PyObject *object, PyObject *unused) {
    (void)unused;
    precast_cancel(((context_object *)object)->context);
    Py_RETURN_NONE;
}

static PyObject *profile(PyObject *object, PyObject *unused) {
    (void)unused;
    context_object *self = idle(object);
    char *json = NULL;
    if (!self)
        return NULL;
    PyThreadState *thread = enter(self);
    precast_status *status = precast_profile(self->context, &json);
    leave(self, thread);
    return text_or_raise(status, json);
}

/* An output in the caller's memory keeps that memory's owner alive. */
static PyObject *take(PyObject *object, PyObject *argument) {
    context_object *self = idle(object);
    Py_ssize_t index = self ? PyLong_AsSsize_t(argument) : -1;
    precast_value *value = NULL;
    if (!self || PyErr_Occurred() || !succeeded(precast_take_output(self->context, (size_t)index, &value)))
        return NULL;
    PyObject *result = value_wrap(value);
    if (result)
        ((keeper *)result)->kept = Py_NewRef(PyList_GetItem(self->head.kept, FIRST_INPUT + self->inputs + index));
    return result;
}

/* Binds a list with a value or None for each input, and does not keep it: the caller does, while it runs. */
static PyObject *borrow_inputs(PyObject *object, PyObject *values) {
    context_object *self = idle(object);
    for (Py_ssize_t i = 0; self && i < self->inputs; i++) {
        PyObject *value = PyList_GetItem(values, i);
        if (!value || !bind_input(self, i, value))
            return NULL;
    }
    return self ? Py_NewRef(Py_None) : NULL;
}

static PyObject *prepare(PyObject *object, PyObject *values) {
    context_object *self = idle(object);
    precast_tensor *inputs = self ? tensors_of(values, self->inputs) : NULL;
    if (!inputs)
        return NULL;
    PyThreadState *thread = enter(self);
    precast_status *status = precast_prepare(self->context, inputs);
    leave(self, thread);
    PyMem_Free(inputs);
    return none_or_raise(status);
}

/* ---- Hooks ---- */

static precast_status *call_hook(void *hook, const char *node, const char *op_type, const char *name,
                                 const precast_tensor *tensor) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *value = value_copy(tensor);
    PyObject *result =
        value ? PyObject_CallFunction(hook, "NNNO", to_str(node), to_str(op_type), to_str(name), value) : NULL;
    precast_status *status = result ? NULL : status_of_exception();
    Py_XDECREF(result);
    Py_XDECREF(value);
    PyGILState_Release(state);
    return status;
}

/* With a list of encoded names. */
static PyObject *set_hook(PyObject *object, PyObject *args) {
    context_object *self = idle(object);
    int point = 0;
    PyObject *hook = NULL;
    PyObject *list = NULL;
    if (!self || !PyArg_ParseTuple(args, "iOO!", &point, &hook, &PyList_Type, &list))
        return NULL;
    Py_ssize_t count = PyList_Size(list);
    const char **names = (const char **)PyMem_Calloc((size_t)count, sizeof *names);
    if (!names)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        names[i] = PyBytes_AsString(PyList_GetItem(list, i));
    bool done = !PyErr_Occurred() &&
                succeeded(precast_set_hook(self->context, (precast_hook_point)point, hook == Py_None ? NULL : call_hook,
                                           hook, names, (size_t)count));
    PyMem_Free((void *)names);
    if (!done)
        return NULL;
    keep(self, FIRST_HOOK + point, hook);
    Py_RETURN_NONE;
}

static void dealloc(PyObject *object) {
    PyObject_GC_UnTrack(object);
    PyThreadState *thread = PyEval_SaveThread();
    precast_context_free(((context_object *)object)->context);
    PyEval_RestoreThread(thread);
    keeper_free(object);
}

static PyMethodDef methods[] = {
    {"set_input", set_input, METH_VARARGS},
    {"borrow_inputs", borrow_inputs, METH_O},
    {"set_output", set_output, METH_VARARGS},
    {"set_stream", set_stream, METH_O},
    {"stream", get_stream, METH_NOARGS},
    {"set_hook", set_hook, METH_VARARGS},
    {"run", run, METH_NOARGS},
    {"enqueue", enqueue, METH_NOARGS},
    {"wait", wait_for_runs, METH_NOARGS},
    {"poll", poll_runs, METH_NOARGS},
    {"cancel", cancel, METH_NOARGS},
    {"take", take, METH_O},
    {"prepare", prepare, METH_O},
    {"profile", profile, METH_NOARGS},
    {"trim", trim, METH_NOARGS},
    {NULL},
};

const keeper_class context_class = {"precast._native.Context", sizeof(context_object), dealloc, methods};
