"""Precast inside ONNX Runtime, as a plugin execution provider."""

import importlib
import threading
from pathlib import Path
from typing import Any

from .options import as_text

NAME = "PrecastExecutionProvider"

_LIBRARY = "libprecast_provider.so"
_lock = threading.Lock()


def library_path() -> str:
    """The file for `onnxruntime.register_execution_provider_library`."""
    package = Path(__file__).parent
    installed, built = package / "lib" / _LIBRARY, package.parents[1] / _LIBRARY
    return str(installed if installed.exists() else built)


def session_options(existing: Any = None, /, **options: Any) -> Any:
    """An `onnxruntime.SessionOptions`, new or `existing`, whose sessions use Precast.

    Keywords are Precast's options, or those of ONNX Runtime's TensorRT and CUDA providers.
    """
    onnxruntime = importlib.import_module("onnxruntime")
    with _lock:
        if not any(device.ep_name == NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(NAME, library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]
    result = onnxruntime.SessionOptions() if existing is None else existing
    texts = {name: as_text(value) for name, value in options.items() if value is not None}
    result.add_provider_for_devices(devices[:1], texts)
    return result
