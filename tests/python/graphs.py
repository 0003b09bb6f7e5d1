"""Builds small ONNX graphs, and looks at the plans that Precast makes of them."""

import itertools
import json

import numpy as np
from onnx import helper, numpy_helper


class Graph:
    """`g.Add(x, y)` adds a node and gives its output's name. Arrays, lists and numbers become constants."""

    def __init__(self, seed=0, dtype=np.float32, parent=None):
        self.nodes, self.inputs = [], []
        self.constants = parent.constants if parent else []
        self.numbers = parent.numbers if parent else itertools.count()
        self.random = parent.random if parent else np.random.default_rng(seed)
        self.dtype = parent.dtype if parent else dtype

    def input(self, name, shape, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        name = f"c{next(self.numbers)}"
        self.constants.append(
            numpy_helper.from_array(array.astype(self.dtype) if array.dtype == float else array, name)
        )
        return name

    def weights(self, *shape, fan_in=1):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(fan_in))

    def __getattr__(self, op_type):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{op_type}{next(self.numbers)}"
            names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
            results = [f"{name}:{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name=name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def linear(self, x, inputs, outputs, bias=True):
        y = self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs))
        return self.Add(y, self.weights(outputs, fan_in=16)) if bias else y

    def conv(self, x, inputs, outputs, size, stride=1, pad=None, group=1, **attributes):
        weights = self.weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size)
        pads = [size // 2 if pad is None else pad] * 4
        bias = self.weights(outputs, fan_in=16)
        return self.Conv(x, weights, bias, strides=[stride] * 2, pads=pads, group=group, **attributes)

    def graph(self, outputs, constants=()):
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, f"g{next(self.numbers)}", self.inputs, declared, constants)

    def model(self, *outputs):
        graph = self.graph(outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()

    def feed(self, **sizes):
        """Normal values for the floating inputs; the others are the caller's to add."""
        feed = {}
        for declared in self.inputs:
            tensor = declared.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            if dtype.kind == "f":
                shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
                feed[declared.name] = np.asarray(self.random.standard_normal(shape), dtype)
        return feed


def assert_near(found, expected, tolerance=1e-4):
    """Compares lists of outputs, by the norm of the difference."""
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        assert np.linalg.norm(ours - theirs) <= tolerance * max(np.linalg.norm(theirs), 0.1 * np.sqrt(theirs.size))


def steps_in(segments):
    for segment in segments:
        for step in segment["steps"]:
            yield step
            for block in step["blocks"]:
                yield from steps_in(block["segments"])


def plan_of(session):
    return json.loads(session.explain("json"))["plans"][0]


def steps_of(session):
    """The first plan's steps, nested ones too, without its checks of sizes."""
    return [step for step in steps_in(plan_of(session)["segments"]) if step["kind"] != "require"]


def labels_of(session):
    return [step["label"] for step in steps_of(session)]
