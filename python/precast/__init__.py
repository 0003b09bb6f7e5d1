"""Precast runs ONNX models on NVIDIA GPUs and on CPUs. `import precast as ort` serves programs that were
written for ONNX Runtime."""

from . import _native
from ._capture import capture
from ._quantize import quantize
from .adapter import LoraAdapter
from .binding import IOBinding
from .custom import CustomOp, TensorType
from .errors import (
    BufferTooSmall,
    CacheMiss,
    CallbackError,
    Cancelled,
    Damaged,
    DeviceFault,
    Error,
    FileError,
    InvalidArgument,
    InvalidModel,
    LimitExceeded,
    NoDevice,
    OutOfMemory,
    OutOfRange,
    Unsupported,
)
from .generate import Generator
from .log import set_default_logger_severity, set_default_logger_verbosity, set_log_callback
from .options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_seed,
)
from .session import InferenceSession, ModelMetadata, NodeArg, build
from .values import OrtDevice, OrtValue

__version__: str = _native.version

__all__ = [
    "BufferTooSmall",
    "CacheMiss",
    "CallbackError",
    "Cancelled",
    "CustomOp",
    "Damaged",
    "DeviceFault",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "LimitExceeded",
    "LoraAdapter",
    "ModelMetadata",
    "NoDevice",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "OutOfMemory",
    "OutOfRange",
    "RunOptions",
    "SessionOptions",
    "TensorType",
    "Unsupported",
    "build",
    "capture",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "quantize",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_log_callback",
    "set_seed",
]
