"""Placement, segments and their reasons, and how `explain` tells them."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from graphs import Graph, assert_near, plan_of, steps_of
from support import make_model, open_session, reference

import precast


def step_with(session, node):
    (step,) = [step for step in steps_of(session) if node in [item["name"] for item in step["nodes"]]]
    return step


def test_an_island_returns_to_the_cpu_unless_it_repays_its_copies(accelerator):
    g = Graph()
    x = g.Erf(g.input("x", [1, 32, 1024]))
    x = g.Erf(g.Add(g.Reshape(x, [1, 32, 32, 32], name="reshape"), 0.5, name="add"))
    model = g.model(g.Erf(g.conv(x, 32, 32, 3, name="conv")))
    session, feed = open_session(model, accelerator, exclude_ops="Erf"), g.feed()
    assert_near(session.run(None, feed), reference(model, feed))

    assert step_with(session, "add")["place"] == "host"
    assert [step["place"] for step in steps_of(session) if step["kind"] == "conv"] == ["device"]
    assert "too little arithmetic" in session.explain()
    assert "exclude_ops has 'Erf'" in session.explain()
    kept = open_session(model, accelerator, exclude_ops="Erf", disable_passes="islands")
    assert step_with(kept, "add")["place"] == "device"


@pytest.mark.parametrize("pattern", ["Softmax", "mid*", "softmax"])
def test_exclusion_by_type_name_or_fused_kind(accelerator, pattern):
    g = Graph()
    bias = g.weights(64)
    x = g.Softmax(g.Add(g.linear(g.input("x", ["n", 64]), 64, 64), bias), name="middle")
    model = g.model(g.Add(g.linear(x, 64, 64), bias))
    session, feed = open_session(model, accelerator, exclude_ops=pattern), g.feed(n=5)
    assert_near(session.run(None, feed), reference(model, feed))
    placed = [(step["label"], step["place"]) for step in steps_of(session) if step["kind"] != "copy"]
    assert placed == [("matmul", "device"), ("softmax", "host"), ("matmul", "device")]


def test_an_input_and_a_constant_serve_both_sides_and_a_loop(accelerator):
    g = Graph()
    x, shared = g.input("x", ["n", 16]), g.weights(16)
    body = Graph(parent=g)
    body.input("i", [], np.int64)
    again, state = body.input("again", [], bool), body.input("state", ["n", 16])
    result = body.Mul(body.Add(body.linear(state, 16, 16), shared), body.Sub(x, shared))
    y = g.Loop(3, True, g.Mul(x, shared), body=body.graph([body.Identity(again), result]))
    model, feed = g.model(y, g.Sub(y, x)), g.feed(n=3)
    session = open_session(model, accelerator, exclude_ops="Mul")
    assert_near(session.run(None, feed), reference(model, feed))
    assert {step["place"] for step in steps_of(session) if step["kind"] == "map"} == {"host", "device"}


def two_halves():
    g = Graph()
    x = g.input("x", ["n", 16])
    for _ in range(20):
        x = g.Tanh(g.linear(x, 16, 16))
    x = g.Gather(x, g.Squeeze(g.NonZero(g.Greater(g.input("keep", ["n"]), 0.0), name="<count>"), [0]))
    for _ in range(20):
        x = g.Tanh(g.linear(x, 16, 16))
    return g, g.model(x)


def test_explain_names_the_cause_of_a_split(accelerator):
    _, model = two_halves()
    session = open_session(model, accelerator)
    segments = [segment for segment in plan_of(session)["segments"] if segment["kernels"]]
    assert [segment["graph"] for segment in segments] == [True, True]
    assert "NonZero '<count>'" in segments[1]["cause"]
    assert segments[1]["cause"] in session.explain()


def test_split_ops_gives_a_step_a_segment_of_its_own(accelerator):
    g = Graph()
    model = g.model(g.linear(g.Softmax(g.linear(g.input("x", ["n", 16]), 16, 16)), 16, 16))
    segments = plan_of(open_session(model, accelerator, split_ops="softmax"))["segments"]
    assert [segment["graph"] for segment in segments] == [True, False, True]
    assert segments[1]["cause"] == "split_ops has 'softmax'"
    with pytest.raises(precast.Error, match="'Softmx' matches no.*'Softmax'"):
        open_session(model, accelerator, split_ops="Softmx")


@pytest.mark.parametrize(
    ("option", "good", "slip", "meant"),
    [
        ("exclude_ops", "softmax,NonZero", "Softmx", "Softmax"),
        ("keep_fp32", "mid*,LayerNormalization", "midle", "middle"),
        ("disable_passes", "inl*", "inlin", "inline"),
    ],
)
def test_a_pattern_that_matches_nothing_gets_one_warning(cache_dir, log, option, good, slip, meant):
    g = Graph()
    model = g.model(g.Softmax(g.Add(g.input("x", ["n", 16]), g.input("y", ["n", 16])), name="middle"))
    open_session(model, "mirror", **{option: f"{good},{slip}"})
    (warning,) = log
    assert warning.startswith(f"{option}: '{slip}' matches no")
    assert warning.endswith(f"did you mean '{meant}'?")


@pytest.mark.parametrize(("device", "excluded", "reason"), [("cpu", "", "for the CPU"), ("mirror", "Op", "has 'Op'")])
def test_a_custom_operator_that_cannot_run_where_it_is_placed_fails_the_build(device, excluded, reason):
    model = make_model("g (float[N] x) => (float[N] y) { y = my.Op(x) }", domains={"my": 1})
    op = precast.CustomOp("Op", shape=lambda inputs, _: inputs, launch=lambda *_: None, domain="my")
    with pytest.raises(precast.Unsupported, match=f"'y_node'.*no `compute` function.*{reason}"):
        open_session(model, device, custom_ops=[op], exclude_ops=excluded)


def test_explain_tells_a_nodes_sizes_apart_and_spares_long_formulas():
    model = make_model(
        "g (float[N,M] x, int64[2] k) => (float[?,?] y, float[?,?] z) { y = my.Op(x) z = Reshape(x, k) }",
        domains={"my": 1},
    )
    op = precast.CustomOp("Op", shape=lambda inputs, _: inputs, compute=lambda inputs, _: inputs, domain="my")
    text = open_session(model, custom_ops=[op]).explain()
    assert "float32[y_node, y_node#2]" in text
    assert "float32[?, ?]" in text


def test_explain_counts_memory_at_the_ranges():
    g = Graph()
    model = g.model(g.linear(g.Relu(g.linear(g.input("x", ["n", 16]), 16, 32, bias=False)), 32, 16, bias=False))
    report = json.loads(open_session(model, "cpu", opt_shapes="x:100x16").explain("json"))
    assert report["weight_bytes"] == 2 * 16 * 32 * 4
    assert report["plans"][0]["working_bytes"] == 100 * 32 * 4


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_page_keeps_names_as_text_and_draws_histograms(tmp_path):
    name, ranges = "\"><script src='x'>&amp;", tmp_path / "ranges.json"
    g = Graph()
    model = g.model(g.NonZero(g.input(name, ["n"]), name=name))
    recording = open_session(model, "cpu", record_ranges=str(ranges))
    for size in (3, 3, 40):
        recording.run(None, g.feed(n=size))
    del recording
    page = Page(open_session(model, "mirror", ranges=str(ranges)).explain("html"))
    assert not page.tags & {"script", "src", "link", "img"}
    assert f"{name}, axis 0" in page.text
    assert "3 recorded runs" in page.text
