"""LoraAdapter: ONNX Runtime's files of values for initializers that are also inputs."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path

import numpy as np

from . import _convert, _native
from .errors import FileError, InvalidArgument, Unsupported
from .values import OrtValue

_IDENTIFIER = b"TORT"
_FORMAT_VERSION = 1


class _Table:
    """A table of a FlatBuffers file, whose fields go by their position in the schema."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._read("<I", reference)
        self._fields = self._start - self._read("<i", self._start)

    def _read(self, form: str, position: int) -> int:
        if position < 0:
            raise ValueError("an offset is negative")
        return int(struct.unpack_from(form, self._data, position)[0])

    def _find(self, field: int) -> int | None:
        slot = 4 + 2 * field
        offset = self._read("<H", self._fields + slot) if slot < self._read("<H", self._fields) else 0
        return self._start + offset if offset else None

    def _vector(self, field: int) -> tuple[int, int]:
        reference = self._find(field)
        if reference is None:
            return 0, 0
        start = reference + self._read("<I", reference)
        return start + 4, self._read("<I", start)

    def number(self, field: int) -> int:
        position = self._find(field)
        return 0 if position is None else self._read("<i", position)

    def array(self, field: int, dtype: str) -> np.ndarray:
        start, count = self._vector(field)
        return np.frombuffer(self._data, dtype, count, start)

    def tables(self, field: int) -> list[_Table]:
        start, count = self._vector(field)
        return [_Table(self._data, start + 4 * i) for i in range(count)]


def _read_parameter(table: _Table) -> tuple[str, OrtValue]:
    name = table.array(0, "u1").tobytes().decode("utf-8", "surrogateescape")
    shape, dtype, raw = table.array(1, "<i8").tolist(), _convert.numpy_dtype(table.number(2)), table.array(3, "u1")
    if raw.size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"parameter '{name}' has {raw.size} bytes for the shape {shape}")
    return name, OrtValue.ortvalue_from_numpy(raw.copy().view(dtype).reshape(shape))


class LoraAdapter:
    """Parameters that `RunOptions.add_active_adapter` feeds to each request. They go to a GPU once."""

    def __init__(self) -> None:
        self._parameters: dict[str, OrtValue] = {}
        self._copies: dict[tuple[str, int], dict[str, OrtValue]] = {}

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        """Reads a file that ONNX Runtime's `AdapterFormat` or Olive wrote."""
        try:
            data = Path(file_path).read_bytes()
        except OSError as error:
            raise FileError(f"cannot read {file_path}: {error.strerror}") from error
        if data[4:8] != _IDENTIFIER:
            raise InvalidArgument(f"{file_path} is not an ONNX Runtime adapter")
        try:
            root = _Table(data, 0)
            if root.number(0) != _FORMAT_VERSION:
                raise Unsupported(f"{file_path} has the format {root.number(0)}, and Precast reads {_FORMAT_VERSION}")
            parameters = dict(map(_read_parameter, root.tables(3)))
        except (struct.error, ValueError) as error:
            raise InvalidArgument(f"{file_path} is cut short or damaged: {error}") from None
        self._parameters, self._copies = parameters, {}

    def _on(self, device: _native.Device | None) -> dict[str, OrtValue]:
        if device is None:
            return self._parameters
        key = (device.name, device.ordinal)
        if key not in self._copies:
            self._copies[key] = {
                name: OrtValue(device.create_tensor(value._value), device) for name, value in self._parameters.items()
            }
        return self._copies[key]
