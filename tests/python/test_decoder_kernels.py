"""The GPU's kernels for a few rows: matrix-vector products and attention, with the maps that they absorb."""

import numpy as np
import pytest
from support import random
from tactic_support import check_tactic

pytestmark = pytest.mark.usefixtures("gpu")


def weights(depth, columns, seed=0):
    return random(depth, columns, seed=seed) / np.sqrt(depth)


def rows(depth, *counts):
    return [{"x": random(count, depth)} for count in counts]


@pytest.mark.parametrize(
    ("tactic", "depth", "columns", "dtype"),
    [
        ("matvec.direct.1", 8, 3, np.float16),
        ("matvec.direct.8", 328, 1091, np.float16),
        ("matvec.direct.8", 3400, 9, np.float16),
        ("matvec.direct.4", 100, 21, np.float32),
    ],
)
def test_product_with_an_epilogue(tactic, depth, columns, dtype):
    text = f"""g (real[N, {depth}] x, real[N, {columns}] r) => (real[N, {columns}] y) {{
        p = Gemm(x, w, b)
        a = Relu(p)
        y = Add(a, r) }}"""
    requests = [{"x": random(n, depth), "r": random(n, columns)} for n in (1, 3, 8, 0)]
    check_tactic(tactic, text, requests, dtype, initializers={"w": weights(depth, columns), "b": random(columns)})


@pytest.mark.parametrize(
    ("tactic", "depth", "dtype"),
    [
        ("matvec.staged.1", 576, np.float16),
        ("matvec.staged.4", 200, np.float16),
        ("matvec.staged.4", 36, np.float32),
        ("matvec.stream.4x16.staged", 576, np.float16),
    ],
)
@pytest.mark.parametrize("outputs", ["", ", real[N, ?] n"])
def test_product_absorbs_a_norm(tactic, depth, dtype, outputs):
    text = f"""g (real[N, {depth}] x) => (real[N, 20] y{outputs}) {{
        n = LayerNormalization(x, scale, bias)
        y = MatMul(n, w) }}"""
    constants = {"scale": random(depth), "bias": random(depth, seed=1), "w": weights(depth, 20)}
    session = check_tactic(tactic, text, rows(depth, 1, 2, 3, 4, 5), dtype, initializers=constants)
    assert "absorbs 1" in session.explain()


def test_a_later_product_gets_the_absorbed_statistics():
    text = """g (real[N, 72] x) => (real[N, 72] y) {
        n = LayerNormalization(x, scale, bias)
        h = MatMul(n, w1)
        a = Tanh(h)
        d = MatMul(a, w2)
        y = Add(d, n) }"""
    constants = {"scale": random(72), "bias": random(72, seed=1), "w1": weights(72, 40), "w2": weights(40, 72)}
    check_tactic("matvec.staged.*", text, rows(72, 1, 3, 4), np.float16, initializers=constants)


def test_product_absorbs_a_gate():
    text = """g (real[N, 64] x) => (real[N, 64] y) {
        gate = MatMul(x, wg)
        up = MatMul(x, wu)
        s = Sigmoid(gate)
        silu = Mul(gate, s)
        h = Mul(silu, up)
        d = MatMul(h, wd)
        y = Add(x, d) }"""
    constants = {"wg": weights(64, 168), "wu": weights(64, 168, 1), "wd": weights(168, 64)}
    check_tactic("matvec.staged.*", text, rows(64, 1, 4), np.float16, initializers=constants)


ATTEND = """
    kt = Transpose<perm = [0, 1, 3, 2]>(k)
    dots = MatMul(q, kt)
    scaled = Mul(dots, scale)
    masked = Add(scaled, mask)
    p = Softmax(masked)
    y = MatMul(p, v)"""


def mask_for(batch, queries, keys):
    mask = np.where(random(batch, 1, queries, keys) > 0.5, -np.inf, 0).astype(np.float32)
    mask[..., -1] = 0
    return mask


@pytest.mark.parametrize(
    ("features", "channels", "dtype"),
    [(64, 64, np.float16), (80, 24, np.float16), (6, 10, np.float32), (256, 256, np.float16)],
)
def test_attention_for_few_queries(features, channels, dtype):
    text = f"""g (real[B, 2, Q, {features}] q, real[B, 2, K, {features}] k, real[B, 2, K, {channels}] v,
        real[B, 1, Q, K] mask) => (real[B, 2, Q, {channels}] y) {{ {ATTEND} }}"""
    requests = [
        {"q": random(b, 2, q, features), "k": random(b, 2, k, features, seed=1), "v": random(b, 2, k, channels, seed=2)}
        | {"mask": mask_for(b, q, k)}
        for b, q, k in [(1, 1, 1), (2, 3, 37), (1, 1, 200), (1, 1, 1100), (1, 1, 1100)]
    ]
    check_tactic("decode.plain.4", text, requests, dtype, initializers={"scale": features**-0.5})


@pytest.mark.parametrize(("tactic", "dtype"), [("decode.fused.4", np.float32), ("decode.fused.8", np.float16)])
def test_attention_absorbs_a_growing_cache(tactic, dtype):
    text = f"""g (real[B, 6, Q, 64] x, real[B, 2, Q, 64] xk, real[B, 2, Q, 64] xv, real[B, 2, P, 64] past_k,
        real[B, 2, P, 64] past_v, real[B, 1, Q, K] mask)
        => (real[B, 6, Q, 64] y, real[B, 2, K, 64] all_k, real[B, 2, K, 64] all_v) {{
        low, high = Split<axis = 3, num_outputs = 2>(x)
        minus = Neg(high)
        turned = Concat<axis = 3>(minus, low)
        q = Add(x, turned)
        new_k = Relu(xk)
        all_k = Concat<axis = 2>(past_k, new_k)
        all_v = Concat<axis = 2>(past_v, xv)
        k = Gather<axis = 1>(all_k, groups)
        v = Gather<axis = 1>(all_v, groups)
        {ATTEND} }}"""
    requests = [
        {"x": random(b, 6, q, 64), "xk": random(b, 2, q, 64), "xv": random(b, 2, q, 64, seed=1)}
        | {"past_k": random(b, 2, p, 64, seed=2), "past_v": random(b, 2, p, 64, seed=3), "mask": mask_for(b, q, p + q)}
        for b, q, p in [(1, 1, 0), (1, 1, 128), (2, 6, 31), (1, 1, 271), (1, 2, 900)]
    ]
    check_tactic(tactic, text, requests, dtype, initializers={"scale": 0.125, "groups": [0, 0, 0, 1, 1, 1]})
