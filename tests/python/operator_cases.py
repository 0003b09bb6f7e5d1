"""One-node models with dynamic axes, compared with ONNX Runtime at several sizes."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import open_session

# Each name is one axis. The last request is empty, for the cases that allow it.
SIZES = [
    {"N": 2, "C": 3, "H": 7, "W": 9, "S": 4, "P": 3},
    {"N": 1, "C": 1, "H": 12, "W": 5, "S": 1, "P": 6},
    {"N": 3, "C": 2, "H": 6, "W": 6, "S": 5, "P": 0},
]
EMPTY = SIZES[0] | {"N": 0}


def resolve(size, sizes):
    """A size is a number, an axis name, or a sum of names such as "S+P"."""
    return sum(sizes[name] for name in size.split("+")) if isinstance(size, str) else size


@dataclass
class Input:
    shape: tuple
    dtype: type
    draw: object  # (generator, shape, sizes) -> array

    def make(self, generator, sizes):
        shape = [resolve(size, sizes) for size in self.shape]
        return np.asarray(self.draw(generator, shape, sizes)).astype(self.dtype)


def floats(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return Input(shape, dtype, lambda generator, shape, sizes: generator.uniform(low, high, shape))


def ints(*shape, low=0, high, dtype=np.int64):
    def draw(generator, shape, sizes):
        return generator.integers(low, max(resolve(high, sizes), low + 1), shape, dtype=dtype)

    return Input(shape, dtype, draw)


def bools(*shape):
    return Input(shape, np.bool_, lambda generator, shape, sizes: generator.random(shape) < 0.6)


def given(value, *shape, dtype=np.int64):
    """An input that a function works out from the axis sizes."""
    return Input(shape, dtype, lambda generator, shape, sizes: np.broadcast_to(value(**sizes), shape))


def constant(spec):
    return spec.make(np.random.default_rng(1), {})


def weights(*shape, **options):
    return constant(floats(*shape, **options))


def case(op, *inputs, outputs=1, opset=21, domain="", empty=False, tolerance=2e-5, **attributes):
    """An input is an Input, None where it is omitted, or anything else for a constant."""
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    fed = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, Input)}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), value.shape)
        for name, value in fed.items()
    ]
    constants = [
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in zip(names, inputs, strict=True)
        if name and name not in fed
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    model = helper.make_model(helper.make_graph([node], op, ports, results, constants), opset_imports=opsets)
    model.ir_version = 10
    generator = np.random.default_rng(0)
    requests = [
        {name: value.make(generator, sizes) for name, value in fed.items()} for sizes in SIZES + [EMPTY] * empty
    ]
    return pytest.param(model, requests, tolerance, id=op)


def onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def check(device, model, requests, tolerance, reference=onnx_runtime):
    ours, theirs = open_session(model, device), reference(model)
    for request in requests:
        for actual, expected in zip(ours.run(None, request), theirs.run(None, request), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
