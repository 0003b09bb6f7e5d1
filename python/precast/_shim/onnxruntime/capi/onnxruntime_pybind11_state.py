"""Precast's names, and its exceptions under ONNX Runtime's."""

import precast
from precast import *  # noqa: F403

Fail = RuntimeException = EngineError = precast.Error
EPFail = precast.DeviceFault
InvalidGraph = InvalidProtobuf = NoModel = precast.InvalidModel
NoSuchFile = precast.FileError
NotImplemented = precast.Unsupported
