"""precast.h through ctypes, for tests of what only the C API shows: bindings, streams and raw buffers."""

import contextlib
import ctypes as c
import functools
import json
import os

import numpy as np
import onnx
import pytest
from support import make_model

HOST = -1
INVALID_ARGUMENT, UNSUPPORTED, OUT_OF_MEMORY, NO_DEVICE, DEVICE_FAULT = 1, 3, 5, 6, 7
OUT_OF_RANGE, BUFFER_TOO_SMALL, LIMIT, CANCELLED, CALLBACK = 10, 11, 12, 13, 14
INPUT_HOOK, OUTPUT_HOOK = 0, 1


class Tensor(c.Structure):
    _fields_ = (
        ("dtype", c.c_int),
        ("device", c.c_int32),
        ("rank", c.c_int32),
        ("shape", c.c_int64 * 12),
        ("data", c.c_void_p),
    )

    @classmethod
    def of(cls, dtype, shape, data=None, device=HOST):
        number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return cls(number, device, len(shape), (c.c_int64 * 12)(*shape), data)

    @property
    def dims(self):
        return tuple(self.shape[: self.rank])

    def numpy(self, device=None):
        array = np.empty(self.dims, onnx.helper.tensor_dtype_to_np_dtype(self.dtype))
        if self.device != HOST:
            device.copy(array.ctypes.data, HOST, self.data, self.device, array.nbytes)
        elif array.size:
            c.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class Call(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        ("node", c.c_char_p),
        ("attributes", c.c_char_p),
        ("inputs", c.POINTER(Tensor)),
        ("input_count", c.c_size_t),
        ("outputs", c.POINTER(Tensor)),
        ("output_count", c.c_size_t),
        ("stream", c.c_void_p),
    )


CallFunction = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.POINTER(Call))
HookFunction = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_char_p, c.c_char_p, c.c_char_p, c.POINTER(Tensor))


class CustomOp(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        ("domain", c.c_char_p),
        ("name", c.c_char_p),
        ("version", c.c_char_p),
        ("shape", CallFunction),
        ("compute", CallFunction),
        ("launch", CallFunction),
        ("capturable", c.c_bool),
        ("user", c.c_void_p),
    )


class Error(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def fails(code, *words):
    """Expects an error with this code, and with these words in its message."""
    with pytest.raises(Error) as caught:
        yield
    assert caught.value.code == code, caught.value
    for word in words:
        assert word in str(caught.value)


@functools.cache
def library():
    """The copy that the Python package has loaded."""
    return c.CDLL("libprecast.so.0", mode=os.RTLD_NOLOAD)


def raw(name, *arguments, result=c.c_void_p):
    """Calls precast_NAME. Integers travel as 64 bits, which also serves narrower parameters."""
    function = library()[f"precast_{name}"]
    function.restype = result
    return function(
        *(c.c_int64(a) if isinstance(a, int) else a.encode() if isinstance(a, str) else a for a in arguments)
    )


def call(name, *arguments):
    status = raw(name, *arguments)
    if status:
        code, message = (
            raw("status_code", status, result=c.c_int),
            raw("status_message", status, result=c.c_char_p),
        )
        raw("status_free", status)
        raise Error(code, message.decode())


def make(name, *arguments):
    """Calls a function whose last parameter receives a handle."""
    handle = c.c_void_p()
    call(name, *arguments, c.byref(handle))
    return handle.value


def guarded(function):
    """Turns a Python exception into a status for the library."""

    def wrapper(_user, *arguments):
        try:
            function(*arguments)
        except Exception as error:  # noqa: BLE001
            return raw("status_create", CALLBACK, str(error))
        return None

    return wrapper


class Handle:
    free = ""
    handle = None

    def close(self):
        if self.handle:
            raw(self.free, self.handle)
        self.handle = None

    def __del__(self):
        self.close()


class Value(Handle):
    free = "value_release"

    def __init__(self, handle, device):
        self.handle, self.device = handle, device
        self.tensor = Tensor.from_address(raw("value_tensor", handle))

    def numpy(self):
        return self.tensor.numpy(self.device)


class Device:
    """An engine's own memory: the host's for an engine on the CPU."""

    def __init__(self, handle):
        self.handle = handle
        self.ordinal = raw("device_ordinal", handle, result=c.c_int32) if handle else HOST

    def upload(self, array):
        array = np.asarray(array, order="C")
        tensor = c.byref(Tensor.of(array.dtype, array.shape, array.ctypes.data))
        if self.handle:
            return Value(make("device_create_tensor", self.handle, tensor), self)
        return Value(make("value_create_tensor", tensor), self)

    def copy(self, to, to_device, source, source_device, size, stream=None):
        call(
            "device_copy",
            self.handle,
            to,
            to_device,
            source,
            source_device,
            size,
            stream,
        )


class Engine(Handle):
    free = "engine_free"

    def __init__(self, model, device, custom_ops=(), **options):
        self.custom_ops = custom_ops
        chosen = make("options_create")
        try:
            defaults = {"device": device, "precision": "fp32", "tactics": "own"}
            for name, value in (defaults | options).items():
                call("options_set", chosen, name, str(value))
            for op in custom_ops:
                call("options_add_op", chosen, c.byref(op))
            data = model.SerializeToString()
            self.handle = make("engine_open_memory", data, len(data), chosen)
        finally:
            raw("options_free", chosen)
        self.output_count = len(model.graph.output)
        self.device = Device(raw("device_of", self.handle))

    def __getitem__(self, counter):
        value = raw("engine_counter", self.handle, counter, result=c.c_int64)
        assert value >= 0, counter
        return value


class Context(Handle):
    free = "context_free"

    def __init__(self, engine):
        self.engine, self.device, self.kept = engine, engine.device, {}
        self.handle = make("context_create", engine.handle)

    def call(self, name, *arguments):
        call(name, self.handle, *arguments)

    def bind(self, *inputs):
        """Each is an array on the host, a Value, a Tensor or None."""
        for index, given in enumerate(inputs):
            self.kept[index] = tensor = given
            if isinstance(given, np.ndarray):
                tensor = Tensor.of(given.dtype, given.shape, given.ctypes.data)
            elif isinstance(given, Value):
                tensor = given.tensor
            self.call("set_input", index, None if given is None else c.byref(tensor))

    def bind_output(self, index, value, offset=0, capacity=None):
        self.kept["output", index] = value
        capacity = value.numpy().nbytes - offset if capacity is None else capacity
        self.call(
            "set_output",
            index,
            value.tensor.data + offset,
            capacity,
            value.tensor.device,
        )

    def view(self, index):
        tensor = Tensor()
        self.call("get_output", index, c.byref(tensor))
        return tensor

    def take(self, index):
        return Value(make("take_output", self.handle, index), self.device)

    def run(self, *inputs):
        self.bind(*inputs)
        self.call("run")
        return [self.view(i).numpy(self.device) for i in range(self.engine.output_count)]

    def set_hook(self, point, function, names=()):
        """`function` gets the node's name and type, the tensor's name and an array."""

        def hook(node, op_type, name, tensor):
            function(node.decode(), op_type.decode(), name.decode(), tensor.contents.numpy())

        callback = HookFunction(guarded(hook)) if function else None
        self.call(
            "set_hook",
            point,
            callback,
            None,
            (c.c_char_p * len(names))(*map(str.encode, names)),
            len(names),
        )
        self.kept["hook", point] = callback

    def profile(self):
        text = make("profile", self.handle)
        report = json.loads(c.string_at(text))
        raw("free", text)
        return report


def parse(text, **initializers):
    """A model from the text of a graph. Each node, also a nested one, is named after its first output: "y_node"."""
    model = make_model("graph " + text, 18, {"test": 1}, **initializers)
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            node.name = f"{node.output[0]}_node"
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return model


def ints(*values):
    return np.array(values, np.int64)
