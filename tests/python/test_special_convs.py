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
        ((9,), (3,), (7,), (2, 0)),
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
    rank = len(sizes)
    y = g.Transpose(conv(g, large, 8, 16, kernel, pads=pads), perm=[0, *range(2, rank + 2), 1])
    y = g.Transpose(g.LayerNormalization(y, g.weights(16)), perm=[0, rank + 1, *range(1, rank + 1)])
    session = check(g, y, accelerator, {"a": 5, "b": 3}, {"a": 1, "b": 1})
    assert labels_of(session) == ["conv", "layer_norm"]


@pytest.mark.parametrize(
    ("mode", "sizes", "scales"),
    [("linear", ("a", "b"), [4, 3]), ("cubic", ("a", 7), [2, 2]), ("linear", (3, 4, 5), [2] * 3)],
)
def test_an_interpolation_along_memory_is_done_for_rows_of_the_small_image(accelerator, mode, sizes, scales):
    g = Graph()
    y = g.Resize(image(g, 3, *sizes), "", np.array([1, 1, *scales], np.float32), mode=mode)
    model, feed = g.model(g.Relu(y)), g.feed(n=2, a=5, b=6)
    session = open_session(model, accelerator)
    assert len(steps_of(session)) == 2
    assert_near(session.run(None, feed), reference(model, feed), 1e-5)


def test_levels_of_a_detector_are_transposed_apart(gpu):
    g = Graph()
    levels = [g.Transpose(g.input(f"x{size}", ["n", size, 32]), perm=[0, 2, 1]) for size in (100, 40, 24)]
    joined = g.Concat(*levels, axis=2)
    for y in g.Sigmoid(joined), g.ReduceMax(g.Reshape(joined, [0, 2, 16, -1]), [2]):
        model, feed = g.model(y), g.feed(n=2)
        session = open_session(model, gpu, prefer_tactics="map.apart")
        assert "map.apart" in session.explain()
        assert_near(session.run(None, feed), reference(model, feed), 1e-5)


@pytest.mark.parametrize(("kernel", "strides"), [((9, 9), [1, 1]), ((21, 11), [2, 2])])
def test_the_rows_of_a_wide_kernel_over_few_channels_are_packed(accelerator, kernel, strides):
    g = Graph()
    check(g, conv(g, image(g, 1, "a", 13), 1, 32, kernel, strides=strides), accelerator, {"a": 12})


@pytest.mark.parametrize(("kernel", "precision"), [(7, "fp16"), (3, "fp32")])
def test_a_stem_packs_whole_pixels(gpu, kernel, precision):
    g = Graph()
    y = conv(g, g.input("x", ["n", 3, "a", 22]), 3, 16, (kernel, kernel), strides=[2, 2])
    assert "map.pixels" in check(g, y, gpu, {"a": 27}, precision=precision, prefer_tactics="map.pixels").explain()


@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "packed"),
    [
        ((3, 7, 7), [1, 2, 2], [1, 1, 1], "1, 1, 7, 64"),
        ((1, 7, 7), [1, 2, 2], [1, 1, 1], "1, 2, 7, 16"),
        ((2, 5, 7), [3, 3, 1], [1, 1, 2], "1, 1, 7, 32"),
        ((3, 7, 7), [1, 2, 2], [1, 2, 1], "2, 7, 7, 8"),
    ],
)
def test_the_stem_of_a_video_packs_frames_and_rows(accelerator, tmp_path, kernel, strides, dilations, packed):
    g = Graph()
    y = conv(g, g.input("x", ["n", 3, "a", "b", 15]), 3, 64, kernel, strides=strides, dilations=dilations)
    check(g, y, accelerator, {"a": 4, "b": 13}, {"a": 1, "b": 8}, precision="fp16", dump=tmp_path, cache_mode="off")
    assert f"[64, {packed}] constant" in min(tmp_path.glob("*-finish.txt")).read_text()


@pytest.mark.parametrize(
    ("team", "inputs", "outputs", "sizes", "kernel", "attributes", "precision"),
    [
        ("8x64", 128, 3, (13, 67), (3, 3), {}, "fp16"),
        ("4x128", 32, 3, (21, 35), (9, 5), {}, "fp16"),
        ("8x32", 16, 16, (5, 9, 19), (3, 3, 3), {}, "fp16"),
        ("4x64", 24, 24, ("a", "b"), (3, 5), {}, "bf16"),
        ("4x32", 8, 40, (301,), (7,), {"dilations": [3], "strides": [2]}, "fp16"),
        ("4x16", 24, 48, (9, 6), (3, 3), {"group": 3, "strides": [2, 1]}, "fp16"),
        ("4x32", 12, 20, (9, 17), (2, 3), {}, "tf32"),
        ("4x32", 24, 72, (20, 29), (1, 1), {}, "fp16"),
    ],
)
def test_narrow_convolutions(gpu, team, inputs, outputs, sizes, kernel, attributes, precision):
    g = Graph()
    x = g.Neg(image(g, inputs, *sizes))
    y = conv(g, x, inputs, outputs, kernel, **attributes)
    options = {"precision": precision, "prefer_tactics": f"gemm.narrow.{team}"}
    requests = {"a": 14, "b": 21}, {"a": 1, "b": 1}
    tolerance = 1e-2 if precision == "bf16" else 2e-3
    session = check(g, g.Add(y, x) if inputs == outputs else y, gpu, *requests, tolerance=tolerance, **options)
    assert f"gemm.narrow.{team}" in session.explain()


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(8, 16, 1), (32, 32, 8), (32, 32, 4)])
def test_a_nan_reaches_only_the_windows_and_the_group_that_hold_it(gpu, inputs, outputs, groups):
    g = Graph()
    model, feed = g.model(conv(g, image(g, inputs, 9, 20), inputs, outputs, (3, 3), groups)), g.feed(n=1)
    feed["x"][0, 4, 7, 5] = np.nan
    (found,) = open_session(model, gpu, precision="fp16", prefer_tactics="gemm.narrow.*").run(None, feed)
    (expected,) = reference(model, feed)
    np.testing.assert_allclose(found, expected, atol=1e-2)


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


@pytest.mark.parametrize(("block", "channels"), [(2, 16), (3, 8)])
def test_a_pixel_shuffle_keeps_its_channels_in_vectors(accelerator, tmp_path, block, channels):
    g = Graph()
    y = g.DepthToSpace(conv(g, image(g, 8, 5, 6), 8, channels * block**2, (3, 3)), blocksize=block, mode="CRD")
    check(g, y, accelerator, dump=str(tmp_path))
    store = next(line for line in min(tmp_path.glob("*-finish.txt")).read_text().splitlines() if "= acc" in line)
    assert f"i2%{channels}" in store.split("=")[0] or f"i2%{channels * block}" in store.split("=")[0]


@pytest.mark.parametrize(("block", "outputs"), [(1, 3), (1, 5), (2, 12), (3, 27), (4, 16)])
def test_a_narrow_convolution_stores_channels_first(gpu, block, outputs):
    g = Graph()
    y = conv(g, g.Neg(image(g, 16, 9, 21)), 16, outputs, (3, 3))
    model, feed = g.model(g.DepthToSpace(y, blocksize=block, mode="CRD")), g.feed(n=2)
    session = open_session(model, gpu, precision="fp16", prefer_tactics="gemm.narrow.4x32")
    assert "gemm.narrow.4x32" in session.explain()
    assert_near(session.run(None, feed), reference(model, feed), 2e-3)


def test_an_interpolation_and_its_skip_connection_have_threads_of_their_own(gpu):
    g = Graph()
    large = g.Resize(image(g, 16, 3, 4, 5), "", np.array([1, 1, 2, 2, 2], np.float32), mode="linear")
    skip = g.Transpose(g.input("skip", ["n", 6, 8, 10, 16]), perm=[0, 4, 1, 2, 3])
    gains = g.Reshape(g.Expand(g.input("gains", ["n", 8, 1]), [1, 8, 2]), [0, 16, 1, 1, 1])
    session = check(g, g.Concat(large, g.Mul(skip, gains), axis=1), gpu, prefer_tactics="map.pieces")
    assert "map.pieces" in session.explain()


def test_a_norm_applies_its_weights_before_a_window_reads_them(accelerator):
    g = Graph()
    x = g.Neg(image(g, 16, 9, 8))
    normal = g.InstanceNormalization(g.Reshape(x, [0, 1, -1]), np.ones(1, np.float32), np.zeros(1, np.float32))
    y = g.Add(g.Mul(g.Reshape(normal, [-1, 16, 9, 8]), g.weights(16, 1, 1)), g.weights(16, 1, 1))
    session = check(g, g.Sub(g.AveragePool(y, kernel_shape=[3, 3], pads=[1] * 4), y), accelerator)
    assert len(steps_of(session)[-1]["reads"]) == 1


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
        ("4x4x4", 16, (9, 6), (3, 3), {"group": 4}),
        ("1x1x2", 3, (5, 6), (5, 3), {"multiplier": 2}),
    ],
)
def test_depthwise_patches(gpu, patch, channels, sizes, kernel, attributes):
    g, attributes = Graph(), dict(attributes)
    x, outputs = image(g, channels, *sizes), channels * attributes.pop("multiplier", 1)
    y = conv(g, g.Neg(x), channels, outputs, kernel, attributes.pop("group", channels), **attributes)
    tactic = f"gemm.depthwise.{patch}"
    y = g.MaxPool(y, kernel_shape=[2] * len(sizes), pads=[1] * 2 * len(sizes))  # so that `y` is stored in 16 bits
    session = check(g, y, gpu, {"a": 9, "b": 16}, {"a": 1, "b": 2}, precision="fp16", prefer_tactics=tactic)
    assert tactic in session.explain()
