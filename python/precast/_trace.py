"""The file of ONNX Runtime's `enable_profiling`: Chrome's trace events, with one for each step of each run."""

import json
import os
import threading
import time
import weakref
from datetime import datetime
from typing import Any

from ._native import Context
from .errors import FileError
from .options import CPU_PROVIDER, GPU_PROVIDERS


def _close(file: Any) -> None:
    with file:
        file.write("\n]\n")


class Trace:
    """Events go to the file as they come. It is whole once `end` is called, or the session is gone."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._start = time.time_ns(), time.perf_counter()
        self._path = f"{os.fspath(prefix)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        try:
            self._file = open(self._path, "x", encoding="ascii")
        except OSError as error:
            raise FileError(f"cannot write the profile {self._path}: {error.strerror}") from None
        self._file.write("[")
        self._separator = "\n"
        self._lock = threading.Lock()
        self._finish = weakref.finalize(self, _close, self._file)

    def _now(self) -> float:
        return 1e6 * (time.perf_counter() - self._start)

    def _add(self, category: str, name: str, start: float, microseconds: float, /, **args: Any) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id(), "ts": round(start, 3)}
        event = {"cat": category, "name": name, "ph": "X", **place, "dur": round(microseconds, 3), "args": args}
        with self._lock:
            if not self._file.closed:
                self._file.write(self._separator + json.dumps(event))
                self._separator = ",\n"

    def note_opened(self) -> None:
        self._add("Session", "session_initialization", 0, self._now())

    def run(self, context: Context) -> None:
        """In place of `context.run`. Steps are timed apart from each other, so they are laid end to end."""
        start = clock = self._now()
        profile = json.loads(context.profile())
        for step in profile["steps"]:
            on_gpu = step["place"] == "device" and profile["device"] != "cpu"
            name, spent = step["node"] or step["label"], step["microseconds"]
            operators = "+".join(dict.fromkeys(step["op_types"])) or step["kind"]
            provider = GPU_PROVIDERS[0] if on_gpu else CPU_PROVIDER
            self._add("Node", f"{name}_kernel_time", clock, spent, op_name=operators, provider=provider, **step)
            clock += spent
        self._add("Session", "model_run", start, clock - start)

    def end(self) -> str:
        with self._lock:
            self._finish()
        return self._path
