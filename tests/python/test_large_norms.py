"""Norms and reductions over large extents, in both layouts and in each spelling."""

import fnmatch

import numpy as np
import pytest
from graphs import Graph, assert_near, labels_of
from support import open_session, reference
from test_rms_norms import is_folded


def group_norm(g, x, channels, groups, spelling, rank=2):
    """As torch.onnx exports it, or in small operators."""
    grouped = g.Reshape(x, [0, groups, -1])
    if spelling == "instance":
        y = g.InstanceNormalization(grouped, np.ones(groups), np.zeros(groups))
    else:
        centred = g.Sub(grouped, g.ReduceMean(grouped, [2]))
        y = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [2]), 1e-5)))
    shape = (channels, *[1] * rank)
    return g.Add(g.Mul(g.Reshape(y, g.Shape(x)), g.weights(*shape)), g.weights(*shape))


def channels_last(g, shape):
    """An input that lies in memory as a convolution's result does."""
    rank = len(shape)
    return g.Transpose(g.input("x", [shape[0], *shape[2:], shape[1]]), perm=[0, rank - 1, *range(1, rank - 1)])


def normed_image(shape, groups, spelling="instance", dtype=np.float32):
    g = Graph(dtype=dtype)
    y = group_norm(g, channels_last(g, shape), shape[1], groups, spelling, len(shape) - 2)
    return g, g.model(g.Transpose(g.Mul(y, g.Sigmoid(y)), perm=[0, *range(2, len(shape)), 1]))


@pytest.mark.parametrize("spelling", ["instance", "small"])
@pytest.mark.parametrize("side", [12, 80, "side"])
def test_a_group_norm_between_convolutions_keeps_their_layout(spelling, side):
    g = Graph()
    y = group_norm(g, g.conv(g.input("x", ["n", 8, side, side]), 8, 24, 3), 24, 4, spelling)
    model, feed = g.model(g.conv(g.Relu(y), 24, 8, 3)), g.feed(n=2, side=9)
    session = open_session(model, "mirror")
    assert labels_of(session) == ["move", "conv", "statistics", "elementwise", "conv"]
    assert_near(session.run(None, feed), reference(model, feed))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_group_norm_under_a_window_stays_channels_last(groups):
    g = Graph()
    y = group_norm(g, g.conv(g.input("x", ["n", 8, 40, 36]), 8, 24, 3), 24, groups, "instance")
    y = g.Sub(g.AveragePool(y, kernel_shape=[3, 3], pads=[1] * 4), y)
    model, feed = g.model(g.conv(y, 24, 8, 3)), g.feed(n=2)
    session = open_session(model, "mirror")
    assert f", {groups}, {24 * 40 * 36 // groups}]" not in session.explain()
    assert_near(session.run(None, feed), reference(model, feed))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("shape", "groups", "spelling", "tactics"),
    [
        (("n", 40, 32, 32), 4, "instance", ["map.split", "map.points.x4"]),
        (("n", 16, "a", "b"), 4, "small", ["map.split", "map.points.x4"]),
        (("n", 8, 9, 11, 13), 8, "instance", ["map.split"]),
        (("n", 40, 9, 7), 4, "instance", ["map.rows.*.norm"]),
        (("n", 24, "a", "b"), 3, "small", ["map.rows.*.norm"]),
        (("n", 60, 37, 45), 6, "instance", ["map.cluster.*.norm"]),
        (("n", 40, 16, 16), 2, "small", ["map.cluster.*.norm"]),
        (("n", 16, "a", "b"), 4, "small", ["map.cluster.*.norm"]),
        (("n", 12, 9, 11, 13), 12, "instance", ["map.cluster.*.norm"]),
    ],
)
def test_kernels_for_channels_last_norms(shape, groups, spelling, tactics):
    g, model = normed_image(shape, groups, spelling)
    session = open_session(model, "cuda", prefer_tactics=",".join(tactics))
    assert all(fnmatch.filter(session.explain().split(), tactic) for tactic in tactics), session.explain()
    for sizes in ({"n": 2, "a": 37, "b": 19}, {"n": 1, "a": 1, "b": 3}, {"n": 0, "a": 2, "b": 2}):
        feed = g.feed(**sizes)
        found = session.run(None, feed)
        if sizes["n"]:
            assert_near(found, reference(model, feed), 1e-5)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("last", [False, True])
def test_one_sweep_keeps_the_variance_of_values_far_from_zero(last):
    g = Graph()
    x = channels_last(g, [1, 8, "length"]) if last else g.input("x", [1, 8, "length"])
    session = open_session(
        g.model(g.InstanceNormalization(x, np.ones(8), np.zeros(8))), "cuda", prefer_tactics="map.split"
    )
    assert "map.split" in session.explain()
    x = (g.random.standard_normal((1, 8, 9001)) + 1000).astype(np.float32)
    x[0, 1, 0], x[0, 2], x[0, 3, 4500:] = 3e4, 0, -1000
    exact = x.astype(np.float64)
    exact = (exact - exact.mean(2, keepdims=True)) / np.sqrt(exact.var(2, keepdims=True) + 1e-5)
    (found,) = session.run(None, {"x": x.transpose(0, 2, 1).copy() if last else x})
    np.testing.assert_allclose(found, exact, rtol=1e-5, atol=3e-4)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("tactic", ["map.split", "map.cluster.*"])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pooling_is_split_between_blocks(pool, tactic):
    g = Graph()
    model, feed = g.model(getattr(g, pool)(channels_last(g, ["n", 24, 29, 31]))), g.feed(n=3)
    session = open_session(model, "cuda", prefer_tactics=tactic)
    assert fnmatch.filter(session.explain().split(), tactic)
    assert_near(session.run(None, feed), reference(model, feed), 1e-5)


def test_a_layer_norm_of_an_images_pixels_folds_into_its_product():
    g = Graph()
    pixels = g.Reshape(g.conv(g.input("x", ["n", 64, 6, 5]), 64, 64, 1), [0, 64, 30])
    normed = g.LayerNormalization(g.Transpose(pixels, perm=[0, 2, 1]), g.weights(64), g.weights(64))
    model, feed = g.model(g.MatMul(normed, g.weights(64, 32, fan_in=64))), g.feed(n=2)
    session = open_session(model, "mirror", precision="fp16")
    assert is_folded(session)
    assert_near(session.run(None, feed), reference(model, feed), 4e-3)
