"""precision=fp16 never overflows unseen: the run goes again on the wide plan, or fails and says why."""

import json

import capi
import numpy as np
import onnx
import pytest
from capi import Context, Engine, fails, parse
from graphs import Graph, plan_of
from numpy.testing import assert_allclose, assert_array_equal
from support import make_model, open_session, random, reference, relative_error
from test_graphs import Driver

import precast


def assert_widens(model, device, feed, tolerance=2e-2, **options):
    session = open_session(model, device, precision="fp16", **options)
    for found, expected in zip(session.run(None, feed), reference(model, feed), strict=True):
        assert relative_error(found, expected) < tolerance
    assert (session.stats()["runs"], session.stats()["wide_runs"]) == (1, 1)
    return session


def residual_block(deviation):
    g = Graph()
    x = g.input("x", ["n", 64])
    up, down = (deviation * g.random.standard_normal(shape) for shape in [(64, 256), (256, 64)])
    y = g.Add(x, g.MatMul(g.Relu(g.MatMul(x, up, name="up")), down, name="down"), name="sum")
    y = g.LayerNormalization(y, g.random.uniform(0.5, 1.5, 64), g.weights(64))
    return g.model(g.linear(y, 64, 64))


def test_the_engine_warns_once_and_stays_wide(device, log):
    model, x = residual_block(30), random(5, 64)
    session = open_session(model, device, precision="fp16")
    for scale, wide_runs in [(1e-2, 0), (1, 1), (2, 2), (1e-2, 3)]:
        feed = {"x": np.float32(scale) * x}
        assert relative_error(session.run(None, feed)[0], reference(model, feed)[0]) < 2e-2
        assert session.stats()["wide_runs"] == wide_runs
    assert session.stats()["runs"] == 4
    (warning,) = log
    assert all(word in warning for word in ("'sum'", "precision=fp16", "keep_fp32", "bf16"))

    mended = open_session(model, device, precision="fp16", keep_fp32="sum")
    assert relative_error(mended.run(None, {"x": x})[0], reference(model, {"x": x})[0]) < 2e-2
    assert mended.stats()["wide_runs"] == 0


def test_new_weights_start_in_float16_again(device):
    mild, wild, feed = residual_block(0.1), residual_block(30), {"x": random(5, 64)}
    session = open_session(mild, device, precision="fp16")
    for model, wide_runs in [(wild, 1), (mild, 1), (wild, 2)]:
        tensors = onnx.load_from_string(model).graph.initializer
        session.update_weights({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors})
        assert relative_error(session.run(None, feed)[0], reference(model, feed)[0]) < 2e-2
        assert session.stats()["wide_runs"] == wide_runs


def test_the_wide_plan_has_no_weights_of_its_own(device):
    checked, unchecked = (
        open_session(residual_block(1), device, precision="fp16", overflow_check=check) for check in (True, False)
    )
    assert checked.stats()["weight_bytes"] == unchecked.stats()["weight_bytes"]
    assert [plan["wide"] for plan in json.loads(checked.explain("json"))["plans"]] == [False, True]
    assert len(json.loads(unchecked.explain("json"))["plans"]) == 1
    assert "the wide one" in checked.explain()


def test_a_model_in_float16_keeps_its_own_infinities(device):
    text = "g (float16[N,8] x) => (float16[N,8] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }"
    session = open_session(make_model(text, w=np.full((8, 8), 300, np.float16)), device, precision="fp16")
    assert np.isposinf(session.run(None, {"x": np.full((2, 8), 300, np.float16)})[0]).all()
    assert not plan_of(session)["wide"]
    assert session.stats()["wide_runs"] == 0


def test_an_overflow_that_no_output_shows_counts(device):
    """Tanh would turn the infinity into a plausible 1."""
    g = Graph()
    large = g.Relu(g.MatMul(g.input("x", ["n", 16]), np.full((16, 16), 100.0)))
    model = g.model(g.Tanh(g.MatMul(large, np.full((16, 16), 2.0**-22))))
    assert_widens(model, device, {"x": np.full((3, 16), 50, np.float32)}, 2e-3)


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("passes", ["", "*"])
def test_an_input_that_is_converted_is_checked(device, rows, passes):
    """With few rows a GPU's product absorbs the conversion."""
    g = Graph()
    model = g.model(g.linear(g.input("x", ["n", 32]), 32, 16))
    x = random(rows, 32)
    x[-1, -1] = -65520
    assert_widens(model, device, {"x": x}, 2e-3, disable_passes=passes)


def test_only_finite_values_that_do_not_fit_count(device):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", ["n", 32]), np.full((32, 16), 2.0**-4)))
    session, x = open_session(model, device, precision="fp16"), np.zeros((21, 32), np.float32)
    x[:4, 1] = np.inf, -np.inf, np.nan, 65519
    assert_array_equal(session.run(None, {"x": x})[0][:4, 0], [np.inf, -np.inf, np.nan, 4094])
    assert session.stats()["wide_runs"] == 0
    x[0, 0] = 65520  # beside an infinity
    session.run(None, {"x": x})
    assert session.stats()["wide_runs"] == 1


def test_rows_past_the_true_size_never_count(device):
    """A row of zeros would overflow here, and so would what an earlier request has left in the bucket."""
    g = Graph()
    h = g.Relu(g.Add(g.MatMul(g.input("x", ["n", 20]), np.full((20, 20), -50.0)), np.full(20, 1e5)))
    h = g.Softmax(g.linear(g.Div(1.0, g.Add(g.Abs(h), 1.0)), 20, 20), axis=-1)
    model = g.model(g.linear(h, 20, 20))
    session = open_session(model, device, precision="fp16")
    for rows in (48, 33, 5, 3, 0):
        feed = {"x": np.full((rows, 20), 100, np.float32)}
        assert_allclose(session.run(None, feed)[0], reference(model, feed)[0], atol=1e-2)
    assert session.stats()["wide_runs"] == 0


def test_convolutions_and_attention_have_a_wide_form(device):
    g = Graph()
    y = g.Relu(g.conv(g.input("x", [1, 3, 12, 12]), 3, 16, 5, 2))
    y = g.conv(g.Relu(g.conv(y, 16, 16, 3, group=16)), 16, 16, 3)
    v = g.Reshape(y, [1, 1, 16, 36])
    q = g.Tanh(g.Mul(v, 1e-5))
    scores = g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 1, 3, 2])), axis=-1)
    model = g.model(g.MatMul(g.weights(8, 16), g.MatMul(scores, v)))
    assert_widens(model, device, {"x": 1e5 * random(1, 3, 12, 12)}, 1e-2)


def test_the_wide_plan_serves_requests_that_break_assumptions(device):
    model = make_model("g (float[N,16] a, float[M,16] b) => (float[K,16] y) { s = Add(a, b) y = MatMul(s, w) }", w=W)
    session = assert_widens(model, device, {"a": 1e5 * random(3, 16), "b": random(3, 16)}, 2e-3)
    feed = {"a": 1e5 * random(3, 16), "b": random(1, 16)}
    assert relative_error(session.run(None, feed)[0], reference(model, feed)[0]) < 2e-3


def test_what_follows_from_an_overflow_is_not_reported(device):
    """The infinity would become an index out of range, and a count that the host reads."""
    text = """g (float[N,16] x) => (float[N,16] y, int64[2,K] found) {
        h = MatMul(x, w) r = Relu(h) small = MatMul(r, tiny)
        index = Cast<to=7>(small) y = Gather(table, index) found = NonZero(index) }"""
    weights = {"w": np.full((16, 16), 100, np.float32), "tiny": np.eye(16, dtype=np.float32) / 2**15}
    model = make_model(text, table=random(4), **weights)
    assert_widens(model, device, {"x": np.full((2, 16), 50, np.float32)}, 1e-6)


def test_a_repeated_run_draws_the_same_numbers(device):
    text = "g (float[N,16] x) => (float[N,16] y, float[N,16] z) { y = MatMul(x, w) z = RandomUniformLike<seed=1.0>(x) }"
    checked, plain = (open_session(make_model(text, w=W), device, precision=p) for p in ("fp16", "fp32"))
    for _ in range(2):
        assert_array_equal(checked.run(["z"], {"x": LARGE}), plain.run(["z"], {"x": LARGE}))
    assert checked.stats()["wide_runs"] == 2


def test_an_engine_file_keeps_the_check(device, tmp_path):
    if device == "mirror":
        pytest.skip("the mirror has no engine files")
    open_session(residual_block(30), device, precision="fp16").save(tmp_path / "model.precast")
    session, feed = precast.InferenceSession(tmp_path / "model.precast"), {"x": random(5, 64)}
    assert relative_error(session.run(None, feed)[0], reference(residual_block(30), feed)[0]) < 2e-2


def test_a_librarys_product_is_checked(gpu):
    g = Graph()
    h = g.Relu(g.linear(g.Tanh(g.input("x", [64, 64])), 64, 64))
    model = g.model(g.linear(g.Relu(g.MatMul(g.Relu(g.MatMul(h, 1e3 * random(64, 64))), 1e3 * random(64, 64))), 64, 64))
    session = open_session(model, gpu, precision="fp16", tuning_seconds=1, prefer_tactics="cublaslt*")
    if "cublaslt" not in session.explain():
        pytest.skip("no cuBLASLt")
    assert np.isfinite(session.run(None, {"x": random(64, 64)})[0]).all()
    assert session.stats()["wide_runs"] == 1


# ---- Runs that are not waited for at once ----

LINEAR = "(float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }"
W, LARGE = random(16, 16) / 4, 1e5 * random(3, 16)


def linear_context(device):
    return Context(Engine(parse(LINEAR, w=W), device, precision="fp16"))


def assert_right(y, x=LARGE):
    assert relative_error(y, x @ W) < 2e-3


def fails_for_overflow():
    return fails(capi.OUT_OF_RANGE, "precision=fp16", "y_node", "keep_fp32", "bf16")


def test_a_wait_repeats_the_run_on_the_inputs_that_it_had(device):
    context, x = linear_context(device), LARGE.copy()
    context.bind(x)
    context.call("enqueue")
    x[:] = 0
    context.call("wait")
    assert_right(context.view(0).numpy(context.device))
    assert (context.engine["runs"], context.engine["wide_runs"]) == (1, 1)


def test_an_output_may_overwrite_its_input(accelerator):
    context = linear_context(accelerator)
    x = context.device.upload(LARGE)
    context.bind_output(0, x)
    assert_right(context.run(x)[0])


@pytest.mark.parametrize("spoiler", ["another enqueued", "another waited for", "rebound", "viewed", "overwritten"])
def test_a_run_that_cannot_be_repeated_fails_and_the_next_is_right(accelerator, spoiler):
    context = linear_context(accelerator)
    x, other = context.device.upload(LARGE), context.device.upload(random(3, 16))
    if spoiler == "overwritten":
        context.bind_output(0, x)
    context.bind(x)
    context.call("enqueue")
    if spoiler == "viewed":
        context.view(0)
    elif spoiler != "overwritten":
        context.bind(other)
    if spoiler == "another enqueued":
        context.call("enqueue")
    with fails_for_overflow():
        context.call("run" if spoiler == "another waited for" else "wait")
    with fails(capi.INVALID_ARGUMENT, "until a run succeeds"):
        context.view(0)
    assert_right(context.run(LARGE)[0])


def test_a_callers_graph_fails_at_the_next_wait(gpu):
    context = linear_context(gpu)
    x, y = context.device.upload(LARGE), context.device.upload(np.zeros_like(LARGE))
    with Driver(context.device) as driver:
        context.call("context_set_stream", driver.stream)
        context.bind(x)
        context.bind_output(0, y)
        for overflows in (True, False):
            graph = driver.capture(lambda: context.call("enqueue"))
            driver.replay(graph)
            if overflows:
                with fails_for_overflow():
                    context.call("wait")
            context.call("wait")
            driver.call("cuGraphExecDestroy", graph)
        assert_right(y.numpy())
        context.close()


def test_a_profile_is_of_the_plan_that_answered(device):
    context = linear_context(device)
    context.bind(LARGE)
    first, second = context.profile(), context.profile()
    assert (first["plan"], len(first["steps"])) == (1, len(second["steps"]))
