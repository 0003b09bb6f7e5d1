"""Drives an engine through the C API, so that no Python runs inside a timed request."""

import ctypes
import json
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from cases import Array, Feed, decoded_token

HOST = -1
DTYPES = {"float32": 1, "int64": 7, "float16": 10}


class Tensor(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("device", c_int32), ("rank", c_int32), ("shape", c_int64 * 12), ("data", c_void_p))


class Request(ctypes.Structure):
    _fields_ = (("inputs", POINTER(Tensor)), ("outputs", POINTER(c_void_p)), ("capacities", POINTER(c_size_t)))


def view(dtype: str, device: int, shape: tuple[int, ...], data: int) -> Tensor:
    return Tensor(DTYPES[dtype], device, len(shape), (c_int64 * 12)(*shape), data)


class Engine:
    """An engine file with one context, whose inputs and outputs are on the engine's device."""

    def __init__(self, build: Path, path: Path, **options: str) -> None:
        self.library = ctypes.CDLL(str(build / "bench" / "libtimer.so"))
        self.values: list[c_void_p] = []
        settings, self.engine, self.context = c_void_p(), c_void_p(), c_void_p()
        self.check("precast_options_create", byref(settings))
        for name, value in options.items():
            self.check("precast_options_set", settings, name.encode(), value.encode())
        self.check("precast_engine_open", bytes(path), settings, byref(self.engine))
        self.call("precast_options_free", None, settings)
        self.ordinal: int = self.call("precast_engine_device", c_int32, self.engine)
        self.device = c_void_p(self.call("precast_device_of", c_void_p, self.engine))
        self.renew_context()

    def call(self, function: str, result: Any, *arguments: Any) -> Any:
        entry = self.library[function]
        entry.restype = result
        return entry(*arguments)

    def check(self, function: str, *arguments: Any) -> None:
        status = c_void_p(self.call(function, c_void_p, *arguments))
        if status:
            message = self.call("precast_status_message", c_char_p, status).decode()
            self.call("precast_status_free", None, status)
            raise RuntimeError(message)

    def renew_context(self) -> None:
        """Starts again with no graphs and no working memory."""
        self.call("precast_context_free", None, self.context)
        self.check("precast_context_create", self.engine, byref(self.context))
        for i in range(self.call("precast_engine_output_count", c_size_t, self.engine)):
            self.check("precast_set_output", self.context, c_size_t(i), None, c_size_t(0), self.ordinal)

    def close(self) -> None:
        self.call("precast_context_free", None, self.context)
        for value in self.values:
            self.call("precast_value_release", None, value)
        self.call("precast_engine_free", None, self.engine)

    def counter(self, name: str) -> int:
        return int(self.call("precast_engine_counter", c_int64, self.engine, name.encode()))

    def device_name(self) -> str:
        return str(self.call("precast_device_name", c_char_p, self.device).decode())

    def upload(self, array: Array) -> Tensor:
        """A copy on the engine's device, which lasts until `close`."""
        dense, value = np.ascontiguousarray(array), c_void_p()
        host = view(dense.dtype.name, HOST, dense.shape, dense.ctypes.data)
        if self.device:
            self.check("precast_device_create_tensor", self.device, byref(host), byref(value))
        else:
            self.check("precast_value_create_tensor", byref(host), byref(value))
        self.values.append(value)
        return Tensor.from_buffer_copy(self.call("precast_value_tensor", POINTER(Tensor), value).contents)

    def request(self, feed: Feed) -> Request:
        return Request((Tensor * len(feed))(*map(self.upload, feed.values())))

    def time(self, requests: list[Request], runs: int) -> list[float]:
        """The microseconds of each run, over the requests in turn."""
        times = (c_double * runs)()
        array = (Request * len(requests))(*requests)
        self.check("time_requests", self.engine, self.context, array, c_size_t(len(requests)), c_size_t(runs), times)
        return list(times)

    def output(self, index: int) -> Array:
        tensor = Tensor()
        self.check("precast_get_output", self.context, c_size_t(index), byref(tensor))
        dtype = next(name for name, code in DTYPES.items() if code == tensor.dtype)
        array = np.empty(tensor.shape[: tensor.rank], dtype)
        to, source = c_void_p(array.ctypes.data), c_void_p(tensor.data)
        if tensor.device == HOST:
            ctypes.memmove(to, source, array.nbytes)
        else:
            self.check(
                "precast_device_copy", self.device, to, HOST, source, tensor.device, c_size_t(array.nbytes), None
            )
        return array

    def profile(self) -> dict[str, Any]:
        text = c_char_p()
        self.check("precast_profile", self.context, byref(text))
        result: dict[str, Any] = json.loads(text.value or b"")
        self.call("precast_free", None, text)
        return result


def decoding_steps(engine: Engine, first: Feed, steps: int) -> list[Request]:
    """Steps of which each reads the cache that the one before wrote, in two sets of buffers."""
    _, _, *cache = first.values()
    batch, heads, past, width = cache[0].shape
    room = np.zeros((batch, heads, past + steps, width), cache[0].dtype)
    logits = engine.upload(np.zeros(1 << 20, np.float32))
    capacities = (c_size_t * (1 + len(cache)))(4 << 20, *[room.nbytes] * len(cache))
    sets = [[engine.upload(room).data for _ in cache] for _ in range(2)]
    reads = [engine.upload(x).data for x in cache]
    requests = []
    for step in range(steps):
        inputs = [engine.upload(x) for x in decoded_token(first, step).values()]
        inputs += [view(room.dtype.name, engine.ordinal, (batch, heads, past + step, width), data) for data in reads]
        reads = sets[step % 2]
        outputs = (c_void_p * (1 + len(cache)))(logits.data, *reads)
        requests.append(Request((Tensor * len(inputs))(*inputs), outputs, capacities))
    return requests
