"""Depthwise, grouped, narrow and transposed convolutions, and what is fused around them."""

import numpy as np
import pytest
from graphs import Graph, assert_near, labels_of, steps_of
from support import open_session, reference


def conv(g, x, inputs, outputs, kernel, group=1, **attributes):
    """Of any rank; by default the result has the input's size."""
    weights = g.weights(outputs, inputs // group, *kernel, fan_in=inputs // group * np.prod(kernel))
    attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
    return g.Conv(x, weights, g.weights(outputs, fan_in=16), group=group, **attributes)


def image(g, channels, *sizes):
    """An input that lies in memory as a convolution's result does."""
    rank = len(sizes)
    return g.Transpose(g.input("x", ["n", *sizes, channels]), perm=[0, rank + 1, *range(1, rank + 1)])


def check(g, y, accelerator, *sizes, precision="tf32", tolerance=2e-3, **options):
    """`y` is stored with its channels last."""
    rank = len(g.inputs[0].type.tensor_type.shape.dim)
    model = g.model(g.Transpose(y, perm=[0, *range(2, rank), 1]))
    session = open_session(model, accelerator, precision=precision, **options)
    for each in sizes or [{}]:
        feed = g.feed(n=2, **each)
        assert_near(session.run(None, feed), reference(model, feed), tolerance)
    return session


@pytest.mark.parametrize(
    ("sizes", "scales", "kernel", "pads"),
    [
        ((5, 7), (2, 2), (3, 3), (1, 1, 1, 1)),
        (("a", "b"), (2, 2), (3, 3), (1, 1, 1, 1)),
        ((9,), (3,), (5,), (2, 0)),
        ((3, 4, 3), (1, 2, 2), (3, 3, 3), (1, 0, 2, 1, 1, 1)),
    ],
)
def test_an_upsampling_is_folded_into_the_weights(accelerator, sizes, scales, kernel, pads):
    g = Graph()
    large = g.Resize(
        image(g, 8, *sizes),
        "",
        np.array([1, 1, *scales], np.float32),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    y = g.Relu(conv(g, large, 8, 16, kernel, pads=pads))
    session = check(g, y, accelerator, {"a": 5, "b": 3}, {"a": 1, "b": 1})
    assert labels_of(session) == ["conv"]


@pytest.mark.parametrize(("outputs", "sizes"), [(3, (3, 67)), (16, (2, 3, 35)), (32, ("a", "b"))])
def test_a_narrow_convolution_makes_several_pixels_a_row(accelerator, outputs, sizes):
    g = Graph()
    x = image(g, outputs if outputs > 3 else 8, *sizes)
    y = conv(g, x, max(outputs, 8), outputs, (3,) * len(sizes))
    check(g, g.Add(y, x) if outputs > 3 else y, accelerator, {"a": 4, "b": 21}, {"a": 1, "b": 1})


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (24, 72)])
def test_a_pointwise_convolution_of_few_channels_packs_pixels(accelerator, inputs, outputs):
    g = Graph()
    x = image(g, inputs, 20, 28)
    y = g.Relu(conv(g, x, inputs, outputs, (1, 1)))
    check(g, g.Add(y, x) if inputs == outputs else y, accelerator)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(128, 128, 32), (24, 48, 3), (12, 12, 2)])
def test_small_groups_are_joined(accelerator, inputs, outputs, groups):
    g = Graph()
    check(g, conv(g, image(g, inputs, 5, 6), inputs, outputs, (3, 3), groups, strides=[2, 1]), accelerator)


@pytest.mark.parametrize(
    ("sizes", "kernel", "strides", "pads"),
    [
        ((5, 6), (2, 2), (2, 2), (0, 0, 0, 0)),
        (("a", "b"), (4, 4), (2, 2), (1, 1, 1, 1)),
        ((11,), (16,), (8,), (4, 4)),
        ((2, 3, 4), (2, 2, 2), (2, 2, 2), (0,) * 6),
    ],
)
def test_a_transposed_convolution_stores_its_own_pixels(accelerator, sizes, kernel, strides, pads):
    g = Graph()
    weights = g.weights(16, 8, *kernel, fan_in=16)
    y = g.Relu(g.ConvTranspose(image(g, 16, *sizes), weights, g.weights(8), strides=strides, pads=pads))
    session = check(g, y, accelerator, {"a": 5, "b": 3}, {"a": 1, "b": 1})
    assert len(steps_of(session)) == 1


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_is_the_store_of_its_convolution(accelerator, mode):
    g = Graph()
    y = g.DepthToSpace(conv(g, image(g, 8, 5, 6), 8, 96, (3, 3)), blocksize=2, mode=mode)
    assert labels_of(check(g, g.Relu(y), accelerator)) == ["conv"]


def test_the_pieces_of_a_concat_are_stored_by_their_makers(accelerator):
    g = Graph()
    x = image(g, 8, 5, 6)
    first = g.Relu(conv(g, x, 8, 48, (3, 3)))
    second = g.Relu(conv(g, first, 48, 40, (1, 1)))
    pooled = g.MaxPool(second, kernel_shape=[5, 5], pads=[2] * 4)
    session = check(g, conv(g, g.Concat(first, second, x, pooled, axis=1), 136, 40, (3, 3)), accelerator)
    assert labels_of(session).count("conv") == 3
    assert session.explain().split("Plan 2")[0].count("Concat") == 4  # three makers, and the map that copies `x`


@pytest.mark.parametrize(
    ("patch", "channels", "sizes", "kernel", "attributes"),
    [
        ("7x7x1", 40, (14, 9), (7, 7), {}),
        ("4x7x2", 6, ("a", "b"), (7, 7), {}),
        ("2x4x4", 72, (11, 18), (3, 3), {"strides": [2, 2]}),
        ("2x2x8", 16, (9, 7), (3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
        ("1x8x2", 10, (45,), (31,), {}),
        ("1x7x2", 4, (8, 15), (13, 13), {}),
        ("4x4x2", 8, (3, 5, 6), (3, 3, 3), {}),
        ("1x1x1", 3, (5, 6), (5, 3), {"multiplier": 2}),
    ],
)
def test_depthwise_patches(gpu, patch, channels, sizes, kernel, attributes):
    g, attributes = Graph(), dict(attributes)
    x, outputs = image(g, channels, *sizes), channels * attributes.pop("multiplier", 1)
    y = conv(g, g.Neg(x), channels, outputs, kernel, channels, **attributes)
    tactic = f"gemm.depthwise.{patch}"
    y = g.MaxPool(y, kernel_shape=[2] * len(sizes), pads=[1] * 2 * len(sizes))  # so that `y` is stored in 16 bits
    session = check(g, y, gpu, {"a": 9, "b": 16}, {"a": 1, "b": 2}, precision="fp16", prefer_tactics=tactic)
    assert tactic in session.explain()
