"""Exceptions: one class for each code of the C API."""

from typing import ClassVar


class Error(RuntimeError):
    """Any failure in Precast. `code` is its `precast_code`."""

    code: ClassVar[int] = 15


class InvalidArgument(Error, ValueError):
    """A wrong option, input, name or shape."""

    code = 1


class InvalidModel(Error):
    """Not a valid ONNX model."""

    code = 2


class Unsupported(Error, NotImplementedError):
    """Valid, but Precast cannot do it."""

    code = 3


class FileError(Error):
    """A file could not be read or written."""

    code = 4


class OutOfMemory(Error):
    """On the host or the device, or past `memory_limit`."""

    code = 5


class NoDevice(Error):
    """No GPU, driver or compiler where one is needed."""

    code = 6


class DeviceFault(Error):
    """The GPU failed; every later call on it says so."""

    code = 7


class CacheMiss(Error):
    """The model is not in a frozen cache."""

    code = 8


class Damaged(Error):
    """A file of Precast's own is cut short or altered."""

    code = 9


class OutOfRange(Error):
    """An index in a request, or a shape under `out_of_range=refuse`."""

    code = 10


class BufferTooSmall(Error):
    """An output does not fit the memory that it is bound to."""

    code = 11


class LimitExceeded(Error):
    """Past one of the stated limits."""

    code = 12


class Cancelled(Error):
    """A build or a run was cancelled."""

    code = 13


class CallbackError(Error):
    """A hook or a custom operator failed. `__cause__` is what it raised."""

    code = 14


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def _from_status(code: int, message: str, cause: BaseException | None) -> BaseException:
    """What the extension raises. A KeyboardInterrupt or SystemExit from a callback stays itself."""
    if cause is not None and not isinstance(cause, Exception):
        return cause
    error = _BY_CODE.get(code, Error)(message)
    if cause is not None:
        error.__cause__ = cause
    return error
