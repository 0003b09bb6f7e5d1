"""A network as Paddle2ONNX spells it reaches the same fused steps as it does from PyTorch."""

import numpy as np
import pytest
from graphs import Graph, assert_near, steps_of
from onnx import TensorProto, helper
from support import open_session, reference

WIDTH, HEADS, HEAD = 64, 4, 16


class Torch(Graph):
    opset = 20

    def conv_norm(self, x, inputs, outputs, size, group=1):
        """The exporter folds the batch norm into the weights."""
        return self.conv(x, inputs, outputs, size, group=group)

    def biased_conv(self, x, inputs, outputs):
        return self.conv(x, inputs, outputs, 1)

    def hard_swish(self, x):
        return self.HardSwish(x)

    def gelu(self, x):
        return self.Gelu(x)

    def layer_norm(self, x):
        return self.LayerNormalization(x, self.random.uniform(0.8, 1.2, WIDTH), self.weights(WIDTH, fan_in=100))

    def tokens(self, x):
        flat = self.Reshape(x, self.Concat(self.Shape(x, end=2), [-1], axis=0))
        return self.Transpose(flat, perm=[0, 2, 1])

    def attend(self, x):
        packed = self.Transpose(self.Reshape(x, [0, -1, 3, HEADS, HEAD]), perm=[2, 0, 3, 1, 4])
        q, k, v = (self.Gather(packed, part) for part in range(3))
        scores = self.MatMul(self.Mul(q, HEAD**-0.25), self.Mul(self.Transpose(k, perm=[0, 1, 3, 2]), HEAD**-0.25))
        return self.MatMul(self.Softmax(scores), v)


class Paddle(Graph):
    opset = 11

    def unbiased_conv(self, x, inputs, outputs, size, group=1):
        weights = self.weights(outputs, inputs // group, size, size, fan_in=inputs // group * size * size)
        return self.Conv(x, weights, pads=[size // 2] * 4, group=group)

    def conv_norm(self, x, inputs, outputs, size, group=1):
        scale, variance = self.random.uniform(0.5, 1.5, (2, outputs))
        bias, mean = self.random.uniform(-0.2, 0.2, (2, outputs))
        return self.BatchNormalization(self.unbiased_conv(x, inputs, outputs, size, group), scale, bias, mean, variance)

    def biased_conv(self, x, inputs, outputs):
        bias = self.Reshape(self.weights(outputs, fan_in=16), [1, outputs, 1, 1])
        return self.Identity(self.Add(self.unbiased_conv(x, inputs, outputs, 1), bias))

    def hard_swish(self, x):
        return self.Div(self.Mul(x, self.Clip(self.Add(x, 3.0), 0.0, 6.0)), 6.0)

    def gelu(self, x):
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, np.sqrt(2))), 1.0)), 0.5)

    def layer_norm(self, x):
        x = self.Identity(x)
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), 1e-5))
        scaled = self.Mul(self.Div(centred, deviation), self.random.uniform(0.8, 1.2, WIDTH))
        return self.Add(scaled, self.weights(WIDTH, fan_in=100))

    def tokens(self, x):
        """Shapes pass through int32."""
        first = self.Slice(self.Cast(self.Shape(x), to=TensorProto.INT32), [0], [2], [0], [1])
        flat = self.Reshape(x, self.Concat(self.Cast(first, to=TensorProto.INT64), [-1], axis=0))
        return self.Transpose(flat, perm=[0, 2, 1])

    def attend(self, x):
        """A scale comes with a bias of 0, and a dropout leaves an Identity."""
        packed = self.Transpose(self.Reshape(x, [0, -1, 3, HEADS, HEAD]), perm=[2, 0, 3, 1, 4])
        q, k, v = (self.Squeeze(self.Slice(packed, [part], [part + 1], [0], [1]), axes=[0]) for part in range(3))
        scores = self.MatMul(self.Add(self.Mul(q, [HEAD**-0.5]), 0.0), self.Transpose(k, perm=[0, 1, 3, 2]))
        return self.MatMul(self.Identity(self.Softmax(scores, axis=3)), v)


def recogniser(g):
    """A block of MobileNetV3 and a layer of a transformer, as in PaddleOCR."""
    x = g.hard_swish(g.conv_norm(g.input("x", ["batch", 8, "height", "width"]), 8, WIDTH, 3))
    y = g.hard_swish(g.conv_norm(x, WIDTH, WIDTH, 3, group=WIDTH))
    gate = g.biased_conv(g.Relu(g.biased_conv(g.GlobalAveragePool(y), WIDTH, 16)), 16, WIDTH)
    x = g.tokens(g.Add(x, g.conv_norm(g.Mul(y, g.HardSigmoid(gate)), WIDTH, WIDTH, 1)))
    context = g.Transpose(g.attend(g.linear(g.layer_norm(x), WIDTH, 3 * WIDTH)), perm=[0, 2, 1, 3])
    x = g.Add(x, g.linear(g.Reshape(context, [0, -1, WIDTH]), WIDTH, WIDTH))
    x = g.Add(x, g.linear(g.gelu(g.linear(g.layer_norm(x), WIDTH, 128)), 128, WIDTH))
    graph = g.graph([x], g.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)], ir_version=9)


def forms_of(session):
    return [(step["kind"], step["label"], [t["type"] for t in step["writes"]]) for step in steps_of(session)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 3e-3)])
def test_paddle_reaches_the_steps_that_pytorch_does(device, precision, tolerance):
    g = Paddle()
    model = recogniser(g)
    session = open_session(model, device, precision=precision)
    feed = g.feed(batch=2, height=3, width=7)
    assert_near(session.run(None, feed), reference(model, feed), tolerance)
    forms = forms_of(session)
    assert forms == forms_of(open_session(recogniser(Torch()), device, precision=precision))
    # Beside the products there are only the image's layout, the pooling, the gating and the two norms.
    kinds = [kind for kind, *_ in forms]
    assert (kinds.count("attention"), kinds.count("conv") + kinds.count("matmul"), kinds.count("map")) == (1, 9, 5)
