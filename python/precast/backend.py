"""ONNX's backend API: `precast.backend.prepare(model).run(inputs)`. It needs the `onnx` package."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import precast


class PrecastRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: precast.InferenceSession) -> None:
        self.session = session
        self._input_names = [port.name for port in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in order, or one array alone. The outputs index by position and by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            if len(values) != len(self._input_names):
                raise ValueError(f"the model has {len(self._input_names)} inputs, but {len(values)} were given")
            inputs = dict(zip(self._input_names, values, strict=True))
        return self._outputs(*self.session.run(None, dict(inputs)))


class PrecastBackend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:N". Further keyword arguments are Precast's options."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.upper().partition(":")[0]
        return kind == "CPU" or (kind == "CUDA" and precast.get_device() == "GPU")

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | bytes | str | os.PathLike[str], device: str = "CPU", **kwargs: Any
    ) -> PrecastRep:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return PrecastRep(precast.InferenceSession(source, device=device.lower(), **kwargs))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on an array for each input that it names, at `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = PrecastBackend.is_compatible
prepare = PrecastBackend.prepare
run = run_model = PrecastBackend.run_model
run_node = PrecastBackend.run_node
supports_device = PrecastBackend.supports_device
