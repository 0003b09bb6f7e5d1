"""RNN, GRU and LSTM layers as one step."""

import numpy as np
import pytest
from graphs import Graph, assert_near, steps_of
from support import open_session, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [
    ("RNN", {}),
    ("RNN", {"activations": ["Relu", "Relu"]}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {}),
]


def layer(kind, hidden, direction="bidirectional", full=True, dtype=np.float32, **attributes):
    """With `full` it takes lengths and first states."""
    g = Graph(dtype=dtype)
    count, width = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    inputs = [g.input("x", ["steps", "batch", 8]), g.weights(count, width, 8, fan_in=8)]
    inputs += [g.weights(count, width, hidden, fan_in=hidden), g.weights(count, 2 * width, fan_in=4)]
    if full:
        inputs.append(g.input("lengths", ["batch"], np.int32))
        inputs += [g.input(name, [count, "batch", hidden]) for name in "hc"[: 1 + (kind == "LSTM")]]
    outputs = getattr(g, kind)(
        *inputs, outputs=2 + (kind == "LSTM"), hidden_size=hidden, direction=direction, **attributes
    )
    return g, g.model(*outputs)


def request(g, steps, batch):
    feed = g.feed(steps=steps, batch=batch)
    if "h" in feed:
        feed["lengths"] = g.random.integers(1, steps + 1, batch, np.int32)
    return feed


def kinds_of(session):
    return [step["kind"] for step in steps_of(session)]


@pytest.mark.parametrize(("kind", "attributes"), CELLS)
def test_each_cell_is_one_step(device, kind, attributes):
    g, model = layer(kind, 44, **attributes)
    session = open_session(model, device)
    assert kinds_of(session).count("recurrent") == 1
    assert "loop" not in kinds_of(session)
    for steps, batch in [(5, 11), (1, 1)]:
        feed = request(g, steps, batch)
        assert_near(session.run(None, feed), reference(model, feed), 1e-5)


def test_many_units_and_rows_on_the_cpu():
    g, model = layer("LSTM", 300, "reverse", full=False)
    feed = request(g, 3, 50)
    assert_near(open_session(model).run(None, feed), reference(model, feed), 1e-5)


def test_without_steps_the_states_stay(device):
    g, model = layer("LSTM", 44)
    session = open_session(model, device)
    feed = g.feed(steps=0, batch=3) | {"lengths": np.zeros(3, np.int32)}
    history, h, c = session.run(None, feed)
    assert history.shape == (0, 2, 3, 44)
    assert_near([h, c], [feed["h"], feed["c"]], 0)


def test_an_unusual_cell_is_a_loop_that_a_device_unrolls(device):
    g, model = layer("LSTM", 5, "reverse", clip=0.5)
    session = open_session(model, device)
    assert kinds_of(session).count("loop") == (1 if device == "cpu" else 2)
    for steps in (1, 16, 37):
        feed = request(g, steps, 3)
        assert_near(session.run(None, feed), reference(model, feed))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("kind", "hidden", "precision", "tactic", "attributes"),
    [
        ("LSTM", 512, "fp16", "8x8", {}),  # in registers and shared memory
        ("LSTM", 600, "tf32", "8x8", {}),  # in two passes, and partly from memory
        ("GRU", 100, "bf16", "8x16", {"linear_before_reset": 1}),
        ("GRU", 72, "tf32", "8x16", {}),
        ("GRU", 130, "fp16", "1x8", {}),
        ("RNN", 200, "fp32", "8x8", {}),
        ("LSTM", 7, "fp16", "1x8", {}),
    ],
)
def test_each_way_to_share_the_weights(kind, hidden, precision, tactic, attributes):
    g, model = layer(kind, hidden, "reverse", hidden < 500, **attributes)
    session = open_session(model, "cuda", precision=precision, prefer_tactics=f"recurrent.{tactic}")
    if "recurrent.8x8" in session.explain():  # a GPU without clusters has one tactic
        assert f"recurrent.{tactic}" in session.explain()
    feed = request(g, 4, 3 if hidden > 500 else 19)
    tolerance = {"fp32": 1e-5, "bf16": 1e-2}.get(precision, 1e-3)
    assert_near(session.run(None, feed), reference(model, feed), tolerance)
