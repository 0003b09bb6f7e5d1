"""IOBinding: runs on the caller's memory and stream, with no copy."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from . import _convert, _native
from ._convert import HOST, LEGACY_STREAM
from ._engines import Engines
from ._native import Value
from ._pool import Pool
from .errors import InvalidArgument
from .options import RunOptions
from .values import OrtValue, to_value


class _Session(Protocol):
    _engines: Engines


class IOBinding:
    """Inputs and outputs that stay bound from run to run. One thread uses it at a time.

    Memory that is bound by its address must stay valid for each run; objects are kept alive.
    """

    def __init__(self, session: _Session) -> None:
        self._engines = session._engines
        self._bound_inputs: dict[str, Value] = {}
        self._bound_outputs: dict[int, Value | int] = {}  # in the order of binding
        self._replaced: frozenset[str] = frozenset()  # the defaults among the bound inputs
        self._has_stream = False
        self._enqueued = False  # a run may be in flight
        self._take_worker(self._engines.pool)

    def _take_worker(self, pool: Pool) -> None:
        self._worker = pool.acquire()
        self._pool, self._context = pool, self._worker.context
        self._clear_context()

    def _clear_context(self) -> None:
        for index in range(len(self._pool.inputs)):
            self._context.set_input(index, None)
        self._pool.place_outputs(self._worker, ())

    def _settle(self, options: RunOptions | None) -> Pool:
        """Moves to the engine that serves the next run: another after a new build, or where defaults are replaced."""
        engines = self._engines
        adapted = options._adapter_feed(self._pool.device) if options and options._adapters else {}
        names = self._replaced | engines.defaults.intersection(adapted) if adapted else self._replaced
        pool = engines.pool_for(names) if names else engines.pool
        if pool is not self._pool:
            stream = self._context.stream() if self._has_stream else None
            self._give_back()
            self._take_worker(pool)
            if stream is not None:
                self._context.set_stream(stream)
            for name, value in self._bound_inputs.items():
                self._context.set_input(pool.find_input(name), value)
            for index, place in self._bound_outputs.items():
                self._worker.places = None
                self._context.set_output(index, place)
        for name in self._replaced:
            self._context.set_input(pool.find_input(name), self._bound_inputs[name])
        for name, given in adapted.items():
            self._context.set_input(pool.find_input(name), given._value)
        return pool

    def __del__(self) -> None:
        if hasattr(self, "_context"):
            self._give_back()

    def _give_back(self) -> None:
        """The context goes back to the session with its graphs, so a binding for each request costs little."""
        try:
            # The caller's stream may be gone, and a graph of theirs may still use the context's memory.
            if self._has_stream:
                return
            self._context.wait()
            self._clear_context()
        except RuntimeError:
            return
        self._pool.release(self._worker)

    @staticmethod
    def _ordinal(device_type: str, device_id: int) -> int:
        kind = device_type.lower()
        if kind not in ("cpu", "cuda", "gpu", "mirror"):
            raise InvalidArgument(f"the device type '{device_type}' is neither cpu nor cuda")
        return HOST if kind == "cpu" else max(device_id or 0, 0)

    def _bind_output(self, name: str, place: Value | int) -> None:
        index = self._pool.find_output(name)
        port = self._pool.outputs[index]
        if isinstance(place, Value) and port.dtype and place.dtype != port.dtype:
            given, made = _native.dtype_name(place.dtype), _native.dtype_name(port.dtype)
            raise InvalidArgument(f"output '{name}' is bound to {given}, but the model gives {made}")
        self._worker.places = None
        self._context.set_output(index, place)
        self._bound_outputs[index] = place

    def _bind_input(self, name: str, value: Value) -> None:
        if name in self._engines.defaults:
            self._replaced |= {name}
        else:
            self._context.set_input(self._pool.find_input(name), value)
        self._bound_inputs[name] = value

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds dense memory by its address. `element_type` is NumPy's or ONNX's number."""
        value = _native.from_pointer(
            _convert.dtype_code(element_type), shape, buffer_ptr, self._ordinal(device_type, device_id)
        )
        self._bind_input(name, value)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an array. A contiguous one is read in place by each run."""
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Binds an OrtValue, an array, or any tensor that has `__dlpack__`."""
        is_default = name in self._engines.defaults
        port = self._engines.weights[name] if is_default else self._pool.inputs[self._pool.find_input(name)]
        self._bind_input(name, to_value(ortvalue, port, self._context, self._pool.map_inputs.get(name)))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has an output written at an address, with room for `shape`, or else to new memory on the device."""
        ordinal = self._ordinal(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, ordinal)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output '{name}' has an address, so it needs `element_type` and `shape`")
        else:
            self._bind_output(name, _native.from_pointer(_convert.dtype_code(element_type), shape, buffer_ptr, ordinal))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Has an output written into an OrtValue, a contiguous array, or any tensor that has `__dlpack__`."""
        if isinstance(ortvalue, OrtValue):
            self._bind_output(
                name, ortvalue._make_ready(self._context.stream()) if ortvalue._writer else ortvalue._value
            )
            ortvalue._writer = weakref.ref(self)
        else:
            self._bind_output(name, _convert.from_dlpack(ortvalue, self._context.stream()))

    def clear_binding_inputs(self) -> None:
        for index in range(len(self._pool.inputs)):
            self._context.set_input(index, None)
        self._bound_inputs.clear()
        self._replaced = frozenset()

    def clear_binding_outputs(self) -> None:
        self._pool.place_outputs(self._worker, ())
        self._bound_outputs.clear()

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs of the last run, in the order of binding and with their true shapes."""
        outputs = [OrtValue(self._context.take(index), self._pool.device) for index in self._bound_outputs]
        for output in outputs:
            output._writer = weakref.ref(self)
        return outputs

    def _finish_before(self, stream: int | None) -> None:
        if self._enqueued and (stream is None or stream != self._context.stream()):
            self.synchronize_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        self._context.wait()
        arrays = [(value, value.numpy()) for value in self.get_outputs()]
        copies = [
            array.copy() if value.is_tensor() and value.device_name() == "cpu" else array for value, array in arrays
        ]
        return self._pool.with_dictionaries((self._pool.outputs[index].name for index in self._bound_outputs), copies)

    def synchronize_inputs(self) -> None:
        """Waits for the whole GPU, since the inputs may be in the making on any stream."""
        if self._pool.device:
            self._pool.device.wait_for_all()

    def synchronize_outputs(self) -> None:
        """Waits for runs that were only enqueued, and reports an index that was out of range in them."""
        self._enqueued = False
        self._context.wait()

    def set_stream(self, stream: int | None) -> None:
        """Runs on the caller's CUDA stream from now on: 0 is the default stream, and None the session's."""
        if self._pool.device:
            self._context.set_stream(self._pool.stream if stream is None else stream or LEGACY_STREAM)
            self._has_stream = stream is not None

    def profile(self) -> dict[str, Any]:
        """Runs the bound request and gives the time of each step."""
        self._settle(None)
        result: dict[str, Any] = json.loads(self._context.profile())
        return result
