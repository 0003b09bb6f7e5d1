"""`precast run --check` and `precast reduce`."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import BUILD, assert_close, make_model, open_session, random

import precast

PRECAST, FAULTY = BUILD / "precast", BUILD / "tests/plugins/faulty_precast"
PLUGIN = BUILD / "tests/plugins/libfaulty_operators.so"


def bert(overflow=False, width=32, heads=4):
    """Twelve layers, with the nodes and names that PyTorch's exporter gives them."""
    nodes, weights = [], []

    def node(scope, op_type, *inputs, **attributes):
        name = f"/{scope}/{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(value):
        weights.append(numpy_helper.from_array(np.asarray(value), f"weight{len(weights)}"))
        return weights[-1].name

    def weight(*shape, scale=1.0):
        return constant(random(*shape, seed=len(weights)) * np.float32(scale))

    def linear(scope, x, inputs, outputs, scale=1.0):
        product = node(scope, "MatMul", x, weight(inputs, outputs, scale=scale / inputs**0.5))
        return node(scope, "Add", weight(outputs, scale=0.1), product)

    def reshape(scope, x, like, *tail):
        front = node(scope, "Slice", node(scope, "Shape", like), constant([0]), constant([2]))
        return node(scope, "Reshape", x, node(scope, "Concat", front, constant(list(tail)), axis=0))

    def norm(scope, x):
        return node(scope, "LayerNormalization", x, constant(np.ones(width, np.float32)), weight(width, scale=0.1))

    x = norm("embeddings", node("embeddings", "Gather", weight(100, width), "input_ids"))
    keep = node("mask", "Cast", node("mask", "Unsqueeze", "attention_mask", constant([1, 2])), to=TensorProto.BOOL)
    mask = node("mask", "Where", keep, constant(np.float32(0)), constant(np.finfo(np.float32).min))
    for index in range(12):
        layer = f"layer.{index}"
        q, k, v = (
            node(layer, "Transpose", reshape(layer, linear(layer, x, width, width), x, heads, -1), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = node(layer, "Mul", node(layer, "MatMul", q, k), constant(np.float32((width / heads) ** -0.5)))
        mixed = node(layer, "MatMul", node(layer, "Softmax", node(layer, "Add", scores, mask)), v)
        mixed = reshape(layer, node(layer, "Transpose", mixed, perm=[0, 2, 1, 3]), x, -1)
        x = norm(layer, node(layer, "Add", linear(layer, mixed, width, width), x))
        scale = 500 if overflow and index == 6 else 1
        h = linear(layer, x, width, 2 * width, scale)
        gate = node(
            layer,
            "Add",
            node(layer, "Erf", node(layer, "Div", h, constant(np.float32(2**0.5)))),
            constant(np.float32(1)),
        )
        h = node(layer, "Mul", node(layer, "Mul", h, gate), constant(np.float32(0.5)))
        x = norm(layer, node(layer, "Add", linear(layer, h, 2 * width, width, scale), x))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
        for name in ("input_ids", "attention_mask")
    ]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", "length", width])
    graph = helper.make_graph(nodes, "bert", inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


TOKENS = {"input_ids": np.arange(14).reshape(2, 7) * 7, "attention_mask": (np.arange(7) < [[7], [5]]).astype(np.int64)}


def save(folder, model, feeds):
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "input.npz", **feeds)
    return folder / "model.onnx", "--input", folder / "input.npz"


def command(*words, program=PRECAST):
    if program == FAULTY:  # It has the real library's cache keys.
        words = (*words, "--cache-dir", os.environ["PRECAST_CACHE_DIR"] + "/faulty")
    return subprocess.run([program, *map(str, words)], capture_output=True, text=True, timeout=600, check=False)


def report(*words, status=0, program=PRECAST):
    result = command(*words, "--json", program=program)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def reduce(folder, *words, program=PRECAST):
    return report("reduce", *words, "--output", folder / "small.onnx", program=program)


def op_types(found):
    return [node["op_type"] for node in found["nodes"]]


def assert_small_and_valid(found):
    assert len(found["nodes"]) <= 5
    assert found["trials"] <= 40
    assert all("layer.6/" in node["name"] for node in found["nodes"])
    onnx.checker.check_model(found["model"], full_check=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_check_passes_a_sound_model(device, tmp_path, precision):
    case = save(tmp_path, bert(), TOKENS)
    check = report("run", *case, "--check", "--device", device, "--precision", precision)["check"]
    assert (check["agrees"], check["step"]) == (True, None)
    assert 0 < check["outputs"][0]["error"] < check["tolerance"]


def test_check_names_the_step_that_overflows(device, tmp_path):
    words = ["run", *save(tmp_path, bert(overflow=True), TOKENS), "--check", "--device", device, "--precision", "fp16"]
    assert report(*words)["check"]["agrees"]
    words.append("--overflow-check=off")
    step = report(*words, status=1)["check"]["step"]
    assert "NaN or infinite" in step["problem"]
    assert "MatMul" in op_types(step)
    assert all("layer.6/" in node["name"] for node in step["nodes"])
    assert step["nodes"][0]["name"] in command(*words).stdout


def test_check_names_the_step_that_a_pass_spoiled(device, tmp_path):
    words = ["run", *save(tmp_path, bert(), TOKENS), "--check", "--device", device, "--precision", "fp32"]
    step = report(*words, status=1, program=FAULTY)["check"]["step"]
    assert "relative error" in step["problem"]
    assert {"MatMul", "Erf"} <= set(op_types(step))
    assert all("layer.6/" in node["name"] for node in step["nodes"])


def test_check_widens_a_half_model_and_names_the_models_own_nan(tmp_path):
    half = make_model("g (float16[2] x) => (float16[2] s) { a = Abs(x) s = Mul(a, a) }")
    case = save(tmp_path, half, {"x": np.array([1, 300], np.float16)})
    step = report("run", *case, "--check", "--device", "cpu", "--visible", "*", status=1)["check"]["step"]
    assert (step["tensor"], op_types(step)[-1]) == ("s", "Mul")

    root = make_model("g (float[2] x) => (float[2] y) { a = Neg(x) s = Sqrt(a) y = Exp(s) }")
    case = save(tmp_path, root, {"x": np.array([-1, 1], np.float32)})
    step = report("run", *case, "--check", "--device", "cpu", "--visible", "*", status=1)["check"]["step"]
    assert (step["tensor"], step["problem"]) == ("s", "holds NaN, as the reference does")


def test_an_overflow_in_the_seventh_layer_is_found_and_cured(device, tmp_path):
    options = ["--device", device, "--precision", "fp16", "--overflow-check=off"]
    case = save(tmp_path, bert(overflow=True), TOKENS)
    found = reduce(tmp_path, *case, *options)
    assert found["failure"] == "not finite"
    assert_small_and_valid(found)
    assert not report("run", found["model"], "--input", found["input"], "--check", *options, status=1)["check"][
        "agrees"
    ]
    assert len(found["keep_fp32"].split(",")) <= 5
    assert report("run", *case, "--check", *options, "--keep-fp32", found["keep_fp32"])["check"]["agrees"]


def test_a_faulty_rewrite_is_found_from_a_capture_and_its_pass_named(device, tmp_path):
    open_session(bert(), device, capture=tmp_path / "capture").run(None, TOKENS)
    found = reduce(tmp_path, tmp_path / "capture", program=FAULTY)
    assert (found["failure"], found["pass"]) == ("mismatch", "epilogues")
    assert_small_and_valid(found)
    again = ["run", found["model"], "--input", found["input"], "--check", "--device", device, "--precision", "fp32"]
    assert command(*again, program=FAULTY).returncode == 1
    assert command(*again).returncode == 0


def test_a_faulty_tactic_is_named(gpu, tmp_path):
    model = make_model("g (float[64,64] x) => (float[64,64] y) { p = MatMul(x, w) y = Softmax(p) }", w=random(64, 64))
    open_session(model, gpu, tactics="own", capture=tmp_path / "capture").run(None, {"x": random(64, 64)})
    tactic = next(iter(json.loads((tmp_path / "capture/engine-0001/engine.json").read_text())["tactics"]))
    found = reduce(tmp_path, tmp_path / "capture", "--prefer-tactics", tactic, program=FAULTY)
    assert (op_types(found), found["pass"], found["tactic"]) == (["MatMul"], None, tactic)


def chain(middle, **keywords):
    return make_model(
        f"""g (float[N,6] x) => (float[N,6] y) {{
            a = Abs(x) b = Mul(a, big) c = Relu(b) d = {middle} e = Neg(d) y = Add(e, a) }}""",
        big=np.float32(1e4),
        domains={"faulty": 1},
        **keywords,
    )


@pytest.mark.parametrize(
    ("operator", "failure"), [("CrashIfLarge", "crash"), ("HangIfLarge", "hang"), ("DieInBuild", "crash")]
)
def test_a_crash_or_hang_shrinks_to_its_node_and_one_element(tmp_path, operator, failure):
    onnx.save(chain(f"faulty.{operator}(c)"), tmp_path / "model.onnx")
    seconds = 1 if failure == "hang" else 60
    found = reduce(
        tmp_path,
        tmp_path / "model.onnx",
        "--shapes",
        "x:9x6",
        "--device",
        "cpu",
        "--plugins",
        PLUGIN,
        "--timeout",
        seconds,
    )
    assert (found["failure"], op_types(found), found["pass"]) == (failure, [operator], None)
    if operator != "DieInBuild":
        assert np.load(found["input"])["c"].shape == (1, 1)


def test_a_build_error_shrinks_to_its_node(tmp_path):
    onnx.save(chain("Softmax <axis = 5> (c)"), tmp_path / "model.onnx")
    found = reduce(tmp_path, tmp_path / "model.onnx", "--device", "cpu")
    assert (found["failure"], op_types(found)) == ("build error", ["Softmax"])
    assert "axis 5 is out of range" in found["message"]


def test_the_failed_request_of_a_capture_is_the_one_reduced(tmp_path):
    model = "g (float[4] x, int64[N,2] i) => (float[N,2] y) { e = Exp(x) j = Abs(i) g = Gather(e, j) y = Neg(g) }"
    session = open_session(model, capture=tmp_path / "capture")
    session.run(None, {"x": random(4), "i": np.array([[1, 2]])})
    with pytest.raises(precast.OutOfRange):
        session.run(None, {"x": random(4), "i": np.array([[-7, 0], [1, 2], [1, 2]])})
    found = reduce(tmp_path, tmp_path / "capture")
    assert (found["failure"], op_types(found)) == ("run error", ["Gather"])
    assert np.load(found["input"])["j"].tolist() == [[7]]


@pytest.mark.parametrize("flags", [[], ["--fail-code", "7"], ["--fail-regex", "^found R.lu$"]])
def test_the_users_own_command_judges_trials(tmp_path, flags):
    onnx.save(chain("Sqrt(c)"), tmp_path / "model.onnx")
    otherwise = "echo something else; exit 3" if flags else "exit 0"
    check = f'test -s "$2" || exit 0; if grep -q Relu "$1"; then echo found Relu; exit 7; fi; {otherwise}'
    found = reduce(tmp_path, tmp_path / "model.onnx", "--check", check, *flags)
    assert (found["failure"], op_types(found)) == ("check", ["Relu"])


def test_the_users_command_gets_the_passes_to_try_in_its_environment(tmp_path):
    model = make_model("g (float[N,8] x) => (float[N,8] y) { a = Relu(x) p = MatMul(a, w) y = Erf(p) }", w=random(8, 8))
    model.graph.node[1].name = "layer.6/product"
    onnx.save(model, tmp_path / "model.onnx")
    found = reduce(
        tmp_path,
        tmp_path / "model.onnx",
        "--device",
        "cpu",
        "--check",
        f'"{FAULTY}" run "$1" --input "$2" --check --cache-mode off',
    )
    assert (op_types(found), found["pass"]) == (["MatMul", "Erf"], "epilogues")


@pytest.mark.parametrize(
    "flags",
    [[], ["--shapes", "mask:2x3"], ["-i", "wide.npy", "--shapes", ""], ["-i", "x=two.npz", "-i", "rest.npz"]],
    ids=["seeded", "axes of one name", "unnamed float64", "chosen by name, and positional"],
)
def test_it_starts_from_the_request_that_run_makes(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRECAST_DEVICE", "cpu")
    text = """g (float[B,T] x, int64[B,T] ids, float[B,T] mask) => (float[B,T] a, int64[B,T] b, float[B,T] c) {
        a = Identity(x) b = Identity(ids) c = Identity(mask) }"""
    onnx.save(make_model(text), "model.onnx")
    np.save("wide.npy", random(5, 2, dtype=np.float64))
    np.savez("two.npz", other=random(1), x=random(2, 2))
    np.savez("rest.npz", np.eye(2, dtype=np.int32), random(2, 2, seed=1))
    report("run", "model.onnx", *flags, "--output", "run.npz")
    result = command("reduce", "model.onnx", *flags, "--output", "small.onnx", "--check", 'cp "$2" trial.npz')
    assert "nothing to reduce" in result.stderr
    assert_close(list(np.load("trial.npz").values()), list(np.load("run.npz").values()), rtol=0, atol=0)


def test_a_model_that_works_is_not_reduced(tmp_path):
    onnx.save(chain("Sqrt(c)"), tmp_path / "model.onnx")
    result = command("reduce", tmp_path / "model.onnx", "--device", "cpu", "--output", tmp_path / "small.onnx")
    assert (result.returncode, "nothing to reduce" in result.stderr) == (1, True)
    assert not (tmp_path / "small.onnx").exists()
    assert command("reduce", tmp_path / "model.onnx").returncode == 2
