"""The inner modules of ONNX Runtime that programs import from. One module serves for all."""

import sys

from . import onnxruntime_pybind11_state

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state
sys.modules[f"{__name__}._pybind_state"] = _pybind_state
sys.modules[f"{__name__}.onnxruntime_inference_collection"] = onnxruntime_inference_collection
