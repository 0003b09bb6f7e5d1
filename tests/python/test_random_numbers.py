"""What random operators draw from run to run. test_operators.py has their distributions."""

import itertools
import json

import numpy as np
import onnx
import pytest
from capi import Context, Engine
from support import command, make_model, open_session, python
from test_graphs import Driver

X = {"x": np.zeros(500, np.float32)}

TWO_NODES = """g (float[N] x) => (float[N] a, float[N] b) {
    a = RandomNormalLike SEED (x)
    b = RandomNormalLike SEED (x)
}"""

# The two loops are alike, and so are their iterations.
LOOPS = """g (float[N] x) => (float[3,N] a, float[3,N] b) <int64 three = {3}> {
    last, a = Loop(three, "", x) <body = first (int64 i, bool go, float[N] old) => (bool on, float[N] new, float[N] r) {
        on = Identity(go)
        r = RandomNormalLike SEED (old)
        new = Add(old, r)
    }>
    b = Loop(three, "") <body = second (int64 i, bool go) => (bool on, float[N] r) {
        on = Identity(go)
        r = RandomNormalLike SEED (x)
    }>
}"""

SCAN = """g (float[N] x) => (float[3,N] a) <int64[2] rows = {3, 1}> {
    xs = Expand(x, rows)
    a = Scan(xs) <num_scan_inputs = 1, body = body (float[N] row) => (float[N] r) { r = RandomNormalLike SEED (row) }>
}"""

# Only a run knows the rank of x.
LATE = TWO_NODES.replace("float[N]", "float[]")


def drawing(text, seed=None):
    return make_model(text.replace("SEED", "" if seed is None else f"<seed = {seed}>"))


def rows_of(outputs):
    return np.concatenate([np.reshape(output, (-1, X["x"].size)) for output in outputs])


def assert_independent(rows):
    """A correlation of 0.3 is 6.7 deviations away."""
    for one, other in itertools.combinations(rows, 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.3


@pytest.mark.parametrize("text", [TWO_NODES, LOOPS, SCAN, LATE], ids=["nodes", "loops", "scan", "late"])
def test_each_node_iteration_run_and_session_draws_its_own(device, text):
    sessions = [open_session(drawing(text), device) for _ in range(2)]
    assert_independent(np.concatenate([rows_of(session.run(None, X)) for session in sessions for _ in range(3)]))


def test_a_seed_gives_one_series_to_each_node_and_session_on_each_device(device):
    session, on_cpu = open_session(drawing(TWO_NODES, 7.0), device), open_session(drawing(TWO_NODES, 7.0))
    series = [on_cpu.run(None, X)[0] for _ in range(3)]
    for expected in series:
        for row in rows_of(session.run(None, X)):
            np.testing.assert_allclose(row, expected, atol=1e-4)
    assert_independent([*series, open_session(drawing(TWO_NODES, 8.0), device).run(None, X)[0]])


@pytest.mark.parametrize("text", [LOOPS, SCAN], ids=["loops", "scan"])
def test_iterations_and_runs_differ_under_a_seed_too(device, text):
    def series():
        session = open_session(drawing(text, 7.0), device)
        return np.concatenate([rows_of(session.run(None, X)) for _ in range(2)])

    assert_independent(series())
    np.testing.assert_array_equal(series(), series())


def test_a_late_node_goes_through_its_series_too(device):
    sessions = [open_session(drawing(LATE, 7.0), device) for _ in range(2)]
    first, second = ([rows_of(session.run(None, X))[0] for _ in range(3)] for session in sessions)
    assert_independent(first)
    np.testing.assert_array_equal(first, second)


def test_the_option_repeats_a_series_of_runs(device):
    def series(seed):
        session = open_session(drawing(TWO_NODES), device, random_seed=seed)
        return [session.run(None, X)[0] for _ in range(3)]

    np.testing.assert_array_equal(series(0), series(0))
    assert_independent(series(0) + series(1))


def test_set_seed_is_the_option_for_later_sessions(tmp_path):
    onnx.save(drawing(TWO_NODES), tmp_path / "model.onnx")
    code = """
        import sys, numpy as np, precast
        precast.set_seed(5)
        print(precast.InferenceSession(sys.argv[1], device="cpu").run(None, {"x": np.zeros(500, np.float32)})[0][0])
    """
    expected = open_session(drawing(TWO_NODES), random_seed=5).run(None, X)[0][0]
    assert np.float32(python(code, tmp_path / "model.onnx")) == expected


def test_a_branch_on_a_random_number_goes_both_ways(device):
    text = """g (float[N] x) => (float draw, float side) <float half = {0.5}> {
        draw = RandomUniformLike(half)
        high = Greater(draw, half)
        side = If(high) <then_branch = a () => (float s) { s = Constant<value_float = 1.0>() },
                         else_branch = b () => (float s) { s = Constant<value_float = 0.0>() }>
    }"""
    session = open_session(text, device)
    draws, sides = np.transpose([session.run(None, X) for _ in range(40)])
    np.testing.assert_array_equal(sides, draws > 0.5)
    assert set(sides) == {0, 1}


def test_one_graph_draws_anew_at_each_replay(gpu):
    session = open_session(drawing(TWO_NODES), gpu)
    session.prepare({"x": X["x"].shape})
    assert session.stats()["graph_captures"] == 1
    assert_independent([session.run(None, X)[0] for _ in range(4)])
    assert [session.stats()[name] for name in ("graph_captures", "graph_replays", "launches_direct")] == [1, 4, 0]


@pytest.mark.parametrize("options", [{}, {"split_ops": "Add", "disable_passes": "*"}], ids=["one", "segments"])
def test_a_callers_graph_goes_through_the_series_of_separate_runs(gpu, options):
    nodes = "a = RandomNormalLike SEED (x) c = Add(a, x) d = RandomNormalLike SEED (x) b = Mul(c, d)"
    model = drawing(f"g (float[N] x) => (float[N] a, float[N] b) {{ {nodes} }}", 7.0)
    session = open_session(model, gpu, **options)
    context = Context(Engine(model, gpu, **options))
    x, *outputs = (context.device.upload(X["x"]) for _ in range(3))
    with Driver(context.device) as driver:
        context.call("context_set_stream", driver.stream)
        context.bind(x)
        for index, output in enumerate(outputs):
            context.bind_output(index, output)
        graph = driver.capture(lambda: context.call("enqueue"))
        for _ in range(3):
            driver.replay(graph)
            context.call("wait")
            np.testing.assert_array_equal([output.numpy() for output in outputs], session.run(None, X))
        driver.call("cuGraphExecDestroy", graph)
        context.close()


def test_the_children_of_a_fork_draw_their_own(tmp_path):
    onnx.save(drawing(TWO_NODES), tmp_path / "model.onnx")
    code = """
        import os, sys, numpy as np, precast
        session = precast.InferenceSession(sys.argv[1], device="cpu")
        draw = lambda: print(session.run(None, {"x": np.zeros(4, np.float32)})[0], flush=True)
        draw()
        for _ in range(2):
            if not os.fork():
                draw()
                os._exit(0)
            os.wait()
        draw()
    """
    assert len(set(python(code, tmp_path / "model.onnx").splitlines())) == 4


@pytest.mark.parametrize("text", [LOOPS, LATE], ids=["loops", "late"])
def test_a_capture_replays_what_was_drawn(device, text, tmp_path):
    session = open_session(drawing(text), device, capture=tmp_path, capture_requests=2)
    assert_independent([rows_of(session.run(None, X))[0] for _ in range(5)])
    requests = json.loads(command("replay", tmp_path, "--json").stdout)["engines"][0]["requests"]
    assert [(request["number"], request["same_bits"]) for request in requests] == [(1, True), (2, True), (5, True)]


@pytest.mark.parametrize("text", [TWO_NODES, LOOPS, SCAN], ids=["nodes", "loops", "scan"])
def test_the_reference_of_a_check_draws_the_same(device, text, tmp_path):
    onnx.save(drawing(text), tmp_path / "model.onnx")
    result = command("run", tmp_path / "model.onnx", "--shapes", "x:50", "--check", "--device", device, "--json")
    assert json.loads(result.stdout)["check"]["agrees"]
