"""InferenceSession: a model, ready to run from any number of threads."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import _convert, _native
from ._convert import HOST, LEGACY_STREAM, TENSOR, Port
from ._engines import Engines, WeightSource
from ._native import Context, Value
from ._pool import Hook, Pool, Worker, run_cancellable
from ._saved_model import save_model
from ._trace import Trace
from .binding import IOBinding
from .custom import CustomOp
from .errors import InvalidArgument
from .options import (
    CPU_PROVIDER,
    GPU_PROVIDERS,
    Path,
    Progress,
    Providers,
    RunOptions,
    SessionOptions,
    create_options,
    model_path,
    read_keywords,
    read_providers,
    settings_of_providers,
)
from .values import OrtValue, to_value

_EXPLAIN_FORMATS = ("text", "json", "html")


@dataclass(frozen=True)
class NodeArg:
    """An input, an output or a weight. Each axis of `shape` is a size, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _node_args(ports: Iterable[Port]) -> list[NodeArg]:
    return [
        NodeArg(port.name, port.type, list(port.shape or ()) if port.kind == TENSOR and not port.is_map else [])
        for port in ports
    ]


def _stream_of(settings: Mapping[str, Any]) -> int | None:
    text = settings.get("user_compute_stream")
    try:
        return None if text is None else int(str(text), 0) or LEGACY_STREAM
    except ValueError:
        raise InvalidArgument(f"option user_compute_stream: '{text}' is not a stream's address") from None


def _options_maker(
    settings: Mapping[str, Any], session_options: SessionOptions, custom_ops: list[CustomOp], progress: Progress | None
) -> Callable[[Sequence[str]], _native.Options]:
    """The result takes the names of weights that are to be inputs."""
    own_inputs = create_options(settings, (), None).get("weight_inputs")
    weights, files = dict(session_options._weights), dict(session_options._files)

    def make(inputs: Sequence[str]) -> _native.Options:
        names = [own_inputs, *inputs] if own_inputs else list(inputs)
        options = create_options({**settings, "weight_inputs": names}, custom_ops, progress)
        for name, (value, required) in weights.items():
            options.add_weight(os.fsencode(name), value, required)
        for location, value in files.items():
            options.add_file(os.fsencode(location), value)
        return options

    return make


class InferenceSession:
    """Opens an ONNX file or its bytes through the cache, or an engine file. All building happens here.

    The first four arguments are ONNX Runtime's. Further keywords are Precast's options, such as
    `precision="fp16"`, and outrank those of the providers. `progress(stage, done, total)` follows a build, and
    cancels it by returning False.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes | bytearray | memoryview,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        custom_ops: Iterable[CustomOp] = (),
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        self._model_path: str | None = None
        self._model_bytes: bytes | None = None
        if isinstance(path_or_bytes, (str, os.PathLike)):
            self._model_path = os.fspath(path_or_bytes)
        elif isinstance(path_or_bytes, (bytes, bytearray, memoryview)):
            self._model_bytes = bytes(path_or_bytes)
        else:
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._sess_options = sess_options or SessionOptions()
        self._own_options = read_keywords(options)
        self._custom_ops = list(custom_ops)
        self._progress = progress
        self._engines: Engines = None  # type: ignore[assignment]
        profiles = self._sess_options.enable_profiling
        self._trace = Trace(self._sess_options.profile_file_prefix) if profiles else None
        self._profiling_start = self._trace.start_time_ns if self._trace else 0
        self._execute: Callable[[Context], object] = self._trace.run if self._trace else Context.run
        self._open(providers, provider_options)
        if self._trace:
            self._trace.note_opened()

    @property
    def _pool(self) -> Pool:
        return self._engines.pool

    def _open(self, providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
        asked = read_providers(providers, provider_options)
        settings: dict[str, Any] = {}
        for layer in (self._sess_options._settings(), settings_of_providers(asked), self._own_options):
            settings = {name: value for name, value in settings.items() if name not in layer} | layer
        source = self._model_path if self._model_path is not None else self._model_bytes or b""
        make_options = _options_maker(settings, self._sess_options, self._custom_ops, self._progress)
        self._engines = Engines(source, make_options, _stream_of(settings), self._engines)
        if self._sess_options.optimized_model_filepath:
            save_model(source, self._sess_options.optimized_model_filepath)
        on_gpu = [name for name in asked if name != CPU_PROVIDER] or [GPU_PROVIDERS[0]]
        self._providers = [*on_gpu, CPU_PROVIDER] if self._pool.device else [CPU_PROVIDER]
        self._provider_options = {name: dict(asked.get(name, {})) for name in self._providers}
        for name in on_gpu if self._pool.device else ():
            self._provider_options[name].setdefault("device_id", str(self._pool.device and self._pool.device.ordinal))

    # Running.

    @staticmethod
    def _bind(pool: Pool, worker: Worker, feed: Mapping[str, Any], on_host: tuple[int, ...]) -> list[Value | None]:
        """The caller must hold the result for as long as the run."""
        values: list[Value | None] = [None] * len(pool.inputs)
        for name, given in feed.items():
            index = pool.input_index.get(name)
            if index is None:
                index = pool.find_input(name)
            if type(given) is np.ndarray and given.dtype.kind in "fiub" and index not in pool.scalar_inputs:
                values[index] = _convert.from_array(given)
            else:
                values[index] = to_value(given, pool.inputs[index], worker.context, pool.map_inputs.get(name))
        if pool.device and OrtValue in map(type, feed.values()):
            pool.follow_default_stream()
        worker.context.borrow_inputs(values)
        if worker.places != on_host:
            pool.place_outputs(worker, on_host)
        return values

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None, to_host: bool
    ) -> list[Value]:
        engines = self._engines
        if options is not None and options._adapters:
            feed = {**feed, **options._adapter_feed(engines.pool.device)}
        if not engines.defaults or engines.defaults.isdisjoint(feed):
            return self._run_on(engines.pool, names, feed, options, to_host)
        with engines.serving(feed) as (pool, rest):
            return self._run_on(pool, names, rest, options, to_host)

    def _run_on(
        self,
        pool: Pool,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        to_host: bool,
    ) -> list[Value]:
        wanted = tuple(map(pool.find_output, names)) if names else pool.all_outputs
        worker = pool.acquire()
        try:
            held = self._bind(pool, worker, feed, wanted if to_host else ())
            context = worker.context
            if options is None:
                self._execute(context)
            else:
                run_cancellable(context, options, self._execute)
            results = [context.take(index) for index in wanted]
            del held
            return results
        finally:
            pool.release(worker)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Runs one request and gives the named outputs, or all, as arrays that later runs leave alone.

        An input is an array, an OrtValue, or any tensor that has `__dlpack__`, which is used where it lies. A
        sequence is a list, a map is a dictionary, and an empty optional is None.
        """
        arrays = [_convert.to_python(value) for value in self._run(output_names, input_feed, run_options, True)]
        pool = self._engines.pool
        return pool.with_dictionaries(output_names or pool.output_index, arrays) if pool.map_outputs else arrays

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the outputs stay on the engine's device."""
        values = self._run(output_names, input_dict_ort_values, run_options, False)
        return [OrtValue(value, self._pool.device) for value in values]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls `callback(outputs, user_data, error)`. The error is "" on success."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs the bound request and waits for it, unless the run options say not to."""
        if iobinding._engines is not self._engines:
            raise InvalidArgument("the binding belongs to another session, or is from before set_providers")
        pool = iobinding._settle(run_options)
        if iobinding._worker.hooks is not pool.hooks:
            pool.update_hooks(iobinding._worker)
        if not iobinding._has_stream:
            pool.follow_default_stream()
        if run_options is None:
            self._execute(iobinding._context)
        else:
            iobinding._enqueued = not run_options._waits
            run_cancellable(iobinding._context, run_options, self._execute if run_options._waits else Context.enqueue)

    @staticmethod
    def _shaped(pool: Pool, shapes: Mapping[str, Sequence[int]]) -> list[Value | None]:
        """Inputs with no data. One of fixed shape may be left out."""
        given = {pool.find_input(name): shape for name, shape in shapes.items()}
        inputs: list[Value | None] = []
        for index, port in enumerate(pool.inputs):
            fixed = [size for size in port.shape or () if isinstance(size, int)]
            shape = given.get(index, fixed if fixed == port.shape else None)
            if shape is None and port.kind == TENSOR and port.shape and not port.optional:
                raise InvalidArgument(f"the shape of input '{port.name}' is missing")
            inputs.append(None if shape is None else _native.from_pointer(port.dtype, shape, None, HOST))
        return inputs

    def prepare(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Records the graphs for inputs of these shapes ahead of traffic, for one caller at a time, and runs
        nothing. An input of fixed shape may be left out."""
        pool = self._engines.pool_for(self._engines.defaults.intersection(shapes))
        inputs = self._shaped(pool, shapes)
        worker = pool.acquire()
        try:
            worker.context.prepare(inputs)
        finally:
            pool.release(worker)

    def can_batch(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether requests of these shapes, at any size of axis 0, can be joined along that axis and their outputs
        cut apart again. True only where the build has proved that no row affects another."""
        return self._pool.engine.can_batch(self._shaped(self._pool, shapes))

    def profile(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one request and gives the time of each step."""
        pool = self._engines.pool_for(self._engines.defaults.intersection(input_feed))
        worker = pool.acquire()
        try:
            held = self._bind(pool, worker, input_feed, ())
            result: dict[str, Any] = json.loads(worker.context.profile())
            del held
            return result
        finally:
            pool.release(worker)

    def trim(self) -> None:
        """Gives back the working memory and graphs that no run or binding is using."""
        self._engines.trim()

    def set_input_hook(self, hook: Hook | None, names: Iterable[str] | None = None) -> None:
        """Calls `hook(node, op_type, tensor_name, array)` for each visible input of each node that runs, or only
        for the named tensors. None removes the hook. The option `visible` keeps more tensors in sight."""
        self._pool.set_hook(0, hook, names)

    def set_output_hook(self, hook: Hook | None, names: Iterable[str] | None = None) -> None:
        """As `set_input_hook`, for the outputs of nodes."""
        self._pool.set_hook(1, hook, names)

    # Weights.

    def weights(self) -> list[NodeArg]:
        """The initializers that the model reads, by its own names, types and shapes."""
        return _node_args(self._engines.weights.values())

    def update_weights(self, source: WeightSource) -> None:
        """Swaps weights while other threads run: each request sees all of the old ones or all of the new.

        `source` maps names to arrays or to tensors on any device, or is the path of a safetensors file or of an ONNX
        file of the same graph. After an error the session has the old weights, whole.
        """
        self._engines.update(source)

    # The engine.

    def stats(self) -> dict[str, int]:
        """Counters such as `builds`, `cache_hits` and `graph_replays`."""
        return self._engines.counters()

    def manifest(self) -> dict[str, Any]:
        """What the engine was built from and for."""
        result: dict[str, Any] = json.loads(self._pool.engine.manifest())
        return result

    def explain(
        self, format: Literal["text", "json", "html"] = "text", profile: Mapping[str, Any] | None = None
    ) -> str:
        """Placements, fusions, segments, tactics and memory; with the result of `profile`, times too."""
        if format not in _EXPLAIN_FORMATS:
            raise InvalidArgument(f"the format '{format}' is not one of {', '.join(_EXPLAIN_FORMATS)}")
        return self._pool.engine.explain(json.dumps(profile) if profile else None, _EXPLAIN_FORMATS.index(format))

    def save(self, path: Path) -> None:
        """Writes the engine file, with the present weights, which runs without the model."""
        self._pool.engine.save(os.fsencode(path))

    # The rest of ONNX Runtime's surface.

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._pool.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._pool.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that the model also lists as inputs, and that a request may replace."""
        return _node_args(port for name, port in self._engines.weights.items() if name in self._engines.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        meta = json.loads(self._pool.engine.metadata())
        keys = ("producer", "graph_name", "domain", "description", "graph_description", "version", "properties")
        return ModelMetadata(*(meta[key] for key in keys))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Those that are in use: the CPU's alone if the engine runs there."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Opens the model again, which drops hooks and bindings."""
        self._open(providers, provider_options)

    def disable_fallback(self) -> None:
        """Changes nothing: a run that fails is never tried again on the CPU."""

    def enable_fallback(self) -> None:
        """Changes nothing, as `disable_fallback`."""

    def end_profiling(self) -> str:
        """Ends what `enable_profiling` began, and gives the file's path; "" if there is nothing to end."""
        trace, self._trace, self._execute = self._trace, None, Context.run
        return trace.end() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        """Since 1970; 0 without `enable_profiling`."""
        return self._profiling_start


def build(
    model: Path,
    output: Path | None = None,
    *,
    custom_ops: Iterable[CustomOp] = (),
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Builds without loading, so `target` may name a GPU that is not here. Writes an engine file, or with no
    `output` fills the cache."""
    _native.build(model_path(model), os.fsencode(output or ""), create_options(options, custom_ops, progress))
