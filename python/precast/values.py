"""OrtValue: a tensor on the host or on a GPU, or a sequence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from . import _convert, _native
from ._convert import HOST, NONE, SEQUENCE, STRING, TENSOR, Port
from ._maps import MapPort
from ._native import Device, Value
from .errors import InvalidArgument

_NVIDIA = 0x10DE  # on the PCI bus
_ONNX_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}


@cache
def open_device(device_type: str, device_id: int = 0) -> Device | None:
    """The device that ONNX Runtime's pair names; None for the host."""
    kind = device_type.lower()
    if kind == "cpu":
        return None
    return _native.open_device(f"cuda:{max(device_id, 0)}" if kind in ("cuda", "gpu") else kind)


class OrtDevice:
    """Where memory lies, in ONNX Runtime's numbers. Use `make`."""

    def __init__(self, device_type: int, memory_type: int, device_id: int) -> None:
        if device_type not in (self.cpu(), self.cuda()) or memory_type != self.default_memory():
            raise InvalidArgument("an OrtDevice is the default memory of the CPU or of a GPU")
        self._type, self._id = device_type, device_id

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        kinds = {"cpu": OrtDevice.cpu(), "cuda": OrtDevice.cuda(), "gpu": OrtDevice.cuda()}
        if ort_device_name not in kinds:
            raise InvalidArgument(f"the device type '{ort_device_name}' is neither cpu nor cuda")
        device = OrtDevice(kinds[ort_device_name], OrtDevice.default_memory(), device_id)
        if vendor_id > 0 and vendor_id != device.device_vendor_id():
            raise InvalidArgument(f"Precast has no {ort_device_name} of the vendor {vendor_id:#x}")
        return device

    @staticmethod
    def cpu() -> int:
        return 0

    @staticmethod
    def cuda() -> int:
        return 1

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_type(self) -> int:
        return self._type

    def device_id(self) -> int:
        return self._id

    def device_vendor_id(self) -> int:
        return _NVIDIA if self._type == self.cuda() else 0

    def device_mem_type(self) -> int:
        return self.default_memory()


class _Writer(Protocol):
    def _finish_before(self, stream: int | None) -> None: ...


class OrtValue:
    """A value that can stay on the GPU between runs. Other frameworks take it through DLPack, with no copy."""

    __slots__ = ("_device", "_value", "_writer")

    def __init__(self, value: Value, device: Device | None = None) -> None:
        """Use the static methods."""
        self._value = value
        self._device = device
        self._writer: weakref.ref[_Writer] | None = None  # the binding that has it as an output

    def _make_ready(self, stream: int | None = None) -> Value:
        """For work on a stream, or on the host. A run that was only enqueued may still be writing it."""
        if self._writer and (writer := self._writer()):
            writer._finish_before(stream)
        return self._value

    @staticmethod
    def ortvalue_from_numpy(numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the CPU it shares a contiguous array's memory; on a GPU it is a copy."""
        value = _convert.from_array(np.asarray(numpy_obj))
        device = open_device(device_type, device_id)
        return OrtValue(device.create_tensor(value) if device else value, device)

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: NDArray[Any], onnx_element_type: int) -> OrtValue:
        """Reads an array's bits as another type of the same size."""
        value = _native.from_array(data, onnx_element_type)
        if value is None:
            raise InvalidArgument("the array must be contiguous, with elements of the size of the type")
        return OrtValue(value)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A tensor of zeros. `element_type` is NumPy's or ONNX's number."""
        code = _convert.dtype_code(element_type)
        device = open_device(device_type, device_id)
        if device:
            return OrtValue(device.create_tensor(_native.from_pointer(code, shape, None, HOST)), device)
        return OrtValue(_convert.from_array(np.zeros(shape, str if code == STRING else _convert.numpy_dtype(code))))

    @staticmethod
    def from_dlpack(tensor: Any) -> OrtValue:
        """Shares the memory of a contiguous tensor, or of a DLPack capsule, and waits until it is written."""
        result = OrtValue(_convert.from_dlpack(tensor, _convert.LEGACY_STREAM))
        if device := result._gpu():
            device.wait(None)
        return result

    def _gpu(self) -> Device | None:
        if self._value.device == HOST:
            return None
        return self._device or open_device("cuda", self._value.device)

    def numpy(self) -> Any:
        """An array that shares a host tensor's memory, or a copy of a GPU's. A sequence gives a list."""
        self._make_ready()
        device = self._gpu()
        if not device:
            return _convert.to_python(self._value)
        array = np.empty(self._value.shape, _convert.numpy_dtype(self._value.dtype))
        device.copy(_convert.from_array(array), self._value)
        return array

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrites the elements with as many of the same type."""
        source = data if isinstance(data, OrtValue) else OrtValue(_convert.from_array(np.asarray(data)))
        ours, theirs = self._make_ready(), source._make_ready()
        if ours.dtype == STRING or ours.dtype != theirs.dtype or ours.nbytes != theirs.nbytes:
            raise InvalidArgument(f"cannot overwrite {self!r} with {source!r}")
        if device := self._gpu() or source._gpu():
            device.copy(ours, theirs)
        else:
            self.numpy()[...] = source.numpy().reshape(ours.shape)

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def element_type(self) -> int:
        """ONNX's number for the type."""
        return self._value.dtype

    def data_type(self) -> str:
        """As ONNX writes it: "tensor(float)"."""
        if self._value.kind == TENSOR:
            name = _native.dtype_name(self._value.dtype)
            return f"tensor({_ONNX_NAMES.get(name, name.replace('_', ''))})"
        items = self._value.items()
        return f"seq({OrtValue(items[0]).data_type() if items else ''})" if self.has_value() else "optional()"

    def data_ptr(self) -> int:
        return self._value.pointer

    def tensor_size_in_bytes(self) -> int:
        return self._value.nbytes

    def device_name(self) -> str:
        return "cpu" if self._value.device == HOST else "cuda"

    def is_tensor(self) -> bool:
        return self._value.kind == TENSOR

    def is_tensor_sequence(self) -> bool:
        return self._value.kind == SEQUENCE

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._value.kind != NONE

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The tensor is ready for work on `stream`, unless that is -1."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an OrtValue shares its memory where it is, and makes no copy")
        if stream != -1:
            self._make_ready(stream or _convert.LEGACY_STREAM)
        return self._value.to_dlpack(max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._value.device == HOST else (2, self._value.device)

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, {self.shape()}, {self.device_name()})"


def to_tensor(given: Any, port: Port, stream: Callable[[], int]) -> Value:
    """`stream` gives the one on which a tensor of another framework is to be ready."""
    if isinstance(given, np.ndarray):
        return _convert.from_array(given)
    if isinstance(given, OrtValue):
        return given._make_ready(stream()) if given._writer else given._value
    if hasattr(given, "__dlpack__"):
        return _convert.from_dlpack(given, stream())
    if isinstance(given, np.generic) or not port.dtype:
        return _convert.from_array(np.asarray(given))
    # Python's own numbers and lists have no type, so they take the input's.
    try:
        plain = np.asarray(given, object if port.dtype == STRING else None)
        array = plain.astype(_convert.numpy_dtype(port.dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"a {type(given).__name__} cannot be made a {port.type}: {error}") from None
    if port.dtype != STRING and (plain.dtype.kind in "OSU" or (array.dtype.kind in "iub" and (array != plain).any())):
        raise InvalidArgument(f"the {type(given).__name__} holds values that a {port.type} cannot")
    return _convert.from_array(array)


def to_value(given: Any, port: Port, context: _native.Context, as_map: MapPort | None = None) -> Value:
    """What a caller gives for an input. A tensor of another framework is made ready on the context's stream."""
    try:
        if given is None:
            return _native.from_items(None)
        if as_map:
            given = as_map.to_matrix(given)
        if port.kind == SEQUENCE and isinstance(given, (list, tuple)):
            return _native.from_items([to_tensor(item, port, context.stream) for item in given])
        # ONNX Runtime takes `np.array([step])` for a scalar, and programs rely on it.
        if port.kind == TENSOR and port.shape == [] and isinstance(given, np.ndarray) and given.size == 1:
            given = given.reshape(())
        return to_tensor(given, port, context.stream)
    except InvalidArgument as error:
        raise InvalidArgument(f"input '{port.name}': {error}") from None
