"""Custom operators written in Python."""

import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _convert, _native
from ._native import Value
from .values import OrtValue

Attributes = dict[str, Any]


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class CustomOp:
    """An operator that models may use. In each list of inputs, an omitted one is None.

    `shape(inputs, attributes)` gives a `(dtype, shape)` for each output from the inputs' `TensorType`s. A build
    calls it with trial sizes, and each run with the true ones.

    `compute(inputs, attributes)` gives the output arrays from the input arrays, on the host.

    `launch(stream, inputs, outputs, attributes)` enqueues GPU work on a CUDA stream. Its `OrtValue`s are valid
    only for that work. If it does nothing but enqueue, say that it is `capturable`: the caller may then record
    a whole run in a graph of its own.

    `version` enters the cache key.
    """

    name: str
    shape: Callable[[list[Any], Attributes], Sequence[tuple[Any, Sequence[int]]]]
    compute: Callable[[list[Any], Attributes], Sequence[NDArray[Any]]] | None = None
    _: KW_ONLY
    launch: Callable[[int, list[Any], list[OrtValue], Attributes], object] | None = None
    capturable: bool = False
    domain: str = ""
    version: str = ""

    def _add_to(self, options: _native.Options) -> None:
        computes, launches = self.compute is not None, self.launch is not None
        options.add_op(self.domain, self.name, self.version, _Adapter(self), computes, launches, self.capturable)


class _Adapter:
    """What the extension calls."""

    def __init__(self, op: CustomOp) -> None:
        self._op = op

    def _check_count(self, function: str, results: Sequence[Any], count: int) -> None:
        if not isinstance(results, (list, tuple)) or len(results) < count:
            raise TypeError(f"`{function}` of {self._op.name} must return a list with {count} outputs")

    def shape(self, attributes: str, inputs: list[Value | None], count: int) -> list[tuple[int, Sequence[int]]]:
        types = [value and TensorType(_convert.numpy_dtype(value.dtype), value.shape) for value in inputs]
        results = self._op.shape(types, json.loads(attributes))
        self._check_count("shape", results, count)
        return [(_convert.dtype_code(dtype), shape) for dtype, shape in results]

    def compute(self, attributes: str, inputs: list[Value | None], outputs: list[Value], stream: int) -> None:
        assert self._op.compute
        # Copies, since the function may keep or change its arguments.
        arrays = [value and _convert.to_python(value).copy() for value in inputs]
        results = self._op.compute(arrays, json.loads(attributes))
        self._check_count("compute", results, len(outputs))
        for index, (output, result) in enumerate(zip(outputs, results, strict=False)):
            if np.shape(result) != output.shape:
                raise ValueError(f"output {index} has the shape {np.shape(result)}, but `shape` gave {output.shape}")
            np.copyto(_convert.to_python(output), result)

    def launch(self, attributes: str, inputs: list[Value | None], outputs: list[Value], stream: int) -> None:
        assert self._op.launch
        wrapped = [value and OrtValue(value) for value in inputs]
        self._op.launch(stream, wrapped, [OrtValue(value) for value in outputs], json.loads(attributes))
