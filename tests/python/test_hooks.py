"""Hooks see each node's tensors once a run, and change nothing."""

from collections import Counter

import capi
import numpy as np
import pytest
from capi import INPUT_HOOK, OUTPUT_HOOK, Context, Engine, fails, parse
from numpy.testing import assert_allclose, assert_array_equal
from support import open_session, random

import precast

CHAIN = "(float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) r = Relu(h) e = Neg(r) y = MatMul(e, w) }"
W = random(16, 16) / 4


def chain(x):
    r = np.maximum(x @ W, 0)
    return {"x": x, "w": W, "h": x @ W, "r": r, "e": -r, "y": -r @ W}


def watch(context, point, names=()):
    seen = []
    context.set_hook(point, lambda *event: seen.append(event), names)
    return seen


@pytest.mark.parametrize("graphs", ["on", "off"])
def test_each_node_shows_its_inputs_and_outputs_once(device, graphs):
    context = Context(Engine(parse(CHAIN, w=W), device, visible="*", graphs=graphs))
    context.run(random(3, 16))
    inputs, outputs = watch(context, INPUT_HOOK), watch(context, OUTPUT_HOOK)
    for rows in (3, 3, 20):
        inputs.clear()
        outputs.clear()
        expected = chain(random(rows, 16))
        context.run(expected["x"])
        assert [event[:3] for event in outputs] == [
            ("h_node", "MatMul", "h"),
            ("r_node", "Relu", "r"),
            ("e_node", "Neg", "e"),
            ("y_node", "MatMul", "y"),
        ]
        computed = [(node, name) for node, _, name, _ in inputs if name != "w"]
        assert computed == [
            ("h_node", "x"),
            ("r_node", "h"),
            ("e_node", "r"),
            ("y_node", "e"),
        ]
        for _, _, name, tensor in inputs + outputs:
            assert_allclose(tensor, expected[name], atol=1e-4)


@pytest.mark.parametrize("graphs", ["on", "off"])
def test_hooks_fire_in_each_iteration_and_in_the_branch_taken(device, graphs):
    model = parse("""(int64 count, bool flip, float[2] x) => (float[2] y) {
        last = Loop(count, , x) <body = step (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
            on = Identity(go) b = Add(a, x) }>
        y = If(flip) <then_branch = t () => (float[2] minus) { minus = Neg(last) },
                      else_branch = e () => (float[2] size) { size = Abs(last) }> }""")
    context = Context(Engine(model, device, visible="*", graphs=graphs))
    inputs, outputs = watch(context, INPUT_HOOK), watch(context, OUTPUT_HOOK)
    x = np.float32([1, -2])
    context.run(np.array(3), np.array(True), x)
    assert_array_equal(
        [tensor for node, _, _, tensor in outputs if node == "b_node"],
        [2 * x, 3 * x, 4 * x],
    )
    assert_array_equal(
        [tensor for node, _, name, tensor in inputs if (node, name) == ("b_node", "a")],
        [x, 2 * x, 3 * x],
    )
    counts = Counter(node for node, *_ in outputs)
    assert [counts[f"{name}_node"] for name in ("last", "minus", "size", "y")] == [
        1,
        1,
        0,
        1,
    ]


def test_the_default_changes_no_bit_and_shows_the_models_types(device):
    engine = Engine(parse(CHAIN, w=W), device, precision="fp16")
    context, expected = Context(engine), chain(random(20, 16))
    plain = context.run(expected["x"])[0]
    outputs = watch(context, OUTPUT_HOOK)
    assert_array_equal(context.run(expected["x"])[0], plain)
    assert [name for _, _, name, _ in outputs] == ["e", "y"]
    for _, _, name, tensor in outputs:
        assert tensor.dtype == np.float32
        assert_allclose(tensor, expected[name], atol=2e-2)
    context.set_hook(OUTPUT_HOOK, None)
    direct = engine["launches_direct"]
    context.run(expected["x"])
    assert (len(outputs), engine["launches_direct"]) == (2, direct)


def test_a_hook_can_be_limited_to_names(device):
    context = Context(Engine(parse(CHAIN, w=W), device, visible="r"))
    outputs = watch(context, OUTPUT_HOOK, ["r"])
    with pytest.raises(capi.Error, match=r"'h'.*visible option"):
        watch(context, OUTPUT_HOOK, ["h"])
    with pytest.raises(capi.Error, match="no tensor 'absent'"):
        watch(context, OUTPUT_HOOK, ["absent"])
    context.run(random(2, 16))
    assert [name for _, _, name, _ in outputs] == ["r"]


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [(lambda _: 1 // 0, "by zero"), (lambda c: c.call("run"), "in a run")],
)
def test_a_hook_that_fails_fails_one_run(device, misdeed, message):
    context = Context(Engine(parse(CHAIN, w=W), device))
    expected = chain(random(5, 16))
    context.set_hook(OUTPUT_HOOK, lambda *_: misdeed(context))
    with fails(capi.CALLBACK, "the hook on 'e'", message):
        context.run(expected["x"])
    context.set_hook(OUTPUT_HOOK, None)
    assert_allclose(context.run(expected["x"])[0], expected["y"], atol=1e-4)


def test_a_session_calls_python_hooks(device):
    session, expected, seen = open_session(parse(CHAIN, w=W), device, visible="*"), chain(random(5, 16)), []
    session.set_input_hook(lambda *event: seen.append(event), ["r"])
    session.set_output_hook(lambda *event: seen.append(event), ["h", "e"])
    session.run(None, {"x": expected["x"]})
    assert [event[:3] for event in seen] == [("h_node", "MatMul", "h"), ("e_node", "Neg", "r"), ("e_node", "Neg", "e")]
    for _, _, name, tensor in seen:
        assert_allclose(tensor, expected[name], atol=1e-4)

    session.set_output_hook(lambda *_: 1 // 0)
    with pytest.raises(precast.CallbackError, match="hook on 'h'.*by zero"):
        session.run(None, {"x": expected["x"]})
    session.set_output_hook(None)
    assert_allclose(session.run(None, {"x": expected["x"]})[0], expected["y"], atol=1e-4)


def test_a_loop_shows_its_own_inputs_once(device):
    model = parse("""(int64 count, float[2] x) => (float[2] y) {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
            on = Identity(go) f = Cast<to=1>(i) c = Mul(x, f) b = Add(a, c) }> }""")
    context = Context(Engine(model, device))
    inputs = watch(context, INPUT_HOOK)
    context.run(np.array(3), np.float32([1, -2]))
    assert Counter(node for node, _, name, _ in inputs if name == "x") == {"y_node": 1, "c_node": 3}


def test_convolutions_of_one_visible_input_each_show_it(device):
    text = "(float[1,8,4,4] x) => (float[1,8,2,2] y) { a = Conv(x, v) b = Conv(x, w) y = Mul(a, b) }"
    context = Context(Engine(parse(text, v=random(8, 8, 3, 3), w=random(8, 8, 3, 3, seed=1)), device, visible="*"))
    inputs = watch(context, INPUT_HOOK, ["x"])
    context.run(random(1, 8, 4, 4))
    assert sorted(node for node, *_ in inputs) == ["a_node", "b_node"]


def test_a_folded_tensor_is_not_blamed_on_the_visible_option():
    context = Context(
        Engine(parse("(float[2,3] x) => (float[2,3] y) { s = Shape(x) y = Expand(x, s) }"), "cpu", visible="*")
    )
    with fails(capi.INVALID_ARGUMENT, "no step of the engine computes the tensor 's'"):
        watch(context, OUTPUT_HOOK, ["s"])


@pytest.mark.parametrize("node", ["Identity(r)", "Dropout(r)", "Cast<to=1>(r)", "Transpose<perm=[0,1]>(r)"])
def test_a_node_that_changes_nothing_can_be_made_visible(device, node):
    model = parse(f"(float[N,4] x) => (float[N,4] y) {{ r = Relu(x) same = {node} y = Neg(same) }}")
    context, x = Context(Engine(model, device, visible="same")), random(3, 4)
    inputs, outputs = watch(context, INPUT_HOOK, ["same"]), watch(context, OUTPUT_HOOK, ["same"])
    context.run(x)
    assert [event[0] for event in outputs + inputs] == ["same_node", "y_node"]
    assert_array_equal([event[3] for event in outputs + inputs], [np.maximum(x, 0)] * 2)
