"""Values that other engines have got wrong."""

import numpy as np
import pytest
from support import make_model, open_session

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
