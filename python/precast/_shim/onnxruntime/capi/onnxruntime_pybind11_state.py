"""Precast's names, and its exceptions under ONNX Runtime's."""

import importlib.machinery
import importlib.util
import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

import precast
from precast import *  # noqa: F403

Session = precast.InferenceSession
SessionIOBinding = precast.IOBinding

Fail = RuntimeException = EngineError = ModelLoaded = precast.Error
EPFail = precast.DeviceFault
InvalidGraph = InvalidProtobuf = NoModel = precast.InvalidModel
NoSuchFile = precast.FileError
NotImplemented = precast.Unsupported


@cache
def _real_module() -> ModuleType | None:
    folders = [os.path.join(folder, "capi") for folder in sys.modules["onnxruntime"].__path__[1:]]
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def __getattr__(name: str) -> Any:
    """ONNX Runtime's weight quantisers pack arrays with functions of its extension, which run no model."""
    real = _real_module() if name.startswith("quantize_") else None
    if real is None:
        raise AttributeError(f"onnxruntime has no '{name}' here: precast.compat has put Precast in its place")
    return getattr(real, name)
