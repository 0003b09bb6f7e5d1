"""Precast under ONNX Runtime's name. `precast.compat` puts this package on the path."""

import os
import sys
from typing import NoReturn

import precast.options
from precast import *  # noqa: F403

from . import capi as capi
from .capi.onnxruntime_pybind11_state import SessionIOBinding as SessionIOBinding

# Programs test the version for features. This is the release whose interface Precast follows.
__version__ = "1.23.0"

precast.options._ignores_unknown_keywords = True

# ONNX Runtime's tools in pure Python, such as `onnxruntime.quantization`, come from the real package if it is there.
_folders = sys.modules[__name__].__path__
_folders.extend(
    folder
    for folder in (os.path.join(entry, "onnxruntime") for entry in sys.path)
    if folder not in _folders and os.path.isfile(os.path.join(folder, "__init__.py"))
)


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Precast {precast.__version__}, in place of ONNX Runtime {__version__}"


def enable_telemetry_events() -> None:
    """Changes nothing: Precast has no telemetry."""


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"onnxruntime has no '{name}' here: precast.compat has put Precast in its place")
