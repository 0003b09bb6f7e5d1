"""A model's own arithmetic on sizes and positions wraps as NumPy's does, though it has the form of an index."""

import functools

import numpy as np
import pytest
from graphs import Graph, assert_near, labels_of, plan_of, steps_in
from support import make_model, open_session, reference

import precast

N = 8191
HIGHEST = np.iinfo(np.int64).max


def size_of(g, name):
    return g.Squeeze(g.Shape(g.input(name, [name])), [0])


def power(g, x, exponent):
    return functools.reduce(g.Mul, [x] * exponent)


def wrapped(value):
    return np.array((value + 2**63) % 2**64 - 2**63, object).astype(np.int64)


def truncated(a, b):
    return (a - np.fmod(a, b)) // b


POSITIONS = np.arange(N).astype(object)
ROW = (N - 1 + np.arange(3)).astype(object)

# How a model spells it, from a size, and the value before it wraps.
SPELLINGS = {
    "power": (lambda g, n: power(g, n, 5), N**5),
    "positions": (lambda g, n: g.Mul(g.Mul(g.Mul(g.Range(0, n, 1), n), n), 2**30), POSITIONS * N * N * 2**30),
    "squares": (lambda g, n: g.Mul(g.Pow(g.Pow(n, 2), 2), n), N**5),
    "product": (lambda g, n: g.ReduceProd(g.Expand(n, [5]), keepdims=0), N**5),
    "sum": (lambda g, n: g.Sum(g.Mul(n, 2**30), HIGHEST - 2**40), N * 2**30 + HIGHEST - 2**40),
    "difference": (lambda g, n: g.Sub(n, g.Mul(power(g, n, 4), 2**12)), N - N**4 * 2**12),
    "past a maximum": (lambda g, n: g.Mul(g.Max(g.Mul(n, 2**30), 1), 2**21), N * 2**51),
    "shift": (lambda g, n: g.Cast(g.BitShift(g.Cast(n, to=13), np.uint64(51), direction="LEFT"), to=7), N * 2**51),
    "running total": (lambda g, n: g.Mul(g.CumSum(g.Expand(n, [3]), 0), power(g, n, 4)), (ROW - N + 2) * N**5),
    "constant positions": (lambda g, n: g.Mul(np.arange(N - 1, N + 2), power(g, n, 4)), ROW * N**4),
    "slope": (lambda g, n: g.PRelu(g.Neg(power(g, n, 3)), g.Mul(n, n)), -(N**5)),
}


@pytest.mark.parametrize(("spell", "value"), SPELLINGS.values(), ids=SPELLINGS)
def test_arithmetic_on_a_size_wraps(device, spell, value):
    g = Graph()
    x = wrapped(value)
    assert (x != value).any()
    uses = {  # each with a size of its own, so that all of it fuses
        "a": (lambda y, n: g.Mod(y, N), x % N),
        "b": (g.Mod, x % N),
        "c": (g.Div, truncated(x, N)),
        "d": (lambda y, n: g.Max(y, 0), np.maximum(x, 0)),
        "e": (lambda y, n: g.Abs(y), np.abs(x)),
        "f": (lambda y, n: g.Cast(g.Less(y, 0), to=7), x < 0),
    }
    sizes = {name: size_of(g, name) for name in uses}
    model = g.model(*[uses[name][0](spell(g, n), n) for name, n in sizes.items()])
    found = open_session(model, device).run(None, g.feed(**dict.fromkeys(uses, N)))
    np.testing.assert_array_equal(found, [expected for _, expected in uses.values()])


def test_the_sizes_of_several_inputs_wrap(device):
    g = Graph()
    y = g.Max(functools.reduce(g.Mul, [size_of(g, name) for name in "abcd"]), -5)
    assert open_session(g.model(y), device).run(None, g.feed(a=60000, b=60000, c=60000, d=60000)) == [-5]


def test_a_counter_with_long_steps_wraps(device):
    g = Graph()
    n = size_of(g, "n")
    body = Graph(parent=g)
    body.input("time", [], np.int64), body.input("condition", [], np.bool_), body.input("total", [], np.int64)
    scaled = body.Mul(body.Mul("total", n), body.Mul(n, n))
    results = [body.Identity("condition"), body.Add("total", 2**23), body.Max(scaled, 0)]
    y = g.Loop(g.Min(n, 6), True, 0, body=body.graph(results), outputs=2)[1]
    (found,) = open_session(g.model(y), device).run(None, g.feed(n=N))
    np.testing.assert_array_equal(found, np.maximum(wrapped(POSITIONS[:6] * 2**23 * N**3), 0))


def test_divisors_are_not_multiplied_past_int64(device):
    g = Graph()
    g.input("x", ["height", "width"])
    area, n = g.Size("x"), size_of(g, "n")
    outputs = [functools.reduce(g.Div, [n] * 5, area), g.Div(g.Div(area, 2**32), 2**31 + 1)]
    outputs.append(g.Div(g.Add(g.Div(area, g.Mul(n, 2**11)), 2**40), 3))
    feed = {"x": np.zeros((3, 5), np.float32), "n": np.zeros(N, np.float32)}
    assert open_session(g.model(*outputs), device).run(None, feed) == [0, 0, 2**40 // 3]


@pytest.mark.parametrize("n", [N, 1000])
def test_a_size_may_be_the_remainder_of_what_wraps(device, n):
    g = Graph()
    size = size_of(g, "n")
    y = g.Range(0, g.Mod(g.Mul(power(g, size, 5), 7), 7), 1)
    (found,) = open_session(g.model(y), device).run(None, g.feed(n=n))
    np.testing.assert_array_equal(found, np.arange(wrapped(n**5 * 7) % 7))


def test_any_other_size_that_overflows_is_an_error(device):
    g = Graph()
    n = size_of(g, "n")
    session = open_session(g.model(g.Range(0, g.Div(power(g, n, 5), power(g, n, 4)), 1, name="count")), device)
    np.testing.assert_array_equal(session.run(None, g.feed(n=100))[0], np.arange(100))
    with pytest.raises(precast.Error, match=r"'count'.*passes the limit of 2\^61"):
        session.run(None, g.feed(n=N))


def test_an_empty_input_has_the_limit_of_a_full_one(device):
    g = Graph()
    x = g.input("x", ["n", "h", "w"])
    height, width = (g.Shape(x, start=i, end=i + 1) for i in (1, 2))
    session = open_session(g.model(g.Max(g.Mul(g.Mul(height, width), 64), -1)), device)
    assert session.run(None, {"x": np.zeros((0, 2**24, 2**24), np.float32)}) == [2**54]
    with pytest.raises(precast.Error, match=r"input 'x'.*limit of 2\^48"):
        session.run(None, {"x": np.zeros((0, 2**29, 2**28), np.float32)})


@pytest.mark.parametrize("factor", [2**7, 2**20])
def test_positions_above_32_bits(device, factor):
    g = Graph()
    n = size_of(g, "n")
    x, exact = g.Mul(g.Mul(g.Range(0, n, 1), n), factor), np.arange(N) * N * factor
    y = g.Concat(g.Mod(x, 1001), g.Div(x, g.Add(n, 2)), g.Min(x, 2**32), g.Abs(g.Sub(n, x)), axis=0)
    (found,) = open_session(g.model(y), device).run(None, g.feed(n=N))
    expected = [exact % 1001, exact // (N + 2), np.minimum(exact, 2**32), np.abs(N - exact)]
    np.testing.assert_array_equal(found, np.concatenate(expected))


def test_products_of_one_input_s_sizes_need_no_check():
    g = Graph()
    x = g.input("x", ["batch", "height", "width", 8])
    batch, height, width = (g.Shape(x, start=i, end=i + 1) for i in range(3))
    rows = g.Reshape(x, g.Concat(g.Mul(g.Mul(batch, height), width), [8], axis=0), allowzero=1)
    plan = plan_of(open_session(g.model(g.Relu(rows)), "cpu"))
    assert [step["kind"] for step in steps_in(plan["segments"])] == ["map"]
    assert plan["assumption"] is None


def test_a_mask_s_bounds_may_be_any_integers(device):
    g = Graph()
    q, k, v = g.input("q", [1, 1, 3, 16]), g.input("k", [1, 1, 16, 5]), g.input("v", [1, 1, 5, 16])
    after, last = (g.input(name, [3, 1], np.int64) for name in ("after", "last"))
    seen = g.And(g.Greater(np.arange(5), after), g.LessOrEqual(np.arange(5), last))
    model = g.model(g.MatMul(g.Softmax(g.Where(seen, g.MatMul(q, k), -np.inf)), v))
    feed = g.feed() | {"after": np.array([[0], [-HIGHEST - 1], [1]]), "last": np.array([[2], [3], [HIGHEST]])}
    session = open_session(model, device)
    assert "attention" in labels_of(session)
    assert_near(session.run(None, feed), reference(model, feed))


LONG_STEPS = [(0, HIGHEST, 2**62), (-HIGHEST, HIGHEST, 2**62), (HIGHEST, -HIGHEST, -(2**63)), (5, 9, HIGHEST)]
SHORT_STEPS = [(2, 9, 3), (9, 2, -7), (9, 2, 3), (4, 4, -2), (-3, 2, 1), (HIGHEST, -HIGHEST, 1)]


def test_a_range_may_span_all_integers(device):
    g = Graph()
    session = open_session(g.model(g.Range(*(g.input(name, [], np.int64) for name in "abc"))), device)
    for bounds in LONG_STEPS + SHORT_STEPS:
        feed = {name: np.array(value) for name, value in zip("abc", bounds, strict=True)}
        assert session.run(None, feed)[0].tolist() == list(range(*bounds))
    g = Graph()
    found = open_session(g.model(*(g.Range(*bounds) for bounds in LONG_STEPS)), device).run(None, {})
    assert [values.tolist() for values in found] == [list(range(*bounds)) for bounds in LONG_STEPS]


def test_a_range_whose_span_does_not_fit_is_an_error(device):
    session = open_session(
        make_model("g (int64 a, int64 b) => (int64[?] y) { y = Range(a, b, one) }", one=np.array(1)), device
    )
    most = 2**63 - 1
    assert session.run(None, {"a": np.array(most - 2), "b": np.array(most)})[0].tolist() == [most - 2, most - 1]
    for a, b in (most, -most), (-most, most):
        with pytest.raises(precast.InvalidArgument, match=r"'y_node'.*too far apart"):
            session.run(None, {"a": np.array(a), "b": np.array(b)})
