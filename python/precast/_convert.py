"""Python's objects to and from the extension's values."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._native import Value
from .errors import InvalidArgument, Unsupported

HOST = -1
TENSOR, SEQUENCE, NONE = range(3)
STRING = 8
LEGACY_STREAM = 1  # CUDA's and DLPack's name for the default stream

_CODES_BY_NAME = {name: code for code, name, _ in _native.dtype_table()}
_CODES: dict[np.dtype[Any], int] = {np.dtype(name): code for code, name, in_numpy in _native.dtype_table() if in_numpy}
_NUMPY_CODES = frozenset(_CODES.values())


class Port(NamedTuple):
    """An input or output, as the engine gives it."""

    name: str
    type: str
    shape: list[int | str | None] | None
    kind: int
    dtype: int
    optional: bool
    keys: tuple[str, ...] = ()  # of a map

    @property
    def is_map(self) -> bool:
        return bool(self.keys) or self.type.startswith("map(")


@cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    name = _native.dtype_name(code)
    if code == STRING:
        return np.dtype(object)
    if code in _NUMPY_CODES:
        return np.dtype(name)
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"NumPy has no type {name}: pip install --upgrade ml_dtypes") from error


def dtype_code(element_type: Any) -> int:
    """From ONNX's number for a type, or anything that NumPy takes for one."""
    if isinstance(element_type, int):
        return int(element_type)
    dtype = np.dtype(element_type)
    code = _CODES.get(dtype) or (STRING if dtype.kind in "OSUT" else _CODES_BY_NAME.get(dtype.name))
    if code is None:
        raise InvalidArgument(f"Precast has no type {dtype}")
    return code


def _encode(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes):
        return item
    raise InvalidArgument(f"an array of objects must hold strings, not {type(item).__name__}")


def from_array(array: NDArray[Any]) -> Value:
    """A view of the array, or of a dense copy if it is strided or in another byte order."""
    code = _CODES.get(array.dtype) or dtype_code(array.dtype)
    if code == STRING:
        return _native.from_strings(array.shape, [_encode(item) for item in array.ravel().tolist()])
    value = _native.from_array(array, code)
    if value is None:
        value = _native.from_array(np.array(array, numpy_dtype(code), order="C"), code)
        assert value is not None
    return value


def from_dlpack(tensor: Any, stream: int) -> Value:
    """A view of another framework's tensor, which is ready for work on `stream`."""
    if not hasattr(tensor, "__dlpack__"):
        return _native.from_dlpack(tensor)
    on_gpu = tensor.__dlpack_device__()[0] in (2, 13)
    arguments = {"stream": stream or LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **arguments)
    except TypeError:  # the protocol's way with a producer from before version 1, which has no read-only flag
        capsule = tensor.__dlpack__(**arguments)
    return _native.from_dlpack(capsule)


def to_python(value: Value) -> Any:
    """An array over a host tensor's memory, a list for a sequence, or None."""
    code = value.dtype
    if code in _NUMPY_CODES:
        return np.asarray(value)
    if value.kind != TENSOR:
        return [to_python(item) for item in value.items()] if value.kind == SEQUENCE else None
    if code == STRING:
        return np.array(value.items(), dtype=object).reshape(value.shape)
    return np.asarray(value).view(numpy_dtype(code))
