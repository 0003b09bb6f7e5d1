"""An upsampling is folded into its convolution only where no output can tell an infinity from a NaN."""

import numpy as np
import pytest
from graphs import Graph, assert_near, steps_of
from support import open_session

WIDTH = 8


class Decoder(Graph):
    """Doubles an image of any rank, and has the layers that may follow."""

    def __init__(self, sizes=("a", "b"), dtype=np.float32):
        super().__init__(dtype=dtype)
        self.rank = len(sizes)
        self.pixels = list(range(2, self.rank + 2))
        self.large = self.doubled(self.input("x", ["n", WIDTH, *sizes]))
        self.filter = self.weights(WIDTH, WIDTH, *[3] * self.rank, fan_in=WIDTH * 3**self.rank)
        self.y = self.Conv(self.large, self.filter, pads=[1] * 2 * self.rank)

    def doubled(self, x):
        scales = np.float32([1, 1] + [2] * self.rank)
        return self.Resize(x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def window(self, x, size=3, inputs=WIDTH, group=1):
        weights = self.weights(WIDTH, inputs // group, *[size] * self.rank, fan_in=inputs * size**self.rank)
        return self.Conv(x, weights, self.weights(WIDTH), pads=[size // 2] * 2 * self.rank, group=group)

    def each_channel(self, width=WIDTH):
        return self.weights(width, *[1] * self.rank)

    def instance_norm(self, x):
        return self.InstanceNormalization(x, self.weights(WIDTH), self.weights(WIDTH))

    def group_norm(self, x, width=WIDTH):
        """As PyTorch exports it."""
        rows = self.InstanceNormalization(self.Reshape(x, [0, 4, -1]), np.ones(4), np.zeros(4))
        return self.Add(self.Mul(self.Reshape(rows, self.Shape(x)), self.each_channel(width)), self.each_channel(width))

    def moments(self, x, axes):
        mean = self.ReduceMean(x, axes)
        return mean, self.Sqrt(self.Add(self.ReduceMean(self.Pow(self.Sub(x, mean), 2.0), axes), 1e-5))

    def spelled_norm(self, x, axes):
        mean, deviation = self.moments(x, axes)
        return self.Div(self.Sub(x, mean), deviation)

    def scaled_and_shifted(self, x):
        """As TensorFlow spells a norm."""
        mean, deviation = self.moments(x, self.pixels)
        factor = self.Mul(self.Reciprocal(deviation), self.each_channel())
        return self.Add(self.Mul(x, factor), self.Sub(self.each_channel(), self.Mul(mean, factor)))

    def rms_norm(self, x, axes):
        return self.Mul(x, self.Reciprocal(self.Sqrt(self.Add(self.ReduceMean(self.Mul(x, x), axes), 1e-5))))

    def branch(self, x, width=WIDTH):
        for inputs in width, WIDTH:
            x = self.group_norm(x, inputs)
            x = self.window(self.Mul(x, self.Sigmoid(x)), inputs=inputs)
        return x

    def joined(self, first):
        skip = self.Tanh(self.doubled(self.input("skip", ["n", WIDTH, "a", "b"])))
        return self.Concat(*([self.y, skip] if first else [skip, self.y]), axis=1)

    def after_concat(self, first):
        x = self.joined(first)
        return self.Add(self.branch(x, 2 * WIDTH), self.window(x, 1, 2 * WIDTH))

    def backwards(self, x, axis):
        return self.Slice(x, [-1], [-(2**62)], [axis], [-1])

    def in_a_branch(self, x):
        then, otherwise = Graph(parent=self), Graph(parent=self)
        return self.If(
            self.Greater(self.Size("x"), 16),
            then_branch=then.graph([then.Tanh(x)]),
            else_branch=otherwise.graph([otherwise.Neg(x)]),
        )

    def again(self):
        """The same convolution, in a spelling that is seen through only late."""
        large = self.Transpose(self.Transpose(self.large, perm=[0, 1, 3, 2]), perm=[0, 1, 3, 2])
        return self.Conv(large, self.filter, pads=[1] * 4)


HIDING = {
    "instance norm": lambda g: g.instance_norm(g.y),
    "group norm": lambda g: g.group_norm(g.y),
    "spelled-out norm of channels": lambda g: g.spelled_norm(g.y, [1]),
    "spelled-out norm of images": lambda g: g.spelled_norm(g.y, [1, *g.pixels]),
    "norm as a scale and a shift": lambda g: g.scaled_and_shifted(g.y),
    "RMS norm of channels": lambda g: g.rms_norm(g.y, [1]),
    "unit length": lambda g: g.Div(g.y, g.Max(g.ReduceL2(g.y, [1]), 1e-12)),
    "shortcut": lambda g: g.Add(g.y, g.branch(g.y)),
    "shortcut round a Relu": lambda g: g.Add(g.y, g.window(g.Relu(g.instance_norm(g.y)))),
    "shortcut round a LeakyRelu": lambda g: g.Add(g.y, g.window(g.LeakyRelu(g.spelled_norm(g.y, [1])))),
    "projected shortcut": lambda g: g.Add(g.window(g.y, 1), g.branch(g.y)),
    "first of a Concat": lambda g: g.after_concat(True),
    "last of a Concat": lambda g: g.after_concat(False),
}

TELLING = {
    "output": lambda g: g.y,
    "Tanh": lambda g: g.Tanh(g.y),
    "Relu": lambda g: g.Relu(g.y),
    "Tanh before the norm": lambda g: g.instance_norm(g.Tanh(g.y)),
    "Clip before the norm": lambda g: g.group_norm(g.Clip(g.y, -1.0, 1.0)),
    "shortcut that escapes": lambda g: [g.Add(g.y, g.branch(g.y)), g.Tanh(g.y)],
    "shortcut beside the branch": lambda g: g.Concat(g.y, g.branch(g.y), axis=1),
    "shortcut to another image": lambda g: g.Add(g.backwards(g.y, 0), g.branch(g.y)),
    "shortcut to another pixel": lambda g: g.Add(g.backwards(g.y, 2), g.spelled_norm(g.y, [1])),
    "shortcut through a window": lambda g: g.Add(
        g.MaxPool(g.y, kernel_shape=[3, 3], pads=[1] * 4), g.rms_norm(g.y, [1])
    ),
    "shortcut through a convolution": lambda g: g.Add(
        g.Conv(g.y, np.ones((WIDTH, 1, 3, 3)), pads=[1] * 4, group=WIDTH), g.rms_norm(g.y, [1])
    ),
    "branch that drops its NaNs": lambda g: g.Add(g.y, g.Where(g.IsNaN(z := g.branch(g.y)), 0.0, z)),
    "branch of the other channels": lambda g: g.Add(
        g.y, g.window(g.Slice(g.group_norm(g.joined(True), 2 * WIDTH), [WIDTH], [2 * WIDTH], [1]))
    ),
    "branch in groups": lambda g: g.Add(g.y, g.window(g.group_norm(g.joined(True), 2 * WIDTH), 3, 2 * WIDTH, 2)),
    "RMS norm of pixels": lambda g: g.rms_norm(g.y, g.pixels),
    "RMS norm of a Concat": lambda g: g.rms_norm(g.joined(True), [1]),
    "mean alone": lambda g: g.Sub(g.y, g.ReduceMean(g.y, g.pixels)),
    "mean as an output": lambda g: [g.spelled_norm(g.y, g.pixels), g.ReduceMean(g.y, g.pixels)],
    "mean of the wrong sign": lambda g: g.Sub(g.y, g.Mul(g.ReduceMean(g.y, [2]), -1.0)),
    "statistics of another image": lambda g: g.Div(g.y, g.backwards(g.moments(g.y, g.pixels)[1], 0)),
    "statistics of a part": lambda g: g.Div(g.y, g.moments(g.Slice(g.y, [0], [2], [2]), g.pixels)[1]),
    "reader in a block": lambda g: [g.instance_norm(g.y), g.in_a_branch(g.y)],
    "same convolution without a norm": lambda g: [g.instance_norm(g.y), g.again()],
}


def is_folded(session):
    return any(step["label"] == "conv" and "Resize" in str(step["nodes"]) for step in steps_of(session))


def run_both(g, tail, device, tolerance=1e-4, **options):
    """Compares with the unfused plan, where the first of two images has an infinity of each sign."""
    outputs = tail(g)
    model = g.model(*(outputs if isinstance(outputs, list) else [outputs]))
    feed = g.feed(n=2, a=9, b=6)
    feed["x"][(0, 1, 3, *[0] * (g.rank - 1))] = np.inf
    feed["x"][(0, 6, *[-1] * g.rank)] = -np.inf
    session = open_session(model, device, **options)
    unfused = open_session(model, "cpu", disable_passes="*").run(None, feed)
    assert not all(np.isfinite(y).all() for y in unfused) and all(np.isfinite(y).any() for y in unfused)
    for found, expected in zip(session.run(None, feed), unfused, strict=True):
        for kind in np.isnan, np.isposinf, np.isneginf:
            np.testing.assert_array_equal(kind(found), kind(expected))
        finite = np.isfinite(expected)
        assert_near([found[finite]], [expected[finite]], tolerance)
    return session


@pytest.mark.parametrize("tail", HIDING)
def test_it_is_folded_where_a_norm_hides_the_difference(tail):
    assert is_folded(run_both(Decoder(), HIDING[tail], "mirror"))


@pytest.mark.parametrize("tail", TELLING)
def test_it_is_not_folded_where_an_output_could_tell(tail):
    assert not is_folded(run_both(Decoder(), TELLING[tail], "mirror"))


@pytest.mark.parametrize(("sizes", "dtype"), [(("a",), np.float32), ((5, 4), np.float16), ((4, "b", 3), np.float32)])
def test_a_residual_block_hides_it_in_any_rank_and_type(accelerator, sizes, dtype):
    assert is_folded(run_both(Decoder(sizes, dtype), HIDING["shortcut"], accelerator, 5e-3))


def test_it_is_not_folded_where_the_result_is_visible():
    g = Decoder()
    assert not is_folded(run_both(g, HIDING["group norm"], "mirror", visible=g.y))
