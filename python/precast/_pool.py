"""An engine with its contexts. Each caller in flight has one to itself."""

import difflib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _convert, _native
from ._convert import HOST, STRING, TENSOR, Port
from ._maps import MapPort
from ._native import Context, Value
from .errors import Cancelled, InvalidArgument
from .options import RunOptions

Hook = Callable[[str, str, str, Any], object]
_NativeHook = tuple[Callable[[str, str, str, Value], object] | None, list[bytes]]


class Worker:
    """A context, and what it was last set up for."""

    __slots__ = ("context", "hooks", "places")

    def __init__(self, context: Context) -> None:
        self.context = context
        self.hooks: object = None
        self.places: object = None


class _ThreadState(threading.local):
    in_hook = False


def _find(index: Mapping[str, int], name: str, role: str) -> int:
    if name in index:
        return index[name]
    guess = difflib.get_close_matches(str(name), list(index), 1)
    advice = f"did you mean '{guess[0]}'?" if guess else f"its {role}s are {', '.join(index) or 'none'}"
    raise InvalidArgument(f"the model has no {role} '{name}'; {advice}")


class Pool:
    def __init__(self, engine: _native.Engine, stream: int | None) -> None:
        self.engine = engine
        self.device = engine.device()
        self.stream = stream if self.device else None
        self.inputs = [Port(*row) for row in engine.inputs()]
        self.outputs = [Port(*row) for row in engine.outputs()]
        self.input_index = {port.name: i for i, port in enumerate(self.inputs)}
        self.output_index = {port.name: i for i, port in enumerate(self.outputs)}
        self.scalar_inputs = frozenset(i for i, port in enumerate(self.inputs) if port.shape == [])
        self.map_inputs = {port.name: MapPort(port) for port in self.inputs if port.is_map}
        self.map_outputs = {port.name: MapPort(port) for port in self.outputs if port.keys}
        self.all_outputs = tuple(range(len(self.outputs)))
        # Replaced as a whole, so that a worker can tell by identity whether it is up to date.
        self.hooks: tuple[_NativeHook, ...] | None = None
        self._idle: list[Worker] = []
        self._thread = _ThreadState()

    def find_input(self, name: str) -> int:
        return _find(self.input_index, name, "input")

    def find_output(self, name: str) -> int:
        return _find(self.output_index, name, "output")

    def with_dictionaries(self, names: Iterable[str], arrays: list[Any]) -> list[Any]:
        """Outputs as ONNX Runtime gives them."""
        maps = self.map_outputs
        return [maps[name].to_dictionaries(x) if name in maps else x for name, x in zip(names, arrays, strict=True)]

    def acquire(self) -> Worker:
        """The most recently used worker, whose graphs are the likeliest to serve."""
        if self.hooks and self._thread.in_hook:
            raise InvalidArgument("a hook cannot run the session that called it")
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker(self.engine.create_context())
            if self.stream is not None:
                worker.context.set_stream(self.stream)
        if worker.hooks is not self.hooks:
            self.update_hooks(worker)
        return worker

    def release(self, worker: Worker) -> None:
        self._idle.append(worker)

    def trim(self) -> None:
        self._idle.clear()

    def follow_default_stream(self) -> None:
        """Other frameworks write shared memory there, and a context's own stream does not wait for it."""
        if self.device and self.stream is None:
            self.device.wait(None)

    def resting_place(self, index: int) -> int:
        """Where an output goes that nobody wants: where it costs no copy."""
        port = self.outputs[index]
        return self.device.ordinal if self.device and port.kind == TENSOR and port.dtype != STRING else HOST

    def place_outputs(self, worker: Worker, on_host: tuple[int, ...]) -> None:
        worker.places, wanted = None, set(on_host)
        for index in self.all_outputs:
            worker.context.set_output(index, HOST if index in wanted else self.resting_place(index))
        worker.places = on_host

    def update_hooks(self, worker: Worker) -> None:
        hooks = self.hooks
        for point, (hook, names) in enumerate(hooks or ()):
            worker.context.set_hook(point, hook, names)
        worker.hooks = hooks

    def in_hook(self) -> bool:
        return self._thread.in_hook

    def share_hooks(self, other: "Pool") -> None:
        self.hooks, self._thread = other.hooks, other._thread

    def set_hook(self, point: int, hook: Hook | None, names: Iterable[str] | str | None) -> None:
        thread = self._thread

        def call(node: str, op_type: str, name: str, value: Value) -> None:
            assert hook
            thread.in_hook = True
            try:
                hook(node, op_type, name, _convert.to_python(value))
            finally:
                thread.in_hook = False

        encoded = [
            name.encode("utf-8", "surrogateescape") for name in ([names] if isinstance(names, str) else names or ())
        ]
        native = (call if hook is not None else None, encoded)
        # A name that no hook can see is an error now, not in a later run.
        worker = self.acquire()
        try:
            worker.context.set_hook(point, *native)
        finally:
            self.release(worker)
        hooks = list(self.hooks or [(None, []), (None, [])])
        hooks[point] = native
        self.hooks = tuple(hooks)


def run_cancellable(context: Context, options: RunOptions, run: Callable[[Context], object]) -> None:
    options._running.add(context)
    try:
        if options.terminate:
            raise Cancelled("the run was cancelled: its options have `terminate` set")
        run(context)
    finally:
        options._running.discard(context)
