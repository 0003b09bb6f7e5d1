"""RMS norms that are folded into the products after them."""

import json

import numpy as np
import pytest
from support import make_model, open_session, random, relative_error
from test_gemm import run_tactic
from test_tallies import halves

STATISTIC = """f = Cast<to = 1>(h) s = Mul(f, f) m = ReduceMean(s, last) e = Add(m, epsilon) root = Sqrt(e)"""
NORMS = {
    "operator": "n = RMSNormalization(h, gain)",
    "cast_between": STATISTIC + " q = Div(f, root) c = Cast<to = 10>(q) n = Mul(gain, c)",
    "gain_first": STATISTIC
    + " g = Cast<to = 1>(gain) a = Mul(g, f) i = Reciprocal(root) q = Mul(i, a) n = Cast<to = 10>(q)",
    "layer": "n = LayerNormalization(h, gain)",
}


def model_of(nodes, width, **weights):
    text = f"g (float16[M,{width}] x) => (float16[M,?] y) {{ {nodes} }}"
    return make_model(text, opset=23, last=np.array([-1]), epsilon=np.float32(1e-5), **halves(**weights))


def normed(x, gain, norm="RMS"):
    x = x.astype(np.float64)
    x -= x.mean(1, keepdims=True) if norm == "Layer" else 0
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * exact(gain)


def exact(a):
    return a.astype(np.float16).astype(np.float64)


def rows(count, width):
    """Of many sizes. One has a few huge elements, as a decoder's first token does, and one is far from zero."""
    x = random(count, width) * np.geomspace(0.01, 100, count)[:, None]
    x[0, :2] = 30000
    x[-1] += 500
    return x.astype(np.float16)


def is_folded(session):
    steps = json.loads(session.explain("json"))["plans"][0]["segments"][0]["steps"]
    return {len(tensor["shape"]) for tensor in steps[-2]["writes"]} == {1}


@pytest.mark.parametrize("spelling", ["operator", "cast_between", "gain_first"])
def test_only_each_rows_factor_is_stored(accelerator, spelling):
    gain, w, x = 1 + random(136) / 4, random(136, 72) / 12, rows(35, 136)
    session = open_session(
        model_of(f"h = Identity(x) {NORMS[spelling]} y = MatMul(n, w)", 136, gain=gain, w=w),
        accelerator,
        precision="fp16",
    )
    assert is_folded(session)
    assert max(map(relative_error, session.run(None, {"x": x})[0], normed(x, gain) @ exact(w))) < 1e-3


@pytest.mark.parametrize("option", ["split_ops", "exclude_ops"])
@pytest.mark.parametrize(("norm", "kind"), [("RMS", "rms_norm"), ("Layer", "layer_norm")])
def test_options_still_find_it_by_its_kind(accelerator, option, norm, kind):
    gain, w, x = 1 + random(64) / 4, random(64, 72) / 8, rows(9, 64)
    model = model_of(f"n = {norm}Normalization(x, gain) y = MatMul(n, w)", 64, gain=gain, w=w)
    session = open_session(model, accelerator, precision="fp16", **{option: kind})
    assert f"{option} has '{kind}'" in session.explain()
    assert relative_error(session.run(None, {"x": x})[0], normed(x, gain, norm) @ exact(w)) < 1e-3


@pytest.mark.parametrize("norm", ["operator", "layer"])
@pytest.mark.parametrize(("gain", "weight"), [(2e-5, 1e-3), (300, 300)], ids=["tiny", "huge"])
def test_gains_times_weights_may_leave_the_range(accelerator, norm, gain, weight):
    text = f"g (float[M,64] x) => (float[M,64] y) {{ h = MatMul(x, u) {NORMS[norm]} y = MatMul(n, w) }}"
    x, u, gains, w = random(20, 64), random(64, 64, seed=1), gain * (1 + random(64) / 8), weight * random(64, 64)
    gains = exact(gains).astype(np.float32)
    session = open_session(make_model(text, opset=23, u=u, gain=gains, w=w), accelerator, precision="fp16")
    h = x @ u
    h -= h.mean(1, keepdims=True) if norm == "layer" else 0
    assert is_folded(session)
    assert relative_error(session.run(None, {"x": x})[0], normed(h, gains) @ w) < 1e-3
    assert not session.stats()["wide_runs"]


@pytest.mark.parametrize(("width", "weight"), [(576, 0.02), (64, 0.002)])
@pytest.mark.parametrize("norm", ["RMS", "Layer"])
def test_a_tiny_gain_may_stand_where_the_input_is_huge(accelerator, width, weight, norm):
    """As in a decoder's first token. That gain times the weights is among float16's subnormal numbers."""
    gain, w, x = (1 + random(width) / 8) / 10, weight * random(width, 72), random(9, width).astype(np.float16)
    gain[3], x[:, 3] = 1e-4, 30000
    nodes = f"n = {norm}Normalization(x, gain) p = MatMul(n, w) y = Mul(p, c)"
    model = model_of(nodes, width, gain=gain, w=w, c=np.float32([1024]))
    session = open_session(model, accelerator, precision="fp16")
    assert is_folded(session)
    assert relative_error(session.run(None, {"x": x})[0], normed(x, gain, norm) @ exact(w) * 1024) < 1e-3


@pytest.mark.parametrize("norm", ["RMS", "Layer"])
def test_trained_gains_take_the_place_of_ones_with_no_build(accelerator, norm):
    """One gain is tiny and one is large, and a column is dead."""
    nodes, x = f"n = {norm}Normalization(x, gain) y = MatMul(n, w)", random(9, 64).astype(np.float16)
    session = open_session(model_of(nodes, 64, gain=np.ones(64), w=random(64, 72) / 50), accelerator, precision="fp16")
    gain, w = 0.05 + random(64) / 50, random(64, 72, seed=1) / 8
    gain[:2], w[:, 5] = (1e-5, 20), 1e-7
    session.update_weights(halves(gain=gain, w=w))
    assert session.stats()["weight_swaps"] == 1
    assert relative_error(session.run(None, {"x": x})[0], normed(x, gain, norm) @ exact(w)) < 1e-3


@pytest.mark.parametrize("least_gain", [1, 1e-7])
@pytest.mark.parametrize(
    ("tactic", "count", "columns", "depth"),
    [
        ("matvec.stream.1x*.norm.gated", 1, 48, 256),
        ("matvec.stream.16x*.split*.norm.gated", 13, 96, 2048),
        ("gemm.wgmma.64x64.norm.gated", 70, 96, 200),
        ("gemm.wgmma.128x64.alternate.norm.gated", 150, 96, 200),
    ],
)
def test_a_product_absorbs_the_factors(gpu, tactic, count, columns, depth, least_gain):
    """A later step needs them too."""
    nodes = """n = RMSNormalization(x, gain) p = MatMul(n, w) gate, up = Split<axis = 1, num_outputs = 2>(p)
        open = Tanh(gate) g = Mul(open, up) o = MatMul(g, v) y = Add(o, n)"""
    gain, w, v = 1 + random(depth) / 4, random(depth, 2 * columns) / depth**0.5, random(columns, depth) / columns**0.5
    x, gain[0] = rows(count, depth), least_gain
    [[y]] = run_tactic(
        tactic, model_of(nodes, depth, gain=gain, w=w, v=v), [{"x": x}], precision="fp16", disable_tactics="*staged*"
    )
    gate, up = np.split(normed(x, gain) @ exact(w), 2, axis=1)
    assert max(map(relative_error, y, np.tanh(gate) * up @ exact(v) + normed(x, gain))) < 2e-3


@pytest.mark.parametrize(("tactic", "columns"), [("128x160.together", 224), ("128x128.alternate.paired", 256)])
def test_the_product_before_sums_the_squares(gpu, tactic, columns):
    gain, u, w = 1 + random(columns) / 4, random(64, columns) / 8, random(columns, 32) / 16
    model = model_of("h = MatMul(x, u) n = RMSNormalization(h, gain) y = MatMul(n, w)", 64, gain=gain, u=u, w=w)
    x = rows(301, 64)
    requests = [{"x": x}, {"x": x[:5]}]
    for [y] in run_tactic(
        f"gemm.wgmma.{tactic}.tally", model, requests, precision="fp16", disable_tactics="*.norm*,*staged*"
    ):
        assert max(map(relative_error, y, normed(x @ exact(u), gain) @ exact(w))) < 2e-3


@pytest.mark.parametrize("option", ["prefer_tactics", "disable_tactics"])
def test_what_is_not_finite_lands_where_it_does_unfolded(accelerator, option):
    """An infinity makes its row's factor 0, so the norm's other elements are 0."""
    text = """g (float16[M,64] x) => (float16[M,64] y, float16[M,64] z) {
        n = RMSNormalization(x, gain) y = MatMul(n, w) t = Tanh(n) z = Neg(t) }"""
    model = make_model(text, opset=23, **halves(gain=1 + random(64) / 4, w=random(64, 64) / 8))
    x = random(6, 64).astype(np.float16)
    x[0], x[1, 3], x[2, 5], x[3, :2] = 0, np.inf, np.nan, (np.inf, -np.inf)
    folded, plain = (
        open_session(model, accelerator, precision="fp16", **options).run(None, {"x": x})
        for options in ({option: "*.norm"}, {"disable_passes": "norms"})
    )
    for a, b in zip(folded, plain, strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3)
    assert np.isnan(folded[1][1]).sum() == 1
