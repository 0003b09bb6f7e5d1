"""The limits of docs/limits.md. bench/limits.py has the models, and measures their times."""

import limits
import numpy as np
import pytest
from onnx import helper
from support import BUILD, assert_close, check, make_model, open_session, random


@pytest.mark.parametrize("name", limits.REFUSED)
def test_a_model_past_a_limit_is_refused_within_a_gigabyte(name):
    make, message = limits.REFUSED[name]
    assert message in limits.build(BUILD / "precast", make()).error


@pytest.mark.parametrize("name", limits.UNFOLDED)
def test_a_model_past_a_limit_on_folding_builds_within_a_gigabyte(name):
    assert not limits.build(BUILD / "precast", limits.UNFOLDED[name]()).error


@pytest.mark.parametrize("name", limits.GROWING)
def test_the_graphs_whose_growth_is_measured_build(name):
    assert not limits.build(BUILD / "precast", limits.GROWING[name](100)).error


@pytest.mark.parametrize("name", limits.GROWING_RUNS)
def test_the_runs_whose_growth_is_measured_are_right(name):
    assert np.concatenate(limits.first_run(name, 10_000)[0]).tolist() == [-1] * 10_000


def test_constants_that_there_is_no_room_to_fold_are_computed_in_the_run(tmp_path):
    """Each link subtracts two running sums, which gives its input back."""
    link = "s{i} = CumSum(c{i}, zero) t{i} = CumSum <exclusive = 1> (c{i}, zero) c{j} = Sub(s{i}, t{i})"
    session = open_session(limits.constants(link, 20, 1 << 20), cache_mode="off")
    assert "scan" in session.explain()
    assert_close(session.run(None, {"x": random(1)})[0], np.full(1 << 20, 1 + random(1)[0]))


@pytest.mark.parametrize("node", ["Concat <axis = 1>", "Sum", "Mean", "Max"])
def test_a_node_may_have_more_inputs_than_a_kernel_has_arguments(device, node):
    feeds = {f"x{i}": random(3, 4, seed=i) for i in range(260)}
    inputs = ", ".join(f"float[N,4] {name}" for name in feeds)
    check(f"g ({inputs}) => (y) {{ y = {node} ({', '.join(feeds)}) }}", device, feeds)


def test_a_long_chain_needs_no_deep_stack():
    """Each chain is far longer than any recursion could follow: constants, shapes and data."""
    count, nodes = 6000, [helper.make_node("Shape", ["x0"], ["s0"])]
    for i in range(count):
        nodes += [helper.make_node("Neg", [f"{name}{i}"], [f"{name}{i + 1}"]) for name in ("c", "s", "n")]
    nodes += [
        helper.make_node("ReduceMax", [f"c{count}"], ["most"]),
        helper.make_node("Concat", [f"s{count}", "most", f"n{count}"], ["shape"], axis=0),
        helper.make_node("ConstantOfShape", ["shape"], ["y"]),
    ]
    model = make_model("g (float[N] x0, int64[1] n0) => (float[?,?,?] y) { y = Neg(x0) }", c0=np.arange(40) % 4)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    result = open_session(model).run(None, {"x0": random(2), "n0": np.array([5])})
    assert_close(result[0], np.zeros((2, 3, 5), np.float32))


def test_a_size_that_is_too_costly_to_fold_is_left_to_the_run(tmp_path):
    chain = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(12))
    model = make_model(
        f"""g (float[1] x) => (float[?] y) {{ c0 = ConstantOfShape <value = int8[1] {{3}}> (shape) {chain}
            most = ReduceMax(c12) size = Cast <to = 7> (most) y = Expand(x, size) }}""",
        shape=np.array([1 << 23]),
    )
    assert_close(
        open_session(model, dump=tmp_path, cache_mode="off").run(None, {"x": random(1)})[0], np.tile(random(1), 3)
    )
    assert "fetch" in next(tmp_path.glob("*-lower.txt")).read_text()
