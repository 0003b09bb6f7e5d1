"""The library's log, which goes to standard error unless it is given a callback."""

import atexit
from collections.abc import Callable

from . import _native
from .errors import InvalidArgument
from .options import LOG_LEVELS


def set_default_logger_severity(severity: int) -> None:
    """The least level that is logged: 0 verbose, 1 info, 2 warning (at first), 3 error, 4 nothing."""
    if not 0 <= severity < len(LOG_LEVELS):
        raise InvalidArgument(f"the severity {severity} is not from 0 to {len(LOG_LEVELS) - 1}")
    _native.set_log_level(severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """Changes nothing: Precast has one verbose level."""


def set_log_callback(callback: Callable[[int, str], object] | None) -> None:
    """Sends each message to `callback(severity, message)`, from any thread. None restores standard error."""
    _native.set_log(callback)


# The library may log after the interpreter has gone.
atexit.register(_native.set_log, None)
