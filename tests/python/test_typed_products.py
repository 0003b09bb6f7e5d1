"""Products whose operands are not floats of one type: 8-bit codes, packed weights, and 16-bit weights in float32."""

import fnmatch

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import make_model, open_session, random, relative_error
from test_gemm import run_tactic

pytestmark = pytest.mark.usefixtures("gpu")

E4M3 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
E5M2 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E5M2)


def codes(dtype, *shape, seed=0):
    if dtype in (E4M3, E5M2):
        return (8 * random(*shape, seed=seed)).astype(dtype)
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def name_of(dtype):
    return TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


# ---- Both operands in 8 bits ----


@pytest.mark.parametrize(
    ("tactic", "first", "second"),
    [
        ("gemm.wgmma.64x64", np.int8, np.int8),
        ("gemm.wgmma.64x32.split2", np.uint8, np.int8),
        ("gemm.wgmma.128x128.alternate", np.uint8, np.uint8),
        ("gemm.wgmma.128x96.together", np.int8, np.uint8),
        ("gemm.wgmma.192x96.together", np.int8, np.int8),
        ("gemm.mma.64x64", np.uint8, np.int8),
        ("gemm.mma.128x32", np.int8, np.uint8),
        ("gemm.general", np.int8, np.int8),
    ],
)
def test_integer_sums_are_exact(tactic, first, second):
    """The first row's sums pass 2^24, where float32 would round."""
    text = f"g ({name_of(first)}[M,1200] x) => (int32[M,96] y) {{ a = Max(x, x_least) y = MatMulInteger(a, w) }}"
    x, w, least = codes(first, 67, 1200), codes(second, 1200, 96), first(np.iinfo(first).min + 1)
    x[0], w[:, 0] = np.iinfo(first).max, np.iinfo(second).max
    w[0, 0] -= 1
    [[y]] = run_tactic(tactic, make_model(text, w=w, x_least=least), [{"x": x}])
    np.testing.assert_array_equal(y, np.maximum(x, least).astype(np.int64) @ w.astype(np.int64))


@pytest.mark.parametrize("tactic", ["gemm.wgmma.64x64", "gemm.mma.64x64"])
@pytest.mark.parametrize("channels", [16, 64, 128])
def test_quantised_convolution(tactic, channels):
    text = f"""g (uint8[N,{channels},7,9] x) => (uint8[N,64,7,9] y) {{
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias) }}"""
    x, w = codes(np.uint8, 2, channels, 7, 9), codes(np.int8, 64, channels, 3, 3)
    bias, w_scale = codes(np.int8, 64).astype(np.int32) * 50, 2.0 ** -(np.arange(64, dtype=np.float32) % 3)
    constants = {"x_scale": np.float32(1), "x_zero": np.uint8(119), "w_zero": np.zeros(64, np.int8)}
    constants |= {"y_scale": np.float32(1024), "y_zero": np.uint8(101)}
    [[y]] = run_tactic(tactic, make_model(text, w=w, w_scale=w_scale, bias=bias, **constants), [{"x": x}])
    padded = np.pad(x.astype(np.int64) - 119, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    sums = np.einsum("nchwij,ocij->nhwo", windows, w.astype(np.int64)) + bias
    np.testing.assert_array_equal(y, np.clip(np.rint(sums * w_scale / 1024) + 101, 0, 255).transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("tactic", "first", "second"),
    [
        ("gemm.wgmma.64x64", E4M3, E4M3),
        ("gemm.wgmma.128x64.alternate", E5M2, E4M3),
        ("gemm.wgmma.192x64.together", E4M3, E4M3),
        ("gemm.wgmma.64x32.split2", E4M3, E5M2),
        ("gemm.mma.64x64", E4M3, E4M3),
        ("gemm.mma.32x32", E5M2, E4M3),
    ],
)
@pytest.mark.parametrize("depth", [1024, 4240])
def test_long_fp8_sums_keep_their_bits(tactic, first, second, depth):
    """Positive terms are the worst for the tensor cores' short sums, which alone would lose 1.5% and more here."""
    text = f"""g (float[M,{depth}] x) => (float[M,64] y) {{
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear(w, scale)
        y = MatMul(a, b) }}"""
    x, w = (np.abs(c.astype(np.float32)) for c in (codes(first, 9, depth), codes(second, depth, 64)))
    model = make_model(text, w=w.astype(second), scale=np.float32(0.5), zero=np.zeros((), first))
    [[y]] = run_tactic(tactic, model, [{"x": x / 2}])
    assert relative_error(y, x.astype(np.float64) @ w / 4) < 1.5e-3


def test_short_fp8_sums_give_fp8_within_one_code():
    text = """g (float[M,1024] x) => (float[M,128] y) {
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear(w, scale)
        p = MatMul(a, b)
        r = QuantizeLinear(p, y_scale, zero)
        y = DequantizeLinear(r, y_scale, zero) }"""
    x, w = (np.abs(c.astype(np.float32)) for c in (codes(E4M3, 70, 1024), codes(E4M3, 1024, 128)))
    model = make_model(text, w=w.astype(E4M3), scale=np.float32(1), y_scale=np.float32(256), zero=np.zeros((), E4M3))
    [[y]] = run_tactic("gemm.wgmma.*", model, [{"x": x}])
    actual, exact = ((a / 256).astype(E4M3).view(np.uint8).astype(int) for a in (y, x @ w))
    assert np.abs(actual - exact).max() <= 1


# ---- Weights alone ----

PACKED_TACTICS = [
    ("matvec.stream.1x16", 1),
    ("matvec.stream.16x*", 11),
    ("matvec.stream.64x*", 50),
    ("gemm.wgmma.64x64", 70),
    ("gemm.wgmma.128x128.together", 70),
    ("gemm.wgmma.192x64.together", 70),
    ("gemm.mma.64x64", 70),
]
BOUNDS = {"fp16": 6e-4, "bf16": 6e-3, "tf32": 6e-4, "fp32": 1e-6}


def check_weights(tactic, rows, nodes, weights, precision, **constants):
    """`nodes` make y from `a` and the constants, which stand for `weights`."""
    depth, columns = weights.shape
    real = np.float16 if precision == "fp16" else np.float32
    text = f"g ({name_of(real)}[M,{depth}] x) => ({name_of(real)}[M,{columns}] y) {{ a = Abs(x) {nodes} }}"
    typed = {name: c.astype(real) if c.dtype == np.float64 else c for name, c in constants.items()}
    x = random(rows, depth).astype(real)
    [[y]] = run_tactic(tactic, make_model(text, domains={"com.microsoft": 1}, **typed), [{"x": x}], precision=precision)
    assert relative_error(y, np.abs(x).astype(np.float64) @ weights) < BOUNDS[precision]


def check_4_bits(tactic, rows, depth=832, columns=104, block=32, zeros=None, precision="fp16"):
    blocks = -(-depth // block)
    q = codes(np.uint8, columns, blocks, block) % 16
    scales = (0.1 + np.abs(random(columns, blocks, 1))).astype(np.float16).astype(np.float64)
    z = codes(np.uint8, columns, blocks + blocks % 2) % 16
    constants = {"w": q[..., 0::2] | q[..., 1::2] << 4, "s": scales.reshape(-1)}
    if zeros == "integer":
        constants["z"], centre = (z[:, 0::2] | z[:, 1::2] << 4).reshape(-1), z[:, :blocks, None]
    elif zeros == "float":
        constants["z"] = (centre := z[:, :blocks, None] / 4 + 5).reshape(-1)
    else:
        centre = 8
    weights = ((q.astype(np.float64) - centre) * scales).reshape(columns, -1)[:, :depth].T
    node = f"y = com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = 4, block_size = {block}>"
    check_weights(tactic, rows, f"{node}(a, {', '.join(constants)})", weights, precision, **constants)


@pytest.mark.parametrize(("tactic", "rows"), PACKED_TACTICS)
def test_4_bit_weights(tactic, rows):
    check_4_bits(tactic, rows)


@pytest.mark.parametrize(("tactic", "rows"), [("matvec.stream.8x*", 3), ("gemm.wgmma.64x64", 20)])
@pytest.mark.parametrize(
    ("block", "zeros", "precision"),
    [
        (16, "integer", "fp16"),
        (128, "integer", "fp16"),
        (64, "float", "fp16"),
        (32, "integer", "bf16"),
        (32, None, "tf32"),
    ],
)
def test_blocks_and_zero_points(tactic, rows, block, zeros, precision):
    check_4_bits(tactic, rows, 1088, 42, block, zeros, precision)


@pytest.mark.parametrize(
    ("layout", "rows", "depth", "columns", "block", "zeros", "precision"),
    [
        ("16x*.split8", 13, 8192, 200, 32, None, "fp16"),
        ("32x64*", 27, 1152, 4200, 32, None, "fp16"),
        ("64x64.split*", 50, 2048, 2040, 64, "integer", "fp16"),
        ("64x128", 64, 512, 16388, 128, "float", "fp16"),
        ("32x128", 17, 256, 16384, 32, "integer", "bf16"),
    ],
)
def test_4_bit_weights_meet_many_lines(layout, rows, depth, columns, block, zeros, precision):
    check_4_bits(f"matvec.stream.{layout}", rows, depth, columns, block, zeros, precision)


@pytest.mark.parametrize(("tactic", "rows"), [("matvec.stream.1x16", 1), ("gemm.fma.64x64", 9), ("gemm.general", 9)])
def test_4_bit_weights_in_float32(tactic, rows):
    check_4_bits(tactic, rows, 160, 21, zeros="integer", precision="fp32")


@pytest.mark.parametrize(("tactic", "rows"), [("matvec.stream.8x*", 5), ("gemm.mma.64x64", 20)])
@pytest.mark.parametrize(
    ("code", "precision"), [(np.int8, "fp16"), (np.uint8, "fp16"), (E4M3, "fp16"), (E5M2, "fp16"), (np.int8, "bf16")]
)
def test_8_bit_weights(tactic, rows, code, precision):
    q, scales = codes(code, 320, 48), (0.01 + np.abs(random(48)) / 64).astype(np.float16).astype(np.float64)
    zeros = codes(code, 48) if code == np.uint8 else np.zeros(48, code)
    weights = (q.astype(np.float64) - zeros.astype(np.float64)) * scales
    nodes = "b = DequantizeLinear<axis = 1>(w, s, z) y = MatMul(a, b)"
    check_weights(tactic, rows, nodes, weights, precision, w=q, s=scales, z=zeros)


@pytest.mark.parametrize("tactic", ["matvec.stream.*", "gemm.mma.*"])
def test_every_fp8_code_widens_on_a_card_without_fp8(tactic):
    text = """g (float16[8,64] x) => (float16[8,256] y) {
        b = DequantizeLinear(w, scale)
        y = MatMul(x, b) }"""
    w = np.zeros((64, 256), np.uint8)
    w[np.arange(256) % 64, np.arange(256)] = np.arange(256)
    model = make_model(text, w=w.view(E4M3), scale=np.float16(1))
    [[y]] = run_tactic(tactic, model, [{"x": np.ones((8, 64), np.float16)}], precision="fp16", target="sm_80", ptx=True)
    np.testing.assert_array_equal(y[0], np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float16))


# ---- The wide plan of an fp16 engine: float32 rows, and 16-bit weights ----


@pytest.mark.parametrize(
    ("tactic", "rows", "depth"),
    [
        ("matvec.stream.4x*", 3, 208),
        ("gemm.wgmma.64x64", 70, 200),
        ("gemm.mma.64x64", 70, 100),
        ("gemm.general", 5, 67),
    ],
)
def test_float32_rows_meet_16_bit_weights(tactic, rows, depth):
    text = f"g (float[M,{depth}] x) => (float[M,48] y) {{ a = Abs(x) y = MatMul(a, w) }}"
    x, w = 1e6 * random(rows, depth), random(depth, 48, dtype=np.float16).astype(np.float32)
    session = open_session(make_model(text, w=w), "cuda", precision="fp16", prefer_tactics=tactic)
    assert relative_error(session.run(None, {"x": x})[0], np.abs(x).astype(np.float64) @ w) < 6e-4
    assert fnmatch.filter([step["tactic"] for step in session.profile({"x": x})["steps"]], tactic)
