"""Reductions that begin in the epilogue of the product whose results they reduce."""

import numpy as np
import pytest
from support import make_model, random, reference, relative_error
from test_gemm import integers, run_tactic


def halves(**arrays):
    return {name: a.astype(np.float16) for name, a in arrays.items()}


def run_tally(tactic, model, requests, precision="fp16"):
    """At these sizes the step after the reduction would absorb it."""
    tactic = f"gemm.wgmma.{tactic}.tally"
    return run_tactic(tactic, model, requests, precision=precision, disable_tactics="*.norm*,*staged*")


@pytest.mark.parametrize(
    ("tactic", "columns"),
    [
        ("128x96.together", 288),
        ("128x160.together", 224),
        ("192x192.together", 224),
        ("128x128.alternate.paired", 256),
        ("256x64.alternate", 96),
    ],
)
def test_a_norms_statistics(gpu, tactic, columns):
    """The product's results are exact in 16 bits. Some rows lie far from zero, and one of those is constant."""
    text = f"""g (float16[M,64] x, float16[M,{columns}] r) => (float16[M,32] y) {{
        p = MatMul(x, w)
        h = Add(p, r)
        n = LayerNormalization(h, scale, shift)
        y = MatMul(n, v) }}"""
    weights = halves(
        w=integers(64, columns),
        scale=1 + random(columns) / 4,
        shift=random(columns, seed=1),
        v=random(columns, 32) / 16,
    )
    x, r = integers(301, 64), integers(301, columns, seed=1)
    x[-3:] = 0
    r[-3:] += 1000
    r[-1] = 1000
    r[0, 0] = 1500
    requests = [halves(x=x, r=r), halves(x=x[:5], r=r[:5])]
    model = make_model(text, **weights)
    results = run_tally(tactic, model, requests)
    w, scale, shift, v = (a.astype(np.float64) for a in weights.values())
    h = x @ w + r
    expected = ((h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5) * scale + shift) @ v
    for [y] in results:
        assert max(map(relative_error, y, expected)) < 3e-3


EXTREMES = {
    "greatest": "y = ReduceMax<keepdims = 0>(h)",
    "least": "y = ReduceMin<keepdims = 0>(h)",
    "range": "q, scale, zero = DynamicQuantizeLinear(h)  y = DequantizeLinear(q, scale, zero)",
    "any": "i = IsInf(h)  c = Cast<to = 7>(i)  m = ReduceMax<keepdims = 0>(c)  y = Cast<to = 1>(m)",
}


@pytest.mark.parametrize(
    ("tactic", "case"),
    [
        ("128x96.together", "greatest"),
        ("128x128.alternate.paired", "least"),
        ("128x64.alternate", "range"),
        ("192x64.together", "range"),
        ("128x128.together", "any"),
    ],
)
def test_the_extremes_of_a_whole_result(gpu, tactic, case):
    """Rows and columns past the last would give the bias, which lies outside the range, or an earlier request's row."""
    sign = -1 if case == "least" else 1
    text = f"""g (float[M,64] x) => (float[{"M,136" if case == "range" else ""}] y, float[M,136] h) {{
        a = Abs(x)
        p = MatMul(a, w)
        h = Add(p, bias)
        {EXTREMES[case]} }}"""
    model = make_model(text, w=-sign * (2 + integers(64, 136)), bias=sign * (9 + integers(136)))
    x = 2 + integers(383, 64)
    x[-1] = np.inf if case == "any" else 0
    requests = [{"x": x}, {"x": x[:-1]}, {"x": x[:3]}]
    for (y, _), feeds in zip(run_tally(tactic, model, requests, "tf32"), requests, strict=True):
        np.testing.assert_allclose(y, reference(model, feeds)[0], 1e-6)


def test_an_extreme_is_that_of_the_rounded_results(gpu):
    text = """g (float16[M,64] x) => (float16[M,64] h, bool[M,64] y) {
        h = MatMul(x, w)
        m = ReduceMax(h)
        y = Equal(h, m) }"""
    model, x = make_model(text, w=random(64, 64, dtype=np.float16)), random(130, 64, dtype=np.float16)
    spoiled = x.copy()
    spoiled[77, 5] = np.nan
    (h, y), (_, none) = run_tally("128x64.together", model, [{"x": x}, {"x": spoiled}])
    np.testing.assert_array_equal(y, h == h.max())
    assert not none.any()
