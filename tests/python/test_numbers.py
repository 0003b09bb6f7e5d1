"""Values that other engines have got wrong."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from graphs import Graph, labels_of
from support import check, make_model, open_session, random, reference, relative_error
from test_rms_norms import is_folded

import precast

NORMS = {
    "layer": """mean = ReduceMean<axes=[-1]>(x)
                centred = Sub(x, mean)
                squares = Pow(centred, two)
                variance = ReduceMean<axes=[-1]>(squares)
                padded = Add(variance, epsilon)
                deviation = Sqrt(padded)
                y = Div(centred, deviation)""",
    "rms": """squares = Mul(x, x)
              variance = ReduceMean<axes=[-1]>(squares)
              padded = Add(variance, epsilon)
              deviation = Sqrt(padded)
              inverse = Reciprocal(deviation)
              y = Mul(x, inverse)""",
    "l2": """squares = Pow(x, two)
             last = Constant<value_ints=[-1]>()
             sum = ReduceSum(squares, last)
             length = Sqrt(sum)
             safe = Max(length, epsilon)
             y = Div(x, safe)""",
}


@pytest.mark.parametrize(("kind", "size"), [("layer", 1), ("rms", 1), ("l2", 0.0625)])
@pytest.mark.parametrize(("declared", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_spelled_out_norms_do_not_overflow_in_fp16(device, kind, size, declared, dtype):
    model = make_model(
        f"""norm ({declared}[N, 256] x) => ({declared}[N, 256] y) <float a = {{2}}, float b = {{1e-5}}> {{
        two = CastLike(a, x)
        epsilon = CastLike(b, x)
        {NORMS[kind]}
    }}""",
        opset=17,
    )
    signs = np.resize(dtype([1, -1]), (3, 256))
    (y,) = open_session(model, device, precision="fp16").run(None, {"x": 300 * signs})
    np.testing.assert_allclose(y, size * signs, rtol=1e-3, strict=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_uint8_and_bool_are_exact(device, precision):
    model = make_model("""casts (uint8[N] pixels, float[M] x) => (uint8[N] same, uint8[N] inverse, bool[M] set)
                     <uint8 white = {255}> {
        real = Cast<to=1>(pixels)
        same = Cast<to=2>(real)
        inverse = Sub(white, pixels)
        set = Cast<to=9>(x)
    }""")
    pixels = np.arange(256, dtype=np.uint8)
    request = {"pixels": pixels, "x": np.float32([0, 0.5, 256, -1])}
    same, inverse, is_set = open_session(model, device, precision=precision).run(None, request)
    np.testing.assert_array_equal(same, pixels, strict=True)
    np.testing.assert_array_equal(inverse, 255 - pixels, strict=True)
    np.testing.assert_array_equal(is_set, np.array([False, True, True, True]), strict=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Attention(x, x, x)",
        """keys = Transpose<perm=[0, 1, 3, 2]>(x)
           scores = MatMul(x, keys)
           weights = Softmax(scores)
           y = MatMul(weights, x)""",
    ],
    ids=["operator", "spelled_out"],
)
def test_nan_rows_do_not_reach_their_neighbours_in_attention(device, precision, body):
    model = make_model(f"attend (float[N, 2, S, 32] x) => (float[N, 2, S, 32] y) {{ {body} }}", opset=23)
    engine = open_session(model, device, precision=precision)
    for length in (1, 13):
        x = np.full((5, 2, length, 32), np.nan, np.float32)
        x[[0, 2, 3]] = np.random.default_rng(0).uniform(-1, 1, x.shape[1:])
        (y,) = engine.run(None, {"x": x})
        assert np.isfinite(y[0]).all()
        np.testing.assert_array_equal(y[[2, 3]], y[[0, 0]])


# ---- Casts, ties and division ----


@pytest.mark.parametrize("precision", ["tf32", "fp32", "fp16"])
@pytest.mark.parametrize(
    ("to", "expected"),
    [(10, [3, 2050, 0, 0.300048828125, np.inf]), (16, [3, 2048, 9.968061931431293e-10, 0.30078125, 70144])],
    ids=["float16", "bfloat16"],
)
def test_a_cast_that_the_model_asks_for_rounds(device, precision, to, expected):
    text = f"""g (float[N] x, int64[M] n) => (float[N] y, int64[M] m) {{
        narrow = Cast<to={to}>(x) y = Cast<to=1>(narrow) rounded = CastLike(n, narrow) m = Cast<to=7>(rounded) }}"""
    feed = {"x": np.float32([2.9999, 2049.3, 1e-9, 0.3, 70000]), "n": np.int64([2049])}
    y, m = open_session(text, device, precision=precision).run(None, feed)
    np.testing.assert_allclose(y, expected, rtol=0 if to == 10 else 1e-7)
    assert m.tolist() == [2048]


def test_a_cast_rounds_in_an_epilogue_and_before_a_reduction(device):
    text = """g (float[N,8] x) => (float[N,8] y, float[N,1] total) <int64[1] last = {1}> {
        product = MatMul(x, w) narrow = Cast<to=10>(product) wide = Cast<to=1>(narrow) y = Sub(wide, x)
        other = Cast<to=10>(x) again = Cast<to=1>(other) total = ReduceSum(again, last) }"""
    y, total = open_session(make_model(text, w=np.eye(8, dtype=np.float32)), device).run(
        None, {"x": np.full((2, 8), 2049.5, np.float32)}
    )
    assert (y == 0.5).all()
    assert (total == 8 * 2050).all()


HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda x, size, to: (x + HALF) * size / to - HALF,
    "half_pixel_symmetric": lambda x, size, to: (x + HALF) * size / to - HALF,
    "pytorch_half_pixel": lambda x, size, to: (x + HALF) * size / to - HALF if to > 1 else 0,
    "align_corners": lambda x, size, to: Fraction(x * (size - 1), max(to - 1, 1)),
    "asymmetric": lambda x, size, to: Fraction(x * size, to),
}
ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


@pytest.mark.parametrize("transform", COORDINATES)
def test_resize_decides_ties_exactly(device, transform):
    nodes = [
        f'{name} = Resize<nearest_mode="{name}", coordinate_transformation_mode="{transform}">(x, , , sizes)'
        for name in ROUNDINGS
    ]
    outputs = ", ".join(f"float[M] {name}" for name in ROUNDINGS)
    session = open_session(f"g (float[N] x, int64[1] sizes) => ({outputs}) {{ {' '.join(nodes)} }}", device)
    for size, to in itertools.product((1, 7, 14, 20, 26), (1, 2, 3, 6, 15, 22, 49)):
        found = session.run(None, {"x": np.arange(size, dtype=np.float32), "sizes": np.int64([to])})
        for y, rounding in zip(found, ROUNDINGS.values(), strict=True):
            assert y.tolist() == [
                min(max(rounding(COORDINATES[transform](x, size, to)), 0), size - 1) for x in range(to)
            ]


def test_a_crop_that_ends_on_the_edge_stays_inside(device):
    text = """g (float[N] x, float[2] region, int64[1] sizes) => (float[M] y) { y = Resize<mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=-1.0>(x, region, , sizes) }"""
    session = open_session(text, device)
    for start, size, to in itertools.product((0.1, 0.3, 0.7), (4, 8, 14), (4, 7, 12)):
        feed = {"x": np.arange(size, dtype=np.float32), "region": np.float32([start, 1]), "sizes": np.int64([to])}
        assert session.run(None, feed)[0][-1] == size - 1


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_that_change_no_size_change_nothing(device, mode):
    text = f'g (float[1,1,H,W] x) => (float[1,1,A,B] y) {{ y = Resize<mode="{mode}">(x, , scales) }}'
    requests = [{"x": random(1, 1, *sizes)} for sizes in [(8, 8), (8, 12), (12, 12)]]
    session = check(make_model(text, scales=np.float32([1, 1, 1.1, 1.1])), device, *requests)
    np.testing.assert_array_equal(session.run(None, requests[0])[0], requests[0]["x"])


@pytest.mark.parametrize(("node", "expected"), [("Div", [2, -1]), ("Mod", [0, -1]), ("Mod<fmod=1>", [0, 2])])
@pytest.mark.parametrize(("declared", "dtype"), [("int64", np.int64), ("int8", np.int8)])
def test_an_integer_divided_by_zero_is_an_error(device, node, expected, declared, dtype):
    session = open_session(f"g ({declared}[N] a, {declared}[N] b) => ({declared}[N] y) {{ y = {node}(a, b) }}", device)
    with pytest.raises(precast.OutOfRange, match=r"'y_node'.*divided by 0"):
        session.run(None, {"a": dtype([4, 5]), "b": dtype([2, 0])})
    for repeats in (1, 19):  # no lane past the end divides
        feed = {"a": np.tile(dtype([4, 5]), repeats), "b": np.tile(dtype([2, -3]), repeats)}
        assert session.run(None, feed)[0].tolist() == expected * repeats


def test_a_constant_or_a_size_of_zero_is_no_divisor(device):
    text = "g (int64[2] a) => (int64[2] y) <int64[2] b = {2, 0}> { y = Div(a, b) }"
    with pytest.raises(precast.OutOfRange, match=r"'y_node'.*divided by 0"):
        open_session(text, device).run(None, {"a": np.int64([4, 5])})
    text = "g (float[N] x, int64[M] a) => (int64[M] y) { size = Shape(x) y = Div(a, size) }"
    session = open_session(text, device)
    with pytest.raises(precast.InvalidArgument, match=r"'y_node'.*divided by 0"):
        session.run(None, {"x": random(0), "a": np.int64([4])})
    assert session.run(None, {"x": random(0), "a": np.int64([])})[0].size == 0
    assert session.run(None, {"x": random(2), "a": np.int64([4])})[0].tolist() == [2]


def test_adding_zero_gives_zero_its_sign(device):
    text = "g (float[N] x) => (float[N] y) <float zero = {0}> { sum = Add(x, zero) y = Reciprocal(sum) }"
    assert open_session(text, device).run(None, {"x": np.float32([-0.0, 0])})[0].tolist() == [np.inf, np.inf]


@pytest.mark.parametrize(("left", "right"), [(2.0**-135, 2.0**100), (2.0**100, 2.0**-135), (2.0**-70, 2.0**-70)])
def test_products_keep_subnormal_numbers(device, left, right):
    weights = np.full((32, 32), right, np.float32)
    model = make_model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=weights)
    for rows in 1, 20:
        (y,) = open_session(model, device).run(None, {"x": np.full((rows, 32), left, np.float32)})
        np.testing.assert_array_equal(y, np.float32(32 * left * right))


def test_bfloat16_divides_at_both_ends_of_its_range(device):
    text = "g (bfloat16[N] a, bfloat16[N] b) => (bfloat16[N] y) { y = Div(a, b) }"
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    b = np.float32([2.0**127, 2.0**-128]).astype(bfloat16)
    (y,) = open_session(text, device, precision="tf32").run(None, {"a": b, "b": b})
    assert y.astype(np.float32).tolist() == [1, 1]


# ---- Where NaNs and infinities land ----


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 7, 2), (4, 3, 2), (3, 5, 1), (32, 3, 1)])
def test_a_convolution_spreads_nothing_past_its_windows(device, value, channels, kernel, stride):
    """Few channels are repacked on a device, and the CPU takes Winograd's way for the last case."""
    g = Graph()
    weights = g.random.uniform(0.01, 0.02, (32, channels, kernel, kernel))
    y = g.Conv(g.input("x", [1, channels, 16, 16]), weights, strides=[stride] * 2, pads=[kernel // 2] * 4)
    model = g.model(g.Tanh(y))
    session = open_session(model, device)
    for position in [(8, 8), (7, 10), (0, 15)]:
        x = random(1, channels, 16, 16)
        x[0, 1][position] = value
        np.testing.assert_allclose(session.run(None, {"x": x})[0], reference(model, {"x": x})[0], atol=1e-4)


# ---- Rewrites keep their accuracy far from zero ----


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("mean", [0, 100, 1000])
def test_a_folded_norm_keeps_its_accuracy(accelerator, rows, mean):
    g = Graph(dtype=np.float16)
    scale, shift, weights = (random(*shape, dtype=np.float16) for shape in [(256,), (256,), (256, 64)])
    model = g.model(g.MatMul(g.LayerNormalization(g.input("x", [rows, 256]), scale, shift), weights / 16))
    session = open_session(model, accelerator, precision="tf32", prefer_tactics="*.norm")
    assert is_folded(session)
    x = (mean + random(rows, 256)).astype(np.float16)
    centred = x - x.mean(1, keepdims=True, dtype=np.float64)
    expected = (centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * scale + shift) @ (weights / 16)
    assert relative_error(session.run(None, {"x": x})[0], expected) < 1e-3


@pytest.mark.parametrize("then", ["product", "concat", "scale", "siblings"])
@pytest.mark.parametrize("first", ["bias", "difference"])
def test_an_exact_product_takes_an_offset_out_before_anything_rounds(device, first, then):
    """Composing, scaling or regrouping its weights and bias would round at the size of the offset."""
    g, x = Graph(), 1e5 + random(64, 16)
    w, bias = (np.eye(16), -1e5) if first == "bias" else (np.eye(16) - np.roll(np.eye(16), 1, 0), 0)
    g.input("x", [64, 16])
    y, exact = g.Gemm("x", w, np.full(16, float(bias))), x.astype(np.float64) @ w + bias
    v, scale = random(32, 16), 1 + random(16) / 8
    if then == "product":
        y, exact = g.MatMul(y, v[:16]), exact @ v[:16]
    elif then == "concat":
        y, exact = g.MatMul(g.Concat(y, g.input("u", [64, 16]), axis=1), v), exact @ v[:16]
    elif then == "scale":
        y, exact = g.Mul(y, scale), exact * scale
    else:
        y, exact = g.Relu(g.Mul(y, 0.3)), np.maximum(exact * np.float32(0.3), 0)
    session = open_session(g.model(y, g.Relu(g.linear("x", 16, 16))), device)
    found = session.run(None, {"x": x, "u": np.zeros_like(x)} if then == "concat" else {"x": x})[0]
    assert relative_error(found, exact) < 1e-6


@pytest.mark.parametrize("difference", [False, True])
def test_an_exact_filter_is_not_rounded_at_its_neighbours_size(difference):
    """Winograd's method would do that."""
    g, x = Graph(), random(1, 32, 10, 10)
    weights = random(32, 32, 3, 3)
    weights[7] = 0
    weights[7, 3, 1, :2] = -difference, 1
    if difference:
        x += 1e6
    else:
        x[..., 5, 5] = 1e8
    (y,) = open_session(g.model(g.Conv(g.input("x", x.shape), weights)), "cpu").run(None, {"x": x})
    np.testing.assert_allclose(y[0, 7], x[0, 3, 1:-1, 1:-1] - difference * x[0, 3, 1:-1, :-2], rtol=1e-6)


@pytest.mark.parametrize(("low", "steps"), [(-1, 1), (0.1, 2)], ids=["mixed signs", "positive"])
def test_composed_layers_treat_an_infinity_as_the_two_would(device, low, steps):
    g, x = Graph(), random(4, 8)
    y = g.MatMul(g.MatMul(g.input("x", [4, 8]), g.random.uniform(low, 1, (8, 32))), g.random.uniform(low, 1, (32, 8)))
    x[1, 2] = np.inf
    assert len(labels_of(check(g.model(g.Tanh(y)), device, {"x": x}))) == steps


@pytest.mark.parametrize("size", [1e-4, 3e3])
def test_a_scale_never_takes_float16_weights_out_of_range(device, size):
    g = Graph(dtype=np.float16)
    w, scale = np.float16(random(32, 16) * size / 30), np.float16(size * (1 + random(16) / 8))
    x = np.float16(random(4, 32) / size / (1 if size < 1 else 100))
    model = g.model(g.Mul(g.MatMul(g.input("x", [4, 32]), w * 30), scale))
    (y,) = open_session(model, device, precision="tf32").run(None, {"x": x})
    assert relative_error(y, x.astype(np.float64) @ (w * 30) * scale) < 2e-3
