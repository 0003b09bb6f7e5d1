"""Capturing builds and runs for `precast replay`."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from . import _native
from .options import create_options

_lock = threading.Lock()
_active: list[_native.Options] = []


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    omit: str | Iterable[str] | None = None,
    requests: int | None = None,
    limit: int | str | None = None,
) -> Iterator[None]:
    """Records in `folder` every engine that any thread builds, loads or runs inside the block.

    The keywords are the options `capture_omit`, `capture_requests` and `capture_limit`. Where blocks overlap,
    the one that started last records.
    """
    omitted = omit if omit is None or isinstance(omit, str) else list(omit)
    settings = {"capture": folder, "capture_omit": omitted, "capture_requests": requests, "capture_limit": limit}
    options = create_options(settings, (), None)
    with _lock:
        _native.set_capture(options)
        _active.append(options)
    try:
        yield
    finally:
        with _lock:
            was_recording = _active[-1] is options
            _active.remove(options)
            if was_recording:
                _native.set_capture(_active[-1] if _active else None)
