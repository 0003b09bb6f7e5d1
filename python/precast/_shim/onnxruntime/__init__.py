"""Precast under ONNX Runtime's name. `precast.compat` puts this package on the path."""

import os
import sys

from precast import *  # noqa: F403

from . import capi as capi

# Programs test the version for features. This is the release whose interface Precast follows.
__version__ = "1.23.0"

# ONNX Runtime's tools in pure Python, such as `onnxruntime.quantization`, come from the real package if it is there.
_folders = sys.modules[__name__].__path__
_folders.extend(
    folder
    for folder in (os.path.join(entry, "onnxruntime") for entry in sys.path)
    if folder not in _folders and os.path.isfile(os.path.join(folder, "__init__.py"))
)
